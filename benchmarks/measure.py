"""Timing and printing."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The time of one call, including the GPU's share of it."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def race(*works: Callable[[], object], rounds: int = 7, calls: int = 1) -> list[float]:
    """Median times, taken in turns after one warm-up, so that drift in the machine's speed hits all alike."""
    times = [[seconds(work, calls) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def duration(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms" if value >= 1e-3 else f"{value * 1e6:.3g} µs"


def report(what: str, result: str) -> None:
    print(f"{what:<74} {result}", flush=True)


def report_ratio(what: str, ours: float, baseline: float) -> None:
    report(what, f"{ours / baseline:.2f} ×  ({duration(ours)} / {duration(baseline)})")


def random_rows(
    rows: int, classes: int = 2, groups: int = 4, device: str = "cpu"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    target = torch.randint(classes, (rows,), device=device)
    logits = torch.randn(rows, classes, device=device).scatter_add_(
        1, target[:, None], torch.ones(rows, 1, device=device)
    )
    return logits, target, torch.randint(groups, (rows,), device=device)


def two_class_rows(correct: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and targets of a model that predicts each class in turn, and is right on these rows."""
    predicted = torch.arange(len(correct)) % 2
    target = torch.where(torch.from_numpy(correct), predicted, 1 - predicted)
    return 4.0 * predicted - 2, target


class NoDataError(Exception):
    """The real data, which may not be redistributed, is not here."""


def real_data() -> Path:
    if not os.environ.get("SELECTIVE_TEST_DATA"):
        raise NoDataError("SELECTIVE_TEST_DATA does not name a folder of the real data")
    return Path(os.environ["SELECTIVE_TEST_DATA"])


class CountsOperations(TorchDispatchMode):
    """Counts the tensor operations that are not views. On a GPU each is a kernel launch."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))
