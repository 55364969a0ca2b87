"""Decides which of a step's pairings is its prediction. docs/support.md gives these rules in the user's terms."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.facts import Pairing
from lightning_selective.monitor.tracing.pairing import CHANGED
from lightning_selective.monitor.tracing.tracer import Tracer


class Choice(NamedTuple):
    """The pairings that make up the step's prediction."""

    lead: Pairing
    """The pairing whose scores and targets are counted."""
    others: Sequence[Pairing] = ()
    """The other pairings on the same target, which must agree with it."""
    host_numbers: Sequence[float] = ()
    """What the step logs from its scores outside torch, where it may apply a threshold that cannot be seen."""


def is_internal(pairing: Pairing) -> bool:
    """Tell whether a pairing happened inside a network, as when attention weights meet a mask."""
    is_hidden = {layer.is_hidden for layer in pairing.layers} == {True}
    return is_hidden and (pairing.kind == "by hand" or pairing.is_weak or bool(pairing.flaw))


def _flaw(pairing: Pairing) -> str:
    """Say why a pairing cannot lead, if it cannot."""
    scores, forms = pairing.scores.unnormalised, pairing.forms
    if pairing.flaw:
        return pairing.flaw
    shows_target = "same" in forms or {"positives", "negatives"} <= forms
    if pairing.kind != "loss" and (not shows_target or "inverted" in forms):
        return "it does not show which class the scores stand for"
    if scores.facts.columns & pairing.label.origins and pairing.layers:
        return "the scores depend on the target, as with the margin of ArcFace"
    if pairing.kind != "comparison" and scores.is_adjusted:
        return "something is added to the network's output on its way there, as with a class prior"
    if any(map(pairing.is_breakdown, pairing.label.selectors)):
        return "it is about some rows only, picked by their class, group or scores"
    return ""


def _size(pairing: Pairing) -> int:
    """Count a pairing's predictions."""
    return pairing.target.tensor.numel() // (pairing.scores.spread if pairing.is_one_hot else 1)


def _candidates(pairings: list[Pairing]) -> list[list[Pairing]]:
    """Group the sound pairings by their network output and target, in the order of the step."""
    candidates: dict[object, list[Pairing]] = {}
    for pairing in pairings:
        if not _flaw(pairing):
            candidates.setdefault((pairing.layers, pairing.label.origins), []).append(pairing)
    return list(candidates.values())


def _several(pairings: list[Pairing]) -> UnreadableError:
    """Offer the candidates. The cuts of an ordinal model are left out, as none of them is its prediction."""
    lines = [
        f"\n    SelectiveCallback(..., predict_fn={number})  # {first.name}"
        for number, (first, *_) in enumerate(_candidates(pairings))
        if first.label.form not in ("test", "is")
    ]
    offer = f". Choose one:\n{''.join(lines)}\n" if len(lines) > 1 else ""
    names = ", ".join(pairing.name for pairing in pairings[:4])
    return UnreadableError(f"it has several candidates, and does not show which is its prediction: {names}{offer}")


def _of_one_target(pairings: list[Pairing]) -> list[Pairing]:
    """Keep the pairings on the step's target. Of several targets, it is the only one both compared and trained on."""
    strong = [each for each in pairings if not each.is_weak] or pairings
    strong = [each for each in strong if not each.is_weak and each.kind != "by hand"] or strong
    strong = [each for each in strong if not each.label.origins <= each.group_columns] or strong
    compared = [each for each in strong if each.kind == "comparison"]
    target = (compared or strong)[0].label.origins
    own = [each for each in pairings if each.label.origins & target]
    is_trained_on = compared and any(each.kind != "comparison" for each in own)
    if any(each not in own for each in (compared if is_trained_on else strong)):
        raise _several(pairings)
    return own


def choose(tracer: Tracer, wanted: int | None, has_threshold: bool) -> Choice | None:
    """Return None if no scores met a target. ``wanted`` is the user's pick among the candidates."""
    found = [each for each in tracer.pairings.found if each.target.tensor.numel() and not is_internal(each)]
    if not found:
        return None
    own = found = [each for each in found if each.label.origins] or found
    if wanted is not None:
        candidates = _candidates(found)
        if wanted >= len(candidates):
            raise UnreadableError(f"predict_fn={wanted} asks for a candidate, but it has only {len(candidates)}")
        own = candidates[wanted]
    elif found[0].label.origins:
        own = _of_one_target(found)

    sound = [each for each in own if not _flaw(each)]
    if not sound:
        raise UnreadableError(f"in {own[0].name}, {_flaw(own[0])}")
    losses = [each for each in own if each.kind != "comparison"]
    compared = [each for each in sound if each.kind == "comparison"]
    compared = [each for each in compared if not each.is_weak] or compared
    host_numbers: Sequence[float] = ()
    if compared:
        # The step shows its prediction. Of several, that which is made from the scores of most losses is taken.
        trained = {each.layers for each in losses}
        trained |= {layers for layers, origins in tracer.pairings.mixings if origins & compared[0].label.origins}
        support = {each: sum(bool(each.layers & layers) for layers in trained) for each in compared}
        best = [each for each in compared if support[each] == max(support.values())]
        if len({each.layers for each in best}) > 1:
            raise _several(found)
        related = [each for each in losses if each.layers & best[0].layers] or losses[:1]
        lead = _lead_of_comparisons(best, [each for each in related if each in sound], has_threshold)
        others = best + [each for each in related if each.kind == "loss" or each in sound or not support[best[0]]]
    else:
        # A loss on a network's plain output stands for the prediction, if nothing in the step speaks against it.
        if len({each.layers for each in losses}) > 1:
            raise _several(found)
        lead, others = max(sound, key=lambda loss: _rank(loss, tracer)), list(sound)
        is_undecided = lead.scores.classes == 2 and not has_threshold
        _check_loss(lead, tracer, is_undecided, is_picked=wanted is not None)
        exported = [facts for facts in tracer.exported if facts.layers & lead.layers and not facts.pairings]
        if is_undecided and exported and not any(facts.is_decided for facts in exported):
            host_numbers = tracer.host_numbers

    # A comparison that cannot lead must still agree with the lead.
    for each in own:
        if each.flaw == CHANGED:
            is_other_question = compared and each.label.values is not compared[0].label.values
            if not is_other_question and not each.label.is_one_hot:
                others.append(each)
        elif each.kind == "comparison" and each not in sound and each.layers & lead.layers:
            others.append(each)
    return Choice(lead, [each for each in others if each is not lead], host_numbers)


def _lead_of_comparisons(compared: list[Pairing], losses: list[Pairing], has_threshold: bool) -> Pairing:
    """Take the largest comparison, or a loss on the same output, which knows the temperature that an argmax ignores."""
    thresholds = {0.5} if has_threshold else {round(each.scores.threshold or 0.5, 6) for each in compared}
    if len(thresholds) > 1:
        raise UnreadableError(
            f"it decides at several thresholds, {sorted(thresholds)}. Name the one that ships:\n\n"
            f"    SelectiveCallback(..., decision_threshold={min(thresholds - {0.5}):g})\n"
        )
    lead = max(compared, key=_size)
    scores = lead.scores
    if scores.unnormalised.is_adjusted or scores.is_adjusted or scores.is_reversed or thresholds != {0.5}:
        return lead
    for loss in losses:
        if loss.layers == lead.layers and loss.scores.classes == scores.classes and _size(loss) >= _size(lead):
            return loss if loss.kind == "loss" or _size(loss) > _size(lead) else lead
    return lead


def _rank(loss: Pairing, tracer: Tracer) -> tuple[int, ...]:
    """Prefer torch's own losses, then the step's own loss if it is masked, then the largest."""
    is_own = loss in dict(tracer.own_loss)
    is_masked = any(mask.form != "is" and not mask.columns <= loss.group_columns for mask in loss.label.selectors)
    return loss.kind == "loss", is_own and is_masked, _size(loss), is_own


def _check_loss(lead: Pairing, tracer: Tracer, is_undecided: bool, is_picked: bool) -> None:
    """Raise if the step has another head or another decision. ``is_undecided`` means two classes and no threshold."""
    for layers, origins in () if is_picked else tracer.pairings.mixings:
        is_output = not all(layer.is_hidden for layer in layers)
        if is_output and origins & lead.label.origins and not layers & lead.layers:
            raise UnreadableError(f"besides {lead.name}, other scores meet the target, as with an auxiliary head")
    for decision in tracer.pairings.decisions:
        if not decision.facts.layers & lead.layers:
            continue
        if decision.class_dim is not None and decision.classes == lead.scores.classes and decision.is_adjusted:
            raise UnreadableError("it predicts from adjusted scores, and compares them out of sight")
        threshold = decision.threshold or 0.5
        if is_undecided and abs(threshold - 0.5) > 1e-6 and threshold < 1:
            raise UnreadableError(
                f"it applies the threshold {threshold:g}, and does not compare the result with the target. If that is "
                f"its decision, say so:\n\n    SelectiveCallback(..., decision_threshold={threshold:g})\n"
            )
