"""Recognises where a step makes predictions of scores, and where it combines scores or predictions with a target."""

import math
import os
import sys
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from lightning_selective.monitor.tracing.operations import INEQUALITIES, SORTS, Call
from lightning_selective.monitor.tracing.propagation import broadcast
from lightning_selective.monitor.tracing.values import Comparison, Layer, Lineage, Scores, Snapshot, Value, union

_TORCHMETRICS = torchmetrics.__path__[0] + os.sep
_TORCH_AND_OURS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)))
_KINDS: Any = {"a comparison": "metric", "a loss written by hand": "by hand"}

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


def terms_of(comparison: Comparison) -> Value:
    """Return the value of a comparison's result, such as each row's loss."""
    columns = comparison.scores.value.columns | comparison.target.columns
    layers = comparison.layers or frozenset([Layer()])
    return Value(comparison.terms, columns, layers=layers, comparisons=frozenset([comparison]))


class Comparisons:
    """All the decisions and comparisons of one step, and what became of the comparisons' terms."""

    _latest_softmax: Scores | None = None

    def __init__(self) -> None:
        self.found: list[Comparison] = []
        self.decisions: list[Scores] = []
        self.mixings: set[Any] = set()
        """Pairs of the layers and the batch's tensors that were combined in any other way."""
        self.group_columns: set[int] = set()
        """The batch's tensors that hold groups. Each comparison shares this set, so add to it in place."""
        self.unused: dict[Lineage, Value] = {}
        """The terms that nothing has been made of yet."""
        self._summed: dict[Comparison, Any] = {}
        self._known: dict[Any, Comparison] = {}

    # Predictions

    def normalise(self, call: Call) -> Value:
        """Return the value of a softmax or a sigmoid, or of its logarithm. Two of the same scores share a source."""
        value, dim, spread = call.first, None, 1
        if "softmax" in call.name:
            dim = (1 if call.dim is None else call.dim) % len(value.shape)
            spread = value.shape[dim]
        source = self._latest_softmax
        if value.scale == "log-probability" and value.source and not value.is_decided:
            source = value.source
        elif source and not source.value.is_same(value):
            source = None
        if not source or source.class_dim != dim or source.value.shape != value.shape:
            source = self._latest_softmax = Scores(value, dim, value.lineage, spread)
        scale: Any = "log-probability" if "log" in call.name else "probability"
        return value._replace(scale=scale, source=source, form="same", identity=object())

    def decide(self, call: Call) -> Value | None:
        """Return the value of an argmax or a threshold, if the call's output is one."""
        name, value, output, tensor = call.name, call.first, call.output, call.first.tensor
        if not value.layers or call.terms or value.is_decided or not tensor.is_floating_point() or not value.size:
            return None
        is_index = output.dtype == torch.long
        is_descending = call.argument(3, "largest", True) if name == "topk" else call.argument(2, "descending")
        scores = Scores(
            value, None, Lineage(output), is_decided=True, is_reversed=name in ("argmin", "min", "lt", "le")
        )
        decided = Value(scores.lineage, value.columns, layers=value.layers)

        if is_index and name in ("argmax", "argmin", "max", "min"):
            if call.dim is None and value.size not in tensor.shape:
                return None
            scores.class_dim = tensor.shape.index(value.size) if call.dim is None else call.dim % tensor.ndim
        elif is_index and name in SORTS and is_descending and tensor.ndim:
            scores.class_dim, scores.spread = call.dim % tensor.ndim, output.shape[call.dim]
        elif name in INEQUALITIES and call.number is not None:
            threshold = scores.threshold = call.number
            if _caller().f_code.co_filename.startswith(_TORCHMETRICS):
                if name != "gt":  # Its threshold is on the probability, and its other tests check the input.
                    return None
            elif value.scale == "logit" or (value.scale is None and not 0 < threshold < 1):
                scores.threshold = 0.5 + math.tanh(threshold / 2) / 2  # This sigmoid cannot overflow.
                scores.value = value._replace(scale="logit")
            elif value.scale is None:
                scores.value = value._replace(scale="probability")
            if not 0 < scores.threshold < 1:  # It is no probability, as in `100 * p > 30`.
                return None
        elif name in ("gt", "ge") and not call.last.lineage and not value.adjusted:
            return decided._replace(form="cut")
        elif name == "round" and value.scale == "probability":
            scores.threshold = 0.5
        else:
            return None
        self.decisions.append(scores)
        return decided._replace(source=scores)

    # Comparisons

    def _add(self, scores: Scores, target: Value, name: str = "", **fields: Any) -> Comparison:
        """Record a comparison. Unless it has a name, its scores tell its kind."""
        name = name or ("a comparison" if scores.is_decided else "a loss written by hand")
        found = Comparison(_KINDS.get(name, "loss"), _located(name), scores, target, self.group_columns, **fields)
        self.found.append(found)
        return found

    def note_mixing(self, call: Call) -> None:
        """Record that the call combines scores with a label, in a way that is no comparison."""
        for label in call.labels:
            for scores in call.learned:
                if not scores.comparisons and label.form != "validity":
                    self.mixings.add((scores.layers, label.origins))

    def of_loss(self, name: str, value: Value, target: Value, weight: Value | None, has_labels: bool) -> Comparison:
        """Record a call of one of torch's losses. ``has_labels`` says that the user named several labels."""
        is_binary, takes_probabilities = name.startswith("binary"), name == "binary_cross_entropy"
        wanted: Any = "probability" if takes_probabilities else "logit"
        if value.scale is None and name != "nll_loss":  # That one takes any numbers, so their values must show it.
            value = value._replace(scale=wanted)
        scores, source = Scores(value), value.source
        loss = self._add(scores, target, name, keeps_probabilities=takes_probabilities)
        if not is_binary or (target.is_one_hot and len(value.shape) > 1 and not has_labels):
            scores.class_dim = min(1, len(value.shape) - 1)
            if target.shape == value.shape:
                loss.is_one_hot, scores.spread = True, scores.classes

        if target.layers:
            loss.flaw = "it has soft targets that do not come from the batch"
        elif is_binary and value.scale != wanted:
            loss.flaw = f"it takes a {wanted}, and is given a {value.scale}"
        elif name == "nll_loss" and source and value.form == "other":  # as in a focal loss
            if value.lineage is not source.lineage or source.class_dim != scores.class_dim:
                loss.flaw = "it is not on log-probabilities"
            loss.scores = Scores(source.value, source.class_dim)

        # A weight of 0 leaves a row out, unless it comes from the scores or from the batch's own class shares.
        if weight and weight.layers and weight.masks:
            loss.kept = weight.is_unmasked().expand(target.shape)
        elif weight and not (weight.layers or weight.is_tally or loss.is_one_hot):
            is_kept = weight.tensor != 0
            loss.kept = is_kept.expand(target.shape) if is_binary else is_kept[target.tensor.clamp(0, weight.size - 1)]
        return loss

    def of_given(self, name: str, value: Value, target: Value, kind: str) -> Comparison:
        """Pair the scores and the target that the user names. ``kind`` is "logits", "probabilities" or "scores"."""
        is_probability, shape = kind == "probabilities", value.shape
        if is_probability or (kind == "logits" and value.scale != "probability"):
            value = value._replace(scale="probability" if is_probability else "logit")
        scores = Scores(value)
        if value.size != target.size and shape:
            scores.class_dim = len(shape) - 1 if shape[:-1] == target.shape or len(shape) <= 2 else 1
        thresholds = {each.scores.threshold for each in self.found if each.layers & value.layers} - {None}
        if len(thresholds) == 1 and scores.classes == 2:
            scores.threshold = thresholds.pop()
        return Comparison("loss", name, scores, target, self.group_columns, keeps_probabilities=is_probability)

    def of_metric(self, metric: Any, preds: Value, target: Value) -> None:
        """Record the comparison that a classification metric makes."""
        if getattr(metric, "input_format", "index") != "index":
            return
        if preds.is_decided or not preds.tensor.is_floating_point():
            found = self.of_classes(preds, target, target.tensor)
        else:
            scores = Scores(preds, 1, is_decided=True)
            if preds.size == target.size:
                threshold = getattr(metric, "threshold", None) or getattr(metric, "decision_threshold", None)
                scores = Scores(preds, threshold=threshold, is_decided=threshold is not None)
            found = self._add(scores, target, forms={"same"})
        found.name, found.ignore_index = _located(type(metric).__name__), getattr(metric, "ignore_index", None)

    def of_classes(self, predicted: Value, target: Value, result: Tensor) -> Comparison:
        """Record that predicted classes are compared with a target, element by element."""
        if predicted.is_decided and predicted.form == target.form == "is" and target.base:
            return self._by_class(predicted, target, result)
        source = predicted.source
        # A mask that overwrites predictions, and has no part in the target, is a rule that changes them.
        is_overruled = not union(predicted.masks, "columns") <= target.columns | union(target.masks, "columns")
        is_overruled &= bool(source) and predicted.size == source.lineage.size
        if not predicted.is_decided or predicted.form != "same" or is_overruled:
            found = self._add(Scores(predicted), target, "a comparison", flaw=CHANGED, terms=_terms(target, result))
            # A threshold may only have been respelled, as in `where(p > 0.3, 1, 0)`. The values must then agree.
            if not source or source.threshold is None or source.is_reversed or is_overruled:
                return found
        found = self._once(predicted, target, result, "same")
        if predicted.size != result.numel() or (target.size != result.numel() and source.spread == 1):
            found.flaw = "one prediction is compared with several targets"
        return found

    def _once(self, value: Value, target: Value, result: Tensor, form: str, by_class: bool = False) -> Comparison:
        """Return the one comparison of these scores and this target, however often they meet, and add a form to it.

        ``by_class`` says that the step takes one class at a time, so that its scores are other ones each time.
        """
        source, test = value.source, target.form == "test" and id(target.tensor)
        key = source, by_class or value.lineage, target.lineage, target.identity, test
        if key not in self._known:
            if target.size != result.numel():
                expanded = Snapshot(target.tensor.clone().expand(result.shape))
                target = target._replace(lineage=broadcast([target], result), snapshot=expanded)
            lineage = None if value.lineage is source.lineage else value.lineage
            self._known[key] = self._add(
                source, target, lineage=lineage, terms=_terms(target, result), drops_invalid=by_class
            )
        self._known[key].forms.add(form)
        return self._known[key]

    def _by_class(self, value: Value, target: Value, result: Tensor) -> Comparison:
        """Record that ``target == label`` meets the prediction or probability of a class. All classes make one."""
        is_crossed = value.source.class_dim is None and value.constant != target.constant
        return self._once(value, target.base, result, "crossed" if is_crossed else "same", by_class=True)

    def of_elements(self, call: Call) -> Comparison | None:
        """Record the comparison that an elementwise call makes, if it makes one."""
        if len(call.labels) != 1:
            return None
        result, target, value, source = call.output, call.labels[0], call.learned[0], call.learned[0].source
        if call.name in ("eq", "ne"):
            return self.of_classes(value, target, result)
        if not source or call.terms or target.is_tally or target.form == "validity":
            return None
        if not target.size == value.size == result.numel():
            return None

        is_softmax = source.class_dim is not None and not source.is_decided
        has_all_classes = is_softmax and source.classes in value.shape[1:]
        if target.form == "is" and target.base and (value.form == "is" or (is_softmax and not has_all_classes)):
            return self._by_class(value, target, result)

        # A target that was scaled or turned around is read as it was before.
        form = target.form
        is_flipped = form == "flipped" or (form, target.constant) == ("is", 0)
        if is_flipped or form == "scaled":
            if not target.base:
                return None
            target = target.base

        if has_all_classes:  # The reading checks by value that the target is one-hot.
            if form == "flipped" or (source.classes == 2 and target.may_be_reversed):
                return None  # With two classes, the complement of a one-hot target is one-hot too.
            found = self._once(value, target, result, "same")
            found.is_one_hot = True
            return found

        forms = {value.form, form}
        is_confusion = call.name == "add" and forms == {"same", "scaled"}  # as in K * target + prediction
        if source.classes != 2:
            is_metric = source.is_decided and (is_confusion or (call.name == "sub" and forms == {"same"}))
            return self._once(value, target, result, "same") if is_metric else None

        if source.is_reversed and not is_confusion:  # `(scores <= 0) & (y == 1)` counts misses, and predicts nothing.
            return None

        # There are two classes, as in `p * y`, `(1 - y) * log(1 - p)` or `where(y == 1, p, 1 - p)`.
        count = len(self.found)
        found = self._once(value, target, result, "negatives" if is_flipped else "positives")
        if call.name == "where" and sum(operand.source is source for operand in call.learned) == 2:
            found.forms |= {"positives", "negatives"}
        if not is_flipped and (value.form in ("same", "scaled") or value.constant == 1):
            found.forms.add("same")
        if is_flipped and value.form == "same" and value.scale == "log-probability":
            found.forms.add("inverted")  # This is the probability of class 0.
        shows_target = is_confusion or {"positives", "negatives"} <= found.forms
        found.is_weak = not shows_target and (found.is_weak or len(self.found) > count)
        return found

    def of_pick(self, call: Call) -> Comparison | None:
        """Record the comparison that ``probabilities.gather(1, y[:, None])`` or ``probabilities[rows, y]`` makes."""
        value, target, index = call.first, call.last, call.args[-1]
        source, shape = value.source, value.shape
        if not value.layers or not target.origins or target.tensor.dtype == torch.bool:
            return None
        if call.name in ("gather", "take_along_dim"):
            dim = call.dim % len(shape)
        elif isinstance(index, tuple) and len(index) == len(shape) == 2 and index[1] is target.tensor:
            dim = 1
        else:
            return None

        self.mixings.add((value.layers, target.origins))
        if not source or source.is_decided or source.class_dim is None:
            return None
        if not source.classes == shape[dim] > 1 or target.size * source.classes != value.size:
            return None
        if value.form != "same" and value.lineage is not source.lineage:
            return None
        scores = Scores(value, dim) if value.form == "same" else Scores(source.value, source.class_dim)
        found = self._add(scores, target, terms=Lineage(call.output), forms={"same"})
        if call.name == "getitem":
            rows = torch.as_tensor(index[0], device=target.tensor.device)
            found.faults["it picks its rows out of order"] = (rows != torch.arange(shape[0], device=rows.device)).any()
        return found

    # Their terms

    def sum_up(self, operands: list[Value], total: Value) -> Value:
        """Record that these terms end in ``total``, and return it with them among its sums."""
        sums = set()
        for terms in operands:
            for comparison in terms.comparisons:
                self._summed.setdefault(comparison, {})[terms.masked_lineage] = terms.masks
                sums.add((comparison, terms.masked_lineage))
        return total._replace(sums=total.sums | sums)

    def ends_of(self, comparison: Comparison) -> dict[Lineage | None, tuple[Value, ...]]:
        """Return the masks of each way in which the terms were summed, or else were left, by its masked lineage."""
        unused = {
            terms.masked_lineage: terms.masks for terms in self.unused.values() if comparison in terms.comparisons
        }
        return self._summed.get(comparison, unused)


def _terms(target: Value, result: Tensor) -> Lineage:
    """Return the lineage of a comparison's terms. It leads to the target, so that returned answers find their rows."""
    terms = Lineage(result, [broadcast([target], result)] if target.lineage else [])
    terms.drops = False  # Only what is masked after the comparison is of interest.
    return terms
