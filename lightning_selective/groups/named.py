"""`Groups`: who belongs where."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.groups.cells import Key, columns_of, distinct, sorted_values, storable
from lightning_selective.groups.columns import Attribute, Cluster, Flag
from lightning_selective.groups.conditions import Band, name_condition, read_condition
from lightning_selective.groups.numbered import Ids, cross_members

MAX_GROUPS = 2_000  # each takes a bit a row, and a pass over the rows
MAX_CLASS_GROUPS = 1_000  # more classes, such as a vocabulary, do not stand in for groups
ALL_ROWS = ("all rows",)
_OPTIONS = ("attributes", "flags", "intersections", "rules", "by_label", "cluster", "min_rows", "searched")


class Assigned(NamedTuple):
    groups: Tensor
    """``[N]`` ids, or boolean ``[N, G]`` membership."""
    clusters: Tensor | None = None
    missing: Tensor | None = None
    """Boolean ``[N, len(keys)]``: the cells without a value."""
    unlisted: Tensor | None = None
    """Boolean ``[N, len(keys)]``: the cells with a value that is an error."""


class Groups:
    """Says who belongs where when groups come from several columns, and may overlap.

    Each key names an entry of the batch, a key of the step's returned dict, or a column of a table. A missing value
    (None, NaN or an empty text, and −1 where values are listed) leaves the row in the average and out of that column's
    groups. A value that is not listed is an error.

    A band is a pair of numbers or of dates, from the first up to but not including the second. None leaves an end open.

    Args:
        attributes: Each key with its values or bands. The column holds those values. For a list of words, it may hold
            their positions in the list, unless a number could be either, as 1 in ``["yes", "no"]``.
        flags: Keys of columns that are true or false, or scores that count as true from ½.
        intersections: True adds each combination of all the attributes' values, each flag with each value, and each
            pair of flags. A list such as ``[["sex", "view"]]`` adds only the combinations of those keys.
        rules: Each group's name with the conditions that its rows all meet: for each key a value, a band, or None for
            a missing value.
        by_label: The classes' names. Each group is then split by the true label.
        cluster: The key of the independent unit, such as the patient. Intervals, the verdict and certificates then
            allow for rows of one cluster being alike. Given alone, the groups are the true classes.
        min_rows: A group with fewer rows is shown, but is never the worst group.
        searched: Set by `Report.find_groups`: a fingerprint of the rows that it searched, which cannot certify.

    Attributes:
        names: Each attribute's values, then the flags, the intersections and the rules. With ``by_label``, all of them
            for the first label, then for the second.

    Examples:
        >>> Groups({"sex": ["F", "M"]}, flags=["smoker"], intersections=True).names
        ('sex=F', 'sex=M', 'smoker', 'sex=F/smoker', 'sex=M/smoker')
        >>> Groups(flags=["male", "female"], by_label=["ok", "toxic"]).names
        ('ok/male', 'ok/female', 'toxic/male', 'toxic/female')
        >>> Groups({"age": [(None, 40), (40, None)]}, rules={"older men": {"sex": "M", "age": (70, None)}}).names
        ('age<40', 'age>=40', 'older men')
    """

    # Groups that one column of ids, or the label alone, gives have none of these options.
    attributes: Mapping[Any, Sequence[Any]] = {}
    by_label: list[str] | None = None
    cluster: Key | None = None
    is_described = False
    """Whether it was made from the options above."""
    are_classes = False
    """Whether nothing but the true class tells the groups apart."""
    is_crossed = True
    """Whether the groups are repeated for each label."""
    keys: tuple[Key, ...] = ()
    """The columns that it reads."""
    _ids: Ids | None = None

    def __init__(
        self,
        attributes: Mapping[Any, Sequence[Any]] | None = None,
        *,
        flags: Sequence[str | int] = (),
        intersections: bool | Sequence[Sequence[str | int]] = False,
        rules: Mapping[str, Mapping[Any, Any]] | None = None,
        by_label: Sequence[str] | None = None,
        cluster: str | int | None = None,
        min_rows: int = 1,
        searched: str | Sequence[int] | None = None,
    ) -> None:
        if not isinstance(attributes, Mapping | None):
            raise TypeError(f'`attributes` must be a dict like {{"sex": ["F", "M"]}}, got {attributes!r}.')
        self.attributes, self.flags = dict(attributes or {}), _a_list("flags", flags)
        self.rules = _read_rules({} if rules is None else rules)
        self.by_label = None if by_label is None else [str(label) for label in _a_list("by_label", by_label)]
        self.intersections, self.cluster = intersections, cluster
        self.min_rows = options.check_int("min_rows", min_rows, 1)
        self.searched = searched
        self.are_classes = not (self.attributes or self.flags or self.rules)
        self.is_described, self.is_crossed = True, by_label is not None
        if self.are_classes and cluster is None:
            raise ValueError('Groups needs `attributes` or `flags`, or `rules`, as in Groups({"sex": ["F", "M"]}).')

        listed = {key: _read_values(key, values) for key, values in self.attributes.items()}
        parts = {key: _name_values(key, self.attributes[key], conditions) for key, conditions in listed.items()}
        parts |= {key: [str(key)] for key in self.flags}
        self._sizes = {key: len(names) for key, names in parts.items()}
        self._blocks = [(key,) for key in parts] + self._crossings()
        self._columns = self._make_columns(listed)
        self.keys = tuple(self._columns)
        self.names = self._name_groups(parts)

    @classmethod
    def from_table(
        cls,
        frame: Any,
        keys: Sequence[str | int] | str | None = None,
        *,
        cuts: Mapping[Any, Sequence[Any]] | None = None,
        **others: Any,
    ) -> "Groups":
        """Make each of ``keys`` an attribute with the values that its column holds, sorted, without missing ones.

        Args:
            frame: A DataFrame, an Arrow table or a dict of columns.
            keys: By default, every column that is not a flag or the cluster.
            cuts: For a column of numbers or dates, where to cut it into bands.
            **others: The other options of `Groups`.

        Examples:
            >>> Groups.from_table({"sex": ["M", None, "F"], "age": [31, 58, 80]}, cuts={"age": [40, 70]}).names
            ('sex=F', 'sex=M', 'age<40', '40<=age<70', 'age>=70')
        """
        cuts = cuts or {}
        if keys is None:
            keys = [key for key in columns_of(frame) if key not in (*others.get("flags", ()), others.get("cluster"))]
        keys = [keys] if isinstance(keys, str) else _a_list("keys", keys)
        attributes: dict[Key, list[Any]] = {}
        for key, column in columns_of(frame, [*keys, *cuts]).items():
            if key in cuts:
                attributes[key] = list(pairwise([None, *_a_list(f"cuts[{key!r}]", cuts[key]), None]))
            else:
                attributes[key] = _values_found(key, column)
        return cls(attributes, **others)

    @classmethod
    def numbered(
        cls,
        num_groups: int,
        names: Sequence[str] | None = None,
        key: Key = "group",
        crossed: bool = False,
        min_rows: int = 1,
    ) -> "Groups":
        """Groups from one column of ids, names or boolean membership. With ``crossed`` it holds the attribute only."""
        size = options.check_num_groups(num_groups)
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"`group_key` must be a position or a key, got {key!r}. For a function, use `group_fn`.")
        options.check_bool("cross_with_label", crossed)
        given = 0 if names is None else len(names)
        if crossed and 0 < given < size and size % given == 0:
            listed = options.check_group_names(names, given)
            names = tuple(f"{label}/{name}" for label in range(size // given) for name in listed)
        else:
            names = options.check_group_names(names, size)
            listed = names if given and not crossed else ()
        return cls._from_state(names=names, min_rows=min_rows, keys=(key,), is_crossed=crossed, _ids=listed)

    @classmethod
    def of_classes(cls, classes: Iterable[int | str] = (), min_rows: int = 1) -> "Groups":
        """A group for each true class. Without ``classes``, it has no names until `with_classes`."""
        return cls._from_state(names=_class_names(classes), min_rows=min_rows)

    @classmethod
    def _from_state(cls, **state: Any) -> "Groups":
        groups = cls.__new__(cls)
        groups.__setstate__(state)
        return groups

    def with_classes(self, classes: int, pooled: bool = False) -> "Groups":
        """A copy whose groups are the true classes, or if they are ``pooled`` one group of all the rows."""
        names = ALL_ROWS if pooled else _class_names(range(classes))
        state = self.__getstate__() | {"names": names, "is_crossed": not pooled}
        return Groups._from_state(**state)

    def to_config(self) -> dict[str, Any]:
        """The options as lists, dicts, numbers and texts, for JSON or YAML. ``Groups(**config)`` reads them back."""
        config = {name: getattr(self, name) for name in _OPTIONS}
        config["attributes"] = {key: _read_values(key, values) for key, values in self.attributes.items()}
        return _with_lists(config)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("names", "min_rows", "is_crossed")}
        if self.is_described:
            return state | {name: getattr(self, name) for name in _OPTIONS}
        return state | {"keys": self.keys, "_ids": self._ids and list(self._ids.positions)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" in state:
            Groups.__init__(self, **{name: state[name] for name in _OPTIONS if name in state})
        else:
            self.min_rows = options.check_int("min_rows", state["min_rows"], 1)
            self.keys = state.get("keys", ())
            self.are_classes = not self.keys
            self._ids = Ids(len(state["names"]), state["_ids"]) if self.keys else None
            self._columns = dict.fromkeys(self.keys, self._ids)
        vars(self).update({name: state[name] for name in ("names", "is_crossed") if name in state})

    def _make_columns(self, listed: dict[Key, list[Any]]) -> dict[Key, Any]:
        asked: dict[Key, list[Any]] = {key: [] for key in self._sizes}
        self._rule_places = []
        """For each rule, the place of each of its conditions among those of its column."""
        for conditions in self.rules.values():
            for key, condition in conditions.items():
                asked.setdefault(key, []).append(condition)
            self._rule_places.append({key: self._sizes.get(key, 0) + len(asked[key]) - 1 for key in conditions})
        is_repeated = len(self._sizes) < len(listed) + len(self.flags) or self.cluster in asked
        if is_repeated or not all(isinstance(key, Key) for key in [*asked, self.cluster or 0]):
            raise ValueError(
                f"The keys of Groups must be different names or positions, got the attributes {list(listed)}, the "
                f"flags {self.flags} and the cluster {self.cluster!r}."
            )
        columns: dict[Key, Any] = {
            key: Flag(key, conditions) if key in self.flags else Attribute(key, listed.get(key, []), conditions)
            for key, conditions in asked.items()
        }
        return columns if self.cluster is None else columns | {self.cluster: Cluster(self.cluster)}

    def _name_groups(self, parts: dict[Key, list[str]]) -> tuple[str, ...]:
        if self.are_classes:
            return options.check_group_names(self.by_label, len(self.by_label or ()))
        size = sum(math.prod(self._sizes[key] for key in block) for block in self._blocks) + len(self.rules)
        size *= len(self.by_label or [0])
        if size > MAX_GROUPS:
            raise ValueError(f"That makes {size:,} groups, and the limit is {MAX_GROUPS:,}. List the `intersections`.")
        names = ["/".join(each) for block in self._blocks for each in product(*(parts[key] for key in block))]
        names += self.rules
        if self.by_label is not None:
            names = [f"{label}/{name}" for label in self.by_label for name in names]
        return options.check_group_names(names, size)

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
        """Whether a row can be in several groups. In place of a column of ids, membership may come."""
        if not self.is_described:
            return not self.are_classes
        if self._blocks:
            return len(self._blocks) + len(self.rules) > 1
        return any(self._can_meet_both(*pair) for pair in combinations(self._rule_places, 2))

    def _can_meet_both(self, first: dict[Key, int], second: dict[Key, int]) -> bool:
        shared = {key: self._columns[key].ranges for key in first if key in second}
        return all(set(ranges[first[key]]) & set(ranges[second[key]]) for key, ranges in shared.items())

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        """One column as a tensor. Text that cannot be right raises here. Its own result passes unchanged."""
        return self._columns[key].to_tensor(values)

    def read_column(self, key: Key, values: Any) -> Tensor:
        """A whole column as a new tensor on the host. Any bad value raises here."""
        column = self.to_tensor(key, values).cpu().clone()
        if self.is_described and column.ndim != 1:
            raise ValueError("each column must have one value for each row.")
        decoded = self._columns[key].decode(column)
        if decoded.unlisted.any():
            raise ValueError(self.unlisted_message(key, int(decoded.unlisted.sum())))
        return decoded.value if key == self.cluster else column

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        """``(N,)``, or ``(N, T)`` for a column that has a value for each token."""
        is_membership = self._ids is not None and self._ids.is_membership(column, self.is_crossed)
        return tuple(column.shape[:1] if is_membership else column.shape)

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        """Who belongs where, without waiting for the device."""
        if self._ids is not None:
            groups = self._ids.read(columns[self.keys[0]])
            return Assigned(self._ids.cross(groups, label, classes) if self.is_crossed else groups)
        if self.are_classes and classes > MAX_CLASS_GROUPS and self.names in ((), ALL_ROWS):
            label, classes = torch.zeros_like(label), 1
        if not self.keys:
            return Assigned(label.clamp(0, classes - 1))  # A bad label is a fault of the target, not of the groups.
        if self.by_label is not None and len(self.by_label) != classes:
            raise ValueError(f"`by_label` names {len(self.by_label)} classes, but the model has {classes}.")
        decoded = {key: column.decode(columns[key]) for key, column in self._columns.items()}
        if self.are_classes:
            members = label[:, None] == torch.arange(classes, device=label.device)
        else:
            members = self._members({key: each.value for key, each in decoded.items()})
            members = members if self.by_label is None else cross_members(members, label, classes)
        return Assigned(
            groups=members,
            clusters=None if self.cluster is None else decoded[self.cluster].value,
            missing=torch.stack([each.missing for each in decoded.values()], 1),
            unlisted=torch.stack([each.unlisted for each in decoded.values()], 1),
        )

    def _members(self, meets: dict[Key, Tensor]) -> Tensor:
        """Boolean ``[N, G]``, from whether each row meets each condition of each column."""
        listed = {key: meets[key][:, :size] for key, size in self._sizes.items()}
        blocks = []
        for first, *others in self._blocks:
            block = listed[first]
            for key in others:
                block = (block[:, :, None] & listed[key][:, None, :]).flatten(1)
            blocks.append(block)
        for places in self._rule_places:
            conditions = torch.stack([meets[key][:, place] for key, place in places.items()], 1)
            blocks.append(conditions.all(1, keepdim=True))
        return torch.cat(blocks, 1)

    def unlisted_message(self, key: Key, count: int) -> str:
        return self._columns[key].unlisted_message(count)

    def __repr__(self) -> str:
        what = "the classes" if self.are_classes else f"{len(self.names)} groups"
        return f"Groups({what} from {list(self.keys)})"


def _class_names(classes: Iterable[int | str]) -> tuple[str, ...]:
    return tuple(f"class {label}" for label in classes)


def _a_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise TypeError(f"`{name}` must be a list, got {values!r}.")
    return list(values)


def _read_values(key: Key, values: Any) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
        raise TypeError(f'`attributes` must list the values of {key!r}, as in {{"sex": ["F", "M"]}}, got {values!r}.')
    return [read_condition(key, value) for value in values]


def _name_values(key: Key, given: Sequence[Any], conditions: list[Any]) -> list[str]:
    """A value is spelled as the user gave it."""
    pairs = zip(given, conditions, strict=True)
    return [name_condition(key, each) if isinstance(each, Band) else f"{key}={value!s}" for value, each in pairs]


def _read_rules(rules: Any) -> dict[str, dict[Key, Any]]:
    if not isinstance(rules, Mapping) or not all(isinstance(each, Mapping) and each for each in rules.values()):
        raise TypeError(
            f'`rules` must be a dict like {{"older men": {{"sex": "M", "age": (70, None)}}}}, got {rules!r}.'
        )
    return {str(name): {key: read_condition(key, each[key]) for key in each} for name, each in rules.items()}


def _values_found(key: Key, column: Any) -> list[Any]:
    values = sorted_values(distinct(column).values)
    if not values:
        raise ValueError(f"The column {key!r} holds only missing values. Leave it out.")
    if len(values) > MAX_GROUPS:
        raise ValueError(
            f"The column {key!r} has {len(values):,} different values, and the limit is {MAX_GROUPS:,} groups. Leave "
            f"it out, or cut it into bands with Groups.from_table(..., cuts={{{key!r}: [...]}})."
        )
    # Missing values turn a column of integers into floats, which should not change the groups' names.
    if all(isinstance(value, float) and value.is_integer() for value in values):
        return [int(value) for value in values]
    return [storable(value) for value in values]


def _with_lists(config: Any) -> Any:
    if isinstance(config, Mapping):
        return {key: _with_lists(value) for key, value in config.items()}
    return [_with_lists(each) for each in config] if isinstance(config, tuple | list) else config
