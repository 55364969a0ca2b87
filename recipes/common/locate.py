"""Finding files in the layouts that people download."""

import fnmatch
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lightning_selective.tables import DataError, Table

_DEPTH = 4
_PER_EXAMPLE_FOLDER = re.compile(r"patient\d+|\d{3}\..+")  # there are thousands, and no table inside


class NoDataError(DataError):
    """The folder does not hold this data set."""


def remark(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def levels(root: Path) -> Iterator[list[Path]]:
    """The entries of ``root`` other than images, then those one folder down, and so on."""
    folders = [root] if root.is_dir() else []
    for _ in range(_DEPTH + 1):
        entries = [
            folder / name
            for folder in folders
            if os.access(folder, os.R_OK)
            for name in sorted(os.listdir(folder))
            if not name.startswith((".", "__MACOSX")) and not name.endswith(".jpg")
        ]
        yield entries
        folders = [entry for entry in entries if not _PER_EXAMPLE_FOLDER.fullmatch(entry.name) and entry.is_dir()]


def find_all(root: Path, patterns: Sequence[str], accept: Callable[[Path], bool] = Path.is_file) -> list[Path]:
    """The shallowest matches of the first pattern that has any. ``root`` may itself be the file."""
    listing = [[root]] if root.is_file() else list(levels(root))
    for pattern in patterns:
        for entries in listing:
            if found := [entry for entry in entries if fnmatch.fnmatch(entry.name.lower(), pattern) and accept(entry)]:
                if len({entry.parent for entry in found}) > 1:
                    raise DataError(f"Both {found[0]} and {found[-1]} could be the data. Point --data at one of them.")
                return found
    return []


def has_any(path: Path, columns: Sequence[str]) -> bool:
    """A file that cannot be read counts, so that the user hears why."""
    try:
        return path.is_file() and any(map(Table(path, columns).has, columns))
    except DataError:
        return True


def find(root: Path, *patterns: str, columns: Sequence[str] = ()) -> Path:
    """One file. ``columns`` tell it from another data set's file of the same name."""
    if root.is_file():
        return root
    found = find_all(root, patterns, (lambda path: has_any(path, columns)) if columns else Path.is_file)
    if not found:
        having = f" with a column {columns[0]!r}" if columns else ""
        raise NoDataError(f"There is no {patterns[0]}{having} in or below {root}.")
    if len(found) > 1:
        raise DataError(f"Both {found[0]} and {found[1]} could be the data. Point --data at one of them.")
    return found[0]


def places_in(table: Table) -> Callable[[list[int]], list[str]]:
    return lambda rows: [f"{table.path}, {place}" for place in table.places(rows)]
