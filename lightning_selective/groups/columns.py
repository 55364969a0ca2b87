"""The kinds of column that `Groups` reads: attributes, flags, clusters and group ids.

Each kind has three methods. ``to_tensor`` turns a user's values into a tensor, and passes its own result unchanged.
``decode`` reads that tensor without a host–device synchronisation. ``unlisted_message`` explains its bad rows.
"""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import MISSING_GROUP_HINT, BadValuesError, bad_groups_message, outside
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import at_least_float32, constant
from lightning_selective.groups import cells
from lightning_selective.groups.cells import Key, as_number, as_numbers, as_seconds, distinct

Decoded = tuple[Tensor, Tensor, Tensor]
"""Boolean ``[N, C]`` for the conditions that each row meets (or ``[N]`` ids), the missing rows, and the bad rows."""

# The slots of a missing value, of a text that no condition names, of a number where texts or dates should be, and
# of the lowest numbers. Pickled callbacks hold slots, so their numbering is a stored format.
MISSING, UNKNOWN, MISPLACED, _FIRST_NUMBER = range(4)
_READ = -(2**62)
"""Added to a slot, so that a column that has been read is never taken for a user's numbers."""


class Band(NamedTuple):
    """From ``low`` up to but not including ``high``. Each is a number, a date as ISO text, or None for no end."""

    low: Any
    high: Any


def read_condition(key: Key, given: Any) -> Any:
    """Return a user's condition as a `Band`, or as a value that JSON can hold."""
    if not isinstance(given, tuple | list | set | range | Mapping):
        return cells.storable(cells.plain(given))
    ends = [cells.storable(cells.plain(end)) for end in given]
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
    """Name a condition, as in ``sex=F`` or ``40<=age<70``."""
    if not isinstance(condition, Band):
        return f"{key} missing" if condition is None else f"{key}={condition}"
    low, high = condition
    if high is None:
        return f"{key} known" if low is None else f"{key}>={low}"
    return f"{key}<{high}" if low is None else f"{low}<={key}<{high}"


class Attribute:
    """A column with ``listed`` values or bands, one of which each row must have, and with ``asked`` ones from rules.

    All that the column can hold is numbered in slots, so that each condition is one range of slots. The marks are the
    numbers (or dates) that the conditions name. First comes the stretch below the lowest mark, then that mark, the
    stretch up to the next, and so on. The listed texts are last.
    """

    def __init__(self, key: Key, listed: list[Any], asked: list[Any]) -> None:
        self.key, self._listed = key, listed
        self._number_slots(listed + asked)
        self.ranges = list(map(self._range_of, listed + asked))
        allowed = [slot for slots in self.ranges[: len(listed)] for slot in slots]
        if len(set(allowed)) < len(allowed):
            raise ValueError(
                f"The values of {key!r} must all differ, got {listed}. For bands that overlap, use `rules`."
            )
        is_allowed = [not listed] * self._size
        for slot in [*allowed, MISSING]:
            is_allowed[slot] = True
        is_allowed[MISPLACED] = False
        is_allowed[UNKNOWN] = not listed and not self._has_bands
        self._is_allowed = is_allowed
        for condition in asked:
            if not any(is_allowed[slot] for slot in self._range_of(condition)):
                raise ValueError(f"A rule asks for {condition!r}, which is not among the values of {key!r}: {listed}.")

        self._minus_one_is_missing = listed and Band not in map(type, listed) and not is_allowed[self._slot_of(-1)]
        # The list alone decides how numbers are read, so that every batch is read in the same way.
        self._takes_positions = _are_words(listed) and not self._has_bands
        # A number may be one value or the position of another, as 1 in ["yes", "no"].
        self._is_ambiguous = self._takes_positions and any(
            number != position and number in range(len(listed))
            for position, number in enumerate(map(as_number, listed))
        )

    def _number_slots(self, conditions: list[Any]) -> None:
        bands = [each for each in conditions if isinstance(each, Band)]
        values = [each for each in dict.fromkeys(conditions) if each not in (None, *bands)]
        ends = [end for band in bands for end in band if end is not None]
        self._has_bands = bool(bands)
        self._is_dated = any(as_seconds(each) is not None for each in ends or values)
        measure: Any = as_seconds if self._is_dated else as_number
        if None in map(measure, ends):
            raise ValueError(f"The bands of {self.key!r} must all be of numbers, or all of dates, got {bands}.")

        # Two texts that spell one number, such as "1.1" and "1.10", stay texts.
        spellings = Counter(map(measure, values))
        words = [each for each in values if measure(each) is None or spellings[measure(each)] > 1]
        texts = [each for each in values if isinstance(each, str)]
        self._measure = measure
        self._parses_text = self._is_dated or self._has_bands or all(measure(each) is None for each in texts)
        self._marks = sorted(set(map(measure, {*values, *ends} - {*words})))
        self._end_of_numbers = _FIRST_NUMBER + 2 * len(self._marks) + 1
        self._texts = {text: self._slot_of_number(text) for text in texts}
        self._texts |= {str(word): slot for slot, word in enumerate(words, self._end_of_numbers)}
        self._size = self._end_of_numbers + len(words)

    def _slot_of_number(self, value: Any) -> int:
        number = self._measure(value)
        if number is None:
            return UNKNOWN
        return _FIRST_NUMBER + bisect_left(self._marks, number) + bisect_right(self._marks, number)

    def _slot_of(self, value: Any) -> int:
        if value is None:
            return MISSING
        if str(value) in self._texts:
            return self._texts[str(value)]
        if isinstance(value, str) and not self._parses_text:
            return UNKNOWN
        return self._slot_of_number(value)

    def _range_of(self, condition: Any) -> range:
        if not isinstance(condition, Band):
            slot = self._slot_of(condition)
            return range(slot, slot + 1)
        low, high = condition
        start = _FIRST_NUMBER if low is None else self._slot_of_number(low)
        return range(start, self._end_of_numbers if high is None else self._slot_of_number(high))

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if numbers is not None:
            return self._encode(numbers)
        column = distinct(values)
        present = [value for value in column.values if value is not None]
        if present and all(isinstance(value, int | float) for value in present):
            # Any number stands in for the missing ones, so that the others keep their type.
            slots = self.to_tensor([present[0] if value is None else value for value in column.values])
            is_missing = torch.tensor([value is None for value in column.values])
            return column.spread(slots.masked_fill(is_missing, _READ + MISSING))
        found = list(map(self._slot_of, column.values))
        if self._minus_one_is_missing and -1 in column.values:
            found[column.values.index(-1)] = MISSING
        is_unlisted = [not self._is_allowed[slot] for slot in found]
        if any(is_unlisted):
            example = column.values[is_unlisted.index(True)]
            raise BadValuesError(self.unlisted_message(column.count(is_unlisted), f", such as {example!r}"))
        return column.spread(_READ + torch.tensor(found, dtype=torch.int64))

    def _encode(self, column: Tensor) -> Tensor:
        """Return each number's slot plus `_READ`. A mark is first rounded to the column's type."""
        wide = (at_least_float32(column) if column.is_floating_point() else column.long()).contiguous()
        if self._is_dated or not self._marks:
            slot = MISPLACED if self._is_dated or self._texts else _FIRST_NUMBER
            slots = torch.full_like(wide, slot, dtype=torch.int64)
        else:
            below = self._marks_below(wide, math.floor, or_equal=False)
            slots = _FIRST_NUMBER + below + self._marks_below(wide, math.ceil, or_equal=True)

        if self._takes_positions and column.dtype != torch.bool:
            starts = constant([each.start for each in self.ranges[: len(self._listed)]], torch.int64, column.device)
            position = wide.nan_to_num(-1).long().clamp(0, len(starts) - 1)
            slots = torch.where(position.float() == wide, starts[position], slots)
            if self._is_ambiguous:
                slots.fill_(MISPLACED)
        slots = _READ + slots.masked_fill(wide.isnan(), MISSING)
        if self._minus_one_is_missing:
            slots = slots.masked_fill(wide == -1, _READ + MISSING)
        if column.dtype != torch.int64:
            return slots
        return torch.where((wide >= _READ) & (wide < _READ + 2**20), wide, slots)

    def _marks_below(self, column: Tensor, to_integer: Any, or_equal: bool) -> Tensor:
        marks = self._marks
        if not column.is_floating_point():
            marks = [to_integer(min(max(mark, -(2**63)), 2**63 - 1)) for mark in marks]
        return torch.searchsorted(constant(marks, column.dtype, column.device), column, right=or_equal)

    def decode(self, column: Tensor) -> Decoded:
        slots = self._encode(column) - _READ
        is_allowed = constant(self._is_allowed, torch.bool, slots.device)[slots]
        starts, stops = constant([[each.start, each.stop] for each in self.ranges], torch.int64, slots.device).T
        return (slots[:, None] >= starts) & (slots[:, None] < stops), slots == MISSING, ~is_allowed

    def unlisted_message(self, count: int, example: str = "") -> str:
        rows = f"{count:,} row(s) have a value of {self.key!r} that"
        if not self._listed:
            kind = "number" if self._has_bands else "text"
            return (
                f"{rows} is not a {'date' if self._is_dated else kind}{example}, as the rules expect. Convert it, "
                "mark it as missing with None or NaN, or list the column's values under `attributes`."
            )
        listed = [tuple(each) if isinstance(each, Band) else each for each in self._listed]
        if self._is_ambiguous and not example:
            return f"{rows} could be a value or a position in {listed}. Give it as text, or list its numbers."
        marks = "None, NaN or -1" if self._minus_one_is_missing else "None or NaN"
        return f"{rows} is not listed{example}. Add it to {listed}, or mark it as missing with {marks}."


def _are_words(listed: Sequence[Any]) -> bool:
    """Return whether all the values are texts, and not all of them numerals."""
    values = [each for each in listed if each is not None]
    if not all(isinstance(each, str) for each in values):
        return False
    return any(as_number(each) is None or each.lower() in cells.TRUTH_WORDS for each in values)


class Flag:
    """A score from 0 to 1, which counts as set from ½. A rule may ask for True, False or None."""

    def __init__(self, key: Key, asked: list[Any]) -> None:
        states = [None, False, True]
        if any(each not in states for each in asked):
            raise ValueError(f"{key!r} is a flag, so a rule can ask for True, False or None, got {asked}.")
        self.key = key
        self.ranges = [[states.index(each)] for each in (True, *asked)]

    def to_tensor(self, values: Any) -> Tensor:
        scores = as_numbers(values)
        if scores is None:
            column = distinct(values)
            scores = column.spread(torch.tensor(list(map(self._score, column.values)), dtype=torch.float64))
        if not scores.is_floating_point() or (isinstance(values, Tensor) and scores.dtype != torch.float64):
            return scores
        # MPS has no float64. Rounding down keeps a score just under ½ from becoming ½ in float32.
        return (scores.double() * 1024).floor().float() / 1024

    def _score(self, value: Any) -> float:
        score = math.nan if value is None or str(value).lower() == "nan" else as_number(value)
        if score is None:
            raise BadValuesError(f"The flag {self.key!r} must be true, false or a score from 0 to 1, got {value!r}.")
        return score

    def decode(self, column: Tensor) -> Decoded:
        column = column if column.is_floating_point() else column.float()
        missing = column.isnan() | (column == -1)
        states = [missing, ~missing & (column < 0.5), column >= 0.5]
        members = torch.stack([states[state] for (state,) in self.ranges], 1)
        return members, missing, ~missing & ((column < 0) | (column > 1))

    def unlisted_message(self, count: int) -> str:
        return (
            f"{count:,} row(s) have a value of the flag {self.key!r} outside 0 to 1. If it has several values, list "
            "them under `attributes`."
        )


class Cluster:
    """Any whole number or text. A row without one is a cluster of its own."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if isinstance(values, Tensor) and values.is_cpu and values.dtype == torch.float64:  # which MPS lacks
            ids, _, is_inexact = self.decode(values)
            return values if is_inexact.any() else ids
        if numbers is not None and (isinstance(values, Tensor) or not numbers.is_floating_point()):
            return numbers
        column = distinct(values)
        return column.spread(torch.tensor([_cluster_id(value) for value in column.values], dtype=torch.int64))

    def decode(self, column: Tensor) -> Decoded:
        if not column.is_floating_point():
            ids = column.long()
            return ids, ids == NO_CLUSTER, torch.zeros_like(ids, dtype=torch.bool)
        missing = column.isnan()
        inexact = (column != column.round()) | (column.abs() > 2 / torch.finfo(column.dtype).eps)
        return column.nan_to_num(0).long().masked_fill(missing, NO_CLUSTER), missing, inexact & ~missing

    def unlisted_message(self, count: int) -> str:
        return f"{count:,} row(s) have a {self.key!r} that its float type cannot hold. Make the clusters integers."


def _cluster_id(cell: Any) -> int:
    """Return an id that is the same on every process, unlike `hash`. It does not hide the id: see `cluster_codes`."""
    if cell is None:
        return NO_CLUSTER
    if isinstance(cell, int | float) and float(cell).is_integer() and abs(cell) < 2**63:
        return int(cell)
    return int.from_bytes(hashlib.blake2b(str(cell).encode(), digest_size=8).digest(), "big") >> 1


class Ids:
    """A column that gives each row's group outright: by id, by one of the ``listed`` names, or as membership."""

    def __init__(self, size: int, listed: Sequence[str]) -> None:
        self.size = size
        self.positions = {name: position for position, name in enumerate(listed)}

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if numbers is None:
            return self._look_up(values)
        # Half precision has no odd integers beyond 256 or 2048.
        if numbers.is_floating_point() and self.size * torch.finfo(numbers.dtype).eps > 2:
            raise ValueError(f"The groups are {numbers.dtype}, which cannot hold all their ids. Make them integers.")
        if numbers.dtype == torch.float64:  # which MPS lacks. What float32 would round must not become an id.
            return numbers.float().masked_fill(numbers.float() != numbers, torch.nan)
        return numbers

    def _look_up(self, values: Any) -> Tensor:
        column = distinct(values)
        if all(isinstance(value, int | float) for value in column.values):
            return column.spread(column.values)
        is_unknown = [value not in self.positions for value in column.values]
        if any(is_unknown):
            raise BadValuesError(
                f"{column.count(is_unknown)} row(s) have a group that is missing or not in `group_names`, such as "
                f"{column.values[is_unknown.index(True)]!r}. List every group in `group_names` (now "
                f"{list(self.positions)}), or with `cross_with_label` the attribute's values. {MISSING_GROUP_HINT}"
            )
        return column.spread([self.positions[value] for value in column.values])

    def decode(self, column: Tensor) -> Decoded:
        is_bad = torch.zeros_like(column) if column.dtype == torch.bool else outside(column, self.size)
        return column, torch.zeros_like(is_bad), is_bad

    def unlisted_message(self, count: int) -> str:
        return bad_groups_message(count, self.size)
