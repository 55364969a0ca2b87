"""Validation steps that are hard to read, each against a literal count."""

import io

import pytest
import torch
import torchmetrics as tm
from step_cases import Cases, K, T, W, binary, binary_pixels, having, lin, pixels, plain, segmented, tagged, tokens
from torch import nn
from torch.nn import functional as F

CASES = Cases()
case = CASES.add


# Truths, and parts that several steps share


def acc(z, y):
    return (z.argmax(-1) == y).float().mean()


def ensemble(m, b):
    return torch.stack([n(b["x"]).softmax(1) for n in (m.net, m.other, m.third)]).mean(0)


def of_ensemble(m, b, i):
    return ensemble(m, b).log(), b["y"], b["group"]


def vote(m, b):
    return torch.stack([n(b["x"]).argmax(1) for n in (m.net, m.other, m.third)]).mode(0).values


def thresholded(m, b, i):
    return None, b["yb"], b["group"], (m.bin(b["x"])[:, 0].sigmoid() > 0.15).long()


def coral(m, b):
    return m.bin(b["x"]) + torch.tensor([1.0, 0, -1])


PRIOR = torch.tensor([0.1, 1, 5, 1])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gate = lin(K, 0.5, 1), lin(1, 1, 6)

    def forward(self, x):
        order = self.gate(x)[:, 0].argsort()
        return self.head(x[order]), order


def tokens_but_class_0(m, b, i):
    return tokens(m(b["xs"]), b["ys"], b["ys"] != 0, b["group"])


def next_tokens(m, b, i):
    return tokens(m(b["xs"])[:, :-1], b["ys"][:, 1:], b["mask"][:, 1:].bool(), b["group"])


def gpt():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=K, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0
        )
    )


def of_gpt(m, b, i):
    logits = m.g(b["ys"], attention_mask=b["mask"]).logits
    return tokens(logits[:, :-1], b["ys"][:, 1:], b["mask"][:, 1:].bool(), b["group"])


def allowed_scores(m, b):
    z = m(b["x"])
    return z.masked_fill(b["ml"] == 0, -10000.0)


def class_and_confidence(m, b):
    c, p = m(b["x"]).softmax(1).max(1)
    return (p, c)


def with_flip(m, b):
    return (m.conv(b["img"]).softmax(1) + m.conv(b["img"].flip(3) + 0.3).softmax(1).flip(3)) / 2


def ce(m, b):
    z = m(b["x"])
    m.log("l", F.cross_entropy(z, b["y"]))
    return z


def bce(m, b):
    z = m.bin(b["x"])[:, 0]
    m.log("l", F.binary_cross_entropy_with_logits(z, b["yb"].float()))
    return z


def vmapped(m, b):
    p, _ = torch.func.stack_module_state([m.net, m.other])
    return torch.vmap(lambda p, x: torch.func.functional_call(m.net, p, (x,)), in_dims=(0, None))(p, b["x"]).mean(0)


# The steps


@case(plain)
def distill(m, b, i):
    z = m(b["x"])
    t = m.other(b["x"])
    m.log(
        "loss",
        0.5 * F.cross_entropy(z, b["y"])
        + 8 * F.kl_div(F.log_softmax(z / 4, 1), F.softmax(t / 4, 1), reduction="batchmean"),
    )
    m.log("acc", acc(z, b["y"]))


@case(plain)
def distill_soft_ce(m, b, i):
    z = m(b["x"])
    t = m.other(b["x"])
    m.log("loss", F.cross_entropy(z, t.softmax(1)))
    m.log("acc", acc(z, b["y"]))


@case(plain, may_refuse=True)
def distill_teacher_acc_only(m, b, i):
    z = m(b["x"])
    t = m.other(b["x"])
    m.log("loss", F.cross_entropy(z, b["y"]))
    m.log("teacher_acc", acc(t, b["y"]))


@case(of_ensemble)
def ensemble_nll(m, b, i):
    m.log("loss", F.nll_loss(ensemble(m, b).log(), b["y"]))


@case(of_ensemble)
def ensemble_member_losses(m, b, i):
    zs = [n(b["x"]) for n in (m.net, m.other, m.third)]
    m.log("loss", sum(F.cross_entropy(z, b["y"]) for z in zs))
    m.log("acc", acc(sum(z.softmax(1) for z in zs) / 3, b["y"]))


@case(of_ensemble)
def ensemble_prob_sum(m, b, i):
    m.log("acc", acc(sum(n(b["x"]).softmax(1) for n in (m.net, m.other, m.third)), b["y"]))


@case(lambda m, b, i: (None, b["y"], b["group"], vote(m, b)), may_refuse=True)
def majority_vote(m, b, i):
    m.log("acc", (vote(m, b) == b["y"]).float().mean())


@case(lambda m, b, i: (m(b["xs"].flatten(0, 1)).view(-1, T, K).mean(1), b["y"], b["group"]))
def ten_crop(m, b, i):
    z = m(b["xs"].flatten(0, 1)).view(-1, T, K).mean(1)
    m.log("loss", F.cross_entropy(z, b["y"]))


@case(plain, may_refuse=True)
def multitask_two_ce(m, b, i):
    m.log("loss", F.cross_entropy(m(b["x"]), b["y"]) + F.cross_entropy(m.h2(b["x"]), b["y2"]))


@case(plain)
def dann_acc_main(m, b, i):
    z = m(b["x"])
    m.log("loss", F.cross_entropy(z, b["y"]) + F.cross_entropy(m.h2(b["x"]), b["group"]))
    m.log("acc", acc(z, b["y"]))


@case(plain)
def timm_topk(m, b, i):
    accuracy = pytest.importorskip("timm.utils").accuracy
    a, c = accuracy(m(b["x"]), b["y"], (1, 3))
    m.log("a1", a)
    m.log("a3", c)


@case(
    plain,
    having(
        a=lambda: tm.MetricCollection(
            [
                tm.Accuracy("multiclass", num_classes=K),
                tm.F1Score("multiclass", num_classes=K, average="macro"),
                tm.AUROC("multiclass", num_classes=K),
            ]
        )
    ),
)
def tm_collection(m, b, i):
    m.a.update(m(b["x"]).softmax(1), b["y"])


@case(thresholded)
def own_threshold(m, b, i):
    m.log("acc", ((m.bin(b["x"])[:, 0].sigmoid() > 0.15).long() == b["yb"]).float().mean())


@case(thresholded, having(a=lambda: tm.Accuracy("binary", threshold=0.15)))
def tm_threshold(m, b, i):
    m.a(m.bin(b["x"])[:, 0].sigmoid(), b["yb"])
    m.log("acc", m.a)


@case(lambda m, b, i: (None, b["y"], b["group"], (coral(m, b) > 0).sum(1)), may_refuse=True)
def ordinal_coral(m, b, i):
    z = coral(m, b)
    lv = (b["y"][:, None] > torch.arange(3)).float()
    m.log("loss", F.binary_cross_entropy_with_logits(z, lv))
    m.log("acc", ((z.sigmoid() > 0.5).sum(1) == b["y"]).float().mean())


@case(lambda m, b, i: (None, b["y"], b["group"], m.bin(b["x"])[:, 0].round().clamp(0, 3).long()), may_refuse=True)
def ordinal_round(m, b, i):
    z = m.bin(b["x"])[:, 0]
    m.log("loss", F.mse_loss(z, b["y"].float()))
    m.log("acc", (z.round().clamp(0, 3) == b["y"]).float().mean())


@case(plain, may_refuse=True)
def one_based_pred_plus_1(m, b, i):
    y = b["y"] + 1
    m.log("acc", (m(b["x"]).argmax(1) + 1 == y).float().mean())


@case(lambda m, b, i: (None, b["y"] // 2, b["group"], m(b["x"]).argmax(1) // 2), may_refuse=True)
def coarse_classes(m, b, i):
    m.log("acc", (m(b["x"]).argmax(1) // 2 == b["y"] // 2).float().mean())


@case(lambda m, b, i: (m(b["x"])[:, [0, 1, 2]], b["y2"], b["group"]))
def class_subset(m, b, i):
    m.log("acc", acc(m(b["x"])[:, [0, 1, 2]], b["y2"]))


@case(plain, may_refuse=True)
def ema_both(m, b, i):
    for k, n in (("", m.net), ("ema_", m.other)):
        z = n(b["x"])
        m.log(k + "loss", F.cross_entropy(z, b["y"]))
        m.log(k + "acc", acc(z, b["y"]))


@case(lambda m, b, i: ((m(b["x"]).softmax(1) / PRIOR).log(), b["y"], b["group"]))
def prior_divide(m, b, i):
    z = m(b["x"])
    m.log("loss", F.cross_entropy(z, b["y"]))
    m.log("acc", acc(z.softmax(1) / PRIOR, b["y"]))


@case(plain, may_refuse=True)
def later_batch_aux(m, b, i):
    z = m(b["x"])
    m.log("loss", F.cross_entropy(z, b["y"]))
    if i % 3 == 2:
        m.log("teacher", acc(m.other(b["x"]), b["y"]))


@case(lambda m, b, i: None if i % 4 == 1 else plain(m, b, i))
def skips_batches(m, b, i):
    if i % 4 != 1:
        m.log("loss", F.cross_entropy(m(b["x"]), b["y"]))


@case(plain, having(s=Gated))
def net_routes_rows(m, b, i):
    z, o = m.s(b["x"])
    m.log("loss", F.cross_entropy(z, b["y"][o]))


@case(plain, having(s=lambda: nn.Sequential(lin(K, 0.5, 1), nn.Softmax(1))))
def net_ends_softmax(m, b, i):
    m.log("acc", acc(m.s(b["x"]), b["y"]))


@case(plain, having(s=lambda: nn.Sequential(lin(K, 0.5, 1), nn.LogSoftmax(1))))
def net_ends_logsoftmax(m, b, i):
    z = m.s(b["x"])
    m.log("l", F.nll_loss(z, b["y"]))
    m.log("acc", z.max(1)[1].eq(b["y"]).float().mean())


@case(tagged)
def token_ignore(m, b, i):
    m.log("loss", F.cross_entropy(m(b["xs"]).transpose(1, 2), b["ys"].masked_fill(b["mask"] == 0, -100)))


@case(tagged)
def token_masked_and(m, b, i):
    k = b["mask"].bool()
    m.log("acc", ((m(b["xs"]).argmax(-1) == b["ys"]) & k).sum() / k.sum())


@case(tagged, may_refuse=True)
def token_per_row_loop(m, b, i):
    p = m(b["xs"]).argmax(-1)
    m.log(
        "acc",
        sum(((p[r, :n] == b["ys"][r, :n]).sum() for r, n in enumerate(b["mask"].sum(1).tolist()))) / b["mask"].sum(),
    )


@case(tokens_but_class_0)
def token_tf_ignore0(m, b, i):
    m.log(
        "acc", tm.functional.accuracy(m(b["xs"]).transpose(1, 2), b["ys"], "multiclass", num_classes=K, ignore_index=0)
    )


@case(next_tokens)
def causal_shift(m, b, i):
    y = b["ys"].masked_fill(b["mask"] == 0, -100)
    m.log("loss", F.cross_entropy(m(b["xs"])[:, :-1].reshape(-1, K), y[:, 1:].reshape(-1)))


@case(of_gpt, having(g=gpt))
def hf_gpt2(m, b, i):
    m.log("loss", m.g(b["ys"], attention_mask=b["mask"], labels=b["ys"].masked_fill(b["mask"] == 0, -100)).loss)


@case(binary_pixels)
def dice_binary(m, b, i):
    p = m.convb(b["img"]).sigmoid()
    y = b["segb"]
    m.log("dice", 2 * (p * y).sum() / (p.sum() + y.sum()))


@case(segmented, may_refuse=True)
def fcn_pixel_acc_labeled(m, b, i):
    p = m.conv(b["img"]).argmax(1) + 1
    y = b["seg"] + 1
    m.log("acc", ((p == y) * (y > 0)).sum() / (y > 0).sum())


@case(plain, may_refuse=True)
def per_group_acc(m, b, i):
    p = m(b["x"]).argmax(1)
    for c in range(3):
        k = b["group"] == c
        m.log(f"a{c}", (p[k] == b["y"][k]).float().mean())


@case(plain)
def item_counts_and_one_group(m, b, i):
    ok = (m(b["x"]).argmax(1) == b["y"]).float()
    m.correct = getattr(m, "correct", 0) + ok.sum().item()
    m.log("minority_acc", ok[b["group"] == 2].mean())


@case(lambda m, b, i: (-torch.cdist(b["x"], W), b["y"], b["group"]))
def prototypes_argmin(m, b, i):
    m.log("acc", (torch.cdist(b["x"], W).argmin(1) == b["y"]).float().mean())


@case(lambda m, b, i: (-torch.cdist(m(b["x"]), torch.eye(K)), b["y"], b["group"]))
def prototypes_neg_softmax(m, b, i):
    d = torch.cdist(m(b["x"]), torch.eye(K))
    m.log("acc", acc(F.log_softmax(-d, 1), b["y"]))


@case(lambda m, b, i: (-m.bin(b["x"])[:, 0], b["yb"], b["group"]))
def anomaly_below(m, b, i):
    z = m.bin(b["x"])[:, 0]
    m.log("acc", ((z.sigmoid() < 0.5).long() == b["yb"]).float().mean())


@case(lambda m, b, i: (-m.bin(b["x"])[:, 0], b["yb"], b["group"]))
def one_minus_prob(m, b, i):
    p = 1 - m.bin(b["x"])[:, 0].sigmoid()
    m.log("acc", ((p > 0.5) == b["yb"]).float().mean())


@case(plain, sort="y")
def sorted_by_class(m, b, i):
    m.log("acc", acc(m(b["x"]), b["y"]))


@case(binary, sort="yb")
def sorted_focal_binary(m, b, i):
    p = m.bin(b["x"])[:, 0].sigmoid()
    y = b["yb"].float()
    m.log("l", -(y * (1 - p) ** 2 * p.log() + (1 - y) * p**2 * (1 - p).log()).mean())


@case(plain, batch_size=1)
def batch_of_one(m, b, i):
    m.log("acc", (m(b["x"]).squeeze().argmax() == b["y"]).float().mean())


@case(plain, may_refuse=True)
def chunked(m, b, i):
    for x, y in zip(b["x"].split(8), b["y"].split(8), strict=True):
        m.log("l", F.cross_entropy(m(x), y))


@case(plain)
def second_best(m, b, i):
    z = m(b["x"])
    top = z.topk(2, 1).indices
    m.log("top2", (top == b["y"][:, None]).any(1).float().mean())


@case(binary, may_refuse=True)
def store_and_log_selection_rate(m, b, i):
    p = m.bin(b["x"])[:, 0].sigmoid()
    m.__dict__.setdefault("o", []).append((p, b["yb"]))
    m.log("rate", ((p > 0.5) * b["ok"]).sum() / b["ok"].sum())


@case(plain)
def timm_smooth_main_aux_ce(m, b, i):
    smoothed = pytest.importorskip("timm.loss").LabelSmoothingCrossEntropy()
    z = m(b["x"])
    loss = smoothed(z, b["y"]) + 0.1 * F.cross_entropy(m.h2(b["x"]), b["group"])
    m.log("val_loss", loss)
    m.log("acc", acc(z, b["y"]))
    return loss


@case(plain)
def simclr_with_online_probe(m, b, i):
    u, v = (F.normalize(m.other(b["x"]), dim=1), F.normalize(m.other(b["x"] + 0.1), dim=1))
    m.log("nce", F.cross_entropy(u @ v.T / 0.1, torch.arange(len(u))))
    m.log("acc", acc(m(b["x"]), b["y"]))


@case(plain, may_refuse=True)
def vae_recon_and_acc(m, b, i):
    m.log("rec", F.binary_cross_entropy_with_logits(m.convb(b["img"]), b["segb"]))
    m.log("acc", acc(m(b["x"]), b["y"]))


@case(lambda m, b, i: (m(b["xs"][0]).mean(0, keepdim=True), b["y"], b["group"]), batch_size=1)
def clam_bag(m, b, i):
    h = b["xs"][0]
    z = m(h).mean(0, keepdim=True)
    inst = F.cross_entropy(m.two(h[:4]), torch.tensor([1, 1, 0, 0]))
    m.log("l", F.cross_entropy(z, b["y"]) + inst)
    m.log("err", 1 - z.topk(1, 1)[1].float().eq(b["y"].float()).float().mean())


@case(lambda m, b, i: (m(b["x"])[(k := (b["ok"] | (i < 2)))], b["y"][k], b["group"][k]))
def product_mask_only_later(m, b, i):
    ok = (m(b["x"]).argmax(1) == b["y"]).float()
    m.log("acc", ok.mean() if i < 2 else (ok * b["ok"]).sum() / b["ok"].sum())


@case(lambda m, b, i: (m(b["x"])[(k := (b["ok"] & (i > 0)))], b["y"][k], b["group"][k]))
def first_batch_all_unlabelled(m, b, i):
    k = b["ok"] & (i > 0)
    if k.any():
        m.log("acc", acc(m(b["x"])[k], b["y"][k]))


@case(lambda m, b, i: (allowed_scores(m, b), b["y"], b["group"]))
def valid_action_mask(m, b, i):
    m.log("acc", acc(allowed_scores(m, b), b["y"]))


@case(lambda m, b, i: (None, b["y"], b["group"], m(b["x"])[:, 1:].argmax(1) + 1), may_refuse=True)
def argmax_without_background(m, b, i):
    m.log("acc", (m(b["x"])[:, 1:].argmax(1) + 1 == b["y"]).float().mean())


@case(
    lambda m, b, i: (
        None,
        b["y"],
        b["group"],
        torch.where(class_and_confidence(m, b)[1] < 0.8, 0, class_and_confidence(m, b)[0]),
    ),
    may_refuse=True,
)
def fallback_to_class0(m, b, i):
    p, c = class_and_confidence(m, b)
    m.log("acc", (torch.where(c < 0.8, 0, p) == b["y"]).float().mean())


@case(plain)
def mae_of_classes(m, b, i):
    m.log("mae", (m(b["x"]).argmax(1) - b["y"]).abs().float().mean())


@case(lambda m, b, i: pixels(with_flip(m, b).log(), b["seg"], b["group"]))
def flip_tta_pixels(m, b, i):
    m.log("acc", (with_flip(m, b).argmax(1) == b["seg"]).float().mean())


@case(plain, having(a=lambda: tm.wrappers.ClasswiseWrapper(tm.Accuracy("multiclass", num_classes=K, average=None))))
def tm_classwise(m, b, i):
    m.a.update(m(b["x"]), b["y"])


@case(plain)
def mc_mean_in_step(m, b, i):
    m.log("acc", acc(torch.stack([m(b["x"]).softmax(1) for _ in range(3)]).mean(0), b["y"]))


@case(binary, having(a=lambda: tm.classification.BinaryFairness(3, task="demographic_parity")))
def fairness_dp_no_target(m, b, i):
    m.a.update(bce(m, b).sigmoid(), None, b["group"])


@case(segmented, having(a=lambda: pytest.importorskip("torchmetrics.segmentation").MeanIoU(K, input_format="index")))
def tm_seg_miou(m, b, i):
    m.a.update(m.conv(b["img"]).argmax(1), b["seg"])


@case(lambda m, b, i: (vmapped(m, b), b["y"], b["group"]))
def vmap_ensemble(m, b, i):
    m.log("l", F.cross_entropy(vmapped(m, b), b["y"]))


@case(plain)
def vmap_per_sample_loss(m, b, i):
    z = m(b["x"])
    m.log("l", torch.vmap(F.cross_entropy)(z, b["y"]).mean())
    m.log("acc", acc(z, b["y"]))


@case(plain)
def save_net_in_step(m, b, i):
    ce(m, b)
    f = io.BytesIO()
    torch.save(m.net, f)
    m.log("size", float(b"lightning_selective" in f.getvalue()))


@case(plain)
def jit_trace_in_step(m, b, i):
    ce(m, b)
    if i == 1:
        torch.jit.trace(m.net, b["x"])


@case(plain)
def jit_script_in_step(m, b, i):
    ce(m, b)
    if i == 1:
        torch.jit.script(m.net)


@case(plain)
def sparse_gcn(m, b, i):
    A = torch.eye(len(b["x"])).to_sparse()
    m.log("acc", acc(torch.sparse.mm(A, m(b["x"])), b["y"]))


@case(plain)
def fft(m, b, i):
    m.log("acc", acc(m(torch.fft.irfft(torch.fft.rfft(b["x"]))), b["y"]))


@case(plain)
def device_context(m, b, i):
    with torch.device("cpu"):
        z = m(b["x"])
        m.log("acc", acc(z, b["y"]))


@case(plain)
def histogram_logging(m, b, i):
    z = ce(m, b)
    p = z.argmax(1)
    m.__dict__.setdefault("o", []).append(torch.stack([p, b["y"], b["group"]], 1).numpy())


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_counted_right_or_has_no_number(name):
    CASES[name].check()
