"""The cells that a head balances: each pair of a group and a true class."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.rows import with_ungrouped

MIN_ROWS = 10


class Cells(NamedTuple):
    """A list of (row, cell) pairs, as a row may be in several cells and a table of them all would be large."""

    row: Tensor
    cell: Tensor
    sizes: Tensor
    pooled: int
    """How many cells were too small, and were pooled within their class."""

    @classmethod
    def of(cls, members: Tensor | None, target: Tensor) -> "Cells":
        """``members`` is boolean ``[N, G]``. The rows in no group form cells too, so with None they are the classes."""
        cover = torch.ones_like(target, dtype=torch.bool)[:, None] if members is None else with_ungrouped(members)
        row, group = cover.cpu().nonzero().unbind(1)
        rows, width = cover.shape
        label = target.cpu()[row]
        _, pair, sizes = (label * width + group).unique(return_inverse=True, return_counts=True)
        group = group.masked_fill(sizes[pair] < MIN_ROWS, width)
        distinct = ((label * (width + 1) + group) * rows + row).unique()  # a row may be in two cells that were pooled
        _, cell, counts = (distinct // rows).unique(return_inverse=True, return_counts=True)
        pooled = 0 if members is None else int((sizes < MIN_ROWS).sum())
        device = target.device
        return cls((distinct % rows).to(device), cell.to(device), counts.float().to(device), pooled)

    @property
    def is_judged(self) -> Tensor:
        """A pooled cell may still be too small for its accuracy to say anything."""
        return self.sizes >= MIN_ROWS

    def total(self, values: Tensor) -> Tensor:
        """``[..., C]``: the sum of ``[..., N]`` values over each cell's rows."""
        sums = self.sizes.new_zeros((*values.shape[:-1], len(self.sizes)))
        return sums.index_add_(-1, self.cell, values.float().index_select(-1, self.row))

    def spread(self, values: Tensor, rows: int) -> Tensor:
        """``[..., N]``: the sum of ``[..., C]`` values over each row's cells."""
        sums = values.new_zeros((*values.shape[:-1], rows))
        return sums.index_add_(-1, self.row, values.index_select(-1, self.cell))

    def rows_per_observation(self, clusters: Tensor | None) -> Tensor:
        """``[C]``: how many rows say no more than one, if all the rows of a cluster are alike (Kish, 1965)."""
        if clusters is None:
            return torch.ones_like(self.sizes)
        unit, size = clusters.cpu().unique(return_inverse=True)[1][self.row.cpu()], len(self.sizes)
        pairs, counts = (unit * size + self.cell.cpu()).unique(return_counts=True)
        return torch.bincount(pairs % size, counts.float() ** 2, size).float().to(self.sizes.device) / self.sizes
