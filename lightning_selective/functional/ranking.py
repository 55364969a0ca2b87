"""Rows that can be counted above any threshold: all of them (`ExactRows`), or in fixed bins (`BinnedRows`).

Tables of counts are ``[G + 1, 2, 2, ...]``: by group, by whether the target is positive, and by whether the prediction
is correct. The last group is all the rows, each counted once.
"""

from functools import cache, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional.inputs import IGNORED, NUM_SLOTS
from lightning_selective.functional.rows import Rows, first_slot, in_group
from lightning_selective.functional.tensors import add_counts, constant, tally

_FEW_ROWS = 2**15  # below this, a histogram has more bins than there are rows


class SortedOrder:
    """Sorts the rows, without waiting for the device."""

    def __init__(self, confidence: Tensor) -> None:
        self.confidence = confidence

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        """For each budget, the confidence of the lowest row at which the rows up to it weigh more than that.

        ``mass`` is each row's integer weight, or None if each weighs 1.
        """
        return _select_by_sorting(self.confidence, budget, mass)

    def stretch(self, cuts: Tensor) -> Tensor:
        """``[N]``, int32: how many of the ascending ``cuts`` each confidence reaches."""
        return torch.bucketize(self.confidence, cuts, out_int32=True, right=True)


def _select_by_sorting(confidence: Tensor, budget: Tensor, mass: Tensor | None) -> Tensor:
    if mass is None and confidence.is_cpu:  # NumPy sorts values several times faster than torch
        ascending, position = torch.from_numpy(np.sort(confidence.numpy())), budget
    else:
        ascending, order = confidence.sort()
        position = budget if mass is None else torch.searchsorted(mass[order].cumsum(0), budget, right=True)
    return ascending[position.clamp(0, ascending.shape[0] - 1)]


class HistogramOrder(SortedOrder):
    """Counts the rows by the top bits of their confidence, and looks closely only at the few bins that matter."""

    def __init__(self, confidence: Tensor) -> None:
        super().__init__(confidence)
        # Around 1M rows the bins take 20 bits. Then 3% of the rows lie in a bin that holds one of 200 thresholds.
        self._shift = 32 - min(20, confidence.shape[0].bit_length() + 1)
        self._bin = self._top_bits(confidence)
        self._first = int(self._bin.min())
        self._bin -= self._first
        self._size = int(self._bin.max()) + 1

    def _top_bits(self, values: Tensor) -> Tensor:
        bits = values.float().view(torch.int32)
        if int(bits.min()) < 0:  # the bits of negative floats run backwards
            bits = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        return bits >> self._shift

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        if mass is None:
            weight = torch.bincount(self._bin, minlength=self._size)
        else:
            weight = mass.new_zeros(self._size).index_add_(0, self._bin, mass)
        found = torch.searchsorted(weight.cumsum(0), budget, right=True).clamp_max(self._size - 1)
        wanted = torch.zeros(self._size, dtype=torch.bool).index_fill_(0, found, True)
        rows = _where(wanted.index_select(0, self._bin))
        passed_over = weight.masked_fill_(wanted, 0).cumsum(0)[found]
        return _select_by_sorting(self.confidence[rows], budget - passed_over, None if mass is None else mass[rows])

    def stretch(self, cuts: Tensor) -> Tensor:
        bins = self._top_bits(cuts) - self._first
        table = torch.bincount(bins.clamp(0, self._size), minlength=self._size + 1).cumsum(0, dtype=torch.int32)
        table[bins.clamp(0, self._size)] = -1  # such a bin may have rows on both sides of its cut
        stretch = table.index_select(0, self._bin)
        rows = _where(stretch < 0)
        stretch[rows] = SortedOrder(self.confidence[rows]).stretch(cuts)
        return stretch


def _where(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()))


def order_of(confidence: Tensor) -> SortedOrder:
    return (
        HistogramOrder(confidence)
        if confidence.is_cpu and confidence.shape[0] >= _FEW_ROWS
        else SortedOrder(confidence)
    )


class Ranking(Protocol):
    total: Tensor
    """``[G + 1, 2, 2]``."""
    slots: Tensor
    """``[NUM_SLOTS]``: the ignored and bad rows."""
    unassigned: Tensor
    """How many rows are not in exactly one group."""

    def lowest(self) -> Tensor:
        """The lowest confidence."""

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        """For each budget, the lowest confidence at which the rows up to it weigh more than that.

        ``mass`` is ``[G]``, the integer weight of one row of each group, or None if each row weighs 1.
        """

    def kept(self, thresholds: Tensor) -> Tensor:
        """``[G + 1, 2, 2, T]``: the rows at or above each threshold."""

    def occupied(self) -> tuple[Rows, Tensor]:
        """The valid rows or bins in ascending order, and how many rows each stands for. This waits for the device."""


def _with_pooled(table: Tensor) -> Tensor:
    """Replace the last group, the rows that are not in exactly one, with all the rows."""
    return torch.cat([table[:-1], table.sum(0, keepdim=True)])


class ExactRows:
    def __init__(self, rows: Rows, num_groups: int) -> None:
        self.num_groups, self._cells = num_groups, first_slot(num_groups)
        if rows.cell.shape[0] == 0:
            rows = Rows(rows.confidence.new_zeros(1), rows.cell.new_full((1,), self._cells + IGNORED))
        counts = tally(rows.cell, self._cells + NUM_SLOTS)
        self.slots, self.unassigned = counts[self._cells :], counts[self._cells - 4 : self._cells].sum()
        # Rows that do not count rise out of the way, as removing them would make a shape depend on the data.
        if not rows.cell.is_cpu or self.slots.any():
            rows = rows._replace(confidence=rows.confidence.masked_fill(rows.cell >= self._cells, torch.inf))
        self.rows, self.order = rows, order_of(rows.confidence)
        self.total = self._add_members(_with_pooled(counts[: self._cells].view(-1, 4, 1)), 0).view(-1, 2, 2)

    def _add_members(self, table: Tensor, stretch: Tensor | int) -> Tensor:
        """Count the rows that are in several groups into each of them. ``table`` is ``[G + 1, 4, stretches]``."""
        members, cell = self.rows.members, self.rows.cell
        if members is None:
            return table
        size = 4 * table.shape[2]
        # Place 0 takes the rows that are counted already, or not at all.
        place = ((cell & 3) * table.shape[2] + stretch + 1) * (cell >> 2 == self.num_groups)
        for group in range(self.num_groups):
            table[group] += tally(place * in_group(members, group), size + 1)[1:].view(4, -1)
        return table

    def positives(self) -> "ExactRows":
        """The rows whose target is positive. This waits for the device."""
        chosen = (self.rows.cell & 2).nonzero()[:, 0]
        columns: list = [None if column is None else column[chosen] for column in self.rows]
        return ExactRows(Rows(*columns), self.num_groups)

    def lowest(self) -> Tensor:
        return self.rows.confidence.min()

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        if mass is not None:
            mass = torch.cat([mass.repeat_interleave(4), mass.new_zeros(4 + NUM_SLOTS)]).index_select(0, self.rows.cell)
        return self.order.select(budget, mass)

    def kept(self, thresholds: Tensor) -> Tensor:
        cuts, order = thresholds.sort()
        stretch, width = self.order.stretch(cuts), cuts.shape[0] + 1
        counts = tally(stretch.add(self.rows.cell, alpha=width), (self._cells + NUM_SLOTS) * width)
        table = self._add_members(_with_pooled(counts[: self._cells * width].view(-1, 4, width)), stretch)
        dropped = table.cumsum_(2).index_select(2, order.argsort())
        return self.total.unsqueeze(3) - dropped.unflatten(1, (2, 2))

    def occupied(self) -> tuple[Rows, Tensor]:
        valid = (self.rows.cell < self._cells).nonzero()[:, 0]
        order = valid[self.rows.confidence[valid].argsort()]
        columns: list = [None if column is None else column[order] for column in self.rows]
        return Rows(*columns), torch.ones_like(order)


# (first exponent, last exponent + 1, mantissa bits kept). Every other power of two is one bin. Softmax response crowds
# most between 2^-7 and 2^3, where many classes give it a narrow peak, so most of the bins go there.
_POSITIVE_BINS = ((-16, -11, 5), (-11, -7, 8), (-7, 3, 10), (3, 9, 8), (9, 16, 6))
_NEGATIVE_BINS = ((-16, -6, 4), (-6, 6, 7))
MAX_BINNED_GROUPS = 1_000


@cache
def _edge_array() -> np.ndarray:
    def magnitudes(layout: tuple[tuple[int, int, int], ...]) -> np.ndarray:
        bits = {exponent: kept for first, end, kept in layout for exponent in range(first, end)}
        octaves = [np.linspace(1, 2, 2 ** bits.get(e, 0), endpoint=False) * 2.0**e for e in range(-126, 128)]
        return np.concatenate([*octaves, [np.inf]])

    return np.concatenate([-magnitudes(_NEGATIVE_BINS)[::-1], [0.0], magnitudes(_POSITIVE_BINS)]).astype(np.float32)


def bin_edges() -> Tensor:
    """The lower edges of the bins, from −inf to inf: the float32 values that have only their top bits set."""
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
    cells = (bins.shape[0] - NUM_SLOTS) // edges.shape[0]
    column = torch.searchsorted(edges[1:].to(rows.confidence.dtype), rows.confidence, right=True)
    # The second term is a slot's place after the table, and is the smaller one for slots only.
    index = torch.minimum(column.add_(rows.cell, alpha=edges.shape[0]), rows.cell + cells * (edges.shape[0] - 1))
    add_counts(bins, index)


class BinnedRows:
    def __init__(self, bins: Tensor, edges: Tensor) -> None:
        self._edges, self.slots = edges, bins[-NUM_SLOTS:]
        self._table = bins[:-NUM_SLOTS].view(-1, 2, 2, edges.shape[0])
        self._below = _with_pooled(self._table).cumsum_(3)
        self.total, self.unassigned = self._below[..., -1], self._table[-1].sum()

    def lowest(self) -> Tensor:
        return self.select(self.slots.new_zeros(1), None)[0]

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        below = self._below.sum((1, 2))
        weight = below[-1] if mass is None else (below[:-1] * mass[:, None]).sum(0)
        return self._edges[torch.searchsorted(weight, budget, right=True).clamp_max(self._edges.shape[0] - 1)]

    def _bin_of(self, thresholds: Tensor) -> Tensor:
        return torch.searchsorted(self._edges, thresholds).clamp_max(self._edges.shape[0] - 1)

    def kept(self, thresholds: Tensor) -> Tensor:
        start = self._bin_of(thresholds)
        return self.total.unsqueeze(3) - self._below[..., start] + _with_pooled(self._table[..., start])

    def occupied(self) -> tuple[Rows, Tensor]:
        table = self._table.flatten(0, 2).T
        column, cell = table.nonzero().unbind(1)
        return Rows(self._edges[column], cell), table[column, cell]

    def rows_in_bin(self, thresholds: Tensor) -> Tensor:
        return self._table[..., self._bin_of(thresholds)].sum((0, 1, 2))


MARGIN_BINS = 40  # on each side of zero
_MARGIN_PROBES = (1.0, 0.999, 0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.002, 1e-15)
_UNIT = 2**60  # all rows together weigh at most this, so masses are exact integers on any device
_ROUNDING = 1e-13  # 0.07 * 100 is 7.000000000000001, and must still mean 7 rows


class Counts(NamedTuple):
    """All that the curves need from the rows. It is small, whatever their number."""

    thresholds: Tensor
    kept: Tensor
    """``[G + 1, 2, 2, T]``, laid out as in `ranking`."""
    total: Tensor
    """``[G + 1, 2, 2]``."""
    slots: Tensor
    unassigned: Tensor
    margin_edges: Tensor
    margin_counts: Tensor
    rows_in_bin: Tensor
    """``[T]``: the size of the bin at each threshold. Zero in exact mode."""
    moments: Tensor
    """See `clusters`. Empty without clusters."""
    positive_moments: Tensor
    """The same of the positives alone. Empty without any."""


@lru_cache(maxsize=16)
def _halves(coverages: tuple[float, ...]) -> np.ndarray:
    return np.array([divmod(int(coverage * (1 - _ROUNDING) * _UNIT), 2**30) for coverage in coverages])


def _scale(total: Tensor, coverages: tuple[float, ...]) -> Tensor:
    """``total * coverage`` in int64, short by at most 3, through 30-bit halves that cannot overflow."""
    high, low = constant(_halves(coverages), torch.int64, total.device).unbind(1)
    upper, lower = total >> 30, total & (2**30 - 1)
    return upper * high + ((upper * low + lower * high) >> 30)


def find_thresholds(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Tensor:
    """For each coverage, the highest confidence that reaches it. NaN if there are no rows."""
    device = ranking.total.device
    sizes = ranking.total.sum((1, 2))
    sizes, rows = sizes[:-1], sizes[-1]
    if weights is None:
        mass = _UNIT // rows.clamp_min(1)
        needed = _scale(mass * rows, coverages).clamp_min(1)
        found = ranking.select((mass * rows - needed) // mass, None)
    else:
        mass = constant([int(weight * _UNIT) for weight in weights], torch.int64, device) // sizes.clamp_min(1)
        total = (mass * sizes).sum()
        needed = (_scale(total, coverages) - rows).clamp_min(1)  # each row's mass was rounded down by less than 1
        found = ranking.select(total - needed, mass)
        # Full coverage keeps every row, also those of a group whose weight is 0.
        is_full = constant([coverage == 1 for coverage in coverages], torch.bool, device)
        found = torch.where(is_full, ranking.lowest(), found)
    return found.masked_fill(rows == 0, torch.nan)


def _confidence_edges(probes: Tensor) -> Tensor:
    """Even bins from 0, or from the lowest confidence if that is negative, to the highest that is not far out."""
    low = probes.masked_fill(~probes.isfinite(), 0.0).min().clamp_max(0)
    finite = torch.where(probes.isfinite(), probes, low)
    high = torch.minimum(finite.max(), low + 1.5 * (finite[:-1].max() - low))
    high = torch.where(high > low, high, low + 1)
    return low + (high - low) * torch.linspace(0, 1, MARGIN_BINS + 1, dtype=probes.dtype, device=probes.device)


def count(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Counts:
    """This waits for the device only if the rows have clusters."""
    found = find_thresholds(ranking, coverages + _MARGIN_PROBES, weights)
    thresholds, edges = found[: len(coverages)], _confidence_edges(found[len(coverages) :])
    cuts = thresholds.masked_fill(thresholds.isnan(), 0.0)
    kept, above = ranking.kept(torch.cat([cuts, edges[1:-1]])).split([len(coverages), MARGIN_BINS - 1], dim=3)
    total, above = ranking.total[:-1].sum(1).unsqueeze(2), above[:-1].sum(1)
    wrong, correct = (torch.cat([total, above], 2) - torch.cat([above, torch.zeros_like(total)], 2)).unbind(1)
    margins = edges - edges[0]
    rows_in_bin = kept.new_zeros(len(coverages))
    moments = positive_moments = kept.new_zeros(0)
    if isinstance(ranking, BinnedRows):
        rows_in_bin = ranking.rows_in_bin(cuts)
    if isinstance(ranking, ExactRows) and ranking.rows.clusters is not None:
        from lightning_selective.functional.clusters import all_moments

        moments, positive_moments = all_moments(ranking, cuts)
    return Counts(
        thresholds=thresholds,
        kept=kept,
        total=ranking.total,
        slots=ranking.slots,
        unassigned=ranking.unassigned,
        margin_edges=torch.cat([-margins[1:].flip(0), margins]),
        margin_counts=torch.cat([wrong.flip(1), correct], 1),
        rows_in_bin=rows_in_bin,
        moments=moments,
        positive_moments=positive_moments,
    )


def warn_if_crowded(rows_in_bin: Tensor, overshoot: Tensor) -> None:
    """Warn when a coverage was overshot because of the fixed bins, and not merely because rows are few."""
    worst = float(overshoot.masked_fill(rows_in_bin <= 10, 0.0).max())
    if worst > 0.005:
        warn(
            f"With exact=False the confidences crowd into too few bins (or are tied): a coverage is {worst:.3f} above "
            "the one requested. The points reported are still true. For closer ones use exact=True, or spread the "
            "confidences between 0.01 and 100 with an increasing function, such as the logit of a probability."
        )
