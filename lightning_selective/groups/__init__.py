"""From a user's ids, columns and flags to who belongs where."""

from lightning_selective.groups.cells import columns_of, is_table
from lightning_selective.groups.named import Groups
from lightning_selective.groups.numbered import NumberedGroups
from lightning_selective.groups.scheme import Assigned, Key, Scheme

__all__ = ["Assigned", "Groups", "Key", "NumberedGroups", "Scheme", "columns_of", "is_table"]
