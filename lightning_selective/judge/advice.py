"""The next step after a finding, in the terms of where the verdict is read."""

from collections.abc import Collection
from typing import Literal, NamedTuple

Setting = Literal["callback", "audit", "python"]


class Advice(NamedTuple):
    """One clause for each kind of finding."""

    groups: str
    classes: str
    model: str


def advise(
    setting: Setting = "python", in_use: Collection[str] = (), decision_threshold: float = 0.5, is_head: bool = False
) -> Advice:
    """``in_use`` has any of "repair", "failed repair" and "dro". ``is_head`` says that the results are a repair's."""
    is_audit = setting == "audit"
    triage = "--missed and --false-alarms" if is_audit else "report.triage(missed=..., false_alarms=...)"
    threshold = "--decision-threshold" if is_audit else "decision_threshold"
    limit_errors = f"limit both kinds of error with {triage}"
    if is_head:
        certify = "certify a threshold with .certify(accuracy=..., class_accuracy=...) before you ship it"
        return Advice(f"this is the repaired model, so {certify}", certify, "do not ship it")

    classes, model = limit_errors, "do not ship it"
    if decision_threshold == 0.5:
        classes = f"set {threshold} near the share of positives, so that abstention starts around it, or {classes}"
        model += f". If one class is rare, set {threshold} near its share"
    if is_audit:
        groups = "find a threshold that is safe for every group with --certify, or repair the model in Python"
        return Advice(groups, classes, f"{model}. Check too that the columns are what the flags say")
    if setting == "python":
        groups = "fit a BalancedHead to change what is abstained on without retraining, or train with GroupDRO"
    elif "failed repair" in in_use:
        groups = "the repair found no gain, so gather more rows of these groups"
        groups += "" if "dro" in in_use else ", or pass dro=True to train with group DRO"
    elif "repair" in in_use:
        groups = "use the repair: certify report.second_opinion after trainer.test"
    else:
        groups = "pass repair=True to change what is abstained on without retraining"
        groups += "" if "dro" in in_use else ", or dro=True to train with group DRO"
    return Advice(groups, classes, model)
