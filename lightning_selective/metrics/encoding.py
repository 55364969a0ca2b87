"""From `Predictions` to what a monitor keeps of them. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.certify.rule import Confidence
from lightning_selective.functional import rates
from lightning_selective.functional.options import MAX_TABLE_CELLS, InputType, check_decision_threshold
from lightning_selective.functional.rows import Encoding, Rows, encode_rows
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.predictions import LEFT_OUT, TABLE_ROW, Predictions
from lightning_selective.task import Task


class ScoreKind(NamedTuple):
    """What sort of scores an evaluation has. All its batches must agree on `essence`."""

    classes: int = 2
    input_type: InputType = "logits"
    confidence: Confidence = "softmax_response"
    has_positives: bool = True
    """Whether there are two classes, and each row's score says which one it favours."""
    cluster_name: str | None = None
    step_threshold: float | None = None
    """The step's own decision threshold, if it replaces the task's."""
    is_pooled: bool = False
    """Whether there are no groups, and too many classes to stand in for them."""

    @classmethod
    def of(cls, batch: Predictions, task: Task) -> "ScoreKind":
        has_positives = batch.num_classes == 2 and batch.classes is None
        follows_step = has_positives and batch.decision_threshold != 0.5 and set(task.decision_thresholds) == {0.5}
        return cls(
            classes=batch.num_classes,
            input_type=batch.input_type,
            confidence="softmax_response" if batch.confidence is None else batch.confidence_kind,
            has_positives=has_positives,
            cluster_name=batch.cluster_name,
            step_threshold=batch.decision_threshold if follows_step else None,
            is_pooled=not task.scheme.names and batch.num_classes > MAX_CLASS_GROUPS,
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
        confidence = " with a confidence" if self.confidence == "own" else ""
        threshold = "" if self.step_threshold is None else f", decided at {self.step_threshold:.9g}"
        pooled = ", in one group" if self.is_pooled else ""
        return f"{self.classes} classes as {self.input_type}{confidence}{threshold}{pooled}"


class Encoded(NamedTuple):
    rows: Rows
    """With several labels, the confidences and cells have a column for each, as do members that depend on the label."""
    cell_faults: Tensor
    """The rows without a traced group, then those that lack each group column, then those with a bad value in it."""
    outcomes: Tensor | None
    """The running table of `rates.count_outcomes`. With positives it is not needed, as the rows' cells say it all."""


def encode(task: Task, batch: Predictions, label: Tensor, outcomes: Tensor | None) -> Encoded:
    """``label`` is ``batch.labels()``."""
    scheme = task.scheme
    if label.shape[1:] != (() if task.labels is None else (len(task.labels),)):
        raise ValueError(f"The target has shape {list(label.shape)}, which does not fit labels={task.labels}.")
    labels = [label] if task.labels is None else label.unbind(1)
    distinct = labels if scheme.is_crossed else labels[:1]
    assigned = [scheme.assign(batch.groups, each, batch.num_classes) for each in distinct]
    first, pieces = assigned[0], []
    for column, own_label in enumerate(labels):
        groups = assigned[column if scheme.is_crossed else 0].groups
        pieces.append(_encode_label(task, batch, column, own_label, groups))
    rows = pieces[0] if task.labels is None else _side_by_side(pieces, scheme.is_crossed)

    clusters = batch.clusters if first.clusters is None else first.clusters
    if task.exact:
        rows = rows._replace(clusters=clusters, table_rows=batch.groups.get(TABLE_ROW))
    if not ScoreKind.of(batch, task).has_positives:
        rows = rows._replace(target=label.to(torch.int16 if batch.num_classes < 2**15 else torch.int32))
        outcomes = _count_outcomes(task, batch, label, first.groups, outcomes)

    cell_faults = label.new_zeros(1 + 2 * len(scheme.keys))
    if batch.untraced is not None or first.missing is not None:
        counts = (label != LEFT_OUT).reshape(len(label), len(labels)).any(1)
        if batch.untraced is not None:
            cell_faults[0] = (batch.untraced & counts).sum()
        if first.missing is not None and first.unlisted is not None:
            cell_faults[1:] = (torch.cat([first.missing, first.unlisted], 1) & counts[:, None]).sum(0)
    return Encoded(rows, cell_faults, outcomes)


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


def _side_by_side(labels: list[Rows], is_crossed: bool) -> Rows:
    confidence, cell, members, *_ = zip(*labels, strict=True)
    shared = torch.stack(members, 1) if is_crossed and members[0] is not None else members[0]
    return Rows(torch.stack(confidence, 1), torch.stack(cell, 1), shared)


def of_label(rows: Rows, column: int) -> Rows:
    """One label's rows, from those that `encode` gives."""
    if rows.cell.ndim == 1:
        return rows
    members = rows.members if rows.members is None or rows.members.ndim == 2 else rows.members[:, column].contiguous()
    confidence, cell = rows.confidence[:, column].contiguous(), rows.cell[:, column].contiguous()
    return rows._replace(confidence=confidence, cell=cell, members=members)


def _count_outcomes(
    task: Task, batch: Predictions, label: Tensor, groups: Tensor, outcomes: Tensor | None
) -> Tensor | None:
    classes = batch.num_classes
    size = task.num_attributes(classes)
    if size * classes > MAX_TABLE_CELLS:
        return None
    if task.scheme.is_crossed:
        groups = groups % size if groups.ndim == 1 else groups.unflatten(1, (classes, size)).any(1)
    encoding = Encoding(size, batch.input_type, LEFT_OUT)
    if batch.classes is None:
        return rates.count_outcomes(outcomes, batch.preds, label, groups, encoding)
    scores = torch.zeros_like(label, dtype=torch.float32)
    return rates.count_decisions(outcomes, batch.preds, scores, label, groups, classes, encoding)
