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


def _fraction(text: str) -> float:
    """Whether 0 and 1 themselves will do is for the code that takes the number to say."""
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a fraction between 0 and 1, such as 0.8")


def _add_audit_options(audit: argparse.ArgumentParser) -> None:
    """Every option that names columns gives a list, which is empty if the option is left out."""
    columns: dict[str, Any] = {"nargs": "+", "metavar": "COL", "default": []}
    column: dict[str, Any] = columns | {"nargs": 1}
    repeatable: dict[str, Any] = columns | {"action": "extend"}
    switch: dict[str, Any] = {"action": "store_true"}
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    fraction: dict[str, Any] = {"type": _fraction, "metavar": "F"}
    audit.add_argument(
        "file", **file, nargs="?", help="CSV, TSV, JSON, Parquet or .npz, with a row per prediction; - reads a pipe"
    )

    section = audit.add_argument_group("the model's output", "Give one of the first five.")
    add = section.add_mutually_exclusive_group(required=True).add_argument
    add("--logits", **columns, help="a column for each class, one column for class 1, or one column of lists")
    add("--probabilities", **columns, help="probabilities, in any of the same three forms")
    add("--score", **columns, help="any number that means class 1 when it is above --decision-threshold")
    add("--prediction", **column, help="the predicted label; it needs --confidence")
    add("--correct", **column, help="whether the answer is right, in a task without classes; with --confidence")
    add = section.add_argument
    add("--confidence", **column, help="higher is surer (default: from the scores)")
    add(
        "--decision-threshold",
        type=float,
        nargs="+",
        metavar="T",
        help="class 1 is predicted above this probability, or this --score; one, or one for each label (default: 0.5)",
    )

    add = audit.add_argument_group("the truth", "Give one of the first two, unless you give --correct.").add_argument
    add("--target", **columns, help="the true class: one column, a 0 or 1 column for each class, or one of lists")
    add("--labels", **columns, help="for a multi-label task, a 0 or 1 column for each score column; blank is unknown")
    add("--classes", nargs="+", default=[], metavar="LABEL", help="text labels, in the order of the classes")
    add(
        "--skip-unlabelled",
        nargs="*",
        metavar="MARK",
        help="leave out and count the rows whose truth is blank or a MARK (default: -1, -100, ?, NA, unknown and such)",
    )
    add("--truth", **file, help="another file that holds the truth, and perhaps the groups")
    add("--on", **repeatable, help="the key that joins the two files; give two if they name it differently")
    add("--skip-unmatched", **switch, help="leave out and count the rows whose key the other file lacks")

    add = audit.add_argument_group(
        "the groups", "Give --group, or any of --attribute and --flag. With none, the true classes are the groups."
    ).add_argument
    add("--group", **repeatable, help="each combination of these columns' values is a group")
    add("--attribute", **repeatable, help="each value of each of these columns is a group; blank is in none")
    add("--flag", **repeatable, help="each of these columns is a group: the rows where it is true, or from 0.5")
    add("--intersections", **switch, help="add the combinations of the attributes and flags")
    add("--cross-with-label", **switch, help="split each group by the true class")
    add("--cluster", **column, help="the independent unit, such as the patient")
    add("--min-rows", type=int, default=1, metavar="N", help="a smaller group is shown but not judged")
    add("--skip-blank-groups", **switch, help="leave out the rows whose --group is blank, and count them")
    add("--group-weights", nargs="+", metavar="NAME=W", help="population shares or counts, for the averages")
    add("--find", nargs="*", metavar="COL", help="search these columns, or all the others, for groups that fail")

    add = audit.add_argument_group("reading and writing").add_argument
    add("--baseline", **file, help="compare with another model: the same rows, in the same columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, if it is ambiguous")
    add("--encoding", help="of a text file, such as shift_jis (default: Unicode or Windows-1252)")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells, or are ordinary text")
    add("--coverage", **fraction, default=0.8, help="of the table and the limits (default: 0.8)")
    add("--min-gap", **fraction, default=0.02, help="the verdict calls a smaller gap small (default: 0.02)")
    add("--json", **switch, help="print the numbers as JSON")
    add("--html", metavar="FILE", help="write a report for a reviewer, as one file; a URL such as s3://... will do")
    add("--title", help="of that report")

    add = audit.add_argument_group(
        "release checks", f"F is a fraction, such as 0.05. If a check is missed, the exit code is {EXIT_LIMIT_MISSED}."
    ).add_argument
    add("--min-worst-accuracy", **fraction, help="every group must reach F at --coverage")
    add("--max-gap", **fraction, help="the worst group may be at most F below its group-agnostic reference")
    add("--certify", **fraction, help="some threshold must be certified to give every group accuracy F")
    add("--min-group-coverage", **fraction, default=0.0, help="that threshold must keep F of each group")
    add(
        "--class-accuracy",
        **fraction,
        nargs="+",
        help="each class must reach F too; one, or one for each class; 0 accepts a class that is lost",
    )
    add("--missed", **fraction, help="triage: at most F of any group's positives may be cleared")
    add("--false-alarms", **fraction, help="triage: at most F of any group's negatives may be flagged")
    add(
        "--review",
        **fraction,
        help="at most F of the rows may go to a person; with one of the two above for triage, or alone for the best "
        "accuracy that can be certified",
    )
    add("--rule", **file, help="these rows must break no promise of this saved rule")
    add("--save-rule", metavar="FILE", help="write the certificate or the triage rule as JSON, if no check is missed")
    add("--strict", **switch, help="a reservation fails too")
    add(
        "--delta",
        **fraction,
        default=0.05,
        help="the chance that a certificate, a triage rule, a comparison or a found group is wrong (default: 0.05)",
    )


def _find_conflict(arguments: argparse.Namespace) -> str | None:
    """Return what is wrong with this mix of options. `evaluate`, `certify` and `triage` check their own."""
    overlapping = arguments.attribute or arguments.flag
    columns = arguments.scores if arguments.truth else arguments.scores + arguments.truths
    limits = {arguments.certify, arguments.min_worst_accuracy, arguments.max_gap}
    if not arguments.is_triage:
        limits.add(arguments.review)
    conflicts = {
        "the following arguments are required: FILE": arguments.file is None,
        "give exactly one of --target, --labels and --correct": (
            sum(map(bool, [arguments.target, arguments.labels, arguments.correct])) != 1
        ),
        "--prediction and --correct need --confidence": not arguments.scores and not arguments.confidence,
        "--correct has no classes, so it takes no --classes, --cross-with-label or --class-accuracy": (
            arguments.correct and (arguments.classes or arguments.cross_with_label or arguments.class_accuracy)
        ),
        "a score or target column is named twice": any(
            len(set(names)) < len(names) for names in (columns, arguments.truths)
        ),
        "--truth and --on go together, with one key or two": bool(arguments.truth) != (len(arguments.on) in (1, 2))
        and not (arguments.baseline and len(arguments.on) == 1),
        "give --group, or any of --attribute and --flag, but not both": arguments.group and overlapping,
        "--save-rule and --html name the same file": arguments.save_rule and arguments.save_rule == arguments.html,
        "--score needs --decision-threshold": arguments.score and not arguments.decision_threshold,
        "--intersections needs --attribute or --flag": arguments.intersections and not overlapping,
        "--class-accuracy needs a limit on the accuracy or the gap, --certify, or --review alone": (
            arguments.class_accuracy and limits == {None}
        ),
    }
    return next(filter(conflicts.get, conflicts), None)


def main(argv: list[str] | None = None) -> int:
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
    parser = argparse.ArgumentParser(prog="lightning-selective", description="See what abstention does to each group.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="train a small network, repair it, train it with group DRO, and compare the three"
    )
    demo.add_argument("--output", type=Path, default=Path("selective_demo"), metavar="DIR")
    demo.add_argument("--seed", type=int, default=0)
    audit = commands.add_parser("audit", help="judge saved predictions")
    _add_audit_options(audit)
    arguments = parser.parse_args(argv)
    if arguments.command == "audit":
        if arguments.file is None and len(arguments.target) > 1:  # as in `--target y FILE`
            arguments.file = Path(arguments.target.pop())
        arguments.scores = arguments.logits + arguments.probabilities + arguments.score
        arguments.truths = arguments.target + arguments.labels + arguments.correct
        arguments.is_triage = {arguments.missed, arguments.false_alarms} != {None}
        conflict = _find_conflict(arguments)
        if conflict:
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
