"""The stored form of a result: plain, versioned JSON that every report is drawn from. See docs/formats.md."""

import json
import zlib
from collections.abc import Sequence
from typing import Any, TypedDict

from lightning_selective import migrations

VERSION = 3
PLUGIN_NAME = "selective"
MAX_GROUPS = 100  # a summary of more groups holds those that need attention most
BINARY_RATES = ("sensitivity", "specificity", "positive_coverage", "sensitivity_low", "sensitivity_high")
_MAX_BYTES = 256 * 2**20

Series = list[float | None]
"""One value per coverage, from the highest coverage down. None stands for NaN."""


class GroupSummary(TypedDict):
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


class Lowest(TypedDict):
    """The group with the lowest accuracy at one coverage, of those that are judged and have a row kept."""

    name: str | None
    accuracy: float | None
    kept: int | None
    unanswered: int
    """How many groups that are judged have no row kept."""


class Comparison(TypedDict):
    """A repair's gain and cost, as text."""

    title: str
    losses: list[str]
    """A sentence on each class that it costs more than ``min_gap``. They are said first."""
    table: list[list[str]]
    notes: list[str]


class Summary(TypedDict):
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
    rates: dict[str, Series]
    rules: list[str] | None
    """Each threshold in words, as a probability if it is on one."""
    serious: bool
    firm: bool | None
    """During training: whether a serious finding holds at a level that covers the whole run."""
    weighted: bool
    notes: list[str]
    """What was read, then any doubts."""
    problem: str | None
    label: str | None
    labels: dict[str, "Summary | None"]
    """With several labels, each one's summary. None stands for this one."""
    look: int | None
    """Which validation of its training this is, counted from 1."""
    run: str | None
    parent: str | None
    """The run whose checkpoint this one resumed."""
    positives: list[int] | None
    lowest: list[Lowest]
    """Of all the groups, also those that are not stored."""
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
    try:
        stored = json.loads(zlib.decompressobj().decompress(blob, _MAX_BYTES), parse_constant=_refuse_constant)
    except (zlib.error, ValueError, RecursionError):
        stored = None
    return upgraded(stored)


def upgraded(stored: Any) -> Summary:
    """A stored summary of any version in today's form."""
    try:
        version = stored["version"]
        if version in (1, 2, VERSION):
            summary = migrations.summary_from_version_1(stored) if version == 1 else stored
            for each in (summary, *filter(None, summary["labels"].values())):
                if version < 3:
                    migrations.add_version_3_to_summary(each)
                _check_shape(each)
            return summary
        is_newer = version > VERSION
    except (ValueError, TypeError, KeyError, AttributeError):
        is_newer = False
    if is_newer:
        raise SummaryError(
            f"This summary has format version {version}, and this lightning-selective reads up to {VERSION}. "
            "Upgrade the package that TensorBoard runs with."
        )
    raise SummaryError("This summary is damaged and cannot be shown.")


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _check_shape(summary: Any) -> None:
    def numbers(values: Any, length: int) -> bool:
        return len(values) == length and all(value is None or type(value) in (int, float) for value in values)

    points, groups = len(summary["requested"]), summary["groups"]
    series = ("kept", "accuracy", "low", "high", "coverage", "tpr", "fpr", "agnostic", "robin_hood")
    bins = len(summary["margin_edges"]) - 1
    if not (
        summary.keys() >= Summary.__annotations__.keys()
        and points == len(summary["thresholds"]) == len(summary["lowest"]) > 0
        and summary["worst"] in range(len(groups))
        and isinstance(summary["verdict"], list)
        and all(numbers(summary[key], points) for key in ("requested", "coverage", "accuracy"))
        and all(group.keys() >= GroupSummary.__annotations__.keys() for group in map(dict, groups))
        and all(numbers(group[key], points) for group in groups for key in series)
        and all(numbers(values, points) for each in (summary, *groups) for values in each["rates"].values())
        and all(numbers(group["margins"], bins) for group in groups)
    ):
        raise ValueError("unexpected shape")


def nearest_point(summary: Summary, coverage: float) -> int:
    return min(range(len(summary["requested"])), key=lambda point: abs(summary["requested"][point] - coverage))


def full_accuracy(group: GroupSummary) -> float | None:
    return group["count_correct"] / group["count"] if group["count"] else None


def by_label(summary: Summary) -> dict[str, Summary]:
    return {label: each or summary for label, each in summary["labels"].items()}
