"""The command line: its options, its exit codes, and the guards on where it writes.

Heavy imports wait until a command runs, so that ``--help`` is instant.
"""

import argparse
import contextlib
import io
import os
import stat
import sys
from pathlib import Path
from typing import Any

import fsspec

from lightning_selective import __version__
from lightning_selective.display.page import DATA_TAG
from lightning_selective.files import read_file, url_of, write_file

EXIT_BAD_INPUT, EXIT_LIMIT_MISSED = 2, 3
_STDIN, _STDOUT = 0, 1
_NOTICE = """<!doctype html>
<meta charset="utf-8">
<title>No result</title>
<h1>No result</h1>
<p>The last audit stopped with an error. The page of an earlier one is kept beside this file, with ".old" added.</p>
"""


Kind = dict[str, Any]
"""What an option takes, as arguments of ``add_argument``."""


def _fraction(*excluded: int) -> Kind:
    """Return the kind of an option that takes a number from 0 to 1, other than these."""

    def fraction(text: str) -> float:
        value = float(text)
        if not 0 <= value <= 1 or value in excluded:
            raise argparse.ArgumentTypeError(f"{text!r} is not a fraction between 0 and 1, such as 0.8")
        return value

    return {"type": fraction, "metavar": "F"}


# Every option that names columns gives a list, which is empty if the option is left out.
_COLUMNS: Kind = {"nargs": "+", "metavar": "COL", "default": []}
_COLUMN = _COLUMNS | {"nargs": 1}
_REPEATABLE = _COLUMNS | {"action": "extend"}
_SWITCH = {"action": "store_true"}
_INPUT: Kind = {"type": Path, "metavar": "FILE"}
_OUTPUT = {"metavar": "FILE"}  # a text, as it may be a URL
_FRACTION, _OPEN_FRACTION = _fraction(), _fraction(0, 1)

_AUDIT_OPTIONS: dict[str, dict[str, tuple[Kind, str]]] = {
    "the model's output (give one of the first five)": {
        "--logits": (_COLUMNS, "a column for each class, one column for class 1, or one column of lists"),
        "--probabilities": (_COLUMNS, "probabilities, in any of the same three forms"),
        "--score": (_COLUMNS, "any number that means class 1 when it is above --decision-threshold"),
        "--prediction": (_COLUMN, "the predicted label; it needs --confidence"),
        "--correct": (_COLUMN, "whether the answer is right, in a task without classes; with --confidence"),
        "--confidence": (_COLUMN, "higher is surer (default: from the scores)"),
        "--decision-threshold": (
            _COLUMNS | {"type": float, "metavar": "T"},
            "class 1 is predicted above this probability, or this --score; one, or one for each label (default: 0.5)",
        ),
    },
    "the truth (give one of the first two, unless you give --correct)": {
        "--target": (_COLUMNS, "the true class: one column, a 0 or 1 column for each class, or one of lists"),
        "--labels": (_COLUMNS, "for a multi-label task, a 0 or 1 column for each score column; blank is unknown"),
        "--classes": (_COLUMNS | {"metavar": "LABEL"}, "text labels, in the order of the classes"),
        "--skip-unlabelled": (
            {"nargs": "*", "metavar": "MARK"},
            "leave out and count the rows whose truth is blank or a MARK (default: -1, -100, ?, NA, unknown and such)",
        ),
        "--truth": (_INPUT, "another file that holds the truth, and perhaps the groups"),
        "--on": (_REPEATABLE, "the key that joins the two files; give two if they name it differently"),
        "--skip-unmatched": (_SWITCH, "leave out and count the rows whose key the other file lacks"),
    },
    "the groups (give --group, or any of --attribute and --flag; by default they are the true classes)": {
        "--group": (_REPEATABLE, "each combination of these columns' values is a group"),
        "--attribute": (_REPEATABLE, "each value of each of these columns is a group; blank is in none"),
        "--flag": (_REPEATABLE, "each of these columns is a group: the rows where it is true, or from 0.5"),
        "--intersections": (_SWITCH, "add the combinations of the attributes and flags"),
        "--cross-with-label": (_SWITCH, "split each group by the true class"),
        "--cluster": (_COLUMN, "the independent unit, such as the patient"),
        "--min-rows": ({"type": int, "default": 1, "metavar": "N"}, "a smaller group is shown but not judged"),
        "--skip-blank-groups": (_SWITCH, "leave out the rows whose --group is blank, and count them"),
        "--group-weights": ({"nargs": "+", "metavar": "NAME=W"}, "population shares or counts, for the averages"),
        "--find": ({"nargs": "*", "metavar": "COL"}, "search these columns, or all the others, for groups that fail"),
    },
    "reading and writing": {
        "--baseline": (_INPUT, "compare with another model: the same rows, in the same columns"),
        "--decimal": ({"choices": [".", ","], "metavar": "MARK"}, "the decimal mark, if it is ambiguous"),
        "--encoding": ({}, "of a text file, such as shift_jis (default: Unicode or Windows-1252)"),
        "--quotes": ({"action": argparse.BooleanOptionalAction}, "whether quotes enclose cells, or are ordinary text"),
        "--coverage": (_fraction(0) | {"default": 0.8}, "of the table and the limits (default: 0.8)"),
        "--min-gap": (_FRACTION | {"default": 0.02}, "the verdict calls a smaller gap small (default: 0.02)"),
        "--json": (_SWITCH, "print the numbers as JSON"),
        "--html": (_OUTPUT, "write a report for a reviewer, as one file; a URL such as s3://... will do"),
        "--title": ({}, "of that report"),
    },
    f"release checks (F is a fraction, such as 0.05; if a check is missed, the exit code is {EXIT_LIMIT_MISSED})": {
        "--min-worst-accuracy": (_FRACTION, "every group must reach F at --coverage"),
        "--max-gap": (_FRACTION, "the worst group may be at most F below its group-agnostic reference"),
        "--certify": (_OPEN_FRACTION, "some threshold must be certified to give every group accuracy F"),
        "--min-group-coverage": (_FRACTION | {"default": 0.0}, "that threshold must keep F of each group"),
        "--class-accuracy": (
            _fraction(1) | {"nargs": "+"},
            "each class must reach F too; one, or one for each class; 0 accepts a class that is lost",
        ),
        "--missed": (_OPEN_FRACTION, "triage: at most F of any group's positives may be cleared"),
        "--false-alarms": (_OPEN_FRACTION, "triage: at most F of any group's negatives may be flagged"),
        "--review": (_OPEN_FRACTION, "at most F of the rows go to a person: for triage, or alone for a certificate"),
        "--rule": (_INPUT, "these rows must break no promise of this saved rule"),
        "--save-rule": (_OUTPUT, "write the certificate or the triage rule as JSON, if no check is missed"),
        "--strict": (_SWITCH, "a reservation fails too"),
        "--delta": (
            _OPEN_FRACTION | {"default": 0.05},
            "the chance that a certificate, a triage rule, a comparison or a found group is wrong (default: 0.05)",
        ),
    },
}
"""Each section of ``audit --help``, with the kind and the help of each of its options."""


def _conflicts(given: argparse.Namespace) -> dict[str, object]:
    """Return each way in which the audit's options can conflict, with a true value if these do."""
    outputs = [given.logits, given.probabilities, given.score, given.prediction, given.correct]
    truths = [given.target, given.labels, given.correct]
    overlapping = given.attribute or given.flag
    columns = given.scores if given.truth else given.scores + given.truths
    budget = None if given.is_triage else given.review
    return {
        "the following arguments are required: FILE": given.file is None,
        "give exactly one of --logits, --probabilities, --score, --prediction and --correct": outputs.count([]) != 4,
        "give exactly one of --target, --labels and --correct": truths.count([]) != 2,
        "--prediction and --correct need --confidence, and take no --labels or --decision-threshold": (
            not given.scores and (not given.confidence or given.labels or given.decision_threshold)
        ),
        "--correct has no classes, so it takes no --classes, --cross-with-label or --class-accuracy": (
            given.correct and (given.classes or given.cross_with_label or given.class_accuracy)
        ),
        "a score or target column is named twice": any(len(set(each)) < len(each) for each in (columns, given.truths)),
        "--truth and --on go together, with one key or two": (
            bool(given.truth) != (len(given.on) in (1, 2)) and not (given.baseline and len(given.on) == 1)
        ),
        "give --group, or any of --attribute and --flag, but not both": given.group and overlapping,
        "--intersections needs --attribute or --flag": given.intersections and not overlapping,
        "--min-rows must be at least 1": given.min_rows < 1,
        "--save-rule and --html name the same file": given.save_rule and given.save_rule == given.html,
        "--score needs --decision-threshold": given.score and not given.decision_threshold,
        "without --score, --decision-threshold is a probability between 0 and 1": (
            not given.score and not all(0 < cut < 1 for cut in given.decision_threshold)
        ),
        "triage takes two of --missed, --false-alarms and --review, and no --score or --confidence": given.is_triage
        and ([given.missed, given.false_alarms, given.review].count(None) != 1 or given.score or given.confidence),
        "give --certify or --review, but not both": given.certify and budget,
        "--class-accuracy needs a limit on the accuracy or the gap, --certify, or --review alone": (
            given.class_accuracy and {given.certify, given.min_worst_accuracy, given.max_gap, budget} == {None}
        ),
    }


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parse(argv))
    except (OSError, ImportError) as error:  # the output is at fault, so the last good page stays
        problem = str(error)
    except (ValueError, MemoryError) as error:
        problem = str(error) or "there is not enough memory. Use fewer rows."
        _withdraw_page(argv)
    except (Exception, SystemExit) as error:
        if error.args != (0,):  # as after --help
            _withdraw_page(argv)
        raise
    print(f"lightning-selective: {' '.join(problem.splitlines())}", file=sys.stderr)
    return EXIT_BAD_INPUT


def _parse(argv: list[str] | None) -> argparse.Namespace:
    """Exit if the options are wrong. The audit's also get ``scores``, ``truths`` and ``is_triage``."""
    parser = argparse.ArgumentParser(prog="lightning-selective", description="See what abstention does to each group.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="train a small network, repair it, train it with group DRO, and compare the three"
    )
    demo.add_argument("--output", type=Path, default=Path("selective_demo"), metavar="DIR")
    demo.add_argument("--seed", type=int, default=0)
    audit = commands.add_parser("audit", help="judge saved predictions")
    audit.add_argument(
        "file", **_INPUT, nargs="?", help="CSV, TSV, JSON, Parquet or .npz, with a row per prediction; - reads a pipe"
    )
    for title, options in _AUDIT_OPTIONS.items():
        section = audit.add_argument_group(title)
        for flag, (kind, explanation) in options.items():
            section.add_argument(flag, **kind, help=explanation)

    arguments = parser.parse_args(argv)
    if arguments.command == "audit":
        if arguments.file is None and len(arguments.target) > 1:  # as in `--target y FILE`
            arguments.file = Path(arguments.target.pop())
        arguments.scores = arguments.logits + arguments.probabilities + arguments.score
        arguments.truths = arguments.target + arguments.labels + arguments.correct
        arguments.is_triage = arguments.missed or arguments.false_alarms
        for conflict, applies in _conflicts(arguments).items():
            if applies:
                audit.error(conflict)
        if len(arguments.class_accuracy or ()) == 1:
            (arguments.class_accuracy,) = arguments.class_accuracy
    return arguments


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "demo":
        from lightning_selective.cli.demo import run

        run(arguments.output, arguments.seed)
        return 0
    for file in filter(None, [arguments.file, arguments.baseline, arguments.rule, arguments.truth]):
        _protect_input(file, arguments.html)
    old_content = arguments.save_rule and _start_of(arguments.save_rule)
    if old_content and b'"lightning_selective.rule"' not in old_content:
        raise FileExistsError(f"--save-rule would overwrite {arguments.save_rule}, which is no rule. Choose another.")
    from lightning_selective.cli.audit import audit_file

    return 0 if audit_file(arguments) else EXIT_LIMIT_MISSED


def _protect_input(path: Path, page: str | None) -> None:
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
    """Return the first bytes of a file, or none if there is no such file."""
    filesystem, name = fsspec.core.url_to_fs(url_of(path) or os.path.abspath(path))
    return filesystem.head(name, 2**20) if filesystem.isfile(name) else b""


def _is_our_page(path: str) -> bool:
    start = _start_of(path)
    return start.lower().startswith(b"<!doctype html>") and DATA_TAG.encode() in start


def _withdraw_page(argv: list[str] | None) -> None:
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
