"""Tracks where each element of a tensor came from.

To find out, the elements of an earlier tensor are numbered, and the moves are repeated on those numbers. A trail only
remembers how to do that, so following costs nothing until it is asked for. Casts, reshapes and most arithmetic leave
the elements in their order, so their results share the trail of their operand.
"""

import itertools
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

NOWHERE, SEVERAL = 0, -1
"""The numbers of an element that has no origin, and of one that has several. Real origins count from 1."""

_created = itertools.count()


class Trail:
    """How the elements of ``like`` were taken from those of the ``parents``.

    ``rearrange`` takes a flat tensor of numbers for each parent. It returns the numbers in the order of the result,
    with a last dimension if several of them make one element. It returns 0 for an element that is masked out.
    """

    def __init__(
        self,
        like: Tensor,
        parents: Sequence["Trail"] = (),
        rearrange: Callable[..., Tensor] = torch.clone,
        drops: bool = False,
    ) -> None:
        self.size, self.device, self.age = like.numel(), like.device, next(_created)
        self.parents, self.rearrange = parents, rearrange
        self.drops: bool = drops or any(parent.drops for parent in parents)
        """Whether any element may have been left out on the way here."""

    def numbers(self) -> Tensor:
        return torch.arange(1, self.size + 1, dtype=torch.int32, device=self.device)

    def blank(self) -> Tensor:
        return self.numbers().zero_()

    def apply(self, numbers: Sequence[Tensor]) -> Tensor:
        """Rearrange the numbers of the parents into ``[size, contributions]``."""
        if not self.size:
            return self.blank()[:, None]
        return self.rearrange(*(each.to(self.device) for each in numbers)).reshape(self.size, -1)


def ancestors(trail: Trail, starts: Container[Trail] = ()) -> list[Trail]:
    """List ``trail`` and those before it, back to the ``starts``, with the oldest first."""
    found, pending = {trail}, [trail]
    while pending:
        current = pending.pop()
        if current not in starts:
            pending += set(current.parents) - found
            found.update(current.parents)
    return sorted(found, key=lambda each: each.age)


def follow(trail: Trail, starts: dict[Trail, Callable[[], Tensor]], exact: bool = True) -> Tensor:
    """Give each element its number in one of the ``starts``. Unless ``exact``, take the largest of several."""
    numbers: dict[Trail, Tensor] = {}
    for each in ancestors(trail, starts):
        if each in starts:
            numbers[each] = starts[each]().flatten()
        elif each.parents:
            numbers[each] = agreed(each.apply([numbers[parent] for parent in each.parents]), exact)
        else:
            numbers[each] = each.blank()
    return numbers[trail]


def agreed(numbers: Tensor, exact: bool = True) -> Tensor:
    """Return the number that the columns of each row share, apart from zeros."""
    if numbers.shape[1] == 1:
        return numbers[:, 0]
    largest = numbers.amax(1)
    if not exact:
        return largest
    differs = (numbers != largest[:, None]) & (numbers != NOWHERE)
    return largest.masked_fill(differs.any(1), SEVERAL)


def is_unmasked(trail: Trail) -> Tensor:
    """Tell which elements no mask has set to zero."""
    roots = {each: each.numbers for each in ancestors(trail) if not each.parents}
    return follow(trail, roots, exact=False) != NOWHERE


def reaching(trail: Trail, start: Trail) -> Tensor:
    """Tell which elements of ``start`` arrive in ``trail`` without being masked out or left behind."""
    arrives = {trail: trail.numbers().bool()}
    for each in reversed(ancestors(trail, [start])):
        for parent in () if each is start else set(each.parents):
            numbers = each.apply([other.numbers() if other is parent else other.blank() for other in each.parents])
            places = (numbers * arrives[each][:, None]).flatten().long()
            found = places.new_zeros(parent.size + 1, dtype=torch.bool).index_fill_(0, places, True)
            arrives[parent] = found[1:].to(parent.device) | arrives.get(parent, False)
    return arrives[start]


def broadcast(parts: Sequence[tuple[Tensor, Trail]], result: Tensor, kept: Tensor | None = None) -> Trail:
    """Make the trail of an elementwise result, from its operands and their trails. ``kept`` masks it."""
    trails = [trail for _, trail in parts]
    if kept is None and trails[0].size == result.numel() and len(set(trails)) == 1:
        return trails[0]
    shapes, shape = [tensor.shape for tensor, _ in parts], result.shape

    def rearrange(*numbers: Tensor) -> Tensor:
        stacked = torch.stack([each.reshape(own).expand(shape) for each, own in zip(numbers, shapes, strict=True)], -1)
        return stacked if kept is None else stacked * kept[..., None]

    return Trail(result, trails, rearrange, drops=kept is not None)
