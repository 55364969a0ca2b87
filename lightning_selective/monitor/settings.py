"""Checks the callback's options, and puts them into the form that a run uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_selective.functional import options
from lightning_selective.groups.tables import Table
from lightning_selective.repair.dro import GroupDRO, add_group
from lightning_selective.repair.head import BalancedHead
from lightning_selective.task import NEEDS_GROUPS, Task


class Settings(NamedTuple):
    """One run's view of the options. Only the callback stores them, so an option assigned later takes effect."""

    task: Task
    tables: dict[str, list[Table]]
    """``dataset_groups``: for each stage, a table for each loader."""
    group_fn: Callable[[Any], Any] | None = None
    predict_fn: Callable[[Any, Any, Any], Any] | int | None = None
    mc_passes: int | None = None
    """None without MC dropout."""
    repair: BalancedHead | None = None
    """The head's options. Each fit works on a copy."""
    in_use: tuple[str, ...] = ()
    """The remedies that are switched on, which no verdict need suggest."""
    has_threshold: bool = False
    """Whether the user gave the decision threshold, which then replaces the step's own."""

    @property
    def num_labels(self) -> int | None:
        return None if self.task.labels is None else len(self.task.labels)


def of(callback: Any) -> Settings:
    """Check a callback's options, which it alone stores. Each run reads them anew."""
    options.check_choice("confidence", callback.confidence, ("softmax_response", "mc_dropout"))
    options.check_int("mc_passes", callback.mc_passes, 2)
    group_fn, predict_fn = callback.group_fn, callback.predict_fn
    if group_fn is not None and not callback._scheme.keys:
        raise TypeError(NEEDS_GROUPS.format("`group_fn`"))
    if group_fn is not None and not callable(group_fn):
        raise TypeError(f"`group_fn` must be a function of the batch, got {group_fn!r}.")
    is_choice = type(predict_fn) is int and predict_fn >= 0
    if predict_fn is not None and not is_choice and not callable(predict_fn):
        raise TypeError(f"`predict_fn` must be a function of (module, batch, outputs), got {predict_fn!r}.")
    repair = check_repair(callback.repair, callback.exact)
    task = Task.checked(
        callback._scheme,
        callback.coverages,
        callback.group_weights,
        callback.exact,
        callback.labels,
        callback.decision_threshold,
        callback.min_gap,
        unlogged=[] if repair is None else [repair.coverage],
    )
    return Settings(
        task,
        callback._tables,
        group_fn,
        predict_fn,
        mc_passes=callback.mc_passes if callback.confidence == "mc_dropout" else None,
        repair=repair,
        in_use=tuple(name for name, remedy in (("repair", repair), ("dro", callback.dro)) if remedy is not None),
        has_threshold=callback._given_threshold is not None,
    )


def check_repair(repair: Any, exact: bool) -> BalancedHead | None:
    """The unfitted head that the option ``repair`` asks for, if any."""
    if not isinstance(repair, bool | str | BalancedHead):
        raise TypeError(f"`repair` must be True, False, the name of a layer or a BalancedHead, got {repair!r}.")
    if repair is False:
        return None
    if not exact:
        raise ValueError("`repair` keeps the rows' features, so it cannot go with exact=False.")
    return repair if isinstance(repair, BalancedHead) else BalancedHead(layer=None if repair is True else repair)


def check_dro(dro: Any, task: Task) -> GroupDRO | None:
    """The loss that the option ``dro`` asks for, if any."""
    if not isinstance(dro, bool | GroupDRO):
        raise TypeError(f"`dro` must be True, False or a GroupDRO, got {dro!r}.")
    if dro is False:
        return None
    scheme, size = task.scheme, len(task.scheme.names)
    if not size:
        raise TypeError(NEEDS_GROUPS.format("`dro`"))
    if task.labels is not None and scheme.is_crossed:
        raise ValueError("With several `labels` a row has no one label, so `dro` cannot use groups crossed with it.")
    if dro is True:
        return add_ungrouped(GroupDRO(size, rebalance=True), task)
    if dro.num_groups != size and not (scheme.is_described and dro.num_groups == size + 1):
        raise ValueError(f"`dro` has {dro.num_groups} groups but `num_groups` is {size}.")
    return dro


def add_ungrouped(dro: GroupDRO, task: Task) -> GroupDRO:
    """With `Groups`, DRO needs one more group, for the rows that are in none. A user's own gets it only to train."""
    scheme = task.scheme
    if scheme.is_described and dro.num_groups == len(scheme.names):
        add_group(dro, dormant=bool(scheme.attributes))
    return dro
