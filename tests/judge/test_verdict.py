import itertools

import pytest
import torch
from scipy import stats
from toys import assert_close

from benchmarks.guarantees import NULL_DESIGNS, alarms_over_a_run, false_alarm_rate
from lightning_selective import functional as F
from lightning_selective import verdict
from lightning_selective.judge.findings import below_reference, exact_p, fisher
from recipes.simulation import simulate


def from_margins(*margins):
    groups = torch.cat([torch.full((len(m),), group) for group, m in enumerate(margins)])
    return F.selective_curves(2 * torch.cat(margins), torch.ones_like(groups), groups, len(margins))


def test_the_p_value_matches_enumerating_every_abstention():
    wrong_rows, correct_rows = [1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0]  # 1 marks the group
    outcomes = [
        (sum(w), sum(c)) for w in itertools.combinations(wrong_rows, 2) for c in itertools.combinations(correct_rows, 3)
    ]
    for seen in {outcome for outcome in outcomes if outcome[0]}:
        as_low = [w + c > 0 and c / (w + c) <= seen[1] / sum(seen) for w, c in outcomes]
        kept = torch.tensor([seen])
        rest_kept = torch.tensor([2, 3]) - kept
        counts = kept, torch.tensor([3, 2]) - kept, rest_kept, torch.tensor([2, 4]) - rest_kept
        assert_close(exact_p(below_reference, 1, *counts), [sum(as_low) / len(outcomes)], 1e-12)


def test_trend_tests_are_fishers():
    means = torch.tensor([[0.5, 0.5], [2, 9], [40, 20], [900, 9000]]).repeat(2, 15, 1)
    rows, others = torch.poisson(means, torch.Generator().manual_seed(0)).long()
    tables = torch.stack([rows, others], 1)
    expected = [[stats.fisher_exact(table, side).pvalue for side in ("greater", "less")] for table in tables]
    assert_close(exact_p(fisher, 1, rows, others), expected, 1e-9)


@pytest.mark.parametrize("design", NULL_DESIGNS)
def test_false_alarms_stay_under_five_percent(design):
    assert false_alarm_rate(design, trials=100) <= 0.05


def test_the_status_during_training_holds_for_the_whole_run():
    ever, firm = alarms_over_a_run(20, epochs=15)
    assert firm <= 0.05 < ever


def test_trends_margins_and_small_groups():
    normal = torch.randn(4000)
    mixed = torch.cat([normal[:1500].abs() / 5 + 1, -normal[:800].abs() / 5, -normal[:300].abs() / 5 - 2.5])
    margins = [normal + 1.5, normal - 0.5, mixed, normal[:5] + 1, normal[:0]]
    result = verdict(from_margins(*margins), list("abcde"))
    assert [group.trend for group in result.groups] == ["rises", "falls", "mixed", "too few rows", "too few rows"]
    assert [group.below_reference for group in result.groups[:2]] == [False, True]
    for group, values in zip(result.groups[:3], margins, strict=False):
        assert_close(
            [group.margin_mean, group.margin_std, group.margin_skew],
            [values.mean(), values.std(), stats.skew(values.numpy())],
            0.03,
        )
    assert any("few rows" in line and "d, e" in line for line in result.lines)
    assert "more rows" in verdict(from_margins(normal[:5] + 1, normal[5:9] + 1)).lines[2]
    assert "no rows" in str(verdict(from_margins(normal[:0])))


def test_accuracy_from_margins_matches_a_sample_and_the_theorem():
    curves = from_margins(torch.randn(400_000) + 0.5)
    expected = F.accuracy_from_margins(torch.distributions.Normal(0.5, 1).cdf, curves.thresholds[:150])
    assert_close(curves.accuracy[:150], expected, 0.004)
    for mean in (0.5, -0.5):
        accuracy = F.accuracy_from_margins(torch.distributions.Normal(mean, 1).cdf, torch.linspace(0, 3, 50))
        assert (accuracy.diff() * mean > 0).all()


def test_left_log_concavity():
    def two_gaussians(distance):
        return lambda x: (torch.special.ndtr(x - distance) + torch.special.ndtr(x + distance)) / 2

    assert F.is_left_log_concave(torch.distributions.Laplace(1.0, 1.0).cdf, 1.0, low=-10)
    assert F.is_left_log_concave(two_gaussians(1.2), 0.0, low=-6)  # bimodal, and so not log-concave
    assert not F.is_left_log_concave(torch.distributions.Cauchy(0.0, 1.0).cdf, 0.0, low=-10)
    assert not F.is_left_log_concave(lambda x: torch.tensor(stats.t(3).cdf(x.numpy())), 0.0, low=-10)


def test_the_simulation_agrees_with_the_propositions():
    grid = [simulate(mean / 20, std / 8) for mean in range(1, 20) for std in range(2, 16)]
    matching = [outcome for outcome in grid if outcome.shortfall < 1e-9]
    assert matching and all(outcome.meets_condition for outcome in matching)
    assert all(simulate(mean / 10, 1).shortfall > 0 for mean in range(1, 10))  # a shifted group always falls short
    assert F.can_match_reference(0.4, 0.9, 0.1, 0.1) is None
