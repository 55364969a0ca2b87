"""One certified batch, and the check that a shipped model gives the certified scores on it."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn

_COMPARED_ROWS = 256
SAME, ROUNDED = 1e-4, 0.03  # as shares of the largest confidence
_SATURATED = 4.0  # above this softmax response, two-class float32 probabilities round by more than SAME


class Call(NamedTuple):
    """Arguments that the shipped model may take."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: "weakref.ref[nn.Module] | None" = None
    """The module that the step gave them to, if it did."""


class ExampleBatch(NamedTuple):
    """It holds users' input rows, so it lives in memory only: no pickle, page or exported file includes it."""

    calls: Sequence[Call]
    preds: Tensor
    confidence: Tensor | None = None
    """The second opinion, if there is one."""
    ran_on_cpu: bool = True

    def on_host(self) -> "ExampleBatch":
        """A copy that holds no device memory. Calls that shared a tensor still do."""
        return apply_to_collection(self, Tensor, cache(Tensor.cpu), allow_frozen=True)  # type: ignore[no-any-return]

    def outputs(self, model: Any, run: Callable[..., Any]) -> list[Any]:
        """What ``run`` gives for each call that ``model`` can take. It warns if there is none."""
        own = [call for call in self.calls if call.module is not None and call.module() is model]
        like = next(model.parameters(), None) if isinstance(model, nn.Module) else None
        outputs, failure = [], ""
        for call in own or self.calls:
            try:
                args, kwargs = apply_to_collection((call.args, call.kwargs), Tensor, _copy_for, like)
                with torch.no_grad():
                    outputs.append(run(args, kwargs))
            except Exception as error:  # these are not its arguments
                failure = failure or repr(error)[:200]
        if not outputs:
            warn(f"The model cannot be run on a certified batch ({failure}), so its `claim` says it is not verified.")
        return outputs

    def distance(self, rule: Rule, found_class: Tensor, found: Tensor, input_type: str) -> float:
        """How far the confidences ``found`` are from the certified ones, as a share of the largest.

        The step may have reordered or dropped rows, so each certified row is held against the nearest one found.
        """
        wanted_class, _, wanted = rule.apply(self.preds)
        if self.confidence is not None and rule.confidence == "second_opinion":
            wanted = self.confidence if rule.column is None else self.confidence[:, rule.column]
        ceiling = 1e6
        if "probabilities" in (input_type, rule.input_type):
            ceiling = _SATURATED + math.log(rule.classes - 1) / 2
        wanted, found = (each.cpu().double().clamp(-1e6, ceiling) for each in (wanted, found))
        rows = wanted.isfinite().nonzero()[:_COMPARED_ROWS, 0]
        if not len(rows) or not len(found):
            return math.inf
        farthest = 0.0
        if len(found) == len(wanted):  # among many rows, a wrong score has a near neighbour too
            farthest = float((found.sort().values - wanted.sort().values).abs().nan_to_num(0.0).max())
        for label, confidence in zip(wanted_class.cpu()[rows].tolist(), wanted[rows].tolist(), strict=True):
            # A confidence passes through 0 on the way to another class.
            gaps = torch.where(found_class.cpu() == label, (found - confidence).abs(), found.abs() + abs(confidence))
            farthest = max(farthest, float(gaps.nan_to_num(torch.inf).min()))
        sizes = wanted[rows].abs()
        return farthest / max([1.0, *sizes[sizes < 1e6].tolist()])


def _copy_for(values: Tensor, like: Tensor | None) -> Tensor:
    if like is None:
        return values.clone()
    is_half = like.element_size() == 2 or values.element_size() == 2
    return values.to(like.device, like.dtype if values.is_floating_point() and is_half else None, copy=True)
