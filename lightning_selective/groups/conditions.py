"""A condition on a column: a value, a band, or None for a missing value."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.tensors import at_least_float32, constant
from lightning_selective.groups.cells import Key, as_number, as_seconds, plain, storable

MISSING, UNKNOWN, MISPLACED = 0, 1, 2
"""The slots of a missing value, of a text that no condition names, and of numbers where texts or dates should be."""
_FIRST_NUMBER = 3


class Band(NamedTuple):
    """From ``low`` up to but not including ``high``. Each is a number, a date as ISO text, or None for no end."""

    low: Any
    high: Any


def read_condition(key: Key, given: Any) -> Any:
    """A user's condition as a `Band`, or as a value that JSON can hold."""
    if not isinstance(given, tuple | list | set | range | Mapping):
        return storable(plain(given))
    ends = [storable(plain(end)) for end in given]
    is_dated = any(isinstance(end, str) for end in ends)
    limits: list[Any] = [as_seconds(end) if is_dated else end for end in ends]
    if not isinstance(given, tuple | list) or len(ends) != 2 or limits.count(None) > ends.count(None):
        raise TypeError(
            f"A condition on {key!r} must be one value, None, or a band: a pair of numbers or of dates. Got {given!r}. "
            "For several values, write a rule for each."
        )
    if None not in limits and limits[0] >= limits[1]:
        raise ValueError(f"A band of {key!r} must go from a lower end up to a higher one, got {given!r}.")
    return Band(None if ends[0] == -math.inf else ends[0], None if ends[1] == math.inf else ends[1])


def name_condition(key: Key, condition: Any) -> str:
    """Such as ``sex=F`` or ``40<=age<70``."""
    if not isinstance(condition, Band):
        return f"{key} missing" if condition is None else f"{key}={condition}"
    low, high = condition
    if high is None:
        return f"{key} known" if low is None else f"{key}>={low}"
    return f"{key}<{high}" if low is None else f"{low}<={key}<{high}"


class Slots:
    """Numbers all that a column can hold, so that each of its conditions is one range of slots.

    The marks are the numbers (or dates) that the conditions name. After `MISPLACED` come the stretch below
    the first mark, that mark, the stretch up to the next, and so on. The listed texts are last.
    """

    def __init__(self, key: Key, conditions: Sequence[Any]) -> None:
        bands = [each for each in conditions if isinstance(each, Band)]
        values = list(dict.fromkeys(each for each in conditions if each is not None and not isinstance(each, Band)))
        ends = [end for band in bands for end in band if end is not None]
        self.has_bands = bool(bands)
        self.is_dated = any(as_seconds(each) is not None for each in ends or values)
        self._measure = as_seconds if self.is_dated else as_number
        if any(self._measure(end) is None for end in ends):
            raise ValueError(f"The bands of {key!r} must all be of numbers, or all of dates, got {bands}.")

        # Two texts that spell one number, such as "1.1" and "1.10", stay texts.
        spellings = Counter(map(self._measure, values))
        texts = [each for each in values if isinstance(each, str)]
        wordy = [each for each in values if self._measure(each) is None or spellings[self._measure(each)] > 1]
        self._reads_text = self.is_dated or all(self._measure(each) is None for each in texts)
        self.marks: list[Any] = sorted({self._measure(each) for each in {*values, *ends} - {*wordy}} - {None})  # type: ignore[type-var]
        self._end_of_numbers = _FIRST_NUMBER + 2 * len(self.marks) + 1
        self._texts = {str(each): self._end_of_numbers + place for place, each in enumerate(wordy)}
        self._texts |= {each: self._of_number(self._measure(each)) for each in texts if each not in self._texts}
        self.size = self._end_of_numbers + len(wordy)

    def _of_number(self, number: Any) -> int:
        if number is None:
            return UNKNOWN
        return _FIRST_NUMBER + bisect_left(self.marks, number) + bisect_right(self.marks, number)

    def of_value(self, value: Any) -> int:
        """The slot of a plain value."""
        if value is None:
            return MISSING
        if str(value) in self._texts:
            return self._texts[str(value)]
        if isinstance(value, str) and not (self._reads_text or self.has_bands):
            return UNKNOWN
        return self._of_number(self._measure(value))

    def of_numbers(self, column: Tensor) -> Tensor:
        """The slot of each number, without waiting for the device. A mark is first rounded to the column's type."""
        if self.is_dated or not self.marks:
            slot = MISPLACED if self.is_dated or self._texts else _FIRST_NUMBER
            return torch.full_like(column, slot, dtype=torch.int64).masked_fill(column.isnan(), MISSING)
        if column.is_floating_point():
            column, floors, ceilings = at_least_float32(column), self.marks, self.marks
        else:
            marks = [min(max(mark, -(2**63)), 2**63 - 1) for mark in self.marks]
            column, floors, ceilings = column.long(), list(map(math.floor, marks)), list(map(math.ceil, marks))
        column = column.contiguous()
        below = torch.searchsorted(constant(floors, column.dtype, column.device), column)
        reached = torch.searchsorted(constant(ceilings, column.dtype, column.device), column, right=True)
        return (_FIRST_NUMBER + below + reached).masked_fill(column.isnan(), MISSING)

    def range_of(self, condition: Any) -> range:
        if not isinstance(condition, Band):
            slot = self.of_value(condition)
            return range(slot, slot + 1)
        low, high = condition
        start = _FIRST_NUMBER if low is None else self._of_number(self._measure(low))
        return range(start, self._end_of_numbers if high is None else self._of_number(self._measure(high)))
