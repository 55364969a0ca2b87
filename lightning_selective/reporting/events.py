"""Writing summaries and figures to TensorBoard's event files."""

from typing import Any

from tensorboard.compat.proto import summary_pb2
from tensorboard.util.tensor_util import make_tensor_proto

from lightning_selective.reporting.summary import PLUGIN_NAME


def _write(writer: Any, step: int, **value: Any) -> None:
    # SummaryWriter has no public way to write a plugin's data, nor a PNG without decoding and encoding it again.
    writer._get_file_writer().add_summary(summary_pb2.Summary(value=[summary_pb2.Summary.Value(**value)]), step)


def write_summary(writer: Any, tag: str, encoded: bytes, step: int) -> None:
    """Write an encoded summary for the Selective tab, through a `torch.utils.tensorboard.SummaryWriter`."""
    metadata = summary_pb2.SummaryMetadata(data_class=summary_pb2.DATA_CLASS_TENSOR)
    metadata.plugin_data.plugin_name = PLUGIN_NAME
    tensor = make_tensor_proto(b"")
    tensor.string_val[:] = [encoded + b"\xff"]  # NumPy, which readers go through, strips trailing zero bytes
    _write(writer, step, tag=tag, metadata=metadata, tensor=tensor)


def write_png(writer: Any, tag: str, png: bytes, step: int) -> None:
    width, height = int.from_bytes(png[16:20], "big"), int.from_bytes(png[20:24], "big")
    image = summary_pb2.Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=png)
    _write(writer, step, tag=tag, image=image)
