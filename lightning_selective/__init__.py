"""See what abstention does to each group while you train, repair it in seconds, and ship it with a certificate."""

# TensorBoard imports this package at every start, so nothing heavy is imported until it is asked for.
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_selective.migrations import serve_old_paths

if TYPE_CHECKING:
    from lightning_selective import functional
    from lightning_selective.certify.certificate import Certificate, certify_threshold
    from lightning_selective.certify.triage import Triage
    from lightning_selective.display.tables import fairness_report
    from lightning_selective.errors import SelectiveWarning
    from lightning_selective.find.found import FoundGroups
    from lightning_selective.functional import GroupRates, SelectiveCurves
    from lightning_selective.groups import Groups
    from lightning_selective.judge.verdicts import Verdict, verdict
    from lightning_selective.metrics import (
        GroupFairness,
        GroupSelectiveAccuracy,
        ReferenceGap,
        RiskCoverageArea,
        SelectiveCurve,
        SelectiveEqualizedOdds,
        WorstGroupAccuracy,
    )
    from lightning_selective.monitor.callback import SelectiveCallback
    from lightning_selective.monitor.evaluate import evaluate
    from lightning_selective.monitor.monitor import SelectiveMonitor
    from lightning_selective.repair.derived import DerivedClassifier
    from lightning_selective.repair.dro import GroupDRO
    from lightning_selective.repair.head import BalancedHead
    from lightning_selective.repair.sampler import GroupBalancedSampler
    from lightning_selective.report import Report
    from lightning_selective.ship.model import SelectiveModel

__version__ = "0.4.0"

__all__ = [
    "BalancedHead",
    "Certificate",
    "DerivedClassifier",
    "FoundGroups",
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
    "SelectiveWarning",
    "Triage",
    "Verdict",
    "WorstGroupAccuracy",
    "certify_threshold",
    "evaluate",
    "fairness_report",
    "functional",
    "verdict",
]

# A public name is looked for in this order. The light modules come first, and only the last imports Lightning.
_MODULES = (
    "errors",
    "functional",
    "groups",
    "metrics",
    "repair.dro",
    "repair.sampler",
    "judge.verdicts",
    "certify.certificate",
    "certify.triage",
    "repair.head",
    "ship.model",
    "repair.derived",
    "find.found",
    "display.tables",
    "report",
    "monitor.monitor",
    "monitor.evaluate",
    "monitor.callback",
)

serve_old_paths()


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module(f"{__name__}.functional")
    if name in __all__:
        for path in _MODULES:
            module = import_module(f"{__name__}.{path}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
