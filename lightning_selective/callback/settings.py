"""The callback's options in the form that a run uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_selective.capture.reading import PredictFn
from lightning_selective.decisions import BalancedHead
from lightning_selective.groups import Groups, Key, NumberedGroups, Scheme
from lightning_selective.groups.tables import Table
from lightning_selective.task import Task
from lightning_selective.training.dro import GroupDRO, add_group


class Settings(NamedTuple):
    task: Task
    tables: dict[str, list[Table]]
    """``dataset_groups``: for each stage, a table for each loader."""
    group_fn: Callable[[Any], Any] | None = None
    predict_fn: PredictFn | None = None
    mc_passes: int | None = None
    """None without MC dropout."""
    repair: BalancedHead | None = None
    """The head's options. Each fit works on a copy."""

    @property
    def num_labels(self) -> int | None:
        return None if self.task.labels is None else len(self.task.labels)


def check_groups(
    num_groups: int | None, groups: Groups | None, names: Sequence[str] | None, key: Key, crossed: bool
) -> Scheme:
    if isinstance(num_groups, Groups):
        num_groups, groups = None, num_groups
    if groups is None:
        if num_groups is None:
            raise TypeError("SelectiveCallback needs `num_groups`, or groups=Groups(...).")
        return NumberedGroups(num_groups, names, key, crossed)
    if not isinstance(groups, Groups):
        raise TypeError(f"`groups` must be a Groups, got {type(groups).__name__}. For ids, use `dataset_groups`.")
    if names is not None or key != "group" or crossed or num_groups not in (None, len(groups.names)):
        raise ValueError(
            "`groups` already says what the groups are. Leave out `num_groups`, `group_names`, `group_key` and "
            "`cross_with_label`."
        )
    return groups


def check_function(name: str, function: Any, of: str) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"`{name}` must be a function of {of}, got {function!r}.")
    return function


def check_repair(repair: Any, labels: Any, exact: bool) -> BalancedHead | None:
    if not isinstance(repair, bool | str | BalancedHead):
        raise TypeError(f"`repair` must be True, False, the name of a layer or a BalancedHead, got {repair!r}.")
    if repair is False:
        return None
    if labels is not None:
        raise ValueError(
            "`repair` fits one head for one task, not for several `labels`. Use BalancedHead on each label."
        )
    if not exact:
        raise ValueError("`repair` keeps the rows' features, so it cannot go with exact=False.")
    return repair if isinstance(repair, BalancedHead) else BalancedHead(layer=None if repair is True else repair)


def check_dro(dro: Any, task: Task) -> GroupDRO | None:
    """With `Groups`, the result has one more group, for the rows that are in none."""
    if not isinstance(dro, bool | GroupDRO):
        raise TypeError(f"`dro` must be True, False or a GroupDRO, got {dro!r}.")
    if dro is False:
        return None
    scheme, size = task.scheme, len(task.scheme.names)
    if task.labels is not None and scheme.is_crossed:
        raise ValueError("With several `labels` a row has no one label, so `dro` cannot use groups crossed with it.")
    dro = GroupDRO(size) if dro is True else dro
    if dro.num_groups != size and not (isinstance(scheme, Groups) and dro.num_groups == size + 1):
        raise ValueError(f"`dro` has {dro.num_groups} groups but `num_groups` is {size}.")
    if isinstance(scheme, Groups) and dro.num_groups == size:
        add_group(dro, dormant=bool(scheme.attributes))
    return dro
