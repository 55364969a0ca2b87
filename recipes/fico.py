"""What each fairness criterion costs a lender, as in Hardt, Price and Srebro (2016).

python -m recipes.fico --data DIR
"""

from pathlib import Path

import numpy as np
import torch

from lightning_selective import DerivedClassifier
from lightning_selective.display.figure import COLOURS, new_figure, style_axes
from lightning_selective.repair.derived import CONSTRAINTS
from lightning_selective.tables import Table
from lightning_selective.text import align, percent
from recipes.common.locate import find
from recipes.common.small import Report, main

WHERE = (
    "The US Federal Reserve's tables are in code/creditscore/data at "
    "https://github.com/fairmlbook/fairmlbook.github.io, which states no terms."
)
RACES = {"Non- Hispanic white": "White", "Black": "Black", "Hispanic": "Hispanic", "Asian": "Asian"}
COST_FP, COST_FN = 0.82, 0.18  # lending pays once 82% of such borrowers repay


def read(root: Path) -> tuple[torch.Tensor, ...]:
    """Scores, outcomes (1 is repaid), groups and weights: two weighted rows for each score and race."""
    columns = ["Score", *RACES]
    cdf, defaults = (
        Table(find(root, f"transrisk_{kind}_by_race_ssa.csv"), columns).read(columns) for kind in ("cdf", "performance")
    )
    totals = Table(find(root, "totals.csv"), list(RACES)).read(list(RACES))
    scores, listed = cdf.numbers("Score"), defaults.numbers("Score")
    cdf.require(np.diff(scores, prepend=-np.inf) > 0, "Score", "is not above the score before it")
    cdf.require(np.isin(scores, listed), "Score", f"is not in {defaults.path}")
    position = [listed.tolist().index(score) for score in scores]
    parts = []
    for group, race in enumerate(RACES):
        share, bad = np.diff(cdf.numbers(race), prepend=0) / 100, defaults.numbers(race) / 100
        cdf.require(share >= 0, race, "is below the cumulative percentage before it")
        defaults.require((bad >= 0) & (bad <= 1), race, "is not a percentage")
        totals.require(totals.numbers(race) % 1 == 0, race, "is not a whole number. Remove its thousands separator")
        people = share * totals.numbers(race)[0]
        for outcome, weight in enumerate((people * bad[position], people * (1 - bad[position]))):
            parts.append((scores, np.full(len(scores), outcome), np.full(len(scores), group), weight))
    return tuple(torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))


def fit_all(root: Path) -> tuple[dict[str, DerivedClassifier], dict[str, float]]:
    """The rule under each constraint, and its share of the unconstrained profit."""
    scores, repaid, groups, weight = read(root)
    rules = {
        name: DerivedClassifier(name, cost_fp=COST_FP, cost_fn=COST_FN).fit(scores, repaid, groups, weight)
        for name in CONSTRAINTS
    }
    lending_to_nobody = COST_FN * float((weight * repaid).sum() / weight.sum())
    profit = {name: lending_to_nobody - rule.expected_cost for name, rule in rules.items()}
    return rules, {name: value / profit["none"] for name, value in profit.items()}


def report(root: Path) -> Report:
    rules, profit = fit_all(root)
    rows = [["constraint", "profit", *RACES.values()]]
    for name, rule in rules.items():
        cells = [
            " or ".join(f"{threshold:g}" for threshold in sorted(group.thresholds)) for group in rule.rules.values()
        ]
        rows.append([name, percent(profit[name], 2), *cells])
    text = f"Share of the unconstrained profit, and the score above which each group gets a loan:\n\n{align(rows)}"

    figure = new_figure(13, 8.8, layout="constrained")
    *panels, bars = figure.subplots(2, 3).flat
    for axes, rule in zip(panels, rules.values(), strict=True):
        rule.plot(axes, group_names=list(RACES.values()))
    names = [name.replace("_", "\n") for name in profit]
    bars.bar_label(bars.bar(names, [100 * share for share in profit.values()], color=COLOURS[0]), fmt="%.1f%%")
    bars.tick_params(axis="x", labelsize=8)
    style_axes(bars, "Profit", "", "% of the unconstrained profit")
    return text + "\n\nWith two or more thresholds, one is drawn at random for each applicant.", figure


if __name__ == "__main__":
    main("fico", report, WHERE)
