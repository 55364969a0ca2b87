"""A shipped model decides as it was certified, or is refused, and its claim says no more than is known."""

import copy
import dataclasses
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Model, loader, shortcut_model, shortcut_rows, trainer, watch

from lightning_selective import BalancedHead, SelectiveModel, evaluate

X, Y, GROUPS = shortcut_rows(2000, 2)


def certified(model, x=X, **options):
    trainer(callback := watch(1), **options).test(model, loader(x, Y, 0 * Y, batch_size=500), verbose=False)
    return callback.report.certify(review=0.3)


def from_arrays(net, **options):
    return evaluate(net(X).detach(), Y, 0 * Y, **options).certify(review=0.3)


class Probability(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).softmax(1)[:, 1:].float()


def loaded_again(shipped):
    loaded = SelectiveModel(shipped.model, 0.0)
    loaded.load_state_dict(shipped.state_dict())
    return loaded


USES = {
    "a batch": lambda shipped: shipped(X),
    "one row": lambda shipped: shipped(X[:1]),
    "onnx": lambda shipped: shipped.to_onnx("model.onnx", X[:2]),
    "export": lambda shipped: torch.export.export(shipped, (X[:2],), strict=False),
    "script": torch.jit.script,
    "trace": lambda shipped: torch.jit.trace(shipped, X[:2]),
    "compile": lambda shipped: torch.compile(shipped, backend="eager")(X[:2]),
    "loaded": lambda shipped: loaded_again(shipped)(X[:1]),
    "pickled": lambda shipped: pickle.loads(pickle.dumps(shipped))(X[:1]),
}


@pytest.mark.parametrize("use", USES)
def test_probabilities_are_not_taken_for_the_certified_logits(use):
    net = shortcut_model().net
    certificate = from_arrays(net)
    USES[use](SelectiveModel(net, certificate))
    for wrong in (nn.Sequential(net, nn.Softmax(1)), Probability(net)):
        with pytest.raises(ValueError, match=r"return probabilities.*input_type"):
            USES[use](SelectiveModel(wrong, certificate))


def test_probabilities_that_no_operation_shows_are_refused_within_sixteen_rows():
    shipped = SelectiveModel(nn.Identity(), 1.0)
    assert shipped(torch.full([20], torch.nan))[1].all()
    for _ in range(15):
        shipped(torch.tensor([0.7]))
    with pytest.raises(ValueError, match="return probabilities"):
        shipped(torch.tensor([0.7]))


def test_the_check_does_not_break_a_graph():
    shipped = SelectiveModel(net := shortcut_model().net.eval(), from_arrays(net))
    exported = torch.export.export(shipped, (X,), strict=True).module()
    assert torch.compile(shipped, backend="eager", fullgraph=True)(X)[1].equal(exported(X)[1])


def test_a_stated_input_type_keeps_the_certified_rows():
    net = shortcut_model().net
    certificate = from_arrays(net)
    abstain = SelectiveModel(Probability(net), certificate, input_type="probabilities")(X)[1]
    assert abstain.equal(SelectiveModel(net, certificate)(X)[1])
    with pytest.raises(ValueError, match="seems to return logits"):
        SelectiveModel(net, from_arrays(Probability(net), input_type="probabilities"))(X)


@pytest.mark.parametrize(("shift", "dtype"), [(20, torch.float32), (0, torch.float16), (0, torch.bfloat16)])
def test_probabilities_too_coarse_for_the_threshold_are_refused(shift, dtype):
    logits = torch.randn(2000, generator=torch.Generator().manual_seed(0)) + 2 * Y + shift
    report = evaluate(logits, Y, 0 * Y)
    rules = [report.triage(missed=0.05, false_alarms=0.01)]
    for rule in rules if shift else [*rules, report.certify(review=0.3)]:
        with pytest.raises(ValueError, match="too coarse"):
            SelectiveModel(nn.Identity(), rule, input_type="probabilities")(logits.sigmoid().to(dtype))


def test_probabilities_near_one_ship_only_in_their_certified_type():
    chance = (torch.randn(2000, generator=torch.Generator().manual_seed(0)) + 2 * Y + 13).double().sigmoid()
    for scores in (chance.float(), chance):
        rule = evaluate(scores, Y, 0 * Y, input_type="probabilities").triage(missed=0.05, false_alarms=0.05)
        assert SelectiveModel(nn.Identity(), rule)(scores)[1].double().mean() == rule.review
    with pytest.raises(ValueError, match="too coarse"):
        SelectiveModel(nn.Identity(), rule)(chance.float())


def test_a_final_softmax_ships_although_some_rows_saturate():
    x = X.clone()
    x[:20] *= 50
    certificate = certified(model := shortcut_model(), x)
    shipped = SelectiveModel(Probability(model.net), certificate)
    assert shipped.claim == certificate.message and (~shipped(x)[1]).double().mean() == certificate.coverage


@pytest.mark.parametrize("change", [1.0, 0.005])
def test_another_network_is_refused(change):
    certificate = certified(model := shortcut_model())
    other = copy.deepcopy(model)
    assert SelectiveModel(other, certificate).claim == certificate.message
    other.net.weight.data[1] *= 1 + change
    for wrong in (other, other.net, nn.Linear(6, 3)):
        with pytest.raises(ValueError, match="other scores"):
            SelectiveModel(wrong, certificate)


def test_what_cannot_be_verified_is_not_claimed():
    certificate = certified(model := shortcut_model())
    assert SelectiveModel(model, pickle.loads(pickle.dumps(certificate))).claim.startswith("Not verified")
    with pytest.warns(UserWarning, match="cannot be run"):
        assert SelectiveModel(nn.Linear(9, 2), certificate).claim.startswith("Not verified")
    rounded = certified(model, precision="bf16-mixed")
    with pytest.warns(UserWarning, match="rounds otherwise"):
        assert SelectiveModel(model, rounded).claim.startswith("Not verified")


def test_an_assigned_threshold_replaces_the_certified_rule():
    net = shortcut_model().net
    report = evaluate(net(X).detach(), Y, 0 * Y)
    for rule in (report.certify(review=0.3), report.triage(missed=0.05, false_alarms=0.05)):
        shipped = SelectiveModel(net, rule)
        shipped.threshold = 1.5
        assert loaded_again(shipped)(X)[1].equal(SelectiveModel(net, 1.5)(X)[1])
    with pytest.raises(ValueError, match="threshold"):
        shipped.threshold = float("nan")


CHANGES = {
    "threshold": lambda shipped: setattr(shipped, "threshold", 0.1),
    "input type": lambda shipped: setattr(shipped, "input_type", "probabilities"),
    "model": lambda shipped: setattr(shipped, "model", nn.Linear(6, 2)),
    "training": lambda shipped: shipped.model.bias.data.add_(0.01),
    "cast": lambda shipped: shipped.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_the_claim(change):
    model = shortcut_model()
    model.net.weight.data *= 1.001
    shipped = SelectiveModel(model.net, certified(model))
    assert shipped.claim.startswith("Certified")
    CHANGES[change](shipped)
    loaded = SelectiveModel(nn.Linear(6, 2), 0.0)
    loaded.load_state_dict(shipped.state_dict())
    assert shipped.claim == loaded.claim == ""


@pytest.mark.parametrize("use", ["second_opinion", "refit"])
def test_a_repair_brings_its_head(use):
    model, callback = shortcut_model(), watch(repair=True)
    trainer(callback).validate(model, loader(*shortcut_rows(1000, 1), batch_size=500), verbose=False)
    trainer(callback).test(model, loader(X, Y, GROUPS, batch_size=500), verbose=False)
    certificate = getattr(callback.report, use).certify(accuracy=0.7)
    stored = pickle.dumps(certificate)
    assert callback.head.fitted_rows[0].numpy().tobytes() not in stored
    trainer(callback).validate(model, loader(*shortcut_rows(1000, 5), batch_size=500), verbose=False)
    for each in (certificate, pickle.loads(stored)):
        assert (~SelectiveModel(model, each)(X)[1]).double().mean() == certificate.coverage
    assert json.loads(json.dumps(dataclasses.asdict(certificate.rule)))["threshold"] == certificate.threshold


def test_the_heads_of_several_labels_and_of_arrays_are_brought_too():
    model = Model(lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1]), net=shortcut_model().net)
    model.net.weight.data[0] = -model.net.weight.data[1]
    callback = watch(2, labels=["no", "yes"], repair=True)
    for run, (x, y, g) in (("validate", shortcut_rows(1500, 1, 0.5)), ("test", shortcut_rows(1500, 2, 0.5))):
        getattr(trainer(callback), run)(model, loader(x, F.one_hot(y).float(), g % 2, batch_size=500), verbose=False)
    certificate = callback.report.second_opinion.certify(accuracy=0.85, label="yes")
    assert (~SelectiveModel(model, certificate)(x)[1]).double().mean() == certificate.coverage

    net, (x, y, g) = shortcut_model().net.requires_grad_(False), shortcut_rows(1000, 1)
    certificate = BalancedHead().fit(x, net(x), y, g).certify(X, net(X), Y, GROUPS, 4, accuracy=0.7)
    assert (~SelectiveModel(net, certificate)(X)[1]).double().mean() == certificate.coverage


def test_a_rule_and_a_head_that_do_not_belong_together_are_refused():
    net, (x, y, g) = shortcut_model().net.requires_grad_(False), shortcut_rows(1000, 1)
    head, other = (BalancedHead(seed=1).fit(x[rows], net(x[rows]), y[rows], g[rows]) for rows in (..., slice(800)))
    plain, repaired = from_arrays(net), head.certify(X, net(X), Y, GROUPS, 4, accuracy=0.7)
    for message, threshold, options in [
        ("empty dict", {}, {}),
        ("a report with `labels`", {"cat": plain}, {}),
        ("without this head", plain, {"head": head}),
        ("that same head", repaired, {"head": other}),
        ("fitted on the model's logits", repaired, {"input_type": "probabilities"}),
    ]:
        with pytest.raises(ValueError, match=message):
            SelectiveModel(net, threshold, **options)
    with pytest.raises(ValueError, match="can be scripted"):
        torch.jit.script(SelectiveModel(net, repaired))


def test_dropout_stays_off_until_the_last_of_overlapping_calls_ends():
    both_running, first_done = threading.Barrier(2), threading.Event()

    class Waits(nn.Dropout):
        def forward(self, x, is_last):
            both_running.wait(30)
            if is_last:
                first_done.wait(30)
            return super().forward(x)

    shipped = SelectiveModel(Waits(), 1.0, input_type="logits")
    with ThreadPoolExecutor(1) as pool:
        last = pool.submit(shipped.with_confidence, X, True)
        first = shipped.with_confidence(X, False)
        first_done.set()
    assert first[2].equal(last.result()[2]) and shipped.model.training
