"""Keeping an earlier page from being taken for that of an audit which stopped."""

import argparse
import contextlib
from pathlib import Path

from lightning_selective.reporting.page import DATA_TAG

_NOTICE = """<!doctype html>
<meta charset="utf-8">
<title>No result</title>
<h1>No result</h1>
<p>The last audit stopped with an error. The page of an earlier one is kept beside this file, with ".old" added.</p>
"""


def withdraw_page(argv: list[str] | None) -> None:
    """If ``--html`` names a page of this package, set it aside. The other arguments may be what was wrong."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--html", type=Path)
    with contextlib.suppress(argparse.ArgumentError, OSError):
        page = parser.parse_known_args(argv)[0].html
        if page is None or not page.is_file():
            return
        with page.open("rb") as file:
            is_ours = DATA_TAG.encode() in file.read(2**20)
        if is_ours:
            page.replace(f"{page}.old")
            page.write_text(_NOTICE, encoding="utf-8")
