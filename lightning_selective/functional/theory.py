"""Closed forms from Jones et al. (2021): what margins imply for selective accuracy, and the two references.

Both references keep as much correct and wrong mass as the real classifier, and spread it differently over the groups.
The first axis of their counts is (wrong rows, correct rows).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_selective.functional.options import check_float
from lightning_selective.functional.tensors import widen

Cdf = Callable[[Tensor], Tensor]


def accuracy_from_margins(cdf: Cdf, thresholds: Tensor) -> Tensor:
    """``A(τ) = (1 − F(τ)) / (1 − F(τ) + F(−τ))`` for a continuous margin distribution with CDF ``F``.

    ``cdf`` is called in float64. The result is NaN where nothing is kept.

    Examples:
        >>> uniform = lambda margin: ((margin + 1) / 4).clamp(0, 1)  # on [-1, 3]
        >>> accuracy_from_margins(uniform, torch.tensor([0.0, 1.0]))
        tensor([0.7500, 1.0000], dtype=torch.float64)
    """
    thresholds = widen(torch.as_tensor(thresholds))
    if (thresholds < 0).any():
        raise ValueError("`thresholds` must not be negative: they apply to the size of the margin.")
    correct, wrong = 1 - torch.as_tensor(cdf(thresholds)), torch.as_tensor(cdf(-thresholds))
    return correct / (correct + wrong)


def is_left_log_concave(cdf: Cdf, mean: float, *, low: float, steps: int = 1000) -> bool:
    """Whether ``log F`` is concave from ``low`` up to the ``mean``, judged on an even grid of ``steps`` points.

    If it is, and the distribution is symmetric, accuracy rises everywhere when it starts at ½ or more, and falls
    everywhere otherwise.

    Examples:
        >>> is_left_log_concave(torch.special.ndtr, 0.0, low=-5.0)
        True
    """
    if not low < mean:
        raise ValueError(f"`low` must be below `mean`, got {low} and {mean}.")
    values = torch.as_tensor(cdf(torch.linspace(low, mean, steps, dtype=torch.float64)))
    # Below this, a CDF that was computed as 1 − x is mostly rounding error.
    logs = values[values > 1e-7].log()
    return bool((logs.diff(n=2) <= 1e-8).all()) if len(logs) > 2 else True


def can_match_reference(
    worst_accuracy: float, others_accuracy: float, worst_density: float, others_density: float
) -> bool | None:
    """The paper's necessary condition for the worst group to match the group-agnostic reference.

    It is ``f_others(0) / f_worst(0) ≤ (1 − A_others) / (1 − A_worst)``, with the accuracies ``A`` at full coverage and
    the margin densities ``f`` at 0. False rules a match out; True does not promise one. The result is None where the
    condition does not apply, which is outside ``½ < A_worst < A_others < 1``.

    Examples:
        >>> can_match_reference(0.6, 0.9, worst_density=0.2, others_density=0.1)
        False
    """
    worst_density = check_float("worst_density", worst_density, "[0, inf)")
    others_density = check_float("others_density", others_density, "[0, inf)")
    if not 0.5 < worst_accuracy < others_accuracy < 1:
        return None
    return bool(others_density * (1 - worst_accuracy) <= worst_density * (1 - others_accuracy))


def histogram_moments(edges: Tensor, counts: Tensor) -> Tensor:
    """Return the mean, standard deviation and skewness of each row of ``counts``, taking the bins' centres."""
    centres = (edges[1:] + edges[:-1]).double() / 2
    share = counts.double() / counts.sum(1, keepdim=True)
    mean = (share * centres).sum(1)
    deviation = centres - mean[:, None]
    std = (share * deviation**2).sum(1).sqrt()
    return torch.stack([mean, std, (share * deviation**3).sum(1) / std**3])


def agnostic_accuracy(total: Tensor, share: Tensor) -> Tensor:
    """Return the accuracies if each group keeps the same ``share`` of its ``total`` rows. The two broadcast."""
    wrong, correct = total * share.nan_to_num(0.0)
    return correct / (correct + wrong)


def _levelled_odds(give: Tensor, hold: Tensor, budget: Tensor) -> Tensor:
    """For each budget, return the least ``r ≥ 0`` with ``Σ_g max(0, give_g − r·hold_g) ≤ budget``.

    The sum is the largest of its prefix sums over the groups by falling ``give / hold``, so ``r`` must satisfy one
    linear inequality per prefix.
    """
    order = (give / hold).nan_to_num(0.0, posinf=torch.inf).argsort(descending=True)
    given, held = give[order].cumsum(0).unsqueeze(1), hold[order].cumsum(0).unsqueeze(1)
    excess = given - budget
    # Where `held` is 0, rounding must not decide between 0 and infinity.
    settled = excess <= 16 * torch.finfo(give.dtype).eps * given
    return (excess / held).masked_fill(settled, 0.0).amax(0).masked_fill(budget == 0, torch.inf)


def robin_hood_accuracy(kept: Tensor, mass: Tensor, accuracy: Tensor) -> Tensor:
    """Return the accuracies if wrong rows are dropped from the worst group, and correct rows from the best.

    Args:
        kept: ``[2, G, T]``, whose last point is full coverage.
        mass: ``[G]``, the weight of one row.
        accuracy: ``[G + 1, T]``, the real accuracy of each group and then the average. The result has this shape too.
    """
    wrong, correct = kept[..., -1] * mass
    dropped_wrong, dropped_correct = mass @ (kept[..., -1:] - kept)
    floor = 1 / (1 + _levelled_odds(wrong, correct, dropped_wrong))
    ceiling = 1 - 1 / (1 + _levelled_odds(correct, wrong, dropped_correct))
    start, average = accuracy[:, -1:], accuracy[-1]
    return start.maximum(floor.minimum(average)).minimum(ceiling.maximum(average))
