"""The page for a reviewer: the decision, and the evidence behind it."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_selective import __version__
from lightning_selective.certify.certificate import Certificate
from lightning_selective.certify.release import Judgement, certified_coverage, rule_to_ship
from lightning_selective.certify.triage import Triage
from lightning_selective.display.comparison import compare, repair_headline, with_point
from lightning_selective.display.decision import decision, terms_of
from lightning_selective.display.page import standalone_page
from lightning_selective.display.summarize import summarize_report
from lightning_selective.display.summary import by_label, label_costs, nearest_point
from lightning_selective.find.found import FoundGroups
from lightning_selective.judge.comparison import Comparison
from lightning_selective.text import listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

# Each criterion's meaning, and the rates that it may be about.
_CRITERIA = {
    "demographic_parity_difference": ("how often a class is predicted", ["selection_rate"]),
    "demographic_parity_ratio": ("the lowest of those rates over the highest; 1 is parity", []),
    "accuracy_difference": ("accuracy", ["accuracy"]),
    "equal_opportunity_difference": ("the share of positives found", ["tpr"]),
    "false_positive_difference": ("the share of negatives wrongly flagged", ["fpr"]),
    "equalized_odds_difference": ("the larger of the two above", ["tpr", "fpr"]),
    "ppv_difference": ("how often a positive prediction is right", ["ppv"]),
    "npv_difference": ("how often a negative prediction is right", ["npv"]),
}


def review_page(
    report: Report,
    title: str,
    judgement: Judgement,
    rules: Sequence[Triage] = (),
    searches: Sequence[FoundGroups] = (),
    comparisons: Mapping[str, Comparison] | None = None,
    shipped: Certificate | Triage | None = None,
) -> str:
    """Return the page as HTML. It opens at the report's coverage, or where a threshold was certified.

    ``comparisons`` are with a baseline, by label. ``shipped`` is a saved rule whose check is in the ``judgement``.
    """
    coverage = report.coverage
    reports = {} if report.problem else report.labels or {"": report}
    claims = {label: rule_to_ship(each, rules, shipped) for label, each in reports.items()}
    certified = {label: certified_coverage(each, claims[label]) for label, each in reports.items()}
    shown = {label: _at_certificate(each, certified[label], claims[label]) for label, each in reports.items()}
    whole = replace(report, labels=shown) if report.labels else shown.get("", report)
    summary = summarize_report(whole, coverages=[coverage, *filter(None, certified.values())])
    details = {}
    for label, own in reports.items():
        each, point = by_label(summary).get(label, summary), certified[label]
        comparison = (comparisons or {}).get(label)
        repair = compare(own, point=point)
        terms = terms_of(own, claims[label], coverage)
        if repair:
            terms["Repair"] = repair_headline(repair)
        if comparison:
            terms["Baseline"] = comparison.headline()
        details[label] = {
            "terms": terms,
            "certificate": own.certificate and own.certificate.message,
            "certified": point and each["requested"][nearest_point(each, point)],
            "repair": repair,
            "baseline": comparison and comparison.lines,
            "criteria": _criteria_table(own) if own.criteria else [],
        }
    with_rule = [label for label in reports if claims[label]]
    shares = zip(report.group_names, report.task.group_weights or (), strict=False)
    content = {
        "title": title,
        "date": datetime.date.today().isoformat(),
        "version": __version__,
        "coverage": coverage,
        "label": min(with_rule or reports, key=lambda label: label != summary["label"], default=""),
        "decision": decision(judgement, reports, claims)._asdict(),
        "outcome": judgement.outcome,
        "checks": [check._asdict() for check in judgement.checks],
        "reservations": judgement.reservations,
        "rules": list(map(_triage, rules)),
        "searches": [found.lines for found in searches],
        "weights": listing([f"{name} {percent(share)}" for name, share in shares], 100),
        "costs": label_costs(summary),
        "details": details,
        "summary": summary,
    }
    return standalone_page(title, content)


def _at_certificate(report: Report, coverage: float | None, claim: Any) -> Report:
    """Add the certified coverage to the curves, so that the page can open on it."""
    if coverage is None:
        return report
    changed = with_point(report, coverage)
    changed.curves.thresholds[changed.task.coverages.index(coverage)] = claim.threshold
    changed.verdict = report.verdict  # the page must say what the terminal says
    return changed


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


def _criteria_table(report: Report) -> list[list[str]]:
    """List each classic criterion that applies, with the two groups that its gap lies between."""
    rows = []
    for name, (meaning, rates) in _CRITERIA.items():
        value = float(report.criteria[name])
        if not math.isnan(value):
            rows.append([name.replace("_", " "), meaning, f"{value:.3f}", *_extremes(report, rates)])
    return [["criterion", "what it compares", "value", "lowest", "highest"], *rows] if rows else []


def _extremes(report: Report, rates: list[str]) -> list[str]:
    if report.rates is None or not rates:
        return ["", ""]
    size = len(report.rates.count)
    table = torch.cat([getattr(report.rates, rate).reshape(size, -1) for rate in rates], 1)
    low, high = table.nan_to_num(math.inf).min(0), table.nan_to_num(-math.inf).max(0)
    widest, classes = int((high.values - low.values).argmax()), table.shape[1] // len(rates)
    about = f" for class {widest % classes}" if classes > 1 else ""
    ends = [(_attribute(report, int(end.indices[widest]), size), float(end.values[widest])) for end in (low, high)]
    return [f"{name} ({percent(rate)}{about})" for name, rate in ends]


def _attribute(report: Report, index: int, size: int) -> str:
    """Groups that are crossed with the class are compared by what they share, such as "F" of "ill/F" and "well/F"."""
    names = report.group_names[index::size]
    endings = {name.partition("/")[2] for name in names}
    return endings.pop() if len(names) > 1 and len(endings) == 1 and "" not in endings else " with ".join(names)
