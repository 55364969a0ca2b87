"""Exact one-sided tests on the sample counts of a curve, many at once.

Every argument is an integer array whose last axis is (wrong, correct). The other axes broadcast.
"""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

_CHUNK = 2**16  # probabilities computed at once, to stay in the processor's cache


def _hypergeometric(population: ndarray, marked: ndarray, drawn: ndarray, low: ndarray, high: ndarray) -> tuple:
    """Return ``[values, tests]``: the values of "marked samples among those drawn", and their probabilities.

    SciPy's ``hypergeom`` takes several times as long on 400 to 50,000 samples.
    """
    values = low + np.arange((high - low).max() + 1)[:, None]
    step = values[:-1]
    # Each probability follows from the one before. Past a test's last value the ratio is 0 or negative.
    ratio = (marked - step) * (drawn - step) / ((step + 1) * (population - marked - drawn + 1 + step))
    chance = np.ones_like(values)
    np.cumprod(np.maximum(ratio, 0), axis=0, out=chance[1:])
    return values, chance / chance.sum(0)


def _distributions(population: ndarray, marked: ndarray, drawn: ndarray) -> Iterator[tuple]:
    """Yield a chunk of similar tests, then a `_hypergeometric` for each draw. Arguments are ``[draws, tests]``."""
    # Tails that are far too small to matter are left out.
    size = population.clip(min=1)
    mean = drawn * marked / size
    reach = 10 * np.sqrt(mean * (1 - marked / size) * (1 - drawn / size)) + 30
    low = np.floor(np.maximum(drawn + marked - population, mean - reach).clip(min=0))
    high = np.floor(np.minimum(np.minimum(marked, drawn), mean + reach))
    draws = np.stack([population, marked, drawn, low, high], 1)
    levels = np.ceil(4 * np.log2((high - low).max(0) + 1))
    for level in np.unique(levels):
        similar = np.flatnonzero(levels == level)
        per_chunk = int(_CHUNK / 2 ** (level / 4)) + 1
        for tests in np.split(similar, range(per_chunk, len(similar), per_chunk)):
            yield tests, *(_hypergeometric(*draw.take(tests, 1)) for draw in draws)


def below_reference_p(group: ArrayLike, group_kept: ArrayLike, pooled: ArrayLike, pooled_kept: ArrayLike) -> ndarray:
    """Return the chance of a group accuracy this low if confidence were independent of the group, given correctness.

    Under that hypothesis the group's kept wrong samples and kept correct samples are independent hypergeometric draws
    from the pooled ones.
    """
    counts = np.array(np.broadcast_arrays(group, group_kept, pooled, pooled_kept), np.int64)
    marked, (wrong, correct), population, drawn = counts.reshape(4, -1, 2).swapaxes(1, 2)
    p_values = np.ones(len(wrong))
    for tests, (wrong_values, wrong_chance), (correct_values, chance) in _distributions(population, marked, drawn):
        # For each number of wrong samples, find the most correct ones that give an accuracy this low.
        most_correct = wrong_values.astype(np.int64) * correct[tests] // wrong[tests].clip(min=1)
        position = most_correct - correct_values[0].astype(np.int64)
        at_most = np.take_along_axis(chance.cumsum(0), position.clip(0, len(chance) - 1), 0)
        p_values[tests] = (wrong_chance * at_most * ((position >= 0) & (wrong_values > 0))).sum(0)
    return np.where(wrong > 0, p_values, 1.0).reshape(counts.shape[1:-1])


def change_p(before: ArrayLike, after: ArrayLike) -> ndarray:
    """Return Fisher's exact p-values that accuracy (rose, fell) when the samples ``before`` shrank to ``after``."""
    counts = np.array(np.broadcast_arrays(before, after), np.int64)
    flat = counts.reshape(2, 1, -1, 2)
    (population, drawn), (marked, correct) = flat.sum(3), flat[..., 1]
    p_values = np.ones((2, correct.size))
    for tests, (values, chance) in _distributions(population, marked, drawn):
        p_values[0, tests] = (chance * (values >= correct[:, tests])).sum(0)
        p_values[1, tests] = (chance * (values <= correct[:, tests])).sum(0)
    return p_values.T.reshape(counts.shape[1:])


def deflate(before: ndarray, after: ndarray, effect: ndarray) -> tuple[ndarray, ndarray]:
    """Return the counts of independent samples that say as much as these clustered ones (Rao and Scott, 1992)."""
    kept = np.rint(after / effect).astype(np.int64)
    dropped = np.rint((before - after) / effect).astype(np.int64)
    return kept + dropped, kept
