"""From a result and its table to the groups that fail, with a bound on the chance that any is false."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from lightning_selective.certify.calibration import Samples
from lightning_selective.find import halves, roles
from lightning_selective.find.columns import MANY_VALUES, Column, read_column
from lightning_selective.find.found import FoundGroup, FoundGroups
from lightning_selective.find.halves import Proposal
from lightning_selective.functional import options
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import column_names, columns_of
from lightning_selective.text import listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

MAX_COLUMNS, MAX_CONDITIONS = 200, 3_000  # The work for each row grows with the square of the conditions.
_NO_TABLE = (
    "There is no table to search. Pass table=<DataFrame> to `evaluate`, or a DataFrame in the callback's "
    "`dataset_groups` for this stage."
)
_HOW_TO_READ = (
    "Each accuracy is of the half of the rows that did not suggest the group. A real risk factor shows up too, so a "
    "finding need not be a flaw of the model. Groups that overlap these were skipped, and may fail as well."
)


def find_groups(result: Report, coverage: float, delta: float, seed: int, keys: Sequence[Key] | None) -> FoundGroups:
    """Search the table of ``result``. `Report.find_groups` describes the arguments."""
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    delta, seed = options.check_float("delta", delta, "(0, 1)"), options.check_int("seed", seed, 0)
    rows, has_clusters = _read_rows(result)
    if result.table is None:
        raise ValueError(_NO_TABLE)
    keys = [keys] if isinstance(keys, str) else keys
    wanted = list(columns_of(result.table, keys))
    if len(wanted) > MAX_COLUMNS:
        raise ValueError(f"The search takes at most {MAX_COLUMNS} columns. Choose some with `columns`.")
    sample = rows.take(np.arange(0, rows.size, 1 + rows.size // 5000))
    table, reasons, candidates = _read_table(result.table, sample, [*(keys or ()), *result.task.scheme.keys])

    notes, cluster = [], None
    if has_clusters:
        cluster = _key_of_clusters(result, list(table.values()), rows)
    else:
        ids = roles.repeating_ids(candidates, list(table.values()), rows)
        reasons |= {column.key: roles.AN_ID for column in ids if column.kind == "category"}
        if ids:
            cluster = ids[0].key
            rows = rows._replace(cluster=roles.units_of(ids[0], rows))
            notes.append(f"The values of {cluster!r} repeat as ids do, so rows that share one count as a cluster.")
    reasons[cluster] = "it names the clusters"
    left_out = {key: reasons[key] for key in wanted if reasons[key]}
    columns = [table[key] for key in wanted if key not in left_out]
    _check_columns(columns, left_out)

    # A column that settles the errors would cover every other finding, so such columns are searched on their own.
    families: dict[bool, list[Column]] = {}
    for column in columns:
        families.setdefault(roles.settles_errors(column, sample), []).append(column)
    is_kept = rows.confidence >= float(result.curves_at((coverage,)).thresholds[0])
    is_first = np.random.default_rng(seed).random(rows.size)[rows.cluster] < 0.5  # A coin for each cluster.
    findings = []
    for family in families.values():
        findings += _search(family, rows, is_kept, is_first, delta, 1 / len(families))

    where = f"in {len(columns):,} column(s), when {percent(is_kept.mean(), 0)} of the rows are answered"
    if findings:
        summary = f"Found {len(findings)} failing group(s) {where}."
        summary += f" The chance that any is false is at most {100 * delta:g}%."
        notes.append(_HOW_TO_READ)
    else:
        summary = f"No failing group was found {where}."
        notes += _could_have_missed(rows.take(is_kept), columns)
    if findings and True in families:
        names = listing([repr(column.key) for column in families[True]])
        notes.append(f"The errors follow {names} exactly. That is a shortcut, unless it copies the model's output.")
    if result.task.labels is not None and result.rule.column is not None:
        summary = f"{result.task.labels[result.rule.column]}: {summary}"
    return FoundGroups(tuple(findings), _as_groups(result, findings, cluster), left_out, summary, tuple(notes))


def _read_rows(result: Report) -> tuple[Samples, bool]:
    """The rows in the table's order, each with a cluster, and whether those clusters are the user's."""
    rows = result.samples()
    rows = rows.take(np.argsort(rows.table_row, kind="stable"))
    # In the callback, clusters that the user did not name are batch rows, which the table's rows number better.
    assert result.held_out is not None
    has_clusters = rows.cluster is not None and (result.held_out.table_rows is None or result.task.cluster is not None)
    clusters = rows.cluster if has_clusters else rows.table_row
    return rows._replace(cluster=pd.factorize(clusters)[0]), has_clusters


def _key_of_clusters(result: Report, columns: Sequence[Column], rows: Samples) -> Key:
    """The column that holds the user's clusters. If none does, "clusters" makes a later evaluation ask for them."""
    if result.task.cluster is not None:
        return result.task.cluster
    for column in columns:
        if roles.is_whole(column) and (roles.units_of(column, rows) == rows.cluster).all():
            return column.key
    return "clusters"


def _read_table(
    table: Any, sample: Samples, named: Sequence[Key]
) -> tuple[dict[Key, Column], dict[Any, Any], list[Column]]:
    """Read every column, as an id counts also where it is not searched.

    Return the columns, any reason not to search each, and those that might be ids. A column that the user ``named``
    describes groups, unless it has as many values as only an id has.
    """
    columns, candidates = {}, []
    reasons: dict[Any, Any] = {}
    for key in column_names(table):
        try:
            column = columns[key] = read_column(key, table[key])
        except TypeError:
            reasons[key] = "it does not hold single values"
            continue
        is_trusted = key in named and column.num_values <= MANY_VALUES
        reason = None if is_trusted else roles.why_not_searched(column, sample)
        if not is_trusted and reason in (None, roles.AN_ID):
            candidates.append(column)
        if key in named and column.kind != "category":
            reason = None  # Its bands name no one.
        if not reason and (not column.conditions or np.ptp(column.bins) == 0):
            reason = "it has one value, or only rare ones"
        reasons[key] = reason
    return columns, reasons, candidates


def _check_columns(columns: Sequence[Column], left_out: dict[Key, str]) -> None:
    if not columns:
        why = listing([f"{key!r} ({reason})" for key, reason in left_out.items()])
        raise ValueError(f"The table has no column that could describe a group. Left out: {why}.")
    size = sum(len(column.conditions) for column in columns)
    if size > MAX_CONDITIONS:
        raise ValueError(f"These columns make {size:,} conditions, and the limit is {MAX_CONDITIONS:,}. Use `columns`.")


def _search(
    columns: Sequence[Column], rows: Samples, is_kept: np.ndarray, is_first: np.ndarray, delta: float, budget: float
) -> list[FoundGroup]:
    """Let each half propose groups for the other to test, spending the share ``budget`` of ``delta`` in all."""
    confirmed: dict[Proposal, FoundGroup] = {}
    for is_proposing in (is_first, ~is_first):
        proposals = halves.propose(columns, rows.take(is_proposing & is_kept))
        weights = 1 / np.arange(1, len(proposals) + 1) ** 2
        for proposal, share in zip(proposals, budget / 2 * weights / weights.sum(), strict=True):
            tested = rows.take(~is_proposing & is_kept & (rows.target == proposal.label))
            inside = proposal.members(columns, tested)
            p_value, effect = halves.fisher_test(inside, tested)
            if p_value > delta * share:
                continue
            members = proposal.members(columns, rows)
            finding = FoundGroup(
                label=proposal.label,
                conditions=_conditions(proposal, columns),
                rows=int((members & ~is_proposing).sum()),
                kept=int(inside.sum()),
                accuracy=float(tested.is_correct[inside].mean()),
                interval=_interval(tested.is_correct[inside], effect, delta * share),
                rest_accuracy=float(tested.is_correct[~inside].mean()),
                full_accuracy=float(rows.is_correct[members & ~is_proposing].mean()),
                p_value=float(p_value / share),
                total_rows=int(members.sum()),
            )
            # Of two findings that are alike, the one with more evidence in both halves is shown.
            score = proposal.score - 2 * math.log(max(p_value, 1e-300))
            confirmed[proposal._replace(score=score)] = finding
    errors = rows.take(is_kept & ~rows.is_correct)
    return [confirmed[proposal] for proposal in halves.without_repeats(confirmed, columns, errors, len(confirmed))]


def _interval(is_correct: np.ndarray, effect: float, alpha: float) -> tuple[float, float]:
    """Clopper and Pearson's interval for the accuracy, on counts that are divided by the design effect."""
    correct, errors = is_correct.sum() / effect, (~is_correct).sum() / effect
    low = special.betaincinv(correct, errors + 1, alpha / 2) if correct else 0.0
    return float(low), float(special.betaincinv(correct + 1, errors, 1 - alpha / 2))


def _conditions(proposal: Proposal, columns: Sequence[Column]) -> dict[Key, Any]:
    conditions: dict[Key, Any] = {}
    for at, place in proposal.places:
        key, condition = columns[at].key, columns[at].conditions[place]
        if key in conditions:  # An upper end, then a lower one. Any other pair on one column repeats one condition.
            condition = (condition[0], conditions[key][1])
        conditions[key] = condition
    return conditions


def _as_groups(result: Report, found: Sequence[FoundGroup], cluster: Key | None) -> Groups | None:
    if not found:
        return None if cluster is None else Groups(cluster=cluster)
    return Groups(
        rules={finding.name: finding.conditions for finding in found},
        by_label=[f"class {label}" for label in range(result.rule.classes)],
        cluster=cluster,
        searched=result.fingerprint(),
    )


def _could_have_missed(kept: Samples, columns: Sequence[Column]) -> list[str]:
    """For the largest classes, the accuracy at which a tenth of the class would be found about four times in five."""
    needed = math.sqrt(halves.pair_penalty(columns)) + 1.5
    sentences = []
    for label in sorted(pd.Series(kept.target).value_counts().index[:3]):
        own = kept.take(kept.target == label)
        accuracy = float(own.is_correct.mean())
        tested = own.size / 2 / halves.design_effect(own, own.is_correct - accuracy)
        # On the arcsine scale, a tenth of n rows differs from the rest with variance 1 / (4 * 0.1 * 0.9 * n).
        angle = math.acos(math.sqrt(accuracy)) + needed / math.sqrt(0.36 * tested)
        size = "however bad it is"
        if angle < math.pi / 2:
            size = f"unless it is below about {percent(math.cos(angle) ** 2, 0)}"
        sentences.append(
            f"Class {label} has accuracy {percent(accuracy)} on {own.size:,} answered rows. A failing group "
            f"of a tenth of them could have been missed {size}, and a smaller one more easily."
        )
    return sentences
