"""Finds out which rows a step counts, from the masks between each comparison and the figure that it is summed into."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_selective.monitor.tracing.lineage import Lineage, reaching
from lightning_selective.monitor.tracing.operations import Call, tensors_among
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.values import Comparison, Value

_OTHER_ROWS = "its losses and metrics count different rows"

Losses = frozenset[tuple[Comparison, Lineage | None]]
"""The losses whose terms were summed into a number, each with the terms' lineage if that may have left some out."""


class Figure(NamedTuple):
    """One loss or metric that the step computes."""

    rows: Tensor
    """Boolean: the predictions that enter it."""
    is_loss: bool
    is_masked: bool
    """Whether a mask left rows out, as opposed to picking one category of them."""
    is_of_groups: bool
    """Whether it is about some of the groups only."""
    is_own: bool
    """Whether it is part of the step's own loss."""
    other_rows: Tensor | None = None
    """Boolean: the rows of its comparison that the step's prediction does not have."""


class Sums:
    """Follows the terms of each comparison to their sums, and those to what the step logs and returns."""

    own_loss: Losses = frozenset()
    """What the loss that the step returned is made of, or else the only one that it logged as a loss."""

    def __init__(self) -> None:
        self.summed: list[Value] = []
        self.unused: dict[Lineage, Value] = {}
        """The terms that nothing has been made of yet."""
        self.totals: dict[int, tuple[Any, Losses]] = {}
        """Each tensor or number that was computed from summed terms, by its id."""
        self.host_numbers: list[float] = []
        """The numbers that the step logged, and torch did not compute."""
        self._items: list[Any] = []
        """The numbers that torch did compute."""
        self._logged_losses: set[Losses] = set()

    def note_result(self, call: Call, result: Any, count: int) -> None:
        """Record what a call's result is made of. Before the call, there were ``count`` tensors in `summed`."""
        if call.name == "item":
            self._items.append(result)
        losses = frozenset(
            (comparison, terms.masked_lineage)
            for terms in self.summed[count:]
            for comparison in terms.comparisons
            if comparison.kind != "metric"
        ).union(*map(self._losses_in, tensors_among(call.args)))
        if losses:
            for total in [result] if isinstance(result, float) else tensors_among(result):
                self.totals[id(total)] = total, losses

    def note_logged(self, name: str, number: Any) -> None:
        if isinstance(number, float | np.floating) and number not in self._items:
            self.host_numbers.append(float(number))
        if "loss" in name.lower() and self._losses_in(number):
            self._logged_losses.add(self._losses_in(number))

    def note_returned(self, outputs: Any) -> None:
        self.own_loss = self._losses_in(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if not self.own_loss and len(self._logged_losses) == 1:
            (self.own_loss,) = self._logged_losses

    def _losses_in(self, number: Any) -> Losses:
        return self.totals.get(id(number), (number, frozenset()))[1]

    def ends_of(self, comparison: Comparison) -> dict[Lineage | None, Value]:
        """Return one tensor for each way in which the terms were masked: those summed, or else those never used."""
        ends = [terms for terms in self.summed if comparison in terms.comparisons]
        ends = ends or [terms for terms in self.unused.values() if comparison in terms.comparisons]
        return {terms.masked_lineage: terms for terms in ends}

    def figures(self, reading: Reading) -> list[Figure]:
        """List one figure for each way in which the step masks the terms of this reading."""
        comparison, counted, figures = reading.comparison, reading.all_counted(), []
        for lineage, terms in (self.ends_of(comparison) or {None: comparison.target}).items():
            rows = counted
            if lineage and comparison.terms:
                rows = counted & reading.place(reaching(lineage, comparison.terms)).to(counted.device)
            masks = [mask for mask in comparison.target.masks + terms.masks if mask.form != "is"]
            others = [mask for mask in masks if not comparison.is_by_group(mask)]
            is_masked = comparison.kept is not None or not all(map(comparison.is_breakdown, others))
            is_own = (comparison, lineage) in self.own_loss
            figures.append(Figure(rows, comparison.kind != "metric", is_masked, len(others) < len(masks), is_own))
        return figures


def rows_of_any(figures: list[Figure]) -> Tensor:
    return reduce(operator.or_, [figure.rows for figure in figures])


def settle_rows(reading: Reading, figures: list[Figure]) -> None:
    """Refuse figures that count different rows. Among losses with different masks, the step's own loss decides."""
    own, is_class = [each for each in figures if each.is_own], reading.is_class()
    if own and not any(each.is_of_groups for each in own) and any(each.is_loss and each.is_masked for each in figures):
        figures = [each for each in figures if each.is_own or not each.is_loss]
        reading.counted = rows_of_any(own)
        reading.refuse(_OTHER_ROWS, rows_of_any(figures) & ~reading.counted & is_class)
    for figure in figures:
        if figure.other_rows is not None:
            reading.refuse(_OTHER_ROWS, figure.other_rows)
    if all(each.is_of_groups and not each.is_masked for each in figures):
        return

    # Some figure must be about all the counted rows. So must a masked one, unless it is an extra metric.
    are_whole = [((figure.rows == reading.counted) | ~is_class).all() for figure in figures]
    has_whole = dict.fromkeys([True, False], is_class.new_zeros(()))  # by `is_loss`
    for figure, is_whole in zip(figures, are_whole, strict=True):
        has_whole[figure.is_loss] = has_whole[figure.is_loss] | is_whole
    has_loss, has_metric = has_whole.values()
    reading.refuse(_OTHER_ROWS, ~(has_loss | has_metric))
    for figure, is_whole in zip(figures, are_whole, strict=True):
        if figure.is_masked:
            reading.refuse(_OTHER_ROWS, ~(is_whole | (has_loss & has_metric & (not figure.is_loss))))
