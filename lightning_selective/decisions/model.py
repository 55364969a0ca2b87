"""A model that abstains."""

import contextlib
import inspect
import threading
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.decisions import fingerprints
from lightning_selective.decisions.certify import Certificate
from lightning_selective.decisions.head import BalancedHead
from lightning_selective.decisions.rule import Rule
from lightning_selective.functional import options
from lightning_selective.functional.confidence import predict
from lightning_selective.functional.inputs import check_preds, check_two_classes, num_classes
from lightning_selective.functional.options import InputType

STATE_VERSION = 2
_SETTINGS = 7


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

    It needs no groups, and takes the same arguments as the model. Rows whose output is NaN are abstained on. The rule
    and the head are part of the ``state_dict``, which holds only tensors, and casts such as ``.half()`` leave them
    exact. To load one, wrap a fresh model with any threshold and call ``load_state_dict``.

    Args:
        model: Returns ``[N, K]``, ``[N, 1]`` or ``[N]`` scores, or an object with such ``.logits``.
        threshold: A `Certificate`, which brings its whole rule, or a number on the softmax response.
        input_type: What the model returns. By default it is what the certificate was made from.
        head: The `BalancedHead` that the certificate was made with. With a number as the threshold, it gives the
            confidence.

    Examples:
        >>> SelectiveModel(nn.Identity(), 1.0)(torch.tensor([[0.0, 4.0], [1.0, 0.0]]))
        (tensor([1, 0]), tensor([False,  True]))
    """

    rule = Rule(classes=0)  # 0 for any number. This default also serves a model that version 0.1 pickled.
    layer = ""

    def __init__(
        self,
        model: nn.Module,
        threshold: float | Certificate,
        *,
        input_type: InputType = _LOGITS,
        head: BalancedHead | None = None,
    ) -> None:
        super().__init__()
        if isinstance(threshold, Certificate):
            self.rule = _certified_rule(threshold, head) or self.rule
            threshold = threshold.threshold or 0.0
        elif head is not None:
            self.rule = head.rule(refit=False)
        self.model = model
        self.threshold = options.check_float("threshold", threshold, "[-inf, inf]")
        self.input_type = self.rule.input_type if input_type is _LOGITS else options.check_input_type(input_type)
        if head is not None and self.rule.head is not None:
            if input_type is not _LOGITS and input_type != head.input_type:
                raise ValueError(f"The head was fitted on the model's {head.input_type}. Leave `input_type` out.")
            self.head, self.layer = head, _find_layer(model, head)
        self._take_signature()

    def _take_signature(self) -> None:
        """The exporters read the inputs' names and number from the signature of ``forward``."""
        self.forward = _Forward(type(self).forward, self)  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_signature()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica).pop("forward", None)
        return replica

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The predicted classes ``[N]``, and whether to abstain on each."""
        rule = self.rule
        outputs, features = self._run(args, kwargs) if rule.head is not None else (self.model(*args, **kwargs), None)
        preds = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)
        check_preds(preds)
        preds = preds if rule.column is None else preds[:, rule.column]
        if rule.classes and num_classes(preds) != rule.classes:
            raise ValueError(f"The model returns {num_classes(preds)} classes, but {rule.classes} were certified.")
        check_two_classes(preds, rule.decision_threshold)
        if features is not None and rule.confidence != "second_opinion":
            prediction, confidence = predict(self.head(features, preds), "logits")
        else:
            prediction, confidence = predict(preds, self.input_type, rule.decision_threshold)
            confidence = confidence if features is None else self.head.confidence(features, preds)
        return prediction.long(), ~(confidence >= self.threshold)

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        """The model's output, and what entered its last layer."""
        seen, thread = [], threading.get_ident()

        def look(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:  # a server may run the model on several threads
                seen.append(given[0])

        hook = self.model.get_submodule(self.layer).register_forward_pre_hook(look)
        try:
            outputs = self.model(*args, **kwargs)
        finally:
            hook.remove()
        if len(seen) != 1:
            raise ValueError(f"The head needs the model to call its layer {self.layer!r} once, not {len(seen)} times.")
        return outputs, seen[0].flatten(1)

    def __prepare_scriptable__(self) -> nn.Module:
        return _Scriptable(self)

    def get_extra_state(self) -> Tensor:
        """A tensor and not a dict, so that safetensors and `torch.export` can store it."""
        rule = self.rule
        use = 0 if rule.head is None else 1 if rule.confidence == "second_opinion" else 2
        column = -1 if rule.column is None else rule.column
        settings = [self.threshold, self.input_type == "probabilities", rule.decision_threshold, rule.classes, column]
        return torch.tensor([STATE_VERSION, *settings, use, *self.layer.encode()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        values = state.tolist()
        if values[0] == 1 and len(values) == 3:
            values = [STATE_VERSION, *values[1:], 0.5, 0, -1, 0]
        if values[0] != STATE_VERSION or len(values) < _SETTINGS or state.dtype != torch.float64:
            raise ValueError(
                f"The saved SelectiveModel has version {float(state[0]):g} with {len(state)} values in {state.dtype}, "
                f"which this package cannot read. Upgrade the package, or save it again without casting."
            )
        _, self.threshold, is_probabilities, decision_threshold, classes, column, use = values[:_SETTINGS]
        self.input_type = "probabilities" if is_probabilities else "logits"
        self.layer = bytes(map(int, values[_SETTINGS:])).decode()
        self.rule = Rule(int(classes), self.input_type, decision_threshold, column=None if column < 0 else int(column))
        if use:
            self.head = BalancedHead()  # which is loaded next
            self.rule = replace(self.rule, confidence="second_opinion" if use == 1 else "softmax_response", head=0)
        else:
            self._modules.pop("head", None)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"


class _Scriptable(nn.Module):
    """The same rule for `torch.jit.script`, which cannot take ``*args``."""

    def __init__(self, source: SelectiveModel) -> None:
        super().__init__()
        parameters = inspect.signature(source.forward).parameters.values()
        required = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
        if source.rule.head is not None or len(required) > 1:
            raise ValueError("Only a SelectiveModel of one input and no head can be scripted. Use torch.jit.trace.")
        self.model, self.threshold, self.input_type = source.model, source.threshold, source.input_type
        self.decision_threshold = source.rule.decision_threshold
        self.column = -1 if source.rule.column is None else source.rule.column

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        preds = self.model(inputs)
        preds = preds if self.column < 0 else preds[:, self.column]
        prediction, confidence = predict(preds, self.input_type, self.decision_threshold)
        return prediction.long(), ~(confidence >= self.threshold)


def _certified_rule(certificate: Certificate, head: BalancedHead | None) -> Rule | None:
    if certificate.threshold is None:
        raise ValueError(f"`threshold` is a certificate that failed. {certificate}")
    if certificate.own_confidence:
        raise ValueError(
            "`threshold` was certified for your own confidence, which SelectiveModel cannot compute. Abstain with "
            "`confidence < certificate.threshold` instead. For a BalancedHead, use `head.certify`."
        )
    needed = None if certificate.rule is None else certificate.rule.head
    if needed is not None and (head is None or head.rule(refit=True).head != needed):
        raise ValueError("`threshold` was certified with a BalancedHead. Pass that same head as `head`.")
    if needed is None and head is not None and head.helps:
        raise ValueError("`threshold` was certified without this head. Use `report.second_opinion.certify(...)`.")
    return certificate.rule


def _find_layer(model: nn.Module, head: BalancedHead) -> str:
    """The name, within ``model``, of the layer whose inputs the head reads."""
    if not torch.isin(fingerprints.weights_of(model).cpu(), head.model_weights.cpu()).all() and len(head.model_weights):
        raise ValueError(
            "The model's weights are not those that the head was fitted on. Load those weights, or fit the head again "
            "with `trainer.validate`."
        )
    owned = {name: getattr(layer, "weight", None) for name, layer in model.named_modules()}
    weights = {name: weight for name, weight in owned.items() if isinstance(weight, Tensor) and weight.ndim >= 2}
    classes, width = head.weight.shape
    if len(head.layer_weights):
        found = [name for name, weight in weights.items() if fingerprints.checksum(weight) == head.layer_weights.item()]
    elif head.layer is not None:
        found = [name for name in weights if name == head.layer]
    else:
        shapes = {(classes, width), (1 if classes == 2 else classes, width)}
        found = [name for name, weight in weights.items() if (len(weight), weight[0].numel()) in shapes]
    if len(found) != 1:
        raise ValueError(
            f"It is not clear which layer's inputs the head reads. The candidates are {found or [*weights]}. "
            "Name it with BalancedHead(layer=...)."
        )
    return found[0]
