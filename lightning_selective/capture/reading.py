"""From an evaluation step to `Predictions`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_selective.capture import hiding, isolation, layouts, scores
from lightning_selective.capture.errors import EXPLICIT_GROUPS, WiringError, no_logits
from lightning_selective.capture.features import FeatureFinder
from lightning_selective.capture.finding import Finder, Found, PredictFn
from lightning_selective.capture.hiding import NetworkWatcher, Wrap
from lightning_selective.capture.matching import RowMatcher
from lightning_selective.capture.nodes import Node
from lightning_selective.capture.step import Step
from lightning_selective.functional import inputs, mc_dropout_confidence
from lightning_selective.predictions import Predictions

_SQUARE = (
    "a batch has as many rows as steps, and was read with its rows first. That is wrong if the loader puts time first. "
    f"Use another batch size. Or: {EXPLICIT_GROUPS}"
)
_KEPT_PADDING = "one item is counted twice: it pads this process, and its predictions could not be told from the rest"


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
    doubts: dict[str, Tensor | bool]
    """Reasons why the numbers may be wrong, each with whether it applies, which may still be on the device."""


class StepReader:
    """Reads the steps of one loader. What the first batch shows spares work on the later ones."""

    def __init__(
        self,
        module: nn.Module,
        stage: str,
        step_name: str,
        *,
        predict_fn: PredictFn | int | None = None,
        labels: int | None = None,
        features: FeatureFinder | None = None,
        wraps: Sequence[Wrap] = (),
        is_compiled: bool = False,
        context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._module, self._stage, self._step_name = module, stage, step_name
        self._labels, self._features, self._context = labels, features, context
        self._predict_fn = predict_fn if callable(predict_fn) else None
        self._finder = Finder(step_name, labels, None if callable(predict_fn) else predict_fn)
        self._wraps = [*wraps, *([] if is_compiled else hiding.metric_wraps(module))]
        self._module_wraps = [] if is_compiled else hiding.noting_wraps(module)
        self._target_places: list[int] | None = None
        """Among the batch's tensors. None until a batch has shown which modules need no watching."""
        self._time_major = self._is_batch_major = self._took_rows_first = False

    def watch(self, step: Step, run: Callable[..., Any], *args: Any) -> tuple[Any, NetworkWatcher]:
        """Run the step, and return its outputs and what was seen of it."""
        tensors = list(step.origin.tensors)
        targets = [tensors[place] for place in self._target_places or () if place < len(tensors)]
        watcher = NetworkWatcher(step.graph, step.batch_tensors, targets)
        with contextlib.nullcontext() if self._features is None else self._features.following(step.graph):
            return hiding.watch(watcher, self._wraps + self._module_wraps, run, *args), watcher

    def find(self, step: Step, watcher: NetworkWatcher, outputs: Any) -> Found | None:
        """None if the step skipped this batch."""
        if self._predict_fn is None:
            return self._finder.in_step(step, watcher, outputs)
        with self._context():
            wraps = self._wraps + self._module_wraps
            result = hiding.watch(watcher, wraps, self._predict_fn, self._module, step.batch, outputs)
        return self._finder.in_result(step, outputs, result)

    def read(self, step: Step, watcher: NetworkWatcher, found: Found, padding: Padding | None) -> Read:
        flat = found.flat
        step.require_columns(self._stage)
        inputs.check_preds(flat.scores)
        if flat.target.shape[0] != flat.scores.shape[0]:
            inputs.check_column("target", flat.target, flat.scores)
        matcher = RowMatcher(step, found.target, flat.class_dim, len(flat.target), self._time_major)
        columns = matcher.columns()
        self._took_rows_first |= matcher.is_square and not matcher.time_major
        self._time_major, self._is_batch_major = matcher.time_major, self._is_batch_major or matcher.is_batch_major
        about_scores = self._finder.doubts_on(step, found, matcher.sources)
        result = Predictions(
            preds=flat.scores,
            target=flat.target,
            groups=columns,
            input_type=found.input_type,
            assumes_logits=found.assumes_logits,
            ignore_index=found.ignore_index,
            confidence=found.confidence,
            clusters=matcher.shared_rows(),
            counted=None if found.mask.counted is None else layouts.like_target(found.mask.counted, flat),
            untraced=_either(matcher.untraced, found.untraced),
        )
        weight = None
        if self._features is not None:
            size = len(flat.target) if found.picked is None else found.all_predictions
            values, weight, untraced = self._features.find(watcher, found.scores, flat.scores_dim, size)
            if found.picked is not None:
                values, untraced = values[found.picked], None if untraced is None else untraced[found.picked]
            result = result._replace(features=values, untraced=_either(result.untraced, untraced))
        is_real, about_padding = None, None
        if padding is not None:
            is_real, about_padding = _real_rows(step, matcher, padding, len(flat.target))
        if self._labels is not None and flat.target.ndim == 1 and len(flat.target):
            cells = layouts.find_cells(step, matcher, self._labels)
            result, is_real = cells.as_rows(result), None if is_real is None else cells.by_row(is_real)
        if self._target_places is None and not about_scores:
            self._learn(step, watcher, found, matcher.sources)
        texts = filter(None, [*step.doubts, *matcher.doubts, *about_scores, about_padding])
        doubts = {**dict.fromkeys(texts, True), **found.mask.doubts}
        return Read(result if is_real is None else result.take(is_real), found.route, weight, doubts)

    def _learn(self, step: Step, watcher: NetworkWatcher, found: Found, targets: list[Node]) -> None:
        needed = set(found.needed)
        if self._features is not None:
            needed |= {*scores.tail_of(found.scores), *self._features.named_outputs}
        self._module_wraps = hiding.skipping_wraps(watcher, targets, needed) if targets else []
        self._target_places = [place for place, node in enumerate(step.origin.tensors) if node in targets]

    def doubt_on_layout(self, stacks_rows: bool) -> str | None:
        """Ask it at the end of an epoch. ``stacks_rows`` says that the loader is known to put the rows first."""
        took_rows_first, self._took_rows_first = self._took_rows_first, False
        is_sure = not self._time_major and (stacks_rows or self._is_batch_major)
        return _SQUARE if took_rows_first and not is_sure else None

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


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first | second


def _real_rows(step: Step, matcher: RowMatcher, padding: Padding, size: int) -> tuple[Tensor | None, str | None]:
    """Which predictions are not of the padding, and any doubt about that."""
    numbers = matcher.numbers(step.loaded, (padding.items,))
    if padding.items == 1:
        return matcher.spelled_out(None, 1) == 0, None
    if padding.place is None or (numbers is None and size != padding.items):
        return None, _KEPT_PADDING
    doubt = "the item that pads this process was removed by its position, as its trail was lost"
    return matcher.spelled_out(numbers, padding.items) != padding.place, doubt if numbers is None else None
