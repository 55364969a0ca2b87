"""What the page opens with: whether to ship, by which rule, with what promise, and at what cost to whom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_selective.certify.certificate import Certificate
from lightning_selective.certify.release import Judgement
from lightning_selective.certify.triage import Triage
from lightning_selective.text import group_name, listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

Claims = Sequence[Certificate | Triage]
"""The rules of one label, certified or not: a saved one, the report's certificate, and triage rules."""


class Decision(NamedTuple):
    headline: str
    status: str
    """For the colour: "ok", "caution" or "serious"."""
    reasons: Sequence[str]


def decision(judgement: Judgement, reports: Mapping[str, Report], claims: Mapping[str, Claims]) -> Decision:
    """Ship only what passed a check, and has no serious finding that a certified rule does not cover."""
    if judgement.outcome == "failed":
        missed = [str(check) for check in judgement.checks if not check.passed]
        return Decision("Do not ship", "serious", missed or judgement.reservations)
    exposed = [label for label, each in reports.items() if each.verdict.serious and not _is_covered(each, claims[label])]
    if exposed:
        which = f" for {len(exposed)} of the {len(reports)} labels: {listing(exposed, 3)}" if any(exposed) else ""
        return Decision("Do not ship", "serious", [f"No certificate covers the serious finding{which}."])
    if not judgement.checks:
        return Decision("Do not ship yet", "caution", ["Nothing is certified, and no limit was checked."])
    if judgement.reservations:
        return Decision("Ship, with reservations", "caution", judgement.reservations)
    return Decision("Ship", "ok", ["Every limit that was set is met."])


def _is_covered(report: Report, claims: Claims) -> bool:
    """Whether the rule that ships makes a promise about those whom the serious finding concerns."""
    claim = _shipping(claims)
    if not isinstance(claim, Certificate):
        return claim is not None  # the finding is about abstaining around one threshold, which triage does not do
    verdict = report.verdict
    if verdict.useless or verdict.backwards or claim.accuracy <= report.rule.chance:
        return False
    if verdict.sacrificed_class is None or report.classes_are_groups or report.task.scheme.is_crossed:
        return True
    return any(promise["true_class"] == verdict.sacrificed_class for promise in claim.promises)


def _shipping(claims: Claims) -> Certificate | Triage | None:
    return next((claim for claim in claims if claim.certified), None)


def terms_of(report: Report, claims: Claims, coverage: float) -> dict[str, str]:
    """The rule of one label, its promise, and its cost on these rows. Without a rule, it answers ``coverage``."""
    if report.held_out is None:
        return {}
    claim, rows = _shipping(claims), report.samples()
    if isinstance(claim, Triage):
        rule = claim.instruction
        promise = claim.message.partition(rule)[0]
        is_reviewed = (rows.score >= claim.cuts[0]) & (rows.score <= claim.cuts[1])
    else:
        threshold = report.threshold_at(coverage)
        promise = "None for new rows, as no rule is certified."
        if claim is not None and claim.threshold is not None:
            threshold = claim.threshold
            promise = f"At least {claim.goal}, on new rows like these, with {100 * (1 - claim.delta):g}% confidence."
        rule = report.rule.instruction(threshold)
        is_reviewed = ~(rows.confidence >= threshold)
    if not is_reviewed.any():
        return {"Rule": rule, "Promise": promise, "Cost": "None of these rows goes to a person."}

    shares = {
        group_name(name): is_reviewed[places].mean()
        for name, places in zip(rows.group_names, rows.of_groups(), strict=True)
        if len(places) >= max(1, report.task.scheme.min_rows)
    }
    which = "the rows" if report.task.group_weights is None else "these rows, unweighted"
    cost = f"A person must decide {percent(is_reviewed.mean())} of {which}"
    if report.has_positives and np.any(rows.target):
        cost += f", and {percent(is_reviewed[rows.target == 1].mean())} of the positives"
    if len(shares) > 1:
        most = max(shares, key=shares.__getitem__)
        cost += f". Most affected is {most}, with {percent(shares[most])}"
    return {"Rule": rule, "Promise": promise, "Cost": f"{cost}."}
