"""Both sides of the COMPAS debate, from ProPublica's table.

python -m recipes.compas --data DIR
"""

from pathlib import Path

import numpy as np
import torch

from lightning_selective import GroupRates, fairness_report
from lightning_selective.display.figure import COLOURS, add_legend, new_figure, style_axes
from lightning_selective.functional import group_rates
from lightning_selective.tables import DataError, Table
from lightning_selective.text import align
from recipes.common.locate import find, remark
from recipes.common.small import Report, main

WHERE = (
    "The table is compas-scores-two-years.csv at https://github.com/propublica/compas-analysis, which states no terms."
)
COLUMNS = ["race", "decile_score", "two_year_recid"]
RACES = ["African-American", "Caucasian"]


def read(root: Path) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The decile, the outcome and the group of the two races that the debate compared."""
    rows = Table(find(root, "compas-scores-two-years.csv", "*.csv", columns=["decile_score"]), COLUMNS).read(COLUMNS)
    decile, outcome = rows.choices("decile_score", range(1, 11)), rows.choices("two_year_recid", [0, 1])
    race = np.char.lower(np.array(rows.text("race").tolist()))
    if len(race) != 7214:
        remark(f"the table has {len(race):,} rows, and the published figures use 7,214.")
    if absent := [name for name in RACES if name.lower() not in race]:
        raise DataError(f"{rows.path} has no row whose race is {absent[0]}.")
    compared = np.isin(race, [name.lower() for name in RACES])
    return (
        torch.tensor(decile[compared]),
        torch.tensor(outcome[compared]),
        torch.tensor(race[compared] == "caucasian").long(),
    )


def high_risk_rates(decile: torch.Tensor, outcome: torch.Tensor, group: torch.Tensor) -> GroupRates:
    return group_rates((decile >= 5).float(), outcome, group, 2, input_type="probabilities")


def report(root: Path) -> Report:
    decile, outcome, group = read(root)
    rates = high_risk_rates(decile, outcome, group)
    errors = {
        "false positive rate": rates.fpr,
        "false negative rate": 1 - rates.tpr,
        "positive predictive value": rates.ppv,
    }
    rows = [["", *RACES], *([name, *(f"{value:.4f}" for value in values)] for name, values in errors.items())]
    text = (
        f"A decile of 5 or more counts as high risk.\n\n{align(rows)}\n\n"
        "ProPublica's side is the first two rows: the errors fall differently on the two groups.\n"
        "The vendor's side is the third: a high score means about the same in both.\n\n"
        f"{fairness_report(rates, RACES)}"
    )

    figure = new_figure(11, 4.4, layout="constrained")
    bars, lines = figure.subplots(1, 2)
    for index, colour in enumerate(COLOURS[:2]):
        heights = [float(values[index]) for values in errors.values()]
        bars.bar_label(bars.bar(np.arange(3) + 0.38 * index - 0.19, heights, 0.36, color=colour), fmt="%.2f")
        reoffended = [outcome[(group == index) & (decile == score)].float().mean() for score in range(1, 11)]
        lines.plot(range(1, 11), reoffended, color=colour, marker="o", label=RACES[index])
    style_axes(bars, "Unequal errors, similar predictive value", "", "rate")
    style_axes(lines, "The same score means about the same", "COMPAS decile", "share charged again within two years")
    bars.set_xticks(range(3), [name.replace(" ", "\n", 1) for name in errors])
    lines.set(ylim=(0, 1), xticks=range(1, 11))
    add_legend(lines, loc="upper left")
    return text, figure


if __name__ == "__main__":
    main("compas", report, WHERE)
