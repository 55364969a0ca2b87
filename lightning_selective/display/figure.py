"""Figures of a summary, after figures 2 to 4 of Jones et al. (2021). None of them touches pyplot.

A panel sets no font, grid or palette, so it takes the style of its axes. Users' names stay plain text.
"""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from PIL import Image

from lightning_selective.display.summary import GroupSummary, Summary, by_label, nearest_point
from lightning_selective.text import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness. Its yellow is too faint.
COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9")
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MUTED = "#C4C4C4"
_COVERAGE = "coverage (share answered)"

Legend = list[tuple[str, dict[str, Any]]]
"""Each entry's text, and the style of its line."""
Colours = dict[int, Any]
"""The colour of each group that has one, by the group's index."""


# The look of every figure


def new_figure(width: float, height: float, **options: Any) -> Figure:
    figure = Figure(figsize=(width, height), dpi=100, facecolor="white", **options)
    FigureCanvasAgg(figure)
    return figure


def label(name: str, limit: int = 32) -> str:
    """Make a name printable, and shorten it in the middle."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[-limit // 2 + 1 :]}"


def _legend_of(where: Axes | Figure, lines: list[Line2D], **options: Any) -> None:
    """Add a legend whose labels stay text: matplotlib would drop ``_name`` and typeset ``$name$``."""
    legend = where.legend(lines, ["-"] * len(lines), **options)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), **PLAIN_TEXT)


def add_legend(where: Axes | Figure, entries: Legend, **options: Any) -> None:
    lines = [Line2D([], [], label=name, **style) for name, style in entries]
    _legend_of(where, lines, **{"frameon": False, "fontsize": 9, **options})


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_title(title, loc="left", fontsize=11, y=1.0, **PLAIN_TEXT)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#EBEBEB")
    axes.set_axisbelow(True)


def _named_groups(summary: Summary) -> list[int]:
    """Choose the groups that get a colour and a name: all of a few, or the worst served of many."""
    groups = summary["groups"]
    if len(groups) <= len(COLOURS):
        return list(range(len(groups)))
    return sorted(range(len(groups)), key=lambda index: groups[index]["urgency"])[: len(COLOURS)]


def _line(axes: Axes, summary: Summary, series: Any, width: float = 1.0, **style: Any) -> Line2D:
    """Draw a series against coverage. ``width`` multiplies that of the style in use."""
    if len(series) <= 12:
        style["marker"] = "."
    points = np.array([summary["coverage"], series], float)
    return axes.plot(*points, linewidth=width * rcParams["lines.linewidth"], **style)[0]


def _reference(axes: Axes, summary: Summary, series: Any, name: str, dashes: str) -> Line2D:
    return _line(axes, summary, series, 0.8, label=name, linestyle=dashes, color=rcParams["text.color"], zorder=4)


def _band(axes: Axes, summary: Summary, group: GroupSummary, colour: Any) -> None:
    edges = np.array([summary["coverage"], group["low"], group["high"]], float)
    axes.fill_between(*edges, color=colour, alpha=0.14, linewidth=0)


# The panels. Each returns the lines that its legend names.


def _draw_rate(key: str, axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    """Draw a line for each group, and one for all rows if the summary has that."""
    lines = []
    for index, group in enumerate(summary["groups"]):
        width = 1.0 if index in colours else 0.5
        if index == summary["worst"]:
            width = 1.6
        series = {**group, **group["rates"]}[key]
        lines.append(_line(axes, summary, series, width, color=colours.get(index, _MUTED), zorder=2 + width))
    named = [lines[index] for index in colours]
    for index in colours:
        lines[index].set_label(printable(summary["groups"][index]["name"]))
    others = [line for line in lines if line not in named]
    if others:
        others[0].set_label(f"{len(others)} more")
        named.append(others[0])
    average = {**summary, **summary["rates"]}.get(key)
    if average:
        named.append(_reference(axes, summary, average, "average", "-."))
    return named


def _draw_accuracy(axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    for index, colour in colours.items():
        if len(summary["groups"]) <= len(COLOURS) or index == summary["worst"]:
            _band(axes, summary, summary["groups"][index], colour)
    return _draw_rate("accuracy", axes, summary, colours)


def _draw_worst_group(axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    group, colour = summary["groups"][summary["worst"]], colours[summary["worst"]]
    _band(axes, summary, group, colour)
    lines = [
        _line(axes, summary, group["accuracy"], 1.6, color=colour, label="real"),
        _reference(axes, summary, group["agnostic"], "group-agnostic", "--"),
    ]
    if group["robin_hood"][0] is not None:  # overlapping groups have none
        lines.append(_reference(axes, summary, group["robin_hood"], "Robin Hood", ":"))
    return lines


def _draw_coverage(axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    lines = _draw_rate("coverage", axes, summary, colours)
    if summary["rates"]:
        lines.append(_reference(axes, summary, summary["rates"]["positive_coverage"], "positives", ":"))
    return lines


def _draw_margins(axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    # Pairs of stored bins are joined, as small groups look ragged at the full resolution.
    edges = np.array(summary["margin_edges"][::2], float)
    lines = []
    for index, colour in colours.items():
        group = summary["groups"][index]
        share = np.array(group["margins"], float).reshape(-1, 2).sum(1) / max(group["count"], 1)
        lines += axes.step(edges, [*share, 0], where="post", color=colour, label=printable(group["name"]))
    axes.axvline(0, color=_MUTED)
    return lines


def _draw_labels(axes: Axes, summary: Summary, colours: Colours) -> list[Line2D]:
    """Draw what abstaining on a fifth does to the sensitivity of each label, or of the 20 that lose most."""
    pairs = {
        name: np.array(each["rates"]["sensitivity"], float)[[0, nearest_point(each, 0.8)]]
        for name, each in by_label(summary).items()
        if each["rates"]
    }
    names = sorted(pairs, key=lambda name: np.nan_to_num(pairs[name][0] - pairs[name][1]))[-20:]
    for row, name in enumerate(names):
        axes.plot(pairs[name], [row, row], color=_MUTED, marker=".")
        axes.plot(pairs[name][1], row, color=colours[summary["worst"]], marker="o")
    axes.set_yticks(range(len(names)), list(map(printable, names)), **PLAIN_TEXT)
    axes.set_xlim(-0.04, 1.04)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return []


class Panel(NamedTuple):
    """How to draw a panel, and its words. ``{worst}`` in a title stands for the worst group's name."""

    draw: Callable[[Axes, Summary, Colours], list[Line2D]]
    title: str
    y_label: str
    x_label: str = _COVERAGE


PANELS = {
    "accuracy": Panel(_draw_accuracy, "Accuracy, with 95% intervals", "accuracy of the answers"),
    "worst_group": Panel(_draw_worst_group, "Worst group: {worst}", "accuracy of the answers"),
    "sensitivity": Panel(partial(_draw_rate, "sensitivity"), "Sensitivity", "share of kept positives found"),
    "specificity": Panel(partial(_draw_rate, "specificity"), "Specificity", "share of kept negatives cleared"),
    "labels": Panel(_draw_labels, "Sensitivity by label", "", "coverage 100% (grey) and 80%"),
    "margins": Panel(_draw_margins, "Margins", "share of the group", "← sure and wrong    sure and right →"),
    "coverage": Panel(_draw_coverage, "Coverage by group", "share of the group answered"),
    "right_kept": Panel(partial(_draw_rate, "tpr"), "Right predictions kept", "share of right predictions"),
    "wrong_kept": Panel(partial(_draw_rate, "fpr"), "Wrong predictions kept", "share of wrong predictions"),
}


def panels_of(summary: Summary) -> list[str]:
    """Name the panels that a summary has the numbers for."""
    has_rates, has_margins = summary["rates"], len(summary["margin_edges"]) > 1
    needs = {"sensitivity": has_rates, "specificity": has_rates, "labels": summary["labels"], "margins": has_margins}
    return [name for name in PANELS if needs.get(name, True)]


def _draw(name: str, axes: Axes, summary: Summary, colours: Colours) -> tuple[str, list[Line2D]]:
    """Draw a panel's data and axes. Return its title, and the lines for its legend."""
    panel = PANELS[name]
    lines = panel.draw(axes, summary, colours)
    axes.set_xlabel(panel.x_label)
    axes.set_ylabel(panel.y_label)
    if panel.x_label == _COVERAGE:
        axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return panel.title.format(worst=summary["groups"][summary["worst"]]["name"]), lines


def plot_panel(summary: Summary, name: str, axes: Axes | None) -> tuple[Any, Axes]:
    """Draw one panel with whole names, in the user's style and in the next colours of the axes' cycle."""
    if name not in panels_of(summary):
        raise ValueError(f"`panel` must be one of {panels_of(summary)}, got {name!r}.")
    axes = axes or Figure(layout="constrained").subplots()
    colours = {}
    for index in [summary["worst"]] if name in ("worst_group", "labels") else _named_groups(summary):
        (probe,) = axes.plot([], [])  # the only public way to read the cycle
        colours[index] = probe.get_color()
        probe.remove()
    title, lines = _draw(name, axes, summary, colours)
    if name != "labels":
        _legend_of(axes, lines)
        if summary["label"] is not None:
            title += f" ({summary['label']})"
    axes.set_title(printable(title), **PLAIN_TEXT)
    return axes.figure, axes


# Whole figures, in this package's style. Long names are shortened to fit.


def _draw_styled(name: str, axes: Axes, summary: Summary, title: str = "") -> list[Line2D]:
    own_title, lines = _draw(name, axes, summary, dict(zip(_named_groups(summary), COLOURS, strict=False)))
    style_axes(axes, title or label(own_title), axes.get_xlabel(), axes.get_ylabel())
    for line in lines:
        line.set_label(label(str(line.get_label())))
    if name == "worst_group":
        _legend_of(axes, lines, fontsize=9, edgecolor="none")
    if name == "labels":
        axes.set_yticklabels([label(text.get_text(), 12) for text in axes.get_yticklabels()], size=7.5, **PLAIN_TEXT)
        axes.tick_params(axis="y", length=0, pad=1)
    return lines


def _heading(summary: Summary, title: str, limit: int) -> str:
    if summary["label"] is not None:
        title += f": {label(summary['label'], limit)}"
    return title if summary["epoch"] is None else f"{title}, epoch {summary['epoch']}"


def card(summary: Summary) -> Figure:
    """Draw the accuracy panel alone, to be legible in TensorBoard's cards, which are some 330 pixels wide."""
    figure = new_figure(4, 3.6, layout="constrained")
    figure.set_dpi(200)
    lines = _draw_styled("accuracy", figure.subplots(), summary, _heading(summary, "Accuracy", 16))
    longest = max(len(str(line.get_label())) for line in lines)
    columns = 2 if longest <= 18 else 1
    _legend_of(figure, lines, loc="outside lower center", ncols=columns, frameon=False, fontsize=10, labelspacing=0.1)
    return figure


def overview(summary: Summary) -> Figure:
    """Draw all the panels. With several labels, theirs takes the place of the margins."""
    figure = new_figure(13.5, 8.6)
    names = [name for name in panels_of(summary) if name != "margins" or not summary["labels"]]
    # The layout is fixed, as a computed one would double the time to draw.
    figure.subplots_adjust(left=0.06, right=0.98, top=0.91, bottom=0.135, wspace=0.36, hspace=0.32)
    lines = {}
    for place, name in enumerate(names, 1):
        lines[name] = _draw_styled(name, figure.add_subplot(2, (len(names) + 1) // 2, place), summary)
    title = _heading(summary, "What abstention does to each group", 60)
    figure.suptitle(title, x=0.06, y=0.985, ha="left", fontsize=14, **PLAIN_TEXT)
    named = lines["coverage"]  # this panel has every kind of line
    _legend_of(figure, named, loc="lower center", ncols=4 if len(named) > 6 else 6, frameon=False, fontsize=10)
    return figure


def side_by_side(runs: Mapping[str, Summary]) -> Figure:
    """Draw the demo's runs next to each other, under their titles. They have the same few groups, and one legend."""
    figure = new_figure(4.6 * len(runs), 7.6, layout="constrained")
    grid = figure.subplots(2, len(runs), squeeze=False)
    for (title, summary), (top, bottom) in zip(runs.items(), grid.T, strict=True):
        lines = _draw_styled("accuracy", top, summary, title)
        _draw_styled("worst_group", bottom, summary)
    _legend_of(figure, lines, loc="outside lower center", ncols=5, frameon=False)
    return figure


def to_png(figure: Figure) -> bytes:
    """Encode with a palette, for a third of the size. TensorBoard checksums every byte in Python, which is slow."""
    canvas, buffer = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "png")
    return buffer.getvalue()
