"""The search for a triage rule's two thresholds. docs/triage.md has the method.

A row's score is its softmax response, with a minus sign if class 0 is predicted, so it rises with the probability of
class 1. The limit on false alarms is the mirror image of the limit on missed cases: the same search on negated scores.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from lightning_selective.decisions.cuts import Size, cuts_above
from lightning_selective.decisions.evidence import Evidence
from lightning_selective.functional.rows import in_group


class Cases(NamedTuple):
    """The positives of one group, or its negatives with their scores negated."""

    scores: np.ndarray
    """Sorted, so the cases that are most easily decided wrongly come first."""
    size: Size

    def pivot(self, limit: float, level: float) -> float:
        """The score that a threshold must stay under."""
        rank = self.size.safe_rank(limit, level)
        return float(self.scores[rank - 1]) if rank else -math.inf


class Side(NamedTuple):
    """The rows as the limit on missed cases sees them, or mirrored for that on false alarms."""

    scores: np.ndarray
    """Of all the rows, sorted."""
    cases: list[Cases]
    """Of all the rows, then of each group."""
    bound: list[int]
    """The places in ``cases`` of the groups that the limit holds for."""

    def tightest(self, limit: float, level: float) -> int:
        """The place of the group that sets the threshold."""
        return min(self.bound, key=lambda at: (self.cases[at].pivot(limit, level), self.cases[at].size.effective))

    def cut(self, limit: float, level: float) -> float:
        return self.cut_below(self.cases[self.tightest(limit, level)].pivot(limit, level))

    def cut_below(self, pivot: float) -> float:
        """A threshold between the rows that tie with ``pivot`` and the next one down, or −inf if there is none."""
        if not len(self.scores):
            return -math.inf
        mirrored = torch.from_numpy(-self.scores[::-1].astype(np.float64))
        cut, not_below = cuts_above(mirrored, mirrored.new_tensor([-pivot]))
        if not_below == len(mirrored):
            return -math.inf
        return float(self.scores.dtype.type(-float(cut)))  # as it will be when it is compared with such scores

    def end_of_review(self, start: float, rank: int) -> float:
        """The threshold before the ``rank``-th row from ``start`` up, and before its ties."""
        first = int(np.searchsorted(self.scores, start))
        if not rank:
            return start
        if first + rank > len(self.scores):
            return math.inf
        return max(start, self.cut_below(float(self.scores[first + rank - 1])))


class Sample(NamedTuple):
    """The counted rows of a binary task."""

    positives: Side
    negatives: Side
    size: Size
    ungrouped: int
    """How many rows are in no group."""
    is_crossed: bool
    """Whether each group holds one class only, and so has only one of the two limits."""

    def band(self, limits: Mapping[str, float], level: float) -> tuple[float, float]:
        """The scores below which a row is cleared, and above which it is flagged."""
        if "review" not in limits:
            low, high = self.positives.cut(limits["missed"], level), -self.negatives.cut(limits["false_alarms"], level)
            if low <= high:
                return low, high
            middle = max(high, self.positives.cut_below((low + high) / 2))  # any threshold between them meets both
            return middle, middle
        rank = self.size.safe_rank(limits["review"], level)
        if "missed" in limits:
            low = self.positives.cut(limits["missed"], level)
            return low, self.positives.end_of_review(low, rank)
        mirrored_high = self.negatives.cut(limits["false_alarms"], level)
        return -self.negatives.end_of_review(mirrored_high, rank), -mirrored_high


def read_sample(evidence: Evidence) -> Sample:
    rows, counted = evidence.ranking.rows, evidence.is_counted
    cell, confidence = rows.cell[counted].cpu().numpy(), rows.confidence[counted].cpu().numpy()
    is_positive, is_correct = (cell & 2) > 0, (cell & 1) > 0
    score = np.where(is_positive == is_correct, confidence, -confidence)
    clusters = evidence.counted_clusters()
    members = _rows_of_groups(evidence)
    is_grouped = np.zeros(len(score), dtype=bool)
    for own in members:
        is_grouped[own] = True
    classes = _classes_of_groups(evidence)

    def side(label: int, signed: np.ndarray) -> Side:
        cases = []
        for own in (np.arange(len(score)), *members):
            own = own[is_positive[own] == label]
            cases.append(Cases(np.sort(signed[own]), Size.of(len(own), None if clusters is None else clusters[own])))
        bound = [1 + at for at, held in enumerate(classes) if held in (None, label) and at not in evidence.exempt]
        return Side(np.sort(signed), cases, bound)

    return Sample(
        positives=side(1, score),
        negatives=side(0, -score),
        size=Size.of(len(score), clusters),
        ungrouped=int((~is_grouped).sum()),
        is_crossed=any(held is not None for held in classes),
    )


def _rows_of_groups(evidence: Evidence) -> list[np.ndarray]:
    """For each group, the places of its rows among those that are counted."""
    rows, counted, size = evidence.ranking.rows, evidence.is_counted, evidence.ranking.num_groups
    group = (rows.cell[counted] >> 2).cpu().numpy()
    if rows.members is None:
        order = np.argsort(group, kind="stable")
        return np.split(order, np.searchsorted(group[order], np.arange(1, size + 1)))[:size]
    members = rows.members[counted].cpu()
    return [np.flatnonzero(in_group(members, at).numpy() | (group == at)) for at in range(size)]


def _classes_of_groups(evidence: Evidence) -> list[int | None]:
    """The only class that each group can hold, or None if it may hold both."""
    size = evidence.ranking.num_groups
    if evidence.is_crossed:
        return [2 * at // size for at in range(size)]
    has_class = evidence.ranking.total[:-1].sum(2).cpu().numpy() > 0
    # Ids such as 2 * label + attribute cross the groups without saying so. One group without positives does not.
    if has_class.all(1).any() or not has_class.any(0).all():
        return [None] * size
    return [int(has.argmax()) if has.any() else None for has in has_class]
