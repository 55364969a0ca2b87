"""Per-group tables, for terminals and for Markdown."""

import math
import string
from collections.abc import Sequence

from lightning_selective.reporting.summary import Summary, full_accuracy, nearest_point

Table = list[list[str]]


def percent(value: float | None, digits: int = 1) -> str:
    return "–" if value is None or math.isnan(value) else f"{100 * value:.{digits}f}%"


def points(value: float | None, reference: float | None) -> str:
    return "–" if value is None or reference is None else f"{round(100 * (value - reference), 1) + 0.0:+.1f}"


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, so that a name stays on its line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_markdown(text: str) -> str:
    return "".join(f"&#{ord(mark)};" if mark in string.punctuation else mark for mark in printable(text))


def align(rows: Sequence[Sequence[str]]) -> str:
    """Plain text, with the first column on the left and the others on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def group_table(summary: Summary, coverage: float) -> tuple[str, Table]:
    """A caption, and a row per group at the point nearest to ``coverage``."""
    at = nearest_point(summary, coverage)
    caption = (
        f"At {percent(summary['coverage'][at])} coverage (confidence threshold {summary['thresholds'][at]}), "
        f"average accuracy is {percent(summary['accuracy'][at])}."
    )
    if len(summary["groups"]) < summary["num_groups"]:
        caption += f" These are the {len(summary['groups'])} worst served of {summary['num_groups']:,} groups."
    rows = [
        ["group", "rows", "at 100%", "kept", "accuracy", "95% interval", "vs agnostic", "vs Robin Hood", "TPR", "FPR"]
    ]
    for index, group in enumerate(summary["groups"]):
        accuracy = group["accuracy"][at]
        rows.append(
            [
                group["name"] + (" (worst)" if index == summary["worst"] and group["count"] else ""),
                f"{group['count']:,}",
                percent(full_accuracy(group)),
                f"{group['kept'][at]:,}",
                percent(accuracy),
                "–" if accuracy is None else f"{percent(group['low'][at])[:-1]}–{percent(group['high'][at])}",
                points(accuracy, group["agnostic"][at]),
                points(accuracy, group["robin_hood"][at]),
                percent(group["tpr"][at]),
                percent(group["fpr"][at]),
            ]
        )
    return caption, rows


def text_table(summary: Summary, coverage: float) -> str:
    caption, rows = group_table(summary, coverage)
    return f"{caption}\n{align(rows)}"


def markdown_tables(summary: Summary, coverages: Sequence[float]) -> str:
    blocks = []
    for coverage in coverages:
        caption, table = group_table(summary, coverage)
        # TensorBoard breaks the words of a table that is too wide, so two pairs of columns share one each.
        header, *rows = (
            [name, start, f"{kept} of {size}", f"{accuracy} ({interval})", *rest]
            for name, size, start, kept, accuracy, interval, *rest in table
        )
        lines = [header, [":--", *["--:"] * (len(header) - 1)], *([escape_markdown(row[0]), *row[1:]] for row in rows)]
        blocks += [caption, "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks)


def markdown_verdict(summary: Summary) -> str:
    return "\n\n".join(map(escape_markdown, summary["verdict"]))
