"""Is a disparity real or noise, and does it matter?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.functional.curves import on_host
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge import sentences
from lightning_selective.judge.findings import find
from lightning_selective.task import MIN_GAP
from lightning_selective.text import listing, printable

ALPHA = 0.05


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
    """Whether it is below by at least ``min_gap``, other than as the price of a larger gain for the worst group."""


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of `verdict`. ``str()`` gives the text."""

    groups: tuple[GroupVerdict, ...]
    lines: tuple[str, ...]
    """The first three say who is hurt, by how much, and what to do."""
    sacrificed_class: int | None = None
    """Of two classes, the one that abstention makes less accurate or mostly leaves unanswered."""
    p_value: float = 1.0
    """The least p-value among the findings that make it `serious`."""
    useless: bool = False
    """Whether the model predicts only one class, or its mean accuracy over the classes is no better than chance."""
    referred: tuple[str, ...] = ()
    """The groups that are abstained on clearly more often than the rest. That alone is not `serious`."""
    backwards: bool = False
    """Whether the surer half of the rows is significantly less accurate than the other half."""

    @property
    def alarm(self) -> bool:
        """Whether any group is significantly below its group-agnostic reference, by however little."""
        return any(group.below_reference for group in self.groups)

    @property
    def serious(self) -> bool:
        """Whether a group's finding is serious, a class is sacrificed, or it is `useless` or `backwards`."""
        if self.useless or self.backwards or self.sacrificed_class is not None:
            return True
        return any(group.serious for group in self.groups)

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))

    def __repr__(self) -> str:
        return f"<Verdict: {printable(self.lines[0])}>"


def verdict(
    curves: SelectiveCurves, group_names: Sequence[str] | None = None, *, alpha: float = ALPHA, min_gap: float = MIN_GAP
) -> Verdict:
    """Judge whether abstention serves any group worse than group-agnostic abstention would, and say why.

    Rows are taken to be independent, unless the curves were made with ``clusters``.

    Args:
        curves: The result to judge.
        group_names: For the text.
        alpha: If confidence is independent of the group given correctness, the chance that any group at any coverage
            is called below its reference is at most this.
        min_gap: A significant gap under this size is called small.

    Examples:
        >>> from lightning_selective.functional import selective_curves
        >>> rows = torch.arange(400)  # group 1 is wrong on half of its rows, and surest when it is wrong
        >>> groups, wrong = rows % 2, (rows % 4 == 1) | (rows % 20 == 0)
        >>> logits = torch.where(wrong, torch.where(groups == 1, 9.0, 0.5), 3.0 - 2 * groups) + rows / 1000
        >>> result = verdict(selective_curves(logits, (~wrong).long(), groups, 2))
        >>> [(group.below_reference, group.trend) for group in result.groups]
        [(False, 'rises'), (True, 'falls')]
    """
    alpha, min_gap = options.check_float("alpha", alpha, "(0, 1)"), options.check_float("min_gap", min_gap, "[0, 1]")
    return judge_curves(on_host(curves), group_names, alpha, min_gap, sentences.advise())


def judge_curves(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None,
    alpha: float,
    min_gap: float,
    advice: sentences.Advice,
    by_class: torch.Tensor | None = None,
    predicted: torch.Tensor | None = None,
) -> Verdict:
    """With more than two classes, ``by_class`` and ``predicted`` are as `sentences.why_useless` takes them."""
    if by_class is None or predicted is None:
        by_class = curves.outcome_count
        predicted = by_class[:, 1] + by_class[:, 0].flip(0)
    names = options.check_group_names(group_names, len(curves.group_count))
    found = find(curves, alpha, min_gap)
    means, stds, skews = (moment.tolist() for moment in histogram_moments(curves.margin_edges, curves.margin_counts))
    rows, p_values = curves.group_count.tolist(), found.p_values.tolist()
    is_below, is_large = (found.p_values <= alpha).tolist(), found.is_large.tolist()
    groups = map(GroupVerdict, names, rows, is_below, p_values, found.trends, means, stds, skews, is_large)
    lines = sentences.tell(curves, names, found, alpha, min_gap, advice)
    if found.backwards_at is not None:
        lines.insert(0, sentences.why_backwards(curves, found.backwards_at))
    useless = sentences.why_useless(by_class.numpy(), predicted.numpy())
    if useless:
        lines.insert(0, f"{useless} What to do: {advice.model}.")
    return Verdict(
        groups=tuple(groups),
        lines=tuple(lines),
        sacrificed_class=found.sacrificed_class,
        p_value=0.0 if useless else found.p_value,
        useless=bool(useless),
        referred=tuple(names[group] for group in found.referred),
        backwards=found.backwards_at is not None,
    )


def over_labels(verdicts: Mapping[str, Verdict], leading: str) -> Verdict:
    """One verdict for several labels: those for which the model is useless, then the lines of the ``leading`` one."""
    serious, backwards, useless = (
        [label for label, each in verdicts.items() if getattr(each, finding)]
        for finding in ("serious", "backwards", "useless")
    )
    lines = []
    if useless and useless != [leading]:
        which = f"{len(useless)} of the {len(verdicts)} labels"
        lines.append(f"The model predicts one class, or is no better than chance, for {which}: {listing(useless, 20)}.")
    if backwards and backwards != [leading]:
        lines.append(f"The confidence runs backwards for {listing(backwards, 20)}: the surer rows are less accurate.")
    tally = f"None of the {len(verdicts)} labels has a serious finding."
    if serious:
        tally = f"{len(serious)} of the {len(verdicts)} labels have a serious finding: {listing(serious, 20)}."
    first, *rest = verdicts[leading].lines
    groups = (replace(group, name=f"{name}: {group.name}") for name, each in verdicts.items() for group in each.groups)
    sacrificed = (each.sacrificed_class for each in verdicts.values() if each.sacrificed_class is not None)
    return Verdict(
        groups=tuple(groups),
        lines=(*lines, f"{leading}: {first}", *rest[:2], tally, *rest[2:]),
        sacrificed_class=next(sacrificed, None),
        p_value=min(each.p_value for each in verdicts.values()),
        useless=bool(useless),
        referred=tuple(f"{name}: {group}" for name, each in verdicts.items() for group in each.referred),
        backwards=bool(backwards),
    )


def is_firm(result: Verdict, look: int, labels: int = 1) -> bool:
    """Whether a serious finding is significant after alpha spending, at the ``look``-th validation, counted from 1.

    Look ``k`` may spend ``1 / (k·(k + 1))`` of the 5%. These shares sum to 1 however long the run is, and need no
    independence between the looks, which rescore the same rows.
    """
    return result.serious and result.p_value <= ALPHA / (labels * look * (look + 1))
