"""After the first batch, nothing that monitoring or the repair does ends or changes a run."""

import copy
import gc
import io
import math
import warnings
import weakref

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from toys import Model, assert_close, cross_entropy, data, loader, quiet, shortcut_rows, trainer, watch, weights

from lightning_selective import SelectiveCallback, SelectiveModel
from lightning_selective.functional.tensors import to_device
from lightning_selective.monitor.provenance import recorded_calls

TRAIN, VAL, TEST = (loader(*shortcut_rows(rows, seed), batch_size=200) for seed, rows in enumerate((200, 400, 400)))
KEY = "val_selective/accuracy"


def broken(*args, **kwargs):
    raise RuntimeError("out of order")


def fit_and_test(*callbacks):
    model, fitter = Model(), trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0)
    fitter.fit(model, TRAIN, VAL)
    logged = dict(fitter.callback_metrics)
    fitter.test(model, TEST, verbose=False)
    return model, logged


# What breaks in the second epoch, and whether the plain numbers are lost with it.
FAILURES = {
    "monitor.monitor.SelectiveMonitor.for_task": True,
    "monitor.provenance.input_keys": True,
    "monitor.monitor.SelectiveMonitor._report_of": True,
    "monitor.provenance.refusal": True,
    "monitor.loggers.scalars_of": True,
    "repair.fingerprints.weights_of": False,
    "monitor.repair.Sample.add": False,
    "repair.head.BalancedHead.fit": False,
    "monitor.loggers.summarize_repair": False,
    "monitor.callback.show": False,
}


@pytest.mark.parametrize("place", FAILURES)
def test_a_later_failure_costs_only_what_depends_on_it(place, monkeypatch):
    def sabotage(fitter, module):
        if fitter.current_epoch == 1:
            monkeypatch.setattr(f"lightning_selective.{place}", broken)

    callback = watch(repair=True, verbose=True)
    others = LambdaCallback(on_train_epoch_start=sabotage), EarlyStopping(KEY, check_finite=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, fitter = Model(), trainer(callback, *others, max_epochs=2)
        fitter.fit(model, TRAIN, VAL)
    assert any("out of order" in str(each.message) for each in caught)
    assert math.isnan(fitter.callback_metrics[KEY]) == FAILURES[place]
    assert weights(model).equal(weights(fit_and_test()[0]))


@pytest.mark.parametrize("place", ["monitor.repair.Sample.add", "monitor.repair.Variants.add"])
def test_a_repair_that_fails_from_the_first_batch_leaves_the_plain_report(place, monkeypatch):
    monkeypatch.setattr(f"lightning_selective.{place}", broken)
    with pytest.warns(UserWarning, match="without the repair") as caught:
        _, logged = fit_and_test(callback := watch(repair=True))
    assert any("out of order" in str(each.message) for each in caught)
    assert logged[KEY] > 0 and callback.curves.group_count.sum() == 400 and callback.report.second_opinion is None


def test_an_error_in_on_predictions_is_the_users_to_see():
    class Saves(SelectiveCallback):
        def on_predictions(self, stage, dataloader_idx, batch, rows):
            if len(rows["target"]) < 16:
                broken()

    with pytest.raises(RuntimeError, match="out of order"):
        trainer(Saves(figure=False)).validate(Model(), loader(*data(50)))


def test_an_option_that_is_assigned_later_takes_effect():
    callback, (x, y, g) = watch(), data(50)
    callback.dataset_groups, callback.coverages = {"val": g.flip(0)}, [0.7]
    (logged,) = trainer(callback).validate(Model(), loader(x, y), verbose=False)
    assert callback.curves.group_count.equal(g.bincount()) and "val_selective/worst_group_accuracy_cov70" in logged
    for name in ("num_groups", "groups", "group_key", "cross_with_label"):
        with pytest.raises(AttributeError):
            setattr(callback, name, 1)


def test_one_callbacks_refit_adds_no_validation_rows_to_anothers_test():
    callbacks, model = [watch(repair=True, name=name) for name in "ab"], Model()
    tester = trainer(*callbacks)
    tester.validate(model, VAL, verbose=False)
    model.net[2].weight.data *= 1.1  # so that each validates again, inside the test
    tester.test(model, TEST, verbose=False)
    for callback in callbacks:
        assert callback.curves.group_count.sum() == callback.report.refit.curves.group_count.sum() == len(TEST.dataset)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_validation_epoch_end"])
@pytest.mark.parametrize(("stage", "loop"), [("testing", "test_loop"), ("validating", "validate_loop")])
def test_a_loop_that_a_hook_runs_by_hand_leaves_the_fits_numbers_alone(hook, stage, loop):
    def run_once(fitter, module):
        delattr(by_hand, hook)
        before = fitter.state.stage
        setattr(fitter, stage, True)
        getattr(fitter, loop).run()
        fitter.state.stage = before

    model, callback, by_hand = Model(), watch(), LambdaCallback(**{hook: run_once})
    model.test_dataloader = model.val_dataloader = lambda: TEST
    fitter = trainer(by_hand, callback, num_sanity_val_steps=0)
    fitter.fit(model, TRAIN, VAL)
    assert callback.curves.group_count.tolist() == VAL.dataset.tensors[2].bincount().tolist()
    assert KEY in fitter.callback_metrics


@pytest.mark.parametrize("has_generator", [False, True])
def test_persistent_workers_that_were_running_leave_the_training_as_it_was(has_generator):
    x, y, groups = data()

    def fit(*callbacks):
        model, generator = Model(), torch.Generator() if has_generator else None
        val = loader(x, y, num_workers=1, persistent_workers=True, generator=generator)
        next(iter(val))
        train = loader(x, y, shuffle=True, generator=generator)
        trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0).fit(model, train, val)
        return weights(model)

    callback = watch(dataset_groups={"val": groups})
    assert torch.equal(fit(callback), fit())
    assert callback.curves.group_count.tolist() == groups.bincount().tolist()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_step_may_script_its_network():
    def loss(model, batch):
        torch.jit.script(model.net)
        return cross_entropy(model, batch)

    callback = watch()
    trainer(callback).validate(Model(loss), VAL, verbose=False)
    assert callback.curves.group_count.sum() == len(VAL.dataset)


def test_a_first_batch_may_have_no_labelled_row():
    x, y, groups = data(64)
    model, callback = Model(lambda m, b: F.cross_entropy(m(b[0])[b[3]], b[1][b[3]])), watch()
    trainer(callback).validate(model, loader(x, y, groups, torch.arange(64) >= 16), verbose=False)
    assert callback.curves.group_count.tolist() == groups[16:].bincount().tolist()


# Guards on the loss under DRO


def zero_for_nan(loss, penalty):
    return (torch.zeros((), requires_grad=True) if loss.isnan() else loss) + penalty


@pytest.mark.parametrize("penalty", [0.0, 0.1])
@pytest.mark.parametrize("guard", ["zero for NaN", "warm-up"])
def test_a_batch_whose_loss_is_zeroed_is_skipped(guard, penalty):
    def loss(model, batch):
        rest = penalty * model.net[2].bias.square().sum()
        if guard == "warm-up":
            return min(model.global_step / 2, 1) * cross_entropy(model, batch) + rest
        return zero_for_nan(cross_entropy(model, batch), rest)

    batches = [list(data(16, seed=seed)) for seed in range(5)]
    if guard == "zero for NaN":
        batches[2][0][3] = math.nan
    model, callback = Model(loss), watch(dro=True)
    trainer(callback, limit_val_batches=0).fit(model, DataLoader(batches, batch_size=None))
    assert callback.dro.batches_seen == 4 and callback.dro.rows_seen.sum() == 64
    assert callback.dro.weights.isfinite().all() and weights(model).isfinite().all()


def test_a_loss_that_is_always_zeroed_is_reported():
    model = Model(lambda m, b: 0 * cross_entropy(m, b) + m(b[0]).square().mean())
    with pytest.warns(UserWarning, match="has not trained on any batch"):
        trainer(watch(dro=True), limit_val_batches=0).fit(model, TRAIN)


# The example batch


def test_a_network_that_is_saved_or_copied_while_its_calls_are_recorded_keeps_no_trace():
    model, x = Model(), data()[0]
    with recorded_calls(model, [x]) as calls:
        torch.save(model, saved := io.BytesIO())
        twin = copy.deepcopy(model)
        twin.net[2].bias.data += 1
        assert_close(twin(x), model(x) + 1)
    assert b"lightning_selective" not in saved.getvalue()
    assert len(calls) == 4  # of the model and of its network, and two ways to pass the batch


class Wide(Model):
    def __init__(self):
        super().__init__(net=nn.Linear(6, 600))
        self.relu, self.last = nn.ReLU(), nn.Linear(600, 2)

    def forward(self, x):
        return self.last(self.relu(self.net(x)))

    def validation_step(self, batch, batch_idx):
        F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def test_the_example_batch_stays_within_its_size_and_still_verifies(monkeypatch):
    monkeypatch.setattr("lightning_selective.monitor.provenance.MAX_BYTES", 20_000)
    model, callback = Wide(), SelectiveCallback(figure=False, verbose=False)
    trainer(callback, max_epochs=20, limit_val_batches=0).fit(model, TRAIN)
    trainer(callback).validate(model, VAL, verbose=False)
    tensors = {id(each): each for args, _ in callback.report.example.calls for each in args if torch.is_tensor(each)}
    assert 0 < sum(each.nbytes for each in tensors.values()) <= 20_000
    certificate = callback.report.certify(accuracy=0.7)
    with quiet():
        assert SelectiveModel(model, certificate).claim == certificate.message


def test_no_example_is_kept_of_rows_that_cannot_be_certified():
    for options, others in [({"exact": False}, []), ({}, [EarlyStopping("val_loss")])]:
        trainer(callback := watch(**options), *others).fit(Model(), TRAIN, VAL)
        assert callback.report.example is None


# Memory


@pytest.mark.parametrize("repair", [False, True])
def test_old_rows_are_freed_without_the_garbage_collector(repair):
    callback, rows, alive = watch(repair=repair), [], []

    def count(fitter, module):
        rows.append(weakref.ref(callback.report.held_out.confidence.untyped_storage()))
        alive.append(sum(each() is not None for each in rows))
        held.append(sum(type(each) is torch.Tensor and each.shape[:1] in [(211,), (422,)] for each in gc.get_objects()))

    held, val = [], loader(*shortcut_rows(422, 1), batch_size=211)
    gc.collect()
    gc.disable()
    try:
        counter = LambdaCallback(on_validation_end=count)
        trainer(callback, counter, max_epochs=4, num_sanity_val_steps=0).fit(Model(), TRAIN, val)
    finally:
        gc.enable()
    assert alive == [1] * 4 and held[-1] <= held[1], held


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_pinned_buffer_may_be_refilled_while_its_copy_is_pending():
    buffer = torch.ones(1000).pin_memory()
    to_device(buffer, torch.device("cuda"))  # so that the allocators need not wait below
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    moved = to_device(buffer, torch.device("cuda"))
    buffer.zero_()
    assert moved.sum() == 1000


# The tracer


@pytest.mark.parametrize(
    "place",
    [
        "comparisons.Comparisons.of_loss",
        "comparisons.Comparisons.of_metric",
        "networks._skip",
        "networks.Networks.learn",
        "tracer.Tracer._layer",
        "values.Memory.before_write",
        "values.Memory.look_up",
        "choosing.Chooser.read",
    ],
)
def test_a_tracer_that_fails_on_a_later_batch_gives_the_right_number_or_none(place, monkeypatch):
    class Scored(Model):
        def __init__(self):
            super().__init__()
            self.accuracy = MulticlassAccuracy(2, average="micro")

        def validation_step(self, batch, batch_idx):
            logits = F.linear(self.net[:2](batch[0]), self.net[2].weight).div_(2)
            logits = logits + self.net(batch[0]) if place.endswith("_skip") else logits
            self.log("val_loss", F.cross_entropy(logits, batch[1]))
            self.log("val_accuracy", self.accuracy(logits, batch[1]))

    def sabotage(fitter, module, batch, batch_idx):
        if batch_idx == 1:
            monkeypatch.setattr(f"lightning_selective.monitor.tracing.{place}", lambda *_: 1 / 0)

    (plain,) = trainer().validate(Scored(), VAL, verbose=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitter = trainer(watch(), LambdaCallback(on_validation_batch_start=sabotage))
        (logged,) = fitter.validate(Scored(), VAL, verbose=False)
    assert logged["val_loss"] == plain["val_loss"]
    if math.isnan(logged[KEY]):
        assert any("logs NaN" in str(each.message) for each in caught)
    else:
        assert_close(logged[KEY], plain["val_accuracy"])


@pytest.mark.parametrize("options", [{}, {"repair": True}, {"repair": "net.2"}, {"dro": True}], ids=str)
def test_a_step_may_save_its_network(options):
    saved = []

    def loss(model, batch):
        torch.save(model.net, file := io.BytesIO())
        saved.append(file.getvalue())
        return cross_entropy(model, batch)

    model, callback = Model(loss), watch(**options)
    trainer(callback).fit(model, TRAIN, VAL)
    assert callback.report.problem is None
    assert not any(b"lightning_selective" in each for each in saved)
    x = data()[0]
    assert torch.load(io.BytesIO(saved[-1]), weights_only=False)(x).equal(model(x))


def test_a_named_layer_gives_its_features_once_although_predict_fn_calls_it_again():
    selective = watch(repair="net.0", predict_fn=lambda module, batch, outputs: (module(batch[0]), batch[1]))
    trainer(selective).validate(Model(), VAL, verbose=False)
    assert selective.head is not None


def test_the_repair_finds_its_features_under_mc_dropout():
    selective = watch(repair=True, confidence="mc_dropout", mc_passes=2)
    trainer(selective).validate(Model(net=nn.Sequential(nn.Dropout(), nn.Linear(6, 2))), VAL, verbose=False)
    assert selective.head is not None
