"""The columns that the audit keeps of a file, read chunk by chunk into a few bytes a row."""

import contextlib
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_selective.cli.labels import TRUTH_VALUES, UNLABELLED, Categories
from lightning_selective.cli.membership import MAX_GROUPS, Coded
from lightning_selective.cli.scores import Scores, read_scores
from lightning_selective.groups import named
from lightning_selective.tables import Chunk, DataError, Table

MAX_KEPT_BYTES = 2**30
_MAX_VALUES = 2_000_000  # distinct ones, in a column of labels or clusters


class Wanted(NamedTuple):
    """The columns to read from one file, by what is made of them."""

    scores: Sequence[str] = ()
    numbers: Sequence[str] = ()
    texts: Sequence[str] = ()
    yes_or_no: Sequence[str] = ()
    metadata: Sequence[str] = ()
    """For the search, which skips a column that it cannot use."""
    key: Sequence[str] = ()


class Columns(NamedTuple):
    """What was kept of a file. Each array has an entry for each of its rows."""

    table: Table
    size: int
    scores: list[Scores]
    coded: dict[str, Coded]
    numbers: dict[str, np.ndarray]
    metadata: dict[str, np.ndarray]
    key: pa.ChunkedArray

    def fail_at(self, row: int, column: str, problem: str) -> NoReturn:
        values, ids = self.coded[column]
        (place,) = self.table.places([row])
        raise DataError(f"{self.table.path}, {place}, column {column!r}: {values[ids[row]]!r} {problem}.")


def read_columns(table: Table, wanted: Wanted, arguments: Namespace) -> Columns:
    scores: list[Scores] = []
    categories = {name: Categories() for name in wanted.texts}
    numbers: dict[str, list[np.ndarray]] = {name: [] for name in [*wanted.numbers, *wanted.yes_or_no]}
    metadata: dict[str, list[pa.Array]] = {name: [] for name in wanted.metadata}
    keys, kept_bytes = [], 0
    for chunk in table.chunks([name for names in wanted for name in names]):
        _add_texts(chunk, arguments, categories)
        for name in wanted.yes_or_no:
            numbers[name].append(_yes_or_no(chunk, name, arguments))
        for name in wanted.numbers:
            numbers[name].append(chunk.numbers(name))
            chunk.require(np.array([numbers[name][-1].ndim == 1]), name, "is not a single number")
        for name, parts in numbers.items():
            chunk.require(np.array([parts[-1].shape[1:] == parts[0].shape[1:]]), name, "is unlike earlier rows")
        for name in list(metadata):
            try:
                metadata[name].append(chunk.text(name, allow_blank=True))
            except DataError:  # it holds lists
                del metadata[name]
        if wanted.scores:
            scores.append(read_scores(chunk, arguments))
            is_alike = scores[-1].classes == scores[0].classes
            chunk.require(np.array([is_alike]), wanted.scores[0], "has another number of classes than earlier rows")
        keys += [chunk.text(name) for name in wanted.key]

        kept_bytes += len(chunk) * (4 * len(categories) + 20 * max(1, len(arguments.labels or ())))
        kept_bytes += sum(parts[-1].nbytes for parts in [*numbers.values(), *metadata.values(), keys] if parts)
        if kept_bytes > MAX_KEPT_BYTES:
            raise DataError(
                f"{table.path} needs over {MAX_KEPT_BYTES:,} bytes for its rows. Use fewer rows or columns."
            )
    return Columns(
        table=table,
        size=chunk.start + len(chunk),
        scores=scores,
        coded={name: each.finish() for name, each in categories.items()},
        numbers={name: np.concatenate(parts) for name, parts in numbers.items()},
        metadata={name: _typed(table, name, pa.concat_arrays(metadata.pop(name))) for name in list(metadata)},
        key=pa.chunked_array(keys, pa.large_string()),
    )


def _add_texts(chunk: Chunk, arguments: Namespace, categories: dict[str, Categories]) -> None:
    for name, each in categories.items():
        is_target = name in arguments.target
        is_group = name in arguments.group and not is_target
        cells = chunk.text(name, allow_blank=is_target or is_group or name in arguments.attribute)
        is_filled = pc.not_equal(cells, "").to_numpy(zero_copy_only=False)
        if is_group and not arguments.skip_blank_groups:
            chunk.require(
                is_filled, name, "is a missing value. Fill it in, or leave such rows out with --skip-blank-groups"
            )
        if is_target and arguments.skip_unlabelled is None:
            chunk.require(
                is_filled, name, "is a missing value. Fill it in, or leave such rows out with --skip-unlabelled"
            )
        each.add(cells)
        limit = named.MAX_GROUPS if name in arguments.attribute else MAX_GROUPS if is_group else _MAX_VALUES
        if len(each) > limit:
            raise DataError(f"{chunk.table.path}, column {name!r}: over {limit:,} different values are too many.")


def _yes_or_no(chunk: Chunk, name: str, arguments: Namespace) -> np.ndarray:
    """1 for true or for a share from ½, else 0, and NaN where it is unknown. A column of lists gives ``[N, L]``."""
    is_truth = name not in arguments.flag
    if not chunk.holds_lists(name):
        if is_truth and arguments.skip_unlabelled is not None:
            chunk = chunk.blanked(name, arguments.skip_unlabelled or UNLABELLED)
        words = {word: value for each in TRUTH_VALUES for word, value in each.items()}
        if set(pc.unique(pc.utf8_lower(chunk.text(name, allow_blank=True))).to_pylist()) <= {"", *words}:
            return np.array([*words.values(), np.nan], dtype=np.float32)[chunk.categories(name, [*words, ""])]
    values = chunk.numbers(name, blank=np.nan)
    chunk.require(np.array([values.ndim == 1 or is_truth]), name, "is not a single number")
    if is_truth and arguments.skip_unlabelled == []:
        values = np.where(values < 0, np.nan, values)
    is_outside = ((values < 0) | (values > 1)).reshape(len(values), -1).any(1)
    way_on = ", or pass --skip-unlabelled" * is_truth
    chunk.require(
        np.logical_not(is_outside), name, f"is not from 0 to 1. Leave a cell blank where it is unknown{way_on}"
    )
    return np.where(np.isnan(values), np.nan, values >= 0.5).astype(np.float32)


def _typed(table: Table, name: str, cells: pa.Array) -> Any:
    """Numbers if every cell is one, and else text."""
    with contextlib.suppress(DataError):
        return Chunk(table, 0, {name: cells}).numbers(name, blank=np.nan)
    encoded = pc.dictionary_encode(cells)
    return np.array(encoded.dictionary.to_pylist(), dtype=object)[encoded.indices.to_numpy()]
