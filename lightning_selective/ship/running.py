"""Running a user's model as it was certified: in evaluation mode, and with the features of its last layer."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_selective.repair import fingerprints
from lightning_selective.repair.head import BalancedHead

_PRODUCTS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)
_LAYERS = (*_PRODUCTS, F.conv1d, F.conv2d, F.conv3d, torch.einsum, Tensor.mul, torch.log, Tensor.log, torch.logit)
_ACTIVATIONS = (torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_, torch.softmax, Tensor.softmax, F.softmax)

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
            for module in training if threads == 1 else ():
                module.training = True


def in_training_mode(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if module.training] if isinstance(model, nn.Module) else []


def find_layers(model: nn.Module, head: BalancedHead, outputs: set[int]) -> list[str]:
    """The modules that may be the head's layer, of which a forward pass must call one. Empty if it is a function."""
    if len(head.model_weights) and not torch.isin(fingerprints.weights_of(model).cpu(), head.model_weights.cpu()).all():
        raise ValueError(
            "The model's weights are not those that the head was fitted on. Load those weights, or fit the head again "
            "with `trainer.validate`."
        )
    weights = {
        name: layer.weight
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "weight", None), Tensor)
        and not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and all(child == "parametrizations" for child, _ in layer.named_children())
    }
    sizes = {head.weight.shape[1] * each for each in outputs}
    fitting = {name: weight for name, weight in weights.items() if weight.ndim > 1 and weight.numel() in sizes}
    marked = [
        name for name, weight in fitting.items() if int(fingerprints.checksum(weight)) in head.layer_weights.tolist()
    ]
    return marked or [name for name in fitting if name == head.layer] or list(fitting)


def run_with_features(
    model: nn.Module, layers: Sequence[str], width: int, run: Callable[[], Tensor]
) -> tuple[Tensor, Tensor]:
    """The scores that ``run`` gives, and the ``[N, width]`` features that entered the layer which made them."""
    seen: list[tuple[Tensor, Tensor]] = []
    thread = threading.get_ident()

    def look(_: Any, given: tuple[Tensor, ...], made: Tensor) -> None:
        if threading.get_ident() == thread:  # a server may run the model on several threads
            seen.append((given[0], made))

    hooks = [model.get_submodule(name).register_forward_hook(look) for name in layers]
    try:
        with contextlib.nullcontext() if layers else _LastProduct(seen, width):
            scores = run()
    finally:
        for hook in hooks:
            hook.remove()
    if len(seen) != 1:
        raise ValueError(
            f"The head needs the model to call one of the layers {list(layers)} once, and saw {len(seen)} calls. Name "
            "the layer with BalancedHead(layer=...)."
        )
    given, made = seen[0]
    if given.ndim != 3 or given.shape[-1] != width or made.shape[:2] != given.shape[:2]:
        return scores, given.flatten(1)
    # The layer scored every token and the model picked one, as GPT-2 does.
    token = (made - scores.reshape(made.shape[0], 1, -1)).abs().sum(2).argmin(1)
    return scores, given.gather(1, token[:, None, None].expand(-1, 1, width)).squeeze(1)


class _LastProduct(TorchFunctionMode):
    """For a last layer that is no module, such as ``F.linear(x, embedding.weight)``."""

    def __init__(self, seen: list[tuple[Tensor, Tensor]], width: int) -> None:
        super().__init__()
        self.seen, self.width = seen, width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS and args and args[0].shape[-1] == self.width:
            self.seen[:] = [(args[0], result)]
        return result


class FinalActivation(TorchFunctionMode):
    """Sees whether a sigmoid or a softmax comes after a model's last layer. It needs no values, so it can export."""

    def __init__(self) -> None:
        super().__init__()
        self.is_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ACTIVATIONS:
            self.is_seen = True
        elif func in _LAYERS:
            self.is_seen = False
        return func(*args, **(kwargs or {}))
