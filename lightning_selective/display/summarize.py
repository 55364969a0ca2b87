"""Turns curves or a report into a summary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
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


def summarize(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None = None,
    *,
    verdict: verdicts.Verdict | None = None,
    rule: Rule | None = None,
    only: Sequence[float] | None = None,
) -> Summary:
    """Summarize curves that belong to no run. ``only`` picks some of the coverages."""
    curves = on_host(curves)
    verdict = verdict or verdicts.verdict(curves, group_names)
    requested = curves.requested_coverage.double().numpy().round(6)
    points = np.argsort(-requested, kind="stable")
    if only is not None:
        points = points[np.isin(requested[points], np.round(only, 6))]

    def counts(values: Tensor) -> Any:
        return values.numpy()[points].tolist()

    def series(values: Tensor) -> Any:
        return _finite(values.numpy()[points].astype(float).round(6))

    sizes, correct = curves.group_count.tolist(), curves.group_count_correct.tolist()
    accuracy = [right / size if size else None for right, size in zip(correct, sizes, strict=True)]
    severity = [group.below_reference + group.serious for group in verdict.groups]
    urgency = by_urgency(int(curves.worst_group), accuracy, severity)[:MAX_GROUPS]
    is_binary = not (curves.sensitivity.isnan() & curves.specificity.isnan()).all()
    rates = [rate for rate in BINARY_RATES if is_binary and getattr(curves, rate).numel()]
    groups: Any = [
        {
            **{key: getattr(verdict.groups[index], key) for key in ("name", "below_reference", "trend", "serious")},
            **{key: series(getattr(curves, field)[index]) for key, field in GROUP_SERIES.items()},
            "count": sizes[index],
            "count_correct": correct[index],
            "kept": counts(curves.group_kept[index]),
            "margins": curves.margin_counts[index].tolist(),
            "small": bool(curves.group_is_small[index]),
            "urgency": urgency.index(index),
            "rates": {rate: series(getattr(curves, f"group_{rate}")[index]) for rate in rates},
            "positives": counts(curves.group_positives_kept[index]) if "sensitivity_low" in rates else None,
        }
        for index in sorted(urgency)
    ]
    thresholds = curves.thresholds.numpy()[points]
    rules = None
    if rule is not None and not np.isnan(thresholds).any():
        rules = [rule.describe(threshold) for threshold in thresholds.tolist()]
    summary: Any = dict.fromkeys(Summary.__annotations__)  # what only a report or a run knows stays None
    summary.update(
        _verdict_fields(verdict),
        version=VERSION,
        num_groups=len(sizes),
        groups=groups,
        worst=sorted(urgency).index(urgency[0]),
        requested=requested[points].tolist(),
        # As text, because JSON has no infinity; with every digit, because users copy thresholds.
        thresholds=list(map(str, thresholds)),
        rules=rules,
        coverage=series(curves.coverage),
        accuracy=series(curves.accuracy),
        rates={rate: series(getattr(curves, rate)) for rate in rates},
        positives=counts(curves.outcome_kept[1].sum(0)) if rates else None,
        lowest=_lowest(curves, [group.name for group in verdict.groups], points),
        margin_edges=_finite(curves.margin_edges.numpy()),
        weighted=False,
        notes=[],
        labels={},
        remedies=[],
    )
    return summary


def _finite(values: np.ndarray) -> Any:
    """Make a list for JSON, with None in place of NaN and infinities."""
    listed = values.tolist()
    for missing in np.flatnonzero(~np.isfinite(values)).tolist():
        listed[missing] = None
    return listed


def _verdict_fields(verdict: verdicts.Verdict) -> dict[str, Any]:
    """Give all that a summary stores of the verdict on the whole."""
    return {
        "verdict": list(verdict.lines),
        "serious": verdict.serious,
        "status": verdict.status,
        "status_coverage": verdict.coverage,
    }


def _lowest(curves: SelectiveCurves, names: Sequence[str], points: np.ndarray) -> list[dict[str, Any]]:
    kept, accuracy = curves.group_kept.numpy(), curves.group_accuracy.numpy()
    is_judged = ((curves.group_count > 0) & ~curves.group_is_small).numpy()[:, None]
    is_answered = is_judged & (kept > 0)
    groups = np.where(is_answered, accuracy, 2).argmin(0)
    unanswered = (is_judged & ~is_answered).sum(0).tolist()
    lowest = []
    for at, group in zip(points.tolist(), groups[points].tolist(), strict=True):
        found = {"name": names[group], "accuracy": round(float(accuracy[group, at]), 6), "kept": int(kept[group, at])}
        if not is_answered[group, at]:
            found = dict.fromkeys(found)
        lowest.append(found | {"unanswered": unanswered[at]})
    return lowest


def summarize_report(report: Report, position: RunPosition | None = None, coverages: Sequence[float] = ()) -> Summary:
    """Summarize a report. Several labels are each stored at every second percent and at ``coverages``, to save room."""
    position = position or RunPosition()
    is_in_fit = position.epoch is not None

    def of_label(each: Report, only: list[float] | None) -> Any:
        if each.problem is None:
            summary: Any = summarize(each.curves, verdict=each.verdict, rule=each.rule, only=only)
            if is_in_fit:
                summary["firm"] = each.verdict.serious  # the status allows for the earlier looks already
        else:
            summary = summarize(each.curves, each.group_names, only=[1.0])
        summary.update(
            position._asdict() | _verdict_fields(each.verdict),
            look=position.look if is_in_fit else None,
            problem=each.problem,
            remedies=[remedy for remedy in each.in_use if remedy in ("repair", "dro")],
            weighted=each.task.group_weights is not None,
            notes=[each.reading],
        )
        return summary

    if report.problem is not None or not report.labels:
        return of_label(report, None)
    only = [*(step / 50 for step in range(1, 51)), *coverages]
    labels = {label: of_label(each, only) | {"label": label} for label, each in report.labels.items()}
    leading = report.leading_label
    return labels[leading] | {"verdict": list(report.verdict.lines), "labels": labels | {leading: None}}


def summarize_repair(
    report: Report, position: RunPosition | None = None, coverages: Sequence[float] = ()
) -> dict[str, Summary]:
    """A summary for each use of the report's repair, under ``"second_opinion"`` and ``"refit"``. Empty without one."""
    uses = {"second_opinion": report.second_opinion, "refit": report.refit}
    summaries = {use: summarize_report(each, position, coverages) for use, each in uses.items() if each is not None}
    for use, summary in summaries.items():
        for label, each in (by_label(summary) or {"": summary}).items():
            each["repair"] = compare(report.labels.get(label, report), [use])
    return summaries
