"""Replacing the loss of one training step, which knows nothing of groups, by that of group DRO."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional.rows import with_ungrouped
from lightning_selective.functional.tensors import to_device
from lightning_selective.metrics.predictions import LEFT_OUT, Predictions
from lightning_selective.monitor.tracing.errors import UnreadableError, cannot_replace_loss
from lightning_selective.monitor.tracing.reading import Reading
from lightning_selective.monitor.tracing.rows import Layout, RowMatcher
from lightning_selective.monitor.tracing.tracer import reduction_of
from lightning_selective.monitor.tracing.values import Comparison
from lightning_selective.repair.dro import Weighed

_NO_LOSS = (
    "it made no call of cross_entropy, nll_loss or binary_cross_entropy(_with_logits). It cannot take over a loss "
    "written by hand, timm's smoothing and soft-target losses, or a TorchScript loss"
)
UNTRACED = (
    "some of its targets cannot be followed back to exactly one row of the batch. That happens with soft targets, as "
    "mixup makes, when the target passes through NumPy, and when compiled code moves the rows"
)


def _refuse_later_sum(_gradient: Tensor) -> None:
    raise cannot_replace_loss("it sums up its unreduced loss several times, and DRO can replace only the first sum")


class LossReplacement:
    """Replaces the result of one step's one loss call, or of the sum that the step makes of an unreduced one.

    Args:
        step: The `Step`.
        weigh: Gives the DRO loss, from the rows' losses and their groups.
        faults: Counts on the device, which it adds to: the untraced rows, and then the bad values of each group key.
    """

    gradients: list[Tensor | None] | None = None
    """The gradients that have reached the DRO loss. None before there is such a loss, and in compiled code."""
    _comparison: Comparison | None = None
    """The record of the replaced call. It is None in compiled code."""
    _unreduced: Tensor | None = None
    """The result of a call with ``reduction="none"``, until the step sums it up."""

    def __init__(
        self, step: Any, weigh: Callable[..., Weighed], labels: int | None, layout: Layout, faults: Tensor
    ) -> None:
        self._step, self._weigh, self._labels, self._layout, self._faults = step, weigh, labels, layout, faults
        self.scores: list[Tensor] = []
        """The scores of each loss call that is trained on."""

    def on_loss(self, func: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        """Return the result of a call of one of torch's losses."""
        scores, name, reduction = arguments["input"], func.__name__, reduction_of(arguments)
        if not (torch.is_grad_enabled() and scores.requires_grad):
            return func(**arguments)  # computed only to be logged
        self.scores.append(scores)
        if len(self.scores) > 1:
            return func(**arguments)
        self._arguments, self._is_binary = arguments, name.startswith("binary")
        elements = func(**{**arguments, "reduction": "none", "reduce": None, "size_average": None})
        copy = elements.clone() if reduction == "none" else None
        if not torch.compiler.is_compiling():
            callers = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)]
            if "torch.utils.checkpoint" in callers:
                raise cannot_replace_loss(
                    "its loss call is inside torch.utils.checkpoint, which would repeat it untraced"
                )
            self._comparison = self._step.tracer.note_loss(name, arguments, copy)
        if copy is not None:
            self._unreduced = elements
            return copy
        if reduction == "sum":
            return self._replace_loss(elements, 1)
        return self._replace_loss(elements, elements.numel() if self._is_binary else None)

    def on_sum(self, terms: Tensor, result: Tensor) -> Tensor:
        """Replace an unreduced loss where the step sums it up, if only masks and weights came in between."""
        value, elements = self._step.tracer.memory.look_up(terms), self._unreduced
        if self._comparison not in value.comparisons or not value.is_linear or not result.requires_grad:
            return result
        if elements is None:  # A later sum may be logged, but not trained on.
            result.register_hook(_refuse_later_sum)
            return result
        self._unreduced = None
        # The factors are the step's masks and weights. A mean's divisor is not among them: it would slow DRO's update.
        (factors,) = torch.autograd.grad(terms, elements, torch.ones_like(terms), retain_graph=True)
        divisor = terms.numel() if "Mean" in type(result.grad_fn).__name__ else 1
        weighted = elements.masked_fill(factors == 0, 0.0) * factors
        return self._replace_loss(weighted, divisor, factors.abs().float(), terms.numel())

    def _replace_loss(
        self, elements: Tensor, divisor: int | None, factors: Tensor | None = None, num_terms: int = 0
    ) -> Tensor:
        """The user's loss is the sum of ``elements`` over ``divisor``, or torch's own weighted mean if that is None.

        The step has multiplied the elements by ``factors``, and its last sum was over ``num_terms`` values.
        """
        try:
            rows, by_label = self._compiled_rows() if self._comparison is None else self._traced_rows(self._comparison)
        except UnreadableError as error:
            raise cannot_replace_loss(str(error).rstrip()) from None
        label = rows.labels()
        known = label != LEFT_OUT
        is_by_row = known.new_zeros(())  # whether the step first added up each row's tokens or labels
        if factors is not None:
            is_by_row = factors.count_nonzero() > num_terms
            factors = by_label(factors.flatten()) * known
            known = factors != 0
        elements = by_label(elements.flatten())
        scale: Any = 1
        if known.ndim == 2:
            elements, per_row = elements.masked_fill(~known, 0.0).sum(1), known.sum(1)
            known = per_row > 0
            # Otherwise a row's loss is its mean over its known labels, on the scale of the user's loss.
            elements = elements.where(is_by_row, elements / per_row.clamp_min(1))
            scale = torch.where(is_by_row, 1, per_row.sum() / known.sum().clamp_min(1))
        groups, counted = self._groups(rows, label, known)
        if factors is not None:
            total = factors.sum().clamp_min(1e-12)
            if factors.ndim == 1:  # In the mean of a row's tokens, each counts as its share of the row.
                counted = counted * torch.where(is_by_row, factors * (num_terms / total).clamp_min(1), 1)
            # A division before the sum, as in `(losses / n).sum()`, must not slow DRO's update either.
            shrinkage = (total.clamp_min(divisor or 1) / (counted.sum() * scale)).clamp_max(1)
            elements, scale = elements / shrinkage, scale * shrinkage

        weight = self._arguments.get("weight")
        has_class_weights = divisor is None and not self._arguments["target"].is_floating_point()
        class_weights = weight[label.clamp_min(0)] if has_class_weights and weight is not None else None
        weighed = self._weigh(elements, groups, counted=counted, class_weights=class_weights)
        loss = weighed.loss if divisor is None else weighed.loss * (weighed.rows * scale / max(divisor, 1))
        if self._comparison is not None:
            self.gradients = []
            loss.register_hook(self.gradients.append)
        return loss

    def _traced_rows(self, comparison: Comparison) -> tuple[Predictions, Callable[[Tensor], Tensor]]:
        origins = [self._step.batch.columns[origin].tensor for origin in comparison.origins]
        is_mixed = comparison.is_one_hot and (not origins or any(each.is_floating_point() for each in origins))
        if is_mixed or comparison.target.layers:
            raise cannot_replace_loss(f"its call {comparison.name} has soft targets, as mixup makes")
        if comparison.is_one_hot and self._is_binary:
            raise cannot_replace_loss(f"its call {comparison.name} has a term for each class")
        if self._arguments.get("label_smoothing"):  # A row whose class weighs 0 still has the other classes' terms.
            comparison.kept = None
        reading = Reading(comparison)
        if comparison.ignore_index not in (None, LEFT_OUT):
            reading.keep(reading.target != comparison.ignore_index)
        rows = RowMatcher(self._step, reading, self._labels, self._layout)
        predictions = rows.predictions()
        for applies in reading.faults.values():
            self._faults[0] += applies
        return predictions, rows.by_label

    def _compiled_rows(self) -> tuple[Predictions, Callable[[Tensor], Tensor]]:
        """Compiled code leaves no lineage. A target that equals a tensor of the batch has its rows in order."""
        scores, target, labels = self._arguments["input"].detach(), self._arguments["target"], self._labels
        self._faults[0] += ~self._step.batch.has_copy_of(target)

        def by_label(values: Tensor) -> Tensor:
            return values.reshape(-1) if labels is None else values.reshape(-1, labels)

        size, groups = target.numel() // (labels or 1), {}
        for key, group in self._step.columns.items():
            row_dims = len(self._step.scheme.row_shape(group.values))
            values = to_device(group.values, target.device).flatten(0, row_dims - 1)
            groups[key] = values.repeat_interleave(size // len(values), 0)
        preds = by_label(scores) if self._is_binary else scores.movedim(1, -1).reshape(size, -1)
        ignore_index = self._arguments.get("ignore_index", LEFT_OUT)
        return Predictions(preds, by_label(target), groups, ignore_index=ignore_index), by_label

    def _groups(self, rows: Predictions, label: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """Return the groups that DRO weighs, and the rows that count."""
        assigned = self._step.scheme.assign(rows.groups, label, rows.num_classes)
        if assigned.unlisted is not None:
            self._faults[1:] += (assigned.unlisted & known[:, None]).sum(0)
        if rows.untraced is not None:
            self._faults[0] += (rows.untraced & known).sum()
            known = known & ~rows.untraced
        return assigned.groups if assigned.groups.ndim == 1 else with_ungrouped(assigned.groups), known

    def check(self) -> None:
        """Raise unless the step's one loss call was replaced, and is the only head that it trains."""
        if len(self.scores) > 1:
            raise cannot_replace_loss(f"it made {len(self.scores)} loss calls, as mixup and extra heads do")
        if not self.scores:
            raise cannot_replace_loss(_NO_LOSS)
        if self._unreduced is not None:
            raise cannot_replace_loss("its loss call is not the final loss, as in a focal loss, or is in compiled code")
        own = self._comparison
        if own is None:
            return
        for other in self._step.tracer.comparisons.found:
            is_trained = other.kind == "by hand" and other.scores.value.tensor.requires_grad and not other.is_internal
            is_other = not other.scores.value.is_same(own.scores.value)
            if is_trained and is_other and other.origins & own.origins and not other.is_weak:
                raise cannot_replace_loss(
                    f"besides {own.name}, it has {other.name} on other scores, as an auxiliary head has"
                )
