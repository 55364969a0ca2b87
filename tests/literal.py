"""The definitions as slowly and literally as possible, in exact fractions. It shares no code with the package.

A row is (confidence, correct, group).
"""

from fractions import Fraction
from math import nan


def ratio(top, bottom):
    return float(Fraction(top) / bottom) if bottom else nan


def masses(rows, num_groups, weights):
    sizes = [sum(row[2] == group for row in rows) for group in range(num_groups)]
    return [1 if weights is None else Fraction(weights[g], sizes[g] or 1) for g in range(num_groups)]


def kept_mass(rows, mass, threshold):
    """Per group, the correct and the wrong mass at or above the threshold."""
    correct, wrong = [0] * len(mass), [0] * len(mass)
    for confidence, is_correct, group in rows:
        if confidence >= threshold:
            (correct if is_correct else wrong)[group] += mass[group]
    return correct, wrong


def level(give, hold, budget):
    """By bisection, the largest accuracy L to which dropping `budget` of the `give` mass can lift every group."""
    low, high = Fraction(0), Fraction(1)
    for _ in range(40):
        middle = (low + high) / 2
        needed = sum(max(0, g - h * (1 - middle) / middle) for g, h in zip(give, hold, strict=True))
        low, high = (middle, high) if needed <= budget else (low, middle)
    return float(low)


def point(rows, num_groups, coverage, weights=None):
    mass = masses(rows, num_groups, weights)
    correct0, wrong0 = kept_mass(rows, mass, -float("inf"))
    everything = sum(correct0) + sum(wrong0)
    for threshold in sorted({row[0] for row in rows}, reverse=True):
        correct, wrong = kept_mass(rows, mass, threshold)
        if sum(correct) + sum(wrong) >= coverage * everything:
            break
    groups = range(num_groups)
    accuracy = ratio(sum(correct), sum(correct) + sum(wrong))
    start = [ratio(correct0[g], correct0[g] + wrong0[g]) for g in groups]
    fair_correct = [Fraction(c) * sum(correct) / sum(correct0) if c else 0 for c in correct0]
    fair_wrong = [Fraction(w) * sum(wrong) / sum(wrong0) if w else 0 for w in wrong0]
    floor = level(wrong0, correct0, sum(wrong0) - sum(wrong))
    ceiling = 1 - level(correct0, wrong0, sum(correct0) - sum(correct))
    return {
        "thresholds": threshold,
        "coverage": ratio(sum(correct) + sum(wrong), everything),
        "accuracy": accuracy,
        "group_accuracy": [ratio(correct[g], correct[g] + wrong[g]) for g in groups],
        "group_coverage": [ratio(correct[g] + wrong[g], correct0[g] + wrong0[g]) for g in groups],
        "group_tpr": [ratio(correct[g], correct0[g]) for g in groups],
        "group_fpr": [ratio(wrong[g], wrong0[g]) for g in groups],
        "agnostic_accuracy": [ratio(c, c + w) for c, w in zip(fair_correct, fair_wrong, strict=True)],
        "robin_hood_accuracy": [
            a if a != a else min(max(a, min(floor, accuracy)), max(ceiling, accuracy)) for a in start
        ],
        "worst_group": min((a, g) for g, a in enumerate(start) if a == a)[1],
    }


def robin_hood_loop(rows, num_groups, threshold):
    """The paper's algorithm: charge each dropped wrong row to the worst group, and each correct one to the best.

    Gives each group's accuracy and the rows it has left.
    """
    correct, wrong = kept_mass(rows, [1] * num_groups, -float("inf"))
    for confidence, is_correct, _ in sorted(rows):
        if confidence >= threshold:
            break
        pool = correct if is_correct else wrong
        able = [g for g in range(num_groups) if pool[g]]
        pool[(max if is_correct else min)(able, key=lambda g: correct[g] / (correct[g] + wrong[g]))] -= 1
    return [(ratio(c, c + w), c + w) for c, w in zip(correct, wrong, strict=True)]


def areas(rows, num_groups, weights=None):
    if not rows:
        return nan, nan
    mass = masses(rows, num_groups, weights)
    kept = [list(map(sum, kept_mass(rows, mass, t))) for t in sorted({row[0] for row in rows}, reverse=True)]
    everything = sum(kept[-1])
    curve = [(ratio(c + w, everything), ratio(w, c + w), ratio(w, everything)) for c, w in kept]
    curve.insert(0, (0, curve[0][1], 0))
    steps = list(zip(curve, curve[1:], strict=False))  # noqa: RUF007
    return tuple(sum((b[0] - a[0]) * (a[k] + b[k]) / 2 for a, b in steps) for k in (1, 2))
