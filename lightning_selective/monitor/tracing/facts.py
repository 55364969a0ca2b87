"""What is known about each tensor of a step, and the records that the tracer makes."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_selective.monitor.tracing.trails import Trail

Scale = Literal["logit", "log-probability", "probability"] | None
Form = Literal["same", "scaled", "flipped", "is", "test", "validity", "cut", "other"]

SHIFTED, ADJUSTED = 1, 2
"""A shift changes the prediction of a single score. An adjustment changes that of several too."""


@dataclass(eq=False)
class Held:
    """A tensor as it was when the tracer saw it. It is copied only if the step is about to write to it."""

    tensor: Tensor


@dataclass(eq=False)
class Layer:
    """One call of a layer."""

    trail: Trail | None = None
    """The trail of its output."""
    is_hidden: bool = False
    """Whether its output went into another layer."""
    inputs: Held | None = None
    """Kept, with the weight, only for the repair."""
    weight: Any = None


class Facts(NamedTuple):
    """A tensor is *learned* if it came through a layer, and a *label* if it came from the batch and through none."""

    trail: Any = None
    """A `Trail`, which every label and learned tensor has."""
    columns: frozenset[int] = frozenset()
    """The batch's tensors that had a part in it since the last layer."""
    selectors: tuple["Facts", ...] = ()
    """The masks and indices that dropped some of its elements."""
    form: Form = "same"
    """How it relates to the label or prediction ``y`` that it was made from: ``y``, ``2 * y``, ``1 - y``, ``y == 3``,
    ``y > 0``, or a test such as ``y >= 0`` that both of two classes pass. A "cut" is ``scores > thresholds``, for a
    tensor of thresholds, whose values are not read."""
    constant: float | None = None
    """For the form "is", the class."""

    # Of a label
    origins: frozenset[int] = frozenset()
    """The batch's tensors that hold its values, as opposed to those that mask it."""
    values: object = None
    """The same object for all the forms of one label."""
    base: Held | None = None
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
    pairings: frozenset["Pairing"] = frozenset()
    """Those whose terms it holds, such as each row's loss or whether it is right."""
    is_linear: bool = True
    """Whether those terms were only weighted, moved and added."""

    @property
    def is_decided(self) -> bool:
        """Whether it holds predicted classes."""
        return self.source is not None and self.source.is_decided

    @property
    def masking_trail(self) -> Trail | None:
        """Its trail, if that may have left elements out."""
        return self.trail if self.trail and self.trail.drops else None


UNKNOWN = Facts()


@dataclass(eq=False)
class Scores:
    """Scores, and how the step makes predictions of them."""

    held: Held
    facts: Facts
    class_dim: int | None = None
    """None for one score a prediction."""
    threshold: float | None = None
    """With one score, the probability above which class 1 is predicted. None if the step does not say."""
    is_decided: bool = False
    """Whether the step took their argmax or threshold, and not only a softmax or a loss."""
    is_reversed: bool = False
    """Whether the lowest score wins."""
    trail: Any = None
    """The `Trail` of the softmax, argmax or threshold."""
    spread: int = 1
    """How many elements of that result each prediction has along ``class_dim``."""

    @property
    def classes(self) -> int:
        return 2 if self.class_dim is None else self.held.tensor.shape[self.class_dim]

    @property
    def is_adjusted(self) -> bool:
        return self.facts.adjusted >= (SHIFTED if self.class_dim is None else ADJUSTED)

    @property
    def unnormalised(self) -> "Scores":
        """The scores before a softmax or a sigmoid, if they are that and no more."""
        facts = self.facts
        if facts.source is None or facts.is_decided or facts.form != "same" or facts.selectors:
            return self
        return facts.source


@dataclass(eq=False)
class Pairing:
    """Scores that met a target: in a comparison, in one of torch's losses, or in a loss written by hand."""

    kind: Literal["comparison", "loss", "by hand"]
    name: str
    """What it is and where, in words."""
    scores: Scores
    target: Held
    label: Facts
    """The facts of the target."""
    group_columns: set[int]
    """The batch's tensors that hold groups."""
    trail: Trail | None = None
    """Leads from the trail of ``scores`` to the target's elements. None if they are in the same order."""
    is_one_hot: bool = False
    """Whether the target has an element for each class."""
    terms: Trail | None = None
    """The trail of the result, if it has an element for each of the target's."""
    ignore_index: int | None = None
    drops_invalid: bool = False
    """Whether the step looks at each class in turn, and so never at a target that is no class."""
    kept: Tensor | None = None
    """The target's elements whose weight in the loss is not 0."""
    is_weak: bool = False
    """Whether the step would look the same if the target were a mask, as with ``prediction * target``."""
    forms: set[str] = field(default_factory=set)
    """For a loss written by hand, the ways in which the two have met."""
    flaw: str = ""
    """Why it cannot be read."""
    faults: dict[str, Any] = field(default_factory=dict)
    """Further reasons, each with a tensor that says whether it applies."""

    @property
    def layers(self) -> frozenset[Layer]:
        return self.scores.facts.layers

    def is_by_group(self, mask: Facts) -> bool:
        """Tell whether a mask picks some of the groups. The other rows then count only if another figure has them."""
        return bool(mask.columns) and mask.columns <= self.group_columns - self.label.origins

    def is_breakdown(self, mask: Facts) -> bool:
        """Tell whether a mask picks one class, one group or the hard rows, as opposed to the labelled rows."""
        if mask.layers or (mask.is_tally and mask.columns & self.label.origins):
            return True
        if mask.values is self.label.values and mask.values is not None:
            return mask.form == "is" or (self.scores.classes == 2 and mask.form != "validity")
        return mask.form == "is" and self.is_by_group(mask)


@dataclass
class _Storage:
    """What a tensor shares with its views."""

    facts: Facts
    """The facts of the whole tensor, after every write."""
    held: list["weakref.ref[Held]"]
    start: Any = None
    """Its offset, once it has a view. It is −1 if its elements do not lie in order."""

    def places_of(self, view: Tensor) -> Tensor:
        """Tell where the elements of a view lie in the whole tensor."""
        places = self.facts.trail.numbers().to(view.device) - 1
        return places.as_strided(view.shape, view.stride(), view.storage_offset() - self.start).flatten()


class Memory:
    """The facts of each tensor that is alive, kept right when the step writes to a tensor or to one of its views."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, ...]] = {}
        """For each tensor: its storage, its facts, the storage's facts at that time, and a weak reference."""
        self.clear = self._entries.clear

    def facts_of(self, tensor: Any) -> Facts:
        if id(tensor) not in self._entries:
            return UNKNOWN
        storage, facts, whole, _ = self._entries[id(tensor)]
        if whole is storage.facts:
            return facts
        whole, trail = storage.facts, Trail(tensor)  # another view has been written to
        if storage.start != -1 and whole.trail:
            places = storage.places_of(tensor)
            trail = Trail(tensor, [whole.trail], lambda numbers: numbers[places], drops=trail.size < whole.trail.size)
        return self.revise(tensor, whole._replace(trail=trail, base=None))

    def _storage_of(self, tensor: Any) -> Any:
        return self._entries.get(id(tensor), [None])[0]

    def remember(self, tensor: Tensor, facts: Facts, like: Any = None) -> Facts:
        """Give a new tensor its facts. ``like`` is the operand that it may be a view of."""
        storage = self._storage_of(like)
        if storage is None or tensor.untyped_storage() is not like.untyped_storage():
            storage = _Storage(facts, [])
        elif storage.start is None:
            storage.start = like.storage_offset() if like.is_contiguous() else -1
        forget = weakref.ref(tensor, partial(self._entries.pop, id(tensor)))
        self._entries[id(tensor)] = storage, facts, storage.facts, forget
        return facts

    def revise(self, tensor: Tensor, facts: Facts) -> Facts:
        """Change the facts of a known tensor, and not those of its views."""
        storage, _, _, forget = self._entries[id(tensor)]
        self._entries[id(tensor)] = storage, facts, storage.facts, forget
        return facts

    def hold(self, tensor: Tensor) -> Held:
        if id(tensor) not in self._entries:
            self.remember(tensor, UNKNOWN)
        held = Held(tensor)
        self._storage_of(tensor).held.append(weakref.ref(held))
        return held

    def before_write(self, tensor: Any) -> None:
        """Copy whatever is held of the memory that is about to change."""
        storage = self._storage_of(tensor)
        while storage and storage.held:
            held = storage.held.pop()()
            if held:
                held.tensor = held.tensor.detach().clone()

    def after_write(self, tensor: Tensor, facts: Facts) -> Facts:
        """Give ``tensor`` these facts, and return those of the whole tensor that it may be a view of."""
        storage = self._storage_of(tensor)
        if storage is None or storage.start is None:
            return self.remember(tensor, facts)
        before, whole = storage.facts, None
        if storage.start != -1 and before.trail and facts.trail:
            places = storage.places_of(tensor)
            whole = Trail(tensor, [before.trail, facts.trail], lambda old, new: old.index_put((places,), new))
            whole.size = before.trail.size
        storage.facts = facts._replace(trail=whole, columns=facts.columns | before.columns, base=None)
        self.revise(tensor, facts)
        return storage.facts
