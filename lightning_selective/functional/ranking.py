"""Find the thresholds that give each coverage, and count the rows above them.

The rows stay on their device, where they are counted in integers. Only the small tables of counts come to the CPU.
These are ``[G + 1, 2, 2, ...]``: by group, by whether the target is positive, and by whether the prediction is correct.
The last group is all the rows, each counted once.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_selective.functional.clusters import cluster_moments
from lightning_selective.functional.inputs import NUM_SLOTS, BadValuesError
from lightning_selective.functional.rows import Rows, first_slot, is_member
from lightning_selective.functional.tensors import add_counts, are_many, constant, moved

MAX_BINNED_GROUPS = 1_000
_BUCKETS = 2**16  # many rows are first put into buckets, which spares most of the sorting and searching
_TOTAL_MASS = 2**60  # with weights, rows get whole-number masses that sum to about this, so sums are exact anywhere
_ROUNDING = 1e-11  # 0.07 * 100 is 7.000000000000001, and must still mean 7 rows

Weights = tuple[float, ...] | None
"""Each group's share of the population, or None if every row counts the same."""


class Ranking:
    """The rows of an evaluation, ready to be counted above any threshold.

    Attributes:
        copies: How many rows each entry stands for, if they were counted into bins. Otherwise None.
        device: Where the user's tensors are.
        total: ``[G + 1, 2, 2]``, the counts at full coverage.
        slots: ``[NUM_SLOTS]``, the numbers of ignored and bad rows.
        unassigned: How many rows are not in exactly one group.
    """

    def __init__(self, rows: Rows, num_groups: int, copies: Tensor | None = None) -> None:
        self.rows, self.num_groups, self.copies, self.device = rows, num_groups, copies, rows.cell.device
        counts, self.slots = self._tally(0, 1)
        self.unassigned = int(counts[-1].sum())
        self.total = self._by_group(counts, 0)[..., 0]
        if self.slots.any():  # these rows rise out of the way, as removing them would copy every column
            is_left_out = rows.cell >= first_slot(num_groups)
            self.rows = rows._replace(confidence=rows.confidence.masked_fill(is_left_out, torch.inf))
        self._bucket = _buckets(self.rows.confidence) if are_many(rows.cell) else None

    def _tally(self, column: Tensor | int, width: int) -> tuple[Tensor, Tensor]:
        """Count the rows by their cell and their ``column``. Return the table of the groups, and that of the slots."""
        place, end = torch.add(column, self.rows.cell, alpha=width), first_slot(self.num_groups) * width
        counts = place.bincount(self.copies, end + NUM_SLOTS * width).cpu().long()
        return counts[:end].view(-1, 2, 2, width), counts[end:]

    def _by_group(self, counts: Tensor, column: Tensor | int) -> Tensor:
        """Complete a `_tally`, whose last group is the rows that are not in exactly one."""
        counts[-1] = counts.sum(0)
        members, cell, width = self.rows.members, self.rows.cell, counts.shape[3]
        if members is not None:
            # Place 0 takes the rows that are counted already, or not at all.
            place = ((cell & 3) * width + column + 1) * (cell >> 2 == self.num_groups)
            for group in range(self.num_groups):
                shared = (place * is_member(members, group)).bincount(minlength=4 * width + 1)
                counts[group] += shared[1:].view(2, 2, -1).cpu()
        return counts

    def masses(self, weights: Weights) -> Tensor:
        """Return each row's weight as a whole number. It is 0 for a row that is left out."""
        by_group = self.total.new_ones(self.num_groups + 1)
        if weights is not None:
            if self.unassigned:
                raise BadValuesError(
                    f"`group_weights` needs every row to be in exactly one group, but {self.unassigned:,} of them are "
                    "in none or in several. Leave `group_weights` out."
                )
            by_group = pad(row_mass(self.total[:-1].sum((1, 2)), weights) * _TOTAL_MASS, (0, 1))
        by_cell = pad(by_group.long().repeat_interleave(4), (0, NUM_SLOTS))
        masses = by_cell.to(self.rows.cell.device).index_select(0, self.rows.cell)
        return masses if self.copies is None else masses * self.copies

    def thresholds(self, coverages: Tensor, weights: Weights) -> Tensor:
        """For each of the float64 ``coverages``, return the highest confidence that reaches it. NaN without rows."""
        confidence, masses, total = self.rows.confidence, None, int(self.total[-1].sum())
        if not total:
            return torch.full_like(coverages, torch.nan, dtype=confidence.dtype)
        if weights is not None or self.copies is not None:
            masses = self.masses(weights)
            total = int(masses.sum())
        needed = (coverages * (1 - _ROUNDING) * total).ceil().long()
        found = self._quantiles(masses, (total - needed).to(confidence.device))
        # Full coverage keeps every row, also those of a group whose weight is 0.
        return torch.where(coverages == 1, confidence.min().cpu(), found.cpu())

    def count(self, thresholds: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the rows at or above each threshold, ``[G + 1, 2, 2, T]``, and with clusters their moments there."""
        ascending, points = thresholds.sort().values, len(thresholds) + 1
        first_point = self._first_points(ascending)
        asked = _count_above(thresholds, ascending)
        kept = self._by_group(self._tally(first_point, points)[0], first_point).cumsum_(3).index_select(3, asked)
        if self.rows.clusters is None:
            return kept, None
        moments = cluster_moments(moved(self.rows, "cpu"), first_point.cpu().numpy(), self.num_groups, points)
        return kept, moments[..., asked]

    def _quantiles(self, masses: Tensor | None, budgets: Tensor) -> Tensor:
        """For each budget, return the lowest confidence at which the rows up to it weigh more than the budget.

        Without ``masses``, each row weighs 1.
        """
        confidence, bucket = self.rows.confidence, self._bucket
        if masses is None:  # NumPy sorts values many times faster than torch
            ascending = torch.from_numpy(np.sort(confidence.numpy())) if confidence.is_cpu else confidence.sort().values
            return ascending[budgets]
        if bucket is not None:  # sort only the buckets in which a budget runs out
            weight = masses.new_zeros(_BUCKETS).index_add_(0, bucket, masses)
            found = torch.searchsorted(weight.cumsum(0), budgets, right=True)
            is_wanted = found.bincount(minlength=_BUCKETS) > 0
            rows = np.flatnonzero(is_wanted.index_select(0, bucket))
            budgets = budgets - weight.masked_fill(is_wanted, 0).cumsum(0)[found]
            confidence, masses = confidence[rows], masses[rows]
        order = torch.from_numpy(confidence.numpy().argsort()) if confidence.is_cpu else confidence.argsort()
        return confidence[order[torch.searchsorted(masses[order].cumsum(0), budgets, right=True)]]

    def _first_points(self, ascending: Tensor) -> Tensor:
        """Return the first point that keeps each row. The points run from the highest threshold down."""
        if self._bucket is None:
            return _count_above(self.rows.confidence, ascending)
        # In a bucket with at most one threshold, one comparison settles it. Only the rest need a search.
        place = _buckets(ascending).long()
        held, only = place.bincount(minlength=_BUCKETS), ascending.new_full([_BUCKETS], -torch.inf)
        only[place] = ascending
        first = (len(ascending) - held.cumsum(0)).masked_fill(held > 1, -2).int().index_select(0, self._bucket)
        first += self.rows.confidence < only.index_select(0, self._bucket)
        rows = np.flatnonzero(first.numpy() < 0)
        first[rows] = _count_above(self.rows.confidence[rows], ascending)
        return first


def row_mass(sizes: Tensor, weights: Weights) -> Tensor:
    """Return ``[G]``: the weight of one row of each group, given the groups' sizes."""
    if weights is None:
        return torch.ones_like(sizes, dtype=torch.float64)
    mass = (sizes.double().new_tensor(weights) / sizes).masked_fill(sizes == 0, 0.0)
    if sizes.any() and not mass.any():
        raise BadValuesError("`group_weights` is 0 for every group that has rows. Give one of them a positive weight.")
    return mass


def _buckets(values: Tensor) -> Tensor:
    """Round to float16, and number its 65,536 values from the lowest up."""
    bits = values.half().add_(0.0).view(torch.int16)  # adding turns −0.0 into the 0.0 that it ties with
    bits ^= bits >> 15 & 0x7FFF  # the bits of negative floats run backwards
    return bits.int().add_(_BUCKETS // 2)


def _count_above(values: Tensor, ascending: Tensor) -> Tensor:
    """Return how many of the ``ascending`` thresholds are above each value."""
    return len(ascending) - torch.bucketize(values, ascending.to(values.device), out_int32=True, right=True)


# Fixed bins, for exact=False. Their layout is a stored format.

# (first exponent, last exponent + 1, mantissa bits kept). Every other power of two is one bin. Softmax response crowds
# most between 2^-7 and 2^3, where many classes give it a narrow peak, so most of the bins go there.
_POSITIVE_BINS = ((-16, -11, 5), (-11, -7, 8), (-7, 3, 10), (3, 9, 8), (9, 16, 6))
_NEGATIVE_BINS = ((-16, -6, 4), (-6, 6, 7))


@cache
def _bin_edges() -> np.ndarray:
    """Return the lower edges of the bins, from −inf to inf: the float32 values that have only their top bits set."""

    def magnitudes(layout: tuple[tuple[int, int, int], ...]) -> np.ndarray:
        bits = {exponent: kept for first, end, kept in layout for exponent in range(first, end)}
        octaves = [np.linspace(1, 2, 2 ** bits.get(e, 0), endpoint=False) * 2.0**e for e in range(-126, 128)]
        return np.concatenate([*octaves, [np.inf]])

    return np.concatenate([-magnitudes(_NEGATIVE_BINS)[::-1], [0.0], magnitudes(_POSITIVE_BINS)]).astype(np.float32)


def check_binned_groups(num_groups: int) -> None:
    if num_groups > MAX_BINNED_GROUPS:
        raise ValueError(
            f"exact=False takes 500 kB a group and allows {MAX_BINNED_GROUPS:,} groups, but `num_groups` is "
            f"{num_groups:,}. Use exact=True, which takes 8 bytes a row."
        )


def empty_bins(num_groups: int, device: torch.device) -> Tensor:
    """Return a flattened ``[cells, bins]`` table of zeros, followed by the slots."""
    return torch.zeros(first_slot(num_groups) * len(_bin_edges()) + NUM_SLOTS, dtype=torch.int64, device=device)


def add_to_bins(bins: Tensor, rows: Rows) -> None:
    """Count ``rows`` into ``bins``, without waiting for the device."""
    edges = constant(_bin_edges(), rows.confidence.dtype, bins.device)
    width = len(edges)
    cells = len(bins) // width
    column = torch.searchsorted(edges[1:], rows.confidence, right=True)
    # The second term is a slot's place after the table, and is the smaller one for slots only.
    add_counts(bins, torch.minimum(column.add_(rows.cell, alpha=width), rows.cell + cells * (width - 1)))


def rank_bins(bins: Tensor) -> Ranking:
    """Rank each occupied bin as so many copies of a row whose confidence is the bin's lower edge."""
    edges = torch.from_numpy(_bin_edges())
    table = bins[:-NUM_SLOTS].view(-1, len(edges))
    cell, column = table.nonzero().cpu().T
    ranking = Ranking(Rows(edges[column], cell.int()), len(table) // 4 - 1, table[cell, column].cpu())
    ranking.slots, ranking.device = bins[-NUM_SLOTS:].cpu(), bins.device
    return ranking
