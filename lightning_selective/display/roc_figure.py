"""Per-group ROC curves with a derived classifier's chosen points."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lightning_selective.display.style import COLOURS, add_legend, label, new_figure, style_axes

Points = Sequence[Sequence[float]]
"""False positive rates, then true positive rates."""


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
    entries: list[tuple[str, dict[str, Any]]] = []
    for (name, (curve, _, point)), colour, marker in zip(groups.items(), cycle(COLOURS), cycle("os^Dv")):
        axes.plot(*curve, color=colour, linewidth=1.4)
        axes.plot(*point, color=colour, marker=marker, markersize=8, markeredgecolor="white", zorder=3)
        entries.append((label(name), {"color": colour, "marker": marker}))
    if edges := [_bounds(hull, grid) for _, hull, _ in groups.values() if not np.isnan(hull).any()]:
        low, high = np.max([low for low, _ in edges], 0), np.min([high for _, high in edges], 0)
        axes.fill_between(grid, low, high, color="#DDDDDD", linewidth=0)
    style_axes(axes, title.capitalize(), "false positive rate", "true positive rate")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    add_legend(
        axes, [*entries[:10], ("feasible for every group", {"color": "#DDDDDD", "linewidth": 8})], loc="lower right"
    )
    return axes.figure, axes
