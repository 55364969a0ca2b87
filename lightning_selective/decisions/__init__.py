"""From curves to decisions: the verdict, certified thresholds, derived classifiers and the balanced head."""

from lightning_selective.decisions.certify import Certificate, certify_threshold
from lightning_selective.decisions.derived import DerivedClassifier
from lightning_selective.decisions.head import BalancedHead
from lightning_selective.decisions.model import SelectiveModel
from lightning_selective.decisions.verdicts import verdict

__all__ = ["BalancedHead", "Certificate", "DerivedClassifier", "SelectiveModel", "certify_threshold", "verdict"]
