"""Other ways to write an ordinary step are read, and steps that only look like one are refused."""

import pytest
import torch
from step_cases import Cases, K, binary, plain, segmented
from torch.nn import functional as F

READ, REFUSED = Cases(), Cases()


def accuracy(m, predicted, target):
    m.log("accuracy", (predicted == target).float().mean())


def chances(m, b):
    logits = m.bin(b["x"])[:, 0]
    m.log("loss", F.binary_cross_entropy_with_logits(logits, b["yb"].float()))
    return logits.sigmoid()


def at_three_tenths(m, b, i):
    return None, b["yb"], b["group"], (m.bin(b["x"])[:, 0].sigmoid() > 0.3).long()


def labelled(m, b, i):
    return [column[b["ok"]] for column in plain(m, b, i)]


@READ.add(segmented)
def dice_with_a_scatter_by_keywords(m, b, i):
    predicted = m.conv(b["img"]).softmax(1)
    target = torch.zeros(predicted.shape).scatter_(dim=1, index=b["seg"][:, None], value=1)
    return (2 * (predicted * target).sum((2, 3)) / (predicted + target).sum((2, 3))).mean()


@READ.add(labelled)
def operands_by_keyword(m, b, i):
    order = b["w"].argsort()
    logits = torch.index_select(index=order, input=torch.cat(tensors=m(b["x"]).split(5)), dim=0)
    losses = F.cross_entropy(logits, b["y"][order], reduction="none")
    return torch.where(other=torch.zeros_like(losses), input=losses, condition=b["ok"][order]).mean()


@READ.add(plain)
def scatter_of_ones(m, b, i):
    logits = m(b["x"])
    target = torch.zeros_like(logits).scatter(1, b["y"][:, None], torch.ones_like(logits))
    return -(target * logits.log_softmax(1)).sum(1).mean()


@READ.add(labelled)
def divergence_from_a_smoothed_target(m, b, i):
    losses = F.kl_div(m(b["x"]).log_softmax(1), F.one_hot(b["y"], K) * 0.9 + 0.025, reduction="none")
    return losses.sum(1)[b["ok"]].mean()


@READ.add(labelled)
def cross_entropy_by_einsum(m, b, i):
    return -(torch.einsum("nk,nk->n", m(b["x"]).log_softmax(1), F.one_hot(b["y"], K).float()) * b["ok"]).mean()


@READ.add(binary)
def bernoulli(m, b, i):
    return -torch.distributions.Bernoulli(logits=m.bin(b["x"])[:, 0]).log_prob(b["yb"].float()).mean()


@READ.add(at_three_tenths)
def threshold_by_where(m, b, i):
    accuracy(m, torch.where(chances(m, b) > 0.3, 1, 0), b["yb"])


@READ.add(binary)
def threshold_times_one(m, b, i):
    accuracy(m, (m.bin(b["x"])[:, 0] > 0) * 1, b["yb"])


@READ.add(plain)
def runner_up_and_then_the_best(m, b, i):
    best = m(b["x"]).topk(2).indices
    m.log("second", (best[:, 1] == b["y"]).float().mean())
    accuracy(m, best[:, 0], b["y"])


@READ.add(segmented)
def sliding_window(m, b, i):
    logits, counts = torch.zeros(len(b["img"]), K, 5, 5), torch.zeros(1, 1, 5, 5)
    for rows in slice(0, 3), slice(2, 5):
        logits[:, :, rows] += m.conv(b["img"][:, :, rows]).mul_(torch.ones(1, 1, 3, 5))
        counts[:, :, rows] += 1
    return F.cross_entropy(logits / counts, b["seg"])


class Wrapped(torch.Tensor):
    """Like MONAI's MetaTensor, it wraps what a plain tensor returns, and fails on some calls."""

    @classmethod
    def __torch_function__(cls, func, *args, **kwargs):
        assert func.__name__ not in ("new_empty", "argmax"), "only the callback calls these"
        return super().__torch_function__(func, *args, **kwargs)


def wraps_its_batch(m):
    m.on_after_batch_transfer = lambda batch, _: {key: column.as_subclass(Wrapped) for key, column in batch.items()}


@READ.add(segmented, wraps_its_batch)
def subclass_of_tensor(m, b, i):
    return dice_with_a_scatter_by_keywords(m, b, i)


@REFUSED.add(None)
def logits_divided_by_a_prior(m, b, i):
    return F.cross_entropy(m(b["x"]) / torch.arange(1, K + 1), b["y"])


@REFUSED.add(None)
def runner_up_only(m, b, i):
    accuracy(m, m(b["x"]).topk(2).indices[:, 1], b["y"])


@REFUSED.add(None)
def threshold_turned_around_by_where(m, b, i):
    accuracy(m, torch.where(m.bin(b["x"])[:, 0] > 0, 0, 1), b["yb"])


@REFUSED.add(None)
def threshold_in_percent(m, b, i):
    accuracy(m, 100 * chances(m, b) > 30, b["yb"])


@REFUSED.add(None)
def threshold_overruled_by_a_column(m, b, i):
    accuracy(m, (m.bin(b["x"])[:, 0] > 0) | (b["reg"] > 2), b["yb"])


@REFUSED.add(None)
def divergence_from_a_stored_teacher(m, b, i):
    return F.kl_div(m(b["x"]).log_softmax(1), b["xs"][:, 0, :K].softmax(1), reduction="batchmean")


@REFUSED.add(None)
def numpy_figure_returned(m, b, i):
    return {"accuracy": ((chances(m, b).numpy() > 0.1) == b["yb"].numpy()).mean()}


@REFUSED.add(None)
def numpy_figure_as_a_tensor(m, b, i):
    m.log("accuracy", torch.tensor(((chances(m, b).numpy() > 0.1) == b["yb"].numpy()).mean()))


@REFUSED.add(None)
def numpy_predictions_compared_in_torch(m, b, i):
    accuracy(m, torch.from_numpy(chances(m, b).numpy() > 0.1), b["yb"])


@REFUSED.add(None)
def threshold_on_each_item(m, b, i):
    pairs = zip(chances(m, b), b["yb"].tolist(), strict=True)
    m.log("accuracy", sum((chance.item() > 0.1) == target for chance, target in pairs) / len(b["yb"]))


@pytest.mark.parametrize("name", READ)
def test_a_step_is_read(name):
    READ[name].check()


@pytest.mark.parametrize("name", REFUSED)
def test_a_step_is_refused_on_its_first_batch(name):
    with pytest.raises(ValueError, match="SelectiveCallback cannot tell"):
        REFUSED[name].validate()
