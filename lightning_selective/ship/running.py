"""Running a user's model as it was certified: in evaluation mode, with its last layer's features, or scripted."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_selective.certify.rule import Rule, decide
from lightning_selective.functional.confidence import predict
from lightning_selective.repair import fingerprints
from lightning_selective.repair.head import Head, heads_of

_PRODUCTS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)
_LAYERS = (*_PRODUCTS, F.conv1d, F.conv2d, F.conv3d, torch.einsum, Tensor.mul, torch.log, Tensor.log, torch.logit)
_ACTIVATIONS = (torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_, torch.softmax, Tensor.softmax, F.softmax)

Outputs = tuple[Tensor, Tensor | None]
"""A model's scores, and the features that entered its last layer if they are needed."""

_lock = threading.Lock()
_borrowed: dict[int, tuple[int, list[nn.Module]]] = {}
"""For each model that is running: on how many threads, and which of its modules were in training mode."""


@contextlib.contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """The model gets its modes back afterwards, as Lightning's ``fit`` keeps whatever it finds."""
    with _lock:
        threads, training = _borrowed.get(id(model), (0, in_training_mode(model)))
        _borrowed[id(model)] = threads + 1, training
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            threads, training = _borrowed.pop(id(model))
            if threads > 1:
                _borrowed[id(model)] = threads - 1, training
            else:
                for module in training:
                    module.training = True


def in_training_mode(model: Any) -> list[nn.Module]:
    """The model's modules that are in training mode. A plain function has none."""
    return [module for module in model.modules() if module.training] if isinstance(model, nn.Module) else []


def find_layers(model: nn.Module, heads: Head) -> list[str]:
    """The modules that may be the head's layer, of which a forward pass must call one. Empty if it is a function."""
    head = heads_of(heads)[0]
    fitted_on = set(head.model_weights.tolist())
    if fitted_on and not fitted_on.issuperset(fingerprints.weights_of(model).tolist()):
        raise ValueError(
            "The model's weights are not those that the head was fitted on. Load those weights, or fit the head again "
            "with `trainer.validate`."
        )
    classes, width = head.weight.shape
    outputs = [len(heads_of(heads))] if classes == 2 else []  # two classes may have one logit, and labels always do
    if heads is head:
        outputs.append(classes)
    fitting = {
        name: layer.weight
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "weight", None), Tensor)
        and not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and all(child == "parametrizations" for child, _ in layer.named_children())
        and layer.weight.ndim > 1
        and layer.weight.numel() / width in outputs
    }
    marked = [name for name, weight in fitting.items() if int(fingerprints.checksum(weight)) in head.layer_weights]
    return marked or [name for name in fitting if name == head.layer] or list(fitting)


def run_with_features(model: nn.Module, layers: Sequence[str], width: int, run: Callable[[], Tensor]) -> Outputs:
    """The scores that ``run`` gives, and the ``[N, width]`` features that entered the layer which made them."""
    ending = LastOperations(0 if layers else width)
    # Code that was compiled before the hooks would skip them. Under a mode, it is compiled again.
    needs_mode = not layers or any("_orig_mod" in name for name in layers)
    thread = threading.get_ident()

    def look(_: Any, given: tuple[Tensor, ...], made: Tensor) -> None:
        if threading.get_ident() == thread:  # a server may run the model on several threads
            ending.product.append((given[0], made))

    hooks = [model.get_submodule(name).register_forward_hook(look) for name in layers]
    try:
        with ending if needs_mode else contextlib.nullcontext():
            scores = run()
    finally:
        for hook in hooks:
            hook.remove()
    if len(ending.product) != 1:
        raise ValueError(
            f"The head needs the model to call one of the layers {list(layers)} once, and saw {len(ending.product)} "
            "calls. Name the layer with BalancedHead(layer=...)."
        )
    given, made = ending.product[0]
    if given.ndim != 3 or given.shape[-1] != width or made.shape[:2] != given.shape[:2]:
        return scores, given.flatten(1)
    # The layer scored every token and the model picked one, as GPT-2 does.
    token = (made - scores.reshape(made.shape[0], 1, -1)).abs().sum(2).argmin(1)
    return scores, given.gather(1, token[:, None, None].expand(-1, 1, width)).squeeze(1)


class LastOperations(TorchFunctionMode):
    """Follows how a forward pass ends. It needs no values, so it works during an export too.

    Attributes:
        product: The input and output of the last matrix product of ``width`` features. That finds a last layer which
            is no module, such as ``F.linear(x, embedding.weight)``.
        has_activation: Whether a sigmoid or a softmax came after the last layer.
    """

    def __init__(self, width: int = 0) -> None:
        super().__init__()
        self.width = width
        self.product: list[tuple[Tensor, Tensor]] = []
        self.has_activation = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ACTIVATIONS or func in _LAYERS:
            self.has_activation = func in _ACTIVATIONS
        if self.width and func in _PRODUCTS and args and args[0].shape[-1] == self.width:
            self.product = [(args[0], result)]
        return result


class Scriptable(nn.Module):
    """A model and one rule for `torch.jit.script`, which can take neither ``*args`` nor a `Rule`."""

    def __init__(self, model: nn.Module, rule: Rule) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).eval() if in_training_mode(model) else model
        self.input_type = rule.input_type
        self.decision_threshold = rule.decision_threshold
        self.threshold = rule.threshold
        self.cuts = rule.cuts
        self.column = -1 if rule.column is None else rule.column

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        preds = self.model(inputs)
        preds = preds if self.column < 0 else preds[:, self.column]
        prediction, confidence = predict(preds, self.input_type, self.decision_threshold)
        return decide(prediction, confidence, self.threshold, self.cuts)
