"""Release checks: limits that a result must meet. One that cannot be checked counts as missed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lightning_selective.decisions.certify import Certificate
from lightning_selective.functional import SelectiveCurves
from lightning_selective.text import percent

_MOST_OVERSHOOT = 0.05


class Check(NamedTuple):
    limit: str
    found: str
    passed: bool

    def __str__(self) -> str:
        return f"{self.found.rstrip('.')}, against {self.limit}."


def check_accuracy(curves: SelectiveCurves, names: Sequence[str], at: int, floor: float) -> Check:
    """That every group, apart from those under ``min_rows``, reaches ``floor`` at the point ``at``."""
    limit = f"at least {100 * floor:g}% accuracy in every group"
    accuracy = (curves.group_kept_correct[:, at].double() / curves.group_kept[:, at]).nan_to_num(-1)
    exempt = curves.group_is_small | (curves.group_count == 0)
    if exempt.all():
        return Check(limit, "No group has enough rows, so the limit could not be checked", False)
    lowest = int(accuracy.masked_fill(exempt, 2).argmin())
    found = "no row kept" if accuracy[lowest] < 0 else f"accuracy {percent(float(accuracy[lowest]))}"
    return Check(limit, f"{names[lowest]} has {found} {_where(curves, at)}", bool(accuracy[lowest] >= floor))


def check_gap(curves: SelectiveCurves, names: Sequence[str], at: int, most: float) -> Check:
    """That the worst group is at most ``most`` below its group-agnostic reference at the point ``at``."""
    limit = f"a gap of at most {100 * most:g} points for the worst group"
    reached, requested = float(curves.coverage[at]), float(curves.requested_coverage[at])
    if requested < 1 and (reached == 1 or reached > requested + _MOST_OVERSHOOT + 1 / int(curves.outcome_count.sum())):
        ties = f"The confidences are tied, so {percent(reached)} of the rows stay where {percent(requested)} should"
        return Check(limit, f"{ties}, and the limit could not be checked", False)
    worst = int(curves.worst_group)
    gap = -float(curves.agnostic_gap[worst, at])
    side = f"{100 * abs(gap):.1f} points {'below' if gap > 0 else 'above'}"
    found = "has no row kept" if math.isnan(gap) else f"is {side} its group-agnostic reference"
    return Check(limit, f"{names[worst]} {found} {_where(curves, at)}", gap <= most + 1e-6)


def check_certificate(certificate: Certificate) -> Check:
    limit = f"a certified {100 * certificate.accuracy:g}% accuracy in every group"
    if not certificate.certified:
        return Check(limit, "No threshold is certified", False)
    found = f"A threshold that keeps {percent(certificate.coverage)} of the rows is certified"
    if certificate.sacrificed_class is not None:
        found += f", but it sacrifices class {certificate.sacrificed_class}"
    return Check(limit, found, True)


def _where(curves: SelectiveCurves, at: int) -> str:
    return f"at {percent(float(curves.coverage[at]))} coverage"
