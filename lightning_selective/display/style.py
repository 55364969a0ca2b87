"""Colours, axes and legends in which users' names stay text."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_selective.text import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness. Its yellow is too faint.
COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9")
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float, **options: Any) -> Figure:
    figure = Figure(figsize=(width, height), dpi=100, facecolor="white", **options)
    FigureCanvasAgg(figure)
    return figure


def label(name: str, limit: int = 32) -> str:
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[-limit // 2 + 1 :]}"


def add_legend(where: Axes | Figure, entries: Sequence[tuple[str, dict[str, Any]]], **options: Any) -> None:
    """A legend whose labels stay text: matplotlib would drop ``_name`` and typeset ``$name$``."""
    handles = [Line2D([], [], **style) for _, style in entries]
    legend = where.legend(handles, ["-"] * len(entries), **{"frameon": False, "fontsize": 9, **options})
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **PLAIN_TEXT)


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_title(title, loc="left", fontsize=11, y=1.0, **PLAIN_TEXT)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#EBEBEB")
    axes.set_axisbelow(True)
