"""One evaluation loader for one epoch. `Evaluation.step` is the way of a batch, from the hook to the monitor."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_selective.callback import internals
from lightning_selective.callback.choices import Choices, input_keys
from lightning_selective.callback.repair import Head, SampledValidation, Variants
from lightning_selective.callback.settings import Settings
from lightning_selective.callback.transfer import BatchFollower, StartedStep
from lightning_selective.capture import loaders, losses
from lightning_selective.capture.calls import recorded_calls
from lightning_selective.capture.errors import NoGroupsError, WiringError, no_logits
from lightning_selective.capture.features import FeatureFinder
from lightning_selective.capture.finding import Found
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.hiding import NetworkWatcher
from lightning_selective.capture.reading import Padding, StepReader
from lightning_selective.capture.step import LoadedBatch, Step
from lightning_selective.capture.watcher import unwatched
from lightning_selective.decisions.parity import ExampleBatch
from lightning_selective.errors import warn
from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.metrics.steps import StepMonitor
from lightning_selective.predictions import Predictions
from lightning_selective.processes import Processes
from lightning_selective.repair import fingerprints
from lightning_selective.repair.sample import Sample
from lightning_selective.report import Report

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_SKIPPED = "they leave out batches for which the step computed no loss or metric"
_UNCHECKED_ORDER = (
    "nothing in the batches showed that the loader's collate_fn keeps its rows in order, which `dataset_groups` needs"
)
_ROW_CLUSTERS = (
    "The step makes several predictions for each row, and exact=False would take them as independent, which makes "
    "every interval too narrow. Use exact=True: past a budget it samples them, so its memory is bounded too."
)
_PARTIAL = "The run resumed in the middle of this validation, so its first rows are lost. The next one is whole again."
_IN_SAMPLE = (
    "SelectiveCallback reports no second opinion or refit for test loader {}: its rows, or some of them, fitted the "
    "head, so those figures would be too good. Test on fresh rows, or read the out-of-fold ones of `trainer.validate`."
)


@dataclass
class LoaderState:
    """What the callback remembers of one evaluation loader from epoch to epoch: its reader, and what it has said."""

    reader: StepReader
    follows_groups: bool = False
    """This is a test, and the validation before it had groups."""
    is_wired: bool = False
    """A batch has been read. From then on nothing raises."""
    has_no_groups: bool = False
    has_been_evaluated: bool = False
    warned: set[str] = field(default_factory=set)

    @classmethod
    def start(cls, trainer: "Trainer", stage: str, settings: Settings, wants_features: bool) -> "LoaderState":
        module, repair = trainer.lightning_module, settings.repair
        reader = StepReader(
            module,
            stage,
            internals.STEP_NAMES[stage],
            predict_fn=settings.predict_fn,
            labels=settings.num_labels,
            features=FeatureFinder(module, repair.layer) if repair is not None and wants_features else None,
            wraps=internals.wraps_for(module),
            is_compiled=internals.is_compiled(module),
            context=partial(internals.step_context, trainer, stage),
        )
        return cls(reader)


class Evaluation:
    def __init__(
        self,
        trainer: "Trainer",
        settings: Settings,
        stage_loaders: list[Any],
        index: int,
        *,
        state: LoaderState,
        follower: BatchFollower,
        processes: Processes,
        choices: Choices,
        head: Head | None,
        on_rows: Callable[[str, int, Any, dict[str, Tensor]], None] | None,
    ) -> None:
        self._trainer, self._settings, self._index, self._stage = trainer, settings, index, internals.stage_of(trainer)
        self._state, self._follower, self._processes, self._on_rows = state, follower, processes, on_rows
        self._loaders = stage_loaders
        self._monitor = StepMonitor(settings.task, processes)
        self._variants = None if head is None else Variants(head, settings.task, processes)
        self._sample = None
        if settings.repair is not None and self._stage == "val" and index == 0 and not trainer.sanity_checking:
            self._sample = Sample(settings.task.scheme, settings.repair.max_bytes, settings.repair.seed, processes)
        self._layer_weights = torch.empty(0, dtype=torch.int64)
        self._model_weights = self._layer_weights
        self._example: ExampleBatch | None = None
        self._doubts: dict[str, None] = {}
        self._suspicions: dict[str, Tensor | bool] = {}
        """Doubts, with whether they apply to any batch so far."""
        self._choices = choices if choices.looks_at(trainer, index) and settings.task.exact else None
        self._inputs: list[Tensor] = []
        self._source, self._batches = "", 0
        self._shown_orders: set[bool | None] = set()
        self._padded, doubt = (None, None) if trainer.world_size == 1 else loaders.find_padding(self._loaders[index])
        if doubt:
            self._doubt(f"they may differ from those of a single process: {doubt}")

    def step(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Run the user's step, and count its predictions."""
        number, self._batches = self._batches, self._batches + 1
        if self._state.has_no_groups:
            return run(*args)
        started = None
        with self._guarded():
            if self._choices is not None:
                self._inputs.append(input_keys(args[0]))
            spare = copy.deepcopy(args[0]) if self._settings.mc_passes else None
            started = self._follower.start_step(self._stage, self._loaders, self._index, args[0])
        if started is None:
            return run(*args)
        module = self._trainer.lightning_module
        if number == 0 and self._sample is not None:  # by now, any callback has swapped its averaged weights in
            self._model_weights = fingerprints.weights_of(module)
        recording: Any = contextlib.nullcontext([])
        if self._example is None:
            recording = recorded_calls(module, args[0], internals.is_compiled(module))
        with recording as calls:
            outputs, watcher = self._state.reader.watch(started.step, run, *args)
        with self._guarded():
            if (predictions := self._read(started, watcher, outputs, number, (spare, *args[1:]))) is not None:
                self._count(predictions, started.step, number)
                if calls and len(predictions.preds):
                    self._example = ExampleBatch(calls, predictions.preds)
        return outputs

    def _read(
        self, started: StartedStep, watcher: NetworkWatcher, outputs: Any, number: int, spare: tuple[Any, ...]
    ) -> Predictions | None:
        (step, note), state = started, self._state
        if (found := state.reader.find(step, watcher, outputs)) is None:
            if not state.is_wired and _computes_a_score(step.graph):
                raise no_logits(internals.STEP_NAMES[self._stage], losses.NO_PREDICTION)
            self._doubts[_SKIPPED] = None
            return None
        if passes := self._settings.mc_passes:
            seed = hash((torch.initial_seed(), self._trainer.global_rank, self._index, number)) % 2**63
            with internals.muted_logging(self._trainer.lightning_module):
                found = state.reader.with_dropout(found, partial(self._repeat, spare), passes, seed, not state.is_wired)
        padding = None
        if self._padded is not None and self._padded.number == number:
            padding = Padding(self._padded.items, self._padded.items if note is None else note.order.last_item)
        predictions, route, weight, doubts = state.reader.read(step, watcher, found, padding)
        for doubt, applies in doubts.items():
            self._suspicions[doubt] = self._suspicions.get(doubt, False) | applies
        # FSDP frees a gathered weight after its use.
        if weight is not None and not len(self._layer_weights) and internals.holds_values(weight):
            self._layer_weights = fingerprints.checksum(weight)[None]
        self._source = self._source or ", with groups from ".join(filter(None, [route, step.describe_groups()]))
        if note is not None and len(note.rows) > 1:
            self._shown_orders.add(note.order.is_kept)
        return predictions

    def _repeat(self, args: tuple[Any, ...]) -> Found | None:
        reader, module = self._state.reader, self._trainer.lightning_module
        step = Step(
            copy.deepcopy(args[0]),
            self._settings.task.scheme,
            self._settings.group_fn,
            LoadedBatch.of(None, finds_meetings=True),
        )
        with internals.step_context(self._trainer, self._stage):
            outputs, watcher = reader.watch(
                step, getattr(module, internals.STEP_NAMES[self._stage]), step.batch, *args[1:]
            )
        return reader.find(step, watcher, outputs)

    def _count(self, predictions: Predictions, step: Step, number: int) -> None:
        if predictions.clusters is not None:
            predictions = predictions._replace(
                clusters=predictions.clusters + (self._processes.rank << 48) + (number << 26)
            )
            rows = min((len(column.values) for column in step.columns.values()), default=0)
            if not self._settings.task.exact and len(predictions.target) > rows:
                raise WiringError(_ROW_CLUSTERS)
        self._monitor.update(predictions)
        if not self._state.is_wired:
            self._check_first_batch()
            self._state.is_wired = True
        self._settle_suspicions(may_wait=False)
        if self._sample is not None:
            self._sample.add(predictions)
        if self._variants is not None:
            self._variants.add(predictions)
        if self._on_rows is not None and not self._trainer.sanity_checking:
            self._on_rows(self._stage, self._index, step.batch, predictions.as_dict(self._settings.task.scheme))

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
        """A wiring mistake in the first batch ends the run. Any later error costs only this epoch's numbers."""
        state = self._state
        try:
            with unwatched():
                yield
        except Exception as error:
            if isinstance(error, NoGroupsError) and not state.is_wired and self._may_lack_groups():
                state.has_no_groups = True
                warn(f"{error} Until then it skips this stage.")
            elif state.is_wired or (isinstance(error, BadValuesError) and self._processes.size > 1):
                reason = f"A batch could not be read. {type(error).__name__}: {error}"
                self._monitor.fail(reason)
                if self._variants is not None:
                    self._variants.fail(reason)
            else:
                raise

    def _may_lack_groups(self) -> bool:
        """Whether the user has given groups for another stage, so that their absence here is no mistake."""
        return self._stage not in self._settings.tables and (bool(self._settings.tables) or self._state.follows_groups)

    def _settle_suspicions(self, may_wait: bool) -> None:
        for doubt, applies in self._suspicions.items():
            if (may_wait or not isinstance(applies, Tensor) or applies.is_cpu) and applies:
                self._doubt(doubt)

    def _doubt(self, text: str) -> None:
        self._doubts[text] = None
        if text not in self._state.warned:
            self._state.warned.add(text)
            where = f"{self._stage} loader {self._index}"
            warn(f"SelectiveCallback's numbers for {where} are in doubt: {text.rstrip('.')}")

    def finish(self) -> Report | None:
        """None if this stage has no groups."""
        state = self._state
        if any(self._processes.exchange(state.has_no_groups)):
            return None
        if _SKIPPED in self._doubts and not state.is_wired and self._processes.size == 1:
            raise no_logits(internals.STEP_NAMES[self._stage], losses.NO_PREDICTION)
        if self._stage in self._settings.tables and self._shown_orders == {None}:
            self._doubt(_UNCHECKED_ORDER)
        self._settle_suspicions(may_wait=True)
        stacks_rows = getattr(self._loaders[self._index], "collate_fn", None) is default_collate
        if doubt := state.reader.doubt_on_layout(stacks_rows):
            self._doubt(doubt)
        if self._was_resumed():
            self._monitor.fail(_PARTIAL)
        state.has_been_evaluated = True
        tables = self._settings.tables.get(self._stage, [])
        report = self._monitor.finish(
            self._source,
            list(self._doubts),
            is_validation=self._stage == "val",
            setting="callback",
            in_use=self._settings.in_use,
            example=self._example,
            table=tables[self._index].metadata if self._index < len(tables) else None,
        )
        for doubt in report.doubts:
            self._doubt(doubt)
        report = self._refuse_seen_rows(report)
        if self._settings.repair is not None and all(self._processes.exchange(self._variants is not None)):
            assert self._variants is not None
            if self._variants.saw_fitted_rows():
                warn(_IN_SAMPLE.format(self._index))
            else:
                report = self._variants.finish(report, self._source, tuple(self._doubts))
        return report

    def _refuse_seen_rows(self, report: Report) -> Report:
        if self._choices is not None:
            own = [keys for keys in self._inputs if len(keys)] or [torch.empty(0, dtype=torch.int64)]
            inputs = torch.cat(self._processes.exchange(torch.cat(own).cpu()))
            report = self._choices.mark(self._trainer, self._index, report, inputs)
        return report.with_fields(refusal=report.refusal or report.search_refusal())

    def _was_resumed(self) -> bool:
        trainer = self._trainer
        if self._state.has_been_evaluated or trainer.state.fn != "fit" or trainer.ckpt_path is None:
            return False
        return self._batches < trainer.num_val_batches[self._index] < torch.inf

    def sampled(self, report: Report | None) -> SampledValidation | None:
        """None unless this is the validation that a head is fitted on."""
        if self._sample is None or report is None:
            return None
        return SampledValidation(report, self._sample, self._model_weights, self._layer_weights)


def _computes_a_score(graph: Graph) -> bool:
    """Whether the step boiled the model's output down to a number, as a loss written by hand does."""
    return any(node.learned and not node.shape and node.dtype.is_floating_point for node in graph.nodes)
