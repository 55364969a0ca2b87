"""`SelectiveMonitor`: the metric whose result is a whole `Report`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.decisions.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional.inputs import UNTYPED_SCORES, BadValuesError
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import BinnedRows, ExactRows, Ranking, add_to_bins, bin_edges, empty_bins
from lightning_selective.functional.rows import NO_CLUSTER, Rows, first_slot
from lightning_selective.functional.tensors import from_json_bytes, to_device, to_json_bytes
from lightning_selective.groups import Groups
from lightning_selective.metrics.base import add_table, total_of
from lightning_selective.metrics.encoding import ScoreKind, encode, of_label
from lightning_selective.metrics.store import RowStore, to_bits
from lightning_selective.metrics.totals import Totals, report_of
from lightning_selective.predictions import LEFT_OUT, Predictions, from_arguments
from lightning_selective.report import Report
from lightning_selective.task import Task, scheme_of


class SelectiveMonitor(RowStore):
    """A torchmetrics metric whose ``compute()`` returns a `Report`, for any loop. It needs no Lightning.

    Under `torch.distributed`, ``compute()`` gives every process the report of all their rows, so all must call it. The
    options that are not listed here are those of `SelectiveCallback`.

    Args:
        num_groups: The number of groups, or a `Groups`. With neither, the true classes are the groups.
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

    edge_bits: Tensor
    # Each of these three lists holds tables of counts to be added up, whose size only the first batch shows.
    bins: list[Tensor]
    cell_faults: list[Tensor]
    outcomes: list[Tensor]
    notes: list[Tensor]
    """JSON objects, as bytes so that they are merged like any state: the kind of scores, and what a reader is told."""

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
        task = Task.checked(
            scheme_of(num_groups, groups, group_names, crossed=cross_with_label),
            coverages,
            group_weights=group_weights,
            exact=exact,
            labels=labels,
            decision_threshold=decision_threshold,
            min_gap=min_gap,
        )
        self._start(task, input_type, ignore_index, **kwargs)

    def _start(self, task: Task, input_type: InputType | None, ignore_index: int | None, **kwargs: Any) -> None:
        self._task = task
        self._kind: ScoreKind | None = None
        super().__init__(len(task.scheme.names), input_type, ignore_index, True, **kwargs)
        for name in (*self._columns, "bins", "cell_faults", "outcomes", "notes"):
            self.add_state(name, [], dist_reduce_fx="cat")
        if not task.exact:
            self.register_buffer("edge_bits", to_bits(bin_edges()), persistent=False)

    def _state_options(self) -> tuple[Any, ...]:
        task, scheme = self._task, self._task.scheme
        return scheme.names, scheme.keys, scheme.is_crossed, task.exact, task.labels, task.decision_thresholds

    def update(
        self,
        preds: Tensor,
        target: Tensor,
        groups: Any = None,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
    ) -> None:
        """Add a batch, without waiting for the device.

        Args:
            preds: ``[N, K]``, or ``[N]`` for the score of class 1, or ``[N, L]`` with ``labels``.
            target: ``[N]`` class ids, or ``[N, L]`` with ``labels``, where NaN is unknown.
            groups: ``[N]`` ids or names, or boolean ``[N, G]``. For a `Groups`, a dict or DataFrame of its columns.
            confidence: ``[N]``, in place of the softmax response. Only its order matters.
            clusters: ``[N]`` integer ids of the independent units, such as patients.
        """
        self._task.check_clusters(clusters)
        batch = from_arguments(self._task.scheme, self._task.labels, preds, target, groups, confidence, clusters)
        self._add(batch.read_as(self.input_type, self.ignore_index))

    def _add(self, batch: Predictions) -> None:
        kind, device = ScoreKind.of(batch, self._task), batch.preds.device
        if self._kind is not None and self.notes and kind.essence != self._kind.essence:
            raise ValueError(f"A batch has {kind}, unlike earlier ones, which have {self._kind}.")
        task = kind.settle(self._task)
        label = batch.labels()
        rows, cell_faults, outcomes = encode(task, batch, label, total_of(self.outcomes, device))
        self._add_survey(
            batch.preds, batch.target, label, LEFT_OUT, batch.assumes_logits, max(task.decision_thresholds)
        )
        if kind != self._kind or not self.notes:
            self._note(kind=kind)
            self._kind = kind
        add_table(self.cell_faults, cell_faults)
        self.outcomes[:] = [] if outcomes is None else [outcomes]
        if task.exact:
            self._store(rows)
        else:
            self._add_to_bins(task, rows)

    def _add_to_bins(self, task: Task, rows: Rows) -> None:
        device = rows.cell.device
        bins, edges = self._bins(task, device), self._edges(device)
        for column, own_bins in enumerate(bins):
            add_to_bins(own_bins, of_label(rows, column), edges)
        self.bins[:] = [bins]

    def _bins(self, task: Task, device: torch.device | None = None) -> Tensor:
        """A row of bins for each label."""
        if (bins := total_of(self.bins, device)) is not None:
            return bins
        return empty_bins(len(task.scheme.names), device or self.device).repeat(len(task.decision_thresholds), 1)

    def _edges(self, device: torch.device) -> Tensor:
        return to_device(self.edge_bits, device).view(torch.float32)

    def _note(self, **fields: Any) -> None:
        self.notes.append(to_json_bytes(fields))

    def compute(self) -> Report:
        """The `Report` of all the rows so far. Bad values raise here, and scores of unclear type give NaN."""
        report = self._report()
        if report.problem == UNTYPED_SCORES:
            warn(f"SelectiveMonitor's report is NaN. {UNTYPED_SCORES}")
        elif report.problem is not None:
            raise BadValuesError(report.problem)
        return report

    def _report(self) -> Report:
        """A blank report that names the problem, if there is one."""
        notes = [from_json_bytes(note) for note in self.notes]
        kinds = [ScoreKind(*note["kind"]) for note in notes if "kind" in note] or [ScoreKind()]
        source = max((note.get("source", "") for note in notes), key=len, default="")
        doubts = tuple(dict.fromkeys(doubt for note in notes for doubt in note.get("doubts", ())))
        problems = [note["problem"] for note in notes if "problem" in note]
        if len({kind.essence for kind in kinds}) > 1:
            found = "; ".join(dict.fromkeys(map(str, kinds)))
            problems = [f"The processes or batches have different numbers of classes, or kinds of scores: {found}."]
        task = kinds[0].settle(self._task)
        if not problems:
            try:
                return report_of(self._totals(task, kinds[0]), self._survey(), source, doubts)
            except BadValuesError as error:
                problems = [str(error)]
        return Report.blank(task, Rule(kinds[0].classes), source, doubts, problems[0])

    def _totals(self, task: Task, kind: ScoreKind) -> Totals:
        rankings: list[Ranking]
        if task.exact:
            rows = self._rows()
            if task.cluster is None and kind.cluster_name is None and not _repeats_a_cluster(rows, task):
                rows = rows._replace(clusters=None)  # they are batch rows, which the step moved but did not repeat
            columns = range(len(task.decision_thresholds))
            rankings = [ExactRows(of_label(rows, column), len(task.scheme.names)) for column in columns]
        else:
            bins = self._bins(task)
            rankings = [BinnedRows(own_bins, self._edges(bins.device)) for own_bins in bins]
        cell_faults, outcomes = total_of(self.cell_faults), total_of(self.outcomes)
        zeros = rankings[0].slots.new_zeros(1 + 2 * len(task.scheme.keys))
        return Totals(
            task=task,
            kind=kind,
            rankings=rankings,
            cell_faults=zeros if cell_faults is None else cell_faults,
            outcomes=zeros[:0] if outcomes is None else outcomes,
        )

    def plot(self, val: Report | None = None, ax: Any = None) -> Any:
        """Draw group accuracy against coverage, for ``val`` or else the current report. Returns (figure, axes)."""
        from lightning_selective.reporting.figure import plot_accuracy
        from lightning_selective.reporting.summarize import summarize_report

        return plot_accuracy(summarize_report(self.compute() if val is None else val), ax)


def _repeats_a_cluster(rows: Rows, task: Task) -> bool:
    if rows.clusters is None:
        return False
    for part in (slice(4096), slice(None)):  # a start that repeats one spares sorting them all
        clusters, is_valid = rows.clusters[part], rows.cell[part] < first_slot(len(task.scheme.names))
        shared = clusters[(clusters != NO_CLUSTER) & is_valid.reshape(len(clusters), -1).any(1)]
        if len(shared.unique()) < len(shared):
            return True
    return False
