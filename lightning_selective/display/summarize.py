"""From a result to its summary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.display.comparison import compare
from lightning_selective.display.summary import (
    BINARY_RATES,
    MAX_GROUPS,
    VERSION,
    GroupSummary,
    Lowest,
    Series,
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


def _series(values: Tensor, points: np.ndarray) -> Series:
    rounded = values.numpy()[points].astype(np.float64).round(6)
    series: Series = rounded.tolist()
    for missing in np.flatnonzero(~np.isfinite(rounded)).tolist():
        series[missing] = None
    return series


def summarize(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None = None,
    *,
    verdict: verdicts.Verdict | None = None,
    rule: Rule | None = None,
    only: Sequence[float] | None = None,
) -> Summary:
    """``only`` picks some of the coverages."""
    curves = on_host(curves)
    verdict = verdict or verdicts.verdict(curves, group_names)
    requested = curves.requested_coverage.double().round(decimals=6).numpy()
    points = np.argsort(-requested, kind="stable")
    if only is not None:
        points = points[np.isin(requested[points], np.round(only, 6))]
    sizes, correct = curves.group_count.tolist(), curves.group_count_correct.tolist()
    accuracy = [right / size if size else None for right, size in zip(correct, sizes, strict=True)]
    severity = [group.below_reference + group.serious for group in verdict.groups]
    urgency = by_urgency(int(curves.worst_group), accuracy, severity)[:MAX_GROUPS]
    rates: tuple[str, ...] = BINARY_RATES if not (curves.sensitivity.isnan() & curves.specificity.isnan()).all() else ()
    rates = tuple(rate for rate in rates if getattr(curves, rate).numel())  # curves of version 0.2 have no intervals
    has_counts = "sensitivity_low" in rates

    def group(index: int) -> GroupSummary:
        return GroupSummary(
            name=verdict.groups[index].name,
            count=sizes[index],
            count_correct=correct[index],
            kept=curves.group_kept[index].numpy()[points].tolist(),
            accuracy=_series(curves.group_accuracy[index], points),
            low=_series(curves.group_accuracy_low[index], points),
            high=_series(curves.group_accuracy_high[index], points),
            coverage=_series(curves.group_coverage[index], points),
            tpr=_series(curves.group_tpr[index], points),
            fpr=_series(curves.group_fpr[index], points),
            agnostic=_series(curves.agnostic_accuracy[index], points),
            robin_hood=_series(curves.robin_hood_accuracy[index], points),
            margins=curves.margin_counts[index].tolist(),
            below_reference=verdict.groups[index].below_reference,
            trend=verdict.groups[index].trend,
            serious=verdict.groups[index].serious,
            small=bool(curves.group_is_small[index]),
            urgency=urgency.index(index),
            rates={rate: _series(getattr(curves, f"group_{rate}")[index], points) for rate in rates},
            positives=curves.group_positives_kept[index].numpy()[points].tolist() if has_counts else None,
        )

    thresholds = curves.thresholds.numpy()[points]
    return Summary(
        version=VERSION,
        epoch=None,
        num_groups=len(sizes),
        worst=sorted(urgency).index(urgency[0]),
        requested=requested[points].tolist(),
        # As text, because JSON has no infinity; with every digit, because users copy thresholds.
        thresholds=[str(value) for value in thresholds],
        coverage=_series(curves.coverage, points),
        accuracy=_series(curves.accuracy, points),
        margin_edges=[edge if math.isfinite(edge) else None for edge in curves.margin_edges.double().tolist()],
        groups=[group(index) for index in sorted(urgency)],
        verdict=list(verdict.lines),
        rates={rate: _series(getattr(curves, rate), points) for rate in rates},
        rules=None
        if rule is None or np.isnan(thresholds).any()
        else [rule.describe(each) for each in thresholds.tolist()],
        serious=verdict.serious,
        firm=None,
        weighted=False,
        notes=[],
        problem=None,
        label=None,
        labels={},
        look=None,
        run=None,
        parent=None,
        positives=curves.outcome_kept[1].sum(0).numpy()[points].tolist() if rates else None,
        lowest=_lowest(curves, [each.name for each in verdict.groups], points),
        repair=None,
        remedies=[],
    )


def _lowest(curves: SelectiveCurves, names: Sequence[str], points: np.ndarray) -> list[Lowest]:
    kept, accuracy = curves.group_kept.numpy()[:, points], curves.group_accuracy.numpy()[:, points]
    is_judged = ((curves.group_count > 0) & ~curves.group_is_small).numpy()[:, None]
    is_answered = is_judged & (kept > 0)
    groups, unanswered = np.where(is_answered, accuracy, 2).argmin(0), (is_judged & ~is_answered).sum(0).tolist()
    return [
        Lowest(
            name=names[group],
            accuracy=round(float(accuracy[group, at]), 6),
            kept=int(kept[group, at]),
            unanswered=unanswered[at],
        )
        if is_answered[group, at]
        else Lowest(name=None, accuracy=None, kept=None, unanswered=unanswered[at])
        for at, group in enumerate(groups.tolist())
    ]


def summarize_report(result: Report, position: RunPosition | None = None, coverages: Sequence[float] = ()) -> Summary:
    """With several labels, each is stored at every second percent and at ``coverages``, to keep the size down."""
    position = position or RunPosition()
    if result.problem is not None:
        summary = summarize(result.curves, result.group_names, only=[1.0])
        summary.update({"problem": result.problem, "verdict": list(result.verdict.lines)})
        return _dated(summary, result, position)
    if not result.labels:
        return _dated(summarize(result.curves, verdict=result.verdict, rule=result.rule), result, position)
    only = [*(step / 50 for step in range(1, 51)), *coverages]
    labels: dict[str, Summary] = {}
    for label, each in result.labels.items():
        labels[label] = _dated(summarize(each.curves, verdict=each.verdict, rule=each.rule, only=only), each, position)
        labels[label]["label"] = label
    leading = result.leading_label
    summary = labels[leading]
    summary["verdict"] = list(result.verdict.lines)
    summary["labels"] = {label: None if label == leading else each for label, each in labels.items()}
    return summary


def _dated(summary: Summary, result: Report, position: RunPosition) -> Summary:
    is_live = position.epoch is not None and result.problem is None
    labels = len(result.task.labels or [0])
    summary["epoch"], summary["run"], summary["parent"] = position.epoch, position.run, position.parent
    summary["look"] = None if position.epoch is None else position.look
    summary["firm"] = verdicts.is_firm(result.verdict, position.look, labels) if is_live else None
    summary["remedies"] = [remedy for remedy in result.in_use if remedy in ("repair", "dro")]
    summary["weighted"] = result.task.group_weights is not None
    summary["notes"] = [result.reading]
    return summary


def summarize_repair(
    result: Report, position: RunPosition | None = None, coverages: Sequence[float] = ()
) -> dict[str, Summary]:
    """A summary for each use of the result's repair, under ``"second_opinion"`` and ``"refit"``. Empty without one."""
    uses = {"second_opinion": result.second_opinion, "refit": result.refit}
    summaries = {use: summarize_report(each, position, coverages) for use, each in uses.items() if each is not None}
    for use, summary in summaries.items():
        for label, each in (by_label(summary) or {"": summary}).items():
            each["repair"] = compare(result.labels.get(label, result), [use])
    return summaries
