"""One threshold at which every group reaches a target accuracy, with a guarantee, or the reason why there is none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats
from torch import Tensor

from lightning_selective.certify.calibration import CalibrationSet, Claim, Promise, places_of, subject_of
from lightning_selective.certify.rule import Confidence, Rule
from lightning_selective.certify.thresholds import in_order, lower_bound, place_candidates
from lightning_selective.functional import inputs, options
from lightning_selective.functional.rows import Encoding, checked_rows
from lightning_selective.judge.findings import FEW_ROWS, why_useless
from lightning_selective.text import group_name, listing, percent

ClassAccuracy = float | Sequence[float] | None
"""A target for the answered rows of each true class: one for all, or one each, with 0 for none."""
_STEPS = 10_000  # with a budget for review, the promised accuracy is rounded down to one in this many
_GOOD_AUC = 0.6


@dataclass(frozen=True, repr=False)
class Certificate(Claim):
    """The outcome of `certify_threshold`. ``str()`` explains it. Per-group fields are None unless ``certified``."""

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
    own_confidence: bool = False
    """Whether ``threshold`` is on a ``confidence`` that was passed in, and not on the softmax response."""
    rule: Rule | None = None
    """How the model's output was read. `SelectiveModel` reads it the same way."""
    sacrificed_class: int | None = None
    """A class that fares badly at the threshold, although every group reaches the target."""
    review: float | None = None
    """The limit on the share of abstentions, if that was given. ``accuracy`` is then the best that can be promised."""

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
    coverages: options.Numbers | None = None,
    confidence: Tensor | None = None,
    group_names: Sequence[str] | None = None,
    input_type: options.InputType | None = None,
    ignore_index: int | None = -100,
    class_accuracy: ClassAccuracy = None,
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
    cut = options.check_decision_threshold(decision_threshold)
    encoding = Encoding(num_groups, input_type, ignore_index, cut)
    encoded = checked_rows(encoding, preds, target, groups, confidence, clusters)
    kind: Confidence = "softmax_response" if confidence is None else "own"
    rule = Rule(inputs.num_classes(preds), input_type or "logits", cut, kind)
    rows = CalibrationSet.decode(encoded, rule, options.check_group_names(group_names, num_groups))
    return certify(rows, accuracy, None, delta, min_group_coverage, class_accuracy, coverages)


def certify(
    rows: CalibrationSet,
    accuracy: float | None = None,
    review: float | None = None,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    class_accuracy: ClassAccuracy = None,
    coverages: options.Numbers | None = None,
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
        accuracy = rows.rule.chance + 1 / _STEPS  # the least that is worth promising
    min_coverage = options.check_float("min_group_coverage", min_group_coverage, "[0, 1]")
    class_targets = check_class_targets(class_accuracy, rows.rule)
    if not len(rows.covered) and (review or not class_targets):
        raise ValueError("No group has `min_rows` rows, so there is nothing to certify. Lower `min_rows`.")

    # The certificate starts as what was asked for. The tests then grant it or name the obstacle.
    asked = Certificate(
        delta=options.check_float("delta", delta, "(0, 1)"),
        label=rows.label,
        is_clustered=rows.cluster is not None,
        example=rows.example,
        accuracy=accuracy,
        own_confidence=rows.rule.confidence == "own",
        rule=rows.rule,
        review=review,
    )
    rows = in_order(rows)
    found, thresholds = _test_candidates(asked, rows, _promises(rows, accuracy, class_targets), coverages, min_coverage)
    refusal = rows.refusal or neglected_class(rows, thresholds, class_accuracy)
    if refusal:  # whatever the tests say
        found = replace(asked, message=refusal)

    goal = f"{100 * found.accuracy:.10g}% accuracy in {rows.every_group()}"
    if class_targets:
        goal += ", and " + listing([f"{100 * each:.10g}% in class {label}" for label, each in class_targets.items()])
    if min_coverage:
        goal += f", with at least {100 * min_coverage:.10g}% of each one's held-out rows kept"
    if review:
        goal += f", with at most {100 * review:.10g}% of all rows sent to review"
    if found.certified:
        return _complete(replace(found, goal=goal), rows, thresholds.item(), class_targets)
    return replace(found, goal=goal, message=f"No threshold can be certified for {goal}. {found.message}")


def check_class_targets(given: ClassAccuracy, rule: Rule) -> dict[int, float]:
    """The classes that have a target, each with its own."""
    if given is None:
        return {}
    if not rule.has_classes:
        raise ValueError(f"{inputs.NEEDS_CLASSES.format('`class_accuracy`')} Leave it out.")
    if np.shape(given) not in ((), (rule.classes,)):
        raise ValueError(f"`class_accuracy` must be one number, or {rule.classes}: one for each class. Got {given}.")
    each = [options.check_float("class_accuracy", value, "[0, 1)") for value in np.full(rule.classes, given).tolist()]
    return {label: target for label, target in enumerate(each) if target}


def _promises(rows: CalibrationSet, accuracy: float, class_targets: dict[int, float]) -> list[Promise]:
    """Those about errors: of each group that is not exempt, and then of each class that has a target."""
    promises = [rows.promise("error", 1 - accuracy, group) for group in rows.covered]
    return promises + [rows.promise("error", 1 - each, true_class=label) for label, each in class_targets.items()]


def _test_candidates(
    asked: Certificate,
    rows: CalibrationSet,
    promises: list[Promise],
    coverages: options.Numbers | None,
    min_coverage: float,
) -> tuple[Certificate, np.ndarray]:
    """Test each promise at each candidate threshold. The tables here are ``[promises, candidates]``.

    Returns:
        ``asked`` as certified, and the winning threshold alone. Or ``asked`` with the obstacle, and all candidates.
    """
    level = asked.delta / 2 if asked.review else asked.delta  # a budget takes the other half
    thresholds, tested = place_candidates(rows, coverages, asked.review, level)
    level /= len(thresholds)
    targets = 1 - np.vstack([promise["limit"] for promise in promises])
    _, observed, trials = tested.tally(tested.of_promises(promises), thresholds)
    p_values = np.where(observed > 0, special.betainc(observed * trials, (1 - observed) * trials + 1, targets), 1)

    # All the exact binomial tests must pass, so their number needs no correction. A candidate that passes hands its
    # level on to the next (Wiens's fallback, 2003), which needs thresholds that were placed on other rows.
    passing, inherited = [], 0.0
    for at, p_value in enumerate(p_values.max(0)):
        passes = p_value <= level + inherited
        inherited = level + inherited if passes and tested.size < rows.size else 0
        if passes:
            passing.append(at)

    winners = passing[::-1]
    if min_coverage or not winners:  # both of these need the counts of all the rows
        parts = rows.of_promises(promises)
        counts, total = rows.tally(parts, thresholds), np.vstack(list(map(len, parts)))
        is_allowed = (counts[0] >= total * min_coverage * (1 - 1e-12)).all(0)
        winners = [at for at in winners if is_allowed[at]]
    if not winners:
        part, reason, could_help = _diagnose(counts, total, targets, is_allowed)
        message = f"{subject_of(promises[part])} blocks: {reason}"
        if passing or not is_allowed.any():
            message += " A lower `min_group_coverage` would allow other thresholds."
        group = rows.covered.item(part) if part < len(rows.covered) else None
        return replace(asked, message=message, blocking_group=group, more_data_could_help=could_help), thresholds

    # The most coverage wins, or with a budget the best bound on the lowest group.
    winner, accuracy = winners[0], asked.accuracy
    if asked.review:
        floors = lower_bound(observed, trials, level)[: len(rows.covered)].min(0)
        winner = max(winners, key=floors.item)
        accuracy = int(floors[winner] * _STEPS) / _STEPS
    return replace(asked, certified=True, accuracy=accuracy), thresholds[[winner]]


def _diagnose(
    counts: np.ndarray, total: np.ndarray, targets: np.ndarray, is_allowed: np.ndarray
) -> tuple[int, str, bool]:
    """The promise that most stands in the way, how near it comes, and whether more data could help. It is advice."""
    if not total.all():
        return total.argmin().item(), "it has no rows. Add some, or leave it out.", False
    kept, observed, trials = np.nan_to_num(counts)
    noise = trials.clip(1) ** -0.5
    # There is hope where a quarter of the rows or more come within 1.65 standard errors of the target. Fewer rows must
    # be a standard error above it, as the best of many small samples comes near it by chance.
    errors_above = (observed - targets) / noise / np.sqrt(targets * (1 - targets))
    is_hopeful = is_allowed & (errors_above > np.where(kept >= total / 4, -1.65, 1))
    could_help = is_hopeful.all(0).any().item()
    advice = "These rows show no threshold that suits it and all the others. Improve the model, or ask for less."
    if could_help:
        is_allowed, advice = is_hopeful.all(0), "That is too few to be sure. More data could help."

    # A promise without hope blocks first, and otherwise the one with the least room, after allowing for noise.
    room = np.where(is_allowed, observed - noise - targets, -np.inf)
    part = np.lexsort([room.max(1), is_hopeful.any(1)])[0]
    best = part, room[part].argmax()
    found = f"at its most convincing threshold, {percent(observed[best])} of its {kept[best]:,.0f} answers are right."
    return part, f"{found} {advice}", could_help


@np.errstate(invalid="ignore")  # an exempt group may have no rows
def _complete(
    granted: Certificate, rows: CalibrationSet, threshold: float, class_targets: dict[int, float]
) -> Certificate:
    """Add the winning threshold, with what it promises and what it does to the held-out rows."""
    promises = _promises(rows, granted.accuracy, class_targets)
    if granted.review:
        promises.append(rows.promise("review", granted.review))
    (kept, total), (observed, _), _ = rows.tally(rows.of_groups(), [threshold, -np.inf]).swapaxes(1, 2)
    shares, answered = kept / total, rows.answered(threshold)
    coverage, least = answered.size / rows.size, np.nan_to_num(shares, nan=2).argmin()

    what = "every row" if coverage == 1 else f"the rows with {rows.rule.describe(threshold)}"
    message = (
        f"Certified: with probability {100 * (1 - granted.delta):g}%, keeping {what} gives {granted.goal}. That is "
        f"{percent(coverage)} of the held-out rows, and {percent(shares[least])} of "
        f"{group_name(rows.group_names[least])}, the least kept. {rows.assumptions(granted.review is not None)}"
    )
    if class_targets:
        message += " A class's target needs the same mix of groups within that class."

    # A class is sacrificed if it is mostly wrong, or kept at under half the usual rate.
    class_total, answers = rows.by_class().sum(1), answered.by_class()
    suffers = (is_lost(answers) | (2 * answers.sum(1) < coverage * class_total)) & (class_total >= FEW_ROWS)
    sacrificed = None
    if rows.rule.has_classes and suffers.any():
        sacrificed = np.where(suffers, answers[:, 1] / class_total, 2).argmin().item()
        message = (
            f"This threshold sacrifices class {sacrificed}: of its {class_total[sacrificed]:,} rows it keeps "
            f"{answers[sacrificed].sum():,} and gets {answers[sacrificed, 1]:,} right. Set `class_accuracy` to rule "
            f"that out. {message}"
        )
    return replace(
        granted,
        threshold=threshold,
        coverage=coverage,
        group_coverage=tuple(shares.tolist()),
        group_accuracy=tuple(observed.tolist()),
        message=message,
        rule=replace(rows.rule, precision=rows.confidence.dtype.name, threshold=threshold),
        sacrificed_class=sacrificed,
        promises=tuple(promises),
    )


# The guards against a model that passes by neglecting a class. Release checks use them too.


def neglected_class(rows: CalibrationSet, thresholds: np.ndarray, class_accuracy: ClassAccuracy) -> str | None:
    """Why the model is no use at any threshold, or loses one of two classes at each of these, and what to do.

    A ``class_accuracy`` is the user's own word on the second.
    """
    by_class = rows.by_class()
    reason = why_useless(by_class)
    if len(by_class) != 2:
        return reason and f"{reason} Improve the model."
    if not reason and class_accuracy is None:
        _, accuracies, _ = rows.tally(places_of(rows.target, 2), thresholds)
        if (accuracies >= 0.5).all(0).any():
            return None
        answers = rows.answered(thresholds[-1]).by_class()
        for label in np.flatnonzero(is_lost(answers)):
            reason = (
                f"Of {by_class[label].sum():,} {('negatives', 'positives')[label]}, {answers[label].sum():,} are "
                f"answered and {answers[label, 1]:,} are right. Set `class_accuracy` to require more of each class, or "
                "to 0 to accept this."
            )
    return reason and f"{reason} {_remedy(rows)}"


def is_lost(answers: np.ndarray) -> np.ndarray:
    """Whether each class has no answered row, or is wrong on most of them. See `CalibrationSet.by_class`."""
    wrong, correct = answers.T
    return (correct < wrong) | (correct == 0)


def _remedy(rows: CalibrationSet) -> str:
    """With two classes, tell a misplaced decision threshold from scores that do not separate them."""
    if not rows.by_class().any(1).all():
        return "Add rows of the class that has none."
    if rows.rule.confidence != "softmax_response":
        return "Improve the model, or move `decision_threshold`."
    positives, negatives = rows.score[rows.target == 1], rows.score[rows.target == 0]
    auc = stats.mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives)
    if auc < _GOOD_AUC:
        return f"The scores do not rank the classes well (AUC {auc:.2f}). Improve the model."
    return (
        f"{np.count_nonzero(rows.score > 0):,} of {rows.size:,} scores reach the decision threshold of "
        f"{rows.rule.decision_threshold:g}, though the ranking is good (AUC {auc:.2f}). Move `decision_threshold`, or "
        "use triage."
    )
