"""Setting batches aside, so that many are encoded at once. On a GPU each small operation costs a kernel launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.predictions import Predictions

MAX_VALUES, MAX_BATCHES = 2**20, 512


def _layout(batch: Predictions) -> list[Any]:
    parts = [*batch._replace(groups={}), *batch.groups, *batch.groups.values()]
    return [(part.dtype, part.shape[1:], part.device) if isinstance(part, Tensor) else part for part in parts]


def join(batches: Sequence[Predictions]) -> Predictions:
    """A column that only some of the batches have is left out."""
    first = batches[0]
    if len(batches) == 1:
        return first
    columns: dict[str, Any] = {}
    for name, parts in zip(first._fields, zip(*batches, strict=True), strict=True):
        if any(isinstance(part, Tensor) for part in parts):
            columns[name] = None if any(part is None for part in parts) else torch.cat(parts)
    groups = {key: torch.cat([batch.groups[key] for batch in batches]) for key in first.groups}
    return first._replace(groups=groups, **columns)


class Buffer:
    def __init__(self) -> None:
        self._batches: list[Predictions] = []
        self._layout: list[Any] = []
        self._values = 0

    def add(self, batch: Predictions) -> list[Predictions]:
        """Returns the rows that are due: the earlier ones if this batch is unlike them, and all if it is full."""
        layout = _layout(batch)
        due = self.empty() if layout != self._layout else []
        self._batches.append(batch)
        self._layout = layout
        self._values += batch.preds.numel() + sum(column.numel() for column in batch.groups.values())
        return due + self.empty() if self._values >= MAX_VALUES or len(self._batches) >= MAX_BATCHES else due

    def empty(self) -> list[Predictions]:
        batches, self._batches, self._values = self._batches, [], 0
        return [join(batches)] if batches else []
