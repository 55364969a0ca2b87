"""What all the metrics share, including their departures from torchmetrics' defaults."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_selective.functional import options
from lightning_selective.functional.inputs import raise_on_faults
from lightning_selective.functional.options import InputType


class _Boxed:
    """Hides a result from torchmetrics, which would squeeze ``[1]`` and ``[1, 1]`` tensors to scalars."""

    def __init__(self, value: Any) -> None:
        self.value = value


class GroupMetric(Metric):
    is_differentiable = False
    full_state_update = False
    plot_lower_bound: float | None = 0.0
    plot_upper_bound: float | None = 1.0

    def __init__(
        self,
        num_groups: int,
        state_options: tuple[Any, ...],
        input_type: InputType,
        ignore_index: int | None,
        validate_args: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_groups = options.check_num_groups(num_groups)
        self.input_type = options.check_input_type(input_type)
        self.ignore_index = options.check_ignore_index(ignore_index)
        self.validate_args = options.check_bool("validate_args", validate_args)
        # A MetricCollection lets metrics share a state if theirs are equal after one batch. This state differs whenever
        # an option does that could make them differ later.
        digest = hashlib.sha256(repr((self.num_groups, input_type, ignore_index, state_options)).encode()).digest()
        self.add_state("options_digest", torch.tensor(list(digest[:16])), dist_reduce_fx="max")

    def _check_values(self, slots: Tensor) -> None:
        if self.validate_args:
            raise_on_faults(slots.tolist(), self.num_groups, self.input_type)

    def _check_device(self, batch: Tensor) -> None:
        if batch.device != self.options_digest.device:
            raise ValueError(
                f"`preds` is on {batch.device} but the metric is on {self.device}. Call metric.to(preds.device) first."
            )

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        boxed = super()._wrap_compute(lambda: _Boxed(compute()))

        @functools.wraps(compute)
        def unboxed() -> Any:
            result = boxed()
            value = result.value if isinstance(result, _Boxed) else result
            if self.compute_with_cache:
                self._computed = value
            return value

        return unboxed

    def _all_sum(self, counts: Tensor, gather: Callable[..., list[Tensor]], group: Any) -> Tensor:
        if gather is not gather_all_tensors:
            return torch.stack(gather(counts, group=group)).sum(0)
        total = counts.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result, a list of results over time, or by default the current one. Returns (figure, axes)."""
        return self._plot(val, ax)
