"""One evaluation loader for one epoch: from steps to a result."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_selective.callback import internals, loaders
from lightning_selective.callback.errors import WiringError
from lightning_selective.callback.groups import GroupSource
from lightning_selective.callback.order import check_step_order
from lightning_selective.callback.predictions import PredictFn, PredictionReader, Predictions
from lightning_selective.functional import SelectiveCurves, inputs
from lightning_selective.functional.counting import Counts, count
from lightning_selective.functional.curves import curves_from_counts, rank_batch
from lightning_selective.functional.tensors import to_host
from lightning_selective.metrics import GroupFairness, SelectiveCurve


class Settings(NamedTuple):
    groups: GroupSource
    predict_fn: PredictFn | None
    mc_passes: int
    """0 for no MC dropout."""
    coverages: tuple[float, ...]
    group_weights: tuple[float, ...] | None
    exact: bool
    on_predictions: Callable[[str, int, Any, dict[str, Tensor]], None]


class EpochResult(NamedTuple):
    curves: SelectiveCurves
    fairness: dict[str, Tensor]
    problem: str | None
    """Why the numbers cannot be trusted, if they cannot. They are then all NaN."""


@dataclass
class Checks:
    """What has been settled about one loader, from epoch to epoch."""

    wired: bool = False
    """A batch has been read. From then on nothing raises."""
    order: bool = False
    doubts: set[str] = field(default_factory=set)


class LoaderMonitor:
    def __init__(self, settings: Settings, trainer: Any, stage: str, index: int, checks: Checks) -> None:
        self._settings, self._trainer, self._stage, self._index, self._checks = settings, trainer, stage, index, checks
        self._loaders = internals.loaders(trainer, stage)
        self._reader = PredictionReader(trainer, stage, settings.predict_fn)
        self._metrics: tuple[SelectiveCurve, GroupFairness] | None = None
        self._failure: str | None = None
        self._failures, self._batch = 0, -1
        self._stepped: tuple[Tensor | None, tuple[Any, ...]] | None = None
        self._alone = trainer.world_size == 1
        self._padding, doubt = (None, None) if self._alone else loaders.find_padding(self._loaders[index])
        if doubt:
            self._doubt(f"may differ from those of a single process: {doubt}")

    def _doubt(self, text: str) -> None:
        if text not in self._checks.doubts:
            self._checks.doubts.add(text)
            warnings.warn(f"SelectiveCallback's numbers for {self._stage} loader {self._index} {text}.", stacklevel=2)

    def step(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._stepped, self._batch = None, self._batch + 1
        try:
            ids = self._settings.groups.before_step(self._stage, args[0], self._loaders, self._index, self._strict)
            self._stepped = ids, (copy.deepcopy(args[0]), *args[1:]) if self._settings.mc_passes else ()
        except Exception as error:
            self._fail(error)
        with self._reader.watching():
            return run(*args)

    @property
    def _strict(self) -> bool:
        """Values are checked on the first batch only in a single process: one rank raising would strand the others."""
        return self._alone and not self._checks.wired

    def count(self, batch: Any, outputs: Any) -> None:
        """Call this after `step` has returned, so that another instance's watcher sees no extra pass."""
        if self._stepped is None:
            return
        (ids, replay), self._stepped = self._stepped, None
        groups, strict, first = self._settings.groups, self._strict, not self._checks.wired
        try:
            if (found := self._reader.read(batch, outputs, first)) is None:
                return self._doubt("leave out batches for which the step computed no loss")
            # The step's own groups go with its own logits, unless the user named another source.
            asked = groups.uses_key(self._stage) and (ids is None or not found.watched)
            returned = groups.from_outputs(outputs, strict) if asked else None
            if (ids := ids if returned is None else returned) is None:
                raise groups.not_found(self._stage, batch)
            inputs.check_preds(found.preds)
            inputs.check_column("target", found.target, found.preds)
            if self._settings.mc_passes:
                found = self._reader.with_dropout(found, replay, self._settings.mc_passes, check=first)
            self._update(batch, found, groups.finish(ids, found.target, inputs.num_classes(found.preds)), strict)
            self._checks.order = self._checks.order or returned is not None or check_step_order(batch, found.target)
        except Exception as error:
            self._fail(error)
        self._checks.wired = True

    def _fail(self, error: Exception) -> None:
        if not self._checks.wired:
            raise error
        self._failures += 1
        self._failure = self._failure or f"{type(error).__name__}: {error}"

    def _new_metrics(self, device: torch.device, classes: int, **options: Any) -> tuple[SelectiveCurve, GroupFairness]:
        groups = self._settings.groups
        options["validate_args"] = False  # the faults are read at the end, with the one transfer
        curve = SelectiveCurve(groups.num_groups, coverages=[1.0], exact=self._settings.exact, **options)
        # The classic criteria are about the attribute, not about (label, attribute) pairs.
        fairness = GroupFairness(groups.num_groups // classes if groups.cross else groups.num_groups, **options)
        return curve.to(device), fairness.to(device)

    def _update(self, batch: Any, found: Predictions, ids: Tensor, strict: bool) -> None:
        if strict:
            self._check_values(found, ids)
        if self._metrics is None:
            options = {"input_type": found.input_type, "ignore_index": found.ignore_index}
            self._metrics = self._new_metrics(found.preds.device, inputs.num_classes(found.preds), **options)
        curve, fairness = self._metrics
        preds, target, confidence = found.preds, found.target, found.confidence
        if self._padding is not None and self._padding.batch == self._batch:
            real = self._real_rows(self._padding.items, len(preds))
            preds, target, ids = preds[:real], target[:real], ids[:real]
            confidence = None if confidence is None else confidence[:real]
        curve.update(preds, target, ids, confidence)
        fairness.update(preds, target, ids % fairness.num_groups if self._settings.groups.cross else ids)
        if not self._trainer.sanity_checking:
            rows = {found.input_type: preds, "target": target, "group": ids, "confidence": confidence}
            present = {key: value for key, value in rows.items() if value is not None}
            self._settings.on_predictions(self._stage, self._index, batch, present)

    def _real_rows(self, items: int, predictions: int) -> int:
        if items in (1, predictions):
            return items - 1
        self._doubt(
            "count one item twice: it pads this process, and without one prediction per item it cannot be removed"
        )
        return predictions

    def _check_values(self, found: Predictions, ids: Tensor) -> None:
        """Bad ids or targets in the very first batch are a wiring mistake. NaN logits are the model's own affair."""
        size = self._settings.groups.num_groups
        ranking = rank_batch(found.preds, found.target, ids, size, None, found.input_type, found.ignore_index, False)
        slots = ranking.slots.tolist()
        slots[inputs.BAD_PREDS] = 0
        try:
            inputs.raise_on_faults(slots, size, found.input_type)
        except inputs.BadValuesError as error:
            raise WiringError(f"In the first {self._stage} batch that SelectiveCallback read, {error}") from None

    def finish(self, process_group: Any) -> EpochResult:
        """Combine the processes and bring the counts to the host, in one transfer."""
        settings, device = self._settings, self._trainer.strategy.root_device
        failures, classes = self._failures, 0
        self._checks.order = True  # looking waits for the device, so stop after one epoch
        if self._metrics is not None:
            classes = settings.groups.num_groups // self._metrics[1].num_groups
        if not self._alone:
            shared = torch.tensor([failures, classes], device=device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX, process_group)
            failures, classes = shared.tolist()
        curve, fairness = self._metrics or self._new_metrics(device, max(classes, 1))
        sync = {"process_group": process_group, "should_sync": not self._alone}
        with curve.sync_context(**sync), fairness.sync_context(**sync):
            counts = count(curve._ranking(), settings.coverages, settings.group_weights)
            gaps = GroupFairness.compute(fairness)  # not the instance's, which would synchronise again
        *fields, gap_values = to_host([*counts, torch.stack(list(gaps.values()))])
        counts = Counts(*fields)
        try:
            if failures:
                raise WiringError(
                    f"A batch could not be read. {self._failure or 'See the warning of another process.'}"
                )
            inputs.raise_on_faults(counts.slots.tolist(), curve.num_groups, curve.input_type)
            curves = curves_from_counts(counts, settings.coverages, settings.group_weights)
        except ValueError as error:
            nothing = Counts(counts.thresholds * torch.nan, *map(torch.zeros_like, counts[1:]))
            blank = curves_from_counts(nothing, settings.coverages, settings.group_weights)
            return EpochResult(blank, dict(zip(gaps, gap_values * torch.nan, strict=True)), str(error))
        return EpochResult(curves, dict(zip(gaps, gap_values, strict=True)), None)
