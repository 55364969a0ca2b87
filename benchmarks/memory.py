"""Memory in both modes."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.measure import duration, random_rows, report
from lightning_selective import SelectiveCurve


def used(device: str) -> int:
    """Bytes allocated on the GPU, or resident in this process (at its peak, where the present is not to be had)."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def bytes_per_row(device: str, batch_size: int, classes: int, rows: int) -> float:
    torch.set_num_threads(1)
    metric, batch, marks = SelectiveCurve(4).to(device), random_rows(batch_size, classes, device=device), []
    for _ in range(2):  # the first half warms the allocator
        for _ in range(rows // batch_size):
            metric.update(*batch)
        marks.append(used(device))
    return (marks[1] - marks[0]) / rows


def run(device: str) -> None:
    for batch_size, classes, rows in ((256, 2, 2_048_000), (256, 1000, 512_000), (1, 2, 100_000)):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that memory freed earlier cannot hide growth
            growth = fresh.submit(bytes_per_row, device, batch_size, classes, rows).result()
        report(f"exact mode, batch {batch_size}, {classes} classes: growth of the process", f"{growth:.1f} bytes a row")

    metric, marks, start = SelectiveCurve(4, exact=False).to(device), [], time.perf_counter()
    for _ in range(10):
        for _ in range(100):
            metric.update(*random_rows(100_000, device=device))
        marks.append(used(device))
    curves = metric.compute()
    report(
        f"exact=False, {int(curves.group_count.sum()):,} rows in {duration(time.perf_counter() - start)}",
        f"state {metric.bins[0].nbytes:,} bytes, growth after the first tenth {(marks[-1] - marks[0]) / 1e6:.1f} MB, "
        f"coverage within {float((curves.coverage - curves.requested_coverage).abs().max()):.4f}",
    )
