"""One certified batch, on which a `SelectiveModel` proves that it decides as the certificate counted."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.decisions.rule import Rule
from lightning_selective.functional.confidence import predict

_COMPARED_ROWS = 256
_SAME, _ROUNDED = 1e-4, 0.03  # as shares of the largest confidence


class Call(NamedTuple):
    """Arguments that the shipped model may take."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: "weakref.ref[nn.Module] | None" = None
    """The module that the step gave them to, if it did."""


class Witness(NamedTuple):
    """It holds users' input rows, so it lives in memory only: no pickle, page or exported file includes it."""

    calls: Sequence[Call]
    preds: Tensor
    confidence: Tensor | None = None

    def decisions(self, rule: Rule) -> tuple[Tensor, Tensor]:
        preds, confidence = self.preds, self.confidence
        if rule.column is not None:
            preds, confidence = preds[:, rule.column], None if confidence is None else confidence[:, rule.column]
        prediction, response = predict(preds, rule.input_type, rule.decision_threshold)
        return prediction, confidence if confidence is not None and rule.confidence == "second_opinion" else response


class Proof(NamedTuple):
    distance: float | None
    """Between the shipped and the certified confidences, as a share of the largest. None if no call could be made."""
    is_own_call: bool = False
    """Whether the step itself called this model with these arguments."""
    error: str = ""

    @property
    def holds(self) -> bool:
        return self.distance is not None and self.distance <= _SAME

    def complain(self) -> None:
        """Raise where the model is certainly not the certified one, and warn where it may not be."""
        if self.distance is None:
            problem = (
                f"could not be run on a certified batch ({self.error}), so nothing shows that it is what was certified"
            )
        elif self.distance <= _ROUNDED:
            problem = (
                f"gives confidences up to {self.distance:.2%} of their range away from the certified ones, as another "
                "precision or device does. Rows near the threshold may be decided otherwise. Certify as you will run it"
            )
        else:
            problem = (
                "gives other scores on a certified batch than those that were certified, so the certificate does not "
                "hold for it. Load the tested weights, and make `forward` return what the step's loss reads, with any "
                "temperature"
            )
            if self.is_own_call:
                raise ValueError(f"The model {problem}.")
        warnings.warn(f"The model in this SelectiveModel {problem}.", stacklevel=4)


def prove(witness: Witness, rule: Rule, model: Any, decide: Callable[..., tuple[Tensor, Tensor]]) -> Proof:
    """Run ``decide``, which gives the predictions and confidences, on the certified batch."""
    own = [call for call in witness.calls if call.module is not None and call.module() is model]
    like = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    certified, best = witness.decisions(rule), Proof(None)
    for call in own or witness.calls:
        try:
            args, kwargs = apply_to_collection((call.args, call.kwargs), Tensor, _copy_for, like)
            with torch.no_grad():
                distance = _distance(certified, decide(*args, **kwargs))
        except Exception as error:  # these are not its arguments
            best = best._replace(error=best.error or f"{type(error).__name__}: {str(error)[:200]}")
            continue
        if best.distance is None or distance < best.distance:
            best = Proof(distance, bool(own))
        if best.holds:
            break
    return best


def _copy_for(values: Tensor, like: Tensor | None) -> Tensor:
    if like is None:
        return values.clone()
    is_half = like.element_size() == 2 or values.element_size() == 2
    return values.to(like.device, like.dtype if values.is_floating_point() and is_half else None, copy=True)


def _distance(certified: tuple[Tensor, Tensor], shipped: tuple[Tensor, Tensor]) -> float:
    """The step may have reordered or dropped rows, so each certified row is held against the nearest shipped one."""
    (wanted_class, wanted), (found_class, found) = (
        (prediction.cpu().long(), confidence.cpu().double().clamp(-1e6, 1e6))
        for prediction, confidence in (certified, shipped)
    )
    rows = wanted.isfinite().nonzero()[:_COMPARED_ROWS, 0]
    if not len(rows):
        raise ValueError("the batch has no scores")
    scale = max(1.0, float(wanted[rows].abs().max()))
    farthest = 0.0
    if len(found) == len(wanted):  # among many rows, a wrong score has a near neighbour too
        farthest = float((found.sort().values - wanted.sort().values).abs().nan_to_num(0.0).max())
    for label, confidence in zip(wanted_class[rows].tolist(), wanted[rows].tolist(), strict=True):
        # A confidence passes through 0 on the way to another class.
        gaps = torch.where(found_class == label, (found - confidence).abs(), found.abs() + abs(confidence))
        farthest = max(farthest, float(gaps.nan_to_num(torch.inf).min()))
    return farthest / scale
