"""The scores and the target of a step: from the user's function, the step's dict, or what the step does with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_selective.capture import choosing, decisions, layouts, losses, masks, meetings, ops, scores
from lightning_selective.capture.choosing import Choice
from lightning_selective.capture.errors import EXPLICIT_LOGITS, WiringError, no_logits
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.masks import Mask, Outputs
from lightning_selective.capture.meetings import Sighting
from lightning_selective.capture.nodes import Node, ancestors
from lightning_selective.capture.step import Step
from lightning_selective.capture.watcher import Watcher
from lightning_selective.functional import inputs
from lightning_selective.functional.options import InputType
from lightning_selective.predictions import LEFT_OUT

PredictFn = Callable[[Any, Any, Any], Any]
_UNSEEN_MASK = "in compiled code, a mask applied to an unreduced loss cannot be seen, so its rows were counted"
_FLIPPED = (
    "the step turns its target around, as `y == 0` does, and does not show whether that is the class to predict. It "
    f"was taken to be.\n{EXPLICIT_LOGITS}"
)
_SUBSET = "the step computes its loss on different sets of rows. Counted are those of {}"


class Found(NamedTuple):
    """Scores and targets as the user's code had them."""

    flat: layouts.Flat
    scores: Node
    target: Node
    input_type: InputType
    route: str
    """Where they came from, in words."""
    call: LossCall | None = None
    confidence: Tensor | None = None
    mask: Mask = Mask(None, {})
    ignore_index: int | None = LEFT_OUT
    untraced: Tensor | None = None
    picked: Tensor | None = None
    """Each prediction's place among ``all_predictions`` of the scores, if the step moved them after its softmax."""
    all_predictions: int = 0
    needed: Sequence[Node] = ()
    """What must be watched in later batches too."""
    choice: Choice | None = None
    """Given only if it was made for this batch."""
    assumes_logits: bool = False
    """Whether neither a loss nor a name says what the scores are."""


class Finder:
    def __init__(self, step_name: str, labels: int | None, wanted: int | None) -> None:
        self._step_name, self._labels, self._wanted = step_name, labels, wanted
        self._choices: dict[tuple[str, ...], Choice] = {}
        self._has_one_label = False

    def in_result(self, step: Step, outputs: Any, result: Any) -> Found:
        """``result`` is what ``predict_fn`` returned."""
        is_unnamed = isinstance(result, tuple | list) and len(result) in (2, 3)
        if is_unnamed:
            result = dict(zip(("logits", "target", "confidence"), result, strict=False))
        step.take_returned(outputs, prefer=True)
        step.take_returned(result, prefer=True)
        if (kind := _kind_of(result)) is None:
            raise WiringError(
                "`predict_fn` must return (logits, target), (logits, target, confidence), or a dict with "
                f'"logits" or "probabilities" and "target", but it returned a {type(result).__name__}.'
            )
        return self._from_dict(step, result, kind, "`predict_fn`")._replace(assumes_logits=is_unnamed)

    def in_step(self, step: Step, watcher: Watcher, outputs: Any) -> Found | None:
        """None if the step skipped this batch."""
        step.take_returned(outputs, prefer=_kind_of(outputs) is not None)
        if (kind := _kind_of(outputs)) is not None:
            return self._from_dict(step, outputs, kind, f"the dict of `{self._step_name}`")
        uses = choosing.uses_of(step, watcher.calls)
        names = tuple(map(choosing.name_of, uses))
        is_new = names not in self._choices
        try:
            choice = self._choices.get(names) or choosing.choose(step, uses, self._wanted)
        except choosing.UnclearError as error:
            raise no_logits(self._step_name, f"{error}\n") from None
        if choice is None:
            if outputs is None:
                return None
            raise no_logits(self._step_name, losses.NO_PREDICTION)
        if is_new and len(self._choices) < 100:
            self._choices[names] = choice
        main, *others = (uses[at] for at in (choice.main, *choice.others))
        results = Outputs(step.graph, outputs, watcher.logged)
        if isinstance(main, Sighting):
            found = self._from_meeting(step, main, [each for each in others if isinstance(each, Sighting)], results)
        else:
            found = self._from_calls(step, [each for each in (main, *others) if isinstance(each, LossCall)], results)
        needed = [node for use in uses if isinstance(use, Sighting) for node in _way_of(use)] if is_new else ()
        return found._replace(needed=[*found.needed, *needed], choice=choice if is_new or choice.doubt else None)

    def _check_one_label(self, step: Step, given: Tensor, target: Tensor, node: Node, route: str) -> None:
        if self._labels is None and not self._has_one_label:
            if layouts.has_unnamed_labels(step, given, target, node):
                raise no_logits(self._step_name, f"{route} {layouts.SEVERAL_LABELS}")
            self._has_one_label = given.ndim > 1 and given.shape[-1] > 1 and given.shape == target.shape

    def _from_dict(self, step: Step, result: Any, kind: InputType, route: str) -> Found:
        given, target, confidence = result[kind], result["target"], result.get("confidence")
        inputs.check_tensor(kind, given)
        inputs.check_tensor("target", target)
        self._check_one_label(step, given, target, step.graph.node_of(given), route)
        flat = layouts.flatten(given.detach().clone(), target.detach().clone(), self._labels)
        if confidence is not None:
            inputs.check_tensor("confidence", confidence)
            is_shaped = confidence.numel() == flat.target.numel()
            confidence = confidence.detach().clone()
            confidence = layouts.like_target(confidence, flat) if is_shaped else confidence
        return Found(flat, step.graph.node_of(given), step.graph.node_of(target), kind, route, confidence=confidence)

    def _from_calls(self, step: Step, calls: list[LossCall], outputs: Outputs) -> Found:
        """The first of ``calls`` has the rows of all. One with fewer is taken if it is the step's own loss."""
        call, doubts = calls[0], {}
        if any(each.target.numel() != call.target.numel() for each in calls):
            call = max(calls, key=lambda each: outputs.rank_of(each.nodes["result"]) if each.nodes else 0)
            doubts[_SUBSET.format(call)] = True
        given, target = choosing.nodes_of(step, call)
        class_dim = None if call.is_binary else call.class_dim
        if call.name == "binary_cross_entropy_with_logits" and self._labels is None and _is_one_hot(step, target):
            class_dim = 1
        elif call.is_binary:
            self._check_one_label(step, call.scores, call.target, given, f"its call {call}")
        if call.is_soft and (target.learned or not step.origin.sources_of(target)):
            raise no_logits(self._step_name, f"its call {call} has soft targets that do not come from the batch")
        values, needed = call.scores, []
        if call.name == "nll_loss" and scores.is_reweighted(tail := scores.tail_of(given)):
            logits = None if given.decision is None else given.decision.operands[0]
            if logits is None or logits.value is None or logits.shape != given.shape:
                raise no_logits(self._step_name, f"in its call {call}, {scores.FOCAL}")
            given, values, needed = logits, logits.value.detach().clone(), [each for each in tail if each.decision]
        flat = layouts.flatten(values, call.target, self._labels, class_dim)
        mask = masks.of_calls(step.graph, [each for each in calls if each.target.shape == call.target.shape], outputs)
        if call.reduction == "none" and not call.nodes:
            doubts[_UNSEEN_MASK] = True
        return Found(
            flat=flat,
            scores=given,
            target=target,
            input_type="probabilities" if call.name == "binary_cross_entropy" else "logits",
            route=choosing.name_of(call),
            call=call,
            mask=Mask(mask.counted, {**mask.doubts, **doubts}),
            ignore_index=LEFT_OUT if call.is_binary else call.ignore_index,
            needed=needed,
        )

    def _from_meeting(self, step: Step, main: Sighting, others: list[Sighting], outputs: Outputs) -> Found:
        met, route = meetings.read(main, others, self._labels), choosing.name_of(main)
        flat, untraced, picked, classes = met.flat, met.untraced, met.picked, decisions.width(main.decision)
        assert main.scores.value is not None
        if classes is None:
            self._check_one_label(
                step, main.scores.value, main.scores.value, main.scores, f"what it compares, {route},"
            )
        if self._labels is not None:
            flat = layouts.flatten(flat.scores, flat.target, self._labels)
            if untraced is not None and flat.target.ndim == 2:
                untraced = layouts.like_target(untraced.view(met.target.shape), flat).any(1)
            if picked is not None and flat.target.ndim == 2:
                picked = layouts.like_target(picked.view(met.target.shape), flat)[:, 0] // self._labels
        alike = [each.meeting.result for each in (main, *others) if _has_same_rows(each, main)]
        per_label = partial(_per_label, met=met)
        mask = masks.of_meetings(step.graph, alike, met.target, (classes or 2) == 2, outputs, per_label)
        counted = met.counted
        if mask.counted is not None:
            counted = mask.counted if counted is None else mask.counted & counted.reshape(mask.counted.shape)
        size = main.scores.shape.numel() // (classes or self._labels or 1)
        mask = Mask(counted, {**mask.doubts, _FLIPPED: meetings.may_be_flipped(main, met.target)})
        return Found(
            flat,
            main.scores,
            met.target,
            main.input_type,
            route,
            mask=mask,
            untraced=untraced,
            picked=picked,
            all_predictions=size,
            assumes_logits=main.input_type == "logits" and classes is not None and _is_argmax_of_raw_scores(main),
        )

    def doubts_on(self, step: Step, found: Found, sources: list[Node]) -> list[str]:
        """Reasons why the scores may not be the model's plain prediction."""
        tail, call, doubts = scores.tail_of(found.scores), found.call, []
        is_single_score = found.flat.scores.shape == found.flat.target.shape
        if scores.uses_target(tail, sources):
            doubts.append(scores.USES_TARGET)
        if found.input_type == "logits" and not found.assumes_logits and scores.ends_in_probabilities(found.scores):
            doubts.append(scores.PROBABILITIES)
        if call is not None and not doubts and scores.has_added_prior(tail, call.forwards, is_single_score):
            doubts.append(scores.ADDED_PRIOR)
        if found.choice is not None and (doubt := found.choice.doubt or self._other_head(step, found, sources)):
            self._choices = {
                names: each._replace(doubt=doubt) if each is found.choice else each
                for names, each in self._choices.items()
            }
            doubts.append(doubt)
        return [f"in {found.route}, {doubt}.\n{EXPLICIT_LOGITS}" for doubt in doubts]

    def _other_head(self, step: Step, found: Found, sources: list[Node]) -> str | None:
        """Other scores may meet the target without any softmax, as in a hinge loss."""
        if found.choice is None or found.choice.is_shown:
            return None
        width = self._labels or inputs.num_classes(found.flat.scores)
        return scores.ANOTHER_HEAD if any(scores.other_heads(step.graph, found.scores, sources, width)) else None


def _is_one_hot(step: Step, target: Node) -> bool:
    """Whether the step made this ``[N, K]`` target from one class id a row, as timm's BCE loss does."""
    sources = step.origin.sources_of(target)
    is_spread = len(target.shape) == 2 and any(each.name in ("one_hot", "scatter") for each in ancestors(target))
    return is_spread and [each.shape for each in sources] == [target.shape[:1]]


def _is_argmax_of_raw_scores(sighting: Sighting) -> bool:
    """An argmax is the same for logits and probabilities, so it proves neither."""
    return decisions.is_hard(sighting.decision) and sighting.scores is sighting.decision.operands[0]


def _has_same_rows(one: Sighting, other: Sighting) -> bool:
    def uncast(node: Node) -> Node:
        return list(ancestors(node, lambda each: each.operands[:1] if each.name in ops.KEEP_ORDER else ()))[-1]

    is_same_target = uncast(one.meeting.target) is uncast(other.meeting.target)
    return is_same_target and one.meeting.result.shape.numel() == other.meeting.result.shape.numel()


def _way_of(sighting: Sighting) -> list[Node]:
    """The nodes from the last layer to the meeting, or only from the logits if those were read."""
    if sighting.input_type == "probabilities":
        return [node for node in scores.tail_of(sighting.meeting.prediction) if not scores.is_layer(node)]
    walk = ancestors(sighting.meeting.prediction, lambda node: () if node.decision is None else node.operands)
    return [node for node in walk if node.decision is not None]


def _per_label(live: Tensor, met: meetings.Met) -> Tensor:
    """A mask on the result of a meeting, as one on its labels."""
    if met.flat.class_dim is not None:
        return live.any(met.flat.class_dim)
    return (
        live.reshape(met.target.shape)
        if live.numel() == met.target.shape.numel()
        else live.sum_to_size(met.target.shape) > 0
    )


def _kind_of(result: Any) -> InputType | None:
    if not (isinstance(result, Mapping) and "target" in result):
        return None
    return "logits" if "logits" in result else "probabilities" if "probabilities" in result else None
