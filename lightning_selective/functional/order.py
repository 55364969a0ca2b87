"""Order statistics of the confidences. This is the only step whose algorithm differs by device."""

import numpy as np
import torch
from torch import Tensor

_FEW_ROWS = 2**15  # below this, a histogram has more bins than there are rows


class SortedOrder:
    """Sorts the rows, without waiting for the device."""

    def __init__(self, confidence: Tensor) -> None:
        self.confidence = confidence

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        """For each budget, the confidence of the lowest row at which the rows up to it weigh more than that.

        ``mass`` is each row's integer weight, or None if each weighs 1.
        """
        return _select_by_sorting(self.confidence, budget, mass)

    def stretch(self, cuts: Tensor) -> Tensor:
        """``[N]``, int32: how many of the ascending ``cuts`` each confidence reaches."""
        return torch.bucketize(self.confidence, cuts, out_int32=True, right=True)


def _select_by_sorting(confidence: Tensor, budget: Tensor, mass: Tensor | None) -> Tensor:
    if mass is None and confidence.is_cpu:  # NumPy sorts values several times faster than torch
        ascending, position = torch.from_numpy(np.sort(confidence.numpy())), budget
    else:
        ascending, order = confidence.sort()
        position = budget if mass is None else torch.searchsorted(mass[order].cumsum(0), budget, right=True)
    return ascending[position.clamp(0, ascending.shape[0] - 1)]


class HistogramOrder(SortedOrder):
    """Counts the rows by the top bits of their confidence, and looks closely only at the few bins that matter."""

    def __init__(self, confidence: Tensor) -> None:
        super().__init__(confidence)
        # Around 1M rows the bins take 20 bits. Then 3% of the rows lie in a bin that holds one of 200 thresholds.
        self._shift = 32 - min(20, confidence.shape[0].bit_length() + 1)
        self._bin = self._top_bits(confidence)
        self._first = int(self._bin.min())
        self._bin -= self._first
        self._size = int(self._bin.max()) + 1

    def _top_bits(self, values: Tensor) -> Tensor:
        bits = values.float().view(torch.int32)
        if int(bits.min()) < 0:  # the bits of negative floats run backwards
            bits = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        return bits >> self._shift

    def select(self, budget: Tensor, mass: Tensor | None) -> Tensor:
        if mass is None:
            weight = torch.bincount(self._bin, minlength=self._size)
        else:
            weight = mass.new_zeros(self._size).index_add_(0, self._bin, mass)
        found = torch.searchsorted(weight.cumsum(0), budget, right=True).clamp_max(self._size - 1)
        wanted = torch.zeros(self._size, dtype=torch.bool).index_fill_(0, found, True)
        rows = _where(wanted.index_select(0, self._bin))
        passed_over = weight.masked_fill_(wanted, 0).cumsum(0)[found]
        return _select_by_sorting(self.confidence[rows], budget - passed_over, None if mass is None else mass[rows])

    def stretch(self, cuts: Tensor) -> Tensor:
        bins = self._top_bits(cuts) - self._first
        table = torch.bincount(bins.clamp(0, self._size), minlength=self._size + 1).cumsum(0, dtype=torch.int32)
        table[bins.clamp(0, self._size)] = -1  # such a bin may have rows on both sides of its cut
        stretch = table.index_select(0, self._bin)
        rows = _where(stretch < 0)
        stretch[rows] = SortedOrder(self.confidence[rows]).stretch(cuts)
        return stretch


def _where(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.numpy()))


def order_of(confidence: Tensor) -> SortedOrder:
    return (
        HistogramOrder(confidence)
        if confidence.is_cpu and confidence.shape[0] >= _FEW_ROWS
        else SortedOrder(confidence)
    )
