"""One step: its batch, its record, and the columns that its groups come from."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_selective.capture import ops
from lightning_selective.capture.batches import Origin, describe_batch, look_up
from lightning_selective.capture.errors import NoGroupsError
from lightning_selective.capture.graph import Graph
from lightning_selective.capture.nodes import Node
from lightning_selective.capture.watcher import Watcher
from lightning_selective.groups import Groups, Key

Source = Literal["dataset_groups", "group_fn", "the batch", "the step's dict"]


class Column(NamedTuple):
    values: Tensor
    source: Source
    node: Node | None = None
    """Of the tensor that the user's code gave, if it gave one."""


class LoadedBatch(NamedTuple):
    """A batch as the loader gave it, before any cast or transfer hook."""

    graph: Graph
    origin: Origin
    table: Mapping[Key, Tensor] = {}
    """Its rows of ``dataset_groups``."""

    @classmethod
    def of(cls, batch: Any, hold_layers: bool = False, finds_meetings: bool = False) -> "LoadedBatch":
        """``batch`` is None if its way to the step is not followed."""
        graph = Graph(hold_layers, finds_meetings)
        return cls(graph, Origin(graph, batch))


class Step:
    """Create it before the step runs, since the step may change its batch."""

    def __init__(self, batch: Any, scheme: Groups, group_fn: Callable[[Any], Any] | None, loaded: LoadedBatch) -> None:
        self.batch, self.scheme, self.graph, self.loaded = batch, scheme, loaded.graph, loaded.origin
        self.origin = Origin(self.graph, batch)
        self.doubts: tuple[str, ...] = ()
        """Reasons why the columns may be wrong."""
        self._has_function = group_fn is not None
        self.columns = {key: Column(values, "dataset_groups") for key, values in loaded.table.items()}
        wanted = [key for key in scheme.keys if key not in self.columns]
        if group_fn is not None and wanted:
            given = self._call(group_fn)
            self._add_columns(given if isinstance(given, Mapping) else {wanted[0]: given}, wanted, "group_fn")
            wanted = [key for key in wanted if key not in self.columns and isinstance(given, Mapping)]
        self._add_columns(batch, wanted, "the batch")

    @property
    def batch_tensors(self) -> list[Tensor]:
        return list(self.origin.tensors.values())

    def _call(self, group_fn: Callable[[Any], Any]) -> Any:
        batch = self.batch
        if any(self._uncast(tensor) is not tensor for tensor in self.batch_tensors):
            try:
                with Watcher(self.graph):
                    return group_fn(apply_to_collection(batch, Tensor, self._uncast))
            except RuntimeError:  # it needs the cast, as it does if it runs a network
                self.doubts += ("`group_fn` had to read the batch after Lightning rounded it to half precision",)
        with Watcher(self.graph):
            return group_fn(batch)

    def _uncast(self, tensor: Tensor) -> Tensor:
        """The values that the loader gave, if Lightning has rounded them. In bfloat16, the year 1999 is 2000."""
        if not tensor.is_floating_point() or tensor.element_size() > 2:
            return tensor
        cast = node = self.graph.node_of(tensor)
        while node.name in ops.CASTS and node not in self.loaded.tensors:
            node = node.operands[0]
        if node not in self.loaded.tensors or node.dtype == tensor.dtype:
            return tensor
        exact = self.loaded.tensors[node].to(tensor.device, copy=True)
        self.graph.bind(exact, cast)
        return exact

    def _add_columns(self, container: Any, keys: list[Key], source: Source) -> None:
        for key in keys:
            values = look_up(container, key)
            if isinstance(values, Tensor):
                column = self.scheme.to_tensor(key, self._uncast(values))
                self.columns[key] = Column(column.clone(), source, self.graph.node_of(values))
            elif values is not None:
                self.columns[key] = Column(self.scheme.to_tensor(key, values), source)

    def take_returned(self, outputs: Any, prefer: bool) -> None:
        """Read the columns of the step's dict that are still missing, or with ``prefer`` also those of the batch."""
        if not isinstance(outputs, Mapping):
            return
        keys = [key for key in self.scheme.keys if key not in self.columns and not self._has_function]
        keys += [key for key, column in self.columns.items() if prefer and column.source == "the batch"]
        self._add_columns(outputs, keys, "the step's dict")

    def require_columns(self, stage: str) -> None:
        if not (missing := [key for key in self.scheme.keys if key not in self.columns]):
            return
        what = f"group_key={missing[0]!r}" if len(self.scheme.keys) == 1 else f"the column {missing[0]!r}"
        asked = "`group_fn` did not return them" if self._has_function else f"{what} is not in the batch"
        raise NoGroupsError(
            f"SelectiveCallback found no groups for the {stage} stage: {asked}, and the batch is "
            f"{describe_batch(self.batch)}. Pass group_key=<position or key in the batch>, or group_fn=lambda batch: "
            f'..., or, if batches hold no group, dataset_groups={{"{stage}": ids}} with one id per row of the dataset.'
        )

    def describe_groups(self) -> str:
        by_source: dict[str, list[str]] = {}
        for key, column in self.columns.items():
            if key in self.scheme.keys:
                by_source.setdefault(column.source, []).append(repr(key))
        is_named = len(self.scheme.keys) > 1
        return " and ".join(
            f"{source} ({', '.join(keys)})" if is_named or source.startswith("the") else source
            for source, keys in by_source.items()
        )
