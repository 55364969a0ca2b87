"""Records the inputs of one batch, on which a shipped model can be checked."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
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
    sizes: list[int] = []

    @cache  # calls that share a tensor share its copy
    def copy(tensor: Tensor) -> Tensor:
        if sum(sizes) + tensor.nbytes > MAX_BYTES:
            raise MemoryError
        sizes.append(tensor.nbytes)
        return tensor.detach().clone()

    def add(recorded: list[Call], call: Call) -> None:
        with contextlib.suppress(Exception), untraced():
            recorded.append(apply_to_collection(call, Tensor, copy, allow_frozen=True))

    def record(owner: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(calls) < _MOST_CALLS and not is_running_step(owner):
            add(calls, (args, kwargs))
        return run(*args, **kwargs)

    for whole in (*parts_of(batch)[:1], batch):
        add(guesses, ((whole,), {}))
    if isinstance(batch, Mapping):
        add(guesses, ((), dict(batch)))
    with Patches() as patches:
        for each in (module, *module.children()):
            if not is_compiled and not isinstance(each, torch.jit.ScriptModule):
                patches.wrap(each, CALL, partial(record, each))
        yield calls
    calls += guesses
