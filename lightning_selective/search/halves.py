"""Proposing groups on one half of the rows, and testing them on the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats

from lightning_selective.search.columns import Column

_PROPOSALS, _PER_CLASS, _FEWEST_ERRORS, _CHUNK = 10, 200, 3, 2**14

Place = tuple[int, int]
"""A column, and one of its conditions."""


class Rows(NamedTuple):
    """The counted rows. Each field is ``[N]``."""

    table_row: np.ndarray
    unit: np.ndarray
    """The cluster, or else the row of the table, numbered from 0."""
    label: np.ndarray
    wrong: np.ndarray
    kept: np.ndarray
    confidence: np.ndarray

    def take(self, chosen: np.ndarray) -> "Rows":
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Rows(*(column[places] for column in self))


class Proposal(NamedTuple):
    score: float
    label: int
    places: tuple[Place, ...]

    def meets(self, columns: Sequence[Column], rows: Rows) -> np.ndarray:
        """Which rows meet the conditions, whatever their class."""
        each = (columns[at].meets[condition][columns[at].bins[rows.table_row]] for at, condition in self.places)
        return np.logical_and.reduce(list(each))

    def members(self, columns: Sequence[Column], rows: Rows) -> np.ndarray:
        return self.meets(columns, rows) & (rows.label == self.label)


class Outcome(NamedTuple):
    p_value: float
    rows: int
    wrong: int
    other_rows: int
    other_wrong: int
    design_effect: float


def in_first_half(ids: np.ndarray, seed: int) -> np.ndarray:
    """A coin for each id, which no order of arrival can change."""
    with np.errstate(over="ignore"):  # SplitMix64
        mixed = (ids.astype(np.uint64) + np.random.default_rng(seed).integers(2**63, dtype=np.uint64)) * np.uint64(
            0x9E3779B97F4A7C15
        )
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed >> np.uint64(63) == 0


def propose(columns: Sequence[Column], rows: Rows) -> list[Proposal]:
    """The best conditions and pairs of them, among kept ``rows``, leaving out those that repeat a better one."""
    places = [(at, each) for at, column in enumerate(columns) for each in range(len(column.conditions))]
    meets = linalg.block_diag(*(column.meets for column in columns)).astype(np.float64)
    first, second = np.triu_indices(len(places))  # a condition paired with itself stands alone
    found = []
    for label in np.flatnonzero(np.bincount(rows.label[rows.wrong]) >= _FEWEST_ERRORS).tolist():
        own = rows.label == label
        wrong, right = (
            (meets @ _pairs_of_bins(columns, rows.table_row[own & which]) @ meets.T)[first, second]
            for which in (rows.wrong, ~rows.wrong)
        )
        scores = g_statistic(wrong, wrong + right, int((own & rows.wrong).sum()), int(own.sum()))
        scores -= pair_penalty(columns) * (first != second)
        best = np.argpartition(-scores, min(_PER_CLASS, len(scores) - 1))[:_PER_CLASS]
        for at in {*best.tolist(), *np.flatnonzero((first == second) & (scores > 4)).tolist()}:
            if scores[at] > 0:
                found.append(Proposal(float(scores[at]), label, tuple(sorted({places[first[at]], places[second[at]]}))))
    return without_repeats(sorted(found, reverse=True), columns, rows.take(rows.wrong), _PROPOSALS)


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


def without_repeats(ranked: Sequence[Proposal], columns: Sequence[Column], errors: Rows, most: int) -> list[Proposal]:
    """The first proposals whose ``errors`` are not mostly covered by earlier ones, and which do not just widen one."""
    chosen: dict[Proposal, np.ndarray] = {}
    covered = np.zeros(len(errors.label), dtype=bool)
    for proposal in ranked:
        inside, keys = proposal.members(columns, errors), {at for at, _ in proposal.places}
        related = (own for better, own in chosen.items() if keys & {at for at, _ in better.places})
        if 2 * (inside & covered).sum() < inside.sum() and all(
            2 * (own & inside).sum() <= own.sum() for own in related
        ):
            chosen[proposal] = inside
            covered |= inside
        if len(chosen) == most:
            break
    return list(chosen)


def run_test(proposal: Proposal, columns: Sequence[Column], rows: Rows, has_clusters: bool) -> Outcome:
    """Fisher's exact test among the class's kept ``rows``, on counts that are deflated for clusters."""
    rows = rows.take(rows.label == proposal.label)
    inside, effect = proposal.members(columns, rows), 1.0
    if has_clusters and len(inside):
        terms = (inside - inside.mean()) * (rows.wrong - rows.wrong.mean())
        effect = max(1.0, float((np.bincount(rows.unit, terms) ** 2).sum() / max((terms**2).sum(), 1e-12)))
    right, wrong, other_right, other_wrong = np.bincount(2 * ~inside + rows.wrong, minlength=4).tolist()
    counts = np.rint(np.array([wrong, right, other_wrong, other_right]) / effect).astype(np.int64)
    p_value = stats.hypergeom.sf(counts[0] - 1, counts.sum(), counts[::2].sum(), counts[:2].sum()) if counts[0] else 1.0
    return Outcome(float(p_value), right + wrong, wrong, other_right + other_wrong, other_wrong, effect)
