"""The callback on the modules that people really have: monitoring, and the DRO switch."""

import dataclasses
import math

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from toys import (
    HandWrittenDro,
    Model,
    assert_close,
    assert_monitored,
    cross_entropy,
    data,
    loader,
    trainer,
    watch,
    weights,
)

from lightning_selective import GroupBalancedSampler, GroupDRO

X, Y, G = data()
CLASS_WEIGHTS = torch.tensor([0.3, 2.0])


def assert_dro_matches(ours, by_hand, batches, reference=None, callback=None, **options):
    """``by_hand(dro)`` builds a module that applies the hand-written DRO itself."""
    reference, callback = reference or HandWrittenDro(step_size=0.5), callback or watch(dro=GroupDRO(4, step_size=0.5))
    theirs, options = by_hand(reference), {"max_epochs": 2, "limit_val_batches": 0, **options}
    for model, callbacks in ((ours, [callback]), (theirs, [])):
        torch.manual_seed(2)
        trainer(*callbacks, **options).fit(model, batches)
    assert_close(weights(ours), weights(theirs))
    assert_close(callback.dro.weights, reference.q)
    assert reference.q.max() > 0.251


def plain_dro(dro):
    return Model(lambda m, b: dro(F.cross_entropy(m(b[0]), b[1], reduction="none"), b[2]))


LOSSES = {
    "positional": (2, lambda z, y, r: F.cross_entropy(z, y, CLASS_WEIGHTS, None, -100, None, r, 0.1)),
    "module": (2, lambda z, y, r: nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=r, label_smoothing=0.2)(z, y)),
    "nll": (2, lambda z, y, r: F.nll_loss(input=z.log_softmax(1), target=y, reduction=r)),
    "nll module": (2, lambda z, y, r: nn.NLLLoss(reduction=r)(z.log_softmax(1), y)),
    "bce logits": (1, lambda z, y, r: F.binary_cross_entropy_with_logits(z[:, 0], y.float(), reduction=r)),
    "bce column": (
        1,
        lambda z, y, r: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0), reduction=r)(z, y[:, None].float()),
    ),
    "bce": (1, lambda z, y, r: nn.BCELoss(reduction=r)(z.sigmoid(), y[:, None].float())),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_with_an_extra_term(name):
    outputs, loss = LOSSES[name]

    def penalty(model):
        return 0.01 * model.net[0].weight.square().sum()

    def by_hand(dro):
        def per_row(model, batch):  # torch's mean divides by the class weights
            mean_weight = CLASS_WEIGHTS[batch[1]].mean() if name in ("positional", "module") else 1
            return loss(model(batch[0]), batch[1], "none").flatten() / mean_weight

        return Model(lambda m, b: 2 * dro(per_row(m, b), b[2]) + penalty(m), outputs)

    model, callback = Model(lambda m, b: 2 * loss(m(b[0]), b[1], "mean") + penalty(m), outputs), watch()
    assert_dro_matches(model, by_hand, loader(X, Y, G))
    trainer(callback).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_ignored_rows_a_summed_loss_and_backbone_then_head():
    target = Y.masked_fill(torch.arange(50) % 5 == 0, 7)

    def loss(m, b, reduction="sum"):
        return F.cross_entropy(m.net[2](m.net[:2](b[0])), b[1], ignore_index=7, reduction=reduction) / 16

    def by_hand(dro):
        return Model(lambda m, b: dro(16 * loss(m, b, "none")[b[1] != 7], b[2][b[1] != 7]) * (b[1] != 7).sum() / 16)

    model, callback = Model(loss), watch()
    assert_dro_matches(model, by_hand, loader(X, target, G))
    trainer(callback).test(model, loader(X, target, G), verbose=False)
    assert_monitored(callback.curves, model(X), target, G, ignore_index=7)


def test_steps_that_return_dicts_skip_batches_or_log_a_second_loss():
    class Busy(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                return None
            self.log("plain", F.cross_entropy(self(batch[0]).detach(), batch[1]))
            return {"loss": self.loss(self, batch), "other": 1}

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1]) + F.cross_entropy(logits, batch[1], label_smoothing=0.1)
            logits.zero_()
            return {"loss": loss}

    model, callback = Busy(), watch()
    assert_dro_matches(model, lambda dro: Busy(plain_dro(dro).loss), loader(X, Y, G))
    trainer(callback).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_manual_optimisation():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(self, batch))
            self.optimizers().step()

    assert_dro_matches(Manual(), plain_dro, loader(X, Y, G))


def test_lbfgs_moves_the_weights_once_per_batch():
    class Lbfgs(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=4)

    callback, reference = watch(dro=True), HandWrittenDro(rebalance=True)
    reference(F.cross_entropy(Model()(X), Y, reduction="none"), G)
    trainer(callback, limit_val_batches=0).fit(Lbfgs(), loader(X, Y, G, batch_size=50))
    assert_close(callback.dro.weights, reference.q)


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 3}, {"precision": "bf16-mixed"}])
def test_the_switch_under_trainer_options(options):
    assert_dro_matches(Model(), plain_dro, loader(X, Y, G), **options)


def test_the_switch_can_start_late():
    def by_hand(dro):
        return Model(lambda m, b: plain_dro(dro).loss(m, b) if m.current_epoch else F.cross_entropy(m(b[0]), b[1]))

    assert_dro_matches(
        Model(), by_hand, loader(X, Y, G), callback=watch(dro=GroupDRO(4, step_size=0.5), dro_start_epoch=1)
    )


def test_a_timm_model():
    timm = pytest.importorskip("timm")
    images = torch.randn(50, 3, 32, 32)

    def build(loss=cross_entropy):
        torch.manual_seed(0)
        return Model(loss, net=timm.create_model("test_resnet", num_classes=2))

    model, callback = build(), watch()
    assert_dro_matches(model, lambda dro: build(plain_dro(dro).loss), loader(images, Y, G, batch_size=25), max_epochs=1)
    trainer(callback).validate(model, loader(images, Y, G), verbose=False)
    assert_monitored(callback.curves, model.eval()(images), Y, G)


def test_a_hugging_face_model_that_computes_its_own_loss():
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(30, (50, 7))
    rows = DataLoader([{"input_ids": t, "labels": y, "group": g} for t, y, g in zip(tokens, Y, G, strict=True)], 16)

    def build(loss):
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
        return Model(loss, net=transformers.BertForSequenceClassification(config))

    def own_loss(model, batch):
        del batch["group"]
        return model.net(**batch).loss

    def by_hand(dro):
        return build(
            lambda m, b: dro(F.cross_entropy(m(b["input_ids"]).logits, b["labels"], reduction="none"), b["group"])
        )

    model, callback = build(own_loss), watch(group_key="group", dro=GroupDRO(4, step_size=0.5))
    assert_dro_matches(model, by_hand, rows, callback=callback)
    trainer(callback).validate(model, rows, verbose=False)
    assert_monitored(callback.curves, model.eval()(tokens).logits, Y, G)


def test_watching_does_not_change_a_transformer_encoders_output():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)

        def forward(self, x):
            padding = torch.arange(3) > (x[:, :1] > 0) * 2
            return self.encoder(x.view(-1, 3, 2), src_key_padding_mask=padding).mean(1)

    model = Model(net=Padded())
    plain, watched = (trainer(*c).validate(model, loader(X, Y, G), verbose=False)[0] for c in ([], [watch()]))
    assert watched["val_loss"] == plain["val_loss"]
    assert "forward" not in vars(model.net.encoder)


# Groups


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor
    site: torch.Tensor

    def __getitem__(self, index):
        return (self.x, self.y)[index]


NAMES = ["a", "b|c", "NA", "d/e"]
TEXT = [NAMES[g] for g in G]
BESIDE = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
GROUP_SOURCES = {
    "last position": (lambda: loader(X, Y, G[:, None]), {"group_key": -1}),
    "strings": (lambda: DataLoader(list(zip(X, Y, TEXT, strict=True)), 16), {"group_names": NAMES}),
    "dataclass": (
        lambda: DataLoader(range(50), 16, collate_fn=lambda i: Batch(X[i], Y[i], G[i])),
        {"group_key": "site"},
    ),
    "function": (lambda: loader(X, Y, F.one_hot(G)), {"group_fn": lambda batch: batch[2].argmax(1)}),
    "array": (lambda: loader(X, Y, **BESIDE), {"dataset_groups": {"train": G.numpy(), "val": G.numpy()}}),
    "list": (lambda: loader(X, Y, shuffle=True), {"dataset_groups": {"train": G.tolist(), "val": G.tolist()}}),
    "pandas": (
        lambda: loader(X, Y, shuffle=True),
        {
            "dataset_groups": dict.fromkeys(["train", "val"], pd.Series(TEXT, index=range(50, 0, -1))),
            "group_names": NAMES,
        },
    ),
}


@pytest.mark.filterwarnings("ignore:.*shuffling enabled")
@pytest.mark.parametrize("source", GROUP_SOURCES)
def test_each_source_of_groups(source):
    batches, options = GROUP_SOURCES[source]
    callback = watch(dro=GroupDRO(4, step_size=0.5, adjustment=1), **options)
    reference = HandWrittenDro(4, 0.5, 1, G.bincount().tolist())

    def by_hand(model, batch):  # recognises each row by its input
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return reference(losses, G[torch.cdist(batch[0], X).argmin(1)]) if model.training else losses.mean()

    ours, theirs, train = Model(), Model(by_hand), batches()
    for model, callbacks, rows in ((ours, [callback], train), (theirs, [], batches())):
        torch.manual_seed(2)
        trainer(*callbacks, max_epochs=2).fit(model, rows, batches())
    assert_close(weights(ours), weights(theirs))
    assert_monitored(callback.curves, ours(X), Y, G)
    assert type(train) is DataLoader and type(train.batch_sampler) is torch.utils.data.BatchSampler


def test_crossing_with_the_label():
    rows = DataLoader(list(zip(X, Y, [["land", "water"][a] for a in G % 2], strict=True)), 16)
    callback = watch(cross_with_label=True, group_names=["land", "water"], dro=True)
    model, reference = Model(), HandWrittenDro(rebalance=True)
    trainer(limit_val_batches=0).fit(plain_dro(reference), loader(X, Y, 2 * Y + G % 2))
    (fitted := trainer(callback)).fit(model, rows, rows)
    assert_close(callback.dro.weights, reference.q)
    assert_monitored(callback.curves, model(X), Y, 2 * Y + G % 2)
    selected = [model(X).argmax(1)[a == G % 2].float().mean() for a in (0, 1)]
    assert_close(fitted.callback_metrics["val_selective/demographic_parity_difference"], abs(selected[0] - selected[1]))
    assert "val_selective_group_accuracy/1/water" in fitted.callback_metrics


@pytest.mark.parametrize("sampler", [GroupBalancedSampler(G), SubsetRandomSampler(range(20))])
def test_groups_are_counted_on_the_rows_and_not_on_the_draws(sampler):
    callback = watch(dro=GroupDRO(4, adjustment=1))
    trainer(callback, limit_val_batches=0).fit(Model(), loader(X, Y, G, sampler=sampler))
    assert callback.dro.group_counts.tolist() == G[: len(sampler)].bincount().tolist()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, G, strict=True)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (loader(X, Y), {}, r"group_key=2 is not in the batch, and the batch is a list of 2 .*dataset_groups"),
        (loader(X, Y, G + 1), {}, "row.*outside 0 to 3"),
        (loader(X, Y, G), {"group_key": 0}, r"groups of shape \[16, 6\] for 16 predictions"),
        (DataLoader(list(zip(X, Y, TEXT, strict=True)), 16), {}, "not in `group_names`"),
        (loader(X, Y, G), {"num_groups": 5, "cross_with_label": True}, "2 classes times the number of attribute"),
        (
            DataLoader(Subset(TensorDataset(X, Y), range(9)), 4),
            {"dataset_groups": {"val": G, "train": G}},
            "50 rows .* 9.*Subset",
        ),
        (DataLoader(Stream(), 4), {"dataset_groups": {"val": G, "train": G}}, "dataset is iterable"),
    ],
)
def test_wiring_mistakes_in_the_groups(batches, options, message):
    with pytest.raises(ValueError, match=message):
        trainer(watch(**options)).validate(Model(), batches)
    with pytest.raises(ValueError, match=message):
        trainer(watch(dro=True, **options), limit_val_batches=0).fit(Model(), batches)


def test_groups_that_cannot_be_counted_or_are_missing():
    with pytest.raises(ValueError, match="cannot count the groups.*group_counts"):
        trainer(watch(dro=GroupDRO(4, adjustment=1)), limit_val_batches=0).fit(Model(), DataLoader(Stream(), 4))
    with pytest.raises(ValueError, match="1 row.*Every row needs a group"):
        watch(group_names=NAMES, dataset_groups={"val": ["a", "a", math.nan]})


def test_a_group_that_is_mostly_absent_warns_once():
    rare = torch.zeros(50).long().index_fill(0, torch.tensor([3]), 1)
    callback = watch(2, dro=GroupDRO(2))
    with pytest.warns(UserWarning, match="'group 1'.*rebalance=True.*GroupBalancedSampler") as caught:
        trainer(callback, max_epochs=3, limit_val_batches=0).fit(Model(), loader(X, Y, rare, batch_size=5))
    assert sum("rebalance" in str(warning.message) for warning in caught) == 1


# Losses that are ambiguous or invisible, each as a function giving per-row losses and as the user would call it


def timm_smoothing(z, y):
    return pytest.importorskip("timm.loss").LabelSmoothingCrossEntropy()(z, y)


def focal(z, y):
    return pytest.importorskip("torchvision.ops").sigmoid_focal_loss(z[:, 0], y.float(), reduction="mean")


UNCLEAR = {
    "mixup": (lambda z, y: 0.7 * F.cross_entropy(z, y) + 0.3 * F.cross_entropy(z, y.roll(1)), "2 loss calls"),
    "soft targets": (lambda z, y: F.cross_entropy(z, z.detach().softmax(1)), "soft targets"),
    "two heads": (lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(z.tanh(), y), "2 loss calls"),
    "multi-label": (lambda z, y: F.binary_cross_entropy_with_logits(z, y[:, None] * torch.ones(2)), "several labels"),
    "timm": (timm_smoothing, "no call of cross_entropy"),
    "aux head beside timm": (lambda z, y: timm_smoothing(z, y) + F.cross_entropy(-z, y), "auxiliary head"),
    "no loss": (lambda z, y: z.square().mean(), "no call of cross_entropy"),
    "focal": (focal, "not the final loss"),
    "checkpointed": (lambda z, y: checkpoint(F.cross_entropy, z, y, use_reentrant=False), "torch.utils.checkpoint"),
    "only logged": (lambda z, y: (F.cross_entropy(z, y), z.square().mean())[1], "not part of the loss"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_unclear_losses_raise_and_the_explicit_routes_work(name):
    loss, seen = UNCLEAR[name]
    model = Model(lambda m, b: loss(m(b[0]), b[1]))
    with pytest.raises(ValueError, match=rf"(?s){seen}.*self.dro\(per_row_loss, groups\)"):
        trainer(watch(dro=True), limit_val_batches=0).fit(model, loader(X, Y, G))
    assert weights(model).equal(weights(Model()))
    if name not in ("timm", "focal", "checkpointed", "only logged", "two heads"):  # these show the prediction
        seen = "different predictions" if name in ("mixup", "aux head beside timm") else seen
        with pytest.raises(ValueError, match=rf"(?s){seen}.*predict_fn=predict"):
            trainer(watch()).validate(model, loader(X, Y, G))
    else:
        trainer(callback := watch()).validate(model, loader(X, Y, G), verbose=False)
        assert_monitored(callback.curves, model(X)[:, 0] if name == "focal" else model(X), Y, G)

    def per_row(model, batch):
        return torch.stack([loss(z[None], y[None]) for z, y in zip(model(batch[0]), batch[1], strict=True)])

    explicit, reference = Model(lambda m, b: m.dro(per_row(m, b), b[2])), HandWrittenDro()
    explicit.dro, by_hand = GroupDRO(4), Model(lambda m, b: reference(per_row(m, b), b[2]))
    callback = watch(predict_fn=lambda module, batch, outputs: (module(batch[0]), batch[1]))
    (fitted := trainer(callback)).fit(explicit, loader(X, Y, G), loader(X, Y, G))
    trainer(limit_val_batches=0).fit(by_hand, loader(X, Y, G))
    assert_close(weights(explicit), weights(by_hand))
    assert_close(fitted.callback_metrics["train_selective_dro_weight/group 3"], reference.q[3])
    assert_monitored(callback.curves, explicit(X), Y, G)


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_a_step_can_return_everything(kind):
    class Returns(Model):
        def validation_step(self, batch, batch_idx):
            scores = self(batch[0]) if kind == "logits" else self(batch[0]).softmax(1)
            return {kind: scores, "target": batch[1], "group": batch[2], "confidence": batch[0][:, 5]}

    model, callback = Returns(), watch(group_key="group")
    trainer(callback).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G, confidence=X[:, 5])


def test_a_named_source_of_groups_beats_the_steps_own():
    class Returns(Model):
        def validation_step(self, batch, batch_idx):
            return {"logits": self(batch[0]).squeeze(), "target": batch[1].squeeze(), "group": batch[2]}

    model, other = Returns(outputs=1), (G + 1) % 4
    for options in ({"group_fn": lambda batch: batch[3]}, {"dataset_groups": {"val": other}}):
        callback = watch(group_key="group", **options)
        trainer(callback).validate(
            model, loader(X, Y, G, other, batch_size=7), verbose=False
        )  # the last batch has one row
        assert_monitored(callback.curves, model(X), Y, other)


def test_a_sorting_collate_fn_is_refused_and_another_accepted():
    def sorting(rows):
        return torch.utils.data.default_collate(sorted(rows, key=lambda row: row[0][0]))

    def with_offsets(rows):
        return *torch.utils.data.default_collate(rows), torch.arange(len(rows))

    model, callback = Model(), watch(dataset_groups={"val": G})
    with pytest.raises(ValueError, match="collate_fn reorders rows"):
        trainer(callback).validate(model, loader(X, Y, collate_fn=sorting))
    trainer(callback).validate(model, loader(X, Y, collate_fn=with_offsets), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_smoothed_binary_targets_cross_correctly_and_mixed_ones_are_refused():
    def fit(soften):
        callback = watch(cross_with_label=True, dro=True)
        model = Model(lambda m, b: F.binary_cross_entropy_with_logits(m(b[0])[:, 0], soften(b[1])), outputs=1)
        trainer(callback, limit_val_batches=0).fit(model, loader(X, Y, G % 2))
        return callback.dro.rows_seen

    assert fit(lambda y: 0.9 * y + 0.05).equal((2 * Y + G % 2).bincount())
    with pytest.raises(ValueError, match="soft targets"):
        fit(lambda y: 0.7 * y + 0.3 * y.roll(1))


def test_distillation_is_not_taken_for_a_second_head():
    def loss(model, batch):
        student, teacher = model(batch[0]), batch[0][:, 2:4]
        extra = F.kl_div((student / 2).log_softmax(1), teacher.log_softmax(1), log_target=True, reduction="batchmean")
        return F.cross_entropy(student, batch[1]) + extra

    model, callback = Model(loss), watch(dro=True)
    trainer(callback).fit(model, loader(X, Y, G), loader(X, Y, G))
    assert_monitored(callback.curves, model(X), Y, G)


def test_scores_that_only_look_like_a_loss_are_refused():
    class Manual(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.log("cross_entropy", self.loss(self, batch))
            self(batch[0]).square().mean().backward()
            self.optimizers().step()

    with pytest.raises(ValueError, match="not part of the loss"):
        trainer(watch(dro=True), limit_val_batches=0).fit(Manual(), loader(X, Y, G))


def test_nll_loss_is_read_only_where_the_log_probabilities_are_known():
    def focal_nll(weighing, logits, target):
        return F.nll_loss((1 - weighing.softmax(1)) ** 2 * logits.log_softmax(1), target)

    def of_one_pass(model, batch):
        logits = model(batch[0])
        return focal_nll(logits, logits, batch[1])

    def mixture(model, x):
        return torch.logaddexp(model(x).log_softmax(1), model(-x).log_softmax(1)) - math.log(2)

    trainer(callback := watch()).validate(Model(of_one_pass), loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, Model()(X), Y, G)
    trainer(callback).validate(Model(lambda m, b: F.nll_loss(mixture(m, b[0]), b[1])), loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, mixture(Model(), X), Y, G)
    with pytest.raises(ValueError, match="not on log-probabilities"):
        trainer(watch()).validate(Model(lambda m, b: focal_nll(m(b[0]), m(b[0]), b[1])), loader(X, Y, G))


def test_a_skipped_validation_batch_is_left_out_and_the_report_says_so():
    class Skips(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx < 2:
                self.loss(self, batch)

    trainer(callback := watch()).validate(Skips(), loader(X, Y, G), verbose=False)
    assert callback.curves.group_count.sum() == 32 and "no loss or metric are left out" in str(callback.report)


def test_combined_validation_loaders_are_one_loader():
    from pytorch_lightning.utilities import CombinedLoader

    model = Model(lambda m, b: cross_entropy(m, b["main"]))
    rows = CombinedLoader({"main": loader(X, Y, G), "extra": loader(X)}, "min_size")
    fitted = trainer(callback := watch(group_fn=lambda batch: batch["main"][2]))
    fitted.validate(model, rows, verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)
    assert "val_selective/accuracy" in fitted.callback_metrics


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_dro_with_one_group_is_the_users_loss_with_a_class_weight_of_zero(reduction, smoothing):
    def loss(m, b):
        weight = torch.tensor([0.0, 2.0])
        return F.cross_entropy(m(b[0]), b[1], weight, reduction=reduction, label_smoothing=smoothing).mean()

    ours, theirs = Model(loss), Model(loss)
    for model, callbacks in ((ours, [watch(1, dro=True)]), (theirs, [])):
        trainer(*callbacks, max_epochs=1, limit_val_batches=0).fit(model, loader(X, Y, 0 * G, batch_size=25))
    assert_close(weights(ours), weights(theirs), 1e-5)
