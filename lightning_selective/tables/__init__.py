"""Reads tables as people save them, for the audit command and the recipes."""

from lightning_selective.tables.formats import fold
from lightning_selective.tables.table import DataError, Table

__all__ = ["DataError", "Table", "fold"]
