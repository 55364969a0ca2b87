"""What a search found, and the fingerprint of the rows that it searched, which must not certify it."""

import html
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.functional.seen import fingerprint, have_returned, keys_of
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import columns_of, for_pandas
from lightning_selective.text import listing, percent, printable


@dataclass(frozen=True, repr=False)
class FoundGroup:
    """A true class and conditions on the table, whose answered rows are wrong more often than the class's others.

    The figures are of the half of the rows that did not propose it, so the search does not bias them.
    """

    label: int | None
    """The true class, or None in a task without classes."""
    conditions: dict[Key, Any]
    """As in the ``rules`` of `Groups`."""
    rows: int
    """In that half."""
    kept: int
    accuracy: float
    """Of the kept rows."""
    interval: tuple[float, float]
    """At the level that is corrected for all the groups tested."""
    rest_accuracy: float
    """Of the other kept rows of the class."""
    full_accuracy: float
    """Without abstention."""
    p_value: float
    """Corrected likewise."""
    total_rows: int | None = None
    """The group's size in both halves. None in a result that version 0.3 stored."""

    @property
    def name(self) -> str:
        return " and ".join(_in_words(key, condition) for key, condition in self.conditions.items())

    @property
    def _subject(self) -> str:
        rows = "the group" if self.label is None else f"class {self.label}"
        return f"{rows} with {self.name}"

    def __str__(self) -> str:
        rest = "the other rows" if self.label is None else "the rest of its class"
        size = "" if self.total_rows is None else f" ({self.total_rows:,} rows)"
        return (
            f"{self._subject[0].upper()}{self._subject[1:]}{size} is right on {percent(self.accuracy)} of its answered "
            f"rows (interval {percent(self.interval[0])} to {percent(self.interval[1])}), against "
            f"{percent(self.rest_accuracy)} for {rest}. Without abstention it is right on "
            f"{percent(self.full_accuracy)}."
        )

    def __repr__(self) -> str:
        return f"<FoundGroup: {printable(self._subject)}, {percent(self.accuracy)}>"


@dataclass(frozen=True, repr=False)
class FoundGroups(Sequence[FoundGroup]):
    """The outcome of `Report.find_groups`: a list of `FoundGroup`, the clearest first. ``str()`` explains it."""

    findings: tuple[FoundGroup, ...]
    groups: Groups | None
    """Their conditions as rules, split by the true class, with the clusters. None if there are neither."""
    left_out: Mapping[Key, str]
    """The columns that were not searched, each with the reason."""
    summary: str
    notes: tuple[str, ...]

    def __getitem__(self, at: int | slice) -> Any:
        return self.findings[at]

    def __len__(self) -> int:
        return len(self.findings)

    @property
    def names(self) -> list[str]:
        return [each._subject for each in self]

    @property
    def lines(self) -> list[str]:
        return [self.summary, *map(str, self.findings), *self.notes, *why_left_out(self.left_out)]

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))

    def __repr__(self) -> str:
        return f"<FoundGroups: {printable(listing(self.names, 3)) or 'none'}>"

    def _repr_html_(self) -> str:
        return "".join(f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(line)}</p>' for line in self.lines)


def why_left_out(reasons: Mapping[Key, str]) -> Iterator[str]:
    """Yield a sentence for each reason, with the columns that it applies to."""
    for reason in dict.fromkeys(reasons.values()):
        yield f"Left out, as {reason}: {listing([repr(key) for key in reasons if reasons[key] == reason], 30)}."


def _in_words(key: Key, condition: Any) -> str:
    if not isinstance(condition, tuple):
        return f"{key} missing" if condition is None else f"{key} = {condition}"
    low, high = condition
    below = "before" if isinstance(high, str) else "under"
    if low is None:
        return f"{key} {below} {high}"
    return f"{key} from {low}" if high is None else f"{key} from {low} and {below} {high}"


def fingerprints(rows: CalibrationSet, table: Any) -> str:
    """Describe the rows twice: by their scores, and by their cells in the table, which another model leaves alike."""
    return f"{fingerprint(score_keys(rows), 32)}/{fingerprint(_table_keys(rows, table), 0)}"


def matches(searched: str, rows: CalibrationSet, table: Any) -> bool:
    """Whether these rows, or some of them, are those of the `fingerprints`."""
    by_scores, by_table = searched.split("/")
    return have_returned(score_keys(rows), [by_scores]) or have_returned(_table_keys(rows, table), [by_table])


def score_keys(rows: CalibrationSet) -> Tensor:
    """Hash each row's class and confidence. The confidence is rounded, to allow for another batch size."""
    with np.errstate(over="ignore"):
        keys = (rows.confidence.astype(np.float32).view(np.int32) + 64) >> 7
    if not rows.rule.has_classes and 2 * len(np.unique(keys)) < len(np.unique(rows.confidence)):
        keys = rows.confidence.astype(np.float64).view(np.int64)  # on this scale, rounding would merge most values
    return _with_class(keys, rows)


def _table_keys(rows: CalibrationSet, table: Any) -> Tensor:
    """Hash each row's class and cells, whatever the order of the columns and the type of their numbers."""
    hashes = np.zeros(rows.size, dtype=np.uint64)
    for column in map(for_pandas, columns_of({} if table is None else table).values()):
        if column.ndim == 1:
            cells = pd.Series(column).astype(float if column.dtype.kind in "biuf" else str)
            hashes += pd.util.hash_pandas_object(cells, index=False).to_numpy()[rows.table_row]
    return _with_class(hashes.view(np.int64), rows)


def _with_class(values: np.ndarray, rows: CalibrationSet) -> Tensor:
    return keys_of([torch.from_numpy(np.stack([values, rows.target], 1))])
