"""The callback's state for one call of ``fit``, ``validate`` or ``test``. None of it outlives that call."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lightning_selective.callback import internals
from lightning_selective.callback.arrivals import Arrivals
from lightning_selective.callback.evaluation import Evaluation, History
from lightning_selective.callback.publisher import Publisher
from lightning_selective.callback.repair import Material, why_not_its_weights
from lightning_selective.callback.settings import Settings
from lightning_selective.callback.switch import DroSwitch
from lightning_selective.capture import loaders
from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.patches import Patches
from lightning_selective.decisions import BalancedHead
from lightning_selective.report import Report
from lightning_selective.training import GroupBalancedSampler

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

    from lightning_selective.callback.callback import SelectiveCallback


class Run:
    """Wraps the strategy's steps, since no callback hook can see inside a step or change its loss."""

    def __init__(self, owner: "SelectiveCallback", trainer: "Trainer", settings: Settings, trains: bool) -> None:
        internals.require_known_internals(trainer)
        self.trainer, self._owner, self._settings = trainer, owner, settings
        self.processes = self._all_processes = internals.data_parallel_processes(trainer)
        self.publisher: Publisher | None = None
        self.material: Material | None = None
        self.patches, self.logging_patches = Patches(), Patches()
        stages = ("train", "val") if trains else ("val", "test")
        self._arrivals = Arrivals(trainer, settings, stages, is_shared=self.processes.size > 1)
        self.switch = (
            DroSwitch(trainer, settings, owner.dro, self._arrivals, self.processes) if trains and owner.dro else None
        )
        self._evaluations: list[Evaluation] = []
        self._histories: dict[int, History] = {}
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self._attach()

    def _attach(self) -> None:
        trainer, patches = self.trainer, self.patches
        self._arrivals.attach(patches)
        patches.wrap(trainer.strategy, "process_dataloader", self._prepare_sampler)
        # Lightning looks only at `loader.sampler`, and would replace a balanced sampler inside a batch sampler.
        internals.keep_loaders(
            trainer, patches, lambda each: isinstance(loaders.sampler_of(each), GroupBalancedSampler)
        )
        for stage in ("val", "test"):
            patches.wrap(trainer.strategy, internals.STEP_NAMES[stage], self._evaluation_step)
        if self.switch is not None:
            patches.wrap(trainer.strategy, "training_step", self._training_step)
        if self.processes.size > 1 and internals.allows_empty_ranks(trainer):
            if self.processes.group is not None:
                raise ValueError("SelectiveCallback cannot combine tensor parallelism with ranks that have no batches.")
            internals.around_evaluation_setup(trainer, patches, self._find_active_ranks)

    def close(self) -> None:
        self.logging_patches.undo()
        self.patches.undo()
        self._arrivals.close()
        if self.publisher is not None:
            self.publisher.close()

    def _prepare_sampler(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader)
        if isinstance(sampler := loaders.sampler_of(loader), GroupBalancedSampler):
            # On resuming, workers fetch their first indices before Lightning tells the sampler the epoch.
            sampler.set_epoch(internals.upcoming_epoch(self.trainer))
            if self._all_processes.group is not None:
                sampler.shard = self._all_processes.rank, self._all_processes.size
        return loader

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self.switch is None or self.trainer.current_epoch < self._owner.dro_start_epoch:
            return original(*args)
        return self.switch.step(original, args, trial=not internals.is_attached(self._owner, self.trainer))

    def _evaluation_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if not self._evaluations:
            return original(*args)
        return self._evaluations[args[-1] if len(self._evaluations) > 1 else 0].step(original, args)

    def _find_active_ranks(self, has_batches: bool) -> None:
        """A rank without batches skips every hook, so the others must combine their counts without it."""
        active = torch.tensor(self._all_processes.exchange(has_batches))
        ranks = tuple(active.nonzero().flatten().tolist())
        if 0 < len(ranks) < len(active) and ranks not in self._process_groups:
            self._process_groups[ranks] = dist.new_group(list(ranks))
        self.processes = self._all_processes._replace(size=len(ranks), group=self._process_groups.get(ranks))

    def start_epoch(self, on_rows: Callable[..., None] | None, has_seen_groups: bool) -> None:
        trainer, settings, stage = self.trainer, self._settings, internals.stage_of(self.trainer)
        count = len(internals.loaders(trainer, stage))
        step = getattr(trainer.lightning_module, internals.STEP_NAMES[stage])
        if count > 1 and "dataloader_iter" in inspect.signature(step).parameters:
            raise WiringError(
                "SelectiveCallback cannot tell which of several loaders a `dataloader_iter` step reads. Take `batch` "
                "in the step, or evaluate one loader at a time."
            )
        head = self._usable_head() if stage == "test" else None
        self.material, self._evaluations = None, []
        for index in range(count):
            if index not in self._histories:
                wants_features = head is not None or (stage == "val" and index == 0)
                self._histories[index] = History.start(trainer, stage, settings, wants_features)
                self._histories[index].follows_groups = stage == "test" and has_seen_groups
            evaluation = Evaluation(
                trainer,
                settings,
                index,
                history=self._histories[index],
                arrivals=self._arrivals,
                processes=self.processes,
                head=head,
                on_rows=on_rows,
            )
            self._evaluations.append(evaluation)

    def _usable_head(self) -> BalancedHead | None:
        head = self._owner.head
        if self._settings.repair is None:
            return None
        reason = "none is fitted" if head is None else why_not_its_weights(head, self.trainer.lightning_module)
        if reason is not None:
            warnings.warn(
                f"SelectiveCallback tests the model without a repair head: {reason}. To fit one to these weights, run "
                "`trainer.validate` with them first.",
                stacklevel=2,
            )
        return head if reason is None else None

    def end_epoch(self) -> list[Report | None]:
        """A report for each loader, and none for the sanity check."""
        evaluations, self._evaluations = self._evaluations, []
        if self.trainer.sanity_checking or not evaluations:
            return []
        reports = [evaluation.finish() for evaluation in evaluations]
        self.material = None if reports[0] is None else evaluations[0].material()
        return reports
