"""`StepReader` runs an evaluation step under a tracer, and returns its `Predictions`."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.functional import inputs, mc_dropout_confidence
from lightning_selective.metrics.predictions import LARGE_BATCH, Predictions
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation
from lightning_selective.monitor.tracing.choosing import Chooser
from lightning_selective.monitor.tracing.errors import UnreadableError, WiringError, no_logits
from lightning_selective.monitor.tracing.networks import Networks
from lightning_selective.monitor.tracing.patches import without_torch_functions
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.rows import SQUARE, Layout, RowMatcher
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.values import Layer, Value, union

NO_PREDICTION = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits), and no softmax, sigmoid or "
    "argmax of its scores met classes from the batch. A regression or a contrastive step has none. What happens in "
    "NumPy, TorchScript or compiled code is invisible"
)


class StepReader:
    """Reads the steps of one loader. After the first batch that it reads, it never waits for the device.

    Args:
        step_name: The name of the module's method.
        keeps_features: Whether `features` will be called, as it is for the repair.
        context: The context in which to call the step again, or ``predict_fn``.
    """

    route = ""
    """Where the scores came from, in words. It is empty until a batch has been read."""
    _rows: Any = None
    """The `RowMatcher` of this batch, once it has been read."""
    _compiled_loss: tuple[int | None, int, int] | None = None
    """Which of how many losses in compiled code is the prediction, if any is, and the column of its target."""

    def __init__(
        self,
        module: nn.Module,
        step_name: str,
        settings: Settings,
        keeps_features: bool = False,
        is_compiled: bool = False,
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        self._module, self._step_name, self._settings = module, step_name, settings
        self._keeps_features, self._context = keeps_features, context
        self._is_compiled, self._layout = is_compiled, Layout()
        self._faults: dict[str, Tensor] = {}
        self._target_columns: dict[int, frozenset[int]] = {}
        """Which tensors held the target in the first batch, by the number of tensors in the batch."""
        self.start_epoch()

    def start_epoch(self) -> None:
        """Learn the module's layers and networks anew, as training may have replaced or changed them."""
        self._layers = {
            name: each
            for name, each in self._module.named_modules()
            if hasattr(each, "weight") and not isinstance(each, nn.Embedding | nn.LayerNorm)
        }
        name: Any = self._keeps_features and self._settings.repair and self._settings.repair.layer
        if name and name not in self._layers:
            raise WiringError(
                f"`repair` names {name!r}, which is no linear or convolutional layer of the module. Its last ones are "
                f"{list(self._layers)[-8:]}."
            )
        self._named = self._layers.get(name)
        self._networks = Networks(self._module, self._is_compiled, self._named)
        self._compiled_loss = None

    def run(self, step: Step, function: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Run the step, and return its outputs."""
        step.arguments = batch, *args
        if self._settings.mc_passes or (self._networks.has_compiled_part and not self._networks.has_learned):
            with contextlib.suppress(Exception):  # The step may change its batch, and may have to be repeated.
                step.arguments = copy.deepcopy(batch), *args
        return self._networks.run(step.tracer, function, batch, *args)

    def read(
        self, step: Step, outputs: Any, stage: str, padding: tuple[int, int] | None, seed: int
    ) -> Predictions | None:
        """Return the step's predictions, or None if it skipped this batch.

        ``padding`` holds the arguments of `RowMatcher.real_rows`, if there is any. ``seed`` is that of MC dropout.
        """
        try:
            reading = self._find(step, outputs)
            if reading is None:
                return None
            step.require_columns(stage)
            rows = RowMatcher(step, reading, self._settings.num_labels, self._layout)
            if self._settings.mc_passes:
                reading.confidence = self._dropout_confidence(step, reading, seed)
            with without_torch_functions():
                predictions = rows.predictions()
                self._is_real = None if padding is None else rows.real_rows(*padding)
        except UnreadableError as error:
            raise WiringError(no_logits(self._step_name, str(error))) from None
        self._note_faults(reading)
        self._rows, self.route = rows, self.route or reading.comparison.name

        predictions = predictions.map(lambda column: column.as_subclass(Tensor))  # such as MONAI's MetaTensor
        preds = predictions.preds
        if self._keeps_features or preds.numel() <= LARGE_BATCH:  # Larger ones are reduced at once, and not kept.
            preds = preds.clone()
        predictions = predictions._replace(preds=preds, target=predictions.target.clone())
        if not reading.has_classes:
            predictions = predictions.without_classes()
        return predictions if self._is_real is None else predictions.take(self._is_real)

    def features(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return what entered the last layer for each of the latest predictions, and that layer's weight."""
        tracer, named = step.tracer, step.tracer.named_layers
        last = [layer for layer in self._rows.reading.comparison.layers if layer.operands]
        if self._named is not None:
            last = [layer for layer in last if layer in named] or named
        if (
            not last
            and tracer.compiled_layer
            and (self._named is None or tracer.compiled_layer[1] is self._named.weight)
        ):
            last = [Layer(operands=list(map(tracer.memory.hold, tracer.compiled_layer)))]
        if len(last) != 1:
            weights = [id(layer.operands[1].tensor) for layer in last]
            names = [name for name, each in self._layers.items() if id(each.weight) in weights]
            raise ValueError(
                "`repair` needs one call of one layer that makes the logits. The candidates are "
                f"{names or list(self._layers)[-8:]}. Name the one whose inputs are the features, as in "
                'repair="net.fc".'
            )
        features = self._rows.features(*last).as_subclass(Tensor)
        return features if self._is_real is None else features[self._is_real], last[0].operands[1].tensor

    def end_batch(self, step: Step) -> None:
        """Let go of the step's tensors."""
        if self._rows is not None:
            layers = self._rows.reading.comparison.layers.union(step.tracer.named_layers)
            self._networks.learn(step.tracer, layers if self._keeps_features else frozenset())
        self._rows = None
        step.tracer.close()

    def end_epoch(self, loader: Any) -> str | None:
        """Return why the epoch has no numbers, if its values or layout show a fault. This waits for the device."""
        reasons = [reason for reason, applies in self._faults.items() if applies]
        if self._layout.is_unsure(loader):
            reasons.append(SQUARE)
        self._faults, self._layout.was_assumed = {}, False
        return no_logits(self._step_name, reasons[0]) if reasons else None

    def _note_faults(self, reading: Reading) -> None:
        """Raise on a fault. On an accelerator, those of later batches are kept for the end of the epoch."""
        for reason, applies in reading.faults.items():
            if self.route and not applies.is_cpu:
                self._faults[reason] = applies | self._faults.get(reason, False)
            elif applies:
                raise inputs.BadValuesError(no_logits(self._step_name, reason))

    # Finding the scores

    def _find(self, step: Step, outputs: Any) -> Reading | None:
        """Read what ``predict_fn`` returns, or else what the step returns, or else what it does."""
        if callable(self._settings.predict_fn):
            return self._call_predict_fn(step, self._settings.predict_fn, outputs)
        step.tracer.raise_failure()
        if isinstance(outputs, Mapping):
            reading = self._read_dict(step, outputs, f"the dict of `{self._step_name}`", "logits", "probabilities")
            if reading is not None:
                return reading
        read = self._read_compiled if step.tracer.compiled_losses else self._read_trace
        reading = read(step, outputs)
        has_run = step.tracer.has_run_layer or outputs is not None
        may_lack_rows = step.tracer.reads_labels or any(not each.target.size for each in step.tracer.comparisons.found)
        if reading is None and not self.route and has_run and not may_lack_rows:
            raise UnreadableError(NO_PREDICTION)
        return reading

    def _call_predict_fn(self, step: Step, predict_fn: Callable[..., Any], outputs: Any) -> Reading:
        if isinstance(outputs, Mapping):
            step.take_returned(outputs, prefer=True)
        named = step.tracer.named_layers.copy()  # If the step ran that layer, a second call gives no more features.
        with self._context():
            result = self._networks.run(step.tracer, predict_fn, self._module, step.given, outputs)
        step.tracer.named_layers = named or step.tracer.named_layers
        step.tracer.raise_failure()
        if isinstance(result, tuple | list) and len(result) in (2, 3):
            result = dict(zip(("scores", "target", "confidence"), result, strict=False))
        if isinstance(result, Mapping):
            reading = self._read_dict(step, result, "`predict_fn`", "logits", "probabilities", "scores")
            if reading is not None:
                return reading
        raise WiringError(
            "`predict_fn` must return (logits, target), (logits, target, confidence), or a dict with "
            '"logits" or "probabilities" and "target", or with "correct" and "confidence", but it returned a '
            f"{type(result).__name__}."
        )

    def _read_dict(self, step: Step, given: Any, route: str, *names: str) -> Reading | None:
        """Read the groups of a dict, and its answers, or its scores if it has a target and one of ``names``."""
        name = next((name for name in names if name in given and "target" in given), None)
        correct = given.get("correct")
        # Many steps return how many rows are correct, which says nothing about each row.
        is_count = not isinstance(correct, list) and getattr(correct, "ndim", 0) == 0
        has_answers = name is None and "confidence" in given and not is_count
        step.take_returned(given, prefer=name is not None or has_answers)

        def hold(key: str) -> Value:
            inputs.check_tensor(key, given[key])
            return step.tracer.memory.hold(given[key])

        if has_answers:
            return self._read_answers(step, hold("correct"), hold("confidence"), route)
        if name is None:
            return None
        comparison = step.tracer.comparisons.of_given(route, hold(name), hold("target"), name)
        reading = Reading(comparison, self._settings.has_threshold)
        if given.get("confidence") is not None:
            reading.confidence = hold("confidence").tensor
        inputs.check_preds(reading.scores)
        inputs.check_column("target", reading.target.to(reading.scores.device), reading.scores)
        return reading

    def _read_answers(self, step: Step, correct: Value, confidence: Value, route: str) -> Reading:
        """Read a task without classes. Its rows are lined up as if ``correct`` were the target of one score each."""
        if len(correct.shape) != 1 or correct.shape != confidence.shape:
            shapes = f"{list(correct.shape)} and {list(confidence.shape)}"
            raise WiringError(f'"correct" and "confidence" must both have shape [N], got {shapes}.')
        if self._keeps_features or self._settings.mc_passes or self._settings.num_labels:
            option = "Each of `repair`, `labels` and MC dropout"
            raise WiringError(f"{inputs.NEEDS_CLASSES.format(option)} Leave it out.")
        if correct.comparisons:  # `predicted == target` has the rows of its target.
            correct = correct._replace(origins=union([each.target for each in correct.comparisons], "origins"))
        reading = Reading(step.tracer.comparisons.of_given(route, confidence, correct, "probabilities"))
        reading.has_classes, reading.confidence = False, confidence.tensor
        reading.target = reading.target.to(confidence.tensor.device)
        return reading

    def _read_trace(self, step: Step, outputs: Any) -> Reading | None:
        with without_torch_functions():  # A subclass of Tensor may not expect what is done to it here.
            reading = Chooser(step, self._settings, outputs).read(is_first=not self.route)
        if reading is not None:
            origins = reading.comparison.origins
            first_origins = self._target_columns.setdefault(len(step.batch.columns), origins)
            if origins and origins.isdisjoint(first_origins):
                raise UnreadableError("its target is another tensor of the batch than before")
        return reading

    def _read_compiled(self, step: Step, outputs: Any) -> Reading | None:
        """Read a step with losses in compiled code, which shows nothing else."""
        self._compiled_loss = self._compiled_loss or self._prove_compiled_loss(step)
        (number, count, place), losses = self._compiled_loss, step.tracer.compiled_losses
        if len(losses) != count:
            raise UnreadableError("its compiled code calls other losses than in the first batch")
        if number is None:
            return self._read_trace(step, outputs)
        name, arguments = losses[number]
        target = Value(step.batch.columns[place].lineage, origins=frozenset([place]))
        step.tracer.memory.remember(arguments["target"], target)
        loss = step.tracer.note_loss(name, arguments, None)
        loss.name = f"{name} in compiled code"
        return Chooser(step, self._settings).read_lead(loss, [])

    def _prove_compiled_loss(self, step: Step) -> tuple[int | None, int, int]:
        """Run the step again without compiling, to show whether one of its compiled losses is the prediction."""
        with (
            isolation.forked_randomness(step.batch.device),
            isolation.scratch_state(self._module, weights=False),
            torch.compiler.set_stance("force_eager"),
        ):
            again, outputs = self._repeat(step, Networks(self._module, is_compiled=True))
        again.tracer.raise_failure()
        reading = self._read_trace(again, outputs)
        if reading is None:
            raise UnreadableError(NO_PREDICTION)
        self._note_faults(reading)
        lead, lineages = reading.comparison, list(again.batch.by_lineage)
        uncompiled = {each.name for each in step.tracer.comparisons.found}  # A name includes the file and the line.
        losses = [
            each for each in again.tracer.comparisons.found if each.kind == "loss" and each.name not in uncompiled
        ]
        if lead.name in uncompiled:
            return None, len(losses), 0
        if lead not in losses or any(again.tracer.comparisons.ends_of(lead)) or lead.target.lineage not in lineages:
            raise UnreadableError(
                "its loss is in compiled code, and is not on the batch's own targets in their order. Compile only "
                "the network:\n\n    self.net = torch.compile(self.net)\n"
            )
        return losses.index(lead), len(losses), lineages.index(lead.target.lineage)

    def _repeat(self, step: Step, networks: Networks) -> tuple[Step, Any]:
        """Run the step again on a copy of its batch, and return its record and its outputs."""
        batch, *others = step.arguments
        again = Step(copy.deepcopy(batch), step.scheme, step.group_fn, Tracer(has_labels=step.tracer.has_labels))
        again.arguments = step.arguments
        with self._context():
            return again, networks.run(again.tracer, getattr(self._module, self._step_name), again.given, *others)

    def _dropout_confidence(self, step: Step, reading: Reading, seed: int) -> Tensor:
        """Return a confidence from the spread of the step's predictions under dropout."""
        module, samples = self._module, []
        with (
            isolation.forked_randomness(step.batch.device, seed),
            isolation.scratch_state(module),
            isolation.dropout_on(module),
        ):
            for _ in range(self._settings.mc_passes or 0):
                found = self._find(*self._repeat(step, self._networks))
                if found is None or found.scores.shape != reading.scores.shape:
                    raise UnreadableError("in training mode it scored other rows, so MC dropout has no samples")
                samples.append((found.scores.clone(), found.target.nan_to_num()))
        scores, targets = map(torch.stack, zip(*samples, strict=True))
        if not self.route and bool((scores == scores[0]).all()):
            raise WiringError(
                f'confidence="mc_dropout" needs dropout, but {len(scores)} passes in training mode gave the same '
                "output. Add nn.Dropout, or set timm's `drop_rate` above 0, or use the default confidence."
            )
        confidence = mc_dropout_confidence(reading.scores, scores, input_type=reading.input_type or "logits")
        # A step that shuffles at random gives samples of other rows. NaN makes that an error.
        return confidence.masked_fill((targets != reading.target.nan_to_num()).any(0), torch.nan)
