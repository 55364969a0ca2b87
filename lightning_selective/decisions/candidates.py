"""The thresholds that a certificate chooses from, and the exact tests of each. docs/decisions.md has the method."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betainc, betaincinv

from lightning_selective.decisions.cuts import NOISE, cuts_above, review_budget
from lightning_selective.decisions.evidence import Evidence, Samples, places_of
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

    def p_values(self, targets: np.ndarray) -> np.ndarray:
        """Of the binomial test that accuracy exceeds each row's target. A row whose target is 0 passes."""
        tail = np.where(self.successes > 0, betainc(self.successes, self.failures + 1, targets[:, None]), 1.0)
        return tail * (targets[:, None] > 0)

    def lower_bounds(self, level: float) -> np.ndarray:
        """Clopper–Pearson bounds on accuracy."""
        return np.nan_to_num(betaincinv(self.successes, self.failures + 1, level))


def fallback_levels(p_values: np.ndarray, delta: float) -> np.ndarray:
    """Wiens's (2003) levels: each test has an equal share of ``delta``, and one that passes hands on what it had.

    Examples:
        >>> fallback_levels(np.array([0.0, 0.15, 0.9, 0.0]), 0.4).round(1).tolist()
        [0.1, 0.2, 0.3, 0.1]
    """
    levels = np.full(len(p_values), delta / len(p_values))
    for at in range(1, len(levels)):
        if p_values[at - 1] <= levels[at - 1]:
            levels[at] += levels[at - 1]
    return levels


def find_candidates(
    evidence: Evidence, coverages: options.Numbers | None, review: float | None, delta: float
) -> Candidates:
    """Place the thresholds and count the rows above each. With ``review``, ``delta`` is spent on that limit."""
    samples, size = _in_order(evidence.samples), len(evidence.group_names)
    steps = min(200, max(10, round(math.sqrt(samples.size) / 2)))
    grid = np.unique(options.check_coverages(np.arange(1, steps + 1) / steps if coverages is None else coverages, size))
    is_tested = np.ones(samples.size, dtype=bool)
    if review is None:
        if grid[0] < 1 and samples.size:
            is_tested = ~_set_aside(samples)
        thresholds = _thresholds(evidence, samples, samples.confidence[~is_tested], grid)
    else:
        # The rows above an order statistic are an independent sample given that statistic, so none is set aside.
        most_dropped = review_budget(evidence, review, delta)(samples.group[::-1])
        least = 1 - max(0, most_dropped - 1) / max(samples.size, 1)  # a candidate also drops the row at its coverage
        grid = np.unique([*grid, least]) if coverages is None else grid
        thresholds = _thresholds(evidence, samples, samples.confidence, grid)
        thresholds = thresholds[samples.size - _count_kept(samples.confidence, thresholds) <= most_dropped]
        if not len(thresholds):
            thresholds = _thresholds(evidence, samples, samples.confidence, np.ones(1))

    tables = []
    for places in [*samples.of_groups(size), *places_of(samples.target, evidence.rule.classes)]:
        kept, correct, _ = _count(samples, places, thresholds)
        tested, tested_correct, effective = _count(samples, places[is_tested[places]], thresholds)
        successes = effective * tested_correct / np.maximum(tested, 1)
        tables.append(([len(places)], kept, correct, successes, effective - successes))
    coverage = _count_kept(samples.confidence, thresholds) / max(samples.size, 1)
    return Candidates(thresholds, coverage, *map(np.array, zip(*tables, strict=True)))


def _outcomes(samples: Samples) -> list[np.ndarray]:
    """The columns that tell rows of equal confidence apart."""
    members = [] if samples.members is None else samples.members.T
    return [samples.target, samples.is_correct, *members, samples.group]


def _in_order(samples: Samples) -> Samples:
    """By falling confidence, in an order that does not depend on the order of arrival."""
    return samples.take(np.lexsort([*_outcomes(samples), -samples.confidence]))


def _set_aside(samples: Samples) -> np.ndarray:
    """Which of the ordered rows place the thresholds, and so may not test them. Clusters go whole."""
    outcomes = np.stack(_outcomes(samples), 1).astype("<i4")
    unit = np.arange(samples.size)
    if samples.cluster is not None:
        is_new = (outcomes[1:] != outcomes[:-1]).any(1) | (samples.confidence[1:] != samples.confidence[:-1])
        rank = np.append(0, is_new.cumsum()).astype(">i8")  # equal rows share one, and the bytes sort as numbers do
        contents = [rank[places].tobytes() for places in places_of(samples.cluster, samples.cluster.max() + 1)]
        unit = np.argsort(sorted(range(len(contents)), key=contents.__getitem__))[samples.cluster]
    units = unit.max() + 1
    # A fixed seed would always set aside the same ranks, and the tested rows would be no random sample.
    seed = int.from_bytes(hashlib.sha256(outcomes.tobytes()).digest(), "big")
    wanted = min(max(_LEAST_SET_ASIDE, round(_SHARE_SET_ASIDE * units)), math.ceil(units / 2))
    return (np.random.RandomState(seed % 2**32).permutation(units) < wanted)[unit]


def _thresholds(evidence: Evidence, samples: Samples, placing: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For each coverage, a threshold just above that quantile of the falling confidences ``placing``."""
    kind = evidence.rule.confidence
    thresholds = np.full(len(grid), 0.0 if kind == "softmax_response" else -np.inf, dtype=samples.confidence.dtype)
    if len(placing):
        pivots = placing[np.ceil(grid[grid < 1] * len(placing) - 1e-9).astype(int).clip(1) - 1]
        scores = torch.from_numpy(samples.confidence[::-1].copy())
        # Of a user's own confidence, only the order is known to mean anything.
        cuts, dropped = cuts_above(scores, torch.from_numpy(pivots), 0.0 if kind == "own" else NOISE)
        thresholds[grid < 1] = np.where(dropped < len(scores), cuts, np.nan)  # NaN keeps no row
    return thresholds


def _count_kept(falling: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(falling) - np.searchsorted(falling[::-1], thresholds)


def _count(samples: Samples, places: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each threshold: how many of these rows are kept, how many of those are correct, and their effective size."""
    kept = _count_kept(samples.confidence[places], thresholds)
    return kept, np.append(0, samples.is_correct[places].cumsum())[kept], samples.effective_sizes(places)[kept]
