"""How much less the rows say when they come in clusters, such as a patient's images (Kish, 1965).

A design effect is a statistic's variance with clusters as the independent unit, divided by its variance if the rows
were independent. All that it needs are sums, over the clusters, of products of each cluster's counts.
"""

from typing import NamedTuple

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from lightning_selective.functional.ranking import ExactRows
from lightning_selective.functional.rows import NO_CLUSTER, Rows, first_slot, in_group


class Moments(NamedTuple):
    """Each is ``[G + 1, T + 1]``, and ends with all groups together and with full coverage.

    ``w`` and ``c`` are a cluster's kept wrong and correct rows, and ``W`` and ``C`` the same at full coverage.
    """

    clusters: Tensor
    """How many keep a row."""
    ww: Tensor
    wc: Tensor
    cc: Tensor
    wW: Tensor
    wC: Tensor
    cW: Tensor
    cC: Tensor

    @property
    def squared_sizes(self) -> Tensor:
        return self.ww + 2 * self.wc + self.cc


def _add_rows(table: Tensor, group: Tensor, cluster: Tensor, stretch: Tensor, correct: Tensor) -> None:
    """Add what each row adds to each sum. Rows come by group, then by cluster, then by falling confidence."""
    first = torch.ones_like(group, dtype=torch.bool)
    first[1:] = (group[1:] != group[:-1]) | (cluster[1:] != cluster[:-1])
    starts, run = first.nonzero()[:, 0], first.cumsum(0) - 1
    ends = torch.cat([starts[1:], starts.new_full((1,), len(group))])[: len(starts)]
    running = torch.cat([correct.new_zeros(1), correct.cumsum(0)])

    wrong = 1 - correct
    correct_before = running[:-1] - running[starts][run]
    wrong_before = torch.arange(len(group), device=group.device) - starts[run] - correct_before
    all_correct = (running[ends] - running[starts])[run]
    all_wrong = (ends - starts)[run] - all_correct
    added = Moments(
        clusters=first.long(),
        ww=wrong * (2 * wrong_before + 1),
        wc=wrong * correct_before + correct * wrong_before,
        cc=correct * (2 * correct_before + 1),
        wW=wrong * all_wrong,
        wC=wrong * all_correct,
        cW=correct * all_wrong,
        cC=correct * all_correct,
    )
    place = group * table.shape[2] + stretch
    for sums, values in zip(table, added, strict=True):
        sums.view(-1).index_add_(0, place, values)


def all_moments(ranking: ExactRows, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """The stacked `Moments` of all the rows, and of the positives, which are empty without any."""
    has_positives = bool(ranking.total[-1, 1].any())
    if (sizes := _large_runs(ranking, len(thresholds))) is not None:
        moments, of_positives = _of_large_clusters(ranking, thresholds, sizes)
        return moments, of_positives if has_positives else moments.new_zeros(0)
    moments = _of_small_clusters(ranking, thresholds)
    return moments, _of_small_clusters(ranking.positives(), thresholds) if has_positives else moments.new_zeros(0)


def _large_runs(ranking: ExactRows, points: int) -> list[int] | None:
    """The clusters' sizes, if each has its rows together, as an image's pixels are, and a table for each pays."""
    clusters = ranking.rows.clusters
    assert clusters is not None
    starts = torch.cat([clusters.new_zeros(1), (clusters[1:] != clusters[:-1]).nonzero()[:, 0] + 1])
    if len(clusters) < len(starts) * max(2048, first_slot(ranking.num_groups) * points // 8):
        return None
    names = clusters[starts]
    if len(names.unique()) < len(names) or bool((names == NO_CLUSTER).any()):
        return None
    return starts.diff(append=starts.new_full((1,), len(clusters))).tolist()


def _of_large_clusters(ranking: ExactRows, thresholds: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """One cluster at a time, which takes no memory to speak of."""
    size = ranking.num_groups
    columns = [[None] * len(sizes) if each is None else each.split(sizes) for each in ranking.rows[:3]]
    sums = torch.zeros(2, len(Moments._fields), size + 1, len(thresholds) + 1, dtype=torch.int64)
    for piece in zip(*columns, strict=True):
        own = ExactRows(Rows(*piece), size)  # type: ignore[arg-type]
        kept = torch.cat([own.kept(thresholds), own.total[..., None]], 3).cpu()
        w, c = torch.stack([kept.sum(1), kept[:, 1]]).unbind(2)
        all_w, all_c = w[..., -1:], c[..., -1:]
        sums += torch.stack([w + c > 0, w * w, w * c, c * c, w * all_w, w * all_c, c * all_w, c * all_c], 1)
    return sums[0].to(thresholds.device), sums[1].to(thresholds.device)


def _of_small_clusters(ranking: ExactRows, thresholds: Tensor) -> Tensor:
    rows, size = ranking.rows, ranking.num_groups
    assert rows.clusters is not None
    work = torch.device("cpu") if rows.cell.device.type == "mps" else rows.cell.device  # which cannot add int64
    cuts, position = thresholds.sort()
    stretch = ranking.order.stretch(cuts).long()
    names, cluster = rows.clusters.unique(return_inverse=True)
    alone = torch.arange(len(cluster), device=cluster.device) + len(names)
    cluster = torch.where(rows.clusters == NO_CLUSTER, alone, cluster)

    valid = (rows.cell >> 2 <= size).nonzero()[:, 0]
    order = valid[(cluster * (len(cuts) + 1) - stretch)[valid].argsort()]
    cell = rows.cell[order].long().to(work)
    group, columns = cell >> 2, (cluster[order].to(work), stretch[order].to(work), cell & 1)
    table = cell.new_zeros(len(Moments._fields), size + 1, len(cuts) + 1)
    _add_rows(table, torch.full_like(group, size), *columns)
    if rows.members is None:
        by_group = group.argsort(stable=True)[: int((group < size).sum())]
        _add_rows(table, group[by_group], *(column[by_group] for column in columns))
    else:
        members = rows.members[order].to(work)
        for index in range(size):
            own = (in_group(members, index) | (group == index)).nonzero()[:, 0]
            _add_rows(table, torch.full_like(own, index), *(column[own] for column in columns))
    at_least = table.flip(2).cumsum(2).flip(2).to(thresholds.device)
    return torch.cat([at_least[..., 1 + position.argsort()], at_least[..., :1]], 2)


def _for_few_clusters(effect: Tensor, sums: Moments, rows: Tensor) -> Tensor:
    """Allow for a variance that is itself estimated from few clusters (Korn and Graubard, 1998)."""
    freedom = (sums.clusters - 1).clamp_min(1)
    student = torch.as_tensor(stdtrit(freedom.numpy(), 0.975) / ndtri(0.975))
    # At worst, all the rows of a cluster are copies of one.
    worst = (sums.squared_sizes / rows).nan_to_num(1.0)
    effect = (effect * student**2 * (freedom + 1) / freedom).nan_to_num(torch.inf)
    return torch.where(sums.clusters > 1, effect.minimum(worst), worst).clamp_min(1)


def accuracy_design_effect(sums: Moments, wrong: Tensor, correct: Tensor) -> Tensor:
    """``[G + 1, T]``: of each group's accuracy, then of all rows'. The counts are shaped like the moments."""
    rows = wrong + correct
    accuracy = correct / rows
    clustered = (1 - accuracy) ** 2 * sums.cc - 2 * accuracy * (1 - accuracy) * sums.wc + accuracy**2 * sums.ww
    effect = clustered / (rows * accuracy * (1 - accuracy))
    # A group that drew none of the few large, bad clusters looks too certain. All the rows together know better.
    likeness = ((effect[-1] - 1) / (sums.squared_sizes[-1] / rows[-1] - 1)).clamp(0, 1)
    expected = 1 + likeness * (sums.squared_sizes / rows - 1)
    return _for_few_clusters(effect.fmax(expected), sums, rows)[:, :-1]


def gap_design_effect(sums: Moments, wrong: Tensor, correct: Tensor) -> Tensor:
    """``[G, T, 2]``: of a group's kept wrong rows and of its kept correct rows, against the rest.

    Each is at least that of ``log(correct kept / wrong kept)``. That one alone would not do: where hardly any wrong row
    is kept it is near 1, while an exact test then rests on the correct rows.
    """
    all_wrong, all_correct = wrong[:, -1:], correct[:, -1:]
    # Under the hypothesis, every group keeps these shares of its wrong and of its correct rows.
    p, q = (wrong[-1] / all_wrong[-1]).nan_to_num(0.0), (correct[-1] / all_correct[-1]).nan_to_num(0.0)
    a, b = (1 / (p * all_wrong)).nan_to_num(0.0, posinf=0.0), (1 / (q * all_correct)).nan_to_num(0.0, posinf=0.0)
    # The sum over clusters of (a·(w − p·W) − b·(c − q·C))², multiplied out.
    of_wrong = sums.ww - 2 * p * sums.wW + p**2 * sums.ww[:, -1:]
    of_correct = sums.cc - 2 * q * sums.cC + q**2 * sums.cc[:, -1:]
    of_both = sums.wc - q * sums.wC - p * sums.cW + p * q * sums.wc[:, -1:]
    alone_wrong, alone_correct = wrong * (1 - 2 * p) + p**2 * all_wrong, correct * (1 - 2 * q) + q**2 * all_correct
    of_ratio = (a**2 * of_wrong + b**2 * of_correct - 2 * a * b * of_both) / (a**2 * alone_wrong + b**2 * alone_correct)
    effect = torch.stack([of_wrong / alone_wrong, of_correct / alone_correct], 2).fmax(of_ratio[..., None])
    effect = effect.nan_to_num(1.0, posinf=1.0)

    # A group that holds most of the rows is compared with few others, whose clusters then decide.
    sizes = all_wrong + all_correct
    share = (sizes / sizes[-1])[..., None]
    of_rest = ((effect[-1] - share * effect) / (1 - share)).nan_to_num(1.0, posinf=1.0, neginf=1.0)
    effect = effect.maximum((1 - share) * effect + share * of_rest).maximum(effect[-1])
    return effect.nan_to_num(1.0).clamp_min(1)[:-1, :-1]
