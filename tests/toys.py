"""Small data, modules and trainers for the tests."""

import contextlib
import warnings

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_selective import SelectiveCallback
from lightning_selective.functional import selective_curves

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, package=pl, **options):
    return package.Trainer(callbacks=list(callbacks), **{**QUIET, **options})


def watch(num_groups=4, **options):
    return SelectiveCallback(num_groups, **{"group_key": 2, "figure": False, "verbose": False, **options})


@contextlib.contextmanager
def quiet():
    """Fail if the package warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [
        str(each.message)
        for each in caught
        if "lightning_selective" in each.filename or "SelectiveCallback" in str(each.message)
    ]
    assert not ours, ours


def data(rows=50, classes=2, seed=0, groups=4):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator)
    y = (x[:, :classes] + torch.randn(rows, classes, generator=generator)).argmax(1)
    return x, y, torch.randint(groups, (rows,), generator=generator)


def loader(*columns, batch_size=16, **options):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size, **options)


def as_batch(rows):
    """(preds, target, groups) and the confidence, for rows of (confidence, correct, group)."""
    confidence, correct, groups = zip(*rows, strict=True)
    return (torch.full((len(rows),), 2.0), torch.tensor(correct).long(), torch.tensor(groups)), torch.tensor(
        confidence
    ).float()


def cross_entropy(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1])


def identity_loss(module, batch):
    """For batches that hold the logits themselves."""
    return F.binary_cross_entropy_with_logits(batch[0], batch[1].to(batch[0].dtype))


class Steps:
    """Steps that only compute and log ``loss(module, batch)``."""

    def __init__(self, loss=cross_entropy, outputs=2, net=None):
        super().__init__()
        torch.manual_seed(1)
        self.net = net or nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.loss = loss

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.loss(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(self, batch), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.loss(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Steps, pl.LightningModule):
    pass


def shortcut_rows(rows, seed, agreement=0.9):
    """Column 0 tells the label with noise. Column 1 tells the place, which mostly agrees with the label."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(2, (rows,), generator=generator)
    place = y ^ (torch.rand(rows, generator=generator) > agreement)
    x = torch.randn(rows, 6, generator=generator) * torch.tensor([0.7, 0.2, 1, 1, 1, 1])
    return x + F.pad(2 * torch.stack([y, place], 1) - 1, (0, 4)), y, 2 * y + place


def shortcut_model(loss=cross_entropy, lean=2.2):
    """It leans on the place. From a ``lean`` of about 4, it is sure of its mistakes."""
    net = nn.Linear(6, 2)
    net.weight.data, net.bias.data = F.pad(torch.tensor([[0, 0], [2.0, lean]]), (0, 4)), torch.zeros(2)
    return Model(loss, net=net)


class HandWrittenDro:
    """Sagawa et al.'s update with a loop over groups, in float64."""

    def __init__(self, num_groups=4, step_size=0.01, adjustment=0.0, counts=None, rebalance=False):
        self.q = torch.full((num_groups,), 1 / num_groups, dtype=torch.float64)
        self.step_size, self.rebalance, self.seen = step_size, rebalance, [0] * num_groups
        self.bonus = adjustment / torch.tensor(counts).double().sqrt() if adjustment else 0

    def __call__(self, losses, groups):
        members = [losses[groups == group].double() for group in range(len(self.q))]
        self.seen = [seen + len(rows) for seen, rows in zip(self.seen, members, strict=True)]
        sizes = [len(losses) * s / sum(self.seen) for s in self.seen] if self.rebalance else list(map(len, members))
        means = torch.stack([rows.sum() / (size or 1) for rows, size in zip(members, sizes, strict=True)])
        self.q = self.q * torch.exp(self.step_size * (means.detach() + self.bonus))
        self.q = self.q / self.q.sum()
        return (self.q * means).sum().float()


def weights(module):
    return torch.cat([parameter.detach().flatten().float() for parameter in module.parameters()])


def assert_close(actual, expected, tolerance=1e-6):
    actual, expected = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def assert_same_curves(actual, expected, tolerance=1e-6):
    for field, mine, theirs in zip(expected._fields, actual, expected, strict=True):
        if theirs.numel():  # curves that an earlier version pickled lack the later fields
            torch.testing.assert_close(mine.cpu(), theirs.cpu(), rtol=0, atol=tolerance, equal_nan=True, msg=field)


def assert_monitored(curves, preds, target, groups, num_groups=4, tolerance=1e-5, **options):
    assert_same_curves(curves, selective_curves(preds.detach(), target, groups, num_groups, **options), tolerance)
