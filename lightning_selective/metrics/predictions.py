"""`Predictions`: one batch, in the form that every monitor counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import LEFT_OUT, NO_CLASSES, num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.functional.rows import class_ids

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
    groups: Mapping[int | str, Tensor]
    """The columns that the groups are made from."""
    input_type: InputType | None = "logits"
    """None if nothing says what the scores are. They are then logits, unless all of them could be probabilities."""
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
    """The number of classes, if ``preds`` are class ids. Such rows say only whether they are right or wrong."""
    cluster_name: str | None = None
    """What ``clusters`` are, if they are the user's own and not the batch rows."""
    confidence_kind: Literal["own", "second_opinion"] = "own"
    """Where ``confidence`` comes from, if there is one."""
    decision_threshold: float | None = None
    """The threshold on the probability that the step itself uses. It replaces the task's, if that is the default."""

    @property
    def num_classes(self) -> int:
        return self.classes or (2 if self.target.ndim == 2 else num_classes(self.preds))

    def labels(self) -> Tensor:
        """``target`` as int64 class ids, with `LEFT_OUT` where a row does not count and −1 where it is bad."""
        label = class_ids(self.target, self.num_classes, None)
        target = self.target if self.target.is_floating_point() else label
        is_left_out = target.isnan() | (target == self.ignore_index)
        if self.counted is not None:
            is_left_out |= ~self.counted
        return label.clamp_min(-1).masked_fill_(is_left_out, LEFT_OUT)

    def without_classes(self) -> "Predictions":
        """Read ``target`` as whether each row is correct. Any value but 0 and 1 stays, and so is bad or left out."""
        is_correct = self.target == 1
        return self._replace(
            preds=(~is_correct).long(),
            target=self.target.masked_fill(is_correct, 0),
            classes=NO_CLASSES,
            input_type="logits",
            decision_threshold=None,
        )

    def with_labels(self) -> "Predictions":
        """The same rows, with `labels` as their ``target``."""
        return self._replace(target=self.labels(), ignore_index=LEFT_OUT, counted=None)

    def take(self, rows: Tensor | slice) -> "Predictions":
        return self.map(lambda column: column[rows])

    def map(self, change: Callable[[Tensor], Any]) -> "Predictions":
        """Apply ``change`` to every tensor, including the group columns."""
        changed = Predictions._make(change(value) if isinstance(value, Tensor) else value for value in self)
        return changed._replace(groups={key: change(column) for key, column in self.groups.items()})

    def layout(self) -> "Predictions":
        """The same with each tensor's `layout_of` in its place. Batches of one layout can be joined."""
        return self.map(layout_of)


def join(batches: Sequence[Predictions]) -> Predictions:
    """Concatenate batches. A column that only some of the batches have is left out."""
    return batches[0] if len(batches) == 1 else Predictions._make(map(_joined, zip(*batches, strict=True)))


def _joined(parts: Sequence[Any]) -> Any:
    """One field of several batches."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: torch.cat([part[key] for part in parts]) for key in first}
    if not isinstance(first, Tensor):
        return first
    return None if any(part is None for part in parts) else torch.cat(list(parts))


def layout_of(column: Tensor) -> tuple[Any, ...]:
    return column.shape[1:], column.dtype, column.device
