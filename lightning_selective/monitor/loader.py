"""One loader's evaluation in one epoch. `Evaluation.step` takes a batch from the user's step to the monitor."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional.inputs import NO_CLASSES, BadValuesError
from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.predictions import LARGE_BATCH, Predictions
from lightning_selective.metrics.processes import SharedError, describe, never_fatal
from lightning_selective.monitor import internals, provenance
from lightning_selective.monitor.batches import Shard
from lightning_selective.monitor.monitor import SelectiveMonitor
from lightning_selective.monitor.repair import Sample, Variants
from lightning_selective.monitor.tracing.errors import NoGroupsError, WiringError, no_logits
from lightning_selective.monitor.tracing.reader import NO_PREDICTION, StepReader
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.tracer import untraced
from lightning_selective.repair.head import Head
from lightning_selective.report import Report
from lightning_selective.ship.parity import Call, ExampleBatch
from lightning_selective.task import Task


class Evaluation:
    """Counts one loader's rows, and makes their report.

    A wiring mistake in the first batch that the run reads raises. Any later failure costs only this epoch's numbers,
    and a failure of the repair costs only the repair.

    Args:
        run: Its `Run`.
        stage_loaders: All the loaders of the stage. This one is at ``index``.
        head: In a test, the repair head to judge on the same rows.
    """

    _repair: Sample | Variants | None = None
    """Takes the rows with their features: to fit a head in a validation, or to judge one in a test."""
    _shard: Shard | None = None
    _example: ExampleBatch | None = None
    _problem = _repair_problem = _lost_table = _source = ""
    _has_no_groups = _has_skipped = False
    _batches = 0

    def __init__(self, run: Any, stage_loaders: list[Any], index: int, head: Head | None = None) -> None:
        self._run = run
        self._trainer = trainer = run.trainer
        self._settings = settings = run.settings
        self._processes = processes = run.processes
        self._stage = stage = internals.stage_of(trainer)
        self._loaders = stage_loaders
        self._index = index
        self._last_report = run.reports.get(index)
        self._inputs: list[Tensor] = []

        key = stage, index
        fits_head = settings.repair is not None and key == ("val", 0)
        if key not in run.readers:
            run.readers[key] = StepReader(
                trainer.lightning_module,
                internals.STEP_NAMES[stage],
                settings,
                keeps_features=fits_head or head is not None,
                is_compiled=internals.is_compiled(trainer.lightning_module),
                context=partial(internals.step_context, trainer, stage),
            )
        self._reader: StepReader = run.readers[key]
        self._is_wired = bool(self._reader.route or self._last_report)
        with self._guarded():
            if self._is_wired:
                self._reader.start_epoch()
            may_certify = settings.task.exact and not trainer.sanity_checking
            self._steering_metric = provenance.monitored_metric(trainer, index)
            self._needs_keys = may_certify and bool(self._steering_metric or run.callback._monitored)
            self._needs_example = may_certify and not self._steering_metric
            if processes.size > 1:
                self._shard = Shard(stage_loaders[index])
            self._monitor = SelectiveMonitor.for_task(settings.task, processes)
        with self._repair_guarded():
            if head is not None:
                self._repair = Variants(head, settings.task, processes)
            elif fits_head and not trainer.sanity_checking:
                self._repair = Sample(settings.task.scheme, settings.repair, processes)

    # Each batch

    def step(self, run_step: internals.Method, batch: Any, *args: Any) -> Any:
        """Run the user's step, and count its predictions."""
        trainer = self._trainer
        callback = self._run.callback
        step = padding = rows = None
        calls: list[Call] = []
        self._batches += 1
        with contextlib.ExitStack() as recording:
            if not self._has_no_groups:
                with self._guarded():
                    if self._needs_keys:
                        self._inputs.append(provenance.input_keys(batch))
                    if self._needs_example:
                        calls = recording.enter_context(provenance.recorded_calls(trainer.lightning_module, batch))
                    step = self._run.follower.start_step(self._stage, self._loaders, self._index, batch)
                    self._lost_table = self._lost_table or step.lost_table
                    if self._shard is not None:
                        padding = self._shard.add(batch, step.note)
            outputs = run_step(batch, *args) if step is None else self._reader.run(step, run_step, batch, *args)
        if self._batches == 1 and isinstance(self._repair, Sample):  # by now, DDP has broadcast the buffers
            with self._repair_guarded():
                self._repair.note_weights(trainer.lightning_module)
        if step is None:
            return outputs

        with self._guarded():
            seed = hash((torch.initial_seed(), trainer.global_rank, self._index, self._batches - 1)) % 2**63
            predictions = self._reader.read(step, outputs, self._stage, padding, seed)
            if predictions is None:
                self._has_skipped = True
            else:
                predictions = self._count(predictions, step)
                preds = predictions.preds
                if calls and preds.numel():
                    self._needs_example = False
                    if preds.numel() <= LARGE_BATCH:
                        self._example = ExampleBatch(calls, preds, predictions.features, preds.is_cpu)
                if callback._shows_predictions and not trainer.sanity_checking:
                    rows = _as_dict(predictions, self._settings.task)
        with self._guarded():
            self._reader.end_batch(step)
        if rows is not None:  # the user's own code, whose errors are not hidden
            callback.on_predictions(self._stage, self._index, batch, rows)
        return outputs

    def _count(self, predictions: Predictions, step: Step) -> Predictions:
        """Return the predictions as they were counted: all on one device, although a step may move some."""
        processes = self._processes
        move = partial(to_device, device=processes.device)
        if processes.device.type != "cpu":
            predictions = predictions.map(move)
        if predictions.clusters is not None:
            offset = (processes.rank << 48) + ((self._batches - 1) << 26)  # so that no two batches share a cluster
            predictions = predictions._replace(clusters=predictions.clusters + offset)
            rows = min((len(column.values) for column in step.columns.values()), default=0)
            if not self._settings.task.exact and len(predictions.target) > rows:
                raise WiringError(
                    "The step makes several predictions for each row, and exact=False would take them as independent, "
                    "which makes every interval too narrow. Use exact=True: past a budget it samples them, so its "
                    "memory is bounded too."
                )
        self._monitor.add(predictions)
        if not self._is_wired:
            self._monitor.check(values=processes.size == 1)  # one that raised on its own would strand the others
            self._is_wired = True
        if not self._source:
            self._source = ", with groups from ".join(filter(None, [self._reader.route, step.describe_groups()]))
        if self._repair is not None:
            with self._repair_guarded():
                features, weight = self._reader.features(step)
                predictions = predictions._replace(features=move(features))
                self._repair.add(predictions, weight)
        return predictions

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """For our own work around a step. Until a batch has been read, a failure is a wiring mistake, and raises."""
        try:
            with untraced():
                yield
        except Exception as error:
            if self._is_wired or (isinstance(error, BadValuesError) and self._processes.size > 1):
                self._problem = self._problem or f"A batch could not be read. {describe(error)}"
            elif isinstance(error, NoGroupsError) and self._may_lack_groups():
                self._has_no_groups = True
                warn(f"{error} Until then it skips this stage.")
            elif isinstance(error, BadValuesError):
                raise WiringError(f"In the first {self._stage} batch that SelectiveCallback read: {error}") from None
            else:
                raise

    @contextlib.contextmanager
    def _repair_guarded(self) -> Iterator[None]:
        """For the repair's share of the work, which stops at its first failure."""
        try:
            yield
        except Exception as error:
            self._repair = None
            self._repair_problem = describe(error)

    def _may_lack_groups(self) -> bool:
        """Whether the user has given groups for another stage, so that their absence here is no mistake."""
        tables = self._settings.tables
        follows_groups = self._stage == "test" and self._run.callback._has_validated
        return self._stage not in tables and (bool(tables) or follows_groups)

    # The end of the epoch

    def finish(self) -> Report | None:
        """The report, or None if the stage has no groups. All processes get the same outcome."""
        if any(self._processes.exchange(self._has_no_groups)):
            return None
        if self._has_skipped and not self._is_wired and self._processes.size == 1:
            raise WiringError(no_logits(internals.STEP_NAMES[self._stage], NO_PREDICTION))
        try:
            with self._processes.together():
                report = self._report()
        except SharedError as error:
            return self._blank_report(str(error))
        if self._settings.repair:
            with never_fatal("use the rows' features, so it gives its report without the repair"):
                return self._with_repair(report)
        return report

    def _report(self) -> Report:
        trainer = self._trainer
        callback = self._run.callback
        layout_problem = self._reader.end_epoch(self._loaders[self._index])
        if self._problem or layout_problem:
            raise ValueError(self._problem or layout_problem)
        if self._shard is not None:
            self._shard.check(self._processes)
        in_fit = trainer.state.fn == "fit"
        has_just_resumed = in_fit and trainer.ckpt_path and not self._last_report
        if has_just_resumed and self._batches < trainer.num_val_batches[self._index] < torch.inf:
            raise ValueError(
                "The run resumed in the middle of this validation, so its first rows are lost. The next one is whole "
                "again."
            )
        if self._has_skipped:
            self._source += "; batches for which the step computed no loss or metric are left out"
        report = self._monitor.finish(
            self._source,
            is_validation=self._stage == "val",
            in_use=self._settings.in_use,
            look=callback._position.look + 1 if in_fit else 0,
            example=self._example and self._example.on_host(),
            table=self._table_to_search(),
        )
        refusal = None
        if self._needs_keys:
            inputs = provenance.gather_keys(self._inputs, self._processes)
            refusal = provenance.refusal(callback._monitored, self._steering_metric, report, inputs)
        return report.with_fields(refusal=refusal or report.search_refusal())

    def _table_to_search(self) -> Any:
        """The loader's table of ``dataset_groups``, unless a process could not find its batches' rows in it."""
        for reason in filter(None, self._processes.exchange(self._lost_table)):
            loader = f"{self._stage} loader {self._index}"
            warn(f"SelectiveCallback gives the numbers for {loader}, but no table to search for groups: {reason}.")
            return None
        tables = self._settings.tables.get(self._stage)
        return tables[self._index].metadata if tables else None

    def _blank_report(self, problem: str) -> Report:
        """NaN under the keys of the last report. If there was none to show the classes, there are taken to be two."""
        last = self._last_report
        if last is None:
            return Report.blank(self._settings.task.with_classes(2, pooled=False), Rule(2), "", problem)
        return Report.blank(last.task, Rule(last.rule.classes), "", problem)

    def _with_repair(self, report: Report) -> Report:
        """Add the results of a test's head to the report, or hand a validation's sample to the run."""
        repair = self._repair
        with self._processes.together():
            if self._repair_problem:
                raise ValueError(self._repair_problem)
            if isinstance(repair, Variants) and not report.problem:
                repair.check_rows_are_fresh(self._index)
                return repair.finish(report, self._source)
        if isinstance(repair, Sample):
            repair.report = report
            self._run.sample = repair
        return report


def _as_dict(batch: Predictions, task: Task) -> dict[str, Tensor]:
    """The columns that `SelectiveCallback.on_predictions` shows. They are copies, as the user may change them."""
    label = batch.labels()
    group = task.scheme.assign(batch.groups, label if label.ndim == 1 else label[:, 0], batch.num_classes).groups
    if batch.classes == NO_CLASSES:
        outputs = {"correct": torch.where(label == 0, 1 - batch.preds, label)}
    else:
        outputs = {
            batch.input_type or "logits": batch.preds,
            "target": batch.target if batch.counted is None else label,
        }
    columns = {**outputs, "group": group, "confidence": batch.confidence}
    return {name: column.clone() for name, column in columns.items() if column is not None}
