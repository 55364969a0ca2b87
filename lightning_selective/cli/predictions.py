"""A file of predictions as `Predictions`."""

from argparse import Namespace
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow.compute as pc
import torch

from lightning_selective.cli.labels import TRUTH_VALUES, Categories, class_ids
from lightning_selective.cli.membership import MAX_GROUPS, Coded, find_membership, note, note_twins
from lightning_selective.cli.scores import Scores, read_scores, score_columns
from lightning_selective.groups import Scheme
from lightning_selective.predictions import Predictions
from lightning_selective.tables import Chunk, DataError, Table

MAX_KEPT_BYTES = 2**30
_MAX_VALUES = 2_000_000  # distinct ones, in a column of labels or clusters


class Loaded(NamedTuple):
    predictions: Predictions
    scheme: Scheme
    blank_rows: int
    """Those that were left out for having no group."""


def load(arguments: Namespace) -> Loaded:
    names, labels = score_columns(arguments), arguments.labels or []
    if len({*names, *labels, arguments.target}) < len(names) + len(labels) + 1:
        raise DataError(f"The score and target columns {[*names, *(labels or [arguments.target])]} name one twice.")
    texts = [arguments.target, arguments.prediction, arguments.cluster, *arguments.group, *arguments.attribute]
    categories = {name: Categories() for name in texts if name}
    wanted = [*names, *labels, *categories, *arguments.flag, *filter(None, [arguments.confidence])]
    table = Table(arguments.file, wanted, decimal=arguments.decimal, encoding=arguments.encoding)
    scores: list[Scores] = []
    numbers: dict[str, list[np.ndarray]] = {name: [] for name in [*labels, *arguments.flag]}
    confidences, kept_bytes = [], 0
    for chunk in table.chunks(wanted):
        _add_texts(chunk, arguments, categories)
        for name, parts in numbers.items():
            parts.append(_yes_or_no(chunk, name))
        if names:
            scores.append(read_scores(chunk, arguments))
            is_alike = scores[-1].classes == scores[0].classes
            chunk.require(np.array([is_alike]), names[0], "has another number of classes than earlier rows")
        if arguments.confidence:
            confidences.append(chunk.numbers(arguments.confidence))
            chunk.require(np.array([confidences[-1].ndim == 1]), arguments.confidence, "is not a single number")
        kept_bytes += len(chunk) * (4 * (len(categories) + len(numbers)) + 20 * max(1, len(labels)))
        if kept_bytes > MAX_KEPT_BYTES:
            raise DataError(f"{table.path} needs over {MAX_KEPT_BYTES:,} bytes for its rows. Use fewer rows or labels.")

    coded = {name: each.finish() for name, each in categories.items()}
    rows, classes = _outcomes(table, arguments, coded, scores, [np.concatenate(numbers[name]) for name in labels])
    if confidences:
        rows = rows._replace(confidence=torch.from_numpy(np.concatenate(confidences)))
    blank = np.zeros(len(rows.target), dtype=bool)
    for name in arguments.group:
        blank |= np.array([not value for value in coded[name][0]])[coded[name][1]]
    flags = {name: np.concatenate(numbers[name]) for name in arguments.flag}
    if blank.any():
        if blank.all():
            raise DataError(f"Every row of {table.path} has a blank in {arguments.group}.")
        rows = rows.take(torch.from_numpy(~blank))
        coded = {name: _without(column, blank) for name, column in coded.items()}
    scheme, columns, clusters = find_membership(arguments, coded, flags, classes)
    groups = {key: torch.from_numpy(column) for key, column in columns.items()}
    rows = rows._replace(groups=groups, clusters=None if clusters is None else torch.from_numpy(clusters))
    return Loaded(rows, scheme, int(blank.sum()))


def _add_texts(chunk: Chunk, arguments: Namespace, categories: dict[str, Categories]) -> None:
    for name, each in categories.items():
        is_group = name in arguments.group and name != arguments.target
        cells = chunk.text(name, allow_blank=is_group or name in arguments.attribute)
        if is_group and not arguments.skip_blank_groups:
            problem = "is a missing value. Fill it in, or leave such rows out with --skip-blank-groups"
            chunk.require(pc.not_equal(cells, "").to_numpy(zero_copy_only=False), name, problem)
        each.add(cells)
        limit = MAX_GROUPS if name in arguments.group + arguments.attribute else _MAX_VALUES
        if len(each) > limit:
            raise DataError(f"{chunk.table.path}, column {name!r}: over {limit:,} different values are too many.")


def _yes_or_no(chunk: Chunk, name: str) -> np.ndarray:
    """1 for true or for a share from ½, else 0, and NaN where it is blank."""
    words = {word: value for each in TRUTH_VALUES for word, value in each.items()}
    if set(pc.unique(pc.utf8_lower(chunk.text(name, allow_blank=True))).to_pylist()) <= {"", *words}:
        return np.array([*words.values(), np.nan], dtype=np.float32)[chunk.categories(name, [*words, ""])]
    values = chunk.numbers(name, blank=np.nan)
    chunk.require(np.array([values.ndim == 1]), name, "is not a single number")
    chunk.require(~((values < 0) | (values > 1)), name, "is not from 0 to 1. Leave a cell blank where it is unknown")
    return np.where(np.isnan(values), np.nan, values >= 0.5).astype(np.float32)


def _without(column: Coded, dropped: np.ndarray) -> Coded:
    used, ids = np.unique(column[1][~dropped], return_inverse=True)
    return [column[0][at] for at in used], ids.astype(np.int32)


def _outcomes(
    table: Table, arguments: Namespace, coded: dict[str, Coded], scores: list[Scores], labels: list[np.ndarray]
) -> tuple[Predictions, list[str]]:
    """The predictions without their groups, and the classes' names."""
    if not scores:
        return _of_predicted_labels(table, arguments, coded[arguments.target], coded[arguments.prediction])
    first, preds = scores[0], np.concatenate([each.preds for each in scores])
    if all(each.looks_like_probabilities for each in scores) and ((preds != 0) & (preds != 1)).any():
        problem = (
            "the --logits lie between 0 and 1 in every row, as probabilities do. If they are, use --probabilities."
        )
        if len(preds) >= 20 and len(score_columns(arguments)) == max(1, len(labels)) and first.classes == 2:
            raise DataError(f"In {table.path}, {problem} If not, use --score with --decision-threshold 0.")
        note(problem)
    confidence = (
        None if first.confidence is None else torch.from_numpy(np.concatenate([each.confidence for each in scores]))
    )  # type: ignore[misc]
    classes = [str(number) for number in range(first.classes)]
    if labels:
        target = np.column_stack(labels)
    else:
        values, ids = coded[arguments.target]
        known = class_ids(values, arguments.classes, score_columns(arguments), first.classes)
        if (unknown := known[ids] < 0).any():
            problem = (
                f"is not a class from 0 to {first.classes - 1}. List the labels in the classes' order with --classes"
            )
            problem = "is not one of --classes" if arguments.classes else problem
            _fail_at(table, unknown, arguments.target, values[ids[unknown.argmax()]], problem)
        for value, number in zip(values, known.tolist(), strict=True):
            classes[number] = value
        target = known.astype(np.int32)[ids]
    decided = first.classes if first.classes > 2 else None
    rows = Predictions(
        torch.from_numpy(preds), torch.from_numpy(target), {}, first.input_type, None, confidence, classes=decided
    )
    return rows, classes


def _of_predicted_labels(
    table: Table, arguments: Namespace, target: Coded, predicted: Coded
) -> tuple[Predictions, list[str]]:
    (labels, label_ids), (names, ids) = target, predicted
    note_twins(arguments.target, labels)
    position = {label: index for index, label in enumerate(labels)}
    folded = {label.casefold(): label for label in labels}
    for index, name in enumerate(names):
        if name not in position and (twin := folded.get(name.casefold())):
            _fail_at(table, ids == index, arguments.prediction, name, f"differs only in case from the label {twin!r}")
    # Each side having a value that the other lacks means two codings, such as 0/1 against −1/1, unless most agree.
    strays, unpredicted = [name for name in names if name not in position], position.keys() - set(names)
    if strays and unpredicted and 2 * len(strays) >= len(names):
        problem = (
            f"is never a label in {arguments.target!r}, whose {min(unpredicted)!r} is never predicted. Code both alike"
        )
        _fail_at(table, ids == names.index(strays[0]), arguments.prediction, strays[0], problem)
    classes = [*labels, *strays]
    position |= {name: index for index, name in enumerate(strays, len(labels))}
    preds = torch.from_numpy(np.array([position[name] for name in names], dtype=np.int32)[ids])
    rows = Predictions(preds, torch.from_numpy(label_ids), {}, ignore_index=None, classes=max(2, len(classes)))
    # Which of two classes is the positive one is known from --classes, from 0 and 1, or from true and false.
    known = class_ids(classes, arguments.classes, [], 2) if len(classes) == 2 else np.array([-1])
    if sorted(known) != [0, 1]:
        return rows, classes
    number = torch.from_numpy(known)
    rows = rows._replace(preds=number[rows.preds] - 0.5, target=number[rows.target], classes=None)
    return rows, [classes[at] for at in known.argsort()]


def _fail_at(table: Table, bad: np.ndarray, column: str, value: str, problem: str) -> NoReturn:
    (place,) = table.places([int(bad.argmax())])
    raise DataError(f"{table.path}, {place}, column {column!r}: {value!r} {problem}.")
