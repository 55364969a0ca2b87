"""The kinds of column that describe groups. Each turns values into a tensor, and that into members."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import constant
from lightning_selective.groups.cells import TRUTH_WORDS, Coded, Key, as_number, as_numbers, distinct
from lightning_selective.groups.conditions import MISPLACED, MISSING, UNKNOWN, Band, Slots

_READ = -(2**62)
"""Added to a slot, so that a column that has been read is never taken for a user's numbers."""


class Decoded(NamedTuple):
    value: Tensor
    """Boolean ``[N, C]``: the listed values and then the rules' conditions. For a cluster, ``[N]`` ids."""
    missing: Tensor
    unlisted: Tensor


class Attribute:
    """A column with ``listed`` values or bands, one of which each row must have, and with ``asked`` ones from rules."""

    def __init__(self, key: Key, listed: Sequence[Any], asked: Sequence[Any] = ()) -> None:
        self.key, self._listed = key, list(listed)
        conditions = [*listed, *asked]
        self._slots = Slots(key, conditions)
        self.ranges = [self._slots.range_of(condition) for condition in conditions]
        own = [slot for each in self.ranges[: len(listed)] for slot in each]
        if len(set(own)) < len(own):
            raise ValueError(
                f"The values of {key!r} must all differ, got {listed}. For bands that overlap, use `rules`."
            )
        self._is_allowed = [not listed] * self._slots.size
        for slot in own:
            self._is_allowed[slot] = True
        self._is_allowed[MISSING], self._is_allowed[MISPLACED] = True, False
        self._is_allowed[UNKNOWN] = not listed and not self._slots.has_bands
        for condition, slots in zip(asked, self.ranges[len(listed) :], strict=True):
            if not any(self._is_allowed[slot] for slot in slots):
                raise ValueError(f"A rule asks for {condition!r}, which is not among the values of {key!r}: {listed}.")

        self._has_listed_bands = any(isinstance(each, Band) for each in listed)
        lists_minus_one = self._is_allowed[self._slots.of_value(-1)]
        self._takes_minus_one_as_missing = not (lists_minus_one or self._has_listed_bands) and bool(listed)
        # The list alone decides how numbers are read, so that every batch is read in the same way.
        self._takes_positions = _are_words(listed) and not self._slots.has_bands
        spelled = enumerate(map(as_number, listed))
        is_shifted = any(number != position and number in range(len(listed)) for position, number in spelled)
        self._is_ambiguous = self._takes_positions and is_shifted
        """Whether a number may be one value or the position of another, as 1 in ``["yes", "no"]``."""

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        return self._read_cells(distinct(values)) if numbers is None else self._encode(numbers)

    def _read_cells(self, column: Coded) -> Tensor:
        present = [value for value in column.values if value is not None]
        if present and all(isinstance(value, int | float) for value in present):
            numbers = as_numbers([present[0] if value is None else value for value in column.values])
            assert numbers is not None
            is_missing = torch.tensor([value is None for value in column.values])
            return column.spread(self._encode(numbers).masked_fill(is_missing, _READ + MISSING))
        slots = [self._slots.of_value(value) for value in column.values]
        if self._takes_minus_one_as_missing and -1 in column.values:
            slots[column.values.index(-1)] = MISSING
        is_unlisted = [not self._is_allowed[slot] for slot in slots]
        if any(is_unlisted):
            example = column.values[is_unlisted.index(True)]
            raise BadValuesError(self.unlisted_message(column.count(is_unlisted), f", such as {example!r}"))
        return column.spread(_READ + torch.tensor(slots, dtype=torch.int64))

    def _encode(self, column: Tensor) -> Tensor:
        slots = self._slots.of_numbers(column)
        wide = column if column.is_floating_point() else column.long()
        if self._is_ambiguous and column.dtype != torch.bool:
            slots = slots.masked_fill(slots != MISSING, MISPLACED)
        elif self._takes_positions and column.dtype != torch.bool:
            starts = constant([each.start for each in self.ranges[: len(self._listed)]], torch.int64, column.device)
            position = wide.nan_to_num(-1).long().clamp(0, len(starts) - 1)
            slots = torch.where(position.float() == wide, starts[position], slots)
        if self._takes_minus_one_as_missing:
            slots = slots.masked_fill(wide == -1, MISSING)
        if column.dtype != torch.int64:
            return _READ + slots
        is_read = (column >= _READ) & (column < _READ + 2**20)
        return torch.where(is_read, column, _READ + slots)

    def decode(self, column: Tensor) -> Decoded:
        slots = self._encode(column) - _READ
        is_allowed = constant(self._is_allowed, torch.bool, slots.device)[slots]
        starts, stops = constant([[each.start, each.stop] for each in self.ranges], torch.int64, column.device).T
        members = (slots[:, None] >= starts) & (slots[:, None] < stops)
        return Decoded(members, slots == MISSING, ~is_allowed)

    def unlisted_message(self, count: int, example: str = "") -> str:
        if not self._listed:
            kind = "date" if self._slots.is_dated else "number" if self._slots.has_bands else "text"
            return (
                f"{count:,} row(s) have a value of {self.key!r} that is not a {kind}{example}, as the rules expect. "
                "Convert it, mark it as missing with None or NaN, or list the column's values under `attributes`."
            )
        if self._is_ambiguous and not example:
            return (
                f"{count:,} row(s) have a number for {self.key!r}, which could be a value or a position in "
                f"{self._listed}. Give the column as text, or list the numbers that it holds."
            )
        listed = [tuple(each) if isinstance(each, Band) else each for each in self._listed]
        return (
            f"{count:,} row(s) have a value of {self.key!r} that is not listed{example}. Add it to {listed}, or "
            f"mark it as missing with {'None or NaN' if self._has_listed_bands else 'None, NaN or -1'}."
        )


def _are_words(listed: Sequence[Any]) -> bool:
    """Whether all the values are texts, and not all of them numerals."""
    values = [each for each in listed if each is not None]
    if not all(isinstance(each, str) for each in values):
        return False
    return any(as_number(each) is None or each.lower() in TRUTH_WORDS for each in values)


class Flag:
    """A score from 0 to 1, which counts as set from ½. A rule may ask for True, False or None."""

    def __init__(self, key: Key, asked: Sequence[Any] = ()) -> None:
        states = [None, False, True]
        unknown = [each for each in asked if each not in states]
        if unknown:
            raise ValueError(f"{key!r} is a flag, so a rule can ask for True, False or None, got {unknown[0]!r}.")
        self.key = key
        self.ranges = [range(states.index(each), states.index(each) + 1) for each in (True, *asked)]

    def to_tensor(self, values: Any) -> Tensor:
        scores = as_numbers(values)
        if scores is None:
            scores = self._read_cells(distinct(values))
        if not scores.is_floating_point() or (isinstance(values, Tensor) and scores.dtype != torch.float64):
            return scores
        # MPS has no float64. Rounding down keeps a score just under ½ from becoming ½ in float32.
        return (scores.double() * 1024).floor().float() / 1024

    def _read_cells(self, column: Coded) -> Tensor:
        scores = [
            torch.nan if value is None or str(value).lower() == "nan" else as_number(value) for value in column.values
        ]
        if None in scores:
            example = column.values[scores.index(None)]
            raise BadValuesError(f"The flag {self.key!r} must be true, false or a score from 0 to 1, got {example!r}.")
        return column.spread(torch.tensor(scores, dtype=torch.float64))

    def decode(self, column: Tensor) -> Decoded:
        column = column if column.is_floating_point() else column.float()
        missing = column.isnan() | (column == -1)
        states = [missing, ~missing & (column < 0.5), column >= 0.5]
        members = torch.stack([states[each.start] for each in self.ranges], 1)
        return Decoded(members, missing, ~missing & ((column < 0) | (column > 1)))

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
            decoded = self.decode(values)
            return values if decoded.unlisted.any() else decoded.value
        if numbers is not None and (isinstance(values, Tensor) or not numbers.is_floating_point()):
            return numbers
        column = distinct(values)
        return column.spread(torch.tensor([_cluster_id(value) for value in column.values], dtype=torch.int64))

    def decode(self, column: Tensor) -> Decoded:
        if not column.is_floating_point():
            ids = column.long()
            return Decoded(ids, ids == NO_CLUSTER, torch.zeros_like(ids, dtype=torch.bool))
        missing = column.isnan()
        inexact = (column != column.round()) | (column.abs() > 2 / torch.finfo(column.dtype).eps)
        return Decoded(column.nan_to_num(0).long().masked_fill(missing, NO_CLUSTER), missing, inexact & ~missing)

    def unlisted_message(self, count: int) -> str:
        return f"{count:,} row(s) have a {self.key!r} that its float type cannot hold. Make the clusters integers."


def _cluster_id(cell: Any) -> int:
    """The same on every process, unlike `hash`. It does not hide the id: see `cluster_codes`."""
    if cell is None:
        return NO_CLUSTER
    if isinstance(cell, int | float) and float(cell).is_integer() and abs(cell) < 2**63:
        return int(cell)
    return int.from_bytes(hashlib.blake2b(str(cell).encode(), digest_size=8).digest(), "big") >> 1
