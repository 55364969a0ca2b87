"""A batch reduced to what the curves need: a confidence and a cell per row."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.confidence import predict
from lightning_selective.functional.inputs import BAD_CONFIDENCE, check_batch, check_column, mark_faults, num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.functional.tensors import at_least_float32, widen


class Rows(NamedTuple):
    confidence: Tensor
    """``[N]``, float32 or float64."""
    cell: Tensor
    """``[N]``, int32: ``2 * group + correct``, or ``2 * num_groups + slot`` for an ignored or bad row."""


def encode_rows(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    confidence: Tensor | None,
    input_type: InputType,
    ignore_index: int | None,
) -> Rows:
    """Never reads a value, and returns new tensors that share no memory with the arguments."""
    check_batch(preds, target, groups)
    prediction, response = predict(preds, input_type)
    cell = (prediction == target).int().add_(groups.int(), alpha=2)
    if confidence is not None:
        check_column("confidence", confidence, preds)
        confidence = confidence.detach()
        # Adding 0.0 copies, and turns −0.0 into the 0.0 that it ties with.
        confidence = (at_least_float32(confidence) if confidence.is_floating_point() else widen(confidence)) + 0.0
        cell.masked_fill_(confidence.isnan(), 2 * num_groups + BAD_CONFIDENCE)
    mark_faults(cell, 2 * num_groups, response.isnan(), target, num_classes(preds), groups, num_groups, ignore_index)
    return Rows(response if confidence is None else confidence, cell)


def no_rows(device: torch.device) -> Rows:
    return Rows(torch.empty(0, dtype=torch.float32, device=device), torch.empty(0, dtype=torch.int32, device=device))
