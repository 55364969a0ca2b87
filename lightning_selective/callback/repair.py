"""Fitting a `BalancedHead` on an evaluation's rows, and judging it on those of another."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_selective.decisions import fingerprints
from lightning_selective.decisions.head import FITTED_ROWS, BalancedHead
from lightning_selective.functional.options import check_group_weights
from lightning_selective.functional.rows import NO_CLUSTER
from lightning_selective.metrics.steps import StepMonitor
from lightning_selective.predictions import Predictions
from lightning_selective.processes import Processes
from lightning_selective.repair.sample import Piece, Sample
from lightning_selective.report import Report
from lightning_selective.task import Task

_THINNED = "the large groups were thinned to fit `max_bytes`, so the coverage and the average are those of that sample"


class Material(NamedTuple):
    """All that one validation leaves for the head."""

    sample: Sample
    model_weights: Tensor
    layer_weights: Tensor


def fit_head(
    template: BalancedHead, material: Material, report: Report, processes: Processes
) -> tuple[BalancedHead, Report]:
    """A fitted copy of ``template``, and the report with its out-of-fold results."""
    piece, task = material.sample.of_all(), report.task
    if piece is None or report.problem is not None:
        raise ValueError(report.problem or "The validation had no rows.")
    rows = piece.rows
    assert rows.features is not None
    is_large = ~report.curves.group_is_small
    head = copy.deepcopy(template).fit(
        rows.features,
        rows.preds,
        rows.target,
        piece.cover[:, :-1] & is_large.to(piece.cover.device),
        clusters=_clusters(task, rows),
        sample_weight=_mass(piece, task),
        group_names=report.group_names,
        input_type=rows.input_type,
        decision_threshold=task.decision_thresholds[0],
    )
    head.model_weights = material.model_weights.to(head.weight.device)
    head.layer_weights = material.layer_weights.to(head.weight.device)

    doubts = report.doubts
    if bool((piece.chance < 1).any()) and task.group_weights is None:
        if bool(report.curves.robin_hood_accuracy.isnan().all()):  # the groups are no partition
            doubts = (*doubts, _THINNED)
        else:
            task = task._replace(group_weights=check_group_weights(report.curves.group_count, len(task.scheme.names)))
    assert head.out_of_fold is not None
    variants = Variants(head, task, Processes(processes.device))
    variants.add_scored(rows, *head.out_of_fold)
    report = variants.finish(
        report, f"out-of-fold scores of the head, on {len(rows.target):,} validation rows", doubts, FITTED_ROWS
    )
    head.out_of_fold = None
    return head, report


def _clusters(task: Task, rows: Predictions) -> Tensor | None:
    clusters = task.scheme.assign(rows.groups, rows.target, rows.num_classes).clusters
    clusters = rows.clusters if clusters is None else clusters
    if clusters is None or bool((clusters == NO_CLUSTER).all()):
        return None
    return torch.where(
        clusters == NO_CLUSTER, NO_CLUSTER + torch.arange(len(clusters), device=clusters.device), clusters
    )


def _mass(piece: Piece, task: Task) -> Tensor:
    """How many rows of the population each row stands for."""
    if task.group_weights is None:
        return 1 / piece.chance
    members = piece.cover[:, :-1]
    return (members * (piece.chance.new_tensor(task.group_weights) / members.sum(0).clamp_min(1))).sum(1)


def why_not_its_weights(head: BalancedHead, model: nn.Module) -> str | None:
    if not len(head.model_weights):
        return "it was not fitted by the callback, so the weights that it belongs to are unknown"
    if not fingerprints.weights_of(model).cpu().equal(head.model_weights.cpu()):
        return "the model's weights have changed since it was fitted, as they do when another checkpoint is loaded"
    return None


class Variants:
    """Counts the same rows under the head's second opinion and under its refitted logits."""

    def __init__(self, head: BalancedHead, task: Task, processes: Processes) -> None:
        self._head, self._processes = head.to(processes.device), processes
        self._opinion, self._refit = (
            StepMonitor(task, processes),
            StepMonitor(task._replace(decision_thresholds=(0.5,)), processes),
        )
        self._signatures = [torch.empty(0, dtype=torch.float32, device=processes.device)]

    def add(self, rows: Predictions) -> None:
        assert rows.features is not None
        self._signatures.append(fingerprints.signatures(rows.features))
        self.add_scored(rows, self._head.confidence(rows.features, rows.preds), self._head(rows.features, rows.preds))

    def add_scored(self, rows: Predictions, confidence: Tensor, logits: Tensor) -> None:
        self._opinion.update(rows._replace(confidence=confidence))
        self._refit.update(rows.with_labels()._replace(preds=logits, input_type="logits", confidence=None))

    def fail(self, reason: str) -> None:
        self._opinion.fail(reason)
        self._refit.fail(reason)

    def saw_fitted_rows(self) -> bool:
        return self._head.has_seen(torch.cat(self._processes.exchange(torch.cat(self._signatures).cpu())))

    def finish(self, report: Report, source: str, doubts: tuple[str, ...], refusal: str | None = None) -> Report:
        """The report with its two variants."""
        shared = {"is_validation": report.is_validation, "refusal": refusal, "setting": report.setting}
        second_opinion, refit = (
            monitor.finish(source, doubts, rule=self._head.rule(is_refit), table=report.table, **shared)
            for monitor, is_refit in ((self._opinion, False), (self._refit, True))
        )
        return replace(report, second_opinion=second_opinion, refit=refit)
