"""`SelectiveCallback`: the options, the hooks and the checkpoint state."""

import copy
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from lightning_selective.callback import internals
from lightning_selective.callback.groups import GroupSource
from lightning_selective.callback.monitor import Settings
from lightning_selective.callback.publisher import Publisher
from lightning_selective.callback.run import Run
from lightning_selective.callback.scalars import MAX_GROUP_SCALARS, epoch_scalars, names_in_keys
from lightning_selective.callback.switch import DroSwitch, warn_if_often_absent
from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.metrics import SelectiveCurve
from lightning_selective.reporting.verdicts import verdict
from lightning_selective.training import GroupDRO

STATE_VERSION = 1


class SelectiveCallback(internals.Callback):
    """Logs what abstention does to each group at every validation and test, and can train with group DRO.

    Wiring mistakes raise on the first batch. After that, monitoring never ends a run: it warns and logs NaN.

    Args:
        num_groups: The number of groups.
        group_names: Their names. Groups given as strings must be listed here.
        group_key: Where the groups are: a position, key or field of the batch, or a key of the step's returned dict.
        dataset_groups: For batches without groups: ``"train"``, ``"val"`` or ``"test"`` to one group per row of that
            dataset, or to a list of such columns if there are several loaders.
        coverages: The average coverages at which scalars are logged.
        group_weights: The groups' shares or counts in the population that averages should describe.
        dro: True, or a `GroupDRO`, to take over the training step's loss.
        dro_start_epoch: Train on the step's own loss before this epoch.
        group_fn: ``group_fn(batch)`` gives the groups, in place of ``group_key``.
        cross_with_label: What is found is an attribute, and the group is ``label * num_attributes + attribute``.
            ``group_names`` may then list just the attribute's values.
        predict_fn: ``predict_fn(module, batch, outputs)`` gives ``(logits, target)``, or ``(logits, target,
            confidence)``. Without it, these come from the step's returned dict, or else from its one loss call.
        confidence: ``"softmax_response"``, or ``"mc_dropout"`` to repeat each step with dropout on.
        mc_passes: How many times.
        exact: If False, use fixed memory for any number of rows, as in `SelectiveCurve`.
        name: Keys start with ``val_<name>`` and ``test_<name>``. Two instances need different names.
        figure: Draw the figure.
        verbose: Print the verdict at the end.

    Attributes:
        curves: The latest `SelectiveCurves` of the first loader, on the CPU. None at first, and after bad values.
        curves_by_loader: The same for each loader.
        dro: The `GroupDRO` in use, or None.
    """

    def __init__(
        self,
        num_groups: int,
        *,
        group_names: Sequence[str] | None = None,
        group_key: int | str = "group",
        dataset_groups: Mapping[str, Any] | None = None,
        coverages: Sequence[float] = (0.9, 0.8, 0.5),
        group_weights: Sequence[float] | None = None,
        dro: bool | GroupDRO = False,
        dro_start_epoch: int = 0,
        group_fn: Callable[[Any], Any] | None = None,
        cross_with_label: bool = False,
        predict_fn: Callable[[Any, Any, Any], Any] | None = None,
        confidence: Literal["softmax_response", "mc_dropout"] = "softmax_response",
        mc_passes: int = 10,
        exact: bool = True,
        name: str = "selective",
        figure: bool = True,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        num_groups = options.check_num_groups(num_groups)
        if not isinstance(dro, bool | GroupDRO):
            raise TypeError(f"`dro` must be True, False or a GroupDRO, got {dro!r}.")
        self.dro = dro if isinstance(dro, GroupDRO) else GroupDRO(num_groups) if dro else None
        if self.dro is not None and self.dro.num_groups != num_groups:
            raise ValueError(f"`dro` has {self.dro.num_groups} groups but `num_groups` is {num_groups}.")
        if options.check_int("dro_start_epoch", dro_start_epoch, 0) and self.dro is None:
            raise ValueError("`dro_start_epoch` has no effect without `dro`. Pass dro=True as well.")
        if predict_fn is not None and not callable(predict_fn):
            raise TypeError(f"`predict_fn` must be a function of (module, batch, outputs), got {predict_fn!r}.")
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise ValueError(f"`name` must be letters, digits, '_', '.' or '-', got {name!r}.")
        options.check_choice("confidence", confidence, ("softmax_response", "mc_dropout"))
        options.check_int("mc_passes", mc_passes, 2)

        self._coverages = tuple(dict.fromkeys(options.check_coverages(coverages)))
        grid = sorted({*options.DEFAULT_COVERAGES, *self._coverages}, reverse=True)
        probe = SelectiveCurve(num_groups, coverages=grid, exact=exact, group_weights=group_weights)  # checks these
        self._settings = Settings(
            groups=GroupSource(num_groups, group_names, group_key, group_fn, dataset_groups, cross_with_label),
            predict_fn=predict_fn,
            mc_passes=mc_passes if confidence == "mc_dropout" else 0,
            coverages=probe.coverages,
            group_weights=probe.group_weights,
            exact=exact,
            on_predictions=self.on_predictions,
        )
        self.curves_by_loader: list[SelectiveCurves | None] = []
        self._name, self._start_epoch = name, dro_start_epoch
        self._figure, self._verbose = options.check_bool("figure", figure), options.check_bool("verbose", verbose)
        self._run: Run | None = None
        self._initial_dro: GroupDRO | None = None
        self._restored = self._warned_absent = self._has_news = False

    @property
    def curves(self) -> SelectiveCurves | None:
        return self.curves_by_loader[0] if self.curves_by_loader else None

    @property
    def group_names(self) -> tuple[str, ...]:
        return self._settings.groups.names

    def on_predictions(self, stage: str, dataloader_idx: int, batch: Any, rows: dict[str, Tensor]) -> None:
        """Override this to see each evaluation batch as it is counted, for instance to save predictions.

        ``stage`` is ``"val"`` or ``"test"``. ``rows`` has ``"logits"`` (or ``"probabilities"``), ``"target"``,
        ``"group"`` and, unless it is the softmax response, ``"confidence"``. They are this process's rows, on its
        device, without any sampler padding at the end of the batch.
        """

    # Checkpoints

    @property
    def state_key(self) -> str:
        groups = self._settings.groups
        return f"SelectiveCallback{ {'name': self._name, 'num_groups': groups.num_groups, 'group_key': groups.key} }"

    def state_dict(self) -> dict[str, Any]:
        dro = None if self.dro is None else {key: value.cpu().clone() for key, value in self.dro.state_dict().items()}
        return {"version": STATE_VERSION, "dro": dro, "warned_absent": self._warned_absent}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != STATE_VERSION:
            raise ValueError(
                f"The checkpoint's SelectiveCallback state has version {version}, and this lightning-selective reads "
                f"up to {STATE_VERSION}. Upgrade the package."
            )
        if self.dro is not None and state_dict["dro"] is not None:
            self.dro.load_state_dict(state_dict["dro"])
            self._restored = True
        self._warned_absent = state_dict["warned_absent"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    # The life of a run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        if stage == "predict":
            return
        peers = [other for other in trainer.callbacks if isinstance(other, SelectiveCallback)]
        if len({peer._name for peer in peers}) < len(peers):
            raise ValueError('Two SelectiveCallbacks would log the same keys. Give each its own, as in name="sex".')
        switch = None
        if stage == "fit" and self.dro is not None:
            if sum(peer.dro is not None for peer in peers) > 1:
                raise ValueError("Only one SelectiveCallback can take over the loss. Drop `dro` from the others.")
            switch = DroSwitch(self.dro, self._settings.groups, trainer)
            self._initial_dro = self._initial_dro or copy.deepcopy(self.dro).cpu()
        self._restored = self._has_news = False
        self._run = Run(self, trainer, self._settings, switch, self._start_epoch)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self.dro is not None and self._initial_dro is not None and trainer.global_step == 0 and not self._restored:
            # A reused callback starts a new training as it started its first.
            self.dro._has_counts = self._warned_absent = False
            self.dro.load_state_dict(self._initial_dro.state_dict())

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        if self._verbose and self._has_news and trainer.is_global_zero:
            self._print_verdicts("test" if stage == "test" else "last validation")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def _print_verdicts(self, what: str) -> None:
        for index, curves in enumerate(self.curves_by_loader):
            if curves is not None:
                loader = f", loader {index}" if len(self.curves_by_loader) > 1 else ""
                text = f"\nVerdict on the {what} ({self._name}{loader}):\n{verdict(curves, self.group_names)}"
                encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
                print(text.encode(encoding, "backslashreplace").decode(encoding))

    # Training

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        dro = self.dro
        if dro is None:  # the module may apply the loss itself
            found = [module for module in pl_module.modules() if isinstance(module, GroupDRO)]
            if len(found) != 1 or found[0].num_groups != len(self.group_names):
                return
            dro = found[0]
        dro.check()
        self._warned_absent = self._warned_absent or warn_if_often_absent(dro, self.group_names)
        if len(self.group_names) <= MAX_GROUP_SCALARS:
            keys = (
                f"train_{self._name}_dro_weight/{name}" for name in names_in_keys(self.group_names, trainer.loggers)
            )
            internals.log_scalars(pl_module, zip(keys, dro.weights.cpu(), strict=True))

    # Evaluation

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch_of("val")

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch_of("test")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run is not None:
            self._run.start_batch(dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run is not None:
            self._run.end_batch(dataloader_idx, batch, outputs)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch_of("val", pl_module)

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch_of("test", pl_module)

    def _start_epoch_of(self, stage: str) -> None:
        if (run := self._run) is None:
            return
        run.start_epoch(stage)
        if run.publisher is None and run.trainer.is_global_zero:
            run.publisher = Publisher(run.trainer, self.group_names, self._coverages, self._figure)

    def _end_epoch_of(self, stage: str, pl_module: Any) -> None:
        if (run := self._run) is None or not (results := run.end_epoch()):
            return
        self.curves_by_loader = [None if result.problem else result.curves for result in results]
        self._has_news = True
        trainer, section = run.trainer, f"{stage}_{self._name}"
        fitting = trainer.state.fn == "fit"
        points = {coverage: self._settings.coverages.index(coverage) for coverage in self._coverages}
        suffixes = [f"/dataloader_idx_{index}" for index in range(len(results))] if len(results) > 1 else [""]
        for result, suffix in zip(results, suffixes, strict=True):
            scalars = epoch_scalars(section, result, points, names_in_keys(self.group_names, trainer.loggers))
            internals.log_scalars(pl_module, ((key + suffix, value) for key, value in scalars))
            if result.problem:
                warnings.warn(f"SelectiveCallback logs NaN under {section}{suffix}. {result.problem}", stacklevel=2)
            elif run.publisher is not None:
                # TensorBoard drops a tag's later points when a step goes back, so `validate` has tags of its own.
                tag = (section if fitting or stage == "test" else f"validate_{self._name}") + suffix
                epoch = trainer.current_epoch if fitting else None
                run.publisher.publish(tag, result.curves, epoch, internals.logging_step(trainer))
