"""Giving each prediction the groups of the row that it came from."""

import torch
from torch import Tensor

from lightning_selective.capture.batches import Origin
from lightning_selective.capture.errors import EXPLICIT_GROUPS, WiringError
from lightning_selective.capture.nodes import Node
from lightning_selective.capture.step import Column, Step
from lightning_selective.capture.trail import IN_ORDER, Numbers, in_order
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Key

LOST = (
    "the target could not be followed back to the batch, so the groups were matched to it by position. That is right "
    f"only if the step keeps its rows in order. {EXPLICIT_GROUPS}"
)
_AMBIGUOUS = (
    "the step moves its rows, and the result of `group_fn` could not be followed back to the batch, so it was taken to "
    "be in the step's order. Compute it with torch operations on the batch, or use `group_key`"
)
_HOOKS = (
    "the rows could not be followed through the batch transfer hooks, so `dataset_groups` is right only if those keep "
    "the rows in order. Otherwise put the groups in the batch"
)


class RowMatcher:
    """Matches predictions with batch rows.

    It is for the ``size`` predictions of ``target``, whose elements along ``class_dim`` belong to one prediction.
    """

    def __init__(self, step: Step, target: Node, class_dim: int | None, size: int, time_major: bool = False) -> None:
        self._step, self._target, self._class_dim, self._size = step, target, class_dim, size
        self.sources = step.origin.sources_of(target)
        self.time_major = time_major
        """Whether the target's rows lie along its second dimension. It settles a later batch that is square."""
        self.is_square = self.is_batch_major = False
        """What this batch shows of that: nothing, or the opposite."""
        self.untraced: Tensor | None = None
        self.doubts: list[str] = []
        """Reasons why the groups may be wrong."""
        self._rows_shape = tuple(self.sources[0].shape[:1]) if self.sources else ()
        self._known: dict[tuple[int, tuple[int, ...]], Numbers] = {}

    def columns(self) -> dict[Key, Tensor]:
        return {key: self._line_up(column) for key, column in self._step.columns.items()}

    def numbers(self, origin: Origin, shape: tuple[int, ...]) -> Numbers:
        """Each prediction's row, counted from 1, among the rows or tokens of that ``shape``."""
        if (id(origin), shape) not in self._known:
            trail = origin.trail(shape, self.time_major)
            self._known[id(origin), shape] = trail.per_prediction(self._target, self._class_dim)
        return self._known[id(origin), shape]

    def spelled_out(self, numbers: Numbers, rows: int) -> Tensor:
        return numbers if isinstance(numbers, Tensor) else in_order(rows, self._size, self._target.device)

    def shared_rows(self) -> Tensor | None:
        """Each prediction's batch row, unless each is known to have a row of its own."""
        numbers = self.numbers(self._step.origin, self._rows_shape) if self._rows_shape else None
        if numbers is None or (numbers is IN_ORDER and self._rows_shape[0] == self._size):
            return None
        return self.spelled_out(numbers, self._rows_shape[0])

    def _line_up(self, column: Column) -> Tensor:
        shape = self._step.scheme.row_shape(column.values)
        values = to_device(column.values, self._target.device).flatten(0, len(shape) - 1)
        if column.source in ("group_fn", "the step's dict"):
            return self._computed(column, values, shape)
        numbers = self._of_table(shape) if column.source == "dataset_groups" else self.numbers(self._step.origin, shape)
        if numbers is None:
            return self._by_position(values, shape, is_lined_up=bool(self.sources) and self._rows_shape != shape[:1])
        self._note_rows(shape[0])
        return self._pick(values, numbers)

    def _note_rows(self, rows: int) -> None:
        source = list(self.sources[0].shape if self.sources else [])
        self.time_major |= source[1:2] == [rows] and source[0] != rows
        if self._class_dim is None and len(source) > 1 and source[0] == rows > 1:
            self.is_square, self.is_batch_major = source[1] == rows, source[1] != rows
        self._rows_shape = (rows,)

    def _of_table(self, shape: tuple[int, ...]) -> Numbers:
        numbers = self.numbers(self._step.loaded, shape)
        if numbers is None and (numbers := self.numbers(self._step.origin, shape)) is not None:
            self.doubts.append(_HOOKS)
        return numbers

    def _pick(self, values: Tensor, numbers: Numbers) -> Tensor:
        if numbers is IN_ORDER and len(values) == self._size:
            return values
        if isinstance(numbers, Tensor):
            self.untraced = numbers <= 0 if self.untraced is None else self.untraced | (numbers <= 0)
        return values[(self.spelled_out(numbers, len(values)) - 1).clamp_min(0)]

    def _computed(self, column: Column, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A column that the user's code made. It may be in the batch's order, the step's, or one of its own."""
        origin, source = self._step.origin, tuple(self.sources[0].shape) if self.sources else ()
        by_token = [source[:2]] if len(source) > 1 and self._class_dim is None and len(values) not in source[:2] else []
        by_row = [source[1:2], source[:1]] if self.time_major else [source[:1], source[1:2]]
        for unit in filter(None, by_token + by_row) if column.node is not None else ():
            class_dim = 1 if column.values.ndim > len(shape) else None
            own = origin.trail(unit, self.time_major).per_prediction(column.node, class_dim)  # type: ignore[arg-type]
            if own is not None and (numbers := self.numbers(origin, unit)) is not None:
                self._note_rows(unit[0])
                return self._match(values, own, numbers, torch.Size(unit).numel())

        numbers = self.numbers(origin, shape)
        if numbers is not None and len(values) != self._size:
            return self._pick(values, numbers)
        if isinstance(numbers, Tensor) and column.source == "group_fn":
            self.doubts.append(_AMBIGUOUS)
        return self._by_position(values, shape, is_lined_up=bool(self.sources) or column.source != "group_fn")

    def _match(self, values: Tensor, own: Numbers, numbers: Numbers, rows: int) -> Tensor:
        """Each prediction gets the entry in its own place if that is of its row, and otherwise its row's only entry."""
        if own is IN_ORDER and (len(values) == rows or (numbers is IN_ORDER and len(values) == self._size)):
            return self._pick(values, numbers)
        device = self._target.device
        own = own.to(device) if isinstance(own, Tensor) else in_order(rows, len(values), device)
        wanted = self.spelled_out(numbers, rows)
        places = torch.arange(1, len(values) + 1, device=device)
        of_row = places.new_zeros(rows + 1).scatter(0, own.clamp_min(0), places)  # any of a row's entries will do
        found = of_row[wanted.clamp_min(0)].masked_fill(wanted <= 0, 0)
        if len(values) == self._size:
            found = torch.where((own == wanted) & (wanted > 0), places, found)
        return self._pick(values if len(values) else values.new_zeros((1, *values.shape[1:])), found)

    def _by_position(self, values: Tensor, shape: tuple[int, ...], is_lined_up: bool) -> Tensor:
        if len(values) != self._size:
            raise WiringError(
                f"SelectiveCallback found groups of shape {list(shape)} for {self._size} predictions, and cannot tell "
                "which row each prediction came from. Check `group_key`. Membership must be boolean. "
                f"{EXPLICIT_GROUPS}"
            )
        if not is_lined_up and self._size > 1:
            self.doubts.append(LOST)
        return values
