"""From a result and its table to the groups that fail, with a bound on the chance that any is false."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from lightning_selective.functional import options
from lightning_selective.functional.rows import NO_CLUSTER, first_slot
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import column_names, columns_of
from lightning_selective.result import Result
from lightning_selective.search import halves
from lightning_selective.search.columns import Column, NoGroupError, read_column
from lightning_selective.search.copies import what_it_copies
from lightning_selective.search.found import FoundGroup, FoundGroups
from lightning_selective.search.halves import Outcome, Proposal, Rows
from lightning_selective.text import percent

MAX_COLUMNS, MAX_CONDITIONS = 200, 3_000  # the work for each row grows with the square of the conditions
_NO_TABLE = (
    "There is no table to search. Pass table=<DataFrame> to `evaluate`, or a DataFrame in the callback's "
    "`dataset_groups` for this stage."
)


def find_groups(result: Result, coverage: float, delta: float, seed: int, keys: Sequence[Key] | None) -> FoundGroups:
    """Each half proposes groups for the other to test, with half of ``delta``. A better proposal gets more of it."""
    coverage = options.check_float("coverage", coverage, "(0, 1]")
    delta, seed = options.check_float("delta", delta, "(0, 1)"), options.check_int("seed", seed, 0)
    if result.table is None:
        raise ValueError(_NO_TABLE)
    rows, is_first = _split_rows(result, coverage, seed)
    has_clusters = len(rows.unit) > 0 and int(rows.unit.max()) + 1 < len(rows.unit)
    columns, left_out, cautions = _usable_columns(result, keys, rows, has_clusters)

    confirmed: dict[Proposal, FoundGroup] = {}
    all_kept = rows.take(rows.kept)
    for is_searched in (is_first, ~is_first):
        proposals = halves.propose(columns, rows.take(is_searched & rows.kept))
        tested, tested_kept = rows.take(~is_searched), rows.take(~is_searched & rows.kept)
        weights = 1 / np.arange(1, len(proposals) + 1) ** 2
        for proposal, share in zip(proposals, weights / weights.sum() / 2, strict=True):
            outcome = halves.run_test(proposal, columns, tested_kept, has_clusters)
            if outcome.p_value <= delta * share:
                finding = _describe(proposal, outcome, columns, tested, delta, share)
                confirmed.setdefault(_scored_on(all_kept, proposal, columns), finding)
    best = halves.without_repeats(
        sorted(confirmed, reverse=True), columns, all_kept.take(all_kept.wrong), len(confirmed)
    )
    findings = tuple(confirmed[proposal] for proposal in best)

    cautions += [f"In doubt: {doubt}" for doubt in result.doubts]
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    where = f"in {len(columns):,} column(s), when {percent(coverage, 0)} of the rows are answered"
    if findings:
        summary = (
            f"Found {len(findings)} failing group(s) {where}. The chance that any is false is at most {100 * delta:g}%."
        )
        notes = ["Each figure is of the half of the rows that did not suggest the group."]
    else:
        summary, notes = f"No failing group was found {where}.", _could_have_missed(all_kept, columns)
    if result.task.labels is not None and result.rule.column is not None:
        summary = f"{result.task.labels[result.rule.column]}: {summary}"
    groups = _as_groups(result, {confirmed[each].name: (confirmed[each], each) for each in best}, columns, rows)
    return FoundGroups(findings, groups, left_out, summary, (*notes, *cautions))


def _split_rows(result: Result, coverage: float, seed: int) -> tuple[Rows, np.ndarray]:
    assert result.held_out is not None
    stored, target = result.held_out
    counted = (stored.cell < first_slot(len(result.group_names))).cpu().numpy()
    cell, confidence = stored.cell.cpu().numpy(), stored.confidence.cpu().numpy()
    table_row = np.arange(len(cell)) if stored.table_rows is None else stored.table_rows.cpu().numpy()
    ids = table_row
    # In the callback, clusters that the user did not name are batch rows, which the table's rows number better.
    if stored.clusters is not None and (stored.table_rows is None or result.task.cluster is not None):
        clusters = stored.clusters.cpu().numpy()
        ids = np.where(clusters == NO_CLUSTER, NO_CLUSTER + 1 + table_row, clusters)
    rows = Rows(
        table_row=table_row,
        unit=ids,
        label=((cell >> 1) & 1 if target is None else target.cpu().numpy()).astype(np.int64),
        wrong=cell % 2 == 0,
        kept=confidence >= float(result.curves_at((coverage,)).thresholds[0]),
        confidence=confidence,
    ).take(counted)
    rows = rows.take(np.argsort(rows.table_row, kind="stable"))
    return rows._replace(unit=np.unique(rows.unit, return_inverse=True)[1]), halves.in_first_half(rows.unit, seed)


def _usable_columns(
    result: Result, keys: Sequence[Key] | None, rows: Rows, has_clusters: bool
) -> tuple[list[Column], dict[Key, str], list[str]]:
    """The columns to search, the reason for leaving out each other one, and any cautions."""
    keys = [keys] if isinstance(keys, str) else keys
    if len(column_names(result.table) if keys is None else keys) > MAX_COLUMNS:
        raise ValueError(f"The search takes at most {MAX_COLUMNS} columns. Choose some with `columns`.")
    sample = rows.take(np.arange(0, len(rows.label), 1 + len(rows.label) // 5000))
    columns, left_out, cautions = [], {}, []
    for key, cells in columns_of(result.table, keys).items():
        try:
            if key == result.task.cluster:
                raise NoGroupError("it names the clusters")
            column = read_column(key, cells, is_asked_for=keys is not None)
            if keys is None and (copied := what_it_copies(column, sample)):
                raise NoGroupError(f"it is a copy of {copied}")
            columns.append(column)
        except NoGroupError as error:
            left_out[key] = str(error)
            if error.repeats and not has_clusters:
                cautions.append(
                    f"The ids in {key!r} repeat. If rows that share one are alike, as a patient's are, chance alone "
                    "gives findings: give that column as the clusters."
                )
    if not columns:
        raise ValueError(f"The table has no column that could describe a group: {left_out}. Name some with `columns`.")
    if (size := sum(len(column.conditions) for column in columns)) > MAX_CONDITIONS:
        raise ValueError(f"These columns make {size:,} conditions, and the limit is {MAX_CONDITIONS:,}. Use `columns`.")
    return columns, left_out, cautions


def _scored_on(rows: Rows, proposal: Proposal, columns: Sequence[Column]) -> Proposal:
    """With its score on both halves, which only decides which of two alike findings is shown."""
    inside, own = proposal.members(columns, rows), rows.label == proposal.label
    counts = np.array([[(inside & rows.wrong).sum()], [inside.sum()]], dtype=np.float64)
    (score,) = halves.g_statistic(counts[0], counts[1], int((own & rows.wrong).sum()), int(own.sum()))
    return proposal._replace(score=float(score) - halves.pair_penalty(columns) * (len(proposal.places) - 1))


def _describe(
    proposal: Proposal, outcome: Outcome, columns: Sequence[Column], tested: Rows, delta: float, share: float
) -> FoundGroup:
    conditions: dict[Key, Any] = {}
    for at, place in proposal.places:
        key, condition = columns[at].key, columns[at].conditions[place]
        conditions[key] = _both(conditions[key], condition) if key in conditions else condition
    right, wrong = (outcome.rows - outcome.wrong) / outcome.design_effect, outcome.wrong / outcome.design_effect
    low = special.betaincinv(right, wrong + 1, delta * share / 2) if right else 0.0
    high = special.betaincinv(right + 1, wrong, 1 - delta * share / 2)
    whole = tested.wrong[proposal.members(columns, tested)]
    return FoundGroup(
        label=proposal.label,
        conditions=conditions,
        rows=len(whole),
        kept=outcome.rows,
        accuracy=1 - outcome.wrong / outcome.rows,
        interval=(float(low), float(high)),
        rest_accuracy=1 - outcome.other_wrong / outcome.other_rows,
        full_accuracy=1 - float(whole.mean()),
        p_value=float(outcome.p_value / share),
    )


def _both(first: Any, second: Any) -> Any:
    """Two conditions on one column as one. Some row meets both."""
    if not (isinstance(first, tuple) and isinstance(second, tuple)):
        return second if isinstance(first, tuple) else first
    lows, highs = ([end for end in ends if end is not None] for ends in zip(first, second, strict=True))
    return max(lows, default=None), min(highs, default=None)


def _as_groups(
    result: Result, found: dict[str, tuple[FoundGroup, Proposal]], columns: Sequence[Column], rows: Rows
) -> Groups | None:
    if not found:
        return None
    classes = range(result.rule.classes)
    in_rules = [proposal.meets(columns, rows) for _, proposal in found.values()]
    sizes = np.stack([np.bincount(rows.label[inside], minlength=len(classes)) for inside in in_rules], 1)
    return Groups(
        rules={name: finding.conditions for name, (finding, _) in found.items()},
        by_label=[f"class {label}" for label in classes],
        cluster=result.task.cluster,
        searched=[len(rows.label), *sizes.ravel().tolist()],
    )


def _could_have_missed(kept: Rows, columns: Sequence[Column]) -> list[str]:
    """For the largest classes, the accuracy at which a tenth of the class would be found about four times in five."""
    needed, sentences = math.sqrt(halves.pair_penalty(columns)) + 1.5, []
    sizes = np.bincount(kept.label)
    for label in sorted(np.argsort(-sizes, kind="stable")[: min(3, np.count_nonzero(sizes))].tolist()):
        own = kept.take(kept.label == label)
        error = float(own.wrong.mean())
        residuals = own.wrong - error
        effect = max(1.0, (np.bincount(own.unit, residuals) ** 2).sum() / max((residuals**2).sum(), 1e-12))
        angle = math.asin(math.sqrt(error)) + needed / math.sqrt(4 * 0.09 * len(residuals) / 2 / effect)
        size = (
            "however bad it is"
            if angle >= math.pi / 2
            else f"unless it is below about {percent(math.cos(angle) ** 2, 0)}"
        )
        sentences.append(
            f"Class {label} has accuracy {percent(1 - error)} on {len(residuals):,} answered rows. A failing group "
            f"of a tenth of them could have been missed {size}, and a smaller one more easily."
        )
    return sentences
