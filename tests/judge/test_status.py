"""One status at one coverage, and the three lines that explain it."""

import json

import numpy as np
import pandas as pd
import pytest
from toys import Model, data, loader, trainer, watch

from lightning_selective import evaluate, verdict
from lightning_selective.cli import main
from lightning_selective.display.summarize import summarize_report


def rows(accuracies, sizes=2000, signal=0.0, seed=0):
    """Logits, targets and groups. A right row is surer by ``signal``."""
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(len(accuracies)), sizes)
    is_right = random.random(len(groups)) < np.take(accuracies, groups)
    target = random.integers(2, size=len(groups))
    size = np.exp(0.3 * random.normal(signal * is_right))
    return np.where(is_right == target, size, -size), target, groups


@pytest.mark.parametrize(
    ("accuracy", "size", "status"),
    [(0.0, 12, "serious"), (0.5, 300, "serious"), (0.85, 2000, "caution"), (0.93, 20_000, "ok")],
)
def test_a_failing_group_gets_no_all_clear(accuracy, size, status):
    result = evaluate(*rows([0.95, accuracy], [5000, size]), group_names=["town", "site"]).verdict
    assert (result.status, result.serious, result.coverage) == (status, status == "serious", 0.8)
    assert "site" in result.lines[0] and "site" in result.lines[1]
    assert ("could hide a gap" in result.lines[0]) == (status == "ok")


def test_another_coverage_neither_sets_the_status_nor_leads():
    logits, target, groups = rows([0.98, 0.98, 0.32], [20_000, 20_000, 300])
    is_wrong = (logits > 0) != target
    logits[is_wrong & (groups == 1) & (abs(logits) > 1)] *= 3  # it shows only among the surest rows
    healthy = evaluate(logits[:40_000], target[:40_000], groups[:40_000])
    assert healthy.verdict.alarm and healthy.verdict.status == "ok"
    assert verdict(healthy.curves, coverage=0.1).status == "serious"
    lines = evaluate(logits, target, groups).verdict.lines
    assert "group 2" in lines[0] and "group 1" not in " ".join(lines[:3])


def test_a_starved_class_is_shown_to_lose():
    random = np.random.default_rng(0)
    target = (random.random(20_000) < 0.05).astype(int)
    logits = np.where(target, random.normal(-0.2, 0.3, 20_000), -1 - random.random(20_000))
    logits[(target == 1) & (random.random(20_000) < 0.1)] = 4.0
    report = evaluate(logits, target, np.arange(20_000) % 2)
    before, after = report.curves.sensitivity[[0, 40]].tolist()
    assert report.verdict.sacrificed_class == 1 and after > before
    right = np.mean(logits[target == 1] == 4)
    assert f"{right:.1%} of them get a right answer, against {before:.1%}" in report.verdict.lines[0]
    assert f"{after:.1%}" not in " ".join(report.verdict.lines[:3])


def test_advice_knows_what_was_done():
    report = evaluate(*rows([0.95, 0.83], signal=1))
    assert "certify a threshold" in report.verdict.lines[2] and "group DRO" in report.verdict.lines[2]
    assert "group DRO" not in report.with_fields(in_use=("dro",)).verdict.lines[2]
    assert "repair the model" not in report.with_fields(in_use=("repair",)).verdict.lines[2]
    certificate = report.certify(accuracy=0.9)
    assert report.verdict.coverage == pytest.approx(certificate.coverage, abs=1e-4)
    assert "certified" in report.verdict.lines[2] and "certify" not in report.verdict.lines[2]
    report.certify(accuracy=0.9999)
    assert "o threshold could be certified" in report.verdict.lines[2] and report.verdict.coverage == 0.8


def test_a_second_opinion_at_its_ceiling_points_to_the_refit():
    report = evaluate(*rows([0.95, 0.5], [9000, 1000], signal=3))
    step = report.with_fields(in_use=("repair", "second opinion"), coverage=0.9).verdict.lines[2]
    ceiling = report.to_frame(1.0)["accuracy"].iloc[1] / report.to_frame(0.9)["accuracy"].iloc[1]
    assert f"at most {ceiling:.1%}" in step and "refit" in step


def test_sizes_use_the_weights_and_say_so():
    sample = rows([0.99, 0.7, 0.7], 3000)
    assert evaluate(*sample, group_weights=[1, 1, 1]).verdict.status == "caution"
    report = evaluate(*sample, group_weights=[8, 1, 1])
    assert report.verdict.status == verdict(report.curves).status == "serious"
    assert "weighted" in report.verdict.lines[0] and "weighted" not in str(evaluate(*sample))


@pytest.mark.parametrize("copies", [1, 10])
def test_false_findings_stay_under_five_percent(copies):
    found = 0
    for seed in range(60):
        logits, target, groups = (np.repeat(each, copies) for each in rows([0.8] * 4, 60, seed=seed))
        clusters = np.arange(len(groups)) // copies if copies > 1 else None
        found += evaluate(logits, target, groups, clusters=clusters, confidence=abs(logits)).verdict.status != "ok"
    assert found <= 3


def test_later_looks_need_more_evidence():
    report = evaluate(*rows([0.9, 0.75], 400))
    assert [report.with_fields(look=look).verdict.status for look in (0, 10**6)] == ["caution", "ok"]


@pytest.mark.parametrize("look", [100, 10**6])
def test_no_later_look_clears_what_one_look_calls_serious(look):
    report = evaluate(*rows([0.9, 0.55], [3000, 25], seed=3), group_names=["town", "site"])
    late = report.with_fields(look=look)
    assert (report.verdict.status, late.verdict.status) == ("serious", "caution")
    assert late.verdict.lines[0] == report.verdict.lines[0] and "Do not ship" in late.verdict.lines[2]
    # A certificate is a decision, which is taken once.
    assert late.certify(accuracy=0.2).certified and late.verdict.serious


def test_every_group_with_a_serious_finding_is_named_first():
    report = evaluate(*rows([0.95, 0.3, 0.4], [5000, 200, 200]), group_names=["town", "coast", "hills"])
    assert "coast" in report.verdict.lines[0] and "hills" in report.verdict.lines[0]


def test_of_a_sweep_only_the_runs_that_fail_a_group_are_flagged():
    """Every run has a small gap to its reference that so many rows prove, and only three have a large gap."""
    verdicts = []
    for seed in range(19):
        logits, target, groups = rows([0.9, 0.6 if seed < 3 else 0.9], 20_000, signal=1, seed=seed)
        logits[(groups == 1) & ((logits > 0) != target)] *= 1.08
        verdicts.append(evaluate(logits, target, groups).verdict)
    assert sum(each.alarm for each in verdicts) >= 16
    assert [each.status for each in verdicts] == ["serious"] * 3 + ["ok"] * 16


def test_of_many_labels_only_the_failing_one_is_flagged():
    columns = [rows([0.9, 0.5 if seed == 5 else 0.9], 400, seed=seed) for seed in range(14)]
    logits, target = (np.stack([column[part] for column in columns], 1) for part in (0, 1))
    report = evaluate(logits, target, columns[0][2], labels=list("abcdefghijklmn"))
    assert [label for label, each in report.labels.items() if each.verdict.status != "ok"] == ["f"]
    assert report.verdict.status == "serious" and report.verdict.lines[0].startswith("f: ")


def test_the_terminal_the_summary_and_the_audit_say_the_same(capsys):
    logits, target, groups = rows([0.95, 0.6])
    table = pd.DataFrame({"z": logits, "y": target, "site": np.take(["a", "b"], groups)})
    table.to_csv("rows.csv", index=False)
    report = evaluate(logits, target, table.site)
    summary = summarize_report(report)
    assert (summary["status"], summary["status_coverage"]) == ("serious", 0.8)
    assert str(report).splitlines()[1:4] == summary["verdict"][:3]
    command = "audit rows.csv --logits z --target y --group site"
    main(f"{command} --json".split())
    assert json.loads(capsys.readouterr().out)["verdict"][:3] == summary["verdict"][:3]
    main(f"{command} --coverage 0.5".split())
    assert "serious, when the model answers 50%" in capsys.readouterr().out


@pytest.mark.parametrize("weights", [None, [3498, 184, 56, 1057]])
def test_on_waterbirds_erm_is_serious_and_dro_is_caution(waterbirds, weights):
    for model, status in (("erm_logit", "serious"), ("dro_logit", "caution")):
        result = evaluate(waterbirds[model], waterbirds["y"], waterbirds["group"], group_weights=weights).verdict
        assert result.status == status and "group 2" in result.lines[0]


def test_each_validation_of_a_fit_is_a_look_and_a_test_is_none():
    callback, model, batches = watch(), Model(), loader(*data())
    fitted = trainer(callback, max_epochs=3)
    fitted.fit(model, batches, batches)
    assert "This is validation 3." in str(callback.report)
    fitted.test(model, batches, verbose=False)
    assert "This is validation" not in str(callback.report)
