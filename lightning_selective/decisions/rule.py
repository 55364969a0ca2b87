"""How a model's output becomes a prediction and a confidence."""

from dataclasses import dataclass
from typing import Literal

from lightning_selective.functional.confidence import abstention_band, top_probability
from lightning_selective.functional.options import InputType
from lightning_selective.text import probability

Confidence = Literal["softmax_response", "own", "second_opinion"]


@dataclass(frozen=True)
class Rule:
    """All that a threshold needs in order to mean the same in production as on the held-out rows."""

    classes: int
    input_type: InputType = "logits"
    decision_threshold: float = 0.5
    confidence: Confidence = "softmax_response"
    column: int | None = None
    """The label's column in the output of a multi-label model."""
    head: int | None = None
    """The checksum of the `BalancedHead` that gives a second opinion, or else the refitted logits."""

    def as_probability(self, threshold: float) -> str | None:
        """What a threshold asks of the probabilities, if it is on them."""
        if self.confidence == "own":
            return None
        if self.confidence == "second_opinion":
            chance = probability(top_probability(threshold / 2, 2))
            return f"a probability above {chance} from the head for the predicted class"
        if self.decision_threshold == 0.5:
            return f"a top probability above {probability(top_probability(threshold, self.classes))}"
        low, high = map(probability, abstention_band(threshold, self.decision_threshold))
        return f"a probability below {low} or above {high}"

    def describe(self, threshold: float) -> str:
        chance = self.as_probability(threshold)
        if chance is None:
            return f"a confidence of at least {threshold:.9g}"
        scale = "softmax response" if self.confidence == "softmax_response" else "log-odds"
        return f"{chance} ({scale} {threshold:.5g})"
