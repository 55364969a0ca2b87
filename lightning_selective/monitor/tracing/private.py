"""All the private names of torch that this package uses. One that is gone gives a clear error."""

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch


def _need(name: str) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        raise _gone(f"torch.{name}") from None


def _gone(name: str) -> RuntimeError:
    return RuntimeError(
        f"SelectiveCallback needs `{name}`, which torch {torch.__version__} does not have. Upgrade "
        "lightning-selective, or use SelectiveMonitor, which needs nothing private."
    )


current_mode: Callable[[], Any] = _need("overrides._get_current_function_mode")
pop_mode: Callable[[], Any] = _need("overrides._pop_mode")
push_mode: Callable[[Any], None] = _need("overrides._push_mode")
without_torch_functions = _need("_C.DisableTorchFunction")
NormalisationLayer: Any = _need("nn.modules.batchnorm._NormBase")
ITERATOR_FACTORY = _need("utils.data.DataLoader._get_iterator").__name__
MODULE_REGISTRIES = ("_buffers", "_parameters")


def is_compiled(module: torch.nn.Module) -> bool:
    call = getattr(module, "_compiled_call_impl", None)
    return hasattr(module, "_orig_mod") or hasattr(getattr(call, "inner", call), "_torchdynamo_orig_callable")


def indices_being_fetched() -> Any:
    """Return the dataset indices of the batch. Call it from a ``collate_fn``, whose caller is torch's fetcher."""
    try:
        return sys._getframe(2).f_locals["possibly_batched_index"]
    except KeyError:
        raise _gone("possibly_batched_index in the loader's fetcher") from None


def make_iterator(loader: Any, on_batch: Callable[[Any, Any], Any]) -> Any:
    """Return the loader's own iterator, changed to yield ``on_batch(iterator, batch)`` for each batch."""
    iterator = getattr(type(loader), ITERATOR_FACTORY)(loader)
    if not hasattr(iterator, "_next_data"):
        raise _gone("_next_data of the loader's iterator")
    reference, next_data = weakref.ref(iterator), type(iterator)._next_data  # a cycle would keep workers alive
    iterator._next_data = lambda: on_batch(reference(), next_data(reference()))
    return iterator


def keep_workers_if_tracked(loader: Any, tracker: Any) -> None:
    """Keep a loader's persistent workers only if they already send the notes that ``tracker`` needs."""
    earlier = getattr(loader._iterator, "tracker", None)
    if earlier and earlier.checked_size == tracker.checked_size:
        loader._iterator.tracker = tracker
    else:
        loader._iterator = None
