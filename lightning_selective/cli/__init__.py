"""The ``lightning-selective`` command."""

from lightning_selective.cli.commands import main

__all__ = ["main"]
