"""A class can be moved, renamed or removed by adding one line to the table of old paths."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_selective
from lightning_selective import migrations

REARRANGED = """
import pickle, sys
from lightning_selective import migrations

migrations.MOVED |= {
    "gone.deeper": "shelf.books",
    "shelf.report:Novel": "gone.deeper:Book",
}
from lightning_selective.shelf.books import Book

old = [("gone.deeper", "Book"), ("shelf.report", "Novel")]
for module, name in old:
    assert pickle.loads(f"clightning_selective.{module}\\n{name}\\n.".encode()) is Book
assert "torch" not in sys.modules
"""


def test_files_may_move_and_folders_may_come_and_go():
    package = Path(shutil.copytree(Path(lightning_selective.__file__).parent, "lightning_selective"))
    (package / "shelf").mkdir()
    (package / "shelf/__init__.py").touch()
    (package / "shelf/books.py").write_text("class Book: ...")
    subprocess.run([sys.executable, "-c", REARRANGED], check=True, env={**os.environ, "PYTHONPATH": os.getcwd()})


@pytest.mark.parametrize("old", [old for old in migrations.MOVED if ":" in old])
def test_every_line_leads_to_a_class(old):
    module, name = old.split(":")
    assert isinstance(pickle.loads(f"clightning_selective.{module}\n{name}\n.".encode()), type)


def test_other_names_stay_unknown():
    with pytest.raises(ImportError):
        from lightning_selective.monitor.task import Report  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import lightning_selective.monitor.nothing  # noqa: F401
