"""Accuracy and coverage curves and the areas under them, on average and per group."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_selective import migrations
from lightning_selective.errors import warn
from lightning_selective.functional import options
from lightning_selective.functional.clusters import accuracy_design_effect, against_rest, gap_design_effect
from lightning_selective.functional.inputs import LEFT_OUT, num_classes
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Ranking, Weights, row_mass
from lightning_selective.functional.rows import Encoding, Rows, checked_rows, in_group
from lightning_selective.functional.tensors import moved, nan_min, spread
from lightning_selective.functional.theory import agnostic_accuracy, robin_hood_accuracy

_UNRECORDED = torch.empty(0)  # the default of the fields that earlier versions did not have
_MARGIN_BINS = 40  # on each side of zero
_MARGIN_PROBES = (1.0, 0.999, 0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.002, 1e-15)
"""The coverages whose thresholds show the range of the confidences, even if many of them are infinite."""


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
    group_share: Tensor = _UNRECORDED
    """``[G]``: each group's share of all rows, with any ``group_weights``."""
    group_accuracy_effect: Tensor = _UNRECORDED
    """``[G, T]``: how many rows count as one when a group's accuracy is tested against the other rows'."""
    negative_coverage: Tensor = _UNRECORDED
    """``[T]``: the share of negatives that are kept."""

    def __repr__(self) -> str:
        groups, points = self.group_accuracy.shape
        return f"<SelectiveCurves of {groups:,} groups at {points:,} coverages: read fields such as .group_accuracy>"

    def _large(self, values: Tensor) -> Tensor:
        """Blank the values of the groups that are too small to judge."""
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
        if not len(self.outcome_count):
            return migrations.curves_from_0_1(self).equalized_odds_difference
        return torch.maximum(spread(self._large(self.group_sensitivity)), spread(self._large(self.group_specificity)))


def on_host(curves: SelectiveCurves) -> SelectiveCurves:
    """Move the curves to the CPU, and fill in what the curves of earlier versions lack."""
    curves = moved(curves, "cpu")
    if not len(curves.outcome_count):
        curves = migrations.curves_from_0_1(curves)
    return migrations.curves_from_0_3(curves)


def wilson_interval(rate: Tensor, size: Tensor, z: float = 1.959963984540054) -> tuple[Tensor, Tensor]:
    """Return the Wilson interval, by default at 95%, of a ``rate`` measured on ``size`` independent rows."""
    centre = (rate * size + z**2 / 2) / (size + z**2)
    half = z * (size * rate * (1 - rate) + z**2 / 4).sqrt() / (size + z**2)
    return (centre - half).clamp_min(0).minimum(rate), (centre + half).clamp_max(1).maximum(rate)


def _confidence_edges(probes: Tensor) -> Tensor:
    """Return even bins from 0, or from the lowest confidence if it is negative, to the highest that is not far out."""
    low = probes.nan_to_num(0.0, 0.0, 0.0).min().clamp_max(0)
    finite = probes.where(probes.isfinite(), low)
    span = min(finite.max() - low, 1.5 * (finite[:-1].max() - low)) or 1
    return low + span * torch.linspace(0, 1, _MARGIN_BINS + 1, dtype=probes.dtype, device="cpu")


def curves_from_ranking(
    ranking: Ranking, coverages: tuple[float, ...], weights: Weights, *, binary: bool, min_rows: int = 1
) -> SelectiveCurves:
    """Count the rows that each coverage keeps, and turn the counts into rates and intervals, on the CPU."""
    points = len(coverages)
    requested = torch.from_numpy(np.array(coverages + _MARGIN_PROBES))
    thresholds, probes = ranking.thresholds(requested, weights).tensor_split([points])
    edges = _confidence_edges(probes)
    # One pass counts at the thresholds, then at full coverage, and then at the inner edges of the margins' histogram.
    counts, moments = ranking.count(torch.cat([thresholds, pad(edges[1:-1], (1, 0), value=-torch.inf)]))
    above_edges = counts[:-1, ..., points:].sum(1)
    wrong_by_bin, correct_by_bin = -pad(above_edges, (0, 1)).diff().movedim(1, 0)
    margins = edges - edges[0]

    # The axes are [is positive, is correct, group, point]. The last group is all rows, the last point full coverage.
    table = counts[..., : points + 1].double().movedim(0, 2)
    size, positives = table.sum((0, 1)), table[1].sum(0)
    mass = row_mass(size[:-1, -1], weights)

    # Clusters and unequal weights leave fewer independent rows (Kish, 1965).
    effect, effective_positives = torch.ones_like(size), positives.clone()
    gap_effect = size.new_ones(len(mass), points + 1, 2)
    if weights is not None:
        effective_positives[-1] = (mass @ positives[:-1]) ** 2 / (mass**2 @ positives[:-1])
        table[:, :, -1] = (table[:, :, :-1] * mass[:, None]).sum(2)
    if moments is not None:
        of_all, of_positives = moments[..., : points + 1]
        effect, gap_effect = accuracy_design_effect(of_all), gap_design_effect(of_all)
        effective_positives /= accuracy_design_effect(of_positives)

    by_outcome, by_class = table.sum(0), table.sum(1)
    if not binary:
        by_class *= torch.nan
    kept, correct = by_outcome.sum(0), by_outcome[1]
    accuracy, coverage, keep_rate = correct / kept, kept / kept[:, -1:], by_outcome / by_outcome[..., -1:]
    specificity, sensitivity = table[:, 1] / by_class
    negative_coverage, positive_coverage = by_class / by_class[..., -1:]
    accuracy_low, accuracy_high = wilson_interval(accuracy, size / effect)
    sensitivity_low, sensitivity_high = wilson_interval(sensitivity, effective_positives)

    robin_hood = robin_hood_accuracy(by_outcome[:, :-1], mass, accuracy)
    if ranking.unassigned:
        robin_hood *= torch.nan
    is_small = (size[:-1, -1] < min_rows) & (min_rows > 1)

    # Few rows make coarse steps too, and that is no fault of the bins.
    overshoot = (coverage[-1, :-1] - requested[:points]).max()
    if ranking.copies is not None and overshoot > 0.005 and overshoot * kept[-1, -1] > 10 * mass.max():
        warn(
            f"With exact=False the confidences crowd into too few bins (or are tied): a coverage is {overshoot:.3f} "
            "above the one requested. The points reported are still true. For closer ones use exact=True, or spread "
            "the confidences between 0.01 and 100 with an increasing function, such as the logit of a probability."
        )

    # The result has the requested points only.
    def pooled(rates: Tensor) -> Tensor:
        return rates[-1, :-1].float()

    def groups(rates: Tensor) -> Tensor:
        return rates[:-1, :-1].float()

    return SelectiveCurves(
        thresholds=thresholds,
        coverage=pooled(coverage),
        accuracy=pooled(accuracy),
        group_accuracy=groups(accuracy),
        group_coverage=groups(coverage),
        group_tpr=groups(keep_rate[1]),
        group_fpr=groups(keep_rate[0]),
        agnostic_accuracy=groups(agnostic_accuracy(by_outcome[..., -1:], keep_rate[:, -1:])),
        robin_hood_accuracy=groups(robin_hood),
        worst_group=(accuracy[:-1, -1].nan_to_num(2.0) + 2 * is_small).argmin(),
        group_accuracy_low=groups(accuracy_low),
        group_accuracy_high=groups(accuracy_high),
        group_kept=size[:-1, :-1].long(),
        group_kept_correct=correct[:-1, :-1].long(),
        group_count=size[:-1, -1].long(),
        group_count_correct=correct[:-1, -1].long(),
        requested_coverage=requested[:points].float(),
        margin_edges=torch.cat([-margins[1:].flip(0), margins]),
        margin_counts=torch.cat([wrong_by_bin.flip(1), correct_by_bin], 1),
        sensitivity=pooled(sensitivity),
        specificity=pooled(specificity),
        positive_coverage=pooled(positive_coverage),
        group_sensitivity=groups(sensitivity),
        group_specificity=groups(specificity),
        group_positive_coverage=groups(positive_coverage),
        outcome_kept=counts[-1, ..., :points].clone(),
        outcome_count=ranking.total[-1].clone(),
        group_design_effect=gap_effect[:, :-1].float(),
        group_is_small=is_small,
        group_positives_kept=positives[:-1, :-1].long(),
        sensitivity_low=pooled(sensitivity_low),
        sensitivity_high=pooled(sensitivity_high),
        group_sensitivity_low=groups(sensitivity_low),
        group_sensitivity_high=groups(sensitivity_high),
        group_share=(mass * size[:-1, -1] / kept[-1, -1]).float(),
        negative_coverage=pooled(negative_coverage),
        group_accuracy_effect=against_rest(effect, size)[:, :-1].float(),
    )


def selective_curves(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    coverages: Numbers | None = None,
    confidence: Tensor | None = None,
    group_weights: Numbers | None = None,
    input_type: InputType | None = None,
    ignore_index: int | None = LEFT_OUT,
    validate_args: bool = True,
    decision_threshold: float = 0.5,
    clusters: Tensor | None = None,
) -> SelectiveCurves:
    """Exact selective accuracy per group, with both references of Jones et al. (2021).

    One threshold serves all groups, and tied rows are kept or dropped together.

    Args:
        preds: ``[N, K]``, or ``[N]`` or ``[N, 1]`` for the score of class 1.
        target: ``[N]`` class ids. NaN is left out. With two classes, soft targets are cut at ½.
        groups: ``[N]`` group ids from 0, or boolean ``[N, G]`` if a row may be in several groups or in none.
        num_groups: The number of groups, absent ones included.
        coverages: Average coverages in (0, 1], in any order. By default 200 even steps down from 1.
        confidence: ``[N]``, to use in place of the softmax response. Only its order matters.
        group_weights: The groups' shares or counts in the population that averages should describe.
        input_type: ``"logits"`` or ``"probabilities"``. If not given, logits, unless all could be probabilities.
        ignore_index: A target whose rows are left out.
        validate_args: If False, rows with bad values are left out instead of raising.
        decision_threshold: With two classes, the probability above which class 1 is predicted. Abstention then
            starts around it.
        clusters: ``[N]`` integer ids of the independent units, such as patients. They widen the intervals and make
            the verdict more careful, and change no rate.

    Examples:
        >>> logits, target = torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1])
        >>> groups = torch.tensor([0, 1, 0, 1])
        >>> curves = selective_curves(logits, target, groups, 2, coverages=[1.0, 0.5])
        >>> curves.accuracy, curves.worst_group_accuracy
        (tensor([0.7500, 0.5000]), tensor([0.5000, 0.0000]))
    """
    encoding = Encoding(num_groups, input_type, ignore_index, options.check_decision_threshold(decision_threshold))
    ranking = Ranking(checked_rows(encoding, preds, target, groups, confidence, clusters, validate_args), num_groups)
    requested = options.check_coverages(coverages, num_groups)
    weights = options.check_group_weights(group_weights, num_groups)
    return moved(curves_from_ranking(ranking, requested, weights, binary=num_classes(preds) == 2), preds.device)


class RiskCoverageAreas(NamedTuple):
    """Areas under the risk-coverage curve: pooled scalars, and ``[G]`` on each group's own rows. Lower is better."""

    aurc: Tensor
    augrc: Tensor
    group_aurc: Tensor
    group_augrc: Tensor


def _areas(rows: Rows, masses: Tensor, chosen: Tensor, curve: Tensor, num_curves: int) -> Tensor:
    """Return ``[2, num_curves]``: AURC and AUGRC. The ``chosen`` rows run by ``curve``, then by falling confidence."""
    confidence, mass, is_wrong = rows.confidence[chosen], masses[chosen], rows.cell[chosen] & 1 == 0
    is_new = torch.ones_like(is_wrong)
    is_new[1:] = (curve[1:] != curve[:-1]) | (confidence[1:] != confidence[:-1])

    # Tied rows make one step. Each curve starts with no row kept.
    step, curve = is_new.cumsum(0) - 1, curve[is_new]
    steps = torch.stack([step.bincount(mass), step.bincount(mass * is_wrong)])
    before = pad(steps.cumsum(1), (1, 0))[:, :-1]
    before = before - before[:, torch.searchsorted(curve, curve)]
    kept, errors = before + steps
    risk = errors / kept
    risk_before = torch.where(before[0] > 0, before[1] / before[0], risk)  # at coverage 0 it repeats the first value
    heights = 1, (risk_before + risk) / 2, (before[1] + errors) / 2
    total, aurc, augrc = (curve.bincount(steps[0] * height, num_curves) for height in heights)
    return torch.stack([aurc / total, augrc / total**2]).float()


def areas_from_ranking(ranking: Ranking, weights: Weights) -> RiskCoverageAreas:
    """Return the areas on the CPU. Their long sums need float64, which MPS lacks, and on CUDA are not deterministic."""
    rows, num_groups = moved(ranking.rows, "cpu"), ranking.num_groups
    weighted, plain = (ranking.masses(each).cpu().double() for each in (weights, None))
    falling = torch.from_numpy((-rows.confidence.numpy()).argsort())

    def of_one_curve(masses: Tensor) -> Tensor:
        chosen = falling[masses[falling] > 0]
        return _areas(rows, masses, chosen, torch.zeros_like(chosen), 1)[:, 0]

    if rows.members is None:
        counted = falling[plain[falling] > 0]
        group, order = (rows.cell[counted] >> 2).sort(stable=True)
        by_group = _areas(rows, plain, counted[order], group, num_groups)
    else:
        by_group = torch.stack([of_one_curve(plain * in_group(rows, group)) for group in range(num_groups)], 1)
    return RiskCoverageAreas(*of_one_curve(weighted), *by_group)


def risk_coverage_areas(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    confidence: Tensor | None = None,
    group_weights: Numbers | None = None,
    input_type: InputType | None = None,
    ignore_index: int | None = LEFT_OUT,
    decision_threshold: float = 0.5,
) -> RiskCoverageAreas:
    """AURC and AUGRC, pooled and per group, by trapezoids with one point per distinct confidence.

    AURC integrates the error rate of the kept rows over coverage, repeating its first value at coverage 0. AUGRC
    integrates the share of all rows that are kept and wrong. The arguments are those of `selective_curves`.

    Examples:
        >>> logits, target = torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 0])
        >>> risk_coverage_areas(logits, target, torch.zeros(4, dtype=torch.long), 1)[:2]
        (tensor(0.2708), tensor(0.1875))
    """
    encoding = Encoding(num_groups, input_type, ignore_index, options.check_decision_threshold(decision_threshold))
    ranking = Ranking(checked_rows(encoding, preds, target, groups, confidence), num_groups)
    return moved(areas_from_ranking(ranking, options.check_group_weights(group_weights, num_groups)), preds.device)
