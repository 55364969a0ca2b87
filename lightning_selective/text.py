"""Numbers and users' names as text. It imports no torch, so TensorBoard can load it."""

import math
import sys
from collections.abc import Sequence
from typing import SupportsFloat


def percent(value: SupportsFloat | None, digits: int = 1) -> str:
    return "–" if value is None or math.isnan(value) else f"{100 * float(value):.{digits}f}%"


def hundredths(value: float, limit: float) -> str:
    """``100 * value``, with enough decimals to show on which side of ``limit`` it lies."""
    value, limit = float(value), float(limit)
    side = (value > limit) - (value < limit)
    for digits in range(1, 13):
        shown = round(100 * value, digits) - round(100 * limit, 12)
        if (shown > 0) - (shown < 0) == side:
            break
    return f"{100 * value:.{digits}f}"


def probability(value: float) -> str:
    """With four digits that tell it from 0 and from 1."""
    distance = min(value, 1 - value)
    digits = 4 if distance <= 0 else min(15, 3 - math.floor(math.log10(distance)))
    return f"{value:.{digits}f}".rstrip("0").rstrip(".")


def listing(names: Sequence[str], most: int = 8) -> str:
    extra = len(names) - most
    return ", ".join(names[:most]) + (f" and {extra:,} more" if extra > 0 else "")


def group_name(name: str) -> str:
    """A group's name for a sentence, where a bare number would not read as a name."""
    return f"group {name}" if name.isdecimal() else name


def labelled(label: str | None, text: object) -> str:
    """Open a text with the label that it is about, if there are several."""
    return f"{printable(label)}: {text}" if label else str(text)


def printable(text: str) -> str:
    """Spell out line breaks and terminal escapes, so that a name stays on its line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def align(rows: Sequence[Sequence[str]]) -> str:
    """Plain text, with the first column on the left and the others on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def show(text: str) -> None:
    """Print, also on a terminal that lacks some of the characters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
