"""Following a batch from its loader to its step, through Lightning's casts and the user's transfer hooks."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils.data import Subset

from lightning_selective.groups.tables import Table
from lightning_selective.metrics.predictions import TABLE_ROW
from lightning_selective.monitor import internals, shards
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
_PUT_IN_BATCH = """Put the groups in the batch, and leave out `dataset_groups`:

    return x, y, group                    # in the dataset's __getitem__; a collate_fn must pass it on
    SelectiveCallback(..., group_key=2)"""


class BatchFollower:
    """Makes the `Step` of each batch.

    Lightning passes nothing but the batch from hook to hook, so what is known of it waits here until the step starts.
    """

    def __init__(self, trainer: Any, settings: Settings, stages: Collection[str], is_shared: bool) -> None:
        self._trainer, self._settings, self._is_shared = trainer, settings, is_shared
        rounds = trainer.precision in ("bf16-true", "16-true")
        self._followed = {
            stage for stage in stages if rounds or stage in settings.tables or (is_shared and stage != "train")
        }
        self._trackers: weakref.WeakKeyDictionary[Any, loaders.Tracker] = weakref.WeakKeyDictionary()
        self._hooks = Patches()
        """These are wrapped only while a batch is on its way, as a module with a wrapped method cannot be pickled."""
        self._waiting: Any = None
        """The batch's tracer, its tensors as they were loaded, and the note that each loader has on it."""

    def attach(self, patches: Patches) -> None:
        if self._followed:
            patches.wrap(self._trainer.strategy, "process_dataloader", self._track)
            patches.wrap(*internals.transfer_hooks(self._trainer)[0], self._arrive)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Let other batches pass before the one that has arrived."""
        waiting = self._waiting
        try:
            yield
        finally:
            self._hooks.undo()
            self._waiting = waiting

    def close(self) -> None:
        self._hooks.undo()
        for loader in self._trackers:
            loaders.untrack(loader)

    def _track(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader, stage = original(loader), internals.stage_of(self._trainer)
        if loaders.why_untrackable(loader):
            return loader
        if stage in self._followed and stage in self._settings.tables:
            self._trackers[loader] = loaders.track(loader, None)
        elif self._is_shared and stage != "train":
            self._trackers[loader] = loaders.track(loader, shards.padded_batch_size(loader))
        return loader

    def _arrive(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        self._waiting = None
        self._hooks.undo()
        if internals.stage_of(self._trainer) in self._followed:
            notes = {id(loader): tracker.note_for(batch) for loader, tracker in self._trackers.items()}
            tracer = self._new_tracer()
            self._waiting = tracer, Batch(tracer, batch), notes
            _, before, transfer = internals.transfer_hooks(self._trainer)
            self._hooks.wrap(*before, self._follow)
            self._hooks.wrap(*transfer, self._follow_last)
        return self._follow(convert, batch)

    def _new_tracer(self) -> Tracer:
        keeps_features = self._settings.repair is not None and not self._trainer.training
        return Tracer(keeps_features, has_labels=self._settings.task.labels is not None)

    def _follow(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._waiting is None:
            return hook(*args, **kwargs)
        with self._waiting[0]:
            return hook(*args, **kwargs)

    def _follow_last(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._hooks.undo()
        return self._follow(hook, *args, **kwargs)

    def start_step(self, stage: str, stage_loaders: list[Any], index: int, batch: Any) -> Step:
        """Return the record of the step that is about to run on ``batch``."""
        waiting: Any = self._waiting or (self._new_tracer(), None, {})
        tracer, loaded, notes = waiting
        columns = {}
        if stage != "train":  # LBFGS runs its step again on the same batch
            self._waiting = None
        note, reason = notes.get(id(stage_loaders[index])), None
        if stage in self._settings.tables:
            table = self.table(stage, stage_loaders, index)
            if note is not None and note.is_in_order:
                rows = torch.as_tensor(note.rows)
                columns = {key: column[rows] for key, column in table.items()}
                if table.metadata is not None and stage != "train":
                    columns[TABLE_ROW] = rows
            else:
                reason = loaders.why_untrackable(stage_loaders[index])
                reason = reason or (_UNKNOWN_BATCH if note is None else _UNKNOWN_ORDER)
                if table:
                    raise _cannot_follow(stage, reason)
        step = Step(batch, self._settings.task.scheme, self._settings.group_fn, tracer, loaded, columns)
        step.note, step.lost_table = note, reason
        return step

    def table(self, stage: str, stage_loaders: list[Any], index: int) -> Table:
        """Return the loader's table of ``dataset_groups``, checked against its dataset."""
        tables, loader, name = self._settings.tables[stage], stage_loaders[index], f'dataset_groups["{stage}"]'
        if len(tables) != len(stage_loaders):
            raise WiringError(
                f"{name} has {len(tables)} column(s) for {len(stage_loaders)} loader(s). Give a list with one column "
                "per evaluation loader. With combined loaders, put the groups in the batch."
            )
        reason = loaders.why_untrackable(loader)
        if reason:
            if tables[index]:
                raise _cannot_follow(stage, reason)
            return tables[index]
        rows = tables[index].rows
        if rows != len(loader.dataset):
            hint = " For a Subset, pass ids[subset.indices]." if isinstance(loader.dataset, Subset) else ""
            raise WiringError(f"{name} has {rows} rows but the dataset has {len(loader.dataset)}.{hint}")
        return tables[index]


def _cannot_follow(stage: str, reason: str) -> WiringError:
    return WiringError(f'dataset_groups["{stage}"] cannot follow this loader: {reason}. {_PUT_IN_BATCH}')
