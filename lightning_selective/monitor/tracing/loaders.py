"""Finding out which rows of its dataset a batch holds, and in which order.

A tracked loader sends a `Note` along with each batch. Tracing cannot see into a ``collate_fn``, so the order is tested.
A batch that equals its items, stacked, is in order. Otherwise copies of the items are collated again, with the last
item also put in front. If the order is kept, this probe is the batch with its last row also put in front.
"""

import contextlib
import copy
import gc
import inspect
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_selective.functional.options import to_numpy
from lightning_selective.monitor.tracing import isolation
from lightning_selective.monitor.tracing.patches import (
    ITERATOR_FACTORY,
    indices_being_fetched,
    make_iterator,
    restart_persistent_workers,
)
from lightning_selective.monitor.tracing.step import MAX_DEPTH, parts_of

_READ_AHEAD = 256  # batches

Collate = Callable[[Any], Any]


class Note(NamedTuple):
    """What the loader knows about one batch."""

    rows: np.ndarray
    """The indices of its items in the dataset."""
    is_in_order: bool
    """Whether it is shown that each item became one row, in its own place."""
    last_item: int | None
    """The row, counted from 1, that the last item became, if that is shown."""


class Tracker:
    """Makes a loader's iterators in its place, and keeps the notes of its latest batches.

    Torch's own loaders hand over the object that was collated. A subclass may read ahead, or copy, drop, repeat or
    reorder batches, so its batches are recognised by their values.
    """

    def __init__(self, loader: Any, checked_size: int | None = None) -> None:
        self._loader, self._checked_size = weakref.ref(loader), checked_size
        self._is_plain = type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
        self.latest: deque[Any] = deque(maxlen=2 if self._is_plain else _READ_AHEAD)

    def __call__(self) -> Any:
        loader: Any = self._loader()
        collate_fn = loader.collate_fn
        loader.collate_fn = partial(_collate_with_note, collate_fn, self._checked_size)
        try:
            return make_iterator(loader, self._take_note)
        finally:
            loader.collate_fn = collate_fn

    def __reduce__(self) -> Any:
        return Tracker, (self._loader(),)

    def _take_note(self, batch: Any, note: Note) -> Any:
        """Keep the note, and pass the batch on."""
        self.latest.append((batch if self._is_plain else _signature(batch), note))
        return batch

    def note_for(self, batch: Any) -> Note | None:
        """Return the batch's note, or None unless it is certain which of the collated batches this is."""
        if self._is_plain:
            candidates = set(map(id, [batch, *parts_of(batch)]))  # A CombinedLoader of one loader wraps its batches.
            notes = [note for collated, note in self.latest if id(collated) in candidates]
            return notes[-1] if notes else None
        values = _signature(batch)
        found = {note.rows.tobytes(): note for collated, note in self.latest if collated and collated <= values}
        return found.popitem()[1] if len(found) == 1 else None


def why_untrackable(loader: Any) -> str | None:
    """Return why the rows of this loader have no indices, or None if they have."""
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is iterable, so rows have no index"
    return "it has batch_size=None" if loader.batch_sampler is None else None


def track(loader: Any, checked_size: int | None) -> Tracker:
    """Make the loader send notes. With ``checked_size``, the order is tested only in batches of that many items."""
    if ITERATOR_FACTORY not in vars(loader):
        vars(loader)[ITERATOR_FACTORY] = Tracker(loader, checked_size)
        with isolation.forked_randomness(torch.device("cpu")):
            restart_persistent_workers(loader)  # The old ones would send no notes.
    return vars(loader)[ITERATOR_FACTORY]  # type: ignore[no-any-return]


def untrack(loader: Any) -> None:
    tracker = vars(loader).pop(ITERATOR_FACTORY, None)
    if tracker:
        tracker.latest.clear()


def sampler_of(loader: Any) -> Any:
    """Return the sampler of single items, also from inside a batch sampler."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)


# Testing the order of a collate_fn


def _collate_with_note(collate_fn: Collate, checked_size: int | None, items: Any) -> tuple[Any, Note]:
    """Return the batch with its note, so that the two stay together through workers, resuming and other readers."""
    rows = np.asarray(indices_being_fetched())  # This leaves the dataset and the sampler as they are.
    is_whole = len(items) == len(rows)
    if collate_fn is default_collate or type(collate_fn).__module__ == "torch_geometric.loader.dataloader":
        return collate_fn(items), Note(rows, is_whole, len(rows))  # These two keep the order by their definition.
    spare = None
    if is_whole and checked_size in (None, len(rows)):
        with contextlib.suppress(Exception):
            spare = [_copied(item) for item in (items[-1], *items)]
    random_state = torch.get_rng_state()
    batch = collate_fn(items)
    with contextlib.suppress(Exception):  # An odd batch, or a collator that refuses the probe, shows nothing.
        if spare and not any(item is None for item in spare):
            return batch, Note(rows, *_find_order(collate_fn, spare, batch, random_state))
    return batch, Note(rows, False, None)


def _find_order(collate_fn: Collate, spare: list[Any], batch: Any, random_state: Tensor) -> tuple[bool, int | None]:
    """Return whether the batch is in order, and the row of its last item."""
    size = len(spare) - 1
    with contextlib.suppress(ValueError, TypeError):  # The items differ in shape, or NumPy lacks their type.
        stacked = [np.stack(column) for column in zip(*map(_leaves, spare[1:]), strict=True)]
        if set() < _signature(batch) <= _signature(stacked):
            return True, size

    # Each part of the batch that grows in the probe is evidence. `kept` holds the rows of those that keep the order,
    # and `moved` marks, in each of the others, the rows that have doubled.
    items = _identities(spare[1:])
    probe = _collate_again(collate_fn, spare, batch, random_state)
    kept, moved, is_all_kept, is_told_apart = [], [], True, False
    for rows, probed in _grown(batch, probe):
        before, after = _identities(rows), _identities(probed)
        is_kept = np.array_equal(after, np.r_[before[len(before) - len(after) :], before])
        is_all_kept &= is_kept
        if (len(rows), len(probed)) != (size, size + 1):  # The items are joined end to end, as a graph's nodes are.
            is_told_apart |= is_kept and len(set(before)) > 1
        elif is_kept:
            kept.append(before)
        elif set(after) == set(before):
            moved.append([sum(after == row) > sum(before == row) for row in before])
        elif any(np.array_equal(items[guess], np.r_[items[-1], items]) for guess in _nearest(probed, rows)):
            kept.append(items)
    if moved:
        places = np.flatnonzero(np.all(moved, 0))
        return False, int(places[0]) + 1 if len(places) == 1 else None
    if kept and (is_all_kept or is_told_apart or np.unique(kept, axis=1).shape[1] >= len(set(items))):
        return True, size
    return False, None


def _collate_again(collate_fn: Collate, items: list[Any], batch: Any, random_state: Tensor) -> Any:
    """Collate, then restore every random generator, and the batch, which may lie in a buffer that is reused."""
    states = [(generator, generator.__reduce__()[2]) for generator in _generators(collate_fn)]
    arrays = [(leaf, _copied(leaf)) for leaf in _leaves(batch) if isinstance(leaf, Tensor | np.ndarray)]
    try:
        with isolation.forked_randomness(torch.device("cpu")):
            torch.set_rng_state(random_state)  # A transform of the whole batch is then drawn again as it was.
            return _copied(collate_fn(items))
    finally:
        for generator, state in states:
            generator.__setstate__(state)
        for array, values in arrays:
            if (array != values).any():
                array[...] = values


def _grown(value: Any, probed: Any, depth: int = MAX_DEPTH) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the parts of a batch that are longer in the probe, each with that axis first."""
    parts, probed_parts = parts_of(value), parts_of(probed)
    if isinstance(value, Tensor | np.ndarray):
        for axis in np.flatnonzero(np.less(value.shape, probed.shape)):
            yield to_numpy(value).swapaxes(0, axis), to_numpy(probed).swapaxes(0, axis)
    elif len(parts) < len(probed_parts):
        yield _identities(parts), _identities(probed_parts)
    elif depth:
        for part, probed_part in zip(parts, probed_parts, strict=True):
            yield from _grown(part, probed_part, depth - 1)


def _nearest(probed: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the most similar row of the batch for each row of the probe. This sees through mild augmentation."""
    stride = rows[0].size // 1024 | 1  # About a thousand values of a row are compared.
    norm = 0 if rows.dtype == np.int64 else 1  # Token ids are only equal or not.
    for arrange in (np.asarray, np.sort):  # Sorted values survive a flip.
        first, second = (arrange(each.reshape(len(each), -1))[:, ::stride].astype(float) for each in (probed, rows))
        yield torch.cdist(torch.tensor(first), torch.tensor(second), norm).argmin(1).numpy()


def _signature(batch: Any) -> set[int]:
    """Return what a copy of the batch on any device has in common with it, or nothing if it cannot be read."""
    with contextlib.suppress(Exception):
        return set(_checksums(batch))
    return set()


def _identities(rows: Any) -> np.ndarray:
    """Return a number for each row, which equal rows share."""
    return np.array([hash(tuple(_checksums(row))) for row in rows])


def _checksums(value: Any) -> list[int]:
    """Return a number for each array, number or text in ``value``."""
    arrays = (to_numpy(hash(leaf) if isinstance(leaf, str) else leaf) for leaf in _leaves(value))
    return [hash((array.shape, array.tobytes())) for array in arrays]


def _leaves(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Yield the arrays, numbers and texts in ``value``. A list of token ids counts as one array."""
    is_tokens = isinstance(value, list) and set(map(type, value)) == {int}
    if is_tokens or isinstance(value, Tensor | np.ndarray | np.generic | Real | str):
        yield value
    elif depth:
        for part in parts_of(value):
            yield from _leaves(part, depth - 1)


def _copied(value: Any) -> Any:
    """Return a deep copy. Tensors are cloned, as `deepcopy` would copy the whole dataset that a row is a view of."""
    clones = {id(leaf): leaf.clone() for leaf in _leaves(value) if isinstance(leaf, Tensor)}
    return copy.deepcopy(value, clones)


def _generators(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Yield the random generators that a collator holds or names."""
    if isinstance(value, torch.Generator | random.Random | np.random.RandomState | np.random.BitGenerator):
        yield value
    elif depth and not isinstance(value, type) and not inspect.ismodule(value):
        held = gc.get_referents(value)
        if inspect.isfunction(value):
            held = [value.__closure__, value.__defaults__, *map(value.__globals__.get, value.__code__.co_names)]
        for part in held[:64]:
            yield from _generators(part, depth - 1)
