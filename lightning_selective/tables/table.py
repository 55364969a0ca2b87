"""`Table`: a file's columns by name, as text or numbers. A bad or ambiguous cell raises with its column and line."""

import contextlib
import re
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_selective.tables import formats
from lightning_selective.tables.formats import check_limit, fold

MAX_KEPT_BYTES = 2**30
PRINTED = r",\s*(device|dtype|grad_fn|requires_grad|shape)=(\(\S*\)|[^,)]*)|\b(tensor|array|(np|numpy|tf)\.\w+)\(|[()]"
"""What printing a tensor, an array or a NumPy scalar puts around its numbers."""
_PAIR = r"""(?i)[\[(]+['"]?([^\s,'"]+)['"]?,\s*['"]?(true|false)['"]?[\])]+"""
"""A choice's log-likelihood, and whether it is the greedy one, as lm-evaluation-harness logs them."""
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


class DataError(ValueError):
    """A file cannot be read. The message is for the user, and says where and why."""


class Table:
    """A file of rows. Opening it finds the header, and `read` loads the columns that the other methods return.

    Args:
        path: The file or pipe. "-" is the standard input.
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
        self.path = path
        self._decimal = decimal
        self._decimal_marks: dict[str, str] = {}
        with self._reading():
            header, self._blocks = formats.open_source(self._open(), path.suffix, expected, quoting, encoding)
        self.header = [name.strip() for name in header]

    def _open(self) -> Any:
        """Open the file for as long as this table lives. A pipe is copied, as it can be read only once."""
        is_stdin = str(self.path) == "-"
        file: Any = open(0 if is_stdin else self.path, "rb")  # noqa: SIM115
        weakref.finalize(self, file.close)
        if file.seekable() and not is_stdin:
            return file
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        while copy.write(file.read(2**22)):
            check_limit(copy.tell(), formats.MAX_BYTES, "bytes")
        copy.seek(0)
        return copy

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn whatever a reader or a library raises on a bad file into a `DataError`."""
        try:
            yield
        except (DataError, MemoryError):
            raise
        except UnicodeError as error:
            raise DataError(f"{self.path} cannot be read: {error}. Name its encoding with --encoding.") from None
        except Exception as error:
            raise DataError(f"{self.path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error

    def _positions(self, name: str) -> list[int]:
        """Return where the header has this name: exactly, or else in another spelling."""
        exact = [position for position, found in enumerate(self.header) if found == name]
        return exact or [position for position, found in enumerate(self.header) if fold(found) == fold(name)]

    def has(self, name: str) -> bool:
        return bool(self._positions(name))

    def other_columns(self, names: Sequence[str]) -> list[str]:
        """Return the columns that have a name of their own, apart from these."""
        named = {position for name in names for position in self._positions(name)}
        others = [name for position, name in enumerate(self.header) if position not in named]
        return [name for name in others if name and others.count(name) == 1]

    def first_of(self, *names: str) -> str:
        """Return the first of these alternative names that the table has."""
        for name in names:
            if self.has(name):
                return name
        listed = ", ".join(repr(name[:40]) for name in self.header[:50])
        raise DataError(f"{self.path} has no column {' or '.join(map(repr, names))}. Its columns are {listed}.")

    def read(self, names: Sequence[str], numeric: Collection[str] = (), optional: Collection[str] = ()) -> "Table":
        """Load these columns, and return the table.

        Args:
            names: All the columns to load.
            numeric: Those to parse block by block, so that a number takes 8 bytes and not its length as text.
            optional: Those to leave blank if they hold no single values, such as embeddings or images.
        """
        parts: dict[str, list[pa.Array]] = {self.first_of(name): [] for name in names}
        named = {(name, position) for name in parts for position in self._positions(name)}
        places = []
        rows = size = 0
        with self._reading():
            # While a block is read, the table holds just its rows, so that any error can name their places.
            for lines, arrays in self._blocks([position for _, position in named]):
                self._unit = "line" if lines else "row"
                self._places = np.array(lines) if lines else rows + 1 + np.arange(len(arrays[0]))
                self._cells: dict[str, pa.Array] = {}
                for (name, _), array in zip(named, arrays, strict=True):
                    if self._cells.setdefault(name, array) is not array and not array.equals(self._cells[name]):
                        raise DataError(f"{self.path} has two different columns called {name!r}. Rename one.")
                for name, part in parts.items():
                    if name in numeric:
                        part.append(formats.to_arrow(self.numbers(name)))
                    else:
                        part.append(_as_text(self._cells[name], name in optional))
                    self.require(part[-1].type == part[0].type, name, "is not as long as in earlier rows")
                    size += part[-1].nbytes
                places.append(self._places)
                rows += len(self)
                check_limit(size, MAX_KEPT_BYTES, "bytes in the columns that are read")
                check_limit(rows, formats.MAX_ROWS, "rows")
        if not rows:
            raise DataError(f"{self.path} has a header but no rows.")
        self._places = np.concatenate(places)
        self._cells = {name: pa.concat_arrays(parts.pop(name)) for name in list(parts)}
        return self

    def __len__(self) -> int:
        return len(self._places)

    def keep(self, rows: np.ndarray) -> None:
        """Keep only the rows at these positions, in this order. They remember their places in the file."""
        self._places = self._places[rows]
        self._cells = {name: cells.take(rows) for name, cells in self._cells.items()}

    def places(self, rows: Any) -> list[str]:
        """Say where the rows at these positions stand in the file, as in "line 7"."""
        return [f"{self._unit} {place}" for place in self._places[rows]]

    def require(self, is_good: Any, name: str, problem: str) -> None:
        """Raise unless ``is_good`` is true throughout. It is one value, ``[N]`` or ``[N, K]``.

        The message shows the column ``name`` in the first bad row.
        """
        rows = np.unique(np.nonzero(np.atleast_1d(np.logical_not(is_good)))[0])
        if not len(rows):
            return
        first, *others = self.places(rows[:5])
        value = self._cells[name][rows[0]].as_py()
        shown = "an empty cell" if value in (None, "") else repr(str(value)[:60])
        also = f" The next are {', '.join(others)}." if others else ""
        raise DataError(f"{self.path}, {first}, column {name!r}: {shown} {problem}.{also}")

    def text(self, name: str, *, allow_blank: bool = False) -> pd.Series:
        """Return the cells without the spaces around them. "NA" and "None" are text like any other."""
        cells = _as_text(self._cells[name])
        self.require(cells.type == pa.large_string(), name, "is not a single value")
        text = cells.to_pandas()
        self.require(allow_blank or text != "", name, "is a missing value. Fill it in or remove the row")
        return text

    def holds_lists(self, name: str) -> bool:
        """Return whether the cells are lists, or printed ones."""
        return pa.types.is_nested(_unprint(self._cells[name][:1]).type)

    def numbers(self, name: str, *, blank: float | None = None, marks: Sequence[str] = ()) -> np.ndarray:
        """Return ``[N]`` floats, or ``[N, K]`` for a column of lists.

        If ``blank`` is given, it stands in for each cell that is empty, NaN, NA or one of the lower-case ``marks``.
        """
        cells = _unprint(self._cells[name])
        if pa.types.is_nested(cells.type):
            lengths = np.asarray(pc.list_value_length(cells))
            self.require((lengths == lengths[0]) & (lengths > 0), name, "is not a list as long as the others")
            cells = cells.flatten()
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
            values = np.asarray(cells, float)
        else:
            values = self._parse(name, _as_text(cells))
        is_good = ~np.isnan(values)
        if blank is not None:
            is_blank = np.asarray(pc.is_in(pc.utf8_lower(_as_text(cells)), pa.array(["", "nan", "na", *marks])))
            values = np.where(is_blank, blank, values)
            is_good |= is_blank
        problem = f"is not a number with the decimal mark {self._decimal_marks.get(name, '.')!r}"
        self.require(is_good.reshape(len(self), -1), name, problem)
        return values if len(values) == len(self) else values.reshape(len(self), -1)

    def numbers_or_text(self, name: str) -> np.ndarray | pd.Series:
        """Return a column as numbers if every cell is one or is blank, and otherwise as text.

        It is text too if numbers would merge values, as with long ids, 01 and 1, or 1.1 and 1.10. But 1.0 is 1.
        """
        with contextlib.suppress(DataError):
            numbers = self.numbers(name, blank=np.nan)
            if numbers.ndim > 1:
                return numbers
            is_known = ~np.isnan(numbers)
            spellings = self.text(name, allow_blank=True)[is_known].str.replace(r"[.,]0*$", "", regex=True)
            if spellings.replace("-0", "0").nunique() == len(pd.unique(numbers[is_known])):
                return numbers
        return self.text(name, allow_blank=True)

    def _parse(self, name: str, text: pa.Array) -> np.ndarray:
        """Read texts as numbers, with one decimal mark for the whole column. Any other text becomes NaN."""
        commas, points = (np.asarray(pc.match_substring(text, mark)) for mark in ",.")
        if name not in self._decimal_marks and np.any(commas | points):
            has_commas = commas.sum() > points.sum()
            if has_commas and not self._decimal and _matches(text, _THOUSANDS)[commas].all():
                problem = "could hold a decimal comma or a thousands separator. Pass --decimal , if decimal"
                self.require(~commas, name, problem)
            self._decimal_marks[name] = self._decimal or ("," if has_commas else ".")
        if self._decimal_marks.get(name) == ",":
            text = pc.if_else(points, "", pc.replace_substring(text, ",", "."))
        with contextlib.suppress(pa.ArrowInvalid):  # usually all are numbers
            return np.asarray(text.cast(pa.float64()))
        text = pc.replace_substring(text, "\u2212", "-")
        return np.asarray(pc.if_else(_matches(text, _NUMBER), text, None).cast(pa.float64()))

    def choices(self, name: str, allowed: Sequence[int], *, blank: int | None = None) -> np.ndarray:
        """Return a column of whole numbers, each of which must be ``allowed``."""
        values = self.numbers(name, blank=blank)
        self.require(np.isin(values, allowed), name, f"is not one of {', '.join(map(str, allowed))}")
        return values.astype(np.int64)

    def categories(self, name: str, allowed: Sequence[str]) -> np.ndarray:
        """Return each cell's position among the lower-case words ``allowed``."""
        codes = pd.Index(allowed).get_indexer(self.text(name, allow_blank=True).str.lower())
        self.require(codes >= 0, name, f"is not one of {', '.join(allowed)}")
        return codes


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _as_text(cells: pa.Array, is_optional: bool = False) -> pa.Array:
    """Return the cells as trimmed text, which is empty for a missing value.

    Lists and binary data stay as they are, or in an optional column become empty.
    """
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        return _as_text(pa.nulls(len(cells))) if is_optional else cells


def _unprint(cells: pa.Array) -> pa.Array:
    """Turn ``tensor(2.5)`` into ``2.5``, and ``[1, 2]`` or ``[1. 2.]`` into a list."""
    first = cells[0].as_py()
    if not (isinstance(first, str) and re.match(r"\s*(\[|[\w.]+\(|\(.*,.*\))", first)):
        return cells
    if len(re.findall(_PAIR, first)) > 1:
        cells = pc.replace_substring_regex(cells, _PAIR, r"\1")
    cells = pc.replace_substring_regex(cells, PRINTED, "")
    if "[" in first or first.lstrip().startswith("("):
        return pc.split_pattern_regex(pc.utf8_trim(cells, "[], \t\r\n"), r"[\s,]+")
    return cells
