"""The page for a reviewer: the decision, and the evidence behind it."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_selective import __version__
from lightning_selective.certify.release import Judgement
from lightning_selective.certify.triage import Triage
from lightning_selective.display.comparison import MEANINGS, compare
from lightning_selective.display.page import standalone_page
from lightning_selective.display.summarize import listed, summarize_report
from lightning_selective.judge.comparison import Comparison
from lightning_selective.text import group_name, listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

_CRITERIA = {  # what each compares
    "demographic_parity_difference": "how often a class is predicted",
    "demographic_parity_ratio": "the lowest of those rates over the highest; 1 is parity",
    "accuracy_difference": "accuracy",
    "equal_opportunity_difference": "the share of positives found",
    "false_positive_difference": "the share of negatives wrongly flagged",
    "equalized_odds_difference": "the larger of the two above",
    "ppv_difference": "how often a positive prediction is right",
    "npv_difference": "how often a negative prediction is right",
}


def review_page(judgement: Judgement, title: str) -> str:
    """Return the page as HTML. It opens at the report's coverage, or where a threshold was certified."""
    report = judgement.report
    reports = report.by_label
    summary = summarize_report(_at_certificate(report))
    # The page opens on a label that has a rule, and of those on the most urgent.
    first = max(reports, key=lambda label: (bool(reports[label].claim), label == summary["label"]))
    shares = zip(report.group_names, report.task.group_weights or (), strict=False)
    content = {
        "title": title,
        "made": f"Made on {datetime.date.today()} by lightning-selective {__version__}.",
        "coverage": report.coverage,
        "label": first,
        "decision": _decision(judgement),
        "outcome": judgement.outcome,
        "checks": judgement.checks,
        "reservations": judgement.reservations,
        "rules": list(map(_triage, judgement.rules)),
        "searches": [found.lines for found in judgement.searches],
        "weights": listing([f"{name} {percent(share)}" for name, share in shares], 100),
        "details": {label: _details(each, judgement.comparisons.get(label)) for label, each in reports.items()},
        "summary": summary,
    }
    return standalone_page(content)


def _at_certificate(report: Report) -> Report:
    """Add the certified coverage to the curves, so that the page can open on it."""
    if report.labels:
        return replace(report, labels={label: _at_certificate(each) for label, each in report.labels.items()})
    coverage = report.certified_coverage
    if not coverage:
        return report
    others = (each for each in report.task.coverages if each == 1 or abs(each - coverage) > 2e-6)
    grid = tuple(sorted({coverage, *others}, reverse=True))
    changed = replace(report, curves=report.curves_at(grid))
    changed.curves.thresholds[grid.index(coverage)] = report.certified_threshold  # type: ignore[assignment]
    changed.own_verdict = report.verdict  # the page must say what the terminal says
    return changed


def _decision(judgement: Judgement) -> tuple[str, str, Sequence[str]]:
    """Give a headline, a status for its colour, and the reasons.

    Ship only what passed a check, and has no serious finding that a certified rule does not cover.
    """
    if judgement.outcome == "failed":
        return "Do not ship", "serious", judgement.missed or judgement.reservations
    # A threshold's status is judged at that threshold, so its promise has not prevented the finding. A triage rule
    # does not abstain in the way that the status is about.
    reports = judgement.report.by_label
    statuses = {label: each.verdict.status for label, each in reports.items() if not isinstance(each.claim, Triage)}
    exposed = [label for label in statuses if statuses[label] == "serious"]
    if exposed:
        which = f" for {len(exposed)} of the {len(reports)} labels ({listing(exposed, 2)})" if any(exposed) else ""
        return "Do not ship", "serious", [f"The status is serious{which}, and no certificate covers that."]
    if not judgement.checks:
        return "Do not ship yet", "caution", ["Nothing is certified, and no limit was checked."]
    if judgement.reservations:
        return "Ship, with reservations", "caution", judgement.reservations
    reason = "It passed all requested checks."
    if "caution" in statuses.values():
        reason += " Some groups are still served worse than others: read the caution below."
    return "Ship", "ok", [reason]


def _details(report: Report, baseline: Comparison | None) -> dict[str, Any]:
    """All that the page says of one label beyond its curves."""
    terms, repair = _terms(report), compare(report, report.certified_coverage)
    if repair:
        (_, _, *uses), (_, before, *after) = repair["table"][:2]
        for use, accuracy in zip(uses, after, strict=True):
            gain = f"With {MEANINGS[use]}, the lowest group's accuracy goes from {before} to {accuracy}."
            has_cost = any(loss.startswith(f"The {use}") for loss in repair["losses"])
            terms[f"Repair ({use})"] = f"{gain} Some groups or classes lose: see below." if has_cost else gain
    if baseline:
        terms["Baseline"] = baseline.headline()
    return {
        "terms": terms,
        "certificate": report.certificate and report.certificate.message,
        "certified": report.certified_coverage,
        "repair": repair,
        "baseline": baseline and baseline.lines,
        "criteria": [
            [name.replace("_", " "), _CRITERIA[name], f"{value:.3f}"]
            for name, value in report.criteria.items()
            if not value.isnan()
        ],
    }


def _terms(report: Report) -> dict[str, str]:
    """One label's rule, its promise, and its cost on these rows. Without a rule, the report's coverage is answered."""
    if report.held_out is None or not report.curves.outcome_count.any():
        return {}
    rows, claim = report.samples(), report.claim
    errors = ""
    if isinstance(claim, Triage):
        rule = claim.instruction
        promise = claim.message.partition(rule)[0]
        is_reviewed = (rows.score >= claim.cuts[0]) & (rows.score <= claim.cuts[1])
        positives, negatives = rows.score[rows.target == 1], rows.score[rows.target == 0]
        if len(positives) and len(negatives):
            missed, flagged = np.mean(positives < claim.cuts[0]), np.mean(negatives > claim.cuts[1])
            errors = f" It misses {percent(missed)} of the positives, and flags {percent(flagged)} of the negatives."
    else:
        threshold = report.threshold_at(report.coverage)
        promise = "None for new rows, as no rule is certified."
        if claim and claim.threshold is not None:
            threshold = claim.threshold
            promise = f"At least {claim.goal}, on new rows like these, with {100 * (1 - claim.delta):g}% confidence."
        rule = "Answer every row." if threshold == -np.inf else report.rule.instruction(threshold)
        is_reviewed = ~(rows.confidence >= threshold)

    shares = {
        group_name(name): is_reviewed[places].mean()
        for name, places in zip(rows.group_names, rows.of_groups(), strict=True)
        if len(places) >= max(1, report.task.scheme.min_rows)
    }
    which = "the rows" if report.task.group_weights is None else "these rows, unweighted"
    cost = f"A person must decide {percent(is_reviewed.mean())} of {which}"
    if report.has_positives and np.any(rows.target):
        cost += f", and {percent(is_reviewed[rows.target == 1].mean())} of the positives"
    if len(shares) > 1 and is_reviewed.any():
        most = max(shares, key=shares.__getitem__)
        cost += f". Most affected is {most}, with {percent(shares[most])}"
    return {"Rule": rule, "Promise": promise, "Cost": f"{cost}.{errors}"}


def _triage(rule: Triage) -> dict[str, Any]:
    """All that the page's section on a triage rule shows."""
    tradeoff = rule.tradeoff
    return {
        "label": rule.label,
        "message": rule.message,
        "table": rule.table(),
        "limit": rule.limits[tradeoff.varied],
        "limits": tradeoff.limits,
        "shares": listed(tradeoff.shares),
        "axes": tradeoff.axis_labels,
    }
