"""What a data loader knows and a batch does not: which rows it holds."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_selective.monitor.tracing import collating, private

_READ_AHEAD = 256  # batches
_GRAPH_COLLATOR = "torch_geometric.loader.dataloader"


class Note(NamedTuple):
    rows: np.ndarray
    """The batch's indices in the dataset."""
    order: collating.RowOrder


class _Noted(NamedTuple):
    batch: Any
    note: Note


class _NotingCollate:
    """Sends each batch on its way with a note. So the two stay together through workers, resuming and other readers."""

    def __init__(self, collate_fn: Callable[[Any], Any], checked_size: int | None) -> None:
        self.collate_fn, self.checked_size = collate_fn, checked_size

    def __call__(self, items: Any) -> _Noted:
        rows = np.asarray(private.indices_being_fetched())  # which leaves the dataset and the sampler as they are
        # These two keep the order by their definition.
        if self.collate_fn is default_collate or type(self.collate_fn).__module__ == _GRAPH_COLLATOR:
            batch, order = self.collate_fn(items), collating.RowOrder(len(items) == len(rows), len(rows))
        elif self.checked_size in (None, len(rows)) and len(items) == len(rows):
            batch, order = collating.collate(self.collate_fn, items)
        else:
            batch, order = self.collate_fn(items), collating.RowOrder()
        return _Noted(batch, Note(rows, order))


def _take_note(iterator: Any, noted: _Noted) -> Any:
    iterator.tracker.add(noted)
    return noted.batch


class Tracker:
    """Makes a loader's iterators in its place, and knows the notes of its latest batches.

    Torch's own loaders hand over the object that was collated. A subclass may read ahead, or copy, drop, repeat or
    reorder batches, so its batches are recognised by their values.
    """

    def __init__(self, loader: DataLoader[Any], checked_size: int | None = None) -> None:
        self._loader, self.checked_size = weakref.ref(loader), checked_size
        self._is_plain = type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
        self.latest: deque[_Noted] = deque(maxlen=2 if self._is_plain else _READ_AHEAD)

    def __call__(self) -> Any:
        loader: Any = self._loader()
        collate_fn, loader.collate_fn = loader.collate_fn, _NotingCollate(loader.collate_fn, self.checked_size)
        try:
            iterator = private.make_iterator(loader, _take_note)
        finally:
            loader.collate_fn = collate_fn
        iterator.tracker = self
        return iterator

    def __reduce__(self) -> Any:
        return Tracker, (self._loader(),)

    def add(self, noted: _Noted) -> None:
        self.latest.append(noted if self._is_plain else _Noted(collating.signature(noted.batch), noted.note))

    def note_for(self, batch: Any) -> Note | None:
        """None unless it is certain which of the collated batches this is."""
        if self._is_plain:
            candidates = [batch, *collating.parts(batch)]  # A CombinedLoader of one loader wraps its batches.
            notes = [note for collated, note in self.latest if any(collated is each for each in candidates)]
            return notes[-1] if notes else None
        values = collating.signature(batch)
        found = {note.rows.tobytes(): note for collated, note in self.latest if collated and collated <= values}
        return found.popitem()[1] if len(found) == 1 else None


def why_untrackable(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is iterable, so rows have no index"
    return "it has batch_size=None" if loader.batch_sampler is None else None


def track(loader: Any, checked_size: int | None = None) -> None:
    """With ``checked_size``, the order is checked only in batches of that many items."""
    if why_untrackable(loader) or tracker_of(loader):
        return
    vars(loader)[private.ITERATOR_FACTORY] = tracker = Tracker(loader, checked_size)
    if loader.persistent_workers:
        iterator = private.persistent_iterator(loader)
        if hasattr(iterator, "tracker") and iterator.tracker.checked_size == checked_size:
            iterator.tracker = tracker  # The workers of an earlier run already send these notes.
        else:
            private.forget_iterator(loader)


def untrack(loader: Any) -> None:
    if tracker := vars(loader).pop(private.ITERATOR_FACTORY, None):
        tracker.latest.clear()


def tracker_of(loader: Any) -> Tracker | None:
    tracker = getattr(loader, "__dict__", {}).get(private.ITERATOR_FACTORY)
    return tracker if isinstance(tracker, Tracker) else None


def sampler_of(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)
