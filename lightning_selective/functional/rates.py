"""The classic observational criteria (Hardt, Price and Srebro, 2016)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import log_odds, not_probabilities
from lightning_selective.functional.inputs import LEFT_OUT, NUM_SLOTS, BadValuesError
from lightning_selective.functional.options import InputType
from lightning_selective.functional.rows import Encoding
from lightning_selective.functional.scores import settle
from lightning_selective.functional.tensors import add_counts, at_least_float32, nan_max, nan_min, spread, widen

CRITERIA = (
    "demographic_parity_difference",
    "demographic_parity_ratio",
    "accuracy_difference",
    "equal_opportunity_difference",
    "false_positive_difference",
    "equalized_odds_difference",
    "ppv_difference",
    "npv_difference",
)


class GroupRates(NamedTuple):
    """Rates of a decision ``D`` against an outcome ``Y``, each ``[G]``. An empty denominator gives NaN.

    With more than two classes, all but ``count`` and ``accuracy`` are ``[G, K]``: each class against the rest.
    """

    count: Tensor  # type: ignore[assignment]
    """Rows, whatever their sample weights."""
    selection_rate: Tensor
    """``P(D=1)``."""
    accuracy: Tensor
    """``P(D=Y)``."""
    tpr: Tensor
    """``P(D=1 | Y=1)``."""
    fpr: Tensor
    """``P(D=1 | Y=0)``."""
    ppv: Tensor
    """``P(Y=1 | D=1)``."""
    npv: Tensor
    """``P(Y=0 | D=0)``."""
    base_rate: Tensor
    """``P(Y=1)``."""


def _decide(preds: Tensor, threshold: float, input_type: InputType) -> tuple[Tensor, Tensor]:
    """Return each row's decision, and a score that is NaN where ``preds`` is bad."""
    given, classes = preds.detach(), inputs.num_classes(preds)
    preds = at_least_float32(given)
    if classes > 2 and threshold != 0.5:
        raise ValueError(f"`threshold` applies to two classes only, but `preds` has {classes}. Leave it out.")
    if classes > 2 or (input_type == "probabilities" and threshold == 0.5 and not inputs.is_single_score(preds)):
        score, decision = preds.max(1)
    elif input_type == "logits":
        score = log_odds(preds)
        cut = math.log(threshold / (1 - threshold)) if 0 < threshold < 1 else math.copysign(math.inf, threshold - 0.5)
        decision = score > cut
    else:
        score = preds if preds.ndim == 1 else preds[:, -1]
        decision = score.clamp(0, 1) > threshold
    if input_type == "probabilities":
        score = score.masked_fill(not_probabilities(given), torch.nan)
    return decision, score


def count_outcomes(
    flat: Tensor | None,
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    encoding: Encoding,
    weight: Tensor | None = None,
) -> Tensor:
    """Add a batch to a flat table of `outcome_size` entries, or to a new one, without waiting for the device.

    The table is ``[G, K, 4]`` followed by the slots. Its last axis holds the misses and the hits among the rows whose
    outcome is that class, then the same among the rows decided as that class. A confusion matrix would take K².
    """
    inputs.check_batch(preds, target, groups, encoding.num_groups)
    decision, score = _decide(preds, encoding.decision_threshold, encoding.input_type)
    return count_decisions(flat, decision, score, target, groups, inputs.num_classes(preds), encoding, weight)


def count_decisions(
    flat: Tensor | None,
    decision: Tensor,
    score: Tensor,
    target: Tensor,
    groups: Tensor,
    classes: int,
    encoding: Encoding,
    weight: Tensor | None = None,
) -> Tensor:
    """Do as `count_outcomes`, for decisions that are made already. ``score`` is NaN where one is bad."""
    size = encoding.num_groups
    options.check_table_size(size, classes, "classes")
    if flat is None:
        flat = score.new_zeros(outcome_size(size, classes), dtype=torch.int64 if weight is None else weight.dtype)
    if flat.shape[0] != outcome_size(size, classes):
        raise ValueError(f"`preds` has {classes} classes, unlike earlier batches. Call reset() first.")

    ids = groups.long() if groups.ndim == 1 else torch.zeros_like(target, dtype=torch.int64)
    base = (decision == target).long().add_(ids, alpha=4 * classes)
    first_slot = 4 * classes * size
    by_outcome = base.add(target.long(), alpha=4)
    inputs.mark_faults(by_outcome, first_slot, score, target, classes, ids, size, encoding.ignore_index)
    unused, is_fault = first_slot + inputs.IGNORED, by_outcome >= first_slot
    index = torch.stack([by_outcome, (base + 2).add_(decision.long(), alpha=4).masked_fill_(is_fault, unused)])
    if groups.ndim == 2:  # each row counts in each of its groups, and a fault counts once
        offsets = 4 * classes * torch.arange(size, device=index.device)
        in_groups = (index.unsqueeze(2) + offsets).masked_fill_(~groups | is_fault.unsqueeze(1), unused)
        index = torch.cat([in_groups.transpose(1, 2).flatten(0, 1), by_outcome.masked_fill(~is_fault, unused)[None]])
    if weight is None:
        return add_counts(flat, index.flatten())
    return flat.index_add_(0, index.flatten(), weight.repeat(index.shape[0]))


def binary_outcomes(total: Tensor) -> Tensor:
    """Turn the curves' counts ``[G, is positive, is correct]`` into the ``[G, 2, 4]`` table of `count_outcomes`."""
    return torch.cat([total, total[:, :, :1].flip(1), total[:, :, 1:]], 2)


def outcome_size(num_groups: int, classes: int) -> int:
    return 4 * classes * num_groups + NUM_SLOTS


def split_outcomes(flat: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    """Return the ``[G, K, 4]`` table and the slots."""
    return flat[:-NUM_SLOTS].view(num_groups, -1, 4), flat[-NUM_SLOTS:]


def rates_from_table(table: Tensor) -> GroupRates:
    """Turn the ``[G, K, 4]`` table of `count_outcomes` into rates."""
    missed, hit, false_alarm, _ = widen(table).unbind(2)
    positives, selected = missed + hit, false_alarm + hit
    size = positives.sum(1, keepdim=True)
    if table.shape[1] == 2:  # read the negatives off class 0, as subtracting sample weights would not give an exact 0
        negatives, rejected, true_negatives = positives.flip(1), selected.flip(1), hit.flip(1)
        reported: int | slice = 1
    else:
        negatives, rejected = size - positives, selected.sum(1, keepdim=True) - selected
        true_negatives, reported = negatives - false_alarm, slice(None)

    def rate(part: Tensor, whole: Tensor) -> Tensor:
        return (part / whole)[:, reported].float()

    return GroupRates(
        count=table[:, :, :2].sum((1, 2)),
        selection_rate=rate(selected, size),
        accuracy=(hit.sum(1) / size[:, 0]).float(),
        tpr=rate(hit, positives),
        fpr=rate(false_alarm, negatives),
        ppv=rate(hit, selected),
        npv=rate(true_negatives, rejected).clamp(0, 1),
        base_rate=rate(positives, size),
    )


def groups_fix_the_label(rates: GroupRates) -> Tensor:
    """Whether the groups look like (label, attribute) pairs: each holds one label, and not all the same one."""
    base = rates.base_rate.reshape(len(rates.count), -1)
    return ((base == 0) | (base == 1) | base.isnan()).all() & (spread(base) == 1).any()


def fairness_gaps(rates: GroupRates) -> dict[str, Tensor]:
    """Return the gaps between groups, named as in `CRITERIA`. With over two classes, take the worst class."""
    size = len(rates.count)
    by_class = [rate.reshape(size, -1) for rate in (rates.selection_rate, rates.tpr, rates.fpr, rates.ppv, rates.npv)]
    parity, opportunity, false_positive, ppv, npv = nan_max(spread(torch.stack(by_class, 2)))
    selection = by_class[0]
    ratios = nan_min(selection) / nan_max(selection)
    ratio = nan_min(ratios.masked_fill(spread(selection).isnan(), torch.nan))
    # Between groups of different labels, the criteria that do not condition on the label say nothing about parity.
    is_undefined = groups_fix_the_label(rates)
    parity, ratio, ppv, npv = torch.stack([parity, ratio, ppv, npv]).masked_fill(is_undefined, torch.nan)
    if rates.fpr.ndim == 2:  # with more classes, a class's negatives then have different labels in different groups
        false_positive = false_positive.masked_fill(is_undefined, torch.nan)
    odds = torch.maximum(opportunity, false_positive)
    gaps = (parity, ratio, spread(rates.accuracy), opportunity, false_positive, odds, ppv, npv)
    return dict(zip(CRITERIA, gaps, strict=True))


def check_sample_weight(sample_weight: Tensor, like: Tensor, like_name: str = "preds") -> Tensor:
    inputs.check_column("sample_weight", sample_weight, like, like_name)
    weight = widen(sample_weight.detach())
    bad = int((~weight.isfinite() | (weight < 0)).sum())
    if bad:
        raise BadValuesError(f"`sample_weight` has {bad} row(s) that are negative, infinite or NaN.")
    return weight


def group_rates(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    threshold: float = 0.5,
    sample_weight: Tensor | None = None,
    input_type: InputType | None = None,
    ignore_index: int | None = LEFT_OUT,
) -> GroupRates:
    """Selection rate, accuracy, TPR, FPR, PPV and NPV of each group (Hardt, Price and Srebro, 2016).

    With two classes the decision is 1 when the probability of class 1 is above ``threshold``. With more, it is the
    argmax. ``sample_weight`` is ``[N]``; the other arguments are those of `selective_curves`.

    Examples:
        >>> logits, target = torch.tensor([2.0, -1.0, 3.0, 1.0]), torch.tensor([1, 1, 1, 0])
        >>> groups = torch.tensor([0, 0, 1, 1])
        >>> rates = group_rates(logits, target, groups, 2)
        >>> rates.tpr, rates.fpr
        (tensor([0.5000, 1.0000]), tensor([nan, 1.]))
    """
    num_groups = options.check_num_groups(num_groups)
    threshold = options.check_float("threshold", threshold, "[0, 1]")
    input_type, target = settle(preds, target, input_type, ignore_index, threshold)
    encoding = Encoding(num_groups, input_type, ignore_index, threshold)
    table, slots = split_outcomes(count_outcomes(None, preds, target, groups, encoding), num_groups)
    inputs.raise_on_faults(slots.tolist(), num_groups, input_type)
    rates = rates_from_table(table)
    if sample_weight is None:
        return rates
    weighted = count_outcomes(None, preds, target, groups, encoding, check_sample_weight(sample_weight, preds))
    return rates_from_table(split_outcomes(weighted, num_groups)[0])._replace(count=rates.count)
