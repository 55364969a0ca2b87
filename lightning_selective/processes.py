"""The processes that share an evaluation or a training step."""

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")


class Processes(NamedTuple):
    """Those that see different rows. Every one of them must make the same calls in the same order."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    size: int = 1
    group: Any = None

    def exchange(self, item: Item) -> list[Item]:
        """Each process's Python object."""
        items = [item] * self.size
        if self.size > 1:
            with torch.inference_mode(False):  # gloo writes to its buffers from another thread
                dist.all_gather_object(items, item, self.group)
        return items
