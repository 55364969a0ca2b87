"""The Lightning callback. Whatever touches Lightning's internals is in `internals`."""

from lightning_selective.callback.callback import SelectiveCallback

__all__ = ["SelectiveCallback"]
