"""What released versions stored must keep opening. Add fixtures for new versions; never rewrite one."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import assert_close

from lightning_selective import (
    BalancedHead,
    DerivedClassifier,
    Groups,
    SelectiveCallback,
    SelectiveCurve,
    SelectiveModel,
    SelectiveMonitor,
)
from lightning_selective.cli import main
from lightning_selective.display.figure import overview, to_png
from lightning_selective.display.summary import SummaryError, by_label, decode, encode
from recipes import compare
from released import FIXTURES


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
    for change, message in [({"version": 5}, "Upgrade"), ({"worst": 5}, "damaged"), ({"groups": [{}]}, "damaged")]:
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
    assert_close([line.get_xydata()[0].tolist() for line in rule.plot()[1].lines[1::2]], [[0.5, 1], [0, 1]])


def test_audit_keys(capsys):
    Path("rows.csv").write_text("z,y,g\n4,1,a\n3,0,b\n")
    flags = "--logits z --target y --group g --json --certify 0.5 --class-accuracy 0"  # no negative is right
    main(["audit", "rows.csv", *flags.split()])
    report, keys = json.loads(capsys.readouterr().out), json.loads((FIXTURES / "audit_keys_v1.json").read_text())
    assert set(keys["report"]) <= set(report) and set(keys["certificate"]) <= set(report["certificate"])


def test_recipe_results(capsys):
    compare.main([str(FIXTURES / "recipe_results_v1.json")])
    assert "75.0%        50.0%" in capsys.readouterr().out


def test_audit_json(capsys):
    Path("rows.csv").write_text("z,y,g\n4,1,a\n3,0,b\n2,1,a\n1,1,b\n0.5,0,b\n")
    flags = "--logits z --target y --group g --json --certify 0.5 --class-accuracy 0"  # no negative is right
    main(["audit", "rows.csv", *flags.split()])
    report = json.loads(capsys.readouterr().out)
    stored = json.loads(gzip.decompress((FIXTURES / "audit_v1.json.gz").read_bytes()))
    for key in ("verdict", "missed_limits"):  # sentences, which may be reworded
        assert bool(report[key]) == bool(stored.pop(key))
    certificate = stored.pop("certificate")
    del certificate["message"]
    assert certificate == {key: report["certificate"][key] for key in certificate}
    assert stored.pop("group_names") == report["group_names"]
    for key, values in stored.items():
        assert_close(np.array(report[key], dtype=float), np.array(values, dtype=float))


def test_a_summary_of_several_labels():
    summary = decode((FIXTURES / "summary_v2.bin").read_bytes())
    sensitivity = {label: each["rates"]["sensitivity"] for label, each in by_label(summary).items()}
    assert sensitivity == {"Mass": [0.666667, 1], "Edema": [1, 1]}
    assert (summary["epoch"], summary["parent"]) == (3, "a") and to_png(overview(summary))


def test_a_head_a_repaired_model_and_a_metric_with_overlap():
    state = torch.load(io.BytesIO(gzip.decompress((FIXTURES / "states_v2.pt.gz").read_bytes())), weights_only=True)
    features, head, model = state["features"], BalancedHead(), SelectiveModel(torch.nn.Linear(6, 2), 0.0)
    head.load_state_dict(state["head"])
    model.load_state_dict(state["model"])
    assert_close(head.confidence(features, model.model(features)), state["confidence"], 1e-5)
    assert torch.stack(model(features)).equal(torch.stack(state["decisions"]))
    with pytest.raises(ValueError, match="version 3.*Upgrade"):
        head.load_state_dict({**state["head"], "_extra_state": state["head"]["_extra_state"] + 2})

    metric = SelectiveCurve(2, coverages=[1.0, 0.5], decision_threshold=0.25)
    metric.persistent(True)
    metric.load_state_dict(state["metric"])
    curves = metric.compute()
    assert curves.group_count.tolist() == [2, 3]
    assert_close(curves.sensitivity, [0.75, 1])


def test_a_monitor_a_head_of_one_score_and_a_model_with_a_rule_for_each_label():
    state = torch.load(io.BytesIO(gzip.decompress((FIXTURES / "states_of_0_3.pt.gz").read_bytes())), weights_only=True)
    head, model = BalancedHead(), SelectiveModel(torch.nn.Identity(), 0.0)
    monitor = SelectiveMonitor(Groups(flags=["a", "b"], cluster="c"), labels=["no", "yes"])
    monitor.persistent(True)
    for name, each in {"head": head, "model": model, "monitor": monitor}.items():
        each.load_state_dict(state[name])
    assert_close(head.confidence(state["x"], state["odds"]), state["confidence"], 1e-5)
    assert torch.stack(model(state["scores"])).equal(torch.stack(state["decisions"]))
    assert model.labels == ("yes", "no") and "at most 10% of the positives" in model.claim
    scalars = monitor.compute().scalars()
    assert_close([scalars[key] for key in state["scalars"]], list(state["scalars"].values()))


def test_a_summary_of_a_repair():
    summary = decode((FIXTURES / "summary_v3.bin").read_bytes())
    assert summary["repair"]["table"][1] == ["lowest group at 80%", "35.7%", "80.0%", "96.4%"]
    assert (summary["lowest"][40]["name"], summary["positives"][40]) == ("group 3", 239) and to_png(overview(summary))


def test_a_summary_with_a_status():
    summary = decode((FIXTURES / "summary_v4.bin").read_bytes())
    assert (summary["status"], summary["status_coverage"]) == ("serious", 0.8) and to_png(overview(summary))
    for version in (1, 2, 3):
        older = decode((FIXTURES / f"summary_v{version}.bin").read_bytes())
        assert all(each["status"] is None for each in (older, *by_label(older).values()))
