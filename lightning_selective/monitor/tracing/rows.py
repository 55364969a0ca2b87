"""Giving each prediction the groups of the row that it came from."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.predictions import Predictions
from lightning_selective.monitor.tracing.batch import Batch, is_one_row
from lightning_selective.monitor.tracing.errors import SAY_THE_GROUPS, UnreadableError
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.step import GroupColumn, Step
from lightning_selective.monitor.tracing.trails import NOWHERE, Trail, agreed, follow

LOST = f"its target cannot be followed back to the rows of the batch. {SAY_THE_GROUPS}"
SQUARE = (
    "every batch has as many rows as steps, so nothing shows which dimension holds the rows. Use another batch size. "
    f"Or: {SAY_THE_GROUPS}"
)
_SEVERAL_LABELS = (
    "it has several labels per row. If each is a yes or no of its own, name them:\n\n"
    '    SelectiveCallback(..., labels=["a", "b", ...])\n'
)


class Padding(NamedTuple):
    """The item of a batch that repeats an item of another process."""

    items: int
    place: int | None
    """Counted from 1. None if the loader's ``collate_fn`` has moved it to an unknown place."""


@dataclass
class Layout:
    """Whether a loader puts time first, which a batch with as many rows as steps does not show."""

    time_major: bool | None = None
    was_assumed: bool = False
    """Whether a batch of this epoch was read with its rows first before any had shown that."""

    def is_unsure(self, loader: Any, may_learn: bool = False) -> bool:
        """Whether a batch may have been misread. With ``may_learn``, a later batch may still show that none was."""
        stacks_rows = getattr(loader, "collate_fn", None) is default_collate
        is_unknown = self.time_major is None and not stacks_rows and not may_learn
        return self.was_assumed and (bool(self.time_major) or is_unknown)


class Rows:
    """Matches a reading's predictions with the rows of the batch. With ``labels``, a prediction is a row of labels."""

    def __init__(self, step: Step, reading: Reading, labels: int | None, layout: Layout) -> None:
        self._step, self._reading, self._labels, self._layout = step, reading, labels, layout
        label = reading.pairing.label
        self._trail = label.trail if label.origins else None
        self._origin = step.batch.columns[min(label.origins)] if label.origins else None
        self._cells: Tensor | None = None
        self._known: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._untraced: Tensor | None = None
        self._unit: tuple[int, ...] | None = None
        if labels is None:
            self._check_one_label()
        else:
            self._find_labels(labels)
        self.size = len(reading) if labels is None else math.prod(self._shape) // labels

    # Several labels

    def _check_one_label(self) -> None:
        scores = self._reading.pairing.scores
        if scores.class_dim is not None:
            return
        shape = scores.held.tensor.shape
        width = scores.facts.width
        if not any(layer.trail for layer in scores.facts.layers):  # nothing is known of the network's last layer
            width = shape[1 if len(shape) != 3 else 2] if len(shape) > 1 else 1
        if width > 1 and all(self._step.scheme.row_shape(each.values) != shape for each in self._step.columns.values()):
            raise UnreadableError(_SEVERAL_LABELS)

    def _find_labels(self, labels: int) -> None:
        scores = self._reading.pairing.scores
        self._shape = scores.held.tensor.shape
        if scores.class_dim is not None:
            raise UnreadableError("`labels` needs a score for each label, but it chooses one class. Leave `labels` out")
        if len(self._shape) > 1 and labels in (self._shape[-1], self._shape[1]):
            return
        if self._origin is None or self._trail is None or self._origin.shape[1:] != (labels,):
            raise UnreadableError(f"`labels` names {labels} labels, but the scores have the shape {list(self._shape)}")
        start, self._shape = self._origin.trail, self._origin.shape
        self._cells = self._reading.place(follow(self._trail, {start: start.numbers})).clamp_min(NOWHERE).long()

    def by_label(self, values: Tensor) -> Tensor:
        """``[N, L]`` from a value for each score, with 0 for a label that the step left out."""
        if self._labels is None:
            return values
        if self._cells is not None:
            table = values.new_zeros(self._shape.numel() + 1)
            return table.index_copy(0, self._cells.to(values.device), values)[1:].view(self._shape)
        dim = -1 if self._shape[-1] == self._labels else 1
        return values.reshape(self._shape).movedim(dim, -1).reshape(-1, self._labels)

    def per_prediction(self, numbers: Tensor) -> Tensor:
        """From the number of each score's row."""
        return numbers if self._labels is None else agreed(self.by_label(numbers))

    # Groups

    def _find_by_value(self) -> None:
        """A target that equals a tensor of the batch, in a step that reorders nothing, has its rows in order."""
        target = self._reading.pairing.target.tensor
        twins = [column for column in self._step.batch.columns if column.trail.size == target.numel()]
        if not twins or self._step.tracer.moves_rows:
            raise UnreadableError(LOST)
        matches = [(each.tensor.to(target.device).reshape(-1) == target.reshape(-1)).all() for each in twins]
        self._reading.faults[LOST] = ~torch.stack(matches).any()
        self._origin, self._trail = twins[0], twins[0].trail

    def _numbers(self, batch: Batch, unit: tuple[int, ...]) -> Tensor:
        """Each prediction's row, counted from 1, among the rows or tokens of that shape."""
        if (id(batch), unit) not in self._known:
            if self._trail is None:
                self._find_by_value()
            assert self._trail is not None
            numbers = follow(self._trail, batch.rows(unit, bool(self._layout.time_major)))
            self._known[id(batch), unit] = self.per_prediction(self._reading.place(numbers))
        return self._known[id(batch), unit]

    def _repeats(self, batch: Batch, unit: tuple[int, ...]) -> int:
        """How many predictions each row has, if all are still in the batch's order. Otherwise 0."""
        column = self._step.batch.by_trail.get(self._trail)
        if column is not None and batch is not self._step.batch:
            column = batch.by_trail.get(column.before.trail)
        if column is None or column.shape[: len(unit)] != unit or self._layout.time_major or self._cells is not None:
            return 0
        is_whole = self._reading.pairing.trail is None and not is_one_row(column, unit)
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
        """One of ``values`` for each prediction, from one for each row or token of the batch."""
        if self._trail is None:
            self._find_by_value()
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
        step, unit = self._step, self._step.scheme.row_shape(column.values)
        values = to_device(column.values, self._reading.target.device)
        values = values if len(unit) == 1 else values.flatten(0, len(unit) - 1)
        trail = column.facts.trail if column.facts.origins else None
        if column.source == "dataset_groups":
            return self._of_rows(values, step.loaded, unit)
        is_lined_up = len(values) == self.size and self._reading.pairing.trail is None
        if column.source == "the step's dict" and is_lined_up and (trail is None or self._trail is None):
            return values
        if trail in step.batch.by_trail:
            shape = step.batch.by_trail[trail].shape
            unit = tuple(shape) if shape.numel() == len(values) and 1 not in shape[1:] else unit
        elif trail is not None and self._origin is not None:
            return self._match(values, trail)
        if self._origin is not None and not self._has_rows(unit):
            if is_lined_up:
                return values
            raise UnreadableError(
                f"it has groups of shape {list(column.values.shape)} for {self.size} predictions, and nothing says "
                f"which row each prediction came from. Check `group_key`. Membership must be boolean. {SAY_THE_GROUPS}"
            )
        return self._of_rows(values, step.batch, unit)

    def _has_rows(self, unit: tuple[int, ...]) -> bool:
        assert self._origin is not None
        shape = self._origin.shape
        return unit in (shape[: len(unit)], shape[1:2], (1,)) or is_one_row(self._origin, unit)

    def _match(self, values: Tensor, trail: Trail) -> Tensor:
        """For groups that the user's code picked or moved. They may be in the step's order, or in one of their own."""
        assert self._origin is not None
        shape, time_major = self._origin.shape, bool(self._layout.time_major)
        is_of_tokens = len(shape) > 1 and len(values) > max(shape[:2]) and self._labels is None
        unit = tuple(shape[:2]) if is_of_tokens else (shape[1 if time_major else 0],)
        own = agreed(follow(trail, self._step.batch.rows(unit, time_major)).reshape(len(values), -1))
        if is_of_tokens and self._step.batch.columns[0].shape[:2] != unit and not bool(own.is_cpu and own.all()):
            unit = unit[:1]
            own = agreed(follow(trail, self._step.batch.rows(unit, time_major)).reshape(len(values), -1))
        self._note_layout(unit)
        wanted = self._numbers(self._step.batch, unit).to(values.device)
        own, places = own.to(values.device), torch.arange(1, len(values) + 1, device=values.device)
        of_row = places.new_zeros(math.prod(unit) + 1).scatter(0, own.clamp_min(0).long(), places)
        found = of_row[wanted.clamp_min(0)].masked_fill(wanted <= 0, 0)
        if len(values) == self.size:
            found = torch.where((own == wanted) & (wanted > 0), places, found)
        return self._pick(values, found)

    def _clusters(self) -> Tensor | None:
        """Each prediction's row, unless each is known to have a row of its own."""
        if self._origin is None:
            return None
        is_ragged = len(self._reading.pairing.label.origins) > 1 and self._origin.siblings is not None
        unit = self._unit or ((len(self._origin.siblings or ()),) if is_ragged else tuple(self._origin.shape[:1]))
        repeats = self._repeats(self._step.batch, unit)
        if repeats == 1 or not unit:
            return None
        if repeats:
            return torch.arange(unit[0], device=self._reading.target.device).repeat_interleave(
                repeats, output_size=self.size
            )
        return self._numbers(self._step.batch, unit).long()

    def predictions(self) -> Predictions:
        """They may share memory with the step's own tensors."""
        reading = self._reading
        if self._cells is not None:
            reading.keep(self._cells != NOWHERE)
        groups = {key: self._line_up(column) for key, column in self._step.columns.items()}
        return Predictions(
            preds=self.by_label(reading.scores),
            target=self.by_label(reading.target),
            groups=groups,
            input_type=reading.input_type or "logits",
            assumes_logits=reading.input_type is None,
            clusters=self._clusters(),
            counted=None if reading.counted is None else self.by_label(reading.counted),
            untraced=self._untraced,
            decision_threshold=None if reading.threshold is None else round(reading.threshold, 12),
        )

    def real_rows(self, padding: Padding) -> Tensor:
        """Which predictions are not of the item that pads this process."""
        if padding.items == 1:
            return torch.zeros(self.size, dtype=torch.bool, device=self._reading.target.device)
        if padding.place is None:
            raise UnreadableError("the item that pads this process cannot be told from the others in its batch")
        numbers = self._numbers(self._step.loaded, (padding.items,))
        is_counted = True if self._reading.counted is None or self._labels else self._reading.counted
        self._reading.faults[f"the item that pads this process cannot be found, as {LOST}"] = (
            (numbers <= 0) & is_counted
        ).any()
        return numbers != padding.place
