"""One threshold at which every group reaches a target accuracy, with a guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from lightning_selective.decisions.findings import FEW_ROWS
from lightning_selective.decisions.obstacles import Trials, diagnose
from lightning_selective.decisions.rule import Rule
from lightning_selective.functional import options
from lightning_selective.functional.clusters import Moments, cluster_moments
from lightning_selective.functional.counting import find_thresholds
from lightning_selective.functional.curves import check_encoding, rank_rows
from lightning_selective.functional.inputs import num_classes
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import ExactRows
from lightning_selective.functional.rows import Rows, encode_rows, first_slot
from lightning_selective.text import listing, percent

_NOISE = 1e-6  # softmax responses this close count as tied, as another type or runtime may swap them


@dataclass(frozen=True)
class Certificate:
    """The outcome of `certify_threshold`. ``str()`` explains it. Per-group fields are None unless ``certified``."""

    certified: bool
    threshold: float | None
    """Keep a row when its confidence is at least this: by default its softmax response, which is no probability.

    It lies halfway between the held-out scores that it separates. None if nothing is certified.
    """
    coverage: float
    """The share of the held-out rows kept; 0 if nothing is certified."""
    group_coverage: tuple[float, ...] | None
    group_accuracy: tuple[float, ...] | None
    """As observed on the held-out rows. The guarantee is about ``accuracy``, not about these."""
    blocking_group: int | None
    """The group that most stands in the way, if nothing is certified and it is not a class that does."""
    more_data_could_help: bool
    accuracy: float
    delta: float
    message: str
    own_confidence: bool
    """Whether ``threshold`` is on a ``confidence`` that was passed in, and not on the softmax response."""
    rule: Rule | None = None
    """How the model's output was read. `SelectiveModel` reads it the same way."""
    sacrificed_class: int | None = None
    """A class that fares badly at the threshold, although every group reaches the target."""

    def __str__(self) -> str:
        return self.message


class Evidence(NamedTuple):
    """The held-out rows that a certificate rests on."""

    ranking: ExactRows
    rule: Rule
    group_names: Sequence[str]
    target: Tensor | None = None
    """Each row's class, needed with more than two."""
    exempt: Sequence[int] = ()
    """Groups that need not reach the target."""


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
    input_type: InputType = "logits",
    ignore_index: int | None = None,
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
            none. With two classes these are (specificity, sensitivity).

    Examples:
        >>> logits, groups = torch.linspace(0.01, 5, 2000), torch.arange(2000) % 2
        >>> target = (logits > 1).long()  # wrong on the least confident fifth
        >>> certificate = certify_threshold(logits, target, groups, 2, accuracy=0.99)
        >>> certificate.certified, round(certificate.coverage, 2), certificate.group_accuracy
        (True, 0.77, (1.0, 1.0))
    """
    encoding = check_encoding(num_groups, input_type, ignore_index, decision_threshold)
    names = options.check_group_names(group_names, encoding.num_groups)
    ranking = rank_rows(encode_rows(encoding, preds, target, groups, confidence, clusters), encoding)
    rule = Rule(
        classes=num_classes(preds),
        input_type=input_type,
        decision_threshold=encoding.decision_threshold,
        confidence="softmax_response" if confidence is None else "own",
    )
    return certify(
        Evidence(ranking, rule, names, target if len(target) else None),
        accuracy=accuracy,
        delta=delta,
        min_group_coverage=min_group_coverage,
        class_accuracy=class_accuracy,
        coverages=coverages,
    )


def certify(
    evidence: Evidence,
    *,
    accuracy: float,
    delta: float = 0.05,
    min_group_coverage: float = 0.0,
    class_accuracy: float | Sequence[float] | None = None,
    coverages: Numbers | None = None,
) -> Certificate:
    accuracy, delta = options.check_float("accuracy", accuracy, "(0, 1)"), options.check_float("delta", delta, "(0, 1)")
    min_group_coverage = options.check_float("min_group_coverage", min_group_coverage, "[0, 1]")
    ranking, rule, size = evidence.ranking, evidence.rule, len(evidence.group_names)
    class_targets = _class_targets(class_accuracy, rule.classes)
    rows = int(ranking.total[-1].sum())
    if coverages is None:
        steps = min(200, max(10, round(math.sqrt(rows) / 2)))
        coverages = np.arange(steps, 0, -1) / steps
    grid = tuple(sorted(set(options.check_coverages(coverages, size)), reverse=True))
    thresholds, possible = _candidates(ranking, grid, rule)

    # One row for each group, one for all the rows, and one for each class. Those without a target are only reported.
    parts = [_counts(ranking, thresholds), _counts(_by_class(evidence), thresholds)]
    total, kept, correct, effective = (np.concatenate(pair)[:-1] for pair in zip(*parts, strict=True))
    names = [*evidence.group_names, "all rows", *(f"class {label}" for label in range(rule.classes))]
    targets = np.array([accuracy] * size + [0.0] + class_targets)
    targets[list(evidence.exempt)] = 0
    if not (bound := np.flatnonzero(targets)).size:
        raise ValueError("No group has `min_rows` rows, so there is nothing to certify. Lower `min_rows`.")
    successes = effective * correct / np.maximum(kept, 1)
    tail = betainc(successes[bound], (effective - successes)[bound] + 1, targets[bound, None])  # the binomial's
    trials = Trials(
        names=[names[row] for row in bound],
        target=targets[bound, None],
        total=total[bound],
        kept=(kept * possible)[bound],
        correct=(correct * possible)[bound],
        roomy=(kept >= min_group_coverage * total.sum(1)[:, None] * (1 - 1e-12))[bound],
        p_values=np.where((correct[bound] > 0) & possible, tail, 1.0),
        level=delta / len(grid),
    )
    goal = _goal(evidence, accuracy, class_targets)
    failure = Certificate(
        certified=False,
        threshold=None,
        coverage=0.0,
        group_coverage=None,
        group_accuracy=None,
        blocking_group=None,
        more_data_could_help=False,
        accuracy=accuracy,
        delta=delta,
        message="",
        own_confidence=rule.confidence == "own",
        rule=rule,
    )
    passing = np.flatnonzero(((trials.p_values <= trials.level) & trials.roomy).all(0))
    if not len(passing):
        blocker, could_help, reason = diagnose(trials)
        advice = "could help." if could_help else "is unlikely to help: change the model or the target."
        return replace(
            failure,
            blocking_group=int(bound[blocker]) if bound[blocker] < size else None,
            more_data_could_help=could_help,
            message=f"No threshold can be certified for {goal}. {reason} More data {advice}",
        )

    at = passing[0]
    threshold = float(thresholds[at])
    with np.errstate(invalid="ignore"):
        shares, observed = kept[:, at] / total.sum(1), correct[:, at] / kept[:, at]
    what = "every row" if grid[at] == 1 else f"the rows with {rule.describe(threshold)}"
    least = bound[shares[bound].argmin()]
    message = (
        f"Certified: with probability {100 * (1 - delta):g}%, keeping {what} gives {goal}. That is "
        f"{percent(shares[size])} of the held-out rows, and {percent(shares[least])} of {names[least]}, the least kept."
    )
    classes = slice(size + 1, None)
    sacrificed = _sacrificed(total[classes], kept[classes, at], correct[classes, at])
    if sacrificed is not None:
        row = size + 1 + sacrificed
        message = (
            f"This threshold sacrifices {names[row]}: of its {total[row].sum():,} rows it keeps {kept[row, at]:,} and "
            f"gets {correct[row, at]:,} right. Set `class_accuracy` to rule that out. {message}"
        )
    return replace(
        failure,
        certified=True,
        threshold=threshold,
        coverage=float(shares[size]),
        group_coverage=tuple(shares[:size].tolist()),
        group_accuracy=tuple(observed[:size].tolist()),
        message=message,
        sacrificed_class=sacrificed,
    )


def _class_targets(given: Any, classes: int) -> list[float]:
    each = [given or 0.0] * classes if np.ndim(given) == 0 else list(given)
    if len(each) != classes:
        raise ValueError(f"`class_accuracy` must be one number, or one for each of the {classes} classes, got {given}.")
    return [options.check_float("class_accuracy", value, "[0, 1)") for value in each]


def _goal(evidence: Evidence, accuracy: float, class_targets: list[float]) -> str:
    goal = f"{100 * accuracy:g}% accuracy in every group"
    if evidence.exempt:
        goal += f" except those under `min_rows` ({listing([evidence.group_names[at] for at in evidence.exempt])})"
    if classes := [f"{100 * target:g}% in class {label}" for label, target in enumerate(class_targets) if target]:
        goal += f", and {listing(classes)}"
    return goal if evidence.ranking.rows.clusters is None else f"{goal}, with each cluster as one observation"


def _candidates(ranking: ExactRows, grid: tuple[float, ...], rule: Rule) -> tuple[Tensor, np.ndarray]:
    """The thresholds, and which of them keep any row.

    Each keeps the rows above an order statistic. Given that statistic, those rows are an independent sample of what
    the candidate keeps in deployment, so the tests hold although the data placed it.
    """
    pivots = find_thresholds(ranking, grid, None).cpu().nan_to_num(0.0, torch.inf, -torch.inf)
    if rule.confidence != "own":  # of a user's own confidence, only the order is known to mean anything
        pivots = torch.where(pivots.isfinite(), pivots + _NOISE * pivots.abs().clamp_min(1), pivots)
    scores = torch.from_numpy(np.sort(ranking.rows.confidence.cpu().numpy()))
    first_kept = torch.searchsorted(scores, pivots, right=True)
    below, above = scores[(first_kept - 1).clamp_min(0)], scores[first_kept.clamp_max(len(scores) - 1)]
    halfway = torch.where(above.isfinite(), below / 2 + above / 2, below + below.abs() + 1)
    halfway = torch.where(below.isfinite(), halfway, (above - above.abs() - 1).nan_to_num(0.0))
    thresholds, possible = torch.where(halfway > below, halfway, above), (first_kept < len(scores)).numpy()
    if grid[0] == 1:
        thresholds[0], possible[0] = 0.0 if rule.confidence == "softmax_response" else -torch.inf, True
    return thresholds.to(ranking.total.device), possible


def _by_class(evidence: Evidence) -> ExactRows:
    """The same rows, with their true classes as the groups."""
    rows, classes = evidence.ranking.rows, evidence.rule.classes
    label = (rows.cell >> 1) & 1 if evidence.target is None else evidence.target.int()
    is_valid = rows.cell < first_slot(evidence.ranking.num_groups)
    cell = torch.where(is_valid, 4 * label + (rows.cell & 1), first_slot(classes))
    return ExactRows(Rows(rows.confidence, cell, None, rows.clusters), classes)


def _counts(ranking: ExactRows, thresholds: Tensor) -> tuple[np.ndarray, ...]:
    """Each group's totals, kept rows, kept correct rows, and the independent observations that the kept rows make."""
    outcomes = ranking.kept(thresholds).sum(1).cpu().numpy()
    kept = outcomes.sum(1)
    effective = kept.astype(np.float64)
    if ranking.rows.clusters is not None:
        # This assumes the worst, that a cluster's rows are all right or all wrong, and so estimates nothing.
        squares = Moments(*cluster_moments(ranking, thresholds).cpu()).squared_sizes[:, :-1].numpy()
        effective = effective**2 / np.maximum(squares, 1)
    return ranking.total.sum(1).cpu().numpy(), kept, outcomes[:, 1], effective


def _sacrificed(total: np.ndarray, kept: np.ndarray, correct: np.ndarray) -> int | None:
    """A class that the threshold gets mostly wrong, or keeps at under half the usual rate."""
    sizes = total.sum(1)
    suffers = (2 * correct < kept) | (2 * kept * sizes.sum() < kept.sum() * sizes)
    found = np.flatnonzero(suffers & (sizes >= FEW_ROWS))
    return int(found[(correct[found] / sizes[found]).argmin()]) if len(found) else None
