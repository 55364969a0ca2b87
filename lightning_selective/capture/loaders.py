"""What a data loader knows and a batch does not: which rows it holds, and which of them are padding."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, default_collate

from lightning_selective.capture import collating, private


class Note(NamedTuple):
    rows: np.ndarray
    """The batch's indices in the dataset."""
    order: collating.RowOrder


class _Noted(NamedTuple):
    batch: Any
    note: Note


class _NotingCollate:
    """Sends each batch on its way with a note. So the two stay together through workers, resuming and other readers."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn

    def __call__(self, items: Any) -> _Noted:
        rows = np.asarray(private.indices_being_fetched())  # which leaves the dataset and the sampler as they are
        if self.collate_fn is default_collate:
            return _Noted(self.collate_fn(items), Note(rows, collating.RowOrder(True, len(rows))))
        described = collating.describe_items(items) if isinstance(items, list) else []
        batch = self.collate_fn(items)
        return _Noted(batch, Note(rows, collating.judge(described, batch, len(rows))))


def _take_note(iterator: Any, noted: _Noted) -> Any:
    iterator.tracker.latest.append(noted)
    return noted.batch


class Tracker:
    """Makes a loader's iterators in its place, and knows the notes of its latest batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self.latest: deque[_Noted] = deque(maxlen=2)

    def __call__(self) -> Any:
        loader: Any = self._loader()
        collate_fn, loader.collate_fn = loader.collate_fn, _NotingCollate(loader.collate_fn)
        try:
            iterator = private.make_iterator(loader, _take_note)
        finally:
            loader.collate_fn = collate_fn
        iterator.tracker = self
        return iterator

    def __reduce__(self) -> Any:
        return Tracker, (self._loader(),)

    def note_for(self, batch: Any) -> tuple[Note | None, bool]:
        """The batch's note, and whether the batch is the very one that was collated."""
        wrapped = (
            [batch, *batch.values()] if type(batch) is dict else [batch, *batch] if type(batch) is list else [batch]
        )
        for noted in reversed(self.latest):
            if any(noted.batch is each for each in wrapped):
                return noted.note, True
        return (self.latest[-1].note if self.latest else None), False


def why_untrackable(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is iterable, so rows have no index"
    return "it has batch_size=None" if loader.batch_sampler is None else None


def track(loader: Any) -> None:
    if why_untrackable(loader) or tracker_of(loader):
        return
    vars(loader)[private.ITERATOR_FACTORY] = tracker = Tracker(loader)
    if hasattr(iterator := private.persistent_iterator(loader), "tracker"):  # persistent workers of an earlier run
        iterator.tracker = tracker
    elif loader.persistent_workers:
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


class PaddedBatch(NamedTuple):
    """The last item of this batch repeats an item of another process."""

    number: int
    items: int


def find_padding(loader: Any) -> tuple[PaddedBatch | None, str | None]:
    """On one of several processes: the item that only evens out their lengths, and any reason for doubt."""
    sampler, batch_sampler = sampler_of(loader), getattr(loader, "batch_sampler", None)
    wrapped = type(sampler).__name__ == "DistributedSamplerWrapper"  # Lightning's, around a custom sampler
    is_plain = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    if not (wrapped or is_plain):
        name = type(loader if sampler is None else sampler).__name__
        return None, f"it uses {name}, not DistributedSampler, so rows may be repeated or missed"
    if batch_sampler is not None and type(batch_sampler).__iter__ is not BatchSampler.__iter__:
        return None, "it has a custom batch sampler, so the rows that DistributedSampler repeats cannot be removed"
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    number, before = divmod(real, getattr(batch_sampler, "batch_size", 1))
    padding = PaddedBatch(number, before + 1) if real < len(sampler) else None
    if sampler.drop_last or getattr(batch_sampler, "drop_last", False):
        return padding, "it has drop_last=True, so each process loses its last rows"
    return padding, "it has a custom sampler, which must give the same order on every process" if wrapped else None
