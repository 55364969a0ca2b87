"""The state of the selective metrics: every row, or counts in fixed bins."""

from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options, ranking
from lightning_selective.functional.curves import SelectiveCurves, curves_from_ranking
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.rows import Encoding, Rows, check_own_confidence, encode_rows, no_rows
from lightning_selective.functional.scores import Survey
from lightning_selective.functional.tensors import constant
from lightning_selective.metrics.base import add_table
from lightning_selective.metrics.store import WAITING_VALUES, RowStore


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
            self._set_aside((preds.detach().clone(), target.clone(), groups.clone()))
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
        for batch in self._take_waiting(3):
            self._keep(self._encode(*batch))
