"""Tables as text, for terminals and for Markdown."""

import string
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from lightning_selective.display.summary import Summary, by_label, cost_at, full_accuracy, nearest_point, sensitivity_of
from lightning_selective.functional import GroupRates, options
from lightning_selective.functional.rates import fairness_gaps, groups_fix_the_label
from lightning_selective.functional.tensors import nan_max, spread
from lightning_selective.text import align, percent, printable

Table = list[list[str]]
# The columns have the names that they have in the tab.
_SENSITIVITY_HEADER = ("Found without abstention", "Found of those kept", "Change", "95% interval", "Positives kept")
_ENTITIES = {ord(mark): f"&#{ord(mark)};" for mark in string.punctuation}


def points(value: float | None, reference: float | None) -> str:
    return "–" if value is None or reference is None else f"{round(100 * (value - reference), 1) + 0.0:+.1f}"


def escape_markdown(text: str) -> str:
    return printable(text).translate(_ENTITIES)


def _caption(summary: Summary, at: int) -> str:
    rule = summary["rules"][at] if summary["rules"] else f"a confidence of at least {summary['thresholds'][at]}"
    weighted = "weighted " if summary["weighted"] else ""
    caption = (
        f"At {percent(summary['coverage'][at])} {weighted}coverage, keeping the rows with {rule}, {weighted}average "
        f"accuracy is {percent(summary['accuracy'][at])}."
    )
    if len(summary["groups"]) < summary["num_groups"]:
        caption += f" These are the {len(summary['groups'])} worst served of {summary['num_groups']:,} groups."
    return caption if summary["label"] is None else f"{summary['label']}: {caption}"


def _interval(low: float | None, high: float | None) -> str:
    return "–" if low is None else f"{percent(low)[:-1]}–{percent(high)}"


def group_table(summary: Summary, at: int) -> Table:
    rows = []
    for index, group in enumerate(summary["groups"]):
        name, accuracy = group["name"], group["accuracy"][at]
        if group["small"]:
            name += " (few rows)"
        elif index == summary["worst"] and group["count"]:
            name += " (worst)"
        rows.append(
            {
                "Group": name,
                "Rows": f"{group['count']:,}",
                "Accuracy if all are answered": percent(full_accuracy(group)),
                "Share answered": percent(group["coverage"][at]),
                "Accuracy of the answers": percent(accuracy),
                "95% interval": "–" if accuracy is None else _interval(group["low"][at], group["high"][at]),
                "If treated alike": percent(group["agnostic"][at]),
            }
        )
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def class_table(summary: Summary, at: int) -> Table:
    """Sensitivity and specificity, before abstention and with it. Empty with more than two classes."""
    if not summary["rates"]:
        return []
    rows = [["Group", *_SENSITIVITY_HEADER, "Specificity without abstention", "Specificity of those kept"]]
    all_rows: Any = {**summary, "name": "all rows, weighted" if summary["weighted"] else "all rows"}
    for each in [all_rows, *summary["groups"]]:
        specificity = each["rates"]["specificity"]
        rows.append(
            [
                each["name"],
                *_cells(sensitivity_of(each, at), each is all_rows and summary["weighted"]),
                percent(specificity[0]),
                percent(specificity[at]),
            ]
        )
    return rows


def _cells(found: dict[str, Any], is_weighted: bool) -> list[str]:
    interval = _interval(found["low"], found["high"])
    kept = "–" if found["kept"] is None else f"{found['kept']:,} of {found['positives']:,}"
    if is_weighted:
        kept += ", unweighted"
    return [percent(found["before"]), percent(found["after"]), points(found["after"], found["before"]), interval, kept]


def label_table(summary: Summary, coverage: float) -> Table:
    """A row for each of several labels, from the one that loses most sensitivity."""
    rows = [["Label", *_SENSITIVITY_HEADER, "Group that loses most", "Found in that group"]]
    costs = {label: cost_at(each, nearest_point(each, coverage)) for label, each in by_label(summary).items()}
    for label, cost in sorted(costs.items(), key=lambda pair: -(pair[1]["overall"]["loss"] or 0)):
        own = cost["of_group"]
        change = "–" if own is None else f"{percent(own['before'])} to {percent(own['after'])}"
        rows.append([label, *_cells(cost["overall"], summary["weighted"]), cost["group"] or "–", change])
    return rows if costs else []


def _aligned(table: Table) -> str:
    """Wrap the header, so that the table fits a terminal."""
    header = zip_longest(*(textwrap.wrap(title, 12) for title in table[0]), fillvalue="")
    return align([*map(list, header), *table[1:]])


def text_table(summary: Summary, coverage: float) -> str:
    at = nearest_point(summary, coverage)
    labels, classes = label_table(summary, coverage), class_table(summary, at)
    blocks = [f"Each label at {percent(coverage, 0)} coverage:\n{_aligned(labels)}"] if labels else []
    blocks.append(f"{printable(_caption(summary, at))}\n{_aligned(group_table(summary, at))}")
    return "\n\n".join([*blocks, _aligned(classes)] if classes else blocks)


def _markdown(table: Table) -> str:
    header, *rows = ([escape_markdown(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, [":--", *["--:"] * (len(header) - 1)], *rows))


def markdown_tables(summary: Summary, coverages: Sequence[float]) -> str:
    blocks = []
    for coverage in coverages:
        at = nearest_point(summary, coverage)
        tables = group_table(summary, at), class_table(summary, at), label_table(summary, coverage)
        blocks.append(escape_markdown(_caption(summary, at)))
        blocks += map(_markdown, filter(None, tables))
    return "\n\n".join(blocks)


def markdown_verdict(summary: Summary) -> str:
    lines = [f"Status: {summary['status']}.", *summary["verdict"], *summary["notes"]]
    repair = summary["repair"]
    if repair is None:
        return _paragraphs(lines)
    before = _paragraphs([*repair["losses"], *lines, repair["title"]])
    return f"{before}\n\n{_markdown(repair['table'])}\n\n{_paragraphs(repair['notes'])}".rstrip()


def _paragraphs(lines: list[str]) -> str:
    return "\n\n".join(map(escape_markdown, lines))


def fairness_report(rates: GroupRates, group_names: Sequence[str] | None = None) -> str:
    """Describe the rates and gaps of a binary decision, and say when two of the criteria cannot both hold.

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
    unequal = float(spread(rates.base_rate))
    if groups_fix_the_label(rates):
        parts.append("Each group holds one label, so demographic and predictive value parity do not apply.")
    elif unequal > 0 and nan_max(1 - rates.accuracy) > 0:
        parts.append(
            f"Base rates differ by {100 * unequal:.3g} points and the classifier is imperfect, so equalized odds and "
            "predictive value parity cannot both hold exactly on these rows."
        )
    parts.append("These criteria are observational: they do not by themselves show that a system is fair.")
    return "\n\n".join(parts)
