"""The record of one step: the tensors of its batch, and the columns that its groups come from."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_selective.groups import Groups, Key
from lightning_selective.monitor.tracing.errors import NoGroupsError
from lightning_selective.monitor.tracing.tracer import Tracer
from lightning_selective.monitor.tracing.values import Lineage, Value

MAX_DEPTH = 5
"""How deeply the containers of a batch are searched."""

# Where a group column can come from, in the words of the verdict.
TABLE, BATCH, RETURNED = "dataset_groups", "the batch", "the step's dict"


def parts_of(container: Any) -> list[Any]:
    """Return the items, values or attributes of a batch, or of a part of one."""
    if isinstance(container, (tuple, list)):
        return list(container)
    if isinstance(container, Mapping):
        return list(container.values())
    is_function = callable(container) and not hasattr(container, "keys")
    if is_function or isinstance(container, (Tensor, nn.Module, Iterator, str, int, float)):
        return []
    slots = (name for kind in type(container).__mro__ for name in getattr(kind, "__slots__", ()))
    return [*getattr(container, "__dict__", {}).values(), *(getattr(container, name, None) for name in slots)]


def tensors_in(container: Any, depth: int = 0) -> Iterator[tuple[Tensor, list[Any]]]:
    """Yield each tensor with its siblings: the inner list that it is an item of, or else an empty list."""
    if isinstance(container, Tensor):
        yield container, []
    elif depth < MAX_DEPTH:
        parts = parts_of(container)
        is_inner_list = depth and isinstance(container, (tuple, list))
        for part in parts:
            if isinstance(part, Tensor):
                yield part, parts if is_inner_list else []
            elif part is not None:
                yield from tensors_in(part, depth + 1)


class Column(NamedTuple):
    """One tensor of the batch."""

    tensor: Tensor
    shape: torch.Size
    lineage: Lineage
    before: Value
    """What was known of the tensor before it became part of this batch."""
    siblings: list[Any]

    def is_one_row(self, unit: tuple[int, ...]) -> bool:
        """Return whether its siblings are one tensor for each row, as opposed to whole columns."""
        has_one_each = (len(self.siblings),) == unit
        return has_one_each and not all(getattr(each, "shape", ())[:1] == unit for each in self.siblings)

    def row_numbers(self, unit: tuple[int, ...], time_major: bool | None) -> Tensor:
        """Return the row of each element, counted from 1, or zeros if the column does not have such rows."""
        shape, lineage = self.shape, self.lineage
        if self.is_one_row(unit):
            return lineage.numbers().fill_(1 + [each is self.tensor for each in self.siblings].index(True))
        numbers = torch.arange(1, math.prod(unit) + 1, dtype=torch.int32, device=lineage.device)
        is_leading = shape[: len(unit)] == unit
        if shape[1:2] == unit and (time_major or not is_leading):
            return numbers.view(-1, *[1] * (len(shape) - 2)).expand(shape)
        if is_leading or unit == (1,):
            return numbers[:, None].expand(-1, lineage.size // max(1, len(numbers)))
        return lineage.numbers().zero_()


class Batch:
    """The tensors of a batch at one moment: as the loader gave them, or as the step gets them."""

    def __init__(self, tracer: Tracer, batch: Any) -> None:
        self.columns: list[Column] = []
        self.by_lineage: dict[object, Any] = {}
        for tensor, siblings in tensors_in(batch):
            before = tracer.memory.look_up(tensor)
            if before.lineage in self.by_lineage:
                continue  # The tensor is in the batch twice.
            lineage = Lineage(tensor, [before.lineage] if before.lineage else ())
            own = frozenset([len(self.columns)])
            tracer.memory.remember(tensor, Value(lineage, own, identity=lineage, origins=own))
            self.by_lineage[lineage] = column = Column(tensor, tensor.shape, lineage, before, siblings)
            self.columns.append(column)

    @property
    def device(self) -> torch.device:
        """The accelerator that holds some of it, or else the CPU."""
        devices = (column.lineage.device for column in self.columns if column.lineage.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def has_copy_of(self, target: Tensor) -> Tensor:
        """Tell whether a column has the target's values in their order, apart from its own NaNs."""
        is_found = target.new_zeros((), dtype=torch.bool)
        for column in self.columns:
            if column.tensor.numel() == target.numel():
                given = column.tensor.to(target.device).reshape(target.shape)
                is_found = is_found | ((given == target) | given.isnan()).all()
        return is_found

    def elements(self, origins: frozenset[int]) -> tuple[dict[Lineage, Any], int]:
        """Return the starts for `follow` that number each element of these columns, and how many there are."""
        starts, size = {}, 0
        for origin in origins:
            lineage = self.columns[origin].lineage
            starts[lineage] = lambda lineage=lineage, offset=size: lineage.numbers() + offset
            size += lineage.size
        return starts, size

    def rows(self, unit: tuple[int, ...], time_major: bool | None) -> dict[Lineage, Any]:
        """Return the starts for `follow` that number each row, for a ``unit`` of ``(N,)``, or token, for ``(N, T)``."""
        return {column.lineage: partial(column.row_numbers, unit, time_major) for column in self.columns}


class GroupColumn(NamedTuple):
    """The values of one group key, where they came from, and what is known of the tensor that held them."""

    values: Tensor
    source: str
    traced: Value = Value()


class Step:
    """The batch and the groups of one step. Create it before the step runs, since the step may change its batch.

    Args:
        tracer: The step's tracer, which may have followed the batch from its loader already.
        loaded: In that case, the batch as the loader gave it.
        table: The batch's rows of ``dataset_groups``.
    """

    note: Any = None
    """The loader's `Note` on the batch, if the loader is tracked."""
    arguments: tuple[Any, ...] = ()
    """Those with which to call the step again."""
    lost_table: str | None = None
    """Why the batch's rows cannot be found in a table that holds only metadata for the search."""

    def __init__(
        self,
        batch: Any,
        scheme: Groups,
        group_fn: Callable[[Any], Any] | None,
        tracer: Tracer,
        loaded: Batch | None = None,
        table: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self.given, self.scheme, self.group_fn, self.tracer = batch, scheme, group_fn, tracer
        self.batch = Batch(tracer, batch)
        self.loaded = loaded or self.batch
        self.columns = {key: GroupColumn(values, TABLE) for key, values in (table or {}).items()}
        wanted = self._missing_keys()
        if group_fn and wanted:
            exact = apply_to_collection(batch, Tensor, self._uncast, allow_frozen=True) if loaded else batch
            with tracer:
                result = group_fn(exact)
            is_mapping = isinstance(result, Mapping)
            self._add_columns(result if is_mapping else {wanted[0]: result}, wanted, "group_fn")
            wanted = self._missing_keys() if is_mapping else []
        self._add_columns(batch, wanted, BATCH)
        for key, column in self.columns.items():
            if key != scheme.cluster and column.traced.identity in self.batch.by_lineage:
                tracer.comparisons.group_columns |= column.traced.origins

    def _missing_keys(self) -> list[Key]:
        return [key for key in self.scheme.keys if key not in self.columns]

    def _uncast(self, tensor: Tensor) -> Tensor:
        """Return the values that the loader gave, if Lightning has rounded them. In bfloat16, 1999 is 2000."""
        if tensor.element_size() > 2 or not tensor.is_floating_point():
            return tensor
        value = self.tracer.memory.look_up(tensor)
        column: Any = self.batch.by_lineage.get(value.lineage)
        original = column and self.loaded.by_lineage.get(column.before.identity)
        if not original or column.before.lineage is not original.lineage or column.before.form != "same":
            return tensor
        exact = original.tensor.to(tensor.device, copy=True).reshape(tensor.shape)
        self.tracer.memory.remember(exact, value)
        return exact

    def _add_columns(self, container: Any, keys: list[Key], source: str) -> None:
        for key in keys:
            values = _look_up(container, key)
            if isinstance(values, Tensor):
                column = self.scheme.to_tensor(key, self._uncast(values)).clone()
                self.columns[key] = GroupColumn(column, source, self.tracer.memory.look_up(values))
            elif values is not None and (container is self.given or values is not _look_up(self.given, key)):
                self.columns[key] = GroupColumn(self.scheme.to_tensor(key, values), source)

    def take_returned(self, outputs: Mapping[Any, Any], prefer: bool) -> None:
        """Read missing columns from the step's dict. With ``prefer``, its columns also replace those of the batch."""
        keys = [] if self.group_fn else self._missing_keys()
        keys += [key for key, column in self.columns.items() if prefer and column.source == BATCH]
        self._add_columns(outputs, keys, RETURNED)

    def require_columns(self, stage: str) -> None:
        """Raise unless every group key has its column."""
        for key in self._missing_keys():
            cause = f"`group_fn` did not return {key!r}" if self.group_fn else f"group_key={key!r} is not in the batch"
            raise NoGroupsError(
                f"SelectiveCallback found no groups for the {stage} stage: {cause}, and the batch is "
                f"{_describe(self.given)}. Pass group_key=<position or key in the batch>, or group_fn=lambda batch: "
                f'..., or, if batches hold no group, dataset_groups={{"{stage}": ids}} with one id per row of the '
                "dataset."
            )

    def describe_groups(self) -> str:
        """Say where the groups came from, as in "the batch (2)"."""
        sources = dict.fromkeys(self.columns[key].source for key in self.scheme.keys)
        keys = ", ".join(map(repr, self.scheme.keys))
        return keys and f"{' and '.join(sources)} ({keys})"


def _look_up(container: Any, key: Key) -> Any:
    if isinstance(container, (tuple, list)) and isinstance(key, int):
        return container[key] if -len(container) <= key < len(container) else None
    if isinstance(container, Mapping):
        return container.get(key)
    value = getattr(container, str(key), None)
    return None if callable(value) else value


def _describe(batch: Any) -> str:
    kind = type(batch).__name__
    if isinstance(batch, Tensor):
        return f"{batch.dtype} {list(batch.shape)}"
    if isinstance(batch, (tuple, list)):
        return f"a {kind} of {len(batch)} ({', '.join(map(_describe, batch[:6]))})"
    keys = batch if isinstance(batch, Mapping) else getattr(batch, "__dict__", None)
    return f"a {kind} with the keys {list(keys)}" if keys else f"a {kind}"
