"""A repair's gain and cost, beside the model as trained."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from lightning_selective.display.summary import Comparison
from lightning_selective.text import align, percent, printable

if TYPE_CHECKING:
    from lightning_selective.report import Report

_MOST_CLASSES = 6
_USES = {"second_opinion": "second opinion", "refit": "refit"}


def compare(result: Report, uses: Sequence[str] = tuple(_USES)) -> Comparison | None:
    """Of one label, with the losses of these ``uses``. None without a repair."""
    if result.second_opinion is None or result.refit is None or result.second_opinion.problem or result.problem:
        return None
    models = {"as trained": result, "second opinion": result.second_opinion, "refit": result.refit}
    at, coverage = result.task.coverages.index(result.repair.coverage), percent(result.repair.coverage, 0)
    answered = {name: each.class_rates(at)[0] for name, each in models.items()}
    whole = {name: each.class_rates(0)[0] for name, each in models.items()}
    names = ["class 0 (specificity)", "class 1 (sensitivity)"] if result.has_positives else None
    names = names or [f"class {label}" for label in range(result.rule.classes)]

    losses, largest = {}, torch.zeros(len(names), dtype=torch.float64)
    for use, name in _USES.items():
        rates, where = (whole, "without abstention") if use == "refit" else (answered, f"at {coverage} coverage")
        before, after = rates["as trained"], rates[name].nan_to_num(0.0)  # a class with no answers has lost them all
        loss = (before - after).nan_to_num(0.0)
        largest = largest.maximum(loss)
        losses[use] = [
            f"The {name} costs {names[label]}: {percent(float(before[label]))} falls to "
            f"{percent(float(after[label]))} {where}."
            for label in loss.argsort(descending=True)[:3].tolist()
            if loss[label] > result.task.min_gap
        ]

    def row(title: str, values: list[torch.Tensor]) -> list[str]:
        return [title, *(percent(float(value)) for value in values)]

    table = [["", *models]]
    shown = sorted(largest.argsort(descending=True, stable=True)[:_MOST_CLASSES].tolist())
    for point, rates, where in ((at, answered, coverage), (0, whole, "100%")):
        table.append(
            row(f"lowest group at {where}", [each.curves.min_group_accuracy[point] for each in models.values()])
        )
        table.append(row(f"average at {where}", [each.curves.accuracy[point] for each in models.values()]))
        table += [row(f"{names[label]} at {where}", [each[label] for each in rates.values()]) for label in shown]

    notes = [_fewer_answers(name, result, models[name], at) for name in _USES.values()]
    if len(names) > _MOST_CLASSES:
        notes.append(f"Listed are the {_MOST_CLASSES} of {len(names):,} classes that lose most.")
    if not result.repair.helps:
        notes.append("The head could not beat the softmax response and abstaining at random, so it changes nothing.")
    notes += result.repair.notes
    rows = "out of fold" if result.second_opinion.refusal and result.is_validation else "on the test rows"
    return Comparison(
        title=f"Repair at {coverage} coverage, {rows}",
        losses=[sentence for use in uses for sentence in losses[use]],
        table=table,
        notes=list(filter(None, notes)),
    )


def _fewer_answers(name: str, before: Report, after: Report, at: int) -> str:
    shares = [each.curves.group_coverage[:, at].double() for each in (before, after)]
    loss = (shares[0] - shares[1]).nan_to_num(0.0).masked_fill(before.curves.group_is_small, 0)
    groups = [group for group in loss.argsort(descending=True)[:3].tolist() if loss[group] > before.task.min_gap]
    changes = [
        f"{before.group_names[group]} ({percent(float(shares[0][group]), 0)} to {percent(float(shares[1][group]), 0)})"
        for group in groups
    ]
    return f"With the {name}, these get fewer answers: {', '.join(changes)}." if changes else ""


def as_text(found: Comparison) -> str:
    return "\n".join([f"{found['title']}:", *found["losses"], align(found["table"]), *map(printable, found["notes"])])


def repair_table(result: Report) -> str:
    blocks = []
    for label, each in (result.labels or {"": result}).items():
        if (found := compare(each)) is not None:
            blocks.append(f"{printable(label)}: {as_text(found)}" if label else as_text(found))
    return "\n\n".join(blocks)
