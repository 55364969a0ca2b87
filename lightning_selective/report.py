"""The results of one evaluation. The methods are thin: they hand rows and curves to the stages, and to display."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_selective import migrations
from lightning_selective.certify.calibration import CalibrationSet
from lightning_selective.certify.certificate import Certificate, ClassAccuracy, certify
from lightning_selective.certify.release import Judgement, RuleCheck, check_promises
from lightning_selective.certify.rule import Rule
from lightning_selective.certify.triage import Triage, triage
from lightning_selective.display.scalars import group_columns, scalars_of
from lightning_selective.display.summarize import summarize_report
from lightning_selective.files import FilePath, write_file
from lightning_selective.find import found as searched_rows
from lightning_selective.find.found import FoundGroups
from lightning_selective.find.search import find_groups
from lightning_selective.functional.curves import SelectiveCurves, curves_from_ranking
from lightning_selective.functional.options import Numbers, check_choice, check_float
from lightning_selective.functional.ranking import Ranking, row_mass
from lightning_selective.functional.rates import CRITERIA
from lightning_selective.functional.rows import Rows, cluster_codes, no_rows
from lightning_selective.judge import verdicts
from lightning_selective.judge.comparison import Comparison, Point, check_same_order, compare
from lightning_selective.task import Task
from lightning_selective.text import printable


class Repair(NamedTuple):
    """What a reader is told of the head behind a report's second opinion and refit."""

    coverage: float = 0.8
    helps: bool = True
    notes: tuple[str, ...] = ()


@dataclass(eq=False, repr=False)
class Report:
    """Results of one validation or test run: per-group curves, a verdict, and methods to certify or export them.

    ``print`` gives the verdict, and a notebook shows the whole page.

    Attributes:
        curves: The `SelectiveCurves`, on the CPU. With several labels, those of the label whose worst group is lowest.
        criteria: The classic criteria at full coverage, as `GroupFairness` gives them. Empty without classes.
        reading: One line on what was read, from where, and how many rows were counted.
        problem: Why there are no numbers, if there are none. The curves are then NaN.
        labels: With several labels, a report for each.
        second_opinion: With ``repair``, the report of the same predictions under the head's confidence.
        refit: With ``repair``, the report of the head's own logits.
        certificate: The latest result of `certify`.
        doubts: Empty, except in a report that an earlier version pickled.
    """

    task: Task
    curves: SelectiveCurves
    criteria: dict[str, Tensor]
    rule: Rule
    predicted: Tensor | None = None
    """How often each class is predicted."""
    held_out: Rows | None = None
    """The rows as they are stored, or None with ``exact=False``. `samples` gives them as named columns."""
    reading: str = ""
    problem: str | None = None
    labels: dict[str, "Report"] = field(default_factory=dict)
    second_opinion: "Report | None" = None
    refit: "Report | None" = None
    certificate: Certificate | None = None
    is_validation: bool = False
    class_counts: Tensor | None = None
    """``[K, 2]``, with more than two classes: the wrong and the correct rows of each."""
    refusal: str | None = None
    """Why nothing may be certified on these rows."""
    repair: Repair = Repair()  # noqa: RUF009  (a tuple)
    in_use: tuple[str, ...] = ()
    """The remedies that the callback applies already, as `Context` names them."""
    coverage: float = verdicts.USUAL_COVERAGE
    """Where the verdict is judged, unless a threshold is certified."""
    look: int = 0
    """During ``fit``, which validation this is, counted from 1."""
    table: Any = None
    """The user's table of metadata, in which groups can be searched for. It is never pickled."""
    example: Any = None
    """An input for the parity check of a `SelectiveModel`. It is never pickled."""
    as_trained: "Report | None" = None
    """In a second opinion or a refit, the report of the model without it."""
    claims: tuple[Certificate | Triage, ...] = ()
    """Beside its own certificate, the rules that a release check is about, of any label."""
    was_searched: bool = False
    """Whether the groups were found on these rows, as another label showed."""
    doubts: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        if not self.rule.has_classes:  # the criteria need classes, and the margins depend on the confidence's scale
            edges, counts = self.curves.margin_edges, self.curves.margin_counts
            self.curves = self.curves._replace(margin_edges=edges.new_zeros(1), margin_counts=counts[:, :0])
            self.criteria = {}
        self._mark_searched_labels()

    def _mark_searched_labels(self) -> None:
        """A label's report can be used alone, and its own scores do not show the search of another label."""
        if self.labels and self.search_refusal():
            for each in self.labels.values():
                each.was_searched = True

    # What users call

    @property
    def group_names(self) -> tuple[str, ...]:
        return self.task.scheme.names

    @property
    def verdict(self) -> verdicts.Verdict:
        """One status at one coverage, which is the certified one if there is one, and what to do about it."""
        if self.problem is not None:
            return verdicts.Verdict((), verdicts.without_results(f"There are no results. {self.problem}"))
        if self.labels:
            return verdicts.over_labels({name: each.verdict for name, each in self.labels.items()}, self.leading_label)
        return self.own_verdict

    @cached_property
    def own_verdict(self) -> verdicts.Verdict:
        """That of one label. It is kept until the next certificate."""
        done, coverage, judged = list(self.in_use), self.coverage, self.curves
        if self.rule.head is not None:
            done.append("second opinion" if self.rule.confidence == "second_opinion" else "refit")
        if isinstance(self.claim, Certificate):
            done.append("certified")
        elif self.certificate:
            done.append("failed certificate")
        if isinstance(self.claim, Triage):
            done.append("triage")
        certified = self.certified_coverage
        if certified:
            coverage, judged = certified, self.curves_at(tuple(dict.fromkeys([1.0, certified])))
        by_class = None
        if not self.has_positives and self.class_counts is not None and self.predicted is not None:
            by_class = self.class_counts.numpy(), self.predicted.numpy()
        context = verdicts.Context(
            done=done,
            has_classes=self.rule.has_classes,
            decision_threshold=self.rule.decision_threshold,
            is_own_confidence=self.rule.confidence == "own" and self.rule.score_cut is None,
            look=0 if self.claim else self.look,  # a rule is a decision, which is taken once
            num_labels=len(self.task.labels or [None]),
            by_class=by_class,
        )
        return verdicts.judge_curves(
            self.curves, judged, self.group_names, coverage, verdicts.ALPHA, self.task.min_gap, context
        )

    def certify(
        self,
        *,
        accuracy: float | None = None,
        review: float | None = None,
        delta: float = 0.05,
        min_group_coverage: float = 0.0,
        class_accuracy: ClassAccuracy = None,
        coverages: Numbers | None = None,
        label: str | None = None,
    ) -> Certificate:
        """`certify_threshold` on the rows of this evaluation. With several labels, name the ``label``.

        In place of ``accuracy``, give ``review``: the largest share of all rows to abstain on. The certificate's
        ``accuracy`` is then the best that every group can be promised. Groups under ``min_rows`` are exempt, and the
        certificate says so.
        """
        rows = self.evidence(label)
        certificate = certify(rows, accuracy, review, delta, min_group_coverage, class_accuracy, coverages)
        for each in (self, self._of_label(label)):
            each.certificate = certificate
            vars(each).pop("own_verdict", None)  # it is judged again, at the certified coverage
        return certificate

    def triage(
        self,
        *,
        missed: float | None = None,
        false_alarms: float | None = None,
        review: float | None = None,
        delta: float = 0.05,
        label: str | None = None,
    ) -> Triage:
        """Two thresholds that clear, review or flag each row of a binary task. Give any two of the three limits.

        With probability ``1 − delta`` both hold on new rows, and the third quantity is as small as they allow.

        Args:
            missed: The largest share of any group's positives that may be cleared.
            false_alarms: The largest share of any group's negatives that may be flagged.
            review: The largest share of all rows that may go to review.
            delta: The chance allowed that a limit is missed.
            label: With several labels, which one.
        """
        return triage(self.evidence(label), {"missed": missed, "false_alarms": false_alarms, "review": review}, delta)

    def check(self, rule: Certificate | Triage) -> RuleCheck:
        """Test the promises of a shipped rule on these new rows, which must be a random sample.

        If every promise holds, the chance that any is called broken is at most the rule's ``delta``. Groups and labels
        match by name. Rows that were read in another way than the certified ones are refused.
        """
        if not isinstance(rule, Certificate | Triage):
            raise TypeError(f"`rule` must be a Certificate or a Triage, got {rule!r}. Their `load` reads a file.")
        return check_promises(rule, self.evidence(rule.label if self.labels else None))

    def find_groups(
        self,
        *,
        coverage: float = 0.8,
        delta: float = 0.05,
        seed: int = 0,
        columns: Sequence[str | int] | None = None,
        label: str | None = None,
    ) -> FoundGroups:
        """Search the table for groups whose answered rows are wrong more often than the rest of their class.

        Args:
            coverage: The share of all rows that are answered.
            delta: The chance allowed that any group that it reports is false. Each seed and label spends it again.
            seed: Of the split into the rows that suggest a group and those that test it.
            columns: Those to search. By default all but ids, free text, and copies of the label or the scores.
            label: With several labels, which one.
        """
        return find_groups(self._of_label(label), coverage, delta, seed, columns)

    def compare(
        self, baseline: "Report", *, coverage: float = 0.8, delta: float = 0.05, label: str | None = None
    ) -> Comparison:
        """Whether this model is better than ``baseline``: in its lowest group, and in each group.

        Args:
            baseline: The report of another model on the same rows, in the same order. Other rows are refused.
            coverage: The share of all rows that each model answers, at its own threshold.
            delta: The chance allowed that any group's interval misses. Each coverage and label spends it again.
            label: With several labels, which one.
        """
        if not isinstance(baseline, Report):
            raise TypeError(f"`baseline` must be a Report, as `evaluate` returns, got {type(baseline).__name__}.")
        coverage, delta = check_float("coverage", coverage, "(0, 1]"), check_float("delta", delta, "(0, 1)")
        rows = self.evidence(label), baseline.evidence(label)
        refusal = self.search_refusal() or baseline.search_refusal()
        if refusal:
            raise ValueError(refusal)
        check_same_order(self.table, baseline.table)
        points = [each._of_label(label).point_at(coverage) for each in (self, baseline)]
        return compare(*rows, points, coverage, delta)

    def scalars(self) -> dict[str, float]:
        """The keys that the callback logs, without their prefix, such as ``"worst_group_accuracy_cov80"``."""
        return scalars_of(self)

    def to_frame(self, coverage: float = 0.8, *, threshold: Any = ...) -> Any:
        """A pandas DataFrame with a row for each group, at this coverage. With several labels, for each pair.

        A ``threshold``, such as a certificate's, replaces the coverage: rows at least that confident are answered.
        """
        import pandas

        if self.labels:
            frames = {label: each.to_frame(coverage, threshold=threshold) for label, each in self.labels.items()}
            return pandas.concat(frames, names=["label"])
        if threshold is not ...:  # None is what a failed certificate has, and is refused
            coverage = self.coverage_at(check_float("threshold", threshold, "[-inf, inf]"))
            if not coverage:
                raise ValueError(f"No row has a confidence of at least `threshold`, {threshold:g}.")
        return pandas.DataFrame(group_columns(self, coverage), index=pandas.Index(self.group_names, name="group"))

    def plot(self, panel: str | None = None, ax: Any = None, *, label: str | None = None) -> Any:
        """A matplotlib figure of all the panels. Give ``panel`` or ``ax`` for one, in your own style and colours.

        Args:
            panel: ``"accuracy"``, ``"worst_group"``, ``"sensitivity"``, ``"specificity"``, ``"labels"``,
                ``"margins"``, ``"coverage"``, ``"right_kept"`` or ``"wrong_kept"``. With ``ax``, the first by default.
            ax: The axes to draw on. Their figure is returned.
            label: With several labels, which one. By default, the one that the verdict speaks of.
        """
        from lightning_selective.display.figure import overview, plot_panel

        if self.problem is not None and panel is not None:
            raise ValueError(f"There are no results. {self.problem}")
        summary = summarize_report(self if label is None else self._of_label(label))
        if label is not None:
            summary["label"] = label
        if panel is None and ax is None:
            return overview(summary)
        return plot_panel(summary, "accuracy" if panel is None else panel, ax)[0]

    def to_tensorboard(
        self,
        writer: Any,
        step: int | None = None,
        *,
        epoch: int | None = None,
        prefix: str = "val_selective",
        figure: bool = True,
    ) -> None:
        """Write all that the callback writes: the scalars, the figure, the tables and the Selective tab's data.

        With a ``step`` or an ``epoch``, this is one of a training's validations. As in the callback, the status that is
        written then allows for those that this process wrote before, so it can be milder than that of `verdict`.

        Args:
            writer: A `torch.utils.tensorboard.SummaryWriter`, or a folder.
            step: The training step, by default the epoch or 0. Call it once for each evaluation, on one process only.
            epoch: Counted from 0, as in Lightning. The tab pairs runs by it.
            prefix: Of the tags. Use ``"test_selective"`` for a test.
            figure: Draw the figure, which takes most of the time.
        """
        from lightning_selective.display.events import write_report

        write_report(writer, self, step, epoch, prefix, figure)

    def to_html(
        self,
        path: FilePath,
        *,
        title: str | None = None,
        triage: Triage | Mapping[str, Triage] | None = None,
        found: FoundGroups | Sequence[FoundGroups] | None = None,
        baseline: "Report | None" = None,
        rule: Certificate | Triage | None = None,
    ) -> None:
        """Write the report as one self-contained page, which opens with the decision on the latest certificate.

        Args:
            path: Of the file, or a URL.
            title: By default, the file's name.
            triage: A rule to show too, or a dict of them by label.
            found: The outcome of `find_groups` to show too, or a list of them.
            baseline: Another model's report on the same rows, to `compare` with.
            rule: A saved rule to `check` on these rows.
        """
        from lightning_selective.display.review import review_page

        searches = [found] if isinstance(found, FoundGroups) else list(found or ())
        rules = [triage] if isinstance(triage, Triage) else list((triage or {}).values())
        judgement = Judgement(self, rules=rules, searches=searches, shipped=rule, baseline=baseline)
        write_file(path, review_page(judgement, title or Path(path).stem))

    def _repr_html_(self) -> str:
        from lightning_selective.display.page import framed
        from lightning_selective.display.review import review_page

        return framed(review_page(Judgement(self), "this evaluation"))

    def __str__(self) -> str:
        return f"{self.verdict}\n{printable(self.reading)}".rstrip()

    def __repr__(self) -> str:
        return f"<Report: {printable(self.verdict.lines[0])}>"

    # Making, copying and storing

    @classmethod
    def blank(cls, task: Task, rule: Rule, source: str, problem: str) -> "Report":
        """A report without numbers, which says why."""
        nothing = Ranking(no_rows(torch.device("cpu")), len(task.scheme.names))
        curves = curves_from_ranking(nothing, task.coverages, None, binary=False)
        criteria = dict.fromkeys(CRITERIA, torch.tensor(torch.nan))
        one = cls(task, curves, criteria, rule, reading=f"Read {source}." if source else "", problem=problem)
        return replace(one, labels=dict.fromkeys(task.labels or (), one))

    @staticmethod
    def over(labels: dict[str, "Report"]) -> "Report":
        """The report of several labels. Its own curves are those of the label whose worst group is lowest."""
        worst = min(labels.values(), key=lambda report: float(report.curves.worst_group_accuracy[0].nan_to_num(2.0)))
        return replace(worst, labels=labels)

    def with_fields(self, **fields: Any) -> "Report":
        """A copy with these fields, which the reports of its labels get too."""
        return replace(self, labels={name: replace(each, **fields) for name, each in self.labels.items()}, **fields)

    def without_rows(self) -> "Report":
        """A small copy, which cannot certify."""
        return self.with_fields(
            held_out=None, table=None, example=None, second_opinion=None, refit=None, as_trained=None
        )

    def __getstate__(self) -> dict[str, Any]:
        rows = self.held_out
        if rows is not None and rows.clusters is not None:  # their ids may name people
            rows = rows._replace(clusters=cluster_codes(rows.clusters))
        return {**vars(self), "table": None, "example": None, "held_out": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_report(state))
        self._mark_searched_labels()

    # What the stages and the display read

    @property
    def by_label(self) -> dict[str, "Report"]:
        """The report of each label, or this one under ""."""
        return self.labels or {"": self}

    @property
    def label(self) -> str | None:
        """Which of several labels the curves are of."""
        labels, column = self.task.labels, self.rule.column
        return None if labels is None or column is None else labels[column]

    @property
    def claim(self) -> Certificate | Triage | None:
        """The rule that this label ships with: the first certified one of its certificate and its ``claims``."""
        own = [self.certificate, *(claim for claim in self.claims if claim.label == self.label)]
        return next((claim for claim in own if claim and claim.certified), None)

    @property
    def certified_threshold(self) -> float | None:
        """The threshold that ships, unless there is none or triage has two."""
        return self.claim.threshold if isinstance(self.claim, Certificate) else None

    @property
    def certified_coverage(self) -> float | None:
        """The coverage at the threshold that ships. None if there is none, or if it answers none of these rows."""
        threshold = self.certified_threshold
        if threshold is None or self.held_out is None:
            return None
        return self.coverage_at(threshold) or None

    @property
    def has_positives(self) -> bool:
        """Whether there are two classes with scores, and so a sensitivity and a specificity."""
        return not self.curves.specificity[0].fmax(self.curves.sensitivity[0]).isnan()

    @property
    def leading_label(self) -> str:
        """The label to open on: of those with the worst status, the one that loses most sensitivity at 80%."""

        def urgency(label: str) -> tuple[int, bool, float]:
            report = self.labels[label]
            usual = report.task.coverages.index(verdicts.USUAL_COVERAGE)
            before, after = report.curves.sensitivity[[0, usual]].nan_to_num(0.0).tolist()
            return verdicts.STATUSES.index(report.verdict.status), not report.verdict.useless, before - after

        return max(self.labels, key=urgency)

    def _of_label(self, label: str | None) -> "Report":
        choices: dict[Any, Report] = self.labels or {None: self}
        return choices[check_choice("label", label, list(choices))]

    def _rows(self) -> Rows:
        if self.held_out is None:
            raise ValueError(self.problem or "This needs the rows, which exact=False does not keep. Use exact=True.")
        return self.held_out

    def samples(self) -> CalibrationSet:
        """The counted rows, as named columns."""
        return CalibrationSet.decode(self._rows(), self.rule, self.group_names)

    def evidence(self, label: str | None = None) -> CalibrationSet:
        """The calibration set of one label. Every claim starts here, so that the same refusals protect them all."""
        report = self._of_label(label)
        return report.samples()._replace(
            exempt=report.curves.group_is_small.nonzero()[:, 0].tolist(),
            example=self.example,
            refusal=self.refusal or report.refusal or self.search_refusal(),
            label=report.label,
            is_crossed=self.task.scheme.is_crossed,
            group_weights=self.task.group_weights,
        )

    def class_accuracy(self, at: int) -> Tensor:
        """``[K]``: the accuracy of each true class at the point ``at`` of the curves."""
        rows = self.samples().answered(float(self.curves.thresholds[at]))
        wrong, correct = torch.from_numpy(rows.by_class(self._mass_of(rows))).T
        return correct / (wrong + correct)

    def _mass_of(self, samples: CalibrationSet) -> np.ndarray:
        """How much each row counts in an average."""
        group_mass = row_mass(self.curves.group_count, self.task.group_weights)
        return np.append(group_mass, 1)[samples.group]

    def coverage_at(self, threshold: float) -> float:
        """The coverage that curves must ask for to keep the very rows that ``threshold`` keeps."""
        samples = self.samples()
        is_kept = samples.confidence >= threshold
        if is_kept.all():  # only full coverage keeps the last rows of a group whose weight is 0
            return 1.0
        return max(0.0, float(np.average(is_kept, weights=self._mass_of(samples))) - 1e-10)

    def curves_at(self, coverages: tuple[float, ...]) -> SelectiveCurves:
        """The curves at other coverages, counted again from the rows."""
        weights, min_rows = self.task.group_weights, self.task.scheme.min_rows
        ranking = Ranking(self._rows(), len(self.group_names))
        return curves_from_ranking(ranking, coverages, weights, binary=self.has_positives, min_rows=min_rows)

    def point_at(self, coverage: float) -> Point:
        """Curves that start at full coverage and have this one, and its place in them."""
        if coverage in self.task.coverages:
            return self.curves, self.task.coverages.index(coverage)
        return self.curves_at((1.0, coverage)), 1

    def threshold_at(self, coverage: float) -> float:
        """The least confidence that is answered at this coverage."""
        curves, at = self.point_at(coverage)
        return float(curves.thresholds[at])

    def score_keys(self) -> Tensor:
        """A hash of each counted row's class and confidence, to know the rows again by. It is of the first label."""
        first = next(iter(self.by_label.values()))
        if first.held_out is None:
            return torch.empty(0, dtype=torch.int64)
        return searched_rows.score_keys(first.samples())

    def search_refusal(self) -> str | None:
        """Why nothing may be certified, if the groups were found on these rows."""
        searched = getattr(self.task.scheme, "searched", None)
        if searched is None or self.held_out is None:
            return None
        for each in self.by_label.values():
            if isinstance(searched, str):
                were_searched = searched_rows.matches(searched, each.samples(), each.table)
            else:
                were_searched = migrations.has_searched_counts(searched, each.curves)
            if were_searched or each.was_searched:
                return "The groups were found on these rows, or on some, and so depend on their errors. Use fresh rows."
        return None
