"""Figures 9 to 11 of Jones et al. (2021): when can a worst group with Gaussian margins match its reference?

python -m recipes.simulation
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.colors import ListedColormap

from lightning_selective.display.figure import COLOURS, new_figure, style_axes
from lightning_selective.functional import accuracy_from_margins, can_match_reference
from lightning_selective.functional.theory import agnostic_accuracy
from recipes.common.small import Report, main

THRESHOLDS = torch.linspace(0, 5, 251, dtype=torch.float64)


class Outcome(NamedTuple):
    shortfall: float
    """The most that the worst group falls below its reference at any threshold. NaN if it is not the worse group."""
    meets_condition: bool


def simulate(mean: float, std: float, others_mean: float = 1.0) -> Outcome:
    """The worst group is N(mean, std²), the others are N(others_mean, 1), and each has half of the mass."""
    if mean / std >= others_mean - 1e-9:
        return Outcome(math.nan, False)
    means, stds = torch.tensor([[[mean], [others_mean]], [[std], [1.0]]], dtype=torch.float64)
    # Both tails straight from the lower tail of the normal, where it is accurate.
    kept = (
        torch.special.erfc(torch.stack([THRESHOLDS + means, THRESHOLDS - means], 1) / stds[:, None] / math.sqrt(2)) / 2
    )
    accuracy = kept[0, 1] / kept[0].sum(0)
    reference = agnostic_accuracy(kept[0, :, :1], kept.sum(0) / kept[:, :, :1].sum(0))
    groups = [torch.distributions.Normal(centre, width) for centre, width in zip(means, stds, strict=True)]
    start = [float(accuracy_from_margins(group.cdf, THRESHOLDS[:1])) for group in groups]
    density = [float(group.log_prob(THRESHOLDS[:1]).exp()) for group in groups]
    return Outcome(
        float((reference - accuracy).max()), bool(can_match_reference(start[0], start[1], density[0], density[1]))
    )


def report(steps: int = 80) -> Report:
    means, stds = np.linspace(0.01, 1.5, steps), np.linspace(0.25, 2, steps)
    shortfall, condition = np.array([[simulate(mean, std) for std in stds] for mean in means]).transpose(2, 0, 1)
    shifted = np.array([[simulate(mean, 1.0, others).shortfall for others in means] for mean in means])
    matches = np.ma.masked_where(np.isnan(shortfall), shortfall < 1e-9)

    figure = new_figure(15, 4.8, layout="constrained")
    regions, by_spread, by_shift = figure.subplots(1, 3)
    regions.pcolormesh(stds, means, matches, cmap=ListedColormap([COLOURS[4], COLOURS[0]]), vmin=0, vmax=1)
    regions.contourf(stds, means, condition, levels=[0.5, 1.5], colors="none", hatches=["///"])
    for axes, x, values in ((by_spread, stds, shortfall), (by_shift, means, shifted)):
        figure.colorbar(axes.pcolormesh(x, means, 100 * values, cmap="viridis", vmin=0), ax=axes, label="points")
    for axes in (regions, by_spread):
        axes.plot(1, 1, "k*", markersize=12)
    style_axes(
        regions,
        "Figure 9: against the group-agnostic reference",
        "worst group's standard deviation",
        "worst group's mean",
    )
    style_axes(by_spread, "Figure 10: largest shortfall", "worst group's standard deviation", "worst group's mean")
    style_axes(by_shift, "Figure 11: largest shortfall, both deviations 1", "other group's mean", "worst group's mean")
    key = [
        ("never below it", {"color": COLOURS[0], "linewidth": 8}),
        ("below it somewhere", {"color": COLOURS[4], "linewidth": 8}),
        ("hatched: necessary condition met", {"color": "black", "linewidth": 1}),
        ("the other group", {"color": "black", "marker": "*", "markersize": 10, "linestyle": ""}),
    ]
    for name, style in key:
        regions.plot([], [], label=name, **style)
    regions.legend(loc="lower right", framealpha=1)
    text = (
        f"Of {matches.count():,} settings in which the group is the worse one, it is never below its reference in "
        f"{matches.sum():,}; {(matches & (condition == 0)).sum():,} of those fail the necessary condition.\n"
        f"With equal spreads it is never below in {(shifted < 1e-9).sum():,} of {np.isfinite(shifted).sum():,}."
    )
    return text, figure


if __name__ == "__main__":
    main("simulation", report, None)
