"""A model that abstains."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.decisions.certify import Certificate
from lightning_selective.functional import options
from lightning_selective.functional.confidence import predict
from lightning_selective.functional.inputs import check_preds
from lightning_selective.functional.options import InputType

STATE_VERSION = 1


class SelectiveModel(nn.Module):
    """Wraps a model to return ``(prediction, abstain)``, abstaining where the softmax response is below ``threshold``.

    It needs no groups. Rows whose output is NaN are abstained on. The threshold is part of the ``state_dict``, and
    casts such as ``.half()`` leave it exact.

    Args:
        model: Returns ``[N, K]``, ``[N, 1]`` or ``[N]`` scores, or an object with such ``.logits``.
        threshold: A number, or a `Certificate` that was made with the softmax response as the confidence.
        input_type: What the model returns.

    >>> SelectiveModel(nn.Identity(), 1.0)(torch.tensor([[0.0, 4.0], [1.0, 0.0]]))
    (tensor([1, 0]), tensor([False,  True]))
    """

    def __init__(self, model: nn.Module, threshold: float | Certificate, *, input_type: InputType = "logits") -> None:
        super().__init__()
        if isinstance(threshold, Certificate):
            if threshold.threshold is None:
                raise ValueError(f"`threshold` is a certificate that failed. {threshold}")
            if threshold.own_confidence:
                raise ValueError(
                    "`threshold` was certified for your own confidence, but SelectiveModel uses the softmax response. "
                    "Abstain with `confidence < certificate.threshold` instead."
                )
            threshold = threshold.threshold
        self.model = model
        self.threshold = options.check_float("threshold", threshold, "[-inf, inf]")
        self.input_type = options.check_input_type(input_type)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        outputs = self.model(*args, **kwargs)
        preds = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)
        check_preds(preds)
        prediction, confidence = predict(preds, self.input_type)
        return prediction.long(), ~(confidence >= self.threshold)

    def get_extra_state(self) -> Tensor:
        """A tensor and not a dict, so that safetensors and `torch.export` can store it."""
        return torch.tensor([STATE_VERSION, self.threshold, self.input_type == "probabilities"], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        version, *values = state.tolist()
        if version != STATE_VERSION or state.dtype != torch.float64:
            raise ValueError(
                f"The saved SelectiveModel has version {version:g} in {state.dtype}, and this package reads "
                f"version {STATE_VERSION} in float64. Upgrade the package, or save it again without casting."
            )
        self.threshold, self.input_type = values[0], "probabilities" if values[1] else "logits"

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"
