"""Counting each row once when several processes share an evaluation loader."""

from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.selection import input_keys
from lightning_selective.monitor.tracing import loaders

_REPEATED = (
    "Several processes evaluated the same rows, or their loader cannot show that they did not. Give each process "
    "rows of its own, as a DataLoader under Trainer(use_distributed_sampler=True) does, or evaluate with devices=1."
)
_DROPPED = "With drop_last=True, each process loses its last rows. Evaluate with drop_last=False."
_HIDDEN_PADDING = (
    "DistributedSampler repeats an item to even out the processes, and the loader does not show which row of the batch "
    "it became. Keep the items in order in `collate_fn` and take `batch` in the step, or evaluate with devices=1."
)


def _own_items(sampler: Any) -> int | None:
    """Return how many items this process gets before any padding, or None unless torch's sampler deals them out."""
    is_lightnings = type(sampler).__name__ == "DistributedSamplerWrapper"  # around a custom sampler
    if is_lightnings or getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    return None


def padded_batch_size(loader: Any) -> int | None:
    """Return the size of the batch that ends in padding: 0 if there is none, and None if it could be any."""
    sampler = loaders.sampler_of(loader)
    own = _own_items(sampler)
    if own is None or own >= len(sampler):
        return 0
    batch_size = getattr(loader, "batch_size", None)
    return own % batch_size + 1 if batch_size else None


class Shard:
    """The rows that one process counts in one epoch."""

    def __init__(self, loader: Any, processes: Processes) -> None:
        self._processes, self._sampler = processes, loaders.sampler_of(loader)
        self._own = _own_items(self._sampler)
        self._is_padded = padded_batch_size(loader) != 0
        batch_sampler = getattr(loader, "batch_sampler", None)
        self._is_batched = batch_sampler is not None
        self._rows: list[np.ndarray] = [np.empty(0, dtype=np.int64)]
        self._items = 0
        self._problem: str | None = None
        if self._own is not None:
            delivered = len(self._sampler)
            if getattr(batch_sampler, "drop_last", False):
                delivered -= delivered % getattr(batch_sampler, "batch_size", 1)
            if delivered < self._own:
                self._problem = _DROPPED

    def add(self, batch: Any, note: loaders.Note | None) -> tuple[int, int] | None:
        """Record a batch's rows, and return its size and the place of its padding if it has any."""
        if note is None:
            return self._add_unindexed(batch)
        self._items += len(note.rows)
        if not self._is_padded or self._items != len(self._sampler):
            self._rows.append(note.rows)
            return None
        # If the last is the wrong item, then the padding stays among the rows, and `problems` finds it.
        self._rows.append(note.rows[:-1])
        if note.last_item is None and len(note.rows) > 1:
            self._problem = _HIDDEN_PADDING
            return None
        return len(note.rows), note.last_item or 1

    def _add_unindexed(self, batch: Any) -> tuple[int, int] | None:
        if self._own is not None and not self._is_batched:  # With batch_size=None, each item is a batch.
            self._items += 1
            return (1, 1) if self._items > self._own else None
        if self._is_padded:
            self._problem = _HIDDEN_PADDING
        elif type(self._sampler) is not DistributedSampler:
            keys = input_keys(batch).cpu().numpy()  # Without indices, rows are known by their values.
            self._rows.append(keys)
            if not len(keys):
                self._problem = _REPEATED
        return None

    def problems(self) -> list[str]:
        """Return why the processes' rows give no number. Every process calls it, and all get the same answer."""
        rows = np.unique(np.concatenate(self._rows, axis=None))
        shared = self._processes.exchange((self._problem, rows))
        problems = sorted({problem for problem, _ in shared if problem})
        all_rows = np.concatenate([rows for _, rows in shared])
        if not problems and len(np.unique(all_rows)) < len(all_rows):
            return [_REPEATED]
        return problems
