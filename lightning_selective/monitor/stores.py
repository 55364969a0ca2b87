"""Where the encoded rows of one label wait for the end of the evaluation."""

import torch
from torch import Tensor

from lightning_selective.functional.inputs import NUM_SLOTS
from lightning_selective.functional.ranking import BinnedRows, ExactRows, add_to_bins, bin_edges, empty_bins
from lightning_selective.functional.rows import NO_CLUSTER, Rows, first_slot, gather_rows, join_rows, no_rows
from lightning_selective.functional.tensors import tally, to_device
from lightning_selective.monitor.peers import Peers


class ExactStore:
    def __init__(self, num_groups: int, device: torch.device) -> None:
        self._num_groups, self._device = num_groups, device
        self._pieces: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self._pieces.append(rows)

    def slots(self) -> Tensor:
        cells = first_slot(self._num_groups)
        return tally(self._joined().cell, cells + NUM_SLOTS)[cells:]

    def _joined(self) -> Rows:
        self._pieces = [join_rows(self._pieces or [no_rows(self._device)])]
        return self._pieces[0]

    def ranking(self, peers: Peers, clusters_are_rows: bool) -> ExactRows:
        rows = self._joined() if peers.size == 1 else gather_rows(self._joined(), peers.gather, peers.device)
        if clusters_are_rows and rows.clusters is not None:
            shared = rows.clusters[(rows.clusters != NO_CLUSTER) & (rows.cell < first_slot(self._num_groups))]
            if len(shared.unique()) == len(shared):  # the step moved its rows, but repeated none
                rows = rows._replace(clusters=None)
        return ExactRows(rows, self._num_groups)


class BinnedStore:
    def __init__(self, num_groups: int, device: torch.device) -> None:
        self._bins, self._edges = empty_bins(num_groups, device), to_device(bin_edges(), device)

    def add(self, rows: Rows) -> None:
        add_to_bins(self._bins, rows.to(self._bins.device), self._edges)

    def slots(self) -> Tensor:
        return self._bins[-NUM_SLOTS:]

    def ranking(self, peers: Peers, clusters_are_rows: bool) -> BinnedRows:
        return BinnedRows(peers.add_up(self._bins), self._edges)
