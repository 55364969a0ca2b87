"""``lightning-selective audit``: the table, the verdict and release checks for saved predictions."""

import dataclasses
import json
import math
import sys
from argparse import Namespace
from typing import Any

import torch

from lightning_selective.cli.files import DataError
from lightning_selective.cli.predictions import read_predictions
from lightning_selective.decisions.certify import certify_ranking
from lightning_selective.functional.confidence import top_probability
from lightning_selective.functional.counting import count
from lightning_selective.functional.curves import SelectiveCurves, curves_from_counts
from lightning_selective.functional.options import DEFAULT_COVERAGES, check_group_weights
from lightning_selective.functional.ranking import SortedRows
from lightning_selective.functional.rows import Rows
from lightning_selective.reporting.page import standalone_page
from lightning_selective.reporting.summarize import summarize
from lightning_selective.reporting.tables import percent, printable, text_table

JSON_VERSION = 1


def _weights(given: list[str] | None, names: list[str]) -> list[float] | None:
    """From ``NAME=W`` pairs, or from bare numbers in the order of the groups."""
    if given is None:
        return None
    pairs = [item.rpartition("=") for item in given]
    keys = [name.strip() for name, _, _ in pairs] if any(sign for _, sign, _ in pairs) else names
    if len(given) != len(names) or set(keys) != set(names):
        raise DataError(f"--group-weights must give one weight to each of the {len(names)} groups: {names[:20]}.")
    try:
        by_name = {name: float(value) for name, (_, _, value) in zip(keys, pairs, strict=True)}
    except ValueError:
        raise DataError(f"--group-weights must be numbers or NAME=NUMBER pairs, got {given}.") from None
    return [by_name[name] for name in names]


def _missed_limits(curves: SelectiveCurves, names: list[str], at: int, arguments: Namespace) -> list[str]:
    """A limit that cannot be checked, because no row of the group is kept, counts as missed."""
    missed, where = [], f"at {percent(arguments.coverage, 0)} coverage"
    if (floor := arguments.min_worst_accuracy) is not None:
        accuracy = curves.group_kept_correct[:, at].double() / curves.group_kept[:, at]
        lowest = int(accuracy.nan_to_num(-1).argmin())
        if not accuracy[lowest] >= floor:
            found = "no row kept" if accuracy[lowest].isnan() else f"accuracy {percent(float(accuracy[lowest]))}"
            missed.append(f"{names[lowest]} has {found} {where}, against --min-worst-accuracy {floor:g}.")
    if (limit := arguments.max_gap) is not None:
        worst = int(curves.worst_group)
        if not (gap := -float(curves.agnostic_gap[worst, at])) <= limit + 1e-6:
            found = (
                "has no row kept"
                if math.isnan(gap)
                else f"is {100 * gap:.1f} points below its group-agnostic reference"
            )
            missed.append(f"{names[worst]} {found} {where}, against --max-gap {limit:g}.")
    return missed


def _plain(value: Any) -> Any:
    """Strict JSON: null for NaN, and the strings "inf" and "-inf"."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return (
        (None if math.isnan(value) else str(value)) if isinstance(value, float) and not math.isfinite(value) else value
    )


def audit_file(arguments: Namespace) -> bool:
    """Print the report, and return whether every limit is met."""
    if (
        arguments.html
        and arguments.html.exists()
        and arguments.file.exists()
        and arguments.html.samefile(arguments.file)
    ):
        raise DataError(f"--html would overwrite the predictions in {arguments.file}. Choose another name.")
    confidence, correct, groups, names, classes = read_predictions(arguments)
    weights = check_group_weights(_weights(arguments.group_weights, names), len(names))
    ranking = SortedRows(
        Rows(torch.from_numpy(confidence + 0.0), torch.from_numpy(2 * groups + correct).int()), len(names)
    )
    grid = tuple(sorted({*DEFAULT_COVERAGES, arguments.coverage}, reverse=True))
    curves = curves_from_counts(count(ranking, grid, weights), grid, weights)
    summary = summarize(curves, names)
    missed = _missed_limits(curves, names, grid.index(arguments.coverage), arguments)
    certificate = None
    if arguments.certify is not None:
        limits = arguments.certify, arguments.delta, arguments.min_group_coverage
        certificate = certify_ranking(ranking, classes, names, *limits)
        summary["verdict"].append(certificate.message)
        if not certificate.certified:
            missed.append(f"no threshold is certified for --certify {arguments.certify:g}.")

    if arguments.html:
        arguments.html.parent.mkdir(parents=True, exist_ok=True)
        arguments.html.write_text(standalone_page(arguments.file.name, summary, arguments.coverage), encoding="utf-8")
    if arguments.json:
        extras = {"verdict": summary["verdict"], "certificate": certificate and dataclasses.asdict(certificate)}
        report = {"version": JSON_VERSION, "group_names": names, **curves._asdict(), **extras, "missed_limits": missed}
        print(json.dumps(_plain(report), allow_nan=False))
    else:
        print(f"{len(correct):,} rows in {len(names):,} group(s). {text_table(summary, arguments.coverage)}\n")
        if classes:
            chance = top_probability(float(curves.thresholds[grid.index(arguments.coverage)]), classes)
            print(f"The threshold is on the softmax response, and equals a top probability of {chance:.7g}.\n")
        print("\n".join(map(printable, summary["verdict"])))
    for line in missed:
        print(f"Missed: {printable(line)}", file=sys.stderr)
    return not missed
