"""Groups that the user has numbered already."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.inputs import MISSING_GROUP_HINT, BadValuesError, bad_groups_message, outside
from lightning_selective.groups.cells import Coded, as_numbers, distinct
from lightning_selective.groups.scheme import Assigned, Key


class NumberedGroups:
    """One column of ids, of names, or of boolean membership. With ``crossed`` it holds the attribute only."""

    def __init__(
        self,
        num_groups: int,
        names: Sequence[str] | None = None,
        key: Key = "group",
        crossed: bool = False,
        min_rows: int = 1,
    ) -> None:
        size = options.check_num_groups(num_groups)
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"`group_key` must be a position or a key, got {key!r}. For a function, use `group_fn`.")
        self.keys: tuple[Key, ...] = (key,)
        self.min_rows = options.check_int("min_rows", min_rows, 1)
        self.is_crossed = options.check_bool("cross_with_label", crossed)
        given = 0 if names is None else len(names)
        if crossed and 0 < given < size and size % given == 0:
            listed = options.check_group_names(names, given)
            self.names = tuple(f"{label}/{name}" for label in range(size // given) for name in listed)
        else:
            self.names = options.check_group_names(names, size)
            listed = self.names if given and not crossed else ()
        self._ids = {name: index for index, name in enumerate(listed)}

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if numbers is None:
            return self._look_up(distinct(values))
        # Half precision has no odd integers beyond 256 or 2048.
        if numbers.is_floating_point() and len(self.names) * torch.finfo(numbers.dtype).eps > 2:
            raise ValueError(f"The groups are {numbers.dtype}, which cannot hold all their ids. Make them integers.")
        return numbers

    def _look_up(self, column: Coded) -> Tensor:
        if all(isinstance(value, int | float) for value in column.values):
            return column.spread(torch.tensor(column.values, dtype=torch.float32))
        is_unknown = [value not in self._ids for value in column.values]
        if any(is_unknown):
            what = "the attribute's values" if self.is_crossed else "every group"
            raise BadValuesError(
                f"{column.count(is_unknown)} row(s) have a group that is missing or not in `group_names`, such as "
                f"{column.values[is_unknown.index(True)]!r}. List {what} in `group_names` (now {list(self._ids)}). "
                f"{MISSING_GROUP_HINT}"
            )
        return column.spread([self._ids[value] for value in column.values])

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        return tuple(column.shape[:1] if self._is_membership(column) else column.shape)

    def _is_membership(self, column: Tensor) -> bool:
        if column.dtype != torch.bool or column.ndim != 2:
            return False
        return len(self.names) % column.shape[1] == 0 if self.is_crossed else len(self.names) == column.shape[1]

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        column, size = columns[self.keys[0]], len(self.names)
        if column.is_floating_point():
            column = column.masked_fill(outside(column, size), -1)
        if not self.is_crossed:
            return Assigned(column if column.ndim == 2 else column.long())
        attributes = size // classes
        listed = column.shape[1] if column.ndim == 2 else len(self._ids)
        if size % classes or listed not in (0, attributes):
            raise ValueError(
                f"With cross_with_label=True, `num_groups` must be the {classes} classes times the number of attribute "
                f"values, but it is {size}."
            )
        if column.ndim == 2:
            return Assigned(cross_members(column, label, classes))
        ids = label.clamp(0, classes - 1) * attributes + column.long()
        return Assigned(ids.masked_fill(outside(column.long(), attributes), -1))

    def unlisted_message(self, key: Key, count: int) -> str:
        return bad_groups_message(count, len(self.names))


def cross_members(members: Tensor, label: Tensor, classes: int) -> Tensor:
    """``[N, classes * G]``: all the groups for the first label, then all for the second."""
    has_label = label[:, None] == torch.arange(classes, device=label.device)
    return (has_label[:, :, None] & members[:, None, :]).flatten(1)
