"""Are these scores the model's plain prediction? The operations after its last layer tell."""

from collections.abc import Iterator, Sequence
from types import CodeType

import torch

from lightning_selective.capture import ops
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.nodes import Node, ancestors, data_operands

USES_TARGET = "the scores depend on the target, as with the margin of ArcFace"
ADDED_PRIOR = "something is added to the model's output on its way to the loss, as with a class prior"
PROBABILITIES = 'the "logits" are probabilities: the model ends in a sigmoid or softmax. Pass them as "probabilities"'
ANOTHER_HEAD = "the step also compares other scores with the target, as it would if this were an auxiliary head"
HAND_WRITTEN = "it applies log_softmax to other scores too, as a second head with a loss of its own does"
FOCAL = "it is not on log-probabilities, as in a focal loss"


def is_layer(node: Node) -> bool:
    return node.name in ops.PRODUCTS and node.learned


def tail_of(scores: Node) -> list[Node]:
    """The nodes from ``scores`` back to the last layers, those included."""
    return list(ancestors(scores, lambda node: () if is_layer(node) else data_operands(node)))


def unmoved(node: Node) -> Node:
    while node.operands and node.name != "embedding" and (node.name in ops.KEEP_ORDER or node.name in ops.MOVES):
        node = node.operands[0]
    return node


def core_of(scores: Node) -> Node:
    """What ``scores`` were before the steps that change no prediction, such as a softmax or a temperature."""
    node = unmoved(scores)
    while (
        node.name in ops.NORMALISERS
        or node.name in ("log", "div", "clamp")
        or (node.name == "mul" and len(node.operands) == 1)
    ):
        node = unmoved(node.operands[0])
    return node


def uses_target(tail: list[Node], sources: Sequence[Node]) -> bool:
    """Whether the target's values reach the scores, directly or through a table such as each class's margin."""
    others = [node for node in tail if node not in sources and (is_layer(node) or (not node.operands and node.shape))]
    keys = (
        node.operands[-1] for node in tail if node.name in ops.PICKS and len(node.operands) == 2 and not node.learned
    )
    looked_up = [each for key in keys if key.dtype != torch.bool for each in ancestors(key)] if tail[0].learned else []
    return bool(others) and any(node in sources for node in tail + looked_up)


def has_added_prior(tail: list[Node], forwards: Sequence[CodeType], is_single_score: bool) -> bool:
    """A sum inside a ``forward`` that has returned is part of the model. One outside it was made for the loss."""
    on_path = [node for node in tail if node.learned] or tail
    for node in on_path:
        if node.name not in ("add", "sub") or (node.forward is not None and node.forward not in forwards):
            continue
        if len(node.operands) == 1:
            constant = node.argument(1, "other")
            if is_single_score and isinstance(constant, int | float) and abs(constant) > 1e-3:
                return True
        for operand in node.operands if len(node.operands) > 1 else ():
            is_fixed = not operand.learned and (node.learned or operand.shape != node.shape)
            if is_fixed and (is_single_score or operand.shape.numel() > 1) and _is_small_or_seen(operand, node):
                return True
    return False


def _is_small_or_seen(operand: Node, node: Node) -> bool:
    """False for what may be another model's logits, made in code that could not be watched."""
    roots = (each for each in ancestors(operand) if not each.operands)
    return not any(root.shape == node.shape and root.dtype.is_floating_point for root in roots)


def ends_in_probabilities(scores: Node) -> bool:
    return unmoved(scores).name in ("sigmoid", "softmax")


def is_reweighted(tail: list[Node]) -> bool:
    """Whether log-probabilities were multiplied element by element, which is no longer a prediction."""
    products = (node for node in tail if node.name == "mul" and len(node.operands) == 2)
    return any(
        all(each.shape == node.shape for each in node.operands)
        and any(unmoved(each).name == "log_softmax" for each in node.operands)
        for node in products
    )


def other_heads(graph: Graph, scores: Node, sources: Sequence[Node], classes: int) -> Iterator[Node]:
    """The tensors that meet the target although they come from other scores of the same width."""
    core = core_of(scores)
    of_target, of_scores = set(sources), {core}
    meetings = []
    for node in graph.nodes:
        if not of_scores.isdisjoint(node.operands):
            of_scores.add(node)
        elif not of_target.isdisjoint(node.operands):
            others = [each for each in node.operands if each not in of_target and (each.learned or len(each.shape) > 1)]
            if others and not (node.name in ops.PICKS and _picks_rows(node, of_target)):
                meetings += [(node, other) for other in others]
            if not node.learned:
                of_target.add(node)
    if not meetings:
        return
    before = set(ancestors(scores, lambda node: node.operands))
    widths = {1, 2} if classes == 2 else {classes}
    for node, other in meetings:
        heads = (each for each in tail_of(other) if is_layer(each) or (not each.operands and not each.learned))
        if node not in before and any(_is_head(each, widths, core) for each in heads):
            yield other


def _is_head(node: Node, widths: set[int], core: Node) -> bool:
    is_output = node.dtype.is_floating_point and len(node.shape) > 1 and node.shape[0] == core.shape[0]
    return is_output and bool({node.shape[1], node.shape[-1]} & widths) and (is_layer(node) or not core.learned)


def _picks_rows(node: Node, of_target: set[Node]) -> bool:
    """As ``other[target != -100]`` does, which compares nothing."""
    return node.operands[0] not in of_target and all(each.dtype == torch.bool for each in node.operands[1:])


def is_log_softmax(node: Node) -> bool:
    return any(each.name == "log_softmax" for each in tail_of(node))
