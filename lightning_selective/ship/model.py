"""A model that abstains."""

import contextlib
import inspect
import itertools
import json
import math
import posixpath
import tempfile
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.certify.calibration import Claim
from lightning_selective.certify.rule import Rule, name_of
from lightning_selective.errors import warn
from lightning_selective.files import FilePath, url_of, write_file
from lightning_selective.functional import options
from lightning_selective.functional.confidence import look_like_probabilities
from lightning_selective.functional.inputs import check_preds
from lightning_selective.functional.options import InputType
from lightning_selective.repair import fingerprints
from lightning_selective.repair.head import BalancedHead, LabelHeads, heads_of, without_rows
from lightning_selective.ship import lengths, parity, running

STATE_VERSION = 4
_ENOUGH_SCORES = 16  # this many in a row that would all do as probabilities are no logits
_WRONG_TYPE = (
    'The rule is for {0}, but the model seems to return {1}. Pass input_type="{1}" to SelectiveModel, or '
    'input_type="{0}" if that is what they are.'
)
_NOT_SHOWN = "Not verified: nothing shows that this model gives the scores that were certified. If it does:"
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

    def __init__(
        self,
        model: nn.Module,
        threshold: float | Claim | Mapping[str, Claim],
        *,
        input_type: InputType | None = None,
        head: BalancedHead | LabelHeads | None = None,
    ) -> None:
        super().__init__()
        given: dict[Any, Any] = dict(threshold) if isinstance(threshold, Mapping) else {None: threshold}
        if not given:
            raise ValueError("`threshold` is an empty dict. Give a rule for at least one label.")
        if head is None:
            brought = [getattr(each.rule, "module", None) for each in given.values() if hasattr(each, "rule")]
            head = next((each for each in brought if each is not None), None)
        self.model, self.training = model, getattr(model, "training", False)  # exporters restore this mode
        self.labels = tuple(map(str, given)) if isinstance(threshold, Mapping) else None
        self._rules = [_rule_of(each, label, head) for label, each in given.items()]
        self._layers: list[str] = []
        self.input_type = self.rule.input_type if input_type is None else options.check_input_type(input_type)
        self._is_type_stated = input_type is not None
        self._scores_to_check = 0 if self._is_type_stated else _ENOUGH_SCORES
        if head is not None and any(rule.head is not None for rule in self._rules):
            first = heads_of(head)[0]
            if input_type not in (None, first.input_type):
                raise ValueError(f"The head was fitted on the model's {first.input_type}. Leave `input_type` out.")
            input_type = self.input_type = first.input_type
            self._layers = running.find_layers(model, head)
            self.head = without_rows(head).to(self._device())
        self._claims = [self._verify(at, each, input_type is None) for at, each in enumerate(given.values())]
        self._claimed_for = self._fingerprint()
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    @property
    def rule(self) -> Rule:
        """The decision rule. With several labels, this and ``threshold`` are the first one's."""
        return self._rules[0]

    @property
    def threshold(self) -> float:
        return self.rule.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        rule = replace(self.rule, threshold=options.check_float("threshold", value, "[-inf, inf]"), cuts=None)
        if rule != self.rule:
            self._rules, self._claims = [rule, *self._rules[1:]], ["", *self._claims[1:]]

    @property
    def claim(self) -> str:
        """What is known to hold, in words. It is empty once the threshold, the input type or any weight changes."""
        if self._claimed_for not in (None, self._fingerprint()):
            return ""
        names = [f"{label}: " for label in self.labels] if self.labels else [""]
        return "\n".join(name + claim for name, claim in zip(names, self._claims, strict=True) if claim)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The predicted classes ``[N]``, and whether to abstain on each. With several labels, ``[N, L]``."""
        return self.with_confidence(*args, **kwargs)[:2]

    def with_confidence(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The same, and the confidence: the softmax response, or the head's second opinion."""
        run = self._run_and_check_type if self._scores_to_check > 0 else self._run
        preds, features = run(args, kwargs)
        decided = []
        for rule in self._rules:
            rule.check_precision(preds, self.input_type)
            decided.append(self._apply_rule(rule, self.input_type, preds, features))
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
        with torch.no_grad():
            self(*example, **keywords)  # the exporter would hide a refusal inside an error of its own
        count = len(example)
        input_names = inspect.getfullargspec(self.forward).args[:count]
        input_names += [f"inputs_{at}" for at in range(len(input_names), count)]  # those that `*args` takes
        exported = nn.Module()
        exported.source = self
        exported.forward = lambda inputs: self.with_confidence(*inputs[0], **inputs[1])
        with running.evaluation_mode(exported):
            program = lengths.export(
                exported,
                (example, keywords),
                [*example, *keywords.values()],
                input_names=[*input_names, *keywords],
                output_names=["prediction", "abstain", "confidence"],
            )
        if not confidence:
            program.model.graph.outputs.pop()
        for graph in (program.model.graph, *program.model.functions.values()):
            for node in graph.all_nodes():  # the exporter notes each node's stack trace, with this machine's paths
                node.metadata_props.clear()
                node.doc_string = None
        program.model.metadata_props.update(claim=self.claim, labels=json.dumps(self.labels))

        # Weights over 2 GB go to a second file. Its name is new, so the old model keeps its own until it is replaced.
        destination = url_of(path) or Path(path).as_posix()
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, f"{Path(destination).stem}.{uuid.uuid4().hex[:8]}.onnx")
            program.save(str(model))
            for weights in set(Path(folder).iterdir()) - {model}:
                write_file(posixpath.join(posixpath.dirname(destination), weights.name), weights.read_bytes())
            write_file(destination, model.read_bytes())

    # Running the model

    @property
    def _has_head(self) -> bool:
        return "head" in self._modules

    def _device(self) -> torch.device | None:
        return next((each.device for each in self.parameters()), None)

    def _run(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """The model's scores, and the features if a head needs them."""

        def scores() -> Tensor:
            outputs = self.model(*args, **kwargs)
            preds = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)
            check_preds(preds)
            return preds

        is_ready = torch.compiler.is_dynamo_compiling() and not running.in_training_mode(self.model)
        with contextlib.nullcontext() if is_ready else running.evaluation_mode(self.model):
            if not self._has_head:
                return scores(), None
            return running.run_with_features(self.model, self._layers, heads_of(self.head)[0].weight.shape[1], scores)

    def _apply_rule(self, rule: Rule, input_type: InputType, preds: Tensor, features: Tensor | None) -> Any:
        if rule.column is not None and preds.ndim != 2:
            raise ValueError("The model must return a column for each label, but it returns one score a row.")
        head = None if rule.head is None else heads_of(self.head)[rule.column or 0]
        return replace(rule, input_type=input_type).apply(preds, features, head)

    # Checking that it is what was certified

    def _verify(self, at: int, certificate: Any, may_change_type: bool) -> str:
        """Run the model on the certified batch, raise if it gives other scores, and return what may be claimed."""
        if not hasattr(certificate, "rule"):  # a number
            return ""
        batch, rule = certificate.example, self._rules[at]
        outputs = batch and batch.outputs(self.model, self._run)
        if not outputs:
            return f"{_NOT_SHOWN} {certificate.message}"

        def distance(input_type: InputType, output: Any) -> float:
            try:
                prediction, _, confidence = self._apply_rule(rule, input_type, *output)
            except (ValueError, IndexError):  # scores of another shape
                return math.inf
            return batch.distance(rule, prediction, confidence, input_type)

        # `forward` may add a sigmoid or a softmax, or leave one out.
        types: list[Any] = ["logits", "probabilities"] if may_change_type and at == 0 else [self.input_type]
        self.input_type, output = min(itertools.product(types, outputs), key=lambda pair: distance(*pair))
        nearest, preds = distance(self.input_type, output), output[0]
        may_round = 2 in (preds.element_size(), batch.preds.element_size()) or not (preds.is_cpu and batch.ran_on_cpu)
        if nearest > (parity.ROUNDED if may_round else parity.SAME):
            raise ValueError(
                "The model gives other scores on a certified batch than those that were certified, so the certificate "
                "does not hold for it. Load the tested weights, and make `forward` return what the step's loss reads, "
                "with any temperature."
            )
        self._rules[at], self._scores_to_check = replace(rule, precision=name_of(batch.preds.dtype)), 0
        self._rules[at].check_precision(preds, self.input_type)
        if nearest <= parity.SAME:
            return certificate.message
        warn(f"{_ROUNDED} Certify in the precision and on the device that you will use.")
        return f"{_ROUNDED} For that one: {certificate.message}"

    def _run_and_check_type(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """`_run`, for as long as nothing has shown that the scores are of the rule's type."""
        ending = running.LastOperations([])
        is_logits = self.input_type == "logits"
        if torch.compiler.is_compiling():  # there are no values to look at
            with ending:
                preds, features = self._run(args, kwargs)
            if is_logits and ending.has_activation:
                raise ValueError(_WRONG_TYPE.format(self.input_type, "probabilities"))
            return preds, features

        preds, features = self._run(args, kwargs)
        scores = preds if self.rule.column is None else preds.flatten()
        scores = scores[~scores.isnan() if scores.ndim == 1 else ~scores.isnan().any(1)]
        if not len(scores):
            return preds, features
        left = self._scores_to_check - int(scores.numel())
        if not look_like_probabilities(scores):
            if not is_logits:
                raise ValueError(_WRONG_TYPE.format(self.input_type, "logits"))
            left = 0
        elif is_logits:
            with torch.no_grad(), ending:  # a second pass, as any mode turns off a Transformer's fast path
                self._run(args, kwargs)
            if ending.has_activation or left <= 0:
                raise ValueError(_WRONG_TYPE.format(self.input_type, "probabilities"))
        self._scores_to_check = left
        return preds, features

    def _fingerprint(self) -> int:
        """A checksum of all that a claim rests on, besides the rule."""
        state = self.model.state_dict() if isinstance(self.model, nn.Module) else {}
        weights = [each for each in state.values() if isinstance(each, Tensor) and each.is_floating_point()]
        sums = [int(fingerprints.checksum(each)) for each in weights if not each.is_meta]
        if self._has_head:
            sums += [each.checksum() for each in heads_of(self.head)]
        return zlib.crc32(json.dumps([self.input_type, sums]).encode())

    # Saving and exporting

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.pickled_selective_model(state))
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica).pop("forward", None)
        return replica

    def __prepare_scriptable__(self) -> nn.Module:
        parameters = inspect.signature(self.forward).parameters.values()
        required = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
        if self._has_head or self.labels is not None or len(required) > 1:
            raise ValueError("Only a SelectiveModel of one input and rule, and no head, can be scripted. Trace it.")
        scriptable = running.Scriptable(self.model, replace(self.rule, input_type=self.input_type))
        if self._scores_to_check > 0 and self.input_type == "logits":
            graph = str(torch.jit.script(scriptable.model).inlined_graph).rpartition("aten::linear")[2]
            if "aten::sigmoid" in graph or "aten::softmax" in graph:
                raise ValueError("The model may return probabilities. Call it on a batch first, or pass `input_type`.")
        one_row = torch.empty(1, dtype=next((each.dtype for each in self.parameters()), torch.float32))
        self.rule.check_precision(one_row, self.input_type)
        return scriptable

    def get_extra_state(self) -> Tensor:
        """JSON as a tensor, so that safetensors and `torch.export` can store it."""
        state = {
            "rules": [asdict(rule) for rule in self._rules],
            "claims": self._claims,
            "claimed_for": self._claimed_for,
            "labels": self.labels,
            "layers": self._layers,
            "heads": len(self.head) if self._has_head and isinstance(self.head, LabelHeads) else None,
            "input_type": self.input_type,
            "is_type_stated": self._is_type_stated,
        }
        return torch.tensor([STATE_VERSION, *json.dumps(state).encode()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        version, *values = state.tolist()
        is_known = version in range(1, STATE_VERSION + 1) and state.dtype == torch.float64
        if not is_known or len(values) < (2 if version == 1 else 6):
            raise ValueError(
                f"The saved SelectiveModel has version {version:g} with {len(state)} values in {state.dtype}, which "
                "this package cannot read. Upgrade the package, or save it again without casting."
            )
        if version == STATE_VERSION:
            saved = json.loads(bytes(map(int, values)))
        else:
            saved = migrations.selective_model_state(int(version), values)
        self._rules = [Rule(**{**each, "cuts": each["cuts"] and tuple(each["cuts"])}) for each in saved["rules"]]
        self._claims, self._claimed_for = saved["claims"], saved["claimed_for"]
        self.labels, self._layers = saved["labels"] and tuple(saved["labels"]), saved["layers"]
        is_stated_here = self._is_type_stated and self.input_type == saved["input_type"]
        self.input_type, self._is_type_stated = saved["input_type"], saved["is_type_stated"] or is_stated_here
        # The state may be loaded into a model with another last step.
        self._scores_to_check = 0 if self._is_type_stated else _ENOUGH_SCORES
        self._modules.pop("head", None)
        if any(rule.head is not None for rule in self._rules):  # its weights are loaded next
            heads = saved["heads"]
            head = BalancedHead() if heads is None else LabelHeads(BalancedHead() for _ in range(heads))
            self.head = head.to(self._device())

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


def _rule_of(given: Any, label: str | None, heads: BalancedHead | LabelHeads | None) -> Rule:
    """The rule of a certificate or a number. ``label`` is the key under which it was given, if it came in a dict."""
    rule: Rule = getattr(given, "rule", Rule(classes=0))
    if rule is None:
        raise ValueError("This certificate has no `rule`. Use one from `certify`, or give a number as `threshold`.")
    if label is not None and (rule.column is None or given.label not in (None, label)):
        raise ValueError(f"The rule under {label!r} must come from a report with `labels`, and from label={label!r}.")
    if heads is not None and isinstance(heads, LabelHeads) != (rule.column is not None):
        raise ValueError("With several labels, pass their certificates as `threshold`, and `callback.head` as `head`.")
    head = None if heads is None else heads_of(heads)[rule.column or 0]
    if not hasattr(given, "rule"):  # a number
        rule = rule if head is None else head.rule(refit=False)
        return replace(rule, module=None, threshold=options.check_float("threshold", given, "[-inf, inf]"))

    if not given.certified:
        raise ValueError(f"`threshold` is a certificate that failed. {given.message}")
    if rule.confidence == "own":
        raise ValueError(
            "`threshold` was certified for your own confidence, which SelectiveModel cannot compute. Abstain with "
            "`confidence < certificate.threshold` instead. For a BalancedHead, use `head.certify`."
        )
    if rule.head is not None and (head is None or head.checksum() != rule.head):
        raise ValueError("`threshold` was certified with a BalancedHead. Pass that same head as `head`.")
    if rule.head is None and head is not None and head.helps and label is None:
        raise ValueError("`threshold` was certified without this head. Use `report.second_opinion.certify(...)`.")
    return replace(rule, module=None)
