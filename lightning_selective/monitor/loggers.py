"""Sends each evaluation's scalars, summary and figure to the loggers."""

import contextlib
import io
import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lightning_selective.display import events
from lightning_selective.display.scalars import (
    MAX_GROUP_SCALARS,
    is_logger,
    keys_for,
    names_in_keys,
    scalars_of,
    with_prefix,
)
from lightning_selective.display.summarize import summarize_repair, summarize_report
from lightning_selective.display.summary import Summary
from lightning_selective.errors import warn
from lightning_selective.files import write_file
from lightning_selective.metrics.processes import never_fatal
from lightning_selective.monitor import internals
from lightning_selective.monitor.dro import NO_GROUP
from lightning_selective.monitor.internals import Method
from lightning_selective.monitor.tracing.patches import Patches
from lightning_selective.report import Report

SECONDS_BETWEEN_FIGURES = 60  # drawing one holds up the training for under a second


def _file_name(tag: str, step: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', tag)}_step{step:06d}.png"


def _send_figure(logger: Any, tag: str, png: bytes, step: int) -> bool:
    """Give the figure to a logger without moving its current step. Return whether the logger takes images."""
    experiment: Any = getattr(logger, "experiment", None)
    picture = Image.open(io.BytesIO(png))
    name = _file_name(tag, step)
    if events.is_writer(experiment):
        events.write_png(experiment, tag, png, step)
    elif is_logger(logger, "WandbLogger"):
        import wandb

        # `log_image` would close the open row, and give the user's values in it the figure's step.
        key = f"{logger._prefix}-{tag}" if logger._prefix else tag
        experiment.log({key: wandb.Image(picture, caption=f"step {step}")}, commit=False)
    elif is_logger(logger, "AimLogger"):
        import aim

        experiment.track(aim.Image(picture), name=tag, step=step)
    elif is_logger(logger, "MLFlowLogger"):
        experiment.log_image(logger.run_id, picture, name)
    elif is_logger(logger, "DVCLiveLogger"):
        experiment.log_image(name, picture)
    elif is_logger(logger, "CometLogger"):
        experiment.log_image(picture, name=name)
    elif hasattr(logger, "log_image"):
        logger.log_image(tag, [picture], step)
    else:
        return False
    return True


class Publisher:
    """Logs the callback's results, and turns whatever fails into a warning.

    Every process has the scalars, for the callbacks that monitor them. Only rank 0 calls the loggers, and only on the
    training thread. Summaries are prepared on another thread, and written after the next training batch. Whatever is
    left is written when the loop returns or raises, before any ``on_fit_end``.
    """

    _step = 0
    """The step at which the last reports were logged."""
    _has_new_reports = False

    def __init__(self, trainer: Any, callback: Any, patches: Patches) -> None:
        self._trainer = trainer
        self._callback = callback
        self._scalars: dict[str, Any] = {}  # of the last evaluation
        self._thread = ThreadPoolExecutor(1, "selective")
        self._summaries: list[tuple[Future[list[Any]], int]] = []
        self._figures: dict[str, tuple[Callable[[], Summary], int]] = {}  # the newest of each tag, with its step
        self._drawn_at = time.monotonic()
        experiments = [getattr(logger, "experiment", None) for logger in trainer.loggers]
        self._writers: list[Any] = list(filter(events.is_writer, experiments))
        for writer in self._writers:
            # After one failed write on TensorBoard's own thread, every later call of the logger would raise.
            with contextlib.suppress(AttributeError):  # tensorboardX is built in another way
                patches.wrap(writer._get_file_writer().event_writer._async_writer._writer, "write", _attempt)
        patches.wrap(trainer._logger_connector, "update_eval_epoch_metrics", self._add_scalars)
        patches.wrap(trainer._logger_connector, "log_metrics", self._log_metrics)
        patches.wrap(trainer, "_run_stage", self._run_stage)

    # Scalars

    def log_weights(self, weights: Tensor, names: Sequence[str]) -> None:
        """Log each group's DRO weight, at the end of a training epoch."""
        if len(names) > MAX_GROUP_SCALARS:
            return
        for name, weight in zip([*names_in_keys(names, self._trainer.loggers), NO_GROUP], weights, strict=False):
            # The weights are the same on all ranks. The two flags together mean "do not reduce it, and do not warn".
            key = f"train_{self._callback.name}_dro_weight/{name}"
            self._trainer.lightning_module.log(key, weight, sync_dist=True, rank_zero_only=True, batch_size=1)

    def log_reports(self) -> None:
        """At the end of an evaluation epoch: have the callback's reports logged along with the module's values.

        Nothing is written yet. Lightning logs later, through `_log_metrics`, which then calls `publish`.
        """
        prefix = f"{internals.stage_of(self._trainer)}_{self._callback.name}"
        scalars = dict.fromkeys(self._scalars, math.nan)  # a callback that monitors one must still find it
        with never_fatal("log its numbers"):
            fresh = {}
            for suffix, report in self._reports().items():
                if report.problem:
                    warn(f"SelectiveCallback logs NaN under {prefix}{suffix}. {report.problem}")
                for key, value in with_prefix(prefix, scalars_of(report, self._trainer.loggers)).items():
                    fresh[key + suffix] = value
            scalars = fresh
        values = torch.tensor([*scalars.values()], dtype=torch.float32)
        self._scalars = dict(zip(scalars, values, strict=True))
        self._trainer.callback_metrics.update(self._scalars)
        self._trainer.logged_metrics.update(self._scalars)
        self._has_new_reports = True

    def _reports(self) -> dict[str, Report]:
        """The latest reports, under the ending that Lightning gives to the keys of their loaders."""
        reports = self._callback.reports
        suffix = "/dataloader_idx_{}" if len(reports) > 1 else ""
        return {suffix.format(index): report for index, report in enumerate(reports) if report}

    def _add_scalars(self, collect: Method) -> dict[str, Any]:
        """`self.log` builds a metric for each key, which takes longer than a short validation. So they join here."""
        return collect() | self._scalars if self._has_new_reports else collect()

    def _log_metrics(self, log: Method, metrics: dict[str, Any], step: int | None = None) -> None:
        """Lightning hands all scalars to the loggers through here. New reports follow theirs, at the same step."""
        own_key = rf"(train|val|test)_{re.escape(self._callback.name)}(_\w[\w.]*)?/"
        own = set(filter(re.compile(own_key).match, metrics))
        with Patches() as patches:
            for logger in self._trainer.loggers if own else ():
                patches.wrap(logger, "log_metrics", partial(_log_with_own_keys, logger, own))
                patches.wrap(logger, "save", _attempt)
            log(metrics, step)
        if self._has_new_reports:
            self._has_new_reports = False
            self._step = int(metrics.get("step", self._trainer.fit_loop.epoch_loop._batches_that_stepped))
            self.publish()

    # Summaries and figures

    def publish(self, only_repair: bool = False) -> None:
        """Queue the summary and the figure of each latest report, and of each use of its repair."""
        trainer = self._trainer
        callback = self._callback
        if not trainer.is_global_zero:
            return
        # TensorBoard drops a tag's later points when a step goes back, so `validate` has tags of its own.
        is_fit = trainer.state.fn == "fit"
        section = "val" if is_fit else trainer.state.fn.value
        for suffix, report in self._reports().items():
            tag = f"{section}_{callback.name}{suffix}"
            position = callback._position
            with never_fatal("write its figures and tables"):
                if not only_repair:
                    self._queue(tag, partial(summarize_report, report.without_rows(), position), not report.problem)
                for use, summary in summarize_repair(report, position).items():
                    self._queue(f"{tag}/{use}", summary.copy, events.has_figure(f"{tag}/{use}", summary))
        # Outside `fit` nothing trains, and the user's `on_test_end` comes next.
        if not is_fit or time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_FIGURES:
            self._write_everything()

    def _queue(self, tag: str, summarize: Callable[[], Summary], has_figure: bool) -> None:
        if self._writers:
            values = self._thread.submit(lambda: events.summary_values(tag, summarize(), self._callback.coverages))
            self._summaries.append((values, self._step))
        if has_figure and self._callback.figure and not self._trainer.fast_dev_run:
            self._figures[f"{tag}/curves"] = summarize, self._step

    def write_summaries(self) -> None:
        """Write all that are queued, so that the tab shows a validation as soon as training has moved on."""
        while self._summaries:
            values, step = self._summaries.pop(0)
            for writer in self._writers:
                with never_fatal("write its tables"):
                    events.write(writer, values.result(), step)

    def _write_everything(self) -> None:
        """Write the queued summaries and figures, and wait until they are on disk."""
        self.write_summaries()
        while self._figures:
            tag, (summarize, step) = self._figures.popitem()
            with never_fatal("write its figure"):
                self._write_figure(tag, events.draw(summarize(), is_card=bool(self._writers)), step)
        self._drawn_at = time.monotonic()
        for writer in self._writers:
            _attempt(writer.flush)

    def _write_figure(self, tag: str, png: bytes, step: int) -> None:
        """Give the figure to each logger that takes images. If none does, write it to a file."""
        is_sent = False
        for logger in self._trainer.loggers:
            with never_fatal("write its figure"):
                is_sent |= _send_figure(logger, tag, png, step)
        if not is_sent:
            write_file(f"{internals.log_folder(self._trainer)}/figures/{_file_name(tag, step)}", png)

    def _run_stage(self, run_loop: Method) -> Any:
        with self._thread:
            try:
                return run_loop()
            finally:
                self._write_everything()


def _log_with_own_keys(logger: Any, own: set[str], log_metrics: Method, metrics: dict[str, float], step: int) -> None:
    """Log the callback's scalars with the user's. If that fails, log the user's as if there were no callback."""
    others = dict(metrics)
    scalars = {key: others.pop(key) for key in metrics if key in own}
    with never_fatal(f"write its scalars to {type(logger).__name__}"):
        if is_logger(logger, "TensorBoardLogger"):
            scalars = events.without_empty_series(logger.experiment, scalars)
        if type(logger).__name__ != "TensorBoardLogger" or logger._prefix:
            renamed = keys_for(logger, own)
            return log_metrics(others | {renamed.get(key, key): value for key, value in scalars.items()}, step)
        events.write_scalars(logger.experiment, scalars, step)
        return log_metrics(others, step)
    if others.keys() - {"epoch"}:
        log_metrics(others, step)


def _attempt(write: Method, *args: Any) -> None:
    """Call a logger's method that writes files. If it fails, only warn."""
    with never_fatal("write its events"):
        write(*args)
