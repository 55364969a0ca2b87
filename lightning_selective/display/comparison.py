"""A model beside another: a repair beside the model as trained, or any model beside a baseline."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from lightning_selective.display.summary import Comparison
from lightning_selective.functional.curves import curves_from_ranking
from lightning_selective.functional.ranking import Ranking
from lightning_selective.functional.rows import Rows
from lightning_selective.judge import comparison
from lightning_selective.judge.verdicts import ALPHA
from lightning_selective.text import align, labelled, percent, printable

if TYPE_CHECKING:
    from lightning_selective.report import Report

_MOST_CLASSES = 6
MEANINGS = {"second opinion": "a new choice of what to answer", "refit": "a retrained last layer"}


def compare(report: Report, coverage: float | None = None) -> Comparison | None:
    """What the repair of one label gains and costs, by default at the repair's own coverage. None without a repair.

    ``report`` is of the model as trained, or of one use of the repair, which is then the only one shown.
    """
    trained = report.as_trained or report
    uses = [report] if report.as_trained else [report.second_opinion, report.refit]
    repaired = {
        "second opinion" if each.rule.confidence == "second_opinion" else "refit": each
        for each in uses
        if each and not each.problem
    }
    if trained.problem or not repaired:
        return None
    coverage = coverage or trained.repair.coverage
    classes = [f"class {label}" for label in range(trained.rule.classes)]
    if trained.has_positives:
        classes = ["class 0 (specificity)", "class 1 (sensitivity)"]

    losses, notes = [], []
    for name, each in repaired.items():
        notes.append(f"The {name} is {MEANINGS[name]}.")
        try:
            by_group = each.compare(trained, coverage=coverage)
        except ValueError:
            notes.append(
                "No difference is claimed, as the head saw only a sample of these rows or the groups were found on "
                "them. Test on other rows."
            )
        else:
            notes += [by_group.headline(name), *by_group.gains(name)]
            if name == "refit":  # it changes the predictions, also for a user who never abstains
                losses += _by_class(each, trained, classes, 1.0).losses("refit, without abstention,")
            elif not trained.task.classes_are_groups:
                losses += _by_class(each, trained, classes, coverage).losses(name)
            losses += by_group.losses(name)
        notes += _fewer_answers(name, trained, each, coverage)
    if len(classes) > _MOST_CLASSES:
        notes.append(f"Listed are the {_MOST_CLASSES} of {len(classes):,} classes that lose most.")
    if not trained.repair.helps:
        notes.append("The head could not beat the softmax response and abstaining at random, so it changes nothing.")
    rows = "out of fold" if each.refusal and trained.is_validation else "on the test rows"
    return Comparison(
        title=f"Repair at {percent(coverage, 0)} coverage, {rows}",
        losses=losses,
        table=[["", "as trained", *repaired], *_accuracies([trained, *repaired.values()], classes, coverage)],
        notes=[*notes, *trained.repair.notes],
    )


def _accuracies(models: list[Report], classes: list[str], coverage: float) -> list[list[str]]:
    """Each model's accuracy in its lowest group, on average, and in the classes that lose most from the first model."""
    points, rows = (coverage, 1.0), []
    models = [replace(each, curves=each.curves_at(points)) for each in models]
    for at, point in enumerate(points):
        by_class = torch.stack([each.class_accuracy(at) for each in models])
        change = (by_class.nan_to_num() - by_class[0]).nan_to_num().amin(0)
        columns = {
            "lowest group": [each.curves.min_group_accuracy[at] for each in models],
            "average": [each.curves.accuracy[at] for each in models],
            **{classes[label]: list(by_class[:, label]) for label in sorted(change.argsort()[:_MOST_CLASSES])},
        }
        rows += [[f"{name} at {percent(point, 0)}", *map(percent, values)] for name, values in columns.items()]
    return rows


def _by_class(after: Report, before: Report, names: list[str], coverage: float) -> comparison.Comparison:
    """The same comparison with the classes as its groups, as a gain for every group can hide the loss of a class."""
    rows, points = [], []
    for model in (after, before):
        samples = model.samples()
        rows.append(samples._replace(group=samples.target, members=None, group_names=names))
        kept = samples.answered(model.threshold_at(coverage))
        clusters = None if kept.cluster is None else torch.tensor(kept.cluster)
        packed = Rows(torch.tensor(kept.confidence), torch.tensor(4 * kept.target + kept.is_correct), None, clusters)
        points.append((curves_from_ranking(Ranking(packed, len(names)), (1.0,), None, binary=False), 0))
    return comparison.compare(rows[0], rows[1], points, coverage, ALPHA)


def _fewer_answers(name: str, before: Report, after: Report, coverage: float) -> list[str]:
    """A sentence on the three groups that lose most of their answers, if any do."""
    old, new = (each.to_frame(coverage).coverage for each in (before, after))
    loss = (old - new)[~before.curves.group_is_small.numpy()]
    changes = [
        f"{group} ({percent(old[group], 0)} to {percent(new[group], 0)})"
        for group in loss[loss > before.task.min_gap].nlargest(3).index
    ]
    return [f"With the {name}, these get fewer answers: {', '.join(changes)}."] if changes else []


def as_text(repair: Comparison) -> str:
    """Write a repair's gain and cost for a terminal. The losses come first."""
    losses, notes = map(printable, repair["losses"]), map(printable, repair["notes"])
    return "\n".join([f"{repair['title']}:", *losses, align(repair["table"]), *notes])


def repair_table(report: Report) -> str:
    """`as_text` of each label's repair."""
    repairs = {label: compare(each) for label, each in report.by_label.items()}
    return "\n\n".join(labelled(label, as_text(repair)) for label, repair in repairs.items() if repair)
