"""From ranked rows to thresholds and row counts, in integers and without waiting for the device."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional.clusters import all_moments
from lightning_selective.functional.ranking import BinnedRows, ExactRows, Ranking
from lightning_selective.functional.tensors import constant

MARGIN_BINS = 40  # on each side of zero
_MARGIN_PROBES = (1.0, 0.999, 0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.002, 1e-15)
_UNIT = 2**60  # all rows together weigh at most this, so masses are exact integers on any device
_ROUNDING = 1e-13  # 0.07 * 100 is 7.000000000000001, and must still mean 7 rows


class Counts(NamedTuple):
    """All that the curves need from the rows. It is small, whatever their number."""

    thresholds: Tensor
    kept: Tensor
    """``[G + 1, 2, 2, T]``, laid out as in `ranking`."""
    total: Tensor
    """``[G + 1, 2, 2]``."""
    slots: Tensor
    unassigned: Tensor
    margin_edges: Tensor
    margin_counts: Tensor
    rows_in_bin: Tensor
    """``[T]``: the size of the bin at each threshold. Zero in exact mode."""
    moments: Tensor
    """See `clusters`. Empty without clusters."""
    positive_moments: Tensor
    """The same of the positives alone. Empty without any."""


@lru_cache(maxsize=16)
def _halves(coverages: tuple[float, ...]) -> np.ndarray:
    return np.array([divmod(int(coverage * (1 - _ROUNDING) * _UNIT), 2**30) for coverage in coverages])


def _scale(total: Tensor, coverages: tuple[float, ...]) -> Tensor:
    """``total * coverage`` in int64, short by at most 3, through 30-bit halves that cannot overflow."""
    high, low = constant(_halves(coverages), torch.int64, total.device).unbind(1)
    upper, lower = total >> 30, total & (2**30 - 1)
    return upper * high + ((upper * low + lower * high) >> 30)


def find_thresholds(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Tensor:
    """For each coverage, the highest confidence that reaches it. NaN if there are no rows."""
    device = ranking.total.device
    sizes = ranking.total.sum((1, 2))
    sizes, rows = sizes[:-1], sizes[-1]
    if weights is None:
        mass = _UNIT // rows.clamp_min(1)
        needed = _scale(mass * rows, coverages).clamp_min(1)
        found = ranking.select((mass * rows - needed) // mass, None)
    else:
        mass = constant([int(weight * _UNIT) for weight in weights], torch.int64, device) // sizes.clamp_min(1)
        total = (mass * sizes).sum()
        needed = (_scale(total, coverages) - rows).clamp_min(1)  # each row's mass was rounded down by less than 1
        found = ranking.select(total - needed, mass)
        # Full coverage keeps every row, also those of a group whose weight is 0.
        is_full = constant([coverage == 1 for coverage in coverages], torch.bool, device)
        found = torch.where(is_full, ranking.lowest(), found)
    return found.masked_fill(rows == 0, torch.nan)


def _confidence_edges(probes: Tensor) -> Tensor:
    """Even bins from 0, or from the lowest confidence if that is negative, to the highest that is not far out."""
    low = probes.masked_fill(~probes.isfinite(), 0.0).min().clamp_max(0)
    finite = torch.where(probes.isfinite(), probes, low)
    high = torch.minimum(finite.max(), low + 1.5 * (finite[:-1].max() - low))
    high = torch.where(high > low, high, low + 1)
    return low + (high - low) * torch.linspace(0, 1, MARGIN_BINS + 1, dtype=probes.dtype, device=probes.device)


def count(ranking: Ranking, coverages: tuple[float, ...], weights: tuple[float, ...] | None) -> Counts:
    """This waits for the device only if the rows have clusters."""
    found = find_thresholds(ranking, coverages + _MARGIN_PROBES, weights)
    thresholds, edges = found[: len(coverages)], _confidence_edges(found[len(coverages) :])
    cuts = thresholds.masked_fill(thresholds.isnan(), 0.0)
    kept, above = ranking.kept(torch.cat([cuts, edges[1:-1]])).split([len(coverages), MARGIN_BINS - 1], dim=3)
    total, above = ranking.total[:-1].sum(1).unsqueeze(2), above[:-1].sum(1)
    wrong, correct = (torch.cat([total, above], 2) - torch.cat([above, torch.zeros_like(total)], 2)).unbind(1)
    margins = edges - edges[0]
    rows_in_bin = kept.new_zeros(len(coverages))
    moments = positive_moments = kept.new_zeros(0)
    if isinstance(ranking, BinnedRows):
        rows_in_bin = ranking.rows_in_bin(cuts)
    if isinstance(ranking, ExactRows) and ranking.rows.clusters is not None:
        moments, positive_moments = all_moments(ranking, cuts)
    return Counts(
        thresholds=thresholds,
        kept=kept,
        total=ranking.total,
        slots=ranking.slots,
        unassigned=ranking.unassigned,
        margin_edges=torch.cat([-margins[1:].flip(0), margins]),
        margin_counts=torch.cat([wrong.flip(1), correct], 1),
        rows_in_bin=rows_in_bin,
        moments=moments,
        positive_moments=positive_moments,
    )


def warn_if_crowded(rows_in_bin: Tensor, overshoot: Tensor) -> None:
    """Warn when a coverage was overshot because of the fixed bins, and not merely because rows are few."""
    worst = float(overshoot.masked_fill(rows_in_bin <= 10, 0.0).max())
    if worst > 0.005:
        warn(
            f"With exact=False the confidences crowd into too few bins (or are tied): a coverage is {worst:.3f} above "
            "the one requested. The points reported are still true. For closer ones use exact=True, or spread the "
            "confidences between 0.01 and 100 with an increasing function, such as the logit of a probability."
        )
