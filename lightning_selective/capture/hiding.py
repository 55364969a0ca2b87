"""What a watcher need not see, or must not: the inside of networks, torch's attention, metrics and logging.

The first batch is watched whole, and shows which modules have nothing to do with the target. From then on the watcher
is suspended inside those, unless one is given the target after all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_selective.capture import ops, private, scores
from lightning_selective.capture.batches import tensors_in
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.nodes import Node, ancestors
from lightning_selective.capture.watcher import Watcher, unwatched

_NETWORK_METHODS = ("forward", "generate")
_METRIC_PACKAGES = ("torchmetrics.classification", "lightning_selective.metrics")
_FAST_PATHS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)


class Wrap(NamedTuple):
    """While a step is watched, ``owner.method(...)`` is ``around(owner, original, ...)``."""

    owner: Any
    method: str
    around: Callable[..., Any]


class ModuleCall(NamedTuple):
    method: tuple[nn.Module, str]
    depth: int
    nodes: range
    """The places in the graph of those that it made."""
    is_plain: bool
    """Whether it made no loss call, and returned only what depends on parameters."""


class NetworkWatcher(Watcher):
    """A watcher that notes each module's call, or skips the inside of those that need no watching."""

    def __init__(self, graph: Graph, batch_tensors: Sequence[Tensor], targets: Collection[Node]) -> None:
        super().__init__(graph, batch_tensors)
        self.targets = targets
        self.module_calls: list[ModuleCall] = []
        self.depth = 0

    def is_given_the_target(self, arguments: Any) -> bool:
        for tensor, _ in tensors_in(arguments):
            node = self.graph.node_of(tensor)
            if node.after_loss or node.after_meeting:
                return True
            unlearned = ancestors(node, lambda each: () if each.learned else each.operands)
            if node.from_batch and not node.learned and any(each in self.targets for each in unlearned):
                return True
        return False


def watch(watcher: Watcher, wraps: Sequence[Wrap], run: Callable[..., Any], *args: Any) -> Any:
    """Call ``run`` under ``watcher``. The wrappers are partials, so that a module that is copied keeps its own."""
    replaced = []
    for owner, method, around in wraps:
        original = getattr(owner, method)
        replaced.append((vars(owner), method, vars(owner).get(method)))
        vars(owner)[method] = update_wrapper(partial(around, owner, original), original, (), ())
    try:
        with watcher:
            result = run(*args)
    finally:
        for attributes, method, own in reversed(replaced):
            attributes[method] = own
            if own is None:
                del attributes[method]
    watcher.catch_up()
    return result


def _watchable(module: nn.Module) -> Iterator[nn.Module]:
    """``module`` and those inside it, down to any whose inside cannot be watched."""
    if not (private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule | nn.DataParallel)):
        yield module
        for child in () if type(module).forward in _FAST_PATHS else module.children():
            yield from _watchable(child)


def attention_wraps(module: nn.Module) -> list[Wrap]:
    """Torch's own attention modules compute differently under any torch function mode."""
    if type(module).forward in _FAST_PATHS:
        return [Wrap(module, "forward", _attention)]
    return [wrap for child in module.children() for wrap in attention_wraps(child)]


def _attention(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if module.training or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with private.without_torch_functions():
        return forward(*args, **kwargs)


def logging_wrap(module: nn.Module) -> Wrap:
    """The bookkeeping of ``self.log`` would outnumber a small model's operations."""
    return Wrap(module, "log", _log)


def _log(module: nn.Module, log: Callable[..., Any], /, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return log(name, value, *args, **kwargs)
    if isinstance(watcher := private.current_mode(), Watcher) and isinstance(value, Tensor):
        watcher.logged[name] = watcher.graph.node_of(value)
    with private.without_torch_functions():
        return log(name, value, *args, **kwargs)


def metric_wraps(module: nn.Module) -> list[Wrap]:
    """The classification metrics of torchmetrics and of this package, some of which only store their rows."""
    metrics = [each for each in _watchable(module) if type(each).__module__.startswith(_METRIC_PACKAGES)]
    return [Wrap(metric, method, _metric) for metric in metrics for method in ("forward", "update")]


def _metric(metric: Metric, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Show the watchers the comparison that the metric stands for, in place of all that it does."""
    if torch.compiler.is_compiling() or not isinstance(watcher := private.current_mode(), Watcher):
        return method(*args, **kwargs)
    given: dict[str, Any] = {**dict(zip(("preds", "target"), args, strict=False)), **kwargs}
    with unwatched():
        result = method(*args, **kwargs)
    preds, target = given["preds"], given["target"]
    if preds.is_floating_point() and preds.ndim > target.ndim and preds.shape[1] > 1:
        preds = preds.argmax(1)
    elif preds.is_floating_point() and (node := watcher.graph.node_of(preds)).decision in (None, *_soft(node)):
        preds = preds > 0.5 * scores.ends_in_probabilities(node)
    if preds.shape == target.shape and preds.device == target.device:
        is_right = preds == target
        if (ignored := getattr(metric, "ignore_index", None)) is not None:
            is_right.logical_and(target != ignored)
    return result


def _soft(node: Node) -> list[Node]:
    return [node.decision] if node.decision is not None and node.decision.name in ops.SOFT_DECISIONS else []


def noting_wraps(module: nn.Module) -> list[Wrap]:
    """For the first batch."""
    modules = dict.fromkeys(each for each in _watchable(module) if not isinstance(each, Metric))
    methods = [(each, name) for each in modules for name in _NETWORK_METHODS if hasattr(type(each), name)]
    return [Wrap(module, name, partial(_note_call, name)) for module, name in methods]


def _note_call(name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(watcher := private.current_mode(), NetworkWatcher):
        return forward(*args, **kwargs)
    graph, start, losses = watcher.graph, len(watcher.graph.nodes), len(watcher.calls)
    watcher.depth += 1
    try:
        result = forward(*args, **kwargs)
    finally:
        watcher.depth -= 1
    with unwatched():
        outputs = [graph.node_of(tensor) for tensor, _ in tensors_in(result)]
    is_plain = len(watcher.calls) == losses and bool(outputs) and all(node.learned for node in outputs)
    watcher.module_calls.append(ModuleCall((module, name), watcher.depth, range(start, len(graph.nodes)), is_plain))
    return result


def skipping_wraps(watcher: NetworkWatcher, targets: Collection[Node], needed: Collection[Node]) -> list[Wrap]:
    """For the later batches: the outermost modules that touched neither the target nor a ``needed`` node."""
    of_target, touched = set(targets), [0]
    for node in watcher.graph.nodes:
        touches = not of_target.isdisjoint(node.operands)
        if touches and not node.learned:
            of_target.add(node)
        touched.append(touched[-1] + (touches or node.after_loss or node.after_meeting or node in needed))
    calls = watcher.module_calls
    watched = {
        each.method for each in calls if not each.is_plain or touched[each.nodes.stop] > touched[each.nodes.start]
    }
    skipped: dict[tuple[nn.Module, str], None] = {}
    inside = None
    for call in reversed(calls):  # a call then comes before those that it made
        if inside is None or call.depth <= inside:
            inside = None if call.method in watched else call.depth
            skipped |= {} if inside is None else {call.method: None}
    return [Wrap(module, name, _skip) for module, name in skipped]


def _skip(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(watcher := private.current_mode(), NetworkWatcher):
        return forward(*args, **kwargs)
    private.pop_mode()
    try:
        # With two callbacks, each watcher knows only what it needs itself.
        if not isinstance(private.current_mode(), Watcher) and not watcher.is_given_the_target(
            [*args, *kwargs.values()]
        ):
            result = forward(*args, **kwargs)
            for tensor, _ in tensors_in(result):
                if not watcher.graph.knows(tensor):
                    node = watcher.graph.bind(tensor, Node(tensor))
                    node.name, node.learned = ops.NETWORK, True
            return result
    finally:
        private.push_mode(watcher)
    return forward(*args, **kwargs)
