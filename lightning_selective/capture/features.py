"""What entered the layer that made the logits."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_selective.capture import ops, scores
from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.nodes import Node
from lightning_selective.capture.trail import IN_ORDER, Numbers, Trail, in_order
from lightning_selective.capture.watcher import Watcher


class Features(NamedTuple):
    values: Tensor
    """``[N, D]``, a row for each prediction."""
    weight: Tensor
    """Of the layer."""
    untraced: Tensor | None = None


class FeatureFinder:
    """The layer may be any module or function that multiplies each row by one matrix."""

    def __init__(self, module: nn.Module, layer: str | None) -> None:
        self._layers = {name: each for name, each in module.named_modules() if _is_layer(each)}
        self._name = layer
        self.named_outputs: list[Node] = []
        if layer is not None and layer not in self._layers:
            raise WiringError(
                f"`repair` names {layer!r}, which is no linear or convolutional layer of the module. Its last ones are "
                f"{list(self._layers)[-8:]}."
            )

    @contextlib.contextmanager
    def following(self, graph: Graph) -> Iterator[None]:
        """Note the products that the named layer makes, as its weight may be computed anew at each call."""

        def note(*_: Any) -> None:
            if not torch.compiler.is_compiling() and graph.layers:
                self.named_outputs.append(graph.layers[-1][0])

        self.named_outputs = []
        with contextlib.nullcontext() if self._name is None else self._layers[self._name].register_forward_hook(note):
            yield

    def find(self, watcher: Watcher, logits: Node, class_dim: int | None, size: int) -> Features:
        held = {node: (given, weight) for node, given, weight in watcher.graph.layers}
        found = [node for node in scores.tail_of(logits) if scores.is_layer(node)]
        if self._name is not None:
            found = [node for node in found if node in self.named_outputs] or self.named_outputs
        if not found and watcher.compiled_layer is not None:
            given, weight = watcher.compiled_layer
            if given.shape[:-1].numel() == size and (self._name is None or weight is self._layers[self._name].weight):
                return Features(given.detach().reshape(size, -1).clone(), weight)
        if len(found) != 1 or found[0] not in held:
            raise self._unclear([weight for node, (_, weight) in held.items() if node in found], len(found))
        (layer,) = found
        given, weight = held[layer]
        is_convolution = layer.name.startswith("conv")
        given = given.detach().flatten(1) if is_convolution else given.detach().reshape(-1, given.shape[-1])
        if is_convolution and given.shape[1] != weight.shape[1:].numel():
            raise WiringError("`repair` needs a last layer that sees each row once, but this one slides over an image.")
        numbers = _rows_of(layer, len(given), logits, class_dim)
        if not isinstance(numbers, Tensor) and len(given) == size:
            return Features(given.clone(), weight)
        if numbers is None:
            raise WiringError(f"`repair` cannot match the {len(given)} rows of the last layer to {size} predictions.")
        numbers = numbers if isinstance(numbers, Tensor) else in_order(len(given), size, given.device)
        return Features(given[(numbers - 1).clamp_min(0)], weight, numbers <= 0)

    def _unclear(self, weights: list[Tensor], calls: int) -> WiringError:
        names = [name for name, layer in self._layers.items() if any(layer.weight is weight for weight in weights)]
        if len(names) == 1 or (self._name is not None and calls != 1):
            return WiringError(
                f"`repair` needs the layer {self._name or names[0]!r} to be called once, among the step's last layers, "
                f"but it saw {calls} such calls."
            )
        return WiringError(
            "`repair` cannot tell which layer makes the logits. The candidates are "
            f"{names or list(self._layers)[-8:]}. "
            'Name the one whose inputs are the features, as in repair="net.fc".'
        )


def _is_layer(module: nn.Module) -> bool:
    return hasattr(module, "weight") and not isinstance(module, nn.Embedding | nn.LayerNorm)


def _rows_of(layer: Node, rows: int, logits: Node, class_dim: int | None) -> Numbers:
    def seed(node: Node) -> Numbers:
        if node.name in ops.PRODUCTS or not node.operands:
            return IN_ORDER if node is layer else None
        raise KeyError(node)

    return Trail(rows, seed).per_prediction(logits, class_dim)
