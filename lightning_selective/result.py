"""One evaluation as plain data. Tables, figures and pages are drawn from it, and `Report` adds what users ask of it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_selective.decisions import verdicts
from lightning_selective.decisions.certify import Certificate
from lightning_selective.decisions.rule import Rule
from lightning_selective.functional import SelectiveCurves
from lightning_selective.functional.counting import Counts, count
from lightning_selective.functional.curves import curves_from_counts
from lightning_selective.functional.ranking import ExactRows
from lightning_selective.functional.rates import CRITERIA
from lightning_selective.functional.rows import Rows, no_rows
from lightning_selective.functional.tensors import to_host
from lightning_selective.task import Task

Self = TypeVar("Self", bound="Result")


class HeldOut(NamedTuple):
    rows: Rows
    target: Tensor | None
    """Needed with more than two classes."""

    @property
    def table_rows(self) -> Tensor | None:
        """Each row's place in `Result.table`. None if they are in its order."""
        return self.rows.table_rows


@dataclass(eq=False, repr=False)
class Result:
    """`Report` describes the public fields."""

    task: Task
    curves: SelectiveCurves
    criteria: dict[str, Tensor]
    rule: Rule
    predicted: Tensor | None = None
    """How often each class is predicted within the groups."""
    held_out: HeldOut | None = None
    reading: str = ""
    doubts: tuple[str, ...] = ()
    problem: str | None = None
    labels: dict[str, "Result"] = field(default_factory=dict)
    second_opinion: "Result | None" = None
    refit: "Result | None" = None
    certificate: Certificate | None = None
    is_validation: bool = False
    refusal: str | None = None
    """Why nothing may be certified on these rows."""
    setting: Literal["callback", "audit", "python"] = "python"
    """Where it is read, which decides what advice fits."""
    table: Any = None
    """The user's table of metadata, in which groups can be searched for. It is never pickled."""
    witness: Any = None
    """What a `SelectiveModel` proves itself on."""

    @classmethod
    def blank(cls: type[Self], task: Task, rule: Rule, source: str, doubts: tuple[str, ...], problem: str) -> Self:
        nothing = count(ExactRows(no_rows(torch.device("cpu")), len(task.scheme.names)), task.coverages, None)
        curves = curves_from_counts(nothing, task.coverages, None, binary=False)
        criteria = dict.fromkeys(CRITERIA, torch.tensor(math.nan))
        one = cls(
            task, curves, criteria, rule, reading=f"Read {source}." if source else "", doubts=doubts, problem=problem
        )
        return replace(one, labels=dict.fromkeys(task.labels or (), one))

    @classmethod
    def over(cls, labels: dict[str, Self]) -> Self:
        worst = min(labels.values(), key=lambda report: float(report.curves.worst_group_accuracy[0].nan_to_num(2.0)))
        return replace(worst, labels={**labels})

    @property
    def group_names(self) -> tuple[str, ...]:
        return self.task.scheme.names

    @property
    def classes_are_groups(self) -> bool:
        return self.task.classes_are_groups

    def with_fields(self: Self, **fields: Any) -> Self:
        """A copy with these fields, which its labels' results get too."""
        return replace(self, labels={name: replace(each, **fields) for name, each in self.labels.items()}, **fields)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "table": None}

    @cached_property
    def verdict(self) -> verdicts.Verdict:
        """Whether abstention serves any group, or class, worse than chance explains."""
        if self.problem is not None:
            return verdicts.Verdict((), (f"There are no results. {self.problem}",))
        if self.labels:
            return verdicts.over_labels({label: report.verdict for label, report in self.labels.items()})
        return verdicts.verdict(self.curves, self.group_names, min_gap=self.task.min_gap)

    def curves_at(self, coverages: tuple[float, ...]) -> SelectiveCurves:
        """The curves at other coverages, counted again from the rows."""
        assert self.held_out is not None
        weights, is_binary = self.task.group_weights, not bool(self.curves.positive_coverage.isnan().all())
        counts = Counts(*to_host(count(ExactRows(self.held_out.rows, len(self.group_names)), coverages, weights)))
        return curves_from_counts(counts, coverages, weights, binary=is_binary, min_rows=self.task.scheme.min_rows)

    def without_rows(self) -> "Result":
        """A small copy, which cannot certify."""
        labels = {name: report.without_rows() for name, report in self.labels.items()}
        return replace(self, held_out=None, table=None, witness=None, labels=labels, second_opinion=None, refit=None)
