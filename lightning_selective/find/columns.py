"""The columns of a table that is searched: the conditions that each gives, and which of them describe no group.

A condition is, for example, ``view = AP`` or ``age from 45``. Ids, and copies of the label or of the model's output,
describe no group.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.groups.cells import Key, as_number, as_seconds, distinct, storable

FEW_VALUES = 8  # More different numbers than this are cut into bands.
MANY_VALUES = 100
AN_ID = "it is an id, or free text"
_MIN_ROWS = 10  # A rarer value is no condition.
_QUANTILES = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_MISSING, _OTHER, _FIRST = range(3)  # The bins.
_ID_NAME = "(id|index|idx|uid|mrn|patient|person|subject|user|customer)s?( no| number| name)?$|^(full |last )?name$"
_OUTPUT_NAME = r"(logits?|prob(a|s|ability)?|softmax|pred(s|icted|iction)?)\b|(correct|wrong|error)$"


class Column(NamedTuple):
    """A column whose rows are sorted into a few bins, so that each condition is a set of bins."""

    key: Key
    kind: str
    """One of "category", "number" and "date"."""
    values: np.ndarray
    """``[N]``: each row's number, seconds since 1970 or code of its category. NaN is missing."""
    num_values: int
    bins: np.ndarray
    """``[N]``: each row's bin."""
    num_bins: int
    conditions: dict[Any, np.ndarray]
    """Each condition, as the rules of `Groups` take it, and for each bin whether it meets the condition."""


def read_column(key: Key, cells: Any) -> Column:
    """Read a column of any kind. Raises TypeError if its cells are lists."""
    if getattr(cells, "shape", ())[1:] not in [(), (1,)]:
        raise TypeError
    column = _read(key, cells)
    if _MISSING in column.bins:
        column.conditions[None] = np.arange(column.num_bins) == _MISSING
    return column


def _read(key: Key, cells: Any) -> Column:
    # Arrays of numbers and dates are read whole. `distinct` would run Python code for each of their many values.
    if isinstance(getattr(cells, "dtype", None), np.dtype) and not np.ma.is_masked(cells):
        array = np.ravel(cells)
        if array.dtype.kind == "M":
            return _in_bands(key, "date", (array - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        if array.dtype.kind in "iuf" and len(pd.unique(array)) > MANY_VALUES:
            return _in_bands(key, "number", array)

    values, codes = distinct(cells)
    present = [value for value in values if value is not None]
    for kind, measure in (("date", as_seconds), ("number", as_number)):
        if len(present) > FEW_VALUES and None not in map(measure, present):
            return _in_bands(key, kind, np.array(list(map(measure, values)), dtype=float)[codes])
    return _in_categories(key, values, codes)


def _in_categories(key: Key, values: list[Any], codes: np.ndarray) -> Column:
    sizes, is_missing = np.bincount(codes), pd.isna(values)
    present = np.flatnonzero(~is_missing).tolist()
    is_ordered = len(present) > 3 and all(type(values[code]) in (int, float) for code in present)
    if is_ordered:
        listed = sorted(present, key=values.__getitem__)
    else:
        commonest = sorted(present, key=lambda code: -sizes[code])[:MANY_VALUES]
        listed = [code for code in commonest if sizes[code] >= _MIN_ROWS]
    bins = np.where(is_missing, _MISSING, _OTHER).astype(np.uint8)
    all_bins = np.arange(_FIRST + len(listed))
    bins[listed] = all_bins[_FIRST:]
    conditions = {_tidy(values[code]): all_bins == bins[code] for code in listed}
    if is_ordered:
        conditions |= _sides(list(conditions)[1:])
    coded = np.where(is_missing[codes], np.nan, codes.astype(np.float32))
    return Column(key, "category", coded, len(present), bins[codes], len(all_bins), conditions)


def _in_bands(key: Key, kind: str, values: np.ndarray) -> Column:
    finite = values[np.isfinite(values)]
    sample = finite[:: 1 + len(finite) // 20_000].astype(float)
    # Each quantile comes with a lower and a higher one. A cut between those two parts the rows almost alike.
    levels = np.add.outer(_QUANTILES, [0, -0.025, 0.025])
    quantiles = np.quantile(sample, levels, method="higher").tolist() if len(sample) else []
    rounding = _round_date if kind == "date" else _round_number
    cuts = sorted(cut for cut in {rounding(*near) for near in quantiles} if cut > sample.min())
    bins = np.full(len(values), _FIRST, dtype=np.uint8)
    for cut in cuts:
        bins += values >= cut
    bins[np.isnan(values)] = _MISSING
    ends = np.array(cuts, dtype="datetime64[s]").tolist() if kind == "date" else cuts
    return Column(
        key, kind, values, len(np.unique(finite)), bins, _FIRST + len(cuts) + 1, _sides(list(map(_tidy, ends)))
    )


def _round_number(quantile: float, low: float, high: float) -> float:
    """The number with the fewest digits from ``low`` to ``high``."""
    largest = math.floor(math.log10(max(abs(low), abs(high), 1e-300)))
    for digits in range(-largest - 1, -largest + 16):
        for halves in (1, 2):
            cut = round(round(quantile * halves, digits) / halves, digits + 1)
            if low <= cut <= high:
                return cut
    return quantile


def _round_date(quantile: float, low: float, high: float) -> float:
    """The start of a year, month or day from ``low`` to ``high``, or else of an hour. All are seconds since 1970."""
    for unit in "YMD":
        start = np.datetime64(int(high), "s").astype(f"datetime64[{unit}]").astype("datetime64[s]").astype(int)
        if start >= low:
            return int(start)
    return int(quantile // 3600 * 3600)


def _sides(ends: Sequence[Any]) -> dict[Any, np.ndarray]:
    """The bands below and from each of the ascending ``ends``. Each end starts a new bin."""
    place = np.arange(-_FIRST, len(ends) + 1)
    below = {(None, end): (place >= 0) & (place <= at) for at, end in enumerate(ends)}
    return below | {(end, None): place > at for at, end in enumerate(ends)}


def _tidy(value: Any) -> Any:
    value = storable(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


# Columns that describe no group


def _is_called(column: Column, pattern: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(column.key))
    return re.search(rf"\b({pattern})", " ".join(words).lower()) is not None


def _determines(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether rows that share a value of ``first`` always share one of ``second``."""
    return bool(pd.Series(second).groupby(first).nunique(dropna=False).max() == 1)


def why_not_searched(column: Column, sample: CalibrationSet) -> str | None:
    """The reason, if the column is plainly an id or a copy. ``sample`` is a few thousand of the rows."""
    values = column.values[sample.table_row]
    if _is_called(column, _OUTPUT_NAME):
        return "its name is that of a model's output"
    if _is_plainly_an_id(column):
        return AN_ID
    if np.ptp(column.bins[sample.table_row]) > 0 and _determines(sample.target, values):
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


def settles_errors(column: Column, sample: CalibrationSet) -> bool:
    """Whether the column and the class tell which rows are wrong, and the class alone does not."""
    cells = column.bins[sample.table_row] + 256 * sample.target
    return _determines(cells, sample.is_correct) and not _determines(sample.target, sample.is_correct)


def _codes_of(values: np.ndarray) -> np.ndarray:
    """Number the values from 0, in order. Each missing value gets a number of its own."""
    return np.unique(values, return_inverse=True, equal_nan=False)[1]


def units_of(column: Column, rows: CalibrationSet) -> np.ndarray:
    """Each row's cluster according to this column, numbered in the order of first appearance."""
    return pd.factorize(_codes_of(column.values)[rows.table_row])[0]


def is_whole(column: Column) -> bool:
    """Whether the column holds categories or whole numbers, as an id usually does."""
    return not (np.modf(column.values)[0] > 0).any()


def repeating_ids(candidates: Sequence[Column], columns: Sequence[Column], rows: CalibrationSet) -> list[Column]:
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
        is_clustered = has_many and clustering > 4  # standard deviations above chance
        if is_certain or is_clustered:
            ranked.append(((is_clustered, is_certain, is_whole(column), clustering), column))
    ranked.sort(key=lambda each: each[0], reverse=True)
    for (is_clustered, is_certain, *_), other in ranked[1:]:
        best = ranked[0][1]
        is_nested = _determines(best.values, other.values) or _determines(other.values, best.values)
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
