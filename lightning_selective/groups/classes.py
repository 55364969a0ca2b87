"""The true classes, which stand in when no groups are given."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.groups.scheme import Assigned, Key


class ClassGroups:
    """A group for each true class. It reads no column, and has no names until a batch shows how many classes exist."""

    keys: tuple[Key, ...] = ()
    is_crossed = True

    def __init__(self, classes: Iterable[int | str] = (), min_rows: int = 1) -> None:
        self.names = tuple(f"class {label}" for label in classes)
        self.min_rows = options.check_int("min_rows", min_rows, 1)

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        return Assigned(label.clamp(0, classes - 1))  # a bad label is a fault of the target, not of the groups

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        return values

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        return tuple(column.shape)

    def unlisted_message(self, key: Key, count: int) -> str:
        raise KeyError(key)
