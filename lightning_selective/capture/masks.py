"""Which rows count?

Whatever a step does to a row's loss is repeated on a tensor of ones. The gradient then gives each element's
coefficient, and a coefficient of 0 is a mask. A factor that depends on the model, as in a focal loss, or on the batch's
shares of the classes, is no mask even where it is 0, so it is skipped.

Each use of the loss has its own mask. Where they differ, that of the step's own loss is taken, with a doubt.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture import decisions, ops
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.nodes import Node, ancestors
from lightning_selective.capture.scores import core_of, unmoved

_SUMS = frozenset(("sum", "nansum", "mean", "nanmean"))
_PRODUCTS = frozenset(("dot", "matmul", "mm", "mv", "bmm", "inner", "einsum", "tensordot"))
_SELECTS = ops.MOVES | _SUMS | _PRODUCTS | {"where", "masked_fill", "index_fill", "setitem"}
_PLAIN_LOSS = re.compile(
    r"(?i)((val|valid|validation|test|eval|total|step|epoch)?[\W_]*)*loss([\W_]*(val|test|step|epoch))*"
)
_DISAGREE = "the step uses its rows' losses in ways that leave out different rows. Counted are {}"
_NOT_FOLLOWED = "a row's loss goes into `{}`, which cannot be followed. If that masks rows, they were counted anyway"
_WEIGHTLESS = (
    "the loss's `weight` is 0 for a whole batch, which was left out. If that weight is no mask, the rows should count"
)

NoMask = Callable[[Node], bool]


class Mask(NamedTuple):
    counted: Tensor | None
    """Boolean, shaped like the unreduced loss. None if all count."""
    doubts: dict[str, Tensor | bool]
    """Each with whether it applies, which may still be on the device."""


class Coefficients(NamedTuple):
    values: Tensor
    is_linear: bool
    """Whether the result is exactly the sum of the elements times ``values``."""
    has_partial_sums: bool
    lost_in: str | None
    """An operation that may have been a mask."""


class Outputs:
    """What a step returned or logged. The higher an output's rank, the more surely it is the step's own loss."""

    def __init__(self, graph: Graph, returned: Any, logged: Mapping[str, Node]) -> None:
        self._graph, self._logged = graph, logged
        self._returned = returned.get("loss") if isinstance(returned, Mapping) else returned

    def ranks(self) -> dict[Node, int]:
        ranks: dict[Node, int] = {}
        for name, node in self._logged.items():
            rank = 2 if len(name) < 40 and _PLAIN_LOSS.fullmatch(name) else 1 if "loss" in name.lower() else -1
            ranks[node] = max(rank, ranks.get(node, rank))
        if isinstance(self._returned, Tensor) and not self._returned.ndim:
            ranks[self._graph.node_of(self._returned)] = 3
        return ranks

    def rank_of(self, node: Node) -> int:
        return max((rank for output, rank in self.ranks().items() if node in ancestors(output)), default=0)


def is_full_sum(node: Node) -> bool:
    return node.after_loss and node.name in _SUMS and not node.shape and bool(node.operands[0].shape)


def of_calls(graph: Graph, calls: Sequence[LossCall], outputs: Outputs) -> Mask:
    """``calls`` have the same scores and target."""
    uses: list[tuple[Node | None, Tensor | None]] = []
    doubts: dict[str, Tensor | bool] = {}
    for call in calls:
        weighted = weighted_in(call)
        if weighted is not None and call.nodes and not _is_plain_mask(call.nodes["weight"]):
            doubts[_WEIGHTLESS] = ~weighted.any() & bool(weighted.numel())
        own = []
        if call.reduction == "none" and call.nodes:
            own = _uses(graph, call.nodes["result"], _no_mask_of(call), outputs, doubts)
        own = [(end, live if weighted is None else live & weighted) for end, live in own]
        uses += own or [(call.nodes.get("result"), weighted)]
    return _settle(uses, outputs, doubts)


def of_meetings(
    graph: Graph,
    results: Sequence[Node],
    label: Node,
    is_binary: bool,
    outputs: Outputs,
    per_label: Callable[[Tensor], Tensor],
) -> Mask:
    """``results`` compare the same scores with ``label``. What picks the rows of one class masks none."""

    def no_mask(node: Node) -> bool:
        inner = node
        while inner is not label and decisions.relabels(inner):
            if inner.name in ("eq", "ne") and inner.argument(1, "other") not in (0, 1):
                break
            inner = inner.operands[0]
        is_label = is_binary and inner is label
        return is_label or node.learned or node.after_meeting or node.decision is not None or _is_share(node)

    def whole_if_one_class(live: Tensor, end: Node) -> Tensor:
        for node in ancestors(end, lambda each: () if each.decision is each else each.operands):
            is_class = node.name == "eq" and len(node.operands) == 1 and unmoved(node.operands[0]) is unmoved(label)
            if is_class and label.value is not None and label.shape.numel() == live.numel():
                live = live | (live == (label.value.reshape(live.shape) == node.argument(1, "other"))).all()
        return live

    doubts: dict[str, Tensor | bool] = {}
    uses: list[tuple[Node | None, Tensor | None]] = []
    for result in results:
        own = _uses(graph, result, no_mask, outputs, doubts)
        uses += [(end, whole_if_one_class(per_label(live), end)) for end, live in own] or [(result, None)]
    return _settle(uses, outputs, doubts)


def _uses(
    graph: Graph, start: Node, no_mask: NoMask, outputs: Outputs, doubts: dict[str, Any]
) -> list[tuple[Node, Tensor]]:
    """Each last result that was made from ``start``, with the elements that count in it."""
    carried = _carried(graph, start)
    if not any(each not in carried for node in carried for each in node.operands if node is not start) and not any(
        node.name in ops.MOVES | {"setitem", "zero", "fill"} for node in carried if node is not start
    ):
        return []  # nothing came in that could be a mask
    used = {each for node in carried for each in node.operands}
    ranks = outputs.ranks()
    uses = []
    for end in (node for node in carried if node in ranks or (node not in used and not node.is_echo)):
        found = _coefficients(carried, start, end, no_mask)
        uses.append((end, found.values.nan_to_num(0.0) != 0))
        if found.lost_in is not None:
            doubts[_NOT_FOLLOWED.format(found.lost_in)] = True
    return uses


def _settle(uses: list[tuple[Node | None, Tensor | None]], outputs: Outputs, doubts: dict[str, Tensor | bool]) -> Mask:
    known = [live for _, live in uses if live is not None]
    if len(uses) == 1 or not known:
        return Mask(known[0] if known else None, doubts)
    masks = [torch.ones_like(known[0]) if live is None else live for _, live in uses]
    ranks = [0 if end is None else outputs.rank_of(end) for end, _ in uses]
    counted = reduce(torch.logical_or, (mask for mask, rank in zip(masks, ranks, strict=True) if rank == max(ranks)))
    taken = "the rows of the step's own loss" if ranks.count(max(ranks)) == 1 else "the rows that any of them has"
    return Mask(counted, {**doubts, _DISAGREE.format(taken): (torch.stack(masks) != counted).any()})


def weighted_in(call: LossCall) -> Tensor | None:
    """Where the call's own ``weight`` is not 0."""
    weight = call.arguments.get("weight")
    if weight is None or call.is_soft:
        return None
    if not call.is_binary:
        is_share = bool(call.nodes) and call.nodes["weight"].from_batch
        return None if is_share else (weight != 0)[call.target.long().clamp(0, len(weight) - 1)]
    factor = _fixed_factor(call.nodes["weight"], _no_mask_of(call)) if call.nodes else weight
    return None if factor is None else (factor != 0).expand(call.target.shape)


def _is_plain_mask(weight: Node) -> bool:
    """Whether a weight has a factor that is boolean, or that came in the batch."""
    factors = ancestors(weight, lambda node: node.operands if node.name in ops.KEEP_ORDER | ops.MOVES | {"mul"} else ())
    return any(node.dtype == torch.bool or (node.from_batch and not node.operands) for node in factors)


def _is_share(node: Node) -> bool:
    """Whether it is a float that depends on a count over the batch's rows."""
    return node.dtype.is_floating_point and any(
        each.from_batch
        and (
            each.name in ("bincount", "unique", "histc")
            or (each.name in _SUMS and each.argument(1, "dim") in (None, 0))
        )
        for each in ancestors(node, lambda each: each.operands)
    )


def _no_mask_of(call: LossCall) -> NoMask:
    core = core_of(call.nodes["input"])
    return cache(lambda node: node.learned or core in ancestors(node) or _is_share(node))


def _fixed_factor(node: Node, no_mask: NoMask) -> Tensor | None:
    """The value of ``node``, without the factors that are no mask."""
    if not no_mask(node):
        return node.value
    if node.name in ops.CASTS or node.name == "div":
        return _fixed_factor(node.operands[0], no_mask)
    if node.name != "mul":
        return None
    factors = [factor for each in node.operands if (factor := _fixed_factor(each, no_mask)) is not None]
    return None if not factors else factors[0] if len(factors) == 1 else factors[0] * factors[1]


def _carried(graph: Graph, start: Node) -> dict[Node, None]:
    """``start`` and what was made from it, in order. A comparison, as in hard example mining, ends the way."""
    carried = {start: None}
    for node in graph.nodes:
        if node.after_loss or node.after_meeting:
            operands = node.operands[:1] if node.name in ops.KEEP_ORDER else node.operands
            own = [each for each in operands if each in carried]
            if own and (node.dtype.is_floating_point or not own[0].dtype.is_floating_point):
                carried[node] = None
    return carried


def coefficients(graph: Graph, call: LossCall, end: Node) -> Coefficients:
    """How much each element of the call's result adds to the sum of ``end``."""
    core, start = core_of(call.nodes["input"]), call.nodes["result"]
    return _coefficients(_carried(graph, start), start, end, lambda node: node.learned or core in ancestors(node))


def _coefficients(carried: dict[Node, None], start: Node, end: Node, no_mask: NoMask) -> Coefficients:
    needed = set(
        ancestors(end, lambda node: () if node is start else [each for each in node.operands if each in carried])
    )
    with torch.inference_mode(False), torch.enable_grad():
        replay = _Replay(start, no_mask)
        for node in carried:
            if node in needed and node is not start:
                replay.values[node] = replay.repeat(node)
        total = replay.values.get(end, 0 * replay.ones).sum() + sum(replay.dead_ends)
        (gradient,) = torch.autograd.grad(total + 0 * replay.ones.sum(), replay.ones)
    return Coefficients(gradient, replay.is_linear and end in carried, replay.has_partial_sums, replay.lost_in)


class _Replay:
    def __init__(self, start: Node, no_mask: NoMask) -> None:
        self.ones = torch.ones(start.shape, dtype=torch.float32, device=start.device, requires_grad=True)
        self.is_linear, self.has_partial_sums = True, False
        self.lost_in: str | None = None
        self.dead_ends: list[Tensor] = []
        """The sums of what went into operations that cannot be repeated. All of it counts."""
        self.values = {start: self.ones}
        self._no_mask = no_mask

    def repeat(self, node: Node) -> Tensor:
        try:
            return self._repeat(node)
        except (RuntimeError, TypeError, IndexError):  # a form of the call that the stand-ins do not fit
            self.is_linear, self.lost_in = False, node.name
            return self._dead_end(node)

    def _repeat(self, node: Node) -> Tensor:
        name, carried = node.name, [self.values[each] for each in node.operands if each in self.values]
        fixed = [each for each in node.operands if each not in self.values]
        if name in ops.KEEP_ORDER:
            return carried[0].reshape(node.shape).to(node.device)
        if name in ("zero", "fill"):
            return self.ones.new_zeros(node.shape)
        if name == "write_to_view" and not fixed:
            return node.replay(lambda operand: self.values[operand])
        if name in ("mul", "and") and fixed:
            factor = _fixed_factor(fixed[0], self._no_mask)
            self.is_linear &= factor is not None and not self._no_mask(fixed[0])
            return (carried[0] if factor is None else carried[0] * factor.detach().float().clone()).expand(node.shape)
        is_scaling = name == "mul" or (name == "div" and node.operands[0] in self.values)
        is_data = name not in ops.MOVES | {"masked_fill"} or node.operands[0] in self.values
        is_data &= name != "where" or node.operands[0].dtype != torch.bool or node.operands[0] not in self.values
        if name == "setitem":  # as in `count[count == 0] = 1`, where the index says nothing of who counts
            index = node.args[1] if isinstance(node.args[1], tuple | list) else [node.args[1]]
            is_data = not any(isinstance(each, Node) and each in self.values for each in index)
        is_repeatable = all(each.value is not None and not self._no_mask(each) for each in fixed)
        is_one = len(carried) == 1 or (name == "setitem" and len(carried) == 2)
        if is_one and (is_scaling or name in _SELECTS) and is_data and is_repeatable:
            self.has_partial_sums |= name in _SUMS | _PRODUCTS
            return node.replay(lambda operand: self._operand(node, operand)).float()
        self.is_linear = False
        if name == "mul" and len(carried) == 2:
            return carried[0] * carried[1]
        if ops.is_elementwise(name):
            return sum(carried, self.ones.new_zeros(node.shape))
        if name in ops.JOINS:
            return node.replay(lambda operand: self.values.get(operand, self.ones.new_zeros(operand.shape)))
        if node.is_echo or any(each.from_batch and not self._no_mask(each) for each in fixed):
            self.lost_in = name
        return self._dead_end(node)

    def _dead_end(self, node: Node) -> Tensor:
        self.dead_ends += [self.values[each].sum() for each in node.operands if each in self.values]
        return self.ones.new_zeros(node.shape)

    def _operand(self, node: Node, operand: Node) -> Tensor:
        if operand in self.values:
            return self.values[operand].clone()  # the call may be in place
        assert operand.value is not None
        value = operand.value.detach().clone()  # a tensor of inference mode cannot be saved for the gradient
        is_written_to = node.name == "setitem" and operand is node.args[0]
        value = value.float() if value.is_floating_point() or node.name in _PRODUCTS or is_written_to else value
        return value.masked_fill(value == 0, 1) if node.name == "div" else value
