"""Wraps the calls of a step's modules, to skip what need not be traced.

An epoch's first batch is traced whole, and shows which modules only turn inputs into scores. From then on the tracer
steps aside while those run, unless one is given something new from the batch. It never traces attention, metrics or
logging.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torchmetrics import BootStrapper

from lightning_selective.monitor.tracing.patches import (
    CALL,
    Patches,
    current_mode,
    is_compiled_module,
    pop_mode,
    push_mode,
)
from lightning_selective.monitor.tracing.step import tensors_in
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.values import Comparison, Layer, Lineage, Value, union

_METRIC_PACKAGES = ("torchmetrics.classification", "torchmetrics.segmentation", "lightning_selective.metrics")
# These compute differently under any torch function mode.
_FAST_PATHS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)
_LASTING = ("columns", "layers", "scale", "adjusted", "width")
"""The fields of an output's `Value` that hold in any batch."""

Method = tuple[nn.Module, str]


class Networks:
    """Runs the steps of one module under a tracer. ``named`` is the layer that the user named for the repair."""

    def __init__(self, root: nn.Module, is_compiled: bool, named: nn.Module | None = None) -> None:
        modules = set() if is_compiled else set(_modules(root))
        self._methods = {(each, CALL) for each in modules if not (hasattr(each, "update") and hasattr(each, "compute"))}
        self._methods |= {(each, "generate") for each in modules if hasattr(type(each), "generate")}
        self._opaque = {method for method in self._methods if _is_opaque(method[0])}
        self._metrics = list(filter(_is_metric, modules))
        self._loggers = [root] if modules and hasattr(root, "log") else []
        self._called: list[Method] = []
        """The methods that are worth wrapping, as this batch called them under the tracer."""
        self._skipped: dict[Method, tuple[frozenset[int], list[Value]]] = {}
        """For each method that is not traced, the batch's tensors that it was given, and what it returned."""
        self._named, self.has_learned = named, False
        self.has_compiled_part = is_compiled or any(map(is_compiled_module, modules))

    def run(self, tracer: Tracer, step: Callable[..., Any], *args: Any) -> Any:
        """Return ``step(*args)``, traced."""
        with Patches() as patches:
            for method in self._methods:
                patches.wrap(*method, partial(self._call, tracer, method))
            for metric in self._metrics:
                for name in ("forward", "update"):
                    patches.wrap(metric, name, partial(_metric, tracer, metric))
            for module in self._loggers:  # The bookkeeping of `log` would outnumber a small model's operations.
                patches.wrap(module, "log", partial(_log, tracer))
            with tracer:
                return step(*args)

    def _call(self, tracer: Tracer, method: Method, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module, inputs = method[0], []
        if not _is_tracing(tracer) or is_running_step(module):
            return run(*args, **kwargs)
        self._called.append(method)
        with tracer.bookkeeping():
            inputs = [tracer.memory.look_up(tensor) for tensor, _ in tensors_in([*args, *kwargs.values()])]
        given = union(inputs, "columns")
        columns, known = self._skipped.get(method, (given, []))
        if not given <= columns:
            known = []
        if known or method in self._opaque:
            shows_losses = not known and is_compiled_module(module)
            result = run(*args, **kwargs) if shows_losses else _untraced(tracer, run, *args, **kwargs)
            with tracer.bookkeeping():
                _skip(tracer, inputs, known, result)
            return result

        start, called = len(tracer.comparisons.found), len(self._called)
        tracer.depth += 1
        try:
            result = run(*args, **kwargs)
        finally:
            tracer.depth -= 1
        with tracer.bookkeeping():
            outputs = _as_part_of_the_model(tracer, inputs, result)
            if module is self._named:
                tracer.named_layers.append(tracer.last_layer)
            if not self.has_learned:
                if not _only_makes_scores(inputs, outputs, tracer.comparisons.found[start:]):
                    outputs = []
                if outputs and not tracer.keeps_features:  # The calls inside it will be skipped with it.
                    del self._called[called:]
                lasting = [Value(**{name: getattr(value, name) for name in _LASTING}) for value in outputs]
                tracer.module_calls.append((method, given, lasting))
        return result

    def learn(self, tracer: Tracer, traced_layers: frozenset[Layer] = frozenset()) -> None:
        """Start to skip, once a batch has been read. ``traced_layers`` must be seen in every batch."""
        calls = tracer.module_calls
        traced = {method for method, _, outputs in calls if not outputs or union(outputs, "layers") & traced_layers}
        for method, given, outputs in calls:
            if method not in traced:
                self._skipped.setdefault(method, (given, outputs))
                for layer in union(outputs, "layers"):
                    layer.operands = ()
        self._methods = self._opaque.union(self._called)
        self._called, self.has_learned = [], True


def _only_makes_scores(inputs: list[Value], outputs: list[Value], made: list[Comparison]) -> bool:
    """Tell whether each output of a call comes from a new layer, and nothing is predicted or compared in it."""
    given, values = union(inputs, "layers"), inputs + outputs
    if any(value.source for value in values) or any(not value.layers or value.layers & given for value in outputs):
        return False
    return all(each.is_internal for each in union(values, "comparisons").union(made))


def _as_part_of_the_model(tracer: Tracer, inputs: list[Value], result: Any) -> list[Value]:
    """Return a module's outputs. What it adds to them itself, such as a bias, is no adjustment by the step."""
    adjusted = max((value.adjusted for value in inputs), default=0)
    outputs = []
    for tensor, _ in tensors_in(result):
        value = tracer.memory.look_up(tensor)
        if value.adjusted > adjusted:
            value = tracer.memory.remember(tensor, value._replace(adjusted=adjusted), like=tensor)
        if value.source and value.source.value.adjusted > adjusted:
            value.source.value = value.source.value._replace(adjusted=adjusted)
        outputs.append(value)
    return outputs


def _skip(tracer: Tracer, inputs: list[Value], known: list[Value], result: Any) -> None:
    """Give the outputs the values that they had in the first batch, or else those of an unknown network."""
    tracer.note_layer(inputs)
    tensors = [tensor for tensor, _ in tensors_in(result)]
    if len(known) != len(tensors):
        known = [Value(layers=frozenset([Layer()])) for _ in tensors]
    # Each call has layers of its own, or the scores of a clean and a perturbed input would pass for one prediction.
    fresh = {layer: copy.copy(layer) for layer in union(known, "layers")}
    for tensor, value in zip(tensors, known, strict=True):
        seen = tracer.memory.look_up(tensor)
        # Compiled code may show some of its operations and hide its layers, so that its scores would pass for a label.
        is_passed_on = any(seen.lineage is each.lineage for each in inputs)
        if not seen.lineage or (tensor.is_floating_point() and not seen.layers and not is_passed_on):
            layers = frozenset(fresh[layer] for layer in value.layers)
            tracer.memory.remember(tensor, value._replace(lineage=Lineage(tensor), identity=object(), layers=layers))


def _is_opaque(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
    return is_scripted or is_compiled_module(module) or type(module).forward in _FAST_PATHS


def _base_metric(module: nn.Module) -> nn.Module:
    """A bootstrap measures all the rows that it is given, although each of its copies sees only a sample."""
    return module.metrics[0] if isinstance(module, BootStrapper) else module


def _is_metric(module: nn.Module) -> bool:
    return type(_base_metric(module)).__module__.startswith(_METRIC_PACKAGES) and hasattr(module, "update")


def _is_tracing(tracer: Tracer) -> bool:
    return not torch.compiler.is_compiling() and current_mode() is tracer


def is_running_step(module: nn.Module) -> bool:
    """DDP calls the module itself to run a step, with another function in the place of its ``forward``."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not _is_opaque(module) and not _is_metric(module):
        for child in module.children():
            yield from _modules(child)


def _untraced(tracer: Tracer, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_tracing(tracer):
        return run(*args, **kwargs)
    pop_mode()
    try:
        return run(*args, **kwargs)
    finally:
        push_mode(tracer)


def _log(tracer: Tracer, run: Callable[..., Any], /, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    tracer.logged.append((name, value))
    return _untraced(tracer, run, name, value, *args, **kwargs)


def _metric(tracer: Tracer, metric: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Record the comparison that a metric stands for, in place of all that it does."""
    given = dict(zip(("preds", "target"), args, strict=False), **kwargs)
    preds, target = given.get("preds"), given.get("target")
    if _is_tracing(tracer) and torch.is_tensor(preds) and torch.is_tensor(target):
        with tracer.bookkeeping():
            tracer.comparisons.of_metric(_base_metric(metric), tracer.memory.hold(preds), tracer.memory.hold(target))
    return _untraced(tracer, run, *args, **kwargs)
