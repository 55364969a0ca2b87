"""Turn a table's column into the conditions that the search may try, such as ``view = AP`` or ``age from 45``."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_selective.groups import Key
from lightning_selective.groups.cells import EPOCH, as_number, as_numbers, as_seconds, distinct, storable

FEW_VALUES = 8  # More different numbers than this are cut into bands.
MANY_VALUES = 100
_MIN_ROWS = 10  # A rarer value is no condition.
_QUANTILES = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_MISSING, _OTHER, _FIRST = 0, 1, 2  # The bins.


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
    conditions: list[Any]
    """As the rules of `Groups` take them."""
    meets: np.ndarray
    """Boolean ``[conditions, bins]``."""


def read_column(key: Key, cells: Any) -> Column:
    """Read a column of any kind. Raises TypeError if its cells are lists."""
    column = _read(key, cells)
    if not (column.bins == _MISSING).any():
        return column
    only_missing = np.arange(column.meets.shape[1]) == _MISSING
    return column._replace(conditions=[*column.conditions, None], meets=np.vstack([column.meets, only_missing]))


def _read(key: Key, cells: Any) -> Column:
    if len(getattr(cells, "shape", ())) > 1 and cells.shape[1:] != (1,):
        raise TypeError
    # Arrays of numbers and dates are read whole. `distinct` would run Python code for each of their many values.
    dtype = getattr(cells, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "M":
        return _in_bands(key, "date", (pd.DatetimeIndex(cells) - EPOCH).total_seconds().to_numpy())
    numbers = as_numbers(cells) if isinstance(dtype, np.dtype) else None
    if numbers is not None and len(pd.unique(numbers.numpy())) > MANY_VALUES:
        return _in_bands(key, "number", numbers.numpy())

    values, codes = distinct(cells)
    present = [value for value in values if value is not None]
    for kind, measure in (("date", as_seconds), ("number", as_number)):
        if len(present) > FEW_VALUES and all(measure(value) is not None for value in present):
            return _in_bands(key, kind, np.array([measure(value) for value in values], dtype=float)[codes])
    return _in_categories(key, values, codes)


def _in_categories(key: Key, values: list[Any], codes: np.ndarray) -> Column:
    sizes = np.bincount(codes)
    is_missing = pd.isna(values)
    present = np.flatnonzero(~is_missing).tolist()
    is_ordered = len(present) > 3 and all(type(values[code]) in (int, float) for code in present)
    if is_ordered:
        listed = sorted(present, key=values.__getitem__)
    else:
        commonest = sorted(present, key=lambda code: -sizes[code])[:MANY_VALUES]
        listed = [code for code in commonest if sizes[code] >= _MIN_ROWS]
    bins = np.where(is_missing, _MISSING, _OTHER).astype(np.uint8)
    bins[listed] = _FIRST + np.arange(len(listed))
    conditions = [_tidy(values[code]) for code in listed]
    meets = np.eye(_FIRST + len(listed), dtype=bool)[_FIRST:]
    if is_ordered:
        bands, in_band = _sides(conditions[1:])
        conditions, meets = conditions + bands, np.vstack([meets, in_band])
    coded = np.where(is_missing[codes], np.float32("nan"), codes.astype(np.float32))
    return Column(key, "category", coded, len(present), bins[codes], conditions, meets)


def _in_bands(key: Key, kind: str, values: np.ndarray) -> Column:
    finite = values[np.isfinite(values)]
    sample = finite[:: 1 + len(finite) // 20_000].astype(float)
    # Each quantile comes with a lower and a higher one. A cut between those two parts the rows almost alike.
    levels = np.add.outer(_QUANTILES, [0, -0.025, 0.025])
    quantiles = np.quantile(sample, levels, method="higher").tolist() if len(sample) else []
    if kind == "date":
        ends: list[Any] = sorted({_round_date(*near) for near in quantiles})
        cuts: list[Any] = list(map(as_seconds, ends))
    else:
        rounded = {_round_number(*near) for near in quantiles}
        ends = cuts = sorted(cut for cut in rounded if cut > sample.min())
    bins = np.full(len(values), _FIRST, dtype=np.uint8)
    for cut in cuts:
        bins += values >= cut
    bins[np.isnan(values)] = _MISSING
    return Column(key, kind, values, len(np.unique(finite)), bins, *_sides(list(map(_tidy, ends))))


def _round_number(quantile: float, low: float, high: float) -> float:
    """The number with the fewest digits from ``low`` to ``high``."""
    largest = math.floor(math.log10(max(abs(low), abs(high), 1e-300)))
    for digits in range(-largest - 1, -largest + 16):
        for halves in (1, 2):
            if low <= (cut := round(round(quantile * halves, digits) / halves, digits + 1)) <= high:
                return cut + 0.0
    return quantile


def _round_date(*seconds: float) -> datetime:
    quantile, low, high = (EPOCH + timedelta(seconds=each) for each in seconds)
    starts = [datetime(high.year, 1, 1), datetime(high.year, high.month, 1), datetime(high.year, high.month, high.day)]
    return next((start for start in starts if start >= low), quantile.replace(minute=0, second=0, microsecond=0))


def _sides(ends: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The bands below and from each of the ascending ``ends``, and the bins that each holds."""
    place = np.arange(_FIRST + len(ends) + 1) - _FIRST
    above = place > np.arange(len(ends))[:, None]
    return [(None, end) for end in ends] + [(end, None) for end in ends], np.vstack([~above & (place >= 0), above])


def _tidy(value: Any) -> Any:
    value = storable(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
