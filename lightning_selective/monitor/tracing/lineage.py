"""Tracks where each element of a tensor came from.

To find out, the elements of an earlier tensor are numbered, and the moves are repeated on those numbers. A lineage only
remembers how to do that, so following costs nothing until it is asked for. Casts, reshapes and most arithmetic leave
the elements in their order, so their results share the lineage of their operand.
"""

import itertools
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

NOWHERE, SEVERAL = 0, -1
"""The numbers of an element that has no origin, and of one that has several. Real origins count from 1."""

_created = itertools.count()


class Lineage:
    """How the elements of ``like`` were taken from those of the ``parents``.

    ``rearrange`` takes a flat tensor of numbers for each parent. It returns the numbers in the order of the result,
    with a last dimension if several of them make one element. It returns 0 for an element that is masked out.
    """

    def __init__(
        self,
        like: Tensor,
        parents: Sequence["Lineage"] = (),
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


def ancestors(lineage: Lineage, starts: Container[Lineage] = ()) -> list[Lineage]:
    """List ``lineage`` and those before it, back to the ``starts``, with the oldest first."""
    found, pending = {lineage}, [lineage]
    while pending:
        current = pending.pop()
        if current not in starts:
            pending += set(current.parents) - found
            found.update(current.parents)
    return sorted(found, key=lambda each: each.age)


def follow(lineage: Lineage, starts: dict[Lineage, Callable[[], Tensor]], exact: bool = True) -> Tensor:
    """Give each element its number in one of the ``starts``. Unless ``exact``, take the largest of several."""
    numbers: dict[Lineage, Tensor] = {}
    for each in ancestors(lineage, starts):
        if each in starts:
            numbers[each] = starts[each]().flatten()
        elif each.parents:
            numbers[each] = agreed(each.apply([numbers[parent] for parent in each.parents]), exact)
        else:
            numbers[each] = each.blank()
    return numbers[lineage]


def agreed(numbers: Tensor, exact: bool = True) -> Tensor:
    """Return the number that the columns of each row share, apart from zeros."""
    if numbers.shape[1] == 1:
        return numbers[:, 0]
    largest = numbers.amax(1)
    if not exact:
        return largest
    differs = (numbers != largest[:, None]) & (numbers != NOWHERE)
    return largest.masked_fill(differs.any(1), SEVERAL)


def is_unmasked(lineage: Lineage) -> Tensor:
    """Tell which elements no mask has set to zero."""
    roots = {each: each.numbers for each in ancestors(lineage) if not each.parents}
    return follow(lineage, roots, exact=False) != NOWHERE


def reaching(lineage: Lineage, start: Lineage) -> Tensor:
    """Tell which elements of ``start`` arrive in ``lineage`` without being masked out or left behind."""
    arrives = {lineage: lineage.numbers().bool()}
    for each in reversed(ancestors(lineage, [start])):
        for parent in () if each is start else set(each.parents):
            numbers = each.apply([other.numbers() if other is parent else other.blank() for other in each.parents])
            places = (numbers * arrives[each][:, None]).flatten().long()
            found = places.new_zeros(parent.size + 1, dtype=torch.bool).index_fill_(0, places, True)
            arrives[parent] = found[1:].to(parent.device) | arrives.get(parent, False)
    return arrives[start]
