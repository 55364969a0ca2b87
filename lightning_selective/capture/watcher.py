"""Seeing every torch call of a step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional as F

from lightning_selective.capture import losses, ops, private
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.nodes import Node, calling_line, running_forwards

_ORDER_KEEPERS = tuple(
    getattr(owner, name)
    for name in sorted(ops.KEEP_ORDER - {"data"})
    for owner in (Tensor, torch)
    if callable(getattr(owner, name, None)) and not isinstance(getattr(owner, name), type)
)
_OVERWRITERS = (Tensor.copy_, Tensor.__setitem__, Tensor.index_copy_, Tensor.set_)


class Watcher(overrides.TorchFunctionMode):
    """Records the calls of one step in ``graph``, and collects its loss calls.

    Compiled code cannot be recorded. There it sees only the loss calls, the last linear layer, and which tensors are
    those of the batch after no more than casts and reshapes.
    """

    def __init__(self, graph: Graph, batch_tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.graph = graph
        self.calls: list[LossCall] = []
        self.unmoved = [(tensor, tensor) for tensor in batch_tensors]
        """Pairs of a tensor and the batch's tensor that it is a cast or reshape of."""
        self.overwritten: list[Tensor] = []
        self.compiled_layer: tuple[Tensor, Tensor] | None = None
        self.logged: dict[str, Node] = {}
        self.wants_layers = bool(graph.layers.maxlen)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in losses.FUNCTIONS:
            positional = dict(zip(losses.PARAMETERS[func.__name__], args))  # noqa: B905  (torch.compile 2.8 has no strict)
            return self._loss(func, {**positional, **kwargs})
        if torch.compiler.is_compiling():
            return self._run_compiled(func, args, kwargs)
        return self.after_call(self.graph.run(func, args, kwargs))

    def _loss(self, func: Any, arguments: dict[str, Any]) -> Tensor:
        call = LossCall(func.__name__, arguments, arguments["input"], arguments["target"])
        if torch.compiler.is_compiling():
            return self.on_loss(call, func)
        call.nodes = {name: self.graph.node_of(value) for name, value in arguments.items() if isinstance(value, Tensor)}
        call.place = calling_line()
        call.forwards = tuple(running_forwards()) if any(node.forward for node in self.graph.nodes) else ()
        if "weight" in call.nodes:
            self.graph.hold(arguments["weight"])
        result = self.on_loss(call, func)
        node = call.nodes["result"] = self.graph.bind(result, Node(result))
        node.learned, node.after_loss = True, call.reduction == "none"
        return result

    def on_loss(self, call: LossCall, func: Callable[..., Tensor]) -> Tensor:
        """Note a loss call, and return its result."""
        call.scores, call.target = call.scores.detach().clone(), call.target.detach().clone()
        self.calls.append(call)
        return func(**call.arguments)

    def after_call(self, result: Any) -> Any:
        return result

    def _run_compiled(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func in _ORDER_KEEPERS and args and isinstance(result, Tensor):
            source = self.unmoved_source(args[0])
            if source is not None:
                self.unmoved.append((result, source))
        elif func in _OVERWRITERS and isinstance(args[-1], Tensor):
            source = self.unmoved_source(args[0])
            if source is not None:
                self.overwritten.append(source)
        elif func is F.linear and self.wants_layers:
            self.compiled_layer = args[0], args[1]
        return result

    def unmoved_source(self, tensor: Any) -> Tensor | None:
        for known, source in self.unmoved:
            if known is tensor and not any(source is other for other in self.overwritten):
                return source
        return None

    def catch_up(self) -> None:
        """Add to the graph what is known of the compiled code's calls."""
        for source in self.overwritten:
            self.graph.bind(source, Node(source))
        for tensor, source in self.unmoved:
            if tensor is not source:
                self.graph.record("reshape", torch.reshape, (source, tensor.shape), {}, tensor)


class unwatched:
    """A context that hides work from every watcher, also from that of another instance of the callback."""

    def __enter__(self) -> None:
        self._hidden = []
        while isinstance(private.current_mode(), Watcher):
            self._hidden.append(private.pop_mode())

    def __exit__(self, *_: object) -> None:
        while self._hidden:
            private.push_mode(self._hidden.pop())
