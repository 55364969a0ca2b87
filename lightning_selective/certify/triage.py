"""Two thresholds that clear, review or flag each row, within limits that hold for every group.

docs/triage.md has the method.
"""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import expit, logit, ndtri
from torch import Tensor

from lightning_selective.certify.calibration import CalibrationSet, Claim
from lightning_selective.certify.rule import Rule
from lightning_selective.certify.thresholds import cuts_above, review_budget
from lightning_selective.functional import options
from lightning_selective.functional.inputs import NEEDS_CLASSES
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
        amount = "Nothing is" if self.rows < self.least else "Fewer rows are"
        has = f"only {self.rows:,}" if self.rows else "no"
        return (
            f"{amount} {verb}, because {self.group} has {has} {self.cases}: it takes about {self.least:,} "
            f"before any row can be, and about {self.enough:,} to use half of the limit."
        )


@dataclass(frozen=True, repr=False)
class Triage(Claim):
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

    @property
    def reservations(self) -> list[str]:
        """What someone who hears only that it is certified would not expect."""
        found = [str(shortage) for shortage in self.shortages if shortage.rows < shortage.least]
        name, group = _free_quantity(self.groups, self.limits)
        if self.certified and getattr(group, name) >= (_NEARLY_ALL if name == "review" else 0.5):
            found.append(f"The rule {_price(self.groups, self.limits)}")
        return found

    @property
    def instruction(self) -> str:
        """The rule as a sentence for someone who applies it."""
        return _instruction(self.low, self.high)

    def plot(self) -> Any:
        """A matplotlib figure of each group's cleared, reviewed and flagged rows, and of the trade-off."""
        from lightning_selective.display.rule_figures import triage_figure

        fates = {group.name: astuple(group.rows) for group in self.groups}
        curve = dict(zip(self.tradeoff.limits, self.tradeoff.shares, strict=True))
        return triage_figure(self._title, fates, curve, self.limits[self.tradeoff.varied], self.tradeoff.axis_labels)

    def table(self) -> list[list[str]]:
        """Each group's held-out rows as text, under a header that names what each share is a share of."""
        header = ["group", "rows", "rows cleared", "rows reviewed", "rows flagged"]
        header += ["positives missed", "negatives flagged"]
        return [header, *map(_table_row, self.groups)]

    def decide(self, preds: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's class, and whether it goes to review, from scores like those that were certified."""
        return self.rule.apply(preds)[:2]

    @property
    def _title(self) -> str:
        return "Triage" if self.label is None else f"Triage of {printable(self.label)}"

    def __str__(self) -> str:
        table = align(self.table())
        return f"{printable(self.message)}\n\nOn the held-out rows:\n{table}"

    def __repr__(self) -> str:
        if not self.certified:
            return f"<{self._title}: not certified>"
        return f"<{self._title}: low {self.low:.4g}, high {self.high:.4g}, {percent(self.review)} to review>"


class _Side:
    """The rows as the limit on missed cases sees them, or mirrored for the limit on false alarms.

    A row's score rises with the probability of the class ``label``, whose rows are the cases. A case below the
    threshold is decided wrongly.

    Attributes:
        scores: Of all the rows, sorted. ``groups`` has their groups.
        cases: The sorted scores of each group's cases, and then of all the cases. ``effective`` has their sample sizes.
        bound: The groups that the limit holds for.
    """

    def __init__(self, rows: CalibrationSet, label: int, level: float) -> None:
        scores = rows.score * (2 * label - 1)
        order = np.lexsort([rows.group, scores])  # so that the order of arrival does not matter
        rows = rows.take(order)
        self.scores = scores[order]
        self.groups = rows.group
        self.level = level
        members = rows.of_groups()
        cases = [places[rows.target[places] == label] for places in (*members, np.arange(rows.size))]
        self.cases = [self.scores[places] for places in cases]
        self.effective = np.array([rows.effective_sizes(places)[-1] for places in cases])

        has_class = np.array([np.bincount(rows.target[places], minlength=2) > 0 for places in members])
        can_hold = np.ones(len(members), dtype=bool)
        if rows.is_crossed:
            can_hold = 2 * np.arange(len(members)) // len(members) == label
        elif has_class.any(0).all() and not has_class.all(1).any():
            # Ids such as 2 * label + attribute cross the groups without saying so. One group without cases does not.
            can_hold = ~has_class[:, 1 - label]
        self.bound = np.setdiff1d(np.flatnonzero(can_hold), rows.exempt).tolist()

    def tightest(self, limit: float) -> tuple[float, float, int]:
        """The score that the threshold must stay under, and the effective size and index of the group that sets it.

        A group allows its ``k``-th lowest case, for the largest ``k`` such that at most ``limit`` of its population
        lies below that case, except with the chance ``level``.
        """
        observations = np.floor(self.effective)
        ranks = stats.binom.ppf(self.level, observations, limit)
        ranks += stats.binom.cdf(ranks, observations, limit) <= self.level
        ranks = (np.nan_to_num(ranks) * list(map(len, self.cases)) / self.effective.clip(1)).astype(int)
        return min((self.cases[at][: ranks[at]].max(initial=-np.inf), self.effective[at], at) for at in self.bound)

    def cut(self, limit: float) -> float:
        return self.cut_below(self.tightest(limit)[0])

    def cut_below(self, pivot: float) -> float:
        """A threshold between the rows that tie with ``pivot`` and the next one down, or −inf if there is none."""
        if not len(self.scores):
            return -math.inf
        cut = -cuts_above(-self.scores[::-1].astype(float), np.array([-pivot], dtype=float))
        # Rounded as it will be when it is compared with such scores.
        return np.fmax(cut, -math.inf).astype(self.scores.dtype).item()

    def cut_and_review(self, limit: float, budget: Any) -> tuple[float, float]:
        """The threshold for ``limit``, and the highest one above it that keeps the rows between within the budget."""
        start = self.cut(limit)
        first = self.scores.searchsorted(start)
        end = first + budget(self.groups[first:])
        if end == first:
            return start, start
        if end == len(self.scores):
            return start, math.inf
        return start, max(start, self.cut_below(self.scores[end]))

    def shortage(self, limit: float, names: list[str], cases: str) -> Shortage | None:
        _, effective, at = self.tightest(limit)
        least = math.ceil(math.log(self.level) / math.log1p(-limit))
        enough = max(2 * least, 4 * ndtri(self.level) ** 2 * (1 - limit) / limit)  # by the normal approximation
        if effective >= enough:
            return None
        rows = len(self.cases[at])
        rows_each = rows / effective if rows else 1.0
        return Shortage(names[at], cases, rows, math.ceil(least * rows_each), math.ceil(enough * rows_each))

    def count(self, at: int, low: float, high: float) -> tuple[int, int, int]:
        """How many of a group's cases lie below ``low``, between the two, and above ``high``."""
        cases = self.cases[at]
        below, above = int(np.count_nonzero(cases < low)), int(np.count_nonzero(cases > high))
        return below, len(cases) - below - above, above


def triage(
    rows: CalibrationSet,
    *,
    missed: float | None = None,
    false_alarms: float | None = None,
    review: float | None = None,
    delta: float = 0.05,
) -> Triage:
    """Find the two thresholds that meet two limits with probability ``1 − delta``. See `Report.triage`."""
    given = {"missed": missed, "false_alarms": false_alarms, "review": review}
    limits = {name: options.check_float(name, limit, "(0, 1)") for name, limit in given.items() if limit is not None}
    delta = options.check_float("delta", delta, "(0, 1)")
    if len(limits) != 2:
        raise ValueError(
            f"Give exactly two of `missed`, `false_alarms` and `review`, got {list(limits) or 'none'}. Two limits fix "
            "the two thresholds, and the third quantity is made as small as they allow."
        )
    if not rows.rule.has_classes:
        raise ValueError(f"{NEEDS_CLASSES.format('Triage')} For a limit on review, use `certify(review=...)`.")
    if rows.rule.classes != 2:
        raise ValueError(
            f"Triage needs two classes, but these rows have {rows.rule.classes}. For a limit on review with any "
            "number of classes, use `certify(review=...)`."
        )
    if rows.rule.confidence != "softmax_response":
        raise ValueError(
            "Triage needs each row's probability, but these rows are ranked by another confidence, such as the second "
            "opinion or your own. Use the report of the model's own logits or probabilities, or `certify(review=...)`."
        )

    # Each of the two limits may fail with the chance delta / 2.
    positives, negatives = _Side(rows, 1, delta / 2), _Side(rows, 0, delta / 2)
    budget = review_budget(rows, limits.get("review", 1), delta / 2)
    names = [*rows.group_names, "all rows"]
    promises, shortages = [], []
    for name, side, label in (("missed", positives, 1), ("false_alarms", negatives, 0)):
        if name in limits:
            if not side.bound:
                raise ValueError(f"No group that `{name}` is about has `min_rows` rows. Lower `min_rows`.")
            promises += [rows.promise(name, limits[name], group, label) for group in side.bound]
            shortages.append(side.shortage(limits[name], names, "positives" if label else "negatives"))
    if review:
        promises.append(rows.promise("review", limits["review"]))

    def find_cuts(limits: dict[str, float]) -> tuple[float, float]:
        if "false_alarms" not in limits:
            return positives.cut_and_review(limits["missed"], budget)
        if "missed" not in limits:
            high, low = negatives.cut_and_review(limits["false_alarms"], budget)
            return -low, -high
        low, high = positives.cut(limits["missed"]), -negatives.cut(limits["false_alarms"])
        if low > high:  # any threshold between them meets both limits
            low = high = max(high, positives.cut_below((low + high) / 2))
        return low, high

    def count(low: float, high: float) -> tuple[TriageGroup, ...]:
        """All the rows, which are last in each side, and then each group."""
        return tuple(
            TriageGroup(
                names[at], Outcomes(*positives.count(at, low, high)), Outcomes(*negatives.count(at, -high, -low)[::-1])
            )
            for at in range(-1, len(rows.group_names))
        )

    # What another value of the first limit would cost.
    varied = next(iter(limits))
    tried, shares = sorted({*_TRADEOFF_LIMITS, limits[varied]}), []
    for limit in tried:
        outcome, group = _free_quantity(count(*find_cuts(limits | {varied: limit})), limits)
        shares.append(getattr(group, outcome))

    # The rule itself.
    cuts = find_cuts(limits)
    groups = count(*cuts)
    reviewed = groups[0].review
    if review and rows.group_weights is not None:
        reviewed = np.nan_to_num([group.review for group in groups[1:]]) @ rows.group_weights
    # Scores of exactly 0 or 1 lie on an infinite threshold, where they go to review whatever the limit.
    certified = bool(reviewed < limits.get("review", 1)) and not rows.refusal
    if not certified:
        cuts, promises = (-math.inf, math.inf), []
        groups = count(*cuts)
    shift = logit(rows.rule.decision_threshold)
    low, high = (float(expit(2 * cut + shift)) if math.isfinite(cut) else cut for cut in cuts)

    # Its text.
    first, second = (f"at most {100 * limit:.10g}% {_PROMISES[name]}" for name, limit in limits.items())
    goal = (
        f"{second}, and in {rows.every_group()} {first}" if review else f"in {rows.every_group()} {first} and {second}"
    )
    found = tuple(filter(None, shortages))
    obstacles = "".join(f" {shortage}" for shortage in found)
    if not found and groups[0].review >= _NEARLY_ALL:
        obstacles = " No group lacks cases: the scores do not separate the classes. Loosen a limit, or retrain."
    if rows.refusal:
        message = f"No triage rule can be certified on these rows. {rows.refusal}"
    elif not certified:
        message = f"No triage rule can be certified: every row would go to review to be sure that {goal}.{obstacles}"
    else:
        message = (
            f"Certified: with probability {100 * (1 - delta):.10g}%, {goal}. "
            f"{_instruction(low, high)} That {_price(groups, limits)}{obstacles}"
        )
        if positives.bound != negatives.bound:
            message += " Each group holds one class, so only that class's limit applies to it."
        ungrouped = rows.size - len(np.unique(np.concatenate(rows.of_groups())))
        if ungrouped:
            message += f" No group's limit covers the {ungrouped:,} row(s) that are in no group."
        message += f" {rows.assumptions(limits_review=review is not None)}"
    return Triage(
        certified=certified,
        low=low,
        high=high,
        review=groups[0].review,
        limits=limits,
        delta=delta,
        rule=replace(rows.rule, precision=rows.confidence.dtype.name, cuts=cuts),
        label=rows.label,
        message=message,
        groups=groups,
        tradeoff=Tradeoff(varied, tuple(tried), outcome, tuple(shares)),
        cuts=cuts,
        shortages=found,
        exempt=tuple(names[at] for at in rows.exempt),
        promises=tuple(promises),
        is_clustered=rows.cluster is not None,
        example=rows.example,
    )


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def _free_quantity(groups: tuple[TriageGroup, ...], limits: dict[str, float]) -> tuple[str, TriageGroup]:
    """The name of the quantity that has no limit, and the rows that it is read from."""
    (name,) = QUANTITIES.keys() - limits
    defined = [group for group in groups[1:] if name != "review" and not math.isnan(getattr(group, name))]
    return name, max(defined, key=lambda group: getattr(group, name), default=groups[0])


def _instruction(low: float, high: float) -> str:
    cleared, flagged = _rows_beyond("below", low, math.inf), _rows_beyond("above", high, -math.inf)
    rest = "none" if low == high else "the rest"
    return f"Clear {cleared}, flag {flagged}, and review {rest}."


def _rows_beyond(side: str, threshold: float, all_at: float) -> str:
    if math.isfinite(threshold):
        return f"the rows with a probability {side} {probability(threshold)}"
    return "every row" if threshold == all_at else "no row"


def _price(groups: tuple[TriageGroup, ...], limits: dict[str, float]) -> str:
    """Say what the rule costs, as a sentence without its subject."""
    name, group = _free_quantity(groups, limits)
    price = f"sends {percent(groups[0].review)} of the held-out rows to review"
    if name == "review":
        return f"{price}."
    fate, cases = ("clears", "positives") if name == "missed" else ("flags", "negatives")
    return f"{price}, and {fate} {percent(getattr(group, name))} of the {cases} of {group.name}, which has no limit."


def _table_row(group: TriageGroup) -> list[str]:
    def cell(part: int, whole: int, of: str = "") -> str:
        return f"{part:,}{of} ({percent(part / whole)})" if whole else "–"

    rows, positives, negatives = group.rows, group.positives, group.negatives
    return [
        group.name,
        f"{rows.total:,}",
        *(cell(part, rows.total) for part in (rows.cleared, rows.reviewed, rows.flagged)),
        cell(positives.cleared, positives.total, f" of {positives.total:,}"),
        cell(negatives.flagged, negatives.total, f" of {negatives.total:,}"),
    ]
