"""``lightning-selective audit``: the table, the verdict and release checks for saved predictions."""

import dataclasses
import json
import sys
from argparse import Namespace
from typing import Any

from lightning_selective.certify.calibration import Claim
from lightning_selective.certify.release import Judgement, Limits
from lightning_selective.certify.triage import Triage
from lightning_selective.cli.evaluating import evaluate_rows, note
from lightning_selective.cli.rows import Rows
from lightning_selective.display.comparison import compare_labels
from lightning_selective.display.review import review_page
from lightning_selective.display.summarize import summarize_report
from lightning_selective.display.tables import text_table
from lightning_selective.files import write_file
from lightning_selective.find.found import FoundGroups
from lightning_selective.judge.comparison import Comparison
from lightning_selective.report import Report
from lightning_selective.text import listing, percent, printable

JSON_VERSION = 1
_READING_OPTIONS = (
    "logits",
    "probabilities",
    "score",
    "prediction",
    "correct",
    "confidence",
    "target",
    "labels",
    "group",
    "attribute",
    "flag",
    "on",
    "decision_threshold",
)
_STRICT_JSON = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
_FAR_BELOW_CHANCE = 0.8  # as a share of what guessing gives


def audit_file(arguments: Namespace) -> bool:
    """Print the report, and return whether the release checks are met."""
    report, keys = _evaluate(arguments)
    comparisons = _compare(report, keys, arguments) if arguments.baseline else {}
    rules, searches = _decide(report, arguments)
    limits = Limits(arguments.min_worst_accuracy, arguments.max_gap, arguments.class_accuracy)
    shipped = Claim.load(arguments.rule) if arguments.rule else None
    judgement = Judgement(report, limits, rules, searches, shipped, arguments.strict)
    report = judgement.report
    if arguments.save_rule:
        _save_rule(report, rules, judgement, arguments.save_rule)

    if arguments.html:
        title = arguments.title or f"Audit of {arguments.file.name}"
        page = review_page(judgement, title, comparisons)
        write_file(arguments.html, page)
    if arguments.json:
        _print_json(report, judgement, rules, searches, comparisons)
    else:
        _print_text(report, judgement, rules, searches, arguments.coverage)
        for label, comparison in comparisons.items():
            title = printable(
                f"{label} against {arguments.baseline.name}:" if label else f"Against {arguments.baseline.name}:"
            )
            print(f"\n{title}\n{comparison}")
    for check in judgement.checks:
        if not check.passed:
            print(f"Missed: {printable(str(check))}", file=sys.stderr)
    for reservation in judgement.reservations if judgement.checks or arguments.strict else ():
        print(f"Reservation: {printable(reservation)}", file=sys.stderr)
    return judgement.outcome != "failed"


def _save_rule(report: Report, rules: list[Triage], judgement: Judgement, path: str) -> None:
    made = list(filter(None, [*rules, report.certificate]))
    if len(made) != 1 or len(report.labels) > 1:
        raise ValueError("--save-rule writes one rule. Give one label, and one of --certify, --review and triage.")
    if judgement.outcome == "failed":
        note(f"{path} is not written, because the release checks failed.")
    else:
        made[0].save(path)


def _compare(report: Report, keys: list[str], arguments: Namespace) -> dict[str, Comparison]:
    """A comparison for each label, or one under "". The baseline's file is read with the same flags."""
    baseline, baseline_keys = _evaluate(Namespace(**vars(arguments) | {"file": arguments.baseline}))
    if keys != baseline_keys:
        raise ValueError(f"{arguments.baseline} must have the same keys in --on, in the same order. Sort both files.")
    return compare_labels(report, baseline, arguments.coverage, arguments.delta)


def _evaluate(arguments: Namespace) -> tuple[Report, list[str]]:
    """The report, and any keys that a baseline's rows must match."""
    rows = Rows(arguments)
    report = evaluate_rows(rows, arguments)
    for label, each in report.by_label.items():
        _note_misreading(label and f"{label}: ", each)

    parts = [
        f"{option.replace('_', ' ')} {listing(list(map(repr, vars(arguments)[option])), 20)}"
        for option in _READING_OPTIONS
        if vars(arguments)[option]
    ]
    for reason, count in rows.skipped.items():
        if count:
            note(f"{count:,} row(s) with {reason} are left out.")
            parts.append(f"{count:,} row(s) skipped for {reason}")
    files = " and ".join(file.name for file in (arguments.file, arguments.truth) if file)
    _, _, counted = report.reading.partition("; ")
    keys = list(rows.output.text(arguments.on[0])) if arguments.on and arguments.baseline else []
    return report.with_fields(reading=f"Read {files}: {'; '.join(parts)}; {counted}"), keys


def _note_misreading(prefix: str, report: Report) -> None:
    """Results that wrong columns explain better than a bad model does."""
    if not report.rule.has_classes:
        return
    check = "Check that the columns are what the flags say"
    if report.predicted is not None and (never := (report.predicted == 0).nonzero()[:, 0].tolist()):
        note(
            f"{prefix}class {listing(list(map(str, never)))} is never predicted. {check}. A score with a "
            "cut takes --score and --decision-threshold."
        )
    accuracy = report.class_accuracy(0)
    if (mean := float(accuracy.nanmean())) < _FAR_BELOW_CHANCE / len(accuracy):
        note(
            f"{prefix}the mean accuracy over the classes is {percent(mean)}, far below chance "
            f"({percent(1 / len(accuracy))}). {check}, and in the order of the classes."
        )


def _decide(report: Report, arguments: Namespace) -> tuple[list[Triage], list[FoundGroups]]:
    """The triage rules and the searches that were asked for. Certificates stay on the report."""
    rules, searches = [], []
    labels: list[str | None] = [*report.labels] or [None]
    for label in labels:
        review = arguments.review
        if arguments.is_triage:
            limits = {"missed": arguments.missed, "false_alarms": arguments.false_alarms, "review": review}
            rules.append(report.triage(**limits, delta=arguments.delta, label=label))
            review = None
        if arguments.certify is not None or review is not None:
            report.certify(
                accuracy=arguments.certify,
                review=review,
                delta=arguments.delta,
                min_group_coverage=arguments.min_group_coverage,
                class_accuracy=arguments.class_accuracy,
                label=label,
            )
        if arguments.find is not None:
            delta, columns = arguments.delta / len(labels), arguments.find or None
            searches.append(report.find_groups(coverage=arguments.coverage, delta=delta, columns=columns, label=label))
    return rules, searches


def _certificates(report: Report) -> list[str]:
    by_label = {f"{label}: ": each for label, each in report.labels.items()} or {"": report}
    return [prefix + each.certificate.message for prefix, each in by_label.items() if each.certificate]


def _print_text(
    report: Report, judgement: Judgement, rules: list[Triage], searches: list[FoundGroups], coverage: float
) -> None:
    rows = int(report.curves.outcome_count.sum())
    table = text_table(summarize_report(report, coverages=[coverage]), coverage)
    blocks = [printable(report.verdict.lines[0])] if report.verdict.useless or report.verdict.backwards else []
    blocks += [f"{rows:,} rows in {len(report.group_names):,} group(s). {table}", str(report)]
    blocks += map(printable, _certificates(report))
    blocks += [str(rule) if rule.label is None else f"{printable(rule.label)}: {rule}" for rule in rules]
    blocks += map(str, searches)
    if judgement.outcome != "not checked":
        blocks.append(f"Release checks: {judgement.outcome}.")
    print("\n\n".join(blocks))


def _print_json(
    report: Report,
    judgement: Judgement,
    rules: list[Triage],
    searches: list[FoundGroups],
    comparisons: dict[str, Comparison],
) -> None:
    found = [{"text": search.lines, "groups": list(map(dataclasses.asdict, search))} for search in searches]
    content = {
        "version": JSON_VERSION,
        "group_names": report.group_names,
        **_numbers(next((each for each in report.labels.values() if each.curves is report.curves), report)),
        "verdict": [*report.verdict.lines, *_certificates(report)],
        "missed_limits": [str(check) for check in judgement.checks if not check.passed],
        "outcome": judgement.outcome,
        "reservations": judgement.reservations,
        "triage": list(map(dataclasses.asdict, rules)),
        "found": found,
        "comparisons": [
            {"label": label or None, "text": each.lines, "lowest": each.lowest, **each.to_frame().to_dict("list")}
            for label, each in comparisons.items()
        ],
        "reading": report.reading,
        "labels": {label: _numbers(each) for label, each in report.labels.items()},
    }
    # Python writes NaN and infinity as words that JSON lacks. Reading its text back replaces them.
    text = json.dumps(content, default=lambda tensor: tensor.tolist())
    print(json.dumps(json.loads(text, parse_constant=_STRICT_JSON.get)))


def _numbers(report: Report) -> dict[str, Any]:
    certificate = report.certificate and dataclasses.asdict(report.certificate)
    return {**report.curves._asdict(), "criteria": report.criteria, "certificate": certificate}
