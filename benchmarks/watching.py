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


class LanguageModel(Module):
    """A small GPT-2 with the whole vocabulary."""

    def __init__(self) -> None:
        import transformers

        super().__init__(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2)))
        transformers.logging.set_verbosity_error()

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:  # type: ignore[override]
        self.log("val_loss", self.network(**batch).loss)


class LoopsOverClasses(Module):
    """A segmentation whose validation works out the IoU one class at a time."""

    def __init__(self, classes: int) -> None:
        super().__init__(nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 1)))

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        logits, target = self.network(batch[0]), batch[1]
        predicted, overlaps = logits.argmax(1), []
        for label in range(logits.shape[1]):
            is_predicted, is_true = predicted == label, target == label
            overlaps.append((is_predicted & is_true).sum() / (is_predicted | is_true).sum().clamp_min(1))
        self.log("val_loss", nn.functional.cross_entropy(logits, target))
        self.log("val_iou", torch.stack(overlaps).mean())


def _images(count: int) -> Iterator[list[Tensor]]:
    for _ in range(count // 8):
        images = torch.randn(8, 3, SIDE, SIDE)
        yield [images, (images[:, 0] > 0).long(), torch.arange(8) % 4]


def _work(name: str) -> tuple[pl.LightningModule, Any]:
    if name.isdecimal():
        return Module(
            nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 3, padding=1))
        ), _images(int(name))
    if name == "language":
        tokens = torch.randint(50_257, (8, 128))
        return LanguageModel(), iter([{"input_ids": tokens, "labels": tokens}] * 4)
    if name.startswith("classes="):
        classes = int(name.removeprefix("classes="))
        batch = [torch.randn(4, 3, 64, 64), torch.randint(classes, (4, 64, 64)), torch.arange(4)]
        return LoopsOverClasses(classes), iter([batch] * 20)
    rest = [torch.randint(2, (16,)), torch.arange(16) % 4]
    if name == "recurrent":
        return Module(Recurrent()), iter([[torch.randn(16, 200, 8), *rest]] * 40)
    return Generates(), iter([[torch.randint(100, (16, 8)), *rest]] * 20)


def _validate(module: pl.LightningModule, batches: Any, watched: bool) -> float:
    groups: dict[str, Any] = {} if isinstance(module, LanguageModel) else {"num_groups": 4, "group_key": 2}
    callbacks: list[pl.Callback] = [SelectiveCallback(**groups, figure=False, verbose=False)] if watched else []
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


def _measure_language_model(watched: bool) -> None:
    """Print the time, and how far the validation raises the peak of memory."""
    torch.set_num_threads(1)
    _validate(*_work("8"), watched=True)
    work = _work("language")
    before = _peak()
    print(_validate(*work, watched), _peak() - before)


def _in_own_process(name: str, number: int) -> list[float]:
    output = subprocess.run([sys.executable, "-m", __name__, name, str(number)], capture_output=True, check=True)
    return list(map(float, output.stdout.splitlines()[-1].split()))


def run(device: str) -> None:
    for name, what, pairs in (
        ("recurrent", "40 batches through 200 steps of a GRUCell", PAIRS),
        ("generation", "20 batches that each generate 20 tokens", PAIRS),
        ("96", f"96 images of {SIDE} × {SIDE}, two convolutions", PAIRS),
        ("960", f"960 such images, under a cap of {CAP / 2**30:g} GiB more", 1),
        *((f"classes={size}", f"20 batches that loop over {size} classes", PAIRS) for size in (75, 150, 300)),
    ):
        plain, ours, added = _in_own_process(name, pairs)
        memory = f", {added / (int(name) * SIDE**2):.0f} bytes a pixel at the peak" if name.isdecimal() else ""
        report(what, f"{ours / plain:.2f} ×  ({duration(plain)} without){memory}")
    (plain, plain_peak), (ours, our_peak) = (_in_own_process("language", watched) for watched in (0, 1))
    memory = f"{our_peak / plain_peak:.2f} × the memory at the peak ({plain_peak / 2**20:.0f} MiB without)"
    report("4 batches of 8 × 128 tokens through a GPT-2 of 50,257 words", f"{ours / plain:.2f} ×, {memory}")


if __name__ == "__main__":
    if sys.argv[1] == "language":
        _measure_language_model(watched=sys.argv[2] == "1")
    else:
        _measure(sys.argv[1], int(sys.argv[2]))
