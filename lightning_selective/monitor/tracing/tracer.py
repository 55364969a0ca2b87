"""`Tracer`: seeing every torch call of a step, and keeping the facts of each result."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, overrides
from torch.nn import functional as F

from lightning_selective.monitor.tracing import arithmetic, moving, private
from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Layer, Pairing
from lightning_selective.monitor.tracing.memory import Memory
from lightning_selective.monitor.tracing.operations import Call, Operation, operation_of, tensors_among
from lightning_selective.monitor.tracing.pairing import Pairings
from lightning_selective.monitor.tracing.trails import Trail

LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_PARAMETERS = {loss.__name__: tuple(inspect.signature(loss).parameters) for loss in LOSSES}
_READS_ITS_OPERAND = ("sigmoid", "round", *arithmetic.TESTS)

End = tuple[Pairing, Trail | None]
"""A pairing whose terms were summed, with their trail if that may have left some out."""


def end_of(pairing: Pairing, facts: Facts) -> End:
    return pairing, facts.trail if facts.trail and facts.trail.drops else None


def reduction_of(arguments: dict[str, Any]) -> str:
    """Of a call of one of `LOSSES`, which may use torch's older arguments."""
    if arguments.get("reduce") is False:
        return "none"
    return "sum" if arguments.get("size_average") is False else arguments.get("reduction", "mean")


class Tracer(overrides.TorchFunctionMode):
    """Traces one step. A failure of its own never reaches the step: it waits for `raise_failure`.

    Compiled code cannot be traced. There it sees only the calls of torch's losses, and the last linear layer.
    """

    def __init__(self, keeps_features: bool = False, has_labels: bool = False) -> None:
        super().__init__()
        self.memory = Memory()
        self.pairings = Pairings(self.memory)
        self.keeps_features, self.has_labels = keeps_features, has_labels
        self.group_columns: frozenset[int] = frozenset()
        self.compiled_losses: list[tuple[str, dict[str, Any]]] = []
        self.compiled_layer: tuple[Tensor, Tensor] | None = None
        self.last_layer: Layer | None = None
        self.takeover: Any = None
        """A `Takeover`, which replaces the loss."""
        self.has_run_layer = False
        self.depth = 0
        """How many modules are running."""
        self.moves_rows = self.reads_labels = False
        """Whether the step itself reordered any tensor, and whether it brought a label's value to the host."""
        self._failure: Exception | None = None
        self.exported: list[Facts] = []
        """The tensors that left torch, as arrays or lists."""
        self.host_numbers: list[float] = []
        """Those that the step logged, and torch did not compute."""
        self.own_loss: set[End] = set()
        """What the loss that the step returned is made of, or else the only one that it logged as a loss."""
        self._logged_losses: list[set[End]] = []
        self._totals: dict[int, tuple[Any, set[End]]] = {}
        """Each tensor or number that was computed from summed terms, by its id."""
        self._items: list[Any] = []
        self._summed: list[Facts] = []
        self._unused: dict[int, Facts] = {}

    def close(self) -> None:
        """Let go of the step's tensors, without waiting for the garbage collector."""
        self.memory.clear()
        self._totals.clear()
        self.takeover = self._failure = None

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """For work in the middle of the step, which no tracer sees, and whose failure the step must not see."""
        try:
            with private.without_torch_functions():
                yield
        except Exception as error:
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        """Call it before anything is read from the records, which a failure leaves incomplete."""
        if self._failure is not None:
            raise self._failure

    def note_logged(self, name: str, value: Any) -> None:
        if isinstance(value, float | np.floating) and value not in self._items:
            self.host_numbers.append(float(value))
        if "loss" in name.lower():
            self._logged_losses.append(self._losses_in(value))

    def note_returned(self, outputs: Any) -> None:
        self.own_loss = self._losses_in(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        logged = [ends for ends in self._logged_losses if ends]
        if not self.own_loss and logged and all(ends == logged[0] for ends in logged):
            self.own_loss = logged[0]

    def is_own_loss(self, pairing: Pairing) -> bool:
        return any(each is pairing for each, _ in self.own_loss)

    def _losses_in(self, value: Any) -> set[End]:
        _, ends = self._totals.get(id(value), (None, set()))
        return {(pairing, trail) for pairing, trail in ends if pairing.kind != "comparison"}

    def _note_totals(self, given: list[Tensor], summed: list[Facts], result: Any) -> None:
        """A result is made of the terms that its call summed, and of those that its operands are made of."""
        ends = {end_of(pairing, facts) for facts in summed for pairing in facts.pairings}
        for tensor in given:
            ends |= self._losses_in(tensor)
        if ends:
            for total in [result] if isinstance(result, float) else tensors_among(result):
                self._totals[id(total)] = total, ends

    def uses_of(self, pairing: Pairing) -> list[Facts]:
        """Where a pairing's terms end: in the tensors that were summed, or else in those that nothing was made of."""
        if pairing.terms is None:
            return []
        summed = [facts for facts in self._summed if pairing in facts.pairings]
        return summed or [facts for facts in self._unused.values() if pairing in facts.pairings]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSSES:
            positional = dict(zip(_PARAMETERS[func.__name__], args))  # noqa: B905  (torch.compile 2.8 has no strict)
            return self.loss(func, {**positional, **kwargs})
        if torch.compiler.is_compiling():
            if self.keeps_features and func is F.linear:
                self.compiled_layer = args[0], args[1]
            return func(*args, **kwargs)
        operation = operation_of(func)
        if operation.kind == "attribute":
            return func(*args, **kwargs)
        written = kwargs.get("out")
        if args and (operation.in_place or kwargs.get("inplace")):
            written = args[0]
        seen = args
        if written is not None:
            with self.bookkeeping():
                seen = self._before_write(operation, written, args)
        result = func(*args, **kwargs)
        try:  # as `bookkeeping` does, which would be slow at every call
            with private.without_torch_functions():
                count = len(self._summed)
                self._observe(operation, func, seen, kwargs, result, written)
                if self._summed or self._totals:
                    self._note_totals(tensors_among(args), self._summed[count:], result)
        except Exception as error:
            self._failure = self._failure or error
        if self.takeover is not None and operation.name in ("sum", "mean") and not result.ndim:
            return self.takeover.on_sum(args[0], result)
        return result

    def loss(self, func: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        if self.takeover is not None:
            return self.takeover.on_loss(func, arguments)
        result = func(**arguments)
        if torch.compiler.is_compiling():
            copies = {name: arguments[name].detach().clone() for name in ("input", "target")}
            self.compiled_losses.append((func.__name__, {**arguments, **copies}))
        else:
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
                self._keep(result, self._terms_of(pairing), None)
            elif result is not None:
                self._totals[id(result)] = result, {(pairing, None)}
        return pairing

    def _before_write(self, operation: Operation, written: Any, args: Any) -> Any:
        """The arguments as the tracer needs them after the call."""
        self.memory.before_write(written)
        facts = self.memory.facts_of(written)
        if operation.name not in _READS_ITS_OPERAND or facts is UNKNOWN or written is not args[0]:
            return args
        copy = written.detach().clone()
        self.memory.remember(copy, facts)
        return copy, *args[1:]

    def _observe(self, operation: Operation, func: Any, args: Any, kwargs: Any, result: Any, written: Any) -> None:
        given = tensors_among((args, [value for name, value in kwargs.items() if name != "out"]) if kwargs else args)
        operands = [(tensor, self.memory.facts_of(tensor)) for tensor in given]
        if operation.name == "item":
            self._items.append(result)
        if operation.name in ("numpy", "array", "tolist"):
            self.exported.append(operands[0][1])
        if operation.kind != "layer" and all(facts is UNKNOWN for _, facts in operands):
            return
        outputs = tensors_among(result if written is None else written)
        if not outputs:
            self.reads_labels |= operation.name == "item" and bool(operands[0][1].origins)
            return
        call = Call(operation.name, func, args, kwargs, operands, outputs)
        try:
            found = getattr(self, f"_{operation.kind}")(call)
            like = given[0] if operation.kind in ("cast", "pick", "move") else None
            for output, facts in zip(outputs, found, strict=False):
                if operation.name == "set":
                    self.memory.remember(output, facts)
                elif written is not None:
                    self._note_terms(self.memory.after_write(output, facts))
                elif output is not like:
                    self._keep(output, facts, like)
        except Exception:  # as with sparse tensors, or inside vmap
            self._sum(call, f"its terms cannot be followed through `{operation.name}`")
            for output in outputs:
                self.memory.remember(output, moving.merged([facts for _, facts in operands], Trail(torch.empty(0))))

    def _keep(self, tensor: Tensor, facts: Facts, like: Tensor | None) -> None:
        self._note_terms(self.memory.remember(tensor, facts, like))

    def _note_terms(self, facts: Facts) -> None:
        if facts.pairings:
            self._unused[id(facts.trail)] = facts

    def _terms_of(self, pairing: Pairing) -> Facts:
        scores = pairing.scores.facts
        columns = scores.columns | pairing.label.columns
        return Facts(
            pairing.terms, columns, layers=scores.layers or frozenset([Layer()]), pairings=frozenset([pairing])
        )

    def _consume(self, call: Call) -> list[Facts]:
        terms = [facts for _, facts in call.operands if facts.pairings]
        for facts in terms:
            self._unused.pop(id(facts.trail), None)
        return terms

    def _sum(self, call: Call, flaw: str = "") -> None:
        """The call is the end of any terms among its operands."""
        for facts in self._consume(call):
            self._summed.append(facts)
            for pairing in facts.pairings:
                pairing.flaw = pairing.flaw or flaw

    # One method for each kind of operation. Each returns the facts of the outputs.

    def _cast(self, call: Call) -> list[Facts]:
        return [moving.cast(call)]

    def _move(self, call: Call) -> list[Facts]:
        self._consume(call._replace(operands=call.operands[:1]))
        self.moves_rows |= not self.depth and call.name in ("flip", "flipud", "roll")
        count = 1 if "pack" in call.name else len(call.outputs)
        return [moving.move(call, position) for position in range(count)]

    def _pick(self, call: Call) -> list[Facts]:
        data, (index, keys) = call.operands[0][1], call.operands[-1]
        selectors = [facts for _, facts in call.operands[1:]]
        if data is UNKNOWN:
            return [moving.look_up(keys, index, call.outputs[0])]
        is_listed = call.name == "getitem" and not isinstance(call.args[1], int | slice | tuple)
        self.moves_rows |= not self.depth and (bool(selectors) or is_listed)
        pairing = self.pairings.of_pick(call) if data.layers and selectors else None
        if pairing is not None:
            return [self._terms_of(pairing)]
        if any(self._is_breakdown(mask, data) for mask in selectors):
            return self._other(call)
        return self._move(call)

    def _is_breakdown(self, mask: Facts, terms: Facts) -> bool:
        return any(arithmetic.is_breakdown(mask, pairing, self.group_columns) for pairing in terms.pairings)

    def _join(self, call: Call) -> list[Facts]:
        self._consume(call)
        return [moving.join(call)]

    def _write(self, call: Call) -> list[Facts]:
        tensor, facts = call.operands[0]
        if facts.pairings and call.name == "setitem" and not self.memory.facts_of(call.args[2]).layers:
            mask = torch.zeros_like(tensor, dtype=torch.bool)
            mask[call.args[1]] = True
            operands = [call.operands[0], (mask, call.operands[-1][1] if len(call.operands) > 1 else UNKNOWN)]
            return self._elementwise(call._replace(name="masked_fill", operands=operands))
        self._sum(call)
        self._note_mixing(call)
        return [moving.write(call)]

    def _reduction(self, call: Call) -> list[Facts]:
        if len(call.operands) > 1:  # the larger of two tensors
            return self._elementwise(call)
        facts = call.operands[0][1]
        if facts.pairings and (not call.outputs[0].ndim or call.name in ("sort", "argsort", "topk")):
            return self._other(call)
        self._consume(call)
        found = [moving.reduce(call, position) for position in range(len(call.outputs))]
        found[-1] = self.pairings.decide(call) or found[-1]
        return found

    def _softmax(self, call: Call) -> list[Facts]:
        facts = call.operands[0][1]
        if facts.pairings or not facts.layers:
            return self._elementwise(call)
        return [self.pairings.normalise(call)]

    def _elementwise(self, call: Call) -> list[Facts]:
        parts = [facts for _, facts in call.operands]
        if len(parts) > 1:
            pairing = self.pairings.of_elements(call)
            if pairing is not None and pairing.terms is not None:
                return [self._terms_of(pairing)]
            self._note_mixing(call)
        if not any(facts.layers for facts in parts):
            return [arithmetic.of_labels(call, self.memory)]
        if self._consume(call):
            return [arithmetic.of_terms(call, self.group_columns)]
        decision = self.pairings.decide(call) if call.name in _READS_ITS_OPERAND else None
        return [decision or arithmetic.of_scores(call)]

    def _layer(self, call: Call) -> list[Facts]:
        (tensor, first), output = call.operands[0], call.outputs[0]
        terms = [operand for operand in call.operands if operand[1].pairings]
        if terms and len(call.operands) == 2 and call.operands[0][0].shape == call.operands[1][0].shape:
            self._sum_weighted(call, *terms[0])  # as in `losses @ mask`
            return self._other(call._replace(operands=[(tensor, first._replace(pairings=frozenset()))]))
        has_mask = any(facts.origins for _, facts in call.operands)
        self._sum(call, f"its terms cannot be followed through `{call.name}`" if has_mask else "")
        self.note_layer([facts for _, facts in call.operands])
        layer = self.last_layer = Layer(Trail(output))
        if self.keeps_features and len(call.operands) > 1:
            (tensor, _), (layer.weight, _) = call.operands[-2:] if call.name == "addmm" else call.operands[:2]
            layer.inputs = self.memory.hold(tensor)
        mixes_probabilities = "conv" not in call.name and call.name != "linear" and first.scale == "probability"
        width = output.shape[1 if "conv" in call.name else -1] if output.ndim > 1 else 1
        facts = Facts(
            layer.trail, layers=frozenset([layer]), scale=None if mixes_probabilities else "logit", width=width
        )
        return [facts, *(facts._replace(trail=Trail(other)) for other in call.outputs[1:])]

    def _sum_weighted(self, call: Call, tensor: Tensor, facts: Facts) -> None:
        self._consume(call)
        product = call._replace(name="mul", outputs=[tensor])
        self._summed.append(arithmetic.of_terms(product, self.group_columns))

    def note_layer(self, inputs: list[Facts]) -> None:
        """These went into a layer or a network, so their own layers did not make the step's scores."""
        self.has_run_layer = True
        for facts in inputs:
            for layer in facts.layers:
                layer.is_hidden = True

    def _other(self, call: Call) -> list[Facts]:
        self._sum(call)
        self._note_mixing(call)
        return [moving.opaque(call, output) for output in call.outputs]

    def _note_mixing(self, call: Call) -> None:
        for _, scores in call.operands:
            for _, label in call.operands if scores.layers and not scores.pairings else ():
                if label.origins and label.form != "validity":
                    self.pairings.mixings.add((scores.layers, label.origins))


class untraced:
    """A context that hides work from every tracer, also from that of another instance of the callback."""

    def __enter__(self) -> None:
        self._hidden = []
        while isinstance(private.current_mode(), Tracer):
            self._hidden.append(private.pop_mode())

    def __exit__(self, *_: object) -> None:
        while self._hidden:
            private.push_mode(self._hidden.pop())
