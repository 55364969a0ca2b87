"""Which rows of its dataset a batch holds: for their ``dataset_groups``, and so that each process counts its own."""

import contextlib
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_selective.groups.tables import Table
from lightning_selective.metrics.predictions import TABLE_ROW
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.internals import Method
from lightning_selective.monitor.provenance import input_keys
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import loaders
from lightning_selective.monitor.tracing.errors import WiringError
from lightning_selective.monitor.tracing.patches import Patches
from lightning_selective.monitor.tracing.step import Batch, Step
from lightning_selective.monitor.tracing.tracer import Tracer

_UNKNOWN_BATCH = (
    "it is not certain which rows this batch holds, as the loader changes its batches after collating them, or the "
    "step fetches its own"
)
_UNKNOWN_ORDER = "its collate_fn reorders rows, drops or repeats some, or gives batches that do not show their order"
_CANNOT_FOLLOW = """dataset_groups["{}"] cannot follow this loader: {}. \
Put the groups in the batch, and leave out `dataset_groups`:

    return x, y, group                    # in the dataset's __getitem__; a collate_fn must pass it on
    SelectiveCallback(..., group_key=2)"""
_REPEATED = (
    "Several processes evaluated the same rows, or their loader cannot show that they did not. Give each process "
    "rows of its own, as a DataLoader under Trainer(use_distributed_sampler=True) does, or evaluate with devices=1."
)
_HIDDEN_PADDING = (
    "DistributedSampler repeats an item to even out the processes, and the loader does not show which row of the batch "
    "it became. Keep the items in order in `collate_fn` and take `batch` in the step, or evaluate with devices=1."
)


class BatchFollower:
    """Follows a batch from its loader, through Lightning's casts and the user's transfer hooks, and makes its `Step`.

    Lightning passes nothing but the batch from hook to hook, so what is known of it waits here until the step starts.

    Args:
        trains: Whether training batches need their groups too.
        is_shared: Whether several processes share each loader.
    """

    _arrived: Any = None
    """The batch's tracer, its tensors as they were loaded, and the note that each loader has on it."""
    _tracing: Tracer | None = None
    """That tracer, for as long as the batch is on its way to the step."""

    def __init__(self, trainer: Any, settings: Settings, patches: Patches, trains: bool, is_shared: bool) -> None:
        self._trainer = trainer
        self._settings = settings
        self._is_shared = is_shared
        self._trackers = weakref.WeakKeyDictionary[Any, loaders.Tracker]()
        self._followed = set(settings.tables)
        """The stages whose batches are followed. In any other, the step's own batch says all."""
        if is_shared:
            self._followed |= {"val", "test"}
        if trainer.precision in ("bf16-true", "16-true"):  # which round the groups too
            self._followed = set(internals.STEP_NAMES)
        if not trains:
            self._followed.discard("train")
        if self._followed:
            patches.wrap(trainer.strategy, "process_dataloader", self._track)
            hooks = internals.transfer_hooks(trainer)
            for owner, name in hooks:
                patches.wrap(owner, name, self._follow)
            patches.wrap(*hooks[0], self._arrive)

    def close(self) -> None:
        for loader in self._trackers:
            loaders.untrack(loader)

    def _track(self, process: Method, loader: Any) -> Any:
        loader, stage = process(loader), internals.stage_of(self._trainer)
        if stage in self._followed and not loaders.why_untrackable(loader):
            if stage in self._settings.tables:
                self._trackers[loader] = loaders.track(loader, None)
            elif self._is_shared and stage != "train":
                self._trackers[loader] = loaders.track(loader, _padded_batch_size(loader))
        return loader

    def _arrive(self, first_hook: Method, batch: Any) -> Any:
        self._arrived = self._tracing = None
        if internals.stage_of(self._trainer) in self._followed:
            notes = {id(loader): tracker.note_for(batch) for loader, tracker in self._trackers.items()}
            self._tracing = tracer = self._new_tracer()
            self._arrived = tracer, Batch(tracer, batch), notes
        return first_hook(batch)

    def _follow(self, hook: Method, *args: Any, **kwargs: Any) -> Any:
        with self._tracing or contextlib.nullcontext():
            return hook(*args, **kwargs)

    def _new_tracer(self) -> Tracer:
        keeps_features = self._settings.repair is not None and not self._trainer.training
        return Tracer(keeps_features, has_labels=self._settings.task.labels is not None)

    def start_step(self, stage: str, stage_loaders: list[Any], index: int, batch: Any) -> Step:
        """Return the record of the step that is about to run on ``batch``."""
        arrived: Any = self._arrived or (self._new_tracer(), None, {})
        tracer, loaded, notes = arrived
        self._tracing = None
        if stage != "train":  # LBFGS runs its step again on the same batch
            self._arrived = None
        loader = stage_loaders[index]
        columns = {}
        reason = None
        note = notes.get(id(loader))
        if stage in self._settings.tables:
            table = self.table(stage, stage_loaders, index)
            if note is not None and note.is_in_order:
                rows = torch.as_tensor(note.rows, dtype=torch.int64)
                columns = {key: column[rows] for key, column in table.items()}
                if table.metadata is not None and stage != "train":
                    columns[TABLE_ROW] = rows
            else:
                reason = loaders.why_untrackable(loader) or (_UNKNOWN_BATCH if note is None else _UNKNOWN_ORDER)
                if table:  # Without group columns, only the search is lost.
                    raise WiringError(_CANNOT_FOLLOW.format(stage, reason))
        step = Step(batch, self._settings.task.scheme, self._settings.group_fn, tracer, loaded, columns)
        step.note = note
        step.lost_table = reason
        return step

    def table(self, stage: str, stage_loaders: list[Any], index: int) -> Table:
        """Return the loader's table of ``dataset_groups``, checked against its dataset if that has a length."""
        tables, loader = self._settings.tables[stage], stage_loaders[index]
        if len(tables) != len(stage_loaders):
            raise WiringError(
                f'dataset_groups["{stage}"] has {len(tables)} column(s) for {len(stage_loaders)} loader(s). Give a '
                "list with one column per evaluation loader. With combined loaders, put the groups in the batch."
            )
        table = tables[index]
        if not loaders.why_untrackable(loader) and table.rows != len(loader.dataset):
            raise WiringError(
                f'dataset_groups["{stage}"] has {table.rows} rows but the dataset has {len(loader.dataset)}. For a '
                "Subset, pass ids[subset.indices]."
            )
        return table


def _own_items(sampler: Any) -> int | None:
    """Return how many items this process gets before any padding, or None unless torch's sampler deals them out."""
    is_lightnings = type(sampler).__name__ == "DistributedSamplerWrapper"  # around a custom sampler
    if is_lightnings or getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return None


def _padded_batch_size(loader: Any) -> int | None:
    """Return the size of the batch that ends in padding: 0 if there is none, and None if it could be any."""
    sampler = loaders.sampler_of(loader)
    own = _own_items(sampler)
    if own is None or own >= len(sampler):
        return 0
    batch_size = getattr(loader, "batch_size", None)
    return own % batch_size + 1 if batch_size else None


class Shard:
    """The rows that one of several processes counts in one epoch."""

    _items = 0
    _problem = ""

    def __init__(self, loader: Any) -> None:
        self._sampler = loaders.sampler_of(loader)
        self._batch_sampler = getattr(loader, "batch_sampler", None)
        self._own = _own_items(self._sampler)
        self._is_padded = _padded_batch_size(loader) != 0
        self._rows = [np.empty(0, dtype=np.int64)]
        drops_last = self._own is not None and getattr(self._batch_sampler, "drop_last", False)
        if drops_last and len(self._sampler) % getattr(self._batch_sampler, "batch_size", 1):
            self._problem = "With drop_last=True, each process loses its last rows. Evaluate with drop_last=False."

    def add(self, batch: Any, note: loaders.Note | None) -> tuple[int, int] | None:
        """Record a batch's rows, and return its size and the place of its padding if it has any."""
        if note is not None:
            self._items += len(note.rows)
            ends_in_padding = self._is_padded and self._items == len(self._sampler)
            # If the last is the wrong item, then the padding stays among the rows, and `check` finds it.
            self._rows.append(note.rows[:-1] if ends_in_padding else note.rows)
            if ends_in_padding:
                if note.last_item is not None or len(note.rows) == 1:
                    return len(note.rows), note.last_item or 1
                self._problem = _HIDDEN_PADDING
        elif self._own is not None and self._batch_sampler is None:  # With batch_size=None, each item is a batch.
            self._items += 1
            if self._items > self._own:
                return 1, 1
        elif self._is_padded:
            self._problem = _HIDDEN_PADDING
        elif type(self._sampler) is not DistributedSampler:  # Without indices, rows are known by their values.
            self._rows.append(input_keys(batch).cpu().numpy())
            if not len(self._rows[-1]):
                self._problem = _REPEATED
        return None

    def check(self, processes: Processes) -> None:
        """Raise unless the processes have counted each row once. All must call it, inside `Processes.together`."""
        if self._problem:
            raise ValueError(self._problem)
        own_rows = np.unique(np.concatenate(self._rows, axis=None))
        all_rows = np.concatenate(processes.exchange(own_rows))
        if len(np.unique(all_rows)) < len(all_rows):
            raise ValueError(_REPEATED)
