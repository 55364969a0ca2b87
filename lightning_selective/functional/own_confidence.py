"""Telling a user's own confidence from the score of one class, which is often given in its place."""

import math

from torch import Tensor

from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.rows import Rows, first_slot

_FEW_ROWS = 10
_ONE_CLASS = (
    "The confidence is higher for every row that is predicted as one class than for any row that is predicted as the "
    "other, so it looks like the probability or score of that class. A confidence must be high for a sure prediction "
    'of either class. Give the probability of class 1 as the scores, with input_type="probabilities" or '
    "--probabilities, or give the probability of the predicted class as the confidence."
)


def check_own_confidence(rows: Rows, num_groups: int) -> None:
    """Raise if, with two classes, a cut on the confidence gives the predicted class. This waits for the device."""
    is_counted = rows.cell < first_slot(num_groups)
    cell, confidence = rows.cell[is_counted], rows.confidence[is_counted]
    label = (cell >> 1) & 1 if rows.target is None else rows.target[is_counted]
    is_predicted_one = label == cell & 1  # the lowest bit says whether the row is right
    ones, zeros = confidence[is_predicted_one], confidence[~is_predicted_one]
    if _is_score_of(ones, zeros) or _is_score_of(zeros, ones):
        raise BadValuesError(_ONE_CLASS)


def _is_score_of(upper: Tensor, lower: Tensor) -> bool:
    """Whether the confidences of one class lie above those of the other, in a way that chance does not explain."""
    if not len(upper) or not len(lower) or upper.min() < lower.max():
        return False
    above, below = int((upper > lower.max()).sum()), int((lower < upper.min()).sum())  # rounding ties some at the cut
    if 2 * above <= len(upper) or 2 * below <= len(lower):
        return False
    orders = math.comb(above + below, min(above, below, _FEW_ROWS))  # at most one in so many orders parts them so
    is_probability = lower.min() >= 0 and upper.max() <= 1
    middle = 0.5 if is_probability else 0
    if lower.max() <= middle <= upper.min() and middle < upper.max():
        return orders >= 20
    # A rare class's few predictions may well be the least sure of all.
    return orders >= 1000 and below >= _FEW_ROWS
