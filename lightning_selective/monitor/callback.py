"""`SelectiveCallback`: the options, the hooks and the checkpoint state."""

import copy
import re
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_selective import migrations
from lightning_selective.display.comparison import repair_table
from lightning_selective.display.summarize import RunPosition
from lightning_selective.functional import SelectiveCurves, options
from lightning_selective.groups import Groups
from lightning_selective.groups.tables import read_tables
from lightning_selective.metrics.processes import never_fatal
from lightning_selective.monitor import internals, settings
from lightning_selective.monitor.run import Run
from lightning_selective.repair.dro import GroupDRO, add_group
from lightning_selective.repair.head import BalancedHead, Head, joined
from lightning_selective.report import Report
from lightning_selective.task import scheme_of
from lightning_selective.text import show

STATE_VERSION = 1


def _passed_to(method: Callable[[Run], None]) -> Callable[..., None]:
    """A Lightning hook that calls this method of the callback's current `Run`."""

    def hook(self: "SelectiveCallback", *_: Any, **__: Any) -> None:
        if self._run is not None:
            method(self._run)

    return hook


class SelectiveCallback(internals.Callback):
    """Logs what abstention does to each group at every validation and test, and can repair it.

    Wiring mistakes raise on the first batch. After that, monitoring never ends a run: it warns and logs NaN.

    Args:
        num_groups: The number of groups, if one column holds them: as ids, as names, or as boolean ``[N, G]``. If
            nothing speaks of groups, the true classes stand in for them.
        groups: In place of ``num_groups``, for several attributes, overlapping flags or clusters.
        group_names: The groups' names. Groups given as strings must be listed here.
        group_key: Where the groups are: a position, key or field of the batch, or a key of the step's returned dict.
        dataset_groups: For batches without groups: ``"train"``, ``"val"`` or ``"test"`` to one group per row of that
            dataset, or to a table of the columns of ``groups``, or the path of a CSV or Parquet file of them. With
            several loaders, give a list of those.
        coverages: The average coverages at which scalars are logged.
        group_weights: The groups' shares or counts in the population that averages should describe.
        dro: True, or a `GroupDRO`, to take over the training step's loss. True stands for ``rebalance=True``.
        dro_start_epoch: Train on the step's own loss before this epoch.
        repair: Fit a `BalancedHead` on the last validation, and test with it too. It is fitted again if the weights
            under test are others. True finds the layer that makes the logits. Or give that layer's name, or a
            `BalancedHead` with your options.
        labels: For a multi-label task, the names of the score's columns.
        decision_threshold: With two classes, the probability above which class 1 is predicted. With ``labels``, one
            for all or one each. By default it is the step's own threshold, or else 0.5.
        group_fn: ``group_fn(batch)`` gives the groups, in place of ``group_key``, or a dict of the columns of
            ``groups``.
        cross_with_label: What is found is an attribute, and the group is ``label * num_attributes + attribute``.
            ``group_names`` may then list just the attribute's values.
        predict_fn: ``predict_fn(module, batch, outputs)`` gives ``(logits, target)``, or ``(logits, target,
            confidence)``. Without it, these come from the step's returned dict, or else from its loss or its metric.
            If the step has several candidates, the error lists them, and a number here chooses one.
        confidence: ``"softmax_response"``, or ``"mc_dropout"`` to repeat each step with dropout on.
        mc_passes: How many times.
        exact: If False, use fixed memory for any number of rows, as in `SelectiveCurve`.
        min_gap: The verdict calls a significant gap under this size small.
        name: Keys start with ``val_<name>`` and ``test_<name>``. Two instances need different names.
        figure: Draw the figure.
        verbose: Print the verdict at the end.

    Each option can be read back as an attribute of its own name. One that you assign takes effect from the next run,
    except that those which define the groups cannot be changed.

    Attributes:
        reports: The latest `Report` of each loader.
        curves_by_loader: The latest `SelectiveCurves` of each loader, on the CPU. None after bad values.
        dro: The `GroupDRO` in use, or None.
        head: The `BalancedHead` that ``repair`` fitted, or None. With ``labels``, a list of them.
    """

    # What is known of earlier runs. The values here are also those of a callback that an earlier release pickled.
    _run: Run | None = None
    _validation_loaders: Mapping[tuple[type, int], Any] = {}
    _fitted_module: weakref.ref[nn.Module] | None = None
    _initial_dro: GroupDRO | None = None
    _position = RunPosition()
    _has_validated = _warned_absent = False

    def __init__(
        self,
        num_groups: int | None = None,
        *,
        groups: Groups | None = None,
        group_names: Sequence[str] | None = None,
        group_key: int | str = "group",
        dataset_groups: Mapping[str, Any] | None = None,
        coverages: Sequence[float] = (0.9, 0.8, 0.5),
        group_weights: Sequence[float] | None = None,
        dro: bool | GroupDRO = False,
        dro_start_epoch: int = 0,
        repair: bool | BalancedHead | str = False,
        labels: Sequence[str] | None = None,
        decision_threshold: float | Sequence[float] | None = None,
        group_fn: Callable[[Any], Any] | None = None,
        cross_with_label: bool = False,
        predict_fn: Callable[[Any, Any, Any], Any] | int | None = None,
        confidence: Literal["softmax_response", "mc_dropout"] = "softmax_response",
        mc_passes: int = 10,
        exact: bool = True,
        min_gap: float = 0.02,
        name: str = "selective",
        figure: bool = True,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise ValueError(f"`name` must be letters, digits, '_', '.' or '-', got {name!r}.")
        self._scheme = scheme_of(num_groups, groups, group_names, group_key, cross_with_label)
        self.name = name
        self.coverages = coverages
        self.min_gap = min_gap
        self.exact = exact
        self.group_key = group_key
        self.group_fn = group_fn
        self.dataset_groups = dataset_groups
        self.group_weights = group_weights
        self.cross_with_label = cross_with_label
        self.labels = labels
        self.decision_threshold = decision_threshold
        self.repair = repair
        self.predict_fn = predict_fn
        self.confidence = confidence
        self.mc_passes = mc_passes
        self.figure = options.check_bool("figure", figure)
        self.verbose = options.check_bool("verbose", verbose)
        self.dro: GroupDRO | None = None
        task = settings.of(self).task
        self.coverages = task.logged
        self.dro = settings.check_dro(dro, task)
        self.dro_start_epoch = options.check_int("dro_start_epoch", dro_start_epoch, 0)
        if dro_start_epoch and self.dro is None:
            raise ValueError("`dro_start_epoch` has no effect without `dro`. Pass dro=True as well.")
        self.head: Head | None = repair if isinstance(repair, BalancedHead) and repair.weight.numel() else None
        self.reports: list[Report | None] = []
        self.curves_by_loader: list[SelectiveCurves | None] = []
        self._monitored: dict[str, str] = {}
        """The fingerprints of the validation rows that chose the model, each with the metric that was monitored."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("group_key", "cross_with_label") and vars(self).get(name, value) != value:
            raise AttributeError(f"`{name}` cannot be changed. For other groups, make a new SelectiveCallback.")
        super().__setattr__(name, value)

    @property
    def num_groups(self) -> int | None:
        return len(self._scheme.names) or None

    @property
    def groups(self) -> Groups | None:
        return self._scheme if self._scheme.is_described else None

    @property
    def decision_threshold(self) -> Any:
        """The one that you gave, or else 0.5. The one that was used is in ``report.rule``."""
        return 0.5 if self._given_threshold is None else self._given_threshold

    @decision_threshold.setter
    def decision_threshold(self, given: float | Sequence[float] | None) -> None:
        self._given_threshold = given

    @property
    def dataset_groups(self) -> Mapping[str, Any] | None:
        """To change it, assign a whole new dict."""
        return self._given_tables and MappingProxyType(self._given_tables)

    @dataset_groups.setter
    def dataset_groups(self, given: Mapping[str, Any] | None) -> None:
        if self._run is not None:
            raise RuntimeError("Assign `dataset_groups` before the run starts, or in the datamodule's `setup`.")
        self._tables = read_tables(self._scheme, given)
        self._given_tables = given

    @property
    def report(self) -> Report | None:
        """The latest `Report` of the first loader."""
        return self.reports[0] if self.reports else None

    @property
    def curves(self) -> SelectiveCurves | None:
        """The latest `SelectiveCurves` of the first loader. With ``labels``, those of the worst label."""
        return self.curves_by_loader[0] if self.curves_by_loader else None

    @property
    def curves_by_label(self) -> dict[str, SelectiveCurves]:
        """With ``labels``, the latest curves of each. Empty at first, and after bad values."""
        labels = self.report.labels if self.report else {}
        return {label: report.curves for label, report in labels.items() if not report.problem}

    @property
    def group_names(self) -> tuple[str, ...]:
        """If the classes stand in for groups, it is empty until the first report."""
        return self._scheme.names or (self.report.group_names if self.report else ())

    def on_predictions(self, stage: str, dataloader_idx: int, batch: Any, rows: dict[str, Tensor]) -> None:
        """Override this to see each evaluation batch as it is counted, for instance to save predictions.

        ``stage`` is ``"val"`` or ``"test"``. ``rows`` has ``"logits"`` (or ``"probabilities"``), ``"target"``,
        ``"group"`` and, unless it is the softmax response, ``"confidence"``. They are this process's rows, on its
        device, without any sampler padding. A target that the loss masks out is −100.
        """

    @property
    def _shows_predictions(self) -> bool:
        """Whether the user has overridden `on_predictions`. If not, its rows need not be made."""
        return getattr(self.on_predictions, "__func__", None) is not SelectiveCallback.on_predictions

    # Checkpoints

    @property
    def state_key(self) -> str:
        identity = {"name": self.name, "num_groups": self.num_groups, "group_key": self.group_key}
        return f"SelectiveCallback{identity}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "dro": _state_on_host(self.dro),
            "warned_absent": self._warned_absent,
            "head": _state_on_host(self.head),
            "run": self._position.last_validated_run,
            "looks": self._position.look,
            "monitored": dict(self._monitored),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = state_dict.get("version")
        if version != STATE_VERSION:
            raise ValueError(
                f"The checkpoint's SelectiveCallback state has version {version}, and this lightning-selective reads "
                f"up to {STATE_VERSION}. Upgrade the package."
            )
        if self.dro is not None and state_dict["dro"] is not None:
            if len(state_dict["dro"]["log_weights"]) == self.dro.num_groups + 1:
                add_group(self.dro, dormant=True)
            self.dro.load_state_dict(state_dict["dro"])
        template = settings.check_repair(self.repair, self.exact)
        if template is not None and state_dict.get("head") is not None:
            self.head = joined([copy.deepcopy(template) for _ in self.labels or [""]], bool(self.labels))
            self.head.load_state_dict(state_dict["head"])
        self._warned_absent = state_dict["warned_absent"]
        self._monitored = dict(state_dict.get("monitored", {}))
        self._position = self._position._replace(parent=state_dict.get("run"), look=state_dict.get("looks", 0))

    def __getstate__(self) -> dict[str, Any]:
        # Of `dataset_groups` only the group columns go along, as a pickle may end up in a checkpoint.
        left_out: dict[str, Any] = {"_run": None, "_validation_loaders": {}, "_fitted_module": None, "reports": []}
        return vars(self) | left_out | {"_given_tables": self._tables or None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_callback(state))

    # The life of a run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if stage == "predict":
            return
        peers = [other for other in trainer.callbacks if isinstance(other, SelectiveCallback)]  # type: ignore[attr-defined]
        if len({peer.name for peer in peers}) < len(peers):
            raise ValueError('Two SelectiveCallbacks would log the same keys. Give each its own, as in name="sex".')
        checked = settings.of(self)
        goes_on = trainer.global_step > 0
        # Lightning loads any checkpoint after this hook, so what is reset here is then restored.
        if stage == "fit" and self.dro is not None:
            if sum(peer.dro is not None for peer in peers) > 1:
                raise ValueError("Only one SelectiveCallback can take over the loss. Drop `dro` from the others.")
            if self._initial_dro is None:
                self._initial_dro = copy.deepcopy(settings.add_ungrouped(self.dro, checked.task))
            elif not goes_on:  # a reused callback starts afresh
                vars(self.dro).update(vars(copy.deepcopy(self._initial_dro)))
                self._warned_absent = False
        if stage == "fit" and self._fitted_module != weakref.ref(pl_module):
            self._monitored = {}  # what chose one model says nothing of another, as in cross-validation
            self._fitted_module = weakref.ref(pl_module)
        self._position = RunPosition(run=uuid.uuid4().hex[:12], look=self._position.look if goes_on else 0)
        self._run = Run(self, trainer, checked)

    on_train_start = _passed_to(Run.start_training)
    on_train_batch_end = _passed_to(Run.end_training_batch)
    on_train_epoch_end = _passed_to(Run.end_training_epoch)
    on_train_end = _passed_to(Run.repair)
    on_validation_epoch_end = on_test_epoch_end = _passed_to(Run.end_evaluation)
    on_validation_end = _passed_to(Run.end_validation)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        has_reports = self._run and any(self._run.reports.values())
        self._close()
        if self.verbose and has_reports and trainer.is_global_zero:
            with never_fatal("print its verdict"):
                self._print_reports("test" if stage == "test" else "last validation")

    def _close(self, *_: Any, **__: Any) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None

    on_exception = _close

    def _print_reports(self, what: str) -> None:
        for index, report in enumerate(self.reports):
            if report and not report.problem:
                loader = f", loader {index}" if len(self.reports) > 1 else ""
                show(f"\nVerdict on the {what} ({self.name}{loader}):\n{report}")
                if report.second_opinion:
                    show(f"\n{repair_table(report)}")


def _state_on_host(module: nn.Module | None) -> dict[str, Tensor] | None:
    if module is None:
        return None
    return {key: value.cpu().clone() for key, value in module.state_dict().items()}
