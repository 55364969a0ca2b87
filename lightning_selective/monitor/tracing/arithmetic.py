"""The facts of an elementwise result: what has become of a label, of scores, or of the terms of a loss."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.monitor.tracing.facts import ADJUSTED, SHIFTED, Facts, Form, Pairing, Scale
from lightning_selective.monitor.tracing.memory import Memory
from lightning_selective.monitor.tracing.moving import merged
from lightning_selective.monitor.tracing.operations import Call
from lightning_selective.monitor.tracing.trails import Trail, broadcast, is_unmasked

TESTS = ("eq", "ne", "gt", "ge", "lt", "le")
_INVERTED: dict[Form, Form] = {"same": "flipped", "scaled": "flipped", "flipped": "same", "is": "test"}
_SAME_SCALE = ("add", "sub", "rsub", "mul", "div", "neg", "clamp", "clip", "clamp_min", "clamp_max", "nan_to_num")
_NEW_SCALE: dict[tuple[str, Scale], Scale] = {
    ("exp", "log-probability"): "probability",
    ("log", "probability"): "log-probability",
}


def form_after(call: Call, facts: Facts) -> tuple[Form, float | None]:
    """The form of a label or a prediction after an operation that takes no other tensor."""
    name, number = call.name, call.number()
    is_plain = facts.form == "same"
    if name in TESTS and number is not None and is_plain:
        test = getattr(operator, name)
        if name == "eq":
            return "is", number
        return "validity" if test(0, number) == test(1, number) else "test", None
    if name in ("isnan", "isfinite"):
        return "validity", None
    if name == "invert" or (name, number) == ("rsub", 1):
        if facts.form == "validity" or (facts.form == "is" and facts.constant not in (0, 1)):
            return "validity", None
        return _INVERTED.get(facts.form, "other"), None
    is_product = name in ("mul", "div") and number is not None
    is_negated_label = not facts.layers and (name == "neg" or (is_product and (number or 0) < 0))
    if is_negated_label or (is_product and (number or 0) > 0):
        return "scaled" if is_plain else facts.form, facts.constant
    return "other", None


def of_labels(call: Call, memory: Memory) -> Facts:
    """No operand is learned."""
    output = call.outputs[0]
    labels = [(tensor, facts) for tensor, facts in call.operands if facts.trail is not None]
    tensor, first = labels[0]
    if len(call.operands) == 1 or call.number() is not None:
        form, constant = form_after(call, first)
        if form != "other":
            base = memory.hold(tensor) if first.form == "same" else first.base
            return first._replace(form=form, constant=constant, base=None if form == "same" else base)

    # The values come from the largest operands that are not masks.
    def rank(operand: tuple[Tensor, Facts]) -> tuple[int, bool]:
        return operand[0].numel(), operand[0].dtype != torch.bool

    tensor, first = max(labels, key=rank)
    data = [operand for operand in labels if rank(operand) == rank((tensor, first))]
    alike = [(tensor, facts.trail) for tensor, facts in data if facts.trail and facts.origins & first.origins]
    trail = broadcast(alike, output) if alike else Trail(output)
    result = merged([facts for _, facts in data], trail)._replace(values=object())
    is_validity = all(facts.form == "validity" for _, facts in labels) and output.dtype == torch.bool
    weights = [facts for tensor, facts in call.operands if tensor.dtype != torch.bool and facts.trail]
    return result._replace(
        columns=frozenset().union(*(facts.columns for _, facts in labels)),
        form="validity" if is_validity else "same",
        is_tally=all(facts.is_tally for facts in weights) if weights else result.is_tally,
    )


def of_scores(call: Call) -> Facts:
    """Some operands are learned, and none holds the terms of a pairing."""
    name, output, number = call.name, call.outputs[0], call.number()
    learned = [(tensor, facts) for tensor, facts in call.operands if facts.layers]
    others = [(tensor, facts) for tensor, facts in call.operands if not facts.layers]
    tensor, first = max(learned, key=lambda operand: operand[0].numel())
    whole = [facts for tensor, facts in learned if tensor.numel() == output.numel()]
    is_shared = first.trail is not None and all(facts.trail is first.trail for facts in whole)
    kept, selector = mask_in(call, tensor) if len(learned) == 1 and others else (None, None)
    if not is_shared or first.trail is None:
        trail = Trail(output)
    else:
        trail = broadcast([(tensor, first.trail)], output, kept)
    result = merged([facts for _, facts in call.operands], trail)

    scale: Any = _NEW_SCALE.get((name, first.scale))
    if name in (*_SAME_SCALE, "masked_fill", "where", "dropout") and output.is_floating_point():
        scale = first.scale if len(whole) < 2 else result.scale
        if name in ("mul", "div") and len(whole) > 1 and scale != "probability":
            scale = None

    adjusted = result.adjusted
    fixed = [each for each, _ in others if not isinstance(each, nn.Parameter)]
    if name in ("add", "sub", "mul", "div") and any(each.numel() > 1 for each in fixed):
        adjusted = ADJUSTED
    elif name in ("add", "sub") and (fixed if number is None else abs(number) > 1e-3):
        adjusted = max(adjusted, SHIFTED)
    result = result._replace(scale=scale, adjusted=adjusted)
    if selector is not None:
        result = result._replace(selectors=(*first.selectors, selector))

    if not is_shared or any(facts.source is not first.source for _, facts in learned):
        return result
    if kept is not None or (first.source is not None and name in ("log", "exp") and not first.source.is_decided):
        return result._replace(source=first.source, form=first.form, constant=first.constant)
    if len(call.operands) == 1 or number is not None:
        form, constant = form_after(call, first)
        return result._replace(source=first.source, form=form, constant=constant)
    return result._replace(source=first.source, form="other")


def mask_in(call: Call, data: Tensor) -> tuple[Tensor | None, Facts | None]:
    """If the operation masks ``data`` by a tensor that is not learned: what it keeps, and the facts of that mask."""
    mask, facts, is_inverted = _mask_operand(call, data)
    if mask is None or facts.layers or not mask.ndim or (mask.numel() == 1 and data.numel() > 1):
        return None, None
    if is_inverted:
        return mask == 0, facts._replace(form="test" if facts.form == "is" else facts.form)
    return mask != 0, facts


def _mask_operand(call: Call, data: Tensor) -> tuple[Tensor | None, Facts, bool]:
    others = [(tensor, facts) for tensor, facts in call.operands if tensor is not data]
    if call.name == "where":
        is_method = call.func is Tensor.where
        mask, facts = call.operands[1 if is_method else 0]
        return None if mask is data else mask, facts, call.args[0 if is_method else 1] is not data
    if call.name in ("mul", "and", "or", "masked_fill") and others:
        return *others[0], call.name in ("or", "masked_fill")
    return None, Facts(), False


def is_breakdown(mask: Facts, pairing: Pairing, group_columns: frozenset[int]) -> bool:
    """Whether a mask picks out one class, one group or the hard rows, and does not just leave out unlabelled rows."""
    label = pairing.label
    if mask.layers or (mask.is_tally and mask.columns & label.origins):
        return True
    if mask.values is label.values and mask.values is not None:
        return mask.form == "is" or (pairing.scores.classes == 2 and mask.form != "validity")
    return mask.form == "is" and is_by_group(mask, pairing, group_columns)


def is_by_group(mask: Facts, pairing: Pairing, group_columns: frozenset[int]) -> bool:
    """Whether a mask picks some of the groups. The other rows then count only if another figure has them."""
    return bool(mask.columns) and mask.columns <= group_columns - pairing.label.origins


def of_terms(call: Call, group_columns: frozenset[int]) -> Facts:
    """Some operands hold the terms of a pairing."""
    output = call.outputs[0]
    terms = [(tensor, facts) for tensor, facts in call.operands if facts.pairings]
    pairings = frozenset().union(*(facts.pairings for _, facts in terms))
    learned = [(tensor, facts) for tensor, facts in call.operands if facts.layers]
    kept, selector = mask_in(call, terms[0][0]) if len(terms) == 1 else (None, None)
    if selector is not None and all(is_breakdown(selector, pairing, group_columns) for pairing in pairings):
        for pairing in pairings:
            pairing.drops_invalid |= selector.values is pairing.label.values
        kept = selector = None
    if call.name == "mul" and len(learned) == 2:  # a focal factor may be exactly 0, so only its own mask counts
        for tensor, facts in learned:
            if facts.selectors and facts.trail is not None:
                unmasked = is_unmasked(facts.trail).view(tensor.shape)
                kept, selector = unmasked if kept is None else kept & unmasked, facts.selectors[-1]
    trail = broadcast([(tensor, facts.trail or Trail(tensor)) for tensor, facts in terms], output, kept)
    result = merged([facts for _, facts in call.operands], trail)
    selectors = max((facts.selectors for _, facts in terms), key=len)
    is_weighting = call.name in ("mul", "div", "masked_fill", "where") and len(learned) == 1
    return result._replace(
        scale=None,
        pairings=pairings,
        selectors=selectors if selector is None else (*selectors, selector),
        is_linear=is_weighting and terms[0][1].is_linear,
    )
