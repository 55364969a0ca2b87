"""Giving each prediction the groups and the features of the row that it came from."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.predictions import Predictions
from lightning_selective.monitor.tracing.errors import SAY_THE_GROUPS, UnreadableError
from lightning_selective.monitor.tracing.lineage import NOWHERE, Lineage, agreed, follow
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.step import RETURNED, TABLE, Batch, Column, GroupColumn, Step
from lightning_selective.monitor.tracing.values import Layer

LOST = f"its target cannot be followed back to the rows of the batch. {SAY_THE_GROUPS}"
SQUARE = (
    "every batch has as many rows as steps, so nothing shows which dimension holds the rows. Use another batch size. "
    f"Or: {SAY_THE_GROUPS}"
)
_SEVERAL_LABELS = (
    "it has several labels per row. If each is a yes or no of its own, name them:\n\n"
    '    SelectiveCallback(..., labels=["a", "b", ...])\n'
)


@dataclass
class Layout:
    """Whether a loader puts time first, which a batch with as many rows as steps does not show."""

    time_major: bool | None = None
    was_assumed: bool = False
    """Whether a batch of this epoch was read with its rows first before any had shown that."""

    def is_unsure(self, loader: Any, may_learn: bool = False) -> bool:
        """Return whether a batch may have been misread. With ``may_learn``, a later one may still clear it."""
        stacks_rows = getattr(loader, "collate_fn", None) is default_collate
        is_unknown = self.time_major is None and not stacks_rows and not may_learn
        return self.was_assumed and (bool(self.time_major) or is_unknown)


class Rows:
    """Matches a reading's predictions with the rows of the batch. With ``labels``, a prediction is a row of labels."""

    def __init__(self, step: Step, reading: Reading, labels: int | None, layout: Layout) -> None:
        self._step, self.reading, self._labels, self._layout = step, reading, labels, layout
        self._scores, self._target = reading.comparison.scores, reading.comparison.target
        origins = self._target.origins
        self._lineage = self._target.lineage if origins else None
        self._origin = step.batch.columns[min(origins)] if origins else None
        """The tensor of the batch that holds the target."""
        self._cells: Tensor | None = None
        """The place of each score in the table of labels, if the step flattened or masked that table."""
        self._known: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._untraced: Tensor | None = None
        """Which predictions could not be followed back to exactly one row."""
        self._unit: tuple[int, ...] | None = None
        self._shape = self._scores.value.shape
        if labels is None:
            self._check_one_label()
            self.size = len(reading)
        else:
            self._find_labels(labels)
            self.size = self._shape.numel() // labels

    # Several labels

    def _check_one_label(self) -> None:
        if self._scores.class_dim is not None:
            return
        shape, width = self._shape, self._scores.value.width
        if not any(
            layer.lineage for layer in self._scores.value.layers
        ):  # nothing is known of the network's last layer
            width = shape[2] if len(shape) == 3 else shape[1:2].numel()
        if width > 1 and all(self._step.scheme.row_shape(each.values) != shape for each in self._step.columns.values()):
            raise UnreadableError(_SEVERAL_LABELS)

    def _find_labels(self, labels: int) -> None:
        if self._scores.class_dim is not None:
            raise UnreadableError("`labels` needs a score for each label, but it chooses one class. Leave `labels` out")
        if len(self._shape) > 1 and labels in (self._shape[-1], self._shape[1]):
            return
        if self._origin is None or self._lineage is None or self._origin.shape[1:] != (labels,):
            raise UnreadableError(f"`labels` names {labels} labels, but the scores have the shape {list(self._shape)}")
        start, self._shape = self._origin.lineage, self._origin.shape
        self._cells = self.reading.place(follow(self._lineage, {start: start.numbers})).clamp_min(NOWHERE).long()

    def by_label(self, values: Tensor) -> Tensor:
        """Return ``[N, L]`` from a value for each score, with 0 for a label that the step left out."""
        if self._labels is None:
            return values
        if self._cells is not None:
            table = values.new_zeros(self._shape.numel() + 1)
            return table.index_copy(0, self._cells.to(values.device), values)[1:].view(self._shape)
        dim = -1 if self._shape[-1] == self._labels else 1
        return values.reshape(self._shape).movedim(dim, -1).reshape(-1, self._labels)

    def _per_prediction(self, numbers: Tensor) -> Tensor:
        """Return the row of each prediction, given the row of each score."""
        return numbers if self._labels is None else agreed(self.by_label(numbers))

    # Groups

    def _target_lineage(self) -> Lineage:
        """Return the target's lineage. If that is lost, a step that reorders nothing may use an equal column's."""
        if self._lineage is not None:
            return self._lineage
        twins = [column for column in self._step.batch.columns if column.lineage.size == self._target.size]
        if not twins or self._step.tracer.moves_rows:
            raise UnreadableError(LOST)
        self.reading.faults[LOST] = ~self._step.batch.has_copy_of(self._target.tensor)
        self._origin, self._lineage = twins[0], twins[0].lineage
        return self._lineage

    def _numbers(self, batch: Batch, unit: tuple[int, ...]) -> Tensor:
        """Return each prediction's row, counted from 1, among the rows or tokens of the shape ``unit``."""
        if (id(batch), unit) not in self._known:
            numbers = follow(self._target_lineage(), batch.rows(unit, bool(self._layout.time_major)))
            self._known[id(batch), unit] = self._per_prediction(self.reading.place(numbers))
        return self._known[id(batch), unit]

    def _repeats(self, batch: Batch, unit: tuple[int, ...]) -> int:
        """Return how many predictions each row has, if all are still in the batch's order. Otherwise 0."""
        column = self._step.batch.by_lineage.get(self._lineage)
        if column is not None and batch is not self._step.batch:
            column = batch.by_lineage.get(column.before.lineage)
        if column is None or column.shape[: len(unit)] != unit or self._layout.time_major or self._cells is not None:
            return 0
        is_whole = self.reading.comparison.lineage is None and not column.is_one_row(unit)
        return self.size // max(1, math.prod(unit)) if is_whole else 0

    def _note_layout(self, unit: tuple[int, ...]) -> None:
        self._unit = unit[:1]
        if self._origin is None or len(unit) > 1 or unit == (1,) or len(self._origin.shape) < 2:
            return
        is_first, is_second = (length == unit[0] for length in self._origin.shape[:2])
        if is_first != is_second:
            self._layout.time_major = is_second
        elif is_first and self._layout.time_major is None and self.size > unit[0]:
            self._layout.was_assumed = True

    def _of_rows(self, values: Tensor, batch: Batch, unit: tuple[int, ...]) -> Tensor:
        """Return a value for each prediction, given one for each row or token of the batch."""
        self._target_lineage()
        self._note_layout(unit)
        repeats = self._repeats(batch, unit)
        if repeats:
            return values if repeats == 1 else values.repeat_interleave(repeats, 0, output_size=self.size)
        return self._pick(values, self._numbers(batch, unit))

    def _pick(self, values: Tensor, numbers: Tensor) -> Tensor:
        numbers = numbers.to(values.device)
        self._untraced = numbers <= 0 if self._untraced is None else self._untraced | (numbers <= 0)
        return values[(numbers - 1).clamp_min(0)]

    def _line_up(self, column: GroupColumn) -> Tensor:
        """Return the column with a value for each prediction."""
        step, unit = self._step, self._step.scheme.row_shape(column.values)
        values = to_device(column.values, self.reading.target.device)
        if len(unit) > 1:
            values = values.flatten(0, len(unit) - 1)
        lineage = column.traced.lineage if column.traced.origins else None
        if column.source == TABLE:
            return self._of_rows(values, step.loaded, unit)
        is_lined_up = len(values) == self.size and self.reading.comparison.lineage is None
        if column.source == RETURNED and is_lined_up and (lineage is None or self._lineage is None):
            return values
        if lineage in step.batch.by_lineage:
            shape = step.batch.by_lineage[lineage].shape
            if shape.numel() == len(values) and 1 not in shape[1:]:
                unit = tuple(shape)
        elif lineage is not None and self._origin is not None:
            return self._match(values, lineage, self._origin.shape)
        if self._origin is not None and not _has_rows(self._origin, unit):
            if is_lined_up:
                return values
            raise UnreadableError(
                f"it has groups of shape {list(column.values.shape)} for {self.size} predictions, and nothing says "
                f"which row each prediction came from. Check `group_key`. Membership must be boolean. {SAY_THE_GROUPS}"
            )
        return self._of_rows(values, step.batch, unit)

    def _match(self, values: Tensor, lineage: Lineage, shape: torch.Size) -> Tensor:
        """Line up groups that the user's code picked or moved, in the step's order or in one of their own."""
        time_major = bool(self._layout.time_major)

        def rows_of_values(unit: tuple[int, ...]) -> Tensor:
            return agreed(follow(lineage, self._step.batch.rows(unit, time_major)).reshape(len(values), -1))

        is_of_tokens = len(shape) > 1 and len(values) > max(shape[:2]) and self._labels is None
        unit = tuple(shape[:2]) if is_of_tokens else (shape[time_major],)
        own = rows_of_values(unit)
        if is_of_tokens and self._step.batch.columns[0].shape[:2] != unit and not bool(own.is_cpu and own.all()):
            unit = unit[:1]
            own = rows_of_values(unit)
        self._note_layout(unit)
        wanted = self._numbers(self._step.batch, unit).to(values.device)
        own, places = own.to(values.device), torch.arange(1, len(values) + 1, device=values.device)
        of_row = places.new_zeros(math.prod(unit) + 1).scatter(0, own.clamp_min(0).long(), places)
        found = of_row[wanted.clamp_min(0)].masked_fill(wanted <= 0, 0)
        if len(values) == self.size:
            found = torch.where((own == wanted) & (wanted > 0), places, found)
        return self._pick(values, found)

    def _clusters(self) -> Tensor | None:
        """Return each prediction's row, unless each is known to have a row of its own."""
        if self._origin is None:
            return None
        siblings, unit = self._origin.siblings, tuple(self._origin.shape[:1])
        if siblings and len(self._target.origins) > 1:  # The target is a tensor for each row.
            unit = (len(siblings),)
        unit = self._unit or unit
        repeats = self._repeats(self._step.batch, unit)
        if repeats == 1 or not unit:
            return None
        if repeats:
            rows = torch.arange(unit[0], device=self.reading.target.device)
            return rows.repeat_interleave(repeats, output_size=self.size)
        return self._numbers(self._step.batch, unit).long()

    def predictions(self) -> Predictions:
        """Return the predictions with their groups. They may share memory with the step's own tensors."""
        reading, confidence = self.reading, self.reading.confidence
        if confidence is not None:
            confidence = confidence.detach().clone()
            if confidence.numel() == len(reading):
                confidence = self.by_label(confidence.flatten())
        if self._cells is not None:
            reading.keep(self._cells != NOWHERE)
        groups = {key: self._line_up(column) for key, column in self._step.columns.items()}
        return Predictions(
            preds=self.by_label(reading.scores),
            target=self.by_label(reading.target),
            groups=groups,
            input_type=reading.input_type,
            confidence=confidence,
            clusters=self._clusters(),
            counted=None if reading.counted is None else self.by_label(reading.counted),
            untraced=self._untraced,
            decision_threshold=None if reading.threshold is None else round(reading.threshold, 12),
        )

    def real_rows(self, items: int, place: int) -> Tensor:
        """Return which predictions are not of the padding, which is row ``place`` of ``items``, counted from 1."""
        reading = self.reading
        if items == 1:
            return reading.target.new_zeros(self.size, dtype=torch.bool)
        numbers = self._numbers(self._step.loaded, (items,))
        is_lost = numbers <= 0
        if reading.counted is not None and not self._labels:
            is_lost = is_lost & reading.counted
        reading.faults[f"the item that pads this process cannot be found, as {LOST}"] = is_lost.any()
        return numbers != place

    def features(self, layer: Layer) -> Tensor:
        """Return the ``[N, D]`` inputs of a traced layer. A prediction of several rows gets NaN, which no fit takes."""
        inputs, weight = (operand.tensor.detach() for operand in layer.operands)
        scores, lineage = self._scores, layer.lineage
        inputs = inputs.flatten(1) if weight.ndim > 2 else inputs.reshape(-1, inputs.shape[-1])
        if weight.ndim > 2 and inputs.shape[1] != weight.shape[1:].numel():
            raise ValueError("`repair` needs a last layer that sees each row once, but this one slides over an image.")
        is_moved = scores.value.lineage not in (None, lineage) and scores.value.lineage.parents
        if len(inputs) == self.size and not is_moved:
            return inputs.clone()
        width = lineage.size // max(1, len(inputs))
        if not is_moved or len(inputs) < self.size or (scores.class_dim is not None and width < scores.classes):
            raise ValueError(
                f"`repair` needs a last layer with one row for each prediction, but it has {len(inputs)} for "
                f"{self.size}."
            )
        numbers = follow(scores.value.lineage, {lineage: lambda: (lineage.numbers() - 1) // width + 1})
        if scores.class_dim is not None:
            by_class = numbers.view(scores.value.shape).movedim(scores.class_dim, -1)
            numbers = agreed(by_class.reshape(-1, scores.classes))
        numbers = self._per_prediction(numbers).to(inputs.device)
        return inputs[(numbers - 1).clamp_min(0)].masked_fill(numbers[:, None] < 0, torch.nan)


def _has_rows(column: Column, unit: tuple[int, ...]) -> bool:
    return unit in (column.shape[: len(unit)], column.shape[1:2], (1,)) or column.is_one_row(unit)
