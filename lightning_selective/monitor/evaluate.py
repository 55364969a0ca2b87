"""`evaluate`: a `Report` from tensors, arrays, lists or pandas objects, in one call."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.inputs import MISSING_GROUP_HINT, NEEDS_CLASSES, NO_CLASSES, BadValuesError
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.groups import Groups, cells
from lightning_selective.groups.columns import Cluster
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.predictions import LEFT_OUT, TABLE_ROW, Predictions
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.arrays import as_tensor, check_rows_match, read_outputs
from lightning_selective.monitor.encoding import check_outputs, from_arguments
from lightning_selective.monitor.monitor import SelectiveMonitor
from lightning_selective.report import Report
from lightning_selective.task import Task, scheme_of


def evaluate(
    preds: Any = None,
    target: Any = None,
    groups: Any = None,
    *,
    correct: Any = None,
    table: Any = None,
    clusters: Any = None,
    confidence: Any = None,
    input_type: InputType | None = None,
    ignore_index: int | None = LEFT_OUT,
    num_groups: int | None = None,
    group_names: Sequence[str] | None = None,
    coverages: Sequence[float] = (0.9, 0.8, 0.5),
    group_weights: Numbers | None = None,
    labels: Sequence[str] | None = None,
    decision_threshold: float | Sequence[float] = 0.5,
    cross_with_label: bool = False,
    exact: bool = True,
    min_gap: float = 0.02,
) -> Report:
    """The `Report` of a model's predictions. Rows match by position, and it never waits for another process.

    The options that are not listed here are those of `SelectiveMonitor`.

    Args:
        preds: ``[N, K]`` scores, ``[N]`` for the score of class 1, ``[N, L]`` with ``labels``, or ``[N, T, K]`` for
            ``T`` tokens a row. With a ``confidence``, it may be the predicted classes: integers, booleans or text.
        target: ``[N]`` class ids or the names of the columns of ``preds``, ``[N, L]`` with ``labels``, or ``[N, T]``.
            NaN is unknown.
        groups: A column of ids or of text, boolean ``[N, G]`` membership, a table whose columns are attributes, or a
            `Groups`. With none, the true classes are the groups, or with ``correct`` all the rows are one.
        correct: ``[N]``, whether each answer is right: true or false, 1 or 0, and NaN if unknown. With ``confidence``,
            it replaces ``preds`` and ``target`` for a task without classes.
        table: A DataFrame or a dict of columns about the rows, for a `Groups` to read and `Report.find_groups` to
            search.
        clusters: ``[N]`` ids or names of the independent units, such as patients.
        confidence: ``[N]``, in place of the softmax response. Only its order matters.

    Examples:
        >>> report = evaluate([4.0, 3.0, 2.0, 1.0], [1, 0, 1, 1], ["north", "south", "north", "south"])
        >>> report.to_frame(coverage=0.5)["accuracy"].to_dict()
        {'north': 1.0, 'south': 0.0}
    """
    check_outputs(preds, target, correct, confidence)
    check_rows_match(
        preds=preds,
        target=target,
        correct=correct,
        confidence=confidence,
        groups=groups,
        table=table,
        clusters=clusters,
    )

    # The model's outputs
    source: str = input_type or "logits"
    num_classes = None  # unless the predictions are class ids, or there are no classes
    if correct is None:
        scores, truth, classes = read_outputs(preds, target, labels, ignore_index)
    elif input_type is None:
        scores = truth = as_tensor("correct", correct)
        classes, num_classes = None, NO_CLASSES
        source, input_type = "`correct` and `confidence`", "logits"
    else:
        raise ValueError(f"{NEEDS_CLASSES.format('`input_type`')} Leave it out.")
    if not scores.numel():
        raise ValueError("`preds` or `correct` is empty, so there is nothing to evaluate.")
    if classes:
        if confidence is None:
            raise TypeError(
                "`preds` are classes, which do not say what to abstain on. Pass scores, or add `confidence`."
            )
        if decision_threshold != 0.5:
            raise ValueError("The predictions are classes, so `decision_threshold` has nothing to cut. Leave it out.")
        source, input_type, ignore_index = "predicted classes", "logits", LEFT_OUT
        if not scores.is_floating_point():
            num_classes = len(classes)
    has_tokens = labels is None and scores.ndim == 3 and truth.ndim == 2
    if has_tokens:
        scores = _with_classes_last(scores, truth)
    device = scores.device
    if confidence is not None:
        confidence = as_tensor("confidence", confidence, device)

    # The groups
    if table is not None and any(len(column) != len(scores) for column in cells.columns_of(table).values()):
        raise ValueError(f"`table` must have a row for each of the {len(scores):,} predictions.")
    width = 2 if labels is not None or scores.ndim < 2 else max(2, scores.shape[-1])
    class_names = classes or list(map(str, range(width)))
    columns, described = groups, None
    if cells.is_table(groups):
        table = groups if table is None else table
        described = Groups.from_table(groups, by_label=class_names if cross_with_label else None)
        cross_with_label = False
    elif isinstance(groups, Groups):
        columns, described = _columns_for(groups, table, clusters), groups
        clusters = clusters if groups.cluster is None else None
    elif groups is not None:
        columns, size, group_names = _read_lone_column(groups, num_groups, group_names)
        num_groups = num_groups or size * (len(class_names) if cross_with_label else 1)
    elif classes and len(classes) <= MAX_CLASS_GROUPS:
        described = Groups.of_classes(classes)
    scheme = scheme_of(num_groups, described, group_names, crossed=cross_with_label)
    task = Task.checked(scheme, coverages, group_weights, exact, labels, decision_threshold, min_gap)
    units = None if clusters is None else Cluster("clusters").read(clusters).to(device)

    # All the rows are one batch.
    if has_tokens:
        rows = from_arguments(task, scores[:, 0], truth[:, 0], columns, None, units)
        batch = _by_token(task, rows, scores, truth, confidence)
    else:
        batch = from_arguments(task, scores, truth, columns, confidence, units, num_classes)
    if clusters is not None:
        batch = batch._replace(cluster_name=str(getattr(clusters, "name", None) or "clusters"))
    monitor = SelectiveMonitor.for_task(task, Processes(device))
    options.check_input_type(input_type)
    monitor.add(batch._replace(input_type=input_type, ignore_index=options.check_ignore_index(ignore_index)))

    if isinstance(table, Mapping):  # a tensor that is part of a graph cannot be copied
        table = {key: column.detach() if isinstance(column, Tensor) else column for key, column in table.items()}
    report = monitor.finish(source, table=copy.deepcopy(table))  # the user may change their table later
    if report.problem is not None:
        raise BadValuesError(report.problem)
    return report


def _with_classes_last(scores: Tensor, truth: Tensor) -> Tensor:
    """Return ``[N, T, K]``, from that or from the ``[N, K, T]`` that PyTorch's losses take."""
    fitting = [each for each in (scores, scores.mT) if each.shape[:2] == truth.shape]
    if len(fitting) != 1:
        raise ValueError(
            f"With `target` of shape {list(truth.shape)}, it is not clear which axis of `preds`, {list(scores.shape)}, "
            "has the classes. Flatten them to [N·T, K] and [N·T], and pass each token's row as `clusters`."
        )
    return fitting[0]


def _by_token(task: Task, rows: Predictions, scores: Tensor, truth: Tensor, confidence: Tensor | None) -> Predictions:
    """Return a prediction for each token, in the groups of its row. The tokens of a row are not independent."""
    if not task.exact:
        raise ValueError("exact=False would count the tokens of a row as independent. Use exact=True.")
    if confidence is not None and confidence.shape != truth.shape:
        raise ValueError(f"`confidence` must have the shape of `target`, got {list(confidence.shape)}.")
    row = torch.arange(truth.numel(), device=truth.device) // truth.shape[1]
    tokens = rows.take(row)
    return tokens._replace(
        preds=scores.detach().flatten(0, 1).squeeze(1),
        target=truth.flatten(),
        groups={**tokens.groups, TABLE_ROW: row},
        confidence=None if confidence is None else confidence.flatten(),
        clusters=row if tokens.clusters is None else tokens.clusters,
        cluster_name="row",
    )


def _columns_for(groups: Groups, table: Any, clusters: Any) -> Any:
    """Return the columns of ``table`` that a `Groups` reads. ``clusters`` may stand in for that of its cluster."""
    columns = {} if table is None else cells.columns_of(table)
    if groups.cluster is not None and clusters is not None:
        own = columns.setdefault(groups.cluster, clusters)
        if not np.array_equal(cells.distinct(own).codes, cells.distinct(clusters).codes):
            raise ValueError(f"`clusters` and the column {groups.cluster!r} part the rows differently. Give only one.")
    if not columns.keys() >= set(groups.keys):
        error = TypeError if table is None else ValueError
        raise error(
            f"The Groups reads the columns {list(groups.keys)}, but the table has {list(columns)[:30]}. Pass "
            "table=<DataFrame> with all of them. A cluster may also be given as `clusters`."
        )
    return columns if groups.keys else None


def _read_lone_column(
    groups: Any, size: int | None, names: Sequence[str] | None
) -> tuple[Any, int, Sequence[str] | None]:
    """Return a column of groups as the monitor takes it, how many groups it has, and their names."""
    if names is not None:
        return groups, len(names), names
    numbers = cells.as_numbers(groups)
    if numbers is not None and (size or numbers.ndim > 1):  # ids as they stand, or membership
        return groups, size or numbers.shape[1], None

    # Each value that occurs is a group.
    column = cells.distinct(groups)
    missing = column.spread([value in (None, -1, -100) for value in column.values]).sum()
    if missing:
        raise BadValuesError(f"`groups` has {missing:,} row(s) whose group is missing. {MISSING_GROUP_HINT}")
    ids = {value: position for position, value in enumerate(cells.sorted_values(column.values))}
    names = tuple(map(_group_name, ids))
    are_default = names == options.check_group_names(None, len(ids))
    return column.spread(list(map(ids.get, column.values))), len(ids), None if are_default else names


def _group_name(value: Any) -> str:
    """Name the group of a value, as in "north" or "group 2021"."""
    if type(value) not in (int, float):
        return str(cells.storable(value))
    if value % 1:
        raise BadValuesError(f"`groups` has the fraction {value}. Cut it into bands: Groups.from_table(..., cuts=...).")
    return f"group {int(value)}"
