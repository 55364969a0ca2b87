"""The callback's state for one call of ``fit``, ``validate`` or ``test``. None of it outlives that call."""

import contextlib
import inspect
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_selective.display.scalars import scalars_of, with_prefix
from lightning_selective.errors import warn
from lightning_selective.metrics.processes import SharedError, never_fatal
from lightning_selective.monitor import internals
from lightning_selective.monitor.dro import DroTraining, SkipGuard
from lightning_selective.monitor.loader import Evaluation, blank_report
from lightning_selective.monitor.loggers import Publisher
from lightning_selective.monitor.repair import FitHead, Head, belongs_to
from lightning_selective.monitor.settings import Settings
from lightning_selective.monitor.tracing import isolation, loaders
from lightning_selective.monitor.tracing.errors import WiringError
from lightning_selective.monitor.tracing.patches import Patches
from lightning_selective.monitor.transfer import BatchFollower
from lightning_selective.repair import fingerprints
from lightning_selective.repair.dro import GroupDRO
from lightning_selective.repair.sampler import GroupBalancedSampler
from lightning_selective.report import Report

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class Run:
    """Wraps the strategy's steps, since no callback hook can see inside a step or change its loss."""

    def __init__(self, callback: Any, trainer: "Trainer", settings: Settings, trains: bool) -> None:
        internals.require_known_internals(trainer)
        self.callback, self.trainer, self.settings = callback, trainer, settings
        self.processes = self._all_processes = internals.data_parallel_processes(trainer)
        self.patches, self.logging_patches = Patches(), Patches()
        stages = ("train", "val") if trains else ("val", "test")
        self.follower = BatchFollower(trainer, settings, stages, is_shared=self.processes.size > 1)
        self.switch = None
        if trains and callback.dro is not None:
            self.switch = DroTraining(trainer, settings, callback.dro, self.follower, self.processes)
        self._shows_rows = False
        """Whether `SelectiveCallback.on_predictions` is to be called."""
        self._own_dro: list[SkipGuard] = []
        self._evaluations: list[Evaluation] = []
        """One for each loader."""
        self._active: list[Evaluation] = []
        self._is_due = False
        """An epoch has begun, and its evaluations start at its first step, with the weights under test in place."""
        self._fit_head: FitHead | None = None
        """Fits a head on the last validation's rows."""
        self._randomness = internals.random_state(include_cuda=False)
        self.has_reports = False
        self._step = 0
        """The step at which the last reports were logged."""
        self._process_groups: dict[tuple[int, ...], Any] = {}
        self._attach()
        self.publisher = None
        if trainer.is_global_zero:
            self.publisher = Publisher(trainer, callback.name, settings.task.logged, callback.figure)

    def _attach(self) -> None:
        trainer, patches = self.trainer, self.patches
        self.follower.attach(patches)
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
        self.follower.close()
        self._evaluations, self._active, self._fit_head = [], [], None
        if self.publisher is not None:
            with never_fatal("write its last figures"):
                self.publisher.close()

    def _prepare_sampler(self, original: Callable[[Any], Any], loader: Any) -> Any:
        loader = original(loader)
        sampler = loaders.sampler_of(loader)
        if isinstance(sampler, GroupBalancedSampler):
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
        if self.publisher is not None:
            self.publisher.write_summaries()
        if self.switch is not None:
            self.switch.end_batch()
        for guard in self._own_dro:
            guard.end_batch(None)

    def _own_training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        for guard in self._own_dro:
            guard.start_batch()
        return original(*args)

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self.switch is None or self.trainer.current_epoch < self.callback.dro_start_epoch:
            return original(*args)
        return self.switch.step(original, args, trial=not internals.is_attached(self.callback, self.trainer))

    def _evaluation_step(self, original: Callable[..., Any], *args: Any) -> Any:
        self._start_evaluations()
        if not self._active:
            return original(*args)
        return self._active[args[-1] if len(self._active) > 1 else 0].step(original, args)

    def _find_active_ranks(self, has_batches: bool) -> None:
        """A rank without batches skips every hook, so the others must combine their counts without it."""
        active = torch.tensor(self._all_processes.exchange(has_batches))
        ranks = tuple(active.nonzero().flatten().tolist())
        if 0 < len(ranks) < len(active) and ranks not in self._process_groups:
            self._process_groups[ranks] = dist.new_group(list(ranks))
        self.processes = self._all_processes._replace(size=len(ranks), group=self._process_groups.get(ranks))

    # Evaluation

    def start_epoch(self, shows_rows: bool) -> None:
        trainer, stage = self.trainer, internals.stage_of(self.trainer)
        stage_loaders = internals.loaders(trainer, stage)
        fetches_batches = "dataloader_iter" in self._parameters(stage)
        if fetches_batches and len(stage_loaders) > 1:
            raise WiringError(
                "SelectiveCallback cannot tell which of several loaders a `dataloader_iter` step reads. Take `batch` "
                "in the step, or evaluate one loader at a time."
            )
        self._active, self._is_due, self._fit_head = [], True, None
        self._shows_rows = shows_rows and not trainer.sanity_checking
        if self.settings.repair is not None and stage == "val":
            known = stage_loaders, trainer.num_val_batches[0], type(trainer.lightning_module), trainer.world_size
            self.callback._validation_loader = None if fetches_batches else known

    def _start_evaluations(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        stage = internals.stage_of(self.trainer)
        stage_loaders = internals.loaders(self.trainer, stage)
        head = self._head_under_test() if stage == "test" and self.settings.repair is not None else None
        for index in range(len(self._evaluations), len(stage_loaders)):
            wants_features = head is not None or (stage == "val" and index == 0)
            self._evaluations.append(Evaluation(self, index, wants_features))
        self._active = self._evaluations[: len(stage_loaders)]
        for evaluation in self._active:
            evaluation.start_epoch(stage_loaders, head, self._shows_rows)

    def _parameters(self, stage: str) -> list[str]:
        return list(inspect.signature(getattr(self.trainer.lightning_module, internals.STEP_NAMES[stage])).parameters)

    def end_epoch(self) -> None:
        """Give the callback a report for each loader, and log them. The sanity check has none."""
        trainer, callback = self.trainer, self.callback
        self._start_evaluations()
        results = [evaluation.end_epoch() for evaluation in self._active]
        self._active = []
        if trainer.sanity_checking or not results:
            return
        self._fit_head, self.has_reports = results[0][1], True
        callback.reports = [report for report, _ in results]
        callback.curves_by_loader = [None if each is None or each.problem else each.curves for each in callback.reports]
        stage = internals.stage_of(trainer)
        if stage == "val" and self._reports_by_suffix():
            callback._has_validated = True
        if trainer.state.fn == "fit":
            position = callback._position
            callback._position = position._replace(epoch=trainer.current_epoch, look=position.look + 1)
        scalars: dict[str, Tensor] = {}
        for suffix, report in self._reports_by_suffix().items():
            scalars |= self._scalars(report, f"{stage}_{callback.name}", suffix)
        with never_fatal("log its numbers"):
            internals.log_evaluation(trainer, self.logging_patches, scalars, then=self._publish)

    # Logging

    def _reports_by_suffix(self) -> dict[str, Report]:
        """The latest reports, under the ending that Lightning gives to the keys of their loaders."""
        reports = self.callback.reports
        suffix = "/dataloader_idx_{}" if len(reports) > 1 else ""
        return {suffix.format(index): report for index, report in enumerate(reports) if report is not None}

    def _scalars(self, report: Report, prefix: str, suffix: str) -> dict[str, Tensor]:
        """If they fail on any process, all log NaN, so that a callback that monitors one of them still finds it."""
        loggers, problem = self.trainer.loggers, report.problem
        try:
            with self.processes.together():
                found = with_prefix(prefix, scalars_of(report, loggers))
        except SharedError as error:
            problem = str(error)
            earlier = [key for key in self.trainer.callback_metrics if key.startswith(f"{prefix}/")]
            found = {key.removesuffix(suffix): torch.nan for key in earlier if key.endswith(suffix)}
            with contextlib.suppress(Exception):
                found |= with_prefix(
                    prefix, scalars_of(blank_report(report.task, problem, report.rule.has_classes), loggers)
                )
        if problem:
            warn(f"SelectiveCallback logs NaN under {prefix}{suffix}. {problem}")
        values = torch.tensor(list(found.values()), dtype=torch.float32).unbind()
        return {key + suffix: value for key, value in zip(found, values, strict=True)}

    def _publish(self, step: int, only_variants: bool = False) -> None:
        self._step = step
        if self.publisher is None:
            return
        # TensorBoard drops a tag's later points when a step goes back, so `validate` has tags of its own.
        section = {"fit": "val", "validate": "validate", "test": "test"}[getattr(self.trainer.state.fn, "value", "")]
        for suffix, report in self._reports_by_suffix().items():
            tag = f"{section}_{self.callback.name}{suffix}"
            with never_fatal("write its figures and tables"):
                if not only_variants:
                    self.publisher.publish(tag, report, self.callback._position, step)
                self.publisher.publish_repair(tag, report, self.callback._position, step)

    # The repair

    def repair(self) -> None:
        """Fit the callback's head on the last validation, and publish its out-of-fold report."""
        if self.settings.repair is None:
            return
        fit_head, self._fit_head = self._fit_head, None
        self.callback.head = None
        if fit_head is None and self.has_reports and self.callback.report is not None:
            return  # the evaluation has said why it kept no rows
        try:
            with self.processes.together():
                head, report = (fit_head or _no_validation)()
        except SharedError as error:
            warn(f"SelectiveCallback could not fit the repair head. {error}")
            return
        self.callback.head, self.callback.reports[0] = head, report
        self._publish(self._step, only_variants=True)

    def _head_under_test(self) -> Head | None:
        """The callback's head, which is fitted again unless it belongs to the weights of every process."""
        head: Head | None = self.callback.head
        try:
            with self.processes.together():
                weights = fingerprints.weights_of(self.trainer.lightning_module)
                if not all(self.processes.exchange(head is not None and belongs_to(head, weights))):
                    fit_head = self._validate_again() or _no_validation
                    head, _ = fit_head()
        except SharedError as error:
            warn(
                f"SelectiveCallback could not fit the repair head. {error} So it tests without a repair head. Run "
                "`trainer.validate` with these weights first."
            )
            return None
        self.callback.head = head
        return head

    def _validate_again(self) -> FitHead | None:
        """Inside a test, run the validation step on the remembered loader or the module's own, and leave no trace."""
        trainer, module = self.trainer, self.trainer.lightning_module
        known = self.callback._validation_loader
        with (
            internals.as_validation(trainer),
            self.follower.aside(),
            isolation.forked_randomness(module.device),
            isolation.scratch_state(module, weights=False),
        ):
            if known is None or known[2:] != (type(module), trainer.world_size):
                known = internals.own_validation_loaders(trainer, self._randomness)
            stage_loaders, batches = known[:2]
            limit = None if batches == torch.inf else int(batches)
            num_args = 3 if len(stage_loaders) > 1 else min(2, len(self._parameters("val")))
            evaluation = Evaluation(self, 0, wants_features=True)
            evaluation.start_epoch(stage_loaders, None)
            self._active = [evaluation]
            with self.processes.together():  # `end_epoch` recovers from a failure, so none may be on its way by then
                loader: Any = trainer.strategy.process_dataloader(stage_loaders[0])
                for number, batch in enumerate(islice(loader, limit)):
                    for owner, name in internals.transfer_hooks(trainer):
                        batch = getattr(owner, name)(batch)
                    args = batch, number, 0
                    trainer.strategy.validation_step(*args[:num_args])
            return evaluation.end_epoch()[1]


def _no_validation() -> tuple[Head, Report]:
    raise ValueError("There was no validation with groups and features.")
