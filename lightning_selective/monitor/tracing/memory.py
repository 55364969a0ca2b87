"""The facts of each tensor that is alive, kept right when the step writes to a tensor or to one of its views."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts, Held
from lightning_selective.monitor.tracing.trails import Trail


@dataclass(slots=True)
class _Storage:
    """What a tensor shares with its views."""

    facts: Facts
    """Of the whole tensor, after every write."""
    start: int | None = None
    """Its offset, once it has a view. It is −1 if its elements do not lie in order."""
    held: list["weakref.ref[Held]"] = field(default_factory=list)


class _Entry(NamedTuple):
    reference: Any
    facts: Facts
    storage: _Storage
    whole: Facts
    """The storage's facts when the entry was made. If they have changed, the entry is out of date."""


class Memory:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def clear(self) -> None:
        self._entries.clear()

    def facts_of(self, tensor: Any) -> Facts:
        entry = self._entries.get(id(tensor))
        if entry is None:
            return UNKNOWN
        whole = entry.storage.facts
        if entry.whole is whole:
            return entry.facts
        trail = Trail(tensor)
        if entry.storage.start != -1 and whole.trail is not None:
            places = _places(tensor, entry.storage)
            trail = Trail(tensor, [whole.trail], lambda numbers: numbers[places], drops=trail.size < whole.trail.size)
        return self._enter(tensor, whole._replace(trail=trail, base=None), entry.storage)

    def remember(self, tensor: Tensor, facts: Facts, like: Tensor | None = None) -> Facts:
        """``like`` is the operand that ``tensor`` may be a view of."""
        entry = None if like is None else self._entries.get(id(like))
        if entry is None or like is None or tensor.untyped_storage() is not like.untyped_storage():
            return self._enter(tensor, facts, _Storage(facts))
        if entry.storage.start is None:
            entry.storage.start = int(like.storage_offset()) if like.is_contiguous() else -1
        return self._enter(tensor, facts, entry.storage)

    def revise(self, tensor: Tensor, facts: Facts) -> Facts:
        """Change what is known of a tensor whose values stay as they are."""
        return self._enter(tensor, facts, self._entries[id(tensor)].storage)

    def _enter(self, tensor: Tensor, facts: Facts, storage: _Storage) -> Facts:
        forget = partial(self._entries.pop, id(tensor))
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor, forget), facts, storage, storage.facts)
        return facts

    def hold(self, tensor: Tensor) -> Held:
        if id(tensor) not in self._entries:
            self.remember(tensor, UNKNOWN)
        held = Held(tensor)
        self._entries[id(tensor)].storage.held.append(weakref.ref(held))
        return held

    def before_write(self, tensor: Any) -> None:
        """Copy whatever is held of the memory that is about to change."""
        entry = self._entries.get(id(tensor))
        while entry is not None and entry.storage.held:
            held = entry.storage.held.pop()()
            if held is not None:
                held.tensor = held.tensor.detach().clone()

    def after_write(self, tensor: Tensor, facts: Facts) -> Facts:
        """Give ``tensor`` these facts, and return those of the whole tensor that it may be a view of."""
        entry = self._entries.get(id(tensor))
        if entry is None or entry.storage.start is None:
            return self.remember(tensor, facts)
        storage, before = entry.storage, entry.storage.facts
        whole = None
        if storage.start != -1 and before.trail is not None and facts.trail is not None:
            places = _places(tensor, storage)
            whole = Trail(tensor, [before.trail, facts.trail], lambda old, new: old.index_put((places,), new))
            whole.size = before.trail.size
        storage.facts = facts._replace(trail=whole, columns=facts.columns | before.columns, base=None)
        self._enter(tensor, facts, storage)
        return storage.facts


def _places(view: Tensor, storage: _Storage) -> Tensor:
    """Where the elements of a view lie in the whole tensor."""
    assert storage.facts.trail is not None and storage.start is not None
    places = torch.arange(storage.facts.trail.size, device=view.device)
    return places.as_strided(view.shape, view.stride(), view.storage_offset() - storage.start).flatten()
