"""Reading a step: each prediction gets the group of the row that it came from, or the callback gives no number."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import Model, assert_monitored, data, loader, quiet, trainer, watch, weights

from lightning_selective import GroupDRO

X, Y, G = data(67)
LENGTH = torch.randint(1, 6, (67,), generator=torch.Generator().manual_seed(0))
bce = F.binary_cross_entropy_with_logits


def validate(loss, batches=None, outputs=2, callback=None, **options):
    model, callback = Model(loss, outputs), callback or watch(**options)
    trainer(callback).validate(model, batches or loader(X, Y, G, LENGTH), verbose=False)
    return model, callback


def in_place(model, batch):
    order = batch[3].argsort()
    for column in batch:
        column.copy_(column[order])
    return F.cross_entropy(model(batch[0]), batch[1])


def by_item(model, batch):
    order = batch[3].sort(descending=True).indices
    for at in range(4):
        batch[at] = batch[at][order]
    return F.cross_entropy(model(batch[0]), batch[1])


def through_data(model, batch):
    batch[1].data = batch[1].flip(0)
    return F.cross_entropy(model(batch[0]).flip(0), batch[1])


def sorted_by_label(model, batch):
    target, order = batch[1].sort()
    return F.cross_entropy(model(batch[0])[order], target)


def one_hot_by_scatter(model, batch):
    target = torch.zeros(len(batch[1]), 2).scatter_(1, batch[1].roll(3)[:, None], 1.0)
    return F.cross_entropy(model(batch[0]).roll(3, 0), 0.9 * target + 0.05)


def remapped(model, batch):
    target = torch.zeros_like(batch[1])
    target[batch[1].flip(0) == 1] = 1
    return F.cross_entropy(model(batch[0].flip(0)), target)


MOVES = {
    "sorts in place": in_place,
    "rebinds its entries": by_item,
    "assigns .data": through_data,
    "sorts by the label": sorted_by_label,
    "scatters a one-hot target": one_hot_by_scatter,
    "remaps labels by a mask": remapped,
    "looks labels up": lambda m, b: F.cross_entropy(m(b[0]).flip(0), torch.tensor([0, 1])[b[1].flip(0)]),
    "one-hot and argmax": lambda m, b: F.cross_entropy(m(b[0]).flip(0), F.one_hot(b[1], 2).flip(0).argmax(1)),
    "splits and joins": lambda m, b: F.cross_entropy(m(torch.cat(b[0].chunk(2)[::-1])), torch.cat(b[1].chunk(2)[::-1])),
    "stacks items": lambda m, b: F.cross_entropy(m(b[0]).flip(0), torch.stack([y for y in b[1]][::-1])),  # noqa: C416
    "indexes by a list": lambda m, b: F.cross_entropy(*(t[list(range(len(t)))[::-1]] for t in (m(b[0]), b[1]))),
    "indexes by an array": lambda m, b: F.cross_entropy(*(t[np.argsort(b[3].numpy())] for t in (m(b[0]), b[1]))),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("source", ["key", "function", "table"])
def test_rows_that_move(name, source):
    options = {"key": {}, "function": {"group_fn": lambda b: b[2] + 0}, "table": {"dataset_groups": {"val": G}}}[source]
    with quiet():
        model, callback = validate(MOVES[name], **options)
    assert_monitored(callback.curves, model(X), Y, G)


@pytest.mark.parametrize("name", MOVES)
def test_dro_follows_rows_that_move(name):
    def plain(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1 * ("scatters" in name))

    results = []
    for loss in (MOVES[name], plain):
        model, callback = Model(loss), watch(dro=GroupDRO(4, step_size=0.5))
        with quiet():
            trainer(callback, limit_val_batches=0).fit(model, loader(X, Y, G, LENGTH))
        results.append(torch.cat([weights(model), callback.dro.weights]))
    torch.testing.assert_close(*results)


def random_step(seed):
    """Up to five operations, each applied alike to the scores, the target and (for the literal count) the groups."""
    rng = random.Random(seed)

    def operation():
        kind, number = (
            rng.choice(["sort", "mask", "repeat", "views", "slice", "roll", "gather", "cast", "reshape", "ignore"]),
            rng.randint(2, 4),
        )

        def apply(z, y, key):
            move = {
                "sort": lambda t: t.index_select(0, key.argsort(stable=True)),
                "mask": lambda t: t[key != number],
                "repeat": lambda t: t.repeat_interleave(2, 0),
                "views": lambda t: torch.cat([t, t.flip(0)]),
                "slice": lambda t: t[1:][::number] if len(t) > 5 else t,
                "roll": lambda t: t.roll(number, 0),
                "gather": lambda t: t[torch.arange(len(t)) * number % max(len(t), 1)],
                "reshape": lambda t: torch.stack([t, t], 1).transpose(0, 1).flatten(0, 1).unsqueeze(0).squeeze(0),
            }.get(kind, lambda t: t)
            z, y, moved_key = move(z), move(y), move(key)
            if kind == "cast":
                y = y.double().round().to(torch.int64).clone()
            return z, y.masked_fill(key == number, -100) if kind == "ignore" else y, moved_key

        return apply

    operations = [operation() for _ in range(rng.randint(1, 5))]

    def run(z, y, key):
        for apply in operations:
            z, y, key = apply(z, y, key)
        return z, y

    return run


@pytest.mark.parametrize("seed", range(60))
def test_random_steps_against_a_literal_count(seed):
    run = random_step(seed)
    with quiet():
        model, callback = validate(lambda m, b: F.cross_entropy(*run(m(b[0]), b[1], b[3])).nan_to_num())
    rows, right = Counter(), Counter()
    for x, y, group, key in loader(X, Y, G, LENGTH):
        table, target = run(torch.cat([model(x), group[:, None]], 1), y, key)
        for (first, second, own), label in zip(table.tolist(), target.tolist(), strict=True):
            rows[own] += label != -100
            right[own] += label == (second > first)
    assert callback.curves.group_count.tolist() == [rows[group] for group in range(4)]
    assert callback.curves.group_count_correct.tolist() == [right[group] for group in range(4)]


class Graph:
    """Like PyTorch Geometric's batches: an object with every node, and a mask for each stage."""

    def __init__(self):
        self.x, self.y, self.group, self.val_mask, self.test_mask = X, Y, G, LENGTH > 3, LENGTH < 3


class Nodes(Model):
    def validation_step(self, batch, batch_idx):
        F.cross_entropy(self(batch.x)[batch.val_mask], batch.y[batch.val_mask])

    def test_step(self, batch, batch_idx):
        F.cross_entropy(self(batch.x)[batch.test_mask], batch.y[batch.test_mask])


def test_node_masks_and_groups_that_are_lined_up_already():
    model, graph = Nodes(), DataLoader([Graph()], collate_fn=lambda items: items[0])
    by_key, lined_up = watch(group_key="group"), watch(group_fn=lambda batch: batch.group[batch.val_mask])
    for callback, stage, mask in (
        (by_key, "validate", LENGTH > 3),
        (by_key, "test", LENGTH < 3),
        (lined_up, "validate", LENGTH > 3),
    ):
        with quiet():
            getattr(trainer(callback), stage)(model, graph, verbose=False)
        assert_monitored(callback.curves, model(X)[mask], Y[mask], G[mask])
    with pytest.raises(ValueError, match="`group_fn` picks other rows"):
        trainer(lined_up).test(model, graph)


TOKENS, TAGS, SENTENCE = (
    X[:60].view(12, 5, 6),
    Y[:60].view(12, 5).masked_fill(LENGTH[:60].view(12, 5) == 1, -100),
    G[:12],
)
TOKEN_STEPS = {
    "flattened": lambda m, b: F.cross_entropy(m(b[0]).view(-1, 2), b[1].view(-1)),
    "classes in the middle": lambda m, b: F.cross_entropy(m(b[0]).transpose(1, 2), b[1]),
    "time first": lambda m, b: F.cross_entropy(m(b[0]).transpose(0, 1).reshape(-1, 2), b[1].T.reshape(-1)),
    "picked": lambda m, b: F.cross_entropy(m(b[0])[b[1] >= 0], b[1][b[1] >= 0]),
    "padded": lambda m, b: F.cross_entropy(
        F.pad(m(b[0]), (0, 0, 0, 2)).flatten(0, 1), F.pad(b[1], (0, 2), value=-100).flatten()
    ),
    "masked": lambda m, b: (
        (F.cross_entropy(m(b[0]).mT, b[1].clamp_min(0), reduction="none") * (b[1] >= 0)).sum(1).mean()
    ),
}


@pytest.mark.parametrize("name", TOKEN_STEPS)
@pytest.mark.parametrize("groups", ["by sentence", "by token", "flattened by a function"])
def test_tokens_are_a_cluster_without_being_told(name, groups):
    column = SENTENCE if groups == "by sentence" else G[:60].view(12, 5)
    options = {"group_fn": lambda batch: batch[2].flatten()} if "function" in groups else {}
    with quiet():
        model, callback = validate(TOKEN_STEPS[name], loader(TOKENS, TAGS, column, batch_size=5), **options)
    per_token, sentences = column.view(12, -1).expand(12, 5).flatten(), torch.arange(12).repeat_interleave(5)
    assert_monitored(callback.curves, model(X[:60]), TAGS.flatten(), per_token, ignore_index=-100, clusters=sentences)


def test_batches_that_are_time_major_or_ragged():
    def time_major(items):
        x, y, group = torch.utils.data.default_collate(items)
        return x.transpose(0, 1).contiguous(), y.T.contiguous(), group

    def ragged(items):
        x, y, group = zip(*items, strict=True)
        return (
            [each[each_y >= 0] for each, each_y in zip(x, y, strict=True)],
            [each[each >= 0] for each in y],
            torch.stack(group),
        )

    steps = {
        time_major: TOKEN_STEPS["flattened"],
        ragged: lambda m, b: F.cross_entropy(m(torch.cat(b[0])), torch.cat(b[1])),
    }
    for collate, step in steps.items():  # the second batch is square
        with quiet():
            model, callback = validate(step, loader(TOKENS, TAGS, SENTENCE, batch_size=7, collate_fn=collate))
        options = {"ignore_index": -100, "clusters": torch.arange(12).repeat_interleave(5)}
        assert_monitored(callback.curves, model(X[:60]), TAGS.flatten(), SENTENCE.repeat_interleave(5), **options)


UNKNOWN = Y.float().masked_fill(LENGTH < 3, torch.nan)


def focal(z, y):
    loss = bce(z, y.nan_to_num(0), reduction="none")
    return ((1 - (-loss).exp()) ** 2 * loss * ~y.isnan()).sum()


MASKS = {
    "weight": lambda z, y: bce(z, y.nan_to_num(0), weight=(~y.isnan()).float()),
    "times a mask": lambda z, y: (bce(z, y.nan_to_num(0), reduction="none") * y.isfinite()).sum() / y.isfinite().sum(),
    "in place": lambda z, y: bce(z, y.nan_to_num(0), reduction="none").mul_(y.isfinite()).mean(),
    "indexed": lambda z, y: bce(z, y.nan_to_num(0), reduction="none")[y.isfinite()].mean(),
    "where": lambda z, y: torch.where(y.isnan(), 0, bce(z, y.nan_to_num(0), reduction="none")).sum(),
    "filled": lambda z, y: bce(z, y.nan_to_num(0), reduction="none").masked_fill(y.isnan(), 0).mean(),
    "NaN": lambda z, y: bce(z, y),
    "focal": focal,
    "focal weight": lambda z, y: bce(
        z, y.nan_to_num(0), weight=(z.sigmoid() - y.nan_to_num(0)).abs().detach() * y.isfinite()
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_rows_that_the_loss_masks_out(name):
    def scores(model, x):
        return 300 * model(x)[:, 0]  # so sure that a focal factor is exactly 0, which is no mask

    with quiet():
        model, callback = validate(lambda m, b: MASKS[name](scores(m, b[0]), b[1]), loader(X, UNKNOWN, G), outputs=1)
    known = LENGTH >= 3
    assert_monitored(callback.curves, scores(model, X)[known], Y[known], G[known], tolerance=1e-4)
    assert f"{known.sum()} rows counted, {(~known).sum()} left out" in callback.report.reading


@pytest.mark.parametrize("name", list(MASKS)[:6])
def test_with_one_group_dro_is_the_users_own_masked_loss(name):
    results = []
    for callbacks in ([], [watch(1, dro=True)]):
        model = Model(lambda m, b: MASKS[name](m(b[0])[:, 0], b[1]), outputs=1)
        trainer(*callbacks, limit_val_batches=0).fit(model, loader(X[:64], UNKNOWN[:64], 0 * G[:64]))
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def test_hard_example_mining_is_no_mask():
    for pick in (lambda loss: loss.topk(2).values, lambda loss: loss[loss > loss.median()]):
        model, callback = validate(
            lambda m, b, pick=pick: pick(F.cross_entropy(m(b[0]), b[1], reduction="none")).mean()
        )
        assert_monitored(callback.curves, model(X), Y, G)


def arcface(model, batch):
    cosine = F.linear(F.normalize(model.net[:2](batch[0])), F.normalize(model.net[2].weight))
    return F.cross_entropy(30 * (cosine - 0.5 * F.one_hot(batch[1], 2)), batch[1])


def margin_in_place(model, batch):
    logits = model(batch[0])
    logits[torch.arange(len(logits)), batch[1]] -= 0.5
    return F.cross_entropy(logits, batch[1])


def hand_written_main_loss(model, batch):
    hidden = model.net[:2](batch[0])
    main = (model.net[2](hidden).softmax(1) - F.one_hot(batch[1], 2)).square().mean()
    return main + F.cross_entropy(F.linear(hidden[:, :2], model.net[2].weight[:, :2]), batch[1])


class Adjusted(nn.Module):
    def forward(self, logits, target):
        return F.cross_entropy(logits + torch.tensor([0.9, 0.1]).log(), target)


NOT_THE_PREDICTION = {
    "ArcFace": (arcface, "depend on the target"),
    "a margin in place": (margin_in_place, "depend on the target"),
    "a margin per class": (
        lambda m, b: F.cross_entropy(m(b[0]) * torch.tensor([[1.0, 2], [2, 1]])[b[1]], b[1]),
        "depend on the target",
    ),
    "a prior": (lambda m, b: F.cross_entropy(m(b[0]) + torch.tensor([0.9, 0.1]).log(), b[1]), "class prior"),
    "a prior inside the criterion": (lambda m, b: Adjusted()(m(b[0]), b[1]), "class prior"),
    "a prior on one logit": (lambda m, b: bce(m(b[0])[:, 0] - 2.2, b[1].float()), "class prior"),
    "an auxiliary head": (hand_written_main_loss, "several candidates"),
    "a sigmoid before the loss": (lambda m, b: bce(m(b[0])[:, 0].sigmoid(), b[1].float()), "is given a probability"),
}


@pytest.mark.parametrize("name", NOT_THE_PREDICTION)
def test_scores_that_may_not_be_the_prediction_are_refused_with_the_way_out(name):
    loss, message = NOT_THE_PREDICTION[name]
    with pytest.raises(ValueError, match=f"(?s){message}.*predict_fn=predict"):
        validate(loss)
    with quiet():
        model, callback = validate(loss, predict_fn=lambda module, batch, outputs: (module(batch[0]), batch[1]))
    assert_monitored(callback.curves, model(X), Y, G)


def test_a_target_that_went_through_numpy_is_read_only_if_no_row_has_moved():
    def loss(model, batch, order=slice(None)):
        return F.cross_entropy(model(batch[0][order]), torch.from_numpy(batch[1][order].numpy()))

    with quiet():
        model, callback = validate(loss)
    assert_monitored(callback.curves, model(X), Y, G)
    with pytest.raises(ValueError, match="cannot tell the logits"):
        validate(lambda m, b: loss(m, b, b[3].argsort()))


def test_probabilities_given_as_logits_are_recognised_or_have_no_numbers():
    def predict(module, batch, outputs):
        return module(batch[0]).sigmoid(), batch[1]

    def through_numpy(module, batch, outputs):
        return torch.from_numpy(module(batch[0]).sigmoid().numpy()), batch[1]

    with quiet():
        model, callback = validate(lambda m, b: m(b[0]).sum(), outputs=1, predict_fn=predict)
    assert_monitored(callback.curves, model(X), Y, G)
    with pytest.warns(UserWarning, match="could be probabilities"):
        callback = validate(lambda m, b: m(b[0]).sum(), outputs=1, predict_fn=through_numpy)[1]
    assert callback.report.curves.accuracy.isnan().all()


def test_a_margin_that_first_appears_in_a_later_batch_leaves_no_numbers():
    def loss(model, batch):
        return arcface(model, batch) if len(batch[0]) < 16 else F.cross_entropy(model(batch[0]), batch[1])

    with pytest.warns(UserWarning, match="depend on the target"):
        callback = validate(loss)[1]
    assert callback.curves is None or callback.curves.accuracy.isnan().all()


class WithOffset(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([0.0, 0.3])


def test_ordinary_steps_stay_quiet():
    def augmented(model, x):
        return torch.stack([model(x).log_softmax(1), model(x.flip(1)).log_softmax(1)]).mean(0)

    def with_accuracy(model, batch):
        logits = model(batch[0])
        (logits.argmax(1) == batch[1]).float().mean()
        return F.cross_entropy(logits / 2, batch[1])

    cases = [
        (Model(lambda m, b: F.nll_loss(augmented(m, b[0]), b[1])), augmented),
        (Model(with_accuracy), lambda m, x: m(x) / 2),
        (Model(net=WithOffset(6, 2)), lambda m, x: m(x)),
        (Model(lambda m, b: bce(m(b[0]).squeeze(), (0.9 * b[1] + 0.05).squeeze()), 1), lambda m, x: m(x)),
        (Model(lambda m, b: bce(m(b[0])[:, 0], 0.5 * b[1] + b[3] / 20), 1), lambda m, x: m(x)),
        (Model(lambda m, b: F.cross_entropy(m(b[0]).squeeze(), b[1].squeeze())), lambda m, x: m(x)),
    ]
    for model, scores in cases:
        with quiet():  # the last batch has one row
            trainer(callback := watch()).validate(model, loader(X, Y, G, LENGTH, batch_size=11), verbose=False)
        assert_monitored(callback.curves, scores(model, X), Y, G)


def test_a_step_that_returns_unsorted_groups_with_sorted_logits():
    class Returns(Model):
        def validation_step(self, batch, batch_idx):
            return {"logits": self(batch[0]).flip(0), "target": batch[1].flip(0), "group": batch[2]}

    with quiet():
        trainer(callback := watch(group_key="group")).validate(model := Returns(), loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_batch_zero_may_be_skipped_but_not_all():
    class Skips(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx >= self.first:
                self.loss(self, batch)

    model = Skips()
    model.first = 1
    with quiet():
        trainer(callback := watch()).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X[16:]), Y[16:], G[16:])
    model.first = 9
    with pytest.raises(ValueError, match="no call of cross_entropy"):
        trainer(watch()).validate(model, loader(X, Y, G))


def test_the_report_says_what_was_read(capsys):
    validate(by_item, verbose=True)
    line = by_item.__code__.co_firstlineno + 4
    expected = (
        f"Read cross_entropy at test_tracing.py:{line}, with groups from the batch (2); 67 rows counted, 0 left out."
    )
    assert expected in capsys.readouterr().out


def test_a_compiled_step_is_read_unless_it_moves_its_rows():
    def validate_compiled(loss):
        torch.compiler.reset()
        model, callback = Model(loss, 1), watch()
        compiled = torch.compile(model, backend="aot_eager")
        trainer(callback).validate(compiled, loader(X[:32], Y[:32], G[:32]), verbose=False)
        return model, callback

    with quiet():
        model, callback = validate_compiled(lambda m, b: bce(m(b[0]).view(-1), b[1].float().view(-1)))
    assert_monitored(callback.curves, model(X[:32]), Y[:32], G[:32])
    with pytest.raises(ValueError, match="Compile only the network"):
        validate_compiled(lambda m, b: bce(m(b[0])[:, 0].flip(0), b[1].flip(0).float()))


def test_a_compiled_network_inside_an_eager_step_is_traced():
    model = Model(by_item)
    model.net = torch.compile(model.net, backend="aot_eager")
    with quiet():
        trainer(callback := watch()).validate(model, loader(X, Y, G, LENGTH), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


@pytest.mark.parametrize("only_forward", [False, True])
def test_the_scores_of_a_compiled_network_are_followed_to_their_threshold(only_forward):
    def step(model, batch):
        logits = model(batch[0])[:, 0]
        model.log("accuracy", ((logits.sigmoid() > 0.3) == batch[1]).float().mean())
        return bce(logits, batch[1].float())

    torch.compiler.reset()
    model = Model(step, 1)
    if only_forward:
        model.net.forward = torch.compile(model.net.forward, backend="aot_eager")
    else:
        model.net = torch.compile(model.net, backend="aot_eager")
    trainer(callback := watch()).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G, decision_threshold=0.3)


def test_a_buffer_that_compiled_code_changes_out_of_sight_is_not_taken_for_logits():
    def step(model, batch):
        scores = torch.mm(batch[0], weight, out=torch.empty(len(batch[0]), 1))
        with torch._C.DisableTorchFunction():  # as in a kernel of Inductor
            scores.sigmoid_()
        return ((scores[:, 0] > 0.5) == batch[1]).float().mean()

    weight = torch.ones(X.shape[1], 1)
    _, callback = validate(step)
    assert_monitored(callback.curves, (X @ weight).sigmoid(), Y, G, input_type="probabilities")


def test_counting_the_misses_by_hand_is_no_second_prediction():
    def step(model, batch):
        logits, y = model(batch[0])[:, 0], batch[1]
        model.log("found", ((logits > 0) & (y == 1)).float().sum())
        model.log("missed", ((logits <= 0) & (y == 1)).float().sum())
        return bce(logits, y.float())

    model, callback = validate(step, outputs=1)
    assert_monitored(callback.curves, model(X), Y, G)


class WithLoss(nn.Module):
    """Returns its scores, and the loss of either those or an auxiliary head."""

    def __init__(self, is_auxiliary):
        super().__init__()
        self.head, self.auxiliary = nn.Linear(X.shape[1], 2), nn.Linear(X.shape[1], 2)
        self.is_auxiliary = is_auxiliary

    def forward(self, x, y):
        logits = self.head(x)
        return logits, F.cross_entropy(self.auxiliary(x) if self.is_auxiliary else logits, y)


@pytest.mark.parametrize("is_auxiliary", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_with_losses_in_and_outside_compiled_code(is_auxiliary, backend):
    def step(model, batch):
        logits, inner = model.net(batch[0], batch[1])
        loss = F.cross_entropy(logits, batch[1])
        model.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
        return loss + inner

    torch.compiler.reset()
    net = WithLoss(is_auxiliary)
    model = Model(step)
    model.net = torch.compile(net, backend=backend)
    trainer(callback := watch()).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, net.head(X), Y, G)


def test_a_bootstrapped_metric_counts_every_row():
    def step(model, batch):
        logits = model(batch[0])
        model.accuracy.update(logits, batch[1])
        return F.cross_entropy(logits, batch[1])

    model = Model(step)
    model.accuracy = torchmetrics.BootStrapper(torchmetrics.Accuracy("multiclass", num_classes=2), 2)
    trainer(callback := watch()).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_a_network_that_changes_between_epochs_is_read_anew():
    def step(model, batch):
        scores = model(batch[0])
        if model.training:
            model.net[1] = nn.Softmax(1)
            return 0 * scores.sum()
        return (scores.argmax(1) == batch[1]).float().mean()

    model = Model(step, net=nn.Sequential(nn.Linear(X.shape[1], 2), nn.Identity()))
    trainer(callback := watch(), max_epochs=1, num_sanity_val_steps=2).fit(model, loader(X, Y, G), loader(X, Y, G))
    assert_monitored(callback.curves, model.net[0](X), Y, G)


def test_the_features_of_a_compiled_network_follow_rows_that_move():
    rows, heads = data(600, classes=3), []
    for move in (torch.clone, torch.flipud):
        torch.compiler.reset()
        model = Model(lambda m, b, move=move: F.cross_entropy(move(m(b[0])), move(b[1])), 3)
        model.net = torch.compile(model.net, backend="aot_eager")
        trainer(callback := watch(repair=True)).validate(model, loader(*rows, batch_size=600), verbose=False)
        heads.append(callback.head.weight.flatten())
    assert torch.cosine_similarity(*heads, 0) > 0.9


# The DRO switch


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"ignore_index": 2}])
def test_with_one_group_dro_is_the_users_own_loss_class_weights_included(reduction, options):
    x, y, _ = data(64, classes=3)
    criterion, results = nn.CrossEntropyLoss(1 / y.bincount(), reduction=reduction, **options), []
    for callbacks in ([], [watch(1, dro=True)]):
        seen = []
        model = Model(lambda m, b, seen=seen: seen.append(criterion(m(b[0]), b[1])) or seen[-1], 3)
        trainer(*callbacks, limit_val_batches=0).fit(model, loader(x, y, 0 * y))
        results.append(torch.cat([torch.stack(seen).detach(), weights(model)]))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


LATER = {
    "another loss": (lambda z, y: z.square().mean(), "no call of"),
    "only logged": (lambda z, y: (bce(z, y), z.square().mean())[1], "not part of the loss"),
    "mixup": (lambda z, y: bce(z, 0.7 * y + 0.3 * y.roll(1)), "mixup"),
    "mixup of losses": (lambda z, y: 0.7 * bce(z, y) + 0.3 * bce(z, y.roll(1)), "2 loss calls"),
}


@pytest.mark.parametrize("name", LATER)
def test_dro_raises_on_the_first_batch_that_it_is_not_in_charge_of(name):
    later, message = LATER[name]
    model = Model(lambda m, b: (later if m.global_step == 2 else bce)(m(b[0])[:, 0], b[1].float()), 1)
    with pytest.raises(ValueError, match=message):
        (fitted := trainer(watch(dro=True), limit_val_batches=0)).fit(model, loader(X, Y, G))
    assert fitted.global_step == 2


def test_dro_refuses_an_auxiliary_head():
    with pytest.raises(ValueError, match="auxiliary head"):
        trainer(watch(dro=True), limit_val_batches=0).fit(Model(hand_written_main_loss), loader(X, Y, G))


def test_groups_are_counted_through_the_transfer_hooks():
    class MakesGroups(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1], 2 * batch[1] + batch[2]

    callback = watch(dro=GroupDRO(4, adjustment=1))
    trainer(callback, limit_val_batches=0).fit(MakesGroups(), loader(X, Y, G % 2))
    assert callback.dro.group_counts.tolist() == (2 * Y + G % 2).bincount().tolist()


def test_dro_weights_survive_a_cast_of_the_buffers_as_fsdp_makes():
    results = []
    for cast in (False, True):
        dro = GroupDRO(4, step_size=0.002)
        for buffer in dro.buffers() if cast else ():
            if buffer.is_floating_point():
                buffer.data = buffer.to(torch.bfloat16)
        for _ in range(500):
            dro(torch.tensor([2.0, 0.5, 0.5, 0.5]), torch.arange(4))
        results.append(dro.weights)
    assert results[0].equal(results[1]) and results[0][0] > 0.59


def clean_and_attacked_accuracy(model, batch):
    attacked, clean = model.net(-batch[0]), model.net(batch[0])
    model.log("attacked", (attacked.argmax(1) == batch[1]).float().mean())
    model.log("clean", (clean.argmax(1) == batch[1]).float().mean())
    return F.cross_entropy(clean, batch[1])


def attacked_and_clean_loss(model, batch):
    return F.cross_entropy(model.net(-batch[0]), batch[1]) + F.cross_entropy(model.net(batch[0]), batch[1])


@pytest.mark.parametrize(("loss", "choice"), [(clean_and_attacked_accuracy, None), (attacked_and_clean_loss, 1)])
def test_two_calls_of_one_network_stay_apart_after_the_first_batch(loss, choice):
    with quiet():
        model, callback = validate(loss, predict_fn=choice)
    assert_monitored(callback.curves, model.net(X), Y, G)


@pytest.mark.parametrize("network", [lambda x: x[:, 0] * 2, lambda x: torch.from_numpy(x.numpy()[:, 0] * 2)])
def test_a_threshold_on_the_scores_of_an_unseen_network_must_be_named(network):
    def step(model, batch):
        logits = network(batch[0])
        ((logits.sigmoid() > 0.3) == batch[1]).sum()
        return bce(logits, batch[1].float())

    with pytest.raises(ValueError, match="no layer that can be seen"):
        validate(step)
    callback = validate(step, decision_threshold=0.3)[1]
    is_right = (network(X).sigmoid() > 0.3) == Y
    assert callback.curves.group_count_correct.tolist() == G[is_right].bincount().tolist()
