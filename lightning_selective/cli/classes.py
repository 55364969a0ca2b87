"""Which class each text label means."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from lightning_selective.monitor.column_names import check_class_order, check_pairs, column_of
from lightning_selective.tables import DataError
from lightning_selective.tables.formats import fold
from lightning_selective.tables.table import PRINTED

TRUTH_VALUES = {"false": 0, "true": 1, "no": 0, "yes": 1}


def canonical(text: str) -> str:
    """One spelling for what looks the same: accents, no-break spaces, and 1 written "1.0" or "tensor(1)"."""
    text = unicodedata.normalize("NFC", re.sub("[\u00a0\u2007\u202f]", " ", text))
    if re.fullmatch(r"(tensor|array|(np|numpy|tf)\.\w+)\(.*\)", text):
        text = re.sub(PRINTED, "", text).strip("[]'")
    if re.fullmatch(r"-?\d\.\d{6,}e\+\d\d", text) and float(text).is_integer():  # as `np.savetxt` writes
        return str(int(float(text)))
    return match[1] if (match := re.fullmatch(r"(-?\d+)[.,](0{0,2}|0{4,})", text)) else text


def class_ids(labels: Sequence[str], classes: Sequence[str] | None, columns: Sequence[str], count: int) -> np.ndarray:
    """The class of each label, or −1. Which text means which score is never guessed from the alphabet."""
    if count <= 1000:  # so that "1.000" cannot be a thousand
        labels = [re.sub(r"^(\d+)[.,]000$", r"\1", label) for label in labels]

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
    named = [column_of(label, columns) if len(columns) > 1 else None for label in labels]
    by_column = [-1 if position is None else position for position in named]
    advice = "List them so, or list the labels in the columns' order with --classes."
    if min(by_number + by_column) >= 0 and by_number != by_column:
        check_class_order(columns, advice)
        raise DataError(
            f"The labels {list(labels[:10])} could be positions among the columns {list(columns[:10])}, or the "
            "endings of their names. List the labels in the columns' order with --classes."
        )
    by_truth = [TRUTH_VALUES.get(label.casefold(), -1) if count == 2 else -1 for label in labels]
    best = max([by_column, by_number, by_truth], key=lambda ids: sum(index >= 0 for index in ids))
    if best is not by_column:
        check_class_order(columns, advice)
    return np.array(best)
