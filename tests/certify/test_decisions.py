import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from scipy.optimize import linprog
from sklearn.metrics import auc, roc_auc_score
from torch import nn
from toys import assert_close

from benchmarks.derived import Scorer
from benchmarks.guarantees import POPULATIONS, certification
from lightning_selective import DerivedClassifier, SelectiveModel, certify_threshold
from lightning_selective.functional import softmax_response
from lightning_selective.repair.derived import CONSTRAINTS
from recipes import compas, fico


def margins(*groups):
    ids = torch.cat([torch.full((len(m),), group) for group, m in enumerate(groups)])
    target = torch.arange(len(ids)) % 2
    return 2 * torch.cat(groups) * (2 * target - 1), target, ids, len(groups)


@pytest.mark.parametrize("population", POPULATIONS)
def test_certificates_keep_their_promise(population):
    outcome = certification(population, rows=4000, trials=200)
    assert outcome.wrong <= 0.05
    if outcome.best_coverage:
        assert outcome.certified > 0.9 and outcome.coverage > 0.6 * outcome.best_coverage


def test_failures_name_the_blocker_and_judge_more_data():
    good = torch.randn(3000) + 2
    cases = [
        (torch.rand(15) + 3, True),
        (torch.zeros(0), False),
        (torch.randn(3000) * 2 - 0.3, False),
        (-torch.rand(15), False),
    ]
    for blocker, could_help in cases:
        result = certify_threshold(*margins(good, blocker), accuracy=0.9, group_names=["many", "few"])
        assert (result.certified, result.threshold, result.blocking_group) == (False, None, 1)
        assert result.more_data_could_help == could_help and "few blocks" in str(result)
    with pytest.raises(ValueError, match="certificate that failed"):
        SelectiveModel(nn.Identity(), result)
    with pytest.raises(ValueError, match="your own confidence"):
        SelectiveModel(nn.Identity(), certify_threshold(*margins(good), accuracy=0.5, confidence=good))
    with pytest.raises(ValueError, match=r"`accuracy` must be in \(0, 1\)"):
        certify_threshold(*margins(good), accuracy=90)
    assert not certify_threshold(*margins(good[:0]), accuracy=0.9).certified


def test_waterbirds_erm_cannot_be_certified(waterbirds):
    result = certify_threshold(waterbirds["erm_logit"], waterbirds["y"], waterbirds["group"], 4, accuracy=0.9)
    assert (result.certified, result.blocking_group, result.more_data_could_help) == (False, 2, False)


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_the_wrapper_abstains_saves_and_exports(classes):
    network, x = nn.Linear(3, classes), torch.randn(40, 3)
    threshold = float(softmax_response(network(x)).median())
    x[0] = math.nan
    model = SelectiveModel(network, threshold)
    prediction, abstain = model(x)
    assert abstain[0] and abstain[1:].equal(softmax_response(network(x[1:])) < threshold)
    assert prediction[1:].equal((network(x).argmax(1) if classes > 1 else (network(x)[:, 0] > 0).long())[1:])

    torch.save(model.state_dict(), "model.pt")
    loaded = SelectiveModel(nn.Linear(3, classes), 0.0)
    loaded.load_state_dict(torch.load("model.pt", weights_only=True))
    torch.export.save(torch.export.export(loaded, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},)), "model.pt2")
    for ours, theirs in zip(torch.export.load("model.pt2").module()(x[:25]), (prediction, abstain), strict=True):
        assert ours.equal(theirs[:25])
    assert loaded.bfloat16().threshold == threshold


def scored(rows, seed, decimals=1):
    rng = np.random.default_rng(seed)
    groups = rng.integers(3, size=rows)
    target = (rng.random(rows) < np.array([0.3, 0.5, 0.6])[groups]).astype(int)
    scores = np.round(target * np.array([2.0, 1.0, 0.3])[groups] + rng.normal(size=rows) + groups / 3, decimals)
    return tuple(map(torch.from_numpy, (scores, target, groups)))


EQUALIZED = {"demographic_parity": [(0, 1)], "equal_opportunity": [(1,)], "equalized_odds": [(0,), (1,)]}


def literal_optimum(scores, target, groups, weight, constraint, costs, tolerance):
    """A dense programme over every threshold, with a constraint per pair of groups. It uses no hull."""
    cuts = np.append(-np.inf, np.unique(scores))
    decisions = scores[:, None] > cuts
    loss = weight[:, None] * np.where(target[:, None], costs[1] * ~decisions, costs[0] * decisions) / weight.sum()
    if constraint == "single_threshold":
        return loss.sum(0).min()

    def rate(group, labels):
        rows = (groups == group) & np.isin(target, labels)
        return np.kron(np.eye(3)[group], weight[rows] @ decisions[rows] / weight[rows].sum())

    gaps = [
        rate(a, labels) - rate(b, labels)
        for labels in EQUALIZED.get(constraint, [])
        for a, b in itertools.permutations(range(3), 2)
    ]
    objective = np.concatenate([loss[groups == group].sum(0) for group in range(3)])
    bounds = {"A_ub": gaps, "b_ub": [tolerance] * len(gaps)} if gaps else {}
    return linprog(objective, A_eq=np.kron(np.eye(3), np.ones(len(cuts))), b_eq=np.ones(3), **bounds).fun


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("seed", range(4))
def test_derived_rules_are_optimal_and_feasible(constraint, seed):
    scores, target, groups = scored(150, seed)
    weight, tolerance, costs = torch.rand(150).double() ** (seed % 2), 0.05 * (seed // 2), (1.0, 1 + seed / 2)
    rule = DerivedClassifier(constraint, cost_fp=costs[0], cost_fn=costs[1], tolerance=tolerance).fit(
        scores, target, groups, weight
    )
    chance = rule.predict_proba(scores, groups)
    cost = (weight * torch.where(target == 1, costs[1] * (1 - chance), costs[0] * chance)).sum() / weight.sum()
    optimum = literal_optimum(
        *(column.numpy() for column in (scores, target, groups, weight)), constraint, costs, tolerance
    )
    assert_close([cost, rule.expected_cost], [optimum, optimum], 1e-7)
    for labels in EQUALIZED.get(constraint, []):
        members = [(groups == group) & torch.isin(target, torch.tensor(labels)) for group in range(3)]
        assert np.ptp([(weight * chance)[rows].sum() / weight[rows].sum() for rows in members]) <= tolerance + 1e-7


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("demographic_parity",) * 2, ("equal_opportunity", "true_positive_rate_parity"), ("equalized_odds",) * 2],
)
def test_derived_rules_match_or_beat_fairlearn(ours, theirs):
    scores, target, groups = scored(3000, 0, decimals=3)
    peer = ThresholdOptimizer(estimator=Scorer(), constraints=theirs, prefit=True, predict_method="predict")
    peer.fit(scores[:, None].numpy(), target.numpy(), sensitive_features=groups.numpy())
    chance = peer._pmf_predict(scores[:, None].numpy(), sensitive_features=groups.numpy())[:, 1]
    peer_cost = np.abs(target.numpy() - chance).mean()
    assert peer_cost - 0.002 < DerivedClassifier(ours).fit(scores, target, groups).expected_cost <= peer_cost + 1e-9


def test_derived_rules_draw_reproducibly_save_and_plot():
    scores, target, groups = scored(500, 0)
    scores[:2] = torch.tensor([math.inf, -math.inf])
    groups[target.nonzero()[:3]] = 7  # a group with no negatives
    rule = DerivedClassifier("equalized_odds").fit(scores, target, groups)
    rule.save("rule.json")
    loaded = DerivedClassifier.load("rule.json")
    chance = rule.predict_proba(scores, groups)
    assert loaded.predict_proba(scores, groups).equal(chance)
    draws = [
        r.predict(scores.repeat(400), groups.repeat(400), torch.Generator().manual_seed(1)) for r in (rule, loaded)
    ]
    assert draws[0].equal(draws[1]) and "Infinity," not in Path("rule.json").read_text()
    assert_close(draws[0].view(400, -1).double().mean(0), chance, 0.12)
    lines = loaded.plot()[1].lines
    for group, curve, point in zip(range(3), lines[::2], lines[1::2], strict=False):
        own, positive = groups == group, target == 1
        assert_close(point.get_xydata()[0], [chance[own & ~positive].mean(), chance[own & positive].mean()])
        area = roc_auc_score(target[own], scores[own].clamp(-1e9, 1e9))
        assert_close(auc(*curve.get_data()), area, 0.005)


def test_derived_bad_input():
    scores, target, groups = scored(50, 0)
    rule = DerivedClassifier("none")
    with pytest.raises(RuntimeError, match="Call fit"):
        rule.predict(scores, groups)
    with pytest.raises(ValueError, match="holds group 2, which"):
        rule.fit(scores, target, groups % 2).predict(scores, groups)
    with pytest.raises(ValueError, match="neither 0 nor 1"):
        rule.fit(scores, groups, groups)
    rule.save("rule.json")
    text = Path("rule.json").read_text()
    for damaged, message in [
        (text[:50], "cannot be read"),
        (text.replace('"version": 1', '"version": 2'), "upgrade"),
        ("[]", "cannot be read"),
    ]:
        Path("rule.json").write_text(damaged)
        with pytest.raises(ValueError, match=message):
            DerivedClassifier.load("rule.json")


def test_compas_published_figures(real_data):
    rates = compas.high_risk_rates(*compas.read(real_data / "compas"))
    assert_close(
        torch.stack([rates.fpr, 1 - rates.tpr, rates.ppv], 1),
        [[0.4485, 0.2799, 0.6297], [0.2345, 0.4772, 0.5913]],
        5e-5,
    )
    assert "cannot both hold" in compas.report(real_data / "compas")[0]


def test_fico_published_figures(real_data):
    profit = fico.fit_all(real_data / "fico")[1]
    order = ["single_threshold", "equal_opportunity", "equalized_odds", "demographic_parity"]
    assert_close([profit[name] for name in order], [0.9935, 0.9290, 0.8042, 0.7047], 5e-5)
    assert "92.90%" in fico.report(real_data / "fico")[0]


@pytest.mark.parametrize(("rows", "accuracy", "could_help"), [(20_000, 0.8, False), (200, 0.93, True)])
def test_more_data_is_advised_where_the_true_accuracy_reaches_the_target(rows, accuracy, could_help):
    """Among the many thresholds of a large sample, one that keeps few rows comes near the target by chance."""
    generator, is_true = torch.Generator().manual_seed(0), []
    for _ in range(40):
        size, luck = torch.rand(2, rows, generator=generator)
        result = certify_threshold(*margins(size.where(luck < accuracy, -size)), accuracy=0.9)
        is_true.append(result.certified or result.more_data_could_help == could_help)
    assert sum(is_true) >= 38
