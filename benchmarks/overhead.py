"""What the callback adds to a short validation of a tiny network, where nothing hides it."""

import statistics
import tempfile
import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measure import CountsOperations, duration, random_rows, report
from benchmarks.training import Module
from lightning_selective import SelectiveCallback

BATCH_SIZE, PAIRS = 128, 21


class ThreadClock(pl.Callback):
    """The training thread's own time, from the start of each validation until its results are logged."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.started = time.thread_time()

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.times.append(time.thread_time() - self.started)


def validate(device: str, batches: int, epochs: int, watched: bool, ready_made: bool = False) -> float:
    """The median time of a validation. ``ready_made`` batches cost the loader nothing."""
    columns = (torch.randn(batches * BATCH_SIZE, 32), *random_rows(batches * BATCH_SIZE)[1:])
    rows: DataLoader = DataLoader(TensorDataset(*columns), BATCH_SIZE)
    rows = DataLoader(list(rows), batch_size=None) if ready_made else rows  # type: ignore[arg-type]
    clock, network = ThreadClock(), nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
    with tempfile.TemporaryDirectory() as folder:
        pl.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            limit_train_batches=1,
            num_sanity_val_steps=0,
            callbacks=[clock, *([SelectiveCallback(4, group_key=2, verbose=False)] if watched else [])],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(network), rows, rows)
    return statistics.median(clock.times[epochs > 1 :])


def run(device: str) -> None:
    def operations(batches: int, watched: bool) -> int:
        with CountsOperations() as counter:
            validate(device, batches, 1, watched)
        return counter.count

    added = [operations(batches, True) - operations(batches, False) for batches in (10, 110)]
    report("tensor operations that the callback adds to a batch, views aside", f"{(added[1] - added[0]) / 100:.2f}")
    for ready_made in (False, True):
        pairs = [[validate(device, 50, 12, watched, ready_made) for watched in (False, True)] for _ in range(PAIRS)]
        low, middle, high = statistics.quantiles(ours / plain for plain, ours in pairs)
        whole = duration(statistics.median(plain for plain, _ in pairs))
        what = f"50 {'ready-made batches' if ready_made else 'batches from a DataLoader'}, against no callback"
        report(what, f"{middle:.2f} ×  (quartiles {low:.2f} and {high:.2f} of {PAIRS} pairs, {whole} without)")
