"""The two references of Jones et al. (2021), in closed form.

Both keep as much correct and wrong mass as the real classifier, and spread it differently over the groups.
Arguments are ``total [G, 2]`` and ``kept [G, 2, T]`` (wrong and correct rows), and ``mass [G]`` (of one row).
"""

import torch
from torch import Tensor


def agnostic_accuracy(total: Tensor, share: Tensor) -> Tensor:
    """``[G, T]``: every group keeps the same ``share [2, T]`` of its wrong rows, and of its correct rows."""
    wrong, correct = (total.unsqueeze(2) * share.nan_to_num(0.0)).unbind(1)
    return correct / (correct + wrong)


def _levelled_odds(give: Tensor, hold: Tensor, budget: Tensor) -> Tensor:
    """For each budget, the least ``r ≥ 0`` with ``Σ_g max(0, give_g − r·hold_g) ≤ budget``.

    The sum is the largest of its prefix sums over the groups by falling ``give / hold``, so ``r`` must satisfy one
    linear inequality per prefix.
    """
    order = (give / hold).nan_to_num(0.0, posinf=torch.inf).argsort(descending=True)
    given, held = give[order].cumsum(0).unsqueeze(1), hold[order].cumsum(0).unsqueeze(1)
    excess = given - budget
    # Where `held` is 0, rounding must not decide between 0 and infinity.
    settled = excess <= 16 * torch.finfo(give.dtype).eps * given
    return (excess / held).masked_fill(settled, 0.0).amax(0).masked_fill(budget == 0, torch.inf)


def robin_hood_accuracy(total: Tensor, kept: Tensor, mass: Tensor, accuracy: Tensor) -> Tensor:
    """``[G, T]``: dropped wrong rows come from the currently worst group, dropped correct rows from the best."""
    wrong, correct = (total * mass[:, None]).unbind(1)
    dropped_wrong, dropped_correct = ((total.unsqueeze(2) - kept) * mass[:, None, None]).sum(0)
    floor = 1 / (1 + _levelled_odds(wrong, correct, dropped_wrong))
    ceiling = 1 - 1 / (1 + _levelled_odds(correct, wrong, dropped_correct))
    start = (total[:, 1] / total.sum(1)).unsqueeze(1)
    return start.maximum(floor.minimum(accuracy)).minimum(ceiling.maximum(accuracy))
