"""Counting each group's training rows, which the DRO adjustment needs."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import data

from lightning_selective.functional.inputs import bad_groups_message, outside
from lightning_selective.functional.rows import with_ungrouped
from lightning_selective.groups import Key
from lightning_selective.monitor import internals
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation, loaders
from lightning_selective.monitor.tracing.errors import NoGroupsError, WiringError
from lightning_selective.monitor.transfer import BatchFollower
from lightning_selective.repair.sampler import GroupBalancedSampler

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_KNOWN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    GroupBalancedSampler,
)


def count_training_rows(trainer: "Trainer", settings: Settings, follower: BatchFollower) -> Tensor:
    """The rows of each group, however the sampler weights them. With membership, the last are the rows in none."""
    stage_loaders, scheme = internals.loaders(trainer, "train"), settings.task.scheme
    loader, sampler = stage_loaders[0], loaders.sampler_of(stage_loaders[0])
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        sampler = sampler.dataset._sampler
    reason = "they depend on the labels" if scheme.is_crossed else loaders.why_untrackable(loader)
    if reason is None and not isinstance(sampler, _KNOWN_SAMPLERS):
        reason = f"it is not known which rows a {type(sampler).__name__} uses"
    if reason is not None:
        raise _cannot_count(reason)

    rows = [int(row) for row in getattr(sampler, "indices", range(len(loader.dataset)))]
    if "train" not in settings.tables:
        module = trainer.lightning_module
        with (
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module),
            internals.muted_logging(module),
        ):
            return torch.stack([_count(settings, columns) for columns in _read(trainer, follower, loader, rows)]).sum(0)
    table = follower.table("train", stage_loaders, 0)
    if len(table) < len(scheme.keys):
        raise _cannot_count("some of their columns are in `dataset_groups` and some are not")
    return _count(settings, {key: column[rows] for key, column in table.items()})


def _read(trainer: "Trainer", follower: BatchFollower, loader: Any, rows: list[int]) -> Iterator[Mapping[Key, Tensor]]:
    reader = data.DataLoader(
        loader.dataset,
        batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", 64),
        sampler=rows,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
    for batch in reader:
        for owner, name in internals.transfer_hooks(trainer):  # they may be what makes the groups
            batch = getattr(owner, name)(batch)
        step = follower.start_step("train", [loader], 0, batch).step
        try:
            step.require_columns("train")
        except NoGroupsError:
            raise _cannot_count("the batches do not hold them") from None
        yield {key: column.values.cpu() for key, column in step.columns.items()}


def _count(settings: Settings, columns: Mapping[Key, Tensor]) -> Tensor:
    scheme, size = settings.task.scheme, len(settings.task.scheme.names)
    columns = {key: column.flatten(0, len(scheme.row_shape(column)) - 1) for key, column in columns.items()}
    groups = scheme.assign(columns, torch.empty(0), 0).groups
    if groups.ndim == 2:
        return with_ungrouped(groups).sum(0)
    if bad := int(outside(groups, size).sum()):
        raise WiringError(f"In the training set, {bad_groups_message(bad, size)}")
    return torch.bincount(groups, minlength=size)


def _cannot_count(reason: str) -> WiringError:
    return WiringError(
        f"The DRO `adjustment` needs the size of each group, and SelectiveCallback cannot count the groups: {reason}. "
        "Pass GroupDRO(..., group_counts=[...])."
    )
