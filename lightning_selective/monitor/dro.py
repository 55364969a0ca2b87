"""The DRO switch over the steps of one ``fit``. `tracing.takeover` does the work of each step."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.group_counts import count_training_rows
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.skips import SkipGuard
from lightning_selective.monitor.tracing.errors import no_takeover
from lightning_selective.monitor.tracing.networks import Networks
from lightning_selective.monitor.tracing.rows import SQUARE, Layout
from lightning_selective.monitor.tracing.takeover import Takeover, Training, raise_on_faults
from lightning_selective.monitor.transfer import BatchFollower
from lightning_selective.repair.dro import GroupDRO, add_group, set_counts

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

NO_GROUP = "no group"


class DroSwitch:
    def __init__(
        self, trainer: "Trainer", settings: Settings, dro: GroupDRO, follower: BatchFollower, processes: Processes
    ) -> None:
        self._trainer, self._settings, self._dro, self._follower = trainer, settings, dro, follower
        self._scheme = settings.task.scheme
        faults = torch.zeros(2 + len(self._scheme.keys), dtype=torch.int64, device=processes.device)
        self._training = Training(dro, settings.num_labels, processes.group, faults, [], Layout())
        self._guard = SkipGuard(trainer, dro, processes)
        self._is_alone, self._is_checked, self._sees_gradients = processes.size == 1, False, False
        self._networks = Networks(trainer.lightning_module, internals.is_compiled(trainer.lightning_module))
        self._batch_number, self._is_prepared = -1, False
        self._is_finite: Tensor | bool = True

    def prepare(self) -> None:
        """Call this before the first batch is fetched, if possible: counting may overwrite a buffer that it shares."""
        self._dro.to(self._trainer.strategy.root_device)
        if self._dro.adjustment and not self._dro.has_counts:
            counts = count_training_rows(self._trainer, self._settings, self._follower)
            if len(counts) > self._dro.num_groups:
                add_group(self._dro, dormant=True)
            set_counts(self._dro, counts)
        self._is_prepared = True

    def step(self, run: Callable[..., Any], args: tuple[Any, ...], trial: bool) -> Any:
        """Run the training step with the DRO loss. A ``trial`` of `Tuner` trains a throwaway copy of the weights."""
        trainer = self._trainer
        step = self._follower.start_step("train", internals.loaders(trainer, "train"), 0, args[0]).step
        step.require_columns("train")
        if not self._is_prepared:
            self.prepare()
        has_members = any(len(self._scheme.row_shape(each.values)) < each.values.ndim for each in step.columns.values())
        if has_members and self._dro.num_groups == len(self._scheme.names):
            add_group(self._dro, dormant=True)
        if trial == (self._training.dro is self._dro):
            self._training = self._training._replace(dro=copy.deepcopy(self._dro) if trial else self._dro)
            self._batch_number = -1
        number = internals.training_batch_number(trainer)
        takeover = step.tracer.takeover = Takeover(step, self._training, update=number != self._batch_number)

        if trial:
            self._training.gradients.clear()
        else:
            self._guard.start_batch()
        steps_before = trainer.global_step
        outputs = self._networks.run(step.tracer, run, *args)

        step.tracer.raise_failure()
        self._sees_gradients = takeover.pairing is not None
        if not takeover.scores and trainer.global_step == steps_before and self._is_skip(outputs):
            return outputs
        takeover.check()
        self._networks.learn(step.tracer)
        step.tracer.takeover = None
        self._is_finite = takeover.scores[0].detach().isfinite().all()
        self._batch_number = number
        if self._training.layout.is_unsure(internals.loaders(trainer, "train")[0], may_learn=True):
            raise no_takeover(SQUARE.rstrip())
        if self._training.faults.is_cpu:
            self.check()
        return outputs

    def _is_skip(self, outputs: Any) -> bool:
        """A step skips a batch by returning None or a zero. Other processes would wait for this one's loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        return outputs is None or (self._is_alone and isinstance(loss, Tensor) and not loss.any())

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._guard.backward(original, *args, **kwargs)
        if self._trainer.lightning_module.automatic_optimization:
            self.end_batch()  # so that a fault raises before the optimizer steps
        return result

    def end_batch(self) -> None:
        """Undo the update of a skipped batch. Training on a loss that DRO's is no part of is a fault.

        It is no fault if the step multiplies DRO's loss by 0, as in a warm-up, or drops it because it is not finite.
        """
        faults, gradients = self._training.faults, self._training.gradients
        has_gradient, is_unused = None, self._sees_gradients and not gradients
        if self._sees_gradients:
            total = sum((gradient.abs() for gradient in gradients), faults.new_zeros(()))
            has_gradient = total != 0
        gradients.clear()
        trained = self._guard.end_batch(has_gradient)
        if trained is None:
            return
        if is_unused:
            faults[1] += trained & self._is_finite
        if faults.is_cpu or not self._is_checked:
            self._is_checked = True
            self.check()

    def check(self) -> None:
        """Raise on the faults that only values show. On an accelerator that waits, so it is left to the epoch's end."""
        raise_on_faults(self._training, self._scheme)

    def end_epoch(self) -> None:
        self.check()
        if self._training.layout.is_unsure(internals.loaders(self._trainer, "train")[0]):
            raise no_takeover(SQUARE.rstrip())
        if self._batch_number >= 0 and not self._dro.batches_seen:
            warn("Group DRO has not trained on any batch so far: the step skipped each, or multiplied its loss by 0.")


def warn_if_often_absent(dro: GroupDRO, names: tuple[str, ...]) -> bool:
    """Warn, and return True, if a group is losing its weight by missing most batches."""
    if dro.rebalance or (batches := int(dro.batches_seen)) < 2:
        return False
    rare = [name for name, absent in zip(names, dro.batches_absent.tolist(), strict=False) if absent > batches / 2]
    if rare:
        warn(
            f"{len(rare)} group(s), such as {rare[0]!r}, are absent from most training batches, so group DRO lets "
            "their weight decay. Use GroupDRO(..., rebalance=True), or draw batches with GroupBalancedSampler."
        )
    return bool(rare)
