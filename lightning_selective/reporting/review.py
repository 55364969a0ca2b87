"""The page for a reviewer: whether the release checks passed, on what, and what the terms mean."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_selective import __version__
from lightning_selective.decisions.limits import Check, check_certificate
from lightning_selective.reporting.page import standalone_page
from lightning_selective.reporting.summarize import summarize_report
from lightning_selective.reporting.summary import Summary, by_label, nearest_point
from lightning_selective.result import Result
from lightning_selective.text import listing, percent


def review_page(report: Result, title: str, checks: Sequence[Check] = (), coverage: float = 0.8) -> str:
    reports = report.labels or {"": report}
    certified = {label: _certified_coverage(each) for label, each in reports.items()}
    points = [point for point in certified.values() if point is not None]
    shown = {label: _with_point(each, certified[label]) for label, each in reports.items()}
    summary = summarize_report(
        replace(report, labels=shown) if report.labels else shown[""], coverages=[coverage, *points]
    )
    summaries = by_label(summary) or {"": summary}
    if not checks:
        found = {label: check_certificate(each.certificate) for label, each in reports.items() if each.certificate}
        checks = [
            check._replace(found=f"{label}: {check.found}" if label else check.found) for label, check in found.items()
        ]
    details = {
        label: _details(each, summaries[label], certified[label])
        for label, each in reports.items()
        if label in summaries
    }
    weights = report.task.group_weights
    content = {
        "title": title,
        "date": datetime.date.today().isoformat(),
        "version": __version__,
        "coverage": coverage,
        "checks": [check._asdict() for check in checks],
        "weights": weights
        and listing([f"{name} {percent(share)}" for name, share in zip(report.group_names, weights, strict=True)], 100),
        "details": details,
        "summary": summary,
    }
    return standalone_page(title, content)


def _certified_coverage(report: Result) -> float | None:
    """The coverage that the charts must ask for to keep the very rows that the certificate keeps."""
    certificate, weights = report.certificate, report.task.group_weights
    if certificate is None or certificate.group_coverage is None:
        return None
    coverage = certificate.coverage
    if weights is not None:
        present = [
            (weight, share) for weight, share in zip(weights, certificate.group_coverage, strict=True) if share == share
        ]
        coverage = sum(weight * share for weight, share in present) / sum(weight for weight, _ in present)
    return 1.0 if certificate.coverage == 1 else max(1e-9, coverage - 1e-10)


def _with_point(report: Result, coverage: float | None) -> Result:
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


def _details(report: Result, summary: Summary, certified: float | None) -> dict[str, Any]:
    certificate = report.certificate
    return {
        "certificate": certificate and certificate.message,
        "caution": bool(certificate and (certificate.sacrificed_class is not None or report.is_validation)),
        "on_validation_rows": bool(certificate and report.is_validation),
        "certified": None if certified is None else summary["requested"][nearest_point(summary, certified)],
        "criteria": {
            name: None if value.isnan() else round(float(value), 4) for name, value in report.criteria.items()
        },
    }
