"""Programs written against version 0.1 keep working, and what they stored keeps opening."""

import json

import pytest
import torch
from toys import Model, assert_close, data, loader, trainer

import lightning_selective as ls
from released import FIXTURES, stored, version_0_1

SURFACE = json.loads((FIXTURES / "surface_v1.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method")  # torchmetrics saves no count of updates


def test_logged_keys():
    logged = version_0_1.logged_values()
    for key, value in SURFACE["logged"].items():
        assert_close(logged[key], value, 1e-5)


def numbers(result):
    if isinstance(result, dict):
        return torch.stack(list(result.values()))
    fields = SURFACE["names"]["SelectiveCurves"]["fields"]
    if isinstance(result, tuple):
        return torch.cat([getattr(result, field).flatten().double() for field in fields])
    return result


@pytest.mark.parametrize("name", version_0_1.metrics())
def test_saved_metric_state_loads_and_takes_more_rows(name):
    (loaded, rows), (fresh, _) = version_0_1.metrics()[name], version_0_1.metrics()[name]
    loaded.persistent(True)
    loaded.load_state_dict(stored("metric_states_v1.pt.gz")[name])
    fresh.update(*rows)
    assert_close(numbers(loaded.compute()), numbers(fresh.compute()))
    for metric in (loaded, fresh):
        metric.update(*(column[:9] for column in rows))
    assert_close(numbers(loaded.compute()), numbers(fresh.compute()))


def test_saved_dro_state():
    dro = ls.GroupDRO(3, adjustment=1.0)
    dro.load_state_dict(stored("metric_states_v1.pt.gz")["dro"])
    assert_close(dro.weights, (0.5 * torch.tensor([1 + 1, 2 + 1 / 2, 1 / 3])).softmax(0))
    assert dro.group_counts.tolist() == [1, 4, 9] and dro(torch.ones(1), torch.tensor([2])) > 0


def test_objects_that_a_checkpoint_pickled_as_hyperparameters():
    old, (x, y, g) = stored("pickled_objects_v1.pt.gz", weights_only=False), data(50)
    (logged,) = trainer(old["callback"]).validate(Model(), loader(x, y), verbose=False)
    assert_close(logged["val_old_group_accuracy/b"], (Model()(x).argmax(1) == y)[g == 1].float().mean())
    assert "val_old/accuracy_cov70" in logged and old["callback"].dro.num_groups == 4
    assert_close(old["dro"].weights, stored("metric_states_v1.pt.gz")["dro"]["log_weights"].exp())
    assert old["dro"](torch.ones(1), torch.tensor([2])) > 0
    for name, kind in (("metric", "exact"), ("fairness", "fairness")):
        fresh, rows = version_0_1.metrics()[kind]
        for metric in (old[name], fresh, fresh):
            metric.update(*rows)
        assert_close(numbers(old[name].compute()), numbers(fresh.compute()))
    assert ls.verdict(old["curves"]).alarm == old["verdict"].alarm
    assert old["curves"].equalized_odds_difference.isnan().all()  # that version did not record positives
    assert ls.SelectiveModel(torch.nn.Identity(), old["certificate"])(torch.tensor([3.0]))[0].tolist() == [1]
    assert old["model"](torch.tensor([1.0, 3.0]))[1].tolist() == [True, False]
    assert list(old["sampler"]) == list(ls.GroupBalancedSampler(g, seed=0))
