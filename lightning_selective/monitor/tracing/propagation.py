"""Works out what is known of a call's result from what is known of its operands."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_selective.monitor.tracing.operations import SORTS, TESTS, Call, tensors_among
from lightning_selective.monitor.tracing.values import ADJUSTED, SHIFTED, Lineage, Value, union

_INVERTED = {"same": "flipped", "scaled": "flipped", "flipped": "same", "is": "test"}
_REVERSING = ("neg", "rsub", "invert", "xor", "lt", "le", "eq", "ne")
_NEW_SCALE: Any = {("exp", "log-probability"): "probability", ("log", "probability"): "log-probability"}
_WEIGHTING = ("mul", "div", "masked_fill", "where")
_KEEPS_SCALE = (*_WEIGHTING, "add", "sub", "rsub", "neg", "clamp", "clip", "clamp_min", "clamp_max", "nan_to_num")
_AVERAGES = ("mean", "sum", "interpolate", "batch_norm", "avg_pool2d", "adaptive_avg_pool2d")


def rearranged(parts: Sequence[Value], output: Tensor, how: Callable[..., Tensor], drops: bool = False) -> Lineage:
    """Return the lineage of ``output``, which is ``how(*parts)``."""
    parents, shapes = [part.lineage or Lineage(part.tensor) for part in parts], [part.shape for part in parts]
    return Lineage(output, parents, lambda *numbers: how(*map(torch.reshape, numbers, shapes)), drops)


def broadcast(parts: Sequence[Value], output: Tensor, kept: Tensor | None = None) -> Lineage:
    """Return the lineage of an elementwise result of these parts. ``kept`` masks it."""
    if kept is None and parts[0].size == output.numel() and len({part.lineage for part in parts}) == 1:
        return parts[0].lineage
    shape = output.shape

    def stack(*numbers: Tensor) -> Tensor:
        stacked = torch.stack([each.expand(shape) for each in numbers], -1)
        return stacked if kept is None else stacked * kept[..., None]

    return rearranged(parts, output, stack, drops=kept is not None)


def merged(parts: Sequence[Value], lineage: Lineage) -> Value:
    """Return a new value that is made of these parts."""
    masks = max([part.masks for part in parts], key=len)
    shared = lineage, union(parts, "columns"), masks, object(), union(parts, "sums")
    learned = [part for part in parts if part.layers]
    if not learned:
        return Value(
            *shared,
            origins=union(parts, "origins"),
            is_one_hot=any(part.is_one_hot for part in parts),
            may_be_reversed=any(part.may_be_reversed for part in parts),
            is_tally=all(part.is_tally for part in parts if part.origins),
        )
    scales = {part.scale for part in learned}
    return Value(
        *shared,
        layers=union(learned, "layers"),
        scale=scales.pop() if len(scales) == 1 else None,
        adjusted=max(part.adjusted for part in learned),
        width=max(part.width for part in learned),
    )


def opaque(call: Call) -> Value:
    """Handle a function whose elements cannot be followed. The resizing of a label is the one exception."""
    first, output, size = call.first, call.output, call.output.shape[2:]
    if call.name == "interpolate" and first.origins:
        return first.moved(rearranged([first], output, lambda old: nn.functional.interpolate(old.float(), size).int()))
    value = merged(call.operands, Lineage(output))
    scale = value.scale if call.name in _AVERAGES else None
    return value._replace(scale=scale, is_tally=value.is_tally or call.name in ("bincount", "unique", "histc"))


# Functions that move elements


def cast(call: Call) -> Value:
    """Keep all that is known, unless the cast rounds scores or merges predicted classes."""
    value = call.first
    if value.is_decided:
        becomes_boolean = call.output.dtype == torch.bool != value.tensor.dtype
        is_changed = becomes_boolean and value.form == "same" and value.source.classes > 2
    else:
        is_changed = value.tensor.is_floating_point() and not call.output.is_floating_point()
    return value._replace(source=None) if is_changed else value


def move(call: Call) -> Value:
    """Handle a function that takes its elements from its first operand, by repeating it on their numbers."""
    (value, *masks), output = call.operands, call.output
    func, args, kwargs, position, shape = call.func, call.args[1:], call.kwargs, call.position, output.shape
    if call.name in ("expand", "expand_as", "broadcast_to"):
        return value.moved(broadcast([value], output))
    if call.name == "one_hot":
        return look_up(value, output)._replace(is_one_hot=True, may_be_reversed=False)
    if call.name == "pad":
        args, kwargs = (call.argument(1, "pad"),), {}
    if masks:  # The step may go on to change its indices.
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
    index = args[0] if call.name == "getitem" else None

    def repeat(numbers: Tensor) -> Tensor:
        if isinstance(index, Tensor) and index.dtype == torch.bool and not index.is_cpu:
            # Indexing by the mask would synchronise with the device to learn the size of the result, which is known.
            places = index.flatten().byte().argsort(descending=True, stable=True)[: shape[0]]
            return numbers.reshape(index.numel(), -1)[places]
        return tensors_among(func(numbers, *args, **kwargs))[position]

    shrinks = output.numel() < value.size
    moved = value.moved(rearranged([value], output, repeat, drops=shrinks or bool(masks)))
    if not masks:
        return _narrowed(moved, call)
    return moved._replace(masks=(*value.masks, *masks)) if shrinks else moved


def _narrowed(result: Value, call: Call) -> Value:
    """Reduce the width, if the dimension of the last layer's outputs is gone."""
    if call.output.shape.count(result.width) < call.first.shape.count(result.width):
        return result._replace(width=max(1, result.width * call.output.numel() // max(1, call.first.size)))
    return result


def look_up(keys: Value, output: Tensor) -> Value:
    """Handle ``table[keys]``, where each key gives one or more elements."""
    repeats = output.numel() // max(1, keys.size)
    if not keys.lineage or output.shape[: len(keys.shape)] != keys.shape:
        return merged([keys], Lineage(output))
    if repeats == 1:
        return merged([keys], keys.lineage)._replace(identity=keys.lineage)
    return merged([keys], Lineage(output, [keys.lineage], lambda numbers: numbers[:, None].expand(-1, repeats)))


def join(call: Call) -> Value:
    """Handle ``cat``, ``stack`` and their like. Parts that stand for the same thing still do so together."""
    func, args, kwargs, parts = call.func, call.args[1:], call.kwargs, call.operands
    if call.name == "pad_sequence":
        args = (call.argument(1, "batch_first", False),)
    lineage = rearranged(parts, call.output, lambda *numbers: func(list(numbers), *args, **kwargs))
    kinds = {part.moved(None)._replace(masks=(), snapshot=None) for part in parts}
    if len({kind._replace(identity=None) if kind.layers else kind for kind in kinds}) == 1:
        return call.first.moved(lineage)
    return merged(parts, lineage)._replace(comparisons=union(parts, "comparisons"))


def write(call: Call) -> Value:
    """Handle a function that puts a tensor or a number into some places of its first operand."""
    old, given, output, func = call.first, call.last, call.output, call.func
    if call.name in ("copy", "set"):
        return given.moved(broadcast([given], output))
    if call.name == "scatter" and not given.lineage:  # A constant is written, which is as good as a number.
        given = call.operands[1]
    is_written = given.tensor is call.args[-1]  # Otherwise it is the index, and a number is written.
    if given.layers and is_written:
        return merged(call.operands, Lineage(output))
    if old.layers:
        return merged(call.operands, Lineage(output))._replace(adjusted=ADJUSTED)

    # A number marks classes only in a one-hot target. In any other label it replaces some, as in `y[:, :3] = -100`.
    marks_classes = given is not old and given.tensor.dtype != torch.bool and (old.is_one_hot or not old.origins)
    stays_in_place = call.name not in ("setitem", "scatter") or not (is_written or marks_classes)
    if stays_in_place and (not old.lineage or (given.origins and is_written)):
        return look_up(given, output)
    if stays_in_place or not given.lineage:
        return merged([old], old.lineage or Lineage(output))

    # What is written is a label, or a number at the places that a label names, which makes a one-hot target.
    index = tree_map_only(Tensor, torch.clone, call.args[1 : 3 if call.name == "scatter" else 2])

    def repeat(before: Tensor, new: Tensor) -> Tensor:
        numbers = before.clone()
        result = func(numbers, *index, new)
        return numbers if result is None else result

    return merged([old, given], rearranged([old, given], output, repeat))._replace(is_one_hot=not is_written)


def reduce(call: Call) -> Value:
    """Handle a sum, a maximum or a sort along some dimensions."""
    value, dim, output, is_sort = call.first, call.dim, call.output, call.name in SORTS
    if is_sort and not value.layers and output is not call.outputs[-1]:
        order = call.outputs[1].clone()
        return value.moved(rearranged([value], output, lambda numbers: numbers.gather(dim, order)))
    if is_sort or not value.size or (value.layers and not (value.comparisons and output.ndim)):
        return _narrowed(opaque(call), call)

    dims = list(range(len(value.shape)))
    if dims and dim is not None:
        dims = [dims[each] for each in (dim if isinstance(dim, Sequence) else [dim])]
    lineage = rearranged([value], output, lambda numbers: numbers.movedim(dims, list(range(-len(dims), 0))))
    if value.comparisons:
        return value._replace(lineage=lineage, is_linear=value.is_linear and call.name in ("sum", "mean"))
    return merged([value], lineage)._replace(is_one_hot=False, is_tally=value.is_tally or 0 in dims)


# Elementwise functions


def _form_after(call: Call, value: Value) -> tuple[Any, float | None]:
    """Return the form and constant of a label or a prediction after the call."""
    name, number, form = call.name, call.number, value.form
    if number is None and len(call.operands) > 1:
        return "other", None
    if name in TESTS and number is not None and form == "same":
        if name == "eq":
            return "is", number
        test = getattr(operator, name)
        return "validity" if test(0, number) == test(1, number) else "test", None
    if name in ("isnan", "isfinite"):
        return "validity", None
    if name == "invert" or (name, number) == ("rsub", 1):
        if form == "validity" or (form == "is" and value.constant not in (0, 1)):
            return "validity", None
        return _INVERTED.get(form, "other"), None
    factor = -1 if name == "neg" else number
    if name in ("neg", "mul", "div") and factor and (factor > 0 or not value.layers):
        return "scaled" if form == "same" else form, value.constant
    return "other", None


def of_labels(call: Call) -> Value:
    """Handle a call in which no operand is learned."""
    labels = [operand for operand in call.operands if operand.lineage]
    form, constant = _form_after(call, labels[0])
    base = labels[0] if labels[0].form == "same" else labels[0].base
    is_negated = call.name in ("mul", "div") and (call.number or 0) < 0
    if form != "validity" and constant != 1 and (is_negated or call.name in _REVERSING):
        labels[0] = labels[0]._replace(may_be_reversed=True)
    if form != "other":
        return labels[0]._replace(form=form, constant=constant, base=base)

    # The values come from the largest operands that are not masks.
    def rank(label: Value) -> tuple[int, bool]:
        return label.size, label.tensor.dtype != torch.bool

    largest = max(labels, key=rank)
    data = [label for label in labels if rank(label) == rank(largest)]
    alike = [label for label in data if label.origins & largest.origins]
    result = merged(data, broadcast(alike, call.output) if alike else Lineage(call.output))
    is_validity = all(label.form == "validity" for label in labels) and call.output.dtype == torch.bool
    are_tallies = [label.is_tally for label in labels if label.tensor.dtype != torch.bool]
    return result._replace(
        columns=union(labels, "columns"),
        form="validity" if is_validity else "same",
        is_tally=all(are_tallies) if are_tallies else result.is_tally,
    )


def of_scores(call: Call) -> Value:
    """Handle a call in which some operands are learned, and none holds the terms of a comparison."""
    name, output, number, learned = call.name, call.output, call.number, call.learned
    first = max(learned, key=lambda value: value.size)
    whole = [value for value in learned if value.size == output.numel()]
    is_aligned = all(value.lineage is first.lineage for value in whole)
    kept, masks = _mask_in(call, learned)
    result = merged(call.operands, broadcast([first], output, kept) if is_aligned else Lineage(output))

    scale = _NEW_SCALE.get((name, first.scale))
    if name in (*_KEEPS_SCALE, "dropout") and output.is_floating_point():
        if len(whole) < 2:
            scale = first.scale
        elif name not in ("mul", "div") or result.scale == "probability":
            scale = result.scale

    # To sum scores in a buffer and weight all classes alike, as sliding windows do, is no adjustment.
    adjusted, is_in_place = result.adjusted, output is call.first.tensor
    others = [each for each in call.operands if not each.layers and not isinstance(each.tensor, nn.Parameter)]
    if name == "add" and is_in_place and not call.first.layers:
        others = []
    elif first.scale == "logit" and (name == "div" or (name == "mul" and is_in_place)):
        others = [each for each in others if each.lineage or (first.width > 1 and first.width in each.shape)]
    sizes = [each.size for each in others]
    if name in ("add", "sub", "mul", "div") and max(sizes, default=0) > 1:
        adjusted = ADJUSTED
    elif name in ("add", "sub") and (sizes if number is None else abs(number) > 1e-3):
        adjusted = max(adjusted, SHIFTED)
    result = result._replace(scale=scale, adjusted=adjusted, masks=result.masks + masks)

    if not is_aligned or any(value.source is not first.source for value in learned):
        return result
    form, constant = first.form, first.constant
    if not masks and (name not in ("log", "exp") or not first.source or first.is_decided):
        form, constant = _form_after(call, first)
    return result._replace(source=first.source, form=form, constant=constant)


def _mask_in(call: Call, data: list[Value]) -> tuple[Any, tuple[Value, ...]]:
    """If the call masks the one value in ``data`` by one that is not learned, return what it keeps, and that mask."""
    others = [operand for operand in call.operands if operand is not data[0]]
    if len(data) > 1 or not others or call.name not in ("mul", "and", "or", "masked_fill", "where"):
        return None, ()
    mask, is_inverted = others[0], call.name in ("or", "masked_fill")
    if call.name == "where":
        condition, chosen = (1, 0) if call.func is Tensor.where else (0, 1)
        mask, is_inverted = call.operands[condition], call.args[chosen] is not data[0].tensor
    if mask.layers or not mask.shape or mask.size == 1 < data[0].size:
        return None, ()
    if is_inverted and mask.form == "is":
        mask = mask._replace(form="test")
    return mask.tensor == 0 if is_inverted else mask.tensor != 0, (mask,)


def of_terms(call: Call) -> Value:
    """Handle a call in which some operands hold the terms of a comparison."""
    terms, comparisons = call.terms, union(call.terms, "comparisons")
    kept, masks = _mask_in(call, terms)
    if masks and all(comparison.is_breakdown(*masks) for comparison in comparisons):
        for comparison in comparisons:
            comparison.drops_invalid |= masks[0].identity is comparison.target.identity
        kept, masks = None, ()
    if call.name == "mul" and len(call.learned) == 2:  # A focal factor may be exactly 0, so only its own mask counts.
        for factor in call.learned:
            if factor.masks:
                kept = factor.is_unmasked() if kept is None else kept & factor.is_unmasked()
                masks = factor.masks[-1:]
    return merged(call.operands, broadcast(terms, call.output, kept))._replace(
        scale=None,
        comparisons=comparisons,
        masks=max((value.masks for value in terms), key=len) + masks,
        is_linear=call.name in _WEIGHTING and len(call.learned) == 1 and terms[0].is_linear,
    )
