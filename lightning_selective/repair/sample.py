"""The rows that a head is fitted on, within a cap on memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.rows import NO_CLUSTER, with_ungrouped
from lightning_selective.groups import Scheme
from lightning_selective.predictions import LEFT_OUT, Predictions, join
from lightning_selective.processes import Processes

_REFILL = 0.75  # thinning leaves this share of the cap, so that it is seldom needed


class Piece(NamedTuple):
    rows: Predictions
    cover: Tensor
    """Boolean ``[N, G + 1]``. The last group holds the rows that are in none."""
    lots: Tensor
    """``[N]``, uniform: a row stays while its lot is below its chance."""
    chance: Tensor


class Sample:
    """Keeps every row until the cap is reached. Then the large groups are thinned at random."""

    def __init__(self, scheme: Scheme, max_bytes: int, seed: int, processes: Processes) -> None:
        self._scheme, self._processes, self._max_bytes = scheme, processes, max_bytes // processes.size
        self._generator = torch.Generator().manual_seed(seed + processes.rank)
        self._new: list[Predictions] = []
        self._pieces: list[Piece] = []
        self._sizes = torch.zeros(len(scheme.names) + 1, dtype=torch.float32)
        self._bytes = self._row_bytes = 0
        self._quota: float | None = None

    def add(self, batch: Predictions) -> None:
        assert batch.features is not None
        self._new.append(batch)
        self._row_bytes = (batch.features.shape[1] + batch.preds.shape[1:].numel()) * 4
        self._bytes += len(batch.features) * self._row_bytes
        if self._bytes > self._max_bytes:
            self._count_new()
            self._quota = min(
                self._quota or torch.inf, _level(self._sizes, _REFILL * self._max_bytes / self._row_bytes)
            )
            self._thin(self._quota)

    def _count_new(self) -> None:
        while self._new:
            rows = self._new.pop(0).with_labels()
            clusters = torch.full_like(rows.target, NO_CLUSTER) if rows.clusters is None else rows.clusters
            rows = rows._replace(untraced=None, clusters=clusters).take(rows.target != LEFT_OUT)
            members = self._scheme.assign(rows.groups, rows.target, rows.num_classes).groups
            if members.ndim == 1:
                members = members[:, None] == torch.arange(len(self._scheme.names), device=members.device)
            cover = with_ungrouped(members)
            self._sizes += cover.sum(0).cpu()
            lots = torch.rand(len(cover), generator=self._generator, dtype=torch.float32).to(cover.device)
            self._pieces.append(Piece(rows, cover, lots, torch.ones_like(lots)))

    def _thin(self, quota: float) -> None:
        chances = (quota / self._sizes).clamp_max(1)
        for at, piece in enumerate(self._pieces):
            chance = (piece.cover * chances.to(piece.cover.device)).amax(1)
            stays = piece.lots < chance
            self._pieces[at] = Piece(piece.rows.take(stays), piece.cover[stays], piece.lots[stays], chance[stays])
        self._pieces = [piece for piece in self._pieces if len(piece.lots)]
        self._bytes = sum(len(piece.lots) for piece in self._pieces) * self._row_bytes
        if self._bytes > self._max_bytes:  # by chance, under a tiny cap
            self._quota = 0.9 * quota
            self._thin(self._quota)

    def of_all(self) -> Piece | None:
        """The rows of every process, with the chance that each had of being kept."""
        self._count_new()
        if self._quota is not None:
            self._thin(self._quota)
        pieces, self._pieces = self._pieces, []
        if self._processes.size > 1:
            shared = self._processes.exchange([_to(piece, torch.device("cpu")) for piece in pieces])
            pieces = [_to(piece, self._processes.device) for each in shared for piece in each]
        if not pieces:
            return None
        rows, *columns = zip(*pieces, strict=True)
        return Piece(join(rows), *map(torch.cat, columns))


def _level(sizes: Tensor, room: float) -> float:
    """The most rows that each group may keep, so that all of them together fit in ``room``."""
    for done, size in enumerate(sorted(sizes.tolist())):
        if size * (len(sizes) - done) > room:
            return room / (len(sizes) - done)
        room -= size
    return float(sizes.max())


def _to(piece: Piece, device: torch.device) -> Piece:
    return Piece(piece.rows.map(lambda column: column.to(device)), *(column.to(device) for column in piece[1:]))
