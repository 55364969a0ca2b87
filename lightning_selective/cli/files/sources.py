"""One reader per file format. Each gives a header, chunks of raw columns, and the place of any row in the file."""

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

_BLOCK = 8 * 2**20
_DELIMITERS = ",;\t|"


class DataError(ValueError):
    """A file cannot be read. The message is for the user, and says where and why."""


class Source(Protocol):
    header: list[str]

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]: ...

    def places(self) -> Iterator[str]:
        """ "line 7" or "row 7" for each row, in order. It is slow, and for error messages only."""


def fold(name: str) -> str:
    """A header as it is compared: without regard to case, stray spaces, or spaces written as underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold()


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")  # type: ignore[return-value]


def _encoding(path: Path) -> str:
    with _open(path) as file:
        block = file.read(_BLOCK)
        if block.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in block[:2]:
            return "utf-16-be" if block[0] == 0 else "utf-16-le"
        decoder, has_utf8 = codecs.getincrementaldecoder("utf-8")(), False
        try:
            while block:
                has_utf8 |= not decoder.decode(block).isascii()
                block = file.read(_BLOCK)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            if has_utf8 or re.search("[^\0-\x7f]", block.decode("utf-8", "ignore")):
                raise DataError(f"{path} mixes UTF-8 with another encoding. Save it again as UTF-8.") from None
            return "cp1252"
    return "utf-8-sig"


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    return io.TextIOWrapper(_open(path), encoding or _encoding(path), newline="")  # type: ignore[type-var]


class Delimited:
    def __init__(self, path: Path, encoding: str, expected: Sequence[str], quoting: bool) -> None:
        self._path, self._encoding, self._quoting = path, encoding, quoting
        csv.field_size_limit(2**31 - 1)
        with open_text(path, encoding) as file:
            lines = list(islice(file, 100))
        wanted = set(map(fold, expected))
        # The header is the first line that names the most of the expected columns, under whichever delimiter.
        candidates = [
            (len(wanted & set(map(fold, fields))), len(fields) > 1, -number, len(fields), delimiter, fields)
            for number, line in enumerate(lines)
            for delimiter in _DELIMITERS
            for fields in self._reader([line.replace("\0", "")], delimiter)
            if any(map(str.strip, fields))
        ]
        if not candidates:
            raise DataError(f"{path} is empty.")
        *_, number, _, self._delimiter, self.header = max(candidates)
        self._skip = 1 - number
        self._named = max(position for position, name in enumerate(self.header, 1) if name.strip())

    def _reader(self, lines: Any, delimiter: str) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self._quoting else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with its first line. Python's parser is slower than Arrow's but knows lines."""
        with open_text(self._path, self._encoding) as file:
            lines = (line for lines in (islice(file, self._skip, None), ["\n", "\x03"]) for line in lines)
            reader, line = self._reader(lines, self._delimiter), self._skip + 1
            for fields in reader:
                if fields == ["\x03"]:  # the mark put after the last line: if it arrives alone, every quote was closed
                    return
                if fields and fields[-1].endswith("\x03"):
                    raise DataError(f"{self._path}, line {line}: a quote is opened and never closed.")
                if any(field.strip() for field in fields):
                    yield line, fields
                line = self._skip + reader.line_num + 1

    def places(self) -> Iterator[str]:
        return (f"line {line}" for line, _ in self._records())

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Arrow reads for as long as the file is regular, and Python's parser takes over from there."""
        done = 0
        try:
            for block in self._regular_blocks():
                yield [block[column] for column in columns]
                done += len(block[0])
            return
        except pa.ArrowInvalid:
            records = islice(self._records(), done, None)
        usual = next((len(fields) for _, fields in self._records()), 0)
        while rows := [self._checked(line, fields, usual) for line, fields in islice(records, 50_000)]:
            yield [pa.array([row[column] for row in rows], pa.string()) for column in columns]

    def _checked(self, line: int, fields: list[str], usual: int) -> list[str]:
        """Blank cells past the header are fine if the first row has them too. Otherwise a cell may have been split."""
        width = self._named
        if len(fields) < width or len(fields) not in (width, usual) or "".join(fields[len(self.header) :]).strip():
            raise DataError(
                f"{self._path}, line {line}: the row has {len(fields)} cell(s) but the header has {width} columns, the "
                f"last of them {self.header[width - 1]!r}. Remove notes below the table, and quote cells that hold a "
                f"{self._delimiter!r}."
            )
        return fields

    def _regular_blocks(self) -> Iterator[list[pa.Array]]:
        names = [str(column) for column in range(len(self.header))]
        options = (
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * _BLOCK),
            pyarrow.csv.ParseOptions(delimiter=self._delimiter, quote_char='"' if self._quoting else False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        with open_text(self._path, self._encoding) as file:
            for _ in range(self._skip):
                file.readline()
            while text := file.read(_BLOCK) + file.readline():
                table = pyarrow.csv.read_csv(pa.BufferReader(text.encode()), *options)
                columns = [column.combine_chunks() for column in table.columns]
                if self._quoting and '"' in text and any(map(_has_stray_quoting, columns)):
                    raise pa.ArrowInvalid("Arrow would not notice an unclosed quote, nor a quote after a space")
                filled = reduce(pc.or_, (pc.not_equal(pc.utf8_trim_whitespace(cells), "") for cells in columns))
                yield [cells.filter(filled) for cells in columns]


def _has_stray_quoting(cells: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, r'[\n\r]|^ +"')).as_py())


class JsonLines:
    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding = path, encoding
        self._samples: dict[str, Any] = {}
        for number, line in islice(self._lines(), 100):
            self._samples = self._parse(number, line) | self._samples
        if not self._samples:
            raise DataError(f"{path} is empty.")
        self.header = list(self._samples)

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self._path, self._encoding) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())

    def places(self) -> Iterator[str]:
        return (f"line {number}" for number, _ in self._lines())

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise DataError(
                f"{self._path}, line {number}: not a JSON object. JSON Lines has one whole object per line."
            )
        return record

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        keys = [self.header[column] for column in columns]
        kinds = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), list: pa.list_(pa.float64())}
        schema = pa.schema({key: kinds.get(type(self._samples[key]), pa.string()) for key in keys})
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        lines = self._lines()
        while block := list(islice(lines, 20_000)):
            try:
                table = pyarrow.json.read_json(
                    pa.BufferReader("".join(line for _, line in block).encode()), None, options
                )
            except pa.ArrowInvalid:
                table = None
            if table is not None and table.num_rows == len(block):
                yield [table[key].combine_chunks() for key in keys]
            else:  # types vary from line to line, or a line is bad
                records = [self._parse(number, line) for number, line in block]
                yield [self._as_text([record.get(key) for record in records]) for key in keys]

    @staticmethod
    def _as_text(values: list[Any]) -> pa.Array:
        return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values], pa.string())


class Parquet:
    def __init__(self, path: Path) -> None:
        self._file = pyarrow.parquet.ParquetFile(path)
        self.header = self._file.schema_arrow.names

    def places(self) -> Iterator[str]:
        return (f"row {row + 1}" for row in range(self._file.metadata.num_rows))

    def chunks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.header[column] for column in columns]
        for batch in self._file.iter_batches(columns=list(dict.fromkeys(names))):
            yield [batch[name] for name in names]


def open_source(path: Path, expected: Sequence[str], quoting: bool) -> Source:
    """The format is told from the content, as extensions often lie."""
    with _open(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return Parquet(path)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUM") or re.match(b"\x80[\x02-\x05]", magic):
        raise DataError(
            f"{path} is a spreadsheet, archive, array or pickle. Save it as CSV, TSV, JSON Lines or Parquet."
        )
    encoding = _encoding(path)
    with open_text(path, encoding) as text:
        is_json = path.suffix.lower() in (".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096))
    return JsonLines(path, encoding) if is_json else Delimited(path, encoding, expected, quoting)
