"""The group DRO loss."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.functional import inputs, options
from lightning_selective.functional.tensors import at_least_float32, without_casting

# These are held as the bits of float32 values. FSDP casts every float buffer, and bfloat16 would lose a step of 0.01.
_FLOATS = {"log_weights": "log_weight_bits", "group_counts": "group_count_bits"}


class Weighed(NamedTuple):
    """The DRO loss of one batch."""

    loss: Tensor
    rows: Tensor
    """The counted rows of the global batch, per process."""


class GroupDRO(nn.Module):
    """A loss that leans on whichever groups do worst (Sagawa et al., 2020).

    In training mode each call raises ``log q_g`` by ``step_size · (ℓ_g + adjustment / √n_g)``, renormalises, and
    returns ``Σ_g q_g · ℓ_g``. ``ℓ_g`` is the group's mean loss over the batches of all processes together, and 0 if it
    is absent. In eval mode ``q`` stays as it is and processes do not communicate.

    If a step may skip its batch after the call, attach `SelectiveCallback`, which then takes the update back.

    Args:
        num_groups: The number of groups.
        step_size: How fast ``q`` moves.
        adjustment: Extra weight for small groups, which overfit more. It needs ``group_counts``.
        group_counts: ``n_g``, the training rows of each group. A group without any gets no adjustment.
        rebalance: Divide a group's summed loss by its expected number of rows in the batch instead of its actual
            number, so that a rare group does not lose its weight by being absent. That is the batch's memberships
            times the group's share of those seen so far.

    Examples:
        >>> dro = GroupDRO(3, step_size=math.log(2))
        >>> dro(torch.tensor([1.0, 1.0]), torch.tensor([0, 1])), dro.weights
        (tensor(0.8000), tensor([0.4000, 0.4000, 0.2000]))
    """

    log_weight_bits: Tensor
    group_count_bits: Tensor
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
        self.has_counts = group_counts is not None
        counts = (0.0,) * num_groups
        if self.has_counts:
            counts = options.check_per_group("group_counts", group_counts, num_groups)
        uniform = torch.full((num_groups,), -math.log(num_groups), dtype=torch.float32)
        self.register_buffer("log_weight_bits", _bits(uniform), persistent=False)
        self.register_buffer("group_count_bits", _bits(torch.tensor(counts, dtype=torch.float32)), persistent=False)
        self.register_buffer("rows_seen", torch.zeros(num_groups, dtype=torch.int64))
        self.register_buffer("batches_absent", torch.zeros(num_groups, dtype=torch.int64))
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("bad_rows", torch.zeros((), dtype=torch.int64), persistent=False)

    @property
    def log_weights(self) -> Tensor:
        return self.log_weight_bits.view(torch.float32)

    @property
    def group_counts(self) -> Tensor:
        return self.group_count_bits.view(torch.float32)

    @property
    def weights(self) -> Tensor:
        """``q``, of shape ``[G]``."""
        return self.log_weights.exp()

    def forward(self, per_row_loss: Tensor, groups: Tensor) -> Tensor:
        """The DRO loss, from ``[N]`` losses (``reduction="none"``) and ``[N]`` ids or boolean ``[N, G]`` membership.

        A row that is in no group adds nothing, so give such rows a column of their own.

        Ids out of range raise on the CPU. On an accelerator, or when compiled, raising would mean waiting: those rows
        are left out, the loss is NaN (its gradient is not), and `check` raises.
        """
        return weigh(self, per_row_loss, groups, update=self.training, together=self.training).loss

    def check(self) -> None:
        """Raise if any group id since the last check was out of range. This waits for the device."""
        count = int(self.bad_rows)
        if count:
            self.bad_rows.zero_()
            raise inputs.BadValuesError(inputs.bad_groups_message(count, self.num_groups))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: getattr(self, name) for name in _FLOATS})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        version = metadata.get("version") or 1
        if version > self._version:
            raise ValueError(
                f"The GroupDRO state has version {version}, and this lightning-selective reads up to {self._version}. "
                "Upgrade the package."
            )
        for name, buffer in _FLOATS.items():
            saved = state_dict.pop(prefix + name, None)
            if saved is None:
                missing.append(prefix + name)
            elif saved.shape != (self.num_groups,):
                errors.append(f"size mismatch for {prefix}{name}: {len(saved)} groups, not {self.num_groups}.")
            elif name == "log_weights" or saved.any():  # counts that were given outlive a state without any
                getattr(self, buffer).copy_(_bits(saved))
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        self.has_counts = bool(self.group_counts.any())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Spawned processes receive tensors in shared memory, where each would apply every step to the same weights.
        super().__setstate__(migrations.pickled_group_dro(state))
        self._buffers = copy.deepcopy(self._buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GroupDRO":
        return super()._apply(without_casting(fn), recurse)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, step_size={self.step_size}, adjustment={self.adjustment}, rebalance={self.rebalance}"
        )


def _bits(values: Tensor) -> Tensor:
    return values.float().view(torch.int32)


def set_counts(dro: GroupDRO, counts: Tensor) -> None:
    dro.group_count_bits.copy_(_bits(counts))
    dro.has_counts = bool(counts.any())


def add_group(dro: GroupDRO, *, dormant: bool) -> None:
    """Append a group. A ``dormant`` one has no weight until its first row comes, as it may never have any."""
    last = -math.inf if dormant else -math.log(dro.num_groups)
    dro.log_weight_bits = _bits(nn.functional.pad(dro.log_weights, (0, 1), value=last).log_softmax(0))
    for name in ("group_count_bits", "rows_seen", "batches_absent"):
        setattr(dro, name, nn.functional.pad(getattr(dro, name), (0, 1)))
    dro.num_groups += 1


def weigh(
    dro: GroupDRO,
    per_row_loss: Tensor,
    groups: Tensor,
    *,
    update: bool,
    together: bool,
    counted: Tensor | None = None,
    class_weights: Tensor | None = None,
    process_group: Any = None,
) -> Weighed:
    """The DRO loss. ``counted`` says how much of a row each loss stands for, which is usually all or nothing.

    The losses are divided by the mean of the rows' ``class_weights``.
    """
    _check_arguments(dro, per_row_loss, groups)
    losses = at_least_float32(per_row_loss)
    counted = torch.ones_like(losses, dtype=torch.bool) if counted is None else counted
    losses, ones = losses.masked_fill(counted == 0, 0.0), counted.to(losses.dtype)
    local_sums, local_rows, bad = _sum_by_group(losses, ones, groups, dro.num_groups)
    mass = ones if class_weights is None else ones * class_weights
    totals = torch.cat([local_sums.detach(), local_rows, torch.stack([bad, ones.sum(), mass.sum()])])
    is_distributed = together and dist.is_available() and dist.is_initialized()
    world = dist.get_world_size(process_group) if is_distributed else 1
    if world > 1:
        dist.all_reduce(totals, group=process_group)
    sums, rows = totals[:-3].view(2, -1).unbind()
    bad, all_rows, all_mass = totals[-3:].unbind()
    dro.bad_rows += bad.long()
    if losses.device.type == "cpu" and not torch.compiler.is_compiling():
        dro.check()

    new_rows = rows.round().long().maximum(rows > 0)
    seen = dro.rows_seen + new_rows if update or not together else dro.rows_seen
    expected = rows.sum() * seen.to(rows.dtype) / seen.sum().clamp_min(1) if dro.rebalance else rows
    divisor = torch.where(rows > 0, expected * (all_mass / all_rows), 1.0)
    if update:
        dro.rows_seen.copy_(seen)
        dro.batches_seen += 1
        dro.batches_absent += rows == 0
        _step(dro, sums / divisor, rows > 0)
    # DDP averages gradients over the processes, so each scales its own part of the global loss back up.
    loss = (dro.weights * local_sums / divisor).sum() * world
    return Weighed(loss + torch.zeros_like(bad).masked_fill(bad > 0, torch.nan), all_rows / world)


def _sum_by_group(losses: Tensor, ones: Tensor, groups: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's summed loss and rows, and the rows whose id is bad. No shape depends on the data."""
    if groups.ndim == 2:
        sums, rows = (torch.where(groups, values[:, None], 0.0).sum(0) for values in (losses, ones))
        return sums, rows, losses.new_zeros(())
    cell = groups.long().masked_fill(inputs.outside(groups.long(), size), size)
    sums, rows = (losses.new_zeros(size + 1).index_add(0, cell, values) for values in (losses, ones))
    return sums[:size], rows[:size], rows[size]


def _step(dro: GroupDRO, group_losses: Tensor, present: Tensor) -> None:
    if dro.adjustment:
        group_losses = group_losses + torch.where(dro.group_counts > 0, dro.adjustment * dro.group_counts.rsqrt(), 0)
    # A dormant group wakes with the mean weight of the others.
    wakes = present & (dro.log_weights == -math.inf)
    before = dro.log_weights.masked_fill(wakes, -math.log(max(dro.num_groups - 1, 1)))
    moved = (before + dro.step_size * group_losses).log_softmax(0)
    # One overflowing batch, which a gradient scaler would skip, must not spoil the weights for good.
    dro.log_weight_bits.copy_(_bits(torch.where(group_losses.isfinite().all(), moved, dro.log_weights)))


def _check_arguments(dro: GroupDRO, per_row_loss: Tensor, groups: Tensor) -> None:
    inputs.check_tensor("per_row_loss", per_row_loss)
    if per_row_loss.ndim != 1 or not per_row_loss.is_floating_point():
        raise ValueError(
            f"`per_row_loss` must be a float tensor of shape [N], got {per_row_loss.dtype} of shape "
            f'{list(per_row_loss.shape)}. Compute it with reduction="none".'
        )
    inputs.check_groups(groups, dro.num_groups, per_row_loss, "per_row_loss")
    if per_row_loss.device != dro.rows_seen.device:
        raise ValueError(
            f"`per_row_loss` is on {per_row_loss.device} but GroupDRO is on {dro.rows_seen.device}. "
            "Make it an attribute of your module, or move it with .to()."
        )
    if dro.adjustment and not dro.has_counts:
        raise ValueError("`adjustment` needs `group_counts`, the number of training rows in each group.")
