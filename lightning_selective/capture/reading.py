"""From an evaluation step to `Predictions`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_selective.capture import isolation, layouts, losses, masks, scores
from lightning_selective.capture.errors import EXPLICIT_LOGITS, WiringError, no_logits
from lightning_selective.capture.features import FeatureFinder
from lightning_selective.capture.graph import Node
from lightning_selective.capture.lineup import Lineup
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.step import Step
from lightning_selective.capture.watcher import Method, Watcher, watch
from lightning_selective.functional import inputs, mc_dropout_confidence
from lightning_selective.functional.options import InputType
from lightning_selective.predictions import LEFT_OUT, Predictions

PredictFn = Callable[[Any, Any, Any], Any]
_UNSEEN_MASK = "in compiled code, a mask applied to an unreduced loss cannot be seen, so its rows were counted"
_KEPT_PADDING = "one item is counted twice: it pads this process, and its predictions could not be told from the rest"


class Found(NamedTuple):
    """Scores and targets as the user's code had them."""

    flat: layouts.Flat
    scores: Node
    target: Node
    input_type: InputType
    route: str
    call: LossCall | None = None
    confidence: Tensor | None = None


class Padding(NamedTuple):
    """The item of a batch that repeats an item of another process."""

    items: int
    place: int | None
    """Counted from 1. None if the loader's ``collate_fn`` has moved it to an unknown place."""


class Read(NamedTuple):
    predictions: Predictions
    route: str
    """Where the scores came from, in words."""
    layer_weight: Tensor | None


class StepReader:
    """Reads from the user's function if there is one, else from the step's dict, else from its one loss call."""

    def __init__(
        self,
        module: nn.Module,
        stage: str,
        step_name: str,
        *,
        predict_fn: PredictFn | None = None,
        labels: int | None = None,
        features: FeatureFinder | None = None,
        hidden: Sequence[Method] = (),
        context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._module, self._stage, self._step_name = module, stage, step_name
        self._predict_fn, self._labels, self._features, self._context = predict_fn, labels, features, context
        self._hidden = hidden
        self._time_major = self._has_read_values = False

    def watch(self, step: Step, run: Callable[..., Any], *args: Any) -> tuple[Any, Watcher]:
        """Run the step, and return its outputs and what was seen of it."""
        watcher = Watcher(step.graph, step.batch_tensors)
        with contextlib.nullcontext() if self._features is None else self._features.following(step.graph):
            return watch(watcher, self._hidden, run, *args), watcher

    def find(self, step: Step, watcher: Watcher, outputs: Any) -> Found | None:
        """None if the step skipped this batch."""
        if self._predict_fn is not None:
            with self._context():
                result = watch(watcher, self._hidden, self._predict_fn, self._module, step.batch, outputs)
            if isinstance(result, tuple | list) and len(result) in (2, 3):
                result = dict(zip(("logits", "target", "confidence"), result, strict=False))
            step.take_returned(outputs, prefer=True)
            step.take_returned(result, prefer=True)
            if (found := self._from_dict(step, result, "`predict_fn`")) is None:
                raise WiringError(
                    "`predict_fn` must return (logits, target), (logits, target, confidence), or a dict with "
                    f'"logits" or "probabilities" and "target", but it returned a {type(result).__name__}.'
                )
            return found
        step.take_returned(outputs, prefer=_kind_of(outputs) is not None)
        if (found := self._from_dict(step, outputs, f"the dict of `{self._step_name}`")) is not None:
            return found
        calls = list(
            {(id(call.arguments["input"]), id(call.arguments["target"])): call for call in watcher.calls[::-1]}.values()
        )
        if not calls and outputs is None:
            return None
        if len(calls) != 1:
            raise no_logits(self._step_name, losses.too_many(calls[::-1]) if calls else losses.NOTHING_SEEN)
        return self._from_call(step, calls[0])

    def _from_dict(self, step: Step, result: Any, route: str) -> Found | None:
        if (kind := _kind_of(result)) is None:
            return None
        given, target, confidence = result[kind], result["target"], result.get("confidence")
        for name, value in (
            (kind, given),
            ("target", target),
            ("confidence", target if confidence is None else confidence),
        ):
            inputs.check_tensor(name, value)
        if self._labels is None and layouts.has_unnamed_labels(step, given, target):
            raise no_logits(self._step_name, f"{route} {layouts.SEVERAL_LABELS}")
        flat = layouts.flatten(given.detach().clone(), target.detach().clone(), self._labels)
        if confidence is not None:
            is_shaped = confidence.numel() == flat.target.numel()
            confidence = confidence.detach().clone().reshape(flat.target.shape if is_shaped else confidence.shape)
        return Found(flat, step.graph.node_of(given), step.graph.node_of(target), kind, route, confidence=confidence)

    def _from_call(self, step: Step, call: LossCall) -> Found:
        if call.is_binary and self._labels is None and layouts.has_unnamed_labels(step, call.scores, call.target):
            raise no_logits(self._step_name, f"its call {call} {layouts.SEVERAL_LABELS}")
        flat = layouts.flatten(call.scores, call.target, self._labels, None if call.is_binary else call.class_dim)
        given, target = (
            call.nodes.get(name) or step.graph.node_of(call.arguments[name]) for name in ("input", "target")
        )
        if call.is_soft and (target.learned or not step.origin.sources_of(target)):
            raise no_logits(self._step_name, f"its call {call} has soft targets that do not come from the batch")
        kind: InputType = "probabilities" if call.name == "binary_cross_entropy" else "logits"
        return Found(flat, given, target, kind, f"{call.name} at {call.place}", call)

    def read(self, step: Step, watcher: Watcher, found: Found, padding: Padding | None) -> Read:
        flat, call = found.flat, found.call
        step.require_columns(self._stage)
        inputs.check_preds(flat.scores)
        if flat.target.shape[0] != flat.scores.shape[0]:
            inputs.check_column("target", flat.target, flat.scores)
        lineup = Lineup(step, found.target, flat.class_dim, len(flat.target), self._time_major)
        columns = lineup.columns()
        self._time_major = lineup.time_major
        self._check_scores(step, found, lineup.sources)
        counted = None if call is None else masks.unmasked(step.graph, call)
        if call is not None and call.reduction == "none" and not call.nodes:
            step.doubts.append(_UNSEEN_MASK)
        result = Predictions(
            preds=flat.scores,
            target=flat.target,
            groups=columns,
            input_type=found.input_type,
            ignore_index=LEFT_OUT if call is None or call.is_binary else call.ignore_index,
            confidence=found.confidence,
            clusters=lineup.shared_rows(),
            counted=None if counted is None else counted.reshape(flat.target.shape),
            untraced=lineup.untraced,
        )
        weight = None
        if self._features is not None:
            values, weight, untraced = self._features.find(watcher, found.scores, flat.scores_dim, len(flat.target))
            if untraced is not None and result.untraced is not None:
                untraced = untraced | result.untraced
            result = result._replace(features=values, untraced=result.untraced if untraced is None else untraced)
        is_real = None if padding is None else _real_rows(step, lineup, padding, len(flat.target))
        if self._labels is not None and flat.target.ndim == 1 and len(flat.target):
            cells = layouts.find_cells(step, lineup, self._labels)
            result, is_real = cells.as_rows(result), None if is_real is None else cells.by_row(is_real)
        return Read(result if is_real is None else result.take(is_real), found.route, weight)

    def _check_scores(self, step: Step, found: Found, sources: list[Node]) -> None:
        tail, call, doubts = scores.tail_of(found.scores), found.call, []
        is_single_score = found.flat.scores.shape == found.flat.target.shape
        if scores.uses_target(tail, sources):
            doubts.append(scores.USES_TARGET)
        if found.input_type == "logits":
            is_unread = call is None and not self._has_read_values
            if scores.ends_in_probabilities(found.scores) or (
                is_unread and scores.look_like_probabilities(tail, found.flat.scores, is_single_score)
            ):
                doubts.append(scores.PROBABILITIES)
        self._has_read_values = True
        if call is not None:
            if call.name == "nll_loss" and scores.is_reweighted(tail):
                raise no_logits(self._step_name, f"in its call {call}, {scores.FOCAL}")
            if not doubts and scores.has_added_prior(tail, call.forwards, is_single_score):
                doubts.append(scores.ADDED_PRIOR)
            width = self._labels or inputs.num_classes(found.flat.scores)
            for other in scores.other_heads(step.graph, found.scores, sources, width):
                if scores.is_log_softmax(other):
                    raise no_logits(self._step_name, f"besides its call {call}, {scores.HAND_WRITTEN}")
                doubts.append(scores.ANOTHER_HEAD)
        step.doubts += [f"in {found.route}, {doubt}.\n{EXPLICIT_LOGITS}" for doubt in doubts]

    def with_dropout(
        self, found: Found, repeat: Callable[[], Found | None], passes: int, seed: int, check: bool
    ) -> Found:
        """Use the spread of the step's predictions under dropout as the confidence. ``repeat`` runs the step again."""
        module, preds = self._module, found.flat.scores
        with (
            isolation.forked_randomness(preds.device, seed),
            isolation.scratch_state(module),
            isolation.dropout_on(module),
        ):
            repeats = [repeat() for _ in range(passes)]
        samples = [each.flat for each in repeats if each is not None and each.flat.scores.shape == preds.shape]
        if len(samples) < passes:
            raise no_logits(self._step_name, "in training mode it scored other rows, so MC dropout has no samples")
        stacked = torch.stack([each.scores for each in samples])
        if check and bool((stacked == stacked[0]).all()):
            raise WiringError(
                f'confidence="mc_dropout" needs dropout, but {passes} passes in training mode gave the same output. '
                "Add nn.Dropout, or set timm's `drop_rate` above 0, or use the default confidence."
            )
        target = found.flat.target
        if target.ndim == 2:
            preds, stacked = preds.flatten(), stacked.flatten(1)
        confidence = mc_dropout_confidence(preds, stacked, input_type=found.input_type).view(target.shape)
        # A step that shuffles at random gives samples of other rows. NaN makes that an error.
        differs = (torch.stack([each.target for each in samples]).nan_to_num() != target.nan_to_num()).any(0)
        return found._replace(confidence=confidence.masked_fill(differs, torch.nan))


def _kind_of(result: Any) -> InputType | None:
    if not (isinstance(result, Mapping) and "target" in result):
        return None
    return "logits" if "logits" in result else "probabilities" if "probabilities" in result else None


def _real_rows(step: Step, lineup: Lineup, padding: Padding, size: int) -> Tensor | None:
    numbers = lineup.numbers(step.loaded, (padding.items,))
    if padding.items == 1:
        return lineup.spelled_out(None, 1) == 0
    if padding.place is None or (numbers is None and size != padding.items):
        step.doubts.append(_KEPT_PADDING)
        return None
    if numbers is None:
        step.doubts.append("the item that pads this process was removed by its position, as its trail was lost")
    return lineup.spelled_out(numbers, padding.items) != padding.place
