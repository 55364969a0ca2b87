"""Areas under the risk-coverage curve."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.curves import check_encoding, rank_rows, row_mass
from lightning_selective.functional.inputs import LEFT_OUT, num_classes
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Ranking
from lightning_selective.functional.rows import encode_rows, in_group
from lightning_selective.functional.scores import settle


class RiskCoverageAreas(NamedTuple):
    """Lower is better. The pooled areas are scalars; the group ones are ``[G]``, each on that group's own rows."""

    aurc: Tensor
    augrc: Tensor
    group_aurc: Tensor
    group_augrc: Tensor


def _areas(curve: Tensor, confidence: Tensor, mass: Tensor, wrong: Tensor, curves: int) -> tuple[Tensor, Tensor]:
    """Both areas of several curves at once, from entries ordered by curve and then by falling confidence."""
    last = torch.ones_like(curve, dtype=torch.bool)
    last[:-1] = (curve[1:] != curve[:-1]) | (confidence[1:] != confidence[:-1])
    curve = curve[last]
    running = torch.stack([mass.cumsum(0), wrong.cumsum(0)])[:, last]
    previous = torch.cat([running.new_zeros(2, 1), running], 1)[:, :-1]
    origin = previous[:, torch.searchsorted(curve, curve)]
    (kept, errors), (kept_before, errors_before) = running - origin, previous - origin
    risk = errors / kept
    risk_before = torch.where(kept_before > 0, errors_before / kept_before, risk)
    width = kept - kept_before
    strips = torch.stack([width, width * (risk + risk_before) / 2, width * (errors + errors_before) / 2])
    total, aurc, augrc = strips.new_zeros(3, curves).index_add_(1, curve, strips)
    return (aurc / total).float(), (augrc / total**2).float()


def areas_from_ranking(ranking: Ranking, weights: tuple[float, ...] | None) -> RiskCoverageAreas:
    # The long running sums need float64, which MPS lacks, and on CUDA they are not deterministic.
    rows, sizes = ranking.occupied()
    confidence, cell, sizes = (values.flip(0).cpu() for values in (rows.confidence, rows.cell.long(), sizes.long()))
    group, wrong, sizes = cell >> 2, 1 - (cell & 1), sizes.double()
    group_sizes = ranking.total[:-1].sum((1, 2)).cpu().double()
    num_groups = len(group_sizes)
    mass = sizes * row_mass(group_sizes, ranking.unassigned, weights)[group.clamp_max(num_groups - 1)]
    heavy = mass > 0
    aurc, augrc = _areas(torch.zeros_like(group[heavy]), confidence[heavy], mass[heavy], (mass * wrong)[heavy], 1)

    if rows.members is None:
        curve, order = group.sort(stable=True)
    else:
        members = rows.members.flip(0).cpu()
        membership = torch.stack([in_group(members, index) | (group == index) for index in range(num_groups)])
        curve, order = membership.nonzero().T.contiguous()
    per_group = _areas(curve, confidence[order], sizes[order], (sizes * wrong)[order], num_groups)
    return RiskCoverageAreas(*(area.to(ranking.total.device) for area in (aurc[0], augrc[0], *per_group)))


def risk_coverage_areas(
    preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    confidence: Tensor | None = None,
    group_weights: Numbers | None = None,
    input_type: InputType | None = None,
    ignore_index: int | None = LEFT_OUT,
    decision_threshold: float = 0.5,
) -> RiskCoverageAreas:
    """AURC and AUGRC, pooled and per group, by trapezoids with one point per distinct confidence.

    AURC integrates the error rate of the kept rows over coverage, repeating its first value at coverage 0. AUGRC
    integrates the share of all rows that are kept and wrong. The arguments are those of `selective_curves`.

    Examples:
        >>> logits, target = torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 0])
        >>> risk_coverage_areas(logits, target, torch.zeros(4, dtype=torch.long), 1)[:2]
        (tensor(0.2708), tensor(0.1875))
    """
    encoding = check_encoding(num_groups, input_type, ignore_index, decision_threshold)
    weights = options.check_group_weights(group_weights, num_groups)
    target = settle(preds, target, input_type, ignore_index, decision_threshold)[1]
    rows = encode_rows(encoding, preds, target, groups, confidence)
    ranking = rank_rows(rows, encoding, is_own=confidence is not None and num_classes(preds) == 2)
    return areas_from_ranking(ranking, weights)
