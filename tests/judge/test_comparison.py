"""Two models on the same rows, against a literal slow version."""

import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from lightning_selective import Groups, evaluate
from lightning_selective.cli import main


def two_models(rows=600, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"y": random.integers(2, size=rows), "g": random.integers(3, size=rows)})
    frame["patient"] = random.integers(rows // 4, size=rows)
    frame["site"] = random.integers(2, size=rows)
    margin = 0.5 + random.normal(size=rows) + random.normal(size=rows)[frame.patient]
    frame["old"] = (2 * frame.y - 1) * (margin + frame.g - 1)
    frame["new"] = (2 * frame.y - 1) * (margin + 0.5 * random.normal(size=rows) + 0.6 - 0.1 * frame.g)
    return frame


def wilson(rate, size, z):
    """The two roots of the score test."""
    roots = np.roots([1 + z**2 / size, -2 * rate - z**2 / size, rate**2])
    return roots.min(), roots.max()


def literal(frame, members, reports, coverage, delta, units):
    z = norm.isf(delta / 2 / len(members))

    def side(column, report, group):
        threshold = np.sort(frame[column].abs())[-math.ceil(coverage * len(frame))]
        kept = members[group] & (frame[column].abs() >= threshold)
        correct = (frame[column] > 0) == frame.y
        rate, size = correct[kept].mean(), kept.sum()
        residual = ((correct - rate) / size * kept).groupby(units).sum()
        # The effective size is the one behind the report's own 95% interval.
        low = float(report.curves_at((coverage,)).group_accuracy_low[group, 0])
        effective = brentq(lambda n: wilson(rate, n, norm.isf(0.025))[0] - low, 0.1, 1e6)
        return rate, size, residual, *wilson(rate, effective, z)

    new = [side("new", reports[0], group) for group in range(len(members))]
    old = [side("old", reports[1], group) for group in range(len(members))]

    def interval(ours, theirs):
        (b, n_b, r_b, l_b, u_b), (a, n_a, r_a, l_a, u_a) = ours, theirs
        rho = r_a @ r_b / math.sqrt((r_a @ r_a) * (r_b @ r_b)) if r_a.any() and r_b.any() else 0
        if rho > 0:
            rho = max(0, rho - 1 / (2 * math.sqrt(n_a * n_b * a * (1 - a) * b * (1 - b))))
        down, up = (math.sqrt(x**2 + y**2 - 2 * rho * x * y) for x, y in [(b - l_b, u_a - a), (u_b - b, a - l_a)])
        return a, b, b - a, b - a - down, b - a + up

    new_lowest, old_lowest = (min(sides, key=lambda each: each[0]) for sides in (new, old))
    low = min(interval(each, old_lowest)[3] for each in new)
    high = max(interval(new_lowest, each)[4] for each in old)
    return list(map(interval, new, old)), (new_lowest[0] - old_lowest[0], low, high)


@pytest.mark.parametrize("coverage", [1.0, 0.8, 0.4321])
@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_intervals_are_those_of_a_literal_version(coverage, clustered, overlap):
    frame = two_models()
    columns = ["g", "site"] if overlap else ["g"]
    members = [frame[name] == value for name in columns for value in sorted(set(frame[name]))]
    clusters = frame.patient if clustered else None
    reports = [evaluate(frame[model], frame.y, frame[columns], clusters=clusters) for model in ("new", "old")]
    comparison = reports[0].compare(reports[1], coverage=coverage, delta=0.1)
    by_group, lowest = literal(frame, members, reports, coverage, 0.1, frame.patient if clustered else frame.index)
    assert list(comparison.to_frame()) == ["baseline", "accuracy", "difference", "low", "high"]
    np.testing.assert_allclose(comparison.to_frame(), by_group, atol=1e-5)
    np.testing.assert_allclose(comparison.lowest, lowest, atol=1e-5)


def test_waterbirds(waterbirds):
    erm, dro = (evaluate(waterbirds[name], waterbirds["y"], waterbirds["group"]) for name in ("erm_logit", "dro_logit"))
    comparison = dro.compare(erm)
    frame = comparison.to_frame()
    assert comparison.lowest[1:] == pytest.approx((0.407, 0.523), abs=5e-4)
    assert tuple(frame.iloc[0][["low", "high"]]) == pytest.approx((-0.016, -0.004), abs=5e-4)
    assert frame.low.iloc[3] < 0 < frame.high.iloc[3]


def test_it_says_better_worse_or_not_shown_and_who_gains_and_loses():
    frame = two_models(4000)
    new, old = (evaluate(frame[model], frame.y, frame.g) for model in ("new", "old"))
    text = str(new.compare(pickle.loads(pickle.dumps(old))))
    assert "is better" in text and "gains on group 0" in text and "loses on group 2" in text
    assert "is worse" in str(old.compare(new))
    same = str(new.compare(new))
    assert "not shown" in same and "gains" not in same and "loses" not in same


def test_labels_and_weights_use_the_reports_own_thresholds():
    frame = two_models()
    options = {"labels": ["a", "b"], "group_weights": [10, 1, 1]}
    new = evaluate(frame[["new", "old"]].to_numpy(), frame[["y", "y"]].to_numpy(), frame.g, **options)
    old = evaluate(frame[["old", "old"]].to_numpy(), frame[["y", "y"]].to_numpy(), frame.g, **options)
    found = new.compare(old, label="a").to_frame()
    np.testing.assert_allclose(found.accuracy, new.labels["a"].curves_at((0.8,)).group_accuracy[:, 0], atol=1e-6)
    np.testing.assert_allclose(found.baseline, old.labels["a"].curves_at((0.8,)).group_accuracy[:, 0], atol=1e-6)
    assert new.compare(old, label="b").lowest[0] == 0
    with pytest.raises(ValueError, match="`label`"):
        new.compare(old)


def test_a_model_is_not_better_for_answering_none_of_its_worst_group():
    frame = two_models()
    silent = evaluate(frame.old.where(frame.g > 0, frame.old * 1e-9), frame.y, frame.g)
    comparison = silent.compare(evaluate(frame.old, frame.y, frame.g), coverage=0.5)
    assert np.isnan(comparison.lowest).all() and np.isnan(comparison.to_frame().difference.iloc[0])
    assert "cannot be compared" in str(comparison) and "no longer answers group 0" in str(comparison)


def test_a_group_under_min_rows_is_shown_but_not_judged():
    frame = two_models()
    frame = frame[(frame.g > 0) | (frame.index < 150)]
    groups = Groups({"g": [0, 1, 2]}, min_rows=100)
    new, old = (evaluate(frame[model], frame.y, groups, table=frame) for model in ("new", "old"))
    comparison = new.compare(old)
    found = comparison.to_frame()
    assert found.low.isna().tolist() == [True, False, False] and found.difference.notna().all()
    assert comparison.lowest[0] == found.accuracy[1:].min() - found.baseline[1:].min()


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda frame: frame[1:], {}, "numbers of rows"),
        (lambda frame: frame[::-1], {}, "targets"),
        (lambda frame: frame.assign(g=np.roll(frame.g, 1)), {}, "groups"),
        (lambda frame: frame.assign(g=frame.g.map("abc".__getitem__)), {}, "group names"),
        (lambda frame: frame.assign(patient=frame.patient // 2), {}, "clusters"),
        (lambda frame: frame, {"clusters": None}, "clusters"),
        (lambda frame: frame, {"group_weights": [1, 2, 3]}, "`group_weights`"),
    ],
)
def test_other_rows_are_refused(change, options, cause):
    frame = two_models()
    other = change(frame)
    baseline = evaluate(other.old, other.y, other.g, **{"clusters": other.patient} | options)
    with pytest.raises(ValueError, match=f"the {cause} differ"):
        evaluate(frame.new, frame.y, frame.g, clusters=frame.patient).compare(baseline)


def test_bad_arguments_are_refused():
    frame = two_models()
    report = evaluate(frame.new, frame.y, frame.g)
    with pytest.raises(TypeError, match="`baseline`"):
        report.compare(frame)
    for name in ("coverage", "delta"):
        with pytest.raises(ValueError, match=name):
            report.compare(report, **{name: 80})
    with pytest.raises(ValueError, match="exact=True"):
        report.compare(report.without_rows())


def test_right_or_wrong_answers_compare_as_the_classifier_behind_them():
    frame = two_models()
    options = {"groups": frame.g, "clusters": frame.patient}
    new, old = (evaluate(frame[model], frame.y, **options) for model in ("new", "old"))
    options["clusters"] = -frame.patient  # other ids, which only one of the two gets
    new_answers = evaluate(correct=(frame.new > 0) == frame.y, confidence=frame.new.abs(), **options)
    options["clusters"] = frame.patient
    old_answers = evaluate(correct=(frame.old > 0) == frame.y, confidence=frame.old.abs() ** 3 - 9, **options)
    pd.testing.assert_frame_equal(new_answers.compare(old_answers).to_frame(), new.compare(old).to_frame())


@pytest.mark.parametrize("cause", ["index", "column 'id'"])
def test_the_tables_ids_show_another_order_where_nothing_else_can(cause):
    frame = two_models().assign(id=lambda frame: "q" + frame.index.astype(str))
    other = frame[::-1] if cause == "index" else frame[::-1].reset_index(drop=True)
    new, old = (evaluate(correct=each.y, confidence=each.new, table=each) for each in (frame, other))
    assert new.compare(new).lowest[0] == 0
    with pytest.raises(ValueError, match=cause):
        new.compare(old)


def test_the_audit_compares_with_a_baseline_file(capsys, tmp_path):
    frame = two_models(4000).rename_axis("id")
    for model in ("new", "old"):
        frame.assign(logit=frame[model]).to_csv(f"{model}.csv")
    expected = evaluate(frame.new, frame.y, frame.g).compare(evaluate(frame.old, frame.y, frame.g), coverage=0.7)
    command = ["audit", "new.csv", "--logits", "logit", "--group", "g", "--coverage", "0.7", "--baseline", "old.csv"]
    assert main([*command, "--target", "y", "--on", "id"]) == 0
    assert str(expected) in capsys.readouterr().out
    for truth in ("--target", "--labels"):
        assert main([*command, truth, "y", "--json"]) == 0
        (found,) = json.loads(capsys.readouterr().out)["comparisons"]
        assert found["lowest"] == list(expected.lowest) and found["low"] == list(expected.to_frame().low)

    before = (tmp_path / "old.csv").read_bytes()
    assert main([*command, "--target", "y", "--html", "old.csv"]) == 2
    assert (tmp_path / "old.csv").read_bytes() == before
    frame.assign(logit=frame.old)[::-1].to_csv("old.csv")
    for flags, cause in ([], "targets differ"), (["--on", "id"], "same keys"):
        assert main([*command, "--target", "y", *flags]) == 2
        assert cause in capsys.readouterr().err


def test_a_group_within_one_cluster_shows_no_correlation():
    """Its residuals sum to 0 there, and rounding errors must not stand in for them."""
    for seed in range(8):
        frame = two_models(90, seed)
        clusters = frame.patient.where(frame.g > 0, -1)
        new, old = (evaluate(frame[model], frame.y, frame.g, clusters=clusters) for model in ("new", "old"))
        before, after, difference, low, _ = new.compare(old, coverage=1.0).to_frame().iloc[0]
        z = norm.isf(0.05 / 6)
        assert low == pytest.approx(
            difference - math.hypot(after - wilson(after, 1, z)[0], wilson(before, 1, z)[1] - before)
        )
