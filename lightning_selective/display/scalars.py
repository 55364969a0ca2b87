"""A report as named numbers: the keys that the callback logs (see docs/keys.md), and the columns of `to_frame`."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from lightning_selective.functional import options

if TYPE_CHECKING:
    from lightning_selective.report import Report


MAX_GROUP_SCALARS = 100  # with more groups or labels, their own charts would be unreadable and slow to log
_PLAIN_NAME = re.compile(r"[\w -][\w. -]*(/[\w -][\w. -]*)*", re.ASCII)
_BINARY_RATES = ("sensitivity", "specificity", "positive_coverage")
_FILE_NAME = re.compile(r"(?!\.+$)[^\\\0]{1,100}")
# Each column's field in `SelectiveCurves`.
_AT_COVERAGE = {
    "kept": "group_kept",
    "coverage": "group_coverage",
    "accuracy": "group_accuracy",
    "accuracy_low": "group_accuracy_low",
    "accuracy_high": "group_accuracy_high",
    "agnostic_accuracy": "agnostic_accuracy",
    "agnostic_gap": "agnostic_gap",
    "robin_hood_accuracy": "robin_hood_accuracy",
    "robin_hood_gap": "robin_hood_gap",
    "right_kept": "group_tpr",
    "wrong_kept": "group_fpr",
    "sensitivity": "group_sensitivity",
    "specificity": "group_specificity",
    "positive_coverage": "group_positive_coverage",
}
_AT_FULL_COVERAGE = ("accuracy", "sensitivity", "specificity")
_keys_as_files: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def is_logger(logger: Any, class_name: str) -> bool:
    """Compare by name, because the loggers' packages are optional and Lightning has two of each class."""
    return any(kind.__name__ == class_name for kind in type(logger).__mro__)


def keys_for(logger: Any, keys: set[str]) -> dict[str, str]:
    """Map each key to the one that it has in a logger which keeps a file for each. Other loggers need no map.

    A key that cannot be a path, or that is the folder of another or lies inside one, keeps only its first slash.
    """
    has_file_store = is_logger(logger, "MLFlowLogger") and re.match(r"file:|[^:]*$", logger._tracking_uri)
    if not has_file_store and not is_logger(logger, "DVCLiveLogger"):
        return {}
    paths = _keys_as_files.setdefault(logger, {})
    for key in sorted(keys - set(paths), key=lambda key: (key.count("/"), key)):
        section, rest = key.split("/", 1)
        path = key
        if not all(map(_FILE_NAME.fullmatch, rest.split("/"))) or _overlaps(path, paths.values()):
            path = section + "/" + re.sub(r"[^\w -]", "_", rest)[:60]
        while _overlaps(path, paths.values()):
            path += "_"
        paths[key] = path
    return paths


def _overlaps(path: str, others: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in others)


def names_in_keys(names: Sequence[str], loggers: Sequence[Any]) -> Sequence[str]:
    """The names, or numbered stand-ins for MLflow's logger, which would merge ``<18`` and ``>18``, or raise."""
    has_mlflow = any(is_logger(logger, "MLFlowLogger") for logger in loggers)
    if not has_mlflow or all(len(name) <= 100 and _PLAIN_NAME.fullmatch(name) for name in names):
        return names
    return [f"{index}_{re.sub(r'[^A-Za-z0-9 -]+', '_', name)[:100]}" for index, name in enumerate(names)]


def scalars_of(report: Report, loggers: Sequence[Any] = ()) -> dict[str, float]:
    """A key with a slash has a section of its own, such as ``group_accuracy/NAME``."""
    points = {f"_cov{100 * coverage:.10g}": report.task.coverages.index(coverage) for coverage in report.task.logged}
    groups = names_in_keys(report.group_names, loggers)
    if report.labels:
        labels = names_in_keys(list(report.labels), loggers)
        values = _over_labels(dict(zip(labels, report.labels.values(), strict=True)), points, groups)
    else:
        values = _overall(report, points) | _by_group(report, points, groups)
    for name, variant in (("second_opinion", report.second_opinion), ("refit", report.refit)):
        if variant is not None:
            each = [_overall(one, points) for one in variant.labels.values() or [variant]]
            values |= {f"{name}/{key}": _worst(key, (own[key] for own in each)) for key in each[0]}
    return values


def with_prefix(prefix: str, scalars: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}{'_' if '/' in key else '/'}{key}": value for key, value in scalars.items()}


def _overall(report: Report, points: dict[str, int]) -> dict[str, float]:
    curves, worst = report.curves, int(report.curves.worst_group)
    series = {
        "accuracy": curves.accuracy,
        "worst_group_accuracy": curves.worst_group_accuracy,
        "min_group_accuracy": curves.min_group_accuracy,
        "agnostic_gap": curves.agnostic_gap[worst],
        "robin_hood_gap": curves.robin_hood_gap[worst],
        "selective_equalized_odds": curves.selective_equalized_odds,
    }
    at_full_coverage = ["accuracy", "worst_group_accuracy"]
    if report.rule.classes == 2:
        series |= {key: getattr(curves, key) for key in (*_BINARY_RATES, "equalized_odds_difference")}
        at_full_coverage += ["sensitivity", "specificity"]
    listed = {key: values.tolist() for key, values in series.items()}
    values = {key: listed[key][0] for key in at_full_coverage}
    values |= {key + suffix: each[at] for suffix, at in points.items() for key, each in listed.items()}
    return values | {key: float(value) for key, value in report.criteria.items()}


def _by_group(report: Report, points: dict[str, int], names: Sequence[str], brief: bool = False) -> dict[str, float]:
    if len(names) > MAX_GROUP_SCALARS:
        return {}
    fields = ["accuracy", "coverage", "tpr", "fpr"]
    if report.rule.classes == 2:
        fields += _BINARY_RATES
    if brief:
        fields = ["accuracy", "sensitivity"]
    columns = {"group_accuracy": report.curves.group_accuracy[:, 0].tolist()}
    for field, (suffix, at) in product(fields, points.items()):
        columns[f"group_{field}{suffix}"] = getattr(report.curves, f"group_{field}").numpy()[:, at].tolist()
    return {f"{key}/{name}": value for key, each in columns.items() for name, value in zip(names, each, strict=True)}


def _over_labels(labels: dict[str, Report], points: dict[str, int], groups: Sequence[str]) -> dict[str, float]:
    """Each key is the worst over the labels. A group or a label has keys of its own at one coverage only."""
    coverages = next(iter(labels.values())).task.coverages
    usual = dict(sorted(points.items(), key=lambda point: abs(coverages[point[1]] - 0.8))[:1])
    each = {
        name: _overall(report, points) | _by_group(report, usual, groups, brief=True) for name, report in labels.items()
    }
    values = {key: _worst(key, (own[key] for own in each.values())) for key in next(iter(each.values()))}
    own_keys = [
        "worst_group_accuracy",
        *(key + suffix for suffix in usual for key in ("worst_group_accuracy", "sensitivity")),
    ]
    if len(labels) <= MAX_GROUP_SCALARS:
        values |= {f"label_{key}/{name}": own[key] for key in own_keys for name, own in each.items()}
    return values


def _worst(key: str, values: Iterable[float]) -> float:
    lower_is_better = "/" not in key and ("difference" in key or "equalized_odds" in key)
    return (max if lower_is_better else min)((value for value in values if not math.isnan(value)), default=math.nan)


def group_columns(report: Report, coverage: float) -> dict[str, list[float]]:
    """Each column of the table at exactly ``coverage``, with a value for each of ``report.group_names``.

    A column that does not apply, such as the sensitivity of three classes, is NaN. A task without classes has none.
    """
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    if report.problem is not None:
        raise ValueError(f"There are no results. {report.problem}")
    if coverage in report.task.coverages:
        curves, at = report.curves, report.task.coverages.index(coverage)
    elif report.held_out is not None:
        curves, at = report.curves_at((1.0, coverage)), 1
    else:
        raise ValueError(
            f"`coverage` {coverage} was not computed, and the rows are not kept. Give a multiple of 0.005, or list it "
            "in `coverages`."
        )
    series = {column: getattr(curves, field) for column, field in _AT_COVERAGE.items()}
    if not report.rule.has_classes:
        series = {column: values for column, values in series.items() if column not in _BINARY_RATES}
    return {
        "rows": curves.group_count.tolist(),
        **{column: values[:, at].tolist() for column, values in series.items()},
        **{f"full_{column}": series[column][:, 0].tolist() for column in _AT_FULL_COVERAGE if column in series},
    }
