"""A table's columns as the conditions that a search may try."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_selective.groups.cells import EPOCH, as_number, as_numbers, as_seconds, distinct, plain, storable
from lightning_selective.groups.scheme import Key

MIN_ROWS = 10  # a rarer value is no condition
_FEW_NUMBERS, _MOST_VALUES, _SAMPLE = 8, 100, 20_000
_QUANTILES = (0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_MISSING, _OTHER, _FIRST = 0, 1, 2  # the bins


class NoGroupError(ValueError):
    """A column does not describe groups. The message says what it is instead."""

    def __init__(self, reason: str, repeats: bool = False) -> None:
        super().__init__(reason)
        self.repeats = repeats
        """Whether it is an id that many rows share."""


class Column(NamedTuple):
    key: Key
    bins: np.ndarray
    """``[N]``: the bin of each row of the table."""
    conditions: list[Any]
    """As the rules of `Groups` take them."""
    meets: np.ndarray
    """Boolean ``[conditions, bins]``."""
    numbers: np.ndarray | None = None
    """``[N]``, for a column of numbers."""


def words_of(key: Key) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(key))]


def _is_named_id(key: Key) -> bool:
    return bool({"id", "index", "idx", "uid", "patient", "subject", "user"} & set(words_of(key)[-1:]))


def read_column(key: Key, cells: Any, is_asked_for: bool) -> Column:
    """A column that ``is_asked_for`` by name is never taken for an id."""
    try:
        column = _read(key, cells, is_asked_for)
    except TypeError:  # a list cannot be hashed
        raise NoGroupError("it does not hold single values") from None
    if np.count_nonzero(np.bincount(column.bins)) < 2 or not column.conditions:
        raise NoGroupError("it has one value, or only rare ones")
    if not (column.bins == _MISSING).any():
        return column
    only_missing = np.arange(column.meets.shape[1]) == _MISSING
    return column._replace(conditions=[*column.conditions, None], meets=np.vstack([column.meets, only_missing]))


def _read(key: Key, cells: Any, is_asked_for: bool) -> Column:
    kind = getattr(getattr(cells, "dtype", None), "kind", "O")
    if kind == "M" and isinstance(cells.dtype, np.dtype):
        moments = np.asarray(cells)
        return _of_dates(key, np.where(np.isnat(moments), np.nan, moments.astype("datetime64[s]").astype(np.int64)))
    numbers = as_numbers(cells) if kind in "iuf" or hasattr(cells, "detach") else None
    if numbers is not None and numbers.ndim > 1:
        raise TypeError
    if numbers is not None and len(numbers[:: 1 + len(numbers) // _SAMPLE].nan_to_num().unique()) > _FEW_NUMBERS:
        return _of_numbers(
            key, (numbers if numbers.element_size() >= 4 else numbers.float()).cpu().numpy(), is_asked_for
        )

    values, codes = distinct(cells)
    present = [value for value in values if value is not None]
    if len(present) > _FEW_NUMBERS:
        for measure, read in ((as_seconds, _of_dates), (as_number, partial(_of_numbers, is_asked_for=is_asked_for))):
            if all(measure(value) is not None for value in present):
                measured = [np.nan if value is None else measure(value) for value in values]
                return read(key, np.array(measured, dtype=np.float64)[codes])  # type: ignore[operator]
    sizes = np.bincount(codes, minlength=len(values))
    if not is_asked_for and len(present) > 20 and sizes[sizes >= MIN_ROWS].sum() < len(codes) / 2:
        raise NoGroupError("it is an id, or free text", repeats=len(present) < 0.8 * len(codes) and _is_named_id(key))
    return _of_values(key, values, codes, sizes)


def _of_values(key: Key, values: list[Any], codes: np.ndarray, sizes: np.ndarray) -> Column:
    common = [at for at in np.argsort(-sizes, kind="stable")[:_MOST_VALUES] if sizes[at] >= MIN_ROWS]
    common = [at for at in common if values[at] is not None]
    is_ordered = len(common) > 3 and all(type(value) in (int, float) for value in values if value is not None)
    if is_ordered:
        common = sorted((at for at in range(len(values)) if values[at] is not None), key=values.__getitem__)[
            :_MOST_VALUES
        ]
    bins = np.array([_MISSING if value is None else _OTHER for value in values], dtype=np.uint8)
    bins[common] = _FIRST + np.arange(len(common))
    conditions = [_tidy(storable(values[at])) for at in common]
    meets = np.eye(_FIRST + len(common), dtype=bool)[_FIRST:]
    if is_ordered:
        bands, in_band = _sides(conditions[1:])
        conditions, meets = conditions + bands, np.vstack([meets, in_band])
    return Column(key, bins[codes], conditions, meets)


def _of_numbers(key: Key, numbers: np.ndarray, is_asked_for: bool) -> Column:
    sample = _sample_of(numbers)
    if not is_asked_for and (sample == sample.round()).all():
        is_running = len(np.unique(sample)) == len(sample) > 50 and np.ptp(sample) < 20 * len(numbers)
        if is_running or _is_named_id(key):
            raise NoGroupError("it is an id", repeats=len(np.unique(numbers)) < 0.8 * len(numbers))
    cuts = {_round_number(*near) for near in _near_quantiles(sample)}
    kept = sorted(cut for cut in cuts if cut > sample.min(initial=math.inf))
    return _of_cuts(key, numbers, kept, list(map(_tidy, kept)))._replace(numbers=numbers)


def _of_dates(key: Key, seconds: np.ndarray) -> Column:
    days = sorted({_round_date(*near) for near in _near_quantiles(_sample_of(seconds))})
    return _of_cuts(key, seconds, [(day - EPOCH).total_seconds() for day in days], list(map(storable, days)))


def _sample_of(numbers: np.ndarray) -> np.ndarray:
    sample = numbers[:: 1 + len(numbers) // _SAMPLE].astype(np.float64)
    return sample[np.isfinite(sample)]


def _near_quantiles(sample: np.ndarray) -> list[list[float]]:
    """Each quantile, with the values between which a cut parts the rows much as it does."""
    if not len(sample):
        return []
    return np.quantile(sample, np.add.outer(_QUANTILES, [0, -0.025, 0.025]), method="higher").tolist()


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


def _of_cuts(key: Key, numbers: np.ndarray, cuts: Sequence[float], ends: Sequence[Any]) -> Column:
    bins = np.full(len(numbers), _FIRST, dtype=np.uint8)
    for cut in cuts:
        bins += numbers >= cut
    bins[numbers != numbers] = _MISSING
    return Column(key, bins, *_sides(ends))


def _sides(ends: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The bands below and from each of the ascending ``ends``, and the bins that each holds."""
    place = np.arange(_FIRST + len(ends) + 1) - _FIRST
    above = place > np.arange(len(ends))[:, None]
    return [(None, end) for end in ends] + [(end, None) for end in ends], np.vstack([~above & (place >= 0), above])


def _tidy(value: Any) -> Any:
    value = plain(value)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
