"""Wrapping the calls of a step's modules, to skip what need not be traced.

The first batch is traced whole, and shows which modules only turn inputs into scores. From then on the tracer steps
aside while those run, unless one is given something new from the batch. It never traces attention, metrics or logging.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_selective.monitor.tracing import private
from lightning_selective.monitor.tracing.choosing import is_internal
from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Layer
from lightning_selective.monitor.tracing.patches import CALL, Patches
from lightning_selective.monitor.tracing.step import tensors_in
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.trails import Trail

_METRIC_PACKAGES = ("torchmetrics.classification", "torchmetrics.segmentation", "lightning_selective.metrics")
# These compute differently under any torch function mode.
_FAST_PATHS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)

Method = tuple[nn.Module, str]


class _ModuleCall(NamedTuple):
    """One call of a module in the first batch."""

    method: Method
    depth: int
    inputs: list[Facts]
    outputs: list[Facts]
    pairings: list[Any]
    """Those that were recorded during the call."""


class Networks:
    """Runs the steps of one module under a tracer. ``named`` is the layer that the user named for the repair."""

    def __init__(self, root: nn.Module, is_compiled: bool, named: nn.Module | None = None) -> None:
        modules = [] if is_compiled else list(dict.fromkeys(_modules(root)))
        self._methods = [(each, CALL) for each in modules if not (hasattr(each, "update") and hasattr(each, "compute"))]
        self._methods += [(each, "generate") for each in modules if hasattr(type(each), "generate")]
        self._metrics = list(filter(_is_metric, modules))
        self._loggers = [each for each in modules[:1] if hasattr(each, "log")]
        self._calls: list[_ModuleCall] = []
        self._skipped: dict[Method, _ModuleCall] = {}
        self._named, self._has_learned = named, False
        self.named_layers: list[Any] = []
        """The layers that the named module ran in this step. Its weight may be computed anew at each call."""
        self.has_compiled_part = is_compiled or any(map(private.is_compiled, modules))

    def run(self, tracer: Tracer, step: Callable[..., Any], *args: Any) -> Any:
        """Return ``step(*args)``, traced."""
        self._calls, self.named_layers = [], []
        with Patches() as patches:
            for method in self._methods:
                patches.wrap(*method, partial(self._call, tracer, method))
            for metric in self._metrics:
                for name in ("forward", "update"):
                    patches.wrap(metric, name, partial(_metric, tracer, metric))
            for module in self._loggers:  # The bookkeeping of `log` would outnumber a small model's operations.
                patches.wrap(module, "log", partial(_log, tracer))
            with tracer:
                outputs = step(*args)
        tracer.note_returned(outputs)
        return outputs

    def _call(self, tracer: Tracer, method: Method, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module, inputs = method[0], []
        if not _is_tracing(tracer) or is_running_step(module):
            return run(*args, **kwargs)
        with tracer.bookkeeping():
            inputs = [tracer.memory.facts_of(tensor) for tensor, _ in tensors_in([*args, *kwargs.values()])]
        known = self._skipped.get(method)
        outputs = known.outputs if known and _columns_of(inputs) <= _columns_of(known.inputs) else []
        if outputs or _is_opaque(module):
            shows_losses = not outputs and private.is_compiled(module)
            result = run(*args, **kwargs) if shows_losses else _untraced(tracer, run, *args, **kwargs)
            with tracer.bookkeeping():
                self._skip(tracer, inputs, outputs, result)
            return result

        start = len(tracer.pairings.found)
        tracer.depth += 1
        try:
            result = run(*args, **kwargs)
        finally:
            tracer.depth -= 1
        with tracer.bookkeeping():
            self._note_call(tracer, method, inputs, result, tracer.pairings.found[start:])
        return result

    def _note_call(self, tracer: Tracer, method: Method, inputs: list[Facts], result: Any, made: list[Any]) -> None:
        # What a module adds to its own output before it returns, such as a bias, is part of the model.
        adjusted = max((facts.adjusted for facts in inputs), default=0)
        outputs = []
        for tensor, _ in tensors_in(result):
            facts = tracer.memory.facts_of(tensor)
            if facts.adjusted > adjusted:
                facts = tracer.memory.revise(tensor, facts._replace(adjusted=adjusted))
            if facts.source is not None:
                source = facts.source
                source.facts = source.facts._replace(adjusted=min(adjusted, source.facts.adjusted))
            outputs.append(facts)
        if method[0] is self._named:
            self.named_layers.append(tracer.last_layer)
        if not self._has_learned:
            self._calls.append(_ModuleCall(method, tracer.depth, _lasting(inputs), _lasting(outputs), made))

    def _skip(self, tracer: Tracer, inputs: list[Facts], known: list[Facts], result: Any) -> None:
        """Give the outputs the facts that they had in the first batch, or else those of an unknown network."""
        tracer.note_layer(inputs)
        tensors = [tensor for tensor, _ in tensors_in(result)]
        if len(known) != len(tensors):
            known = [Facts(layers=frozenset([Layer()])) for _ in tensors]
        for tensor, facts in zip(tensors, known, strict=True):
            if tracer.memory.facts_of(tensor) is UNKNOWN:
                tracer.memory.remember(tensor, facts._replace(trail=Trail(tensor)))

    def learn(self, traced_layers: Iterable[Layer] = ()) -> None:
        """Decide what to skip, once a batch has been read. ``traced_layers`` must be seen in every batch."""
        if self._has_learned:
            return

        def only_makes_scores(call: _ModuleCall) -> bool:
            given = set(traced_layers).union(*(facts.layers for facts in call.inputs))
            are_new = [facts.layers and not facts.layers & given for facts in call.outputs]
            are_plain = [facts.is_linear for facts in call.inputs + call.outputs]
            return bool(are_new) and all(are_new) and all(are_plain) and all(map(is_internal, call.pairings))

        traced = {call.method for call in self._calls if not only_makes_scores(call)}
        wrapped, skipped_depth = set(), torch.inf
        for call in reversed(self._calls):  # In this order, a call comes before those that it made.
            if call.depth > skipped_depth:
                continue
            wrapped.add(call.method)
            skipped_depth = torch.inf if call.method in traced else call.depth
            if call.method not in traced:
                self._skipped[call.method] = call._replace(pairings=[])
        for call in self._skipped.values():
            for facts in call.inputs + call.outputs:
                for layer in facts.layers:
                    layer.inputs = layer.weight = None
        self._methods = [each for each in self._methods if each in wrapped or _is_opaque(each[0])]
        self._calls, self._has_learned = [], True


def _is_opaque(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
    return is_scripted or private.is_compiled(module) or type(module).forward in _FAST_PATHS


def _is_metric(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_METRIC_PACKAGES) and hasattr(module, "update")


def _is_tracing(tracer: Tracer) -> bool:
    return not torch.compiler.is_compiling() and private.current_mode() is tracer


def is_running_step(module: nn.Module) -> bool:
    """DDP calls the module itself to run a step, with another function in the place of its ``forward``."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not _is_opaque(module) and not _is_metric(module):
        for child in module.children():
            yield from _modules(child)


def _lasting(tensors: list[Facts]) -> list[Facts]:
    """Keep the facts that hold in any batch. ``is_linear`` becomes false for a tensor that is more than scores."""
    lasting = []
    for facts in tensors:
        is_plain = facts.source is None and all(map(is_internal, facts.pairings))
        kept = {name: getattr(facts, name) for name in ("columns", "layers", "scale", "adjusted", "width")}
        lasting.append(Facts(**kept, is_linear=is_plain))
    return lasting


def _columns_of(inputs: list[Facts]) -> set[int]:
    return {column for facts in inputs for column in facts.columns}


def _untraced(tracer: Tracer, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_tracing(tracer):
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
    given = dict(zip(("preds", "target"), args, strict=False), **kwargs)
    preds, target = given.get("preds"), given.get("target")
    if _is_tracing(tracer) and torch.is_tensor(preds) and torch.is_tensor(target):
        with tracer.bookkeeping():
            tracer.pairings.of_metric(metric, preds, target)
    return _untraced(tracer, run, *args, **kwargs)
