"""The processes that share an evaluation."""

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

Item = TypeVar("Item")


class Peers(NamedTuple):
    """Those that see different rows. Every one of them must make the same calls in the same order."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, values: Tensor) -> list[Tensor]:
        """Each process's tensor, of any length."""
        return [values] if self.size == 1 else gather_all_tensors(values.to(self.device), self.group)

    def add_up(self, counts: Tensor) -> Tensor:
        if self.size > 1:
            counts = counts.to(self.device, copy=True)
            dist.all_reduce(counts, group=self.group)
        return counts

    def exchange(self, item: Item) -> list[Item]:
        """Each process's Python object."""
        items = [item] * self.size
        if self.size > 1:
            with torch.inference_mode(False):  # gloo writes to its buffers from another thread
                dist.all_gather_object(items, item, self.group)
        return items
