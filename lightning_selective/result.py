"""One evaluation as plain data. Tables, figures and pages are drawn from it, and `Report` adds what users ask of it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_selective.certify.calibration import Evidence, Samples
from lightning_selective.certify.certificate import Certificate
from lightning_selective.certify.rule import Rule
from lightning_selective.functional import GroupRates, SelectiveCurves, seen
from lightning_selective.functional.curves import curves_from_counts, row_mass
from lightning_selective.functional.privacy import cluster_codes
from lightning_selective.functional.ranking import Counts, ExactRows, count
from lightning_selective.functional.rates import CRITERIA
from lightning_selective.functional.rows import Rows, first_slot, no_rows
from lightning_selective.functional.tensors import to_host
from lightning_selective.groups.cells import columns_of
from lightning_selective.judge import verdicts
from lightning_selective.judge.advice import Setting, advise
from lightning_selective.task import Task

Self = TypeVar("Self", bound="Result")
NO_ROWS = "This needs the rows, which exact=False does not keep. Use exact=True."
_SEARCHED_ROWS = "The groups were found on these rows, or on some, and so depend on their errors. Use fresh rows."


class HeldOut(NamedTuple):
    rows: Rows
    target: Tensor | None
    """Needed with more than two classes."""

    @property
    def table_rows(self) -> Tensor | None:
        """Each row's place in `Result.table`. None if they are in its order."""
        return self.rows.table_rows

    def with_codes(self) -> "HeldOut":
        """The rows as they may be stored, with codes from 0 in place of the clusters' ids."""
        if self.rows.clusters is None:
            return self
        return self._replace(rows=self.rows._replace(clusters=cluster_codes(self.rows.clusters)))


class Repair(NamedTuple):
    """What a reader is told of the head behind a result's second opinion and refit."""

    coverage: float = 0.8
    helps: bool = True
    notes: tuple[str, ...] = ()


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
    class_counts: Tensor | None = None
    """``[K, 2]``, with more than two classes: the wrong and the correct rows of each, within the groups."""
    rates: GroupRates | None = None
    """Those that ``criteria`` compare."""
    refusal: str | None = None
    """Why nothing may be certified on these rows."""
    setting: Setting = "python"
    """Where it is read, which decides what advice fits."""
    repair: Repair = Repair()  # noqa: RUF009  (a tuple, and the default of reports that version 0.2 pickled)
    in_use: tuple[str, ...] = ()
    """The remedies that the callback applies already, as `advice.advise` takes them."""
    table: Any = None
    """The user's table of metadata, in which groups can be searched for. It is never pickled."""
    example: Any = None
    """What a `SelectiveModel` proves itself on."""

    @classmethod
    def blank(cls: type[Self], task: Task, rule: Rule, source: str, problem: str) -> Self:
        nothing = count(ExactRows(no_rows(torch.device("cpu")), len(task.scheme.names)), task.coverages, None)
        curves = curves_from_counts(nothing, task.coverages, None, binary=False)
        criteria = dict.fromkeys(CRITERIA, torch.tensor(math.nan))
        one = cls(task, curves, criteria, rule, reading=f"Read {source}." if source else "", problem=problem)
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
        return {**vars(self), "table": None, "example": None, "held_out": self.held_out and self.held_out.with_codes()}

    @cached_property
    def verdict(self) -> verdicts.Verdict:
        """Whether abstention serves any group, or class, worse than chance explains."""
        if self.problem is not None:
            return verdicts.Verdict((), (f"There are no results. {self.problem}",))
        if self.labels:
            return verdicts.over_labels({name: each.verdict for name, each in self.labels.items()}, self.leading_label)
        in_use = [*self.in_use, *["decision_threshold"] * (self.rule.decision_threshold != 0.5)]
        advice = advise(self.setting, [*in_use, *["head"] * (self.rule.head is not None)])
        by_class = predicted = None
        if not self.has_positives and self.class_counts is not None:
            by_class = self.class_counts.numpy()
            predicted = None if self.predicted is None else self.predicted.numpy()
        min_gap = self.task.min_gap
        return verdicts.judge_curves(
            self.curves, self.group_names, verdicts.ALPHA, min_gap, advice, by_class, predicted
        )

    @property
    def has_positives(self) -> bool:
        return not bool(self.curves.specificity[0].isnan() & self.curves.sensitivity[0].isnan())

    @property
    def leading_label(self) -> str:
        """The label to open on: of those with a serious finding, the one that loses most sensitivity at 80%."""

        def urgency(result: Result) -> tuple[bool, bool, float]:
            usual = int((result.curves.requested_coverage - 0.8).abs().argmin())
            before, after = result.curves.sensitivity[[0, usual]].nan_to_num(0.0).tolist()
            return result.verdict.serious, not result.verdict.useless, before - after

        return max(self.labels, key=lambda label: urgency(self.labels[label]))

    def evidence(self) -> Evidence:
        """The one way from a result to a claim, so that the same rules protect them all."""
        if self.problem or self.held_out is None:
            raise ValueError(f"Nothing can be certified. {self.problem or NO_ROWS}")
        reasons = [self.refusal, *(f"How the rows were read is in doubt: {doubt}" for doubt in self.doubts)]
        reasons.append(self.search_refusal())
        column, labels = self.rule.column, self.task.labels
        return Evidence(
            samples=Samples.decode(self.held_out.rows, len(self.group_names), self.held_out.target),
            rule=self.rule,
            group_names=self.group_names,
            exempt=self.curves.group_is_small.nonzero()[:, 0].tolist(),
            refusal=next(filter(None, reasons), None),
            label=None if labels is None or column is None else labels[column],
            is_crossed=self.task.scheme.is_crossed,
            group_weights=self.task.group_weights,
        )

    def class_rates(self, at: int) -> tuple[Tensor, Tensor]:
        """``[K]`` each: every true class's accuracy, and the share of it that is kept, at the point ``at``."""
        assert self.held_out is not None
        rows, size, classes = self.held_out.rows.to(torch.device("cpu")), len(self.group_names), self.rule.classes
        counted = rows.cell < first_slot(size)
        cell, is_kept = rows.cell[counted].long(), rows.confidence[counted] >= self.curves.thresholds[at]
        label = (cell >> 1) & 1 if self.held_out.target is None else self.held_out.target.cpu()[counted].long()
        weights = row_mass(self.curves.group_count.double(), torch.tensor(0), self.task.group_weights)
        mass = torch.cat([weights, weights.new_ones(1)])[cell >> 2]
        total, kept, correct = (
            label.bincount(mass * part, classes) for part in (1, is_kept, is_kept & (cell % 2 == 1))
        )
        return correct / kept, kept / total

    def curves_at(self, coverages: tuple[float, ...]) -> SelectiveCurves:
        """The curves at other coverages, counted again from the rows."""
        assert self.held_out is not None
        weights, is_binary = self.task.group_weights, self.has_positives
        counts = Counts(*to_host(count(ExactRows(self.held_out.rows, len(self.group_names)), coverages, weights)))
        return curves_from_counts(counts, coverages, weights, binary=is_binary, min_rows=self.task.scheme.min_rows)

    # Knowing the rows again

    def fingerprint(self) -> str:
        """What `search_refusal` knows these rows by: their scores, or with another model their whole table."""
        return f"{seen.Fingerprint.of(self.score_keys(), 32)}/{seen.Fingerprint.of(self._table_keys(), 0)}"

    def search_refusal(self) -> str | None:
        """Why nothing may be certified, if the groups were found on these rows."""
        searched = getattr(self.task.scheme, "searched", None)
        for each in self.labels.values() or [self]:
            if isinstance(searched, str):
                scores, table = map(seen.Fingerprint.parse, searched.split("/"))
                if seen.have_returned(each.score_keys(), [scores]) or seen.have_returned(each._table_keys(), [table]):
                    return _SEARCHED_ROWS
            elif searched == [int(each.curves.outcome_count.sum()), *each.curves.group_count.tolist()]:
                return _SEARCHED_ROWS  # version 0.3 stored these counts
        return None

    def score_keys(self) -> Tensor:
        """A key for each counted row, from its class and its confidence, rounded to allow for another batch size."""
        held_out = next(iter(self.labels.values()), self).held_out
        if held_out is None:
            return torch.empty(0, dtype=torch.int64)
        return self._keys(held_out, (held_out.rows.confidence.float().view(torch.int32) + 64) >> 7)

    def _table_keys(self) -> Tensor:
        if self.table is None or self.held_out is None:
            return torch.empty(0, dtype=torch.int64)
        import pandas

        hashes = []
        for column in columns_of(self.table).values():
            if getattr(getattr(column, "dtype", None), "kind", None) in ("b", "i", "u", "f"):
                hashes.append(pandas.util.hash_array(pandas.Series(column).to_numpy(np.float64, na_value=np.nan)))
            else:
                hashes.append(pandas.util.hash_array(np.array(list(map(str, column)), dtype=object)))
        keys = torch.from_numpy(np.sum(hashes, 0, dtype=np.uint64).view(np.int64))
        places = self.held_out.table_rows
        return self._keys(self.held_out, keys if places is None else keys[places.cpu()])

    def _keys(self, held_out: HeldOut, column: Tensor) -> Tensor:
        cell = held_out.rows.cell.cpu()
        true_class = (cell >> 1) & 1 if held_out.target is None else held_out.target
        values = torch.stack([column.cpu().long(), true_class.cpu().long()], 1)
        return seen.keys_of([values])[cell < first_slot(len(self.group_names))]

    def without_rows(self) -> "Result":
        """A small copy, which cannot certify."""
        labels = {name: report.without_rows() for name, report in self.labels.items()}
        return replace(self, held_out=None, table=None, example=None, labels=labels, second_opinion=None, refit=None)
