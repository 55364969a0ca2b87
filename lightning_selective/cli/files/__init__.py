"""Reading tables as people save them: CSV, TSV, JSON Lines and Parquet. The audit command and the recipes share it."""

from lightning_selective.cli.files.sources import DataError
from lightning_selective.cli.files.table import Chunk, Table

__all__ = ["Chunk", "DataError", "Table"]
