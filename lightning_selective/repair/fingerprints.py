"""Telling whether weights, or rows, are the ones seen before."""

from functools import lru_cache

import numpy as np
import torch
from scipy import spatial, stats
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_selective.functional.tensors import to_device
from lightning_selective.training import GroupDRO

_PIECE, _DIRECTIONS = 2**22, 8


def checksum(values: Tensor) -> Tensor:
    """An int64 scalar that changes with any value, and not with the device. It does not wait for the device."""
    if hasattr(values, "full_tensor"):  # a shard of FSDP2, which all processes must gather together
        values = values.full_tensor()
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for piece in values.detach().reshape(-1).split(_PIECE):
        places = torch.arange(1, 2 * len(piece), 2, device=values.device)
        total = total * 31 + (piece.float().view(torch.int32) * places).sum()
    return total


def weights_of(model: nn.Module) -> Tensor:
    """A checksum for each parameter and running statistic, sorted, so that their names do not matter."""
    tensors: list[Tensor] = list(model.parameters())
    for module in model.modules():
        if not isinstance(module, Metric | GroupDRO):
            tensors += [buffer for name, buffer in module.named_buffers(recurse=False) if name.startswith("running_")]
    sums = [checksum(tensor) for tensor in tensors if tensor.numel()]
    return torch.stack([each.to(sums[0].device) for each in sums]).sort().values if sums else torch.empty(0).long()


@lru_cache(maxsize=4)
def _directions(width: int, device: torch.device) -> Tensor:
    seeds = range(min(_DIRECTIONS, max(1, width // 2)))  # too few to restore a row from
    drawn = [torch.randn(width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32) for seed in seeds]
    return to_device(torch.stack(drawn, 1), device)


def signatures(features: Tensor) -> Tensor:
    """``[N, k]``: a few random projections of each row, which rounding in the network barely moves."""
    with torch.autocast(features.device.type, enabled=False):
        return features.detach().float() @ _directions(features.shape[1], features.device)


def share_rows(fitted: Tensor, other: Tensor) -> bool:
    """Whether more of the ``other`` `signatures` are twins of ``fitted`` ones than repeated inputs explain.

    A twin is far nearer to one fitted row than to any other. Each fitted row, held against the rest, shows how often
    a fresh row would be one.
    """
    other = other[other.isfinite().all(1)]
    if len(fitted) < 3 or not len(other):
        return False
    known = fitted.reshape(len(fitted), -1).numpy()  # a head of version 0.2 has one projection
    asked = other.numpy()[:, : known.shape[1]]
    if known.shape == asked.shape and np.allclose(np.sort(known, 0), np.sort(asked, 0), rtol=1e-4, atol=1e-5):
        return True
    tree, floor = spatial.KDTree(known), 1e-5 * known.std()
    of_known, of_asked = tree.query(known, [2, 3])[0], tree.query(asked, 2)[0]
    for nearness in (0.2, 0.01):  # for rows that were rounded to half precision, and for exact ones
        counts = [int((each[:, 0] + floor < nearness * each[:, 1]).sum()) for each in (of_asked, of_known)]
        # Twins come in pairs, so each count is halved.
        twins, by_chance, size, known_size = (number // 2 for number in (*counts, len(asked), len(known)))
        if stats.hypergeom.sf(twins - 1, size + known_size, twins + by_chance, size) < 1e-5:
            return True
    return False
