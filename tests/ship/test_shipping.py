"""The repair does no harm and fits real training, and what ships is what was certified."""

import io
import pickle
import random

import pytest
import torch
from pytorch_lightning.callbacks import Callback, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F
from toys import Model, assert_close, assert_monitored, loader, quiet, shortcut_model, shortcut_rows, trainer, watch

from benchmarks import repair as benchmark
from lightning_selective import BalancedHead, SelectiveCallback, SelectiveModel
from lightning_selective.display.comparison import repair_table
from lightning_selective.functional import selective_curves
from lightning_selective.repair import balancing

TRAIN, VAL, TEST = shortcut_rows(64, 3, agreement=1), shortcut_rows(1000, 1), shortcut_rows(2000, 2)


def batches(rows, size=500):
    return loader(*rows, batch_size=size)


def tested(model, rows=(VAL, TEST), **options):
    fitter = trainer(callback := watch(**{"repair": True, **options}))
    fitter.validate(model, batches(rows[0]), verbose=False)
    fitter.test(model, batches(rows[1]), verbose=False)
    return callback


tested.__test__ = False


# No harm


def test_a_rare_class_is_not_given_up():
    generator = torch.Generator().manual_seed(0)
    y, g = (torch.rand(6000, generator=generator) < 0.1).long(), torch.arange(6000) % 2
    x = torch.randn(6000, 4, generator=generator) + y[:, None] * torch.tensor([1.5, 0, 0, 0])
    preds = x[:, 0] + x[:, 1] - 0.2
    refit = BalancedHead().fit(x, preds, y, g)(x, preds).argmax(1)
    assert refit[y == 1].float().mean() > 0.7 and refit[y == 0].float().mean() < 0.3


@pytest.mark.filterwarnings("ignore:BalancedHead cannot")
def test_noise_is_no_gain_even_where_abstention_harms():
    x, y, g = shortcut_rows(4000, 1, agreement=0.7)
    preds = shortcut_model(lean=4)(x).detach()
    assert sum(BalancedHead().fit(torch.randn(4000, 5), preds, y, g).helps for _ in range(8)) <= 1


def test_a_gain_within_one_standard_error_is_none():
    x, y, g = shortcut_rows(600, 5, agreement=0.5)
    preds = x[:, 0] + 0.2 * x[:, 3]
    with pytest.warns(UserWarning, match="no clear gain"):
        head = BalancedHead().fit(x[:, :1], preds, y, g)
    assert not head.helps

    head.opinion_blend = 1.0
    plain, opinion = (
        selective_curves(preds, y, g, 4, coverages=[0.8], confidence=each)
        for each in (None, head.confidence(x[:, :1], preds))
    )
    assert opinion.min_group_accuracy > plain.min_group_accuracy


def test_a_cluster_cannot_leak_between_folds():
    """Features that only tell the patient would pass for a gain."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.arange(120).repeat_interleave(10)
    x, y, preds = (
        torch.randn(120, 150, generator=generator)[rows],
        rows % 2,
        torch.randn(120, generator=generator)[rows],
    )
    assert BalancedHead().fit(x, preds, y).helps
    with pytest.warns(UserWarning, match="changes nothing"):
        BalancedHead().fit(x, preds, y, clusters=rows)


def test_a_thinned_sample_keeps_its_weights():
    rows = shortcut_rows(6000, 1, agreement=0.97)
    fixed, per_row = balancing.bytes_needed(6, 2)
    blends = []
    for rows_kept in (10_000, 500):
        callback = watch(repair=BalancedHead(max_cost=0.01, max_bytes=fixed + rows_kept * per_row))
        trainer(callback).validate(shortcut_model(), batches(rows), verbose=False)
        blends.append(callback.head.refit_blend)
    assert blends[0] < 1 and abs(blends[0] - blends[1]) <= 0.21


def test_the_table_says_first_which_class_pays_and_who_gets_fewer_answers():
    callback = tested(shortcut_model())
    lines, plain, refit = repair_table(callback.report).splitlines(), callback.curves, callback.report.refit.curves
    assert "loses on class" in lines[1] and "fewer answers" in lines[-1]
    comparison = callback.report.refit.compare(callback.report)
    assert {comparison.headline("refit"), *comparison.gains("refit"), *comparison.losses("refit")} <= set(lines)
    shown = next(line for line in lines if line.startswith("class 1 (sensitivity) at 100%")).split()[-3::2]
    assert shown == [f"{float(each.sensitivity[0]):.1%}" for each in (plain, refit)]
    assert "repair=True" not in str(callback.report) + str(callback.report.second_opinion)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_repair_on_validation_rows_claims_a_gain_only_if_they_are_all_there(is_sampled):
    fixed, per_row = balancing.bytes_needed(6, 2)
    callback = watch(repair=BalancedHead(max_bytes=fixed + (500 if is_sampled else 10_000) * per_row))
    trainer(callback).validate(shortcut_model(), batches(shortcut_rows(6000, 1, agreement=0.97)), verbose=False)
    text = repair_table(callback.report)
    assert ("No difference is claimed" in text) == is_sampled and ("gains on" in text) != is_sampled


def test_a_group_that_validation_lacks_is_loud():
    with pytest.warns(UserWarning, match="without any row of group 2"):
        tested(shortcut_model(), ([column[VAL[2] != 2] for column in VAL], TEST))


@pytest.mark.parametrize(("name", "floor"), [("waterbirds", 0.86), ("adult", 0.66)])
def test_with_no_groups_on_real_features(real_data, name, floor):
    held_out, test = benchmark.load(name)
    confidence = BalancedHead().fit(*held_out[:3]).confidence(*test[:2])
    assert benchmark.measure(name, test, test.preds, confidence)["worst at 80%"] >= floor


def test_sensitivity_on_adult_by_sex_alone(real_data):
    held_out, test = benchmark.load("adult")
    head = BalancedHead().fit(*held_out[:3], held_out.groups % 2, decision_threshold=0.24)
    assert head(*test[:2]).argmax(1)[test.target == 1].float().mean() > 0.76


# Real training


class Averages(Callback):
    """Swaps other weights in for each evaluation, as an EMA callback does."""

    def on_validation_start(self, trainer, module):
        self.kept = module.net.weight.data.clone()
        module.net.weight.data.mul_(0.9)

    def on_validation_end(self, trainer, module):
        module.net.weight.data.copy_(self.kept)

    on_test_start, on_test_end = on_validation_start, on_validation_end


SCHEDULES = {
    "the best checkpoint": lambda: ([ModelCheckpoint("ckpt", monitor="val_loss")], {"enable_checkpointing": True}),
    "every second epoch": lambda: ([], {"check_val_every_n_epoch": 2}),
    "max_steps": lambda: ([], {"max_steps": 9, "val_check_interval": 2}),
    "SWA": lambda: ([StochasticWeightAveraging(0.1, 1, device=None)], {}),
    "EMA": lambda: ([Averages()], {}),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_head_belongs_to_the_weights_under_test(name, monkeypatch):
    (extra, options), fits, fit, seen = SCHEDULES[name](), [], BalancedHead.fit, []
    monkeypatch.setattr(
        BalancedHead,
        "fit",
        lambda head, x, preds, *args, **more: fits.append(preds) or fit(head, x, preds, *args, **more),
    )
    model, callback = shortcut_model(), watch(repair=True)
    callback.on_test_batch_end = lambda *_: seen.append(model(VAL[0]))
    fitter = trainer(callback, *extra, max_epochs=3, **options)
    with quiet():
        fitter.fit(model, batches(TRAIN, 16), batches(VAL))
        assert len(fits) <= 1
        fitter.test(model, batches(TEST), ckpt_path="best" if "best" in name else None, verbose=False)
    assert_close(fits[-1], seen[0], 1e-5)
    assert callback.report.second_opinion.curves.min_group_accuracy[40] > callback.curves.min_group_accuracy[40]


def test_a_fresh_process_is_told_what_to_run():
    with pytest.warns(UserWarning, match="`trainer.validate`"):
        trainer(callback := watch(repair=True)).test(shortcut_model(), batches(TEST), verbose=False)
    assert callback.report.problem is None and callback.report.second_opinion is None


def test_with_no_groups_and_with_several_labels():
    callback = SelectiveCallback(repair=True, figure=False, verbose=False)
    trainer(callback).validate(shortcut_model(), batches(shortcut_rows(1000, 1, agreement=0.5)), verbose=False)
    assert callback.head.helps and callback.report.second_opinion.group_names == ("class 0", "class 1")

    model = shortcut_model(lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    model.net.weight.data[0] = -model.net.weight.data[1]
    rows = [(x, F.one_hot(y).float(), g % 2) for x, y, g in (shortcut_rows(1500, seed, 0.5) for seed in (1, 2))]
    callback = tested(model, rows, num_groups=2, labels=["no", "yes"])
    rules = {label: callback.report.second_opinion.certify(accuracy=0.85, label=label) for label in ("no", "yes")}
    with quiet():
        abstain = SelectiveModel(model, rules, head=callback.head)(rows[1][0])[1]
    assert_close((~abstain).double().mean(0), [each.coverage for each in rules.values()])


def test_a_fit_that_would_not_fit_in_memory_warns_and_the_run_ends():
    model, callback = Model(outputs=1000), watch(repair=BalancedHead(max_bytes=2**20))
    with pytest.warns(UserWarning, match="1,000 classes.*max_bytes"):
        trainer(callback).fit(model, batches(TRAIN), batches(VAL))
    assert callback.head is None and callback.report.problem is None


@pytest.mark.parametrize("how", ["rounded", "a share"])
def test_fitted_rows_are_known_again(how):
    x, y, g = (
        (torch.cat([val[:300], test[:1700]]) for val, test in zip(VAL, TEST, strict=True)) if how == "a share" else VAL
    )
    x, model = x.bfloat16().float() if how == "rounded" else x, shortcut_model()
    head = BalancedHead().fit(VAL[0], model(VAL[0]).detach(), *VAL[1:])
    certificate = head.certify(x, model(x).detach(), y, g, 4, accuracy=0.7)
    assert not certificate.certified and "fitted the head" in str(certificate)


def test_a_head_on_the_token_that_gpt_picks():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=12, n_embd=16, n_layer=1, n_head=2, pad_token_id=0)

    def sentences(seed):
        tokens = torch.randint(1, 12, (900, 6), generator=torch.Generator().manual_seed(seed))
        lengths = torch.arange(900) % 3 + 4
        last = tokens[torch.arange(900), lengths - 1]
        return tokens * (torch.arange(6) < lengths[:, None]), last % 2, lengths % 2

    model = Model(lambda m, b: m.net(b[0], labels=b[1]).loss, net=transformers.GPT2ForSequenceClassification(config))
    model.net.transformer.wte.weight.data[:, 0] = (torch.arange(12) % 2 - 0.5) / 10  # this feature tells the class
    model.net.score.weight.data[:, 0] = torch.tensor([-0.02, 0.02])  # and the model makes too little of it
    callback = tested(model, (sentences(0), sentences(1)), num_groups=2)
    certificate = callback.report.refit.certify(review=0.3)
    assert callback.head.helps
    with quiet():
        prediction, abstain = SelectiveModel(model.net, certificate, head=callback.head)(sentences(1)[0])
    _, y, g = sentences(1)
    assert_close(
        [(prediction == y)[~abstain & (g == each)].double().mean() for each in (0, 1)], certificate.group_accuracy
    )


# What ships


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 8)

    def forward(self, x):
        return F.linear(x, self.table.weight)


class Tempered(nn.Module):
    def __init__(self, net, temperature):
        super().__init__()
        self.inner, self.temperature = net, temperature

    def forward(self, x):
        return self.inner(x) / self.temperature


def random_module(seed):
    rng = random.Random(seed)
    middle = [nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Tanh(), nn.LayerNorm(8)]
    last = rng.choice(
        [
            lambda: nn.Linear(8, 2),
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)),
            Tied,
            lambda: nn.Sequential(nn.Unflatten(1, (8, 1)), nn.Conv1d(8, 2, 1), nn.Flatten()),
        ]
    )
    net = nn.Sequential(nn.Linear(6, 8), *rng.sample(middle, rng.randint(1, 3)), last())
    for _ in range(rng.randint(0, 2)):
        net = rng.choice([nn.Sequential, lambda each: Tempered(each, 1.7)])(net)
    return Model(net=net)


@pytest.mark.filterwarnings("ignore:BalancedHead cannot")
@pytest.mark.parametrize("seed", range(8))
def test_random_modules_from_fit_to_a_reloaded_model(seed):
    model, callback, (x, y, g) = random_module(seed), watch(repair=True), TEST
    fitter = trainer(callback, max_epochs=2)
    fitter.fit(model, batches(shortcut_rows(320, 3, 0.8), 32), batches(VAL))
    fitter.test(model, batches(TEST), verbose=False)
    for report in (callback.report, callback.report.second_opinion, callback.report.refit):
        certificate = report.certify(review=0.3)
        if not certificate.certified:
            # A second opinion keeps the model's predictions, so a group can stay no better than guessing.
            is_guessing = report is not callback.report.refit and certificate.accuracy < 0.51
            assert report is callback.report or is_guessing or not callback.head.helps, certificate.message
            continue
        with quiet():
            shipped = SelectiveModel(model, certificate, head=None if report is callback.report else callback.head)
        torch.save(shipped.state_dict(), stored := io.BytesIO())
        loaded = SelectiveModel(random_module(seed), 0.0)
        loaded.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
        prediction, abstain = loaded(x)
        assert_close(
            [(prediction == y)[~abstain & (g == each)].double().mean() for each in range(4)], certificate.group_accuracy
        )
        assert_close((~abstain).double().mean(), certificate.coverage)
        assert model.training and loaded.model.training and loaded.claim == certificate.message


def test_a_forward_that_is_not_what_was_certified():
    class Sigmoid(Model):
        def forward(self, x):
            return self.net(x)[:, 1].sigmoid()

    x, y, g = TEST
    model = Sigmoid(
        lambda m, b: F.binary_cross_entropy_with_logits(m.net(b[0])[:, 1], b[1].float()), net=shortcut_model().net
    )
    trainer(callback := watch(1)).test(model, batches((x, y, 0 * g)), verbose=False)
    certificate = callback.report.certify(accuracy=0.96)
    with quiet():
        assert_close((~SelectiveModel(model, certificate)(x)[1]).double().mean(), certificate.coverage)

    model = shortcut_model(lambda m, b: F.cross_entropy(m(b[0]) / 3, b[1]))
    trainer(callback := watch(1)).test(model, batches((x, y, 0 * g)), verbose=False)
    with pytest.raises(ValueError, match="other scores on a certified batch.*temperature"):
        SelectiveModel(model, callback.report.certify(accuracy=0.96))


def test_no_input_row_is_stored():
    callback = tested(model := shortcut_model())
    certificate = callback.report.second_opinion.certify(accuracy=0.7)
    shipped = SelectiveModel(model.net, certificate, head=callback.head)
    shipped.to_onnx("model.onnx", TEST[0][:4])
    with open("model.onnx", "rb") as exported:
        stored = [exported.read(), *map(pickle.dumps, (shipped, certificate, callback.report, callback.state_dict()))]
    assert TEST[0][0].numpy().tobytes() in pickle.dumps(certificate.example.calls[0])
    assert not any(rows[0][0].numpy().tobytes() in each for each in stored for rows in (VAL, TEST))


def test_a_repair_with_no_usable_layer_leaves_the_run_and_its_report():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = Model(lambda m, b: m.net(b[0], labels=b[1]).loss, net=transformers.BertForMultipleChoice(config))
    choices, y, g = torch.randint(30, (64, 3, 5)), torch.arange(64) % 3, torch.arange(64) % 4
    rows = batches((choices, y, g), 32)
    fitter = trainer(callback := watch(repair=True))
    with pytest.warns(UserWarning, match="without the repair.*one row for each prediction"):
        fitter.fit(model, rows, rows)
        fitter.test(model, rows, verbose=False)
    assert fitter.global_step == 2 and callback.head is None and callback.report.second_opinion is None
    assert_monitored(callback.curves, model.eval()(choices).logits, y, g)


@pytest.mark.parametrize("use", ["plain", "second_opinion", "refit"])
def test_a_steps_own_threshold_is_repaired_and_shipped(use):
    def accuracy(model, batch):
        return ((model(batch[0])[:, 0].sigmoid() > 0.3) == batch[1]).float().mean()

    rows = (VAL, shortcut_rows(2000, 2, agreement=0.5))
    net, (x, y, g) = nn.Linear(6, 1), rows[1]
    net.weight.data, net.bias.data = torch.tensor([[2.0, 0.9, 0, 0, 0, 0]]), torch.zeros(1)
    callback = tested(model := Model(accuracy, net=net), rows)
    certificate = (callback.report if use == "plain" else getattr(callback.report, use)).certify(review=0.3)
    with quiet():
        prediction, abstain = SelectiveModel(model, certificate, head=None if use == "plain" else callback.head)(x)
    assert callback.head.helps
    assert prediction.equal((net(x)[:, 0].sigmoid() > 0.3).long()) == (use != "refit")
    assert_close(
        [(prediction == y)[~abstain & (g == each)].double().mean() for each in range(4)], certificate.group_accuracy
    )
