"""`Groups`: says which groups each row belongs to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import combinations, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective import migrations
from lightning_selective.functional import options
from lightning_selective.functional.inputs import outside
from lightning_selective.groups.cells import Key, columns_of, distinct, sorted_values, storable
from lightning_selective.groups.columns import Attribute, Band, Cluster, Flag, Ids, name_condition, read_condition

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
    _ids: Sequence[str] | None = None
    """If one column gives the groups outright: the names that it may hold in place of ids."""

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

        conditions = {key: _read_values(key, values) for key, values in self.attributes.items()}
        parts = {key: list(map(partial(_name_value, key), self.attributes[key], conditions[key])) for key in conditions}
        parts |= {key: [str(key)] for key in self.flags}
        crossings = [[key] for key in parts] + self._crossings()
        # A block is every combination of some conditions of each of its columns. A rule is a block of one group.
        self._blocks = [{key: slice(len(parts[key])) for key in keys} for keys in crossings]
        asked: dict[Key, list[Any]] = {key: [] for key in parts}
        for rule in self.rules.values():
            self._blocks.append({})
            for key, condition in rule.items():
                place = len(parts.get(key, ())) + len(asked.setdefault(key, []))
                self._blocks[-1][key] = slice(place, place + 1)
                asked[key].append(condition)

        is_repeated = len(parts) < len(conditions) + len(self.flags) or cluster in asked
        if is_repeated or not all(isinstance(key, Key) for key in [*asked, cluster or 0]):
            raise ValueError(
                f"The keys of Groups must be different names or positions, got the attributes {list(conditions)}, the "
                f"flags {self.flags} and the cluster {cluster!r}."
            )
        self._columns: dict[Key, Any] = {
            key: Flag(key, each) if key in self.flags else Attribute(key, conditions.get(key, []), each)
            for key, each in asked.items()
        }
        if cluster is not None:
            self._columns[cluster] = Cluster(cluster)
        self.keys = tuple(self._columns)
        self.names = self._name_groups([[parts[key] for key in keys] for keys in crossings])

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
        """Make groups from one column of ids, names or boolean membership. With ``crossed``, ids of the attribute."""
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
        """Make a group for each true class. Without ``classes``, it has no names until `with_classes`."""
        return cls._from_state(names=_class_names(classes), min_rows=min_rows, keys=())

    @classmethod
    def _from_state(cls, **state: Any) -> "Groups":
        groups = cls.__new__(cls)
        groups.__setstate__(state)
        return groups

    def with_classes(self, classes: int, pooled: bool = False) -> "Groups":
        """Return a copy whose groups are the true classes, or if they are ``pooled`` one group of all the rows."""
        names = ALL_ROWS if pooled else _class_names(range(classes))
        state = self.__getstate__() | {"names": names, "is_crossed": not pooled}
        return Groups._from_state(**state)

    def to_config(self) -> dict[str, Any]:
        """Return the options as plain data, for JSON or YAML. ``Groups(**config)`` reads them back."""
        config = {name: getattr(self, name) for name in _OPTIONS}
        config["attributes"] = {key: _read_values(key, values) for key, values in self.attributes.items()}
        return _with_lists(config)

    def __getstate__(self) -> dict[str, Any]:
        stored = _OPTIONS if self.is_described else ("min_rows", "keys", "_ids")
        return {name: getattr(self, name) for name in (*stored, "names", "is_crossed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.groups_state(state)
        if "attributes" in state:
            Groups.__init__(self, **{name: state.pop(name) for name in _OPTIONS})
        else:
            options.check_int("min_rows", state["min_rows"], 1)
            self.are_classes = not state["keys"]
            self._columns = {key: Ids(len(state["names"]), state["_ids"]) for key in state["keys"]}
        vars(self).update(state)

    def _name_groups(self, blocks: list[list[list[str]]]) -> tuple[str, ...]:
        """Name each combination in each block, where a block has the names of each of its columns' values."""
        labels = self.by_label or []
        if self.are_classes:
            return options.check_group_names(self.by_label, len(labels))
        size = (sum(math.prod(map(len, block)) for block in blocks) + len(self.rules)) * (len(labels) or 1)
        if size > MAX_GROUPS:
            raise ValueError(f"That makes {size:,} groups, and the limit is {MAX_GROUPS:,}. List the `intersections`.")
        names = ["/".join(each) for block in blocks for each in product(*block)] + list(self.rules)
        if self.by_label is not None:
            names = list(map("/".join, product(labels, names)))
        return options.check_group_names(names, size)

    def _crossings(self) -> list[Any]:
        if self.intersections is False:
            return []
        if self.intersections is True:
            whole = [tuple(self.attributes)] if len(self.attributes) > 1 else []
            return [*whole, *product(self.attributes, self.flags), *combinations(self.flags, 2)]
        known = [*self.attributes, *self.flags]
        blocks = [_a_list("each intersection", keys) for keys in _a_list("intersections", self.intersections)]
        for block in blocks:
            if len(set(block)) < max(2, len(block)) or not set(block) <= set(known):
                raise ValueError(f"Each of `intersections` must list two or more of {known}, got {block}.")
        return blocks

    @property
    def overlaps(self) -> bool:
        """Whether a row can be in several groups. In place of a column of ids, membership may come."""
        if not self.is_described:
            return not self.are_classes
        if self.attributes or self.flags:
            return len(self._blocks) > 1
        return any(self._can_meet_both(*rules) for rules in combinations(self._blocks, 2))

    def _can_meet_both(self, first: dict[Key, slice], second: dict[Key, slice]) -> bool:
        shared = {key: self._columns[key].ranges for key in first if key in second}
        return all(set(*ranges[first[key]]) & set(*ranges[second[key]]) for key, ranges in shared.items())

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        """Return one column as a tensor. Text that cannot be right raises here. Its own result passes unchanged."""
        return self._columns[key].to_tensor(values)

    def read_column(self, key: Key, values: Any) -> Tensor:
        """Return a whole column as a new tensor on the host. Any bad value raises here."""
        column = self.to_tensor(key, values).cpu().clone()
        if self.is_described and column.ndim != 1:
            raise ValueError("each column must have one value for each row.")
        decoded, _, is_unlisted = self._columns[key].decode(column)
        if is_unlisted.any():
            raise ValueError(self.unlisted_message(key, int(is_unlisted.sum())))
        return decoded if key == self.cluster else column

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        """Return ``(N,)``, or ``(N, T)`` for a column that has a value for each token."""
        if self._ids is not None and column.dtype == torch.bool and column.ndim == 2:
            size, width = len(self.names), column.shape[1]
            if size == width or (self.is_crossed and size % width == 0):  # it is membership
                return (len(column),)
        return tuple(column.shape)

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        """Find each row's groups, without a host–device synchronisation."""
        if self._ids is not None:
            return Assigned(self._read_ids(columns[self.keys[0]], label, classes))
        if self.are_classes and classes > MAX_CLASS_GROUPS and self.names in ((), ALL_ROWS):
            label, classes = torch.zeros_like(label), 1
        if not self.keys:
            return Assigned(label.clamp(0, classes - 1))  # A bad label is a fault of the target, not of the groups.
        if self.by_label is not None and len(self.by_label) != classes:
            raise ValueError(f"`by_label` names {len(self.by_label)} classes, but the model has {classes}.")

        values, missing, unlisted = zip(*(self._columns[key].decode(columns[key]) for key in self.keys), strict=True)
        decoded: dict = dict(zip(self.keys, values, strict=True))
        if self.are_classes:
            members = _one_hot(label, classes)
        else:
            blocks = [[decoded[key][:, places] for key, places in block.items()] for block in self._blocks]
            members = torch.cat([reduce(_cross, block) for block in blocks], 1)
            if self.by_label is not None:
                members = _cross(_one_hot(label, classes), members)
        return Assigned(members, decoded.get(self.cluster), torch.stack(missing, 1), torch.stack(unlisted, 1))

    def _read_ids(self, column: Tensor, label: Tensor, classes: int) -> Tensor:
        """Return ``[N]`` ids, which are −1 for a value that is no id, or boolean ``[N, G]`` membership."""
        size = len(self.names)
        if column.is_floating_point():
            column = column.masked_fill(outside(column, size), -1)
        is_membership = column.ndim == 2
        groups = column if is_membership else column.long()
        if not self.is_crossed:
            return groups
        attributes = size // classes
        listed = column.shape[1] if is_membership else len(self._ids or ())
        if size % classes or listed not in (0, attributes):
            raise ValueError(
                f"With cross_with_label=True, `num_groups` must be the {classes} classes times the number of attribute "
                f"values, but it is {size}."
            )
        if is_membership:
            return _cross(_one_hot(label, classes), groups)
        ids = label.clamp(0, classes - 1) * attributes + groups
        return ids.masked_fill(outside(groups, attributes), -1)

    def unlisted_message(self, key: Key, count: int) -> str:
        return self._columns[key].unlisted_message(count)

    def __repr__(self) -> str:
        what = "the classes" if self.are_classes else f"{len(self.names)} groups"
        return f"Groups({what} from {list(self.keys)})"


def _one_hot(label: Tensor, classes: int) -> Tensor:
    return label[:, None] == torch.arange(classes, device=label.device)


def _cross(first: Tensor, second: Tensor) -> Tensor:
    """Intersect each of ``[N, A]`` groups with each of ``[N, B]``, giving ``[N, A * B]``."""
    return (first[:, :, None] & second[:, None]).flatten(1)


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


def _name_value(key: Key, given: Any, condition: Any) -> str:
    """Name a listed value, spelled as the user gave it."""
    return name_condition(key, condition) if isinstance(condition, Band) else f"{key}={given!s}"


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
