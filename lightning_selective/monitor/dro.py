"""Group DRO over the steps of one ``fit``: counting the groups, replacing the loss, and undoing skipped batches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import data

from lightning_selective.errors import warn
from lightning_selective.functional.inputs import outside
from lightning_selective.functional.rows import with_ungrouped
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.batches import BatchFollower
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation, loaders
from lightning_selective.monitor.tracing.errors import WiringError, cannot_replace_loss
from lightning_selective.monitor.tracing.networks import Networks
from lightning_selective.monitor.tracing.replacement import UNTRACED, LossReplacement
from lightning_selective.monitor.tracing.rows import SQUARE, Layout
from lightning_selective.repair.dro import GroupDRO, add_group, set_counts, weigh
from lightning_selective.repair.sampler import GroupBalancedSampler

NO_GROUP = "no group"
_CANNOT_COUNT = (
    "The DRO `adjustment` needs the size of each group, and SelectiveCallback cannot count the groups. For that it "
    "needs a DataLoader of an indexed dataset, one of torch's samplers or a GroupBalancedSampler, and groups that do "
    "not depend on the label, with all their columns in the batch or all in `dataset_groups`. "
    "Pass GroupDRO(..., group_counts=[...])."
)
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

    _has_run = False
    _gradients: list[Tensor | None] | None = None
    """The gradients that have reached the DRO loss in this batch. None if it has no such loss, or is compiled."""

    def __init__(
        self, trainer: Any, settings: Settings, dro: GroupDRO, follower: BatchFollower, processes: Processes
    ) -> None:
        self._trainer, self._settings, self._follower, self._processes = trainer, settings, follower, processes
        self._scheme, self._module = settings.task.scheme, trainer.lightning_module
        self._dro, self._layout = dro.to(processes.device), Layout()
        self._guard = SkipGuard(trainer, dro, processes)
        self._networks = Networks(self._module, internals.is_compiled(self._module))
        self._faults = torch.zeros(2 + len(self._scheme.keys), dtype=torch.int64, device=processes.device)
        """Counts kept on the device: losses that were not trained on, and then the faults of `LossReplacement`."""

    def prepare(self) -> None:
        """Call this before the first batch is fetched, if possible: counting may overwrite a buffer that it shares."""
        if self._dro.adjustment and not self._dro.has_counts:
            counts = self._count_groups()
            if len(counts) > self._dro.num_groups:
                add_group(self._dro, dormant=True)
            set_counts(self._dro, counts)

    def step(self, run: Callable[..., Any], args: tuple[Any, ...], trial: bool) -> Any:
        """Run the training step with the DRO loss. In a ``trial`` of `Tuner`, each update is taken back at once."""
        step = self._follower.start_step("train", internals.loaders(self._trainer, "train"), 0, args[0])
        step.require_columns("train")
        self.prepare()
        has_members = any(len(self._scheme.row_shape(each.values)) < each.values.ndim for each in step.columns.values())
        if has_members and self._dro.num_groups == len(self._scheme.names):
            add_group(self._dro, dormant=True)  # for the rows that are in no group

        is_new_batch = self._guard.start_batch()
        dro_loss = partial(weigh, self._dro, update=is_new_batch, together=True, process_group=self._processes.group)
        loss = LossReplacement(step, dro_loss, self._settings.num_labels, self._layout, self._faults[1:])
        step.tracer.replacement = loss
        outputs = self._networks.run(step.tracer, run, *args)
        step.tracer.replacement = None
        step.tracer.raise_failure()
        self._gradients = loss.gradients
        if loss.scores or not self._is_skip(outputs):
            loss.check()
            self._networks.learn(step.tracer)
            self._is_finite = loss.scores[0].detach().isfinite().all()
            self._check()
        if trial:
            self._guard.end_batch(self._faults.new_zeros((), dtype=torch.bool))
            self._gradients = None
        return outputs

    def _is_skip(self, outputs: Any) -> bool:
        """A step skips a batch by returning None or a zero. Other processes would wait for this one's loss."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        is_zero = self._processes.size == 1 and isinstance(loss, Tensor) and not loss.any()
        return (outputs is None or is_zero) and not self._guard.has_stepped()

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self._guard.backward(original, *args, **kwargs)
        if self._module.automatic_optimization:
            self._check_loss_is_used()  # before the optimizer steps
        return result

    def end_batch(self) -> None:
        """Undo the update if no gradient reached the DRO loss, as when a warm-up multiplies it by 0."""
        self._check_loss_is_used()
        has_gradient = None
        if self._gradients is not None:
            sizes = [gradient.abs() for gradient in self._gradients if gradient is not None]
            has_gradient = sum(sizes, self._faults.new_zeros(())) != 0
        self._has_run |= self._guard.end_batch(has_gradient)
        self._gradients = None

    def _check_loss_is_used(self) -> None:
        """Training on a loss that DRO's is no part of is a fault, unless the step dropped it for not being finite."""
        if self._gradients is not None and all(gradient is None for gradient in self._gradients):
            self._faults[0] += self._guard.has_trained() & self._is_finite
            self._check()

    def _check(self, ends_epoch: bool = False) -> None:
        """Raise on any fault so far. An accelerator is waited for only in the first batch and at an epoch's end."""
        if self._layout.is_unsure(internals.loaders(self._trainer, "train")[0], may_learn=not ends_epoch):
            raise cannot_replace_loss(SQUARE.rstrip())
        if self._has_run and not ends_epoch and not self._faults.is_cpu:
            return
        unused, untraced, *unlisted = self._faults.tolist()
        if untraced:
            raise cannot_replace_loss(UNTRACED)
        if unused:
            raise cannot_replace_loss("its loss call is not part of the loss that it trains on")
        for key, count in zip(self._scheme.keys, unlisted, strict=True):
            if count:
                raise WiringError(f"In training, {self._scheme.unlisted_message(key, count)}")
        self._dro.check()

    def end_epoch(self) -> None:
        self._check(ends_epoch=True)
        if self._has_run and not self._dro.batches_seen:
            warn("Group DRO has not trained on any batch so far: the step skipped each, or multiplied its loss by 0.")

    # Counting the groups, for the adjustment

    def _count_groups(self) -> Tensor:
        """Count each group's rows, however the sampler weights them. With membership, the last count is of none."""
        stage_loaders, module = internals.loaders(self._trainer, "train"), self._module
        loader, sampler = stage_loaders[0], loaders.sampler_of(stage_loaders[0])
        if type(sampler).__name__ == "DistributedSamplerWrapper":
            sampler = sampler.dataset._sampler
        if self._scheme.is_crossed or loaders.why_untrackable(loader) or not isinstance(sampler, _KNOWN_SAMPLERS):
            raise WiringError(_CANNOT_COUNT)

        rows = list(map(int, getattr(sampler, "indices", range(len(loader.dataset)))))
        if "train" in self._settings.tables:
            table = self._follower.table("train", stage_loaders, 0)
            return self._count({key: column[rows] for key, column in table.items()})
        batches = data.DataLoader(
            loader.dataset,
            batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", 64),
            sampler=rows,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
        )
        counts = []
        with (
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module),
            internals.muted_logging(module),
        ):
            for batch in batches:  # The transfer hooks may be what makes the groups.
                step = self._follower.start_step("train", [loader], 0, internals.transfer(self._trainer, batch))
                counts.append(self._count({key: column.values.cpu() for key, column in step.columns.items()}))
        return torch.stack(counts).sum(0)

    def _count(self, columns: Mapping[Any, Tensor]) -> Tensor:
        scheme, size = self._scheme, len(self._scheme.names)
        if len(columns) < len(scheme.keys):
            raise WiringError(_CANNOT_COUNT)
        columns = {key: column.flatten(0, len(scheme.row_shape(column)) - 1) for key, column in columns.items()}
        groups = scheme.assign(columns, torch.empty(0), 0).groups
        if groups.ndim == 2:
            return with_ungrouped(groups).sum(0)
        return groups[~outside(groups, size)].bincount(minlength=size)  # A bad id raises when its batch comes.


class SkipGuard:
    """Takes back group DRO's update for a batch that the step skipped.

    DRO moves its weights when it computes the loss, before the step decides whether to train on it. So its state is
    copied before each batch, and put back if the batch is skipped. Nothing here waits for the device.
    """

    _version: tuple[int, int] | None = None

    def __init__(self, trainer: Any, dro: GroupDRO, processes: Processes) -> None:
        self._trainer, self._dro, self._processes = trainer, dro, processes
        self._module = trainer.lightning_module
        self._losses: list[Tensor] = []
        self._before_batch: list[Tensor] = []
        self._before_gradients: list[Tensor] = []
        """The state before the batches whose gradients a manual step has neither applied nor cleared yet."""

    def start_batch(self) -> bool:
        """Copy the state. Return False if the batch has started already, as LBFGS runs its step several times."""
        if self._before_batch:
            return False
        if self.has_stepped():
            self._before_gradients = []
        self._before_batch = [each.clone() for each in self._state()]
        self._losses, self._version = [], self._weights_version()
        return True

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._before_batch:
            self._undo_cleared_gradients()
            self._losses.append(loss.detach().reshape(()))
        return original(loss, *args, **kwargs)

    def has_trained(self) -> Tensor:
        """Whether this process has trained on a loss other than 0. A manual step may not show its loss."""
        if self._losses:
            return torch.stack(self._losses).abs().gt(0).any()
        return torch.full((), self.has_stepped(), device=self._processes.device)

    def end_batch(self, has_gradient: Tensor | None) -> bool:
        """Undo the batch if it was skipped. ``has_gradient`` says whether one reached the DRO loss, if that is known.

        Returns:
            Whether a batch had started.
        """
        if not self._before_batch:
            return False
        keep = self.has_trained() if has_gradient is None else has_gradient
        keep = torch.stack([keep, *map(torch.isfinite, self._losses)]).all().int()
        if self._processes.size > 1:  # a row that spoils one process's loss is in the update of all
            dist.all_reduce(keep, dist.ReduceOp.MIN, self._processes.group)
        for current, saved in zip(self._state(), self._before_batch, strict=True):
            current.copy_(torch.where(keep.bool(), current, saved))
        if not self._module.automatic_optimization:  # The batch joins those whose gradients may still be cleared.
            self._before_gradients = self._before_gradients or self._before_batch
            self._before_batch = self._state()
            self._undo_cleared_gradients()
        self._before_batch = []
        return True

    def _undo_cleared_gradients(self) -> None:
        """If a manual step has cleared gradients without applying them, take back their batches, but not a new one."""
        if not self._before_gradients or self.has_stepped():
            return
        if all(parameter.grad is None for parameter in self._module.parameters()):
            for current, before, earlier in zip(self._state(), self._before_batch, self._before_gradients, strict=True):
                current.copy_(earlier + (current - before).nan_to_num(0, 0, 0))
            self._dro.log_weights.copy_(self._dro.log_weights.log_softmax(0))
            self._before_batch, self._before_gradients = self._before_gradients, []

    def _state(self) -> list[Tensor]:
        return [self._dro.log_weights, self._dro.rows_seen, self._dro.batches_seen, self._dro.batches_absent]

    def has_stepped(self) -> bool:
        """Whether a manual step has run an optimizer since the batch started, also one that Lightning does not see."""
        return self._weights_version() != self._version

    def _weights_version(self) -> tuple[int, int] | None:
        if self._module.automatic_optimization:
            return None
        return self._trainer.global_step, sum(parameter._version for parameter in self._module.parameters())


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
