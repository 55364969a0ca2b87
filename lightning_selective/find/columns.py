"""The columns of a table that is searched: the conditions that each gives, and which of them describe no group.

A condition is, for example, ``view = AP`` or ``age from 45``. Ids, and copies of the label or of the model's output,
describe no group.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.groups.cells import Key, as_number, as_seconds, distinct, for_pandas, storable

FEW_VALUES = 8  # More different numbers than this are cut into bands.
MANY_VALUES = 100
AN_ID = "it is an id, or free text"
_MIN_ROWS = 10  # A rarer value is no condition.
_QUANTILES = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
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
    """How many different values are not missing."""
    bins: np.ndarray
    """``[N]``: each row's bin. Missing values have bin 0."""
    conditions: list[Any]
    """As the rules of `Groups` take them."""
    meets: np.ndarray
    """Boolean ``[bins, conditions]``."""


def read_column(key: Key, cells: Any) -> Column:
    """Read a column of any kind. Raises TypeError or ValueError if its cells are lists."""
    # Arrays of numbers and dates are read whole. `distinct` would run Python code for each of their many values.
    array = np.asarray(for_pandas(cells))
    if array.dtype.kind == "M":
        return _in_bands(key, "date", (array - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if array.dtype.kind in "iuf" and len(pd.unique(array)) > MANY_VALUES:
        return _in_bands(key, "number", array)

    values, codes = distinct(cells)
    present = {code: value for code, value in enumerate(values) if value is not None}
    for kind, measure in (("date", as_seconds), ("number", as_number)):
        measured = set(map(measure, present.values()))
        are_codes = len(measured) < len(present) <= MANY_VALUES  # as "01" beside "1"
        if len(present) > FEW_VALUES and None not in measured and not are_codes:
            return _in_bands(key, kind, np.array(list(map(measure, values)), dtype=float)[codes])

    # Categories are numbered from the commonest, or if they are numbers from the lowest.
    sizes = np.bincount(codes)
    is_ordered = len(present) > 3 and set(map(type, present.values())) <= {int, float}
    order = sorted(present, key=lambda code: values[code] if is_ordered else -sizes[code])
    listed = [_tidy(values[code]) for code in order[:MANY_VALUES] if is_ordered or sizes[code] >= _MIN_ROWS]
    ranks = np.full(len(values), np.nan, dtype=np.float32)
    ranks[order] = range(len(order))
    cuts = range(1, len(listed) + 1)
    return _in_bins(key, "category", ranks[codes], cuts, listed, listed[1:] if is_ordered else [])


def _in_bands(key: Key, kind: str, values: np.ndarray) -> Column:
    """Cut numbers, or dates as seconds, at a round value near each of the `_QUANTILES`."""
    sample = values[np.isfinite(values)]
    sample = sample[:: 1 + len(sample) // 20_000].astype(float)
    # Each quantile comes with a lower and a higher one. A cut between those two parts the rows almost alike.
    levels = np.add.outer(_QUANTILES, [0, -0.025, 0.025])
    quantiles = np.quantile(sample, levels, method="higher").tolist() if len(sample) else []
    rounding = _round_date if kind == "date" else _round_number
    cuts = sorted(cut for cut in set(starmap(rounding, quantiles)) if cut > sample.min())
    ends = np.array(cuts, dtype="datetime64[s]").tolist() if kind == "date" else cuts
    return _in_bins(key, kind, values, cuts, [], list(map(_tidy, ends)))


def _in_bins(key: Key, kind: str, values: np.ndarray, cuts: Sequence[float], listed: list, ends: list) -> Column:
    """Start a new bin at each of the ascending ``cuts``.

    The conditions are each of the ``listed`` values, which have the first bins, each side of the ``ends``, which name
    the first cuts, and "missing".
    """
    bins = pd.notna(values).astype(np.uint8)
    for cut in cuts:
        bins += values >= cut
    every_bin = np.arange(len(cuts) + 2)
    conditions = {value: every_bin == own for own, value in enumerate(listed, 1)}
    for last_below, end in enumerate(ends, 1):
        conditions[None, end] = (every_bin > 0) & (every_bin <= last_below)
        conditions[end, None] = every_bin > last_below
    if not bins.all():
        conditions[None] = every_bin == 0
    return Column(
        key,
        kind,
        values,
        len(np.unique(values[bins > 0])),
        bins,
        list(conditions),
        np.transpose([*conditions.values()]),
    )


def _round_number(quantile: float, low: float, high: float) -> float:
    """The number with the fewest digits from ``low`` to ``high``. Its last digit may be a 5 that makes a half."""
    for digits, halves in product(range(-20, 20), (1, 2)):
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


def _tidy(value: Any) -> Any:
    """Return a value as a rule holds it: 45 for 45.0, and a date as text."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else storable(value)


# Columns that describe no group


def _is_called(column: Column, pattern: str) -> bool:
    """Whether a word of the column's name starts with the pattern."""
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
    if np.ptp(column.bins[sample.table_row]) and _determines(sample.target, values):
        return "it is a copy of the label"
    if column.kind == "number":
        correct = pd.DataFrame({"value": values, "confidence": sample.confidence})[sample.is_correct]
        for _, of_class in correct.groupby(sample.target[sample.is_correct]):
            if abs(of_class.corr("spearman", 30).iloc[0, 1]) > 0.95:
                return "it is a copy of the model's confidence"
    return None


def _is_plainly_an_id(column: Column) -> bool:
    """Whether the column is named as an id, has too many categories for groups, or numbers the rows."""
    if column.kind == "date" or column.num_values <= FEW_VALUES:
        return False
    if _is_called(column, _ID_NAME):
        return True
    if column.kind == "category":
        return column.num_values > min(MANY_VALUES, len(column.values) / 10)
    counts_rows = column.num_values == len(column.values) > np.ptp(column.values) / 20
    return counts_rows and is_whole(column)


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


def repeating_ids(candidates: Iterable[Column], columns: Collection[Column], rows: CalibrationSet) -> list[Column]:
    """The ``candidates`` that act as ids which several rows share. The first is the one to use as the clusters."""
    correct = pd.Series(rows.is_correct, index=rows.table_row, dtype=float)
    residuals = (correct - correct.groupby(rows.target).transform("mean")).groupby(level=0).mean()
    evidence = {}  # for each id, what speaks for it, from the strongest sign to the weakest
    for column in candidates:
        if column.kind == "date" or not FEW_VALUES < column.num_values < 0.95 * np.count_nonzero(column.bins):
            continue
        codes = _codes_of(column.values)
        if np.bincount(codes).max() > len(codes) / 3 and not _is_called(column, _ID_NAME):
            continue  # A usual value, such as 0 or "none", is no one's id.
        has_many = column.num_values > 20
        attributes = sum(_is_an_attribute(other, codes) for other in columns)
        is_certain = _is_plainly_an_id(column) or attributes >= (1 if has_many else 2)
        clustering = _clustering_of_errors(codes[residuals.index], residuals.to_numpy())
        is_clustered = has_many and clustering > 4  # standard deviations above chance
        if is_certain or is_clustered:
            evidence[column.key] = (is_clustered, is_certain, is_whole(column), clustering)
    ids = sorted((each for each in columns if each.key in evidence), key=lambda each: evidence[each.key], reverse=True)
    for best, other in product(ids[:1], ids[1:]):
        is_nested = _determines(best.values, other.values) or _determines(other.values, best.values)
        if all(evidence[other.key][:2]) and not is_nested:
            raise ValueError(
                f"Errors come in clusters by both {best.key!r} and {other.key!r}, and the search can allow for only "
                "one. Give the independent unit as `clusters`, `Groups(cluster=...)` or --cluster."
            )
    return ids


def _is_an_attribute(other: Column, codes: np.ndarray) -> bool:
    """Whether ``other`` is fixed for each code and jumps about between codes, as sex does between patients."""
    of_code = np.empty(codes.max() + 1, np.uint8)
    of_code[codes] = other.bins
    jumps = np.count_nonzero(np.diff(of_code))
    # A band of a measurement, such as an age group, is fixed too, but it never returns to an earlier value.
    returns = jumps + 1 - len(pd.unique(of_code))
    changes = np.count_nonzero(other.bins != of_code[codes])
    changes_by_chance = jumps * (len(codes) / len(of_code) - 1)
    return bool(returns >= 3 and changes + 1 < changes_by_chance / 10)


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
        return np.sort(peaks)[:-2].sum()

    random = np.random.default_rng(0)
    shuffled = random.permutation(residuals)
    by_chance = [roughness(np.roll(shuffled, shift)) for shift in random.integers(len(codes), size=30)]
    return (roughness(residuals) - np.mean(by_chance)) / max(np.std(by_chance), 1e-12)
