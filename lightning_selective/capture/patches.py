"""Wrapping the methods of single objects for a while."""

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    """Wraps methods of single objects, and undoes that in any order relative to other `Patches`."""

    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(link.inner, *args, **kwargs)

        link: Any = functools.update_wrapper(wrapper, getattr(owner, name), updated=())
        link.inner, link.shadows = getattr(owner, name), name in vars(owner)
        vars(owner)[name] = link
        self._applied.append((owner, name, link))

    def undo(self) -> None:
        while self._applied:
            owner, name, link = self._applied.pop()
            outer: Any = vars(owner).get(name)
            if outer is link:
                if link.shadows:
                    vars(owner)[name] = link.inner
                else:
                    del vars(owner)[name]
                continue
            while outer is not None and getattr(outer, "inner", None) is not link:
                outer = getattr(outer, "inner", None)
            if outer is not None:
                outer.inner, outer.shadows = link.inner, link.shadows

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
