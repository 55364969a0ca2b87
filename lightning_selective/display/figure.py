"""Figures of a summary, after figures 2 to 4 of Jones et al. (2021). None of them touches pyplot.

A panel sets no font, grid or palette, so it takes the style of its axes. Users' names stay plain text.
"""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from lightning_selective.display.summary import Series, Summary, labels_by_loss
from lightning_selective.text import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness. Its yellow is too faint.
COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9")
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_WHOLE = 1000  # a limit that shortens no real name
_MUTED = "#C4C4C4"
_COVERAGE = "coverage (share answered)"

Legend = list[tuple[str, dict[str, Any]]]
"""Each entry's text, and the style of its line."""
Colours = dict[int, Any]
"""The colour of each group that has one, by the group's index."""


# The look of every figure


def new_figure(width: float, height: float, layout: Literal["constrained"] | None = "constrained") -> Figure:
    return Figure((width, height), dpi=100, facecolor="white", layout=layout)


def label(name: str, limit: int = 32) -> str:
    """Make a name printable, and shorten it in the middle."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[-limit // 2 + 1 :]}"


def add_legend(where: Axes | Figure, entries: Legend, limit: int = _WHOLE, **options: Any) -> None:
    """Add a legend with one line for each name and colour, and names of at most ``limit`` letters.

    They are set afterwards so that they stay text: matplotlib would drop ``_name`` and typeset ``$name$``.
    """
    lines = {(name, str(style["color"])): Line2D([], [], label="-", **style) for name, style in entries}
    legend = where.legend(handles=list(lines.values()), **{"frameon": False, **options})
    for text, (name, _) in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label(name, limit), **PLAIN_TEXT)


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_title(title, loc="left", fontsize=11, y=1.0, **PLAIN_TEXT)
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#EBEBEB")


def show_percentages(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))


def to_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    FigureCanvasAgg(figure).print_png(png)
    return png.getvalue()


# The panels. Each returns the entries of its legend.


def _line(axes: Axes, summary: Summary, series: Series, name: str, width: float, **style: Any) -> Legend:
    """Draw a series against coverage, by default in the text's colour. ``width`` multiplies the style's."""
    style = {"color": rcParams["text.color"], "linewidth": width * rcParams["lines.linewidth"], **style}
    if len(series) <= 12:
        style["marker"] = "."
    axes.plot(*np.array([summary["coverage"], series], float), label=name, **style)
    return [(name, style)]


def _group_line(key: str, axes: Axes, summary: Summary, index: int, colours: Colours) -> Legend:
    """Draw one group's series. The worst group's is thicker, and an accuracy has its interval."""
    group = summary["groups"][index]
    series: Any = {**group, **group["rates"]}[key]
    if index not in colours:
        return _line(axes, summary, series, "others", 0.5, color=_MUTED, zorder=1.8)
    if key == "accuracy":
        edges = np.array([summary["coverage"], group["low"], group["high"]], float)
        axes.fill_between(*edges, color=colours[index], alpha=0.14, linewidth=0)
    return _line(axes, summary, series, group["name"], 1.6 if index == summary["worst"] else 1, color=colours[index])


def _draw_rate(key: str, axes: Axes, summary: Summary, colours: Colours) -> Legend:
    """Draw a line for each group, and one for all rows if the summary has that."""
    legend = []
    for index in range(len(summary["groups"])):
        legend += _group_line(key, axes, summary, index, colours)
    average: Any = {**summary, **summary["rates"]}.get(key)
    if average:
        legend += _line(axes, summary, average, "average", 0.8)
    return legend


def _draw_worst_group(axes: Axes, summary: Summary, colours: Colours) -> Legend:
    worst = summary["worst"]
    group = summary["groups"][worst]
    legend = _group_line("accuracy", axes, summary, worst, colours)
    legend += _line(axes, summary, group["agnostic"], "if treated alike", 0.8, linestyle="--")
    if group["robin_hood"][0] is not None:  # overlapping groups have none
        legend += _line(axes, summary, group["robin_hood"], "if levelled", 0.8, linestyle=":")
    return legend


def _draw_margins(axes: Axes, summary: Summary, colours: Colours) -> Legend:
    # Pairs of stored bins are joined, as small groups look ragged at the full resolution.
    legend = []
    for index, colour in colours.items():
        group = summary["groups"][index]
        shares = np.reshape(group["margins"], (-1, 2)).sum(1) / max(group["count"], 1)
        axes.stairs(shares, np.array(summary["margin_edges"][::2], float), color=colour, linewidth=1.5)
        legend.append((group["name"], {"color": colour}))
    axes.axvline(0, color=_MUTED)
    return legend


def _draw_labels(axes: Axes, summary: Summary, colours: Colours) -> Legend:
    """Draw what abstaining on a fifth does to the sensitivity of each label, or of the 20 that lose most."""
    labels = labels_by_loss(summary, 0.8)[:20]
    for row, (each, at) in enumerate(labels):
        before, after = np.array(each["rates"]["sensitivity"], float)[[0, at]]
        axes.plot([before, after], [row, row], color=_MUTED, marker=".")
        axes.plot(after, row, color=colours[summary["worst"]], marker="o")
    axes.set_yticks(range(len(labels)), [printable(each["label"]) for each, _ in labels], **PLAIN_TEXT)
    axes.set_xlim(-0.04, 1.04)
    axes.invert_yaxis()
    return []


class Panel(NamedTuple):
    """How to draw a panel, and its words. ``{worst}`` in a title stands for the worst group's name."""

    draw: Callable[[Axes, Summary, Colours], Legend]
    title: str
    y_label: str
    x_label: str = _COVERAGE


PANELS = {
    "accuracy": Panel(partial(_draw_rate, "accuracy"), "Accuracy, with 95% intervals", "accuracy of the answers"),
    "worst_group": Panel(_draw_worst_group, "Worst group: {worst}", "accuracy of the answers"),
    "sensitivity": Panel(partial(_draw_rate, "sensitivity"), "Sensitivity", "share of kept positives found"),
    "specificity": Panel(partial(_draw_rate, "specificity"), "Specificity", "share of kept negatives cleared"),
    "labels": Panel(_draw_labels, "Sensitivity by label", "", "answering all (grey) and 80%"),
    "margins": Panel(_draw_margins, "Margins", "share of the group", "← sure and wrong    sure and right →"),
    "coverage": Panel(partial(_draw_rate, "coverage"), "Coverage by group", "share of the group answered"),
    "right_kept": Panel(partial(_draw_rate, "tpr"), "Right predictions kept", "share of right predictions"),
    "wrong_kept": Panel(partial(_draw_rate, "fpr"), "Wrong predictions kept", "share of wrong predictions"),
}


def _panels_of(summary: Summary) -> list[str]:
    """Name the panels that a summary has the numbers for."""
    needs = {
        "sensitivity": summary["rates"],
        "specificity": summary["rates"],
        "labels": summary["labels"],
        "margins": summary["margin_edges"][1:],
    }
    return [name for name in PANELS if needs.get(name, True)]


def _named_groups(summary: Summary) -> list[int]:
    """Choose the groups that get a colour and a name: the worst served, in their own order."""
    return [index for index, group in enumerate(summary["groups"]) if group["urgency"] < len(COLOURS)]


def _draw(name: str, axes: Axes, summary: Summary, colours: Colours) -> tuple[str, Legend]:
    """Draw a panel's data and axes. Return its title and its legend."""
    panel = PANELS[name]
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    if panel.x_label == _COVERAGE:
        axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
        show_percentages(axes)
    title = panel.title.format(worst=summary["groups"][summary["worst"]]["name"])
    return title, panel.draw(axes, summary, colours)


def plot_panel(summary: Summary, name: str, axes: Axes | None) -> tuple[Any, Axes]:
    """Draw one panel with whole names, in the user's style and in the next colours of the axes' cycle."""
    if name not in _panels_of(summary):
        raise ValueError(f"`panel` must be one of {_panels_of(summary)}, got {name!r}.")
    axes = axes or Figure(layout="constrained").subplots()
    colours = {}
    for index in [summary["worst"]] if name in ("worst_group", "labels") else _named_groups(summary):
        (probe,) = axes.plot([], [])  # the only public way to read the cycle
        colours[index] = probe.get_color()
        probe.remove()
    title, legend = _draw(name, axes, summary, colours)
    if legend:
        add_legend(axes, legend)
        title = _heading(summary, title, _WHOLE)
    axes.set_title(printable(title), **PLAIN_TEXT)
    return axes.figure, axes


def _heading(summary: Summary, title: str, limit: int) -> str:
    """Add the summary's label and epoch to a title."""
    if summary["label"] is not None:
        title += f" ({label(summary['label'], limit)})"
    return title if summary["epoch"] is None else f"{title}, epoch {summary['epoch']}"


# Whole figures, in this package's style. Long names are shortened to fit, and one legend goes below the panels.


def _draw_styled(name: str, axes: Axes, summary: Summary, title: str = "") -> Legend:
    own_title, legend = _draw(name, axes, summary, dict(zip(_named_groups(summary), COLOURS, strict=False)))
    style_axes(axes, title or label(own_title), axes.get_xlabel(), axes.get_ylabel())
    if name == "labels":
        axes.set_yticklabels([label(text.get_text(), 12) for text in axes.get_yticklabels()], size=7.5, **PLAIN_TEXT)
    return legend


def side_by_side(runs: Mapping[str, Summary]) -> Figure:
    """Draw the accuracy panel of each run under its title. The runs have the same groups."""
    figure, legend = new_figure(4 * len(runs), 3.6), []
    figure.set_dpi(200)
    for place, title in enumerate(runs, 1):
        legend += _draw_styled("accuracy", figure.add_subplot(1, len(runs), place), runs[title], title)
    add_legend(figure, legend, 18, loc="outside lower center", ncols=2 * len(runs), labelspacing=0.1)
    return figure


def card(summary: Summary) -> Figure:
    """Draw the accuracy panel alone, to be legible in TensorBoard's cards, which are some 330 pixels wide."""
    return side_by_side({_heading(summary, "Accuracy", 14): summary})


def overview(summary: Summary) -> Figure:
    """Draw all the panels. With several labels, theirs takes the place of the margins."""
    figure = new_figure(13.5, 8.6, layout=None)  # a computed layout would double the time to draw
    figure.subplots_adjust(left=0.07, right=0.98, top=0.91, bottom=0.14, wspace=0.36, hspace=0.32)
    names = [name for name in _panels_of(summary) if name != "margins" or not summary["labels"]]
    legend = []
    for place, name in enumerate(names, 1):
        legend += _draw_styled(name, figure.add_subplot(2, (len(names) + 1) // 2, place), summary)
    figure.suptitle(_heading(summary, "What abstention does to each group", 60), fontsize=14, **PLAIN_TEXT)
    add_legend(figure, legend, 26, loc="lower center", ncols=5)
    return figure
