"""Design effects: how much less samples say when they come in clusters, such as a patient's images (Kish, 1965).

A design effect is a statistic's variance with clusters as the independent unit, divided by its variance if the samples
were independent. Along a curve it follows from the *moments*: sums, over the clusters, of products of their counts.

Moments are ``[5, 2, G + 1, T + 1]``. The groups end with all samples together, and the points with full coverage. The
second axis is an outcome ``i``: wrong, then correct. With ``kept`` and ``all`` as one cluster's counts by outcome:

- ``moments[0].sum(0)`` is the number of clusters that keep a sample.
- ``moments[1 + j, i]``, averaged with ``moments[1 + i, j]``, is the sum of ``kept[i] * kept[j]``.
- ``moments[3 + j, i]`` is the sum of ``kept[i] * all[j]``.
"""

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from lightning_selective.functional.rows import NO_CLUSTER, Rows, first_slot, in_group
from lightning_selective.functional.tensors import where


def effective_sample_sizes(clusters: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size of the first 0, 1, 2, ... samples, given each one's cluster.

    It assumes the worst, that a cluster's samples are all alike, and so estimates nothing.
    """
    sizes = np.arange(len(clusters) + 1.0)
    order = clusters.argsort(kind="stable")
    ascending = clusters[order]
    earlier_in_cluster = sizes[:-1] - ascending.searchsorted(ascending)
    growth = np.zeros_like(sizes)  # of the sum of the clusters' squared sizes
    growth[order + 1] = 2 * earlier_in_cluster + 1
    return sizes**2 / growth.cumsum().clip(1)


def cluster_moments(rows: Rows, level: Tensor, num_groups: int, points: int) -> Tensor:
    """Return the moments of all samples, stacked on those of the positives. This waits for the device.

    ``level`` is the first of the ``points`` that keeps each sample, and later points keep it too.
    """
    assert rows.clusters is not None
    # One integer holds all that matters of a sample, so that one sort of plain values puts the samples in order.
    # From the top, its bits are the group, the cluster (32 bits), the level, "is positive" and "is correct".
    low_bits = points.bit_length() + 2
    keys = _short_ids(rows.clusters)
    for key, first_point, cell in zip(*map(_pieces, (keys, level, rows.cell)), strict=True):
        key.add_(cell >> 2, alpha=2**32).mul_(2**low_bits).add_(4 * first_point + (cell & 3))
        key.masked_fill_(cell >= first_slot(num_groups), -1)
    without_group = 2 ** (32 + low_bits) - 1 - 2**63  # this mask keeps the sign

    if rows.members is None:
        # One more group takes the samples that are in none.
        tables = [_sum_products(keys, num_groups + 1, low_bits)[..., :-1, :]]
    else:
        places = (where(in_group(rows, group)) for group in range(num_groups))
        tables = [_sum_products(keys[own] & without_group, 1, low_bits) for own in places]
    tables.append(_sum_products(keys.bitwise_and_(without_group), 1, low_bits))
    return torch.cat([table[..., :points] for table in tables], 3).cumsum_(4)


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    """Split ``values`` on the CPU into pieces that stay in the processor's cache, and whose copies take no memory."""
    return values.split(2**16) if values.is_cpu else (values,)


def _short_ids(clusters: Tensor) -> Tensor:
    """Return new ids that fit in 32 bits. A sample without a cluster gets an id of its own."""
    lowest, highest = map(int, clusters.aminmax())
    if lowest != NO_CLUSTER and highest - lowest < 2**32:
        return clusters - lowest
    ids, codes = clusters.unique(return_inverse=True)
    own_ids = torch.arange(len(ids), len(ids) + len(codes), device=codes.device)
    return torch.where(clusters == NO_CLUSTER, own_ids, codes)


def _sum_products(keys: Tensor, groups: int, low_bits: int) -> Tensor:
    """Return what each level adds to the moments of all samples, and of the positives.

    Negative keys are left out. On the CPU, the keys are sorted in place.
    """
    if keys.is_cuda:
        keys = keys.sort().values
    else:
        keys = keys.cpu()  # MPS cannot add int64
        keys.numpy().sort()
    table = keys.new_zeros(2, 5, 2, groups, 2 ** (low_bits - 2))
    # Each piece starts with the first key of a cluster.
    first_keys = torch.cat([piece[:1] >> low_bits << low_bits for piece in _pieces(keys)]).clamp_min(0)
    for piece in keys.tensor_split(torch.searchsorted(keys, first_keys).tolist())[1:]:
        distinct, copies = piece.unique_consecutive(return_counts=True)
        _add_products(table[0], distinct, copies, low_bits)
        positives = where(distinct & 2 > 0)
        _add_products(table[1], distinct.index_select(0, positives), copies.index_select(0, positives), low_bits)
    return table


def _add_products(table: Tensor, keys: Tensor, copies: Tensor, low_bits: int) -> None:
    """Add to ``table`` by how much each key's samples raise their cluster's products. The keys are ascending."""
    groups, levels = table.shape[2:]
    is_correct, level, group = keys & 1, keys >> 2 & levels - 1, keys >> 32 + low_bits
    place = level.add_(group, alpha=levels).add_(is_correct, alpha=groups * levels)
    _, cluster, lengths = (keys >> low_bits).unique_consecutive(return_inverse=True, return_counts=True)
    ends = lengths.cumsum(0)
    starts = ends - lengths
    sums = table.flatten(1)
    sums[0].scatter_add_(0, place.index_select(0, starts), torch.ones_like(starts))
    correct = copies * is_correct
    for outcome, counts in enumerate([copies - correct, correct]):
        running = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        at_start = running.index_select(0, starts)
        in_cluster = running.index_select(0, ends) - at_start
        # A square grows by the step times the sum of the counts before and after the step.
        before_and_after = (running[:-1] + running[1:]).sub_(at_start.index_select(0, cluster), alpha=2)
        sums[1 + outcome].scatter_add_(0, place, before_and_after.mul_(copies))
        sums[3 + outcome].scatter_add_(0, place, in_cluster.index_select(0, cluster).mul_(copies))


def _design_effect(moments: Tensor, kept: Tensor, weight: Tensor, share: Tensor) -> Tensor:
    """Return the design effect of ``Σ weight[i] * (kept[i] - share[i] * all[i])``, a sum over the two outcomes."""
    squares, mixed = moments[1:3], moments[3:]
    centred = squares - 2 * share[:, None] * mixed + share[:, None] * share * squares[..., -1:]
    centred = (centred + centred.transpose(0, 1)) / 2
    clustered = (weight[:, None] * weight * centred).sum((0, 1))
    independent = weight**2 * (kept * (1 - 2 * share) + share**2 * kept[..., -1:])
    return clustered / independent.sum(0)


def accuracy_design_effect(moments: Tensor, kept: Tensor) -> Tensor:
    """Return the design effect of each accuracy, ``[G + 1, T + 1]``. ``kept`` is ``[2, G + 1, T + 1]``, by outcome."""
    wrong, correct = kept
    nothing = kept.new_zeros(2, 1, 1)
    effect = _design_effect(moments, kept, torch.stack([-correct, wrong]), nothing)
    # At worst, all the samples of a cluster are copies of one. This gives Kish's effective sample size.
    worst = _design_effect(moments, kept, nothing + 1, nothing).nan_to_num(1.0)
    # A group that drew none of the few large, bad clusters looks too certain. All samples together know better.
    correlation = ((effect[-1] - 1) / (worst[-1] - 1)).clamp(0, 1)
    effect = effect.fmax(1 + correlation * (worst - 1))

    # The variance is itself estimated, perhaps from few clusters (Korn and Graubard, 1998).
    clusters = moments[0].sum(0)
    freedom = (clusters - 1).clamp_min(1)
    student = torch.as_tensor(stdtrit(freedom.numpy(), 0.975) / ndtri(0.975))
    effect = effect * student**2 * (freedom + 1) / freedom
    return torch.where(clusters > 1, effect.fmin(worst), worst).clamp_min(1)


def gap_design_effect(moments: Tensor, kept: Tensor) -> Tensor:
    """Return ``[G, T, 2]``: the design effects of a group's kept wrong and kept correct samples, against the rest.

    Each is at least that of ``log(correct kept / wrong kept)``. That one alone would not do: where hardly any wrong
    sample is kept it is near 1, while an exact test then rests on the correct samples.
    """
    total = kept[..., -1:]
    # Under the null hypothesis, every group keeps these shares of its wrong and of its correct samples.
    share = (kept[:, -1:] / total[:, -1:]).nan_to_num(0.0)
    slope = (1 / (share * total)).nan_to_num(0.0, posinf=0.0)
    only_wrong, only_correct = torch.eye(2).to(kept)[..., None, None]
    weights = (only_wrong, only_correct, slope * (only_correct - only_wrong))
    of_wrong, of_correct, of_ratio = (_design_effect(moments, kept, weight, share) for weight in weights)
    effect = torch.stack([of_wrong.fmax(of_ratio), of_correct.fmax(of_ratio)], 2).nan_to_num(1.0, posinf=1.0)

    # A group that holds most of the samples is compared with few others, whose clusters then decide.
    size = (total.sum(0) / total[:, -1].sum())[..., None]
    of_rest = ((effect[-1] - size * effect) / (1 - size)).nan_to_num(1.0, posinf=1.0, neginf=1.0)
    effect = effect.maximum((1 - size) * effect + size * of_rest).maximum(effect[-1])
    return effect.nan_to_num(1.0).clamp_min(1)[:-1, :-1]
