"""Wrapping the methods of single objects for a while."""

import contextlib
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

CALL = "_compiled_call_impl"
"""If a module has this attribute, calling the module calls it. So wrapping it wraps the call, hooks included."""


class _Wrapper:
    """Stands in for one method, and holds all the patches on it. The latest is the outermost.

    A pickle or a copy of the owner gets the method itself in its place, and so holds no trace of this package.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.inner, self._was_own = getattr(owner, name), name in vars(owner)
        self._owner, self._name = owner, name
        self.__wrapped__ = self.inner  # for `inspect.signature`
        self.patches: list[Callable[..., Any]] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.inner or self._owner._call_impl  # `CALL` is None unless the module is compiled.
        for around in self.patches:
            method = partial(around, method)
        return method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.inner], 0)

    def remove(self, around: Callable[..., Any]) -> None:
        """Take off one patch. After the last, put the method back, unless someone else has replaced it since."""
        self.patches.remove(around)
        attributes = vars(self._owner)
        if not self.patches and attributes.get(self._name) is self:
            attributes[self._name] = self.inner
            if not self._was_own:
                del attributes[self._name]


class Patches(contextlib.ExitStack):
    """Wraps methods of single objects until it is closed, which may be in any order relative to other `Patches`."""

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""
        wrapper = vars(owner).get(name)
        if not isinstance(wrapper, _Wrapper):
            wrapper = vars(owner)[name] = _Wrapper(owner, name)
        wrapper.patches.append(around)
        self.callback(wrapper.remove, around)
