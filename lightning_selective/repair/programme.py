"""The linear programme behind a derived classifier: one mixture of hull corners per group."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from lightning_selective.repair.roc import Roc

EQUALIZED_RATES = {
    "none": (),
    "demographic_parity": ("selection_rate",),
    "equal_opportunity": ("tpr",),
    "equalized_odds": ("tpr", "fpr"),
}


def cost(roc: Roc, cost_fp: float, cost_fn: float) -> np.ndarray:
    return cost_fp * roc.false_positives + cost_fn * (roc.true_positives.max() - roc.true_positives)


def rate(roc: Roc, name: str) -> np.ndarray | None:
    """None where the group has nothing to divide by. Such a group is then free of that constraint."""
    mass = {"tpr": roc.true_positives, "fpr": roc.false_positives}.get(name, roc.true_positives + roc.false_positives)
    return mass / mass.max() if mass.max() > 0 else None


def best_mixtures(
    hulls: list[Roc], constraint: str, cost_fp: float, cost_fn: float, tolerance: float
) -> list[np.ndarray]:
    """The chance of each corner, per group. Each equalized rate must lie in one window that is ``tolerance`` wide."""
    names, sizes = EQUALIZED_RATES[constraint], [len(hull.thresholds) for hull in hulls]
    costs = np.concatenate([cost(hull, cost_fp, cost_fn) for hull in hulls])
    # The variables are the corners' chances, then the lower end of each window.
    windows = []
    for column, name in enumerate(names):
        rates = [rate(hull, name) for hull in hulls]
        rows = sparse.block_diag(
            [np.zeros((1, n)) if r is None else r[None] for r, n in zip(rates, sizes, strict=True)]
        )
        lower_end = np.tile(-np.eye(len(names))[column], (len(hulls), 1))
        windows.append(sparse.hstack([rows, lower_end], format="csr")[[r is not None for r in rates]])
    window = sparse.vstack(windows) if windows else sparse.csr_matrix((0, len(costs)))
    sums = sparse.hstack(
        [sparse.block_diag([np.ones((1, size)) for size in sizes]), np.zeros((len(hulls), len(names)))]
    )
    solution = linprog(
        np.append(
            costs * 1e4 / max(costs.max(), 1e-300), np.zeros(len(names))
        ),  # scaled clear of the solver's tolerance
        A_ub=sparse.vstack([window, -window]),
        b_ub=np.repeat([tolerance, 0.0], window.shape[0]),
        A_eq=sums,
        b_eq=np.ones(len(hulls)),
        method="highs-ds",
    )
    if not solution.success:
        raise RuntimeError(f"The solver found no rule: {solution.message}")
    mixtures = np.split(np.where(solution.x > 1e-12, solution.x, 0)[: len(costs)], np.cumsum(sizes)[:-1])
    return [mixture / mixture.sum() for mixture in mixtures]
