"""Running extra work on the user's module or data without leaving a trace on the run."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_selective.monitor.tracing.patches import MODULE_REGISTRIES, NormalisationLayer
from lightning_selective.repair.dro import GroupDRO


@contextlib.contextmanager
def forked_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restore the random generators of Python, NumPy and torch afterwards. ``seed`` seeds those of torch."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng(
            [] if on_cpu else [device.index or 0], device_type="cuda" if on_cpu else device.type
        ):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                if not on_cpu:
                    getattr(torch, device.type).manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _learns_in_training_mode(module: nn.Module) -> bool:
    return (
        isinstance(module, GroupDRO | NormalisationLayer)
        or any(hasattr(module, name) for name in ("running_mean", "weight_u", "_u"))  # the last two: spectral norm
    )


@contextlib.contextmanager
def dropout_on(root: nn.Module) -> Iterator[None]:
    """Turn training mode on in all but normalisation layers, since much dropout is a plain function call."""
    modes = [(module, module.training) for module in root.modules()]
    try:
        for module, _ in modes:
            if not _learns_in_training_mode(module):
                module.training = True
        yield
    finally:
        for module, training in modes:
            module.training = training


_SMALL_ARRAY, _SMALL_CONTAINER = 2**20, 64  # anything larger is data or history, and too slow to copy at every batch


def _disposable(value: Any, modules: list[nn.Module], depth: int = 3) -> Any:
    """Return a stand-in for an attribute that a step might change in place. Modules inside go to ``modules``."""
    if isinstance(value, nn.Module):
        modules += value.modules()
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.numel() <= _SMALL_ARRAY:
        return value.clone()
    elif isinstance(value, np.ndarray) and value.size <= _SMALL_ARRAY:
        return value.copy()
    elif type(value) is tuple and depth and len(value) <= _SMALL_CONTAINER:
        return tuple(_disposable(item, modules, depth - 1) for item in value)
    elif isinstance(value, list | dict | set | deque):
        stand_in: Any = copy.copy(value)
        if depth and not isinstance(value, set) and len(value) <= _SMALL_CONTAINER:
            for key in value if isinstance(value, dict) else range(len(value)):
                stand_in[key] = _disposable(value[key], modules, depth - 1)
        return stand_in
    return value


_MODULE_INTERNALS = frozenset(vars(nn.Module())) - set(MODULE_REGISTRIES)


@contextlib.contextmanager
def scratch_state(root: nn.Module, weights: bool = True) -> Iterator[None]:
    """Undo what a repeated step does to the weights, buffers and attributes of ``root`` and of all that it holds."""
    tensors = [(tensor, tensor.data, tensor.detach().clone()) for tensor in root.parameters() if weights]
    owners: list[Any] = list(root.modules())
    saved: dict[int, tuple[Any, dict[str, Any]]] = {}
    try:
        for owner in owners:  # which grows, as modules turn up in plain containers
            if id(owner) not in saved:
                attributes = dict(vars(owner))
                saved[id(owner)] = owner, attributes
                tensors += [(each, each.data, each.clone()) for each in owner.buffers(recurse=False)]
                for name in attributes.keys() - _MODULE_INTERNALS:
                    is_registry = name in MODULE_REGISTRIES
                    vars(owner)[name] = (
                        copy.copy(attributes[name]) if is_registry else _disposable(attributes[name], owners)
                    )
        yield
    finally:
        for owner, attributes in saved.values():
            vars(owner).clear()
            vars(owner).update(attributes)
        for tensor, memory, values in tensors:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(values)
                tensor.data = memory
