"""Taking back group DRO's update for a batch that the step skipped."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_selective.metrics.processes import Processes
from lightning_selective.repair.dro import GroupDRO


class SkipGuard:
    """DRO moves its weights when it computes the loss, before the step decides whether to train on it.

    So its state is copied before each batch, and put back if the batch is skipped. Nothing here waits for the device.
    """

    def __init__(self, trainer: Any, dro: GroupDRO, processes: Processes) -> None:
        self._trainer, self._dro, self._processes = trainer, dro, processes
        self._module = trainer.lightning_module
        self._before_batch: list[Tensor] = []
        self._before_gradients: list[Tensor] = []
        """The state before the batches whose gradients a manual step has neither applied nor cleared yet."""
        self._losses: list[Tensor] = []
        self._version = (0, 0)

    def start_batch(self) -> None:
        if not self._before_batch:  # LBFGS runs its step again on the same batch
            self._before_batch = [each.clone() for each in self._state()]
            self._undo_cleared_gradients()
            self._version = self._weights_version()

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._before_batch:
            self._undo_cleared_gradients()
            self._losses.append(loss.detach().reshape(()))
        return original(loss, *args, **kwargs)

    def end_batch(self, has_gradient: Tensor | None) -> Tensor | None:
        """Undo a skipped batch, and return whether this process trained on a loss other than 0.

        ``has_gradient`` says whether a gradient reached the DRO loss, where that is known.
        """
        if not self._before_batch:
            return None
        has_stepped = self._weights_version() != self._version
        trained = torch.full((), has_stepped and not self._module.automatic_optimization, device=self._processes.device)
        if self._losses:
            trained = torch.stack(self._losses).abs().gt(0).any()
        is_finite = torch.stack(self._losses).isfinite().all() if self._losses else True
        keep = ((trained if has_gradient is None else has_gradient) & is_finite).int()
        if self._processes.size > 1:  # a row that spoils one process's loss is in the update of all
            dist.all_reduce(keep, dist.ReduceOp.MIN, self._processes.group)
        for current, saved in zip(self._state(), self._before_batch, strict=True):
            current.copy_(torch.where(keep.bool(), current, saved))

        if has_stepped or self._module.automatic_optimization:
            self._before_gradients = []
        else:
            self._before_gradients = self._before_gradients or self._before_batch
        self._undo_cleared_gradients(keep_batch=False)
        self._before_batch, self._losses = [], []
        return trained

    def _undo_cleared_gradients(self, keep_batch: bool = True) -> None:
        """If a manual step has cleared gradients without applying them, take their batches back."""
        if not self._before_gradients or self._weights_version() != self._version:
            return
        if all(parameter.grad is None for parameter in self._module.parameters()):
            for current, before, earlier in zip(self._state(), self._before_batch, self._before_gradients, strict=True):
                own_update = (current - before).nan_to_num(0, 0, 0) if keep_batch else 0
                current.copy_(earlier + own_update)
            if keep_batch:
                self._dro.log_weights.copy_(self._dro.log_weights.log_softmax(0))
            self._before_batch, self._before_gradients = self._before_gradients, []

    def _state(self) -> list[Tensor]:
        return [self._dro.log_weights, self._dro.rows_seen, self._dro.batches_seen, self._dro.batches_absent]

    def _weights_version(self) -> tuple[int, int]:
        """It changes with each optimizer step, also a manual one that Lightning does not see."""
        parameters = () if self._module.automatic_optimization else self._module.parameters()
        return self._trainer.global_step, sum(parameter._version for parameter in parameters)
