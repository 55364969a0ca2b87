"""Which of a step's losses and comparisons is about the model's prediction?

A head is one tensor of scores with one target. Of several heads, the prediction is the one whose predicted class the
step compares with the target, as an accuracy does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture import decisions, layouts, meetings, scores
from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.meetings import Kind, Sighting
from lightning_selective.capture.nodes import Node, ancestors
from lightning_selective.capture.step import Step

Use = LossCall | Sighting
_NO_LOSS = (
    "the step computes its loss on other scores than those that it compares with the target. Read were the latter"
)


class Choice(NamedTuple):
    """Places in the step's list of uses. It holds for each later batch whose step makes the same uses."""

    main: int
    others: tuple[int, ...] = ()
    """The further uses of the same head."""
    is_shown: bool = False
    """Whether the step or the user showed this head to be the prediction."""
    doubt: str | None = None


class UnclearError(WiringError):
    """The message lists the candidates."""


def uses_of(step: Step, calls: Sequence[LossCall]) -> list[Use]:
    sightings = list(filter(None, map(meetings.sight, step.graph.meetings)))
    return [*calls, *(each for each in sightings if not meetings.is_mask(each, sightings))]


def name_of(use: Use) -> str:
    if isinstance(use, LossCall):
        return f"{use.name} at {use.place}"
    decision = {"max": "argmax", "gt": "threshold", "ge": "threshold"}.get(use.decision.name, use.decision.name)
    return f"the scores whose {decision} meets the target at {use.meeting.place}"


def nodes_of(step: Step, use: Use) -> tuple[Node, Node]:
    """Its scores and its target."""
    if isinstance(use, Sighting):
        return use.scores, use.meeting.target
    given, target = (use.nodes.get(name) or step.graph.node_of(use.arguments[name]) for name in ("input", "target"))
    return given, target


def choose(step: Step, uses: Sequence[Use], wanted: int | None) -> Choice | None:
    """None if no use is a classifier's. ``wanted`` is the user's pick among the candidates."""
    if len(uses) == 1 and isinstance(uses[0], LossCall) and not wanted:
        return Choice(0, is_shown=wanted is not None)
    heads = _heads(step, uses)
    if not heads:
        return None
    candidates = [choice for head in heads for choice in _within(step, uses, head)]
    if wanted is not None and wanted < len(candidates):
        return candidates[wanted]._replace(is_shown=True)

    def has(choice: Choice, kind: type, hard: bool | None = None) -> bool:
        own = [uses[at] for at in (choice.main, *choice.others) if isinstance(uses[at], kind)]
        return any(hard is None or decisions.is_hard(each.decision) == hard for each in own)  # type: ignore[union-attr]

    def sources(choice: Choice) -> set[Node]:
        return set(step.origin.sources_of(nodes_of(step, uses[choice.main])[1]))

    with_loss = [each for each in candidates if has(each, LossCall) and sources(each)]
    rivals = [each for each in candidates if len(with_loss) != 1 or sources(each) & sources(with_loss[0])]
    compared = [each for each in rivals if has(each, Sighting, hard=True)]
    if wanted is None and len(compared) == 1:
        (choice,) = compared
        core = scores.core_of(nodes_of(step, uses[choice.main])[0])
        has_own_loss = has(choice, LossCall) or has(choice, Sighting, hard=False)
        feeds_loss = all(core in ancestors(nodes_of(step, uses[each.main])[0]) for each in with_loss)
        if has_own_loss or feeds_loss:
            return choice._replace(is_shown=True)
        for each in with_loss:  # the step may have run the network twice
            if _same_scores(uses[each.main], uses[choice.main]):
                return each._replace(is_shown=True)
        return choice._replace(is_shown=True, doubt=_NO_LOSS)
    if wanted is None and 1 in (len(candidates), len(with_loss)):
        is_hand_written = len(rivals) > 1 and any(_is_log_likelihood(uses[each.main]) for each in rivals)
        if not is_hand_written:
            return (with_loss or candidates)[0]
    lines = [
        f"    SelectiveCallback(..., predict_fn={at})  # {_describe(uses[each.main])}"
        for at, each in enumerate(candidates)
    ]
    raise UnclearError(
        f"it has {len(candidates)} candidate(s), and does not show which is the prediction. Choose one:\n\n"
        + "\n".join(lines)
    )


def _same_scores(first: Use, second: Use) -> bool:
    return _marks(first, with_labels=True).equal(_marks(second, with_labels=True))


def _is_log_likelihood(use: Use) -> bool:
    return isinstance(use, Sighting) and use.decision.name == "log_softmax"


def _describe(use: Use) -> str:
    return str(use) if isinstance(use, LossCall) else f"{name_of(use)}, of shape {list(use.meeting.target.shape)}"


def _strength(use: Use) -> int:
    return Kind.CLASS + 1 if isinstance(use, LossCall) else use.kind


def _heads(step: Step, uses: Sequence[Use]) -> list[list[int]]:
    """The uses of each head. Of the tensors that meet the same scores, the weaker claims are masks or weights."""
    inner = {node for use in uses for node in ancestors(nodes_of(step, use)[0])}  # gates and attention are in here
    by_core: dict[Node, dict[frozenset[Node], list[int]]] = {}
    for at, use in enumerate(uses):
        given, target = nodes_of(step, use)
        sources = step.origin.sources_of(target)
        if isinstance(use, Sighting) and (use.meeting.result in inner or not _is_classifier(step, use, sources)):
            continue
        by_core.setdefault(scores.core_of(given), {}).setdefault(frozenset(sources), []).append(at)

    heads = []
    for by_target in by_core.values():

        def claim(head: list[int]) -> tuple[int, int]:
            strongest = max(_strength(uses[at]) for at in head)
            return strongest, len(head) if strongest == Kind.ARITHMETIC else 0

        best = max(map(claim, by_target.values()))
        heads += [head for head in by_target.values() if claim(head) == best]
    return heads


def _is_classifier(step: Step, use: Sighting, sources: list[Node]) -> bool:
    if not sources or scores.uses_target(scores.tail_of(use.scores), sources):
        return False
    return meetings.holds_classes(use, meetings.read(use, (), None), [step.origin.tensors[each] for each in sources])


def _within(step: Step, uses: Sequence[Use], head: list[int]) -> list[Choice]:
    """One choice if one of the head's strongest uses has the rows of all. Otherwise each is a candidate of its own."""
    strongest = max(_strength(uses[at]) for at in head)
    ranked = [at for at in head if _strength(uses[at]) == strongest]
    if strongest < Kind.CLASS:  # the plainest form of the target first
        ranked.sort(key=lambda at: len(list(ancestors(nodes_of(step, uses[at])[1]))))
    marks = {at: _marks(uses[at], with_labels=strongest >= Kind.CLASS) for at in ranked} if len(ranked) > 1 else {}
    mains: list[int] = []
    for at in sorted(ranked, key=lambda at: -len(marks.get(at, ()))):
        if not any(bool(torch.isin(marks[at], marks[main]).all()) for main in mains):
            mains.append(at)
    weaker = [at for at in head if at not in ranked]
    for at in weaker if len(mains) > 1 else ():  # as a Dice loss has, beside a metric that goes image by image
        if _strength(uses[at]) == Kind.ONE_HOT:
            whole = _marks(uses[at], with_labels=True)
            if all(bool(torch.isin(marks[main], whole).all()) for main in mains):
                mains = [at]
                break
    return [
        Choice(main, tuple(at for at in (head if len(mains) == 1 else weaker) if at != main)) for main in sorted(mains)
    ]


def _marks(use: Use, with_labels: bool) -> Tensor:
    """A number for each prediction that it has, by which two uses of the same rows can be told."""
    if isinstance(use, Sighting):
        flat = meetings.read(use, (), None).flat
    else:
        flat = layouts.flatten(use.scores, use.target, None, None if use.is_binary else use.class_dim)
    first = flat.scores.reshape(len(flat.target), -1)[:, 0] if len(flat.target) else flat.target
    return (first.cpu().double() + with_labels * torch.pi * flat.target.cpu().double()).nan_to_num(0.0)
