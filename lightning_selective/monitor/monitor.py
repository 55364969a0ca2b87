"""`SelectiveMonitor`: the metric that counts `Predictions`, and makes a `Report` of them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional import inputs, options, rates
from lightning_selective.functional.curves import curves_from_ranking
from lightning_selective.functional.inputs import LEFT_OUT, NO_CLASSES, UNTYPED_SCORES, BadValuesError
from lightning_selective.functional.ranking import Ranking
from lightning_selective.functional.rows import (
    NO_CLUSTER,
    SOFT_TARGETS,
    Encoding,
    Rows,
    check_own_confidence,
    first_slot,
)
from lightning_selective.functional.tensors import from_json_bytes, to_json_bytes
from lightning_selective.groups import Groups
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.base import RowStore, add_table, has_waited_enough
from lightning_selective.metrics.predictions import LARGE_BATCH, UNTRACED, Predictions, join
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.encoding import ScoreKind, check_outputs, encode, from_arguments
from lightning_selective.report import Report
from lightning_selective.task import Task, scheme_of

MAX_PREDICTIONS = 2**24  # on each process; beyond it, pixels and tokens are sampled
_PIECE_ROWS, _PIECE_VALUES = 2**18, 2**22  # encoding more at once would only take more memory
_NO_GROUPS = (
    "No groups were given, so {}. To see real groups, such as sex or site, give their "
    "columns: `groups` in Python, or --group in the audit."
)
_GRADED = (
    "`correct` has {:,} row(s) that are neither true nor false, 1 nor 0. A graded score such as F1 is not cut for you: "
    "choose what counts as correct, as in f1 >= 0.5."
)
_SAMPLED = (
    "there are over {:,} predictions, so a random 1 in {} of them was counted, to bound the memory. Rates are "
    "estimates from that sample, and counts are of the sample"
)


class SelectiveMonitor(RowStore):
    """A torchmetrics metric whose ``compute()`` returns a `Report`, for any loop. It needs no Lightning.

    Under `torch.distributed`, ``compute()`` gives every process the report of all their rows, so all must call it. The
    options that are not listed here are those of `SelectiveCallback`.

    Args:
        num_groups: The number of groups, or a `Groups`. With neither, up to 1,000 classes are the groups.
        coverages: Those of `Report.scalars`.
        input_type: ``"logits"`` or ``"probabilities"``. If not given, logits, unless all could be probabilities.
        ignore_index: A target whose rows are left out.
        **kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> monitor = SelectiveMonitor(2, coverages=[0.5])
        >>> monitor.update(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        >>> scalars = monitor.compute().scalars()
        >>> scalars["worst_group_accuracy"], scalars["worst_group_accuracy_cov50"]
        (0.5, 0.0)
    """

    higher_is_better = None
    _columns = (*RowStore._columns, "targets", "table_rows")
    _lists = (*_columns, "notes")
    _tables = ("surveys", "bins", "cell_faults", "outcomes", "overcounts")
    cell_faults: list[Tensor]
    """Counts of rows with a missing or bad value in a group column, as `encode` gives them."""
    outcomes: list[Tensor]
    """The outcomes by class, as in `rates.no_outcomes`, where the rows' cells cannot show them."""
    overcounts: list[Tensor]
    """By how much ``outcomes``, summed over the groups, exceed those of all rows. A row may be in several, or none."""
    notes: list[Tensor]
    """The `ScoreKind` of the batches, as the bytes of JSON objects, so that it is merged like any state."""
    _kind: ScoreKind | None = None
    _pending: Any = ()
    """The list of small batches that `add` has not encoded yet."""
    _halvings = 0
    """How often the sample of predictions was halved."""
    _processes: Processes
    _generator: torch.Generator

    def __init__(
        self,
        num_groups: int | Groups | None = None,
        *,
        groups: Groups | None = None,
        group_names: Sequence[str] | None = None,
        coverages: Sequence[float] = (0.9, 0.8, 0.5),
        group_weights: options.Numbers | None = None,
        labels: Sequence[str] | None = None,
        decision_threshold: float | Sequence[float] = 0.5,
        cross_with_label: bool = False,
        exact: bool = True,
        min_gap: float = 0.02,
        input_type: options.InputType | None = None,
        ignore_index: int | None = LEFT_OUT,
        **kwargs: Any,
    ) -> None:
        scheme = scheme_of(num_groups, groups, group_names, crossed=cross_with_label)
        self._task: Task = kwargs.pop("_task", None) or Task.checked(
            scheme, coverages, group_weights, exact, labels, decision_threshold, min_gap
        )
        super().__init__(len(self._task.scheme.names), input_type, ignore_index, True, **kwargs)

    @classmethod
    def for_task(cls, task: Task, processes: Processes) -> "SelectiveMonitor":
        """A monitor for one evaluation of the callback, `evaluate` or the audit, which call `add` and `finish`."""
        monitor = cls(_task=task, process_group=processes.group)
        monitor._processes = processes
        monitor._generator = torch.Generator().manual_seed(options.SALT + processes.rank)
        monitor._pending = []
        return monitor.to(processes.device)

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self._task.exact

    def _state_options(self) -> tuple[Any, ...]:
        task, scheme = self._task, self._task.scheme
        return scheme.names, scheme.keys, scheme.is_crossed, task.exact, task.labels, task.decision_thresholds

    def _conditions(self) -> str:
        scheme = self._task.scheme
        return json.dumps(scheme.rules or {}) if scheme.is_described else ""

    def update(
        self,
        preds: Tensor | None = None,
        target: Tensor | None = None,
        groups: Any = None,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
        *,
        correct: Tensor | None = None,
    ) -> None:
        """Add a batch, without waiting for the device.

        Args:
            preds: ``[N, K]``, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``.
            target: ``[N]`` class ids, or ``[N, L]`` with ``labels``, where NaN is unknown.
            groups: ``[N]`` ids or names, or boolean ``[N, G]``. For a `Groups`, a dict or DataFrame of its columns.
            confidence: ``[N]``, in place of the softmax response. Only its order matters.
            clusters: ``[N]`` integer ids of the independent units, such as patients.
            correct: ``[N]``, whether each answer is right. With ``confidence``, it replaces ``preds`` and ``target``.
        """
        check_outputs(preds, target, correct, confidence)
        if correct is None:
            batch = from_arguments(self._task, preds, target, groups, confidence, clusters)
            batch = batch._replace(input_type=self.input_type)
        else:
            batch = from_arguments(self._task, correct, correct, groups, confidence, clusters, NO_CLASSES)
        self._count(batch._replace(ignore_index=self.ignore_index))

    def add(self, batch: Predictions) -> None:
        """Add a batch that is checked already. A small one waits for others, and a large one is counted at once."""
        if batch.preds.numel() > LARGE_BATCH:
            self._flush()  # so that joining it to others never copies it
        self._pending.append(batch._replace(features=None))
        if has_waited_enough(len(self._pending), batch.preds.numel()):
            self._flush()

    def _flush(self) -> None:
        batches, self._pending = self._pending, []
        for _, alike in groupby(batches, Predictions.layout):
            self._count(join(list(alike)))

    def _count(self, batch: Predictions) -> None:
        """Encode a batch and keep its rows, in pieces of a bounded size."""
        kind = ScoreKind.of(batch, self._task)
        if self.notes and self._kind not in (None, kind):
            raise ValueError(f"A batch has {kind}, unlike earlier ones, which have {self._kind}.")
        task = kind.settle(self._task)
        encoding = Encoding(len(task.scheme.names), batch.input_type, LEFT_OUT, max(task.decision_thresholds))
        # Where a batch row has many predictions, such as pixels, each has the same chance of being kept.
        is_sampled = self.exact and batch.clusters is not None and batch.cluster_name is None
        step = max(1, min(_PIECE_ROWS, _PIECE_VALUES // batch.preds.shape[1:].numel()))
        for start in range(0, max(len(batch.preds), 1), step):
            piece = batch.take(slice(start, start + step))
            if self._halvings:
                piece = piece.take(self._draw(piece.target, self._halvings))
            label = piece.labels()
            rows, cell_faults = encode(task, piece, label, self.outcomes, self.overcounts)
            self._add_survey(encoding, piece.preds, piece.target, label)
            add_table(self.cell_faults, cell_faults)
            self._keep(rows, encoding.num_groups, len(task.decision_thresholds))
            while is_sampled and sum(map(torch.numel, self.cells)) > MAX_PREDICTIONS:
                self._halve()
        if kind != self._kind or not self.notes:
            self.notes.append(to_json_bytes({"kind": kind}))
            self._kind = kind

    def _draw(self, column: Tensor, halvings: int) -> Tensor:
        """The positions of the rows that survive so many random halvings."""
        lots = torch.rand(len(column), generator=self._generator, dtype=torch.float32)
        return (lots < 0.5**halvings).nonzero()[:, 0].to(column.device)

    def _halve(self) -> None:
        """Drop a random half of the stored rows. Their outcomes then weigh half, as those of later rows will."""
        for at, cells in enumerate(self.cells):
            stays = self._draw(cells, 1)
            for column in (getattr(self, name) for name in self._columns):
                if len(column[at]):
                    column[at] = column[at][stays]
        for tables in (self.outcomes, self.overcounts):
            tables[:] = [(counts + 1) // 2 for counts in tables]
        self._halvings += 1

    def check(self, values: bool = True) -> None:
        """Raise if the batches so far are miswired, or hold bad ``values``. NaN scores are the model's own affair."""
        self._flush()
        if values and self._kind is not None:
            self._checked_rankings(self._kind.settle(self._task), self._kind, allows_nan=True)

    def finish(self, source: str = "", **fields: Any) -> Report:
        """Compute and reset. Bad values give a blank report. ``source`` says where the predictions came from."""
        self._flush()
        halvings, sources = zip(*self._processes.exchange((self._halvings, source)), strict=True)
        source = max(sources, key=len)  # a process without rows has none
        while self._halvings < max(halvings):
            self._halve()
        if self._halvings:
            sampled = _SAMPLED.format(MAX_PREDICTIONS, 2**self._halvings)
            warn(f"The report rests on a sample: {sampled}.")
            source = f"{source}; {sampled}"
        with self.sync_context(self._processes.gather, should_sync=self._processes.size > 1):
            report = self._report(source)
        self.reset()  # a metric refers to itself, so its rows would otherwise wait for the garbage collector
        return report.with_fields(**fields)

    def compute(self) -> Report:
        """The `Report` of all the rows so far. Bad values raise here, and scores of unclear type give NaN."""
        report = self._report()
        if report.problem == UNTYPED_SCORES:
            warn(f"SelectiveMonitor's report is NaN. {UNTYPED_SCORES}")
        elif report.problem is not None:
            raise BadValuesError(report.problem)
        return report

    def _report(self, source: str = "") -> Report:
        """The report, or a blank one that names the problem."""
        kinds = dict.fromkeys(ScoreKind(*from_json_bytes(note)["kind"]) for note in self.notes)
        kind = next(iter(kinds), ScoreKind())
        task = kind.settle(self._task)
        try:
            if len(kinds) > 1:
                found = "; ".join(map(str, kinds))
                raise BadValuesError(
                    f"The processes or batches have different numbers of classes, or kinds of scores: {found}."
                )
            self._compact()  # each table of counts is then one tensor, or none
            rankings = self._checked_rankings(task, kind)
            if self._survey().is_ambiguous:
                raise BadValuesError(UNTYPED_SCORES)
            if task.cluster is None and kind.cluster_name is None and not _repeats_a_cluster(self._rows(), task):
                for each in rankings:  # the clusters are batch rows, which the step moved but did not repeat
                    each.rows = each.rows._replace(clusters=None)
            reading = self._describe(task, kind, rankings, source)
            reports = [self._report_of(task, kind, column, each, reading) for column, each in enumerate(rankings)]
        except BadValuesError as error:
            return Report.blank(task, Rule(kind.classes), source, str(error))
        return reports[0] if task.labels is None else Report.over(dict(zip(task.labels, reports, strict=True)))

    def _checked_rankings(self, task: Task, kind: ScoreKind, allows_nan: bool = False) -> list[Ranking]:
        """Each label's rows. Raise if any of them has a bad value."""
        scheme = task.scheme
        for untraced, *by_column in map(Tensor.tolist, self.cell_faults):
            if untraced:
                raise BadValuesError(UNTRACED.format(untraced))
            for key, unlisted in zip(scheme.keys, by_column[len(scheme.keys) :], strict=True):
                if unlisted:
                    raise BadValuesError(scheme.unlisted_message(key, unlisted))
        rankings = self._rankings(len(scheme.names), len(task.decision_thresholds))
        slots = torch.stack([ranking.slots for ranking in rankings]).sum(0)
        if allows_nan:
            slots[inputs.BAD_PREDS] = 0
        if kind.classes == NO_CLASSES and slots[inputs.BAD_TARGET]:
            raise BadValuesError(_GRADED.format(slots[inputs.BAD_TARGET]))
        inputs.raise_on_faults(slots, len(scheme.names), kind.input_type)
        return rankings

    def _describe(self, task: Task, kind: ScoreKind, rankings: list[Ranking], source: str) -> str:
        """Say what was read, for `Report.reading`."""
        scheme = task.scheme
        rows = sum(ranking.total[-1].sum() for ranking in rankings)
        left_out = sum(ranking.slots[inputs.IGNORED] for ranking in rankings) if rows else 0
        unit = "rows" if task.labels is None else f"entries of {len(rankings)} labels"
        parts = [source, f"{rows:,} {unit} counted, {left_out:,} left out"]
        for faults in self.cell_faults:
            missing = zip(scheme.keys, faults[1:], strict=False)
            parts.append(", ".join(f"{size:,} without {key!r}" for key, size in missing if size))
        if rankings[0].rows.clusters is not None:
            name = kind.cluster_name if task.cluster is None else task.cluster
            parts.append(f"clustered by {'batch row' if name is None else repr(name)}")
        if kind.step_threshold is not None:
            parts.append(f"decided at the step's own threshold of {kind.step_threshold:.6g}")
        sentences = [f"Read {'; '.join(filter(None, parts))}."]
        if scheme.are_classes:
            instead = "all the rows form one" if kind.is_pooled else "the true classes stand in for them"
            if kind.is_pooled and kind.classes != NO_CLASSES:
                instead = f"with over {MAX_CLASS_GROUPS:,} classes {instead}"
            sentences.append(_NO_GROUPS.format(instead))
        if self._survey().soft:
            sentences.append(SOFT_TARGETS)
        return " ".join(sentences)

    def _report_of(self, task: Task, kind: ScoreKind, column: int, ranking: Ranking, reading: str) -> Report:
        """The report of one label."""
        if kind.confidence == "own" and kind.classes == 2 and self._earlier is None:  # not of one batch among many
            check_own_confidence(ranking.rows, len(task.scheme.names), ranking.copies)
        min_rows, size = task.scheme.min_rows, task.num_attributes(kind.classes)
        curves = curves_from_ranking(
            ranking, task.coverages, task.group_weights, binary=kind.has_positives, min_rows=min_rows
        )

        # The classic criteria, and how often each class is predicted, wrong and correct.
        table, pooled = ranking.total.new_zeros(size, 2, 4), None
        if kind.has_positives:
            table = rates.binary_outcomes(ranking.total[:-1].view(-1, size, 2, 2).sum(0))
            pooled = rates.binary_outcomes(ranking.total[-1:])[0]
        elif self.outcomes:
            table = rates.by_group(self.outcomes[0].cpu(), size)
            pooled = table.sum(0) - sum(rates.by_group(extra.cpu(), 1)[0] for extra in self.overcounts)
        by_class, predicted = (None, None) if pooled is None else (pooled[:, :2], pooled[:, 2:].sum(1))
        is_large = table[:, :, :2].sum((1, 2), keepdim=True) >= min_rows
        criteria = rates.fairness_gaps(rates.rates_from_table(table * is_large))

        threshold = task.decision_thresholds[column]
        rule = Rule(kind.classes, kind.input_type, threshold, kind.confidence, None if task.labels is None else column)
        held_out = ranking.rows if self.exact else None
        return Report(task, curves, criteria, rule, predicted, held_out, reading, class_counts=by_class)

    def plot(self, val: Report | None = None, ax: Any = None) -> Any:
        """Draw group accuracy against coverage, for ``val`` or else the current report. Returns (figure, axes)."""
        from lightning_selective.display.figure import plot_panel
        from lightning_selective.display.summarize import summarize_report

        return plot_panel(summarize_report(self.compute() if val is None else val), "accuracy", ax)


def _repeats_a_cluster(rows: Rows, task: Task) -> bool:
    """Whether any cluster has more than one counted row."""
    if rows.clusters is None:
        return False
    for part in (slice(4096), slice(None)):  # a start that repeats one spares sorting them all
        clusters, is_valid = rows.clusters[part], rows.cell[part] < first_slot(len(task.scheme.names))
        shared = clusters[(clusters != NO_CLUSTER) & is_valid.reshape(len(clusters), -1).any(1)]
        if len(shared.unique()) < len(shared):
            return True
    return False
