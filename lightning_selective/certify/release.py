"""Release checks: whether a model passed, passed with reservations or failed, and why.

A limit that cannot be checked counts as missed. A reservation is what someone who reads only "passed" would not expect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.certify.certificate import (
    TELLING_ROWS,
    Certificate,
    check_class_targets,
    is_lost,
    lost_class,
    useless_model,
)
from lightning_selective.certify.triage import QUANTITIES, Triage
from lightning_selective.functional import SelectiveCurves
from lightning_selective.text import group_name, hundredths, listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report


_MOST_OVERSHOOT = 0.05  # of the coverage, which tied confidences can push above the request
_TOO_FEW_ROWS = "No group has enough rows, so the limit could not be checked"


class Limits(NamedTuple):
    """What the rows at hand must show when ``coverage`` of them are answered. None sets no limit."""

    coverage: float = 0.8
    min_worst_accuracy: float | None = None
    max_gap: float | None = None
    class_accuracy: float | Sequence[float] | None = None
    """As in `certify`. If None, neither of two classes may be unanswered or mostly wrong."""


class Check(NamedTuple):
    """One limit, and what was found. With several labels, ``found`` opens with the label."""

    limit: str
    found: str
    passed: bool

    def __str__(self) -> str:
        return f"{self.found.rstrip('.')}. The limit is {self.limit}."


class Judgement(NamedTuple):
    checks: tuple[Check, ...]
    reservations: tuple[str, ...]
    """Whole sentences. They are listed whatever the outcome."""
    strict: bool = False
    """Whether a reservation fails."""

    @property
    def outcome(self) -> str:
        """One of "passed", "passed with reservations", "failed" and "not checked"."""
        if not all(check.passed for check in self.checks) or (self.strict and self.reservations):
            return "failed"
        if not self.checks:
            return "not checked"
        return "passed with reservations" if self.reservations else "passed"


def judge(
    report: Report,
    limits: Limits = Limits(),  # noqa: B008  (a tuple)
    *,
    rules: Sequence[Triage] = (),
    found: Sequence[str] = (),
    strict: bool = False,
) -> Judgement:
    """Hold ``report`` to ``limits``, to the certificates that it carries, and to triage ``rules`` made from it.

    ``found`` names the failing groups that a search of these rows found.
    """
    if report.problem is not None:
        return Judgement((Check("that there are results", report.problem, False),), (), strict)
    reports = report.labels or {"": report}
    for rule in rules:
        if not any(_was_made_from(rule, each) for each in reports.values()):
            raise ValueError(f"{rule!r} was not made from this report. Pass it to the report whose `triage` gave it.")

    checks, reservations, unchecked = [], [], []
    for label, each in reports.items():
        own_checks, own_reservations = _judge_label(
            each, limits, [rule for rule in rules if _was_made_from(rule, each)]
        )
        if label and not own_checks:
            unchecked.append(label)
            continue
        prefix = label and f"{label}: "
        checks += [check._replace(found=prefix + check.found) for check in own_checks]
        reservations += [prefix + text for text in own_reservations]
    if unchecked and checks:
        reservations.append(
            f"{len(unchecked)} of the {len(reports)} labels were not checked: {listing(unchecked, 20)}."
        )
    elif unchecked and report.verdict.serious:
        reservations.append(" ".join(report.verdict.lines[:2]))
    if report.refusal and checks and all(check.passed for check in checks):  # a stored certificate may be older
        checks.append(Check("rows that may certify", report.refusal, False))
    if found:
        reservations.append(f"The search found failing groups, which no limit covers: {listing(found, 10)}.")
    return Judgement(tuple(checks), tuple(dict.fromkeys(reservations)), strict)


def _was_made_from(rule: Triage, report: Report) -> bool:
    sizes = [group.rows.total for group in rule.groups[1:]]
    return rule.rule.reads_like(report.rule) and sizes == report.curves.group_count.tolist()


def with_promises(judgement: Judgement, report: Report, shipped: Certificate | Triage) -> Judgement:
    """Add a check for each promise of a saved rule. What could not be checked is a reservation."""
    result = report.check(shipped)
    limit = "that the saved rule keeps its promise"
    checks = tuple(Check(limit, found, found not in result.broken) for found in result.broken + result.not_broken)
    return Judgement(judgement.checks + checks, judgement.reservations + result.unchecked, judgement.strict)


def rule_to_ship(
    report: Report, rules: Sequence[Triage], shipped: Certificate | Triage | None
) -> Certificate | Triage | None:
    """The first certified one of a label's own certificate, its triage ``rules``, and a saved rule."""
    others = list(filter(None, [*rules, shipped]))
    if report.task.labels and report.rule.column is not None:
        others = [claim for claim in others if claim.label == report.task.labels[report.rule.column]]
    return next((claim for claim in (report.certificate, *others) if claim and claim.certified), None)


def knowing_rules(report: Report, rules: Sequence[Triage], shipped: Certificate | Triage | None) -> Report:
    """A copy whose verdict is judged at a saved rule's threshold, and whose advice knows of all these rules."""
    broken = shipped if shipped and report.check(shipped).broken else None

    def of_label(each: Report) -> Report:
        claim, informed = rule_to_ship(each, rules, shipped), replace(each)
        if isinstance(claim, Triage):
            informed.in_use += ("triage",)
        elif claim is not None:
            informed.certificate = claim
        if broken and claim is broken:
            informed.in_use += ("broken rule",)
        copy = replace(each)
        copy.verdict = informed.verdict
        return copy

    if report.labels:
        return replace(report, labels={label: of_label(each) for label, each in report.labels.items()})
    return of_label(report)


def certified_coverage(report: Report, claim: Certificate | Triage | None = None) -> float | None:
    """The coverage that keeps the very rows that ``claim`` keeps, which by default is the report's certificate."""
    claim = claim or report.certificate
    if not isinstance(claim, Certificate) or claim.threshold is None:
        return None
    if not np.any(report.samples().confidence >= claim.threshold):  # a saved rule may answer no new row
        return None
    return report.coverage_at(claim.threshold)


# Below, ``point`` is a report's curves at just one coverage.


def _judge_label(report: Report, limits: Limits, rules: Sequence[Triage]) -> tuple[list[Check], list[str]]:
    """The checks and the reservations of a report with one label."""
    certificate, coverage = report.certificate, certified_coverage(report)
    certified = None if coverage is None else report.curves_at((coverage,))
    asked = None
    checks: list[Check] = []
    reservations = [text for rule in rules for text in rule.reservations]
    if limits.min_worst_accuracy is not None or limits.max_gap is not None:
        asked = report.curves_at((limits.coverage,))
        checks += _check_groups(report, asked, limits)
        if certificate is None:  # a certificate has passed the same guards at the threshold that ships
            checks += _check_classes(report, asked, limits)
    if certificate is not None:
        goal = certificate.goal or f"{100 * certificate.accuracy:g}% accuracy in every group"
        success = f"A threshold that answers {percent(certificate.coverage)} of the rows is certified"
        checks.append(_check_claim(certificate, f"a certificate for {goal}", success))
        if certificate.certified and certificate.accuracy <= report.rule.chance:
            accuracy = percent(certificate.accuracy)
            reservations.append(f"The certificate promises only {accuracy} accuracy, which guessing gives too.")
    # The verdict is about abstaining around the decision threshold, which a triage rule does not do.
    if report.verdict.serious and (checks or not rules):
        reservations.append(" ".join(report.verdict.lines[:2]))
    for rule in rules:
        shares = " and ".join(f"{100 * share:.10g}% {QUANTITIES[name]}" for name, share in rule.limits.items())
        success = f"A rule that sends {percent(rule.review)} of the rows to a person is certified"
        checks.append(_check_claim(rule, f"at most {shares}", success))
    if checks:
        reservations += _reservations(report, limits, asked, certified)
    return checks, reservations


def _check_claim(claim: Certificate | Triage, limit: str, success: str) -> Check:
    return Check(limit, success if claim.certified else claim.message, claim.certified)


def _check_groups(report: Report, point: SelectiveCurves, limits: Limits) -> Iterator[Check]:
    if limits.min_worst_accuracy is not None:
        unit = "class" if report.classes_are_groups else "group"
        if point.group_is_small.any():
            unit += f" of {report.task.scheme.min_rows:,} rows or more"
        limit = f"at least {100 * limits.min_worst_accuracy:.12g}% accuracy in every {unit}"
        yield Check(limit, *_lowest_accuracy(report, point, limits.min_worst_accuracy))
    if limits.max_gap is not None:
        limit = f"a gap of at most {100 * limits.max_gap:.12g} points for the worst group"
        yield Check(limit, *_worst_gap(report, point, limits.max_gap))


def _lowest_accuracy(report: Report, point: SelectiveCurves, floor: float) -> tuple[str, bool]:
    """Describe the lowest group that has enough rows, and say whether it reaches ``floor``."""
    if _is_exempt(point).all():
        return _TOO_FEW_ROWS, False
    kept, correct = point.group_kept[:, 0], point.group_kept_correct[:, 0]
    accuracies = (correct.double() / kept).nan_to_num(-1).masked_fill(_is_exempt(point), 2)
    lowest = accuracies.argmin()
    name, accuracy = group_name(report.group_names[lowest]), float(accuracies[lowest])
    if accuracy < 0:
        return f"{name} has no row kept {_when(point)}", False
    counts = f"{int(correct[lowest]):,} of {int(kept[lowest]):,}"
    found = f"The lowest is {name}, with accuracy {hundredths(accuracy, floor)}% ({counts}) {_when(point)}"
    return found, accuracy >= floor


def _worst_gap(report: Report, point: SelectiveCurves, most: float) -> tuple[str, bool]:
    """Describe the worst group, and say whether it is at most ``most`` below its group-agnostic reference."""
    reached, requested = float(point.coverage), float(point.requested_coverage)
    if requested < 1 and (reached == 1 or reached > requested + _MOST_OVERSHOOT + 1 / point.outcome_count.sum()):
        ties = f"The confidences are tied, so {percent(reached)} of the rows stay where {percent(requested)} should"
        return f"{ties}, and the limit could not be checked", False
    worst = point.worst_group
    if _is_exempt(point)[worst]:
        return _TOO_FEW_ROWS, False
    name, gap = group_name(report.group_names[worst]), -float(point.agnostic_gap[worst])
    if math.isnan(gap):
        return f"{name} has no row kept {_when(point)}", False
    passed = gap <= most + 1e-6  # the rates are float32
    size = f"{100 * abs(gap):.1f}" if passed else hundredths(gap, most)
    side = "below" if gap > 0 else "above"
    reference = "the accuracy that it would have if abstention treated all groups alike"
    return f"The worst group, {name}, is {size} points {side} {reference}, {_when(point)}", passed


def _check_classes(report: Report, point: SelectiveCurves, limits: Limits) -> Iterator[Check]:
    """The checks that fail where every group passes only because the model neglects a class."""
    evidence = report.evidence()
    reason = useless_model(evidence)
    if reason:
        yield Check("a model that is better than guessing", reason, False)
        return
    kept, correct = _class_counts(report, point)
    reason = lost_class(evidence, kept, correct)
    if reason and limits.class_accuracy is None:
        yield Check(f"that each class is answered and mostly right {_when(point)}", reason, False)
    for label, target in enumerate(check_class_targets(limits.class_accuracy, len(kept))):
        if target:
            found = f"Class {label} has {correct[label]:,} of {kept[label]:,} right {_when(point)}"
            passed = bool(correct[label] / max(1, kept[label]) >= target)
            yield Check(f"at least {100 * target:.12g}% accuracy in class {label}", found, passed)


def _reservations(
    report: Report, limits: Limits, asked: SelectiveCurves | None, certified: SelectiveCurves | None
) -> Iterator[str]:
    """What the checks do not cover, at the coverage that the limits ask for and at the certified one."""
    point = certified or asked
    if point and report.rule.has_classes:
        lost = np.flatnonzero(is_lost(*_class_counts(report, point)))
        if len(lost):
            yield f"Class {listing(list(map(str, lost)))} is mostly wrong or not answered {_when(point)}."
    if asked and certified:
        pairs = zip(_check_groups(report, asked, limits), _check_groups(report, certified, limits), strict=True)
        for before, after in pairs:
            if before.passed and not after.passed:
                yield f"A limit is missed at the certified threshold, which is the one to ship. {after}"

    is_exempt = _is_exempt(report.curves)
    if is_exempt.any():
        names = _with_rows(report, is_exempt, report.curves.group_count)
        yield f"These groups have too few rows, and no limit was applied to them: {names}."
    if asked:
        kept = asked.group_kept[:, 0]
        names = _with_rows(report, ~is_exempt & (kept > 0) & (kept < TELLING_ROWS), kept)
        if names:
            yield f"So few rows of these groups are answered that their accuracy says little: {names}."


def _class_counts(report: Report, point: SelectiveCurves) -> tuple[np.ndarray, np.ndarray]:
    """How many rows of each class are answered, and how many of those are right."""
    samples = report.samples()
    wrong, correct = samples.take(samples.confidence >= float(point.thresholds)).by_class().T
    return wrong + correct, correct


def _is_exempt(curves: SelectiveCurves) -> Tensor:
    return curves.group_is_small | (curves.group_count == 0)


def _when(point: SelectiveCurves) -> str:
    return f"when {percent(point.coverage)} of the rows are answered"


def _with_rows(report: Report, chosen: Tensor, rows: Tensor) -> str:
    names = [f"{group_name(report.group_names[at])} ({int(rows[at]):,} rows)" for at in np.flatnonzero(chosen)]
    return listing(names, 20)
