"""What entered the layer that made the logits, which the repair needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.monitor.tracing.errors import WiringError
from lightning_selective.monitor.tracing.patches import CALL, Patches
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.rows import Rows
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.trails import agreed, follow


class FeatureFinder:
    """The layer may be any module or function that multiplies each row by one matrix."""

    def __init__(self, module: nn.Module, name: str | None) -> None:
        self._modules = {
            name: each
            for name, each in module.named_modules()
            if hasattr(each, "weight") and not isinstance(each, nn.Embedding | nn.LayerNorm)
        }
        self._name = name
        self.layers: list[Any] = []
        """The calls of the named layer in this step. After `find`, the one call that gave the features."""
        if name is not None and name not in self._modules:
            raise WiringError(
                f"`repair` names {name!r}, which is no linear or convolutional layer of the module. Its last ones are "
                f"{list(self._modules)[-8:]}."
            )

    @contextlib.contextmanager
    def following(self, tracer: Tracer) -> Iterator[None]:
        """Note the calls of the named layer, as its weight may be computed anew at each."""

        def note(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self.layers.append(tracer.last_layer)
            return result

        self.layers = []
        with Patches() as patches:  # a hook would be saved with the network, if the step saves that
            if self._name is not None:
                patches.wrap(self._modules[self._name], CALL, note)
            yield

    def find(self, tracer: Tracer, reading: Reading, rows: Rows) -> tuple[Tensor, Tensor]:
        """``[N, D]`` features, and the layer's weight. A prediction of several rows gets NaN, which no fit takes."""
        last = [layer for layer in reading.pairing.layers if layer.inputs is not None]
        if self._name is not None:
            last = [layer for layer in last if layer in self.layers] or self.layers
        self.layers = last
        if not last and tracer.compiled_layer is not None:
            inputs, weight = tracer.compiled_layer
            is_named = self._name is None or weight is self._modules[self._name].weight
            if is_named and inputs.shape[:-1].numel() == rows.size:
                return inputs.detach().reshape(rows.size, -1).clone(), weight
        if len(last) != 1:
            names = [name for name, each in self._modules.items() if any(each.weight is layer.weight for layer in last)]
            raise ValueError(
                "`repair` needs one call of one layer that makes the logits. The candidates are "
                f"{names or list(self._modules)[-8:]}. Name the one whose inputs are the features, as in "
                'repair="net.fc".'
            )
        (layer,) = last
        assert layer.inputs is not None and layer.weight is not None and layer.trail is not None
        inputs, weight, trail = layer.inputs.tensor.detach(), layer.weight, layer.trail
        inputs = inputs.flatten(1) if weight.ndim > 2 else inputs.reshape(-1, inputs.shape[-1])
        if weight.ndim > 2 and inputs.shape[1] != weight.shape[1:].numel():
            raise ValueError("`repair` needs a last layer that sees each row once, but this one slides over an image.")
        scores = reading.pairing.scores
        is_moved = (
            scores.facts.trail is not trail and scores.facts.trail is not None and bool(scores.facts.trail.parents)
        )
        if len(inputs) == rows.size and not is_moved:
            return inputs.clone(), weight
        if (
            not is_moved
            or len(inputs) < rows.size
            or trail.size // len(inputs) < scores.classes * (scores.class_dim is not None)
        ):
            raise ValueError(
                f"`repair` needs a last layer with one row for each prediction, but it has {len(inputs)} for "
                f"{rows.size}."
            )
        of_layer = (trail.numbers() - 1) // (trail.size // len(inputs)) + 1
        numbers = follow(scores.facts.trail, {trail: lambda: of_layer})  # type: ignore[arg-type]
        if scores.class_dim is not None:
            by_class = numbers.view(scores.held.tensor.shape).movedim(scores.class_dim, -1)
            numbers = agreed(by_class.reshape(-1, scores.classes))
        numbers = rows.per_prediction(numbers).to(inputs.device)
        return inputs[(numbers - 1).clamp_min(0)].masked_fill(numbers[:, None] < 0, torch.nan), weight
