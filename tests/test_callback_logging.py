"""The scalars that the callback logs."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
from toys import Model, assert_close, data, loader, trainer, watch

from lightning_selective.functional import selective_curves


def test_the_logged_keys_and_their_values():
    model, (x, y, g) = Model(), data(400)
    (logged,) = trainer(watch(coverages=[0.8, 0.123], group_weights=[4, 3, 2, 1])).test(
        model, loader(x, y, g), verbose=False
    )
    c = selective_curves(model(x).detach(), y, g, 4, coverages=[1, 0.8, 0.123], group_weights=[4, 3, 2, 1])
    worst = c.group_accuracy[:, 0].argmin()
    expected = {"accuracy": c.accuracy[0], "worst_group_accuracy": c.group_accuracy[worst, 0]}
    for at, suffix in ((1, "_cov80"), (2, "_cov12.3")):
        expected |= {
            f"accuracy{suffix}": c.accuracy[at],
            f"worst_group_accuracy{suffix}": c.group_accuracy[worst, at],
            f"min_group_accuracy{suffix}": c.group_accuracy[:, at].min(),
            f"agnostic_gap{suffix}": c.group_accuracy[worst, at] - c.agnostic_accuracy[worst, at],
            f"robin_hood_gap{suffix}": c.group_accuracy[worst, at] - c.robin_hood_accuracy[worst, at],
            f"selective_equalized_odds{suffix}": max(
                r[:, at].max() - r[:, at].min() for r in (c.group_tpr, c.group_fpr)
            ),
            f"sensitivity{suffix}": c.sensitivity[at],
            f"specificity{suffix}": c.specificity[at],
            f"positive_coverage{suffix}": c.positive_coverage[at],
            f"equalized_odds_difference{suffix}": max(
                np.nanmax(r[:, at]) - np.nanmin(r[:, at]) for r in (c.group_sensitivity, c.group_specificity)
            ),
        }
    expected |= {"sensitivity": c.sensitivity[0], "specificity": c.specificity[0]}
    for key, value in expected.items():
        assert_close(logged[f"test_selective/{key}"], value)
    assert sum(key.startswith("test_selective/") for key in logged) == len(expected) + 8
    assert_close(logged["test_selective_group_fpr_cov80/group 2"], c.group_fpr[2, 1])


@pytest.mark.parametrize("loaders", [1, 2])
def test_each_validation_logs_its_own_values_beside_the_modules(loaders):
    callback, seen = watch(dro=True), []
    suffixes = [""] if loaders == 1 else ["/dataloader_idx_0", "/dataloader_idx_1"]

    class LogsAtTheEnd(Model):
        def on_validation_epoch_end(self):
            self.log("own", float(self.global_step))

        def on_train_epoch_end(self):
            assert_close(self.trainer.callback_metrics["train_selective_dro_weight/group 3"], callback.dro.weights[3])

    class Check(pl.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.sanity_checking:
                return
            logged = trainer.callback_metrics
            assert logged["own"] == trainer.global_step
            for suffix, curves in zip(suffixes, callback.curves_by_loader, strict=True):
                assert logged[f"val_selective/accuracy{suffix}"] == curves.accuracy[0]
                assert logged[f"val_selective_group_coverage_cov50/group 3{suffix}"] == curves.group_coverage[3, 100]
            seen.append(float(curves.accuracy[0]))

    held_out = [loader(*data(200, seed=seed), batch_size=100) for seed in range(loaders)]
    trainer(callback, Check(), max_epochs=3, val_check_interval=0.5).fit(LogsAtTheEnd(), loader(*data(64)), held_out)
    assert len(seen) == 6 and len(set(seen)) > 3


def test_mlflow_gets_the_figure_and_every_group_whatever_its_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = pl.loggers.MLFlowLogger(
        tracking_uri="sqlite:///runs.db", artifact_location=Path("files").resolve().as_uri()
    )
    callback, rows = watch(group_names=["<18", ">18", "女性", "../a/"], dro=True, figure=True), loader(*data(200))
    trainer(callback, logger=logger).fit(Model(), rows, rows)
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    found = [logged[f"val_selective_group_accuracy/{name}"] for name in ("0__18", "1__18", "2__", "3__a_")]
    assert_close(found, callback.curves.group_accuracy[:, 0])
    assert len(list(Path("files").rglob("*.png"))) == 1
