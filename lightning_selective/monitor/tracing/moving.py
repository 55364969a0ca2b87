"""The facts of a tensor that was made by moving, picking, joining, overwriting or reducing others."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from lightning_selective.monitor.tracing.facts import ADJUSTED, Facts
from lightning_selective.monitor.tracing.operations import Call, tensors_among
from lightning_selective.monitor.tracing.trails import Trail, broadcast

_KEEPS_SCALE = ("mean", "sum", "dropout", "interpolate", "batch_norm", "avg_pool2d", "adaptive_avg_pool2d")


def merged(parts: Sequence[Facts], trail: Trail) -> Facts:
    """The facts of a new value that is made of these."""
    columns = frozenset().union(*(part.columns for part in parts))
    selectors = max((part.selectors for part in parts), key=len)
    learned = [part for part in parts if part.layers]
    if not learned:
        origins = frozenset().union(*(part.origins for part in parts))
        is_one_hot = any(part.is_one_hot for part in parts)
        is_tally = all(part.is_tally for part in parts if part.origins)
        return Facts(trail, columns, selectors, origins=origins, values=trail, is_one_hot=is_one_hot, is_tally=is_tally)
    return Facts(
        trail,
        columns,
        selectors,
        layers=frozenset().union(*(part.layers for part in learned)),
        scale=learned[0].scale if len({part.scale for part in learned}) == 1 else None,
        adjusted=max(part.adjusted for part in learned),
        width=max(part.width for part in learned),
    )


def opaque(call: Call, output: Tensor) -> Facts:
    """For a function that the tracer cannot follow."""
    tensor, first = call.operands[0]
    if call.name == "interpolate" and first.origins:
        shape, size = tensor.shape, output.shape[2:]
        return _moved(first, output, lambda numbers: F.interpolate(numbers.view(shape).float(), size).int())
    facts = merged([facts for _, facts in call.operands], Trail(output))
    scale = facts.scale if call.name in _KEEPS_SCALE else None
    return facts._replace(scale=scale, is_tally=facts.is_tally or call.name in ("bincount", "unique", "histc"))


def cast(call: Call) -> Facts:
    """The elements keep their order. Only a cast that rounds scores or merges classes changes anything."""
    (tensor, facts), output = call.operands[0], call.outputs[0]
    is_decided = facts.source is not None and facts.source.is_decided
    rounds = tensor.is_floating_point() and not output.is_floating_point() and not is_decided
    merges = output.dtype == torch.bool and tensor.dtype != torch.bool and is_decided and facts.form == "same"
    if facts.source is not None and (rounds or (merges and facts.source.classes > 2)):
        return facts._replace(source=None)
    return facts


def _moved(facts: Facts, output: Tensor, rearrange: Any, drops: bool = False) -> Facts:
    trail = Trail(output, [facts.trail], rearrange, drops) if facts.trail else Trail(output)
    return facts._replace(trail=trail, base=None)


def move(call: Call, position: int) -> Facts:
    """For the output at ``position`` of a function that takes its elements from its first operand."""
    (tensor, facts), output = call.operands[0], call.outputs[position]
    func, shape, result_shape = call.func, tensor.shape, output.shape
    if call.name in ("expand", "expand_as", "broadcast_to"):
        return _moved(facts, output, lambda numbers: numbers.reshape(shape).expand(result_shape))
    if call.name == "one_hot":
        return look_up(facts, tensor, output)._replace(is_one_hot=True)
    args, kwargs = call.args[1:], call.kwargs
    if call.name == "pad":
        args, kwargs = (call.argument(1, "pad"),), {}
    if len(call.operands) > 1:  # the step may go on to change its indices
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))

    index = args[0] if call.name == "getitem" else None
    is_masked_on_device = isinstance(index, Tensor) and index.dtype == torch.bool and not index.is_cpu

    def rearrange(numbers: Tensor) -> Tensor:
        if is_masked_on_device:  # indexing by the mask would wait to learn the size of the result, which is known
            places = args[0].flatten().byte().argsort(descending=True, stable=True)[: result_shape[0]]
            return numbers.reshape(args[0].numel(), -1)[places]
        return tensors_among(func(numbers.reshape(shape), *args, **kwargs))[position]

    shrinks = output.numel() < tensor.numel()
    moved = _moved(facts, output, rearrange, drops=shrinks or len(call.operands) > 1)
    if len(call.operands) == 1:
        return moved._replace(width=_width_left(facts.width, tensor, output))
    if shrinks:
        return moved._replace(selectors=(*facts.selectors, *(selector for _, selector in call.operands[1:])))
    return moved


def _width_left(width: int, tensor: Tensor, output: Tensor) -> int:
    if output.shape.count(width) < tensor.shape.count(width):
        return max(1, width * output.numel() // max(1, tensor.numel()))
    return width


def look_up(keys: Facts, tensor: Tensor, output: Tensor) -> Facts:
    """For ``table[keys]``, where each key gives one or more elements."""
    repeats = output.numel() // max(1, tensor.numel())
    if keys.trail is None or output.shape[: tensor.ndim] != tensor.shape:
        return merged([keys], Trail(output))
    if repeats == 1:
        return merged([keys], keys.trail)
    return merged([keys], Trail(output, [keys.trail], lambda numbers: numbers[:, None].expand(-1, repeats)))


def join(call: Call) -> Facts:
    func, args, kwargs = call.func, call.args[1:], call.kwargs
    if call.name == "pad_sequence":
        args = (call.argument(1, "batch_first", False),)
    shapes = [tensor.shape for tensor, _ in call.operands]
    parts = [facts for _, facts in call.operands]

    def rearrange(*numbers: Tensor) -> Tensor:
        return func([each.reshape(shape) for each, shape in zip(numbers, shapes, strict=True)], *args, **kwargs)

    trail = Trail(call.outputs[0], [facts.trail or Trail(tensor) for tensor, facts in call.operands], rearrange)
    first = parts[0]
    alike = first._replace(trail=None, selectors=(), base=None)
    if all(part._replace(trail=None, selectors=(), base=None) == alike for part in parts):
        return first._replace(trail=trail, base=None)
    return merged(parts, trail)._replace(pairings=frozenset().union(*(part.pairings for part in parts)))


def write(call: Call) -> Facts:
    """For a function that puts a tensor or a number into some places of its first operand."""
    (tensor, facts), output = call.operands[0], call.outputs[0]
    parts = [each for _, each in call.operands]
    value, given = call.operands[-1]
    if call.name in ("copy", "set"):
        return given._replace(trail=broadcast([(value, given.trail)], output), base=None) if given.trail else given
    if any(part.layers for part in parts[:1] + parts[-1:]) and (facts.layers or value is call.args[-1]):
        result = merged(parts, Trail(output))
        return result if given.layers and value is call.args[-1] else result._replace(adjusted=ADJUSTED)
    if call.name not in ("setitem", "scatter") or (value.dtype == torch.bool and value is not call.args[-1]):
        # A mask changes the values, and every element stays where it is.
        if facts.trail is not None and not (given.origins and value is call.args[-1]):
            return merged([facts], facts.trail)._replace(values=object())
        return look_up(given, value, output)
    if given.trail is None:
        return merged([facts], facts.trail or Trail(output))._replace(values=object())

    # What is written is a label, or a number at the places that a label names, which makes a one-hot target.
    func, shape, value_shape = call.func, tensor.shape, value.shape
    index = tree_map_only(Tensor, torch.clone, call.args[1:3] if call.name == "scatter" else call.args[1:2])

    def rearrange(old: Tensor, new: Tensor) -> Tensor:
        numbers = old.reshape(shape).clone()
        result = func(numbers, *index, new.reshape(value_shape))
        return numbers if result is None else result

    trail = Trail(output, [facts.trail or Trail(output), given.trail], rearrange)
    return merged([facts, given], trail)._replace(is_one_hot=value is not call.args[-1])


def reduced_dims(call: Call) -> list[int]:
    tensor = call.operands[0][0]
    dim = call.argument(1, "dim", call.kwargs.get("axis"))
    if dim is None or not tensor.ndim:
        return list(range(tensor.ndim))
    return [each % tensor.ndim for each in (dim if isinstance(dim, tuple | list) else [dim])]


def reduce(call: Call, position: int) -> Facts:
    """For a sum, a maximum or a sort along some dimensions, of a label, of terms or of scores."""
    (tensor, facts), output = call.operands[0], call.outputs[position]
    shape = tensor.shape
    if call.name in ("sort", "argsort", "topk"):
        if position or call.name == "argsort" or facts.layers:
            return opaque(call, output)
        dim, order = call.argument(2 if call.name == "topk" else 1, "dim", -1), call.outputs[1].clone()
        return _moved(facts, output, lambda numbers: numbers.reshape(shape).gather(dim, order))
    dims = reduced_dims(call)
    if facts.layers and not facts.pairings:
        return opaque(call, output)._replace(width=_width_left(facts.width, tensor, output))
    last = list(range(-len(dims), 0))
    reduced = _moved(facts, output, lambda numbers: numbers.reshape(shape).movedim(dims, last))
    if facts.pairings:
        return reduced._replace(is_linear=facts.is_linear and call.name in ("sum", "mean"))
    if not math.prod(shape[dim] for dim in dims):
        return opaque(call, output)
    assert reduced.trail is not None
    return merged([facts], reduced.trail)._replace(is_one_hot=False, is_tally=facts.is_tally or 0 in dims)
