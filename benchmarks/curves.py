"""Curves and updates against torch and the peers."""

from functools import partial

import torch
from torchmetrics.classification import BinaryFairness, MulticlassAccuracy

from benchmarks.measure import duration, race, random_rows, report, report_ratio, seconds
from lightning_selective import SelectiveCurve
from lightning_selective.functional import selective_curves, softmax_response


def against_fairlearn(device: str) -> None:
    from fairlearn.metrics import MetricFrame
    from sklearn.metrics import accuracy_score

    batch = random_rows(133_782, device=device)
    logits, target, groups = (column.cpu().numpy() for column in batch)
    confidence, thresholds = (
        softmax_response(batch[0]).cpu().numpy(),
        selective_curves(*batch, 4).thresholds[10::20].tolist(),
    )

    def ten_frames() -> None:
        for threshold in thresholds:
            kept = confidence >= threshold
            MetricFrame(
                metrics=accuracy_score,
                y_true=target[kept],
                y_pred=logits[kept].argmax(1),
                sensitive_features=groups[kept],
            )

    (ours,), theirs = race(partial(selective_curves, *batch, 4)), 20 * seconds(ten_frames)
    report(
        "133,782 rows against 200 fairlearn MetricFrames (10 timed, scaled)",
        f"{theirs / ours:,.0f} × faster  ({duration(ours)} / {duration(theirs)})",
    )


def against_torch_uncertainty(device: str) -> None:
    from torch_uncertainty.metrics.classification import AURC

    logits, target, groups = random_rows(10**6, device=device)

    def pooled_and_per_group() -> None:
        chances = logits.softmax(1)
        for rows in (groups >= 0, *(groups == group for group in range(4))):
            metric = AURC().to(device)
            metric.update(chances[rows], target[rows])
            metric.compute()

    times = race(pooled_and_per_group, torch.randn(10**6, device=device).sort, rounds=3)
    report_ratio("  torch-uncertainty's AURC, pooled and per group, 1,000,000 rows / sort", *times)


def run(device: str) -> None:
    for rows, classes, weights in ((10**6, 2, None), (10**6, 2, [4, 3, 2, 1]), (10**6, 10, None), (10**7, 2, None)):
        work = partial(selective_curves, *random_rows(rows, classes, device=device), 4, group_weights=weights)
        what = f"selective_curves, {rows:,} rows, {classes} classes{', weighted' * bool(weights)} / torch.sort"
        report_ratio(what, *race(work, torch.randn(rows, device=device).sort, rounds=7 if rows == 10**6 else 3))
    for peer in (against_torch_uncertainty, against_fairlearn):
        try:
            peer(device)
        except ImportError as error:
            report(peer.__name__.replace("_", " "), f'not run: {error.name} is missing (pip install ".[bench]")')

    for classes in (2, 10, 1000):
        logits, target, groups = random_rows(256, classes, device=device)
        works = [
            partial(SelectiveCurve(4, exact=exact).to(device).update, logits, target, groups) for exact in (True, False)
        ]
        names = ["update", "update with exact=False"]
        if classes == 2:
            works.append(partial(BinaryFairness(4).to(device).update, logits[:, 1], target, groups))
            names.append("  BinaryFairness.update")
        baseline, *times = race(
            partial(MulticlassAccuracy(classes).to(device).update, logits, target), *works, calls=256
        )
        for name, time in zip(names, times, strict=True):
            report_ratio(f"{name}, batch 256, {classes} classes / MulticlassAccuracy.update", time, baseline)
