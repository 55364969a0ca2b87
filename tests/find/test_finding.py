"""The search for groups."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.nn import functional as F
from toys import Model, loader, quiet, trainer

from benchmarks import finding
from lightning_selective import Groups, SelectiveCallback, evaluate
from lightning_selective.cli import main


def with_failures(is_failing, seed=0, classes=2):
    """Scores that are wrong on half of the failing rows of class 1, and on a twentieth of all others."""
    random, rows = np.random.default_rng(seed), len(is_failing)
    target = random.integers(classes, size=rows)
    is_wrong = random.random(rows) < np.where(np.asarray(is_failing) & (target == 1), 0.5, 0.05)
    return np.eye(classes)[(target + is_wrong) % classes] * (2 + random.random((rows, 1))), target


def people(rows=6000):
    random = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "site": pd.Categorical(random.choice(["north", "south", "<b>east</b>"], rows)),
            "age": random.integers(18, 90, rows),
            "smoker": random.random(rows) < 0.3,
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), "D"),
            "weight": np.where(random.random(rows) < 0.15, np.nan, random.normal(70, 10, rows)),
            "row_id": np.arange(rows),
            "note": [f"note {number}" for number in range(rows)],
        }
    )


TABLE = people()
FAILING = {
    "text": (TABLE.site == "<b>east</b>", {"site": "<b>east</b>"}),
    "a number": (TABLE.age >= 75, {"age": (75, None)}),
    "a band": (TABLE.age.between(40, 59), {"age": (40, 60)}),
    "a pair": (TABLE.smoker & (TABLE.site == "north"), {"site": "north", "smoker": True}),
    "missing": (TABLE.weight.isna(), {"weight": None}),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_planted_group_is_found_and_nothing_else(name, classes):
    is_failing, conditions = FAILING[name]
    scores, target = with_failures(is_failing, classes=classes)
    table = TABLE.assign(truth=np.array(["a", "b", "c"])[target], sure=scores[:, 1])
    with quiet():
        found = evaluate(scores, target, table=table).find_groups()
    assert [(each.label, each.conditions) for each in found] == [(1, conditions)]
    assert set(found.left_out) == {"row_id", "note", "truth", "sure"} and "'truth'" in str(found)
    accuracy = (scores.argmax(1) == target)[is_failing & (target == 1)].mean()
    assert found[0].interval[0] < accuracy < found[0].interval[1] and "<b>" not in found._repr_html_()
    counts = evaluate(scores, target, found.groups, table=table).to_frame()["rows"]
    assert counts.tolist() == np.bincount(target[is_failing], minlength=classes).tolist()


def test_a_date_is_cut_at_a_round_day_and_the_groups_go_into_a_config():
    from jsonargparse import ArgumentParser

    scores, target = with_failures(TABLE.seen >= "2023-04-01")
    found = evaluate(scores, target, table=TABLE).find_groups()
    assert re.fullmatch(r"seen from 2023-0[345]-01", found[0].name)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--groups", type=Groups)
    build = getattr(parser, "instantiate", None) or parser.instantiate_classes
    config = {"class_path": "lightning_selective.Groups", "init_args": json.loads(json.dumps(found.groups.to_config()))}
    loaded = build(parser.parse_object({"groups": config})).groups
    frames = [evaluate(scores, target, each, table=TABLE).to_frame() for each in (found.groups, loaded)]
    pd.testing.assert_frame_equal(*frames)


def test_the_figures_are_of_one_half_and_the_test_is_fishers():
    is_failing = FAILING["text"][0]
    scores, target = with_failures(is_failing)
    (found,) = evaluate(scores, target, table=TABLE).find_groups(coverage=1.0, columns=["site"])
    assert 0.4 < found.rows / (is_failing & (target == 1)).sum() < 0.6
    rest = (target == 1).sum() // 2 - found.kept
    counts = np.rint(
        [
            [found.kept * (1 - found.accuracy), found.kept * found.accuracy],
            [rest * (1 - found.rest_accuracy), rest * found.rest_accuracy],
        ]
    )
    assert np.log(found.p_value) == pytest.approx(np.log(stats.fisher_exact(counts, "greater")[1]), rel=0.1)


def test_noise_seldom_gives_a_finding_and_says_what_could_be_missed():
    results = [
        evaluate(z, y, table=table).find_groups()
        for z, y, table in (finding.simulate(2000, 10, 0.1, 0, seed) for seed in range(60))
    ]
    assert sum(map(bool, results)) <= 5
    assert "could have been missed" in str(next(each for each in results if not each))


def test_a_weak_group_is_reported_only_at_its_own_share_of_delta():
    draws = (finding.simulate(2000, 10, 0.1, 0.08, seed) for seed in range(30))
    p_values = [each.p_value for z, y, table in draws for each in evaluate(z, y, table=table).find_groups()]
    assert p_values and max(p_values) <= 0.05


def patients(count, size, seed, attributes=4):
    """Patients who differ in how often the model errs, with columns of noise about each patient."""
    random, patient = np.random.default_rng(seed), np.arange(count).repeat(size)
    target = random.integers(2, size=len(patient))
    is_wrong = random.random(len(patient)) < random.beta(0.4, 1.6, count)[patient]
    table = finding.noise(count, attributes, random).iloc[patient].reset_index(drop=True) if attributes else {}
    table = pd.DataFrame({**table, "shift": random.integers(3, size=len(patient))})
    return (1 + random.random(len(patient))) * np.where(is_wrong == target, -1, 1), target, table, patient


def through(way, scores, target, table, tmp_path, capsys):
    """The text of a search at full coverage."""
    if way == "audit":
        table.assign(z=scores, y=target).to_csv(tmp_path / "rows.csv", index=False)
        main(["audit", str(tmp_path / "rows.csv"), "--logits", "z", "--target", "y", "--coverage", "1", "--find"])
        return capsys.readouterr().out
    if way == "evaluate":
        return str(evaluate(scores, target, table=table).find_groups(coverage=1.0))
    callback = SelectiveCallback(dataset_groups={"test": table}, figure=False, verbose=False)
    rows = loader(torch.tensor(np.outer(scores, [0, 1])).float(), torch.tensor(target), batch_size=1000)
    trainer(callback).test(Model(lambda m, b: F.cross_entropy(*b)), rows, verbose=False)
    return str(callback.report.find_groups(coverage=1.0))


@pytest.fixture(params=["evaluate", "callback", "audit"])
def search(request, tmp_path, capsys):
    return lambda *rows: through(request.param, *rows, tmp_path, capsys)


def test_a_perfect_shortcut_is_found(search):
    target = np.random.default_rng(0).integers(2, size=len(TABLE))
    text = search(np.where(TABLE.smoker, 2.0, -2.0), target, TABLE)
    for label, smoker in [(0, True), (1, False)]:
        size = ((target == label) & (TABLE.smoker == smoker)).sum()
        assert f"class {label} with smoker = {smoker} ({size:,} rows) is right on 0.0%".lower() in text.lower()
    assert "risk factor" in text and "overlap" in text


def test_a_copy_of_the_prediction_hides_no_other_group():
    scores, target = with_failures(FAILING["text"][0])
    found = evaluate(scores, target, table=TABLE.assign(said=scores.argmax(1))).find_groups()
    assert {"site": "<b>east</b>"} in [each.conditions for each in found]


def test_a_class_that_is_never_predicted_does_not_stop_the_search(search):
    random = np.random.default_rng(0)
    target = (random.random(len(TABLE)) < 0.02).astype(int)
    assert "No failing group was found in 5 column(s)" in search(-1 - random.random(len(TABLE)), target, TABLE)


def test_a_person_is_never_shown(search):
    scores, target, table, patient = patients(300, 40, 0, attributes=0)
    text = search(scores, target, table.assign(who=[f"Mx Doe {each}" for each in patient]))
    assert "Doe" not in text and "'who' repeat" in text


@pytest.mark.parametrize("as_id", [lambda ids: 7 * ids + 1000, lambda ids: [f"p{each}" for each in ids]])
@pytest.mark.parametrize(("count", "size", "attributes"), [(15, 200, 4), (40, 75, 0), (200, 15, 4), (1000, 3, 4)])
def test_ids_that_repeat_give_no_false_groups(as_id, count, size, attributes):
    false = 0
    for seed in range(10):
        scores, target, table, patient = patients(count, size, seed, attributes)
        found = evaluate(scores, target, table=table.assign(x=as_id(patient))).find_groups()
        assert found.groups.cluster == "x"
        false += bool(found)
    assert false <= 1


def test_ids_count_when_other_columns_are_named_and_crossed_ids_are_refused():
    scores, target, table, patient = patients(200, 30, 0)
    assert evaluate(scores, target, table=table.assign(x=patient)).find_groups(columns=["shift"]).groups.cluster == "x"
    doctor = np.random.default_rng(0).integers(60, size=len(patient))
    scores = np.where(doctor % 3 == 0, -scores, scores)
    with pytest.raises(ValueError, match="clusters by both"):
        evaluate(scores, target, table=table.assign(x=patient, doctor_id=doctor)).find_groups()


def test_a_measurement_that_moves_the_errors_smoothly_is_no_id():
    age = np.random.default_rng(3).integers(18, 90, 200_000)
    is_failing = np.random.default_rng(4).random(len(age)) < (age - 18) / 72
    found = evaluate(*with_failures(is_failing), table={"age": age}).find_groups()
    assert "age" in found[0].conditions and found.groups.cluster is None


def test_one_failing_site_of_forty_is_no_id():
    site = np.random.default_rng(3).integers(40, size=12_000)
    found = evaluate(*with_failures(site == 7), table={"site": [f"s{each}" for each in site]}).find_groups()
    assert found[0].conditions == {"site": "s7"} and found.groups.cluster is None


@pytest.mark.parametrize("is_failing", [FAILING["text"][0], np.zeros(len(TABLE), dtype=bool)])
def test_found_groups_keep_the_clusters(is_failing):
    scores, target = with_failures(is_failing)
    table = TABLE.assign(x=np.arange(len(TABLE)) // 3)
    for given in ({"clusters": table.x.to_numpy()}, {"groups": Groups(cluster="x")}):
        found = evaluate(scores, target, table=table, **given).find_groups()
        assert found.groups.cluster == "x" and bool(found) == is_failing.any()
    found = evaluate(scores, target, table=TABLE, clusters=table.x).find_groups()
    with pytest.raises(ValueError, match="clusters"):
        evaluate(scores, target, found.groups, table=TABLE)


def test_compas_ties_give_the_coverage_reached(real_data):
    frame = pd.read_csv(real_data / "compas/scores.csv")
    found = evaluate(frame.decile_score - 4.5, frame.two_year_recid, table=frame).find_groups()
    assert "when 100% of the rows are answered" in found.summary and found


def test_nih_pneumonia_is_searched_by_patient(real_data, capsys):
    flags = ["--probabilities", "prob_Pneumonia", "--target", "y_Pneumonia", "--find"]
    main(["audit", str(real_data / "nih/predictions.csv"), *flags])
    text = capsys.readouterr().out
    assert "failing group" in text and "'patient' repeat" in text


def test_nih_patients_are_the_clusters_under_any_name(real_data):
    frame = pd.read_csv(real_data / "nih/predictions.csv").rename(columns={"patient": "x"})
    options = {"input_type": "probabilities", "decision_threshold": 0.12}
    for keys in (["x", "sex", "age", "view"], ["x", "age", "view"]):
        report = evaluate(frame.prob_Effusion, frame.y_Effusion, table=frame[keys], **options)
        assert report.find_groups().groups.cluster == "x"


def test_the_callback_finds_the_same_when_rows_are_shuffled_and_they_cannot_certify():
    scores, target = with_failures(FAILING["text"][0])
    expected = evaluate(scores.astype("float32"), target, table=TABLE).find_groups()
    rows = loader(torch.tensor(scores).float(), torch.tensor(target), batch_size=500, shuffle=True)
    model, options = Model(lambda m, b: F.cross_entropy(*b)), {"figure": False, "verbose": False}
    trainer(callback := SelectiveCallback(dataset_groups={"test": TABLE}, **options)).test(model, rows, verbose=False)
    assert callback.report.find_groups().findings == expected.findings
    callback = SelectiveCallback(groups=expected.groups, dataset_groups={"test": TABLE}, **options)
    trainer(callback).test(model, rows, verbose=False)
    refused = callback.report.certify(review=0.5)
    assert not refused.certified and "found" in refused.message


def test_a_search_that_cannot_be_made_says_why():
    scores, target = with_failures(FAILING["text"][0])
    for table, message in [
        (None, "no table to search"),
        (TABLE[["row_id"]], "no column that could describe"),
        (dict.fromkeys(range(201), TABLE.age), "at most 200 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(scores, target, table=table).find_groups()


def test_waterbirds_rare_groups_are_found_and_repaired(real_data):
    findings, before, after = finding.waterbirds()
    assert findings == [(0, {"place": 1}), (1, {"place": 0})] and before < 0.28 and after >= 0.86


@pytest.mark.parametrize("seed", [0, 1])
def test_the_halves_do_not_follow_data_that_was_simulated_with_the_same_seed(seed):
    random = np.random.default_rng(seed)
    site = random.random(8000) < 0.1
    is_correct = random.random(8000) < np.where(site, 0.68, 0.999)
    report = evaluate(correct=is_correct, confidence=random.random(8000), table={"site": site})
    assert [each.conditions for each in report.find_groups(seed=seed)] == [{"site": True}]


@pytest.mark.parametrize("size", [2, 6])
def test_codes_that_spell_one_number_stay_apart(size, capsys):
    code = np.random.default_rng(1).choice([f"{zero}{number}" for zero in ("", "0") for number in range(size)], 6000)
    scores, target = with_failures(code == "01")
    pd.DataFrame({"code": code, "z": scores[:, 1] - scores[:, 0], "y": target}).to_csv("rows.csv", index=False)
    main(["audit", "rows.csv", "--logits", "z", "--target", "y", "--find", "--json"])
    (search,) = json.loads(capsys.readouterr().out)["found"]
    assert [each["conditions"] for each in search["groups"]] == [{"code": "01"}]
