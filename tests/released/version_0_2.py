"""The runs and rows behind the fixtures of version 0.2."""

import torch
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

import lightning_selective as ls
from released import version_0_1


def clinic(rows=300):
    """Three labels, overlapping groups and patients."""
    x, _, g = data(rows)
    target = (x[:, :3] + x[:, 3:] > 0).float()
    table = {"sex": ["FM"[each % 2] for each in g.tolist()], "smoker": g > 1, "patient": torch.arange(rows) // 3}
    groups = ls.Groups({"sex": ["F", "M"]}, flags=["smoker"], intersections=True, cluster="patient")
    options = {"labels": ["a", "b", "c"], "decision_threshold": [0.5, 0.4, 0.6], "figure": False, "verbose": False}
    callback = ls.SelectiveCallback(groups=groups, dataset_groups={"val": table}, **options)
    return callback, loader(x, target)


def binary_loss(module, batch):
    return torch.nn.functional.binary_cross_entropy_with_logits(module.net(batch[0]), batch[1])


def repaired():
    callback, model = watch(repair=True), shortcut_model()
    runner = trainer(callback)
    runner.validate(model, loader(*shortcut_rows(600, 1, 0.7), batch_size=100), verbose=False)
    (logged,) = runner.test(model, loader(*shortcut_rows(800, 2, 0.7), batch_size=100), verbose=False)
    return callback, model, logged


def logged_values():
    """The repair's own values are left out, as a better head may change them."""
    several, rows = clinic()
    runs = {
        "labels": (several, Model(binary_loss, 3), rows),
        "classes": (watch(12, cross_with_label=True), Model(outputs=3), loader(*data(300, 3))),
        "binned": (watch(exact=False, decision_threshold=0.4), Model(), loader(*data(300))),
    }
    logged = {name: trainer(each).validate(*rest, verbose=False)[0] for name, (each, *rest) in runs.items()}
    logged["repair"] = {
        key: None if "second_opinion" in key or "refit" in key else value for key, value in repaired()[2].items()
    }
    return logged


def metrics():
    x, y, g = data(60)
    members = torch.stack([g % 2 == 0, g > 1, g == 3], 1)
    overlapping = (x[:, 0], y, members, x[:, 1].double(), torch.arange(60) // 4)
    return {**version_0_1.metrics(), "overlapping": (ls.SelectiveCurve(3, decision_threshold=0.4), overlapping)}
