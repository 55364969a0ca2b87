"""The classic fairness criteria as a metric."""

from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options, rates
from lightning_selective.functional.rows import Rows, check_batch, first_slot
from lightning_selective.functional.tensors import add_counts
from lightning_selective.metrics.base import GroupMetric, total_of


class GroupFairness(GroupMetric):
    """Gaps between groups in the criteria of Hardt, Price and Srebro (2016), as a dict of scalars.

    A gap is max − min over the groups where the rate is defined, and NaN if there are fewer than two. With more than
    two classes it is the largest over the classes. If each group holds only one label, as (label, attribute) groups do,
    demographic parity and the PPV and NPV gaps mean nothing and are NaN. With more than two classes, so are the
    false positive and equalized odds gaps.

    Args:
        num_groups: The number of groups, absent ones included.
        threshold: With two classes, the probability above which the decision is 1.
        input_type: ``"logits"`` or ``"probabilities"``. If not given, logits, unless all could be probabilities.
        ignore_index: A target whose rows are left out.
        validate_args: If False, rows with bad values are left out instead of raising in ``compute``.
        criterion: One key of the dict, to return as a scalar. ``self.log``, ``BootStrapper`` and ``MetricTracker``
            need that.
        **kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> metric = GroupFairness(2)
        >>> gaps = metric(torch.tensor([2.0, -1.0, 3.0, 1.0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
        >>> gaps["demographic_parity_difference"], gaps["equalized_odds_difference"]
        (tensor(0.5000), tensor(1.))
    """

    criterion: str | None = None  # also for a metric that version 0.1 pickled
    _needs_confidence = False
    _tables = ("surveys", "outcomes")
    outcomes: list[Tensor]

    def __init__(
        self,
        num_groups: int,
        *,
        threshold: float = 0.5,
        input_type: options.InputType | None = None,
        ignore_index: int | None = inputs.LEFT_OUT,
        validate_args: bool = True,
        criterion: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.threshold = options.check_float("threshold", threshold, "[0, 1]")
        self.criterion = options.check_choice("criterion", criterion, (None, *rates.CRITERIA))
        super().__init__(options.check_num_groups(num_groups), input_type, ignore_index, validate_args, **kwargs)

    @property
    def decision_threshold(self) -> float:  # type: ignore[override]
        return self.threshold

    @property
    def higher_is_better(self) -> bool | None:  # type: ignore[override]
        return None if self.criterion is None else self.criterion.endswith("ratio")

    def _state_options(self) -> tuple[Any, ...]:
        return (self.threshold,)

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add a batch, without waiting for the device."""
        check_batch(self._encoding, preds, target, groups)
        classes = inputs.num_classes(preds)
        if not self.outcomes:
            self.outcomes.append(rates.no_outcomes(self.num_groups, classes, preds.device))
        if classes != self._classes:
            raise ValueError("`preds` has a number of classes unlike earlier batches. Call reset() in between.")
        self._add(preds, target, groups)

    @property
    def _classes(self) -> int:
        return rates.by_group(self.outcomes[0], self.num_groups).shape[1]

    def _store(self, rows: Rows, groups: Tensor) -> None:
        counts = total_of(self.outcomes, groups.device)
        add_counts(counts[-inputs.NUM_SLOTS :], (rows.cell - first_slot(self.num_groups)).clamp_min(inputs.IGNORED))
        self.outcomes[:] = [rates.count_outcomes(counts, rows, groups, self.num_groups, self._classes)]

    def compute(self) -> Any:
        """The gaps on all the rows so far. Bad values raise here."""
        self._flush()
        counts = total_of(self.outcomes or [rates.no_outcomes(self.num_groups, 2, self.device)])
        if not self._has_result(counts):
            counts = torch.zeros_like(counts)
        gaps = rates.fairness_gaps(rates.rates_from_table(rates.by_group(counts, self.num_groups)))
        return gaps if self.criterion is None else gaps[self.criterion]
