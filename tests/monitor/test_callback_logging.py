"""What the callback logs, and how it treats each logger. The real loggers run offline, without telemetry."""

import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Model, assert_close, data, loader, quiet, trainer, watch

from lightning_selective.functional import selective_curves
from lightning_selective.monitor import loggers as publishing

ROWS = loader(*data(200), batch_size=50)
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "DVC_NO_ANALYTICS": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def always_due(monkeypatch):
    monkeypatch.setattr(publishing, "SECONDS_BETWEEN_FIGURES", 0)


class Records(pl.loggers.Logger):
    name, version = "records", 0

    def __init__(self):
        super().__init__()
        self.rows, self.figures, self.threads = [], [], set()

    def log_hyperparams(self, params): ...

    def log_metrics(self, metrics, step=None):
        self.threads.add(threading.current_thread())
        self.rows.append(metrics)

    def log_image(self, key, images, step=None):
        self.threads.add(threading.current_thread())
        self.figures.append((key, step))


class LogsItsOwn(Model):
    def on_validation_epoch_end(self):
        self.log("own", float(self.current_epoch))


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


def test_mlflow_gets_the_figure_and_every_group_whatever_its_name():
    logger = pl.loggers.MLFlowLogger(
        tracking_uri="sqlite:///runs.db", artifact_location=Path("files").resolve().as_uri()
    )
    callback, rows = watch(group_names=["<18", ">18", "女性", "../a/"], dro=True, figure=True), loader(*data(200))
    trainer(callback, logger=logger).fit(Model(), rows, rows)
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    found = [logged[f"val_selective_group_accuracy/{name}"] for name in ("0__18", "1__18", "2__", "3__a_")]
    assert_close(found, callback.curves.group_accuracy[:, 0])
    assert len(list(Path("files").rglob("*.png"))) == 1


def fit_and_validate(logger, names):
    """Log each key with and without a loader's suffix, and return the first loader's accuracies."""
    callback, others = watch(group_names=names, dro=True, figure=True, coverages=[0.8]), Records()
    fitted = trainer(callback, logger=[logger, others])
    model = Model()
    model.log = lambda key, *args, **kwargs: "selective" in key and Model.log(model, key, *args, **kwargs)
    with quiet():
        fitted.fit(model, ROWS, ROWS)
        fitted.validate(model, [ROWS, ROWS], verbose=False)
    assert {f"val_selective_group_accuracy/{name}" for name in names} <= others.rows[0].keys()
    return callback.curves.group_accuracy[:, 0]


@pytest.mark.parametrize(
    ("uri", "keys", "suffix"),
    [
        ("file:runs", ["a", "a_b_", "a_b", "c/d"], "_dataloader_idx_1"),
        ("sqlite:///runs.db", ["a", "a/b", "a_b", "c/d"], "/dataloader_idx_1"),
    ],
)
def test_mlflow_renames_only_the_keys_that_its_store_cannot_hold(uri, keys, suffix):
    logger = pl.loggers.MLFlowLogger(tracking_uri=uri, artifact_location=Path("files").resolve().as_uri())
    expected = fit_and_validate(logger, ["a", "a/b", "a_b", "c/d"])
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    assert_close([logged[f"val_selective_group_accuracy/{key}"] for key in keys], expected)
    assert logged[f"val_selective/accuracy{suffix}"] == logged["val_selective/accuracy"]


def test_dvclive_gets_every_group_inside_its_folder():
    logger = pytest.importorskip("dvclive.lightning").DVCLiveLogger(dir="live", save_dvc_exp=False, dvcyaml=None)
    expected = fit_and_validate(logger, ["a", "a/b", "../../../../../out", "<18"])
    logged = json.loads(Path("live/metrics.json").read_text())["val"]["selective_group_accuracy"]
    assert_close([logged[key] for key in ("a", "a_b", "_" * 15 + "out", "<18")], expected)
    assert all(path.parts[:3] == ("live", "plots", "metrics") for path in Path().rglob("*.tsv"))
    assert Path("live/plots/images/val_selective_curves_step000003.png").exists()


def test_aim_gets_the_figure():
    aim = pytest.importorskip("aim")
    options = {"system_tracking_interval": None, "log_system_params": False, "capture_terminal_logs": False}
    logger = pytest.importorskip("aim.pytorch_lightning").AimLogger(".", **options)
    with quiet():
        trainer(watch(figure=True), logger=logger).fit(Model(), ROWS, ROWS)
    images = aim.Run(logger.version, repo=".").get_image_sequence(
        "val_selective/curves", aim.storage.context.Context({})
    )
    assert (images.last_step(), images.values.last_value().size) == (3, (1350, 860))
    assert not list(Path().rglob("*.png"))


def test_comet_gets_the_figure():
    comet = pytest.importorskip("comet_ml")
    logger = pl.loggers.CometLogger(online=False, log_env_details=False)
    options = comet.ExperimentConfig(offline_directory="comet", log_env_details=False)
    logger._experiment = comet.start(online=False, experiment_config=options)  # Lightning's own is disabled offline
    with quiet():
        trainer(watch(figure=True), logger=logger).fit(Model(), ROWS, ROWS)
    logger.experiment.end()
    messages = zipfile.ZipFile(next(Path("comet").glob("*.zip"))).read("messages.json")
    assert b"val_selective_curves_step000003.png" in messages and b"val_selective/accuracy_cov80" in messages


def test_wandb_keeps_the_users_steps_and_has_the_figures_when_they_finish_it(always_due):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    class Users(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            wandb.log({"mine": trainer.global_step}, commit=False)

        def on_train_batch_end(self, trainer, module, *_):
            module.log("loss", 0.0)

        def on_fit_end(self, trainer, module):
            wandb.finish()

    def rows_with_mine(folder, *callbacks):
        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
        logger = pl.loggers.WandbLogger(save_dir=folder, offline=True, settings=settings)
        trainer(Users(), *callbacks, logger=logger, max_epochs=3, log_every_n_steps=1).fit(LogsItsOwn(), ROWS, ROWS)
        wandb.teardown()
        rows = []
        for message in leveldb_records(next(Path(folder).glob("wandb/offline-*/*.wandb")).read_bytes()):
            items = Record.FromString(message).history.item
            rows.append({item.key or ".".join(item.nested_key): item.value_json for item in items})
        return [(row["mine"], row["trainer/global_step"], row["_step"]) for row in rows if "mine" in row]

    callback, expected = watch(figure=True), rows_with_mine("plain")
    with quiet():
        assert rows_with_mine("watched", callback) == expected
    assert len(expected) == 12 and len(list(Path("watched").glob("wandb/offline-*/files/**/*.png"))) == 3


def leveldb_records(log):
    """The records of W&B's file: after its header, pieces that each have 7 bytes of checksum, length and kind."""
    at, record = 7, b""
    while at + 7 <= len(log):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record += log[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.parametrize("raises", [False, True])
def test_short_epochs_get_the_last_figure_and_every_summary_before_the_users_last_hook(raises):
    logger, seen = Records(), []

    class Users(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if raises and trainer.current_epoch == 4:
                raise KeyError("mine")

        def on_fit_end(self, *_):
            summaries = EventAccumulator("tb", size_guidance={"tensors": 0}).Reload().Tensors("val_selective/summary")
            seen.append((len(summaries), logger.figures[-1]))

        on_exception = on_test_end = on_fit_end

        def on_validation_end(self, trainer, module):
            if trainer.state.fn == "validate":
                self.on_fit_end()

    loggers = [logger, pl.loggers.TensorBoardLogger(".", "tb", "")]
    fitted = trainer(Users(), watch(figure=True), logger=loggers, max_epochs=5)
    with pytest.raises(KeyError) if raises else quiet():
        fitted.fit(Model(), ROWS, ROWS)
    fitted.validate(Model(), ROWS, verbose=False)
    fitted.test(Model(), ROWS, verbose=False)
    assert [(count, tag) for count, (tag, _) in seen] == [
        (5, f"{each}_selective/curves") for each in ("val", "validate", "test")
    ]
    assert logger.figures[0][1] == 19 and len(logger.figures) == 3
    assert logger.threads == {threading.current_thread()}


def test_a_logger_that_refuses_the_callbacks_keys_still_gets_the_users():
    class Refuses(Records):
        refused = "selective"

        def log_metrics(self, metrics, step=None):
            if any(self.refused in key for key in metrics):
                raise ValueError("bad key")
            super().log_metrics(metrics, step)

    refuses, takes = Refuses(), Records()
    with pytest.warns(UserWarning, match="could not write its scalars to Refuses"):
        trainer(watch(dro=True), logger=[refuses, takes], max_epochs=2).fit(LogsItsOwn(), ROWS, ROWS)
    assert [row["own"] for row in refuses.rows if "own" in row] == [0, 1]
    assert sum("val_selective/accuracy" in row for row in takes.rows) == 2

    refuses.refused = "own"
    with pytest.raises(ValueError, match="bad key"), pytest.warns(UserWarning):
        trainer(watch(), logger=refuses).fit(LogsItsOwn(), ROWS, ROWS)


def test_a_disk_too_full_for_the_callbacks_events_ends_no_run():
    logger = pl.loggers.TensorBoardLogger(".", "tb", "")
    records = logger.experiment._get_file_writer().event_writer._async_writer._writer
    write = records.write

    def takes_small_records(record):
        if len(record) > 1000 and b"/summary" in record:
            raise OSError(28, "No space left on device")
        write(record)

    records.write = takes_small_records
    with pytest.warns(UserWarning, match="could not write its events.*No space"):
        trainer(watch(), max_epochs=3, logger=logger).fit(LogsItsOwn(), ROWS, ROWS)
    assert [event.value for event in EventAccumulator("tb").Reload().Scalars("own")] == [0, 1, 2]
