"""One input gets one answer, or a refusal, through every interface."""

import contextlib
import io
import json
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics import MetricCollection
from toys import Model, assert_close, assert_same_curves, loader, quiet, trainer, watch

import lightning_selective as ls
from lightning_selective import evaluate
from lightning_selective import functional as F
from lightning_selective.cli import main
from lightning_selective.display.summary import decode
from lightning_selective.errors import SelectiveWarning

GENERATOR = torch.Generator().manual_seed(0)
Y, G = torch.randint(2, (2, 200), generator=GENERATOR)
Z = 2.0 * Y - 1 + torch.randn(200, generator=GENERATOR)
CLASS = torch.randint(3, (200,), generator=GENERATOR)
WIDE = 2 * torch.eye(3)[CLASS] + torch.randn(200, 3, generator=GENERATOR)
ANIMALS = np.array(["dog", "cat", "bird"])


def by_group(is_right, is_counted=True):
    return [float(is_right[(group == G) & is_counted].double().mean()) for group in range(2)]


def overall(report):
    return float(report.curves.accuracy[0])


# Each interface gives the two groups' accuracies.


def through_function(preds, target, **options):
    return F.selective_curves(preds, target, G, 2, **options).group_accuracy[:, 0]


def through_rates(preds, target, **options):
    return F.group_rates(preds, target, G, 2, **options).accuracy


def fed(metric, preds, target):
    for rows in torch.arange(200).split(199):  # the last batch has one row
        metric.update(preds[rows], target[rows], G[rows])
    return metric.compute()


def through_metric(preds, target, **options):
    return fed(ls.GroupSelectiveAccuracy(2, **options), preds, target)


def through_bins(preds, target, **options):
    return through_metric(preds, target, exact=False, **options)


def through_monitor(preds, target, **options):
    return fed(ls.SelectiveMonitor(2, **options), preds, target).curves.group_accuracy[:, 0]


def through_evaluate(preds, target, **options):
    return evaluate(preds.numpy(), target.numpy(), G.numpy(), **options).curves.group_accuracy[:, 0]


def through_callback(preds, target, input_type=None):
    def predict(module, batch, outputs):
        return batch[:2] if input_type is None else {input_type: batch[0], "target": batch[1]}

    callback = watch(2, predict_fn=predict)
    trainer(callback).validate(Model(lambda *_: 0.0), loader(preds, target, G, batch_size=199), verbose=False)
    return callback.report.curves.group_accuracy[:, 0]


def through_audit(preds, target, input_type=None):
    scores = pd.DataFrame(preds.reshape(200, -1).double().numpy()).add_prefix("s")
    scores.assign(y=target.numpy(), g=G.numpy()).to_csv("rows.csv", index=False)
    flags = [f"--{input_type or 'logits'}", *scores, "--target", "y", "--group", "g", "--json"]
    skip = ["--skip-unlabelled"] if ((target == -100) | target.isnan()).any() else []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if main(["audit", "rows.csv", *flags, *skip]) == 2:
            raise ValueError("Refused, with a flag in place of input_type.")
    return [curve[0] for curve in json.loads(printed.getvalue())["group_accuracy"]]


RAISING = [through_function, through_rates, through_evaluate, through_audit]
WITHHOLDING = [through_metric, through_bins, through_monitor, through_callback]
SOME = torch.arange(200) % 5 > 0
RIGHT = (Z > 0) == Y
ABOVE_ONE = torch.where(Z > 2, 1 + 2**-23, Z.sigmoid())
READABLE = {
    "logits": (Z, Y, None, by_group(RIGHT)),
    "a last batch in [0, 1]": (Z.index_fill(0, torch.tensor([199]), 0.2), Y, None, None),
    "probabilities": (Z.sigmoid(), Y, "probabilities", by_group(RIGHT)),
    "an ulp above 1": (ABOVE_ONE, Y, "probabilities", by_group(RIGHT)),
    "decisions": ((Z > 0).float(), Y, "probabilities", by_group(RIGHT)),
    "soft targets": (Z, 0.2 + 0.3 * Y.double(), None, by_group(RIGHT)),
    "-100": (Z, Y.where(SOME, -100), None, by_group(RIGHT, SOME)),
    "NaN targets": (Z, Y.float().where(SOME, math.nan), None, by_group(RIGHT, SOME)),
    "classes as floats": (WIDE, CLASS.float(), None, by_group(WIDE.argmax(1) == CLASS)),
}
UNTYPED = {
    "sigmoid": (Z.sigmoid(), Y),
    "softmax": (WIDE.softmax(1), CLASS),
    "decisions": ((Z > 0).float(), Y),
    "an ulp above 1": (ABOVE_ONE, Y),
    "padding outside [0, 1]": (Z.sigmoid().where(SOME, -9.0), Y.where(SOME, -100)),
}


@pytest.mark.filterwarnings("ignore:Soft targets", "ignore:With exact=False")
@pytest.mark.parametrize("interface", RAISING + WITHHOLDING)
@pytest.mark.parametrize("case", READABLE)
def test_every_interface_gives_one_answer(case, interface):
    preds, target, input_type, expected = READABLE[case]
    assert_close(interface(preds, target, input_type=input_type), expected or by_group((preds > 0) == target))


@pytest.mark.parametrize("case", UNTYPED)
def test_every_interface_refuses_untyped_probabilities(case):
    for interface in RAISING:
        with pytest.raises(ValueError, match="input_type"):
            interface(*UNTYPED[case])
    for interface in WITHHOLDING:
        with pytest.warns(UserWarning, match="input_type"):
            assert interface(*UNTYPED[case]).isnan().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda p: F.risk_coverage_areas(p, Y, G, 2),
        lambda p: F.softmax_response(p),
        lambda p: F.mc_dropout_confidence(p, torch.stack([p, p])),
        lambda p: ls.certify_threshold(p, Y, G, 2, accuracy=0.6),
        lambda p: ls.BalancedHead().fit(WIDE, p, Y, G),
        lambda p: evaluate(torch.ones(200), Y, decision_threshold=0.9),
        lambda p: evaluate(p[:1], Y[:1]),
        lambda p: evaluate(torch.stack([p, p], 1), torch.stack([Y, G], 1), labels=["a", "b"]),
    ],
)
def test_other_functions_refuse_untyped_probabilities(call):
    with pytest.raises(ValueError, match="input_type"):
        call(Z.sigmoid())


def test_scores_of_one_alone_mean_the_same_as_either_type():
    for interface in (through_function, through_rates, through_metric, through_evaluate):
        assert_close(interface(torch.ones(200), Y), by_group(Y == 1))


def test_an_argmax_in_a_step_does_not_prove_logits():
    def step(module, batch):
        energy = module(batch[0]).square()
        return ((energy / energy.sum(1, keepdim=True)).argmax(1) == batch[1]).float().mean()

    callback = watch(2)
    with pytest.warns(UserWarning, match="input_type"):
        trainer(callback).validate(Model(step), loader(WIDE.repeat(1, 2), Y, G), verbose=False)
    assert callback.report.curves.accuracy.isnan().all()


def test_logits_in_the_unit_interval_are_read_once_named():
    with quiet():
        for interface in (through_function, through_metric, through_evaluate, through_callback):
            assert_close(interface(Z.sigmoid(), Y, input_type="logits"), by_group(Y == 1))


@pytest.mark.parametrize(
    "build", [ls.GroupFairness, ls.WorstGroupAccuracy, lambda n: ls.WorstGroupAccuracy(n, exact=False)]
)
def test_the_whole_evaluation_decides_in_forward_merges_and_stored_states(build):
    def value(result):
        return result["accuracy_difference"] if isinstance(result, dict) else result

    unclear, merged, loaded = build(2), build(2), build(2)
    with pytest.warns(SelectiveWarning, match="input_type"):
        assert value(unclear(Z.sigmoid(), Y, G)).isnan()
        merged.merge_state(unclear)
        for metric in (unclear, loaded):
            metric.persistent(True)
        loaded.load_state_dict(unclear.state_dict())
        for metric in (merged, loaded, pickle.loads(pickle.dumps(unclear))):
            assert value(metric.compute()).isnan()
    with quiet():
        unclear(Z, Y, G)
        assert not value(unclear(Z.sigmoid(), Y, G)).isnan() and not value(unclear.compute()).isnan()
    unclear.reset()
    with pytest.warns(SelectiveWarning, match="input_type"):
        assert value(unclear(Z.sigmoid(), Y, G)).isnan()


def test_members_of_a_collection_keep_their_own_input_type():
    metrics = {
        "a": ls.WorstGroupAccuracy(2),
        "b": ls.ReferenceGap(2),
        "c": ls.WorstGroupAccuracy(2, input_type="logits"),
    }
    with pytest.warns(SelectiveWarning, match="input_type"):
        results = fed(MetricCollection(metrics), Z.sigmoid(), Y)
    assert [bool(value.isnan()) for value in results.values()] == [True, True, False]


def test_soft_targets_are_said_to_be_cut():
    assert "cut at ½" in evaluate(Z, 0.1 + 0.8 * Y).reading and "cut at" not in evaluate(Z, Y.float()).reading
    for interface in (through_function, through_metric):
        with pytest.warns(SelectiveWarning, match="cut at ½"):
            interface(Z, 0.1 + 0.8 * Y)


def test_a_tables_probabilities_tie_on_both_sides():
    assert evaluate([0.9, 0.1], [1, 1], input_type="probabilities").curves.coverage.min() == 1


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, dict])
def test_names_are_followed_or_refused(table):
    def named(names):
        return table(dict(zip(names, WIDE.T.numpy(), strict=True)))

    expected = overall(evaluate(WIDE, CLASS))
    for names in (ANIMALS.tolist(), [f"logit_{name}" for name in ANIMALS]):
        assert overall(evaluate(named(names), ANIMALS[CLASS])) == expected
    assert overall(evaluate(named(["1", "2", "3"]), CLASS + 1)) == expected
    assert overall(evaluate(named(["1", "2", "3"]), CLASS)) == expected
    with pytest.raises(ValueError, match="their names give the order"):
        evaluate(named(["0", "10", "2"]), CLASS)
    with pytest.raises(ValueError, match="could be positions"):
        evaluate(named(["1", "2", "3"]), CLASS.clamp_min(1))
    with pytest.raises(TypeError, match="names no column"):
        evaluate(named(["dog", "cat", "fish"]), ANIMALS[CLASS])

    truth = torch.eye(3)[CLASS]
    labelled = evaluate(named("abc"), truth[:, [2, 0, 1]], labels=["c", "a", "b"])
    assert_same_curves(labelled.labels["c"].curves, evaluate(WIDE[:, 2], truth[:, 2]).curves)
    for prefix in ("p_", "prob"):
        with pytest.raises(ValueError, match="contradicts the names"):
            evaluate(named([prefix + name for name in ANIMALS]), truth, labels=["cat", "dog", "bird"])


def test_a_lone_score_of_class_zero_is_refused():
    for preds in (pd.Series(-Z.numpy(), name="prob_0"), pd.DataFrame({"negative": -Z.numpy()})):
        with pytest.raises(ValueError, match="is that of '0'"):
            evaluate(preds, Y)
    assert overall(evaluate(pd.Series(Z.numpy(), name="logit_0"), Y)) == overall(evaluate(Z, Y))


@pytest.mark.parametrize("name", ["preds", "target", "groups", "clusters", "confidence", "table"])
def test_a_mask_is_refused(name):
    arguments = {"preds": Z, "target": Y, "groups": G, "clusters": CLASS, "confidence": Z, "table": Z}
    arguments[name] = np.ma.array(arguments[name].numpy(), mask=~SOME.numpy())
    arguments["table"] = {"column": arguments["table"]}
    with pytest.raises(ValueError, match=f"`{name}.* masked"):
        evaluate(**arguments)


@pytest.mark.parametrize("table", [pd.DataFrame, dict])
def test_later_changes_to_the_arguments_have_no_effect(table):
    site = np.arange(4000) % 4
    target, logits, patient = torch.ones(4000).long(), torch.linspace(2, 3, 4000), torch.arange(4000)
    logits[(site == 0) & (np.arange(4000) % 3 == 0)] *= -1
    columns = table({"site": site.copy()})
    report = evaluate(logits, target, table=columns, clusters=patient, confidence=logits.abs())
    before = str(report.find_groups())
    assert report.find_groups().names
    if table is dict:
        columns["site"].sort()
    else:
        columns.sort_values("site", inplace=True)
    for tensor in (logits, target, patient):
        tensor.zero_()
    assert str(report.find_groups()) == before


def test_tuples_and_lists_of_batches_are_read():
    expected, hidden = evaluate(WIDE, CLASS).curves, np.zeros((200, 8))
    rows, batches = tuple(WIDE.numpy()), list(WIDE.split(64))
    for preds in [(WIDE.numpy(), hidden), (WIDE.numpy(), (hidden, hidden)), (WIDE,), rows, batches]:
        assert_same_curves(evaluate(preds, CLASS).curves, expected)
    with pytest.raises(ValueError, match="Pass the scores alone"):
        evaluate((WIDE, -WIDE), CLASS)


def test_tokens_take_their_rows_group_and_are_clustered_by_it():
    target, row = CLASS.where(SOME, -100), torch.arange(200) // 10
    expected = evaluate(WIDE, target, G[row], clusters=row).curves
    for preds in (WIDE.view(20, 10, 3), WIDE.view(20, 10, 3).transpose(1, 2)):
        assert_same_curves(evaluate(preds.numpy(), target.view(20, 10), G[:20]).curves, expected)
    with pytest.raises(ValueError, match="which axis"):
        evaluate(WIDE[:60].view(20, 3, 3), CLASS[:60].view(20, 3))


def test_predicted_classes_with_a_confidence():
    predicted, sure = WIDE.argmax(1), F.softmax_response(WIDE)
    expected = evaluate(WIDE, CLASS, G).curves.group_accuracy
    for coded in (np.arange(3), np.array([2019, 2020, 2024]), ANIMALS):
        assert_close(evaluate(coded[predicted], coded[CLASS], G, confidence=sure).curves.group_accuracy, expected)
    by_class = evaluate(ANIMALS[predicted], pd.Series(ANIMALS[CLASS]), confidence=sure)
    assert by_class.group_names == ("class bird", "class cat", "class dog")
    target = Y.where(SOME, -100)
    assert_same_curves(evaluate(Z > 0, target, confidence=Z.abs() / 2).curves, evaluate(Z, target).curves)
    with pytest.raises(TypeError, match="add `confidence`"):
        evaluate(predicted, CLASS)
    with pytest.raises(ValueError, match="Code both alike"):
        evaluate(2 * Y - 1, Y, confidence=sure)


def test_the_hugging_face_example_keeps_each_group_with_its_row():
    transformers = pytest.importorskip("transformers")
    page = (Path(__file__).parents[2] / "docs/loops.md").read_text("utf-8")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    bert.classifier.bias.data = torch.tensor([0.0, 9.0])  # it always says 1, which is right in the south alone
    rows = [{"input_ids": [1, 8], "label": int(row % 3 > 0), "site": "ns"[row % 3 > 0]} for row in range(16)]
    names = {"bert": bert, "train_dataset": rows, "eval_dataset": rows, "evaluate": evaluate}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[-1], names)
    assert names["trainer"].state.best_model_checkpoint is not None
    written = EventAccumulator("runs/bert").Reload().Tensors("val_selective/summary")
    epochs = {event.step: decode(event.tensor_proto.string_val[0])["epoch"] for event in written}
    assert epochs == {2: 0, 4: 1}
    scalars = names["trainer"].predict(names["eval_rows"][:0:-1]).metrics
    assert (scalars["test_worst_group_accuracy"], scalars["test_accuracy"]) == pytest.approx((0, 10 / 15))


def test_clusters_may_stand_in_for_the_column_of_a_groups():
    groups, patient = ls.Groups({"site": [0, 1]}, cluster="patient"), torch.arange(200) // 4
    expected = evaluate(Z, Y, groups, table={"site": G, "patient": patient}).curves
    assert_same_curves(evaluate(Z, Y, groups, table={"site": G}, clusters=patient).curves, expected)
    with pytest.raises(ValueError, match="part the rows differently"):
        evaluate(Z, Y, groups, table={"site": G, "patient": patient}, clusters=patient // 2)


def test_the_probability_of_class_one_is_refused_as_a_confidence():
    metric = ls.WorstGroupAccuracy(2)
    metric.update(Z, Y, G, Z.sigmoid())
    for call in (
        metric.compute,
        lambda: F.selective_curves(Z, Y, G, 2, confidence=Z.sigmoid()),
        lambda: F.risk_coverage_areas(Z, Y, G, 2, confidence=Z.sigmoid()),
        lambda: ls.certify_threshold(Z, Y, G, 2, accuracy=0.6, confidence=Z.sigmoid()),
        lambda: evaluate(Z > 0, Y, confidence=Z.sigmoid()),
    ):
        with pytest.raises(ValueError, match="probability or score of that class"):
            call()


def test_names_that_are_easily_confused():
    expected = overall(evaluate(Z, Y))
    for columns, labels in (
        (["p_yes", "p_no"], ["yes", "no"]),
        (["<=50K", ">50K"], ["<=50K", ">50K"]),
        (["toxic", "not_toxic"], ["Toxic", "Not toxic"]),
        (["p_female_mean", "p_male_mean"], ["female", "male"]),
        (["v1.0", "v1"], ["v1.0", "v1"]),
    ):
        scores = pd.DataFrame({columns[0]: 0.0, columns[1]: Z.numpy()})
        assert overall(evaluate(scores, np.array(labels)[Y])) == expected
    with pytest.raises(ValueError, match="not a class id"):
        evaluate(pd.DataFrame({"p_0": 0.0, "p_1": Z.numpy()}), -Y)
    with pytest.raises(ValueError, match="order fold1_p0 fold1_p1"):
        evaluate(pd.DataFrame({"fold1_p1": Z.numpy(), "fold1_p0": 0.0}), Y)
    with pytest.raises(TypeError, match="names no column"):
        evaluate(WIDE, np.array(["no", "yes"])[Y])


@pytest.mark.parametrize("names", [("probyes", "probno"), ("p1", "p0"), ("posscore", "negscore"), ("True", "False")])
def test_columns_in_reverse_are_refused_without_a_break_between_words(names):
    reverse = pd.DataFrame({names[0]: Z.numpy(), names[1]: 0.0})
    with pytest.raises(ValueError, match="their names give the order"):
        evaluate(reverse, Y)
    assert overall(evaluate(reverse.iloc[:, ::-1], Y)) == overall(evaluate(Z, Y))


def test_several_labels_may_come_in_batches_or_among_other_outputs():
    truth, labels = torch.eye(3)[CLASS], list("abc")
    for preds in (list(WIDE.split(64)), (torch.tensor(0.3), WIDE), list(WIDE)):
        assert_same_curves(evaluate(preds, truth, labels=labels).curves, evaluate(WIDE, truth, labels=labels).curves)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preds": np.array([["a", "b"]] * 200)}, "array of numbers"),
        ({"preds": [None, *ANIMALS[CLASS[1:]]], "confidence": Z}, "missing values"),
        ({"preds": Y, "confidence": Z, "decision_threshold": 0.1}, "nothing to cut"),
        ({"preds": WIDE.view(20, 10, 3), "target": CLASS.view(20, 10), "exact": False}, "tokens of a row"),
        ({"preds": WIDE.view(20, 10, 3), "target": CLASS.view(20, 10), "confidence": Z}, "shape of `target`"),
        ({"groups": Z}, "has the fraction"),
        ({"groups": G.half(), "num_groups": 5000}, "cannot hold all their ids"),
        ({"clusters": Z}, "float type cannot hold"),
        ({"table": [G]}, "must be a DataFrame"),
        ({"table": {"a": G, "b": G[1:]}}, "one length"),
        ({"table": {"a": "north"}}, "one value for each row"),
        ({"table": pd.DataFrame(WIDE.numpy(), columns=list("aab"))}, "exactly one column 'a'"),
        ({"groups": ls.Groups(flags=["a"], by_label=list("xyz")), "table": {"a": G}}, "names 3 classes"),
    ],
)
def test_evaluate_names_what_is_wrong(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"preds": Z, "target": Y} | arguments)
