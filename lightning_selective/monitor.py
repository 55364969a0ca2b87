"""Where version 0.2 kept these classes. Its programs import them from here, and its pickles look for them here."""

import sys

from lightning_selective.report import Report
from lightning_selective.result import HeldOut
from lightning_selective.task import Task

__all__ = ["HeldOut", "Report", "Task"]

sys.modules[f"{__name__}.report"] = sys.modules[f"{__name__}.task"] = sys.modules[__name__]
