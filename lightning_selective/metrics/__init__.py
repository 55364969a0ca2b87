"""torchmetrics classes over `lightning_selective.functional`."""

from lightning_selective.metrics.fairness import GroupFairness
from lightning_selective.metrics.selective import (
    GroupSelectiveAccuracy,
    ReferenceGap,
    RiskCoverageArea,
    SelectiveCurve,
    SelectiveEqualizedOdds,
    WorstGroupAccuracy,
)

__all__ = [
    "GroupFairness",
    "GroupSelectiveAccuracy",
    "ReferenceGap",
    "RiskCoverageArea",
    "SelectiveCurve",
    "SelectiveEqualizedOdds",
    "WorstGroupAccuracy",
]
