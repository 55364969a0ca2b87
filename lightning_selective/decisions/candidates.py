"""The thresholds that a certificate chooses from, and the exact tests of each."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betainc, betaincinv
from torch import Tensor

from lightning_selective.decisions.cuts import NOISE, Size, cuts_above
from lightning_selective.decisions.evidence import Evidence
from lightning_selective.decisions.obstacles import Trials
from lightning_selective.functional import options
from lightning_selective.functional.clusters import Moments, cluster_moments
from lightning_selective.functional.counting import find_thresholds
from lightning_selective.functional.ranking import ExactRows
from lightning_selective.functional.rows import Rows, first_slot


class Candidates(NamedTuple):
    """The counts have a column for each threshold, and a row for each group, for all the rows, and for each class."""

    grid: tuple[float, ...]
    thresholds: Tensor
    possible: np.ndarray
    """Whether the threshold keeps any row, and is within any budget for review."""
    level: float
    """The chance of error that each may spend."""
    names: list[str]
    num_groups: int
    total: np.ndarray
    """The wrong and the correct rows at full coverage."""
    kept: np.ndarray
    correct: np.ndarray
    effective: np.ndarray
    """The independent observations that the kept rows make."""

    def _outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        successes = self.effective * self.correct / np.maximum(self.kept, 1)
        return successes[rows], (self.effective - successes)[rows]

    def trials(self, targets: np.ndarray, least_kept: float) -> Trials:
        """The binomial test of each row that has a target above 0."""
        bound = np.flatnonzero(targets)
        successes, failures = self._outcomes(bound)
        tail = betainc(successes, failures + 1, targets[bound, None])
        return Trials(
            names=[self.names[row] for row in bound],
            is_class=bound > self.num_groups,
            target=targets[bound, None],
            total=self.total[bound],
            kept=(self.kept * self.possible)[bound],
            correct=(self.correct * self.possible)[bound],
            roomy=(self.kept >= least_kept * self.total.sum(1)[:, None] * (1 - 1e-12))[bound],
            p_values=np.where((self.correct[bound] > 0) & self.possible, tail, 1.0),
            level=self.level,
        )

    def lowest_bounds(self, groups: np.ndarray) -> np.ndarray:
        """For each threshold, the lowest of these groups' Clopper–Pearson bounds."""
        successes, failures = self._outcomes(groups)
        return np.nan_to_num(betaincinv(successes, failures + 1, self.level)).min(0)


def find_candidates(
    evidence: Evidence, coverages: options.Numbers | None, review: float | None, delta: float
) -> Candidates:
    ranking, size = evidence.ranking, len(evidence.group_names)
    rows = int(ranking.total[-1].sum())
    most_dropped = rows
    if review is not None:
        delta /= 2  # half for the budget, and half for the accuracy
        most_dropped = max(0, Size.of(rows, evidence.counted_clusters()).safe_rank(review, delta) - 1)
    least = 1 - max(0, most_dropped - 1) / max(rows, 1)  # a candidate also drops the row at its own coverage
    if coverages is None:
        steps = min(200, max(10, round(math.sqrt(rows) / 2)))
        coverages = [*(np.arange(steps, 0, -1) / steps), *([] if review is None else [least])]
    grid = {each for each in options.check_coverages(coverages, size) if review is None or each >= least}
    ordered = tuple(sorted(grid or {1.0}, reverse=True))
    thresholds, possible = _thresholds(evidence, ordered)
    parts = [_counts(ranking, thresholds), _counts(_by_class(evidence), thresholds)]
    total, kept, correct, effective = (np.concatenate(pair)[:-1] for pair in zip(*parts, strict=True))
    return Candidates(
        grid=ordered,
        thresholds=thresholds,
        possible=possible & (rows - kept[size] <= most_dropped),
        level=delta / len(ordered),
        names=[*evidence.group_names, "all rows", *(f"class {label}" for label in range(evidence.rule.classes))],
        num_groups=size,
        total=total,
        kept=kept,
        correct=correct,
        effective=effective,
    )


def _thresholds(evidence: Evidence, grid: tuple[float, ...]) -> tuple[Tensor, np.ndarray]:
    """The thresholds, and which of them keep any row.

    Each keeps the rows above an order statistic. Given that statistic, those rows are an independent sample of what
    the candidate keeps in deployment, so the tests hold although the data placed it.
    """
    ranking, kind = evidence.ranking, evidence.rule.confidence
    pivots = find_thresholds(ranking, grid, None).cpu().nan_to_num(0.0, torch.inf, -torch.inf)
    scores = torch.from_numpy(np.sort(ranking.rows.confidence.cpu().numpy()))
    # Of a user's own confidence, only the order is known to mean anything.
    thresholds, dropped = cuts_above(scores, pivots, 0.0 if kind == "own" else NOISE)
    possible = (dropped < len(scores)).numpy()
    if grid[0] == 1:
        thresholds[0], possible[0] = 0.0 if kind == "softmax_response" else -torch.inf, True
    return thresholds.to(ranking.total.device), possible


def _by_class(evidence: Evidence) -> ExactRows:
    """The same rows, with their true classes as the groups."""
    rows, classes = evidence.ranking.rows, evidence.rule.classes
    cell = torch.where(evidence.is_counted, 4 * evidence.true_class + (rows.cell & 1), first_slot(classes))
    return ExactRows(Rows(rows.confidence, cell, None, rows.clusters), classes)


def _counts(ranking: ExactRows, thresholds: Tensor) -> tuple[np.ndarray, ...]:
    """Each group's totals, kept rows, kept correct rows, and the independent observations that the kept rows make."""
    outcomes = ranking.kept(thresholds).sum(1).cpu().numpy()
    kept = outcomes.sum(1)
    effective = kept.astype(np.float64)
    if ranking.rows.clusters is not None:
        # This assumes the worst, that a cluster's rows are all right or all wrong, and so estimates nothing.
        squares = Moments(*cluster_moments(ranking, thresholds).cpu()).squared_sizes[:, :-1].numpy()
        effective = effective**2 / np.maximum(squares, 1)
    return ranking.total.sum(1).cpu().numpy(), kept, outcomes[:, 1], effective
