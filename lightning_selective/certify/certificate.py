"""One threshold at which every group reaches a target accuracy, with a guarantee, or the reason why there is none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from lightning_selective.certify.calibration import CalibrationSet, Claim
from lightning_selective.certify.rule import Rule
from lightning_selective.certify.thresholds import Candidates
from lightning_selective.functional import inputs, options
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.scores import settle
from lightning_selective.judge.findings import FEW_ROWS
from lightning_selective.judge.sentences import why_useless
from lightning_selective.text import hundredths, listing, percent

TELLING_ROWS = 10  # fewer kept rows than this say little about a group or a class
_STEPS = 10_000  # with a budget for review, the promised accuracy is rounded down to one in this many
_GOOD_AUC = 0.6


@dataclass(frozen=True, repr=False)
class Certificate(Claim):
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
    review: float | None = None
    """The limit on the share of abstentions, if that was given. ``accuracy`` is then the best that can be promised."""
    goal: str = ""
    """All that was asked for, in words."""
    label: str | None = None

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
    rows = CalibrationSet.from_tensors(
        rule, preds, target, groups, num_groups, confidence, clusters, group_names, ignore_index
    )
    return certify(rows, accuracy, None, delta, min_group_coverage, class_accuracy, coverages)


def certify(
    rows: CalibrationSet,
    accuracy: float | None = None,
    review: float | None = None,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    class_accuracy: float | Sequence[float] | None = None,
    coverages: Numbers | None = None,
) -> Certificate:
    """Find the lowest threshold that reaches ``accuracy``, or the best accuracy within a budget for ``review``.

    Every certificate is made here, so all pass the same guards.
    """
    if (accuracy is None) == (review is None):
        raise ValueError("Give either `accuracy`, the target for every group, or `review`, the most to abstain on.")
    if review is None:
        accuracy = options.check_float("accuracy", accuracy, "(0, 1)")
    else:
        review = options.check_float("review", review, "(0, 1)")
    delta = options.check_float("delta", delta, "(0, 1)")
    min_group_coverage = options.check_float("min_group_coverage", min_group_coverage, "[0, 1]")
    size, classes = len(rows.group_names), rows.rule.classes
    class_targets = check_class_targets(class_accuracy, classes)
    if len(rows.exempt) == size and (review or not any(class_targets)):
        raise ValueError("No group has `min_rows` rows, so there is nothing to certify. Lower `min_rows`.")

    goal = f" in {rows.every_group()}"
    if any(class_targets):
        goal += ", and " + listing([f"{100 * each:.10g}% in class {k}" for k, each in enumerate(class_targets) if each])
    if min_group_coverage:
        goal += f", with at least {100 * min_group_coverage:.10g}% of each one's held-out rows kept"
    if review:
        goal += f", with at most {100 * review:.10g}% of all rows sent to review"
    if rows.cluster is not None:
        goal += ", with each cluster as one observation"

    # The tables of the candidates, and these, have a part for each group and then each class.
    candidates = Candidates(rows, coverages, review, delta)
    names = [*rows.group_names, *(f"class {label}" for label in range(classes))]
    targets = np.array([accuracy or rows.rule.chance + 1 / _STEPS] * size + class_targets)
    targets[list(rows.exempt)] = 0
    bound = np.flatnonzero(targets)
    is_allowed = (candidates.kept >= candidates.total * min_group_coverage * (1 - 1e-12))[bound].all(0)
    passing = np.flatnonzero(candidates.passes(targets).all(0) & is_allowed)[::-1]

    # The passing candidate with the most coverage wins, or with a budget the one with the best bound.
    at = passing[0] if len(passing) else -1
    promised = accuracy
    if review and len(passing):
        floors = candidates.lower_bounds()[bound[bound < size]].min(0)
        at = passing[floors[passing].argmax()]
        promised = math.floor(floors[at] * _STEPS) / _STEPS
    total, kept, correct = candidates.total[:, 0], candidates.kept[:, at], candidates.correct[:, at]

    # The guards refuse whatever the tests say.
    reason = rows.refusal or useless_model(rows)
    blocking, could_help = size, False
    # Where nothing passes, a class that every candidate loses is the deeper cause.
    is_always_lost = is_lost(candidates.kept, candidates.correct)[size:].any(0).all()
    if not reason and class_accuracy is None and rows.size and (len(passing) or is_always_lost):
        reason = lost_class(rows, kept[size:], correct[size:])
    if not reason and not len(passing):
        reason, blocking, could_help = _diagnose(candidates, names, size, targets, is_allowed)
    certificate = partial(
        Certificate,
        delta=delta,
        own_confidence=rows.rule.confidence == "own",
        review=review,
        label=rows.label,
        is_clustered=rows.cluster is not None,
        example=rows.example,
    )
    if reason:
        least_goal = "an accuracy better than guessing" if rows.rule.has_classes else "any accuracy"
        goal = (f"{100 * accuracy:.10g}% accuracy" if accuracy else least_goal) + goal
        return certificate(
            blocking_group=blocking if blocking < size else None,
            more_data_could_help=could_help,
            accuracy=accuracy or 0.0,
            message=f"No threshold can be certified for {goal}. {reason}",
            rule=rows.rule,
            goal=goal,
        )

    assert promised is not None
    promises = [rows.promise("error", 1 - promised, group) for group in bound[bound < size]]
    promises += [rows.promise("error", 1 - each, true_class=k) for k, each in enumerate(class_targets) if each]
    if review:
        promises.append(rows.promise("review", review))
    threshold = float(candidates.thresholds[at])
    coverage = float(np.mean(rows.confidence >= threshold))
    with np.errstate(invalid="ignore"):
        shares, observed = kept / total, correct / kept
    goal = f"{100 * promised:.10g}% accuracy{goal}"
    what = "every row" if coverage == 1 else f"the rows with {rows.rule.describe(threshold)}"
    least = bound[shares[bound].argmin()]
    message = (
        f"Certified: with probability {100 * (1 - delta):g}%, keeping {what} gives {goal}. That is "
        f"{percent(coverage)} of the held-out rows, and {percent(shares[least])} of {names[least]}, the least kept. "
        f"{rows.assumptions(limits_review=review is not None)}"
    )
    if any(class_targets):
        message += " A class's target needs the same mix of groups within that class."
    sacrificed = _sacrificed(total[size:], kept[size:], correct[size:]) if rows.rule.has_classes else None
    if sacrificed is not None:
        part = size + sacrificed
        message = (
            f"This threshold sacrifices {names[part]}: of its {total[part]:,} rows it keeps {kept[part]:,} and "
            f"gets {correct[part]:,} right. Set `class_accuracy` to rule that out. {message}"
        )
    return certificate(
        certified=True,
        threshold=threshold,
        coverage=coverage,
        group_coverage=tuple(shares[:size].tolist()),
        group_accuracy=tuple(observed[:size].tolist()),
        accuracy=promised,
        message=message,
        rule=replace(rows.rule, precision=rows.confidence.dtype.name, threshold=threshold),
        sacrificed_class=sacrificed,
        goal=goal,
        promises=tuple(promises),
    )


def check_class_targets(given: Any, classes: int) -> list[float]:
    if classes == inputs.NO_CLASSES and given is not None:
        raise ValueError(f"{inputs.NEEDS_CLASSES.format('`class_accuracy`')} Leave it out.")
    each = [given or 0.0] * classes if np.ndim(given) == 0 else list(given)
    if len(each) != classes:
        raise ValueError(f"`class_accuracy` must be one number, or one for each of the {classes} classes, got {given}.")
    return [options.check_float("class_accuracy", value, "[0, 1)") for value in each]


# The guards against a model that passes by neglecting a class. Release checks use them too.


def useless_model(rows: CalibrationSet) -> str | None:
    """Why the model is no use at any threshold: it predicts one class, or is no better than chance."""
    by_class = rows.by_class()
    predicted = by_class[:, 1] + by_class[::-1, 0] if len(by_class) == 2 else None
    reason = why_useless(by_class, predicted)
    return reason and f"{reason} {_remedy(rows)}"


def lost_class(rows: CalibrationSet, kept: np.ndarray, correct: np.ndarray) -> str | None:
    """Why a threshold fails one of two classes, given how many rows of each it keeps and gets right."""
    lost = np.flatnonzero(is_lost(kept, correct))
    if len(kept) != 2 or not len(lost):
        return None
    label, totals = lost[-1], rows.by_class().sum(1)
    cases = "positives" if label else "negatives"
    remedy = _remedy(rows) if totals.all() else "Add rows of the class that has none."
    return (
        f"Of {totals[label]:,} {cases}, {kept[label]:,} are answered and {correct[label]:,} are right. {remedy} Set "
        "`class_accuracy` to require more of each class, or to 0 to accept this."
    )


def is_lost(kept: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Whether a class has no answered row, or is wrong on most of them."""
    return (kept == 0) | (2 * correct < kept)


def _sacrificed(total: np.ndarray, kept: np.ndarray, correct: np.ndarray) -> int | None:
    """A class that the threshold gets mostly wrong, or keeps at under half the usual rate."""
    suffers = is_lost(kept, correct) | (2 * kept * total.sum() < kept.sum() * total)
    found = np.flatnonzero(suffers & (total >= FEW_ROWS)).tolist()
    return min(found, key=lambda label: correct[label] / total[label], default=None)


def _remedy(rows: CalibrationSet) -> str:
    """Tell a misplaced decision threshold from scores that do not separate the classes."""
    if rows.rule.classes != 2 or rows.rule.confidence != "softmax_response":
        return "Improve the model, or with two classes move `decision_threshold`."
    positives, negatives = rows.score[rows.target == 1], rows.score[rows.target == 0]
    auc = stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives)
    if auc < _GOOD_AUC:
        return f"The scores do not rank the classes well (AUC {auc:.2f}). Improve the model."
    reaching = np.count_nonzero(rows.score > 0)
    how_many = f"{reaching:,} of {rows.size:,} scores reach" if reaching else "No score reaches"
    return (
        f"{how_many} the decision threshold of {rows.rule.decision_threshold:g}, though the ranking is good (AUC "
        f"{auc:.2f}). Move `decision_threshold`, or use triage."
    )


def _diagnose(
    candidates: Candidates, names: list[str], num_groups: int, targets: np.ndarray, is_allowed: np.ndarray
) -> tuple[str, int, bool]:
    """Why no allowed candidate passes, the group or class that blocks, and whether more data could help."""
    parts, passes = np.flatnonzero(targets), candidates.passes(targets)
    part = int(parts[candidates.total[parts].argmin()])
    if not candidates.total[part]:
        return f"{names[part]} blocks: it has no rows. Add some, or leave it out.", part, False
    if passes.all(0).any() or not is_allowed.any():
        at = max(np.flatnonzero(passes.all(0)), default=-1)
        shares = candidates.kept[parts, at] / candidates.total[parts, 0]
        part = int(parts[shares.argmin()])
        return f"`min_group_coverage` blocks: at best {percent(shares.min())} of {names[part]} is kept.", part, False

    opening = ""
    suits_groups = passes[:num_groups].all(0) & is_allowed
    if suits_groups.any():
        opening = "The groups alone could be certified, but `class_accuracy` is not met. "
        parts, is_allowed = parts[parts >= num_groups], suits_groups
    else:
        parts = parts[parts < num_groups]
    target, total = targets[parts, None], candidates.total[parts]
    kept, correct = candidates.kept[parts], candidates.correct[parts]
    observed = correct / kept.clip(1)
    is_plausible = stats.binom.cdf(correct, kept, target) > 0.05
    # A small group leaves the question open unless even its few rows are clearly below the target.
    is_unknown = (total < FEW_ROWS) & is_plausible[:, -1:]
    is_hopeful = (((observed > target) & (kept >= TELLING_ROWS)) | is_unknown) & is_allowed
    could_help = is_hopeful.all(0).any()
    if could_help:
        p_values = stats.binom.sf(correct - 1, kept, target)
        at = np.where(is_hopeful.all(0), p_values.max(0), np.inf).argmin()
        weakest = p_values[:, at].argmax()
        reason = (
            f"at best {correct[weakest, at]:,} of its {kept[weakest, at]:,} kept rows are correct, too few to be sure "
            f"(even without an error it takes about {math.ceil(math.log(candidates.level, target[weakest, 0])):,} "
            "independent ones)."
        )
    else:
        best = np.where((kept >= total.clip(max=TELLING_ROWS)) & is_allowed, observed, 0).max(1)
        weakest = np.lexsort((best, is_hopeful.sum(1)))[0]
        # Just short of the target is within the noise of the sample.
        could_help = (is_plausible & (kept >= total.clip(max=FEW_ROWS)) & is_allowed).all(0).any()
        most = hundredths(best[weakest], target[weakest, 0])
        reason = f"it reaches at most {most}% accuracy at any allowed threshold that keeps enough of it."
        if is_hopeful[weakest].any():
            reason = "it reaches the target only at thresholds where another group does not."
    advice = "More data could help." if could_help else "Improve the model, or lower the target."
    return f"{opening}{names[parts[weakest]]} blocks: {reason} {advice}", int(parts[weakest]), bool(could_help)
