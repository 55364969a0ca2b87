"""Run by test_devices.py in a process of its own, since the stand-in device cannot be unregistered."""

import stand_in_device as stand_in
import torch
from toys import (
    Model,
    assert_close,
    assert_same_curves,
    data,
    loader,
    shortcut_model,
    shortcut_rows,
    trainer,
    watch,
    weights,
)

import lightning_selective as ls

FITTING = ("logistic.py", "balancing.py", "head.py")  # one fit after training, whose steps depend on the rows
CLINIC = {"attributes": {"sex": [0, 1]}, "flags": ["old"], "intersections": True, "cluster": "patient"}


def table(rows):
    group = data(rows)[2]
    return {"sex": group % 2, "old": group > 1, "patient": torch.arange(rows) // 3}


def binary(module, batch):
    return torch.nn.functional.binary_cross_entropy_with_logits(module(batch[0]), (batch[0][:, 3:] > 0).float())


def masked(module, batch):
    order = batch[0][:, 0].argsort()
    losses = torch.nn.functional.cross_entropy(module(batch[0])[order], batch[1][order], reduction="none")
    return (losses * (batch[0][order, 1] > -1)).mean()


def accuracy_only(module, batch):
    scores = module(batch[0])
    return (
        scores.square().mean() if module.training else ((scores.argmax(1) == batch[1]) * (batch[2] < 3)).float().mean()
    )


def in_tables(rows, **options):
    tables = {"train": table(rows), "val": table(rows)}
    return ls.SelectiveCallback(ls.Groups(**CLINIC), dataset_groups=tables, figure=False, verbose=False, **options)


CASES = {
    "plain": lambda rows: (Model(), watch(dro=True, group_weights=[1, 2, 3, 4])),
    "binned, three classes": lambda rows: (Model(outputs=3), watch(exact=False)),
    "no groups": lambda rows: (Model(outputs=3), ls.SelectiveCallback(figure=False, verbose=False)),
    "masked, from tables": lambda rows: (Model(masked), in_tables(rows, dro=True)),
    "only a metric": lambda rows: (Model(accuracy_only), watch()),
    "repair": lambda rows: (Model(), ls.SelectiveCallback(repair=True, figure=False, verbose=False)),
    "labels": lambda rows: (Model(binary, 3), in_tables(rows, labels=["a", "b", "c"])),
}


def fit(case, batches, on_device, attached=True):
    model, callback = CASES[case](16 * batches)
    rows, options = loader(*data(16 * batches)), {"strategy": stand_in.strategy(), "accelerator": "auto"}
    with stand_in.count_waits() as waits:
        trainer(*[callback] * attached, **(options if on_device else {})).fit(model, rows, rows)
    return callback, weights(model).cpu(), waits


def the_callback_gives_the_same_numbers_and_adds_no_wait_to_a_batch(case):
    expected, expected_weights, _ = fit(case, 6, on_device=False)
    callback, found_weights, waits = fit(case, 6, on_device=True)
    assert_same_curves(callback.curves, expected.curves, 1e-5)
    assert_close(found_weights, expected_weights)
    shorter = fit(case, 3, on_device=True)[2]
    own = [fit(case, batches, on_device=True, attached=False)[2].count for batches in (3, 6)]
    added = {
        line: count
        for line, count in (waits.lines - shorter.lines).items()
        if not any(name in line for name in FITTING)
    }
    assert sum(added.values()) <= own[1] - own[0], (case, added)


def the_monitor_follows_its_rows_and_never_waits_in_update():
    x, y, _ = data(60)
    for options in ({"groups": ls.Groups(**CLINIC)}, {}, {"exact": False}):
        monitor, groups = ls.SelectiveMonitor(**options), table(60) if "groups" in options else None
        preds, target = x[:, :3].to(stand_in.DEVICE), y.to(stand_in.DEVICE)
        with stand_in.count_waits() as waits:
            monitor.update(preds, target, groups)
        assert waits.count == 0, waits.lines
        expected = ls.evaluate(x[:, :3], y, table=groups, **options).curves
        assert_same_curves(monitor.compute().curves, expected)
        assert_same_curves(ls.evaluate(preds, y.numpy(), table=groups, **options).curves, expected)


def a_repaired_model_ships_on_the_device():
    model, callback, (x, *_) = shortcut_model(), watch(repair=True), (test := shortcut_rows(2000, 2))
    fitter = trainer(callback, strategy=stand_in.strategy(), accelerator="auto")
    fitter.validate(model, loader(*shortcut_rows(1000, 1), batch_size=500), verbose=False)
    waits = []
    for size in (1000, 500):
        with stand_in.count_waits() as counted:
            fitter.test(model, loader(*test, batch_size=size), verbose=False)
        waits.append(counted)
    assert waits[1].count <= waits[0].count, waits[1].lines - waits[0].lines
    certificate = callback.report.second_opinion.certify(accuracy=0.7)
    shipped = ls.SelectiveModel(model.net, certificate, head=callback.head).to(stand_in.DEVICE)
    loaded = ls.SelectiveModel(shortcut_model().net, 0.0).to(stand_in.DEVICE)
    loaded.load_state_dict(shipped.state_dict())
    for each in (shipped, loaded):
        assert_close((~each(x.to(stand_in.DEVICE))[1].cpu()).double().mean(), certificate.coverage)


if __name__ == "__main__":
    a_repaired_model_ships_on_the_device()
    the_monitor_follows_its_rows_and_never_waits_in_update()
    for name in CASES:
        the_callback_gives_the_same_numbers_and_adds_no_wait_to_a_batch(name)
