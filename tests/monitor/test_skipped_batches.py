"""A batch that is not trained on leaves group DRO as if it had never come."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import HandWrittenDro, Model, assert_close, data, trainer, watch, weights

from lightning_selective import GroupDRO

CLEAN = [list(data(16, seed=seed)) for seed in range(6)]
CORRUPT = list(data(16, seed=9))
CORRUPT[0] = CORRUPT[0] * 1e6

GUARDS = {
    "None": lambda loss: loss if loss < 100 else None,
    "a new zero": lambda loss: loss if loss < 100 else torch.zeros((), requires_grad=True),
    "times zero": lambda loss: loss * (loss < 100),
    "where": lambda loss: torch.where(loss < 100, loss, 0.0),
}


class Guarded(Model):
    def __init__(self, how, by_hand):
        torch.manual_seed(0)
        super().__init__(net=torch.nn.Linear(6, 2))
        self.how, self.dro = how, GroupDRO(4, rebalance=True) if by_hand else None
        self.automatic_optimization = how in GUARDS

    def training_step(self, batch, batch_idx):
        x, y, g = batch
        if self.dro is None:
            loss = F.cross_entropy(self(x), y)
        else:
            loss = self.dro(F.cross_entropy(self(x), y, reduction="none"), g)
        if self.how in GUARDS:
            return GUARDS[self.how](loss)
        optimizer = self.optimizers()
        if self.how != "no backward" or loss < 100:
            self.manual_backward(loss)
        if loss < 100:
            optimizer.step()
        optimizer.zero_grad()
        return None


def train(model, batches, **options):
    callback = watch(dro=model.dro is None)
    trainer(callback, limit_val_batches=0, **options).fit(model, DataLoader(batches, batch_size=None))
    return callback.dro or model.dro


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("how", [*GUARDS, "no backward", "no step"])
def test_a_skipped_batch_leaves_no_trace(how, by_hand):
    clean, spoilt = Guarded(how, by_hand), Guarded(how, by_hand)
    expected, found = train(clean, CLEAN), train(spoilt, [CORRUPT, *CLEAN[:3], CORRUPT, *CLEAN[3:], CORRUPT])
    assert int(expected.batches_seen) == 6
    for name, value in expected.state_dict().items():
        assert_close(found.state_dict()[name], value)
    assert_close(weights(spoilt), weights(clean))


@pytest.mark.parametrize("clears", [False, True])
def test_gradients_that_are_kept_count_and_those_cleared_later_do_not(clears):
    class Accumulates(Guarded):
        def training_step(self, batch, batch_idx):
            if clears:
                self.optimizers().zero_grad()
            self.manual_backward(self.loss(self, batch))
            if batch_idx % 2:
                self.optimizers().step()

    assert int(train(Accumulates("manual", False), CLEAN).batches_seen) == (3 if clears else 6)


def test_a_step_between_batches_applies_the_waiting_gradients():
    class StepsLater(Guarded):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(self, batch))

        def on_train_batch_end(self, *_):
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert int(train(StepsLater("manual", False), CLEAN).batches_seen) == 6


@pytest.mark.parametrize(
    "reduce",
    [
        torch.mean,
        lambda losses: losses.sum() / 16,
        lambda losses: (losses / 16).sum(),
        lambda losses: losses[torch.ones(16).bool()].mean(),
    ],
)
def test_the_weights_move_as_fast_however_the_mean_is_taken(reduce):
    plain, unreduced = Model(), Model(lambda m, b: reduce(F.cross_entropy(m(b[0]), b[1], reduction="none")))
    plain.dro = unreduced.dro = None
    assert_close(train(unreduced, CLEAN).weights, train(plain, CLEAN).weights)


def test_the_mean_of_each_rows_tokens_is_that_rows_loss():
    x, y, groups = data(16 * 6)
    x, y, groups = x.view(16, 6, 6), y.view(16, 6), groups[:16]
    mask = torch.arange(6) <= groups[:, None]  # each group has a length of its own

    def by_row(model, batch):
        losses = F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], reduction="none")
        return (losses * batch[3]).sum(1) / batch[3].sum(1)

    batches, by_hand = DataLoader([[x, y, groups, mask]] * 3, batch_size=None), HandWrittenDro(rebalance=True)
    expected, actual = Model(lambda m, b: by_hand(by_row(m, b), b[2])), Model(lambda m, b: by_row(m, b).mean())
    callback = watch(dro=True)
    trainer().fit(expected, batches)
    trainer(callback).fit(actual, batches)
    assert_close(callback.dro.weights, by_hand.q)
    assert_close(weights(actual), weights(expected))


def test_a_loss_that_is_summed_up_in_parts_is_refused():
    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses[:8].mean() + losses[8:].mean()

    with pytest.raises(ValueError, match="several times"):
        trainer(watch(dro=True)).fit(Model(loss), DataLoader(CLEAN, batch_size=None))


def test_a_penalty_on_the_unreduced_loss_still_applies():
    def penalised(mean):
        def loss(model, batch):
            losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return mean(losses, batch[2]) + losses.var()

        return Model(loss)

    expected, actual = penalised(HandWrittenDro(rebalance=True)), penalised(lambda losses, _: losses.mean())
    trainer().fit(expected, DataLoader(CLEAN, batch_size=None))
    trainer(watch(dro=True)).fit(actual, DataLoader(CLEAN, batch_size=None))
    assert_close(weights(actual), weights(expected))


def test_dro_true_keeps_the_weight_of_a_rare_group_that_does_badly():
    x, y, _ = data(2000)
    rare = torch.arange(2000) % 100 == 0
    rows = DataLoader(list(zip(x, y ^ rare, rare.long(), strict=True)), 8)
    corrected, published = watch(2, dro=True), watch(2, dro=GroupDRO(2))
    trainer(corrected, limit_val_batches=0).fit(Model(), rows)
    with pytest.warns(UserWarning, match="absent from most"):
        trainer(published, limit_val_batches=0).fit(Model(), rows)
    assert corrected.dro.weights[1] > 1.3 * published.dro.weights[1]
