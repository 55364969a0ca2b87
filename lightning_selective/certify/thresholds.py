"""Where a threshold may lie: how far a sample lets it go, and how to keep it clear of every score."""

import bisect
import math
from collections.abc import Callable

import numpy as np
from scipy import stats
from scipy.special import betaincinv

from lightning_selective.certify.calibration import Evidence

NOISE = 1e-6  # softmax responses this close count as tied, as another type or runtime may swap them


def safe_rank(rows: int, effective: float, share: float, level: float) -> int:
    """The largest ``k`` such that at most ``share`` of the population lies below the ``k``-th lowest of ``rows``.

    That fails with a chance of at most ``level``. It is 0 if even the lowest row will not do.

    Examples:
        >>> [safe_rank(rows, rows, 0.2, 0.025) for rows in (16, 17, 100)]  # 0.8¹⁷ is just under 0.025
        [0, 1, 12]
    """
    observations = math.floor(effective)
    if not observations:
        return 0
    rank = int(stats.binom.ppf(level, observations, share))
    rank += int(stats.binom.cdf(rank, observations, share) <= level)
    return math.floor(rank * rows / effective)


def review_budget(evidence: Evidence, limit: float, level: float) -> Callable[[np.ndarray], int]:
    """A function from the groups of the rows that are next in line for review to how many of those rows may go.

    The share that goes is bounded by Clopper–Pearson. With ``group_weights`` each group has a bound of its own, and
    they are summed by weight.
    """
    samples, weights = evidence.samples, evidence.group_weights
    strata = [np.arange(samples.size)] if weights is None else samples.of_groups(len(weights))
    effective = np.array([samples.effective_sizes(places)[-1] for places in strata])
    per_row = effective / np.maximum(list(map(len, strata)), 1)

    def is_full(groups: np.ndarray) -> bool:
        """Whether one more row, of any group, could break the limit."""
        rows = len(groups) if weights is None else np.bincount(groups, minlength=len(weights))
        reviewed = (rows + 1) * per_row
        bounds = betaincinv(reviewed + 1, effective - reviewed, 1 - level / len(strata))
        return bool(np.average(np.where(reviewed < effective, bounds, 1.0), weights=weights) > limit)

    return lambda groups: bisect.bisect_left(range(len(groups)), True, key=lambda rows: is_full(groups[:rows]))


@np.errstate(invalid="ignore", over="ignore")
def cuts_above(scores: np.ndarray, pivots: np.ndarray, noise: float = NOISE) -> np.ndarray:
    """For each pivot, a threshold halfway between the sorted ``scores`` that tie with it and the next one up.

    It is NaN, which keeps no row, where no score lies above.
    """
    lower = np.searchsorted(scores, np.fmax(pivots, pivots + noise * np.abs(pivots).clip(1)), side="right")
    below, above = scores[(lower - 1).clip(0)], scores.take(lower, mode="clip")
    halfway = np.where(np.isfinite(above), below / 2 + above / 2, below + np.abs(below) + 1)
    halfway = np.where(np.isfinite(below), halfway, np.nan_to_num(above - np.abs(above) - 1))
    return np.where(lower < len(scores), np.where(halfway > below, halfway, above), np.nan)
