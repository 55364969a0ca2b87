"""Reading tables as people save them. The audit command and the recipes share it."""

from lightning_selective.tables.files import DataError
from lightning_selective.tables.table import Chunk, Table

__all__ = ["Chunk", "DataError", "Table"]
