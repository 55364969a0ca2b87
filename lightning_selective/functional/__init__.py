"""The mathematics on tensors: no state, no Lightning, no drawing."""

from lightning_selective.functional.confidence import mc_dropout_confidence, softmax_response
from lightning_selective.functional.curves import (
    RiskCoverageAreas,
    SelectiveCurves,
    risk_coverage_areas,
    selective_curves,
)
from lightning_selective.functional.rates import GroupRates, group_rates
from lightning_selective.functional.theory import accuracy_from_margins, can_match_reference, is_left_log_concave

__all__ = [
    "GroupRates",
    "RiskCoverageAreas",
    "SelectiveCurves",
    "accuracy_from_margins",
    "can_match_reference",
    "group_rates",
    "is_left_log_concave",
    "mc_dropout_confidence",
    "risk_coverage_areas",
    "selective_curves",
    "softmax_response",
]
