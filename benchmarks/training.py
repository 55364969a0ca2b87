"""What the callback costs a real Trainer on a GPU, with a TensorBoard logger and the figure on."""

import statistics
import tempfile
import time
from typing import Any

import pytorch_lightning as pl
import timm
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor, nn

from benchmarks.measure import duration, random_rows, report
from lightning_selective import SelectiveCallback


class Module(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.9)


class Clock(pl.Callback):
    """Times each validation, with Lightning's logging, and each epoch's training."""

    def __init__(self) -> None:
        self.times: dict[str, list[float]] = {"validation": [], "training": []}

    def now(self, module: pl.LightningModule) -> float:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.started = self.now(module)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.validating = self.now(module)
        self.times["training"].append(self.validating - self.started)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.times["validation"].append(self.now(module) - self.validating)


def fit(
    network: nn.Module, device: str, train: list[Any], val: list[Any], epochs: int, **options: Any
) -> dict[str, list[float]]:
    """The times of every epoch but the first. With ``options``, the callback is attached."""
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            num_sanity_val_steps=0,
            callbacks=[clock, *([SelectiveCallback(4, group_key=2, verbose=False, **options)] if options else [])],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(network), *(torch.utils.data.DataLoader(batches, batch_size=None) for batches in (train, val)))  # type: ignore[arg-type]
    return {name: times[1:] for name, times in clock.times.items()}


def pairs(
    network: nn.Module, batch: list[Tensor], stage: str, batches: int, epochs: int, rounds: int
) -> list[tuple[float, float]]:
    """A stage's mean times without and with the callback, from runs that take turns."""
    # The other stage is one tiny step, so one validation's background work falls into the next, and counts.
    timed, other = [batch] * batches, [[column[:2] for column in batch]]
    train, val = (timed, other) if stage == "training" else (other, timed)
    options = {"dro": True, "figure": False} if stage == "training" else {"figure": True}
    device, found = batch[0].device.type, []
    for turn in range(rounds):
        order = ({}, options) if turn % 2 else (options, {})
        runs = {bool(given): fit(network, device, train, val, epochs, **given)[stage] for given in order}
        found.append((statistics.mean(runs[False]), statistics.mean(runs[True])))
    return found


def percentages(shares: list[float], digits: int) -> str:
    low, middle, high = (f"{pick(shares):+.{digits}%}" for pick in (min, statistics.median, max))
    return f"{middle}  ({low} to {high} over {len(shares)} pairs)"


def compare(what: str, network: nn.Module, batch: list[Tensor], stage: str, batches: int, epochs: int) -> None:
    times = pairs(network, batch, stage, batches, epochs, rounds=3)
    whole = statistics.median(plain for plain, _ in times)
    report(what, f"{percentages([ours / plain - 1 for plain, ours in times], 1)}, {duration(whole)} without")


def run(device: str) -> None:
    if device != "cuda":
        return report("ResNet-18 in a Trainer", "not run: a shared CPU drifts by more than the callback costs")
    network = timm.create_model("resnet18", num_classes=2)
    batch = [torch.randn(128, 3, 224, 224, device=device), *random_rows(128, device=device)[1:]]
    # The sizes of Waterbirds' test set, which needs more epochs to reach its steady state, and of ImageNet's.
    for batches, epochs in ((46, 8), (390, 3)):
        what = f"validation of ResNet-18, {128 * batches:,} images in batches of 128"
        compare(what, network, batch, "validation", batches, epochs)
    compare("40 training steps of ResNet-18, batch 128, with dro=True", network, batch, "training", 40, epochs=3)
