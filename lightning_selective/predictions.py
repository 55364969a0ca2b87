"""The record of one batch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.functional.inputs import num_classes
from lightning_selective.functional.options import InputType
from lightning_selective.groups import Key, Scheme

LEFT_OUT = -100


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

    @property
    def num_classes(self) -> int:
        return self.classes or (2 if self.target.ndim == 2 else num_classes(self.preds))

    def labels(self) -> Tensor:
        """``target`` as int64 class ids, with `LEFT_OUT` where a row does not count and −1 where it is bad."""
        target = self.target
        if target.is_floating_point() and (target.ndim == 2 or self.preds.ndim == 1):
            label = (target >= 0.5).long().masked_fill_((target < 0) | (target > 1), -1)
            label.masked_fill_(target.isnan(), LEFT_OUT)
        elif target.is_floating_point():
            raise TypeError(f"`target` must be integer class ids when there is a score per class, got {target.dtype}.")
        else:
            label = target = target.long()
            if self.ignore_index != LEFT_OUT:
                label = label.masked_fill(label == LEFT_OUT, -1)
        if self.ignore_index is not None:
            label = label.masked_fill(target == self.ignore_index, LEFT_OUT)
        return label if self.counted is None else torch.where(self.counted, label, LEFT_OUT)

    def with_labels(self) -> "Predictions":
        return self._replace(target=self.labels(), ignore_index=LEFT_OUT, counted=None)

    def as_dict(self, scheme: Scheme) -> dict[str, Tensor]:
        """The columns that `SelectiveCallback.on_predictions` shows. They are copies, as the user may change them."""
        label = self.labels()
        target = self.target if self.counted is None else label
        group = scheme.assign(self.groups, label if label.ndim == 1 else label[:, 0], self.num_classes).groups
        columns = {self.input_type: self.preds, "target": target, "group": group, "confidence": self.confidence}
        return {name: column.clone() for name, column in columns.items() if column is not None}

    def take(self, rows: Tensor | slice) -> "Predictions":
        return self.map(lambda column: column[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Predictions":
        columns: dict = {name: change(value) for name, value in self._asdict().items() if isinstance(value, Tensor)}
        return self._replace(groups={key: change(column) for key, column in self.groups.items()}, **columns)
