"""Which row does each element of a tensor come from?

The rows of the batch are numbered from 1. Each operation between the batch and the tensor is then repeated on those
numbers. An element gets 0 if it comes from no row, and −1 if it comes from several. No value of the batch is compared,
so ties cannot mislead, and nothing waits for the device.
"""

import math
from collections.abc import Callable
from enum import Enum
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lightning_selective.capture import ops
from lightning_selective.capture.nodes import Node, data_operands, swap

MIXED = -1
_DEEPEST = 50  # operations that are followed by recursion


class Unmoved(Enum):
    IN_ORDER = 0
    """Read flat, the tensor holds all of row 1, then all of row 2, and so on. Knowing that costs no operation."""


IN_ORDER = Unmoved.IN_ORDER
Numbers = Tensor | Unmoved | None
"""None if the trail is lost."""


class _TooDeepError(Exception):
    """Its argument is the node to go on from."""


class Trail:
    """``seed(node)`` gives the numbers of a node where the trail starts, and raises `KeyError` for any other."""

    def __init__(self, rows: int, seed: Callable[[Node], Numbers]) -> None:
        self.rows, self._seed = rows, seed
        self._known: dict[Node, Numbers] = {}
        self._depth = 0

    def follow(self, node: Node) -> Numbers:
        if self._depth:
            return self._follow(node)
        pending = [node]
        while pending:
            try:
                self._follow(pending[-1])
                pending.pop()
            except _TooDeepError as error:
                pending.append(error.args[0])
        return self._known[node]

    def _follow(self, node: Node) -> Numbers:
        if node not in self._known:
            if self._depth > _DEEPEST:
                raise _TooDeepError(node)
            self._depth += 1
            try:
                self._known[node] = self._seed(node)
            except KeyError:
                self._known[node] = self._derive_or_lose(node)
            finally:
                self._depth -= 1
        return self._known[node]

    def per_prediction(self, node: Node, class_dim: int | None) -> Numbers:
        """One flat number for each prediction. The elements along ``class_dim`` belong to one prediction."""
        numbers = self.follow(node)
        if numbers is None:
            return None
        if class_dim is None:
            return numbers if numbers is IN_ORDER else self.spelled_out(node).reshape(-1)
        if numbers is IN_ORDER and math.prod(node.shape[:class_dim]) % self.rows == 0:
            return IN_ORDER
        return agreed(self.spelled_out(node), [class_dim]).reshape(-1)

    def spelled_out(self, node: Node) -> Tensor:
        numbers = self.follow(node)
        if isinstance(numbers, Tensor):
            return numbers.to(node.device)
        if numbers is None:
            return torch.zeros((), dtype=torch.int64, device=node.device).expand(node.shape)
        return in_order(self.rows, node.shape.numel(), node.device).view(node.shape)

    def _derive_or_lose(self, node: Node) -> Numbers:
        try:
            numbers = self._derive(node) if node.operands and self.rows else None
        except (RuntimeError, TypeError, ValueError, IndexError):  # a form of the call that cannot be repeated
            return None
        return None if isinstance(numbers, Tensor) and numbers.shape != node.shape else numbers

    def _derive(self, node: Node) -> Numbers:
        name, first = node.name, node.operands[0]
        if name in ops.KEEP_ORDER:
            numbers = self.follow(first)
            return numbers.reshape(node.shape) if isinstance(numbers, Tensor) else numbers
        if name in ops.MOVES:
            return self._move(node)
        if name in ops.WRITES:
            return self._write(node)
        if name in ops.REDUCTIONS and len(node.operands) == 1:
            return self._reduce(node)
        if name in ops.RESIZES:
            return self._resize(node)
        if name == "one_hot":
            return self._widened(first, node)
        if name in ops.SORTS and node.order is not None and self.follow(first) is not None:
            dim = node.argument(1 if name == "sort" else 2, "dim")
            return self.spelled_out(first).gather(-1 if dim is None else dim, node.order)
        if name in ops.JOINS and any(self.follow(operand) is not None for operand in node.operands):
            return self._join(node)
        if name == "pad" and self.follow(first) is not None:
            return self._fill_rows(torch.nn.functional.pad(self.spelled_out(first), node.argument(1, "pad")))
        if ops.is_elementwise(name) or name in ("max", "min"):
            return self._merge(
                node, node.operands[:1] if name in ("bucketize", "isin", "index_fill") else node.operands
            )
        return None

    def _merge(self, node: Node, operands: tuple[Node, ...]) -> Numbers:
        traced = [operand for operand in operands if self.follow(operand) is not None]
        if not traced:
            return None
        if all(self.follow(each) is IN_ORDER and self._broadcasts_in_order(each, node) for each in traced):
            return IN_ORDER
        return reduce(_either, map(self.spelled_out, traced)).expand(node.shape)

    def _broadcasts_in_order(self, operand: Node, node: Node) -> bool:
        return operand.shape == node.shape or (len(operand.shape) == len(node.shape) and self._same_rows(operand, node))

    def _same_rows(self, operand: Node, node: Node) -> bool:
        return operand.shape[:1] == node.shape[:1] == (self.rows,)

    def _widened(self, operand: Node, node: Node) -> Numbers:
        """For a result that has each element of ``operand`` turned into a vector."""
        numbers = self.follow(operand)
        if not isinstance(numbers, Tensor):
            return numbers
        return numbers.reshape(*operand.shape, *[1] * (len(node.shape) - len(operand.shape))).expand(node.shape)

    def _move(self, node: Node) -> Numbers:
        (data,) = data_operands(node)
        numbers, index = self.follow(data), node.argument(1)
        if numbers is None:  # a lookup, such as `class_of[labels]`, stays with the rows of its index
            key = node.operands[0] if node.name == "embedding" else node.operands[-1]
            is_lookup = len(node.operands) == 2 and node.name in ops.PICKS and key.dtype != torch.bool
            return self._widened(key, node) if is_lookup and node.shape[: len(key.shape)] == key.shape else None
        if (
            node.name == "getitem"
            and numbers is IN_ORDER
            and self._same_rows(data, node)
            and _takes_all_rows(index, data)
        ):
            return IN_ORDER
        spelled = self.spelled_out(data)
        mask = node.operands[-1]
        if node.name == "getitem" and index is mask and mask.dtype == torch.bool and mask.value is not None:
            # A boolean index would wait for the device to learn a length that is known already.
            picked = mask.value.to(spelled.device).flatten().logical_not().byte().argsort(stable=True)
            return spelled.flatten(0, len(mask.shape) - 1)[picked[: node.shape[0]]]
        if node.name == "expand_as":
            return spelled.expand(node.shape)
        if node.name in ("T", "mT"):
            return getattr(spelled, node.name)
        is_first = iter([True])
        return node.replay(lambda operand: spelled if operand is data and next(is_first, False) else _held(operand))

    def _resize(self, node: Node) -> Numbers:
        """Each pixel belongs to the row of the nearest one."""
        first = node.operands[0]
        if self.follow(first) is None or (self.follow(first) is IN_ORDER and self._same_rows(first, node)):
            return self.follow(first)
        numbers = self.spelled_out(first)
        for dim, (before, after) in enumerate(zip(first.shape, node.shape, strict=True)):
            numbers = numbers.index_select(dim, torch.arange(after, device=numbers.device) * before // after)
        return numbers

    def _join(self, node: Node) -> Tensor:
        if node.name != "pad_sequence":
            return node.replay(self.spelled_out)
        pieces = [self.spelled_out(operand) for operand in node.operands]
        batch_first, side = bool(node.argument(1, "batch_first")), node.argument(3, "padding_side") or "right"
        padded = self._fill_rows(torch.nn.utils.rnn.pad_sequence(pieces, True, 0, side))
        return padded if batch_first else padded.transpose(0, 1)

    @staticmethod
    def _fill_rows(numbers: Tensor) -> Tensor:
        """Padding along the last dimension belongs to the row that it pads."""
        return numbers if numbers.ndim < 2 else numbers.where(numbers != 0, numbers.amax(-1, keepdim=True))

    def _reduce(self, node: Node) -> Numbers:
        first, dim = node.operands[0], node.argument(1, "dim", "axis")
        if self.follow(first) is None or dim is None:
            return None
        dims = [each % len(first.shape) for each in (dim if isinstance(dim, tuple | list) else [dim])]
        if self.follow(first) is IN_ORDER and math.prod(first.shape[: min(dims)]) % self.rows == 0:
            return IN_ORDER
        return agreed(self.spelled_out(first), dims).reshape(node.shape)

    def _write(self, node: Node) -> Numbers:
        into, value = node.operands[0], node.operands[-1]
        if node.name in ("copy", "set"):
            return self._merge(node, node.operands[1:2])
        if node.name in ("scatter", "scatter_add") and node.argument(1, "dim") % len(node.shape) > 0:
            index = node.argument(2, "index")  # as in a one-hot encoding
            if self.follow(index) is None:
                return self.follow(into)
            return _either(agreed(self.spelled_out(index), [node.argument(1, "dim")]), self.spelled_out(into))
        if node.name == "setitem":
            return self._assign(node)
        if node.name not in ("index_copy", "index_put", "scatter", "masked_scatter"):
            return None
        stand_ins = {into: self.spelled_out(into).clone(), value: self.spelled_out(value)}
        return node.replay(lambda operand: stand_ins[operand] if operand in stand_ins else _held(operand))

    def _assign(self, node: Node) -> Numbers:
        into, index, value = node.args
        if isinstance(value, Node) and self.follow(value) is not None:
            numbers = self.spelled_out(into).clone()
            numbers[swap(index, _held)] = self.spelled_out(value)
            return numbers
        if isinstance(value, Node) and value.shape.numel() > 1:
            return None  # rows of unknown origin
        key = index[-1] if isinstance(index, tuple) and len(index) == len(node.shape) > 1 else None
        if (
            isinstance(key, Node)
            and key.dtype != torch.bool
            and self.follow(into) is not IN_ORDER
            and self.follow(key) is not None
        ):
            numbers = self.spelled_out(into).clone()  # as in `one_hot[row, label] = 1`
            numbers[swap(index, _held)] = self.spelled_out(key)
            return numbers
        # A constant leaves the rows where they are. In `new[labels == 3] = 1`, they are those of the mask.
        is_mask = isinstance(index, Node) and index.dtype == torch.bool and index.shape == node.shape
        return self._merge(node, (into, index) if is_mask else (into,))


def in_order(rows: int, size: int, device: torch.device) -> Tensor:
    """The ``size`` flat numbers that `IN_ORDER` stands for."""
    numbers = torch.arange(1, rows + 1, device=device)
    return numbers if size == rows else numbers[:, None].expand(-1, size // rows).reshape(-1)


def _takes_all_rows(index: Any, data: Node) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if any(isinstance(each, Node | list) for each in rest[1:]):
        return False
    if first is Ellipsis:
        return sum(each is not None for each in rest) < len(data.shape)
    return isinstance(first, slice) and first.step in (None, 1)


def _held(operand: Node) -> Tensor:
    if operand.value is None:
        raise ValueError("This operand's value was not kept.")
    return operand.value


def _either(first: Tensor, second: Tensor) -> Tensor:
    differ = (first != second) & (first != 0) & (second != 0)
    return torch.where(first == 0, second, first).masked_fill(differ, MIXED)


def agreed(numbers: Tensor, dims: list[int]) -> Tensor:
    """The row that the elements along ``dims`` share. Those from no row have no say."""
    highest = numbers.amax(dims, keepdim=True)
    agree = ((numbers == highest) | (numbers == 0)).all(dims, keepdim=True)  # type: ignore[call-overload]
    return highest.masked_fill(~agree, MIXED)
