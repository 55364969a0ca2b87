"""The classic criteria as text."""

from collections.abc import Sequence

from lightning_selective.functional import GroupRates, options
from lightning_selective.functional.rates import fairness_gaps, groups_fix_the_label
from lightning_selective.functional.tensors import nan_max, spread
from lightning_selective.text import align, percent


def fairness_report(rates: GroupRates, group_names: Sequence[str] | None = None) -> str:
    """The rates and gaps of a binary decision as text, saying when two of the criteria cannot both hold.

    Examples:
        >>> import torch
        >>> from lightning_selective.functional import group_rates
        >>> target, groups = torch.tensor([1, 1, 0, 1, 0, 0]), torch.tensor([0, 0, 0, 1, 1, 1])
        >>> "cannot both hold" in fairness_report(group_rates(torch.ones(6), target, groups, 2))
        True
    """
    if rates.tpr.ndim != 1:
        raise ValueError("`rates` must come from a binary task. For more classes, use GroupFairness.")
    names = options.check_group_names(group_names, len(rates.count))
    columns = ("base_rate", "selection_rate", "accuracy", "tpr", "fpr", "ppv", "npv")
    rows = [["group", "rows", "base rate", "selected", "accuracy", "TPR", "FPR", "PPV", "NPV"]]
    for index, name in enumerate(names):
        cells = [percent(float(getattr(rates, column)[index])) for column in columns]
        rows.append([name, f"{int(rates.count[index]):,}", *cells])
    gaps = [[key, "–" if value.isnan() else f"{float(value):.3f}"] for key, value in fairness_gaps(rates).items()]
    parts = [align(rows), align(gaps)]
    if groups_fix_the_label(rates):
        parts.append("Each group holds one label, so demographic and predictive value parity do not apply.")
    elif (unequal := float(spread(rates.base_rate))) > 0 and nan_max(1 - rates.accuracy) > 0:
        parts.append(
            f"Base rates differ by {100 * unequal:.3g} points and the classifier is imperfect, so equalized odds and "
            "predictive value parity cannot both hold."
        )
    parts.append("These criteria are observational: they do not by themselves show that a system is fair.")
    return "\n\n".join(parts)
