"""How often the verdict, a certificate or a triage rule is wrong. Each should stay at or under 5%."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
from scipy.special import ndtr

from benchmarks import comparisons
from benchmarks.answers import compare_methods
from benchmarks.measure import real_data, report, two_class_rows
from lightning_selective import certify_threshold, evaluate, verdict
from lightning_selective.functional import selective_curves

NULL_DESIGNS: dict[str, dict[str, Any]] = {
    "4 equal groups": {"sizes": [500] * 4, "accuracy": [0.9, 0.8, 0.7, 0.6]},
    "Waterbirds sizes and weights": {
        "sizes": [2255, 2255, 642, 642],
        "accuracy": [0.99, 0.74, 0.49, 0.93],
        "weights": [3498, 184, 56, 1057],
    },
    "a tiny group, tied confidences": {"sizes": [1000, 300, 12], "accuracy": [0.9, 0.7, 0.5], "decimals": 0},
    "20 groups": {"sizes": [150] * 20, "accuracy": np.linspace(0.5, 0.95, 20)},
}


def false_alarm_rate(design: str, trials: int) -> float:
    """Groups differ in accuracy, but confidence depends on correctness alone."""
    settings, random, alarms = NULL_DESIGNS[design], np.random.default_rng(0), 0
    groups = np.repeat(np.arange(len(settings["sizes"])), settings["sizes"])
    for _ in range(trials):
        correct = random.random(len(groups)) < np.asarray(settings["accuracy"])[groups]
        confidence = torch.from_numpy(np.round(random.normal(correct * 1.0), settings.get("decimals", 9)))
        rows = *two_class_rows(correct), torch.from_numpy(groups), len(settings["sizes"])
        alarms += verdict(selective_curves(*rows, confidence=confidence, group_weights=settings.get("weights"))).alarm
    return alarms / trials


def alarms_over_a_run(runs: int, epochs: int = 30) -> tuple[float, float]:
    """The shares of runs with no disparity that ever alarm, and that ever have another status than "ok".

    Each epoch rescores the same 2,000 rows, whose margins drift a little from one epoch to the next.
    """
    random, groups, ever, firm = np.random.default_rng(0), torch.arange(2000) % 4, 0, 0
    for _ in range(runs):
        noise, alarms, statuses = random.normal(size=2000), [], set()
        for look in range(1, epochs + 1):
            noise = 0.8 * noise + 0.6 * random.normal(size=2000)
            report = evaluate(1 + noise, torch.ones(2000), groups).with_fields(look=look)
            alarms.append(report.verdict.alarm)
            statuses.add(report.verdict.status)
        ever += any(alarms)
        firm += statuses != {"ok"}
    return ever / runs, firm / runs


# Confidence is uniform on 1,000 levels. Each population gives two groups' chance of being right at each level.
TARGET, SHARES, LEVELS = 0.9, np.array([0.75, 0.25]), np.arange(1000) / 999
POPULATIONS = {
    "rising": np.stack([0.75 + 0.25 * LEVELS**0.5, 0.6 + 0.4 * LEVELS**0.4]),
    "confident errors at the top": np.stack(
        [np.full(1000, 0.97), np.select([LEVELS < 0.2, LEVELS > 0.97], [0.5, 0.3], 0.98)]
    ),
    "just under the target everywhere": np.stack([np.full(1000, 0.99), np.full(1000, 0.899)]),
}


class Certification(NamedTuple):
    certified: float
    wrong: float
    """The share of all trials that certified a threshold at which a group truly misses the target."""
    coverage: float
    """The mean true coverage of the certified thresholds."""
    best_coverage: float
    """With the population known."""


def certification(population: str, rows: int, trials: int) -> Certification:
    chance, random = POPULATIONS[population], np.random.default_rng(0)
    valid = (chance[:, ::-1].cumsum(1)[:, ::-1] / np.arange(1000, 0, -1) >= TARGET).all(0)
    lowest_kept = []
    for _ in range(trials):
        groups, level = random.choice(2, rows, p=SHARES), random.integers(1000, size=rows)
        correct = random.random(rows) < chance[groups, level]
        batch = *two_class_rows(correct), torch.from_numpy(groups)
        certificate = certify_threshold(*batch, 2, accuracy=TARGET, confidence=torch.from_numpy(level))
        if certificate.threshold is not None:
            lowest_kept.append(int(np.ceil(max(certificate.threshold, 0))))
    coverage = 1 - np.mean(lowest_kept) / 1000 if lowest_kept else 0.0
    best = 1 - valid.argmax() / 1000 if valid.any() else 0.0
    return Certification(len(lowest_kept) / trials, (~valid[lowest_kept]).sum() / trials, float(coverage), float(best))


def boundary_error_rate(rows: int, trials: int) -> float:
    """The hardest case: the surest rows pass their tests, and from 70% coverage the accuracy is a hair too low."""
    random, groups, wrong = np.random.default_rng(0), torch.zeros(rows, dtype=torch.long), 0
    error = 1 - TARGET + 1e-4
    for _ in range(trials):
        level = random.random(rows)
        chance_of_error = np.select([level < 0.3, level < 0.4], [error, 7 * error], 0.0)
        batch = two_class_rows(random.random(rows) >= chance_of_error)
        certificate = certify_threshold(*batch, groups, 1, accuracy=TARGET, confidence=torch.from_numpy(level))
        wrong += certificate.threshold is not None and certificate.threshold <= 0.3
    return wrong / trials


TRIAGE_LIMITS: list[dict[str, Any]] = [{"missed": 0.2, "false_alarms": 0.1}, {"missed": 0.1, "review": 0.3}]


def triage_error_rate(limits: dict[str, Any], rows: int, trials: int) -> float:
    """Two groups with normal scores, whose true rates at any threshold are known."""
    random, wrong, means = np.random.default_rng(0), 0, np.array([[-1.0, 1.5], [-0.7, 1.0]])
    for _ in range(trials):
        groups, target = random.choice(2, rows, p=SHARES), (random.random(rows) < 0.3).astype(int)
        rule = evaluate(random.normal(means[groups, target]), target, groups).triage(**limits)
        below_low, below_high = (ndtr(2 * cut - means) for cut in rule.cuts)
        true = {
            "missed": below_low[:, 1].max(),
            "false_alarms": 1 - below_high[:, 0].min(),
            "review": SHARES @ (below_high - below_low) @ [0.7, 0.3],
        }
        wrong += rule.certified and any(true[name] > limit for name, limit in limits.items())
    return wrong / trials


def review_budget_error_rate(trials: int, rows: int = 4000, budget: float = 0.3) -> float:
    chance, random, wrong = POPULATIONS["rising"], np.random.default_rng(0), 0
    for _ in range(trials):
        groups, level = random.choice(2, rows, p=SHARES), random.integers(1000, size=rows)
        correct = random.random(rows) < chance[groups, level]
        report = evaluate(*two_class_rows(correct), groups, confidence=level)
        if (certificate := report.certify(review=budget)).threshold is not None:
            lowest = int(np.ceil(max(certificate.threshold, 0)))
            wrong += lowest / 1000 > budget or chance[:, lowest:].mean(1).min() < certificate.accuracy
    return wrong / trials


def nih_triage(frame: Any, finding: str, clusters: Any) -> Any:
    columns = frame[f"prob_{finding}"], frame[f"y_{finding}"], frame[["sex", "view"]]
    return evaluate(*columns, clusters=clusters, input_type="probabilities").triage(**TRIAGE_LIMITS[0])


def nih_error_rate(frame: Any, finding: str, trials: int) -> float:
    """The file is the population, and each trial draws as many patients from it, with replacement."""
    random, patients, wrong = np.random.default_rng(0), list(frame.groupby("patient").indices.values()), 0
    chance, is_positive = frame[f"prob_{finding}"], frame[f"y_{finding}"] == 1
    for _ in range(trials):
        drawn = [patients[at] for at in random.integers(len(patients), size=len(patients))]
        rule = nih_triage(
            frame.iloc[np.concatenate(drawn)], finding, np.repeat(range(len(drawn)), list(map(len, drawn)))
        )
        missed = max((chance < rule.low)[is_positive].groupby(frame[key]).mean().max() for key in ("sex", "view"))
        alarms = max((chance > rule.high)[~is_positive].groupby(frame[key]).mean().max() for key in ("sex", "view"))
        wrong += missed > 0.2 or alarms > 0.1
    return wrong / trials


def at_the_limit(rule: Any, true_rates: Any) -> Any:
    """The rule with each group's promise moved to its true rate, where a false "broken" is most likely."""
    return replace(rule, promises=tuple(each | {"limit": true_rates[each["group"]]} for each in rule.promises))


def false_broken_rate(trials: int, rows: int = 4000) -> float:
    chance, random, names = POPULATIONS["rising"], np.random.default_rng(0), np.array(["a", "b"])

    def draw() -> Any:
        groups, level = random.choice(2, rows, p=SHARES), random.integers(1000, size=rows)
        return evaluate(*two_class_rows(random.random(rows) < chance[groups, level]), names[groups], confidence=level)

    rule = draw().certify(accuracy=TARGET)
    errors = 1 - chance[:, int(np.ceil(max(rule.threshold, 0))) :].mean(1)
    rule = at_the_limit(rule, dict(zip(names, errors, strict=True)))
    return float(np.mean([bool(draw().check(rule).broken) for _ in range(trials)]))


def effusions(frame: Any, clusters: Any = None) -> Any:
    columns = frame.prob_Effusion, frame.y_Effusion, frame.sex
    return evaluate(*columns, clusters=clusters, input_type="probabilities", decision_threshold=0.12)


def nih_false_broken_rates(frame: Any, trials: int, size: int = 2000) -> np.ndarray:
    """With clusters and without. The file is the population, and each trial draws ``size`` patients from it."""
    population = effusions(frame, frame.patient)
    rule = population.certify(accuracy=0.85)
    rule = at_the_limit(rule, 1 - population.to_frame(threshold=rule.threshold).accuracy)
    random, patients, broken = np.random.default_rng(0), list(frame.groupby("patient").indices.values()), []
    for _ in range(trials):
        drawn = [patients[at] for at in random.integers(len(patients), size=size)]
        rows, clusters = frame.iloc[np.concatenate(drawn)], np.repeat(range(size), list(map(len, drawn)))
        checks = effusions(rows, clusters).check(rule), effusions(rows).check(replace(rule, is_clustered=False))
        broken.append([bool(each.broken) for each in checks])
    return np.mean(broken, 0)


def broken_by_view(frame: Any, view: str, trials: int, is_clustered: bool) -> float:
    """How often 200 X-rays of one view break a certificate for 85% that half of the PA patients gave."""

    def report_of(rows: Any) -> Any:
        return effusions(rows, rows.patient if is_clustered else None)

    rule = report_of(frame[(frame.view == "PA") & (frame.patient % 2 == 0)]).certify(accuracy=0.85)
    new = frame[(frame.view == view) & (frame.patient % 2 == 1)]
    draws = (new.sample(200, random_state=seed) for seed in range(trials))
    return float(np.mean([bool(report_of(rows).check(rule).broken) for rows in draws]))


def check_shipped_rules() -> None:
    report("2,000 checks of 4,000 rows at the limit", f"falsely broken {false_broken_rate(2000):.1%}")
    frame = pandas.read_csv(real_data() / "nih/predictions.csv")
    clustered, plain = nih_false_broken_rates(frame, 400)
    report("400 checks of NIH patients at the limit", f"falsely broken {clustered:.1%}; without clusters {plain:.1%}")
    for view in ("AP", "PA"):
        clustered, plain = (broken_by_view(frame, view, 400, is_clustered) for is_clustered in (True, False))
        found = f"broken {clustered:.1%}; without clusters {plain:.1%}"
        report(f"400 checks on 200 {view} rows of effusions certified at 85% on PA", found)


def run(device: str) -> None:
    for design in NULL_DESIGNS:
        report(f"false alarms in 2,000 data sets: {design}", f"{false_alarm_rate(design, 2000):.1%}")
    ever, firm = alarms_over_a_run(400)
    report("400 runs of 30 epochs with no disparity", f"{ever:.1%} ever alarm, {firm:.1%} ever leave ok")
    for population in POPULATIONS:
        for rows in (4000, 40_000):
            result = certification(population, rows, 1000)
            report(
                f"1,000 certifications of {rows:,} rows: {population}",
                f"certified {result.certified:.1%}, wrongly {result.wrong:.1%}, "
                f"coverage {result.coverage:.1%} of a possible {result.best_coverage:.1%}",
            )
    for rows in (200, 500, 1000, 4000):
        wrong = boundary_error_rate(rows, 4000)
        report(f"4,000 certifications of {rows:,} rows at the boundary", f"wrong {wrong:.1%}")
    for limits in TRIAGE_LIMITS:  # the bound is nearly tight, so it takes many trials to tell the rate from 5%
        report(f"10,000 triage rules of 4,000 rows: {limits}", f"wrong {triage_error_rate(limits, 4000, 10_000):.1%}")
    report("1,000 certifications of 4,000 rows with review=0.3", f"wrong {review_budget_error_rate(1000):.1%}")
    compare_methods()
    frame = pandas.read_csv(real_data() / "nih/predictions.csv")
    for finding in ("Effusion", "Cardiomegaly", "Pneumothorax", "Hernia"):
        review, wrong = nih_triage(frame, finding, frame.patient).review, nih_error_rate(frame, finding, 200)
        report(f"triage of NIH's {finding}", f"{review:.1%} to review; wrong in {wrong:.1%} of 200 draws of patients")
    comparisons.run(device)
    check_shipped_rules()
