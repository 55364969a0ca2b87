"""What tracing knows about torch's functions, by name. An in-place function goes by the name of its plain twin."""

from functools import cache
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names(
    "to type type_as float double half bfloat16 long int short char byte bool cpu cuda clone detach contiguous data "
    "as_tensor asarray tensor pin_memory requires_grad alias"
)
KEEP_ORDER = CASTS | _names("view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze atleast_1d")
"""The elements stay in their order."""
PICKS = _names("getitem index_select gather take take_along_dim masked_select repeat_interleave embedding")
"""The first operand holds the data, and the others say which of it to take."""
PACKS = _names("pack_padded_sequence pad_packed_sequence")
MOVES = (
    PICKS
    | PACKS
    | _names(
        "t T mT transpose swapaxes permute movedim flip flipud fliplr roll repeat tile expand expand_as broadcast_to "
        "narrow select chunk split split_with_sizes tensor_split unbind unfold diagonal"
    )
)
JOINS = _names("cat concat concatenate stack hstack vstack column_stack pad_sequence")
SORTS = _names("sort topk")
WRITES = _names("setitem copy set index_copy index_put scatter scatter_add masked_scatter index_add")
"""They put one operand into another."""
NEED_VALUES = PICKS | PACKS | WRITES | {"mul", "div"}
"""Repeating them takes an index or a mask."""
REDUCTIONS = _names("argmax argmin max min amax amin sum nansum mean nanmean any all logsumexp count_nonzero prod mode")
NORMALISERS = _names("softmax log_softmax sigmoid")
SOFT_DECISIONS = NORMALISERS | {"log_sigmoid", "logsigmoid"}
HARD_DECISIONS = _names("argmax max topk gt ge round")
"""With the soft ones, the operations that make a prediction of scores."""
RESIZES = _names("interpolate max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_max_pool2d adaptive_avg_pool2d")
NETWORK = "network"
"""The name of what a module returned, if its inside was not watched."""
LAYERS = _names("linear conv1d conv2d conv3d matmul mm addmm")
PRODUCTS = LAYERS | _names("bmm einsum bilinear cdist cosine_similarity embedding embedding_bag") | {NETWORK}
LOSSES = _names("cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits")
SHAPE_ONLY = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full "
    "new_tensor"
)
"""Their result owes nothing to their operand's values."""

_ELEMENTWISE = _names(
    "masked_fill index_fill where bucketize isin softmax log_softmax dropout floor_divide and or xor invert mod rsub "
    "fill zero log_sigmoid logsigmoid softplus"
)
_SPELLINGS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_SPELLINGS |= {"floordiv": "floor_divide", "special_expit": "sigmoid", "rdiv": "reciprocal"}
_SPELLINGS |= {"logical_and": "and", "bitwise_and": "and", "greater": "gt", "greater_equal": "ge"}
_OPERATORS = _names("add sub mul truediv div floordiv mod pow and or xor matmul")


def name_of(func: Any) -> tuple[str, bool]:
    """The function's plain name, and whether it writes to its first operand."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):  # a property, such as `.T` or `.data`
        prop = getattr(func.__self__, "__name__", "")
        return ("set", True) if (name, prop) == ("__set__", "data") else (prop, False)
    return _plain_name(name)


@cache
def _plain_name(name: str) -> tuple[str, bool]:
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    plain = name.strip("_")
    if name.startswith("__") and plain[1:] in _OPERATORS and plain not in ("rsub", "rdiv"):
        plain, writes = plain[1:], plain[0] == "i"
    return _SPELLINGS.get(plain, plain), writes


@cache
def is_elementwise(name: str) -> bool:
    """Whether each element of the result belongs to the same row as the operands' elements in its place."""
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
