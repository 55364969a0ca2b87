"""Whether new labelled rows break the promises of a shipped rule. docs/shipping.md has the method."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.text import group_name, listing, percent, printable

_LOSSES = {
    "error": "of the answered rows are wrong",
    "missed": "of the positives are missed",
    "false_alarms": "of the negatives are flagged",
    "review": "of the rows go to review",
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
        headline = f"These rows break {len(self.broken)} of the {tested} promise(s) tested."
        return "\n".join(map(printable, [headline, *self.broken, *self.not_broken, *self.unchecked]))


def check(claim: Any, rows: CalibrationSet) -> RuleCheck:
    """Test each promise of a certificate or a triage rule, with an equal share of its ``delta``."""
    _require_checkable(claim, rows)
    # For each loss: the rows that it is a mean over, and those that incur it.
    if claim.rule.cuts:
        is_cleared, is_flagged = rows.score < claim.rule.cuts[0], rows.score > claim.rule.cuts[1]
        is_answered = is_cleared | is_flagged
        losses: dict = {"missed": (True, is_cleared), "false_alarms": (True, is_flagged)}
    else:
        is_answered = rows.confidence >= claim.rule.threshold
        losses = {"error": (is_answered, ~rows.is_correct)}
    losses["review"] = (True, ~is_answered)
    members: dict = {None: np.arange(rows.size), **dict(zip(rows.group_names, rows.of_groups(), strict=True))}

    broken, not_broken, unchecked = [], [], []
    for promise in claim.promises:
        loss, limit, group, true_class = promise["loss"], promise["limit"], promise["group"], promise["true_class"]
        is_counted, is_loss = losses[loss]
        is_counted = is_counted & np.where(true_class is None, True, rows.target == true_class)
        whom = group_name(group or ("all groups" if true_class is None else f"class {true_class}"))
        # A limit on review may hold in a mix of groups. Each then has a bound of its own, and they are summed.
        mix = promise["weights"] or rows.promise(loss, limit)["weights"] or {group: 1}
        weights = {name: weight for name, weight in mix.items() if weight}
        strata = [members.get(name, np.arange(0)) for name in weights]
        strata = [places[is_counted[places]] for places in strata]
        if not all(map(len, strata)):
            unchecked.append(f"Not checked: in {whom}, there are no rows to show what share {_LOSSES[loss]}.")
            continue
        rates = np.array([is_loss[places].mean() for places in strata])
        sizes = np.array([rows.effective_sizes(places)[-1] for places in strata])
        # Clopper–Pearson's lower bound is above the limit just when the exact binomial test rejects it.
        bounds = betaincinv(rates * sizes, (1 - rates) * sizes + 1, claim.delta / len(claim.promises) / len(strata))
        rate, bound = np.average([rates, np.nan_to_num(bounds)], 1, list(weights.values()))
        found = (
            f"in {whom}, {percent(rate)} {_LOSSES[loss]} (of {sum(map(len, strata)):,}). The promise is at most "
            f"{100 * limit:.10g}%."
        )
        if bound > limit:
            broken.append(f"Broken: {found}")
        else:
            not_broken.append(f"Not shown to be broken: {found}")

    if not broken + not_broken:
        raise ValueError(f"No promise can be checked. Give the groups that were certified, by name. {unchecked[0]}")
    unknown = members.keys() - {None, *(promise["group"] for promise in claim.promises)}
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
