"""Whether new labelled rows break the promises of a shipped rule. docs/shipping.md has the method."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightning_selective.certify.calibration import CalibrationSet, subject_of
from lightning_selective.certify.thresholds import lower_bound
from lightning_selective.text import listing, percent, printable

LOSSES = {
    "error": "of the answered rows are wrong",
    "missed": "of the positives are cleared (missed)",
    "false_alarms": "of the negatives are flagged (false alarms)",
    "review": "of all rows go to review",
}


class RuleCheck(NamedTuple):
    """The outcome of `Report.check`. It prints as sentences."""

    broken: tuple[str, ...]
    """A sentence for each promise that the rows break by more than chance explains."""
    not_broken: tuple[str, ...]
    """The same for the other promises that were tested. That is no new certificate."""
    unchecked: tuple[str, ...]
    """A sentence for each promise that has no new rows, and one for the groups that have no promise."""

    def __str__(self) -> str:
        tested = len(self.broken + self.not_broken)
        headline = f"Promises that these rows break: {len(self.broken)} of {tested} tested."
        return "\n".join(map(printable, [headline, *self.broken, *self.not_broken, *self.unchecked]))


def check(claim: Any, rows: CalibrationSet) -> RuleCheck:
    """Test each promise of a certificate or a triage rule, with an equal share of its ``delta``."""
    _require_checkable(claim, rows)
    if claim.rule.cuts:
        is_cleared, is_flagged = rows.score < claim.rule.cuts[0], rows.score > claim.rule.cuts[1]
        losses = {"missed": is_cleared, "false_alarms": is_flagged, "review": ~(is_cleared | is_flagged)}
    else:
        losses = {"error": ~rows.is_correct, "review": rows.confidence < claim.rule.threshold}

    broken, not_broken, unchecked = [], [], []
    for promise, places in zip(claim.promises, rows.of_promises(claim.promises), strict=True):
        loss, limit, whom = promise["loss"], promise["limit"], subject_of(promise)
        strata, weights = [places], None
        # A limit on review may hold in a mix of groups. Each then has a bound of its own, and they are summed.
        mix = promise["weights"] or rows.promise(loss, limit)["weights"]
        if mix:
            strata = rows.of_promises([promise | {"group": name} for name in mix if mix[name]])
            weights = list(filter(None, mix.values()))
        threshold = claim.rule.threshold if loss == "error" else -np.inf
        # With the loss in the place of correctness, an accuracy is its rate.
        sizes, rates, effective = rows._replace(is_correct=losses[loss]).tally(strata, threshold)
        if not sizes.all():
            unchecked.append(f"Not checked: in {whom}, there are no rows to show what share {LOSSES[loss]}.")
            continue
        bounds = lower_bound(rates, effective, claim.delta / len(claim.promises) / len(strata))
        rate, bound = np.average([rates, bounds], 1, weights)
        found = (
            f"in {whom}, {percent(rate)} {LOSSES[loss]} (of {sizes.sum():,.0f}). The promise is at most "
            f"{100 * limit:.10g}%."
        )
        if bound > limit:
            broken.append(f"Broken: {found}")
        else:
            not_broken.append(f"Not shown to be broken: {found}")

    if not broken + not_broken:
        raise ValueError(f"No promise can be checked. Give the groups that were certified, by name. {unchecked[0]}")
    unknown = set(rows.group_names) - {promise["group"] for promise in claim.promises}
    if unknown:
        unchecked.append(f"Not checked: the rule promises nothing for {listing(sorted(unknown), 20)}.")
    return RuleCheck(tuple(broken), tuple(not_broken), tuple(unchecked))


def _require_checkable(claim: Any, rows: CalibrationSet) -> None:
    if not claim.promises:
        raise ValueError(
            "This rule records no promises, so it cannot be checked: it was not certified, or version 0.3 or earlier "
            "made it. An older rule still ships. Certify again to get one that can be checked."
        )
    if rows.label != claim.label or not replace(claim.rule, column=rows.rule.column).reads_like(rows.rule):
        raise ValueError(
            "These rows were not read as the certified ones were. Evaluate them with the same options, and for a "
            "repair's rule use `report.second_opinion` or `report.refit`, with the same head. "
            f"Certified: label {claim.label!r}, {claim.rule}. These rows: label {rows.label!r}, {rows.rule}."
        )
    if claim.is_clustered and rows.cluster is None:
        raise ValueError("The rule was certified with clusters, so its check needs them: give `clusters` (--cluster).")
    if rows.refusal:
        raise ValueError(f"Rows that may not certify a rule may not check one. {rows.refusal}")
