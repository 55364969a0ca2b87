"""Fits the balanced head: a logistic regression that weighs each cell equally, tuned by cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_selective.functional.clusters import effective_sample_sizes
from lightning_selective.functional.rows import with_ungrouped

MIN_ROWS = 10
FOLDS = 4
PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_REWEIGHTINGS = 6
_REWEIGHTING_STEP = 3.0


class Cells(NamedTuple):
    """The cells that a head balances. A cell is a pair of a group and a true class.

    They are stored as a list of (row, cell) pairs, because a row may be in several cells.
    """

    row: Tensor
    cell: Tensor
    sizes: Tensor
    pooled: int
    """How many cells were too small, and were pooled within their class."""

    @classmethod
    def of(cls, members: Tensor, target: Tensor) -> "Cells":
        """Find the cells from boolean ``[N, G]`` membership. The rows in no group form cells too."""
        row, group = with_ungrouped(members).cpu().nonzero().unbind(1)
        rows, pool = len(target), members.shape[1] + 1
        first_of_class = target.cpu()[row] * (pool + 1)
        _, pair, sizes = (first_of_class + group).unique(return_inverse=True, return_counts=True)
        group[sizes[pair] < MIN_ROWS] = pool
        distinct = ((first_of_class + group) * rows + row).unique()  # a row may be in two cells that were pooled
        _, cell, counts = (distinct // rows).unique(return_inverse=True, return_counts=True)
        columns = (column.to(target.device) for column in (distinct % rows, cell, counts.float()))
        return cls(*columns, int((sizes < MIN_ROWS).sum()))  # type: ignore[call-arg, arg-type]

    @property
    def is_judged(self) -> Tensor:
        """A pooled cell may still be too small for its accuracy to say anything."""
        return self.sizes >= MIN_ROWS

    def total(self, values: Tensor) -> Tensor:
        """``[..., C]``: the sum of ``[..., N]`` values over each cell's rows."""
        sums = self.sizes.new_zeros((*values.shape[:-1], len(self.sizes)))
        return sums.index_add_(-1, self.cell, values.float().index_select(-1, self.row))


class Regression:
    """Weighted L2 logistic regression, for several weightings of the same rows at once.

    It works on the principal axes of the standardised features, where a few steps suffice whatever the penalty.
    """

    def __init__(self, features: Tensor, target: Tensor, classes: int) -> None:
        self._mean, spread = features.mean(0), features.std(0)
        # A unit that hardly ever fires would otherwise turn a new row's ordinary value into a huge one.
        self._spread = spread.clamp_min(0.1 * spread.square().mean().sqrt() + 1e-30)
        standard = (features - self._mean) / self._spread
        is_wide = standard.shape[1] > standard.shape[0]
        products = standard @ standard.T if is_wide else standard.T @ standard
        squares, axes = (part.to(features.device) for part in torch.linalg.eigh(products.cpu()))
        real = squares > 1e-6 * squares[-1]
        squares, axes = squares[real], axes[:, real]
        if is_wide:
            self._axes, rotated = standard.T @ (axes / squares.sqrt()), axes * squares.sqrt()
        else:
            self._axes, rotated = axes, standard @ axes
        # The last column is the bias, which has no penalty.
        self._inputs = F.pad(rotated, (0, 1), value=1.0).T.contiguous()
        self._variance = self._inputs.square().mean(1)
        self._penalised = F.pad(torch.ones_like(squares), (0, 1))
        self._truth = F.one_hot(target, classes).T.float().contiguous()

    def fit(self, row_weights: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        """``[F, K, axes]`` coefficients, for the ``[F, N]`` weightings. Each weighting sums to 1."""
        shape = (len(row_weights), len(self._truth), len(self._inputs))
        scale = (0.1 * self._variance + penalty * self._penalised).rsqrt()

        point = self._inputs.new_zeros(shape) if start is None else start / scale

        def objective() -> Tensor:
            coefficients = point * scale
            log_chances = self.logits(coefficients).log_softmax(1)
            loss = -((log_chances * self._truth).sum(1) * row_weights).sum()
            errors = log_chances.exp_().sub_(self._truth).mul_(row_weights[:, None])
            pull = penalty * self._penalised * coefficients
            point.grad = ((errors.flatten(0, 1) @ self._inputs.T).view(shape) + pull) * scale
            return loss + (pull * coefficients).sum() / 2

        optimizer = torch.optim.LBFGS(
            [point], max_iter=200, tolerance_change=1e-5, history_size=10, line_search_fn="strong_wolfe"
        )
        optimizer.step(objective)
        return point * scale

    def logits(self, coefficients: Tensor) -> Tensor:
        """``[F, K, N]``."""
        return (coefficients.flatten(0, 1) @ self._inputs).unflatten(0, coefficients.shape[:2])

    def as_layer(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias on the features as they were given, from ``[K, axes]`` coefficients."""
        weight = coefficients[:, :-1] @ self._axes.T / self._spread
        return weight, coefficients[:, -1] - weight @ self._mean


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


def tune(features: Tensor, target: Tensor, classes: int, cells: Cells, fold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the penalty, then lean towards the cells that are worst out of fold, then fit on all the rows.

    Returns the weight, the bias, and each row's ``[N, K]`` logits from the fit that did not see it.
    """
    regression = Regression(features, target, classes)
    sizes, rows = cells.sizes, torch.arange(len(target), device=target.device)
    seen = (fold != torch.arange(FOLDS, device=fold.device)[:, None]).float()

    def fit(seen: Tensor, shares: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        per_row = shares / cells.total(seen).clamp_min(1)
        weights = seen * torch.zeros_like(seen).index_add_(1, cells.row, per_row[:, cells.cell])
        return regression.fit(weights / weights.sum(1, keepdim=True), penalty, start)

    def out_of_fold(coefficients: Tensor) -> Tensor:
        return regression.logits(coefficients)[fold, :, rows]

    start = (sizes / MIN_ROWS).clamp_max(1)  # a few rows must not weigh as much as a whole cell
    shares, coefficients, trials = start, None, []
    for penalty in PENALTIES:
        coefficients = fit(seen, shares, penalty, coefficients)
        losses = F.cross_entropy(out_of_fold(coefficients), target, reduction="none")
        trials.append((float((start * cells.total(losses) / sizes).sum()), penalty, coefficients))
    _, penalty, coefficients = min(trials, key=lambda trial: trial[0])

    for _ in range(_REWEIGHTINGS):
        accuracy = cells.total(out_of_fold(coefficients).argmax(1) == target) / sizes
        error = (accuracy * (1 - accuracy) / sizes).sqrt()
        behind = (accuracy[cells.is_judged].mean() - accuracy) * cells.is_judged
        # Chasing differences within one standard error would fit the noise of the small cells.
        behind = behind - behind.clamp(-error, error)
        if not behind.any():
            break
        shares = shares * (_REWEIGHTING_STEP * behind).exp()
        coefficients = fit(seen, shares, penalty, coefficients)

    final = fit(torch.ones_like(seen[:1]), shares, penalty, coefficients.mean(0, keepdim=True))
    return *regression.as_layer(final[0]), out_of_fold(coefficients)


def lowest_accuracy(right: Tensor, kept: Tensor, cells: Cells, clusters: Tensor | None) -> tuple[float, float]:
    """The accuracy of the lowest cell on its ``kept`` rows, and its standard error."""
    rows = cells.total(kept).clamp_min(1)
    lowest, cell = (cells.total(kept & right) / rows).masked_fill(~cells.is_judged, 2).min(0)
    observations = float(rows[cell])
    if clusters is not None:
        own = clusters[cells.row[cells.cell == cell]].cpu().numpy()
        observations *= float(effective_sample_sizes(own)[-1]) / len(own)
    smoothed = (float(lowest) * observations + 1) / (observations + 2)  # so that 0% and 100% have an error too
    return float(lowest), (smoothed * (1 - smoothed) / (observations + 2)) ** 0.5
