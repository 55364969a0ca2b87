"""From `Predictions` to a `Report`, on one process or many. Nothing here knows of Lightning."""

from lightning_selective.monitor.peers import Peers
from lightning_selective.monitor.report import Report
from lightning_selective.monitor.tally import Tally
from lightning_selective.monitor.task import Task

__all__ = ["Peers", "Report", "Tally", "Task"]
