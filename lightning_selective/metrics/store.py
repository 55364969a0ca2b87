"""The state of the selective metrics and the monitor: every row, or counts in fixed bins."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options, ranking
from lightning_selective.functional.curves import SelectiveCurves, curves_from_ranking
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import BinnedRows, add_to_bins, bin_edges, empty_bins
from lightning_selective.functional.rows import Encoding, Rows, check_own_confidence, encode_rows, join_rows, no_rows
from lightning_selective.functional.scores import Survey
from lightning_selective.functional.tensors import constant, to_device
from lightning_selective.metrics.base import GroupMetric, add_table, total_of
from lightning_selective.metrics.predictions import layout_of

WAITING_VALUES, WAITING_BATCHES = 2**18, 256
"""Small batches are encoded many at once, since each operation has a fixed cost, most of all on a GPU."""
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
    """The ``preds``, ``target`` and ``groups`` of small batches, one batch after another."""
    edge_bits: Tensor

    def _add_lists(self, names: Sequence[str], exact: bool) -> None:
        for name in (*names, "waiting"):
            self.add_state(name, [], dist_reduce_fx="cat")
        if not exact:
            self.register_buffer("edge_bits", to_bits(bin_edges()), persistent=False)

    def __getstate__(self) -> dict[str, Any]:
        # A cached Report views the rows as another type, which torch.save refuses.
        return super().__getstate__() | {"_computed": None}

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


def of_label(rows: Rows, column: int) -> Rows:
    """One label's rows, from rows that have a column for each label."""
    if rows.cell.ndim == 1:
        return rows
    members = rows.members if rows.members is None or rows.members.ndim == 2 else rows.members[:, column].contiguous()
    confidence, cell = rows.confidence[:, column].contiguous(), rows.cell[:, column].contiguous()
    return rows._replace(confidence=confidence, cell=cell, members=members)


class SelectiveMetric(RowStore):
    """Base of the selective metrics. `SelectiveCurve` describes the options, which they all take."""

    decision_threshold = 0.5  # also for a metric that version 0.1 pickled
    not_binary: list[Tensor]  # holds a mark once there is a row that is not known to be a positive or a negative

    def __init__(
        self,
        num_groups: int,
        *,
        group_weights: Numbers | None = None,
        exact: bool = True,
        input_type: InputType | None = None,
        ignore_index: int | None = inputs.LEFT_OUT,
        validate_args: bool = True,
        decision_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.exact = options.check_bool("exact", exact)
        self.decision_threshold = options.check_decision_threshold(decision_threshold)
        super().__init__(options.check_num_groups(num_groups), input_type, ignore_index, validate_args, **kwargs)
        self.group_weights = options.check_group_weights(group_weights, self.num_groups)
        if not exact:
            ranking.check_binned_groups(self.num_groups)
        self._add_lists(("not_binary", *self._columns) if exact else ("not_binary", "bins"), exact)

    def _state_options(self) -> tuple[Any, ...]:
        return (self.exact,) if self.decision_threshold == 0.5 else (self.exact, self.decision_threshold)

    def _encode(self, preds: Tensor, target: Tensor, *others: Any) -> Rows:
        encoding = Encoding(self.num_groups, self.input_type or "logits", self.ignore_index, self.decision_threshold)
        return encode_rows(encoding, preds, self._class_ids(preds, target, self.decision_threshold), *others)

    def update(
        self,
        preds: Tensor,
        target: Tensor,
        groups: Tensor,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
    ) -> None:
        """Add a batch, without waiting for the device. The arguments are those of `functional.selective_curves`."""
        inputs.check_batch(preds, target, groups, self.num_groups, self.decision_threshold)
        if inputs.num_classes(preds) != 2 and not self.not_binary:
            self.not_binary.append(torch.ones(1, dtype=torch.bool))
        is_plain = confidence is None and clusters is None and (self.exact or groups.ndim == 1)
        if is_plain and 8 * preds.numel() <= WAITING_VALUES:
            self.waiting.extend((preds.detach().clone(), target.clone(), groups.clone()))
            batches = len(self.waiting) // 3
            if batches >= WAITING_BATCHES or batches * max(preds.numel(), groups.numel()) >= WAITING_VALUES:
                self._flush()
        else:
            self._keep(self._encode(preds, target, groups, confidence, clusters))
        if confidence is not None:
            add_table(self.surveys, constant(Survey(own_confidence=1), torch.int64, preds.device))

    def forward(
        self,
        preds: Tensor,
        target: Tensor,
        groups: Tensor,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
    ) -> Any:
        """Add a batch and return the metric on that batch alone. Unlike ``update``, this waits for the device."""
        if not self.exact or self.dist_sync_on_step or self._is_synced:
            return super().forward(preds, target, groups, confidence, clusters)
        # torchmetrics would copy every stored row at each call. New lists suffice, to part from a collection's.
        for name in (*self._columns, "waiting", "surveys"):
            setattr(self, name, list(getattr(self, name)))
        self.update(preds, target, groups, confidence, clusters)
        self._flush()
        ranked = ranking.ExactRows(self._encode(preds, target, groups, confidence, clusters), self.num_groups)
        self._forward_cache = self._checked_value(ranked)
        return self._forward_cache

    def compute(self) -> Any:
        """The metric on all the rows so far. Bad values raise here."""
        if self.exact:
            rows = self._rows()
            value = self._checked_value(ranking.ExactRows(rows, self.num_groups))
            if self.validate_args and not self.not_binary and self._survey().own_confidence:
                check_own_confidence(rows, self.num_groups)
            return value
        return self._checked_value(self._binned_rows(self.num_groups)[0])

    def _checked_value(self, ranked: ranking.Ranking) -> Any:
        if not self._has_result(ranked.slots):
            ranked = ranking.ExactRows(no_rows(ranked.slots.device), self.num_groups)
        return self._value(ranked)

    def _value(self, ranked: ranking.Ranking) -> Any:
        raise NotImplementedError

    def _curves(self, ranked: ranking.Ranking, coverages: tuple[float, ...]) -> SelectiveCurves:
        return curves_from_ranking(ranked, coverages, self.group_weights, binary=not self.not_binary)

    def _keep(self, rows: Rows) -> None:
        if self.exact:
            self._store(rows)
        else:
            self._add_to_bins(rows, self.num_groups)

    def _flush(self) -> None:
        batches = list(zip(self.waiting[0::3], self.waiting[1::3], self.waiting[2::3], strict=True))
        self.waiting.clear()
        for _, alike in groupby(batches, lambda batch: list(map(layout_of, batch))):
            self._keep(self._encode(*map(torch.cat, zip(*alike, strict=True))))
