"""The classic observational criteria (Hardt, Price and Srebro, 2016)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import log_odds, not_probabilities
from lightning_selective.functional.inputs import NUM_SLOTS, BadValuesError
from lightning_selective.functional.options import InputType
from lightning_selective.functional.tensors import at_least_float32, if_comparable, nan_max, nan_min, spread, widen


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
    """Each row's decision, and whether its ``preds`` are bad."""
    preds = at_least_float32(preds.detach())
    if inputs.num_classes(preds) > 2:
        if threshold != 0.5:
            raise ValueError(
                f"`threshold` applies to two classes only, but `preds` has {preds.shape[1]}. Leave it out."
            )
        score, decision = preds.max(1)
    elif input_type == "logits":
        score = log_odds(preds)
        cut = math.log(threshold / (1 - threshold)) if 0 < threshold < 1 else math.copysign(math.inf, threshold - 0.5)
        decision = score > cut
    else:
        score = preds if preds.ndim == 1 else preds[:, -1]
        decision = score > threshold
    return decision, score.isnan() if input_type == "logits" else not_probabilities(preds)


def outcome_index(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    threshold: float,
    input_type: InputType,
    ignore_index: int | None,
) -> tuple[Tensor, Tensor]:
    """Where each row counts in a flat table of `outcome_size` entries: by its outcome, and by its decision.

    The table is ``[G, K, 4]`` followed by the slots. Its last axis holds the misses and the hits among the rows whose
    outcome is that class, then the same among the rows decided as that class. A confusion matrix would take K².
    """
    inputs.check_batch(preds, target, groups)
    classes = inputs.num_classes(preds)
    options.check_table_size(num_groups, classes, "classes")
    decision, bad = _decide(preds, threshold, input_type)
    base = (decision == target).long().add_(groups.long(), alpha=4 * classes)
    first_slot = 4 * classes * num_groups
    by_outcome = base.add(target.long(), alpha=4)
    inputs.mark_faults(by_outcome, first_slot, bad, target, classes, groups, num_groups, ignore_index)
    by_decision = (base + 2).add_(decision.long(), alpha=4)
    return by_outcome, by_decision.masked_fill_(by_outcome >= first_slot, first_slot + inputs.IGNORED)


def outcome_size(num_groups: int, classes: int) -> int:
    return 4 * classes * num_groups + NUM_SLOTS


def split_outcomes(flat: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    """The ``[G, K, 4]`` table and the slots."""
    return flat[:-NUM_SLOTS].view(num_groups, -1, 4), flat[-NUM_SLOTS:]


def rates_from_table(table: Tensor) -> GroupRates:
    missed, hit, false_alarm, _ = widen(table).unbind(2)
    positives, selected = missed + hit, false_alarm + hit
    rows = positives.sum(1, keepdim=True)
    if table.shape[1] == 2:  # read the negatives off class 0, as subtracting sample weights would not give an exact 0
        rejected_right, negatives, rejected = hit[:, 0], positives[:, 0], selected[:, 0]
        hit_, false_alarm, positives, selected = hit[:, 1], false_alarm[:, 1], positives[:, 1], selected[:, 1]
        size = rows[:, 0]
    else:
        hit_, size = hit, rows
        negatives, rejected = rows - positives, selected.sum(1, keepdim=True) - selected
        rejected_right = negatives - false_alarm
    return GroupRates(
        count=table[:, :, :2].sum((1, 2)),
        selection_rate=(selected / size).float(),
        accuracy=(hit.sum(1) / rows[:, 0]).float(),
        tpr=(hit_ / positives).float(),
        fpr=(false_alarm / negatives).float(),
        ppv=(hit_ / selected).float(),
        npv=(rejected_right / rejected).float().clamp(0, 1),
        base_rate=(positives / size).float(),
    )


def groups_fix_the_label(rates: GroupRates) -> Tensor:
    """Whether the groups look like (label, attribute) pairs: each holds one label, and not all the same one."""
    base = rates.base_rate.reshape(len(rates.count), -1)
    return ((base == 0) | (base == 1) | base.isnan()).all() & (spread(base) == 1).any()


def fairness_gaps(rates: GroupRates) -> dict[str, Tensor]:
    """The gaps between groups; with more than two classes, the worst over the classes."""

    def gap(rate: Tensor) -> Tensor:
        return nan_max(spread(rate).reshape(-1))

    selection = rates.selection_rate
    ratio = nan_min(if_comparable(nan_min(selection) / nan_max(selection), selection).reshape(-1))
    # Between groups of different labels, the criteria that do not condition on the label say nothing about parity.
    meaningless = groups_fix_the_label(rates)
    opportunity, false_positive = gap(rates.tpr), gap(rates.fpr)
    if rates.fpr.ndim == 2:  # with more classes, a class's negatives then have different labels in different groups
        false_positive = false_positive.masked_fill(meaningless, torch.nan)
    return {
        "demographic_parity_difference": gap(selection).masked_fill(meaningless, torch.nan),
        "demographic_parity_ratio": ratio.masked_fill(meaningless, torch.nan),
        "accuracy_difference": gap(rates.accuracy),
        "equal_opportunity_difference": opportunity,
        "false_positive_difference": false_positive,
        "equalized_odds_difference": torch.maximum(opportunity, false_positive),
        "ppv_difference": gap(rates.ppv).masked_fill(meaningless, torch.nan),
        "npv_difference": gap(rates.npv).masked_fill(meaningless, torch.nan),
    }


def check_sample_weight(sample_weight: Tensor, like: Tensor, like_name: str = "preds") -> Tensor:
    inputs.check_column("sample_weight", sample_weight, like, like_name)
    weight = widen(sample_weight.detach())
    if bad := int((~(weight.isfinite() & (weight >= 0))).sum()):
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
    input_type: InputType = "logits",
    ignore_index: int | None = None,
) -> GroupRates:
    """Selection rate, accuracy, TPR, FPR, PPV and NPV of each group (Hardt, Price and Srebro, 2016).

    With two classes the decision is 1 when the probability of class 1 is above ``threshold``. With more, it is the
    argmax. ``sample_weight`` is ``[N]``; the other arguments are those of `selective_curves`.

    >>> logits, target = torch.tensor([2.0, -1.0, 3.0, 1.0]), torch.tensor([1, 1, 1, 0])
    >>> groups = torch.tensor([0, 0, 1, 1])
    >>> rates = group_rates(logits, target, groups, 2)
    >>> rates.tpr, rates.fpr
    (tensor([0.5000, 1.0000]), tensor([nan, 1.]))
    """
    num_groups, input_type = options.check_num_groups(num_groups), options.check_input_type(input_type)
    threshold = options.check_float("threshold", threshold, "[0, 1]")
    ignore_index = options.check_ignore_index(ignore_index)
    index = torch.cat(outcome_index(preds, target, groups, num_groups, threshold, input_type, ignore_index))
    size = outcome_size(num_groups, inputs.num_classes(preds))
    table, slots = split_outcomes(index.new_zeros(size).index_add_(0, index, torch.ones_like(index)), num_groups)
    inputs.raise_on_faults(slots.tolist(), num_groups, input_type)
    rates = rates_from_table(table)
    if sample_weight is None:
        return rates
    weight = check_sample_weight(sample_weight, preds).repeat(2)
    weighted = split_outcomes(weight.new_zeros(size).index_add_(0, index, weight), num_groups)[0]
    return rates_from_table(weighted)._replace(count=rates.count)
