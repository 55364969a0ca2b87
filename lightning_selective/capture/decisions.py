"""While a step runs: which tensors are predictions, and where one meets something from the batch."""

import torch

from lightning_selective.capture import ops
from lightning_selective.capture.nodes import Node, data_operands

NAMES = ops.SOFT_DECISIONS | ops.HARD_DECISIONS
RELABELS = ops.CASTS | {"eq", "ne", "mul", "rsub", "invert", "logical_not"}
"""What a step does to a target in order to use it, such as ``1 - y`` and ``y == 2``."""
_PER_CLASS = frozenset(("softmax", "log_softmax", "argmax", "max", "topk"))
_KEEPS_ROWS = ops.KEEP_ORDER | ops.MOVES


def may_be_scores(node: Node) -> bool:
    """What is not from the batch may have come from a compiled network. ``sigmoid(-z)`` favours the other class."""
    is_output = (node.learned or not node.from_batch) and not node.after_loss and not node.after_meeting
    return is_output and node.dtype.is_floating_point and node.name != "neg"


def is_decision(node: Node) -> bool:
    if len(node.operands) != 1 or not may_be_scores(node.operands[0]):
        return False
    if node.name not in _PER_CLASS:
        return True
    dim = class_dim(node)
    return dim is not None and node.operands[0].shape[dim] > 1 and node.output in (None, 1)


def class_dim(decision: Node) -> int | None:
    """Where the scores have their classes. None if each score is a yes or no of its own."""
    dims = len(decision.operands[0].shape)
    if decision.name not in _PER_CLASS or not dims:
        return None
    dim = decision.argument(2 if decision.name == "topk" else 1, "dim", "axis")
    if dim is None:
        return None if decision.name in ("argmax", "max") else dims - 1
    return dim % dims


def width(decision: Node) -> int | None:
    dim = class_dim(decision)
    return None if dim is None else decision.operands[0].shape[dim]


def relabels(node: Node) -> bool:
    """Whether ``node`` is its first operand in another coding."""
    return node.name in RELABELS and len(data_operands(node)) == 1


def is_hard(decision: Node) -> bool:
    return decision.name in ops.HARD_DECISIONS


def passed_on(node: Node) -> Node | None:
    """The decision of which ``node`` is still a form. A product may be with a mask, so it is one after a meeting."""
    if node.name in ops.REDUCTIONS or (node.after_meeting and node.name not in _KEEPS_ROWS | {"mul"}):
        return None
    if node.name in ops.PICKS and who_meets(node):
        return None
    carriers = node.operands[:1] if node.name in _KEEPS_ROWS else node.operands
    found = [each.decision for each in carriers if each.decision is not None]
    return found[0] if len({each.operands[0] for each in found}) == 1 else None


def who_meets(node: Node) -> tuple[Node, Node] | None:
    """The prediction and the tensor from the batch, if this operation takes the one for the other's class."""
    predictions = [each for each in node.operands if each.decision is not None]
    targets = [each for each in node.operands if each.from_batch and not each.learned and each.decision is None]
    if not predictions or not targets or node.name in ops.KEEP_ORDER | ops.WRITES | ops.JOINS | {"masked_fill"}:
        return None
    prediction, target = predictions[0], targets[-1]
    if node.name in ops.MOVES:
        return (prediction, target) if prediction is node.operands[0] and _picks_the_class(node, target) else None
    if node.name == "where" and len(predictions) < 2:
        return None
    return prediction, target


def _picks_the_class(node: Node, index: Node) -> bool:
    """As ``p.gather(1, y[:, None])`` and ``p[arange(n), y]`` do, and ``p[rows]`` does not."""
    prediction = node.operands[0]
    assert prediction.decision is not None
    if is_hard(prediction.decision) or index.dtype == torch.bool or len(prediction.shape) < 2:
        return False
    if node.name in ("gather", "take_along_dim"):
        dim = node.argument(1 if node.name == "gather" else 2, "dim")
        return dim is not None and prediction.shape[dim] == width(prediction.decision) and index.shape[dim] == 1
    keys = node.argument(1)
    is_last_key = node.name == "getitem" and isinstance(keys, tuple) and keys[-1] is index
    return is_last_key and node.shape == index.shape and prediction.shape[-1] == width(prediction.decision)
