"""`Groups`: says which groups each row belongs to."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations, islice, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective import migrations
from lightning_selective.functional import options
from lightning_selective.functional.inputs import outside
from lightning_selective.groups.cells import Key, as_seconds, columns_of, distinct, plain, sorted_values, storable
from lightning_selective.groups.columns import ANY, Attribute, Band, Cluster, Flag, Ids

MAX_GROUPS = 2_000  # each takes a bit a row, and a pass over the rows
MAX_CLASS_GROUPS = 1_000  # more classes, such as a vocabulary, do not stand in for groups
ALL_ROWS = ("all rows",)
_OPTIONS = ("attributes", "flags", "intersections", "rules", "by_label", "cluster", "min_rows", "searched")


class Assigned(NamedTuple):
    """The groups and clusters of a batch's rows."""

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

    # Groups that one column of ids, or the class alone, gives have none of these options.
    attributes: Mapping[Any, Sequence[Any]] = {}
    by_label: list[str] | None = None
    cluster: Key | None = None
    is_described = False
    """Whether it was made from the options above."""
    is_crossed = True
    """Whether the groups are repeated for each label."""
    _ids: Sequence[str] | None = None
    """If one column gives the groups outright: the names that it may hold in place of ids."""

    def __init__(
        self,
        attributes: Mapping[Any, Sequence[Any]] | None = None,
        *,
        flags: Sequence[Key] = (),
        intersections: bool | Sequence[Sequence[Key]] = False,
        rules: Mapping[str, Mapping[Any, Any]] | None = None,
        by_label: Sequence[str] | None = None,
        cluster: Key | None = None,
        min_rows: int = 1,
        searched: str | Sequence[int] | None = None,
    ) -> None:
        self.attributes = _a_dict("attributes", attributes)
        self.flags = _a_list("flags", flags)
        self.rules = {str(name): _read_rule(rule) for name, rule in _a_dict("rules", rules).items()}
        self.by_label = None if by_label is None else list(map(str, _a_list("by_label", by_label, may_be_empty=False)))
        self.intersections, self.cluster, self.searched = intersections, cluster, searched
        self.min_rows = options.check_int("min_rows", min_rows, 1)
        self.is_described, self.is_crossed = True, by_label is not None

        # Every group is a rule: one condition on each of some columns. A flag's condition is True.
        self._listed = {
            key: [_read_condition(key, value) for value in _a_list(f"attributes[{key!r}]", values, may_be_empty=False)]
            for key, values in self.attributes.items()
        }
        groups = list(islice(self._each_group(), MAX_GROUPS + 1))
        self.are_classes = not groups
        if self.are_classes and cluster is None:
            raise ValueError('Groups needs `attributes` or `flags`, or `rules`, as in Groups({"sex": ["F", "M"]}).')
        self._name_groups([name for name, _ in groups])
        self._make_readers([rule for _, rule in groups])

    def _each_group(self) -> Iterator[tuple[str, dict[Key, Any]]]:
        """Yield each group's name and rule."""
        choices = {key: [(str(key), True)] for key in self.flags}
        for key, conditions in self._listed.items():
            pairs = zip(self.attributes[key], conditions, strict=True)
            choices[key] = [(_name(key, given, condition), condition) for given, condition in pairs]
        for keys in self._crossings():
            for combination in product(*(choices[key] for key in keys)):
                names, chosen = zip(*combination, strict=True)
                yield "/".join(names), dict(zip(keys, chosen, strict=True))
        yield from self.rules.items()

    def _crossings(self) -> Iterator[Sequence[Key]]:
        """Yield the sets of keys whose values are combined into groups. First comes each key alone."""
        keys = [*self.attributes, *self.flags]
        yield from combinations(keys, 1)
        if self.intersections is True:
            if len(self.attributes) > 1:
                yield tuple(self.attributes)
            yield from product(self.attributes, self.flags)
            yield from combinations(self.flags, 2)
            return
        for given in _a_list("intersections", self.intersections or ()):
            crossing = _a_list("each intersection", given)
            if len(set(crossing) & set(keys)) < max(2, len(crossing)):
                raise ValueError(f"Each of `intersections` must list two or more of {keys}, got {crossing}.")
            yield crossing

    def _name_groups(self, names: list[str]) -> None:
        """Set `names`, with each name repeated for each label if the groups are split by label."""
        if self.by_label is not None:
            names = list(map("/".join, product(self.by_label, names))) or self.by_label
        if len(names) > MAX_GROUPS and not self.are_classes:
            raise ValueError(
                f"That makes too many groups: the limit is {MAX_GROUPS:,}. List the `intersections`, leave out a "
                "column, or cut it into bands with Groups.from_table(..., cuts=...). The attributes have these many "
                f"values: { {key: len(values) for key, values in self.attributes.items()} }."
            )
        self.names = options.check_group_names(names or None, len(names))

    def _make_readers(self, rules: list[dict[Key, Any]]) -> None:
        """Make a reader for each column that the ``rules``, one for each group, or the cluster name."""
        self.readers: dict[Key, Any] = {}
        # Two groups overlap if their conditions share a bin in every column.
        can_share = np.ones((len(rules), len(rules)), dtype=bool)
        for key in dict.fromkeys(key for rule in rules for key in rule):
            conditions = [rule.get(key, ANY) for rule in rules]
            listed = self._listed.get(key, [])
            column = Flag(key, conditions) if key in self.flags else Attribute(key, listed, conditions)
            self.readers[key] = column
            # Each condition is a range of bins. Of two that share a bin, one admits the first bin of the other.
            admits_first = column.admits[column.admits.argmax(0)]
            can_share &= admits_first | admits_first.T
        self.overlaps = bool(can_share.sum() > len(rules))

        self.keys = tuple(self.readers)
        if self.cluster is not None:
            self.keys += (self.cluster,)
            self.readers[self.cluster] = Cluster(self.cluster)
        if len(self.readers) < len(self.keys) or not all(isinstance(key, Key) for key in self.keys):
            raise ValueError(f"The keys of Groups must be different names or positions, got {self.keys}.")

    @classmethod
    def from_table(
        cls,
        frame: Any,
        keys: Sequence[Key] | str | None = None,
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
                attributes[key] = _values_found(column)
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
        if isinstance(key, bool) or not isinstance(key, Key):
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
        return cls._from_state(names=tuple(f"class {label}" for label in classes), min_rows=min_rows)

    def with_classes(self, classes: int, pooled: bool = False) -> "Groups":
        """Return a copy whose groups are the true classes, or if they are ``pooled`` one group of all the rows."""
        names = ALL_ROWS if pooled else self.of_classes(range(classes)).names
        return self._from_state(**self.__getstate__() | {"names": names, "is_crossed": not pooled})

    @classmethod
    def _from_state(cls, **state: Any) -> "Groups":
        """Make groups that have none of the constructor's options, in the way that a pickle is opened."""
        groups = cls.__new__(cls)
        groups.__setstate__(state)
        return groups

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "readers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.groups_state(state)
        if "attributes" in state:
            Groups.__init__(self, **{name: state[name] for name in _OPTIONS})
        else:
            self.readers = {key: Ids(key, len(state["names"]), state["_ids"]) for key in state["keys"]}
            self.are_classes = not self.readers
            self.overlaps = not self.are_classes  # In place of a column of ids, membership may come.
        vars(self).update(state)

    def to_config(self) -> dict[str, Any]:
        """Return the options as plain data, for JSON or YAML. ``Groups(**config)`` reads them back."""
        return _with_lists({name: getattr(self, name) for name in _OPTIONS} | {"attributes": self._listed})

    def to_tensor(self, key: Key, values: Any) -> Tensor:
        """Return one column as codes. Text that cannot be right raises here. Its own result passes unchanged."""
        return self.readers[key].to_tensor(values)

    def unlisted_message(self, key: Key, count: int) -> str:
        """Say that so many rows have a bad value in this column, and what to do."""
        return self.readers[key].describe_bad(count)

    def row_shape(self, column: Tensor) -> tuple[int, ...]:
        """Return ``(N,)``, or ``(N, T)`` for a column that has a value for each token."""
        if column.dtype == torch.bool and column.ndim == 2:
            size, width = len(self.names), column.shape[1]
            if size == width or (self.is_crossed and size % width == 0):  # it is membership
                return (len(column),)
        return tuple(column.shape)

    def assign(self, columns: Mapping[Key, Tensor], label: Tensor, classes: int) -> Assigned:
        """Find each row's groups from the results of `to_tensor`, without a host–device synchronisation."""
        if self._ids is not None:
            return Assigned(self._read_ids(columns[self.keys[0]], label, classes))
        if self.by_label is not None and len(self.by_label) != classes:
            raise ValueError(f"`by_label` names {len(self.by_label)} classes, but the model has {classes}.")
        if self.are_classes:
            is_pooled = classes > MAX_CLASS_GROUPS and self.names in ((), ALL_ROWS)
            groups = label.clamp(0, 0 if is_pooled else classes - 1)  # A bad label is a fault of the target.
        else:
            by_column = (self.readers[key].members(columns[key]) for key in self.keys if key != self.cluster)
            groups = reduce(Tensor.logical_and_, by_column)
            if self.is_crossed:
                groups = _cross_with_label(groups, label, classes)
        if not self.keys:
            return Assigned(groups)
        missing = torch.stack([columns[key] == column.MISSING for key, column in self.readers.items()], 1)
        unlisted = torch.stack([columns[key] == column.BAD for key, column in self.readers.items()], 1)
        return Assigned(groups, None if self.cluster is None else columns[self.cluster], missing, unlisted)

    def _read_ids(self, column: Tensor, label: Tensor, classes: int) -> Tensor:
        """Return ``[N]`` ids, which are out of range for a value that is no id, or boolean ``[N, G]`` membership."""
        is_membership = column.ndim == 2
        groups = column if is_membership else column.long()
        if not self.is_crossed:
            return groups
        attributes, remainder = divmod(len(self.names), classes)
        listed = column.shape[1] if is_membership else len(self._ids or ())
        if remainder or listed not in (0, attributes):
            raise ValueError(
                f"With cross_with_label=True, `num_groups` must be the {classes} classes times the number of attribute "
                f"values, but it is {len(self.names)}."
            )
        if is_membership:
            return _cross_with_label(groups, label, classes)
        ids = label.clamp(0, classes - 1) * attributes + groups
        return ids.masked_fill(outside(groups, attributes), -1)

    def __repr__(self) -> str:
        return f"Groups({len(self.names) or 'class'} groups from {list(self.keys)})"


def _cross_with_label(members: Tensor, label: Tensor, classes: int) -> Tensor:
    """Return ``[N, classes * G]``: all the groups for the first label, then all for the second."""
    has_label = label[:, None] == torch.arange(classes, device=label.device)
    return (has_label[:, :, None] & members[:, None]).flatten(1)


def _a_list(name: str, values: Any, may_be_empty: bool = True) -> list[Any]:
    """Check the option ``name``, which may be any collection but a text or a dict."""
    is_a_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not is_a_list or not (may_be_empty or len(values)):
        raise TypeError(f"`{name}` must be a list of values, got {values!r}.")
    return list(values)


def _a_dict(name: str, given: Any) -> dict[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"`{name}` must be a dict, got {given!r}. help(Groups) has examples.")
    return dict(given or {})


def _read_rule(rule: Any) -> dict[Key, Any]:
    if not (isinstance(rule, Mapping) and rule):
        raise TypeError(f'Each of `rules` must be a dict like {{"sex": "M", "age": (70, None)}}, got {rule!r}.')
    return {key: _read_condition(key, given) for key, given in rule.items()}


def _read_condition(key: Key, given: Any) -> Any:
    """Return a user's condition as a `Band`, or as a value that JSON can hold."""
    if not isinstance(given, tuple | list | set | range | Mapping):
        return storable(plain(given))
    ends = [storable(plain(end)) for end in given]
    limits: list = [as_seconds(end) if isinstance(end, str) else end for end in ends if end is not None]
    if not isinstance(given, tuple | list) or len(ends) != 2 or None in limits:
        raise TypeError(
            f"A condition on {key!r} must be one value, None, or a band: a pair of numbers or of dates. Got {given!r}. "
            "For several values, write a rule for each."
        )
    if limits != sorted(set(limits)):
        raise ValueError(f"A band of {key!r} must go from a lower end up to a higher one, got {given!r}.")
    low, high = ends
    return Band(None if low == -math.inf else low, None if high == math.inf else high)


def _name(key: Key, given: Any, condition: Any) -> str:
    """Name a listed value or band, as in ``sex=F`` or ``40<=age<70``. A value is spelled as it was given."""
    if not isinstance(condition, Band):
        return f"{key}={given!s}"
    low, high = condition
    if high is None:
        return f"{key} known" if low is None else f"{key}>={low}"
    return f"{key}<{high}" if low is None else f"{low}<={key}<{high}"


def _values_found(column: Any) -> list[Any]:
    """Return a column's values as those of an attribute."""
    values = sorted_values(distinct(column).values)
    # Missing values turn a column of integers into floats, which should not change the groups' names.
    are_whole = all(isinstance(value, float) and value.is_integer() for value in values)
    return list(map(int if are_whole else storable, values))


def _with_lists(config: Any) -> Any:
    """Turn each tuple into a list, which YAML can hold."""
    if isinstance(config, Mapping):
        return {key: _with_lists(value) for key, value in config.items()}
    return list(map(_with_lists, config)) if isinstance(config, tuple | list) else config
