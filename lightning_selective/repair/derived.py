"""Derived classifiers (Hardt, Price and Srebro, 2016)."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.optimize import isotonic_regression, milp
from torch import Tensor

from lightning_selective.files import read_file, write_file
from lightning_selective.functional import inputs, options
from lightning_selective.functional.rates import check_sample_weight

FORMAT, VERSION = "lightning_selective.DerivedClassifier", 1
CONSTRAINTS = ("none", "single_threshold", "demographic_parity", "equal_opportunity", "equalized_odds")
_EQUALIZED_RATES = {
    "none": [],
    "demographic_parity": ["selection_rate"],
    "equal_opportunity": ["tpr"],
    "equalized_odds": ["tpr", "fpr"],
}
_RATES = ["fpr", "tpr", "selection_rate"]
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
        rows = _as_table(scores, groups)
        inputs.check_column("target", target, scores, "scores")
        rows["target"] = options.to_numpy(target).astype(float)
        bad = (~rows.target.isin([0, 1])).sum()
        if bad:
            raise ValueError(f"`target` has {bad} row(s) that are neither 0 nor 1.")
        bad = (rows.group < 0).sum()
        if bad:
            raise ValueError(f"`groups` has {bad} row(s) with a negative id. {inputs.MISSING_GROUP_HINT}")
        rows["weight"] = 1.0
        if sample_weight is not None:
            rows["weight"] = options.to_numpy(check_sample_weight(sample_weight, scores, "scores")).astype(float)
            rows = rows[rows.weight > 0]
        if rows.empty:
            raise ValueError("There are no rows to fit: `scores` is empty, or `sample_weight` is all zero.")

        members = dict(iter(rows.groupby("group")))
        curves = [self._roc_curve(own) for own in members.values()]
        hulls = [_hull(curve) for curve in curves]
        if self.constraint == "single_threshold":
            pooled = self._roc_curve(rows)
            shared = pooled.threshold[pooled.cost.argmin()]
            points = [own.score[own.score > shared].nunique() for own in members.values()]
            mixtures = [
                curve.iloc[[point]].assign(threshold=shared, chance=1.0)
                for curve, point in zip(curves, points, strict=True)
            ]
        else:
            mixtures = _best_mixtures(hulls, _EQUALIZED_RATES[self.constraint], self.tolerance)

        self.rules, self._drawings = {}, {}
        for group, curve, hull, mixture in zip(members, curves, hulls, mixtures, strict=True):
            rates = mixture.chance @ mixture[_RATES]
            self.rules[int(group)] = GroupRule(tuple(mixture.threshold), tuple(mixture.chance), *rates)
            sketch = curve.iloc[np.unique(np.linspace(0, len(curve) - 1, _DRAWN_POINTS, dtype=int))]
            self._drawings[int(group)] = [[list(roc.fpr), list(roc.tpr)] for roc in (sketch, hull)]
        self.expected_cost = float(sum(mixture.chance @ mixture.cost for mixture in mixtures) / rows.weight.sum())
        return self

    def _roc_curve(self, rows: pd.DataFrame) -> pd.DataFrame:
        """List the rules "decide 1 above the threshold" with their costs and rates, from the highest threshold down.

        A rate is NaN if there is nothing to divide by.
        """
        order = np.argsort(rows.score.to_numpy())[::-1]
        scores, target, weight = (rows[name].to_numpy()[order] for name in ("score", "target", "weight"))
        last = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
        upper, lower = scores[last[:-1]], scores[last[1:]]
        middle = upper / 2 + lower / 2
        negatives, positives = (np.append(0.0, np.cumsum(weight * (target == label))[last]) for label in (0, 1))
        curve = pd.DataFrame({"fpr": negatives, "tpr": positives, "selection_rate": negatives + positives})
        curve /= curve.iloc[-1]
        curve["threshold"] = np.r_[np.inf, np.where(middle < upper, middle, lower), -np.inf]
        curve["cost"] = self.cost_fp * negatives + self.cost_fn * (positives[-1] - positives)
        return curve

    def _check_fitted(self) -> None:
        if not self.rules:
            raise RuntimeError("This DerivedClassifier has no rule yet. Call fit() first.")

    def predict_proba(self, scores: Tensor, groups: Tensor) -> Tensor:
        """``[N]``: the chance of deciding 1."""
        self._check_fitted()
        table = _as_table(scores, groups)
        chance = np.zeros(len(table))
        for group, rows in table.groupby("group"):
            if group not in self.rules:
                raise ValueError(
                    f"`groups` holds group {group}, which the rule was not fitted on. "
                    "Fit it again on rows that include every group."
                )
            above = rows.score.to_numpy()[:, None] > self.rules[group].thresholds
            chance[rows.index] = np.where(above.all(1), 1.0, above @ self.rules[group].chances)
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
        groups = {names[group]: (*self._drawings[group], (rule.fpr, rule.tpr)) for group, rule in self.rules.items()}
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
                rates = (float(group[name]) for name in _RATES)
                rule.rules[int(group["id"])] = GroupRule(tuple(thresholds), tuple(chances), *rates)
                rule._drawings[int(group["id"])] = curve, hull
        except (ValueError, TypeError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as a saved DerivedClassifier: {reason}.") from None
        return rule


def _as_table(scores: Any, groups: Any) -> pd.DataFrame:
    """Check the scores and the groups, and return them as the columns ``score`` and ``group``."""
    inputs.check_tensor("scores", scores)
    if not (scores.ndim == 1 or scores.shape[1:] == (1,)):
        raise ValueError(f"`scores` must have shape [N], one score for class 1, got {list(scores.shape)}.")
    inputs.check_column("groups", groups, scores, "scores")
    inputs.check_groups(groups, 0, scores, "scores")
    values = options.to_numpy(scores).astype(float).ravel()
    if np.isnan(values).any():
        raise ValueError(f"`scores` has {np.isnan(values).sum()} NaN row(s).")
    # Infinite scores are valid, and must still lie between the thresholds −inf and inf.
    return pd.DataFrame({"score": np.nan_to_num(values), "group": options.to_numpy(groups).astype(int)})


def _hull(curve: pd.DataFrame) -> pd.DataFrame:
    """Keep the corners of an ROC curve's convex hull, in order: along the top, then back along the bottom.

    Isotonic regression of the curve's slope merges exactly those steps that lie inside the hull.
    """
    moving = np.flatnonzero(curve.selection_rate.diff() != 0)
    steps = np.diff(curve.selection_rate.to_numpy()[moving])
    slope = np.diff(curve.tpr.fillna(0).to_numpy()[moving]) / steps
    top, bottom = (isotonic_regression(slope, weights=steps, increasing=rising).blocks for rising in (False, True))
    return curve.iloc[moving[np.r_[top, bottom[-2:0:-1]]]]


def _best_mixtures(hulls: list[pd.DataFrame], equalized: Sequence[str], tolerance: float) -> list[pd.DataFrame]:
    """Solve the linear programme, and return the corners that each group uses, each with its ``chance``.

    The variables are the corners' chances, and for each rate the lower end of a window that is ``tolerance`` wide.
    An equalized rate must lie in its window for every group that has this rate.
    """
    corners = pd.concat(hulls, keys=range(len(hulls)))
    sums = sparse.block_diag([np.ones((1, len(hull))) for hull in hulls])
    rates = sparse.vstack([sums.multiply(corners[name].fillna(0).to_numpy()) for name in _RATES])
    lower_ends = sparse.kron(np.eye(len(_RATES)), np.ones((len(hulls), 1)))
    matrix = sparse.bmat([[sums, None], [rates, -lower_ends]], format="csr")
    is_equalized = [name in equalized and not hull[name].hasnans for name in _RATES for hull in hulls]
    costs = corners.cost * 1e4 / max(corners.cost.max(), 1e-300)  # scaled clear of the solver's tolerance
    solution = milp(
        np.pad(costs, (0, len(_RATES))),
        constraints=[(matrix[: len(hulls)], 1, 1), (matrix[len(hulls) :][is_equalized], 0, tolerance)],
    )
    if not solution.success:
        raise RuntimeError(f"The solver found no rule: {solution.message}")
    corners["chance"] = solution.x[: len(corners)]
    used = corners[corners.chance > 1e-12].groupby(level=0)
    return [mixture.assign(chance=mixture.chance / mixture.chance.sum()) for _, mixture in used]
