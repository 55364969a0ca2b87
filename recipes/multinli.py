"""MultiNLI: entailment, against a negation word in the hypothesis.

python -m recipes.multinli --data DIR --method dro
"""

import string
from pathlib import Path
from typing import Any

import numpy as np

from lightning_selective.tables import DataError, Table
from recipes.common.locate import NoDataError, find_all, has_any, remark
from recipes.common.main import main
from recipes.common.recipe import Examples, Method, Option, Recipe, seeded_split
from recipes.common.record import split_by_text

LABELS = ("contradiction", "entailment", "neutral")
HUB_LABELS = np.array([1, 2, 0, 3])  # the hub numbers entailment, neutral, contradiction, and −1 for no label
PARTS = ("*train*", "*dev_matched*", "*validation_matched*", "*dev_mismatched*", "*validation_mismatched*")
URL = "https://cims.nyu.edu/~sbowman/multinli/multinli_1.0.zip"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def has_negation(hypothesis: str) -> bool:
    """The rule of Sagawa et al. (2020). "not" and "n't" do not count."""
    return not {"nobody", "no", "never", "nothing"}.isdisjoint(hypothesis.translate(_NO_PUNCTUATION).lower().split(" "))


def read_pairs(path: Path) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The labelled pairs of one file. Quotes in the tab-separated files are ordinary characters."""
    table = Table(path, ["gold_label", "sentence1", "sentence2"], quoting=False)
    columns = [table.first_of("sentence1", "premise"), table.first_of("sentence2", "hypothesis")]
    name = table.first_of("gold_label", "label")
    rows = table.read([*columns, name])
    label = (
        rows.categories(name, [*LABELS, "-"]) if name == "gold_label" else HUB_LABELS[rows.choices(name, [-1, 0, 1, 2])]
    )
    agreed = label < len(LABELS)
    premises, hypotheses = (rows.text(column, allow_blank=True)[agreed].tolist() for column in columns)
    return list(zip(premises, hypotheses, strict=True)), label[agreed]


def _has_pairs(path: Path) -> bool:
    return has_any(path, ["sentence1", "premise"])


def find_files(root: Path) -> list[Path]:
    """Train, matched dev and mismatched dev, in the order of the paper's split file, all in one format."""
    for suffix in (".jsonl", ".tsv", ".parquet", ".txt"):
        if files := [path for part in PARTS for path in find_all(root, [part + suffix], _has_pairs)]:
            return list(dict.fromkeys(files))
    return []


def split_on_dev(pairs: list[tuple[str, str]], is_training: np.ndarray, seed: int) -> np.ndarray:
    """The training files train. The development pairs are split 40/60 by premise, to validate and to test."""
    premises = np.array([premise for premise, _ in pairs], dtype=object)
    split = np.zeros(len(pairs), dtype=np.int64)
    split[~is_training] = 1 + seeded_split(premises[~is_training], (0.4, 0.6), seed)
    return split


def read(root: Path, config: Any) -> Examples:
    files = find_files(root)
    parts = [read_pairs(path) for path in files]
    split_files = [Path(config.split_file)] if config.split_file else find_all(root, ["metadata_random.csv"])
    columns = ["gold_label", "sentence2_has_negation", "split"]
    listed = Table(split_files[0], columns).read(columns) if split_files else None
    if not parts:
        if listed is not None and config.inspect:
            label, negation, split = (
                listed.choices(name, [0, 1, 2][:size]) for name, size in zip(columns, (3, 2, 3), strict=True)
            )
            return Examples([], label, negation, split)
        pickles = (
            " Its cached_* files are pickles, which can run code, so they are not read."
            if find_all(root, ["cached_*"])
            else ""
        )
        raise NoDataError(f"There is no MultiNLI text (.jsonl, .tsv, .parquet or .txt) in or below {root}.{pickles}")
    pairs, label = [pair for part, _ in parts for pair in part], np.concatenate([labels for _, labels in parts])
    if config.test_on_dev:
        is_training = np.repeat(["train" in path.name.lower() for path in files], [len(part) for part, _ in parts])
        split = split_on_dev(pairs, is_training, config.split_seed)
    elif listed is None:
        remark("without the paper's metadata_random.csv (--split_file), the pairs are split 50/20/30 at random.")
        split = split_by_text(["\t".join(pair) for pair in pairs], (0.5, 0.2, 0.3), config)
    else:
        split = listed.choices("split", [0, 1, 2])
        if len(split) != len(pairs):
            raise DataError(
                f"{split_files[0]} has {len(split):,} rows but the text has {len(pairs):,} labelled pairs. It needs "
                "the whole train, matched dev and mismatched dev files."
            )
        listed.require(
            listed.choices("gold_label", [0, 1, 2]) == label, "gold_label", "is not that pair's label in the text"
        )
    return Examples(
        pairs, label, np.array([has_negation(hypothesis) for _, hypothesis in pairs], dtype=np.int64), split
    )


RECIPE = Recipe(
    name="multinli",
    read=read,
    labels=LABELS,
    attributes=("no negation", "negation"),
    where=f"MultiNLI is at {URL}, mostly under the Open American National Corpus licence; its fiction is CC BY-SA 3.0, "
    "CC BY 3.0 or public domain.",
    url=URL,
    checksum="md5:0f70aaf66293b3c088a864891db51353",
    kind="text",
    model="google-bert/bert-base-uncased",
    max_tokens=128,
    batch_size=32,
    epochs=3,
    erm=Method(lr=2e-5, weight_decay=0.0),
    dro=Method(lr=2e-5, weight_decay=0.0, adjustment=1.0),
    published={
        "train": [57498, 11158, 67376, 1521, 66630, 1992],
        "val": [22814, 4634, 26949, 613, 26655, 797],
        "test": [34597, 6655, 40496, 886, 39930, 1148],
    },
    options={
        "split_file": Option(None, str | None, "The paper's metadata_random.csv, if it is not in --data."),
        "test_on_dev": Option(False, bool, "Validate and test on development pairs only, not on the paper's split."),
        "split_seed": Option(0, int, "Of the split, without that file."),
    },
)

if __name__ == "__main__":
    main(RECIPE)
