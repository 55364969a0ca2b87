"""Files that are easily misread, and outputs that could destroy the input."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_selective import Groups, SelectiveMonitor, evaluate
from lightning_selective.cli import main

INPUTS = Path(__file__).parents[1] / "inputs"
WARDS = pd.read_csv(INPUTS / "prediction_and_probability.csv")
PREDICTED = "--prediction prediction --target truth --group ward --confidence"
ROWS = "p,y\n0.9,1\n0.2,0\n0.6,0\n"
FLAGS = ["--probabilities", "p", "--target", "y"]


@pytest.fixture
def audit(capsys):
    def run(file, flags, code=0):
        if isinstance(file, pd.DataFrame):
            file.to_csv("rows.csv", index=False)
        path = "rows.csv" if isinstance(file, pd.DataFrame) else INPUTS / file
        assert main(["audit", str(path), *flags.split(), "--json"]) == code
        out, error = capsys.readouterr()
        return error if code == 2 else json.loads(out)

    return run


def accuracy_at(report, coverage):
    return report["accuracy"][np.abs(np.subtract(report["requested_coverage"], coverage)).argmin()]


SCORES_OF_ONE_CLASS = {
    "class 1": WARDS.probability,
    "class 0": 1 - WARDS.probability,
    "a percentage": 100 * WARDS.probability,
    "a logit": np.log(WARDS.probability / (1 - WARDS.probability)),
    "a log-probability": np.log(WARDS.probability),
    "rounded": WARDS.probability.round(1),
}


@pytest.mark.parametrize("kind", SCORES_OF_ONE_CLASS)
def test_the_score_of_one_class_is_no_confidence(audit, kind):
    frame = WARDS.assign(sure=SCORES_OF_ONE_CLASS[kind])
    words = frame.replace({name: {0: "owl", 1: "cat"} for name in ("truth", "prediction")})
    for each in (frame, words):
        assert "--probabilities" in audit(each, f"{PREDICTED} sure", 2)
        with pytest.raises(ValueError, match="score of that class"):
            evaluate(each.prediction, each.truth, confidence=each.sure)
    assert "score of that class" in audit(frame, "--probabilities probability --target truth --confidence sure", 2)
    monitor = SelectiveMonitor()
    logits, target, sure = (
        torch.tensor(each.to_numpy()) for each in (4.0 * frame.prediction - 2, frame.truth, frame.sure)
    )
    monitor.update(logits, target, confidence=sure)
    with pytest.raises(ValueError, match="score of that class"):
        monitor.compute()


def test_both_remedies_give_the_right_number(audit):
    frame = WARDS.assign(sure=np.maximum(WARDS.probability, 1 - WARDS.probability))
    surest = frame.nlargest(48, "sure")
    for flags in (f"{PREDICTED} sure", "--probabilities probability --target truth"):
        found = accuracy_at(audit(frame, flags), 0.8)
        assert found == pytest.approx((surest.truth == surest.prediction).mean()) == pytest.approx(0.896, abs=1e-3)


def test_a_real_confidence_may_part_the_classes(audit):
    rare = pd.DataFrame({"y": [0] * 98 + [1] * 2, "sure": [*np.linspace(0.6, 1, 98), 0.52, 0.55]})
    assert audit(rare.assign(said=rare.y), "--prediction said --confidence sure --target y")["accuracy"][0] == 1
    apart = pd.DataFrame({"y": [0] * 20 + [1] * 20, "s": [*np.linspace(0, 0.1, 20), *np.linspace(0.8, 1, 20)]})
    report = audit(apart, "--score s --decision-threshold 0.2 --target y")
    assert report["accuracy"][0] == 1 and report["thresholds"][-1] == pytest.approx(0.8)


def test_a_backwards_confidence_is_said_first(audit):
    lines = audit(WARDS, f"{PREDICTED} uncertainty")["verdict"]
    assert "runs backwards" in lines[0] and "decision-threshold" not in " ".join(lines)
    verdict = evaluate(WARDS.prediction, WARDS.truth, confidence=WARDS.uncertainty).verdict
    assert verdict.serious and verdict.lines[0] == lines[0]
    assert not evaluate(WARDS.prediction, WARDS.truth, confidence=-WARDS.uncertainty).verdict.backwards


def test_a_random_confidence_is_seldom_called_backwards():
    random = np.random.default_rng(0)
    logits = np.where(random.random(200) < 0.8, 2.0, -2.0)
    verdicts = [evaluate(logits, np.ones(200, int), confidence=random.random(200)).verdict for _ in range(40)]
    assert sum(verdict.backwards for verdict in verdicts) <= 3


@pytest.mark.parametrize("mark", ["-100", "-1", "?", "NA", "Unknown"])
def test_a_mark_is_never_counted_as_a_label(audit, mark):
    frame = pd.read_csv(INPUTS / "ignored_rows.csv", dtype=str).replace("-100", mark)
    flags = "--prediction said --confidence sure --target y --group site"
    error = audit(frame, flags, 2)
    assert "line 4" in error and "--skip-unlabelled" in error
    report = audit(frame, f"{flags} --skip-unlabelled")
    assert report["accuracy"][0] == 1 and "1 row(s) skipped" in report["reading"]
    assert audit(frame, f"{flags} --classes 0 1 {mark}")["accuracy"][0] == pytest.approx(0.8)


def test_a_share_of_votes_is_cut_at_a_half(audit):
    frame = pd.read_csv(INPUTS / "soft.csv")
    report, own = audit("soft.csv", "--logits logit --target share_yes"), evaluate(frame.logit, frame.share_yes)
    assert report["accuracy"][0] == own.curves.accuracy[0] == 0.75
    assert "½" in report["reading"] and "½" in own.reading
    crossed = audit(frame.assign(g="a"), "--logits logit --target share_yes --group g --cross-with-label")
    assert crossed["group_count"] == [3, 1]


def test_nested_records_and_pairs(audit, tmp_path):
    records = [json.loads(line) for line in (INPUTS / "choices.jsonl").read_text().splitlines()]
    as_text = [{**each, "answers": [[[str(a), str(b)]] for a, b in each["answers"]]} for each in records]
    (tmp_path / "text.json").write_text(json.dumps(as_text))
    pd.DataFrame(records).drop(columns="answers").to_parquet(tmp_path / "nested.parquet")
    for file, column in (
        ("choices.jsonl", "answers"),
        (tmp_path / "text.json", "answers"),
        (tmp_path / "nested.parquet", "scores"),
    ):
        report = audit(file, f"--logits {column} --target target --group item.topic")
        assert report["group_names"] == ["maps", "tides"] and report["group_count_correct"] == [2, 1]
    assert "'item.topic'" in audit("choices.jsonl", "--logits answers --target target --group item.kind", 2)


def test_a_saturated_probability_is_equal_to_one(capsys):
    assert main(["audit", str(INPUTS / "saturated.csv"), *FLAGS]) == 0
    message = capsys.readouterr().out
    assert "equal to 1" in message and "above 1" not in message


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_the_audit_and_evaluate_agree(audit, kind, classes):
    random = np.random.default_rng(classes)
    target, site = random.integers(classes, size=300), random.choice(["north", "south"], 300)
    scores = (random.normal(size=(300, classes)) + 2 * np.eye(classes)[target]).round(1)
    if kind == "probabilities":
        scores = torch.tensor(scores).softmax(1).numpy().round(2)
    frame = pd.DataFrame(scores).add_prefix("s").assign(y=target, site=site, person=np.arange(300) // 3)
    report = audit(frame, f"--{kind} {' '.join(frame.columns[:classes])} --target y --group site --cluster person")
    own = evaluate(scores, target, site, clusters=frame.person, input_type=kind, coverages=[0.8])
    for name, values in own.curves._asdict().items():
        np.testing.assert_allclose(np.array(report[name], dtype=float), values.double(), err_msg=name)


@pytest.mark.parametrize("name", ["rows", "./rows", "soft link", "hard link", "file://{}/rows", "truth"])
def test_the_page_never_replaces_an_input(name):
    for file in ("rows", "truth"):
        Path(file).write_text(ROWS)
    os.symlink("rows", "soft link")
    os.link("rows", "hard link")
    assert main(["audit", "rows", *FLAGS, "--truth", "truth", "--on", "p", "--html", name.format(Path.cwd())]) == 2
    assert Path("rows").read_text() == Path("truth").read_text() == ROWS


@pytest.mark.skipif(not shutil.which("sh"), reason="there is no shell here")
@pytest.mark.parametrize(
    "line", ["{} - --html in.csv < in.csv", "cat in.csv | {} - --html in.csv", "{} in.csv >> in.csv"]
)
def test_the_shell_cannot_make_it_overwrite_the_input(line):
    Path("in.csv").write_text(ROWS)
    command = f"{sys.executable} -m lightning_selective audit {' '.join(FLAGS)} --json"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(line.format(command), shell=True, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and ("overwrite" in result.stderr or "redirected" in result.stderr)
    assert Path("in.csv").read_text() == ROWS


def test_setting_a_page_aside_spares_the_input():
    Path("rows").write_text(ROWS)
    assert main(["audit", "rows", *FLAGS, "--html", "page"]) == 0
    page = Path("page").read_bytes()
    assert main(["audit", "page", *FLAGS, "--html", "page"]) == 2 and Path("page").read_bytes() == page
    Path("page.old").write_text("p,y\nx,1\n")
    assert main(["audit", "page.old", *FLAGS, "--html", "page"]) == 2
    assert Path("page.old").read_text() == "p,y\nx,1\n" and Path("page.old.old").read_bytes() == page


def test_a_failed_write_keeps_the_last_page():
    resource = pytest.importorskip("resource")
    Path("rows").write_text(ROWS)
    command = ["audit", "rows", *FLAGS, "--html", "out/page.html"]
    assert main(command) == 0
    page, limits = Path("out/page.html").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(page) // 2, limits[1]))
    try:
        code = main([*command, "--title", "Another"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and os.listdir("out") == ["page.html"] and Path("out/page.html").read_bytes() == page


def test_a_page_at_a_url():
    Path("rows").write_text(ROWS)
    memory, url = fsspec.filesystem("memory"), "memory://audit/page.html"
    assert main(["audit", "rows", *FLAGS, "--html", url]) == 0
    page = memory.cat_file(url)
    assert main(["audit", "absent", *FLAGS, "--html", url]) == 2
    assert b"No result" in memory.cat_file(url) and memory.cat_file(f"{url}.old") == page
    assert main(["audit", "rows", *FLAGS, "--html", "nowhere://page.html"]) == 2
    assert os.listdir() == ["rows"]


TRUTH = np.arange(40) % 2
LOGIT = np.linspace(1, 3, 40) * (2 * TRUTH - 1)


@pytest.mark.parametrize(
    "names", ["-1 1", "1 10", "9 10", "0 1", "ER- ER+", "<=5 >5", "I II", "cat car", "other car", "male female"]
)
@pytest.mark.parametrize("prefix", ["p_", "prob_mean_"])
def test_names_that_are_nearly_alike_still_give_the_order(audit, names, prefix):
    labels = names.split()
    columns = [prefix + label for label in labels]
    scores = pd.DataFrame(dict(zip(columns, [-LOGIT, LOGIT], strict=True)))
    truth = pd.DataFrame({f"y_{label}": at == TRUTH for at, label in enumerate(labels)})
    frame = scores.join(truth).assign(y=np.take(labels, TRUTH))
    for flags in (f"--target y --classes {names}", f"--labels {' '.join(truth)}"):
        assert audit(frame, f"--logits {columns[0]} {columns[1]} {flags}")["accuracy"][0] == 1
        assert "contradicts" in audit(frame, f"--logits {columns[1]} {columns[0]} {flags}", 2)
    assert evaluate(scores, frame.y).curves.accuracy[0] == 1
    for given in (labels, ["first", "second"]):
        assert evaluate(scores, truth, labels=given).curves.accuracy[0] == 1
        with pytest.raises(ValueError, match="contradicts"):
            evaluate(scores[columns[::-1]], truth, labels=given)


def test_two_classes_never_share_a_score_column(audit):
    frame = pd.DataFrame({"p_c": -LOGIT, "p_sharp": LOGIT, "y": np.take(["C", "C#"], TRUTH)})
    assert "--classes" in audit(frame, "--logits p_c p_sharp --target y", 2)
    with pytest.raises(TypeError, match="names no column"):
        evaluate(frame[["p_c", "p_sharp"]], frame.y)


def test_predicted_classes_keep_their_order(audit):
    flags = "--prediction said --confidence sure --target y"
    frame = pd.DataFrame({"y": np.arange(48) % 12, "said": np.arange(48) % 12, "sure": np.linspace(0, 1, 48)})
    own = evaluate(frame.said, frame.y, confidence=frame.sure)
    assert audit(frame, flags)["group_names"] == list(own.group_names) == [f"class {at}" for at in range(12)]
    grades = np.take(["low", "mid", "high"], frame.y % 3)
    report = audit(frame.assign(y=grades, said=grades), f"{flags} --classes low mid high")
    assert report["group_names"] == ["class low", "class mid", "class high"]


@pytest.mark.parametrize("target", [[0, 1, 2, 2, -1], ["0", "1", "2", "2", "?"]])
def test_evaluate_never_counts_a_mark_as_a_label(target):
    said, sure = [*target[:4], target[0]], [5, 4, 3, 2, 1]
    with pytest.raises(ValueError, match="without a label"):
        evaluate(said, target, confidence=sure)
    assert evaluate(said, [*target[:4], None], confidence=sure).curves.accuracy[0] == 1
    assert evaluate(said, pd.Categorical(target), confidence=sure).curves.accuracy[0] == pytest.approx(0.8)


@pytest.mark.parametrize("odd", ["[0, 0]", "[1, 1]", "[0.5, 0.5]"])
def test_one_odd_list_does_not_make_the_task_multi_label(audit, odd):
    frame = pd.DataFrame({"z": "[-2, 3]", "y": ["[0, 1]", "[1, 0]", odd]})
    error = audit(frame, "--logits z --target y", 2)
    assert "line 4" in error and "--labels" in error
    assert list(audit(frame, "--logits z --labels y")["labels"]) == ["y 0", "y 1"]


@pytest.mark.parametrize("values", [["north", "south"], [0, 1], [2019, 2021]])
def test_weights_whose_index_has_another_order_are_refused(values):
    site = pd.Series(np.take(values, TRUTH), name="site")
    counts = pd.Series(np.repeat(values, [1, 9])).value_counts()
    for groups in (site, site.to_frame()):
        with pytest.raises(ValueError, match="must have the order"):
            evaluate(LOGIT, np.ones(40), groups, group_weights=counts)
        report = evaluate(LOGIT, np.ones(40), groups, group_weights=counts.sort_index())
        assert report.curves.accuracy[0] == pytest.approx(0.9)


def test_a_search_passes_over_arrays_that_are_no_columns(audit, tmp_path):
    others = {"classes": ["cat", "dog"], "epoch": 3, "images": np.zeros((40, 2, 2)), "paths": np.full(40, None)}
    np.savez(tmp_path / "rows.npz", z=LOGIT, y=TRUTH, site=np.arange(40) // 20, **others)
    for columns in ("", "site"):
        (search,) = audit(tmp_path / "rows.npz", f"--logits z --target y --find {columns}")["found"]
        assert "in 1 column(s)" in search["text"][0]


def test_missing_flags_clusters_and_groups_are_read_as_evaluate_reads_them(audit):
    row = np.arange(len(WARDS))
    frame = WARDS.assign(flag=row % 3 - 1, patient=np.where(row % 4, row // 20, np.nan))
    flags = "--probabilities probability --target truth"
    arguments = frame.probability, frame.truth
    groups = Groups(flags=["flag"], cluster="patient")
    expected = evaluate(*arguments, groups, table=frame, input_type="probabilities").curves
    report = audit(frame, f"{flags} --flag flag --cluster patient")
    assert report["group_count"] == [(frame.flag == 1).sum()]
    assert report["group_accuracy_low"][0] == pytest.approx(expected.group_accuracy_low[0].tolist())

    # In a file, a group may be coded as −1, and is shown under that name.
    assert audit(frame, f"{flags} --group flag")["group_count"] == frame.groupby("flag").size().tolist()
    by_value = evaluate(*arguments, frame[["flag"]], input_type="probabilities")
    assert audit(frame, f"{flags} --attribute flag")["group_names"] == list(by_value.group_names)
