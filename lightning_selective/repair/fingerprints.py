"""Checksums of weights, and signatures of the rows that fitted a head."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from lightning_selective.functional import seen
from lightning_selective.functional.tensors import to_device

_PIECE, _DIRECTIONS = 2**22, 8


def checksum(values: Tensor) -> Tensor:
    """An int64 scalar that changes with any value, and not with the device. It does not wait for the device."""
    if hasattr(values, "full_tensor"):  # a shard of FSDP2, which all processes must gather together
        values = values.full_tensor()
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for piece in values.detach().reshape(-1).split(_PIECE):
        places = torch.arange(1, 2 * len(piece) + 1, 2, device=values.device)
        total = total * 31 + (piece.float().view(torch.int32) * places).sum()
    return total


def weights_of(model: nn.Module) -> Tensor:
    """A checksum for each parameter and running statistic, sorted, so that their names do not matter."""
    statistics = [buffer for name, buffer in model.named_buffers() if ".running_" in f".{name}"]
    sums = [checksum(tensor) for tensor in (*model.parameters(), *statistics) if tensor.numel()]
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
    """Whether any of the ``other`` `signatures` are of ``fitted`` rows."""
    if len(fitted) < 2 or not len(other):
        return False
    other = other[other.isfinite().all(1), : fitted.shape[1]]
    for bits in (3, 7, 14):  # from half precision to full
        known, asked = (seen.keys_of([(rows * 2**bits / fitted.std()).round().long()]) for rows in (fitted, other))
        if seen.have_returned(asked, [seen.fingerprint(known, len(known))]):
            return True
    return False
