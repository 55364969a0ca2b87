"""The private names of torch that this package uses. One that is gone gives a clear error."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

_GONE = (
    f"SelectiveCallback needs a private name that torch {torch.__version__} does not have. Upgrade "
    "lightning-selective, or use SelectiveMonitor, which needs nothing private."
)

try:
    current_mode = torch.overrides._get_current_function_mode
    pop_mode = torch.overrides._pop_mode
    push_mode = torch.overrides._push_mode
    without_torch_functions = torch._C.DisableTorchFunction
    NormalisationLayer = torch.nn.modules.batchnorm._NormBase
    ITERATOR_FACTORY = torch.utils.data.DataLoader._get_iterator.__name__
except AttributeError as error:
    raise RuntimeError(_GONE) from error

MODULE_REGISTRIES = ("_buffers", "_parameters")


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module came from `torch.compile`, or its ``compile`` method was called. A patch is not compiled."""
    call = getattr(module, "_compiled_call_impl", None)
    return hasattr(module, "_orig_mod") or hasattr(getattr(call, "inner", call), "_torchdynamo_orig_callable")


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


def stop_persistent_workers(loader: Any) -> None:
    loader._iterator = None
