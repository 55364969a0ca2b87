"""The statistical tests behind a verdict. docs/decisions.md has the method.

In every array of counts, the last axis is (wrong rows, correct rows).
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightning_selective.functional import SelectiveCurves
from lightning_selective.functional.significance import below_reference_p, change_p, deflate

_TESTED_COVERAGES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # testing all 200 points would cost power
CLEAR_GAP, WIDE_GAP = 0.05, 0.2
FEW_ROWS = 30


class Findings(NamedTuple):
    """What is both large and significant at one point of the curves. The arrays have an entry for each group."""

    point: int
    others: np.ndarray
    """The accuracy of the answered rows outside the group."""
    behind: np.ndarray
    falls: np.ndarray
    below_reference: np.ndarray
    referred: np.ndarray
    serious: np.ndarray
    caution: np.ndarray
    sacrificed_class: int | None
    backwards: bool
    p_value: float
    """The least among the serious findings, corrected for all the tests."""


def find(curves: SelectiveCurves, point: int, level: float, min_gap: float, is_own: bool) -> Findings:
    """Run the tests of the status, which share ``level``. ``is_own`` says that the confidence is the user's."""
    total, kept, other, other_kept = (counts[:, 0] for counts in _counts(curves, [point]))
    effect = curves.group_design_effect[:, point].numpy()
    is_tested = _is_tested(curves)
    num_tests = 4 * is_tested.sum() + 6  # four for each group, and two for each class and for the confidence

    def corrected(p_values: np.ndarray, size: np.ndarray, least: float) -> np.ndarray:
        # The rates are float32, so a size of exactly `least` needs the slack.
        return np.where(is_tested & (size >= least - 1e-6), num_tests * p_values, np.inf)

    # The sizes come from rates, which have any weights. The tests come from counts.
    share = curves.group_share.double().numpy()
    accuracy, answered = curves.group_accuracy[:, point].numpy(), curves.group_coverage[:, point].numpy()
    coverage, average = curves.coverage[point].item(), curves.accuracy[point].item()
    others_answered = coverage - share * answered
    with np.errstate(invalid="ignore", divide="ignore"):
        others = (coverage * average - share * answered * np.nan_to_num(accuracy)) / others_answered
        others = np.where(others_answered > 1e-6, others.clip(0, 1), np.nan)
        fewer_answers = others_answered / (1 - share) - answered
        fall = total[:, 1] / total.sum(1) - accuracy

    accuracy_effect = curves.group_accuracy_effect[:, point, None].numpy()
    p_behind = corrected(_p_falls(kept + other_kept, kept, accuracy_effect), others - accuracy, CLEAR_GAP)
    p_falls = corrected(_p_falls(total, kept, effect), fall, min_gap)
    p_below = corrected(_p_below_reference(curves, [point])[:, 0], -curves.agnostic_gap[:, point].numpy(), min_gap)
    # Here the last axis is (the other rows, the group's).
    rows, kept_rows = np.stack([other, total], 1).sum(2), np.stack([other_kept, kept], 1).sum(2)
    p_referred = corrected(_p_falls(rows, kept_rows, effect.max(1, keepdims=True)), fewer_answers, CLEAR_GAP)

    p_serious = np.minimum(p_falls, np.where(others - accuracy >= WIDE_GAP - 1e-6, p_behind, np.inf))
    p_sacrificed = num_tests * _p_sacrificed(curves, point, effect.max(), min_gap)
    p_backwards = np.inf
    if is_own and average < full_rates(curves)[2]:
        # The direction is that at this point. Few rows are dropped there, so an even split may give the evidence.
        points = [point, int((curves.requested_coverage - 0.5).abs().argmin())]
        pooled = total[0] + other[0], curves.outcome_kept.numpy().sum(0).T[points]
        p_backwards = num_tests * _p_falls(*pooled, curves.group_design_effect[:, points].max().numpy()).min()
    least = float(min(*p_serious, *p_sacrificed, p_backwards))
    return Findings(
        point=point,
        others=others,
        behind=p_behind <= level,
        falls=p_falls <= level,
        below_reference=p_below <= level,
        referred=p_referred <= level,
        serious=p_serious <= level,
        caution=np.min([p_behind, p_below, p_referred], 0) <= level,
        sacrificed_class=int(p_sacrificed.argmin()) if p_sacrificed.min() <= level else None,
        backwards=bool(p_backwards <= level),
        p_value=least if least <= level else 1.0,
    )


def full_rates(curves: SelectiveCurves) -> list[float]:
    """Specificity, sensitivity and accuracy without abstention. They are counted if the curves lack full coverage."""
    full = curves.requested_coverage.argmax()
    if curves.requested_coverage[full] == 1:
        return [rate[full].item() for rate in (curves.specificity, curves.sensitivity, curves.accuracy)]
    return [(counts[1] / counts.sum()).item() for counts in (*curves.outcome_count, curves.outcome_count.sum(0))]


def _p_sacrificed(curves: SelectiveCurves, point: int, effect: np.ndarray, min_gap: float) -> np.ndarray:
    """Test whether each of two classes gets less accurate, or gets under half the usual share of answers."""
    total, kept = curves.outcome_count.numpy(), curves.outcome_kept[:, :, point].numpy()
    if not total.any(1).all():
        return np.ones(2)
    accuracy, answered = class_rates(curves, point)
    p_falls = np.where(full_rates(curves)[:2] - accuracy >= min_gap, _p_falls(total, kept, effect), 1)
    # That the positives' share of the rows rose, and that it fell.
    p_starved = change_p(*deflate(total.sum(1), kept.sum(1), effect))
    return np.minimum(p_falls, np.where(2 * answered < curves.coverage[point].item(), p_starved, 1))


def class_rates(curves: SelectiveCurves, point: int) -> tuple[np.ndarray, np.ndarray]:
    """The accuracy of the negatives and the positives, and the share of each that is answered. NaN for other tasks."""
    accuracy = np.array([curves.specificity[point], curves.sensitivity[point]])
    return accuracy, np.array([curves.negative_coverage[point], curves.positive_coverage[point]])


def over_coverages(curves: SelectiveCurves, alpha: float) -> tuple[list[float], list[str]]:
    """Each group's p-value that it is below its reference at any of ten coverages, and its trend."""
    points = _tested_points(curves.requested_coverage.numpy())
    total, kept, _, _ = _counts(curves, points)
    trends = _trends(total, kept, curves.group_design_effect.double().numpy()[:, points], alpha)
    num_tests = max(1, _is_tested(curves).sum() * len(points))
    return (num_tests * _p_below_reference(curves, points)).min(1, initial=1.0).tolist(), trends


def _is_tested(curves: SelectiveCurves) -> np.ndarray:
    return ((curves.group_count > 0) & ~curves.group_is_small).numpy()


def _counts(curves: SelectiveCurves, points: list[int]) -> tuple[np.ndarray, ...]:
    """``[groups, 1 or points, 2]`` each: a group's rows, those that are kept, and the same for the other rows."""
    total = _wrong_and_correct(curves.group_count.numpy(), curves.group_count_correct.numpy())[:, None]
    kept = _wrong_and_correct(curves.group_kept.numpy(), curves.group_kept_correct.numpy())[:, points]
    return total, kept, curves.outcome_count.numpy().sum(0) - total, curves.outcome_kept.numpy().sum(0).T[points] - kept


def _p_falls(total: np.ndarray, kept: np.ndarray, effect: np.ndarray) -> np.ndarray:
    """Fisher's p-value that the ``kept`` rows are less accurate than the rest of ``total``."""
    return change_p(*deflate(total, kept, effect))[..., 1]


def _p_below_reference(curves: SelectiveCurves, points: list[int]) -> np.ndarray:
    total, kept, other, other_kept = _counts(curves, points)
    effect = curves.group_design_effect.double().numpy()[:, points]
    own, own_kept = deflate(total, kept, effect)
    rest, rest_kept = deflate(other, other_kept, effect)
    below = (curves.agnostic_gap.numpy()[:, points] < 0) & _is_tested(curves)[:, None]
    p_values = np.ones(below.shape)
    p_values[below] = below_reference_p(own[below], own_kept[below], (own + rest)[below], (own_kept + rest_kept)[below])
    return p_values


def _wrong_and_correct(rows: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return np.stack([rows - correct, correct], -1)


def _tested_points(requested: np.ndarray) -> list[int]:
    """Up to ten points below full coverage, from the highest down. They depend on the request, not on the data."""
    coverages, points = np.unique(requested, return_index=True)
    points = points[coverages < 1][::-1]
    if len(points) > len(_TESTED_COVERAGES):
        distances = np.abs(np.subtract.outer(_TESTED_COVERAGES, requested[points]))
        points = points[np.unique(distances.argmin(1))]
    return points.tolist()


def _trends(total: np.ndarray, kept: np.ndarray, effect: np.ndarray, alpha: float) -> list[str]:
    """How each group's accuracy moves as the coverage drops."""
    # Steps between neighbours catch a turn; comparing with full coverage catches a slow drift.
    counts = np.concatenate([total, kept], 1)
    pairs = [*pairwise(range(counts.shape[1])), *((0, later) for later in range(2, counts.shape[1]))]
    earlier, later = np.array(pairs, dtype=int).reshape(-1, 2).T
    before, after = deflate(counts[:, earlier], counts[:, later], effect[:, later - 1])
    p_values = change_p(before, after)
    rises, falls = np.transpose((p_values <= alpha / max(1, 2 * len(pairs))).any(1))
    words = np.array(["no clear change", "rises", "falls", "mixed"])[rises + 2 * falls]
    return np.where(total.sum((1, 2)) >= FEW_ROWS, words, "too few rows").tolist()
