"""Which elements of a loss count?

Whatever a step does to an unreduced loss is repeated on a tensor of ones. The gradient then gives each element's
coefficient, and a coefficient of 0 is a mask. A factor that depends on the model, as in a focal loss, is no mask even
where it is 0, so it is skipped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture import ops
from lightning_selective.capture.graph import Graph, Node, ancestors
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.scores import core_of

_SUMS = frozenset(("sum", "nansum", "mean", "nanmean"))
_SELECTS = ops.MOVES | _SUMS | {"where", "masked_fill", "setitem", "dot", "matmul"}


class Coefficients(NamedTuple):
    values: Tensor
    is_linear: bool
    """Whether the result is exactly the sum of the elements times ``values``."""
    has_partial_sums: bool


def is_full_sum(node: Node) -> bool:
    return node.after_loss and node.name in _SUMS and not node.shape and bool(node.operands[0].shape)


def unmasked(graph: Graph, call: LossCall) -> Tensor | None:
    """Boolean, shaped like the unreduced loss: which elements count. None if all do."""
    counted = weighted_in(call)
    if call.reduction == "none" and call.nodes:
        after = [node for node in graph.nodes if node.after_loss]
        used = {operand for node in after for operand in node.operands}
        if ends := [node for node in after if node not in used and call.nodes["result"] in ancestors(node)]:
            is_live = coefficients(call, ends).values.nan_to_num(0.0) != 0
            counted = is_live if counted is None else counted & is_live
    return counted


def weighted_in(call: LossCall) -> Tensor | None:
    """Where the call's own ``weight`` is not 0."""
    weight = call.arguments.get("weight")
    if weight is None or call.is_soft:
        return None
    if not call.is_binary:
        return (weight != 0)[call.target.long().clamp(0, len(weight) - 1)]
    factor = _fixed_factor(call.nodes["weight"], _model_test(call)) if call.nodes else weight
    return None if factor is None else (factor != 0).expand(call.target.shape)


def _model_test(call: LossCall) -> Callable[[Node], bool]:
    core = core_of(call.nodes["input"])
    return lambda node: node.learned or core in ancestors(node)


def _fixed_factor(node: Node, is_from_model: Callable[[Node], bool]) -> Tensor | None:
    """The value of ``node``, without any factors that depend on the model."""
    if not is_from_model(node):
        return node.value
    if node.name in ops.CASTS:
        return _fixed_factor(node.operands[0], is_from_model)
    if node.name != "mul":
        return None
    factors = [factor for each in node.operands if (factor := _fixed_factor(each, is_from_model)) is not None]
    return None if not factors else factors[0] if len(factors) == 1 else factors[0] * factors[1]


def coefficients(call: LossCall, ends: list[Node]) -> Coefficients:
    """How much each element of the call's result adds to the sum of ``ends``."""
    with torch.inference_mode(False), torch.enable_grad():
        replay = _Replay(call)
        total = sum(replay.value_of(end).sum() for end in ends) + sum(replay.dead_ends)
        (gradient,) = torch.autograd.grad(total + 0 * replay.ones.sum(), replay.ones)
    return Coefficients(gradient, replay.is_linear, replay.has_partial_sums)


class _Replay:
    def __init__(self, call: LossCall) -> None:
        start = call.nodes["result"]
        self.ones = torch.ones(start.shape, dtype=torch.float32, device=start.device, requires_grad=True)
        self.is_linear, self.has_partial_sums = True, False
        self.dead_ends: list[Tensor] = []
        """The sums of what went into operations that cannot be repeated. All of it counts."""
        self._values = {start: self.ones}
        self._is_from_model = _model_test(call)

    def value_of(self, node: Node) -> Tensor:
        if node not in self._values:
            self._values[node] = self._repeat(node)
        return self._values[node]

    def _repeat(self, node: Node) -> Tensor:
        carried = [self.value_of(each) for each in node.operands if each.after_loss]
        fixed = [each for each in node.operands if not each.after_loss]
        if not carried:  # the result of another loss call
            return self.ones.new_zeros(node.shape)
        if node.name in ops.KEEP_ORDER:
            return carried[0].reshape(node.shape)
        if node.name == "mul" and fixed and self._is_from_model(fixed[0]):
            factor = _fixed_factor(fixed[0], self._is_from_model)
            self.is_linear = False
            return (carried[0] if factor is None else carried[0] * factor.clone()).expand(node.shape)
        is_scaling = node.name == "mul" or (node.name == "div" and node.operands[0].after_loss)
        if len(carried) == 1 and (is_scaling or node.name in _SELECTS) and not any(map(self._is_from_model, fixed)):
            self.has_partial_sums |= node.name in _SUMS
            return node.replay(lambda operand: self._operand(node, operand)).float()
        self.is_linear = False
        if node.name == "mul" and len(carried) == 2:
            return carried[0] * carried[1]
        if ops.is_elementwise(node.name):
            return sum(carried, self.ones.new_zeros(node.shape))
        self.dead_ends += [value.sum() for value in carried]
        return self.ones.new_zeros(node.shape)

    def _operand(self, node: Node, operand: Node) -> Tensor:
        if operand.after_loss:
            return self.value_of(operand).clone()  # the call may be in place
        assert operand.value is not None
        value = operand.value.detach().clone()  # a tensor of inference mode cannot be saved for the gradient
        value = value.float() if value.is_floating_point() else value
        return value.masked_fill(value == 0, 1) if node.name == "div" else value
