"""A batch as the start of every trail."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_selective.groups import Key
from lightning_selective.monitor.tracing.facts import Facts
from lightning_selective.monitor.tracing.memory import Memory
from lightning_selective.monitor.tracing.trails import Trail

_DEPTH = 5

Starts = dict[Trail, Callable[[], Tensor]]


def parts_of(container: Any) -> list[Any]:
    """What a batch or a part of one holds, whatever its class."""
    if isinstance(container, tuple | list):
        return list(container)
    if isinstance(container, Mapping):
        return list(container.values())
    is_function = callable(container) and not hasattr(container, "keys")
    if is_function or isinstance(container, Tensor | nn.Module | Iterator | str | int | float):
        return []
    slots = (name for kind in type(container).__mro__ for name in getattr(kind, "__slots__", ()))
    return [*getattr(container, "__dict__", {}).values(), *(getattr(container, name, None) for name in slots)]


def tensors_in(container: Any, depth: int = 0) -> Iterator[tuple[Tensor, list[Any] | None]]:
    """Each tensor, with the inner list that it is an item of, if any."""
    if isinstance(container, Tensor):
        yield container, None
        return
    parts = parts_of(container) if depth < _DEPTH else []
    for part in parts:
        if isinstance(part, Tensor):
            yield part, parts if depth and isinstance(container, tuple | list) else None
        elif part is not None:
            yield from tensors_in(part, depth + 1)


def look_up(container: Any, key: Key) -> Any:
    if isinstance(container, tuple | list) and isinstance(key, int):
        return container[key] if -len(container) <= key < len(container) else None
    if isinstance(container, Mapping):
        return container.get(key)
    value = getattr(container, str(key), None)
    return None if callable(value) else value


def describe_batch(batch: Any) -> str:
    def item(value: Any) -> str:
        return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__

    kind = type(batch).__name__
    if isinstance(batch, Mapping):
        return f"a {kind} with the keys {list(batch)}"
    if dataclasses.is_dataclass(batch):
        return f"a {kind} with the fields {[field.name for field in dataclasses.fields(batch)]}"
    if isinstance(batch, tuple | list):
        return f"a {kind} of {len(batch)} ({', '.join(map(item, batch[:6]))})"
    return item(batch)


class Column(NamedTuple):
    """One tensor of the batch."""

    tensor: Tensor
    shape: torch.Size
    trail: Trail
    before: Facts
    """What was known of it before it was part of this batch."""
    siblings: list[Any] | None


class Batch:
    """The tensors of a batch at one moment: as the loader gave them, or as the step gets them."""

    def __init__(self, memory: Memory, batch: Any) -> None:
        self.columns: list[Column] = []
        self.by_trail: dict[Trail | None, Column] = {}
        for tensor, siblings in tensors_in(batch):
            before = memory.facts_of(tensor)
            if before.trail in self.by_trail:
                continue  # it is in the batch twice
            trail = Trail(tensor, () if before.trail is None else [before.trail])
            own = frozenset([len(self.columns)])
            memory.remember(tensor, Facts(trail, own, origins=own, values=trail))
            self.by_trail[trail] = Column(tensor, tensor.shape, trail, before, siblings)
            self.columns.append(self.by_trail[trail])

    def elements(self, origins: frozenset[int]) -> tuple[Starts, int]:
        """A number for each element of these columns, and how many there are."""
        starts: Starts = {}
        size = 0
        for trail in (self.columns[origin].trail for origin in origins):
            starts[trail] = partial(_numbers_after, trail, size)
            size += trail.size
        return starts, size

    def rows(self, unit: tuple[int, ...], time_major: bool) -> Starts:
        """A number for each row ``(N,)``, or each token ``(N, T)``, in every column that has those."""
        return {column.trail: partial(_row_numbers, column, unit, time_major) for column in self.columns}


def _numbers_after(trail: Trail, offset: int) -> Tensor:
    return trail.numbers() + offset


def is_one_row(column: Column, unit: tuple[int, ...]) -> bool:
    """Whether it belongs to a list with a tensor for each row, as opposed to a list of whole columns."""
    siblings = column.siblings or ()
    return (len(siblings),) == unit and not all(getattr(each, "shape", ())[:1] == unit for each in siblings)


def _row_numbers(column: Column, unit: tuple[int, ...], time_major: bool) -> Tensor:
    shape, trail = column.shape, column.trail
    if is_one_row(column, unit):
        return trail.blank() + 1 + [each is column.tensor for each in column.siblings or ()].index(True)
    numbers = torch.arange(1, math.prod(unit) + 1, dtype=torch.int32, device=trail.device)
    is_leading = shape[: len(unit)] == unit
    if shape[1:2] == unit and (time_major or not is_leading):
        return numbers.view(-1, *[1] * (len(shape) - 2)).expand(shape)
    if is_leading or unit == (1,):
        return numbers[:, None].expand(-1, trail.size // max(1, len(numbers)))
    return trail.blank()
