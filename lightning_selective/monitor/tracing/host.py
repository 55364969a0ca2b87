"""Whether the numbers that a two-class step computes outside torch rule out a threshold of its own."""

import math
import warnings
from collections.abc import Sequence

from torchmetrics.functional import classification

from lightning_selective.monitor.tracing.reading import Reading

HIDDEN_THRESHOLD = (
    "it logs a number that it computes from its scores outside torch, where a threshold cannot be seen. Name the "
    "probability above which it predicts class 1:\n\n    SelectiveCallback(..., decision_threshold=...)\n"
)
_OF_RANKS = (classification.binary_auroc, classification.binary_average_precision)
_AT_ONE_HALF = (
    classification.binary_accuracy,
    classification.binary_f1_score,
    classification.binary_precision,
    classification.binary_recall,
)


def are_usual_figures(numbers: Sequence[float], reading: Reading) -> bool:
    """Whether each is a figure of the reading that has no threshold, or that of ½.

    One batch may agree by chance, so each is checked. The step has already waited for the device, to compute them.
    """
    is_counted = reading.is_class() if reading.counted is None else reading.is_class() & reading.counted
    logits = reading.logits().cpu()[is_counted.cpu()]
    target = (reading.target[is_counted] >= 0.5).long().cpu()
    if not len(target):
        return True
    odds = logits[:, 1] - logits[:, 0]
    ranks = odds.unique(return_inverse=True)[1] / len(odds)  # Probabilities near 1 tie, and logits do not.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A batch may have one class.
        figures = [float(figure(scores, target)) for figure in _OF_RANKS for scores in (odds.sigmoid(), ranks)]
        figures += [float(figure((odds > 0).long(), target)) for figure in _AT_ONE_HALF]
    if target.min() == target.max():
        figures += [0.0, 0.5]  # Steps log these where a figure is not defined.
    defined = [number for number in numbers if not math.isnan(number)]
    return all(any(abs(number - figure) < 1e-6 for figure in figures) for number in defined)
