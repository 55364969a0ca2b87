"""Release checks: whether a model passed, passed with reservations or failed, and why.

A limit that cannot be checked counts as missed. A reservation is what someone who reads only "passed" would not expect.
`check_promises` tests a rule that has shipped on new rows, as docs/shipping.md describes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_selective.certify import certificate
from lightning_selective.certify.calibration import CalibrationSet, subject_of
from lightning_selective.certify.thresholds import lower_bound
from lightning_selective.certify.triage import LOSSES, Triage
from lightning_selective.functional import SelectiveCurves
from lightning_selective.judge.findings import is_judged
from lightning_selective.text import group_name, hundredths, labelled, listing, percent, printable

if TYPE_CHECKING:
    from lightning_selective.find.found import FoundGroups
    from lightning_selective.report import Report

_TELLING_ROWS = 10  # fewer answered rows than this say little about a group
_MOST_OVERSHOOT = 0.05  # of the coverage, which tied confidences can push above the request
_TOO_FEW_ROWS = "The limit could not be checked, as {} is under `min_rows` or has no answered row"


class Limits(NamedTuple):
    """What the rows at hand must show at the report's ``coverage``. None sets no limit."""

    min_worst_accuracy: float | None = None
    max_gap: float | None = None
    class_accuracy: certificate.ClassAccuracy = None
    """As in `certify`. If None, neither of two classes may be unanswered or mostly wrong."""


class Check(NamedTuple):
    """One limit, and what was found. With several labels, ``found`` opens with the label."""

    limit: str
    found: str
    passed: bool

    def __str__(self) -> str:
        return f"{self.found.rstrip('.')}. The limit is {self.limit}."


@dataclass
class Judgement:
    """Holds a report to limits, to the certificates that it carries, and to other rules. A page shows all of it.

    Attributes:
        report: It becomes a copy that knows of the rules, so that its verdict and its `Report.claim` allow for them.
        rules: Triage rules that were made from the report.
        searches: What `Report.find_groups` found in it.
        shipped: A saved rule, whose promises are checked on its rows.
        baseline: Another model's report on the same rows.
        delta: The chance allowed that a comparison with it errs. The labels share it.
        strict: Whether a reservation fails.
        comparisons: With the baseline, by label.
        checks: One for each limit, rule and promise.
        reservations: Whole sentences. They are listed whatever the outcome.
    """

    report: Report
    limits: Limits = Limits()  # noqa: RUF009  (a tuple)
    rules: Sequence[Triage] = ()
    searches: Sequence[FoundGroups] = ()
    shipped: certificate.Certificate | Triage | None = None
    baseline: Report | None = None
    delta: float = 0.05
    strict: bool = False

    def __post_init__(self) -> None:
        self.checks: list[Check] = []
        self.reservations: list[str] = []
        self.comparisons = {
            label: self.report.compare(
                self.baseline,
                coverage=self.report.coverage,
                delta=self.delta / len(self.report.by_label),
                label=label or None,
            )
            for label in self.report.by_label
            if self.baseline
        }
        if self.report.problem:
            self.checks.append(Check("that there are results", self.report.problem, False))
            return
        for rule in self.rules:
            _require_made_from(rule, self.report.labels.get(rule.label or "", self.report))
        report = self.report = self.report.with_fields(claims=tuple(filter(None, [*self.rules, self.shipped])))
        if self.shipped:
            self._check_shipped(self.shipped)

        unchecked = [label for label, each in report.by_label.items() if not self._judge_label(label, each)]
        if unchecked and self.checks:
            count = f"{len(unchecked)} of the {len(report.labels)} labels"
            self.reservations.append(f"{count} were not checked: {listing(unchecked, 20)}.")
        elif unchecked and report.verdict.serious:
            self.reservations.append(" ".join(report.verdict.lines[:2]))
        if report.refusal and self.checks:  # a stored certificate may be older than the refusal
            self.checks.append(Check("rows that may certify", report.refusal, False))
        found = [name for search in self.searches for name in search.names]
        if found:
            self.reservations.append(f"The search found failing groups, which no limit covers: {listing(found, 10)}.")

    @property
    def missed(self) -> list[str]:
        """A sentence for each check that fails."""
        return [str(check) for check in self.checks if not check.passed]

    @property
    def outcome(self) -> str:
        """One of "passed", "passed with reservations", "failed" and "not checked"."""
        if self.missed or (self.strict and self.reservations):
            return "failed"
        if not self.checks:
            return "not checked"
        return "passed with reservations" if self.reservations else "passed"

    def _check_shipped(self, shipped: certificate.Certificate | Triage) -> None:
        broken, not_broken, unchecked = self.report.check(shipped)
        limit = "that the saved rule keeps its promise"
        self.checks += [Check(limit, found, found not in broken) for found in broken + not_broken]
        self.reservations += unchecked
        report = self.report.labels.get(shipped.label or "", self.report)
        if broken and report.claim is shipped:
            report.in_use += ("broken rule",)

    def _judge_label(self, label: str, report: Report) -> bool:
        """Add the checks and the reservations of one label, and return whether anything was asked of it."""
        limits, own = self.limits, report.certificate
        rules = [rule for rule in self.rules if rule.label == report.label]
        checks = []
        for claim in filter(None, [own, *rules]):
            found = "It is certified" if claim.certified else claim.message
            checks.append(Check(f"a certificate: {claim.goal or 'the one that was asked for'}", found, claim.certified))
        reservations = [text for rule in rules for text in rule.reservations]
        if own and own.certified and own.accuracy <= report.rule.chance:
            reservations.append(f"The certificate promises only {percent(own.accuracy)}, which guessing gives too.")

        # The point that ships is the certified one, or else the one that the limits are about.
        point = None
        if report.certified_coverage:
            point = report.curves_at((report.certified_coverage,))
            missed = [check for check in _check_groups(report, point, limits) if not check.passed]
            reservations += [f"A limit is missed at the certified threshold, which ships. {check}" for check in missed]
        if limits.min_worst_accuracy is not None or limits.max_gap is not None:
            asked = report.curves_at((report.coverage,))
            point = point or asked
            checks += [*_check_groups(report, asked, limits), *_check_classes(report, point, limits)]
        if not checks and not report.claim:
            return False

        # The verdict is about abstaining around the decision threshold, which a triage rule does not do.
        if report.verdict.serious and (point or not isinstance(report.claim, Triage)):
            reservations.append(" ".join(report.verdict.lines[:2]))
        reservations += _not_covered(report, point)

        self.checks += [check._replace(found=labelled(label, check.found)) for check in checks]
        self.reservations += [labelled(label, text) for text in reservations]
        return True


def _require_made_from(rule: Triage, report: Report) -> None:
    sizes = [group.rows.total for group in rule.groups[1:]]
    has_same_rows = rule.label == report.label and sizes == report.curves.group_count.tolist()
    if not has_same_rows or not rule.rule.reads_like(report.rule):
        raise ValueError(f"{rule!r} was not made from this report. Pass it to the report whose `triage` gave it.")


# Below, ``point`` is a report's curves at just one coverage.


def _check_groups(report: Report, point: SelectiveCurves, limits: Limits) -> Iterator[Check]:
    if limits.min_worst_accuracy is not None:
        unit = "class" if report.task.classes_are_groups else "group"
        limit = f"at least {100 * limits.min_worst_accuracy:.12g}% accuracy in every {unit}, {_when(point)}"
        yield Check(limit, *_lowest_accuracy(report, point, limits.min_worst_accuracy))
    if limits.max_gap is not None:
        limit = f"a gap of at most {100 * limits.max_gap:.12g} points for the worst group, {_when(point)}"
        yield Check(limit, *_worst_gap(report, point, limits.max_gap))


def _lowest_accuracy(report: Report, point: SelectiveCurves, floor: float) -> tuple[str, bool]:
    """Describe the lowest group that has enough rows, and say whether it reaches ``floor``."""
    kept, correct = point.group_kept[:, 0], point.group_kept_correct[:, 0]
    accuracies = (correct.double() / kept).nan_to_num(-1).where(is_judged(point), 2)
    lowest = accuracies.argmin()
    name, accuracy = group_name(report.group_names[lowest]), float(accuracies[lowest])
    if not 0 <= accuracy <= 1:
        return _TOO_FEW_ROWS.format(name), False
    counts = f"{correct[lowest]:,} of {kept[lowest]:,}"
    return f"The lowest is {name}, with accuracy {hundredths(accuracy, floor)}% ({counts})", accuracy >= floor


def _worst_gap(report: Report, point: SelectiveCurves, most: float) -> tuple[str, bool]:
    """Describe the worst group, and say whether it is at most ``most`` below its group-agnostic reference."""
    reached, requested = float(point.coverage), float(point.requested_coverage)
    if requested < 1 and (reached == 1 or reached > requested + _MOST_OVERSHOOT + 1 / point.outcome_count.sum()):
        return f"The confidences are tied, so the limit could not be checked at {percent(requested)}", False
    name = group_name(report.group_names[point.worst_group])
    gap = float(point.agnostic_accuracy[point.worst_group] - point.worst_group_accuracy)
    if np.isnan(gap):
        return _TOO_FEW_ROWS.format(name), False
    size = f"{hundredths(gap, most)} points below" if gap > 0 else f"{-100 * gap:.1f} points above"
    found = f"The worst group, {name}, is {size} the accuracy that it would have if abstention treated all groups alike"
    return found, gap <= most + 1e-6  # the rates are float32


def _check_classes(report: Report, point: SelectiveCurves, limits: Limits) -> Iterator[Check]:
    """The checks that fail where every group passes only because the model neglects a class."""
    rows, threshold = report.samples(), float(point.thresholds)
    reason = certificate.neglected_class(rows, point.thresholds.numpy(), limits.class_accuracy)
    if reason:
        yield Check(f"a model that beats guessing, and has each class mostly right {_when(point)}", reason, False)
    answers = rows.answered(threshold).by_class().tolist()
    for label, target in certificate.check_class_targets(limits.class_accuracy, rows.rule).items():
        correct, kept = answers[label][1], sum(answers[label])
        limit = f"at least {100 * target:.12g}% accuracy in class {label}, {_when(point)}"
        yield Check(limit, f"Class {label} has {correct:,} of {kept:,} right", correct / max(1, kept) >= target)


def _not_covered(report: Report, point: SelectiveCurves | None) -> Iterator[str]:
    """The classes and the groups that a check lets through. Without a ``point``, only a triage rule ships."""
    if point and report.rule.has_classes:
        lost = np.flatnonzero(certificate.is_lost(report.samples().answered(float(point.thresholds)).by_class()))
        if len(lost):
            yield f"Class {listing(list(map(str, lost)))} is mostly wrong or not answered {_when(point)}."
    curves = point or report.curves
    few = np.flatnonzero(curves.group_is_small | (curves.group_kept[:, 0] < _TELLING_ROWS))
    if len(few):
        names = [f"{group_name(report.group_names[group])} ({int(curves.group_count[group]):,} rows)" for group in few]
        yield f"These groups are under `min_rows`, or have too few answered rows to be judged: {listing(names, 20)}."


def _when(point: SelectiveCurves) -> str:
    return f"when {percent(point.coverage)} of the rows are answered"


# Whether new labelled rows break the promises of a shipped rule


class RuleCheck(NamedTuple):
    """The outcome of `Report.check`. It prints as sentences."""

    broken: tuple[str, ...]
    """A sentence for each promise that the rows break by more than chance explains."""
    not_broken: tuple[str, ...]
    """The same for the other promises that were tested. That is no new certificate."""
    unchecked: tuple[str, ...]
    """A sentence for each promise that has no new rows, and one for the groups that have no promise."""

    def __str__(self) -> str:
        tested = len(self.broken + self.not_broken)
        headline = f"Promises that these rows break: {len(self.broken)} of {tested} tested."
        return "\n".join(map(printable, [headline, *self.broken, *self.not_broken, *self.unchecked]))


def check_promises(claim: Any, rows: CalibrationSet) -> RuleCheck:
    """Test each promise of a certificate or a triage rule, with an equal share of its ``delta``."""
    _require_checkable(claim, rows)
    if claim.rule.cuts:
        is_cleared, is_flagged = rows.score < claim.rule.cuts[0], rows.score > claim.rule.cuts[1]
        losses = {"missed": is_cleared, "false_alarms": is_flagged, "review": ~(is_cleared | is_flagged)}
    else:
        losses = {"error": ~rows.is_correct, "review": rows.confidence < claim.rule.threshold}

    broken, not_broken, unchecked = [], [], []
    for promise, places in zip(claim.promises, rows.of_promises(claim.promises), strict=True):
        loss, limit, whom = promise["loss"], promise["limit"], subject_of(promise)
        strata, weights = [places], None
        # A limit on review may hold in a mix of groups. Each then has a bound of its own, and they are summed.
        mix = promise["weights"] or rows.promise(loss, limit)["weights"]
        if mix:
            strata = rows.of_promises([promise | {"group": name} for name in mix if mix[name]])
            weights = list(filter(None, mix.values()))
        threshold = claim.rule.threshold if loss == "error" else -np.inf
        # With the loss in the place of correctness, an accuracy is its rate.
        sizes, rates, effective = rows._replace(is_correct=losses[loss]).tally(strata, threshold)
        if not sizes.all():
            unchecked.append(f"Not checked: in {whom}, there are no rows to show what share {LOSSES[loss]}.")
            continue
        bounds = lower_bound(rates, effective, claim.delta / len(claim.promises) / len(strata))
        rate, bound = np.average([rates, bounds], 1, weights)
        found = (
            f"in {whom}, {percent(rate)} {LOSSES[loss]} (of {sizes.sum():,.0f}). The promise is at most "
            f"{100 * limit:.10g}%."
        )
        if bound > limit:
            broken.append(f"Broken: {found}")
        else:
            not_broken.append(f"Not shown to be broken: {found}")

    if not broken + not_broken:
        raise ValueError(f"No promise can be checked. Give the groups that were certified, by name. {unchecked[0]}")
    unknown = set(rows.group_names) - {promise["group"] for promise in claim.promises}
    if unknown:
        unchecked.append(f"Not checked: the rule promises nothing for {listing(sorted(unknown), 20)}.")
    return RuleCheck(tuple(broken), tuple(not_broken), tuple(unchecked))


def _require_checkable(claim: Any, rows: CalibrationSet) -> None:
    if not claim.promises:
        raise ValueError(
            "This rule records no promises, so it cannot be checked: it was not certified, or version 0.3 or earlier "
            "made it. An older rule still ships. Certify again to get one that can be checked."
        )
    if rows.label != claim.label or not replace(claim.rule, column=rows.rule.column).reads_like(rows.rule):
        raise ValueError(
            "These rows were not read as the certified ones were. Evaluate them with the same options, and for a "
            "repair's rule use `report.second_opinion` or `report.refit`, with the same head. "
            f"Certified: label {claim.label!r}, {claim.rule}. These rows: label {rows.label!r}, {rows.rule}."
        )
    if claim.is_clustered and rows.cluster is None:
        raise ValueError("The rule was certified with clusters, so its check needs them: give `clusters` (--cluster).")
    if rows.refusal:
        raise ValueError(f"Rows that may not certify a rule may not check one. {rows.refusal}")
