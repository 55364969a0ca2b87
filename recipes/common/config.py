"""A recipe's options, from flags or YAML."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
from jsonargparse import ArgumentParser

from lightning_selective.files import url_of
from lightning_selective.tables import DataError
from recipes.common.recipe import Method, Recipe
from recipes.common.record import read_json

# The paper fine-tunes whole networks. A linear head on frozen features needs settings of its own.
LAPTOP = Method(lr=0.01, weight_decay=0.01)
LAPTOP_BATCH_SIZE, LAPTOP_EPOCHS = 128, 20


def _parser(recipe: Recipe) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"python -m recipes.{recipe.name}",
        description=f"Train and test on {recipe.name}. Options left at null take the paper's values. {recipe.where}",
    )
    add = parser.add_argument
    add("--config", action="config", help="A YAML file of any of these options.")
    add("--data", type=str, required=True, help="The table, or for a published data set a folder above it.")
    add("--method", type=Literal["erm", "dro"], default="erm")
    add("--inspect", action="store_true", help="Print the rows per group and split as JSON, and stop.")
    if recipe.url:
        add("--download", action="store_true", help="Download the data into --data if it is not there.")
        add("--download_url", type=str, default=recipe.url)
    add("--laptop", action="store_true", help="Freeze the backbone, cache its features, and train a linear head.")
    add("--cache", type=str, default="runs/features", help="Where laptop mode keeps features.")
    add("--mc_dropout", action="store_true", help="Test with MC dropout as the confidence.")
    add("--repair", action="store_true", help="Fit a balanced head on the validation rows, and test with it too.")
    add("--output", type=str | None, help="The run's folder. By default it is named after the run, under runs/.")
    add("--resume", action="store_true", help="Continue from the last checkpoint in the run's folder, if there is one.")
    add("--retest", type=str | None, help="A finished run's folder, to test with --repair or --mc_dropout.")
    add("--assume_same_rows", action="store_true", help="Vouch for the data of a run of version 0.3 or earlier.")
    add("--seed", type=int, default=0)
    add("--model", type=str | None, default=recipe.model, help="A timm name, or a transformers name or folder.")
    add("--pretrained", type=bool, default=True)
    if recipe.kind != "text":
        add("--image_size", type=int, default=224)
        add("--skip_missing_images", action="store_true", help="Leave out the rows without an image, and count them.")
    if recipe.kind != "image":
        add("--max_tokens", type=int, default=recipe.max_tokens)
        add("--batch_by_length", action="store_true", help="Batch texts of similar length, which saves padding.")
    for name, kind in {
        "batch_size": int,
        "epochs": int,
        "lr": float,
        "weight_decay": float,
        "adjustment": float,
    }.items():
        add(f"--{name}", type=kind | None)
    add("--step_size", type=float, default=0.01, help="Of group DRO.")
    add("--balanced", type=bool | None, help="Draw each group equally often. By default, for DRO only.")
    add("--select", type=Literal["accuracy", "worst_group_accuracy", "last"] | None, help="What picks the checkpoint.")
    add("--workers", type=int, default=2, help="Data loader processes.")
    for name, option in recipe.options.items():
        add(
            f"--{name}",
            default=option.default,
            help=option.help,
            **({"action": "store_true"} if option.type is bool else {"type": option.type}),
        )
    parser.add_class_arguments(pl.Trainer, "trainer")
    return parser


def _with_saved_options(argv: list[str]) -> list[str]:
    """A run that is tested again starts from the options that it was trained with."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--retest")
    folder = first.parse_known_args(argv)[0].retest
    if folder is None:
        return argv
    if not all(Path(folder, name).is_file() for name in ("config.yaml", "summary.json")):
        raise DataError(f"{folder} holds no finished run to test again. Finish it with --resume.")
    return ["--config", str(Path(folder, "config.yaml")), "--output", "null", *argv]


def _settle_retest(config: Any) -> None:
    """The repair adds to the run's own results. MC dropout is another method, and gets a folder of its own."""
    folder = Path(config.retest).resolve()
    finished = read_json(folder / "summary.json")
    config.epochs = finished.get("settings", {}).get("epochs", config.epochs)
    is_another_method = config.mc_dropout != finished["mc_dropout"]
    if "repair" in finished and not is_another_method:
        config.repair = True  # or its results would be lost
    if config.output is None:
        config.output = f"{folder}-mc" if is_another_method else str(folder)
    if is_another_method and Path(config.output).resolve() == folder:
        raise DataError(f"MC dropout's results would replace those in {config.retest}. Choose another --output.")


def parse(recipe: Recipe, argv: list[str] | None) -> tuple[Any, ArgumentParser]:
    parser = _parser(recipe)
    config = parser.parse_args(_with_saved_options(sys.argv[1:] if argv is None else argv))
    if config.retest:
        _settle_retest(config)
    folders = {"--trainer.default_root_dir": config.trainer.default_root_dir if config.output is None else None}
    folders |= {"--output": config.output, "--cache": config.cache, "--data": config.data}
    for flag, folder in folders.items():
        if folder is not None and url_of(folder):
            raise DataError(f"{flag} must be a folder on this machine, got {folder}. Copy the files afterwards.")
    recipe = recipe.settled(config)
    robust = config.method == "dro"
    method = recipe.dro if robust else recipe.erm
    if config.laptop:
        method = (recipe.laptop_dro if robust else None) or replace(LAPTOP, adjustment=method.adjustment)
    variant = (
        config.method + "-laptop" * config.laptop + "-mc" * config.mc_dropout + "-wilds" * bool(config.get("wilds"))
    )
    defaults = {
        "model": recipe.model,
        "batch_size": LAPTOP_BATCH_SIZE if config.laptop else recipe.batch_size,
        "epochs": config.trainer.max_epochs or (LAPTOP_EPOCHS if config.laptop else recipe.epochs),
        "lr": method.lr,
        "weight_decay": method.weight_decay,
        "adjustment": method.adjustment,
        "balanced": robust,
        "select": "worst_group_accuracy" if robust else "accuracy",
        "output": str(Path(config.trainer.default_root_dir or "runs", recipe.name, f"{variant}-seed{config.seed}")),
    }
    for name, value in defaults.items():
        if config[name] is None:
            config[name] = value
    config.trainer.max_epochs = config.epochs
    if recipe.kind == "text" and not config.laptop and config.trainer.gradient_clip_val is None:
        config.trainer.gradient_clip_val = 1.0
    return config, parser


def dump(parser: ArgumentParser, config: Any) -> str:
    """The options as YAML, without those that only this command should act on."""
    saved = config.clone()
    saved.resume, saved.retest, saved.assume_same_rows = False, None, False
    return parser.dump(saved)
