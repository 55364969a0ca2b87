"""The command line that all the recipes that train share."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.files import write_file
from lightning_selective.tables import DataError
from recipes.common.download import download
from recipes.common.locate import NoDataError, remark
from recipes.common.recipe import SPLITS, Examples, Recipe


def _read(recipe: Recipe, config: Any) -> Examples:
    root = Path(config.data).expanduser()
    try:
        return recipe.read(root, config)
    except NoDataError as error:
        if not config.get("download"):
            offer = " Add --download to fetch it." if recipe.url else ""
            raise DataError(f"{error} {recipe.where}{offer}") from None
    remark(f"{recipe.where} Downloading it now.")
    checksum = recipe.checksum if config.download_url == recipe.url else None
    download(config.download_url, root / f"{recipe.name}_download", checksum)
    return recipe.read(root, config)


def _count(recipe: Recipe, examples: Examples) -> dict[str, list[int]]:
    counts = {name: recipe.count(examples, split) for split, name in enumerate(SPLITS)}
    for name, published in recipe.published.items():
        rows = int((examples.split == SPLITS.index(name)).sum())
        if (found := counts[name] if isinstance(published, list) else rows) != published:
            remark(f"the {name} split has {found} rows, which differs from the published {published}.")
    return counts


def _with_images(examples: Examples, skip_missing: bool) -> Examples:
    """The examples, with their images' paths as the inputs."""
    if examples.locate_images is None or examples.places is None:
        return examples
    paths = examples.locate_images()
    is_there = np.array([path.is_file() and path.stat().st_size > 0 for path in paths])
    if missing := np.flatnonzero(~is_there).tolist():
        lines = [f"  {place}: {paths[row]}" for row, place in zip(missing, examples.places(missing[:10]), strict=False)]
        text = "\n".join([f"{len(missing):,} of {len(paths):,} images are missing or empty:", *lines])
        if not skip_missing:
            raise DataError(f"{text}\nTo go on without them, add --skip_missing_images.")
        remark(f"{text}\nTheir rows are left out.")
    return replace(examples, inputs=paths).only(np.flatnonzero(is_there))


def _claim_output(config: Any, settings: str) -> None:
    """Keep an earlier run from being overwritten, or continued with other settings."""
    import yaml

    output, saved = Path(config.output), Path(config.output, "config.yaml")
    if any(int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "RANK", "NODE_RANK", "SLURM_PROCID")):
        return  # a further process of the same run
    if (output / "checkpoints").exists() or (output / "summary.json").exists():
        if not config.resume:
            raise DataError(f"{output} already holds a run. Add --resume to continue it, or choose another --output.")
        before, now = yaml.safe_load(saved.read_text("utf-8")) if saved.exists() else {}, yaml.safe_load(settings)
        free = {
            "resume",
            "epochs",
            "trainer",
            "workers",
            "data",
            "cache",
            "output",
            "download",
            "download_url",
            "repair",
        }
        if changed := [f"--{name} {before[name]}" for name in before.keys() - free if before[name] != now.get(name)]:
            raise DataError(f"{output} was trained with {' '.join(sorted(changed))}. Resume it with the same settings.")
    write_file(saved, settings)
    (output / "summary.json").unlink(missing_ok=True)


def run(recipe: Recipe, argv: list[str] | None) -> None:
    from recipes.common.config import parse

    config, parser = parse(recipe, argv)
    examples = _read(recipe, config)
    recipe = replace(recipe.settled(config), **examples.names)
    counts = _count(recipe, examples)
    if config.inspect:
        print(json.dumps(counts))
        return
    examples = _with_images(examples, skip_missing=bool(config.get("skip_missing_images")))
    if empty := [name for split, name in enumerate(SPLITS) if not (examples.split == split).any()]:
        raise DataError(f"The {empty[0]} split has no rows. See the counts with --inspect.")
    _claim_output(config, parser.dump(config))

    from recipes.common.train import train_and_test

    trainer_options = parser.instantiate(config.clone(), instantiate_groups=False).trainer.as_dict()
    train_and_test(recipe, config, trainer_options, examples)


def main(recipe: Recipe, argv: list[str] | None = None) -> None:
    try:
        run(recipe, argv)
    except DataError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f'Error: {error}. The recipes need their extra: pip install ".[recipes]"')
