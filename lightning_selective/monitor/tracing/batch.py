"""The old home of `Batch`, until its last importer changes."""

from lightning_selective.monitor.tracing.step import Batch as Batch
