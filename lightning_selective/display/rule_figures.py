"""Figures of decision rules: what a triage rule does to each group, and the ROC points of a derived classifier."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_selective.display.figure import COLOURS, PLAIN_TEXT, Legend, add_legend, label, new_figure, style_axes

_FATES = {"cleared": COLOURS[5], "reviewed": "#D0D0D0", "flagged": COLOURS[4]}
_MOST_GROUPS = 20

Points = Sequence[Sequence[float]]
"""False positive rates, then true positive rates."""


def triage_figure(
    title: str,
    fates: Mapping[str, Sequence[int]],
    tradeoff: Mapping[float, float],
    chosen: float,
    axis_labels: tuple[str, str],
) -> Figure:
    """``fates`` has each group's cleared, reviewed and flagged rows. ``tradeoff`` has the outcome of each limit."""
    names = [name for name, rows in fates.items() if sum(rows)]
    by_review = sorted(names[1:], key=lambda name: -fates[name][1] / sum(fates[name]))
    if len(names) > _MOST_GROUPS:
        names, title = [names[0], *by_review[: _MOST_GROUPS - 1]], f"{title}: the groups that are reviewed most"
    figure = new_figure(12, max(4.2, 1.8 + 0.42 * len(names)), layout="constrained")
    bars, curve = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_fates(bars, title, {name: fates[name] for name in names})
    add_legend(
        figure,
        [(fate, {"color": colour, "linewidth": 9}) for fate, colour in _FATES.items()],
        loc="outside lower left",
        ncols=3,
    )

    curve.plot(list(tradeoff), list(tradeoff.values()), color=COLOURS[0])
    curve.plot(chosen, tradeoff[chosen], color="black", marker="o")
    curve.annotate("this rule", (chosen, tradeoff[chosen]), xytext=(7, 7), textcoords="offset points")
    style_axes(curve, "What another limit would cost", *axis_labels)
    curve.set(xlim=(0, None), ylim=(0, 1.05))
    for axis in (curve.xaxis, curve.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return figure


def _draw_fates(axes: Axes, title: str, fates: Mapping[str, Sequence[int]]) -> None:
    rows = np.array(list(fates.values()))
    widths = 1000 * rows / rows.sum(1, keepdims=True)
    starts = widths.cumsum(1) - widths
    for fate, colour in enumerate(_FATES.values()):
        bars = axes.barh(range(len(rows)), widths[:, fate], left=starts[:, fate], color=colour)
        axes.bar_label(bars, fmt=lambda width: f"{width:.0f}" if width >= 30 else "", label_type="center")
    style_axes(axes, title, "per thousand rows of the group", "")
    names = [f"{label(name)} ({sum(own):,})" for name, own in fates.items()]
    axes.set_yticks(range(len(rows)), names, **PLAIN_TEXT)
    axes.set(xlim=(0, 1000))
    axes.grid(False)
    axes.invert_yaxis()


def _bounds(hull: Points, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper edge of a hull whose corners run along the top to (1, 1) and then back along the bottom."""
    fpr, tpr = np.array(hull)
    turn = int((fpr + tpr).argmax())
    back = [0, *range(len(fpr) - 1, turn - 1, -1)]
    return np.interp(grid, fpr[back], tpr[back]), np.interp(grid, fpr[: turn + 1], tpr[: turn + 1])


def plot_rocs(
    groups: Mapping[str, tuple[Points, Points, tuple[float, float]]], title: str, axes: Axes | None
) -> tuple[Any, Axes]:
    """``groups`` maps a name to its curve, its hull and its chosen point."""
    axes = axes or new_figure(5.6, 5.4, layout="constrained").subplots()
    grid = np.linspace(1e-9, 1 - 1e-9, 500)
    entries: Legend = []
    for (name, (curve, _, point)), colour, marker in zip(groups.items(), cycle(COLOURS), cycle("os^Dv")):
        axes.plot(*curve, color=colour, linewidth=1.4)
        axes.plot(*point, color=colour, marker=marker, markersize=8, markeredgecolor="white", zorder=3)
        entries.append((label(name), {"color": colour, "marker": marker}))
    edges = np.array([_bounds(hull, grid) for _, hull, _ in groups.values() if not np.isnan(hull).any()])
    if len(edges):
        axes.fill_between(grid, edges[:, 0].max(0), edges[:, 1].min(0), color="#DDDDDD", linewidth=0)
    style_axes(axes, title.capitalize(), "false positive rate", "true positive rate")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    add_legend(
        axes, [*entries[:10], ("feasible for every group", {"color": "#DDDDDD", "linewidth": 8})], loc="lower right"
    )
    return axes.figure, axes
