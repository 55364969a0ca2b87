"""Group DRO over the steps of one ``fit``: counting the groups, replacing the loss, and undoing skipped batches."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import data

from lightning_selective.errors import warn
from lightning_selective.functional.inputs import bad_groups_message, outside
from lightning_selective.functional.rows import with_ungrouped
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.batches import BatchFollower
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation, loaders
from lightning_selective.monitor.tracing.errors import WiringError, cannot_replace_loss
from lightning_selective.monitor.tracing.networks import Networks
from lightning_selective.monitor.tracing.replacement import LossReplacement
from lightning_selective.monitor.tracing.rows import SQUARE
from lightning_selective.repair.dro import GroupDRO, add_group, set_counts
from lightning_selective.repair.sampler import GroupBalancedSampler

NO_GROUP = "no group"
_KNOWN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    GroupBalancedSampler,
)


class DroTraining:
    """Runs the training steps of one ``fit`` with the group DRO loss in place of their own."""

    def __init__(
        self, trainer: Any, settings: Settings, dro: GroupDRO, follower: BatchFollower, processes: Processes
    ) -> None:
        self._trainer, self._settings, self._dro, self._follower = trainer, settings, dro, follower
        self._scheme, self._module = settings.task.scheme, trainer.lightning_module
        self._loss = LossReplacement(dro, self._scheme, settings.num_labels, processes)
        self._guard = SkipGuard(trainer, dro, processes)
        self._networks = Networks(self._module, internals.is_compiled(self._module))
        self._is_alone = processes.size == 1
        self._is_prepared = self._is_checked = self._sees_gradients = False
        self._batch_number = -1
        self._is_finite: Tensor | bool = True

    def prepare(self) -> None:
        """Call this before the first batch is fetched, if possible: counting may overwrite a buffer that it shares."""
        self._dro.to(self._trainer.strategy.root_device)
        if self._dro.adjustment and not self._dro.has_counts:
            counts = self._count_groups()
            if len(counts) > self._dro.num_groups:
                add_group(self._dro, dormant=True)
            set_counts(self._dro, counts)
        self._is_prepared = True

    def step(self, run: Callable[..., Any], args: tuple[Any, ...], trial: bool) -> Any:
        """Run the training step with the DRO loss. A ``trial`` of `Tuner` trains a throwaway copy of the weights."""
        trainer, loss = self._trainer, self._loss
        step = self._follower.start_step("train", internals.loaders(trainer, "train"), 0, args[0])
        step.require_columns("train")
        if not self._is_prepared:
            self.prepare()
        has_members = any(len(self._scheme.row_shape(each.values)) < each.values.ndim for each in step.columns.values())
        if has_members and self._dro.num_groups == len(self._scheme.names):
            add_group(self._dro, dormant=True)
        if trial == (loss.dro is self._dro):  # The trials have just begun or ended.
            loss.dro = copy.deepcopy(self._dro) if trial else self._dro
            self._batch_number = -1
        if trial:
            loss.gradients.clear()
        else:
            self._guard.start_batch()

        number, steps_before = internals.training_batch_number(trainer), trainer.global_step
        loss.set_step(step, update=number != self._batch_number)
        step.tracer.replacement = loss
        outputs = self._networks.run(step.tracer, run, *args)
        step.tracer.raise_failure()
        self._sees_gradients = loss.comparison is not None
        if loss.scores or trainer.global_step != steps_before or not self._is_skip(outputs):
            loss.check_step()
            self._networks.learn(step.tracer)
            self._is_finite = loss.scores[0].detach().isfinite().all()
            self._batch_number = number
            self._check_layout(may_learn=True)
            if loss.faults.is_cpu:
                loss.check_values()
        loss.set_step(None)
        step.tracer.replacement = None
        return outputs

    def _is_skip(self, outputs: Any) -> bool:
        """A step skips a batch by returning None or a zero. Other processes would wait for this one's loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        return outputs is None or (self._is_alone and isinstance(loss, Tensor) and not loss.any())

    def _check_layout(self, may_learn: bool) -> None:
        if self._loss.layout.is_unsure(internals.loaders(self._trainer, "train")[0], may_learn):
            raise cannot_replace_loss(SQUARE.rstrip())

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._guard.backward(original, *args, **kwargs)
        if self._module.automatic_optimization:
            self.end_batch()  # A fault then raises before the optimizer steps.
        return result

    def end_batch(self) -> None:
        """Undo the update of a skipped batch. Training on a loss that DRO's is no part of is a fault.

        It is no fault if the step multiplies DRO's loss by 0, as in a warm-up, or drops it because it is not finite.
        """
        faults, gradients = self._loss.faults, self._loss.gradients
        has_gradient, is_unused = None, self._sees_gradients and not gradients
        if self._sees_gradients:
            has_gradient = sum(map(torch.abs, gradients), faults.new_zeros(())) != 0
        gradients.clear()
        trained = self._guard.end_batch(has_gradient)
        if trained is None:
            return
        if is_unused:
            faults[1] += trained & self._is_finite
        if faults.is_cpu or not self._is_checked:  # On an accelerator, later batches are checked at the epoch's end.
            self._is_checked = True
            self.check()

    def check(self) -> None:
        """Raise on the faults that only values show. This waits for the device."""
        self._loss.check_values()

    def end_epoch(self) -> None:
        self.check()
        self._check_layout(may_learn=False)
        if self._batch_number >= 0 and not self._dro.batches_seen:
            warn("Group DRO has not trained on any batch so far: the step skipped each, or multiplied its loss by 0.")

    # Counting the groups, for the adjustment

    def _count_groups(self) -> Tensor:
        """Count each group's rows, however the sampler weights them. With membership, the last count is of none."""
        stage_loaders, module = internals.loaders(self._trainer, "train"), self._module
        loader, sampler = stage_loaders[0], loaders.sampler_of(stage_loaders[0])
        if type(sampler).__name__ == "DistributedSamplerWrapper":
            sampler = sampler.dataset._sampler
        reason = "they depend on the labels" if self._scheme.is_crossed else loaders.why_untrackable(loader)
        if reason or not isinstance(sampler, _KNOWN_SAMPLERS):
            raise _cannot_count(reason or f"it is not known which rows a {type(sampler).__name__} uses")

        rows = [int(row) for row in getattr(sampler, "indices", range(len(loader.dataset)))]
        if "train" in self._settings.tables:
            table = self._follower.table("train", stage_loaders, 0)
            if len(table) < len(self._scheme.keys):
                raise _cannot_count("some of their columns are in `dataset_groups` and some are not")
            return self._count({key: column[rows] for key, column in table.items()})
        batches = data.DataLoader(
            loader.dataset,
            batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", 64),
            sampler=rows,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
        )
        with (
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module),
            internals.muted_logging(module),
        ):
            return torch.stack([self._count_batch(loader, batch) for batch in batches]).sum(0)

    def _count_batch(self, loader: Any, batch: Any) -> Tensor:
        batch = internals.transfer(self._trainer, batch)  # The transfer hooks may be what makes the groups.
        step = self._follower.start_step("train", [loader], 0, batch)
        if len(step.columns) < len(self._scheme.keys):
            raise _cannot_count("the batches do not hold them")
        return self._count({key: column.values.cpu() for key, column in step.columns.items()})

    def _count(self, columns: Mapping[Any, Tensor]) -> Tensor:
        scheme, size = self._scheme, len(self._scheme.names)
        columns = {key: column.flatten(0, len(scheme.row_shape(column)) - 1) for key, column in columns.items()}
        groups = scheme.assign(columns, torch.empty(0), 0).groups
        if groups.ndim == 2:
            return with_ungrouped(groups).sum(0)
        bad = int(outside(groups, size).sum())
        if bad:
            raise WiringError(f"In the training set, {bad_groups_message(bad, size)}")
        return torch.bincount(groups, minlength=size)


def _cannot_count(reason: str) -> WiringError:
    return WiringError(
        f"The DRO `adjustment` needs the size of each group, and SelectiveCallback cannot count the groups: {reason}. "
        "Pass GroupDRO(..., group_counts=[...])."
    )


class SkipGuard:
    """Takes back group DRO's update for a batch that the step skipped.

    DRO moves its weights when it computes the loss, before the step decides whether to train on it. So its state is
    copied before each batch, and put back if the batch is skipped. Nothing here waits for the device.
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
        if self._losses:
            losses = torch.stack(self._losses)
            trained, is_finite = losses.abs().gt(0).any(), losses.isfinite().all()
        else:
            is_manual_step = has_stepped and not self._module.automatic_optimization
            trained = torch.full((), is_manual_step, device=self._processes.device)
            is_finite = torch.ones_like(trained)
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
        """Return a value that changes with each optimizer step, also a manual one that Lightning does not see."""
        parameters = () if self._module.automatic_optimization else self._module.parameters()
        return self._trainer.global_step, sum(parameter._version for parameter in parameters)


def warn_if_often_absent(dro: GroupDRO, names: tuple[str, ...]) -> bool:
    """Warn, and return True, if a group is losing its weight by missing most batches."""
    if dro.rebalance or dro.batches_seen < 2:
        return False
    batches = int(dro.batches_seen)
    rare = [name for name, absent in zip(names, dro.batches_absent.tolist(), strict=False) if absent > batches / 2]
    if rare:
        warn(
            f"{len(rare)} group(s), such as {rare[0]!r}, are absent from most training batches, so group DRO lets "
            "their weight decay. Use GroupDRO(..., rebalance=True), or draw batches with GroupBalancedSampler."
        )
    return bool(rare)
