"""The group DRO loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_selective.functional import inputs, options
from lightning_selective.functional.tensors import at_least_float32


class GroupDRO(nn.Module):
    """A loss that leans on whichever groups do worst (Sagawa et al., 2020).

    In training mode each call raises ``log q_g`` by ``step_size · (ℓ_g + adjustment / √n_g)``, renormalises, and
    returns ``Σ_g q_g · ℓ_g``. ``ℓ_g`` is the group's mean loss over the batches of all processes together, and 0 if it
    is absent. In eval mode ``q`` stays as it is and processes do not communicate.

    Args:
        num_groups: The number of groups.
        step_size: How fast ``q`` moves.
        adjustment: Extra weight for small groups, which overfit more. It needs ``group_counts``.
        group_counts: ``n_g``, the training rows of each group. A group without any gets no adjustment.
        rebalance: Divide a group's summed loss by its expected number of rows in the batch instead of its actual
            number, so that a rare group does not lose its weight by being absent.

    >>> dro = GroupDRO(3, step_size=math.log(2))
    >>> dro(torch.tensor([1.0, 1.0]), torch.tensor([0, 1])), dro.weights
    (tensor(0.8000), tensor([0.4000, 0.4000, 0.2000]))
    """

    log_weights: Tensor
    group_counts: Tensor
    rows_seen: Tensor
    batches_seen: Tensor
    batches_absent: Tensor
    bad_rows: Tensor

    def __init__(
        self,
        num_groups: int,
        *,
        step_size: float = 0.01,
        adjustment: float = 0.0,
        group_counts: Any = None,
        rebalance: bool = False,
    ) -> None:
        super().__init__()
        self.num_groups = num_groups = options.check_num_groups(num_groups)
        self.step_size = options.check_float("step_size", step_size, "[0, inf)")
        self.adjustment = options.check_float("adjustment", adjustment, "[0, inf)")
        self.rebalance = options.check_bool("rebalance", rebalance)
        self.register_buffer("log_weights", torch.full((num_groups,), -math.log(num_groups), dtype=torch.float32))
        self.register_buffer("group_counts", torch.zeros(num_groups, dtype=torch.float32))
        self.register_buffer("rows_seen", torch.zeros(num_groups, dtype=torch.int64))
        self.register_buffer("batches_absent", torch.zeros(num_groups, dtype=torch.int64))
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("bad_rows", torch.zeros((), dtype=torch.int64), persistent=False)
        self._has_counts = False
        if group_counts is not None:
            self._set_counts(group_counts)

    @property
    def weights(self) -> Tensor:
        """``q``, of shape ``[G]``."""
        return self.log_weights.exp()

    def forward(self, per_row_loss: Tensor, groups: Tensor) -> Tensor:
        """The DRO loss, from ``[N]`` losses (``reduction="none"``) and ``[N]`` group ids.

        Ids out of range raise on the CPU. On an accelerator, or when compiled, raising would mean waiting: those rows
        are left out, the loss is NaN (its gradient is not), and `check` raises.
        """
        return self._loss(per_row_loss, groups, None, update=self.training, together=self.training)

    def check(self) -> None:
        """Raise if any group id since the last check was out of range. This waits for the device."""
        if count := int(self.bad_rows):
            self.bad_rows.zero_()
            raise inputs.BadValuesError(inputs.bad_groups_message(count, self.num_groups))

    def _loss(
        self, per_row_loss: Tensor, groups: Tensor, ignored: Tensor | None, update: bool, together: bool
    ) -> Tensor:
        self._check_arguments(per_row_loss, groups)
        size = self.num_groups
        # Two extra cells take the bad and the ignored rows, so that no shape depends on the data.
        cell = groups.long().masked_fill(inputs.outside(groups.long(), size), size)
        if ignored is not None:
            cell = cell.masked_fill(ignored, size + 1)
        losses = at_least_float32(per_row_loss)
        local_sums = losses.new_zeros(size + 2).index_add(0, cell, losses)
        totals = torch.stack(
            [local_sums.detach(), losses.new_zeros(size + 2).index_add(0, cell, torch.ones_like(losses))]
        )
        world = dist.get_world_size() if together and dist.is_available() and dist.is_initialized() else 1
        if world > 1:
            dist.all_reduce(totals)
        sums, rows, bad = totals[0, :size], totals[1, :size], totals[1, size]
        self.bad_rows += bad.long()
        if losses.device.type == "cpu" and not torch.compiler.is_compiling():
            self.check()

        seen = self.rows_seen + rows.long() if update or not together else self.rows_seen
        expected = rows.sum() * seen.to(rows.dtype) / seen.sum().clamp_min(1) if self.rebalance else rows
        divisor = torch.where(rows > 0, expected, 1.0)
        if update:
            self.rows_seen.copy_(seen)
            self.batches_seen += 1
            self.batches_absent += rows == 0
            self._step(sums / divisor)
        # DDP averages gradients over the processes, so each scales its own part of the global loss back up.
        loss = (self.weights * local_sums[:size] / divisor).sum() * world
        return loss + torch.zeros_like(bad).masked_fill(bad > 0, torch.nan)

    def _step(self, group_losses: Tensor) -> None:
        if self.adjustment:
            group_losses = group_losses + torch.where(
                self.group_counts > 0, self.adjustment * self.group_counts.rsqrt(), 0
            )
        moved = (self.log_weights + self.step_size * group_losses).log_softmax(0)
        # One overflowing batch, which a gradient scaler would skip, must not spoil the weights for good.
        self.log_weights.copy_(torch.where(moved.isfinite().all(), moved, self.log_weights))

    def _check_arguments(self, per_row_loss: Tensor, groups: Tensor) -> None:
        inputs.check_tensor("per_row_loss", per_row_loss)
        if per_row_loss.ndim != 1 or not per_row_loss.is_floating_point():
            raise ValueError(
                f"`per_row_loss` must be a float tensor of shape [N], got {per_row_loss.dtype} of shape "
                f'{list(per_row_loss.shape)}. Compute it with reduction="none".'
            )
        inputs.check_groups(groups, per_row_loss, "per_row_loss")
        if per_row_loss.device != self.log_weights.device:
            raise ValueError(
                f"`per_row_loss` is on {per_row_loss.device} but GroupDRO is on {self.log_weights.device}. "
                "Make it an attribute of your module, or move it with .to()."
            )
        if self.adjustment and not self._has_counts:
            raise ValueError("`adjustment` needs `group_counts`, the number of training rows in each group.")

    def _set_counts(self, group_counts: Any) -> None:
        counts = options.check_per_group("group_counts", group_counts, self.num_groups)
        self.group_counts.copy_(torch.tensor(counts, dtype=torch.float32))
        self._has_counts = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        given = self.group_counts.clone() if self._has_counts else None
        super()._load_from_state_dict(*args, **kwargs)
        if given is not None and not self.group_counts.any():
            self.group_counts.copy_(given)
        self._has_counts = bool(self.group_counts.any())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Spawned processes receive tensors in shared memory, where each would apply every step to the same weights.
        super().__setstate__(
            {**state, "_buffers": {name: buffer.clone() for name, buffer in state["_buffers"].items()}}
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GroupDRO":
        """Follow moves but not casts: in bfloat16 a step of 0.01 would be lost to rounding."""

        def move(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(move, recurse)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, step_size={self.step_size}, adjustment={self.adjustment}, rebalance={self.rebalance}"
        )
