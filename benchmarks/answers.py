"""How many rows a certificate answers on real data, beside Bonferroni's correction and MAPIE."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
from scipy import special, stats

from benchmarks.measure import real_data, report
from lightning_selective import evaluate

DELTA = 0.05

# Each method takes the logits, targets and groups of a sample, and the accuracy to promise. It returns a threshold on
# the size of the logit, which is infinite if it certifies nothing.
Method = Callable[[np.ndarray, np.ndarray, np.ndarray, float], float]


def ours(logits: np.ndarray, target: np.ndarray, groups: np.ndarray, accuracy: float) -> float:
    certificate = evaluate(logits, target, groups).certify(accuracy=accuracy, delta=DELTA)
    if certificate.threshold is None:
        return np.inf
    return 2 * certificate.threshold  # the softmax response is half the size of the logit


def bonferroni(logits: np.ndarray, target: np.ndarray, groups: np.ndarray, accuracy: float) -> float:
    """Exact binomial tests at √N / 2 even coverages, each with an equal share of ``DELTA``."""
    confidence, correct = np.abs(logits), (logits > 0) == target
    steps = round(np.sqrt(len(logits)) / 2)
    for threshold in [0.0, *np.quantile(confidence, np.arange(1, steps) / steps, method="lower")]:
        kept = confidence > threshold
        rows = np.bincount(groups[kept], minlength=4)
        right = np.bincount(groups[kept & correct], minlength=4)
        if stats.binom.sf(right - 1, rows, accuracy).max() <= DELTA / steps:
            return threshold
    return np.inf


def mapie(logits: np.ndarray, target: np.ndarray, groups: np.ndarray, accuracy: float) -> float:
    """MAPIE's Learn then Test with Holm's correction, one risk for each group, and as many thresholds as ours.

    They stop at a top probability of 0.9. Its default ones go on to where a group has no row, and it then often
    certifies nothing.
    """
    from mapie.risk_control import BinaryClassificationController, BinaryRisk

    def accuracy_of(group: int) -> Any:
        return BinaryRisk(lambda correct, kept: correct == 1, lambda _, kept: (kept == 1) & (groups == group), True)

    def chance_of_keeping(logits: np.ndarray) -> np.ndarray:
        lead = 2 * special.expit(np.abs(logits)) - 1  # of the top probability over the other
        return np.stack([1 - lead, lead], axis=1)

    risks = [accuracy_of(group) for group in range(4)]
    thresholds = np.linspace(0, 0.8, round(np.sqrt(len(logits)) / 2))
    controller = BinaryClassificationController(
        chance_of_keeping, risks, [accuracy] * 4, 1 - DELTA, list_predict_params=thresholds
    )
    controller.calibrate(logits, ((logits > 0) == target).astype(int))
    if not len(controller.valid_predict_params):
        return np.inf
    return float(special.logit((1 + np.min(controller.valid_predict_params)) / 2))


def on_waterbirds(method: Method, rows: int, accuracy: float, draws: int) -> tuple[float, float]:
    """The mean true coverage, and the share of draws whose promise is false. The file stands for the population."""
    frame = pandas.read_csv(real_data() / "waterbirds/predictions.csv")
    logits, target = frame.dro_logit.to_numpy(), frame.y.to_numpy()
    groups = 2 * target + frame.place.to_numpy()
    correct = pandas.Series((logits > 0) == target)
    random, coverages, wrong = np.random.default_rng(0), [], 0
    for _ in range(draws):
        drawn = random.integers(len(frame), size=rows)
        kept = np.abs(logits) >= method(logits[drawn], target[drawn], groups[drawn], accuracy)
        coverages.append(kept.mean())
        wrong += correct[kept].groupby(groups[kept]).mean().min() < accuracy
    return float(np.mean(coverages)), wrong / draws


def compare_methods(draws: int = 300) -> None:
    for rows, accuracy in ((5794, 0.85), (1000, 0.8)):
        for name, method in (("certify", ours), ("Bonferroni", bonferroni), ("MAPIE", mapie)):
            coverage, wrong = on_waterbirds(method, rows, accuracy, draws)
            what = f"{draws} draws of {rows:,} Waterbirds rows at {accuracy:.0%}: {name}"
            report(what, f"answers {coverage:.1%}, wrong in {wrong:.1%}")
