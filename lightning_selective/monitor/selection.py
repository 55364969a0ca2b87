"""The validation rows that chose a model's weights, by early stopping, a checkpoint or a learning rate."""

import re
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import seen
from lightning_selective.monitor import internals
from lightning_selective.monitor.tracing.step import tensors_in
from lightning_selective.report import Report

_MOST_FINGERPRINTS = 1000
_REFUSAL = (
    "These rows, or some of them, chose the model: they were validation rows of a `fit` that monitored {!r}. Certify "
    "on rows that had no part in `fit`, such as a separate test set."
)


def input_keys(batch: Any) -> Tensor:
    """A key for each row of a batch, from its inputs. Columns such as ids and groups may differ between loaders."""
    tensors = [tensor for tensor, _ in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested]
    inputs = [each for each in tensors if each.ndim > 1 and each.numel() > len(each) and each.dtype != torch.bool]
    if not inputs:
        return torch.empty(0, dtype=torch.int64)
    return seen.keys_of(each for each in inputs if len(each) == len(inputs[0]))


def remember(monitored: dict[str, str], metric: str, report: Report, inputs: Tensor) -> str:
    """Add these rows' fingerprints to ``monitored``, as ``metric`` chose the model on them. Return the refusal."""
    for keys in _views(report, inputs):
        monitored[str(seen.Fingerprint.of(keys, 256))] = metric
    for oldest in list(monitored)[:-_MOST_FINGERPRINTS]:
        del monitored[oldest]
    return _REFUSAL.format(metric)


def refusal_if_seen(monitored: dict[str, str], report: Report, inputs: Tensor) -> str | None:
    """Why these rows cannot be certified, if ``monitored`` has a fingerprint of some of them."""
    fingerprints = list(map(seen.Fingerprint.parse, monitored))
    if any(seen.have_returned(keys, fingerprints) for keys in _views(report, inputs)):
        return _REFUSAL.format(list(monitored.values())[-1])
    return None


def _views(report: Report, inputs: Tensor) -> list[Tensor]:
    """Rows are recognised by their inputs, whatever the weights, and by their scores, whatever the batches' form."""
    if 2 * int(report.curves.outcome_count.sum()) <= len(inputs):
        inputs = inputs[:0]  # the step picks its rows from shared inputs, as with the nodes of one graph
    return [inputs, report.score_keys()]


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
