"""Group DRO and group-balanced sampling, in plain PyTorch."""

from lightning_selective.training.dro import GroupDRO
from lightning_selective.training.sampler import GroupBalancedSampler

__all__ = ["GroupBalancedSampler", "GroupDRO"]
