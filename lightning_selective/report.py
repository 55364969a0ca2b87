"""The record of one evaluation."""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from lightning_selective.decisions.certify import Certificate, Evidence, certify
from lightning_selective.functional.options import Numbers
from lightning_selective.functional.ranking import ExactRows
from lightning_selective.reporting.columns import group_columns
from lightning_selective.reporting.scalars import scalars_of, with_prefix
from lightning_selective.reporting.summarize import summarize_report
from lightning_selective.result import Result
from lightning_selective.text import printable

_SEEN_ROWS = (
    "These are validation rows. If they helped to pick the model, by early stopping, a checkpoint or its settings, the "
    "guarantee does not hold. Certify after `trainer.test` on fresh rows."
)


class Report(Result):
    """One evaluation. ``print`` gives its verdict, and a notebook shows its page.

    Attributes:
        curves: The `SelectiveCurves`, on the CPU. With several labels, those of the label whose worst group is lowest.
        criteria: The classic criteria at full coverage, as `GroupFairness` gives them.
        reading: One line on what was read, from where, and how many rows were counted.
        doubts: The reasons, if any, why the numbers may be wrong. Each was also a warning.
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
        accuracy: float,
        delta: float = 0.05,
        min_group_coverage: float = 0.0,
        class_accuracy: float | Sequence[float] | None = None,
        coverages: Numbers | None = None,
        label: str | None = None,
    ) -> Certificate:
        """`certify_threshold` on the rows of this evaluation. With several labels, name the ``label``.

        Groups under ``min_rows`` are exempt, and the certificate says so.
        """
        if (label is None) == bool(self.labels) or (self.labels and label not in self.labels):
            raise ValueError(f"`label` must be one of {list(self.labels) or [None]}, got {label!r}.")
        report = self if label is None else self.labels[label]
        if reason := self.refusal or self.problem:
            raise ValueError(f"Nothing can be certified. {reason}")
        if report.held_out is None:
            raise ValueError("A certificate needs the rows, which exact=False does not keep. Use exact=True.")
        cautions = [_SEEN_ROWS] * (self.is_validation or report.is_validation) + [
            f"In doubt: {each}" for each in self.doubts
        ]
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        evidence = Evidence(
            ranking=ExactRows(report.held_out.rows, len(self.group_names)),
            rule=report.rule,
            group_names=self.group_names,
            target=report.held_out.target,
            exempt=report.curves.group_is_small.nonzero()[:, 0].tolist(),
        )
        self.certificate = report.certificate = certify(
            evidence,
            accuracy=accuracy,
            delta=delta,
            min_group_coverage=min_group_coverage,
            class_accuracy=class_accuracy,
            coverages=coverages,
        )
        return report.certificate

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
        from lightning_selective.reporting.figure import overview

        return overview(summarize_report(self))

    def to_tensorboard(self, writer: Any, step: int = 0, *, prefix: str = "val_selective", figure: bool = True) -> None:
        """Write all that the callback writes: the scalars, the figure, the tables and the Selective tab's data.

        Args:
            writer: A `torch.utils.tensorboard.SummaryWriter`, or a folder.
            step: The training step. Call it once for each evaluation, and on one process only.
            prefix: Of the tags. Use ``"test_selective"`` for a test.
            figure: Draw the figure, which takes most of the time.
        """
        from lightning_selective.reporting.events import write_result

        scalars = with_prefix(prefix, self.scalars())
        write_result(writer, self, step, scalars=scalars, tag=prefix, coverages=self.task.logged, figure=figure)

    def to_html(self, path: str | PathLike[str], *, title: str | None = None) -> None:
        """Write the report as one self-contained page, with the latest certificate at its top."""
        from lightning_selective.reporting.review import review_page

        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(review_page(self, title or Path(path).stem), encoding="utf-8")

    def _repr_html_(self) -> str:
        from lightning_selective.reporting.page import framed
        from lightning_selective.reporting.review import review_page

        return framed(review_page(self, "this evaluation"))

    def __str__(self) -> str:
        doubts = (f"In doubt: {doubt.splitlines()[0]}" for doubt in self.doubts)
        return "\n".join(map(printable, filter(None, [*self.verdict.lines, self.reading, *doubts])))

    def __repr__(self) -> str:
        return f"<Report: {printable(self.verdict.lines[0])}>"
