"""The held-out rows that a certificate, a triage rule or a search for groups rests on."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.decisions.rule import Rule
from lightning_selective.functional import options
from lightning_selective.functional.curves import check_encoding, rank_rows
from lightning_selective.functional.ranking import ExactRows
from lightning_selective.functional.rows import NO_CLUSTER, encode_rows, first_slot
from lightning_selective.text import listing


class Evidence(NamedTuple):
    """Held-out rows, how they were read, and what limits the claims that can be made from them."""

    ranking: ExactRows
    rule: Rule
    group_names: Sequence[str]
    target: Tensor | None = None
    """Each row's class, needed with more than two."""
    exempt: Sequence[int] = ()
    """The groups under ``min_rows``, for which nothing is claimed."""
    witness: Any = None
    """What `SelectiveModel` proves itself on. It is passed on unread."""
    cautions: tuple[str, ...] = ()
    """Reasons why a claim made from these rows may not hold, as sentences."""
    label: str | None = None
    """Which of several labels the rows are about."""
    is_crossed: bool = False
    """Whether the groups are crossed with the class: first those of class 0, then as many of class 1, and so on."""
    is_weighted: bool = False
    """Whether the report's averages use ``group_weights``, which no claim does."""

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
        witness: Any = None,
    ) -> "Evidence":
        """Check the arguments of `functional.selective_curves`, and read ``preds`` as ``rule`` says."""
        encoding = check_encoding(num_groups, rule.input_type, ignore_index, rule.decision_threshold)
        names = options.check_group_names(group_names, encoding.num_groups)
        ranking = rank_rows(encode_rows(encoding, preds, target, groups, confidence, clusters), encoding)
        return cls(ranking, rule, names, target if len(target) else None, witness=witness)

    @property
    def is_counted(self) -> Tensor:
        """``[N]``: false for the rows that were left out."""
        return self.ranking.rows.cell < first_slot(self.ranking.num_groups)

    @property
    def true_class(self) -> Tensor:
        """``[N]``, int32. It means nothing where a row is not counted."""
        return (self.ranking.rows.cell >> 1) & 1 if self.target is None else self.target.int()

    def counted_clusters(self) -> np.ndarray | None:
        """The cluster of each row that is counted."""
        clusters = self.ranking.rows.clusters
        return None if clusters is None else clusters[self.is_counted].cpu().numpy()

    def warn(self) -> None:
        """Give each caution as a warning, at the line that called the report's method."""
        for caution in self.cautions:
            warnings.warn(caution, stacklevel=4)

    def every_group(self) -> str:
        """Whom a claim is for."""
        if not self.exempt:
            return "every group"
        return f"every group except those under `min_rows` ({listing([self.group_names[at] for at in self.exempt])})"

    def small_print(self, limits_review: bool) -> list[str]:
        """What a claim rests on, where that is more than independent rows."""
        sentences = []
        clusters = self.counted_clusters()
        if clusters is not None and len(clusters):
            sizes = cluster_sizes(clusters)
            sentences.append(
                f"The claim rests on {len(sizes):,} clusters of at most {sizes.max():,} row(s), and is approximate "
                "where their sizes differ. It does not cover rare, larger clusters that this sample lacks."
            )
        if self.is_weighted and limits_review:
            sentences.append("The limit on review is for groups in the shares of these rows, not of `group_weights`.")
        return sentences


class CarriesWitness:
    """For a frozen dataclass with a ``witness: InitVar``, which no comparison, ``asdict`` or pickle may include.

    A witness may hold users' input rows.
    """

    witness: Any = None

    def __post_init__(self, witness: Any) -> None:
        object.__setattr__(self, "witness", witness)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "witness"}


def cluster_sizes(clusters: np.ndarray) -> np.ndarray:
    """The number of rows in each cluster, given each row's cluster."""
    is_alone = clusters == NO_CLUSTER
    shared = np.unique(clusters[~is_alone], return_counts=True)[1]
    return np.concatenate([shared, np.ones(is_alone.sum(), dtype=np.int64)])
