"""Figures 2 to 7 of Jones et al. (2021). A line is the mean over an experiment's seeds, and its band is their range."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_selective.display.figure import PLAIN_TEXT, add_legend, label, new_figure, style_axes
from lightning_selective.text import printable
from recipes.common.experiments import Experiment

Legend = list[tuple[str, dict[str, Any]]]
"""Each entry's text, and the style of its line."""

_WORST: dict[str, Any] = {"color": "#D62728", "linewidth": 2.2, "zorder": 3}
_AVERAGE: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 1.2}
_AGNOSTIC: dict[str, Any] = {"color": "#0072B2", "linestyle": "--"}
_ROBIN_HOOD: dict[str, Any] = {"color": "#009E73", "linestyle": ":", "linewidth": 1.8}
_OTHER_COLOURS = ("#0072B2", "#56B4E9", "#009E73", "#E69F00", "#CC79A7")
_MARGIN_BINS = 40


def _groups(experiment: Experiment) -> dict[str, list[Any]]:
    """Give each group's summaries, one for each seed. Groups without test rows are left out."""
    groups: dict[str, list[Any]] = {}
    for run in experiment.runs:
        for group in run.curves["groups"]:
            if group["count"]:
                groups.setdefault(group["name"], []).append(group)
    return {name: seeds for name, seeds in groups.items() if len(seeds) == len(experiment.runs)}


def _worst_group(experiment: Experiment) -> str:
    """Name the group with the lowest mean accuracy at full coverage."""
    groups = _groups(experiment)
    judged = [name for name in groups if not groups[name][0]["small"]] or list(groups)
    return min(judged, key=lambda name: np.mean([seed["count_correct"] / seed["count"] for seed in groups[name]]))


def _mean_and_range(axes: Axes, x: np.ndarray, seeds: Any, style: dict[str, Any]) -> None:
    """Where any seed has no value, the line has a gap, so that it is never the mean of the luckier seeds."""
    values = np.array(seeds, float)
    axes.plot(x, values.mean(0), **style)
    if len(values) > 1:
        axes.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.18, linewidth=0)


def _curve(axes: Axes, experiment: Experiment, seeds: list[Any], key: str, style: dict[str, Any]) -> None:
    coverage = np.array([run.curves["coverage"] for run in experiment.runs], float).mean(0)
    _mean_and_range(axes, coverage, [seed[key] for seed in seeds], style)


def _add_key(axes: Axes, legend: Legend, **options: Any) -> None:
    for name, style in legend:
        axes.plot([], [], label=name, **style)
    add_legend(axes, **options)


def _finish_curves(axes: Axes, y_label: str, legend: Legend) -> None:
    style_axes(axes, "", "average coverage", y_label)
    axes.set(xlim=(0, 1.01), ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_key(axes, legend, loc="upper center", bbox_to_anchor=(0.45, -0.2), ncols=2, fontsize=8)


def _by_group(axes: Axes, experiment: Experiment, key: str, y_label: str) -> None:
    groups, worst = _groups(experiment), _worst_group(experiment)
    others = [name for name in groups if name != worst]
    legend: Legend = [(f"{label(worst)} (worst)", _WORST)]
    if len(others) <= len(_OTHER_COLOURS):
        styles = [{"color": colour, "linewidth": 1.2} for colour in _OTHER_COLOURS[: len(others)]]
        legend += zip(map(label, others), styles, strict=True)
    else:
        styles = [{"color": "#B0B0B0", "linewidth": 0.8}] * len(others)
        legend.append((f"{len(others)} other groups", styles[0]))
    for name, style in zip([worst, *others], [_WORST, *styles], strict=True):
        _curve(axes, experiment, groups[name], key, style)
    _curve(axes, experiment, [run.curves for run in experiment.runs], key, _AVERAGE)
    _finish_curves(axes, y_label, [*legend, ("average", _AVERAGE)])


def _accuracy(axes: Axes, experiment: Experiment) -> None:
    _by_group(axes, experiment, "accuracy", "selective accuracy")


def _coverage(axes: Axes, experiment: Experiment) -> None:
    _by_group(axes, experiment, "coverage", "group coverage")


def _references(axes: Axes, experiment: Experiment) -> None:
    worst = _worst_group(experiment)
    seeds = _groups(experiment)[worst]
    lines = {"accuracy": (f"{label(worst)} (worst)", _WORST), "agnostic": ("its group-agnostic reference", _AGNOSTIC)}
    if seeds[0]["robin_hood"][0] is not None:  # groups that overlap have none
        lines["robin_hood"] = ("its Robin Hood reference", _ROBIN_HOOD)
    for key, (_, style) in lines.items():
        _curve(axes, experiment, seeds, key, style)
    _curve(axes, experiment, [run.curves for run in experiment.runs], "accuracy", _AVERAGE)
    _finish_curves(axes, "selective accuracy", [*lines.values(), ("average", _AVERAGE)])


def _margins(axes: Axes, experiment: Experiment, group: str | None) -> None:
    """Draw the density of one group's margins, or of all rows with the weights of the average."""
    reports = [run.report for run in experiment.runs if run.report is not None]
    limit = max(report.samples().confidence.max() for report in reports)
    edges = np.linspace(-1, 1, _MARGIN_BINS + 1) * (float(limit) or 1.0)
    densities = []
    for report in reports:
        rows = report.samples()
        margins = np.where(rows.is_correct, rows.confidence, -rows.confidence)
        weights = None
        if group is not None:
            margins = margins[rows.of_groups()[report.group_names.index(group)]]
        elif report.task.group_weights is not None:
            weights = np.array(report.task.group_weights)[rows.group] / np.bincount(rows.group)[rows.group]
        densities.append(np.histogram(margins, edges, weights=weights, density=True)[0])

    name, style = "all test rows", {"color": "black"}
    if group is not None:
        name, style = f"{label(group)} (worst)", _WORST
    elif reports[0].task.group_weights is not None:
        name = "weighted average"
    _mean_and_range(axes, edges.repeat(2)[1:-1], np.repeat(densities, 2, axis=1), style)  # as steps
    axes.axvline(0, color="#777777", linewidth=0.8)
    style_axes(axes, "", "margin (wrong < 0 < correct)", "density")
    axes.set_ylim(0, 1.2 * np.max(densities))
    _add_key(axes, [(name, style)], loc="upper left", fontsize=8)


def _average_margins(axes: Axes, experiment: Experiment) -> None:
    _margins(axes, experiment, None)


def _worst_margins(axes: Axes, experiment: Experiment) -> None:
    _margins(axes, experiment, _worst_group(experiment))


class PaperFigure(NamedTuple):
    title: str
    methods: tuple[str, ...]
    panels: tuple[Callable[[Axes, Experiment], None], ...]

    def shows(self, experiment: Experiment) -> bool:
        if experiment.first.method not in self.methods:
            return False
        return self.panels != _MARGINS or all(run.report is not None for run in experiment.runs)


def _with_repairs(method: str) -> tuple[str, ...]:
    return method, f"{method} + second opinion", f"{method} + refit"


_MARGINS = (_average_margins, _worst_margins)
FIGURES = {
    2: PaperFigure("ERM's accuracy and coverage by group", ("ERM",), (_accuracy, _coverage)),
    3: PaperFigure("ERM's worst group and its references", _with_repairs("ERM"), (_references,)),
    4: PaperFigure("ERM's margins", ("ERM",), _MARGINS),
    5: PaperFigure("DRO's worst group and its references", _with_repairs("DRO"), (_references,)),
    6: PaperFigure("DRO's margins", ("DRO",), _MARGINS),
    7: PaperFigure(
        "MC dropout's accuracy and coverage by group", ("ERM, MC dropout", "DRO, MC dropout"), (_accuracy, _coverage)
    ),
}


def _title(experiment: Experiment) -> str:
    seeds = f"seed {experiment.first.seed}"
    if len(experiment.runs) > 1:
        seeds = f"mean and range of {len(experiment.runs)} seeds"
    return textwrap.fill(printable(f"{experiment.name}, {seeds}"), 48)


def draw(shown: dict[int, list[Experiment]]) -> Figure:
    """Draw these figures one below another. Each has a column for each experiment, as the paper has for data sets."""
    grids = {}
    for number, experiments in shown.items():
        grid = [[(panel, each) for each in experiments] for panel in FIGURES[number].panels]
        if len(experiments) == 1:  # its panels fit side by side
            grid = [[row[0] for row in grid]]
        grids[number] = grid
    columns = max(2, *(len(grid[0]) for grid in grids.values()))
    heights = [0.4 + 3.4 * len(grid) for grid in grids.values()]
    figure = new_figure(4.2 * columns, sum(heights), layout="constrained")
    blocks = figure.subfigures(len(grids), squeeze=False, height_ratios=heights)
    for block, (number, grid) in zip(blocks.flat, grids.items(), strict=True):
        block.suptitle(f"Figure {number}: {FIGURES[number].title}", x=0.01, ha="left", fontweight="bold")
        places = block.add_gridspec(len(grid), max(2, len(grid[0])))
        for row, panels in enumerate(grid):
            for column, (panel, experiment) in enumerate(panels):
                axes = block.add_subplot(places[row, column])
                panel(axes, experiment)
                axes.set_title(_title(experiment), loc="left", fontsize=9, **PLAIN_TEXT)
    return figure
