"""Tasks whose rows are only right or wrong, through every interface."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Model, loader, trainer

from lightning_selective import Groups, SelectiveCallback, SelectiveModel, SelectiveMonitor, evaluate
from lightning_selective.cli import main

OF_CLASSES = re.compile(r"class|positive|negative|softmax|logit|sensitiv|specific|margin|guessing", re.I)


def answers(rows=3000):
    """The confidence says much about topics a and b, and nothing about c, which is also harder."""
    rng = np.random.default_rng(0)
    topic, sure = rng.integers(3, size=rows), rng.integers(-300, 300, rows) / 100
    ok = rng.random(rows) < np.where(topic == 2, 0.55, 1 / (1 + np.exp(-1.5 - sure)))
    return pd.DataFrame({"ok": ok, "sure": sure, "topic": np.array(list("abc"))[topic], "code": topic})


def report_of(frame, **options):
    return evaluate(correct=frame.ok, confidence=frame.sure, groups=frame.topic, **options)


def literal_accuracy(frame, coverage):
    threshold = frame.sure.sort_values().iloc[-round(coverage * len(frame))]
    return frame[frame.sure >= threshold].groupby("topic").ok.mean().tolist()


def test_the_numbers_are_those_of_a_literal_count_and_no_word_is_about_classes():
    frame = answers()
    report = report_of(frame, table=frame[["topic"]])
    assert report.to_frame(0.5).accuracy.tolist() == pytest.approx(literal_accuracy(frame, 0.5))
    assert [group.below_reference for group in report.verdict.groups] == [False, False, True]
    found = report.find_groups()
    assert found[0].conditions == {"topic": "c"} and found[0].label is None
    nothing = evaluate(correct=frame.ok, confidence=frame.sure, table={"side": frame.index % 2}).find_groups()
    certificates = [report.certify(accuracy=0.4), report.certify(accuracy=0.9), report.certify(review=0.3)]
    assert [each.certified for each in certificates] == [True, False, True]
    titles = [axes.get_title(side) for axes in report.plot().axes for side in ("left", "center")]
    said = [report, found, nothing, *certificates, *report.scalars(), *report.to_frame(), *report.criteria, *titles]
    assert not OF_CLASSES.findall(" ".join(map(str, said)))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
    fresh = evaluate(
        correct=frame.ok, confidence=frame.sure + 0.003, groups=found.groups, table=frame[["code", "topic"]]
    )
    assert fresh.group_names[0] == "topic = c"


@pytest.mark.parametrize(
    "change",
    [
        np.exp,
        lambda x: x - 1e9,
        lambda x: x * 5e307,
        lambda x: -np.exp(-200 * x),
        lambda x: (100 * x).round().astype(int),
    ],
)
def test_only_the_order_of_the_confidence_matters(change):
    frame = answers()
    changed = frame.assign(sure=change(frame.sure))
    first, second = (report_of(each, table=each[["topic"]]) for each in (frame, changed))
    assert str(first) == str(second) and str(first.find_groups()) == str(second.find_groups())
    again = evaluate(correct=changed.ok, confidence=changed.sure, groups=second.find_groups().groups, table=changed)
    assert "found on these rows" in again.certify(accuracy=0.4).message
    pd.testing.assert_frame_equal(first.to_frame(0.3), second.to_frame(0.3))
    for goal in ({"accuracy": 0.45}, {"review": 0.4}):
        one, two = first.certify(**goal), second.certify(**goal)
        assert one.certified and (one.accuracy, one.group_coverage) == (two.accuracy, two.group_coverage)
        printed = float(re.search(r"at least (\S+) gives|$", two.message)[1] or two.threshold)
        assert ((frame.sure >= one.threshold) == (changed.sure >= printed)).all()


def test_without_groups_there_is_one_and_even_a_weak_model_can_be_certified():
    frame = answers()
    report = evaluate(correct=frame.ok & (frame.index % 3 == 0), confidence=frame.sure)
    certificate = report.certify(review=0.2)
    assert report.group_names == ("all rows",) and certificate.certified and 0.2 < certificate.accuracy < 0.3
    assert not OF_CLASSES.findall(f"{report} {certificate}")
    clustered = evaluate(correct=frame.ok, confidence=frame.sure, groups=Groups(cluster="code"), table=frame)
    assert clustered.group_names == ("all rows",) and "clustered by 'code'" in clustered.reading


def test_graded_scores_and_what_needs_classes_are_refused():
    frame = answers()
    with pytest.raises(ValueError, match="graded score"):
        evaluate(correct=[1, 0.5, 0], confidence=[3, 2, 1])
    assert "2 rows counted, 1 left out" in evaluate(correct=[1, np.nan, 0], confidence=[3, 2, 1]).reading
    with pytest.raises(TypeError, match="`correct` and `confidence`"):
        evaluate(correct=frame.ok)
    for options in (
        {"labels": ["x"]},
        {"decision_threshold": 0.2},
        {"cross_with_label": True},
        {"input_type": "logits"},
    ):
        with pytest.raises(ValueError, match="needs classes"):
            report_of(frame, **options)
    report = report_of(frame)
    with pytest.raises(ValueError, match="needs classes"):
        report.triage(missed=0.1, review=0.2)
    with pytest.raises(ValueError, match="needs classes"):
        report.certify(accuracy=0.4, class_accuracy=0.4)
    with pytest.raises(ValueError, match=r"confidence < certificate\.threshold"):
        SelectiveModel(torch.nn.Identity(), report.certify(accuracy=0.4))


@pytest.mark.parametrize("exact", [True, False])
def test_the_monitor_counts_batches(exact):
    frame, monitor = answers(), SelectiveMonitor(3, exact=exact)
    for ok, sure, code in loader(*(torch.tensor(frame[name]) for name in ("ok", "sure", "code"))):
        monitor.update(correct=ok, confidence=sure, groups=code)
    accuracy = monitor.compute().to_frame(0.5).accuracy.tolist()
    assert accuracy == pytest.approx(literal_accuracy(frame, 0.5), abs=1e-6 if exact else 0.02)
    with pytest.raises(ValueError, match="unlike earlier"):
        monitor.update(sure, ok.long(), code)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_validation_step_returns_them(dtype):
    def step(module, batch):
        ok, sure, code = (column.flip(0) for column in batch)
        return {"correct": torch.tensor(ok.tolist()), "confidence": (100 * sure).round().to(dtype), "group": code}

    frame, model = answers(), Model()
    model.validation_step = lambda batch, *_: step(model, batch)
    rows = loader(*(torch.tensor(frame[name]) for name in ("ok", "sure", "code")), batch_size=500)
    callback = SelectiveCallback(3)
    (logged,) = trainer(callback).validate(model, rows, verbose=False)
    assert callback.report.to_frame(0.5).accuracy.tolist() == pytest.approx(literal_accuracy(frame, 0.5))
    assert logged and not OF_CLASSES.findall(" ".join([*logged, str(callback.report)]))
    with pytest.raises(ValueError, match="needs classes"):
        trainer(SelectiveCallback(3, repair=True)).validate(model, rows, verbose=False)


def test_the_audit_reaches_into_nested_lines(capsys):
    frame = answers()
    with open("samples.jsonl", "w") as file:
        for row in frame.itertuples():
            record = {"doc": {"subject": row.topic}, "acc": float(row.ok), "f1": 0.5, "reply": {"sure": row.sure}}
            print(json.dumps(record), file=file)
    command = ["audit", "samples.jsonl", "--confidence", "reply.sure", "--correct"]
    limits = ["--certify", "0.4", "--min-worst-accuracy", "0.4", "--find", "--html", "page.html"]
    for groups in ([], ["--group", "doc.subject"]):
        assert main([*command, "acc", *groups, *limits]) == 0
        assert not OF_CLASSES.findall("".join(capsys.readouterr()))
    assert main([*command, "acc", *groups, "--json"]) == 0
    numbers = json.loads(capsys.readouterr().out)
    at = np.abs(np.array(numbers["requested_coverage"]) - 0.5).argmin()
    assert [each[at] for each in numbers["group_accuracy"]] == pytest.approx(literal_accuracy(frame, 0.5))
    assert main([*command, "f1"]) == 2 and "graded" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*command, "acc", "--missed", "0.1", "--review", "0.1"])
    assert "triage takes" in capsys.readouterr().err


def test_real_language_models(real_data):
    frame = pd.read_csv(real_data / "llm/answers.csv.gz")
    models = [name.removeprefix("correct_") for name in frame if name.startswith("correct_")]
    reports = {
        model: evaluate(correct=frame[f"correct_{model}"], confidence=frame[f"logodds_{model}"], groups=frame.task)
        for model in models
    }
    assert all(report.verdict.groups[-1].below_reference for report in reports.values())  # WinoGrande
    scalars, truthful = reports["Llama3-8b"].scalars(), reports["Llama3-8b"].to_frame(0.5).loc["truthfulqa"]
    found = [
        scalars["accuracy"],
        scalars["accuracy_cov50"],
        *truthful[["full_accuracy", "accuracy", "agnostic_accuracy"]],
    ]
    assert found == pytest.approx([0.607, 0.754, 0.406, 0.491, 0.575], abs=5e-4)


ANSWERS = {
    "argmax": lambda z, y: z.argmax(1) == y,
    "not unequal": lambda z, y: ~(z.argmax(1) != y),
    "as floats": lambda z, y: z.argmax(1).eq(y).float(),
    "changed": lambda z, y: z.argmax(1) // 2 == y,
    "exact match": lambda z, y: (torch.stack([z, z.flip(1).abs()], 1).argmax(2) == torch.stack([y, y], 1)).all(1),
}


@pytest.mark.parametrize("order", [lambda x: slice(None), lambda x: x[:, 0].argsort()], ids=["in order", "sorted"])
@pytest.mark.parametrize("name", ANSWERS)
def test_a_comparison_with_the_target_keeps_the_groups_of_its_rows(name, order):
    torch.manual_seed(0)
    x, y, groups = torch.randn(200, 4), torch.randint(3, (200,)), torch.randint(3, (200,))
    model, network = Model(), torch.nn.Linear(4, 3)

    def step(batch, *_):
        rows = order(batch[0])
        logits = network(batch[0][rows])
        return {"correct": ANSWERS[name](logits, batch[1][rows]), "confidence": logits.softmax(1).amax(1)}

    model.validation_step = step
    callback = SelectiveCallback(3, group_key=2)
    trainer(callback).validate(model, loader(x, y, groups, batch_size=50), verbose=False)
    is_right = ANSWERS[name](network(x), y).bool()
    assert callback.curves.group_count_correct.tolist() == groups[is_right].bincount(minlength=3).tolist()


def test_a_whole_number_other_than_0_and_1_is_not_taken_for_wrong():
    with pytest.raises(ValueError, match="1 row.* neither true nor false"):
        evaluate(correct=[0, 1, 2, 1], confidence=[1.0, 2.0, 3.0, 4.0])
