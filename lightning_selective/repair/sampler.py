"""Sampling with equal probability per group."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from lightning_selective.functional.inputs import MISSING_GROUP_HINT
from lightning_selective.functional.options import check_int
from lightning_selective.groups.cells import for_pandas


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

    shard: tuple[int, int] | None = None  # A pickle of version 0.1 has none of its own.

    def __init__(
        self,
        groups: Any,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        shard: tuple[int, int] | None = None,
    ) -> None:
        # The base's __init__ is skipped: it needs a process group, and samplers are often built before there is one.
        column = for_pandas(groups) if np.ndim(groups) == 1 else np.array(None)
        values, is_bad = np.array(column.tolist()), pd.isna(column)
        if values.ndim != 1 or not len(values):  # A column of tuples has a second dimension too.
            raise ValueError(f"`groups` must have one integer or string per row of the dataset, got {groups!r:.80}.")
        if values.dtype.kind == "f":
            is_bad = values % 1 != 0
        if is_bad.any():
            raise ValueError(f"`groups` has {is_bad.sum()} row(s) that are missing or a fraction. {MISSING_GROUP_HINT}")
        _, ids, self._sizes = np.unique(values, return_inverse=True, return_counts=True)
        self._rows = np.argsort(ids, kind="stable")
        self._draws = len(ids) if num_samples is None else check_int("num_samples", num_samples, 1)
        self.seed = torch.initial_seed() if seed is None else check_int("seed", seed, 0)
        self.epoch, self.shard = 0, shard
        self.shuffle, self.drop_last = True, False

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
