"""Exact one-sided tests on the row counts of a curve."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln


def _hypergeometric(population: int, marked: int, drawn: int) -> tuple[np.ndarray, np.ndarray]:
    """The values of "marked rows among those drawn" and their chances, leaving out tails far too small to matter."""
    share = marked / max(population, 1)
    mean = drawn * share
    reach = 10 * math.sqrt(mean * (1 - share) * (1 - drawn / max(population, 1))) + 30
    low = max(0, drawn + marked - population, int(mean - reach))
    values = np.arange(low, min(marked, drawn, int(mean + reach)) + 1)
    others = population - marked - drawn + values
    log_chance = -(
        gammaln(values + 1) + gammaln(marked - values + 1) + gammaln(drawn - values + 1) + gammaln(others + 1)
    )
    chance = np.exp(log_chance - log_chance.max())
    return values, chance / chance.sum()


def below_reference_p(
    group: Sequence[int], group_kept: Sequence[int], pooled: Sequence[int], pooled_kept: Sequence[int]
) -> float:
    """The chance of a group accuracy this low if confidence were independent of the group, given correctness.

    Each argument is (wrong rows, correct rows). Under that hypothesis the group's kept wrong rows and kept correct
    rows are independent hypergeometric draws from the pooled ones.
    """
    seen_wrong, seen_correct = group_kept
    if seen_wrong == 0:
        return 1.0
    wrong, wrong_chance = _hypergeometric(pooled[0], group[0], pooled_kept[0])
    correct, correct_chance = _hypergeometric(pooled[1], group[1], pooled_kept[1])
    at_most = np.concatenate([[0.0], correct_chance.cumsum()])
    as_low = at_most[np.searchsorted(correct, wrong * seen_correct // seen_wrong, side="right")]
    return float((wrong_chance * as_low)[wrong > 0].sum())


def change_p(before: Sequence[int], after: Sequence[int]) -> tuple[float, float]:
    """Fisher's exact p-values that accuracy rose, and that it fell, when the rows ``before`` shrank to ``after``."""
    correct, chance = _hypergeometric(sum(before), before[1], sum(after))
    return float(chance[correct >= after[1]].sum()), float(chance[correct <= after[1]].sum())
