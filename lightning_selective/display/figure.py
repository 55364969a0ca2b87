"""Figures of a summary, after figures 2 to 4 of Jones et al. (2021). None of them touches pyplot.

Each entry of `PANELS` draws one panel on the axes that it is given. Users' names stay plain text in all of them.
"""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from lightning_selective.display.summary import GroupSummary, Summary, by_label, nearest_point
from lightning_selective.text import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness. Its yellow is too faint.
COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9")
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MUTED = "#C4C4C4"
_AVERAGE: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 1.2, "zorder": 4}
_TICKS = (0, 0.25, 0.5, 0.75, 1), ("0%", "25%", "50%", "75%", "100%")

Legend = list[tuple[str, dict[str, Any]]]
"""Each entry's text, and the style of its line."""


# The look of every figure


def new_figure(width: float, height: float, **options: Any) -> Figure:
    figure = Figure(figsize=(width, height), dpi=100, facecolor="white", **options)
    FigureCanvasAgg(figure)
    return figure


def label(name: str, limit: int = 32) -> str:
    """Make a name printable, and shorten it in the middle."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[-limit // 2 + 1 :]}"


def add_legend(where: Axes | Figure, entries: Legend, **options: Any) -> None:
    """Add a legend whose labels stay text: matplotlib would drop ``_name`` and typeset ``$name$``."""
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


def _style_rate_axes(axes: Axes, title: str, y_label: str) -> None:
    style_axes(axes, title, "average coverage", y_label)
    axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
    axes.set_xticks(*_TICKS)
    axes.set_yticks(*_TICKS)


def _colours(summary: Summary) -> dict[int, str]:
    """Choose the groups that get a colour and a name: all of a few, or the worst served of many."""
    groups = summary["groups"]
    if len(groups) <= len(COLOURS):
        return dict(enumerate(COLOURS[: len(groups)]))
    urgent = sorted(range(len(groups)), key=lambda index: groups[index]["urgency"])
    return dict(zip(urgent, COLOURS[1:] + COLOURS[:1], strict=False))


def _line(axes: Axes, summary: Summary, series: Any, **style: Any) -> None:
    marker = "o" if len(series) <= 12 else ""
    axes.plot(*np.array([summary["coverage"], series], float), marker=marker, markersize=3, **style)


def _band(axes: Axes, summary: Summary, group: GroupSummary, colour: str) -> None:
    edges = np.array([summary["coverage"], group["low"], group["high"]], float)
    axes.fill_between(*edges, color=colour, alpha=0.14, linewidth=0)


def _group_legend(summary: Summary) -> Legend:
    colours, groups = _colours(summary), summary["groups"]
    entries: Legend = [
        (f"{label(groups[index]['name'])} (n={groups[index]['count']:,})", {"color": colour, "linewidth": 2.4})
        for index, colour in colours.items()
    ]
    others, drawn = summary["num_groups"] - len(colours), len(groups) - len(colours)
    if others:
        amount = drawn if drawn == others else f"{drawn} of {others:,}"
        entries.append((f"{amount} other group{'s' if others > 1 else ''}", {"color": _MUTED}))
    return [*entries, ("average", _AVERAGE)]


# The panels


def _draw_rate(key: str, title: str, y_label: str, axes: Axes, summary: Summary) -> None:
    """Draw a line for each group, and one for all rows if the summary has that."""
    colours = _colours(summary)
    for index, group in enumerate(summary["groups"]):
        width = 1.5 if index in colours else 0.7
        if index == summary["worst"]:
            width = 2.4
        series = {**group, **group["rates"]}[key]
        _line(axes, summary, series, color=colours.get(index, _MUTED), linewidth=width, zorder=1 + width)
    average = {**summary, **summary["rates"]}.get(key)
    if average:
        _line(axes, summary, average, **_AVERAGE)
    _style_rate_axes(axes, title, y_label)


def _draw_accuracy(axes: Axes, summary: Summary, title: str = "Accuracy, with 95% intervals") -> None:
    for index, colour in _colours(summary).items():
        if len(summary["groups"]) <= len(COLOURS) or index == summary["worst"]:
            _band(axes, summary, summary["groups"][index], colour)
    _draw_rate("accuracy", title, "accuracy of kept rows", axes, summary)


def _draw_worst_group(axes: Axes, summary: Summary) -> None:
    group: Any = summary["groups"][summary["worst"]]
    colour = _colours(summary)[summary["worst"]]
    entries: Legend = [
        ("real", {"color": colour, "linewidth": 2.4}),
        ("group-agnostic", {"color": "black", "linestyle": "--", "linewidth": 1.3}),
    ]
    if group["robin_hood"][0] is not None:  # overlapping groups have none
        entries.append(("Robin Hood", {"color": "#555555", "linestyle": ":", "linewidth": 1.6}))
    _band(axes, summary, group, colour)
    for key, (_, style) in zip(("accuracy", "agnostic", "robin_hood"), entries, strict=False):
        _line(axes, summary, group[key], **style)
    _style_rate_axes(axes, f"Worst group: {label(group['name'], 20)}", "accuracy of kept rows")
    add_legend(axes, entries, loc="best")


def _draw_coverage(axes: Axes, summary: Summary) -> None:
    _draw_rate("coverage", "Coverage by group", "share of rows kept", axes, summary)
    if summary["rates"]:
        style: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1.8}
        _line(axes, summary, summary["rates"]["positive_coverage"], **style)
        add_legend(axes, [("positives", style)], loc="upper left")


def _draw_margins(axes: Axes, summary: Summary) -> None:
    # Pairs of stored bins are joined, as small groups look ragged at the full resolution.
    edges = np.array(summary["margin_edges"][::2], float)
    for index, colour in _colours(summary).items():
        group = summary["groups"][index]
        if group["count"]:
            share = np.array(group["margins"], float).reshape(-1, 2).sum(1) / group["count"]
            axes.stairs(share, edges, color=colour, linewidth=2.2 if index == summary["worst"] else 1.3)
    axes.axvline(0, color="black", linewidth=0.8)
    style_axes(axes, "Margins", "← sure and wrong    sure and right →", "share of the group")


def _draw_labels(axes: Axes, summary: Summary) -> None:
    """Draw what abstaining on a fifth does to the sensitivity of each label, or of the 20 that lose most."""
    pairs = {
        name: np.array(each["rates"]["sensitivity"], float)[[0, nearest_point(each, 0.8)]]
        for name, each in by_label(summary).items()
        if each["rates"]
    }
    names = sorted(pairs, key=lambda name: np.nan_to_num(pairs[name][0] - pairs[name][1]))[-20:]
    for row, name in enumerate(names):
        axes.plot(pairs[name], [row, row], color=_MUTED, marker="o", markersize=4)
        axes.plot(pairs[name][1], row, color="black", marker="o", markersize=4)
    style_axes(axes, "Sensitivity by label", "coverage 100% (grey) and 80% (black)", "")
    axes.set(xlim=(-0.04, 1.04))
    axes.set_xticks(*_TICKS)
    axes.set_yticks(range(len(names)), [label(name, 12) for name in names], fontsize=7.5, **PLAIN_TEXT)
    axes.tick_params(axis="y", length=0, pad=1)


PANELS: dict[str, Callable[[Axes, Summary], None]] = {
    "accuracy": _draw_accuracy,
    "worst_group": _draw_worst_group,
    "sensitivity": partial(_draw_rate, "sensitivity", "Sensitivity", "share of kept positives found"),
    "specificity": partial(_draw_rate, "specificity", "Specificity", "share of kept negatives cleared"),
    "labels": _draw_labels,
    "margins": _draw_margins,
    "coverage": _draw_coverage,
    "right_kept": partial(_draw_rate, "tpr", "Right predictions kept", "share of right predictions"),
    "wrong_kept": partial(_draw_rate, "fpr", "Wrong predictions kept", "share of wrong predictions"),
}


def panels_of(summary: Summary) -> list[str]:
    """Name the panels of a summary's overview: six, two more with two classes, and one fewer with none."""
    left_out = ["margins" if summary["labels"] else "labels"]
    if len(summary["margin_edges"]) < 2:  # a task without classes has no margins
        left_out.append("margins")
    if not summary["rates"]:
        left_out += ["sensitivity", "specificity"]
    return [name for name in PANELS if name not in left_out]


# Whole figures


def plot_accuracy(summary: Summary, axes: Axes | None = None) -> tuple[Any, Axes]:
    """Draw the accuracy panel alone, with its legend."""
    axes = axes or new_figure(6.4, 4.8, layout="constrained").subplots()
    _draw_accuracy(axes, summary, "Accuracy by group, with 95% intervals")
    add_legend(axes, _group_legend(summary), loc="best")
    return axes.figure, axes


def overview(summary: Summary) -> Figure:
    """Draw the figure that the callback logs."""
    figure, names = new_figure(13.5, 8.6), panels_of(summary)
    # The layout is fixed, as a computed one would double the time to draw.
    figure.subplots_adjust(left=0.06, right=0.98, top=0.91, bottom=0.135, wspace=0.36, hspace=0.32)
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(2, (len(names) + 1) // 2, place)
        PANELS[name](axes, summary)
    title = "What abstention does to each group"
    if summary["label"] is not None:
        title += f": {label(summary['label'], 60)}"
    if summary["epoch"] is not None:
        title += f", epoch {summary['epoch']}"
    figure.suptitle(title, x=0.06, y=0.985, ha="left", fontsize=14, **PLAIN_TEXT)
    entries = _group_legend(summary)
    add_legend(figure, entries, loc="lower center", ncols=4 if len(entries) > 5 else 5, fontsize=10)
    return figure


def side_by_side(runs: Mapping[str, Summary]) -> Figure:
    """Draw the demo's runs next to each other, under their titles. They have the same few groups, and one legend."""
    figure = new_figure(4.6 * len(runs), 7.6, layout="constrained")
    grid = figure.subplots(2, len(runs), squeeze=False)
    for (title, summary), (top, bottom) in zip(runs.items(), grid.T, strict=True):
        _draw_accuracy(top, summary, title)
        _draw_worst_group(bottom, summary)
    add_legend(figure, _group_legend(summary), loc="outside lower center", ncols=3)
    return figure


def to_png(figure: Figure) -> bytes:
    """Encode with a palette, for a third of the size. TensorBoard checksums every byte in Python, which is slow."""
    canvas, buffer = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "png")
    return buffer.getvalue()
