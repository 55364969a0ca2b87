"""Which of a step's pairings is its prediction. docs/support.md gives these rules in the user's terms."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_selective.monitor.tracing.arithmetic import is_breakdown
from lightning_selective.monitor.tracing.errors import UnreadableError
from lightning_selective.monitor.tracing.facts import Pairing
from lightning_selective.monitor.tracing.pairing import CHANGED
from lightning_selective.monitor.tracing.reading import unnormalised
from lightning_selective.monitor.tracing.tracer import Tracer


class Choice(NamedTuple):
    lead: Pairing
    """The one whose scores and targets are counted."""
    others: Sequence[Pairing] = ()
    """Those on the same target, which must agree with it."""
    host_numbers: Sequence[float] = ()
    """What the step logs from its scores outside torch, where it may apply a threshold that cannot be seen."""


def is_internal(pairing: Pairing) -> bool:
    """Whether it happened inside a network, as when attention weights meet a mask."""
    is_hidden = bool(pairing.layers) and all(layer.is_hidden for layer in pairing.layers)
    return is_hidden and (pairing.kind == "by hand" or pairing.is_weak or bool(pairing.flaw))


def _flaw(pairing: Pairing, tracer: Tracer) -> str:
    """Why a pairing cannot lead."""
    scores, forms = unnormalised(pairing.scores), pairing.forms
    if pairing.flaw:
        return pairing.flaw
    shows_target = "same" in forms or {"positives", "negatives"} <= forms
    if pairing.kind != "loss" and (not shows_target or "inverted" in forms):
        return "it does not show which class the scores stand for"
    if scores.facts.columns & pairing.label.origins and pairing.layers:
        return "the scores depend on the target, as with the margin of ArcFace"
    if pairing.kind != "comparison" and (
        (pairing.scores.is_adjusted and scores is pairing.scores) or scores.is_adjusted
    ):
        return "something is added to the network's output on its way there, as with a class prior"
    if any(is_breakdown(mask, pairing, tracer.group_columns) for mask in pairing.label.selectors):
        return "it is about some rows only, picked by their class, group or scores"
    return ""


def _size(pairing: Pairing) -> int:
    return pairing.target.tensor.numel() // (pairing.scores.spread if pairing.is_one_hot else 1)


def _candidates(pairings: Sequence[Pairing]) -> list[list[Pairing]]:
    """The pairings of each network output and target, in the order of the step."""
    candidates: dict[object, list[Pairing]] = {}
    for pairing in pairings:
        candidates.setdefault((pairing.layers, pairing.label.origins), []).append(pairing)
    return list(candidates.values())


def _several(pairings: Sequence[Pairing], tracer: Tracer) -> UnreadableError:
    """An ordinal model's cuts are not offered: none of them is its prediction."""
    sound = [pairing for pairing in pairings if not _flaw(pairing, tracer)]
    candidates = _candidates(sound)
    lines = [
        f"\n    SelectiveCallback(..., predict_fn={number})  # {found[0].name}"
        for number, found in enumerate(candidates)
        if found[0].label.form not in ("test", "is")
    ]
    choose = f". Choose one:\n{''.join(lines)}\n" if len(lines) > 1 else ""
    names = ", ".join(pairing.name for pairing in pairings[:4])
    return UnreadableError(f"it has several candidates, and does not show which is its prediction: {names}{choose}")


def _of_one_task(pairings: list[Pairing], tracer: Tracer) -> list[Pairing] | None:
    """The pairings on the step's target. None if it has several, and nothing sets one apart."""
    strong = [each for each in pairings if not each.is_weak and each.kind != "by hand"]
    strong = strong or [each for each in pairings if not each.is_weak] or pairings
    strong = [each for each in strong if not each.label.origins <= tracer.group_columns] or strong
    compared = [each for each in strong if each.kind == "comparison"]
    target = (compared or strong)[0].label.origins
    own = [each for each in pairings if each.label.origins & target]
    rivals = [each for each in strong if not each.label.origins & target]
    is_trained_on = compared and any(each.kind != "comparison" for each in own)
    if any(each.kind == "comparison" or not is_trained_on for each in rivals):
        return None
    return own


def choose(tracer: Tracer, wanted: int | None, has_threshold: bool) -> Choice | None:
    """None if no scores met a target. ``wanted`` is the user's pick among the candidates."""
    found = [each for each in tracer.pairings.found if each.target.tensor.numel() and not is_internal(each)]
    if not found:
        return None
    traced = [each for each in found if each.label.origins]
    found = traced or found
    own: list[Pairing] | None = found
    if wanted is not None:
        candidates = _candidates([each for each in found if not _flaw(each, tracer)])
        if wanted >= len(candidates):
            raise UnreadableError(f"predict_fn={wanted} asks for a candidate, but it has only {len(candidates)}")
        own = candidates[wanted]
    elif len(traced) > 1:
        own = _of_one_task(found, tracer)
    if own is None:
        raise _several(found, tracer)

    sound = [each for each in own if not _flaw(each, tracer)]
    if not sound:
        raise UnreadableError(f"in {own[0].name}, {_flaw(own[0], tracer)}")
    losses = [each for each in own if each.kind != "comparison"]
    compared = [each for each in sound if each.kind == "comparison"]
    compared = [each for each in compared if not each.is_weak] or compared
    if compared:
        choice = _by_comparison(compared, losses, sound, tracer, has_threshold)
    else:
        choice = _by_loss(sound, losses, tracer, has_threshold, is_picked=wanted is not None)
    if choice is None:
        raise _several(found, tracer)

    def must_agree(pairing: Pairing) -> bool:
        if pairing.flaw != CHANGED:
            return pairing.kind == "comparison" and pairing not in sound and bool(pairing.layers & choice.lead.layers)
        is_other_question = compared and pairing.label.values is not compared[0].label.values
        return not is_other_question and not pairing.label.is_one_hot

    return choice._replace(others=[*choice.others, *filter(must_agree, own)])


def _by_comparison(
    compared: list[Pairing], losses: list[Pairing], sound: list[Pairing], tracer: Tracer, has_threshold: bool
) -> Choice | None:
    """The step shows its prediction. Of several, that which is made from the scores of most losses is taken."""
    trained = [each.layers for each in losses]
    trained += [layers for layers, origins in tracer.pairings.mixings if origins & compared[0].label.origins]

    def support(pairing: Pairing) -> int:
        return sum(bool(pairing.layers & layers) for layers in set(trained))

    best = max(map(support, compared))
    compared = [each for each in compared if support(each) == best]
    if len({each.layers for each in compared}) > 1:
        return None
    thresholds = {round(each.scores.threshold or 0.5, 6) for each in compared}
    if len(thresholds) > 1 and not has_threshold:
        raise UnreadableError(
            f"it decides at several thresholds, {sorted(thresholds)}. Name the one that ships:\n\n"
            f"    SelectiveCallback(..., decision_threshold={min(thresholds - {0.5}):g})\n"
        )
    lead = max(compared, key=_size)
    related = [each for each in losses if each.layers & lead.layers] or losses[:1]

    # A loss on the same output knows its temperature, which an argmax does not need.
    is_plain = not (unnormalised(lead.scores).is_adjusted or lead.scores.is_adjusted or lead.scores.is_reversed)
    for loss in related:
        is_alike = loss in sound and loss.layers == lead.layers and loss.scores.classes == lead.scores.classes
        if is_alike and is_plain and (has_threshold or thresholds == {0.5}) and _size(loss) >= _size(lead):
            if loss.kind == "loss" or _size(loss) > _size(lead):
                lead = loss
            break
    others = [*compared, *(each for each in related if each.kind == "loss" or each in sound or not best)]
    return Choice(lead, [each for each in others if each is not lead])


def _by_loss(
    sound: list[Pairing], losses: list[Pairing], tracer: Tracer, has_threshold: bool, is_picked: bool
) -> Choice | None:
    """A loss on a network's plain output stands for the prediction, if nothing else in the step speaks against it."""

    def rank(pairing: Pairing) -> tuple[bool, bool, int, bool]:
        is_own = tracer.is_own_loss(pairing)
        is_masked = any(
            mask.form != "is" and not mask.columns <= tracer.group_columns for mask in pairing.label.selectors
        )
        return pairing.kind == "loss", is_own and is_masked, _size(pairing), is_own

    lead = max(sound, key=rank)
    if len({each.layers for each in sound}) > 1 or any(each.layers != lead.layers for each in losses):
        return None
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
        if lead.scores.classes == 2 and abs(threshold - 0.5) > 1e-6 and threshold < 1 and not has_threshold:
            raise UnreadableError(
                f"it applies the threshold {threshold:g}, and does not compare the result with the target. If that is "
                f"its decision, say so:\n\n    SelectiveCallback(..., decision_threshold={threshold:g})\n"
            )
    may_decide = lead.scores.classes == 2 and not has_threshold and _exports_scores(lead, tracer)
    return Choice(lead, [each for each in sound if each is not lead], tracer.host_numbers if may_decide else ())


def _exports_scores(lead: Pairing, tracer: Tracer) -> bool:
    """Whether scores left torch without any decision made of them."""
    exported = [facts for facts in tracer.exported if facts.layers & lead.layers and not facts.pairings]
    is_decided = any(facts.source is not None and facts.source.is_decided for facts in exported)
    return bool(exported) and not is_decided
