"""Where thresholds may lie, and the exact tests of a certificate's candidates. docs/decisions.md has the method."""

import bisect
import hashlib
import math
from collections.abc import Callable

import numpy as np
from scipy.special import betainc, betaincinv

from lightning_selective.certify.calibration import CalibrationSet, places_of
from lightning_selective.functional import options

NOISE = 1e-6  # softmax responses this close count as tied, as another type or runtime may swap them
_SHARE_SET_ASIDE = 0.03
_LEAST_SET_ASIDE = 60


class Candidates:
    """The thresholds that a certificate chooses from, highest first, and the rows above each.

    Each table has a row for each group and then each class, and a column for each threshold.

    Attributes:
        total: The rows at full coverage, as one column.
        kept: The rows at or above the threshold, of which ``correct`` are right.
        successes: With ``failures``, the independent observations among the kept rows that were not set aside.
        level: Each candidate's share of the chance of error.
        is_split: Whether rows were set aside to place the thresholds.
    """

    def __init__(
        self, rows: CalibrationSet, coverages: options.Numbers | None, review: float | None, delta: float
    ) -> None:
        # By falling confidence, in an order that does not depend on the order of arrival.
        rows = rows.take(np.lexsort([*_outcomes(rows), -rows.confidence]))
        steps = np.clip(round(math.sqrt(rows.size) / 2), 10, 200)
        wanted = np.arange(1, steps + 1) / steps if coverages is None else coverages
        grid = np.unique(options.check_coverages(wanted, len(rows.group_names)))
        most_dropped = rows.size
        if review is not None:
            delta /= 2  # half for the budget, and half for the accuracy
            most_dropped = review_budget(rows, review, delta)(rows.group[::-1])
            if coverages is None:  # a candidate also drops the row at its own coverage
                grid = np.unique([*grid, 1 - max(0, most_dropped - 1) / max(rows.size, 1)])

        # With no row set aside, the rows above an order statistic are still an independent sample given that statistic.
        units = rows.size if rows.cluster is None else len(np.unique(rows.cluster))
        self.is_split = review is None and len(grid) > 1 and units >= 2 * _LEAST_SET_ASIDE
        is_aside = _set_aside(rows, units) if self.is_split else np.zeros(rows.size, dtype=bool)
        placing = rows.confidence[is_aside] if self.is_split else rows.confidence
        thresholds = _place(rows, placing, np.append(grid, 1))
        is_affordable = rows.confidence[::-1].searchsorted(thresholds) <= most_dropped
        is_affordable[-1] = not is_affordable[:-1].any()  # full coverage stands in if no candidate is within the budget
        self.thresholds = thresholds[is_affordable]
        self.level = delta / len(self.thresholds)

        def count(places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            kept = len(places) - rows.confidence[places[::-1]].searchsorted(self.thresholds)
            return kept, np.append(0, rows.is_correct[places].cumsum())[kept], rows.effective_sizes(places)[kept]

        parts = rows.of_groups() + places_of(rows.target, rows.rule.classes)
        self.total = np.array([[len(places)] for places in parts])
        self.kept, self.correct, _ = np.stack([count(places) for places in parts], 1).astype(int)
        tested, correct, effective = np.stack([count(places[~is_aside[places]]) for places in parts], 1)
        self.successes = effective * correct / tested.clip(1)
        self.failures = effective - self.successes

    def passes(self, targets: np.ndarray) -> np.ndarray:
        """Whether a binomial test shows that each row's accuracy exceeds its target. A target of 0 always passes."""
        p_values = np.where(self.successes > 0, betainc(self.successes, self.failures + 1, targets[:, None]), 1.0)
        p_values[targets == 0] = 0
        levels = np.full(len(self.thresholds), self.level)
        # Wiens's (2003) fallback: a candidate that passes hands its level on. That needs thresholds from other rows.
        for at in range(len(levels) - 1):
            if self.is_split and p_values[:, at].max() <= levels[at]:
                levels[at + 1] += levels[at]
        return p_values <= levels

    def lower_bounds(self) -> np.ndarray:
        """Clopper–Pearson bounds on accuracy."""
        return np.nan_to_num(betaincinv(self.successes, self.failures + 1, self.level))


def _outcomes(rows: CalibrationSet) -> list[np.ndarray]:
    """The columns that tell rows of equal confidence apart."""
    members: list | np.ndarray = [] if rows.members is None else rows.members.T
    return [rows.target, rows.is_correct, *members, rows.group]


def _set_aside(rows: CalibrationSet, units: int) -> np.ndarray:
    """Draw which of the ordered rows place the thresholds, and so may not test them. Clusters go whole."""
    outcomes = np.stack(_outcomes(rows), 1).astype("<i4")
    # A fixed seed would always set aside the same ranks, and the tested rows would be no random sample.
    seed = int.from_bytes(hashlib.sha256(outcomes.tobytes()).digest(), "big")
    wanted = max(_LEAST_SET_ASIDE, round(_SHARE_SET_ASIDE * units))
    is_drawn = np.random.RandomState(seed % 2**32).permutation(units) < wanted
    if rows.cluster is None:
        return is_drawn
    # The clusters are put in the order of their contents, so that their ids do not matter.
    is_new = np.diff(outcomes, axis=0).any(1) | (rows.confidence[1:] != rows.confidence[:-1])
    rank = np.append(0, is_new.cumsum()).astype(">i8")  # equal rows share one, and the bytes sort as numbers do
    contents = [rank[places].tobytes() for places in places_of(rows.cluster, units)]
    position = np.argsort(sorted(range(units), key=contents.__getitem__))
    return is_drawn[position[rows.cluster]]


def _place(rows: CalibrationSet, placing: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For each coverage, a threshold just above that quantile of the falling confidences ``placing``."""
    kind = rows.rule.confidence
    thresholds = np.full(len(grid), 0.0 if kind == "softmax_response" else -np.inf, rows.confidence.dtype)
    if len(placing):
        pivots = placing[np.ceil(grid[grid < 1] * len(placing) - 1e-9).astype(int).clip(1) - 1]
        # Of a user's own confidence, only the order is known to mean anything.
        thresholds[grid < 1] = cuts_above(rows.confidence[::-1], pivots, 0.0 if kind == "own" else NOISE)
    return thresholds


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


def review_budget(rows: CalibrationSet, limit: float, level: float) -> Callable[[np.ndarray], int]:
    """A function from the groups of the rows that are next in line for review to how many of those rows may go.

    The share that goes is bounded by Clopper–Pearson. With ``group_weights`` each group has a bound of its own, and
    they are summed by weight.
    """
    weights = rows.group_weights
    strata = [np.arange(rows.size)] if weights is None else rows.of_groups()
    effective = np.array([rows.effective_sizes(places)[-1] for places in strata])
    per_row = effective / np.maximum(list(map(len, strata)), 1)

    def is_full(groups: np.ndarray) -> bool:
        """Whether one more row, of any group, could break the limit."""
        counts = len(groups) if weights is None else np.bincount(groups, minlength=len(weights))
        reviewed = (counts + 1) * per_row
        bounds = betaincinv(reviewed + 1, effective - reviewed, 1 - level / len(strata))
        return bool(np.average(np.where(reviewed < effective, bounds, 1.0), weights=weights) > limit)

    return lambda groups: bisect.bisect_left(range(len(groups)), True, key=lambda size: is_full(groups[:size]))
