"""A rule that is saved, loaded, and checked on new rows."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from toys import loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import BalancedHead, Certificate, SelectiveModel, Triage, evaluate
from lightning_selective.certify.release import Judgement, Limits
from lightning_selective.cli.commands import main

FIXTURES = Path(__file__).parents[1] / "released/fixtures"


def rows(seed, size=4000, skill=(2.0, 2.0), names=("a", "inf")):
    random = np.random.default_rng(seed)
    group, target = random.integers(2, size=(2, size))
    logit = (2 * target - 1) * np.array(skill)[group] + random.normal(0, 1.6, size)
    return pd.DataFrame({"logit": logit, "y": target, "site": np.array(names)[group], "id": np.arange(size) // 2})


def report_of(frame, **options):
    return evaluate(frame.logit, frame.y, frame.site, **options)


def test_a_saved_rule_comes_back_whole_as_strict_json(tmp_path):
    report, path = report_of(rows(0)), tmp_path / "rule.json"
    few = report_of(rows(0, 100)).triage(missed=0.01, false_alarms=0.3)
    assert few.low == -np.inf
    for rule in report.certify(accuracy=0.95), report.certify(review=0.2), report.certify(accuracy=0.9999), few:
        rule.save(path)
        json.loads(path.read_text(), parse_constant=pytest.fail)
        assert type(rule).load(path) == rule
        assert path.stat().st_size < 5000


def test_the_files_of_format_1_open_ship_and_can_be_checked():
    certificate = Certificate.load(FIXTURES / "certificate_v1.json")
    triage = Triage.load(FIXTURES / "triage_v1.json")
    assert (certificate.accuracy, triage.limits) == (0.95, {"missed": 0.05, "false_alarms": 0.05})
    for rule in certificate, triage:
        assert SelectiveModel(nn.Identity(), rule)(torch.tensor([-9.0, 0.0, 9.0]))[1].tolist() == [False, True, False]
        assert report_of(rows(1)).check(rule).broken == ()
        assert report_of(rows(1, skill=(2, 0.5))).check(rule).broken


@pytest.mark.parametrize("refit", [False, True])
def test_the_certificate_of_a_repair_brings_its_head(tmp_path, refit):
    torch.manual_seed(0)
    target, place = torch.randint(2, (2, 4000))
    x, groups = torch.stack([target, place], 1) + 0.3 * torch.randn(4000, 2), 2 * target + place
    model = nn.Linear(2, 1).requires_grad_(False)
    model.weight[:], model.bias[:] = torch.tensor([1.0, 1.0]), -1.0
    head = BalancedHead().fit(x[:2000], model(x[:2000]), target[:2000], groups[:2000])
    certificate = head.certify(x[2000:], model(x[2000:]), target[2000:], groups[2000:], 4, accuracy=0.8, refit=refit)
    certificate.save(tmp_path / "rule.json")
    loaded = Certificate.load(tmp_path / "rule.json")
    assert loaded.rule.head is not None
    assert not len(loaded.rule.module.fitted_rows)
    before, after = (SelectiveModel(model, each).with_confidence(x) for each in (certificate, loaded))
    assert all(map(torch.equal, before, after))
    with pytest.raises(ValueError, match="same head"):
        evaluate(model(x), target, groups).check(loaded)


def test_the_callbacks_repair_of_several_labels_travels(tmp_path):
    model = shortcut_model(lambda m, b: nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    model.net.weight.data[0] = -model.net.weight.data[1]
    callback = watch(2, labels=["no", "yes"], repair=True)
    fitter = trainer(callback)

    def run(stage, seed):
        x, y, groups = shortcut_rows(1500, seed, 0.5)
        stage(model, loader(x, nn.functional.one_hot(y).float(), groups % 2, batch_size=500), verbose=False)
        return x

    run(fitter.validate, 1)
    x = run(fitter.test, 2)
    certificate = callback.report.second_opinion.certify(accuracy=0.85, label="yes")
    certificate.save(tmp_path / "rule.json")
    loaded = Certificate.load(tmp_path / "rule.json")
    before, after = (SelectiveModel(model, each).with_confidence(x) for each in (certificate, loaded))
    assert all(map(torch.equal, before, after))
    run(fitter.test, 3)
    assert len(callback.report.second_opinion.check(loaded).not_broken) == 2
    for other in callback.report, callback.report.refit:
        with pytest.raises(ValueError, match="not read as"):
            other.check(loaded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b'"version": 1', b'"version": 2'), "Upgrade"),
        (lambda text: text.replace(b'"limit": 0.05', b'"limit": 0.5'), "changed after"),
        (lambda text: text[:200], "cannot be read"),
        (lambda text: b"[1]", "cannot be read"),
        (lambda text: b"{}", "cannot be read"),
        (pickle.dumps, "cannot be read"),
        (lambda text: (FIXTURES / "triage_v1.json").read_bytes(), "holds a Triage"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, change, message):
    (tmp_path / "rule.json").write_bytes(change((FIXTURES / "certificate_v1.json").read_bytes()))
    with pytest.raises(ValueError, match=message):
        Certificate.load(tmp_path / "rule.json")


def test_promises_break_just_when_scipy_rejects_them():
    report, counts = report_of(rows(0)), set()
    certificate = report.certify(review=0.2, class_accuracy=0.9)
    triage = report.triage(missed=0.05, false_alarms=0.05)
    for seed in range(20):
        new = rows(seed, 1000, skill=(2, 2 - seed / 20))
        is_wrong, is_kept = (new.logit > 0) != new.y, new.logit.abs() / 2 >= certificate.threshold
        chance = 1 / (1 + np.exp(-new.logit))
        sites = [new.site == "a", new.site == "inf"]
        by_certificate = [(is_wrong[is_kept & site], 1 - certificate.accuracy) for site in sites]
        by_certificate += [(is_wrong[is_kept & (new.y == k)], 0.1) for k in (0, 1)] + [(~is_kept, 0.2)]
        by_triage = [((chance < triage.low)[site & (new.y == 1)], 0.05) for site in sites]
        by_triage += [((chance > triage.high)[site & (new.y == 0)], 0.05) for site in sites]
        for rule, losses in (certificate, by_certificate), (triage, by_triage):
            tests = [stats.binomtest(int(loss.sum()), len(loss), limit, "greater") for loss, limit in losses]
            expected = sum(test.pvalue < 0.05 / len(losses) for test in tests)
            assert len(report_of(new).check(rule).broken) == expected
            counts.add(expected)
    assert len(counts) > 2


def test_copies_within_a_cluster_are_no_more_evidence():
    certificate, new = report_of(rows(0)).certify(accuracy=0.95), rows(2, 200, skill=(2, 1.5))
    copies = new.loc[new.index.repeat(50)].reset_index()
    assert len(report_of(copies).check(certificate).broken) == 1
    assert not report_of(new).check(certificate).broken
    assert not report_of(copies, clusters=copies["index"]).check(certificate).broken


def test_a_task_without_classes_has_a_rule_too(tmp_path):
    def answers(frame):
        return evaluate(correct=(frame.logit > 0) == frame.y, confidence=frame.logit.abs() - 9, groups=frame.site)

    answers(rows(0)).certify(accuracy=0.95).save(tmp_path / "rule.json")
    rule = Certificate.load(tmp_path / "rule.json")
    assert not answers(rows(1)).check(rule).broken
    assert len(answers(rows(1, skill=(2, 0.5))).check(rule).broken) == 1
    assert answers(rows(0)).to_frame(threshold=rule.threshold).accuracy.tolist() == pytest.approx(rule.group_accuracy)
    with pytest.raises(ValueError, match="not read as"):
        report_of(rows(1)).check(rule)


def test_a_limit_on_review_is_checked_in_the_mix_that_it_was_made_for():
    certificate = report_of(rows(0, skill=(4, 1.5)), group_weights=[19, 1]).certify(review=0.1)
    new = rows(1, skill=(4, 1.5))
    assert (new.logit.abs() / 2 < certificate.threshold).mean() > 0.15
    assert not report_of(new).check(certificate).broken
    assert any("review" in text for text in report_of(rows(1, skill=(2, 1.5))).check(certificate).broken)


def test_groups_and_labels_match_by_name():
    certificate = report_of(rows(0)).certify(accuracy=0.95)
    result = report_of(rows(1, skill=(0.5, 2), names=("inf", "new"))).check(certificate)
    assert [text.split(",")[0] for text in result.broken] == ["Broken: in inf"]
    assert "in a," in result.unchecked[0]
    assert "new" in result.unchecked[1]
    with pytest.raises(ValueError, match="No promise can be checked"):
        report_of(rows(1, names=("x", "y"))).check(certificate)

    good, bad = rows(0), rows(0, skill=(0.5, 0.5))
    several = evaluate(np.c_[bad.logit, good.logit], np.c_[bad.y, good.y], good.site, labels=["bad", "good"])
    swapped = evaluate(np.c_[good.logit, bad.logit], np.c_[good.y, bad.y], good.site, labels=["good", "bad"])
    certificate = several.certify(accuracy=0.95, label="good")
    assert not swapped.check(certificate).broken
    with pytest.raises(ValueError, match="not read as"):
        swapped.labels["bad"].check(certificate)


def test_a_release_with_a_saved_rule_is_judged_at_its_threshold_and_for_its_label():
    old, new = rows(0), rows(1)
    options = {"labels": ["first", "second"], "groups": old.site}
    several = evaluate(np.c_[old.logit, old.logit], np.c_[old.y, old.y], **options)
    rule = several.labels["first"].certify(accuracy=0.95)
    assert Judgement(several, shipped=rule).reservations == ["1 of the 2 labels were not checked: second."]

    # The positives are right, but too unsure for the threshold that ships. At 80% coverage, most are answered.
    rule = report_of(old).certify(accuracy=0.95)
    new.loc[new.y == 1, "logit"] = rule.threshold
    limits = Limits(min_worst_accuracy=0.8)
    assert Judgement(report_of(new), limits).outcome != "failed"
    (missed,) = (check for check in Judgement(report_of(new), limits, shipped=rule).checks if not check.passed)
    assert "positives, 0 are answered" in missed.found


def test_what_cannot_be_checked_is_refused():
    frame = rows(0)
    certificate = report_of(frame).certify(accuracy=0.95)
    for options in {"decision_threshold": 0.3}, {"confidence": frame.logit.abs()}:
        with pytest.raises(ValueError, match="not read as"):
            report_of(frame, **options).check(certificate)
    with pytest.raises(ValueError, match="clusters"):
        report_of(frame).check(report_of(frame, clusters=frame.id).certify(accuracy=0.9))
    older = dataclasses.replace(certificate, promises=())
    assert SelectiveModel(nn.Identity(), older).threshold == certificate.threshold
    with pytest.raises(ValueError, match="no promises"):
        report_of(frame).check(older)
    with pytest.raises(ValueError, match="has no `rule`"):
        SelectiveModel(nn.Identity(), Certificate(certified=True, threshold=1.0))


@pytest.mark.parametrize("weights", [None, [9, 1]])
def test_the_frame_at_a_threshold_keeps_the_rows_that_reach_it(weights):
    frame = rows(0).round(1)
    report = report_of(frame, group_weights=weights)
    for threshold in -np.inf, 0.0, 0.5, 0.77, frame.logit.abs().max() / 2:
        kept = (frame.logit.abs() / 2 >= threshold).groupby(frame.site).sum()
        assert report.to_frame(threshold=threshold).kept.to_dict() == kept.to_dict()
    for threshold in None, 99.0:
        with pytest.raises((TypeError, ValueError), match="threshold"):
            report.to_frame(threshold=threshold)


def test_the_audit_saves_a_rule_and_fails_a_broken_promise(tmp_path, capsys):
    def audit(frame, *flags, cut="0"):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        columns = ["--score", "logit", "--decision-threshold", cut, "--target", "y", "--group", "site"]
        return main(["audit", str(tmp_path / "rows.csv"), *columns, *map(str, flags)])

    rule = tmp_path / "rule.json"
    assert audit(rows(0), "--certify", 0.95, "--save-rule", rule) == 0
    saved = rule.read_bytes()
    assert audit(rows(1), "--rule", rule) == 0
    assert audit(rows(1, skill=(2, 0.5)), "--rule", rule, "--html", tmp_path / "page.html") == 3
    assert "Broken: in inf" in capsys.readouterr().err
    assert "Broken: in inf" in (tmp_path / "page.html").read_text("utf-8")
    assert audit(rows(1), "--rule", rule, cut="1") == 2
    assert audit(rows(1), "--rule", rule, "--html", rule) == 2
    assert audit(rows(0), "--certify", 0.9999, "--save-rule", rule) == 3
    assert audit(rows(0), "--save-rule", rule) == 2
    assert audit(rows(0), "--certify", 0.95, "--save-rule", tmp_path / "rows.csv") == 2
    assert rule.read_bytes() == saved


def test_a_path_is_no_rule():
    with pytest.raises(TypeError, match="`load` reads a file"):
        evaluate([2.0, -2.0], [1, 0]).check("rule.json")
