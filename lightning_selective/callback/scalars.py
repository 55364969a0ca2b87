"""The keys that the callback logs."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_selective.callback.monitor import EpochResult

MAX_GROUP_SCALARS = 100  # with more groups, their own charts would be unreadable and slow to log
_PLAIN_NAME = re.compile(r"[\w -][\w. -]*(/[\w -][\w. -]*)*", re.ASCII)


def names_in_keys(names: tuple[str, ...], loggers: Sequence[Any]) -> tuple[str, ...]:
    """The groups' names, or numbered stand-ins for MLflow's logger, which would merge ``<18`` and ``>18``, or raise."""
    has_mlflow = any(kind.__name__ == "MLFlowLogger" for logger in loggers for kind in type(logger).__mro__)
    if not has_mlflow or all(len(name) <= 100 and _PLAIN_NAME.fullmatch(name) for name in names):
        return names
    return tuple(f"{index}_{re.sub(r'[^A-Za-z0-9 -]+', '_', name)[:100]}" for index, name in enumerate(names))


def coverage_suffix(coverage: float) -> str:
    return f"_cov{100 * coverage:.10g}"


def epoch_scalars(
    section: str, result: EpochResult, points: dict[float, int], names: tuple[str, ...]
) -> Iterator[tuple[str, Tensor]]:
    """``points`` gives the position in the curves of each coverage to log. Position 0 is full coverage."""
    curves, worst = result.curves, result.curves.worst_group
    overall = {"accuracy": curves.accuracy, "worst_group_accuracy": curves.worst_group_accuracy}
    yield from ((f"{section}/{key}", values[0]) for key, values in overall.items())
    overall |= {
        "min_group_accuracy": curves.min_group_accuracy,
        "agnostic_gap": curves.agnostic_gap[worst],
        "robin_hood_gap": curves.robin_hood_gap[worst],
        "selective_equalized_odds": curves.selective_equalized_odds,
    }
    for coverage, point in points.items():
        yield from ((f"{section}/{key}{coverage_suffix(coverage)}", values[point]) for key, values in overall.items())
    yield from ((f"{section}/{key}", value) for key, value in result.fairness.items())

    if len(names) > MAX_GROUP_SCALARS:
        return
    columns = {"group_accuracy": curves.group_accuracy[:, 0]}
    for field in ("group_accuracy", "group_coverage", "group_tpr", "group_fpr"):
        columns |= {field + coverage_suffix(coverage): getattr(curves, field)[:, at] for coverage, at in points.items()}
    for key, values in columns.items():
        yield from ((f"{section}_{key}/{name}", value) for name, value in zip(names, values, strict=True))
