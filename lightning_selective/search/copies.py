"""Columns that only repeat the label or the model's output. Any finding on them would be true, and say nothing."""

import numpy as np
from scipy import stats

from lightning_selective.search.columns import Column, words_of
from lightning_selective.search.halves import Rows

_OUTPUT_WORDS = {"logit", "logits", "prob", "probs", "proba", "softmax", "pred", "preds", "predicted", "prediction"}
_FEW_ROWS = 30


def what_it_copies(column: Column, rows: Rows) -> str | None:
    """``rows`` are a few thousand of all."""
    bins = column.bins[rows.table_row].astype(np.int64)
    if _decides(bins, rows.label):
        return "the label"
    if _OUTPUT_WORDS & set(words_of(column.key)) or _decides(bins, rows.wrong, rows.label):
        return "the model's output"
    if column.numbers is None:
        return None
    numbers = np.nan_to_num(column.numbers[rows.table_row].astype(np.float64))
    for label in np.argsort(-np.bincount(rows.label))[:5]:
        own = rows.label == label
        right, wrong = own & ~rows.wrong, own & rows.wrong
        if right.sum() >= _FEW_ROWS and np.ptp(numbers[right]) and np.ptp(rows.confidence[right]):
            is_ranked_alike = abs(stats.spearmanr(numbers[right], rows.confidence[right])[0]) > 0.95
            parts_them = wrong.sum() >= _FEW_ROWS and (
                numbers[wrong].max() <= numbers[right].min() or numbers[wrong].min() >= numbers[right].max()
            )
            if is_ranked_alike or parts_them:
                return "the model's output"
    return None


def _decides(bins: np.ndarray, outcome: np.ndarray, given: np.ndarray | int = 0) -> bool:
    """Whether each bin, within each of the ``given`` classes, has only one ``outcome``, and that is no accident."""
    outcome = outcome.astype(np.int64)
    if len(outcome) - np.bincount(outcome, minlength=1).max() < _FEW_ROWS:
        return False
    contexts = bins + 256 * np.asarray(given)
    kinds = len(np.unique(contexts))
    return kinds < len(outcome) / 2 and len(np.unique(contexts * (outcome.max() + 1) + outcome)) == kinds
