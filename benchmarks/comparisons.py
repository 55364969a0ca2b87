"""Comparing two models: its cost, how often it tells equal models apart, and its power. Part of ``guarantees``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas
import torch
from scipy.stats import fisher_exact

from benchmarks.measure import race, random_rows, real_data, report, report_ratio
from lightning_selective import Report, evaluate

DELTA, TRIALS = 0.05, 400
MEMBERS = ["sex_F", "sex_M", "view_AP", "view_PA"]
Draw = Callable[[np.random.Generator], list[Report]]


def claims_a_difference(new: Report, baseline: Report) -> bool:
    comparison = new.compare(baseline, delta=DELTA)
    frame, (_, low, high) = comparison.to_frame(), comparison.lowest
    return bool(low > 0 or high < 0 or (frame.low > 0).any() or (frame.high < 0).any())


def unpaired_test_rejects(new: Report, baseline: Report) -> bool:
    """Fisher's exact test in each group, with the same Bonferroni correction."""
    curves = [each.curves_at((0.8,)) for each in (new, baseline)]
    tables = np.array([[each.group_kept_correct, each.group_kept - each.group_kept_correct] for each in curves])
    p_values = [fisher_exact(tables[:, :, group, 0]).pvalue for group in range(tables.shape[2])]
    return min(p_values) < DELTA / len(p_values)


def rate(draw: Draw, test: Callable[[Report, Report], bool] = claims_a_difference, trials: int = TRIALS) -> str:
    random = np.random.default_rng(0)
    return f"{np.mean([test(*draw(random)) for _ in range(trials)]):.1%}"


def exchanged(first: Any, second: Any, is_swapped: np.ndarray) -> list[np.ndarray]:
    """Two models that are equal by construction: a coin gives each unit's two outputs to one or the other."""
    return [np.where(is_swapped, first, second), np.where(is_swapped, second, first)]


def equal_on_waterbirds(frame: Any, size: int, random: np.random.Generator) -> list[Report]:
    rows = frame.sample(size, replace=True, random_state=random)
    models = exchanged(rows.erm_logit, rows.dro_logit, random.random(size) < 0.5)
    return [evaluate(logits, rows.y, 2 * rows.y + rows.place) for logits in models]


def shifted_on_waterbirds(frame: Any, random: np.random.Generator) -> list[Report]:
    rows = frame.sample(len(frame), replace=True, random_state=random)
    return [evaluate(rows.dro_logit + shift, rows.y, 2 * rows.y + rows.place) for shift in (0.1, 0.0)]


def equal_language_models(frame: Any, size: int, random: np.random.Generator) -> list[Report]:
    rows, is_swapped = frame.sample(size, replace=True, random_state=random), random.random(size) < 0.5
    correct = exchanged(rows["correct_Mixtral"], rows["correct_Yi-34b"], is_swapped)
    confidence = exchanged(rows["logodds_Mixtral"], rows["logodds_Yi-34b"], is_swapped)
    return [evaluate(correct=correct[at], confidence=confidence[at], groups=rows.task) for at in (0, 1)]


def equal_on_nih(frame: Any, patients: list, is_clustered: bool, random: np.random.Generator) -> list[Report]:
    """Draw patients. The two outputs are the scores for effusion and for atelectasis, and the coin is a patient's."""
    drawn = [patients[at] for at in random.integers(len(patients), size=len(patients))]
    rows, patient = frame.iloc[np.concatenate(drawn)], np.repeat(range(len(drawn)), list(map(len, drawn)))
    models = exchanged(rows.prob_Effusion, rows.prob_Atelectasis, (random.random(len(drawn)) < 0.5)[patient])
    options: dict[str, Any] = {"clusters": patient if is_clustered else None, "input_type": "probabilities"}
    return [evaluate(scores, rows.y_Effusion, rows[MEMBERS].to_numpy(), **options) for scores in models]


def time_a_million_rows(size: int = 10**6) -> None:
    logits, target, groups = random_rows(size)
    designs = {
        "4 groups": (groups, None),
        "8 overlapping groups": (torch.rand(size, 8) < 0.3, None),
        "4 groups, 250,000 clusters": (groups, torch.randint(size // 4, (size,))),
    }
    for name, (groups, clusters) in designs.items():
        of = partial(evaluate, target=target, groups=groups, clusters=clusters)
        new, baseline = of(logits + 0.3 * torch.randn_like(logits)), of(logits)
        report_ratio(
            f"compare 1M rows / evaluate one model: {name}", *race(partial(new.compare, baseline), partial(of, logits))
        )


def run(device: str) -> None:
    time_a_million_rows()
    start = f"false claims in {TRIALS} comparisons of equal models"
    frame = pandas.read_csv(real_data() / "waterbirds/predictions.csv")
    for size in (300, len(frame)):
        report(f"{start}: {size:,} Waterbirds", rate(partial(equal_on_waterbirds, frame, size)))
    paired, unpaired = (
        rate(partial(shifted_on_waterbirds, frame), test, 100) for test in (claims_a_difference, unpaired_test_rejects)
    )
    report("100 comparisons of Waterbirds' DRO with 0.1 added to its logit", f"found {paired}; unpaired {unpaired}")

    frame = pandas.read_csv(real_data() / "nih/predictions.csv")
    frame = pandas.get_dummies(frame, columns=["sex", "view"])
    frame = frame[["patient", "y_Effusion", "prob_Effusion", "prob_Atelectasis", *MEMBERS]]
    patients = list(frame.groupby("patient").indices.values())
    clustered, unclustered = (rate(partial(equal_on_nih, frame, patients, each), trials=200) for each in (True, False))
    report(
        "false claims in 200 comparisons of equal models: NIH patients", f"{clustered}; {unclustered} without clusters"
    )

    frame = pandas.read_csv(real_data() / "llm/answers.csv.gz")
    for size in (500, 3000):
        report(f"{start}: {size:,} answers", rate(partial(equal_language_models, frame, size)))
