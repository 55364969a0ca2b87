"""Two thresholds that clear, review or flag each row, within limits that hold for every group."""

import math
from collections.abc import Mapping
from dataclasses import InitVar, astuple, dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtri
from torch import Tensor

from lightning_selective.certify.calibration import CarriesExample, Evidence
from lightning_selective.certify.rule import Rule
from lightning_selective.certify.thresholds import review_budget
from lightning_selective.certify.triage_search import Search, side_of
from lightning_selective.functional import options
from lightning_selective.text import align, percent, printable, probability

QUANTITIES = {"missed": "missed cases", "false_alarms": "false alarms", "review": "rows sent to review"}
_NEARLY_ALL = 0.8
_TRADEOFF_LIMITS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
_PROMISES = {
    "missed": "of the positives are cleared (missed)",
    "false_alarms": "of the negatives are flagged (false alarms)",
    "review": "of all rows go to review",
}


@dataclass(frozen=True)
class Outcomes:
    """How many rows meet each fate."""

    cleared: int
    reviewed: int
    flagged: int

    @property
    def total(self) -> int:
        return self.cleared + self.reviewed + self.flagged


@dataclass(frozen=True)
class TriageGroup:
    """What a triage rule does to one group's held-out rows. A share of no rows is NaN."""

    name: str
    positives: Outcomes
    negatives: Outcomes

    @property
    def rows(self) -> Outcomes:
        """Both classes together."""
        one, other = self.positives, self.negatives
        return Outcomes(one.cleared + other.cleared, one.reviewed + other.reviewed, one.flagged + other.flagged)

    @property
    def missed(self) -> float:
        return _share(self.positives.cleared, self.positives.total)

    @property
    def false_alarms(self) -> float:
        return _share(self.negatives.flagged, self.negatives.total)

    @property
    def review(self) -> float:
        return _share(self.rows.reviewed, self.rows.total)


@dataclass(frozen=True)
class Tradeoff:
    """What the quantity without a limit comes to on the held-out rows, as one limit moves and the other stays."""

    varied: str
    """``"missed"``, or ``"false_alarms"`` if there is no limit on missed cases."""
    limits: tuple[float, ...]
    """Rising. The rule's own limit is among them."""
    outcome: str
    """``"review"``, of all rows, or ``"missed"`` or ``"false_alarms"``, of the group that has most."""
    shares: tuple[float, ...]

    @property
    def axis_labels(self) -> tuple[str, str]:
        whose = "" if self.outcome == "review" else ", in the group with most"
        return f"limit on {QUANTITIES[self.varied]}", QUANTITIES[self.outcome] + whose


@dataclass(frozen=True)
class Shortage:
    """A group that sets a threshold, and has so few cases that under half of its limit can be used."""

    group: str
    cases: str
    """``"positives"`` or ``"negatives"``."""
    rows: int
    least: int
    """About how many it takes to decide any row."""
    enough: int
    """About how many it takes to use half of the limit."""

    def __str__(self) -> str:
        verb = "cleared" if self.cases == "positives" else "flagged"
        has = f"{self.group} has only {self.rows:,} {self.cases}" if self.rows else f"{self.group} has no {self.cases}"
        if self.rows < self.least:
            return (
                f"Nothing is {verb}, because {has}: it takes about {self.least:,} before any row can be, and about "
                f"{self.enough:,} to use half of the limit."
            )
        return f"Fewer rows are {verb} because {has}: it takes about {self.enough:,} to use half of the limit."


@dataclass(frozen=True, repr=False)
class Triage(CarriesExample):
    """The outcome of `Report.triage`. ``str()`` explains it, and gives each group's rows.

    A row is cleared if its probability of class 1 is below ``low``, flagged if it is above ``high``, and otherwise
    sent to review. `SelectiveModel` ships the rule.
    """

    certified: bool
    """False if every row would go to review, or if nothing may be certified on these rows."""
    low: float
    """−inf if nothing may be cleared."""
    high: float
    """inf if nothing may be flagged."""
    review: float
    """The share of the held-out rows that go to review."""
    limits: dict[str, float]
    """The two of ``missed``, ``false_alarms`` and ``review`` that were given."""
    delta: float
    rule: Rule
    label: str | None
    message: str
    groups: tuple[TriageGroup, ...]
    """All the rows, then each group. The guarantee is about ``limits``, not about these counts."""
    tradeoff: Tradeoff
    cuts: tuple[float, float]
    """``low`` and ``high`` as `Rule.cuts`, on a scale where no probability rounds to 0 or 1."""
    shortages: tuple[Shortage, ...] = ()
    exempt: tuple[str, ...] = ()
    """The groups under ``min_rows``, for which nothing is claimed."""
    cautions: tuple[str, ...] = ()
    """Reasons why the guarantee may not hold, as stored by versions up to 0.3. Such rows now certify nothing."""
    example: InitVar[Any] = None

    @property
    def reservations(self) -> list[str]:
        """What someone who hears only that it is certified would not expect."""
        found = [str(shortage) for shortage in self.shortages if shortage.rows < shortage.least]
        name, group = _free_quantity(self.groups, self.limits)
        if self.certified and getattr(group, name) >= (_NEARLY_ALL if name == "review" else 0.5):
            found.append(_price(self.groups, self.limits).replace("That", "The rule", 1))
        return found

    def plot(self) -> Any:
        """A matplotlib figure of each group's cleared, reviewed and flagged rows, and of the trade-off."""
        from lightning_selective.display.triage_figure import triage_figure

        title = "Triage" if self.label is None else f"Triage of {printable(self.label)}"
        fates = {group.name: astuple(group.rows) for group in self.groups}
        curve = dict(zip(self.tradeoff.limits, self.tradeoff.shares, strict=True))
        return triage_figure(title, fates, curve, self.limits[self.tradeoff.varied], self.tradeoff.axis_labels)

    def table(self) -> list[list[str]]:
        """Each group's held-out rows as text, under a header. The number per thousand is in brackets."""
        header = ["group", "rows", "cleared", "reviewed", "flagged", "missed", "false alarms"]
        return [header, *map(_table_row, self.groups)]

    def decide(self, preds: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's class, and whether it goes to review, from scores like those that were certified."""
        prediction, review, _ = replace(self.rule, cuts=self.cuts).apply(preds)  # an older pickle's rule has no cuts
        return prediction, review

    def __str__(self) -> str:
        table = align(self.table())
        return f"{printable(self.message)}\n\nOn the held-out rows, with the number per thousand in brackets:\n{table}"

    def __repr__(self) -> str:
        name = "Triage" if self.label is None else f"Triage of {printable(self.label)}"
        if not self.certified:
            return f"<{name}: not certified>"
        return f"<{name}: low {self.low:.4g}, high {self.high:.4g}, {percent(self.review)} to review>"


def triage(
    evidence: Evidence,
    *,
    missed: float | None = None,
    false_alarms: float | None = None,
    review: float | None = None,
    delta: float = 0.05,
) -> Triage:
    """Find the two thresholds that meet two limits with probability ``1 − delta``, and make the third quantity least.

    Args:
        evidence: The held-out rows of a binary task.
        missed: The most that may be cleared of any group's positives, as a share.
        false_alarms: The most that may be flagged of any group's negatives.
        review: The most that may go to review of all the rows.
        delta: The chance allowed that a limit is missed.
    """
    limits = _check_limits({"missed": missed, "false_alarms": false_alarms, "review": review})
    delta = options.check_float("delta", delta, "(0, 1)")
    search, names = _checked_search(evidence, limits, delta / 2), ["all rows", *evidence.group_names]

    cuts = search.band(limits)
    groups = _count(search, names, cuts)
    reviewed = groups[0].review
    if evidence.group_weights is not None and "review" in limits:
        reviewed = np.nan_to_num([group.review for group in groups[1:]]) @ evidence.group_weights
    # Scores of exactly 0 or 1 lie on an infinite threshold, where they go to review whatever the limit.
    certified = bool(reviewed < limits.get("review", 1)) and not evidence.refusal
    if not certified:
        cuts = (-math.inf, math.inf)
        groups = _count(search, names, cuts)
    shift = logit(evidence.rule.decision_threshold)
    low, high = (float(expit(2 * cut + shift)) if math.isfinite(cut) else cut for cut in cuts)
    found = (_shortage(search, names, name, limits[name]) for name in limits if name != "review")
    shortages = tuple(filter(None, found))

    promise = _promise(evidence, limits)
    if certified:
        sentences = [f"Certified: with probability {100 * (1 - delta):.10g}%, {promise}.", _instruction(low, high)]
        sentences.append(_price(groups, limits))
    else:
        sentences = [f"No triage rule can be certified: every row would go to review to be sure that {promise}."]
    sentences += map(str, shortages)
    if not shortages and groups[0].review >= _NEARLY_ALL:
        sentences.append("No group lacks cases: the scores do not part the classes. Loosen a limit, or retrain.")
    if certified:
        sentences += _scope(evidence, search) + evidence.assumptions(limits_review="review" in limits)
    if evidence.refusal:
        sentences = ["No triage rule can be certified on these rows.", evidence.refusal]
    return Triage(
        certified=certified,
        low=low,
        high=high,
        review=groups[0].review,
        limits=limits,
        delta=delta,
        rule=replace(evidence.rule, precision=evidence.samples.confidence.dtype.name, cuts=cuts),
        label=evidence.label,
        message=" ".join(sentences),
        groups=groups,
        tradeoff=_tradeoff(search, names, limits),
        cuts=cuts,
        shortages=shortages,
        exempt=tuple(evidence.group_names[at] for at in evidence.exempt),
        example=evidence.example,
    )


def _check_limits(given: Mapping[str, float | None]) -> dict[str, float]:
    limits = {name: options.check_float(name, limit, "(0, 1)") for name, limit in given.items() if limit is not None}
    if len(limits) != 2:
        raise ValueError(
            f"Give exactly two of `missed`, `false_alarms` and `review`, got {list(limits) or 'none'}. Two limits fix "
            "the two thresholds, and the third quantity is made as small as they allow."
        )
    return limits


def _checked_search(evidence: Evidence, limits: Mapping[str, float], level: float) -> Search:
    if evidence.rule.classes != 2:
        raise ValueError(
            f"Triage needs two classes, but these rows have {evidence.rule.classes}. For a limit on review with any "
            "number of classes, use `certify(review=...)`."
        )
    if evidence.rule.confidence != "softmax_response":
        raise ValueError(
            "Triage needs each row's probability, but these rows are ranked by another confidence, such as the second "
            "opinion or your own. Use the report of the model's own logits or probabilities, or `certify(review=...)`."
        )
    budget = review_budget(evidence, limits.get("review", 1), level)
    search = Search(side_of(evidence, 1), side_of(evidence, 0), level, budget)
    for name, side in (("missed", search.positives), ("false_alarms", search.negatives)):
        if name in limits and not side.bound:
            raise ValueError(f"No group that `{name}` is about has `min_rows` rows. Lower `min_rows`.")
    return search


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def _count(search: Search, names: list[str], cuts: tuple[float, float]) -> tuple[TriageGroup, ...]:
    low, high = cuts

    def outcomes(scores: np.ndarray) -> Outcomes:
        cleared, flagged = int((scores < low).sum()), int((scores > high).sum())
        return Outcomes(cleared, len(scores) - cleared - flagged, flagged)

    return tuple(
        TriageGroup(name, outcomes(positives.scores), outcomes(-negatives.scores))
        for name, positives, negatives in zip(names, search.positives.cases, search.negatives.cases, strict=True)
    )


def _free_quantity(groups: tuple[TriageGroup, ...], limits: Mapping[str, float]) -> tuple[str, TriageGroup]:
    """The name of the quantity that has no limit, and the rows that it is read from."""
    (name,) = _PROMISES.keys() - limits.keys()
    defined = [group for group in groups[1:] if name != "review" and not math.isnan(getattr(group, name))]
    return name, max(defined, key=lambda group: getattr(group, name), default=groups[0])


def _tradeoff(search: Search, names: list[str], limits: dict[str, float]) -> Tradeoff:
    varied = next(iter(limits))
    tried, shares = sorted({*_TRADEOFF_LIMITS, limits[varied]}), []
    for limit in tried:
        outcome, group = _free_quantity(_count(search, names, search.band(limits | {varied: limit})), limits)
        shares.append(getattr(group, outcome))
    return Tradeoff(varied, tuple(tried), outcome, tuple(shares))


def _shortage(search: Search, names: list[str], name: str, limit: float) -> Shortage | None:
    side, level = search.positives if name == "missed" else search.negatives, search.level
    tightest = side.tightest(limit, level)
    rows, effective = len(side.cases[tightest].scores), side.cases[tightest].effective
    rows_each = rows / effective if rows else 1.0
    least = math.ceil(math.log(level) / math.log1p(-limit))
    enough = max(2 * least, 4 * ndtri(level) ** 2 * (1 - limit) / limit)  # by the normal approximation
    if effective >= enough:
        return None
    cases = "positives" if name == "missed" else "negatives"
    return Shortage(names[tightest], cases, rows, math.ceil(least * rows_each), math.ceil(enough * rows_each))


# The text


def _promise(evidence: Evidence, limits: Mapping[str, float]) -> str:
    first, second = (f"at most {100 * limit:.10g}% {_PROMISES[name]}" for name, limit in limits.items())
    if "review" in limits:
        return f"{second}, and in {evidence.every_group()} {first}"
    return f"in {evidence.every_group()} {first} and {second}"


def _instruction(low: float, high: float) -> str:
    def rows(side: str, threshold: float, all_at: float) -> str:
        if math.isfinite(threshold):
            return f"the rows with a probability {side} {probability(threshold)}"
        return "every row" if threshold == all_at else "no row"

    steps = f"Clear {rows('below', low, math.inf)}, flag {rows('above', high, -math.inf)}"
    return f"{steps}, and review {'none' if low == high else 'the rest'}."


def _price(groups: tuple[TriageGroup, ...], limits: Mapping[str, float]) -> str:
    name, group = _free_quantity(groups, limits)
    price = f"That sends {percent(groups[0].review)} of the held-out rows to review"
    if name == "review":
        return f"{price}."
    fate, cases = ("clears", "positives") if name == "missed" else ("flags", "negatives")
    return f"{price}, and {fate} {percent(getattr(group, name))} of the {cases} of {group.name}, which has no limit."


def _scope(evidence: Evidence, search: Search) -> list[str]:
    sentences, samples = [], evidence.samples
    if search.positives.bound != search.negatives.bound:
        sentences.append("Each group holds one class, so only that class's limit applies to it.")
    ungrouped = samples.size - len(np.unique(np.concatenate(samples.of_groups(len(evidence.group_names)))))
    if ungrouped:
        sentences.append(f"No group's limit covers the {ungrouped:,} row(s) that are in no group.")
    return sentences


def _table_row(group: TriageGroup) -> list[str]:
    def cell(part: int, whole: int, of: str = "") -> str:
        return f"{part:,}{of} ({1000 * part / whole:.0f})" if whole else "–"

    rows, positives, negatives = group.rows, group.positives, group.negatives
    return [
        group.name,
        f"{rows.total:,}",
        *(cell(part, rows.total) for part in (rows.cleared, rows.reviewed, rows.flagged)),
        cell(positives.cleared, positives.total, f" of {positives.total:,}"),
        cell(negatives.flagged, negatives.total, f" of {negatives.total:,}"),
    ]
