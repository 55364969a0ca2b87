"""The decision rule: how a model's output becomes a prediction, or an abstention."""

import math
from dataclasses import InitVar, dataclass, replace
from typing import Any, Literal

import torch
from scipy.special import expit
from torch import Tensor

from lightning_selective.functional import inputs
from lightning_selective.functional.confidence import predict
from lightning_selective.functional.options import InputType
from lightning_selective.text import probability

Confidence = Literal["softmax_response", "own", "second_opinion"]
_LOG_ODDS_TOLERANCE = 1e-3  # the most by which rounding a probability may move a threshold


@dataclass(frozen=True)
class Rule:
    """How scores are read, and where they are cut. Every field is plain data, so ``asdict`` gives JSON.

    A report's rule only reads scores. A certificate adds a ``threshold``, and triage adds ``cuts``.
    """

    classes: int
    """0 stands for any number, and 1 for a task without classes, whose rows are only right or wrong."""
    input_type: InputType = "logits"
    decision_threshold: float = 0.5
    confidence: Confidence = "softmax_response"
    column: int | None = None
    """The label's column in the output of a multi-label model."""
    head: int | None = None
    """The checksum of the `BalancedHead` that gives a second opinion, or else the refitted logits."""
    precision: str = "float32"
    """The floating-point type of the scores that were certified."""
    threshold: float = 0.0
    """The least confidence that is answered."""
    cuts: tuple[float, float] | None = None
    """Triage's two thresholds, which decide in place of ``threshold``. See `decide`."""
    score_cut: float | None = None
    """The audit's cut on a ``--score``, which is taken off before the scores are read."""
    module: InitVar[Any] = None
    """That head, or all the labels' heads, without any held-out row. It is pickled, but is no field."""

    def __post_init__(self, module: Any) -> None:
        object.__setattr__(self, "module", module)

    @property
    def has_classes(self) -> bool:
        return self.classes != inputs.NO_CLASSES

    @property
    def chance(self) -> float:
        """The accuracy of guessing. Without classes it is not known, and is taken as 0."""
        return 1 / self.classes if self.has_classes else 0.0

    def apply(self, preds: Tensor, features: Tensor | None = None, head: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's class, whether to abstain, and its confidence. A rule with a head needs it and its features."""
        inputs.check_preds(preds)
        if self.column is not None and preds.ndim == 2:
            preds = preds[:, self.column]
        if self.classes and inputs.num_classes(preds) != self.classes:
            raise ValueError(f"The scores have {inputs.num_classes(preds)} classes, but {self.classes} were certified.")
        inputs.check_two_classes(preds, self.decision_threshold)
        if head is not None and self.confidence != "second_opinion":
            prediction, confidence = predict(head(features, preds), "logits")
        else:
            prediction, confidence = predict(preds, self.input_type, self.decision_threshold)
        if head is not None and self.confidence == "second_opinion":
            confidence = head.confidence(features, preds)
        prediction, abstain = decide(prediction, confidence, self.threshold, self.cuts)
        return prediction, abstain, confidence

    def reads_like(self, other: "Rule") -> bool:
        """Whether both read scores in the same way, wherever they cut them."""
        return replace(self, precision=other.precision, threshold=other.threshold, cuts=other.cuts) == other

    def check_precision(self, preds: Tensor, input_type: InputType) -> None:
        """Raise if probabilities round so coarsely at a threshold that ``preds`` would keep other rows."""
        certified, shipped = (self.input_type, self.precision), (input_type, name_of(preds.dtype))
        is_certified = self.classes and self.head is None and (self.cuts or self.threshold > 0)
        if certified == shipped or not is_certified:
            return
        log_odds = [self._log_odds(cut) for cut in self.cuts or [self.threshold] if math.isfinite(cut)]
        is_mirrored = self.column is None and preds.shape[1:] == (2,)  # class 0's probability may be near 1
        for kind, dtype in (certified, shipped):
            if kind == "logits":
                continue
            limits = torch.finfo(getattr(torch, dtype))
            # Near log-odds x, a probability's last bit moves x by about eps / 2 · (1 + eˣ).
            room = 2 * _LOG_ODDS_TOLERANCE / limits.eps - 1
            highest = math.log(room) if room > 2 else -math.inf
            lowest = -highest if is_mirrored else math.log(limits.tiny)
            if not all(lowest < odds < highest for odds in log_odds):
                raise ValueError(
                    f"The rule was certified on {self.precision} {self.input_type}, and the model returns {shipped[1]} "
                    f"{input_type}. Probabilities in {dtype} are too coarse at its threshold, so other rows would be "
                    "kept. Certify and ship logits, or probabilities of one type with at least 32 bits."
                )

    def _log_odds(self, response: float) -> float:
        """The log-odds of the top class at a softmax response.

        With two classes they are those of class 1, and the response is negated where class 0 is predicted.
        """
        return 2 * response + math.log(self.decision_threshold / (1 - self.decision_threshold) / (self.classes - 1))

    def describe(self, threshold: float) -> str:
        """Say what a threshold asks of a row, in probabilities if it is on them."""
        bound = self._bound(threshold)
        if self.confidence == "own":
            return f"a confidence of {bound}"
        if self.confidence == "second_opinion":
            return f"a probability {bound} from the head for the predicted class (log-odds {threshold:.5g})"
        kind = "top probability" if self.decision_threshold == 0.5 else "probability"
        return f"a {kind} {bound} (softmax response {threshold:.5g})"

    def instruction(self, threshold: float) -> str:
        """The same as a sentence for someone who applies the rule."""
        bound = self._bound(threshold)
        if self.confidence == "own":
            return f"Answer when the confidence is {bound}."
        source = "the model" if self.head is None else "the repair"
        is_symmetric = self.decision_threshold == 0.5 or self.confidence == "second_opinion"
        about = "being right" if is_symmetric else "a positive"
        return f"Answer when {source} estimates that the chance of {about} is {bound}."

    def _bound(self, threshold: float) -> str:
        """Say which confidences or probabilities reach a threshold."""
        if self.confidence == "own":  # without classes, its scale is unknown and every digit may matter
            return f"at least {threshold:.9g}" if self.has_classes else f"at least {threshold}"
        is_opinion = self.confidence == "second_opinion"
        high = probability(expit(threshold if is_opinion else self._log_odds(threshold)))
        above = "equal to 1" if high == "1" else f"above {high}"
        if is_opinion or self.decision_threshold == 0.5:
            return above
        low = probability(expit(self._log_odds(-threshold)))
        return f"equal to 0 or {above}" if low == "0" else f"below {low} or {above}"


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def decide(
    prediction: Tensor, confidence: Tensor, threshold: float, cuts: tuple[float, float] | None
) -> tuple[Tensor, Tensor]:
    """The last step of `Rule.apply`, apart so that TorchScript can take it. A NaN confidence is abstained on.

    ``cuts`` are on the confidence, negated where class 0 is predicted. A row between them keeps the model's class.
    """
    if cuts is None:
        return prediction.long(), ~(confidence >= threshold)
    is_positive = prediction.long() == 1
    score = torch.where(is_positive, confidence, -confidence)
    flagged = score > cuts[1]
    review = ~(flagged | (score < cuts[0]))
    return (flagged | (review & is_positive)).long(), review
