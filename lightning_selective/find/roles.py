"""Recognise the columns that describe no group: ids, and copies of the label or of the model's output."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_selective.certify.calibration import Samples
from lightning_selective.find.columns import FEW_VALUES, MANY_VALUES, Column

AN_ID = "it is an id, or free text"
_ID_NAME = "(id|index|idx|uid|mrn|patient|person|subject|user|customer)s?( no| number| name)?$|^(full |last )?name$"
_OUTPUT_NAME = r"(logits?|prob(a|s|ability)?|softmax|pred(s|icted|iction)?)\b|(correct|wrong|error)$"
_CLEAR = 4  # Standard deviations above chance.


def _is_called(column: Column, pattern: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(column.key))
    return re.search(rf"\b({pattern})", " ".join(words).lower()) is not None


def determines(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether rows that share a value of ``first`` always share one of ``second``."""
    return bool(pd.Series(second).groupby(first).nunique(dropna=False).max() == 1)


def why_not_searched(column: Column, sample: Samples) -> str | None:
    """The reason, if the column is plainly an id or a copy. ``sample`` is a few thousand of the rows."""
    values = column.values[sample.table_row]
    if _is_called(column, _OUTPUT_NAME):
        return "its name is that of a model's output"
    if _is_plainly_an_id(column):
        return AN_ID
    if np.ptp(column.bins[sample.table_row]) > 0 and determines(sample.target, values):
        return "it is a copy of the label"
    if column.kind == "number" and sample.is_correct.any():
        correct = pd.DataFrame({"value": values, "confidence": sample.confidence})[sample.is_correct]
        correlations = correct.groupby(sample.target[sample.is_correct]).corr("spearman", min_periods=30)
        if correlations["value"].xs("confidence", level=1).abs().max() > 0.95:
            return "it is a copy of the model's confidence"
    return None


def _is_plainly_an_id(column: Column) -> bool:
    if column.kind == "date" or column.num_values <= FEW_VALUES:
        return False
    if _is_called(column, _ID_NAME):
        return True
    if column.kind == "category":
        return column.num_values > min(MANY_VALUES, len(column.values) / 10)
    counts_rows = column.num_values == len(column.values) > np.ptp(column.values) / 20
    return bool(counts_rows and is_whole(column))


def settles_errors(column: Column, sample: Samples) -> bool:
    """Whether the column and the class tell which rows are wrong, and the class alone does not."""
    cells = column.bins[sample.table_row] + 256 * sample.target
    return determines(cells, sample.is_correct) and not determines(sample.target, sample.is_correct)


def _codes_of(values: np.ndarray) -> np.ndarray:
    """Number the values from 0, in order. Each missing value gets a number of its own."""
    return np.unique(values, return_inverse=True, equal_nan=False)[1]


def units_of(column: Column, rows: Samples) -> np.ndarray:
    """Each row's cluster according to this column, numbered in the order of first appearance."""
    return pd.factorize(_codes_of(column.values)[rows.table_row])[0]


def is_whole(column: Column) -> bool:
    """Whether the column holds categories or whole numbers, as an id usually does."""
    return not (np.modf(column.values)[0] > 0).any()


def repeating_ids(candidates: Sequence[Column], columns: Sequence[Column], rows: Samples) -> list[Column]:
    """The ``candidates`` that act as ids which several rows share. The first is the one to use as the clusters."""
    correct = pd.Series(rows.is_correct, index=rows.table_row, dtype=float)
    residuals = (correct - correct.groupby(rows.target).transform("mean")).groupby(level=0).mean()
    ranked = []
    for column in candidates:
        if column.kind == "date" or not FEW_VALUES < column.num_values < 0.95 * pd.notna(column.values).sum():
            continue
        codes = _codes_of(column.values)
        if np.bincount(codes).max() > len(codes) / 3 and not _is_called(column, _ID_NAME):
            continue  # A usual value, such as 0 or "none", is no one's id.
        has_many = column.num_values > 20
        followers = sum(_is_an_attribute(other, codes) for other in columns if other is not column)
        is_certain = _is_plainly_an_id(column) or followers >= (1 if has_many else 2)
        clustering = _clustering_of_errors(codes[residuals.index], residuals.to_numpy())
        is_clustered = has_many and clustering > _CLEAR
        if is_certain or is_clustered:
            ranked.append(((is_clustered, is_certain, is_whole(column), clustering), column))
    ranked.sort(key=lambda each: each[0], reverse=True)
    for (is_clustered, is_certain, *_), other in ranked[1:]:
        best = ranked[0][1]
        is_nested = determines(best.values, other.values) or determines(other.values, best.values)
        if is_clustered and is_certain and not is_nested:
            raise ValueError(
                f"Errors come in clusters by both {best.key!r} and {other.key!r}, and the search can allow for only "
                "one. Give the independent unit as `clusters`, `Groups(cluster=...)` or --cluster."
            )
    return [column for _, column in ranked]


def _is_an_attribute(other: Column, codes: np.ndarray) -> bool:
    """Whether ``other`` is fixed for each code and jumps about between codes, as sex does between patients."""
    rows = np.flatnonzero(codes < 500)[:5000]
    values = np.nan_to_num(other.values[rows].astype(float), nan=-1)
    _, first, code = np.unique(codes[rows], return_index=True, return_inverse=True)
    steps = np.diff(values[first] if other.kind == "number" else pd.factorize(values[first])[0])
    # A band of a measurement, such as an age group, is fixed too, but it moves in one direction.
    turns = np.count_nonzero(np.diff(steps[steps != 0] > 0))
    changes_by_chance = (len(rows) - len(first)) * np.count_nonzero(steps) / len(first)
    changes = np.count_nonzero(values != values[first][code])
    return bool(turns >= 3 and changes + 1 < changes_by_chance / 10)


def _clustering_of_errors(codes: np.ndarray, residuals: np.ndarray) -> float:
    """How far the error rate peaks and dips from code to code, in standard deviations above that of shuffled rows.

    With a measurement such as age, a value's error rate lies between those of the values below and above it. With an
    id it does not. The two largest peaks are left out, as they may be failing groups.
    """
    codes = _codes_of(codes)
    sizes = np.bincount(codes)

    def roughness(errors: np.ndarray) -> float:
        sums = np.bincount(codes, errors)
        rate_of_three = np.convolve(sums, np.ones(3)) / np.convolve(sizes, np.ones(3))
        neighbours = np.sort([rate_of_three[:-4], rate_of_three[4:]], axis=0)
        rates = (sums / sizes)[1:-1]
        peaks = sizes[1:-1] * (rates - rates.clip(*neighbours)) ** 2
        return float(np.sort(peaks)[:-2].sum())

    random = np.random.default_rng(0)
    shuffled = random.permutation(residuals)
    by_chance = [roughness(np.roll(shuffled, shift)) for shift in random.integers(len(codes), size=30)]
    return float((roughness(residuals) - np.mean(by_chance)) / max(np.std(by_chance), 1e-12))
