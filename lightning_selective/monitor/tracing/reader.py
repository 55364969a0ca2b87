"""`StepReader` runs an evaluation step under a tracer, and returns its `Predictions`."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.functional import inputs, mc_dropout_confidence
from lightning_selective.functional.inputs import BadValuesError
from lightning_selective.metrics.predictions import LARGE_BATCH, Predictions
from lightning_selective.monitor.tracing import isolation
from lightning_selective.monitor.tracing.choosing import Choice, choose
from lightning_selective.monitor.tracing.errors import UnreadableError, WiringError, no_logits
from lightning_selective.monitor.tracing.networks import Networks
from lightning_selective.monitor.tracing.reading import Reading, read_choice
from lightning_selective.monitor.tracing.rows import SQUARE, Layout, Rows
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.tracer import Tracer

PredictFn = Callable[[Any, Any, Any], Any]

NO_PREDICTION = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits), and no softmax, sigmoid or "
    "argmax of its scores met classes from the batch. A regression or a contrastive step has none. What happens in "
    "NumPy, TorchScript or compiled code is invisible"
)


class StepReader:
    """Reads the steps of one loader. After the first batch that it reads, it never waits for the device.

    Args:
        step_name: The name of the module's method.
        predict_fn: The user's function, or their pick among the step's candidates.
        labels: How many labels a multi-label task has.
        has_threshold: Whether the user gave a decision threshold, which then replaces any of the step's own.
        mc_passes: How often to repeat each step with dropout on, if that is the confidence.
        keeps_features: Whether `features` will be called, as it is for the repair.
        repair_layer: The name of the layer whose inputs are the features, if the user gave one.
        context: The context in which to call the step again, or ``predict_fn``.
    """

    def __init__(
        self,
        module: nn.Module,
        step_name: str,
        *,
        predict_fn: PredictFn | int | None = None,
        labels: int | None = None,
        has_threshold: bool = False,
        mc_passes: int | None = None,
        keeps_features: bool = False,
        repair_layer: str | None = None,
        is_compiled: bool = False,
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        self._module, self._step_name, self._context = module, step_name, context
        self._predict_fn, self._labels, self._has_threshold = predict_fn, labels, has_threshold
        self._mc_passes, self._keeps_features = mc_passes or 0, keeps_features
        self._layers = {
            name: each
            for name, each in module.named_modules()
            if hasattr(each, "weight") and not isinstance(each, nn.Embedding | nn.LayerNorm)
        }
        self._named = None
        if keeps_features and repair_layer is not None:
            self._named = self._layers.get(repair_layer)
            if self._named is None:
                raise WiringError(
                    f"`repair` names {repair_layer!r}, which is no linear or convolutional layer of the module. Its "
                    f"last ones are {list(self._layers)[-8:]}."
                )
        self._networks, self._layout = Networks(module, is_compiled, self._named), Layout()
        self._compiled_loss: tuple[int, int, int] | None = None
        """Which of how many losses in compiled code is the prediction, and the column of its target."""
        self._faults: dict[str, Tensor] = {}
        self._latest: Any = None
        """This batch's reading, its rows, and which of them are no padding."""
        self._named_layers: list[Any] = []
        self._spare: tuple[Any, ...] = ()
        self._target_columns: dict[int, frozenset[int]] = {}
        """Which tensors held the target in the first batch, by the number of tensors in the batch."""
        self.route = ""
        """Where the scores came from, in words. It is empty until a batch has been read."""

    def run(self, step: Step, function: Callable[..., Any], *args: Any) -> Any:
        """Run the step, and return its outputs."""
        self._spare = args
        if self._mc_passes or (self._networks.has_compiled_part and not self.route):
            with contextlib.suppress(Exception):  # the step may change its batch, and may have to be repeated
                self._spare = copy.deepcopy(args[0]), *args[1:]
        outputs = self._networks.run(step.tracer, function, *args)
        self._named_layers = self._networks.named_layers  # Later runs, as for MC dropout, do not give the features.
        return outputs

    def read(
        self, step: Step, outputs: Any, stage: str, padding: tuple[int, int] | None, seed: int
    ) -> Predictions | None:
        """Return the step's predictions, or None if it skipped this batch.

        ``padding`` holds the arguments of `Rows.real_rows`, if the batch has padding. ``seed`` is that of MC dropout.
        """
        try:
            found = self._find(step, outputs)
            if found is None:
                return None
            reading, confidence = found
            step.require_columns(stage)
            rows = Rows(step, reading, self._labels, self._layout)
            if self._mc_passes:
                networks = copy.copy(self._networks)  # What to skip is learned from the step's own run.
                confidence = self._dropout_confidence(step, reading, seed)
                self._networks = networks
            predictions = rows.predictions()
            is_real = None if padding is None else rows.real_rows(*padding)
        except UnreadableError as error:
            raise WiringError(no_logits(self._step_name, str(error))) from None
        self._note_faults(reading.faults)
        self._latest, self.route = (reading, rows, is_real), self.route or reading.pairing.name

        if confidence is not None:
            if confidence.numel() == len(reading):
                confidence = rows.by_label(confidence.flatten())
            predictions = predictions._replace(confidence=confidence.detach().clone())
        preds = predictions.preds
        if self._keeps_features or preds.numel() <= LARGE_BATCH:  # Larger ones are reduced at once, and not kept.
            preds = preds.clone()
        predictions = predictions._replace(preds=preds, target=predictions.target.clone())
        if not reading.has_classes:
            predictions = predictions.without_classes()
        return predictions if is_real is None else predictions.take(is_real)

    def features(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return what entered the last layer for each of the latest predictions, and that layer's weight."""
        reading, rows, is_real = self._latest
        last = [layer for layer in reading.pairing.layers if layer.inputs is not None]
        if self._named is not None:
            last = [layer for layer in last if layer in self._named_layers] or self._named_layers
        weight: Any
        features, weight = step.tracer.compiled_layer or (None, None)
        is_named = self._named is None or weight is self._named.weight
        if not last and features is not None and is_named and features.shape[:-1].numel() == rows.size:
            features = features.detach().reshape(rows.size, -1).clone()
        elif len(last) == 1:
            features, weight = rows.features(last[0]), last[0].weight
        else:
            names = [name for name, each in self._layers.items() if any(each.weight is layer.weight for layer in last)]
            raise ValueError(
                "`repair` needs one call of one layer that makes the logits. The candidates are "
                f"{names or list(self._layers)[-8:]}. Name the one whose inputs are the features, as in "
                'repair="net.fc".'
            )
        return features if is_real is None else features[is_real], weight

    def end_batch(self, step: Step) -> None:
        """Let go of the step's tensors."""
        if self._latest is not None:
            layers = {*self._networks.named_layers, *self._latest[0].pairing.layers} if self._keeps_features else ()
            self._networks.learn(layers)
        self._latest, self._spare, self._named_layers = None, (), []
        self._networks.named_layers.clear()
        step.tracer.close()

    def end_epoch(self, loader: Any) -> str | None:
        """Return why the epoch has no numbers, if its values or layout show a fault. This waits for the device."""
        reasons = [reason for reason, applies in self._faults.items() if applies]
        if self._layout.is_unsure(loader):
            reasons.append(SQUARE)
        self._faults, self._layout.was_assumed = {}, False
        return no_logits(self._step_name, reasons[0]) if reasons else None

    def _note_faults(self, faults: dict[str, Tensor]) -> None:
        for reason, applies in faults.items():
            if self.route and not applies.is_cpu:
                self._faults[reason] = applies | self._faults.get(reason, False)
            elif applies:
                raise BadValuesError(no_logits(self._step_name, reason))

    # Finding the scores

    def _find(self, step: Step, outputs: Any) -> tuple[Reading, Tensor | None] | None:
        """Return the step's predictions, and any confidence that the user gave."""
        if callable(self._predict_fn):
            return self._call_predict_fn(step, self._predict_fn, outputs)
        step.tracer.raise_failure()
        if isinstance(outputs, Mapping):
            given = self._read_dict(step, outputs, f"the dict of `{self._step_name}`", "logits", "probabilities")
            if given:
                return given
        choice = self._choose(step)
        if choice is not None:
            return read_choice(choice, step.tracer, step.batch, self._has_threshold), None
        has_run = step.tracer.has_run_layer or outputs is not None
        if not self.route and has_run and not step.tracer.reads_labels:
            raise UnreadableError(NO_PREDICTION)
        return None

    def _call_predict_fn(self, step: Step, predict_fn: PredictFn, outputs: Any) -> tuple[Reading, Tensor | None]:
        if isinstance(outputs, Mapping):
            step.take_returned(outputs, prefer=True)
        with self._context():
            result = self._networks.run(step.tracer, predict_fn, self._module, step.given, outputs)
        step.tracer.raise_failure()
        if isinstance(result, tuple | list) and len(result) in (2, 3):
            result = dict(zip(("scores", "target", "confidence"), result, strict=False))
        if isinstance(result, Mapping):
            given = self._read_dict(step, result, "`predict_fn`", "logits", "probabilities", "scores")
            if given:
                return given
        raise WiringError(
            "`predict_fn` must return (logits, target), (logits, target, confidence), or a dict with "
            '"logits" or "probabilities" and "target", or with "correct" and "confidence", but it returned a '
            f"{type(result).__name__}."
        )

    def _read_dict(self, step: Step, given: Any, route: str, *names: str) -> tuple[Reading, Tensor | None] | None:
        """Read the groups of a dict, and its scores if it has a target and one of ``names``."""
        name = next((name for name in names if name in given and "target" in given), None)
        correct = given.get("correct")
        # Many steps return how many rows are correct, which says nothing about each row.
        is_count = not isinstance(correct, list) and getattr(correct, "ndim", 0) == 0
        has_answers = name is None and "confidence" in given and not is_count
        step.take_returned(given, prefer=name is not None or has_answers)
        if has_answers:
            return self._read_answers(step, correct, given["confidence"], route)
        if name is None:
            return None
        for key in (name, "target", "confidence"):
            if given.get(key) is not None:
                inputs.check_tensor(key, given[key])
        pairing = step.tracer.pairings.of_given(route, given[name], given["target"], name)
        reading = Reading(pairing, keeps_probabilities=name == "probabilities")
        if self._has_threshold:
            reading.threshold = None
        inputs.check_preds(reading.scores)
        inputs.check_column("target", reading.target.to(reading.scores.device), reading.scores)
        return reading, given.get("confidence")

    def _read_answers(self, step: Step, correct: Any, confidence: Any, route: str) -> tuple[Reading, Tensor]:
        """Read a task without classes. Its rows are lined up as if ``correct`` were the target of one score each."""
        inputs.check_tensor("correct", correct)
        inputs.check_tensor("confidence", confidence)
        if correct.ndim != 1 or correct.shape != confidence.shape:
            shapes = f"{list(correct.shape)} and {list(confidence.shape)}"
            raise WiringError(f'"correct" and "confidence" must both have shape [N], got {shapes}.')
        if self._keeps_features or self._mc_passes or self._labels:
            option = "Each of `repair`, `labels` and MC dropout"
            raise WiringError(f"{inputs.NEEDS_CLASSES.format(option)} Leave it out.")
        pairing = step.tracer.pairings.of_given(route, confidence, correct, "probabilities")
        pairing.label = step.tracer.rows_of_answers(correct)
        reading = Reading(pairing, keeps_probabilities=True)
        reading.has_classes = False
        reading.target = reading.target.to(confidence.device)
        return reading, confidence

    def _choose(self, step: Step) -> Choice | None:
        if step.tracer.compiled_losses:
            return self._choose_compiled(step)
        choice = choose(step.tracer, None if callable(self._predict_fn) else self._predict_fn, self._has_threshold)
        if choice is None:
            return None
        lead = choice.lead
        if not self.route and (lead.is_weak or not lead.label.origins):
            _check_target(step, choice)
        count, origins = len(step.batch.columns), lead.label.origins
        first_origins = self._target_columns.setdefault(count, origins)
        if origins and origins.isdisjoint(first_origins):
            raise UnreadableError("its target is another tensor of the batch than before")
        return choice

    def _choose_compiled(self, step: Step) -> Choice:
        """Compiled code shows only its losses. The first batch is run again without compiling, to prove one."""
        tracer = step.tracer
        if self._compiled_loss is None:
            with (
                isolation.forked_randomness(_device_of(step)),
                isolation.scratch_state(self._module, weights=False),
                torch.compiler.set_stance("force_eager"),
            ):
                rehearsal, _ = self._repeat(step, Networks(self._module, is_compiled=True))
            rehearsal.tracer.raise_failure()
            choice = self._choose(rehearsal)
            if choice is None:
                raise UnreadableError(NO_PREDICTION)
            self._note_faults(read_choice(choice, rehearsal.tracer, rehearsal.batch, self._has_threshold).faults)
            losses = [each for each in rehearsal.tracer.pairings.found if each.kind == "loss"]
            is_masked = any(facts.trail.drops for facts in rehearsal.tracer.uses_of(choice.lead) if facts.trail)
            if choice.lead not in losses or is_masked or choice.lead.label.trail not in rehearsal.batch.by_trail:
                raise UnreadableError(
                    "its loss is in compiled code, and is not on the batch's own targets in their order. Compile only "
                    "the network:\n\n    self.net = torch.compile(self.net)\n"
                )
            place = list(rehearsal.batch.by_trail).index(choice.lead.label.trail)
            number = losses.index(choice.lead) - len(tracer.pairings.found)
            self._compiled_loss = number, len(tracer.compiled_losses), place
        number, count, place = self._compiled_loss
        if len(tracer.compiled_losses) != count or not 0 <= number < count:
            raise UnreadableError("its compiled code calls other losses than in the first batch")
        name, arguments = tracer.compiled_losses[number]
        pairing = tracer.note_loss(name, arguments, None)
        pairing.name = f"{name} in compiled code"
        pairing.label = pairing.label._replace(trail=step.batch.columns[place].trail, origins=frozenset([place]))
        return Choice(pairing)

    def _repeat(self, step: Step, networks: Networks) -> tuple[Step, Any]:
        batch, *others = self._spare
        tracer = Tracer(has_labels=self._labels is not None)
        again = Step(copy.deepcopy(batch), step.scheme, step.group_fn, tracer)
        with self._context():
            return again, networks.run(tracer, getattr(self._module, self._step_name), again.given, *others)

    def _dropout_confidence(self, step: Step, reading: Reading, seed: int) -> Tensor:
        """Return a confidence from the spread of the step's predictions under dropout."""
        module, samples = self._module, []
        with (
            isolation.forked_randomness(_device_of(step), seed),
            isolation.scratch_state(module),
            isolation.dropout_on(module),
        ):
            for _ in range(self._mc_passes):
                found = self._find(*self._repeat(step, self._networks))
                if found is None or found[0].scores.shape != reading.scores.shape:
                    raise UnreadableError("in training mode it scored other rows, so MC dropout has no samples")
                samples.append((found[0].scores.clone(), found[0].target.nan_to_num()))
        scores, targets = map(torch.stack, zip(*samples, strict=True))
        if not self.route and bool((scores == scores[0]).all()):
            raise WiringError(
                f'confidence="mc_dropout" needs dropout, but {len(scores)} passes in training mode gave the same '
                "output. Add nn.Dropout, or set timm's `drop_rate` above 0, or use the default confidence."
            )
        confidence = mc_dropout_confidence(reading.scores, scores, input_type=reading.input_type or "logits")
        # A step that shuffles at random gives samples of other rows. NaN makes that an error.
        return confidence.masked_fill((targets != reading.target.nan_to_num()).any(0), torch.nan)


def _device_of(step: Step) -> torch.device:
    devices = (column.trail.device for column in step.batch.columns if column.trail.device.type != "cpu")
    return next(devices, torch.device("cpu"))


def _check_target(step: Step, choice: Choice) -> None:
    """Raise unless the target is the batch's, and cannot be a mask. A product with either looks the same."""
    lead, target = choice.lead, choice.lead.target.tensor
    alike = {place: each.tensor for place, each in enumerate(step.batch.columns) if each.trail.size == target.numel()}
    if not lead.label.origins:
        if not any(each.to(target.device).flatten().eq(target.flatten()).all() for each in alike.values()):
            raise UnreadableError(f"the target of {lead.name} does not come from the batch, as in a contrastive loss")
    elif all(other.is_weak for other in choice.others):
        known = lead.label.columns | step.tracer.group_columns
        if any(((each == 0) | (each == 1)).all() for place, each in alike.items() if place not in known):
            raise UnreadableError(f"in {lead.name}, the scores are multiplied by what may be a mask and not the target")
