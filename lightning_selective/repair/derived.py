"""Derived classifiers (Hardt, Price and Srebro, 2016)."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import isotonic_regression, milp
from torch import Tensor

from lightning_selective.files import read_file, write_file
from lightning_selective.functional import inputs, options
from lightning_selective.functional.rates import check_sample_weight

FORMAT, VERSION = "lightning_selective.DerivedClassifier", 1
CONSTRAINTS = ("none", "single_threshold", "demographic_parity", "equal_opportunity", "equalized_odds")
# An ROC curve is a [5, P] array, with a column for each rule "decide 1 above the threshold" and with these rows.
_FPR, _TPR, _SELECTION_RATE, _COST, _THRESHOLD = range(5)
_RATES = [_FPR, _TPR, _SELECTION_RATE]
_EQUALIZED = {"demographic_parity": [_SELECTION_RATE], "equal_opportunity": [_TPR], "equalized_odds": [_TPR, _FPR]}
_OPTIONS = ("constraint", "cost_fp", "cost_fn", "tolerance")
_DRAWN_POINTS = 200


class GroupRule(NamedTuple):
    """Draw one of ``thresholds`` with ``chances``, and decide 1 if the score is above it. Rates are as fitted."""

    thresholds: tuple[float, ...]
    chances: tuple[float, ...]
    fpr: float
    tpr: float
    selection_rate: float


class DerivedClassifier:
    """The randomised rule ``F(score, group)`` with the least expected cost under a fairness constraint.

    The constraint holds exactly on the fitted rows, and up to sampling error elsewhere.

    Args:
        constraint: ``"none"``, ``"single_threshold"``, ``"demographic_parity"``, ``"equal_opportunity"`` or
            ``"equalized_odds"``.
        cost_fp: The cost of deciding 1 when the outcome is 0.
        cost_fn: The cost of deciding 0 when the outcome is 1.
        tolerance: The largest gap allowed between groups in each equalized rate.

    Attributes:
        rules: After `fit`, each group's thresholds, their chances, and its rates.
        expected_cost: After `fit`, the mean cost per unit of weight on the fitted rows.

    Examples:
        >>> scores, target = torch.tensor([0.9, 0.8, 0.6, 0.1]), torch.tensor([1, 0, 1, 0])
        >>> groups = torch.tensor([0, 0, 1, 1])
        >>> DerivedClassifier("equalized_odds").fit(scores, target, groups).predict(scores, groups)
        tensor([1, 0, 1, 0])
    """

    def __init__(self, constraint: str, *, cost_fp: float = 1.0, cost_fn: float = 1.0, tolerance: float = 0.0) -> None:
        self.constraint = options.check_choice("constraint", constraint, CONSTRAINTS)
        self.cost_fp = options.check_float("cost_fp", cost_fp, "[0, inf)")
        self.cost_fn = options.check_float("cost_fn", cost_fn, "[0, inf)")
        self.tolerance = options.check_float("tolerance", tolerance, "[0, 1]")
        if not (self.cost_fp or self.cost_fn):
            raise ValueError("`cost_fp` and `cost_fn` are both 0, so every rule is as good as any other.")
        self.rules: dict[int, GroupRule] = {}
        self.expected_cost = float("nan")
        self._drawings: dict[int, Any] = {}  # for `plot`: each group's curve and hull, as [FPRs, TPRs]

    def fit(
        self, scores: Tensor, target: Tensor, groups: Tensor, sample_weight: Tensor | None = None
    ) -> "DerivedClassifier":
        """Fit on ``[N]`` scores (higher means class 1), outcomes of 0 or 1, and group ids."""
        values, ids = _columns(scores, groups)
        inputs.check_column("target", target, scores, "scores")
        outcome = options.to_numpy(target)
        bad = np.sum((outcome != 0) & (outcome != 1))
        if bad:
            raise ValueError(f"`target` has {bad} row(s) that are neither 0 nor 1.")
        if (ids < 0).any():
            raise ValueError(f"`groups` has {np.sum(ids < 0)} row(s) with a negative id. {inputs.MISSING_GROUP_HINT}")
        weight = np.ones(len(values))
        if sample_weight is not None:
            weight = options.to_numpy(check_sample_weight(sample_weight, scores, "scores")).astype(float)
        if not weight.any():
            raise ValueError("There are no rows to fit: `scores` is empty, or `sample_weight` is all zero.")
        values, outcome, ids, weight = (column[weight > 0] for column in (values, outcome, ids, weight))

        members = _rows_by_group(ids)
        curves = [self._roc_curve(values[rows], outcome[rows], weight[rows]) for rows in members.values()]
        hulls = list(map(_hull, curves))
        if self.constraint == "single_threshold":
            pooled = self._roc_curve(values, outcome, weight)
            shared = pooled[_THRESHOLD, pooled[_COST].argmin()]
            mixtures = []
            for curve, rows in zip(curves, members.values(), strict=True):
                point = curve[:, [np.sum(np.unique(values[rows]) > shared)]]
                point[_THRESHOLD] = shared
                mixtures.append((point, np.ones(1)))
        else:
            mixtures = _best_mixtures(hulls, _EQUALIZED.get(self.constraint, []), self.tolerance)

        self.rules, self._drawings, self.expected_cost = {}, {}, 0.0
        for group, curve, hull, (points, chances) in zip(members, curves, hulls, mixtures, strict=True):
            *rates, cost = (points[:_THRESHOLD] @ chances).tolist()
            self.rules[group] = GroupRule(tuple(points[_THRESHOLD].tolist()), tuple(chances.tolist()), *rates)
            self.expected_cost += cost
            sketch = curve[:, np.unique(np.linspace(0, curve.shape[1] - 1, _DRAWN_POINTS, dtype=int))]
            self._drawings[group] = [roc[[_FPR, _TPR]].tolist() for roc in (sketch, hull)]
        self.expected_cost /= float(weight.sum())
        return self

    def _roc_curve(self, scores: np.ndarray, target: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """List every rule, from the highest threshold down. A rate is NaN if there is nothing to divide by."""
        order = np.argsort(scores)[::-1]
        scores, target, weight = scores[order], target[order], weight[order]
        last = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        upper, lower = scores[last[:-1]], scores[last[1:]]
        middle = upper / 2 + lower / 2
        thresholds = np.hstack([np.inf, np.where(middle < upper, middle, lower), -np.inf])
        negatives, positives = (np.append(0.0, np.cumsum(weight * (target == label))[last]) for label in (0, 1))
        cost = self.cost_fp * negatives + self.cost_fn * (positives[-1] - positives)
        rates = [mass / (mass[-1] or np.nan) for mass in (negatives, positives, negatives + positives)]
        return np.stack([*rates, cost, thresholds])

    def _check_fitted(self) -> None:
        if not self.rules:
            raise RuntimeError("This DerivedClassifier has no rule yet. Call fit() first.")

    def predict_proba(self, scores: Tensor, groups: Tensor) -> Tensor:
        """``[N]``: the chance of deciding 1."""
        self._check_fitted()
        values, ids = _columns(scores, groups)
        chance = np.zeros(len(values))
        for group, rows in _rows_by_group(ids).items():
            if group not in self.rules:
                raise ValueError(
                    f"`groups` holds group {group}, which the rule was not fitted on. "
                    "Fit it again on rows that include every group."
                )
            above = values[rows, None] > self.rules[group].thresholds
            chance[rows] = np.where(above.all(1), 1.0, above @ self.rules[group].chances)
        return torch.from_numpy(chance).to(scores.device, torch.promote_types(scores.dtype, torch.float32))

    def predict(self, scores: Tensor, groups: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """``[N]`` decisions of 0 or 1, drawn with ``generator`` or else with torch's global one."""
        chance = self.predict_proba(scores, groups)
        device = chance.device if generator is None else generator.device
        draws = torch.rand(len(chance), generator=generator, device=device, dtype=torch.float32)
        return (draws.to(chance.device) < chance).long()

    def plot(self, ax: Any = None, *, group_names: Sequence[str] | None = None) -> Any:
        """Draw each group's ROC curve and chosen point, and the region open to all. Returns (figure, axes)."""
        from lightning_selective.display.rule_figures import plot_rocs

        self._check_fitted()
        names = options.check_group_names(group_names, max(self.rules) + 1 if group_names is None else len(group_names))
        if len(names) <= max(self.rules):
            raise ValueError(f"`group_names` has {len(names)} names, but the rule has a group {max(self.rules)}.")
        groups: Any = {
            names[group]: (*self._drawings[group], (rule.fpr, rule.tpr)) for group, rule in self.rules.items()
        }
        return plot_rocs(groups, self.constraint.replace("none", "no constraint").replace("_", " "), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rule as JSON. docs/formats.md describes it."""
        self._check_fitted()
        document: dict[str, Any] = {"format": FORMAT, "version": VERSION}
        document |= {name: getattr(self, name) for name in (*_OPTIONS, "expected_cost")}
        document["groups"] = [
            {"id": group, **self.rules[group]._asdict(), "curve": curve, "hull": hull}
            for group, (curve, hull) in self._drawings.items()
        ]
        # JSON has no infinity or NaN: they are written as the strings that float() reads back.
        write_file(path, json.dumps(json.loads(json.dumps(document), parse_constant=str)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DerivedClassifier":
        """Read a rule that `save` wrote."""
        try:
            saved = json.loads(read_file(path))
            if saved["format"] != FORMAT:
                raise ValueError(f"its format is {saved['format']!r}")
            if saved["version"] != VERSION:
                raise ValueError(
                    f"it has version {saved['version']} and this package reads up to {VERSION}, so upgrade it"
                )
            rule = cls(**{name: saved[name] for name in _OPTIONS})
            rule.expected_cost = float(saved["expected_cost"])
            for group in saved["groups"]:
                thresholds, chances, curve, hull = (
                    np.array(group[name], float).tolist() for name in ("thresholds", "chances", "curve", "hull")
                )
                is_mixture = len(thresholds) == len(chances) and np.isclose(sum(chances), 1) and min(chances) >= 0
                if not is_mixture or np.isnan(thresholds).any():
                    raise ValueError(f"group {group['id']} has no valid mixture of thresholds")
                rates = (float(group[name]) for name in GroupRule._fields[2:])
                rule.rules[int(group["id"])] = GroupRule(tuple(thresholds), tuple(chances), *rates)
                rule._drawings[int(group["id"])] = curve, hull
        except (ValueError, TypeError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as a saved DerivedClassifier: {reason}.") from None
        return rule


def _columns(scores: Any, groups: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check the scores and the groups, and return them as arrays."""
    inputs.check_tensor("scores", scores)
    if not (scores.ndim == 1 or scores.shape[1:] == (1,)):
        raise ValueError(f"`scores` must have shape [N], one score for class 1, got {list(scores.shape)}.")
    inputs.check_column("groups", groups, scores, "scores")
    inputs.check_groups(groups, 0, scores, "scores")
    values = options.to_numpy(scores).astype(float).ravel()
    if np.isnan(values).any():
        raise ValueError(f"`scores` has {np.isnan(values).sum()} NaN row(s).")
    # Infinite scores are valid, and must still lie between the thresholds −inf and inf.
    return np.nan_to_num(values), options.to_numpy(groups).astype(int)


def _rows_by_group(groups: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(groups, kind="stable")
    ids, starts = np.unique(groups[order], return_index=True)
    return dict(zip(ids.tolist(), np.split(order, starts[1:]), strict=False))


def _hull(curve: np.ndarray) -> np.ndarray:
    """Keep the corners of an ROC curve's convex hull, in order: along the top, then back along the bottom.

    Isotonic regression of the curve's slope merges exactly those steps that lie inside the hull.
    """
    moving = np.flatnonzero(np.diff(curve[_SELECTION_RATE], prepend=-1))
    steps = np.diff(curve[_SELECTION_RATE][moving])
    slope = np.nan_to_num(np.diff(curve[_TPR][moving]) / steps)
    top, bottom = (isotonic_regression(slope, weights=steps, increasing=rising).blocks for rising in (False, True))
    return curve[:, moving[np.append(top, bottom[-2:0:-1])]]


def _best_mixtures(hulls: list[np.ndarray], equalized: list[int], tolerance: float) -> list[tuple[Any, Any]]:
    """Solve the linear programme. Return for each group the corners that it uses, and their chances.

    The variables are the corners' chances, and for each rate the lower end of a window that is ``tolerance`` wide.
    An equalized rate must lie in its window for every group that has this rate.
    """
    corners, groups = np.nan_to_num(np.hstack(hulls)), len(hulls)
    owner = np.repeat(range(groups), [hull.shape[1] for hull in hulls])
    sums = sparse.eye(groups, format="csr")[owner].T
    rates = sparse.vstack([sums.multiply(corners[rate]) for rate in _RATES])
    lower_ends = sparse.kron(np.eye(len(_RATES)), np.ones((groups, 1)))
    matrix = sparse.bmat([[sums, None], [rates, -lower_ends]], format="csr")
    is_equalized = [rate in equalized and not np.isnan(hull[rate, 0]) for rate in _RATES for hull in hulls]
    costs = corners[_COST] * 1e4 / max(corners[_COST].max(), 1e-300)  # scaled clear of the solver's tolerance
    constraints = [(matrix[:groups], 1, 1), (matrix[groups:][is_equalized], 0, tolerance)]
    solution = milp(np.pad(costs, (0, len(_RATES))), constraints=constraints)
    if not solution.success:
        raise RuntimeError(f"The solver found no rule: {solution.message}")
    mixtures = []
    for hull, columns in zip(hulls, _rows_by_group(owner).values(), strict=True):
        chances = solution.x[columns]
        used = chances > 1e-12
        mixtures.append((hull[:, used], chances[used] / chances[used].sum()))
    return mixtures
