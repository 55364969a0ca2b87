"""The DRO switch: taking over the loss of one training step that knows nothing of groups."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.capture import layouts, losses, masks, scores
from lightning_selective.capture.errors import UNTRACED, WiringError, no_takeover
from lightning_selective.capture.losses import LossCall
from lightning_selective.capture.matching import LOST, RowMatcher
from lightning_selective.capture.step import Step
from lightning_selective.capture.watcher import Watcher
from lightning_selective.functional.rows import with_ungrouped
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Groups
from lightning_selective.predictions import LEFT_OUT, Predictions
from lightning_selective.training.dro import GroupDRO, weigh

_NO_GRADIENT = "its loss call is not part of the loss that it trains on: its gradient is 0"


class Training(NamedTuple):
    """What stays the same from step to step."""

    dro: GroupDRO
    labels: int | None
    process_group: Any
    faults: Tensor
    """``[2 + keys]``, added to on the device: untraced rows, losses with no gradient, and each key's bad values."""
    gradients: list[Tensor]
    """Those that reached the DRO loss in this batch."""

    def note_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients.append(gradient)


class Takeover(Watcher):
    """Replaces the result of the step's one loss call, or of the sum that the step makes of an unreduced one."""

    def __init__(self, step: Step, training: Training, update: bool, time_major: bool) -> None:
        super().__init__(step.graph, step.batch_tensors)
        self.step, self.training, self.update, self.time_major = step, training, update, time_major
        self.problem: str | None = None
        self.doubts = list(step.doubts)
        self._unreduced: Tensor | None = None

    def on_loss(self, call: LossCall, func: Callable[..., Tensor]) -> Tensor:
        if not (torch.is_grad_enabled() and call.scores.requires_grad):
            return func(**call.arguments)  # computed only to be logged
        self.calls.append(call)
        if len(self.calls) > 1:
            return func(**call.arguments)
        if call.nodes and _inside_checkpoint():
            raise no_takeover("its loss call is inside torch.utils.checkpoint, which would repeat it unwatched")
        if call.reduction == "none":
            self.problem = (
                f"its call {call} is not the final loss, as in a focal loss"
                if call.nodes
                else "in compiled code, it cannot follow an unreduced loss"
            )
            self._unreduced = func(**call.arguments) if call.nodes else None
            return func(**call.arguments) if self._unreduced is None else self._unreduced.clone()
        divisor = call.target.numel() if call.is_binary and call.reduction == "mean" else 1
        is_mean_of_rows = not call.is_binary and call.reduction == "mean"
        return self._take_over(call, call.unreduced(), masks.weighted_in(call), None if is_mean_of_rows else divisor)

    def after_call(self, result: Any) -> Any:
        """An unreduced loss is taken over where the step sums it up, if only masks and weights came in between."""
        if self._unreduced is None or not (isinstance(result, Tensor) and result.requires_grad):
            return result
        node, call = self.graph.node_of(result), self.calls[0]
        if not masks.is_full_sum(node):
            return result
        elements, self._unreduced = self._unreduced, None
        found = masks.coefficients(self.graph, call, node.operands[0])
        if not found.is_linear or node.name.startswith("nan"):
            return result
        self.problem = None
        counted, weighted = found.values != 0, masks.weighted_in(call)
        counted = counted if weighted is None else counted & weighted
        divisor = node.operands[0].shape.numel() if node.name == "mean" else 1
        elements = elements.masked_fill(~counted, 0.0) * found.values
        return self._take_over(call, elements, counted, divisor, is_by_row=found.has_partial_sums)

    def _take_over(
        self, call: LossCall, elements: Tensor, counted: Tensor | None, divisor: int | None, is_by_row: bool = False
    ) -> Tensor:
        """The user's loss is the sum of ``elements`` over ``divisor``, or torch's own weighted mean if that is None."""
        rows, cells = self._rows(call)
        label = rows.labels()
        known = label != LEFT_OUT if counted is None else (label != LEFT_OUT) & counted.reshape(label.shape)
        elements = elements.reshape(label.shape)
        if cells is not None:
            elements, known = cells.as_table(elements, 0), cells.as_table(known, False)
            rows = cells.as_rows(rows)
        scale: Any = 1
        if known.ndim == 2:
            elements, per_row = elements.masked_fill(~known, 0.0).sum(1), known.sum(1)
            known = per_row > 0
            if not is_by_row:  # each row's mean over its known labels, on the scale of the user's loss
                elements, scale = elements / per_row.clamp_min(1), per_row.sum() / known.sum().clamp_min(1)
        groups, known = self._groups(rows, label, known)

        weight = call.arguments.get("weight")
        uses_weights = divisor is None and weight is not None and not call.is_soft
        weighed = weigh(
            self.training.dro,
            elements,
            groups,
            update=self.update,
            together=True,
            counted=known,
            class_weights=weight[label.clamp_min(0)] if uses_weights else None,  # type: ignore[index]
            process_group=self.training.process_group,
        )
        loss = weighed.loss if divisor is None else weighed.loss * (weighed.rows * scale / max(divisor, 1))
        if call.nodes:
            loss.register_hook(self.training.note_gradient)
        return loss

    def _rows(self, call: LossCall) -> tuple[Predictions, layouts.Cells | None]:
        step, labels = self.step, self.training.labels
        if (
            call.is_binary
            and labels is None
            and layouts.has_unnamed_labels(step, call.scores, call.target, call.nodes.get("input"))
        ):
            raise no_takeover(f"its call {call} {layouts.SEVERAL_LABELS}")
        flat = layouts.flatten(
            call.scores.detach(), call.target.detach(), labels, None if call.is_binary else call.class_dim
        )
        ignore_index = LEFT_OUT if call.is_binary else call.ignore_index
        if not call.nodes:
            columns = self._by_position(call, len(flat.target))
            return Predictions(flat.scores, flat.target, columns, ignore_index=ignore_index), None
        matcher = RowMatcher(step, call.nodes["target"], flat.class_dim, len(flat.target), self.time_major)
        if call.is_soft and (not matcher.sources or any(each.dtype.is_floating_point for each in matcher.sources)):
            raise no_takeover(f"its call {call} has soft targets, as mixup makes")
        columns = matcher.columns()
        self.time_major = matcher.time_major
        self.doubts += matcher.doubts
        is_flat = labels is not None and flat.target.ndim == 1
        cells = layouts.find_cells(step, matcher, labels or 0) if is_flat else None
        return Predictions(
            flat.scores, flat.target, columns, ignore_index=ignore_index, untraced=matcher.untraced
        ), cells

    def _by_position(self, call: LossCall, size: int) -> dict[Any, Tensor]:
        """In compiled code, which has no trail. A target that is the batch's own has its rows in order."""
        source, columns = self.unmoved_source(call.target), {}
        if source is None:
            self.doubts.append(LOST)
        for key, column in self.step.columns.items():
            values = to_device(column.values, call.target.device)
            values = values.flatten(0, len(self.step.scheme.row_shape(values)) - 1)
            if len(values) != size and (source is None or source.shape[0] != len(values)):
                raise no_takeover("in compiled code, it cannot follow a step that drops or repeats rows")
            columns[key] = values if len(values) == size else values.repeat_interleave(size // len(values), 0)
        return columns

    def _groups(self, rows: Predictions, label: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """The groups that DRO weighs, and the rows that count."""
        faults = self.training.faults
        assigned = self.step.scheme.assign(rows.groups, label, rows.num_classes)
        if assigned.unlisted is not None:
            faults[2:] += (assigned.unlisted & known[:, None]).sum(0)
        if rows.untraced is not None:
            faults[0] += (rows.untraced & known).sum()
            known = known & ~rows.untraced
        if assigned.groups.ndim == 1:
            return assigned.groups, known
        return with_ungrouped(assigned.groups), known

    def check(self) -> None:
        """Raise unless the step's one loss call was taken over, and is the only head that it trains."""
        if len(self.calls) != 1 or self.problem:
            seen = losses.too_many(self.calls) if len(self.calls) > 1 else self.problem or losses.NOTHING_SEEN
            raise no_takeover(seen)
        (call,) = self.calls
        if not call.nodes:
            return
        sources = self.step.origin.sources_of(call.nodes["target"])
        width = self.training.labels or (2 if call.is_binary else call.scores.shape[call.class_dim])
        for other in scores.other_heads(self.graph, call.nodes["input"], sources, width):
            if other.trains:
                seen = scores.HAND_WRITTEN if scores.is_log_softmax(other) else scores.ANOTHER_HEAD
                raise no_takeover(f"besides its call {call}, {seen}")


def raise_on_faults(training: Training, scheme: Groups) -> None:
    """This waits for the device."""
    untraced, unused, *unlisted = training.faults.tolist()
    training.faults.zero_()
    if untraced or unused:
        raise no_takeover(UNTRACED.format(untraced) if untraced else _NO_GRADIENT)
    for key, count in zip(scheme.keys, unlisted, strict=True):
        if count:
            raise WiringError(f"In training, {scheme.unlisted_message(key, count)}")
    training.dro.check()


def _inside_checkpoint() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))
