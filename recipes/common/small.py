"""The command line of the recipes that train nothing."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from lightning_selective.display.figure import to_png
from lightning_selective.files import write_file
from lightning_selective.tables import DataError
from recipes.common.locate import NoDataError

Report = tuple[str, Figure]


def main(name: str, report: Callable[..., Report], where: str | None, argv: list[str] | None = None) -> None:
    """``report`` takes the data's path, unless ``where`` (to get the data) is None."""
    parser = argparse.ArgumentParser(prog=f"python -m recipes.{name}", description=where)
    if where:
        parser.add_argument("--data", type=Path, required=True, help="the data's folder or file")
    parser.add_argument("--output", default=Path("runs", name), metavar="DIR")
    arguments = parser.parse_args(argv)
    try:
        text, figure = report(arguments.data) if where else report()
    except DataError as error:
        sys.exit(f"Error: {error}{f' {where}' if isinstance(error, NoDataError) else ''}")
    picture = os.path.join(arguments.output, f"{name}.png")
    write_file(picture, to_png(figure))
    print(f"{text}\n\nWrote {picture}")
