"""What is known about each tensor of a step, and the records that the tracer makes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_selective.monitor.tracing.lineage import Lineage

Scale = Literal["logit", "log-probability", "probability"] | None
Form = Literal["same", "scaled", "flipped", "is", "test", "validity", "cut", "other"]

SHIFTED, ADJUSTED = 1, 2
"""A shift changes the prediction of a single score. An adjustment changes that of several too."""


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
    """The `Lineage` of its elements. It is None if the tensor is neither a label nor learned."""
    columns: frozenset[int] = frozenset()
    """The batch's tensors that had a part in it since the last layer."""
    masks: tuple[Value, ...] = ()
    """The masks and indices that dropped some of its elements."""
    identity: object = None
    """The same object for the casts and moves of one tensor, and for all the forms of one label."""
    form: Form = "same"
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
    base: Value | None = None
    """If the form is not "same": the label itself, in the same order."""
    is_one_hot: bool = False
    may_be_reversed: bool = False
    """Whether its largest values may have become its smallest, as in ``y < 0.5`` or ``-y + 1``."""
    is_tally: bool = False
    """Whether it sums up the whole batch, as the share of a class does."""

    # Of a learned tensor
    layers: frozenset[Layer] = frozenset()
    """The last ones that it came through."""
    scale: Scale = None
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
        return self.tensor.shape

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def is_decided(self) -> bool:
        """Whether it holds predicted classes."""
        return self.source is not None and self.source.is_decided

    @property
    def masked_lineage(self) -> Lineage | None:
        """Its lineage, if that may have left elements out."""
        return self.lineage if self.lineage and self.lineage.drops else None

    def is_same(self, other: Value) -> bool:
        """Tell whether both hold the same numbers in the same order, perhaps cast or reshaped."""
        is_cast = self.identity is not None and self.identity is other.identity and self.lineage is other.lineage
        return is_cast or self.tensor is other.tensor


UNKNOWN = Value()


def broadcast(parts: Sequence[Value], result: Tensor, kept: Tensor | None = None) -> Lineage:
    """Make the lineage of an elementwise result of these parts. ``kept`` masks it."""
    parents = [part.lineage for part in parts]
    if kept is None and parents[0].size == result.numel() and len(set(parents)) == 1:
        return parents[0]
    shapes, shape = [part.shape for part in parts], result.shape

    def rearrange(*numbers: Tensor) -> Tensor:
        stacked = torch.stack([each.expand(shape) for each in map(torch.reshape, numbers, shapes)], -1)
        return stacked if kept is None else stacked * kept[..., None]

    return Lineage(result, parents, rearrange, drops=kept is not None)


@dataclass(eq=False)
class Scores:
    """Scores, and how the step makes predictions of them."""

    value: Value
    class_dim: int | None = None
    """None for one score a prediction."""
    threshold: float | None = None
    """With one score, the probability above which class 1 is predicted. None if the step does not say."""
    is_decided: bool = False
    """Whether the step took their argmax or threshold, and not only a softmax or a loss."""
    is_reversed: bool = False
    """Whether the lowest score wins."""
    lineage: Any = None
    """The `Lineage` of the softmax, argmax or threshold."""
    spread: int = 1
    """How many elements of that result each prediction has along ``class_dim``."""

    @property
    def classes(self) -> int:
        return 2 if self.class_dim is None else self.value.shape[self.class_dim]

    @property
    def is_adjusted(self) -> bool:
        return self.value.adjusted >= (SHIFTED if self.class_dim is None else ADJUSTED)

    @property
    def unnormalised(self) -> Scores:
        """The scores before a softmax or a sigmoid, if they are that and no more."""
        value = self.value
        if value.source is None or value.is_decided or value.form != "same" or value.masks:
            return self
        return value.source


@dataclass(eq=False)
class Comparison:
    """An operation that combines scores with a target, such as ``logits.argmax(1) == y`` or a loss."""

    kind: Literal["metric", "loss", "by hand"]
    """A metric compares predicted classes. A loss is one of torch's, or else it is written by hand."""
    name: str
    """What it is and where, in words."""
    scores: Scores
    target: Value
    group_columns: set[int]
    """The batch's tensors that hold groups."""
    lineage: Lineage | None = None
    """Leads from the lineage of ``scores`` to the target's elements. None if they are in the same order."""
    is_one_hot: bool = False
    """Whether the target has an element for each class."""
    terms: Lineage | None = None
    """The lineage of the result, if it has an element for each of the target's."""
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

    @property
    def layers(self) -> frozenset[Layer]:
        return self.scores.value.layers

    @property
    def origins(self) -> frozenset[int]:
        return self.target.origins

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
        if mask.identity is self.target.identity and mask.identity is not None:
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

    def places_of(self, view: Tensor) -> Tensor | None:
        """Tell where the elements of a view lie in the whole tensor, if that is known."""
        if self.start == -1 or not self.whole.lineage:
            return None
        places = self.whole.lineage.numbers().to(view.device) - 1
        return places.as_strided(view.shape, view.stride(), view.storage_offset() - self.start).flatten()


class Memory:
    """The `Value` of each tensor that is alive, kept right when the step writes to a tensor or to one of its views."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, ...]] = {}
        """For each tensor: its storage, its value, the whole storage's value at that time, and a weak reference."""
        self.clear = self._entries.clear

    def look_up(self, tensor: Any) -> Value:
        """Return what is known of a tensor, without the tensor."""
        if id(tensor) not in self._entries:
            return UNKNOWN
        storage, value, whole, _ = self._entries[id(tensor)]
        if whole is storage.whole:
            return value
        # Another view has been written to.
        whole, places, lineage = storage.whole, storage.places_of(tensor), Lineage(tensor)
        if places is not None:
            drops = len(places) < whole.lineage.size
            lineage = Lineage(tensor, [whole.lineage], lambda numbers: numbers[places], drops)
        return self.remember(tensor, whole._replace(lineage=lineage, base=None), like=tensor)

    def hold(self, tensor: Tensor) -> Value:
        """Return what is known of a tensor, with the tensor as it is now."""
        if id(tensor) not in self._entries:
            self.remember(tensor, UNKNOWN)
        snapshot = Snapshot(tensor)
        self._storage_of(tensor).snapshots.append(weakref.ref(snapshot))
        return self.look_up(tensor)._replace(snapshot=snapshot)

    def _storage_of(self, tensor: Any) -> Any:
        return self._entries.get(id(tensor), [None])[0]

    def remember(self, tensor: Tensor, value: Value, like: Any = None) -> Value:
        """Note a tensor's value. ``like`` is an operand that it may be a view of, or itself if it is known already."""
        storage = self._storage_of(like)
        if value.snapshot:  # It would keep a tensor alive.
            value = value._replace(snapshot=None)
        if storage is None or tensor.untyped_storage() is not like.untyped_storage():
            storage = _Storage(value, [])
        elif storage.start is None and tensor is not like:
            storage.start = like.storage_offset() if like.is_contiguous() else -1
        forget = weakref.ref(tensor, partial(self._entries.pop, id(tensor)))
        self._entries[id(tensor)] = storage, value, storage.whole, forget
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
        before, places, lineage = storage.whole, storage.places_of(tensor), None
        if places is not None and value.lineage:
            lineage = Lineage(tensor, [before.lineage, value.lineage], lambda old, new: old.index_put((places,), new))
            lineage.size = before.lineage.size
        storage.whole = value._replace(
            lineage=lineage, columns=value.columns | before.columns, base=None, snapshot=None
        )
        self.remember(tensor, value, like=tensor)
        return storage.whole
