"""One pairing as a list of predictions: its scores, its targets, and which of them count."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.options import InputType
from lightning_selective.monitor.tracing.facts import Pairing, Scores
from lightning_selective.monitor.tracing.trails import NOWHERE, follow

_NO_CLASS = -(2**15)


def unnormalised(scores: Scores) -> Scores:
    """The scores before a softmax or a sigmoid, if they are that and no more."""
    facts = scores.facts
    if facts.source is None or facts.source.is_decided or facts.form != "same" or facts.selectors:
        return scores
    return facts.source


def _as_numbers(scores: Scores, keeps_probabilities: bool) -> tuple[Tensor, InputType | None]:
    """Logits where they are known, as probabilities near 1 tie. The type is None if nothing shows it."""
    tensor, scale, source = scores.held.tensor.detach(), scores.facts.scale, unnormalised(scores)
    is_binary = scores.class_dim is None
    if scale == "probability" and keeps_probabilities:
        return tensor, "probabilities"
    if source is not scores and source.facts.scale != "probability" and (not is_binary or source.classes == 2):
        logits = source.held.tensor.detach()
        if is_binary and source.class_dim is not None:  # one of two classes is given a threshold
            logits = logits - logits.flip(source.class_dim)
        if scores.facts.trail is not source.trail:
            assert scores.facts.trail is not None and source.trail is not None
            places = follow(scores.facts.trail, {source.trail: source.trail.numbers})
            logits = logits.flatten()[places.to(logits.device) - 1]
        return logits.reshape(tensor.shape).to(tensor.device), "logits"
    if scale == "probability":
        return (tensor, "probabilities") if is_binary else (tensor.float().log(), "logits")
    if scale == "log-probability" and is_binary:
        return tensor.float().exp(), "probabilities"
    return tensor, "logits" if scale else None


class Reading:
    """The predictions are in the order of the scores as the step made them, before it picked any.

    Attributes:
        scores: ``[P]`` or ``[P, K]``. They may share memory with the step's own.
        target: ``[P]``.
        counted: Boolean ``[P]``, or None for all. Masks on the terms are not in it.
        faults: Reasons to refuse it, each with a tensor that says whether it applies.
    """

    def __init__(self, pairing: Pairing, keeps_probabilities: bool = False) -> None:
        self.pairing, scores = pairing, pairing.scores
        self.faults: dict[str, Any] = dict(pairing.faults)
        self.threshold = scores.threshold
        values, self.input_type = _as_numbers(scores, keeps_probabilities)
        if scores.is_reversed:
            is_probability = self.input_type == "probabilities"
            values, self.input_type = (1 - values, self.input_type) if is_probability else (-values, "logits")
            self.threshold = None if scores.threshold is None else 1 - scores.threshold
        dim, self._after = scores.class_dim, 1
        if dim is None:
            self.scores = values.reshape(-1)
        elif (dim, values.ndim) == (1, 2):
            self.scores = values
        else:
            self.scores = values.movedim(dim, -1).reshape(-1, values.shape[dim])
            self._after = math.prod(values.shape[dim + 1 :])

        self._places: Tensor | None = None
        self.counted = None if pairing.kept is None else pairing.kept.flatten()
        if pairing.trail is not None:
            self._follow_predictions()
        target = pairing.target.tensor.detach()
        self.target = self._hot_classes(target) if pairing.is_one_hot else self.place(target, _NO_CLASS)

    def __len__(self) -> int:
        return self.scores.shape[0]

    @property
    def is_in_order(self) -> bool:
        """Whether the target's elements are the predictions, one for one."""
        return self._places is None and self.pairing.scores.spread == 1

    def _follow_predictions(self) -> None:
        pairing, start = self.pairing, self.pairing.scores.trail
        assert pairing.trail is not None and start is not None
        self._places = follow(pairing.trail, {start: start.numbers}).clamp_min(NOWHERE).long()
        is_used = self._by_class(self._places != NOWHERE, 0)
        self.counted = is_used.any(1).flatten()
        self.faults["a prediction is compared with several targets"] = is_used.sum() != self._places.count_nonzero()
        if pairing.is_one_hot:
            self.faults["it uses only some of the classes"] = (is_used.any(1) != is_used.all(1)).any()

    def _by_class(self, values: Tensor, fill: int) -> Tensor:
        """Values for the target's elements, laid out like the scores: ``[before, spread, after]``."""
        spread = self.pairing.scores.spread
        if self._places is not None:
            values = values.flatten().to(self._places.device)
            values = values if values.is_floating_point() or not fill else values.long()
            values = values.new_full((len(self) * spread + 1,), fill).scatter_(0, self._places, values)[1:]
        return values.reshape(-1, spread, self._after)

    def place(self, values: Tensor, fill: int = 0) -> Tensor:
        """``[P]``, from a value for each element of the target. Of a prediction's several, the largest is taken."""
        if self.is_in_order or not len(self):
            return values.reshape(-1)
        return self._by_class(values, fill).amax(1).flatten()

    def _hot_classes(self, target: Tensor) -> Tensor:
        by_class = self._by_class(target.float(), 0)
        if self.pairing.kind == "by hand":
            total = by_class.sum(1).flatten()
            self.faults["what it multiplies the probabilities with is no one-hot target"] = (
                (total != 0) & ((total - 1).abs() > 0.02)
            ).any()
            self.keep(total != 0)
        return by_class.argmax(1).flatten()

    def keep(self, mask: Tensor) -> None:
        self.counted = mask if self.counted is None else self.counted & mask.to(self.counted.device)

    def is_class(self) -> Tensor:
        """``[P]``: whether the target is one of the classes, and not a mark for a missing one."""
        return (self.target >= 0) & (self.target <= self.pairing.scores.classes - 1)

    def logits(self) -> Tensor:
        """``[P, K]``, whose argmax is the prediction."""
        scores = self.scores.float()
        if scores.ndim == 2:
            return scores
        threshold = self.threshold or 0.5
        odds = scores.logit() if self.input_type == "probabilities" else scores
        return torch.stack([torch.full_like(odds, math.log(threshold / (1 - threshold))), odds], 1)

    def predicted(self) -> Tensor:
        return self.logits().argmax(1)

    def differs_from(self, predicted: Tensor, places: Tensor | slice) -> Tensor:
        """Where other predictions are not those at these ``places``. Scores that rounding may swap are a tie."""
        logits = self.logits()[places].nan_to_num(0.0)
        best, predicted = logits.amax(1), predicted.to(logits.device)
        chosen = predicted.long().clamp(0, logits.shape[1] - 1)
        rounding = 4 * max(torch.finfo(self.scores.dtype).eps, 1e-6) * (1 + best.abs())
        return (logits.gather(1, chosen[:, None])[:, 0] < best - rounding) | (chosen != predicted)
