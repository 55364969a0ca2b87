"""Everything that relies on how Lightning works inside, under either of its two package names."""

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning_fabric.utilities import seed
from torch import Tensor

from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.tracing.isolation import scratch_state
from lightning_selective.monitor.tracing.patches import Patches

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningModule, Trainer
else:

    def _installed_bases() -> list[type]:
        bases = [importlib.import_module("pytorch_lightning").Callback]
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module("lightning.pytorch").Callback)
        return list(dict.fromkeys(bases))

    class Callback(*_installed_bases()):
        """A callback to both `pytorch_lightning` and `lightning.pytorch`, whose classes are unrelated."""


STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_NEEDED = (
    "_active_loop",
    "_data_connector._prepare_dataloader",
    "_logger_connector.log_eval_end_metrics",
    "_logger_connector.log_metrics",
    "_logger_connector.update_eval_epoch_metrics",
    "_run_stage",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop._results.result_metrics",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.batch_progress.total.ready",
    "fit_loop.epoch_progress.current.processed",
    "lightning_module._on_before_batch_transfer",
    "test_loop._combined_loader",
)


def require_known_internals(trainer: "Trainer") -> None:
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"SelectiveCallback needs `Trainer.{name}`, which this release of Lightning does not have. Upgrade "
                "lightning-selective, or install Lightning 2.6."
            ) from None


def data_parallel_processes(trainer: "Trainer") -> Processes:
    """The processes that get different rows. Under tensor parallelism, the others hold the same ones."""
    strategy, world = trainer.strategy, trainer.world_size
    shard = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    processes = Processes(
        strategy.root_device, shard.get("rank", trainer.global_rank), shard.get("num_replicas", world)
    )
    if world == 1:
        return processes
    mesh: Any = getattr(strategy, "device_mesh", None) if processes.size < world else None
    has_group = dist.is_available() and dist.is_initialized()
    if not has_group or (
        processes.size < world and "data_parallel" not in (getattr(mesh, "mesh_dim_names", None) or ())
    ):
        raise ValueError(
            f"SelectiveCallback cannot combine the processes of {type(strategy).__name__}, which has no "
            "torch.distributed group for those that see different rows. Evaluate on one device, or save the "
            "predictions and use `lightning-selective audit`."
        )
    return processes if mesh is None else processes._replace(group=mesh["data_parallel"].get_group())


def stage_of(trainer: "Trainer") -> str:
    return "train" if trainer.training else "test" if trainer.testing else "val"


def is_attached(callback: Any, trainer: Any) -> bool:
    """False while `Tuner` runs its trials, for which it swaps the trainer's callbacks out."""
    return any(other is callback for other in trainer.callbacks)


def training_batch_number(trainer: "Trainer") -> int:
    """The same for repeated calls of the step on one batch, as LBFGS makes."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def logged_by_training_step(trainer: Any) -> list[str]:
    logged = [metric.meta for metric in trainer.fit_loop.epoch_loop._results.result_metrics]
    names = [meta.name for meta in logged if meta.fx in ("training_step", "on_train_batch_end")]
    return [name + suffix for name in names for suffix in ("", "_step", "_epoch")]


def upcoming_epoch(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_progress.current.processed)


def loaders(trainer: Any, stage: str) -> list[Any]:
    """The stage's loaders after Lightning has processed them, in the order of ``dataloader_idx``."""
    loop = trainer.fit_loop if stage == "train" else trainer._active_loop
    combined = loop._combined_loader
    # Outside its sequential mode, a CombinedLoader makes one batch out of all its loaders.
    return list(combined.flattened) if combined._mode == "sequential" or len(combined.flattened) == 1 else [combined]


def keep_loaders(trainer: "Trainer", patches: Patches, keep: Callable[[Any], bool]) -> None:
    """Stop Lightning from putting its DistributedSampler into the loaders that ``keep`` accepts."""

    def prepare(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader if keep(loader) else original(loader, *args, **kwargs)

    patches.wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def transfer_hooks(trainer: "Trainer") -> list[tuple[Any, str]]:
    """The methods that a batch passes through between its loader and its step, in order."""
    return [
        (trainer.precision_plugin, "convert_input"),
        (trainer.lightning_module, "_on_before_batch_transfer"),
        (trainer.strategy, "batch_to_device"),
    ]


def is_compiled(module: Any) -> bool:
    return getattr(module, "_compiler_ctx", None) is not None


def allows_empty_ranks(trainer: "Trainer") -> bool:
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)


def around_evaluation_setup(trainer: "Trainer", patches: Patches, after: Callable[[bool], None]) -> None:
    """Call ``after(has_batches)`` on every rank before each evaluation, even on a rank that will skip all hooks."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):

        def run(original: Callable[[], Any], loop: Any = loop) -> Any:
            loop.setup_data()
            after(not loop.skip)
            return original()

        patches.wrap(loop, "run", run)


@contextlib.contextmanager
def step_context(trainer: "Trainer", stage: str) -> Iterator[None]:
    """For repeating an evaluation step: the precision that Lightning runs it in, and no logging."""
    plugin = trainer.precision_plugin
    precision = plugin.val_step_context() if stage == "val" else plugin.test_step_context()
    with precision, muted_logging(trainer.lightning_module):
        yield


@contextlib.contextmanager
def as_validation(trainer: "Trainer") -> Iterator[None]:
    """For a validation inside a test. The user's hooks then see ``trainer.validating``, and log nothing."""
    trainer.validating = True
    try:
        with muted_logging(trainer.lightning_module):
            yield
    finally:
        trainer.testing = True


random_state = seed._collect_rng_states


def own_validation_loaders(trainer: Any, randomness: Any) -> tuple[list[Any], float]:
    """Inside `as_validation`: the module's or datamodule's loaders, and the first one's number of batches.

    If ``setup("test")`` left their data out, the other stages are set up, and undone again. They start from the
    `random_state` ``randomness``, so that a ``setup`` which draws a split draws the one that ``fit`` drew.
    """
    loop, module = trainer.validate_loop, trainer.lightning_module
    source = loop._data_source.instance
    if not loop._data_source.is_defined():
        raise ValueError("No head belongs to the weights under test, and there is no `val_dataloader`.")
    for stage in (None, "validate", "fit"):
        try:
            with scratch_state(module) if source is module else mock.patch.dict(vars(source)):
                seed._set_rng_states(randomness)
                if stage is not None:
                    source.setup(stage)
                loop.setup_data()
                found = loop._combined_loader.flattened
                next(iter(found[0]))  # a loader of None fails only here
            return found, loop.max_batches[0]
        except Exception as error:
            reason = repr(error)
    raise ValueError(f"No head belongs to the weights under test, and `val_dataloader` gave no batch: {reason}.")


def holds_values(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and weight.untyped_storage().size() > 0


def log_scalars(module: "LightningModule", scalars: dict[str, Tensor]) -> None:
    """Log values that are already the same on all ranks, from a hook at the end of an epoch."""
    for key, value in scalars.items():
        # The two flags together mean "do not reduce it, and do not warn".
        module.log(key, value, sync_dist=True, rank_zero_only=True, add_dataloader_idx=False, batch_size=1)


def log_evaluation(
    trainer: "Trainer", patches: Patches, scalars: dict[str, Tensor], then: Callable[[int], None]
) -> None:
    """Add ``scalars`` to what this evaluation logs, and call ``then`` with the step at which they land.

    `self.log` builds a metric for each key, which takes longer than all of a short validation. So they join the
    dictionary that Lightning hands to its loggers. ``patches`` is undone once that has happened.
    """
    connector = trainer._logger_connector
    step = trainer.fit_loop.epoch_loop._batches_that_stepped

    def collect(original: Callable[[], Any]) -> dict[str, Tensor]:
        logged = {**original(), **scalars}
        trainer.logged_metrics.update(scalars)
        return logged

    def write(original: Callable[[Any], None], logged: dict[str, Tensor]) -> None:
        patches.undo()
        original(logged)
        then(int(logged.get("step", step)))

    trainer.callback_metrics.update(scalars)
    patches.wrap(connector, "update_eval_epoch_metrics", collect)
    patches.wrap(connector, "log_eval_end_metrics", write)


@contextlib.contextmanager
def muted_logging(module: torch.nn.Module) -> Iterator[None]:
    with Patches() as patches:
        for name in ("log", "log_dict"):
            patches.wrap(module, name, lambda *_, **__: None)
        yield


def log_folder(trainer: "Trainer") -> str:
    """A folder of this run's own. ``trainer.log_dir`` is a broadcast, so one rank alone cannot use it."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return str(logger.log_dir)
        if logger.save_dir:  # which all the runs of this logger share
            return "/".join(
                str(part) for part in (logger.save_dir, logger.name, logger.version) if part not in (None, "")
            )
    return str(trainer.default_root_dir)
