"""Is a disparity real or noise, and does it matter?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.functional.curves import on_host
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge import sentences
from lightning_selective.judge.advice import Advice, advise
from lightning_selective.judge.findings import find
from lightning_selective.text import listing, printable

ALPHA, MIN_GAP = 0.05, 0.02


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
    return judge_curves(on_host(curves), group_names, alpha, min_gap, advise())


def judge_curves(
    curves: SelectiveCurves,
    group_names: Sequence[str] | None,
    alpha: float,
    min_gap: float,
    advice: Advice,
    by_class: torch.Tensor | None = None,
    predicted: torch.Tensor | None = None,
) -> Verdict:
    """With more than two classes, ``by_class`` and ``predicted`` are as `sentences.why_useless` takes them."""
    if by_class is None or predicted is None:
        by_class = curves.outcome_count
        predicted = by_class[:, 1] + by_class[:, 0].flip(0)
    names = options.check_group_names(group_names, len(curves.group_count))
    found = find(curves, alpha, min_gap)
    moments = torch.stack(histogram_moments(curves.margin_edges, curves.margin_counts), 1).tolist()
    columns = (curves.group_count.tolist(), found.p_values.tolist(), found.trends, moments, found.is_large.tolist())
    groups = tuple(
        GroupVerdict(
            name=name,
            rows=rows,
            below_reference=p_value <= alpha,
            p_value=p_value,
            trend=trend,
            margin_mean=mean,
            margin_std=std,
            margin_skew=skew,
            serious=is_large,
        )
        for name, rows, p_value, trend, (mean, std, skew), is_large in zip(names, *columns, strict=True)
    )
    p_values = [group.p_value for group in groups if group.serious]
    if found.sacrifice:
        p_values.append(found.sacrifice.p_value)
    lines = sentences.tell(curves, names, found, alpha, min_gap, advice)
    if found.reversal:
        p_values.append(found.reversal.p_value)
        lines.insert(0, sentences.why_backwards(curves, found.reversal.point))
    if useless := sentences.why_useless(by_class.numpy(), predicted.numpy()):
        lines.insert(0, f"{useless} What to do: {advice.model}.")
    return Verdict(
        groups=groups,
        lines=tuple(lines),
        sacrificed_class=found.sacrifice.label if found.sacrifice else None,
        p_value=0.0 if useless else min(p_values, default=1.0),
        useless=useless is not None,
        referred=tuple(names[group] for group in found.referred),
        backwards=found.reversal is not None,
    )


def over_labels(verdicts: Mapping[str, Verdict], leading: str) -> Verdict:
    """One verdict for several labels: those for which the model is useless, then the lines of the ``leading`` one."""
    first, *rest = verdicts[leading].lines
    serious = [name for name, each in verdicts.items() if each.serious]
    tally = f"None of the {len(verdicts)} labels has a serious finding."
    if serious:
        tally = f"{len(serious)} of the {len(verdicts)} labels have a serious finding: {listing(serious, 20)}."
    lines = [f"{leading}: {first}", *rest[:2], tally, *rest[2:]]
    backwards = [name for name, each in verdicts.items() if each.backwards]
    if backwards and backwards != [leading]:
        lines.insert(
            0, f"The confidence runs backwards for {listing(backwards, 20)}: the surer rows are less accurate."
        )
    useless = [name for name, each in verdicts.items() if each.useless]
    if useless and useless != [leading]:
        which = f"{len(useless)} of the {len(verdicts)} labels"
        lines.insert(
            0, f"The model predicts one class, or is no better than chance, for {which}: {listing(useless, 20)}."
        )
    groups = (replace(group, name=f"{name}: {group.name}") for name, each in verdicts.items() for group in each.groups)
    sacrificed = [each.sacrificed_class for each in verdicts.values() if each.sacrificed_class is not None]
    return Verdict(
        groups=tuple(groups),
        lines=tuple(lines),
        sacrificed_class=sacrificed[0] if sacrificed else None,
        p_value=min(each.p_value for each in verdicts.values()),
        useless=bool(useless),
        referred=tuple(f"{name}: {group}" for name, each in verdicts.items() for group in each.referred),
        backwards=bool(backwards),
    )


def is_firm(result: Verdict, look: int, labels: int = 1) -> bool:
    """Whether a serious finding holds although this is the ``look``-th validation of a run, counted from 1.

    Look ``k`` may spend ``1 / (k·(k + 1))`` of the 5%. These shares sum to 1 however long the run is, and need no
    independence between the looks, which rescore the same rows.
    """
    return result.serious and result.p_value <= ALPHA / (labels * look * (look + 1))
