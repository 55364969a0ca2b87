"""Derived classifiers (Hardt, Price and Srebro, 2016)."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.files import read_file, write_file
from lightning_selective.functional import inputs, options
from lightning_selective.functional.rates import check_sample_weight
from lightning_selective.repair import programme
from lightning_selective.repair.roc import Roc, hull_points, roc_curve

FORMAT, VERSION = "lightning_selective.DerivedClassifier", 1
CONSTRAINTS = ("none", "single_threshold", "demographic_parity", "equal_opportunity", "equalized_odds")
_DRAWN_POINTS = 200


class GroupRule(NamedTuple):
    """Draw one of ``thresholds`` with ``chances``, and decide 1 if the score is above it. Rates are as fitted."""

    thresholds: tuple[float, ...]
    chances: tuple[float, ...]
    fpr: float
    tpr: float
    selection_rate: float


class _Drawing(NamedTuple):
    """The (FPR, TPR) points that `plot` needs."""

    curve: list[list[float]]
    hull: list[list[float]]


def _rates(roc: Roc, name: str) -> np.ndarray:
    rates = programme.rate(roc, name)
    return np.full(len(roc.thresholds), np.nan) if rates is None else rates


def _columns(scores: Any, groups: Any) -> tuple[np.ndarray, np.ndarray]:
    inputs.check_tensor("scores", scores)
    if not (scores.ndim == 1 or scores.shape[1:] == (1,)):
        raise ValueError(f"`scores` must have shape [N], one score for class 1, got {list(scores.shape)}.")
    inputs.check_column("groups", groups, scores, "scores")
    inputs.check_groups(groups, 0, scores, "scores")
    values = options.to_numpy(scores).astype(np.float64).reshape(-1)
    if bad := int(np.isnan(values).sum()):
        raise ValueError(f"`scores` has {bad} NaN row(s).")
    # Infinite scores are valid, and must still lie between the thresholds −inf and inf.
    return np.nan_to_num(values), options.to_numpy(groups).astype(np.int64)


def _rows_by_group(groups: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(groups, kind="stable")
    ids, starts = np.unique(groups[order], return_index=True)
    return dict(zip(ids.tolist(), np.split(order, starts[1:]), strict=False))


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
        self._drawings: dict[int, _Drawing] = {}

    def fit(
        self, scores: Tensor, target: Tensor, groups: Tensor, sample_weight: Tensor | None = None
    ) -> "DerivedClassifier":
        """Fit on ``[N]`` scores (higher means class 1), outcomes of 0 or 1, and group ids."""
        values, ids = _columns(scores, groups)
        inputs.check_column("target", target, scores, "scores")
        outcome = options.to_numpy(target)
        if bad := int(((outcome != 0) & (outcome != 1)).sum()):
            raise ValueError(f"`target` has {bad} row(s) that are neither 0 nor 1.")
        if bad := int((ids < 0).sum()):
            raise ValueError(f"`groups` has {bad} row(s) with a negative id. {inputs.MISSING_GROUP_HINT}")
        weight = np.ones(len(values))
        if sample_weight is not None:
            weight = options.to_numpy(check_sample_weight(sample_weight, scores, "scores")).astype(np.float64)
        values, outcome, ids, weight = (column[weight > 0] for column in (values, outcome, ids, weight))
        if not len(values):
            raise ValueError("There are no rows to fit: `scores` is empty, or `sample_weight` is all zero.")

        members = _rows_by_group(ids)
        curves = [roc_curve(values[rows], outcome[rows], weight[rows]) for rows in members.values()]
        hulls = [curve.take(hull_points(curve)) for curve in curves]
        costs = (self.cost_fp, self.cost_fn)
        if self.constraint == "single_threshold":
            pooled = roc_curve(values, outcome, weight)
            shared = pooled.thresholds[programme.cost(pooled, *costs).argmin()]
            choices = [curve._replace(thresholds=np.full_like(curve.thresholds, shared)) for curve in curves]
            reached = [len(np.unique(values[rows][values[rows] > shared])) for rows in members.values()]
            mixtures = [
                np.eye(1, len(curve.thresholds), point)[0] for curve, point in zip(curves, reached, strict=True)
            ]
        else:
            choices, mixtures = hulls, programme.best_mixtures(hulls, self.constraint, *costs, self.tolerance)

        self.rules, self._drawings, total = {}, {}, 0.0
        for group, curve, hull, choice, mixture in zip(members, curves, hulls, choices, mixtures, strict=True):
            used = np.flatnonzero(mixture)
            rates = (float(mixture @ _rates(choice, name)) for name in ("fpr", "tpr", "selection_rate"))
            self.rules[group] = GroupRule(
                tuple(choice.thresholds[used].tolist()), tuple(mixture[used].tolist()), *rates
            )
            total += mixture @ programme.cost(choice, *costs)
            sketch = curve.take(np.unique(np.linspace(0, len(curve.thresholds) - 1, _DRAWN_POINTS).astype(int)))
            self._drawings[group] = _Drawing(
                *([_rates(roc, "fpr").tolist(), _rates(roc, "tpr").tolist()] for roc in (sketch, hull))
            )
        self.expected_cost = float(total / weight.sum())
        return self

    def _check_fitted(self) -> None:
        if not self.rules:
            raise RuntimeError("This DerivedClassifier has no rule yet. Call fit() first.")

    def predict_proba(self, scores: Tensor, groups: Tensor) -> Tensor:
        """``[N]``: the chance of deciding 1."""
        self._check_fitted()
        values, ids = _columns(scores, groups)
        members, chance = _rows_by_group(ids), np.zeros(len(values))
        if unseen := [group for group in members if group not in self.rules]:
            raise ValueError(
                f"`groups` holds group {', '.join(map(str, unseen[:10]))}, which the rule was not fitted on. "
                "Fit it again on rows that include every group."
            )
        for group, rows in members.items():
            above = values[rows, None] > self.rules[group].thresholds
            chance[rows] = np.where(above.all(1), 1.0, above @ self.rules[group].chances)
        return torch.from_numpy(chance).to(
            scores.device, torch.float64 if scores.dtype == torch.float64 else torch.float32
        )

    def predict(self, scores: Tensor, groups: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """``[N]`` decisions of 0 or 1, drawn with ``generator`` or else with torch's global one."""
        chance = self.predict_proba(scores, groups)
        device = chance.device if generator is None else generator.device
        draws = torch.rand(len(chance), generator=generator, device=device, dtype=torch.float32)
        return (draws.to(chance.device) < chance).long()

    def plot(self, ax: Any = None, *, group_names: Sequence[str] | None = None) -> Any:
        """Draw each group's ROC curve and chosen point, and the region open to all. Returns (figure, axes)."""
        from lightning_selective.display.roc_figure import plot_rocs

        self._check_fitted()
        names = options.check_group_names(group_names, max(self.rules) + 1 if group_names is None else len(group_names))
        if len(names) <= max(self.rules):
            raise ValueError(f"`group_names` has {len(names)} names, but the rule has a group {max(self.rules)}.")
        groups = {names[group]: (*self._drawings[group], (rule.fpr, rule.tpr)) for group, rule in self.rules.items()}
        return plot_rocs(groups, self.constraint.replace("none", "no constraint").replace("_", " "), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rule as JSON. docs/formats.md describes it."""
        self._check_fitted()
        settings = {
            name: getattr(self, name) for name in ("constraint", "cost_fp", "cost_fn", "tolerance", "expected_cost")
        }
        groups = [
            {"id": group, **rule._asdict(), **self._drawings[group]._asdict()} for group, rule in self.rules.items()
        ]
        # JSON has no infinity or NaN: they are written as the strings that float() reads back.
        document = json.loads(
            json.dumps({"format": FORMAT, "version": VERSION, **settings, "groups": groups}), parse_constant=str
        )
        write_file(path, json.dumps(document))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DerivedClassifier":
        try:
            saved = json.loads(read_file(path))
            if saved["format"] != FORMAT:
                raise ValueError(f"its format is {saved['format']!r}")
            if saved["version"] != VERSION:
                raise ValueError(
                    f"it has version {saved['version']} and this package reads up to {VERSION}, so upgrade it"
                )
            rule = cls(saved["constraint"], **{name: saved[name] for name in ("cost_fp", "cost_fn", "tolerance")})
            rule.expected_cost = float(saved["expected_cost"])
            for group in saved["groups"]:
                thresholds, chances = (tuple(map(float, group[name])) for name in ("thresholds", "chances"))
                if (
                    len(thresholds) != len(chances)
                    or np.isnan(thresholds).any()
                    or min(chances) < 0
                    or not np.isclose(sum(chances), 1)
                ):
                    raise ValueError(f"group {group['id']} has no valid mixture of thresholds")
                rule.rules[int(group["id"])] = GroupRule(
                    thresholds, chances, *(float(group[name]) for name in GroupRule._fields[2:])
                )
                rule._drawings[int(group["id"])] = _Drawing(
                    *(np.array(group[name], float).tolist() for name in _Drawing._fields)
                )
        except (ValueError, TypeError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} cannot be read as a saved DerivedClassifier: {reason}.") from None
        return rule
