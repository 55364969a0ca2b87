"""The selective metrics. Besides their own options, all take those of `SelectiveCurve`."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightning_selective.functional import inputs, options
from lightning_selective.functional.curves import SelectiveCurves, areas_from_ranking, curves_from_ranking
from lightning_selective.functional.options import InputType, Numbers
from lightning_selective.functional.ranking import Ranking, check_binned_groups
from lightning_selective.functional.rows import Rows, check_batch, check_own_confidence, no_rows
from lightning_selective.functional.tensors import moved
from lightning_selective.metrics.base import RowStore

_MARK = torch.ones(1, dtype=torch.bool)
_TWO_SCALES = "Only some batches have a `confidence`, which cannot be ranked with the softmax response. Give it in all."


class SelectiveMetric(RowStore):
    """Base of the selective metrics. `SelectiveCurve` describes the options, which they all take."""

    _tables = ("surveys", "bins", "not_binary", "own_confidence", "softmax_response")
    _lists = (*RowStore._columns, "waiting")
    not_binary: list[Tensor]
    """Holds a mark once there is a row that is not known to be a positive or a negative."""
    own_confidence: list[Tensor]
    """Holds a mark once a row came with a confidence."""
    softmax_response: list[Tensor]
    """Holds a mark once a row came without one."""

    def __init__(
        self,
        num_groups: int,
        *,
        group_weights: Numbers | None = None,
        exact: bool = True,
        input_type: InputType | None = None,
        ignore_index: int | None = inputs.LEFT_OUT,
        validate_args: bool = True,
        decision_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        num_groups = options.check_num_groups(num_groups)
        self.exact = options.check_bool("exact", exact)
        self.decision_threshold = options.check_decision_threshold(decision_threshold)
        self.group_weights = options.check_group_weights(group_weights, num_groups)
        if not exact:
            check_binned_groups(num_groups)
        super().__init__(num_groups, input_type, ignore_index, validate_args, **kwargs)

    def _state_options(self) -> tuple[Any, ...]:
        return (self.exact,) if self.decision_threshold == 0.5 else (self.exact, self.decision_threshold)

    def update(
        self,
        preds: Tensor,
        target: Tensor,
        groups: Tensor,
        confidence: Tensor | None = None,
        clusters: Tensor | None = None,
    ) -> None:
        """Add a batch, without waiting for the device. The arguments are those of `functional.selective_curves`."""
        check_batch(self._encoding, preds, target, groups, confidence, clusters)
        if not self.exact and (groups.ndim == 2 or clusters is not None):
            raise ValueError("exact=False keeps no rows, so it takes only group ids and no `clusters`. Use exact=True.")
        if len(preds):
            scale, other = "own_confidence", "softmax_response"
            if confidence is None:
                scale, other = other, scale
            if (self._earlier or vars(self))[other]:
                raise ValueError(_TWO_SCALES)
            getattr(self, scale)[:] = [_MARK]
        if inputs.num_classes(preds) != 2:
            self.not_binary[:] = [_MARK]
        if confidence is None and clusters is None:
            self._add(preds, target, groups)
        else:
            self._encode(preds, target, groups, confidence, clusters)

    def _store(self, rows: Rows, groups: Tensor) -> None:
        self._keep(rows, self.num_groups)

    def _ranking(self) -> Ranking:
        """All the rows so far, or none if their scores may be misread. Bad values raise here."""
        if self.own_confidence and self.softmax_response:  # states were merged
            raise ValueError(_TWO_SCALES)
        self._flush()
        (ranked,) = self._rankings(self.num_groups)
        if not self._has_result(ranked.slots):
            return Ranking(no_rows(ranked.device), self.num_groups)
        is_whole = self._earlier is None  # one of many small batches may part its classes by chance
        if self.validate_args and is_whole and self.own_confidence and not self.not_binary:
            check_own_confidence(ranked.rows, self.num_groups, ranked.copies)
        return ranked

    def _curves(self, *coverages: float) -> SelectiveCurves:
        ranked = self._ranking()
        curves = curves_from_ranking(ranked, coverages, self.group_weights, binary=not self.not_binary)
        return moved(curves, ranked.device)


class SelectiveCurve(SelectiveMetric):
    """The whole `SelectiveCurves` (Jones et al., 2021).

    The other selective metrics take these options too, but ``coverages``.

    Args:
        num_groups: The number of groups, absent ones included.
        coverages: By default, 200 even steps down from 1.
        exact: Keep 8 bytes a row (12 for float64 confidences). If False, keep 500 kB a group for any number of rows:
            thresholds then fall on fixed bin edges, and each point reported is still a point of the exact curve.
            That mode takes neither overlapping groups nor clusters.
        **kwargs: Those below, and the options of `torchmetrics.Metric`.

    Keyword Args:
        group_weights (Sequence[float]): The groups' shares or counts in the population that averages should describe.
        input_type (str): ``"logits"`` or ``"probabilities"``. If not given, logits, unless all could be probabilities.
        ignore_index (int): A target whose rows are left out; −100 by default.
        validate_args (bool): If False, rows with bad values are left out instead of raising in ``compute``.
        decision_threshold (float): With two classes, the probability above which class 1 is predicted; 0.5 by default.

    Examples:
        >>> import torch
        >>> metric = SelectiveCurve(2, coverages=[1.0, 0.5])
        >>> metric.update(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        >>> metric.compute().accuracy
        tensor([0.7500, 0.5000])
    """

    higher_is_better = None

    def __init__(self, num_groups: int, *, coverages: Numbers | None = None, exact: bool = True, **kwargs: Any) -> None:
        super().__init__(num_groups, exact=exact, **kwargs)
        self.coverages = options.check_coverages(coverages, self.num_groups)

    def compute(self) -> SelectiveCurves:
        """The metric on all the rows so far. Bad values raise here."""
        return self._curves(*self.coverages)

    def plot(self, val: SelectiveCurves | None = None, ax: Any = None, *, group_names: list[str] | None = None) -> Any:
        """Draw group accuracy against average coverage on ``ax``, or on a new figure. Returns (figure, axes)."""
        from lightning_selective.display.figure import plot_panel
        from lightning_selective.display.summarize import summarize

        return plot_panel(summarize(self.compute() if val is None else val, group_names), "accuracy", ax)


class _AtCoverage(SelectiveMetric):
    def __init__(self, num_groups: int, *, coverage: float = 1.0, **kwargs: Any) -> None:
        super().__init__(num_groups, **kwargs)
        self.coverage = options.check_float("coverage", coverage, "(0, 1]")


class GroupSelectiveAccuracy(_AtCoverage):
    """``[G]``: each group's accuracy on its kept rows, when the average coverage is ``coverage``.

    Examples:
        >>> import torch
        >>> metric = GroupSelectiveAccuracy(2, coverage=0.5)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        tensor([1., 0.])
    """

    higher_is_better = True
    plot_legend_name = "Group"

    def compute(self) -> Tensor:
        """The metric on all the rows so far. Bad values raise here."""
        return self._curves(self.coverage).group_accuracy[:, 0]


class WorstGroupAccuracy(_AtCoverage):
    """The accuracy at ``coverage`` of the group that is worst at *full* coverage.

    Examples:
        >>> import torch
        >>> metric = WorstGroupAccuracy(2)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        tensor(0.5000)
    """

    higher_is_better = True

    def compute(self) -> Tensor:
        """The metric on all the rows so far. Bad values raise here."""
        return self._curves(self.coverage).worst_group_accuracy[0]


class ReferenceGap(_AtCoverage):
    """Real minus reference accuracy at ``coverage``, for ``group`` or by default the worst group.

    Negative means that abstention serves the group worse than the ``"agnostic"`` or ``"robin_hood"`` reference would.

    Examples:
        >>> import torch
        >>> metric = ReferenceGap(2, coverage=0.5)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        tensor(-0.2500)
    """

    higher_is_better = True
    plot_lower_bound = -1.0

    def __init__(
        self,
        num_groups: int,
        *,
        coverage: float = 0.8,
        reference: Literal["agnostic", "robin_hood"] = "agnostic",
        group: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_groups, coverage=coverage, **kwargs)
        self.reference = options.check_choice("reference", reference, ("agnostic", "robin_hood"))
        self.group = None if group is None else options.check_int("group", group, 0, self.num_groups - 1)

    def compute(self) -> Tensor:
        """The metric on all the rows so far. Bad values raise here."""
        point = self._curves(self.coverage)
        gaps = point.agnostic_gap if self.reference == "agnostic" else point.robin_hood_gap
        return gaps[point.worst_group if self.group is None else self.group, 0]


class SelectiveEqualizedOdds(_AtCoverage):
    """How far the groups differ in the share of correct, or of wrong, predictions kept: the larger max − min.

    Examples:
        >>> import torch
        >>> metric = SelectiveEqualizedOdds(2, coverage=0.5)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 0, 1]), torch.tensor([0, 1, 0, 1]))
        tensor(1.)
    """

    higher_is_better = False

    def __init__(self, num_groups: int, *, coverage: float = 0.8, **kwargs: Any) -> None:
        super().__init__(num_groups, coverage=coverage, **kwargs)

    def compute(self) -> Tensor:
        """The metric on all the rows so far. Bad values raise here."""
        return self._curves(self.coverage).selective_equalized_odds[0]


class RiskCoverageArea(SelectiveMetric):
    """AURC, or AUGRC if ``generalized``: pooled, or ``[G]`` if ``per_group``. With exact=False a bin counts as a tie.

    Examples:
        >>> import torch
        >>> metric = RiskCoverageArea(1, generalized=True)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 0]), torch.zeros(4, dtype=torch.long))
        tensor(0.1875)
    """

    higher_is_better = False
    plot_legend_name = "Group"

    def __init__(self, num_groups: int, *, generalized: bool = False, per_group: bool = False, **kwargs: Any) -> None:
        super().__init__(num_groups, **kwargs)
        self.generalized = options.check_bool("generalized", generalized)
        self.per_group = options.check_bool("per_group", per_group)

    def compute(self) -> Tensor:
        """The metric on all the rows so far. Bad values raise here."""
        ranked = self._ranking()
        areas = moved(areas_from_ranking(ranked, self.group_weights), ranked.device)
        if self.per_group:
            return areas.group_augrc if self.generalized else areas.group_aurc
        return areas.augrc if self.generalized else areas.aurc
