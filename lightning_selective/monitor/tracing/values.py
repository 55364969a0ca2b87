"""What is known about each tensor of a step: where its elements came from, and what it stands for."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

NOWHERE, SEVERAL = 0, -1
"""The numbers of an element that has no origin, and of one that has several. Real origins count from 1."""
SHIFTED, ADJUSTED = 1, 2
"""A shift changes the prediction of a single score. An adjustment changes that of several too."""

_created = itertools.count()


class Lineage:
    """How the elements of ``like`` were taken from those of the ``parents``.

    To find out where an element came from, those of an earlier tensor are numbered, and the moves are repeated on the
    numbers. A lineage only remembers how to do that, so it costs nothing until it is followed. Casts, reshapes and most
    arithmetic leave the elements in their order, so their results share the lineage of their operand.

    ``rearrange`` takes a flat tensor of numbers for each parent. It returns the numbers in the order of the result,
    with a last dimension if several of them make one element, and with 0 for an element that is masked out. It must
    not refer to the step's tensors, or they would stay alive.
    """

    def __init__(
        self,
        like: Tensor,
        parents: Sequence[Lineage] = (),
        rearrange: Callable[..., Tensor] = torch.clone,
        drops: bool = False,
    ) -> None:
        self.size, self.device, self.age = like.numel(), like.device, next(_created)
        self.parents, self.rearrange = parents, rearrange
        self.drops: bool = drops or any(parent.drops for parent in parents)
        """Whether any element may have been left out on the way here."""

    def numbers(self) -> Tensor:
        return torch.arange(1, self.size + 1, dtype=torch.int32, device=self.device)

    def _apply(self, numbers: Iterable[Tensor]) -> Tensor:
        """Rearrange the numbers of the parents into ``[size, contributions]``."""
        if not self.size:
            return self.numbers()[:, None]
        return self.rearrange(*(each.to(self.device) for each in numbers)).reshape(self.size, -1)

    def ancestors(self, starts: Container[Lineage] = ()) -> list[Lineage]:
        """List this lineage and those before it, back to the ``starts``, with the oldest first."""
        found, pending = set(), [self]
        while pending:
            current = pending.pop()
            if current not in found and current not in starts:
                pending += current.parents
            found.add(current)
        return sorted(found, key=lambda each: each.age)

    def follow(self, starts: dict[Lineage, Callable[[], Tensor]], exact: bool = True) -> Tensor:
        """Give each element its number in one of the ``starts``. Unless ``exact``, take the largest of several."""
        numbers: dict[Lineage, Tensor] = {}
        for each in self.ancestors(starts):
            if each in starts:
                numbers[each] = starts[each]().flatten()
            elif each.parents:
                sources = each._apply(numbers[parent] for parent in each.parents)
                numbers[each] = agreed(sources) if exact else sources.amax(1)
            else:
                numbers[each] = each.numbers().zero_()
        return numbers[self]

    def places_in(self, start: Lineage) -> Tensor:
        """Give each element its number in ``start``, or `NOWHERE` unless it has exactly one."""
        return self.follow({start: start.numbers}).clamp_min(NOWHERE).long()

    def reached_from(self, start: Lineage) -> Tensor:
        """Tell which elements of ``start`` arrive here without being masked out or left behind."""
        arrives = {self: self.numbers().bool()}
        for each in reversed(self.ancestors([start])):
            for parent in () if each is start else set(each.parents):
                numbers = each._apply(other.numbers() * (other is parent) for other in each.parents)
                places = (numbers * arrives[each][:, None]).flatten().long()
                found = places.new_zeros(parent.size + 1, dtype=torch.bool).index_fill_(0, places, True)
                arrives[parent] = found[1:].to(parent.device) | arrives.get(parent, False)
        return arrives[start]


def agreed(numbers: Tensor) -> Tensor:
    """Return the number that the columns of each row share, apart from zeros, or else `SEVERAL`."""
    if numbers.shape[1] == 1:
        return numbers[:, 0]
    largest = numbers.amax(1)
    differs = (numbers != largest[:, None]) & (numbers != NOWHERE)
    return largest.masked_fill(differs.any(1), SEVERAL)


def find(wanted: Tensor, numbers: Tensor, size: int) -> Tensor:
    """Return a place in ``numbers`` for each wanted number, counted from 1, or `NOWHERE`. None exceeds ``size``."""
    places = torch.arange(1, len(numbers) + 1, device=wanted.device)
    by_number = places.new_zeros(size + 1).scatter_(0, numbers.clamp_min(NOWHERE).to(places), places)
    return by_number[wanted.clamp_min(NOWHERE)] * (wanted > NOWHERE)


@dataclass(eq=False)
class Snapshot:
    """A tensor as it was when the tracer saw it. It is copied only if the step is about to write to it."""

    tensor: Tensor


@dataclass(eq=False)
class Layer:
    """One call of a layer."""

    lineage: Any = None
    """The `Lineage` of its output, if the call was traced."""
    is_hidden: bool = False
    """Whether its output went into another layer."""
    operands: Sequence[Value] = ()
    """Its input and its weight, which are kept only for the repair."""


class Value(NamedTuple):
    """A tensor of the step, with what is known about it.

    It is *learned* if it came through a layer, and a *label* if it came from the batch and through no layer.
    """

    lineage: Any = None
    """The `Lineage` of its elements. It is None if nothing is known of the tensor."""
    columns: frozenset[int] = frozenset()
    """The batch's tensors that had a part in it since the last layer."""
    masks: tuple[Value, ...] = ()
    """The masks and indices that dropped some of its elements."""
    identity: object = None
    """The same object for the casts and moves of one tensor, and for all the forms of one label."""
    sums: frozenset[tuple[Comparison, Lineage | None]] = frozenset()
    """The comparisons whose terms were summed into it, each with the `masked_lineage` of those terms."""
    form: Literal["same", "scaled", "flipped", "is", "test", "validity", "cut", "other"] = "same"
    """How it relates to the label or prediction ``y`` that it was made from: ``y``, ``2 * y``, ``1 - y``, ``y == 3``,
    ``y > 0``, or a test such as ``y >= 0`` that both of two classes pass. A "cut" is ``scores > thresholds``, for a
    tensor of thresholds, whose values are not read."""
    constant: float | None = None
    """For the form "is", the class."""
    snapshot: Any = None
    """The `Snapshot` of the tensor. Only `Memory.hold` gives one."""

    # Of a label
    origins: frozenset[int] = frozenset()
    """The batch's tensors that hold its values, as opposed to those that mask it."""
    base: Any = None
    """If the form is not "same", and no element has moved since: the `Value` of the label itself."""
    is_one_hot: bool = False
    may_be_reversed: bool = False
    """Whether its largest values may have become its smallest, as in ``y < 0.5`` or ``-y + 1``."""
    is_tally: bool = False
    """Whether it sums up the whole batch, as the share of a class does."""

    # Of a learned tensor
    layers: frozenset[Layer] = frozenset()
    """The last ones that it came through."""
    scale: Literal["logit", "log-probability", "probability"] | None = None
    adjusted: int = 0
    width: int = 1
    """How many outputs of the last layer it has for each row."""
    source: Any = None
    """The `Scores` of the softmax, sigmoid, argmax or threshold that it is a form of."""
    comparisons: frozenset[Comparison] = frozenset()
    """Those whose *terms* it holds, such as each row's loss or whether it is right."""
    is_linear: bool = True
    """Whether those terms were only weighted, moved and added."""

    @property
    def tensor(self) -> Tensor:
        return self.snapshot.tensor

    @property
    def shape(self) -> torch.Size:
        return self.snapshot.tensor.shape

    @property
    def size(self) -> int:
        return self.snapshot.tensor.numel()

    @property
    def is_decided(self) -> bool:
        """Whether it holds predicted classes."""
        return self.source and self.source.is_decided

    @property
    def masked_lineage(self) -> Lineage | None:
        """Its lineage, if that may have left elements out."""
        return self.lineage if self.lineage.drops else None

    def moved(self, lineage: Lineage | None) -> Value:
        """Return the same value for its elements in another order."""
        return self._replace(lineage=lineage, base=None)

    def is_same(self, other: Value) -> bool:
        """Tell whether both hold the same numbers in the same order, perhaps cast or reshaped."""
        is_cast = self.identity is not None and self.identity is other.identity and self.lineage is other.lineage
        return is_cast or self.tensor is other.tensor

    def is_unmasked(self) -> Tensor:
        """Tell which elements no mask has set to zero."""
        roots = {each: each.numbers for each in self.lineage.ancestors() if not each.parents}
        return self.lineage.follow(roots, exact=False).view(self.shape) != NOWHERE


def union(values: Iterable[Any], field: str) -> frozenset[Any]:
    """Join the sets that these values have in one field."""
    return frozenset().union(*[getattr(value, field) for value in values])


@dataclass(eq=False)
class Scores:
    """Scores, and how the step makes predictions of them."""

    value: Value
    class_dim: int | None = None
    """None for one score a prediction."""
    lineage: Any = None
    """The `Lineage` of the softmax, argmax or threshold."""
    spread: int = 1
    """How many elements of that result each prediction has along ``class_dim``."""
    threshold: float | None = None
    """With one score, the probability above which class 1 is predicted. None if the step does not say."""
    is_decided: bool = False
    """Whether the step took their argmax or threshold, and not only a softmax or a loss."""
    is_reversed: bool = False
    """Whether the lowest score wins."""

    @property
    def classes(self) -> int:
        return 2 if self.class_dim is None else self.value.shape[self.class_dim]

    def flatten(self, values: Tensor) -> Tensor:
        """Lay out a value for each score as ``[P]`` or ``[P, K]``."""
        if self.class_dim is None:
            return values.reshape(-1)
        if self.class_dim < len(self.value.shape) - 1:
            values = values.reshape(self.value.shape).movedim(self.class_dim, -1)
        return values.reshape(-1, self.classes)

    @property
    def is_adjusted(self) -> bool:
        return self.value.adjusted >= (SHIFTED if self.class_dim is None else ADJUSTED)

    @property
    def unnormalised(self) -> Scores:
        """The scores before a softmax or a sigmoid, if they are that and no more."""
        value = self.value
        if value.is_decided or value.form != "same" or value.masks:
            return self
        return value.source or self


@dataclass(eq=False)
class Comparison:
    """An operation that combines scores with a target, such as ``logits.argmax(1) == y`` or a loss."""

    kind: Literal["metric", "loss", "by hand"]
    """A metric compares predicted classes. A loss is one of torch's, or else it is written by hand."""
    name: str
    """What it is and where, in words."""
    scores: Scores
    target: Value
    group_columns: Any
    """The set of the batch's tensors that hold groups."""
    lineage: Any = None
    """The `Lineage` from that of ``scores`` to the target's elements. None if they are in the same order."""
    is_one_hot: bool = False
    """Whether the target has an element for each class."""
    terms: Any = None
    """The `Lineage` of the result, if it has an element for each of the target's."""
    ignore_index: int | None = None
    drops_invalid: bool = False
    """Whether the step looks at each class in turn, and so never at a target that is no class."""
    kept: Tensor | None = None
    """The target's elements whose weight in the loss is not 0."""
    keeps_probabilities: bool = False
    """Whether the scores are to be counted as probabilities, even if their logits are known."""
    is_weak: bool = False
    """Whether the step would look the same if the target were a mask, as with ``prediction * target``."""
    forms: set[str] = field(default_factory=set)
    """The ways in which the scores and the target were combined."""
    flaw: str = ""
    """Why it cannot be read."""
    faults: dict[str, Tensor] = field(default_factory=dict)
    """Further reasons, each with a tensor that says whether it applies."""

    def __post_init__(self) -> None:
        self.layers, self.origins = self.scores.value.layers, self.target.origins
        self.is_metric = self.kind == "metric"

    @property
    def is_internal(self) -> bool:
        """Whether it happened inside a network, as when attention weights are multiplied by a mask."""
        is_hidden = {layer.is_hidden for layer in self.layers} == {True}
        return is_hidden and (self.kind == "by hand" or self.is_weak or bool(self.flaw))

    def is_by_group(self, mask: Value) -> bool:
        """Tell whether a mask picks some of the groups. The other rows then count only if another figure has them."""
        return bool(mask.columns) and mask.columns <= self.group_columns - self.origins

    def is_breakdown(self, mask: Value) -> bool:
        """Tell whether a mask picks one class, one group or the hard rows, as opposed to the labelled rows."""
        if mask.layers or (mask.is_tally and mask.columns & self.origins):
            return True
        if mask.identity and mask.identity is self.target.identity:
            return mask.form == "is" or (self.scores.classes == 2 and mask.form != "validity")
        return mask.form == "is" and self.is_by_group(mask)


@dataclass
class _Storage:
    """What a tensor shares with its views."""

    whole: Value
    """What is known of the whole tensor, after every write."""
    snapshots: list[weakref.ref[Snapshot]]
    start: Any = None
    """Its offset, once it has a view. It is −1 if its elements do not lie in order."""

    def places_of(self, view: Tensor) -> Tensor:
        """Tell where the elements of a view lie in the whole tensor."""
        places = self.whole.lineage.numbers().to(view.device) - 1
        return places.as_strided(view.shape, view.stride(), view.storage_offset() - self.start).flatten()


class Memory:
    """The `Value` of each tensor that is alive, kept right when the step writes to a tensor or to one of its views."""

    def __init__(self) -> None:
        self.entries: dict[int, Any] = {}
        """By each tensor's id: its storage, its value, the whole storage's value at that time, and a weak reference."""

    def look_up(self, tensor: Any) -> Value:
        """Return what is known of a tensor, without the tensor."""
        if id(tensor) not in self.entries:
            return Value()
        storage, value, whole, _ = self.entries[id(tensor)]
        if whole is storage.whole:
            return value
        # Another view has been written to.
        whole, lineage = storage.whole, Lineage(tensor)
        if whole.lineage:
            places = storage.places_of(tensor)
            lineage = Lineage(tensor, [whole.lineage], lambda old: old[places], len(places) < whole.lineage.size)
        return self.remember(tensor, whole.moved(lineage), like=tensor)

    def hold(self, tensor: Tensor) -> Value:
        """Return what is known of a tensor, with the tensor as it is now."""
        value = self.look_up(tensor) if id(tensor) in self.entries else self.remember(tensor, Value())
        snapshot = Snapshot(tensor)
        self._storage_of(tensor).snapshots.append(weakref.ref(snapshot))
        return value._replace(snapshot=snapshot)

    def _storage_of(self, tensor: Any) -> Any:
        return self.entries.get(id(tensor), [None])[0]

    def remember(self, tensor: Tensor, value: Value, like: Any = None) -> Value:
        """Note a tensor's value. ``like`` is an operand that it may be a view of, or itself if it is known already."""
        storage = self._storage_of(like)
        if value.snapshot:  # It would keep a tensor alive.
            value = value._replace(snapshot=None)
        if storage is None or tensor.untyped_storage() is not like.untyped_storage():
            storage = _Storage(value, [])
        elif storage.start is None and tensor is not like:
            storage.start = like.storage_offset() if like.is_contiguous() else -1
        forget = weakref.ref(tensor, partial(self.entries.pop, id(tensor)))
        self.entries[id(tensor)] = storage, value, storage.whole, forget
        return value

    def before_write(self, tensor: Any) -> None:
        """Copy the snapshots of the memory that is about to change."""
        storage = self._storage_of(tensor)
        while storage and storage.snapshots:
            snapshot = storage.snapshots.pop()()
            if snapshot:
                snapshot.tensor = snapshot.tensor.detach().clone()

    def after_write(self, tensor: Tensor, value: Value) -> Value:
        """Give ``tensor`` this value, and return that of the whole tensor that it may be a view of."""
        storage = self._storage_of(tensor)
        if storage is None or storage.start is None:
            return self.remember(tensor, value)
        before, lineage = storage.whole, None
        if before.lineage and value.lineage and storage.start >= 0:
            places = storage.places_of(tensor)
            lineage = Lineage(tensor, [before.lineage, value.lineage], lambda old, new: old.index_put((places,), new))
            lineage.size = before.lineage.size
        storage.whole = value.moved(lineage)._replace(columns=value.columns | before.columns, snapshot=None)
        self.remember(tensor, value, like=tensor)
        return storage.whole
