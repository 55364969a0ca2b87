"""The search itself: one half of the rows proposes groups, and the other half tests them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special, stats

from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.find import columns as roles
from lightning_selective.find.columns import Column
from lightning_selective.find.found import FoundGroup, FoundGroups, fingerprints, why_left_out
from lightning_selective.functional.options import SALT, check_float, check_int
from lightning_selective.groups import Groups, Key
from lightning_selective.groups.cells import column_names, columns_of
from lightning_selective.text import listing, percent

if TYPE_CHECKING:
    from lightning_selective.report import Report

MAX_COLUMNS, MAX_CONDITIONS = 200, 3_000  # The work for each row grows with the square of the conditions.
_MOST_PROPOSALS = 10
_SHORTLIST = 200  # For each class.
_FEWEST_ERRORS = 3
_CHUNK = 16_384


@dataclass(eq=False)
class Proposal:
    """A class and one or two conditions, which may describe a failing group."""

    score: float
    label: int
    conditions: list[tuple[Column, int]]
    """Each is a column, and a place among its conditions."""

    def members(self, rows: CalibrationSet) -> np.ndarray:
        """Which rows are of the class and meet the conditions."""
        inside = rows.target == self.label
        for column, place in self.conditions:
            inside &= column.meets[column.bins[rows.table_row], place]
        return inside

    def rule(self) -> dict[Key, Any]:
        """The conditions, as a rule of `Groups`."""
        rule: dict[Key, Any] = {}
        for column, place in self.conditions:
            condition = column.conditions[place]
            # A lower end, then an upper one. Any other pair on a column repeats one condition, and is not chosen.
            if isinstance(rule.get(column.key), tuple) and condition:
                condition = (rule[column.key][0], condition[1])
            rule[column.key] = condition
        return rule


def find_groups(report: Report, coverage: float, delta: float, seed: int, keys: Sequence[Key] | None) -> FoundGroups:
    """Search the table of ``report``. `Report.find_groups` describes the arguments."""
    coverage = check_float("coverage", coverage, "(0, 1]")
    delta, seed = check_float("delta", delta, "(0, 1)"), check_int("seed", seed, 0)
    rows = report.samples()
    if report.table is None:
        raise ValueError(
            "There is no table to search. Pass table=<DataFrame> to `evaluate`, or a DataFrame in the callback's "
            "`dataset_groups` for this stage."
        )
    keys = [keys] if isinstance(keys, str) else keys
    wanted = columns_of(report.table, keys)
    if len(wanted) > MAX_COLUMNS:
        raise ValueError(f"The search takes at most {MAX_COLUMNS} columns. Choose some with `columns`.")

    # Read the table. Rows are put in its order, so that their order of arrival does not matter.
    rows = rows.take(np.argsort(rows.table_row, kind="stable"))
    sample = rows.take(np.arange(0, rows.size, 1 + rows.size // 5000))
    table, reasons, possible_ids = _read_table(report.table, sample, [*(keys or ()), *report.task.scheme.keys])

    # Find the independent units: the user's clusters, else an id that repeats, else the rows of the table.
    notes, cluster = [], report.task.cluster
    # In the callback, clusters that the user did not name are batch rows, which the table's rows number better.
    if rows.cluster is not None and (cluster is not None or getattr(report.held_out, "table_rows", None) is None):
        units = pd.factorize(rows.cluster)[0]
        if cluster is None:  # If no column holds them, the key "clusters" makes a later evaluation ask for them.
            whole = filter(roles.is_whole, table.values())
            cluster = next((each.key for each in whole if (roles.units_of(each, rows) == units).all()), "clusters")
    else:
        units = pd.factorize(rows.table_row)[0]
        ids = roles.repeating_ids(possible_ids, table.values(), rows)
        reasons |= {column.key: roles.AN_ID for column in ids if column.kind == "category"}
        if ids:
            cluster, units = ids[0].key, roles.units_of(ids[0], rows)
            notes.append(f"The values of {cluster!r} repeat as ids do, so rows that share one count as a cluster.")
    rows = rows._replace(cluster=units)

    # Choose the columns to search.
    reasons[cluster] = "it names the clusters"
    left_out = {key: reasons[key] for key in wanted if reasons[key]}
    columns = [table[key] for key in wanted if key not in left_out]
    if not columns:
        raise ValueError(f"The table has no column that could describe a group. {' '.join(why_left_out(left_out))}")
    size = sum(len(column.conditions) for column in columns)
    if size > MAX_CONDITIONS:
        raise ValueError(f"These columns make {size:,} conditions, and the limit is {MAX_CONDITIONS:,}. Use `columns`.")

    # A column that settles the errors would cover every other finding, so such columns are searched on their own.
    families: dict[bool, list[Column]] = {}
    for column in columns:
        families.setdefault(roles.settles_errors(column, sample), []).append(column)
    is_kept = rows.confidence >= float(report.curves_at((coverage,)).thresholds)
    is_first = np.random.default_rng(seed + SALT).random(rows.size)[units] < 0.5  # A coin for each cluster.
    findings = []
    for family in families.values():
        findings += _search(family, rows, is_kept, is_first, delta, 1 / len(families))

    # Say what was found.
    where = f"in {len(columns):,} column(s), when {percent(is_kept.mean(), 0)} of the rows are answered"
    if findings:
        summary = (
            f"Found {len(findings)} failing group(s) {where}. The chance that any is false is at most {100 * delta:g}%."
        )
        notes.append(
            "Each accuracy is of the half of the rows that did not suggest the group. A real risk factor shows up too, "
            "so a finding need not be a flaw of the model. Groups that overlap these were skipped, and may fail too."
        )
        if True in families:
            names = listing([repr(column.key) for column in families[True]])
            notes.append(f"The errors follow {names} exactly. That is a shortcut, unless it copies the model's output.")
        groups: Groups | None = Groups(
            rules={finding.name: finding.conditions for finding in findings},
            by_label=Groups.of_classes(range(rows.rule.classes)).names if rows.rule.has_classes else None,
            cluster=cluster,
            searched=fingerprints(rows, report.table),
        )
    else:
        summary = f"No failing group was found {where}."
        notes += _could_have_missed(rows.take(is_kept), size)
        groups = None if cluster is None else Groups(cluster=cluster)
    if report.task.labels:
        summary = f"{report.task.labels[report.rule.column or 0]}: {summary}"
    return FoundGroups(tuple(findings), groups, left_out, summary, tuple(notes))


def _read_table(table: Any, sample: CalibrationSet, named: Sequence[Key]) -> tuple[dict, dict, list[Column]]:
    """Read every column, as an id counts also where it is not searched.

    Return the columns and any reason not to search each, by key, and those that might be ids. A column that the user
    ``named`` describes groups, unless it has as many values as only an id has.
    """
    columns, possible_ids = {}, []
    reasons: dict = {}
    for key in column_names(table):
        try:
            columns[key] = column = roles.read_column(key, table[key])
        except (TypeError, ValueError):
            reasons[key] = "it does not hold single values"
            continue
        reason = None
        if key not in named or column.num_values > roles.MANY_VALUES:
            reason = roles.why_not_searched(column, sample)
            if reason in (None, roles.AN_ID):
                possible_ids.append(column)
        if key in named and column.kind != "category":
            reason = None  # Its bands name no one.
        if not (reason or np.ptp(column.bins)):
            reason = "it has one value, or only rare ones"
        reasons[key] = reason
    return columns, reasons, possible_ids


def _search(
    columns: Sequence[Column],
    rows: CalibrationSet,
    is_kept: np.ndarray,
    is_first: np.ndarray,
    delta: float,
    budget: float,
) -> list[FoundGroup]:
    """Let each half propose groups for the other to test, spending the share ``budget`` of ``delta`` in all."""
    confirmed = {}
    for is_testing in (~is_first, is_first):
        proposals = _propose(columns, rows.take(~is_testing & is_kept))
        weights = 1 / np.arange(1, len(proposals) + 1) ** 2
        for proposal, share in zip(proposals, budget / 2 * weights / weights.sum(), strict=True):
            members = proposal.members(rows)
            is_tested = is_testing & is_kept & (rows.target == proposal.label)
            inside, is_correct = members[is_tested], rows.is_correct[is_tested]
            if is_correct[inside].all():
                continue
            # Fisher's exact test, on counts that are divided by the design effect.
            effect = _design_effect(rows.take(is_tested), (inside - inside.mean()) * (is_correct - is_correct.mean()))
            counts = np.rint(np.bincount(2 * inside + ~is_correct, minlength=4) / effect).astype(int).reshape(2, 2)
            p_value = stats.fisher_exact(counts, "greater").pvalue
            if p_value > delta * share:
                continue
            # Of two findings that are alike, the one with more evidence in both halves is shown.
            proposal.score -= 2 * math.log(max(p_value, 1e-300))
            confirmed[proposal] = FoundGroup(
                label=proposal.label if rows.rule.has_classes else None,
                conditions=proposal.rule(),
                rows=int((members & is_testing).sum()),
                kept=int(inside.sum()),
                accuracy=float(is_correct[inside].mean()),
                interval=tuple(stats.binomtest(counts[1, 0], counts[1].sum()).proportion_ci(1 - delta * share)),
                rest_accuracy=float(is_correct[~inside].mean()),
                full_accuracy=float(rows.is_correct[members & is_testing].mean()),
                p_value=float(p_value / share),
                total_rows=int(members.sum()),
            )
    errors = rows.take(is_kept & ~rows.is_correct)
    return [confirmed[proposal] for proposal in _without_repeats(confirmed, errors, len(confirmed))]


def _propose(columns: Sequence[Column], rows: CalibrationSet) -> list[Proposal]:
    """The best conditions and pairs of them, among kept ``rows``, leaving out those that repeat a better one."""
    conditions = [(column, place) for column in columns for place in range(len(column.conditions))]
    first, second = np.triu_indices(len(conditions))  # a condition paired with itself stands alone
    found = []
    for label in np.flatnonzero(np.bincount(rows.target[~rows.is_correct]) >= _FEWEST_ERRORS).tolist():
        errors = rows.table_row[(rows.target == label) & ~rows.is_correct]
        successes = rows.table_row[(rows.target == label) & rows.is_correct]
        wrong, right = (_count_pairs(columns, part)[first, second] for part in (errors, successes))
        scores = _g_statistic(wrong, right, len(errors), len(successes))
        scores -= _pair_penalty(len(conditions)) * (first != second)
        # The pairs of one strong condition may fill the shortlist, so clear single conditions are always on it.
        is_listed = (first == second) & (scores > 4)
        is_listed[np.argsort(-scores)[:_SHORTLIST]] = True
        for at in np.flatnonzero(is_listed & (scores > 0))[::-1]:
            pair = [conditions[each] for each in sorted({first[at], second[at]})]
            found.append(Proposal(scores[at], label, pair))
    return _without_repeats(found, rows.take(~rows.is_correct), _MOST_PROPOSALS)


def _count_pairs(columns: Sequence[Column], table_rows: np.ndarray) -> np.ndarray:
    """How many of these rows meet each two conditions."""
    counts = np.zeros(1)
    for chunk in np.array_split(table_rows, 1 + len(table_rows) // _CHUNK):
        meets = np.hstack([column.meets.take(column.bins[chunk], 0) for column in columns]).astype(np.float32)
        counts = counts + (meets.T @ meets).astype(float)
    return counts


def _pair_penalty(num_conditions: int) -> float:
    """What the best second condition adds to the G statistic by chance alone."""
    return 2 * math.log(num_conditions)


def _g_statistic(wrong: np.ndarray, right: np.ndarray, all_wrong: int, all_right: int) -> np.ndarray:
    """The G statistic of a group's errors against the rest's, and 0 where it has no more than its share."""
    observed = np.array([[wrong, right], [all_wrong - wrong, all_right - right]])
    expected = observed.sum(0) * observed.sum(1, keepdims=True) / (all_wrong + all_right)
    return 2 * special.rel_entr(observed, expected).sum((0, 1)) * (wrong > expected[0, 0])


def _without_repeats(proposals: Iterable[Proposal], errors: CalibrationSet, most: int) -> list[Proposal]:
    """The best proposals whose ``errors`` are not mostly covered by earlier ones, and which do not just widen one."""
    chosen: dict[Proposal, np.ndarray] = {}
    covered = np.zeros(errors.size, dtype=bool)
    for proposal in sorted(proposals, key=lambda each: -each.score):
        inside = proposal.members(errors)
        related = (own for better, own in chosen.items() if better.rule().keys() & proposal.rule().keys())
        widens = any(2 * (own & inside).sum() > own.sum() for own in related)
        if 2 * (inside & covered).sum() < inside.sum() and not widens:
            chosen[proposal] = inside
            covered |= inside
        if len(chosen) == most:
            break
    return list(chosen)


def _design_effect(rows: CalibrationSet, terms: np.ndarray) -> float:
    """How many times larger the variance of a sum of centred ``terms`` is, because rows of one cluster are alike."""
    assert rows.cluster is not None
    clustered = np.square(np.bincount(rows.cluster, terms)).sum()
    return max(1.0, clustered / max(terms @ terms, 1e-12))


def _could_have_missed(kept: CalibrationSet, num_conditions: int) -> Iterable[str]:
    """For the largest classes, the accuracy at which a tenth of the class would be found about four times in five."""
    needed = math.sqrt(_pair_penalty(num_conditions)) + 1.5
    for label in sorted(pd.Series(kept.target).value_counts().index[:3]):
        own = kept.take(kept.target == label)
        accuracy = own.is_correct.mean()
        tested = own.size / 2 / _design_effect(own, own.is_correct - accuracy)
        # On the arcsine scale, a tenth of n rows differs from the rest with variance 1 / (4 * 0.1 * 0.9 * n).
        angle = math.acos(math.sqrt(accuracy)) + needed / math.sqrt(0.36 * tested)
        size = "however bad it is"
        if angle < math.pi / 2:
            size = f"unless it is below about {percent(math.cos(angle) ** 2, 0)}"
        subject = f"Class {label}" if kept.rule.has_classes else "The model"
        yield (
            f"{subject} has accuracy {percent(accuracy)} on {own.size:,} answered rows. A failing group "
            f"of a tenth of them could have been missed {size}, and a smaller one more easily."
        )
