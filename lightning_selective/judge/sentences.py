"""A verdict's findings in plain words, and what to do about them."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np

from lightning_selective.judge.findings import CLEAR_GAP, FEW_ROWS, Findings, JudgedGroup
from lightning_selective.text import listing, percent

Status = Literal["ok", "caution", "serious"]

_MOST_GROUPS_TOLD = 5
_TOOLS = (
    "In Python, the tools for this are the callback's repair=True and dro=True (or BalancedHead and GroupDRO), "
    "decision_threshold, report.certify and report.triage. `audit --help` lists the flags that make a rule."
)
# For each status, the next step before any certificate, with a certified threshold, and after a failed certificate.
_NOT_CERTIFIED = "Do not ship it yet: no threshold could be certified. Next, {}."
_NEXT_STEPS = {
    "ok": (
        "Certify a threshold on held-out rows before you ship.{}",
        "Ship the certified threshold, and check it on new rows as they come.",
        "No threshold could be certified. Gather more rows, ask for less, or improve the model.",
    ),
    "caution": (
        "If you accept this gap, certify a threshold before you ship. To close it, {}.",
        "Ship the certified threshold if you accept this gap. To close it, {}.",
        _NOT_CERTIFIED,
    ),
    "serious": (
        "Do not ship it yet. Next, {}.",
        "The certified promise does not cover this. Before you ship, {}.",
        _NOT_CERTIFIED,
    ),
}


class Context(NamedTuple):
    """What a report knows beyond its curves."""

    done: Collection[str] = ()
    """Any of "certified", "failed certificate", "repair", "failed repair", "second opinion", "refit", "dro",
    "triage" and "broken rule"."""
    has_classes: bool = True
    decision_threshold: float = 0.5
    is_own_confidence: bool = True
    look: int = 0
    """Which validation of a training this is, counted from 1. It is 0 outside ``fit``."""
    num_labels: int = 1
    by_class: tuple[np.ndarray, np.ndarray] | None = None
    """With more than two classes, the arguments of `why_useless`."""


def why_useless(by_class: np.ndarray, predicted: np.ndarray | None = None) -> str | None:
    """Say so if the model predicts one class, or its mean accuracy over the classes is within noise of guessing.

    ``by_class`` has each class's wrong and correct rows, and ``predicted`` how often each class is predicted,
    which with two classes follows from it.
    """
    wrong, correct = by_class[by_class.any(1)].T
    rows = wrong + correct
    if len(rows) < 2 or rows.sum() < FEW_ROWS:
        return None
    if len(by_class) == 2:
        predicted = by_class[:, 1] + by_class[::-1, 0]
    if predicted is not None and np.count_nonzero(predicted) == 1:
        only = predicted.argmax()
        others = rows.sum() - by_class[only].sum()
        kind = ("positives", "negatives")[only] if len(by_class) == 2 else "rows of other classes"
        return f"The model predicts only class {only}, so it finds none of the {others:,} {kind}."
    smoothed = (correct + 1) / (rows + 2)
    error = np.sqrt((smoothed * (1 - smoothed) / rows).sum()) / len(rows)
    mean, guessing = (correct / rows).mean(), 1 / len(rows)
    if mean > guessing + min(2.5 * error, 0.1):
        return None
    return (
        f"The model is no better than chance: its mean accuracy over the classes is {percent(mean)}, against "
        f"{percent(guessing)}."
    )


def tell(found: Findings, status: Status, useless: str | None, context: Context) -> list[str]:
    """Say who is served worst, what abstaining does to them, what to do next, and then the other findings."""
    worst, *rest = sorted(found.groups, key=_attention)
    rest = sorted((group for group in rest if group.has_finding), key=lambda group: not group.is_serious)
    who, effect = _who(worst, found), _effect(worst, found)
    details = [_effect(group, found) for group in rest[:_MOST_GROUPS_TOLD]]

    # The reason for the status belongs in the first lines.
    if found.sacrificed_class is not None:
        loss, cause = _sacrifice(found.sacrificed_class, found)
        if worst.is_serious:
            effect += f" {loss}"
            details.insert(0, cause)
        else:
            details[:0] = who, effect
            who, effect = loss, cause
    elif rest and rest[0].is_serious and not worst.is_serious:
        effect += f" {details.pop(0)}"

    has_finding = worst.has_finding or found.sacrificed_class is not None
    also = f" {who}" if has_finding else ""
    if useless:
        who = useless + also
        step = "Do not ship it. If one class is rare, set the decision threshold near its share. Otherwise retrain."
    elif found.backwards:
        who = f"The confidence runs backwards: the rows that it keeps are less accurate than those it drops.{also}"
        step = "If the confidence is an uncertainty, such as an entropy, negate it. Otherwise do not abstain on it."
    else:
        remedy = _remedy(worst, found, context)
        if status == "ok":
            doubt, remedy = _doubt(found.groups)
            who += doubt
        certificate = ("certified" in context.done) + 2 * ("failed certificate" in context.done)
        step = _NEXT_STEPS[status][certificate].format(remedy)
    if "broken rule" in context.done:
        step = "Stop using the saved rule, as its promise is broken. Find what has changed, and make a new one."
    elif "triage" in context.done and not useless:
        step = "Decide by the triage rule and its limits. These figures are of abstaining without it."

    if rest:
        details.append(f"There are also findings for {listing([group.name for group in rest])}.")
    if worst.kept:
        interval = f"{percent(worst.low)} to {percent(worst.high)}"
        details.append(f"The 95% interval for {worst.name} is {interval}, from {worst.kept:,} answered rows.")
    if found.is_weighted:
        details.append("Rates over several groups use the group weights. Counts of rows, and the tests, do not.")
    if context.look:
        details.append(
            f"This is validation {context.look}. Each is another chance of a false finding, so needs more evidence."
        )
    if not context.done:  # otherwise the list would offer a remedy that is in use
        details.append(_TOOLS)
    return [who, effect, step, *details]


def _attention(group: JudgedGroup) -> tuple[int, bool, float]:
    """A group with a finding comes before one that may be low by chance. Of equals, the least accurate is first."""
    reasons = [group.is_behind, group.is_serious, group.has_finding, group.kept >= FEW_ROWS, True]
    return reasons.index(True), not group.kept, group.accuracy


def _who(group: JudgedGroup, found: Findings) -> str:
    name, accuracy = group.name, percent(group.accuracy)
    if not group.kept:
        return f"The model serves {name} worst: it answers none of these {group.rows:,} rows."
    if np.isnan(group.others):
        return f"For {name}, {accuracy} of the answers are right. There is no other group to compare with."
    where = "elsewhere (weighted average)" if found.is_weighted else "for the other rows"
    rates = f"{accuracy} of its answers there are right, against {percent(group.others)} {where}"
    if group.is_behind:
        return f"The model serves {name} worst: {rates}."
    if group.has_finding:
        return f"Abstaining serves {name} worst, though the model is not clearly less accurate for it: {rates}."
    return f"No group is shown to be served worse than the rest. The model is weakest on {name}: {rates}."


def _effect(group: JudgedGroup, found: Findings) -> str:
    if found.coverage == 1:
        return f"The model answers every row, so abstaining changes nothing for {group.name}."
    abstains = _abstains(group.name, group.coverage, found)
    if not group.kept:
        return abstains
    change = f"from {percent(group.before)} to {percent(group.accuracy)}"
    if group.falls:
        return f"Abstaining hurts {group.name}: accuracy there falls {change}. {abstains}"
    if group.is_below_reference:
        change += f" ({percent(group.reference)} if it worked equally well in every group)"
    elif percent(group.before) == percent(group.accuracy):
        return f"Abstaining leaves the accuracy for {group.name} at {percent(group.before)}. {abstains}"
    return f"Abstaining takes the accuracy for {group.name} {change}. {abstains}"


def _abstains(name: str, coverage: float, found: Findings) -> str:
    where = "overall (weighted average)" if found.is_weighted else "of all rows"
    own, overall = percent(1 - coverage, 0), percent(1 - found.coverage, 0)
    return f"The model abstains on {own} of {name}, against {overall} {where}."


def _sacrifice(label: int, found: Findings) -> tuple[str, str]:
    """Say what the class loses, and whether that is because it is wrong more often or because it is not answered."""
    name = ("negatives", "positives")[label]
    name = f"the weighted {name}" if found.is_weighted else f"the {name}"
    before, after, coverage = found.class_rates[label]
    right = percent(coverage and after * coverage)
    loss = f"Abstaining sacrifices {name}: {right} of them get a right answer, against {percent(before)} without it."
    cause = _abstains(name, coverage, found)
    if after < before:
        cause += f" On those that it answers, accuracy falls from {percent(before)} to {percent(after)}."
    return loss, cause


def _doubt(groups: list[JudgedGroup]) -> tuple[str, str]:
    """For an all-clear: the largest gap that a group's 95% interval leaves open, and how to rule out a clear one."""
    gaps = np.nan_to_num([group.others - (group.kept and group.low) for group in groups])
    doubt = advice = ""
    if gaps.max() > 0:
        doubt = f" A group may yet be about {np.ceil(1000 * gaps.max()) / 10:.1f} points less accurate."
    if gaps.max() > CLEAR_GAP:
        advice = f" To rule out a gap, gather more rows of {groups[gaps.argmax()].name}."
    return doubt, advice


def _remedy(group: JudgedGroup, found: Findings, context: Context) -> str:
    """Name what to try next for the worst group, given what was tried already."""
    done = context.done
    if found.sacrificed_class is not None and not group.is_serious:
        triage = "limit both kinds of error with a triage rule"
        if context.decision_threshold == 0.5:
            return f"set the decision threshold near the share of positives, or {triage}"
        return triage
    if not context.has_classes:
        return f"try another confidence, or improve the model on {group.name}"
    retrain = f"gather more training rows of {group.name}" if "dro" in done else "train with group DRO"
    if "second opinion" in done:
        remedy = f"use the refit, which retrains the model's last layer and so changes its answers, or {retrain}"
        # A rule that only abstains answers at most `full accuracy / selective accuracy` of a group.
        if group.right_kept >= 0.95:
            most = f"{percent(group.coverage / group.right_kept)} of {group.name}"
            remedy += f". Abstaining is at its ceiling: at this accuracy it can answer at most {most}"
        return remedy
    if "refit" in done or "failed repair" in done:
        return f"{retrain}, as the repair has not closed the gap"
    if "repair" in done:
        return "look at the results after the repair, as these numbers are from before it"
    return f"repair the model without retraining it, or {retrain}"
