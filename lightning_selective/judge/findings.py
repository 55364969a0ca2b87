"""The statistical tests behind a verdict. docs/decisions.md has the method.

In every tensor of counts, the last axis is (wrong rows, correct rows). All the tests are exact and one-sided.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional import SelectiveCurves
from lightning_selective.text import percent

CLEAR_GAP, WIDE_GAP = 0.05, 0.2
FEW_ROWS = 30
_TESTED_COVERAGES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # testing all 200 points would cost power
_TRENDS = ("no clear change", "rises", "falls", "mixed", "too few rows")


class JudgedGroup(NamedTuple):
    """One group at the judged coverage. A finding is true if the difference is both large and significant."""

    name: str
    rows: int
    before: float
    """Its accuracy without abstention."""
    others: float
    """The accuracy of the answered rows outside it."""

    kept: int
    coverage: float
    accuracy: float
    low: float
    high: float
    reference: float
    """Its group-agnostic accuracy."""
    right_kept: float
    """The share of its correct rows that is answered."""

    is_behind: bool
    """Whether it is less accurate than the other rows."""
    falls: bool
    """Whether abstaining lowers its accuracy."""
    is_below_reference: bool
    is_referred: bool
    """Whether it is abstained on more often than the other rows."""
    is_serious: bool
    has_finding: bool
    """Whether any of the above holds."""


class Findings(NamedTuple):
    """What the tests found at one point of the curves."""

    groups: list[JudgedGroup]
    coverage: float
    is_weighted: bool
    """Whether ``group_weights`` change the groups' shares."""
    sacrificed_class: int | None
    class_rates: list[list[float]]
    """For each of two classes: its accuracy without abstention, its accuracy with it, and its coverage."""
    backwards: bool
    p_value: float
    """The least among the serious differences, corrected for all the tests. Above the level, none is found."""


def find(
    curves: SelectiveCurves, names: list[str], point: int, min_gap: float, is_own_confidence: bool, level: float
) -> Findings:
    """Run the tests of the status, which share ``level``. Sizes come from the rates, and so have any weights."""
    is_tested = is_judged(curves)
    num_tests = 4 * int(is_tested.sum()) + 6  # four for each group, and two for each class and for the confidence
    level /= num_tests

    def if_large(p_values: Tensor, size: Tensor, least: float) -> Tensor:
        # The rates are float32, so a size of exactly `least` needs the slack.
        return p_values.where(is_tested & (size >= least - 1e-6), 1)

    share, coverage = curves.group_share.double(), curves.coverage[point].double()
    accuracy, answered = curves.group_accuracy[:, point], curves.group_coverage[:, point]
    before = curves.group_count_correct / curves.group_count
    others_answered = coverage - share * answered
    others = (coverage * curves.accuracy[point] - share * answered * accuracy.nan_to_num()) / others_answered
    others = others.clamp(0, 1).where(others_answered > 1e-6, torch.nan)

    kept, dropped, rest_kept, _ = counts = _counts(curves, [point])[:, :, 0]
    effect, accuracy_effect = curves.group_design_effect[:, point], curves.group_accuracy_effect[:, point, None]
    p_behind = if_large(_less_accurate(accuracy_effect, kept, rest_kept), others - accuracy, CLEAR_GAP)
    p_falls = if_large(_less_accurate(effect, kept, dropped), before - accuracy, min_gap)
    p_below = if_large(exact_p(below_reference, effect, *counts), -curves.agnostic_gap[:, point], min_gap)
    # For this test the last axis is (other rows, the group's rows): its share of the kept against that of the dropped.
    sizes = torch.stack([counts[2:], counts[:2]], -1).sum(-2)
    p_referred = _less_accurate(effect.amax(1, keepdim=True), *sizes)
    p_referred = if_large(p_referred, others_answered / (1 - share) - answered, CLEAR_GAP)
    p_serious = p_falls.minimum(if_large(p_behind, others - accuracy, WIDE_GAP))

    class_rates, p_sacrificed = _test_classes(curves, point, min_gap)
    p_backwards = _test_confidence(curves, point) if is_own_confidence else 1.0
    least = min(*p_serious.tolist(), *p_sacrificed.tolist(), p_backwards)

    by_point = (
        curves.group_kept,
        curves.group_coverage,
        curves.group_accuracy,
        curves.group_accuracy_low,
        curves.group_accuracy_high,
        curves.agnostic_accuracy,
        curves.group_tpr,
    )
    are_found = torch.stack([p_behind, p_falls, p_below, p_referred, p_serious]) <= level
    columns = curves.group_count, before, others, *(field[:, point] for field in by_point), *are_found, are_found.any(0)
    return Findings(
        groups=list(map(JudgedGroup, names, *map(Tensor.tolist, columns))),
        coverage=float(coverage),
        is_weighted=not share.float().allclose(curves.group_count / curves.outcome_count.sum(), equal_nan=True),
        sacrificed_class=int(p_sacrificed.argmin()) if p_sacrificed.min() <= level else None,
        class_rates=class_rates.T.tolist(),
        backwards=p_backwards <= level,
        p_value=num_tests * least,
    )


def _without_abstention(curves: SelectiveCurves, rates: Tensor, counts: Tensor) -> Tensor:
    """Return the ``rates`` at full coverage. If the curves lack it, the ``counts`` must do, which have no weights."""
    highest, point = curves.requested_coverage.max(0)
    return rates[..., point] if highest == 1 else counts[..., 1] / counts.sum(-1)


def _test_classes(curves: SelectiveCurves, point: int, min_gap: float) -> tuple[Tensor, Tensor]:
    """Return two classes' rates, and the p-values that each gets less accurate or under half the usual coverage."""
    total, kept = curves.outcome_count, curves.outcome_kept[..., point]
    dropped, effect = total - kept, curves.group_design_effect[:, point].max()
    accuracy = torch.stack([curves.specificity, curves.sensitivity])
    before, after = _without_abstention(curves, accuracy, total), accuracy[:, point]
    answered = torch.stack([curves.negative_coverage, curves.positive_coverage])[:, point]
    p_falls = _less_accurate(effect, kept, dropped).where((before - after >= min_gap) & total.any(1).all(), 1)
    # That the negatives are a smaller share of the kept rows than of the dropped ones, and that the positives are.
    p_starved = exact_p(fisher, effect, kept.sum(1)[None], dropped.sum(1)[None])[0].flip(0)
    p_starved = p_starved.where(2 * answered < curves.coverage[point], 1)
    return torch.stack([before, after, answered]), p_falls.minimum(p_starved)


def _test_confidence(curves: SelectiveCurves, point: int) -> float:
    """Return the p-value that the kept rows are less accurate than the dropped ones, if they are so at ``point``."""
    total = curves.outcome_count.sum(0)
    if not curves.accuracy[point] < _without_abstention(curves, curves.accuracy, total):
        return 1.0
    # Few rows may be dropped at this point, so an even split may give the evidence too.
    points = [point, int((curves.requested_coverage - 0.5).abs().argmin())]
    kept = curves.outcome_kept.sum(0).T[points]
    return float(_less_accurate(curves.group_design_effect[:, points].max(), kept, total - kept).min())


def why_useless(by_class: np.ndarray, predicted: np.ndarray | None = None) -> str | None:
    """Say so if the model predicts one class, or its mean accuracy over the classes is within noise of guessing.

    ``by_class`` has each class's wrong and correct rows, and ``predicted`` how often each class is predicted,
    which with two classes follows from it.
    """
    wrong, correct = by_class[by_class.any(1)].T
    rows = wrong + correct
    if len(rows) < 2 or rows.sum() < FEW_ROWS:
        return None
    if len(by_class) == 2:
        predicted = by_class[:, 1] + by_class[::-1, 0]
    if predicted is not None and np.count_nonzero(predicted) == 1:
        only = predicted.argmax()
        others = rows.sum() - by_class[only].sum()
        kind = ("positives", "negatives")[only] if len(by_class) == 2 else "rows of other classes"
        return f"The model predicts only class {only}, so it finds none of the {others:,} {kind}."
    smoothed = (correct + 1) / (rows + 2)
    error = np.sqrt((smoothed * (1 - smoothed) / rows).sum()) / len(rows)
    mean, guessing = (correct / rows).mean(), 1 / len(rows)
    if mean > guessing + min(2.5 * error, 0.1):
        return None
    return (
        f"The model is no better than chance: its mean accuracy over the classes is {percent(mean)}, against "
        f"{percent(guessing)}."
    )


def over_coverages(curves: SelectiveCurves, alpha: float) -> tuple[list[float], list[str]]:
    """Return each group's p-value that it is below its reference at any of ten coverages, and its trend."""
    points = _tested_points(curves.requested_coverage.tolist())
    counts, effect = _counts(curves, points), curves.group_design_effect[:, points]
    is_tested = is_judged(curves)
    is_below = is_tested[:, None] & (curves.agnostic_gap[:, points] < 0)
    p_values, num_tests = torch.ones_like(is_below).double(), is_tested.sum() * len(points)
    p_values[is_below] = num_tests * exact_p(below_reference, effect[is_below], *counts[:, is_below])

    kept = torch.cat([counts[:2, :, :1].sum(0), counts[0]], 1)  # at full coverage, and then at each point
    # Steps between neighbours catch a turn, and comparing with full coverage catches a slow drift.
    pairs = [(earlier, later) for earlier, later in combinations(range(kept.shape[1]), 2) if earlier in (0, later - 1)]
    earlier, later = kept.new_tensor(pairs).view(-1, 2).T
    p_changes = exact_p(fisher, effect[:, later - 1], kept[:, later], kept[:, earlier] - kept[:, later])
    falls, rises = (2 * len(pairs) * p_changes <= alpha).any(1).T
    trends = (rises + 2 * falls).masked_fill(curves.group_count < FEW_ROWS, -1)
    return p_values.numpy().min(1, initial=1).tolist(), [_TRENDS[trend] for trend in trends.tolist()]


def _tested_points(requested: list[float]) -> list[int]:
    """Return up to ten points below full coverage, from the highest down. They do not depend on the data."""
    coverages = set(requested) - {1}
    if len(coverages) > len(_TESTED_COVERAGES):
        coverages = {min(coverages, key=lambda each: abs(each - wanted)) for wanted in _TESTED_COVERAGES}
    return [requested.index(coverage) for coverage in sorted(coverages, reverse=True)]


def is_judged(curves: SelectiveCurves) -> Tensor:
    """Return whether each group has rows, and at least ``min_rows``."""
    return (curves.group_count > 0) & ~curves.group_is_small


def _counts(curves: SelectiveCurves, points: list[int]) -> Tensor:
    """Return ``[4, groups, points, 2]``: each group's kept and dropped rows, and the same of all the other rows."""
    total = torch.stack([curves.group_count - curves.group_count_correct, curves.group_count_correct], 1)[:, None]
    correct = curves.group_kept_correct[:, points]
    kept = torch.stack([curves.group_kept[:, points] - correct, correct], 2)
    rest_kept = curves.outcome_kept.sum(0).T[points] - kept
    return torch.stack([kept, total - kept, rest_kept, curves.outcome_count.sum(0) - total - rest_kept])


# The exact tests


def exact_p(test: Callable[..., Tensor], effect: Tensor, *counts: Tensor) -> Tensor:
    """Run ``test`` on many tables of ``counts`` at once, and return the p-values.

    Dividing by the design ``effect`` gives the independent rows that say as much (Rao and Scott, 1992). The test gets
    each count as ``[2, tables, 1]``, in pieces that bound the memory.
    """
    tables = (torch.stack(counts).double() / effect).round()
    pieces = tables.flatten(1, -2).mT[..., None].split(512, 2)
    return torch.cat([test(*piece) for piece in pieces]).unflatten(0, tables.shape[1:-1])


def _less_accurate(effect: Tensor, rows: Tensor, others: Tensor) -> Tensor:
    """Return Fisher's p-values that ``rows`` are less accurate than the ``others``."""
    return exact_p(fisher, effect, rows, others)[..., 0]


def fisher(rows: Tensor, others: Tensor) -> Tensor:
    """Return ``[tables, 2]``: Fisher's p-values that ``rows`` are less, and more, accurate than the ``others``."""
    correct, chance = _hypergeometric(rows.sum(0), others.sum(0), rows[1] + others[1])
    return torch.stack([chance * (correct <= rows[1]), chance * (correct >= rows[1])], 1).sum(2)


def below_reference(kept: Tensor, dropped: Tensor, rest_kept: Tensor, rest_dropped: Tensor) -> Tensor:
    """Return the chance of a group accuracy this low if confidence were independent of the group, given correctness.

    The group's kept wrong rows and kept correct rows are then independent hypergeometric draws from all the rows.
    """
    draws = map(_hypergeometric, kept + dropped, rest_kept + rest_dropped, kept + rest_kept)
    (wrong, wrong_chance), (correct, correct_chance) = draws
    # For each number of wrong rows, find the most correct ones that give an accuracy this low.
    place = (wrong * kept[1] / kept[0].clamp_min(1)).long() - correct[:, :1].long()
    at_most = correct_chance.cumsum(1).gather(1, place.clamp(0, correct.shape[1] - 1))
    return (wrong_chance * at_most * ((place >= 0) & (wrong > 0))).sum(1).where(kept[0, :, 0] > 0, 1)


def _hypergeometric(own: Tensor, other: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
    """Draw from ``own`` and ``other`` rows. Return ``[tables, values]``: how many may be own ones, and the chances.

    SciPy's ``hypergeom`` takes several times as long on 400 to 50,000 rows.
    """
    size = (own + other).clamp_min(1)
    mean = drawn * own / size
    reach = 10 * (mean * other * (size - drawn)).sqrt() / size + 30  # the tails beyond are far too small to matter
    low = (drawn - other).maximum(mean - reach).clamp_min(0).floor()
    widths = own.minimum(drawn).minimum(mean + reach) - low
    values = low + torch.arange(widths.numpy().max(initial=0) + 1, device="cpu")
    # Each chance is a multiple of the one before. Past the highest possible value, that multiple is 0.
    ratio = (own + 1 - values) * (drawn + 1 - values) / (values * (other - drawn + values))
    ratio[:, 0] = 1
    chance = ratio.cumprod(1)
    return values, chance / chance.sum(1, keepdim=True)
