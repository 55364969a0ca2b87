"""The three kinds of column that `Groups` reads. Each turns a tensor into members, missing rows and bad rows."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import constant
from lightning_selective.groups.scheme import Key

_MISSING = -(2**62)
_FLAG_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Decoded(NamedTuple):
    value: Tensor
    missing: Tensor
    unlisted: Tensor


class Attribute:
    """One of several listed values. A number is a position in the list, unless the list holds numbers."""

    def __init__(self, key: Key, values: Sequence[Any]) -> None:
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise TypeError(
                f'`attributes` must list the values of {key!r}, as in {{"sex": ["F", "M"]}}, got {values!r}.'
            )
        self.key, self.values = key, [str(value) for value in values]
        numbers = [_whole_number(value) for value in values]
        self.codes = list(range(len(values))) if None in numbers else numbers
        self._by_text = dict(zip(self.values, self.codes, strict=True))
        if len(set(self.codes)) < len(values) or len(self._by_text) < len(values):
            raise ValueError(f"The values of {key!r} must all differ, got {self.values}.")

    def from_cells(self, cells: list[Any]) -> Tensor:
        codes = [_MISSING if cell is None else self._code(cell) for cell in cells]
        if unknown := [cell for cell, code in zip(cells, codes, strict=True) if code is None]:
            raise BadValuesError(self.unlisted_message(len(unknown), f", such as {unknown[0]!r}"))
        return torch.tensor(codes, dtype=torch.int64)

    def _code(self, cell: Any) -> int | None:
        if str(cell) in self._by_text:
            return self._by_text[str(cell)]
        return None if isinstance(cell, str) else _whole_number(cell)

    def decode(self, column: Tensor) -> Decoded:
        column = column.float() if column.element_size() == 2 and column.is_floating_point() else column
        members = column[:, None] == constant(self.codes, torch.int64, column.device)
        is_listed = members.any(1)
        wide = column if column.is_floating_point() else column.long()
        missing = ~is_listed & ((wide == -1) | (wide == _MISSING) | wide.isnan())
        return Decoded(members, missing, ~is_listed & ~missing)

    def unlisted_message(self, count: int, example: str = "") -> str:
        return (
            f"{count:,} row(s) have a value of {self.key!r} that is not listed{example}. Add it to {self.values}, or "
            "mark it as missing with None, NaN or -1."
        )


class Flag:
    """A score from 0 to 1, which counts as set from ½."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def from_cells(self, cells: list[Any]) -> Tensor:
        try:
            scores = [torch.nan if cell is None else float(_FLAG_WORDS.get(str(cell).lower(), cell)) for cell in cells]
        except (TypeError, ValueError) as error:
            raise BadValuesError(
                f"The flag {self.key!r} must be true, false or a score from 0 to 1: {error}."
            ) from None
        # Rounding down keeps a score just under ½ from becoming ½ in float32.
        return (torch.tensor(scores, dtype=torch.float64) * 1024).floor().float() / 1024

    def decode(self, column: Tensor) -> Decoded:
        column = column if column.is_floating_point() else column.float()
        missing = column.isnan() | (column == -1)
        return Decoded((column >= 0.5)[:, None], missing, ~missing & ((column < 0) | (column > 1)))

    def unlisted_message(self, count: int) -> str:
        return (
            f"{count:,} row(s) have a value of the flag {self.key!r} outside 0 to 1. If it has several values, list "
            "them under `attributes`."
        )


class Cluster:
    """Any whole number or text. A row without one is a cluster of its own."""

    def __init__(self, key: Key) -> None:
        self.key = key

    def from_cells(self, cells: list[Any]) -> Tensor:
        return torch.tensor([NO_CLUSTER if cell is None else _cluster_id(cell) for cell in cells], dtype=torch.int64)

    def decode(self, column: Tensor) -> Decoded:
        if not column.is_floating_point():
            ids = column.long()
            return Decoded(ids, ids == NO_CLUSTER, torch.zeros_like(ids, dtype=torch.bool))
        missing = column.isnan()
        inexact = (column != column.round()) | (column.abs() > 2 / torch.finfo(column.dtype).eps)
        return Decoded(column.nan_to_num(0).long().masked_fill(missing, NO_CLUSTER), missing, inexact & ~missing)

    def unlisted_message(self, count: int) -> str:
        return f"{count:,} row(s) have a {self.key!r} that its float type cannot hold. Make the clusters integers."


def _whole_number(value: Any) -> int | None:
    try:
        return int(float(value)) if float(value).is_integer() else None
    except (TypeError, ValueError):
        return None


def _cluster_id(cell: Any) -> int:
    """The same on every process, unlike `hash`."""
    if isinstance(cell, int | float) and float(cell).is_integer() and abs(cell) < 2**63:
        return int(cell)
    return int.from_bytes(hashlib.blake2b(str(cell).encode(), digest_size=8).digest(), "big") >> 1
