"""The callback under the trainers that people really have, and its guarantees."""

import copy
import gc
import importlib
import math
import pickle
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch import nn
from toys import Model, Steps, assert_close, assert_monitored, data, identity_loss, loader, trainer, watch, weights

from lightning_selective import GroupBalancedSampler, GroupDRO, SelectiveCallback

X, Y, G = data()
ROWS = loader(X, Y, G)
WORST = "val_selective/worst_group_accuracy"


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (
            "erm_logit",
            [
                [0.966, 0.99, 0.995, 0.999],
                [0.488, 0.394, 0.266, 0.114],
                [0.488, 0.778, 0.866, 0.965],
                [0.488, 0.979, 0.995, 0.999],
            ],
        ),
        ("dro_logit", [[0.948, 0.973, 0.982, 0.99], [0.833, 0.879, 0.916, 0.952], [0.833, 0.909, 0.937, 0.965]]),
    ],
)
def test_the_waterbirds_table(waterbirds, column, expected):
    callback = watch(group_weights=[3498, 184, 56, 1057])
    rows = loader(waterbirds[column].float(), waterbirds["y"], waterbirds["group"], batch_size=128)
    trainer(callback).test(Model(identity_loss), rows, verbose=False)
    c = callback.curves
    found = torch.stack([c.accuracy, c.group_accuracy[2], c.agnostic_accuracy[2], c.robin_hood_accuracy[2]])
    assert c.worst_group == 2
    assert_close(found[: len(expected), [0, 20, 40, 100]], expected, 0.0005)


@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_both_packages_bare_and_from_yaml(name, monkeypatch):
    package = pytest.importorskip(name)
    module = type("Module", (Steps, package.LightningModule), {})
    model, callback = module(), watch(dro=True)
    package.Trainer(callbacks=callback, max_epochs=1, accelerator="cpu", enable_progress_bar=False).fit(
        model, ROWS, ROWS
    )
    assert_monitored(callback.curves, model(X), Y, G)

    Path("config.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  callbacks:
    - class_path: lightning_selective.SelectiveCallback
      init_args:
        num_groups: 4
        group_key: 2
        group_names: [a, b, c, d]
        coverages: [0.7]
        figure: false
        dro:
          class_path: lightning_selective.GroupDRO
          init_args: {num_groups: 4, step_size: 0.05, group_counts: [1, 2, 3, 4]}
""")

    class NoArguments(module):
        def __init__(self):
            super().__init__()

    monkeypatch.setattr(sys, "argv", ["train"])
    cli = importlib.import_module(f"{name}.cli").LightningCLI(
        NoArguments, args=["-c", "config.yaml"], run=False, save_config_callback=None
    )
    cli.trainer.fit(cli.model, ROWS, ROWS)
    assert {"val_selective/accuracy_cov70", "train_selective_dro_weight/d"} <= set(cli.trainer.callback_metrics)


class Scripted(Model):
    """Its one group's accuracy is 0.5, 0.9 and 0.7 over three epochs."""

    def validation_step(self, batch, batch_idx):
        right = torch.arange(10) < [5, 9, 7, 6, 6][self.current_epoch]
        return {"logits": right * 2.0 - 1, "target": torch.ones(10).long(), "group": torch.zeros(10).long()}


@pytest.mark.parametrize("flip", [False, True])
def test_checkpoints_and_early_stopping_see_the_same_epoch_also_after_resuming(flip):
    def fit(epochs, **options):
        best = ModelCheckpoint("ckpt", monitor=WORST, mode="max")
        callbacks = [watch(group_key="group"), best, EarlyStopping(WORST, mode="max", patience=1)]
        fitted = trainer(*callbacks[:: -1 if flip else 1], max_epochs=epochs, enable_checkpointing=True)
        fitted.fit(Scripted(), ROWS, loader(X[:1]), **options)
        return fitted, best

    fitted, best = fit(5, ckpt_path=fit(1)[1].best_model_path)
    assert "epoch=1" in best.best_model_path and fitted.current_epoch == 3
    assert_close(best.best_model_score, 0.9)


@pytest.mark.parametrize(
    ("options", "rows", "validations"),
    [
        ({"num_sanity_val_steps": 2}, 50, 1),
        ({"val_check_interval": 2}, 50, 2),
        ({"limit_val_batches": 2, "limit_train_batches": 1}, 32, 1),
        ({"fast_dev_run": True}, 16, 1),
        ({"precision": "bf16-mixed"}, 50, 1),
        ({"precision": "bf16-true"}, 50, 1),
        ({"precision": "64-true"}, 50, 1),
    ],
)
def test_trainer_options(options, rows, validations):
    seen = []

    class Collects(pl.Callback):
        def on_validation_end(self, trainer, module):
            seen.append(callback.curves)

    callback = watch(dro=True, dataset_groups={"train": G, "val": G})
    (fitted := trainer(callback, Collects(), **options)).fit(Model(), loader(X, Y), loader(X, Y))
    results = [curves for curves in seen if curves is not None]
    assert [curves.group_count.tolist() for curves in results] == [G[:rows].bincount().tolist()] * validations
    assert_close(fitted.callback_metrics[WORST], callback.curves.worst_group_accuracy[0])
    assert callback.dro.weights.dtype == torch.float32 and callback.dro.weights.unique().numel() == 4


def test_several_loaders_and_two_instances():
    x, y, g = data(30, seed=1)
    by_group = watch(dataset_groups={"val": [G, g]})
    by_label = watch(2, group_key=1, name="label", exact=False)
    model, fitted = Model(), trainer(by_group, by_label)
    fitted.fit(model, ROWS, [loader(X, Y), loader(x, y)])
    assert_monitored(by_group.curves, model(X), Y, G)
    assert_monitored(by_group.curves_by_loader[1], model(x), y, g)
    assert by_label.curves_by_loader[1].group_count.tolist() == y.bincount().tolist()
    assert {f"{WORST}/dataloader_idx_0", "val_label/accuracy/dataloader_idx_1"} <= set(fitted.callback_metrics)
    assert not {"validation_step", "process_dataloader"} & set(vars(fitted.strategy))
    with pytest.raises(ValueError, match='name="sex"'):
        trainer(watch(), watch(2, group_key=1)).validate(model, ROWS)
    with pytest.raises(ValueError, match="Only one"):
        trainer(watch(dro=True), watch(dro=True, name="other")).fit(model, ROWS, ROWS)


def test_one_instance_reused_starts_afresh():
    callback, results = watch(dro=GroupDRO(4, step_size=0.5, adjustment=1)), []
    for rows in (ROWS, loader(*data(20, seed=3)), ROWS):
        model = Model()
        trainer(callback).validate(model, rows, verbose=False)  # in inference mode, before training
        trainer(callback).fit(model, rows, rows)
        results.append(weights(model))
        callback = pickle.loads(pickle.dumps(callback))
    assert results[0].equal(results[2])


def test_compiled_modules():
    eager, compiled, callback = Model(), Model(), watch(dro=True)
    rows = loader(*data(48))
    trainer(watch(dro=True), max_epochs=2).fit(eager, rows, rows)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    trainer(callback, max_epochs=4, max_steps=6).fit(torch.compile(compiled, backend="aot_eager"), rows, rows)
    assert_close(weights(compiled), weights(eager))
    assert_monitored(callback.curves, eager(data(48)[0]), *data(48)[1:])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_weight_averaging_is_monitored_on_the_averaged_weights():
    if not hasattr(pl.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    model, callback = Model(), watch(dro=True)
    trainer(callback, pl.callbacks.WeightAveraging(), max_epochs=2).fit(model, ROWS, ROWS)
    assert_monitored(callback.curves, model(X), Y, G)


def test_stochastic_weight_averaging():
    callback = watch(dro=True)
    trainer(callback, pl.callbacks.StochasticWeightAveraging(0.05, 2), max_epochs=3).fit(Model(), ROWS, ROWS)
    assert callback.dro.batches_seen == 12 and callback.curves.group_count.sum() == 50


def test_lr_find_leaves_no_trace(monkeypatch):
    monkeypatch.setenv(
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1"
    )  # older tuners cannot load their own checkpoints otherwise
    results = []
    for tune in (False, True):
        model, callback = Model(), watch(dro=GroupDRO(4, step_size=0.5), dataset_groups={"train": G, "val": G})
        fitted = trainer(callback)
        if tune:
            Tuner(fitted).lr_find(model, loader(X, Y), loader(X, Y), num_training=12, update_attr=False)
            assert callback.curves is None and callback.dro.batches_seen == 0
        fitted.fit(model, loader(X, Y), loader(X, Y))
        results.append(torch.cat([weights(model), callback.dro.weights]))
    assert results[0].equal(results[1])


def noisy_model():
    torch.manual_seed(0)
    return Model(net=nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2)))


@pytest.mark.parametrize("options", [{}, {"dataset_groups": {"val": G}}, {"confidence": "mc_dropout"}])
def test_monitoring_changes_nothing(options):
    results = []
    for callbacks in ([], [watch(**options)]):
        model, fitted = noisy_model(), trainer(*callbacks, max_epochs=3)
        fitted.fit(model, loader(X, Y, G, shuffle=True), ROWS)
        results.append([*model.state_dict().values(), fitted.callback_metrics["val_loss"], torch.get_rng_state()])
    assert all(ours.equal(theirs) for ours, theirs in zip(*results, strict=True))


class Dies(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 10:
            raise RuntimeError("killed")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_killed_run_resumes_to_the_same_weights(workers):
    def fit(*extra, **options):
        model, dro = Model(), GroupDRO(4, step_size=0.5, adjustment=1, rebalance=True)
        rows = loader(X, Y, G, sampler=GroupBalancedSampler(G, seed=0), num_workers=workers)
        trainer(watch(dro=dro), *extra, max_epochs=4, enable_checkpointing=bool(extra)).fit(
            model, rows, ROWS, **options
        )
        return torch.cat([weights(model), dro.weights])

    with pytest.raises(RuntimeError, match="killed"):
        fit(ModelCheckpoint("ckpt", filename="last"), Dies())
    assert fit(ckpt_path="ckpt/last.ckpt").equal(fit())
    assert b"lightning_selective" not in Path("ckpt/last.ckpt").read_bytes()
    assert torch.load("ckpt/last.ckpt", weights_only=True)["epoch"] == 1
    assert weights(Model.load_from_checkpoint("ckpt/last.ckpt")).isfinite().all()


@pytest.mark.parametrize("dies", [False, True])
def test_nothing_stays_patched_and_no_figure_is_lost(dies):
    model, threads = Model(), threading.active_count()
    fitted = trainer(watch(dro=True, figure=True), *[Dies()] * dies, max_epochs=3)
    before = copy.copy(vars(fitted.strategy))
    try:
        fitted.fit(model, ROWS, ROWS)
    except RuntimeError:
        assert dies
    assert not [name for name, value in vars(fitted.strategy).items() if name not in before and callable(value)]
    assert not torch.overrides.has_torch_function((X,))
    assert Path(f"figures/val_selective_curves_step{7 if dies else 11:06d}.png").exists()
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("column", "value", "message"), [(0, math.nan, "1 row.* NaN logits"), (2, 9, "`groups` has 1 row")]
)
def test_bad_values_warn_and_log_nan(column, value, message):
    columns = [X.clone(), Y, G.clone()]
    columns[column][40] = value
    callback = watch()
    with pytest.warns(UserWarning, match=message):
        (fitted := trainer(callback, max_epochs=2)).fit(Model(), ROWS, loader(*columns))
    assert fitted.current_epoch == 2 and callback.curves is None
    assert all(value.isnan() for key, value in fitted.callback_metrics.items() if "selective" in key)


def test_a_later_batch_that_cannot_be_read_warns_and_the_next_epoch_recovers():
    def groups(batch):
        return batch[2][: 3 if model.current_epoch == 1 else None]

    model, callback = Model(), watch(group_fn=groups)
    with pytest.warns(UserWarning, match="logs NaN.*39 prediction.*`group_fn` picks other rows"):
        trainer(callback, max_epochs=3).fit(model, ROWS, ROWS)
    assert_monitored(callback.curves, model(X), Y, G)


def test_memory_stays_flat_over_200_validations():
    sizes = {}

    class Measures(pl.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step == 150:
                tracemalloc.start()
            if trainer.global_step in (20, 160, 200):
                gc.collect()
                tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
                sizes[trainer.global_step] = tensors, tracemalloc.get_traced_memory()[0]

    try:
        trainer(watch(dro=True), Measures(), max_epochs=50, val_check_interval=1).fit(
            Model(), ROWS, loader(X, Y, G, batch_size=50)
        )
    finally:
        tracemalloc.stop()
    assert sizes[200][0] <= sizes[20][0] and sizes[200][1] - sizes[160][1] < 100_000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"group_names": ["a"]}, ValueError, "each of the 4 groups"),
        ({"group_names": ["a", "a", "b", "c"]}, ValueError, "must all differ"),
        ({"group_key": len}, TypeError, "use `group_fn`"),
        ({"dataset_groups": {"valid": G}}, ValueError, "'train', 'val', 'test'"),
        ({"dataset_groups": G}, TypeError, "must be a dict"),
        ({"coverages": [80]}, ValueError, "`coverages`"),
        ({"dro": GroupDRO(3)}, ValueError, "3 groups but"),
        ({"dro_start_epoch": 1}, ValueError, "dro=True"),
        ({"confidence": "entropy"}, ValueError, "mc_dropout"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        SelectiveCallback(4, **options)


def test_the_package_imports_lazily():
    code = "import sys, lightning_selective.display.plugin\n"
    code += "print({'torch', 'pytorch_lightning', 'lightning'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
