"""The record that the curves come in."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective import migrations
from lightning_selective.functional.tensors import nan_min, spread

_UNRECORDED = torch.empty(0)  # the default of the fields that earlier versions did not have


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
    """``[G, T]``: accuracy if the same abstentions were spent on levelling the groups. NaN with overlap."""
    worst_group: Tensor
    """Scalar: the group with the lowest accuracy at full coverage, the lowest index on a tie."""
    group_accuracy_low: Tensor
    """``[G, T]``: the lower end of the 95% Wilson interval of ``group_accuracy``, widened for any clusters."""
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
    sensitivity: Tensor = _UNRECORDED
    """``[T]``: the share of kept positives that are predicted positive. NaN with more than two classes."""
    specificity: Tensor = _UNRECORDED
    """``[T]``: the share of kept negatives that are predicted negative."""
    positive_coverage: Tensor = _UNRECORDED
    """``[T]``: the share of positives that are kept."""
    group_sensitivity: Tensor = _UNRECORDED
    """``[G, T]``."""
    group_specificity: Tensor = _UNRECORDED
    """``[G, T]``."""
    group_positive_coverage: Tensor = _UNRECORDED
    """``[G, T]``."""
    outcome_kept: Tensor = _UNRECORDED
    """``[2, 2, T]``: rows kept, each counted once, by [is positive, is correct]. Only two classes have positives."""
    outcome_count: Tensor = _UNRECORDED
    """``[2, 2]``: the same at full coverage."""
    group_design_effect: Tensor = _UNRECORDED
    """``[G, T, 2]``: how many wrong, and correct, rows count as one in the verdict. It is 1 without clusters."""
    group_is_small: Tensor = _UNRECORDED
    """``[G]``: whether the group is under `Groups`' ``min_rows``. The properties below skip such groups."""
    group_positives_kept: Tensor = _UNRECORDED
    """``[G, T]``: positives kept."""
    sensitivity_low: Tensor = _UNRECORDED
    """``[T]``: the lower end of the 95% Wilson interval of ``sensitivity``, widened for any clusters or weights."""
    sensitivity_high: Tensor = _UNRECORDED
    """``[T]``: its upper end."""
    group_sensitivity_low: Tensor = _UNRECORDED
    """``[G, T]``."""
    group_sensitivity_high: Tensor = _UNRECORDED
    """``[G, T]``."""

    def __repr__(self) -> str:
        groups, points = self.group_accuracy.shape
        return f"<SelectiveCurves of {groups:,} groups at {points:,} coverages: read fields such as .group_accuracy>"

    def _large(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.group_is_small[:, None], torch.nan) if len(self.group_is_small) else values

    @property
    def worst_group_accuracy(self) -> Tensor:
        """``[T]``: the accuracy of ``worst_group``, the same group all along."""
        return self._large(self.group_accuracy)[self.worst_group]

    @property
    def min_group_accuracy(self) -> Tensor:
        """``[T]``: the lowest accuracy at each threshold, whichever group has it."""
        return nan_min(self._large(self.group_accuracy))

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
        return torch.maximum(spread(self._large(self.group_tpr)), spread(self._large(self.group_fpr)))

    @property
    def equalized_odds_difference(self) -> Tensor:
        """``[T]``: the larger of the spreads of ``group_sensitivity`` and of ``group_specificity``."""
        return torch.maximum(spread(self._large(self.group_sensitivity)), spread(self._large(self.group_specificity)))


def on_host(curves: SelectiveCurves) -> SelectiveCurves:
    """The curves on the CPU, with the counts that every reader needs."""
    curves = SelectiveCurves(*(field.cpu() for field in curves))
    return curves if len(curves.outcome_count) else migrations.curves_from_0_1(curves)
