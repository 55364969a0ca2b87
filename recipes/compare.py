"""Compare finished runs: a table, and the paper's figure with the methods side by side for each data set.

python -m recipes.compare runs --output comparison.png
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from lightning_selective.display.comparison import as_text
from lightning_selective.display.figure import side_by_side, to_png
from lightning_selective.display.summary import Summary, nearest_point, upgraded
from lightning_selective.files import write_file
from lightning_selective.text import align, percent
from recipes.common.results import RESULTS_VERSION

METHODS = ("ERM", "DRO", "ERM, MC dropout", "DRO, MC dropout")
VARIANTS = tuple(method + repair for method in METHODS for repair in ("", " + second opinion", " + refit"))


def load(path: Path) -> list[dict[str, Any]]:
    """The run, and each of its repaired variants as a run of its own."""
    try:
        run = json.loads(path.read_bytes())
        if run["version"] != RESULTS_VERSION:
            sys.exit(f"Error: {path} has version {run['version']}, and this checkout reads version {RESULTS_VERSION}.")
        run["variant"] = METHODS[("erm", "dro").index(run["method"]) + 2 * run["mc_dropout"]]
        traits = [Path(run["model"]).name, *["frozen"] * run["laptop"], *["WILDS"] * run.get("wilds", False)]
        run["setup"] = f"{run['recipe']} ({', '.join(traits)})"
        variants = {"": run["curves"], **{f" + {name}": each for name, each in run.get("repair", {}).items()}}
        return [{**run, "variant": run["variant"] + name, "curves": upgraded(each)} for name, each in variants.items()]
    except (ValueError, KeyError, TypeError, IndexError) as error:
        sys.exit(f"Error: {path} is not a recipe's summary ({error!r}).")


def figures(summary: Summary) -> list[float | None]:
    worst, at = summary["groups"][summary["worst"]], nearest_point(summary, 0.8)
    return [
        summary["accuracy"][0],
        worst["accuracy"][0],
        summary["accuracy"][at],
        worst["accuracy"][at],
        worst["agnostic"][at],
        worst["coverage"][at],
    ]


def mean_and_range(values: tuple[Any, ...]) -> str:
    if None in values:
        return "–"
    spread = f" ({100 * min(values):.1f}–{100 * max(values):.1f})" if len(values) > 1 else ""
    return percent(statistics.mean(values)) + spread


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.compare", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="folders of runs, or folders above them")
    parser.add_argument("--output", default="comparison.png")
    arguments = parser.parse_args(argv)
    found: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for root in arguments.runs:
        if not (root.is_file() or any(root.rglob("summary.json"))):
            sys.exit(f"Error: there is no finished run (summary.json) in or below {root}.")
    paths = {
        path.resolve() for root in arguments.runs for path in ([root] if root.is_file() else root.rglob("summary.json"))
    }
    for run in sorted(
        (run for path in sorted(paths) for run in load(path)),
        key=lambda run: (run["setup"], VARIANTS.index(run["variant"]), run["seed"]),
    ):
        found.setdefault(run["setup"], {}).setdefault(run["variant"], []).append(run)

    rows = [
        [
            "data set",
            "method",
            "runs",
            "average",
            "worst group",
            "average at 80%",
            "worst at 80%",
            "its reference",
            "its coverage",
        ]
    ]
    for setup, variants in found.items():
        for variant, runs in variants.items():
            columns = zip(*(figures(run["curves"]) for run in runs), strict=True)
            rows.append([setup, variant, str(len(runs)), *map(mean_and_range, columns)])
    shown = [
        variant
        for variant in VARIANTS
        if "refit" not in variant and any(variant in variants for variants in found.values())
    ]
    blocks = [
        {f"{variant}\n{setup}": variants[variant][0]["curves"] if variant in variants else None for variant in shown}
        for setup, variants in found.items()
    ]
    write_file(arguments.output, to_png(side_by_side(blocks)))
    print(align(rows))
    for setup, variants in found.items():
        for variant, runs in variants.items():
            if "refit" in variant and (repair := runs[0]["curves"]["repair"]):
                print(f"\n{setup}, {variant.removesuffix(' + refit')}, seed {runs[0]['seed']}. {as_text(repair)}")
    print(f"\nWrote {arguments.output}, which shows the lowest seed of each row.")


if __name__ == "__main__":
    main()
