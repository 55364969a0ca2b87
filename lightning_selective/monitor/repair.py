"""Fitting a head on a validation's rows, and judging it on those of another evaluation."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_selective.errors import warn
from lightning_selective.functional.confidence import log_odds
from lightning_selective.functional.options import check_group_weights
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.metrics.predictions import LEFT_OUT, Predictions
from lightning_selective.metrics.processes import Processes
from lightning_selective.monitor.monitor import SelectiveMonitor
from lightning_selective.repair import fingerprints
from lightning_selective.repair.balancing import MIN_ROWS
from lightning_selective.repair.head import ABSENT_GROUP, FITTED_ROWS, BalancedHead, LabelHeads, heads_of
from lightning_selective.repair.sample import Sample, SampledRows, members_of
from lightning_selective.report import Repair, Report
from lightning_selective.task import Task

Head = BalancedHead | LabelHeads
FitHead = Callable[[], tuple[Head, Report]]
"""`fit_head`, bound to the rows of one validation."""


def fit_head(template: BalancedHead, report: Report, sample: Sample, checksums: list[Tensor]) -> tuple[Head, Report]:
    """A fitted copy of ``template``, or one for each label, and the report with their out-of-fold results.

    ``checksums`` are those of the model's weights and of its last layer's, when they made the ``sample``.
    """
    if report.problem is not None:
        raise ValueError(report.problem)
    sampled, task = sample.of_all(), report.task
    fits = [_fit_label(template, sampled, each) for each in report.labels.values() or [report]]
    heads, confidences, logits = zip(*fits, strict=True)
    for each in heads:
        each.model_weights, each.layer_weights = checksums
    if report.labels:
        head: Head = LabelHeads(heads)
        scores = torch.stack(confidences, 1), torch.stack(list(map(log_odds, logits)), 1)
    else:
        head, scores = heads[0], (confidences[0], logits[0])

    shown, task = _fair_share(sampled, report)
    variants = Variants(head, task, Processes(sampled.chance.device))
    variants.add_scored(sampled.rows.take(shown), *(each[shown] for each in scores))
    source = f"out-of-fold scores of the head, on {int(shown.sum()):,} validation rows"
    report = variants.finish(report, source, FITTED_ROWS)
    return head, report


def _fit_label(template: BalancedHead, sampled: SampledRows, report: Report) -> tuple[BalancedHead, Tensor, Tensor]:
    """One label's head, and its out-of-fold confidence and logits, which are 0 where the label is unknown."""
    rows, column, task = sampled.rows, report.rule.column, report.task
    preds, target = (each if column is None else each[:, column] for each in (rows.preds, rows.target))
    known, members = target != LEFT_OUT, members_of(task.scheme, rows, target)
    mass = 1 / sampled.chance
    if members is not None:
        members = members & known[:, None]
        if task.group_weights is not None:
            group_sizes = (mass @ members.float()).clamp_min(1)
            mass = mass * (members * mass.new_tensor(task.group_weights) / group_sizes).sum(1)
        is_large = (members.sum(0) >= MIN_ROWS) & ~report.curves.group_is_small.to(members.device)
        members = members[known][:, is_large] if is_large.any() else None  # the others join the rows in no group
    clusters = _clusters(task, rows, target)
    assert rows.features is not None
    head = copy.deepcopy(template).fit(
        rows.features if column is None else rows.features[known],
        preds[known],
        target[known],
        members,
        clusters=None if clusters is None else clusters[known],
        sample_weight=mass[known],
        input_type=rows.input_type,
        decision_threshold=report.rule.decision_threshold,
    )
    for group in (report.curves.group_count == 0).nonzero()[:5, 0].tolist():
        head.notes += (ABSENT_GROUP.format(report.group_names[group]),)
        warn(head.notes[-1])
    assert head.out_of_fold is not None
    confidence, logits = (
        each.new_zeros(len(known), *each.shape[1:]).index_put_((known,), each) for each in head.out_of_fold
    )
    head.out_of_fold = None
    return head, confidence, logits


def _clusters(task: Task, rows: Predictions, target: Tensor) -> Tensor | None:
    clusters = task.scheme.assign(rows.groups, target, rows.num_classes).clusters
    clusters = rows.clusters if clusters is None else clusters
    if clusters is None or bool((clusters == NO_CLUSTER).all()):
        return None
    alone = NO_CLUSTER + torch.arange(len(clusters), device=clusters.device)
    return torch.where(clusters == NO_CLUSTER, alone, clusters)


def _fair_share(sampled: SampledRows, report: Report) -> tuple[Tensor, Task]:
    """The rows that describe the whole validation although cells were thinned, and the task that weighs them.

    Within a group they have equal chances, and groups are weighted back. Where that cannot be, all have equal chances.
    """
    task, chance = report.task, sampled.chance
    is_partition = not report.labels and not bool(report.curves.robin_hood_accuracy.isnan().all())
    if bool((chance == 1).all()) or not is_partition:
        return sampled.lots < chance.min(), task
    members = members_of(task.scheme, sampled.rows, sampled.rows.target)
    group = sampled.rows.target if members is None else members.byte().argmax(1)
    group = group.clamp_max(len(report.group_names) - 1)  # very many classes form one group
    least = chance.new_ones(len(report.group_names)).scatter_reduce(0, group, chance, "amin")
    weights = task.group_weights or check_group_weights(report.curves.group_count, len(report.group_names))
    return sampled.lots < least[group], task._replace(group_weights=weights)


def belongs_to(head: Head, model_weights: Tensor) -> bool:
    return heads_of(head)[0].model_weights.cpu().equal(model_weights.cpu())


class Variants:
    """Counts the same rows under the head's second opinion and under its refitted logits."""

    def __init__(self, head: Head, task: Task, processes: Processes) -> None:
        self._head, self._processes = head.to(processes.device), processes
        self._opinion = SelectiveMonitor.for_task(task, processes)
        at_one_half = task._replace(decision_thresholds=(0.5,) * len(task.decision_thresholds))
        self._refit = SelectiveMonitor.for_task(at_one_half, processes)
        self._signatures: list[Tensor] = []
        self._first: tuple[Tensor, Tensor] | None = None

    def add(self, rows: Predictions) -> None:
        assert rows.features is not None
        self._signatures.append(fingerprints.signatures(rows.features))
        self.add_scored(rows, self._head.confidence(rows.features, rows.preds), self._head(rows.features, rows.preds))

    def add_scored(self, rows: Predictions, confidence: Tensor, logits: Tensor) -> None:
        if self._first is None and len(logits):
            self._first = confidence, logits
        self._opinion.add(rows._replace(confidence=confidence, confidence_kind="second_opinion"))
        refitted = rows.with_labels()._replace(preds=logits, input_type="logits", assumes_logits=False, confidence=None)
        self._refit.add(refitted._replace(decision_threshold=None))

    def saw_fitted_rows(self) -> bool:
        """All processes must ask together."""
        own = [torch.cat(self._signatures).cpu()] if self._signatures else []
        parts = [part for each in self._processes.exchange(own) for part in each]
        return bool(parts) and any(head.has_seen(torch.cat(parts)) for head in heads_of(self._head))

    def finish(self, report: Report, source: str, refusal: str | None = None) -> Report:
        """The report with its two variants."""
        heads = heads_of(self._head)
        notes = dict.fromkeys(note for head in heads for note in head.notes)
        repair = Repair(heads[0].coverage, self._head.helps, tuple(notes))
        if not self._head.helps:
            report = report.with_fields(in_use=(*report.in_use, "failed repair"))
        opinion = self._variant(report, source, refusal, is_refit=False)
        refit = self._variant(report, source, refusal, is_refit=True)

        def link(plain: Report, opinion: Report, refit: Report) -> Report:
            # The variants point to a copy without variants, so that no cycle keeps the rows alive.
            opinion.as_trained = refit.as_trained = replace(plain, repair=repair)
            return replace(opinion.as_trained, second_opinion=opinion, refit=refit)

        labels = {
            label: link(each, opinion.labels[label], refit.labels[label]) for label, each in report.labels.items()
        }
        return replace(link(report, opinion, refit), labels=labels)

    def _variant(self, plain: Report, source: str, refusal: str | None, is_refit: bool) -> Report:
        """The report of one use of the head, with the rule that applies it."""
        example = None
        if plain.example is not None and self._first is not None:
            confidence, logits = self._first
            changes = {"preds": logits.cpu()} if is_refit else {"confidence": confidence.cpu()}
            example = plain.example._replace(**changes)
        shared = {name: getattr(plain, name) for name in ("is_validation", "setting", "table", "in_use", "look")}
        monitor = self._refit if is_refit else self._opinion
        variant = monitor.finish(source, example=example, refusal=refusal or plain.refusal, **shared)
        if isinstance(self._head, BalancedHead):
            return replace(variant, rule=self._head.rule(is_refit))
        pairs = zip(variant.labels.items(), self._head.rules(is_refit), strict=True)
        return Report.over({label: replace(each, rule=rule) for (label, each), rule in pairs})
