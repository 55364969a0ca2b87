"""The name under which the callback still builds its monitors."""

from lightning_selective.metrics.monitor import SelectiveMonitor
from lightning_selective.processes import Processes
from lightning_selective.task import Task


def StepMonitor(task: Task, processes: Processes) -> SelectiveMonitor:
    monitor = SelectiveMonitor.for_task(task, processes)
    monitor.update = monitor.add  # type: ignore[assignment,method-assign]
    return monitor
