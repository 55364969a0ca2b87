"""The search for a triage rule's two thresholds. docs/triage.md has the method.

A row's score is its softmax response, with a minus sign if class 0 is predicted, so it rises with the probability of
class 1. The limit on false alarms is the mirror image of the limit on missed cases: the same search on negated scores.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from lightning_selective.certify.calibration import Evidence
from lightning_selective.certify.thresholds import cuts_above, safe_rank


class Cases(NamedTuple):
    """The positives of one group, or its negatives with their scores negated."""

    scores: np.ndarray
    """Sorted, so the cases that are most easily decided wrongly come first."""
    effective: float

    def pivot(self, limit: float, level: float) -> float:
        """The score that a threshold must stay under."""
        rank = safe_rank(len(self.scores), self.effective, limit, level)
        return float(self.scores[rank - 1]) if rank else -math.inf


class Side(NamedTuple):
    """The rows as the limit on missed cases sees them, or mirrored for that on false alarms."""

    scores: np.ndarray
    """Of all the rows, sorted."""
    groups: np.ndarray
    """Of the rows in that order."""
    cases: list[Cases]
    """Of all the rows, then of each group."""
    bound: list[int]
    """The places in ``cases`` of the groups that the limit holds for."""

    def tightest(self, limit: float, level: float) -> int:
        """The place of the group that sets the threshold."""
        return min(self.bound, key=lambda at: (self.cases[at].pivot(limit, level), self.cases[at].effective))

    def cut(self, limit: float, level: float) -> float:
        return self.cut_below(self.cases[self.tightest(limit, level)].pivot(limit, level))

    def cut_below(self, pivot: float) -> float:
        """A threshold between the rows that tie with ``pivot`` and the next one down, or −inf if there is none."""
        if not len(self.scores):
            return -math.inf
        cut = -cuts_above(-self.scores[::-1].astype(np.float64), np.array([-pivot]))
        # Rounded as it will be when it is compared with such scores.
        return float(np.fmax(cut, -math.inf).astype(self.scores.dtype)[0])

    def end_of_review(self, start: float, budget: Callable[[np.ndarray], int]) -> float:
        """The highest threshold that keeps the rows from ``start`` up to it within the budget."""
        first = int(np.searchsorted(self.scores, start))
        reviewed = budget(self.groups[first:])
        if not reviewed:
            return start
        if first + reviewed == len(self.scores):
            return math.inf
        return max(start, self.cut_below(float(self.scores[first + reviewed])))


class Search(NamedTuple):
    """Both sides of a binary task. Each limit may fail with the chance ``level``."""

    positives: Side
    negatives: Side
    level: float
    budget: Callable[[np.ndarray], int]
    """See `review_budget`."""

    def band(self, limits: Mapping[str, float]) -> tuple[float, float]:
        """The scores below which a row is cleared, and above which it is flagged."""
        if "false_alarms" not in limits:
            low = self.positives.cut(limits["missed"], self.level)
            return low, self.positives.end_of_review(low, self.budget)
        high = -self.negatives.cut(limits["false_alarms"], self.level)
        if "missed" not in limits:
            return -self.negatives.end_of_review(-high, self.budget), high
        low = self.positives.cut(limits["missed"], self.level)
        if low <= high:
            return low, high
        middle = max(high, self.positives.cut_below((low + high) / 2))  # any threshold between them meets both
        return middle, middle


def side_of(evidence: Evidence, label: int) -> Side:
    score = evidence.samples.score * (2 * label - 1)
    order = np.lexsort([evidence.samples.group, score])
    samples, score = evidence.samples.take(order), score[order]
    members = samples.of_groups(len(evidence.group_names))
    cases = []
    for places in (np.arange(samples.size), *members):
        own = places[samples.target[places] == label]
        cases.append(Cases(score[own], samples.effective_sizes(own)[-1]))
    classes = _classes_of_groups(evidence, [samples.target[places] for places in members])
    bound = [1 + at for at, held in enumerate(classes) if held in (None, label) and at not in evidence.exempt]
    return Side(score, samples.group, cases, bound)


def _classes_of_groups(evidence: Evidence, targets: list[np.ndarray]) -> list[int | None]:
    """The only class that each group can hold, or None if it may hold both."""
    size = len(targets)
    if evidence.is_crossed:
        return [2 * at // size for at in range(size)]
    has_class = np.array([np.bincount(target, minlength=2) > 0 for target in targets])
    # Ids such as 2 * label + attribute cross the groups without saying so. One group without positives does not.
    if has_class.all(1).any() or not has_class.any(0).all():
        return [None] * size
    return [int(has.argmax()) if has.any() else None for has in has_class]
