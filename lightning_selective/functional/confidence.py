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


def _could_be_probabilities(preds: Tensor) -> bool:
    """Whether there are scores, and all would do as probabilities. This waits for the device."""
    return len(preds) > 0 and not preds.is_meta and not not_probabilities(preds).any()


def _minus(first: Tensor, second: Tensor) -> Tensor:
    """Subtract, so that two equal infinities give 0 and not NaN."""
    return (first - second).masked_fill_(first == second, 0.0)


def log_odds(logits: Tensor) -> Tensor:
    """Return the logit of class 1, from one or two columns."""
    return logits.reshape(-1) if is_single_score(logits) else _minus(logits.select(1, 1), logits.select(1, 0))


def predict(preds: Tensor, input_type: str, decision_threshold: float = 0.5) -> tuple[Tensor, Tensor]:
    """Return each row's predicted class (bool or int64) and softmax response, which is NaN where ``preds`` is bad.

    Every metric, function, report and shipped model decides here.
    """
    given = preds.detach()
    preds = at_least_float32(given)
    log_others = math.log(num_classes(preds) - 1)
    if input_type == "probabilities":
        if is_single_score(preds) or decision_threshold != 0.5:
            chance = (preds.reshape(-1) if is_single_score(preds) else preds.select(1, 1)).clamp(0, 1)
            prediction = chance > decision_threshold
            if decision_threshold == 0.5 and chance.dtype == torch.float64:
                # A table's 0.9 and 0.1 must tie, although 1 − 0.9 is not 0.1.
                chance = torch.where(prediction, ((1 - chance) * 1e15).round() / 1e15, chance)
            odds = _above(chance.logit(), decision_threshold).abs()
        else:
            top, prediction = preds.max(1)
            odds = (top.clamp(0, 1).logit() + log_others).clamp_min(0)
        return prediction, (odds * 0.5).masked_fill_(not_probabilities(given), math.nan)
    if num_classes(preds) == 2:
        odds = _above(log_odds(preds), decision_threshold)
        return odds > 0, odds.abs().mul_(0.5)
    best, gap, others = _best_class(preds)
    odds = gap.sub_(others.log_().sub_(log_others)).relu_()
    return best, odds.add_(odds).mul_(0.25)  # doubling makes the lead of an infinite logit infinite again


def _above(odds: Tensor, threshold: float) -> Tensor:
    """Return how far log-odds are above those of the probability ``threshold``, which may be 0 or 1."""
    if threshold == 0.5:
        return odds
    shift = math.log(threshold / (1 - threshold)) if 0 < threshold < 1 else math.copysign(math.inf, threshold - 0.5)
    return _minus(odds, torch.full_like(odds, shift))


def _best_class(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first best class, its lead over the second, and the sum of ``exp(logit − second)`` over the others."""
    largest = 1.7976931348623157e308 if logits.dtype == torch.float64 else 3.4028234663852886e38
    if logits.is_cpu and logits.shape[1] <= 16:
        return _best_of_few(torch.stack(logits.unbind(1)).clamp_(-largest, largest))
    logits = logits.clamp(-largest, largest)  # two infinite logits then tie
    top, best = logits.max(1)
    second = logits.scatter_(1, best[:, None], -math.inf).amax(1)
    terms = logits.sub_(second[:, None]).clamp_min_(-40).exp_()  # smaller ones add nothing, and are slow to underflow
    return best, top - second, terms.sum(1)


def _best_of_few(by_class: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Do as `_best_class`, on ``[K, N]`` and a class at a time. A CPU is slow to reduce along short rows.

    Saved thresholds are confidences to the last bit, so the order of the additions must stay.
    """
    highest = by_class.amax(0)
    top = second = torch.full_like(highest, -math.inf)
    best = torch.zeros_like(top)
    for column in by_class.unbind(0):
        second = column.clamp(second, top)
        top = top.maximum(column)
        best.add_((highest - top).sign_())  # one more for each class before the first that is highest
    total = torch.full_like(top, -1.0)  # the best class adds 1, as it is clamped to the second
    for term in by_class.sub_(second).clamp_(-40, 0).exp_().unbind(0):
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
    if not validate_args:
        return confidence if input_type else confidence.masked_fill(~not_probabilities(preds).any(), math.nan)
    count = int(confidence.isnan().sum())
    if count:
        raise BadValuesError(inputs.bad_preds_message(count, input_type))
    if input_type is None and _could_be_probabilities(preds):
        raise BadValuesError(UNTYPED_SCORES)
    return confidence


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
    if input_type is None and _could_be_probabilities(preds) and _could_be_probabilities(samples.flatten(0, 1)):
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
