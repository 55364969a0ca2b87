"""The callback's state for one call of ``fit``, ``validate`` or ``test``. None of it outlives that call."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_selective.callback import internals, loaders
from lightning_selective.callback.monitor import Checks, EpochResult, LoaderMonitor, Settings
from lightning_selective.callback.publisher import Publisher
from lightning_selective.callback.switch import DroSwitch
from lightning_selective.training import GroupBalancedSampler


class Run:
    """Wraps the strategy's steps, since no callback hook can see inside a step or change its loss."""

    def __init__(
        self, owner: Any, trainer: Any, settings: Settings, switch: DroSwitch | None, start_epoch: int
    ) -> None:
        self.trainer = trainer
        self.publisher: Publisher | None = None
        self._owner, self._settings, self._start_epoch = owner, settings, start_epoch
        self._monitors: list[LoaderMonitor] = []
        self._current: LoaderMonitor | None = None
        self._checks: defaultdict[int, Checks] = defaultdict(Checks)
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self._process_group: Any = None
        self._patches = patches = internals.Patches()
        patches.wrap(trainer.strategy, "process_dataloader", self._process_loader)
        # Lightning looks only at `loader.sampler`, and would replace a balanced sampler inside a batch sampler.
        internals.keep_loaders(
            trainer, patches, lambda loader: isinstance(loaders.sampler_of(loader), GroupBalancedSampler)
        )
        for stage in ("val", "test"):
            patches.wrap(trainer.strategy, internals.STEP_NAMES[stage], self._evaluation_step)
        if switch is not None:
            patches.wrap(trainer.strategy, "training_step", partial(self._training_step, switch))
        if trainer.world_size > 1 and internals.allows_empty_ranks(trainer):
            internals.around_evaluation_setup(trainer, patches, self._find_active_ranks)

    def _process_loader(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader)
        if isinstance(sampler := loaders.sampler_of(loader), GroupBalancedSampler):
            # On resuming, workers fetch their first indices before Lightning tells the sampler the epoch.
            sampler.set_epoch(internals.upcoming_epoch(self.trainer))
        return loaders.track_rows(loader) if self._settings.groups.needs_indices else loader

    def _training_step(self, switch: DroSwitch, original: Callable[..., Any], *args: Any) -> Any:
        if self.trainer.current_epoch < self._start_epoch:
            return original(*args)
        return switch.step(original, args, trial=not internals.is_attached(self._owner, self.trainer))

    def _evaluation_step(self, original: Callable[..., Any], *args: Any) -> Any:
        monitor, self._current = self._current, None
        return original(*args) if monitor is None else monitor.step(original, args)

    def _find_active_ranks(self, has_batches: bool) -> None:
        """A rank without batches skips every hook, so the others must combine their counts without it."""
        active = torch.zeros(self.trainer.world_size, device=self.trainer.strategy.root_device)
        active[self.trainer.global_rank] = float(has_batches)
        dist.all_reduce(active)
        ranks = tuple(active.nonzero().flatten().tolist())
        if 0 < len(ranks) < len(active) and ranks not in self._process_groups:
            self._process_groups[ranks] = dist.new_group(list(ranks))
        self._process_group = self._process_groups.get(ranks)

    def start_epoch(self, stage: str) -> None:
        self._monitors = [
            LoaderMonitor(self._settings, self.trainer, stage, index, self._checks[index])
            for index in range(len(internals.loaders(self.trainer, stage)))
        ]

    def start_batch(self, index: int) -> None:
        self._current = self._monitors[index]

    def end_batch(self, index: int, batch: Any, outputs: Any) -> None:
        self._monitors[index].count(batch, outputs)

    def end_epoch(self) -> list[EpochResult]:
        """One result per loader, or none for the sanity check."""
        monitors, self._monitors = self._monitors, []
        return [] if self.trainer.sanity_checking else [monitor.finish(self._process_group) for monitor in monitors]

    def close(self) -> None:
        self._patches.undo()
        if self.publisher is not None:
            self.publisher.close()
