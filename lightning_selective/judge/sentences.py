"""A verdict's findings in plain words, and what to do about them."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.functional import SelectiveCurves, can_match_reference
from lightning_selective.functional.theory import histogram_moments
from lightning_selective.judge.findings import FEW_ROWS, Findings
from lightning_selective.text import group_name, listing, percent

_MAX_SENTENCES = 5
_VERBS = {"falls": "falls", "mixed": "is mixed", "rises": "rises", "no clear change": "shows no clear change"}

Setting = Literal["callback", "audit", "python"]
"""Where a verdict is read."""


class Advice(NamedTuple):
    """What to do if a group is hurt, if a class is sacrificed, and if the model is useless."""

    groups: str
    classes: str
    model: str = "do not ship it"


def advise(
    setting: Setting = "python", in_use: Collection[str] = (), decision_threshold: float = 0.5, is_head: bool = False
) -> Advice:
    """``in_use`` has any of "repair", "failed repair" and "dro". ``is_head`` says that the results are a repair's."""
    if is_head:
        certify = "certify a threshold with .certify(accuracy=..., class_accuracy=...) before you ship it"
        return Advice(f"this is the repaired model, so {certify}", certify)

    triage, threshold, check = "report.triage(missed=..., false_alarms=...)", "decision_threshold", ""
    or_dro = "" if "dro" in in_use else ", or pass dro=True to train with group DRO"
    if setting == "audit":
        triage, threshold = "--missed and --false-alarms", "--decision-threshold"
        check = ". Check too that the columns are what the flags say"
        groups = "find a threshold that is safe for every group with --certify, or repair the model in Python"
    elif setting == "python":
        groups = "fit a BalancedHead to change what is abstained on without retraining, or train with GroupDRO"
    elif "failed repair" in in_use:
        groups = f"the repair found no gain, so gather more rows of these groups{or_dro}"
    elif "repair" in in_use:
        groups = "use the repair: certify report.second_opinion after trainer.test"
    else:
        groups = f"pass repair=True to change what is abstained on without retraining{or_dro}"

    classes = f"limit both kinds of error with {triage}"
    if decision_threshold != 0.5:
        return Advice(groups, classes, f"do not ship it{check}")
    classes = f"set {threshold} near the share of positives, so that abstention starts around it, or {classes}"
    return Advice(groups, classes, f"do not ship it. If one class is rare, set {threshold} near its share{check}")


def advise_without_classes(setting: Setting) -> Advice:
    certify = "--certify" if setting == "audit" else "report.certify(accuracy=...)"
    return Advice(f"find a threshold that is safe for every group with {certify}, or try another confidence", "")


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
    names = list(map(group_name, names))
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
    unnamed = [names[group] for group in flagged[_MAX_SENTENCES:]]
    if unnamed:
        findings.append(f"Also significantly below their reference: {listing(unnamed)}.")
    if set(found.trends) == {"too few rows"} and not flagged:
        findings.append(f"There are too few rows for a verdict: no group has {FEW_ROWS}.")
    else:
        findings.append(f"No {'other ' if flagged else ''}group is significantly below its group-agnostic reference.")
    if worst not in flagged and curves.group_count[worst] and not curves.group_is_small[worst]:
        leads = bool(flagged) and not found.is_large.any()  # it matters more than a minor gap of another group
        movement = _movement(curves, f"the worst group, {names[worst]},", worst, found.usual)
        findings.insert(0 if leads else len(findings), movement)
    remedies = []
    if found.sacrificed_class is not None:
        findings.insert(0, _sacrifice(curves, found.sacrificed_class, found.usual))
        if found.backwards_at is None:
            remedies.append(advice.classes)
    if found.referred:
        findings.insert(1, _referral(curves, names, found.referred, found.usual))
    if len(flagged) > len(levelled):
        remedies.append(f"for the groups, {advice.groups}" if remedies else advice.groups)
    urgent = found.sacrificed_class is not None or found.is_large.any()
    steps = [f"{'What to do' if urgent else 'If that matters'}: {'; '.join(remedies)}."] if remedies else []
    explained = dict.fromkeys([*flagged[:1], worst])
    explanations = [line for group in explained for line in _explanation(curves, names[group], group, found)]
    return [*findings[:2], *steps, *findings[2:], *_trends(names, found.trends), *explanations]


def _referral(curves: SelectiveCurves, names: Sequence[str], groups: Sequence[int], point: int) -> str:
    first, *others = (f"{percent(1 - float(curves.group_coverage[at, point]), 0)} of {names[at]}" for at in groups)
    also = f" Likewise {listing(others, 4)}." if others else ""
    overall = percent(1 - curves.coverage[point], 0)
    return f"Some are referred to people more often: {first} get no answer, against {overall} of all rows.{also}"


def _sacrifice(curves: SelectiveCurves, label: int, point: int) -> str:
    wrong, correct = curves.outcome_count[label].tolist()
    kept_wrong, kept_correct = curves.outcome_kept[label, :, point].tolist()
    rows, kept = wrong + correct, kept_wrong + kept_correct
    kind, rate = (("negatives", "specificity"), ("positives", "sensitivity"))[label]
    text = (
        f"Abstention sacrifices the {kind}: at {percent(curves.coverage[point], 0)} coverage it keeps "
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
    clauses = [f"{verb} for {listing(by_trend[trend])}" for trend, verb in _VERBS.items() if trend in by_trend]
    if clauses:
        lines.append(f"As coverage drops, accuracy {'; '.join(clauses)}.")
    few = by_trend.get("too few rows")
    if few:
        lines.append(f"Too few rows (under {FEW_ROWS}) to rule out a disparity for {listing(few)}.")
    return lines


def _movement(curves: SelectiveCurves, subject: str, group: int, point: int) -> str:
    opening = f"At {percent(curves.coverage[point], 0)} coverage {subject}"
    start = float(curves.group_count_correct[group] / curves.group_count[group])
    rows = int(curves.group_kept[group, point])
    if not rows:
        return f"{opening} has no row left, from an accuracy of {percent(start, 0)}."
    now, gap = float(curves.group_accuracy[group, point]), 100 * float(curves.agnostic_gap[group, point])
    digits = 0 if abs(gap) >= 3 else 1
    before, after = percent(start, digits), percent(now, digits)
    verb = "falls" if now < start else "rises"
    change = f"stays at {after}" if before == after else f"{verb} from {before} to {after}"
    low = percent(curves.group_accuracy_low[group, point], digits)
    high = percent(curves.group_accuracy_high[group, point], digits)
    side = f"{abs(gap):.{digits}f} points {'below' if gap < 0 else 'above'}" if abs(gap) >= 0.05 else "level with"
    return f"{opening} {change} (95% interval {low} to {high}, {rows:,} kept), {side} group-agnostic abstention."


def _explanation(curves: SelectiveCurves, name: str, index: int, found: Findings) -> list[str]:
    """Compare the group's margins with those of the other groups, as Jones et al. (2021) do."""
    own = curves.margin_counts[index]
    others = curves.margin_counts.sum(0) - own
    overlap = curves.group_count.sum() != curves.outcome_count.sum()  # the other groups are then not the other rows
    if overlap or min(own.sum(), others.sum()) < FEW_ROWS:
        return []

    def shape(counts: Tensor) -> str:
        mean, std, skew = histogram_moments(curves.margin_edges, counts)
        return f"mean {mean:.2g}, spread {std:.2g} and skew {skew.nan_to_num():.1f}"

    text = f"The margins of {name} have {shape(own)}; the other groups' have {shape(others)}."
    both, middle = np.stack([own, others]), len(own) // 2
    accuracies = both[:, middle:].sum(1) / both.sum(1)
    if accuracies[0] < 0.5:
        if found.trends[index] == "falls":
            text += " It is wrong more often than right, and abstention makes such a group worse whenever its margins "
            text += "have a bell-like shape."
        return [text]
    # Estimate both densities at 0 on the narrowest window around it that holds enough rows of each.
    holds = None
    for width in range(1, middle // 4):
        near = both[:, middle - width : middle + width].sum(1)
        if near.min() >= 10:
            holds = can_match_reference(*accuracies, *near / both.sum(1))
            break
    if holds:
        text += " Enough of its margins lie near 0 to meet the necessary condition for matching the reference."
    elif holds is not None:
        text += " For its error rate, too few of its margins lie near 0, where abstention begins: it fails the "
        text += "necessary condition for matching the reference."
    return [text]
