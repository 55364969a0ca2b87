"""Programs written against version 0.1 keep working, and what they stored keeps opening."""

import gzip
import io
import json
from pathlib import Path

import pytest
import released
import torch
from toys import Model, assert_close, data, loader, trainer

import lightning_selective as ls

FIXTURES = Path(__file__).parent / "fixtures"
SURFACE = json.loads((FIXTURES / "surface_v1.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method")  # torchmetrics saves no count of updates


def stored(name, weights_only=True):
    return torch.load(io.BytesIO(gzip.decompress((FIXTURES / name).read_bytes())), weights_only=weights_only)


def assert_accepts(now, before):
    """Every call that fitted the parameters ``before`` means the same with those of ``now``."""
    positional = [name for name, kind, _ in before if kind == "POSITIONAL_OR_KEYWORD"]
    assert [name for name, _, _ in now[: len(positional)]] == positional
    defaults = {name: default for name, _, default in now}
    for name, _, default in before:
        assert name in defaults and default in (None, defaults[name])
    added = [(kind, default) for name, kind, default in now if name not in [old[0] for old in before]]
    assert all(default is not None or kind.startswith("VAR") for kind, default in added)


@pytest.mark.parametrize("name", SURFACE["names"])
def test_signatures_fields_and_module_paths(name):
    before, now = SURFACE["names"][name], released.public_names()[name]
    assert now["fields"][: len(before["fields"])] == before["fields"]
    short = name.rpartition(".")[2]
    assert getattr(__import__(before["module"], fromlist=[short]), short).__name__ == short
    item = getattr(ls.functional if "." in name else ls, short)
    for member, parameters in before["members"].items():
        if member in now["members"]:
            assert_accepts(now["members"][member], parameters)
        else:
            assert hasattr(item, member)


def test_flags_and_logged_keys():
    assert set(SURFACE["flags"]) <= set(released.audit_flags())
    logged = released.logged_values()
    for key, value in SURFACE["logged"].items():
        assert_close(logged[key], value, 1e-5)


def numbers(result):
    if isinstance(result, dict):
        return torch.stack(list(result.values()))
    fields = SURFACE["names"]["SelectiveCurves"]["fields"]
    if isinstance(result, tuple):
        return torch.cat([getattr(result, field).flatten().double() for field in fields])
    return result


@pytest.mark.parametrize("name", released.metrics())
def test_saved_metric_state_loads_and_takes_more_rows(name):
    (loaded, rows), (fresh, _) = released.metrics()[name], released.metrics()[name]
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
        fresh, rows = released.metrics()[kind]
        for metric in (old[name], fresh, fresh):
            metric.update(*rows)
        assert_close(numbers(old[name].compute()), numbers(fresh.compute()))
    assert ls.verdict(old["curves"]).alarm == old["verdict"].alarm
    assert ls.SelectiveModel(torch.nn.Identity(), old["certificate"])(torch.tensor([3.0]))[0].tolist() == [1]
    assert old["model"](torch.tensor([1.0, 3.0]))[1].tolist() == [True, False]
    assert list(old["sampler"]) == list(ls.GroupBalancedSampler(g, seed=0))
