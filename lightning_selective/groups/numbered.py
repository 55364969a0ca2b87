"""One column that says each row's group outright: by id, by name, or as boolean membership."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.inputs import MISSING_GROUP_HINT, BadValuesError, bad_groups_message, outside
from lightning_selective.groups.cells import as_numbers, distinct, sorted_values, storable
from lightning_selective.groups.columns import Decoded


class Ids:
    """The column of ``size`` groups. ``listed`` are the names that it may hold in place of their positions."""

    def __init__(self, size: int, listed: Sequence[str]) -> None:
        self.size = size
        self.positions = {name: position for position, name in enumerate(listed)}

    def to_tensor(self, values: Any) -> Tensor:
        numbers = as_numbers(values)
        if numbers is None:
            return self._look_up(values)
        # Half precision has no odd integers beyond 256 or 2048.
        if numbers.is_floating_point() and self.size * torch.finfo(numbers.dtype).eps > 2:
            raise ValueError(f"The groups are {numbers.dtype}, which cannot hold all their ids. Make them integers.")
        if numbers.dtype == torch.float64:  # which MPS lacks. What float32 would round must not become an id.
            return numbers.float().masked_fill(numbers.float() != numbers, torch.nan)
        return numbers

    def _look_up(self, values: Any) -> Tensor:
        column = distinct(values)
        if all(isinstance(value, int | float) for value in column.values):
            return column.spread(column.values)
        is_unknown = [value not in self.positions for value in column.values]
        if any(is_unknown):
            raise BadValuesError(
                f"{column.count(is_unknown)} row(s) have a group that is missing or not in `group_names`, such as "
                f"{column.values[is_unknown.index(True)]!r}. List every group in `group_names` (now "
                f"{list(self.positions)}), or with `cross_with_label` the attribute's values. {MISSING_GROUP_HINT}"
            )
        return column.spread([self.positions[value] for value in column.values])

    def is_membership(self, column: Tensor, is_crossed: bool) -> bool:
        if column.dtype != torch.bool or column.ndim != 2:
            return False
        return self.size % column.shape[1] == 0 if is_crossed else self.size == column.shape[1]

    def read(self, column: Tensor) -> Tensor:
        """``[N]`` ids, which are −1 for a float that is no id, or boolean ``[N, G]`` membership."""
        if column.is_floating_point():
            column = column.masked_fill(outside(column, self.size), -1)
        return column if column.ndim == 2 else column.long()

    def decode(self, column: Tensor) -> Decoded:
        is_unlisted = torch.zeros_like(column) if column.dtype == torch.bool else outside(column, self.size)
        return Decoded(column, torch.zeros_like(is_unlisted), is_unlisted)

    def cross(self, groups: Tensor, label: Tensor, classes: int) -> Tensor:
        """Split each group by the true label."""
        attributes = self.size // classes
        listed = groups.shape[1] if groups.ndim == 2 else len(self.positions)
        if self.size % classes or listed not in (0, attributes):
            raise ValueError(
                f"With cross_with_label=True, `num_groups` must be the {classes} classes times the number of attribute "
                f"values, but it is {self.size}."
            )
        if groups.ndim == 2:
            return cross_members(groups, label, classes)
        ids = label.clamp(0, classes - 1) * attributes + groups
        return ids.masked_fill(outside(groups, attributes), -1)

    def unlisted_message(self, count: int) -> str:
        return bad_groups_message(count, self.size)


def cross_members(members: Tensor, label: Tensor, classes: int) -> Tensor:
    """``[N, classes * G]``: all the groups for the first label, then all for the second."""
    has_label = label[:, None] == torch.arange(classes, device=label.device)
    return (has_label[:, :, None] & members[:, None, :]).flatten(1)


def number_groups(values: Any) -> tuple[Tensor, list[str]]:
    """Make a group of each value that occurs in a column. Returns each row's id, and the groups' names.

    Examples:
        >>> number_groups([2021, 2019, 2021])
        (tensor([1, 0, 1]), ['group 2019', 'group 2021'])
    """
    column = distinct(values)
    missing = column.count([value in (None, -1, -100) for value in column.values])
    if missing:
        raise BadValuesError(f"`groups` has {missing:,} row(s) whose group is missing. {MISSING_GROUP_HINT}")
    positions = {value: position for position, value in enumerate(sorted_values(column.values))}
    ids = column.spread([positions[value] for value in column.values])
    return ids, [_name(value) for value in positions]


def _name(value: Any) -> str:
    if type(value) not in (int, float):
        return str(storable(value))
    if value % 1:
        raise BadValuesError(f"`groups` has the fraction {value}. Cut it into bands: Groups.from_table(..., cuts=...).")
    return f"group {value:.0f}" if isinstance(value, float) else f"group {value}"
