"""Turns the audit's flags and rows into one call of `evaluate`."""

import contextlib
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_selective import Groups, Report, evaluate
from lightning_selective.cli.rows import Rows, canonical, categories, shares
from lightning_selective.functional.confidence import not_probabilities
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.monitor import arrays
from lightning_selective.tables import DataError, Table, fold
from lightning_selective.text import listing, printable

MAX_GROUPS = 10_000


def note(text: str, kind: str = "Note") -> None:
    """Print a line on the standard error, where it does not disturb ``--json``."""
    print(f"{kind}: {printable(text)}", file=sys.stderr)


def evaluate_rows(rows: Rows, arguments: Namespace) -> Report:
    """Return the report of these rows. What is wrong with a cell is found here, where its line is still known."""
    labels = preds = correct = clusters = confidence = None
    input_type: Any = "probabilities" if arguments.probabilities else "logits"
    target: Any
    classes: list[str]
    if arguments.correct:
        correct = shares(rows.truth, *arguments.correct)
        problem = "is neither true nor false, 1 nor 0. Cut a graded score yourself, or pass --skip-unlabelled"
        rows.truth.require(np.isin(correct, [0, 1]), arguments.correct[0], problem)
        target, classes, input_type = None, [], None
    elif arguments.prediction:
        preds, target, classes = _predicted_classes(rows, arguments)
    else:
        if rows.truth_is_numeric:
            target, labels, classes = _numeric_truth(rows, arguments)
        preds = _scores(rows.output, arguments, labels)
        count = 2 if labels or preds.ndim == 1 else preds.shape[1]
        if not rows.truth_is_numeric:
            target, classes = _true_classes(rows.truth, arguments, count)
        if len(classes) != count:
            raise DataError(f"The scores are for {count} classes, but --target or --classes has {len(classes)}.")
        if preds.ndim == 1:
            advice = f"Give the other class's column, or swap the classes with --classes {classes[1]} {classes[0]}."
            arrays.check_lone_column(arguments.scores[0], preds, target, classes[0], advice)

    groups, table = _groups(rows, arguments, target, classes)
    for name in arguments.cluster:
        units = categories(rows.table_with(name), name, allow_blank=True)
        clusters = pd.Series(units.codes, dtype=np.int64, name=name).mask(units == "", NO_CLUSTER)
    for name in arguments.confidence:
        confidence = rows.output.numbers(name)
    cuts = arguments.decision_threshold
    if arguments.score or not cuts:  # a score comes with its cut taken off
        cuts = [0.5]
    report = evaluate(
        preds,
        target,
        groups,
        correct=correct,
        table=table,
        clusters=clusters,
        confidence=confidence,
        input_type=input_type,
        coverages=[arguments.coverage],
        group_weights=arguments.group_weights and _weights(arguments.group_weights, groups.names),
        labels=labels,
        decision_threshold=cuts[0] if len(cuts) == 1 else cuts,
        min_gap=arguments.min_gap,
    )
    searched = {name: rows.table_with(name).numbers_or_text(name) for name in rows.searched}
    report = report.with_fields(coverage=arguments.coverage, table=searched)
    if arguments.score:  # thresholds are distances from the cut, and no probabilities
        for each in (report, *report.labels.values()):
            cut = arguments.decision_threshold[(each.rule.column or 0) % len(arguments.decision_threshold)]
            each.rule = replace(each.rule, confidence="own", score_cut=cut)
    return report


def _scores(table: Table, arguments: Namespace, labels: Sequence[str] | None) -> np.ndarray:
    """Return ``[N, K]``, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``."""
    scores = np.column_stack(list(map(table.numbers, arguments.scores)))
    width = scores.shape[1]
    if arguments.score:
        if width != len(labels or [None]) or len(arguments.decision_threshold) not in (1, width):
            raise DataError("--score takes one number for each label, and one --decision-threshold or one for each.")
        scores = 2 * (scores - arguments.decision_threshold)  # as logits, whose confidence is the distance from the cut

    by_prediction = torch.from_numpy(scores.reshape(-1, 1) if labels else scores)
    is_probability = ~not_probabilities(by_prediction).numpy().reshape(len(scores), -1)
    if arguments.probabilities:
        table.require(
            is_probability,
            arguments.scores[0],
            "is in a row whose scores are not probabilities, which lie from 0 to 1 and sum to 1 over the classes. For "
            "logits, use --logits. For a score with a cut, use --score and --decision-threshold",
        )
    is_lone = labels or width == 1
    if arguments.logits and is_probability.all() and (is_lone or (scores % 1).any()):  # one-hot rows read alike
        raise DataError(
            "The --logits lie between 0 and 1 in every row, as probabilities do. If they are, use --probabilities. If "
            "not, use --score with --decision-threshold 0."
        )
    return scores[:, 0] if width == 1 and not labels else scores


def _numeric_truth(rows: Rows, arguments: Namespace) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """Return the target, the labels of a multi-label task and the classes, from columns or lists of zeros and ones."""
    columns = arguments.truths
    arrays.check_pairs(arguments.scores, columns, "The truth")
    truth = rows.shares_of_truth(columns)
    positions = list(map(str, range(truth.shape[1])))
    if arguments.labels and len(columns) == len(positions):
        return truth, columns, ["0", "1"]
    if arguments.labels and len(columns) == 1:
        return truth, arguments.classes or [f"{columns[0]} {position}" for position in positions], ["0", "1"]
    problem = (
        "is in a row where --target does not mark exactly one class. For a multi-label task use --labels, or leave "
        "such rows out with --skip-unlabelled"
    )
    is_marked = truth >= 0.5
    rows.truth.require(is_marked.sum(1) == 1, columns[0], problem)
    return is_marked.argmax(1), None, columns if len(columns) > 1 else positions


def _true_classes(table: Table, arguments: Namespace, count: int) -> tuple[np.ndarray, list[str]]:
    """Return each row's class, or its share of votes for class 1, and the classes' names."""
    (name,) = arguments.target
    column = categories(table, name)
    # With so many classes, "1.000" may be a thousand, and is refused.
    labels = column.categories.str.replace(r"^(\d+)[.,]000$", r"\1" if count <= 1000 else "?", regex=True)
    ids = _class_ids(labels, arguments, count)
    is_share = (count == 2) & (ids >= 0) & (ids <= 1)
    problem = (
        f"is not a class from 0 to {count - 1}, or one of --classes. List all the labels in the classes' order with "
        "--classes. If it marks a row without a label, pass it to --skip-unlabelled"
    )
    table.require((np.isin(ids, range(count)) | is_share)[column.codes], name, problem)
    spelled = dict(zip(ids, column.categories, strict=True))
    return ids[column.codes], [spelled.get(at, str(each)) for at, each in enumerate(arguments.classes or range(count))]


def _class_ids(labels: pd.Index, arguments: Namespace, count: int) -> np.ndarray:
    """Return the class of each label. One that is no class gets −1, NaN, or the number that it spells."""
    if not arguments.classes:
        remedy = "or list the labels in the columns' order with --classes"
        return arrays.class_ids(list(labels.str.replace(",", ".")), arguments.scores, count, remedy)
    known = pd.Index([fold(canonical(name)) for name in arguments.classes])
    if not known.is_unique:
        raise DataError(f"--classes must list different labels, but it lists {arguments.classes}.")
    # Numbers in an order of their own may say which label each numbered output of the model stands for.
    if not known.str.isdecimal().all() or known.map(int).is_monotonic_increasing:
        arrays.check_pairs(arguments.scores, arguments.classes, "--classes")
    return known.get_indexer(labels.map(fold))


def _predicted_classes(rows: Rows, arguments: Namespace) -> tuple[Any, Any, list[str]]:
    """Return each row's predicted and true class, and the classes' names."""
    if rows.truth_is_numeric:
        raise DataError("With --prediction, the truth must be one --target column that holds the true label.")
    (name,) = arguments.target
    truth = categories(rows.truth, name)
    predicted = categories(rows.output, *arguments.prediction)
    _note_twins(name, truth)
    unpredicted = truth.categories.difference(predicted.categories)
    marks = {"-100", *unpredicted[unpredicted.str.lower().isin(arrays.UNLABELLED)]} - set(arguments.classes)
    problem = "may mark a row without a label. If so, pass --skip-unlabelled. If it is a class, list it in --classes"
    rows.truth.require(~truth.isin(marks), name, problem)

    # Which of two classes is the positive one is known from --classes, from 0 and 1, or from true and false.
    values = truth.categories.union(predicted.categories)
    ids = _class_ids(values, arguments, 2)
    if len(arguments.classes) <= 2 and sorted(ids) == [0, 1]:
        classes = list(values[ids.argsort()])
        return predicted.set_categories(classes).codes, truth.set_categories(classes).codes, classes
    if arguments.classes:  # `--class-accuracy` follows their order
        ids = _class_ids(truth.categories, arguments, 2)
        truth = truth.reorder_categories(truth.categories[ids.argsort()])
    *_, classes = arrays.number_predicted_classes(predicted, truth, None)
    return predicted, truth, classes


def _groups(rows: Rows, arguments: Namespace, target: Any, classes: list[str]) -> tuple[Groups, dict[str, Any]]:
    """Return the groups, and the columns that they are made from."""
    columns = {}
    for name in arguments.group + arguments.attribute:
        columns[name] = categories(rows.table_with(name), name, allow_blank=not arguments.group)
        if not any(columns[name].categories):
            raise DataError(f"The column {name!r} is blank in every row, so it makes no groups. Leave it out.")
        _note_twins(name, columns[name])

    if arguments.attribute or arguments.flag:
        groups = Groups(
            {name: list(filter(None, column.categories)) for name, column in columns.items()},
            flags=arguments.flag,
            intersections=arguments.intersections,
            by_label=classes if arguments.cross_with_label else None,
            min_rows=arguments.min_rows,
        )
        return groups, columns | {name: shares(rows.table_with(name), name, ["-1", "-1.0"]) for name in arguments.flag}
    if arguments.cross_with_label and target.ndim > 1:
        raise DataError("With several labels, --cross-with-label needs --attribute or --flag.")
    if not columns:
        return Groups.of_classes(classes, arguments.min_rows), {}
    if arguments.cross_with_label:
        if not isinstance(target, pd.Categorical):
            target = pd.Categorical.from_codes((target + 0.5).astype(int), classes)
        columns = {arguments.truths[0]: target} | columns
    names, ids = _combinations(columns)
    return Groups.numbered(len(names), names, min_rows=arguments.min_rows), {"group": ids}


def _combinations(columns: dict[str, pd.Categorical]) -> tuple[list[str], np.ndarray]:
    """Return the names of the combinations of values that occur, in order, and each row's position among them."""
    grouped = pd.DataFrame(columns).groupby(list(columns), observed=True)
    if grouped.ngroups > MAX_GROUPS:
        raise DataError(f"{list(columns)} make {grouped.ngroups:,} groups, and the limit is {MAX_GROUPS:,}.")
    combinations = grouped.size().index.to_frame().astype(str)
    if len(columns) > 1:  # "y=1/place=0" says more than "1/0"
        for name, values in combinations.items():
            combinations[name] = values.mask(values.str.isdecimal(), f"{name}=" + values)
    names = list(map("/".join, combinations.to_numpy()))
    if len(set(names)) < len(names):  # the values hold slashes of their own
        names = ["/".join(map(repr, values)) for values in combinations.to_numpy()]
    return names, grouped.ngroup().to_numpy(np.int32)


def _note_twins(name: str, column: pd.Categorical) -> None:
    """Point out values that are probably one, typed in two ways."""
    seen: dict[str, str] = {}
    for value in column.categories:
        letters = filter(str.isprintable, unicodedata.normalize("NFKC", value).casefold())
        twin = seen.setdefault("".join(letters).replace(" ", "").rstrip("."), value)
        if twin != value:
            note(f"in column {name!r}, {twin!r} and {value!r} are counted as different values.")


def _weights(given: list[str], group_names: Sequence[str]) -> list[float]:
    """Read ``NAME=W`` pairs, or bare numbers in the order of the groups."""
    weights = dict(zip(group_names, given, strict=False))
    if "=" in "".join(given):
        weights = {name.strip(): weight for name, _, weight in (item.rpartition("=") for item in given)}
    with contextlib.suppress(KeyError, ValueError):
        if len(given) == len(group_names):
            return [float(weights[name]) for name in group_names]
    listed = listing(list(map(repr, group_names)), 20)
    raise DataError(f"--group-weights must give one number to each of the {len(group_names)} groups: {listed}.")
