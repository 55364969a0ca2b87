"""The three kinds of column that `Groups` reads. Each turns values into a tensor, and that into members."""

import hashlib
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import constant
from lightning_selective.groups.cells import TRUTH_WORDS, Coded, as_number, as_numbers, distinct
from lightning_selective.groups.conditions import MISPLACED, MISSING, UNKNOWN, Band, Slots, share_a_slot
from lightning_selective.groups.scheme import Key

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
        self.key, self._listed, conditions = key, list(listed), [*listed, *asked]
        self._slots = Slots(key, conditions)
        self.ranges = [self._slots.range_of(condition) for condition in conditions]
        own = sorted(self.ranges[: len(listed)], key=lambda each: each.start)
        if any(share_a_slot(*pair) for pair in pairwise(own)):
            raise ValueError(
                f"The values of {key!r} must all differ, got {listed}. For bands that overlap, use `rules`."
            )
        self._is_allowed = [not listed] * self._slots.size
        for slot in (slot for each in own for slot in each):
            self._is_allowed[slot] = True
        self._is_allowed[MISSING], self._is_allowed[MISPLACED] = True, False
        self._is_allowed[UNKNOWN] = not listed and not self._slots.has_bands
        for condition, slots in zip(asked, self.ranges[len(listed) :], strict=True):
            if not any(self._is_allowed[slot] for slot in slots):
                raise ValueError(f"A rule asks for {condition!r}, which is not among the values of {key!r}: {listed}.")

        values = [each for each in listed if each is not None]
        numbers = [as_number(each) for each in values]
        self._has_words = any(str(each).lower() in TRUTH_WORDS and isinstance(each, str) for each in values)
        self._is_numeric = None not in numbers and not self._has_words
        self._is_whole = self._is_numeric and all(float(each).is_integer() for each in numbers)  # type: ignore[arg-type]
        self._has_listed_bands = any(isinstance(each, Band) for each in listed)
        positions = set(range(len(listed)))
        self._is_ambiguous = any(each in positions and each != at for at, each in enumerate(map(as_number, listed)))
        """Whether some number is one value, and the position of another."""
        self._has_read = self._has_warned = False

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if numbers is None:
            read = self._read_cells(distinct(values))
        else:
            read = self._read_numbers(numbers, is_tensor=isinstance(values, Tensor))
        self._has_read = True
        return read

    def _read_cells(self, column: Coded) -> Tensor:
        present = [value for value in column.values if value is not None]
        if present and all(isinstance(value, int | float) for value in present):
            numbers = as_numbers([present[0] if value is None else value for value in column.values])
            assert numbers is not None
            is_missing = torch.tensor([value is None for value in column.values])
            return column.spread(self._read_numbers(numbers, is_tensor=False).masked_fill(is_missing, _READ + MISSING))
        slots = [self._slots.of_value(value) for value in column.values]
        if self._takes_minus_one_as_missing:
            slots = [MISSING if value == -1 else slot for value, slot in zip(column.values, slots, strict=True)]
        is_unlisted = [not self._is_allowed[slot] for slot in slots]
        if any(is_unlisted):
            example = column.values[is_unlisted.index(True)]
            raise BadValuesError(self.unlisted_message(column.count(is_unlisted), f", such as {example!r}"))
        return column.spread(_READ + torch.tensor(slots, dtype=torch.int64))

    @property
    def _takes_minus_one_as_missing(self) -> bool:
        return bool(self._listed) and not self._has_listed_bands and not self._is_allowed[self._slots.of_value(-1)]

    def _read_numbers(self, column: Tensor, is_tensor: bool) -> Tensor:
        if not self._holds_positions(column, is_tensor):
            return self._encode(column, as_positions=False)
        self._warn_if_ambiguous(column)
        return self._encode(column, as_positions=True)

    def _holds_positions(self, column: Tensor, is_tensor: bool = True) -> bool:
        """Whether its numbers are positions in the list. A tensor's values are never looked at."""
        if self._is_whole or self._slots.has_bands or (self._is_numeric and column.is_floating_point()):
            return False
        if column.dtype == torch.bool:
            return not all(self._is_allowed[self._slots.of_value(truth)] for truth in (False, True))
        if is_tensor or self._has_words:
            return True
        return not bool(self._allows(self._encode(column, as_positions=False) - _READ).all())

    def _warn_if_ambiguous(self, column: Tensor) -> None:
        if self._has_warned or not (self._is_ambiguous or column.dtype == torch.bool):
            return
        is_read = column.dtype == torch.int64 and (bool(_is_read(column).all()) if column.is_cpu else self._has_read)
        if not is_read:
            self._has_warned = True
            warnings.warn(
                f"The column {self.key!r} holds numbers or booleans, which are read as positions in {self._listed}: 0 "
                f"or False is {self._listed[0]!r}. If they are the values themselves, the groups are wrong. Then give "
                "the column as text, or list only the numbers or booleans that it holds.",
                stacklevel=2,
            )

    def _encode(self, column: Tensor, as_positions: bool) -> Tensor:
        slots = self._slots.of_numbers(column)
        wide = column if column.is_floating_point() else column.long()
        if as_positions:
            starts = constant([each.start for each in self.ranges[: len(self._listed)]], torch.int64, column.device)
            position = wide.nan_to_num(-1).long().clamp(0, len(starts) - 1)
            slots = torch.where(position.float() == wide, starts[position], slots)
        if self._takes_minus_one_as_missing:
            slots = slots.masked_fill(wide == -1, MISSING)
        if column.dtype != torch.int64:
            return _READ + slots
        return torch.where(_is_read(column), column, _READ + slots)

    def _allows(self, slots: Tensor) -> Tensor:
        return constant(self._is_allowed, torch.bool, slots.device)[slots]

    def decode(self, column: Tensor) -> Decoded:
        slots = self._encode(column, self._holds_positions(column)) - _READ
        starts, stops = constant([[each.start, each.stop] for each in self.ranges], torch.int64, column.device).T
        members = (slots[:, None] >= starts) & (slots[:, None] < stops)
        return Decoded(members, slots == MISSING, ~self._allows(slots))

    def unlisted_message(self, count: int, example: str = "") -> str:
        if not self._listed:
            kind = "date" if self._slots.is_dated else "number" if self._slots.has_bands else "text"
            return (
                f"{count:,} row(s) have a value of {self.key!r} that is not a {kind}{example}, as the rules expect. "
                "Convert it, mark it as missing with None or NaN, or list the column's values under `attributes`."
            )
        listed = [tuple(each) if isinstance(each, Band) else each for each in self._listed]
        return (
            f"{count:,} row(s) have a value of {self.key!r} that is not listed{example}. Add it to {listed}, or "
            f"mark it as missing with {'None or NaN' if self._has_listed_bands else 'None, NaN or -1'}."
        )


def _is_read(column: Tensor) -> Tensor:
    return (column >= _READ) & (column < _READ + 2**20)


class Flag:
    """A score from 0 to 1, which counts as set from ½. A rule may ask for True, False or None."""

    def __init__(self, key: Key, asked: Sequence[Any] = ()) -> None:
        states = [None, False, True]
        if unknown := [each for each in asked if each not in states]:
            raise ValueError(f"{key!r} is a flag, so a rule can ask for True, False or None, got {unknown[0]!r}.")
        self.key = key
        self.ranges = [range(states.index(each), states.index(each) + 1) for each in (True, *asked)]

    def to_tensor(self, values: Any) -> Tensor:
        scores = as_numbers(values)
        if scores is None:
            scores = self._read_cells(distinct(values))
        if isinstance(values, Tensor) or not scores.is_floating_point():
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
    """The same on every process, unlike `hash`."""
    if cell is None:
        return NO_CLUSTER
    if isinstance(cell, int | float) and float(cell).is_integer() and abs(cell) < 2**63:
        return int(cell)
    return int.from_bytes(hashlib.blake2b(str(cell).encode(), digest_size=8).digest(), "big") >> 1
