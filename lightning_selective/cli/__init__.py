"""The ``lightning-selective`` command."""

from lightning_selective.cli.main import main

__all__ = ["main"]
