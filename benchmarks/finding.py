"""The search for groups: what it finds, how often it is wrong, and its power and time beside SliceLine's."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.measure import duration, real_data, report
from benchmarks.repair import load, measure
from lightning_selective import BalancedHead, evaluate

Conditions = list[dict[Any, Any]]
Search = Callable[[np.ndarray, np.ndarray, pd.DataFrame], Conditions]
PLANTED = ((0.02, 0.25), (0.05, 0.10), (0.02, 0.15))
"""A group's share of all rows, and the accuracy that it lacks."""


def noise(rows: int, columns: int, random: np.random.Generator) -> pd.DataFrame:
    """Numbers, and categories of two to five values."""
    made = (
        random.normal(size=rows) if at % 3 == 0 else random.integers(2 + at % 4, size=rows) for at in range(columns)
    )
    return pd.DataFrame({f"noise {at}": column for at, column in enumerate(made)})


def simulate(
    rows: int, columns: int, share: float, lack: float, seed: int
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """A model with accuracy 90%, but for the positives that have ``planted`` = 1."""
    random = np.random.default_rng(seed)
    table, target = noise(rows, columns - 1, random), random.integers(2, size=rows)
    table["planted"] = (random.random(rows) < 2 * share).astype(int)
    is_right = random.random(rows) < 0.9 - lack * (table["planted"] & target)
    return (1 + random.random(rows)) * np.where(is_right == target, 1, -1), target, table


def ours(logits: np.ndarray, target: np.ndarray, table: pd.DataFrame) -> Conditions:
    return [each.conditions for each in evaluate(logits, target, table=table).find_groups(coverage=1.0)]


def sliceline(logits: np.ndarray, target: np.ndarray, table: pd.DataFrame) -> Conditions:
    """Its best slice of up to two conditions, with the class as a column and numbers cut into five bins."""
    from sliceline.slicefinder import Slicefinder

    binned = table.apply(lambda column: pd.qcut(column, 5, labels=False) if column.dtype.kind == "f" else column)
    binned = binned.assign(label=target)
    finder = Slicefinder(alpha=0.95, k=1, max_l=2, min_sup=10, verbose=False)
    slices = finder.fit(binned.to_numpy(), ((logits > 0) != target).astype(float)).top_slices_
    return [{key: value for key, value in zip(binned, each, strict=True) if value is not None} for each in slices]


def share_of_draws(search: Search, share: float, lack: float, draws: int) -> float:
    """How often it finds the planted group, or anything at all if that group lacks nothing."""
    found = (search(*simulate(20_000, 10, share, lack, seed)) for seed in range(draws))
    return sum(any(not lack or each.get("planted") == 1 for each in findings) for findings in found) / draws


def nih_false_findings(draws: int, by_patient: bool) -> float:
    frame, random, false = pd.read_csv(real_data() / "nih/predictions.csv"), np.random.default_rng(0), 0
    patient = frame.patient.factorize()[0]
    for _ in range(draws):
        table = noise(patient.max() + 1, 8, random).iloc[patient].reset_index(drop=True)
        options: dict[str, Any] = {"input_type": "probabilities", "decision_threshold": 0.12, "table": table}
        result = evaluate(frame.prob_Effusion, frame.y_Effusion, clusters=patient if by_patient else None, **options)
        false += bool(result.find_groups())
    return false / draws


def waterbirds() -> tuple[list[tuple[int | None, dict[Any, Any]]], float, float]:
    """What the validation rows show, and the worst group's test accuracy at 80% before and after its repair."""
    held_out, test = load("waterbirds")
    table = noise(len(held_out.target), 30, np.random.default_rng(0)).assign(place=held_out.groups.numpy() % 2)
    found = evaluate(held_out.preds, held_out.target, table=table).find_groups()
    assert found.groups is not None
    columns = {key: found.groups.to_tensor(key, table[key]) for key in found.groups.keys}
    head = BalancedHead().fit(*held_out[:3], found.groups.assign(columns, held_out.target, 2).groups)
    own: torch.Tensor = head.confidence(*test[:2])
    before, after = (measure("waterbirds", test, test.preds, each)["worst at 80%"] for each in (None, own))
    return sorted((each.label, each.conditions) for each in found), before, after


def run(device: str) -> None:
    for search in (ours, sliceline):
        name = search.__name__
        try:
            report(
                f"{name}: a finding in 20,000 rows of noise, 200 draws", f"{share_of_draws(search, 0.05, 0, 200):.1%}"
            )
        except ImportError:
            report(name, 'not run: it is missing (pip install ".[bench]")')
            continue
        for share, lack in PLANTED:
            power = share_of_draws(search, share, lack, 50)
            report(
                f"{name}: power for {share:.0%} of the rows at {100 * lack:.0f} points less, 50 draws", f"{power:.0%}"
            )
        for rows in (250_000, 1_000_000) if search is ours else (250_000,):  # SliceLine exhausts 23 GB on the second
            arguments, start = simulate(rows, 30, 0.02, 0.25, 0), time.process_time()
            search(*arguments)
            report(f"{name}: {rows:,} rows and 30 columns", duration(time.process_time() - start))
    findings, before, after = waterbirds()
    report("Waterbirds, with 30 columns of noise", f"{findings}; worst group at 80% from {before:.1%} to {after:.1%}")
    for by_patient in (True, False):
        what = f"NIH, 8 random columns about each patient, clusters {'given' if by_patient else 'left to the search'}"
        report(what, f"a false finding in {nih_false_findings(200, by_patient):.1%} of 200 draws")
