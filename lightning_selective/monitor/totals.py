"""From all that a monitor has kept to its `Report`."""

import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.functional import inputs, rates
from lightning_selective.functional.curves import curves_from_counts
from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.functional.ranking import Counts, ExactRows, Ranking, count
from lightning_selective.functional.rows import check_own_confidence
from lightning_selective.functional.scores import SOFT_TARGETS, Survey
from lightning_selective.functional.tensors import to_host
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.predictions import UNTRACED
from lightning_selective.monitor.encoding import ScoreKind
from lightning_selective.report import Report
from lightning_selective.task import Task


def raise_on_faults(task: Task, kind: ScoreKind, slots: list[int], cell_faults: list[int]) -> None:
    scheme = task.scheme
    if cell_faults[0]:
        raise BadValuesError(UNTRACED.format(cell_faults[0]))
    for key, rows in zip(scheme.keys, cell_faults[1 + len(scheme.keys) :], strict=True):
        if rows:
            raise BadValuesError(scheme.unlisted_message(key, rows))
    inputs.raise_on_faults(slots, len(scheme.names), kind.input_type)


def report_of(
    task: Task,
    kind: ScoreKind,
    rankings: list[Ranking],
    cell_faults: Tensor,
    outcomes: Tensor,
    survey: Survey,
    source: str,
) -> Report:
    """Count on the device, bring the counts to the host in one transfer, and raise if a value was bad.

    There is one ranking for each label. ``outcomes`` is empty if none were counted.
    """
    counted = [count(ranking, task.coverages, task.group_weights) for ranking in rankings]
    cell_faults, outcomes, *fields = to_host([cell_faults, outcomes, *(part for each in counted for part in each)])
    width = len(Counts._fields)
    counted = [Counts(*fields[start : start + width]) for start in range(0, len(fields), width)]
    raise_on_faults(task, kind, torch.stack([each.slots for each in counted]).sum(0).tolist(), cell_faults.tolist())
    if survey.is_ambiguous:
        raise BadValuesError(inputs.UNTYPED_SCORES)
    for ranking in rankings:
        if kind.confidence == "own" and kind.classes == 2 and isinstance(ranking, ExactRows):
            check_own_confidence(ranking.rows, len(task.scheme.names))

    reading = _describe(task, kind, rankings[0], source, counted, cell_faults.tolist())
    if survey.soft:
        reading = f"{reading} {SOFT_TARGETS}"
    reports = []
    for column, (ranking, counts) in enumerate(zip(rankings, counted, strict=True)):
        curves = curves_from_counts(
            counts, task.coverages, task.group_weights, binary=kind.has_positives, min_rows=task.scheme.min_rows
        )
        group_rates, predicted, by_class = _classic_rates(task, kind, counts, outcomes)
        rule = Rule(
            classes=kind.classes,
            input_type=kind.input_type,
            decision_threshold=task.decision_thresholds[column],
            confidence=kind.confidence,
            column=None if task.labels is None else column,
        )
        held_out = ranking.rows if isinstance(ranking, ExactRows) else None
        criteria = rates.fairness_gaps(group_rates)
        report = Report(
            task, curves, criteria, rule, predicted, held_out, reading, class_counts=by_class, rates=group_rates
        )
        reports.append(report)
    return reports[0] if task.labels is None else Report.over(dict(zip(task.labels, reports, strict=True)))


def _classic_rates(
    task: Task, kind: ScoreKind, counts: Counts, outcomes: Tensor
) -> tuple[rates.GroupRates, Tensor | None, Tensor | None]:
    """The rates at full coverage, how often each class is predicted, and its wrong and correct rows."""
    size = task.num_attributes(kind.classes)
    if kind.has_positives:
        table = rates.binary_outcomes(counts.total[:-1].view(-1, size, 2, 2).sum(0))
        predicted = rates.binary_outcomes(counts.total[-1:])[0, :, 2:].sum(1)
    elif len(outcomes):
        table = rates.split_outcomes(outcomes, size)[0]
        predicted = table[:, :, 2:].sum((0, 2))
    else:
        table, predicted = outcomes.new_zeros(size, 2, 4), None
    by_class = None if predicted is None else table[:, :, :2].sum(0)
    if task.scheme.min_rows > 1:
        table = table * (table[:, :, :2].sum((1, 2), keepdim=True) >= task.scheme.min_rows)
    return rates.rates_from_table(table), predicted, by_class


def _describe(
    task: Task, kind: ScoreKind, ranking: Ranking, source: str, counted: list[Counts], cell_faults: list[int]
) -> str:
    """Say what was read: `Report.reading`."""
    rows = sum(int(each.total[-1].sum()) for each in counted)
    left_out = sum(int(each.slots[inputs.IGNORED]) for each in counted) if rows else 0
    unit = "rows" if task.labels is None else f"entries of {len(counted)} labels"
    missing = [
        f"{size:,} without {key!r}" for key, size in zip(task.scheme.keys, cell_faults[1:], strict=False) if size
    ]
    parts = [source, f"{rows:,} {unit} counted, {left_out:,} left out", ", ".join(missing)]
    if isinstance(ranking, ExactRows) and ranking.rows.clusters is not None:
        name = kind.cluster_name if task.cluster is None else task.cluster
        parts.append(f"clustered by {'batch row' if name is None else repr(name)}")
    if kind.step_threshold is not None:
        parts.append(f"decided at the step's own threshold of {kind.step_threshold:.6g}")
    reading = f"Read {'; '.join(filter(None, parts))}."
    if not task.scheme.are_classes:
        return reading
    instead = "the true classes stand in for them"
    if kind.is_pooled:
        instead = f"with over {MAX_CLASS_GROUPS:,} classes all the rows form one"
    return f"{reading} {_NO_GROUPS.format(instead)}"


_NO_GROUPS = (
    "No groups were given, so {}. To see real groups, such as sex or site, give their "
    "columns: `groups` in Python, or --group in the audit."
)
