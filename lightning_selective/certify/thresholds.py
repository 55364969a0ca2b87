"""Where thresholds may lie, and the exact bound that the claims share. docs/decisions.md has the method."""

import bisect
import hashlib
import math
from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv

from lightning_selective.certify.calibration import CalibrationSet, places_of
from lightning_selective.functional import options

Budget = Callable[[np.ndarray], int]
"""From the groups of the rows that are next in line for review, to how many of those rows may go."""
NOISE = 1e-6  # softmax responses this close count as tied, as another type or runtime may swap them
_SHARE_SET_ASIDE = 0.03
_LEAST_SET_ASIDE = 60


def lower_bound(share: np.ndarray, trials: np.ndarray, level: float) -> np.ndarray:
    """Clopper–Pearson's bound, which the true share is below with a chance of at most ``level``.

    It exceeds a value just when the one-sided exact binomial test rejects that value. Without a success it is 0.
    """
    return np.nan_to_num(betaincinv(share * trials, (1 - share) * trials + 1, level))


def review_budget(rows: CalibrationSet, limit: float, level: float) -> Budget:
    """The budget that keeps the share of rows in review within ``limit``, except with the chance ``level``.

    With ``group_weights`` each group has a bound of its own, and they are summed by weight.
    """
    weights = rows.group_weights
    sizes, _, effective = rows.tally([np.arange(rows.size)] if weights is None else rows.of_groups())

    def is_full(groups: np.ndarray) -> bool:
        """Whether one more row, of any group, could break the limit."""
        reviewed = len(groups) if weights is None else np.bincount(groups, minlength=len(sizes))
        answered = lower_bound(1 - (reviewed + 1) / sizes.clip(1), effective, level / len(sizes))
        return 1 - np.average(answered, weights=weights) > limit

    return lambda groups: bisect.bisect_left(range(len(groups)), True, key=lambda size: is_full(groups[:size]))


def _outcomes(rows: CalibrationSet) -> np.ndarray:
    """``[columns, N]``: all that tells rows of equal confidence apart."""
    members = [] if rows.members is None else list(rows.members.T)
    return np.array([rows.target, rows.is_correct, *members, rows.group], "<i4")


def in_order(rows: CalibrationSet) -> CalibrationSet:
    """By falling confidence, in an order that does not depend on the order of arrival."""
    return rows.take(np.lexsort([*_outcomes(rows), -rows.confidence]))


def place_candidates(
    rows: CalibrationSet, coverages: options.Numbers | None, review: float | None, level: float
) -> tuple[np.ndarray, CalibrationSet]:
    """The thresholds that a certificate chooses from, highest first, and the rows that may test them.

    The rows are `in_order`. A budget for ``review`` is broken with a chance of at most ``level``.
    """
    kind, rising = rows.rule.confidence, rows.confidence[::-1]
    full_coverage = np.array([0.0 if kind == "softmax_response" else -np.inf], rising.dtype)
    if not rows.size:
        return full_coverage, rows

    steps = np.clip(round(math.sqrt(rows.size) / 2), 10, 200)
    wanted = np.arange(1, steps + 1) / steps if coverages is None else coverages
    grid = np.unique(options.check_coverages(wanted, len(rows.group_names)))
    most_dropped = rows.size
    if review:
        most_dropped = review_budget(rows, review, level)(rows.group[::-1])
        if coverages is None:  # a candidate also drops the row at its own coverage
            grid = np.union1d(grid, 1 - max(0, most_dropped - 1) / rows.size)

    # With no row set aside, the rows above an order statistic are still an independent sample given that statistic.
    placing, tested = rows.confidence, rows
    units = rows.size if rows.cluster is None else rows.cluster.max() + 1
    if not review and len(grid) > 1 and units >= 2 * _LEAST_SET_ASIDE:
        is_aside = _set_aside(rows, units)
        placing, tested = placing[is_aside], rows.take(~is_aside)
    pivots = placing[np.ceil(grid[grid < 1] * len(placing) - 1e-9).astype(int).clip(1) - 1]
    # Of a user's own confidence, only the order is known to mean anything.
    thresholds = cuts_above(rising, pivots, 0.0 if kind == "own" else NOISE)
    thresholds = thresholds[rising.searchsorted(thresholds) <= most_dropped]
    if grid[-1] == 1 or not len(thresholds):  # full coverage also stands in if nothing else is within the budget
        thresholds = np.append(thresholds, full_coverage)
    return thresholds, tested


def _set_aside(rows: CalibrationSet, units: int) -> np.ndarray:
    """Draw which of the ordered rows place the thresholds, and so may not test them. Clusters go whole."""
    outcomes = _outcomes(rows)
    # A fixed seed would always set aside the same ranks, and the tested rows would be no random sample.
    seed = int.from_bytes(hashlib.sha256(outcomes.tobytes("F")).digest()[-4:], "big")
    is_drawn = np.random.RandomState(seed).permutation(units) < max(_LEAST_SET_ASIDE, round(_SHARE_SET_ASIDE * units))
    if rows.cluster is None:
        return is_drawn
    # The clusters are put in the order of their contents, so that their ids do not matter.
    is_new = np.diff(outcomes).any(0) | (rows.confidence[1:] != rows.confidence[:-1])
    rank = np.append(0, is_new.cumsum()).astype(">i8")  # equal rows share one, and the bytes sort as numbers do
    contents = [rank[places].tobytes() for places in places_of(rows.cluster, units)]
    position = np.argsort(sorted(range(units), key=contents.__getitem__))
    return is_drawn[position[rows.cluster]]


@np.errstate(invalid="ignore", over="ignore")
def cuts_above(scores: np.ndarray, pivots: np.ndarray, noise: float = NOISE) -> np.ndarray:
    """For each pivot, a threshold halfway between the sorted ``scores`` that tie with it and the next one up.

    It is NaN, which keeps no row, where no score lies above.
    """
    lower = scores.searchsorted(np.fmax(pivots, pivots + noise * abs(pivots).clip(1)), side="right")
    below, above = scores.take([lower - 1, lower], mode="clip")
    halfway = np.where(np.isfinite(above), below / 2 + above / 2, below + abs(below) + 1)
    halfway = np.where(np.isfinite(below), halfway, np.nan_to_num(above - abs(above) - 1))
    return np.where(lower < len(scores), np.where(halfway > below, halfway, above), np.nan)
