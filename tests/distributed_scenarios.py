"""Run by test_distributed.py as ``python distributed_scenarios.py STRATEGY PROCESSES``. Any failure exits non-zero."""

import math
import sys
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import TensorBoardLogger
from toys import (
    Model,
    assert_close,
    assert_monitored,
    assert_same_curves,
    data,
    identity_loss,
    loader,
    shortcut_model,
    shortcut_rows,
    trainer,
    watch,
    weights,
)

import lightning_selective as ls

X, Y, G = data(53)
G = G.clamp_max(2).index_fill(0, torch.tensor([0]), 3)  # only one rank ever has group 3


def metrics_combine_exactly(rank, world):
    logits, confidence = X[:, :3], X[:, 3].double()
    uneven = torch.arange(53).tensor_split([0, 10][: world - 1])[rank]  # rank 0 has no rows
    for build, own in [
        (lambda **o: ls.SelectiveCurve(4, group_weights=[1, 2, 3, 4], **o), ()),
        (lambda **o: ls.SelectiveCurve(4, **o), (confidence,)),
        (lambda **o: ls.SelectiveCurve(4, exact=False, **o), ()),
        (lambda **o: ls.GroupFairness(4, **o), ()),
    ]:
        metric, alone = build(), build(sync_on_compute=False)
        alone.update(logits, Y, G, *own)
        if len(uneven):
            metric.update(*(column[uneven] for column in (logits, Y, G, *own)))
        for _ in range(2):
            metric._computed = None
            if isinstance(metric, ls.GroupFairness):
                assert_close(list(metric.compute().values()), list(alone.compute().values()), 0)
            else:
                assert_same_curves(metric.compute(), alone.compute(), 0)
        metric.update(logits[:1] * (math.nan if rank == 1 else 1), Y[:1], G[:1], *(each[:1] for each in own))
        with pytest.raises(ValueError, match="1 row"):
            metric.compute()

    unlike = ls.SelectiveMonitor(ls.Groups(rules={"high": {"g": (rank, None)}}))
    unlike.update(logits, Y, {"g": G})
    with pytest.raises(ValueError, match="does not fit"):
        unlike.compute()

    half = ls.WorstGroupAccuracy(1)
    if rank == 0:
        half.update(2 * torch.ones(2), torch.tensor([1, 0]), torch.tensor([0, 0]))
    assert half.compute() == 0.5

    # All the processes' rows decide together whether scores are logits.
    for first_score, expected in [(2.0, 1.0), (0.9, math.nan)]:
        untyped = ls.WorstGroupAccuracy(1)
        untyped.update(torch.tensor([0.2 if rank else first_score]), torch.tensor([1]), torch.tensor([0]))
        assert_close(untyped.compute(), expected)


def monitors_combine_exactly(rank, world):
    table = {"odd": G % 2, "large": G > 1, "patient": torch.arange(53) // 3}
    groups = ls.Groups({"odd": [0, 1]}, flags=["large"], by_label=["no", "yes"], cluster="patient")
    mine = torch.arange(53).tensor_split([0, 10][: world - 1])[rank]  # rank 0 has no rows
    for options, preds, target in [
        ({}, X[:, :3].double(), Y),
        ({"exact": False}, X[:, :3], Y),
        ({"groups": groups, "labels": ["a", "b"]}, X[:, :2], X[:, 2:4] > 0),
    ]:
        monitor, own = ls.SelectiveMonitor(**options), {key: column[mine] for key, column in table.items()}
        if len(mine):
            monitor.update(preds[mine], target[mine], own if "groups" in options else None)
        report, alone = monitor.compute(), ls.evaluate(preds, target, table=table, **options)
        assert_same_curves(report.curves, alone.curves, 0)
        assert_close(list(report.scalars().values()), list(alone.scalars().values()), 0)


def the_sampler_shards(rank, world):
    sampler, shards = ls.GroupBalancedSampler(G, seed=0), [None] * world
    dist.all_gather_object(shards, (list(sampler), list(sampler)))
    assert {len(draws) for epochs in shards for draws in epochs} == {math.ceil(53 / world)}
    assert len({tuple(draws) for epochs in shards for draws in epochs}) == 2 * world


class Checks(pl.Callback):
    """Asserts inside each process, as ddp_spawn does not bring callbacks back."""

    def __init__(self, callback, expected):
        self.callback, self.expected = callback, expected

    def on_fit_end(self, trainer, module):
        assert_close(torch.cat([weights(module), self.callback.dro.weights]), self.expected)
        assert_monitored(self.callback.curves, module(X), Y, G)
        metrics_combine_exactly(trainer.global_rank, trainer.world_size)
        monitors_combine_exactly(trainer.global_rank, trainer.world_size)
        the_sampler_shards(trainer.global_rank, trainer.world_size)
        Path(f"checked-{trainer.global_rank}").touch()


def dro_matches_one_process(options, world):
    def fit(batch_size, expected=None, **options):
        x, y, g = data(48, seed=1)
        dro = ls.GroupDRO(4, step_size=0.5, adjustment=1, rebalance=True)
        model, callback = Model(), watch(dro=dro, dataset_groups={"train": g, "val": G}, figure=expected is not None)
        rows = torch.utils.data.TensorDataset(x, y)
        # Without shuffling, the ranks' batches together are the single process's batches.
        model.train_dataloader = Shard(rows, batch_size)
        checks = [] if expected is None else [Checks(callback, expected)]
        trainer(callback, *checks, max_epochs=2, **options).fit(model, val_dataloaders=loader(X, Y, batch_size=5))
        return torch.cat([weights(model), dro.weights])

    fit(12 // world, fit(12), logger=TensorBoardLogger(".", "logs", ""), **options)


class Shard:
    def __init__(self, rows, batch_size):
        self.rows, self.batch_size = rows, batch_size

    def __call__(self):
        sampler = torch.utils.data.DistributedSampler(self.rows, shuffle=False) if dist.is_initialized() else None
        return torch.utils.data.DataLoader(self.rows, self.batch_size, sampler=sampler)


def evaluation_edge_cases(options, world):
    def validate(rows, model=None, **more):
        callback = watch(**more.pop("callback", {}))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            logged = trainer(callback, **options, **more).validate(model or Model(identity_loss), rows, verbose=False)
        return (
            callback.curves,
            logged,
            " ".join(str(w.message) for w in caught if "SelectiveCallback" in str(w.message)),
        )

    rank, zeros = dist.get_rank(), torch.zeros(5).long()
    for exact in (True, False):
        curves, _, warned = validate(
            loader(torch.tensor([1.0, -1, -1, -1, -1]), zeros, zeros, batch_size=1), callback={"exact": exact}
        )
        assert curves.group_count.sum() == 5 and not warned
        assert_close(curves.accuracy[0], 0.8)

    scores = X[:, 0]
    shuffled = torch.utils.data.DistributedSampler(scores, shuffle=True)
    assert_monitored(validate(loader(scores, Y, G, sampler=shuffled))[0], scores, Y, G)
    assert validate(loader(scores[:1], Y[:1], G[:1]))[0].group_count.sum() == 1  # other ranks hold only padding

    tokens = Model(lambda m, b: identity_loss(m, [column.flatten() for column in b]))
    for items in (6, 5):  # eight predictions each, and five items need padding
        columns = [column[: 8 * items].view(items, 8) for column in (scores, Y, G)]
        curves, _, warned = validate(loader(*columns), tokens, callback={"group_fn": lambda b: b[2].flatten()})
        assert curves.group_count.sum() == 8 * items and not warned

    class Sorts(Model):
        def validation_step(self, batch, batch_idx):
            logits, target, group = (column[batch[0].argsort()] for column in batch)
            return {"logits": logits, "target": target, "group": group}

    def sorting(items):
        return torch.utils.data.default_collate(sorted(items))

    for model, collate in ((Sorts(), None), (None, sorting)):
        rows = torch.utils.data.DataLoader(list(zip(scores, Y, G, strict=True)), 32, collate_fn=collate)
        curves, _, warned = validate(rows, model, callback={"group_key": "group"} if model else {})
        assert_monitored(curves, scores, Y, G)
        assert not warned

    wide = Model(lambda m, b: torch.nn.functional.cross_entropy(b[0][:, : 2 + rank], b[1]))
    assert "different numbers of classes" in validate(loader(X, Y, G), wide)[2]

    rare, callback = (torch.arange(53) == 0).long(), watch(2, dro=True)
    batches = torch.utils.data.BatchSampler(ls.GroupBalancedSampler(rare, seed=0), 8, drop_last=False)
    trainer(callback, limit_val_batches=0, **options).fit(
        Model(), loader(X, Y, rare, batch_size=1, batch_sampler=batches)
    )
    assert callback.dro.rows_seen[1] > 15

    def guarded(model, batch):
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        return loss * (batch[0].abs().max() < 100)

    # One process zeroes the first batch, and all take its update back. The validation rows choose the model.
    callback, model, corrupt = watch(dro=True), Model(guarded), X.index_fill(0, torch.tensor([4]), 1e6)
    batches = loader(corrupt, Y, G, batch_size=4, sampler=torch.utils.data.DistributedSampler(X, shuffle=False))
    trainer(callback, EarlyStopping("val_selective/accuracy"), **options).fit(model, batches, loader(X, Y, G))
    assert callback.dro.batches_seen == len(batches) - 1
    for rows, is_seen in (((X.flip(0), Y.flip(0), G), True), ((-X, Y, G), False)):
        trainer(callback, **options).test(model, loader(*rows, batch_size=5), verbose=False)
        assert bool(callback.report.refusal) == is_seen

    for cuts, allow_empty in (([3, 40], False), ([50, 53] if world == 3 else [53], True)):
        mine = torch.arange(53).tensor_split(cuts[: world - 1])[rank].tolist()
        model = Model(identity_loss)
        model.allow_zero_length_dataloader_with_multiple_devices = allow_empty
        model.validation_step = lambda batch, index, model=model: identity_loss(model, batch)
        curves, _, warned = validate(
            loader(scores, Y, G, sampler=mine, batch_size=4), model, use_distributed_sampler=False
        )
        if mine:
            assert_monitored(curves, scores, Y, G)
            assert not warned

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return zip(X[self.rows], Y[self.rows], G[self.rows], strict=True)

    def hiding(items):
        x, y, g = torch.utils.data.default_collate(sorted(items, key=lambda item: item[0][0]))
        return x + torch.randn_like(x), y * 0, g * 0

    def batched(sampler):
        return loader(X, Y, G, batch_size=1, batch_sampler=list(torch.utils.data.BatchSampler(sampler, 4, False)))

    model, unsharded = Model(), {"use_distributed_sampler": False}
    own_order = torch.randperm(53, generator=torch.Generator().manual_seed(rank)).tolist()
    for rows, more in [
        (torch.utils.data.DataLoader(Stream(slice(rank, None, world)), 4), {}),
        (loader(X, Y, G, sampler=list(range(53))[::-1]), {}),
        (batched(range(rank, 53, world)), unsharded),
    ]:
        assert_monitored(validate(rows, model, **more)[0], model(X), Y, G)
    for rows, more, message in [
        (loader(X, Y, G), unsharded, "the same rows"),
        (batched(range(53)), unsharded, "the same rows"),
        (loader(X, Y, G, sampler=own_order), {}, "the same rows"),
        (torch.utils.data.DataLoader(Stream(slice(None)), 4), {}, "the same rows"),
        (loader(X, Y, G, drop_last=True, batch_size=4), {}, "drop_last"),
        (loader(X, Y, G, collate_fn=hiding, batch_size=32), {}, "does not show which row"),
    ]:
        curves, logged, warned = validate(rows, model, **more)
        assert curves is None and math.isnan(logged[0]["val_selective/accuracy"]) and message in warned, message

    for columns, message in [
        ((scores.where(torch.arange(53) != 1, math.nan), Y, G), "1 row(s) with NaN"),
        ((scores, Y, G.where(torch.arange(53) != 1, 7)), "`groups` has 1 row"),
    ]:
        curves, logged, warned = validate(loader(*columns))
        assert curves is None and math.isnan(logged[0]["val_selective/accuracy"]) and message in warned

    with pytest.raises(ValueError, match="1 row"):
        ls.GroupDRO(4)(torch.ones(1), torch.tensor([9 if rank == 1 else 0]))
    Path(f"edges-{rank}").touch()


def overlap_labels_clusters_and_repair_match_one_process(options):
    x, y, g = data(401, seed=2)
    table = {"odd": g % 2, "large": g > 1, "patient": [f"p{row // 4}" for row in range(401)]}
    groups = ls.Groups({"odd": [0, 1]}, flags=["large"], intersections=True, cluster="patient")
    labelled = Model(lambda m, b: torch.nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    cases = [
        (labelled, (x[:, :2] > 0).float().masked_fill(x[:, 2:4] > 1, math.nan), {"labels": ["a", "b"]}),
        (Model(outputs=3), data(401, classes=3)[1], {}),
        (Model(), y, {"repair": True}),
    ]
    for model, target, more in cases:
        callback = ls.SelectiveCallback(
            groups=groups, dataset_groups={"val": table}, figure=False, verbose=False, **more
        )
        trainer(callback, **options).validate(model, loader(x, target), verbose=False)
        with torch.no_grad():
            columns = {"odd": g % 2, "large": g > 1, "patient": g}
            members = groups.assign({key: groups.to_tensor(key, columns[key]) for key in columns}, y, 2).groups
            for column, report in enumerate(list(callback.report.labels.values()) or [callback.report]):
                scores, label = (
                    (model(x)[:, column], target[:, column].nan_to_num(-100))
                    if "labels" in more
                    else (model(x), target)
                )
                assert_monitored(
                    report.curves, scores, label, members, 5, ignore_index=-100, clusters=torch.arange(401) // 4
                )
    heads = [None] * dist.get_world_size()
    dist.all_gather_object(heads, callback.head.weight)
    assert all(each.equal(heads[0]) for each in heads) and len(callback.head.fitted_rows) == 401
    assert callback.report.second_opinion.curves.group_count.equal(callback.curves.group_count)


def processes_decide_and_fail_together(options):
    def run(sabotaged=None):
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(6), shortcut_model().net)
        model, callback = Model(net=net), watch(repair=True)
        fitter = trainer(callback, **options)

        def sabotage(*_):
            if sabotaged is not None and dist.get_rank() == 1:
                patch.setattr(f"lightning_selective.{sabotaged}", lambda *_, **__: 1 / 0)

        fitter.callbacks.append(pl.callbacks.LambdaCallback(on_train_start=sabotage))
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fitter.fit(model, loader(*shortcut_rows(96, 0)), loader(*shortcut_rows(600, 1), batch_size=100))
        assert any("ZeroDivisionError" in str(each.message) for each in caught) == (sabotaged is not None)
        return fitter, model, callback

    fitter, model, callback = run()
    test, head = loader(*shortcut_rows(600, 2), batch_size=100), callback.head
    fitter.test(model, test, verbose=False)
    assert callback.head is head  # each process's running statistics differed until DDP broadcast them
    head.model_weights = head.model_weights + dist.get_rank()  # only one process sees other weights
    fitter.test(model, test, verbose=False)
    assert callback.head is not head and callback.report.second_opinion.curves.group_count.sum() == 600

    for place, is_lost in [
        ("metrics.base.RowStore._sync_dist", True),
        ("monitor.monitor.curves_from_ranking", True),
        ("monitor.repair.Sample.add", False),
        ("repair.head.BalancedHead.fit", False),
    ]:
        fitter, _, callback = run(place)
        assert fitter.callback_metrics["val_selective/accuracy"].isnan() == is_lost and callback.head is None


class Parallel(Model):
    def configure_model(self):
        pass  # each rank holds the whole model, so tensor-parallel peers compute the same rows


def tensor_parallel_peers_count_once(data_parallel):
    from pytorch_lightning.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(data_parallel, 2)
    model, callback, batches = Parallel(), watch(dro=True), [None] * (2 * data_parallel)
    drawn = loader(X, Y, G, sampler=ls.GroupBalancedSampler(G, seed=0, num_samples=48))
    trainer(callback, strategy=strategy, devices=2 * data_parallel).fit(model, drawn, loader(X, Y, G))
    assert callback.curves.group_count.tolist() == G.bincount().tolist() and callback.dro.rows_seen.sum() == 48
    dist.all_gather_object(batches, weights(model))
    assert batches[0].equal(batches[1])
    Path(f"peers-{dist.get_rank()}").touch()


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):  # the hook runs again for the test
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def the_repair_under_fsdp2():
    from pytorch_lightning.strategies import ModelParallelStrategy

    def build(kind):
        return kind(net=torch.nn.Sequential(shortcut_model().net))

    val, test = (loader(*shortcut_rows(1000, seed), batch_size=250) for seed in (1, 2))
    model, callback = build(Sharded), watch(repair=True)
    fitter = trainer(callback, strategy=ModelParallelStrategy(2, 1), devices=2, inference_mode=False)
    fitter.fit(model, loader(*shortcut_rows(32, 3, agreement=1)), val)
    head = callback.head
    fitter.test(model, test, verbose=False)
    assert callback.head is head and len(head.fitted_rows) == 1000
    assert callback.report.second_opinion.curves.min_group_accuracy[40] > callback.curves.min_group_accuracy[40] + 0.2
    Path(f"sharded-{dist.get_rank()}").touch()


if __name__ == "__main__":
    strategy, world = sys.argv[1], int(sys.argv[2])
    options = {"strategy": strategy, "devices": world}
    if strategy == "tensor":
        tensor_parallel_peers_count_once(world // 2)
        sys.exit(the_repair_under_fsdp2())
    dro_matches_one_process(options, world)
    if strategy == "ddp":
        evaluation_edge_cases(options, world)
        overlap_labels_clusters_and_repair_match_one_process(options)
        processes_decide_and_fail_together(options)
