"""One reader for each file format. Each returns the header, and a function that yields blocks of rows.

A bad file raises ValueError, to which `Table` adds the file's name.
"""

import codecs
import contextlib
import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.parquet

MAX_ROWS = 25_000_000
MAX_LINE = 2**26
MAX_BYTES = 2**33
MAX_ARRAY_BYTES = 2**30  # the arrays of an .npz are read whole
_BLOCK_ROWS = 20_000
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d*)?(e[+-]?\d+)?\s*")

Blocks = Iterator[tuple[list[int], list[pa.Array]]]
"""For each block of rows: their line numbers (none if the format has no lines), and the columns asked for."""
Source = tuple[list[str], Callable[[list[int]], Blocks]]
"""The header, and a function from positions in the header to the blocks of those columns."""


def fold(name: str) -> str:
    """Spell a column's name without regard to case, stray spaces, or spaces written as underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold()


def check_limit(amount: int, limit: int, unit: str) -> None:
    """Raise before a large file, or a small one that unpacks into a large one, can fill the memory."""
    if amount > limit:
        raise ValueError(f"it has more than the limit of {limit:,} {unit}. Use fewer rows or columns")


def open_source(file: Any, suffix: str, expected: Sequence[str], quoting: bool | None, encoding: str | None) -> Source:
    """Choose the reader by the file's content, as a ``suffix`` often lies. `Table` describes the other arguments."""
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        return _read_parquet(file)
    if magic == b"PK\x03\x04":
        return _read_npz(file, expected)
    if re.match(b"\xd0\xcf\x11\xe0|\x93NUM|\x80[\x02-\x05]", magic):
        raise ValueError("it is a spreadsheet, bare array or pickle. Save it as CSV, TSV, JSON, Parquet or .npz")

    if magic.startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file, mode="rb")
    text, size, lines = decode(file, encoding)
    block_rows = min(_BLOCK_ROWS, 1 + MAX_LINE * lines // (1 + size))  # fewer if they are long
    opening = text.read(4096)
    if re.match(r'\s*\[\s*\{\s*"', opening):
        check_limit(size, MAX_LINE, "bytes in a JSON array (JSON Lines may be longer)")
        return _read_json(text, block_rows, is_array=True)
    if re.match(r'\s*\{\s*"', opening) or (opening and suffix.lower() in (".jsonl", ".ndjson")):
        return _read_json(text, block_rows, is_array=False)
    return _read_delimited(text, block_rows, expected, quoting)


def decode(file: Any, encoding: str | None = None) -> tuple[TextIO, int, int]:
    """Check a binary file against the limits. Return it as text, with its numbers of bytes and of lines."""
    sample = b""
    lines = 0
    while block := file.read(2**22):
        rest_of_line = file.readline(MAX_LINE + 1)
        check_limit(len(rest_of_line.partition(b"\r")[0]), MAX_LINE, "bytes in a line")
        block += rest_of_line
        lines += block.count(b"\n") or block.count(b"\r")
        check_limit(lines - 1, MAX_ROWS, "rows")
        check_limit(file.tell(), MAX_BYTES, "bytes")
        if sample.isascii() and b"\0" not in sample:  # plain ASCII says nothing about the encoding
            sample = block
    encoding = encoding or chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=2**23)["encoding"]
    if codecs.lookup(encoding or "utf-8").name == "utf-8":
        encoding = "utf-8-sig"
    size = file.tell()
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline=""), size, lines


def _read_delimited(text: TextIO, block_rows: int, expected: Sequence[str], quoting: bool | None) -> Source:
    """Read CSV and its kin. Every row must be as wide as the header."""
    csv.field_size_limit(MAX_LINE)
    quotes: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL

    def split(lines: Iterable[str], delimiter: str) -> Any:
        return csv.reader(lines, delimiter=delimiter, quoting=quotes, skipinitialspace=delimiter != "\t")

    # The header is the line that names the most of the expected columns, under whichever delimiter. Ties go to a line
    # with several cells, then to the first line, then to a delimiter that is no space, then to the most cells.
    text.seek(0)
    first_lines = text.readlines(2**20)[:100]
    wanted = set(map(fold, expected))
    candidates = [
        (len(wanted & set(map(fold, cells))), len(cells) > 1, -number, mark != " ", len(cells), mark, number, cells)
        for number, line in enumerate(first_lines, 1)
        for mark in ",;\t| "
        for cells in split([line.removeprefix("# ").replace("\0", "")], mark)  # `np.savetxt` writes the "#"
        if "".join(cells).strip()
    ]
    if not candidates:
        raise ValueError("it is empty")
    *_, delimiter, header_line, header = max(candidates)
    first = next((line for line in first_lines[header_line:] if line.strip(f"{delimiter} \r\n")), "")
    first_row: list[str] = next(split([first], delimiter), [])
    if len(first_row) == len(header) + 1 and first_row[-1].strip() and (first[0] == '"' or delimiter != ","):
        header.insert(0, "")  # R gives its row names no heading
    width = max(position for position, name in enumerate(header, 1) if name.strip())

    def rows(lines: list[int]) -> Iterator[tuple[str, ...]]:
        """Yield each row that has content, and add the number of its first line to ``lines``."""
        text.seek(0)
        reader = split(chain(islice(text, header_line, None), ["\n"]), delimiter)
        last_line = header_line
        usual = 0
        for cells in reader:
            line, last_line = last_line + 1, header_line + reader.line_num
            if last_line > line and quoting is None and _swallows_a_row(cells, delimiter, width):
                break
            if not "".join(cells).strip():
                continue
            count = len(cells)
            usual = usual or count
            # Blank cells past the header are fine if the first row has them too. Otherwise a cell was split.
            if count != width and (count < width or count != usual or "".join(cells[len(header) :]).strip()):
                raise ValueError(
                    f"line {line}: the row has {count} cell(s) but the header has {width} columns, ending in "
                    f"{header[width - 1]!r}. Remove notes, close every quote, and quote cells that hold a {delimiter!r}"
                )
            lines.append(line)
            yield tuple(cells)  # lists would keep the garbage collector busy, for thrice the time
        if cells:  # or the last row would be the empty line that was added
            raise ValueError(
                f"line {line}: a quote is opened and never closed, or only after what look like further rows. "
                "If quotes are ordinary text in this file, pass --no-quotes. If the cell spans lines, pass --quotes"
            )

    def column(block: Sequence[Any], position: int) -> pa.Array:
        return pa.array([row[position] for row in block], pa.large_string())

    return header, partial(_in_blocks, rows, column, block_rows)


def _swallows_a_row(cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether a later line of this row is as wide as the table, and has numbers where the row has them."""
    numbers = [position for position, cell in enumerate(cells[:width]) if _NUMBER.fullmatch(cell)]
    for line in delimiter.join(cells).splitlines()[1:]:
        row = line.split(delimiter)
        if numbers and len(row) >= width and all(_NUMBER.fullmatch(row[position]) for position in numbers):
            return True
    return False


def _read_json(text: TextIO, block_rows: int, is_array: bool) -> Source:
    """Read one object a line, or one array of objects. A dotted name, such as ``doc.subject``, reaches into them."""

    def rows(lines: list[int]) -> Iterator[dict[str, Any]]:
        text.seek(0)
        for number, record in enumerate(json.load(text) if is_array else text, 1):
            if not is_array:
                if record.isspace():
                    continue
                lines.append(number)
                try:
                    record = json.loads(record)
                except ValueError:
                    record = None
            if not isinstance(record, dict):
                raise ValueError(f"{'row' if is_array else 'line'} {number}: not a JSON object")
            yield record

    def column(values: Sequence[Any], position: int) -> pa.Array:
        for key in key_paths[position]:
            values = [each.get(key) if isinstance(each, dict) else None for each in values]
        if set(map(type, values)) == {float}:  # which spares writing them as text, only to parse that
            return pa.array(values)
        return pa.array(["" if each is None else str(each) for each in values], pa.large_string())

    key_paths = list(dict.fromkeys(keys for record in islice(rows([]), 100) for keys in _key_paths(record)))
    return list(map(".".join, key_paths)), partial(_in_blocks, rows, column, block_rows)


def _key_paths(record: dict[str, Any], *outer: str) -> Iterator[tuple[str, ...]]:
    """Yield the keys that lead to each value, through nested objects."""
    for key, value in record.items():
        yield *outer, key
        if isinstance(value, dict):
            yield from _key_paths(value, *outer, key)


def _in_blocks(read_rows: Callable, column: Callable, block_rows: int, positions: list[int]) -> Blocks:
    """Turn the rows of a text file into blocks of columns."""
    lines: list[int] = []  # apart from the rows, as a pair for each row would keep the garbage collector busy
    rows = read_rows(lines)
    while block := list(islice(rows, block_rows)):
        yield lines.copy(), [column(block, position) for position in positions]
        lines.clear()


def _read_parquet(file: Any) -> Source:
    """Read Parquet. A dotted name reaches into nested fields."""
    parquet = pyarrow.parquet.ParquetFile(file)
    header = _flatten(parquet.schema_arrow.empty_table()).column_names

    def blocks(positions: list[int]) -> Blocks:
        names = [header[position] for position in positions]
        for batch in parquet.iter_batches(_BLOCK_ROWS, columns=set(names)):
            table = _flatten(pa.table(batch))
            yield [], [table[name].combine_chunks() for name in names]

    return header, blocks


def _flatten(table: pa.Table) -> pa.Table:
    """Turn nested fields into columns with dotted names."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _read_npz(file: Any, expected: Sequence[str]) -> Source:
    """Read NumPy's archive, in which each array is a column. Other arrays, such as the classes' names, are blank."""
    archive = np.load(file, allow_pickle=False)
    if archive.files == archive.zip.namelist():  # the name of an array would have lost its ".npy"
        raise ValueError("it is a spreadsheet or an archive. Save it as CSV, TSV, JSON, Parquet or .npz")

    def blocks(positions: list[int]) -> Blocks:
        size = sum(archive.zip.filelist[position].file_size for position in positions)
        check_limit(size, MAX_ARRAY_BYTES, "bytes of arrays")
        names = [archive.files[position] for position in positions]
        columns = {name: to_arrow(archive[name]) for name in names if fold(name) in map(fold, expected)}
        rows = max(map(len, columns.values()))
        for name in set(names) - set(columns):
            columns[name] = pa.nulls(rows)
            with contextlib.suppress(ValueError, pa.ArrowException):  # a pickle is never opened
                array = archive[name]
                if array.size == rows:
                    columns[name] = to_arrow(array.ravel())
        for batch in pa.table([columns[name] for name in names], names).to_batches(_BLOCK_ROWS):
            yield [], batch.columns

    return archive.files, blocks


def to_arrow(array: np.ndarray) -> pa.Array:
    """Turn ``[N]`` into a column of values, and ``[N, K]`` into a column of lists."""
    if array.dtype.kind == "f":
        array = array.astype(float)
    flat = pa.array(array.ravel())
    return flat if array.shape[1:] in [(), (1,)] else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])
