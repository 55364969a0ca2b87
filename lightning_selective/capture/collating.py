"""Did a ``collate_fn`` keep its items in order? Tracing cannot see into a loader, so its real batches are compared.

Nothing is called a second time, so there is no side effect. An item and a row are described by a few numbers each, such
as a tensor's first value, and the most varied number of the items that turns up among the rows decides.
"""

from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.capture.batches import parts_of
from lightning_selective.functional.options import to_numpy

_SUMMED = 4096  # larger tensors are described by their first value alone
_DEPTH = 4


class RowOrder(NamedTuple):
    is_kept: bool | None
    """None if the batch gives no evidence."""
    last_item: int | None
    """The row, counted from 1, that the last item became."""


def describe_items(items: list[Any]) -> list[np.ndarray]:
    """Call this before collating, which may change the items."""
    described = [list(_numbers(item, 0)) for item in items]
    return [np.array(column) for column in zip(*described, strict=False)]


def judge(of_items: list[np.ndarray], batch: Any, size: int) -> RowOrder:
    of_rows = list(_columns(batch, size, 0))
    best, order = (1, False), RowOrder(True if size == 1 else None, size)
    for wanted in of_items:
        matches = [found for found in of_rows if _close(np.sort(found), np.sort(wanted))]
        is_kept = any(_close(found, wanted) for found in matches)
        strength = len(np.unique(wanted)), not is_kept
        if matches and strength > best and strength[0] > 1:
            places = np.flatnonzero(np.isclose(matches[0], wanted[-1], rtol=1e-4)) + 1
            best, order = strength, RowOrder(is_kept, size if is_kept else int(places[0]) if len(places) == 1 else None)
    return order


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.allclose(first, second, rtol=1e-4, atol=0, equal_nan=True))


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, Tensor):
        return None if value.is_sparse or value.is_nested or not value.is_cpu else to_numpy(value)
    is_numbers = isinstance(value, list) and bool(value) and all(isinstance(each, Real) for each in value)
    array = np.asarray(value) if is_numbers or isinstance(value, np.ndarray | np.generic | Real) else None
    return array if array is not None and array.dtype.kind in "biuf" else None


def _numbers(value: Any, depth: int) -> Iterator[float]:
    if isinstance(value, str):
        yield from (len(value), sum(value.encode(errors="replace")))
    elif (array := _as_array(value)) is not None:
        total = array.sum(dtype=np.float64) if array.size <= _SUMMED else 0
        yield from (float(array.flat[0]) if array.size else 0, float(total), len(array) if array.ndim else 0)
    elif depth < _DEPTH:
        for part in parts_of(value)[:32]:
            yield from _numbers(part, depth + 1)


def _columns(value: Any, size: int, depth: int) -> Iterator[np.ndarray]:
    if (array := _as_array(value)) is not None:
        if array.shape[:1] == (size,) and array.size:
            rows = array.reshape(size, -1)
            yield rows[:, 0].astype(np.float64)
            if 1 < rows.shape[1] <= 4 * _SUMMED:
                yield rows.sum(1, dtype=np.float64)
    elif depth < _DEPTH and not isinstance(value, str):
        parts = parts_of(value)
        if isinstance(value, list | tuple) and len(parts) == size:
            yield from describe_items(parts)
        for part in parts[:32]:
            yield from _columns(part, size, depth + 1)
