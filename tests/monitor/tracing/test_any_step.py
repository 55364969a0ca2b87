"""Steps without a loss call of torch's, with several, with masks that differ, and with pixels."""

import copy
import random

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, default_collate
from toys import Model, assert_monitored, data, loader, quiet, trainer, watch, weights

from lightning_selective import GroupDRO, Groups, SelectiveCallback
from lightning_selective.monitor import monitor as monitors

X, Y, G = data(67, classes=3)
KEEP = torch.rand(67, generator=torch.Generator().manual_seed(0)) < 0.7
bce = F.binary_cross_entropy_with_logits


class Runs(Model):
    def validation_step(self, batch, batch_idx):
        self.loss(self, batch)


def validate(step, rows=None, outputs=3, kind=Runs, net=None, metric=None, **options):
    model, callback = kind(step, outputs, net), watch(**options)
    model.metric = metric
    trainer(callback).validate(model, rows or loader(X, Y, G, KEEP), verbose=False)
    return model.eval(), callback


def timm_loss(name, *args):
    return getattr(pytest.importorskip("timm.loss"), name)(*args)


def top_two(z, y):
    predicted = z.topk(2, 1, True, True)[1].t()
    correct = predicted.eq(y.reshape(1, -1).expand_as(predicted))
    return [correct[:k].reshape(-1).float().sum(0) for k in (1, 2)]


def focal(z, y):
    log_chance = z.log_softmax(1).gather(1, y[:, None])
    return -((1 - log_chance.exp()) ** 2 * log_chance).mean()


def dice(z, y):
    chance, truth = z.softmax(1), F.one_hot(y, 3).type_as(z)
    return 1 - (2 * (chance * truth).sum(0) / (chance + truth).sum(0)).mean()


def by_class(chance, y, classes):
    """As the Lovász loss starts."""
    return sum(((y == each).type_as(chance) - chance[:, each]).abs().mean() for each in classes)


def safe_share(hits):
    """As older torchmetrics divide."""
    total = hits.sum() + (~hits).sum()
    total[total == 0] = 1
    return hits.sum() / total


def tally(hits):
    counts = torch.tensor([0, len(hits)])
    counts[0] = hits.sum()
    return counts


def marked(hits):
    marks = torch.zeros(len(hits))
    marks[hits] = 1
    return marks.mean()


CLASSES = {
    "a count that is kept from 0": lambda z, y: safe_share(z.argmax(1) == y),
    "a tally of integers": lambda z, y: tally(z.argmax(1) == y),
    "hits as an index": lambda z, y: marked(z.argmax(1) == y),
    "hits as places to fill": lambda z, y: torch.zeros(2).index_fill(0, (z.argmax(1) == y).long(), 1),
    "a negated one-hot target": lambda z, y: (-1 * F.one_hot(y, 3) * z.log_softmax(1)).sum(),
    "a sum of integers": lambda z, y: (z.argmax(1) == y).sum(dtype=torch.long) / torch.tensor(3.0),
    "a division that rounds": lambda z, y: (z.argmax(1) == y).sum().div(torch.tensor(2), rounding_mode="floor"),
    "accuracy": lambda z, y: (z.argmax(1) == y).float().mean(),
    "torch.max": lambda z, y: y.eq(torch.max(z.data, 1)[1]).sum().item(),
    "argmax of a softmax": lambda z, y: (z.softmax(-1).argmax(-1, keepdim=True) == y.view(-1, 1)).sum(),
    "top two": top_two,
    "a one-hot target": lambda z, y: (z.argmax(1) == F.one_hot(y, 3).float().argmax(1)).sum(),
    "rows that move after the argmax": lambda z, y: (z.argmax(1).flip(0) == y.flip(0)).sum(),
    "each class's hits": lambda z, y: [((z.argmax(1) == c) & (y == c)).sum() for c in range(3)],
    "functional torchmetrics": lambda z, y: torchmetrics.functional.f1_score(
        z, y, "multiclass", num_classes=3, average="macro"
    ),
    "timm's smoothing": lambda z, y: timm_loss("LabelSmoothingCrossEntropy", 0.1)(z, y),
    "timm's soft targets": lambda z, y: timm_loss("SoftTargetCrossEntropy")(z, F.one_hot(y, 3) * 0.9 + 0.1 / 3),
    "focal": focal,
    "focal through nll_loss": lambda z, y: F.nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y),
    "indexed": lambda z, y: -z.softmax(1)[torch.arange(len(y)), y].log().mean(),
    "Dice": dice,
    "one class's recall": lambda z, y: (z.argmax(1) == y)[y == 1].float().mean(),
    "Dice and a metric row by row": lambda z, y: (dice(z, y), [each == y[at] for at, each in enumerate(z.argmax(1))]),
    "timm's BCE on classes": lambda z, y: timm_loss("BinaryCrossEntropy")(z, y),
    "class by class": lambda z, y: by_class(z.softmax(1), y, range(3)),
    "one class only": lambda z, y: by_class(z.softmax(1), y, [2]),
    "Dice and accuracy": lambda z, y: (dice(z, y), (z.argmax(1) == y).sum()),
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_metric_or_a_loss_by_hand(name):
    with quiet():
        model, callback = validate(lambda m, b: CLASSES[name](m(b[0]), b[1]))
    assert_monitored(callback.curves, model(X), Y, G)
    assert "test_any_step.py" in callback.report.reading or "timm" in name


@pytest.mark.parametrize(
    "step",
    [
        lambda z, y: sum((z.softmax(1)[:, each] * F.one_hot(y, 3)[:, each]).sum() for each in range(3)),
        lambda z, y: ((z.argmax(1) > 0) == (y > 0)).sum(),
    ],
)
def test_a_target_that_is_about_one_class_is_refused(step):
    with pytest.raises(ValueError, match="cannot tell the logits"):
        validate(lambda m, b: step(m(b[0]), b[1]))


def test_a_target_that_is_turned_around_is_refused():
    with pytest.raises(ValueError, match="which class the scores stand for"):
        validate(lambda m, b: ((m(b[0])[:, 0] > 0) & (b[1] == 0)).sum(), loader(X, (Y > 0).float(), G), 1)


def test_a_loss_on_the_wrong_classes_does_not_turn_the_target_around():
    def step(model, batch):
        return (model(batch[0]).softmax(1) * (F.one_hot(batch[1], 2) == 0)).sum()

    with quiet():
        model, callback = validate(step, loader(X, (Y > 0).long(), G), 2)
    assert_monitored(callback.curves, model(X), (Y > 0).long(), G)


@pytest.mark.parametrize("complement", [lambda hot: hot < 0.5, lambda hot: -hot + 1, lambda hot: 2 * hot == 0])
def test_another_complement_of_a_one_hot_target_is_refused(complement):
    def step(model, batch):
        return (model(batch[0]).softmax(1) * complement(F.one_hot(batch[1], 2))).sum()

    with pytest.raises(ValueError, match="predict_fn"):
        validate(step, loader(X, (Y > 0).long(), G), 2)


def test_the_accuracy_of_each_group_is_no_mask():
    def by_group(module, batch):
        predicted = module(batch[0]).argmax(1)
        return [((predicted == batch[1]) & (batch[2] == each)).sum() for each in range(4)]

    with quiet():
        model, callback = validate(by_group)
    assert_monitored(callback.curves, model(X), Y, G)


def binary_focal(z, y):
    chance = z.sigmoid()
    return -((1 - y) * chance**2 * (1 - chance).log() + y * (1 - chance) ** 2 * chance.log()).mean()


TWO_CLASSES = {
    "threshold": lambda z, y: ((z > 0) == y.bool()).float().mean(),
    "round": lambda z, y: (z.sigmoid().round() == y).sum(),
    "counts": lambda z, y: [(((z.sigmoid() > 0.5) == a) & (y == b)).sum() for a in (0, 1) for b in (0, 1)],
    "focal": binary_focal,
    "where": lambda z, y: torch.where(y == 1, z.sigmoid(), 1 - z.sigmoid()).log().mean(),
    "logsigmoid": lambda z, y: (y * F.logsigmoid(z) + (1 - y) * F.logsigmoid(-z)).mean(),
    "a negated target": lambda z, y: (-y * z.sigmoid().log() - (1 - y) * (1 - z.sigmoid()).log()).mean(),
    "Dice": lambda z, y: (z.sigmoid() * y).sum() / (z.sigmoid().sum() + y.sum()),
    "functional torchmetrics": lambda z, y: torchmetrics.functional.accuracy(z.sigmoid(), y.long(), "binary"),
}


@pytest.mark.parametrize("name", TWO_CLASSES)
def test_one_score_a_row(name):
    with quiet():
        model, callback = validate(
            lambda m, b: TWO_CLASSES[name](m(b[0])[:, 0], b[1]), loader(X, (Y > 0).float(), G), 1
        )
    assert_monitored(callback.curves, model(X), (Y > 0).long(), G)


@pytest.mark.parametrize("metric", [torchmetrics.Accuracy, torchmetrics.AUROC])
@pytest.mark.parametrize("given", [lambda z: z, lambda z: z.softmax(-1)])
def test_only_a_torchmetrics_object(metric, given):
    metric, target = metric("multiclass", num_classes=3, ignore_index=-1), Y.masked_fill(~KEEP, -1)
    with quiet():
        model, callback = validate(
            lambda m, b: m.metric.update(given(m(b[0])), b[1]), loader(X, target, G), metric=metric
        )
    assert_monitored(callback.curves, model(X), target, G, ignore_index=-1)


@pytest.mark.parametrize("others", [[], [0.5]])
def test_one_half_can_be_named_as_the_threshold(others):
    def step(model, batch):
        chance = model(batch[0])[:, 0].sigmoid()
        return [((chance > threshold) == batch[1]).sum() for threshold in [0.3, *others]]

    model, callback = validate(step, loader(X, (Y > 0).float(), G), 1, decision_threshold=0.5)
    assert_monitored(callback.curves, model(X), (Y > 0).long(), G)


def test_a_tensor_of_thresholds_is_refused_until_they_are_named():
    target, thresholds = (X[:, :3] > 0).float(), [0.3, 0.5, 0.6]

    def decide(model, x):
        return model(x).sigmoid() > torch.tensor(thresholds)

    def step(model, batch):
        logits = model(batch[0])
        return bce(logits, batch[1]), ((logits.sigmoid() > torch.tensor(thresholds)).float() == batch[1]).sum()

    with pytest.raises(ValueError, match="decision_threshold="):
        validate(step, loader(X, target, G), labels=list("abc"))
    model, callback = validate(step, loader(X, target, G), labels=list("abc"), decision_threshold=thresholds)
    accuracy = (decide(model, X) == target).float().mean(0)
    for label, expected in zip("abc", accuracy.tolist(), strict=True):
        assert callback.curves_by_label[label].accuracy[0].item() == pytest.approx(expected)


def test_several_labels_from_a_metric_and_a_repair_from_one():
    metric, target = torchmetrics.classification.MultilabelAUROC(3), (X[:, :3] > 0).long()
    with quiet():
        model, callback = validate(
            lambda m, b: m.metric(m(b[0]), b[1]), loader(X, target, G), metric=metric, labels=list("abc")
        )
    assert_monitored(callback.curves_by_label["b"], model(X)[:, 1], target[:, 1], G)
    rows, heads = data(600, classes=3), []
    for step in (F.cross_entropy, CLASSES["rows that move after the argmax"]):
        heads.append(
            validate(lambda m, b, step=step: step(m(b[0]), b[1]), loader(*rows, batch_size=600), repair=True)[1].head
        )
    assert torch.cosine_similarity(heads[0].weight.flatten(), heads[1].weight.flatten(), 0) > 0.9


def masked_dice(z, y, keep):
    chance = z.softmax(1) * keep[:, None]
    return (chance * (F.one_hot(y * keep, 3) * keep[:, None])).sum()


MASKED = {
    "picked before": lambda z, y, keep: (z[keep].argmax(1) == y[keep]).sum(),
    "picked between": lambda z, y, keep: (z.argmax(1)[keep] == y[keep]).sum(),
    "picked after": lambda z, y, keep: (z.argmax(1) == y)[keep].sum(),
    "and": lambda z, y, keep: ((z.argmax(1) == y) & keep).sum(),
    "a factor": lambda z, y, keep: (z.log_softmax(1).gather(1, y[:, None])[:, 0] * keep).sum(),
    "Dice": masked_dice,
    "einsum": lambda z, y, keep: torch.einsum("n,n->", F.cross_entropy(z, y, reduction="none"), keep.float()),
    "new_tensor": lambda z, y, keep: (
        (each := F.cross_entropy(z, y, reduction="none")) * each.new_tensor(keep.tolist())
    ).sum(),
    "normalised": lambda z, y, keep: (F.cross_entropy(z, y, reduction="none") * (keep / keep.sum())).sum(),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_followed(name):
    with quiet():
        model, callback = validate(lambda m, b: MASKED[name](m(b[0]), b[1], b[3]))
    assert_monitored(callback.curves, model(X)[KEEP], Y[KEEP], G[KEEP])


def through_a_view(losses, keep):
    losses.view(-1, 1).mul_(keep[:, None])
    return losses.mean()


def assigned(losses, keep):
    losses[~keep] = 0
    return losses.mean()


REDUCTIONS = [
    lambda losses, keep: (losses * keep).sum() / keep.sum(),
    lambda losses, keep: losses[keep].mean(),
    lambda losses, keep: losses.masked_fill(~keep, 0).sum(),
    lambda losses, keep: torch.where(keep, losses, 0).mean(),
    lambda losses, keep: losses @ keep.float(),
    lambda losses, keep: torch.einsum("n,n->", keep.float(), losses),
    lambda losses, keep: through_a_view(losses.clone(), keep),
    lambda losses, keep: assigned(losses.clone(), keep),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_reductions_and_logged_extras(seed):
    rng, masks = random.Random(seed), torch.stack([KEEP, KEEP | True, X[:, 5] > -0.5], 1)
    own, *extras = [(rng.randrange(3), rng.choice(REDUCTIONS)) for _ in range(rng.randint(1, 3))]
    by_hand = rng.random() < 0.3

    def step(model, batch):
        z, y = model(batch[0]), batch[1]
        losses = -z.log_softmax(1).gather(1, y[:, None])[:, 0] if by_hand else F.cross_entropy(z, y, reduction="none")
        for number, (mask, reduce) in enumerate(extras):
            model.log(f"extra_{number}", reduce(losses, batch[3][:, mask]), batch_size=1)
        return own[1](losses, batch[3][:, own[0]])

    with quiet():
        model, callback = validate(step, loader(X, Y, G, masks), kind=Model)
    kept = masks[:, own[0]]
    assert_monitored(callback.curves, model(X)[kept], Y[kept], G[kept])


@pytest.mark.parametrize("own", ["some", "all"])
@pytest.mark.parametrize("how", ["returned", "in a dict", "logged", "logged with the other", "contradicted"])
def test_the_steps_own_loss_decides_between_masks(own, how):
    class Step(Model):
        def validation_step(self, batch, batch_idx):
            z, y, keep = self(batch[0]), batch[1], batch[3]
            losses = {"some": F.cross_entropy(z[keep], y[keep]), "all": F.cross_entropy(z, y)}
            loss = 2 * losses.pop(own)
            self.log("other_loss" if how != "logged" else "other", *losses.values(), batch_size=1)
            self.log("val_loss", loss.item(), batch_size=1)
            if how == "contradicted":
                (z.argmax(1) == y)[keep if own == "all" else keep | True].sum()
            return {"returned": loss, "contradicted": loss, "in a dict": {"loss": loss}}.get(how)

    if how in ("logged with the other", "contradicted"):
        with pytest.raises(ValueError, match="count different rows"):
            validate(None, kind=Step)
        return
    with quiet():
        model, callback = validate(None, kind=Step)
    kept = KEEP | (own == "all")
    assert_monitored(callback.curves, model(X)[kept], Y[kept], G[kept])


@pytest.mark.parametrize("threshold", [0.5, 0.35])
@pytest.mark.parametrize("name", ["accuracy_score", "f1_score"])
def test_figures_from_outside_torch_are_refused_only_if_they_may_hide_a_threshold(name, threshold):
    metrics = pytest.importorskip("sklearn.metrics")

    def step(model, batch):
        z = model(batch[0])[:, 0]
        chance, y = z.sigmoid().numpy(), batch[1].numpy()
        model.log("auroc", metrics.roc_auc_score(y, chance), batch_size=1)
        model.log("precision", metrics.average_precision_score(y, chance), batch_size=1)
        model.log(name, getattr(metrics, name)(y, chance > threshold), batch_size=1)
        return bce(z, batch[1])

    rows = DataLoader(list(zip(X, (Y > 0).float(), G, strict=True)), batch_size=34)
    if threshold != 0.5:
        with pytest.raises(ValueError, match="outside torch"):
            validate(step, rows, 1)
        return
    model, callback = validate(step, rows, 1)
    assert_monitored(callback.curves, model(X), (Y > 0).long(), G)


def test_weights_from_a_batchs_own_shares_are_no_mask():
    x, y, g = (column[Y.argsort()] for column in (X, (Y > 0).long(), G))

    def of_rows(model, batch):
        share = batch[1].float().mean()
        return bce(model(batch[0])[:, 0], batch[1].float(), weight=torch.where(batch[1] == 1, 1 - share, share))

    def of_classes(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weight=1 - batch[1].bincount(minlength=2) / len(batch[1]))

    for step, outputs in ((of_rows, 1), (of_classes, 2)):
        with quiet():
            model, callback = validate(step, loader(x, y, g), outputs)
        assert_monitored(callback.curves, model(x), y, g)
    with pytest.raises(ValueError, match="0 for a whole batch"):
        validate(
            lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.tensor([float(b[1].float().mean()), 1])),
            loader(x, y, g),
            2,
        )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return self.main(x), self.auxiliary(x)


@pytest.mark.parametrize("loss", [F.cross_entropy, focal, dice])
def test_of_two_heads_the_one_whose_accuracy_is_taken(loss):
    def step(model, batch, shows=True):
        main, auxiliary = model(batch[0])
        if shows:
            (main.argmax(1) == batch[1]).sum()
        return 0.4 * F.cross_entropy(auxiliary, batch[1]) + loss(main, batch[1])

    with quiet():
        _, callback = validate(step, net=(net := TwoHeads()))
    assert_monitored(callback.curves, net.main(X), Y, G)
    listed = r"(?s)predict_fn=0\).*test_any_step.py:\d+.*predict_fn=1\)"
    with pytest.raises(ValueError, match=listed):
        validate(lambda m, b: step(m, b, False), net=net)
    for number, head in enumerate([net.auxiliary, net.main]):
        with quiet():
            callback = validate(lambda m, b: step(m, b, False), net=net, predict_fn=number)[1]
        assert_monitored(callback.curves, head(X), Y, G)


def supervised_contrastive(z, y):
    return -((z @ z.T).log_softmax(1) * (y[:, None] == y)).mean()


REFUSED = {
    "regression": lambda z, b: F.mse_loss(z[:, 0], b[0][:, 0]),
    "regression through a sigmoid": lambda z, b: (z[:, 0].sigmoid() - b[0][:, 0].sigmoid()).square().mean(),
    "contrastive": lambda z, b: -(z @ z.T).log_softmax(1).diagonal().mean(),
    "supervised contrastive": lambda z, b: supervised_contrastive(z, b[1]),
    "two sets of rows": lambda z, b: [(z.argmax(1)[keep] == b[1][keep]).sum() for keep in (b[3], ~b[3])],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_clear_classification_is_refused(name):
    with pytest.raises(ValueError, match="cannot tell the logits and targets"):
        validate(lambda m, b: REFUSED[name](m(b[0]), b))


def test_the_sign_of_a_regression_is_read_if_the_step_compares_it():
    values = X[:, 0] + 0.3
    with quiet():
        model, callback = validate(lambda m, b: ((m(b[0])[:, 0] > 0) == (b[1] > 0)).sum(), loader(X, values, G), 1)
    assert_monitored(callback.curves, model(X), (values > 0).long(), G)


def test_a_mask_is_not_taken_for_the_target():
    with pytest.raises(ValueError, match="may be a mask and not the target"):
        validate(lambda m, b: ((m(b[0])[:, 0].sigmoid() > 0.5) * b[3]).sum(), loader(X, (Y > 0).long(), G, KEEP), 1)


def test_a_threshold_that_is_applied_out_of_sight_is_refused_with_the_line_that_names_it():
    def step(model, batch):
        z = model(batch[0])[:, 0]
        return bce(z, batch[1]), (z.sigmoid() > 0.4).numpy()

    rows = loader(X, (Y > 0).float(), G)
    with pytest.raises(ValueError, match=r"decision_threshold=0.4\)"):
        validate(step, rows, 1)
    model, callback = validate(step, rows, 1, decision_threshold=0.4)
    is_right = (model(X)[:, 0].sigmoid() > 0.4) == (Y > 0)
    assert callback.curves.group_count_correct.tolist() == G[is_right].bincount().tolist()


def test_no_cut_of_an_ordinal_model_is_offered_as_its_prediction():
    def step(model, batch):
        z = model(batch[0])
        return sum(bce(z[:, cut], (batch[1] > cut).float()) for cut in range(2))

    with pytest.raises(ValueError, match="cannot tell the logits") as refusal:
        validate(step, outputs=2)
    assert "predict_fn=0" not in str(refusal.value)


# Pixels and sequences

IMAGES = torch.randn(9, 3, 8, 8, generator=torch.Generator().manual_seed(0))
MASKS = (IMAGES[:, :1] > 0).float()
PIXELS = {
    "BCE": lambda z, y: (bce(z, y), y),
    "squeezed": lambda z, y: (bce(z.squeeze(1), y[:, 0]), y),
    "resized": lambda z, y: (bce(z, small := F.interpolate(F.interpolate(y, scale_factor=2), size=(8, 8))), small),
    "Dice": lambda z, y: ((F.logsigmoid(z).exp().view(len(z), 1, -1) * y.view(len(y), 1, -1)).sum(), y),
}


@pytest.mark.parametrize("name", PIXELS)
def test_pixels(name):
    with quiet():
        model, callback = validate(
            lambda m, b: PIXELS[name](m(b[0]), b[1]), loader(IMAGES, MASKS, G[:9], batch_size=4), net=nn.Conv2d(3, 1, 1)
        )
    image = torch.arange(9).repeat_interleave(64)
    assert_monitored(callback.curves, model(IMAGES).flatten(), MASKS.flatten().long(), G[image], clusters=image)


def test_pixels_of_several_classes_in_a_dice_loss():
    def step(model, batch):
        chance = model(batch[0]).log_softmax(1).exp().view(len(batch[0]), 3, -1)
        return (chance * F.one_hot(batch[1].view(len(batch[0]), -1), 3).permute(0, 2, 1)).sum((0, 2))

    with quiet():
        model, callback = validate(step, loader(IMAGES, IMAGES.argmax(1), G[:9], batch_size=3), net=nn.Conv2d(3, 3, 1))
    image, scores = torch.arange(9).repeat_interleave(64), model(IMAGES).movedim(1, -1).reshape(-1, 3)
    assert_monitored(callback.curves, scores, IMAGES.argmax(1).flatten(), G[image], clusters=image)


def test_past_the_budget_a_sample_of_the_pixels_is_counted(monkeypatch):
    images = torch.randn(40, 3, 32, 32)
    rows = loader(images, (images[:, :1] > 0).float(), G[:40], batch_size=4)
    whole = validate(lambda m, b: bce(m(b[0]), b[1]), rows, net=(net := nn.Conv2d(3, 1, 1)))[1].curves
    monkeypatch.setattr(monitors, "MAX_PREDICTIONS", 12_000)
    with pytest.warns(UserWarning, match="random 1 in 4"):
        curves = validate(lambda m, b: bce(m(b[0]), b[1]), rows, net=net)[1].curves
    torch.testing.assert_close(4.0 * curves.group_count, 1.0 * whole.group_count, rtol=0.1, atol=0)
    torch.testing.assert_close(curves.group_accuracy[:, 40], whole.group_accuracy[:, 40], rtol=0, atol=0.04)


TOKENS, TAGS = X[:60].view(12, 5, 6), Y[:60].view(12, 5)


def test_packed_sequences():
    def step(model, batch):
        z, y = (pack_padded_sequence(each, batch[3], True, False).data for each in (model(batch[0]), batch[1]))
        return F.cross_entropy(z, y)

    lengths = torch.arange(12) % 5 + 1
    with quiet():
        model, callback = validate(step, loader(TOKENS, TAGS, G[:12], lengths, batch_size=4))
    sentence, place = (torch.arange(5) < lengths[:, None]).nonzero().T
    assert_monitored(
        callback.curves, model(TOKENS)[sentence, place], TAGS[sentence, place], G[sentence], clusters=sentence
    )


@pytest.mark.parametrize("size", [10, 12])
def test_a_square_batch_that_may_be_time_major_has_no_numbers(size):
    def time_major(items):
        x, y, group = default_collate(items)
        return x.transpose(0, 1).contiguous(), y.T.contiguous(), group

    def step(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, 3), batch[1].view(-1))

    columns = TOKENS[:size], TAGS[:size], G[:size]
    with pytest.warns(UserWarning, match="as many rows as steps"):
        callback = validate(step, loader(*columns, batch_size=5, collate_fn=time_major))[1]
    assert callback.curves is None or callback.curves.accuracy.isnan().all()
    with quiet():
        validate(step, loader(*columns, batch_size=5))


def filled(z, y):
    target = torch.zeros(len(y), 3)
    for row in range(len(y)):
        target[row, y[row]] = 1
    return F.cross_entropy(z, target)


def copied(z, y):
    target = torch.zeros_like(y)
    for row in range(len(y)):
        target[row] = y[len(y) - 1 - row]
    return F.cross_entropy(z.flip(0), target)


def chained(z, y):
    for _ in range(500):
        z, y = z.roll(1, 0), y.roll(1)
    losses = F.cross_entropy(z, y, reduction="none")
    for _ in range(500):
        losses = losses * torch.ones(1)
    return losses.mean()


@pytest.mark.parametrize("loss", [filled, copied, chained])
def test_long_trails(loss):
    rows = data(256, classes=3)
    with quiet():
        model, callback = validate(lambda m, b: loss(m(b[0]), b[1]), loader(*rows, batch_size=256))
    assert_monitored(callback.curves, model(rows[0]), *rows[1:])


# The inside of networks


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(6, 4), nn.Linear(4, 3)

    def forward(self, x, margin_for=None):
        state = None
        for _ in range(20):
            state = self.cell(x, state)
        return self.out(state) if margin_for is None else self.out(state) - F.one_hot(margin_for, 3)


def test_a_network_that_is_first_given_the_target_in_a_later_batch_has_no_numbers():
    def step(model, batch):
        return F.cross_entropy(model.net(batch[0], batch[1] if len(batch[1]) < 16 else None), batch[1])

    with pytest.warns(UserWarning, match="depend on the target"):
        callback = validate(step, net=Recurrent())[1]
    assert callback.curves is None or callback.curves.accuracy.isnan().all()


def test_a_network_that_the_step_copies_runs_its_own_weights():
    def step(model, batch):
        twin = copy.deepcopy(model.net)
        twin[2].bias.data += torch.tensor([9.0, 0, 0])
        assert not twin(batch[0]).allclose(model.net(batch[0]))
        return F.cross_entropy(model(batch[0]), batch[1])

    model, callback = validate(step)
    assert_monitored(callback.curves, model(X), Y, G)
    assert not any("forward" in vars(each) for each in model.modules())


# DRO


@pytest.mark.parametrize("reduce", [through_a_view, assigned, *REDUCTIONS[:4]])
def test_with_one_group_dro_is_the_users_own_loss_however_it_is_masked(reduce):
    results = []
    for callbacks in ([], [watch(1, dro=True)]):
        model = Model(lambda m, b: reduce(F.cross_entropy(m(b[0]), b[1], reduction="none").clone(), b[3]), 3)
        trainer(*callbacks, limit_val_batches=0).fit(model, loader(X[:64], Y[:64], 0 * G[:64], KEEP[:64]))
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_the_users_own_dro_is_unchanged_until_training():
    dro = GroupDRO(2)
    callback = SelectiveCallback(groups=Groups(flags=["a", "b"]), dro=dro, figure=False, verbose=False)
    assert dro.num_groups == 2
    rows = DataLoader([{0: x, 1: y, "a": keep, "b": x[0] > 0} for x, y, keep in zip(X, Y, KEEP, strict=True)], 16)
    trainer(callback, limit_val_batches=0).fit(Model(outputs=3), rows)
    assert dro.num_groups == 3
