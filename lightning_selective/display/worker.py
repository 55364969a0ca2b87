"""Draws figures in a worker process, at a bounded share of the run's time.

A thread would not do: matplotlib holds the GIL, so training would crawl for as long as the drawing takes. Nor would the
standard library's process pool, whose workers either fork the training process or run the user's script again.
"""

import time
from collections.abc import Callable
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from lightning_selective.display.summary import Summary

SECONDS_BETWEEN_FIGURES = 30  # a figure takes about half a second


def draw(summary: Summary, is_card: bool) -> bytes:
    """Draw a summary as a PNG: one panel for TensorBoard, whose tab has the others, or else all of them."""
    from lightning_selective.display.figure import card, overview, to_png

    return to_png(card(summary) if is_card else overview(summary))


class FigureWorker:
    """Draws the newest summary of each tag, and passes it to ``write(tag, png, step)`` on the caller's thread."""

    def __init__(self, write: Callable[[str, bytes, int], None], is_card: bool) -> None:
        self._write, self._is_card = write, is_card
        self.waiting: dict[str, tuple[Callable[[], Summary], int]] = {}
        """For each tag, a function that gives its newest summary, and that summary's step."""
        self._last_start = time.monotonic()
        self._executor: Any = None
        self._job: Any = None

    def advance(self) -> None:
        """Write the figure that the worker has finished, and give it the next if one is due. This never waits."""
        if self._job is not None:
            tag, request, future = self._job
            if not future.done():
                return
            if future.exception() is not None:
                self._stop()
                return
            self._job = None
            self._write(tag, future.result(), request[1])
        if self.waiting and time.monotonic() - self._last_start >= SECONDS_BETWEEN_FIGURES:
            self._last_start = time.monotonic()
            tag = next(iter(self.waiting))
            summarize, _ = self.waiting[tag]
            self._executor = self._executor or ProcessPoolExecutor(1, env={"OPENBLAS_NUM_THREADS": "1"})
            future = self._executor.submit(draw, summarize(), self._is_card)
            self._job = tag, self.waiting.pop(tag), future

    def finish(self) -> None:
        """Draw the last figure of each tag in this process, so that none depends on the worker."""
        self._stop()
        while self.waiting:
            tag, (summarize, step) = self.waiting.popitem()
            self._write(tag, draw(summarize(), self._is_card), step)

    def _stop(self) -> None:
        if self._job is not None:
            tag, request, _ = self._job
            self.waiting.setdefault(tag, request)
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
        self._executor = self._job = None
