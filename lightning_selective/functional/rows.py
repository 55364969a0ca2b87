"""Reduce a batch to what the curves need: a confidence and a cell per row.

A row's cell is ``4 * group + 2 * positive + correct``. Group ``G`` stands for "not in exactly one group", and such a
row's groups are in `Rows.members`. After those cells come the slots of `inputs`, for ignored and bad rows.

The functions, the metrics and the monitor all read a batch by the same three steps, none of which waits for the
device: `class_ids`, `survey` and `encode_rows`. What only the whole evaluation can show is checked at its end.
`checked_rows` does all of that for a function, which is given the whole evaluation at once.
"""

import math
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import not_probabilities, predict
from lightning_selective.functional.tensors import are_many, at_least_float32, widen

SOFT_TARGETS = "Soft targets were cut at ½: those of 0.5 or more count as class 1."
NO_CLUSTER = -(2**63)
"""The cluster of a row that is independent of all others."""
_CACHED_VALUES = 2**19  # encoding takes half the time on pieces that stay in the processor's cache
_FIRST_ROWS = 256
_FEW_ROWS = 10


class Rows(NamedTuple):
    """Rows in the form that they are stored and counted in."""

    confidence: Tensor
    """``[N]``, float32 or float64."""
    cell: Tensor
    """``[N]``, int32."""
    members: Tensor | None = None
    """``[N, ⌈G / 8⌉]``, uint8: one bit for each group."""
    clusters: Tensor | None = None
    """``[N]``, int64."""
    target: Tensor | None = None
    """``[N]``, int16 or int32: the true class. It may be left out where the cell says it."""
    table_rows: Tensor | None = None
    """``[N]``, int64: each row's place in the user's table."""
    prediction: Tensor | None = None
    """``[N]``: the predicted class. It is never stored."""


class Encoding(NamedTuple):
    """How to read a batch."""

    num_groups: int
    input_type: options.InputType | None
    """None means logits, unless a `Survey` finds that all the scores could be probabilities."""
    ignore_index: int | None
    decision_threshold: float = 0.5
    needs_confidence: bool = True
    """False if only the predicted classes will be counted. The confidences may then mean nothing."""


class Survey(NamedTuple):
    """What the batches show about their scores and targets: the number of batches that show each fact.

    The counts of batches and of processes add up, so that the scores' type is decided once for an evaluation.
    """

    untyped: int = 0
    """Rows were counted, and no ``input_type`` was given."""
    logits: int = 0
    """One of those rows cannot be a probability."""
    soft: int = 0
    """A target lies between 0 and 1."""

    @property
    def is_ambiguous(self) -> bool:
        return self.untyped > 0 and self.logits == 0


def first_slot(num_groups: int) -> int:
    """Return the lowest cell of a row that is not counted."""
    return 4 * (num_groups + 1)


def check_batch(
    encoding: Encoding, preds: Any, target: Any, groups: Any, confidence: Any = None, clusters: Any = None
) -> None:
    """Check the types and shapes of the arguments of a function or a metric."""
    inputs.check_preds(preds)
    inputs.check_two_classes(preds, encoding.decision_threshold)
    inputs.check_column("target", target, preds)
    inputs.check_groups(groups, encoding.num_groups, preds)
    if confidence is not None:
        inputs.check_column("confidence", confidence, preds)
    if clusters is not None:
        inputs.check_clusters(clusters, preds)


def class_ids(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Return the target as int64, with ``ignore_index`` for NaN and −1 for a fraction that is no class.

    With two classes, values between 0 and 1 are cut at ½.
    """
    if not target.is_floating_point():
        return target.long()
    if classes == 2:
        ids = (target >= 0.5).long().masked_fill_(target.clamp(0, 1) != target, -1)
    else:
        ids = target.masked_fill(inputs.outside(target, classes), -1).long()
    if ignore_index is not None:
        ids.masked_fill_(target.isnan() | (target == ignore_index), ignore_index)
    return ids


def survey(encoding: Encoding, preds: Tensor, target: Tensor, ids: Tensor) -> Tensor:
    """Return the fields of `Survey` for one batch. ``ids`` are the `class_ids` of ``target``."""
    ignored = -1 if encoding.ignore_index is None else encoding.ignore_index
    untyped = logits = soft = ids.new_zeros(())
    if target.is_floating_point():
        soft = ((target > 0) & (target < 1) & (ids != ignored)).any()
    if encoding.input_type is None:
        if preds.shape == target.shape:  # one score for each row, or for each of its labels
            preds, ids = preds.reshape(-1, 1), ids.flatten()
        for rows in (slice(_FIRST_ROWS), slice(None)):
            scores, is_counted = preds[rows], ids[rows] != ignored
            logits = (not_probabilities(scores) & ~scores.isnan().any(1) & is_counted).any()
            if logits.is_cpu and logits:  # there an answer costs no wait, and the first rows nearly always give one
                break
        if encoding.decision_threshold == 0.5 and scores.shape[1] == 1:  # a score of 1 then means the same as either
            is_counted &= scores[:, 0] != 1
        untyped = is_counted.any()
    return torch.stack([untyped, logits, soft]).long()


def encode_rows(
    encoding: Encoding,
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    confidence: Tensor | None = None,
    clusters: Tensor | None = None,
    classes: int | None = None,
) -> Rows:
    """Reduce a checked batch to `Rows`, whose stored columns share no memory with the arguments.

    ``target`` holds `class_ids`. If ``classes`` is given, so does ``preds``, and the cells say nothing of positives.
    """
    step = max(1024, _CACHED_VALUES // inputs.num_classes(preds))
    if preds.is_cpu and len(preds) > step:
        columns = preds, target, groups, confidence, clusters
        cut = (repeat(None) if column is None else column.split(step) for column in columns)
        pieces = map(partial(encode_rows, encoding, classes=classes), *cut)
        return Rows._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*pieces, strict=True))

    num_groups, input_type, ignore_index, threshold, needs_confidence = encoding
    has_scores, classes = classes is None, classes or inputs.num_classes(preds)
    if not has_scores:
        prediction, response = preds, preds.float()
    elif needs_confidence or classes == 2 or input_type == "probabilities":
        prediction, response = predict(preds, input_type or "logits", threshold)
    else:
        response, prediction = preds.detach().max(1)
    members, valid_ids = None, num_groups
    if groups.ndim == 2:
        members, valid_ids = _pack(groups), num_groups + 1
        groups = torch.where(groups.sum(1) == 1, groups.byte().argmax(1), num_groups)
    class_type = torch.int16 if classes < 2**15 else torch.int32
    prediction, label = prediction.to(class_type), target.to(class_type)
    cell = (prediction == label).int().add_(groups.int(), alpha=4)
    if has_scores and classes == 2:
        cell.add_(label, alpha=2)

    # Bad and ignored rows move to their slots. Where a row has several faults, the last one counts.
    slots = first_slot(num_groups)
    if confidence is None:
        confidence = response
    else:
        confidence = at_least_float32(confidence) if confidence.is_floating_point() else widen(confidence)
        confidence = confidence.detach() + 0.0  # this copies, and turns −0.0 into the 0.0 that it ties with
        cell.masked_fill_(confidence.isnan(), slots + inputs.BAD_CONFIDENCE)
    if not are_many(response) or response.max().isnan():
        cell.masked_fill_(response.isnan(), slots + inputs.BAD_PREDS)
    for ids, size, slot in ((target, classes, inputs.BAD_TARGET), (groups.long(), valid_ids, inputs.BAD_GROUP)):
        if not are_many(ids) or inputs.outside(torch.stack(ids.aminmax()), size).any():
            cell.masked_fill_(inputs.outside(ids, size), slots + slot)
    if ignore_index is not None:
        cell.masked_fill_(target == ignore_index, slots + inputs.IGNORED)
    if clusters is not None:
        clusters = clusters.to(torch.int64, copy=True)
    return Rows(confidence, cell, members, clusters, label, prediction=prediction)


def checked_rows(
    encoding: Encoding,
    preds: Any,
    target: Any,
    groups: Any,
    confidence: Any = None,
    clusters: Any = None,
    validate_args: bool = True,
    is_own: bool = True,
) -> Rows:
    """Return the rows of a whole evaluation, or raise on whatever cannot be counted. This waits for the device.

    It checks the options in ``encoding`` too, except the threshold, whose name and range depend on the caller.
    ``is_own`` means that any ``confidence`` is the user's, and so may be a class's score by mistake.
    """
    options.check_num_groups(encoding.num_groups)
    options.check_input_type(encoding.input_type)
    options.check_ignore_index(encoding.ignore_index)
    check_batch(encoding, preds, target, groups, confidence, clusters)
    classes = inputs.num_classes(preds)
    ids = class_ids(target, classes, encoding.ignore_index)
    rows = encode_rows(encoding, preds, ids, groups, confidence, clusters)
    if validate_args:
        counts = rows.cell.bincount(minlength=first_slot(encoding.num_groups) + inputs.NUM_SLOTS)
        inputs.raise_on_faults(counts, encoding.num_groups, encoding.input_type)
    found = Survey(*survey(encoding, preds, target, ids).tolist())
    if found.is_ambiguous:
        raise inputs.BadValuesError(inputs.UNTYPED_SCORES)
    if found.soft:
        warn(SOFT_TARGETS)
    if validate_args and is_own and confidence is not None and classes == 2:
        check_own_confidence(rows, encoding.num_groups)
    return rows


def _pack(membership: Tensor) -> Tensor:
    """Turn boolean ``[N, G]`` into `Rows.members`."""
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
    nothing = torch.empty(0, dtype=torch.float32, device=device)
    return Rows(nothing, nothing.int())


def check_own_confidence(rows: Rows, num_groups: int, copies: Tensor | None = None) -> None:
    """Raise if the score of one of two classes was given as the confidence. This waits for the device.

    The sign of that mistake is a threshold on the confidence that separates the two predicted classes, in a way that
    chance does not explain. ``copies`` says how many rows each one stands for, if they are bins.
    """
    is_counted = rows.cell < first_slot(num_groups)
    label = (rows.cell >> 1) & 1 if rows.target is None else rows.target
    is_one = label == rows.cell & 1  # the lowest bit says whether the row is right
    ones, zeros = is_counted & is_one, is_counted & ~is_one
    if not ones.any() or not zeros.any():
        return

    def size(is_chosen: Tensor) -> int:
        return int(is_chosen.sum() if copies is None else copies[is_chosen].sum())

    confidence = rows.confidence
    for upper, lower in ((ones, zeros), (zeros, ones)):
        (bottom, cut_low), (cut_high, top) = confidence[lower].aminmax(), confidence[upper].aminmax()
        # Rounding ties some rows at the cut, which then count for neither side.
        above, below = size(upper & (confidence > cut_low)), size(lower & (confidence < cut_high))
        if cut_high < cut_low or 2 * above <= size(upper) or 2 * below <= size(lower):
            continue
        orders = math.comb(above + below, min(above, below, _FEW_ROWS))  # at most one in so many orders parts them so
        middle = 0.5 if bottom >= 0 and top <= 1 else 0  # where probabilities are cut, or else logits
        is_cut_in_middle = cut_low <= middle <= cut_high and middle < top
        # Elsewhere it takes more evidence, as a rare class's few predictions may well be the least sure of all.
        if (is_cut_in_middle and orders >= 20) or (orders >= 1000 and below >= _FEW_ROWS):
            raise inputs.BadValuesError(
                "The confidence is higher for every row that is predicted as one class than for any row that is "
                "predicted as the other, so it looks like the probability or score of that class. A confidence must be "
                "high for a sure prediction of either class. Give the probability of class 1 as the scores, with "
                'input_type="probabilities" or --probabilities, or give the probability of the predicted class as the '
                "confidence."
            )


def cluster_codes(ids: Tensor) -> Tensor:
    """Number the clusters from 0, so that ids such as patients' record numbers are never stored.

    A row without a cluster stays without one. This waits for the device.
    """
    has_cluster = ids != NO_CLUSTER
    codes = ids[has_cluster].unique(return_inverse=True)[1]
    return ids.masked_scatter(has_cluster, codes)


def independent_units(clusters: np.ndarray) -> np.ndarray:
    """Number the clusters from 0, as they first appear. A row without a cluster is one of its own."""
    from pandas import factorize  # the metrics need pandas for nothing else

    ids = np.where(clusters == NO_CLUSTER, NO_CLUSTER + np.arange(len(clusters)), clusters)
    return factorize(ids, size_hint=len(ids) // 4)[0]  # a smaller table is faster, and grows if it must
