"""Exporting a text model to ONNX so that it takes any length, where that can be shown to give the model's answers."""

from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_selective.errors import warn


def export(module: nn.Module, inputs: Any, tensors: list[Tensor], **names: Any) -> Any:
    """Export ``module(inputs)``, whose last output is the confidence. ``tensors`` are those of ``inputs``.

    The exporter drops what it assumed about a length, as in a pooling window or an ``if``, and the file then gives
    wrong answers in silence. So the program is run at other lengths, and the length is fixed if it differs.
    """

    def program_for(length: int | None) -> Any:
        shapes = apply_to_collection((inputs,), Tensor, partial(_open_axes, length))
        return torch.onnx.export(module, (inputs,), dynamic_shapes=shapes, dynamo=True, verbose=False, **names)

    lengths = [each.shape[1] for each in tensors if each.ndim == 2 and not each.is_floating_point()]
    if lengths:
        try:
            program = program_for(lengths[0])
            _check_other_lengths(program, module, inputs, lengths[0])
            return program
        except Exception as error:
            warn(f"The ONNX file takes only the length {lengths[0]}, as others failed a check: {error!r:.300}")
    return program_for(None)


def _open_axes(length: int | None, tensor: Tensor) -> dict[int, Any]:
    axes = {0: torch.export.Dim.DYNAMIC}
    if tensor.shape[1:2] == (length,):
        axes[1] = torch.export.Dim.AUTO
    return axes


@torch.no_grad()
def _check_other_lengths(program: Any, module: nn.Module, inputs: Any, length: int) -> None:
    """Try two shorter lengths, and each one just outside the range that the exporter assumed."""
    others = [length - 1, length // 2]
    for assumed in program.exported_program.range_constraints.values():
        others += [assumed.lower - 1, assumed.upper + 1]
    for other in others:
        if 0 < other < 2**16:
            resized = apply_to_collection(inputs, Tensor, partial(_resize, length, int(other)))
            try:
                expected = module(resized)[-1].cpu()
            except Exception:  # the model itself does not take this length
                continue
            torch.testing.assert_close(program(resized)[-1].cpu(), expected, atol=1e-3, rtol=1e-3, equal_nan=True)


def _resize(length: int, other: int, tensor: Tensor) -> Tensor:
    return tensor[:, torch.arange(other) % length] if tensor.shape[1:2] == (length,) else tensor
