"""The command line. Heavy imports wait until a command runs, so that ``--help`` is instant."""

import argparse
import io
import sys
from collections.abc import Callable
from pathlib import Path

from lightning_selective import __version__

EXIT_BAD_INPUT, EXIT_LIMIT_MISSED = 2, 3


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
        "file", type=Path, metavar="FILE", help="CSV, TSV, JSON Lines or Parquet, one row per prediction"
    )
    columns = audit.add_argument_group("columns")
    scores = columns.add_mutually_exclusive_group(required=True)
    scores.add_argument("--logits", nargs="+", metavar="COL", help="one per class, or one for class 1, or one of lists")
    scores.add_argument("--probabilities", nargs="+", metavar="COL", help="likewise")
    scores.add_argument("--prediction", metavar="COL", help="the predicted label; needs --confidence")
    columns.add_argument("--confidence", metavar="COL", help="higher is surer (default: the softmax response)")
    columns.add_argument("--target", required=True, metavar="COL", help="the true label")
    columns.add_argument("--classes", nargs="+", metavar="LABEL", help="text labels in the order of the classes")
    columns.add_argument("--group", required=True, nargs="+", action="extend", metavar="COL", help="several intersect")
    columns.add_argument("--cross-with-label", action="store_true", help="make the groups (label, group) pairs")
    columns.add_argument(
        "--group-weights", nargs="+", metavar="NAME=W", help="population shares or counts, for averages"
    )
    columns.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, if it is ambiguous")
    output = audit.add_argument_group("output")
    output.add_argument(
        "--coverage", type=_fraction(True), default=0.8, help="of the table and the limits (default: 0.8)"
    )
    output.add_argument("--json", action="store_true", help="print the numbers as JSON")
    output.add_argument("--html", type=Path, metavar="FILE", help="write the interactive view as one file")
    limits = audit.add_argument_group("release checks", f"If one is missed, the exit code is {EXIT_LIMIT_MISSED}.")
    limits.add_argument("--min-worst-accuracy", type=_fraction(), metavar="A", help="for every group, at --coverage")
    limits.add_argument(
        "--max-gap", type=_fraction(), metavar="G", help="of the worst group below its agnostic reference"
    )
    limits.add_argument(
        "--certify", type=_fraction(True, True), metavar="A", help="find a threshold giving all groups A"
    )
    limits.add_argument(
        "--delta", type=_fraction(True, True), default=0.05, help="risk of that certificate (default: 0.05)"
    )
    limits.add_argument("--min-group-coverage", type=_fraction(), default=0.0, metavar="C", help="for that threshold")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-selective", description="See what abstention does to each group.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small network by ERM and by group DRO, and compare them")
    demo.add_argument("--output", type=Path, default=Path("selective_demo"), metavar="DIR")
    demo.add_argument("--seed", type=int, default=0)
    audit = commands.add_parser("audit", help="judge saved predictions")
    _add_audit_options(audit)
    arguments = parser.parse_args(argv)
    if arguments.command == "audit" and arguments.prediction and not arguments.confidence:
        audit.error("--prediction needs --confidence")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        if arguments.command == "demo":
            from lightning_selective.cli.demo import run

            run(arguments.output, arguments.seed)
            return 0
        from lightning_selective.cli.audit import audit_file

        return 0 if audit_file(arguments) else EXIT_LIMIT_MISSED
    except (ValueError, OSError) as error:
        print(f"lightning-selective: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return EXIT_BAD_INPUT
