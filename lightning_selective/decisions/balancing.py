"""Tuning the balanced head by cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.decisions.logistic import Regression

FOLDS = 4
PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_REWEIGHTINGS, _REWEIGHTING_STEP = 6, 3.0


class Tuned(NamedTuple):
    weight: Tensor
    bias: Tensor
    out_of_fold: Tensor
    """``[N, K]``: each row's logits from the fit that did not see it."""


def deal_folds(members: Tensor, target: Tensor, clusters: Tensor | None, seed: int) -> Tensor:
    """Each row's fold. A cluster stays together, and each group and class is spread evenly, the rarest first."""
    members, target = members.cpu(), target.cpu()
    unit = torch.arange(len(target)) if clusters is None else clusters.cpu().unique(return_inverse=True)[1]
    rarity = members.sum(0).argsort(stable=True).argsort()
    kind = torch.where(members, rarity, len(rarity)).amin(1) * (int(target.max()) + 1) + target
    unit_kind = kind.new_zeros(int(unit.max()) + 1).scatter_reduce(0, unit, kind, "amin", include_self=False)
    shuffled = torch.randperm(len(unit_kind), generator=torch.Generator().manual_seed(seed))
    order = shuffled[unit_kind[shuffled].argsort(stable=True)]
    return (order.argsort() % FOLDS)[unit]


def tune(features: Tensor, target: Tensor, classes: int, members: Tensor, fold: Tensor) -> Tuned:
    """Choose the penalty, then lean towards the groups that are worst out of fold, then fit on all the rows."""
    regression, members = Regression(features, target, classes), members.to(features.dtype)
    sizes, rows = members.sum(0), torch.arange(len(target), device=target.device)
    seen = (fold != torch.arange(FOLDS, device=fold.device)[:, None]).to(features.dtype)

    def fit(seen: Tensor, shares: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        weights = seen * ((shares / (seen @ members).clamp_min(1)) @ members.T)
        return regression.fit(weights / weights.sum(1, keepdim=True), penalty, start)

    def out_of_fold(coefficients: Tensor) -> Tensor:
        return regression.logits(coefficients)[fold, :, rows]

    shares, coefficients, trials = torch.ones_like(sizes), None, []
    for penalty in PENALTIES:
        coefficients = fit(seen, shares, penalty, coefficients)
        losses = torch.nn.functional.cross_entropy(out_of_fold(coefficients), target, reduction="none")
        trials.append((float((losses @ members / sizes).mean()), penalty, coefficients))
    _, penalty, coefficients = min(trials, key=lambda trial: trial[0])

    for _ in range(_REWEIGHTINGS):
        accuracy = (out_of_fold(coefficients).argmax(1) == target).to(features.dtype) @ members / sizes
        error = (accuracy * (1 - accuracy) / sizes).sqrt()
        behind = accuracy.mean() - accuracy
        # Chasing differences within one standard error would fit the noise of the small groups.
        behind = behind.sign() * (behind.abs() - error).clamp_min(0)
        if not behind.any():
            break
        shares = shares * (_REWEIGHTING_STEP * behind).exp()
        coefficients = fit(seen, shares, penalty, coefficients)

    final = fit(torch.ones_like(seen[:1]), shares, penalty, coefficients.mean(0, keepdim=True))
    return Tuned(*regression.as_layer(final[0]), out_of_fold(coefficients))
