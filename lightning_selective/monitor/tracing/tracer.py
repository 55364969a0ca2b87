"""`Tracer` sees every torch call of a step, and keeps the facts of each result."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, overrides
from torch.nn import functional as F

from lightning_selective.monitor.tracing import private, propagation
from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Layer, Memory, Pairing
from lightning_selective.monitor.tracing.operations import SORTS, TESTS, Call, operation_of, tensors_among
from lightning_selective.monitor.tracing.pairing import Pairings
from lightning_selective.monitor.tracing.trails import Trail, ancestors, follow

_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in _LOSSES}
_MAY_DECIDE = ("sigmoid", "round", *TESTS)

Sums = frozenset[tuple[Pairing, Trail | None]]
"""The losses whose terms were summed into a value, each with the terms' trail if that may have left some out."""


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
    own_loss: Sums = frozenset()
    """What the loss that the step returned is made of, or else the only one that it logged as a loss."""
    _failure: Exception | None = None

    def __init__(self, keeps_features: bool = False, has_labels: bool = False) -> None:
        super().__init__()
        self.keeps_features, self.has_labels = keeps_features, has_labels
        self.memory = Memory()
        self.group_columns: set[int] = set()
        """The batch's tensors that hold groups. The pairings share this set, so add to it in place."""
        self.pairings = Pairings(self.memory, self.group_columns)
        self.compiled_losses: list[tuple[str, dict[str, Any]]] = []
        self.exported: list[Facts] = []
        """The tensors that left torch, as arrays or lists."""
        self.host_numbers: list[float] = []
        """The numbers that the step logged, and torch did not compute."""
        self._items: list[Any] = []
        """The numbers that torch did compute."""
        self._logged_losses: set[Sums] = set()
        self._totals: dict[int, tuple[Any, Sums]] = {}
        """Each tensor or number that was computed from summed terms, by its id."""
        self._compared: list[tuple[Trail, Facts]] = []
        """The trail of each test for equality with a label, and the facts of that label."""
        self._summed: list[Facts] = []
        self._unused: dict[Trail, Facts] = {}
        """The terms that nothing has been made of yet."""

    def close(self) -> None:
        """Let go of the step's tensors, without waiting for the garbage collector."""
        self.memory.clear()
        self._totals.clear()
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

    def note_logged(self, name: str, value: Any) -> None:
        if isinstance(value, float | np.floating) and value not in self._items:
            self.host_numbers.append(float(value))
        if "loss" in name.lower() and self._sums_in(value):
            self._logged_losses.add(self._sums_in(value))

    def note_returned(self, outputs: Any) -> None:
        self.own_loss = self._sums_in(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if not self.own_loss and len(self._logged_losses) == 1:
            (self.own_loss,) = self._logged_losses

    def _sums_in(self, value: Any) -> Sums:
        return self._totals.get(id(value), (value, frozenset()))[1]

    def uses_of(self, pairing: Pairing) -> list[Facts]:
        """List where a pairing's terms end: in the tensors that were summed, or else in those that were never used."""
        summed = [facts for facts in self._summed if pairing in facts.pairings]
        return summed or [facts for facts in self._unused.values() if pairing in facts.pairings]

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
        written = args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")
        seen = args
        if written is not None:
            with self.bookkeeping():
                seen = self._before_write(name, written, args)
        result = func(*args, **kwargs)
        with self.bookkeeping():
            given = tensors_among([seen, [value for key, value in kwargs.items() if key != "out"]])
            operands = [(tensor, self.memory.facts_of(tensor)) for tensor in given]
            call = Call(name, func, seen, kwargs, operands, tensors_among(result if written is None else written))
            count = len(self._summed)
            if kind == "layer" or any(facts is not UNKNOWN for _, facts in operands):
                self._observe(call, kind, is_written=written is not None)
            if name == "item":
                self._items.append(result)

            # The result is made of the terms that this call summed, and of those that its operands are made of.
            sums = frozenset(
                (pairing, facts.masking_trail)
                for facts in self._summed[count:]
                for pairing in facts.pairings
                if pairing.kind != "comparison"
            ).union(*map(self._sums_in, tensors_among(args)))
            if sums:
                for total in [result] if isinstance(result, float) else tensors_among(result):
                    self._totals[id(total)] = total, sums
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
        with self.bookkeeping(), contextlib.suppress(RuntimeError):  # the latter, as inside vmap
            pairing = self.note_loss(func.__name__, arguments, result)
            if self.reads_labels and pairing.kept is not None:  # the weights may be the batch's own shares
                pairing.faults["its loss has a weight of 0 for a whole batch"] = ~pairing.kept.any()
        return result

    def note_loss(self, name: str, arguments: dict[str, Any], result: Tensor | None) -> Pairing:
        with private.without_torch_functions():
            pairing = self.pairings.of_loss(name, arguments, self.has_labels)
            if result is not None and reduction_of(arguments) == "none" and result.ndim:
                pairing.terms = Trail(result)
                self._unused[pairing.terms] = self.memory.remember(result, _terms_of(pairing))
            elif result is not None:
                self._totals[id(result)] = result, frozenset([(pairing, None)])
        return pairing

    def note_layer(self, inputs: list[Facts]) -> None:
        """Record that these went into a layer or a network, so their own layers did not make the step's scores."""
        self.has_run_layer = True
        for facts in inputs:
            for layer in facts.layers:
                layer.is_hidden = True

    def _before_write(self, name: str, written: Any, args: Any) -> Any:
        """Return the arguments as the tracer needs them after the call, with a copy of scores that it overwrites."""
        self.memory.before_write(written)
        facts = self.memory.facts_of(written)
        if name not in _MAY_DECIDE or facts is UNKNOWN or written is not args[0]:
            return args
        copy = written.detach().clone()
        self.memory.remember(copy, facts)
        return copy, *args[1:]

    def _observe(self, call: Call, kind: str, is_written: bool) -> None:
        """Give each output of the call its facts."""
        tensor, first = call.operands[0]
        if call.name in ("numpy", "array", "tolist"):
            self.exported.append(first)
        if call.name == "item" and first.origins:
            self.reads_labels = True
        if not call.outputs:
            return
        like = tensor if kind in ("cast", "pick", "move") else None
        try:
            for output, facts in zip(call.outputs, getattr(self, f"_{kind}")(call), strict=False):
                if is_written and call.name != "set":
                    facts = self.memory.after_write(output, facts)
                elif output is not like:
                    self.memory.remember(output, facts, like)
                if facts.pairings:
                    for part in call.parts:
                        self._unused.pop(part.trail, None)
                    self._unused[facts.trail] = facts
        except Exception:  # as with sparse tensors, or inside vmap
            self._sum(call, is_lost=True)
            for output in call.outputs:
                self.memory.remember(output, propagation.merged(call.parts, Trail(torch.empty(0))))

    def _sum(self, call: Call, is_lost: bool = False) -> None:
        """Record that the call is the end of any terms among its operands."""
        for _, facts in call.having("pairings"):
            self._summed.append(facts)
            for pairing in facts.pairings if is_lost else ():
                pairing.flaw = pairing.flaw or f"its terms cannot be followed through `{call.name}`"

    def _note_mixing(self, call: Call) -> None:
        for _, label in call.having("origins"):
            for scores in call.parts:
                if scores.layers and not scores.pairings and label.form != "validity":
                    self.pairings.mixings.add((scores.layers, label.origins))

    # One method for each kind of operation. Each returns the facts of the outputs.

    def _cast(self, call: Call) -> list[Facts]:
        return [propagation.cast(call)]

    def _join(self, call: Call) -> list[Facts]:
        return [propagation.join(call)]

    def _move(self, call: Call) -> list[Facts]:
        self.moves_rows |= not self.depth and call.name in ("flip", "flipud", "roll")
        count = 1 if "pack" in call.name else len(call.outputs)
        return [propagation.move(call, position) for position in range(count)]

    def _pick(self, call: Call) -> list[Facts]:
        data, *selectors = call.parts
        if data is UNKNOWN:
            index, keys = call.operands[-1]
            return [propagation.look_up(keys, index, call.output)]
        is_listed = call.name == "getitem" and not isinstance(call.args[1], int | slice | tuple)
        if not self.depth and (selectors or is_listed):
            self.moves_rows = True
        pairing = self.pairings.of_pick(call)
        if pairing:
            return [_terms_of(pairing)]
        if any(each.is_breakdown(mask) for each in data.pairings for mask in selectors):
            return self._other(call)
        return self._move(call)

    def _write(self, call: Call) -> list[Facts]:
        (tensor, facts), *others = call.operands
        if facts.pairings and call.name == "setitem" and not self.memory.facts_of(call.args[2]).layers:
            mask = torch.zeros_like(tensor, dtype=torch.bool)  # as in `losses[~keep] = 0`
            mask[call.args[1]] = True
            operands = [(tensor, facts), (mask, call.parts[-1] if others else UNKNOWN)]
            return self._elementwise(call._replace(name="masked_fill", operands=operands))
        self._sum(call)
        self._note_mixing(call)
        return [propagation.write(call)]

    def _reduction(self, call: Call) -> list[Facts]:
        if len(call.operands) > 1:  # the larger of two tensors
            return self._elementwise(call)
        if call.having("pairings") and (not call.output.ndim or call.name in SORTS):
            return self._other(call)
        *values, last = (propagation.reduce(call, output) for output in call.outputs)
        return [*values, self.pairings.decide(call) or last]

    def _softmax(self, call: Call) -> list[Facts]:
        if call.having("pairings") or not call.having("layers"):
            return self._elementwise(call)
        return [self.pairings.normalise(call)]

    def _elementwise(self, call: Call) -> list[Facts]:
        if not call.having("layers"):
            return [propagation.of_labels(call, self.memory)]
        pairing = self.pairings.of_elements(call)
        if pairing and pairing.terms:
            return [self._note_comparison(call, _terms_of(pairing))]
        self._note_mixing(call)
        if call.having("pairings"):
            return [self._note_comparison(call, propagation.of_terms(call))]
        decision = self.pairings.decide(call) if call.name in _MAY_DECIDE else None
        return [decision or self._note_comparison(call, propagation.of_scores(call))]

    def _note_comparison(self, call: Call, result: Facts) -> Facts:
        for target, label in call.having("origins") if call.name in ("eq", "ne") else ():
            if target.numel() == call.output.numel():
                self._compared.append((result.trail, label))
        return result

    def rows_of_answers(self, correct: Tensor) -> Facts:
        """Return the facts of ``correct`` as a label. ``predicted == target`` has the rows of its target."""
        facts = self.memory.facts_of(correct)
        earlier = ancestors(facts.trail) if facts.layers and facts.trail else []
        found = {(start, label.trail): label for start, label in self._compared if start in earlier}
        if len(found) != 1:
            return facts
        (start, _), label = found.popitem()
        trail = Trail(correct, [label.trail], lambda numbers: follow(facts.trail, {start: numbers.clone}))
        return Facts(trail, label.columns, origins=label.origins)

    def _layer(self, call: Call) -> list[Facts]:
        tensors, first, output = [tensor for tensor, _ in call.operands], call.parts[0], call.output
        if call.having("pairings") and len(tensors) == 2 and tensors[0].shape == tensors[1].shape:
            product = call._replace(name="mul", outputs=tensors)  # as in `losses @ mask`
            self._summed.append(propagation.of_terms(product))
            return [propagation.merged([first], Trail(output))._replace(scale=None)]
        self._sum(call, is_lost=bool(call.having("origins")))
        self.note_layer(call.parts)
        layer = self.last_layer = Layer(Trail(output))
        if self.keeps_features and len(tensors) > 1:
            inputs, layer.weight = tensors[-2:] if call.name == "addmm" else tensors[:2]
            layer.inputs = self.memory.hold(inputs)
        is_convolution = "conv" in call.name
        mixes_probabilities = not is_convolution and call.name != "linear" and first.scale == "probability"
        facts = Facts(layer.trail, layers=frozenset([layer]), scale=None if mixes_probabilities else "logit")
        if output.ndim > 1:
            facts = facts._replace(width=output.shape[1 if is_convolution else -1])
        return [facts, *(facts._replace(trail=Trail(other)) for other in call.outputs[1:])]

    def _other(self, call: Call) -> list[Facts]:
        self._sum(call)
        self._note_mixing(call)
        return [propagation.opaque(call, output) for output in call.outputs]


def _terms_of(pairing: Pairing) -> Facts:
    """Return the facts of a pairing's result, such as each row's loss."""
    columns = pairing.scores.facts.columns | pairing.label.columns
    return Facts(pairing.terms, columns, layers=pairing.layers or frozenset([Layer()]), pairings=frozenset([pairing]))
