"""Showing which row of a batch each item became, as tracing cannot see into a ``collate_fn``.

A batch that equals its items, stacked, is in order. Otherwise copies of the items are collated again, with the last
item also put in front. If the order is kept, this probe is the batch with its last row also put in front.
"""

import contextlib
import copy
import gc
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.options import to_numpy
from lightning_selective.monitor.tracing.isolation import forked_randomness

_DEPTH = 5
_GENERATORS = torch.Generator | random.Random | np.random.RandomState | np.random.BitGenerator


class RowOrder(NamedTuple):
    is_kept: bool = False
    """It is shown that each item became one row, in its own place."""
    last_item: int | None = None
    """The row, counted from 1, that the last item became, if that is shown."""


def collate(collate_fn: Callable[[Any], Any], items: Any) -> tuple[Any, RowOrder]:
    """The batch, as ``collate_fn(items)`` gives it, and what can be shown about its order."""
    spare = None
    with contextlib.suppress(Exception):
        spare = [_copied(item) for item in (items[-1], *items)]
    random_state = torch.get_rng_state()
    batch = collate_fn(items)
    with contextlib.suppress(Exception):  # An odd batch, or a collator that refuses the probe, shows nothing.
        if spare and not any(item is None for item in spare):
            return batch, _find_order(collate_fn, spare, batch, random_state)
    return batch, RowOrder()


def signature(batch: Any) -> set[int]:
    """What a copy of the batch, on any device, has in common with it. Empty if its values cannot be read."""
    with contextlib.suppress(Exception):
        return set(_checksums(batch))
    return set()


def _checksums(value: Any) -> list[int]:
    return [hash((array.shape, array.tobytes())) for array in _arrays(value)]


def _find_order(collate_fn: Callable[[Any], Any], spare: list[Any], batch: Any, random_state: Tensor) -> RowOrder:
    size = len(spare) - 1
    with contextlib.suppress(ValueError):  # The items differ in shape.
        stacked = _checksums([np.stack(column) for column in zip(*map(_arrays, spare[1:]), strict=True)])
        if set() < signature(batch) <= set(stacked):
            return RowOrder(True, size)

    items = _identities(spare[1:])
    with _undone(collate_fn, batch):
        torch.set_rng_state(random_state)  # A transform of the whole batch is then drawn again as it was.
        probe = _copied(collate_fn(spare))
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
        return RowOrder(False, int(places[0]) + 1 if len(places) == 1 else None)
    if kept and (is_all_kept or is_told_apart or np.unique(kept, axis=1).shape[1] >= len(set(items))):
        return RowOrder(True, size)
    return RowOrder()


def _grown(value: Any, probed: Any, depth: int = _DEPTH) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The parts of a batch that are longer in the probe, each with that axis first."""
    if isinstance(value, Tensor | np.ndarray):
        for axis in np.flatnonzero(np.less(value.shape, probed.shape)):
            yield to_numpy(value).swapaxes(0, axis), to_numpy(probed).swapaxes(0, axis)
    elif len(parts(value)) < len(parts(probed)):
        yield _identities(parts(value)), _identities(parts(probed))
    elif depth:
        for part, probed_part in zip(parts(value), parts(probed), strict=True):
            yield from _grown(part, probed_part, depth - 1)


def _nearest(probed: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """For each row of the probe, the most similar row of the batch, which sees through mild random augmentation."""
    stride = rows[0].size // 1024 | 1  # About a thousand values of a row are compared.
    norm = 0 if rows.dtype == np.int64 else 1  # Token ids are only equal or not.
    for arrange in (np.asarray, np.sort):  # Sorted values survive a flip.
        first, second = (arrange(each.reshape(len(each), -1))[:, ::stride].astype(float) for each in (probed, rows))
        yield torch.cdist(torch.tensor(first), torch.tensor(second), norm).argmin(1).numpy()


def _identities(rows: Any) -> np.ndarray:
    return np.array([hash(tuple(_checksums(row))) for row in rows])


def _arrays(value: Any) -> list[np.ndarray]:
    return [to_numpy(hash(leaf) if isinstance(leaf, str) else leaf) for leaf in _leaves(value)]


def _leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    is_tokens = isinstance(value, list) and set(map(type, value)) == {int}
    if is_tokens or isinstance(value, Tensor | np.ndarray | np.generic | Real | str):
        yield value
    elif depth:
        for part in parts(value):
            yield from _leaves(part, depth - 1)


def parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())


def _copied(value: Any) -> Any:
    """A deep copy. Tensors are cloned, as `deepcopy` would copy the whole dataset that a row is a view of."""
    clones = {id(leaf): leaf.clone() for leaf in _leaves(value) if isinstance(leaf, Tensor)}
    return copy.deepcopy(value, clones)


@contextlib.contextmanager
def _undone(collate_fn: Callable[[Any], Any], batch: Any) -> Iterator[None]:
    """Restore every random generator, and the batch, which may lie in a buffer that the collator reuses."""
    states = [(generator, generator.__reduce__()[2]) for generator in _generators(collate_fn)]
    arrays = [(leaf, _copied(leaf)) for leaf in _leaves(batch) if isinstance(leaf, Tensor | np.ndarray)]
    try:
        with forked_randomness(torch.device("cpu")):
            yield
    finally:
        for generator, state in states:
            generator.__setstate__(state)
        for array, values in arrays:
            if (array != values).any():
                array[...] = values


def _generators(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The random generators that a collator holds or names."""
    if isinstance(value, _GENERATORS):
        yield value
    elif depth and not isinstance(value, type) and not inspect.ismodule(value):
        held = gc.get_referents(value)
        if inspect.isfunction(value):
            held = [value.__closure__, value.__defaults__, *map(value.__globals__.get, value.__code__.co_names)]
        for part in held[:64]:
            yield from _generators(part, depth - 1)
