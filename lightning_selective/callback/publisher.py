"""Sending each epoch's figure, table and summary to the loggers, away from the training thread."""

import inspect
import io
import posixpath
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from PIL import Image

from lightning_selective.callback import internals
from lightning_selective.errors import warn
from lightning_selective.files import write_file
from lightning_selective.reporting import events
from lightning_selective.reporting.painter import Painter
from lightning_selective.reporting.summarize import RunPosition, summarize_repair, summarize_report
from lightning_selective.reporting.summary import Summary, encode
from lightning_selective.result import Result

_MAX_PENDING = 32  # beyond this, training waits for the drawing, so that memory stays flat and nothing is dropped

ImageSink = Callable[[str, bytes, int], None]


def _file_name(tag: str, step: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', tag)}_step{step:06d}.png"


def _save(folder: str, tag: str, png: bytes, step: int) -> None:
    write_file(posixpath.join(folder, "figures", _file_name(tag, step)), png)


def _image_sink(logger: Any) -> ImageSink | None:
    """Loggers are told apart by what they can do, as their classes differ between Lightning's two packages."""
    if hasattr(logger, "log_image"):  # Weights & Biases
        return lambda tag, png, step: logger.log_image(tag, [_picture(png)], step)
    experiment: Any = getattr(logger, "experiment", None)
    if not hasattr(type(experiment), "log_image"):
        return None
    if run_id := getattr(logger, "run_id", None):  # MLflow
        return lambda tag, png, step: experiment.log_image(run_id, _picture(png), _file_name(tag, step))
    # The step goes in the name. Passed on its own from this thread, it would set Comet's experiment back.
    parameters = list(inspect.signature(experiment.log_image).parameters)
    if parameters[:2] == ["name", "val"]:  # DVCLive
        return lambda tag, png, step: experiment.log_image(_file_name(tag, step), _picture(png))
    return lambda tag, png, step: experiment.log_image(_picture(png), name=_file_name(tag, step))


def _picture(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png))


class Publisher:
    """Exists on rank 0 only. Whatever fails becomes a warning on the training thread."""

    def __init__(self, trainer: Any, coverages: tuple[float, ...], figure: bool) -> None:
        self._coverages = coverages
        experiments = [getattr(logger, "experiment", None) for logger in trainer.loggers]
        self._writers: list[Any] = list(filter(events.is_writer, experiments))
        sinks: list[ImageSink] = [partial(events.write_png, writer) for writer in self._writers]
        sinks += filter(None, map(_image_sink, trainer.loggers))
        self._sinks = sinks or [partial(_save, internals.log_folder(trainer))]
        self._painter = Painter() if figure and not trainer.fast_dev_run else None
        # Two threads, so that the numbers do not queue behind the pictures.
        self._numbers, self._pictures = ThreadPoolExecutor(1, "selective"), ThreadPoolExecutor(1, "selective-figure")
        self._pending: deque[tuple[str, Future[Any]]] = deque()

    def publish(self, tag: str, result: Result, position: RunPosition, step: int, figure: bool = True) -> None:
        """Queue a result without its repair."""
        if self._writers or self._painter is not None:
            summarize = partial(summarize_report, result.without_rows(), position, self._coverages)
            self._queue(tag, summarize, step, figure and result.problem is None)

    def publish_repair(self, tag: str, result: Result, position: RunPosition, step: int) -> None:
        """Queue each use of a result's repair, if it has one."""
        if self._writers or self._painter is not None:
            for use, summary in summarize_repair(result, position, self._coverages).items():
                self._queue(f"{tag}/{use}", summary.copy, step, events.has_figure(f"{tag}/{use}", summary))

    def _queue(self, tag: str, summarize: Callable[[], Summary], step: int, figure: bool) -> None:
        self._collect(leave=2 * _MAX_PENDING)
        encoded = self._numbers.submit(self._write_summary, tag, summarize, step)
        self._pending.append(("tables", encoded))
        if figure and self._painter is not None:
            drawn = self._pictures.submit(self._write_figure, self._painter, tag, encoded, step)
            self._pending.append(("figure", drawn))

    def _write_summary(self, tag: str, summarize: Callable[[], Summary], step: int) -> bytes:
        summary = summarize()
        encoded = encode(summary)
        for writer in self._writers:
            events.write_summary(writer, tag, summary, encoded, step, self._coverages)
            writer.flush()
        return encoded

    def _write_figure(self, painter: Painter, tag: str, encoded: Future[bytes], step: int) -> None:
        png, failures = painter.draw(encoded.result()), []
        for sink in self._sinks:
            try:
                sink(f"{tag}/curves", png, step)
            except Exception as error:
                failures.append(error)
        for writer in self._writers:
            writer.flush()
        if failures:
            raise failures[0]

    def _collect(self, leave: int) -> None:
        while self._pending and (len(self._pending) > leave or self._pending[0][1].done()):
            what, task = self._pending.popleft()
            if (error := task.exception()) is not None:
                warn(f"SelectiveCallback could not write its {what}: {error!r}")

    def close(self) -> None:
        """Wait until everything is written."""
        try:
            self._numbers.shutdown()
            self._pictures.shutdown()
        finally:
            if self._painter is not None:
                self._painter.close()
        self._collect(leave=0)
