"""See what abstention does to each group while you train, repair it in seconds, and ship it with a certificate."""

# TensorBoard imports this package at every start, so nothing heavy is imported until it is asked for.
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_selective.migrations import serve_old_paths
from lightning_selective.version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_selective import functional
    from lightning_selective.callback import SelectiveCallback
    from lightning_selective.decisions import (
        BalancedHead,
        Certificate,
        DerivedClassifier,
        SelectiveModel,
        certify_threshold,
        verdict,
    )
    from lightning_selective.evaluation import evaluate
    from lightning_selective.functional import GroupRates, SelectiveCurves
    from lightning_selective.groups import Groups
    from lightning_selective.metrics import (
        GroupFairness,
        GroupSelectiveAccuracy,
        ReferenceGap,
        RiskCoverageArea,
        SelectiveCurve,
        SelectiveEqualizedOdds,
        SelectiveMonitor,
        WorstGroupAccuracy,
    )
    from lightning_selective.report import Report
    from lightning_selective.reporting.verdicts import fairness_report
    from lightning_selective.training import GroupBalancedSampler, GroupDRO

__all__ = [
    "BalancedHead",
    "Certificate",
    "DerivedClassifier",
    "GroupBalancedSampler",
    "GroupDRO",
    "GroupFairness",
    "GroupRates",
    "GroupSelectiveAccuracy",
    "Groups",
    "ReferenceGap",
    "Report",
    "RiskCoverageArea",
    "SelectiveCallback",
    "SelectiveCurve",
    "SelectiveCurves",
    "SelectiveEqualizedOdds",
    "SelectiveModel",
    "SelectiveMonitor",
    "WorstGroupAccuracy",
    "certify_threshold",
    "evaluate",
    "fairness_report",
    "functional",
    "verdict",
]

_MODULES = {
    "callback": ["SelectiveCallback"],
    "decisions": ["BalancedHead", "Certificate", "DerivedClassifier", "SelectiveModel", "certify_threshold", "verdict"],
    "evaluation": ["evaluate"],
    "functional": ["GroupRates", "SelectiveCurves"],
    "groups": ["Groups"],
    "metrics": [
        "GroupFairness",
        "GroupSelectiveAccuracy",
        "ReferenceGap",
        "RiskCoverageArea",
        "SelectiveCurve",
        "SelectiveEqualizedOdds",
        "SelectiveMonitor",
        "WorstGroupAccuracy",
    ],
    "report": ["Report"],
    "reporting.verdicts": ["fairness_report"],
    "training": ["GroupBalancedSampler", "GroupDRO"],
}

serve_old_paths()


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module(f"{__name__}.functional")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
