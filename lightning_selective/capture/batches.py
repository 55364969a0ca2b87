"""A batch as the start of every trail."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.capture.graph import Graph
from lightning_selective.capture.nodes import Node, ancestors, data_operands
from lightning_selective.capture.trail import IN_ORDER, Numbers, Trail
from lightning_selective.groups import Key

_DEPTH = 5


def parts_of(container: Any) -> list[Any]:
    """What a batch or a part of one holds, whatever its class."""
    if isinstance(container, tuple | list):
        return list(container)
    if isinstance(container, Mapping):
        return list(container.values())
    if isinstance(container, Tensor | nn.Module | type | Iterator) or (
        callable(container) and not hasattr(container, "keys")
    ):
        return []
    slots = (name for kind in type(container).__mro__ for name in getattr(kind, "__slots__", ()))
    return [*getattr(container, "__dict__", {}).values(), *(getattr(container, name, None) for name in slots)]


def tensors_in(container: Any, depth: int = 0) -> Iterator[tuple[Tensor, list[Any] | None]]:
    """Each tensor, with the inner list that it is an item of, if any."""
    if isinstance(container, Tensor):
        yield container, None
    elif depth < _DEPTH and container is not None and not isinstance(container, (str, int, float)):
        parts = parts_of(container)
        for part in parts:
            if isinstance(part, Tensor):
                yield part, parts if depth and isinstance(container, tuple | list) else None
            else:
                yield from tensors_in(part, depth + 1)


def look_up(container: Any, key: Key) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(key, int):
        is_there = isinstance(container, tuple | list) and -len(container) <= key < len(container)
        return container[key] if is_there else None
    value = getattr(container, key, None)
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


class Origin:
    """The tensors of a batch at one moment, such as when the step begins."""

    def __init__(self, graph: Graph, batch: Any) -> None:
        self.tensors: dict[Node, Tensor] = {}
        self._lists: dict[Node, tuple[int, list[Any]]] = {}
        places: dict[int, int] = {}
        for tensor, siblings in tensors_in(batch):
            node = graph.node_of(tensor)
            self.tensors[node], node.from_batch = tensor, True
            if siblings is not None:
                places[id(siblings)] = places.get(id(siblings), 0) + 1
                self._lists[node] = places[id(siblings)], siblings

    def sources_of(self, node: Node) -> list[Node]:
        """The batch's tensors whose values reach ``node``. Failing that, those that it was looked up by."""
        for parents in (data_operands, lambda each: each.operands):
            walk = ancestors(node, lambda each, parents=parents: () if each in self.tensors else parents(each))  # type: ignore[misc]
            if found := [each for each in walk if each in self.tensors]:
                return found
        return []

    def trail(self, shape: tuple[int, ...], time_major: bool = False) -> Trail:
        """Number the rows ``(N,)``, or the tokens ``(N, T)``, of each tensor that has them."""
        rows = torch.Size(shape).numel()

        def seed(node: Node) -> Numbers:
            self.tensors[node]  # a KeyError tells the trail to go on
            place, siblings = self._lists.get(node, (0, []))
            if (len(siblings),) == shape and not all(getattr(each, "shape", ())[:1] == shape for each in siblings):
                return torch.full((), place, device=node.device).expand(node.shape)  # one tensor for each row
            is_leading = node.shape[: len(shape)] == shape
            if node.shape[1:2] == shape and (time_major or not is_leading):
                numbers = torch.arange(1, rows + 1, device=node.device)
                return numbers.view(-1, *[1] * (len(node.shape) - 2)).expand(node.shape)
            return IN_ORDER if is_leading or (rows == 1 and not node.shape) else None

        return Trail(rows, seed)
