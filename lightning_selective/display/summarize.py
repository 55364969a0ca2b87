"""Turns curves or a report into a summary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.display.comparison import compare
from lightning_selective.display.summary import (
    BINARY_RATES,
    GROUP_SERIES,
    MAX_GROUPS,
    VERSION,
    Summary,
    by_label,
    by_urgency,
)
from lightning_selective.functional import SelectiveCurves
from lightning_selective.functional.curves import on_host
from lightning_selective.judge import verdicts
from lightning_selective.judge.findings import is_judged

if TYPE_CHECKING:
    from lightning_selective.report import Report


class RunPosition(NamedTuple):
    """Where in a training run an evaluation was made. The tab joins the histories of resumed runs by it."""

    epoch: int | None = None
    """None outside ``fit``."""
    look: int = 0
    """How many validations the training has had."""
    run: str | None = None
    """A random id for one call of ``fit``, ``validate`` or ``test``."""
    parent: str | None = None
    """The id of the run whose checkpoint this one resumed."""

    @property
    def last_validated_run(self) -> str | None:
        """The id that a checkpoint should hold. A run that has not validated yet has no history to continue."""
        return self.parent if self.epoch is None else self.run


_NO_RUN = RunPosition()
_OF_GROUP = {  # each key of a group that is no series, and its field in `SelectiveCurves`
    "count": "group_count",
    "count_correct": "group_count_correct",
    "margins": "margin_counts",
    "small": "group_is_small",
}


def summarize(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None = None,
    *,
    verdict: verdicts.Verdict | None = None,
    rule: Rule | None = None,
    only: Sequence[float] = (),
) -> Summary:
    """Summarize curves, leaving out what only a report or a run knows. ``only`` picks some of the coverages."""
    curves = on_host(curves)
    verdict = verdict or verdicts.verdict(curves, group_names)
    requested = curves.requested_coverage.double().numpy().round(6)
    points = np.argsort(-requested, kind="stable")
    if only:
        points = points[np.isin(requested[points], np.round(only, 6))]

    def series(values: Tensor) -> Any:
        return listed(values.numpy()[points])

    accuracy = listed(curves.group_count_correct / curves.group_count)
    severity = [group.below_reference + group.serious for group in verdict.groups]
    urgency = by_urgency(int(curves.worst_group), accuracy, severity)[:MAX_GROUPS]
    is_binary = not (curves.sensitivity.isnan() & curves.specificity.isnan()).all()
    rates = [rate for rate in BINARY_RATES if is_binary and getattr(curves, rate).numel()]
    groups: Any = [
        {
            **{key: getattr(verdict.groups[index], key) for key in ("name", "below_reference", "trend", "serious")},
            **{key: series(getattr(curves, field)[index]) for key, field in GROUP_SERIES.items()},
            **{key: getattr(curves, field)[index].tolist() for key, field in _OF_GROUP.items()},
            "urgency": urgency.index(index),
            "rates": {rate: series(getattr(curves, f"group_{rate}")[index]) for rate in rates},
            "positives": series(curves.group_positives_kept[index]) if "sensitivity_low" in rates else None,
        }
        for index in sorted(urgency)
    ]
    thresholds = curves.thresholds.numpy()[points]
    summary: Any = dict.fromkeys(Summary.__annotations__)
    summary.update(
        version=VERSION,
        num_groups=len(accuracy),
        groups=groups,
        worst=sorted(urgency).index(urgency[0]),
        requested=requested[points].tolist(),
        # As text, because JSON has no infinity; with every digit, because users copy thresholds.
        thresholds=list(map(str, thresholds)),
        coverage=series(curves.coverage),
        accuracy=series(curves.accuracy),
        rates={rate: series(getattr(curves, rate)) for rate in rates},
        positives=series(curves.outcome_kept[1].sum(0)) if rates else None,
        lowest=_lowest(curves, verdict, points),
        margin_edges=[edge if math.isfinite(edge) else None for edge in curves.margin_edges.tolist()],
        labels={},
    )
    if rule and not np.isnan(thresholds).any():
        summary["rules"] = list(map(rule.describe, thresholds.tolist()))
    return summary


def listed(values: ArrayLike) -> Any:
    """Make a list for JSON. Rates get six decimals, and NaN becomes None."""
    array = np.asarray(values)
    if array.dtype.kind == "f":
        array = array.astype(float).round(6)
    return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]


def _lowest(curves: SelectiveCurves, verdict: verdicts.Verdict, points: np.ndarray) -> list[dict[str, Any]]:
    """Describe the lowest group that is judged and has answers, at each of the ``points``."""
    judged = is_judged(curves)
    is_answered = judged[:, None] & ~curves.group_accuracy.isnan()
    groups = curves.group_accuracy.where(is_answered, 2).argmin(0)[points]
    series = {"name": [verdict.groups[group].name for group in groups.tolist()]}
    for key in ("accuracy", "low", "high", "kept"):
        series[key] = listed(getattr(curves, GROUP_SERIES[key])[groups, points])
    num_judged = int(judged.sum())
    return [
        {key: series[key][at] if answered else None for key in series} | {"unanswered": num_judged - answered}
        for at, answered in enumerate(is_answered.sum(0)[points].tolist())
    ]


def summarize_report(report: Report, position: RunPosition = _NO_RUN, only: Sequence[float] = ()) -> Summary:
    """Summarize a report. ``only`` picks some of the coverages.

    To save room, each of several labels is stored only at every second percent, and where a table or a page opens.
    """
    verdict, is_in_fit = report.verdict, position.epoch is not None
    summary: Any
    if report.problem:
        summary = summarize(report.curves, report.group_names, only=[1.0])
    elif report.labels:
        only = [*np.linspace(0.02, 1, 50), *report.task.logged, report.coverage]
        labels: Any = {
            label: {**summarize_report(each, position, [*only, each.certified_coverage or 1]), "label": label}
            for label, each in report.labels.items()
        }
        leading = report.leading_label
        return labels[leading] | {"verdict": list(verdict.lines), "labels": labels | {leading: None}}
    else:
        summary = summarize(report.curves, verdict=verdict, rule=report.rule, only=only)
    summary.update(
        position._asdict(),
        look=position.look if is_in_fit else None,
        verdict=list(verdict.lines),
        status=verdict.status,
        status_coverage=verdict.coverage,
        serious=verdict.serious,
        firm=verdict.serious if is_in_fit else None,  # the status allows for the earlier looks already
        problem=report.problem,
        remedies=[remedy for remedy in report.in_use if remedy in ("repair", "dro")],
        weighted=report.task.group_weights is not None,
        notes=[report.reading],
    )
    return summary


def summarize_repair(report: Report, position: RunPosition = _NO_RUN) -> dict[str, Summary]:
    """A summary for each use of the report's repair, under ``"second_opinion"`` and ``"refit"``. Empty without one."""
    summaries = {}
    for use in ("second_opinion", "refit"):
        repaired = getattr(report, use)
        if repaired:
            summary = summaries[use] = summarize_report(repaired, position)
            for label, each in repaired.by_label.items():
                by_label(summary).get(label, summary)["repair"] = compare(each)
    return summaries
