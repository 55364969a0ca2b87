"""Recognising where a step makes predictions of scores, and where scores or predictions meet a target."""

import math
import os
import sys
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Pairing, Scores
from lightning_selective.monitor.tracing.memory import Memory
from lightning_selective.monitor.tracing.operations import Call
from lightning_selective.monitor.tracing.trails import Trail, broadcast, is_unmasked

_TORCHMETRICS = os.path.dirname(torchmetrics.__file__) + os.sep
_LIBRARIES = (_TORCHMETRICS, os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)))
CHANGED = "what it compares with the target is not the plain argmax or threshold of any scores"


def calling_line() -> str:
    """The file and line of the nearest caller outside torch, torchmetrics and this package."""
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_inside_torchmetrics() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES[1:]):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_TORCHMETRICS)


class Pairings:
    """All the decisions and pairings of one step."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.found: list[Pairing] = []
        self.decisions: list[Scores] = []
        self.mixings: set[tuple[frozenset[Any], frozenset[int]]] = set()
        """The layers and the batch's tensors that met in any other way."""
        self._known: dict[Any, Any] = {}

    # Predictions

    def normalise(self, call: Call) -> Facts:
        """The facts of a softmax or a sigmoid, or of its logarithm."""
        (tensor, facts), output = call.operands[0], call.outputs[0]
        dim = None
        if "softmax" in call.name:
            dim = call.argument(1, "dim")
            dim = (1 if dim is None else dim) % tensor.ndim
        twin = self._memory.facts_of(tensor).source
        if twin is None or twin.is_decided or twin.class_dim != dim or facts.scale != "log-probability":
            twin = self._known.get((id(facts), dim))
        if twin is None or twin.held.tensor.shape != tensor.shape:
            spread = 1 if dim is None else tensor.shape[dim]
            twin = Scores(self._memory.hold(tensor), facts, dim, trail=facts.trail, spread=spread)
            self._known = {key: each for key, each in self._known.items() if isinstance(each, Pairing)}
            self._known[id(facts), dim] = twin
        scale: Any = "log-probability" if "log" in call.name else "probability"
        return facts._replace(trail=facts.trail or Trail(output), scale=scale, source=twin, form="same")

    def decide(self, call: Call) -> Facts | None:
        """The facts of an argmax or a threshold, if the call is one."""
        name, (tensor, facts), output = call.name, call.operands[0], call.outputs[-1]
        is_decided = facts.source is not None and facts.source.is_decided
        if not facts.layers or facts.pairings or is_decided or not tensor.is_floating_point() or not tensor.numel():
            return None
        scores = Scores(self._memory.hold(tensor), facts, is_decided=True)
        number = call.number()
        if name in ("argmax", "argmin") or (name in ("max", "min") and len(call.outputs) == 2):
            dim = call.argument(1, "dim", call.kwargs.get("axis"))
            if dim is None and tensor.numel() not in tensor.shape:
                return None
            scores.class_dim = tensor.shape.index(tensor.numel()) if dim is None else dim % tensor.ndim
            scores.is_reversed = "min" in name
        elif name in ("topk", "sort", "argsort") and tensor.ndim:
            scores.class_dim = call.argument(2 if name == "topk" else 1, "dim", -1) % tensor.ndim
            scores.spread = output.shape[scores.class_dim]
            is_descending = call.argument(3, "largest", True) if name == "topk" else call.argument(2, "descending")
            if not is_descending:
                return None
        elif name in ("gt", "ge", "lt", "le") and number is not None:
            scores.threshold, scores.is_reversed = number, name in ("lt", "le")
            if _is_inside_torchmetrics():  # its threshold is on the probability, and its other tests check the input
                if name != "gt":
                    return None
            elif facts.scale == "logit" or (facts.scale is None and not 0 < number < 1):
                scores.threshold = 0.5 + math.tanh(number / 2) / 2
                scores.facts = facts._replace(scale="logit")
            elif facts.scale is None:
                scores.facts = facts._replace(scale="probability")
        elif name in ("gt", "ge") and call.operands[-1][1] is UNKNOWN and not facts.adjusted:
            return Facts(Trail(output), facts.columns, layers=facts.layers, form="cut")
        elif name == "round" and facts.scale == "probability":
            scores.threshold = 0.5
        else:
            return None
        scores.trail = Trail(output)
        self.decisions.append(scores)
        return Facts(scores.trail, facts.columns, layers=facts.layers, source=scores)

    # Pairings

    def _add(self, kind: Any, name: str, scores: Scores, target: Tensor, label: Facts, **fields: Any) -> Pairing:
        pairing = Pairing(kind, f"{name} at {calling_line()}", scores, self._memory.hold(target), label, **fields)
        self.found.append(pairing)
        return pairing

    def of_loss(self, name: str, arguments: dict[str, Any], has_labels: bool) -> Pairing:
        """``has_labels`` says that the user named several labels."""
        tensor, target, weight = arguments["input"], arguments["target"], arguments.get("weight")
        facts, label = self._memory.facts_of(tensor), self._memory.facts_of(target)
        is_binary = name.startswith("binary")
        is_over_classes = not is_binary or (label.is_one_hot and tensor.ndim > 1 and not has_labels)
        wanted: Any = "probability" if name == "binary_cross_entropy" else "logit"
        scores = Scores(self._memory.hold(tensor), facts)
        if facts.scale is None and name != "nll_loss":  # that one takes any numbers, so their values must show it
            scores.facts = facts._replace(scale=wanted)
        scores.class_dim = min(1, tensor.ndim - 1) if is_over_classes else None
        pairing = self._add("loss", name, scores, target, label, ignore_index=arguments.get("ignore_index"))
        if is_over_classes and target.shape == tensor.shape:
            pairing.is_one_hot, scores.spread = True, scores.classes
        if label.layers:
            pairing.flaw = "it has soft targets that do not come from the batch"
        elif is_binary and scores.facts.scale != wanted:
            pairing.flaw = f"it takes a {wanted}, and is given a {scores.facts.scale}"
        elif name == "nll_loss" and facts.source is not None and facts.form == "other":  # as in a focal loss
            if facts.trail is not facts.source.trail or facts.source.class_dim != scores.class_dim:
                pairing.flaw = "it is not on log-probabilities"
            pairing.scores = Scores(facts.source.held, facts.source.facts, facts.source.class_dim)
        if weight is not None:
            pairing.kept = self._weighted(pairing, weight, is_binary)
        return pairing

    def of_given(self, name: str, tensor: Tensor, target: Tensor, kind: str) -> Pairing:
        """The user names the scores and the target. ``kind`` is "logits", "probabilities" or "scores"."""
        facts, label = self._memory.facts_of(tensor), self._memory.facts_of(target)
        if kind == "probabilities" or (kind == "logits" and facts.scale != "probability"):
            facts = facts._replace(scale="probability" if kind == "probabilities" else "logit")
        scores = Scores(self._memory.hold(tensor), facts)
        pairing = Pairing("loss", name, scores, self._memory.hold(target), label)
        if tensor.numel() != target.numel() and tensor.ndim:
            scores.class_dim = tensor.ndim - 1 if tensor.shape[:-1] == target.shape or tensor.ndim <= 2 else 1
        thresholds = {each.scores.threshold for each in self.found if each.layers & facts.layers} - {None}
        if len(thresholds) == 1 and scores.classes == 2:
            scores.threshold = thresholds.pop()
        return pairing

    def _weighted(self, pairing: Pairing, weight: Tensor, is_binary: bool) -> Tensor | None:
        """The targets whose weight is not 0. Weights from the batch's own shares, or from the scores, are no mask."""
        facts, target = self._memory.facts_of(weight), pairing.target.tensor
        if facts.layers:
            is_masked = facts.selectors and facts.trail is not None
            return is_unmasked(facts.trail).view(weight.shape).expand(target.shape) if is_masked else None  # type: ignore[arg-type]
        if facts.is_tally or pairing.is_one_hot:
            return None
        return (weight != 0).expand(target.shape) if is_binary else (weight != 0)[target.clamp(0, len(weight) - 1)]

    def of_metric(self, metric: Any, preds: Tensor, target: Tensor) -> None:
        """A classification metric stands for the comparison that it makes."""
        facts, label = self._memory.facts_of(preds), self._memory.facts_of(target)
        name, ignore_index = type(metric).__name__, getattr(metric, "ignore_index", None)
        if getattr(metric, "input_format", "index") != "index":
            return
        if not preds.is_floating_point() or (facts.source is not None and facts.source.is_decided):
            self.compare(name, (preds, facts), (target, label), target).ignore_index = ignore_index
            return
        scores = Scores(self._memory.hold(preds), facts)
        if preds.numel() != target.numel():
            scores.class_dim = 1
        else:
            scores.threshold = getattr(metric, "threshold", None) or getattr(metric, "decision_threshold", None)
        scores.is_decided = scores.class_dim is not None or scores.threshold is not None
        kind = "comparison" if scores.is_decided else "by hand"
        self._add(kind, name, scores, target, label, ignore_index=ignore_index, forms={"same"})

    def compare(self, name: str, given: tuple[Tensor, Facts], wanted: tuple[Tensor, Facts], result: Tensor) -> Pairing:
        """Predicted classes are compared with a target, element by element."""
        (predicted, facts), (target, label) = given, wanted
        source = facts.source
        if source is not None and source.is_decided and facts.form == label.form == "is" and label.base is not None:
            return self._by_class(name, source, given, wanted, result)
        if source is None or not source.is_decided or facts.form != "same" or facts.trail is None:
            scores = Scores(self._memory.hold(predicted), facts)
            return self._add("comparison", name, scores, target, label, flaw=CHANGED)
        pairing = self._of("comparison", name, source, facts.trail, target, label, result)
        pairing.forms.add("same")
        if predicted.numel() != result.numel() or (target.numel() != result.numel() and source.spread == 1):
            pairing.flaw = "one prediction is compared with several targets"
        return pairing

    def _of(
        self, kind: str, name: str, source: Scores, trail: Trail, target: Tensor, label: Facts, result: Tensor
    ) -> Pairing:
        """The one pairing of these scores and this target, however often they meet."""
        key = source, trail, label.trail, label.values, id(target) if label.form == "test" else None
        if key not in self._known:
            if target.numel() != result.numel() and label.trail is not None:
                label = label._replace(trail=broadcast([(target, label.trail)], result))
                target = target.clone().expand(result.shape)
            own_trail = None if trail is source.trail else trail
            self._known[key] = self._add(kind, name, source, target, label, trail=own_trail, terms=Trail(result))
        return self._known[key]

    def _by_class(
        self, name: str, source: Scores, given: tuple[Tensor, Facts], wanted: tuple[Tensor, Facts], result: Tensor
    ) -> Pairing:
        """``y == c`` meets the prediction or the probability of one class. All the classes make one pairing."""
        (_, facts), (_, label) = given, wanted
        assert label.base is not None and facts.trail is not None
        key = source, label.trail, label.values, "by class"
        if key not in self._known:
            kind = "comparison" if source.is_decided else "by hand"
            plain = label._replace(form="same", constant=None)
            self._known[key] = self._of(kind, name, source, facts.trail, label.base.tensor, plain, result)
        pairing = self._known[key]
        pairing.drops_invalid = True
        pairing.forms.add("same" if source.class_dim is not None or facts.constant == label.constant else "crossed")
        return pairing

    def of_elements(self, call: Call) -> Pairing | None:
        """The pairing that an elementwise operation makes, if any."""
        result = call.outputs[0]
        labels = [operand for operand in call.operands if operand[1].origins]
        others = [operand for operand in call.operands if operand[1].layers]
        if len(labels) != 1 or not others:
            return None
        (target, label), (tensor, facts) = labels[0], others[0]
        if call.name in ("eq", "ne"):
            return self.compare("a comparison", others[0], labels[0], result)
        source = facts.source
        if source is None or facts.trail is None or facts.pairings or label.is_tally or label.form == "validity":
            return None
        if not target.numel() == tensor.numel() == result.numel():
            return None
        name = "a comparison" if source.is_decided else "a loss written by hand"
        is_one_class = source.class_dim is not None and not source.is_decided and source.classes not in tensor.shape[1:]
        if label.form == "is" and label.base is not None and (facts.form == "is" or is_one_class):
            return self._by_class(name, source, others[0], labels[0], result)
        if source.class_dim is not None and not source.is_decided and not is_one_class:
            if label.form == "flipped":
                return None
            if label.form == "scaled" and label.base is not None:
                target = label.base.tensor
            pairing = self._of("by hand", name, source, facts.trail, target, label, result)
            pairing.is_one_hot, pairing.forms = True, {"same"}
            return pairing
        if source.classes == 2:
            return self._of_two_classes(call, source, others[0], labels[0])
        forms = {facts.form, label.form}
        is_confusion = call.name == "add" and forms == {"same", "scaled"}  # as in K * target + prediction
        if source.is_decided and (is_confusion or (call.name == "sub" and forms == {"same"})):
            plain = target if label.base is None else label.base.tensor
            pairing = self._of("comparison", name, source, facts.trail, plain, label, result)
            pairing.forms.add("same")
            return pairing
        return None

    def _of_two_classes(
        self, call: Call, source: Scores, given: tuple[Tensor, Facts], wanted: tuple[Tensor, Facts]
    ) -> Pairing | None:
        """As in ``p * y``, ``(1 - y) * log(1 - p)`` or ``where(y == 1, p, 1 - p)``."""
        (_, facts), (target, label) = given, wanted
        is_flipped = label.form == "flipped" or (label.form, label.constant) == ("is", 0)
        if is_flipped or label.form == "scaled":
            if label.base is None:
                return None
            target = label.base.tensor
        kind, name = ("comparison", "a comparison") if source.is_decided else ("by hand", "a loss written by hand")
        assert facts.trail is not None
        count = len(self.found)
        pairing = self._of(kind, name, source, facts.trail, target, label, call.outputs[0])
        if call.name == "where" and sum(each.source is source for _, each in call.operands) == 2:
            pairing.forms |= {"positives", "negatives"}
        pairing.forms.add("negatives" if is_flipped else "positives")
        if not is_flipped and (facts.form in ("same", "scaled") or (facts.form, facts.constant) == ("is", 1)):
            pairing.forms.add("same")
        if is_flipped and facts.form == "same" and facts.scale == "log-probability":
            pairing.forms.add("inverted")  # this is the probability of class 0
        is_confusion = call.name == "add" and {facts.form, label.form} == {"same", "scaled"}
        shows_target = is_confusion or {"positives", "negatives"} <= pairing.forms
        pairing.is_weak = not shows_target and (pairing.is_weak or len(self.found) > count)
        return pairing

    def of_pick(self, call: Call) -> Pairing | None:
        """The pairing that ``probabilities.gather(1, y[:, None])`` or ``probabilities[rows, y]`` makes."""
        (tensor, facts), (target, label) = call.operands[0], call.operands[-1]
        source, index = facts.source, call.args[-1]
        if call.name in ("gather", "take_along_dim"):
            dim = call.argument(1 if call.name == "gather" else 2, "dim") % tensor.ndim
        elif isinstance(index, tuple) and len(index) == tensor.ndim == 2 and index[1] is target:
            dim = 1
        else:
            return None
        if not label.origins or target.dtype == torch.bool:
            return None
        self.mixings.add((facts.layers, label.origins))
        if source is None or source.is_decided or not source.classes == tensor.shape[dim] > 1:
            return None
        if source.class_dim is None or target.numel() * source.classes != tensor.numel():
            return None
        scores = Scores(self._memory.hold(tensor), facts, dim)
        if facts.form != "same":
            if facts.trail is not source.trail:
                return None
            scores = Scores(source.held, source.facts, source.class_dim)
        terms = Trail(call.outputs[0])
        pairing = self._add("by hand", "a loss written by hand", scores, target, label, terms=terms, forms={"same"})
        if call.name == "getitem":
            rows = torch.as_tensor(index[0], device=target.device)
            in_order = rows == torch.arange(len(tensor), device=target.device)
            pairing.faults["it picks its rows out of order"] = ~in_order.all()
        return pairing
