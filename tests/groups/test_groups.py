"""Overlapping groups, several labels, rare positives and clusters."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import MetricFrame, true_negative_rate, true_positive_rate
from sklearn.metrics import accuracy_score
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import (
    HandWrittenDro,
    Model,
    assert_close,
    assert_monitored,
    assert_same_curves,
    data,
    loader,
    quiet,
    trainer,
    watch,
    weights,
)

import lightning_selective as ls
from benchmarks.clusters import certified, dealt_at_random, real_disparities
from lightning_selective import Groups, SelectiveCallback
from lightning_selective.functional import group_rates, selective_curves

X, Y, G = data(120)
SEX = [None if row % 10 == 0 else "FM"[group % 2] for row, group in enumerate(G.tolist())]
FRAME = pd.DataFrame({"sex": SEX, "smoker": X[:, 3].sigmoid().double(), "ward": 7 + G // 2}, index=range(120, 0, -1))
FEMALE, MALE = (torch.tensor([sex == value for sex in SEX]) for value in "FM")
SMOKER = X[:, 3] >= 0
bce = F.binary_cross_entropy_with_logits


def callback_for(groups, **options):
    return SelectiveCallback(groups=groups, figure=False, verbose=False, **options)


def test_names_come_in_the_stated_order():
    groups = Groups({"sex": ["F", "M"], "ward": [7, 8]}, flags=["a", "b"], intersections=[["sex", "ward"], ["a", "b"]])
    pairs = ("sex=F/ward=7", "sex=F/ward=8", "sex=M/ward=7", "sex=M/ward=8")
    assert groups.names == ("sex=F", "sex=M", "ward=7", "ward=8", "a", "b", *pairs, "a/b")
    assert len(Groups(flags=[f"f{n}" for n in range(40)], intersections=True).names) == 40 + 40 * 39 // 2


class Returns(Model):
    def validation_step(self, batch, batch_idx):
        rows = FRAME.iloc[batch[2].flip(0).numpy()]
        return {
            "logits": self(batch[0]).flip(0),
            "target": batch[1].flip(0),
            **{key: rows[key].tolist() for key in rows},
        }


@pytest.mark.parametrize("source", ["frame", "dict", "batch", "positions", "step", "mixed"])
def test_each_source_of_columns_and_missing_values(source):
    groups = Groups({"sex": ["F", "M"], "ward": [7, 8]}, flags=["smoker"], intersections=[["sex", "smoker"]])
    model, rows, options = Model(), loader(X, Y, shuffle=False), {}
    if source in ("batch", "positions", "mixed"):
        sex = (
            [-1 if each is None else "FM".index(each) for each in SEX]
            if source == "positions"
            else [each or "" for each in SEX]
        )
        items = [{0: X[row], 1: Y[row], **FRAME.iloc[row], "sex": sex[row]} for row in range(120)]
        rows = DataLoader(items, 16)
    if source == "step":
        model, rows = Returns(), loader(X, Y, torch.arange(120))
    if table := {"frame": [FRAME], "dict": [FRAME.to_dict("list")], "mixed": [FRAME[["sex"]]]}.get(source):
        options["dataset_groups"] = {"val": table[0]}
    with quiet():
        (logged,) = trainer(callback := callback_for(groups, **options)).validate(model, rows, verbose=False)
    members = torch.stack([FEMALE, MALE, G < 2, G >= 2, SMOKER, FEMALE & SMOKER, MALE & SMOKER], 1)
    assert_monitored(callback.curves, model(X), Y, members, 7)
    right = (model(X).argmax(1) == Y).float()
    assert_close(logged["val_selective/accuracy"], right.mean())
    assert_close(logged["val_selective/worst_group_accuracy"], min(right[column].mean() for column in members.T))
    assert "12 without 'sex'" in callback.report.reading


def test_an_unlisted_value_is_an_error_wherever_it_is():
    groups = Groups({"sex": ["F", "M"]})
    with pytest.raises(ValueError, match="1 row.*'sex' that is not listed.*'X'"):
        callback_for(groups, dataset_groups={"val": {"sex": ["F", "X"]}})
    late = DataLoader([{0: X[row], 1: Y[row], "sex": 5 if row == 100 else 0} for row in range(120)], 16)
    with pytest.warns(UserWarning, match="logs NaN.*'sex' that is not listed"):
        trainer(callback_for(groups)).validate(Model(), late, verbose=False)
    with pytest.raises(ValueError, match="'sex' that is not listed"):
        trainer(callback_for(groups, dro=True), limit_val_batches=0).fit(Model(), late)


def test_a_small_group_is_shown_but_is_not_the_worst():
    wrong = Model()(X).argmax(1) != Y
    table = {"rare": wrong & (wrong.cumsum(0) <= 3), "smoker": SMOKER}
    found = []
    for min_rows in (1, 4):
        callback = callback_for(Groups(flags=["rare", "smoker"], min_rows=min_rows), dataset_groups={"val": table})
        (logged,) = trainer(callback).validate(Model(), loader(X, Y), verbose=False)
        assert logged["val_selective_group_accuracy/rare"] == 0
        found.append(logged["val_selective/worst_group_accuracy"])
    assert_close(found, [0, 1 - wrong[SMOKER].float().mean()])


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ({"flags": ["a", "b"]}, {"exact": False}, "exact=False cannot"),
        ({"attributes": {"a": [0, 1]}, "cluster": "c"}, {"exact": False}, "exact=False cannot"),
        ({"flags": ["a", "b"]}, {"group_weights": [1, 2]}, "overlap"),
        ({"flags": ["a"]}, {"group_key": 2}, "Leave out"),
        ({"flags": ["a"]}, {"labels": ["x", "y"], "decision_threshold": [0.1]}, "one for each"),
        ({"flags": ["a"], "intersections": [["a", "z"]]}, {}, "two or more of"),
        ({"attributes": {"a": ["x", "x"]}}, {}, "must all differ"),
        ({}, {}, "needs `attributes` or `flags`"),
    ],
)
def test_what_cannot_be_done_is_refused_at_construction(groups, options, message):
    with pytest.raises(ValueError, match=message):
        callback_for(Groups(**groups), **options)


@pytest.mark.parametrize("seed", range(12))
def test_overlap_and_thresholds_against_a_literal_count_and_fairlearn(seed):
    rng = np.random.default_rng(seed)
    rows, cut, coverage = 300, float(rng.choice([0.5, 0.2, 0.07])), float(rng.choice([1, 0.8, 0.45]))
    chance = rng.integers(1, 60, rows) / 61  # with ties
    target, members = (rng.random(rows) < chance).astype(int), rng.random((rows, 11)) < 0.4
    logits = torch.tensor(np.log(chance / (1 - chance)))
    curves = selective_curves(
        logits, torch.tensor(target), torch.tensor(members), 11, coverages=[coverage], decision_threshold=cut
    )

    distance = np.abs(logits.numpy() - math.log(cut / (1 - cut)))
    kept = distance >= np.sort(distance)[::-1][math.ceil(coverage * rows - 1e-9) - 1]
    predicted, right = (chance > cut).astype(int), (chance > cut) == target
    assert_close([curves.accuracy[0], curves.positive_coverage[0]], [right[kept].mean(), kept[target == 1].mean()])
    row, group = np.nonzero(members & kept[:, None])
    metrics = {"accuracy": accuracy_score, "sensitivity": true_positive_rate, "specificity": true_negative_rate}
    frame = MetricFrame(metrics=metrics, y_true=target[row], y_pred=predicted[row], sensitive_features=group)
    for name in metrics:
        assert_close(getattr(curves, f"group_{name}")[:, 0], frame.by_group[name].to_numpy())
    assert_close(curves.equalized_odds_difference[0], frame.difference()[["sensitivity", "specificity"]].max())
    fair_right, fair_wrong = (members[side].sum(0) * kept[side].mean() for side in (right, ~right))
    assert_close(curves.agnostic_accuracy[:, 0], fair_right / (fair_right + fair_wrong))
    assert curves.robin_hood_accuracy.isnan().all()
    rates = group_rates(logits, torch.tensor(target), torch.tensor(members), 11, threshold=cut)
    assert_close(rates.tpr, [predicted[(target == 1) & column].mean() for column in members.T])


def by_members(dro, losses, members):
    """Each membership as a row of its own, and a last group for the rows in none."""
    row, group = torch.cat([members, ~members.any(1, keepdim=True)], 1).nonzero().unbind(1)
    return dro(losses[row], group)


@pytest.mark.parametrize("named", [True, False])
def test_dro_on_overlapping_groups_trains_the_rows_in_none_too(named):
    members, reference = torch.stack([SMOKER, G == 0], 1), HandWrittenDro(3, rebalance=True)
    if named:
        callback = callback_for(
            Groups(flags=["a", "b"]), dro=True, dataset_groups={"train": dict(zip("ab", members.T, strict=True))}
        )
    else:
        callback = watch(2, dro=True)
    theirs = Model(lambda m, b: by_members(reference, F.cross_entropy(m(b[0]), b[1], reduction="none"), b[2]))
    for model, callbacks in ((ours := Model(), [callback]), (theirs, [])):
        trainer(*callbacks, limit_val_batches=0).fit(model, loader(X, Y, members))
    assert_close(weights(ours), weights(theirs))
    assert_close(callback.dro.weights, reference.q)
    fresh = pickle.loads(pickle.dumps(callback)) if named else watch(2, dro=True)
    fresh.load_state_dict(callback.state_dict())
    assert_close(fresh.dro.weights, reference.q)


LABELS = (
    (X[:, :3] + X[:, 3:] > 0.5)
    .float()
    .masked_fill(torch.rand(120, 3, generator=torch.Generator().manual_seed(0)) < 0.3, math.nan)
)
MULTI_LABEL = {
    "NaN": lambda z, y: bce(z, y),
    "weight": lambda z, y: bce(z, y.nan_to_num(0), weight=y.isfinite().float()),
    "mask": lambda z, y: (bce(z, y.nan_to_num(0), reduction="none") * y.isfinite()).sum() / y.isfinite().sum(),
    "picked": lambda z, y: bce(z[y.isfinite()], y[y.isfinite()]),
    "by row": lambda z, y: (
        (bce(z, y.nan_to_num(0), reduction="none") * y.isfinite()).sum(1) / y.isfinite().sum(1).clamp_min(1)
    ).mean(),
}


@pytest.mark.parametrize("name", [*MULTI_LABEL, "returned"])
def test_several_labels_from_one_pass(name):
    model, cuts, passes = Model(lambda m, b: MULTI_LABEL[name](m(b[0]), b[1]), 3), [0.5, 0.4, 0.6], []
    if name == "returned":
        model.validation_step = lambda batch, batch_idx: {"logits": model(batch[0]), "target": batch[1]}
    hook = model.net.register_forward_hook(lambda *_: passes.append(1))
    callback = watch(labels=list("abc"), decision_threshold=cuts)
    with quiet():
        (logged,) = trainer(callback).validate(model, loader(X, LABELS, G, batch_size=40), verbose=False)
    hook.remove()
    assert len(passes) == 3 and list(callback.curves_by_label) == list("abc") and len(logged) < 80
    for column, curves in enumerate(callback.curves_by_label.values()):
        known = LABELS[:, column].isfinite()
        assert_monitored(
            curves, model(X)[known, column], LABELS[known, column], G[known], decision_threshold=cuts[column]
        )
    each = callback.curves_by_label.values()
    assert_close(logged["val_selective/worst_group_accuracy"], min(curves.worst_group_accuracy[0] for curves in each))
    assert_close(
        logged["val_selective/equalized_odds_difference_cov80"], max(c.equalized_odds_difference[40] for c in each)
    )


@pytest.mark.parametrize("name", ["mask", "picked"])
def test_dro_uses_each_rows_mean_over_its_known_labels(name):
    reference = HandWrittenDro(rebalance=True)

    def by_hand(model, batch):
        known = batch[1].isfinite()
        sums = (bce(model(batch[0]), batch[1].nan_to_num(0), reduction="none") * known).sum(1)
        return reference(sums[known.any(1)] / known.sum(1)[known.any(1)], batch[2][known.any(1)])

    ours, callback = Model(lambda m, b: MULTI_LABEL[name](m(b[0]), b[1]), 3), watch(labels=list("abc"), dro=True)
    for model, callbacks in ((ours, [callback]), (theirs := Model(by_hand, 3), [])):
        trainer(*callbacks, limit_val_batches=0).fit(model, loader(X, LABELS, G))
    assert_close(weights(ours), weights(theirs))
    assert_close(callback.dro.weights, reference.q)


def test_memory_is_at_most_24_bytes_a_row_and_label():
    x, _, g = data(4000)
    table = {**{f"f{n}": x[:, n % 6] > n / 16 for n in range(16)}, "patient": g}
    groups = Groups(flags=list(table)[:16], cluster="patient")
    callback = callback_for(groups, labels=list("abc"), dataset_groups={"val": table})
    trainer(callback).validate(
        Model(lambda m, b: bce(m(b[0]), b[1]), 3), loader(x, (x[:, :3] > 0).float(), batch_size=500), verbose=False
    )
    for report in callback.report.labels.values():
        assert sum(column.untyped_storage().nbytes() for column in report.held_out[:4]) <= 24 * 4000


def test_large_clusters_give_the_same_whether_or_not_their_rows_are_together():
    x, y, g = data(30_000)
    rows, shuffled = (x[:, 0] + 0.3 * (torch.arange(30_000) // 5000), y, g), torch.randperm(30_000)
    together, apart = (
        ls.evaluate(*(column[order] for column in rows), clusters=order // 5000).curves
        for order in (torch.arange(30_000), shuffled)
    )
    assert_same_curves(together, apart)


def test_clusters_change_no_estimate_and_copies_of_a_row_add_no_certainty():
    x, y, g = data(600)
    once = selective_curves(x[:, 0], y, g, 4, coverages=[1.0, 0.8])
    copies = [column.repeat(8) for column in (x[:, 0], y, g)]
    clustered = selective_curves(*copies, 4, coverages=[1.0, 0.8], clusters=torch.arange(600).repeat(8))
    assert_close(clustered.group_accuracy, once.group_accuracy)
    assert_close(clustered.group_accuracy_low, once.group_accuracy_low, 0.002)
    assert certified(0.899, 40, clustered=True) <= 0.05 < certified(0.899, 40, clustered=False)


@pytest.fixture(scope="module")
def nih(real_data):
    frame = pd.read_csv(real_data / "nih/predictions.csv")
    return frame.assign(band=pd.cut(frame["age"], [-1, 39, 59, 999], labels=["young", "middle", "old"]))


def test_patients_dealt_at_random_raise_few_alarms_and_real_disparities_stay(nih):
    plain, clustered = (dealt_at_random(nih, "Infiltration", 40, clustered) for clustered in (False, True))
    assert clustered.false_alarms <= 0.05 < plain.false_alarms and clustered.covered > 0.93 > plain.covered
    assert real_disparities(nih, "Infiltration") == ["PA"]


# Finding, decision threshold, point, then accuracy, sensitivity, specificity, positive coverage, sensitivity F and M.
NIH_TABLE = [
    ("Pneumothorax", 0.5, 0, [0.9522, 0.1772, 0.9918, 1, 0.1848, 0.1695]),
    ("Pneumothorax", 0.5, 40, [0.9854, 0, 1, 0.2406, 0, 0]),
    ("Pneumothorax", 0.05, 40, [0.9137, 0.8031, 0.9187, 0.7181, 0.8437, 0.7599]),
    ("Effusion", 0.5, 0, [0.8915, 0.4118, 0.9587, 1, 0.4515, 0.3794]),
    ("Effusion", 0.5, 40, [0.9534, 0.2885, 0.9940, 0.3748, 0.3376, 0.2478]),
    ("Effusion", 0.12, 40, [0.8596, 0.8724, 0.8579, 0.7678, 0.8778, 0.8678]),
]


@pytest.mark.parametrize("tuned", [False, True])
def test_the_nih_table_through_a_trainer_and_through_the_audit(nih, tuned, capsys):
    import json

    from lightning_selective.cli import main

    findings = [column[2:] for column in nih if column.startswith("y_")]
    chances, labels = ([f"{kind}_{finding}" for finding in findings] for kind in ("prob", "y"))
    cuts = [{"Pneumothorax": 0.05, "Effusion": 0.12}.get(finding, 0.5) if tuned else 0.5 for finding in findings]
    groups = Groups({"sex": ["F", "M"], "band": ["young", "middle", "old"], "view": ["PA", "AP"]}, cluster="patient")
    callback = callback_for(groups, labels=findings, decision_threshold=cuts, dataset_groups={"test": nih})
    rows = loader(*(torch.tensor(nih[columns].to_numpy()).double() for columns in (chances, labels)), batch_size=2048)
    trainer(callback).test(Model(lambda m, b: F.binary_cross_entropy(*b)), rows, verbose=False)
    nih.to_parquet("nih.parquet")
    flags = ["--attribute", "sex", "band", "view", "--cluster", "patient", "--decision-threshold", *map(str, cuts)]
    assert main(["audit", "nih.parquet", "--probabilities", *chances, "--labels", *labels, *flags, "--json"]) == 0
    audited = json.loads(capsys.readouterr().out)["labels"]
    for finding, cut, at, expected in NIH_TABLE:
        for curves in (
            (callback.curves_by_label[finding]._asdict(), audited[f"y_{finding}"]) if tuned != (cut == 0.5) else ()
        ):
            overall = [curves[key][at] for key in ("accuracy", "sensitivity", "specificity", "positive_coverage")]
            assert_close([*overall, *(curves["group_sensitivity"][sex][at] for sex in (0, 1))], expected, 6e-5)
    pneumothorax = callback.report.labels["Pneumothorax"].verdict
    assert pneumothorax.lines[0].startswith("Abstaining sacrifices the positives") != tuned


def test_a_certificate_that_sacrifices_a_class_says_so_first(nih):
    columns = (nih["prob_Pneumothorax"], nih["y_Pneumothorax"], (nih["sex"] == "M").astype(int))
    rows = [torch.tensor(column.to_numpy()) for column in columns]
    certificate = ls.certify_threshold(*rows, 2, accuracy=0.98, input_type="probabilities", class_accuracy=0)
    assert certificate.certified and str(certificate).startswith("This threshold sacrifices class 1: of its 1,089 rows")
    assert not ls.certify_threshold(*rows, 2, accuracy=0.98, input_type="probabilities", class_accuracy=0.5).certified
