"""A batch reduced to what the curves need: a confidence and a cell per row."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.confidence import predict
from lightning_selective.functional.inputs import BAD_CONFIDENCE, check_batch, check_column, mark_faults, num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.functional.tensors import at_least_float32, widen

_CACHED_VALUES = 2**17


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
    """Never waits for a device, and returns new tensors that share no memory with the arguments."""
    check_batch(preds, target, groups)
    if confidence is not None:
        check_column("confidence", confidence, preds)
    if preds.is_cpu and preds.shape[0] > (step := max(1024, _CACHED_VALUES // num_classes(preds))):
        # The dozen passes below take half the time on pieces that stay in the processor's cache.
        columns = [column.split(step) for column in (preds, target, groups)]
        own = confidence.split(step) if confidence is not None else [None] * len(columns[0])
        pieces = [
            encode_rows(*batch, num_groups, part, input_type, ignore_index)  # type: ignore[call-arg]
            for *batch, part in zip(*columns, own, strict=True)
        ]
        return Rows(*map(torch.cat, zip(*pieces, strict=True)))
    prediction, response = predict(preds, input_type)
    cell = (prediction == target).int().add_(groups.int(), alpha=2)
    if confidence is not None:
        confidence = confidence.detach()
        # Adding 0.0 copies, and turns −0.0 into the 0.0 that it ties with.
        confidence = (at_least_float32(confidence) if confidence.is_floating_point() else widen(confidence)) + 0.0
        cell.masked_fill_(confidence.isnan(), 2 * num_groups + BAD_CONFIDENCE)
    bad_preds = response != response  # `isnan`, with one dispatch less
    mark_faults(cell, 2 * num_groups, bad_preds, target, num_classes(preds), groups, num_groups, ignore_index)
    return Rows(response if confidence is None else confidence, cell)


def no_rows(device: torch.device) -> Rows:
    return Rows(torch.empty(0, dtype=torch.float32, device=device), torch.empty(0, dtype=torch.int32, device=device))
