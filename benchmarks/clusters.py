"""Clusters: their cost, groups dealt at random to NIH ChestX-ray14's patients, and simulated certificates."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from benchmarks.measure import race, random_rows, real_data, report, report_ratio, two_class_rows
from lightning_selective import certify_threshold, evaluate, verdict
from lightning_selective.functional import selective_curves

GROUPS = 6
COVERAGES = [1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]  # full coverage and the verdict's ten


class Null(NamedTuple):
    false_alarms: float
    covered: float
    """The share of 95% intervals, at full and at 80% coverage, that hold the accuracy of all the patients."""


def dealt_at_random(table: pd.DataFrame, finding: str, draws: int, clustered: bool) -> Null:
    """Each draw samples patients with replacement, so the file is the population, and deals them to the groups."""
    random = np.random.default_rng(0)
    chance, target = (torch.tensor(table[f"{kind}_{finding}"].to_numpy()) for kind in ("prob", "y"))
    rows_of = list(table.groupby("patient").indices.values())
    sizes, right = np.array(list(map(len, rows_of))), (chance > 0.5) == target
    by_patient, starts, response = np.concatenate(rows_of), np.cumsum(sizes) - sizes, chance.logit().abs() / 2
    alarms, covered = 0, []
    for _ in range(draws):
        drawn = random.integers(len(rows_of), size=len(rows_of))
        patient = np.repeat(np.arange(len(drawn)), sizes[drawn])
        within = np.arange(len(patient)) - (np.cumsum(sizes[drawn]) - sizes[drawn])[patient]
        rows = by_patient[starts[drawn][patient] + within]
        curves = selective_curves(
            chance[rows],
            target[rows],
            torch.tensor(random.integers(GROUPS, size=len(drawn))[patient]),
            GROUPS,
            coverages=COVERAGES,
            input_type="probabilities",
            clusters=torch.tensor(patient) if clustered else None,
        )
        alarms += verdict(curves).alarm
        for at in (0, COVERAGES.index(0.8)):
            truth = right[response >= curves.thresholds[at]].double().mean()
            covered.append((curves.group_accuracy_low[:, at] <= truth) & (truth <= curves.group_accuracy_high[:, at]))
    return Null(alarms / draws, float(torch.cat(covered).float().mean()))


def real_disparities(table: pd.DataFrame, finding: str) -> list[str]:
    """The groups, of sex and of view, that the verdict finds below their reference."""
    names = ["F", "M", "PA", "AP"]
    members = np.stack([(table["sex"] == name) | (table["view"] == name) for name in names], 1)
    columns = (table[f"prob_{finding}"].to_numpy(), table[f"y_{finding}"].to_numpy(), members)
    chance, target, groups = map(torch.tensor, columns)
    patients = torch.tensor(table["patient"].to_numpy())
    curves = selective_curves(chance, target, groups, 4, input_type="probabilities", clusters=patients)
    return [group.name for group in verdict(curves, names).groups if group.below_reference]


def certified(accuracy: float, trials: int, clustered: bool) -> float:
    """How often 90% is certified for 1,000 patients whose rows have this true accuracy, at any threshold.

    Patients have 1 to about 100 rows, those with many are harder, and each has an accuracy of its own.
    """
    random, passed = np.random.default_rng(0), 0
    sizes = np.arange(1, 101)
    chances = sizes**-1.8 / (sizes**-1.8).sum()
    error = np.sqrt(sizes) * (1 - accuracy) * (chances @ sizes) / (chances @ sizes**1.5)
    for _ in range(trials):
        kind = random.choice(len(sizes), 1000, p=chances)
        patient = np.repeat(np.arange(1000), sizes[kind])
        wrong = random.random(len(patient)) < random.beta(error[kind], 1 - error[kind])[patient]
        passed += certify_threshold(
            *two_class_rows(~wrong),
            torch.zeros(len(patient), dtype=torch.int64),
            1,
            accuracy=0.9,
            confidence=torch.tensor(random.random(len(patient))),
            clusters=torch.tensor(patient) if clustered else None,
        ).certified
    return passed / trials


def run(device: str) -> None:
    rows, patients = random_rows(10**6, device=device), torch.randint(250_000, (10**6,), device=device)
    times = race(lambda: evaluate(*rows, clusters=patients), lambda: evaluate(*rows))
    report_ratio("A report on 1,000,000 rows in 250,000 clusters / without clusters", *times)
    for accuracy in (0.899, 0.98):
        rates = [certified(accuracy, 1000, clustered) for clustered in (False, True)]
        what = f"90% certified in 1,000 samples of patients whose true accuracy is {accuracy:.1%}"
        report(what, f"{rates[1]:.1%} with clusters, {rates[0]:.1%} without")
    table = pd.read_csv(real_data() / "nih" / "predictions.csv")
    for finding in (column[2:] for column in table if column.startswith("y_")):
        plain, clustered = (dealt_at_random(table, finding, 400, clustered) for clustered in (False, True))
        report(
            f"{finding}, 400 draws (without clusters in brackets)",
            f"false alarms {clustered.false_alarms:.1%} ({plain.false_alarms:.1%}), intervals cover "
            f"{clustered.covered:.1%} ({plain.covered:.1%}); real: {', '.join(real_disparities(table, finding))}",
        )
