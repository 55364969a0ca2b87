"""What the tests of a verdict find, as numbers. docs/decisions.md has the method."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_selective.functional import SelectiveCurves
from lightning_selective.functional.significance import below_reference_p, change_p, deflate

_CHECKPOINTS = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # testing all 200 points would cost power
_HEADLINE_COVERAGE = 0.8
_CLEARLY_MORE = 0.05  # of a group's rows that are abstained on, over the other rows' share
FEW_ROWS = 30


class Sacrifice(NamedTuple):
    """Abstention that costs one of two classes."""

    label: int
    p_value: float


class Reversal(NamedTuple):
    """A confidence that runs backwards: over all the rows, abstention lowers the accuracy."""

    point: int
    p_value: float


class Findings(NamedTuple):
    """The arrays are ``[G]``."""

    usual: int | None
    """The point nearest to 80% coverage, or None if only full coverage was computed."""
    p_values: np.ndarray
    point: np.ndarray
    """Where a group's gap is best shown: of the points where it is significant, and large if any, the most usual."""
    is_large: np.ndarray
    trends: list[str]
    sacrifice: Sacrifice | None
    referred: list[int]
    """The groups that are abstained on clearly more often than the other rows, the most often first."""
    reversal: Reversal | None = None


def _checkpoints(requested: np.ndarray) -> list[int]:
    """Up to ten points below full coverage, from the highest down. They depend on the request, not on the data."""
    points = list({coverage: point for point, coverage in enumerate(requested.tolist()) if coverage < 1}.values())
    if len(points) > len(_CHECKPOINTS):
        distances = np.abs(np.subtract.outer(_CHECKPOINTS, requested[points]))
        points = list({points[nearest] for nearest in distances.argmin(1)})
    return sorted(points, key=lambda point: -requested[point])


def find(curves: SelectiveCurves, alpha: float, min_gap: float) -> Findings:
    requested = curves.requested_coverage.numpy()
    points = _checkpoints(requested)
    # Counts are [G, points, (wrong, correct)].
    correct, kept_correct = curves.group_count_correct.numpy(), curves.group_kept_correct.numpy()[:, points]
    total = np.stack([curves.group_count.numpy() - correct, correct], -1)[:, None]
    kept = np.stack([curves.group_kept.numpy()[:, points] - kept_correct, kept_correct], -1)
    effect = curves.group_design_effect.numpy()[:, points].astype(np.float64)
    trends = _trends(total, kept, effect, alpha)
    if not points:
        nothing = np.zeros(len(total), dtype=np.int64)
        return Findings(None, nothing + 1.0, nothing, nothing > 0, trends, None, [])

    pooled, pooled_kept = curves.outcome_count.numpy().sum(0), curves.outcome_kept.numpy().sum(0).T[points]
    own, own_kept = deflate(total, kept, effect)
    rest, rest_kept = deflate(pooled - total, pooled_kept - kept, effect)
    gaps = curves.agnostic_gap.numpy()[:, points]
    tested = (curves.group_count > 0).numpy() & ~curves.group_is_small.numpy()
    below = (gaps < 0) & tested[:, None]
    p_values = np.ones(gaps.shape)
    p_values[below] = below_reference_p(own[below], own_kept[below], (own + rest)[below], (own_kept + rest_kept)[below])
    p_values = np.minimum(1.0, p_values * max(1, tested.sum() * len(points)))

    distance = np.abs(requested[points] - _HEADLINE_COVERAGE)
    significant = p_values <= alpha
    large = significant & (gaps <= -min_gap) & ~_levels(curves, points, min_gap)
    point = np.take(points, (distance - significant - large).argmin(1))
    usual = points[distance.argmin()]
    at = int(distance.argmin())
    referred = _referred(total[:, 0], kept[:, at], pooled, pooled_kept[at], effect[:, at], alpha / max(1, tested.sum()))
    return Findings(
        usual=usual,
        p_values=p_values.min(1),
        point=point,
        is_large=np.asarray(large.any(1)),
        trends=trends,
        sacrifice=_sacrifice(curves, usual, alpha, min_gap),
        referred=[group for group in referred if tested[group]],
        reversal=_reversal(curves, points, alpha, min_gap),
    )


def _reversal(curves: SelectiveCurves, points: list[int], alpha: float, min_gap: float) -> Reversal | None:
    """One test, which compares the surer half of the rows with the other half."""
    point = points[np.abs(curves.requested_coverage.numpy()[points] - 0.5).argmin()]
    total, kept = curves.outcome_count.numpy().sum(0), curves.outcome_kept[:, :, point].numpy().sum(0)
    if not kept.sum():
        return None
    fall = total[1] / total.sum() - kept[1] / kept.sum()
    weighted_fall = float(curves.accuracy[curves.requested_coverage.argmax()] - curves.accuracy[point])
    effect = np.array(float(curves.group_design_effect[:, point].max()))
    p_value = 2 * float(change_p(*deflate(total, kept, effect))[1])
    if fall >= min_gap and weighted_fall >= 0 and p_value <= alpha:
        return Reversal(point, p_value)
    return None


def _referred(
    total: np.ndarray, kept: np.ndarray, pooled: np.ndarray, pooled_kept: np.ndarray, effect: np.ndarray, level: float
) -> list[int]:
    # The last axis is (the other rows, the group's).
    rows = np.stack([pooled.sum() - total.sum(1), total.sum(1)], 1)
    dropped = rows - np.stack([pooled_kept.sum() - kept.sum(1), kept.sum(1)], 1)
    shares = dropped / np.maximum(rows, 1)
    p_values = change_p(*deflate(rows, dropped, effect.max(1, keepdims=True)))[:, 0]
    is_clear = (p_values <= level) & (shares[:, 1] - shares[:, 0] >= _CLEARLY_MORE)
    return sorted(np.flatnonzero(is_clear).tolist(), key=lambda group: -shares[group, 1])


def is_no_better_than_chance(by_class: np.ndarray) -> bool:
    """Whether the mean accuracy over the classes is below, or within noise of, what guessing gives.

    ``by_class`` is ``[K, 2]``: the wrong and the correct rows of each class that has any.
    """
    rows = by_class.sum(1)
    smoothed = (by_class[:, 1] + 1) / (rows + 2)
    error = np.sqrt((smoothed * (1 - smoothed) / rows).sum()) / len(rows)
    return bool((by_class[:, 1] / rows).mean() <= 1 / len(rows) + min(2.5 * error, 0.1))


def _levels(curves: SelectiveCurves, points: list[int], min_gap: float) -> np.ndarray:
    """``[G, points]``: where a group loses less than the worst group gains, and is still no worse off than it."""
    gap, accuracy = curves.agnostic_gap.numpy()[:, points], curves.group_accuracy.numpy()[:, points]
    worst = int(curves.worst_group)
    return (gap[worst] > -gap) & (accuracy > accuracy[worst] - min_gap)


def _trends(total: np.ndarray, kept: np.ndarray, effect: np.ndarray, alpha: float) -> list[str]:
    # Steps between neighbours catch a turn; comparing with full coverage catches a slow drift.
    counts = np.concatenate([total, kept], 1)
    pairs = [*pairwise(range(counts.shape[1])), *((0, later) for later in range(2, counts.shape[1]))]
    earlier, later = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    before, after = deflate(counts[:, earlier], counts[:, later], effect[:, later - 1])
    enough = total.sum((1, 2)) >= FEW_ROWS
    telling = (before.min(2) > 0) & (before.sum(2) > after.sum(2)) & (after.sum(2) > 0) & enough[:, None]
    p_values = np.ones(before.shape)
    p_values[telling] = change_p(before[telling], after[telling])
    rises, falls = np.transpose((p_values <= alpha / max(1, 2 * len(pairs))).any(1))
    words = np.array(["no clear change", "rises", "falls", "mixed"])[rises + 2 * falls]
    return np.where(enough, words, "too few rows").tolist()


def _sacrifice(curves: SelectiveCurves, point: int, alpha: float, min_gap: float) -> Sacrifice | None:
    """A class that gets less accurate as the model abstains, or that gets under half the usual share of answers."""
    if curves.positive_coverage[point].isnan():
        return None
    effect = np.array(float(curves.group_design_effect[:, point].max()))
    total, kept = curves.outcome_count.numpy(), curves.outcome_kept[:, :, point].numpy()
    with np.errstate(invalid="ignore", divide="ignore"):
        fall = total[:, 1] / total.sum(1) - kept[:, 1] / kept.sum(1)
        starved = kept.sum(1) / total.sum(1) < kept.sum() / total.sum() / 2
    total, kept = deflate(total, kept, effect)
    p_falls = change_p(total, kept)[:, 1]
    p_starved = change_p(total.sum(1), kept.sum(1))  # that the positives' share of the rows rose, and that it fell
    p_values = 4 * np.minimum(np.where(fall >= min_gap, p_falls, 1), np.where(starved, p_starved, 1))
    label = int(p_values.argmin())
    return Sacrifice(label, float(p_values[label])) if p_values[label] <= alpha else None
