"""Text labels and groups as integer ids."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_selective.cli.names import check_class_order, check_pairs, own_parts
from lightning_selective.tables import DataError
from lightning_selective.tables.formats import fold
from lightning_selective.tables.table import PRINTED

TRUTH_VALUES = ({"false": 0, "true": 1}, {"no": 0, "yes": 1})
UNLABELLED = ("-1", "-1.0", "-100", "?", "-", "na", "n/a", "nan", "null", "unknown", "unlabelled", "unlabeled")


def canonical(text: str) -> str:
    """One spelling for what looks the same: accents, no-break spaces, and 1 written "1.0" or "tensor(1)"."""
    text = unicodedata.normalize("NFC", re.sub("[\u00a0\u2007\u202f]", " ", text))
    if re.fullmatch(r"(tensor|array|(np|numpy|tf)\.\w+)\(.*\)", text):
        text = re.sub(PRINTED, "", text).strip("[]'")
    if re.fullmatch(r"-?\d\.\d{6,}e\+\d\d", text) and float(text).is_integer():  # as `np.savetxt` writes
        return str(int(float(text)))
    return match[1] if (match := re.fullmatch(r"(-?\d+)[.,](0{0,2}|0{4,})", text)) else text


def _natural_order(text: str) -> tuple[int, float, list[str | int], str]:
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), [], text
    return 1, 0.0, [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", text.casefold()))], text


class Categories:
    """Collects a text column chunk by chunk, at four bytes a row."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._chunks: list[np.ndarray] = []

    def add(self, cells: pa.Array) -> None:
        encoded = pc.dictionary_encode(cells)
        ids = [self._ids.setdefault(canonical(text), len(self._ids)) for text in encoded.dictionary.to_pylist()]
        self._chunks.append(np.array(ids, dtype=np.int32)[encoded.indices.to_numpy()])

    def __len__(self) -> int:
        return len(self._ids)

    def finish(self) -> tuple[list[str], np.ndarray]:
        """The distinct values in natural order, and each row's position among them."""
        values = sorted(self._ids, key=_natural_order)
        position = np.argsort([self._ids[value] for value in values]).astype(np.int32)
        return values, position[np.concatenate(self._chunks)]


def _columns_by_name(columns: Sequence[str]) -> dict[str, int]:
    """The position of the column that has a name, or else of the only one that ends in it, as ``logit_cat`` does.

    What is left of a name without the words that all columns share counts too, such as ``cat`` of ``catScore``.
    """
    folded = list(map(fold, columns)) if len(columns) > 1 else []
    found: dict[str, int] = {}
    for position, name in enumerate(folded):
        for separator in re.finditer("[ .:-]", name):
            ending = name[separator.end() :]
            found[ending] = -1 if ending in found else position
    parts = [part for part in own_parts(columns) if not part.isdecimal()] if folded else []
    own = {part: position for position, part in enumerate(parts)} if len(set(parts)) == len(folded) else {}
    return own | found | {name: position for position, name in enumerate(folded)}


def class_ids(labels: Sequence[str], classes: Sequence[str] | None, columns: Sequence[str], count: int) -> np.ndarray:
    """The class of each label, or −1. Which text means which score is never guessed from the alphabet."""
    by_name = _columns_by_name(columns)
    if count <= 1000:  # so that "1.000" cannot be a thousand
        labels = [re.sub(r"^(\d+)[.,]000$", r"\1", label) for label in labels]

    def column_of(label: str) -> int:
        return by_name.get(fold(label), -1)

    if classes is not None:
        if len(classes) != count or len(set(map(fold, classes))) != count:
            raise DataError(
                f"--classes must list {count} different labels, one per class, but it lists {list(classes)}."
            )
        if not all(map(str.isdecimal, classes)):
            check_pairs(columns, classes, f"--classes {' '.join(classes[:10])}")
        known = {fold(canonical(name)): index for index, name in enumerate(classes)}
        return np.array([known.get(fold(label), -1) for label in labels])

    by_number = [int(label) if label.isdecimal() and int(label) < count else -1 for label in labels]
    by_column = list(map(column_of, labels))
    if min(by_number + by_column) >= 0 and by_number != by_column:
        raise DataError(
            f"The labels {list(labels[:10])} could be positions among the columns {list(columns[:10])}, or the "
            "endings of their names. List the labels in the columns' order with --classes."
        )
    by_truth = [[words.get(label.casefold(), -1) for label in labels] for words in TRUTH_VALUES if count == 2]
    best = max([by_column, by_number, *by_truth], key=lambda ids: sum(index >= 0 for index in ids))
    if best is not by_column:
        check_class_order(columns)
    return np.array(best)


def intersect(columns: Mapping[str, tuple[list[str], np.ndarray]]) -> tuple[list[str], np.ndarray]:
    """The combinations of values that occur, in order, and each row's position among them."""
    # "y=1/place=0" says more than "1/0".
    (first, ids), *others = (
        ([f"{column}={value}" if value.isdecimal() and len(columns) > 1 else value for value in values], codes)
        for column, (values, codes) in columns.items()
    )
    combinations: list[tuple[str, ...]] = [(name,) for name in first]
    for values, codes in others:
        pairs = ids.astype(np.int64) * len(values) + codes
        found = np.unique(pairs)
        combinations = [(*combinations[pair // len(values)], values[pair % len(values)]) for pair in found.tolist()]
        ids = np.searchsorted(found, pairs).astype(np.int32)
    names = ["/".join(combination) for combination in combinations]
    if len(set(names)) < len(names):  # the values hold slashes of their own
        names = ["/".join(map(repr, combination)) for combination in combinations]
    return names, ids
