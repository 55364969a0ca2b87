"""What drawing the figure adds to a training of many short epochs. Each run has a new process, as a user's has."""

import statistics
import subprocess
import sys
import tempfile
import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measure import duration, random_rows, report
from benchmarks.training import Module
from lightning_selective import SelectiveCallback

EPOCHS, BATCHES, BATCH_SIZE, PAIRS = 200, 10, 128, 5


def train(figure: bool) -> float:
    """Return the seconds that ``fit`` takes, with the last figure and the import of matplotlib."""
    torch.set_num_threads(1)
    size = BATCHES * BATCH_SIZE
    rows = DataLoader(TensorDataset(torch.randn(size, 32), *random_rows(size)[1:]), BATCH_SIZE)
    module = Module(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2)))
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            callbacks=[SelectiveCallback(4, group_key=2, figure=figure, verbose=False)],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(module, rows, rows)
        return time.perf_counter() - start


def train_in_new_process(figure: bool) -> float:
    code = f"from benchmarks.figures import train; print(train({figure}))"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()[-1])


def run(device: str) -> None:
    pairs = [(train_in_new_process(False), train_in_new_process(True)) for _ in range(PAIRS)]
    added = statistics.median(drawn / plain - 1 for plain, drawn in pairs)
    whole = duration(statistics.median(plain for plain, _ in pairs))
    report(
        f"figures over {EPOCHS} short epochs, against the training", f"{added:.2f} ×  (at most 0.1; {whole} without)"
    )
