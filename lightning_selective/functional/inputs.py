"""Check the tensors of a batch.

Shapes and types are checked at once. Values are only *marked*, on the device, because reading them would wait for it.
A marked row is counted in one of ``NUM_SLOTS`` extra slots after the real cells, for `raise_on_faults` to read.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

IGNORED, BAD_PREDS, BAD_TARGET, BAD_GROUP, BAD_CONFIDENCE = range(5)
NUM_SLOTS = 5
LEFT_OUT = -100
"""The target of a row that does not count, as in PyTorch's losses."""

NO_CLASSES = 1
"""The number of classes in a task whose rows are only right or wrong. All its rows are of class 0."""
NEEDS_CLASSES = "{} needs classes, but these rows only say whether each answer is correct."

MISSING_GROUP_HINT = "Every row needs a group: give rows with a missing value a group of their own, or drop them."
UNTYPED_SCORES = (
    "`preds` could be probabilities or logits: all of them lie in [0, 1], and sum to 1 if there are several classes. "
    'For probabilities, or decisions of 0 and 1, pass input_type="probabilities". For logits, pass input_type="logits".'
    ' In a step or a `predict_fn`, return {"probabilities": scores, "target": target}, or the same with "logits".'
)


class BadValuesError(ValueError):
    """Some rows held values that cannot be counted."""


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a tensor, got {type(value).__name__}. Wrap it in torch.as_tensor().")
    if value.is_complex():
        raise TypeError(f"`{name}` must be real, got {value.dtype}.")
    if hasattr(value, "get_mask"):
        raise TypeError(f"`{name}` is a MaskedTensor. Pass a plain one, with a target of -100 to leave a row out.")


def check_preds(preds: Any) -> None:
    check_tensor("preds", preds)
    if not preds.is_floating_point():
        raise TypeError(f"`preds` must be floating-point logits or probabilities, not class ids; got {preds.dtype}.")
    if preds.ndim not in (1, 2) or 0 in preds.shape[1:]:
        raise ValueError(f"`preds` must have shape [N], [N, 1] or [N, K], got {list(preds.shape)}.")


def check_column(name: str, value: Any, like: Tensor, like_name: str = "preds") -> None:
    """Check that ``value`` has one entry for each row of ``like``, on the same device."""
    check_tensor(name, value)
    if value.shape != like.shape[:1]:
        raise ValueError(
            f"`{name}` must have shape [{like.shape[0]}], one entry per row of `{like_name}`, got {list(value.shape)}."
        )
    if value.device != like.device:
        raise ValueError(f"`{name}` is on {value.device} but `{like_name}` is on {like.device}. Move it there.")


def check_groups(groups: Any, num_groups: int, like: Tensor, like_name: str = "preds") -> None:
    """Check for ``[N]`` ids or boolean ``[N, G]`` membership."""
    if isinstance(groups, Tensor) and groups.ndim == 2:
        if groups.dtype != torch.bool or groups.shape[1] != num_groups:
            raise ValueError(
                f"`groups` must have shape [{like.shape[0]}] for ids, or be boolean of shape [{like.shape[0]}, "
                f"{num_groups}] for membership, got {groups.dtype} of shape {list(groups.shape)}."
            )
        groups = groups[:, 0]
    check_column("groups", groups, like, like_name)
    if groups.is_floating_point():
        raise ValueError(
            f"`groups` must be integer ids, got {groups.dtype}, which often hides missing values. {MISSING_GROUP_HINT}"
        )


def check_clusters(clusters: Any, like: Tensor) -> None:
    check_column("clusters", clusters, like)
    if clusters.is_floating_point():
        raise ValueError(f"`clusters` must be integer ids, got {clusters.dtype}. Every row needs a cluster.")


def check_two_classes(preds: Tensor, decision_threshold: float) -> None:
    if decision_threshold != 0.5 and num_classes(preds) != 2:
        raise ValueError(
            f"A decision threshold applies to two classes only, but `preds` has {num_classes(preds)}. Leave it out."
        )


def is_single_score(preds: Tensor) -> bool:
    return preds.ndim == 1 or preds.shape[1] == 1


def num_classes(preds: Tensor) -> int:
    return 2 if is_single_score(preds) else preds.shape[1]


def outside(ids: Tensor, size: int) -> Tensor:
    """Return which of ``ids`` are not a whole number from 0 to ``size - 1``."""
    nearest = ids.clamp(0, size - 1)
    return (nearest.round() if ids.is_floating_point() else nearest) != ids


def bad_groups_message(count: int, num_groups: int) -> str:
    return (
        f"`groups` has {count} row(s) whose group is missing, unknown or outside 0 to {num_groups - 1}. "
        f"Check `num_groups`. {MISSING_GROUP_HINT}"
    )


def bad_preds_message(count: int, input_type: str | None) -> str:
    if input_type != "probabilities":
        return f"`preds` has {count} row(s) with NaN logits. Check the model for divergence and its inputs for NaN."
    return (
        f"`preds` has {count} row(s) that are not probabilities (NaN, outside [0, 1], or not summing to 1). "
        'If they are logits, pass input_type="logits".'
    )


def raise_on_faults(counts: Tensor, num_groups: int, input_type: str | None) -> None:
    """Raise if any row is bad. ``counts`` ends with the slots."""
    _, *bad = counts[-NUM_SLOTS:].tolist()
    preds, targets, groups, confidences = bad
    messages = (
        bad_preds_message(preds, input_type),
        f"`target` has {targets} row(s) that are not a class id of `preds`. Use ids from 0, and `ignore_index` for "
        "rows to leave out.",
        bad_groups_message(groups, num_groups),
        f"`confidence` has {confidences} NaN row(s). Use -inf for rows to drop first.",
    )
    if any(bad):
        raise BadValuesError(" ".join(compress(messages, bad)))
