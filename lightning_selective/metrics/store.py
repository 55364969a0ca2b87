"""The one place where batches wait and rows are kept: all of them, or counts in fixed bins."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.ranking import BinnedRows, add_to_bins, bin_edges, empty_bins
from lightning_selective.functional.rows import Rows, join_rows, no_rows
from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.base import GroupMetric, total_of
from lightning_selective.metrics.encoding import of_label

WAITING_VALUES, _WAITING_BATCHES = 2**18, 256
_MERGE_EVERY = 128  # pieces; a tensor object costs as much memory as 60 rows, so small pieces are joined
_FULL_PIECE = 32_768  # rows; joining larger pieces again would make the cost of `update` grow


def to_bits(confidence: Tensor) -> Tensor:
    """Confidences are stored as integers of the same size, so that no cast of a checkpoint can round them."""
    return confidence.view(torch.int64 if confidence.dtype == torch.float64 else torch.int32)


class RowStore(GroupMetric):
    """A metric that keeps `Rows`. Its lists change in place, as the members of a MetricCollection share them."""

    _columns: tuple[str, ...] = ("confidence_bits", "cells", "members", "clusters")
    """The states that hold the first fields of `Rows`. An absent column is stored as an empty piece."""
    _tables: tuple[str, ...] = ("surveys", "bins")
    cells: list[Tensor]
    bins: list[Tensor]
    """Each table has a row for each label."""
    waiting: list[Tensor]
    """The columns of small batches, one batch after another."""
    edge_bits: Tensor

    def _add_lists(self, names: Sequence[str], exact: bool) -> None:
        for name in (*names, "waiting"):
            self.add_state(name, [], dist_reduce_fx="cat")
        if not exact:
            self.register_buffer("edge_bits", to_bits(bin_edges()), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        # A cached Report views the rows as another type, which torch.save refuses.
        return super().__getstate__() | {"_computed": None}

    def _set_aside(self, columns: Sequence[Tensor]) -> None:
        """Small batches are encoded many at once, since each operation has a fixed cost, most of all on a GPU."""
        self.waiting.extend(columns)
        batches = len(self.waiting) // len(columns)
        if batches >= _WAITING_BATCHES or batches * max(map(Tensor.numel, columns)) >= WAITING_VALUES:
            self._flush()

    def _take_waiting(self, width: int) -> list[list[Tensor]]:
        """The batches of ``width`` columns that were set aside. Neighbours are joined if they are alike."""
        batches = [self.waiting[start : start + width] for start in range(0, len(self.waiting), width)]
        self.waiting.clear()
        runs = groupby(batches, lambda batch: [(part.shape[1:], part.dtype, part.device) for part in batch])
        return [list(map(torch.cat, zip(*alike, strict=True))) for _, alike in runs]

    def _add_to_bins(self, rows: Rows, num_groups: int, labels: int = 1) -> None:
        if rows.members is not None or rows.clusters is not None:
            raise ValueError("exact=False keeps no rows, so it takes only group ids and no `clusters`. Use exact=True.")
        bins, edges = self._bins(num_groups, labels, rows.cell.device)
        for column, own_bins in enumerate(bins):
            add_to_bins(own_bins, of_label(rows, column), edges)
        self.bins[:] = [bins]

    def _bins(self, num_groups: int, labels: int, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """The counts so far, and the edges of their bins."""
        bins = total_of(self.bins, device)
        if bins is None:
            bins = empty_bins(num_groups, device or self.device).repeat(labels, 1)
        return bins, to_device(self.edge_bits, bins.device).view(torch.float32)

    def _binned_rows(self, num_groups: int, labels: int = 1) -> list[BinnedRows]:
        self._flush()
        bins, edges = self._bins(num_groups, labels)
        return [BinnedRows(own_bins, edges) for own_bins in bins]

    def _store(self, rows: Rows) -> None:
        start = len(self.cells)
        if start % _MERGE_EVERY == _MERGE_EVERY - 1:
            while start and self.cells[start - 1].shape[0] < _FULL_PIECE:
                start -= 1
            rows = join_rows([*self._pieces(start), rows.to(self.cells[-1].device)])
        self._replace_pieces(start, rows)

    def _replace_pieces(self, start: int, rows: Rows) -> None:
        absent = rows.cell.new_empty(0)
        for name, column in zip(self._columns, rows._replace(confidence=to_bits(rows.confidence)), strict=False):
            getattr(self, name)[start:] = [absent if column is None else column]

    def _pieces(self, start: int = 0) -> list[Rows]:
        pieces = []
        for bits, cell, *others in zip(*(getattr(self, name)[start:] for name in self._columns), strict=True):
            confidence = bits.view(torch.float64 if bits.dtype == torch.int64 else torch.float32)
            pieces.append(Rows(confidence, cell, *(column if column.shape[0] else None for column in others)))
        return pieces

    def _rows(self) -> Rows:
        """All the rows so far. They replace their pieces, so that they take their memory only once."""
        self._flush()
        if not self.cells:
            return no_rows(self.device)
        columns = [getattr(self, name) for name in self._columns]
        if all(len({(piece.dtype, len(piece) > 0) for piece in column}) == 1 for column in columns):
            for column in columns:  # one at a time, which lowers the peak
                column[:] = column if len(column) == 1 else [torch.cat(column)]
        rows = join_rows(self._pieces())
        self._replace_pieces(0, rows)
        return rows
