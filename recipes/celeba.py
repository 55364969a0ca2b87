"""CelebA: blond or not, against the annotated sex.

python -m recipes.celeba --data DIR --method dro
"""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.tables import DataError, Table
from lightning_selective.tables.formats import decode, fold
from recipes.common.locate import find, levels, places_in
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Recipe

FLAG, SPLIT = [-1, 0, 1], [0, 1, 2]


def read_columns(path: Path, allowed: dict[str, list[int]]) -> tuple[list[str], np.ndarray, Any]:
    """The image names, the ``allowed`` columns, and the places of rows, from Kaggle's CSV or the official text."""
    if path.suffix.lower() == ".csv":
        table = Table(path, ["image_id", *allowed])
        rows = table.read(["image_id", *allowed])
        values = np.stack([rows.choices(name, choices) for name, choices in allowed.items()], 1)
        return rows.text("image_id").tolist(), values, places_in(table)
    names: list[str] = []
    header, cells, lines = ["image id", "partition"], [], []  # the partition file has no header
    with path.open("rb") as binary, decode(binary)[0] as file:
        for number, fields in enumerate(map(str.split, file), 1):
            if not names and set(map(fold, allowed)) <= set(map(fold, fields)):
                header = ["image id", *(name for name in map(fold, fields) if name != "image id")]
            elif len(fields) > (0 if names else 1):  # the attribute file opens with its number of rows
                if len(fields) != len(header) or not set(map(fold, allowed)) <= set(header):
                    raise DataError(f"{path}, line {number}: expected {len(header)} values under {', '.join(allowed)}.")
                names.append(fields[0])
                lines.append(number)
                for name, choices in allowed.items():
                    if (cell := fields[header.index(fold(name))]) not in map(str, choices):
                        raise DataError(f"{path}, line {number}, column {name!r}: {cell!r} is not one of {choices}.")
                    cells.append(int(cell))
    if not names:
        raise DataError(f"{path} has no rows.")
    return names, np.array(cells).reshape(-1, len(allowed)), lambda rows: [f"{path}, line {lines[row]}" for row in rows]


def read(root: Path, config: Any) -> Examples:
    root = root.parent if root.is_file() else root
    attributes = find(root, "list_attr_celeba.txt", "list_attr_celeba.csv")
    partition = find(root, "list_eval_partition.txt", "list_eval_partition.csv")
    names, flags, places = read_columns(attributes, {"Blond_Hair": FLAG, "Male": FLAG})
    listed, splits, _ = read_columns(partition, {"partition": SPLIT})
    split_of = dict(zip(listed, splits[:, 0], strict=True))
    if unlisted := [row for row, name in enumerate(names) if name not in split_of]:
        raise DataError(
            f"{places(unlisted[:1])[0]}: {names[unlisted[0]]} is not in {partition} ({len(unlisted):,} in all)."
        )

    def locate_images() -> list[Path]:
        folders = [entry for entries in levels(root) for entry in entries if entry.name.lower() == "img_align_celeba"]
        folder = folders[-1] if folders else root / "img_align_celeba"  # Kaggle nests it twice
        return [folder / name for name in names]

    label, attribute = (flags > 0).astype(np.int64).T
    return Examples(names, label, attribute, np.array([split_of[name] for name in names]), locate_images, places)


RECIPE = Recipe(
    name="celeba",
    read=read,
    labels=("not blond", "blond"),
    attributes=("female", "male"),
    where="CelebA is at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html (the aligned images, list_attr_celeba.txt "
    "and list_eval_partition.txt), for non-commercial research only; no part may be passed on.",
    kind="image",
    model="resnet50.tv_in1k",
    crop="centre_square",
    batch_size=128,
    epochs=50,
    erm=Method(lr=1e-4, weight_decay=1e-4),
    dro=Method(lr=1e-5, weight_decay=0.1, adjustment=1.0),
    published={"train": [71629, 66874, 22880, 1387], "val": [8535, 8276, 2874, 182], "test": [9767, 7535, 2480, 180]},
)

if __name__ == "__main__":
    main(RECIPE)
