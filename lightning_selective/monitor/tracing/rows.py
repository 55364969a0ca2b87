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
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.step import RETURNED, TABLE, Batch, GroupColumn, Step
from lightning_selective.monitor.tracing.values import NOWHERE, Layer, Value, agreed, find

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


class RowMatcher:
    """Matches a reading's predictions with the rows of the batch. With ``labels``, a prediction is a row of labels.

    A *unit* is what a group belongs to, given by its shape in the batch: ``(N,)`` for rows, or ``(N, T)`` for tokens.
    """

    _cells: Tensor | None = None
    """The place of each score in the table of labels, if the step flattened or masked that table."""
    _untraced: Tensor | None = None
    """Which predictions could not be followed back to exactly one row."""
    _unit: tuple[int, ...] = ()
    """That of the batch's rows, once the groups have shown it."""

    def __init__(self, step: Step, reading: Reading, labels: int | None, layout: Layout) -> None:
        self._step, self._batch, self.reading, self._labels, self._layout = step, step.batch, reading, labels, layout
        scores, target = self._scores, self._target = reading.comparison.scores, reading.comparison.target
        self._lineage = target.lineage
        self._origin: Any = step.batch.columns[min(target.origins)] if target.origins else None
        """The `Column` of the batch that holds the target."""
        shape = self._shape = scores.value.shape
        self.size = len(reading)
        if labels is None:
            if scores.class_dim is None:
                self._check_one_label(scores.value)
            return

        if scores.class_dim is not None:
            raise UnreadableError("`labels` needs a score for each label, but it chooses one class. Leave `labels` out")
        if len(shape) < 2 or labels not in (shape[-1], shape[1]):
            if not self._origin or self._origin.shape[1:] != (labels,):
                raise UnreadableError(f"`labels` names {labels} labels, but the scores have the shape {list(shape)}")
            self._shape = self._origin.shape
            self._cells = reading.place(target.lineage.places_in(self._origin.lineage))
            reading.keep(self._cells != NOWHERE)
        self.size = self._shape.numel() // labels

    # Several labels

    def _check_one_label(self, scores: Value) -> None:
        """Raise if the network gives several scores for each row, unless each of them has a group of its own."""
        shape, width = scores.shape, scores.width
        if not any(layer.lineage for layer in scores.layers):  # Nothing is known of the network's last layer.
            width = shape[2] if len(shape) == 3 else shape[1:2].numel()
        if width > 1 and all(self._step.scheme.row_shape(each.values) != shape for each in self._step.columns.values()):
            raise UnreadableError(_SEVERAL_LABELS)

    def by_label(self, values: Tensor) -> Tensor:
        """Return ``[N, L]`` from a value for each score, with 0 for a label that the step left out."""
        if self._labels is None:
            return values
        if self._cells is not None:
            table = values.new_zeros(self._shape.numel() + 1)
            values = table.index_copy(0, self._cells.to(values.device), values)[1:]
        dim = -1 if self._shape[-1] == self._labels else 1
        return values.reshape(self._shape).movedim(dim, -1).reshape(-1, self._labels)

    def _per_prediction(self, numbers: Tensor) -> Tensor:
        """Return the row of each prediction, given the row of each score."""
        return numbers if self._labels is None else agreed(self.by_label(numbers))

    # Groups

    def _require_origin(self) -> None:
        """If the target's lineage is lost, a step that reorders nothing may use that of an equal column."""
        if self._origin:
            return
        twins = [column for column in self._batch.columns if column.lineage.size == self._target.size]
        if not twins or self._step.tracer.moves_rows:
            raise UnreadableError(LOST)
        self.reading.refuse(LOST, ~self._batch.has_copy_of(self._target.tensor))
        self._origin, self._lineage = twins[0], twins[0].lineage

    def _numbers(self, batch: Batch, unit: tuple[int, ...]) -> Tensor:
        """Return each prediction's unit in the batch, counted from 1."""
        self._require_origin()
        numbers = self._lineage.follow(batch.rows(unit, self._layout.time_major))
        return self._per_prediction(self.reading.place(numbers))

    def _repeats(self, batch: Batch, unit: tuple[int, ...]) -> int:
        """Return how many predictions each unit has, if all are still in the batch's order. Otherwise 0."""
        column = self._batch.by_lineage.get(self._lineage)
        if column and batch is not self._batch:
            column = batch.by_lineage.get(column.before.lineage)
        if not column or column.shape[: len(unit)] != unit or column.is_one_row(unit):
            return 0
        is_moved = self.reading.comparison.lineage or self._layout.time_major or self._cells is not None
        return 0 if is_moved else self.size // max(1, math.prod(unit))

    def _note_layout(self, unit: tuple[int, ...]) -> None:
        self._unit = unit[:1]
        if len(unit) > 1 or unit == (1,) or len(self._origin.shape) < 2:
            return
        is_first, is_second = (length == unit[0] for length in self._origin.shape[:2])
        if is_first != is_second:
            self._layout.time_major = is_second
        elif is_first and self._layout.time_major is None and self.size > unit[0]:
            self._layout.was_assumed = True

    def _of_rows(self, values: Tensor, batch: Batch, unit: tuple[int, ...]) -> Tensor:
        """Return a value for each prediction, given one for each unit of the batch."""
        self._require_origin()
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
        traced, origin, unit = column.traced, self._origin, self._step.scheme.row_shape(column.values)
        values = to_device(column.values, self.reading.target.device).flatten(0, len(unit) - 1)
        if column.source == TABLE:
            return self._of_rows(values, self._step.loaded, unit)
        is_lined_up = len(values) == self.size and not self.reading.comparison.lineage
        if column.source == RETURNED and is_lined_up and not (traced.origins and self._target.origins):
            return values
        if traced.lineage in self._batch.by_lineage:  # It is in the batch's order, but may have been flattened.
            shape = self._batch.by_lineage[traced.lineage].shape
            if shape.numel() == len(values) and 1 not in shape[1:]:
                unit = shape
        elif traced.origins and origin:
            return self._match(values, traced)
        if not origin or unit in (origin.shape[: len(unit)], origin.shape[1:2], (1,)) or origin.is_one_row(unit):
            return self._of_rows(values, self._batch, unit)
        if is_lined_up:
            return values
        raise UnreadableError(
            f"it has groups of shape {list(column.values.shape)} for {self.size} predictions, and nothing says "
            f"which row each prediction came from. Check `group_key`. Membership must be boolean. {SAY_THE_GROUPS}"
        )

    def _match(self, values: Tensor, traced: Value) -> Tensor:
        """Line up groups that the user's code picked or moved, in the step's order or in one of their own."""
        shape, time_major = self._origin.shape, self._layout.time_major
        unit = shape[:2]
        has_tokens = self._batch.columns[min(traced.origins)].shape[:2] == unit and self._labels is None
        if not has_tokens or len(values) <= max(unit):
            unit = (shape[1 if time_major else 0],)
        self._note_layout(unit)
        own = agreed(traced.lineage.follow(self._batch.rows(unit, time_major)).reshape(len(values), -1))
        own, wanted = own.to(values.device), self._numbers(self._batch, unit).to(values.device)
        found = find(wanted, own, math.prod(unit))
        if len(values) == self.size:  # Of a unit's several values, each prediction keeps the one in its own place.
            places = torch.arange(1, self.size + 1, device=values.device)
            found = torch.where((own == wanted) & (wanted > 0), places, found)
        return self._pick(values, found)

    def _clusters(self) -> Tensor | None:
        """Return each prediction's row, unless each is known to have a row of its own."""
        if not self._origin:
            return None
        siblings, unit = self._origin.siblings, self._origin.shape[:1]
        if siblings and len(self._target.origins) > 1:  # The target is a tensor for each row.
            unit = (len(siblings),)
        unit = self._unit or unit
        repeats = self._repeats(self._batch, unit)
        if repeats == 1 or not unit:
            return None
        if repeats:
            return torch.arange(self.size, device=self.reading.target.device) // repeats
        return self._numbers(self._batch, unit).long()

    def predictions(self) -> Predictions:
        """Return the predictions with their groups. They may share memory with the step's own tensors."""
        reading, confidence = self.reading, self.reading.confidence
        if confidence is not None:
            confidence = confidence.detach().clone()
            if confidence.numel() == len(reading):
                confidence = self.by_label(confidence.flatten())
        groups = {key: self._line_up(column) for key, column in self._step.columns.items()}
        return Predictions(
            self.by_label(reading.scores),
            self.by_label(reading.target),
            groups,
            reading.input_type,
            confidence=confidence,
            clusters=self._clusters(),
            counted=None if reading.counted is None else self.by_label(reading.counted),
            untraced=self._untraced,
            decision_threshold=reading.threshold and round(reading.threshold, 12),
        )

    def real_rows(self, items: int, place: int) -> Tensor:
        """Return which predictions are not of the padding, which is row ``place`` of ``items``, counted from 1."""
        reading = self.reading
        if items == 1:
            return reading.target.new_zeros(self.size, dtype=torch.bool)
        numbers = self._numbers(self._step.loaded, (items,))
        is_lost = numbers <= 0
        if not self._labels:
            is_lost &= reading.all_counted()
        reading.refuse(f"the item that pads this process cannot be found, as {LOST}", is_lost)
        return numbers != place

    def features(self, layer: Layer) -> Tensor:
        """Return the ``[N, D]`` inputs of the last layer. A prediction of several rows gets NaN, which no fit takes."""
        inputs, weight = (operand.tensor.detach() for operand in layer.operands)
        scores, lineage = self._scores, self._scores.value.lineage
        inputs = inputs.flatten(1) if weight.ndim > 2 else inputs.reshape(-1, inputs.shape[-1])
        if weight.ndim > 2 and inputs.shape[1] != weight.shape[1:].numel():
            raise ValueError("`repair` needs a last layer that sees each row once, but this one slides over an image.")
        is_moved = lineage and lineage.parents
        if len(inputs) == self.size and not is_moved:
            return inputs.clone()
        if is_moved and len(inputs) >= self.size:
            start = layer.lineage or lineage.ancestors()[0]  # A compiled layer has the lineage of its network's output.
            width = start.size // max(1, len(inputs))
            if scores.class_dim is None or width >= scores.classes:
                numbers = scores.flatten((lineage.places_in(start) - 1) // width + 1)
                numbers = self._per_prediction(numbers) if numbers.ndim == 1 else agreed(numbers)
                numbers = numbers.to(inputs.device)
                return inputs[(numbers - 1).clamp_min(0)].masked_fill(numbers[:, None] < 0, torch.nan)
        raise ValueError(
            f"`repair` needs a last layer with one row for each prediction, but it has {len(inputs)} for {self.size}."
        )
