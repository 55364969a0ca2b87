"""Which predictions count, and whether the rest of the step agrees. Values are compared on the device."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import LEFT_OUT
from lightning_selective.monitor.tracing.arithmetic import is_breakdown, is_by_group
from lightning_selective.monitor.tracing.batch import Batch
from lightning_selective.monitor.tracing.choosing import Choice
from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.facts import Pairing
from lightning_selective.monitor.tracing.host import HIDDEN_THRESHOLD, are_usual_figures
from lightning_selective.monitor.tracing.pairing import CHANGED
from lightning_selective.monitor.tracing.reading import Reading, unnormalised
from lightning_selective.monitor.tracing.tracer import Tracer, end_of
from lightning_selective.monitor.tracing.trails import NOWHERE, follow, reaching

_OTHER_ROWS = "its losses and metrics count different rows"
_NAME_THE_THRESHOLDS = (
    "it holds its thresholds in a tensor. Name them, as probabilities, with one for each label:\n\n"
    "    SelectiveCallback(..., decision_threshold=[...])\n"
)


class _Use(NamedTuple):
    """One figure that the step computes."""

    rows: Tensor
    """Boolean: the predictions that enter it."""
    is_loss: bool
    is_masked: bool
    """Whether a mask left rows out, as opposed to picking one category of them."""
    is_of_groups: bool
    """Whether it is about some of the groups only."""
    is_own: bool
    """Whether it is part of the step's own loss."""
    has_other_rows: Tensor | None = None
    """Whether its pairing has rows that the lead has not."""


def _uses(reading: Reading, tracer: Tracer) -> list[_Use]:
    pairing = reading.pairing
    counted = reading.counted
    if counted is None:
        counted = torch.ones(len(reading), dtype=torch.bool, device=reading.target.device)
    ends = {end_of(pairing, facts)[1]: facts for facts in tracer.uses_of(pairing)}
    uses = []
    for trail, facts in (ends or {None: pairing.label}).items():
        rows = counted
        if trail is not None and pairing.terms is not None:
            rows = counted & reading.place(reaching(trail, pairing.terms)).to(counted.device)
        masks = [mask for mask in (*pairing.label.selectors, *facts.selectors) if mask.form != "is"]
        others = [mask for mask in masks if not is_by_group(mask, pairing, tracer.group_columns)]
        is_masked = pairing.kept is not None or not all(
            is_breakdown(each, pairing, tracer.group_columns) for each in others
        )
        is_own = (pairing, trail) in tracer.own_loss
        uses.append(_Use(rows, pairing.kind != "comparison", is_masked, len(others) < len(masks), is_own))
    return uses


def _is_whole(pairing: Pairing, tracer: Tracer) -> bool:
    """Whether every element of the target enters every figure."""
    is_dropped = (facts.trail is not None and facts.trail.drops for facts in tracer.uses_of(pairing))
    return pairing.trail is None and pairing.kept is None and not any(is_dropped)


def _predicts_alike(lead: Pairing, other: Pairing) -> bool:
    """Whether both are made from the very same scores in the same way, which needs no look at the values."""
    one, two = unnormalised(lead.scores), unnormalised(other.scores)
    is_same = one.facts is two.facts or one.held.tensor is two.held.tensor
    is_binary = lead.scores.class_dim is None and other.scores.class_dim is None
    are_twins = lead.scores.facts.trail is other.scores.facts.trail and (is_binary or lead.scores.classes > 1)
    is_reversed = lead.scores.is_reversed != other.scores.is_reversed
    return is_same and are_twins and not is_reversed and lead.label.trail is other.label.trail and not other.flaw


def read_choice(choice: Choice, tracer: Tracer, batch: Batch, has_threshold: bool) -> Reading:
    """The reading of the lead, with its masks applied, and with a fault wherever another pairing contradicts it."""
    lead, pairings = choice.lead, [choice.lead, *choice.others]
    reading = Reading(lead, keeps_probabilities=lead.name.startswith("binary_cross_entropy at"))
    reading.threshold = None if has_threshold else reading.threshold
    for ignored in {each.ignore_index for each in pairings} - {None, LEFT_OUT}:
        assert ignored is not None
        reading.keep(reading.target != ignored)
    if any(each.drops_invalid for each in pairings):
        reading.keep(reading.is_class())
    if lead.name.startswith("nll_loss") and reading.input_type is None:
        is_off = (reading.scores.float().logsumexp(1).abs() > 0.05) & reading.is_class()
        reading.faults[f"{lead.name} is not on log-probabilities"] = is_off.any()
        reading.input_type = "logits"
    if lead.is_weak or (lead.kind == "by hand" and "negatives" not in lead.forms and lead.scores.classes == 2):
        is_soft = (reading.target > 0) & (reading.target < 1)
        reading.faults["what it multiplies the scores with is not a target of 0 or 1"] = is_soft.any()
    if not all(_is_whole(each, tracer) and (each is lead or _predicts_alike(lead, each)) for each in pairings):
        _count_rows(reading, choice, tracer, batch, has_threshold)
    if choice.host_numbers:
        reading.faults[HIDDEN_THRESHOLD] = torch.tensor(not are_usual_figures(choice.host_numbers, reading))
    return reading


def _count_rows(reading: Reading, choice: Choice, tracer: Tracer, batch: Batch, has_threshold: bool) -> None:
    """Where the step's losses have different masks, its own loss decides which rows count."""
    uses = _uses(reading, tracer)
    reading.counted = reduce(torch.logical_or, [use.rows for use in uses])
    for other in choice.others:
        uses += _check(reading, other, tracer, batch, has_threshold)
    if len(uses) == 1:
        return
    own, faults = [use for use in uses if use.is_own], []
    if own and not any(use.is_of_groups for use in own) and any(use.is_loss and use.is_masked for use in uses):
        uses = [use for use in uses if use.is_own or not use.is_loss]
        reading.counted = reduce(torch.logical_or, [use.rows for use in own])
        faults += [(use.rows & ~reading.counted & reading.is_class()).any() for use in uses]
    if not all(use.is_of_groups and not use.is_masked for use in uses):
        faults.append(_disagree(reading, uses))
    faults += [use.has_other_rows for use in uses if use.has_other_rows is not None]
    if faults:
        reading.faults[_OTHER_ROWS] = reduce(torch.logical_or, faults)


def _disagree(reading: Reading, uses: Sequence[_Use]) -> Tensor:
    """Some figure must be about all the counted rows. So must a masked one, unless it is an extra metric."""
    assert reading.counted is not None
    is_class = reading.is_class()
    is_whole = torch.stack([((use.rows == reading.counted) | ~is_class).all() for use in uses]).unbind()
    never = torch.zeros_like(is_whole[0])

    def any_whole(is_loss: bool) -> Tensor:
        return reduce(
            torch.logical_or,
            [whole for whole, use in zip(is_whole, uses, strict=True) if use.is_loss == is_loss],
            never,
        )

    of_loss, of_metric = any_whole(True), any_whole(False)
    disagrees = ~(of_loss | of_metric)
    for whole, use in zip(is_whole, uses, strict=True):
        if use.is_masked:
            disagrees = disagrees | ~(whole if use.is_loss else whole | (of_loss & of_metric))
    return disagrees


def _check(reading: Reading, pairing: Pairing, tracer: Tracer, batch: Batch, has_threshold: bool) -> list[_Use]:
    """Note where ``pairing`` contradicts the reading, and return its figures in terms of the reading's predictions."""
    lead, is_changed = reading.pairing, pairing.flaw == CHANGED
    if is_changed and pairing.scores.held.tensor.numel() != pairing.target.tensor.numel():
        raise UnreadableError(f"in {pairing.name}, {CHANGED}")
    if pairing.flaw and pairing.kind == "comparison" and not is_changed:
        return []
    is_cut = pairing.scores.facts.form == "cut" and pairing.layers == lead.layers and lead.scores.classes == 2
    if is_cut and has_threshold:
        return []
    other = Reading(pairing)
    other.threshold = None if has_threshold else other.threshold
    assert reading.counted is not None
    device, is_class = reading.counted.device, reading.is_class()
    uses = [use._replace(rows=use.rows.to(device)) for use in _uses(other, tracer)]
    is_used = reduce(torch.logical_or, [use.rows for use in uses])
    if not is_changed:
        is_used = is_used & other.is_class().to(device)
        if pairing.ignore_index is not None:
            is_used = is_used & (other.target != pairing.ignore_index).to(device)

    places: Tensor | slice = slice(None)
    is_known: Tensor | bool = True
    is_aligned = lead.trail is None and pairing.trail is None and len(other) == len(reading)
    if not is_aligned or lead.label.trail is not pairing.label.trail:
        found = _places_in(reading, other, batch).to(device)
        places, is_known = (found - 1).clamp_min(0), found > 0
        spread = [found.new_zeros(len(reading) + 1).index_add_(0, found, use.rows.long())[1:] > 0 for use in uses]
        uses = [use._replace(rows=rows) for use, rows in zip(uses, spread, strict=True)]
    is_counted = (reading.counted & is_class)[places] & is_known

    is_plain = not (pairing.scores.is_adjusted or pairing.scores.facts.columns & pairing.label.origins or pairing.flaw)
    is_same_output = pairing.layers == lead.layers and is_plain and lead.kind == "loss"
    must_agree = pairing.kind == "comparison" or is_same_output or not pairing.layers & lead.layers
    if must_agree and not _predicts_alike(lead, pairing):
        predicted = pairing.scores.held.tensor.flatten() if is_changed else other.predicted()
        differs = reading.differs_from(predicted, places).to(device) & is_used & is_counted
        reason = f"{pairing.name} and {lead.name} are about different predictions"
        reading.faults[_NAME_THE_THRESHOLDS if is_cut else reason] = differs.any()
    if is_changed:
        return []
    is_ignored = ~is_class[places] & is_known
    for ignored in {lead.ignore_index, pairing.ignore_index} - {None}:
        is_ignored = is_ignored | (other.target.to(device) == ignored)
    has_other_rows = (is_used & ~is_counted & ~is_ignored).any()
    return [use._replace(rows=use.rows & reading.counted, has_other_rows=has_other_rows) for use in uses]


def _places_in(reading: Reading, other: Reading, batch: Batch) -> Tensor:
    """For each of the other's predictions, that of the reading which has the same target, from 1. It is 0 if none."""
    starts, size = batch.elements(reading.pairing.label.origins | other.pairing.label.origins)
    if reading.pairing.label.trail is None or other.pairing.label.trail is None or not size:
        raise UnreadableError(f"it cannot be shown that {other.pairing.name} and {reading.pairing.name} agree")
    own, theirs = (
        each.place(follow(each.pairing.label.trail, starts, exact=False)).long()  # type: ignore[arg-type]
        for each in (reading, other)
    )
    by_element = own.new_zeros(size + 1).scatter_(0, own, torch.arange(1, len(own) + 1, device=own.device))
    return by_element[theirs.to(own.device)].masked_fill(theirs.to(own.device) == NOWHERE, 0)
