"""`evaluate`: a `Report` from tensors, arrays, lists or pandas objects, in one call."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.confidence import look_like_probabilities
from lightning_selective.functional.inputs import MISSING_GROUP_HINT, BadValuesError
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.groups import Groups
from lightning_selective.groups.cells import as_numbers, columns_of, distinct, is_table, sorted_values
from lightning_selective.groups.columns import Cluster
from lightning_selective.metrics.steps import StepMonitor
from lightning_selective.predictions import LEFT_OUT, from_arguments
from lightning_selective.processes import Processes
from lightning_selective.report import Report
from lightning_selective.task import Task, scheme_of

_PROBABILITIES = (
    '`preds` were read as logits, but they look like probabilities. If they are, pass input_type="probabilities"'
)


def evaluate(
    preds: Any,
    target: Any,
    groups: Any = None,
    *,
    table: Any = None,
    clusters: Any = None,
    confidence: Any = None,
    input_type: InputType = "logits",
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
        preds: ``[N, K]`` scores, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``.
        target: ``[N]`` class ids, or ``[N, L]`` with ``labels``, where NaN is unknown.
        groups: A column of ids or of text, boolean ``[N, G]`` membership, a table whose columns are attributes, or a
            `Groups`. With none, the true classes are the groups.
        table: A DataFrame or a dict of columns about the rows, for a `Groups` to read and `Report.find_groups` to
            search.
        clusters: ``[N]`` ids or names of the independent units, such as patients.
        confidence: ``[N]``, in place of the softmax response. Only its order matters.

    Examples:
        >>> report = evaluate([4.0, 3.0, 2.0, 1.0], [1, 0, 1, 1], ["north", "south", "north", "south"])
        >>> report.to_frame(coverage=0.5)["accuracy"].to_dict()
        {'north': 1.0, 'south': 0.0}
    """
    _check_indexes(preds=preds, target=target, groups=groups, table=table, clusters=clusters, confidence=confidence)
    if labels is not None:
        preds, target = _in_label_order("preds", preds, labels), _in_label_order("target", target, labels)
    scores = _as_tensor("preds", preds, None)
    device = scores.device
    if not scores.numel():
        raise ValueError("`preds` is empty, so there is nothing to evaluate.")
    truth = _as_tensor("target", target, device)
    if labels is None and scores.ndim == 2 and scores.shape[1] > 1 and truth.is_floating_point():
        truth = _class_ids(truth)
    if table is not None:
        _check_table(table, len(scores))

    if is_table(groups):
        columns, table = groups, groups if table is None else table
        described: Any = Groups.from_table(groups, by_label=_class_names(scores, labels) if cross_with_label else None)
        cross_with_label = False
    elif isinstance(groups, Groups):
        if table is None:
            raise TypeError(f"A Groups reads its columns {list(groups.keys)} from `table`. Pass table=<DataFrame>.")
        columns, described = table, groups
    elif groups is not None:
        columns, size, group_names = _numbered(groups, group_names)
        classes = len(_class_names(scores, labels)) if cross_with_label else 1
        described, num_groups = None, num_groups or size * classes
    else:
        columns = described = None
    task = Task.checked(
        scheme_of(num_groups, described, group_names, crossed=cross_with_label),
        coverages,
        group_weights=group_weights,
        exact=exact,
        labels=labels,
        decision_threshold=decision_threshold,
        min_gap=min_gap,
    )
    task.check_clusters(clusters)

    own = None if confidence is None else _as_tensor("confidence", confidence, device)
    units = None if clusters is None else Cluster("clusters").to_tensor(clusters).to(device)
    batch = from_arguments(task.scheme, task.labels, scores, truth, columns, own, units)
    batch = batch._replace(
        input_type=options.check_input_type(input_type),
        ignore_index=options.check_ignore_index(ignore_index),
        cluster_name=str(getattr(clusters, "name", None) or "clusters"),
    )
    doubts = []
    if input_type == "logits" and look_like_probabilities(batch.preds.flatten() if labels else batch.preds):
        doubts.append(_PROBABILITIES)
        warnings.warn(f"{_PROBABILITIES}.", stacklevel=2)

    monitor = StepMonitor(task, Processes(device))
    monitor.update(batch)
    monitor.check(values=False)
    report = monitor.finish(input_type, doubts, table=table)
    if report.problem is not None:
        raise BadValuesError(report.problem)
    return report


def _check_indexes(**arguments: Any) -> None:
    for name, value in list(arguments.items()):
        if isinstance(value, Mapping):
            arguments |= {f"{name}[{key!r}]": column for key, column in value.items()}
    indexes = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"`{name}` and `{indexes[0][0]}` have different pandas indexes, and rows are matched by position. "
                "Align them first, or pass .to_numpy() if their rows are in the same order."
            )


def _in_label_order(name: str, values: Any, labels: Sequence[str]) -> Any:
    """A DataFrame whose columns are the labels is read by name. One that uses their names otherwise is refused."""
    columns = list(getattr(values, "columns", ())) if hasattr(values, "iloc") else []
    if columns and set(labels) <= set(columns):
        return values[list(labels)]
    for label, column in zip(labels, map(str, columns), strict=False):
        if label not in column and any(other in column for other in labels):
            raise ValueError(f"`{name}` has the column {column!r} where `labels` has {label!r}. Give them one order.")
    return values


def _as_tensor(name: str, values: Any, device: torch.device | None) -> Tensor:
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = torch.stack(values)
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype == object and hasattr(values, "iloc") and array.ndim == 1 and np.ndim(array[:1].tolist()) == 2:
            array = np.asarray(array.tolist())  # a column of lists
        if array.dtype == object and hasattr(values, "iloc") and not any(isinstance(x, str) for x in array.flat):
            array = values.to_numpy(dtype=np.float64, na_value=np.nan)
        if array.dtype.kind not in "biuf" or not array.ndim:
            advice = " Number the classes from 0, in the order of the columns of `preds`." if name == "target" else ""
            raise TypeError(f"`{name}` must be an array of numbers, got {array.dtype} of shape {array.shape}.{advice}")
        values = torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
    return values if device is None else values.to(device)


def _class_ids(target: Tensor) -> Tensor:
    """pandas turns whole numbers into floats. Any other float becomes −1, which is counted as a bad target."""
    return torch.where(target == target.round(), target, -1).clamp(-(2**31), 2**31).long()


def _class_names(scores: Tensor, labels: Sequence[str] | None) -> list[str]:
    classes = 2 if labels is not None or scores.ndim < 2 else max(2, scores.shape[1])
    return [str(label) for label in range(classes)]


def _check_table(table: Any, rows: int) -> None:
    if not is_table(table):
        raise TypeError(f"`table` must be a DataFrame or a dict of columns, got {type(table).__name__}.")
    if wrong := {len(column) for column in columns_of(table).values()} - {rows}:
        raise ValueError(f"`table` must have a row for each of the {rows:,} predictions, but it has {wrong.pop():,}.")


def _numbered(groups: Any, names: Sequence[str] | None) -> tuple[Any, int, Sequence[str] | None]:
    """A lone column as the monitor takes it, how many groups it has, and their names."""
    numbers = as_numbers(groups)
    if names is not None:
        return groups, len(names), names
    if numbers is not None and numbers.ndim > 1:
        return numbers, numbers.shape[1], None
    if numbers is not None and numbers.dtype != torch.bool:
        size = int(numbers.nan_to_num(0, 0, 0).max().clamp_min(0)) + 1
        if size > max(len(numbers), 1000):
            raise ValueError(
                f"`groups` has the id {size - 1:,}, but ids count from 0. Pass codes as text, or in a table."
            )
        return numbers, size, None
    column = distinct(groups)
    if missing := column.count([value is None for value in column.values]):
        raise BadValuesError(f"`groups` has {missing:,} row(s) whose group is missing. {MISSING_GROUP_HINT}")
    places = {value: place for place, value in enumerate(sorted_values(column.values))}
    return column.spread([places[value] for value in column.values]), len(places), list(map(str, places))
