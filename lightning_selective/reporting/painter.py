"""Draws figures in a process of its own.

A thread would not do: matplotlib holds the GIL, so training would crawl for as long as the drawing takes.
The process reads summaries from its standard input and answers with PNGs, each preceded by its length.
"""

import contextlib
import os
import subprocess
import sys
import warnings
from typing import IO

from lightning_selective.reporting.summary import decode


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "big") + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    """The next message, or nothing if the other side has gone."""
    length = int.from_bytes(stream.read(8), "big")
    message = stream.read(length) if length < 2**30 else b""
    return message if len(message) == length else b""


def draw_here(encoded: bytes) -> bytes:
    """An encoded summary's overview as a PNG, drawn in this process."""
    from lightning_selective.reporting.figure import overview, to_png

    return to_png(overview(decode(encoded)))


class Painter:
    """Create it on the main thread: a start on another thread can hang if a data loader forks meanwhile."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if getattr(sys, "frozen", False):  # sys.executable is then the application, not Python
            return
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C must not cost the figures that are still to be drawn
            )

    def draw(self, encoded: bytes) -> bytes:
        """An encoded summary's overview as a PNG. If the process has failed it is drawn here, where errors show."""
        if self._process is not None and self._process.stdin and self._process.stdout:
            with contextlib.suppress(OSError):
                _send(self._process.stdin, encoded)
                if png := _receive(self._process.stdout):
                    return png
            self.close()
        return draw_here(encoded)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")
    import lightning_selective.reporting.figure  # noqa: F401  (the slow part, done while the first epoch runs)

    while message := _receive(sys.stdin.buffer):
        _send(answers, draw_here(message))


if __name__ == "__main__":
    _serve()
