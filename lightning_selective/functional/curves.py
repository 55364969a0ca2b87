"""Accuracy and coverage curves, on average and per group."""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.counting import Counts, count, warn_if_crowded
from lightning_selective.functional.inputs import BadValuesError, raise_on_faults
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import SortedRows
from lightning_selective.functional.references import agnostic_accuracy, robin_hood_accuracy
from lightning_selective.functional.rows import encode_rows
from lightning_selective.functional.tensors import constant, nan_min, spread, widen

INTERVAL_LEVEL = 0.95


class SelectiveCurves(NamedTuple):
    """What abstention does to ``G`` groups at ``T`` coverages. A rate with an empty denominator is NaN.

    Rates are float32 and counts int64. Read fields by name: later releases may append more.
    """

    thresholds: Tensor
    """``[T]``: a row is kept when its confidence is at least this."""
    coverage: Tensor
    """``[T]``: the coverage reached, which ties can push above the request."""
    accuracy: Tensor
    """``[T]``: the average accuracy of the kept rows."""
    group_accuracy: Tensor
    """``[G, T]``."""
    group_coverage: Tensor
    """``[G, T]``: the share of each group that is kept."""
    group_tpr: Tensor
    """``[G, T]``: the share of each group's correct predictions that is kept."""
    group_fpr: Tensor
    """``[G, T]``: the share of each group's wrong predictions that is kept."""
    agnostic_accuracy: Tensor
    """``[G, T]``: accuracy if abstention were independent of the group, given correctness."""
    robin_hood_accuracy: Tensor
    """``[G, T]``: accuracy if the same abstentions were spent on levelling the groups."""
    worst_group: Tensor
    """Scalar: the group with the lowest accuracy at full coverage, the lowest index on a tie."""
    group_accuracy_low: Tensor
    """``[G, T]``: the lower end of the 95% Wilson interval of ``group_accuracy``."""
    group_accuracy_high: Tensor
    """``[G, T]``: its upper end."""
    group_kept: Tensor
    """``[G, T]``: rows kept."""
    group_kept_correct: Tensor
    """``[G, T]``: correct rows kept."""
    group_count: Tensor
    """``[G]``: rows at full coverage."""
    group_count_correct: Tensor
    """``[G]``: correct rows at full coverage."""
    requested_coverage: Tensor
    """``[T]``."""
    margin_edges: Tensor
    """``[B + 1]``: even bins around 0. If confidences go below 0, margins are measured from the lowest."""
    margin_counts: Tensor
    """``[G, B]``: rows per bin of the margin (+confidence if correct, − if wrong). The outer bins take the tails."""

    @property
    def worst_group_accuracy(self) -> Tensor:
        """``[T]``: the accuracy of ``worst_group``, the same group all along."""
        return self.group_accuracy[self.worst_group]

    @property
    def min_group_accuracy(self) -> Tensor:
        """``[T]``: the lowest accuracy at each threshold, whichever group has it."""
        return nan_min(self.group_accuracy)

    @property
    def agnostic_gap(self) -> Tensor:
        """``[G, T]``: real minus group-agnostic accuracy."""
        return self.group_accuracy - self.agnostic_accuracy

    @property
    def robin_hood_gap(self) -> Tensor:
        """``[G, T]``: real minus Robin Hood accuracy."""
        return self.group_accuracy - self.robin_hood_accuracy

    @property
    def selective_equalized_odds(self) -> Tensor:
        """``[T]``: the larger of the spreads of ``group_tpr`` and of ``group_fpr``, and NaN if either is."""
        return torch.maximum(spread(self.group_tpr), spread(self.group_fpr))


def wilson_interval(successes: Tensor, trials: Tensor) -> tuple[Tensor, Tensor]:
    z = NormalDist().inv_cdf((1 + INTERVAL_LEVEL) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4).sqrt() / (trials + z**2)
    rate = successes / trials
    return (centre - half).clamp_min(0).minimum(rate), (centre + half).clamp_max(1).maximum(rate)


def row_mass(total: Tensor, weights: tuple[float, ...] | None) -> Tensor:
    """``[G]``: the mass of one row of each group, given the float counts ``total [G, 2]``."""
    sizes = total.sum(1)
    if weights is None:
        return torch.ones_like(sizes)
    mass = (constant(weights, total.dtype, total.device) / sizes).masked_fill(sizes == 0, 0.0)
    if 0 in weights and sizes.any() and not mass.any():
        raise BadValuesError("`group_weights` is 0 for every group that has rows. Give one of them a positive weight.")
    return mass


def curves_from_counts(
    counts: Counts, coverages: tuple[float, ...], weights: tuple[float, ...] | None
) -> SelectiveCurves:
    total, kept = widen(counts.total), widen(counts.kept)
    mass = row_mass(total, weights)
    sizes, rows, correct = total.sum(1), kept.sum(1), kept[:, 1]
    kept_mass = (rows * mass[:, None]).sum(0)
    coverage = kept_mass / (sizes * mass).sum()
    accuracy = (correct * mass[:, None]).sum(0) / kept_mass
    low, high = wilson_interval(correct, rows)
    requested = constant(coverages, total.dtype, total.device)
    if not total.is_meta:
        warn_if_crowded(counts.rows_in_bin, coverage - requested)
    return SelectiveCurves(
        thresholds=counts.thresholds,
        coverage=coverage.float(),
        accuracy=accuracy.float(),
        group_accuracy=(correct / rows).float(),
        group_coverage=(rows / sizes[:, None]).float(),
        group_tpr=(correct / total[:, 1:]).float(),
        group_fpr=(kept[:, 0] / total[:, :1]).float(),
        agnostic_accuracy=agnostic_accuracy(total, kept, mass).float(),
        robin_hood_accuracy=robin_hood_accuracy(total, kept, mass, accuracy).float(),
        worst_group=(total[:, 1] / sizes).nan_to_num(2.0).argmin(),
        group_accuracy_low=low.float(),
        group_accuracy_high=high.float(),
        group_kept=counts.kept.sum(1),
        group_kept_correct=counts.kept[:, 1].contiguous(),
        group_count=counts.total.sum(1),
        group_count_correct=counts.total[:, 1].contiguous(),
        requested_coverage=requested.float(),
        margin_edges=counts.margin_edges,
        margin_counts=counts.margin_counts,
    )


def rank_batch(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    confidence: Tensor | None,
    input_type: InputType,
    ignore_index: int | None,
    validate_args: bool = True,
) -> SortedRows:
    input_type, ignore_index = options.check_input_type(input_type), options.check_ignore_index(ignore_index)
    rows = encode_rows(preds, target, groups, num_groups, confidence, input_type, ignore_index)
    ranking = SortedRows(rows, num_groups)
    if validate_args and not preds.is_meta:
        raise_on_faults(ranking.slots.tolist(), num_groups, input_type)
    return ranking


def selective_curves(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    coverages: Numbers | None = None,
    confidence: Tensor | None = None,
    group_weights: Numbers | None = None,
    input_type: InputType = "logits",
    ignore_index: int | None = None,
    validate_args: bool = True,
) -> SelectiveCurves:
    """Exact selective accuracy per group, with both references of Jones et al. (2021).

    One threshold serves all groups, and tied rows are kept or dropped together.

    Args:
        preds: ``[N, K]``, or ``[N]`` or ``[N, 1]`` for the score of class 1.
        target: ``[N]`` class ids.
        groups: ``[N]`` group ids, from 0 to ``num_groups - 1``.
        num_groups: The number of groups, absent ones included.
        coverages: Average coverages in (0, 1], in any order. By default 200 even steps down from 1.
        confidence: ``[N]``, to use in place of the softmax response. Only its order matters.
        group_weights: The groups' shares or counts in the population that averages should describe.
        input_type: ``"logits"`` or ``"probabilities"``.
        ignore_index: A target whose rows are left out.
        validate_args: If False, rows with bad values are left out instead of raising.

    >>> logits, target = torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1])
    >>> groups = torch.tensor([0, 1, 0, 1])
    >>> curves = selective_curves(logits, target, groups, 2, coverages=[1.0, 0.5])
    >>> curves.accuracy, curves.worst_group_accuracy
    (tensor([0.7500, 0.5000]), tensor([0.5000, 0.0000]))
    """
    num_groups = options.check_num_groups(num_groups)
    requested = options.check_coverages(coverages, num_groups)
    weights = options.check_group_weights(group_weights, num_groups)
    ranking = rank_batch(preds, target, groups, num_groups, confidence, input_type, ignore_index, validate_args)
    return curves_from_counts(count(ranking, requested, weights), requested, weights)
