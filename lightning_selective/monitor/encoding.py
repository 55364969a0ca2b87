"""From the arguments of ``update`` to `Predictions`, and on to the rows that a monitor keeps.

Nothing here waits for the device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.certify.rule import Confidence
from lightning_selective.functional import inputs, rates
from lightning_selective.functional.options import MAX_TABLE_CELLS, InputType, check_decision_threshold
from lightning_selective.functional.rows import Encoding, Rows, encode_rows
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import columns_of, is_table
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.predictions import LEFT_OUT, TABLE_ROW, Predictions
from lightning_selective.task import Task


class ScoreKind(NamedTuple):
    """The sort of scores in an evaluation. All its batches must agree on `essence`.

    A monitor's state stores the fields in this order, so new ones go at the end.
    """

    classes: int = 2
    input_type: InputType = "logits"
    confidence: Confidence = "softmax_response"
    has_positives: bool = True
    """Whether there are two classes, and each row's score says which one it favours."""
    cluster_name: str | None = None
    step_threshold: float | None = None
    """The step's own decision threshold, if it replaces the task's."""
    is_pooled: bool = False
    """Whether there are no groups, and no classes or too many to stand in for them."""

    @classmethod
    def of(cls, batch: Predictions, task: Task) -> "ScoreKind":
        has_classes = batch.num_classes != inputs.NO_CLASSES
        if not has_classes:
            _check_needs_no_classes(task)
        has_positives = batch.num_classes == 2 and batch.classes is None
        follows_step = has_positives and batch.decision_threshold != 0.5 and set(task.decision_thresholds) == {0.5}
        return cls(
            classes=batch.num_classes,
            input_type=batch.input_type,
            confidence="softmax_response" if batch.confidence is None else batch.confidence_kind,
            has_positives=has_positives,
            cluster_name=batch.cluster_name,
            step_threshold=batch.decision_threshold if follows_step else None,
            is_pooled=not task.scheme.names and (not has_classes or batch.num_classes > MAX_CLASS_GROUPS),
        )

    @property
    def essence(self) -> tuple[Any, ...]:
        return self.classes, self.input_type, self.confidence, self.step_threshold, self.is_pooled

    def settle(self, task: Task) -> Task:
        """The task, with what only the scores could show."""
        if self.step_threshold is not None:
            threshold = check_decision_threshold(self.step_threshold)
            task = task._replace(decision_thresholds=(threshold,) * len(task.decision_thresholds))
        return task.with_classes(self.classes, self.is_pooled)

    def __str__(self) -> str:
        if self.classes == inputs.NO_CLASSES:
            return "`correct` and `confidence`"
        confidence = " with a confidence" if self.confidence == "own" else ""
        threshold = "" if self.step_threshold is None else f", decided at {self.step_threshold:.9g}"
        pooled = ", in one group" if self.is_pooled else ""
        return f"{self.classes} classes as {self.input_type}{confidence}{threshold}{pooled}"


def _check_needs_no_classes(task: Task) -> None:
    is_crossed = task.scheme.is_crossed and bool(task.scheme.names)
    if task.labels is not None or is_crossed or set(task.decision_thresholds) != {0.5}:
        option = "Each of `labels`, `decision_threshold`, `cross_with_label` and `by_label`"
        raise ValueError(f"{inputs.NEEDS_CLASSES.format(option)} Leave it out.")


def check_outputs(preds: Any, target: Any, correct: Any, confidence: Any) -> None:
    """Raise unless the model's outputs are given in exactly one of the two ways."""
    if correct is None:
        is_complete = preds is not None and target is not None
    else:
        is_complete = preds is None and target is None and confidence is not None
    if not is_complete:
        raise TypeError("Give either `preds` and `target`, or `correct` and `confidence` by name.")


def from_correct(scheme: Groups, correct: Any, groups: Any, confidence: Any, clusters: Any) -> Predictions:
    """The same as `from_arguments`, for a task without classes."""
    inputs.check_tensor("correct", correct)
    if correct.ndim != 1:
        raise ValueError(f"`correct` must have shape [N], got {list(correct.shape)}.")
    inputs.check_column("confidence", confidence, correct, "correct")
    return from_arguments(scheme, None, correct.float(), correct, groups, confidence, clusters).without_classes()


def from_arguments(
    scheme: Groups, labels: Sequence[str] | None, preds: Any, target: Any, groups: Any, confidence: Any, clusters: Any
) -> Predictions:
    """The arguments of `SelectiveMonitor.update`, with their types and shapes checked."""
    inputs.check_preds(preds)
    inputs.check_tensor("target", target)
    if labels is not None:
        if preds.shape != target.shape or preds.shape[1:] != (len(labels),):
            raise ValueError(
                f"With {len(labels)} `labels`, `preds` and `target` must both have shape [N, {len(labels)}], got "
                f"{list(preds.shape)} and {list(target.shape)}."
            )
    elif target.ndim == 2 and target.shape[1] > 1:
        raise ValueError(
            f"`target` must have shape [N], got {list(target.shape)}. For a multi-label task, name its columns with "
            "`labels`. For a one-hot target, pass target.argmax(1)."
        )
    else:
        preds, target = (each.squeeze(1) if each.shape[1:] == (1,) else each for each in (preds, target))
    for name, column in (("target", target), ("confidence", confidence)):
        if column is not None:
            is_per_label = labels is not None and getattr(column, "shape", None) == preds.shape
            inputs.check_column(name, column[:, 0] if is_per_label else column, preds)
    if clusters is not None:
        inputs.check_clusters(clusters, preds)
        clusters = clusters.to(torch.int64, copy=True)
    columns = _group_columns(scheme, groups, preds)
    return Predictions(
        preds.detach(), target, columns, confidence=confidence, clusters=clusters, cluster_name="clusters"
    )


def _group_columns(scheme: Groups, groups: Any, preds: Tensor) -> dict[Key, Tensor]:
    if not scheme.keys:
        if groups is not None:
            raise ValueError("`groups` were passed, but the monitor was made without any. Give it their number.")
        return {}
    if groups is None:
        raise TypeError(f"`groups` is missing: there are {len(scheme.names)} groups, so pass each row's.")
    if not is_table(groups) and len(scheme.keys) > 1:
        raise ValueError(f"`groups` must be a dict or a DataFrame with the columns {list(scheme.keys)}.")
    given = columns_of(groups, scheme.keys) if is_table(groups) else {scheme.keys[0]: groups}
    columns = {key: to_device(scheme.to_tensor(key, given[key]), preds.device).clone() for key in scheme.keys}
    for key, column in columns.items():
        if scheme.row_shape(column) != preds.shape[:1]:
            raise ValueError(
                f"`groups` must have one entry for each of the {len(preds)} rows of `preds`, or be boolean of shape "
                f"[{len(preds)}, {len(scheme.names)}], but {key!r} has shape {list(column.shape)}."
            )
    return columns


def encode(
    task: Task, kind: ScoreKind, batch: Predictions, label: Tensor, outcomes: Tensor | None
) -> tuple[Rows, Tensor, Tensor | None]:
    """Encode a batch whose ``labels()`` are ``label``.

    Returns:
        The rows. With several labels, their confidences and cells have a column for each, as do crossed members.
        The counts of rows without a traced group, of those that lack each group column, and of bad values in each.
        ``outcomes`` with this batch added. It stays None if there are positives, as the cells then say it all.
    """
    scheme = task.scheme
    if label.shape[1:] != (() if task.labels is None else (len(task.labels),)):
        raise ValueError(f"The target has shape {list(label.shape)}, which does not fit labels={task.labels}.")
    by_label = label.reshape(len(label), len(task.decision_thresholds))
    pieces = []
    for column, target in enumerate(by_label.unbind(1)):
        if column == 0 or scheme.is_crossed:
            assigned = scheme.assign(batch.groups, target, batch.num_classes)
        pieces.append(_encode_label(task, batch, column, target, assigned.groups))

    rows = pieces[0]
    if task.labels is not None:
        confidence, cell, members, *_ = zip(*pieces, strict=True)
        rows = rows._replace(confidence=torch.stack(confidence, 1), cell=torch.stack(cell, 1))
        if scheme.is_crossed and rows.members is not None:
            rows = rows._replace(members=torch.stack(members, 1))
    if task.exact:
        clusters = batch.clusters if assigned.clusters is None else assigned.clusters
        rows = rows._replace(clusters=clusters, table_rows=batch.groups.get(TABLE_ROW))
    if not kind.has_positives:
        rows = rows._replace(target=label.to(torch.int16 if kind.classes < 2**15 else torch.int32))
        outcomes = _count_outcomes(task, batch, label, assigned.groups, outcomes)

    faults = label.new_zeros(1 + 2 * len(scheme.keys))
    is_counted = (by_label != LEFT_OUT).any(1)
    if batch.untraced is not None:
        faults[0] = (batch.untraced & is_counted).sum()
    if assigned.missing is not None and assigned.unlisted is not None:
        faults[1:] = (torch.cat([assigned.missing, assigned.unlisted], 1) & is_counted[:, None]).sum(0)
    return rows, faults, outcomes


def _encode_label(task: Task, batch: Predictions, column: int, label: Tensor, groups: Tensor) -> Rows:
    preds, confidence = batch.preds, batch.confidence
    if task.labels is not None:
        preds = preds[:, column]
        confidence = confidence if confidence is None or confidence.ndim == 1 else confidence[:, column]
    if batch.classes is not None:  # only right or wrong is known: as a logit for a target of 0
        preds, label = (preds != label).float() - 0.5, label.clamp_max(0)
    encoding = Encoding(len(task.scheme.names), batch.input_type, LEFT_OUT, task.decision_thresholds[column])
    rows = encode_rows(encoding, preds, label, groups, confidence)
    return rows if task.scheme.overlaps else rows._replace(members=None)


def _count_outcomes(
    task: Task, batch: Predictions, label: Tensor, groups: Tensor, outcomes: Tensor | None
) -> Tensor | None:
    classes = batch.num_classes
    size = task.num_attributes(classes)
    if classes == inputs.NO_CLASSES or size * classes > MAX_TABLE_CELLS:
        return None
    if task.scheme.is_crossed:
        groups = groups % size if groups.ndim == 1 else groups.unflatten(1, (classes, size)).any(1)
    encoding = Encoding(size, batch.input_type, LEFT_OUT)
    if batch.classes is None:
        return rates.count_outcomes(outcomes, batch.preds, label, groups, encoding)
    scores = torch.zeros_like(label, dtype=torch.float32)
    return rates.count_decisions(outcomes, batch.preds, scores, label, groups, classes, encoding)
