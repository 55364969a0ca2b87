"""What released versions stored must keep opening. Add fixtures for new versions; never rewrite one."""

import json
from pathlib import Path

import pytest
import torch
from toys import assert_close

from lightning_selective import DerivedClassifier, SelectiveCallback, SelectiveModel
from lightning_selective.cli import main
from lightning_selective.reporting.figure import overview, to_png
from lightning_selective.reporting.summary import SummaryError, decode, encode
from recipes import compare

FIXTURES = Path(__file__).parent / "fixtures"


def with_tensors(name):
    def tensor(item):
        return torch.tensor(item["values"], dtype=getattr(torch, item["dtype"])) if "dtype" in item else item

    return json.loads((FIXTURES / name).read_text(), object_hook=tensor)


def test_callback_state():
    callback = SelectiveCallback(3, dro=True)
    state = with_tensors("callback_state_v1.json")[callback.state_key]
    callback.load_state_dict(state)
    assert_close(callback.dro.weights, [0.4, 0.4, 0.2])
    assert all(callback.state_dict()["dro"][key].equal(value) for key, value in state["dro"].items())
    with pytest.raises(ValueError, match="version 2.*Upgrade"):
        callback.load_state_dict({**state, "version": 2})


def test_summary():
    summary = decode((FIXTURES / "summary_v1.bin").read_bytes())
    assert summary["groups"][summary["worst"]]["accuracy"] == [0.5, 0.5, 0] and to_png(overview(summary))
    for change, message in [({"version": 3}, "Upgrade"), ({"worst": 5}, "damaged"), ({"groups": [{}]}, "damaged")]:
        with pytest.raises(SummaryError, match=message):
            decode(encode({**summary, **change}))


def test_selective_model():
    model, state = SelectiveModel(torch.nn.Identity(), 0.0), with_tensors("selective_model_v1.json")
    model.load_state_dict(state)
    assert model(torch.tensor([2.4, 2.5]))[1].tolist() == [True, False]
    with pytest.raises(ValueError, match="version 3"):
        model.load_state_dict({"_extra_state": state["_extra_state"] + 2})


def test_derived_classifier():
    rule = DerivedClassifier.load(FIXTURES / "derived_classifier_v1.json")
    chance = rule.predict_proba(torch.tensor([0.9, 0.2, 0.8, 0.1]), torch.tensor([0, 0, 1, 1]))
    assert_close(chance, [1, 0.5, 1, 0])
    assert rule.plot()[1].lines


def test_recipe_results(capsys):
    compare.main([str(FIXTURES / "recipe_results_v1.json")])
    assert "75.0%        50.0%" in capsys.readouterr().out


def test_audit_json(capsys):
    Path("rows.csv").write_text("z,y,g\n4,1,a\n3,0,b\n")
    main(["audit", "rows.csv", "--logits", "z", "--target", "y", "--group", "g", "--json", "--certify", "0.5"])
    report, keys = json.loads(capsys.readouterr().out), json.loads((FIXTURES / "audit_keys_v1.json").read_text())
    assert set(keys["report"]) <= set(report) and set(keys["certificate"]) <= set(report["certificate"])
