"""`SelectiveMonitor`, `evaluate`, what a `Report` offers, and the callback without groups."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from fairlearn.metrics import MetricFrame
from sklearn.metrics import accuracy_score, recall_score
from toys import Model, assert_close, assert_monitored, assert_same_curves, data, loader, trainer, watch

import lightning_selective as ls
from lightning_selective import Groups, SelectiveMonitor, evaluate
from lightning_selective.metrics.predictions import Predictions
from lightning_selective.metrics.processes import Processes
from lightning_selective.task import Task

X, Y, G = data(300)
LOGITS = X[:, 1] - X[:, 0]
NAMES = np.array(["east", "north", "south", "west"])
FRAME = pd.DataFrame({"site": NAMES[G], "sex": np.where(X[:, 2] > 0, "M", "F"), "patient": np.arange(300) // 3})
FINDINGS = (X[:, :3] + X[:, 3:] > 0).float().masked_fill(X[:, 3:] > 1.5, torch.nan)


def fed(monitor, *columns, size=37):
    for start in range(0, len(columns[0]), size):
        monitor.update(*(None if column is None else column[start : start + size] for column in columns))
    return monitor


@pytest.mark.parametrize("preds", [LOGITS, LOGITS[:, None], X[:, :2], X[:, :3].double()])
def test_the_monitor_agrees_with_the_functions(preds):
    confidence, clusters = X[:, 4], torch.arange(300) // 3
    report = fed(SelectiveMonitor(4), preds, Y, G, confidence, clusters).compute()
    assert isinstance(report, ls.Report) and "clustered by" in report.reading
    assert_monitored(report.curves, preds, Y, G, confidence=confidence, clusters=clusters)
    fairness = ls.GroupFairness(4)(preds, Y, G)
    assert_close([report.criteria[key] for key in fairness], list(fairness.values()))
    binned = fed(SelectiveMonitor(4, exact=False), preds, Y, G).compute()
    assert_same_curves(binned.curves, ls.SelectiveCurve(4, exact=False)(preds, Y, G))


@pytest.mark.parametrize("by_label", [None, ["no", "yes"]])
def test_each_of_several_labels_is_its_own_task(by_label):
    groups = Groups.from_table(FRAME, ["site", "sex"], by_label=by_label, cluster="patient")
    monitor = SelectiveMonitor(groups, labels=["a", "b", "c"], decision_threshold=[0.5, 0.3, 0.6])
    report = fed(monitor, X[:, :3], FINDINGS, FRAME).compute()
    for column, (label, threshold) in enumerate(zip("abc", [0.5, 0.3, 0.6], strict=True)):
        known = ~FINDINGS[:, column].isnan()
        alone = evaluate(
            X[known, column], FINDINGS[known, column], groups, table=FRAME[known.numpy()], decision_threshold=threshold
        )
        assert_same_curves(report.labels[label].curves, alone.curves)
    assert report.to_frame().index.names == ["label", "group"]


@pytest.mark.parametrize("options", [{}, {"exact": False}, {"num_groups": 4}])
def test_it_keeps_the_torchmetrics_contract(options):
    def build(**more):
        return SelectiveMonitor(**options, **more)

    rows = (X[:, :3], Y, G if "num_groups" in options else None)
    first, second = ([None if each is None else each[part] for each in rows] for part in (slice(100), slice(100, None)))
    expected = fed(build(), *rows).compute().scalars()
    with torch.inference_mode():
        monitor = fed(build(), *second)
        monitor.reset()
        fed(monitor, *first)
    merged, loaded = build(), build()
    merged.merge_state(monitor)
    for each in (monitor, loaded):
        each.persistent(True)
    loaded.load_state_dict(monitor.state_dict())
    collection = torchmetrics.MetricCollection({"a": build(), "b": build(min_gap=0.1)})
    fed(fed(collection, *first, size=100), *second)
    copies = [merged, loaded, pickle.loads(pickle.dumps(monitor)), copy.deepcopy(monitor).to(torch.bfloat16)]
    reports = [fed(each, *second).compute() for each in copies]
    assert monitor(*second).curves.group_count.sum() == 200
    for report in (*reports, monitor.compute(), *collection.compute().values()):
        assert_close(list(report.scalars().values()), list(expected.values()))
    with pytest.raises(ValueError, match="does not fit"):
        SelectiveMonitor(3).merge_state(monitor)


@pytest.mark.filterwarnings("error:SelectiveCallback")
def test_in_a_module_it_logs_what_the_callback_logs():
    class Monitored(Model):
        def validation_step(self, batch, batch_idx):
            self.loss(self, batch)
            self.monitor.update(self(batch[0]), *batch[1:])

        def on_validation_epoch_end(self):
            self.log_dict({f"own/{key}": value for key, value in self.monitor.compute().scalars().items()})
            self.monitor.reset()

    model = Monitored()
    model.monitor = SelectiveMonitor(4)
    (logged,) = trainer(watch()).validate(model, loader(X, Y, G), verbose=False)
    theirs = {key[len("val_selective_") :]: value for key, value in logged.items() if key.startswith("val_selective")}
    own = {key[len("own/") :]: value for key, value in logged.items() if key.startswith("own/")}
    assert own.keys() == theirs.keys() and "group_accuracy_cov80/group 2" in own
    assert_close([own[key] for key in own], [theirs[key] for key in own])


def test_it_needs_no_lightning():
    program = (
        "import sys;"
        "from lightning_selective import evaluate; print(evaluate([1.0, -2.0], [1, 1], ['a', 'b']));"
        "assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((LOGITS, Y), TypeError, "`groups` is missing"),
        ((LOGITS, Y, G[:5]), ValueError, "one entry for each of the 300 rows"),
        ((LOGITS, Y[:5], G), ValueError, "`target` must have shape"),
        ((Y, Y, G), TypeError, "not class ids"),
        ((X[:, :3], FINDINGS, G), ValueError, "name its columns with `labels`"),
        ((X[:, :3], Y, G), ValueError, "3 classes as logits, unlike earlier"),
        ((LOGITS, Y, G, X[:, 0]), ValueError, "with a confidence, unlike earlier"),
    ],
)
def test_a_wrong_batch_raises_at_once_and_loses_nothing(arguments, error, message):
    monitor = fed(SelectiveMonitor(4), LOGITS, Y, G)
    with pytest.raises(error, match=message):
        monitor.update(*arguments)
    assert_monitored(monitor.compute().curves, LOGITS, Y, G)


def test_wrong_values_raise_in_compute_with_their_count():
    with pytest.raises(ValueError, match="2 row.* NaN logits.*`groups` has 1 row"):
        fed(SelectiveMonitor(2), torch.tensor([torch.nan] * 2 + [1.0]), Y[:3], torch.tensor([0, 1, 2])).compute()
    with pytest.raises(ValueError, match="`target` has 1 row"):
        evaluate([1.0, 2.0], [1, 5])
    with pytest.raises(ValueError, match="made without any"):
        SelectiveMonitor().update(LOGITS, Y, G)


def test_the_monitor_keeps_no_view_of_its_arguments():
    columns, table = [LOGITS.clone(), Y.clone()], {"site": G.clone(), "patient": torch.arange(300) // 3}
    monitor = SelectiveMonitor(Groups({"site": [0, 1, 2, 3]}, cluster="patient"))
    monitor.update(*columns, table)
    for column in (*columns, *table.values()):
        column.zero_()
    assert_monitored(monitor.compute().curves, LOGITS, Y, G, clusters=torch.arange(300) // 3)


# evaluate

FORMS = {
    "tensors": lambda values: values,
    "arrays": lambda values: values.numpy(),
    "lists": lambda values: values.tolist(),
    "pandas": lambda values: (pd.Series if values.ndim == 1 else pd.DataFrame)(values.numpy()),
    "nullable": lambda values: FORMS["pandas"](values).convert_dtypes(),
    "floats": lambda values: values.double().numpy(),
    "a column of lists": lambda values: pd.Series(values.tolist()),
}


@pytest.mark.parametrize("form", FORMS)
def test_evaluate_takes_any_array(form):
    report = evaluate(*map(FORMS[form], (X[:, :3], Y, G)))
    assert_close(report.curves.group_accuracy, ls.functional.selective_curves(X[:, :3], Y, G, 4).group_accuracy)


@pytest.mark.parametrize("groups", [NAMES[G], NAMES[G].tolist(), FRAME.site, FRAME.site.astype("category")])
def test_text_groups_are_sorted_and_agree_with_fairlearn(groups):
    frame = evaluate(LOGITS, Y, groups).to_frame(coverage=1.0)
    metrics = {"accuracy": accuracy_score, "sensitivity": recall_score}
    theirs = MetricFrame(metrics=metrics, y_true=Y, y_pred=(LOGITS > 0).long(), sensitive_features=NAMES[G]).by_group
    assert list(frame.index) == list(NAMES) == list(theirs.index)
    assert_close(frame[list(metrics)].to_numpy().copy(), theirs.to_numpy().copy())


def test_each_column_of_a_frame_is_an_attribute():
    report = evaluate(LOGITS, Y, FRAME[["site", "sex"]], clusters="p" + FRAME.patient.astype(str))
    assert report.group_names == (*(f"site={name}" for name in NAMES), "sex=F", "sex=M")
    members = torch.cat([G[:, None] == torch.arange(4), torch.stack([X[:, 2] <= 0, X[:, 2] > 0], 1)], 1)
    assert_monitored(report.curves, LOGITS, Y, members, 6, clusters=torch.arange(300) // 3)
    assert_same_curves(evaluate(LOGITS, Y, members, clusters=FRAME.patient).curves, report.curves)
    assert "clustered by 'patient'" in report.reading
    for groups in (FRAME.site, FRAME[["site"]], G):
        assert_monitored(evaluate(LOGITS, Y, groups, cross_with_label=True).curves, LOGITS, Y, 4 * Y + G, 8)


def test_labels_follow_a_frames_names():
    scores, truth = (pd.DataFrame(each.numpy(), columns=["Edema", "Mass", "Nodule"]) for each in (X[:, :3], FINDINGS))
    expected = evaluate(X[:, :3], FINDINGS, labels=list(truth)).labels["Mass"].curves
    assert_same_curves(evaluate(scores, truth, labels=["Mass", "Edema"]).labels["Mass"].curves, expected)
    with pytest.raises(ValueError, match="'Mass' would be paired with 'p_Edema'"):
        evaluate(scores.add_prefix("p_"), truth, labels=["Mass", "Edema", "Nodule"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate(pd.Series(LOGITS), Y, FRAME.site.sort_values()), "different pandas indexes"),
        (lambda: evaluate(pd.Series(LOGITS), Y, {"site": FRAME.site[::-1]}), "different pandas indexes"),
        (lambda: evaluate([1.0, 2.0], [0, 1], ["a", None]), "1 row.* missing"),
        (lambda: evaluate([1.0, 2.0], [0, 1], [0, np.nan]), "1 row.* missing"),
        (lambda: evaluate([1.0, 2.0], ["cat", "dog"]), "Number the classes"),
        (lambda: evaluate([[1.0, 2.0, 3.0]], [0.5]), "`target` has 1 row"),
        (lambda: evaluate(LOGITS, Y, Groups({"sex": ["F", "M"]})), "Pass table="),
        (lambda: evaluate(LOGITS, Y, table=FRAME[:9]), "a row for each of the 300"),
        (lambda: evaluate(LOGITS, Y, group_names=["a"]), "needs `num_groups`"),
        (lambda: evaluate(LOGITS, Y, clusters=G, exact=False), "needs exact=True"),
        (lambda: evaluate([], []), "empty"),
    ],
)
def test_evaluate_refuses(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_results_have_short_reprs_and_a_pickle_holds_no_table():
    report = evaluate(LOGITS, Y, G, table={"secret": ["a patient's name"] * 300})
    rates = ls.functional.group_rates(LOGITS, Y, G, 4)
    for result in (report, report.curves, report.verdict, report.certify(accuracy=0.6), rates):
        assert len(repr(result)) < 700
    assert b"a patient's name" not in pickle.dumps(report)
    assert len(report.plot().axes) == 8


# No groups


def test_without_groups_the_classes_stand_in_and_the_report_says_so():
    x, y, _ = data(200, classes=3)
    model, callback = Model(outputs=3), ls.SelectiveCallback(figure=False, verbose=False)
    (logged,) = trainer(callback).validate(model, loader(x, y), verbose=False)
    for report in (callback.report, evaluate(model(x), y)):
        assert_monitored(report.curves, model(x), y, y, 3)
        assert report.group_names == ("class 0", "class 1", "class 2") and "classes stand in" in str(report)
    assert_close(logged["val_selective_group_accuracy/class 2"], (model(x).argmax(1) == y)[y == 2].float().mean())


@pytest.mark.parametrize(
    "options",
    [
        {"group_key": 2},
        {"group_fn": len},
        {"dataset_groups": {"val": G}},
        {"dro": True},
        {"group_names": ["a"]},
        {"group_weights": [1, 2]},
        {"cross_with_label": True},
    ],
)
def test_the_classes_stand_in_only_when_nothing_speaks_of_groups(options):
    with pytest.raises((TypeError, ValueError), match="needs (`num_groups`|groups)"):
        ls.SelectiveCallback(**options)


def test_a_table_is_kept_and_each_prediction_knows_its_row():
    callback = ls.SelectiveCallback(dataset_groups={"val": FRAME}, figure=False, verbose=False)
    model = Model(lambda m, b: torch.nn.functional.cross_entropy(m(b[0]).flip(0)[1:], b[1].flip(0)[1:]))
    trainer(callback).validate(model, loader(X, Y, shuffle=True), verbose=False)
    held_out = callback.report.held_out
    assert callback.report.table.equals(FRAME) and len(held_out.table_rows) == 300 - 19
    assert_close(held_out.confidence, ls.functional.softmax_response(model(X))[held_out.table_rows])
    assert b"north" not in pickle.dumps(ls.SelectiveCallback(dataset_groups={"val": FRAME}))


def test_every_option_of_the_callback_can_be_read_back():
    options = {
        "num_groups": 4,
        "group_names": ("a", "b", "c", "d"),
        "group_key": 2,
        "dataset_groups": {"val": G},
        "coverages": (0.7,),
        "group_weights": [1, 2, 3, 4],
        "dro": ls.GroupDRO(4),
        "dro_start_epoch": 1,
        "repair": "net.2",
        "decision_threshold": 0.3,
        "group_fn": len,
        "cross_with_label": True,
        "predict_fn": print,
        "confidence": "mc_dropout",
        "mc_passes": 3,
        "min_gap": 0.1,
        "name": "mine",
        "figure": False,
        "verbose": False,
    }
    others = {"groups": Groups({"sex": ["F", "M"]}), "labels": ["a", "b"], "exact": False}
    assert {*options, *others} == set(inspect.signature(ls.SelectiveCallback).parameters)
    for given in (options, others):
        callback = ls.SelectiveCallback(**given)
        assert {name: getattr(callback, name) for name in given} == given


def test_a_users_dro_is_unchanged_until_training():
    dro, table = ls.GroupDRO(2), FRAME[:50]
    callback = ls.SelectiveCallback(
        Groups({"sex": ["F", "M"]}), dro=dro, dataset_groups={"train": table}, figure=False, verbose=False
    )
    assert dro.num_groups == 2 and dro.weights.tolist() == [0.5, 0.5]
    trainer(callback, limit_val_batches=0).fit(Model(), loader(*data()))
    assert dro.rows_seen.tolist() == [*table.sex.value_counts().sort_index(), 0]


def test_a_last_row_that_is_a_column_slice_is_sent_to_other_processes():
    monitor = SelectiveMonitor(4, dist_sync_fn=lambda each, group: [each, each], distributed_available_fn=lambda: True)
    table = torch.stack([Y, G, G], 1)
    fed(monitor, X[:, 0], table[:, 0], table[:, 1], X[:, 4], table[:, 2], size=299)
    assert monitor.compute().curves.group_count.equal(2 * G.bincount())


def decided_at(*thresholds, own=0.5):
    monitor = SelectiveMonitor.for_task(Task.checked(Groups.numbered(4), decision_threshold=own), Processes())
    for threshold in thresholds:
        monitor.add(Predictions(LOGITS, Y, {"group": G}, decision_threshold=threshold))
    return monitor.finish()


def test_a_steps_own_threshold_replaces_only_the_default():
    report = decided_at(0.1, 0.1)
    assert report.rule.decision_threshold == 0.1 and "threshold of 0.1" in report.reading
    assert_close(report.curves.sensitivity[0], recall_score(Y, LOGITS.sigmoid() > 0.1))
    assert decided_at(0.1, 0.2, own=0.3).rule.decision_threshold == 0.3
    assert decided_at(0.5, None).problem is None
    for later in (0.2, None):
        with pytest.raises(ValueError, match="unlike earlier ones"):
            decided_at(0.1, later)


def test_a_sample_of_pixels_weighs_early_and_late_batches_alike(monkeypatch):
    monkeypatch.setattr("lightning_selective.monitor.monitor.MAX_PREDICTIONS", 6000)
    monitor = SelectiveMonitor.for_task(Task.checked(Groups.numbered(1)), Processes())
    target = torch.arange(6000) % 3
    for batch in range(8):  # only the first is right
        logits = 2.0 * torch.eye(3)[(target + (batch > 0)) % 3]
        monitor.add(Predictions(logits, target, {"group": 0 * target}, clusters=torch.full_like(target, batch)))
        monitor.check()
    with pytest.warns(UserWarning, match="rests on a sample"):
        report = monitor.finish()
    wrong, correct = report.class_counts.sum(0)
    assert_close([report.curves.accuracy[0], correct / (wrong + correct)], [1 / 8, 1 / 8], 0.02)


def test_two_predicted_classes_need_exact_mode():
    with pytest.raises(ValueError, match="exact=False needs scores"):
        evaluate(NAMES[(LOGITS > 0).long()], NAMES[Y], G, confidence=LOGITS.sigmoid(), exact=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_fn": "site"}, "`group_fn` must be a function"),
        ({"predict_fn": "logits"}, "`predict_fn` must be a function"),
        ({"repair": 1}, "`repair` must be True"),
        ({"repair": True, "exact": False}, "cannot go with exact=False"),
        ({"dro": "yes"}, "`dro` must be True"),
        ({"dro": True, "labels": ["a", "b"], "cross_with_label": True}, "has no one label"),
        ({"groups": [0, 1]}, "`groups` must be a Groups"),
        ({"labels": "ab"}, "list of non-empty strings"),
        ({"exact": 0}, "True or False"),
    ],
)
def test_bad_options_of_the_callback(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ls.SelectiveCallback(4, **options)


def test_scores_that_do_not_fit_the_monitor():
    with pytest.raises(ValueError, match=r"must both have shape \[N, 2\]"):
        SelectiveMonitor(4, labels=["a", "b"]).update(X[:, :3], FINDINGS, G)
    with pytest.raises(ValueError, match="two classes only"):
        SelectiveMonitor(4, decision_threshold=0.3).update(X[:, :3], Y, G)
    two, three = fed(SelectiveMonitor(4), LOGITS, Y, G), fed(SelectiveMonitor(4), X[:, :3], Y, G)
    two.merge_state(three)
    with pytest.raises(ValueError, match="different numbers of classes"):
        two.compute()


def test_a_monitor_takes_a_column_of_targets_and_draws_its_curves():
    monitor = fed(SelectiveMonitor(4), LOGITS, Y[:, None], G)
    assert_monitored(monitor.compute().curves, LOGITS, Y, G)
    figure, ax = monitor.plot()
    assert ax.figure is figure and len(ax.lines) >= 4


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_the_classes_count_each_row_once_whatever_its_groups(share):
    generator = torch.Generator().manual_seed(0)
    target, logits = torch.randint(3, (900,), generator=generator), torch.randn(900, 3, generator=generator)
    members = torch.rand(900, 4, generator=generator) < share
    logits += 9 * torch.eye(3)[target] * ~members.any(1, keepdim=True)  # within the groups, the model guesses
    monitor = SelectiveMonitor(4)
    for rows in torch.arange(900).split(400):
        monitor.update(logits[rows], target[rows], members[rows])
    report = monitor.compute()
    assert report.predicted.tolist() == logits.argmax(1).bincount().tolist()
    assert report.class_counts.sum(1).tolist() == target.bincount().tolist()
    assert bool(report.verdict.useless) == (share == 0.9)


def test_groups_of_one_name_and_other_conditions_share_no_state():
    monitors = [SelectiveMonitor(Groups(rules={"old": {"age": (age, None)}})) for age in (60, 70, 60)]
    for monitor in monitors:
        monitor.persistent(True)
        monitor.update(LOGITS, Y, {"age": 55 + 10 * G})
    sixty, seventy, alike = monitors
    with pytest.raises(ValueError, match="`Groups`"):
        sixty.merge_state(seventy)
    with pytest.raises(ValueError, match="`Groups`"):
        sixty.load_state_dict(seventy.state_dict())
    sixty.merge_state(pickle.loads(pickle.dumps(alike)))
    assert sixty.compute().curves.group_count.tolist() == [2 * (G > 0).sum()]


def test_membership_of_one_group():
    members = (G == 1)[:, None]
    expected, monitor = ls.functional.selective_curves(LOGITS, Y, members, 1), SelectiveMonitor(1)
    monitor.update(LOGITS, Y, members)
    for report in (monitor.compute(), evaluate(LOGITS, Y, members.numpy(), num_groups=1)):
        assert_same_curves(report.curves, expected)
    for callback in (watch(1), watch(1, dataset_groups={"val": members})):
        trainer(callback).validate(Model(), loader(X, Y, members), verbose=False)
        assert callback.curves.group_count.tolist() == [members.sum()]


@pytest.mark.parametrize("value", [0, 1])
def test_right_or_wrong_answers_cannot_be_ignored(value):
    with pytest.raises(ValueError, match="ignore_index"):
        evaluate(correct=Y, confidence=LOGITS, ignore_index=value)
    with pytest.raises(ValueError, match="ignore_index"):
        SelectiveMonitor(ignore_index=value).update(correct=Y, confidence=LOGITS)


def test_a_sample_of_pixels_does_not_follow_data_that_was_drawn_with_seed_zero(monkeypatch):
    monkeypatch.setattr("lightning_selective.monitor.monitor.MAX_PREDICTIONS", 6000)
    target = (torch.rand(10_000, generator=torch.Generator().manual_seed(0)) < 0.5).long()
    monitor = SelectiveMonitor.for_task(Task.checked(Groups.numbered(1)), Processes())
    monitor.add(Predictions(2.0 + 0 * target, target, {"group": 0 * target}, clusters=torch.arange(10_000) // 10))
    with pytest.warns(UserWarning, match="rests on a sample"):
        assert_close(monitor.finish().curves.accuracy[0], 0.5, 0.03)
