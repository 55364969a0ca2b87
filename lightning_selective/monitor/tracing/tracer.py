"""`Tracer` sees every torch call of a step, and notes what is known of each result."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional as F

from lightning_selective.monitor.tracing import private, propagation
from lightning_selective.monitor.tracing.comparisons import Comparisons
from lightning_selective.monitor.tracing.lineage import Lineage
from lightning_selective.monitor.tracing.masks import Sums
from lightning_selective.monitor.tracing.operations import SORTS, TESTS, Call, operation_of, tensors_among
from lightning_selective.monitor.tracing.values import Comparison, Layer, Memory, Value

_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in _LOSSES}
_MAY_DECIDE = ("sigmoid", "round", *TESTS)


def reduction_of(arguments: dict[str, Any]) -> str:
    """Return the reduction of a loss call, which may use torch's older arguments."""
    if arguments.get("reduce") is False:
        return "none"
    return "sum" if arguments.get("size_average") is False else arguments.get("reduction", "mean")


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hide work from every tracer, also from that of another instance of the callback."""
    with contextlib.ExitStack() as stack:
        while isinstance(private.current_mode(), Tracer):
            stack.callback(private.push_mode, private.pop_mode())
        yield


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
    _failure: Exception | None = None

    def __init__(self, keeps_features: bool = False, has_labels: bool = False) -> None:
        super().__init__()
        self.keeps_features, self.has_labels = keeps_features, has_labels
        self.memory, self.comparisons, self.sums = Memory(), Comparisons(), Sums()
        self.compiled_losses: list[tuple[str, dict[str, Any]]] = []
        self.module_calls: list[Any] = []
        """What `Networks` notes of each call of a module, in the first batch."""
        self.named_layers: list[Any] = []
        """The layers that the module named for the repair ran. Its weight may be computed anew at each call."""
        self.exported: list[Value] = []
        """The tensors that left torch, as arrays or lists."""

    def close(self) -> None:
        """Let go of the step's tensors, without waiting for the garbage collector."""
        self.memory.clear()
        self.sums.totals.clear()
        self.module_calls, self.named_layers = [], []
        self.replacement = self._failure = None

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """Do work in the middle of the step, which no tracer sees, and whose failure the step must not see."""
        try:
            with private.without_torch_functions():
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

        given = tensors_among([args, [value for key, value in kwargs.items() if key != "out"]])
        written = args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")
        operands: list[Value] = []
        if written is not None:
            with self.bookkeeping():
                if name in _MAY_DECIDE:  # These may overwrite scores that will be read.
                    operands = list(map(self.memory.hold, given))
                self.memory.before_write(written)

        result = func(*args, **kwargs)

        with self.bookkeeping():
            operands = operands or list(map(self.memory.hold, given))
            call = Call(name, func, args, kwargs, operands, tensors_among(result if written is None else written))
            count = len(self.sums.summed)
            if kind == "layer" or call.having("lineage"):
                self._observe(call, kind, is_written=written is not None)
            self.sums.note_result(call, result, count)
        if self.replacement is not None and name in ("sum", "mean") and not result.ndim:
            return self.replacement.on_sum(args[0], result)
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
        with private.without_torch_functions():
            weight = None if weight is None else hold(weight)
            loss = self.comparisons.of_loss(
                name, hold(arguments["input"]), hold(arguments["target"]), weight, self.has_labels
            )
            loss.ignore_index = arguments.get("ignore_index")
            if result is not None and reduction_of(arguments) == "none" and result.ndim:
                loss.terms = Lineage(result)
                self.sums.unused[loss.terms] = self.memory.remember(result, _terms_of(loss))
            elif result is not None:
                self.sums.totals[id(result)] = result, frozenset([(loss, None)])
        return loss

    def note_layer(self, inputs: list[Value]) -> None:
        """Record that these went into a layer or a network, so their own layers did not make the step's scores."""
        self.has_run_layer = True
        for layer in propagation.union(inputs, "layers"):
            layer.is_hidden = True

    def _observe(self, call: Call, kind: str, is_written: bool) -> None:
        """Give each output of the call its value."""
        first = call.operands[0]
        if call.name in ("numpy", "array", "tolist"):
            self.exported.append(first._replace(snapshot=None))
        if call.name == "item" and first.origins:
            self.reads_labels = True
        if not call.outputs:
            return
        like = first.tensor if kind in ("cast", "pick", "move") else None
        try:
            for output, value in zip(call.outputs, getattr(self, f"_{kind}")(call), strict=False):
                if is_written and call.name != "set":
                    value = self.memory.after_write(output, value)
                elif output is not like:
                    value = self.memory.remember(output, value, like)
                if value.comparisons:
                    for operand in call.operands:
                        self.sums.unused.pop(operand.lineage, None)
                    self.sums.unused[value.lineage] = value
        except Exception:  # as with sparse tensors, or inside vmap
            self._sum(call, is_lost=True)
            for output in call.outputs:
                self.memory.remember(output, propagation.merged(call.operands, Lineage(torch.empty(0))))

    def _sum(self, call: Call, is_lost: bool = False) -> None:
        """Record that the call is the end of any terms among its operands."""
        for terms in call.having("comparisons"):
            self.sums.summed.append(terms._replace(snapshot=None))
            for comparison in terms.comparisons if is_lost else ():
                comparison.flaw = comparison.flaw or f"its terms cannot be followed through `{call.name}`"

    # There is one method for each kind of operation. Each returns the values of the outputs.

    def _cast(self, call: Call) -> list[Value]:
        return [propagation.cast(call)]

    def _join(self, call: Call) -> list[Value]:
        return [propagation.join(call)]

    def _move(self, call: Call) -> list[Value]:
        self.moves_rows |= not self.depth and call.name in ("flip", "flipud", "roll")
        count = 1 if "pack" in call.name else len(call.outputs)
        return [propagation.move(call, position) for position in range(count)]

    def _pick(self, call: Call) -> list[Value]:
        data, *masks = call.operands
        if not data.lineage:
            return [propagation.look_up(masks[-1], call.output)]
        is_listed = call.name == "getitem" and not isinstance(call.args[1], int | slice | tuple)
        if not self.depth and (masks or is_listed):
            self.moves_rows = True
        comparison = self.comparisons.of_pick(call)
        if comparison:
            return [_terms_of(comparison)]
        if any(each.is_breakdown(mask) for each in data.comparisons for mask in masks):
            return self._other(call)
        return self._move(call)

    def _write(self, call: Call) -> list[Value]:
        first, *others = call.operands
        if first.comparisons and call.name == "setitem" and not self.memory.look_up(call.args[2]).layers:
            places = torch.zeros_like(first.tensor, dtype=torch.bool)  # as in `losses[~keep] = 0`
            places[call.args[1]] = True
            mask = self.memory.hold(places)
            if others:
                mask = others[-1]._replace(snapshot=mask.snapshot)
            return self._elementwise(call._replace(name="masked_fill", operands=[first, mask]))
        self._sum(call)
        self.comparisons.note_mixing(call)
        return [propagation.write(call)]

    def _reduction(self, call: Call) -> list[Value]:
        if len(call.operands) > 1:  # It is the larger of two tensors.
            return self._elementwise(call)
        if call.having("comparisons") and (not call.output.ndim or call.name in SORTS):
            return self._other(call)
        *values, last = (propagation.reduce(call, output) for output in call.outputs)
        return [*values, self.comparisons.decide(call) or last]

    def _softmax(self, call: Call) -> list[Value]:
        if call.having("comparisons") or not call.having("layers"):
            return self._elementwise(call)
        return [self.comparisons.normalise(call)]

    def _elementwise(self, call: Call) -> list[Value]:
        if not call.having("layers"):
            return [propagation.of_labels(call)]
        comparison = self.comparisons.of_elements(call)
        if comparison:
            return [_terms_of(comparison)]
        self.comparisons.note_mixing(call)
        if call.having("comparisons"):
            return [propagation.of_terms(call)]
        decision = self.comparisons.decide(call) if call.name in _MAY_DECIDE else None
        return [decision or propagation.of_scores(call)]

    def _layer(self, call: Call) -> list[Value]:
        operands, output = call.operands, call.output
        if call.having("comparisons") and len(operands) == 2 and operands[0].shape == operands[1].shape:
            product = call._replace(name="mul", outputs=[operands[0].tensor])  # as in `losses @ mask`
            self.sums.summed.append(propagation.of_terms(product))
            return [propagation.merged(operands[:1], Lineage(output))._replace(scale=None)]

        self._sum(call, is_lost=bool(call.having("origins")))
        self.note_layer(operands)
        layer = self.last_layer = Layer(Lineage(output))
        if self.keeps_features and len(operands) > 1:
            layer.operands = operands[-2:] if call.name == "addmm" else operands[:2]
        is_convolution = "conv" in call.name
        mixes_probabilities = not is_convolution and call.name != "linear" and operands[0].scale == "probability"
        value = Value(layer.lineage, layers=frozenset([layer]), identity=layer)
        value = value._replace(scale=None if mixes_probabilities else "logit")
        if output.ndim > 1:
            value = value._replace(width=output.shape[1 if is_convolution else -1])
        return [value, *(value._replace(lineage=Lineage(other)) for other in call.outputs[1:])]

    def _other(self, call: Call) -> list[Value]:
        self._sum(call)
        self.comparisons.note_mixing(call)
        return [propagation.opaque(call, output) for output in call.outputs]


def _terms_of(comparison: Comparison) -> Value:
    """Return the value of a comparison's result, such as each row's loss."""
    columns = comparison.scores.value.columns | comparison.target.columns
    layers = comparison.layers or frozenset([Layer()])
    return Value(comparison.terms, columns, layers=layers, comparisons=frozenset([comparison]))
