"""Decide, once for a whole evaluation, whether scores are logits and whether targets are soft.

`survey` counts what a batch shows, without waiting for the device. The counts of batches and of processes add up.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import not_probabilities
from lightning_selective.functional.options import InputType

SOFT_TARGETS = "Soft targets were cut at ½: those of 0.5 or more count as class 1."
_FIRST_ROWS = 256


class Survey(NamedTuple):
    """Numbers of batches that show each fact."""

    untyped: int = 0
    """Rows were counted, and no ``input_type`` was given."""
    logits: int = 0
    """One of those rows cannot be a probability."""
    soft: int = 0
    """A target lies between 0 and 1."""
    own_confidence: int = 0
    """A selective metric was given a confidence. `survey` leaves it at 0."""

    @property
    def is_ambiguous(self) -> bool:
        return self.untyped > 0 and self.logits == 0


def survey(
    preds: Tensor, target: Tensor, ids: Tensor, ignore_index: int | None, assumes_logits: bool, cut: float | None
) -> Tensor:
    """Return the fields of `Survey` for one batch. ``ids`` are the `class_ids` of ``target``.

    Scores that are all exactly 1 mean the same as either type, if the decision threshold ``cut`` is known to be ½.
    """
    is_counted = torch.ones_like(ids, dtype=torch.bool) if ignore_index is None else ids.long() != ignore_index
    untyped = logits = soft = own_confidence = is_counted.new_zeros(())
    if target.ndim == 2:  # each of several labels has a score of its own
        preds, target, is_counted = preds.flatten(), target.flatten(), is_counted.flatten()
    if assumes_logits:
        untyped = is_counted.any()
        if cut == 0.5 and inputs.is_single_score(preds):
            untyped = (is_counted & (preds.flatten() != 1)).any()
        # On the CPU an answer costs no wait, and the first rows nearly always give one.
        if preds.is_cpu:
            logits = _shows_logits(preds[:_FIRST_ROWS], is_counted[:_FIRST_ROWS])
        if not (preds.is_cpu and logits):
            logits = _shows_logits(preds, is_counted)
    if target.is_floating_point():
        soft = ((target > 0) & (target < 1) & is_counted).any()
    return torch.stack([untyped, logits, soft, own_confidence]).long()


def _shows_logits(preds: Tensor, is_counted: Tensor) -> Tensor:
    is_nan = preds.isnan() if preds.ndim == 1 else preds.isnan().any(1)
    return (not_probabilities(preds.detach()) & is_counted & ~is_nan).any()


def class_ids(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Turn a floating-point target into int64, with ``ignore_index`` for NaN and −1 for a value that is no class.

    With two classes, values between 0 and 1 are cut at ½. Any other target is returned as it is.
    """
    if not target.is_floating_point():
        return target
    if classes == 2:
        ids = (target >= 0.5).long().masked_fill_(target.clamp(0, 1) != target, -1)
    else:
        ids = target.masked_fill(inputs.outside(target, classes), -1).long()
    if ignore_index is not None:
        ids.masked_fill_(target.isnan() | (target == ignore_index), ignore_index)
    return ids


def settle(
    preds: Any, target: Any, input_type: InputType | None, ignore_index: int | None, cut: float | None = None
) -> tuple[InputType, Tensor]:
    """Return the type of the scores and the class ids, for a function that is given the whole evaluation at once."""
    inputs.check_preds(preds)
    inputs.check_column("target", target, preds)
    known_type = options.check_input_type(input_type)
    ids = class_ids(target, inputs.num_classes(preds), options.check_ignore_index(ignore_index))
    if preds.is_meta or (input_type is not None and not target.is_floating_point()):
        return known_type, ids
    found = Survey(*survey(preds, target, ids, ignore_index, input_type is None, cut).tolist())
    if found.is_ambiguous and not preds.isnan().all():  # NaN has an error of its own
        raise inputs.BadValuesError(inputs.UNTYPED_SCORES)
    if found.soft and inputs.num_classes(preds) == 2:
        warn(SOFT_TARGETS)
    return known_type, ids
