"""The callback's repair: it keeps a validation's rows, fits a head on them, and reports on the head's two uses."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_selective.functional.confidence import log_odds
from lightning_selective.functional.options import SALT
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.functional.tensors import to_device
from lightning_selective.groups import Groups
from lightning_selective.metrics.predictions import LEFT_OUT, Predictions, join
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.monitor import SelectiveMonitor
from lightning_selective.monitor.provenance import gather_keys
from lightning_selective.repair import balancing, fingerprints
from lightning_selective.repair.head import (
    FITTED_ROWS,
    BalancedHead,
    Head,
    as_members,
    heads_of,
    joined,
    rule_of,
    weighted_mass,
    without_rows,
)
from lightning_selective.report import Repair, Report
from lightning_selective.task import Task

# The sample adds two columns to the rows' group columns. A row stays while its random lot is below its chance.
_LOT, _CHANCE = "lot in the sample", "chance of being in the sample"
_SHARED_FIELDS = ("is_validation", "table", "in_use", "look", "example")


class Sample:
    """The rows that a head will be fitted on, within the ``max_bytes`` of its unfitted ``template``.

    It keeps every row until then, without waiting for the device. From then on each cell keeps about the same number
    of rows, the *quota*, so that only the large cells are thinned.
    """

    report: Report
    """The validation's own report, once it has ended."""
    _model_weights = _layer_weights = torch.empty(0).long()
    _held = 0
    _quota = torch.inf

    def __init__(self, scheme: Groups, template: BalancedHead, processes: Processes) -> None:
        self._scheme = scheme
        self._template = template
        self._processes = processes
        self._generator = torch.Generator().manual_seed(SALT + template.seed + processes.rank)
        self._batches: list[Predictions] = []

    def note_weights(self, model: nn.Module) -> None:
        """Record which weights make the rows. All processes must call this together."""
        self._model_weights = fingerprints.weights_of(model)

    def add(self, batch: Predictions, layer_weight: Tensor) -> None:
        """Add rows with their features, which entered the layer of this weight."""
        # FSDP frees a gathered weight after its use.
        has_values = type(layer_weight) in (Tensor, nn.Parameter) and layer_weight.untyped_storage().size()
        if has_values and not len(self._layer_weights):
            self._layer_weights = fingerprints.checksum(layer_weight)[None]
        size, width = batch.features.shape  # type: ignore[union-attr]
        fixed, per_row = balancing.bytes_needed(width, batch.num_classes)
        self._room = (self._template.max_bytes - fixed) // (per_row * self._processes.size)
        if self._room < 20 * batch.num_classes:
            raise ValueError(
                f"With {batch.num_classes:,} classes and {width:,} features, a fit takes at least "
                f"{fixed + 20 * batch.num_classes * per_row * self._processes.size:,} bytes, and `max_bytes` is "
                f"{self._template.max_bytes:,}. Pass repair=BalancedHead(max_bytes=...)."
            )
        batch = batch.with_labels()
        lots = to_device(torch.rand(size, generator=self._generator, dtype=torch.float32), batch.target.device)
        columns = {**batch.groups, _LOT: lots, _CHANCE: torch.ones_like(lots)}
        clusters = batch.target.new_full([size], NO_CLUSTER) if batch.clusters is None else batch.clusters
        self._batches.append(batch._replace(preds=batch.preds.clone(), groups=columns, clusters=clusters))
        self._held += size
        if self._held > self._room:
            self._thin()

    def _thin(self) -> None:
        """Apply the quota. If the rows outgrow the room, lower it first, until a quarter of the room is free."""
        rows = join(self._batches)
        lots = rows.groups[_LOT]
        chance = rows.groups[_CHANCE]
        # The size of each row's smallest cell, with the rows that were dropped. A row with no known label is in none.
        size = torch.full_like(lots, torch.inf)
        for target in rows.target.reshape(len(lots), -1).T:
            is_known = target != LEFT_OUT
            members, _ = _assign(self._scheme, rows, target)
            sizes = balancing.cell_sizes(members, target.clamp_min(0), is_known / chance)
            size = size.minimum(sizes.amin(1).where(is_known, torch.inf))
        if len(lots) > self._room:
            self._quota = min(self._quota, float((lots * size).sort().values[self._room * 3 // 4]))
        chance = chance.minimum(self._quota / size)
        self._batches = [rows._replace(groups={**rows.groups, _CHANCE: chance}).take(lots < chance)]
        self._held = len(self._batches[0].target)

    def fit_head(self) -> tuple[Head, Report]:
        """Fit a copy of the template for each label, on the rows of every process, which must all call this.

        Returns the head, and the validation's report with the out-of-fold results.
        """
        report = self.report
        if report.problem or not report.curves.outcome_count.any():
            raise ValueError(report.problem or "The validation had no rows.")
        if self._held:
            self._thin()
        shared = self._processes.exchange([batch.map(Tensor.cpu) for batch in self._batches])
        device = self._processes.device
        rows = join([batch for batches in shared for batch in batches]).map(lambda column: column.to(device))

        is_shown, task = _fair_share(rows, report)
        heads = []
        scores = []
        for each in report.by_label.values():
            head = copy.deepcopy(self._template)
            scores.append([use[is_shown] for use in _fit_label(head, rows, each)])
            head.model_weights = self._model_weights
            head.layer_weights = self._layer_weights
            heads.append(head)
        variants = Variants(joined(heads, bool(task.labels)), task, Processes(device))
        variants.add_scored(rows.take(is_shown), scores)
        source = f"out-of-fold scores of the head, on {int(is_shown.sum()):,} validation rows"
        return variants.head, variants.finish(report, source, FITTED_ROWS)


def _assign(scheme: Groups, rows: Predictions, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' boolean ``[N, G]`` membership under one label's ``target``, and their clusters."""
    assigned = scheme.assign(rows.groups, target, rows.num_classes)
    clusters = rows.clusters if assigned.clusters is None else assigned.clusters
    return as_members(assigned.groups, len(scheme.names)), clusters  # type: ignore[return-value]


def _by_label(values: Tensor, task: Task) -> Sequence[Tensor]:
    """Return each label's scores or targets. Without labels, that is a list of one."""
    return values.unbind(1) if task.labels else [values]


def _fit_label(head: BalancedHead, rows: Predictions, report: Report) -> list[Tensor]:
    """Fit the head of the ``report``'s label, and return the out-of-fold scores of its two uses for all ``rows``."""
    task = report.task
    rule = report.rule
    curves = report.curves
    preds, target = (_by_label(each, task)[rule.column or 0] for each in (rows.preds, rows.target))
    members, clusters = _assign(task.scheme, rows, target)
    mass = 1 / rows.groups[_CHANCE]
    if task.group_weights is not None:
        mass *= weighted_mass(members, curves)
    is_known = target != LEFT_OUT
    members = members[is_known]
    # The rows of a small group join those that are in no group.
    is_large = (members.sum(0) >= balancing.MIN_ROWS) & ~curves.group_is_small.to(members.device)
    head.fit(
        rows.features[is_known],  # type: ignore[index]
        preds[is_known],
        target[is_known],
        members[:, is_large] if is_large.any() else None,
        clusters=clusters[is_known],
        sample_weight=mass[is_known],
        input_type=rule.input_type,
        decision_threshold=rule.decision_threshold,
    )
    head.note_absent_groups(report.group_names, curves)
    scores = head.out_of_fold
    head.out_of_fold = None
    # A row whose label is unknown is not counted, so it may as well get a neighbour's scores.
    return [use[is_known.cumsum(0) - 1] for use in scores or ()]


def _fair_share(rows: Predictions, report: Report) -> tuple[Tensor, Task]:
    """Choose rows that describe the whole validation although cells were thinned, and the task that weighs them.

    Within a group they have equal chances, and groups are weighted back. Where that cannot be, all have equal chances.
    """
    task = report.task
    lots = rows.groups[_LOT]
    chance = rows.groups[_CHANCE]
    is_partition = not task.labels and not report.curves.robin_hood_accuracy.isnan().all()
    if chance.min() == 1 or not is_partition:
        return lots < chance.min(), task
    members, _ = _assign(task.scheme, rows, rows.target)
    least = chance[:, None].where(members, 1).amin(0)
    return lots < (members * least).sum(1), task._replace(group_weights=tuple(report.curves.group_share.tolist()))


def belongs_to(head: Head | None, model: nn.Module) -> bool:
    """Whether the head was fitted for the model's present weights. All processes must call this together."""
    weights = fingerprints.weights_of(model).tolist()
    return head is not None and heads_of(head)[0].model_weights.tolist() == weights


class Variants:
    """Counts the same rows under each use of a head: its second opinion, and its refit."""

    def __init__(self, head: Head, task: Task, processes: Processes) -> None:
        self.head = head.to(processes.device)
        self._task = task
        self._processes = processes
        self._heads = heads_of(head)
        at_one_half = task._replace(decision_thresholds=(0.5,) * len(self._heads))
        self._opinion = SelectiveMonitor.for_task(task, processes)
        self._refit = SelectiveMonitor.for_task(at_one_half, processes)
        self._signatures: list[Tensor] = []

    def add(self, rows: Predictions, _layer_weight: Tensor) -> None:
        """Score rows by their features, and add them."""
        features = rows.features
        assert features is not None
        self._signatures.append(fingerprints.signatures(features))
        pairs = zip(self._heads, _by_label(rows.preds, self._task), strict=True)
        self.add_scored(rows, [(head.confidence(features, preds), head(features, preds)) for head, preds in pairs])

    def add_scored(self, rows: Predictions, scores: Sequence[Sequence[Tensor]]) -> None:
        """Add rows, given each label's second opinion and refitted logits."""
        confidence, logits = scores[0]
        if self._task.labels:
            confidence = torch.stack([opinion for opinion, _ in scores], 1)
            logits = torch.stack([log_odds(refit) for _, refit in scores], 1)
        self._opinion.add(rows._replace(confidence=confidence, confidence_kind="second_opinion"))
        rows = rows.with_labels()
        self._refit.add(rows._replace(preds=logits, input_type="logits", confidence=None, decision_threshold=None))

    def check_rows_are_fresh(self, loader: int) -> None:
        """Raise if any row that was added had fitted the head. All processes must call this together."""
        signatures = gather_keys(self._signatures, self._processes)
        if any(head.has_seen(signatures) for head in self._heads):
            raise ValueError(
                f"The rows of test loader {loader}, or some of them, fitted the head, so its figures would be too "
                "good. Test on fresh rows, or read the out-of-fold ones of `trainer.validate`."
            )

    def finish(self, report: Report, source: str, refusal: str | None = None) -> Report:
        """Return a copy of the model's own report, with its ``second_opinion`` and its ``refit``."""
        notes = dict.fromkeys(note for head in self._heads for note in head.notes)
        in_use = report.in_use if self.head.helps else (*report.in_use, "failed repair")
        plain = report.with_fields(repair=Repair(self._heads[0].coverage, self.head.helps, tuple(notes)), in_use=in_use)
        repaired = plain.with_fields()  # the variants point back to `plain`, so no cycle keeps the rows alive
        shared = {name: getattr(plain, name) for name in _SHARED_FIELDS}
        shipped = without_rows(self.head)
        for use, monitor in {"second_opinion": self._opinion, "refit": self._refit}.items():
            variant = monitor.finish(source, refusal=refusal or plain.refusal, **shared)
            # Link the whole reports, and then those of each label.
            parts = ([each, *each.labels.values()] for each in (variant, plain, repaired))
            for new, before, owner in zip(*parts, strict=True):
                new.rule = rule_of(shipped, use == "refit", new.rule.column)
                new.as_trained = before
                setattr(owner, use, new)
        return repaired
