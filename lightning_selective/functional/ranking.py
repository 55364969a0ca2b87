"""Find the thresholds that give each coverage, and count the samples above them.

`ExactRows` keeps every sample and `BinnedRows` keeps fixed bins. Both count in integers, without waiting for the
device. Their tables are ``[G + 1, 2, 2, ...]``: by group, by whether the target is positive, and by whether the
prediction is correct. The last group is all the samples, each counted once.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.clusters import cluster_moments
from lightning_selective.functional.inputs import IGNORED, NUM_SLOTS
from lightning_selective.functional.rows import Rows, first_slot, is_member
from lightning_selective.functional.tensors import add_counts, constant, tally, where

MAX_BINNED_GROUPS = 1_000
_FEW_ROWS = 2**15  # below this, a `Histogram` has more bins than there are samples
_MARGIN_BINS = 40  # on each side of zero
_MARGIN_PROBES = (1.0, 0.999, 0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.002, 1e-15)
_UNIT = 2**60  # all samples together weigh at most this, so masses are exact integers on any device
_ROUNDING = 1e-13  # 0.07 * 100 is 7.000000000000001, and must still mean 7 samples

# (first exponent, last exponent + 1, mantissa bits kept). Every other power of two is one bin. Softmax response crowds
# most between 2^-7 and 2^3, where many classes give it a narrow peak, so most of the bins go there.
_POSITIVE_BINS = ((-16, -11, 5), (-11, -7, 8), (-7, 3, 10), (3, 9, 8), (9, 16, 6))
_NEGATIVE_BINS = ((-16, -6, 4), (-6, 6, 7))


def _select(confidence: Tensor, budget: Tensor, mass: Tensor | None) -> Tensor:
    """For each budget, return the lowest confidence at which the samples up to it weigh more than the budget.

    ``mass`` is each sample's integer weight, or None if each weighs 1.
    """
    if mass is None and confidence.is_cpu:  # NumPy sorts values several times faster than torch
        ascending, position = torch.from_numpy(np.sort(confidence.numpy())), budget
    else:
        ascending, order = confidence.sort()
        position = budget if mass is None else torch.searchsorted(mass[order].cumsum(0), budget, right=True)
    return ascending[position.clamp(0, len(ascending) - 1)]


class Histogram:
    """Many confidences on the CPU, binned by their top bits, so that only the few bins that matter need sorting."""

    def __init__(self, confidence: Tensor) -> None:
        self.confidence = confidence
        # Around 1M samples the bins take 20 bits. Then 3% of them lie in a bin that holds one of 200 thresholds.
        self.shift = 32 - min(20, len(confidence).bit_length() + 1)
        self.bin = self._top_bits(confidence)
        self.first, last = map(int, self.bin.aminmax())
        self.bin -= self.first
        self.size = last - self.first + 1

    def _top_bits(self, values: Tensor) -> Tensor:
        bits = values.float().view(torch.int32)
        if bits.min() < 0:  # the bits of negative floats run backwards
            bits = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        return bits >> self.shift

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        """Return the same as `_select`."""
        weight = self.bin.bincount() if mass is None else mass.new_zeros(self.size).index_add_(0, self.bin, mass)
        found = torch.searchsorted(weight.cumsum(0), budget, right=True).clamp_max(self.size - 1)
        is_wanted = torch.zeros(self.size, dtype=torch.bool).index_fill_(0, found, True)
        rows = where(is_wanted.index_select(0, self.bin))
        passed_over = weight.masked_fill_(is_wanted, 0).cumsum(0)[found]
        return _select(self.confidence[rows], budget - passed_over, None if mass is None else mass[rows])

    def bucketize(self, thresholds: Tensor) -> Tensor:
        """Return how many of the ascending ``thresholds`` each confidence reaches."""
        bins = (self._top_bits(thresholds) - self.first).clamp(0, self.size)
        by_bin = tally(bins, self.size + 1).cumsum(0, dtype=torch.int32)
        by_bin[bins] = -1  # such a bin may have samples on both sides of its threshold
        reached = by_bin.index_select(0, self.bin)
        rows = where(reached < 0)
        reached[rows] = torch.bucketize(self.confidence[rows], thresholds, out_int32=True, right=True)
        return reached


def _with_pooled(table: Tensor) -> Tensor:
    """Replace the last group, the samples that are not in exactly one, with all the samples."""
    return torch.cat([table[:-1], table.sum(0, keepdim=True)])


class ExactRows:
    """Every sample, ready to be counted above any threshold.

    Attributes:
        total: ``[G + 1, 2, 2]``, the counts at full coverage.
        slots: ``[NUM_SLOTS]``, the numbers of ignored and bad samples.
        unassigned: How many samples are not in exactly one group.
    """

    def __init__(self, rows: Rows, num_groups: int) -> None:
        self.num_groups, self._cells = num_groups, first_slot(num_groups)
        if len(rows.cell) == 0:
            rows = Rows(rows.confidence.new_zeros(1), rows.cell.new_full((1,), self._cells + IGNORED))
        counts, self.slots = tally(rows.cell, self._cells + NUM_SLOTS).split([self._cells, NUM_SLOTS])
        self.unassigned = counts[-4:].sum()
        # Samples that do not count rise out of the way, as removing them would make a shape depend on the data.
        if not rows.cell.is_cpu or self.slots.any():
            rows = rows._replace(confidence=rows.confidence.masked_fill(rows.cell >= self._cells, torch.inf))
        self.rows = rows
        self._histogram = Histogram(rows.confidence) if rows.cell.is_cpu and len(rows.cell) >= _FEW_ROWS else None
        self.total = self._by_group(counts.view(-1, 4, 1), 0).view(-1, 2, 2)

    def _by_group(self, counts: Tensor, column: Tensor | int) -> Tensor:
        """Complete ``[G + 1, 4, columns]`` counts: add the samples of several groups to each, and pool all samples."""
        table, members, cell = _with_pooled(counts), self.rows.members, self.rows.cell
        if members is not None:
            width = table.shape[2]
            # Place 0 takes the samples that are counted already, or not at all.
            place = ((cell & 3) * width + column + 1) * (cell >> 2 == self.num_groups)
            for group in range(self.num_groups):
                table[group] += tally(place * is_member(members, group), 4 * width + 1)[1:].view(4, -1)
        return table

    def lowest(self) -> Tensor:
        return self.rows.confidence.min()

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        """Return the same as `_select`, where ``mass`` is ``[G]``: the weight of one sample of each group."""
        if mass is not None:
            mass = torch.cat([mass.repeat_interleave(4), mass.new_zeros(4 + NUM_SLOTS)]).index_select(0, self.rows.cell)
        if self._histogram:
            return self._histogram.select(budget, mass)
        return _select(self.rows.confidence, budget, mass)

    def _bucketize(self, ascending: Tensor) -> Tensor:
        if self._histogram:
            return self._histogram.bucketize(ascending)
        return torch.bucketize(self.rows.confidence, ascending, out_int32=True, right=True)

    def kept(self, thresholds: Tensor) -> Tensor:
        """Return ``[G + 1, 2, 2, T]``: the samples at or above each threshold."""
        ascending, order = thresholds.sort()
        reached, width = self._bucketize(ascending), len(thresholds) + 1
        counts = tally(reached.add(self.rows.cell, alpha=width), (self._cells + NUM_SLOTS) * width)
        table = self._by_group(counts[: self._cells * width].view(-1, 4, width), reached)
        dropped = table.cumsum_(2).index_select(2, order.argsort())
        return self.total.unsqueeze(3) - dropped.unflatten(1, (2, 2))

    def moments(self, thresholds: Tensor) -> Tensor:
        """Return the `cluster_moments` at each threshold, and then at full coverage."""
        ascending, order = thresholds.sort()
        last = len(thresholds)
        moments = cluster_moments(self.rows, last - self._bucketize(ascending), self.num_groups, last + 1)
        return moments[..., [*(last - 1 - order.argsort()).tolist(), last]]

    def occupied(self) -> tuple[Rows, Tensor]:
        """Return the valid samples in ascending order, and a count of 1 for each. This waits for the device."""
        valid = where(self.rows.cell < self._cells)
        order = valid[self.rows.confidence[valid].argsort()]
        return self.rows.map(lambda column: column[order]), torch.ones_like(order)


@cache
def _edge_array() -> np.ndarray:
    def magnitudes(layout: tuple[tuple[int, int, int], ...]) -> np.ndarray:
        bits = {exponent: kept for first, end, kept in layout for exponent in range(first, end)}
        octaves = [np.linspace(1, 2, 2 ** bits.get(e, 0), endpoint=False) * 2.0**e for e in range(-126, 128)]
        return np.concatenate([*octaves, [np.inf]])

    return np.concatenate([-magnitudes(_NEGATIVE_BINS)[::-1], [0.0], magnitudes(_POSITIVE_BINS)]).astype(np.float32)


def bin_edges() -> Tensor:
    """Return the lower edges of the bins, from −inf to inf: the float32 values that have only their top bits set."""
    return torch.from_numpy(_edge_array().copy())


def check_binned_groups(num_groups: int) -> None:
    if num_groups > MAX_BINNED_GROUPS:
        raise ValueError(
            f"exact=False takes 500 kB a group and allows {MAX_BINNED_GROUPS:,} groups, but `num_groups` is "
            f"{num_groups:,}. Use exact=True, which takes 8 bytes a row."
        )


def empty_bins(num_groups: int, device: torch.device) -> Tensor:
    return torch.zeros(first_slot(num_groups) * len(_edge_array()) + NUM_SLOTS, dtype=torch.int64, device=device)


def add_to_bins(bins: Tensor, rows: Rows, edges: Tensor) -> None:
    """Count ``rows`` into ``bins``, a flattened ``[cells, len(edges)]`` table followed by the slots."""
    width = edges.shape[0]
    cells = (bins.shape[0] - NUM_SLOTS) // width
    column = torch.searchsorted(edges[1:].to(rows.confidence.dtype), rows.confidence, right=True)
    # The second term is a slot's place after the table, and is the smaller one for slots only.
    add_counts(bins, torch.minimum(column.add_(rows.cell, alpha=width), rows.cell + cells * (width - 1)))


class BinnedRows:
    """Samples that were counted into fixed bins. The attributes and methods mean what those of `ExactRows` do."""

    def __init__(self, bins: Tensor, edges: Tensor) -> None:
        self._edges, self.slots = edges, bins[-NUM_SLOTS:]
        self._table = bins[:-NUM_SLOTS].view(-1, 2, 2, len(edges))
        self._below = _with_pooled(self._table).cumsum_(3)
        self.total, self.unassigned = self._below[..., -1], self._table[-1].sum()

    def lowest(self) -> Tensor:
        return self.select(self.slots.new_zeros(1), None)[0]

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        below = self._below.sum((1, 2))
        weight = below[-1] if mass is None else (below[:-1] * mass[:, None]).sum(0)
        return self._edges[torch.searchsorted(weight[:-1], budget, right=True)]

    def kept(self, thresholds: Tensor) -> Tensor:
        start = torch.searchsorted(self._edges[:-1], thresholds)
        return self.total.unsqueeze(3) - self._below[..., start] + _with_pooled(self._table[..., start])

    def occupied(self) -> tuple[Rows, Tensor]:
        table = self._table.flatten(0, 2).T
        column, cell = table.nonzero().unbind(1)
        return Rows(self._edges[column], cell), table[column, cell]

    def rows_in_bin(self, thresholds: Tensor) -> Tensor:
        return self._table[..., torch.searchsorted(self._edges[:-1], thresholds)].sum((0, 1, 2))


Ranking = ExactRows | BinnedRows


class Counts(NamedTuple):
    """All that the curves need from the samples. It is small, whatever their number."""

    thresholds: Tensor
    kept: Tensor
    """``[G + 1, 2, 2, T]``."""
    total: Tensor
    """``[G + 1, 2, 2]``."""
    slots: Tensor
    unassigned: Tensor
    margin_edges: Tensor
    margin_counts: Tensor
    rows_in_bin: Tensor
    """``[T]``: the size of the bin at each threshold. Zero in exact mode."""
    moments: Tensor
    """The `cluster_moments`. Empty without clusters."""


def _scale(total: Tensor, coverages: tuple[float, ...]) -> Tensor:
    """Return ``total * coverage`` in int64, short by at most 3, through 30-bit halves that cannot overflow."""
    scaled = (np.array(coverages) * (1 - _ROUNDING) * _UNIT).astype(np.int64)
    high, low = constant(np.array(divmod(scaled, 2**30)), torch.int64, total.device)
    upper, lower = total >> 30, total & (2**30 - 1)
    return upper * high + ((upper * low + lower * high) >> 30)


def _find_thresholds(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Tensor:
    """For each coverage, return the highest confidence that reaches it, or NaN if there are no samples."""
    sizes = ranking.total.sum((1, 2))
    sizes, rows = sizes[:-1], sizes[-1]
    if weights is None:
        mass = _UNIT // rows.clamp_min(1)
        needed = _scale(mass * rows, coverages).clamp_min(1)
        found = ranking.select((mass * rows - needed) // mass, None)
    else:
        mass = constant([int(weight * _UNIT) for weight in weights], torch.int64, rows.device) // sizes.clamp_min(1)
        total = (mass * sizes).sum()
        needed = (_scale(total, coverages) - rows).clamp_min(1)  # each sample's mass was rounded down by less than 1
        # Full coverage keeps every sample, also those of a group whose weight is 0.
        is_full = constant(np.equal(coverages, 1), torch.bool, rows.device)
        found = torch.where(is_full, ranking.lowest(), ranking.select(total - needed, mass))
    return found.masked_fill(rows == 0, torch.nan)


def _confidence_edges(probes: Tensor) -> Tensor:
    """Return even bins from 0, or from the lowest confidence if it is negative, to the highest that is not far out."""
    low = probes.nan_to_num(0.0, 0.0, 0.0).min().clamp_max(0)
    finite = torch.where(probes.isfinite(), probes, low)
    high = torch.minimum(finite.max(), low + 1.5 * (finite[:-1].max() - low))
    high = torch.where(high > low, high, low + 1)
    return low + (high - low) * torch.linspace(0, 1, _MARGIN_BINS + 1, dtype=probes.dtype, device=probes.device)


def count(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Counts:
    """Count the samples that each coverage keeps. This waits for the device only if they have clusters."""
    points = len(coverages)
    found = _find_thresholds(ranking, coverages + _MARGIN_PROBES, weights)
    thresholds, edges = found[:points], _confidence_edges(found[points:])
    defined = thresholds.masked_fill(thresholds.isnan(), 0.0)
    kept, above_edges = ranking.kept(torch.cat([defined, edges[1:-1]])).tensor_split([points], dim=3)

    total = ranking.total.unsqueeze(3)
    above_edges = torch.cat([total, above_edges, torch.zeros_like(total)], 3)
    wrong, correct = -above_edges[:-1].sum(1).diff().movedim(1, 0)
    margins = edges - edges[0]
    margin_edges = torch.cat([-margins[1:].flip(0), margins])
    margin_counts = torch.cat([wrong.flip(1), correct], 1)

    rows_in_bin, moments = kept.new_zeros(points), kept.new_zeros(0)
    if isinstance(ranking, BinnedRows):
        rows_in_bin = ranking.rows_in_bin(defined)
    elif ranking.rows.clusters is not None:
        moments = ranking.moments(defined)
    return Counts(
        thresholds,
        kept,
        ranking.total,
        ranking.slots,
        ranking.unassigned,
        margin_edges,
        margin_counts,
        rows_in_bin,
        moments,
    )
