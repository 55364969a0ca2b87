"""The data, the module and the literal count on which validation steps are tried.

A case is a step ``(module, batch, index)`` and its truth, which gives ``(logits, target, group)``. Where the step
decides otherwise than by the logits' argmax, the truth gives ``(None, target, group, predicted classes)``.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import pl, trainer, watch

N, D, K, T = 300, 8, 4, 6  # rows, features, classes, tokens
W = torch.randn(K, D, generator=torch.Generator().manual_seed(0))


@functools.cache
def data(sort=None):
    """Each row has inputs and labels for several tasks, so that a reader can pick the wrong ones."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    x = noise(N, D)
    y = (x @ W.T + noise(N, K)).argmax(1)
    tokens = noise(N, T, D)
    tags = (tokens @ W.T + noise(N, T, K)).argmax(2)
    lengths = torch.randint(2, T + 1, (N,), generator=generator)
    images = noise(N, D, 5, 5)
    pixels = (torch.einsum("ndhw,kd->nhwk", images, W) + noise(N, 5, 5, K)).argmax(3)
    columns = {
        "x": x,
        "y": y,
        "yb": (x @ W[0] + noise(N) > 0).long(),
        "y2": (x @ W[:3].T + 2 * noise(N, 3)).argmax(1),
        "xs": tokens,
        "ys": tags,
        "mask": (torch.arange(T) < lengths[:, None]).long(),
        "img": images,
        "seg": pixels,
        "segb": (torch.einsum("ndhw,d->nhw", images, W[0]) + noise(N, 5, 5) > 0).float()[:, None],
        "reg": x @ W[0] + noise(N),
        "w": torch.rand(N, generator=generator) + 0.1,
        "ok": torch.rand(N, generator=generator) > 0.3,
        "ml": (x @ W.T + noise(N, K) > 0).float(),
        "group": torch.randint(3, (N,), generator=generator),
    }
    order = columns[sort].argsort() if sort else range(N)
    return [{key: column[row] for key, column in columns.items()} for row in order]


def lin(outputs, noise, seed):
    """A layer that is nearly right."""
    layer = nn.Linear(D, outputs)
    layer.weight.data = W[:outputs] + noise * torch.randn(outputs, D, generator=torch.Generator().manual_seed(seed))
    layer.bias.data.zero_()
    return layer


class Heads(pl.LightningModule):
    def __init__(self, step, init):
        super().__init__()
        torch.manual_seed(0)
        self._step = step
        self.net, self.other = (nn.Sequential(nn.Identity(), each) for each in (lin(K, 0.5, 1), lin(K, 1.2, 2)))
        self.third, self.h2, self.two = lin(K, 0.9, 3), lin(3, 0.7, 5), lin(2, 0.6, 7)
        self.bin, self.att = lin(1, 0.6, 4), lin(1, 1, 6)
        self.conv, self.convb = nn.Conv2d(D, K, 1), nn.Conv2d(D, 1, 1)
        for conv, layer in (self.conv, self.net[1]), (self.convb, self.bin):
            conv.weight.data, conv.bias.data = layer.weight.data[..., None, None].clone(), layer.bias.data.clone()
        if init:
            init(self)

    def forward(self, x):
        return self.net(x)

    def validation_step(self, batch, index):
        return self._step(self, batch, index)


@torch.no_grad()
def literal(module, loader, truth):
    """Each group's rows and correct rows, and the accuracy at 80% coverage where the truth has logits."""
    parts = []
    for index, batch in enumerate(loader):
        if (found := truth(module.eval(), batch, index)) is None:
            continue
        logits, target, group, *own = found
        if own:
            predicted, confidence = own[0], torch.zeros(len(target))
        elif logits.ndim == 1:
            predicted, confidence = (logits > 0).long(), logits.abs()
        else:
            predicted, confidence = logits.argmax(1), logits.double().softmax(1).amax(1)
        parts.append((predicted == target.long(), confidence.double(), group))
    correct, confidence, group = map(torch.cat, zip(*parts, strict=True))
    threshold = confidence.sort(descending=True).values[math.ceil(0.8 * len(correct) - 1e-9) - 1]
    at_80 = float(correct[confidence >= threshold].float().mean()) if confidence.any() else None
    return group.bincount(minlength=3).tolist(), group[correct].bincount(minlength=3).tolist(), at_80


class Case(NamedTuple):
    step: Callable
    truth: Callable
    init: Callable | None = None
    sort: str | None = None
    batch_size: int = 32
    may_refuse: bool = False

    def validate(self, **options):
        """Return the callback's curves, and what it logged."""
        callback, loader = watch(3, group_key="group", **options), DataLoader(data(self.sort), self.batch_size)
        (logged,) = trainer(callback).validate(Heads(self.step, self.init), loader, verbose=False)
        return callback.curves, logged

    def check(self, **options):
        """Assert that the callback gives the literal count. With ``may_refuse``, it may also give no number."""
        loader = DataLoader(data(self.sort), self.batch_size)
        rows, correct, at_80 = literal(Heads(self.step, self.init), loader, self.truth)
        try:
            curves, logged = self.validate(**options)
        except ValueError as error:
            if self.may_refuse and "SelectiveCallback cannot tell" in str(error):
                return
            raise
        if self.may_refuse and curves is None:
            return
        assert (curves.group_count.tolist(), curves.group_count_correct.tolist()) == (rows, correct)
        if at_80 is not None:
            assert logged["val_selective/accuracy_cov80"] == pytest.approx(at_80, abs=1e-4)


class Cases(dict):
    """Each `Case` of one file, by the name of its step."""

    def add(self, *args, **options):
        def register(step):
            self[step.__name__] = Case(step, *args, **options)
            return step

        return register


def having(**makers):
    return lambda module: [setattr(module, name, make()) for name, make in makers.items()]


def tokens(scores, target, kept, group):
    return scores[kept], target[kept], group[:, None].expand_as(kept)[kept]


def pixels(scores, target, group):
    return scores.movedim(1, -1).flatten(0, 2), target.flatten(), group.repeat_interleave(25)


# Truths that many steps share


def plain(m, b, i):
    return m(b["x"]), b["y"], b["group"]


def binary(m, b, i):
    return m.bin(b["x"])[:, 0], b["yb"], b["group"]


def tagged(m, b, i):
    return tokens(m(b["xs"]), b["ys"], b["mask"].bool(), b["group"])


def segmented(m, b, i):
    return pixels(m.conv(b["img"]), b["seg"], b["group"])


def binary_pixels(m, b, i):
    return m.convb(b["img"]).flatten(), b["segb"].flatten(), b["group"].repeat_interleave(25)
