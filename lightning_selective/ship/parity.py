"""One certified batch, and the check that a shipped model gives the certified scores on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_selective.certify.rule import Rule
from lightning_selective.errors import warn

_COMPARED_ROWS = 256
SAME, ROUNDED = 1e-4, 0.03  # as shares of the largest confidence
_SATURATED = 4.0  # above this softmax response, two-class float32 probabilities round by more than SAME
_INFINITE = 1e6

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Arguments that the shipped model may take: those by position, and those by name."""
Decided = tuple[Tensor, Tensor, Tensor]
"""What `Rule.apply` returns: each row's class, whether to abstain, and its confidence."""


class ExampleBatch(NamedTuple):
    """It holds users' input rows, so it lives in memory only: no pickle, page or exported file includes it."""

    calls: Sequence[Call]
    preds: Tensor
    features: Tensor | None = None
    """What entered the last layer, if there is a repair."""
    ran_on_cpu: bool = True

    def on_host(self) -> "ExampleBatch":
        """A copy that holds no device memory. Calls that shared a tensor still do."""
        return apply_to_collection(self, Tensor, cache(Tensor.cpu), allow_frozen=True)  # type: ignore[no-any-return]

    def outputs(self, run: Callable[..., Any], weight: Tensor) -> Iterator[Any]:
        """Yield what ``run`` gives for each call that the model can take. ``weight`` is one of the model's."""

        def copy(values: Tensor) -> Tensor:
            is_half = values.is_floating_point() and 2 in (weight.element_size(), values.element_size())
            return values.to(weight.device, weight.dtype if is_half else None, copy=True)

        errors = []
        for call in self.calls:
            try:
                yield run(*apply_to_collection(call, Tensor, copy))
            except Exception as error:  # these are not its arguments
                errors.append(repr(error))
        if len(errors) == len(self.calls):
            warn(f"The model cannot be run on a certified batch ({errors[0]:.200}), so its `claim` is not verified.")


def distance(certified: Decided, shipped: Decided, rule: Rule, input_type: str) -> float:
    """Return how far the shipped confidences are from the certified ones, as a share of the largest.

    The step may have reordered or dropped rows, so each certified row is held against the nearest shipped one.
    """
    ceiling = _INFINITE
    if "probabilities" in (input_type, rule.input_type):
        ceiling = _SATURATED + math.log(rule.classes - 1) / 2
    wanted, found = (confidence.cpu().double().clamp(-_INFINITE, ceiling) for *_, confidence in (certified, shipped))
    rows = wanted.isfinite().nonzero()[:_COMPARED_ROWS]
    if not len(rows):
        return math.inf
    sizes = wanted[rows].abs()
    # A confidence passes through 0 on the way to another class.
    gaps = (found - wanted[rows]).abs().where(certified[0][rows] == shipped[0].cpu(), found.abs() + sizes)
    farthest = gaps.nan_to_num(math.inf).amin(1).max()
    if len(found) == len(wanted):  # among many rows, a wrong score has a near neighbour too
        farthest = farthest.maximum((found.msort() - wanted.msort()).nan_to_num().abs().max())
    return float(farthest / sizes.where(sizes < _INFINITE, 1).clamp_min(1).max())
