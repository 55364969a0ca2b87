"""From the audit's flags and rows to the arguments of `evaluate`."""

import sys
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from lightning_selective.cli.classes import class_ids
from lightning_selective.cli.rows import UNLABELLED, Rows
from lightning_selective.functional.confidence import look_like_probabilities, not_probabilities
from lightning_selective.groups import Groups
from lightning_selective.monitor import column_names as names
from lightning_selective.monitor.arrays import read_outputs
from lightning_selective.monitor.evaluate import evaluate
from lightning_selective.report import Report
from lightning_selective.tables import DataError
from lightning_selective.text import listing, printable

MAX_GROUPS = 10_000


def note(text: str) -> None:
    print(f"Note: {printable(text)}", file=sys.stderr)


def evaluate_rows(rows: Rows, arguments: Namespace) -> Report:
    labels = arguments.labels
    if arguments.prediction:
        preds, target, classes = _predicted_classes(rows, arguments)
    elif rows.truth_is_numeric:
        target, labels, classes = _numeric_truth(rows, arguments)
        preds = _scores(rows, arguments, labels)
        if not labels and len(classes) != _count_classes(preds):
            raise DataError(
                f"The truth has {len(classes)} entries a row, but there are {_count_classes(preds)} scores."
            )
    else:
        preds = _scores(rows, arguments, None)
        target, classes = _true_classes(rows, arguments, _count_classes(preds))
    if arguments.scores and preds.ndim == 1:
        advice = f"Give the other class's column, or turn the classes round with --classes {classes[1]} {classes[0]}."
        names.check_lone_column(arguments.scores[0], preds, target, classes, advice)

    groups, table = _groups(rows, arguments, target, classes)
    clusters = confidence = None
    if arguments.cluster:
        clusters = pd.Series(rows.get("categories", arguments.cluster).codes, name=arguments.cluster)
    if arguments.confidence:
        confidence = rows.output.get("numbers", arguments.confidence)
        rows.output.require(np.array(confidence.ndim == 1), arguments.confidence, "is not a single number")
    cuts = [0.5] if arguments.score else arguments.decision_threshold or [0.5]  # a score comes with its cut taken off
    report = evaluate(
        preds,
        target,
        groups,
        table=table,
        clusters=clusters,
        confidence=confidence,
        input_type="probabilities" if arguments.probabilities else "logits",
        coverages=[arguments.coverage],
        group_weights=_weights(arguments.group_weights, groups.names),
        labels=labels,
        decision_threshold=cuts[0] if len(cuts) == 1 else cuts,
        min_gap=arguments.min_gap,
    )
    searched = {name: rows.typed(name, rows.get("text", name)) for name in rows.searched}
    report = report.with_fields(setting="audit", table=searched)
    if arguments.score:  # thresholds are distances from the cut, and no probabilities
        for each in (report, *report.labels.values()):
            each.rule = replace(each.rule, confidence="own")
    return report


def _count_classes(scores: np.ndarray) -> int:
    return 2 if scores.ndim == 1 else scores.shape[1]


def _scores(rows: Rows, arguments: Namespace, labels: Sequence[str] | None) -> np.ndarray:
    """``[N, K]``, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``."""
    file, cuts = rows.output, arguments.decision_threshold or [0.5]
    scores = np.column_stack([file.get("numbers", name) for name in arguments.scores])
    width = scores.shape[1]
    if labels and width != len(labels):
        raise DataError(f"There are {len(labels)} labels, but {width} scores a row.")
    if len(cuts) not in (1, len(labels or [0])):
        raise DataError(f"--decision-threshold takes one number, or one for each label, but it has {len(cuts)}.")
    if not labels and arguments.decision_threshold and width > (1 if arguments.score else 2):
        raise DataError(f"A cut needs two classes, and --score one number a row, but there are {width} scores a row.")

    by_prediction = torch.from_numpy(scores.reshape(-1, 1) if labels else scores)
    is_one_hot = by_prediction.shape[1] > 1 and not by_prediction.frac().any()  # which reads alike as logits
    if arguments.logits and look_like_probabilities(by_prediction) and not is_one_hot:
        raise DataError(
            "The --logits lie between 0 and 1 in every row, as probabilities do. If they are, use --probabilities. "
            "If not, use --score with --decision-threshold 0."
        )
    if arguments.probabilities:
        file.require(
            ~not_probabilities(by_prediction).reshape(len(scores), -1).any(1).numpy(),
            arguments.scores[0],
            "is in a row whose scores are not probabilities, which lie from 0 to 1 and sum to 1 over the classes. For "
            "logits, use --logits. For a score with a cut, use --score and --decision-threshold",
        )
    if arguments.score:
        scores = 2 * (scores - cuts)  # as logits, whose softmax response is the distance from the cut
    return scores[:, 0] if width == 1 and not labels else scores


def _numeric_truth(rows: Rows, arguments: Namespace) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """The target, the labels of a multi-label task, and the classes' names, from columns or lists of zeros and ones."""
    columns = arguments.labels or arguments.target
    names.check_pairs(arguments.scores, columns, "--labels" if arguments.labels else "--target")
    shares = np.column_stack([rows.truth.get("truth", name) for name in columns])
    is_marked, width = shares >= 0.5, shares.shape[1]
    is_one_hot = is_marked.sum(1) == 1
    if len(columns) == width and arguments.labels:
        return shares, columns, ["0", "1"]
    if len(columns) == 1 and (arguments.labels or not is_one_hot.all()):
        return shares, arguments.classes or [f"{columns[0]} {at}" for at in range(width)], ["0", "1"]
    problem = (
        "is in a row where --target does not mark exactly one class. For a multi-label task use --labels. To leave "
        "out rows without a class, pass --skip-unlabelled"
    )
    rows.truth.require(is_one_hot, columns[0], problem)
    return is_marked.argmax(1), None, columns if len(columns) > 1 else list(map(str, range(width)))


def _true_classes(rows: Rows, arguments: Namespace, count: int) -> tuple[np.ndarray, list[str]]:
    """Each row's class, or its share of votes for class 1, and the classes' names."""
    name = arguments.target[0]
    column = rows.truth.get("categories", name)
    values, classes = list(column.categories), arguments.classes or list(map(str, range(count)))
    if count == 2 and not arguments.classes:
        shares = rows.typed(name, pa.array(values, pa.large_string()))
        if shares.dtype != object and (shares % 1).any() and ((shares >= 0) & (shares <= 1)).all():
            return shares[column.codes], classes
    known = class_ids(values, arguments.classes, arguments.scores, count)
    problem = f"is not a class from 0 to {count - 1}. List the labels in the classes' order with --classes"
    if arguments.classes:
        problem = "is not one of --classes"
    target = known[column.codes]
    rows.truth.require(target >= 0, name, f"{problem}. If it marks a row without a label, pass it to --skip-unlabelled")
    spelled = dict(zip(known.tolist(), values, strict=True))
    return target, [spelled.get(number, label) for number, label in enumerate(classes)]


def _predicted_classes(rows: Rows, arguments: Namespace) -> tuple[Any, Any, list[str]]:
    """Each row's predicted and true class, and the classes' names."""
    if rows.truth_is_numeric:
        raise DataError("With --prediction, --target must be one column that holds the true label.")
    name = arguments.target[0]
    truth, predicted = rows.truth.get("categories", name), rows.output.get("categories", arguments.prediction)
    _note_twins(name, truth)
    unpredicted = truth.categories.difference(predicted.categories)
    marks = {"-100", *unpredicted[unpredicted.str.casefold().isin(UNLABELLED)]} - set(arguments.classes or ())
    problem = "may mark a row without a label. If so, pass --skip-unlabelled. If it is a class, list it in --classes"
    rows.truth.require(~truth.isin(marks), name, problem)

    # Which of two classes is the positive one is known from --classes, from 0 and 1, or from true and false.
    values = truth.categories.union(predicted.categories)
    known = class_ids(values, arguments.classes, [], 2) if len(values) == 2 else np.array([])
    if sorted(known) != [0, 1]:
        return predicted, truth, read_outputs(predicted, truth, None, None).classes or []
    classes = list(values[known])
    return predicted.set_categories(classes).codes, truth.set_categories(classes).codes, classes


def _groups(rows: Rows, arguments: Namespace, target: Any, classes: list[str]) -> tuple[Groups, dict[str, Any]]:
    """The groups, and the columns that they are made from."""
    columns = {name: rows.get("categories", name) for name in arguments.group + arguments.attribute}
    for name, column in columns.items():
        _note_twins(name, column)
    if arguments.cross_with_label and target.ndim > 1 and not arguments.attribute + arguments.flag:
        raise DataError("With several labels, --cross-with-label needs --attribute or --flag.")
    if arguments.group:
        if arguments.cross_with_label:
            columns = {arguments.target[0]: _named(target, classes)} | columns
        group_names, ids = _combinations(columns)
        return Groups.numbered(len(group_names), group_names, min_rows=arguments.min_rows), {"group": ids}
    if not arguments.attribute and not arguments.flag:
        return Groups.of_classes(classes, arguments.min_rows), {}

    groups = Groups(
        {name: [value for value in column.categories if value] for name, column in columns.items()},
        flags=arguments.flag,
        intersections=arguments.intersections,
        by_label=classes if arguments.cross_with_label else None,
        min_rows=arguments.min_rows,
    )
    columns |= {name: rows.get("flag", name) for name in arguments.flag}
    return groups, {name: pd.Series(column) for name, column in columns.items()}


def _named(target: Any, classes: list[str]) -> pd.Categorical:
    """Each row's true class by name."""
    if isinstance(target, pd.Categorical):
        return target
    return pd.Categorical.from_codes(np.floor(target + 0.5).astype(np.int32), classes)


def _combinations(columns: dict[str, pd.Categorical]) -> tuple[list[str], np.ndarray]:
    """The names of the combinations of values that occur, in order, and each row's position among them."""
    grouped = pd.DataFrame(columns).groupby(list(columns), observed=True)
    if grouped.ngroups > MAX_GROUPS:
        raise DataError(f"{list(columns)} make {grouped.ngroups:,} groups, and the limit is {MAX_GROUPS:,}.")
    combinations = grouped.size().index.to_frame().astype(str)
    if len(columns) > 1:  # "y=1/place=0" says more than "1/0"
        for name, values in combinations.items():
            combinations[name] = values.mask(values.str.isdecimal(), f"{name}=" + values)
    group_names = ["/".join(values) for values in combinations.to_numpy()]
    if len(set(group_names)) < len(group_names):  # the values hold slashes of their own
        group_names = ["/".join(map(repr, values)) for values in combinations.to_numpy()]
    return group_names, grouped.ngroup().to_numpy(np.int32)


def _note_twins(name: str, column: pd.Categorical) -> None:
    """Point out values that are probably one, typed in two ways."""
    seen: dict[str, str] = {}
    for value in column.categories:
        plain = unicodedata.normalize("NFKC", value).casefold()
        spelling = "".join(letter for letter in plain if letter.isprintable() and letter != " ").rstrip(".")
        twin = seen.setdefault(spelling, value)
        if twin != value:
            note(f"in column {name!r}, {twin!r} and {value!r} are counted as different values.")


def _weights(given: list[str] | None, group_names: Sequence[str]) -> list[float] | None:
    """From ``NAME=W`` pairs, or from bare numbers in the order of the groups."""
    if given is None:
        return None
    pairs = [item.rpartition("=") for item in given]
    keys = [name.strip() for name, _, _ in pairs] if "=" in "".join(given) else group_names
    if len(given) != len(group_names) or set(keys) != set(group_names):
        listed = listing(list(map(repr, group_names)), 20)
        raise DataError(f"--group-weights must give one weight to each of the {len(group_names)} groups: {listed}.")
    try:
        by_name = {name: float(value) for name, (_, _, value) in zip(keys, pairs, strict=True)}
    except ValueError:
        raise DataError(f"--group-weights must be numbers or NAME=NUMBER pairs, got {given}.") from None
    return [by_name[name] for name in group_names]
