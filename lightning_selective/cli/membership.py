"""The group columns of a file."""

import sys
import unicodedata
from argparse import Namespace
from typing import NamedTuple

import numpy as np

from lightning_selective.cli.labels import intersect
from lightning_selective.groups import Groups, Key, NumberedGroups, Scheme
from lightning_selective.groups.classes import ClassGroups
from lightning_selective.tables import DataError

MAX_GROUPS = 10_000
Coded = tuple[list[str], np.ndarray]
"""A column's distinct values, and each row's position among them."""


class Membership(NamedTuple):
    scheme: Scheme
    columns: dict[Key, np.ndarray]
    clusters: np.ndarray | None


def of_rows(column: Coded, rows: np.ndarray) -> Coded:
    """The column of these rows, without the values that none of them has."""
    values, ids = column[0], column[1][rows]
    is_used = np.bincount(ids, minlength=len(values)) > 0
    return [values[at] for at in np.flatnonzero(is_used)], (is_used.cumsum(dtype=np.int32) - 1)[ids]


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def note_twins(column: str, names: list[str]) -> None:
    """Point out values that are probably one, typed in two ways."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold()
        spelling = "".join(letter for letter in plain if letter.isprintable() and letter != " ").rstrip(".")
        if (twin := seen.setdefault(spelling, name)) != name:
            note(f"in column {column!r}, {twin!r} and {name!r} are counted as different values.")


def find_membership(
    arguments: Namespace, coded: dict[str, Coded], flags: dict[str, np.ndarray], classes: list[str]
) -> Membership:
    for name in arguments.group + arguments.attribute:
        note_twins(name, coded[name][0])
    clusters = coded[arguments.cluster][1] if arguments.cluster else None
    if arguments.group:
        keys = list(dict.fromkeys(arguments.target[:1] * arguments.cross_with_label + arguments.group))
        names, ids = intersect({name: coded[name] for name in keys})
        if len(names) > MAX_GROUPS:
            raise DataError(f"The columns {keys} intersect in {len(names):,} groups, and the limit is {MAX_GROUPS:,}.")
        scheme = NumberedGroups(len(names), names, min_rows=arguments.min_rows)
        return Membership(scheme, {"group": ids}, clusters)

    if not arguments.attribute and not flags:
        return Membership(ClassGroups(classes, arguments.min_rows), {}, clusters)

    attributes: dict[str, list[str]] = {}
    columns: dict[Key, np.ndarray] = dict(flags.items())
    for name in arguments.attribute:
        values, ids = coded[name]
        attributes[name] = [value for value in values if value]
        if not attributes[name]:
            raise DataError(f"The column {name!r} is empty.")
        codes = Groups({name: attributes[name]}).to_tensor(name, values).numpy()
        columns[name] = codes[ids]
    groups = Groups(
        attributes,
        flags=list(flags),
        intersections=arguments.intersections,
        by_label=classes if arguments.cross_with_label else None,
        min_rows=arguments.min_rows,
    )
    return Membership(groups, columns, clusters)
