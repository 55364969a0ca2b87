"""Is a disparity real or noise, and does it matter?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, get_args

from lightning_selective import migrations
from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.functional.curves import on_host
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge.findings import FEW_ROWS, find, over_coverages
from lightning_selective.judge.sentences import Context, Status, tell, why_useless
from lightning_selective.task import MIN_GAP
from lightning_selective.text import group_name, listing, percent, printable

ALPHA = 0.05
USUAL_COVERAGE = 0.8
STATUSES = get_args(Status)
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
        lines = [printable(line) for line in self.lines]
        details = [f"  {line}" for line in lines[3:]]
        if details:
            details.insert(0, "Details:")
        return "\n".join([heading, *lines[:3], *details])

    def __repr__(self) -> str:
        return f"<Verdict, {self.status}: {printable(self.lines[0])}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_verdict(state))


def without_results(reason: str) -> tuple[str, ...]:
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
    level = alpha / context.num_labels
    if context.look:
        # These shares sum to 1 however long the run is, and need no independence between the looks.
        level /= context.look * (context.look + 1)
    found = find(judged, list(map(group_name, names)), point, level, min_gap, context.is_own_confidence)
    by_class = curves.outcome_count.numpy()
    useless = why_useless(*context.by_class or [by_class])

    p_values, trends = over_coverages(curves, alpha)
    is_below = [p_value <= alpha for p_value in p_values]
    moments = histogram_moments(curves.margin_edges, curves.margin_counts).tolist()
    rows, is_serious = curves.group_count.tolist(), [group.is_serious for group in found.groups]
    groups = tuple(map(GroupVerdict, names, rows, is_below, p_values, trends, *moments, is_serious))
    if not by_class.any():
        return Verdict(groups, without_results("There are no rows to judge."))

    p_value = 0.0 if useless else found.p_value  # it is under 1 only if something is serious
    status: Status = "caution" if any(group.has_finding for group in found.groups) else "ok"
    if p_value < 1:
        status = "serious"
    return Verdict(
        groups=groups,
        lines=(*tell(found, status, useless, context), *_other_coverages(groups, groups[curves.worst_group])),
        sacrificed_class=found.sacrificed_class,
        p_value=p_value,
        useless=bool(useless),
        referred=tuple(compress(names, (group.is_referred for group in found.groups))),
        backwards=found.backwards,
        status=status,
        coverage=round(requested[point].item(), 6),
    )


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
