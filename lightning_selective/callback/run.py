"""The callback's state for one call of ``fit``, ``validate`` or ``test``. None of it outlives that call."""

import inspect
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from lightning_selective.callback import internals
from lightning_selective.callback.choices import Choices
from lightning_selective.callback.evaluation import Evaluation, LoaderState
from lightning_selective.callback.publisher import Publisher
from lightning_selective.callback.repair import Head, SampledValidation
from lightning_selective.callback.settings import Settings
from lightning_selective.callback.skips import SkipGuard
from lightning_selective.callback.switch import DroSwitch
from lightning_selective.callback.transfer import BatchFollower
from lightning_selective.capture import isolation, loaders
from lightning_selective.capture.errors import WiringError
from lightning_selective.capture.patches import Patches
from lightning_selective.report import Report
from lightning_selective.training import GroupBalancedSampler, GroupDRO

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Owner(Protocol):
    """What a run needs of its callback."""

    dro: GroupDRO | None
    dro_start_epoch: int
    _choices: Choices


class ValidationLoader(NamedTuple):
    """What it takes to repeat a validation with other weights."""

    loaders: list[Any]
    """The first is repeated."""
    batches: int | None
    module_class: type
    processes: int


class Run:
    """Wraps the strategy's steps, since no callback hook can see inside a step or change its loss."""

    def __init__(self, owner: Owner, trainer: "Trainer", settings: Settings, trains: bool) -> None:
        internals.require_known_internals(trainer)
        self.trainer, self._owner, self._settings = trainer, owner, settings
        self.processes = self._all_processes = internals.data_parallel_processes(trainer)
        self.publisher: Publisher | None = None
        self.patches, self.logging_patches = Patches(), Patches()
        stages = ("train", "val") if trains else ("val", "test")
        self._follower = BatchFollower(trainer, settings, stages, is_shared=self.processes.size > 1)
        self.switch = (
            DroSwitch(trainer, settings, owner.dro, self._follower, self.processes) if trains and owner.dro else None
        )
        self._own_dro: list[SkipGuard] = []
        self._evaluations: list[Evaluation] = []
        self._states: dict[int, LoaderState] = {}
        self._start_evaluations: Callable[[], list[Evaluation]] | None = None
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self._attach()

    def _attach(self) -> None:
        trainer, patches = self.trainer, self.patches
        self._follower.attach(patches)
        patches.wrap(trainer.strategy, "process_dataloader", self._prepare_sampler)
        # Lightning looks only at `loader.sampler`, and would replace a balanced sampler inside a batch sampler.
        internals.keep_loaders(
            trainer, patches, lambda each: isinstance(loaders.sampler_of(each), GroupBalancedSampler)
        )
        for stage in ("val", "test"):
            patches.wrap(trainer.strategy, internals.STEP_NAMES[stage], self._evaluation_step)
        if self.switch is not None:
            patches.wrap(trainer.strategy, "training_step", self._training_step)
            patches.wrap(trainer.strategy, "backward", self.switch.backward)
        if self.processes.size > 1 and internals.allows_empty_ranks(trainer):
            if self.processes.group is not None:
                raise ValueError("SelectiveCallback cannot combine tensor parallelism with ranks that have no batches.")
            internals.around_evaluation_setup(trainer, patches, self._find_active_ranks)

    def close(self) -> None:
        self.logging_patches.undo()
        self.patches.undo()
        self._follower.close()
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

    def start_training(self) -> None:
        if self.switch is not None:
            self.switch.prepare()
            return
        for dro in self.trainer.lightning_module.modules():
            if isinstance(dro, GroupDRO):  # the module applies the loss itself
                self._own_dro.append(SkipGuard(self.trainer, dro, self._all_processes))
                self.patches.wrap(self.trainer.strategy, "backward", self._own_dro[-1].backward)
        if self._own_dro:
            self.patches.wrap(self.trainer.strategy, "training_step", self._own_training_step)

    def end_training_batch(self) -> None:
        if self.switch is not None:
            self.switch.end_batch()
        for guard in self._own_dro:
            guard.end_batch(None)

    def _own_training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        for guard in self._own_dro:
            guard.start_batch()
        return original(*args)

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self.switch is None or self.trainer.current_epoch < self._owner.dro_start_epoch:
            return original(*args)
        return self.switch.step(original, args, trial=not internals.is_attached(self._owner, self.trainer))

    def _evaluation_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if (start := self._start_evaluations) is not None:
            self._start_evaluations = None
            self._evaluations = start()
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

    def start_epoch(
        self, on_rows: Callable[..., None] | None, has_seen_groups: bool, find_head: Callable[[], Head | None]
    ) -> None:
        """``find_head`` is called at a test's first step, when every hook has put the weights under test in place."""
        trainer, stage = self.trainer, internals.stage_of(self.trainer)
        stage_loaders = internals.loaders(trainer, stage)
        if len(stage_loaders) > 1 and "dataloader_iter" in self._parameters(stage):
            raise WiringError(
                "SelectiveCallback cannot tell which of several loaders a `dataloader_iter` step reads. Take `batch` "
                "in the step, or evaluate one loader at a time."
            )

        def start() -> list[Evaluation]:
            head = find_head() if stage == "test" else None
            for index in set(range(len(stage_loaders))) - set(self._states):
                wants_features = head is not None or (stage == "val" and index == 0)
                self._states[index] = LoaderState.start(trainer, stage, self._settings, wants_features)
                self._states[index].follows_groups = stage == "test" and has_seen_groups
            return [
                self._evaluation(stage_loaders, at, self._states[at], head, on_rows) for at in range(len(stage_loaders))
            ]

        self._evaluations, self._start_evaluations = [], start

    def _evaluation(
        self, stage_loaders: list[Any], index: int, state: LoaderState, head: Head | None = None, on_rows: Any = None
    ) -> Evaluation:
        return Evaluation(
            self.trainer,
            self._settings,
            stage_loaders,
            index,
            state=state,
            follower=self._follower,
            processes=self.processes,
            choices=self._owner._choices,
            head=head,
            on_rows=on_rows,
        )

    def _parameters(self, stage: str) -> list[str]:
        return list(inspect.signature(getattr(self.trainer.lightning_module, internals.STEP_NAMES[stage])).parameters)

    def end_epoch(self) -> tuple[list[Report | None], SampledValidation | None]:
        """A report for each loader, and none for the sanity check. With ``repair``, a validation's rows too."""
        evaluations = self._evaluations if self._start_evaluations is None else self._start_evaluations()
        self._evaluations, self._start_evaluations = [], None
        if self.trainer.sanity_checking or not evaluations:
            return [], None
        reports = [evaluation.finish() for evaluation in evaluations]
        return reports, evaluations[0].sampled(reports[0])

    def validation_loader(self) -> ValidationLoader | None:
        """Call it during a validation. None if the step fetches its own batches."""
        trainer, batches = self.trainer, self.trainer.num_val_batches[0]
        if "dataloader_iter" in self._parameters("val"):
            return None
        limit = None if batches == torch.inf else int(batches)
        return ValidationLoader(
            internals.loaders(trainer, "val"), limit, type(trainer.lightning_module), trainer.world_size
        )

    def validate_again(self, known: ValidationLoader | None) -> SampledValidation | None:
        """Inside a test, run the validation step on the remembered loader, and leave no trace of it on the module."""
        trainer, module = self.trainer, self.trainer.lightning_module
        if known is None or known[2:] != (type(module), trainer.world_size):
            raise ValueError("No head belongs to the weights under test, and no validation loader is known.")
        with (
            internals.as_validation(trainer),
            self._follower.aside(),
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module, weights=False),
        ):
            evaluation = self._evaluation(known.loaders, 0, LoaderState.start(trainer, "val", self._settings, True))
            self._evaluations = [evaluation]
            loader: Any = trainer.strategy.process_dataloader(known.loaders[0])
            for number, batch in enumerate(islice(loader, known.batches)):
                for owner, name in internals.transfer_hooks(trainer):
                    batch = getattr(owner, name)(batch)
                args = (batch, number, 0)[: 3 if len(known.loaders) > 1 else min(2, len(self._parameters("val")))]
                trainer.strategy.validation_step(*args)
            return evaluation.sampled(evaluation.finish())
