"""The Lightning callback. Lightning's private names are in `internals`, and `run` and `transfer` wrap its methods."""

from lightning_selective.callback.callback import SelectiveCallback

__all__ = ["SelectiveCallback"]
