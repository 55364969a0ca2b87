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
    assert found[0].interval[0] < 0.5 < found[0].interval[1] and "<b>" not in found._repr_html_()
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


def test_clusters_stay_whole_and_count_once():
    false = {True: 0, False: 0}
    for seed in range(8):
        z, y, table = finding.simulate(300, 6, 0.1, 0, seed)
        rows = np.arange(300).repeat(20)
        for is_told in false:
            report = evaluate(z[rows], y[rows], table=table.iloc[rows], clusters=rows if is_told else None)
            false[is_told] += bool(report.find_groups())
    assert false[True] <= 1 and false[False] == 8


def test_the_callback_finds_the_same_when_rows_are_shuffled_and_certifying_on_them_is_loud():
    scores, target = with_failures(FAILING["text"][0])
    expected = evaluate(scores.astype("float32"), target, table=TABLE).find_groups()
    rows = loader(torch.tensor(scores).float(), torch.tensor(target), batch_size=500, shuffle=True)
    model, options = Model(lambda m, b: F.cross_entropy(*b)), {"figure": False, "verbose": False}
    trainer(callback := SelectiveCallback(dataset_groups={"test": TABLE}, **options)).test(model, rows, verbose=False)
    assert callback.report.find_groups().findings == expected.findings
    callback = SelectiveCallback(groups=expected.groups, dataset_groups={"test": TABLE}, **options)
    trainer(callback).test(model, rows, verbose=False)
    with pytest.warns(UserWarning, match="rows on which the groups were found"):
        callback.report.certify(accuracy=0.4)
    with quiet():
        evaluate(*with_failures(FAILING["text"][0], seed=5), expected.groups, table=TABLE).certify(accuracy=0.4)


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
