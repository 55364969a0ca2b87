"""What a data loader knows and a batch does not: which rows it holds, and which of them are padding."""

import copy
from collections import deque
from collections.abc import Iterator, Sized
from functools import cache
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset


class _Recorder:
    """Stands in for a batch sampler, and remembers the batches it has handed out that have not arrived yet."""

    def __init__(self, batch_sampler: Any) -> None:
        self.inner = batch_sampler
        self.pending: deque[list[int]] = deque()
        self.current: list[int] = []
        self.keeps_order = False
        """Whether the loader's `collate_fn` has been checked."""

    def __iter__(self) -> Iterator[Any]:
        pending = self.pending = deque()

        def record(indices: Any) -> Any:
            pending.append(list(indices))
            return indices

        return map(record, self.inner)

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def arrived(self, batch: Any) -> Any:
        self.current = self.pending.popleft()
        return batch


@cache
def _tracking_class(base: type) -> type:
    def __iter__(self: Any) -> Iterator[Any]:
        batches = base.__iter__(self)  # type: ignore[attr-defined]
        return map(self.batch_sampler.arrived, batches) if isinstance(self.batch_sampler, _Recorder) else batches

    return type(base.__name__, (base,), {"__iter__": __iter__, "tracks_rows": True})


def why_untrackable(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return f"it is a {type(loader).__name__}, not a DataLoader"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is iterable, so rows have no index"
    if not isinstance(loader.batch_sampler, Sized):
        return "it has no batch sampler of known length"
    if not getattr(loader, "in_order", True):
        return "it has in_order=False"
    return None


def track_rows(loader: Any) -> Any:
    """A copy of ``loader`` that knows the dataset indices of its latest batch. The user's own loader is left alone."""
    if why_untrackable(loader) or isinstance(loader.batch_sampler, _Recorder):
        return loader
    tracked = copy.copy(loader)
    if not hasattr(tracked, "tracks_rows"):
        tracked.__class__ = _tracking_class(type(loader))  # type: ignore[arg-type]
    vars(tracked).update(batch_sampler=_Recorder(loader.batch_sampler), _iterator=None)
    return tracked


def latest_rows(loader: Any) -> list[int]:
    return loader.batch_sampler.current


def sampler_of(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)


class Padding(NamedTuple):
    """The last item of this batch repeats an item of another process."""

    batch: int
    items: int


def find_padding(loader: Any) -> tuple[Padding | None, str | None]:
    """On one of several processes: the item that only evens out their lengths, and any reason for doubt."""
    sampler, batch_sampler = sampler_of(loader), getattr(loader, "batch_sampler", None)
    wrapped = type(sampler).__name__ == "DistributedSamplerWrapper"  # Lightning's, around a custom sampler
    if not (
        isinstance(sampler, DistributedSampler) and (wrapped or type(sampler).__iter__ is DistributedSampler.__iter__)
    ):
        name = type(loader if sampler is None else sampler).__name__
        return None, f"it uses {name}, not DistributedSampler, so rows may be repeated or missed"
    if (
        batch_sampler is not None
        and type(getattr(batch_sampler, "inner", batch_sampler)).__iter__ is not BatchSampler.__iter__
    ):
        return None, "it has a custom batch sampler, so the rows that DistributedSampler repeats cannot be removed"
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    batch, before = divmod(real, getattr(batch_sampler, "batch_size", 1))
    padding = Padding(batch, before + 1) if real < len(sampler) else None
    if sampler.drop_last or getattr(batch_sampler, "drop_last", False):
        return padding, "it has drop_last=True, so each process loses its last rows"
    return padding, "it has a custom sampler, which must give the same order on every process" if wrapped else None
