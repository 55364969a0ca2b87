"""The classic fairness criteria as a metric."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_selective.functional import options
from lightning_selective.functional.inputs import num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.functional.rates import (
    fairness_gaps,
    outcome_index,
    outcome_size,
    rates_from_table,
    split_outcomes,
)
from lightning_selective.metrics.base import GroupMetric


class GroupFairness(GroupMetric):
    """Gaps between groups in the criteria of Hardt, Price and Srebro (2016), as a dict of scalars.

    A gap is max − min over the groups where the rate is defined, and NaN if there are fewer than two. With more than
    two classes it is the largest over the classes. If each group holds only one label, as (label, attribute) groups do,
    demographic parity and the PPV and NPV gaps mean nothing and are NaN. With more than two classes, so are the
    false positive and equalized odds gaps.

    ``threshold`` is a probability. The other options are those of the selective metrics.

    >>> metric = GroupFairness(2)
    >>> gaps = metric(torch.tensor([2.0, -1.0, 3.0, 1.0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    >>> gaps["demographic_parity_difference"], gaps["equalized_odds_difference"]
    (tensor(0.5000), tensor(1.))
    """

    higher_is_better = None  # the ratio is better high, the differences low
    outcomes: list[Tensor]

    def __init__(
        self,
        num_groups: int,
        *,
        threshold: float = 0.5,
        input_type: InputType = "logits",
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> None:
        self.threshold = options.check_float("threshold", threshold, "[0, 1]")
        super().__init__(num_groups, (self.threshold,), input_type, ignore_index, validate_args, **kwargs)
        # Tables of counts to be summed. It is a list because their size is known only from the first batch.
        self.add_state("outcomes", [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add a batch, without waiting for the device."""
        index = torch.cat(
            outcome_index(preds, target, groups, self.num_groups, self.threshold, self.input_type, self.ignore_index)
        )
        size = outcome_size(self.num_groups, num_classes(preds))
        if len(self.outcomes) != 1:
            self.outcomes[:] = [self._table() if self.outcomes else index.new_zeros(size)]
        if self.outcomes[0].shape[0] != size:
            raise ValueError(f"`preds` has {num_classes(preds)} classes, unlike earlier batches. Call reset() first.")
        self.outcomes[0] = self.outcomes[0].to(index.device).index_add_(0, index, torch.ones_like(index))

    def forward(self, preds: Tensor, target: Tensor, groups: Tensor) -> dict[str, Tensor]:
        """Add a batch and return the gaps on that batch alone."""
        gaps = super().forward(preds, target, groups)
        self.outcomes = [self._table()]  # torchmetrics appends the batch's table to the earlier one
        return gaps

    def _table(self) -> Tensor:
        if not self.outcomes:
            return torch.zeros(outcome_size(self.num_groups, 2), dtype=torch.int64, device=self.device)
        if len({table.shape for table in self.outcomes}) > 1:
            raise ValueError("`preds` had different numbers of classes in different batches. Call reset() in between.")
        return torch.stack(self.outcomes).sum(0)

    def compute(self) -> dict[str, Tensor]:
        table, slots = split_outcomes(self._table(), self.num_groups)
        self._check_values(slots)
        return fairness_gaps(rates_from_table(table))

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        # A rank without rows does not know the number of classes, so it sends an empty table.
        table = self._table() if self.outcomes else self._table()[:0]
        self.outcomes = [part for part in dist_sync_fn(table, group=process_group or self.process_group) if len(part)]
