"""The entries of a step's record, and walks over them."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
import torchmetrics
from torch import Size, Tensor, nn

from lightning_selective.capture import ops

_NO_SHAPE, _LAZY = Size([0]), (nn.UninitializedParameter, nn.UninitializedBuffer)
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, torchmetrics.__file__, __file__))


class Node:
    """A tensor at one moment. ``args`` and ``kwargs`` are those of the call that made it, with nodes for tensors."""

    name = ""
    """Of the function, as in `ops`. Empty for a tensor that was not seen being made."""
    func: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012  (never written to)
    operands: tuple["Node", ...] = ()
    output: int | None = None
    """Its position, if the call returned several tensors."""
    value: Tensor | None = None
    order: Tensor | None = None
    """For sorted values: where each came from."""
    learned = False
    """Whether it depends on a parameter."""
    after_loss = False
    """Whether it is a float that depends on an unreduced loss."""
    from_batch = False
    """Whether it depends on a tensor of the batch."""
    decision: "Node | None" = None
    """If it is a prediction: the softmax, sigmoid, argmax or such that made it one."""
    after_meeting = False
    """Whether it depends on a `Meeting`."""
    is_echo = False
    """Whether it only mirrors a write to another view of the same memory."""
    forward: CodeType | None = None
    """For a sum: the ``forward`` method that it was made in."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape = _NO_SHAPE if tensor.is_nested or type(tensor) in _LAZY else tensor.shape
        self.dtype, self.device, self.trains = tensor.dtype, tensor.device, tensor.requires_grad

    def argument(self, position: int, *names: str) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def replay(self, stand_in: Callable[["Node"], Any]) -> Any:
        """Repeat the call, with ``stand_in(node)`` for each operand. The result is neither cast nor rounded."""
        left_out = ("out", "dtype", "rounding_mode")
        kwargs = {name: swap(value, stand_in) for name, value in self.kwargs.items() if name not in left_out}
        args = swap(self.args, stand_in)
        result = self.func(*args, **kwargs)
        if result is None:  # an assignment
            return args[0]
        return result if self.output is None else result[self.output]


class Meeting(NamedTuple):
    """An operation that brings a prediction together with a tensor from the batch, which may be the target."""

    result: Node
    prediction: Node
    target: Node
    place: str


def calling_line() -> str:
    """The file and line of the nearest caller outside torch, torchmetrics and this package."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def swap(value: Any, stand_in: Callable[[Node], Any]) -> Any:
    if isinstance(value, Node):
        return stand_in(value)
    return type(value)(swap(item, stand_in) for item in value) if type(value) in (tuple, list) else value


def data_operands(node: Node) -> tuple[Node, ...]:
    """The operands whose values reach the result, as opposed to those that give an index or a shape."""
    if node.name in ops.SHAPE_ONLY:
        return ()
    if node.name == "embedding":
        return node.operands[1:2]
    return node.operands[:1] if node.name in ops.KEEP_ORDER or node.name in ops.MOVES else node.operands


def ancestors(start: Node, parents: Callable[[Node], Iterable[Node]] = data_operands) -> Iterator[Node]:
    """``start`` and what it was made from, the nearest first."""
    seen, pending = {start}, deque([start])
    while pending:
        node = pending.popleft()
        yield node
        for parent in parents(node):
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)


def running_forwards() -> Iterator[CodeType]:
    """The ``forward`` methods that are running now, the innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "forward":
            yield frame.f_code
        frame = frame.f_back
