"""Small tensor helpers that hide the differences between devices."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record", bound=tuple)
_MANY_ROWS = 2**15


def wide_float(device: torch.device) -> torch.dtype:
    """Return the most precise float type of a device. Apple's MPS has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def widen(values: Tensor) -> Tensor:
    return values.to(wide_float(values.device))


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def constant(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make a tensor of Python numbers, without waiting for the device."""
    return to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy to ``device``. Only a copy to CUDA skips the wait: elsewhere, a pending copy could arrive as garbage."""
    is_pending = values.is_cpu and device.type == "cuda"
    if is_pending and values.is_pinned():  # the device reads pinned memory later, and its owner may refill it first
        values = values.clone().pin_memory()
    return values.to(device, non_blocking=is_pending)


def add_counts(counts: Tensor, index: Tensor) -> Tensor:
    """Add 1 to the int64 ``counts`` at each ``index``, in place."""
    if counts.is_mps:  # which cannot add into int64 before torch 2.9
        narrow = torch.zeros_like(counts, dtype=torch.int32)
        return counts.add_(narrow.index_add_(0, index, narrow.new_ones(index.shape[0])))
    return counts.index_add_(0, index, counts.new_ones(1).expand(index.shape[0]))


def moved(record: Record, device: torch.device | str) -> Record:
    """Return a named tuple with each of its tensors on ``device``."""
    fields: list = [None if field is None else field.to(device) for field in record]
    return type(record)(*fields)


def to_json_bytes(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def from_json_bytes(encoded: Tensor) -> Any:
    return json.loads(bytes(encoded.tolist()))


def are_many(values: Tensor) -> bool:
    """Whether it pays to look at the values first, and then do less. On the CPU, that waits for nothing."""
    return values.is_cpu and len(values) >= _MANY_ROWS


def nan_max(values: Tensor) -> Tensor:
    """Return the maximum over the first dimension, skipping NaN. NaN where there is nothing else."""
    missing = values.isnan()
    return values.masked_fill(missing, -torch.inf).amax(0).masked_fill(missing.all(0), torch.nan)


def nan_min(values: Tensor) -> Tensor:
    return -nan_max(-values)


def spread(rates: Tensor) -> Tensor:
    """Return the largest minus the smallest over the first dimension, skipping NaN. It is NaN without two values."""
    return (nan_max(rates) - nan_min(rates)).masked_fill((~rates.isnan()).sum(0) < 2, torch.nan)


def without_casting(apply: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap what ``module.to(...)`` applies to a tensor, so that it changes the device but never the type."""

    def move(values: Tensor) -> Tensor:
        result = apply(values)
        return result if result.dtype == values.dtype else values.to(result.device)

    return move
