"""What entered the layer that made the logits."""

from typing import NamedTuple

from torch import Tensor, nn

from lightning_selective.capture import ops, scores
from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.graph import Node
from lightning_selective.capture.trail import IN_ORDER, Numbers, Trail, in_order
from lightning_selective.capture.watcher import Watcher


class Features(NamedTuple):
    values: Tensor
    """``[N, D]``, a row for each prediction."""
    weight: Tensor
    """Of the layer."""
    untraced: Tensor | None = None


class FeatureFinder:
    def __init__(self, module: nn.Module, layer: str | None) -> None:
        kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        self._layers = {name: each for name, each in module.named_modules() if isinstance(each, kinds)}
        self._name = layer
        if layer is not None and layer not in self._layers:
            raise WiringError(
                f"`repair` names {layer!r}, which is no linear or convolutional layer of the module. Its last ones are "
                f"{list(self._layers)[-8:]}."
            )

    def find(self, watcher: Watcher, logits: Node, class_dim: int | None, size: int) -> Features:
        tail = scores.tail_of(logits)
        held = {node: (given, weight) for node, given, weight in watcher.graph.layers}
        found = [node for node in tail if scores.is_layer(node)]
        if self._name is not None:
            weight = self._layers[self._name].weight
            named = [node for node in held if held[node][1] is weight]
            found = [node for node in found if node in named] or named
        if not found and watcher.compiled_layer is not None:
            given, weight = watcher.compiled_layer
            if given.shape[:-1].numel() == size and (self._name is None or weight is self._layers[self._name].weight):
                return Features(given.detach().reshape(size, -1).clone(), weight)
        if len(found) != 1 or found[0] not in held or not self._names_of([held[found[0]][1]]):
            raise self._unclear([weight for node, (_, weight) in held.items() if node in found], len(found))

        (layer,) = found
        given, weight = held[layer]
        given = given.detach().reshape(-1, given.shape[-1]) if layer.name == "linear" else given.detach().flatten(1)
        if given.shape[1] != weight[0].numel():
            raise WiringError("`repair` needs a last layer that sees each row once, but this one slides over an image.")
        numbers = _rows_of(layer, len(given), logits, class_dim)
        if not isinstance(numbers, Tensor) and len(given) == size:
            return Features(given.clone(), weight)
        if numbers is None:
            raise WiringError(f"`repair` cannot match the {len(given)} rows of the last layer to {size} predictions.")
        numbers = numbers if isinstance(numbers, Tensor) else in_order(len(given), size, given.device)
        return Features(given[(numbers - 1).clamp_min(0)], weight, numbers <= 0)

    def _names_of(self, weights: list[Tensor]) -> list[str]:
        return [name for name, layer in self._layers.items() if any(layer.weight is weight for weight in weights)]

    def _unclear(self, weights: list[Tensor], calls: int) -> WiringError:
        names = self._names_of(weights)
        candidates = names or list(self._layers)[-8:]
        if len(names) == 1 or (self._name is not None and calls != 1):
            return WiringError(
                f"`repair` needs the layer {self._name or names[0]!r} to be called once, among the step's last layers, "
                f"but it saw {calls} such calls."
            )
        return WiringError(
            f"`repair` cannot tell which layer makes the logits. The candidates are {candidates}. "
            'Name the one whose inputs are the features, as in repair="net.fc".'
        )


def _rows_of(layer: Node, rows: int, logits: Node, class_dim: int | None) -> Numbers:
    def seed(node: Node) -> Numbers:
        if node.name in ops.PRODUCTS or not node.operands:
            return IN_ORDER if node is layer else None
        raise KeyError(node)

    return Trail(rows, seed).per_prediction(logits, class_dim)
