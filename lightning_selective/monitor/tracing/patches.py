"""Reaching inside torch: wrapping the methods of single objects for a while, and torch's private names.

A private name that is gone gives a clear error.
"""

import contextlib
import operator
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

_GONE = (
    f"SelectiveCallback needs a private name that torch {torch.__version__} does not have. Upgrade "
    "lightning-selective, or use SelectiveMonitor, which needs nothing private."
)

CALL = "_compiled_call_impl"
"""If a module has this attribute, calling the module calls it. So wrapping it wraps the call, hooks included."""

try:
    torch.jit._recursive.ignored_attributes.append(CALL)  # `torch.jit.script` fails on a module that has it.
    current_mode = torch.overrides._get_current_function_mode
    pop_mode = torch.overrides._pop_mode
    push_mode = torch.overrides._push_mode
    without_torch_functions = torch._C.DisableTorchFunction
    NormalisationLayer = torch.nn.modules.batchnorm._NormBase
    ITERATOR_FACTORY = torch.utils.data.DataLoader._get_iterator.__name__
except AttributeError as error:
    raise RuntimeError(_GONE) from error

MODULE_REGISTRIES = ("_buffers", "_parameters")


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


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether the module, its call or its ``forward`` came from `torch.compile`. A patch is not compiled."""
    call = getattr(module, CALL, None)
    methods = getattr(call, "inner", call), getattr(module, "forward", None)
    return hasattr(module, "_orig_mod") or any(hasattr(each, "_torchdynamo_orig_callable") for each in methods)


def indices_being_fetched() -> Any:
    """Return the dataset indices of the batch. Call it from a ``collate_fn``, whose caller is torch's fetcher."""
    try:
        return sys._getframe(2).f_locals["possibly_batched_index"]
    except KeyError as error:
        raise RuntimeError(_GONE) from error


def make_iterator(loader: Any, on_batch: Callable[..., Any]) -> Any:
    """Return the loader's own iterator, changed to yield ``on_batch(*collated)`` for each batch."""
    iterator = getattr(type(loader), ITERATOR_FACTORY)(loader)
    next_data = weakref.WeakMethod(iterator._next_data)  # A reference cycle would keep the workers alive.
    iterator._next_data = lambda: on_batch(*next_data()())  # type: ignore[misc]
    return iterator


def restart_persistent_workers(loader: Any) -> None:
    """Replace any that are running. Their seed is not drawn from the loader's own generator."""
    if loader._iterator is not None:
        with mock.patch.object(loader, "generator", None):
            loader._iterator = loader._get_iterator()
