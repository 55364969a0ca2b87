"""What is to be measured: the groups, the coverages and the labels, checked once and shared by every interface."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_selective.functional import options
from lightning_selective.functional.ranking import check_binned_groups
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.named import ALL_ROWS

MIN_GAP = 0.02
"""A significant gap under this size is called small."""
NEEDS_GROUPS = "{} needs `num_groups`, or groups=Groups(...)."


class Task(NamedTuple):
    """The options that decide a report's numbers. Its fields are a stored format, so new ones go at the end."""

    scheme: Groups
    coverages: tuple[float, ...]
    """From 1 down."""
    group_weights: tuple[float, ...] | None = None
    exact: bool = True
    labels: tuple[str, ...] | None = None
    decision_thresholds: tuple[float, ...] = (0.5,)
    """One for each label."""
    min_gap: float = MIN_GAP
    logged: tuple[float, ...] = (0.9, 0.8, 0.5)
    """The coverages that have scalars."""

    @classmethod
    def checked(
        cls,
        scheme: Groups,
        coverages: Sequence[float] = (0.9, 0.8, 0.5),
        group_weights: options.Numbers | None = None,
        exact: bool = True,
        labels: Sequence[str] | None = None,
        decision_threshold: Any = 0.5,
        min_gap: float = MIN_GAP,
        unlogged: Sequence[float] = (),
    ) -> "Task":
        """From a user's options. ``coverages`` and ``unlogged`` are added to the 200 even steps."""
        size, logged = len(scheme.names), tuple(dict.fromkeys(options.check_coverages(coverages)))
        overlaps = scheme.is_described and scheme.overlaps
        if group_weights is not None and (overlaps or not size):
            raise ValueError(
                "`group_weights` needs groups, with every row in exactly one, and so none that overlap. To weigh the "
                "classes, give the target as the groups."
            )
        names = None if labels is None else options.check_names("labels", labels)
        columns = 1 if names is None else len(names)
        thresholds = [decision_threshold] * columns if np.ndim(decision_threshold) == 0 else decision_threshold
        if len(thresholds) != columns:
            raise ValueError(f"`decision_threshold` must be one number, or one for each of `labels`, got {thresholds}.")
        if not options.check_bool("exact", exact):
            check_binned_groups(size)
            if overlaps or scheme.cluster is not None:
                raise ValueError("exact=False cannot count overlapping groups or clusters. Use exact=True.")
        every = sorted({*options.DEFAULT_COVERAGES, *logged, *unlogged}, reverse=True)
        return cls(
            scheme,
            options.check_coverages(every, size),
            options.check_group_weights(group_weights, size, scheme.names),
            exact,
            names,
            tuple(map(options.check_decision_threshold, thresholds)),
            options.check_float("min_gap", min_gap, "[0, 1]"),
            logged,
        )

    @property
    def cluster(self) -> Key | None:
        """The group column that holds the clusters."""
        return self.scheme.cluster

    @property
    def classes_are_groups(self) -> bool:
        return self.scheme.are_classes and self.scheme.names != ALL_ROWS

    def with_classes(self, classes: int, pooled: bool) -> "Task":
        """The task once the number of classes is known, which matters if no groups were given."""
        if self.scheme.names:
            return self
        scheme = self.scheme.with_classes(classes, pooled)
        options.check_table_size(len(scheme.names), len(self.coverages), "coverages")
        return self._replace(scheme=scheme)

    def num_attributes(self, classes: int) -> int:
        """The classic criteria are about the attribute, not about (label, attribute) pairs."""
        size = len(self.scheme.names)
        return max(1, size // classes) if self.scheme.is_crossed else size


def scheme_of(
    num_groups: int | Groups | None,
    groups: Groups | None,
    names: Sequence[str] | None,
    key: Key = "group",
    crossed: bool = False,
) -> Groups:
    """Who belongs where, from a user's options. If none of them speaks of groups, the classes stand in."""
    if isinstance(num_groups, Groups):
        num_groups, groups = None, num_groups
    describes_ids = names is not None or key != "group" or crossed
    if groups is None:
        if num_groups is not None:
            return Groups.numbered(num_groups, names, key, crossed)
        if describes_ids:
            raise TypeError(NEEDS_GROUPS.format("`group_names`, `group_key` or `cross_with_label`"))
        return Groups.of_classes()
    if not isinstance(groups, Groups):
        raise TypeError(f"`groups` must be a Groups, got {type(groups).__name__}. For ids, use `dataset_groups`.")
    if describes_ids or num_groups not in (None, len(groups.names)):
        raise ValueError(
            "`groups` already says what the groups are. Leave out `num_groups`, `group_names`, `group_key` and "
            "`cross_with_label`."
        )
    return groups
