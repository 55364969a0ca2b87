"""A model that abstains."""

import contextlib
import inspect
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.certify.calibration import Claim
from lightning_selective.certify.rule import Rule, name_of
from lightning_selective.errors import warn
from lightning_selective.files import FilePath
from lightning_selective.functional import inputs, options
from lightning_selective.functional.confidence import not_probabilities
from lightning_selective.functional.options import InputType
from lightning_selective.repair import fingerprints
from lightning_selective.repair.head import BalancedHead, Head, heads_of, joined, rule_of, split_state, without_rows
from lightning_selective.ship import onnx_file, parity, rule_file, running

STATE_VERSION = 4
_SAVED = ("_rules", "_claims", "_claimed_for", "_layers", "labels", "input_type")
_ENOUGH_SCORES = 16  # this many in a row that would all do as probabilities are no logits
_NOT_SHOWN = "Not verified: nothing shows that this model gives the scores that were certified. If it does: "
_ROUNDED = "Not verified: this model rounds otherwise than the certified one, which may move rows near the threshold."


class _Forward(partial):  # type: ignore[type-arg]
    """`SelectiveModel.forward` under the signature of the model's own, from which exporters name the inputs."""

    @property
    def __code__(self) -> Any:  # torch.export reads it in torch 2.6
        return self.func.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        with contextlib.suppress(AttributeError, ValueError):  # a function, or TorchScript
            return inspect.signature(self.args[0].model.forward).replace(return_annotation=tuple)
        return inspect.signature(partial(self.func, *self.args))


class SelectiveModel(nn.Module):
    """Wraps a model to return ``(prediction, abstain)``, abstaining where the confidence is below ``threshold``.

    It needs no groups, and takes the same arguments as the model, which it always runs in evaluation mode. Rows whose
    output is NaN are abstained on. Given a certificate from the callback, it runs the model on one certified batch,
    and raises if it gets other scores.

    The rule and the head are part of the ``state_dict``, which holds only tensors, and casts such as ``.half()`` leave
    them exact. To load one, wrap a fresh model with any threshold and call ``load_state_dict``.

    Args:
        model: Returns ``[N, K]``, ``[N, 1]`` or ``[N]`` scores, or an object with such ``.logits``.
        threshold: A `Certificate` or a `Triage`, which brings its whole rule, or a number on the softmax response.
            With several labels, a dict of those for any of the labels gives ``[N, L]``, in the dict's order.
        input_type: What the model returns. By default it is what was certified, and other scores are refused.
        head: With a number as the threshold, it gives the confidence. A repair's certificate brings its own.

    Attributes:
        labels: The keys of that dict, or None.

    Examples:
        >>> SelectiveModel(nn.Identity(), 1.0)(torch.tensor([[0.0, 4.0], [1.0, 0.0]]))
        (tensor([1, 0]), tensor([False,  True]))
    """

    _shown_type: InputType | None = None
    """What the model is known to return. Until that is ``input_type``, every call checks it."""
    _doubtful_scores = 0
    """How many scores those calls gave that could be of either type."""

    def __init__(
        self,
        model: nn.Module,
        threshold: float | Claim | Mapping[str, Claim],
        *,
        input_type: InputType | None = None,
        head: Head | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", False)  # exporters restore this mode
        self.labels = None
        given: Mapping[Any, Any] = {None: threshold}
        if isinstance(threshold, Mapping):
            self.labels = tuple(map(str, threshold))
            given = threshold
        if not given:
            raise ValueError("`threshold` is an empty dict. Give a rule for at least one label.")
        for each in given.values():  # a repair's certificate brings its head
            head = head or getattr(getattr(each, "rule", None), "module", None)
        self._rules = [replace(_rule_of(each, label, head), module=None) for label, each in given.items()]

        self._shown_type = input_type and options.check_input_type(input_type)
        self._layers: list[str] = []
        if head and any(rule.head is not None for rule in self._rules):
            self._layers = running.find_layers(model, head)
            self.head = without_rows(head).to(self._weight().device)
            input_type = self._heads[0].input_type
            if self._shown_type not in (None, input_type):
                raise ValueError(f"The head was fitted on the model's {input_type}. Leave `input_type` out.")
        self.input_type = input_type or self.rule.input_type
        self._claims = [self._verify(at, each) for at, each in enumerate(given.values())]
        self._claimed_for = self._checksum()
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    @property
    def rule(self) -> Rule:
        """The decision rule. With several labels, this and ``threshold`` are the first one's."""
        return self._rules[0]

    @property
    def threshold(self) -> float:
        """The least confidence that is answered. Assigning one replaces the certified rule, and ends its claim."""
        return self.rule.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        threshold = options.check_float("threshold", value, "[-inf, inf]")
        self._rules = [replace(self.rule, threshold=threshold, cuts=None), *self._rules[1:]]
        self._claims = ["", *self._claims[1:]]

    @property
    def claim(self) -> str:
        """What is known to hold, in words. It is empty once the input type or any weight changes."""
        if self._claimed_for not in (None, self._checksum()):
            return ""
        pairs = zip(self.labels or [""], self._claims, strict=True)
        return "\n".join(f"{label}: {claim}" if label else claim for label, claim in pairs if claim)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The predicted classes ``[N]``, and whether to abstain on each. With several labels, ``[N, L]``."""
        return self.with_confidence(*args, **kwargs)[:2]

    def with_confidence(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The same, and the confidence: the softmax response, or the head's second opinion."""
        run = self._run if self._shown_type == self.input_type else self._run_and_check_type
        preds, features = run(args, kwargs)
        decided = []
        for rule in self._rules:
            rule.check_precision(preds, self.input_type)
            decided.append(self._decide(rule, self.input_type, preds, features))
        if self.labels is None:
            return decided[0]
        return tuple(torch.stack(columns, 1) for columns in zip(*decided, strict=True))

    def to_onnx(self, path: FilePath, *example: Tensor, confidence: bool = False, **keywords: Tensor) -> None:
        """Export it with the outputs ``prediction`` and ``abstain``, and with `claim` in the file's metadata.

        Args:
            path: Of the file, or a URL. Writing it needs the packages ``onnx`` and ``onnxscript``.
            *example: The model's inputs, with two rows or more. The file takes any number of rows, and holds none.
                With ``[N, T]`` token ids it takes any length too, if ``onnxruntime`` confirms that. If not, it warns.
            confidence: Add the output ``confidence``.
            **keywords: The inputs that the model takes by name. All inputs keep the names that ``forward`` gives them.
        """
        program = onnx_file.export(self, (example, keywords))
        if not confidence:
            program.model.graph.outputs.pop()
        program.model.metadata_props.update(claim=self.claim, labels=json.dumps(self.labels))
        onnx_file.save(program, path)

    # Running the model

    @property
    def _heads(self) -> list[BalancedHead]:
        """Each label's head. It is empty if no rule uses one."""
        return heads_of(self.head) if "head" in self._modules else []

    def _weight(self) -> Tensor:
        """A tensor with the model's device and type."""
        return next(self.parameters(), torch.empty(0))

    def _run(self, args: Any, kwargs: Any) -> running.Outputs:
        """Return the model's scores, and the features if a head needs them."""

        def scores() -> Tensor:
            outputs = self.model(*args, **kwargs)
            preds = getattr(outputs, "logits", outputs)
            inputs.check_preds(preds)
            return preds

        is_ready = torch.compiler.is_dynamo_compiling() and not running.in_training_mode(self.model)
        with contextlib.nullcontext() if is_ready else running.evaluation_mode(self.model):
            if not self._heads:
                return scores(), None
            return running.run_with_features(self.model, self._layers, self._heads[0].weight.shape[1], scores)

    def _decide(self, rule: Rule, input_type: InputType, preds: Tensor, features: Tensor | None) -> parity.Decided:
        """Apply one label's rule to scores of this type."""
        if rule.column is not None and preds.ndim != 2:
            raise ValueError("The model must return a column for each label, but it returns one score a row.")
        head = None if rule.head is None else self._heads[rule.column or 0]
        return replace(rule, input_type=input_type).apply(preds, features, head)

    # Checking that it is what was certified

    @torch.no_grad()
    def _verify(self, at: int, certificate: Any) -> str:
        """Run the model on the certified batch, raise if it gives other scores, and return what may be claimed."""
        if not isinstance(certificate, Claim):
            return ""
        example = certificate.example  # type: ignore[attr-defined]
        rule = self._rules[at]
        if example is None:
            return _NOT_SHOWN + certificate.message
        certified = self._decide(rule, rule.input_type, example.preds, example.features)
        # `forward` may add a sigmoid or a softmax to what was certified, or leave one out.
        types: Any = [self.input_type] if self._shown_type or self._heads else ["logits", "probabilities"]
        trials = []
        for preds, features in example.outputs(self._run, self._weight()):
            for input_type in types:
                distance = math.inf
                with contextlib.suppress(ValueError, IndexError):  # scores of another shape
                    shipped = self._decide(rule, input_type, preds, features)
                    distance = parity.distance(certified, shipped, rule, input_type)
                trials.append((distance, input_type))
            distance, closest_type = min(trials)
            if distance <= parity.SAME:
                break
        if not trials:
            return _NOT_SHOWN + certificate.message

        self.input_type = self._shown_type = closest_type
        self._rules[at] = replace(rule, precision=name_of(example.preds.dtype))
        if distance <= parity.SAME:
            return certificate.message
        is_half = 2 in (preds.element_size(), example.preds.element_size())
        may_round = is_half or not (preds.is_cpu and example.ran_on_cpu)
        if not may_round or distance > parity.ROUNDED:
            raise ValueError(
                "The model gives other scores on a certified batch than those that were certified, so the certificate "
                "does not hold for it. Load the tested weights, and make `forward` return what the step's loss reads, "
                "with any temperature."
            )
        warn(f"{_ROUNDED} Certify in the precision and on the device that you will use.")
        return f"{_ROUNDED} For that one: {certificate.message}"

    def _run_and_check_type(self, args: Any, kwargs: Any) -> running.Outputs:
        """`_run`, which raises if the scores' values, or the operations that made them, show the other type."""
        ending = running.LastOperations()
        shown = None
        if torch.compiler.is_compiling():  # there are no values to look at
            with ending:
                preds, features = self._run(args, kwargs)
        else:
            preds, features = self._run(args, kwargs)
            scores = preds if self.rule.column is None else preds.flatten()
            has_nan = scores[:, None].flatten(1).isnan().any(1)
            scores = scores[~has_nan]
            if not_probabilities(scores).any():
                shown = "logits"
            elif self._doubtful_scores + scores.numel() >= _ENOUGH_SCORES:
                shown = "probabilities"
            else:
                self._doubtful_scores += int(scores.numel())
                with torch.no_grad(), ending:  # a second pass, as any mode turns off a Transformer's fast path
                    self._run(args, kwargs)
            if shown == self.input_type:
                self._shown_type = self.input_type
        if ending.has_activation:
            shown = "probabilities"
        if shown not in (None, self.input_type):
            raise ValueError(
                f'The rule is for {self.input_type}, but the model seems to return {shown}. Pass input_type="{shown}" '
                f'to SelectiveModel, or input_type="{self.input_type}" if that is what they are.'
            )
        return preds, features

    def _checksum(self) -> str:
        """A checksum of all that a claim rests on, besides the rule: the input type, the model and the head."""
        state = nn.ModuleList(self.children()).state_dict().values()
        weights = [each for each in state if torch.is_tensor(each) and each.is_floating_point() and not each.is_meta]
        sums = [int(fingerprints.checksum(each)) for each in weights]
        return f"{self.input_type} {sums}"

    # Saving and exporting

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"forward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.pickled_selective_model(state))
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica).pop("forward", None)
        return replica

    def __prepare_scriptable__(self) -> nn.Module:
        if self._heads or self.labels:
            raise ValueError("Only a SelectiveModel of one input and rule, and no head, can be scripted. Trace it.")
        scriptable = running.Scriptable(self.model, replace(self.rule, input_type=self.input_type))
        if self.input_type == "logits" and self._shown_type != "logits":
            ending = str(torch.jit.script(scriptable.model).inlined_graph).rpartition("aten::linear")[2]
            if "aten::sigmoid" in ending or "aten::softmax" in ending:
                raise ValueError("The model may return probabilities. Call it on a batch first, or pass `input_type`.")
        self.rule.check_precision(self._weight().flatten(), self.input_type)
        return scriptable

    def get_extra_state(self) -> Tensor:
        """JSON as a tensor, so that safetensors and `torch.export` can store it."""
        saved = {name: getattr(self, name) for name in _SAVED} | {"num_heads": len(self._heads)}
        text = json.dumps(saved, default=rule_file.to_plain)
        return torch.tensor([STATE_VERSION, *text.encode()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        version, values = split_state(state, STATE_VERSION, "SelectiveModel")
        if version == STATE_VERSION:
            saved = json.loads(bytes(map(int, values)), object_hook=rule_file.from_plain)
        else:
            saved = migrations.selective_model_state(version, values)
        vars(self).update({name: saved[name] for name in _SAVED})
        self._modules.pop("head", None)
        if any(rule.head is not None for rule in self._rules):  # its weights are loaded next
            heads = [BalancedHead() for _ in range(saved["num_heads"] or 1)]
            self.head = joined(heads, self.rule.column is not None).to(self._weight().device)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


def _rule_of(given: Any, label: str | None, heads: Head | None) -> Rule:
    """Return the rule of a certificate or a number. ``label`` is its key, if it came in a dict."""
    rule = getattr(given, "rule", Rule(classes=0))
    if rule is None:
        raise ValueError("This certificate has no `rule`. Use one from `certify`, or give a number as `threshold`.")
    if label is not None and (rule.column is None or given.label not in (None, label)):
        raise ValueError(f"The rule under {label!r} must come from a report with `labels`, and from label={label!r}.")
    if heads and isinstance(heads, BalancedHead) != (rule.column is None):
        raise ValueError("With several labels, pass their certificates as `threshold`, and `callback.head` as `head`.")
    if not isinstance(given, Claim):
        rule = rule_of(heads, refit=False) if heads else rule
        return replace(rule, threshold=options.check_float("threshold", given, "[-inf, inf]"))

    if not given.certified:
        raise ValueError(f"`threshold` is a certificate that failed. {given.message}")
    if rule.confidence == "own":
        raise ValueError(
            "`threshold` was certified for your own confidence, which SelectiveModel cannot compute. Abstain with "
            "`confidence < certificate.threshold` instead. For a BalancedHead, use `head.certify`."
        )
    head = heads_of(heads)[rule.column or 0] if heads else None
    if rule.head is not None and not (head and head.checksum() == rule.head):
        raise ValueError("`threshold` was certified with a BalancedHead. Pass that same head as `head`.")
    if rule.head is None and label is None and head and head.helps:
        raise ValueError("`threshold` was certified without this head. Use `report.second_opinion.certify(...)`.")
    return rule
