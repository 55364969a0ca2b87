"""What a tracer need not see, or must not: the inside of networks, of torch's attention, of metrics and of logging.

The first batch is traced whole, and shows which modules only turn inputs into scores. From then on the tracer steps
aside while those run, unless one is given something new from the batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_selective.monitor.tracing import private
from lightning_selective.monitor.tracing.batch import tensors_in
from lightning_selective.monitor.tracing.choosing import is_internal
from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Layer
from lightning_selective.monitor.tracing.patches import CALL, Patches, is_running_step
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.trails import Trail

_METRIC_PACKAGES = ("torchmetrics.classification", "torchmetrics.segmentation", "lightning_selective.metrics")
# These compute differently under any torch function mode.
_FAST_PATHS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)

Method = tuple[nn.Module, str]


class _Call(NamedTuple):
    """One call of a module in the first batch."""

    method: Method
    depth: int
    inputs: list[Facts]
    outputs: list[Facts]
    pairings: range
    """The places of those that it made."""


def _is_opaque(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
    return is_scripted or private.is_compiled(module) or type(module).forward in _FAST_PATHS


def _is_metric(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_METRIC_PACKAGES) and hasattr(module, "update")


def _modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if _is_opaque(module) or _is_metric(module) else module.children():
        yield from _modules(child)


class Networks:
    """Runs the steps of one module under a tracer."""

    def __init__(self, root: nn.Module, is_compiled: bool) -> None:
        modules = [] if is_compiled else list(dict.fromkeys(_modules(root)))
        self._root = None if is_compiled else root
        self._metrics = list(filter(_is_metric, modules))
        self._methods = [
            (each, CALL) for each in modules if not hasattr(each, "update") or not hasattr(each, "compute")
        ]
        self._methods += [(each, "generate") for each in modules if hasattr(type(each), "generate")]
        self._calls: list[_Call] = []
        self._skipped: dict[Method, _Call] | None = None
        self.has_compiled_part = is_compiled or any(map(private.is_compiled, modules))

    def run(self, tracer: Tracer, step: Callable[..., Any], *args: Any) -> Any:
        self._calls.clear()
        with Patches() as patches:
            for module, name in self._methods:
                patches.wrap(module, name, partial(self._call, tracer, (module, name)))
            for metric in self._metrics:
                for name in ("forward", "update"):
                    patches.wrap(metric, name, partial(_metric, tracer, metric))
            if hasattr(self._root, "log"):  # its bookkeeping would outnumber a small model's operations
                patches.wrap(self._root, "log", partial(_log, tracer))
            with tracer:
                outputs = step(*args)
        tracer.note_returned(outputs)
        return outputs

    def _call(self, tracer: Tracer, method: Method, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.current_mode() is not tracer or is_running_step(method[0]):
            return run(*args, **kwargs)
        module, inputs = method[0], []
        with tracer.bookkeeping():
            inputs = [tracer.memory.facts_of(tensor) for tensor, _ in tensors_in([*args, *kwargs.values()])]
        known = (self._skipped or {}).get(method)
        known_outputs = known.outputs if known is not None and _given(inputs) <= _given(known.inputs) else []
        if known_outputs or _is_opaque(module):
            sees_losses = not known_outputs and private.is_compiled(module)
            result = run(*args, **kwargs) if sees_losses else _untraced(tracer, run, *args, **kwargs)
            with tracer.bookkeeping():
                self._skip(tracer, inputs, known_outputs, result)
            return result

        start = len(tracer.pairings.found)
        tracer.depth += 1
        try:
            result = run(*args, **kwargs)
        finally:
            tracer.depth -= 1
        with tracer.bookkeeping():
            self._note_call(tracer, method, inputs, result, range(start, len(tracer.pairings.found)))
        return result

    def _note_call(self, tracer: Tracer, method: Method, inputs: list[Facts], result: Any, made: range) -> None:
        # What a module adds to its own output before it returns, such as a bias, is part of the model.
        adjusted = max((facts.adjusted for facts in inputs), default=0)
        outputs = []
        for tensor, _ in tensors_in(result):
            outputs.append(tracer.memory.facts_of(tensor))
            if outputs[-1].adjusted > adjusted:
                outputs[-1] = tracer.memory.revise(tensor, outputs[-1]._replace(adjusted=adjusted))
            if outputs[-1].source is not None:
                source = outputs[-1].source
                source.facts = source.facts._replace(adjusted=min(adjusted, source.facts.adjusted))
        if self._skipped is None:
            self._calls.append(_Call(method, tracer.depth, list(map(_bare, inputs)), list(map(_bare, outputs)), made))

    def _skip(self, tracer: Tracer, inputs: list[Facts], known: list[Facts], result: Any) -> None:
        """Give the outputs the facts that they had in the first batch, or else those of an unknown network."""
        tracer.note_layer(inputs)
        tensors = [tensor for tensor, _ in tensors_in(result)]
        if len(known) != len(tensors):
            known = [Facts(layers=frozenset([Layer()])) for _ in tensors]
        for tensor, facts in zip(tensors, known, strict=True):
            if tracer.memory.facts_of(tensor) is UNKNOWN:
                tracer.memory.remember(tensor, facts._replace(trail=Trail(tensor)))

    def learn(self, tracer: Tracer, traced_layers: frozenset[Layer] = frozenset()) -> None:
        """Call it once a batch has been read. ``traced_layers`` must be seen in every batch."""
        if self._skipped is not None:
            return

        def only_makes_scores(call: _Call) -> bool:
            given = frozenset().union(*(facts.layers for facts in call.inputs)) | traced_layers
            are_new = [facts.layers and not facts.layers & given and facts.is_linear for facts in call.outputs]
            is_alone = all(is_internal(tracer.pairings.found[place]) for place in call.pairings)
            return bool(are_new) and all(are_new) and is_alone and all(facts.is_linear for facts in call.inputs)

        traced = {call.method for call in self._calls if not only_makes_scores(call)}
        self._skipped, watched, inside = {}, set(), None
        for call in reversed(self._calls):  # a call then comes before those that it made
            if inside is None or call.depth <= inside:
                inside = None if call.method in traced else call.depth
                watched.add(call.method)
                if inside is not None:
                    self._skipped[call.method] = call
        self._methods = [each for each in self._methods if each in watched or _is_opaque(each[0])]
        for call in self._skipped.values():
            for layer in (layer for facts in (*call.inputs, *call.outputs) for layer in facts.layers):
                layer.inputs = layer.weight = None
        self._calls = []


def _bare(facts: Facts) -> Facts:
    """What holds for any batch. ``is_linear`` is false if the tensor is more than scores, and so must be traced."""
    is_plain = facts.source is None and all(map(is_internal, facts.pairings))
    kept = {name: getattr(facts, name) for name in ("columns", "layers", "scale", "adjusted", "width")}
    return Facts(**kept, is_linear=is_plain)


def _given(inputs: list[Facts]) -> frozenset[int]:
    return frozenset().union(*(facts.columns for facts in inputs))


def _untraced(tracer: Tracer, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or private.current_mode() is not tracer:
        return run(*args, **kwargs)
    private.pop_mode()
    try:
        return run(*args, **kwargs)
    finally:
        private.push_mode(tracer)


def _log(tracer: Tracer, run: Callable[..., Any], /, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    tracer.note_logged(name, value)
    return _untraced(tracer, run, name, value, *args, **kwargs)


def _metric(tracer: Tracer, metric: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Record the comparison that a metric stands for, in place of all that it does."""
    given = {**dict(zip(("preds", "target"), args, strict=False)), **kwargs}
    preds, target = given.get("preds"), given.get("target")
    is_traced = not torch.compiler.is_compiling() and private.current_mode() is tracer
    if is_traced and torch.is_tensor(preds) and torch.is_tensor(target):
        with tracer.bookkeeping():
            tracer.pairings.of_metric(metric, preds, target)
    return _untraced(tracer, run, *args, **kwargs)
