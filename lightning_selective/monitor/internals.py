"""What relies on how Lightning works inside, under either of its two package names."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from lightning_fabric.utilities import seed
from pytorch_lightning import Callback as Callback
from pytorch_lightning import Trainer
from torch import distributed, nn

from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.tracing.isolation import scratch_state
from lightning_selective.monitor.tracing.patches import Patches

if not TYPE_CHECKING:
    with contextlib.suppress(ImportError):
        from lightning.pytorch import Callback as OtherCallback

        class Callback(*dict.fromkeys([Callback, OtherCallback])):
            """A callback to both `pytorch_lightning` and `lightning.pytorch`, whose classes are unrelated."""


Method = Callable[..., Any]
"""One of Lightning's methods. A patch gets the one that it wraps as its first argument."""

STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_NEEDED = (
    "_active_loop",
    "_data_connector._prepare_dataloader",
    "_evaluation_loop.on_run_start",
    "_evaluation_loop.setup_data",
    "_logger_connector.log_metrics",
    "_logger_connector.update_eval_epoch_metrics",
    "_run_stage",
    "fit_loop._combined_loader",
    "fit_loop.epoch_loop._results.result_metrics",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_progress.current.processed",
    "lightning_module._on_before_batch_transfer",
    "test_loop._combined_loader",
)
"""The private names that this folder uses. A run checks them at its start, so that none can be missed in its middle."""


def require_known_internals(trainer: Trainer) -> None:
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"SelectiveCallback needs `Trainer.{name}`, which this release of Lightning does not have. Upgrade "
                "lightning-selective, or install Lightning 2.6."
            ) from None


def data_parallel_processes(trainer: Trainer) -> Processes:
    """The processes that get different rows. Under tensor parallelism, the others hold the same ones."""
    strategy: Any = trainer.strategy
    world = trainer.world_size
    shard = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    rank = shard.get("rank", trainer.global_rank)
    processes = Processes(strategy.root_device, rank, shard.get("num_replicas", world))
    if world == 1 or (processes.size == world and distributed.is_initialized()):
        return processes
    try:
        return processes._replace(group=strategy.device_mesh["data_parallel"].get_group())
    except (AttributeError, KeyError, RuntimeError, TypeError):
        raise ValueError(
            f"SelectiveCallback cannot combine the processes of {type(strategy).__name__}, which has no "
            "torch.distributed group for those that see different rows. Evaluate on one device, or save the "
            "predictions and use `lightning-selective audit`."
        ) from None


def stage_of(trainer: Trainer) -> str:
    """The key of `STEP_NAMES` for what the trainer is doing. The sanity check counts as a validation."""
    if trainer.training:
        return "train"
    return "test" if trainer.testing else "val"


def logged_by_training_step(trainer: Any) -> list[str]:
    """The keys under which a callback can monitor what the training batches have logged."""
    logged = trainer.fit_loop.epoch_loop._results.result_metrics
    names = [each.meta.name for each in logged if each.meta.fx in ("training_step", "on_train_batch_end")]
    return [name + suffix for name in names for suffix in ("", "_step", "_epoch")]


def loaders(trainer: Any, stage: str) -> list[Any]:
    """The stage's loaders after Lightning has processed them, in the order of ``dataloader_idx``."""
    loop = trainer.fit_loop if stage == "train" else trainer._active_loop
    combined = loop._combined_loader
    # Outside its sequential mode, a CombinedLoader makes one batch out of all its loaders.
    return combined.flattened if combined._mode == "sequential" or len(combined.flattened) == 1 else [combined]


def transfer_hooks(trainer: Trainer) -> list[tuple[Any, str]]:
    """The methods that a batch passes through between its loader and its step, in order."""
    return [
        (trainer.precision_plugin, "convert_input"),
        (trainer.lightning_module, "_on_before_batch_transfer"),
        (trainer.strategy, "batch_to_device"),
    ]


def transfer(trainer: Trainer, batch: Any) -> Any:
    """A batch from a loader, as its step would get it."""
    for owner, name in transfer_hooks(trainer):
        batch = getattr(owner, name)(batch)
    return batch


def is_compiled(module: Any) -> bool:
    """Whether the whole LightningModule was given to `torch.compile`."""
    return getattr(module, "_compiler_ctx", None) is not None


@contextlib.contextmanager
def step_context(trainer: Trainer, stage: str) -> Iterator[None]:
    """For repeating an evaluation step: the precision that Lightning runs it in, and no logging."""
    precision = getattr(trainer.precision_plugin, f"{stage}_step_context")
    with precision(), muted_logging(trainer.lightning_module):
        yield


@contextlib.contextmanager
def as_validation(trainer: Trainer) -> Iterator[None]:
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


@contextlib.contextmanager
def muted_logging(module: nn.Module) -> Iterator[None]:
    """For extra calls of the user's step, which must not add to the user's metrics."""
    with Patches() as patches:
        for name in ("log", "log_dict"):
            patches.wrap(module, name, lambda *_, **__: None)
        yield


def log_folder(trainer: Trainer) -> str:
    """A folder of this run's own. ``trainer.log_dir`` is a broadcast, so one rank alone cannot use it."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return str(logger.log_dir)
        if logger.save_dir:  # which all the runs of this logger share
            parts = logger.save_dir, logger.name, logger.version
            return "/".join(str(part) for part in parts if part not in (None, ""))
    return str(trainer.default_root_dir)
