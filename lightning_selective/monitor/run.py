"""The callback's state for one call of ``fit``, ``validate`` or ``test``. None of it outlives that call."""

import functools
import inspect
import math
from itertools import islice
from typing import Any

from torch import distributed

from lightning_selective.metrics.processes import never_fatal
from lightning_selective.monitor import internals
from lightning_selective.monitor.batches import BatchFollower
from lightning_selective.monitor.dro import DroTraining, SkipGuard, warn_if_often_absent
from lightning_selective.monitor.internals import Method
from lightning_selective.monitor.loader import Evaluation
from lightning_selective.monitor.loggers import Publisher
from lightning_selective.monitor.repair import Sample, belongs_to
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation, loaders
from lightning_selective.monitor.tracing.errors import WiringError
from lightning_selective.monitor.tracing.patches import Patches
from lightning_selective.monitor.tracing.reader import StepReader
from lightning_selective.repair.dro import GroupDRO
from lightning_selective.repair.head import Head
from lightning_selective.repair.sampler import GroupBalancedSampler
from lightning_selective.report import Report


class Run:
    """Wraps the strategy's steps, since no callback hook can see inside a step or change its loss.

    Each evaluation epoch has an `Evaluation` for each loader. At its end, their reports go to the callback and to the
    `Publisher`.

    Attributes:
        processes: Those that take part in the current evaluation.
        readers: The reader of each stage and loader. It keeps what it has learned from one epoch to the next.
        reports: The latest report of each loader in this run, or None if it has no groups.
        sample: With ``repair``, the rows of the latest validation.
    """

    def __init__(self, callback: Any, trainer: Any, settings: Settings) -> None:
        internals.require_known_internals(trainer)
        self.callback = callback
        self.trainer = trainer
        self.settings = settings
        self.processes = self._all_processes = internals.data_parallel_processes(trainer)
        self.readers: dict[tuple[str, int], StepReader] = {}
        self.reports: dict[int, Report | None] = {}
        self.sample: Sample | None = None
        self._stage = "test" if trainer.state.fn == "test" else "val"
        self._evaluations: list[Evaluation] = []
        self._own_dro: dict[GroupDRO, SkipGuard] = {}  # those that the module applies itself
        self._randomness = internals.random_state(include_cuda=False)
        self._group_of = functools.cache(distributed.new_group)

        trains = trainer.state.fn == "fit" and callback.dro is not None
        self._patches = patches = Patches()
        self._publisher = Publisher(trainer, callback, patches)
        self.follower = BatchFollower(trainer, settings, patches, trains, is_shared=self.processes.size > 1)
        patches.wrap(trainer._data_connector, "_prepare_dataloader", self._prepare_loader)
        patches.wrap(trainer._evaluation_loop, "setup_data", self._leave_out_empty_ranks)
        patches.wrap(trainer._evaluation_loop, "on_run_start", self._start_evaluation)
        for loop in {trainer.validate_loop, trainer.test_loop} - {trainer._evaluation_loop}:
            patches.wrap(loop, "run", self._run_unmonitored)
        patches.wrap(trainer.strategy, internals.STEP_NAMES[self._stage], self._evaluation_step)
        patches.wrap(trainer.strategy, "training_step", self._training_step)
        self._dro_training = None
        if trains:
            self._dro_training = DroTraining(trainer, settings, callback.dro, self.follower, self.processes)
            patches.wrap(trainer.strategy, "backward", self._dro_training.backward)

    def close(self) -> None:
        self._patches.close()
        self.follower.close()
        self._evaluations = []

    def _is_trial(self) -> bool:
        """`Tuner` swaps the trainer's callbacks out while it runs its trials."""
        return self.callback not in self.trainer.callbacks

    # Training

    def _prepare_loader(self, prepare: Method, loader: Any, **kwargs: Any) -> Any:
        """A balanced sampler deals out its own rows. Lightning would replace one that is inside a batch sampler."""
        sampler = loaders.sampler_of(loader)
        processes = self._all_processes
        if not isinstance(sampler, GroupBalancedSampler):
            return prepare(loader, **kwargs)
        # On resuming, workers fetch their first indices before Lightning tells the sampler the epoch.
        sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        if processes.group is not None:
            sampler.shard = processes.rank, processes.size
        return loader

    def start_training(self) -> None:
        if self._dro_training is not None:
            self._dro_training.prepare()
            return
        for module in self.trainer.lightning_module.modules():
            if isinstance(module, GroupDRO):
                self._own_dro[module] = guard = SkipGuard(self.trainer, module, self._all_processes)
                self._patches.wrap(self.trainer.strategy, "backward", guard.backward)

    def _training_step(self, step: Method, *args: Any) -> Any:
        for guard in self._own_dro.values():
            guard.start_batch()
        if self._dro_training is None or self.trainer.current_epoch < self.callback.dro_start_epoch:
            return step(*args)
        return self._dro_training.step(step, args, self._is_trial())

    def end_training_batch(self) -> None:
        self._publisher.write_summaries()
        if self._dro_training is not None:
            self._dro_training.end_batch()
        for guard in self._own_dro.values():
            guard.end_batch(None)

    def end_training_epoch(self) -> None:
        """Check and log the DRO weights: the callback's, or else the module's if they are for the same groups."""
        callback = self.callback
        names = callback.group_names
        if self._dro_training is not None:
            self._dro_training.end_epoch()
            dro = callback.dro
        elif [each.num_groups for each in self._own_dro] == [len(names)]:
            (dro,) = self._own_dro
        else:
            return
        dro.check()
        with never_fatal("log the DRO weights"):
            callback._warned_absent = callback._warned_absent or warn_if_often_absent(dro, names)
            self._publisher.log_weights(dro.weights.cpu(), names)

    # Evaluation

    def _leave_out_empty_ranks(self, set_up_loaders: Method) -> None:
        """A rank without batches skips every hook of an evaluation, so the others combine their counts without it."""
        set_up_loaders()
        self.processes = everyone = self._all_processes
        is_empty = everyone.exchange(self.trainer._evaluation_loop.skip)
        ranks = tuple(rank for rank in range(everyone.size) if not is_empty[rank])
        if 0 < len(ranks) < everyone.size:
            if everyone.group is not None:
                raise ValueError("SelectiveCallback cannot combine tensor parallelism with ranks that have no batches.")
            self.processes = everyone._replace(size=len(ranks), group=self._group_of(ranks))

    def _start_evaluation(self, call_start_hooks: Method) -> None:
        """This follows all the hooks that start an epoch, as any of them may swap averaged weights in."""
        call_start_hooks()
        if self._is_trial():
            return
        stage_loaders = internals.loaders(self.trainer, self._stage)
        head = None
        if self.settings.repair and self.trainer.testing:
            head = self._head_under_test()
        elif self.settings.repair:
            self.callback._validation_loaders = {self._kind_of_run(): (stage_loaders, self.trainer.num_val_batches[0])}
        self.sample = None
        self._evaluations = [Evaluation(self, stage_loaders, index, head) for index in range(len(stage_loaders))]

    def _run_unmonitored(self, run_loop: Method) -> Any:
        """A user's hook may run another loop by hand, whose rows and hooks must not reach the open evaluations."""
        evaluations = self._evaluations
        self._evaluations = []
        try:
            return run_loop()
        finally:
            self._evaluations = evaluations

    def _evaluation_step(self, step: Method, *args: Any) -> Any:
        if not self._evaluations:
            return step(*args)
        if len(self._evaluations) == 1:
            return self._evaluations[0].step(step, *args)
        if len(args) == 1:
            raise WiringError(
                "SelectiveCallback cannot tell which of several loaders a `dataloader_iter` step reads. Take `batch` "
                "in the step, or evaluate one loader at a time."
            )
        return self._evaluations[args[-1]].step(step, *args)

    def end_evaluation(self) -> None:
        """Give the callback a report for each loader, and log them. The sanity check has none."""
        trainer = self.trainer
        callback = self.callback
        evaluations = self._evaluations
        self._evaluations = []
        if trainer.sanity_checking or not evaluations:
            return
        callback.reports = reports = [evaluation.finish() for evaluation in evaluations]
        callback.curves_by_loader = [each.curves if each and not each.problem else None for each in reports]
        self.reports = dict(enumerate(reports))
        if any(reports) and not trainer.testing:
            callback._has_validated = True
        if trainer.state.fn == "fit":
            position = callback._position
            callback._position = position._replace(epoch=trainer.current_epoch, look=position.look + 1)
        self._publisher.log_reports()

    # The repair

    def end_validation(self) -> None:
        if self.trainer.state.fn == "validate":
            self.repair()

    def repair(self) -> None:
        """Fit the callback's head on the last validation, and publish its out-of-fold report."""
        if self.settings.repair is None:
            return
        self.callback.head = None
        with never_fatal("fit the repair head"):
            with self.processes.together():
                head, report = self._fit_head()
            self.callback.head = head
            self.callback.reports[0] = report
            self._publisher.publish(only_repair=True)

    def _fit_head(self) -> tuple[Head, Report]:
        if self.sample is None:
            raise ValueError("There was no validation with groups and features.")
        return self.sample.fit_head()

    def _head_under_test(self) -> Head | None:
        """The callback's head, which is fitted again unless it belongs to the weights of every process."""
        head: Head | None = self.callback.head
        with never_fatal("fit the repair head, so it tests without a repair head until `trainer.validate` fits one"):
            with self.processes.together():
                if not all(self.processes.exchange(belongs_to(head, self.trainer.lightning_module))):
                    self._validate_again()
                    head, _ = self._fit_head()
            self.callback.head = head
            return head
        return None

    def _kind_of_run(self) -> tuple[type, int]:
        """A remembered validation loader suits only the same kind of module, on as many processes."""
        return type(self.trainer.lightning_module), self.trainer.world_size

    def _validate_again(self) -> None:
        """Inside a test, take a `sample` from the remembered loader or the module's own, and leave no other trace."""
        trainer = self.trainer
        module = trainer.lightning_module
        with (
            internals.as_validation(trainer),
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module, weights=False),
        ):
            remembered = self.callback._validation_loaders.get(self._kind_of_run())
            stage_loaders, batches = remembered or internals.own_validation_loaders(trainer, self._randomness)
            limit = None if batches == math.inf else int(batches)
            num_args = min(2, len(inspect.signature(module.validation_step).parameters))
            if len(stage_loaders) > 1:
                num_args = 3
            evaluation = Evaluation(self, stage_loaders, 0)
            with self.processes.together():  # `finish` recovers from a failure, so none may be on its way by then
                for number, batch in enumerate(islice(trainer.strategy.process_dataloader(stage_loaders[0]), limit)):
                    args = internals.transfer(trainer, batch), number, 0
                    evaluation.step(trainer.strategy.validation_step, *args[:num_args])
            evaluation.finish()
