"""The monitor as the callback, the audit and `evaluate` feed it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional import inputs
from lightning_selective.metrics.encoding import ScoreKind
from lightning_selective.metrics.monitor import SelectiveMonitor
from lightning_selective.metrics.totals import raise_on_faults
from lightning_selective.predictions import LARGE_BATCH, LEFT_OUT, Predictions, join
from lightning_selective.processes import Processes
from lightning_selective.report import Report
from lightning_selective.task import Task

_WAITING_VALUES, _WAITING_BATCHES = 2**18, 512
_PIECE = 2**19  # values; encoding more at once would only take more memory
MAX_PREDICTIONS = 2**24  # on each process; beyond it, pixels and tokens are sampled
_UNTYPED_IN_STEP = (
    "The scores could be probabilities or logits, as all of them lie in [0, 1]. Name their `input_type`: return "
    '{"probabilities": scores, "target": target} from `predict_fn` or the step, or the same with "logits".'
)
_SAMPLED = (
    "there are over {:,} predictions, so a random 1 in {} of them was counted, to bound the memory. Rates are "
    "estimates from that sample, and counts are of the sample"
)


class StepMonitor(SelectiveMonitor):
    """A `SelectiveMonitor` for one evaluation, which takes `Predictions` and reports a problem in place of raising it.

    It sets small batches aside and encodes many at once, since on a GPU each small operation costs a kernel launch.
    """

    def __init__(self, task: Task, processes: Processes | None = None) -> None:
        processes = processes or Processes()
        self._start(task, None, LEFT_OUT, sync_on_compute=processes.size > 1, process_group=processes.group)
        self.to(processes.device)
        self._waiting, self._processes = _Waiting(), processes
        self._held, self._halvings = 0, 0
        self._generator = torch.Generator().manual_seed(processes.rank)

    def update(self, batch: Predictions) -> None:  # type: ignore[override]
        batch = batch._replace(features=None)
        if batch.clusters is not None and batch.cluster_name is None and self._task.exact:
            batch = self._within_budget(batch)
        if batch.preds.numel() <= LARGE_BATCH:
            for due in self._waiting.add(batch):
                self._add(due)
            return
        self._flush()
        rows = max(1, _PIECE // batch.preds[0].numel())
        for start in range(0, len(batch.preds), rows):
            self._add(batch.take(slice(start, start + rows)))

    def _within_budget(self, batch: Predictions) -> Predictions:
        """For batch rows with many predictions each. Every prediction so far has the same chance of being kept."""
        while self._held + (batch.target.numel() >> self._halvings) > MAX_PREDICTIONS:
            self._halve()
        if self._halvings:
            batch = batch.take(self._draw(len(batch.target), self._halvings).to(batch.target.device))
        self._held += batch.target.numel()
        return batch

    def _draw(self, size: int, halvings: int) -> Tensor:
        return (torch.rand(size, generator=self._generator, dtype=torch.float32) < 0.5**halvings).nonzero()[:, 0]

    def _halve(self) -> None:
        self._flush()
        for at, cells in enumerate(self.cells):
            stays = self._draw(len(cells), 1).to(cells.device)
            for column in (getattr(self, name) for name in self._columns):
                column[at] = column[at][stays] if len(column[at]) else column[at]
        self._held, self._halvings = self._held // 2, self._halvings + 1

    def _flush(self) -> None:
        for due in self._waiting.take():
            self._add(due)

    def check(self, values: bool = True) -> None:
        """Raise if the batches so far are miswired, or hold bad ``values``. NaN scores are the model's own affair."""
        self._flush()
        if values:
            kind = self._kind or ScoreKind()
            totals = self._totals(self._task.with_classes(kind.classes), kind)
            slots = torch.stack([ranking.slots for ranking in totals.rankings]).sum(0).tolist()
            slots[inputs.BAD_PREDS] = 0
            raise_on_faults(totals.task, kind, slots, totals.cell_faults.tolist())

    def fail(self, reason: str) -> None:
        """Some rows were lost, so the report will hold only NaN."""
        self._note(problem=reason)

    def finish(self, source: str = "", doubts: Sequence[str] = (), **fields: Any) -> Report:
        """The report of every process's rows. ``source`` says what was read, and ``fields`` are the report's own."""
        try:
            self._flush()
        except (ValueError, TypeError) as error:
            self.fail(str(error))
        for _ in range(max(self._processes.exchange(self._halvings)) - self._halvings):
            self._halve()
        sampled = [_SAMPLED.format(MAX_PREDICTIONS, 2**self._halvings)] if self._halvings else []
        if sampled:
            warn(f"The report rests on a sample: {sampled[0]}.")
        self._note(source="; ".join([source, *sampled]), doubts=list(doubts))
        self._update_count += 1  # a process without rows has something to say too
        report = self.compute()
        if report.problem == inputs.UNTYPED_SCORES and fields.get("setting") == "callback":
            fields["problem"] = _UNTYPED_IN_STEP
        return report.with_fields(**fields)

    def compute(self) -> Report:
        return self._report()


class _Waiting:
    """Batches of one layout that are not encoded yet."""

    def __init__(self) -> None:
        self._batches: list[Predictions] = []
        self._layout: list[Any] = []
        self._values = 0

    def add(self, batch: Predictions) -> list[Predictions]:
        """Returns the rows that are due: the earlier ones if this batch is unlike them, and all once they are many."""
        parts = [*batch._replace(groups={}), *batch.groups, *batch.groups.values()]
        layout = [(part.dtype, part.shape[1:], part.device) if isinstance(part, Tensor) else part for part in parts]
        due = self.take() if layout != self._layout else []
        self._batches.append(batch)
        self._layout = layout
        self._values += batch.preds.numel() + sum(column.numel() for column in batch.groups.values())
        return due + self.take() if self._values >= _WAITING_VALUES or len(self._batches) >= _WAITING_BATCHES else due

    def take(self) -> list[Predictions]:
        batches, self._batches, self._values = self._batches, [], 0
        return [join(batches)] if batches else []
