"""The stored form of a result: plain, versioned JSON that every report is drawn from. See docs/formats.md."""

import json
import zlib
from typing import Any, TypedDict

VERSION = 1
PLUGIN_NAME = "selective"
MAX_GROUPS = 100  # a summary of more groups holds those that need attention most
_MAX_BYTES = 64 * 2**20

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


class SummaryError(ValueError):
    """A stored summary cannot be read."""


def encode(summary: Summary) -> bytes:
    return zlib.compress(json.dumps(summary, separators=(",", ":"), allow_nan=False).encode())


def decode(blob: bytes) -> Summary:
    try:
        summary = json.loads(zlib.decompressobj().decompress(blob, _MAX_BYTES), parse_constant=_refuse_constant)
        version = summary["version"]
        if version == VERSION:
            _check_shape(summary)
            return summary
        is_newer = version > VERSION
    except (zlib.error, ValueError, TypeError, KeyError, RecursionError):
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
        and points == len(summary["thresholds"]) > 0
        and summary["worst"] in range(len(groups))
        and isinstance(summary["verdict"], list)
        and all(numbers(summary[key], points) for key in ("requested", "coverage", "accuracy"))
        and all(group.keys() >= GroupSummary.__annotations__.keys() for group in map(dict, groups))
        and all(numbers(group[key], points) for group in groups for key in series)
        and all(numbers(group["margins"], bins) for group in groups)
    ):
        raise ValueError("unexpected shape")


def nearest_point(summary: Summary, coverage: float) -> int:
    return min(range(len(summary["requested"])), key=lambda point: abs(summary["requested"][point] - coverage))


def full_accuracy(group: GroupSummary) -> float | None:
    return group["count_correct"] / group["count"] if group["count"] else None
