"""Running extra work on the user's module or data without leaving a trace on the run."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_selective.training import GroupDRO


@contextlib.contextmanager
def forked_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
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
        isinstance(module, GroupDRO | nn.modules.batchnorm._NormBase)
        or any(name in module._buffers for name in ("running_mean", "weight_u", "_u"))  # the last two: spectral norm
    )


@contextlib.contextmanager
def dropout_on(root: nn.Module) -> Iterator[None]:
    """Training mode on all but normalisation layers, since much dropout is a function call and not an `nn.Dropout`."""
    modes = [(module, module.training) for module in root.modules()]
    try:
        for module, _ in modes:
            if not _learns_in_training_mode(module):
                module.training = True
        yield
    finally:
        for module, training in modes:
            module.training = training


def _disposable(value: Any, depth: int = 2) -> Any:
    """A stand-in for an attribute that a step might add to in place."""
    if isinstance(value, Tensor):
        return value.clone() if depth and not isinstance(value, nn.Parameter) else value
    if not isinstance(value, list | dict | set):
        return value
    stand_in = copy.copy(value)
    if isinstance(stand_in, dict) and depth:
        for key in stand_in:
            stand_in[key] = _disposable(stand_in[key], depth - 1)
    return stand_in


@contextlib.contextmanager
def scratch_state(root: nn.Module) -> Iterator[None]:
    """Discard what a repeated step adds to the module's own attributes and to the torchmetrics metrics inside it."""
    owners = [root, *(module for module in root.modules() if isinstance(module, Metric))]
    saved = [dict(vars(owner)) for owner in owners]
    try:
        for owner, attributes in zip(owners, saved, strict=True):
            vars(owner).update({name: _disposable(value) for name, value in attributes.items()})
        yield
    finally:
        for owner, attributes in zip(owners, saved, strict=True):
            vars(owner).clear()
            vars(owner).update(attributes)
