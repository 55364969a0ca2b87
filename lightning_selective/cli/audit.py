"""``lightning-selective audit``: the table, the verdict and release checks for saved predictions."""

import dataclasses
import json
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch

from lightning_selective.cli.membership import note
from lightning_selective.cli.predictions import load
from lightning_selective.cli.scores import score_columns
from lightning_selective.decisions import limits
from lightning_selective.decisions.limits import Check
from lightning_selective.metrics.steps import StepMonitor
from lightning_selective.report import Report
from lightning_selective.reporting.review import review_page
from lightning_selective.reporting.summarize import summarize_report
from lightning_selective.reporting.tables import text_table
from lightning_selective.tables import DataError
from lightning_selective.task import Task
from lightning_selective.text import listing, printable

JSON_VERSION = 1


def audit_file(arguments: Namespace) -> bool:
    """Print the report, and return whether every limit is met."""
    page, file = arguments.html, arguments.file
    if page and page.exists() and file.exists() and page.samefile(file):
        raise DataError(f"--html would overwrite the predictions in {file}. Choose another name.")
    report = _evaluate(arguments)
    by_label = {f"{label}: ": each for label, each in report.labels.items()} or {"": report}
    checks, messages = [], []
    for prefix, each in by_label.items():
        _note_one_sided(prefix, each)
        checks += [check._replace(found=prefix + check.found) for check in _check(each, arguments)]
        messages += [prefix + each.certificate.message] if each.certificate else []
    missed = [str(check) for check in checks if not check.passed]

    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(review_page(report, file.name, checks, arguments.coverage), encoding="utf-8")
    if arguments.json:
        extras: dict[str, Any] = {
            "verdict": [*report.verdict.lines, *messages],
            "missed_limits": missed,
            "reading": report.reading,
        }
        extras["labels"] = {label: _numbers(each) for label, each in report.labels.items()}
        print(
            json.dumps(
                _plain({"version": JSON_VERSION, "group_names": report.group_names, **_numbers(report), **extras}),
                allow_nan=False,
            )
        )
    else:
        rows = int(report.curves.outcome_count.sum())
        table = text_table(summarize_report(report, coverages=[arguments.coverage]), arguments.coverage)
        print(f"{rows:,} rows in {len(report.group_names):,} group(s). {table}\n\n{report}")
        for message in messages:
            print(f"\n{printable(message)}")
    for line in missed:
        print(f"Missed: {printable(line)}", file=sys.stderr)
    return not missed


def _evaluate(arguments: Namespace) -> Report:
    rows, scheme, blank_rows = load(arguments)
    cuts = [0.5] if arguments.score else arguments.decision_threshold or [0.5]  # a score comes with its cut taken off
    task = Task.checked(
        scheme,
        [arguments.coverage],
        group_weights=_weights(arguments.group_weights, scheme.names),
        labels=arguments.labels,
        decision_threshold=cuts[0] if len(cuts) == 1 else cuts,
        min_gap=arguments.min_gap,
    )
    input_type: Any = "probabilities" if arguments.probabilities else "logits"
    reduced_from = input_type, bool(arguments.confidence or arguments.score)
    monitor = StepMonitor(task)
    monitor.update(rows._replace(cluster_name=arguments.cluster, reduced_from=reduced_from))
    report = monitor.finish(_describe(arguments, blank_rows), setting="audit")
    if report.problem:
        raise DataError(report.problem)
    if blank_rows:
        note(f"{blank_rows:,} row(s) with a blank group are left out.")
    return report


def _describe(arguments: Namespace, blank_rows: int) -> str:
    kind = "logits" if arguments.logits else "probabilities" if arguments.probabilities else "scores"
    roles = {
        kind: score_columns(arguments),
        "prediction": [arguments.prediction],
        "confidence": [arguments.confidence],
        "target": arguments.labels or [arguments.target],
        "groups": arguments.group + arguments.attribute + arguments.flag,
    }
    parts = [f"{role} {listing(list(map(repr, names)))}" for role, names in roles.items() if any(names)]
    if arguments.decision_threshold:
        parts.append(f"decision threshold {listing([f'{cut:g}' for cut in arguments.decision_threshold], 20)}")
    if blank_rows:
        parts.append(f"{blank_rows:,} row(s) skipped for a blank group")
    return f"{arguments.file.name}: {'; '.join(parts)}"


def _weights(given: list[str] | None, names: Sequence[str]) -> list[float] | None:
    """From ``NAME=W`` pairs, or from bare numbers in the order of the groups."""
    if given is None:
        return None
    pairs = [item.rpartition("=") for item in given]
    keys = [name.strip() for name, _, _ in pairs] if any(sign for _, sign, _ in pairs) else names
    if len(given) != len(names) or set(keys) != set(names):
        raise DataError(f"--group-weights must give one weight to each of the {len(names)} groups: {list(names[:20])}.")
    try:
        by_name = {name: float(value) for name, (_, _, value) in zip(keys, pairs, strict=True)}
    except ValueError:
        raise DataError(f"--group-weights must be numbers or NAME=NUMBER pairs, got {given}.") from None
    return [by_name[name] for name in names]


def _note_one_sided(prefix: str, report: Report) -> None:
    if report.predicted is None:
        return
    if never := (report.predicted == 0).nonzero()[:, 0].tolist():
        note(
            f"{printable(prefix)}class {listing(list(map(str, never)))} is never predicted. Check that the columns are "
            "what the flags say. A score with a cut takes --score and --decision-threshold."
        )


def _check(report: Report, arguments: Namespace) -> list[Check]:
    checks, at = [], report.task.coverages.index(arguments.coverage)
    if arguments.min_worst_accuracy is not None:
        checks.append(limits.check_accuracy(report.curves, report.group_names, at, arguments.min_worst_accuracy))
    if arguments.max_gap is not None:
        checks.append(limits.check_gap(report.curves, report.group_names, at, arguments.max_gap))
    if arguments.certify is not None:
        by_class = arguments.class_accuracy or [0.0]
        certificate = report.certify(
            accuracy=arguments.certify,
            delta=arguments.delta,
            min_group_coverage=arguments.min_group_coverage,
            class_accuracy=by_class[0] if len(by_class) == 1 else by_class,
        )
        checks.append(limits.check_certificate(certificate))
    return checks


def _numbers(report: Report) -> dict[str, Any]:
    certificate = report.certificate and dataclasses.asdict(report.certificate)
    return {**report.curves._asdict(), "criteria": report.criteria, "certificate": certificate}


def _plain(value: Any) -> Any:
    """Strict JSON: null for NaN, and the strings "inf" and "-inf"."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
