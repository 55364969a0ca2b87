"""Tables and columns as people keep them, read into plain Python values."""

import math
from collections.abc import Mapping, Sequence, Sized
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_selective.functional.options import to_numpy

Key = str | int
"""Names a column: a position, key or field of the batch, or a column of a table."""

TRUTH_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
EPOCH = datetime(1970, 1, 1)


def is_table(given: Any) -> bool:
    """Return whether this is a dict of columns, or a table of pandas, polars, Arrow or Hugging Face."""
    return isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names")


def column_names(table: Any) -> list[Key]:
    """Return the keys of a table's columns. Raise if it is no table."""
    if not is_table(table):
        raise TypeError(
            f"A table must be a DataFrame, an Arrow table or a dict of columns, got {type(table).__name__}."
        )
    return list(getattr(table, "column_names", getattr(table, "columns", table)))


def columns_of(table: Any, keys: Sequence[Key] | None = None) -> dict[Key, Any]:
    """Return the columns of a DataFrame, an Arrow table or a dict: all, or those in ``keys``. They have one length."""
    present = column_names(table)
    columns = {}
    for key in present if keys is None else keys:
        if present.count(key) != 1:
            raise ValueError(f"The table must have exactly one column {key!r}. Its columns are {present[:30]}.")
        columns[key] = column = table[key]
        if isinstance(column, str) or not isinstance(column, Sized):
            raise TypeError(f"The table's column {key!r} must have one value for each row, got {column!r}.")
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        raise ValueError(f"The table's columns must have one length, but they have {sorted(lengths)}.")
    return columns


class Coded(NamedTuple):
    """A column as its distinct values, and the position of each row's value among them."""

    values: list[Any]
    """As `plain` gives them."""
    codes: np.ndarray

    def spread(self, per_value: Any) -> Tensor:
        """Return one entry for each row, from one for each value."""
        return torch.as_tensor(per_value)[torch.from_numpy(self.codes)]


def distinct(column: Any) -> Coded:
    """Read a list, array or tensor, or a pandas, Arrow or polars column. Python code runs once for each value."""
    codes, found = pd.factorize(for_pandas(column))
    if found.dtype == np.float32:
        found = np.asarray(found)  # An Index would widen 0.1 to 0.10000000149.
    positions: dict[Any, int] = {}
    merged = [positions.setdefault(plain(value), len(positions)) for value in found]
    if codes.min(initial=0) < 0:  # pandas gives a missing value the code −1, which picks the last entry.
        merged.append(positions.setdefault(None, len(positions)))
    return Coded(list(positions), np.array(merged, dtype=np.int64)[codes])


def for_pandas(column: Any) -> Any:
    """Return a column of any library as a pandas column or an array."""
    if hasattr(column, "to_pandas"):
        return column.to_pandas(integer_object_nulls=True)
    if hasattr(column, "factorize"):
        return column
    if isinstance(column, np.ma.MaskedArray):
        column = column.tolist()
    if isinstance(column, Tensor | np.ndarray):
        return np.atleast_1d(to_numpy(column).squeeze())
    return np.fromiter(column, dtype=object)


def plain(cell: Any) -> Any:
    """Return a cell as a bool, a number, a text or a `datetime` in UTC, and None for any kind of missing value."""
    if isinstance(cell, str):
        return str(cell) if cell.strip() else None
    if pd.isna(cell) is True:
        return None
    if isinstance(cell, date | np.datetime64):
        moment = pd.Timestamp(cell)
        return (moment.tz_convert(None) if moment.tz else moment).to_pydatetime(warn=False)
    if isinstance(cell, np.float32 | np.float16):
        return float(str(cell))  # 0.1, not 0.10000000149
    if isinstance(cell, Tensor | np.generic | np.ndarray) and not isinstance(cell, np.timedelta64):
        return plain(cell.tolist())
    return cell if isinstance(cell, int | float) else str(cell)


def storable(value: Any) -> Any:
    """Return a plain value as JSON and YAML can hold it: a date becomes ISO text."""
    return value.isoformat().removesuffix("T00:00:00") if isinstance(value, datetime) else value


def as_number(value: Any) -> float | None:
    """Return the number that a plain value is, or that its text spells. "yes" and "true" are 1."""
    if isinstance(value, int | float):
        return value
    try:
        number = float(TRUTH_WORDS.get(value.lower(), value))
    except (AttributeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def as_seconds(value: Any) -> float | None:
    """Return the seconds since 1970 of a plain value that is a date, or a text such as "2024-05-17"."""
    if isinstance(value, str) and value[4:5] == "-":
        try:
            value = plain(datetime.fromisoformat(value.replace("Z", "+00:00")))
        except ValueError:
            return None
    return (value - EPOCH).total_seconds() if isinstance(value, datetime) else None


def sorted_values(values: Sequence[Any]) -> list[Any]:
    """Return the plain values that are not missing: numbers, then dates, then texts, each in order."""
    present = [value for value in values if value is not None]
    return sorted(present, key=lambda value: (isinstance(value, str), isinstance(value, datetime), value))


def tensor_or_array(values: Any) -> Tensor | np.ndarray:
    """Return numbers as a tensor, and anything else as an array."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind == "u":  # which torch can hardly compute with
        array = array.astype(np.int64)
    return torch.from_numpy(array.copy()) if array.dtype.kind in "bif" else array


def as_numbers(values: Any) -> Tensor | None:
    """Return a column of numbers as a tensor, without the trailing 1 of ``[N, 1]``. Return None for any other."""
    numbers = tensor_or_array(values)
    if not isinstance(numbers, Tensor) or np.ma.is_masked(values):
        return None
    if numbers.shape[1:] == (1,):
        return numbers.squeeze(1)
    return numbers if numbers.ndim else numbers.unsqueeze(0)
