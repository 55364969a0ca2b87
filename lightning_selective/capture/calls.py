"""What a step gives its modules, so that a shipped model can be run on the same inputs."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.capture.batches import parts_of
from lightning_selective.capture.watcher import unwatched
from lightning_selective.decisions.parity import Call

MAX_BYTES = 2**28
_MOST_CALLS = 4
_DETOUR = "_compiled_call_impl"  # if a module has this attribute, calling the module calls it


class _Recording:
    """Copies of the inputs of some calls. A call that would take them past `MAX_BYTES` is left out."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._copies: dict[int, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._bytes = 0

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], module: nn.Module | None = None) -> None:
        # Inputs that cannot be copied are left out too. The shipped model then says that it is not verified.
        with contextlib.suppress(Exception), unwatched():
            args, kwargs = apply_to_collection((args, kwargs), Tensor, self._copy, allow_frozen=True)
            self.calls.append(Call(args, kwargs, None if module is None else weakref.ref(module)))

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


class _Detour:
    """Records the calls of one module. Unlike a forward hook, it leaves no trace in a pickle or a copy of it."""

    def __init__(self, module: nn.Module, recording: _Recording) -> None:
        self.module, self.recording = module, recording
        self.original = getattr(module, _DETOUR)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(self.recording.calls) < _MOST_CALLS:
            # DDP calls the module itself, with another function in the place of `forward`, to run the step.
            is_step = getattr(vars(self.module).get("forward"), "__name__", "") == "wrapped_forward"
            if not is_step:
                self.recording.add(args, kwargs, self.module)
        return (self.original or self.module._call_impl)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@contextlib.contextmanager
def recorded_calls(module: nn.Module, batch: Any, is_compiled: bool) -> Iterator[list[Call]]:
    """The first calls of ``module`` and its children, then the usual ways to pass ``batch``. They hold copies."""
    recording = _Recording()
    for whole in (*parts_of(batch)[:1], batch):
        recording.add((whole,), {})
    if isinstance(batch, Mapping):
        recording.add((), dict(batch))
    guesses, recording.calls = recording.calls, []

    modules = [] if is_compiled else [module, *module.children()]
    detours = [_Detour(each, recording) for each in modules if not isinstance(each, torch.jit.ScriptModule)]
    for detour in detours:
        vars(detour.module)[_DETOUR] = detour
    try:
        yield recording.calls
    finally:
        for detour in detours:
            if detour.original is None:
                vars(detour.module).pop(_DETOUR, None)
            else:
                vars(detour.module)[_DETOUR] = detour.original
    recording.calls += guesses
