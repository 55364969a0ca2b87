"""What torchmetrics' own metrics survive, and what the callback does where Lightning or a logger differs."""

import copy
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.loggers import Logger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import wrappers
from toys import Model, assert_close, data, loader, trainer, watch

import lightning_selective as ls
from lightning_selective.monitor import internals

X, Y, G = data(400)
BATCH = (X[:, 1] - X[:, 0], Y, G)
HALVES = [[column[rows] for column in BATCH] for rows in (slice(150), slice(150, None))]
SCALARS = {
    "worst group": lambda n=4, **o: ls.WorstGroupAccuracy(n, coverage=0.8, **o),
    "binned": lambda n=4, **o: ls.WorstGroupAccuracy(n, coverage=0.8, exact=False, **o),
    "gap": lambda n=4, **o: ls.ReferenceGap(n, **o),
    "odds": lambda n=4, **o: ls.SelectiveEqualizedOdds(n, **o),
    "area": lambda n=4, **o: ls.RiskCoverageArea(n, **o),
    "criterion": lambda n=4, **o: ls.GroupFairness(n, criterion="equalized_odds_difference", **o),
}
METRICS = {
    **SCALARS,
    "curve": lambda n=4, **o: ls.SelectiveCurve(n, coverages=[1.0, 0.5], **o),
    "by group": lambda n=4, **o: ls.GroupSelectiveAccuracy(n, **o),
    "fairness": lambda n=4, **o: ls.GroupFairness(n, **o),
}


def flat(result):
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    return torch.cat([part.double().flatten() for part in parts])


def on(build, *batches):
    metric = build()
    for batch in batches:
        metric.update(*batch)
    return metric


@pytest.mark.parametrize("name", METRICS)
def test_inference_mode_merging_casts_and_pickling(name):
    build, (first, second) = METRICS[name], HALVES
    whole, half = (flat(on(build, batch).compute()) for batch in (BATCH, first))
    with torch.inference_mode():
        metric = on(build, second)
        metric.reset()
        metric.update(*first)
    empty = build()
    empty.merge_state(metric)
    copies = [empty, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric)), metric.clone().set_dtype(torch.float64)]
    for other in (*copies, metric.clone().to(torch.bfloat16)):
        other.update(*second)
        assert_close(flat(other.compute()), whole)
    assert_close(flat(metric.compute()), half)
    metric(*second)
    assert_close(flat(metric.compute()), whole)
    with pytest.raises(ValueError, match="does not fit"):
        build(2).merge_state(metric)


@pytest.mark.parametrize("name", METRICS)
def test_wrappers_that_take_any_result(name):
    build, (first, second) = METRICS[name], HALVES
    running = wrappers.Running(build(), window=2)
    for batch in (second, first, second):
        running.update(*batch)
        running.compute()  # which must leave the window's batches as they are
    assert_close(flat(running.compute()), flat(on(build, BATCH).compute()))
    collection = torchmetrics.MetricCollection({"a": build(), "b": build(ignore_index=1)})
    for batch in HALVES:
        collection.update(*batch)
    assert_close(flat(collection["a"].compute()), flat(on(build, BATCH).compute()))


@pytest.mark.parametrize("name", SCALARS)
def test_wrappers_that_take_a_scalar_and_self_log(name):
    build = SCALARS[name]
    values = [on(build, batch).compute() for batch in (*HALVES, BATCH)]
    tracker, extremes = (
        wrappers.MetricTracker(build(), maximize=bool(build().higher_is_better)),
        wrappers.MinMaxMetric(build()),
    )
    for batch in HALVES:
        tracker.increment()
        tracker.update(*batch)
        extremes.update(*batch)
    assert_close(tracker.compute_all(), values[:2])
    assert_close(extremes.compute()["raw"], values[2])
    bootstrap = on(lambda: wrappers.BootStrapper(build(), 20), BATCH).compute()
    assert abs(bootstrap["mean"] - values[2]) < 3 * bootstrap["std"]
    outputs = on(
        lambda: wrappers.MultioutputWrapper(build(), 2), [torch.stack([column, column], 1) for column in BATCH]
    )
    assert_close(outputs.compute(), [values[2]] * 2)
    assert_close((on(build, BATCH) + 1).compute(), values[2] + 1)

    class Logs(Model):
        def validation_step(self, batch, batch_idx):
            self.metric.update(batch[0][:, 1] - batch[0][:, 0], *batch[1:])
            self.log("value", self.metric)

    model = Logs()
    model.metric, fitter, rows = build(), trainer(), loader(X, Y, G, batch_size=100)
    assert_close(fitter.validate(model, rows, verbose=False)[0]["value"], values[2])
    fitter.fit(model, rows, rows)
    assert_close(fitter.callback_metrics["value"], values[2])


def test_a_newer_state_asks_for_an_upgrade():
    dro, metric = ls.GroupDRO(2), on(SCALARS["gap"], BATCH)
    state = dro.state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match="Upgrade"):
        dro.load_state_dict(state)
    with pytest.raises(ValueError, match="Upgrade"):
        metric.merge_state({**metric.metric_state, "state_version": torch.tensor(4)})


# Lightning and loggers

ROWS = loader(X, Y, G, batch_size=100)


def test_a_strategy_without_a_process_group_is_refused_at_setup():
    class LikeXla(pl.strategies.SingleDeviceStrategy):
        def __init__(self):
            super().__init__("cpu")
            self.world_size = 2

    model = Model(lambda *_: pytest.fail("a step ran"))
    with pytest.raises(ValueError, match="cannot combine the processes of LikeXla"):
        trainer(watch(), strategy=LikeXla()).validate(model, ROWS)


def test_a_private_name_that_is_gone_fails_at_setup(monkeypatch):
    monkeypatch.setattr(internals, "_NEEDED", ("fit_loop._renamed",))
    with pytest.raises(RuntimeError, match="needs `Trainer.fit_loop._renamed`"):
        trainer(watch()).validate(Model(), ROWS)


def test_summaries_land_at_a_custom_step():
    class OwnStep(Model):
        def on_validation_epoch_end(self):
            self.log("step", float(self.current_epoch))

    trainer(watch(), max_epochs=3, logger=TensorBoardLogger(".", "tb", "")).fit(OwnStep(), ROWS, ROWS)
    log = EventAccumulator("tb", size_guidance={"tensors": 0}).Reload()
    for events in (log.Scalars("val_selective/accuracy"), log.Tensors("val_selective/summary")):
        assert [event.step for event in events] == [0, 1, 2]


def test_a_logger_without_images_gets_the_figure_in_its_runs_folder():
    class Plain(Logger):
        name, version, save_dir = "project", "run7", "shared"

        def log_metrics(self, metrics, step=None): ...

        def log_hyperparams(self, params): ...

    trainer(watch(figure=True), logger=Plain()).fit(Model(), ROWS, ROWS)
    assert Path("shared/project/run7/figures/val_selective_curves_step000003.png").exists()


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_confidence_in_only_some_batches_is_refused(exact, call, order):
    first, second = [BATCH, (*BATCH, X[:, 2])][::order]
    metric, other = (ls.WorstGroupAccuracy(4, coverage=0.8, exact=exact) for _ in range(2))
    metric.update(*(column[:0] for column in second))  # no row, so no scale
    expected = metric(*first)
    with pytest.raises(ValueError, match="Only some batches"):
        getattr(metric, call)(*second)
    assert metric.compute() == expected
    other.update(*second)
    metric.merge_state(other)
    with pytest.raises(ValueError, match="Only some batches"):
        metric.compute()
