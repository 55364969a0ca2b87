"""Triage, the budget for review, the verdict on a useless model, and release checks."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from toys import quiet

from benchmarks import guarantees
from lightning_selective import Groups, SelectiveModel, evaluate
from lightning_selective.certify.release import Judgement, Limits
from lightning_selective.display.summarize import summarize_report
from lightning_selective.display.tables import label_table


def clinic(rows=3000, seed=0, decimals=6):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"sex": random.choice(["F", "M"], rows), "old": random.random(rows) < 0.3})
    target = (random.random(rows) < 0.3).astype(int)
    return random.normal(2.5 * target - 1.5 + 0.4 * table.old).round(decimals), target, table


def literal_pivot(scores, limit):
    """The score that a threshold must stay under."""
    ranks = [k for k in range(1, len(scores) + 1) if stats.binom.cdf(k - 1, len(scores), limit) <= 0.025]
    return np.sort(scores)[max(ranks) - 1]


@pytest.mark.parametrize("decimals", [6, 1])
def test_the_thresholds_are_those_of_the_definition(decimals):
    z, y, table = clinic(1200, decimals=decimals)
    rule = evaluate(z, y, table).triage(missed=0.1, false_alarms=0.1)
    members = [table[key] == value for key in table for value in table[key].unique()]
    low = min(literal_pivot(z[each & (y == 1)], 0.1) for each in members)
    high = -min(literal_pivot(-z[each & (y == 0)], 0.1) for each in members)
    prediction, review = (each.numpy() for each in SelectiveModel(nn.Identity(), rule)(torch.tensor(z).float()))
    assert (review == ((z >= low) & (z <= high))).all() and (prediction[~review] == (z > high)[~review]).all()
    chance = 1 / (1 + np.exp(-z))
    assert rule.review == review.mean() == ((chance >= rule.low) & (chance <= rule.high)).mean()
    assert f"{review.sum():,} ({review.mean():.1%})" in str(rule) and rule.plot().axes


@pytest.mark.parametrize("limits", [*guarantees.TRIAGE_LIMITS, {"false_alarms": 0.1, "review": 0.2}])
def test_triage_is_seldom_wrong(limits):
    assert guarantees.triage_error_rate(limits, 600, 80) <= 0.1  # 5%, and two standard errors


def test_a_budget_for_review_is_seldom_wrong_and_buys_accuracy():
    assert guarantees.review_budget_error_rate(60, 2000) <= 0.05
    report = evaluate(*clinic())
    small, large = (report.certify(review=budget) for budget in (0.05, 0.4))
    assert small.accuracy < large.accuracy < min(large.group_accuracy) and large.coverage > 0.6
    with pytest.raises(ValueError, match="either `accuracy`"):
        report.certify(accuracy=0.9, review=0.2)


def test_a_budget_gives_the_clopper_pearson_bound_and_ties_cannot_break_it():
    z, y, table = clinic()
    certificate = evaluate(z, y, table.sex).certify(review=0.2, coverages=[0.9])
    is_right = ((z > 0) == y)[kept := np.abs(z) / 2 >= certificate.threshold]
    counts = (np.bincount(is_right[table.sex[kept] == sex]) for sex in "FM")
    bound = min(stats.beta.ppf(0.025, right, wrong + 1) for wrong, right in counts)
    assert certificate.accuracy == pytest.approx(bound, abs=1e-4)
    tied = np.where(np.abs(z) < 1.2, np.sign(z), z)  # the least sure 40% can only go together
    assert evaluate(tied, y, table.sex).certify(review=0.2).coverage == 1


def test_copies_in_a_cluster_add_nothing():
    z, y, table = clinic(600)
    once = evaluate(z, y, table).triage(missed=0.2, false_alarms=0.1)
    rows = np.arange(600).repeat(5)
    copies = z[rows], y[rows], table.iloc[rows]
    clustered = evaluate(*copies, clusters=rows).triage(missed=0.2, false_alarms=0.1)
    assert (clustered.low, clustered.high) == (once.low, once.high) and "600 clusters" in clustered.message
    assert evaluate(*copies).triage(missed=0.2, false_alarms=0.1).review < once.review


def test_a_group_that_lacks_cases_is_named():
    z, y, table = clinic()
    table["rare"] = np.arange(3000) < 20
    report = evaluate(z, y, Groups({"sex": ["F", "M"]}, flags=["rare"]), table=table)
    rule = report.triage(missed=0.2, false_alarms=0.4)
    assert (
        rule.certified
        and rule.low == -math.inf
        and f"rare has only {y[:20].sum()} positives: it takes about 17" in str(rule)
    )
    assert Judgement(report, rules=[rule]).outcome == "passed with reservations"
    failed = report.triage(missed=0.2, false_alarms=0.01)
    assert not failed.certified and Judgement(report, rules=[failed]).outcome == "failed"
    with pytest.raises(ValueError, match="failed"):
        SelectiveModel(nn.Identity(), failed)


def test_what_triage_refuses():
    z, y, table = clinic()
    limits = {"missed": 0.2, "review": 0.3}
    for report, given, message in [
        (evaluate(z, y, table), {"missed": 0.2}, "exactly two"),
        (evaluate(z, y, table.sex, exact=False), limits, "exact=True"),
        (evaluate(z, y, confidence=abs(z)), limits, "another confidence"),
        (evaluate(np.stack([z, -z, 0 * z], 1), y), limits, "two classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.triage(**given)
    with pytest.raises(ValueError, match="not made from this report"):
        evaluate(z[:99], y[:99]).to_html("page.html", triage=evaluate(z, y).triage(**limits))


def test_all_labels_ship_in_one_pass_and_the_claim_travels():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    scores, target = (np.stack(each, 1) for each in zip(*(clinic(seed=seed)[:2] for seed in (0, 1)), strict=True))
    report = evaluate(scores, target, labels=["a", "b"])
    rules = {label: report.triage(missed=0.1, false_alarms=0.1, label=label) for label in "ba"}
    shipped, x = SelectiveModel(nn.Dropout(), rules), torch.tensor(scores).float()
    assert shipped(x)[1].double().mean(0).tolist() == [rules["b"].review, rules["a"].review]
    shipped.to_onnx("model.onnx", x[:4], confidence=True)
    session = runtime.InferenceSession("model.onnx")
    assert [each.name for each in session.get_outputs()] == ["prediction", "abstain", "confidence"]
    for found, expected in zip(
        session.run(None, {session.get_inputs()[0].name: x.numpy()}), shipped.with_confidence(x), strict=True
    ):
        torch.testing.assert_close(torch.tensor(found), expected)
    notes = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    assert rules["a"].message in notes["claim"] and json.loads(notes["labels"]) == ["b", "a"]


@pytest.fixture(scope="module")
def nih(real_data):
    return pd.read_csv(real_data / "nih/predictions.csv")


def test_the_review_shares_on_nih(nih):
    sketch = {"Effusion": 0.246, "Cardiomegaly": 0.279, "Pneumothorax": 0.427, "Hernia": 0.944}
    for finding, share in sketch.items():
        assert guarantees.nih_triage(nih, finding, nih.patient).review <= share + 0.02


def test_the_table_of_labels_on_nih(nih):
    labels = [name[2:] for name in nih if name.startswith("y_")]
    columns = (nih[[prefix + label for label in labels]] for prefix in ("prob_", "y_"))
    report = evaluate(*columns, nih.sex + "/" + nih["view"], labels=labels, input_type="probabilities")
    rows = label_table(summarize_report(report), 0.8)
    assert rows[1][:3] == ["Emphysema", "31.8%", "9.4%"] and report.leading_label == "Emphysema"


# The verdict and the release checks


def test_a_useless_model_is_serious_and_said_first():
    random = np.random.default_rng(0)
    rare, three = (random.random(2000) < 0.05).astype(int), random.integers(3, size=2000)
    for preds, target, words in [
        (-1 - random.random(2000), rare, "predicts only class 0"),
        (random.normal(-1.5, size=2000), rare, "no better than chance"),
        (random.normal(size=(2000, 3)), three, "no better than chance"),
    ]:
        report = evaluate(preds, target, np.arange(2000) % 2)
        assert report.verdict.serious and words in report.verdict.lines[0]
        outcomes = [Judgement(report, Limits(min_worst_accuracy=0.1), strict=each).outcome for each in (False, True)]
        assert outcomes == ["failed", "failed"]
    assert not evaluate(*clinic()).verdict.useless


def test_who_is_referred_is_named_without_an_alarm():
    random = np.random.default_rng(0)
    is_old, target = np.arange(4000) < 1000, random.integers(2, size=4000)
    logits = (2 * target - 1) * (0.1 + random.random(4000) ** np.where(is_old, 1.5, 1))
    report = evaluate(3 * logits, target, np.where(is_old, "over 70", "younger"))
    share = 1 - report.to_frame()["coverage"]["over 70"]
    assert f"{share:.0%} of over 70, against 20%" in report.verdict.lines[1] and report.verdict.status == "caution"


def test_each_reservation_is_named():
    z, y, table = clinic()
    table["rare"] = np.arange(3000) < 5
    limits = Limits(min_worst_accuracy=0.7)
    assert Judgement(evaluate(z + 0.3, y, table.sex), limits).outcome == "passed"
    exempt = evaluate(z, y, Groups({"sex": ["F", "M"]}, flags=["rare"], min_rows=10), table=table)
    assert "rare (5 rows)" in str(Judgement(exempt, limits).reservations)
    assert "Class 1 is mostly wrong" in str(Judgement(evaluate(z - 3, y, table.sex), limits).reservations)
    both = evaluate(np.stack([z, z], 1), np.stack([y, y], 1), labels=["a", "b"])
    both.certify(accuracy=0.6, label="a")
    assert "1 of the 2 labels were not checked: b" in str(Judgement(both).reservations)
    report = evaluate(z + 0.3, y, table.sex)
    assert report.certify(accuracy=0.7).coverage == 1
    found = Judgement(report, Limits(min_worst_accuracy=0.92))
    assert found.outcome == "passed with reservations" and "missed at the certified threshold" in found.reservations[-1]


def test_the_true_obstacle_and_enough_digits():
    z, y, table = clinic()
    report = evaluate(z - 1, y, table.sex)
    assert "class 1 blocks" in report.certify(accuracy=0.7, class_accuracy=0.95).message
    assert "A lower `min_group_coverage`" in report.certify(accuracy=0.93, min_group_coverage=0.99).message
    lowest = report.to_frame()["accuracy"].min()
    (check,) = Judgement(evaluate(z - 1, y, table.sex), Limits(min_worst_accuracy=round(lowest + 1e-5, 5))).checks
    shown, limit = (float(text.split("%")[0].split()[-1]) for text in (check.found, check.limit))
    assert not check.passed and shown < limit


def test_advice_fits_what_is_set_already():
    z, y, table = clinic()
    with quiet():
        plain, moved = (str(evaluate(z - 1.5, y, table.sex, decision_threshold=each)) for each in (0.5, 0.49))
    assert "set the decision threshold" in plain and "set the decision threshold" not in moved
    assert all("triage rule" in text and "repair the model" not in text for text in (plain, moved))


def test_the_promises_are_plain_data():
    z, y, table = clinic()
    sex = np.where(np.arange(3000) < 5, "rare", table.sex)
    groups = Groups({"sex": ["F", "M", "rare"]}, min_rows=10)
    report = evaluate(z, y, groups, table={"sex": sex}, clusters=np.arange(3000) // 2)
    certificate, rule = report.certify(accuracy=0.8, class_accuracy=[0, 0.7]), report.triage(missed=0.2, review=0.3)
    first, second, _ = report.group_names
    for claim, expected in [
        (certificate, [("error", 0.2, first, None), ("error", 0.2, second, None), ("error", 0.3, None, 1)]),
        (rule, [("missed", 0.2, first, 1), ("missed", 0.2, second, 1), ("review", 0.3, None, None)]),
    ]:
        promises = json.loads(json.dumps(claim.promises))
        assert [(each["loss"], each["limit"], each["group"], each["true_class"]) for each in promises] == expected
        assert claim.is_clustered
    weighted = evaluate(z, y, table.sex, group_weights=[1, 1]).certify(review=0.2)
    assert list(weighted.promises[-1]["weights"]) == ["F", "M"] and not weighted.is_clustered
    assert weighted.promises[0]["limit"] == pytest.approx(1 - weighted.accuracy)
    assert report.certify(accuracy=0.9999).promises == report.triage(missed=1e-4, false_alarms=1e-4).promises == ()


def test_the_order_of_tied_rows_does_not_move_a_weighted_rule():
    z, y, _ = clinic(600, decimals=1)
    groups = np.minimum(np.arange(600) % 10, 2)
    for review in (0.3, 0.35, 0.4, 0.45):
        orders = [np.argsort(groups), np.argsort(-groups)]
        reports = [evaluate(z[at], y[at], groups[at], group_weights=[1, 1, 1]) for at in orders]
        assert len({report.triage(missed=0.15, review=review).tradeoff for report in reports}) == 1


def test_rows_in_no_group_are_said_to_have_no_limit():
    z, y, table = clinic()
    for missing in (0, 700):
        sex = table.sex.where(table.index >= missing)
        report = evaluate(z, y, Groups({"sex": ["F", "M"]}), table=table.assign(sex=sex))
        assert ("here 700 of 3,000" in report.triage(missed=0.2, false_alarms=0.1).message) == (missing > 0)


def test_scores_that_do_not_separate_the_classes_are_a_reservation():
    z, y, table = clinic()
    report = evaluate(z[::-1].copy(), y, table.sex)
    rule = report.triage(missed=0.05, false_alarms=0.05)
    assert rule.certified and rule.review > 0.8 and "do not separate the classes" in rule.message
    assert f"sends {rule.review:.1%}" in str(Judgement(report, rules=[rule]).reservations)


def test_a_limit_is_missed_where_a_group_gets_no_answer():
    z, y, _ = clinic()
    is_silent = np.arange(3000) < 200
    report = evaluate(np.where(is_silent, -1e-6 * z, z), y, is_silent.astype(int))
    missed = Judgement(report, Limits(min_worst_accuracy=0.1, max_gap=0.9, class_accuracy=0)).missed
    assert len(missed) == 2 and all("could not be checked, as group 1" in sentence for sentence in missed)
    assert "answers none of these 200 rows" in report.verdict.lines[0]


def test_nothing_is_certified_if_every_group_is_under_min_rows():
    z, y, table = clinic()
    report = evaluate(z, y, Groups({"sex": ["F", "M"]}, min_rows=5000), table=table)
    with pytest.raises(ValueError, match="Lower `min_rows`"):
        report.certify(accuracy=0.7)
    with pytest.raises(ValueError, match="Lower `min_rows`"):
        report.triage(missed=0.2, false_alarms=0.1)
