"""When a certificate is granted: the test against a literal version, and each guard on every way to it."""

import copy
import hashlib
import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from lightning_selective import BalancedHead, SelectiveModel, certify_threshold, evaluate
from lightning_selective.certify.release import Judgement, Limits
from lightning_selective.cli import main


def exam(rows, seed=0):
    """Logits, targets and groups. Group 1 is harder."""
    random = np.random.default_rng(seed)
    groups, target = random.integers(2, size=(2, rows))
    return random.normal((2 * target - 1) * (1.6 - 0.6 * groups)), target, groups


def rare_disease(shift, rows=6000):
    """Scores that rank well, of which few or none are above 0."""
    random = np.random.default_rng(0)
    target = (random.random(rows) < 0.03).astype(int)
    return random.normal(1.5 * target - shift), target, np.arange(rows) % 2


def every_way(logits, target, groups, **goal):
    """The certificates of a report, of bare tensors and of a head that leaves the confidence alone."""
    tensors = [torch.tensor(column) for column in (logits, target, groups)]
    yield evaluate(logits, target, groups).certify(**goal)
    yield certify_threshold(*tensors, 2, **goal)
    head = BalancedHead().fit(torch.randn(len(target), 2), *tensors)
    yield head.certify(torch.randn(len(target), 2), *tensors, 2, **goal)


def literal_kept(confidence, right, target, groups, clusters, accuracy, grid):
    """Which rows the definition keeps, one row and one candidate at a time."""
    rows = sorted(zip(-confidence, groups, right, target, clusters, strict=True), key=lambda row: row[:4])
    outcomes = np.array([(label, is_right, group) for _, group, is_right, label, _ in rows], dtype="<i4")
    seed = int.from_bytes(hashlib.sha256(outcomes.tobytes()).digest(), "big") % 2**32
    units = sorted(set(clusters), key=lambda name: [row[:4] for row in rows if row[4] == name])
    lots = np.random.RandomState(seed).permutation(len(units))
    is_aside = np.isin(clusters, [name for name, lot in zip(units, lots, strict=True) if lot < 60])
    placing = sorted(confidence[is_aside], reverse=True)
    best, inherited = None, 0.0
    for coverage in grid:
        kept = confidence > (placing[math.ceil(coverage * len(placing) - 1e-9) - 1] if coverage < 1 else -math.inf)
        p_values = []
        for group in (0, 1):
            own = kept & ~is_aside & (groups == group)
            size = own.sum() ** 2 / (np.unique(clusters[own], return_counts=True)[1] ** 2).sum()
            successes = size * right[own].mean()
            p_values.append(stats.beta.cdf(accuracy, successes, size - successes + 1))
        level = 0.05 / len(grid) + inherited
        best, inherited = (kept, level) if max(p_values) <= level else (best, 0.0)
    return best


@pytest.mark.parametrize("is_clustered", [False, True])
def test_the_certificate_is_that_of_the_literal_fallback(is_clustered):
    grid, found = [step / 10 for step in range(2, 11)], set()
    for seed in range(3):
        logits, target, groups = exam(900, seed)
        confidence, clusters = np.abs(logits).round(seed + 1), np.arange(900) // (1 + is_clustered)
        report = evaluate(logits, target, groups, confidence=confidence, clusters=clusters if is_clustered else None)
        for accuracy in (0.78, 0.82, 0.86, 0.9, 0.99):
            certificate = report.certify(accuracy=accuracy, coverages=grid)
            kept = literal_kept(confidence, (logits > 0) == target, target, groups, clusters, accuracy, grid)
            assert certificate.certified == (kept is not None)
            if certificate.certified:
                assert (kept == (confidence >= certificate.threshold)).all()
                assert certificate.group_coverage == (kept[groups == 0].mean(), kept[groups == 1].mean())
            found.add(certificate.coverage)
    assert len(found) > 6


def test_too_few_rows_to_set_any_aside_are_all_tested():
    target = torch.arange(100) % 2
    logits = (2 * target - 1) * torch.linspace(1, 2, 100)
    most = (0.05 / 10) ** (1 / 100)  # 100 rows without an error, and ten candidates
    found = [certify_threshold(logits, target, 0 * target, 1, accuracy=most + step) for step in (-1e-4, 1e-4)]
    assert [each.coverage for each in found] == [1, 0]


@pytest.mark.parametrize("layout", ["rows", "clusters", "overlapping groups"])
def test_neither_the_order_of_rows_nor_the_scale_of_confidence_matters(layout):
    logits, target, groups = exam(3000)
    confidence, clusters = np.abs(logits).round(1), np.arange(3000) // 3
    table = pd.DataFrame({"hard": groups, "site": np.arange(3000) % 3 * (layout == "overlapping groups")})

    def coverages(order, confidence, clusters):
        given = {"confidence": confidence[order], "clusters": clusters[order] if layout == "clusters" else None}
        report = evaluate(logits[order], target[order], table.iloc[order], **given)
        return [report.certify(accuracy=accuracy).coverage for accuracy in (0.85, 0.88, 0.91)]

    expected = coverages(np.arange(3000), confidence, clusters)
    assert 0 < expected[1] < 1
    assert coverages(np.random.default_rng(0).permutation(3000), np.exp(confidence) - 9, 7 - clusters) == expected


@pytest.mark.parametrize(("shift", "cause"), [(8, " 0 of 6,000 scores reach"), (2.5, "scores reach")])
def test_a_model_that_finds_no_one_is_not_certified_and_fails_the_release_check(shift, cause):
    rows = rare_disease(shift)
    certificates = list(every_way(*rows, accuracy=0.95))
    assert not any(each.certified or each.more_data_could_help for each in certificates)
    assert f"{cause} the decision threshold of 0.5, though the ranking is good" in certificates[0].message
    report = evaluate(*rows)
    for limits in (Limits(min_worst_accuracy=0.9), Limits(max_gap=0.5)):
        judgement = Judgement(report, limits)
        assert judgement.outcome == "failed" and cause in judgement.checks[-1].found
    rule = report.triage(missed=0.3, false_alarms=0.2)
    assert rule.certified and Judgement(report, rules=[rule]).outcome == "passed"
    assert not report.certify(review=0.2).certified


@pytest.mark.parametrize("limit", ["--certify 0.95", "--review 0.2", "--min-worst-accuracy 0.9"])
def test_the_audit_exits_with_3_for_a_lost_class_unless_it_is_accepted(limit):
    pd.DataFrame(dict(zip("zyg", rare_disease(2.5), strict=True))).to_csv("rows.csv", index=False)
    flags = f"audit rows.csv --logits z --target y --group g {limit}".split()
    assert (main(flags), main([*flags, "--class-accuracy", "0"])) == (3, 0)


def test_class_accuracy_accepts_a_lost_class_but_no_useless_model():
    weak, useless = evaluate(*rare_disease(2.5)), evaluate(*rare_disease(8))
    limits = Limits(min_worst_accuracy=0.9, class_accuracy=0)
    assert (
        Judgement(weak, limits).outcome == "passed with reservations" and Judgement(useless, limits).outcome == "failed"
    )
    assert Judgement(weak, limits._replace(class_accuracy=[0, 0.5])).outcome == "failed"
    assert weak.certify(accuracy=0.95, class_accuracy=0).sacrificed_class == 1
    assert not useless.certify(accuracy=0.95, class_accuracy=0).certified


def test_rows_of_one_class_and_a_guessing_model_are_not_certified():
    logits, target, groups = exam(2000)
    assert "Add rows of the class" in evaluate(-np.abs(logits), 0 * target, groups).certify(accuracy=0.9).message
    guesses = np.random.default_rng(1).normal(size=(2000, 3))
    certificate = evaluate(guesses, np.arange(2000) % 3, groups).certify(accuracy=0.2)
    assert not certificate.certified and "no better than chance" in certificate.message


def test_a_promise_no_better_than_guessing_does_not_ship():
    logits, target, _ = exam(3000)
    groups = np.arange(3000) < 300
    certificate = evaluate(np.where(groups, -logits, logits), target, groups).certify(review=0.2)
    assert not certificate.certified and not certificate.more_data_could_help and certificate.blocking_group == 1
    with pytest.raises(ValueError, match="failed"):
        SelectiveModel(torch.nn.Identity(), certificate)


@pytest.mark.parametrize("fields", [{"refusal": "They chose the checkpoint."}, {"doubts": ("a mask was lost",)}])
def test_a_stored_refusal_or_doubt_certifies_nothing(fields):
    logits, target, groups = exam(2000)
    report = evaluate(np.stack([logits, logits], 1), np.stack([target, target], 1), groups, labels=["a", "b"])
    old = copy.copy(report)
    vars(old).update(fields)
    opened = pickle.loads(pickle.dumps(old))
    assert report.doubts == () and opened.doubts == fields.get("doubts", ())
    for each, certified in [(report, True), (opened, False)]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            claims = [each.certify(accuracy=0.8, label="b"), each.triage(missed=0.2, review=0.3, label="b")]
        for claim in claims:
            assert claim.certified == certified == ("did not help to train or choose the model" in claim.message)
            assert certified or "chose the checkpoint" in claim.message or "a mask was lost" in claim.message
    assert Judgement(each).outcome == "failed"


def test_the_limit_on_review_holds_in_the_mix_of_group_weights():
    means, broken, used = np.array([3.0, 1.0]), np.zeros(2), np.zeros(2)
    for seed in range(40):
        random = np.random.default_rng(seed)
        groups, target = (random.random(2000) < 0.2).astype(int), random.integers(2, size=2000)
        report = evaluate(random.normal((2 * target - 1) * means[groups]), target, groups, group_weights=[1, 1])
        certificate, rule = report.certify(review=0.2), report.triage(missed=0.05, review=0.2)
        assert "`group_weights`" in certificate.message and "`group_weights`" in rule.message
        for at, (low, high) in enumerate([(-certificate.threshold, certificate.threshold), rule.cuts]):
            centres = np.concatenate([means, -means])
            reviewed = np.mean(stats.norm.cdf(2 * high, centres) - stats.norm.cdf(2 * low, centres))
            broken[at] += reviewed > 0.2
            used[at] += reviewed / 40
    assert (broken <= 2).all() and (used > 0.14).all()


def test_a_group_without_rows_gets_the_true_remedy():
    certificate = certify_threshold(*map(torch.tensor, exam(2000)), 3, accuracy=0.8)
    assert (certificate.certified, certificate.blocking_group, certificate.more_data_could_help) == (False, 2, False)
    assert "it has no rows" in certificate.message


@pytest.mark.parametrize(("finding", "accuracy"), [("Pneumonia", 0.95), ("Pneumothorax", 0.97)])
def test_the_nih_models_that_find_next_to_no_one(real_data, finding, accuracy):
    frame = pd.read_csv(real_data / "nih/predictions.csv")
    report = evaluate(frame[f"prob_{finding}"], frame[f"y_{finding}"], frame.sex, input_type="probabilities")
    assert Judgement(report, Limits(min_worst_accuracy=0.9)).outcome == "failed"
    certificate = report.certify(accuracy=accuracy)
    assert not certificate.certified and "the ranking is good" in certificate.message
    assert report.triage(missed=0.2, false_alarms=0.2).certified


def test_a_class_that_only_full_coverage_loses_does_not_hide_the_group_that_blocks():
    rows = torch.arange(6000)
    target = (rows % 3 == 0).long()
    logits = torch.where(target == 1, torch.where(rows % 5 < 2, 5.0, -0.1), -3.0) * (1 + rows / 6000)
    certificate = evaluate(logits, target, (rows < 8).long()).certify(accuracy=0.9)
    assert (certificate.certified, certificate.blocking_group, certificate.more_data_could_help) == (False, 1, True)
