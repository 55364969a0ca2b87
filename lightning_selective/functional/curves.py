"""Accuracy and coverage curves and the areas under them, on average and per group."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective import migrations
from lightning_selective.errors import warn
from lightning_selective.functional import options
from lightning_selective.functional.clusters import accuracy_design_effect, gap_design_effect
from lightning_selective.functional.inputs import LEFT_OUT, BadValuesError, num_classes, raise_on_faults
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Counts, ExactRows, Ranking, count
from lightning_selective.functional.rows import Encoding, Rows, check_own_confidence, encode_rows, in_group
from lightning_selective.functional.scores import settle
from lightning_selective.functional.tensors import constant, nan_min, spread, to_device, to_host
from lightning_selective.functional.theory import agnostic_accuracy, robin_hood_accuracy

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
        return values.masked_fill(self.group_is_small[:, None], torch.nan) if len(self.group_is_small) else values

    @property
    def is_weighted(self) -> bool:
        """Whether ``group_weights`` give the groups other shares than their rows do."""
        return bool(((self.group_share - self.group_count / self.outcome_count.sum()).abs() > 1e-6).any())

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
    curves = SelectiveCurves(*(field.cpu() for field in curves))
    if not len(curves.outcome_count):
        curves = migrations.curves_from_0_1(curves)
    return migrations.curves_from_0_3(curves)


def wilson_interval(rate: Tensor, size: Tensor, z: float = 1.959963984540054) -> tuple[Tensor, Tensor]:
    """Return the Wilson interval, by default at 95%, of a ``rate`` measured on ``size`` independent samples."""
    centre = (rate * size + z**2 / 2) / (size + z**2)
    half = z * (size * rate * (1 - rate) + z**2 / 4).sqrt() / (size + z**2)
    return (centre - half).clamp_min(0).minimum(rate), (centre + half).clamp_max(1).maximum(rate)


def row_mass(sizes: Tensor, unassigned: Tensor, weights: tuple[float, ...] | None) -> Tensor:
    """Return ``[G]``: the weight of one sample of each group, given the groups' sizes as floats."""
    if weights is None:
        return torch.ones_like(sizes)
    if not sizes.is_meta and unassigned:
        raise BadValuesError(
            f"`group_weights` needs every row to be in exactly one group, but {int(unassigned):,} row(s) are in none "
            "or in several. Leave `group_weights` out."
        )
    mass = (constant(weights, sizes.dtype, sizes.device) / sizes).masked_fill(sizes == 0, 0.0)
    if 0 in weights and sizes.any() and not mass.any():
        raise BadValuesError("`group_weights` is 0 for every group that has rows. Give one of them a positive weight.")
    return mass


def _warn_if_crowded(rows_in_bin: Tensor, overshoot: Tensor) -> None:
    """Warn when a coverage was overshot because of the fixed bins, and not merely because samples are few."""
    worst = float(overshoot.masked_fill(rows_in_bin <= 10, 0.0).max())
    if worst > 0.005:
        warn(
            f"With exact=False the confidences crowd into too few bins (or are tied): a coverage is {worst:.3f} above "
            "the one requested. The points reported are still true. For closer ones use exact=True, or spread the "
            "confidences between 0.01 and 100 with an increasing function, such as the logit of a probability."
        )


def curves_from_counts(
    counts: Counts, coverages: tuple[float, ...], weights: tuple[float, ...] | None, *, binary: bool, min_rows: int = 1
) -> SelectiveCurves:
    """Turn counts that are on the CPU into rates and intervals."""
    # The axes are [is positive, is correct, group, point]. The last group is all samples, the last point full coverage.
    table = torch.cat([counts.kept, counts.total.unsqueeze(3)], 3).double().movedim(0, 2)
    unweighted = table.sum(0)
    size, positives = unweighted.sum(0), table[1].sum(0)
    mass = row_mass(size[:-1, -1], counts.unassigned, weights)

    # Unequal weights and clusters leave fewer independent samples (Kish, 1965).
    effective_size, effective_positives = size, positives.clone()
    gap_effect = size.new_ones(len(mass), len(coverages), 2)
    if weights is not None:
        effective_positives[-1] = (mass @ positives[:-1]) ** 2 / (mass**2 @ positives[:-1])
    if len(counts.moments):
        moments, positive_moments = counts.moments.double()
        effective_size = size / accuracy_design_effect(moments, unweighted)
        effective_positives /= accuracy_design_effect(positive_moments, table[1])
        gap_effect = gap_design_effect(moments, unweighted)

    # A group is compared with the other rows, whose clusters decide if the group holds most of the samples.
    effect = (size / effective_size).nan_to_num(1.0)
    part = size[:-1] / size[-1]
    of_rest = ((effect[-1] - part * effect[:-1]) / (1 - part)).nan_to_num(1.0, posinf=1.0, neginf=1.0)
    accuracy_effect = effect[:-1].fmax(effect[-1]).fmax((1 - part) * effect[:-1] + part * of_rest)

    if weights is not None:
        table[:, :, -1] = (table[:, :, :-1] * mass[:, None]).sum(2)
    by_outcome, by_class = table.sum(0), table.sum(1)
    kept, correct = by_outcome.sum(0), by_outcome[1]
    accuracy, coverage, keep_rate = correct / kept, kept / kept[:, -1:], by_outcome / by_outcome[..., -1:]
    if not binary:
        by_class = by_class * torch.nan
    specificity, sensitivity = table[:, 1] / by_class
    negative_coverage, positive_coverage = by_class / by_class[..., -1:]
    accuracy_low, accuracy_high = wilson_interval(accuracy, effective_size)
    sensitivity_low, sensitivity_high = wilson_interval(sensitivity, effective_positives)

    by_group = by_outcome[:, :-1].movedim(0, 1)
    robin_hood = robin_hood_accuracy(by_group[..., -1], by_group[..., :-1], mass, accuracy[-1, :-1])
    is_small = (size[:-1, -1] < min_rows) & (min_rows > 1)
    requested = constant(coverages, table.dtype, table.device)
    if not table.is_meta:
        _warn_if_crowded(counts.rows_in_bin, coverage[-1, :-1] - requested)

    def pooled(rates: Tensor) -> Tensor:
        return rates[-1, :-1].float()

    def groups(rates: Tensor) -> Tensor:
        return rates[:-1, :-1].float()

    return SelectiveCurves(
        thresholds=counts.thresholds,
        coverage=pooled(coverage),
        accuracy=pooled(accuracy),
        group_accuracy=groups(accuracy),
        group_coverage=groups(coverage),
        group_tpr=groups(keep_rate[1]),
        group_fpr=groups(keep_rate[0]),
        agnostic_accuracy=agnostic_accuracy(by_group[..., -1], keep_rate[:, -1, :-1]).float(),
        robin_hood_accuracy=robin_hood.masked_fill(counts.unassigned > 0, torch.nan).float(),
        worst_group=(accuracy[:-1, -1].nan_to_num(2.0) + 2 * is_small).argmin(),
        group_accuracy_low=groups(accuracy_low),
        group_accuracy_high=groups(accuracy_high),
        group_kept=size[:-1, :-1].long(),
        group_kept_correct=correct[:-1, :-1].long(),
        group_count=size[:-1, -1].long(),
        group_count_correct=correct[:-1, -1].long(),
        requested_coverage=requested.float(),
        margin_edges=counts.margin_edges,
        margin_counts=counts.margin_counts,
        sensitivity=pooled(sensitivity),
        specificity=pooled(specificity),
        positive_coverage=pooled(positive_coverage),
        group_sensitivity=groups(sensitivity),
        group_specificity=groups(specificity),
        group_positive_coverage=groups(positive_coverage),
        outcome_kept=counts.kept[-1].clone(),
        outcome_count=counts.total[-1].clone(),
        group_design_effect=gap_effect.float(),
        group_is_small=is_small,
        group_positives_kept=positives[:-1, :-1].long(),
        sensitivity_low=pooled(sensitivity_low),
        sensitivity_high=pooled(sensitivity_high),
        group_sensitivity_low=groups(sensitivity_low),
        group_sensitivity_high=groups(sensitivity_high),
        group_share=(mass * size[:-1, -1] / kept[-1, -1]).float(),
        negative_coverage=pooled(negative_coverage),
        group_accuracy_effect=accuracy_effect[:, :-1].float(),
    )


def curves_from_ranking(
    ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None, *, binary: bool
) -> SelectiveCurves:
    """Count on the rows' device, do the small arithmetic on the CPU, and return the result on that device."""
    counts = Counts(*to_host(count(ranking, coverages, weights)))
    curves = curves_from_counts(counts, coverages, weights, binary=binary)
    return SelectiveCurves(*(to_device(field, ranking.total.device) for field in curves))


def check_encoding(
    num_groups: int, input_type: str | None, ignore_index: int | None, decision_threshold: float
) -> Encoding:
    return Encoding(
        options.check_num_groups(num_groups),
        options.check_input_type(input_type),
        options.check_ignore_index(ignore_index),
        options.check_decision_threshold(decision_threshold),
    )


def rank_rows(rows: Rows, encoding: Encoding, validate_args: bool = True, is_own: bool = False) -> ExactRows:
    """Rank the samples, and raise on bad values. ``is_own`` means two classes and the user's own confidence."""
    ranking = ExactRows(rows, encoding.num_groups)
    if validate_args and not rows.cell.is_meta:
        raise_on_faults(ranking.slots.tolist(), encoding.num_groups, encoding.input_type)
        if is_own:
            check_own_confidence(rows, encoding.num_groups)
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
    encoding = check_encoding(num_groups, input_type, ignore_index, decision_threshold)
    requested = options.check_coverages(coverages, encoding.num_groups)
    weights = options.check_group_weights(group_weights, encoding.num_groups)
    target = settle(preds, target, input_type, ignore_index, decision_threshold)[1]
    rows = encode_rows(encoding, preds, target, groups, confidence, clusters)
    ranking = rank_rows(rows, encoding, validate_args, is_own=confidence is not None and num_classes(preds) == 2)
    return curves_from_ranking(ranking, requested, weights, binary=num_classes(preds) == 2)


class RiskCoverageAreas(NamedTuple):
    """Areas under the risk-coverage curve: pooled scalars, and ``[G]`` on each group's own rows. Lower is better."""

    aurc: Tensor
    augrc: Tensor
    group_aurc: Tensor
    group_augrc: Tensor


def _areas(curve: Tensor, confidence: Tensor, mass: Tensor, is_wrong: Tensor, curves: int) -> Tensor:
    """Return the AURC and AUGRC of several curves, from entries ordered by curve and then by falling confidence."""
    ends_tie = torch.ones_like(curve, dtype=torch.bool)
    ends_tie[:-1] = (curve[1:] != curve[:-1]) | (confidence[1:] != confidence[:-1])
    curve = curve[ends_tie]
    running = torch.stack([mass, mass * is_wrong]).cumsum(1)[:, ends_tie]
    previous = torch.nn.functional.pad(running, (1, 0))[:, :-1]
    origin = previous[:, torch.searchsorted(curve, curve)]
    kept, errors = running - origin
    kept_before, errors_before = previous - origin
    risk = errors / kept
    risk_before = torch.where(kept_before > 0, errors_before / kept_before, risk)
    width = kept - kept_before
    strips = torch.stack([width, width * (risk + risk_before) / 2, width * (errors + errors_before) / 2])
    total, aurc, augrc = strips.new_zeros(3, curves).index_add_(1, curve, strips)
    return torch.stack([aurc / total, augrc / total**2]).float()


def areas_from_ranking(ranking: Ranking, weights: tuple[float, ...] | None) -> RiskCoverageAreas:
    # The long running sums need float64, which MPS lacks, and on CUDA they are not deterministic.
    rows, sizes = ranking.occupied()
    rows, sizes = rows.map(lambda column: column.flip(0).cpu()), sizes.flip(0).cpu().double()
    confidence, group, wrong = rows.confidence, rows.cell.long() >> 2, 1 - (rows.cell & 1)
    group_sizes = ranking.total[:-1].sum((1, 2)).cpu().double()
    num_groups = len(group_sizes)
    mass = sizes * row_mass(group_sizes, ranking.unassigned, weights)[group.clamp_max(num_groups - 1)]
    counted = mass > 0
    pooled = _areas(0 * group[counted], confidence[counted], mass[counted], wrong[counted], 1)

    if rows.members is None:
        curve, order = group.sort(stable=True)
    else:
        membership = torch.stack([in_group(rows, index) for index in range(num_groups)])
        curve, order = membership.nonzero().T.contiguous()
    per_group = _areas(curve, confidence[order], sizes[order], wrong[order], num_groups)
    device = ranking.total.device
    return RiskCoverageAreas(*pooled[:, 0].to(device), *per_group.to(device))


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
    encoding = check_encoding(num_groups, input_type, ignore_index, decision_threshold)
    weights = options.check_group_weights(group_weights, num_groups)
    target = settle(preds, target, input_type, ignore_index, decision_threshold)[1]
    rows = encode_rows(encoding, preds, target, groups, confidence)
    ranking = rank_rows(rows, encoding, is_own=confidence is not None and num_classes(preds) == 2)
    return areas_from_ranking(ranking, weights)
