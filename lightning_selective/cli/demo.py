"""``lightning-selective demo``: the paper's effect on tinted digits, as trained, repaired, and with the DRO switch."""

import logging
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_selective import GroupDRO, SelectiveCallback
from lightning_selective.display.comparison import repair_table
from lightning_selective.display.figure import side_by_side, to_png
from lightning_selective.display.summarize import summarize_report
from lightning_selective.files import local_path, write_file
from lightning_selective.report import Report
from lightning_selective.text import percent

GROUP_NAMES = ["0-4/red", "0-4/green", "5-9/red", "5-9/green"]
AGREEMENT = 0.96  # how often the colour matches the label in training
TINT = 0.7  # the weaker channel's share. Any lower, and ERM's worst group sits at 0 with nowhere to fall.
EPOCHS, VALIDATE_EVERY = 40, 5


class Classifier(pl.LightningModule):
    """An ordinary module: it knows nothing of groups, abstention or DRO."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 2))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.006)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def tinted_digits(seed: int) -> tuple[TensorDataset, TensorDataset]:
    """(image, digit ≥ 5, group) rows. Colour predicts the label in training; validation images come in both colours."""
    digits, generator = load_digits(), torch.Generator().manual_seed(seed)
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target >= 5).long()
    train, val = torch.randperm(len(labels), generator=generator).tensor_split([1100])

    def tint(rows: Tensor, colours: Tensor) -> TensorDataset:
        channels = torch.tensor([[1, TINT], [TINT, 1]])[colours]
        return TensorDataset(images[rows, None] * channels[:, :, None, None], labels[rows], 2 * labels[rows] + colours)

    disagrees = torch.rand(len(train), generator=generator) > AGREEMENT
    return tint(train, labels[train] ^ disagrees), tint(val.repeat(2), torch.arange(2).repeat_interleave(len(val)))


def train(method: str, output: Path, seed: int, figure: bool = True) -> Report:
    """Train by "erm", with the repair, or by "dro". Return the report of the last validation."""
    training, validation = tinted_digits(seed)
    torch.manual_seed(seed)
    callback = SelectiveCallback(
        4,
        group_key=2,
        group_names=GROUP_NAMES,
        group_weights=training.tensors[2].bincount(minlength=4).tolist(),
        dro=GroupDRO(4, step_size=0.02, rebalance=True) if method == "dro" else False,
        repair=method == "erm",
        figure=figure,
        verbose=False,
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=EPOCHS,
        check_val_every_n_epoch=VALIDATE_EVERY,
        gradient_clip_val=0.5,  # with `rebalance`, one row of a rare group can make a very large step
        callbacks=[callback],
        logger=TensorBoardLogger(output, name=method, default_hp_metric=False),
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(), DataLoader(training, batch_size=64, shuffle=True), DataLoader(validation, batch_size=256))
    if callback.report is None or callback.curves is None:
        raise RuntimeError(f"The {method} run diverged. Try another --seed.")
    return callback.report


def run(output: Path, seed: int) -> None:
    """Train both networks, print how the worst group fares under each, and write the logs and a picture."""
    local_path(output, "--output").mkdir(parents=True, exist_ok=True)
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)  # the network is tiny
    print("Digits 0-4 against 5-9, tinted so that colour gives the label away in 96% of the training images.")
    print("Training by ERM, and repairing that model on its validation rows ...", flush=True)
    erm = train("erm", output, seed)
    print("Training by group DRO ...", flush=True)
    reports: dict = {"ERM": erm, "ERM, repaired": erm.second_opinion, "Group DRO": train("dro", output, seed)}

    worst = GROUP_NAMES[erm.curves.worst_group]
    accuracy = {
        title: {percent(coverage, 0): report.to_frame(coverage).accuracy[worst] for coverage in (1.0, 0.8, 0.5)}
        for title, report in reports.items()
    }
    picture = output / "erm_vs_dro.png"
    write_file(picture, to_png(side_by_side({title: summarize_report(report) for title, report in reports.items()})))
    # Beside this Python if it is there, as the environment may not be activated.
    beside = Path(sys.executable).with_name("tensorboard")
    command = shlex.join([str(beside) if beside.exists() else "tensorboard", "--logdir", str(output)])
    print(
        f"\nThe accuracy of {worst}, which ERM serves worst, by the share of all rows that are answered:\n"
        f"{pd.DataFrame(accuracy).to_string(float_format=percent)}\n"
        "The repair shown here changes only what is abstained on: it is the second opinion below.\n"
        f"\n{repair_table(erm)}\n"
        f"\nERM: {erm.verdict.lines[0]}\n"
        f"\nPicture: {picture}\nFor every epoch, run this and open the Selective tab:\n  {command}"
    )
