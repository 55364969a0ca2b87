import math

import numpy as np
import pytest
import torch
from fairlearn import metrics as fairlearn
from sklearn.metrics import accuracy_score, precision_score
from toys import assert_close

from lightning_selective import GroupFairness, fairness_report
from lightning_selective.functional import group_rates

PEER = {
    "selection_rate": fairlearn.selection_rate,
    "accuracy": accuracy_score,
    "tpr": fairlearn.true_positive_rate,
    "fpr": fairlearn.false_positive_rate,
    "ppv": precision_score,
    "npv": lambda y, d, sample_weight=None: precision_score(y, d, pos_label=0, sample_weight=sample_weight),
}


def peer_rates(target, decision, groups, weight=None):
    params = weight is not None and {name: {"sample_weight": weight.numpy()} for name in PEER}
    columns = {"y_true": target.long().numpy(), "y_pred": decision.long().numpy(), "sensitive_features": groups.numpy()}
    return fairlearn.MetricFrame(metrics=PEER, sample_params=params or None, **columns)


@pytest.mark.parametrize(("threshold", "weighted"), [(0.5, False), (0.3, True), (0.7, False)])
def test_binary_rates_match_fairlearn(threshold, weighted):
    logits, target, groups = torch.randn(400), torch.randint(2, (400,)), torch.randint(3, (400,))
    weight = torch.rand(400).double() if weighted else None
    expected = peer_rates(target, logits.sigmoid() > threshold, groups, weight).by_group
    two = torch.stack([torch.zeros(400), logits], 1)
    forms = [
        (logits, "logits"),
        (two, "logits"),
        (logits.sigmoid()[:, None], "probabilities"),
        (two.softmax(1), "probabilities"),
    ]
    for preds, kind in forms:
        rates = group_rates(preds, target, groups, 3, threshold=threshold, sample_weight=weight, input_type=kind)
        assert rates.count.tolist() == groups.bincount().tolist()
        for name in PEER:
            assert_close(getattr(rates, name), expected[name].tolist())


@pytest.mark.parametrize("classes", [2, 4])
def test_gaps_match_fairlearn_class_by_class(classes):
    logits, target, groups = torch.randn(600, classes), torch.randint(classes, (600,)), torch.randint(3, (600,))
    metric = GroupFairness(3)
    for rows in torch.arange(600).split(70):
        metric(logits[rows], target[rows], groups[rows])
    gaps, decision = metric.compute(), logits.argmax(1)
    frames = [peer_rates(target == k, decision == k, groups) for k in ([1] if classes == 2 else range(classes))]
    worst = {name: max(frame.difference()[name] for frame in frames) for name in PEER}
    accuracy = [(decision == target)[groups == group].float().mean() for group in range(3)]
    expected = {
        "demographic_parity_difference": worst["selection_rate"],
        "demographic_parity_ratio": min(frame.ratio()["selection_rate"] for frame in frames),
        "accuracy_difference": np.ptp(accuracy),
        "equal_opportunity_difference": worst["tpr"],
        "false_positive_difference": worst["fpr"],
        "equalized_odds_difference": max(worst["tpr"], worst["fpr"]),
        "ppv_difference": worst["ppv"],
        "npv_difference": worst["npv"],
    }
    assert list(gaps) == list(expected)
    assert_close(list(gaps.values()), list(map(float, expected.values())))


def test_an_undefined_rate_is_nan_and_not_zero():
    labels = torch.tensor([1, 0, 0, 0])
    gaps = GroupFairness(2)(labels * 2.0 - 1, labels, torch.tensor([0, 0, 1, 1]))
    keys = ("equal_opportunity_difference", "false_positive_difference", "equalized_odds_difference")
    assert_close([gaps[key] for key in keys], [math.nan, 0, math.nan])


def test_label_attribute_pairs_get_only_the_gaps_that_mean_something():
    logits, target, attribute = torch.randn(200), torch.randint(2, (200,)), torch.randint(2, (200,))
    crossed, plain = (
        GroupFairness(4)(logits, target, 2 * target + attribute),
        GroupFairness(2)(logits, target, attribute),
    )
    assert_close(crossed["equalized_odds_difference"], plain["equalized_odds_difference"])
    assert [key.split("_")[0] for key, gap in crossed.items() if gap.isnan()] == [
        "demographic",
        "demographic",
        "ppv",
        "npv",
    ]
    assert "do not apply" in fairness_report(group_rates(logits, target, 2 * target + attribute, 4))


def test_the_report_claims_a_conflict_only_when_there_is_one():
    groups, uneven, even = (
        torch.tensor([0, 0, 0, 1, 1, 1]),
        torch.tensor([1, 1, 0, 1, 0, 0]),
        torch.tensor([1, 0, 0] * 2),
    )
    cases = [(2 * torch.ones(6), uneven, True), (uneven * 2.0 - 1, uneven, False), (2 * torch.ones(6), even, False)]
    for preds, target, conflict in cases:
        assert ("cannot both hold" in fairness_report(group_rates(preds, target, groups, 2))) == conflict


def test_a_score_at_the_threshold_decides_zero():
    one = torch.tensor([1])
    assert group_rates(torch.tensor([0.3]), one, one, 2, threshold=0.3, input_type="probabilities").tpr[1] == 0
    assert group_rates(torch.tensor([0.0]), one, one, 2, input_type="logits").tpr[1] == 0


def test_bad_input():
    ids = torch.tensor([0, 1])
    with pytest.raises(ValueError, match="two classes only"):
        group_rates(torch.ones(2, 3), ids, ids, 2, threshold=0.3)
    with pytest.raises(ValueError, match="`sample_weight` has 1 row"):
        group_rates(2 * torch.ones(2), ids, ids, 2, sample_weight=torch.tensor([1, -1]))
    with pytest.raises(ValueError, match="`target` has 1 row"):
        group_rates(2 * torch.ones(2), torch.tensor([math.inf, 1]), ids, 2)
    metric = GroupFairness(2)
    metric.update(torch.ones(2), ids, ids + 1)
    with pytest.raises(ValueError, match="`groups` has 1 row"):
        metric.compute()
    with pytest.raises(ValueError, match="classes unlike earlier"):
        metric.update(torch.ones(2, 3), ids, ids)


def test_multiclass_pairs_get_no_false_positive_gap_and_forward_keeps_one_table():
    logits, target = torch.randn(300, 3).repeat(2, 1), torch.randint(3, (300,)).repeat(2)
    metric = GroupFairness(6)
    for _ in range(3):
        gaps = metric(logits, target, 2 * target + torch.arange(600) // 300)
    assert gaps["equal_opportunity_difference"] == 0 and gaps["equalized_odds_difference"].isnan()
    assert len(metric.outcomes) == 1


@pytest.mark.parametrize("classes", [2, 3, 40])
def test_small_batches_wait_without_changing_the_gaps(classes):
    logits, target, groups = torch.randn(900, classes), torch.randint(classes, (900,)), torch.randint(3, (900,))
    metric, other, reused = GroupFairness(3), GroupFairness(3), torch.empty(3, classes)
    for start in range(0, 900, 3):  # more than wait at once, and from memory that the caller writes to again
        rows = slice(start, start + 3)
        (metric if start < 840 else other).update(reused.copy_(logits[rows]), target[rows], groups[rows])
    with pytest.raises(ValueError, match="classes unlike earlier"):
        metric.update(torch.ones(3, classes + 1), target[:3], groups[:3])
    metric.merge_state(other)
    accuracy = [accuracy_score(target[groups == g], logits.argmax(1)[groups == g]) for g in range(3)]
    assert_close(metric.compute()["accuracy_difference"], max(accuracy) - min(accuracy))
    assert_close(list(metric.compute().values()), list(GroupFairness(3)(logits, target, groups).values()))
