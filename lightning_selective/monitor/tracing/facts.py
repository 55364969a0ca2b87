"""What is known about a tensor of a step, and the records that the tracer makes."""

from dataclasses import dataclass, field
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
    """Of its output."""
    is_hidden: bool = False
    """Whether its output went into another layer."""
    inputs: Held | None = None
    """Kept, with the weight, only for the repair."""
    weight: Tensor | None = None
    is_named: bool = False
    """Whether the user named it as the repair's layer."""


class Facts(NamedTuple):
    """A tensor is *learned* if it came through a layer, and a *label* if it came from the batch and through none."""

    trail: Trail | None = None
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
    is_tally: bool = False
    """Whether it sums up the whole batch, as the share of a class does."""

    # Of a learned tensor
    layers: frozenset[Layer] = frozenset()
    """The last ones that it came through."""
    scale: Scale = None
    adjusted: int = 0
    width: int = 1
    """How many outputs of the last layer it has for each row."""
    source: "Scores | None" = None
    """The softmax, sigmoid, argmax or threshold that it is a form of."""
    pairings: frozenset["Pairing"] = frozenset()
    """Those whose terms it holds, such as each row's loss or whether it is right."""
    is_linear: bool = True
    """Whether those terms were only weighted, moved and added."""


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
    trail: Trail | None = None
    """Of the softmax, argmax or threshold."""
    spread: int = 1
    """How many elements of that result each prediction has along ``class_dim``."""

    @property
    def classes(self) -> int:
        return 2 if self.class_dim is None else self.held.tensor.shape[self.class_dim]

    @property
    def is_adjusted(self) -> bool:
        return self.facts.adjusted >= (SHIFTED if self.class_dim is None else ADJUSTED)


@dataclass(eq=False)
class Pairing:
    """Scores that met a target: in a comparison, in one of torch's losses, or in a loss written by hand."""

    kind: Literal["comparison", "loss", "by hand"]
    name: str
    """What it is and where, in words."""
    scores: Scores
    target: Held
    label: Facts
    """Of the target."""
    trail: Trail | None = None
    """Leads from the trail of ``scores`` to the target's elements. None if they are in the same order."""
    is_one_hot: bool = False
    """Whether the target has an element for each class."""
    terms: Trail | None = None
    """Of the result, if it has an element for each of the target's."""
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
