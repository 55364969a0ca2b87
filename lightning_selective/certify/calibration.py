"""The held-out rows that a certificate, a triage rule or a search for groups rests on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.functional import options
from lightning_selective.functional.curves import check_encoding, rank_rows
from lightning_selective.functional.rows import NO_CLUSTER, Rows, encode_rows, first_slot
from lightning_selective.text import listing


class Samples(NamedTuple):
    """The counted rows, as named columns."""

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

    @classmethod
    def decode(cls, rows: Rows, num_groups: int, target: Tensor | None) -> "Samples":
        rows = rows.to(torch.device("cpu"))
        cell, places = rows.cell.numpy(), np.arange(len(rows.cell))
        samples = cls(
            confidence=rows.confidence.numpy(),
            is_correct=cell % 2 == 1,
            target=cell // 2 % 2 if target is None else target.cpu().long().numpy(),
            group=cell // 4,
            members=None if rows.members is None else rows.members.numpy(),
            cluster=None if rows.clusters is None else rows.clusters.numpy(),
            table_row=places if rows.table_rows is None else rows.table_rows.numpy(),
        ).take(cell < first_slot(num_groups))
        if samples.cluster is None:
            return samples
        ids = np.where(samples.cluster == NO_CLUSTER, NO_CLUSTER + places[: samples.size], samples.cluster)
        return samples._replace(cluster=np.unique(ids, return_inverse=True)[1])

    @property
    def size(self) -> int:
        return len(self.confidence)

    @property
    def score(self) -> np.ndarray:
        """With two classes: the confidence, with a minus sign where class 0 is predicted."""
        return np.where((self.target == 1) == self.is_correct, self.confidence, -self.confidence)

    def take(self, chosen: np.ndarray) -> "Samples":
        columns: list = [None if column is None else column[chosen] for column in self]
        return Samples(*columns)

    def by_class(self, classes: int) -> np.ndarray:
        """``[K, 2]``: the wrong and the correct rows of each class."""
        return np.bincount(2 * self.target + self.is_correct, minlength=2 * classes).reshape(-1, 2)

    def of_groups(self, num_groups: int) -> list[np.ndarray]:
        """The places of each group's rows, in order."""
        if self.members is None:
            return places_of(self.group, num_groups)
        is_member = np.unpackbits(self.members, axis=1, bitorder="little")
        return [np.flatnonzero(is_member[:, group] | (self.group == group)) for group in range(num_groups)]

    def effective_sizes(self, places: np.ndarray) -> np.ndarray:
        """Kish's effective sample size of the first 0, 1, 2, ... of these rows.

        It assumes the worst, that a cluster's rows are all alike, and so estimates nothing.
        """
        rows = np.arange(len(places) + 1, dtype=np.float64)
        if self.cluster is None:
            return rows
        order = np.argsort(self.cluster[places], kind="stable")
        clusters, growth = self.cluster[places[order]], np.zeros(len(rows))
        earlier_in_cluster = rows[:-1] - np.searchsorted(clusters, clusters)
        growth[order + 1] = 2 * earlier_in_cluster + 1  # of the sum of the clusters' squared sizes
        return rows**2 / np.maximum(growth.cumsum(), 1)


def places_of(codes: np.ndarray, size: int) -> list[np.ndarray]:
    """For each code under ``size``, the places that hold it."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.searchsorted(codes[order], np.arange(1, size + 1)))[:size]


class Evidence(NamedTuple):
    """Held-out rows, how they were read, and what limits the claims that can be made from them."""

    samples: Samples
    rule: Rule
    group_names: Sequence[str]
    exempt: Sequence[int] = ()
    """The groups under ``min_rows``, for which nothing is claimed."""
    example: Any = None
    """What `SelectiveModel` proves itself on. It is passed on unread."""
    refusal: str | None = None
    """Why nothing may be certified on these rows."""
    label: str | None = None
    """Which of several labels the rows are about."""
    is_crossed: bool = False
    """Whether the groups are crossed with the class: first those of class 0, then as many of class 1, and so on."""
    group_weights: Sequence[float] | None = None
    """The mix of groups in which a limit on review must hold."""

    @classmethod
    def from_tensors(
        cls,
        rule: Rule,
        preds: Tensor,
        target: Tensor,
        groups: Tensor,
        num_groups: int,
        *,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
        group_names: Sequence[str] | None = None,
        ignore_index: int | None = None,
        refusal: str | None = None,
    ) -> "Evidence":
        """Check the arguments of `functional.selective_curves`, and read ``preds`` as ``rule`` says."""
        encoding = check_encoding(num_groups, rule.input_type, ignore_index, rule.decision_threshold)
        names = options.check_group_names(group_names, encoding.num_groups)
        rows = encode_rows(encoding, preds, target, groups, confidence, clusters)
        is_own = confidence is not None and rule.confidence != "second_opinion"
        rank_rows(rows, encoding, is_own=is_own and rule.classes == 2)  # raises on bad values
        return cls(Samples.decode(rows, len(names), target), rule, names, refusal=refusal)

    def every_group(self) -> str:
        """Whom a claim is for."""
        if not self.exempt:
            return "every group"
        return f"every group except those under `min_rows` ({listing([self.group_names[at] for at in self.exempt])})"

    def assumptions(self, limits_review: bool) -> list[str]:
        """What a claim rests on, as sentences."""
        sentences = [
            "It assumes that these rows did not help to train or choose the model, and that each group's new rows are "
            "drawn like them."
        ]
        if limits_review:
            mix = "these rows" if self.group_weights is None else "`group_weights`"
            sentences.append(f"The limit on review also needs the mix of groups to be that of {mix}.")
        if self.samples.cluster is not None:
            sizes = np.bincount(self.samples.cluster)
            sentences.append(
                f"The claim rests on {len(sizes):,} clusters of at most {sizes.max():,} row(s), and is approximate "
                "where their sizes differ. It can fail if a few rare, large clusters are much worse than the rest."
            )
        return sentences


class CarriesExample:
    """For a frozen dataclass with a ``example: InitVar``, which no comparison, ``asdict`` or pickle may include.

    An example may hold users' input rows.
    """

    example: Any = None

    def __post_init__(self, example: Any) -> None:
        object.__setattr__(self, "example", example)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "example"}
