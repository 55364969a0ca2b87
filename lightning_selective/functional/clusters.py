"""How much less rows say when they come in clusters, such as a patient's images (Kish, 1965).

A design effect is a statistic's variance with clusters as the independent unit, divided by its variance if the rows
were independent. Along a curve it follows from the *moments*: sums, over the clusters, of products of their counts.

Moments are ``[6, 2, groups, points]``. The last group is all the rows, and the last point is full coverage. The second
axis is an outcome ``i``: wrong, then correct. With ``kept`` and ``all`` as one cluster's counts by outcome:

- ``moments[0].sum(0)`` is the number of clusters that keep a row.
- ``moments[1, i]`` is the sum of ``kept[i]``.
- ``moments[2 + j, i]``, averaged with ``moments[2 + i, j]``, is the sum of ``kept[i] * kept[j]``.
- ``moments[4 + j, i]`` is the sum of ``kept[i] * all[j]``.
"""

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from lightning_selective.functional.rows import Rows, first_slot, in_group, independent_units

_ID_LIMIT = 2**32
_PIECE = 2**16  # rows that are worked on at once, which bounds the memory


def effective_sample_sizes(clusters: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size of the first 0, 1, 2, ... rows, given each one's cluster.

    It assumes the worst, that a cluster's rows are all alike, and so estimates nothing.
    """
    sizes = np.arange(len(clusters) + 1.0)
    order = clusters.argsort(kind="stable")
    ascending = clusters[order]
    earlier_in_cluster = sizes[:-1] - ascending.searchsorted(ascending)
    growth = np.zeros_like(sizes)  # of the sum of the clusters' squared sizes
    growth[order + 1] = 2 * earlier_in_cluster + 1
    return sizes**2 / growth.cumsum().clip(1)


def cluster_moments(rows: Rows, first_point: np.ndarray, num_groups: int, points: int) -> Tensor:
    """Return the moments of all the rows, stacked on those of the positives. ``rows`` must be on the CPU.

    ``first_point`` is the first of the ``points`` that keeps each row. Later points keep it too.
    """
    cell, cluster = rows.cell.numpy(), np.asarray(rows.clusters)
    if ((cluster < 0) | (cluster >= _ID_LIMIT)).any():
        cluster = independent_units(cluster)

    def of_groups(group: np.ndarray, size: int) -> np.ndarray:
        """Return what each point adds to the moments of ``size`` groups. Rows of higher groups are left out."""
        # One integer stands for each row, because plain numbers sort many times faster than records.
        shape = size + 1, _ID_LIMIT, points, 4
        keys = np.ravel_multi_index((group, cluster, first_point, cell.astype(np.uint8) & 3), shape, "clip")
        keys.sort()
        keys = keys[: keys.searchsorted(size * _ID_LIMIT * points * 4)]
        table = np.zeros((2, 6, 2, size, points), np.int64)
        cuts = keys[::_PIECE] - keys[::_PIECE] % (4 * points)  # no cluster may be cut in two
        for piece in np.split(keys, keys.searchsorted(cuts)):
            _add_products(table[0], piece)
            _add_products(table[1], piece.compress(piece & 2 > 0))  # the cell's bit for "is positive"
        return table

    is_left_out = cell >= first_slot(num_groups)
    if rows.members is None:
        tables = [of_groups(cell >> 2, num_groups)]
    else:
        tables = [of_groups(is_left_out | ~in_group(rows, group).numpy(), 1) for group in range(num_groups)]
    return torch.from_numpy(np.concatenate([*tables, of_groups(is_left_out, 1)], 3)).cumsum_(4).double()


def _add_products(table: np.ndarray, keys: np.ndarray) -> None:
    """Add to ``table`` by how much the rows of the ascending ``keys`` raise their clusters' moments, one by one."""
    groups, points = table.shape[2:]
    keys, copies = map(np.asarray, torch.from_numpy(keys).unique_consecutive(return_counts=True))
    is_correct, cluster = keys & 1, keys // (4 * points)
    place = (is_correct * groups + cluster // _ID_LIMIT) * points + keys // 4 - cluster * points
    is_first = np.diff(cluster, prepend=-1) > 0
    own_cluster, bounds = is_first.cumsum() - 1, np.flatnonzero(np.append(is_first, True))
    sums = table.reshape(6, -1)
    np.add.at(sums[0], place[bounds[:-1]], 1)
    np.add.at(sums[1], place, copies)
    for outcome in (0, 1):
        step = copies * (is_correct == outcome)
        running = np.append(0, step.cumsum())
        at_bounds = running[bounds]
        before, in_cluster = running[:-1] - at_bounds[own_cluster], np.diff(at_bounds)[own_cluster]
        np.add.at(sums[2 + outcome], place, copies * (2 * before + step))  # (a + b)² − a² = b · (2a + b)
        np.add.at(sums[4 + outcome], place, copies * in_cluster)


def _design_effect(moments: Tensor, weight: Tensor, share: Tensor) -> Tensor:
    """Return the design effect of ``Σ weight[i] * (kept[i] - share[i] * all[i])``, a sum over the two outcomes."""
    kept, squares, mixed = moments[1], moments[2:4], moments[4:]
    centred = squares - 2 * share[:, None] * mixed + share[:, None] * share * squares[..., -1:]
    clustered = (weight[:, None] * weight * centred).sum((0, 1))
    independent = weight**2 * (kept * (1 - 2 * share) + share**2 * kept[..., -1:])
    return clustered / independent.sum(0)


def accuracy_design_effect(moments: Tensor) -> Tensor:
    """Return ``[groups, points]``: the design effect of each accuracy."""
    clusters, (wrong, correct) = moments[0].sum(0), moments[1]
    effect = _design_effect(moments, torch.stack([-correct, wrong]), wrong.new_zeros(1))
    # At worst, all the rows of a cluster are copies of one. This gives Kish's effective sample size.
    worst = (moments[2:4].sum((0, 1)) / (wrong + correct)).nan_to_num(1.0)
    # A group that drew none of the few large, bad clusters looks too certain. All the rows together know better.
    correlation = ((effect[-1] - 1) / (worst[-1] - 1)).clamp(0, 1)
    effect = effect.fmax(1 + correlation * (worst - 1))

    # The variance is itself estimated, perhaps from few clusters (Korn and Graubard, 1998). With one cluster this is
    # NaN, and the worst case holds.
    student = torch.from_numpy(stdtrit(clusters.numpy() - 1, 0.975) / ndtri(0.975))
    return (effect * student**2 * clusters / (clusters - 1)).fmin(worst).clamp_min(1)


def gap_design_effect(moments: Tensor) -> Tensor:
    """Return ``[G, points, 2]``: the design effects of a group's kept wrong and kept correct rows, against the rest.

    Each is at least that of ``log(correct kept / wrong kept)``. That one alone would not do: where hardly any wrong
    row is kept it is near 1, while an exact test then rests on the correct rows.
    """
    kept = moments[1]
    total = kept[..., -1:]
    # Under the null hypothesis, every group keeps these shares of its wrong and of its correct rows.
    share = (kept[:, -1:] / total[:, -1:]).nan_to_num(0.0)
    slope = (1 / (share * total)).nan_to_num(0.0, posinf=0.0)
    only_wrong, only_correct = torch.eye(2).to(kept)[..., None, None]
    of_ratio = _design_effect(moments, slope * (only_correct - only_wrong), share)
    effects = [_design_effect(moments, weight, share).fmax(of_ratio) for weight in (only_wrong, only_correct)]
    return against_rest(torch.stack(effects, 2).nan_to_num(1.0, posinf=1.0), total.sum(0)[..., None])


def against_rest(effect: Tensor, size: Tensor) -> Tensor:
    """Turn the design effects of the groups, and last of all the rows, into those of each group against the others.

    A group that holds most of the rows is compared with few others, whose clusters then decide.
    """
    share = size / size[-1]
    of_rest = ((effect[-1] - share * effect) / (1 - share)).nan_to_num(1.0, posinf=1.0, neginf=1.0)
    return effect.fmax(effect[-1]).fmax((1 - share) * effect + share * of_rest).clamp_min(1)[:-1]
