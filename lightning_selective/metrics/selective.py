"""The selective metrics. Besides their own options, all take those of `SelectiveCurve`."""

from typing import Any, Literal

from torch import Tensor

from lightning_selective.functional import options
from lightning_selective.functional.curves import SelectiveCurves, areas_from_ranking
from lightning_selective.functional.options import Numbers
from lightning_selective.functional.ranking import Ranking
from lightning_selective.metrics.store import SelectiveMetric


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

    def _value(self, ranked: Ranking) -> SelectiveCurves:
        return self._curves(ranked, self.coverages)

    def plot(self, val: SelectiveCurves | None = None, ax: Any = None, *, group_names: list[str] | None = None) -> Any:
        """Draw group accuracy against average coverage on ``ax``, or on a new figure. Returns (figure, axes)."""
        from lightning_selective.display.figure import plot_panel
        from lightning_selective.display.summarize import summarize

        return plot_panel(summarize(self.compute() if val is None else val, group_names), "accuracy", ax)


class _AtCoverage(SelectiveMetric):
    def __init__(self, num_groups: int, *, coverage: float = 1.0, **kwargs: Any) -> None:
        super().__init__(num_groups, **kwargs)
        self.coverage = options.check_float("coverage", coverage, "(0, 1]")

    def _point(self, ranked: Ranking) -> SelectiveCurves:
        return self._curves(ranked, (self.coverage,))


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

    def _value(self, ranked: Ranking) -> Tensor:
        return self._point(ranked).group_accuracy[:, 0]


class WorstGroupAccuracy(_AtCoverage):
    """The accuracy at ``coverage`` of the group that is worst at *full* coverage.

    Examples:
        >>> import torch
        >>> metric = WorstGroupAccuracy(2)
        >>> metric(torch.tensor([4.0, 3.0, 2.0, 1.0]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
        tensor(0.5000)
    """

    higher_is_better = True

    def _value(self, ranked: Ranking) -> Tensor:
        return self._point(ranked).worst_group_accuracy[0]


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

    def _value(self, ranked: Ranking) -> Tensor:
        point = self._point(ranked)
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

    def _value(self, ranked: Ranking) -> Tensor:
        return self._point(ranked).selective_equalized_odds[0]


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

    def _value(self, ranked: Ranking) -> Tensor:
        areas = areas_from_ranking(ranked, self.group_weights)
        if self.per_group:
            return areas.group_augrc if self.generalized else areas.group_aurc
        return areas.augrc if self.generalized else areas.aurc
