"""Programs written against version 0.2 keep working, and what they stored keeps opening."""

import json

import pytest
import torch
from toys import Model, assert_close, assert_same_curves, loader, shortcut_model, shortcut_rows, trainer, watch

import lightning_selective as ls
from released import FIXTURES, stored, version_0_2
from released.test_0_1 import numbers

SURFACE = json.loads((FIXTURES / "surface_v2.json").read_text())
ROWS = shortcut_rows(200, 3)[0]
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method")


@pytest.fixture
def states():
    return stored("states_of_0_2.pt.gz")


@pytest.fixture
def objects():
    return stored("pickled_objects_v2.pt.gz", weights_only=False)


def test_logged_keys_and_values():
    logged = version_0_2.logged_values()
    for run, values in SURFACE["logged"].items():
        assert values.keys() <= logged[run].keys()
        for key, value in values.items():
            if value is not None:
                assert_close(logged[run][key], value, 1e-5)


@pytest.mark.parametrize("name", version_0_2.metrics())
def test_metrics_load_and_take_more_rows(name, states, objects):
    (loaded, rows), (fresh, _) = version_0_2.metrics()[name], version_0_2.metrics()[name]
    loaded.persistent(True)
    loaded.load_state_dict(states["metrics"][name])
    for metric in (loaded, objects["metrics"][name], fresh, fresh):
        metric.update(*rows)
    for metric in (loaded, objects["metrics"][name]):
        assert_close(numbers(metric.compute()), numbers(fresh.compute()))


def test_heads(states, objects):
    loaded, callback, preds = ls.BalancedHead(), watch(repair=True), shortcut_model()(ROWS)
    loaded.load_state_dict(states["head"])
    callback.load_state_dict(states["callback"])
    for head in (loaded, callback.head, objects["repairing"].head):
        assert head.helps
        assert_close(head.confidence(ROWS, preds), states["head_outputs"][0], 1e-5)
        assert_close(head(ROWS, preds), states["head_outputs"][1], 1e-5)


@pytest.mark.parametrize("use", ["plain", "second_opinion", "refit"])
def test_shipped_models(use, states, objects):
    loaded, head = ls.SelectiveModel(torch.nn.Linear(6, 2), 0.0), None if use == "plain" else objects["repairing"].head
    loaded.load_state_dict(states["shipped"][use])
    remade = ls.SelectiveModel(shortcut_model().net, objects["certificates"][use], head=head)
    for shipped in (loaded, objects["shipped"][use], remade):
        assert [each.tolist() for each in shipped(ROWS)] == [each.tolist() for each in states["decisions"][use]]


def test_pickled_callbacks_run_on(objects):
    rows = loader(*shortcut_rows(800, 2, 0.7), batch_size=100)
    (logged,) = trainer(objects["repairing"]).test(shortcut_model(), rows, verbose=False)
    assert logged.keys() >= SURFACE["logged"]["repair"].keys()
    assert_same_curves(objects["repairing"].report.second_opinion.curves, objects["report"].second_opinion.curves, 1e-5)
    model, rows = Model(version_0_2.binary_loss, 3), version_0_2.clinic()[1]
    (logged,) = trainer(objects["several_labels"]).validate(model, rows, verbose=False)
    for key, value in SURFACE["logged"]["labels"].items():
        assert_close(logged[key], value, 1e-5)


def test_pickled_reports_still_certify_and_draw(objects, tmp_path):
    report, before = objects["report"], objects["certificates"]["second_opinion"]
    assert report.second_opinion.certify(accuracy=0.6).coverage >= before.coverage - 0.05
    assert list(objects["report_of_labels"].labels) == ["a", "b", "c"]
    for each in (report, objects["report_of_labels"]):
        each.to_html(tmp_path / "page.html")
        assert each.group_names[0] in (tmp_path / "page.html").read_text() and each.verdict.lines[0] in str(each)
