"""From a user's ids, columns and flags to who belongs where."""

from lightning_selective.groups.cells import Key, columns_of, is_table, number_groups
from lightning_selective.groups.named import Assigned, Groups

__all__ = ["Assigned", "Groups", "Key", "columns_of", "is_table", "number_groups"]
