"""A verdict's findings in plain words."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from lightning_selective.functional import SelectiveCurves, can_match_reference
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge.advice import Advice
from lightning_selective.judge.findings import FEW_ROWS, Findings, is_no_better_than_chance
from lightning_selective.text import listing, percent

_MAX_SENTENCES = 5
_VERBS = {"falls": "falls", "mixed": "is mixed", "rises": "rises", "no clear change": "shows no clear change"}


def why_useless(by_class: np.ndarray, predicted: np.ndarray | None) -> str | None:
    """``by_class`` has each class's wrong and correct rows, and ``predicted`` how often each is predicted."""
    present = by_class[by_class.sum(1) > 0]
    if predicted is not None and np.count_nonzero(predicted) == 1 and len(present) > 1 and present.sum() >= FEW_ROWS:
        only = int(predicted.argmax())
        others = int(by_class.sum() - by_class[only].sum())
        kind = ("positives", "negatives")[only] if len(by_class) == 2 else "rows of other classes"
        return f"The model predicts only class {only}, so it finds none of the {others:,} {kind}."
    if len(present) > 1 and present.sum() >= FEW_ROWS and is_no_better_than_chance(present):
        mean = percent(float((present[:, 1] / present.sum(1)).mean()))
        guessing = percent(1 / len(present))
        return f"The model is no better than chance: its mean accuracy over the classes is {mean}, against {guessing}."
    return None


def why_backwards(curves: SelectiveCurves, point: int) -> str:
    wrong, correct = curves.outcome_count.sum(0).tolist()
    kept_wrong, kept_correct = curves.outcome_kept[:, :, point].sum(0).tolist()
    kept = kept_wrong + kept_correct
    rest = wrong + correct - kept
    return (
        f"The confidence runs backwards: {percent(kept_correct / kept, 0)} of the {kept:,} surest rows are right, "
        f"against {percent((correct - kept_correct) / rest, 0)} of the other {rest:,}, so abstaining removes right "
        "answers first. What to do: if it is an uncertainty, such as an entropy, negate it. Otherwise do not abstain "
        "on it."
    )


def tell(
    curves: SelectiveCurves, names: Sequence[str], found: Findings, alpha: float, min_gap: float, advice: Advice
) -> list[str]:
    if not curves.outcome_count.any():
        return ["There are no rows to judge."]
    if found.usual is None:
        return ["Only full coverage was computed, so there is no abstention to judge."]
    names = [f"group {name}" if name.isdecimal() else name for name in names]  # a bare number does not read as a name
    worst, shown = int(curves.worst_group), (range(len(names)), found.point)
    gaps = curves.agnostic_gap.numpy()[shown]
    harm = -gaps * curves.group_coverage.numpy()[shown]  # the share of the group that its gap gives a wrong answer
    flagged = sorted(
        (found.p_values <= alpha).nonzero()[0].tolist(),
        key=lambda group: (not found.is_large[group], group != worst, -harm[group]),
    )
    levelled = [group for group in flagged if not found.is_large[group] and gaps[group] <= -min_gap]

    def finding(group: int) -> str:
        if found.is_large[group]:
            size = ""
        elif group in levelled:
            size = ", but it levels the groups: the worst one gains more"
        else:
            size = f", but it is small: under {100 * min_gap:g} points"
        movement = _movement(curves, names[group], group, found.point[group])
        return f"{movement} That is more than chance explains{size}."

    findings = [finding(group) for group in flagged[:_MAX_SENTENCES]]
    if rest := flagged[_MAX_SENTENCES:]:
        findings.append(f"Also significantly below their reference: {listing([names[group] for group in rest])}.")
    if set(found.trends) == {"too few rows"} and not flagged:
        findings.append(f"There are too few rows for a verdict: no group has {FEW_ROWS}.")
    else:
        findings.append(f"No {'other ' if flagged else ''}group is significantly below its group-agnostic reference.")
    if worst not in flagged and curves.group_count[worst] and not curves.group_is_small[worst]:
        leads = bool(flagged) and not found.is_large.any()  # it matters more than a minor gap of another group
        movement = _movement(curves, f"the worst group, {names[worst]},", worst, found.usual)
        findings.insert(0 if leads else len(findings), movement)
    if found.sacrifice:
        findings.insert(0, _sacrifice(curves, found.sacrifice.label, found.usual))

    if found.referred:
        findings.insert(1, _referral(curves, names, found.referred, found.usual))
    remedies = [advice.classes] if found.sacrifice and not found.reversal else []
    if len(flagged) > len(levelled):
        remedies.append(f"for the groups, {advice.groups}" if remedies else advice.groups)
    urgent = found.sacrifice or found.is_large.any()
    steps = [f"{'What to do' if urgent else 'If that matters'}: {'; '.join(remedies)}."] if remedies else []
    explained = dict.fromkeys([*flagged[:1], worst])
    explanations = [line for group in explained for line in _explanation(curves, names[group], group, found)]
    return [*findings[:2], *steps, *findings[2:], *_trends(names, found.trends), *explanations]


def _referral(curves: SelectiveCurves, names: Sequence[str], groups: list[int], point: int) -> str:
    first, *others = (f"{percent(1 - float(curves.group_coverage[at, point]), 0)} of {names[at]}" for at in groups)
    also = f" Likewise {listing(others, 4)}." if others else ""
    overall = percent(1 - float(curves.coverage[point]), 0)
    return f"Some are referred to people more often: {first} get no answer, against {overall} of all rows.{also}"


def _sacrifice(curves: SelectiveCurves, label: int, point: int) -> str:
    (wrong, correct), (kept_wrong, kept_correct) = (
        curves.outcome_count[label].tolist(),
        curves.outcome_kept[label, :, point].tolist(),
    )
    rows, kept = wrong + correct, kept_wrong + kept_correct
    kind, rate = (("negatives", "specificity"), ("positives", "sensitivity"))[label]
    text = (
        f"Abstention sacrifices the {kind}: at {percent(float(curves.coverage[point]), 0)} coverage it keeps "
        f"{kept:,} of {rows:,} and gets {kept_correct:,} right, against {correct:,} without abstention."
    )
    if kept:
        text += f" On these rows, {rate} goes from {percent(correct / rows, 0)} to {percent(kept_correct / kept, 0)}."
    return text


def _trends(names: Sequence[str], trends: Sequence[str]) -> list[str]:
    by_trend: dict[str, list[str]] = {}
    for name, trend in zip(names, trends, strict=True):
        by_trend.setdefault(trend, []).append(name)
    lines = []
    if clauses := [f"{verb} for {listing(by_trend[trend])}" for trend, verb in _VERBS.items() if trend in by_trend]:
        lines.append(f"As coverage drops, accuracy {'; '.join(clauses)}.")
    if few := by_trend.get("too few rows"):
        lines.append(f"Too few rows (under {FEW_ROWS}) to rule out a disparity for {listing(few)}.")
    return lines


def _movement(curves: SelectiveCurves, subject: str, group: int, point: int) -> str:
    opening = f"At {percent(float(curves.coverage[point]), 0)} coverage {subject}"
    start = float(curves.group_count_correct[group] / curves.group_count[group])
    if not (rows := int(curves.group_kept[group, point])):
        return f"{opening} has no row left, from an accuracy of {percent(start, 0)}."
    now, gap = float(curves.group_accuracy[group, point]), 100 * float(curves.agnostic_gap[group, point])
    digits = 0 if abs(gap) >= 3 else 1
    before, after = percent(start, digits), percent(now, digits)
    change = (
        f"stays at {after}" if before == after else f"{'falls' if now < start else 'rises'} from {before} to {after}"
    )
    low, high = (
        percent(float(end[group, point]), digits) for end in (curves.group_accuracy_low, curves.group_accuracy_high)
    )
    side = f"{abs(gap):.{digits}f} points {'below' if gap < 0 else 'above'}" if abs(gap) >= 0.05 else "level with"
    return f"{opening} {change} (95% interval {low} to {high}, {rows:,} kept), {side} group-agnostic abstention."


def _explanation(curves: SelectiveCurves, name: str, index: int, found: Findings) -> list[str]:
    own = curves.margin_counts[index]
    others = curves.margin_counts.sum(0) - own
    overlap = curves.group_count.sum() != curves.outcome_count.sum()  # the other groups are then not the other rows
    if overlap or min(own.sum(), others.sum()) < FEW_ROWS:
        return []

    def shape(counts: torch.Tensor) -> str:
        mean, std, skew = map(float, histogram_moments(curves.margin_edges, counts))
        return f"mean {mean:.2g}, spread {std:.2g} and skew {0.0 if math.isnan(skew) else skew:.1f}"

    middle = len(own) // 2
    text = f"The margins of {name} have {shape(own)}; the other groups' have {shape(others)}."
    accuracy = [float(counts[middle:].sum() / counts.sum()) for counts in (own, others)]
    if accuracy[0] < 0.5 and found.trends[index] != "falls":
        return [text]
    if accuracy[0] < 0.5:
        return [
            f"{text} It is wrong more often than right, and abstention makes such a group worse whenever its margins "
            "have a bell-like shape."
        ]
    # Estimate both densities at 0 on the narrowest window around it that holds enough rows of each.
    windows = (
        [counts[middle - half : middle + half].sum() for counts in (own, others)] for half in range(1, middle // 4)
    )
    near = next((window for window in windows if min(window) >= 10), None)
    if near is None:
        return [text]
    holds = can_match_reference(accuracy[0], accuracy[1], float(near[0] / own.sum()), float(near[1] / others.sum()))
    if holds is not None:
        text += (
            " Enough of its margins lie near 0 to meet the necessary condition for matching the reference."
            if holds
            else " For its error rate, too few of its margins lie near 0, where abstention begins: it fails the "
            "necessary condition for matching the reference."
        )
    return [text]
