"""`SelectiveMonitor`: the metric that counts `Predictions`, and makes a `Report` of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional import inputs, rates
from lightning_selective.functional.curves import curves_from_counts
from lightning_selective.functional.inputs import BAD_PREDS, UNTYPED_SCORES, BadValuesError
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Counts, ExactRows, Ranking, count
from lightning_selective.functional.rows import NO_CLUSTER, Rows, check_own_confidence, first_slot
from lightning_selective.functional.scores import SOFT_TARGETS
from lightning_selective.functional.tensors import from_json_bytes, to_host, to_json_bytes
from lightning_selective.groups import Groups
from lightning_selective.groups.named import MAX_CLASS_GROUPS
from lightning_selective.metrics.base import add_table, total_of
from lightning_selective.metrics.predictions import LARGE_BATCH, LEFT_OUT, UNTRACED, Predictions, join
from lightning_selective.metrics.processes import Processes
from lightning_selective.metrics.store import WAITING_BATCHES, WAITING_VALUES, RowStore, of_label
from lightning_selective.monitor.encoding import ScoreKind, check_outputs, encode, from_arguments, from_correct
from lightning_selective.report import Report
from lightning_selective.task import Task, scheme_of

MAX_PREDICTIONS = 2**24  # on each process; beyond it, pixels and tokens are sampled
_PIECE_ROWS, _PIECE_VALUES = 2**18, 2**22  # encoding more at once would only take more memory
_UNTYPED_IN_STEP = (
    "The scores could be probabilities or logits, as all of them lie in [0, 1]. Name their `input_type`: return "
    '{"probabilities": scores, "target": target} from `predict_fn` or the step, or the same with "logits".'
)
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
    _tables = (*RowStore._tables, "cell_faults", "outcomes")

    cell_faults: list[Tensor]
    outcomes: list[Tensor]
    notes: list[Tensor]
    """The `ScoreKind` of the batches, as the bytes of JSON objects, so that it is merged like any state."""
    _kind: ScoreKind | None = None
    _pending: tuple[Predictions, ...] = ()
    """Small batches of one layout that `add` has not encoded yet."""
    _layout: list[Any] | None = None
    _held = _halvings = 0
    """How many predictions of the sample are stored, and how often it was halved."""
    _processes: Processes
    _generator: torch.Generator

    def __init__(
        self,
        num_groups: int | Groups | None = None,
        *,
        groups: Groups | None = None,
        group_names: Sequence[str] | None = None,
        coverages: Sequence[float] = (0.9, 0.8, 0.5),
        group_weights: Numbers | None = None,
        labels: Sequence[str] | None = None,
        decision_threshold: float | Sequence[float] = 0.5,
        cross_with_label: bool = False,
        exact: bool = True,
        min_gap: float = 0.02,
        input_type: InputType | None = None,
        ignore_index: int | None = LEFT_OUT,
        **kwargs: Any,
    ) -> None:
        task = kwargs.pop("_task", None) or Task.checked(
            scheme_of(num_groups, groups, group_names, crossed=cross_with_label),
            coverages,
            group_weights=group_weights,
            exact=exact,
            labels=labels,
            decision_threshold=decision_threshold,
            min_gap=min_gap,
        )
        self._task: Task = task
        super().__init__(len(task.scheme.names), input_type, ignore_index, True, **kwargs)
        self._add_lists((*self._columns, "bins", "cell_faults", "outcomes", "notes"), task.exact)

    @classmethod
    def for_task(cls, task: Task, processes: Processes) -> "SelectiveMonitor":
        """A monitor for one evaluation of the callback, `evaluate` or the audit, which call `add` and `finish`."""
        monitor = cls(_task=task, process_group=processes.group)
        monitor._processes, monitor._generator = processes, torch.Generator().manual_seed(processes.rank)
        return monitor.to(processes.device)

    def _state_options(self) -> tuple[Any, ...]:
        task, scheme = self._task, self._task.scheme
        return scheme.names, scheme.keys, scheme.is_crossed, task.exact, task.labels, task.decision_thresholds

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
        self._task.check_clusters(clusters)
        if correct is not None:
            batch = from_correct(self._task.scheme, correct, groups, confidence, clusters)
            self._count(batch.read_as("logits", self.ignore_index))
            return
        batch = from_arguments(self._task.scheme, self._task.labels, preds, target, groups, confidence, clusters)
        self._count(batch.read_as(self.input_type, self.ignore_index))

    def add(self, batch: Predictions) -> None:
        """Add a batch that is checked already. A small one waits for others, and a large one is counted at once."""
        batch = batch._replace(features=None)
        if batch.clusters is not None and batch.cluster_name is None and self._task.exact:
            batch = self._within_budget(batch)
        layout = batch.layout()
        if layout != self._layout or batch.preds.numel() > LARGE_BATCH:
            self._flush()
        # `Module.__setattr__` is slow, and this runs at every step.
        vars(self).update(_layout=layout, _pending=(*self._pending, batch))
        if len(self._pending) >= WAITING_BATCHES or len(self._pending) * batch.preds.numel() >= WAITING_VALUES:
            self._flush()

    def _flush(self) -> None:
        batches, self._pending = self._pending, ()
        if batches:
            self._count(join(batches))

    def reset(self) -> None:
        self._pending = ()
        super().reset()

    def _count(self, batch: Predictions) -> None:
        """Encode a batch and store its rows, in pieces of a bounded size."""
        size = len(batch.preds)
        rows = max(1, min(_PIECE_ROWS, _PIECE_VALUES // batch.preds.shape[1:].numel()))
        for start in range(0, max(size, 1), rows):
            self._count_piece(batch.take(slice(start, start + rows)))

    def _count_piece(self, batch: Predictions) -> None:
        kind, device = ScoreKind.of(batch, self._task), batch.preds.device
        if self._kind is not None and self.notes and kind.essence != self._kind.essence:
            raise ValueError(f"A batch has {kind}, unlike earlier ones, which have {self._kind}.")
        task = kind.settle(self._task)
        label = batch.labels()
        rows, cell_faults, outcomes = encode(task, kind, batch, label, total_of(self.outcomes, device))
        self._add_survey(
            batch.preds, batch.target, label, LEFT_OUT, batch.assumes_logits, max(task.decision_thresholds)
        )
        if kind != self._kind or not self.notes:
            self.notes.append(to_json_bytes({"kind": kind}))
            self._kind = kind
        add_table(self.cell_faults, cell_faults)
        self.outcomes[:] = [] if outcomes is None else [outcomes]
        if task.exact:
            self._store(rows)
        else:
            self._add_to_bins(rows, len(task.scheme.names), len(task.decision_thresholds))

    def _within_budget(self, batch: Predictions) -> Predictions:
        """For batch rows with many predictions each. Every prediction so far has the same chance of being kept."""
        while self._held + (batch.target.numel() >> self._halvings) > MAX_PREDICTIONS:
            self._halve()
        if self._halvings:
            batch = batch.take(self._draw(batch.target, self._halvings))
        self._held += batch.target.numel()
        return batch

    def _draw(self, column: Tensor, halvings: int) -> Tensor:
        """The positions of the rows that survive so many random halvings."""
        lots = torch.rand(len(column), generator=self._generator, dtype=torch.float32)
        return (lots < 0.5**halvings).nonzero()[:, 0].to(column.device)

    def _halve(self) -> None:
        """Drop a random half of the stored rows."""
        self._flush()
        for at, cells in enumerate(self.cells):
            stays = self._draw(cells, 1)
            for column in (getattr(self, name) for name in self._columns):
                column[at] = column[at][stays] if len(column[at]) else column[at]
        self._held, self._halvings = self._held // 2, self._halvings + 1

    def check(self, values: bool = True) -> None:
        """Raise if the batches so far are miswired, or hold bad ``values``. NaN scores are the model's own affair."""
        self._flush()
        if values and self._kind is not None:
            task = self._kind.settle(self._task)
            slots = torch.stack([ranking.slots for ranking in self._rankings(task, self._kind)])
            slots[:, BAD_PREDS] = 0
            _raise_on_faults(task, self._kind, slots, self.cell_faults[0].tolist())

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
        if report.problem == UNTYPED_SCORES and fields.get("setting") == "callback":
            fields["problem"] = _UNTYPED_IN_STEP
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
        kinds = [ScoreKind(*from_json_bytes(note)["kind"]) for note in self.notes] or [ScoreKind()]
        kind = kinds[0]
        task = kind.settle(self._task)
        try:
            if any(other.essence != kind.essence for other in kinds):
                found = "; ".join(dict.fromkeys(map(str, kinds)))
                raise BadValuesError(
                    f"The processes or batches have different numbers of classes, or kinds of scores: {found}."
                )
            return self._checked_report(task, kind, source)
        except BadValuesError as error:
            return Report.blank(task, Rule(kind.classes), source, str(error))

    def _checked_report(self, task: Task, kind: ScoreKind, source: str) -> Report:
        """Count on the device, bring the counts to the host in one transfer, and raise if a value was bad."""
        rankings = self._rankings(task, kind)
        zeros = rankings[0].slots.new_zeros(1 + 2 * len(task.scheme.keys))
        tables: list[Any] = [total_of(self.cell_faults or [zeros]), total_of(self.outcomes or [zeros[:0]])]
        counted = [count(ranking, task.coverages, task.group_weights) for ranking in rankings]
        cell_faults, outcomes, *fields = to_host([*tables, *(part for each in counted for part in each)])
        width = len(Counts._fields)
        counted = [Counts(*fields[start : start + width]) for start in range(0, len(fields), width)]
        _raise_on_faults(task, kind, torch.stack([each.slots for each in counted]), cell_faults.tolist())
        survey = self._survey()
        if survey.is_ambiguous:
            raise BadValuesError(UNTYPED_SCORES)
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

    def _rankings(self, task: Task, kind: ScoreKind) -> list[Ranking]:
        """Each label's rows, in the form that curves are counted from."""
        num_groups, num_labels = len(task.scheme.names), len(task.decision_thresholds)
        if not task.exact:
            return [*self._binned_rows(num_groups, num_labels)]
        rows = self._rows()
        if task.cluster is None and kind.cluster_name is None and not _repeats_a_cluster(rows, task):
            rows = rows._replace(clusters=None)  # they are batch rows, which the step moved but did not repeat
        return [ExactRows(of_label(rows, column), num_groups) for column in range(num_labels)]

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


def _raise_on_faults(task: Task, kind: ScoreKind, slots: Tensor, cell_faults: list[int]) -> None:
    """``slots`` has each label's counts of bad values, and ``cell_faults`` is as `encode` gives it."""
    scheme = task.scheme
    if cell_faults[0]:
        raise BadValuesError(UNTRACED.format(cell_faults[0]))
    for key, rows in zip(scheme.keys, cell_faults[1 + len(scheme.keys) :], strict=True):
        if rows:
            raise BadValuesError(scheme.unlisted_message(key, rows))
    if kind.classes == inputs.NO_CLASSES and slots[0, inputs.BAD_TARGET]:
        raise BadValuesError(_GRADED.format(int(slots[0, inputs.BAD_TARGET])))
    inputs.raise_on_faults(slots.sum(0).tolist(), len(scheme.names), kind.input_type)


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
    if kind.classes == inputs.NO_CLASSES:
        instead = "all the rows form one"
    elif kind.is_pooled:
        instead = f"with over {MAX_CLASS_GROUPS:,} classes all the rows form one"
    return f"{reading} {_NO_GROUPS.format(instead)}"
