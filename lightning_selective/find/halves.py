"""Proposing groups on one half of the rows, and testing them on the other."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats

from lightning_selective.certify.calibration import Samples
from lightning_selective.find.columns import Column

_MOST_PROPOSALS = 10
_SHORTLIST = 200  # For each class.
_FEWEST_ERRORS = 3
_CHUNK = 2**14

Place = tuple[int, int]
"""A column, and one of its conditions."""


class Proposal(NamedTuple):
    """A class and one or two conditions, which may describe a failing group."""

    score: float
    label: int
    places: tuple[Place, ...]

    def members(self, columns: Sequence[Column], rows: Samples) -> np.ndarray:
        """Which rows are of the class and meet the conditions."""
        inside = rows.target == self.label
        for at, condition in self.places:
            inside &= columns[at].meets[condition][columns[at].bins[rows.table_row]]
        return inside


def propose(columns: Sequence[Column], rows: Samples) -> list[Proposal]:
    """The best conditions and pairs of them, among kept ``rows``, leaving out those that repeat a better one."""
    places = [(at, each) for at, column in enumerate(columns) for each in range(len(column.conditions))]
    meets = linalg.block_diag(*(column.meets for column in columns)).astype(np.float64)
    first, second = np.triu_indices(len(places))  # a condition paired with itself stands alone
    found = []
    for label in np.flatnonzero(np.bincount(rows.target[~rows.is_correct]) >= _FEWEST_ERRORS).tolist():
        own = rows.target == label
        wrong, right = (
            (meets @ _pairs_of_bins(columns, rows.table_row[own & which]) @ meets.T)[first, second]
            for which in (~rows.is_correct, rows.is_correct)
        )
        scores = g_statistic(wrong, wrong + right, int((own & ~rows.is_correct).sum()), int(own.sum()))
        scores -= pair_penalty(columns) * (first != second)
        best = np.argpartition(-scores, min(_SHORTLIST, len(scores) - 1))[:_SHORTLIST]
        for at in {*best.tolist(), *np.flatnonzero((first == second) & (scores > 4)).tolist()}:
            if scores[at] > 0:
                pair = sorted({places[first[at]], places[second[at]]})
                found.append(Proposal(scores[at], label, tuple(pair)))
    return without_repeats(found, columns, rows.take(~rows.is_correct), _MOST_PROPOSALS)


def pair_penalty(columns: Sequence[Column]) -> float:
    """What the best second condition adds to the G statistic by chance alone."""
    return 2 * math.log(sum(len(column.conditions) for column in columns))


def _pairs_of_bins(columns: Sequence[Column], table_rows: np.ndarray) -> np.ndarray:
    """How many of these rows are in each two bins."""
    starts = np.cumsum([0, *(column.meets.shape[1] for column in columns)])
    counts = np.zeros((starts[-1], starts[-1]))
    for begin in range(0, len(table_rows), _CHUNK):
        chunk = table_rows[begin : begin + _CHUNK]
        one_hot = np.zeros((len(chunk), starts[-1]), dtype=np.float32)
        bins = np.stack([column.bins[chunk] for column in columns], 1) + starts[:-1]
        np.put_along_axis(one_hot, bins, 1, 1)
        counts += one_hot.T @ one_hot
    return counts


def g_statistic(wrong: np.ndarray, rows: np.ndarray, all_wrong: int, all_rows: int) -> np.ndarray:
    """Of a group's errors against the rest's, and 0 where it has no more than its share."""

    def likelihood(errors: np.ndarray | int, size: np.ndarray | int) -> np.ndarray:
        return special.xlogy(errors, errors) + special.xlogy(size - errors, size - errors) - special.xlogy(size, size)

    scores = np.zeros(len(wrong))
    is_worse = wrong * all_rows > rows * all_wrong
    wrong, rows = wrong[is_worse], rows[is_worse]
    split = likelihood(wrong, rows) + likelihood(all_wrong - wrong, all_rows - rows)
    scores[is_worse] = 2 * (split - likelihood(all_wrong, all_rows))
    return scores


def without_repeats(
    proposals: Iterable[Proposal], columns: Sequence[Column], errors: Samples, most: int
) -> list[Proposal]:
    """The best proposals whose ``errors`` are not mostly covered by earlier ones, and which do not just widen one."""
    chosen: dict[Proposal, np.ndarray] = {}
    covered = np.zeros(errors.size, dtype=bool)
    for proposal in sorted(proposals, reverse=True):
        inside, keys = proposal.members(columns, errors), {at for at, _ in proposal.places}
        related = (own for better, own in chosen.items() if keys & {at for at, _ in better.places})
        widens = any(2 * (own & inside).sum() > own.sum() for own in related)
        if 2 * (inside & covered).sum() < inside.sum() and not widens:
            chosen[proposal] = inside
            covered |= inside
        if len(chosen) == most:
            break
    return list(chosen)


def design_effect(rows: Samples, terms: np.ndarray) -> float:
    """How many times larger the variance of a sum of centred ``terms`` is, because rows of one cluster are alike."""
    assert rows.cluster is not None
    clustered = np.square(np.bincount(rows.cluster, terms)).sum()
    return max(1.0, float(clustered / max(np.square(terms).sum(), 1e-12)))


def fisher_test(inside: np.ndarray, rows: Samples) -> tuple[float, float]:
    """Test whether the ``rows`` that are ``inside`` are wrong more often. Return the p-value and the design effect."""
    if not (inside & ~rows.is_correct).any():
        return 1.0, 1.0
    effect = design_effect(rows, (inside - inside.mean()) * (rows.is_correct - rows.is_correct.mean()))
    counts = np.bincount(2 * inside + ~rows.is_correct, minlength=4).reshape(2, 2)
    return float(stats.fisher_exact(np.rint(counts / effect), "greater").pvalue), effect
