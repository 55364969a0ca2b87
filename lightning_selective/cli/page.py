"""Where the audit writes: never over its input, and never leaving an old page to be taken for a new one."""

import argparse
import contextlib
import os
import stat
from pathlib import Path

import fsspec

from lightning_selective.display.page import DATA_TAG
from lightning_selective.files import read_file, url_of, write_file

_STDIN, _STDOUT = 0, 1
_NOTICE = """<!doctype html>
<meta charset="utf-8">
<title>No result</title>
<h1>No result</h1>
<p>The last audit stopped with an error. The page of an earlier one is kept beside this file, with ".old" added.</p>
"""


def protect_input(path: Path, page: str | None) -> None:
    """Raise if the page or the standard output would be written to the file that is read, under whatever name."""
    source = _STDIN if str(path) == "-" else path
    if _is_same_file(source, _STDOUT):
        raise FileExistsError(f"The output is redirected to the input, {path}. Redirect it to another file.")
    if page is None:
        return
    if _is_same_file(source, page.removeprefix("file://")):
        raise FileExistsError(f"--html would overwrite the rows in {path}. Choose another name.")
    # Which file feeds a pipe, or lies behind a URL, cannot be known.
    could_be_input = url_of(page) or not os.path.isfile(source)
    if could_be_input and _start_of(page) and not page.lower().endswith((".html", ".htm")):
        raise FileExistsError(f"--html would overwrite {page}, which may be the input. End its name in .html.")


def _is_same_file(source: Path | int, target: str | int) -> bool:
    with contextlib.suppress(OSError):
        found = os.stat(source)
        return stat.S_ISREG(found.st_mode) and os.path.samestat(found, os.stat(target))
    return False


def _start_of(path: str) -> bytes:
    """The first bytes of a file, or none if there is no such file."""
    filesystem, name = fsspec.core.url_to_fs(url_of(path) or os.path.abspath(path))
    return filesystem.head(name, 2**20) if filesystem.isfile(name) else b""


def _is_our_page(path: str) -> bool:
    start = _start_of(path)
    return start.lower().startswith(b"<!doctype html>") and DATA_TAG.encode() in start


def withdraw_page(argv: list[str] | None) -> None:
    """If ``--html`` names a page of this package, set it aside. The other arguments may be what was wrong."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--html")
    with contextlib.suppress(argparse.ArgumentError, OSError, ValueError, ImportError):
        page = parser.parse_known_args(argv)[0].html
        if page is None or not _is_our_page(page):
            return
        aside = f"{page}.old"
        while _start_of(aside) and not _is_our_page(aside):
            aside += ".old"
        write_file(aside, read_file(page))
        write_file(page, _NOTICE)
