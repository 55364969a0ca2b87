"""Per-group tables, for terminals and for Markdown."""

import string
from collections.abc import Sequence

from lightning_selective.display.labels import Sensitivity, cost_at, sensitivity_of
from lightning_selective.display.summary import GroupSummary, Summary, by_label, full_accuracy, nearest_point
from lightning_selective.text import align, percent, printable

Table = list[list[str]]
_SENSITIVITY_HEADER = ("sensitivity at 100%", "sensitivity", "change", "95% interval", "positives kept")
_ENTITIES = {ord(mark): f"&#{ord(mark)};" for mark in string.punctuation}
NOT_FIRM = "Not firm yet: over many validations, chance alone can give a finding like this."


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


def _name(summary: Summary, index: int) -> str:
    group = summary["groups"][index]
    return group["name"] + (
        " (few rows)" if group["small"] else " (worst)" if index == summary["worst"] and group["count"] else ""
    )


def group_table(summary: Summary, at: int) -> Table:
    rows = [
        [
            "group",
            "rows",
            "at 100%",
            "kept",
            "accuracy",
            "95% interval",
            "vs agnostic",
            "vs Robin Hood",
            "right kept",
            "wrong kept",
        ]
    ]
    for index, group in enumerate(summary["groups"]):
        accuracy = group["accuracy"][at]
        rows.append(
            [
                _name(summary, index),
                f"{group['count']:,}",
                percent(full_accuracy(group)),
                f"{group['kept'][at]:,}",
                percent(accuracy),
                "–" if accuracy is None else f"{percent(group['low'][at])[:-1]}–{percent(group['high'][at])}",
                points(accuracy, group["agnostic"][at]),
                points(accuracy, group["robin_hood"][at]),
                percent(group["tpr"][at]),
                percent(group["fpr"][at]),
            ]
        )
    return rows


def class_table(summary: Summary, at: int) -> Table:
    """Sensitivity and specificity, before abstention and with it. Empty with more than two classes."""
    if not summary["rates"]:
        return []
    rows = [["group", *_SENSITIVITY_HEADER, "specificity at 100%", "specificity"]]
    named: list[tuple[str, Summary | GroupSummary]] = [(group["name"], group) for group in summary["groups"]]
    for name, each in [("all rows", summary), *named]:
        specificity = each["rates"]["specificity"]
        rows.append([name, *_cells(sensitivity_of(each, at)), percent(specificity[0]), percent(specificity[at])])
    return rows


def _cells(found: Sensitivity) -> list[str]:
    interval = "–" if found["low"] is None else f"{percent(found['low'])[:-1]}–{percent(found['high'])}"
    kept = "–" if found["kept"] is None else f"{found['kept']:,} of {found['positives']:,}"
    return [percent(found["before"]), percent(found["after"]), points(found["after"], found["before"]), interval, kept]


def label_table(summary: Summary, coverage: float) -> Table:
    """A row for each of several labels, from the one that loses most sensitivity."""
    rows = [["label", *_SENSITIVITY_HEADER, "group that loses most", "its sensitivity"]]
    costs = {label: cost_at(each, nearest_point(each, coverage)) for label, each in by_label(summary).items()}
    for label, cost in sorted(costs.items(), key=lambda pair: -(pair[1]["overall"]["loss"] or 0)):
        own = cost["of_group"]
        change = "–" if own is None else f"{percent(own['before'])} to {percent(own['after'])}"
        rows.append([label, *_cells(cost["overall"]), cost["group"] or "–", change])
    return rows if costs else []


def text_table(summary: Summary, coverage: float) -> str:
    at = nearest_point(summary, coverage)
    labels, classes = label_table(summary, coverage), class_table(summary, at)
    blocks = [f"Each label at {percent(coverage, 0)} coverage:\n{align(labels)}"] if labels else []
    blocks.append(f"{printable(_caption(summary, at))}\n{align(group_table(summary, at))}")
    return "\n\n".join([*blocks, align(classes)] if classes else blocks)


def _markdown(table: Table) -> str:
    header, *rows = ([escape_markdown(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, [":--", *["--:"] * (len(header) - 1)], *rows))


def markdown_tables(summary: Summary, coverages: Sequence[float]) -> str:
    blocks = []
    for coverage in coverages:
        at = nearest_point(summary, coverage)
        # TensorBoard breaks the words of a table that is too wide, so two pairs of columns share one each.
        narrow = [
            [name, start, f"{kept} of {size}", f"{accuracy} ({interval})", *rest]
            for name, size, start, kept, accuracy, interval, *rest in group_table(summary, at)
        ]
        blocks.append(escape_markdown(_caption(summary, at)))
        blocks += map(_markdown, filter(None, (narrow, class_table(summary, at), label_table(summary, coverage))))
    return "\n\n".join(blocks)


def markdown_verdict(summary: Summary) -> str:
    early = [NOT_FIRM] if summary["serious"] and summary["firm"] is False else []
    blocks = [escape_markdown(line) for line in [*early, *summary["verdict"], *summary["notes"]]]
    if repair := summary["repair"]:
        losses, notes = ([escape_markdown(line) for line in lines] for lines in (repair["losses"], repair["notes"]))
        blocks = [*losses, *blocks, escape_markdown(repair["title"]), _markdown(repair["table"]), *notes]
    return "\n\n".join(blocks)
