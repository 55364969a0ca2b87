"""Records the inputs of one batch, on which a shipped model can be checked."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.monitor.tracing.networks import is_running_step
from lightning_selective.monitor.tracing.patches import CALL, Patches
from lightning_selective.monitor.tracing.step import parts_of
from lightning_selective.monitor.tracing.tracer import untraced
from lightning_selective.ship.parity import Call

MAX_BYTES = 2**28
"""The most memory that recorded example inputs may take."""
_MOST_CALLS = 4


@contextlib.contextmanager
def recorded_calls(module: nn.Module, batch: Any, is_compiled: bool) -> Iterator[list[Call]]:
    """Record example inputs, on which a shipped model can be checked.

    The list gets copies of the first calls of ``module`` and its children, and then the usual ways to pass ``batch``.
    A call that cannot be copied within `MAX_BYTES` is left out.
    """
    calls: list[Call] = []
    guesses: list[Call] = []
    copies: dict[int, Any] = {}
    size = 0

    def copy(tensor: Tensor) -> Tensor:
        nonlocal size
        if id(tensor) not in copies or copies[id(tensor)][0]() is not tensor:
            if size + tensor.nbytes > MAX_BYTES:
                raise MemoryError
            size += tensor.nbytes
            copies[id(tensor)] = weakref.ref(tensor), tensor.detach().clone()
        return copies[id(tensor)][1]

    def add(recorded: list[Call], args: Any, kwargs: Any, owner: Any = None) -> None:
        with contextlib.suppress(Exception), untraced():
            args, kwargs = apply_to_collection((args, kwargs), Tensor, copy, allow_frozen=True)
            recorded.append(Call(args, kwargs, owner))

    def record(owner: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(calls) < _MOST_CALLS and not is_running_step(owner):
            add(calls, args, kwargs, weakref.ref(owner))
        return run(*args, **kwargs)

    for whole in (*parts_of(batch)[:1], batch):
        add(guesses, (whole,), {})
    if isinstance(batch, Mapping):
        add(guesses, (), dict(batch))
    with Patches() as patches:
        for each in (module, *module.children()):
            if not is_compiled and not isinstance(each, torch.jit.ScriptModule):
                patches.wrap(each, CALL, partial(record, each))
        yield calls
    calls += guesses
