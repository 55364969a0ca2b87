"""The score columns of a file, and what they cannot be."""

from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch

from lightning_selective.functional.confidence import log_odds, predict
from lightning_selective.functional.options import InputType
from lightning_selective.tables import Chunk, DataError

_ROUNDING = 1e-3  # a probability may be this far outside 0 to 1
_HINT = "For logits, use --logits. For a score with a cut, use --score and --decision-threshold"


class Scores(NamedTuple):
    preds: np.ndarray
    """With two classes, one score for each row and label. With more, the predicted class."""
    classes: int
    input_type: InputType = "logits"
    confidence: np.ndarray | None = None
    looks_like_probabilities: bool = False


def score_columns(arguments: Namespace) -> list[str]:
    return arguments.logits or arguments.probabilities or arguments.score or []


def read_scores(chunk: Chunk, arguments: Namespace) -> Scores:
    """Reduced to a few bytes a row, however many classes there are."""
    names, cuts = score_columns(arguments), arguments.decision_threshold or [0.5]
    columns = [chunk.numbers(name) for name in names]
    if arguments.probabilities:
        for name, column in zip(names, columns, strict=True):
            inside = ((column >= -_ROUNDING) & (column <= 1 + _ROUNDING)).reshape(len(column), -1)
            chunk.require(inside.min(1), name, f"is not a probability from 0 to 1. {_HINT}")
    values = np.column_stack(columns)
    values = values.clip(0, 1) if arguments.probabilities else values
    width = values.shape[1]
    if arguments.labels and width != len(arguments.labels):
        raise DataError(f"--labels names {len(arguments.labels)} columns, but there are {width} scores a row.")
    if len(cuts) not in (1, len(arguments.labels or [0])):
        raise DataError(f"--decision-threshold takes one number, or one for each label, but it has {len(cuts)}.")
    if arguments.labels or width == 1:
        values = values if arguments.labels else values[:, 0]
        if arguments.score:
            return Scores(values - np.squeeze(cuts), 2, confidence=np.abs(values - np.squeeze(cuts)))
        if arguments.logits:
            return Scores(values, 2, looks_like_probabilities=bool(((values >= 0) & (values <= 1)).all()))
        return Scores(_log_odds(values), 2) if set(cuts) == {0.5} else Scores(values, 2, "probabilities")
    if arguments.score or (width > 2 and arguments.decision_threshold):
        raise DataError(f"A cut needs two classes, and --score one number a row, but there are {width} scores a row.")

    preds = torch.from_numpy(values)
    prediction, response = predict(preds, "logits" if arguments.logits else "probabilities")
    chunk.require(~response.isnan().numpy(), names[0], f"and the rest of {', '.join(names[:9])} do not sum to 1")
    is_suspect = bool(arguments.logits and (values >= 0).all() and np.allclose(values.sum(1), 1, atol=_ROUNDING))
    if width > 2:
        return Scores(prediction.int().numpy(), width, "logits", response.numpy(), is_suspect)
    if arguments.logits:
        return Scores(log_odds(preds).numpy(), 2, looks_like_probabilities=is_suspect)
    if arguments.decision_threshold:
        return Scores(values[:, 1], 2, "probabilities")
    return Scores(torch.where(prediction == 1, 2 * response, -2 * response).numpy(), 2)


def _log_odds(chance: np.ndarray) -> np.ndarray:
    """Such that 0.9 and 0.1 tie, although in binary 1 − 0.9 is not 0.1."""
    smaller = np.where(chance > 0.5, (1 - chance).round(15), chance)
    with np.errstate(divide="ignore"):
        return np.sign(chance - 0.5) * np.log((1 - smaller) / smaller)
