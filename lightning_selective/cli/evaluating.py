"""Turns the audit's flags and rows into one call of `evaluate`."""

import contextlib
import re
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
from lightning_selective.cli.rows import UNLABELLED, Rows, canonical, categories, numbers_or_text, shares
from lightning_selective.functional.confidence import look_like_probabilities, not_probabilities
from lightning_selective.groups.cells import TRUTH_WORDS
from lightning_selective.monitor import arrays
from lightning_selective.tables import DataError, Table, fold
from lightning_selective.text import listing, printable

MAX_GROUPS = 10_000
_SKIP_UNLABELLED = ", or leave such rows out with --skip-unlabelled"


def note(text: str) -> None:
    print(f"Note: {printable(text)}", file=sys.stderr)


def evaluate_rows(rows: Rows, arguments: Namespace) -> Report:
    labels = preds = correct = None
    input_type: Any = "probabilities" if arguments.probabilities else "logits"
    target: Any
    classes: list[str]
    if arguments.correct:
        correct = _correct(rows.truth, arguments.correct)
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
            raise DataError(f"The truth has {len(classes)} entries a row, but there are {count} scores.")
        if preds.ndim == 1:
            advice = f"Give the other class's column, or swap the classes with --classes {classes[1]} {classes[0]}."
            arrays.check_lone_column(arguments.scores[0], preds, target, classes, advice)

    groups, table = _groups(rows, arguments, target, classes)
    clusters = confidence = None
    if arguments.cluster:
        codes = categories(rows.table_with(arguments.cluster), arguments.cluster).codes
        clusters = pd.Series(codes, name=arguments.cluster)
    if arguments.confidence:
        confidence = rows.output.numbers(arguments.confidence)
        rows.output.require(confidence.ndim == 1, arguments.confidence, "is not a single number")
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
    searched = {name: numbers_or_text(rows.table_with(name), name) for name in rows.searched}
    report = report.with_fields(setting="audit", coverage=arguments.coverage, table=searched)
    if arguments.score:  # thresholds are distances from the cut, and no probabilities
        for each in (report, *report.labels.values()):
            cut = arguments.decision_threshold[(each.rule.column or 0) % len(arguments.decision_threshold)]
            each.rule = replace(each.rule, confidence="own", score_cut=cut)
    return report


def _correct(table: Table, name: str) -> np.ndarray:
    """Return whether each row's answer is right."""
    words = categories(table, name, advice=_SKIP_UNLABELLED)
    known = TRUTH_WORDS | {"1": 1, "0": 0}
    values = np.array([known.get(word.casefold(), -1) for word in words.categories])[words.codes]
    problem = "is neither true nor false, 1 nor 0. Cut a graded score yourself"
    table.require(values >= 0, name, problem + _SKIP_UNLABELLED)
    return values


def _scores(table: Table, arguments: Namespace, labels: Sequence[str] | None) -> np.ndarray:
    """Return ``[N, K]``, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``."""
    scores = np.column_stack([table.numbers(name) for name in arguments.scores])
    width = scores.shape[1]
    cuts = arguments.decision_threshold or []
    if labels and width != len(labels):
        raise DataError(f"There are {len(labels)} labels, but {width} scores a row.")
    if len(cuts) > 1 and len(cuts) != len(labels or ()):
        raise DataError(f"--decision-threshold takes one number, or one for each label, but it has {len(cuts)}.")
    if cuts and not labels and width > (1 if arguments.score else 2):
        raise DataError(f"A cut needs two classes, and --score one number a row, but there are {width} scores a row.")

    by_prediction = torch.from_numpy(scores.reshape(-1, 1) if labels else scores)
    if arguments.logits and look_like_probabilities(by_prediction):
        is_one_hot = by_prediction.shape[1] > 1 and not by_prediction.frac().any()  # which reads alike as logits
        if not is_one_hot:
            raise DataError(
                "The --logits lie between 0 and 1 in every row, as probabilities do. If they are, use --probabilities. "
                "If not, use --score with --decision-threshold 0."
            )
    if arguments.probabilities:
        table.require(
            ~not_probabilities(by_prediction).reshape(len(scores), -1).any(1).numpy(),
            arguments.scores[0],
            "is in a row whose scores are not probabilities, which lie from 0 to 1 and sum to 1 over the classes. For "
            "logits, use --logits. For a score with a cut, use --score and --decision-threshold",
        )
    if arguments.score:
        scores = 2 * (scores - cuts)  # as logits, whose softmax response is the distance from the cut
    return scores[:, 0] if width == 1 and not labels else scores


def _numeric_truth(rows: Rows, arguments: Namespace) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """Return the target, the labels of a multi-label task and the classes, from columns or lists of zeros and ones."""
    columns = arguments.labels or arguments.target
    arrays.check_pairs(arguments.scores, columns, "--labels" if arguments.labels else "--target")
    truth = rows.shares_of_truth(columns)
    positions = list(map(str, range(truth.shape[1])))
    is_marked = truth >= 0.5
    is_one_hot = is_marked.sum(1) == 1
    if arguments.labels and len(columns) == len(positions):
        return truth, columns, ["0", "1"]
    if len(columns) == 1 and (arguments.labels or not is_one_hot.all()):
        return truth, arguments.classes or [f"{columns[0]} {position}" for position in positions], ["0", "1"]
    problem = "is in a row where --target does not mark exactly one class. For a multi-label task use --labels"
    rows.truth.require(is_one_hot, columns[0], problem + _SKIP_UNLABELLED)
    return is_marked.argmax(1), None, columns if len(columns) > 1 else positions


def _true_classes(table: Table, arguments: Namespace, count: int) -> tuple[np.ndarray, list[str]]:
    """Return each row's class, or its share of votes for class 1, and the classes' names."""
    name = arguments.target[0]
    column = categories(table, name, advice=_SKIP_UNLABELLED)
    values = list(column.categories)
    classes = arguments.classes or list(map(str, range(count)))
    ids = _class_ids(values, arguments.classes, arguments.scores, count)
    if count == 2 and not arguments.classes and ids.min() < 0:
        votes = numbers_or_text(table, name)
        if votes.dtype != object and (votes % 1).any() and ((votes >= 0) & (votes <= 1)).all():
            return votes, classes
    problem = f"is not a class from 0 to {count - 1}. List the labels in the classes' order with --classes"
    if arguments.classes:
        problem = "is not one of --classes"
    target = ids[column.codes]
    table.require(target >= 0, name, f"{problem}. If it marks a row without a label, pass it to --skip-unlabelled")
    spelled = dict(zip(ids, values, strict=True))
    return target, [spelled.get(number, label) for number, label in enumerate(classes)]


def _class_ids(labels: Sequence[str], classes: list[str] | None, columns: list[str], count: int) -> np.ndarray:
    """Return the class of each label, or −1. Which text means which score is never guessed from the alphabet."""
    if count <= 1000:  # so that "1.000" cannot be a thousand
        labels = [re.sub(r"^(\d+)[.,]000$", r"\1", label) for label in labels]
    if classes:
        known = {fold(canonical(name)): index for index, name in enumerate(classes)}
        if not len(classes) == len(known) == count:
            raise DataError(f"--classes must list {count} different labels, one per class, but it lists {classes}.")
        if not all(map(str.isdecimal, classes)):
            arrays.check_pairs(columns, classes, "--classes")
        return np.array([known.get(fold(label), -1) for label in labels])

    by_number = [int(label) if label.isdecimal() and int(label) < count else -1 for label in labels]
    by_word = [TRUTH_WORDS.get(label.casefold(), -1) if count == 2 else -1 for label in labels]
    named = [arrays.column_of(label, columns) if len(columns) > 1 else None for label in labels]
    by_name = [-1 if position is None else position for position in named]
    is_ambiguous = -1 not in by_number + by_name and by_number != by_name
    best = min([by_name, by_number, by_word], key=lambda ids: ids.count(-1))
    if is_ambiguous or best is not by_name:
        arrays.check_class_order(columns, "List them so, or list the labels in their order with --classes.")
    if is_ambiguous:
        raise DataError(
            f"The labels {labels[:10]} could be positions among the columns {columns[:10]}, or the endings of their "
            "names. List the labels in the columns' order with --classes."
        )
    return np.array(best)


def _predicted_classes(rows: Rows, arguments: Namespace) -> tuple[Any, Any, list[str]]:
    """Return each row's predicted and true class, and the classes' names."""
    if rows.truth_is_numeric:
        raise DataError("With --prediction, --target must be one column that holds the true label.")
    name = arguments.target[0]
    truth = categories(rows.truth, name, advice=_SKIP_UNLABELLED)
    predicted = categories(rows.output, arguments.prediction)
    _note_twins(name, truth)
    unpredicted = truth.categories.difference(predicted.categories)
    marks = {"-100", *unpredicted[unpredicted.str.lower().isin(UNLABELLED)]} - set(arguments.classes or ())
    problem = "may mark a row without a label. If so, pass --skip-unlabelled. If it is a class, list it in --classes"
    rows.truth.require(~truth.isin(marks), name, problem)

    # Which of two classes is the positive one is known from --classes, from 0 and 1, or from true and false.
    values = truth.categories.union(predicted.categories)
    if len(values) == 2:
        ids = _class_ids(values, arguments.classes, [], 2)
        if sorted(ids) == [0, 1]:
            classes = list(values[ids])
            return predicted.set_categories(classes).codes, truth.set_categories(classes).codes, classes
    return predicted, truth, arrays.read_outputs(predicted, truth, None, None)[2] or []


def _groups(rows: Rows, arguments: Namespace, target: Any, classes: list[str]) -> tuple[Groups, dict[str, Any]]:
    """Return the groups, and the columns that they are made from."""
    columns = {}
    for name in arguments.group + arguments.attribute:
        advice = ", or leave such rows out with --skip-blank-groups"
        columns[name] = categories(rows.table_with(name), name, allow_blank=not arguments.group, advice=advice)
        _note_twins(name, columns[name])

    if arguments.attribute or arguments.flag:
        groups = Groups(
            {name: list(filter(None, column.categories)) for name, column in columns.items()},
            flags=arguments.flag,
            intersections=arguments.intersections,
            by_label=classes if arguments.cross_with_label else None,
            min_rows=arguments.min_rows,
        )
        flags = {name: shares(rows.table_with(name), name) for name in arguments.flag}
        return groups, {name: pd.Series(column) for name, column in (columns | flags).items()}
    if arguments.cross_with_label and target.ndim > 1:
        raise DataError("With several labels, --cross-with-label needs --attribute or --flag.")
    if not columns:
        return Groups.of_classes(classes, arguments.min_rows), {}
    if arguments.cross_with_label:
        if not isinstance(target, pd.Categorical):
            target = pd.Categorical.from_codes((target + 0.5).astype(int), classes)
        columns = {arguments.target[0]: target} | columns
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
