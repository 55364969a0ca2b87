"""A summary as sentences and tables, for terminals and for Markdown. The columns are named as in the tab."""

import string
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from lightning_selective.display.summary import GroupSummary, Summary, full_accuracy, labels_by_loss, nearest_point
from lightning_selective.functional import GroupRates, options
from lightning_selective.functional.rates import fairness_gaps, groups_fix_the_label
from lightning_selective.functional.tensors import nan_max, spread
from lightning_selective.text import align, labelled, percent, printable

Row = dict[str, str]
"""The cells of a table's row, by their columns' names."""
Block = str | list[list[str]]
"""A paragraph, or a table whose first row is its header."""

_ENTITIES = {ord(mark): f"&#{ord(mark)};" for mark in string.punctuation}
_RATE_COLUMNS = {  # each column of `fairness_report`, and its field in `GroupRates`
    "base rate": "base_rate",
    "selected": "selection_rate",
    "accuracy": "accuracy",
    "TPR": "tpr",
    "FPR": "fpr",
    "PPV": "ppv",
    "NPV": "npv",
}


def tables_at(summary: Summary, coverage: float) -> list[Block]:
    """The tables of any labels, of the groups' accuracy, and with two classes of their sensitivity."""
    at, groups = nearest_point(summary, coverage), summary["groups"]
    blocks: list[Block] = []
    if summary["labels"] and summary["rates"]:
        blocks += [f"Each label at {percent(coverage, 0)} coverage:", label_table(summary, coverage)]
    blocks += [_caption(summary, at), _table([_group_row(group, at) for group in groups])]
    if summary["rates"]:
        all_rows = _class_row("Group", "all rows, weighted" if summary["weighted"] else "all rows", summary, at)
        blocks.append(_table([all_rows, *(_class_row("Group", group["name"], group, at) for group in groups)]))
    return blocks


def label_table(summary: Summary, coverage: float) -> list[list[str]]:
    """A row for each of several labels, from the one that loses most sensitivity."""
    return _table([_class_row("Label", each["label"], each, at) for each, at in labels_by_loss(summary, coverage)])


def _caption(summary: Summary, at: int) -> str:
    rule = summary["rules"][at] if summary["rules"] else f"a confidence of at least {summary['thresholds'][at]}"
    weighted = "weighted " if summary["weighted"] else ""
    caption = (
        f"At {percent(summary['coverage'][at])} {weighted}coverage, keeping the rows with {rule}, {weighted}average "
        f"accuracy is {percent(summary['accuracy'][at])}."
    )
    if len(summary["groups"]) < summary["num_groups"]:
        caption += f" These are the {len(summary['groups'])} worst served of {summary['num_groups']:,} groups."
    return labelled(summary["label"], caption)


def _group_row(group: GroupSummary, at: int) -> Row:
    return {
        "Group": f"{group['name']} (few rows)" if group["small"] else group["name"],
        "Rows": f"{group['count']:,}",
        "Accuracy if all are answered": percent(full_accuracy(group)),
        "Share answered": percent(group["coverage"][at]),
        "Accuracy of the answers": percent(group["accuracy"][at]),
        "95% interval": _interval(group["low"][at], group["high"][at]),
        "If treated alike": percent(group["agnostic"][at]),
    }


def _class_row(column: str, name: str, rows: Summary | GroupSummary, at: int) -> Row:
    """The sensitivity and specificity of all rows or of a group, without abstention and with it."""
    rates, positives = rows["rates"], rows["positives"]
    row = {
        column: name,
        "Found without abstention": percent(rates["sensitivity"][0]),
        "Found of those kept": percent(rates["sensitivity"][at]),
    }
    if positives and "sensitivity_low" in rates:  # a report that version 0.2 pickled has neither
        row["95% interval"] = _interval(rates["sensitivity_low"][at], rates["sensitivity_high"][at])
        row["Positives kept, unweighted"] = f"{positives[at]:,} of {positives[0]:,}"
    return row | {
        "Specificity without abstention": percent(rates["specificity"][0]),
        "Specificity of those kept": percent(rates["specificity"][at]),
    }


def _interval(low: float | None, high: float | None) -> str:
    return "–" if low is None else f"{percent(low)[:-1]}–{percent(high)}"


def _table(rows: list[Row]) -> list[list[str]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def text_table(summary: Summary, coverage: float) -> str:
    """`tables_at` for a terminal. The headers are wrapped, so that the tables fit."""

    def as_text(block: Block) -> str:
        if isinstance(block, str):
            return printable(block)
        header = zip_longest(*(textwrap.wrap(title, 12) for title in block[0]), fillvalue="")
        return align([*header, *block[1:]])

    return "\n\n".join(map(as_text, tables_at(summary, coverage)))


def markdown(blocks: Iterable[Block]) -> str:
    """Write paragraphs and tables as Markdown, in which users' names stay text."""

    def as_markdown(block: Block) -> str:
        if isinstance(block, str):
            return printable(block).translate(_ENTITIES)
        header, *rows = (f"| {' | '.join(map(as_markdown, row))} |" for row in block)
        return "\n".join([header, "| :-- |" + " --: |" * (len(block[0]) - 1), *rows])

    return "\n\n".join(map(as_markdown, blocks))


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
    rows = [["group", "rows", *_RATE_COLUMNS]]
    for index, name in enumerate(options.check_group_names(group_names, len(rates.count))):
        cells = [percent(getattr(rates, field)[index]) for field in _RATE_COLUMNS.values()]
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
