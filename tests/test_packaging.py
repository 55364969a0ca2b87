import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

CHECK = """
from importlib.metadata import distributions
from pathlib import Path

import lightning_selective
from lightning_selective.display.page import web_files

package = Path(lightning_selective.__file__).parent
assert package.parent.name == "site" and (package / "py.typed").exists() and {"tab.js", "style.css"} < set(web_files())
(installed,) = distributions(path=[str(package.parent)])
assert installed.version == lightning_selective.__version__
assert {point.group: point.load().__name__ for point in installed.entry_points} == {
    "console_scripts": "main",
    "tensorboard_plugins": "SelectivePlugin",
}
"""


def test_the_wheel_holds_the_package_the_tab_and_the_command_only():
    for name in ("lightning_selective", "recipes"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"], check=True
    )
    assert not Path("site/recipes").exists()
    subprocess.run(
        [sys.executable, "-c", CHECK], check=True, env={**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    )
