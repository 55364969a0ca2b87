"""What a triage rule does to each group, and what another limit would cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_selective.display.style import COLOURS, PLAIN_TEXT, add_legend, label, new_figure, style_axes

_FATES = {"cleared": COLOURS[5], "reviewed": "#D0D0D0", "flagged": COLOURS[4]}
_MOST_GROUPS = 20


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
        axes.bar_label(bars, [f"{width:.0f}" * int(width >= 30) for width in widths[:, fate]], label_type="center")
    style_axes(axes, title, "per thousand rows of the group", "")
    names = [f"{label(name)} ({sum(own):,})" for name, own in fates.items()]
    axes.set_yticks(range(len(rows)), names, **PLAIN_TEXT)
    axes.set(xlim=(0, 1000))
    axes.grid(False)
    axes.invert_yaxis()
