"""What the tracer knows about torch's functions. An in-place function goes by the name of its plain twin."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_selective.monitor.tracing.values import Value

INEQUALITIES = ("gt", "ge", "lt", "le")
TESTS = ("eq", "ne", *INEQUALITIES)
SORTS = ("sort", "argsort", "topk")

_NAMES = {
    "attribute": "shape size dim ndim numel dtype device len is_floating_point is_cuda requires_grad stride "
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty "
    "new_full new_tensor backward grad",
    "cast": "to type type_as float double half bfloat16 long int short char byte bool cpu cuda clone detach data "
    "contiguous as_tensor asarray tensor pin_memory view view_as reshape reshape_as flatten ravel unflatten squeeze "
    "unsqueeze atleast_1d",
    "pick": "getitem index_select gather take take_along_dim masked_select repeat_interleave",
    "move": "t T mT transpose swapaxes permute movedim flip flipud fliplr roll repeat tile expand expand_as "
    "broadcast_to narrow select chunk split split_with_sizes tensor_split unbind unfold diagonal pad one_hot "
    "pack_padded_sequence pad_packed_sequence",
    "join": "cat concat concatenate stack hstack vstack column_stack pad_sequence",
    "write": "setitem copy set index_copy index_put index_fill scatter masked_scatter",
    "reduction": "argmax argmin max min amax amin sum nansum mean nanmean any all logsumexp count_nonzero prod "
    "sort argsort topk",
    "softmax": "softmax log_softmax sigmoid log_sigmoid logsigmoid",
    "layer": "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d bilinear embedding "
    "embedding_bag matmul mm bmm mv dot addmm einsum cdist cosine_similarity gru lstm gru_cell lstm_cell",
    "elementwise": "masked_fill where bucketize isin isfinite dropout floor_divide and or xor invert mod rsub softplus",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul")
_SYNONYMS = {
    "div": "truediv true_divide divide",
    "and": "logical_and bitwise_and",
    "or": "logical_or bitwise_or",
    "invert": "logical_not bitwise_not",
    "mul": "multiply",
    "sub": "subtract",
    "floor_divide": "floordiv",
    "sigmoid": "special_expit",
    "gt": "greater",
    "ge": "greater_equal",
    "lt": "less",
    "le": "less_equal",
    "ne": "not_equal",
}
_SPELLINGS = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}


@dataclass
class Call:
    """One call of a torch function, after it has run, and the one of its outputs that is being looked at."""

    name: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Value]
    outputs: list[Tensor]
    position: int = 0

    def __post_init__(self) -> None:
        self.first, self.last, self.output = self.operands[0], self.operands[-1], self.outputs[self.position]
        self.labels = [operand for operand in self.operands if operand.origins]
        self.learned = [operand for operand in self.operands if operand.layers]
        self.terms = [operand for operand in self.learned if operand.comparisons]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def dim(self) -> Any:
        """The dimensions that a reduction, a softmax or a sort works along, or None if it names none."""
        default = self.kwargs.get("axis", -1 if self.name in SORTS else None)
        return self.argument(2 if self.name in ("topk", "take_along_dim") else 1, "dim", default)

    @property
    def number(self) -> float | None:
        """The second argument, if it is one number that can be read without synchronising with the device."""
        other = self.argument(1, "other")
        if isinstance(other, Tensor) and other.numel() == 1 and other.is_cpu and not self.operands[1].lineage:
            return other.item()
        return other if isinstance(other, int | float) else None


@lru_cache(maxsize=4096)
def operation_of(func: Any) -> tuple[str, str, bool]:
    """Return a function's plain name, its kind in the table above or "other", and whether it works in place."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):  # a property, such as `.T` or `.data`
        attribute = getattr(func.__self__, "__name__", "")
        name = "set_" if (name, attribute) == ("__set__", "data") else attribute
    if name in ("__bool__", "__int__", "__float__"):
        name = "item"
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    plain = name.strip("_")
    if name.startswith("__") and plain[1:] in _OPERATORS and plain not in ("rsub", "rtruediv"):
        in_place = plain[0] == "i"
        plain = plain[1:]
    plain = _SPELLINGS.get(plain, plain)
    return plain, _KINDS.get(plain) or _kind_by_tags(plain), in_place


def _kind_by_tags(name: str) -> str:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
    return "elementwise" if is_pointwise else "other"


def by_position(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move the operands that were given by name to their places, so that each call has only one spelling."""
    names = ["condition", "input", "tensors", "mask", "other"]
    if "index" in kwargs:
        names += ["dim", "index", "src", "source", "value"]
    rest = kwargs.copy()
    return (*args, *[rest.pop(name) for name in names if name in rest]), rest


def tensors_among(values: Any) -> list[Tensor]:
    """List the tensors in arguments or results, in order."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_among(value)]
    return []
