"""A verdict's findings in plain words, and what to do about them."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_selective.functional import SelectiveCurves
from lightning_selective.judge.findings import CLEAR_GAP, FEW_ROWS, Findings, class_rates, full_rates
from lightning_selective.text import group_name, listing, percent

_MAX_GROUPS_TOLD = 5
_TRENDS = {
    "falls": "As coverage drops, accuracy falls",
    "mixed": "As coverage drops, accuracy both rises and falls",
    "rises": "As coverage drops, accuracy rises",
    "too few rows": "There are too few rows to rule out a gap",
}

Setting = Literal["callback", "audit", "python"]
"""Where a verdict is read."""

_HOW = {
    "callback": "The tools for this are repair=True, dro=True, decision_threshold, report.certify and report.triage.",
    "python": "The tools for this are BalancedHead, GroupDRO, decision_threshold, report.certify and report.triage.",
    "audit": "Check that the columns are what the flags say. `audit --help` lists the flags that make a rule.",
}


class Context(NamedTuple):
    """What a report knows beyond its curves."""

    setting: Setting = "python"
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


def why_useless(by_class: np.ndarray, predicted: np.ndarray | None) -> str | None:
    """Say so if the model predicts one class, or its mean accuracy over the classes is within noise of guessing.

    ``by_class`` has each class's wrong and correct rows, and ``predicted`` how often each class is predicted.
    """
    wrong, correct = by_class[by_class.any(1)].T
    rows = wrong + correct
    if len(rows) < 2 or rows.sum() < FEW_ROWS:
        return None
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


def tell(
    curves: SelectiveCurves, names: list[str], found: Findings, useless: str | None, context: Context
) -> list[str]:
    """Who is served worst, what abstaining does to them, what to do next, and then the other findings."""
    accuracy, kept = curves.group_accuracy[:, found.point].numpy(), curves.group_kept[:, found.point].numpy()
    # A group with a finding comes before one that may be low by chance. Of equals, the least accurate is first.
    rank = np.select([found.behind, found.serious, found.caution, kept >= FEW_ROWS], [0, 1, 2, 3], 4)
    worst, *rest = np.lexsort([accuracy, rank]).tolist()
    rest = [group for group in rest if found.serious[group] or found.caution[group]]
    rest.sort(key=lambda group: not found.serious[group])

    weighted = "weighted " if curves.is_weighted else ""
    who = _who(curves, names[worst], worst, found, weighted)
    effect = _effect(curves, names[worst], worst, found, weighted)
    details = [_effect(curves, names[group], group, found, weighted) for group in rest[:_MAX_GROUPS_TOLD]]
    if rest:
        details.insert(0, f"There are also findings for {listing([names[group] for group in rest])}.")
    if found.sacrificed_class is not None:
        loss, cause = _sacrifice(curves, found.sacrificed_class, found.point, weighted)
        if found.serious[worst]:
            effect += f" {loss}"
            details.insert(0, cause)
        else:
            details[:0] = who, effect
            who, effect = loss, cause
    elif rest and found.serious[rest[0]] and not found.serious[worst]:
        effect += f" {details.pop(1)}"  # the reason for the status belongs in the first lines

    has_finding = found.sacrificed_class is not None or found.serious.any() or found.caution.any()
    also = f" {who}" if has_finding else ""
    if useless:
        who = useless + also
        step = "Do not ship it. If one class is rare, set the decision threshold near its share. Otherwise retrain."
    elif found.backwards:
        who = f"The confidence runs backwards: the rows that it keeps are less accurate than those it drops.{also}"
        step = "If the confidence is an uncertainty, such as an entropy, negate it. Otherwise do not abstain on it."
    elif has_finding:
        step = _next_step(curves, names[worst], worst, found, context)
    else:
        who, step = _all_clear(curves, names, found, who, context)
    if "broken rule" in context.done:
        step = "Stop using the saved rule, as its promise is broken. Find what has changed, and make a new one."
    elif "triage" in context.done and not useless:
        step = "Decide by the triage rule and its limits. These figures are of abstaining without it."

    if kept[worst]:
        low, high = (
            percent(end[worst, found.point]) for end in (curves.group_accuracy_low, curves.group_accuracy_high)
        )
        details.append(f"The 95% interval for {names[worst]} is {low} to {high}, from {kept[worst]:,} answered rows.")
    if weighted:
        details.append("Rates over several groups use the group weights. Counts of rows, and the tests, do not.")
    if context.look:
        details.append(
            f"This is validation {context.look}. Each is another chance of a false finding, so needs more evidence."
        )
    if not context.done:  # otherwise the list would offer a remedy that is in use
        details.append(_HOW[context.setting])
    return [who, effect, step, *details]


def _who(curves: SelectiveCurves, name: str, group: int, found: Findings, weighted: str) -> str:
    if not curves.group_kept[group, found.point]:
        return f"The model serves {name} worst: it answers none of these {curves.group_count[group]:,} rows."
    accuracy, others = curves.group_accuracy[group, found.point].item(), found.others[group]
    if np.isnan(others):
        return f"For {name}, {percent(accuracy)} of the answers are right. There is no other group to compare with."
    where = "elsewhere (weighted average)" if weighted else "for the other rows"
    rates = f"{percent(accuracy)} of its answers there are right, against {percent(others)} {where}"
    if found.behind[group]:
        return f"The model serves {name} worst: {rates}."
    if found.caution[group] or found.falls[group]:
        return f"Abstaining serves {name} worst, though the model is not clearly less accurate for it: {rates}."
    return f"No group is shown to be served worse than the rest. The model is weakest on {name}: {rates}."


def _effect(curves: SelectiveCurves, name: str, group: int, found: Findings, weighted: str) -> str:
    point = found.point
    if curves.coverage[point] == 1:
        return f"The model answers every row, so abstaining changes nothing for {name}."
    unanswered = percent(1 - curves.group_coverage[group, point], 0)
    overall = percent(1 - curves.coverage[point], 0)
    where = "overall (weighted average)" if weighted else "of all rows"
    text = f"The model abstains on {unanswered} of {name}, against {overall} {where}."
    if not curves.group_kept[group, point]:
        return text
    before = curves.group_count_correct[group] / curves.group_count[group]
    change = f"from {percent(before)} to {percent(curves.group_accuracy[group, point])}"
    if found.falls[group]:
        return f"Abstaining hurts {name}: accuracy there falls {change}. {text}"
    verb = "takes"
    if percent(before) == percent(curves.group_accuracy[group, point]):
        verb, change = "leaves", f"at {percent(before)}"
    if found.below_reference[group]:
        change += f" ({percent(curves.agnostic_accuracy[group, point])} if it worked equally well in every group)"
    return f"Abstaining {verb} the accuracy for {name} {change}. {text}"


def _sacrifice(curves: SelectiveCurves, label: int, point: int, weighted: str) -> tuple[str, str]:
    """What the class loses, and whether that is because it is wrong more often or because it is not answered."""
    kind, before = f"the {weighted}{('negatives', 'positives')[label]}", full_rates(curves)[label]
    after, answered = (rates[label] for rates in class_rates(curves, point))
    right = percent(np.nan_to_num(after) * answered)
    loss = f"Abstaining sacrifices {kind}: {right} of them get a right answer, against {percent(before)} without it."
    overall = percent(1 - curves.coverage[point], 0)
    cause = f"The model abstains on {percent(1 - answered, 0)} of {kind}, against {overall} of all rows."
    if after < before:
        cause += f" On those that it answers, accuracy falls from {percent(before)} to {percent(after)}."
    return loss, cause


def _all_clear(
    curves: SelectiveCurves, names: list[str], found: Findings, who: str, context: Context
) -> tuple[str, str]:
    """The first line, with the largest gap that a group's 95% interval leaves open, and the next step."""
    lowest = curves.group_accuracy_low[:, found.point].nan_to_num(0.0).numpy()
    hidden = np.nan_to_num(found.others - lowest)
    if hidden.max() > 0:
        gap = int(np.ceil(100 * hidden.max()))
        unit = "point" if gap == 1 else "points"
        who += f" A group may yet be about {gap} {unit} less accurate."
    if "certified" in context.done:
        return who, "Ship the certified threshold, and check it on new rows as they come."
    if "failed certificate" in context.done:
        return who, "No threshold could be certified. Gather more rows, ask for less, or improve the model."
    if hidden.max() > CLEAR_GAP:
        return (
            who,
            f"Gather more rows of {names[hidden.argmax()]} to rule that out, or certify a threshold before you ship.",
        )
    return who, "Certify a threshold on held-out rows before you ship."


def _next_step(curves: SelectiveCurves, name: str, group: int, found: Findings, context: Context) -> str:
    done = context.done
    retrain = f"gather more training rows of {name}" if "dro" in done else "train with group DRO"
    ceiling = ""
    if found.sacrificed_class is not None and not found.serious[group]:
        remedy = "limit both kinds of error with a triage rule"
        if context.decision_threshold == 0.5:
            remedy = f"set the decision threshold near the share of positives, or {remedy}"
    elif not context.has_classes:
        remedy = f"try another confidence, or improve the model on {name}"
    elif "second opinion" in done:
        remedy = f"use the refit (last-layer retraining), or {retrain}"
        # A rule that only abstains answers at most `full accuracy / selective accuracy` of a group. What it answers
        # is that ceiling times the share of the right answers that it keeps.
        kept_right = curves.group_tpr[group, found.point]
        if kept_right >= 0.95:
            most = percent(curves.group_coverage[group, found.point] / kept_right)
            ceiling = f"Abstaining is at its ceiling: at this accuracy it can answer at most {most} of {name}. "
    elif "refit" in done or "failed repair" in done:
        remedy = f"{retrain}, as the repair has not closed the gap"
    elif "repair" in done:
        remedy = "look at the results after the repair, as these numbers are from before it"
    else:
        remedy = f"repair the model without retraining it, or {retrain}"

    is_serious = found.sacrificed_class is not None or found.serious.any()
    if "certified" in done and is_serious:
        opening = "The certified promise does not cover this. Before you ship,"
    elif "certified" in done:
        opening = "Ship the certified threshold if you accept this gap. To close it,"
    elif "failed certificate" in done:
        opening = "Do not ship it yet: no threshold could be certified. Next,"
    elif is_serious:
        opening = "Do not ship it yet. Next,"
    else:
        opening = "If you accept this gap, certify a threshold before you ship. To close it,"
    return f"{ceiling}{opening} {remedy}."


def other_coverages(groups: Sequence[Any], worst: int) -> list[str]:
    """The details that do not bear on the status, from each `GroupVerdict`."""
    below = [group_name(group.name) for group in groups if group.below_reference]
    reference = "below its group-agnostic reference, its accuracy if abstaining worked equally well in every group"
    lines = [f"Significantly {reference}, at some coverage: {listing(below) or 'no group'}."]
    for trend, opening in _TRENDS.items():
        names = [group_name(group.name) for group in groups if group.trend == trend]
        if names:
            lines.append(f"{opening} for {listing(names)}.")
    group = groups[worst]
    if group.rows >= FEW_ROWS and group.margin_std > 0:
        shape = f"mean {group.margin_mean:.2g}, spread {group.margin_std:.2g} and skew {group.margin_skew:.1f}"
        lines.append(f"The margins (confidences, negated where wrong) of {group_name(group.name)} have {shape}.")
    return lines
