"""A batch's way from the loader to the step, which the callback follows and never disturbs."""

import copy
import dataclasses
import math
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate
from toys import Model, assert_monitored, cross_entropy, data, loader, quiet, trainer, watch, weights

from lightning_selective import GroupDRO, SelectiveCallback

X, Y, G = data(64)
BESIDE = {"dataset_groups": {"val": G}}


@pytest.mark.parametrize("kind", ["a plain object", "mostly equal lengths", "indices"])
def test_a_collate_fn_that_sorts_is_refused(kind):
    lengths = [3 if row % 10 else 5 for row in range(64)]

    def collate(items):
        if kind == "indices":
            return (
                X[sorted(items, reverse=True)],
                Y[sorted(items, reverse=True)],
                torch.tensor(sorted(items, reverse=True)),
            )
        x, y, _ = default_collate(sorted(items, key=lambda item: -item[2]))
        return SimpleNamespace(x=x, y=y) if kind == "a plain object" else (x, y)

    rows = range(64) if kind == "indices" else list(zip(X, Y, lengths, strict=True))
    model = Model(lambda m, b: cross_entropy(m, (b.x, b.y) if kind == "a plain object" else b))
    with pytest.raises(ValueError, match="collate_fn reorders rows"):
        trainer(watch(**BESIDE)).validate(model, DataLoader(rows, 16, collate_fn=collate))


def rebuilt(items):
    """New tensors, in which no value of an item is left."""
    x, y = default_collate(items)
    return 2 * x + 1, 1 - y


def by_input(items):
    return sorted(items, key=lambda item: item[0][0])


MISLEADING_COLLATORS = {
    "sorts unseen": lambda items: rebuilt(by_input(items)),
    "sorts by label": lambda items: rebuilt(sorted(items, key=lambda item: item[1])),
    "sorts all but one column": lambda items: (*rebuilt(by_input(items)), default_collate(items)[0]),
    "sorts and adds noise": lambda items: (rebuilt(by_input(items))[0] + torch.randn(len(items), 6), Y[: len(items)]),
    "reverses": lambda items: rebuilt(items[::-1]),
    "rotates": lambda items: rebuilt(items[1:] + items[:1]),
    "shuffles": lambda items: rebuilt(random.Random(0).sample(items, len(items))),
    "drops": lambda items: rebuilt([item for item in items if item[0][0] < 1]),
    "doubles": lambda items: rebuilt(items + items),
    "replaces the last": lambda items: rebuilt(items[:-1] + items[:1]),
}


@pytest.mark.parametrize("kind", MISLEADING_COLLATORS)
def test_a_collator_that_moves_rows_gives_no_number_and_no_training(kind):
    rows, model = loader(X, Y, collate_fn=MISLEADING_COLLATORS[kind]), Model()
    with pytest.raises(ValueError, match="Put the groups in the batch"):
        trainer(watch(**BESIDE)).validate(model, rows)
    with pytest.raises(ValueError, match="Put the groups in the batch"):
        trainer(watch(dro=True, dataset_groups={"train": G}), limit_val_batches=0).fit(model, rows)
    assert weights(model).equal(weights(Model()))


def test_a_collator_that_first_sorts_in_a_later_batch():
    def by_length(items):
        return rebuilt([item[:2] for item in sorted(items, key=lambda item: -item[2])])

    rows = loader(X, Y, (torch.arange(64) == 40).long(), collate_fn=by_length)
    with pytest.warns(UserWarning, match="collate_fn reorders rows"):
        (logged,) = trainer(watch(**BESIDE)).validate(Model(), rows, verbose=False)
    assert math.isnan(logged["val_selective/accuracy"])
    fitter = trainer(watch(dro=True, dataset_groups={"train": G}), limit_val_batches=0)
    with pytest.raises(ValueError, match="collate_fn reorders rows"):
        fitter.fit(Model(), rows)
    assert fitter.global_step == 2

    callback = SelectiveCallback(dataset_groups={"val": {"site": G}}, figure=False, verbose=False)
    with pytest.warns(UserWarning, match="no table to search"):
        trainer(callback).validate(Model(), rows, verbose=False)
    assert callback.curves.group_count.sum() == 64 and callback.report.table is None


TOKENS = [torch.randint(1, 9, (3 + row % 5,), generator=torch.Generator().manual_seed(row)) for row in range(64)]


def padded(items, **options):
    tokens = pad_sequence([TOKENS[item] for item in items], **options)
    return tokens, Y[items]


def joined(items):
    lengths = torch.tensor([len(TOKENS[item]) for item in items])
    return torch.cat([TOKENS[item] for item in items]), Y[items], lengths.cumsum(0) - lengths


def popping(items):
    target = torch.stack([item.pop("label") for item in items])
    return pad_sequence([item["tokens"] for item in items], batch_first=True), target


def from_hugging_face(items):
    collator = pytest.importorskip("transformers").DataCollatorWithFlattening()
    tokens = collator([{"input_ids": TOKENS[item].tolist()} for item in items])["input_ids"]
    return tokens, Y[items]


ORDINARY_COLLATORS = {
    "pads": lambda items: padded(items, batch_first=True),
    "puts time first": padded,
    "joins end to end": joined,
    "joins as Hugging Face does": from_hugging_face,
    "keeps a list": lambda items: ([TOKENS[item] for item in items], Y[items]),
    "adds noise": lambda items: (X[items] + 0.02 * torch.randn(len(items), 6), Y[items]),
    "rescales at random": lambda items: (X[items] * 10 * torch.randn(6), Y[items]),
    "flips at random": lambda items: (torch.stack([random.choice([x, x.flip(0)]) for x in X[items]]), Y[items]),
    "standardises": lambda items: (X[items] - X[items].mean(), Y[items]),
    "changes its items": popping,
}


@pytest.mark.parametrize("kind", ORDINARY_COLLATORS)
def test_an_ordinary_collator_is_read(kind):
    class Fixed(Model):
        def validation_step(self, batch, batch_idx):
            return {"logits": X[:, :2].split(21)[batch_idx] + 0 * batch[1][:, None], "target": batch[1]}

    pl.seed_everything(0)
    items = range(64)
    if kind == "changes its items":
        items = [{"tokens": tokens, "label": label} for tokens, label in zip(TOKENS, Y, strict=True)]
    rows = DataLoader(items, 21, collate_fn=ORDINARY_COLLATORS[kind])  # The last batch has one row.
    trainer(callback := watch(**BESIDE)).validate(Fixed(), rows, verbose=False)
    assert_monitored(callback.curves, X[:, :2], Y, G)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_collator_draws_what_it_would_without_the_callback(workers):
    def batches(*callbacks):
        pl.seed_everything(0)
        own, own_torch, seen = np.random.default_rng(0), torch.Generator().manual_seed(0), []

        def noisy(items):
            noise = torch.rand(1) + torch.rand(1, generator=own_torch) + own.random() + np.random.rand()
            return rebuilt(items)[0] + 0.01 * (noise + random.random()), rebuilt(items)[1]

        model = Model(lambda m, b: seen.append(b[0]) or cross_entropy(m, b))
        rows = loader(X, Y, collate_fn=noisy, shuffle=True, num_workers=workers)
        trainer(*callbacks).fit(model, rows, rows)
        return torch.cat(seen)

    assert batches(callback := watch(**BESIDE)).equal(batches())
    assert callback.curves.group_count.equal(G.bincount())


def reads_ahead(batches):
    ready = copy.deepcopy(next(batches))
    for batch in batches:
        current, ready = ready, copy.deepcopy(batch)
        yield current
    yield ready


def rewrapped(change, *columns):
    class Rewrapped(DataLoader):
        def __iter__(self):
            return iter(change(super().__iter__()))

    return Rewrapped(TensorDataset(*columns), 8)


@pytest.mark.parametrize(
    "change",
    [
        reads_ahead,
        lambda batches: list(batches)[::-1],
        lambda batches: list(batches)[1::2],
        lambda batches: [batch for batch in batches for _ in range(2)],
    ],
    ids=["reads ahead", "reverses", "drops", "repeats"],
)
def test_a_loader_that_moves_whole_batches_is_followed(change):
    with quiet():
        trainer(callback := watch(**BESIDE)).validate(model := Model(), rewrapped(change, X, Y), verbose=False)
    x, y, g = map(torch.cat, zip(*list(rewrapped(change, X, Y, G))[:8], strict=True))
    assert_monitored(callback.curves, model(x), y, g)

    beside, inside = Model(), Model()
    trainer(watch(dro=True, dataset_groups={"train": G}), limit_val_batches=0).fit(beside, rewrapped(change, X, Y))
    trainer(watch(dro=True), limit_val_batches=0).fit(inside, rewrapped(change, X, Y, G))
    assert weights(beside).equal(weights(inside))


def test_a_loader_that_changes_its_batches_is_refused():
    def in_place(batches):
        for batch in batches:
            batch[:] = [column.flip(0) for column in batch]
            yield batch

    with pytest.raises(ValueError, match="changes its batches after collating"):
        trainer(watch(**BESIDE)).validate(Model(), rewrapped(in_place, X, Y))


def test_a_transfer_hook_that_sorts_is_followed():
    class Sorts(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [column[batch[0][:, 0].argsort()] for column in batch]

    with quiet():
        trainer(callback := watch(**BESIDE)).validate(model := Sorts(), loader(X, Y), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_groups_are_read_before_lightning_rounds_the_batch():
    year = torch.arange(1968.0, 2032)
    callback = watch(2, group_fn=lambda batch: batch[2] >= 2000)
    trainer(callback, precision="bf16-true").validate(Model(), loader(X, Y, year), verbose=False)
    assert callback.curves.group_count.tolist() == [32, 32] and (year.bfloat16() >= 2000).sum() > 32


@pytest.mark.parametrize("workers", [0, 1])
def test_someone_else_may_read_the_loader(workers):
    class Peeks(pl.Callback):
        def on_validation_batch_start(self, trainer, *_):
            assert len(next(iter(trainer.val_dataloaders))) == 2

    rows = loader(X, Y, num_workers=workers)
    with quiet():
        trainer(Peeks(), callback := watch(**BESIDE), limit_val_batches=3).fit(model := Model(), loader(X, Y), rows)
    assert_monitored(callback.curves, model(X[:48]), Y[:48], G[:48])
    assert "_get_iterator" not in vars(rows) and rows.collate_fn is default_collate


class Dies(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            raise RuntimeError("killed")


@pytest.mark.parametrize("stages", [["val"], ["val", "train"]])
def test_a_stateful_loader_resumes_as_without_the_callback(stages):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def fit(*extra, **options):
        callback = watch(dataset_groups=dict.fromkeys(stages, G), dro="train" in stages and GroupDRO(4, step_size=0.5))
        fitted = trainer(callback, *extra, max_epochs=2, enable_checkpointing=bool(extra))
        fitted.fit(model := Model(), stateful(TensorDataset(X, Y), 8), loader(X, Y), **options)
        return weights(model)

    with pytest.raises(RuntimeError, match="killed"):
        fit(ModelCheckpoint("ckpt", "last", every_n_train_steps=2), Dies())
    assert fit(ckpt_path="ckpt/last.ckpt").equal(fit())


@dataclasses.dataclass
class WithInitVar:
    items: dataclasses.InitVar[list]

    def __post_init__(self, items):
        self.columns = default_collate(items)


def test_plain_items_are_collated_once_and_a_reused_buffer_is_safe():
    buffers, calls = [torch.empty(16, 6), torch.empty(16).long(), torch.empty(16).long()], []

    def reusing(items):
        calls.append(len(items))
        return [buffer.copy_(column) for buffer, column in zip(buffers, default_collate(items), strict=True)]

    for options in ({}, BESIDE):
        with quiet():
            trainer(callback := watch(**options)).validate(
                model := Model(), loader(X, Y, G, collate_fn=reusing), verbose=False
            )
        assert_monitored(callback.curves, model(X), Y, G)
    assert calls == [16] * 8
    results = []
    for collate in (None, reusing):
        trainer(watch(dro=GroupDRO(4, adjustment=1)), limit_val_batches=0).fit(
            model := Model(), loader(X, Y, G, collate_fn=collate)
        )
        results.append(weights(model))
    assert results[0].equal(results[1])

    model = Model(lambda m, b: cross_entropy(m, b.columns))
    model.transfer_batch_to_device = lambda batch, *_: batch
    with quiet():
        trainer(callback := watch(**BESIDE)).validate(model, loader(X, Y, collate_fn=WithInitVar), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)


def test_mc_dropout_leaves_a_moving_average_alone():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))
            self.register_buffer("scale", torch.ones(6))
            self.shift, self.calls = nn.Parameter(torch.zeros(6), requires_grad=False), 0

        def forward(self, x):
            if self.training:
                self.calls += 1
                self.mean.lerp_(x.mean(0), 1 / self.calls)
                self.scale = 0.9 * self.scale + 0.1 * x.std(0)
                self.shift.data += 0.01
            return (x - self.mean) / self.scale + self.shift

    results = []
    for callbacks in ([], [watch(confidence="mc_dropout", mc_passes=2)]):
        torch.manual_seed(0)
        model = Model(net=nn.Sequential(Centred(), nn.Dropout(), nn.Linear(6, 2)))
        trainer(*callbacks, max_epochs=2).fit(model, loader(X, Y, G), loader(X, Y, G))
        results.append(list(model.state_dict().values()))
    assert all(ours.equal(theirs) for ours, theirs in zip(*results, strict=True))


def test_a_validation_that_was_resumed_halfway_has_no_numbers():
    class Saves(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2 and not Path("half.ckpt").exists():
                self.trainer.save_checkpoint("half.ckpt")
            self.loss(self, batch)

    rows = loader(X, Y, G, batch_size=8)
    trainer(watch(), num_sanity_val_steps=0).fit(Saves(), rows, rows)
    with pytest.warns(UserWarning, match="resumed in the middle"):
        trainer(callback := watch()).fit(Model(), rows, rows, ckpt_path="half.ckpt")
    assert callback.curves is None


def test_fixed_memory_refuses_several_predictions_a_row():
    model = Model(lambda m, b: torch.nn.functional.cross_entropy(m(b[0]).flatten(0, 1), b[1].flatten()))
    with pytest.raises(ValueError, match="several predictions for each row.*exact=True"):
        trainer(watch(exact=False)).validate(model, loader(X.view(-1, 4, 6), Y.view(-1, 4), G[::4]))


def test_steps_that_fetch_their_own_batches():
    class Fetches(Model):
        def validation_step(self, dataloader_iter):
            (x, y, group), _, _ = next(dataloader_iter)
            return {"logits": self(x), "target": y, "group": group}

    with quiet():
        trainer(callback := watch(group_key="group")).validate(model := Fetches(), loader(X, Y, G), verbose=False)
    assert_monitored(callback.curves, model(X), Y, G)
    with pytest.raises(ValueError, match="several loaders"):
        trainer(watch(group_key="group")).validate(model, [loader(X, Y, G)] * 2)


def test_a_stage_without_groups_is_skipped():
    fitted = trainer(callback := watch(**BESIDE))
    fitted.fit(model := Model(), loader(X, Y), loader(X, Y))
    with pytest.warns(UserWarning, match="no groups for the test stage.*skips this stage"):
        (logged,) = fitted.test(model, loader(X, Y), verbose=False)
    assert not logged and callback.curves is None


class SlowStart(torch.utils.data.TensorDataset):
    def __getitem__(self, row):
        time.sleep(1.0 * (row == 0))
        return super().__getitem__(row)


def test_workers_that_deliver_out_of_order():
    x, y, g = data(64)
    model, callback, seen = Model(), watch(dataset_groups={"val": g}), []
    callback.on_validation_batch_start = lambda _, __, batch, *rest: seen.append(batch[0])
    trainer(callback).validate(model, DataLoader(SlowStart(x, y), 8, num_workers=2, in_order=False), verbose=False)
    assert not torch.cat(seen).equal(x)
    assert_monitored(callback.curves, model(x), y, g)
