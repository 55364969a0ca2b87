"""Wrapping the methods of single objects for a while."""

import operator
from collections.abc import Callable
from typing import Any

CALL = "_compiled_call_impl"
"""If a module has this attribute, calling the module calls it. So wrapping it wraps the call, hooks included."""


class _Wrapper:
    """A pickle or a copy of the owner gets the wrapped method in its place, and so holds no trace of this package."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.inner, self.shadows = getattr(owner, name), name in vars(owner)
        self.around, self.owner = around, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner or self.owner._call_impl, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.inner

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.inner], 0)


class Patches:
    """Wraps methods of single objects, and undoes that in any order relative to other `Patches`."""

    def __init__(self) -> None:
        self._applied: list[tuple[str, _Wrapper]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        vars(owner)[name] = wrapper = _Wrapper(owner, name, around)
        self._applied.append((name, wrapper))

    def undo(self) -> None:
        while self._applied:
            name, wrapper = self._applied.pop()
            attributes = vars(wrapper.owner)
            outer: Any = attributes.get(name)
            if outer is wrapper and wrapper.shadows:
                attributes[name] = wrapper.inner
            elif outer is wrapper:
                del attributes[name]
            while isinstance(outer, _Wrapper) and outer is not wrapper:
                if outer.inner is wrapper:
                    outer.inner, outer.shadows = wrapper.inner, wrapper.shadows
                outer = outer.inner

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
