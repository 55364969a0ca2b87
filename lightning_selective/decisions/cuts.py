"""Where a threshold may lie: how far a sample lets it go, and how to keep it clear of every score."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from lightning_selective.decisions.evidence import cluster_sizes

NOISE = 1e-6  # softmax responses this close count as tied, as another type or runtime may swap them


class Size(NamedTuple):
    """How much a sample of rows says."""

    rows: int
    effective: float
    """The independent observations that they make at worst, when all the rows of a cluster are alike."""

    @classmethod
    def of(cls, rows: int, clusters: np.ndarray | None) -> "Size":
        if clusters is None or not rows:
            return cls(rows, rows)
        return cls(rows, rows**2 / int(np.square(cluster_sizes(clusters)).sum()))

    def safe_rank(self, share: float, level: float) -> int:
        """The largest ``k`` such that at most ``share`` of the population lies below the ``k``-th lowest row.

        That fails with a chance of at most ``level``. It is 0 if even the lowest row will not do.

        Examples:
            >>> [Size(rows, rows).safe_rank(0.2, 0.025) for rows in (16, 17, 100)]  # 0.8¹⁷ is just under 0.025
            [0, 1, 12]
        """
        observations = math.floor(self.effective)
        if not observations:
            return 0
        rank = int(stats.binom.ppf(level, observations, share))
        rank += int(stats.binom.cdf(rank, observations, share) <= level)
        return math.floor(rank * self.rows / self.effective)


def cuts_above(scores: Tensor, pivots: Tensor, noise: float = NOISE) -> tuple[Tensor, Tensor]:
    """For each pivot, a threshold halfway between the sorted ``scores`` that tie with it and the next one up.

    Returns the thresholds, and how many scores lie below each. Where that is all of them, there is no threshold.
    """
    pivots = torch.where(pivots.isfinite(), pivots + noise * pivots.abs().clamp_min(1), pivots)
    lower = torch.searchsorted(scores, pivots, right=True)
    below, above = scores[(lower - 1).clamp_min(0)], scores[lower.clamp_max(len(scores) - 1)]
    halfway = torch.where(above.isfinite(), below / 2 + above / 2, below + below.abs() + 1)
    halfway = torch.where(below.isfinite(), halfway, (above - above.abs() - 1).nan_to_num(0.0))
    return torch.where(halfway > below, halfway, above), lower
