"""Accuracy and coverage curves, on average and per group."""

from statistics import NormalDist

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.clusters import Moments, accuracy_design_effect, gap_design_effect
from lightning_selective.functional.counting import Counts, count, warn_if_crowded
from lightning_selective.functional.inputs import LEFT_OUT, BadValuesError, num_classes, raise_on_faults
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.own_confidence import check_own_confidence
from lightning_selective.functional.ranking import ExactRows, Ranking
from lightning_selective.functional.references import agnostic_accuracy, robin_hood_accuracy
from lightning_selective.functional.result import SelectiveCurves
from lightning_selective.functional.rows import Encoding, Rows, encode_rows
from lightning_selective.functional.scores import settle
from lightning_selective.functional.tensors import constant, to_device, to_host

INTERVAL_LEVEL = 0.95


def wilson_interval(successes: Tensor, trials: Tensor) -> tuple[Tensor, Tensor]:
    z = NormalDist().inv_cdf((1 + INTERVAL_LEVEL) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4).sqrt() / (trials + z**2)
    rate = successes / trials
    return (centre - half).clamp_min(0).minimum(rate), (centre + half).clamp_max(1).maximum(rate)


def row_mass(sizes: Tensor, unassigned: Tensor, weights: tuple[float, ...] | None) -> Tensor:
    """``[G]``: the mass of one row of each group, given the groups' sizes as floats."""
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


def _sensitivity_interval(counts: Counts, sensitivity: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor]:
    """``[G + 1, T]`` each. Clusters and unequal masses leave fewer independent positives (Kish, 1965)."""
    missed, found = torch.cat([counts.kept, counts.total.unsqueeze(3)], 3)[:, 1].double().unbind(1)
    size = (missed + found)[:, :-1]
    if mass is not None:
        size[-1] = (mass @ size[:-1]) ** 2 / (mass**2 @ size[:-1])
    if len(counts.positive_moments):
        size = size / accuracy_design_effect(Moments(*counts.positive_moments.double()), missed, found)
    return wilson_interval(sensitivity * size, size)


def curves_from_counts(
    counts: Counts, coverages: tuple[float, ...], weights: tuple[float, ...] | None, *, binary: bool, min_rows: int = 1
) -> SelectiveCurves:
    """The small arithmetic, on counts that are on the CPU."""
    # From here on the last point is full coverage, and the last group is all the rows, each with its mass.
    table = torch.cat([counts.kept, counts.total.unsqueeze(3)], 3).double()
    plain = table.sum(1)
    mass = row_mass(plain[:-1, :, -1].sum(1), counts.unassigned, weights)
    if weights is not None:
        table[-1] = (table[:-1] * mass[:, None, None, None]).sum(0)
    outcomes, of_class = table.sum(1), table.sum(2)
    wrong, correct = outcomes.unbind(1)
    rows = wrong + correct
    accuracy, coverage, keep_rate = correct / rows, rows / rows[:, -1:], outcomes / outcomes[..., -1:]
    class_accuracy, class_coverage = table[:, :, 1] / of_class, of_class / of_class[..., -1:]
    if not binary:
        class_accuracy = class_coverage = class_accuracy * torch.nan

    total, kept = outcomes[:-1, :, -1], outcomes[:-1, :, :-1]
    robin_hood = robin_hood_accuracy(total, kept, mass, accuracy[-1, :-1]).masked_fill(counts.unassigned > 0, torch.nan)
    interval_effect, gap_effect = torch.ones_like(robin_hood), robin_hood.new_ones(*robin_hood.shape, 2)
    if len(counts.moments):
        sums = Moments(*counts.moments.double())
        interval_effect = accuracy_design_effect(sums, *plain.unbind(1))[:-1]
        gap_effect = gap_design_effect(sums, *plain.unbind(1))
    low, high = wilson_interval(correct[:-1, :-1] / interval_effect, rows[:-1, :-1] / interval_effect)
    found_low, found_high = _sensitivity_interval(counts, class_accuracy[:, 1, :-1], None if weights is None else mass)
    is_small = (rows[:-1, -1] < min_rows) & (min_rows > 1)
    requested = constant(coverages, table.dtype, table.device)
    if not table.is_meta:
        warn_if_crowded(counts.rows_in_bin, coverage[-1, :-1] - requested)

    def overall(rates: Tensor) -> Tensor:
        return rates[-1, :-1].float()

    def by_group(rates: Tensor) -> Tensor:
        return rates[:-1, :-1].float()

    return SelectiveCurves(
        thresholds=counts.thresholds,
        coverage=overall(coverage),
        accuracy=overall(accuracy),
        group_accuracy=by_group(accuracy),
        group_coverage=by_group(coverage),
        group_tpr=by_group(keep_rate[:, 1]),
        group_fpr=by_group(keep_rate[:, 0]),
        agnostic_accuracy=agnostic_accuracy(total, keep_rate[-1, :, :-1]).float(),
        robin_hood_accuracy=robin_hood.float(),
        worst_group=(accuracy[:-1, -1].nan_to_num(2.0) + 2 * is_small).argmin(),
        group_accuracy_low=low.float(),
        group_accuracy_high=high.float(),
        group_kept=rows[:-1, :-1].long(),
        group_kept_correct=correct[:-1, :-1].long(),
        group_count=rows[:-1, -1].long(),
        group_count_correct=correct[:-1, -1].long(),
        requested_coverage=requested.float(),
        margin_edges=counts.margin_edges,
        margin_counts=counts.margin_counts,
        sensitivity=overall(class_accuracy[:, 1]),
        specificity=overall(class_accuracy[:, 0]),
        positive_coverage=overall(class_coverage[:, 1]),
        group_sensitivity=by_group(class_accuracy[:, 1]),
        group_specificity=by_group(class_accuracy[:, 0]),
        group_positive_coverage=by_group(class_coverage[:, 1]),
        outcome_kept=counts.kept[-1].clone(),
        outcome_count=counts.total[-1].clone(),
        group_design_effect=gap_effect.float(),
        group_is_small=is_small,
        group_positives_kept=counts.kept[:-1, 1].sum(1),
        sensitivity_low=found_low[-1].float(),
        sensitivity_high=found_high[-1].float(),
        group_sensitivity_low=found_low[:-1].float(),
        group_sensitivity_high=found_high[:-1].float(),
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
        num_groups=options.check_num_groups(num_groups),
        input_type=options.check_input_type(input_type),
        ignore_index=options.check_ignore_index(ignore_index),
        decision_threshold=options.check_decision_threshold(decision_threshold),
    )


def rank_rows(rows: Rows, encoding: Encoding, validate_args: bool = True, is_own: bool = False) -> ExactRows:
    """``is_own`` says that there are two classes, and that the confidence is the user's own."""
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
