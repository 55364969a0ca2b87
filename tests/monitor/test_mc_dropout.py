from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import CatMetric, SumMetric
from toys import Model, assert_close, assert_monitored, data, loader, trainer, watch

from lightning_selective.functional import selective_curves

X, Y, G = data()


def validate(model, inputs=X, **options):
    callback = watch(confidence="mc_dropout", **options)
    trainer(callback).validate(model, loader(inputs, Y, G, batch_size=50), verbose=False)
    return callback.curves


def assert_one_over_the_deviation(model, last_layer, inputs=X, passes=10, **options):
    """Check the curves against the outputs that a hook saw, and return those of the plain pass."""
    outputs = []
    last_layer.register_forward_hook(lambda module, args, output: outputs.append(output))
    curves = validate(model, inputs, **options)
    plain, *samples = outputs[-1 - passes :]
    chance = torch.stack(samples).double().softmax(2)[:, torch.arange(50), plain.argmax(1)]
    expected = selective_curves(plain, Y, G, 4, confidence=1 / chance.std(0))
    assert curves.group_kept_correct.equal(expected.group_kept_correct) and curves.thresholds.isfinite().all()
    assert_close(curves.thresholds / expected.thresholds, [1] * 200, 1e-3)
    return plain


def test_the_confidence_is_one_over_the_deviation_of_ten_passes():
    net = nn.Sequential(nn.Linear(6, 30), nn.Dropout(0.5), nn.Linear(30, 2))
    assert assert_one_over_the_deviation(Model(net=net), net).equal(net.eval()(X))


def test_the_modules_own_records_and_batch_are_left_alone():
    class Keeps(Model):
        def validation_step(self, batch, batch_idx):
            self.rows.update(len(batch[0]))
            self.labels.update(batch[1])
            self.outputs.append(batch_idx)
            self.by_name["seen"].append(batch_idx)
            self.calls += 1
            self.inputs.append(batch[0].mul_(2).sum())
            self.log("calls", float(self.calls))
            self.loss(self, batch)

    model = Keeps(net=nn.Sequential(nn.Dropout(), nn.Linear(6, 2)))
    model.rows, model.labels, model.outputs, model.by_name, model.calls = SumMetric(), CatMetric(), [], {"seen": []}, 0
    model.inputs, inputs = [], []
    model.net.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    (logged,) = trainer(watch(confidence="mc_dropout")).validate(model, loader(X, Y, G, batch_size=25), verbose=False)
    assert (model.rows.compute(), len(model.labels.compute()), model.outputs, model.by_name) == (
        50,
        50,
        [0, 1],
        {"seen": [0, 1]},
    )
    assert logged["calls"] == 1.5 and all(seen.equal(2 * X[:25]) for seen in inputs[:11])


def test_bert_with_attention_dropout_only():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 30,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, initializer_range=0.5)
    model = Model(lambda m, b: m.net(b[0], labels=b[1]).loss, net=transformers.BertForSequenceClassification(config))
    assert_one_over_the_deviation(model, model.net.classifier, torch.randint(30, (50, 7)))


def test_timm_needs_a_drop_rate_and_keeps_its_statistics():
    timm, images = pytest.importorskip("timm"), torch.randn(50, 3, 32, 32)
    with pytest.raises(ValueError, match="needs dropout.*drop_rate"):
        validate(Model(net=timm.create_model("test_resnet", num_classes=2)), images, mc_passes=2)
    model = Model(net=timm.create_model("test_resnet", num_classes=2, drop_rate=0.1))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert_one_over_the_deviation(model, model.net, images, passes=3, mc_passes=3)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())


def test_it_works_through_a_predict_fn_and_functional_dropout():
    def predict(module, batch, outputs):
        return module(F.dropout(batch[0], 0.5, module.training)), batch[1]

    assert_one_over_the_deviation(model := Model(), model, predict_fn=predict)


def test_another_instance_does_not_see_the_extra_passes():
    model = Model(net=nn.Sequential(nn.Dropout(), nn.Linear(6, 2)))
    sampled, plain = watch(confidence="mc_dropout", name="mc"), watch()
    trainer(sampled, plain).validate(model, loader(X, Y, G), verbose=False)
    assert_monitored(plain.curves, model.eval()(X), Y, G)
    assert sampled.curves.group_count_correct.equal(plain.curves.group_count_correct)


def test_records_in_nested_containers_are_left_alone():
    class Keeps(Model):
        def validation_step(self, batch, batch_idx):
            self.per_loader[0].append(batch_idx)
            self.recent.append(batch_idx)
            self.totals += 1
            self.by_stage["val"].update(len(batch[0]))
            self.loss(self, batch)

    model = Keeps(net=nn.Sequential(nn.Dropout(), nn.Linear(6, 2)))
    model.per_loader, model.recent, model.totals, model.by_stage = [[], []], deque(), np.zeros(1), {"val": SumMetric()}
    validate(model)
    assert (model.per_loader, len(model.recent), model.totals[0], model.by_stage["val"].compute()) == (
        [[0], []],
        1,
        1,
        50,
    )
