"""The scores and the target of a step that has no loss call of torch's: a metric, or a loss written by hand.

The scores are what a softmax, sigmoid or argmax was taken of. A trail numbers their predictions, and follows them to
the place where they meet the target. So each element of the target finds its own prediction, however both have moved.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture import decisions, ops, scores
from lightning_selective.capture.layouts import Flat
from lightning_selective.capture.nodes import Meeting, Node, ancestors, data_operands
from lightning_selective.capture.trail import IN_ORDER, Numbers, Trail, agreed, in_order
from lightning_selective.functional.options import InputType

_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")


class Kind(IntEnum):
    """How a meeting holds the class. The higher, the less it leaves open."""

    ARITHMETIC = 1
    """As in ``y * log(p)``, where only the other meetings tell ``y`` from ``1 - y``."""
    ONE_HOT = 2
    CLASS = 3
    """The target is compared with the predicted class, or picks its own class's probability."""


class Sighting(NamedTuple):
    """A meeting whose shapes fit those of a prediction and its target."""

    meeting: Meeting
    kind: Kind
    decision: Node
    scores: Node
    input_type: InputType
    axis: int | None = None
    """Of a one-hot target's classes."""


class Met(NamedTuple):
    flat: Flat
    target: Node
    counted: Tensor | None
    untraced: Tensor | None
    picked: Tensor | None
    """Each prediction's place among all the scores, unless they are in order."""


def sight(meeting: Meeting) -> Sighting | None:
    result, prediction, target, _ = meeting
    decision = prediction.decision
    assert decision is not None
    given, input_type = _scores_of(decision)
    classes, axis = decisions.width(decision), None
    if given.value is None or target.value is None:
        return None
    if result.name in ops.PICKS:
        kind = Kind.CLASS
    elif not _lines_up(target, prediction, decision):
        return None
    elif decisions.is_hard(decision) and not _is_one_hot(prediction):
        is_recoded = any(each.name in _COMPARISONS and each is not decision for each in _path(prediction))
        kind = Kind.CLASS if result.name in ("eq", "ne") and not is_recoded else Kind.ARITHMETIC
    elif classes is None or any(map(_takes_one_class, _path(prediction))):
        kind = Kind.ARITHMETIC
    elif (axis := _class_axis(prediction, decision, classes)) is not None:
        kind = Kind.ONE_HOT
    else:
        return None
    return Sighting(meeting, kind, decision, given, input_type, axis)


def _scores_of(decision: Node) -> tuple[Node, InputType]:
    """The logits if they are known, as probabilities have lost the digits that rank sure predictions."""
    given = inner = decision.operands[0]
    if not decisions.is_hard(decision):
        return given, "logits"
    while inner.name in ops.KEEP_ORDER | {"exp"}:
        inner = inner.operands[0]
    is_binary = decisions.class_dim(decision) is None
    is_alike = inner.name == "sigmoid" or (not is_binary and inner.decision is inner and inner.shape == given.shape)
    if inner.name in ops.NORMALISERS and is_alike and inner.operands[0].value is not None:
        return inner.operands[0], "logits"
    names = {each.name for each in scores.tail_of(given)}
    has_cut = is_binary and bool(decision.name == "round" or decision.argument(1, "other"))
    is_normalised = bool(names & {"softmax", "sigmoid"}) and not names & {"log", "logit", "log_softmax"}
    return given, "probabilities" if has_cut or is_normalised else "logits"


def _path(prediction: Node) -> list[Node]:
    """From ``prediction`` back to its decision."""
    walk = ancestors(prediction, lambda node: () if node.decision is node else data_operands(node))
    return [node for node in walk if node.decision is not None]


def _lines_up(target: Node, prediction: Node, decision: Node) -> bool:
    if decision.name == "topk":
        return len(target.shape) == len(prediction.shape) or target.shape == prediction.shape[1:]
    return [size for size in target.shape if size != 1] == [size for size in prediction.shape if size != 1] and (
        torch.broadcast_shapes(target.shape, prediction.shape).numel() == target.shape.numel()
    )


def _is_one_hot(prediction: Node) -> bool:
    return any(each.name in ("one_hot", "scatter") for each in _path(prediction))


def _takes_one_class(node: Node) -> bool:
    keys = node.argument(1) if node.name == "getitem" else None
    return node.name in ("select", "unbind") or (isinstance(keys, tuple) and any(type(key) is int for key in keys[1:]))


def _class_axis(prediction: Node, decision: Node, classes: int) -> int | None:
    """If it is the wrong one of two as long, the trail shows that it mixes predictions."""
    axes = [axis for axis, size in enumerate(prediction.shape) if size == classes]
    usual = len(prediction.shape) - 1 if _is_one_hot(prediction) else decisions.class_dim(decision)
    return None if not axes or len(prediction.shape) < 2 else usual if usual in axes else axes[-1]


def is_mask(sighting: Sighting, others: Sequence[Sighting]) -> bool:
    """Whether its tensor multiplies the prediction on the way to another meeting, and the target of that one too."""
    return any(sighting.meeting.result is node for other in others for node in _masks_of(other))


def _masks_of(sighting: Sighting) -> list[Node]:
    """The products on the prediction's way whose other factor multiplies the target too."""
    products = [node for node in _path(sighting.meeting.prediction) if node.name == "mul" and len(node.operands) == 2]
    if not products:
        return []
    factors = {
        scores.unmoved(each)
        for node in ancestors(sighting.meeting.target)
        if node.name == "mul" and len(node.operands) == 2
        for each in node.operands
    }
    return [node for node in products if any(scores.unmoved(each) in factors for each in node.operands)]


def read(sighting: Sighting, others: Sequence[Sighting], labels: int | None) -> Met:
    """``others`` are the further meetings of the same scores with the same tensor of the batch."""
    (result, prediction, _, _), decision = sighting.meeting, sighting.decision
    target = _label_of(sighting, others)
    assert sighting.scores.value is not None and target.value is not None
    given, dim = sighting.scores.value.detach(), decisions.class_dim(decision)
    given = given.reshape(decision.operands[0].shape)
    rows = given.reshape(-1) if dim is None else given.movedim(dim, -1).reshape(-1, given.shape[dim])
    label, counted, axis = target.value.detach(), None, sighting.axis
    for product in _masks_of(sighting):
        mask = next(each.value for each in product.operands if each.decision is None)
        if mask is not None:
            counted = mask.expand(prediction.shape) != 0
    if axis is not None:
        shares = label.view(prediction.shape)
        shares = shares.abs() if shares.is_floating_point() else shares.byte()  # the loss's minus sign may be on them
        label, counted = shares.argmax(axis), shares.amax(axis) > 0
        axis += len(target.shape) - len(prediction.shape)

    numbers = _numbers(sighting, result if result.name in ops.PICKS else prediction, len(rows), target)
    picked = untraced = None
    if isinstance(numbers, Tensor) or label.numel() != len(rows):
        numbers = numbers if isinstance(numbers, Tensor) else label.new_zeros(label.numel(), dtype=torch.int64)
        picked, untraced = (numbers - 1).clamp_min(0), numbers <= 0
    rows = rows.clone() if picked is None else rows[picked]
    if dim is not None and label.is_floating_point():
        label = torch.where(label == label.round(), label, -1).long()
    if labels is None or dim is not None:
        return Met(Flat(rows, label.reshape(-1).clone(), axis, dim), target, counted, untraced, picked)
    return Met(Flat(rows.view(label.shape), label.clone()), target, counted, untraced, picked)


def _label_of(sighting: Sighting, others: Sequence[Sighting]) -> Node:
    """The target before it was repeated, or turned into ``1 - y`` or ``y == 2`` for this one meeting."""
    node = sighting.meeting.target
    if node.name in ("expand", "expand_as") and sighting.decision.name == "topk" and node.value is not None:
        node.operands[0].value = node.value[tuple(slice(1 if step == 0 else None) for step in node.value.stride())]
        return node.operands[0]
    if sighting.kind is not Kind.ARITHMETIC:
        return node
    lineages = [set(ancestors(other.meeting.target)) for other in others]
    codings = [node]
    while decisions.relabels(codings[-1]) and codings[-1].operands[0].value is not None:
        codings.append(codings[-1].operands[0])

    def is_for_one_use(node: Node) -> bool:
        classes = decisions.width(sighting.decision) or 0
        picks_class = node.name == "eq" and (classes > 2 or (classes == 2 and node.argument(1, "other") == 0))
        return picks_class or node.name in ("mul", "rsub") or any(node not in lineage for lineage in lineages)

    return codings[max((at + 1 for at, each in enumerate(codings[:-1]) if is_for_one_use(each)), default=0)]


def _numbers(sighting: Sighting, met: Node, size: int, target: Node) -> Numbers:
    """For each of the target's labels, the number of its prediction."""
    decision, dim = sighting.decision, decisions.class_dim(sighting.decision)

    def seed(node: Node) -> Numbers:
        if node is not decision:
            if node.decision is None and node is not met:
                return None
            raise KeyError(node)
        if dim is None or node.shape.numel() == size or dim == len(node.shape) - 1:
            return IN_ORDER
        shape = [1 if axis == dim else length for axis, length in enumerate(node.shape)]
        return in_order(size, size, node.device).view(shape).expand(node.shape)

    trail = Trail(size, seed)
    if trail.follow(met) is None:
        return torch.zeros(target.shape.numel(), dtype=torch.int64, device=met.device)
    if decision.name != "topk" or met.shape.numel() == target.shape.numel():
        return trail.per_prediction(met, sighting.axis)
    padded = (1,) * (len(met.shape) - len(target.shape)) + tuple(target.shape)
    return agreed(trail.spelled_out(met), [axis for axis, length in enumerate(padded) if length == 1]).reshape(-1)


def holds_classes(sighting: Sighting, met: Met, sources: Sequence[Tensor]) -> bool:
    """False for a regression, or a contrastive loss. This reads the values, so it waits for the device."""

    def is_whole(values: Tensor, most: float = torch.inf) -> bool:
        values = values.float().nan_to_num(0.0)
        return bool(((values == values.round()) & (values <= most)).all())

    if met.untraced is not None and bool(met.untraced.any()):
        return False
    if sighting.axis is not None:
        sums = sighting.meeting.target.value.float().abs().view(sighting.meeting.prediction.shape).sum(sighting.axis)  # type: ignore[union-attr]
        return bool((((sums - 1).abs() < 0.2) | (sums == 0)).all())
    if sighting.kind is Kind.ARITHMETIC and _is_about_one_class(met.target, decisions.width(sighting.decision)):
        return False
    is_normalised = sighting.input_type != "logits" or sighting.scores is not sighting.decision.operands[0]
    is_classifier = is_normalised or not decisions.is_hard(sighting.decision) or met.flat.scores_dim is not None
    if is_whole(met.flat.target) and (is_classifier or all(map(is_whole, sources))):
        return True
    return all(is_whole(each, 1) for each in sources)


def _is_about_one_class(target: Node, classes: int | None) -> bool:
    """Whether it only says yes or no to one of the classes, as a column of a one-hot target does."""
    if classes is None:
        return False
    way = list(ancestors(target))
    if any(_takes_one_class(each) and classes in each.operands[0].shape[1:] for each in way):
        return True
    return classes > 2 and any(each.dtype == torch.bool for each in way)


def may_be_flipped(sighting: Sighting, target: Node) -> bool:
    """Whether the step turned its target around, where only ``==`` would show that this is what it means to predict."""
    if sighting.kind is Kind.CLASS and sighting.meeting.result.name != "ne":
        return False
    codings = ancestors(target, lambda node: data_operands(node) if len(data_operands(node)) == 1 else ())
    return any(
        each.name in ("invert", "logical_not", "rsub", "lt", "le")
        or (each.name in ("eq", "ne") and each.argument(1, "other") == int(each.name == "ne"))
        for each in codings
    )
