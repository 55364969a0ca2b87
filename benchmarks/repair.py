"""The balanced head on real features: fitted on the validation rows, and measured on the test rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.measure import race, real_data, report, report_ratio
from lightning_selective import BalancedHead
from lightning_selective.functional import selective_curves
from lightning_selective.repair.balancing import FOLDS, PENALTIES

WEIGHTS = {"waterbirds": [3498, 184, 56, 1057], "adult": None}
SEEDS = range(3)


class Split(NamedTuple):
    features: Tensor
    preds: Tensor
    target: Tensor
    groups: Tensor


def load(name: str) -> tuple[Split, Split]:
    with np.load(real_data() / name / "features.npz") as file:
        stored = {key: torch.from_numpy(file[key]) for key in file}
    target = stored["y"].long()
    columns = (stored["features"].float(), stored["logits"].float(), target, 2 * target + stored["attribute"].long())
    is_test = stored["is_test"].bool()
    return Split(*(column[~is_test] for column in columns)), Split(*(column[is_test] for column in columns))


def measure(name: str, test: Split, preds: Tensor, confidence: Tensor | None = None) -> dict[str, float]:
    curves = selective_curves(
        preds, test.target, test.groups, 4, coverages=[1, 0.8], confidence=confidence, group_weights=WEIGHTS[name]
    )
    return {
        "worst": float(curves.worst_group_accuracy[0]),
        "average": float(curves.accuracy[0]),
        "worst at 80%": float(curves.worst_group_accuracy[1]),
        "its reference": float(curves.agnostic_accuracy[curves.worst_group, 1]),
        "average at 80%": float(curves.accuracy[1]),
        "least coverage": float(curves.group_coverage[:, 1].min()),
    }


def mean(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}


def outcomes(name: str) -> dict[str, dict[str, float]]:
    held_out, test = load(name)
    heads = [BalancedHead(seed=seed).fit(*held_out) for seed in SEEDS]
    blind = [BalancedHead(seed=seed).fit(*held_out[:3]) for seed in SEEDS]
    return {
        "as trained": measure(name, test, test.preds),
        "second opinion": mean([measure(name, test, test.preds, head.confidence(*test[:2])) for head in heads]),
        "refit": mean([measure(name, test, head(*test[:2])) for head in heads]),
        "second opinion with no groups": mean(
            [measure(name, test, test.preds, head.confidence(*test[:2])) for head in blind]
        ),
    }


def published_procedure(held_out: Split, seed: int) -> Callable[[Tensor], Tensor]:
    """Kirichenko et al. (2023): L1 fits on equal samples of each group, tuned on half the rows, and 20 averaged."""
    random, scaler = np.random.default_rng(seed), StandardScaler().fit(held_out.features)
    features, target, groups = scaler.transform(held_out.features), held_out.target.numpy(), held_out.groups.numpy()

    def fit(rows: np.ndarray, strength: float) -> LogisticRegression:
        size = np.bincount(groups[rows]).min()
        sample = np.concatenate([random.permutation(rows[groups[rows] == group])[:size] for group in range(4)])
        model = LogisticRegression(l1_ratio=1, C=strength, solver="liblinear", random_state=seed)
        return model.fit(features[sample], target[sample])

    first, second = np.array_split(random.permutation(len(target)), 2)

    def worst(strength: float) -> float:
        right = fit(first, strength).predict(features[second]) == target[second]
        return min(right[groups[second] == group].mean() for group in range(4))

    strength = max((1.0, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01), key=worst)
    fits = [fit(np.arange(len(target)), strength) for _ in range(20)]
    return lambda rows: torch.tensor(np.mean([each.decision_function(scaler.transform(rows)) for each in fits], 0))


def run(device: str) -> None:
    for name in WEIGHTS:
        held_out, test = load(name)
        published = mean([measure(name, test, published_procedure(held_out, seed)(test.features)) for seed in SEEDS])
        for use, figures in {**outcomes(name), "refit by the published procedure": published}.items():
            report(f"{name}, {use}", ", ".join(f"{key} {100 * value:.1f}" for key, value in figures.items()))
        rows = len(held_out.target)
        peer = LogisticRegressionCV(Cs=[1 / (penalty * rows) for penalty in PENALTIES], cv=FOLDS, max_iter=1000)
        standard = StandardScaler().fit_transform(held_out.features)
        times = race(partial(BalancedHead().fit, *held_out), partial(peer.fit, standard, held_out.target), rounds=3)
        report_ratio(f"{name}, time to fit / LogisticRegressionCV", *times)
