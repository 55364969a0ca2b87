"""The command line that all the recipes that train share."""

import hashlib
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.tables import DataError
from recipes.common.download import download
from recipes.common.locate import NoDataError, remark
from recipes.common.recipe import SPLITS, Examples, Recipe
from recipes.common.record import claim_output, record_of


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


def _image_hash(path: Path) -> str | None:
    """A hash of the file, or None if it is not an image that can be read to its end."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size, which is quicker
            image.convert("RGB")
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return None


def _with_contents(examples: Examples, config: Any) -> tuple[Examples, Sequence[Any]]:
    """The examples, with their images' paths as the inputs, and each row's texts or the hash of its image."""
    if examples.locate_images is None or examples.places is None:
        return examples, examples.inputs
    paths = examples.locate_images()
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_image_hash, paths))
    bad = [row for row, found in enumerate(hashes) if found is None]
    if bad:
        lines = [f"  {place}: {paths[row]}" for row, place in zip(bad, examples.places(bad[:10]), strict=False)]
        text = "\n".join([f"{len(bad):,} of {len(paths):,} images are missing or cannot be read:", *lines])
        if not config.skip_missing_images:
            advice = "To go on without them, add --skip_missing_images."
            if (config.resume or config.retest) and (examples.split[bad] != SPLITS.index("test")).any():
                advice += " But a run that has trained or validated on one needs it back, or must start again."
            raise DataError(f"{text}\n{advice}")
        remark(f"{text}\nTheir rows are left out.")
    good = np.flatnonzero([found is not None for found in hashes])
    return replace(examples, inputs=paths).only(good), [hashes[row] for row in good]


def run(recipe: Recipe, argv: list[str] | None) -> None:
    from recipes.common.config import dump, parse

    config, parser = parse(recipe, argv)
    examples = _read(recipe, config)
    recipe = replace(recipe.settled(config), **examples.names)
    counts = _count(recipe, examples)
    if config.inspect:
        print(json.dumps(counts))
        return
    examples, contents = _with_contents(examples, config)
    if empty := [name for split, name in enumerate(SPLITS) if not (examples.split == split).any()]:
        raise DataError(f"The {empty[0]} split has no rows. See the counts with --inspect.")
    record = record_of(recipe, config, dump(parser, config), examples, contents)
    claim_output(config, record)

    from recipes.common.train import train_and_test

    trainer_options = parser.instantiate(config.clone(), instantiate_groups=False).trainer.as_dict()
    train_and_test(recipe, config, trainer_options, examples, record)


def main(recipe: Recipe, argv: list[str] | None = None) -> None:
    try:
        run(recipe, argv)
    except DataError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f'Error: {error}. The recipes need their extra: pip install ".[recipes]"')
