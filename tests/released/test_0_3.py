"""What version 0.3 stored opens whole, and keeps working."""

import pickle
from pathlib import Path

import pytest
import torch
from toys import assert_close, loader, shortcut_model, trainer

import lightning_selective as ls
from released import stored
from released import version_0_3 as old
from released.plain import assert_holds, plain

STORED = stored("stored_by_0_3.pt.gz", weights_only=False)
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method")


def opened(name):
    return pickle.loads(STORED["pickles"][name])


def assert_as_before(name, item):
    expected = STORED["expected"][name]
    if name.startswith("monitor/"):
        expected = without_sentences(expected)
    assert_holds(plain(old.observe(name, item)), expected, name)


def without_sentences(report):
    """A monitor writes them anew, so they may be reworded."""
    numbers = {key: value for key, value in report.items() if key not in ("reading", "doubts")}
    return numbers | {"labels": {name: without_sentences(each) for name, each in report["labels"].items()}}


@pytest.mark.parametrize("name", STORED["pickles"])
def test_a_pickled_object_gives_what_it_gave(name):
    assert_as_before(name, pickle.loads(pickle.dumps(opened(name))))


@pytest.mark.parametrize("name", STORED["states"])
def test_a_state_loads_into_a_new_object(name):
    kind, case = name.split("/")
    if kind == "metric":
        item = old.metrics_with_rows()[case][0]
    elif kind == "monitor":
        item = old.monitors_with_rows()[case][0]
    elif kind == "callback":
        item = old.callbacks()[case.removeprefix("used_")]
    elif kind == "shipped":
        item = ls.SelectiveModel(torch.nn.Identity() if case == "dict" else torch.nn.Linear(6, 2), 0.0)
    elif kind == "dro":
        item = opened(name)
    else:
        item = ls.BalancedHead()
    if kind in ("metric", "monitor"):
        item.persistent(True)
    item.load_state_dict(STORED["states"][name])
    assert_as_before(name, item)


@pytest.mark.parametrize("name", [name for name in STORED["pickles"] if name.startswith("report/")])
def test_a_pickled_report_still_certifies_and_writes_its_page(name):
    report = opened(name)
    label = {"label": "a"} if report.labels else {}
    certificate = report.certify(accuracy=0.1, class_accuracy=0, **label)
    assert certificate.certified or name == "report/overlapping_labels"  # which has too few patients
    assert len(report.to_frame()) >= len(report.group_names) and report.verdict.lines[0] in str(report)
    report.to_html("page.html")
    assert report.group_names[0] in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("rule", "shipped"), [("certificate/accuracy", "plain"), ("triage/plain", "triage"), ("certificate/refit", "head")]
)
def test_a_pickled_rule_ships_as_it_did(rule, shipped):
    head = opened("head/fitted") if shipped == "head" else None
    claim, decisions = old.observe(
        f"shipped/{shipped}", ls.SelectiveModel(shortcut_model().net, opened(rule), head=head)
    )
    caveat, _, message = claim.partition("If it does: ")  # a pickle has no batch to verify the model on
    assert caveat.startswith("Not verified")
    assert_holds(plain([message, decisions]), STORED["expected"][f"shipped/{shipped}"], shipped)


def test_a_checkpoint_with_objects_among_its_hyperparameters():
    Path("model.ckpt").write_bytes(STORED["checkpoint"]["bytes"])
    checkpoint = torch.load("model.ckpt", weights_only=False)
    saved = checkpoint["hyper_parameters"]
    assert_as_before("callback/fresh_tables", saved["callback"])
    assert saved["groups"].names == ("place=land", "place=water") and saved["dro"].step_size == 0.2

    selective = old.callbacks()["dro"]
    selective.load_state_dict(checkpoint["callbacks"][selective.state_key])
    assert_close(selective.dro.weights, STORED["checkpoint"]["dro"])
    trainer(saved["callback"]).fit(shortcut_model(), loader(old.X, old.Y, batch_size=200))
    assert saved["callback"].dro.weights.std() > 0


def test_the_scalars_of_several_labels_are_plain_floats():
    scalars = opened("report/overlapping_labels").scalars()
    assert "label_worst_group_accuracy/a" in scalars and set(map(type, scalars.values())) == {float}
