"""A report as named numbers: the keys that the callback logs (see docs/keys.md), and the columns of `to_frame`."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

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
# The overall keys, which are named after fields of `SelectiveCurves`. The gaps are those of the worst group.
_OVERALL = (
    "accuracy",
    "worst_group_accuracy",
    "min_group_accuracy",
    "agnostic_gap",
    "robin_hood_gap",
    "selective_equalized_odds",
)
_AT_FULL_COVERAGE = ("worst_group_accuracy", "accuracy", "sensitivity", "specificity")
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
    """A key with a slash has a section of its own, such as ``group_accuracy/NAME``.

    With several labels, each key is the worst over them, and a group or a label has keys at one coverage only.
    """
    coverages, fields = list(report.task.logged), ["accuracy", "coverage", "tpr", "fpr"]
    if report.rule.classes == 2:
        fields += _BINARY_RATES
    if report.labels:
        coverages, fields = sorted(coverages, key=lambda each: abs(each - 0.8))[:1], ["accuracy", "sensitivity"]
    points, reports = _points(report, coverages), report.by_label.values()
    overall = list(map(_overall, reports))
    values = _worst(overall)

    if len(report.group_names) <= MAX_GROUP_SCALARS:
        names = names_in_keys(report.group_names, loggers)
        for field in fields:
            lowest = np.fmin.reduce([getattr(each.curves, f"group_{field}").numpy() for each in reports])
            if field == "accuracy":
                values |= _named("group_accuracy", names, lowest[:, 0].tolist())
            for suffix, at in points.items():
                values |= _named(f"group_{field}{suffix}", names, lowest[:, at].tolist())
    if 0 < len(report.labels) <= MAX_GROUP_SCALARS:
        names = names_in_keys(list(report.labels), loggers)
        at_points = [key + suffix for suffix in points for key in ("worst_group_accuracy", "sensitivity")]
        for key in ("worst_group_accuracy", *at_points):
            values |= _named(f"label_{key}", names, [float(each[key]) for each in overall])
    for use in ("second_opinion", "refit"):
        repaired = getattr(report, use)
        if repaired:
            own = _worst(list(map(_overall, repaired.by_label.values())))
            values |= _named(use, own, own.values())
    return values


def with_prefix(prefix: str, scalars: dict[str, float]) -> dict[str, float]:
    """Put the keys in the section ``prefix``. One that has a section of its own gets the prefix before that."""
    return {f"{prefix}{'_' if '/' in key else '/'}{key}": value for key, value in scalars.items()}


def _points(report: Report, coverages: Sequence[float]) -> dict[str, int]:
    """The ending of the keys at each coverage, and that coverage's place in the curves."""
    return {f"_cov{100 * coverage:.10g}": report.task.coverages.index(coverage) for coverage in coverages}


def _named(section: str, names: Iterable[str], values: Iterable[float]) -> dict[str, float]:
    return {f"{section}/{name}": value for name, value in zip(names, values, strict=True)}


def _overall(report: Report) -> dict[str, float]:
    """The keys of one label that name no group."""
    curves, keys = report.curves, list(_OVERALL)
    if report.rule.classes == 2:
        keys += [*_BINARY_RATES, "equalized_odds_difference"]
    points, values = _points(report, report.task.logged), {}
    for key in keys:
        series = getattr(curves, key).numpy()
        if series.ndim == 2:
            series = series[int(curves.worst_group)]
        if key in _AT_FULL_COVERAGE:
            values[key] = series[0]
        values |= {key + suffix: series[at] for suffix, at in points.items()}
    return values | {key: float(value) for key, value in report.criteria.items()}


def _worst(labels: list[dict[str, float]]) -> dict[str, float]:
    """Each key's worst value over the labels. It is NaN only if it is NaN for all."""
    values = {}
    for key in labels[0]:
        worse = np.fmax if "difference" in key or "equalized_odds" in key else np.fmin
        values[key] = float(worse.reduce([own[key] for own in labels]))
    return values


def group_columns(report: Report, coverage: float) -> dict[str, list[float]]:
    """Each column of the table at exactly ``coverage``, with a value for each of ``report.group_names``.

    A column that does not apply, such as the sensitivity of three classes, is NaN. A task without classes has none.
    """
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    if report.problem:
        raise ValueError(f"There are no results. {report.problem}")
    curves, at = report.point_at(coverage)
    series = {
        column: getattr(curves, field)
        for column, field in _AT_COVERAGE.items()
        if report.rule.has_classes or column not in _BINARY_RATES
    }
    return {
        "rows": curves.group_count.tolist(),
        **{column: values[:, at].tolist() for column, values in series.items()},
        **{f"full_{column}": series[column][:, 0].tolist() for column in _AT_FULL_COVERAGE if column in series},
    }
