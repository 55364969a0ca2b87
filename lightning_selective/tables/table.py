"""Columns by name, and cells as text or numbers. Whatever is bad or ambiguous raises with its column and line."""

import contextlib
import csv
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_selective.tables.files import DataError
from lightning_selective.tables.formats import fold, open_format

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
PRINTED = r",\s*(device|dtype|grad_fn|requires_grad|shape)=(\(\S*\)|[^,)]*)|\b(tensor|array|(np|numpy|tf)\.\w+)\(|[()]"
"""What printing a tensor, an array or a NumPy scalar puts around its numbers."""
_PAIR = r"""(?i)[\[(]+['"]?([^\s,'"]+)['"]?,\s*['"]?(true|false)['"]?[\])]+"""
"""A choice's log-likelihood, and whether it is the greedy one, as lm-evaluation-harness logs them."""
_NO_VALUE = ["", "nan", "NaN", "NA"]
_LIBRARY_ERRORS = (zlib.error, csv.Error, zipfile.BadZipFile, pa.ArrowException)
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def _mask(flags: pa.Array) -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False)


class Table:
    """A file of rows.

    Args:
        path: The file.
        expected: Column names that help to find the header below a title.
        quoting: False if quotes are ordinary characters, and True if they enclose cells. By default they enclose
            cells, and it is an error if one seems to swallow rows.
        decimal: "." or ",", if a column's own numbers leave it open.
        encoding: Of a text file. By default Unicode or Windows-1252.
    """

    def __init__(
        self,
        path: Path,
        expected: Sequence[str],
        *,
        quoting: bool | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.path, self.decimal = path, decimal
        self.marks: dict[str, str] = {}
        with self._reading():
            self._source = open_format(path, expected, quoting, encoding)
        self.header = [name.strip() for name in self._source.header]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except UnicodeError as error:
            raise DataError(f"{self.path} cannot be read: {error}. Name its encoding with --encoding.") from None
        except (OSError, EOFError, ValueError, LookupError, RecursionError, *_LIBRARY_ERRORS) as error:
            reason = getattr(error, "strerror", None) or str(error).splitlines()[0]
            raise DataError(f"{self.path} cannot be read: {reason}.") from None

    def _positions(self, name: str) -> list[int]:
        exact = [position for position, found in enumerate(self.header) if found == name]
        return exact or [position for position, found in enumerate(self.header) if fold(found) == fold(name)]

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def other_columns(self, names: Sequence[str]) -> list[str]:
        """The columns that have a name of their own, apart from these."""
        named = {position for name in names for position in self._positions(name)}
        others = [name for position, name in enumerate(self.header) if position not in named]
        return [name for name in others if name and others.count(name) == 1]

    def first_of(self, *names: str) -> str:
        """The first of these alternative names that the table has."""
        for name in names:
            if self.has(name):
                return name
        listed = ", ".join(repr(name[:40]) for name in self.header[:50])
        raise DataError(f"{self.path} has no column {' or '.join(map(repr, names))}. Its columns are {listed}.")

    def chunks(self, names: Sequence[str]) -> Iterator["Chunk"]:
        columns = [
            (name, position) for name in dict.fromkeys(names) for position in self._positions(self.first_of(name))
        ]
        start = 0
        with self._reading():
            for arrays in self._source.chunks([position for _, position in columns]):
                cells: dict[str, pa.Array] = {}
                for (name, _), array in zip(columns, arrays, strict=True):
                    if not cells.setdefault(name, array).equals(array) and cells[name] is not array:
                        raise DataError(f"{self.path} has two different columns called {name!r}. Rename one.")
                if len(arrays[0]):
                    yield Chunk(self, start, cells)
                start += len(arrays[0])
        if not start:
            raise DataError(f"{self.path} has a header but no rows.")

    def read(self, names: Sequence[str]) -> "Chunk":
        """All rows at once."""
        parts = [{name: chunk.raw_text(name) for name in names} for chunk in self.chunks(names)]
        return Chunk(self, 0, {name: pa.concat_arrays([part[name] for part in parts]) for name in names})

    def places(self, rows: Sequence[int]) -> list[str]:
        """Where these rows, counted from 0 and ascending, stand in the file."""
        wanted = set(rows)
        return [place for row, place in enumerate(islice(self._source.places(), max(rows) + 1)) if row in wanted]


class Chunk:
    """Consecutive rows of a `Table`."""

    def __init__(self, table: Table, start: int, cells: dict[str, pa.Array]) -> None:
        self.table, self.start, self._cells = table, start, cells

    def __len__(self) -> int:
        return len(next(iter(self._cells.values())))

    def fail(self, bad: np.ndarray, name: str, problem: str) -> NoReturn:
        rows = np.flatnonzero(bad)[:6].tolist()
        first, *others = self.table.places([self.start + row for row in rows])
        value = self._cells[name][rows[0]].as_py()
        shown = "an empty cell" if value is None or not str(value).strip() else repr(str(value).strip()[:60])
        also = f" Likewise {', '.join(others[:4])}{' and more' if len(others) > 4 else ''}." if others else ""
        raise DataError(f"{self.table.path}, {first}, column {name!r}: {shown} {problem}.{also}")

    def require(self, good: np.ndarray, name: str, problem: str) -> None:
        if not good.all():
            self.fail(~good, name, problem)

    def raw_text(self, name: str) -> pa.Array:
        cells = self._cells[name]
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        try:
            return pc.fill_null(cells.cast(pa.large_string()), "")
        except pa.ArrowException:
            self.fail(np.ones(1, bool), name, "is not a single value")

    def text(self, name: str, *, allow_blank: bool = False) -> pa.Array:
        """Cells without the spaces around them. "NA" and "None" are text like any other."""
        cells = pc.utf8_trim_whitespace(self.raw_text(name))
        if not allow_blank:
            self.require(_mask(pc.not_equal(cells, "")), name, "is a missing value. Fill it in or remove the row")
        return cells

    def holds_lists(self, name: str) -> bool:
        return pa.types.is_nested(self._unprinted(self._cells[name][:1]).type)

    def blanked(self, name: str, marks: Sequence[str]) -> "Chunk":
        """That column alone, with the cells that hold one of these marks emptied."""
        cells = self.text(name, allow_blank=True)
        is_mark = pc.is_in(pc.utf8_lower(cells), pa.array([mark.lower() for mark in marks], pa.large_string()))
        return Chunk(self.table, self.start, {name: pc.if_else(is_mark, "", cells)})

    def numbers(self, name: str, *, blank: float | None = None) -> np.ndarray:
        """``[N]`` in float64, or ``[N, K]`` for a column of lists. Empty cells become ``blank``, if that is given."""
        cells = self._unprinted(self._cells[name])
        if hasattr(cells, "flatten") and pa.types.is_nested(cells.type) and not pa.types.is_struct(cells.type):
            lengths = _mask(pc.fill_null(pc.list_value_length(cells), 0))
            self.require((lengths == lengths[0]) & (lengths > 0), name, "is not a list as long as the others")
            items = cells.flatten()
            if pa.types.is_large_string(items.type):
                items = pc.if_else(pc.match_substring_regex(items, _NUMBER), items, None)
            values = _mask(items.cast(pa.float64())).reshape(len(cells), -1)
            self.require(~np.isnan(values).any(1), name, "holds something that is not a number")
            return values[:, 0] if values.shape[1] == 1 else values
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            values = _mask(cells.cast(pa.float64(), safe=False))
            empty = np.isnan(values)
        else:
            text = pc.utf8_trim_whitespace(pc.fill_null(cells.cast(pa.large_string()), ""))
            empty = _mask(pc.is_in(text, pa.array([""] if blank is None else _NO_VALUE, pa.large_string())))
            values = self._parse(name, pc.if_else(pa.array(empty), "0", text))
        if blank is None:
            self.require(~empty, name, "is not a number")
        return np.where(empty, blank or 0.0, values)

    @staticmethod
    def _unprinted(cells: pa.Array) -> pa.Array:
        """``tensor(2.5)`` as ``2.5``, and ``[1, 2]`` or ``[1. 2.]`` as a list."""
        first = cells[0].as_py()
        if not (isinstance(first, str) and re.match(r"\s*(\[|[\w.]+\(|\(.*,.*\))", first)):
            return cells
        if len(re.findall(_PAIR, first)) > 1:
            cells = pc.replace_substring_regex(cells, _PAIR, r"\1")
        cells = pc.replace_substring_regex(cells.cast(pa.large_string()), PRINTED, "")
        is_list = "[" in first or first.lstrip()[0] == "("
        return pc.split_pattern_regex(pc.utf8_trim(cells, "[], \t\r\n"), r"[\s,]+") if is_list else cells

    def _parse(self, name: str, text: pa.Array) -> np.ndarray:
        commas, points = (_mask(pc.match_substring(text, mark)) for mark in ",.")
        mark = self.table.decimal or self.table.marks.get(name)
        if mark is None and (commas.any() or points.any()):
            mark = self.table.marks[name] = "," if commas.sum() > points.sum() else "."
            if mark == "," and _mask(pc.match_substring_regex(text, _THOUSANDS))[commas].all():
                self.fail(
                    commas, name, "could hold a decimal comma or a thousands separator. Pass --decimal , if decimal"
                )
        self.require(~(points if mark == "," else commas), name, f"is not a number with the decimal mark {mark!r}")
        if mark == ",":
            text = pc.replace_substring(text, ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            if not np.isnan(values := _mask(text.cast(pa.float64()))).any():
                return values
        text = pc.replace_substring(text, "\u2212", "-")
        self.require(_mask(pc.match_substring_regex(text, _NUMBER)), name, "is not a number")
        return _mask(text.cast(pa.float64()))

    def choices(self, name: str, allowed: Sequence[int], *, blank: int | None = None) -> np.ndarray:
        values = self.numbers(name, blank=blank)
        self.require(np.isin(values, allowed), name, f"is not one of {', '.join(map(str, allowed))}")
        return values.astype(np.int64)

    def categories(self, name: str, allowed: Sequence[str]) -> np.ndarray:
        """Each cell's position among the lower-case words ``allowed``."""
        codes = _mask(
            pc.fill_null(
                pc.index_in(pc.utf8_lower(self.text(name, allow_blank=True)), pa.array(allowed, pa.large_string())), -1
            )
        )
        self.require(codes >= 0, name, f"is not one of {', '.join(allowed)}")
        return codes.astype(np.int64)
