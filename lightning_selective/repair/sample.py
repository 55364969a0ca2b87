"""The rows that a head is fitted on, within a cap on memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.rows import NO_CLUSTER, with_ungrouped
from lightning_selective.groups import Groups
from lightning_selective.metrics.predictions import LARGE_BATCH, LEFT_OUT, Predictions, join
from lightning_selective.metrics.processes import Processes
from lightning_selective.repair.balancing import bytes_needed

_REFILL = 0.75  # thinning leaves this share of the room, so that it is seldom needed


class SampledRows(NamedTuple):
    """The rows that were kept, and the chance that each had of being kept."""

    rows: Predictions
    lots: Tensor
    """``[N]``, uniform: a row stays while its lot is below its chance."""
    chance: Tensor


class Sample:
    """Keeps every row until the cap is reached, without waiting for the device. Then the large cells are thinned."""

    def __init__(self, scheme: Groups, max_bytes: int, seed: int, processes: Processes) -> None:
        self._scheme, self._processes, self._max_bytes = scheme, processes, max_bytes
        self._generator = torch.Generator().manual_seed(seed + processes.rank)
        self._new: list[Predictions] = []
        self._kept: SampledRows | None = None
        self._sizes: Tensor | float = 0.0
        """``[L, K, G + 1]``: the rows of each cell, kept or not."""
        self._held, self._room, self._quota = 0, 0, math.inf
        self._problem: str | None = None

    def add(self, batch: Predictions) -> None:
        assert batch.features is not None
        fixed, per_row = bytes_needed(batch.features.shape[1], batch.num_classes)
        self._room = (self._max_bytes - fixed) // (per_row * self._processes.size)
        if self._room < 20 * batch.num_classes:
            enough = fixed + 20 * batch.num_classes * per_row * self._processes.size
            self._problem = (
                f"With {batch.num_classes:,} classes and {batch.features.shape[1]:,} features, a fit takes at least "
                f"{enough:,} bytes, and `max_bytes` is {self._max_bytes:,}. Pass repair=BalancedHead(max_bytes=...)."
            )
            return
        clusters = batch.clusters
        if clusters is None:
            clusters = batch.target.new_full((len(batch.target),), NO_CLUSTER, dtype=torch.int64)
        if batch.preds.numel() > LARGE_BATCH:
            batch = batch._replace(preds=batch.preds.clone())
        self._new.append(batch.with_labels()._replace(untraced=None, clusters=clusters))
        self._held += len(batch.target)
        if self._held > self._room:
            self._thin(int(_REFILL * self._room))

    def _covers(self, rows: Predictions) -> list[tuple[Tensor, Tensor]]:
        """For each label, the rows' classes and their ``[N, G + 1]`` membership, which is empty where it is unknown."""
        covers = []
        for label in rows.target.reshape(len(rows.target), -1).unbind(1):
            members = members_of(self._scheme, rows, label)
            cover = torch.ones_like(label, dtype=torch.bool)[:, None] if members is None else with_ungrouped(members)
            covers.append((label.clamp(0, rows.num_classes - 1), cover & (label != LEFT_OUT)[:, None]))
        return covers

    def _thin(self, most: int) -> None:
        """Keep the rows whose lot, times the size of their smallest cell, is least."""
        parts = [] if self._kept is None else [self._kept[:2]]
        if self._new:
            new, self._new = join(self._new), []
            lots = torch.rand(len(new.target), generator=self._generator, dtype=torch.float32).to(new.target.device)
            parts.append((new, lots))
            counts = [
                lots.new_zeros(new.num_classes, cover.shape[1]).index_add_(0, label, cover.float())
                for label, cover in self._covers(new)
            ]
            self._sizes = self._sizes + torch.stack(counts)
        if not parts or not isinstance(self._sizes, Tensor):
            return
        rows, lots = join([rows for rows, _ in parts]), torch.cat([lots for _, lots in parts])
        cells = zip(self._sizes, self._covers(rows), strict=True)
        smallest = torch.stack([sizes[label].masked_fill(~cover, math.inf).amin(1) for sizes, (label, cover) in cells])
        size = smallest.amin(0)
        if len(lots) > most:
            self._quota = min(self._quota, float((lots * size).nan_to_num(math.inf, math.inf).sort().values[most]))
        stays = lots * size < self._quota
        self._kept = SampledRows(rows.take(stays), lots[stays], (self._quota / size[stays]).clamp_max(1))
        self._held = len(self._kept.lots)

    def of_all(self) -> SampledRows:
        """The rows of every process, with the chance that each had of being kept."""
        self._thin(self._room)
        own = self._kept
        if own is not None and self._processes.size > 1:
            own = _to(own, torch.device("cpu"))
        shared = self._processes.exchange((own, self._problem))
        pieces = [_to(piece, self._processes.device) for piece, _ in shared if piece is not None and len(piece.lots)]
        if not pieces:
            raise ValueError(next((problem for _, problem in shared if problem), "The validation had no rows."))
        rows, *columns = zip(*pieces, strict=True)
        return SampledRows(join(rows), *map(torch.cat, columns))


def members_of(scheme: Groups, rows: Predictions, label: Tensor) -> Tensor | None:
    """Boolean ``[N, G]``, or None if the groups are only the classes."""
    if scheme.are_classes:
        return None
    groups = scheme.assign(rows.groups, label, rows.num_classes).groups
    return groups if groups.ndim == 2 else groups[:, None] == torch.arange(len(scheme.names), device=groups.device)


def _to(piece: SampledRows, device: torch.device) -> SampledRows:
    return SampledRows(piece.rows.map(lambda column: column.to(device)), *(column.to(device) for column in piece[1:]))
