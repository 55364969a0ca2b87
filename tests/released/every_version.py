"""Objects that every release can pickle. Run with a release on the path, this adds that release's fixture."""

import gzip
import pickle
from pathlib import Path

import torch

import lightning_selective as ls

GENERATOR = torch.Generator().manual_seed(0)
TARGET, GROUPS = torch.randint(2, (2, 200), generator=GENERATOR)
LOGITS = 2 * (2 * TARGET - 1) + 2 * torch.randn(200, generator=GENERATOR)
ROWS = (LOGITS, TARGET, GROUPS)


def objects():
    """Unlike those of the other fixtures, these metrics hold their last result."""
    curves = ls.functional.selective_curves(*ROWS, 2, coverages=[1.0, 0.5])
    found = {
        "curves": curves,
        "verdict": ls.verdict(curves),
        "rates": ls.functional.group_rates(*ROWS, 2),
        "areas": ls.functional.risk_coverage_areas(*ROWS, 2),
        "certificate": ls.certify_threshold(*ROWS, 2, accuracy=0.6),
        "refused": ls.certify_threshold(*ROWS, 2, accuracy=0.999),
        "derived": ls.DerivedClassifier("equalized_odds").fit(*ROWS),
        "dro": ls.GroupDRO(2, step_size=0.1, rebalance=True),
        "sampler": ls.GroupBalancedSampler(GROUPS, seed=1),
        "metric/curve": ls.SelectiveCurve(2, coverages=[1.0, 0.5]),
        "metric/binned": ls.WorstGroupAccuracy(2, exact=False),
        "metric/area": ls.RiskCoverageArea(2),
        "metric/fairness": ls.GroupFairness(2),
    }
    found["dro"](LOGITS.abs(), GROUPS)
    for name, metric in found.items():
        if name.startswith("metric/"):
            metric(*ROWS)
            metric.compute()
    if hasattr(ls, "SelectiveMonitor"):
        found["monitor"] = ls.SelectiveMonitor(2)
        found["monitor"].update(*ROWS)
        found["monitor"].compute()
    return found


def use(name, item):
    if name.startswith("metric/"):
        last = item.compute()
        item.update(*(column[:50] for column in ROWS))
        return [last, item.compute()]
    if name == "monitor":
        return item.compute().scalars()
    if name == "derived":
        return item.predict_proba(LOGITS, GROUPS)
    if name == "dro":
        return [item(LOGITS.abs(), GROUPS), item.weights]
    if name == "sampler":
        return list(item)
    return item


if __name__ == "__main__":
    from released.plain import plain

    pickles = {name: pickle.dumps(item) for name, item in objects().items()}
    fixture = {name: (each, plain(use(name, pickle.loads(each)))) for name, each in pickles.items()}
    path = Path(__file__).parent / f"fixtures/used_objects_{ls.__version__}.pickle.gz"
    path.write_bytes(gzip.compress(pickle.dumps(fixture)))
