"""Nothing in a step may wait for the device. The meta device proves it anywhere; CUDA tests need a GPU."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from toys import (
    HandWrittenDro,
    Model,
    assert_close,
    assert_monitored,
    assert_same_curves,
    data,
    loader,
    trainer,
    watch,
    weights,
)

import lightning_selective as ls
from benchmarks.measure import CountsOperations
from lightning_selective import functional as F
from lightning_selective.functional.tensors import add_counts
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing.reader import StepReader
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.task import Task

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.wide = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.wide.add(str(func))
        return result


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("shape", [(64,), (64, 2), (64, 5)])
@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_updates_never_wait_and_need_no_float64(device, shape, kind):
    preds = torch.randn(shape).softmax(-1).to(device)
    target, groups = (column.to(device) for column in data(64)[1:])
    options = {"input_type": kind, "ignore_index": -100}
    exact, binned, own, own_binned = (
        ls.SelectiveCurve(4, exact=exact, **options).to(device) for exact in (True, False, True, False)
    )
    fairness = ls.GroupFairness(4, **options).to(device)
    dro = ls.GroupDRO(4, adjustment=1, group_counts=[1, 2, 3, 4], rebalance=True).to(device)
    losses = torch.rand(64).to(device).requires_grad_()
    members = (torch.rand(64, 4) > 0.5).to(device)
    with never_waiting(device), Spy() as spy:
        for _ in range(2):
            fairness.update(preds, target, groups)
            dro(losses, groups).backward()
            for metric in (exact, binned):
                metric.update(preds, target, groups)
            for metric in (own, own_binned):
                metric.update(preds, target, groups, confidence=losses)
        exact.update(preds, target, members, clusters=groups)
        dro(losses, members).backward()
        for metric in (exact, binned):
            metric._flush()
    assert not spy.wide


def test_tracing_and_tallying_never_read_a_value():
    groups = ls.Groups({"a": [0, 1]}, flags=["b"], intersections=True, by_label=["no", "yes"], cluster="c")
    model, (x, y, g) = Model().to("meta"), (column.to("meta") for column in data(16))
    batch = {"x": x, "y": y, "a": g, "b": x[:, 0], "c": g}

    def run(batch):
        order = batch["x"][:, 0].argsort()
        losses = torch.nn.functional.cross_entropy(model(x)[order].repeat(2, 1), y[order].repeat(2), reduction="none")
        return (losses * (g[order].repeat(2) > 0)).mean()

    reader, step = (
        StepReader(model, "validation_step", Settings(Task.checked(groups), {})),
        Step(batch, groups, None, Tracer()),
    )
    reader.route = "an earlier batch"  # only the first is checked by value
    predictions = reader.read(step, reader.run(step, run, batch), "val", None, 0)
    monitor = ls.SelectiveMonitor.for_task(Task.checked(groups), Processes(torch.device("meta")))
    monitor.add(predictions)
    monitor.check(values=False)
    assert predictions.counted.is_meta and predictions.clusters.shape == (32,)


@pytest.mark.parametrize(
    ("figure", "groups"),
    [
        (lambda losses, group: (losses * (group > 0)).mean(), [1, 2, 3]),
        (lambda losses, group: losses[group != 2].mean(), [0, 1, 3]),
        (lambda losses, group: losses[group > 1].sum() + losses[group <= 1].sum(), [0, 1, 2, 3]),
        (lambda losses, group: losses[group > 1].sum() + losses.mean(), [0, 1, 2, 3]),
    ],
)
def test_groups_that_enter_no_figure_of_the_step_are_left_out(figure, groups):
    def loss(module, batch):
        return figure(torch.nn.functional.cross_entropy(module(batch[0]), batch[1], reduction="none"), batch[2])

    callback, (x, y, g) = watch(), data(64)
    trainer(callback).validate(Model(loss), loader(x, y, g), verbose=False)
    assert callback.curves.group_count.tolist() == [int((g == each).sum()) * (each in groups) for each in range(4)]


def test_the_way_of_counting_on_mps_gives_the_same_counts():
    class OnMps(torch.Tensor):
        device = SimpleNamespace(type="mps")

    index = torch.randint(7, (500,))
    assert add_counts(torch.ones(7).long().as_subclass(OnMps), index).tolist() == (index.bincount() + 1).tolist()


def test_a_plain_batch_adds_at_most_eight_operations():
    def operations(callbacks, batches):
        with CountsOperations() as counter:
            trainer(*callbacks).validate(Model(), loader(*data(16 * batches)), verbose=False)
        return counter.count

    added = [operations([watch()], batches) - operations([], batches) for batches in (10, 30)]
    assert 0 < (added[1] - added[0]) / 20 <= 8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("deterministic", [False, True])
def test_results_are_the_same_on_any_device_and_when_deterministic(device, deterministic):
    x, target, groups = data(5000, classes=3)
    batch, confidence = (x[:, :3], target, groups), x[:, 3].round(decimals=2)

    def results(device):
        moved, own = [column.to(device) for column in batch], confidence.to(device)
        dro = ls.GroupDRO(4).to(device)
        return (
            F.selective_curves(*moved, 4, confidence=own, group_weights=[1, 2, 3, 4]),
            F.selective_curves(*moved, 4, confidence=own.double()),
            ls.SelectiveCurve(4, exact=False).to(device)(*moved, confidence=own),
            F.risk_coverage_areas(*moved, 4, confidence=own),
            F.group_rates(*moved, 4, sample_weight=own.abs()),
            (dro(own.abs(), moved[2]), dro.weights, F.softmax_response(moved[0])),
        )

    expected = results("cpu")
    torch.use_deterministic_algorithms(deterministic)
    try:
        found = results(device)
    finally:
        torch.use_deterministic_algorithms(False)
    for ours, theirs in zip(found, expected, strict=True):
        for field, reference in zip(ours, theirs, strict=True):
            assert field.device.type == device
            assert_close(field, reference, 1e-5)


@cuda
@pytest.mark.parametrize("exact", [True, False])
def test_the_callback_waits_only_at_the_end_of_an_epoch(exact):
    callback, (x, y, g) = watch(dro=True, exact=exact, dataset_groups={"val": data(200)[2]}), data(200)

    def strictly(step):
        def wrapped(*args):
            with never_waiting("cuda" if args[1] else "cpu"):  # the first batch checks the wiring
                return step(*args)

        return wrapped

    class Strict(Model):
        def validation_step(self, batch, batch_idx):
            self.loss(self, batch)

        def on_fit_start(self):
            for name in ("training_step", "validation_step"):
                setattr(self.trainer.strategy, name, strictly(getattr(self.trainer.strategy, name)))

    model = Strict()
    trainer(callback, accelerator="gpu", num_sanity_val_steps=0).fit(model, loader(x, y, g), loader(x, y))
    assert callback.curves.group_count.tolist() == g.bincount().tolist()
    if exact:
        assert_monitored(callback.curves, model.cpu()(x), y, g)


@cuda
@pytest.mark.parametrize(
    ("precision", "compiled"), [("32-true", False), ("16-mixed", False), ("bf16-mixed", False), ("32-true", True)]
)
def test_the_switch_on_a_gpu(precision, compiled):
    reference = HandWrittenDro(rebalance=True)
    reference.q = reference.q.cuda()
    ours = Model()
    theirs = Model(lambda m, b: reference(torch.nn.functional.cross_entropy(m(b[0]), b[1], reduction="none"), b[2]))
    options = {"accelerator": "gpu", "precision": precision, "limit_val_batches": 0}
    trainer(watch(dro=True), **options).fit(torch.compile(ours) if compiled else ours, loader(*data(64)))
    trainer(**options).fit(theirs, loader(*data(64)))
    assert_close(weights(ours), weights(theirs), 1e-6 if precision == "32-true" else 1e-4)


@cuda
def test_dro_compiles_with_inductor_and_reports_bad_ids_late():
    dro, losses, groups = ls.GroupDRO(4).cuda(), torch.rand(32), data(32)[2]
    assert_close(torch.compile(dro, fullgraph=True)(losses.cuda(), groups.cuda()), HandWrittenDro()(losses, groups))
    assert dro(losses.cuda(), groups.cuda() + 1).isnan()
    with pytest.raises(ValueError, match="outside 0 to 3"):
        dro.check()


@cuda
def test_mc_dropout_leaves_the_gpu_generator_alone():
    model, callback = (
        Model(net=torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(6, 2))),
        watch(confidence="mc_dropout"),
    )
    state = torch.cuda.get_rng_state()
    trainer(callback, accelerator="gpu").validate(model, loader(*data()), verbose=False)
    first = callback.curves
    assert torch.cuda.get_rng_state().equal(state) and first.thresholds.isfinite().all()
    trainer(callback, accelerator="gpu").validate(model, loader(*data()), verbose=False)
    assert_same_curves(callback.curves, first)


@cuda
def test_decisions_take_gpu_tensors():
    x, y, g = data(3000)
    rows = x[:, 1] - x[:, 0], y, g
    moved = [column.cuda() for column in rows]
    assert ls.certify_threshold(*moved, 4, accuracy=0.8) == ls.certify_threshold(*rows, 4, accuracy=0.8)
    assert ls.DerivedClassifier("equalized_odds").fit(*moved).predict(moved[0], moved[2], torch.Generator()).is_cuda


def test_monitoring_and_dro_on_a_stand_in_accelerator():
    result = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "stand_in_scenarios.py"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
