"""Your own data: one table of image paths or texts, each with a label and an attribute.

python -m recipes.custom --data table.csv --text comment --label topic --attribute site --method dro
"""

import posixpath
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_selective.tables import DataError, Table, fold
from recipes.common.locate import places_in, remark
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Option, Recipe, seeded_split

SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "0": 0, "1": 1, "2": 2}
MAX_GROUPS = 1000

# The paper's settings for MultiNLI, which has the most classes.
FOR_TEXTS = {
    "kind": "text",
    "model": "google-bert/bert-base-uncased",
    "erm": Method(lr=2e-5, weight_decay=0.0),
    "dro": Method(lr=2e-5, weight_decay=0.0, adjustment=1.0),
    "epochs": 3,
}


def settings_for(config: Any) -> dict[str, Any]:
    if bool(config.text) == bool(config.image):
        raise DataError("Name the column of inputs with either --text or --image.")
    return FOR_TEXTS if config.text else {"kind": "image", "model": "resnet50.a1_in1k"}


def read_values(rows: Table, column: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's position among the column's sorted values, and their names. 2 and 2.0 are one value."""
    cells = rows.text(column).str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    names = sorted(cells.unique())
    marks = [name for name in names if name.lower() in ("na", "nan", "n/a", "null", "?", "-100")]
    if pd.notna(pd.to_numeric([name for name in names if name not in marks], errors="coerce")).all():
        rows.require(~cells.isin(marks), column, "is a missing value. Fill it in or remove the row")
        names.sort(key=float)
    return pd.Index(names).get_indexer(cells).astype(np.int64), tuple(names)


def require_one_split(rows: Table, column: str, units: np.ndarray, split: np.ndarray) -> None:
    first_split = pd.Series(split).groupby(units).transform("first").to_numpy()
    rows.require(split == first_split, column, "is in another split on an earlier row. Keep its rows in one split")


def read_split(rows: Table, units: np.ndarray, config: Any) -> np.ndarray:
    """Rows of one unit are drawn into the same split."""
    if not config.split:
        remark("without --split, the rows are split 60/20/20 by --split_seed.")
        return seeded_split(units, (0.6, 0.2, 0.2), config.split_seed)
    split = np.array(list(SPLITS.values()))[rows.categories(config.split, list(SPLITS))]
    if config.cluster:
        require_one_split(rows, config.cluster, units, split)
    if not (split == 1).any():
        remark("the table has no validation split, so a quarter of its training split serves as one.")
        split[split == 0] = seeded_split(units[split == 0], (0.75, 0.25), config.split_seed)
    return split


def open_table(config: Any, path: Path) -> Table:
    if not (config.label and config.attribute):
        raise DataError("Name the column to predict with --label, and the one that makes the groups with --attribute.")
    if fold(config.label) == fold(config.attribute):
        raise DataError("--label and --attribute must be different columns: a group is one value of each.")
    if path.is_dir():
        raise DataError(f"{path} is a folder. Point --data at the table itself.")
    given = [config.text, config.image, config.label, config.attribute, config.split, config.cluster]
    columns = [column for column in given if column]
    table = Table(path, columns, quoting=config.quotes, encoding=config.encoding)
    if table.has("split") and not config.split:
        remark("the column 'split' is not used. To use it, add --split split.")
    return table.read(columns)


def read(path: Path, config: Any) -> Examples:
    rows = open_table(config, path)
    label, labels = read_values(rows, config.label)
    attribute, attributes = read_values(rows, config.attribute)
    if len(labels) < 2:
        raise DataError(f"{path}: the column {config.label!r} has one value, so there is nothing to predict.")
    if len(labels) * len(attributes) > MAX_GROUPS:
        raise DataError(
            f"{path}: {len(labels):,} values of {config.label!r} and {len(attributes):,} of {config.attribute!r} make "
            f"more than {MAX_GROUPS:,} groups. Merge values, or cut numbers into bands."
        )
    inputs = rows.text(config.text or config.image).tolist()
    if config.image:
        inputs = [posixpath.normpath(name.replace("\\", "/")) for name in inputs]

    cluster = None
    if config.cluster:
        codes, names = read_values(rows, config.cluster)
        cluster = [names[code] for code in codes]
    # Without clusters, the copies of one text or image stay together.
    split = read_split(rows, np.array(cluster or inputs, dtype=object), config)
    if config.image:
        require_one_split(rows, config.image, np.array(inputs, dtype=object), split)
    rows.require(np.isin(label, label[split == 0]), config.label, "is a class without training rows")

    examples = Examples(inputs, label, attribute, split, cluster=cluster)
    examples.names = {"labels": labels, "attributes": attributes}
    if config.image:
        examples.locate_images = lambda: [path.parent / Path(name).expanduser() for name in inputs]
        examples.places = places_in(rows)
    else:
        examples.inputs = [(text,) for text in inputs]
    remark(f"the groups are the classes {list(labels)}, each split by {list(attributes)}.")
    return examples


RECIPE = Recipe(
    name="custom",
    read=read,
    settings_for=settings_for,
    labels=(),
    attributes=(),
    where="--data is your table, with one example in each row.",
    kind="either",
    model=None,
    max_tokens=256,
    batch_size=32,
    epochs=10,
    erm=Method(lr=1e-3, weight_decay=1e-4),
    dro=Method(lr=1e-4, weight_decay=0.1, adjustment=1.0),
    published={},
    options={
        "text": Option(None, str | None, "The column of texts."),
        "image": Option(None, str | None, "Or the column of image paths, absolute or from the table's folder."),
        "label": Option(None, str | None, "The column to predict: words or numbers."),
        "attribute": Option(None, str | None, "The column that splits each class into groups: words or numbers."),
        "split": Option(None, str | None, "The column of train, val and test. Without it, rows are split 60/20/20."),
        "cluster": Option(None, str | None, "The column of the independent unit, such as the patient."),
        "split_seed": Option(0, int, "Of the split, without --split."),
        "quotes": Option(None, bool | None, "Whether quotes enclose cells. Use false if they are ordinary text."),
        "encoding": Option(None, str | None, "Of the table, if it is neither Unicode nor Windows-1252."),
    },
)

if __name__ == "__main__":
    main(RECIPE)
