"""``dataset_groups``: columns that lie beside a dataset, one value for each of its rows."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_selective import tables as files
from lightning_selective.functional import options
from lightning_selective.functional.rows import cluster_codes
from lightning_selective.groups.cells import Key, column_names, columns_of, is_table
from lightning_selective.groups.named import Groups


class Table(dict[Key, Tensor]):
    """The group columns of one loader's dataset, as tensors. There are none if the classes are the groups.

    Attributes:
        rows: How many rows the dataset must have.
        metadata: The table as the user gave it, for the search for groups. None for a lone column. A pickle leaves it
            out, so that it never enters a checkpoint.
        cluster: The key of the clusters' column, which a pickle holds as codes from 0.
    """

    def __init__(
        self, columns: Mapping[Key, Tensor], rows: int, metadata: Any = None, cluster: Key | None = None
    ) -> None:
        super().__init__(columns)
        self.rows, self.metadata, self.cluster = rows, metadata, cluster

    def __reduce__(self) -> tuple[Any, ...]:
        columns = dict(self)
        if self.cluster in columns:
            columns[self.cluster] = cluster_codes(columns[self.cluster])
        return Table, (columns, self.rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return self  # it is never changed


def read_tables(scheme: Groups, dataset_groups: Any) -> dict[str, list[Table]]:
    """For each stage, one table for each loader."""
    if dataset_groups is None:
        return {}
    if not isinstance(dataset_groups, Mapping):
        raise TypeError(f'`dataset_groups` must be a dict like {{"val": ids}}, got a {type(dataset_groups).__name__}.')
    tables = {}
    for stage, given in dataset_groups.items():
        options.check_choice("each key of dataset_groups", stage, ("train", "val", "test"))
        several = isinstance(given, list | tuple) and len(given) > 0 and _is_whole(given[0])
        try:
            tables[stage] = [_read(scheme, each) for each in (given if several else [given])]
        except ValueError as error:
            raise ValueError(f'In dataset_groups["{stage}"], {error}') from None
    return tables


def _is_whole(item: Any) -> bool:
    """Whether an item of a list is a whole table, column or file, and not the group of one row."""
    return is_table(item) or np.ndim(item) > 0 or str(item).lower().endswith((".csv", ".parquet"))


def _read_file(scheme: Groups, path: Path) -> dict[str, Any]:
    """Read each column as numbers, unless that merges values or they are listed as text."""
    file = files.Table(path, list(map(str, scheme.keys)))
    names = file.other_columns([])
    file.read(names, optional=names)
    columns = {}
    for name in names:
        text, values = file.text(name, allow_blank=True), file.numbers_or_text(name)
        is_listed = text.isin(["", *scheme.names, *scheme.attributes.get(name, ())]).all()
        columns[name] = text if is_listed or values.ndim > 1 else values
    return columns


def _read(scheme: Groups, given: Any) -> Table:
    """Read one loader's table, lone column or file. A column that it lacks may still come in the batches."""
    if isinstance(given, str | Path):
        given = _read_file(scheme, Path(given))
    if is_table(given):
        metadata = copy.deepcopy(given)
    elif len(scheme.keys) == 1:
        metadata, given = None, {scheme.keys[0]: given}
    else:
        raise ValueError(
            f"a lone column needs `num_groups`, or a Groups with one key. Give a DataFrame or a dict with the columns "
            f"{list(scheme.keys) or 'to search'}."
        )
    present = column_names(given)
    wanted = [key for key in scheme.keys if key in present]
    if not (wanted if scheme.keys else present):
        raise ValueError(f"none of the columns {list(scheme.keys) or 'to search'} is among {present[:30]}.")
    column, *_ = columns_of(given, wanted or present[:1]).values()
    codes = {key: scheme.readers[key].read(given[key]) for key in wanted}
    if scheme.is_described and any(each.ndim != 1 for each in codes.values()):
        raise ValueError("each column must have one value for each row.")
    return Table(codes, len(column), metadata, scheme.cluster)
