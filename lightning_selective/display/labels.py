"""With several labels: what abstention costs each. The page, the tab and the text tables all show these rows."""

from typing import TypedDict

from lightning_selective.display.summary import GroupSummary, Summary, by_label


class Sensitivity(TypedDict):
    """Of all the rows, or of one group, at one coverage."""

    before: float | None
    """Without abstention."""
    after: float | None
    low: float | None
    high: float | None
    kept: int | None
    positives: int | None
    loss: float | None
    """With no positive kept, all of ``before`` is lost."""


class LabelCost(TypedDict):
    overall: Sensitivity
    group: str | None
    """The one that loses most sensitivity."""
    of_group: Sensitivity | None


class LabelCosts(TypedDict):
    label: str
    serious: bool
    requested: list[float]
    points: list[LabelCost]


def sensitivity_of(rows: Summary | GroupSummary, at: int) -> Sensitivity:
    def value(rate: str, point: int) -> float | None:
        return rows["rates"][rate][point] if rate in rows["rates"] else None

    before, after, counts = value("sensitivity", 0), value("sensitivity", at), rows["positives"]
    return Sensitivity(
        before=before,
        after=after,
        low=value("sensitivity_low", at),
        high=value("sensitivity_high", at),
        kept=None if counts is None else counts[at],
        positives=None if counts is None else counts[0],
        loss=None if before is None else before - (after or 0.0),
    )


def cost_at(summary: Summary, at: int) -> LabelCost:
    groups = {group["name"]: sensitivity_of(group, at) for group in summary["groups"] if not group["small"]}
    losses = {name: each["loss"] for name, each in groups.items() if each["loss"] is not None and each["loss"] > 0}
    name = max(losses, key=losses.__getitem__, default=None)
    return LabelCost(overall=sensitivity_of(summary, at), group=name, of_group=None if name is None else groups[name])


def label_costs(summary: Summary) -> list[LabelCosts]:
    return [
        LabelCosts(
            label=label,
            serious=each["serious"],
            requested=each["requested"],
            points=[cost_at(each, at) for at in range(len(each["requested"]))],
        )
        for label, each in by_label(summary).items()
    ]
