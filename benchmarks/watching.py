"""What watching a step costs, in processor time against no callback. Each run has a process of its own."""

import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from benchmarks.measure import duration, report
from benchmarks.training import Module
from lightning_selective import SelectiveCallback

SIDE, PAIRS = 256, 3
CAP = 1.5 * 2**30  # bytes of data that the large segmentation may add


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.out = nn.GRUCell(8, 32), nn.Linear(32, 2)

    def forward(self, steps: Tensor) -> Tensor:
        state = None
        for step in range(steps.shape[1]):
            state = self.cell(steps[:, step], state)
        return self.out(state)


class Generates(Module):
    """A text classifier whose validation also writes 20 tokens for each row."""

    def __init__(self) -> None:
        import transformers

        config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=4, n_head=2, eos_token_id=None)
        super().__init__(nn.Sequential(nn.EmbeddingBag(100, 8), nn.Linear(8, 2)))
        self.writer = transformers.GPT2LMHeadModel(config)
        transformers.logging.set_verbosity_error()

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.writer.generate(batch[0], max_new_tokens=20, do_sample=False, pad_token_id=0)
        super().validation_step(batch, batch_idx)


def _images(count: int) -> Iterator[list[Tensor]]:
    for _ in range(count // 8):
        images = torch.randn(8, 3, SIDE, SIDE)
        yield [images, (images[:, 0] > 0).long(), torch.arange(8) % 4]


def _work(name: str) -> tuple[pl.LightningModule, Any]:
    if name.isdecimal():
        return Module(
            nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 3, padding=1))
        ), _images(int(name))
    rest = [torch.randint(2, (16,)), torch.arange(16) % 4]
    if name == "recurrent":
        return Module(Recurrent()), iter([[torch.randn(16, 200, 8), *rest]] * 40)
    return Generates(), iter([[torch.randint(100, (16, 8)), *rest]] * 20)


def _validate(module: pl.LightningModule, batches: Any, watched: bool) -> float:
    callbacks: list[pl.Callback] = [SelectiveCallback(4, group_key=2, figure=False, verbose=False)] if watched else []
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, logger=False, enable_progress_bar=False)
    start = time.process_time()
    trainer.validate(module, batches, verbose=False)
    return time.process_time() - start


def _peak() -> int:
    """In bytes. On Linux, ``ru_maxrss`` would start at the peak of the process that started this one."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def _measure(name: str, pairs: int) -> None:
    """Print the median times without and with the callback, and what it adds to the peak of memory."""
    torch.set_num_threads(1)
    _validate(*_work("8" if name.isdecimal() else name), watched=True)
    times, added = [], 0
    for pair in range(pairs):
        plain, before = _validate(*_work(name), watched=False), _peak()
        if name.isdecimal() and sys.platform == "linux" and not pair:
            with open("/proc/self/statm") as sizes:
                used = int(sizes.read().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (used + int(CAP), resource.RLIM_INFINITY))
        times.append((plain, _validate(*_work(name), watched=True)))
        added = added or _peak() - before
    print(*sorted(times, key=lambda pair: pair[1] / pair[0])[pairs // 2], added)


def run(device: str) -> None:
    for name, what, pairs in (
        ("recurrent", "40 batches through 200 steps of a GRUCell", PAIRS),
        ("generation", "20 batches that each generate 20 tokens", PAIRS),
        ("96", f"96 images of {SIDE} × {SIDE}, two convolutions", PAIRS),
        ("960", f"960 such images, under a cap of {CAP / 2**30:g} GiB more", 1),
    ):
        command = [sys.executable, "-m", __name__, name, str(pairs)]
        plain, ours, added = map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()[-3:])
        memory = f", {added / (int(name) * SIDE**2):.0f} bytes a pixel at the peak" if name.isdecimal() else ""
        report(what, f"{ours / plain:.2f} ×  ({duration(plain)} without){memory}")


if __name__ == "__main__":
    _measure(sys.argv[1], int(sys.argv[2]))
