"""One step: its batch, its tracer, and the columns that its groups come from."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_selective.groups import Groups, Key
from lightning_selective.monitor.tracing.batch import Batch, describe_batch, look_up
from lightning_selective.monitor.tracing.errors import NoGroupsError
from lightning_selective.monitor.tracing.facts import UNKNOWN, Facts
from lightning_selective.monitor.tracing.tracer import Tracer

Source = Literal["dataset_groups", "group_fn", "the batch", "the step's dict"]


class GroupColumn(NamedTuple):
    values: Tensor
    source: Source
    facts: Facts = UNKNOWN
    """Of the tensor that the user's code gave, if it gave one."""


class Step:
    """Create it before the step runs, since the step may change its batch.

    Args:
        tracer: It may have followed the batch from its loader already.
        loaded: In that case, the batch as the loader gave it.
        table: The batch's rows of ``dataset_groups``.
    """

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
        self.batch = Batch(tracer.memory, batch)
        self.loaded = loaded or self.batch
        self.columns = {key: GroupColumn(values, "dataset_groups") for key, values in (table or {}).items()}
        wanted = [key for key in scheme.keys if key not in self.columns]
        if group_fn is not None and wanted:
            exact = batch if loaded is None else apply_to_collection(batch, Tensor, self._uncast, allow_frozen=True)
            with tracer:
                result = group_fn(exact)
            self._add_columns(result if isinstance(result, Mapping) else {wanted[0]: result}, wanted, "group_fn")
            wanted = [key for key in wanted if key not in self.columns and isinstance(result, Mapping)]
        self._add_columns(batch, wanted, "the batch")
        for key, column in self.columns.items():
            if key != scheme.cluster and column.facts.values in self.batch.by_trail:
                tracer.group_columns |= column.facts.origins

    def _uncast(self, tensor: Tensor) -> Tensor:
        """The values that the loader gave, if Lightning has rounded them. In bfloat16, the year 1999 is 2000."""
        if tensor.element_size() > 2 or not tensor.is_floating_point():
            return tensor
        facts = self.tracer.memory.facts_of(tensor)
        before = self.batch.by_trail[facts.trail].before if facts.trail in self.batch.by_trail else UNKNOWN
        original = self.loaded.by_trail.get(before.trail)
        if original is None or before.values is not before.trail or before.form != "same":
            return tensor
        exact = original.tensor.to(tensor.device, copy=True).reshape(tensor.shape)
        self.tracer.memory.remember(exact, facts)
        return exact

    def _add_columns(self, container: Any, keys: list[Key], source: Source) -> None:
        for key in keys:
            values = look_up(container, key)
            if isinstance(values, Tensor):
                column = self.scheme.to_tensor(key, self._uncast(values)).clone()
                self.columns[key] = GroupColumn(column, source, self.tracer.memory.facts_of(values))
            elif values is not None and (container is self.given or values is not look_up(self.given, key)):
                self.columns[key] = GroupColumn(self.scheme.to_tensor(key, values), source)

    def take_returned(self, outputs: Any, prefer: bool) -> None:
        """Read the columns of the step's dict that are still missing, or with ``prefer`` also those of the batch."""
        if isinstance(outputs, Mapping):
            keys = [key for key in self.scheme.keys if key not in self.columns and self.group_fn is None]
            keys += [key for key, column in self.columns.items() if prefer and column.source == "the batch"]
            self._add_columns(outputs, keys, "the step's dict")

    def require_columns(self, stage: str) -> None:
        missing = [key for key in self.scheme.keys if key not in self.columns]
        if not missing:
            return
        what = f"group_key={missing[0]!r}" if len(self.scheme.keys) == 1 else f"the column {missing[0]!r}"
        asked = "`group_fn` did not return them" if self.group_fn else f"{what} is not in the batch"
        raise NoGroupsError(
            f"SelectiveCallback found no groups for the {stage} stage: {asked}, and the batch is "
            f"{describe_batch(self.given)}. Pass group_key=<position or key in the batch>, or group_fn=lambda batch: "
            f'..., or, if batches hold no group, dataset_groups={{"{stage}": ids}} with one id per row of the dataset.'
        )

    def describe_groups(self) -> str:
        by_source: dict[str, list[str]] = {}
        for key in self.scheme.keys:
            by_source.setdefault(self.columns[key].source, []).append(repr(key))
        is_named = len(self.scheme.keys) > 1
        return " and ".join(
            f"{source} ({', '.join(keys)})" if is_named or source.startswith("the") else source
            for source, keys in by_source.items()
        )
