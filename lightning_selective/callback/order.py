"""Groups are matched to rows by position. These checks catch code that changes the order in between."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_selective.callback import isolation


def _tensors(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch]
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif hasattr(batch, "__dataclass_fields__"):
        batch = [getattr(batch, name) for name in batch.__dataclass_fields__]
    return [tensor for item in batch for tensor in _tensors(item)] if isinstance(batch, tuple | list) else []


def check_step_order(batch: Any, target: Tensor) -> bool:
    """Warn if ``target`` is a column of the batch in another order. False if its rows are too alike to tell."""
    wanted = target.detach().cpu().double()
    if len(wanted) > 1 and bool((wanted == wanted[0]).all()):
        return False
    columns = [tensor.reshape(-1).cpu().double() for tensor in _tensors(batch) if tensor.numel() == len(wanted)]
    if not any(column.equal(wanted) for column in columns) and any(
        column.sort().values.equal(wanted.sort().values) for column in columns
    ):
        warnings.warn(
            "The step's targets look like the batch's in another order. SelectiveCallback matches groups to rows by "
            "position, so put the rows back in the batch's order, or return the groups with the logits.",
            stacklevel=2,
        )
    return True


def collate_reorders(loader: Any) -> bool:
    """Whether the loader's ``collate_fn`` sorts its rows: then reversing its input does not reverse its output."""
    if loader.collate_fn is default_collate:
        return False
    cpu = torch.device("cpu")
    rows = np.unique(np.linspace(0, len(loader.dataset) - 1, 16).astype(int)).tolist()

    def collated(items: list[Any]) -> list[Tensor]:
        with isolation.forked_randomness(cpu):
            batch = loader.collate_fn(copy.deepcopy(items))
        found = (tensor for tensor in _tensors(batch) if tensor.ndim and len(tensor) == len(rows))
        return [tensor.reshape(len(rows), -1).double() for tensor in found]

    try:
        with isolation.forked_randomness(cpu):
            items = [loader.dataset[row] for row in rows]
        pairs = [(a, b) for a, b in zip(collated(items), collated(items[::-1]), strict=True) if not a.equal(a.flip(0))]
    except Exception:  # a dataset or collate_fn that only works inside its loader cannot be probed
        return False
    # A tensor of positions, such as offsets, also stays as it is. So one tensor that does follow clears the function.
    return not any(a.flip(0).equal(b) for a, b in pairs) and any(
        a.unique(dim=0).equal(b.unique(dim=0)) for a, b in pairs
    )
