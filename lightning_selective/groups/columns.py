"""The kinds of column that `Groups` reads. Each turns a user's values into whole numbers, its *codes*."""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_selective.functional.inputs import MISSING_GROUP_HINT, BadValuesError, outside
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import at_least_float32, constant
from lightning_selective.groups.cells import Coded, Key, as_number, as_numbers, as_seconds, distinct

ANY = object()
"""The condition of a group that does not depend on the column."""

# The first bins of an `Attribute`. Pickled callbacks hold bins, so their numbering is a stored format.
_MISSING, _OTHER_TEXT, _BAD, _FIRST_NUMBER = range(4)
_OFFSET = -(2**62)
"""A code is a bin plus this, so that a column that has been read is never taken for a user's numbers."""


class Band(NamedTuple):
    """From ``low`` up to but not including ``high``. Each is a number, a date as ISO text, or None for no end."""

    low: Any
    high: Any


class Column:
    """What all kinds share. Numbers are encoded on their own device, and anything else on the host."""

    key: Key
    MISSING: int
    """The code of a missing value."""
    BAD: int
    """The code of a value that is an error."""
    admits: np.ndarray
    """Of an attribute or a flag, boolean ``[codes, G]``: whether each code from `MISSING` up is in each group."""
    _fault: str
    """What is wrong with a bad value, and the remedy."""
    _encode_numbers: Callable
    """From a tensor of numbers to a tensor of codes, without a host–device synchronisation."""
    _encode_value: Callable
    """From one value, as `plain` gives it, to its code."""

    def to_tensor(self, values: Any) -> Tensor:
        """Return the codes. A bad text raises here, and a bad number is only marked. Codes pass unchanged."""
        numbers = as_numbers(values)
        return self._encode_values(distinct(values)) if numbers is None else self._encode_numbers(numbers)

    def _encode_values(self, column: Coded) -> Tensor:
        found = list(map(self._encode_value, column.values))
        codes = column.spread(np.array(found, dtype=np.int64))
        if self.BAD in found:
            example = column.values[found.index(self.BAD)]
            raise BadValuesError(self.describe_bad(self._count_bad(codes), f" One such value is {example!r}."))
        return codes

    def read(self, values: Any) -> Tensor:
        """Return the codes of a whole column, as a new tensor on the host. Any bad value raises here."""
        codes = self.to_tensor(values).to("cpu", copy=True)
        count = self._count_bad(codes)
        if count:
            raise BadValuesError(self.describe_bad(count))
        return codes

    def members(self, codes: Tensor) -> Tensor:
        """Return boolean ``[N, G]``: whether each row meets each group's condition on this column."""
        return constant(self.admits, torch.bool, codes.device).index_select(0, codes - self.MISSING)

    def _count_bad(self, codes: Tensor) -> int:
        return int((codes == self.BAD).sum())

    def describe_bad(self, count: int, example: str = "") -> str:
        """Return the message for so many bad values."""
        return f"{count:,} row(s) have a value of {self.key!r} that {self._fault}{example}"


class Attribute(Column):
    """A column that groups have conditions on. Its values are sorted into bins, which no condition divides.

    The *marks* are the numbers, or dates, that the conditions name. Each is a bin, and so is each stretch between them.
    Each word that they name is one more. With the conditions ``(None, 40)``, ``70`` and ``"unknown"``, the bins are:

    missing | other text | bad | under 40 | 40 | between | 70 | over 70 | "unknown"

    Args:
        key: The column's key.
        listed: The values or bands, one of which each row must have. If there are none, any value will do.
        conditions: Each group's condition on this column, which may be `ANY`.
    """

    MISSING, BAD = _OFFSET + _MISSING, _OFFSET + _BAD

    def __init__(self, key: Key, listed: list[Any], conditions: list[Any]) -> None:
        self.key = key
        named = [each for each in dict.fromkeys(listed + conditions) if each not in (None, ANY)]
        bands = [each for each in named if isinstance(each, Band)]
        self._make_bins(bands, [each for each in named if each not in bands])
        self.admits = np.stack(list(map(self._meets, conditions)), 1)

        if listed:
            is_allowed = sum(map(self._meets, listed))
            if np.max(is_allowed) > 1:
                raise ValueError(f"The values of {key!r} must all differ, got {listed}. For overlap, use `rules`.")
            self._fault = f"is not listed. Add it to {listed}, or mark it as missing with None or NaN."
        else:
            is_allowed = self._bins != (_OTHER_TEXT if bands else _BAD)
            self._fault = f"is not of the same kind as {named}. Convert it, or list the values under `attributes`."
        self._codes = np.where(is_allowed | self._meets(None), _OFFSET + self._bins, self.BAD)
        if not self.admits[self._codes != self.BAD].any(0).all():
            raise ValueError(f"A rule asks for something that is not among the values of {key!r}: {listed}.")

        # The list alone decides how numbers are read, so that every batch is read in the same way.
        lists_values = listed and not set(listed) & set(bands)
        self._minus_one_is_missing = lists_values and self._codes[self._bin_of(-1)] == self.BAD
        self._bins_by_position = [] if bands or not _are_words(listed) else list(map(self._bin_of, listed))
        for position, number in enumerate(map(as_number, listed)):
            if number != position and number in range(len(self._bins_by_position)):  # as 1 in ["yes", "no"]
                self._bins_by_position = [_BAD] * len(listed)
                self._fault = f"is not listed, or could be a value or a position in {listed}. Give it as text."

    def _make_bins(self, bands: list[Band], values: list[Any]) -> None:
        """Sort the bands' ends and the single values into marks and words, and number the bins."""
        ends = [end for band in bands for end in band if end is not None]
        is_dated = any(as_seconds(each) is not None for each in ends or values)
        measure: Callable = as_seconds if is_dated else as_number
        if None in map(measure, ends):
            raise ValueError(f"The bands of {self.key!r} must all be of numbers, or all of dates, got {bands}.")

        # Two texts that spell one number, such as "1.1" and "1.10", stay words.
        spellings = Counter(map(measure, values))
        words = [each for each in values if measure(each) is None or spellings[measure(each)] > 1]
        self._measure = measure
        self._marks = sorted(set(map(measure, {*values, *ends} - {*words})))
        self._first_word = _FIRST_NUMBER + 2 * len(self._marks) + 1
        self._bins = np.arange(self._first_word + len(words))
        self._bins_by_text = {each: self._bin_of_number(each) for each in values if isinstance(each, str)}
        # If the conditions spell numbers as texts, other spellings are other values: "01" is not "1".
        self._parses_text = is_dated or bands or {*self._bins_by_text.values()} <= {_OTHER_TEXT}
        self._bins_by_text |= {str(word): place for place, word in enumerate(words, self._first_word)}
        self._takes_numbers = not is_dated and (self._marks or not words)

    def _bin_of_number(self, value: Any) -> int:
        """Return the bin of a number or date. A mark below it puts it two bins higher, and a mark at it one."""
        number = self._measure(value)
        if number is None:
            return _OTHER_TEXT
        return _FIRST_NUMBER + bisect_left(self._marks, number) + bisect_right(self._marks, number)

    def _bin_of(self, value: Any) -> int:
        """Return the bin of any plain value. A text that the conditions name comes before what it spells."""
        if value is None:
            return _MISSING
        is_measured = self._parses_text or not isinstance(value, str)
        return self._bins_by_text.get(str(value), self._bin_of_number(value) if is_measured else _OTHER_TEXT)

    def _meets(self, condition: Any) -> np.ndarray:
        """Return whether each bin meets the condition."""
        if condition is ANY:
            return self._bins >= 0
        if not isinstance(condition, Band):
            return self._bins == self._bin_of(condition)
        start = _FIRST_NUMBER if condition.low is None else self._bin_of_number(condition.low)
        stop = self._first_word if condition.high is None else self._bin_of_number(condition.high)
        return (start <= self._bins) & (self._bins < stop)

    def _encode_values(self, column: Coded) -> Tensor:
        if not all(isinstance(value, int | float | None) for value in column.values):
            return super()._encode_values(column)
        # Numbers beside missing values are read as they would be alone. False keeps the type of any others.
        numbers = np.array([False if value is None else value for value in column.values])
        codes = self._encode_numbers(torch.tensor(numbers))
        return column.spread(codes.masked_fill(torch.tensor(pd.isna(column.values)), self.MISSING))

    def _encode_value(self, value: Any) -> int:
        if self._minus_one_is_missing and as_number(value) == -1:
            return self.MISSING
        return self._codes[self._bin_of(value)]

    def _encode_numbers(self, given: Tensor) -> Tensor:
        numbers = (at_least_float32(given) if given.is_floating_point() else given.long()).contiguous()
        if self._takes_numbers:
            below = self._count_marks(numbers, math.floor, or_equal=False)
            bins = _FIRST_NUMBER + below + self._count_marks(numbers, math.ceil, or_equal=True)
        else:
            bins = torch.full_like(numbers, _BAD, dtype=torch.int64)
        size = len(self._bins_by_position)
        if size and given.dtype != torch.bool:
            by_position = _look_up(self._bins_by_position, numbers.long().clamp(0, size - 1))
            bins = bins.where(outside(numbers, size), by_position)
        if self._minus_one_is_missing:
            bins.masked_fill_(numbers == -1, _MISSING)
        codes = _look_up(self._codes, bins.masked_fill_(numbers.isnan(), _MISSING))
        if given.dtype != torch.int64:
            return codes
        return codes.where(outside(numbers - _OFFSET, len(self._bins)), numbers)  # These are codes already.

    def _count_marks(self, numbers: Tensor, to_integer: Callable, or_equal: bool) -> Tensor:
        """Count the marks below each number. A mark is first rounded to the numbers' type."""
        marks = self._marks
        if not numbers.is_floating_point():
            marks = [to_integer(min(max(mark, -(2**63)), 2**63 - 1)) for mark in marks]
        return torch.searchsorted(constant(marks, numbers.dtype, numbers.device), numbers, right=or_equal)


def _look_up(table: Sequence[int] | np.ndarray, places: Tensor) -> Tensor:
    """Return ``table[places]``, on the device of ``places``."""
    return constant(table, torch.int64, places.device)[places]


def _are_words(listed: list[Any]) -> bool:
    """Return whether all the values are texts, and not all of them numerals."""
    texts = [each for each in listed if each is not None]
    return all(isinstance(each, str) for each in texts) and pd.isna(pd.to_numeric(texts, "coerce")).any()


class Flag(Column):
    """A score from 0 to 1, which counts as true from ½. The codes of false and true are 0 and 1."""

    MISSING, BAD = -1, 2
    _fault = "is not true, false or a score from 0 to 1, as a flag must be. List its values in `attributes`."

    def __init__(self, key: Key, conditions: list[Any]) -> None:
        states = (None, False, True, ANY)  # in the order of the codes: a bad value meets only `ANY`
        if not set(conditions) <= set(states):
            raise ValueError(f"{key!r} is a flag, so a rule can only ask for True, False or None.")
        self.key = key
        self.admits = np.array([[each in (state, ANY) for each in conditions] for state in states])

    def _encode_value(self, value: Any) -> int:
        score = as_number(value)
        if value in (None, "nan", "NaN") or score == -1:
            return self.MISSING
        return score >= 0.5 if score is not None and 0 <= score <= 1 else self.BAD

    def _encode_numbers(self, scores: Tensor) -> Tensor:
        if scores.dtype == torch.bool:
            return scores.int()
        codes = (scores >= 0.5).int().masked_fill_(scores.clamp(0, 1) != scores, self.BAD)
        return codes.masked_fill_(scores.isnan() | (scores == -1.0), self.MISSING)


class Cluster(Column):
    """Any number or text. A row without one is a cluster of its own."""

    MISSING, BAD = NO_CLUSTER, NO_CLUSTER + 1
    _fault = "its float type cannot hold. Make the clusters integers."

    def __init__(self, key: Key) -> None:
        self.key = key

    def to_tensor(self, values: Any) -> Tensor:
        if isinstance(values, Tensor) or np.asarray(values).dtype.kind != "f":
            return super().to_tensor(values)
        return self._encode_values(distinct(values))  # Outside a batch, nothing has rounded the floats.

    def _encode_numbers(self, numbers: Tensor) -> Tensor:
        if not numbers.is_floating_point():
            return numbers.long()
        is_inexact = (numbers != numbers.round()) | (numbers.abs() > 2 / torch.finfo(numbers.dtype).eps)
        return numbers.long().masked_fill(is_inexact, self.BAD).masked_fill(numbers.isnan(), NO_CLUSTER)

    def _encode_value(self, value: Any) -> int:
        """Return an id that is the same on every process. It does not hide the value: see `cluster_codes`."""
        if value is None:
            return NO_CLUSTER
        if isinstance(value, int | float) and value % 1 == 0 and abs(value) < 2**63:
            return int(value)
        return int.from_bytes(hashlib.blake2b(str(value).encode(), digest_size=8).digest(), "big") >> 1


class Ids(Column):
    """A column that gives each row's group outright: by id, by one of the ``listed`` names, or as membership."""

    BAD = -1

    def __init__(self, key: Key, size: int, listed: Sequence[str]) -> None:
        self.key, self._size = key, size
        self._has_one_value = 1 in (size, len(listed))
        self._ids = {name: place for names in (listed, range(size)) for place, name in enumerate(names)}
        self._fault = (
            f"is missing, outside 0 to {size - 1} or not in `group_names`, {list(listed)}. Check `num_groups`. With "
            f"`cross_with_label`, `group_names` lists the attribute's values. {MISSING_GROUP_HINT}"
        )

    def to_tensor(self, values: Any) -> Tensor:
        codes = super().to_tensor(values)  # which drops the trailing 1 of [N, 1]
        is_membership = self._has_one_value and codes.dtype == torch.bool and np.shape(values)[1:] == (1,)
        return codes[:, None] if is_membership else codes

    def _encode_value(self, value: Any) -> int:
        return self._ids.get(value, self.BAD)

    def _encode_numbers(self, numbers: Tensor) -> Tensor:
        if not numbers.is_floating_point():
            return numbers  # Counting finds the bad ones.
        if self._size * torch.finfo(numbers.dtype).eps > 2:  # Half precision has no odd integers beyond 256 or 2048.
            raise ValueError(f"The groups are {numbers.dtype}, which cannot hold all their ids. Make them integers.")
        return numbers.long().masked_fill(outside(numbers, self._size), self.BAD)

    def _count_bad(self, codes: Tensor) -> int:
        return 0 if codes.dtype == torch.bool else int(outside(codes, self._size).sum())
