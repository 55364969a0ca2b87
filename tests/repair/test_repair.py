"""The balanced head, `repair=True`, and the way from there to a certified model."""

import copy

import numpy as np
import pytest
import torch
from lightning_utilities.core.imports import RequirementCache
from pytorch_lightning.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F
from toys import Model, assert_close, assert_monitored, loader, quiet, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import BalancedHead, SelectiveModel, certify_threshold
from lightning_selective.functional import selective_curves, softmax_response
from lightning_selective.repair import balancing
from lightning_selective.repair.balancing import Cells

VAL, TEST = shortcut_rows(1500, 1), shortcut_rows(3000, 2)


def fitted(rows=VAL, **options):
    return BalancedHead(**options).fit(rows[0], shortcut_model().net(rows[0]).detach(), *rows[1:])


def on_test(head):
    preds = shortcut_model().net(TEST[0]).detach()
    return selective_curves(preds, *TEST[1:], 4, coverages=[0.8], confidence=head and head.confidence(TEST[0], preds))


def test_the_second_opinion_lifts_the_worst_group_and_is_seeded():
    head = fitted()
    assert on_test(head).min_group_accuracy > on_test(None).min_group_accuracy + 0.3
    assert head.weight.equal(fitted().weight)


def test_the_refit_agrees_with_a_balanced_fit_of_scikit_learn():
    x, y, g = VAL
    peer = LogisticRegression().fit(x, y, sample_weight=(len(g) / 4 / g.bincount())[g])
    ours = fitted()(TEST[0], shortcut_model().net(TEST[0])).argmax(1)
    assert (ours.numpy() == peer.predict(TEST[0])).mean() > 0.95


def test_it_does_no_harm_where_it_cannot_help():
    noise, (x, y, g) = torch.randn(1500, 5), VAL
    preds = 4 * x[:, 0]
    with pytest.warns(UserWarning, match="changes nothing"):
        head = BalancedHead().fit(noise, preds, y, g)
    assert head.confidence(noise, preds).equal(softmax_response(preds)) and not head.helps
    assert head(noise, preds).argmax(1).equal((preds > 0).long())


def test_the_cost_can_be_limited():
    (x, y, g), shares = VAL, torch.tensor([0.49, 0.01, 0.01, 0.49])
    preds = shortcut_model().net(x).detach()

    def average(logits):
        return ((logits.argmax(1) == y) * shares[g] / g.bincount()[g]).sum()

    free, limited = (BalancedHead(max_cost=cost).fit(x, preds, y, g, group_weights=shares) for cost in (None, 0.02))
    assert average(preds) - average(limited.out_of_fold[1]) <= 0.02 < average(preds) - average(free.out_of_fold[1])
    assert 0 < limited.refit_blend < 1


@pytest.mark.parametrize("columns", [1, slice(None)])
def test_a_blend_is_the_same_for_probabilities_and_under_autocast(columns):
    x, y, g = VAL
    logits = shortcut_model().net(x).detach() / 4
    chances = logits.softmax(1)[:, columns]
    expected = BalancedHead(max_cost=0.01).fit(x, logits, y, g)
    head = BalancedHead(max_cost=0.01).fit(x, chances, y, g, input_type="probabilities")
    assert 0 < head.refit_blend == expected.refit_blend < 1
    with torch.autocast("cpu"):
        refit = head(x, chances)
    assert_close(refit.softmax(1), expected(x, logits).softmax(1), 1e-4)


def test_many_classes_overlap_and_clusters():
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(3, (2400,), generator=generator)
    hint = torch.where(torch.rand(2400, generator=generator) < 0.9, y, (y + 1) % 3)
    x = torch.cat([F.one_hot(y), F.one_hot(hint)], 1) + 0.3 * torch.randn(2400, 6, generator=generator)
    preds, members, clusters = x[:, :3] + 3 * x[:, 3:], torch.stack([hint != y, y == 0], 1), torch.arange(2400) // 6
    head = BalancedHead().fit(x, preds, y, members, clusters=clusters)
    assert (
        (head(x, preds).argmax(1) == y)[hint != y].float().mean()
        > 0.85
        > (preds.argmax(1) == y)[hint != y].float().mean()
    )
    folds = Cells(members, y, clusters).deal_folds(0).view(-1, 6)
    assert (folds == folds[:, :1]).all() and len(folds.unique()) == balancing.FOLDS


def test_bad_rows_get_a_clear_error():
    x, y, g = VAL
    preds = x[:, 0]
    with pytest.raises(ValueError, match="group 4 has only 1 row"):
        BalancedHead().fit(x, preds, y, g.index_fill(0, torch.tensor([0]), 4))
    with pytest.raises(ValueError, match="no row in any group"):
        BalancedHead().fit(x, preds, y, torch.zeros(len(y), 2, dtype=torch.bool))
    with pytest.raises(ValueError, match="too few clusters"):
        BalancedHead().fit(x, preds, y, g, clusters=y)
    with pytest.raises(ValueError, match="No class has 10 rows"):
        BalancedHead().fit(x[:12], preds[:12], torch.arange(12) % 2)
    with pytest.raises(ValueError, match=r"shape \[N, D\]"):
        BalancedHead().fit(x[:, 0], preds, y, g)
    with pytest.raises(ValueError, match="1 row.*NaN"):
        BalancedHead().fit(x.index_fill(0, torch.tensor([0]), torch.nan), preds, y, g)
    with pytest.raises(ValueError, match=r"shape \[1500, 6\], the width"):
        fitted().confidence(x[:, :3], preds)
    with pytest.raises(ValueError, match="not fitted"):
        BalancedHead()(x, preds)


@pytest.mark.parametrize(
    ("name", "worst", "cost", "refit", "average"),
    [("waterbirds", 0.86, 0.02, 0.86, 0.88), ("adult", 0.76, 0.03, 0.75, 0.8)],
)
def test_the_targets_on_real_features(real_data, name, worst, cost, refit, average):
    arrays = {key: torch.tensor(value) for key, value in np.load(real_data / name / "features.npz").items()}
    columns = (
        arrays["features"].float(),
        arrays["logits"],
        arrays["y"].long(),
        (2 * arrays["y"] + arrays["attribute"]).long(),
    )
    (x, preds, y, g), validation = (
        [column[rows] for column in columns] for rows in (arrays["is_test"], ~arrays["is_test"])
    )
    head, options = (
        BalancedHead().fit(*validation),
        {"coverages": [1.0, 0.8], "group_weights": [3498, 184, 56, 1057] if name == "waterbirds" else None},
    )
    plain, opinion = (
        selective_curves(preds, y, g, 4, confidence=own, **options) for own in (None, head.confidence(x, preds))
    )
    assert opinion.worst_group_accuracy[1] >= max(worst, opinion.agnostic_accuracy[opinion.worst_group, 1])
    assert plain.accuracy[1] - opinion.accuracy[1] <= cost
    curves = selective_curves(head(x, preds), y, g, 4, **options)
    assert curves.min_group_accuracy[0] >= refit and curves.accuracy[0] >= average


# The callback


def repaired(model=None, **options):
    model, callback = model or shortcut_model(), watch(**{"repair": True, **options})
    (fitter := trainer(callback)).validate(model, loader(*VAL, batch_size=256), verbose=False)
    return model, callback, fitter


def test_validate_fits_once_and_test_reports_all_three(capsys):
    with quiet():
        model, callback, fitter = repaired(verbose=True)
    table = capsys.readouterr().out.partition("out of fold:")[2]
    by_hand, preds = fitted(), model(TEST[0]).detach()
    assert_close(callback.head.weight, by_hand.weight, 1e-4)
    out_of_fold = selective_curves(
        model(VAL[0]).detach(), *VAL[1:], 4, coverages=[0.8], confidence=by_hand.out_of_fold[0]
    )
    lowest = next(line for line in table.splitlines() if line.startswith("lowest group at 80%"))
    assert lowest.split()[-2] == f"{float(out_of_fold.min_group_accuracy):.1%}"
    assert not callback.report.second_opinion.certify(accuracy=0.7).certified

    with quiet():
        (logged,) = fitter.test(model, loader(*TEST, batch_size=256), verbose=False)
    assert_monitored(callback.curves, preds, *TEST[1:])
    assert_monitored(
        callback.report.second_opinion.curves, preds, *TEST[1:], confidence=callback.head.confidence(TEST[0], preds)
    )
    assert_monitored(callback.report.refit.curves, callback.head(TEST[0], preds), *TEST[1:])
    key = "worst_group_accuracy_cov80"
    assert logged[f"test_selective_second_opinion/{key}"] > logged[f"test_selective/{key}"] + 0.3


def test_the_fitted_rows_get_no_figures_and_no_certificate():
    model, callback, fitter = repaired()
    with pytest.warns(UserWarning, match="fitted the head"):
        (logged,) = fitter.test(model, loader(*VAL, batch_size=100), verbose=False)
    assert callback.report.second_opinion is None
    assert all(np.isnan(value) for key, value in logged.items() if "second_opinion" in key or "refit" in key)
    assert callback.report.refusal is None  # the model itself owes nothing to these rows
    certificate = callback.head.certify(VAL[0], model(VAL[0]).detach(), *VAL[1:], 4, accuracy=0.7)
    assert not certificate.certified and "fitted the head" in str(certificate)


def test_a_head_of_one_score_refuses_two_columns():
    x, y, g = VAL
    head = BalancedHead().fit(x, 2 * x[:, 0] + 3 * x[:, 1], y, g)
    with pytest.raises(ValueError, match="one score a row"):
        head(x, x[:, :2])


def test_a_head_is_never_used_with_other_weights():
    model, callback, heads = shortcut_model(), watch(repair=True), []
    callback.on_train_epoch_start = lambda *_: heads.append(callback.head)
    first = ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)
    fitter = trainer(callback, first, max_epochs=2, enable_checkpointing=True)
    fitter.fit(model, loader(*shortcut_rows(32, 3, agreement=1)), loader(*VAL, batch_size=256))
    assert heads == [None, None] and callback.head.helps
    fitter.save_checkpoint("final.ckpt")
    last = callback.head
    with quiet():
        fitter.test(model, loader(*TEST, batch_size=256), ckpt_path="ckpt/epoch=0.ckpt", verbose=False)
    assert callback.head is not last and callback.report.second_opinion is not None
    with pytest.raises(ValueError, match="not those that the head was fitted on"):
        SelectiveModel(model.net, 0.0, head=last)
    fresh = watch(repair=True)
    arguments = {"dataloaders": loader(*TEST, batch_size=256), "ckpt_path": "final.ckpt", "verbose": False}
    if not RequirementCache("pytorch-lightning>=2.5"):  # it restores callbacks only in `fit`
        with pytest.warns(UserWarning, match="without a repair head"):
            trainer(fresh).test(shortcut_model(), **arguments)
        return
    with quiet():
        trainer(fresh).test(shortcut_model(), **arguments)
    assert fresh.report.second_opinion.curves.min_group_accuracy[40] > fresh.curves.min_group_accuracy[40]


def test_features_follow_rows_that_move_after_the_layer():
    model = shortcut_model(
        lambda m, b: F.nll_loss(m(b[0]).log_softmax(1)[b[0][:, 2].argsort()], b[1][b[0][:, 2].argsort()])
    )
    with quiet():
        assert on_test(repaired(model)[1].head).min_group_accuracy > on_test(fitted()).min_group_accuracy - 0.05


def test_memory_is_capped_by_thinning_the_large_groups():
    fixed, per_row = balancing.bytes_needed(6, 2)
    _, callback, _ = repaired(repair=BalancedHead(max_bytes=fixed + 600 * per_row))
    sizes = callback.report.second_opinion.curves.group_count
    assert sizes.sum() <= 600 and sizes[1:3].equal(callback.curves.group_count[1:3])
    assert_close(callback.report.second_opinion.curves.accuracy[0], callback.curves.accuracy[0], 0.02)


def test_a_capped_sample_of_several_labels_spends_no_room_on_unknown_rows():
    x, y, g = shortcut_rows(6000, 1, agreement=0.5)
    target = F.one_hot(y).float()
    target[::2] = target[1::4, 0] = torch.nan
    model = shortcut_model()
    model.validation_step = lambda batch, batch_idx=0: {"logits": model(batch[0]), "target": batch[1]}
    model.net.weight.data[0] = -model.net.weight.data[1]
    fixed, per_row = balancing.bytes_needed(6, 2)
    callback = watch(2, labels=["no", "yes"], repair=BalancedHead(max_bytes=fixed + 1000 * per_row))
    trainer(callback).validate(model, loader(x, target, g % 2, batch_size=256), verbose=False)
    no, yes = (len(head.fitted_rows) for head in callback.head)
    assert 0 < no < yes and 600 < yes <= 1000
    for label, report in callback.report.labels.items():
        assert report.refit.curves.min_group_accuracy[0] > report.curves.min_group_accuracy[0] - 0.05
        assert callback.report.refit.labels[label] is report.refit


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = shortcut_model().net, nn.Linear(3, 2)

    def forward(self, x):
        return self.wide(x) + 0.01 * self.deep(x[:, :3])


def test_an_ambiguous_layer_is_listed_and_can_be_named():
    with pytest.warns(UserWarning, match=r"without the repair.*candidates are \['net.wide', 'net.deep'\]"):
        repaired(Model(net=TwoLayers()))
    assert repaired(Model(net=TwoLayers()), repair="net.wide")[1].head.weight.shape == (2, 6)
    compiled = Model()
    compiled.net = torch.compile(TwoLayers(), backend="eager")
    assert repaired(compiled, repair="net._orig_mod.deep")[1].head.weight.shape == (2, 3)
    with pytest.raises(ValueError, match="no linear or convolutional layer"):
        repaired(repair="net.typo")


@pytest.mark.filterwarnings("ignore:BalancedHead cannot")
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_layer_is_found_in_libraries_models(library):
    package, (_, y, g) = pytest.importorskip(library), shortcut_rows(120, 1, agreement=0.5)
    if library == "timm":
        model, inputs = Model(net=package.create_model("test_resnet", num_classes=2)), torch.randn(120, 3, 32, 32)
        layer = model.net.get_classifier()
    else:
        config = package.BertConfig(
            vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
        model = Model(lambda m, b: m.net(b[0], labels=b[1]).loss, net=package.BertForSequenceClassification(config))
        inputs, layer = torch.randint(30, (120, 7)), model.net.classifier
    seen = []
    layer.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    trainer(callback := watch(repair=True)).validate(model, loader(inputs, y, g, batch_size=60), verbose=False)
    assert callback.head.weight.shape == layer.weight.shape and len(seen) == 2
    features = torch.cat(seen).clone()
    assert_close(callback.head.weight, BalancedHead().fit(features, layer(features).detach(), y, g).weight, 1e-4)


# Shipping


def in_onnx_runtime(model, x, **options):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model.eval(), (x[:5],), "model.onnx", input_names=["x"], verbose=False, **options)
    return [torch.tensor(each) for each in runtime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})]


def assert_same_decisions(found, expected):
    assert found[0].equal(expected[0]) and found[1].equal(expected[1])


@pytest.mark.parametrize("use", ["second_opinion", "refit"])
def test_a_repaired_model_is_certified_saved_and_exported(use):
    model, callback, fitter = repaired()
    fitter.test(model, loader(*TEST, batch_size=256), verbose=False)
    with quiet():
        certificate = getattr(callback.report, use).certify(accuracy=0.75)
    assert certificate.certified and not callback.report.certify(accuracy=0.75).certified
    shipped, x = SelectiveModel(nn.Sequential(model.net), certificate, head=callback.head).eval(), TEST[0]
    prediction, abstain = expected = shipped(x)
    assert_close(
        [(prediction == TEST[1])[~abstain & (TEST[2] == group)].double().mean() for group in range(4)],
        certificate.group_accuracy,
    )

    save_file(shipped.state_dict(), "model.safetensors")
    loaded = SelectiveModel(nn.Sequential(nn.Linear(6, 2)), 0.0)
    loaded.load_state_dict(load_file("model.safetensors"))
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(shipped, (x[:5],), dynamic_shapes=shapes, strict=False).module()
    compiled = torch.compile(shipped, backend="eager")
    for copied in (loaded, copy.deepcopy(shipped), compiled, exported):
        assert_same_decisions(copied(x), expected)
    assert_same_decisions(in_onnx_runtime(shipped, x, dynamic_axes={"x": {0: "rows"}}), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_repaired_network_that_ends_in_a_sigmoid_ships_with_the_steps_threshold(is_compiled):
    def step(model, batch):
        probability = model(batch[0])[:, 0]
        model.log("accuracy", ((probability > 0.4) == batch[1]).float().mean())
        return nn.functional.binary_cross_entropy(probability, batch[1].float())

    torch.compiler.reset()
    layer, model = nn.Linear(6, 1), Model(step)
    layer.weight.data, layer.bias.data = shortcut_model().net.weight.data[1:], torch.zeros(1)
    model.net = torch.compile(nn.Sequential(layer, nn.Sigmoid()), backend="aot_eager", disable=not is_compiled)
    model, callback, fitter = repaired(model)
    fitter.test(model, loader(*TEST, batch_size=256), verbose=False)
    with torch.no_grad():
        model(TEST[0][:256].clone())  # This compiles it without the head's hooks.
    with quiet():
        certificate = callback.report.second_opinion.certify(review=0.3)
        assert SelectiveModel(model.net, certificate).claim == certificate.message


def test_a_threshold_above_a_tie_survives_another_type_and_runtime():
    generator = torch.Generator().manual_seed(0)
    tied = torch.arange(5000) < 2000
    logits = torch.where(tied, 0.3, 2 + torch.rand(5000, generator=generator)).double()
    target = (torch.rand(5000, generator=generator) < torch.where(tied, 0.55, 0.97)).long()
    logits[::2], target[::2] = -logits[::2], 1 - target[::2]  # both classes are predicted
    certificate = certify_threshold(logits, target, 0 * target, 1, accuracy=0.95)
    shipped = SelectiveModel(nn.Identity(), certificate)
    for _, abstain in (
        shipped(logits),
        shipped(logits.float()),
        shipped(logits.half()),
        in_onnx_runtime(shipped, logits.float(), dynamic_axes={"x": {0: "rows"}}),
    ):
        assert abstain.equal(tied)


def test_a_certificate_carries_its_scale_threshold_and_label():
    x, y, g = TEST
    chance = (4 * x[:, 0] - 2).sigmoid()
    certificate = certify_threshold(chance, y, g, 4, accuracy=0.9, input_type="probabilities", decision_threshold=0.12)
    shipped = SelectiveModel(nn.Identity(), certificate)
    prediction, abstain = expected = shipped(chance)
    assert prediction.equal((chance > 0.12).long())
    assert_close((~abstain).double().mean(), certificate.coverage)
    assert_same_decisions(torch.jit.script(shipped)(chance), expected)
    assert_same_decisions(in_onnx_runtime(shipped, chance, dynamic_axes={"x": {0: "rows"}}, dynamo=False), expected)

    callback, scores = watch(labels=["noise", "signal"]), torch.stack([x[:, 4], 4 * x[:, 0]], 1)
    model = Model(lambda m, b: F.binary_cross_entropy_with_logits(*b[:2]))
    trainer(callback).test(model, loader(scores, y.float()[:, None].repeat(1, 2), g, batch_size=500), verbose=False)
    certificate = callback.report.certify(accuracy=0.9, label="signal")
    assert_close((~SelectiveModel(nn.Identity(), certificate)(scores)[1]).double().mean(), certificate.coverage)


def test_a_target_for_each_class_with_three_classes():
    generator = torch.Generator().manual_seed(0)
    y = torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), 6000, True, generator=generator)
    logits = torch.tensor([3, 3, 1.5]) * F.one_hot(y) + torch.randn(6000, 3, generator=generator)
    trainer(callback := watch(1)).test(
        Model(lambda m, b: F.cross_entropy(*b[:2])), loader(logits, y, 0 * y, batch_size=999), verbose=False
    )
    loose, strict = (callback.report.certify(accuracy=0.9, class_accuracy=each) for each in (None, 0.85))
    assert strict == certify_threshold(logits, y, 0 * y, 1, accuracy=0.9, class_accuracy=0.85)
    kept = softmax_response(logits) >= strict.threshold
    assert strict.coverage < loose.coverage and (logits.argmax(1) == y)[kept & (y == 2)].float().mean() > 0.85


def test_a_group_that_the_model_hardly_answers_is_still_a_clear_gain():
    x, y, g = shortcut_rows(400, 1)
    logits = shortcut_model()(x).detach()
    assert selective_curves(logits, y, g, 4, coverages=[0.8]).group_kept.min() <= 1
    assert BalancedHead().fit(x, logits, y, g).helps


def test_a_capped_sample_does_not_follow_data_that_was_drawn_with_the_same_seed():
    x, y, g = shortcut_rows(6000, 1)
    is_flipped = torch.rand(6000, generator=torch.Generator().manual_seed(0)) < 0.1
    x[is_flipped] *= -1
    fixed, per_row = balancing.bytes_needed(6, 2)
    callback = watch(repair=BalancedHead(max_bytes=fixed + 1500 * per_row))
    trainer(callback).validate(shortcut_model(), loader(x, y, g, batch_size=500), verbose=False)
    assert_close(callback.report.second_opinion.curves.accuracy[0], callback.curves.accuracy[0], 0.04)
