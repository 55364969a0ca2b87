"""A file of predictions, reduced chunk by chunk to a confidence, a correctness and a group per row."""

import sys
from argparse import Namespace
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from lightning_selective.cli.files import Chunk, DataError, Table
from lightning_selective.cli.labels import Categories, class_ids, intersect
from lightning_selective.functional.confidence import predict
from lightning_selective.functional.inputs import num_classes
from lightning_selective.functional.options import DEFAULT_COVERAGES, MAX_TABLE_CELLS

_MAX_GROUPS = min(10_000, MAX_TABLE_CELLS // len(DEFAULT_COVERAGES))


class Predictions(NamedTuple):
    confidence: np.ndarray
    correct: np.ndarray
    groups: np.ndarray
    group_names: list[str]
    classes: int | None
    """Their number if the confidence is the softmax response, else None."""


def _scores(chunk: Chunk, arguments: Namespace) -> tuple[np.ndarray, np.ndarray, int]:
    """The predicted classes, their softmax response, and the number of classes."""
    names = arguments.logits or arguments.probabilities
    columns = [chunk.numbers(name) for name in names]
    if arguments.probabilities:
        for name, values in zip(names, columns, strict=True):
            inside = ((values >= 0) & (values <= 1)).reshape(len(values), -1)
            chunk.require(inside.min(1), name, "is not a probability from 0 to 1. For logits, use --logits")
    preds = torch.from_numpy(np.column_stack(columns))
    prediction, response = predict(preds, "logits" if arguments.logits else "probabilities")
    chunk.require(~response.isnan().numpy(), names[0], f"and the rest of {', '.join(names)} do not sum to 1")
    return prediction.int().numpy(), response.numpy(), num_classes(preds)


def _fail_at(table: Table, bad: np.ndarray, column: str, value: str, problem: str) -> NoReturn:
    (place,) = table.places([int(bad.argmax())])
    raise DataError(f"{table.path}, {place}, column {column!r}: {value!r} {problem}.")


def _compare_labels(
    table: Table, arguments: Namespace, target: tuple[list[str], np.ndarray], predicted: tuple[list[str], np.ndarray]
) -> np.ndarray:
    (labels, label_ids), (names, ids) = target, predicted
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
    return np.array([position.get(name, -1) for name in names], dtype=np.int32)[ids] == label_ids


def _remark_on_twins(column: str, names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            print(
                f"Note: in column {column!r}, {twin!r} and {name!r} are counted as different values.", file=sys.stderr
            )


def read_predictions(arguments: Namespace) -> Predictions:
    scores = arguments.logits or arguments.probabilities or []
    if len(set(scores)) < len(scores):
        raise DataError(f"The score columns {scores} name one column twice.")
    texts = {name: Categories() for name in [arguments.target, *arguments.group, arguments.prediction] if name}
    wanted = [*scores, *texts, *filter(None, [arguments.confidence])]
    table = Table(arguments.file, wanted, decimal=arguments.decimal)
    confidences, predictions, counts = [], [], set()
    for chunk in table.chunks(wanted):
        for name, categories in texts.items():
            categories.add(chunk.text(name))
            if name in arguments.group and len(categories) > _MAX_GROUPS:
                raise DataError(
                    f"{table.path}, column {name!r}: over {_MAX_GROUPS:,} different values are too many groups."
                )
        if scores:
            prediction, confidence, count = _scores(chunk, arguments)
            predictions.append(prediction)
            counts.add(count)
            chunk.require(np.array([len(counts) == 1]), scores[0], "has another number of classes than earlier rows")
        if arguments.confidence:
            confidence = chunk.numbers(arguments.confidence)
            chunk.require(np.array([confidence.ndim == 1]), arguments.confidence, "is not a single number")
        confidences.append(confidence)

    columns = {name: categories.finish() for name, categories in texts.items()}
    labels, label_ids = columns[arguments.target]
    if scores:
        classes = class_ids(labels, arguments.classes, scores, count := max(counts))
        if (unknown := classes[label_ids] < 0).any():
            problem = f"is not a class from 0 to {count - 1}. List the labels in the classes' order with --classes"
            problem = "is not one of --classes" if arguments.classes else problem
            _fail_at(table, unknown, arguments.target, labels[label_ids[unknown.argmax()]], problem)
        correct = classes.astype(np.int32)[label_ids] == np.concatenate(predictions)
    else:
        correct = _compare_labels(table, arguments, columns[arguments.target], columns[arguments.prediction])

    keys = list(dict.fromkeys([arguments.target] * arguments.cross_with_label + arguments.group))
    for name in dict.fromkeys(keys if scores else [arguments.target, *keys]):
        _remark_on_twins(name, columns[name][0])
    names, groups = intersect({name: columns[name] for name in keys})
    if len(names) > _MAX_GROUPS:
        raise DataError(f"The columns {keys} intersect in {len(names):,} groups, and the limit is {_MAX_GROUPS:,}.")
    return Predictions(
        np.concatenate(confidences), correct, groups, names, None if arguments.confidence else max(counts)
    )
