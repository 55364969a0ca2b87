"""Validation steps against a literal count. A refused step must be right once it takes the advice."""

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import f1_score
from step_cases import Cases, Heads, K, N, binary, binary_pixels, data, having, pixels, plain, segmented, tagged, tokens
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

CASES = Cases()
case = CASES.add


def bert(kind):
    transformers = pytest.importorskip("transformers")
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=K, num_labels=K, initializer_range=0.5, **size)
    return getattr(transformers, kind)(config)


# Steps as people write them


@case(
    lambda m, b, i: (m.bert(b["ys"], b["mask"]).logits, b["y"], b["group"]),
    having(bert=lambda: bert("BertForSequenceClassification")),
)
def glue(m, b, i):
    loss, logits = m.bert(input_ids=b["ys"], attention_mask=b["mask"], labels=b["y"])[:2]
    return {"loss": loss, "preds": torch.argmax(logits, axis=1), "labels": b["y"]}


@case(
    lambda m, b, i: tokens(m.bert(b["ys"], b["mask"]).logits, b["ys"], b["mask"].bool(), b["group"]),
    having(bert=lambda: bert("BertForTokenClassification")),
)
def named_entities(m, b, i):
    labels = torch.where(b["mask"] == 1, b["ys"], -100)
    output = m.bert(input_ids=b["ys"], attention_mask=b["mask"], labels=labels)
    predicted = output.logits.argmax(dim=2).cpu().numpy()
    m.tags = [
        [p for p, t in zip(*row, strict=True) if t != -100] for row in zip(predicted, labels.numpy(), strict=True)
    ]
    m.log("loss", output.loss)


@case(plain)
def sklearn_on_the_host(m, b, i):
    logits = m(b["x"])
    m.log("loss", F.cross_entropy(logits, b["y"], weight=torch.tensor([1.0, 2, 3, 4]), label_smoothing=0.1))
    m.log("f1", f1_score(b["y"].cpu().numpy(), logits.argmax(1).cpu().numpy(), average="macro"))


@case(plain)
def numpy_without_a_loss(m, b, i):
    logits = m(b["x"]).detach().cpu().numpy()
    m.log("acc", float(np.mean(np.argmax(logits, axis=1) == b["y"].cpu().numpy())))


@case(binary, having(auroc=lambda: tm.AUROC("binary"), f1=lambda: tm.F1Score("binary")))
def binary_column_with_metrics(m, b, i):
    logits = m.bin(b["x"])
    target = b["yb"].unsqueeze(1).float()
    m.log("loss", nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]))(logits, target))
    m.auroc(torch.sigmoid(logits), target.int())
    m.f1(torch.sigmoid(logits), target.int())
    m.log_dict({"auroc": m.auroc, "f1": m.f1})


@case(lambda m, b, i: (m.two(b["x"]), b["yb"], b["group"]), having(auroc=lambda: tm.AUROC("binary")))
def two_logits_and_positive_probability(m, b, i):
    logits = m.two(b["x"])
    m.auroc.update(F.softmax(logits, dim=1)[:, 1], b["yb"])
    m.log("loss", F.cross_entropy(logits, b["yb"]))
    m.log("acc", torch.sum(torch.max(logits.data, 1)[1] == b["yb"].data).item() / len(logits))


@case(
    lambda m, b, i: (m(b["x"]).flatten(), b["ml"].flatten(), b["group"].repeat_interleave(K)),
    having(f1=lambda: tm.F1Score("multilabel", num_labels=K)),
)
def several_labels(m, b, i):
    logits = m(b["x"])
    m.log("loss", F.binary_cross_entropy_with_logits(logits, b["ml"]))
    m.f1.update((logits.sigmoid() >= 0.5).int(), b["ml"].int())


@case(tagged)
def active_tokens(m, b, i):
    active = b["mask"].view(-1) == 1
    logits, target = m(b["xs"]).view(-1, K)[active], b["ys"].view(-1)[active]
    m.log("loss", F.cross_entropy(logits, target))
    m.log("acc", (logits.argmax(-1) == target).sum() / active.sum())


@case(tagged)
def loss_times_padding_mask(m, b, i):
    log_probs = m(b["xs"].transpose(0, 1)).log_softmax(-1)
    losses = -log_probs.gather(2, b["ys"].t().unsqueeze(2)).squeeze(2)
    mask = b["mask"].t().float()
    m.log("perplexity", ((losses * mask).sum() / mask.sum()).exp())


def upsampled(m, b):
    return F.interpolate(m.conv(F.avg_pool2d(b["img"], 2, 1)), size=(5, 5), mode="bilinear", align_corners=False)


@case(
    lambda m, b, i: pixels(upsampled(m, b), b["seg"], b["group"]),
    having(iou=lambda: tm.JaccardIndex("multiclass", num_classes=K, ignore_index=255)),
)
def upsampled_pixels(m, b, i):
    logits = upsampled(m, b)
    m.log("loss", F.cross_entropy(logits, b["seg"], ignore_index=255))
    m.iou.update(logits.argmax(1), b["seg"])


@case(segmented)
def cross_entropy_and_dice(m, b, i):
    logits = m.conv(b["img"])
    probs, one_hot = logits.softmax(1), F.one_hot(b["seg"], K).permute(0, 3, 1, 2).float()
    dice = (2 * (probs * one_hot).sum((0, 2, 3)) + 1) / ((probs + one_hot).sum((0, 2, 3)) + 1)
    m.log("loss", F.cross_entropy(logits, b["seg"]) + 1 - dice.mean())


@case(binary_pixels)
def overlap_of_masks(m, b, i):
    logits = m.convb(b["img"])
    predicted, target = logits.sigmoid() > 0.5, b["segb"].bool()
    m.log("loss", F.binary_cross_entropy_with_logits(logits, b["segb"]))
    m.log("iou", ((predicted & target).sum((1, 2, 3)) / ((predicted | target).sum((1, 2, 3)) + 1e-6)).mean())


@case(lambda m, b, i: ((m(b["x"]) + m(b["x"] * 0.8 + 0.3) + m(b["x"] - 0.2)) / 3, b["y"], b["group"]))
def augmentations_summed_in_place(m, b, i):
    logits = torch.zeros(len(b["x"]), K, device=m.device)
    for view in b["x"], b["x"] * 0.8 + 0.3, b["x"] - 0.2:
        logits += m(view)
    logits /= 3
    m.log("loss", F.cross_entropy(logits, b["y"]))
    m.log("acc", logits.argmax(1).eq(b["y"]).float().mean())


def blend(m, b):
    return 0.7 * m(b["x"]).softmax(-1) + 0.3 * m.other(b["x"]).softmax(-1)


@case(
    lambda m, b, i: (blend(m, b).log(), b["y"], b["group"]),
    having(acc=lambda: tm.Accuracy("multiclass", num_classes=K)),
)
def weighted_ensemble(m, b, i):
    m.acc(blend(m, b), b["y"])
    m.log("acc", m.acc)


@case(plain, having(acc=lambda: tm.Accuracy("multiclass", num_classes=K), loss=tm.MeanMetric))
def auxiliary_and_regression_heads(m, b, i):
    output = {"out": m(b["x"]), "aux": m.third(b["x"]), "age": m.att(b["x"]).squeeze(-1)}
    loss = F.cross_entropy(output["out"], b["y"]) + 0.4 * F.cross_entropy(output["aux"], b["y"])
    m.loss(loss + F.l1_loss(output["age"], b["reg"]))
    m.acc(output["out"].argmax(dim=1), b["y"])


@case(plain)
def focal_loss_with_row_weights(m, b, i):
    losses = F.cross_entropy(m(b["x"]), b["y"], reduction="none")
    m.log("loss", (b["w"] * (1 - torch.exp(-losses)) ** 2 * losses).mean())


def pooled(m, b):
    mask = b["mask"].unsqueeze(-1).float()
    return m((b["xs"] * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


@case(lambda m, b, i: (pooled(m, b), b["y"], b["group"]))
def mean_pooling_and_confusion_matrix(m, b, i):
    logits = pooled(m, b)
    m.log("loss", F.cross_entropy(logits, b["y"]))
    m.confusion = torch.zeros(K, K)
    for target, predicted in zip(b["y"].view(-1), logits.argmax(1).view(-1), strict=True):
        m.confusion[target.long(), predicted.long()] += 1


@case(plain)
def one_hot_targets(m, b, i):
    logits, target = m(b["x"]), F.one_hot(b["y"], K).float()
    m.log("loss", torch.sum(-target * F.log_softmax(logits, dim=-1), dim=-1).mean())
    m.log("acc", (logits.argmax(1) == target.argmax(1)).float().mean())


def after_the_prompt(m, b, i):
    return tokens(m(b["xs"])[:, 2:], b["ys"][:, 2:], b["mask"][:, 2:].bool(), b["group"])


@case(after_the_prompt)
def targets_blanked_by_slices(m, b, i):
    target = b["ys"].clone()
    target[:, :2] = -100
    for row, length in enumerate(b["mask"].sum(1).tolist()):
        target[row][length:] = -100
    m.log("loss", F.cross_entropy(m(b["xs"]).flatten(0, 1), target.flatten()))


@case(lambda m, b, i: tokens(m(b["xs"]), b["ys"], b["ok"][:, None].expand_as(b["ys"]), b["group"]))
def targets_blanked_by_row_indices(m, b, i):
    target = b["ys"].clone()
    target[(~b["ok"]).nonzero()[:, 0]] = -100
    m.log("loss", F.cross_entropy(m(b["xs"]).mT, target))


@case(tagged)
def losses_zeroed_row_by_row(m, b, i):
    losses = F.cross_entropy(m(b["xs"]).mT, b["ys"], reduction="none")
    for row, length in enumerate(b["mask"].sum(1).tolist()):
        losses[row][length:] = 0
    m.log("loss", losses.mean())


@case(lambda m, b, i: (m(b["x"])[b["ok"]], b["y"][b["ok"]], b["group"][b["ok"]]))
def own_loss_built_in_several_steps(m, b, i):
    logits, loss = m(b["x"]), torch.zeros(())
    loss += torch.stack([F.cross_entropy(logits[b["ok"]], b["y"][b["ok"]]), logits.square().mean()]).sum()
    m.log("of_all_rows", F.cross_entropy(logits, b["y"]))
    m.log("val_loss", float(loss / 2))


# Steps that mislead


@case(plain)
def rows_sorted_by_confidence(m, b, i):
    logits = m(b["x"])
    order = logits.softmax(1).amax(1).argsort(descending=True)
    m.log("acc", (logits[order].argmax(1) == b["y"][order]).float().mean())


@case(lambda m, b, i: (None, b["yb"], b["group"], (m.bin(b["x"])[:, 0].sigmoid() > 0.2).long()))
def own_threshold_on_the_host(m, b, i):
    logits = m.bin(b["x"])[:, 0]
    m.log("loss", F.binary_cross_entropy_with_logits(logits, b["yb"].float()))
    m.log("f1", f1_score(b["yb"].numpy(), logits.sigmoid().numpy() > 0.2))


def by_group(m, b):
    return (m.bin(b["x"])[:, 0].sigmoid() > torch.tensor([0.5, 0.2, 0.8])[b["group"]]).long()


@case(lambda m, b, i: (None, b["yb"], b["group"], by_group(m, b)))
def threshold_for_each_group(m, b, i):
    m.log("acc", (by_group(m, b) == b["yb"]).float().mean())


PRIOR = torch.tensor([0.7, 0.2, 0.07, 0.03])


@case(lambda m, b, i: (m(b["x"]) - PRIOR.log(), b["y"], b["group"]))
def prior_added_in_place_after_the_loss(m, b, i):
    logits = m(b["x"])
    m.log("loss", F.cross_entropy(logits, b["y"]))
    logits -= PRIOR.log()
    m.log("acc", (logits.argmax(1) == b["y"]).float().mean())


TABLE = torch.tensor([0, 1, 2, 2])


@case(lambda m, b, i: (None, b["y"], b["group"], TABLE[m(b["x"]).argmax(1)]))
def classes_looked_up_in_a_table(m, b, i):
    logits = m(b["x"])
    m.log("loss", F.cross_entropy(logits, b["y"]))
    m.log("acc", (TABLE[logits.argmax(1)] == b["y"]).float().mean())


@case(plain, having(top=lambda: tm.Accuracy("multiclass", num_classes=K, top_k=2)))
def top_two_by_sorting(m, b, i):
    logits = m(b["x"])
    m.top.update(logits, b["y"])
    m.log("top2", (logits.argsort(1)[:, -2:] == b["y"][:, None]).any(1).float().mean())


@case(lambda m, b, i: (None, b["y"], b["group"], m(b["x"]).argmax(1) * b["ok"]))
def predictions_edited_in_place(m, b, i):
    logits = m(b["x"])
    m.log("loss", F.cross_entropy(logits, b["y"]))
    predicted = logits.argmax(1)
    predicted[~b["ok"]] = 0
    m.log("acc", (predicted == b["y"]).float().mean())


@case(plain, batch_size=K)
def square_batch_with_classes_first(m, b, i):
    m.log("acc", (m(b["x"]).t().argmax(0) == b["y"]).float().mean())


@case(tagged)
def packed_sequences(m, b, i):
    lengths = b["mask"].sum(1)
    inputs = pack_padded_sequence(b["xs"], lengths, batch_first=True, enforce_sorted=False)
    target = pack_padded_sequence(b["ys"], lengths, batch_first=True, enforce_sorted=False)
    m.log("loss", F.cross_entropy(m(inputs.data), target.data))


@case(lambda m, b, i: (m(b["x"][b["ok"]]), b["y"][b["ok"]], b["group"][b["ok"]]))
def rows_filtered_by_a_list(m, b, i):
    kept = [row for row, is_labelled in enumerate(b["ok"].tolist()) if is_labelled]
    m.log("loss", F.cross_entropy(m(b["x"][kept]), b["y"][kept]))


def drifting(m, b, i):
    return (m.bin(b["x"])[:, 0].sigmoid() > (0.5 if i < 5 else 0.1)).long()


@case(lambda m, b, i: (None, b["yb"], b["group"], drifting(m, b, i)))
def threshold_changes_on_a_later_batch(m, b, i):
    m.log("acc", (drifting(m, b, i) == b["yb"]).float().mean())


@case(plain)
def rows_rolled_on_a_later_batch(m, b, i):
    x, y = b["x"], b["y"]
    if i == 6:
        x, y = x.roll(3, 0), y.roll(3, 0)
    m.log("loss", F.cross_entropy(m(x), y))


NAME_THE_LOGITS, NAME_THE_PREDICTION = '{"logits": logits', '{"correct": predicted == target'
ADVICE = {
    "numpy_without_a_loss": (NAME_THE_LOGITS, {}),
    "top_two_by_sorting": (NAME_THE_LOGITS, {}),
    "own_threshold_on_the_host": ("decision_threshold=", {"decision_threshold": 0.2}),
    "threshold_for_each_group": (NAME_THE_PREDICTION, {}),
    "classes_looked_up_in_a_table": (NAME_THE_PREDICTION, {}),
    "predictions_edited_in_place": (NAME_THE_PREDICTION, {}),
}
CHANGES_LATER = "threshold_changes_on_a_later_batch"


def returning_its_prediction(name):
    step, truth, *_ = CASES[name]

    def advised(m, b, i):
        step(m, b, i)
        logits, target, _, *own = truth(m, b, i)
        if not own:
            return {"logits": logits, "target": target}
        return {"correct": own[0] == target, "confidence": b["w"]}

    return CASES[name]._replace(step=advised)


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*ADVICE, CHANGES_LATER, "several_labels")])
def test_a_step_is_read(name):
    CASES[name].check()


@pytest.mark.parametrize("name", ADVICE)
def test_a_refusal_gives_the_line_that_fixes_it(name):
    line, options = ADVICE[name]
    with pytest.raises(ValueError, match="SelectiveCallback") as refusal:
        CASES[name].validate()
    assert line in str(refusal.value)
    (CASES[name] if options else returning_its_prediction(name)).check(**options)


def test_several_labels_must_be_named():
    with pytest.raises(ValueError, match="labels="):
        CASES["several_labels"].validate()
    _, logged = CASES["several_labels"].validate(labels=list("abcd"))
    (batch,) = DataLoader(data(), N)
    logits, target, group = CASES["several_labels"].truth(Heads(None, None), batch, 0)
    is_right, group = ((logits > 0) == target).view(N, K), group.view(N, K)
    for column, label in enumerate("abcd"):
        worst = min(is_right[group[:, column] == each, column].float().mean().item() for each in range(3))
        assert logged[f"val_selective_label_worst_group_accuracy/{label}"] == pytest.approx(worst)


def test_a_later_change_gives_no_number():
    with pytest.warns(UserWarning, match="logs NaN"):
        curves, _ = CASES[CHANGES_LATER].validate()
    assert curves is None
    returning_its_prediction(CHANGES_LATER).check()


def test_scores_that_are_only_stored_are_read():
    def stores(m, b, i):
        logits = m.bin(b["x"])[:, 0]
        m.log("loss", F.binary_cross_entropy_with_logits(logits, b["yb"].float()).item())
        m.stored = logits.sigmoid().numpy(), b["yb"].tolist()

    CASES["binary_column_with_metrics"]._replace(step=stores).check()
