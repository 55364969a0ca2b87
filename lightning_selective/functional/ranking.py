"""Rows that can be counted above any threshold: all of them (`ExactRows`), or in fixed bins (`BinnedRows`).

Tables of counts are ``[G + 1, 2, 2, ...]``: by group, by whether the target is positive, and by whether the prediction
is correct. The last group is all the rows, each counted once.
"""

from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.inputs import IGNORED, NUM_SLOTS
from lightning_selective.functional.order import order_of
from lightning_selective.functional.rows import Rows, first_slot, in_group
from lightning_selective.functional.tensors import add_counts, tally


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
