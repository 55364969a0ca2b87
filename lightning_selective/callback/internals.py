"""Everything that relies on how Lightning works inside, under either of its two package names."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
else:

    def _installed_bases() -> list[type]:
        bases = [importlib.import_module("pytorch_lightning").Callback]
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module("lightning.pytorch").Callback)
        return list(dict.fromkeys(bases))

    class Callback(*_installed_bases()):
        """A callback to both `pytorch_lightning` and `lightning.pytorch`, whose classes are unrelated."""


STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class Patches:
    """Wraps methods of single objects, and undoes that in any order relative to other `Patches`."""

    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make ``owner.name(...)`` call ``around(original, ...)``."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(link.inner, *args, **kwargs)

        link: Any = functools.update_wrapper(wrapper, getattr(owner, name), updated=())
        link.inner, link.shadows = getattr(owner, name), name in vars(owner)
        vars(owner)[name] = link
        self._applied.append((owner, name, link))

    def undo(self) -> None:
        while self._applied:
            owner, name, link = self._applied.pop()
            outer: Any = vars(owner).get(name)
            if outer is link:
                if link.shadows:
                    vars(owner)[name] = link.inner
                else:
                    del vars(owner)[name]
                continue
            while outer is not None and getattr(outer, "inner", None) is not link:
                outer = getattr(outer, "inner", None)
            if outer is not None:
                outer.inner, outer.shadows = link.inner, link.shadows

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def is_attached(callback: Any, trainer: Any) -> bool:
    """False while `Tuner` runs its trials, for which it swaps the trainer's callbacks out."""
    return any(other is callback for other in trainer.callbacks)


def logging_step(trainer: Any) -> int:
    """The step at which Lightning logs this epoch's scalars."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def training_batch_number(trainer: Any) -> int:
    """The same for repeated calls of the step on one batch, as LBFGS makes."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def upcoming_epoch(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_progress.current.processed)


def loaders(trainer: Any, stage: str) -> list[Any]:
    """The stage's loaders after Lightning has processed them, in the order of ``dataloader_idx``."""
    loop = trainer.fit_loop if stage == "train" else trainer._active_loop
    combined = loop._combined_loader
    # Outside its sequential mode, a CombinedLoader makes one batch out of all its loaders.
    return list(combined.flattened) if combined._mode == "sequential" or len(combined.flattened) == 1 else [combined]


def keep_loaders(trainer: Any, patches: Patches, keep: Callable[[Any], bool]) -> None:
    """Stop Lightning from putting its DistributedSampler into the loaders that ``keep`` accepts."""

    def prepare(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader if keep(loader) else original(loader, *args, **kwargs)

    patches.wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def allows_empty_ranks(trainer: Any) -> bool:
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)


def around_evaluation_setup(trainer: Any, patches: Patches, after: Callable[[bool], None]) -> None:
    """Call ``after(has_batches)`` on every rank before each evaluation, even on a rank that will skip all hooks."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):

        def run(original: Callable[[], Any], loop: Any = loop) -> Any:
            loop.setup_data()
            after(not loop.skip)
            return original()

        patches.wrap(loop, "run", run)


def step_context(trainer: Any, stage: str) -> contextlib.AbstractContextManager[Any]:
    """The precision context that Lightning runs an evaluation step in."""
    plugin = trainer.precision_plugin
    return plugin.val_step_context() if stage == "val" else plugin.test_step_context()


def log_scalars(module: Any, scalars: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Log values that are on the CPU and already the same on all ranks, from a hook at the end of an epoch."""
    # The first two flags together mean "do not reduce it, and do not warn".
    options = {"sync_dist": True, "rank_zero_only": True, "add_dataloader_idx": False, "batch_size": 1}
    results, connector, hook = module.trainer._results, module.trainer._logger_connector, module._current_fx_name
    # What the first `log` of a hook does. Left to a later one, it would erase the values below.
    if connector.should_reset_tensors(hook):
        results.reset(metrics=False, fx=hook)
    connector._current_fx = hook
    for key, value in scalars:
        if f"{hook}.{key}" in results:  # all that `log` does for a key that it knows, in a tenth of the time
            results.update_metrics(f"{hook}.{key}", value.clone(), 1)
        elif "/dataloader_idx_" in key:  # Lightning adds this only inside steps, and older releases refuse it in `log`
            results.log(hook, key, value.clone(), **options)
        else:
            module.log(key, value, **options)


@contextlib.contextmanager
def muted_logging(module: Any) -> Iterator[None]:
    with Patches() as patches:
        for name in ("log", "log_dict"):
            patches.wrap(module, name, lambda *_, **__: None)
        yield


def log_folder(trainer: Any) -> str:
    """Like ``trainer.log_dir``, which cannot be used on one rank alone because it is a broadcast."""
    folders = (getattr(logger, name, None) for logger in trainer.loggers for name in ("log_dir", "save_dir"))
    return str(next((folder for folder in folders if folder), trainer.default_root_dir))
