"""Sends each evaluation's scalars, summary and figure to the loggers."""

import contextlib
import io
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from PIL import Image

from lightning_selective.display import events
from lightning_selective.display.scalars import is_logger, keys_for
from lightning_selective.display.summarize import RunPosition, summarize_repair, summarize_report
from lightning_selective.display.summary import Summary
from lightning_selective.files import write_file
from lightning_selective.metrics.processes import never_fatal
from lightning_selective.monitor import internals
from lightning_selective.monitor.tracing.patches import Patches
from lightning_selective.report import Report

SECONDS_BETWEEN_FIGURES = 60  # drawing one holds up the training for under a second
_MAX_PENDING = 32  # with more summaries than this to prepare, training waits, so that memory stays flat


def _file_name(tag: str, step: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', tag)}_step{step:06d}.png"


def _send_figure(logger: Any, tag: str, png: bytes, step: int) -> bool:
    """Give the figure to a logger without moving its current step. Return whether the logger takes images."""
    experiment: Any = getattr(logger, "experiment", None)
    picture, name = Image.open(io.BytesIO(png)), _file_name(tag, step)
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
    """Calls the loggers on the training thread of rank 0, and turns whatever fails into a warning.

    Summaries are prepared on a thread. They are written after the next training batch or when Lightning
    logs, and the last ones when the loop returns or raises, before any ``on_fit_end``.
    """

    def __init__(self, trainer: Any, name: str, coverages: tuple[float, ...], figure: bool) -> None:
        self._trainer, self._coverages = trainer, coverages
        self._own_key = re.compile(rf"(train|val|test)_{re.escape(name)}(_\w[\w.]*)?/")
        self._draws = figure and not trainer.fast_dev_run
        self._thread = ThreadPoolExecutor(1, "selective")
        self._summaries: deque[tuple[Future[list[Any]], int]] = deque()
        self._patches = Patches()
        experiments = [getattr(logger, "experiment", None) for logger in trainer.loggers]
        self._writers: list[Any] = list(filter(events.is_writer, experiments))
        self._figures: dict[str, tuple[Callable[[], Summary], int]] = {}  # the newest of each tag, with its step
        self._drawn_at = time.monotonic()
        for writer in self._writers:
            # After one failed write on TensorBoard's own thread, every later call of the logger would raise.
            with contextlib.suppress(AttributeError):  # tensorboardX is built in another way
                self._patches.wrap(writer._get_file_writer().event_writer._async_writer._writer, "write", _attempt)
        self._patches.wrap(trainer._logger_connector, "log_metrics", self._log_metrics)
        self._patches.wrap(trainer, "_run_stage", self._run_stage)

    def publish(self, tag: str, result: Report, position: RunPosition, step: int) -> None:
        """Queue a result without its repair."""
        summarize = partial(summarize_report, result.without_rows(), position, self._coverages)
        self._queue(tag, summarize, step, result.problem is None)

    def publish_repair(self, tag: str, result: Report, position: RunPosition, step: int) -> None:
        """Queue each use of a result's repair, if it has one."""
        for use, summary in summarize_repair(result, position, self._coverages).items():
            self._queue(f"{tag}/{use}", summary.copy, step, events.has_figure(f"{tag}/{use}", summary))

    def write_summaries(self) -> None:
        """Write all that are queued, so that the tab shows a validation as soon as training has moved on."""
        self._write_summaries(leave=0)

    def close(self) -> None:
        self._patches.undo()
        self._thread.shutdown()

    def _queue(self, tag: str, summarize: Callable[[], Summary], step: int, has_figure: bool) -> None:
        if self._writers:
            values = self._thread.submit(lambda: events.summary_values(tag, summarize(), self._coverages))
            self._summaries.append((values, step))
        if has_figure and self._draws:
            self._figures[f"{tag}/curves"] = summarize, step
        if self._trainer.state.fn != "fit":  # nothing trains, and the user's `on_test_end` comes next
            self._write_everything()

    def _run_stage(self, original: Callable[[], Any]) -> Any:
        try:
            return original()
        finally:
            self._write_everything()

    def _write_everything(self) -> None:
        self._write_summaries(leave=0)
        self._write_figures()
        for writer in self._writers:
            _attempt(writer.flush)

    def _write_summaries(self, leave: int) -> None:
        while self._summaries and (len(self._summaries) > leave or self._summaries[0][0].done()):
            values, step = self._summaries.popleft()
            for writer in self._writers:
                with never_fatal("write its tables"):
                    events.write(writer, values.result(), step)

    def _write_figures(self) -> None:
        while self._figures:
            tag, (summarize, step) = self._figures.popitem()
            with never_fatal("write its figure"):
                self._write_figure(tag, events.draw(summarize(), is_card=bool(self._writers)), step)
            self._drawn_at = time.monotonic()

    def _write_figure(self, tag: str, png: bytes, step: int) -> None:
        is_sent = False
        for logger in self._trainer.loggers:
            with never_fatal("write its figure"):
                is_sent |= _send_figure(logger, tag, png, step)
        if not is_sent:
            write_file(f"{internals.log_folder(self._trainer)}/figures/{_file_name(tag, step)}", png)

    def _log_metrics(self, original: Callable[..., None], metrics: dict[str, Any], step: int | None = None) -> None:
        self._write_summaries(leave=_MAX_PENDING)
        if time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_FIGURES:
            self._write_figures()
        own = set(filter(self._own_key.match, metrics))
        if not own:
            return original(metrics, step)
        with Patches() as patches:
            for logger in self._trainer.loggers:
                patches.wrap(logger, "log_metrics", partial(_log_with_own_keys, logger, own))
                patches.wrap(logger, "save", _attempt)
            original(metrics, step)


def _log_with_own_keys(
    logger: Any, own: set[str], log_metrics: Callable[..., None], metrics: dict[str, float], step: int
) -> None:
    """Log the callback's scalars with the user's. If that fails, log the user's as if there were no callback."""
    others = {key: value for key, value in metrics.items() if key not in own}
    with never_fatal(f"write its scalars to {type(logger).__name__}"):
        scalars = {key: value for key, value in metrics.items() if key in own}
        if is_logger(logger, "TensorBoardLogger"):
            scalars = events.without_empty_series(logger.experiment, scalars)
        if type(logger).__name__ != "TensorBoardLogger" or logger._prefix:
            renamed = keys_for(logger, own)
            return log_metrics(others | {renamed.get(key, key): value for key, value in scalars.items()}, step)
        events.write_scalars(logger.experiment, scalars, step)
        return log_metrics(others, step)
    if others.keys() - {"epoch"}:
        log_metrics(others, step)


def _attempt(write: Callable[..., None], *args: Any) -> None:
    with never_fatal("write its events"):
        write(*args)
