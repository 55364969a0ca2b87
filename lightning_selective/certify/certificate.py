"""One threshold at which every group reaches a target accuracy, with a guarantee."""

import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_selective.certify.calibration import CarriesExample, Evidence
from lightning_selective.certify.candidates import Candidates, find_candidates
from lightning_selective.certify.obstacles import diagnose, is_lost, lost_class, useless_model
from lightning_selective.certify.rule import Rule
from lightning_selective.functional import inputs, options
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.scores import settle
from lightning_selective.judge.findings import FEW_ROWS
from lightning_selective.text import listing, percent

_STEP = 1e-4  # with a budget for review, the promise is rounded down to this


@dataclass(frozen=True, repr=False)
class Certificate(CarriesExample):
    """The outcome of `certify_threshold`. ``str()`` explains it. Per-group fields are None unless ``certified``."""

    certified: bool = False
    threshold: float | None = None
    """Keep a row when its confidence is at least this: by default its softmax response, which is no probability.

    It lies halfway between the held-out scores that it separates. None if nothing is certified.
    """
    coverage: float = 0.0
    """The share of the held-out rows kept; 0 if nothing is certified."""
    group_coverage: tuple[float, ...] | None = None
    group_accuracy: tuple[float, ...] | None = None
    """As observed on the held-out rows. The guarantee is about ``accuracy``, not about these."""
    blocking_group: int | None = None
    """The group that most stands in the way, if nothing is certified and it is a group that does."""
    more_data_could_help: bool = False
    accuracy: float = 0.0
    delta: float = 0.05
    message: str = ""
    own_confidence: bool = False
    """Whether ``threshold`` is on a ``confidence`` that was passed in, and not on the softmax response."""
    rule: Rule | None = None
    """How the model's output was read. `SelectiveModel` reads it the same way."""
    sacrificed_class: int | None = None
    """A class that fares badly at the threshold, although every group reaches the target."""
    cautions: tuple[str, ...] = ()
    """Reasons why the guarantee may not hold, as stored by versions up to 0.3. Such rows now certify nothing."""
    review: float | None = None
    """The limit on the share of abstentions, if that was given. ``accuracy`` is then the best that can be promised."""
    goal: str = ""
    """All that was asked for, in words."""
    label: str | None = None
    example: InitVar[Any] = None

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        if not self.certified:
            return "<Certificate: not certified>"
        return f"<Certificate: {percent(self.accuracy)} in every group, {percent(self.coverage)} answered>"


def certify_threshold(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    accuracy: float,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    coverages: Numbers | None = None,
    confidence: Tensor | None = None,
    group_names: Sequence[str] | None = None,
    input_type: InputType | None = None,
    ignore_index: int | None = -100,
    class_accuracy: float | Sequence[float] | None = None,
    decision_threshold: float = 0.5,
    clusters: Tensor | None = None,
) -> Certificate:
    """Find the lowest threshold at which, with probability ``1 − delta``, every group reaches ``accuracy``.

    The rows (or the clusters) must be independent, drawn like those of deployment, and not used to train or pick the
    model. The arguments that are not listed here are those of `functional.selective_curves`.

    Args:
        accuracy: The target for each group's accuracy on its kept rows.
        delta: The chance allowed of certifying a threshold that misses the target.
        min_group_coverage: Consider only thresholds that keep this share of each group's held-out rows, and of each
            class's that has a target.
        coverages: Where the candidates lie, chosen before seeing the data. By default ``√N / 2`` even steps, between 10
            and 200: more would weaken each test, and fewer would waste coverage.
        group_names: For the message.
        class_accuracy: A target for the kept rows of each true class as well: one for all, or one each, with 0 for
            none. With two classes these are (specificity, sensitivity), and without them no threshold is certified at
            which a class is unanswered or mostly wrong.

    Examples:
        >>> import torch
        >>> margins, rows = torch.linspace(0.01, 5, 2000), torch.arange(2000)
        >>> logits = torch.where(rows % 4 < 2, margins, -margins)
        >>> target = ((logits > 0) == (margins > 1)).long()  # wrong on the least confident fifth
        >>> certificate = certify_threshold(logits, target, rows % 2, 2, accuracy=0.99)
        >>> certificate.certified, 0.7 < certificate.coverage < 0.81, certificate.group_accuracy
        (True, True, (1.0, 1.0))
    """
    input_type, target = settle(preds, target, input_type, ignore_index)
    rule = Rule(
        classes=inputs.num_classes(preds),
        input_type=input_type,
        decision_threshold=options.check_decision_threshold(decision_threshold),
        confidence="softmax_response" if confidence is None else "own",
    )
    evidence = Evidence.from_tensors(
        rule,
        preds,
        target,
        groups,
        num_groups,
        confidence=confidence,
        clusters=clusters,
        group_names=group_names,
        ignore_index=ignore_index,
    )
    return certify(
        evidence,
        accuracy=accuracy,
        delta=delta,
        min_group_coverage=min_group_coverage,
        class_accuracy=class_accuracy,
        coverages=coverages,
    )


def certify(
    evidence: Evidence,
    *,
    accuracy: float | None = None,
    review: float | None = None,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    class_accuracy: float | Sequence[float] | None = None,
    coverages: Numbers | None = None,
) -> Certificate:
    """The lowest threshold that reaches ``accuracy``, or the best accuracy within a budget for ``review``.

    Every certificate is made here, so all pass the same guards.
    """
    if (accuracy is None) == (review is None):
        raise ValueError("Give either `accuracy`, the target for every group, or `review`, the most to abstain on.")
    accuracy = None if accuracy is None else options.check_float("accuracy", accuracy, "(0, 1)")
    review = None if review is None else options.check_float("review", review, "(0, 1)")
    delta = options.check_float("delta", delta, "(0, 1)")
    min_group_coverage = options.check_float("min_group_coverage", min_group_coverage, "[0, 1]")
    class_targets = check_class_targets(class_accuracy, evidence.rule.classes)
    if len(evidence.exempt) == len(evidence.group_names) and not (any(class_targets) and review is None):
        raise ValueError("No group has `min_rows` rows, so there is nothing to certify. Lower `min_rows`.")

    size = len(evidence.group_names)
    blank = Certificate(
        accuracy=accuracy or 0.0,
        delta=delta,
        own_confidence=evidence.rule.confidence == "own",
        rule=evidence.rule,
        review=review,
        goal=_goal(evidence, accuracy, review, class_targets, min_group_coverage),
        label=evidence.label,
        example=evidence.example,
    )

    def refused(reason: str, row: int = size, could_help: bool = False) -> Certificate:
        message = f"No threshold can be certified for {blank.goal}. {reason}"
        return replace(
            blank, blocking_group=row if row < size else None, more_data_could_help=could_help, message=message
        )

    candidates = find_candidates(evidence, coverages, review, delta)
    names = [*evidence.group_names, *(f"class {label}" for label in range(evidence.rule.classes))]
    targets = np.array([accuracy or 1 / evidence.rule.classes + _STEP] * size + class_targets)
    targets[list(evidence.exempt)] = 0
    bound = np.flatnonzero(targets)
    reason = evidence.refusal or useless_model(evidence)
    if reason:
        return refused(reason)

    passes = candidates.passes(targets)
    shares = candidates.kept / np.maximum(candidates.total, 1)
    allowed = (shares[bound] >= min_group_coverage * (1 - 1e-12)).all(0)
    passing = np.flatnonzero(passes.all(0) & allowed)[::-1]

    at = passing[0] if len(passing) else -1
    if review is not None and len(passing):
        floors = candidates.lower_bounds()[bound[bound < size]].min(0)
        at = passing[floors[passing].argmax()]
        accuracy = math.floor(floors[at] / _STEP) / round(1 / _STEP)
    kept, correct = candidates.kept[size:], candidates.correct[size:]
    # Where nothing passes, a class that every candidate loses is the deeper cause.
    if class_accuracy is None and evidence.samples.size and (len(passing) or is_lost(kept, correct).any(0).all()):
        reason = lost_class(evidence, kept[:, at], correct[:, at])
        if reason:
            return refused(reason)
    if not len(passing):
        return refused(*diagnose(candidates, names, size, targets, allowed))
    goal = _goal(evidence, accuracy, review, class_targets, min_group_coverage)
    return _granted(replace(blank, accuracy=accuracy or 0.0, goal=goal), evidence, candidates, at, names, bound)


def _granted(
    blank: Certificate, evidence: Evidence, candidates: Candidates, at: int, names: list[str], bound: np.ndarray
) -> Certificate:
    """The certificate of the candidate ``at``. ``bound`` are the rows of its tables that have a target."""
    total, kept, correct = candidates.total[:, 0], candidates.kept[:, at], candidates.correct[:, at]
    size, threshold, coverage = len(evidence.group_names), float(candidates.thresholds[at]), candidates.coverage[at]
    with np.errstate(invalid="ignore"):
        shares, observed = kept / total, correct / kept
    what = "every row" if coverage == 1 else f"the rows with {evidence.rule.describe(threshold)}"
    least = bound[shares[bound].argmin()]
    sentences = [
        f"Certified: with probability {100 * (1 - blank.delta):g}%, keeping {what} gives {blank.goal}. That is "
        f"{percent(coverage)} of the held-out rows, and {percent(shares[least])} of {names[least]}, the least kept.",
        *evidence.assumptions(limits_review=blank.review is not None),
    ]
    if bound[-1] >= size:
        sentences.append("A class's target needs the same mix of groups within that class.")
    sacrificed = _sacrificed(total[size:], kept[size:], correct[size:])
    if sacrificed is not None:
        row = size + sacrificed
        sentences.insert(
            0,
            f"This threshold sacrifices {names[row]}: of its {total[row]:,} rows it keeps {kept[row]:,} and "
            f"gets {correct[row]:,} right. Set `class_accuracy` to rule that out.",
        )
    return replace(
        blank,
        certified=True,
        rule=replace(evidence.rule, precision=evidence.samples.confidence.dtype.name, threshold=threshold),
        threshold=threshold,
        coverage=float(coverage),
        group_coverage=tuple(shares[:size].tolist()),
        group_accuracy=tuple(observed[:size].tolist()),
        message=" ".join(sentences),
        sacrificed_class=sacrificed,
    )


def check_class_targets(given: Any, classes: int) -> list[float]:
    each = [given or 0.0] * classes if np.ndim(given) == 0 else list(given)
    if len(each) != classes:
        raise ValueError(f"`class_accuracy` must be one number, or one for each of the {classes} classes, got {given}.")
    return [options.check_float("class_accuracy", value, "[0, 1)") for value in each]


def _goal(
    evidence: Evidence, accuracy: float | None, review: float | None, class_targets: list[float], least_kept: float
) -> str:
    promise = "an accuracy better than guessing" if accuracy is None else f"{100 * accuracy:.10g}% accuracy"
    goal = f"{promise} in {evidence.every_group()}"
    if classes := [f"{100 * target:.10g}% in class {label}" for label, target in enumerate(class_targets) if target]:
        goal += f", and {listing(classes)}"
    if least_kept:
        goal += f", with at least {100 * least_kept:.10g}% of each one's held-out rows kept"
    if review is not None:
        goal += f", with at most {100 * review:.10g}% of all rows sent to review"
    return goal if evidence.samples.cluster is None else f"{goal}, with each cluster as one observation"


def _sacrificed(sizes: np.ndarray, kept: np.ndarray, correct: np.ndarray) -> int | None:
    """A class that the threshold gets mostly wrong, or keeps at under half the usual rate."""
    suffers = is_lost(kept, correct) | (2 * kept * sizes.sum() < kept.sum() * sizes)
    found = np.flatnonzero(suffers & (sizes >= FEW_ROWS))
    return int(found[(correct[found] / sizes[found]).argmin()]) if len(found) else None
