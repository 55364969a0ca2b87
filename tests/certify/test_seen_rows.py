"""Rows that chose the checkpoint or the groups are not certified, and fresh rows are never taken for them."""

import json
import pickle

import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from toys import Model, loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import Groups, evaluate

TRAIN, VAL, TEST = shortcut_rows(64, 0), shortcut_rows(600, 1), shortcut_rows(600, 2)
MIXED = [torch.cat([val[:60], test]) for val, test in zip(VAL, TEST, strict=True)]


def refusal_on(rows, callback, model, **options):
    trainer(callback).test(model, loader(*rows, batch_size=97), verbose=False, **options)
    return callback.report.refusal


def fit(callback, model, *watchers, val=VAL, **options):
    fitter = trainer(callback, *watchers, max_epochs=2, enable_checkpointing=True, **options)
    fitter.fit(model, loader(*TRAIN), loader(*val, batch_size=256))


def test_rows_that_chose_the_checkpoint_are_known_in_any_form():
    model, callback, best = Model(), watch(), ModelCheckpoint("ckpt", monitor="val_loss", mode="max")
    fit(callback, model, best)
    assert "'val_loss'" in callback.report.refusal
    with torch.no_grad():
        model.net[0].weight.mul_(1.1)  # as averaged weights, which no validation has seen
    for rows in ([each.flip(0) for each in VAL], [each[:40] for each in VAL], MIXED):
        assert "chose the model" in refusal_on(rows, callback, model)
    assert not callback.report.certify(accuracy=0.5).certified
    assert refusal_on(TEST, callback, model) is None
    assert refusal_on(VAL, pickle.loads(pickle.dumps(callback)), model)

    restored = watch()
    restored.load_state_dict(torch.load(best.best_model_path, weights_only=True)["callbacks"][restored.state_key])
    assert refusal_on(VAL, restored, Model(), ckpt_path=best.best_model_path)
    assert refusal_on(TEST, restored, Model(), ckpt_path=best.best_model_path) is None

    fit(callback, other := Model(), EarlyStopping("val_loss"), val=TEST)  # the next fold of a cross-validation
    assert refusal_on(VAL, callback, other) is None


class Logs(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(self, batch)
        self.log("loss", loss)
        return loss


class Plateau(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


@pytest.mark.parametrize(
    ("module", "watcher", "chose"),
    [
        (Model, lambda: EarlyStopping("val_selective/accuracy"), True),
        (Plateau, ModelCheckpoint, True),
        (Model, ModelCheckpoint, False),
        (Logs, lambda: ModelCheckpoint(monitor="loss"), False),
    ],
)
def test_only_a_monitored_validation_metric_is_a_choice(module, watcher, chose):
    model, callback = module(), watch()
    fit(callback, model, watcher())
    assert bool(callback.report.refusal) == bool(refusal_on(VAL, callback, model)) == chose


def test_nodes_of_one_graph_are_known_by_their_scores():
    x, y, g = shortcut_rows(1000, 3)

    class Graph(Model):
        nodes = slice(0, 400)

        def validation_step(self, batch, batch_idx):
            logits, target, group = (each[self.nodes] for each in (self(batch[0]), *batch[1:]))
            self.log("val_loss", F.cross_entropy(logits, target), batch_size=1)
            return {"logits": logits, "target": target, "group": group}

    model, callback, graph = Graph(), watch(group_key="group"), loader(x, y, g, batch_size=1000)
    trainer(callback, EarlyStopping("val_loss")).fit(model, loader(*TRAIN), graph)
    for nodes, is_seen in ((slice(100, 500), True), (slice(400, 1000), False)):
        model.nodes = nodes
        trainer(callback).validate(model, graph, verbose=False)
        assert bool(callback.report.refusal) == is_seen


@pytest.mark.parametrize("levels", [2, 5, 12])
@pytest.mark.filterwarnings("ignore:BalancedHead cannot")
def test_repeated_inputs_are_not_taken_for_seen_rows(levels):
    def draw(seed):
        x = torch.randint(levels, (600, 3), generator=torch.Generator().manual_seed(seed + 100)).float()
        return x, *shortcut_rows(600, seed)[1:]

    model, callback = Model(net=nn.Linear(3, 2)), watch(repair=True)
    trainer(callback, EarlyStopping("val_loss")).fit(model, loader(*draw(0), batch_size=600), loader(*draw(1)))
    for seed in range(2, 8):
        assert refusal_on(draw(seed), callback, model) is None and callback.report.refit is not None
    with pytest.warns(UserWarning, match="fitted the head"):
        assert refusal_on(draw(1), callback, model)


def test_the_repair_is_refused_with_the_model_and_withheld_on_its_own_rows():
    model, callback = shortcut_model(lean=6), watch(repair=True)
    fit(callback, model, EarlyStopping("val_loss"))
    with pytest.warns(UserWarning, match="without the repair.*fitted the head"):
        assert refusal_on(MIXED, callback, model)
    assert callback.report.second_opinion is None and callback.report.refit is None
    trainer(callback).validate(model, loader(*TEST, batch_size=256), verbose=False)  # a head from other rows
    refusal_on(VAL, callback, model)
    assert "chose the model" in callback.report.refit.refusal


@pytest.mark.parametrize("form", [pd.DataFrame, dict])
def test_a_searched_table_is_known_whatever_its_columns_hold(form):
    def evaluated(seed, groups=None, lean=2.2):
        x, y, g = shortcut_rows(3000, seed)
        table = {
            "place": [["land", "water"][at % 2] for at in g.tolist()],
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta((99 * x[:, 4]).int().numpy(), "D"),
            "kind": pd.Categorical([["a", "b", None][at % 3] for at in range(3000)]),
            "tags": [["x"] * (at % 3) for at in range(3000)],
            "size": x[:, 3],
        }
        return evaluate(shortcut_model(lean=lean)(x).detach(), y, groups, table=form(table))

    groups = evaluated(1).find_groups().groups
    assert "groups were found" in str(evaluated(1, groups, lean=0.0).certify(accuracy=0.6))
    assert evaluated(2, groups, lean=0.0).certify(accuracy=0.6).certified


def test_searched_rows_are_known_by_their_scores_or_their_table():
    def evaluated(seed, groups=None, rows=slice(None), lean=2.2):
        x, y, g = shortcut_rows(3000, seed)
        table = pd.DataFrame({"place": [["land", "water"][at % 2] for at in g.tolist()], "age": (9 * x[:, 4]).int()})
        logits = shortcut_model(lean=lean)(x).detach()
        return evaluate(logits[rows], y[rows], groups, table=table.iloc[rows])

    config = json.dumps(evaluated(1).find_groups().groups.to_config())
    groups = Groups(**json.loads(config))
    assert len(groups.searched) < 400
    shuffled = torch.randperm(3000).numpy()
    for same in ({}, {"rows": shuffled}, {"rows": shuffled[:1000]}, {"lean": 0.0, "rows": shuffled}):
        certificate = evaluated(1, groups, **same).certify(accuracy=0.6)
        assert not certificate.certified and "groups were found" in str(certificate)
    for seed in range(2, 8):
        assert evaluated(seed, groups, lean=0.0).certify(accuracy=0.6).certified
        assert "groups were found" not in str(evaluated(seed, groups).certify(accuracy=0.6))


def test_rows_that_were_searched_for_one_label_certify_no_other():
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(2, (4000, 2), generator=generator)
    logits = 2 * (2 * target - 1) + torch.randn(4000, 2, generator=generator)
    logits[::12, 1] *= -1
    options = {"table": pd.DataFrame({"site": list("abcd") * 1000}), "labels": ["p", "q"]}
    found = evaluate(logits, target, **options).find_groups(label="q")
    certificate = evaluate(logits, target, found.groups, **options).certify(accuracy=0.6, label="p")
    assert not certificate.certified and "found on these rows" in certificate.message

    searched = evaluate(logits, target, found.groups, **options)
    for alone in (searched.labels["p"], pickle.loads(pickle.dumps(searched.labels["p"]))):
        assert "found on these rows" in alone.certify(accuracy=0.6).message
        assert not alone.triage(missed=0.2, false_alarms=0.2).certified
        with pytest.raises(ValueError, match="found on these rows"):
            alone.compare(alone)


def test_a_certificate_from_a_labels_own_report_reaches_the_whole_verdict():
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(2, (4000, 2), generator=generator)
    logits = 2 * target - 1 + torch.randn(4000, 2, generator=generator)
    report, expected = (evaluate(logits, target, labels=["p", "q"]) for _ in range(2))
    before = report.verdict.lines
    for label in "pq":
        assert report.labels[label].certify(accuracy=0.93) == expected.certify(accuracy=0.93, label=label)
    assert before != report.verdict.lines == expected.verdict.lines
