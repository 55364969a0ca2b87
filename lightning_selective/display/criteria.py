"""The classic criteria for a reader: each gap, what it is about, and the two groups that it lies between."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from lightning_selective.text import percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

# Each criterion's meaning, and the rates that it may be about.
_CRITERIA = {
    "demographic_parity_difference": ("how often a class is predicted", ["selection_rate"]),
    "demographic_parity_ratio": ("the lowest of those rates over the highest; 1 is parity", []),
    "accuracy_difference": ("accuracy", ["accuracy"]),
    "equal_opportunity_difference": ("the share of positives found", ["tpr"]),
    "false_positive_difference": ("the share of negatives wrongly flagged", ["fpr"]),
    "equalized_odds_difference": ("the larger of the two above", ["tpr", "fpr"]),
    "ppv_difference": ("how often a positive prediction is right", ["ppv"]),
    "npv_difference": ("how often a negative prediction is right", ["npv"]),
}


def criteria_rows(result: Report) -> list[list[str]]:
    """Under a header. Criteria that do not apply are left out."""
    rows = []
    for name, (meaning, rates) in _CRITERIA.items():
        if not math.isnan(value := float(result.criteria[name])):
            rows.append([name.replace("_", " "), meaning, f"{value:.3f}", *_extremes(result, rates)])
    return [["criterion", "what it compares", "value", "lowest", "highest"], *rows] if rows else []


def _extremes(result: Report, rates: list[str]) -> list[str]:
    if result.rates is None or not rates:
        return ["", ""]
    size = len(result.rates.count)
    table = torch.cat([getattr(result.rates, rate).reshape(size, -1) for rate in rates], 1)
    low, high = table.nan_to_num(math.inf).min(0), table.nan_to_num(-math.inf).max(0)
    widest, classes = int((high.values - low.values).argmax()), table.shape[1] // len(rates)
    about = f" for class {widest % classes}" if classes > 1 else ""
    ends = [(_attribute(result, int(end.indices[widest]), size), float(end.values[widest])) for end in (low, high)]
    return [f"{name} ({percent(rate)}{about})" for name, rate in ends]


def _attribute(result: Report, index: int, size: int) -> str:
    """Groups that are crossed with the class are compared by what they share, such as "F" of "ill/F" and "well/F"."""
    names = result.group_names[index::size]
    endings = {name.partition("/")[2] for name in names}
    return endings.pop() if len(names) > 1 and len(endings) == 1 and "" not in endings else " with ".join(names)
