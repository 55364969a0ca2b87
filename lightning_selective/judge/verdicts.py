"""The verdict: one status for the findings, with their account in plain words and what to do next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from lightning_selective import migrations
from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.functional.curves import on_host
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge.findings import (
    CLEAR_GAP,
    FEW_ROWS,
    Findings,
    JudgedGroup,
    find,
    over_coverages,
    why_useless,
)
from lightning_selective.task import MIN_GAP
from lightning_selective.text import group_name, listing, percent, printable

Status = Literal["ok", "caution", "serious"]
ALPHA = 0.05
USUAL_COVERAGE = 0.8
STATUSES = get_args(Status)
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
_TRENDS = {
    "falls": "As coverage drops, accuracy falls",
    "mixed": "As coverage drops, accuracy both rises and falls",
    "rises": "As coverage drops, accuracy rises",
    "too few rows": "There are too few rows to rule out a gap",
}


@dataclass(frozen=True)
class GroupVerdict:
    """What the verdict found for one group."""

    name: str
    rows: int
    below_reference: bool
    """Whether the group is significantly below its group-agnostic reference at some coverage."""
    p_value: float
    """Of that claim, corrected for all the groups and coverages tested."""
    trend: str
    """As coverage drops, accuracy "rises", "falls", is "mixed", shows "no clear change", or has "too few rows"."""
    margin_mean: float
    margin_std: float
    margin_skew: float
    serious: bool = False
    """Whether abstention lowers its accuracy, or it is 20 points below the other rows, at the verdict's coverage."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of `verdict`. ``str()`` gives the text."""

    groups: tuple[GroupVerdict, ...]
    lines: tuple[str, ...]
    """The first three say who is served worst, what abstaining does to them, and what to do. The rest are details."""
    sacrificed_class: int | None = None
    """Of two classes, the one that abstention makes less accurate or mostly leaves unanswered."""
    p_value: float = 1.0
    """The least p-value among the findings that make it `serious`."""
    useless: bool = False
    """Whether the model predicts only one class, or its mean accuracy over the classes is no better than chance."""
    referred: tuple[str, ...] = ()
    """The groups that are abstained on clearly more often than the rest. That alone is not `serious`."""
    backwards: bool = False
    """Whether the user's confidence keeps rows that are less accurate than those that it drops."""
    status: Status = "caution"
    """One of "ok", "caution" and "serious". Without results it is "caution"."""
    coverage: float = USUAL_COVERAGE
    """The coverage at which the status is judged."""

    @property
    def alarm(self) -> bool:
        """Whether any group is significantly below its group-agnostic reference, at any coverage, by however little."""
        return any(group.below_reference for group in self.groups)

    @property
    def serious(self) -> bool:
        """Whether the status is "serious"."""
        return self.status == "serious"

    def __str__(self) -> str:
        heading = f"Status: {self.status}, when the model answers {percent(self.coverage, 0)} of the rows."
        details = [f"  {line}" for line in self.lines[3:]]
        if details:
            details.insert(0, "Details:")
        return "\n".join(map(printable, [heading, *self.lines[:3], *details]))

    def __repr__(self) -> str:
        return f"<Verdict, {self.status}: {printable(self.lines[0])}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_verdict(state))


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


def without_results(reason: str) -> tuple[str, ...]:
    """Return the three lines of a verdict that has nothing to judge."""
    return reason, "Nothing is known about what abstaining does.", "Fix that, and evaluate again."


def verdict(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None = None,
    *,
    coverage: float = USUAL_COVERAGE,
    alpha: float = ALPHA,
    min_gap: float = MIN_GAP,
) -> Verdict:
    """Give the curves one status at one coverage, and say who is served worst, why, and what to do.

    Rows are taken to be independent, unless the curves were made with ``clusters``.

    Args:
        curves: The result to judge.
        group_names: For the text.
        coverage: Where to judge. The curves' nearest point is used.
        alpha: The chance allowed of a false finding in the status, and separately of a false `Verdict.alarm`.
        min_gap: The least loss of accuracy through abstention that counts as a finding.

    Examples:
        >>> import torch
        >>> from lightning_selective.functional import selective_curves
        >>> rows = torch.arange(400)  # group 1 is wrong on half of its rows, and surest when it is wrong
        >>> groups, wrong = rows % 2, (rows % 4 == 1) | (rows % 20 == 0)
        >>> logits = torch.where(wrong, torch.where(groups == 1, 9.0, 0.5), 3.0 - 2 * groups) + rows / 1000
        >>> result = verdict(selective_curves(logits, (~wrong).long(), groups, 2))
        >>> [(group.below_reference, group.trend) for group in result.groups]
        [(False, 'rises'), (True, 'falls')]
    """
    alpha, min_gap = options.check_float("alpha", alpha, "(0, 1)"), options.check_float("min_gap", min_gap, "[0, 1]")
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    curves = on_host(curves)
    return judge_curves(curves, curves, group_names, coverage, alpha, min_gap, Context())


def judge_curves(
    curves: SelectiveCurves,
    judged: SelectiveCurves,
    group_names: Sequence[str] | None,
    coverage: float,
    alpha: float,
    min_gap: float,
    context: Context,
) -> Verdict:
    """The status is of ``judged``, at its point nearest to ``coverage``. ``curves`` gives the details."""
    names = options.check_group_names(group_names, len(curves.group_count))
    # Full coverage is chosen only if it is asked for, or is all there is.
    requested = judged.requested_coverage
    point = int(((requested - coverage).abs() + (requested == 1) * (coverage < 1)).argmin())
    level = level_of_one_look = alpha / context.num_labels
    if context.look:
        # These shares sum to 1 however long the run is, and need no independence between the looks.
        level /= context.look * (context.look + 1)
    find_at = partial(find, judged, list(map(group_name, names)), point, min_gap, context.is_own_confidence)
    found = told = find_at(level)
    by_class = curves.outcome_count.numpy()
    useless = why_useless(*context.by_class or [by_class])

    p_values, trends = over_coverages(curves, alpha)
    is_below = [p_value <= alpha for p_value in p_values]
    moments = histogram_moments(curves.margin_edges, curves.margin_counts).tolist()
    rows, is_serious = curves.group_count.tolist(), [group.is_serious for group in found.groups]
    groups = tuple(map(GroupVerdict, names, rows, is_below, p_values, trends, *moments, is_serious))
    if not by_class.any():
        return Verdict(groups, without_results("There are no rows to judge."))

    p_value = 0.0 if useless else found.p_value
    status: Status = "caution" if any(group.has_finding for group in found.groups) else "ok"
    if p_value <= level:
        status = "serious"
    elif p_value <= level_of_one_look:  # many looks make it doubtful, which is no reason for an all-clear
        status, told = "caution", find_at(level_of_one_look)
    lines = _tell(told, status, useless, context, is_doubtful=told is not found)
    return Verdict(
        groups=groups,
        lines=(*lines, *_other_coverages(groups, groups[curves.worst_group])),
        sacrificed_class=found.sacrificed_class,
        p_value=p_value if p_value <= level else 1.0,
        useless=bool(useless),
        referred=tuple(compress(names, (group.is_referred for group in found.groups))),
        backwards=found.backwards,
        status=status,
        coverage=round(requested[point].item(), 6),
    )


def over_labels(verdicts: Mapping[str, Verdict], leading: str) -> Verdict:
    """One verdict for several labels, with the status and the lines of the ``leading`` one, whose status is worst."""
    tallies = []
    for status in reversed(STATUSES):
        labels = [label for label, each in verdicts.items() if each.status == status]
        if labels:
            tallies.append(f"Status {status}, for {len(labels)} of {len(verdicts)} labels: {listing(labels, 20)}.")
    useless = [label for label, each in verdicts.items() if each.useless]
    if useless:
        tallies.append(f"The model predicts one class, or is no better than chance, for {listing(useless, 20)}.")
    who, effect, step, *details = verdicts[leading].lines
    groups = (replace(group, name=f"{name}: {group.name}") for name, each in verdicts.items() for group in each.groups)
    sacrificed = (each.sacrificed_class for each in verdicts.values() if each.sacrificed_class is not None)
    return replace(
        verdicts[leading],
        groups=tuple(groups),
        lines=(f"{leading}: {who}", effect, step, *tallies, *details),
        sacrificed_class=next(sacrificed, None),
        p_value=min(each.p_value for each in verdicts.values()),
        useless=bool(useless),
        referred=tuple(f"{name}: {group}" for name, each in verdicts.items() for group in each.referred),
        backwards=any(each.backwards for each in verdicts.values()),
    )


# The verdict in words


def _tell(found: Findings, status: Status, useless: str | None, context: Context, is_doubtful: bool) -> list[str]:
    """Say who is served worst, what abstaining does to them, what to do next, and then the other findings."""
    worst, *rest = sorted(found.groups, key=_attention)
    rest = sorted((group for group in rest if group.has_finding), key=lambda group: not group.is_serious)
    who, effect = _who(worst, found), _effect(worst, found)
    details = [_effect(group, found) for group in rest[:_MOST_GROUPS_TOLD]]

    # The reason for the status belongs in the first lines, and so does every group with a serious finding.
    also_serious = [group.name for group in rest if group.is_serious]
    if also_serious:
        who += f" There is a serious problem for {listing(also_serious, 3)} too."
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

    also = f" {who}" if worst.has_finding or found.sacrificed_class is not None else ""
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
    if is_doubtful:
        step = "Do not ship it yet: one validation alone would call this serious. Test on other rows to settle it."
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
    is_unanswered = group.is_referred and not group.kept
    reasons = [group.is_behind, group.is_serious, is_unanswered, group.has_finding, group.kept >= FEW_ROWS, True]
    return reasons.index(True), not group.kept, group.accuracy


def _who(group: JudgedGroup, found: Findings) -> str:
    """Say that this group is served worst, as firmly as the tests allow."""
    if not group.kept:
        return f"The model's worst served group is {group.name}: it answers none of these {group.rows:,} rows."
    if np.isnan(group.others):
        return f"For {group.name}, {percent(group.accuracy)} of the answers are right. There are no others to compare."
    own, others = percent(group.accuracy), percent(group.others)
    rates = f"{own} of its answers there are right, against {others} for the other rows"
    if found.is_weighted:
        rates += " (weighted by the group sizes you gave)"
    if group.is_behind:
        return f"The model's worst served group is {group.name}: {rates}."
    if group.has_finding:
        return f"Abstaining serves {group.name} worst, though the model is not clearly less accurate for it: {rates}."
    return f"No group is shown to be served worse than the rest. The model's weakest group is {group.name}: {rates}."


def _effect(group: JudgedGroup, found: Findings) -> str:
    """Say what abstaining does to a group's accuracy and coverage."""
    if found.coverage == 1:
        return f"The model answers every row, so abstaining changes nothing for {group.name}."
    abstains = _abstains(group.name, group.coverage, found)
    if not group.kept:
        return abstains
    change = f"from {percent(group.before)} to {percent(group.accuracy)}"
    if group.falls:
        return f"Abstaining hurts {group.name}: accuracy there falls {change}. {abstains}"
    if group.is_below_reference:
        change += f". It would reach {percent(group.reference)} if abstaining worked equally well in every group"
    elif percent(group.before) == percent(group.accuracy):
        return f"Abstaining leaves the accuracy for {group.name} at {percent(group.before)}. {abstains}"
    return f"Abstaining takes the accuracy for {group.name} {change}. {abstains}"


def _abstains(name: str, coverage: float, found: Findings) -> str:
    where = "of all rows (weighted)" if found.is_weighted else "of all rows"
    overall = f"{percent(1 - found.coverage, 0)} {where}"
    return f"The model abstains on {percent(1 - coverage, 0)} of {name}, against {overall}."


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
        doubt = f" These rows could hide a gap between groups of about {np.ceil(1000 * gaps.max()) / 10:.1f} points."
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


def _other_coverages(groups: Sequence[GroupVerdict], worst: GroupVerdict) -> list[str]:
    """Give the details that do not bear on the status."""
    below = [group_name(group.name) for group in groups if group.below_reference]
    lines = [
        "Significantly below its group-agnostic reference, its accuracy if abstaining worked equally well in every "
        f"group, at some coverage: {listing(below) or 'no group'}."
    ]
    for trend, opening in _TRENDS.items():
        names = [group_name(group.name) for group in groups if group.trend == trend]
        if names:
            lines.append(f"{opening} for {listing(names)}.")
    if worst.rows >= FEW_ROWS and worst.margin_std > 0:
        shape = f"mean {worst.margin_mean:.2g}, spread {worst.margin_std:.2g} and skew {worst.margin_skew:.1f}"
        lines.append(f"The margins (confidences, negated where wrong) of {group_name(worst.name)} have {shape}.")
    return lines
