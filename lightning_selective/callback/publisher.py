"""Sending each epoch's figure, table and summary to the loggers, away from the training thread."""

import inspect
import io
import posixpath
import re
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import fsspec
from PIL import Image

from lightning_selective.callback import internals
from lightning_selective.report import Report
from lightning_selective.reporting import events, tables
from lightning_selective.reporting.painter import Painter
from lightning_selective.reporting.summarize import Moment, summarize_report
from lightning_selective.reporting.summary import Summary, encode

_MAX_PENDING = 32  # beyond this, training waits for the drawing, so that memory stays flat and nothing is dropped

ImageSink = Callable[[str, bytes, int], None]


def _file_name(tag: str, step: int) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', tag)}_step{step:06d}.png"


def _save(folder: str, tag: str, png: bytes, step: int) -> None:
    filesystem, root = fsspec.core.url_to_fs(folder)
    filesystem.makedirs(posixpath.join(root, "figures"), exist_ok=True)
    filesystem.pipe_file(posixpath.join(root, "figures", _file_name(tag, step)), png)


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
        self._writers = [
            logger.experiment
            for logger in trainer.loggers
            if hasattr(type(getattr(logger, "experiment", None)), "_get_file_writer")
        ]
        sinks: list[ImageSink] = [partial(events.write_png, writer) for writer in self._writers]
        sinks += filter(None, map(_image_sink, trainer.loggers))
        self._sinks = sinks or [partial(_save, internals.log_folder(trainer))]
        self._painter = Painter() if figure and not trainer.fast_dev_run else None
        # Two threads, so that the numbers do not queue behind the pictures.
        self._numbers, self._pictures = ThreadPoolExecutor(1, "selective"), ThreadPoolExecutor(1, "selective-figure")
        self._pending: deque[tuple[str, Future[Any]]] = deque()

    def publish(self, tag: str, report: Report, moment: Moment, step: int, figure: bool = True) -> None:
        self._collect(leave=2 * _MAX_PENDING)
        painter = self._painter if figure and report.problem is None else None
        if not self._writers and painter is None:
            return
        summary = self._numbers.submit(self._summarize, report.without_rows(), moment)
        self._pending.append(("tables", self._numbers.submit(self._write_text, tag, summary, step)))
        if painter is not None:
            self._pending.append(("figure", self._pictures.submit(self._write_figure, painter, tag, summary, step)))

    def _summarize(self, report: Report, moment: Moment) -> tuple[Summary, bytes]:
        summary = summarize_report(report, moment, self._coverages)
        return summary, encode(summary)

    def _write_text(self, tag: str, pending: Future[tuple[Summary, bytes]], step: int) -> None:
        summary, encoded = pending.result()
        for writer in self._writers:
            events.write_summary(writer, f"{tag}/summary", encoded, step)
            if summary["epoch"] is None:  # a second test at the same step would replace the first, so it gets a copy
                events.write_summary(writer, f"{tag}/summary/{summary['run']}", encoded, step)
            if summary["problem"] is None:
                writer.add_text(f"{tag}/groups", tables.markdown_tables(summary, self._coverages or (1.0,)), step)
            writer.add_text(f"{tag}/verdict", tables.markdown_verdict(summary), step)
            writer.flush()

    def _write_figure(self, painter: Painter, tag: str, pending: Future[tuple[Summary, bytes]], step: int) -> None:
        png, failures = painter.draw(pending.result()[1]), []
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
                warnings.warn(f"SelectiveCallback could not write its {what}: {error!r}", stacklevel=2)

    def close(self) -> None:
        """Wait until everything is written."""
        try:
            self._numbers.shutdown()
            self._pictures.shutdown()
        finally:
            if self._painter is not None:
                self._painter.close()
        self._collect(leave=0)
