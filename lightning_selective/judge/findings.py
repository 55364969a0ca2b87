"""The statistical tests behind a verdict. docs/decisions.md has the method.

In every array of counts, the last axis is (wrong rows, correct rows).
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_selective.functional import SelectiveCurves
from lightning_selective.functional.significance import below_reference_p, change_p, deflate

_TESTED_COVERAGES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # testing all 200 points would cost power
_CLEARLY_MORE = 0.05  # of a group's rows that are abstained on, over the other rows' share
FEW_ROWS = 30


class Findings(NamedTuple):
    """What the tests found. The arrays have an entry for each group, and a point is a place on the curves."""

    trends: list[str]
    p_values: np.ndarray
    """That the group is below its reference, corrected for all the groups and points."""
    is_large: np.ndarray
    point: np.ndarray
    """Where a group's gap is best shown: of the points where it is significant, and large if any, the most usual."""
    usual: int | None = None
    """The point nearest to 80% coverage, or None if only full coverage was computed."""
    referred: tuple[int, ...] = ()
    """The groups that are abstained on clearly more often than the other rows, the most often first."""
    sacrificed_class: int | None = None
    backwards_at: int | None = None
    """The point which shows that abstention lowers the accuracy of all the rows, if it does."""
    p_value: float = 1.0
    """The least among the serious findings."""


def find(curves: SelectiveCurves, alpha: float, min_gap: float) -> Findings:
    """Run every test, each at the level ``alpha``."""
    requested = curves.requested_coverage.numpy()
    points = _tested_points(requested)
    total = _wrong_and_correct(curves.group_count.numpy(), curves.group_count_correct.numpy())[:, None]
    kept = _wrong_and_correct(curves.group_kept.numpy(), curves.group_kept_correct.numpy())[:, points]
    effect = curves.group_design_effect.double().numpy()[:, points]
    trends = _trends(total, kept, effect, alpha)
    if not points:
        ones = np.ones(len(total))
        return Findings(trends, p_values=ones, is_large=ones == 0, point=ones.astype(int))

    # Is a group below its group-agnostic reference? These arrays are [groups, points].
    other = curves.outcome_count.numpy().sum(0) - total
    other_kept = curves.outcome_kept.numpy().sum(0).T[points] - kept
    own, own_kept = deflate(total, kept, effect)
    rest, rest_kept = deflate(other, other_kept, effect)
    gaps, accuracy = curves.agnostic_gap.numpy()[:, points], curves.group_accuracy.numpy()[:, points]
    is_tested = ((curves.group_count > 0) & ~curves.group_is_small).numpy()
    num_tested = max(1, is_tested.sum())
    below = (gaps < 0) & is_tested[:, None]
    p_values = np.ones(gaps.shape)
    p_values[below] = below_reference_p(own[below], own_kept[below], (own + rest)[below], (own_kept + rest_kept)[below])
    p_values = np.minimum(1.0, p_values * num_tested * len(points))

    # A gap levels the groups if the worst group gains more, and the group that loses is still no worse off than it.
    worst = int(curves.worst_group)
    levels = (gaps[worst] > -gaps) & (accuracy > accuracy[worst] - min_gap)
    is_significant = p_values <= alpha
    is_large = is_significant & (gaps <= -min_gap) & ~levels

    distance = np.abs(requested[points] - 0.8)
    usual = distance.argmin()
    rows = np.stack([other, total], 2).sum(3)[:, 0]
    kept_rows = np.stack([other_kept, kept], 2).sum(3)[:, usual]
    referred = _referred(rows, rows - kept_rows, effect[:, usual], alpha / num_tested)

    half = points[np.abs(requested[points] - 0.5).argmin()]
    p_backwards = _p_backwards(curves, half, min_gap)
    p_sacrificed = _p_sacrificed(curves, points[usual], min_gap)
    serious = [*p_values[is_large.any(1)].flat, p_backwards, *p_sacrificed]
    return Findings(
        trends=trends,
        p_values=p_values.min(1),
        is_large=is_large.any(1),
        point=np.take(points, (distance - is_significant - is_large).argmin(1)),
        usual=points[usual],
        referred=tuple(group for group in referred if is_tested[group]),
        sacrificed_class=int(p_sacrificed.argmin()) if p_sacrificed.min() <= alpha else None,
        backwards_at=half if p_backwards <= alpha else None,
        p_value=min((float(p_value) for p_value in serious if p_value <= alpha), default=1.0),
    )


def _wrong_and_correct(rows: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return np.stack([rows - correct, correct], -1)


def _tested_points(requested: np.ndarray) -> list[int]:
    """Up to ten points below full coverage, from the highest down. They depend on the request, not on the data."""
    coverages, points = np.unique(requested, return_index=True)
    points = points[coverages < 1][::-1]
    if len(points) > len(_TESTED_COVERAGES):
        distances = np.abs(np.subtract.outer(_TESTED_COVERAGES, requested[points]))
        points = points[np.unique(distances.argmin(1))]
    return points.tolist()


def _trends(total: np.ndarray, kept: np.ndarray, effect: np.ndarray, alpha: float) -> list[str]:
    """How each group's accuracy moves as the coverage drops."""
    # Steps between neighbours catch a turn; comparing with full coverage catches a slow drift.
    counts = np.concatenate([total, kept], 1)
    pairs = [*pairwise(range(counts.shape[1])), *((0, later) for later in range(2, counts.shape[1]))]
    earlier, later = np.array(pairs, dtype=int).reshape(-1, 2).T
    before, after = deflate(counts[:, earlier], counts[:, later], effect[:, later - 1])
    p_values = change_p(before, after)
    rises, falls = np.transpose((p_values <= alpha / max(1, 2 * len(pairs))).any(1))
    words = np.array(["no clear change", "rises", "falls", "mixed"])[rises + 2 * falls]
    return np.where(total.sum((1, 2)) >= FEW_ROWS, words, "too few rows").tolist()


def _referred(rows: np.ndarray, dropped: np.ndarray, effect: np.ndarray, level: float) -> list[int]:
    """The groups that are abstained on clearly more often. Here the last axis is (the other rows, the group's)."""
    other_share, share = (dropped / np.maximum(rows, 1)).T
    p_values = change_p(*deflate(rows, dropped, effect.max(1, keepdims=True)))[:, 0]
    is_clear = (p_values <= level) & (share - other_share >= _CLEARLY_MORE)
    return sorted(np.flatnonzero(is_clear).tolist(), key=lambda group: -share[group])


def _p_accuracy_falls(total: np.ndarray, kept: np.ndarray, effect: np.ndarray, min_gap: float) -> np.ndarray:
    """The p-value that the kept rows are less accurate. It is 1 where they lose less than ``min_gap``."""
    with np.errstate(invalid="ignore"):
        fall = total[..., 1] / total.sum(-1) - kept[..., 1] / kept.sum(-1)
    return np.where(fall >= min_gap, change_p(*deflate(total, kept, effect))[..., 1], 1)


def _by_class(curves: SelectiveCurves, point: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The negatives' and the positives' counts in all and at this point, and the largest design effect there."""
    effect = curves.group_design_effect[:, point].max().double()
    return curves.outcome_count.numpy(), curves.outcome_kept[:, :, point].numpy(), effect.numpy()


def _p_backwards(curves: SelectiveCurves, point: int, min_gap: float) -> float:
    """Test whether the surer rows are less accurate than the others."""
    if curves.accuracy[point] > curves.accuracy[curves.requested_coverage.argmax()]:  # with the groups' weights
        return 1.0
    total, kept, effect = _by_class(curves, point)
    return 2 * float(_p_accuracy_falls(total.sum(0), kept.sum(0), effect, min_gap))


def _p_sacrificed(curves: SelectiveCurves, point: int, min_gap: float) -> np.ndarray:
    """Test whether each of two classes gets less accurate, or gets under half the usual share of answers."""
    if curves.positive_coverage[point].isnan():
        return np.ones(2)
    total, kept, effect = _by_class(curves, point)
    p_falls = _p_accuracy_falls(total, kept, effect, min_gap)
    is_starved = 2 * kept.sum(1) * total.sum() < kept.sum() * total.sum(1)
    total, kept = deflate(total, kept, effect)
    p_starved = change_p(total.sum(1), kept.sum(1))  # that the positives' share of the rows rose, and that it fell
    return 4 * np.minimum(p_falls, np.where(is_starved, p_starved, 1))
