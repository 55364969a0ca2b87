"""Rows in order of confidence: all of them (`SortedRows`), or counted in fixed bins (`BinnedRows`).

This is the only step whose algorithm differs by device or mode.
"""

import sys
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.inputs import IGNORED, NUM_SLOTS
from lightning_selective.functional.rows import Rows
from lightning_selective.functional.tensors import tally


class Ranking(Protocol):
    values: Tensor
    """``[M]``: the confidence of each entry (a row or a bin), ascending. Never empty."""
    total: Tensor
    """``[G, 2]``: each group's wrong and correct rows."""
    slots: Tensor
    """``[NUM_SLOTS]``: the ignored and bad rows."""

    def entries_within(self, budget: Tensor, mass: Tensor) -> Tensor:
        """How many of the lowest entries together weigh at most each ``budget``.

        ``mass`` is the integer mass of one row: ``[G]``, or a scalar if it is the same for all groups.
        """

    def kept(self, thresholds: Tensor) -> Tensor:
        """``[G, 2, T]``: the wrong and correct rows at or above each threshold."""

    def occupied(self) -> tuple[Tensor, Tensor, Tensor]:
        """The confidence, cell and row count of the valid rows, ascending. This waits for the device."""


def sort_with_torch(rows: Rows) -> Rows:
    confidence, order = rows.confidence.sort()
    return Rows(confidence, rows.cell[order])


def sort_with_numpy(rows: Rows) -> Rows:
    """Sort (confidence, cell) pairs as 64-bit keys: NumPy sorts values several times faster than torch."""
    if rows.confidence.dtype == torch.float64:
        order = torch.from_numpy(np.argsort(rows.confidence.numpy()))
        return Rows(rows.confidence[order], rows.cell[order])
    keys = np.empty(len(rows.cell), np.int64)
    low, high = keys.view(np.int32).reshape(-1, 2).T[:: 1 if sys.byteorder == "little" else -1]
    low[:], high[:] = rows.cell.numpy(), rows.confidence.numpy().view(np.int32)
    keys.sort()
    # As integers, the bits of negative floats come first too, but in reverse order.
    negative = keys[: np.searchsorted(keys, 0)]
    negative[:] = negative[::-1]
    return Rows(torch.from_numpy(high.copy().view(np.float32)), torch.from_numpy(low.copy()))


class SortedRows:
    def __init__(self, rows: Rows, num_groups: int) -> None:
        cells = 2 * num_groups
        if rows.cell.shape[0] == 0:
            rows = Rows(rows.confidence.new_zeros(1), rows.cell.new_full((1,), cells + IGNORED))
        counts = tally(rows.cell, cells + NUM_SLOTS)
        self.total, self.slots = counts[:cells].view(-1, 2), counts[cells:]
        # Rows that do not count sink to the bottom, as removing them would make a shape depend on the data.
        if not rows.cell.is_cpu or self.slots.any():
            rows = Rows(rows.confidence.masked_fill(rows.cell >= cells, -torch.inf), rows.cell)
        self.values, self._cell = (sort_with_numpy if rows.cell.device.type == "cpu" else sort_with_torch)(rows)

    def entries_within(self, budget: Tensor, mass: Tensor) -> Tensor:
        if mass.ndim == 0:
            return self.slots.sum() + budget // mass
        cell_mass = torch.cat([mass.repeat_interleave(2), mass.new_zeros(NUM_SLOTS)])
        return torch.searchsorted(cell_mass.index_select(0, self._cell).cumsum_(0), budget, right=True)

    def kept(self, thresholds: Tensor) -> Tensor:
        cells, width = self.total.numel(), self.total.numel() + NUM_SLOTS
        starts, order = torch.searchsorted(self.values, thresholds).sort()
        # Number the stretches of rows between neighbouring thresholds, and count every (stretch, cell) in one pass.
        steps = self._cell.new_zeros(self._cell.shape[0] + 1)
        steps.index_add_(0, starts, steps.new_full(starts.shape, width))
        index = steps[:-1].cumsum_(0).add_(self._cell)
        dropped = tally(index, (len(starts) + 1) * width).view(-1, width)[:-1, :cells].cumsum(0)
        return self.total.unsqueeze(2) - dropped[order.argsort()].T.reshape(-1, 2, len(starts))

    def occupied(self) -> tuple[Tensor, Tensor, Tensor]:
        valid = self._cell < self.total.numel()
        cell = self._cell[valid].long()
        return self.values[valid], cell, torch.ones_like(cell)


# (first exponent, last exponent + 1, mantissa bits kept). Every other power of two is one bin. Softmax response crowds
# most between 2^-7 and 2^3, where many classes give it a narrow peak, so most of the 1 MB for four groups goes there.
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


def empty_bins(num_groups: int) -> Tensor:
    return torch.zeros(2 * num_groups * len(_edge_array()) + NUM_SLOTS, dtype=torch.int64)


def add_to_bins(bins: Tensor, rows: Rows, edges: Tensor) -> None:
    """Count ``rows`` into ``bins``, a flattened ``[2 * G, len(edges)]`` table followed by the slots."""
    cells = (bins.shape[0] - NUM_SLOTS) // edges.shape[0]
    column = torch.searchsorted(edges[1:].to(rows.confidence.dtype), rows.confidence, right=True)
    # The second term is a slot's place after the table, and is the smaller one for slots only.
    index = torch.minimum(column.add_(rows.cell, alpha=edges.shape[0]), rows.cell + cells * (edges.shape[0] - 1))
    bins.index_add_(0, index, bins.new_ones(1).expand(index.shape[0]))


class BinnedRows:
    def __init__(self, bins: Tensor, edges: Tensor) -> None:
        self.values = edges
        self._table = bins[:-NUM_SLOTS].view(-1, 2, edges.shape[0])
        self._below = self._table.cumsum(2)
        self.total, self.slots = self._below[:, :, -1], bins[-NUM_SLOTS:]

    def entries_within(self, budget: Tensor, mass: Tensor) -> Tensor:
        return torch.searchsorted((self._below.sum(1) * mass.reshape(-1, 1)).sum(0), budget, right=True)

    def kept(self, thresholds: Tensor) -> Tensor:
        start = torch.searchsorted(self.values, thresholds).clamp_max(self.values.shape[0] - 1)
        return self.total.unsqueeze(2) - self._below[:, :, start] + self._table[:, :, start]

    def occupied(self) -> tuple[Tensor, Tensor, Tensor]:
        table = self._table.flatten(0, 1).T
        column, cell = table.nonzero().unbind(1)
        return self.values[column], cell, table[column, cell]

    def rows_in_bin(self, thresholds: Tensor) -> Tensor:
        return self._table.sum((0, 1))[torch.searchsorted(self.values, thresholds)]
