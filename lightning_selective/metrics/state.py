"""The state of the selective metrics: every row, or counts in fixed bins."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_selective.functional import inputs, options, ranking
from lightning_selective.functional.curves import SelectiveCurves, check_encoding, curves_from_ranking
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.rows import Encoding, Rows, encode_rows, first_slot, gather_rows, join_rows, no_rows
from lightning_selective.metrics.base import GroupMetric, writable

_COLUMNS = ("confidence_bits", "cells", "members", "clusters")
_WAITING_BATCHES, _WAITING_VALUES = 64, 2**17
_MERGE_EVERY = 128  # pieces; a tensor object costs as much memory as 60 rows, so small pieces are joined
_FULL_PIECE = 32_768  # rows; joining larger pieces again would make the cost of `update` grow


def _to_bits(confidence: Tensor) -> Tensor:
    """Confidences are stored as integers of the same size, so that no cast of a checkpoint can round them."""
    return confidence.view(torch.int64 if confidence.dtype == torch.float64 else torch.int32)


class SelectiveMetric(GroupMetric):
    """Base of the selective metrics. `SelectiveCurve` describes the options, which they all take."""

    decision_threshold = 0.5  # also for a metric that version 0.1 pickled
    confidence_bits: list[Tensor]
    cells: list[Tensor]
    members: list[Tensor]
    clusters: list[Tensor]
    waiting: list[Tensor]  # the preds, target and groups of small batches, which are encoded many at once
    not_binary: list[Tensor]  # holds a mark once there is a row that is not known to be a positive or a negative
    bins: Tensor
    edge_bits: Tensor

    def __init__(
        self,
        num_groups: int,
        *,
        group_weights: Numbers | None = None,
        exact: bool = True,
        input_type: InputType = "logits",
        ignore_index: int | None = None,
        validate_args: bool = True,
        decision_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        encoding = check_encoding(num_groups, input_type, ignore_index, decision_threshold)
        self.exact, self.decision_threshold = options.check_bool("exact", exact), encoding.decision_threshold
        super().__init__(encoding, options.check_bool("validate_args", validate_args), **kwargs)
        self.group_weights = options.check_group_weights(group_weights, self.num_groups)
        for name in ("not_binary", *_COLUMNS, "waiting") if exact else ("not_binary",):
            self.add_state(name, [], dist_reduce_fx="cat")
        if not exact:
            ranking.check_binned_groups(self.num_groups)
            self.add_state("bins", ranking.empty_bins(self.num_groups, self.device), dist_reduce_fx="sum")
            self.register_buffer("edge_bits", _to_bits(ranking.bin_edges()), persistent=False)

    def _state_options(self) -> tuple[Any, ...]:
        return (self.exact,) if self.decision_threshold == 0.5 else (self.exact, self.decision_threshold)

    @property
    def _encoding(self) -> Encoding:
        return Encoding(self.num_groups, self.input_type, self.ignore_index, self.decision_threshold)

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
        if not self.exact:
            self._add_to_bins(encode_rows(self._encoding, preds, target, groups, confidence, clusters))
        elif confidence is None and clusters is None and 4 * preds.numel() <= _WAITING_VALUES:
            self.waiting.extend((preds.detach().clone(), target.clone(), groups.clone()))
            if len(self.waiting) // 3 >= min(_WAITING_BATCHES, _WAITING_VALUES // max(preds.numel(), 1)):
                self._encode_waiting()
        else:
            self._store(encode_rows(self._encoding, preds, target, groups, confidence, clusters))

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
        for name in (*_COLUMNS, "waiting"):
            setattr(self, name, list(getattr(self, name)))
        self.update(preds, target, groups, confidence, clusters)
        ranked = ranking.ExactRows(
            encode_rows(self._encoding, preds, target, groups, confidence, clusters), self.num_groups
        )
        self._forward_cache = self._checked_value(ranked)
        return self._forward_cache

    def compute(self) -> Any:
        """The metric on all the rows so far. Bad values raise here."""
        if self.exact:
            return self._checked_value(ranking.ExactRows(self._rows(), self.num_groups))
        return self._checked_value(ranking.BinnedRows(self.bins, self.edge_bits.view(torch.float32)))

    def _checked_value(self, ranked: ranking.Ranking) -> Any:
        self._check_values(ranked.slots)
        return self._value(ranked)

    def _value(self, ranked: ranking.Ranking) -> Any:
        raise NotImplementedError

    def _curves(self, ranked: ranking.Ranking, coverages: tuple[float, ...]) -> SelectiveCurves:
        return curves_from_ranking(ranked, coverages, self.group_weights, binary=not self.not_binary)

    # Storage. The lists change in place, as the members of a MetricCollection share them.

    def _add_to_bins(self, rows: Rows) -> None:
        if rows.members is not None or rows.clusters is not None:
            raise ValueError("exact=False keeps no rows, so it takes only group ids and no `clusters`. Use exact=True.")
        if rows.cell.device != self.bins.device:
            raise ValueError(
                f"`preds` is on {rows.cell.device} but the metric is on {self.device}. "
                "Call metric.to(preds.device) first."
            )
        self.bins = writable(self.bins)
        ranking.add_to_bins(self.bins, rows, self.edge_bits.view(torch.float32))

    def _encode_waiting(self) -> None:
        batches = [self.waiting[start : start + 3] for start in range(0, len(self.waiting), 3)]
        self.waiting.clear()
        for _, alike in groupby(batches, lambda batch: [(part.shape[1:], part.dtype, part.device) for part in batch]):
            self._store(encode_rows(self._encoding, *map(torch.cat, zip(*alike, strict=True))))

    def _store(self, rows: Rows) -> None:
        start = len(self.cells)
        if start % _MERGE_EVERY == _MERGE_EVERY - 1:
            while start and self.cells[start - 1].shape[0] < _FULL_PIECE:
                start -= 1
            rows = join_rows([*self._pieces(start), rows.to(self.cells[-1].device)])
        absent = rows.cell.new_empty(0)
        for name, column in zip(_COLUMNS, rows._replace(confidence=_to_bits(rows.confidence)), strict=True):
            getattr(self, name)[start:] = [absent if column is None else column]

    def _pieces(self, start: int) -> list[Rows]:
        pieces = []
        for bits, cell, *others in zip(*(getattr(self, name)[start:] for name in _COLUMNS), strict=True):
            confidence = bits.view(torch.float64 if bits.dtype == torch.int64 else torch.float32)
            pieces.append(Rows(confidence, cell, *(column if column.shape[0] else None for column in others)))
        return pieces

    def _rows(self) -> Rows:
        self._encode_waiting()
        return join_rows(self._pieces(0)) if self.cells else no_rows(self.device)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        if self.exact:
            self._encode_waiting()
        return super().state_dict(*args, **kwargs)

    @property
    def metric_state(self) -> dict[str, Any]:
        if self.exact:
            self._encode_waiting()
        return super().metric_state

    def _move_list_states_to_cpu(self) -> None:
        if self.exact:
            self._encode_waiting()
        super()._move_list_states_to_cpu()

    def _from_version_1(self, state: dict[str, Any]) -> dict[str, Any]:
        """Its cells were ``2 * group + correct``, followed by the slots."""
        old_slots, slots = 2 * self.num_groups, first_slot(self.num_groups)
        mark = [torch.ones(1, dtype=torch.bool)]
        if not self.exact:
            old, bins = state["bins"], ranking.empty_bins(self.num_groups, state["bins"].device)
            table = old[: -inputs.NUM_SLOTS].view(self.num_groups, 2, -1)
            bins[: -inputs.NUM_SLOTS].view(self.num_groups + 1, 2, 2, -1)[:-1, 0] = table
            bins[-inputs.NUM_SLOTS :] = old[-inputs.NUM_SLOTS :]
            return {"bins": bins, "not_binary": mark if table.any() else []}
        cells = [torch.where(old < old_slots, 2 * old - old % 2, old - old_slots + slots) for old in state["cells"]]
        absent = [cell.new_empty(0) for cell in cells]
        return {
            "cells": cells,
            "members": absent,
            "clusters": list(absent),
            "waiting": [],
            "not_binary": mark if cells else [],
        }

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        # torchmetrics sends a float32 placeholder for a rank without rows, which aborts when the others' type differs.
        gather = partial(dist_sync_fn, group=process_group or self.process_group)
        marks = gather(self.options_digest.new_tensor([len(self.not_binary)]))
        self.not_binary = [mark for mark in marks if mark]
        if not self.exact:
            self.bins = torch.stack(gather(self.bins)).sum(0)
            return
        rows = gather_rows(self._rows(), gather, self.device)
        for name in _COLUMNS:
            setattr(self, name, [])
        self._store(rows)
