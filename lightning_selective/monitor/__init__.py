"""From `Predictions` to a `Report`, on one process or many. Nothing here knows of Lightning."""

import sys

from lightning_selective.monitor.peers import Peers
from lightning_selective.monitor.tally import Tally
from lightning_selective.report import Report
from lightning_selective.result import HeldOut
from lightning_selective.task import Task

sys.modules[f"{__name__}.report"] = sys.modules[f"{__name__}.task"] = sys.modules[__name__]

__all__ = ["HeldOut", "Peers", "Report", "Tally", "Task"]
