"""What a certificate must know of an evaluation's inputs: whether they chose the model, and one example batch."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_selective.functional import seen
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor import internals
from lightning_selective.monitor.tracing.networks import is_running_step
from lightning_selective.monitor.tracing.patches import CALL, Patches
from lightning_selective.monitor.tracing.step import parts_of, tensors_in
from lightning_selective.monitor.tracing.tracer import untraced
from lightning_selective.report import Report
from lightning_selective.ship.parity import Call

MAX_BYTES = 2**28
"""The most memory that recorded example inputs may take."""
_MOST_CALLS = 4
_MOST_FINGERPRINTS = 1000
_NO_KEYS = torch.empty(0).long()


# The validation rows that chose a model's weights, by early stopping, a checkpoint or a learning rate


def input_keys(batch: Any) -> Tensor:
    """A key for each row of a batch, from its inputs. Columns such as ids and groups may differ between loaders."""
    tensors = [tensor for tensor, _ in tensors_in(batch) if tensor.layout == torch.strided and not tensor.is_nested]
    inputs = [each for each in tensors if each.ndim > 1 and each.numel() > len(each) and each.dtype != torch.bool]
    if not inputs:
        return _NO_KEYS
    return seen.keys_of(each for each in inputs if len(each) == len(inputs[0]))


def gather_keys(keys: list[Tensor], processes: Processes) -> Tensor:
    """Join the keys of every process's batches, on the CPU. All processes must call this together."""
    own = [each for each in keys if len(each)] or [_NO_KEYS]
    return torch.cat(processes.exchange(torch.cat(own).cpu()))  # one copy from the device, not one for each batch


def refusal(monitored: dict[str, str], metric: str | None, report: Report, inputs: Tensor) -> str | None:
    """Why the report's rows cannot be certified, if they choose the model now or some of them did earlier.

    Rows are recognised by their inputs, whatever the weights, and by their scores, whatever the batches' form.

    Args:
        monitored: The fingerprints of rows that chose the model, each with its metric. With ``metric``, these join it.
        metric: The `monitored_metric` of this evaluation.
        inputs: The `input_keys` of all the rows.
    """
    if 2 * int(report.curves.outcome_count.sum()) <= len(inputs):
        inputs = inputs[:0]  # the step picks its rows from shared inputs, as with the nodes of one graph
    views = inputs, report.score_keys()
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


# The example batch


@contextlib.contextmanager
def recorded_calls(module: nn.Module, batch: Any) -> Iterator[list[Call]]:
    """Record example inputs, on which a shipped model can be checked.

    The list gets copies of the first calls of ``module`` and its children, and then the usual ways to pass ``batch``.
    A call that cannot be copied within `MAX_BYTES` is left out.
    """
    calls: list[Call] = []
    guesses: list[Call] = []
    sizes: list[int] = []

    @cache  # calls that share a tensor share its copy
    def copy(tensor: Tensor) -> Tensor:
        if sum(sizes) + tensor.nbytes > MAX_BYTES:
            raise MemoryError
        sizes.append(tensor.nbytes)
        return tensor.detach().clone()

    def add(recorded: list[Call], call: Call) -> None:
        with contextlib.suppress(Exception), untraced():
            recorded.append(apply_to_collection(call, Tensor, copy, allow_frozen=True))

    def record(owner: nn.Module, run: internals.Method, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(calls) < _MOST_CALLS and not is_running_step(owner):
            add(calls, (args, kwargs))
        return run(*args, **kwargs)

    for whole in (*parts_of(batch)[:1], batch):
        add(guesses, ((whole,), {}))
    if isinstance(batch, Mapping):
        add(guesses, ((), dict(batch)))
    with Patches() as patches:
        for each in (module, *module.children()):
            if not internals.is_compiled(module) and not isinstance(each, torch.jit.ScriptModule):
                patches.wrap(each, CALL, partial(record, each))
        yield calls
    calls += guesses
