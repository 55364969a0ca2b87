"""Tables and columns as people keep them, read into plain Python values. pandas is never imported."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timezone
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional.options import to_numpy
from lightning_selective.groups.scheme import Key

TRUTH_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
EPOCH = datetime(1970, 1, 1)


def is_table(given: Any) -> bool:
    return isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "column_names")


def column_names(table: Any) -> list[Key]:
    if not is_table(table):
        raise TypeError(
            f"A table must be a DataFrame, an Arrow table or a dict of columns, got {type(table).__name__}."
        )
    return list(getattr(table, "column_names", getattr(table, "columns", table)))


def columns_of(table: Any, keys: Sequence[Key] | None = None) -> dict[Key, Any]:
    """The columns of a DataFrame, an Arrow table or a dict: all, or those in ``keys``. They have one length."""
    present = column_names(table)
    keys = present if keys is None else keys
    for key in keys:
        if key not in present:
            raise ValueError(f"The table has no column {key!r}. Its columns are {present[:30]}.")
        if present.count(key) > 1:
            raise ValueError(f"The table has {present.count(key)} columns called {key!r}. Rename all but one.")
    columns = {key: table[key] for key in keys}
    for key, column in columns.items():
        if isinstance(column, str) or not hasattr(column, "__len__"):
            raise TypeError(f"The table's column {key!r} must have one value for each row, got {column!r}.")
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise ValueError(f"The table's columns must have one length, but they have {sorted(lengths)}.")
    return columns


class Coded(NamedTuple):
    """A column as its distinct values, and the position of each row's value among them."""

    values: list[Any]
    """As `plain` gives them."""
    codes: np.ndarray

    def spread(self, per_value: Any) -> Tensor:
        """One entry for each row, from one for each value."""
        return torch.as_tensor(per_value)[torch.from_numpy(self.codes)]

    def count(self, is_counted: Sequence[bool]) -> int:
        """The number of rows whose value is marked."""
        return int(np.asarray(is_counted)[self.codes].sum())


def distinct(column: Any) -> Coded:
    """Read a list, array, tensor, or pandas or Arrow column. Python code runs once for each value, not for each row."""
    found, codes = _factorize(column)
    positions: dict[Any, int] = {}
    merged = [positions.setdefault(plain(value), len(positions)) for value in found]
    return Coded(list(positions), np.array(merged, dtype=np.int64)[codes])


def _factorize(column: Any) -> tuple[Any, np.ndarray]:
    if hasattr(column, "factorize"):  # pandas
        codes, found = column.factorize(use_na_sentinel=False)
        return np.asarray(found) if found.dtype == np.float32 else found, codes
    if hasattr(column, "dictionary_encode"):  # Arrow
        column = column.cast(column.type.value_type) if hasattr(column.type, "index_type") else column
        column = column.combine_chunks() if hasattr(column, "chunks") else column
        encoded = column.dictionary_encode(null_encoding="encode")
        found = encoded.dictionary
        return found.to_numpy(False) if found.type == "float" else found.to_pylist(), encoded.indices.to_numpy()
    if isinstance(column, Tensor | np.ndarray):
        column = np.atleast_1d(to_numpy(column))
        column = column[:, 0] if column.shape[1:] == (1,) else column
        if column.ndim == 1 and column.dtype.kind in "biufM":
            return np.unique(column, return_inverse=True)
        column = column.tolist()
    cells = list(column)
    positions = {cell: position for position, cell in enumerate(dict.fromkeys(cells))}
    return positions, np.fromiter(map(positions.__getitem__, cells), np.int64, len(cells))


def plain(cell: Any) -> Any:
    """A cell as a bool, a number, a text or a `datetime` in UTC, and None for every kind of missing value."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]")
    if isinstance(cell, np.float32 | np.float16):
        cell = float(str(cell))  # 0.1, not 0.10000000149
    if isinstance(cell, Tensor | np.generic | np.ndarray) and not isinstance(cell, np.timedelta64):
        cell = cell.tolist()
    if cell is None or type(cell).__name__ == "NAType" or cell != cell:
        return None
    if isinstance(cell, bool | int | float):
        return cell
    if isinstance(cell, datetime):
        moment = cell.astimezone(timezone.utc) if cell.tzinfo else cell
        return datetime.combine(moment.date(), moment.time())
    if isinstance(cell, date):
        return datetime.combine(cell, time())
    return str(cell) if str(cell).strip() else None


def storable(value: Any) -> Any:
    """A plain value as JSON and YAML can hold it: a date becomes ISO text."""
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    return value


def as_number(value: Any) -> float | None:
    """The number that a plain value is, or that its text spells. "yes" and "true" are 1."""
    if isinstance(value, Real):
        return value  # type: ignore[return-value]
    try:
        number = float(TRUTH_WORDS.get(value.lower(), value))
    except (AttributeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def as_seconds(value: Any) -> float | None:
    """The seconds since 1970 of a plain value that is a date, or a text such as "2024-05-17"."""
    if isinstance(value, str) and value[4:5] == "-":
        try:
            value = plain(datetime.fromisoformat(value.replace("Z", "+00:00")))
        except ValueError:
            return None
    return (value - EPOCH).total_seconds() if isinstance(value, datetime) else None


def sorted_values(values: Sequence[Any]) -> list[Any]:
    """The plain values that are not missing: numbers, then dates, then texts, each in order."""
    present = [value for value in values if value is not None]
    return sorted(present, key=lambda value: (isinstance(value, str), isinstance(value, datetime), value))


def as_numbers(values: Any) -> Tensor | None:
    """A column that holds only numbers as a tensor, without the trailing 1 of ``[N, 1]``. None for any other."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            return None
        values = torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array.copy())
    if values.ndim == 2 and values.shape[1] == 1:
        return values.squeeze(1)
    return values if values.ndim else values.unsqueeze(0)
