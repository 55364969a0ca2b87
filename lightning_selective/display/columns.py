"""The table of groups as numbers, for a DataFrame."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_selective.functional import options

if TYPE_CHECKING:
    from lightning_selective.report import Report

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


def group_columns(result: Report, coverage: float) -> dict[str, list[float]]:
    """Each column of the table at exactly ``coverage``, with a value for each of ``result.group_names``.

    The columns are always the same. One that does not apply, such as the sensitivity of three classes, is NaN.
    """
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    if result.problem is not None:
        raise ValueError(f"There are no results. {result.problem}")
    if coverage in result.task.coverages:
        curves, at = result.curves, result.task.coverages.index(coverage)
    elif result.held_out is not None:
        curves, at = result.curves_at((1.0, coverage)), 1
    else:
        raise ValueError(
            f"`coverage` {coverage} was not computed, and the rows are not kept. Give a multiple of 0.005, or list it "
            "in `coverages`."
        )
    series = {column: getattr(curves, field) for column, field in _AT_COVERAGE.items()}
    return {
        "rows": curves.group_count.tolist(),
        **{column: values[:, at].tolist() for column, values in series.items()},
        **{f"full_{column}": series[column][:, 0].tolist() for column in _AT_FULL_COVERAGE},
    }
