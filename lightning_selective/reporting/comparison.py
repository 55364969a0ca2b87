"""The table that sets a repaired model beside the model as trained."""

from lightning_selective.decisions import BalancedHead
from lightning_selective.functional.tensors import nan_min
from lightning_selective.result import Result
from lightning_selective.text import align, percent


def repair_table(report: Result, head: BalancedHead) -> str:
    at = report.task.coverages.index(head.coverage)
    rows = [["", "worst group", "average", "least group coverage", "worst at 100%", "average at 100%"]]
    for name, each in (("as trained", report), ("second opinion", report.second_opinion), ("refit", report.refit)):
        if each is not None:
            curves = each.curves
            least = nan_min(curves.group_coverage[~curves.group_is_small, at])
            values = (
                curves.min_group_accuracy[at],
                curves.accuracy[at],
                least,
                curves.min_group_accuracy[0],
                curves.accuracy[0],
            )
            rows.append([name, *(percent(float(value)) for value in values)])
    assert report.second_opinion is not None
    where = "out of fold" if "out-of-fold" in report.second_opinion.reading else "on the test rows"
    lines = [f"Repair at {percent(head.coverage, 0)} coverage, {where}:", align(rows)]
    if not head.helps:
        lines.append("The head could not beat the model's own softmax response, so it changes nothing.")
    lines += [f"In doubt: {doubt}." for doubt in report.second_opinion.doubts if doubt not in report.doubts]
    return "\n".join(lines)
