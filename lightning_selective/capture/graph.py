"""A record of a step's operations. It holds shapes, and only the few values that tracing needs."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Size, Tensor, nn

from lightning_selective.capture import ops

_NO_SHAPE, _LAZY = Size([0]), (nn.UninitializedParameter, nn.UninitializedBuffer)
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
        self.shape = _NO_SHAPE if tensor.is_nested or type(tensor) in _LAZY else tensor.shape
        self.dtype, self.device, self.trains = tensor.dtype, tensor.device, tensor.requires_grad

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
        node = Node(tensor)
        node.learned = type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
        return self.bind(tensor, node)

    def bind(self, tensor: Tensor, node: Node) -> Node:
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
        node.learned |= isinstance(written, nn.Parameter)
        if not node.learned and (name in ops.WRITES or not writes):
            self._after_move(written, node)
        return result

    def record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, Tensor):
            if not (args and result is args[0]):
                node = self._add(result, self._describe(name, func, args, kwargs))
                if self.layers.maxlen and name in ops.LAYERS:
                    pair = [*args, kwargs.get("weight")][name == "addmm" :][:2]
                    if name.startswith("conv") or getattr(pair[-1], "ndim", 3) <= 2:
                        self.layers.append((node, *pair))
        elif result and isinstance(result[0], Tensor):
            call = self._describe(name, func, args, kwargs)
            for output, tensor in enumerate(result):
                if isinstance(tensor, Tensor):
                    node = self._add(tensor, {**call, "output": output})
                    node.order = result[1] if name in ops.SORTS and output == 0 else None

    def _describe(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The attributes of the call's nodes."""
        seen: list[tuple[Tensor, Node]] = []
        call = {"name": name, "func": func, "args": self._as_nodes(args, seen)}
        if kwargs:
            keys = [key for key in kwargs if key != "out"]
            call["kwargs"] = dict(zip(keys, self._as_nodes([kwargs[key] for key in keys], seen), strict=True))
        call["operands"] = operands = tuple([node for _, node in seen])
        if name in ops.SHAPE_ONLY:
            return call
        learned, after_loss = 0, False
        for node in operands[:1] if name in ops.KEEP_ORDER else operands:
            learned += node.learned
            after_loss |= node.after_loss
        call["learned"], call["after_loss"] = learned > 0, after_loss
        if after_loss or name in ops.NEED_VALUES:
            for position, (tensor, node) in enumerate(seen):
                is_index = name != "mul" and position > 0 and not node.dtype.is_floating_point
                is_factor = name == "mul" and not node.learned and node.shape.numel() <= 2**20
                if is_index or is_factor or after_loss:
                    self.hold(tensor)
        if learned < 2 and name in ("add", "sub"):
            call["forward"] = next(running_forwards(), None)
        return call

    def _as_nodes(self, values: Any, seen: list[tuple[Tensor, Node]]) -> Any:
        replaced = []
        for value in values:
            if isinstance(value, Tensor):
                seen.append((value, value := self.node_of(value)))
            elif type(value) in (tuple, list):
                value = self._as_nodes(value, seen)
            replaced.append(value)
        return replaced if type(values) is list else tuple(replaced)

    def _add(self, tensor: Tensor, call: dict[str, Any]) -> Node:
        node = Node(tensor)
        node.__dict__.update(call)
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
