"""Two thresholds that clear, review or flag each row, within limits that hold for every group.

docs/triage.md has the method.
"""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from scipy import special, stats
from torch import Tensor

from lightning_selective.certify.calibration import CalibrationSet, Claim
from lightning_selective.certify.rule import Rule
from lightning_selective.certify.thresholds import Budget, cuts_above, review_budget
from lightning_selective.functional import inputs, options
from lightning_selective.text import align, percent, printable, probability

QUANTITIES = {"missed": "missed cases", "false_alarms": "false alarms", "review": "rows sent to review"}
LOSSES = {
    "error": "of the answered rows are wrong",
    "missed": "of the positives are cleared (missed)",
    "false_alarms": "of the negatives are flagged (false alarms)",
    "review": "of all rows go to review",
}
_NEARLY_ALL = 0.8
_TRADEOFF_LIMITS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5)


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
    sent to review. It is not ``certified`` if every row would go to review. `SelectiveModel` ships the rule.
    """

    low: float
    """−inf if nothing may be cleared."""
    high: float
    """inf if nothing may be flagged."""
    review: float
    """The share of the held-out rows that go to review."""
    limits: dict[str, float]
    """The two of ``missed``, ``false_alarms`` and ``review`` that were given."""
    rule: Rule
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
        share, _ = _worst(self.groups, self.tradeoff.outcome)
        if self.certified and share >= (0.5 if "review" in self.limits else _NEARLY_ALL):
            found.append(self._cost())
        return found

    @property
    def instruction(self) -> str:
        """The rule as a sentence for someone who applies it."""
        cleared, flagged = _rows_beyond("below", self.low, math.inf), _rows_beyond("above", self.high, -math.inf)
        return f"Clear {cleared}, flag {flagged}, and review the rest."

    def plot(self) -> Any:
        """A matplotlib figure of each group's cleared, reviewed and flagged rows, and of the trade-off."""
        from lightning_selective.display.figure import triage_figure

        return triage_figure(self)

    def table(self) -> list[list[str]]:
        """Each group's held-out rows as text, under a header that names what each share is a share of."""
        table = [["group", "rows", "rows cleared", "rows reviewed", "rows flagged"]]
        table[0] += ["positives missed", "negatives flagged"]
        for group in self.groups:
            total, positives, negatives = group.rows.total, group.positives, group.negatives
            fates = [f"{rows:,} ({percent(_share(rows, total))})" for rows in astuple(group.rows)]
            missed = f"{positives.cleared:,} of {positives.total:,} ({percent(group.missed)})"
            flagged = f"{negatives.flagged:,} of {negatives.total:,} ({percent(group.false_alarms)})"
            table.append([group.name, f"{total:,}", *fates, missed, flagged])
        return table

    def decide(self, preds: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's class, and whether it goes to review, from scores like those that were certified."""
        return self.rule.apply(preds)[:2]

    @property
    def title(self) -> str:
        return "Triage" if self.label is None else f"Triage of {printable(self.label)}"

    def _cost(self) -> str:
        """Say what the rule does to the quantity that has no limit."""
        cost = f"The rule sends {percent(self.review)} of the held-out rows to review."
        if "review" not in self.limits:
            return cost
        share, name = _worst(self.groups, self.tradeoff.outcome)
        return f"{cost} In {name}, {percent(share)} {LOSSES[self.tradeoff.outcome]}, on which there is no limit."

    def __str__(self) -> str:
        table = align(self.table())
        return f"{printable(self.message)}\n\nOn the held-out rows:\n{table}"

    def __repr__(self) -> str:
        if not self.certified:
            return f"<{self.title}: not certified>"
        return f"<{self.title}: low {self.low:.4g}, high {self.high:.4g}, {percent(self.review)} to review>"


class _Side:
    """The rows as the limit on false alarms sees them, or mirrored for the limit on missed cases.

    The *cases* are the rows of the class that the limit protects. A case above the threshold is decided wrongly.

    Attributes:
        promises: One for each group that the limit holds for.
        scores: Of all the rows, rising. ``groups`` has their groups.
        cases: For each promise, infinity and then the scores of its cases, falling.
        sizes: How many cases each promise has. They are worth ``effective`` independent ones.
    """

    def __init__(self, rows: CalibrationSet, loss: str, limit: float, level: float) -> None:
        self.label, self.limit, self.level = int(loss == "missed"), limit, level
        self.promises = [rows.promise(loss, limit, group, self.label) for group in _groups_with(rows, self.label)]
        if not self.promises or not rows.size:
            raise ValueError(f"No group that `{loss}` is about has `min_rows` rows. Lower `min_rows`.")
        scores = -rows.score if self.label else rows.score
        order = np.lexsort([-rows.group, scores])  # so that the order of arrival does not matter
        self.scores, self.groups = scores[order], rows.group[order]
        parts = rows.of_promises(self.promises)
        self.cases = [np.append(np.inf, np.sort(scores[places])[::-1]) for places in parts]
        self.sizes, _, self.effective = rows.tally(parts)

    def pivots(self, limit: float) -> np.ndarray:
        """For each promise, the score that the threshold must stay above.

        A group allows its ``k``-th highest case, for the largest ``k`` such that at most ``limit`` of its population
        lies above that case, except with the chance ``level``.
        """
        ranks = stats.binom.ppf(self.level, np.floor(self.effective), limit) * self.sizes / self.effective.clip(1)
        return np.array([cases[int(rank)] for cases, rank in zip(self.cases, np.nan_to_num(ranks), strict=True)])

    def cut(self, limit: float) -> float:
        """The lowest threshold that keeps to ``limit`` in every group."""
        return self.cut_above(self.pivots(limit).max())

    def cut_above(self, pivot: float) -> float:
        """A threshold between the rows that tie with ``pivot`` and the next one up, or infinity if there is none."""
        return np.fmin(cuts_above(self.scores, np.array([pivot], self.scores.dtype)), np.inf).item()

    def band(self, limit: float, budget: Budget) -> tuple[float, float]:
        """The threshold for ``limit``, after the lowest one under it that keeps the rows between within the budget."""
        high = self.cut(limit)
        end = self.scores.searchsorted(high, "right")
        start = end - budget(self.groups[:end][::-1])
        low = self.cut_above(self.scores[start - 1]) if start else -math.inf
        return min(low, high), high

    def shortage(self) -> Shortage | None:
        """Whether the group that sets the threshold has too few cases."""
        at = np.lexsort([self.effective, -self.pivots(self.limit)])[0]
        least = math.ceil(math.log(self.level, 1 - self.limit))
        enough = max(2 * least, 4 * special.ndtri(self.level) ** 2 * (1 / self.limit - 1))  # by a normal approximation
        if self.effective[at] >= enough:
            return None
        rows_each = max(1, self.sizes[at]) / max(1, self.effective[at])
        name, cases = self.promises[at]["group"], "positives" if self.label else "negatives"
        return Shortage(name, cases, int(self.sizes[at]), math.ceil(least * rows_each), math.ceil(enough * rows_each))


def _groups_with(rows: CalibrationSet, label: int) -> list[int]:
    """The groups that are not exempt, and whose new rows can be of this class."""
    if rows.is_crossed:
        return [group for group in rows.covered if 2 * group // len(rows.group_names) == label]
    has_class = np.array([np.bincount(rows.target[places], minlength=2) > 0 for places in rows.of_groups()])
    # Ids such as 2 * label + attribute cross the groups without saying so. One group without cases does not.
    is_crossed = has_class.any(0).all() and not has_class.all(1).any()
    return [group for group in rows.covered if not (is_crossed and has_class[group, 1 - label])]


def triage(rows: CalibrationSet, given: dict[str, float | None], delta: float) -> Triage:
    """Find the two thresholds that meet the two limits that are ``given``. See `Report.triage`."""
    limits = {name: options.check_float(name, limit, "(0, 1)") for name, limit in given.items() if limit is not None}
    delta = options.check_float("delta", delta, "(0, 1)")
    if len(limits) != 2:
        raise ValueError(
            f"Give exactly two of `missed`, `false_alarms` and `review`, got {list(limits) or 'none'}. Two limits fix "
            "the two thresholds, and the third quantity is made as small as they allow."
        )
    if not rows.rule.has_classes:
        raise ValueError(f"{inputs.NEEDS_CLASSES.format('Triage')} For a limit on review, use `certify(review=...)`.")
    if rows.rule.classes != 2 or rows.rule.confidence != "softmax_response":
        raise ValueError(
            "Triage needs two classes, and the model's own logits or probabilities in place of another confidence, "
            f"such as the second opinion or your own. These rows have {rows.rule.classes} classes and the confidence "
            f"{rows.rule.confidence!r}. For a limit on review, use `certify(review=...)`."
        )

    # Each of the two limits may fail with the chance delta / 2.
    sides = [_Side(rows, loss, limit, delta / 2) for loss, limit in limits.items() if loss != "review"]
    promises = [promise for side in sides for promise in side.promises]
    review, budget = limits.get("review"), None
    if review:
        budget = review_budget(rows, review, delta / 2)
        promises.append(rows.promise("review", review))

    # Try other values of the first limit too, to show what they would cost.
    varied = next(iter(limits))
    (outcome,) = QUANTITIES.keys() - limits
    tried = tuple(sorted({*_TRADEOFF_LIMITS, limits[varied]}))
    members = rows.of_groups()
    shares = tuple(_worst(_count(rows, members, _find_cuts(sides, limit, budget)), outcome)[0] for limit in tried)

    cuts = _find_cuts(sides, limits[varied], budget)
    groups = _count(rows, members, cuts)
    reviewed = groups[0].review
    if review and rows.group_weights is not None:
        reviewed = np.nan_to_num([group.review for group in groups[1:]]) @ rows.group_weights
    # Scores of exactly 0 or 1 lie on an infinite threshold, where they go to review whatever the limit.
    certified = bool(reviewed < (review or 1)) and not rows.refusal
    if not certified:
        cuts, promises = (-math.inf, math.inf), []
        groups = _count(rows, members, cuts)
    shift = special.logit(rows.rule.decision_threshold)
    low, high = (float(special.expit(2 * cut + shift)) if math.isfinite(cut) else cut for cut in cuts)
    first, second = (f"at most {100 * limit:.10g}% {LOSSES[loss]}" for loss, limit in limits.items())
    whom = f"in {rows.every_group()}"
    rule = Triage(
        certified=certified,
        delta=delta,
        label=rows.label,
        goal=f"{second}, and {whom} {first}" if review else f"{whom} {first} and {second}",
        promises=tuple(promises),
        is_clustered=rows.cluster is not None,
        example=rows.example,
        low=low,
        high=high,
        review=groups[0].review,
        limits=limits,
        rule=replace(rows.rule, precision=rows.confidence.dtype.name, cuts=cuts),
        groups=groups,
        tradeoff=Tradeoff(varied, tried, outcome, shares),
        cuts=cuts,
        shortages=tuple(filter(None, map(_Side.shortage, sides))),
        exempt=tuple(rows.group_names[group] for group in rows.exempt),
    )
    return replace(rule, message=_explain(rule, rows))


def _find_cuts(sides: list[_Side], first_limit: float, budget: Budget | None) -> tuple[float, float]:
    """The two thresholds, if the first side had this limit."""
    if budget:
        low, high = sides[0].band(first_limit, budget)
        return (-high, -low) if sides[0].label else (low, high)
    positives, negatives = sides
    low, high = -positives.cut(first_limit), negatives.cut(negatives.limit)
    if low > high:  # any threshold between them meets both limits
        low = high = max(high, -positives.cut_above(-(low + high) / 2))
    return low, high


def _count(rows: CalibrationSet, members: list[np.ndarray], cuts: tuple[float, float]) -> tuple[TriageGroup, ...]:
    """What the thresholds do to all the rows, and then to the ``members`` of each group."""
    fate = 3 * rows.target + (rows.score >= cuts[0]) + (rows.score > cuts[1])
    groups = []
    for name, places in [("all rows", slice(None)), *zip(rows.group_names, members, strict=True)]:
        tally = np.bincount(fate[places], minlength=6).tolist()
        groups.append(TriageGroup(name, positives=Outcomes(*tally[3:]), negatives=Outcomes(*tally[:3])))
    return tuple(groups)


def _explain(rule: Triage, rows: CalibrationSet) -> str:
    if rows.refusal:
        return f"No triage rule can be certified on these rows. {rows.refusal}"
    remarks = "".join(f" {shortage}" for shortage in rule.shortages)
    if not remarks and rule.review >= _NEARLY_ALL:
        remarks = " No group lacks cases: the scores do not separate the classes. Loosen a limit, or retrain."
    if not rule.certified:
        return f"No triage rule can be certified: every row would go to review to be sure that {rule.goal}.{remarks}"
    ungrouped = rows.size - np.unique(np.concatenate(rows.of_groups())).size
    if ungrouped:
        remarks += f" Rows that are in no group have no limit on their errors: here {ungrouped:,} of {rows.size:,}."
    return (
        f"Certified: with probability {100 * (1 - rule.delta):.10g}%, {rule.goal}. {rule.instruction} "
        f"{rule._cost()}{remarks} {rows.assumptions('review' in rule.limits)}"
    )


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def _worst(groups: tuple[TriageGroup, ...], quantity: str) -> tuple[float, str]:
    """The largest share of any group, and its name. The share that goes to review is that of all the rows."""
    among = groups[:1] if quantity == "review" else groups[1:]
    worst = max(among, key=lambda group: np.fmax(getattr(group, quantity), -1))
    return getattr(worst, quantity), worst.name


def _rows_beyond(side: str, threshold: float, all_at: float) -> str:
    if math.isfinite(threshold):
        return f"the rows with a probability {side} {probability(threshold)}"
    return "every row" if threshold == all_at else "no row"
