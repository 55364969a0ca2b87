"""Predictions and their confidences."""

import math

import torch
from torch import Tensor

from lightning_selective.functional import inputs
from lightning_selective.functional.inputs import UNTYPED_SCORES, BadValuesError, is_single_score, num_classes
from lightning_selective.functional.options import InputType, check_input_type
from lightning_selective.functional.tensors import at_least_float32

# `predict` and what it calls are shipped inside `SelectiveModel`, so they keep to what TorchScript and ONNX can take.


def not_probabilities(preds: Tensor) -> Tensor:
    """Return which rows are not probabilities, allowing for rounding that took them a little outside [0, 1]."""
    rounding = 2**-7 if preds.dtype == torch.bfloat16 else 1e-3
    preds = at_least_float32(preds)
    bad = preds.clamp(-rounding, 1 + rounding) != preds
    if is_single_score(preds):
        return bad.reshape(-1)
    # The sum is loose enough for bfloat16, and for probabilities that were saved with two decimals.
    return bad.any(1) | ((preds.sum(1) - 1).abs() > 0.05)


def look_like_probabilities(preds: Tensor) -> bool:
    """Whether there are scores, and all would do as probabilities. This waits for the device."""
    return preds.numel() > 0 and not preds.is_meta and not bool(not_probabilities(preds).any())


def log_odds(logits: Tensor) -> Tensor:
    """Return the logit of class 1, from one or two columns. Two equal infinite logits are a tie, not NaN."""
    if is_single_score(logits):
        return logits.reshape(-1)
    first, second = logits.select(1, 0), logits.select(1, 1)
    return (second - first).masked_fill_(second == first, 0.0)


def predict(preds: Tensor, input_type: str, decision_threshold: float = 0.5) -> tuple[Tensor, Tensor]:
    """Return each row's predicted class (bool or int64) and softmax response, which is NaN where ``preds`` is bad."""
    given = preds.detach()
    preds = at_least_float32(given)
    shift = math.log(decision_threshold / (1 - decision_threshold))
    log_others = math.log(num_classes(preds) - 1)
    if input_type == "probabilities":
        if is_single_score(preds) or shift != 0:
            chance = preds.reshape(-1) if is_single_score(preds) else preds.select(1, 1)
            prediction, odds = chance > decision_threshold, _distance(chance.clamp(0, 1), shift)
        else:
            top, prediction = preds.max(1)
            odds = (top.clamp(0, 1).logit() + log_others).clamp_min(0)
        return prediction, (odds * 0.5).masked_fill_(not_probabilities(given), math.nan)
    if num_classes(preds) == 2:
        odds = log_odds(preds) if shift == 0 else log_odds(preds) - shift
        return odds > 0, odds.abs().mul_(0.5)
    best, gap, others = _few_classes(preds) if preds.is_cpu and preds.shape[1] <= 16 else _many_classes(preds)
    odds = gap.sub_(others.log_().sub_(log_others)).relu_()
    return best, odds.add_(odds).mul_(0.25)  # doubling makes the gap to an infinite logit infinite again


def _distance(chance: Tensor, shift: float) -> Tensor:
    """Return how far the log-odds are from ``shift``. A table's 0.9 and 0.1 tie, although 1 − 0.9 is not 0.1."""
    if shift == 0 and chance.dtype == torch.float64:
        chance = torch.where(chance > 0.5, ((1 - chance) * 1e15).round() / 1e15, chance)
    return (chance.logit() - shift).abs()


def _largest(logits: Tensor) -> float:
    """Infinite logits are clamped to the largest finite value, so that two of them tie."""
    return 1.7976931348623157e308 if logits.dtype == torch.float64 else 3.4028234663852886e38


def _many_classes(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best class, its lead over the second, and the sum of ``exp(logit − second)`` over the others."""
    logits = logits.clamp(-_largest(logits), _largest(logits))
    top, best = logits.max(1, keepdim=True)
    others = logits.scatter_(1, best, -math.inf)
    second = others.amax(1, keepdim=True)
    # Terms below e^−40 cannot change the sum, and exp is slow to underflow.
    total = others.sub_(second).clamp_min_(-40).exp_().sum(1)
    return best.squeeze(1), top.sub_(second).squeeze(1), total


def _few_classes(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Do as `_many_classes`, a class at a time. A CPU is slow to reduce along short rows."""
    columns = torch.stack(logits.unbind(1)).clamp_(-_largest(logits), _largest(logits))
    each = columns.unbind(0)
    highest, top = columns.amax(0), each[0]
    best, second = torch.zeros_like(top), torch.full_like(top, -math.inf)
    for column in each[1:]:
        best.add_((highest - top).sign_())  # one more for each class before the first that is highest
        second = torch.maximum(second, torch.minimum(top, column))
        top = torch.maximum(top, column)
    total = torch.full_like(top, -1.0)  # the best class adds 1, as it is clamped to the second
    for term in columns.sub_(second).clamp_(-40, 0).exp_().unbind(0):
        total.add_(term)
    return best.long(), top - second, total


def softmax_response(preds: Tensor, *, input_type: InputType | None = None, validate_args: bool = True) -> Tensor:
    """The confidence ``½·log(p / (1 − p)) + ½·log(K − 1)``, with ``p`` the top probability (Jones et al., 2021).

    It is 0 for a uniform prediction. Logits never pass through a softmax, so large margins stay distinct.

    Args:
        preds: ``[N, K]``, or ``[N]`` or ``[N, 1]`` for the score of class 1.
        input_type: ``"logits"`` or ``"probabilities"``. If not given, logits, unless all could be probabilities.
        validate_args: Raise on bad values, which waits for the device. If False, bad rows give NaN.

    Returns:
        ``[N]``, in float32, or in float64 for float64 input.

    Examples:
        >>> softmax_response(torch.tensor([[0.0, 4.0], [1.0, 1.0], [60.0, 0.0]]))
        tensor([ 2.,  0., 30.])
    """
    inputs.check_preds(preds)
    confidence = predict(preds, check_input_type(input_type))[1]
    if not validate_args or preds.is_meta:
        return confidence if input_type else confidence.masked_fill(~not_probabilities(preds).any(), math.nan)
    count = int(confidence.isnan().sum())
    if count:
        raise BadValuesError(inputs.bad_preds_message(count, input_type or "logits"))
    if input_type is None and look_like_probabilities(preds):
        raise BadValuesError(UNTYPED_SCORES)
    return confidence


def top_probability(response: float, classes: int) -> float:
    """Return the top probability that has this softmax response."""
    return _sigmoid(2 * response - math.log(classes - 1))


def abstention_band(response: float, decision_threshold: float) -> tuple[float, float]:
    """Return the two probabilities of class 1 between which the softmax response is below this one."""
    shift = math.log(decision_threshold / (1 - decision_threshold))
    return _sigmoid(shift - 2 * response), _sigmoid(shift + 2 * response)


def _sigmoid(odds: float) -> float:
    return 1 / (1 + math.exp(min(-odds, 700)))


def mc_dropout_confidence(preds: Tensor, samples: Tensor, *, input_type: InputType | None = None) -> Tensor:
    """One over the standard deviation of the predicted class's probability under dropout (Gal and Ghahramani, 2016).

    Args:
        preds: ``[N, K]``, ``[N, 1]`` or ``[N]``, with dropout off. It fixes the predicted class.
        samples: ``[S, *preds.shape]``, from ``S ≥ 2`` passes with dropout on.
        input_type: What both are.

    Returns:
        ``[N]``, infinite where all samples agree. The deviation divides by ``S − 1``.

    Examples:
        >>> samples = torch.tensor([[0.25], [0.5], [0.75]])
        >>> mc_dropout_confidence(torch.tensor([0.9]), samples, input_type="probabilities")
        tensor([4.])
    """
    inputs.check_preds(preds)
    inputs.check_tensor("samples", samples)
    if samples.shape[1:] != preds.shape or samples.shape[0] < 2:
        raise ValueError(f"`samples` must stack two or more tensors shaped like `preds`, got {list(samples.shape)}.")
    if input_type is None and look_like_probabilities(preds) and look_like_probabilities(samples.flatten(0, 1)):
        raise BadValuesError(UNTYPED_SCORES)
    prediction = predict(preds, check_input_type(input_type))[0].long()
    samples = at_least_float32(samples.detach())
    # 1 − p has the same deviation as p, and does not round to a constant when p is near 1.
    if is_single_score(preds):
        score = samples.flatten(1)
        rest = score if input_type == "probabilities" else torch.where(prediction == 1, -score, score).sigmoid()
    else:
        chances = samples if input_type == "probabilities" else samples.softmax(2)
        rest = chances.scatter(2, prediction.expand(len(samples), -1).unsqueeze(2), 0.0).sum(2)
    return (rest - rest[0]).std(0).reciprocal()
