"""A model that abstains."""

import contextlib
import copy
import inspect
import json
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.decisions import running, witness
from lightning_selective.decisions.certify import Certificate
from lightning_selective.decisions.gate import Gate, gate_of, read_gates
from lightning_selective.decisions.head import BalancedHead, LabelHeads, heads_of
from lightning_selective.decisions.rule import Rule
from lightning_selective.decisions.triage import Triage, decide
from lightning_selective.functional import options
from lightning_selective.functional.confidence import look_like_probabilities, predict
from lightning_selective.functional.inputs import check_preds, check_two_classes, num_classes
from lightning_selective.functional.options import InputType

STATE_VERSION = 3


class _Default(str):
    """A default that can be told from the same value passed on purpose."""


_LOGITS: Any = _Default("logits")


class _Forward(partial):  # type: ignore[type-arg]
    """`SelectiveModel.forward` under the signature of the model's own."""

    @property
    def __code__(self) -> Any:  # torch.export reads it in torch 2.6
        return self.func.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.args[0].model
        if not _export_names_args():
            with contextlib.suppress(AttributeError, ValueError):  # a function, or TorchScript
                return inspect.signature(model.forward).replace(return_annotation=tuple)
        return inspect.signature(partial(self.func, *self.args))


def _export_names_args() -> bool:
    """Whether a running export has ``dynamic_shapes={"args": ...}``, which is what version 0.1 needed."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    exports = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("torch.export"))
    return any(isinstance(shapes := each.f_locals.get("dynamic_shapes"), dict) and "args" in shapes for each in exports)


class SelectiveModel(nn.Module):
    """Wraps a model to return ``(prediction, abstain)``, abstaining where the confidence is below ``threshold``.

    It needs no groups, and takes the same arguments as the model, which it always runs in evaluation mode. Rows whose
    output is NaN are abstained on. Given a certificate from the callback, it runs the model on one certified batch,
    and warns or raises unless it gets the certified scores.

    The rule and the head are part of the ``state_dict``, which holds only tensors, and casts such as ``.half()`` leave
    them exact. To load one, wrap a fresh model with any threshold and call ``load_state_dict``.

    Args:
        model: Returns ``[N, K]``, ``[N, 1]`` or ``[N]`` scores, or an object with such ``.logits``.
        threshold: A `Certificate` or a `Triage`, which brings its whole rule, or a number on the softmax response.
            With several labels, a dict of those for any of the labels gives ``[N, L]``, in the dict's order.
        input_type: What the model returns. By default it is what the certificate was made from.
        head: The head that the certificate was made with. With a number as the threshold, it gives the confidence.

    Attributes:
        labels: The keys of that dict, or None.

    Examples:
        >>> SelectiveModel(nn.Identity(), 1.0)(torch.tensor([[0.0, 4.0], [1.0, 0.0]]))
        (tensor([1, 0]), tensor([False,  True]))
    """

    def __init__(
        self,
        model: nn.Module,
        threshold: float | Certificate | Triage | Mapping[str, Certificate | Triage],
        *,
        input_type: InputType = _LOGITS,
        head: BalancedHead | LabelHeads | None = None,
    ) -> None:
        super().__init__()
        given: dict[Any, Any] = dict(threshold) if isinstance(threshold, Mapping) else {None: threshold}
        if not given:
            raise ValueError("`threshold` is an empty dict. Give a rule for at least one label.")
        self.model, self.training = model, getattr(model, "training", False)  # exporters restore this mode
        self.labels = tuple(map(str, given)) if isinstance(threshold, Mapping) else None
        self._gates = [gate_of(each, label, head) for label, each in given.items()]
        self._layers: list[str] = []
        self.input_type = self.rule.input_type
        if head is not None and any(gate.rule.head is not None for gate in self._gates):
            self._take_head(head)
            if input_type is not _LOGITS and input_type != self.input_type:
                raise ValueError(f"The head was fitted on the model's {self.input_type}. Leave `input_type` out.")
        if input_type is not _LOGITS:
            self.input_type = options.check_input_type(input_type)
        witnesses = [getattr(each, "witness", None) for each in given.values()]
        self._doubts_logits = input_type is _LOGITS and None in witnesses and bool(self.claim)
        for gate, batch in zip(self._gates, witnesses, strict=True):
            if batch is not None:
                self._prove(gate, batch, may_be_other_type=input_type is _LOGITS and "head" not in self._modules)
        self._take_signature()

    def _take_head(self, head: BalancedHead | LabelHeads) -> None:
        first = heads_of(head)[0]
        outputs = {len(head)} if isinstance(head, LabelHeads) else {len(first.bias), *[1] * (len(first.bias) == 2)}
        self._layers, self.input_type = running.find_layers(self.model, first, outputs), first.input_type
        self.head = copy.deepcopy(head).to(self._device())
        for each in heads_of(self.head):  # nothing of the held-out rows is shipped
            each.fitted_rows, each.out_of_fold = each.fitted_rows.new_empty(0), None

    def _device(self) -> torch.device | None:
        return next((each.device for each in self.parameters()), None)

    def _prove(self, gate: Gate, batch: witness.Witness, may_be_other_type: bool) -> None:
        def scores(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            return self._score(gate.rule, *self._run(args, kwargs))

        proof = witness.prove(batch, gate.rule, self.model, scores)
        if not proof.holds and may_be_other_type:  # `forward` may add a sigmoid or softmax, or leave one out
            certified_type = self.input_type
            self.input_type = "probabilities" if certified_type == "logits" else "logits"
            if witness.prove(batch, gate.rule, self.model, scores).holds:
                return
            self.input_type = certified_type
        if not proof.holds:
            proof.complain()

    @property
    def rule(self) -> Rule:
        """How the model's output is read. With several labels, this and ``threshold`` are the first one's."""
        return self._gates[0].rule

    @property
    def threshold(self) -> float:
        return self._gates[0].threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        self._gates = [Gate(self.rule, value), *self._gates[1:]]

    @property
    def claim(self) -> str:
        """What was certified, in words. It is saved and exported with the model."""
        names = [f"{label}: " for label in self.labels] if self.labels else [""]
        return "\n".join(name + gate.claim for name, gate in zip(names, self._gates, strict=True) if gate.claim)

    def _take_signature(self) -> None:
        """The exporters read the inputs' names and number from the signature of ``forward``."""
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_gates" not in state:  # an earlier version pickled it
            gates = [Gate(state.pop("rule", Rule(classes=0)), state.pop("threshold"))]
            state |= {"_gates": gates, "_layers": [state.pop("layer", "")], "labels": None, "_doubts_logits": False}
        super().__setstate__(state)
        self._take_signature()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica).pop("forward", None)
        return replica

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The predicted classes ``[N]``, and whether to abstain on each. With several labels, ``[N, L]``."""
        prediction, abstain, _ = self.with_confidence(*args, **kwargs)
        return prediction, abstain

    def with_confidence(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The same, and the confidence: the softmax response, or the head's second opinion."""
        preds, features = self._run(args, kwargs)
        if self._doubts_logits and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self._check_logits(preds)
        decided = []
        for gate in self._gates:
            prediction, confidence = self._score(gate.rule, preds, features)
            if gate.band is None:
                decided.append((prediction.long(), ~(confidence >= gate.threshold), confidence))
            else:
                decided.append((*decide(prediction, confidence, *gate.band), confidence))
        if self.labels is None:
            return decided[0]
        prediction, abstain, confidence = (torch.stack(columns, 1) for columns in zip(*decided, strict=True))
        return prediction, abstain, confidence

    def _check_logits(self, preds: Tensor) -> None:
        """A certificate from arrays has no batch to prove itself on, so the first real batch is looked at."""
        self._doubts_logits = preds.numel() < 16
        if self.input_type == "logits" and look_like_probabilities(
            preds if self.rule.column is None else preds.flatten()
        ):
            warnings.warn(
                'Logits were certified, but the model seems to return probabilities. Pass input_type="probabilities".',
                stacklevel=2,
            )

    def _run(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """The model's scores, and the features if a head needs them."""

        def scores() -> Tensor:
            outputs = self.model(*args, **kwargs)
            preds = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)
            check_preds(preds)
            return preds

        is_ready = torch.compiler.is_dynamo_compiling() and not running.in_training_mode(self.model)
        with contextlib.nullcontext() if is_ready else running.evaluation_mode(self.model):
            if "head" not in self._modules:
                return scores(), None
            return running.run_with_features(self.model, self._layers, heads_of(self.head)[0].weight.shape[1], scores)

    def _score(self, rule: Rule, preds: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """One label's predictions and confidences."""
        preds = preds if rule.column is None else preds[:, rule.column]
        if rule.classes and num_classes(preds) != rule.classes:
            raise ValueError(f"The model returns {num_classes(preds)} classes, but {rule.classes} were certified.")
        check_two_classes(preds, rule.decision_threshold)
        if rule.head is None or features is None:
            return predict(preds, self.input_type, rule.decision_threshold)
        head = heads_of(self.head)[rule.column or 0]
        if rule.confidence != "second_opinion":
            return predict(head(features, preds), "logits")
        return predict(preds, self.input_type, rule.decision_threshold)[0], head.confidence(features, preds)

    def to_onnx(self, path: str | PathLike[str], *example: Tensor, confidence: bool = False) -> None:
        """Export it with the outputs ``prediction`` and ``abstain``, and with `claim` in the file's metadata.

        Args:
            path: Of the file. Writing it needs the packages ``onnx`` and ``onnxscript``.
            *example: The model's inputs, with two rows or more. The file takes any number of rows, and holds none.
            confidence: Add the output ``confidence``.
        """
        names = ["prediction", "abstain", "confidence"][: 2 + confidence]
        rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
        with running.evaluation_mode(outputs := _Outputs(self, len(names))):
            program = torch.onnx.export(
                outputs, example, output_names=names, dynamic_shapes=(rows,), dynamo=True, verbose=False
            )
        assert program is not None
        program.model.metadata_props.update(claim=self.claim, labels=json.dumps(self.labels))
        program.save(fspath(path))

    def __prepare_scriptable__(self) -> nn.Module:
        return _Scriptable(self)

    def get_extra_state(self) -> Tensor:
        """JSON as a tensor, so that safetensors and `torch.export` can store it."""
        gates = [{**gate._asdict(), "rule": asdict(gate.rule)} for gate in self._gates]
        heads = len(self.head) if isinstance(self._modules.get("head"), LabelHeads) else None  # type: ignore[arg-type]
        state = {"gates": gates, "labels": self.labels, "layers": self._layers, "heads": heads}
        text = json.dumps({**state, "input_type": self.input_type})
        return torch.tensor([STATE_VERSION, *text.encode()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        saved = read_gates(state, STATE_VERSION)
        self._gates, self._layers, self.input_type = saved["gates"], saved["layers"], saved["input_type"]
        self.labels, self._doubts_logits = saved["labels"] and tuple(saved["labels"]), False
        self._modules.pop("head", None)
        if any(gate.rule.head is not None for gate in self._gates):  # its weights are loaded next
            heads = saved["heads"]
            head = BalancedHead() if heads is None else LabelHeads(BalancedHead() for _ in range(heads))
            self.head = head.to(self._device())

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


class _Outputs(nn.Module):
    def __init__(self, source: SelectiveModel, count: int) -> None:
        super().__init__()
        self.source, self.count = source, count

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.source.with_confidence(*inputs)[: self.count]


class _Scriptable(nn.Module):
    """The same rule for `torch.jit.script`, which cannot take ``*args``."""

    def __init__(self, source: SelectiveModel) -> None:
        super().__init__()
        parameters = inspect.signature(source.forward).parameters.values()
        required = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
        if source.rule.head is not None or source.labels is not None or len(required) > 1:
            raise ValueError("Only a SelectiveModel of one input and rule, and no head, can be scripted. Trace it.")
        band = source._gates[0].band
        self.is_triage, (self.low, self.high) = band is not None, band or (0.0, 0.0)
        self.model = copy.deepcopy(source.model).eval() if running.in_training_mode(source.model) else source.model
        self.threshold, self.input_type = source.threshold, source.input_type
        self.decision_threshold = source.rule.decision_threshold
        self.column = -1 if source.rule.column is None else source.rule.column

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        preds = self.model(inputs)
        preds = preds if self.column < 0 else preds[:, self.column]
        prediction, confidence = predict(preds, self.input_type, self.decision_threshold)
        if self.is_triage:
            return decide(prediction, confidence, self.low, self.high)
        return prediction.long(), ~(confidence >= self.threshold)
