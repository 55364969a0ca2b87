"""Exports a `SelectiveModel` to ONNX, for any number of rows, and any length of text that is shown to work."""

import inspect
import posixpath
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.export import Dim

from lightning_selective.errors import warn
from lightning_selective.files import FilePath, url_of, write_file
from lightning_selective.ship import running
from lightning_selective.ship.parity import Call


def export(shipped: nn.Module, inputs: Call) -> Any:
    """Return the ONNX program of ``shipped.with_confidence``.

    The exporter drops what it assumed about a length, as in a pooling window or an ``if``, and the file then gives
    wrong answers in silence. So the program is run at other lengths, and the length is fixed if it differs.
    """
    args, kwargs = inputs
    with torch.no_grad():
        shipped(*args, **kwargs)  # the exporter would hide a refusal inside an error of its own
    names = inspect.getfullargspec(shipped.forward).args[: len(args)]
    names += [f"inputs_{at}" for at in range(len(names), len(args))]  # those that `*args` takes
    module = nn.Module()
    module.source = shipped
    module.forward = lambda inputs: shipped.with_confidence(*inputs[0], **inputs[1])  # type: ignore[operator]

    def program_for(open_length: int | None) -> Any:
        def open_axes(tensor: Tensor) -> dict[int, Any]:
            return {0: Dim.DYNAMIC, 1: Dim.AUTO} if tensor.shape[1:2] == (open_length,) else {0: Dim.DYNAMIC}

        with running.evaluation_mode(module):
            return torch.onnx.export(
                module,
                (inputs,),
                input_names=[*names, *kwargs],
                output_names=["prediction", "abstain", "confidence"],
                dynamic_shapes=apply_to_collection((inputs,), Tensor, open_axes),
                dynamo=True,
                verbose=False,
            )

    lengths = [ids.shape[1] for ids in (*args, *kwargs.values()) if ids.ndim == 2 and not ids.is_floating_point()]
    if lengths:
        try:
            program = program_for(lengths[0])
            _check_other_lengths(program, module, inputs, lengths[0])
            return program
        except Exception as error:
            warn(f"The ONNX file takes only the length {lengths[0]}, as others failed a check: {error!r:.300}")
    return program_for(None)


@torch.no_grad()
def _check_other_lengths(program: Any, module: nn.Module, inputs: Call, length: int) -> None:
    """Compare the confidences at two shorter lengths, and at each one just outside what the exporter assumed."""

    def resize(tensor: Tensor, other: int) -> Tensor:
        return tensor[:, torch.arange(other) % length] if tensor.shape[1:2] == (length,) else tensor

    others = [length - 1, length // 2]
    for assumed in program.exported_program.range_constraints.values():
        others += [assumed.lower - 1, assumed.upper + 1]
    for other in others:
        if 0 < other < 2**16:
            resized = apply_to_collection(inputs, Tensor, resize, int(other))
            try:
                expected = module(resized)[-1].cpu()
            except Exception:  # the model itself does not take this length
                continue
            torch.testing.assert_close(program(resized)[-1].cpu(), expected, atol=1e-3, rtol=1e-3, equal_nan=True)


def save(program: Any, path: FilePath) -> None:
    """Replace the file whole or not at all. It gets no path of this machine."""
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph.all_nodes():  # the exporter notes each node's stack trace
            node.metadata_props.clear()
            node.doc_string = None
    # Weights over 2 GB go to a second file. Its name is new, so the old model keeps its own until it is replaced.
    destination = url_of(path) or Path(path).as_posix()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, f"{Path(path).stem}.{uuid.uuid4().hex[:8]}.onnx")
        program.save(model)
        for weights in Path(folder).glob("*.data"):
            write_file(posixpath.join(posixpath.dirname(destination), weights.name), weights.read_bytes())
        write_file(path, model.read_bytes())
