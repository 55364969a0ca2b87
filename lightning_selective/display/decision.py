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


class Decision(NamedTuple):
    headline: str
    status: str
    """For the colour: "ok", "caution" or "serious"."""
    reasons: Sequence[str]


def decision(
    judgement: Judgement, reports: Mapping[str, Report], claims: Mapping[str, Certificate | Triage | None]
) -> Decision:
    """Ship only what passed a check, and has no serious finding that a certified rule does not cover."""
    if judgement.outcome == "failed":
        missed = [str(check) for check in judgement.checks if not check.passed]
        return Decision("Do not ship", "serious", missed or judgement.reservations)
    # A threshold's status is judged at that threshold, so its promise has not prevented the finding. A triage rule
    # does not abstain in the way that the status is about.
    judged = {label: each for label, each in reports.items() if not isinstance(claims[label], Triage)}
    exposed = [label for label, each in judged.items() if each.verdict.serious]
    if exposed:
        which = f" for {len(exposed)} of the {len(reports)} labels ({listing(exposed, 2)})" if any(exposed) else ""
        return Decision("Do not ship", "serious", [f"The status is serious{which}, and no certificate covers that."])
    if not judgement.checks:
        return Decision("Do not ship yet", "caution", ["Nothing is certified, and no limit was checked."])
    if judgement.reservations:
        return Decision("Ship, with reservations", "caution", judgement.reservations)
    reason = "It passed all requested checks."
    if any(each.verdict.status == "caution" for each in judged.values()):
        reason += " Some groups are still served worse than others: read the caution below."
    return Decision("Ship", "ok", [reason])


def terms_of(report: Report, claim: Certificate | Triage | None, coverage: float) -> dict[str, str]:
    """The rule of one label, its promise, and its cost on these rows. Without a rule, it answers ``coverage``."""
    if report.held_out is None:
        return {}
    rows = report.samples()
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
        threshold = report.threshold_at(coverage)
        promise = "None for new rows, as no rule is certified."
        if claim is not None and claim.threshold is not None:
            threshold = claim.threshold
            promise = f"At least {claim.goal}, on new rows like these, with {100 * (1 - claim.delta):g}% confidence."
        rule = report.rule.instruction(threshold)
        is_reviewed = ~(rows.confidence >= threshold)
    if not is_reviewed.any():
        return {"Rule": rule, "Promise": promise, "Cost": f"None of these rows goes to a person.{errors}"}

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
    return {"Rule": rule, "Promise": promise, "Cost": f"{cost}.{errors}"}
