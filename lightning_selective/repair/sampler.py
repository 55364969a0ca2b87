"""Sampling with equal probability per group."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from lightning_selective import migrations
from lightning_selective.functional.inputs import MISSING_GROUP_HINT
from lightning_selective.functional.options import check_int, to_numpy


def _group_values(groups: Any) -> np.ndarray:
    """A column of groups as an array of integers or of strings. Missing values raise."""
    # NumPy would turn a NaN among strings into the string "nan".
    values = np.array(groups, dtype=object) if isinstance(groups, Sequence) else to_numpy(groups)
    if values.ndim != 1:
        raise ValueError(f"`groups` must have one entry per row, got shape {list(values.shape)}.")
    if values.dtype.kind in "iub":
        return values.astype(np.int64)
    items = [item.item() if isinstance(item, torch.Tensor | np.generic) else item for item in values.tolist()]
    text = sum(isinstance(item, str) for item in items)
    whole = sum(isinstance(item, int) or (isinstance(item, float) and item.is_integer()) for item in items)
    bad = len(items) - max(text, whole)
    if bad:
        raise ValueError(
            f"`groups` has {bad} row(s) whose group is missing or of another type than the rest: groups are integers "
            f"or strings. {MISSING_GROUP_HINT}"
        )
    return np.array(items, dtype=str if text else np.int64)


class GroupBalancedSampler(DistributedSampler[int]):
    """Draws rows with replacement, each group as likely as any other, as the published group DRO runs do.

    Each epoch has new draws, fixed by the seed and the epoch's number. Under `torch.distributed` each process takes its
    own equal share of them, so Lightning leaves it in place as a loader's ``sampler``. Inside a ``batch_sampler``
    Lightning replaces it, unless `SelectiveCallback` is attached or ``use_distributed_sampler=False``.

    A loader's workers draw their first rows before Lightning tells the sampler the epoch. So without the callback, a
    resumed run repeats the draws of epoch 0 once, unless ``train_dataloader`` calls
    ``sampler.set_epoch(self.trainer.current_epoch)``.

    Args:
        groups: One integer or string per row of the dataset.
        num_samples: Draws per epoch over all processes; by default the number of rows.
        seed: By default torch's seed at construction, which `seed_everything` sets.
        shard: This process's (rank, number of ranks) among those that get different data. Only tensor parallelism
            needs it, and `SelectiveCallback` sets it.

    Examples:
        >>> draws = list(GroupBalancedSampler([0] * 99 + [1], num_samples=10_000, seed=0))
        >>> round(draws.count(99) / len(draws), 1)
        0.5
    """

    def __init__(
        self,
        groups: Any,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        # The base's __init__ is skipped: it needs a process group, and samplers are often built before there is one.
        values = _group_values(groups)
        if not len(values):
            raise ValueError("`groups` is empty. Give one group per row of the dataset.")
        _, ids, self._sizes = np.unique(values, return_inverse=True, return_counts=True)
        self._rows = np.argsort(ids, kind="stable")
        self._draws = len(values) if num_samples is None else check_int("num_samples", num_samples, 1)
        self.seed = torch.initial_seed() if seed is None else check_int("seed", seed, 0)
        self.epoch, self.shard = 0, shard
        self.shuffle, self.drop_last = True, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_sampler(state))

    def _shard(self) -> tuple[int, int]:
        if self.shard is not None:
            return self.shard
        return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)

    def __len__(self) -> int:
        return -(-self._draws // self._shard()[1])

    def __iter__(self) -> Iterator[int]:
        rank, world = self._shard()
        uniform = np.random.default_rng([self.seed, self.epoch]).random((len(self) * world, 2))[rank::world]
        self.epoch += 1  # so that a plain loop reshuffles without calling set_epoch
        group = (uniform[:, 0] * len(self._sizes)).astype(np.int64)
        within = (uniform[:, 1] * self._sizes[group]).astype(np.int64)
        yield from self._rows[(self._sizes.cumsum() - self._sizes)[group] + within].tolist()
