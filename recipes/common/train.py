"""Training, picking a checkpoint and testing it."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn

from lightning_selective import GroupDRO, Groups, SelectiveCallback
from lightning_selective.tables import DataError
from recipes.common import data, models
from recipes.common.checkpoints import checkpoint_callbacks, load_checkpoint, resume_from
from recipes.common.features import cached_features
from recipes.common.recipe import Examples, Recipe
from recipes.common.record import Record, read_json
from recipes.common.results import TestRecorder, row_columns, write_results


class SeedEachEpoch(pl.Callback):
    """Checkpoints hold no random state. With this, a resumed run still repeats the unbroken one."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:  # not at the epoch's start, when a resumed run's loader has drawn a different amount
            torch.manual_seed(hash((self.seed, trainer.current_epoch, trainer.global_rank)) % 2**63)


def _network(recipe: Recipe, config: Any, classes: int, dropout: float) -> tuple[nn.Module, data.Encoder]:
    try:
        if recipe.kind == "text":
            return models.TextNetwork(config.model, classes, config.pretrained), data.TextEncoder(
                config.model, config.max_tokens
            )
        network = models.image_network(config.model, classes, config.pretrained, dropout)
    except Exception as error:  # hubs raise many kinds
        reason = str(error).strip().splitlines()[0]
        raise DataError(
            f"The model {config.model!r} could not be loaded: {reason} Choose another with --model."
        ) from None
    return network, data.ImageEncoder(config.image_size, recipe.crop)


def _build(
    recipe: Recipe, config: Any, inputs: Sequence[Any], device: torch.device
) -> tuple[nn.Module, Any, data.Encoder]:
    """The network to train, its inputs and their encoder."""
    classes, dropout = len(recipe.labels), models.MC_DROPOUT_RATE if config.mc_dropout else 0.0
    if not config.laptop:
        network, encode = _network(recipe, config, classes, dropout)
        return network, inputs, encode
    backbone, encode = _network(recipe, config, 0, 0.0)
    features = cached_features(backbone, inputs, encode, Path(config.cache), device, config.workers)
    pl.seed_everything(config.seed, workers=True)  # so that the run does not depend on what was cached
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(features.shape[1], classes)), features, data.stack_features


def _group_options(recipe: Recipe, examples: Examples, counts: list[int]) -> dict[str, Any]:
    if examples.flags:
        return {"groups": Groups(flags=list(examples.flags), by_label=recipe.labels)}
    if examples.cluster is not None:
        rules = {name: {"attribute": value} for value, name in enumerate(recipe.attributes)}
        return {"groups": Groups(rules=rules, by_label=recipe.labels, cluster="cluster")}
    return {
        "num_groups": len(counts),
        "group_key": "attribute",
        "cross_with_label": True,
        "group_names": recipe.group_names,
        "group_weights": counts if recipe.weight_by_training_shares else None,
    }


def _for_each_process(config: Any, processes: int) -> Any:
    """The options of one process, which takes its share of each batch."""
    if config.batch_size % processes:
        raise DataError(
            f"A batch of {config.batch_size} rows cannot be shared equally among {processes} processes. "
            "Change --trainer.devices or --batch_size."
        )
    own = config.clone()
    own.batch_size = config.batch_size // processes
    return own


def _train(trainer: pl.Trainer, model: models.Classifier, datamodule: data.Data, config: Any) -> dict[str, Any]:
    """Train, leave the chosen weights in the model, and return what the summary says of them."""
    trainer.fit(model, datamodule=datamodule, ckpt_path=resume_from(config))
    best: Any = trainer.checkpoint_callback
    if best is None or not best.best_model_path:
        return {"epoch": None, "validation": {config.select: None}}
    trainer.strategy.barrier()
    chosen = load_checkpoint(Path(best.best_model_path))
    model.load_state_dict(chosen["state_dict"])
    score = best.best_model_score
    is_scored = score is not None and score.isfinite()
    return {"epoch": chosen["epoch"], "validation": {config.select: float(score) if is_scored else None}}


def _restore(model: models.Classifier, config: Any, record: Record) -> dict[str, Any]:
    """Load the weights that a finished run tested, and return what the summary says of them."""
    finished = read_json(Path(config.retest, "summary.json"))
    chosen = load_checkpoint(Path(config.retest, "checkpoints", "best.ckpt"))
    if chosen["epoch"] != finished["epoch"]:
        raise DataError(f"{config.retest} has trained on since it was tested. Finish it with --resume.")
    model.load_state_dict(chosen["state_dict"])
    settings = dict(record.settings)
    has_own_dropout = isinstance(model.network, models.TextNetwork)
    if config.mc_dropout and not finished["mc_dropout"] and not has_own_dropout:
        settings["dropout"] = "at test only"
    return {"epoch": finished["epoch"], "validation": finished["validation"], "settings": settings}


def train_and_test(recipe: Recipe, config: Any, options: dict[str, Any], examples: Examples, record: Record) -> None:
    """``options`` are the user's for the Trainer."""
    output, counts = Path(config.output), recipe.count(examples, 0)
    shared = _group_options(recipe, examples, counts)
    dro = GroupDRO(
        len(counts),
        step_size=config.step_size,
        adjustment=config.adjustment,
        group_counts=counts,
        rebalance=not config.balanced or bool(examples.flags),  # no sampler can balance groups that overlap
    )
    monitor = SelectiveCallback(dro=dro if config.method == "dro" else False, verbose=False, **shared)
    checkpoints = [] if options.get("enable_checkpointing") is False else checkpoint_callbacks(output, config.select)
    extra = options.pop("callbacks") or []
    extra = extra if isinstance(extra, list) else [extra]
    if options["logger"] is None:
        options["logger"] = TensorBoardLogger(output, name="", version="", default_hp_metric=False)
    trainer = pl.Trainer(callbacks=[SeedEachEpoch(config.seed), monitor, *checkpoints, *extra], **options)
    own_config = _for_each_process(config, trainer.world_size)

    pl.seed_everything(config.seed, workers=True)
    network, inputs, encode = _build(recipe, config, examples.inputs, trainer.strategy.root_device)
    model = models.Classifier(
        network, config.lr, config.weight_decay, adamw=recipe.kind == "text" and not config.laptop
    )
    datamodule = data.Data(examples, inputs, encode, own_config)
    chosen = _restore(model, config, record) if config.retest else _train(trainer, model, datamodule, config)
    run = {
        "recipe": recipe.name,
        "method": config.method,
        "mc_dropout": config.mc_dropout,
        "laptop": config.laptop,
        "model": config.model,
        "wilds": bool(examples.flags),
        "seed": config.seed,
        "settings": record.settings,
        "data": record.data,
        **chosen,
    }
    confidence = "mc_dropout" if config.mc_dropout else "softmax_response"
    columns = row_columns(examples, record.ids)
    recorder = TestRecorder(run, columns, confidence=confidence, repair=config.repair, **shared)
    trainer.callbacks[trainer.callbacks.index(monitor)] = recorder  # type: ignore[attr-defined]
    if config.repair:  # the head must be fitted to the weights that were picked
        trainer.validate(model, datamodule=datamodule, verbose=False)
    trainer.test(model, datamodule=datamodule, verbose=False)
    if not trainer.is_global_zero:
        return
    if not recorder.files:
        raise DataError("The test gave no usable predictions; see the warning above. A lower --lr may help.")
    write_results(output, record.files(config) | recorder.files)
    predictions, *flags = recorder.audit
    print(f"\nWrote summary.json, predictions.csv, figure.png and the TensorBoard run to {output}")
    print("This audit gives the model's numbers again, without any repair:")
    print(shlex.join(["lightning-selective", "audit", str(output / predictions), *flags]))
