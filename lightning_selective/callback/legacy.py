"""Opens a callback that version 0.1 pickled, as a checkpoint with saved hyperparameters does."""

import sys
from collections import namedtuple
from typing import Any

from lightning_selective.groups import NumberedGroups

# The classes that such a pickle names, under the modules that it names.
Settings = namedtuple("Settings", "groups predict_fn mc_passes coverages group_weights exact on_predictions")


class GroupSource:
    pass


sys.modules[f"{__package__}.monitor"] = sys.modules[f"{__package__}.groups"] = sys.modules[__name__]


def options_of(state: dict[str, Any]) -> dict[str, Any]:
    """The arguments that build the same callback today."""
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
