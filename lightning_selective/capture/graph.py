"""A record of a step's operations. It holds shapes, and only the few values that tracing needs."""

import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.capture import decisions, ops
from lightning_selective.capture.nodes import Meeting, Node, calling_line, running_forwards

_HELD_LAYERS = 8  # the layer that makes the logits is among the last few
_HELD_SCORES = 16  # likewise the scores, among all that a network normalises


class Graph:
    """Lives for one batch."""

    def __init__(self, hold_layers: bool = False, finds_meetings: bool = False) -> None:
        self.nodes: list[Node] = []
        """Those made by a call, in order."""
        self._latest: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._held: list[Node] = []
        self.layers: deque[tuple[Node, Tensor, Tensor]] = deque(maxlen=_HELD_LAYERS if hold_layers else 0)
        """The last layers' results, with their inputs and weights."""
        self.finds_meetings = finds_meetings
        self.meetings: list[Meeting] = []
        self._unmet: deque[Node] = deque()
        """Scores that are held in case their prediction meets the target."""

    def knows(self, tensor: Tensor) -> bool:
        entry = self._latest.get(id(tensor))
        return entry is not None and entry[0]() is tensor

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
        if node.after_loss or node.after_meeting:
            self._after_write_to_loss(written, node)
        elif not node.learned and (name in ops.WRITES or not writes):
            self._after_move(written, node)
        return result

    def record(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, Tensor):
            if not (args and result is args[0]):
                node = self._add(result, self._describe(name, func, args, kwargs))
                if self.layers.maxlen and name in ops.LAYERS:
                    pair: list[Any] = [*args, kwargs.get("weight")][name == "addmm" :][:2]
                    if name.startswith("conv") or getattr(pair[-1], "ndim", 3) <= 2:
                        self.layers.append((node, pair[0], pair[1]))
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
        learned, after_loss, from_batch, is_followed = 0, False, False, False
        is_masked = name in ops.PICKS and len(operands) == 2 and operands[1].dtype == torch.bool
        for node in operands[:1] if name in ops.KEEP_ORDER or name == "expand_as" else operands:
            learned += node.learned
            after_loss |= node.after_loss
            from_batch |= node.from_batch
            is_followed |= node.after_meeting or node.decision is not None
        call["learned"], call["after_loss"] = learned > 0, after_loss
        call["from_batch"] = operands[0].from_batch if is_masked else from_batch
        is_followed = is_followed and not (name in ops.PRODUCTS and learned > 1)
        is_label = self.finds_meetings and from_batch and not learned and name in decisions.RELABELS
        if after_loss or is_followed or is_label or name in ops.NEED_VALUES:
            for position, (tensor, node) in enumerate(seen):
                is_scaling = name in ("mul", "div")
                is_index = not is_scaling and position > 0 and not node.dtype.is_floating_point
                is_factor = is_scaling and node.shape.numel() <= 2**20
                if is_index or (not node.learned and (is_factor or after_loss or is_followed or is_label)):
                    self.hold(tensor)
        if self.finds_meetings and name in decisions.NAMES and seen and decisions.may_be_scores(operands[0]):
            self._hold_scores(seen[0][0])
        call["after_meeting"] = is_followed and any(node.after_meeting for node in operands)
        call["is_followed"] = is_followed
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
        if self.finds_meetings and node.name in decisions.NAMES and decisions.is_decision(node):
            node.decision = node
        elif call.get("is_followed"):
            self._follow_prediction(node)
        self.nodes.append(node)
        return self.bind(tensor, node)

    def _hold_scores(self, scores: Tensor) -> None:
        if self.node_of(scores).value is None:
            self._unmet.append(self.hold(scores))
        if len(self._unmet) > _HELD_SCORES:
            node = self._unmet.popleft()
            node.value = None
            self._held.remove(node)

    def _follow_prediction(self, node: Node) -> None:
        if (pair := decisions.who_meets(node)) is not None:
            self.meetings.append(Meeting(node, *pair, calling_line()))
            self._unmet.clear()
            node.after_meeting = True
        node.decision = decisions.passed_on(node)

    def _after_write_to_loss(self, written: Tensor, node: Node) -> None:
        """An unreduced loss may be masked through a view of it."""
        for reference, before in list(self._latest.values()):
            other = reference()
            if (
                other is None
                or other is written
                or not (before.after_loss or before.after_meeting)
                or not _share_memory(other, written)
            ):
                continue
            call: dict[str, Any] = {
                "name": "overwritten",
                "operands": (before, node),
                "learned": True,
                "after_loss": before.after_loss,
                "after_meeting": before.after_meeting,
            }
            if other.is_contiguous() and other.numel() * other.element_size() == other.untyped_storage().size():
                args = (before, node, written.shape, written.stride(), written.storage_offset())
                call |= {"name": "write_to_view", "func": _write_to_view, "args": args}
            self._add(other, {**call, "is_echo": True})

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


def _write_to_view(whole: Tensor, values: Tensor, *view: Any) -> Tensor:
    """`torch.as_strided_scatter`, whose own gradient is wrong."""
    places = torch.arange(whole.numel(), device=whole.device).as_strided(*view).flatten()
    return whole.flatten().index_copy(0, places, values.flatten()).view(whole.shape)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    try:
        address = first.untyped_storage().data_ptr()
        return address != 0 and address == second.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # sparse and wrapped tensors have no storage
        return first is second
