"""Fits the balanced head: a logistic regression that weighs each cell equally, tuned by cross-validation.

Only the regression itself runs on the features' device. Everything else here is on the CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_selective.functional.clusters import effective_sample_sizes
from lightning_selective.functional.rows import NO_CLUSTER, with_ungrouped

MIN_ROWS = 10
FOLDS = 4
PENALTIES = (10.0, 1.0, 0.1, 0.01, 0.001)
_REWEIGHTINGS = 6
_REWEIGHTING_STEP = 3.0


def cell_sizes(members: Tensor, target: Tensor, mass: Tensor) -> Tensor:
    """``[N, G + 1]``: the total ``mass`` of each cell that a row is in, and infinity for those that it is not in.

    ``members`` is boolean ``[N, G]``. The rows in no group form cells too, in the last column.
    """
    members = with_ungrouped(members)
    totals = mass.new_zeros(int(target.max()) + 1, members.shape[1]).index_add_(0, target, members * mass[:, None])
    return totals[target].where(members, torch.inf)


class Cells:
    """The cells that a head balances. A cell is a pair of a group and a true class, and a row may be in several.

    Attributes:
        row: With ``cell``, the list of all (row, cell) pairs.
        sizes: The number of rows in each cell.
        is_pooled: Which rows are in a cell under `MIN_ROWS`. Within each class, such cells are pooled into one.
        is_judged: Which cells are large enough for their accuracy to say anything. A pool may still be too small.
        cluster: Each row's cluster, numbered from 0. A row without a cluster is a cluster of its own.
    """

    def __init__(self, members: Tensor, target: Tensor, clusters: Tensor | None) -> None:
        sizes = cell_sizes(members, target, torch.ones(len(target)))
        self.is_pooled = sizes.amin(1) < MIN_ROWS
        members = torch.column_stack([sizes.isfinite() & (sizes >= MIN_ROWS), self.is_pooled])
        self.row, group = members.nonzero().T
        pairs = target[self.row] * members.shape[1] + group
        _, self.cell, self.sizes = pairs.unique(return_inverse=True, return_counts=True)
        self.is_judged = self.sizes >= MIN_ROWS

        ids = NO_CLUSTER + torch.arange(len(target))
        if clusters is not None:
            clusters = clusters.cpu().long()
            ids = ids.where(clusters == NO_CLUSTER, clusters)
        self.cluster = ids.unique(return_inverse=True)[1]

    def total(self, values: Tensor) -> Tensor:
        """``[..., C]``: the sum of ``[..., N]`` values over each cell's rows."""
        values = values.float().index_select(-1, self.row)
        return values.new_zeros(*values.shape[:-1], len(self.sizes)).index_add_(-1, self.cell, values)

    def deal_folds(self, seed: int) -> Tensor:
        """Return each row's fold. A cluster stays together, and each cell is spread evenly, the rarest first."""
        count = int(self.cluster.max()) + 1
        if count < FOLDS:
            raise ValueError(f"`clusters` has too few clusters to cross-validate: it takes {FOLDS}.")
        rank = self.sizes.argsort(stable=True).argsort()
        rarest = rank.new_full([count], len(rank)).scatter_reduce_(0, self.cluster[self.row], rank[self.cell], "amin")
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
        order = shuffled[rarest[shuffled].argsort(stable=True)]
        return order.argsort()[self.cluster] % FOLDS

    def lowest_accuracy(self, is_right: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        """Return the accuracy of the lowest cell on its kept rows, and its standard error."""
        kept = self.total(is_kept).clamp_min(1)
        lowest, cell = (self.total(is_kept & is_right) / kept).where(self.is_judged, 2).min(0)
        clusters = self.cluster[self.row[self.cell == cell]].numpy()
        observations = kept[cell] * effective_sample_sizes(clusters)[-1] / len(clusters)
        smoothed = (lowest * observations + 1) / (observations + 2)  # so that 0% and 100% have an error too
        return lowest, (smoothed * (1 - smoothed) / (observations + 2)).sqrt()


class Regression:
    """Weighted L2 logistic regression, for several weightings of the same rows at once.

    It works on the principal axes of the standardised features, where a few steps suffice whatever the penalty.
    """

    def __init__(self, features: Tensor, target: Tensor, classes: int) -> None:
        self._mean = features.mean(0)
        centred = features - self._mean
        spread = centred.square().mean(0).sqrt()
        # A unit that hardly ever fires would otherwise turn a new row's ordinary value into a huge one.
        self._spread = spread.clamp_min(0.1 * spread.square().mean().sqrt() + 1e-30)
        self._axes, rotated = _principal_axes(centred.div_(self._spread))
        self._inputs = F.pad(rotated, (0, 1), value=1.0).T.contiguous()  # the last axis is for the bias
        self._variance = self._inputs.square().mean(1)
        self._truth = F.one_hot(target, classes).T.to(features).contiguous()

    def fit(self, row_weights: Tensor, penalty: float, start: Tensor) -> Tensor:
        """Return ``[F, K, axes]`` coefficients for the ``[F, N]`` weightings, each of which sums to 1."""
        inputs, truth = self._inputs, self._truth
        row_weights = row_weights.to(inputs)[:, None]
        penalties = inputs.new_full([len(inputs)], penalty)
        penalties[-1] = 0
        # L-BFGS moves `point`, in whose units the loss has about the same curvature along every axis.
        scale = (0.1 * self._variance + penalties).rsqrt()
        point = inputs.new_zeros(len(row_weights), len(truth), len(inputs)) + start / scale

        def objective() -> Tensor:
            coefficients = point * scale
            log_chances = (coefficients @ inputs).log_softmax(1)
            loss = -(log_chances * truth).mul_(row_weights).sum()
            errors = log_chances.exp_().sub_(truth).mul_(row_weights)
            pull = penalties * coefficients
            point.grad = (errors @ inputs.T + pull) * scale
            return loss + (pull * coefficients).sum() / 2

        optimizer = torch.optim.LBFGS(
            [point], max_iter=200, tolerance_change=1e-5, history_size=10, line_search_fn="strong_wolfe"
        )
        optimizer.step(objective)
        return point * scale

    def out_of_fold(self, coefficients: Tensor, fold: Tensor) -> Tensor:
        """``[N, K]``: each row's logits under the coefficients of its own fold."""
        return (coefficients @ self._inputs).cpu()[fold, :, torch.arange(len(fold))]

    def as_layer(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and bias on the features as they were given, from ``[K, axes]`` coefficients."""
        weight = coefficients[:, :-1] @ self._axes.T / self._spread
        return weight, coefficients[:, -1] - weight @ self._mean


def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``[D, axes]`` directions in which centred rows vary, and the rows' coordinates along them.

    This is several times faster than an SVD, as it decomposes only the smaller of the two Gram matrices.
    """
    is_wide = rows.shape[1] > len(rows)
    products = rows @ rows.T if is_wide else rows.T @ rows
    squares, vectors = (part.to(rows) for part in torch.linalg.eigh(products.cpu()))
    varies = squares > 1e-6 * squares[-1]
    lengths, vectors = squares[varies].sqrt(), vectors[:, varies]
    if is_wide:
        return rows.T @ (vectors / lengths), vectors * lengths
    return vectors, rows @ vectors


def bytes_needed(width: int, classes: int) -> tuple[int, int]:
    """Return what a fit takes whatever its rows, mostly for L-BFGS's history, and what it takes for each row."""
    return 112 * FOLDS * classes * (width + 1), 16 * (width + FOLDS * classes)


def tune(features: Tensor, target: Tensor, classes: int, cells: Cells, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the penalty, then lean towards the cells that are worst out of fold, then fit on all the rows.

    Returns the weight, the bias, and each row's ``[N, K]`` logits from the fit that did not see it.
    """
    fold = cells.deal_folds(seed)
    regression = Regression(features, target, classes)
    is_trained_on = fold != torch.arange(FOLDS)[:, None]
    shares = (cells.sizes / MIN_ROWS).clamp_max(1)  # a few rows must not weigh as much as a whole cell

    def row_weights(is_used: Tensor) -> Tensor:
        """``[F, N]``: each cell's share, spread over those of its rows that are used."""
        per_row = shares / cells.total(is_used).clamp_min(1)
        weights = is_used * per_row.new_zeros(is_used.shape).index_add_(1, cells.row, per_row[:, cells.cell])
        return F.normalize(weights, p=1)

    trials = []
    coefficients = features.new_zeros(())
    for penalty in PENALTIES:
        coefficients = regression.fit(row_weights(is_trained_on), penalty, coefficients)
        logits = regression.out_of_fold(coefficients, fold)
        losses = cells.total(F.cross_entropy(logits, target, reduction="none")) / cells.sizes
        trials.append((float((shares * losses).sum()), penalty, coefficients, logits))
    _, penalty, coefficients, logits = min(trials)

    for _ in range(_REWEIGHTINGS):
        accuracy = cells.total(logits.argmax(1) == target) / cells.sizes
        error = (accuracy * (1 - accuracy) / cells.sizes).sqrt()
        behind = (accuracy[cells.is_judged].mean() - accuracy) * cells.is_judged
        behind -= behind.clamp(-error, error)  # chasing a gap within one standard error would fit the noise
        if not behind.any():
            break
        shares *= (_REWEIGHTING_STEP * behind).exp()
        coefficients = regression.fit(row_weights(is_trained_on), penalty, coefficients)
        logits = regression.out_of_fold(coefficients, fold)

    (final,) = regression.fit(row_weights(torch.ones_like(fold)[None]), penalty, coefficients.mean(0))
    return *regression.as_layer(final), logits
