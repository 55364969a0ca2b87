"""Several labels, overlapping groups and clusters: a whole report on 1,000,000 rows."""

from functools import partial

import numpy as np
import torch
from fairlearn.metrics import MetricFrame, true_negative_rate, true_positive_rate
from sklearn.metrics import accuracy_score

from benchmarks.measure import duration, race, report, report_ratio, seconds
from lightning_selective import Groups, evaluate
from lightning_selective.metrics.predictions import Predictions

ROWS = 1_000_000


def whole_report(rows: Predictions) -> None:
    flags = [key for key in rows.groups if key != "patient"]
    names = [f"label {column}" for column in range(rows.preds.shape[1])]
    evaluate(rows.preds, rows.target, Groups(flags=flags, cluster="patient"), table=rows.groups, labels=names)


def random_rows(rows: int, labels: int, groups: int, device: str) -> Predictions:
    logits = torch.randn(rows, labels, device=device)
    columns: dict = {f"flag {flag}": torch.rand(rows, device=device) < 0.2 for flag in range(groups)}
    columns["patient"] = torch.randint(rows // 4, (rows,), device=device)
    return Predictions(logits, logits.sigmoid().bernoulli(), columns)


def triage_against_certify() -> None:
    logits = 3 * torch.randn(200_000)
    held_out = evaluate(logits, logits.sigmoid().bernoulli(), torch.randint(1000, logits.shape))
    triage = partial(held_out.triage, missed=0.2, false_alarms=0.2)
    times = race(triage, partial(held_out.certify, accuracy=0.7), rounds=3)
    report_ratio("Triage of 200,000 rows in 1,000 groups, against certify", *times)


def run(device: str) -> None:
    triage_against_certify()
    sizes = [(ROWS, 14, 16), (ROWS // 2, 14, 16), (ROWS, 7, 16), (ROWS, 14, 8)]
    whole, *halves = race(*(partial(whole_report, random_rows(*size, device)) for size in sizes), rounds=1)
    report("14 labels and 16 overlapping groups with clusters, 200 coverages", duration(whole))
    for what, half in zip(("rows", "labels", "groups"), halves, strict=True):
        report(f"  against half the {what} (2 is linear)", f"{whole / half:.2f} ×")

    rows = random_rows(ROWS, 1, 16, "cpu")
    row, group = np.nonzero(torch.stack(list(rows.groups.values())[:16], 1).numpy())  # a row for each membership
    metrics = {"accuracy": accuracy_score, "sensitivity": true_positive_rate, "specificity": true_negative_rate}
    target, decision = rows.target[row, 0].numpy(), (rows.preds[row, 0] > 0).numpy().astype(float)
    one = seconds(lambda: MetricFrame(metrics=metrics, y_true=target, y_pred=decision, sensitive_features=group))
    report(
        "fairlearn's MetricFrame, timed on one label at one coverage, times 14",
        f"{14 * one / whole:.1f} × our time for all 200 coverages  ({duration(one)} a label)",
    )
