"""Figures of a summary, after figures 2 to 4 of Jones et al. (2021), and of decision rules. None touches pyplot.

A panel sets no font, grid or palette, so it takes the style of its axes. Users' names stay plain text.
"""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from lightning_selective.display.summary import GroupSummary, Series, Summary, labels_by_loss
from lightning_selective.text import printable

if TYPE_CHECKING:
    from lightning_selective.certify.triage import Triage

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness. Its yellow is too faint.
COLOURS = ("#0072B2", "#D55E00", "#CC79A7", "#009E73", "#E69F00", "#56B4E9")
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_WHOLE = 1000  # a limit that shortens no real name
_MUTED = "#C4C4C4"
_COVERAGE = "coverage (share answered)"
_UNNAMED = re.compile(r"|_child\d+|_nolegend_")  # the labels that matplotlib gives to lines without one
_FATES = {"cleared": COLOURS[5], "reviewed": "#D0D0D0", "flagged": COLOURS[4]}
_MOST_GROUPS = 20

Points = Sequence[Sequence[float]]
"""False positive rates, then true positive rates."""


# The look of every figure


def new_figure(width: float, height: float, layout: Literal["constrained"] | None = "constrained") -> Figure:
    return Figure((width, height), dpi=100, facecolor="white", layout=layout)


def label(name: str, limit: int = 32) -> str:
    """Make a name printable, and shorten it in the middle."""
    name = printable(name)
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[-limit // 2 + 1 :]}"


def add_legend(where: Axes | Figure, limit: int = _WHOLE, **options: Any) -> None:
    """Add a legend of the lines that have a label, with one entry for each label and colour.

    The labels get at most ``limit`` letters. They are set afterwards so that they stay text: matplotlib would drop
    ``_name`` and typeset ``$name$``.
    """
    named = ((str(line.get_label()), line) for line in where.findobj(Line2D))
    lines = {(name, str(line.get_color())): line for name, line in named if not _UNNAMED.fullmatch(name)}
    legend = where.legend(lines.values(), ["-"] * len(lines), frameon=False, **options)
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


# The panels. The worst served groups take the next colours of the axes' cycle, and the others are grey.


def _has_colour(group: GroupSummary) -> bool:
    return group["urgency"] < len(COLOURS)


def _line(axes: Axes, summary: Summary, series: Series, name: str, width: float, **style: Any) -> list[Line2D]:
    """Draw a series against coverage, by default in the text's colour. ``width`` multiplies the style's."""
    style.setdefault("color", rcParams["text.color"])
    if len(series) <= 12:
        style["marker"] = "."
    points = np.array([summary["coverage"], series], float)
    return axes.plot(*points, label=name, linewidth=width * rcParams["lines.linewidth"], **style)


def _group_line(key: str, axes: Axes, summary: Summary, group: GroupSummary) -> None:
    """Draw one group's series. The worst group's is thicker, and an accuracy has its interval."""
    series: Any = {**group, **group["rates"]}[key]
    if not _has_colour(group):
        _line(axes, summary, series, "others", 0.5, color=_MUTED, zorder=1.8)
        return
    (line,) = _line(axes, summary, series, group["name"], 1.6 if group["urgency"] == 0 else 1, color=None)
    if key == "accuracy":
        edges = np.array([summary["coverage"], group["low"], group["high"]], float)
        axes.fill_between(*edges, color=line.get_color(), alpha=0.14, linewidth=0)


def _draw_rate(key: str, axes: Axes, summary: Summary) -> None:
    """Draw a line for each group, and one for all rows if the summary has that."""
    for group in summary["groups"]:
        _group_line(key, axes, summary, group)
    average: Any = {**summary, **summary["rates"]}.get(key)
    if average:
        _line(axes, summary, average, "average", 0.8)


def _draw_worst_group(axes: Axes, summary: Summary) -> None:
    group = summary["groups"][summary["worst"]]
    _group_line("accuracy", axes, summary, group)
    _line(axes, summary, group["agnostic"], "if treated alike", 0.8, linestyle="--")
    if group["robin_hood"][0] is not None:  # overlapping groups have none
        _line(axes, summary, group["robin_hood"], "if levelled", 0.8, linestyle=":")


def _draw_margins(axes: Axes, summary: Summary) -> None:
    # Pairs of stored bins are joined, as small groups look ragged at the full resolution.
    centres = np.array(summary["margin_edges"][1::2], float)
    for group in filter(_has_colour, summary["groups"]):
        shares = np.reshape(group["margins"], (-1, 2)).sum(1) / max(group["count"], 1)
        axes.step(centres, shares, where="mid", label=group["name"])
    axes.axvline(0, color=_MUTED)
    axes.set_ylim(bottom=0)


def _draw_labels(axes: Axes, summary: Summary) -> None:
    """Draw what abstaining on a fifth does to the sensitivity of each label, or of the 20 that lose most."""
    labels = labels_by_loss(summary, 0.8)[:20]
    rows = range(len(labels))
    before, after = np.array([np.take(each["rates"]["sensitivity"], [0, at]) for each, at in labels], float).T
    axes.plot([before, after], [rows, rows], color=_MUTED, marker=".")
    axes.plot(after, rows, "o")
    axes.set_yticks(rows, [printable(each["label"]) for each, _ in labels], **PLAIN_TEXT)
    axes.set_xlim(-0.04, 1.04)
    axes.invert_yaxis()


class Panel(NamedTuple):
    """How to draw a panel, and its words. ``{worst}`` in a title stands for the worst group's name."""

    draw: Callable[[Axes, Summary], None]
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
        "labels": summary["labels"] and summary["rates"],
        "margins": summary["margin_edges"][1:],
    }
    return [name for name in PANELS if needs.get(name, True)]


def _draw(name: str, axes: Axes, summary: Summary) -> str:
    """Draw a panel's data and axes. Return its title."""
    panel = PANELS[name]
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    if panel.x_label == _COVERAGE:
        axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
        show_percentages(axes)
    panel.draw(axes, summary)
    return panel.title.format(worst=summary["groups"][summary["worst"]]["name"])


def plot_panel(summary: Summary, name: str, axes: Axes | None) -> tuple[Any, Axes]:
    """Draw one panel with whole names, in the user's style and in the next colours of the axes' cycle."""
    if name not in _panels_of(summary):
        raise ValueError(f"`panel` must be one of {_panels_of(summary)}, got {name!r}.")
    axes = axes or Figure(layout="constrained").subplots()
    title = _draw(name, axes, summary)
    if name != "labels":
        add_legend(axes)
        title = _heading(summary, title, _WHOLE)
    axes.set_title(printable(title), **PLAIN_TEXT)
    return axes.figure, axes


def _heading(summary: Summary, title: str, limit: int) -> str:
    """Add the summary's label and epoch to a title."""
    if summary["label"] is not None:
        title += f" ({label(summary['label'], limit)})"
    return title if summary["epoch"] is None else f"{title}, epoch {summary['epoch']}"


# Whole figures, in this package's style. Long names are shortened to fit, and one legend goes below the panels.


def _draw_styled(name: str, axes: Axes, summary: Summary, title: str = "") -> None:
    # In a panel of its own, the worst group keeps the colour that it has among the others.
    skipped = summary["groups"][: summary["worst"]] if name == "worst_group" else []
    axes.set_prop_cycle(color=COLOURS[sum(map(_has_colour, skipped)) :])
    own_title = _draw(name, axes, summary)
    style_axes(axes, title or label(own_title), axes.get_xlabel(), axes.get_ylabel())
    if name == "labels":
        axes.set_yticklabels([label(text.get_text(), 12) for text in axes.get_yticklabels()], size=7.5, **PLAIN_TEXT)


def side_by_side(runs: Mapping[str, Summary]) -> Figure:
    """Draw the accuracy panel of each run under its title. The runs have the same groups."""
    figure = new_figure(4 * len(runs), 3.6)
    figure.set_dpi(200)
    for place, title in enumerate(runs, 1):
        _draw_styled("accuracy", figure.add_subplot(1, len(runs), place), runs[title], title)
    add_legend(figure, 18, loc="outside lower center", ncols=2 * len(runs), labelspacing=0.1)
    return figure


def card(summary: Summary) -> Figure:
    """Draw the accuracy panel alone, to be legible in TensorBoard's cards, which are some 330 pixels wide."""
    return side_by_side({_heading(summary, "Accuracy", 14): summary})


def overview(summary: Summary) -> Figure:
    """Draw all the panels. With several labels, theirs takes the place of the margins."""
    figure = new_figure(13.5, 8.6, layout=None)  # a computed layout would double the time to draw
    figure.subplots_adjust(left=0.07, right=0.98, top=0.91, bottom=0.14, wspace=0.36, hspace=0.32)
    names = [name for name in _panels_of(summary) if name != "margins" or not summary["labels"]]
    for place, name in enumerate(names, 1):
        _draw_styled(name, figure.add_subplot(2, (len(names) + 1) // 2, place), summary)
    figure.suptitle(_heading(summary, "What abstention does to each group", 60), fontsize=14, **PLAIN_TEXT)
    add_legend(figure, 26, loc="lower center", ncols=5)
    return figure


# Decision rules


def triage_figure(rule: "Triage") -> Figure:
    """Draw the cleared, reviewed and flagged rows of each group as a bar, and beside them what other limits cost."""
    everyone, *groups = (group for group in rule.groups if group.rows.total)
    groups.sort(key=lambda group: -group.review)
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
    for place, (name, (curve, hull, point)) in enumerate(groups.items()):
        colour = COLOURS[place % len(COLOURS)]
        axes.fill(*hull, color="black", alpha=0.3 / len(groups), linewidth=0)  # so the darkest part lies in every hull
        axes.plot(*curve, color=colour, label=name if place < 10 else None)
        axes.plot(*point, "o", color=colour, markersize=8, markeredgecolor="white", zorder=3)
    style_axes(axes, f"{title.capitalize()} (darkest: feasible for all)", "false positive rate", "true positive rate")
    add_legend(axes, 32, loc="lower right")
    return axes.figure, axes
