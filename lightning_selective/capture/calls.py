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

_MOST_CALLS = 4


@contextlib.contextmanager
def recorded_calls(module: nn.Module, batch: Any, is_compiled: bool) -> Iterator[list[Call]]:
    """The first calls of ``module`` and its children, then the usual ways to pass ``batch``. They hold copies."""
    calls: list[Call] = []
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # each with its original, whose id is then not reused

    def copied(value: Any) -> Any:
        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor, tensor.detach().clone()
            return copies[id(tensor)][1]

        with unwatched():
            return apply_to_collection(value, Tensor, copy, allow_frozen=True)

    def record(called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # DDP calls the module itself, with another function in the place of `forward`, to run the step.
        is_wrapped_step = called is module and getattr(module.forward, "__name__", "forward") != "forward"
        if not torch.compiler.is_compiling() and len(calls) < _MOST_CALLS and not is_wrapped_step:
            calls.append(Call(copied(args), copied(kwargs), weakref.ref(called)))

    whole = copied(batch) if isinstance(batch, Tensor | tuple | list | Mapping) else batch
    guesses = [Call((part,), {}) for part in parts_of(whole)[:1]] + [Call((whole,), {})]
    guesses += [Call((), dict(whole))] if isinstance(whole, Mapping) else []
    plain = [each for each in (module, *module.children()) if not isinstance(each, torch.jit.ScriptModule)]
    hooks = [] if is_compiled else [each.register_forward_pre_hook(record, with_kwargs=True) for each in plain]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()
    calls += guesses
