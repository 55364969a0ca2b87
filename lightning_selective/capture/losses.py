"""One call of a loss function."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from lightning_selective.capture import ops
from lightning_selective.capture.nodes import Node

FUNCTIONS = tuple(getattr(F, name) for name in sorted(ops.LOSSES))
PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in FUNCTIONS}
NO_PREDICTION = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits), and no softmax, sigmoid or "
    "argmax of its scores met classes from the batch. A regression or a contrastive step has none. What happens in "
    "NumPy, TorchScript or compiled code is invisible"
)
NOTHING_SEEN = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits). It cannot take over a loss "
    "written by hand, timm's smoothing and soft-target losses, or a TorchScript loss"
)


@dataclass(eq=False)
class LossCall:
    name: str
    arguments: dict[str, Any]
    scores: Tensor
    """The input. While monitoring it is a copy, as the step may go on to change its own."""
    target: Tensor
    nodes: dict[str, Node] = field(default_factory=dict)
    """Of the tensor arguments, and of the ``"result"``. Empty in compiled code."""
    place: str = "compiled code"
    forwards: Sequence[CodeType] = ()
    """The ``forward`` methods that were running."""

    @property
    def is_binary(self) -> bool:
        return self.name.startswith("binary")

    @property
    def is_soft(self) -> bool:
        """Whether the target is a probability for each class."""
        return not self.is_binary and self.target.is_floating_point()

    @property
    def class_dim(self) -> int:
        return min(1, self.scores.ndim - 1)

    @property
    def ignore_index(self) -> int | None:
        return None if self.is_binary else self.arguments.get("ignore_index", -100)

    @property
    def reduction(self) -> str:
        reduce, size_average = self.arguments.get("reduce"), self.arguments.get("size_average")
        if reduce is None and size_average is None:
            return self.arguments.get("reduction", "mean")
        return "none" if reduce is False else "sum" if size_average is False else "mean"

    def unreduced(self) -> Tensor:
        return getattr(F, self.name)(**{**self.arguments, "reduction": "none", "reduce": None, "size_average": None})

    def __str__(self) -> str:
        shapes = f"input {list(self.scores.shape)}, target {list(self.target.shape)}"
        return f"{self.name}({shapes}, reduction={self.reduction!r}) at {self.place}"


def too_many(calls: Sequence[LossCall]) -> str:
    return f"it made {len(calls)} loss calls, as mixup and extra heads do: {', '.join(map(str, calls[:4]))}"
