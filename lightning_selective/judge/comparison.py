"""Compare two models on the same rows, group by group, with Newcombe's (1998) interval for paired proportions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from pandas import DataFrame, Index
from pandas.api.types import infer_dtype
from scipy.sparse import csr_array
from scipy.special import ndtri

from lightning_selective.functional.curves import SelectiveCurves, wilson_interval
from lightning_selective.text import group_name, listing, percent, printable

if TYPE_CHECKING:
    from lightning_selective.certify.calibration import CalibrationSet

Point = tuple[SelectiveCurves, int]
"""Curves, and the place of one coverage in them."""
_MOST_SENTENCES = 5  # about the groups that lose, and as many about those that gain
_FACTS = {
    "size": "numbers of rows",
    "group_names": "group names",
    "group_weights": "`group_weights`",
    "target": "targets",
    "group": "groups",
    "members": "overlapping groups",
    "cluster": "clusters",
    "table_row": "places in the data",
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """A model against a baseline on the same rows, each at its own threshold for one coverage. It prints as sentences.

    Attributes:
        lowest: ``(difference, low, high)`` of the lowest accuracy, whichever group has it in each model. It is NaN if
            only one of the models answers some group, as a model must not look better by answering none of its worst.
    """

    coverage: float
    delta: float
    lowest: tuple[float, ...]
    _frame: DataFrame

    def to_frame(self) -> DataFrame:
        """A pandas DataFrame by group: ``baseline``, ``accuracy``, their ``difference``, and its ``low`` and ``high``.

        A group under ``min_rows``, or one that a model never answers, has no interval.
        """
        return self._frame.copy()

    def headline(self, model: str = "model") -> str:
        """Say whether the lowest group is better off."""
        difference, low, high = self.lowest
        start = f"At {round(100 * self.coverage, 1):g}% coverage, the {model}'s lowest group"
        if np.isnan(difference):
            return f"{start} cannot be compared, as too few rows of some group are answered."
        outcome = "not shown to be better or worse"
        if low > 0:
            outcome = "better"
        if high < 0:
            outcome = "worse"
        return f"{start} is {outcome}: {_points(difference, low, high)}."

    def losses(self, model: str = "model") -> list[str]:
        """Name the groups that get no more answers, or less accurate ones."""
        frame = self._frame
        unanswered, worse = frame[frame.accuracy.isna() & frame.baseline.notna()], frame[frame.high < 0]
        return _naming(f"The {model} no longer answers", unanswered) + _changes(f"The {model} loses", worse)

    def gains(self, model: str = "model") -> list[str]:
        """Name the groups that only now get answers, or get more accurate ones."""
        frame = self._frame
        answered, better = frame[frame.accuracy.notna() & frame.baseline.isna()], frame[frame.low > 0]
        return _naming(f"The {model} now answers", answered) + _changes(f"The {model} gains", better)

    @property
    def lines(self) -> list[str]:
        frame = self._frame
        return [
            self.headline(),
            *self.losses(),
            *self.gains(),
            *_naming("No difference is shown for", frame[frame.low * frame.high <= 0]),
            *_naming("Too few rows are answered to compare", frame[frame.low.isna()]),
            f"The groups' intervals hold together with about {100 * (1 - self.delta):g}% confidence, if these rows "
            "helped to train or choose neither model. They say nothing of other training seeds.",
        ]

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines))


def _points(difference: float, low: float, high: float) -> str:
    return f"{100 * difference:+.1f} points (interval {100 * low:+.1f} to {100 * high:+.1f})"


def _naming(start: str, frame: DataFrame) -> list[str]:
    return [f"{start} {listing(list(map(group_name, frame.index)))}."] if len(frame) else []


def _changes(start: str, frame: DataFrame) -> list[str]:
    """A sentence for each of the largest changes, and one for the rest."""
    frame = frame.sort_values("difference", key=abs, ascending=False)
    largest = [
        f"{start} on {group_name(name)}: from {percent(before)} to {percent(after)}, {_points(*interval)}."
        for name, before, after, *interval in frame[:_MOST_SENTENCES].itertuples()
    ]
    return largest + _naming(f"{start} also on", frame[_MOST_SENTENCES:])


def _check_same_rows(new: CalibrationSet, baseline: CalibrationSet) -> None:
    """Raise unless all that is known of the rows, other than the models' outputs, is the same."""
    for field, name in _FACTS.items():
        if not np.array_equal(getattr(new, field), getattr(baseline, field)):
            raise ValueError(
                f"A comparison needs the same rows in the same order, but the {name} differ between this model "
                f"({new.size:,} rows) and the baseline ({baseline.size:,}). Evaluate both on the same rows, "
                "unshuffled, and with the same groups, clusters and weights."
            )


def check_same_order(table: object, other: object) -> None:
    """Raise if two DataFrames hold the same ids, in their index or in a column, but in another order."""
    if not (isinstance(table, DataFrame) and isinstance(other, DataFrame)):
        return
    columns = {"index": (table.index, other.index)}
    for name, column in table.items():
        if name in other and infer_dtype(column) in ("integer", "string"):
            columns[f"column {name!r}"] = Index(column), Index(other[name])
    for name, (ours, theirs) in columns.items():
        if not ours.equals(theirs) and ours.is_unique and set(ours) == set(theirs):
            raise ValueError(f"The {name} of the two tables has the same ids in another order. Sort both by it.")


class _Estimate:
    """One model's selective accuracy in each group. ``row`` and ``group`` list all the memberships.

    Attributes:
        reach: ``[2, groups]``: the distances from the ``accuracy`` to both ends of its Wilson interval.
        spread: ``√(n · accuracy · (1 − accuracy))``.
        residuals: Sparse ``[clusters, groups]``, with each column's length in ``norm``. Without clusters, each row is
            one.
    """

    def __init__(self, rows: CalibrationSet, row: np.ndarray, group: np.ndarray, point: Point, z: float) -> None:
        curves, at = point
        num_groups = len(rows.group_names)
        kept = np.flatnonzero((rows.confidence >= float(curves.thresholds[at]))[row])
        row, group = row[kept], group[kept]
        outcome = 2 * group + rows.is_correct[row]
        wrong, correct = np.bincount(outcome, minlength=2 * num_groups).reshape(-1, 2).T.astype(float)
        size = wrong + correct
        self.accuracy = accuracy = correct / size
        self.spread = np.sqrt(wrong * accuracy)
        # This multiple of the residual changes no cosine. It is a whole number, so what cancels leaves no error.
        residual = np.column_stack([-correct, wrong]).take(outcome)
        unit = row
        if rows.cluster is not None:
            unit, size = rows.cluster[row], _effective_sizes(curves, at)
        self.residuals = csr_array((residual, (unit, group)), (rows.size, num_groups))  # which sums each cluster
        self.norm = np.sqrt(np.bincount(self.residuals.indices, self.residuals.data**2, num_groups))
        ends = np.stack(wilson_interval(torch.from_numpy(accuracy), torch.from_numpy(size), z))
        self.reach = abs(ends - accuracy)


def _effective_sizes(curves: SelectiveCurves, at: int) -> np.ndarray:
    """Return how many independent rows each group's answers are worth, as its 95% interval on the curves says.

    Both ends ``e`` of a Wilson interval solve ``n · (e − accuracy)² = z² · e · (1 − e)``. The sum of the two equations
    holds also where an end is 0 or 1.
    """
    ends = torch.stack([curves.group_accuracy_low, curves.group_accuracy_high])[..., at].double().numpy()
    distances = ends - curves.group_accuracy[:, at].numpy()
    return ndtri(0.975) ** 2 * (ends * (1 - ends)).sum(0) / (distances**2).sum(0)


def _memberships(rows: CalibrationSet) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair of a row and a group that it is in."""
    if rows.members is None and rows.cluster is None:  # the later steps are then faster in the rows' own order
        row = np.flatnonzero(rows.group < len(rows.group_names))
        return row, rows.group[row].astype(int)
    places = rows.of_groups()
    return np.concatenate(places), np.arange(len(places)).repeat(list(map(len, places)))


@np.errstate(divide="ignore", invalid="ignore")  # a group without answers is NaN throughout
def compare(
    new: CalibrationSet, baseline: CalibrationSet, points: Sequence[Point], coverage: float, delta: float
) -> Comparison:
    """Compare each group's accuracy among the rows kept at the ``points``: the new model's, then the baseline's."""
    _check_same_rows(new, baseline)
    groups = np.arange(len(new.group_names))
    is_judged = ~np.isin(groups, [*new.exempt, *baseline.exempt])
    z = -ndtri(delta / 2 / max(1, is_judged.sum()))
    row, group = _memberships(new)
    after = _Estimate(new, row, group, points[0], z)
    before = _Estimate(baseline, row, group, points[1], z)
    products = after.residuals.T @ before.residuals

    def interval(*pairs: ArrayLike) -> np.ndarray:
        """Return ``[3, pairs]``: the difference, low and high of the new model's groups against the baseline's."""
        ours, theirs = np.array(np.broadcast_arrays(*pairs))
        cosine = np.nan_to_num(products[ours, theirs] / after.norm[ours] / before.norm[theirs])
        correction = 0.5 / after.spread[ours] / before.spread[theirs]
        correlation = np.where(cosine > 0, (cosine - correction).clip(0), cosine)
        # The difference is lowest where the new model is at its lower end and the baseline at its upper.
        x, y = after.reach[:, ours], before.reach[::-1, theirs]
        down, up = np.sqrt(x**2 + y**2 - 2 * correlation * x * y)
        difference = after.accuracy[ours] - before.accuracy[theirs]
        return np.stack([difference, difference - down, difference + up])

    frame = DataFrame({"baseline": before.accuracy, "accuracy": after.accuracy})
    frame[["difference", "low", "high"]] = interval(groups, groups).T
    frame.loc[~is_judged, ["low", "high"]] = np.nan

    lowest = (np.nan,) * 3
    answered = frame[is_judged].dropna(how="all")  # by either model
    if len(answered) and answered.difference.notna().all():
        difference, low, _ = interval(answered.index, answered.baseline.idxmin()).min(1).tolist()
        lowest = difference, low, float(interval(answered.accuracy.idxmin(), answered.index)[2].max())
    frame.index = Index(new.group_names, name="group")
    return Comparison(coverage, delta, lowest, frame)
