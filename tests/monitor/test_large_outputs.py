"""Vocabularies and other large outputs: the counts are right, in memory that stays small."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import Model, assert_monitored, data, loader, trainer, watch

from lightning_selective import Groups, SelectiveCallback, SelectiveMonitor, evaluate

WORDS, ROWS = 50_257, 400


class LargestTensor(TorchDispatchMode):
    """The most bytes that any one operation allocated."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves(args) if torch.is_tensor(each)}
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if each.untyped_storage().data_ptr() not in given:
                self.size = max(self.size, each.untyped_storage().nbytes())
        return result


@pytest.fixture(scope="module")
def words():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(ROWS, WORDS, generator=generator)
    target = torch.randint(WORDS, (ROWS,), generator=generator)
    logits[torch.arange(ROWS), target] += 8 * torch.rand(ROWS, generator=generator)
    return logits, target


@pytest.mark.parametrize("groups", [None, torch.arange(ROWS) % 4], ids=["no groups", "groups"])
def test_a_vocabulary_is_counted_in_pieces_and_left_as_it_was(words, groups):
    logits, target = words
    before = logits.clone()
    with LargestTensor() as largest:
        report = evaluate(logits, target, groups)
    assert largest.size < logits.nbytes / 4 and logits.equal(before)
    if groups is None:
        assert report.group_names == ("all rows",) and "over 1,000 classes" in report.reading
        groups = torch.zeros_like(target)
    assert_monitored(report.curves, logits, target, groups, len(report.group_names))
    assert report.class_counts[:, 1].equal(target[logits.argmax(1) == target].bincount(minlength=WORDS))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize(("classes", "groups"), [(1000, 1000), (1001, 1)])
def test_up_to_a_thousand_classes_stand_in_for_groups(words, classes, groups):
    logits, target = words[0][:, :classes], words[1] % classes
    monitor = SelectiveMonitor()
    monitor.update(logits, target)
    clustered = evaluate(logits, target, Groups(cluster="text"), table={"text": torch.arange(ROWS) // 4})
    for report in (monitor.compute(), clustered):
        assert report.curves.group_count.tolist() == (target % groups).bincount(minlength=groups).tolist()


def test_the_default_callback_reads_a_language_model():
    x, y, _ = data(64)
    model, callback = Model(net=nn.Linear(6, WORDS)), SelectiveCallback(figure=False, verbose=False)
    trainer(callback).validate(model, loader(x, y), verbose=False)
    assert_monitored(callback.curves, model(x), y, torch.zeros_like(y), 1)


def test_a_large_batch_is_not_kept(words):
    logits, target, groups = words[0][:48], words[1][:48], torch.arange(48) % 4
    buffer = torch.empty(16, WORDS)

    class Refills(Model):
        def validation_step(self, batch, batch_idx):
            return {"logits": buffer.copy_(batch[0]), "target": batch[1]}

    trainer(callback := watch()).validate(Refills(), loader(logits, target, groups), verbose=False)
    assert_monitored(callback.curves, logits, target, groups)
