"""The state of the selective metrics: every row, or counts in fixed bins."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options, ranking
from lightning_selective.functional.curves import SelectiveCurves, curves_from_ranking
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.own_confidence import check_own_confidence
from lightning_selective.functional.rows import Encoding, Rows, encode_rows, no_rows
from lightning_selective.functional.scores import Survey
from lightning_selective.functional.tensors import constant
from lightning_selective.metrics.base import add_table
from lightning_selective.metrics.store import RowStore, to_bits

_WAITING_BATCHES, _WAITING_VALUES = 64, 2**17


class SelectiveMetric(RowStore):
    """Base of the selective metrics. `SelectiveCurve` describes the options, which they all take."""

    decision_threshold = 0.5  # also for a metric that version 0.1 pickled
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
        for name in ("not_binary", *self._columns, "waiting") if exact else ("not_binary", "waiting"):
            self.add_state(name, [], dist_reduce_fx="cat")
        if not exact:
            ranking.check_binned_groups(self.num_groups)
            self.add_state("bins", ranking.empty_bins(self.num_groups, self.device), dist_reduce_fx="sum")
            self.register_buffer("edge_bits", to_bits(ranking.bin_edges()), persistent=False)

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
        keep = self._store if self.exact else self._add_to_bins
        is_plain = confidence is None and clusters is None
        is_binnable = self.exact or (groups.ndim == 1 and preds.device == self.bins.device)
        if is_plain and is_binnable and 4 * preds.numel() <= _WAITING_VALUES:
            self.waiting.extend((preds.detach().clone(), target.clone(), groups.clone()))
            if len(self.waiting) // 3 >= min(_WAITING_BATCHES, _WAITING_VALUES // max(preds.numel(), 1)):
                self._flush()
        else:
            keep(self._encode(preds, target, groups, confidence, clusters))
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
        self._flush()
        return self._checked_value(ranking.BinnedRows(self.bins, self.edge_bits.view(torch.float32)))

    def _checked_value(self, ranked: ranking.Ranking) -> Any:
        if not self._has_result(ranked.slots):
            ranked = ranking.ExactRows(no_rows(ranked.slots.device), self.num_groups)
        return self._value(ranked)

    def _value(self, ranked: ranking.Ranking) -> Any:
        raise NotImplementedError

    def _curves(self, ranked: ranking.Ranking, coverages: tuple[float, ...]) -> SelectiveCurves:
        return curves_from_ranking(ranked, coverages, self.group_weights, binary=not self.not_binary)

    def _add_to_bins(self, rows: Rows) -> None:
        if rows.members is not None or rows.clusters is not None:
            raise ValueError("exact=False keeps no rows, so it takes only group ids and no `clusters`. Use exact=True.")
        if rows.cell.device != self.bins.device:
            raise ValueError(
                f"`preds` is on {rows.cell.device} but the metric is on {self.device}. "
                "Call metric.to(preds.device) first."
            )
        # In place whatever the mode, as the members of a MetricCollection share the bins.
        with torch.inference_mode(self.bins.is_inference()):
            ranking.add_to_bins(self.bins, rows, self.edge_bits.view(torch.float32))

    def _flush(self) -> None:
        keep = self._store if self.exact else self._add_to_bins
        batches = [self.waiting[start : start + 3] for start in range(0, len(self.waiting), 3)]
        self.waiting.clear()
        for _, alike in groupby(batches, lambda batch: [(part.shape[1:], part.dtype, part.device) for part in batch]):
            keep(self._encode(*map(torch.cat, zip(*alike, strict=True))))
