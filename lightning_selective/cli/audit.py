"""``lightning-selective audit``: the table, the verdict and release checks for saved predictions."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from lightning_selective.certify.calibration import Claim
from lightning_selective.certify.release import Judgement, Limits
from lightning_selective.cli.evaluating import evaluate_rows, note
from lightning_selective.cli.rows import Rows
from lightning_selective.display.review import review_page
from lightning_selective.display.summarize import summarize_report
from lightning_selective.display.tables import text_table
from lightning_selective.files import write_file
from lightning_selective.report import Report
from lightning_selective.text import labelled, listing, percent, printable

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
    baseline = None
    if arguments.baseline:  # it is read with the same flags
        baseline, own_keys = _evaluate(Namespace(**vars(arguments) | {"file": arguments.baseline}))
        if own_keys != keys:
            raise ValueError(f"{arguments.baseline} must have the same keys in --on, in the same order. Sort both.")
    judgement = _judge(report, baseline, arguments)
    if arguments.save_rule:
        _save_rule(judgement, arguments.save_rule)
    if arguments.html:
        title = arguments.title or f"Audit of {arguments.file.name}"
        write_file(arguments.html, review_page(judgement, title))

    print(_as_json(judgement) if arguments.json else _as_text(judgement))
    for sentence in judgement.missed:
        note(sentence, "Missed")
    if judgement.checks or arguments.strict:
        for sentence in judgement.reservations:
            note(sentence, "Reservation")
    return judgement.outcome != "failed"


def _save_rule(judgement: Judgement, path: str) -> None:
    made = list(filter(None, [*judgement.rules, judgement.report.certificate]))
    if len(made) != 1 or len(judgement.report.labels) > 1:
        raise ValueError("--save-rule writes one rule. Give one label, and one of --certify, --review and triage.")
    if judgement.outcome == "failed":
        note(f"{path} is not written, because the release checks failed.")
    else:
        made[0].save(path)


def _evaluate(arguments: Namespace) -> tuple[Report, list[str]]:
    """The report, and any keys that a baseline's rows must match."""
    rows = Rows(arguments)
    report = evaluate_rows(rows, arguments)
    if not arguments.correct:
        for label, each in report.by_label.items():
            _note_misreading(label, each)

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


def _note_misreading(label: str, report: Report) -> None:
    """Point out results that wrong columns explain better than a bad model does."""
    prefix = labelled(label, "")
    if report.predicted is not None and not report.predicted.all():
        note(
            f"{prefix}class {report.predicted.argmin()} is never predicted. Check that the columns are what the flags "
            "say. A score with a cut takes --score and --decision-threshold."
        )
    accuracy = report.class_accuracy(0).nanmean()
    chance = 1 / report.rule.classes
    if accuracy < _FAR_BELOW_CHANCE * chance:
        note(
            f"{prefix}the mean accuracy over the classes is {percent(accuracy)}, far below chance ({percent(chance)}). "
            "Check that the columns are what the flags say, and in the order of the classes."
        )


def _judge(report: Report, baseline: Report | None, arguments: Namespace) -> Judgement:
    """Make each label's triage rule, certificate and search, as asked for, and hold the report to the limits."""
    rules, searches = [], []
    labels: list[str | None] = [*report.labels] or [None]
    for label in labels:
        review, delta = arguments.review, arguments.delta
        if arguments.is_triage:
            missed, false_alarms = arguments.missed, arguments.false_alarms
            rules.append(
                report.triage(missed=missed, false_alarms=false_alarms, review=review, delta=delta, label=label)
            )
            review = None
        if arguments.certify is not None or review is not None:
            report.certify(
                accuracy=arguments.certify,
                review=review,
                delta=delta,
                min_group_coverage=arguments.min_group_coverage,
                class_accuracy=arguments.class_accuracy,
                label=label,
            )
        if arguments.find is not None:
            columns = arguments.find or None
            searches.append(
                report.find_groups(coverage=report.coverage, delta=delta / len(labels), columns=columns, label=label)
            )
    limits = Limits(arguments.min_worst_accuracy, arguments.max_gap, arguments.class_accuracy)
    shipped = arguments.rule and Claim.load(arguments.rule)
    return Judgement(report, limits, rules, searches, shipped, baseline, arguments.delta, arguments.strict)


def _certificates(report: Report) -> list[str]:
    return [labelled(label, each.certificate.message) for label, each in report.by_label.items() if each.certificate]


def _as_text(judgement: Judgement) -> str:
    report = judgement.report
    rows = report.curves.outcome_count.sum()
    table = text_table(summarize_report(report), report.coverage)
    blocks = [printable(report.verdict.lines[0])] if report.verdict.useless or report.verdict.backwards else []
    blocks += [f"Rows: {rows:,}. Groups: {len(report.group_names):,}. {table}", str(report)]
    blocks += map(printable, _certificates(report))
    blocks += [labelled(rule.label, rule) for rule in judgement.rules]
    blocks += map(str, judgement.searches)
    if judgement.outcome != "not checked":
        blocks.append(f"Release checks: {judgement.outcome}.")
    blocks += [labelled(label, f"Against the baseline:\n{each}") for label, each in judgement.comparisons.items()]
    return "\n\n".join(blocks)


def _as_json(judgement: Judgement) -> str:
    report = judgement.report
    worst_label = report.labels.get(report.label or "", report)
    content = {
        "version": JSON_VERSION,
        "group_names": report.group_names,
        **_numbers(worst_label),
        "verdict": [*report.verdict.lines, *_certificates(report)],
        "missed_limits": judgement.missed,
        "outcome": judgement.outcome,
        "reservations": judgement.reservations,
        "triage": list(map(asdict, judgement.rules)),
        "found": [{"text": search.lines, "groups": list(map(asdict, search))} for search in judgement.searches],
        "comparisons": [
            {"label": label or None, "text": each.lines, "lowest": each.lowest, **each.to_frame().to_dict("list")}
            for label, each in judgement.comparisons.items()
        ],
        "reading": report.reading,
        "labels": {label: _numbers(each) for label, each in report.labels.items()},
    }
    # Python writes NaN and infinity as words that JSON lacks. Reading its text back replaces them.
    text = json.dumps(content, default=lambda tensor: tensor.tolist())
    return json.dumps(json.loads(text, parse_constant=_STRICT_JSON.get))


def _numbers(report: Report) -> dict[str, Any]:
    certificate = report.certificate and asdict(report.certificate)
    return {**report.curves._asdict(), "criteria": report.criteria, "certificate": certificate}
