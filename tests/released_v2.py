"""What version 0.2 offered and stored. `python tests/released_v2.py` wrote its fixtures, with that version imported."""

import gzip
import io
import json
from pathlib import Path

import released
import torch
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

import lightning_selective as ls
from lightning_selective.monitor import Report

FIXTURES = Path(__file__).parent / "fixtures"


def public_names():
    return {**released.public_names(), "Report": released.describe(Report)}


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
    return {**released.metrics(), "overlapping": (ls.SelectiveCurve(3, decision_threshold=0.4), overlapping)}


def _stored_objects():
    callback, model, _ = repaired()
    report, x = callback.report, shortcut_rows(200, 3)[0]
    uses = {"plain": report, "second_opinion": report.second_opinion, "refit": report.refit}
    certificates = {name: each.certify(accuracy=0.6) for name, each in uses.items() if name != "plain"}
    certificates["plain"] = ls.certify_threshold(model(x), (x[:, 0] > 0).long(), x[:, 2] > 0, 2, accuracy=0.8)
    shipped = {
        name: ls.SelectiveModel(model.net, each, head=None if name == "plain" else callback.head)
        for name, each in certificates.items()
    }
    several, rows = clinic()
    trainer(several).validate(Model(binary_loss, 3), rows, verbose=False)
    for each in (callback, several):
        del each.log, each.log_dict  # Lightning's own, which would bring the module along
    filled = {}
    for name, (metric, rows) in metrics().items():
        metric.persistent(True)
        metric.update(*rows)
        filled[name] = metric
    states = {
        "callback": callback.state_dict(),
        "head": callback.head.state_dict(),
        "head_outputs": (callback.head.confidence(x, model(x)).detach(), callback.head(x, model(x)).detach()),
        "shipped": {name: each.state_dict() for name, each in shipped.items()},
        "decisions": {name: each(x) for name, each in shipped.items()},
        "metrics": {name: metric.state_dict() for name, metric in filled.items()},
    }
    objects = {
        "repairing": callback,
        "several_labels": several,
        "report": report,
        "report_of_labels": several.report,
        "certificates": certificates,
        "shipped": shipped,
        "metrics": filled,
    }
    return {"states_of_0_2.pt.gz": states, "pickled_objects_v2.pt.gz": objects}


if __name__ == "__main__":
    assert ls.__version__ == "0.2.0"
    surface = {"names": public_names(), "flags": released.audit_flags(), "logged": logged_values()}
    (FIXTURES / "surface_v2.json").write_text(json.dumps(surface, separators=(",", ":")))
    for name, value in _stored_objects().items():
        torch.save(value, buffer := io.BytesIO())
        (FIXTURES / name).write_bytes(gzip.compress(buffer.getvalue()))
