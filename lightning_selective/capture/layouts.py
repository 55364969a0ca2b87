"""Scores and targets of any shape as one row for each prediction."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.matching import RowMatcher
from lightning_selective.capture.nodes import Node
from lightning_selective.capture.scores import core_of
from lightning_selective.capture.step import Step
from lightning_selective.functional import inputs
from lightning_selective.predictions import Predictions

SEVERAL_LABELS = 'has several labels per row. If each is a yes or no of its own, name them with labels=["a", "b", ...]'


class Flat(NamedTuple):
    scores: Tensor
    """``[N]``, ``[N, K]``, or ``[N, L]`` for several labels."""
    target: Tensor
    class_dim: int | None = None
    """The dimension of the original target along which its elements belong to one prediction."""
    scores_dim: int | None = None
    """The same for the original scores."""


def flatten(scores: Tensor, target: Tensor, labels: int | None, class_dim: int | None = None) -> Flat:
    """``class_dim`` is where the scores have their classes, if the loss function says so."""
    inputs.check_tensor("preds", scores)
    inputs.check_tensor("target", target)
    if labels is None and target.ndim == 1 and scores.ndim == 2 and scores.shape[1] > 1:
        return Flat(scores, target, None, 1)
    if class_dim is None and scores.numel() == target.numel():
        if labels is None or scores.ndim < 2:
            return Flat(scores.reshape(-1), target.reshape(-1))
        dim = scores.ndim - 1 if scores.shape[-1] == labels else 1
        if scores.shape[dim] != labels or scores.shape != target.shape:
            raise WiringError(f"`labels` names {labels} labels, but the scores have shape {list(scores.shape)}.")
        return Flat(scores.movedim(dim, -1).reshape(-1, labels), target.movedim(dim, -1).reshape(-1, labels), dim, dim)
    if labels is not None:
        raise WiringError(
            f"`labels` needs one score and one target for each label, but the scores have shape {list(scores.shape)} "
            f"and the target {list(target.shape)}, or the loss is over classes. Leave `labels` out."
        )
    if class_dim is None:
        class_dim = scores.ndim - 1 if scores.shape[:-1] == target.shape or scores.ndim <= 2 else 1
    flat = scores.movedim(class_dim, -1).reshape(-1, scores.shape[class_dim])
    if target.shape == scores.shape and target.is_floating_point():  # one-hot or smoothed
        return Flat(flat, target.argmax(class_dim).reshape(-1), class_dim, class_dim)
    return Flat(flat[:, 0] if flat.shape[1] == 1 else flat, target.reshape(-1), None, class_dim)


def has_unnamed_labels(step: Step, scores: Tensor, target: Tensor, node: Node | None) -> bool:
    """Whether there are several yes-or-no scores a row, and nothing says that they are tokens or pixels."""
    if scores.shape != target.shape or scores.ndim < 2 or scores.shape[-1] == 1:
        return False
    for shape in (scores.shape, *([] if node is None else [core_of(node).shape])):
        if (len(shape) > 3 and shape[1] == 1) or (len(shape) == 3 and shape[2] == 1):  # the model has one output
            return False
    shapes = (step.scheme.row_shape(column.values) for column in step.columns.values())
    return not any(shape == scores.shape for shape in shapes)


def like_target(values: Tensor, flat: Flat) -> Tensor:
    """Values that are shaped like the original target, in the layout of the flat one."""
    if flat.class_dim is None or values.numel() == len(flat.target):
        return values.reshape(flat.target.shape)
    rows = values.movedim(flat.class_dim, -1).reshape(len(flat.target), -1)
    return rows if flat.target.ndim == 2 else rows.any(1)


class Cells(NamedTuple):
    """Where the entries of ``labels[known]`` lie in the table that they were picked from."""

    place: Tensor
    """``[M]``: each entry's place in the flattened ``[N, L]``."""
    shape: tuple[int, int]

    def as_table(self, entries: Tensor, fill: float) -> Tensor:
        table = entries.new_full((self.shape[0] * self.shape[1],), fill)
        return table.index_copy(0, self.place, entries).view(self.shape)

    def by_row(self, entries: Tensor) -> Tensor:
        """One entry for each row. A row without any gets the first, and has nothing to count."""
        places = torch.arange(len(entries), device=entries.device)
        return entries[places.new_zeros(self.shape[0]).scatter(0, self.place // self.shape[1], places)]  # any will do

    def as_rows(self, flat: Predictions) -> Predictions:
        counted = torch.ones_like(flat.target, dtype=torch.bool) if flat.counted is None else flat.counted
        return flat._replace(
            preds=self.as_table(flat.preds, 0),
            target=self.as_table(flat.target, 0),
            groups={key: self.by_row(column) for key, column in flat.groups.items()},
            confidence=None if flat.confidence is None else self.as_table(flat.confidence, 0),
            clusters=None,
            features=None if flat.features is None else self.by_row(flat.features),
            counted=self.as_table(counted, False),
            untraced=None if flat.untraced is None else self.as_table(flat.untraced, False).any(1),
        )


def find_cells(step: Step, matcher: RowMatcher, labels: int) -> Cells:
    source = next((each for each in matcher.sources if each.shape[1:] == (labels,)), None)
    numbers = None if source is None else matcher.numbers(step.origin, tuple(source.shape))
    if source is None or numbers is None:
        raise WiringError(
            f"The scores are flat, and cannot be followed back to a table of {labels} labels in the batch. Keep them "
            "as [N, L], and mask the unknown labels with NaN targets or with the loss's `weight`."
        )
    place = matcher.spelled_out(numbers, source.shape.numel()) - 1
    return Cells(place.clamp_min(0), (source.shape[0], labels))
