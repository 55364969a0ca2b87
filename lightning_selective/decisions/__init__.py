"""From curves to decisions: certified thresholds and derived classifiers."""

from lightning_selective.decisions.certify import Certificate, certify_threshold
from lightning_selective.decisions.derived import DerivedClassifier
from lightning_selective.decisions.model import SelectiveModel

__all__ = ["Certificate", "DerivedClassifier", "SelectiveModel", "certify_threshold"]
