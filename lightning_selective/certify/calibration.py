"""The calibration set, which is the held-out rows that a claim rests on, and what all claims have in common."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lightning_selective import migrations
from lightning_selective.certify.rule import Rule
from lightning_selective.files import FilePath
from lightning_selective.functional.clusters import effective_sample_sizes
from lightning_selective.functional.rows import Rows, first_slot, independent_units
from lightning_selective.text import group_name, listing

Promise = dict[str, Any]
"""See `Claim.promises`."""


class CalibrationSet(NamedTuple):
    """Held-out rows as named columns, with how they were read and what limits the claims that can be made from them."""

    confidence: np.ndarray
    is_correct: np.ndarray
    target: np.ndarray
    """The true class. It is 0 throughout in a task without classes."""
    group: np.ndarray
    """The number of groups stands for a row that is not in exactly one."""
    members: np.ndarray | None
    """Where groups overlap, one bit for each, as in `Rows`."""
    cluster: np.ndarray | None
    """Codes from 0."""
    table_row: np.ndarray

    rule: Rule
    group_names: Sequence[str]
    exempt: Sequence[int] = ()
    """The groups under ``min_rows``, for which nothing is claimed."""
    example: Any = None
    """The batch for `SelectiveModel`'s parity check. It is passed on unread."""
    refusal: str | None = None
    """Why nothing may be certified on these rows."""
    label: str | None = None
    """Which of several labels the rows are about."""
    is_crossed: bool = False
    """Whether the groups are crossed with the class: first those of class 0, then as many of class 1, and so on."""
    group_weights: Sequence[float] | None = None
    """The mix of groups in which a limit on review must hold."""

    @classmethod
    def decode(cls, rows: Rows, rule: Rule, group_names: Sequence[str]) -> "CalibrationSet":
        """Unpack the rows that are counted, perhaps as views of them."""
        columns: list = [None if column is None else column.cpu().numpy() for column in rows]
        confidence, cell, members, cluster, target, table_row, _ = columns
        target = cell >> 1 & 1 if target is None else target.astype(int)
        if table_row is None:
            table_row = np.arange(len(cell))
        counted = cls(confidence, cell & 1 == 1, target, cell >> 2, members, cluster, table_row, rule, group_names)
        is_counted = cell < first_slot(len(group_names))
        if not is_counted.all():
            counted = counted.take(is_counted)
        return counted if counted.cluster is None else counted._replace(cluster=independent_units(counted.cluster))

    @property
    def size(self) -> int:
        return len(self.confidence)

    @property
    def score(self) -> np.ndarray:
        """With two classes: the confidence, with a minus sign where class 0 is predicted."""
        return np.where(self.target == self.is_correct, self.confidence, -self.confidence)

    def take(self, chosen: np.ndarray) -> "CalibrationSet":
        """The rows that these indices, or this mask, choose."""
        return CalibrationSet._make(value[chosen] if isinstance(value, np.ndarray) else value for value in self)

    def by_class(self, mass: np.ndarray | None = None) -> np.ndarray:
        """``[K, 2]``: the wrong and the correct rows of each class, or their summed ``mass``."""
        return np.bincount(2 * self.target + self.is_correct, mass, 2 * self.rule.classes).reshape(-1, 2)

    def answered(self, threshold: float) -> "CalibrationSet":
        """The rows that a threshold keeps."""
        return self.take(self.confidence >= threshold)

    @property
    def covered(self) -> np.ndarray:
        """The groups that are not exempt."""
        return np.setdiff1d(range(len(self.group_names)), self.exempt)

    def of_groups(self) -> list[np.ndarray]:
        """The indices of each group's rows, in order."""
        size = len(self.group_names)
        if self.members is None:
            return places_of(self.group, size)
        is_member = np.unpackbits(self.members, axis=1, bitorder="little").view(bool)
        return [np.flatnonzero(is_member[:, group] | (self.group == group)) for group in range(size)]

    def of_promises(self, promises: Sequence[Promise]) -> list[np.ndarray]:
        """The indices of the rows that each promise is about. A group that these rows lack has none."""
        members: dict = dict(zip(self.group_names, self.of_groups(), strict=True)) | {None: np.arange(self.size)}
        parts = []
        for promise in promises:
            places = members.get(promise["group"], np.arange(0))
            if promise["true_class"] is not None:
                places = places[self.target[places] == promise["true_class"]]
            parts.append(places)
        return parts

    def tally(self, parts: Sequence[np.ndarray], thresholds: ArrayLike = -np.inf) -> np.ndarray:
        """``[3, parts, *thresholds]``: the answered rows, their accuracy, and their effective sample size.

        Each of ``parts`` has the indices of some rows. By default all are answered. The accuracy of no rows is NaN.
        """
        counts = []
        for places in parts:
            falling = places[np.argsort(-self.confidence[places], kind="stable")]
            kept = len(places) - self.confidence[falling[::-1]].searchsorted(thresholds)
            correct = np.append(np.nan, self.is_correct[falling].cumsum())[kept]
            effective = kept if self.cluster is None else effective_sample_sizes(self.cluster[falling])[kept]
            counts.append([kept, correct / kept, effective])
        return np.stack(counts, 1)

    def every_group(self) -> str:
        """Say whom a claim is for."""
        if not self.exempt:
            return "every group"
        return f"every group except those under `min_rows` ({listing([self.group_names[at] for at in self.exempt])})"

    def assumptions(self, limits_review: bool) -> str:
        """Say what a claim rests on."""
        text = (
            "It assumes that these rows did not help to train or choose the model, and that each group's new rows are "
            "drawn like them."
        )
        if limits_review:
            mix = "these rows" if self.group_weights is None else "`group_weights`"
            text += f" The limit on review also needs the mix of groups to be that of {mix}."
        if self.cluster is not None:
            sizes = np.bincount(self.cluster)
            text += (
                f" The claim rests on {len(sizes):,} clusters of at most {sizes.max():,} row(s), and is approximate "
                "where their sizes differ. It can fail if a few rare, large clusters are much worse than the rest."
            )
        return text

    def promise(self, loss: str, limit: float, group: int | None = None, true_class: int | None = None) -> Promise:
        """One of `Claim.promises`."""
        weights = None
        if loss == "review" and self.group_weights is not None:
            weights = dict(zip(self.group_names, self.group_weights, strict=True))
        name = None if group is None else self.group_names[group]
        return {"loss": loss, "limit": round(limit, 12), "group": name, "true_class": true_class, "weights": weights}


def subject_of(promise: Promise) -> str:
    """Name the rows that a promise is about."""
    if promise["group"] is not None:
        return group_name(promise["group"])
    return "all groups" if promise["true_class"] is None else f"class {promise['true_class']}"


def places_of(codes: np.ndarray, size: int) -> list[np.ndarray]:
    """For each code under ``size``, the indices that hold it."""
    order = codes.astype(np.min_scalar_type(size)).argsort(kind="stable")  # small integers sort in linear time
    return np.split(order, codes[order].searchsorted(np.arange(1, size + 1)))[:size]


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a certificate and a triage rule have in common."""

    certified: bool = False
    """Whether there is a guarantee. If not, ``message`` says why."""
    delta: float = 0.05
    """The chance allowed that a promise is false."""
    label: str | None = None
    """With several labels, the one that it is about."""
    goal: str = ""
    """All that was asked for, in words."""
    message: str = ""
    promises: tuple[Promise, ...] = field(default=(), hash=False)
    """Each says that the mean of a 0 or 1 ``loss`` is at most ``limit`` in a ``group`` and ``true_class``.

    None stands for every group or class. The loss is ``"error"`` among the answered rows, ``"missed"``,
    ``"false_alarms"``, or ``"review"``, which holds in the mix of groups that ``weights`` gives, if any. There are no
    promises if nothing is certified, or if version 0.3 or earlier made the claim.
    """
    is_clustered: bool = False
    """Whether the held-out rows came in clusters."""
    cautions: tuple[str, ...] = ()
    """Reasons why the guarantee may not hold, as stored by versions up to 0.3. Such rows now certify nothing."""
    example: InitVar[Any] = None
    """It may hold users' input rows, so it is no field, and no comparison, ``asdict`` or pickle includes it."""

    def __post_init__(self, example: Any) -> None:
        vars(self)["example"] = example

    def save(self, path: FilePath) -> None:
        """Write it as plain JSON, with its promises and any head, to a path or a URL. The file holds no row or id."""
        from lightning_selective.ship import rule_file

        rule_file.save(self, path)

    @classmethod
    def load(cls, path: FilePath) -> Any:
        """Read what `save` wrote. A file that was edited, or that a newer version wrote, raises a ``ValueError``."""
        from lightning_selective.ship import rule_file

        return rule_file.load(cls, path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"example": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_claim(state))
