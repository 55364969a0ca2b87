"""The validation rows that chose a model's weights, by early stopping, a checkpoint or a learning rate."""

import re
import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_selective.functional import seen
from lightning_selective.monitor import internals
from lightning_selective.monitor.tracing.batch import tensors_in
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


class Choices:
    """Knows rows by their inputs, whatever the weights, and by their scores, whatever form the batches have."""

    def __init__(self) -> None:
        self.monitored: dict[str, str] = {}
        """For each fingerprint, as text, the metric that was monitored on its rows."""
        self._module: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": None}

    def start_fit(self, module: Any, is_resumed: bool) -> None:
        """What chose one model says nothing of another, as in cross-validation."""
        if not is_resumed and (self._module is None or self._module() is not module):
            self.monitored = {}
        self._module = weakref.ref(module)

    def looks_at(self, trainer: Any, index: int) -> bool:
        """Whether the rows of loader ``index`` are to be remembered or recognised."""
        return not trainer.sanity_checking and bool(self.monitored or _monitored_metric(trainer, index))

    def is_choosing(self, trainer: Any, index: int) -> bool:
        """Whether the rows of loader ``index`` steer the running `fit`, so that they cannot be certified."""
        return _monitored_metric(trainer, index) is not None

    def mark(self, trainer: Any, index: int, report: Report, inputs: Tensor) -> Report:
        """Remember the rows of loader ``index`` if they make a choice, and refuse a report of rows that did."""
        if 2 * int(report.curves.outcome_count.sum()) <= len(inputs):
            inputs = inputs[:0]  # the step picks its rows from shared inputs, as with the nodes of one graph
        views = [inputs, report.score_keys()]
        metric = _monitored_metric(trainer, index)
        if metric is not None:
            self.monitored |= {str(seen.Fingerprint.of(keys, 256)): metric for keys in views}
            self.monitored = dict(list(self.monitored.items())[-_MOST_FINGERPRINTS:])
        else:
            fingerprints = [seen.Fingerprint.parse(text) for text in self.monitored]
            if any(seen.have_returned(keys, fingerprints) for keys in views):
                metric = next(reversed(self.monitored.values()))
        return report if metric is None else report.with_fields(refusal=_REFUSAL.format(metric))


def _monitored_metric(trainer: Any, index: int) -> str | None:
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
