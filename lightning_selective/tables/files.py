"""A text file, perhaps gzipped, within the limits that keep memory bounded."""

import codecs
import contextlib
import gzip
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet
import numpy as np

MAX_ROWS, MAX_LINE, MAX_BYTES = 25_000_000, 64 * 2**20, 8 * 2**30
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


class DataError(ValueError):
    """A file cannot be read. The message is for the user, and says where and why."""


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else path.open("rb")


@contextlib.contextmanager
def as_file(path: Path) -> Iterator[Path]:
    """A file that can be read more than once: ``path`` itself, or a copy of a pipe. "-" is the standard input."""
    if str(path) != "-" and (path.is_file() or path.is_dir() or not path.exists()):
        yield path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "rows")
        with open(0 if str(path) == "-" else path, "rb") as pipe, copy.open("wb") as file:
            while block := pipe.read(2**22):
                file.write(block)
                check_size(path, 0, file.tell())
        try:
            yield copy
        except DataError as error:
            raise DataError(str(error).replace(str(copy), str(path))) from None


def check_size(path: Path, rows: int, size: int = 0, line: int = 0) -> None:
    for amount, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (line, MAX_LINE, "bytes in a line"),
        (size, MAX_BYTES, "bytes"),
    ):
        if amount > limit:
            raise DataError(f"{path} has more than the limit of {limit:,} {what}. Use a sample of it.")


class TextFile:
    """Reads the file once, to hold it to the limits and to find a block whose bytes tell encodings apart."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.longest_line = path, 1
        sample, rows, size, line_start = b"", 0, 0, 0
        with open_bytes(path) as file:
            while block := file.read(2**22) + file.readline(2**16):
                ends = size + np.flatnonzero(np.frombuffer(block, np.uint8) == (10 if b"\n" in block else 13))
                rows, size = rows + len(ends), size + len(block)
                self.longest_line = max(self.longest_line, int(np.diff(ends, prepend=line_start, append=size).max()))
                line_start = int(ends.max(initial=line_start))
                check_size(path, rows - 1, size, self.longest_line)
                if not sample or (sample.isascii() and b"\0" not in sample and not block.isascii()):
                    sample = block
        self.size = size
        self.encoding = encoding or chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=2**23)["encoding"]

    def open(self) -> IO[str]:
        is_utf8 = codecs.lookup(self.encoding or "utf-8").name == "utf-8"
        return io.TextIOWrapper(open_bytes(self.path), "utf_8_sig" if is_utf8 else self.encoding, newline="")
