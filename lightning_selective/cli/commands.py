"""The command line: its options, its exit codes, and the guards on where it writes.

Heavy imports wait until a command runs, so that ``--help`` is instant.
"""

import argparse
import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable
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


def _fraction(low_open: bool = False, high_open: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = -1.0
        if not 0 <= value <= 1 or (low_open and value == 0) or (high_open and value == 1):
            raise argparse.ArgumentTypeError(f"{text!r} is not a fraction between 0 and 1, such as 0.8")
        return value

    return parse


def _add_audit_options(audit: argparse.ArgumentParser) -> None:
    audit.add_argument(
        "file",
        type=Path,
        nargs="?",
        metavar="FILE",
        help="CSV, TSV, JSON, Parquet or .npz, with a row per prediction; - reads a pipe",
    )
    columns: dict[str, Any] = {"nargs": "+", "metavar": "COL"}
    lists: dict[str, Any] = {**columns, "action": "extend", "default": []}
    fraction, inner = _fraction(), _fraction(True, True)

    section = audit.add_argument_group("the model's output", "Give one of the first five.")
    add = section.add_mutually_exclusive_group(required=True).add_argument
    add("--logits", **columns, help="a column for each class, one column for class 1, or one column of lists")
    add("--probabilities", **columns, help="probabilities, in any of the same three forms")
    add("--score", **columns, help="any number that means class 1 when it is above --decision-threshold")
    add("--prediction", metavar="COL", help="the predicted label; it needs --confidence")
    add("--correct", metavar="COL", help="whether the answer is right, in a task without classes; with --confidence")
    add = section.add_argument
    add("--confidence", metavar="COL", help="higher is surer (default: from the scores)")
    add(
        "--decision-threshold",
        type=float,
        nargs="+",
        metavar="T",
        help="class 1 is predicted above this probability, or this --score; one, or one for each label (default: 0.5)",
    )

    section = audit.add_argument_group("the truth", "Give one of the first two, unless you give --correct.")
    add = section.add_mutually_exclusive_group().add_argument
    add(
        "--target", **columns, help="the true class: one column, a 0 or 1 column for each class, or one column of lists"
    )
    add("--labels", **columns, help="for a multi-label task, a 0 or 1 column for each score column; blank is unknown")
    add = section.add_argument
    add("--classes", nargs="+", metavar="LABEL", help="text labels, in the order of the classes")
    add(
        "--skip-unlabelled",
        nargs="*",
        metavar="MARK",
        help="leave out and count the rows whose truth is blank or a MARK (default: -1, -100, ?, NA, unknown and such)",
    )
    add("--truth", type=Path, metavar="FILE", help="another file that holds the truth, and perhaps the groups")
    add("--on", **lists, help="the key that joins the two files; give two if they name it differently")
    add("--skip-unmatched", action="store_true", help="leave out and count the rows whose key the other file lacks")

    add = audit.add_argument_group(
        "the groups", "Give --group, or any of --attribute and --flag. With none, the true classes are the groups."
    ).add_argument
    add("--group", **lists, help="each combination of these columns' values is a group")
    add("--attribute", **lists, help="each value of each of these columns is a group; blank is in none")
    add("--flag", **lists, help="each of these columns is a group: the rows where it is true, or from 0.5")
    add("--intersections", action="store_true", help="add the combinations of the attributes and flags")
    add("--cross-with-label", action="store_true", help="split each group by the true class")
    add("--cluster", metavar="COL", help="the independent unit, such as the patient")
    add("--min-rows", type=int, default=1, metavar="N", help="a smaller group is shown but not judged")
    add("--skip-blank-groups", action="store_true", help="leave out the rows whose --group is blank, and count them")
    add("--group-weights", nargs="+", metavar="NAME=W", help="population shares or counts, for the averages")
    add("--find", nargs="*", metavar="COL", help="search these columns, or all the others, for groups that fail")

    add = audit.add_argument_group("reading and writing").add_argument
    add("--baseline", type=Path, metavar="FILE", help="compare with another model: the same rows, in the same columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, if it is ambiguous")
    add("--encoding", help="of a text file, such as shift_jis (default: Unicode or Windows-1252)")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells, or are ordinary text")
    add("--coverage", type=_fraction(True), default=0.8, help="of the table and the limits (default: 0.8)")
    add(
        "--min-gap",
        type=fraction,
        default=0.02,
        metavar="G",
        help="the verdict calls a smaller gap small (default: 0.02)",
    )
    add("--json", action="store_true", help="print the numbers as JSON")
    add("--html", metavar="FILE", help="write a report for a reviewer, as one file; a URL such as s3://... will do")
    add("--title", help="of that report")

    add = audit.add_argument_group(
        "release checks", f"If one is missed, the exit code is {EXIT_LIMIT_MISSED}."
    ).add_argument
    add("--min-worst-accuracy", type=fraction, metavar="A", help="every group must reach A at --coverage")
    add(
        "--max-gap",
        type=fraction,
        metavar="G",
        help="the worst group may be at most G below its group-agnostic reference",
    )
    add("--certify", type=inner, metavar="A", help="some threshold must be certified to give every group accuracy A")
    add(
        "--class-accuracy",
        type=_fraction(False, True),
        nargs="+",
        metavar="A",
        help="each class must reach A too; one, or one for each class; 0 accepts a class that is lost",
    )
    add("--missed", type=inner, metavar="M", help="triage: at most M of any group's positives may be cleared")
    add("--false-alarms", type=inner, metavar="F", help="triage: at most F of any group's negatives may be flagged")
    add(
        "--review",
        type=inner,
        metavar="R",
        help="at most R of the rows may go to a person; with one of the two above for triage, or alone for the best "
        "accuracy that can be certified",
    )
    add("--rule", type=Path, metavar="FILE", help="these rows must break no promise of this saved rule")
    add("--save-rule", metavar="FILE", help="write the certificate or the triage rule as JSON, if no check is missed")
    add("--strict", action="store_true", help="a reservation fails too")
    add(
        "--delta",
        type=inner,
        default=0.05,
        help="the chance that a certificate, a triage rule, a comparison or a found group is wrong (default: 0.05)",
    )
    add(
        "--min-group-coverage", type=fraction, default=0.0, metavar="C", help="that threshold must keep C of each group"
    )


def _conflict(arguments: argparse.Namespace) -> str | None:
    separate = arguments.attribute or arguments.flag
    errors = [limit for limit in (arguments.missed, arguments.false_alarms) if limit is not None]
    has_review = arguments.review is not None
    has_limit = {arguments.certify, arguments.min_worst_accuracy, arguments.max_gap} != {None}
    truth = arguments.labels or arguments.target or []
    of_classes = [truth, errors, arguments.classes, arguments.decision_threshold, arguments.cross_with_label]
    columns = truth if arguments.truth else [*arguments.scores, *truth]
    conflicts = {
        "the following arguments are required: FILE": arguments.file is None,
        "one of the arguments --target --labels is required": not truth and not arguments.correct,
        "--correct needs --confidence": arguments.correct and not arguments.confidence,
        "--correct has no classes, so it takes no --target, --labels, --classes, --decision-threshold, "
        "--cross-with-label, --class-accuracy or triage": arguments.correct
        and (any(of_classes) or arguments.class_accuracy is not None),
        "a score or target column is named twice": any(
            len(set(names)) < len(names) for names in (arguments.scores, columns)
        ),
        "--truth and --on go together, with one key or two": bool(arguments.truth) != (len(arguments.on) in (1, 2))
        and not (arguments.baseline and len(arguments.on) == 1),
        "triage takes exactly two of --missed, --false-alarms and --review": errors and len(errors) + has_review != 2,
        "triage needs --logits or --probabilities, and no --confidence": errors
        and (arguments.score or arguments.confidence),
        "give --certify or --review, but not both": has_review and not errors and arguments.certify is not None,
        "give --group, or any of --attribute and --flag, but not both": arguments.group and separate,
        "--prediction needs --confidence": arguments.prediction and not arguments.confidence,
        "--prediction takes no --labels or --decision-threshold": arguments.prediction
        and (arguments.labels or arguments.decision_threshold),
        "--save-rule and --html name the same file": arguments.save_rule and arguments.save_rule == arguments.html,
        "--score needs --decision-threshold": arguments.score and not arguments.decision_threshold,
        "--intersections needs --attribute or --flag": arguments.intersections and not separate,
        "--class-accuracy needs a limit on the accuracy or the gap, --certify, or --review alone": (
            arguments.class_accuracy is not None and not has_limit and (errors or not has_review)
        ),
    }
    return next((message for message, applies in conflicts.items() if applies), None)


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parse(argv))
    except SystemExit as stop:
        if stop.code:
            _withdraw_page(argv)
        raise
    except (OSError, ImportError) as error:  # the output is at fault, so the last good page stays
        problem = str(error)
    except (ValueError, MemoryError) as error:
        problem = str(error) if isinstance(error, ValueError) else "there is not enough memory. Use fewer rows."
        _withdraw_page(argv)
    except Exception:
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
        if arguments.file is None and len(arguments.target or ()) > 1:  # as in `--target y FILE`
            arguments.file = Path(arguments.target.pop())
        arguments.scores = arguments.logits or arguments.probabilities or arguments.score or []
        if len(arguments.class_accuracy or ()) == 1:
            (arguments.class_accuracy,) = arguments.class_accuracy
        conflict = _conflict(arguments)
        if conflict:
            audit.error(conflict)
        if arguments.correct:  # it is read, joined and skipped as any truth is
            arguments.target = [arguments.correct]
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
