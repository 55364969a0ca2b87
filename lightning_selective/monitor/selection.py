"""The validation rows that chose a model's weights, by early stopping, a checkpoint or a learning rate."""

import re
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import seen
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.tracing.step import tensors_in
from lightning_selective.report import Report

_MOST_FINGERPRINTS = 1000


def input_keys(batch: Any) -> Tensor:
    """A key for each row of a batch, from its inputs. Columns such as ids and groups may differ between loaders."""
    tensors = [tensor for tensor, _ in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested]
    inputs = [each for each in tensors if each.ndim > 1 and each.numel() > len(each) and each.dtype != torch.bool]
    if not inputs:
        return torch.empty(0, dtype=torch.int64)
    return seen.keys_of(each for each in inputs if len(each) == len(inputs[0]))


def refusal(
    monitored: dict[str, str], metric: str | None, report: Report, inputs: list[Tensor], processes: Processes
) -> str | None:
    """Why the report's rows cannot be certified, if they choose the model now or some of them did earlier.

    Rows are recognised by their inputs, whatever the weights, and by their scores, whatever the batches' form.

    Args:
        monitored: The fingerprints of rows that chose the model, each with its metric. With ``metric``, these join it.
        metric: The `monitored_metric` of this evaluation.
        inputs: The `input_keys` of this process's batches.
    """
    own = [keys for keys in inputs if len(keys)] or [torch.empty(0, dtype=torch.int64)]
    all_inputs = torch.cat(processes.exchange(torch.cat(own).cpu()))
    if 2 * int(report.curves.outcome_count.sum()) <= len(all_inputs):
        all_inputs = all_inputs[:0]  # the step picks its rows from shared inputs, as with the nodes of one graph
    views = all_inputs, report.score_keys()
    if metric is None:
        if not any(seen.have_returned(keys, monitored) for keys in views):
            return None
        metric = list(monitored.values())[-1]
    else:
        monitored.update({seen.fingerprint(keys, 256): metric for keys in views})
        for oldest in list(monitored)[:-_MOST_FINGERPRINTS]:
            del monitored[oldest]
    return (
        f"These rows, or some of them, chose the model: they were validation rows of a `fit` that monitored "
        f"{metric!r}. Certify on rows that had no part in `fit`, such as a separate test set."
    )


def monitored_metric(trainer: Any, index: int) -> str | None:
    """A metric of this validation loader that steers the running `fit`, if there is one."""
    if trainer.state.fn != "fit":
        return None
    watchers = [callback for callback in trainer.callbacks if getattr(callback, "save_top_k", 1) != 0]
    names = [getattr(callback, "monitor", None) for callback in watchers]
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            names.append(config.monitor or "a metric for ReduceLROnPlateau")
    of_training = {"step", "epoch", *internals.logged_by_training_step(trainer)}
    for name in names:
        if isinstance(name, str) and name not in of_training and not name.startswith("train"):
            loader = re.search(r"/dataloader_idx_(\d+)$", name)
            if loader is None or int(loader[1]) == index:
                return name
    return None
