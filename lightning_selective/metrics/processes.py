"""The processes that share an evaluation or a training step, and how they fail together."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_selective.errors import warn

Item = TypeVar("Item")


class SharedError(RuntimeError):
    """Work that the processes do together has failed on at least one. All of them raise this at the same point."""


class Processes(NamedTuple):
    """Those that see different rows. Every one of them must make the same calls in the same order."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    size: int = 1
    group: Any = None

    def exchange(self, item: Item) -> list[Item]:
        """Each process's Python object. If one of them is a `SharedError`, every process raises it."""
        items = [item] * max(self.size, 1)
        if self.size > 1:
            with torch.inference_mode(False):  # gloo writes to its buffers from another thread
                dist.all_gather_object(items, item, self.group)
        for each in items:
            if isinstance(each, SharedError):
                raise SharedError(str(each))
        return items

    def gather(self, values: Tensor, group: Any = None) -> list[Tensor]:
        """`exchange` in the form of a metric's ``dist_sync_fn``."""
        return [each.to(values.device) for each in self.exchange(values.cpu())]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The block succeeds on all processes, or raises `SharedError` on all. It may communicate only by `exchange`.

        A process that fails sends its error in place of its next item, so that no other is left waiting for it.
        """
        try:
            yield
        except SharedError:
            raise
        except Exception as error:
            self.exchange(SharedError(describe(error)))
        self.exchange(None)


@contextlib.contextmanager
def never_fatal(work: str) -> Iterator[None]:
    """Turn a failure into a warning. It is for work that no other process waits for."""
    try:
        yield
    except Exception as error:
        warn(f"SelectiveCallback could not {work}. {describe(error)}")


def describe(error: Exception) -> str:
    """The message of a `ValueError` is written for users. Any other needs its type too."""
    return str(error) if isinstance(error, ValueError | SharedError) else f"{type(error).__name__}: {error}"
