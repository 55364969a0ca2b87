"""From a user's ids, columns and flags to who belongs where."""

from lightning_selective.groups.cells import Key
from lightning_selective.groups.named import Groups

__all__ = ["Groups", "Key"]
