"""One evaluation loader over the epochs of a run. `Evaluation.step` takes a batch from the hook to the monitor."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn
from lightning_selective.functional.inputs import NO_CLASSES, BadValuesError
from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.predictions import LARGE_BATCH, Predictions
from lightning_selective.metrics.processes import SharedError, describe
from lightning_selective.monitor import internals
from lightning_selective.monitor.example import recorded_calls
from lightning_selective.monitor.monitor import SelectiveMonitor
from lightning_selective.monitor.repair import FitHead, Head, Variants, fit_head
from lightning_selective.monitor.selection import input_keys, monitored_metric, refusal_if_seen, remember
from lightning_selective.monitor.shards import Shard
from lightning_selective.monitor.tracing.errors import NoGroupsError, WiringError, no_logits
from lightning_selective.monitor.tracing.reader import NO_PREDICTION, StepReader
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.tracer import untraced
from lightning_selective.repair import fingerprints
from lightning_selective.repair.sample import Sample
from lightning_selective.report import Report
from lightning_selective.ship.parity import Call, ExampleBatch
from lightning_selective.task import Task

_SKIPPED = "; batches for which the step computed no loss or metric are left out"
_NO_TABLE = "SelectiveCallback gives the numbers for {} loader {}, but no table to search for groups: {}."
_ROW_CLUSTERS = (
    "The step makes several predictions for each row, and exact=False would take them as independent, which makes "
    "every interval too narrow. Use exact=True: past a budget it samples them, so its memory is bounded too."
)
_PARTIAL = "The run resumed in the middle of this validation, so its first rows are lost. The next one is whole again."
_IN_SAMPLE = (
    "SelectiveCallback reports no second opinion or refit for test loader {}: its rows, or some of them, fitted the "
    "head, so those figures would be too good. Test on fresh rows, or read the out-of-fold ones of `trainer.validate`."
)


class Evaluation:
    """Counts one loader's rows, from `start_epoch` to `end_epoch`. Between epochs it holds none.

    A wiring mistake in the first batch that it reads raises. Any later failure costs only that epoch's numbers, and
    a failure of the repair costs only the repair.
    """

    def __init__(self, run: Any, index: int, wants_features: bool) -> None:
        """``run`` is its `Run`."""
        trainer, settings = run.trainer, run.settings
        self._run, self._trainer, self._settings, self._index = run, trainer, settings, index
        self._stage = internals.stage_of(trainer)
        module, repair = trainer.lightning_module, settings.repair
        self._wants_features = repair is not None and wants_features
        self._reader = StepReader(
            module,
            internals.STEP_NAMES[self._stage],
            predict_fn=settings.predict_fn,
            labels=settings.num_labels,
            has_threshold=settings.has_threshold,
            mc_passes=settings.mc_passes,
            keeps_features=repair is not None and wants_features,
            repair_layer=None if repair is None else repair.layer,
            is_compiled=internals.is_compiled(module),
            context=partial(internals.step_context, trainer, self._stage),
        )
        self._is_wired = self._has_no_groups = self._has_been_evaluated = False
        self._last_task, self._last_rule = settings.task, Rule(2)
        self._clear()

    def _clear(self) -> None:
        """Forget all that belongs to one epoch."""
        self._monitor: Any = None
        self._variants: Variants | None = None
        self._sample: Sample | None = None
        self._example: ExampleBatch | None = None
        self._problem: str | None = None
        self._repair_problem: str | None = None
        self._layer_weights = self._model_weights = torch.empty(0, dtype=torch.int64)
        self._has_skipped = False
        self._inputs: list[Tensor] = []
        self._shard: Shard | None = None
        self._lost_table: str | None = None
        self._source, self._batches = "", 0

    def start_epoch(self, stage_loaders: list[Any], head: Head | None, shows_rows: bool = False) -> None:
        trainer, settings, index = self._trainer, self._settings, self._index
        self._clear()
        self._loaders, self._processes, self._shows_rows = stage_loaders, self._run.processes, shows_rows
        with self._guarded():
            may_certify = settings.task.exact and not trainer.sanity_checking
            self._steering_metric = monitored_metric(trainer, index)
            self._knows_rows = may_certify and bool(self._steering_metric or self._run.callback._monitored)
            self._wants_example = may_certify and self._steering_metric is None
            if self._processes.size > 1:
                self._shard = Shard(stage_loaders[index], self._processes)
            self._monitor = SelectiveMonitor.for_task(settings.task, self._processes)
        with self._repair_guarded():
            if head is not None:
                self._variants = Variants(head, settings.task, self._processes)
            if settings.repair is not None and self._stage == "val" and index == 0 and not trainer.sanity_checking:
                repair = settings.repair
                self._sample = Sample(settings.task.scheme, repair.max_bytes, repair.seed, self._processes)

    # Each batch

    def step(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Run the user's step, and count its predictions."""
        number, self._batches = self._batches, self._batches + 1
        outputs = self._read_step(run, args, number)
        if number == 0 and self._sample is not None:
            # By now, any callback has swapped its averaged weights in, and DDP has broadcast the buffers.
            with self._repair_guarded():
                self._model_weights = fingerprints.weights_of(self._trainer.lightning_module)
        return outputs

    def _read_step(self, run: Callable[..., Any], args: tuple[Any, ...], number: int) -> Any:
        if self._has_no_groups or self._monitor is None:
            return run(*args)
        module, is_ready, rows = self._trainer.lightning_module, False, None
        calls: list[Call] = []
        with contextlib.ExitStack() as recording:
            with self._guarded():
                if self._knows_rows:
                    self._inputs.append(input_keys(args[0]))
                if self._wants_example and self._example is None:
                    calls = recording.enter_context(recorded_calls(module, args[0], internals.is_compiled(module)))
                step = self._run.follower.start_step(self._stage, self._loaders, self._index, args[0])
                self._lost_table = self._lost_table or step.lost_table
                padding = None if self._shard is None else self._shard.add(args[0], step.note)
                is_ready = True
            if not is_ready:
                return run(*args)
            outputs = self._reader.run(step, run, *args)
        with self._guarded():
            seed = hash((torch.initial_seed(), self._trainer.global_rank, self._index, number)) % 2**63
            predictions = self._reader.read(step, outputs, self._stage, padding, seed)
            if predictions is None:
                self._has_skipped = True
            else:
                predictions = self._count(predictions, step, number)
                if self._wants_features and self._repair_problem is None:
                    with self._repair_guarded():
                        self._add_to_repair(predictions, step)
                if calls and 0 < predictions.preds.numel() <= LARGE_BATCH:
                    self._example = ExampleBatch(calls, predictions.preds, ran_on_cpu=predictions.preds.is_cpu)
                if self._shows_rows:
                    rows = _as_dict(predictions, self._settings.task)
        with self._guarded():
            self._reader.end_batch(step)
        if rows is not None:  # the user's own code, whose errors are not hidden
            self._run.callback.on_predictions(self._stage, self._index, step.given, rows)
        return outputs

    def _count(self, predictions: Predictions, step: Step, number: int) -> Predictions:
        """Returns the predictions as they were counted: all on one device, although a step may move some."""
        device = self._processes.device
        if device.type != "cpu":
            predictions = predictions.map(partial(to_device, device=device))
        if predictions.clusters is not None:
            predictions = predictions._replace(
                clusters=predictions.clusters + (self._processes.rank << 48) + (number << 26)
            )
            rows = min((len(column.values) for column in step.columns.values()), default=0)
            if not self._settings.task.exact and len(predictions.target) > rows:
                raise WiringError(_ROW_CLUSTERS)
        self._monitor.add(predictions)
        if not self._is_wired:
            self._check_first_batch()
            self._is_wired = True
        self._source = self._source or ", with groups from ".join(
            filter(None, [self._reader.route, step.describe_groups()])
        )
        return predictions

    def _add_to_repair(self, predictions: Predictions, step: Step) -> None:
        features, weight = self._reader.features(step)
        predictions = predictions._replace(features=to_device(features, self._processes.device))
        # FSDP frees a gathered weight after its use.
        if not len(self._layer_weights) and internals.holds_values(weight):
            self._layer_weights = fingerprints.checksum(weight)[None]
        for user in (self._sample, self._variants):
            if user is not None:
                user.add(predictions)

    def _check_first_batch(self) -> None:
        try:
            # One process that raised on its own values would strand the others.
            self._monitor.check(values=self._processes.size == 1)
        except BadValuesError as error:
            if self._processes.size > 1:
                raise
            raise WiringError(f"In the first {self._stage} batch that SelectiveCallback read, {error}") from None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with untraced():
                yield
        except Exception as error:
            if isinstance(error, NoGroupsError) and not self._is_wired and self._may_lack_groups():
                self._has_no_groups = True
                warn(f"{error} Until then it skips this stage.")
            elif self._is_wired or self._has_been_evaluated:
                self._problem = self._problem or f"A batch could not be read. {type(error).__name__}: {error}"
            elif isinstance(error, BadValuesError) and self._processes.size > 1:
                self._problem = self._problem or str(error)
            else:
                raise

    @contextlib.contextmanager
    def _repair_guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._repair_problem = self._repair_problem or describe(error)

    def _may_lack_groups(self) -> bool:
        """Whether the user has given groups for another stage, so that their absence here is no mistake."""
        tables = self._settings.tables
        follows_groups = self._stage == "test" and self._run.callback._has_validated
        return self._stage not in tables and (bool(tables) or follows_groups)

    # The end of an epoch

    def end_epoch(self) -> tuple[Report | None, FitHead | None]:
        """The report, unless this is the sanity check or has no groups, and a way to fit a head on its rows.

        All processes get the same outcome.
        """
        try:
            if self._trainer.sanity_checking or any(self._processes.exchange(self._has_no_groups)):
                return None, None
            has_read_nothing = not (self._is_wired or self._has_been_evaluated)
            if self._has_skipped and has_read_nothing and self._processes.size == 1:
                raise WiringError(no_logits(internals.STEP_NAMES[self._stage], NO_PREDICTION))
            try:
                with self._processes.together():
                    report = self._report()
            except SharedError as error:
                report = blank_report(self._last_task, str(error), self._last_rule.has_classes)
            self._has_been_evaluated, self._last_task, self._last_rule = True, report.task, report.rule
            return self._with_repair(report)
        finally:
            self._clear()

    def _report(self) -> Report:
        problems = [self._problem]
        if self._shard is not None:
            problems += self._shard.problems()
        problems.append(self._reader.end_epoch(self._loaders[self._index]))
        if self._was_resumed():
            problems.append(_PARTIAL)
        for problem in filter(None, problems):
            raise ValueError(problem)
        if self._has_skipped:
            self._source += _SKIPPED
        tables = self._settings.tables.get(self._stage, [])
        for reason in set(self._processes.exchange(self._lost_table)) - {None}:
            warn(_NO_TABLE.format(self._stage, self._index, reason))
            tables = []
        report = self._monitor.finish(
            self._source,
            is_validation=self._stage == "val",
            setting="callback",
            in_use=self._settings.in_use,
            look=self._run.callback._position.look + 1 if self._trainer.state.fn == "fit" else 0,
            example=None if self._example is None else self._example.on_host(),
            table=tables[self._index].metadata if self._index < len(tables) else None,
        )
        return self._refuse_seen_rows(report)

    def _with_repair(self, report: Report) -> tuple[Report, FitHead | None]:
        if self._settings.repair is None:
            return report, None
        try:
            with self._processes.together():
                if self._repair_problem is not None:
                    raise ValueError(self._repair_problem)
                repaired = report
                if self._variants is not None and report.problem is None:
                    if self._variants.saw_fitted_rows():
                        warn(_IN_SAMPLE.format(self._index))
                    else:
                        repaired = self._variants.finish(report, self._source)
        except SharedError as error:
            warn(f"SelectiveCallback gives its report without the repair. {error}")
            return report, None
        if self._sample is None:
            return repaired, None
        return repaired, partial(
            fit_head, self._settings.repair, report, self._sample, [self._model_weights, self._layer_weights]
        )

    def _refuse_seen_rows(self, report: Report) -> Report:
        """Mark a report of rows that chose the model, so that nothing is certified on them."""
        refusal = None
        if self._knows_rows:
            own = [keys for keys in self._inputs if len(keys)] or [torch.empty(0, dtype=torch.int64)]
            inputs = torch.cat(self._processes.exchange(torch.cat(own).cpu()))
            monitored = self._run.callback._monitored
            if self._steering_metric is None:
                refusal = refusal_if_seen(monitored, report, inputs)
            else:
                refusal = remember(monitored, self._steering_metric, report, inputs)
        return report.with_fields(refusal=refusal or report.search_refusal())

    def _was_resumed(self) -> bool:
        trainer = self._trainer
        if self._has_been_evaluated or trainer.state.fn != "fit" or trainer.ckpt_path is None:
            return False
        return self._batches < trainer.num_val_batches[self._index] < torch.inf


def blank_report(task: Task, problem: str, has_classes: bool = True) -> Report:
    """NaN under the usual keys. If the classes are the groups and no report has shown them, there are two."""
    return Report.blank(task.with_classes(2, pooled=False), Rule(2 if has_classes else NO_CLASSES), "", problem)


def _as_dict(batch: Predictions, task: Task) -> dict[str, Tensor]:
    """The columns that `SelectiveCallback.on_predictions` shows. They are copies, as the user may change them."""
    label = batch.labels()
    target = batch.target if batch.counted is None else label
    group = task.scheme.assign(batch.groups, label if label.ndim == 1 else label[:, 0], batch.num_classes).groups
    columns = {batch.input_type: batch.preds, "target": target, "group": group, "confidence": batch.confidence}
    if batch.classes == NO_CLASSES:
        correct = torch.where(label == 0, 1 - batch.preds, label)
        columns = {"correct": correct, "group": group, "confidence": batch.confidence}
    return {name: column.clone() for name, column in columns.items() if column is not None}
