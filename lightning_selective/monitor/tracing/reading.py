"""Turns one comparison into a list of predictions, with the target of each."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.options import InputType
from lightning_selective.monitor.tracing.values import NOWHERE, Comparison

_NO_CLASS = -(2**15)
RUNNER_UP = "it compares the target with lower choices of class, and never with the first"


def _as_numbers(comparison: Comparison) -> tuple[Tensor, InputType | None]:
    """Return logits where they are known, as probabilities near 1 tie. The type is None if nothing shows it."""
    scores, source = comparison.scores, comparison.scores.unnormalised
    tensor, scale, is_binary = scores.value.tensor.detach(), scores.value.scale, scores.class_dim is None
    if scale == "probability" and comparison.keeps_probabilities:
        return tensor, "probabilities"
    if source is not scores and source.value.scale != "probability" and (not is_binary or source.classes == 2):
        logits = source.value.tensor.detach()
        if is_binary and source.class_dim is not None:  # One of two classes is given a threshold.
            logits = logits - logits.flip(source.class_dim)
        if scores.value.lineage is not source.lineage:
            logits = logits.take(scores.value.lineage.places_in(source.lineage).to(logits.device) - 1)
        return logits.to(tensor.device), "logits"
    if scale == "probability":
        return (tensor, "probabilities") if is_binary else (tensor.float().log(), "logits")
    if scale == "log-probability" and is_binary:
        return tensor.float().exp(), "probabilities"
    return tensor, "logits" if scale else None


class Reading:
    """The predictions of one comparison, in the order of the scores as the step made them, before it picked any.

    Attributes:
        scores: ``[P]`` or ``[P, K]``. They may share memory with the step's own.
        target: ``[P]``.
        counted: Boolean ``[P]``, or None for all.
        faults: Reasons to refuse it, each with a tensor that says whether it applies.
        confidence: The user's own, if there is one.
        has_classes: If False, ``target`` says whether each row is correct.
    """

    confidence: Tensor | None = None
    has_classes = True

    def __init__(self, comparison: Comparison, has_threshold: bool = False, ignored: Iterable[Any] = ()) -> None:
        """With ``has_threshold``, the user's threshold replaces the step's. The ``ignored`` targets do not count."""
        self.comparison, scores = comparison, comparison.scores
        self.faults = dict(comparison.faults)
        self.threshold = None if has_threshold else scores.threshold
        values, self.input_type = _as_numbers(comparison)
        if scores.is_reversed:
            values = 1 - values if self.input_type == "probabilities" else -values
            self.input_type = self.input_type or "logits"
            self.threshold = None if self.threshold is None else 1 - self.threshold
        self.scores = scores.flatten(values)
        self._after = 1 if scores.class_dim is None else scores.value.shape[scores.class_dim + 1 :].numel()

        self._places: Tensor | None = None
        self.counted: Any = None if comparison.kept is None else comparison.kept.flatten()
        if comparison.lineage:  # The predictions moved before they were compared with the target.
            self._places = comparison.lineage.places_in(scores.lineage)
            is_used = self._by_class(self._places != NOWHERE)
            self.counted = is_used.any(1).flatten()
            self.refuse("a prediction is compared with several targets", is_used.sum() != self._places.count_nonzero())
            if comparison.is_one_hot:
                self.refuse("it uses only some of the classes", is_used.any(1) != is_used.all(1))
            elif scores.is_decided:
                self.refuse(RUNNER_UP, is_used.any(1) != is_used[:, 0])

        target = comparison.target.tensor.detach()
        if comparison.is_one_hot:
            by_class = self._by_class(target.float())
            self.target = by_class.argmax(1).flatten()
            if comparison.kind == "by hand":
                total = by_class.sum(1).flatten()
                is_off = (total != 0) & ((total - 1).abs() > 0.02)
                self.refuse("what it multiplies the probabilities with is no one-hot target", is_off)
                self.keep(total != 0)
        else:
            self.target = self.place(target, _NO_CLASS)
        for index in ignored:
            self.keep(self.target != index)

    def __len__(self) -> int:
        return len(self.scores)

    def _by_class(self, values: Tensor, fill: int = 0) -> Tensor:
        """Lay out values for the target's elements like the scores, as ``[before, spread, after]``."""
        spread = self.comparison.scores.spread
        if self._places is not None:
            values = values.flatten().to(self._places.device)
            values = values if values.is_floating_point() or not fill else values.long()
            values = values.new_full((len(self) * spread + 1,), fill).scatter_(0, self._places, values)[1:]
        return values.reshape(-1, spread, self._after)

    def place(self, values: Tensor, fill: int = 0) -> Tensor:
        """Turn a value for each element of the target into ``[P]``. Of a prediction's several, take the largest."""
        if (self._places is None and self.comparison.scores.spread == 1) or not len(self):
            return values.reshape(-1)
        return self._by_class(values, fill).amax(1).flatten()

    def keep(self, mask: Tensor) -> None:
        """Count no prediction outside this mask."""
        self.counted = mask if self.counted is None else self.counted & mask.to(self.counted.device)

    def all_counted(self) -> Tensor:
        """Return ``counted`` as a tensor, also where it is None."""
        return torch.ones_like(self.target, dtype=torch.bool) if self.counted is None else self.counted

    def refuse(self, reason: str, where: Tensor) -> None:
        """Add a fault, which applies if any element of ``where`` is true."""
        self.faults[reason] = where.any() | self.faults.get(reason, False)

    def is_class(self) -> Tensor:
        """Tell for each target whether it is one of the classes, and not a mark for a missing one."""
        return (self.target >= 0) & (self.target <= self.comparison.scores.classes - 1)

    def logits(self) -> Tensor:
        """Return ``[P, K]`` scores, whose argmax is the prediction."""
        scores = self.scores.float()
        if scores.ndim == 2:
            return scores
        threshold = self.threshold or 0.5
        odds = scores.logit() if self.input_type == "probabilities" else scores
        return torch.stack([torch.full_like(odds, math.log(threshold / (1 - threshold))), odds], 1)

    def differs_from(self, predicted: Tensor, places: Any) -> Tensor:
        """Tell where other predictions are not those at these ``places``. Scores that rounding may swap are a tie."""
        logits = self.logits()[places].nan_to_num(0.0)
        best, predicted = logits.amax(1), predicted.to(logits.device)
        chosen = predicted.long().clamp(0, logits.shape[1] - 1)
        rounding = 4 * max(torch.finfo(self.scores.dtype).eps, 1e-6) * (1 + best.abs())
        return (logits.gather(1, chosen[:, None])[:, 0] < best - rounding) | (chosen != predicted)
