"""The state of the selective metrics: every row, or counts in fixed bins."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_selective.functional import options, ranking
from lightning_selective.functional.counting import count
from lightning_selective.functional.curves import SelectiveCurves, curves_from_counts
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.rows import Rows, encode_rows, no_rows
from lightning_selective.metrics.base import GroupMetric

_MERGE_EVERY = 128  # pieces; a tensor object costs as much memory as 60 rows, so small batches are joined
_FULL_PIECE = 32_768  # rows; joining larger pieces again would make the cost of `update` grow


def _to_bits(confidence: Tensor) -> Tensor:
    """Confidences are stored as integers of the same size, so that ``model.to(torch.bfloat16)`` cannot round them."""
    return confidence.view(torch.int64 if confidence.dtype == torch.float64 else torch.int32)


def _join(pieces: list[Tensor]) -> Tensor:
    return torch.cat([bits.view(torch.float64 if bits.dtype == torch.int64 else torch.float32) for bits in pieces])


class SelectiveMetric(GroupMetric):
    """Base of the selective metrics, which all take these options.

    Args:
        num_groups: The number of groups, absent ones included.
        group_weights: The groups' shares or counts in the population that averages should describe.
        exact: Keep 8 bytes a row (12 for float64 confidences). If False, keep 250 kB a group for any number of rows:
            thresholds then fall on fixed bin edges, and each point reported is still a point of the exact curve.
        input_type: ``"logits"`` or ``"probabilities"``.
        ignore_index: A target whose rows are left out.
        validate_args: If False, rows with bad values are left out instead of raising in ``compute``.
        kwargs: The options of `torchmetrics.Metric`.
    """

    confidence_bits: list[Tensor]
    cells: list[Tensor]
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
        **kwargs: Any,
    ) -> None:
        super().__init__(num_groups, (exact,), input_type, ignore_index, validate_args, **kwargs)
        self.exact = options.check_bool("exact", exact)
        self.group_weights = options.check_group_weights(group_weights, self.num_groups)
        if exact:
            self.add_state("confidence_bits", [], dist_reduce_fx="cat")
            self.add_state("cells", [], dist_reduce_fx="cat")
            return
        if self.num_groups > ranking.MAX_BINNED_GROUPS:
            raise ValueError(
                f"exact=False takes 250 kB a group and allows {ranking.MAX_BINNED_GROUPS:,} groups, but `num_groups` "
                f"is {self.num_groups:,}. Use exact=True, which takes 8 bytes a row."
            )
        self.add_state("bins", ranking.empty_bins(self.num_groups), dist_reduce_fx="sum")
        self.register_buffer("edge_bits", _to_bits(ranking.bin_edges()), persistent=False)

    def update(self, preds: Tensor, target: Tensor, groups: Tensor, confidence: Tensor | None = None) -> None:
        """Add a batch, without waiting for the device. The arguments are those of `functional.selective_curves`."""
        rows = encode_rows(preds, target, groups, self.num_groups, confidence, self.input_type, self.ignore_index)
        if not self.exact:
            self._check_device(preds)
            ranking.add_to_bins(self.bins, rows, self.edge_bits.view(torch.float32))
            return
        if len(self.cells) % _MERGE_EVERY == _MERGE_EVERY - 1:
            self._merge_small_pieces()
        self.confidence_bits.append(_to_bits(rows.confidence))
        self.cells.append(rows.cell)

    def _merge_small_pieces(self) -> None:
        start = len(self.cells)
        while start and self.cells[start - 1].shape[0] < _FULL_PIECE:
            start -= 1
        if start < len(self.cells):
            self.confidence_bits[start:] = [_to_bits(_join(self.confidence_bits[start:]))]
            self.cells[start:] = [torch.cat(self.cells[start:])]

    def forward(self, preds: Tensor, target: Tensor, groups: Tensor, confidence: Tensor | None = None) -> Any:
        """Add a batch and return the metric on that batch alone. Unlike ``update``, this waits for the device."""
        if not self.exact or self.dist_sync_on_step or self._is_synced:
            return super().forward(preds, target, groups, confidence)
        # torchmetrics would copy every stored row at each call. New lists suffice, to part from a collection's.
        self.confidence_bits, self.cells = list(self.confidence_bits), list(self.cells)
        self.update(preds, target, groups, confidence)
        batch = Rows(_join(self.confidence_bits[-1:]), self.cells[-1])
        self._forward_cache = self._checked_value(ranking.SortedRows(batch, self.num_groups))
        return self._forward_cache

    def compute(self) -> Any:
        return self._checked_value(self._ranking())

    def _checked_value(self, ranked: ranking.Ranking) -> Any:
        self._check_values(ranked.slots)
        return self._value(ranked)

    def _value(self, ranked: ranking.Ranking) -> Any:
        raise NotImplementedError

    def _curves(self, ranked: ranking.Ranking, coverages: tuple[float, ...]) -> SelectiveCurves:
        return curves_from_counts(count(ranked, coverages, self.group_weights), coverages, self.group_weights)

    def _rows(self) -> Rows:
        return Rows(_join(self.confidence_bits), torch.cat(self.cells)) if self.cells else no_rows(self.device)

    def _ranking(self) -> ranking.Ranking:
        if self.exact:
            return ranking.SortedRows(self._rows(), self.num_groups)
        return ranking.BinnedRows(self.bins, self.edge_bits.view(torch.float32))

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        # torchmetrics sends a float32 placeholder for a rank without rows, which aborts when the others' type differs.
        group = process_group or self.process_group
        if not self.exact:
            self.bins = self._all_sum(self.bins, dist_sync_fn, group)
            return
        confidence, cell = self._rows()
        if self._all_sum(cell.new_tensor([confidence.dtype == torch.float64]), dist_sync_fn, group):
            confidence = confidence.double()
        self.confidence_bits = list(dist_sync_fn(_to_bits(confidence), group=group))
        self.cells = list(dist_sync_fn(cell, group=group))
