"""Reduce a batch to what the curves need: a confidence and a cell per row.

A row's cell is ``4 * group + 2 * positive + correct``. Group ``G`` stands for "not in exactly one group", and such a
row's groups are in `Rows.members`. After those cells come the slots of `inputs`, for ignored and bad rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import inputs
from lightning_selective.functional.confidence import predict
from lightning_selective.functional.options import InputType
from lightning_selective.functional.tensors import at_least_float32, widen

_CACHED_VALUES = 2**19
_FEW_ROWS = 10
NO_CLUSTER = -(2**63)
"""The cluster of a row that is independent of all others."""


class Rows(NamedTuple):
    confidence: Tensor
    """``[N]``, float32 or float64."""
    cell: Tensor
    """``[N]``, int32."""
    members: Tensor | None = None
    """``[N, ⌈G / 8⌉]``, uint8: one bit for each group."""
    clusters: Tensor | None = None
    """``[N]``, int64."""
    target: Tensor | None = None
    """``[N]``: the true class, where the cell does not say it."""
    table_rows: Tensor | None = None
    """``[N]``, int64: each row's place in the user's table."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        """Apply ``change`` to every column that is present."""
        return Rows._make(None if column is None else change(column) for column in self)

    def to(self, device: torch.device) -> "Rows":
        return self.map(lambda column: column.to(device))


class Encoding(NamedTuple):
    """How to read a batch."""

    num_groups: int
    input_type: InputType = "logits"
    ignore_index: int | None = None
    decision_threshold: float = 0.5


def first_slot(num_groups: int) -> int:
    return 4 * (num_groups + 1)


def encode_rows(
    encoding: Encoding,
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    confidence: Tensor | None = None,
    clusters: Tensor | None = None,
) -> Rows:
    """Reduce a batch to `Rows` that share no memory with the arguments. This never waits for the device."""
    num_groups, input_type, ignore_index, decision_threshold = encoding
    inputs.check_batch(preds, target, groups, num_groups, decision_threshold)
    if confidence is not None:
        inputs.check_column("confidence", confidence, preds)
    if clusters is not None:
        inputs.check_clusters(clusters, preds)
    size, classes = preds.shape[0], inputs.num_classes(preds)
    step = max(1024, _CACHED_VALUES // classes)
    if preds.is_cpu and size > step:
        # The dozen passes take half the time on pieces that stay in the processor's cache.
        pieces = []
        for start in range(0, size, step):
            columns = (preds, target, groups, confidence, clusters)
            piece: list = [None if column is None else column[start : start + step] for column in columns]
            pieces.append(encode_rows(encoding, *piece))
        return join_rows(pieces)

    members, valid_ids, slots = None, num_groups, first_slot(num_groups)
    if groups.ndim == 2:
        members, valid_ids = _pack(groups), num_groups + 1
        groups = torch.where(groups.sum(1) == 1, groups.byte().argmax(1), num_groups)
    prediction, response = predict(preds, input_type, decision_threshold)
    label = target.int()
    cell = (prediction == label).int().add_(groups.int(), alpha=4)
    if classes == 2:
        cell.add_(label, alpha=2)
    if confidence is None:
        confidence = response
    else:
        confidence = at_least_float32(confidence) if confidence.is_floating_point() else widen(confidence)
        confidence = confidence.detach() + 0.0  # this copies, and turns −0.0 into the 0.0 that it ties with
        cell.masked_fill_(confidence.isnan(), slots + inputs.BAD_CONFIDENCE)
    inputs.mark_faults(cell, slots, response, target, classes, groups, valid_ids, ignore_index)
    return Rows(confidence, cell, members, None if clusters is None else clusters.to(torch.int64, copy=True))


def _pack(membership: Tensor) -> Tensor:
    bits = torch.nn.functional.pad(membership.byte(), (0, -membership.shape[1] % 8))
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(1, (-1, 8)) << places).sum(2, dtype=torch.uint8)


def is_member(members: Tensor, group: int) -> Tensor:
    """Return one group's column of `Rows.members`, as ``[N]`` booleans."""
    return (members[:, group // 8] & (1 << group % 8)).bool()


def in_group(rows: Rows, group: int) -> Tensor:
    """Return which samples are in ``group``, alone or with other groups. ``rows`` must have members."""
    assert rows.members is not None
    return is_member(rows.members, group) | (rows.cell >> 2 == group)


def with_ungrouped(members: Tensor) -> Tensor:
    """Return the ``[N, G]`` membership with a last column for the rows that are in no group."""
    return torch.cat([members, ~members.any(1, keepdim=True)], 1)


def no_rows(device: torch.device) -> Rows:
    return Rows(torch.empty(0, dtype=torch.float32, device=device), torch.empty(0, dtype=torch.int32, device=device))


def join_rows(pieces: Sequence[Rows]) -> Rows:
    """Concatenate the pieces. A column that only some of them have is filled in for the others."""
    if len(pieces) == 1:
        return pieces[0]

    def join(parts: Sequence[Tensor | None], fill: int) -> Tensor | None:
        like = next((part for part in parts if part is not None), None)
        if like is None:
            return None
        return torch.cat(
            [
                like.new_full(piece.cell.shape + like.shape[1:], fill) if part is None else part
                for piece, part in zip(pieces, parts, strict=True)
            ]
        )

    return Rows._make(map(join, zip(*pieces, strict=True), (0, 0, 0, NO_CLUSTER, 0, -1)))


def check_own_confidence(rows: Rows, num_groups: int) -> None:
    """Raise if the score of one of two classes was given as the confidence. This waits for the device.

    The sign of that mistake is a threshold on the confidence that separates the two predicted classes.
    """
    is_counted = rows.cell < first_slot(num_groups)
    cell, confidence = rows.cell[is_counted], rows.confidence[is_counted]
    label = (cell >> 1) & 1 if rows.target is None else rows.target[is_counted]
    is_predicted_one = label == cell & 1  # the lowest bit says whether the row is right
    ones, zeros = confidence[is_predicted_one], confidence[~is_predicted_one]
    if _is_score_of(ones, zeros) or _is_score_of(zeros, ones):
        raise inputs.BadValuesError(
            "The confidence is higher for every row that is predicted as one class than for any row that is predicted "
            "as the other, so it looks like the probability or score of that class. A confidence must be high for a "
            "sure prediction of either class. Give the probability of class 1 as the scores, with "
            'input_type="probabilities" or --probabilities, or give the probability of the predicted class as the '
            "confidence."
        )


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


def cluster_codes(ids: Tensor) -> Tensor:
    """Number the clusters from 0, so that ids such as patients' record numbers are never stored.

    A row without a cluster stays without one. This waits for the device.
    """
    has_cluster = ids != NO_CLUSTER
    codes = ids[has_cluster].unique(return_inverse=True)[1]
    return ids.masked_scatter(has_cluster, codes)
