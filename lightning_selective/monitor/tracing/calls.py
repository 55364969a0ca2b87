"""What a step gives its modules, so that a shipped model can be run on the same inputs."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.monitor.tracing.batch import parts_of
from lightning_selective.monitor.tracing.patches import CALL, Patches, is_running_step
from lightning_selective.monitor.tracing.tracer import untraced
from lightning_selective.ship.parity import Call

MAX_BYTES = 2**28
_MOST_CALLS = 4


class _Recording:
    """Copies of the inputs of some calls. A call that would take them past `MAX_BYTES` is left out."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._copies: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._bytes = 0

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], module: nn.Module | None = None) -> None:
        # Inputs that cannot be copied are left out too. The shipped model then says that it is not verified.
        with contextlib.suppress(Exception), untraced():
            args, kwargs = apply_to_collection((args, kwargs), Tensor, self._copy, allow_frozen=True)
            self.calls.append(Call(args, kwargs, None if module is None else weakref.ref(module)))

    def call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(self.calls) < _MOST_CALLS and not is_running_step(module):
            self.add(args, kwargs, module)
        return run(*args, **kwargs)

    def _copy(self, tensor: Tensor) -> Tensor:
        known = self._copies.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if self._bytes + tensor.nbytes > MAX_BYTES:
            raise MemoryError
        self._bytes += tensor.nbytes
        copy = tensor.detach().clone()
        self._copies[id(tensor)] = weakref.ref(tensor), copy
        return copy


@contextlib.contextmanager
def recorded_calls(module: nn.Module, batch: Any, is_compiled: bool) -> Iterator[list[Call]]:
    """The first calls of ``module`` and its children, then the usual ways to pass ``batch``. They hold copies."""
    recording = _Recording()
    for whole in (*parts_of(batch)[:1], batch):
        recording.add((whole,), {})
    if isinstance(batch, Mapping):
        recording.add((), dict(batch))
    guesses, recording.calls = recording.calls, []

    with Patches() as patches:
        for each in () if is_compiled else (module, *module.children()):
            if not isinstance(each, torch.jit.ScriptModule):
                patches.wrap(each, CALL, partial(recording.call, each))
        yield recording.calls
    recording.calls += guesses
