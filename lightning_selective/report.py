"""The record of one evaluation."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lightning_selective.certify.calibration import Evidence
from lightning_selective.certify.certificate import Certificate, certify
from lightning_selective.certify.release import judge
from lightning_selective.certify.triage import Triage, triage
from lightning_selective.display.columns import group_columns
from lightning_selective.display.scalars import scalars_of, with_prefix
from lightning_selective.display.summarize import summarize_report
from lightning_selective.files import write_file
from lightning_selective.find.found import FoundGroups
from lightning_selective.find.search import find_groups
from lightning_selective.functional.options import Numbers
from lightning_selective.result import NO_ROWS, Result
from lightning_selective.text import printable


class Report(Result):
    """One evaluation. ``print`` gives its verdict, and a notebook shows its page.

    Attributes:
        curves: The `SelectiveCurves`, on the CPU. With several labels, those of the label whose worst group is lowest.
        criteria: The classic criteria at full coverage, as `GroupFairness` gives them.
        reading: One line on what was read, from where, and how many rows were counted.
        doubts: The reasons, if any, why the numbers may be wrong. Nothing is certified while there is one.
        problem: Why there are no numbers, if there are none. The curves are then NaN.
        labels: With several labels, a report for each.
        second_opinion: With ``repair``, the report of the same predictions under the head's confidence.
        refit: With ``repair``, the report of the head's own logits.
        certificate: The latest result of `certify`.
    """

    labels: dict[str, "Report"]  # type: ignore[assignment]
    second_opinion: "Report | None"
    refit: "Report | None"

    def certify(
        self,
        *,
        accuracy: float | None = None,
        review: float | None = None,
        delta: float = 0.05,
        min_group_coverage: float = 0.0,
        class_accuracy: float | Sequence[float] | None = None,
        coverages: Numbers | None = None,
        label: str | None = None,
    ) -> Certificate:
        """`certify_threshold` on the rows of this evaluation. With several labels, name the ``label``.

        In place of ``accuracy``, give ``review``: the largest share of all rows to abstain on. The certificate's
        ``accuracy`` is then the best that every group can be promised. Groups under ``min_rows`` are exempt, and the
        certificate says so.
        """
        report = self._of_label(label)
        self.certificate = report.certificate = certify(
            self._evidence(label),
            accuracy=accuracy,
            review=review,
            delta=delta,
            min_group_coverage=min_group_coverage,
            class_accuracy=class_accuracy,
            coverages=coverages,
        )
        return report.certificate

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
        return triage(self._evidence(label), missed=missed, false_alarms=false_alarms, review=review, delta=delta)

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
        report = self._of_label(label)
        if self.problem or report.held_out is None:
            raise ValueError(self.problem or NO_ROWS)
        return find_groups(report, coverage, delta, seed, columns)

    def _of_label(self, label: str | None) -> "Report":
        if (label is None) == bool(self.labels) or (self.labels and label not in self.labels):
            raise ValueError(f"`label` must be one of {list(self.labels) or [None]}, got {label!r}.")
        return self.labels[label or ""] if self.labels else self

    def _evidence(self, label: str | None) -> Evidence:
        """A label's rows, under the whole report's refusal too."""
        evidence = self._of_label(label).evidence()
        return evidence._replace(refusal=self.refusal or evidence.refusal, example=self.example)

    def scalars(self) -> dict[str, float]:
        """The keys that the callback logs, without their prefix, such as ``"worst_group_accuracy_cov80"``."""
        return scalars_of(self)

    def to_frame(self, coverage: float = 0.8) -> Any:
        """A pandas DataFrame with a row for each group, at this coverage. With several labels, for each pair."""
        import pandas

        if self.labels:
            frames = {label: each.to_frame(coverage) for label, each in self.labels.items()}
            return pandas.concat(frames, names=["label"])
        return pandas.DataFrame(group_columns(self, coverage), index=pandas.Index(self.group_names, name="group"))

    def plot(self) -> Any:
        """The matplotlib figure that the callback logs."""
        from lightning_selective.display.figure import overview

        return overview(summarize_report(self))

    def to_tensorboard(self, writer: Any, step: int = 0, *, prefix: str = "val_selective", figure: bool = True) -> None:
        """Write all that the callback writes: the scalars, the figure, the tables and the Selective tab's data.

        Args:
            writer: A `torch.utils.tensorboard.SummaryWriter`, or a folder.
            step: The training step. Call it once for each evaluation, and on one process only.
            prefix: Of the tags. Use ``"test_selective"`` for a test.
            figure: Draw the figure, which takes most of the time.
        """
        from lightning_selective.display.events import write_result

        scalars = with_prefix(prefix, self.scalars())
        write_result(writer, self, step, scalars=scalars, tag=prefix, coverages=self.task.logged, figure=figure)

    def to_html(
        self,
        path: str | PathLike[str],
        *,
        title: str | None = None,
        triage: Triage | Mapping[str, Triage] | None = None,
        found: FoundGroups | Sequence[FoundGroups] | None = None,
    ) -> None:
        """Write the report as one self-contained page, with the latest certificate at its top.

        Args:
            path: Of the file, or a URL.
            title: By default, the file's name.
            triage: A rule to show too, or a dict of them by label.
            found: The outcome of `find_groups` to show too, or a list of them.
        """
        from lightning_selective.display.review import review_page

        rules = list(triage.values()) if isinstance(triage, Mapping) else [] if triage is None else [triage]
        searches = [found] if isinstance(found, FoundGroups) else list(found or ())
        judgement = judge(self, rules=rules, found=[name for search in searches for name in search.names])
        page = review_page(self, title or Path(path).stem, judgement, rules, searches)
        write_file(path, page)

    def _repr_html_(self) -> str:
        from lightning_selective.display.page import framed
        from lightning_selective.display.review import review_page

        return framed(review_page(self, "this evaluation", judge(self)))

    def __str__(self) -> str:
        doubts = (f"In doubt: {doubt.splitlines()[0]}" for doubt in self.doubts)
        return "\n".join(map(printable, filter(None, [*self.verdict.lines, self.reading, *doubts])))

    def __repr__(self) -> str:
        return f"<Report: {printable(self.verdict.lines[0])}>"
