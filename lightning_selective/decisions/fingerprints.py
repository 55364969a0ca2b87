"""Telling whether weights, or rows, are the ones seen before."""

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_selective.functional.tensors import to_device
from lightning_selective.training import GroupDRO

_PIECE = 2**22


def checksum(values: Tensor) -> Tensor:
    """An int64 scalar that changes with any value, and not with the device. It does not wait for the device."""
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


def signatures(features: Tensor) -> Tensor:
    """``[N]``: one number for each row, which rounding in the network barely moves."""
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return (features.float() * to_device(direction, features.device)).sum(1)


def are_mostly_the_same(fitted: Tensor, other: Tensor) -> bool:
    """Whether more rows of two sets of `signatures` coincide than chance and repeated inputs explain."""
    if not len(fitted) or not len(other):
        return False
    fitted, tolerance = fitted.sort().values, 3e-6 * float(fitted.std(correction=0))

    def matches(among: Tensor, wanted: Tensor) -> Tensor:
        return torch.searchsorted(among, wanted + tolerance, right=True) - torch.searchsorted(among, wanted - tolerance)

    # Rows that have a twin among the fitted ones show how often fresh rows would have one too.
    by_chance = float((matches(fitted, fitted) > 1).float().mean())
    of_other = float((matches(fitted, other) > 0).float().mean())
    of_fitted = float((matches(other.sort().values, fitted) > 0).float().mean())
    if len(fitted) == len(other) and torch.allclose(fitted, other.sort().values, rtol=0, atol=tolerance):
        return True
    expected_of_fitted = min(1.0, by_chance * max(1.0, len(other) / len(fitted)))
    return of_other > by_chance + 0.2 or of_fitted > expected_of_fitted + 0.2
