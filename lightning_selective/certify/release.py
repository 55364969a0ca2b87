"""Release checks: whether a model passed, passed with reservations or failed, and why.

A limit that cannot be checked counts as missed. A reservation is what someone who reads only "passed" would not expect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.certify.calibration import Samples
from lightning_selective.certify.certificate import Certificate, check_class_targets
from lightning_selective.certify.obstacles import TELLING_ROWS, is_lost, lost_class, useless_model
from lightning_selective.certify.triage import QUANTITIES, Triage
from lightning_selective.functional import SelectiveCurves
from lightning_selective.text import hundredths, listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

Outcome = Literal["passed", "passed with reservations", "failed", "not checked"]

_MOST_OVERSHOOT = 0.05  # of the coverage, which tied confidences can push above the request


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
    def outcome(self) -> Outcome:
        if not all(check.passed for check in self.checks) or (self.strict and self.reservations):
            return "failed"
        if not self.checks:
            return "not checked"
        return "passed with reservations" if self.reservations else "passed"


def judge(
    result: Report,
    limits: Limits | None = None,
    *,
    rules: Sequence[Triage] = (),
    found: Sequence[str] = (),
    strict: bool = False,
) -> Judgement:
    """Hold ``result`` to ``limits``, to the certificates that it carries, and to triage ``rules`` made from it.

    ``found`` names the failing groups that a search of these rows found.
    """
    if result.problem is not None:
        return Judgement((Check("that there are results", result.problem, False),), (), strict)
    if strays := [rule for rule in rules if not _was_made_from(rule, result)]:
        raise ValueError(f"{strays[0]!r} was not made from this report. Pass it to the report whose `triage` gave it.")
    limits = limits or Limits()
    checks: list[Check] = []
    reservations: list[str] = []
    unchecked = []
    for label, each in (result.labels or {"": result}).items():
        prefix = f"{label}: " if label else ""
        own_rules = [rule for rule in rules if rule.rule.reads_like(each.rule)]
        own = _checks(each, limits) + list(map(_check_triage, own_rules))
        checks += [check._replace(found=prefix + check.found) for check in own]
        if own or not result.labels:
            reservations += [prefix + text for text in _reservations(each, limits, own_rules, bool(own))]
        else:
            unchecked.append(label)
    if checks and unchecked:
        reservations.append(
            f"{len(unchecked)} of the {len(result.labels)} labels were not checked: {listing(unchecked, 20)}."
        )
    if result.labels and not checks and result.verdict.serious:
        reservations.append(result.verdict.lines[0])
    if found:
        reservations.append(f"The search found failing groups, which no limit covers: {listing(list(found), 10)}.")
    return Judgement(tuple(checks), tuple(dict.fromkeys(reservations)), strict)


def _was_made_from(rule: Triage, result: Report) -> bool:
    sizes = [group.rows.total for group in rule.groups[1:]]
    candidates = result.labels.values() or [result]
    return any(rule.rule.reads_like(each.rule) and sizes == each.curves.group_count.tolist() for each in candidates)


def certified_coverage(result: Report) -> float | None:
    """The coverage that curves must ask for to keep the very rows that the certificate keeps."""
    certificate, weights = result.certificate, result.task.group_weights
    if certificate is None or certificate.group_coverage is None:
        return None
    coverage = certificate.coverage
    if weights is not None:
        present = [pair for pair in zip(weights, certificate.group_coverage, strict=True) if not math.isnan(pair[1])]
        coverage = sum(weight * share for weight, share in present) / sum(weight for weight, _ in present)
    return 1.0 if certificate.coverage == 1 else max(1e-9, coverage - 1e-10)


class _Point(NamedTuple):
    """One threshold of a result's curves."""

    result: Report
    curves: SelectiveCurves
    at: int

    @classmethod
    def of(cls, result: Report, coverage: float) -> _Point:
        if coverage in result.task.coverages:
            return cls(result, result.curves, result.task.coverages.index(coverage))
        return cls(result, result.curves_at((coverage,)), 0)

    @property
    def where(self) -> str:
        return f"when {percent(float(self.curves.coverage[self.at]))} of the rows are answered"

    def class_counts(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """How many rows of each class are answered, and how many of those are right."""
        answered = samples.take(samples.confidence >= float(self.curves.thresholds[self.at]))
        wrong, correct = answered.by_class(self.result.rule.classes).T
        return wrong + correct, correct


def _checks(result: Report, limits: Limits) -> list[Check]:
    checks = []
    if _any_is_set(limits):
        point = _Point.of(result, limits.coverage)
        checks += _check_limits(point, limits)
        if result.certificate is None:  # which has passed the same guards at the threshold that ships
            checks += _check_classes(point, limits)
    if result.certificate is not None:
        checks.append(_check_certificate(result.certificate))
    return checks


def _check_classes(point: _Point, limits: Limits) -> Iterator[Check]:
    """The checks that fail where every group passes only because the model neglects a class."""
    evidence = point.result.evidence()
    reason = useless_model(evidence)
    if reason:
        yield Check("a model that is better than guessing", reason, False)
        return
    kept, correct = point.class_counts(evidence.samples)
    reason = lost_class(evidence, kept, correct)
    if reason and limits.class_accuracy is None:
        yield Check(f"that each class is answered and mostly right {point.where}", reason, False)
    for label, target in enumerate(check_class_targets(limits.class_accuracy, len(kept))):
        if target:
            found = f"Class {label} has {correct[label]:,} of {kept[label]:,} right {point.where}"
            passed = bool(correct[label] / max(1, kept[label]) >= target)
            yield Check(f"at least {100 * target:.12g}% accuracy in class {label}", found, passed)


def _any_is_set(limits: Limits) -> bool:
    return limits.min_worst_accuracy is not None or limits.max_gap is not None


def _check_limits(point: _Point, limits: Limits) -> list[Check]:
    checks = []
    if limits.min_worst_accuracy is not None:
        checks.append(_check_accuracy(point, limits.min_worst_accuracy))
    if limits.max_gap is not None:
        checks.append(_check_gap(point, limits.max_gap))
    return checks


def _check_accuracy(point: _Point, floor: float) -> Check:
    """That every group, apart from those under ``min_rows``, reaches ``floor``."""
    result, curves, at = point
    limit = f"at least {100 * floor:.12g}% accuracy in every {'class' if result.classes_are_groups else 'group'}"
    if curves.group_is_small.any():
        limit += f" of {result.task.scheme.min_rows:,} rows or more"
    exempt = curves.group_is_small | (curves.group_count == 0)
    if exempt.all():
        return Check(limit, "No group has enough rows, so the limit could not be checked", False)
    kept, correct = curves.group_kept[:, at], curves.group_kept_correct[:, at]
    accuracies = (correct.double() / kept).nan_to_num(-1).masked_fill(exempt, 2)
    lowest = int(accuracies.argmin())
    name, accuracy = _name(result, lowest), float(accuracies[lowest])
    if accuracy < 0:
        return Check(limit, f"{name} has no row kept {point.where}", False)
    counts = f"{int(correct[lowest]):,} of {int(kept[lowest]):,}"
    found = f"The lowest is {name}, with accuracy {hundredths(accuracy, floor)}% ({counts}) {point.where}"
    return Check(limit, found, accuracy >= floor)


def _check_gap(point: _Point, most: float) -> Check:
    """That the worst group is at most ``most`` below its group-agnostic reference."""
    result, curves, at = point
    limit = f"a gap of at most {100 * most:.12g} points for the worst group"
    reached, requested = float(curves.coverage[at]), float(curves.requested_coverage[at])
    if requested < 1 and (reached == 1 or reached > requested + _MOST_OVERSHOOT + 1 / int(curves.outcome_count.sum())):
        ties = f"The confidences are tied, so {percent(reached)} of the rows stay where {percent(requested)} should"
        return Check(limit, f"{ties}, and the limit could not be checked", False)
    worst = int(curves.worst_group)
    if curves.group_is_small[worst] or not curves.group_count[worst]:
        return Check(limit, "No group has enough rows, so the limit could not be checked", False)
    name, gap = _name(result, worst), -float(curves.agnostic_gap[worst, at])
    if math.isnan(gap):
        return Check(limit, f"{name} has no row kept {point.where}", False)
    passed = gap <= most + 1e-6  # the rates are float32
    size = f"{100 * abs(gap):.1f}" if passed else hundredths(gap, most)
    side = "below" if gap > 0 else "above"
    reference = "the accuracy that it would have if abstention treated all groups alike"
    return Check(limit, f"The worst group, {name}, is {size} points {side} {reference}, {point.where}", passed)


def _check_certificate(certificate: Certificate) -> Check:
    limit = f"a certificate for {certificate.goal or f'{100 * certificate.accuracy:g}% accuracy in every group'}"
    if not certificate.certified:
        return Check(limit, certificate.message, False)
    return Check(limit, f"A threshold that answers {percent(certificate.coverage)} of the rows is certified", True)


def _check_triage(rule: Triage) -> Check:
    limit = "at most " + " and ".join(f"{100 * share:.10g}% {QUANTITIES[name]}" for name, share in rule.limits.items())
    if not rule.certified:
        return Check(limit, rule.message, False)
    return Check(limit, f"A rule that sends {percent(rule.review)} of the rows to a person is certified", True)


def _reservations(result: Report, limits: Limits, rules: Sequence[Triage], is_checked: bool) -> Iterator[str]:
    """Those that concern one label."""
    for rule in rules:
        yield from rule.reservations
    certificate = result.certificate
    if certificate is not None and certificate.certified and certificate.accuracy <= 1 / result.rule.classes:
        yield f"The certificate promises only {percent(certificate.accuracy)} accuracy, which guessing gives too."
    # The verdict is about abstaining around the decision threshold, which a triage rule does not do.
    only_triage = bool(rules) and result.certificate is None and not _any_is_set(limits)
    if result.verdict.serious and not only_triage:
        yield result.verdict.lines[0]
    if not is_checked:
        return
    shipped = certified_coverage(result)
    asked = _Point.of(result, limits.coverage) if _any_is_set(limits) else None
    certified = None if shipped is None else _Point.of(result, shipped)
    point = certified or asked
    if point and result.held_out is not None:
        lost = np.flatnonzero(is_lost(*point.class_counts(result.samples())))
        if len(lost):
            yield f"Class {listing(list(map(str, lost)))} is mostly wrong or not answered {point.where}."
    if asked and certified:
        for before, after in zip(_check_limits(asked, limits), _check_limits(certified, limits), strict=True):
            if before.passed and not after.passed:
                yield f"A limit is missed at the certified threshold, which is the one to ship. {after}"

    curves = result.curves
    exempt = curves.group_is_small | (curves.group_count == 0)
    if names := _with_rows(result, exempt, curves.group_count):
        yield f"These groups have too few rows, and no limit was applied to them: {names}."
    if asked:
        kept = asked.curves.group_kept[:, asked.at]
        if names := _with_rows(result, ~exempt & (kept > 0) & (kept < TELLING_ROWS), kept):
            yield f"So few rows of these groups are answered that their accuracy says little: {names}."


def _with_rows(result: Report, chosen: Tensor, rows: Tensor) -> str:
    groups = chosen.nonzero()[:, 0].tolist()
    return listing([f"{_name(result, group)} ({int(rows[group]):,} rows)" for group in groups], 20)


def _name(result: Report, group: int) -> str:
    name = result.group_names[group]
    return f"group {name}" if name.isdecimal() else name
