"""What is to be measured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_selective.decisions.verdicts import MIN_GAP
from lightning_selective.functional import options
from lightning_selective.functional.ranking import check_binned_groups
from lightning_selective.groups import Groups, Scheme


class Task(NamedTuple):
    scheme: Scheme
    coverages: tuple[float, ...]
    """From 1 down."""
    group_weights: tuple[float, ...] | None = None
    exact: bool = True
    labels: tuple[str, ...] | None = None
    decision_thresholds: tuple[float, ...] = (0.5,)
    """One for each label."""
    min_gap: float = MIN_GAP

    @classmethod
    def checked(
        cls,
        scheme: Scheme,
        coverages: Sequence[float] = (),
        *,
        group_weights: Any = None,
        exact: bool = True,
        labels: Sequence[str] | None = None,
        decision_threshold: Any = 0.5,
        min_gap: float = MIN_GAP,
    ) -> "Task":
        """From a user's options. ``coverages`` are added to the 200 even steps."""
        size = len(scheme.names)
        names = None if labels is None else _check_labels(labels)
        thresholds = (
            [decision_threshold] * len(names or [0]) if np.ndim(decision_threshold) == 0 else decision_threshold
        )
        if len(thresholds) != len(names or [0]):
            raise ValueError(f"`decision_threshold` must be one number, or one for each of `labels`, got {thresholds}.")
        overlaps = isinstance(scheme, Groups) and scheme.overlaps
        if overlaps and group_weights is not None:
            raise ValueError("`group_weights` needs every row to be in exactly one group, but these groups overlap.")
        if not options.check_bool("exact", exact):
            check_binned_groups(size)
            if overlaps or getattr(scheme, "cluster", None) is not None:
                raise ValueError("exact=False cannot count overlapping groups or clusters. Use exact=True.")
        return cls(
            scheme=scheme,
            coverages=options.check_coverages(sorted({*options.DEFAULT_COVERAGES, *coverages}, reverse=True), size),
            group_weights=options.check_group_weights(group_weights, size),
            exact=exact,
            labels=names,
            decision_thresholds=tuple(map(options.check_decision_threshold, thresholds)),
            min_gap=options.check_float("min_gap", min_gap, "[0, 1]"),
        )


def _check_labels(labels: Any) -> tuple[str, ...]:
    names = () if isinstance(labels, str) or not hasattr(labels, "__iter__") else tuple(labels)
    if not names or not all(isinstance(name, str) and name.strip() for name in names) or len(set(names)) < len(names):
        raise ValueError(f"`labels` must list different names, one for each column of the scores, got {labels!r}.")
    return tuple(map(str, names))
