"""``dataset_groups``: columns that lie beside a dataset, one value for each of its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.inputs import outside
from lightning_selective.groups.named import Groups
from lightning_selective.groups.scheme import Key, Scheme

Table = dict[Key, Tensor]


def read_tables(scheme: Scheme, dataset_groups: Any) -> dict[str, list[Table]]:
    """For each stage, one table for each loader."""
    if dataset_groups is None:
        return {}
    if not isinstance(dataset_groups, Mapping):
        raise TypeError(f'`dataset_groups` must be a dict like {{"val": ids}}, got a {type(dataset_groups).__name__}.')
    tables = {}
    for stage, given in dataset_groups.items():
        options.check_choice("each key of dataset_groups", stage, ("train", "val", "test"))
        several = isinstance(given, list | tuple) and len(given) > 0 and (_is_table(given[0]) or np.ndim(given[0]) > 0)
        try:
            tables[stage] = [_read(scheme, each) for each in (given if several else [given])]
        except ValueError as error:
            raise ValueError(f'In dataset_groups["{stage}"], {error}') from None
    return tables


def _is_table(given: Any) -> bool:
    return isinstance(given, Mapping) or hasattr(given, "columns")


def _read(scheme: Scheme, given: Any) -> Table:
    if not _is_table(given):
        if len(scheme.keys) > 1:
            raise ValueError(f"a DataFrame or a dict with the columns {list(scheme.keys)} is needed.")
        given = {scheme.keys[0]: given}
    present = list(getattr(given, "column_names", getattr(given, "columns", given)))
    table = {key: scheme.to_tensor(key, given[key]).cpu().clone() for key in scheme.keys if key in present}
    if not table:
        raise ValueError(f"none of the columns {list(scheme.keys)} is among {present[:30]}.")
    if len(lengths := {len(column) for column in table.values()}) > 1:
        raise ValueError(f"the columns must have one length, but they have {sorted(lengths)}.")
    for key, count in _count_unlisted(scheme, table, lengths.pop()).items():
        if count:
            raise ValueError(scheme.unlisted_message(key, count))
    return table


def _count_unlisted(scheme: Scheme, table: Table, rows: int) -> dict[Key, int]:
    if not isinstance(scheme, Groups):
        return {
            key: 0 if column.dtype == torch.bool else int(outside(column, len(scheme.names)).sum())
            for key, column in table.items()
        }
    if any(column.ndim != 1 for column in table.values()):
        raise ValueError("each column must have one value for each row.")
    columns = {key: table.get(key, torch.full((rows,), -1)) for key in scheme.keys}
    unlisted = scheme.assign(columns, torch.zeros(rows, dtype=torch.int64), len(scheme.by_label or ())).unlisted
    assert unlisted is not None
    return dict(zip(scheme.keys, unlisted.sum(0).tolist(), strict=True))
