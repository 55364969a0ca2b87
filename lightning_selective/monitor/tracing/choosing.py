"""Decides which of a step's comparisons is its prediction, and checks that the rest of the step agrees with it.

The comparison whose scores and targets are counted is the *lead*. The rule, which docs/support.md gives for users:

1. The step's target is the one tensor of the batch that it both measures and trains on, or else its only one.
2. If it compares predicted classes with that target, the lead is the comparison whose scores most losses share.
3. Otherwise it is the loss on a network's plain output, if there is no other output and no other decision.
4. The other losses and metrics of those scores must predict the same classes, and count the same rows.
"""

import math
import operator
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torchmetrics.functional import classification

from lightning_selective.functional.inputs import LEFT_OUT
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing.comparisons import CHANGED
from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.reading import RUNNER_UP, Reading
from lightning_selective.monitor.tracing.step import Step
from lightning_selective.monitor.tracing.values import Comparison, find

_OTHER_ROWS = "its losses and metrics count different rows"
_NAME_THE_THRESHOLDS = (
    "it holds its thresholds in a tensor. Name them, as probabilities, with one for each label:\n\n"
    "    SelectiveCallback(..., decision_threshold=[...])\n"
)
_NAME_THE_THRESHOLD = (
    "Name the probability above which it predicts class 1:\n\n    SelectiveCallback(..., decision_threshold=...)\n"
)
_UNSEEN_NETWORK = (
    "it applies a threshold, and its scores come from no layer that can be seen, as with a compiled function. "
    + _NAME_THE_THRESHOLD
)
_HIDDEN_THRESHOLD = (
    "it logs or returns a number that it computes from its scores outside torch, where a threshold cannot be seen. "
    + _NAME_THE_THRESHOLD
)
_OF_RANKS = (classification.binary_auroc, classification.binary_average_precision)
_AT_ONE_HALF = (
    classification.binary_accuracy,
    classification.binary_f1_score,
    classification.binary_precision,
    classification.binary_recall,
)


class Figure(NamedTuple):
    """One loss or metric that the step computes."""

    rows: Tensor
    """Which of the lead's predictions enter it, counted from 1. Place 0 says whether any other rows do."""
    is_loss: bool
    is_masked: bool
    """Whether a mask left rows out, as opposed to picking one category of them."""
    is_of_groups: bool
    """Whether it is about some of the groups only."""
    is_own: bool
    """Whether it is part of the step's own loss."""


class Chooser:
    """Finds the prediction of one traced step, which returned ``outputs``."""

    def __init__(self, step: Step, settings: Settings, outputs: Any = None) -> None:
        self._batch, self._tracer, self._comparisons = step.batch, step.tracer, step.tracer.comparisons
        self._wanted: Any = settings.predict_fn
        """The user's pick among the step's candidates, if there is one."""
        self._has_threshold = settings.has_threshold
        found = [each for each in self._comparisons.found if each.target.size and not each.is_internal]
        self._found = [each for each in found if each.origins] or found
        self._returned = outputs if isinstance(outputs, Mapping) else {"loss": outputs}

    @cached_property
    def _own_loss(self) -> frozenset[Any]:
        """The `Value.sums` of the loss that the step returns, or else of the only one that it logs as a loss."""
        losses_in = self._tracer.losses_in
        logged = {losses_in(number) for name, number in self._tracer.logged if "loss" in name.lower()} - {frozenset()}
        return losses_in(self._returned.get("loss")) or (logged.pop() if len(logged) == 1 else frozenset())

    def read(self, is_first: bool) -> Reading | None:
        """Return None if no scores were compared with a target. Only the first batch may wait for the device."""
        if not self._found:
            return None
        own = self._on_the_target()
        sound = [each for each in own if not _flaw(each)]
        if not sound:
            raise UnreadableError(f"in {own[0].name}, {_flaw(own[0])}")
        losses = [each for each in own if not each.is_metric]
        metrics = self._best_metrics([each for each in sound if each.is_metric], losses)
        if len({each.layers for each in metrics or losses}) > 1:
            raise self._several()
        related = [each for each in losses if not metrics or each.layers & metrics[0].layers]
        lead = self._by_metrics(metrics, losses) if metrics else self._by_loss(sound)

        def bears_on_the_lead(other: Comparison) -> bool:
            if other.flaw == CHANGED:  # It must agree too, unless it asks another question.
                is_same_question = not metrics or other.target.identity is metrics[0].target.identity
                return is_same_question and not other.target.is_one_hot
            if other.is_metric:  # One that cannot lead, such as one class's accuracy, still checks the same scores.
                return other in metrics or (other not in sound and bool(other.layers & lead.layers) and not other.flaw)
            if other in related:
                return other.kind == "loss" or other in sound
            return not related and other is losses[0]  # If no loss has the lead's scores, the first must agree.

        others = [each for each in own if each is not lead and bears_on_the_lead(each)]
        if is_first:
            self._check_target(lead, others)
        reading = self.read_lead(lead, others)
        if not metrics and self._lacks_threshold(lead):
            self._check_host_figures(reading)
        return reading

    # Choosing the lead

    def _candidates(self) -> list[list[Comparison]]:
        """Group the sound comparisons by their network output and target, in the order of the step."""
        candidates: dict[object, list[Comparison]] = {}
        for each in self._found:
            if not _flaw(each):
                candidates.setdefault((each.layers, each.origins), []).append(each)
        return list(candidates.values())

    def _several(self) -> UnreadableError:
        """Offer the candidates. The cuts of an ordinal model are left out, as none of them is its prediction."""
        lines = [
            f"\n    SelectiveCallback(..., predict_fn={number})  # {first.name}"
            for number, (first, *_) in enumerate(self._candidates())
            if first.target.form not in ("test", "is")
        ]
        offer = f". Choose one:\n{''.join(lines)}\n" if len(lines) > 1 else ""
        names = ", ".join(each.name for each in self._found[:4])
        return UnreadableError(f"it has several candidates, and does not show which is its prediction: {names}{offer}")

    def _on_the_target(self) -> list[Comparison]:
        """Keep the comparisons with the step's target, or those of the candidate that the user picked."""
        found, wanted = self._found, self._wanted
        if wanted is not None:
            candidates = self._candidates()
            if wanted >= len(candidates):
                raise UnreadableError(f"predict_fn={wanted} asks for a candidate, but it has only {len(candidates)}")
            return candidates[wanted]
        if not found[0].origins:
            return found
        strong = _best(found, _strength)
        metrics = [each for each in strong if each.is_metric]
        own = [each for each in found if each.origins & (metrics or strong)[0].origins]
        is_trained_on = metrics and not all(each.is_metric for each in own)
        if not set(metrics if is_trained_on else strong) <= set(own):
            raise self._several()
        return own

    def _best_metrics(self, metrics: list[Comparison], losses: list[Comparison]) -> list[Comparison]:
        """Of several predictions, keep those that are made from the scores of most losses."""

        def support(metric: Comparison) -> tuple[bool, int]:
            trained = {layers for layers, origins in self._comparisons.mixings if origins & metric.origins}
            trained.update(each.layers for each in losses)
            return not metric.is_weak, sum(bool(metric.layers & layers) for layers in trained)

        return _best(metrics, support)

    def _by_metrics(self, metrics: list[Comparison], losses: list[Comparison]) -> Comparison:
        """Return the lead of a step that shows its prediction."""
        thresholds = {0.5} if self._has_threshold else {round(each.scores.threshold or 0.5, 6) for each in metrics}
        if len(thresholds) > 1:
            raise UnreadableError(
                f"it decides at several thresholds, {sorted(thresholds)}. Name the one that ships:\n\n"
                f"    SelectiveCallback(..., decision_threshold={min(thresholds - {0.5}):g})\n"
            )
        lead = max(metrics, key=_size)
        scores = lead.scores
        # A repair is fitted on what the loss reads, as that is what the shipped model must return.
        lead.keeps_probabilities = any(loss.keeps_probabilities and loss.layers == lead.layers for loss in losses)
        if scores.unnormalised.is_adjusted or scores.is_adjusted or scores.is_reversed or thresholds != {0.5}:
            return lead
        # A loss on the same output leads instead, as it knows the temperature that an argmax ignores.
        for loss in losses:
            is_alike = loss.layers == lead.layers and loss.scores.classes == scores.classes
            if is_alike and not _flaw(loss) and _size(loss) >= _size(lead):
                return loss if loss.kind == "loss" or _size(loss) > _size(lead) else lead
        return lead

    def _by_loss(self, losses: list[Comparison]) -> Comparison:
        """Return the loss on a network's plain output, unless the step has another head or another decision."""
        lead = _best(losses, self._rank)[0]
        for layers, origins in self._comparisons.mixings if self._wanted is None else ():
            is_output = not all(layer.is_hidden for layer in layers)
            if is_output and origins & lead.origins and not layers & lead.layers:
                raise UnreadableError(f"besides {lead.name}, other scores meet the target, as with an auxiliary head")
        if not lead.layers and self._tracer.applies_threshold and self._lacks_threshold(lead):
            raise UnreadableError(_UNSEEN_NETWORK)
        for decision in self._comparisons.decisions:
            if not decision.value.layers & lead.layers:
                continue
            if decision.class_dim is not None and decision.classes == lead.scores.classes and decision.is_adjusted:
                raise UnreadableError("it predicts from adjusted scores, and compares them out of sight")
            threshold = decision.threshold or 0.5
            if self._lacks_threshold(lead) and abs(threshold - 0.5) > 1e-6:
                raise UnreadableError(
                    f"it applies the threshold {threshold:g}, and does not compare the result with the target. If that "
                    f"is its decision, say so:\n\n    SelectiveCallback(..., decision_threshold={threshold:g})\n"
                )
        return lead

    def _rank(self, loss: Comparison) -> tuple[int, ...]:
        """Prefer torch's own losses, then the step's own loss if it is masked, then the largest."""
        is_own = loss in dict(self._own_loss)
        is_masked = any(mask.form != "is" and not mask.columns <= loss.group_columns for mask in loss.target.masks)
        return loss.kind == "loss", is_own and is_masked, _size(loss), is_own

    def _lacks_threshold(self, lead: Comparison) -> bool:
        return lead.scores.classes == 2 and not self._has_threshold

    # Checking it

    def _check_target(self, lead: Comparison, others: list[Comparison]) -> None:
        """Raise unless the target is the batch's, and cannot be a mask. A product with either looks the same."""
        if not lead.origins and not self._batch.has_copy_of(lead.target.tensor):
            raise UnreadableError(f"the target of {lead.name} does not come from the batch, as in a contrastive loss")
        if all(each.is_weak for each in (lead, *others)):
            for place, (tensor, *_) in enumerate(self._batch.columns):
                is_alike = place not in lead.target.columns | lead.group_columns and tensor.numel() == lead.target.size
                if is_alike and ((tensor == 0) | (tensor == 1)).all():
                    raise UnreadableError(
                        f"in {lead.name}, the scores are multiplied by what may be a mask and not the target"
                    )

    def _check_host_figures(self, reading: Reading) -> None:
        """Refuse numbers that the step made of its scores outside torch, unless they need no threshold or have ½.

        One batch may agree by chance, so each is checked. To compute them, the step has already synchronised.
        """
        tracer, layers = self._tracer, reading.comparison.layers
        exported = [each for each in tracer.exported if each.layers & layers and not each.comparisons]
        shown = tracer.logged + [each for each in self._returned.items() if "loss" not in str(each[0])]
        numbers = {float(each) for _, each in shown if isinstance(each, float | np.floating)}
        numbers -= tracer.items.keys()
        if not numbers or not exported or any(each.is_decided for each in exported):
            return
        is_counted = reading.is_class() & reading.all_counted()
        odds = reading.logits().diff()[is_counted, 0].cpu()
        target = (reading.target[is_counted] >= 0.5).long().cpu()
        if not len(target):
            return
        ranks = odds.unique(return_inverse=True)[1] / len(odds)  # Probabilities near 1 tie, and logits do not.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A batch may have one class.
            figures = [float(figure(scores, target)) for figure in _OF_RANKS for scores in (odds.sigmoid(), ranks)]
            figures += [float(figure((odds > 0).long(), target)) for figure in _AT_ONE_HALF]
        if target.min() == target.max():
            figures += [0.0, 0.5]  # Steps log these where a figure is not defined.
        for number in numbers:
            if not math.isnan(number) and not any(abs(figure - number) < 1e-6 for figure in figures):
                reading.refuse(_HIDDEN_THRESHOLD, is_counted)

    def read_lead(self, lead: Comparison, others: list[Comparison]) -> Reading:
        """Read the lead with its masks applied, and add a fault wherever one of the ``others`` contradicts it."""
        everyone = [lead, *others]
        ignored = {each.ignore_index for each in everyone} - {None, LEFT_OUT}
        reading = Reading(lead, self._has_threshold, ignored)
        if any(each.drops_invalid for each in everyone):
            reading.keep(reading.is_class())
        if lead.name.startswith("nll_loss") and reading.input_type is None:
            is_off = reading.scores.float().logsumexp(1).abs() > 0.05
            reading.refuse(f"{lead.name} is not on log-probabilities", is_off & reading.is_class())
            reading.input_type = "logits"
        if lead.is_weak or (lead.kind == "by hand" and "negatives" not in lead.forms and lead.scores.classes == 2):
            is_between = (reading.target > 0) & (reading.target < 1)
            reading.refuse("what it multiplies the scores with is not a target of 0 or 1", is_between)

        # Most steps have no mask and only one prediction, so their values need no look.
        ends_of = self._comparisons.ends_of
        has_masks = any(each.lineage or each.kept is not None or any(ends_of(each)) for each in everyone)
        if has_masks or not all(_predicts_alike(lead, other) for other in others):
            figures = self._figures(reading, reading, self._places_in(reading, reading))
            reading.counted = _rows_of_any(figures)[1:]
            for other in others:
                if other.flaw == CHANGED and other.scores.value.size != other.target.size:
                    raise UnreadableError(f"in {other.name}, {CHANGED}")
                theirs = Reading(other, self._has_threshold, ignored)
                figures += self._check_agreement(reading, theirs)
                if RUNNER_UP in reading.faults:
                    reading.faults[RUNNER_UP] &= theirs.faults.get(RUNNER_UP, False)
            if len(figures) > 1:
                _settle_rows(reading, figures)
        return reading

    def _places_in(self, reading: Reading, other: Reading) -> Tensor:
        """For each of the other's predictions, find that of the reading with the same target, counted from 1, or 0."""
        ours, theirs, device = reading.comparison, other.comparison, reading.target.device
        is_in_order = ours.lineage is theirs.lineage is None and ours.target.lineage is theirs.target.lineage
        if other is reading or (is_in_order and len(other) == len(reading)):
            return torch.arange(1, len(reading) + 1, device=device)
        if not ours.origins:
            raise UnreadableError(f"it cannot be shown that {theirs.name} and {ours.name} agree")
        starts, size = self._batch.elements(ours.origins | theirs.origins)
        wanted = other.place(theirs.target.lineage.follow(starts, exact=False)).to(device)
        return find(wanted, reading.place(ours.target.lineage.follow(starts, exact=False)), size)

    def _figures(self, reading: Reading, other: Reading, places: Tensor) -> list[Figure]:
        """List one figure for each way in which the step masks the other's terms."""
        comparison, figures = other.comparison, []
        for lineage, of_terms in (self._comparisons.ends_of(comparison) or {None: ()}).items():
            is_used = other.all_counted().to(places)
            if lineage:
                is_used = is_used * other.place(lineage.reached_from(comparison.terms)).to(places)
            rows = places.new_zeros(len(reading) + 1).index_add(0, places, is_used) > 0
            masks = [mask for mask in comparison.target.masks + of_terms if mask.form != "is"]
            others = [mask for mask in masks if not comparison.is_by_group(mask)]
            is_masked = comparison.kept is not None or not all(map(comparison.is_breakdown, others))
            is_own = (comparison, lineage) in self._own_loss
            figures.append(Figure(rows, not comparison.is_metric, is_masked, len(others) < len(masks), is_own))
        return figures

    def _check_agreement(self, reading: Reading, other: Reading) -> list[Figure]:
        """Refuse another reading that predicts other classes where both count, and return its figures."""
        lead, comparison = reading.comparison, other.comparison
        value, is_changed = comparison.scores.value, comparison.flaw == CHANGED
        is_cut = value.form == "cut" and comparison.layers == lead.layers and lead.scores.classes == 2
        if is_cut and self._has_threshold:
            return []
        if not is_changed:
            other.keep(other.is_class())
        places = self._places_in(reading, other)
        figures = self._figures(reading, other, places)

        is_plain = not (comparison.scores.is_adjusted or value.columns & comparison.origins or comparison.flaw)
        is_same_output = comparison.layers == lead.layers and is_plain and lead.kind == "loss"
        must_agree = comparison.is_metric or is_same_output or not comparison.layers & lead.layers
        if must_agree and not _predicts_alike(lead, comparison):
            is_shared = _rows_of_any(figures) & pad(reading.counted & reading.is_class(), (1, 0))
            predicted = value.tensor.flatten() if is_changed else other.logits().argmax(1)
            differs = reading.differs_from(predicted, places - 1).to(places.device)
            reason = f"{comparison.name} and {lead.name} are about different predictions"
            reading.refuse(_NAME_THE_THRESHOLDS if is_cut else reason, differs & is_shared[places])
        return [] if is_changed else figures


def _rows_of_any(figures: list[Figure]) -> Tensor:
    return reduce(operator.or_, [figure.rows for figure in figures])


def _settle_rows(reading: Reading, figures: list[Figure]) -> None:
    """Refuse figures that count different rows. Among losses with different masks, the step's own loss decides."""
    own = [each for each in figures if each.is_own]
    if own and not any(each.is_of_groups for each in own) and any(each.is_loss and each.is_masked for each in figures):
        figures = [each for each in figures if each.is_own or not each.is_loss]
        reading.keep(_rows_of_any(own)[1:])
    counted, is_no_class = pad(reading.counted, (1, 0)), pad(~reading.is_class(), (1, 0))
    reading.refuse(_OTHER_ROWS, _rows_of_any(figures) & ~(counted | is_no_class))
    if all(each.is_of_groups and not each.is_masked for each in figures):
        return

    # Some figure must be about all the counted rows. So must a masked one, unless it is an extra metric.
    checked = [(each, ((each.rows == counted) | is_no_class).all()) for each in figures]
    whole_losses = sum(is_whole for each, is_whole in checked if each.is_loss)
    whole_figures: Any = sum(is_whole for _, is_whole in checked)
    has_both = (whole_losses > 0) & (whole_figures > whole_losses)
    reading.refuse(_OTHER_ROWS, whole_figures == 0)
    for each, is_whole in checked:
        if each.is_masked:
            reading.refuse(_OTHER_ROWS, ~(is_whole if each.is_loss else is_whole | has_both))


def _best(comparisons: list[Comparison], rank: Callable[[Comparison], Any]) -> list[Comparison]:
    """Keep those of the highest rank."""
    if len(comparisons) < 2:
        return comparisons
    highest = max(map(rank, comparisons))
    return [each for each in comparisons if rank(each) == highest]


def _strength(comparison: Comparison) -> tuple[bool, ...]:
    """Rank how surely its target is the step's: it may be a mask, a weight in a loss by hand, or the groups."""
    is_sure = not comparison.is_weak
    return is_sure, is_sure and comparison.kind != "by hand", not comparison.origins <= comparison.group_columns


def _flaw(comparison: Comparison) -> str:
    """Say why a comparison cannot lead, if it cannot."""
    scores, forms = comparison.scores.unnormalised, comparison.forms
    if comparison.flaw:
        return comparison.flaw
    shows_target = "same" in forms or {"positives", "negatives"} <= forms
    if comparison.kind != "loss" and (not shows_target or "inverted" in forms):
        return "it does not show which class the scores stand for"
    if scores.value.columns & comparison.origins and comparison.layers:
        return "the scores depend on the target, as with the margin of ArcFace"
    if not comparison.is_metric and scores.is_adjusted:
        return "something is added to the network's output on its way there, as with a class prior"
    if any(map(comparison.is_breakdown, comparison.target.masks)):
        return "it is about some rows only, picked by their class, group or scores"
    return ""


def _size(comparison: Comparison) -> int:
    """Count a comparison's predictions."""
    return comparison.target.size // (comparison.scores.spread if comparison.is_one_hot else 1)


def _predicts_alike(lead: Comparison, other: Comparison) -> bool:
    """Tell whether both are made from the very same scores in the same way."""
    one, two = lead.scores, other.scores
    return (
        one.unnormalised.value.is_same(two.unnormalised.value)
        and one.value.lineage is two.value.lineage
        and one.classes > 1
        and one.is_reversed == two.is_reversed
        and lead.target.lineage is other.target.lineage
        and not other.flaw
    )
