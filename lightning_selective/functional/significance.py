"""Exact one-sided tests on the row counts of a curve, many at once.

Every argument is an integer array whose last axis is (wrong rows, correct rows). The other axes broadcast.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

_CHUNK = 2**16  # chances computed at once, to stay in the processor's cache


def _support(population: np.ndarray, marked: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and most "marked rows among those drawn", leaving out tails far too small to matter."""
    share = marked / np.maximum(population, 1)
    mean = drawn * share
    reach = 10 * np.sqrt(mean * (1 - share) * (1 - drawn / np.maximum(population, 1))) + 30
    low = np.maximum(np.maximum(0, drawn + marked - population), (mean - reach).astype(np.int64))
    return low, np.minimum(np.minimum(marked, drawn), (mean + reach).astype(np.int64))


def _hypergeometric(population: np.ndarray, marked: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``[values, tests]``: the values of "marked rows among those drawn", and their chances."""
    low, high = _support(population, marked, drawn)
    values = low + np.arange((high - low).max() + 1.0)[:, None]
    step = values[:-1]
    # Each chance follows from the one before. Past a test's last value the ratio is 0 or negative.
    ratio = (marked - step) * (drawn - step) / ((step + 1) * (population - marked - drawn + 1 + step))
    chance = np.ones_like(values)
    np.cumprod(np.maximum(ratio, 0), axis=0, out=chance[1:])
    return values, chance / chance.sum(0)


def _in_chunks(test: Callable[..., np.ndarray], width: Callable[..., np.ndarray], *pairs: ArrayLike) -> np.ndarray:
    """Run ``test`` on the cases of like ``width`` together. It takes each count as a flat array."""
    arrays = np.broadcast_arrays(*(np.asarray(pair, dtype=np.int64) for pair in pairs))
    counts = np.concatenate([array.reshape(-1, 2).T for array in arrays])
    level = np.ceil(4 * np.log2(width(*counts) + 1)).astype(np.int64)
    found = np.ones((counts.shape[1], 2))
    for value in np.unique(level).tolist():
        cases = np.flatnonzero(level == value)
        for chunk in np.array_split(cases, min(len(cases), 1 + int(len(cases) * 2 ** (value / 4)) // _CHUNK)):
            found[chunk] = test(*counts[:, chunk])
    return found.reshape(arrays[0].shape)


def _width(population: np.ndarray, marked: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    low, high = _support(population, marked, drawn)
    return high - low


def below_reference_p(group: ArrayLike, group_kept: ArrayLike, pooled: ArrayLike, pooled_kept: ArrayLike) -> np.ndarray:
    """The chance of a group accuracy this low if confidence were independent of the group, given correctness.

    Under that hypothesis the group's kept wrong rows and kept correct rows are independent hypergeometric draws from
    the pooled ones.
    """

    def width(w0: np.ndarray, c0: np.ndarray, _: np.ndarray, __: np.ndarray, *pool: np.ndarray) -> np.ndarray:
        return np.maximum(_width(pool[0], w0, pool[2]), _width(pool[1], c0, pool[3]))

    def test(w0: np.ndarray, c0: np.ndarray, w: np.ndarray, c: np.ndarray, *pool: np.ndarray) -> np.ndarray:
        wrong, wrong_chance = _hypergeometric(pool[0], w0, pool[2])
        correct, correct_chance = _hypergeometric(pool[1], c0, pool[3])
        at_most = np.concatenate([np.zeros((1, len(w))), correct_chance.cumsum(0)])
        most_correct = wrong.astype(np.int64) * c // np.maximum(w, 1)
        position = (most_correct - correct[0].astype(np.int64) + 1).clip(0, len(correct))
        as_low = wrong_chance * np.take_along_axis(at_most, position, 0) * (wrong > 0)
        return np.where(w > 0, as_low.sum(0), 1.0)[:, None]

    return _in_chunks(test, width, group, group_kept, pooled, pooled_kept)[..., 0]


def change_p(before: ArrayLike, after: ArrayLike) -> np.ndarray:
    """Fisher's exact p-values that accuracy (rose, fell) when the rows ``before`` shrank to ``after``."""

    def width(w0: np.ndarray, c0: np.ndarray, w: np.ndarray, c: np.ndarray) -> np.ndarray:
        return _width(w0 + c0, c0, w + c)

    def test(w0: np.ndarray, c0: np.ndarray, w: np.ndarray, c: np.ndarray) -> np.ndarray:
        correct, chance = _hypergeometric(w0 + c0, c0, w + c)
        return np.stack([(chance * (correct >= c)).sum(0), (chance * (correct <= c)).sum(0)], 1)

    return _in_chunks(test, width, before, after)


def deflate(before: np.ndarray, after: np.ndarray, effect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The counts of independent rows that say as much as these clustered ones (Rao and Scott, 1992)."""
    kept = np.rint(after / effect).astype(np.int64)
    dropped = np.rint((before - after) / effect).astype(np.int64)
    return kept + dropped, kept
