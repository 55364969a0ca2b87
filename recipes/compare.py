"""Compare finished runs: a table, each method paired with ERM, and figures 2 to 7 of Jones et al. (2021).

python -m recipes.compare runs --output comparison.pdf
"""

import argparse
import io
import statistics
import sys
from pathlib import Path
from typing import Any

from lightning_selective.display.comparison import as_text
from lightning_selective.display.summary import Summary, nearest_point
from lightning_selective.files import write_file
from lightning_selective.tables import DataError
from lightning_selective.text import align, percent, printable, show
from recipes.common.experiments import Experiment, Run, find_experiments
from recipes.common.figures import FIGURES, draw

COVERAGE = 0.8
FORMATS = ("png", "pdf", "svg", "eps", "jpg", "jpeg", "tif", "tiff", "webp")
COLUMNS = ("average", "worst group", "average at 80%", "worst at 80%", "its reference", "its coverage")


def _numbers(summary: Summary) -> list[float | None]:
    """Give one run's value for each of the `COLUMNS`."""
    worst, at = summary["groups"][summary["worst"]], nearest_point(summary, COVERAGE)
    return [
        summary["accuracy"][0],
        worst["accuracy"][0],
        summary["accuracy"][at],
        worst["accuracy"][at],
        worst["agnostic"][at],
        worst["coverage"][at],
    ]


def _mean_and_range(values: tuple[Any, ...]) -> str:
    if None in values:
        return "–"
    spread = f" ({100 * min(values):.1f}–{100 * max(values):.1f})" if len(values) > 1 else ""
    return percent(statistics.mean(values)) + spread


def _table(experiments: list[Experiment]) -> str:
    rows = [["data set", "method", "seeds", *COLUMNS, "the worst group"]]
    for experiment in experiments:
        summaries = [run.curves for run in experiment.runs]
        columns = map(_mean_and_range, zip(*map(_numbers, summaries), strict=True))
        worst = dict.fromkeys(summary["groups"][summary["worst"]]["name"] for summary in summaries)
        rows.append([experiment.data_set, experiment.first.method, str(len(summaries)), *columns, " or ".join(worst)])
    return align(rows)


def _pairs(experiment: Experiment, baseline: Experiment) -> list[tuple[Run, Run]]:
    """Pair the runs by seed, or the first of each if they share no seed."""
    pairs = [(run, other) for run in experiment.runs for other in baseline.runs if run.seed == other.seed]
    return pairs or [(experiment.first, baseline.first)]


def _paired(run: Run, baseline: Run) -> str:
    if not (run.fingerprints and baseline.fingerprints):
        return "Not compared, as an older run has no record of which rows it tested."
    if run.fingerprints["test"] != baseline.fingerprints["test"]:
        return "Not compared, as they tested different rows."
    if run.report is None or baseline.report is None:
        return "Not compared, as a predictions.csv is missing."
    try:
        return str(run.report.compare(baseline.report, coverage=COVERAGE))
    except ValueError as error:  # the same rows, in other groups or with other weights
        return f"Not compared. {error}"


def _comparisons(experiments: list[Experiment]) -> list[str]:
    """Compare each repair with the model that it repairs, and each other method with every ERM of its recipe."""
    blocks = []
    for experiment in experiments:
        first = experiment.first
        if first.repair:
            continue
        for run in experiment.runs:
            if run.curves["repair"]:
                blocks.append(f"{printable(experiment.name)}, seed {run.seed}. {as_text(run.curves['repair'])}")
        if first.method == "ERM":
            continue
        for baseline in experiments:
            if baseline.first.method == "ERM" and baseline.first.results["recipe"] == first.results["recipe"]:
                for run, other in _pairs(experiment, baseline):
                    title = f"{experiment.name}, seed {run.seed}, against {baseline.name}, seed {other.seed}:"
                    blocks.append(f"{printable(title)}\n{_paired(run, other)}")
    return blocks


def compare(roots: list[Path], output: str, figures: list[int] | None) -> None:
    file_format = Path(output).suffix.lower().removeprefix(".") or "png"
    if file_format not in FORMATS:
        raise DataError(f"--output must end in one of {', '.join(FORMATS)}, got {output}.")
    experiments = find_experiments(roots)
    show("\n\n".join([_table(experiments), *_comparisons(experiments)]))

    shown = {}
    for number in figures or FIGURES:
        matching = [experiment for experiment in experiments if FIGURES[number].shows(experiment)]
        if matching:
            shown[number] = matching
        elif figures:
            raise DataError(f"Figure {number} needs a finished run of {FIGURES[number].methods[0]}, with its files.")
    picture = io.BytesIO()
    draw(shown).savefig(picture, format=file_format)
    write_file(output, picture.getvalue())
    show(f"\nWrote {output}, with the paper's figures: {', '.join(map(str, shown))}.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.compare", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="Folders of runs, or folders above them.")
    parser.add_argument("--output", default="comparison.png", help="Its suffix names the format, such as .pdf.")
    parser.add_argument("--figure", nargs="+", type=int, choices=FIGURES, help="By default, all that the runs allow.")
    arguments = parser.parse_args(argv)
    try:
        compare(arguments.runs, arguments.output, arguments.figure)
    except (DataError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
