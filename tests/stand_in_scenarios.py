"""Run by test_devices.py in a process of its own, since the stand-in device cannot be unregistered."""

from unittest import mock

import stand_in_device as stand_in
import torch
from torch.utils._pytree import tree_leaves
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

FITTING = ("balancing.py", "head.py")  # one fit after training, whose steps depend on the rows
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


def picked(module, batch):
    is_kept = batch[0][:, 1] > -1
    return torch.nn.functional.cross_entropy(module(batch[0])[is_kept], batch[1][is_kept])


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
    "picked by a mask": lambda rows: (Model(picked), watch(dro=True)),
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


class OnTheHost(Model):
    """It returns some of its results on the CPU, and leaves the rest on the device."""

    moved = ()

    def validation_step(self, batch, batch_idx):
        results = {"logits": self(batch[0]), "target": batch[1], "group": batch[2]}
        return {name: value.cpu() if name in self.moved else value for name, value in results.items()}

    test_step = validation_step


def a_step_may_move_its_results_to_the_host():
    def reports(moved, **options):
        model, callback = OnTheHost(net=shortcut_model().net), watch(repair=True, group_key="group")
        model.moved, fitter = moved, trainer(callback, **options)
        fitter.validate(model, loader(*shortcut_rows(600, 1), batch_size=300), verbose=False)
        fitter.test(model, loader(*shortcut_rows(600, 2), batch_size=300), verbose=False)
        return callback.report, callback.report.second_opinion

    expected = reports(())
    for moved in (("logits", "target", "group"), ("group",)):
        found = reports(moved, strategy=stand_in.strategy(), accelerator="auto")
        assert_same_curves(found[0].curves, expected[0].curves, 1e-5)
        assert_close(found[1].curves.accuracy[40], expected[1].curves.accuracy[40], 0.01)
        for report in found:
            assert all(each.is_cpu for each in tree_leaves(report.example) if torch.is_tensor(each))


class WithoutFloat64(torch.overrides.TorchFunctionMode):
    """As on MPS, float64 cannot be moved to the device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.to and args[0].is_cpu and not result.is_cpu:
            assert result.dtype != torch.float64
        return result


def float64_columns_reach_a_device_that_has_none():
    x, y, g = data(60)
    columns = {"sex": g % 2, "old": x[:, 2].sigmoid(), "patient": torch.arange(60) // 3}
    for convert in (lambda column: column.double(), lambda column: column.double().numpy()):
        wide = {name: convert(column) for name, column in columns.items()}
        for options in (
            {"groups": ls.Groups(**CLINIC), "table": wide},
            {"groups": convert(g), "confidence": convert(x[:, 4]), "clusters": wide["patient"]},
            {"groups": convert(g[:, None] > torch.arange(2)) > 0},
        ):
            expected = ls.evaluate(x[:, :2], convert(y), **options).curves
            with mock.patch("lightning_selective.monitor.arrays.wide_float", lambda _: torch.float32), WithoutFloat64():
                found = ls.evaluate(x[:, :2].to(stand_in.DEVICE), convert(y), **options).curves
            assert_close(found.group_accuracy, expected.group_accuracy)


if __name__ == "__main__":
    float64_columns_reach_a_device_that_has_none()
    a_step_may_move_its_results_to_the_host()
    a_repaired_model_ships_on_the_device()
    the_monitor_follows_its_rows_and_never_waits_in_update()
    for name in CASES:
        the_callback_gives_the_same_numbers_and_adds_no_wait_to_a_batch(name)
