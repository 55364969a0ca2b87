"""Turns a pairing into a list of predictions, and checks on the device that the rest of the step agrees with it."""

import math
import operator
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lightning_selective.functional.inputs import LEFT_OUT
from lightning_selective.functional.options import InputType
from lightning_selective.monitor.tracing.choosing import Choice
from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.facts import Pairing, Scores
from lightning_selective.monitor.tracing.pairing import CHANGED
from lightning_selective.monitor.tracing.step import Batch
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.trails import NOWHERE, follow, reaching

_NO_CLASS = -(2**15)
_OTHER_ROWS = "its losses and metrics count different rows"
_NAME_THE_THRESHOLDS = (
    "it holds its thresholds in a tensor. Name them, as probabilities, with one for each label:\n\n"
    "    SelectiveCallback(..., decision_threshold=[...])\n"
)
_HIDDEN_THRESHOLD = (
    "it logs a number that it computes from its scores outside torch, where a threshold cannot be seen. Name the "
    "probability above which it predicts class 1:\n\n    SelectiveCallback(..., decision_threshold=...)\n"
)
_OF_RANKS = (classification.binary_auroc, classification.binary_average_precision)
_AT_ONE_HALF = (
    classification.binary_accuracy,
    classification.binary_f1_score,
    classification.binary_precision,
    classification.binary_recall,
)


def _as_numbers(scores: Scores, keeps_probabilities: bool) -> tuple[Tensor, InputType | None]:
    """Return logits where they are known, as probabilities near 1 tie. The type is None if nothing shows it."""
    tensor, scale, source = scores.held.tensor.detach(), scores.facts.scale, scores.unnormalised
    is_binary = scores.class_dim is None
    if scale == "probability" and keeps_probabilities:
        return tensor, "probabilities"
    if source is not scores and source.facts.scale != "probability" and (not is_binary or source.classes == 2):
        logits = source.held.tensor.detach()
        if is_binary and source.class_dim is not None:  # one of two classes is given a threshold
            logits = logits - logits.flip(source.class_dim)
        if scores.facts.trail is not source.trail:
            places = follow(scores.facts.trail, {source.trail: source.trail.numbers})
            logits = logits.flatten()[places.to(logits.device) - 1]
        return logits.reshape(tensor.shape).to(tensor.device), "logits"
    if scale == "probability":
        return (tensor, "probabilities") if is_binary else (tensor.float().log(), "logits")
    if scale == "log-probability" and is_binary:
        return tensor.float().exp(), "probabilities"
    return tensor, "logits" if scale else None


class Reading:
    """The predictions of one pairing, in the order of the scores as the step made them, before it picked any.

    Attributes:
        scores: ``[P]`` or ``[P, K]``. They may share memory with the step's own.
        target: ``[P]``.
        counted: Boolean ``[P]``, or None for all. Masks on the terms are not in it.
        faults: Reasons to refuse it, each with a tensor that says whether it applies.
        has_classes: If False, ``target`` says whether each row is correct.
    """

    has_classes = True

    def __init__(self, pairing: Pairing, keeps_probabilities: bool = False, has_threshold: bool = False) -> None:
        self.pairing, scores = pairing, pairing.scores
        self.faults = dict(pairing.faults)
        self.threshold = None if has_threshold else scores.threshold
        values, self.input_type = _as_numbers(scores, keeps_probabilities)
        if scores.is_reversed:
            values = 1 - values if self.input_type == "probabilities" else -values
            self.input_type = self.input_type or "logits"
            self.threshold = None if self.threshold is None else 1 - self.threshold
        dim = scores.class_dim
        self.scores = values.reshape(-1) if dim is None else values.movedim(dim, -1).reshape(-1, scores.classes)
        self._after = 1 if dim is None else values.shape[dim + 1 :].numel()

        self._places: Tensor | None = None
        self.counted: Any = None if pairing.kept is None else pairing.kept.flatten()
        if pairing.trail:  # the predictions moved before they met the target
            self._places = follow(pairing.trail, {scores.trail: scores.trail.numbers}).clamp_min(NOWHERE).long()
            is_used = self._by_class(self._places != NOWHERE)
            self.counted = is_used.any(1).flatten()
            self.refuse("a prediction is compared with several targets", is_used.sum() != self._places.count_nonzero())
            if pairing.is_one_hot:
                self.refuse("it uses only some of the classes", is_used.any(1) != is_used.all(1))

        target = pairing.target.tensor.detach()
        if not pairing.is_one_hot:
            self.target = self.place(target, _NO_CLASS)
            return
        by_class = self._by_class(target.float())
        self.target = by_class.argmax(1).flatten()
        if pairing.kind == "by hand":
            total = by_class.sum(1).flatten()
            is_off = (total != 0) & ((total - 1).abs() > 0.02)
            self.refuse("what it multiplies the probabilities with is no one-hot target", is_off)
            self.keep(total != 0)

    def __len__(self) -> int:
        return len(self.scores)

    def _by_class(self, values: Tensor, fill: int = 0) -> Tensor:
        """Lay out values for the target's elements like the scores, as ``[before, spread, after]``."""
        spread = self.pairing.scores.spread
        if self._places is not None:
            values = values.flatten().to(self._places.device)
            values = values if values.is_floating_point() or not fill else values.long()
            values = values.new_full((len(self) * spread + 1,), fill).scatter_(0, self._places, values)[1:]
        return values.reshape(-1, spread, self._after)

    def place(self, values: Tensor, fill: int = 0) -> Tensor:
        """Turn a value for each element of the target into ``[P]``. Of a prediction's several, take the largest."""
        if (self._places is None and self.pairing.scores.spread == 1) or not len(self):
            return values.reshape(-1)
        return self._by_class(values, fill).amax(1).flatten()

    def keep(self, mask: Tensor) -> None:
        """Count no prediction outside this mask."""
        self.counted = mask if self.counted is None else self.counted & mask.to(self.counted.device)

    def refuse(self, reason: str, where: Tensor) -> None:
        """Add a fault, which applies if any element of ``where`` is true."""
        self.faults[reason] = where.any() | self.faults.get(reason, False)

    def is_class(self) -> Tensor:
        """Tell for each target whether it is one of the classes, and not a mark for a missing one."""
        return (self.target >= 0) & (self.target <= self.pairing.scores.classes - 1)

    def logits(self) -> Tensor:
        """Return ``[P, K]`` scores, whose argmax is the prediction."""
        scores = self.scores.float()
        if scores.ndim == 2:
            return scores
        threshold = self.threshold or 0.5
        odds = scores.logit() if self.input_type == "probabilities" else scores
        return torch.stack([torch.full_like(odds, math.log(threshold / (1 - threshold))), odds], 1)

    def differs_from(self, predicted: Tensor, places: Any) -> Tensor:
        """Tell where other predictions are not those at these ``places``. Scores that rounding may swap are a tie."""
        logits = self.logits()[places].nan_to_num(0.0)
        best, predicted = logits.amax(1), predicted.to(logits.device)
        chosen = predicted.long().clamp(0, logits.shape[1] - 1)
        rounding = 4 * max(torch.finfo(self.scores.dtype).eps, 1e-6) * (1 + best.abs())
        return (logits.gather(1, chosen[:, None])[:, 0] < best - rounding) | (chosen != predicted)


def read_choice(choice: Choice, tracer: Tracer, batch: Batch, has_threshold: bool) -> Reading:
    """Read the lead with its masks applied, and add a fault wherever another pairing contradicts it."""
    lead, pairings = choice.lead, [choice.lead, *choice.others]
    reading = Reading(lead, lead.name.startswith("binary_cross_entropy at"), has_threshold)
    target: Any = reading.target
    for ignored in {each.ignore_index for each in pairings} - {None, LEFT_OUT}:
        reading.keep(target != ignored)
    if any(each.drops_invalid for each in pairings):
        reading.keep(reading.is_class())
    if lead.name.startswith("nll_loss") and reading.input_type is None:
        is_off = reading.scores.float().logsumexp(1).abs() > 0.05
        reading.refuse(f"{lead.name} is not on log-probabilities", is_off & reading.is_class())
        reading.input_type = "logits"
    if lead.is_weak or (lead.kind == "by hand" and "negatives" not in lead.forms and lead.scores.classes == 2):
        reading.refuse("what it multiplies the scores with is not a target of 0 or 1", (target > 0) & (target < 1))

    # Most steps have no mask and only one prediction, so their values need no look.
    has_masks = any(
        each.trail or each.kept is not None or any(facts.masking_trail for facts in tracer.uses_of(each))
        for each in pairings
    )
    if has_masks or not all(_predicts_alike(lead, other) for other in choice.others):
        figures = _figures(reading, tracer)
        reading.counted = _rows_of_any(figures)
        for other in choice.others:
            figures += _check(reading, other, tracer, batch, has_threshold)
        if len(figures) > 1:
            _settle_rows(reading, figures)
    if choice.host_numbers:
        reading.refuse(_HIDDEN_THRESHOLD, torch.tensor(not _are_usual_figures(choice.host_numbers, reading)))
    return reading


def _predicts_alike(lead: Pairing, other: Pairing) -> bool:
    """Tell whether both are made from the very same scores in the same way."""
    one, two = lead.scores, other.scores
    first, second = one.unnormalised, two.unnormalised
    return (
        (first.facts is second.facts or first.held.tensor is second.held.tensor)
        and one.facts.trail is two.facts.trail
        and one.classes > 1
        and one.is_reversed == two.is_reversed
        and lead.label.trail is other.label.trail
        and not other.flaw
    )


class _Figure(NamedTuple):
    """One loss or metric that the step computes."""

    rows: Tensor
    """Boolean: the predictions that enter it."""
    is_loss: bool
    is_masked: bool
    """Whether a mask left rows out, as opposed to picking one category of them."""
    is_of_groups: bool
    """Whether it is about some of the groups only."""
    is_own: bool
    """Whether it is part of the step's own loss."""
    other_rows: Tensor | None = None
    """Boolean: the rows of its pairing that the lead does not have."""


def _figures(reading: Reading, tracer: Tracer) -> list[_Figure]:
    """List one figure for each way in which the step masks the terms of this reading."""
    pairing, counted = reading.pairing, reading.counted
    if counted is None:
        counted = reading.target.new_ones(len(reading), dtype=torch.bool)
    ends = {facts.masking_trail: facts for facts in tracer.uses_of(pairing)}
    figures = []
    for trail, facts in (ends or {None: pairing.label}).items():
        rows = counted
        if trail and pairing.terms:
            rows = counted & reading.place(reaching(trail, pairing.terms)).to(counted.device)
        masks = [mask for mask in pairing.label.selectors + facts.selectors if mask.form != "is"]
        others = [mask for mask in masks if not pairing.is_by_group(mask)]
        is_masked = pairing.kept is not None or not all(map(pairing.is_breakdown, others))
        is_own = (pairing, trail) in tracer.own_loss
        figures.append(_Figure(rows, pairing.kind != "comparison", is_masked, len(others) < len(masks), is_own))
    return figures


def _rows_of_any(figures: list[_Figure]) -> Tensor:
    return reduce(operator.or_, [figure.rows for figure in figures])


def _settle_rows(reading: Reading, figures: list[_Figure]) -> None:
    """Refuse figures that count different rows. Among losses with different masks, the step's own loss decides."""
    own, is_class = [each for each in figures if each.is_own], reading.is_class()
    if own and not any(each.is_of_groups for each in own) and any(each.is_loss and each.is_masked for each in figures):
        figures = [each for each in figures if each.is_own or not each.is_loss]
        reading.counted = _rows_of_any(own)
        reading.refuse(_OTHER_ROWS, _rows_of_any(figures) & ~reading.counted & is_class)
    for figure in figures:
        if figure.other_rows is not None:
            reading.refuse(_OTHER_ROWS, figure.other_rows)
    if all(each.is_of_groups and not each.is_masked for each in figures):
        return

    # Some figure must be about all the counted rows. So must a masked one, unless it is an extra metric.
    has_whole_loss = has_whole_metric = is_class.new_zeros(())
    masked = []
    for figure in figures:
        is_whole = ((figure.rows == reading.counted) | ~is_class).all()
        if figure.is_loss:
            has_whole_loss = has_whole_loss | is_whole
        else:
            has_whole_metric = has_whole_metric | is_whole
        if figure.is_masked:
            masked.append((is_whole, not figure.is_loss))
    reading.refuse(_OTHER_ROWS, ~(has_whole_loss | has_whole_metric))
    for is_whole, is_metric in masked:
        reading.refuse(_OTHER_ROWS, ~(is_whole | (has_whole_loss & has_whole_metric & is_metric)))


def _check(reading: Reading, pairing: Pairing, tracer: Tracer, batch: Batch, has_threshold: bool) -> list[_Figure]:
    """Refuse a pairing that contradicts the reading, and return its figures in terms of the reading's predictions."""
    lead, scores, is_changed = reading.pairing, pairing.scores, pairing.flaw == CHANGED
    if is_changed and scores.held.tensor.numel() != pairing.target.tensor.numel():
        raise UnreadableError(f"in {pairing.name}, {CHANGED}")
    is_cut = scores.facts.form == "cut" and pairing.layers == lead.layers and lead.scores.classes == 2
    if (is_cut and has_threshold) or (pairing.flaw and pairing.kind == "comparison" and not is_changed):
        return []
    other, device = Reading(pairing, has_threshold=has_threshold), reading.counted.device
    figures = [figure._replace(rows=figure.rows.to(device)) for figure in _figures(other, tracer)]
    is_used = _rows_of_any(figures)

    places: Any = slice(None)
    is_known: Any = True
    if lead.trail or pairing.trail or len(other) != len(reading) or lead.label.trail is not pairing.label.trail:
        found = _places_in(reading, other, batch).to(device)
        places, is_known = (found - 1).clamp_min(0), found > 0
        blank = found.new_zeros(len(reading) + 1)
        figures = [each._replace(rows=blank.index_add(0, found, each.rows.long())[1:] > 0) for each in figures]
    is_class = reading.is_class()[places]
    is_counted = reading.counted[places] & is_class & is_known
    if not is_changed:
        is_used = is_used & other.is_class().to(device)
        if pairing.ignore_index is not None:
            is_used = is_used & (other.target.to(device) != pairing.ignore_index)

    is_plain = not (scores.is_adjusted or scores.facts.columns & pairing.label.origins or pairing.flaw)
    is_same_output = pairing.layers == lead.layers and is_plain and lead.kind == "loss"
    must_agree = pairing.kind == "comparison" or is_same_output or not pairing.layers & lead.layers
    if must_agree and not _predicts_alike(lead, pairing):
        predicted = scores.held.tensor.flatten() if is_changed else other.logits().argmax(1)
        reason = _NAME_THE_THRESHOLDS if is_cut else f"{pairing.name} and {lead.name} are about different predictions"
        reading.refuse(reason, reading.differs_from(predicted, places).to(device) & is_used & is_counted)
    if is_changed:
        return []
    other_rows = is_used & ~is_counted & ~(~is_class & is_known)
    if lead.ignore_index is not None:
        other_rows &= other.target.to(device) != lead.ignore_index
    return [figure._replace(rows=figure.rows & reading.counted, other_rows=other_rows) for figure in figures]


def _places_in(reading: Reading, other: Reading, batch: Batch) -> Tensor:
    """For each of the other's predictions, find that of the reading with the same target, counted from 1, or 0."""
    label, other_label = reading.pairing.label, other.pairing.label
    starts, size = batch.elements(label.origins | other_label.origins)
    if not (label.trail and other_label.trail and size):
        raise UnreadableError(f"it cannot be shown that {other.pairing.name} and {reading.pairing.name} agree")
    own = reading.place(follow(label.trail, starts, exact=False)).long()
    theirs = other.place(follow(other_label.trail, starts, exact=False)).to(own)
    by_element = own.new_zeros(size + 1).scatter_(0, own, torch.arange(1, len(own) + 1, device=own.device))
    return by_element[theirs].masked_fill(theirs == NOWHERE, 0)


def _are_usual_figures(numbers: Sequence[float], reading: Reading) -> bool:
    """Tell whether each number that was computed outside torch is a figure with no threshold, or with that of ½.

    One batch may agree by chance, so each is checked. To compute them, the step has already synchronised.
    """
    is_counted = reading.is_class() if reading.counted is None else reading.is_class() & reading.counted
    logits = reading.logits().cpu()[is_counted.cpu()]
    target = (reading.target[is_counted] >= 0.5).long().cpu()
    if not len(target):
        return True
    odds = logits[:, 1] - logits[:, 0]
    ranks = odds.unique(return_inverse=True)[1] / len(odds)  # Probabilities near 1 tie, and logits do not.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A batch may have one class.
        figures = [float(figure(scores, target)) for figure in _OF_RANKS for scores in (odds.sigmoid(), ranks)]
        figures += [float(figure((odds > 0).long(), target)) for figure in _AT_ONE_HALF]
    if target.min() == target.max():
        figures += [0.0, 0.5]  # Steps log these where a figure is not defined.
    return all(math.isnan(number) or any(abs(number - figure) < 1e-6 for figure in figures) for number in numbers)
