"""From a result to its summary."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional import SelectiveCurves
from lightning_selective.reporting.summary import MAX_GROUPS, VERSION, GroupSummary, Series, Summary
from lightning_selective.reporting.verdicts import verdict


def _series(values: Tensor) -> Series:
    rounded = values.numpy().astype(np.float64).round(6)
    series: Series = rounded.tolist()
    for missing in np.flatnonzero(~np.isfinite(rounded)).tolist():
        series[missing] = None
    return series


def summarize(curves: SelectiveCurves, group_names: Sequence[str] | None = None, epoch: int | None = None) -> Summary:
    curves = SelectiveCurves(*(field.cpu() for field in curves))
    judged = verdict(curves, group_names)
    order = curves.requested_coverage.argsort(descending=True, stable=True)
    worst = int(curves.worst_group)
    start = (curves.group_count_correct / curves.group_count).nan_to_num(2.0).tolist()
    urgency = sorted(range(len(start)), key=lambda g: (g != worst, not judged.groups[g].below_reference, start[g]))
    shown = sorted(urgency[:MAX_GROUPS])

    def group(index: int) -> GroupSummary:
        return GroupSummary(
            name=judged.groups[index].name,
            count=int(curves.group_count[index]),
            count_correct=int(curves.group_count_correct[index]),
            kept=curves.group_kept[index, order].tolist(),
            accuracy=_series(curves.group_accuracy[index, order]),
            low=_series(curves.group_accuracy_low[index, order]),
            high=_series(curves.group_accuracy_high[index, order]),
            coverage=_series(curves.group_coverage[index, order]),
            tpr=_series(curves.group_tpr[index, order]),
            fpr=_series(curves.group_fpr[index, order]),
            agnostic=_series(curves.agnostic_accuracy[index, order]),
            robin_hood=_series(curves.robin_hood_accuracy[index, order]),
            margins=curves.margin_counts[index].tolist(),
            below_reference=judged.groups[index].below_reference,
            trend=judged.groups[index].trend,
        )

    return Summary(
        version=VERSION,
        epoch=epoch,
        num_groups=len(start),
        worst=shown.index(worst),
        requested=curves.requested_coverage[order].double().round(decimals=6).tolist(),
        # As text, because JSON has no infinity; with every digit, because users copy thresholds.
        thresholds=[str(value) for value in curves.thresholds[order].numpy()],
        coverage=_series(curves.coverage[order]),
        accuracy=_series(curves.accuracy[order]),
        margin_edges=[edge if math.isfinite(edge) else None for edge in curves.margin_edges.to(torch.float64).tolist()],
        groups=[group(index) for index in shown],
        verdict=list(judged.lines),
    )
