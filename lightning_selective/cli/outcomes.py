"""The model's output and the truth of a file, in one numbering of the classes."""

from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch

from lightning_selective.cli import names
from lightning_selective.cli.labels import UNLABELLED, class_ids
from lightning_selective.cli.membership import note_twins, of_rows
from lightning_selective.cli.reading import Columns
from lightning_selective.cli.scores import score_columns
from lightning_selective.predictions import Predictions
from lightning_selective.tables import DataError


class Outcomes(NamedTuple):
    predictions: Predictions
    """Without their groups."""
    classes: list[str]
    doubts: list[str]


def read_outcomes(
    own: Columns, rows: np.ndarray, truth: Columns, truth_rows: np.ndarray, arguments: Namespace
) -> Outcomes:
    """``rows`` of the file with the predictions go with ``truth_rows`` of the file with the truth."""
    found = (_of_scores if own.scores else _of_predicted_labels)(own, rows, truth, truth_rows, arguments)
    if not arguments.confidence:
        return found
    confidence = torch.from_numpy(own.numbers[arguments.confidence][rows])
    return found._replace(predictions=found.predictions._replace(confidence=confidence))


def _of_scores(
    own: Columns, rows: np.ndarray, truth: Columns, truth_rows: np.ndarray, arguments: Namespace
) -> Outcomes:
    first, columns, doubts = own.scores[0], score_columns(arguments), []
    preds = np.concatenate([each.preds for each in own.scores])[rows]
    if all(each.looks_like_probabilities for each in own.scores) and ((preds != 0) & (preds != 1)).any():
        problem = (
            "the --logits lie between 0 and 1 in every row, as probabilities do. If they are, use --probabilities."
        )
        if len(preds) >= 20 and len(columns) == len(arguments.labels or [0]) and first.classes == 2:
            raise DataError(f"In {own.table.path}, {problem} If not, use --score with --decision-threshold 0.")
        doubts.append(problem)
    classes = [str(number) for number in range(first.classes)]
    if arguments.target[0] in truth.numbers:
        names.check_pairs(columns, arguments.target, "--labels" if arguments.labels else "--target")
        target = np.column_stack([truth.numbers[name][truth_rows] for name in arguments.target])
        if not arguments.labels:
            target = _of_one_hot(target, truth, truth_rows, first.classes)
            classes = arguments.target if len(arguments.target) > 1 else classes
    else:
        target, classes = _class_numbers(truth, truth_rows, arguments, classes)
    if len(columns) == 1 and preds.ndim == 1 and first.classes == 2 and len(np.unique(target)) == 2:
        _check_lone_column(columns[0], preds, target, classes)

    confidence = None
    if first.confidence is not None:
        confidence = torch.from_numpy(np.concatenate([each.confidence for each in own.scores])[rows])  # type: ignore[misc]
    decided = first.classes if first.classes > 2 else None
    scores, true = torch.from_numpy(preds), torch.from_numpy(target)
    return Outcomes(Predictions(scores, true, {}, first.input_type, None, confidence, classes=decided), classes, doubts)


def _of_one_hot(marks: np.ndarray, truth: Columns, rows: np.ndarray, classes: int) -> np.ndarray:
    if marks.shape[1] != classes:
        raise DataError(f"The truth has {marks.shape[1]} entries a row, but the scores are of {classes} classes.")
    if (bad := (marks == 1).sum(1) != 1).any():
        (place,) = truth.table.places([int(rows[bad.argmax()])])
        raise DataError(
            f"{truth.table.path}, {place}: --target does not mark exactly one class, in {int(bad.sum()):,} row(s). For "
            "a multi-label task use --labels. To leave out rows without a class, pass --skip-unlabelled."
        )
    return (marks == 1).argmax(1).astype(np.int32)


def _class_numbers(
    truth: Columns, rows: np.ndarray, arguments: Namespace, numbered: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Each row's class, and the classes' names."""
    values, ids = of_rows(truth.coded[arguments.target[0]], rows)
    known = class_ids(values, arguments.classes, score_columns(arguments), len(numbered))
    if (unknown := known[ids] < 0).any():
        problem = f"is not a class from 0 to {len(numbered) - 1}. List the labels in the classes' order with --classes"
        problem = "is not one of --classes" if arguments.classes else problem
        way_on = ". If it marks a row without a label, pass it to --skip-unlabelled"
        truth.fail_at(int(rows[unknown.argmax()]), arguments.target[0], problem + way_on)
    spelled = dict(zip(known.tolist(), values, strict=True))
    return known.astype(np.int32)[ids], [
        spelled.get(number, name) for number, name in enumerate(arguments.classes or numbered)
    ]


def _check_lone_column(column: str, preds: np.ndarray, target: np.ndarray, classes: list[str]) -> None:
    """The name alone is not enough, as the only output of a model is often called ``logit_0``."""
    if names.names_class_zero(column, *classes) and np.median(preds[target == 1]) < np.median(preds[target == 0]):
        raise DataError(
            f"A lone column is the score of class {classes[1]!r}, but by its name and its values {column!r} is that "
            f"of {classes[0]!r}. Give the other class's column, or make {classes[0]!r} the positive class with "
            f"--classes {classes[1]} {classes[0]}."
        )


def _of_predicted_labels(
    own: Columns, rows: np.ndarray, truth: Columns, truth_rows: np.ndarray, arguments: Namespace
) -> Outcomes:
    column = arguments.target[0]
    if column not in truth.coded:
        raise DataError("With --prediction, --target must be one column that holds the true label.")
    labels, label_ids = of_rows(truth.coded[column], truth_rows)
    predicted, ids = of_rows(own.coded[arguments.prediction], rows)
    note_twins(column, labels)
    position = {label: index for index, label in enumerate(labels)}
    folded = {label.casefold(): label for label in labels}
    for index, name in enumerate(predicted):
        if name not in position and (twin := folded.get(name.casefold())):
            problem = f"differs only in case from the label {twin!r}"
            own.fail_at(int(rows[(ids == index).argmax()]), arguments.prediction, problem)
    # Each side having a value that the other lacks means two codings, such as 0/1 against −1/1, unless most agree.
    strays, unpredicted = [name for name in predicted if name not in position], position.keys() - set(predicted)
    if strays and unpredicted and 2 * len(strays) >= len(predicted):
        problem = f"is never a label in {column!r}, whose {min(unpredicted)!r} is never predicted. Code both alike"
        own.fail_at(int(rows[(ids == predicted.index(strays[0])).argmax()]), arguments.prediction, problem)
    doubts = [
        f"{int((label_ids == position[label]).sum()):,} row(s) with the label {label!r}, which is never predicted, "
        "count as wrong. If they have no label, leave them out with --skip-unlabelled."
        for label in sorted(unpredicted)
        if label.casefold() in UNLABELLED
    ]

    classes = [*labels, *strays]
    position |= {name: index for index, name in enumerate(strays, len(labels))}
    preds = torch.from_numpy(np.array([position[name] for name in predicted], dtype=np.int32)[ids])
    found = Predictions(preds, torch.from_numpy(label_ids), {}, ignore_index=None, classes=max(2, len(classes)))
    # Which of two classes is the positive one is known from --classes, from 0 and 1, or from true and false.
    known = class_ids(classes, arguments.classes, [], 2) if len(classes) == 2 else np.array([-1])
    if sorted(known) != [0, 1]:
        return Outcomes(found, classes + ["other"] * (len(classes) == 1), doubts)
    number = torch.from_numpy(known)
    found = found._replace(preds=number[found.preds] - 0.5, target=number[found.target], classes=None)
    return Outcomes(found, [classes[at] for at in known.argsort()], doubts)
