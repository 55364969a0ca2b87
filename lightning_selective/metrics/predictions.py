"""The record of one batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options
from lightning_selective.functional.inputs import LEFT_OUT, num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.functional.scores import class_ids
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import columns_of, is_table

LARGE_BATCH = 2**18
"""Beyond this many values, ``preds`` may be the caller's own memory: whoever keeps or changes them must copy them."""
TABLE_ROW = "row of the table"
"""The key, among a batch's group columns, of each prediction's place in the user's table."""
UNTRACED = (
    "{:,} prediction(s) do not come from exactly one row that has a group. That happens with soft targets, as mixup "
    "makes, and when `group_fn` picks other rows than the step does. Return the groups from the step, in the order of "
    'its rows: {{"logits": logits, "target": target, "group": groups}}'
)


class Predictions(NamedTuple):
    """One batch, or one chunk of a file. Each tensor has a row for each prediction, and nothing else writes to it."""

    preds: Tensor
    """``[N]`` or ``[N, K]`` scores, ``[N, L]`` for several labels, or ``[N]`` class ids if ``classes`` is set."""
    target: Tensor
    groups: Mapping[Key, Tensor]
    """The columns that the groups are made from."""
    input_type: InputType = "logits"
    ignore_index: int | None = LEFT_OUT
    confidence: Tensor | None = None
    clusters: Tensor | None = None
    """The batch row of each prediction, if a row may have several."""
    features: Tensor | None = None
    counted: Tensor | None = None
    """Boolean, shaped like ``target``: false where the loss masks it out."""
    untraced: Tensor | None = None
    """Boolean: the predictions whose group could not be found."""
    classes: int | None = None
    cluster_name: str | None = None
    """What ``clusters`` are, if they are the user's own and not the batch rows."""
    confidence_kind: Literal["own", "second_opinion"] = "own"
    """Where ``confidence`` comes from, if there is one."""
    assumes_logits: bool = False
    """Whether nothing says what the scores are. They are then refused if all of them could be probabilities."""
    decision_threshold: float | None = None
    """The threshold on the probability that the step itself uses. It replaces the task's, if that is the default."""

    @property
    def num_classes(self) -> int:
        return self.classes or (2 if self.target.ndim == 2 else num_classes(self.preds))

    def labels(self) -> Tensor:
        """``target`` as int64 class ids, with `LEFT_OUT` where a row does not count and −1 where it is bad."""
        target = self.target if self.target.is_floating_point() else self.target.long()
        label = class_ids(target, self.num_classes, self.ignore_index)
        if self.ignore_index != LEFT_OUT:
            label = label.masked_fill(label == LEFT_OUT, -1)
            if self.ignore_index is not None:
                label.masked_fill_(target == self.ignore_index, LEFT_OUT)
            label.masked_fill_(target.isnan(), LEFT_OUT)
        return label if self.counted is None else torch.where(self.counted, label, LEFT_OUT)

    def read_as(self, input_type: InputType | None, ignore_index: int | None) -> "Predictions":
        """With the options as a user gives them."""
        return self._replace(
            input_type=options.check_input_type(input_type),
            ignore_index=options.check_ignore_index(ignore_index),
            assumes_logits=input_type is None,
        )

    def with_labels(self) -> "Predictions":
        return self._replace(target=self.labels(), ignore_index=LEFT_OUT, counted=None)

    def as_dict(self, scheme: Groups) -> dict[str, Tensor]:
        """The columns that `SelectiveCallback.on_predictions` shows. They are copies, as the user may change them."""
        label = self.labels()
        target = self.target if self.counted is None else label
        group = scheme.assign(self.groups, label if label.ndim == 1 else label[:, 0], self.num_classes).groups
        columns = {self.input_type: self.preds, "target": target, "group": group, "confidence": self.confidence}
        return {name: column.clone() for name, column in columns.items() if column is not None}

    def take(self, rows: Tensor | slice) -> "Predictions":
        return self.map(lambda column: column[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Predictions":
        """Change each of `columns`, in their order."""
        fields: list = [change(value) if isinstance(value, Tensor) else value for value in self]
        return Predictions(*fields)._replace(groups={key: change(column) for key, column in self.groups.items()})

    def columns(self) -> list[Tensor]:
        return [value for value in self if isinstance(value, Tensor)] + list(self.groups.values())

    def with_columns(self, columns: Sequence[Tensor]) -> "Predictions":
        replacements = iter(columns)
        return self.map(lambda _: next(replacements))

    def form(self) -> list[Any]:
        """All but the contents of `columns`. Batches of one form can be joined."""
        fields = (Tensor if isinstance(value, Tensor) else value for value in self if value is not self.groups)
        return [*fields, *self.groups]


def join(batches: Sequence[Predictions]) -> Predictions:
    """A column that only some of the batches have is left out."""
    first = batches[0]
    if len(batches) == 1:
        return first
    columns: dict[str, Any] = {}
    for name, parts in zip(first._fields, zip(*batches, strict=True), strict=True):
        if any(isinstance(part, Tensor) for part in parts):
            columns[name] = None if any(part is None for part in parts) else torch.cat(parts)
    groups = {key: torch.cat([batch.groups[key] for batch in batches]) for key in first.groups}
    return first._replace(groups=groups, **columns)


def from_arguments(
    scheme: Groups, labels: Sequence[str] | None, preds: Any, target: Any, groups: Any, confidence: Any, clusters: Any
) -> Predictions:
    """The arguments of `SelectiveMonitor.update`, with their types and shapes checked."""
    inputs.check_preds(preds)
    inputs.check_tensor("target", target)
    if labels is not None:
        if preds.shape != target.shape or preds.shape[1:] != (len(labels),):
            raise ValueError(
                f"With {len(labels)} `labels`, `preds` and `target` must both have shape [N, {len(labels)}], got "
                f"{list(preds.shape)} and {list(target.shape)}."
            )
    elif target.ndim == 2 and target.shape[1] > 1:
        raise ValueError(
            f"`target` must have shape [N], got {list(target.shape)}. For a multi-label task, name its columns with "
            "`labels`. For a one-hot target, pass target.argmax(1)."
        )
    else:
        preds, target = (each.squeeze(1) if each.shape[1:] == (1,) else each for each in (preds, target))
    for name, column in (("target", target), ("confidence", confidence)):
        if column is not None:
            is_per_label = labels is not None and getattr(column, "shape", None) == preds.shape
            inputs.check_column(name, column[:, 0] if is_per_label else column, preds)
    if clusters is not None:
        inputs.check_clusters(clusters, preds)
        clusters = clusters.to(torch.int64, copy=True)
    columns = _group_columns(scheme, groups, preds)
    return Predictions(
        preds.detach(), target, columns, confidence=confidence, clusters=clusters, cluster_name="clusters"
    )


def _group_columns(scheme: Groups, groups: Any, preds: Tensor) -> dict[Key, Tensor]:
    if not scheme.keys:
        if groups is not None:
            raise ValueError("`groups` were passed, but the monitor was made without any. Give it their number.")
        return {}
    if groups is None:
        raise TypeError(f"`groups` is missing: there are {len(scheme.names)} groups, so pass each row's.")
    if not is_table(groups) and len(scheme.keys) > 1:
        raise ValueError(f"`groups` must be a dict or a DataFrame with the columns {list(scheme.keys)}.")
    given = columns_of(groups, scheme.keys) if is_table(groups) else {scheme.keys[0]: groups}
    columns = {key: to_device(scheme.to_tensor(key, given[key]), preds.device).clone() for key in scheme.keys}
    for key, column in columns.items():
        if scheme.row_shape(column) != preds.shape[:1]:
            raise ValueError(
                f"`groups` must have one entry for each of the {len(preds)} rows of `preds`, or be boolean of shape "
                f"[{len(preds)}, {len(scheme.names)}], but {key!r} has shape {list(column.shape)}."
            )
    return columns
