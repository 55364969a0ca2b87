"""ROC curves in units of mass, and their convex hulls."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression


class Roc(NamedTuple):
    """Rules "decide 1 when the score is above the threshold", from deciding nothing to deciding everything."""

    thresholds: np.ndarray
    false_positives: np.ndarray
    true_positives: np.ndarray

    def take(self, points: np.ndarray) -> "Roc":
        return Roc(*(column[points] for column in self))


def roc_curve(scores: np.ndarray, target: np.ndarray, weight: np.ndarray) -> Roc:
    order = np.argsort(scores)[::-1]
    scores, target, weight = scores[order], target[order], weight[order]
    last = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
    upper, lower = scores[last[:-1]], scores[last[1:]]
    middle = upper / 2 + lower / 2
    thresholds = np.concatenate([[np.inf], np.where(middle < upper, middle, lower), [-np.inf]])
    negatives, positives = (np.append(0.0, np.cumsum(weight * (target == label))[last]) for label in (0, 1))
    return Roc(thresholds, negatives, positives)


def hull_points(roc: Roc) -> np.ndarray:
    """The corners of the convex hull, in order around it: along the top, then back along the bottom.

    Isotonic regression of the positive share merges exactly those steps that lie inside the hull.
    """
    mass = roc.false_positives + roc.true_positives
    moving = np.flatnonzero(np.append(True, np.diff(mass) > 0))
    steps = np.diff(mass[moving])
    share = np.diff(roc.true_positives[moving]) / steps
    top, bottom = (isotonic_regression(share, weights=steps, increasing=rising).blocks for rising in (False, True))
    return moving[np.concatenate([top, bottom[-2:0:-1]])]
