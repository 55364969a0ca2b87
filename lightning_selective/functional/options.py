"""Checks of options. Each returns the option in the one form that the rest of the package uses."""

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from torch import Tensor

InputType = Literal["logits", "probabilities"]
Numbers = Sequence[float] | Tensor | np.ndarray

MAX_GROUPS = 100_000
MAX_TABLE_CELLS = 25_000_000  # groups times coverages or classes; a result of this size takes a few GB
DEFAULT_COVERAGES = tuple(step / 200 for step in range(200, 0, -1))
SALT = 1_760_493_821
"""Added to a seed, so that data which was simulated or shuffled with that seed does not follow our draws."""


def check_int(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high:,}"
        raise ValueError(f"`{name}` must be {bounds}, got {value}.")
    return int(value)


def check_float(name: str, value: Any, bounds: str) -> float:
    """Check that ``value`` is a number in ``bounds``, an interval written like ``"(0, 1]"``."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number in {bounds}, got {value!r}.")
    low, high = map(float, bounds[1:-1].split(","))
    if not (low < float(value) < high or (value == low and "[" in bounds) or (value == high and "]" in bounds)):
        raise ValueError(f"`{name}` must be in {bounds}, got {value}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return value


def check_num_groups(num_groups: Any) -> int:
    return check_int("num_groups", num_groups, 1, MAX_GROUPS)


def check_input_type(input_type: Any) -> InputType:
    """Read None as logits. A `Survey` then tells whether the scores could also be probabilities."""
    return check_choice("input_type", input_type, ("logits", "probabilities", None)) or "logits"


def check_decision_threshold(value: Any) -> float:
    return check_float("decision_threshold", value, "(0, 1)")


def check_ignore_index(ignore_index: Any) -> int | None:
    return None if ignore_index is None else check_int("ignore_index", ignore_index, -(2**63))


def check_table_size(num_groups: int, columns: int, what: str) -> None:
    if num_groups * columns > MAX_TABLE_CELLS:
        raise ValueError(
            f"`num_groups` ({num_groups:,}) times the number of {what} ({columns:,}) is above the limit of "
            f"{MAX_TABLE_CELLS:,}. Use fewer groups or fewer {what}."
        )


def check_unmasked(name: str, values: Any) -> None:
    """Refuse masked entries. NumPy's conversions drop a mask, and would expose the values under it."""
    is_nested = isinstance(values, list | tuple) and len(values) > 0 and isinstance(values[0], np.ndarray)
    for part in values if is_nested else [values]:
        if isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part):
            raise ValueError(f"`{name}` has masked entries. Drop their rows from every argument, or use .filled().")


def to_numpy(values: Any) -> np.ndarray:
    """Turn a tensor, list or pandas column into an array. NumPy has no bfloat16, so that becomes float32."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    check_unmasked("an array", values)
    return np.asarray(values)


def _vector(name: str, values: Any) -> np.ndarray:
    array = to_numpy(values)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(f"`{name}` must be a flat sequence of numbers, got {values!r}.")
    return array


def check_coverages(coverages: Any, num_groups: int = 1) -> tuple[float, ...]:
    """Return the coverages, which are by default 200 even steps down from 1."""
    array = _vector("coverages", DEFAULT_COVERAGES if coverages is None else coverages)
    if not len(array):
        raise ValueError("`coverages` is empty. Give at least one coverage in (0, 1].")
    check_table_size(num_groups, len(array), "coverages")
    for extreme in (array.min(), array.max()):
        check_float("coverages", extreme, "(0, 1]")
    return tuple(map(_undo_float32 if array.dtype == np.float32 else float, array.tolist()))


def _undo_float32(value: float) -> float:
    """0.8 in float32 is 0.80000001, which would ask for 9 rows of 10: return the fraction that was meant."""
    simple = float(Fraction(value).limit_denominator(1000))
    return simple if math.isclose(simple, value, rel_tol=3e-7) else value


def check_per_group(name: str, values: Any, num_groups: int, group_names: Sequence[str] = ()) -> tuple[float, ...]:
    """Check one finite, non-negative number per group, not all zero."""
    if hasattr(values, "iloc"):  # as from `value_counts`, which sorts by size
        for groups in (range(num_groups), group_names):
            own, index = ([re.sub("^(group |.*=)", "", str(key)) for key in keys] for keys in (groups, values.index))
            if own != index and sorted(own) == sorted(index):
                raise ValueError(f"`{name}` is read by position, so its index must have the order {own[:10]}.")
    array = _vector(name, values)
    if len(array) != num_groups:
        raise ValueError(f"`{name}` must have one entry for each of the {num_groups} groups, got {len(array)}.")
    if not (np.isfinite(array).all() and (array >= 0).all() and array.sum() > 0):
        raise ValueError(f"`{name}` must be finite, non-negative and not all zero, got {array.tolist()}.")
    return tuple(map(float, array))


def check_group_weights(group_weights: Any, num_groups: int, names: Sequence[str] = ()) -> tuple[float, ...] | None:
    """Return the weights as shares that sum to 1."""
    if group_weights is None:
        return None
    weights = check_per_group("group_weights", group_weights, num_groups, names)
    total = math.fsum(weights)
    return tuple(weight / total for weight in weights)


def check_names(name: str, values: Any) -> tuple[str, ...]:
    """Check a list of one or more names that all differ."""
    names = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else ()
    if not names or not all(isinstance(each, str) and each.strip() for each in names):
        raise TypeError(f"`{name}` must be a list of non-empty strings, got {values!r}.")
    if len(set(names)) != len(names):
        raise ValueError(f"`{name}` must all differ, got {list(names)}.")
    return tuple(map(str, names))


def check_group_names(group_names: Any, num_groups: int) -> tuple[str, ...]:
    if group_names is None:
        return tuple(f"group {index}" for index in range(num_groups))
    names = check_names("group_names", group_names)
    if len(names) != num_groups:
        raise ValueError(f"`group_names` must name each of the {num_groups} groups, got {len(names)} names.")
    return names
