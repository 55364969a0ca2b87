"""Derived classifiers (Hardt, Price and Srebro, 2016)."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.optimize import isotonic_regression, milp
from torch import Tensor

from lightning_selective.files import FilePath, read_file, write_file
from lightning_selective.functional import inputs, options
from lightning_selective.functional.rates import check_sample_weight

FORMAT, VERSION = "lightning_selective.DerivedClassifier", 1
CONSTRAINTS = ("none", "single_threshold", "demographic_parity", "equal_opportunity", "equalized_odds")
_RATES = ["fpr", "tpr", "selection_rate"]
_POINT = [(name, float) for name in (*_RATES, "cost", "threshold", "highest_refused")]  # a point on an ROC curve
_EQUALIZED = {"demographic_parity": ["selection_rate"], "equal_opportunity": ["tpr"], "equalized_odds": ["tpr", "fpr"]}
_OPTIONS = ("constraint", "cost_fp", "cost_fn", "tolerance")
_DRAWN_POINTS = 200
_Points = Any  # a NumPy record array with the fields of `_POINT`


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
        rows = _as_table(scores, groups)
        inputs.check_column("target", target, scores, "scores")
        rows["target"], rows["weight"] = options.to_numpy(target), 1.0
        if sample_weight is not None:
            rows["weight"] *= options.to_numpy(check_sample_weight(sample_weight, scores, "scores"))
        bad = ((target != 0) & (target != 1)).sum()
        if bad:
            raise ValueError(f"`target` has {bad} row(s) that are neither 0 nor 1.")
        rows = rows[rows.weight > 0]
        if rows.empty:
            raise ValueError("There are no rows to fit: `scores` is empty, or `sample_weight` is all zero.")

        columns = rows[["score", "target", "weight"]].to_numpy(float).T
        shared = None
        if self.constraint == "single_threshold":
            pooled = self._roc_curve(*columns)
            shared = pooled.threshold[pooled.cost.argmin()]
        candidates, drawings = [], {}
        for group, own in rows.groupby("group").indices.items():
            curve = self._roc_curve(*columns[:, own])
            choices = hull = _hull(curve)
            if shared is not None:  # which leaves the group no choice
                choices = curve[[np.argmax(curve.highest_refused <= shared)]]
                choices.threshold = shared
            candidates.append(choices)
            sketch = curve[np.unique(np.linspace(0, len(curve) - 1, _DRAWN_POINTS, dtype=int))]
            drawings[int(group)] = [[roc.fpr.tolist(), roc.tpr.tolist()] for roc in (sketch, hull)]

        mixtures = _best_chances(candidates, _EQUALIZED.get(self.constraint, []), self.tolerance)
        self.rules, self._drawings, cost = {}, drawings, 0.0
        for group, choices, chances in zip(drawings, candidates, mixtures, strict=True):
            is_used = chances > 1e-12
            used, chances = choices[is_used], chances[is_used] / chances[is_used].sum()
            rates = (float(chances @ used[rate]) for rate in _RATES)
            self.rules[group] = GroupRule(tuple(used.threshold.tolist()), tuple(chances.tolist()), *rates)
            cost += chances @ used.cost
        self.expected_cost = float(cost / rows.weight.sum())
        return self

    def _roc_curve(self, score: np.ndarray, target: np.ndarray, weight: np.ndarray) -> _Points:
        """List every rule "decide 1 above the threshold", from the highest threshold down, with its rates and cost.

        A rate is NaN if there is nothing to divide by.
        """
        scores, ranks = np.unique(-score, return_inverse=True)
        upper, lower = np.append(np.inf, -scores), np.append(-scores, -np.inf)
        middle = upper / 2 + lower / 2
        threshold = np.where(middle < upper, middle, lower)  # Two neighbouring floats have nothing between them.
        threshold[0] = np.inf
        negatives = np.bincount(ranks + 1, weight * (target == 0)).cumsum()
        positives = np.bincount(ranks + 1, weight * (target == 1)).cumsum()
        rates = [mass / (mass[-1] or np.nan) for mass in (negatives, positives, negatives + positives)]
        cost = self.cost_fp * negatives + self.cost_fn * (positives[-1] - positives)
        return np.rec.fromarrays([*rates, cost, threshold, lower], dtype=_POINT)

    def _check_fitted(self) -> None:
        if not self.rules:
            raise RuntimeError("This DerivedClassifier has no rule yet. Call fit() first.")

    def predict_proba(self, scores: Tensor, groups: Tensor) -> Tensor:
        """``[N]``: the chance of deciding 1."""
        self._check_fitted()
        rows = _as_table(scores, groups)
        chance = np.zeros(len(rows))
        for group, own in rows.groupby("group").score:
            if group not in self.rules:
                raise ValueError(
                    f"`groups` holds group {group}, which the rule was not fitted on. "
                    "Fit it again on rows that include every group."
                )
            above = own.to_numpy()[:, None] > self.rules[group].thresholds
            chance[own.index] = np.where(above.all(1), 1.0, above @ self.rules[group].chances)
        return torch.from_numpy(chance).to(scores.device, torch.promote_types(scores.dtype, torch.float32))

    def predict(self, scores: Tensor, groups: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """``[N]`` decisions of 0 or 1, drawn with ``generator`` or else with torch's global one."""
        chance = self.predict_proba(scores, groups)
        device = chance.device if generator is None else generator.device
        draws = torch.rand(len(chance), generator=generator, device=device, dtype=torch.float32)
        return (draws.to(chance.device) < chance).long()

    def plot(self, ax: Any = None, *, group_names: Sequence[str] | None = None) -> Any:
        """Draw each group's ROC curve and chosen point, and the region open to all. Returns (figure, axes)."""
        from lightning_selective.display.figure import plot_rocs

        self._check_fitted()
        names = options.check_group_names(group_names, max(self.rules) + 1 if group_names is None else len(group_names))
        if len(names) <= max(self.rules):
            raise ValueError(f"`group_names` has {len(names)} names, but the rule has a group {max(self.rules)}.")
        groups: Any = {
            names[group]: (*self._drawings[group], (rule.fpr, rule.tpr)) for group, rule in self.rules.items()
        }
        return plot_rocs(groups, self.constraint.replace("none", "no constraint").replace("_", " "), ax)

    def save(self, path: FilePath) -> None:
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
    def load(cls, path: FilePath) -> "DerivedClassifier":
        """Read a rule that `save` wrote."""
        try:
            saved = json.loads(read_file(path))
            if (saved["format"], saved["version"]) != (FORMAT, VERSION):
                raise ValueError("it is of another format, or of a later version, for which upgrade the package")
            rule = cls(**{name: saved[name] for name in _OPTIONS})
            rule.expected_cost = float(saved["expected_cost"])
            for group in saved["groups"]:
                thresholds, chances, curve, hull = (
                    np.array(group[name], float).tolist() for name in ("thresholds", "chances", "curve", "hull")
                )
                is_mixture = len(thresholds) == len(chances) and np.isclose(sum(chances), 1) and min(chances) >= 0
                if not is_mixture or np.isnan(thresholds).any():
                    raise ValueError(f"group {group['id']} has no valid mixture of thresholds")
                rates = (float(group[name]) for name in _RATES)
                rule.rules[group["id"]] = GroupRule(tuple(thresholds), tuple(chances), *rates)
                rule._drawings[group["id"]] = curve, hull
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} cannot be read as a saved DerivedClassifier: {error!r}.") from None
        return rule


def _as_table(scores: Tensor, groups: Tensor) -> pd.DataFrame:
    """Check the scores and the groups, and return them as the columns ``score`` and ``group``."""
    inputs.check_tensor("scores", scores)
    if not (scores.ndim == 1 or scores.shape[1:] == (1,)):
        raise ValueError(f"`scores` must have shape [N], one score for class 1, got {list(scores.shape)}.")
    inputs.check_column("groups", groups, scores, "scores")
    inputs.check_groups(groups, 0, scores, "scores")
    if scores.isnan().any():
        raise ValueError(f"`scores` has {scores.isnan().sum()} NaN row(s).")
    if (groups < 0).any():
        raise ValueError(f"`groups` has {(groups < 0).sum()} row(s) with a negative id. {inputs.MISSING_GROUP_HINT}")
    # Infinite scores are valid, and must still lie between the thresholds −inf and inf.
    finite = np.nan_to_num(options.to_numpy(scores).astype(float).ravel())
    return pd.DataFrame({"score": finite, "group": options.to_numpy(groups.long())})


def _hull(curve: _Points) -> _Points:
    """Keep the corners of an ROC curve's convex hull, in order: along the top, then back along the bottom.

    Isotonic regression of the curve's slope merges exactly those steps that lie inside the hull.
    """
    moving = np.flatnonzero(np.diff(curve.selection_rate, prepend=-1))
    steps = np.diff(curve.selection_rate[moving])
    slope = np.nan_to_num(np.diff(curve.tpr[moving]) / steps)
    top, bottom = (isotonic_regression(slope, weights=steps, increasing=rising).blocks for rising in (False, True))
    return curve[moving[np.append(top, bottom[-2:0:-1])]]


def _best_chances(candidates: list[_Points], equalized: list[str], tolerance: float) -> list[np.ndarray]:
    """Solve the linear programme for the chances of each group's candidates, which are ROC points.

    Besides the chances, there is a variable for each rate: the lower end of a window that is ``tolerance`` wide.
    An equalized rate must lie in its window for every group that has this rate.
    """
    points, groups, sizes = np.concatenate(candidates), len(candidates), list(map(len, candidates))
    sums = sparse.eye(groups, format="csr")[np.repeat(range(groups), sizes)].T
    rates = sparse.vstack([sums.multiply(np.nan_to_num(points[rate])) for rate in _RATES])
    lower_ends = sparse.kron(np.eye(len(_RATES)), np.ones((groups, 1)))
    matrix = sparse.bmat([[sums, None], [rates, -lower_ends]], format="csr")
    is_equalized = [rate in equalized and not np.isnan(own[rate][0]) for rate in _RATES for own in candidates]
    costs = points["cost"] * 1e4 / max(points["cost"].max(), 1e-300)  # scaled clear of the solver's tolerance
    constraints = [(matrix[:groups], 1, 1), (matrix[groups:][is_equalized], 0, tolerance)]
    solution = milp(np.pad(costs, (0, len(_RATES))), constraints=constraints)
    if not solution.success:
        raise RuntimeError(f"The solver found no rule: {solution.message}")
    return np.split(solution.x, np.cumsum(sizes))[:-1]
