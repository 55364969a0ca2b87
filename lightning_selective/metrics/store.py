"""The one place where rows are stored: as torchmetrics list states, a piece for each batch or for many."""

from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.rows import Rows, join_rows, no_rows
from lightning_selective.metrics.base import GroupMetric

_MERGE_EVERY = 128  # pieces; a tensor object costs as much memory as 60 rows, so small pieces are joined
_FULL_PIECE = 32_768  # rows; joining larger pieces again would make the cost of `update` grow


def to_bits(confidence: Tensor) -> Tensor:
    """Confidences are stored as integers of the same size, so that no cast of a checkpoint can round them."""
    return confidence.view(torch.int64 if confidence.dtype == torch.float64 else torch.int32)


class RowStore(GroupMetric):
    """A metric that keeps `Rows`. Its lists change in place, as the members of a MetricCollection share them."""

    _columns: tuple[str, ...] = ("confidence_bits", "cells", "members", "clusters")
    """The states that hold the first fields of `Rows`. An absent column is stored as an empty piece."""
    cells: list[Tensor]

    def __getstate__(self) -> dict[str, Any]:
        # A cached Report views the rows as another type, which torch.save refuses.
        return super().__getstate__() | {"_computed": None}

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
