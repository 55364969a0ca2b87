"""Figures of decision rules: what a triage rule does to each group, and the ROC points of a derived classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_selective.display.figure import (
    COLOURS,
    PLAIN_TEXT,
    add_legend,
    label,
    new_figure,
    show_percentages,
    style_axes,
)

if TYPE_CHECKING:
    from lightning_selective.certify.triage import Triage

_FATES = {"cleared": COLOURS[5], "reviewed": "#D0D0D0", "flagged": COLOURS[4]}
_MOST_GROUPS = 20

Points = Sequence[Sequence[float]]
"""False positive rates, then true positive rates."""


def triage_figure(rule: "Triage") -> Figure:
    """Draw the cleared, reviewed and flagged rows of each group as a bar, and beside them what other limits cost."""
    everyone, *groups = (group for group in rule.groups if group.rows.total)
    groups.sort(key=lambda group: -group.rows.reviewed / group.rows.total)
    groups, tradeoff = [everyone, *groups[:_MOST_GROUPS]], rule.tradeoff
    figure = new_figure(12, 2.2 + 0.42 * len(groups))
    bars, curve = figure.subplots(1, 2, width_ratios=[3, 2])

    rows, places = np.array([astuple(group.rows) for group in groups]).T, range(len(groups))
    widths = 1000 * rows / rows.sum(0)
    for fate, width, end in zip(_FATES, widths, widths.cumsum(0), strict=True):
        part = bars.barh(places, width, left=end - width, color=_FATES[fate], label=fate)
        bars.bar_label(part, fmt=lambda value: f"{value:.0f}" if value >= 30 else "", label_type="center")
    style_axes(
        bars, rule.title, f"per thousand rows of the group (up to {_MOST_GROUPS} groups, from the most reviewed)", ""
    )
    bars.set_yticks(places, [f"{label(group.name)} ({group.rows.total:,})" for group in groups], **PLAIN_TEXT)
    bars.invert_yaxis()
    figure.legend(loc="outside lower left", ncols=3, frameon=False)

    chosen = tradeoff.limits.index(rule.limits[tradeoff.varied])
    curve.plot(tradeoff.limits, tradeoff.shares, "o-", color=COLOURS[0], markevery=[chosen])
    style_axes(curve, "What another limit would cost (dot: this rule)", *tradeoff.axis_labels)
    curve.set(xlim=0, ylim=(0, 1.05))
    show_percentages(curve)
    return figure


def plot_rocs(
    groups: Mapping[str, tuple[Points, Points, tuple[float, float]]], title: str, axes: Axes | None
) -> tuple[Any, Axes]:
    """``groups`` maps a name to its curve, its hull and its chosen point."""
    axes = axes or new_figure(5.6, 5.4).subplots()
    legend = []
    for (name, (curve, hull, point)), colour in zip(groups.items(), cycle(COLOURS)):
        axes.fill(*hull, color="black", alpha=0.3 / len(groups), linewidth=0)  # so the darkest part lies in every hull
        axes.plot(*curve, color=colour)
        axes.plot(*point, "o", color=colour, markersize=8, markeredgecolor="white", zorder=3)
        legend.append((label(name), {"color": colour}))
    style_axes(axes, f"{title.capitalize()} (darkest: feasible for all)", "false positive rate", "true positive rate")
    add_legend(axes, legend[:10], loc="lower right")
    return axes.figure, axes
