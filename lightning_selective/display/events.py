"""Writes a report to TensorBoard's event files: its summary for the tab, its tables and its figure."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from os.path import abspath
from typing import TYPE_CHECKING, Any

from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import text

from lightning_selective.display.scalars import with_prefix
from lightning_selective.display.summarize import RunPosition, summarize_repair, summarize_report
from lightning_selective.display.summary import PLUGIN_NAME, Summary, encode
from lightning_selective.display.tables import Block, markdown, tables_at
from lightning_selective.files import url_of
from lightning_selective.functional import options

if TYPE_CHECKING:
    from lightning_selective.report import Report

Value = summary_pb2.Summary.Value
# What this process has written. It is kept by folder, because a loop may open a new writer for each call.
_keys_with_numbers: defaultdict[str, set[str]] = defaultdict(set)
_validated_steps: defaultdict[tuple[str, str], list[int]] = defaultdict(list)


def is_writer(candidate: Any) -> bool:
    """Whether this is a ``SummaryWriter``, of torch or of tensorboardX."""
    return hasattr(type(candidate), "_get_file_writer")


def write(writer: Any, values: list[Any], step: int) -> None:
    """Write values as one event. ``SummaryWriter`` has no public way to write a plugin's data or a finished PNG."""
    writer._get_file_writer().add_summary(summary_pb2.Summary(value=values), step)


def _folder_of(writer: Any) -> str:
    return abspath(writer._get_file_writer().get_logdir())


def without_empty_series(writer: Any, scalars: Mapping[str, float]) -> dict[str, float]:
    """Leave out each key that has only ever been NaN. A later NaN stays, so that a run that diverges shows it."""
    keys = _keys_with_numbers[_folder_of(writer)]
    keys.update(key for key, value in scalars.items() if not math.isnan(value))
    return {key: value for key, value in scalars.items() if key in keys}


def write_scalars(writer: Any, scalars: Mapping[str, float], step: int) -> None:
    """Write them as one event. An event for each takes longer than a short validation."""
    write(writer, [Value(tag=key, simple_value=value) for key, value in scalars.items()], step)


def summary_values(tag: str, summary: Summary, coverages: Sequence[float]) -> list[Any]:
    """The summary for the tab, and as text its verdict and its tables at ``coverages``."""
    metadata = {"data_class": summary_pb2.DATA_CLASS_TENSOR, "plugin_data": {"plugin_name": PLUGIN_NAME}}
    tensor = make_tensor_proto(encode(summary) + b"\xff")  # NumPy, which it goes through, strips trailing zero bytes
    values = [Value(tag=f"{tag}/summary", metadata=metadata, tensor=tensor)]
    if summary["epoch"] is None and summary["run"] is not None:
        # A second `trainer.test` at the same step would replace the first, so each gets a copy.
        values.append(Value(tag=f"{tag}/summary/{summary['run']}", metadata=metadata, tensor=tensor))
    if summary["problem"] is None:
        tables = [block for coverage in coverages or [1.0] for block in tables_at(summary, coverage)]
        values += text(f"{tag}/groups", markdown(tables)).value
    verdict: list[Block] = [f"Status: {summary['status']}.", *summary["verdict"], *summary["notes"]]
    repair = summary["repair"]
    if repair:
        verdict += [repair["title"], *repair["losses"], repair["table"], *repair["notes"]]
    return [*values, *text(f"{tag}/verdict", markdown(verdict)).value]


def write_png(writer: Any, tag: str, png: bytes, step: int) -> None:
    width, height = struct.unpack(">II", png[16:24])
    image = summary_pb2.Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
    write(writer, [Value(tag=tag, image=image)], step)


def draw(summary: Summary, is_card: bool) -> bytes:
    """Draw a summary as a PNG: one panel for TensorBoard, whose tab has the others, or else all of them."""
    from lightning_selective.display.figure import card, overview, to_png

    return to_png(card(summary) if is_card else overview(summary))


def has_figure(tag: str, summary: Summary) -> bool:
    """Of a repair's two uses, only the second opinion is drawn."""
    return summary["problem"] is None and not tag.endswith("/refit")


def write_report(
    destination: Any, report: Report, step: int | None, epoch: int | None, prefix: str, figure: bool
) -> None:
    """Write all that the callback writes for one evaluation to a writer or a folder. Return when it is on disk."""
    if isinstance(destination, str | PathLike):
        with SummaryWriter(url_of(destination) or fspath(destination)) as writer:
            return write_report(writer, report, step, epoch, prefix, figure)
    if not is_writer(destination):
        raise TypeError(
            f"The destination must be a SummaryWriter or a folder, got {type(destination).__name__}. A Lightning "
            "logger has its writer in `logger.experiment`."
        )
    if epoch is not None:
        epoch = options.check_int("epoch", epoch, 0)
    step = epoch if step is None else step
    is_in_training = step is not None and not prefix.startswith("test")
    step = options.check_int("step", 0 if step is None else step, 0)
    if is_in_training:
        # As in the callback, each validation is another chance of a false finding, and the status allows for that.
        steps = _validated_steps[_folder_of(destination), prefix]
        steps[:] = [*(earlier for earlier in steps if earlier < step), step]
        report = report.with_fields(look=report.look or len(steps))
    position = RunPosition(epoch, report.look)
    summaries = {f"{prefix}/{use}": each for use, each in summarize_repair(report, position).items()}
    summaries[prefix] = summarize_report(report, position)
    write_scalars(destination, without_empty_series(destination, with_prefix(prefix, report.scalars())), step)
    for tag, summary in summaries.items():
        write(destination, summary_values(tag, summary, report.task.logged), step)
        if figure and has_figure(tag, summary):
            write_png(destination, f"{tag}/curves", draw(summary, is_card=True), step)
    destination.flush()
