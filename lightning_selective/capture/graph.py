"""A record of a step's operations. It holds shapes, and only the few values that tracing needs."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from lightning_selective.capture import ops

_HELD_LAYERS = 8  # the layer that makes the logits is among the last few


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
    forward: CodeType | None = None
    """For a sum: the ``forward`` method that it was made in."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.trains = tensor.requires_grad

    def argument(self, position: int, *names: str) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def replay(self, stand_in: Callable[["Node"], Any]) -> Any:
        """Repeat the call, with ``stand_in(node)`` for each operand."""
        kwargs = {name: swap(value, stand_in) for name, value in self.kwargs.items() if name != "out"}
        result = self.func(*swap(self.args, stand_in), **kwargs)
        return result if self.output is None else result[self.output]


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


class Graph:
    """Lives for one batch."""

    def __init__(self, hold_layers: bool = False) -> None:
        self.nodes: list[Node] = []
        """Those made by a call, in order."""
        self._latest: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._held: list[Node] = []
        self.layers: deque[tuple[Node, Tensor, Tensor]] = deque(maxlen=_HELD_LAYERS if hold_layers else 0)
        """The last layers' results, with their inputs and weights."""

    def node_of(self, tensor: Tensor) -> Node:
        entry = self._latest.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            return entry[1]
        return self.bind(tensor, Node(tensor))

    def bind(self, tensor: Tensor, node: Node) -> Node:
        node.learned = node.learned or isinstance(tensor, nn.Parameter)
        self._latest[id(tensor)] = weakref.ref(tensor), node
        return node

    def hold(self, tensor: Tensor) -> Node:
        """Keep the tensor's present value."""
        node = self.node_of(tensor)
        if node.value is None:
            node.value = tensor
            self._held.append(node)
        return node

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, and record it."""
        name, writes = ops.name_of(func)
        written = args[0] if writes and args else kwargs.get("out")
        if not isinstance(written, Tensor):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor | tuple | list):
                self.record(name, func, args, kwargs, result)
            return result
        call = self._describe(name, func, args, kwargs)
        self._before_write(written)
        result = func(*args, **kwargs)
        node = self._add(written, call)
        if not node.learned and (name in ops.WRITES or not writes):
            self._after_move(written, node)
        return result

    def record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, Tensor):
            if not (args and result is args[0]):
                node = self._add(result, self._describe(name, func, args, kwargs))
                if name in ops.LAYERS and self.layers.maxlen and len(args) > 1:
                    self.layers.append((node, args[0], args[1]))
        elif result and isinstance(result[0], Tensor):
            call = self._describe(name, func, args, kwargs)
            for output, tensor in enumerate(result):
                if isinstance(tensor, Tensor):
                    node = self._add(tensor, {**call, "output": output})
                    node.order = result[1] if name in ops.SORTS and output == 0 else None

    def _describe(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        tensors: list[Tensor] = []
        operands: list[Node] = []

        def note(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors.append(value)
                operands.append(self.node_of(value))
                return operands[-1]
            return type(value)(map(note, value)) if type(value) in (tuple, list) else value

        call = {"name": name, "func": func, "args": note(args)}
        if kwargs:
            call["kwargs"] = {key: note(value) for key, value in kwargs.items() if key != "out"}
        call["operands"] = tuple(operands)
        if name in ops.SHAPE_ONLY:
            return call
        learned = after_loss = False
        for node in operands[:1] if name in ops.KEEP_ORDER else operands:
            learned, after_loss = learned or node.learned, after_loss or node.after_loss
        call["learned"], call["after_loss"] = learned, after_loss
        is_indexed = name in ops.PICKS or name in ops.WRITES
        if after_loss or is_indexed or name == "mul":
            for position, (tensor, node) in enumerate(zip(tensors, operands, strict=True)):
                is_index = is_indexed and position > 0 and not node.dtype.is_floating_point
                is_factor = name == "mul" and not node.learned and node.shape.numel() <= 2**20
                if is_index or is_factor or after_loss:
                    self.hold(tensor)
        if name in ("add", "sub") and sum(node.learned for node in operands) < 2:
            call["forward"] = next(running_forwards(), None)
        return call

    def _add(self, tensor: Tensor, call: dict[str, Any]) -> Node:
        node = Node(tensor)
        vars(node).update(call)
        if node.after_loss and not node.dtype.is_floating_point:
            node.after_loss, node.learned = False, True
        self.nodes.append(node)
        return self.bind(tensor, node)

    def _before_write(self, written: Tensor) -> None:
        """Copy the held values that are about to be overwritten."""
        for node in self._held:
            if node.value is not None and _share_memory(node.value, written):
                node.value = node.value.detach().clone()

    def _after_move(self, written: Tensor, node: Node) -> None:
        """Other views of the same memory have changed too. Unless they are the same view, their trail ends here."""
        for reference, _ in list(self._latest.values()):
            other = reference()
            if other is not None and other is not written and _share_memory(other, written):
                is_twin = (other.data_ptr(), other.shape, other.stride()) == (
                    written.data_ptr(),
                    written.shape,
                    written.stride(),
                )
                self.bind(other, node if is_twin else Node(other))


def _share_memory(first: Tensor, second: Tensor) -> bool:
    try:
        address = first.untyped_storage().data_ptr()
        return address != 0 and address == second.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # sparse and wrapped tensors have no storage
        return first is second
