"""From the arguments of ``update`` to `Predictions`, and on to the rows that a monitor keeps.

Nothing here waits for the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.certify.rule import Confidence
from lightning_selective.functional import inputs, options, rates
from lightning_selective.functional.inputs import LEFT_OUT, NO_CLASSES
from lightning_selective.functional.rows import Encoding, Rows, encode_rows
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import columns_of, is_table
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.base import add_table, total_of
from lightning_selective.metrics.predictions import TABLE_ROW, Predictions
from lightning_selective.task import Task


def check_outputs(preds: Any, target: Any, correct: Any, confidence: Any) -> None:
    """Raise unless the model's outputs are given in exactly one of the two ways."""
    if correct is None:
        is_complete = preds is not None and target is not None
    else:
        is_complete = preds is None and target is None and confidence is not None
    if not is_complete:
        raise TypeError("Give either `preds` and `target`, or `correct` and `confidence` by name.")


def from_arguments(
    task: Task, preds: Any, target: Any, groups: Any, confidence: Any, clusters: Any, classes: int | None = None
) -> Predictions:
    """Check the types and shapes of the arguments of `SelectiveMonitor.update`.

    If ``classes`` is given, ``preds`` are class ids. If it is `NO_CLASSES`, ``preds`` and ``target`` are ``correct``.
    """
    name, like_name = ("correct", "correct") if classes == NO_CLASSES else ("target", "preds")
    inputs.check_tensor(name, target)
    if classes is None:
        inputs.check_preds(preds)
        if task.labels is None:
            target = target.squeeze(1) if target.ndim == 2 else target
        elif not preds.shape == target.shape == (len(preds), len(task.labels)):
            raise ValueError(
                f"With {len(task.labels)} `labels`, `preds` and `target` must both have shape [N, {len(task.labels)}], "
                f"got {list(preds.shape)} and {list(target.shape)}."
            )
    if target.ndim != 1 and (classes or task.labels is None):
        advice = " For a multi-label task, name its columns with `labels`. For a one-hot target, pass target.argmax(1)."
        raise ValueError(f"`{name}` must have shape [N], got {list(target.shape)}.{'' if classes else advice}")
    for column_name, column in ((name, target), ("confidence", confidence)):
        if column is not None:
            is_per_label = target.ndim == 2 and getattr(column, "shape", None) == target.shape
            inputs.check_column(column_name, column[:, 0] if is_per_label else column, preds, like_name)
    if clusters is not None:
        if task.cluster is not None or not task.exact:
            raise ValueError("`clusters` needs exact=True, and a Groups without a `cluster` of its own. Leave it out.")
        inputs.check_clusters(clusters, preds)
    batch = Predictions(
        preds.detach(),
        target,
        _group_columns(task.scheme, groups, preds),
        confidence=confidence,
        clusters=clusters,
        classes=classes,
        cluster_name="clusters",
    )
    return batch.without_classes() if classes == NO_CLASSES else batch


def _group_columns(scheme: Groups, groups: Any, preds: Tensor) -> dict[Key, Tensor]:
    if not scheme.keys:
        if groups is not None:
            raise ValueError("`groups` were passed, but the monitor was made without any. Give it their number.")
        return {}
    if groups is None:
        raise TypeError(f"`groups` is missing: there are {len(scheme.names)} groups, so pass each row's.")
    if len(scheme.keys) > 1 and not is_table(groups):
        raise ValueError(f"`groups` must be a dict or a DataFrame with the columns {list(scheme.keys)}.")
    given = columns_of(groups if is_table(groups) else {scheme.keys[0]: groups}, scheme.keys)
    columns = {key: to_device(scheme.to_tensor(key, given[key]), preds.device) for key in scheme.keys}
    for key, column in columns.items():
        if scheme.row_shape(column) != preds.shape[:1]:
            raise ValueError(
                f"`groups` must have one entry for each of the {len(preds)} rows, or be boolean of shape "
                f"[{len(preds)}, {len(scheme.names)}], but {key!r} has shape {list(column.shape)}."
            )
    return columns


class ScoreKind(NamedTuple):
    """The sort of scores in an evaluation. All its batches must be of one kind.

    A monitor's state stores the fields in this order, so new ones go at the end.
    """

    classes: int = 2
    input_type: options.InputType = "logits"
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
        """Raise if the task's options do not apply to such a batch."""
        classes, scheme = batch.num_classes, task.scheme
        has_positives = classes == 2 and batch.classes is None
        has_threshold = set(task.decision_thresholds) != {0.5}
        if classes == NO_CLASSES and (has_threshold or task.labels or (scheme.is_crossed and scheme.names)):
            option = "Each of `labels`, `decision_threshold`, `cross_with_label` and `by_label`"
            raise ValueError(f"{inputs.NEEDS_CLASSES.format(option)} Leave it out.")
        if classes == NO_CLASSES and batch.ignore_index in (0, 1):
            raise ValueError("In `correct`, 0 is wrong and 1 is right. Leave out `ignore_index`: NaN leaves a row out.")
        if has_threshold and not has_positives:
            raise ValueError("`decision_threshold` applies to two classes only, and to their scores. Leave it out.")
        if batch.classes == 2 and not task.exact:  # its bins could not show a `confidence` that is a class's score
            raise ValueError("exact=False needs scores, but `preds` are two predicted classes. Use exact=True.")
        follows_step = has_positives and not has_threshold and batch.decision_threshold != 0.5
        return cls(
            classes,
            batch.input_type or "logits",
            "softmax_response" if batch.confidence is None else batch.confidence_kind,
            has_positives,
            batch.cluster_name,
            step_threshold=batch.decision_threshold if follows_step else None,
            is_pooled=not scheme.names and not NO_CLASSES < classes <= MAX_CLASS_GROUPS,
        )

    def settle(self, task: Task) -> Task:
        """The task, with what only the scores could show."""
        if self.step_threshold is not None:
            threshold = options.check_decision_threshold(self.step_threshold)
            task = task._replace(decision_thresholds=(threshold,) * len(task.decision_thresholds))
        return task.with_classes(self.classes, self.is_pooled)

    def __str__(self) -> str:
        if self.classes == NO_CLASSES:
            return "`correct` and `confidence`"
        confidence = " with a confidence" if self.confidence == "own" else ""
        threshold = "" if self.step_threshold is None else f", decided at {self.step_threshold:.9g}"
        pooled = ", in one group" if self.is_pooled else ""
        return f"{self.classes} classes as {self.input_type}{confidence}{threshold}{pooled}"


def encode(
    task: Task, batch: Predictions, label: Tensor, outcomes: list[Tensor], overcounts: list[Tensor]
) -> tuple[Rows, Tensor]:
    """Encode a batch whose ``labels()`` are ``label``. If its cells cannot show its outcomes, add to those tables.

    Returns:
        The rows. With several labels, their confidences and cells have a column for each, as do crossed members.
        The counts of rows without a traced group, of those that lack each group column, and of bad values in each.
    """
    scheme, classes = task.scheme, batch.num_classes
    by_label = label.reshape(len(label), len(task.decision_thresholds))
    pieces = []
    for column, threshold in enumerate(task.decision_thresholds):
        preds, target, confidence = batch.preds, by_label[:, column], batch.confidence
        if task.labels is not None:
            preds = preds[:, column]
        if confidence is not None and confidence.ndim == 2:
            confidence = confidence[:, column]
        if column == 0 or scheme.is_crossed:
            assigned = scheme.assign(batch.groups, target, classes)
        clusters = batch.clusters if assigned.clusters is None else assigned.clusters
        encoding = Encoding(len(scheme.names), batch.input_type, LEFT_OUT, threshold)
        pieces.append(encode_rows(encoding, preds, target, assigned.groups, confidence, clusters, batch.classes))

    rows = pieces[0]._replace(table_rows=batch.groups.get(TABLE_ROW))
    if not scheme.overlaps:
        rows = rows._replace(members=None)
    if rows.members is not None and not task.exact:
        raise ValueError("exact=False keeps no rows, so it takes only group ids. Use exact=True.")
    if classes == 2 and batch.classes is None:
        rows = rows._replace(target=None)  # the cells say it
    else:
        _add_outcomes(outcomes, overcounts, task, classes, rows, assigned.groups)
    if task.labels is not None:
        confidences, cells, members, *_ = zip(*pieces, strict=True)
        rows = rows._replace(confidence=torch.stack(confidences, 1), cell=torch.stack(cells, 1))
        if scheme.is_crossed and rows.members is not None:
            rows = rows._replace(members=torch.stack(members, 1))

    faults = label.new_zeros(1 + 2 * len(scheme.keys))
    is_counted = (by_label != LEFT_OUT).any(1)
    if batch.untraced is not None:
        faults[0] = (batch.untraced & is_counted).sum()
    if assigned.missing is not None and assigned.unlisted is not None:
        faults[1:] = (torch.cat([assigned.missing, assigned.unlisted], 1) & is_counted[:, None]).sum(0)
    return rows, faults


def _add_outcomes(
    outcomes: list[Tensor], overcounts: list[Tensor], task: Task, classes: int, rows: Rows, groups: Tensor
) -> None:
    """Count the outcomes by attribute, unless there are no classes or too many."""
    size, device = task.num_attributes(classes), groups.device
    if classes == NO_CLASSES or size * classes > options.MAX_TABLE_CELLS:
        return
    if task.scheme.is_crossed:
        groups = groups % size if groups.ndim == 1 else groups.unflatten(1, (classes, size)).any(1)
    counts = total_of(outcomes or [rates.no_outcomes(size, classes, device)], device)
    outcomes[:] = [rates.count_outcomes(counts, rows, groups, len(task.scheme.names), classes)]
    if groups.ndim == 2:
        counts, extra = rates.no_outcomes(1, classes, device).int(), groups.sum(1).int() - 1  # MPS cannot add int64
        pooled = torch.zeros_like(extra)
        add_table(overcounts, rates.count_outcomes(counts, rows, pooled, len(task.scheme.names), classes, extra))
