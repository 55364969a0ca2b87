"""Matching the predictions in one file with the truth in another."""

import numpy as np
import pyarrow.compute as pc

from lightning_selective.cli.reading import Columns
from lightning_selective.tables import DataError


def matching_rows(predictions: Columns, truth: Columns, may_skip: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows of each file that share a key, in pairs, and how many rows of either have no match."""
    for file in (predictions, truth):
        values, counts = pc.value_counts(file.key).flatten()
        if repeated := values.filter(pc.greater(counts, 1)):
            raise DataError(
                f"{file.table.path} repeats {len(repeated):,} key(s), such as {repeated[0].as_py()!r}. Give --on a "
                "column that tells the rows apart."
            )
    unmatched = 0
    for file, other in ((predictions, truth), (truth, predictions)):
        missing = pc.filter(file.key, pc.invert(pc.is_in(file.key, other.key)))
        unmatched += len(missing)
        if len(missing) and (not may_skip or len(missing) == len(file.key)):
            way_on = "Write the keys alike" if len(missing) == len(file.key) else "Leave them out with --skip-unmatched"
            raise DataError(
                f"{len(missing):,} key(s) of {file.table.path} are missing from {other.table.path}, such as "
                f"{missing[0].as_py()!r}. {way_on}."
            )
    places = pc.fill_null(pc.index_in(predictions.key, truth.key), -1).to_numpy()
    return np.flatnonzero(places >= 0), places[places >= 0], unmatched
