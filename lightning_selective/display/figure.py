"""Figures of a summary, after figures 2 to 4 of Jones et al. (2021). None of them touches pyplot."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from lightning_selective.display.style import COLOURS, PLAIN_TEXT, add_legend, label, new_figure, style_axes
from lightning_selective.display.summary import GroupSummary, Summary, by_label, nearest_point
from lightning_selective.text import printable

_MUTED = "#C4C4C4"
_TICKS = (0, 0.25, 0.5, 0.75, 1)


def _rate_axes(axes: Axes, title: str, y_label: str) -> None:
    style_axes(axes, title, "average coverage", y_label)
    axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
    for set_ticks in (axes.set_xticks, axes.set_yticks):
        set_ticks(_TICKS, [f"{tick:.0%}" for tick in _TICKS])


def _array(series: Any) -> np.ndarray:
    return np.array(series, dtype=float)


def _colours(summary: Summary) -> dict[int, str]:
    """The groups that get a colour and a name: all of a few, or the worst served of many."""
    groups = summary["groups"]
    if len(groups) <= len(COLOURS):
        return dict(enumerate(COLOURS[: len(groups)]))
    urgent = sorted(range(len(groups)), key=lambda index: groups[index]["urgency"])
    return dict(zip(urgent, COLOURS[1:] + COLOURS[:1], strict=False))


def _line(axes: Axes, summary: Summary, series: Any, **style: Any) -> None:
    axes.plot(
        _array(summary["coverage"]), _array(series), marker="o" if len(series) <= 12 else "", markersize=3, **style
    )


def _band(axes: Axes, summary: Summary, group: GroupSummary, colour: str) -> None:
    x = _array(summary["coverage"])
    axes.fill_between(x, _array(group["low"]), _array(group["high"]), color=colour, alpha=0.14, linewidth=0)


def _group_lines(axes: Axes, summary: Summary, key: str) -> None:
    colours = _colours(summary)
    for index, group in enumerate(summary["groups"]):
        width = 2.4 if index == summary["worst"] else 1.5 if index in colours else 0.7
        _line(
            axes,
            summary,
            {**group, **group["rates"]}[key],
            color=colours.get(index, _MUTED),
            linewidth=width,
            zorder=1 + width,
        )


def _legend_entries(summary: Summary) -> list[tuple[str, dict[str, Any]]]:
    colours, groups = _colours(summary), summary["groups"]
    entries: list[tuple[str, dict[str, Any]]] = [
        (f"{label(groups[index]['name'])} (n={groups[index]['count']:,})", {"color": colour, "linewidth": 2.4})
        for index, colour in colours.items()
    ]
    if others := summary["num_groups"] - len(colours):
        drawn = len(groups) - len(colours)
        amount = drawn if drawn == others else f"{drawn} of {others:,}"
        entries.append((f"{amount} other group{'s' * (others > 1)}", {"color": _MUTED}))
    return [*entries, ("average", {"color": "black", "linestyle": "-."})]


def draw_accuracy(axes: Axes, summary: Summary, title: str = "Accuracy by group, with 95% intervals") -> None:
    colours = _colours(summary)
    for index in colours if len(summary["groups"]) <= len(COLOURS) else [summary["worst"]]:
        _band(axes, summary, summary["groups"][index], colours[index])
    _group_lines(axes, summary, "accuracy")
    _line(axes, summary, summary["accuracy"], color="black", linestyle="-.", linewidth=1.2, zorder=4)
    _rate_axes(axes, title, "accuracy of kept rows")


def draw_worst_group(axes: Axes, summary: Summary, title: str = "Worst group") -> None:
    group, colour = summary["groups"][summary["worst"]], _colours(summary)[summary["worst"]]
    lines: list[tuple[str, Any, dict[str, Any]]] = [
        ("real", group["accuracy"], {"color": colour, "linewidth": 2.4}),
        ("group-agnostic", group["agnostic"], {"color": "black", "linestyle": "--", "linewidth": 1.3}),
        ("Robin Hood", group["robin_hood"], {"color": "#555555", "linestyle": ":", "linewidth": 1.6}),
    ]
    lines = lines if group["robin_hood"][0] is not None else lines[:2]  # overlapping groups have no Robin Hood
    _band(axes, summary, group, colour)
    for _, series, style in lines:
        _line(axes, summary, series, **style)
    _rate_axes(axes, f"{title}: {label(group['name'], 20)}", "accuracy of kept rows")
    add_legend(axes, [(name, style) for name, _, style in lines], loc="best")


def draw_margins(axes: Axes, summary: Summary, title: str = "Margins") -> None:
    # Pairs of stored bins, as small groups look ragged at the full resolution.
    edges, colours = _array(summary["margin_edges"])[::2], _colours(summary)
    for index, colour in colours.items():
        group = summary["groups"][index]
        if group["count"]:
            share = _array(group["margins"]).reshape(-1, 2).sum(1) / group["count"]
            axes.stairs(share, edges, color=colour, linewidth=2.2 if index == summary["worst"] else 1.3)
    axes.axvline(0, color="black", linewidth=0.8)
    style_axes(axes, title, "← sure and wrong    sure and right →", "share of the group")


def draw_rate(axes: Axes, summary: Summary, key: str, title: str, y_label: str) -> None:
    _group_lines(axes, summary, key)
    if average := {"coverage": summary["coverage"], **summary["rates"]}.get(key):
        _line(axes, summary, average, color="black", linestyle="-.", linewidth=1.2, zorder=4)
    _rate_axes(axes, title, y_label)


def draw_labels(axes: Axes, summary: Summary) -> None:
    """What abstaining on a fifth does to the sensitivity of each label, or of the 20 that lose most."""
    pairs = {
        name: _array(each["rates"]["sensitivity"])[[0, nearest_point(each, 0.8)]]
        for name, each in by_label(summary).items()
        if each["rates"]
    }
    names = sorted(pairs, key=lambda name: np.nan_to_num(pairs[name][0] - pairs[name][1]))[-20:]
    for row, name in enumerate(names):
        axes.plot(pairs[name], [row, row], color=_MUTED, marker="o", markersize=4)
        axes.plot(pairs[name][1], row, color="black", marker="o", markersize=4)
    style_axes(axes, "Sensitivity by label", "coverage 100% (grey) and 80% (black)", "")
    axes.set(xlim=(-0.04, 1.04))
    axes.set_xticks(_TICKS, [f"{tick:.0%}" for tick in _TICKS])
    axes.set_yticks(range(len(names)), [label(name, 12) for name in names], fontsize=7.5, **PLAIN_TEXT)
    axes.tick_params(axis="y", length=0, pad=1)


def plot_accuracy(summary: Summary, axes: Axes | None = None) -> tuple[Any, Axes]:
    axes = axes or new_figure(6.4, 4.8, layout="constrained").subplots()
    draw_accuracy(axes, summary)
    add_legend(axes, _legend_entries(summary), loc="best")
    return axes.figure, axes


def overview(summary: Summary) -> Figure:
    """The panels that the callback logs: six, and two more with two classes."""
    figure = new_figure(13.5, 8.6)
    # A fixed layout, as a computed one would double the time to draw.
    spacing = {"left": 0.06, "right": 0.98, "top": 0.91, "bottom": 0.135, "wspace": 0.36, "hspace": 0.32}
    panels = iter(figure.subplots(2, 4 if summary["rates"] else 3, gridspec_kw=spacing).flat)
    draw_accuracy(next(panels), summary, "Accuracy, with 95% intervals")
    draw_worst_group(next(panels), summary)
    if summary["rates"]:
        draw_rate(next(panels), summary, "sensitivity", "Sensitivity", "share of kept positives found")
        draw_rate(next(panels), summary, "specificity", "Specificity", "share of kept negatives cleared")
    (draw_labels if summary["labels"] else draw_margins)(next(panels), summary)
    draw_rate(coverage := next(panels), summary, "coverage", "Coverage by group", "share of rows kept")
    if summary["rates"]:
        style: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1.8}
        _line(coverage, summary, summary["rates"]["positive_coverage"], **style)
        add_legend(coverage, [("positives", style)], loc="upper left")
    draw_rate(next(panels), summary, "tpr", "Right predictions kept", "share of right predictions")
    draw_rate(next(panels), summary, "fpr", "Wrong predictions kept", "share of wrong predictions")
    about = "" if summary["label"] is None else f": {label(summary['label'], 60)}"
    epoch = "" if summary["epoch"] is None else f", epoch {summary['epoch']}"
    figure.suptitle(
        f"What abstention does to each group{about}{epoch}", x=0.06, y=0.985, ha="left", fontsize=14, **PLAIN_TEXT
    )
    entries = _legend_entries(summary)
    add_legend(figure, entries, loc="lower center", ncols=4 if len(entries) > 5 else 5, fontsize=10)
    return figure


def side_by_side(rows: Sequence[Mapping[str, Summary | None]]) -> Figure:
    """Runs next to each other. Each mapping of title to summary is a block of two rows that shares one legend."""
    columns = max(map(len, rows))
    figure = new_figure(max(4.6 * columns, 7), 7.6 * len(rows), layout="constrained")
    for block, runs in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        grid = block.subplots(2, columns, squeeze=False)
        for (title, summary), (top, bottom) in zip(runs.items(), grid.T, strict=False):
            if summary is None:
                top.set_visible(False)
                bottom.set_visible(False)
                continue
            draw_accuracy(top, summary, "\n".join(map(printable, title.split("\n"))))
            draw_worst_group(bottom, summary)
            if len(summary["groups"]) > len(COLOURS):  # each run then highlights groups of its own
                add_legend(top, _legend_entries(summary), loc="best", fontsize=7)
        first = next(summary for summary in runs.values() if summary is not None)
        if len(first["groups"]) <= len(COLOURS):
            add_legend(block, _legend_entries(first), loc="outside lower center", ncols=3 if columns > 1 else 2)
    return figure


def to_png(figure: Figure) -> bytes:
    """With a palette, for a third of the size: TensorBoard checksums every byte in Python, which holds up training."""
    canvas, buffer = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "png")
    return buffer.getvalue()
