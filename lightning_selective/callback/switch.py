"""The DRO switch: taking over the loss of a training step that knows nothing of groups."""

import copy
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_selective.callback import internals, isolation, losses
from lightning_selective.callback.errors import WiringError, no_takeover
from lightning_selective.callback.groups import GroupSource
from lightning_selective.callback.order import check_step_order
from lightning_selective.functional.inputs import num_classes
from lightning_selective.training import GroupDRO


def _depends_on(loss: Tensor, node: Any) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        current = pending.pop()
        if current is node:
            return True
        if current is not None and current not in seen:
            seen.add(current)
            pending += [parent for parent, _ in current.next_functions]
    return False


def _inside_checkpoint() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


class DroSwitch:
    """Lives for one call of ``fit``."""

    def __init__(self, dro: GroupDRO, groups: GroupSource, trainer: Any) -> None:
        self._own, self._groups, self._trainer = dro, groups, trainer
        self._dro = dro
        self._watcher = losses.LossWatcher(self._replace)
        self._shielded = losses.fast_path_modules(trainer.lightning_module)
        self._calls: list[losses.LossCall] = []
        self._problem: str | None = None
        self._ids = torch.empty(0)
        self._result: Tensor | None = None
        self._batch_number, self._update = -1, True
        self._verified = False
        self._got_gradient: bool | None = None

    def _replace(self, call: losses.LossCall) -> Tensor | None:
        if not (torch.is_grad_enabled() and call.input.requires_grad):
            return None  # computed only to be logged
        self._calls.append(call)
        if len(self._calls) > 1:
            return None
        if problem := call.problem():
            self._problem = f"its call {call} {problem}"
        elif call.reduction == "none":
            self._problem = f"its call {call} is not the final loss, as in a focal loss"
        elif not self._verified and not torch.compiler.is_compiling() and _inside_checkpoint():
            self._problem = "its loss call is inside torch.utils.checkpoint, which would repeat it unwatched"
        if self._problem:
            return None
        target = call.target.reshape(-1)
        ids = self._groups.finish(self._ids, target, 2 if call.is_binary else num_classes(call.input))
        ignored = None if call.ignore_index is None else target == call.ignore_index
        loss = self._dro._loss(call.per_row(), ids, ignored, update=self._update, together=True)
        if call.reduction == "sum":  # keep the scale that the learning rate was chosen for
            loss = loss * (target.shape[0] if ignored is None else (~ignored).sum())
        if not self._verified and not torch.compiler.is_compiling():
            self._got_gradient = False
            loss.register_hook(lambda _: setattr(self, "_got_gradient", True))
        self._result = loss
        return loss

    def step(self, run: Callable[..., Any], args: tuple[Any, ...], trial: bool) -> Any:
        """Run the training step with the DRO loss. A ``trial`` of `Tuner` trains a throwaway copy of the weights."""
        trainer, batch = self._trainer, args[0]
        stage_loaders = internals.loaders(trainer, "train")
        ids = self._groups.before_step("train", batch, stage_loaders, 0, not self._verified and trainer.world_size == 1)
        if ids is None:
            raise self._groups.not_found("train", batch)
        if not self._verified:
            self._prepare(stage_loaders)
        if trial == (self._dro is self._own):
            self._dro, self._batch_number = copy.deepcopy(self._own) if trial else self._own, -1
        number = internals.training_batch_number(trainer)
        self._ids, self._update, self._batch_number = ids, number != self._batch_number, number
        self._calls, self._problem, self._result = [], None, None

        steps_before = trainer.global_step
        with losses.watching(self._watcher, self._shielded):
            outputs = run(*args)

        calls, self._calls = self._calls, []
        if len(calls) > 1 or self._problem:
            raise no_takeover(losses.describe(calls) if len(calls) > 1 else str(self._problem))
        automatic = trainer.lightning_module.automatic_optimization
        if not calls and not (automatic and outputs is None):  # returning None is how a step skips a batch
            raise no_takeover(losses.NOTHING_SEEN)
        if calls and not self._verified:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if not automatic:  # a manual step that has not trained yet proves nothing
                if self._got_gradient is not False or trainer.global_step > steps_before:
                    self._verify(batch, calls[0], trained_on=self._got_gradient is not False)
            elif isinstance(loss, Tensor) and self._result is not None:
                self._verify(batch, calls[0], trained_on=_depends_on(loss, self._result.grad_fn))
        self._result = None
        return outputs

    def _prepare(self, stage_loaders: list[Any]) -> None:
        device = self._trainer.strategy.root_device
        self._own.to(device)
        if self._own.adjustment and not self._own._has_counts:
            with isolation.forked_randomness(device):
                self._own._set_counts(self._groups.count_training_rows(stage_loaders))

    def _verify(self, batch: Any, call: losses.LossCall, trained_on: bool) -> None:
        """The checks that read values, and so are made on the first batch only."""
        if not trained_on:
            raise no_takeover(f"its call {call} is not part of the loss that it trains on")
        if self._watcher.sees_another_head(call.input.detach()):
            raise no_takeover(losses.ANOTHER_HEAD.format(call))
        if call.is_binary and len(call.target.unique()) > 2:  # smoothing leaves two values
            raise no_takeover(f"its call {call} has soft targets, as mixup makes")
        try:
            self._dro.check()
        except ValueError as error:
            raise WiringError(f"In the first training batch, {error}") from None
        check_step_order(batch, call.target.reshape(-1))
        self._verified = True


def warn_if_often_absent(dro: GroupDRO, names: tuple[str, ...]) -> bool:
    """Warn, and return True, if a group is losing its weight by missing most batches."""
    if dro.rebalance or (batches := int(dro.batches_seen)) < 2:
        return False
    rare = [name for name, absent in zip(names, dro.batches_absent.tolist(), strict=False) if absent > batches / 2]
    if rare:
        warnings.warn(
            f"{len(rare)} group(s), such as {rare[0]!r}, are absent from most training batches, so group DRO lets "
            "their weight decay. Use GroupDRO(..., rebalance=True), or draw batches with GroupBalancedSampler.",
            stacklevel=2,
        )
    return bool(rare)
