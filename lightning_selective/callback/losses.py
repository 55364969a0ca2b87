"""Seeing a step's loss calls, and replacing their results."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_selective.callback.internals import Patches

_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in _LOSSES}
_LOG_SOFTMAX = (F.log_softmax, torch.log_softmax, Tensor.log_softmax)
ANOTHER_HEAD = (
    "besides its call {}, it applies log_softmax to other scores, as a second head with a loss of its own does"
)
NOTHING_SEEN = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits). Losses written by hand, timm's "
    "smoothing and soft-target losses and TorchScript losses are invisible"
)


class LossCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return self.arguments["input"]

    @property
    def target(self) -> Tensor:
        return self.arguments["target"]

    @property
    def is_binary(self) -> bool:
        return self.name.startswith("binary")

    @property
    def ignore_index(self) -> int | None:
        return None if self.is_binary else self.arguments.get("ignore_index", -100)

    @property
    def reduction(self) -> str:
        reduce, size_average = self.arguments.get("reduce"), self.arguments.get("size_average")
        if reduce is None and size_average is None:
            return self.arguments.get("reduction", "mean")
        return "none" if reduce is False else "sum" if size_average is False else "mean"

    def per_row(self) -> Tensor:
        arguments = {**self.arguments, "reduction": "none", "reduce": None, "size_average": None}
        return getattr(F, self.name)(**arguments).reshape(-1)

    def problem(self) -> str | None:
        """Why this call is not one prediction and one class per row, if it is not."""
        scores, target = self.input, self.target
        if self.is_binary:
            return None if scores.ndim <= 1 or scores.shape[1:] == (1,) else "has several labels per row"
        if target.is_floating_point():
            return "has soft targets, as mixup makes"
        return None if scores.ndim == 2 else "is not on [N, K] scores"

    def __str__(self) -> str:
        shapes = f"input {list(self.input.shape)}, target {list(self.target.shape)}"
        return f"{self.name}({shapes}, reduction={self.reduction!r})"


def describe(calls: Sequence[LossCall]) -> str:
    return f"it made {len(calls)} loss calls, as mixup and extra heads do: {', '.join(map(str, calls[:4]))}"


class LossWatcher(TorchFunctionMode):
    """Hands each loss call to ``handle``, which returns a result to use in its place, or None."""

    def __init__(self, handle: Callable[[LossCall], Tensor | None]) -> None:
        super().__init__()
        self.handle = handle
        self.normalised: list[Tensor] = []
        """The results of `log_softmax`, through which the invisible losses go."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES:
            name = func.__name__
            positional = dict(zip(_PARAMETERS[name], args))  # noqa: B905  (torch.compile 2.8 fails on strict=False)
            result = self.handle(LossCall(name, {**positional, **kwargs}))
            if result is not None:
                return result
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and func in _LOG_SOFTMAX:
            self.normalised.append(result)
        return result

    def sees_another_head(self, scores: Tensor) -> bool:
        """Whether some loss was computed by hand, or by timm, on other predictions than ``scores`` and not on them."""
        heads = [found for found in self.normalised if found.ndim == 2 and found.shape[:1] == scores.shape[:1]]
        if not heads or scores.isnan().any():
            return False
        # Distillation also normalises a teacher, but then the student as well. Rounding may swap near ties.
        best = scores.reshape(len(scores), -1).argmax(1)
        return not any(
            found.shape == scores.shape and (found.argmax(1) == best).float().mean() > 0.9 for found in heads
        )


def fast_path_modules(module: nn.Module) -> list[nn.Module]:
    """The outermost of torch's own attention modules, which compute differently under any torch function mode."""
    if type(module).forward in (
        nn.TransformerEncoder.forward,
        nn.TransformerEncoderLayer.forward,
        nn.MultiheadAttention.forward,
    ):
        return [module]
    return [found for child in module.children() for found in fast_path_modules(child)]


def _unwatched(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        return forward(*args, **kwargs)


@contextlib.contextmanager
def watching(watcher: LossWatcher, shielded: Sequence[nn.Module]) -> Iterator[None]:
    """Run under ``watcher``, hiding it from ``shielded`` so that their output is what it would be without it."""
    watcher.normalised.clear()
    with Patches() as patches:
        for module in shielded:
            if not module.training:
                patches.wrap(module, "forward", _unwatched)
        with watcher:
            yield
