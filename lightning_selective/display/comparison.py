"""A model beside another: a repair beside the model as trained, or any model beside a baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from lightning_selective.display.summary import Comparison
from lightning_selective.judge import comparison
from lightning_selective.judge.verdicts import ALPHA
from lightning_selective.text import align, percent, printable

if TYPE_CHECKING:
    from lightning_selective.report import Report

_MOST_CLASSES = 6
_USES = {"second_opinion": "second opinion", "refit": "refit"}


def compare(result: Report, uses: Sequence[str] = tuple(_USES), point: float | None = None) -> Comparison | None:
    """Of one label, with the gains and losses of these ``uses``. None without a repair.

    ``result`` may be the report of one use, which is then the only one shown. ``point`` replaces the repair's coverage.
    """
    if result.as_trained is not None:
        uses = ["second_opinion" if result.rule.confidence == "second_opinion" else "refit"]
        models = {"as trained": result.as_trained, _USES[uses[0]]: result}
        result = result.as_trained
    elif result.second_opinion is not None and result.refit is not None:
        models = {"as trained": result, "second opinion": result.second_opinion, "refit": result.refit}
    else:
        return None
    if any(each.problem for each in models.values()):
        return None
    if point is not None:
        models = {name: with_point(each, point) for name, each in models.items()}
        result = models["as trained"]
    point = point or result.repair.coverage
    at, coverage = result.task.coverages.index(point), percent(point, 0)
    answered = {name: each.class_rates(at)[0] for name, each in models.items()}
    whole = {name: each.class_rates(0)[0] for name, each in models.items()}
    names = ["class 0 (specificity)", "class 1 (sensitivity)"] if result.has_positives else None
    names = names or [f"class {label}" for label in range(result.rule.classes)]

    losses, gains = [], []
    for use in uses:
        name = _USES[use]
        try:
            by_group = models[name].compare(result, coverage=point)
        except ValueError:
            gains = [
                "No difference is claimed, as the head saw only a sample of these rows or the groups were found on "
                "them. Test on other rows."
            ]
            break
        gains += [by_group.headline(name), *by_group.gains(name)]
        if use == "refit":  # it changes the predictions, also for a user who never abstains
            losses += _by_class(models[name], result, names, 1.0).losses("refit, without abstention,")
        elif not result.classes_are_groups:
            losses += _by_class(models[name], result, names, point).losses(name)
        losses += by_group.losses(name)

    def row(title: str, values: list[torch.Tensor]) -> list[str]:
        return [title, *(percent(float(value)) for value in values)]

    table = [["", *models]]
    changes = torch.stack(
        [rates[name].nan_to_num(0.0) - rates["as trained"] for rates in (answered, whole) for name in models]
    )
    shown = sorted(changes.nan_to_num(0.0).amin(0).argsort(stable=True)[:_MOST_CLASSES].tolist())
    for place, rates, where in ((at, answered, coverage), (0, whole, "100%")):
        table.append(
            row(f"lowest group at {where}", [each.curves.min_group_accuracy[place] for each in models.values()])
        )
        table.append(row(f"average at {where}", [each.curves.accuracy[place] for each in models.values()]))
        table += [row(f"{names[label]} at {where}", [each[label] for each in rates.values()]) for label in shown]

    notes = gains + [_fewer_answers(name, result, models[name], at) for name in list(models)[1:]]
    if len(names) > _MOST_CLASSES:
        notes.append(f"Listed are the {_MOST_CLASSES} of {len(names):,} classes that lose most.")
    if not result.repair.helps:
        notes.append("The head could not beat the softmax response and abstaining at random, so it changes nothing.")
    notes += result.repair.notes
    rows = "out of fold" if models[_USES[uses[0]]].refusal and result.is_validation else "on the test rows"
    return Comparison(
        title=f"Repair at {coverage} coverage, {rows}",
        losses=losses,
        table=table,
        notes=list(filter(None, notes)),
    )


def with_point(report: Report, coverage: float) -> Report:
    """A copy whose curves have this coverage too."""
    others = (each for each in report.task.coverages if each == 1 or abs(each - coverage) > 2e-6)
    grid = tuple(sorted({coverage, *others}, reverse=True))
    return replace(report, task=report.task._replace(coverages=grid), curves=report.curves_at(grid))


def compare_labels(report: Report, baseline: Report, coverage: float, delta: float) -> dict[str, comparison.Comparison]:
    """A comparison for each label, or one under "". The labels share ``delta``."""
    labels = [*report.labels] or [""]
    return {
        label: report.compare(baseline, coverage=coverage, delta=delta / len(labels), label=label or None)
        for label in labels
    }


def _by_class(after: Report, before: Report, names: list[str], coverage: float) -> comparison.Comparison:
    """The same comparison with the classes as its groups, as a gain for every group can hide the loss of a class."""
    new, baseline = (
        rows._replace(group=rows.target, members=None, group_names=names)
        for rows in (after.samples(), before.samples())
    )
    thresholds = after.threshold_at(coverage), before.threshold_at(coverage)
    return comparison.compare(new, baseline, thresholds, coverage, ALPHA)


def _fewer_answers(name: str, before: Report, after: Report, at: int) -> str:
    shares = [each.curves.group_coverage[:, at].double() for each in (before, after)]
    loss = (shares[0] - shares[1]).nan_to_num(0.0).masked_fill(before.curves.group_is_small, 0)
    groups = [group for group in loss.argsort(descending=True)[:3].tolist() if loss[group] > before.task.min_gap]
    changes = [
        f"{before.group_names[group]} ({percent(float(shares[0][group]), 0)} to {percent(float(shares[1][group]), 0)})"
        for group in groups
    ]
    return f"With the {name}, these get fewer answers: {', '.join(changes)}." if changes else ""


def repair_headline(found: Comparison) -> str:
    """The first row of the table as a sentence, and the first loss."""
    (_, _, *uses), (_, before, *after) = found["table"][:2]
    changes = " and ".join(f"{accuracy} with the {use}" for use, accuracy in zip(uses, after, strict=True))
    gain = f"The lowest group's accuracy goes from {before} to {changes}."
    return " ".join([gain, *found["losses"][:1]])


def as_text(found: Comparison) -> str:
    return "\n".join(
        [f"{found['title']}:", *map(printable, found["losses"]), align(found["table"]), *map(printable, found["notes"])]
    )


def repair_table(result: Report) -> str:
    blocks = []
    for label, each in (result.labels or {"": result}).items():
        if (found := compare(each)) is not None:
            blocks.append(f"{printable(label)}: {as_text(found)}" if label else as_text(found))
    return "\n\n".join(blocks)
