"""Recognises where a step makes predictions of scores, and where scores or predictions meet a target."""

import math
import os
import sys
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Memory, Pairing, Scores
from lightning_selective.monitor.tracing.operations import SORTS, Call
from lightning_selective.monitor.tracing.trails import Trail, broadcast, is_unmasked

_TORCHMETRICS = torchmetrics.__path__[0] + os.sep
_TORCH_AND_OURS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)))
CHANGED = "what it compares with the target is not the plain argmax or threshold of any scores"


def _caller(*skipped: str) -> Any:
    """Find the nearest frame outside torch, this package and the ``skipped`` folders."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH_AND_OURS + skipped):
        frame = frame.f_back
    return frame


def _located(name: str) -> str:
    """Add the user's file and line to a name."""
    frame = _caller(_TORCHMETRICS)
    return f"{name} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Pairings:
    """All the decisions and pairings of one step."""

    def __init__(self, memory: Memory, group_columns: set[int]) -> None:
        self._hold, self._facts_of, self._group_columns = memory.hold, memory.facts_of, group_columns
        self.found: list[Pairing] = []
        self.decisions: list[Scores] = []
        self.mixings: set[Any] = set()
        """Pairs of the layers and the batch's tensors that met in any other way."""
        self._known: dict[Any, Pairing] = {}
        self._latest_softmax: dict[Any, Scores] = {}

    # Predictions

    def normalise(self, call: Call) -> Facts:
        """Return the facts of a softmax or a sigmoid, or of its logarithm. Two of the same scores share a source."""
        (tensor, facts), dim = call.operands[0], None
        if "softmax" in call.name:
            dim = 1 if call.dim() is None else call.dim()
            dim %= tensor.ndim
        source = facts.source
        if not source or source.is_decided or source.class_dim != dim or facts.scale != "log-probability":
            source = self._latest_softmax.get((id(facts), dim))
        if not source or source.held.tensor.shape != tensor.shape:
            spread = 1 if dim is None else tensor.shape[dim]
            source = Scores(self._hold(tensor), facts, dim, trail=facts.trail, spread=spread)
            self._latest_softmax = {(id(facts), dim): source}
        return facts._replace(
            scale="log-probability" if "log" in call.name else "probability", source=source, form="same"
        )

    def decide(self, call: Call) -> Facts | None:
        """Return the facts of an argmax or a threshold, if the call is one."""
        name, (tensor, facts), output = call.name, call.operands[0], call.outputs[-1]
        size, number, dim = tensor.numel(), call.number(), call.dim()
        if not facts.layers or facts.pairings or facts.is_decided or not tensor.is_floating_point() or not size:
            return None
        scores = Scores(self._hold(tensor), facts, is_decided=True, trail=Trail(output))
        scores.is_reversed = name in ("argmin", "min", "lt", "le")
        if name in ("argmax", "argmin") or (name in ("max", "min") and len(call.outputs) == 2):
            if dim is None and size not in tensor.shape:
                return None
            scores.class_dim = tensor.shape.index(size) if dim is None else dim % tensor.ndim
        elif name in SORTS and tensor.ndim:
            is_descending = call.argument(3, "largest", True) if name == "topk" else call.argument(2, "descending")
            if not is_descending:
                return None
            scores.class_dim, scores.spread = dim % tensor.ndim, output.shape[dim]
        elif name in ("gt", "ge", "lt", "le") and number is not None:
            scores.threshold = number
            if _caller().f_code.co_filename.startswith(_TORCHMETRICS):
                if name != "gt":  # its threshold is on the probability, and its other tests check the input
                    return None
            elif facts.scale == "logit" or (facts.scale is None and not 0 < number < 1):
                scores.threshold = 0.5 + math.tanh(number / 2) / 2  # the sigmoid, which cannot overflow
                scores.facts = facts._replace(scale="logit")
            elif facts.scale is None:
                scores.facts = facts._replace(scale="probability")
        elif name in ("gt", "ge") and call.parts[-1] is UNKNOWN and not facts.adjusted:
            return Facts(scores.trail, facts.columns, layers=facts.layers, form="cut")
        elif name == "round" and facts.scale == "probability":
            scores.threshold = 0.5
        else:
            return None
        self.decisions.append(scores)
        return Facts(scores.trail, facts.columns, layers=facts.layers, source=scores)

    # Pairings

    def _add(self, scores: Scores, target: Tensor, label: Facts, loss: str = "", **fields: Any) -> Pairing:
        """Record a pairing. Unless it is one of torch's losses, its scores tell its kind."""
        kind: Any
        if loss:
            kind, name = "loss", loss
        elif scores.is_decided or fields.get("flaw") == CHANGED:
            kind, name = "comparison", "a comparison"
        else:
            kind, name = "by hand", "a loss written by hand"
        pairing = Pairing(kind, _located(name), scores, self._hold(target), label, self._group_columns, **fields)
        self.found.append(pairing)
        return pairing

    def of_loss(self, name: str, arguments: dict[str, Any], has_labels: bool) -> Pairing:
        """Record a call of one of torch's losses. ``has_labels`` says that the user named several labels."""
        tensor, target, weight = arguments["input"], arguments["target"], arguments.get("weight")
        facts, label, is_binary = self._facts_of(tensor), self._facts_of(target), name.startswith("binary")
        wanted: Any = "probability" if name == "binary_cross_entropy" else "logit"
        if facts.scale is None and name != "nll_loss":  # that one takes any numbers, so their values must show it
            facts = facts._replace(scale=wanted)
        scores, source = Scores(self._hold(tensor), facts), facts.source
        pairing = self._add(scores, target, label, name, ignore_index=arguments.get("ignore_index"))
        if not is_binary or (label.is_one_hot and tensor.ndim > 1 and not has_labels):
            scores.class_dim = min(1, tensor.ndim - 1)
            if target.shape == tensor.shape:
                pairing.is_one_hot, scores.spread = True, scores.classes
        if label.layers:
            pairing.flaw = "it has soft targets that do not come from the batch"
        elif is_binary and facts.scale != wanted:
            pairing.flaw = f"it takes a {wanted}, and is given a {facts.scale}"
        elif name == "nll_loss" and source and facts.form == "other":  # as in a focal loss
            if facts.trail is not source.trail or source.class_dim != scores.class_dim:
                pairing.flaw = "it is not on log-probabilities"
            pairing.scores = Scores(source.held, source.facts, source.class_dim)
        if weight is None:
            return pairing

        # A weight of 0 leaves a row out, unless it comes from the scores or from the batch's own class shares.
        weighting = self._facts_of(weight)
        if weighting.layers and weighting.selectors:
            pairing.kept = is_unmasked(weighting.trail).view(weight.shape).expand(target.shape)
        elif not (weighting.layers or weighting.is_tally or pairing.is_one_hot):
            by_target = weight.expand(target.shape) if is_binary else weight[target.clamp(0, len(weight) - 1)]
            pairing.kept = by_target != 0
        return pairing

    def of_given(self, name: str, tensor: Tensor, target: Tensor, kind: str) -> Pairing:
        """Pair the scores and the target that the user names. ``kind`` is "logits", "probabilities" or "scores"."""
        facts = self._facts_of(tensor)
        if kind == "probabilities" or (kind == "logits" and facts.scale != "probability"):
            facts = facts._replace(scale="probability" if kind == "probabilities" else "logit")
        scores = Scores(self._hold(tensor), facts)
        if tensor.numel() != target.numel() and tensor.ndim:
            scores.class_dim = tensor.ndim - 1 if tensor.shape[:-1] == target.shape or tensor.ndim <= 2 else 1
        thresholds = {each.scores.threshold for each in self.found if each.layers & facts.layers} - {None}
        if len(thresholds) == 1 and scores.classes == 2:
            scores.threshold = thresholds.pop()
        return Pairing("loss", name, scores, self._hold(target), self._facts_of(target), self._group_columns)

    def of_metric(self, metric: Any, preds: Tensor, target: Tensor) -> None:
        """Record the comparison that a classification metric makes."""
        facts, label = self._facts_of(preds), self._facts_of(target)
        if getattr(metric, "input_format", "index") != "index":
            return
        if facts.is_decided or not preds.is_floating_point():
            pairing = self._compare(preds, facts, target, label, target)
        else:
            scores = Scores(self._hold(preds), facts, is_decided=True)
            if preds.numel() != target.numel():
                scores.class_dim = 1
            else:
                scores.threshold = getattr(metric, "threshold", None) or getattr(metric, "decision_threshold", None)
                scores.is_decided = scores.threshold is not None
            pairing = self._add(scores, target, label, forms={"same"})
        pairing.name, pairing.ignore_index = _located(type(metric).__name__), getattr(metric, "ignore_index", None)

    def _compare(self, predicted: Tensor, facts: Facts, target: Tensor, label: Facts, result: Tensor) -> Pairing:
        """Record that predicted classes are compared with a target, element by element."""
        if facts.is_decided and facts.form == label.form == "is" and label.base:
            return self._by_class(facts, label.base.tensor, label, result)
        if not facts.is_decided or facts.form != "same":
            return self._add(Scores(self._hold(predicted), facts), target, label, flaw=CHANGED)
        pairing = self._meet(facts, target, label, result, "same")
        if predicted.numel() != result.numel() or (target.numel() != result.numel() and facts.source.spread == 1):
            pairing.flaw = "one prediction is compared with several targets"
        return pairing

    def _meet(self, facts: Facts, target: Tensor, label: Facts, result: Tensor, form: str) -> Pairing:
        """Return the one pairing of these scores and this target, however often they meet, and add a form to it."""
        key = facts.source, facts.trail, label.trail, label.values, id(target) if label.form == "test" else None
        if key not in self._known:
            if target.numel() != result.numel() and label.trail:
                label = label._replace(trail=broadcast([(target, label.trail)], result))
                target = target.clone().expand(result.shape)
            trail = None if facts.trail is facts.source.trail else facts.trail
            self._known[key] = self._add(facts.source, target, label, trail=trail, terms=Trail(result))
        self._known[key].forms.add(form)
        return self._known[key]

    def _by_class(self, facts: Facts, target: Tensor, label: Facts, result: Tensor) -> Pairing:
        """Record that ``y == c`` meets the prediction or probability of a class. All the classes make one pairing."""
        key = facts.source, label.trail, label.values
        form = "same" if facts.source.class_dim is not None or facts.constant == label.constant else "crossed"
        if key not in self._known:
            self._known[key] = self._meet(facts, target, label._replace(form="same", constant=None), result, form)
        pairing = self._known[key]
        pairing.forms.add(form)
        pairing.drops_invalid = True
        return pairing

    def of_elements(self, call: Call) -> Pairing | None:
        """Record the pairing that an elementwise call makes, if it makes one."""
        result, labels, learned = call.output, call.having("origins"), call.having("layers")
        if len(labels) != 1 or not learned:
            return None
        (target, label), (tensor, facts) = labels[0], learned[0]
        source = facts.source
        if call.name in ("eq", "ne"):
            return self._compare(tensor, facts, target, label, result)
        if not source or facts.pairings or label.is_tally or label.form == "validity":
            return None
        if not target.numel() == tensor.numel() == result.numel():
            return None
        is_softmax = source.class_dim is not None and not source.is_decided
        is_one_class = is_softmax and source.classes not in tensor.shape[1:]
        if label.form == "is" and label.base and (facts.form == "is" or is_one_class):
            return self._by_class(facts, label.base.tensor, label, result)

        is_flipped = label.form == "flipped" or (label.form, label.constant) == ("is", 0)
        is_altered = is_flipped or label.form == "scaled"
        if is_altered and label.base:
            target = label.base.tensor
        if is_softmax and not is_one_class:  # the reading checks by value that the target is one-hot
            if label.form == "flipped" or (is_flipped and not label.base):
                return None
            if source.classes == 2 and label.may_be_reversed and not (is_altered and label.base):
                return None  # with two classes, the complement of a one-hot target is one-hot too
            pairing = self._meet(facts, target, label, result, "same")
            pairing.is_one_hot = True
            return pairing
        if is_altered and not label.base:
            return None
        forms = {facts.form, label.form}
        is_confusion = call.name == "add" and forms == {"same", "scaled"}  # as in K * target + prediction
        if source.classes != 2:
            is_comparison = source.is_decided and (is_confusion or (call.name == "sub" and forms == {"same"}))
            return self._meet(facts, target, label, result, "same") if is_comparison else None

        # Two classes, as in `p * y`, `(1 - y) * log(1 - p)` or `where(y == 1, p, 1 - p)`
        count = len(self.found)
        pairing = self._meet(facts, target, label, result, "negatives" if is_flipped else "positives")
        if call.name == "where" and sum(part.source is source for part in call.parts) == 2:
            pairing.forms |= {"positives", "negatives"}
        if not is_flipped and (facts.form in ("same", "scaled") or (facts.form, facts.constant) == ("is", 1)):
            pairing.forms.add("same")
        if is_flipped and facts.form == "same" and facts.scale == "log-probability":
            pairing.forms.add("inverted")  # this is the probability of class 0
        shows_target = is_confusion or {"positives", "negatives"} <= pairing.forms
        pairing.is_weak = not shows_target and (pairing.is_weak or len(self.found) > count)
        return pairing

    def of_pick(self, call: Call) -> Pairing | None:
        """Record the pairing that ``probabilities.gather(1, y[:, None])`` or ``probabilities[rows, y]`` makes."""
        (tensor, facts), (target, label) = call.operands[0], call.operands[-1]
        source, index = facts.source, call.args[-1]
        if not facts.layers or not label.origins or target.dtype == torch.bool:
            return None
        if call.name in ("gather", "take_along_dim"):
            dim = call.dim() % tensor.ndim
        elif isinstance(index, tuple) and len(index) == tensor.ndim == 2 and index[1] is target:
            dim = 1
        else:
            return None
        self.mixings.add((facts.layers, label.origins))
        if not source or source.is_decided or source.class_dim is None:
            return None
        if not source.classes == tensor.shape[dim] > 1 or target.numel() * source.classes != tensor.numel():
            return None
        if facts.form == "same":
            scores = Scores(self._hold(tensor), facts, dim)
        elif facts.trail is source.trail:
            scores = Scores(source.held, source.facts, source.class_dim)
        else:
            return None
        pairing = self._add(scores, target, label, terms=Trail(call.output), forms={"same"})
        if call.name == "getitem":
            rows = torch.as_tensor(index[0], device=target.device)
            in_order = torch.arange(len(tensor), device=target.device)
            pairing.faults["it picks its rows out of order"] = (rows != in_order).any()
        return pairing
