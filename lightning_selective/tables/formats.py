"""One reader for each format. Each gives a header, chunks of columns, and each row's place in the file."""

import contextlib
import csv
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from lightning_selective.tables.files import MAX_LINE, DataError, TextFile, check_size, open_bytes

MAX_ARRAY_BYTES = 2**30  # those of an .npz are read whole
_PLAIN_QUOTES = "If quotes are ordinary text in this file, pass --no-quotes"
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d*)?(e[+-]?\d+)?\s*")


def fold(name: str) -> str:
    """A header as it is compared: without regard to case, stray spaces, or spaces written as underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold()


class Text:
    """A format whose `records` are (line number, something that `keys` index)."""

    file: TextFile
    header: list[str]

    def records(self) -> Iterator[tuple[int, Any]]:
        raise NotImplementedError

    def column(self, rows: Sequence[Any], position: int) -> pa.Array:
        raise NotImplementedError

    def places(self) -> Iterator[str]:
        return (f"line {line}" for line, _ in self.records())

    def chunks(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        records, size = self.records(), min(20_000, 1 + MAX_LINE // self.file.longest_line)
        while rows := [row for _, row in islice(records, size)]:
            yield [self.column(rows, position) for position in positions]


class Delimited(Text):
    def __init__(self, file: TextFile, expected: Sequence[str], quoting: bool | None) -> None:
        self.file, self._quoting, wanted = file, quoting, set(map(fold, expected))
        csv.field_size_limit(MAX_LINE)
        with file.open() as text:
            lines = text.readlines(2**20)[:100]
        # The header is the first line that names the most of the expected columns, under whichever delimiter.
        candidates = [
            (len(wanted & set(map(fold, cells))), len(cells) > 1, -number, mark != " ", len(cells), mark, cells)
            for number, line in enumerate(lines)
            for mark in ",;\t| "
            for cells in self._reader([line.removeprefix("# ").replace("\0", "")], mark)  # `savetxt` writes the "#"
            if any(map(str.strip, cells))
        ]
        if not candidates:
            raise DataError(f"{file.path} is empty.")
        _, _, number, _, _, self._mark, self.header = max(candidates)
        self._skip = 1 - number
        first = next((line for line in lines[self._skip :] if line.strip(f"{self._mark} \r\n")), "")
        cells: list[str] = next(self._reader([first], self._mark), [])
        if len(cells) == len(self.header) + 1 and cells[-1].strip() and (first[0] == '"' or self._mark != ","):
            self.header.insert(0, "")  # R gives its row names no heading
        self._width = max(position for position, name in enumerate(self.header, 1) if name.strip())

    def _reader(self, lines: Any, mark: str) -> Any:
        quoting: Any = csv.QUOTE_NONE if self._quoting is False else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=mark, quoting=quoting, skipinitialspace=mark != "\t")

    def records(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        def lines() -> Iterator[str]:
            with self.file.open() as text:
                yield from islice(text, self._skip, None)
            if reader.line_num + self._skip >= line:  # the reader wants more, in the middle of a row
                raise DataError(f"{self.file.path}, line {line}: a quote is opened and never closed. {_PLAIN_QUOTES}.")

        reader, line, usual = self._reader(lines(), self._mark), self._skip + 1, 0
        for cells in reader:
            if self._quoting is None and self._skip + reader.line_num > line and self._swallows_a_row(cells):
                raise DataError(
                    f"{self.file.path}, line {line}: a quote opens a cell that holds what look like further rows. "
                    f"{_PLAIN_QUOTES}. If the cell does span lines, pass --quotes."
                )
            if "".join(cells).strip():
                usual = usual or len(cells)
                # Blank cells past the header are fine if the first row has them too. Otherwise a cell was split.
                if len(cells) != self._width and (
                    len(cells) < self._width or len(cells) != usual or "".join(cells[len(self.header) :]).strip()
                ):
                    raise DataError(
                        f"{self.file.path}, line {line}: the row has {len(cells)} cell(s) but the header has "
                        f"{self._width} columns, the last of them {self.header[self._width - 1]!r}. Remove notes below "
                        f"the table, and quote cells that hold a {self._mark!r}."
                    )
                yield line, tuple(cells)  # lists would keep the garbage collector busy, for thrice the time
            line = self._skip + reader.line_num + 1

    def _swallows_a_row(self, cells: list[str]) -> bool:
        """Whether a later line of this record is as wide as the table, and has numbers where the record has them."""
        numbers = [position for position, cell in enumerate(cells[: self._width]) if _NUMBER.fullmatch(cell)]
        later = (line.split(self._mark) for line in self._mark.join(cells).splitlines()[1:])
        return bool(numbers) and any(
            len(row) >= self._width and all(_NUMBER.fullmatch(row[position]) for position in numbers) for row in later
        )

    def column(self, rows: Sequence[Any], position: int) -> pa.Array:
        return pa.array([row[position] for row in rows], pa.large_string())


class Json(Text):
    """One object a line, or one array of objects. A dotted name, such as ``doc.subject``, reaches into them."""

    def __init__(self, file: TextFile, is_array: bool) -> None:
        self.file, self._is_array = file, is_array
        if is_array and file.size > MAX_LINE:
            raise DataError(f"{file.path} is a JSON array over the limit of {MAX_LINE:,} bytes. Save it as JSON Lines.")
        first_records = [record for _, record in islice(self.records(), 100)]
        self._paths = list(dict.fromkeys(path for record in first_records for path in _paths_in(record)))
        self.header = [".".join(path) for path in self._paths]
        if not self.header:
            raise DataError(f"{file.path} is empty.")

    def records(self) -> Iterator[tuple[int, Any]]:
        with self.file.open() as text:
            for number, item in enumerate(json.load(text) if self._is_array else text, 1):
                try:
                    record = item if self._is_array else None if item.isspace() else json.loads(item)
                except ValueError:
                    record = item
                if isinstance(record, dict):
                    yield number, record
                elif record is not None:
                    raise DataError(
                        f"{self.file.path}, {'row' if self._is_array else 'line'} {number}: not a JSON object."
                    )

    def places(self) -> Iterator[str]:
        return (f"row {row}" for row in count(1)) if self._is_array else super().places()

    def column(self, rows: Sequence[Any], position: int) -> pa.Array:
        values = rows
        for key in self._paths[position]:
            values = [each.get(key) if isinstance(each, dict) else None for each in values]
        if set(map(type, values)) == {float}:
            return pa.array(values)
        return pa.array(
            [each if each is None or isinstance(each, str) else str(each) for each in values], pa.large_string()
        )


def _paths_in(record: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each value, through nested objects."""
    for key, value in record.items():
        yield (key,)
        if isinstance(value, dict):
            yield from ((key, *path) for path in _paths_in(value))


def _flattened(table: pa.Table) -> pa.Table:
    """Nested fields as columns with dotted names."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


class Parquet:
    def __init__(self, path: Path) -> None:
        self._file = pyarrow.parquet.ParquetFile(path)
        self.header = _flattened(self._file.schema_arrow.empty_table()).column_names
        check_size(path, self._file.metadata.num_rows)

    def places(self) -> Iterator[str]:
        return (f"row {row}" for row in count(1))

    def chunks(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.header[position] for position in positions]
        for batch in self._file.iter_batches(20_000, columns=list(dict.fromkeys(names))):
            table = _flattened(pa.Table.from_batches([batch]))
            yield [table[name].combine_chunks() for name in names]


class Npz(Parquet):
    def __init__(self, path: Path) -> None:
        sizes: dict[str, int] = {}
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            sizes = {
                entry.filename[:-4]: entry.file_size for entry in archive.infolist() if entry.filename.endswith(".npy")
            }
        if not sizes:
            raise DataError(f"{path} is a spreadsheet or an archive. Save it as CSV, TSV, JSON, Parquet or .npz.")
        self._path, self._sizes, self.header = path, sizes, list(sizes)

    def chunks(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.header[position] for position in positions]
        if sum(self._sizes[name] for name in names) > MAX_ARRAY_BYTES:
            raise DataError(
                f"{self._path} has more than the limit of {MAX_ARRAY_BYTES:,} bytes of arrays. Use Parquet."
            )
        with np.load(self._path, allow_pickle=False) as archive:
            arrays = [np.atleast_1d(archive[name]) for name in names]
        if len({len(array) for array in arrays}) > 1 or max(array.ndim for array in arrays) > 2:
            raise DataError(f"{self._path}: {names} must be [N] or [N, K], but are {[each.shape for each in arrays]}.")
        check_size(self._path, len(arrays[0]))
        for start in range(0, len(arrays[0]), 20_000):
            yield [_from_numpy(array[start : start + 20_000]) for array in arrays]


def _from_numpy(array: np.ndarray) -> pa.Array:
    flat = pa.array(array.astype(np.float64).ravel() if array.dtype.kind == "f" else array.ravel())
    return flat if len(flat) == len(array) else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])


def open_format(path: Path, expected: Sequence[str], quoting: bool | None, encoding: str | None) -> Text | Parquet:
    """The format is told from the content, as extensions often lie."""
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic in (b"PAR1", b"PK\x03\x04"):
        return Parquet(path) if magic == b"PAR1" else Npz(path)
    if magic in (b"\xd0\xcf\x11\xe0", b"\x93NUM") or re.match(b"\x80[\x02-\x05]", magic):
        raise DataError(f"{path} is a spreadsheet, bare array or pickle. Save it as CSV, TSV, JSON, Parquet or .npz.")
    text_file = TextFile(path, encoding)
    with text_file.open() as text:
        opening = re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096))
    if opening or path.suffix.lower() in (".jsonl", ".ndjson"):
        return Json(text_file, is_array=bool(opening and opening[1]))
    return Delimited(text_file, expected, quoting)
