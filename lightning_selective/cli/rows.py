"""The audit's rows: the columns that its flags name, from one file or from two that are joined on a key."""

import contextlib
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_selective.cli.classes import TRUTH_VALUES, canonical
from lightning_selective.tables import Chunk, DataError, Table

MAX_KEPT_BYTES = 2**30
UNLABELLED = ("-1", "-1.0", "-100", "?", "-", "na", "n/a", "nan", "null", "unknown", "unlabelled", "unlabeled")
_MISSING = "is a missing value. Fill it in"


class File:
    """Some columns of a file, read in one pass, and which of its rows are kept.

    ``wanted`` pairs each column's name with the form to read it in: "numbers", "flag" or "truth" for an array of
    floats, "categories" for a `pandas.Categorical`, and "text" for the cells as they stand.
    """

    def __init__(self, table: Table, wanted: Sequence[tuple[str, str]], marks: Sequence[str] | None) -> None:
        parts: dict[tuple[str, str], list[Any]] = {pair: [] for pair in wanted}
        kept_bytes = 0
        for chunk in table.chunks([name for _, name in wanted]):
            for (form, name), earlier in parts.items():
                earlier.append(_read(chunk, form, name, marks))
                kept_bytes += earlier[-1].nbytes
                if np.shape(earlier[-1][:1]) != np.shape(earlier[0][:1]):
                    chunk.fail(np.ones(1, bool), name, "is not as long as in earlier rows")
            if kept_bytes > MAX_KEPT_BYTES:
                raise DataError(f"{table.path} needs over {MAX_KEPT_BYTES:,} bytes. Use fewer rows or columns.")
        self.table, self.size = table, chunk.start + len(chunk)
        self.kept: np.ndarray = np.arange(self.size, dtype=np.int32)
        self._columns = {pair: _joined(pair[0], parts.pop(pair)) for pair in list(parts)}

    def get(self, form: str, name: str) -> Any:
        column = self._columns[form, name].take(self.kept) if form == "text" else self._columns[form, name][self.kept]
        if form == "categories":
            column = column.set_categories(column.categories[np.bincount(column.codes).nonzero()[0]])
        return column

    def require(self, good: np.ndarray, name: str, problem: str) -> None:
        """Raise, with the cell and its place, unless every kept row is ``good``."""
        if good.all():
            return
        is_good = np.ones(self.size, bool)
        is_good[self.kept] = good
        for chunk in self.table.chunks([name]):
            chunk.require(is_good[chunk.start : chunk.start + len(chunk)], name, problem)


class Rows:
    """The model's output comes from the first file and the truth from the last, as do the other columns that it has."""

    def __init__(self, arguments: Namespace) -> None:
        output = [("numbers", name) for name in [*arguments.scores, arguments.confidence] if name]
        output += [("categories", name) for name in [arguments.prediction] if name]
        about = [("categories", name) for name in [*arguments.group, *arguments.attribute, arguments.cluster] if name]
        about += [("flag", name) for name in arguments.flag]
        truth_names = arguments.labels or arguments.target
        expected = [name for _, name in output + about] + truth_names + arguments.on
        options = {"decimal": arguments.decimal, "encoding": arguments.encoding, "quoting": arguments.quotes}
        tables = [Table(path, expected, **options) for path in (arguments.file, arguments.truth) if path]

        holds_lists = next(tables[-1].chunks(truth_names)).holds_lists(truth_names[0])
        self.truth_is_numeric = bool(arguments.labels) or len(truth_names) > 1 or holds_lists
        """Whether the truth is zeros and ones, in place of a class."""
        self.searched = list(arguments.find or [])
        """The columns for the search. It looks for ids that repeat in all of them, whichever it is asked to search."""
        if arguments.find is not None:
            used = [name for _, name in output] + truth_names + arguments.on + [arguments.cluster or ""]
            self.searched += [name for table in tables for name in table.other_columns(used + arguments.find)]

        wanted: list[list[tuple[str, str]]] = [[] for _ in tables]
        wanted[0] += output + [("text", key) for key in arguments.on[:1]]
        wanted[-1] += [("truth" if self.truth_is_numeric else "categories", name) for name in truth_names]
        wanted[-1] += [("text", key) for key in arguments.on[-1:]]
        for form, name in about + [("text", name) for name in self.searched]:
            wanted[-1 if tables[-1].has(name) else 0].append((form, name))
        marks = None if arguments.skip_unlabelled is None else arguments.skip_unlabelled or UNLABELLED
        self._files = [File(table, columns, marks) for table, columns in zip(tables, wanted, strict=True)]
        self.output, self.truth = self._files[0], self._files[-1]
        self.skipped: dict[str, int] = {}
        """How many rows were left out, for each reason."""

        if arguments.truth:
            self._join(arguments.on, arguments.skip_unmatched)
        if marks is not None and not arguments.labels:  # with several labels, each leaves out its own
            self._leave_out("no label", self._is_unlabelled(truth_names, marks))
        if arguments.group and arguments.skip_blank_groups:
            blanks = [self.get("categories", name) == "" for name in arguments.group]
            self._leave_out("a blank group", np.logical_or.reduce(blanks))
        for name in arguments.group:
            self._require_filled(self.file_with(name), name, ", or leave such rows out with --skip-blank-groups")
        if not self.truth_is_numeric:
            self._require_filled(self.truth, truth_names[0], ", or leave such rows out with --skip-unlabelled")
        if arguments.prediction:
            self._require_filled(self.output, arguments.prediction)
        if arguments.cluster:
            self._require_filled(self.file_with(arguments.cluster), arguments.cluster)

    def file_with(self, name: str) -> File:
        return self.truth if self.truth.table.has(name) else self.output

    def get(self, form: str, name: str) -> Any:
        return self.file_with(name).get(form, name)

    def typed(self, name: str, cells: pa.Array) -> np.ndarray:
        """Cells of this column as numbers if every one is a number, and else as text."""
        with contextlib.suppress(DataError):
            return Chunk(self.file_with(name).table, 0, {name: cells}).numbers(name, blank=np.nan)
        return pc.dictionary_encode(cells).to_pandas().to_numpy(object)

    def _require_filled(self, file: File, name: str, way_on: str = "") -> None:
        file.require(file.get("categories", name) != "", name, _MISSING + way_on)

    def _join(self, on: Sequence[str], may_skip: bool) -> None:
        keys = []
        for file, name in ((self.output, on[0]), (self.truth, on[-1])):
            key = pd.Index(file.get("text", name).to_pandas())
            file.require(key != "", name, _MISSING)
            file.require(~key.duplicated(), name, "repeats a key. Give --on a column that tells the rows apart")
            keys.append(key)
        places = keys[1].get_indexer(keys[0])
        is_matched = places >= 0
        if not (may_skip and is_matched.any()):
            problem = "is a key that the other file lacks. Write the keys alike, or pass --skip-unmatched"
            self.output.require(is_matched, on[0], problem)
            self.truth.require(np.isin(self.truth.kept, places), on[-1], problem)
        self.output.kept, self.truth.kept = np.flatnonzero(is_matched), places[is_matched]
        unmatched = self.output.size + self.truth.size - 2 * len(self.output.kept)
        if unmatched:
            self.skipped["no match in the other file"] = unmatched

    def _is_unlabelled(self, names: Sequence[str], marks: Sequence[str]) -> np.ndarray:
        if self.truth_is_numeric:
            shares = np.column_stack([self.truth.get("truth", name) for name in names])
            return (shares >= 0.5).sum(1) == 0
        labels = self.truth.get("categories", names[0])
        return labels.categories.str.casefold().isin(["", *map(str.casefold, marks)])[labels.codes]

    def _leave_out(self, reason: str, is_left_out: np.ndarray) -> None:
        if is_left_out.all():
            raise DataError(f"Every row of {self.output.table.path} has {reason}.")
        if is_left_out.any():
            self.skipped[reason] = int(is_left_out.sum())
            for file in self._files:
                file.kept = file.kept[~is_left_out]


def _read(chunk: Chunk, form: str, name: str, marks: Sequence[str] | None) -> Any:
    if form == "numbers":
        return chunk.numbers(name)
    if form == "categories":
        return pc.dictionary_encode(chunk.text(name, allow_blank=True))
    if form == "flag":
        return _shares(chunk, name, None, "")
    if form == "truth":
        return _shares(chunk, name, marks, ", or pass --skip-unlabelled")
    with contextlib.suppress(DataError):
        return chunk.text(name, allow_blank=True)
    return pa.array([""] * len(chunk), pa.large_string())  # it holds lists, which the search cannot use


def _shares(chunk: Chunk, name: str, marks: Sequence[str] | None, way_on: str) -> np.ndarray:
    """Numbers from 0 to 1, or true and false, with NaN where it is unknown. A column of lists gives ``[N, L]``."""
    if not chunk.holds_lists(name):
        chunk = chunk.blanked(name, marks or [])
        if set(pc.unique(pc.utf8_lower(chunk.raw_text(name))).to_pylist()) <= {"", *TRUTH_VALUES}:
            return np.array([*TRUTH_VALUES.values(), np.nan])[chunk.categories(name, [*TRUTH_VALUES, ""])]
    values = chunk.numbers(name, blank=np.nan)
    if marks == UNLABELLED:
        values[values < 0] = np.nan
    is_outside = ((values < 0) | (values > 1)).reshape(len(values), -1).any(1)
    chunk.require(
        np.logical_not(is_outside), name, f"is not from 0 to 1. Leave a cell blank where it is unknown{way_on}"
    )
    return values


def _joined(form: str, parts: list[Any]) -> Any:
    if form == "text":
        return pa.concat_arrays(parts)
    if form != "categories":
        return np.concatenate(parts)
    column = pa.chunked_array(parts).combine_chunks()
    spellings = list(map(canonical, column.dictionary.to_pylist()))
    values = pd.Index(sorted(set(spellings), key=_natural_order), dtype=object)
    return pd.Categorical.from_codes(values.get_indexer(spellings)[column.indices.to_numpy()], values)


def _natural_order(text: str) -> tuple[int, float, list[str | int], str]:
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return 0, float(text), [], text
    return 1, 0.0, [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", text.casefold()))], text
