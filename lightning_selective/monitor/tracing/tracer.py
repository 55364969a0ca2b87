"""`Tracer` sees every torch call of a step, and notes what is known of each result."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional as F

from lightning_selective.monitor.tracing import propagation
from lightning_selective.monitor.tracing.comparisons import Comparisons, terms_of
from lightning_selective.monitor.tracing.operations import (
    INEQUALITIES,
    TESTS,
    Call,
    by_position,
    operation_of,
    tensors_among,
)
from lightning_selective.monitor.tracing.patches import current_mode, pop_mode, push_mode, without_torch_functions
from lightning_selective.monitor.tracing.values import Comparison, Layer, Lineage, Memory, Value, union

_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in _LOSSES}
_SUMS_OF_PRODUCTS = ("kl_div", "einsum")
_MAY_DECIDE = ("sigmoid", "round", *TESTS)


def reduction_of(arguments: dict[str, Any]) -> str:
    """Return the reduction of a loss call, which may use torch's older arguments."""
    if arguments.get("reduce") is False:
        return "none"
    return "sum" if arguments.get("size_average") is False else arguments.get("reduction", "mean")


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide work from every tracer, also from that of another instance of the callback."""
    tracers = []
    while isinstance(current_mode(), Tracer):
        tracers.append(pop_mode())
    try:
        yield
    finally:
        while tracers:
            push_mode(tracers.pop())


class Tracer(overrides.TorchFunctionMode):
    """Traces one step. A failure of its own never reaches the step: it waits for `raise_failure`.

    Compiled code cannot be traced. There it sees only the calls of torch's losses, and the last linear layer.
    """

    replacement: Any = None
    """The `LossReplacement`, in a training step with group DRO."""
    compiled_layer: tuple[Tensor, Tensor] | None = None
    last_layer: Layer | None = None
    has_run_layer = False
    depth = 0
    """How many modules are running."""
    moves_rows = False
    """Whether the step itself reordered any tensor."""
    reads_labels = False
    """Whether the step brought the value of a label to the host."""
    applies_threshold = False
    """Whether the step tested any tensor against a number that is not the usual threshold of a score."""
    _failure: Exception | None = None

    def __init__(self, keeps_features: bool = False, has_labels: bool = False) -> None:
        super().__init__()
        self.keeps_features, self.has_labels = keeps_features, has_labels
        self.memory, self.comparisons = Memory(), Comparisons()
        self.compiled_losses: list[Any] = []
        """The name and the arguments of each."""
        self.module_calls: list[Any] = []
        """What `Networks` notes of each call of a module, in the first batch."""
        self.named_layers: list[Any] = []
        """The layers that the module named for the repair ran. Its weight may be computed anew at each call."""
        self.exported: list[Value] = []
        """The tensors that left torch: as arrays, as lists, or one probability at a time."""
        self.items: dict[float, Value] = {}
        """Those that left it as numbers, by the number."""
        self.logged: list[tuple[str, Any]] = []
        """The name and the value of each figure that the step logged."""

    def close(self) -> None:
        """Let go of the step's tensors, without waiting for the garbage collector."""
        self.memory.entries.clear()
        self.replacement = self._failure = None

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Do work in the middle of the step, which no tracer sees, and whose failure the step must not see."""
        try:
            with without_torch_functions():
                yield
        except Exception as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        """Raise any failure of the tracer. Call it before reading the records, which a failure leaves incomplete."""
        if self._failure:
            raise self._failure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES:
            positional = dict(zip(_PARAMETERS[func.__name__], args))  # noqa: B905  (torch.compile 2.8 has no strict)
            return self._loss(func, {**positional, **kwargs})
        if torch.compiler.is_compiling():
            if self.keeps_features and func is F.linear:
                self.compiled_layer = args[0], args[1]
            return func(*args, **kwargs)
        name, kind, in_place = operation_of(func)
        if kind == "attribute":
            return func(*args, **kwargs)

        placed, named = by_position(args, kwargs)
        written = named.pop("out", None)
        given = tensors_among([*placed, *named.values()])
        if placed and (in_place or named.get("inplace")):
            written = placed[0]
        operands: list[Value] = []
        if written is not None:
            with self.bookkeeping():
                if name in _MAY_DECIDE:  # These may overwrite scores that will be read.
                    operands = list(map(self.memory.hold, given))
                self.memory.before_write(written)

        result = func(*args, **kwargs)

        with self.bookkeeping():
            operands = operands or list(map(self.memory.hold, given))
            if name in INEQUALITIES and isinstance(placed[-1], float):
                self.applies_threshold |= placed[-1] not in (0, 0.5, 1)
            if name == "item":
                self.items[result] = operands[0]
                self.reads_labels |= bool(operands[0].origins)
            if name in ("numpy", "array", "tolist") or (name == "item" and operands[0].source):
                self.exported.append(self.memory.look_up(given[0]))
            elif name == "tensor" and self.exported and not given:  # It may be a figure that was made of them.
                self.logged += [("", each) for each in placed]
            elif kind == "layer" or any(operand.lineage for operand in operands):
                outputs = tensors_among(result if written is None else written)
                for position in range(1 if "pack" in name else len(outputs)):
                    self._observe(Call(name, func, placed, named, operands, outputs, position), kind, written)
                # A subclass of Tensor may return what was written as a new object.
                if written is not None and result is not written and isinstance(result, Tensor):
                    self.memory.remember(result, self.memory.look_up(written), like=written)
        if self.replacement is not None and name in ("sum", "mean") and not result.ndim:
            return self.replacement.on_sum(given[0], result)
        return result

    def _loss(self, func: Any, arguments: dict[str, Any]) -> Tensor:
        if self.replacement is not None:
            return self.replacement.on_loss(func, arguments)
        result = func(**arguments)
        if torch.compiler.is_compiling():
            copies = {name: arguments[name].detach().clone() for name in ("input", "target")}
            self.compiled_losses.append((func.__name__, {**arguments, **copies}))
            return result
        with self.bookkeeping(), contextlib.suppress(RuntimeError):  # The latter is raised inside vmap.
            loss = self.note_loss(func.__name__, arguments, result)
            if self.reads_labels and loss.kept is not None:  # The weights may be the batch's own shares.
                loss.faults["its loss has a weight of 0 for a whole batch"] = ~loss.kept.any()
        return result

    def note_loss(self, name: str, arguments: dict[str, Any], result: Tensor | None) -> Comparison:
        """Record a call of one of torch's losses, and its ``result`` if the step goes on with that."""
        hold, weight = self.memory.hold, arguments.get("weight")
        with without_torch_functions():
            weight = None if weight is None else hold(weight)
            loss = self.comparisons.of_loss(
                name, hold(arguments["input"]), hold(arguments["target"]), weight, self.has_labels
            )
            loss.ignore_index = arguments.get("ignore_index")
            if result is not None and result.ndim:
                loss.terms = Lineage(result)
                self.comparisons.unused[loss.terms] = self.memory.remember(result, terms_of(loss))
            elif result is not None:
                self.memory.remember(result, Value(Lineage(result), sums=frozenset([(loss, None)])))
        return loss

    def losses_in(self, number: Any) -> frozenset[Any]:
        """Return the losses among the `Value.sums` of a tensor, or of a number that was taken from one."""
        value = self.items.get(number, Value()) if isinstance(number, float) else self.memory.look_up(number)
        return frozenset(each for each in value.sums if not each[0].is_metric)

    def note_layer(self, inputs: list[Value]) -> None:
        """Record that these went into a layer or a network, so their own layers did not make the step's scores."""
        self.has_run_layer = True
        for layer in union(inputs, "layers"):
            layer.is_hidden = True

    def _observe(self, call: Call, kind: str, written: Any) -> None:
        """Give the call's output its value. Terms that it does not pass on have been summed up."""
        if call.name == "broadcast_tensors":  # Each output comes from its own operand.
            call, kind = replace(call, name="expand", operands=[call.operands[call.position]]), "move"
        like = call.first.tensor if kind in ("cast", "pick", "move") else None
        try:
            value = self._value_of(call, kind)
            if kind == "layer" and written is not None:  # Compiled code, which may apply a sigmoid to it out of sight.
                value = value._replace(scale=None)
            if call.terms and not value.comparisons:
                value = self.comparisons.sum_up(call.terms, value)
            if written is not None and call.name != "set":
                value = self.memory.after_write(call.output, value)
            elif call.output is not like:
                value = self.memory.remember(call.output, value, like)
            if value.comparisons:
                for terms in call.terms:
                    self.comparisons.unused.pop(terms.lineage, None)
                self.comparisons.unused[value.lineage] = value
        except Exception:  # as with sparse tensors, or inside vmap
            _lose_terms(call)
            self.memory.remember(call.output, propagation.merged(call.operands, Lineage(torch.empty(0))))

    def _value_of(self, call: Call, kind: str) -> Value:
        """Return what is known of the call's output."""
        is_product = call.name in _SUMS_OF_PRODUCTS and call.learned and any(each.is_one_hot for each in call.labels)
        if is_product and call.output.shape == call.first.shape[: call.output.ndim]:
            product = self.comparisons.of_elements(replace(call, name="mul", outputs=[call.first.tensor]))
            if product:
                return terms_of(product).moved(Lineage(call.output, [product.terms]))
        match kind:
            case "cast":
                return propagation.cast(call)
            case "join":
                return propagation.join(call)
            case "layer":
                return self._layer(call)
            case "move":
                self.moves_rows |= not self.depth and call.name in ("flip", "flipud", "roll")
                return propagation.move(call)
            case "pick":
                return self._pick(call)
            case "write":
                return self._write(call)
            case "reduction" if len(call.operands) == 1:  # With two, it is the larger of them.
                return self.comparisons.decide(call) or propagation.reduce(call)
            case "softmax" if call.learned and not call.terms:
                return self.comparisons.normalise(call)
            case "other":
                self.comparisons.note_mixing(call)
                return propagation.opaque(call)
        return self._elementwise(call)

    def _pick(self, call: Call) -> Value:
        data, *masks = call.operands
        if not data.lineage:
            return propagation.look_up(call.last, call.output)
        is_listed = call.name == "getitem" and not isinstance(call.args[1], int | slice | tuple)
        if not self.depth and (masks or is_listed):
            self.moves_rows = True
        comparison = self.comparisons.of_pick(call)
        if comparison:
            return terms_of(comparison)
        if any(each.is_breakdown(mask) for each in data.comparisons for mask in masks):
            return propagation.opaque(call)
        return propagation.move(call)

    def _write(self, call: Call) -> Value:
        first, *others = call.operands
        if first.comparisons and call.name == "setitem" and not self.memory.look_up(call.args[2]).layers:
            places = torch.zeros_like(first.tensor, dtype=torch.bool)  # as in `losses[~keep] = 0`
            places[call.args[1]] = True
            mask = self.memory.hold(places)
            if others:
                mask = call.last._replace(snapshot=mask.snapshot)
            return propagation.of_terms(replace(call, name="masked_fill", operands=[first, mask]))
        self.comparisons.note_mixing(call)
        return propagation.write(call)

    def _elementwise(self, call: Call) -> Value:
        if not (call.output.ndim or call.terms) and all(operand.sums for operand in call.operands):
            return call.first._replace(sums=union(call.operands, "sums"))  # It is arithmetic on the step's figures.
        if not call.learned:
            if call.name == "eq" and call.labels and union(self.exported, "layers"):
                for other in call.operands:  # One of unknown origin may hold predictions that were made outside torch.
                    if not other.lineage and other.size == call.labels[0].size > 1:
                        self.comparisons.of_classes(other, call.labels[0], call.output)
            return propagation.of_labels(call)
        comparison = self.comparisons.of_elements(call)
        if comparison:
            return terms_of(comparison)
        self.comparisons.note_mixing(call)
        if call.terms:
            return propagation.of_terms(call)
        return self.comparisons.decide(call) or propagation.of_scores(call)

    def _layer(self, call: Call) -> Value:
        operands, output = call.operands, call.output
        if call.terms and len(operands) == 2 and call.first.shape == call.last.shape:  # as in `losses @ mask`
            call.terms = [propagation.of_terms(replace(call, name="mul", outputs=[call.first.tensor]))]
            return propagation.opaque(call)
        if call.labels:
            _lose_terms(call)

        self.note_layer(operands)
        layer = self.last_layer = Layer(Lineage(output))
        if self.keeps_features and len(operands) > 1:
            layer.operands = operands[-2:] if call.name == "addmm" else operands[:2]
        is_convolution = "conv" in call.name
        mixes_probabilities = not is_convolution and call.name != "linear" and call.first.scale == "probability"
        scale: Any = None if mixes_probabilities else "logit"
        width = output.shape[1 if is_convolution else -1] if output.ndim > 1 else 1
        return Value(layer.lineage, layers=frozenset([layer]), identity=layer, scale=scale, width=width)


def _lose_terms(call: Call) -> None:
    for comparison in union(call.terms, "comparisons"):
        comparison.flaw = comparison.flaw or f"its terms cannot be followed through `{call.name}`"
