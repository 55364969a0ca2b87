from lightning_selective.groups.cells import Key

__all__ = ["Key"]
