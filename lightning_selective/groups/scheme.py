"""What the two ways of describing groups have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Key = str | int
"""Names a column: a position, key or field of the batch, or a column of a table."""


class Assigned(NamedTuple):
    groups: Tensor
    """``[N]`` ids, or boolean ``[N, G]`` membership."""
    clusters: Tensor | None = None
    missing: Tensor | None = None
    """Boolean ``[N, len(keys)]``: the cells without a value."""
    unlisted: Tensor | None = None
    """Boolean ``[N, len(keys)]``: the cells with a value that is an error."""


class Scheme(Protocol):
    names: tuple[str, ...]
    keys: tuple[Key, ...]
    """The columns that it reads."""
    min_rows: int
    is_crossed: bool
    """Whether the groups are repeated for each label."""

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        """One column as a tensor. Text that cannot be right raises here. Tensors pass unread."""

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        """``(N,)``, or ``(N, T)`` for a column that has a value for each token."""

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        """Who belongs where, without waiting for the device."""

    def unlisted_message(self, key: Key, count: int) -> str: ...


def cells_of(values: Any) -> list[Any]:
    """A list, array or pandas column as plain Python values, with None for every kind of missing one."""
    cells = values.tolist() if hasattr(values, "tolist") else list(values)
    return [_plain(cell) for cell in (cells if isinstance(cells, list) else [cells])]


def _plain(cell: Any) -> Any:
    if isinstance(cell, Tensor | np.generic | np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, str):
        return cell if cell.strip() else None
    is_missing = type(cell).__name__ in ("NAType", "NaTType") or cell != cell
    return None if is_missing else cell


def as_numbers(values: Any) -> Tensor | None:
    """A column that holds only numbers as a tensor, without the trailing 1 of ``[N, 1]``. None for any other."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            return None
        values = torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
    if values.ndim == 2 and values.shape[1] == 1:
        return values.squeeze(1)
    return values if values.ndim else values.unsqueeze(0)
