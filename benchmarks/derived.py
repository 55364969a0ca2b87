"""DerivedClassifier against fairlearn's ThresholdOptimizer, on 1,000,000 scores in 4 groups."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from benchmarks.measure import duration, random_rows, report, seconds
from lightning_selective import DerivedClassifier

CONSTRAINTS = {
    "demographic_parity": "demographic_parity",
    "equal_opportunity": "true_positive_rate_parity",
    "equalized_odds": "equalized_odds",
}


class Scorer(BaseEstimator):
    """Hands fairlearn scores that already exist."""

    def fit(self, *_: Any) -> "Scorer":
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0]


def run(device: str) -> None:
    from fairlearn.postprocessing import ThresholdOptimizer

    logits, target, groups = random_rows(10**6)
    scores = (logits[:, 1] - logits[:, 0] + target * groups / 2).double()
    features, sensitive = scores[:, None].numpy(), groups.numpy()
    for ours, theirs in CONSTRAINTS.items():
        rule, peer = (
            DerivedClassifier(ours),
            ThresholdOptimizer(estimator=Scorer(), constraints=theirs, prefit=True, predict_method="predict"),
        )
        time = seconds(partial(rule.fit, scores, target, groups))
        peer_time = seconds(partial(peer.fit, features, target.numpy(), sensitive_features=sensitive))
        peer_cost = np.abs(target.numpy() - peer._pmf_predict(features, sensitive_features=sensitive)[:, 1]).mean()
        report(
            ours,
            f"{peer_time / time:.0f} × faster  ({duration(time)} / {duration(peer_time)}), "
            f"cost {rule.expected_cost:.6f} / {peer_cost:.6f}",
        )
