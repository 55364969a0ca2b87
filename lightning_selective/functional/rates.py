"""The classic observational criteria (Hardt, Price and Srebro, 2016)."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options
from lightning_selective.functional.inputs import NUM_SLOTS
from lightning_selective.functional.rows import Encoding, Rows, checked_rows, first_slot
from lightning_selective.functional.tensors import add_counts, nan_max, nan_min, spread, widen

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


def no_outcomes(num_groups: int, classes: int, device: torch.device) -> Tensor:
    """Return an empty table of outcomes. It is flat: ``[G, K, 4]``, followed by the slots.

    The last axis holds the misses and the hits among the rows whose outcome is that class, then the same among the rows
    that are decided as that class. A confusion matrix would take K². The slot of ignored rows takes whatever has no
    other place, and is never read.
    """
    options.check_table_size(num_groups, classes, "classes")
    return torch.zeros(4 * classes * num_groups + NUM_SLOTS, dtype=torch.int64, device=device)


def count_outcomes(
    counts: Tensor, rows: Rows, groups: Tensor, num_groups: int, classes: int, weight: Tensor | None = None
) -> Tensor:
    """Add rows to a table of outcomes, in place and without waiting for the device.

    The rows are fresh from `encode_rows`, which was given ``num_groups``. ``groups`` are those of the table.
    """
    assert rows.target is not None and rows.prediction is not None
    is_counted = rows.cell < first_slot(num_groups)
    if groups.ndim == 2:  # a row counts in each of its groups
        is_counted = is_counted & groups.T
        groups = torch.arange(groups.shape[1], device=groups.device)[:, None]
    start = (rows.cell & 1).add(groups.int(), alpha=4 * classes)
    nowhere = len(counts) - NUM_SLOTS + inputs.IGNORED
    for places in (start.add(rows.target, alpha=4), start.add(rows.prediction, alpha=4).add_(2)):
        places = places.masked_fill_(~is_counted, nowhere).flatten()
        if weight is None:
            add_counts(counts, places)
        else:
            counts.index_add_(0, places, weight.expand_as(start).flatten())
    return counts


def by_group(counts: Tensor, num_groups: int) -> Tensor:
    """Return the ``[G, K, 4]`` part of a table of outcomes."""
    return counts[:-NUM_SLOTS].view(num_groups, -1, 4)


def binary_outcomes(total: Tensor) -> Tensor:
    """Turn the curves' counts ``[G, is positive, is correct]`` into the ``[G, 2, 4]`` table of outcomes."""
    return torch.cat([total, total[:, :, :1].flip(1), total[:, :, 1:]], 2)


def rates_from_table(table: Tensor) -> GroupRates:
    """Turn ``[G, K, 4]`` outcomes into rates."""
    missed, hit, false_alarm, _ = widen(table).unbind(2)
    positives, selected = missed + hit, false_alarm + hit
    size = positives.sum(1, keepdim=True)
    is_binary = table.shape[1] == 2
    if is_binary:  # read the negatives off class 0, as subtracting sample weights would lose the smallest
        negatives, rejected = positives.flip(1), selected.flip(1)
    else:
        negatives, rejected = size - positives, selected.sum(1, keepdim=True) - selected

    def rate(part: Tensor, whole: Tensor) -> Tensor:
        by_class = (part / whole).float()
        return by_class[:, 1] if is_binary else by_class

    return GroupRates(
        count=table[:, :, :2].sum((1, 2)),
        selection_rate=rate(selected, size),
        accuracy=(hit.sum(1) / size[:, 0]).float(),
        tpr=rate(hit, positives),
        fpr=rate(false_alarm, negatives),
        ppv=rate(hit, selected),
        npv=rate(negatives - false_alarm, rejected).clamp(0, 1),
        base_rate=rate(positives, size),
    )


def groups_fix_the_label(rates: GroupRates) -> Tensor:
    """Whether the groups look like (label, attribute) pairs: each holds one label, and not all the same one."""
    base = rates.base_rate.reshape(len(rates.count), -1)
    return ((base == 0) | (base == 1) | base.isnan()).all() & (spread(base) == 1).any()


def fairness_gaps(rates: GroupRates) -> dict[str, Tensor]:
    """Return the gaps between groups, named as in `CRITERIA`. With over two classes, take the worst class."""
    compared = torch.stack([rates.selection_rate, rates.tpr, rates.fpr, rates.ppv, rates.npv], -1)
    by_class = compared.view(len(compared), -1, 5)
    spreads, selection = spread(by_class), by_class[..., 0]
    parity, opportunity, false_positive, ppv, npv = nan_max(spreads)
    ratio = nan_min((nan_min(selection) / nan_max(selection)).masked_fill(spreads[:, 0].isnan(), torch.nan))
    # Between groups of different labels, the criteria that do not condition on the label say nothing about parity.
    is_undefined = groups_fix_the_label(rates)
    parity, ratio, ppv, npv = torch.stack([parity, ratio, ppv, npv]).masked_fill(is_undefined, torch.nan)
    if rates.fpr.ndim == 2:  # with more classes, a class's negatives then have different labels in different groups
        false_positive = false_positive.masked_fill(is_undefined, torch.nan)
    odds = opportunity.maximum(false_positive)
    gaps = (parity, ratio, spread(rates.accuracy), opportunity, false_positive, odds, ppv, npv)
    return dict(zip(CRITERIA, gaps, strict=True))


def check_sample_weight(sample_weight: Tensor, like: Tensor, like_name: str = "preds") -> Tensor:
    inputs.check_column("sample_weight", sample_weight, like, like_name)
    weight = widen(sample_weight.detach())
    bad = int((~weight.isfinite() | (weight < 0)).sum())
    if bad:
        raise inputs.BadValuesError(f"`sample_weight` has {bad} row(s) that are negative, infinite or NaN.")
    return weight


def group_rates(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    threshold: float = 0.5,
    sample_weight: Tensor | None = None,
    input_type: options.InputType | None = None,
    ignore_index: int | None = inputs.LEFT_OUT,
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
    threshold = options.check_float("threshold", threshold, "[0, 1]")
    encoding = Encoding(num_groups, input_type, ignore_index, threshold, needs_confidence=False)
    rows = checked_rows(encoding, preds, target, groups)
    classes = inputs.num_classes(preds)
    counts = count_outcomes(no_outcomes(num_groups, classes, preds.device), rows, groups, num_groups, classes)
    rates = rates_from_table(by_group(counts, num_groups))
    if sample_weight is None:
        return rates
    weight = check_sample_weight(sample_weight, preds)
    weighted = count_outcomes(weight.new_zeros(len(counts)), rows, groups, num_groups, classes, weight)
    return rates_from_table(by_group(weighted, num_groups))._replace(count=rates.count)
