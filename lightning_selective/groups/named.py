"""`Groups`: several attributes, overlapping flags and their intersections."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.groups.columns import Attribute, Cluster, Flag
from lightning_selective.groups.numbered import cross_members
from lightning_selective.groups.scheme import Assigned, Key, as_numbers, cells_of

MAX_GROUPS = 2_000  # each takes a bit a row, and a pass over the rows


class Groups:
    """Says who belongs where when groups come from several columns, and may overlap.

    Each key names an entry of the batch, a key of the step's returned dict, or a column of a table in
    ``dataset_groups``. A missing value (None, NaN, an empty text or −1) leaves the row in the average and out of that
    column's groups. A value that is not listed is an error.

    Args:
        attributes: Each key with its values. The column holds those values, or their positions in the list. If the
            values are whole numbers, it holds the values.
        flags: Keys of columns that are true or false, or scores that count as true from ½.
        intersections: True adds each combination of all the attributes' values, each flag with each value, and each
            pair of flags. A list such as ``[["sex", "view"]]`` adds only the combinations of those keys.
        by_label: The classes' names. Each group is then split by the true label.
        cluster: The key of the independent unit, such as the patient. Intervals, the verdict and certificates then
            allow for rows of one cluster being alike.
        min_rows: A group with fewer rows is shown, but is never the worst group.

    Attributes:
        names: Each attribute's values, then the flags, then the intersections. With ``by_label``, all of them for the
            first label, then for the second.

    Examples:
        >>> Groups({"sex": ["F", "M"]}, flags=["smoker"], intersections=True).names
        ('sex=F', 'sex=M', 'smoker', 'sex=F/smoker', 'sex=M/smoker')
        >>> Groups(flags=["male", "female"], by_label=["ok", "toxic"]).names
        ('ok/male', 'ok/female', 'toxic/male', 'toxic/female')
    """

    def __init__(
        self,
        attributes: Mapping[Any, Sequence[Any]] | None = None,
        *,
        flags: Sequence[str | int] = (),
        intersections: bool | Sequence[Sequence[str | int]] = False,
        by_label: Sequence[str] | None = None,
        cluster: str | int | None = None,
        min_rows: int = 1,
    ) -> None:
        if not isinstance(attributes, Mapping | None):
            raise TypeError(f'`attributes` must be a dict like {{"sex": ["F", "M"]}}, got {attributes!r}.')
        self.attributes, self.flags = dict(attributes or {}), _a_list("flags", flags)
        self.by_label = None if by_label is None else [str(label) for label in _a_list("by_label", by_label)]
        self.intersections, self.cluster = intersections, cluster
        self.min_rows = options.check_int("min_rows", min_rows, 1)
        self.is_crossed = by_label is not None
        if not self.attributes and not self.flags:
            raise ValueError('Groups needs `attributes` or `flags`, as in Groups({"sex": ["F", "M"]}).')
        self.keys: tuple[Key, ...] = (*self.attributes, *self.flags, *([] if cluster is None else [cluster]))
        if not all(isinstance(key, str | int) for key in self.keys) or len(set(self.keys)) < len(self.keys):
            raise ValueError(f"The keys of Groups must be different names or positions, got {list(self.keys)}.")

        listed = [Attribute(key, values) for key, values in self.attributes.items()]
        columns: list[Any] = [*listed, *map(Flag, self.flags), *([] if cluster is None else [Cluster(cluster)])]
        self._columns: dict[Key, Attribute | Flag | Cluster] = dict(zip(self.keys, columns, strict=True))
        parts = {each.key: [f"{each.key}={value}" for value in each.values] for each in listed}
        parts |= {key: [str(key)] for key in self.flags}
        self._blocks = [(key,) for key in parts] + self._crossings()
        size = sum(math.prod(len(parts[key]) for key in block) for block in self._blocks) * len(self.by_label or [0])
        if size > MAX_GROUPS:
            raise ValueError(f"That makes {size:,} groups, and the limit is {MAX_GROUPS:,}. List the `intersections`.")
        names = ["/".join(each) for block in self._blocks for each in product(*(parts[key] for key in block))]
        if self.by_label is not None:
            names = [f"{label}/{name}" for label in self.by_label for name in names]
        self.names = options.check_group_names(names, size)

    def _crossings(self) -> list[tuple[Key, ...]]:
        if self.intersections is False:
            return []
        if self.intersections is True:
            whole = [tuple(self.attributes)] if len(self.attributes) > 1 else []
            return [*whole, *product(self.attributes, self.flags), *combinations(self.flags, 2)]
        known = [*self.attributes, *self.flags]
        blocks = [tuple(_a_list("each intersection", keys)) for keys in _a_list("intersections", self.intersections)]
        for block in blocks:
            if len(set(block)) < 2 or not set(block) <= set(known):
                raise ValueError(f"Each of `intersections` must list two or more of {known}, got {list(block)}.")
        return blocks

    @property
    def overlaps(self) -> bool:
        """Whether a row can be in several groups."""
        return len(self._blocks) > 1

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        numbers = as_numbers(values)
        # Lists and arrays of floats go cell by cell: they may stand for listed text, and MPS has no float64.
        if numbers is not None and (isinstance(values, Tensor) or not numbers.is_floating_point()):
            return numbers
        return self._columns[key].from_cells(cells_of(values))

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        return tuple(column.shape)

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        decoded = {key: column.decode(columns[key]) for key, column in self._columns.items()}
        blocks = []
        for first, *others in self._blocks:
            block = decoded[first].value
            for key in others:
                block = (block[:, :, None] & decoded[key].value[:, None, :]).flatten(1)
            blocks.append(block)
        members = torch.cat(blocks, 1)
        if self.by_label is not None:
            if len(self.by_label) != classes:
                raise ValueError(f"`by_label` names {len(self.by_label)} classes, but the model has {classes}.")
            members = cross_members(members, label, classes)
        return Assigned(
            groups=members,
            clusters=None if self.cluster is None else decoded[self.cluster].value,
            missing=torch.stack([each.missing for each in decoded.values()], 1),
            unlisted=torch.stack([each.unlisted for each in decoded.values()], 1),
        )

    def unlisted_message(self, key: Key, count: int) -> str:
        return self._columns[key].unlisted_message(count)

    def __repr__(self) -> str:
        return f"Groups({len(self.names)} groups from {list(self.keys)})"


def _a_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise TypeError(f"`{name}` must be a list, got {values!r}.")
    return list(values)
