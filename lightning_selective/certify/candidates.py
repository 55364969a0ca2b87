"""The thresholds that a certificate chooses from, and the exact tests of each. docs/decisions.md has the method."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv

from lightning_selective.certify.calibration import Evidence, Samples, places_of
from lightning_selective.certify.thresholds import NOISE, cuts_above, review_budget
from lightning_selective.functional import options

_SHARE_SET_ASIDE, _LEAST_SET_ASIDE = 0.03, 60


class Candidates(NamedTuple):
    """The tables have a row for each group and then each class, and a column for each threshold, highest first."""

    thresholds: np.ndarray
    coverage: np.ndarray
    total: np.ndarray
    """The rows at full coverage, as one column."""
    kept: np.ndarray
    correct: np.ndarray
    successes: np.ndarray
    """With ``failures``, the independent observations among the kept rows that were not set aside."""
    failures: np.ndarray
    level: float
    """Each candidate's share of the chance of error."""
    is_split: bool
    """Whether rows were set aside to place the thresholds."""

    def passes(self, targets: np.ndarray) -> np.ndarray:
        """Whether a binomial test shows that each row's accuracy exceeds its target. A target of 0 always passes."""
        p_values = np.where(self.successes > 0, betainc(self.successes, self.failures + 1, targets[:, None]), 1.0)
        p_values[targets == 0] = 0
        levels = np.full(len(self.thresholds), self.level)
        # Wiens's (2003) fallback: a candidate that passes hands its level on. That needs thresholds from other rows.
        for at in range(1, len(levels)):
            if self.is_split and p_values[:, at - 1].max() <= levels[at - 1]:
                levels[at] += levels[at - 1]
        return p_values <= levels

    def lower_bounds(self) -> np.ndarray:
        """Clopper–Pearson bounds on accuracy."""
        return np.nan_to_num(betaincinv(self.successes, self.failures + 1, self.level))


def find_candidates(
    evidence: Evidence, coverages: options.Numbers | None, review: float | None, delta: float
) -> Candidates:
    """Place the thresholds and count the rows above each."""
    samples, size = _in_order(evidence.samples), len(evidence.group_names)
    steps = min(200, max(10, round(math.sqrt(samples.size) / 2)))
    grid = np.unique(options.check_coverages(np.arange(1, steps + 1) / steps if coverages is None else coverages, size))
    most_dropped = samples.size
    if review is not None:
        delta /= 2  # half for the budget, and half for the accuracy
        most_dropped = review_budget(evidence, review, delta)(samples.group[::-1])
        if coverages is None:  # a candidate also drops the row at its own coverage
            grid = np.unique([*grid, 1 - max(0, most_dropped - 1) / max(samples.size, 1)])

    # With no row set aside, the rows above an order statistic are still an independent sample given that statistic.
    units = samples.size if samples.cluster is None else len(np.unique(samples.cluster))
    is_split = review is None and len(grid) > 1 and units >= 2 * _LEAST_SET_ASIDE
    is_aside = _set_aside(samples, units) if is_split else np.zeros(samples.size, dtype=bool)
    placing = samples.confidence[is_aside] if is_split else samples.confidence
    thresholds = _thresholds(evidence, samples, placing, np.append(grid, 1))
    is_affordable = samples.size - _count_kept(samples.confidence, thresholds) <= most_dropped
    is_affordable[-1] = not is_affordable[:-1].any()  # full coverage stands in if no candidate is within the budget
    thresholds = thresholds[is_affordable]

    tables = []
    for places in [*samples.of_groups(size), *places_of(samples.target, evidence.rule.classes)]:
        kept, correct, _ = _count(samples, places, thresholds)
        tested, tested_correct, effective = _count(samples, places[~is_aside[places]], thresholds)
        successes = effective * tested_correct / np.maximum(tested, 1)
        tables.append(([len(places)], kept, correct, successes, effective - successes))
    coverage = _count_kept(samples.confidence, thresholds) / max(samples.size, 1)
    total, kept, correct, successes, failures = map(np.array, zip(*tables, strict=True))
    return Candidates(
        thresholds, coverage, total, kept, correct, successes, failures, delta / len(thresholds), is_split
    )


def _outcomes(samples: Samples) -> list[np.ndarray]:
    """The columns that tell rows of equal confidence apart."""
    members = [] if samples.members is None else list(samples.members.T)
    return [samples.target, samples.is_correct, *members, samples.group]


def _in_order(samples: Samples) -> Samples:
    """By falling confidence, in an order that does not depend on the order of arrival."""
    return samples.take(np.lexsort([*_outcomes(samples), -samples.confidence]))


def _set_aside(samples: Samples, units: int) -> np.ndarray:
    """Which of the ordered rows place the thresholds, and so may not test them. Clusters go whole."""
    outcomes = np.stack(_outcomes(samples), 1).astype("<i4")
    unit = np.arange(samples.size)
    if samples.cluster is not None:
        is_new = (outcomes[1:] != outcomes[:-1]).any(1) | (samples.confidence[1:] != samples.confidence[:-1])
        rank = np.append(0, is_new.cumsum()).astype(">i8")  # equal rows share one, and the bytes sort as numbers do
        contents = [rank[places].tobytes() for places in places_of(samples.cluster, units)]
        unit = np.argsort(sorted(range(units), key=contents.__getitem__))[samples.cluster]
    # A fixed seed would always set aside the same ranks, and the tested rows would be no random sample.
    seed = int.from_bytes(hashlib.sha256(outcomes.tobytes()).digest(), "big")
    wanted = max(_LEAST_SET_ASIDE, round(_SHARE_SET_ASIDE * units))
    return (np.random.RandomState(seed % 2**32).permutation(units) < wanted)[unit]


def _thresholds(evidence: Evidence, samples: Samples, placing: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For each coverage, a threshold just above that quantile of the falling confidences ``placing``."""
    kind = evidence.rule.confidence
    thresholds = np.full(len(grid), 0.0 if kind == "softmax_response" else -np.inf, dtype=samples.confidence.dtype)
    if len(placing):
        pivots = placing[np.ceil(grid[grid < 1] * len(placing) - 1e-9).astype(int).clip(1) - 1]
        # Of a user's own confidence, only the order is known to mean anything.
        thresholds[grid < 1] = cuts_above(samples.confidence[::-1], pivots, 0.0 if kind == "own" else NOISE)
    return thresholds


def _count_kept(falling: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(falling) - np.searchsorted(falling[::-1], thresholds)


def _count(samples: Samples, places: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each threshold: how many of these rows are kept, how many of those are correct, and their effective size."""
    kept = _count_kept(samples.confidence[places], thresholds)
    return kept, np.append(0, samples.is_correct[places].cumsum())[kept], samples.effective_sizes(places)[kept]
