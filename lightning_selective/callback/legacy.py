"""Opens a callback that an earlier version pickled, as a checkpoint with saved hyperparameters does."""

import sys
from collections import namedtuple
from typing import Any

from lightning_selective.groups import Groups, NumberedGroups
from lightning_selective.groups.tables import Table

# The classes that such a pickle names, under the modules that it names.
Settings = namedtuple("Settings", "groups predict_fn mc_passes coverages group_weights exact on_predictions")


class GroupSource:
    pass


sys.modules[f"{__package__}.monitor"] = sys.modules[f"{__package__}.groups"] = sys.modules[__name__]


def options_of(state: dict[str, Any]) -> dict[str, Any]:
    """The arguments that build the same callback today, from a pickle of version 0.1."""
    settings, groups = state["_settings"], state["_settings"].groups
    has_names = groups.names != NumberedGroups(groups.num_groups).names
    return {
        "num_groups": groups.num_groups,
        "group_names": groups._attributes or (groups.names if has_names else None),
        "group_key": groups.key,
        "dataset_groups": groups._columns,
        "coverages": state["_coverages"],
        "group_weights": settings.group_weights,
        "dro": state["dro"] or False,
        "dro_start_epoch": state["_start_epoch"],
        "group_fn": groups.fn,
        "cross_with_label": groups.cross,
        "predict_fn": settings.predict_fn,
        "confidence": "mc_dropout" if settings.mc_passes else "softmax_response",
        "mc_passes": settings.mc_passes or 10,
        "exact": settings.exact,
        "name": state["_name"],
        "figure": state["_figure"],
        "verbose": state["_verbose"],
    }


def from_version_0_2(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes. That version kept most options only in the form that a run uses."""
    settings = state["_settings"]
    task, scheme = settings.task._replace(logged=state["coverages"]), settings.task.scheme
    tables = {
        stage: [Table(columns, len(next(iter(columns.values())))) for columns in loaders]
        for stage, loaders in settings.tables.items()
    }
    return {key: value for key, value in state.items() if key != "_moment"} | {
        "_settings": settings._replace(task=task, tables=tables),
        "_position": state["_moment"],
        "num_groups": len(scheme.names),
        "groups": scheme if isinstance(scheme, Groups) else None,
        "dataset_groups": tables or None,
        "cross_with_label": scheme.is_crossed and not isinstance(scheme, Groups),
        "decision_threshold": task.decision_thresholds if task.labels else task.decision_thresholds[0],
        "repair": settings.repair or False,
        "confidence": "mc_dropout" if settings.mc_passes else "softmax_response",
        "mc_passes": settings.mc_passes or 10,
        **{name: getattr(settings, name) for name in ("group_fn", "predict_fn")},
        **{name: getattr(task, name) for name in ("group_weights", "labels", "exact", "min_gap")},
    }
