"""The page for a reviewer: whether the release checks passed, on what, and what the terms mean."""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from lightning_selective.certify.release import Judgement, certified_coverage
from lightning_selective.certify.triage import Triage
from lightning_selective.display.comparison import compare
from lightning_selective.display.criteria import criteria_rows
from lightning_selective.display.labels import label_costs
from lightning_selective.display.page import standalone_page
from lightning_selective.display.summarize import summarize_report
from lightning_selective.display.summary import Summary, by_label, nearest_point
from lightning_selective.find.found import FoundGroups
from lightning_selective.text import listing, percent
from lightning_selective.version import __version__

if TYPE_CHECKING:
    from lightning_selective.report import Report


def review_page(
    report: Report,
    title: str,
    judgement: Judgement,
    rules: Sequence[Triage] = (),
    searches: Sequence[FoundGroups] = (),
    coverage: float = 0.8,
) -> str:
    reports = report.labels or {"": report}
    certified = {label: certified_coverage(each) for label, each in reports.items()}
    points = [point for point in certified.values() if point is not None]
    shown = {label: _with_point(each, certified[label]) for label, each in reports.items()}
    whole = replace(report, labels=shown) if report.labels else shown[""]
    summary = summarize_report(whole, coverages=[coverage, *points])
    summaries = {} if report.problem else by_label(summary) or {"": summary}
    for label, each in summaries.items():
        each["repair"] = compare(reports[label])
    shares = zip(report.group_names, report.task.group_weights or (), strict=False)
    content = {
        "title": title,
        "date": datetime.date.today().isoformat(),
        "version": __version__,
        "coverage": coverage,
        "outcome": judgement.outcome,
        "strict": judgement.strict,
        "checks": [check._asdict() for check in judgement.checks],
        "reservations": judgement.reservations,
        "rules": list(map(_triage, rules)),
        "searches": [found.lines for found in searches],
        "weights": listing([f"{name} {percent(share)}" for name, share in shares], 100),
        "costs": label_costs(summary),
        "details": {label: _details(reports[label], each, certified[label]) for label, each in summaries.items()},
        "summary": summary,
    }
    return standalone_page(title, content)


def _with_point(report: Report, coverage: float | None) -> Report:
    if coverage is None or report.certificate is None:
        return report
    grid = tuple(
        sorted({coverage, *(each for each in report.task.coverages if abs(each - coverage) > 2e-6)}, reverse=True)
    )
    curves = report.curves_at(grid)
    curves.thresholds[grid.index(coverage)] = report.certificate.threshold or 0.0
    changed = replace(report, curves=curves)
    changed.verdict = report.verdict  # which must not depend on a point that the data chose
    return changed


def _details(report: Report, summary: Summary, certified: float | None) -> dict[str, Any]:
    return {
        "certificate": report.certificate and report.certificate.message,
        "certified": None if certified is None else summary["requested"][nearest_point(summary, certified)],
        "criteria": criteria_rows(report),
    }


def _triage(rule: Triage) -> dict[str, Any]:
    tradeoff = rule.tradeoff
    return {
        "label": rule.label,
        "message": rule.message,
        "table": rule.table(),
        "fates": [astuple(group.rows) for group in rule.groups],
        "limit": rule.limits[tradeoff.varied],
        "limits": tradeoff.limits,
        "shares": [None if math.isnan(share) else share for share in tradeoff.shares],
        "axes": tradeoff.axis_labels,
    }
