"""Results in plain words: is a disparity real or noise, and why is it there?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from lightning_selective.functional import GroupRates, SelectiveCurves, can_match_reference, options
from lightning_selective.functional.rates import fairness_gaps, groups_fix_the_label
from lightning_selective.functional.significance import below_reference_p, change_p
from lightning_selective.functional.tensors import nan_max, spread
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.reporting.tables import align, percent, printable

_CHECKPOINTS = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # testing all 200 points would cost power
_HEADLINE_COVERAGE = 0.8
_FEW_ROWS = 30
_MAX_SENTENCES = 5
_MAX_NAMES = 8


@dataclass(frozen=True)
class GroupVerdict:
    name: str
    rows: int
    below_reference: bool
    """Whether the group is significantly below its group-agnostic reference at some coverage."""
    p_value: float
    """Of that claim, corrected for all the groups and coverages tested."""
    trend: str
    """As coverage drops, accuracy "rises", "falls", is "mixed", shows "no clear change", or has "too few rows"."""
    margin_mean: float
    margin_std: float
    margin_skew: float


@dataclass(frozen=True)
class Verdict:
    """``str()`` gives the text."""

    groups: tuple[GroupVerdict, ...]
    lines: tuple[str, ...]

    @property
    def alarm(self) -> bool:
        """Whether any group is significantly below its group-agnostic reference."""
        return any(group.below_reference for group in self.groups)

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))


def _checkpoints(curves: SelectiveCurves) -> list[int]:
    """Up to ten points below full coverage, from the highest down. They depend on the request, not on the data."""
    requested = curves.requested_coverage.tolist()
    points = list({coverage: point for point, coverage in enumerate(requested) if coverage < 1}.values())
    if len(points) > len(_CHECKPOINTS):
        distances = np.abs(np.subtract.outer(_CHECKPOINTS, np.take(requested, points)))
        points = list({points[nearest] for nearest in distances.argmin(1)})
    return sorted(points, key=lambda point: -requested[point])


def _trend(total: tuple[int, int], kept: list[tuple[int, int]], alpha: float) -> str:
    if sum(total) < _FEW_ROWS:
        return "too few rows"
    # Steps between neighbours catch a turn; comparing with full coverage catches a slow drift.
    pairs = [*pairwise([total, *kept]), *((total, later) for later in kept[1:])]
    tests = [change_p(before, after) for before, after in pairs if 0 < before[0] < sum(before) > sum(after) > 0]
    rises, falls = (any(test[side] <= alpha / (2 * len(pairs)) for test in tests) for side in (0, 1))
    return "mixed" if rises and falls else "rises" if rises else "falls" if falls else "no clear change"


def verdict(curves: SelectiveCurves, group_names: Sequence[str] | None = None, *, alpha: float = 0.05) -> Verdict:
    """Judge whether abstention serves any group worse than group-agnostic abstention would, and say why.

    If confidence is independent of the group given correctness, the chance that any group at any coverage is called
    below its reference is at most ``alpha``. Rows are taken to be independent. docs/decisions.md has the method.

    >>> from lightning_selective.functional import selective_curves
    >>> rows = torch.arange(400)  # group 1 is wrong on half of its rows, and surest when it is wrong
    >>> groups, wrong = rows % 2, (rows % 4 == 1) | (rows % 20 == 0)
    >>> logits = torch.where(wrong, torch.where(groups == 1, 9.0, 0.5), 3.0 - 2 * groups) + rows / 1000
    >>> result = verdict(selective_curves(logits, (~wrong).long(), groups, 2))
    >>> [(group.below_reference, group.trend) for group in result.groups]
    [(False, 'rises'), (True, 'falls')]
    """
    alpha = options.check_float("alpha", alpha, "(0, 1)")
    curves = SelectiveCurves(*(field.cpu() for field in curves))
    names = options.check_group_names(group_names, len(curves.group_count))
    points = _checkpoints(curves)
    total = torch.stack([curves.group_count - curves.group_count_correct, curves.group_count_correct], -1)
    kept = torch.stack([curves.group_kept - curves.group_kept_correct, curves.group_kept_correct], -1)[:, points]
    pooled, pooled_kept = total.sum(0).tolist(), kept.sum(0).tolist()
    tests = max(1, int((curves.group_count > 0).sum()) * len(points))
    below = (curves.agnostic_gap[:, points] < 0).tolist()
    moments = torch.stack(histogram_moments(curves.margin_edges, curves.margin_counts), 1).tolist()
    distance = (curves.requested_coverage - _HEADLINE_COVERAGE).abs().tolist()

    groups, evidence = [], {}
    for index, (start, steps) in enumerate(zip(total.tolist(), kept.tolist(), strict=True)):
        p_values = {
            point: min(1.0, tests * below_reference_p(start, steps[column], pooled, pooled_kept[column]))
            for column, point in enumerate(points)
            if below[index][column]
        }
        if significant := [point for point, p_value in p_values.items() if p_value <= alpha]:
            evidence[index] = min(significant, key=distance.__getitem__)
        p_value, trend = min(p_values.values(), default=1.0), _trend(start, steps, alpha)
        groups.append(GroupVerdict(names[index], sum(start), bool(significant), p_value, trend, *moments[index]))

    if not any(group.rows for group in groups):
        return Verdict(tuple(groups), ("There are no rows to judge.",))
    if not points:
        return Verdict(tuple(groups), ("Only full coverage was computed, so there is no abstention to judge.",))
    return Verdict(tuple(groups), tuple(_sentences(curves, groups, evidence, min(points, key=distance.__getitem__))))


def _sentences(curves: SelectiveCurves, groups: list[GroupVerdict], evidence: dict[int, int], usual: int) -> list[str]:
    worst, gaps = int(curves.worst_group), curves.agnostic_gap
    flagged = sorted(evidence, key=lambda index: (index != worst, float(gaps[index, evidence[index]])))
    lines = [
        f"{_movement(curves, _called(groups[index]), index, evidence[index])} That is more than chance explains."
        for index in flagged[:_MAX_SENTENCES]
    ]
    if rest := flagged[_MAX_SENTENCES:]:
        lines.append(f"Also significantly below their reference: {_names([groups[index] for index in rest])}.")
    if all(group.trend == "too few rows" for group in groups) and not flagged:
        lines.append(f"There are too few rows for a verdict: no group has {_FEW_ROWS}.")
    else:
        lines.append(f"No {'other ' if flagged else ''}group is significantly below its group-agnostic reference.")
    if worst not in evidence:
        lines.append(_movement(curves, f"the worst group, {_called(groups[worst])},", worst, usual))
    verbs = {"falls": "falls", "mixed": "is mixed", "rises": "rises", "no clear change": "shows no clear change"}
    by_trend = {trend: [group for group in groups if group.trend == trend] for trend in (*verbs, "too few rows")}
    if clauses := [f"{verb} for {_names(by_trend[trend])}" for trend, verb in verbs.items() if by_trend[trend]]:
        lines.append(f"As coverage drops, accuracy {'; '.join(clauses)}.")
    if few := by_trend["too few rows"]:
        lines.append(f"Too few rows (under {_FEW_ROWS}) to rule out a disparity for {_names(few)}.")
    return lines + [
        line for index in dict.fromkeys([*flagged[:1], worst]) for line in _explanation(curves, groups, index)
    ]


def _called(group: GroupVerdict) -> str:
    """A bare number would not read as a name in a sentence."""
    return f"group {group.name}" if group.name.isdecimal() else group.name


def _names(groups: list[GroupVerdict]) -> str:
    extra = len(groups) - _MAX_NAMES
    return ", ".join(map(_called, groups[:_MAX_NAMES])) + (f" and {extra:,} more" if extra > 0 else "")


def _movement(curves: SelectiveCurves, subject: str, group: int, point: int) -> str:
    opening = f"At {percent(float(curves.coverage[point]), 0)} coverage {subject}"
    start = float(curves.group_count_correct[group] / curves.group_count[group])
    if not (rows := int(curves.group_kept[group, point])):
        return f"{opening} has no row left, from an accuracy of {percent(start, 0)}."
    now, gap = float(curves.group_accuracy[group, point]), 100 * float(curves.agnostic_gap[group, point])
    digits = 0 if abs(gap) >= 3 else 1
    before, after = percent(start, digits), percent(now, digits)
    change = (
        f"stays at {after}" if before == after else f"{'falls' if now < start else 'rises'} from {before} to {after}"
    )
    low, high = (
        percent(float(end[group, point]), digits) for end in (curves.group_accuracy_low, curves.group_accuracy_high)
    )
    side = f"{abs(gap):.{digits}f} points {'below' if gap < 0 else 'above'}" if abs(gap) >= 0.05 else "level with"
    return f"{opening} {change} (95% interval {low} to {high}, {rows:,} kept), {side} group-agnostic abstention."


def _explanation(curves: SelectiveCurves, groups: list[GroupVerdict], index: int) -> list[str]:
    own = curves.margin_counts[index]
    others = curves.margin_counts.sum(0) - own
    if groups[index].rows < _FEW_ROWS or others.sum() < _FEW_ROWS:
        return []

    def shape(counts: torch.Tensor) -> str:
        mean, std, skew = map(float, histogram_moments(curves.margin_edges, counts))
        return f"mean {mean:.2g}, spread {std:.2g} and skew {0.0 if math.isnan(skew) else skew:.1f}"

    name, middle = _called(groups[index]), len(own) // 2
    text = f"The margins of {name} have {shape(own)}; the other groups' have {shape(others)}."
    accuracy = [float(counts[middle:].sum() / counts.sum()) for counts in (own, others)]
    if accuracy[0] < 0.5:
        return [
            f"{text} It is wrong more often than right, and abstention makes such a group worse if its margins are "
            "symmetric and left-log-concave."
        ]
    # Estimate both densities at 0 on the narrowest window around it that holds enough rows of each.
    windows = (
        [counts[middle - half : middle + half].sum() for counts in (own, others)] for half in range(1, middle // 4)
    )
    near = next((window for window in windows if min(window) >= 10), None)
    if near is None:
        return [text]
    holds = can_match_reference(accuracy[0], accuracy[1], float(near[0] / own.sum()), float(near[1] / others.sum()))
    if holds is not None:
        text += (
            " Enough of its margins lie near 0 to meet the necessary condition for matching the reference."
            if holds
            else " For its error rate, too few of its margins lie near 0, where abstention begins: it fails the "
            "necessary condition for matching the reference."
        )
    return [text]


def fairness_report(rates: GroupRates, group_names: Sequence[str] | None = None) -> str:
    """The rates and gaps of a binary decision as text, saying when two of the criteria cannot both hold.

    >>> from lightning_selective.functional import group_rates
    >>> target, groups = torch.tensor([1, 1, 0, 1, 0, 0]), torch.tensor([0, 0, 0, 1, 1, 1])
    >>> "cannot both hold" in fairness_report(group_rates(torch.ones(6), target, groups, 2))
    True
    """
    if rates.tpr.ndim != 1:
        raise ValueError("`rates` must come from a binary task. For more classes, use GroupFairness.")
    names = options.check_group_names(group_names, len(rates.count))
    columns = ("base_rate", "selection_rate", "accuracy", "tpr", "fpr", "ppv", "npv")
    rows = [["group", "rows", "base rate", "selected", "accuracy", "TPR", "FPR", "PPV", "NPV"]]
    for index, name in enumerate(names):
        cells = [percent(float(getattr(rates, column)[index])) for column in columns]
        rows.append([name, f"{int(rates.count[index]):,}", *cells])
    gaps = [[key, "–" if value.isnan() else f"{float(value):.3f}"] for key, value in fairness_gaps(rates).items()]
    parts = [align(rows), align(gaps)]
    if groups_fix_the_label(rates):
        parts.append("Each group holds one label, so demographic and predictive value parity do not apply.")
    elif (unequal := float(spread(rates.base_rate))) > 0 and nan_max(1 - rates.accuracy) > 0:
        parts.append(
            f"Base rates differ by {100 * unequal:.3g} points and the classifier is imperfect, so equalized odds and "
            "predictive value parity cannot both hold."
        )
    parts.append("These criteria are observational: they do not by themselves show that a system is fair.")
    return "\n\n".join(parts)
