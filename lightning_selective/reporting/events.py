"""Writing a result to TensorBoard's event files: its summary for the tab, its tables and its figure."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from lightning_selective.files import url_of
from lightning_selective.functional import options
from lightning_selective.reporting import painter, tables
from lightning_selective.reporting.summarize import summarize_repair, summarize_report
from lightning_selective.reporting.summary import PLUGIN_NAME, Summary, encode
from lightning_selective.result import Result


def is_writer(candidate: Any) -> bool:
    """Whether this is a ``SummaryWriter``, of torch or of tensorboardX."""
    return hasattr(type(candidate), "_get_file_writer")


def _write(writer: Any, step: int, **value: Any) -> None:
    # SummaryWriter has no public way to write a plugin's data, nor a PNG without decoding and encoding it again.
    writer._get_file_writer().add_summary(summary_pb2.Summary(value=[summary_pb2.Summary.Value(**value)]), step)


@contextlib.contextmanager
def scalars_together(writer: Any) -> Iterator[None]:
    """Inside it, the scalars of a step become one event. An event for each takes longer than a short validation."""
    by_step: dict[Any, list[Any]] = {}

    def add_scalar(tag: str, value: Any, step: Any = None, *args: Any, **kwargs: Any) -> None:
        if args or kwargs or not isinstance(value, float):
            return type(writer).add_scalar(writer, tag, value, step, *args, **kwargs)
        return by_step.setdefault(step, []).append(summary_pb2.Summary.Value(tag=tag, simple_value=value))

    is_plain = type(writer) is SummaryWriter and "add_scalar" not in vars(writer)
    if is_plain:
        writer.add_scalar = add_scalar
    try:
        yield
    finally:
        if is_plain:
            del writer.add_scalar
        for step, values in by_step.items():
            writer._get_file_writer().add_summary(summary_pb2.Summary(value=values), step)


def _write_encoded(writer: Any, tag: str, encoded: bytes, step: int) -> None:
    metadata = summary_pb2.SummaryMetadata(data_class=summary_pb2.DATA_CLASS_TENSOR)
    metadata.plugin_data.plugin_name = PLUGIN_NAME
    tensor = make_tensor_proto(b"")
    tensor.string_val[:] = [encoded + b"\xff"]  # NumPy, which readers go through, strips trailing zero bytes
    _write(writer, step, tag=tag, metadata=metadata, tensor=tensor)


def write_summary(
    writer: Any, tag: str, summary: Summary, encoded: bytes, step: int, coverages: Sequence[float]
) -> None:
    """Write a summary for the tab, and its tables at ``coverages`` and its verdict as text."""
    _write_encoded(writer, f"{tag}/summary", encoded, step)
    if summary["epoch"] is None and summary["run"] is not None:
        # A second `trainer.test` at the same step would replace the first, so each gets a copy.
        _write_encoded(writer, f"{tag}/summary/{summary['run']}", encoded, step)
    if summary["problem"] is None:
        writer.add_text(f"{tag}/groups", tables.markdown_tables(summary, coverages or (1.0,)), step)
    writer.add_text(f"{tag}/verdict", tables.markdown_verdict(summary), step)


def write_png(writer: Any, tag: str, png: bytes, step: int) -> None:
    width, height = int.from_bytes(png[16:20], "big"), int.from_bytes(png[20:24], "big")
    image = summary_pb2.Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
    _write(writer, step, tag=tag, image=image)


def has_figure(tag: str, summary: Summary) -> bool:
    """Of a repair's two uses, only the second opinion is drawn."""
    return summary["problem"] is None and not tag.endswith("/refit")


def write_result(
    destination: Any,
    result: Result,
    step: int,
    *,
    scalars: Mapping[str, float],
    tag: str = "val_selective",
    coverages: Sequence[float] = (0.9, 0.8, 0.5),
    figure: bool = True,
) -> None:
    """Write all that the callback writes for one evaluation, and return when it is on disk.

    Args:
        destination: A ``SummaryWriter``, which is left open, or a folder.
        result: The evaluation.
        step: Its place in the run. Give each call a higher one, such as the epoch or the optimizer's step.
        scalars: The numbers to log, under their whole keys.
        tag: The start of the other tags. The tab lists each as a stage.
        coverages: Where the tables are taken.
        figure: Draw the figure, which takes most of the time.
    """
    step = options.check_int("step", step, 0)
    summaries = {tag: summarize_report(result, coverages=coverages)}
    summaries |= {f"{tag}/{use}": each for use, each in summarize_repair(result, coverages=coverages).items()}
    with _opened(destination) as writer:
        for key, value in scalars.items():
            writer.add_scalar(key, value, step)
        for name, summary in summaries.items():
            encoded = encode(summary)
            write_summary(writer, name, summary, encoded, step, coverages)
            if figure and has_figure(name, summary):
                write_png(writer, f"{name}/curves", painter.draw_here(encoded), step)
        writer.flush()


def _opened(destination: Any) -> contextlib.AbstractContextManager[Any]:
    if isinstance(destination, str | PathLike):
        return SummaryWriter(url_of(destination) or fspath(destination))
    if not is_writer(destination):
        raise TypeError(
            f"The destination must be a SummaryWriter or a folder, got {type(destination).__name__}. A Lightning "
            "logger has its writer in `logger.experiment`."
        )
    return contextlib.nullcontext(destination)
