"""Works out the facts of a call's result from those of its operands."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_selective.monitor.tracing.facts import ADJUSTED, SHIFTED, Facts, Memory
from lightning_selective.monitor.tracing.operations import SORTS, TESTS, Call, Operand, tensors_among
from lightning_selective.monitor.tracing.trails import Trail, broadcast, is_unmasked

_INVERTED = {"same": "flipped", "scaled": "flipped", "flipped": "same", "is": "test"}
_NEW_SCALE: Any = {("exp", "log-probability"): "probability", ("log", "probability"): "log-probability"}
_WEIGHTING = ("mul", "div", "masked_fill", "where")
_KEEPS_SCALE = (*_WEIGHTING, "add", "sub", "rsub", "neg", "clamp", "clip", "clamp_min", "clamp_max", "nan_to_num")
_AVERAGES = ("mean", "sum", "interpolate", "batch_norm", "avg_pool2d", "adaptive_avg_pool2d")


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return frozenset().union(*sets)


def merged(parts: list[Facts], trail: Trail) -> Facts:
    """Return the facts of a new value that is made of these parts."""
    facts = Facts(trail, _union(part.columns for part in parts), max((part.selectors for part in parts), key=len))
    learned = [part for part in parts if part.layers]
    if not learned:
        return facts._replace(
            origins=_union(part.origins for part in parts),
            values=trail,
            is_one_hot=any(part.is_one_hot for part in parts),
            may_be_reversed=any(part.may_be_reversed for part in parts),
            is_tally=all(part.is_tally for part in parts if part.origins),
        )
    return facts._replace(
        layers=_union(part.layers for part in learned),
        scale=learned[0].scale if len({part.scale for part in learned}) == 1 else None,
        adjusted=max(part.adjusted for part in learned),
        width=max(part.width for part in learned),
    )


def opaque(call: Call, output: Tensor) -> Facts:
    """Handle a function whose elements cannot be followed. The resizing of a label is the one exception."""
    tensor, first = call.operands[0]
    if call.name == "interpolate" and first.origins:
        size = output.shape[2:]
        return _moved(first, tensor, output, lambda numbers: nn.functional.interpolate(numbers.float(), size).int())
    facts = merged(call.parts, Trail(output))
    scale = facts.scale if call.name in _AVERAGES else None
    return facts._replace(scale=scale, is_tally=facts.is_tally or call.name in ("bincount", "unique", "histc"))


# Functions that move elements. What a trail remembers must not refer to the step's tensors, or they would stay alive.


def cast(call: Call) -> Facts:
    """Keep the facts, unless the cast rounds scores or merges predicted classes."""
    tensor, facts = call.operands[0]
    if facts.is_decided:
        becomes_boolean = call.output.dtype == torch.bool != tensor.dtype
        is_changed = becomes_boolean and facts.form == "same" and facts.source.classes > 2
    else:
        is_changed = facts.source and tensor.is_floating_point() and not call.output.is_floating_point()
    return facts._replace(source=None) if is_changed else facts


def _moved(facts: Facts, tensor: Tensor, output: Tensor, rearrange: Any, drops: bool = False) -> Facts:
    """Return the facts of ``output``, which is ``rearrange(tensor)``."""
    shape, trail = tensor.shape, Trail(output)
    if facts.trail:
        trail = Trail(output, [facts.trail], lambda numbers: rearrange(numbers.reshape(shape)), drops)
    return facts._replace(trail=trail, base=None)


def move(call: Call, position: int) -> Facts:
    """Handle the output at ``position`` of a function that takes its elements from its first operand."""
    (tensor, facts), output = call.operands[0], call.outputs[position]
    func, args, kwargs, shape = call.func, call.args[1:], call.kwargs, output.shape
    selectors = call.parts[1:]
    if call.name in ("expand", "expand_as", "broadcast_to"):
        return _moved(facts, tensor, output, lambda numbers: numbers.expand(shape))
    if call.name == "one_hot":
        return look_up(facts, tensor, output)._replace(is_one_hot=True, may_be_reversed=False)
    if call.name == "pad":
        args, kwargs = (call.argument(1, "pad"),), {}
    if selectors:  # the step may go on to change its indices
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
    index = args[0] if call.name == "getitem" else None

    def rearrange(numbers: Tensor) -> Tensor:
        if isinstance(index, Tensor) and index.dtype == torch.bool and not index.is_cpu:
            # Indexing by the mask would synchronise with the device to learn the size of the result, which is known.
            places = index.flatten().byte().argsort(descending=True, stable=True)[: shape[0]]
            return numbers.reshape(index.numel(), -1)[places]
        return tensors_among(func(numbers, *args, **kwargs))[position]

    shrinks = output.numel() < tensor.numel()
    moved = _moved(facts, tensor, output, rearrange, drops=shrinks or bool(selectors))
    if not selectors:
        return _narrowed(moved, tensor, output)
    return moved._replace(selectors=(*facts.selectors, *selectors)) if shrinks else moved


def _narrowed(facts: Facts, tensor: Tensor, output: Tensor) -> Facts:
    """Reduce the width, if the dimension of the last layer's outputs is gone."""
    if output.shape.count(facts.width) < tensor.shape.count(facts.width):
        return facts._replace(width=max(1, facts.width * output.numel() // max(1, tensor.numel())))
    return facts


def look_up(keys: Facts, tensor: Tensor, output: Tensor) -> Facts:
    """Handle ``table[keys]``, where each key gives one or more elements."""
    repeats = output.numel() // max(1, tensor.numel())
    if not keys.trail or output.shape[: tensor.ndim] != tensor.shape:
        return merged([keys], Trail(output))
    if repeats == 1:
        return merged([keys], keys.trail)
    return merged([keys], Trail(output, [keys.trail], lambda numbers: numbers[:, None].expand(-1, repeats)))


def join(call: Call) -> Facts:
    """Handle ``cat``, ``stack`` and their like."""
    func, args, kwargs, parts = call.func, call.args[1:], call.kwargs, call.parts
    if call.name == "pad_sequence":
        args = (call.argument(1, "batch_first", False),)
    shapes = [tensor.shape for tensor, _ in call.operands]

    def rearrange(*numbers: Tensor) -> Tensor:
        return func(list(map(torch.reshape, numbers, shapes)), *args, **kwargs)

    trail = Trail(call.output, [facts.trail or Trail(tensor) for tensor, facts in call.operands], rearrange)
    first, *others = (part._replace(trail=None, selectors=(), base=None) for part in parts)
    if all(other == first for other in others):
        return parts[0]._replace(trail=trail, base=None)
    return merged(parts, trail)._replace(pairings=_union(part.pairings for part in parts))


def write(call: Call) -> Facts:
    """Handle a function that puts a tensor or a number into some places of its first operand."""
    (tensor, facts), (value, given), output = call.operands[0], call.operands[-1], call.output
    if call.name in ("copy", "set"):
        return given._replace(trail=broadcast([(value, given.trail)], output), base=None) if given.trail else given
    is_written = value is call.args[-1]  # otherwise it is the index, and a number is written
    if given.layers and is_written:
        return merged(call.parts, Trail(output))
    if facts.layers:
        return merged(call.parts, Trail(output))._replace(adjusted=ADJUSTED)
    stays_in_place = call.name not in ("setitem", "scatter") or (value.dtype == torch.bool and not is_written)
    if stays_in_place and (not facts.trail or (given.origins and is_written)):
        return look_up(given, value, output)
    if stays_in_place or not given.trail:
        return merged([facts], facts.trail or Trail(output))._replace(values=object())

    # What is written is a label, or a number at the places that a label names, which makes a one-hot target.
    func, shape, value_shape = call.func, tensor.shape, value.shape
    index = tree_map_only(Tensor, torch.clone, call.args[1 : 3 if call.name == "scatter" else 2])

    def rearrange(old: Tensor, new: Tensor) -> Tensor:
        numbers = old.reshape(shape).clone()
        result = func(numbers, *index, new.reshape(value_shape))
        return numbers if result is None else result

    trail = Trail(output, [facts.trail or Trail(output), given.trail], rearrange)
    return merged([facts, given], trail)._replace(is_one_hot=not is_written)


def reduce(call: Call, output: Tensor) -> Facts:
    """Handle a sum, a maximum or a sort along some dimensions."""
    (tensor, facts), dim = call.operands[0], call.dim()
    if call.name in SORTS:
        if output is call.outputs[-1] or facts.layers:
            return opaque(call, output)
        order = call.outputs[1].clone()
        return _moved(facts, tensor, output, lambda numbers: numbers.gather(dim, order))
    if facts.layers and not facts.pairings:
        return _narrowed(opaque(call, output), tensor, output)
    dims = list(range(tensor.ndim))
    if dims and dim is not None:
        dims = [dims[each] for each in (dim if isinstance(dim, tuple | list) else [dim])]
    reduced = _moved(facts, tensor, output, lambda numbers: numbers.movedim(dims, list(range(-len(dims), 0))))
    if facts.pairings:
        return reduced._replace(is_linear=facts.is_linear and call.name in ("sum", "mean"))
    if output.numel() > tensor.numel():  # a reduction of nothing
        return opaque(call, output)
    return merged([facts], reduced.trail)._replace(is_one_hot=False, is_tally=facts.is_tally or 0 in dims)


# Elementwise functions


def _form_after(call: Call, facts: Facts) -> tuple[Any, float | None]:
    """Return the form and constant of a label or a prediction after the call."""
    name, number, is_plain = call.name, call.number(), facts.form == "same"
    if number is None and len(call.operands) > 1:
        return "other", None
    if name in TESTS and number is not None and is_plain:
        if name == "eq":
            return "is", number
        test = getattr(operator, name)
        return "validity" if test(0, number) == test(1, number) else "test", None
    if name in ("isnan", "isfinite"):
        return "validity", None
    if name == "invert" or (name, number) == ("rsub", 1):
        if facts.form == "validity" or (facts.form == "is" and facts.constant not in (0, 1)):
            return "validity", None
        return _INVERTED.get(facts.form, "other"), None
    factor = -1 if name == "neg" else number
    if name in ("neg", "mul", "div") and factor and (factor > 0 or not facts.layers):
        return "scaled" if is_plain else facts.form, facts.constant
    return "other", None


def _may_reverse(call: Call, form: str, constant: float | None) -> bool:
    """Return whether the call may turn a label's zeros into its largest values."""
    if form == "validity" or (form, constant) == ("is", 1):
        return False
    if call.name in ("mul", "div"):
        return (call.number() or 0) < 0
    return call.name in ("neg", "rsub", "invert", "xor", "lt", "le", "eq", "ne")


def of_labels(call: Call, memory: Memory) -> Facts:
    """Handle a call in which no operand is learned."""
    labels = call.having("trail")
    tensor, first = labels[0]
    form, constant = _form_after(call, first)
    if _may_reverse(call, form, constant):
        first = first._replace(may_be_reversed=True)
        labels = [(tensor, first), *labels[1:]]
    if form != "other":
        base = memory.hold(tensor) if first.form == "same" else first.base
        return first._replace(form=form, constant=constant, base=None if form == "same" else base)

    # The values come from the largest operands that are not masks.
    def rank(operand: Operand) -> tuple[int, bool]:
        return operand[0].numel(), operand[0].dtype != torch.bool

    largest = max(labels, key=rank)
    data = [operand for operand in labels if rank(operand) == rank(largest)]
    alike = [(tensor, facts.trail) for tensor, facts in data if facts.origins & largest[1].origins]
    result = merged([facts for _, facts in data], broadcast(alike, call.output) if alike else Trail(call.output))
    is_validity = all(facts.form == "validity" for _, facts in labels) and call.output.dtype == torch.bool
    are_tallies = [facts.is_tally for tensor, facts in labels if tensor.dtype != torch.bool]
    return result._replace(
        values=object(),
        columns=_union(facts.columns for facts in call.parts),
        form="validity" if is_validity else "same",
        is_tally=all(are_tallies) if are_tallies else result.is_tally,
    )


def of_scores(call: Call) -> Facts:
    """Handle a call in which some operands are learned, and none holds the terms of a pairing."""
    name, output, number, learned = call.name, call.output, call.number(), call.having("layers")
    tensor, first = max(learned, key=lambda operand: operand[0].numel())
    whole = [facts for tensor, facts in learned if tensor.numel() == output.numel()]
    is_aligned = all(facts.trail is first.trail for facts in whole)
    kept, selector = _mask_in(call, tensor) if len(learned) == 1 else (None, None)
    result = merged(call.parts, broadcast([(tensor, first.trail)], output, kept) if is_aligned else Trail(output))
    if selector:
        result = result._replace(selectors=(*first.selectors, selector))

    scale = _NEW_SCALE.get((name, first.scale))
    if name in (*_KEEPS_SCALE, "dropout") and output.is_floating_point():
        if len(whole) < 2:
            scale = first.scale
        elif name not in ("mul", "div") or result.scale == "probability":
            scale = result.scale

    adjusted = result.adjusted
    sizes = [each.numel() for each, facts in call.operands if not facts.layers and not isinstance(each, nn.Parameter)]
    if name in ("add", "sub", "mul", "div") and max(sizes, default=0) > 1:
        adjusted = ADJUSTED
    elif name in ("add", "sub") and (sizes if number is None else abs(number) > 1e-3):
        adjusted = max(adjusted, SHIFTED)
    result = result._replace(scale=scale, adjusted=adjusted)

    if not is_aligned or any(facts.source is not first.source for _, facts in learned):
        return result
    form, constant = first.form, first.constant
    if not selector and (name not in ("log", "exp") or not first.source or first.is_decided):
        form, constant = _form_after(call, first)
    return result._replace(source=first.source, form=form, constant=constant)


def _mask_in(call: Call, data: Tensor) -> tuple[Any, Any]:
    """If the call masks ``data`` by a tensor that is not learned, return what it keeps and the facts of that mask."""
    masks = [(tensor, facts) for tensor, facts in call.operands if tensor is not data]
    if not masks or call.name not in ("mul", "and", "or", "masked_fill", "where"):
        return None, None
    (mask, facts), is_inverted = masks[0], call.name in ("or", "masked_fill")
    if call.name == "where":
        condition, chosen = (1, 0) if call.func is Tensor.where else (0, 1)
        (mask, facts), is_inverted = call.operands[condition], call.args[chosen] is not data
    if facts.layers or not mask.ndim or mask.numel() == 1 < data.numel():
        return None, None
    if is_inverted:
        return mask == 0, facts._replace(form="test" if facts.form == "is" else facts.form)
    return mask != 0, facts


def of_terms(call: Call) -> Facts:
    """Handle a call in which some operands hold the terms of a pairing."""
    terms, learned = call.having("pairings"), call.having("layers")
    pairings = _union(facts.pairings for facts in call.parts)
    data, first = terms[0]
    kept, selector = _mask_in(call, data) if len(terms) == 1 else (None, None)
    if selector and all(pairing.is_breakdown(selector) for pairing in pairings):
        for pairing in pairings:
            pairing.drops_invalid |= selector.values is pairing.label.values
        kept = selector = None
    if call.name == "mul" and len(learned) == 2:  # a focal factor may be exactly 0, so only its own mask counts
        for tensor, facts in call.having("selectors"):
            unmasked = is_unmasked(facts.trail).view(tensor.shape)
            kept, selector = unmasked if kept is None else kept & unmasked, facts.selectors[-1]
    trail = broadcast([(tensor, facts.trail) for tensor, facts in terms], call.output, kept)
    selectors = max((facts.selectors for _, facts in terms), key=len)
    return merged(call.parts, trail)._replace(
        scale=None,
        pairings=pairings,
        selectors=(*selectors, selector) if selector else selectors,
        is_linear=call.name in _WEIGHTING and len(learned) == 1 and first.is_linear,
    )
