"""The summary: a report as plain, versioned JSON. Every figure, table and page is drawn from it.

docs/formats.md describes it.
"""

import contextlib
import json
import zlib
from collections.abc import Sequence
from functools import cache
from types import NoneType
from typing import Any, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np

from lightning_selective import migrations

VERSION = 4
PLUGIN_NAME = "selective"
MAX_GROUPS = 100  # a summary of more groups holds those that need attention most
BINARY_RATES = ("sensitivity", "specificity", "positive_coverage", "sensitivity_low", "sensitivity_high")
GROUP_SERIES = {  # each key of a group, and its field in `SelectiveCurves`
    "kept": "group_kept",
    "accuracy": "group_accuracy",
    "low": "group_accuracy_low",
    "high": "group_accuracy_high",
    "coverage": "group_coverage",
    "tpr": "group_tpr",
    "fpr": "group_fpr",
    "agnostic": "agnostic_accuracy",
    "robin_hood": "robin_hood_accuracy",
}
_MAX_BYTES = 256 * 2**20
_fields_of = cache(get_type_hints)

Series = list[float | None]
"""One value per coverage, from the highest coverage down. None stands for NaN."""


class GroupSummary(TypedDict):
    """One group's curves, and the verdict on it."""

    name: str
    count: int
    count_correct: int
    kept: list[int]
    accuracy: Series
    low: Series
    high: Series
    coverage: Series
    tpr: Series
    fpr: Series
    agnostic: Series
    robin_hood: Series
    margins: list[int]
    below_reference: bool
    trend: str
    serious: bool
    small: bool
    urgency: int
    """0 for the group that needs attention most."""
    rates: dict[str, Series]
    """The `BINARY_RATES`, or nothing."""
    positives: list[int] | None
    """How many are kept."""


class Comparison(TypedDict):
    """A repair's gain and cost, as text."""

    title: str
    losses: list[str]
    """A sentence on each class or group that is shown to lose. They are said first."""
    table: list[list[str]]
    notes: list[str]


class Summary(TypedDict):
    """One evaluation of one label. To add a key, raise `VERSION` and fill it in `migrations.upgrade_summary`."""

    version: int
    epoch: int | None
    num_groups: int
    worst: int
    requested: list[float]
    thresholds: list[str]
    coverage: Series
    accuracy: Series
    margin_edges: Series
    groups: list[GroupSummary]
    verdict: list[str]
    """With a status, the first three say who is served worst, what abstaining does to them, and what to do."""
    status: str | None
    """One of "ok", "caution" and "serious". None in a summary from before version 4."""
    status_coverage: float | None
    rates: dict[str, Series]
    rules: list[str] | None
    """Each threshold in words, as a probability if it is on one."""
    serious: bool
    firm: bool | None
    """During training: whether a serious finding holds at a level that covers the whole run."""
    weighted: bool
    notes: list[str]
    """What was read."""
    problem: str | None
    label: str | None
    labels: "dict[str, Summary | None]"
    """With several labels, each one's summary. None stands for this one."""
    look: int | None
    """Which validation of its training this is, counted from 1."""
    run: str | None
    parent: str | None
    """The run whose checkpoint this one resumed."""
    positives: list[int] | None
    lowest: list[dict[str, Any]]
    """At each coverage: the ``name``, ``accuracy``, ``low``, ``high`` and ``kept`` rows of the lowest group that is
    judged, and how many such groups are ``unanswered``. It covers the groups that are not stored too."""
    repair: Comparison | None
    remedies: list[str]
    """Which of ``"repair"`` and ``"dro"`` the callback had on."""


class SummaryError(ValueError):
    """A stored summary cannot be read."""


def by_urgency(worst: int, accuracy: Sequence[float | None], severity: Sequence[int]) -> list[int]:
    """The groups from the one that needs attention most: the worst, those with findings, then the least accurate."""
    return sorted(
        range(len(accuracy)), key=lambda at: (at != worst, -severity[at], accuracy[at] is None, accuracy[at] or 0)
    )


def encode(summary: Summary) -> bytes:
    return zlib.compress(json.dumps(summary, separators=(",", ":"), allow_nan=False).encode())


def decode(blob: bytes) -> Summary:
    """Read an encoded summary of any version."""
    try:
        stored = json.loads(zlib.decompressobj().decompress(blob, _MAX_BYTES))
    except (zlib.error, ValueError, TypeError, RecursionError):
        stored = None
    return upgraded(stored)


def upgraded(stored: Any) -> Summary:
    """Bring a stored summary of any version into today's form, and check it."""
    problem = "This summary is damaged and cannot be shown."
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        if stored["version"] > VERSION:
            problem = (
                f"This summary has format version {stored['version']}, and this lightning-selective reads up to "
                f"{VERSION}. Upgrade the package that TensorBoard runs with."
            )
        else:
            summary = migrations.upgrade_summary(stored)
            json.dumps(summary, allow_nan=False)  # a browser cannot parse NaN
            if _has_type(summary, Summary) and all(map(_is_whole, [summary, *by_label(summary).values()])):
                return summary
    raise SummaryError(problem)


def _has_type(value: Any, kind: Any) -> bool:
    """Whether JSON is as an annotation says. A missing key raises."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        return all(_has_type(value[key], each) for key, each in _fields_of(kind).items())
    if origin is dict:
        return all(_has_type(each, parts[1]) for each in value.values())
    if origin is list:  # of many numbers or texts, one of each type will do
        by_type = {type(each): each for each in value}
        items = value if by_type.keys() & {dict, list} else by_type.values()
        return isinstance(value, list) and all(_has_type(each, parts[0]) for each in items)
    if NoneType in parts:
        return value is None or _has_type(value, parts[0])
    return kind is Any or isinstance(value, int | float if kind is float else kind)


def _is_whole(summary: Any) -> bool:
    """Whether it has its worst group, and series of one length."""
    groups = summary["groups"]
    series = [summary[key] for key in ("requested", "coverage", "accuracy", "thresholds", "lowest")]
    for group in groups:
        series += [*(group[key] for key in GROUP_SERIES), *(group["rates"][key] for key in summary["rates"])]
    (length,) = set(map(len, series))  # this raises if they differ
    return length > 0 and summary["worst"] in range(len(groups))


def nearest_point(summary: Summary, coverage: float) -> int:
    return int(abs(np.array(summary["requested"]) - coverage).argmin())


def full_accuracy(group: GroupSummary) -> float | None:
    return group["count_correct"] / group["count"] if group["count"] else None


def by_label(summary: Summary) -> dict[str, Summary]:
    """Return the summary of each of several labels. With one label it is empty."""
    return {label: each or summary for label, each in summary["labels"].items()}


def labels_by_loss(summary: Summary, coverage: float) -> list[tuple[Any, int]]:
    """Each label's summary and its point nearest to ``coverage``, from the label that loses most sensitivity there."""

    def change(label: tuple[Any, int]) -> float:
        each, at = label
        sensitivity = each["rates"]["sensitivity"]
        return (sensitivity[at] or 0) - (sensitivity[0] or 0)  # with no positive kept, all of it is lost

    labels = [(each, nearest_point(each, coverage)) for each in by_label(summary).values() if each["rates"]]
    return sorted(labels, key=change)
