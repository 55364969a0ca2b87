"""The runs and rows behind the fixtures of version 0.1."""

import torch
from toys import Model, data, loader, trainer, watch

import lightning_selective as ls


def logged_values():
    rows = loader(*data(400))
    model, fitted = Model(), trainer(watch(dro=ls.GroupDRO(4), group_weights=[4, 3, 2, 1]))
    fitted.fit(model, rows, rows)
    logged = dict(fitted.callback_metrics)
    logged |= fitted.test(model, rows, verbose=False)[0]
    return {key: round(float(value), 6) for key, value in logged.items()}


def metrics():
    """Fresh metrics by name, and the rows whose state is stored for each."""
    x, y, g = data(60, classes=3)
    binary = (x[:, 0], (y == 0).long(), g)
    return {
        "exact": (ls.SelectiveCurve(4, coverages=[1.0, 0.8, 0.5]), binary),
        "float64": (ls.ReferenceGap(4, ignore_index=2), (x[:, :3].double(), y, g)),
        "binned": (ls.SelectiveCurve(4, coverages=[1.0, 0.8, 0.5], exact=False), binary),
        "fairness": (ls.GroupFairness(4), (x[:, :3], y, g)),
        "probabilities": (ls.WorstGroupAccuracy(4, input_type="probabilities"), (torch.sigmoid(x[:, 0]), *binary[1:])),
    }
