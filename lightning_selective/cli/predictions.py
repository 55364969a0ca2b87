"""A file of predictions, and perhaps another of the truth, as `Predictions`."""

from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch

from lightning_selective.cli.joining import matching_rows
from lightning_selective.cli.labels import UNLABELLED
from lightning_selective.cli.membership import find_membership, of_rows
from lightning_selective.cli.outcomes import read_outcomes
from lightning_selective.cli.reading import Columns, Wanted, read_columns
from lightning_selective.cli.scores import score_columns
from lightning_selective.groups import Scheme
from lightning_selective.predictions import Predictions
from lightning_selective.tables import DataError, Table


class Loaded(NamedTuple):
    predictions: Predictions
    scheme: Scheme
    labels: list[str] | None
    table: dict[str, np.ndarray]
    """The columns that ``--find`` searches."""
    skipped: dict[str, int]
    """How many rows were left out, for each reason."""
    doubts: list[str]


def load(arguments: Namespace) -> Loaded:
    truth_names = arguments.labels or arguments.target
    names = [*score_columns(arguments), *filter(None, [arguments.prediction, arguments.confidence])]
    distinct = [*score_columns(arguments), *([] if arguments.truth else truth_names)]
    if len(set(distinct)) < len(distinct) or len(set(truth_names)) < len(truth_names):
        raise DataError(f"The score and target columns {[*score_columns(arguments), *truth_names]} name one twice.")
    about = [*arguments.group, *arguments.attribute, *arguments.flag, *filter(None, [arguments.cluster])]
    options = {"decimal": arguments.decimal, "encoding": arguments.encoding, "quoting": arguments.quotes}
    paths = [arguments.file, *filter(None, [arguments.truth])]
    tables = [Table(path, [*names, *truth_names, *about, *arguments.on], **options) for path in paths]

    labels, is_numeric = _form_of_truth(tables[-1], arguments)
    arguments = Namespace(**vars(arguments) | {"labels": labels, "target": truth_names})
    files = [read_columns(table, _wanted(table, tables, arguments, is_numeric), arguments) for table in tables]
    own, truth = files[0], files[-1]
    rows, skipped = [np.arange(own.size, dtype=np.int32)], {}
    if own is not truth:
        *rows, skipped["no match in the other file"] = matching_rows(own, truth, arguments.skip_unmatched)
    for reason, is_left_out in (("no label", _is_unlabelled), ("a blank group", _has_blank_group)):
        left_out = is_left_out(files, rows, arguments)
        if left_out.all():
            raise DataError(f"Every row of {own.table.path} has {reason}.")
        rows, skipped[reason] = [each[~left_out] for each in rows], int(left_out.sum())

    predictions, classes, doubts = read_outcomes(own, rows[0], truth, rows[-1], arguments)
    pairs = list(zip(files, rows, strict=True))
    coded = {name: of_rows(column, kept) for file, kept in pairs for name, column in file.coded.items()}
    if arguments.cross_with_label and is_numeric and not labels:
        coded[truth_names[0]] = classes, predictions.target.numpy()
    flags = {name: file.numbers[name][kept] for file, kept in pairs for name in arguments.flag if name in file.numbers}
    scheme, columns, clusters = find_membership(arguments, coded, flags, classes)
    predictions = predictions._replace(
        groups={key: torch.from_numpy(column) for key, column in columns.items()},
        clusters=None if clusters is None else torch.from_numpy(clusters),
    )
    table = {name: column[kept] for file, kept in pairs for name, column in file.metadata.items()}
    return Loaded(
        predictions, scheme, labels, table, {reason: size for reason, size in skipped.items() if size}, doubts
    )


def _form_of_truth(table: Table, arguments: Namespace) -> tuple[list[str] | None, bool]:
    """The labels of a multi-label task, and whether the truth is zeros and ones in place of a class."""
    names = arguments.labels or arguments.target
    chunk = next(table.chunks(names[:1]))
    lists = chunk.numbers(names[0]) if len(names) == 1 and chunk.holds_lists(names[0]) else np.empty(0)
    if lists.ndim == 1:
        return arguments.labels, bool(arguments.labels) or len(names) > 1
    if not arguments.labels and ((lists >= 0.5).sum(1) == 1).all():
        return None, True
    return arguments.classes or [f"{names[0]} {at}" for at in range(lists.shape[1])], True


def _wanted(table: Table, tables: list[Table], arguments: Namespace, is_numeric: bool) -> Wanted:
    """The model's output comes from the first file and the truth from the last, as do the other columns that it has."""
    is_first, is_last = table is tables[0], table is tables[-1]

    def here(names: list[str | None]) -> list[str]:
        return [name for name in filter(None, names) if (is_last if tables[-1].has(name) else is_first)]

    truth = arguments.target * is_last
    output = [*score_columns(arguments), arguments.prediction, arguments.confidence]
    used = [*output, *arguments.target, *arguments.on, arguments.cluster]
    others = [name for name in table.header if name and name not in used and table.header.count(name) == 1]
    texts = here([arguments.cluster, *arguments.group, *arguments.attribute])
    return Wanted(
        scores=score_columns(arguments) * is_first,
        numbers=[arguments.confidence] * bool(arguments.confidence and is_first),
        texts=[*truth * (not is_numeric), *[arguments.prediction] * bool(arguments.prediction and is_first), *texts],
        yes_or_no=[*truth * is_numeric, *here(arguments.flag)],
        metadata=[] if arguments.find is None else here(arguments.find or others),
        key=arguments.on[:1] if is_first else arguments.on[-1:],
    )


def _is_unlabelled(files: list[Columns], rows: list[np.ndarray], arguments: Namespace) -> np.ndarray:
    truth, name = files[-1], arguments.target[0]
    if arguments.skip_unlabelled is None or arguments.labels:  # with several labels, each leaves out its own
        return np.zeros(len(rows[-1]), dtype=bool)
    if name in truth.numbers:
        return ~(np.column_stack([truth.numbers[each] for each in arguments.target]) == 1).any(1)[rows[-1]]
    marks = {"", *(mark.casefold() for mark in arguments.skip_unlabelled or UNLABELLED)}
    values, ids = truth.coded[name]
    return np.array([value.casefold() in marks for value in values])[ids[rows[-1]]]


def _has_blank_group(files: list[Columns], rows: list[np.ndarray], arguments: Namespace) -> np.ndarray:
    blank = np.zeros(len(rows[0]), dtype=bool)
    for file, kept in zip(files, rows, strict=True):
        for name in file.coded.keys() & set(arguments.group):
            values, ids = file.coded[name]
            blank |= np.array([not value for value in values])[ids[kept]]
    return blank
