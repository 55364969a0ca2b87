"""What the two ways of describing groups have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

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
        """One column as a tensor. Text that cannot be right raises here. Its own result passes unchanged."""

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        """``(N,)``, or ``(N, T)`` for a column that has a value for each token."""

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        """Who belongs where, without waiting for the device."""

    def unlisted_message(self, key: Key, count: int) -> str: ...
