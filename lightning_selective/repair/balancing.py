"""Tuning the balanced head by cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.repair.cells import MIN_ROWS, Cells
from lightning_selective.repair.logistic import Regression

FOLDS = 4
PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_REWEIGHTINGS, _REWEIGHTING_STEP = 6, 3.0


class Tuned(NamedTuple):
    weight: Tensor
    bias: Tensor
    out_of_fold: Tensor
    """``[N, K]``: each row's logits from the fit that did not see it."""


def bytes_needed(width: int, classes: int) -> tuple[int, int]:
    """What a fit takes whatever its rows, mostly for L-BFGS's history, and what it takes for each row."""
    return 4 * 28 * FOLDS * classes * (width + 1), 4 * (4 * width + 4 * FOLDS * classes)


def deal_folds(cells: Cells, rows: int, clusters: Tensor | None, seed: int) -> Tensor:
    """Each row's fold. A cluster stays together, and each cell is spread evenly, the rarest first."""
    unit = torch.arange(rows) if clusters is None else clusters.cpu().unique(return_inverse=True)[1]
    rarity = cells.sizes.cpu().argsort(stable=True).argsort()
    unit_kind = unit.new_zeros(int(unit.max()) + 1)
    unit_kind.scatter_reduce_(0, unit[cells.row.cpu()], rarity[cells.cell.cpu()], "amin", include_self=False)
    shuffled = torch.randperm(len(unit_kind), generator=torch.Generator().manual_seed(seed))
    order = shuffled[unit_kind[shuffled].argsort(stable=True)]
    return (order.argsort() % FOLDS)[unit]


def tune(features: Tensor, target: Tensor, classes: int, cells: Cells, fold: Tensor) -> Tuned:
    """Choose the penalty, then lean towards the cells that are worst out of fold, then fit on all the rows."""
    regression = Regression(features, target, classes)
    sizes, rows = cells.sizes, torch.arange(len(target), device=target.device)
    seen = (fold != torch.arange(FOLDS, device=fold.device)[:, None]).to(features.dtype)

    def fit(seen: Tensor, shares: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        weights = seen * cells.spread(shares / cells.total(seen).clamp_min(1), len(rows))
        return regression.fit(weights / weights.sum(1, keepdim=True), penalty, start)

    def out_of_fold(coefficients: Tensor) -> Tensor:
        return regression.logits(coefficients)[fold, :, rows]

    start = (sizes / MIN_ROWS).clamp_max(1)  # a few rows must not weigh as much as a whole cell
    shares, coefficients, trials = start, None, []
    for penalty in PENALTIES:
        coefficients = fit(seen, shares, penalty, coefficients)
        losses = torch.nn.functional.cross_entropy(out_of_fold(coefficients), target, reduction="none")
        trials.append((float((start * cells.total(losses) / sizes).sum()), penalty, coefficients))
    _, penalty, coefficients = min(trials, key=lambda trial: trial[0])

    for _ in range(_REWEIGHTINGS):
        accuracy = cells.total(out_of_fold(coefficients).argmax(1) == target) / sizes
        error = (accuracy * (1 - accuracy) / sizes).sqrt()
        behind = (accuracy[cells.is_judged].mean() - accuracy) * cells.is_judged
        # Chasing differences within one standard error would fit the noise of the small cells.
        behind = behind.sign() * (behind.abs() - error).clamp_min(0)
        if not behind.any():
            break
        shares = shares * (_REWEIGHTING_STEP * behind).exp()
        coefficients = fit(seen, shares, penalty, coefficients)

    final = fit(torch.ones_like(seen[:1]), shares, penalty, coefficients.mean(0, keepdim=True))
    return Tuned(*regression.as_layer(final[0]), out_of_fold(coefficients))


class Score(NamedTuple):
    lowest: float
    """The lowest cell's accuracy on its kept rows."""
    error: float
    """Its standard error."""
    average: float


def score(right: Tensor, kept: Tensor, cells: Cells, rows_per_observation: Tensor, mass: Tensor) -> Score:
    rows = cells.total(kept).clamp_min(1)
    lowest, cell = (cells.total(kept & right) / rows).masked_fill(~cells.is_judged, 2).min(0)
    observations = rows[cell] / rows_per_observation[cell]
    smoothed = (lowest * observations + 1) / (observations + 2)  # so that 0% and 100% have an error too
    error = (smoothed * (1 - smoothed) / (observations + 2)).sqrt()
    return Score(float(lowest), float(error), float((mass * (kept & right)).sum() / (mass * kept).sum()))
