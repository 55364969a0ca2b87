"""What version 0.3 stored. With that version imported, `python -m released.version_0_3` wrote its fixture."""

import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

import lightning_selective as ls
from released import FIXTURES
from released.plain import plain
from released.version_0_2 import binary_loss, clinic, metrics

X, Y, G = shortcut_rows(400, 4, 0.7)
LOGITS = shortcut_model()(X).detach()
FRAME = pd.DataFrame({"place": np.array(["land", "water"])[G % 2], "age": 20 + np.arange(400) % 60})
FRAME["patient"] = np.arange(400) // 2
LABELS = ["a", "b"]
SCORES = torch.stack([2 * X[:, 0], X[:, 2] + X[:, 3]], 1)
FINDINGS = torch.stack([Y, (X[:, 2] > 0).long()], 1)
QUIET = {"figure": False, "verbose": False}


def of_report(report):
    if report is None:
        return None
    fields = ("group_names", "criteria", "reading", "doubts", "problem", "certificate")
    return {
        **{name: getattr(report, name) for name in fields},
        "curves": {name: getattr(report.curves, name) for name in ("thresholds", "accuracy", "group_count")},
        "scalars": report.scalars(),
        "labels": {name: of_report(each) for name, each in report.labels.items()},
        "second_opinion": of_report(report.second_opinion),
        "refit": of_report(report.refit),
    }


def of_callback(callback):
    options = ("name", "group_names", "coverages", "labels", "decision_threshold", "min_gap", "exact", "groups")
    found = {name: getattr(callback, name) for name in options}
    found["dro"] = None if callback.dro is None else callback.dro.weights
    found["has_head"] = callback.head is not None
    return found


def validated(callback, model, rows):
    return {"options": plain(of_callback(callback)), "logged": trainer(callback).validate(model, rows, verbose=False)}


def observe(name, item):
    """What a user reads from a stored object, or gets by using it again."""
    kind, _, case = name.partition("/")
    if kind == "report":
        return of_report(item)
    if kind == "callback" and case.endswith("labels"):
        return validated(item, Model(binary_loss), loader(X, FINDINGS.float(), G, batch_size=200))
    if kind == "callback":
        return validated(item, shortcut_model(), loader(X, Y, G, batch_size=200))
    if kind == "metric":
        item.update(*metrics_with_rows()[case][1])
        return item.compute()
    if kind == "monitor":
        _, arguments, options = monitors_with_rows()[case]
        item.update(*arguments, **options)
        return of_report(item.compute())
    if kind == "groups":
        return [item, ls.evaluate(LOGITS, Y, item, table=FRAME.assign(old=FRAME.age > 50)).curves.group_count]
    if kind == "triage":
        return [item, item.decide(LOGITS if item.label is None else SCORES)]
    if kind == "shipped":
        return [item.claim, item.with_confidence((SCORES if case == "dict" else X)[:50])]
    if kind == "head":
        return [item.confidence(X[:50], LOGITS[:50]), item(X[:50], LOGITS[:50])]
    if kind == "derived":
        return [item.expected_cost, item.predict_proba(X[:50, 0], G[:50] % 2)]
    if kind == "sampler":
        return list(item)
    if kind == "dro":
        return [item.weights.clone(), item(X[:50, 0].abs(), G[:50]), item.weights]
    return item


def metrics_with_rows():
    rows = (LOGITS[:60], Y[:60], G[:60])
    return {
        **metrics(),
        "groups": (ls.GroupSelectiveAccuracy(4, coverage=0.7), rows),
        "odds": (ls.SelectiveEqualizedOdds(4, coverage=0.7), rows),
        "area": (ls.RiskCoverageArea(4), rows),
    }


def monitors_with_rows():
    x, y, g = data(120, classes=3)
    return {
        "classes": (ls.SelectiveMonitor(), (x[:, :3], y), {}),
        "numbered": (ls.SelectiveMonitor(4), (x[:, :3], y, g), {}),
        "binned": (ls.SelectiveMonitor(4, exact=False), (LOGITS, Y, G), {}),
        "labels": (ls.SelectiveMonitor(4, labels=LABELS), (SCORES, FINDINGS, G), {}),
        "clusters": (ls.SelectiveMonitor(4), (LOGITS, Y, G), {"clusters": torch.arange(400) // 2}),
        "named": (ls.SelectiveMonitor(places()), (LOGITS, Y, FRAME), {}),
    }


def places(**options):
    return ls.Groups({"place": ["land", "water"]}, **options)


def callbacks():
    tables = dict.fromkeys(("train", "val", "test"), FRAME)
    return {
        "classes": ls.SelectiveCallback(**QUIET),
        "dro": watch(dro=ls.GroupDRO(4, step_size=0.1), group_weights=[4, 3, 2, 1], name="site", coverages=[0.7]),
        "ids": ls.SelectiveCallback(4, dataset_groups={"val": G}, exact=False, **QUIET),
        "crossed": ls.SelectiveCallback(4, dataset_groups={"val": G % 2}, cross_with_label=True, **QUIET),
        "tables": ls.SelectiveCallback(groups=places(by_label=["x", "y"]), dataset_groups=tables, dro=True, **QUIET),
        "repair": watch(repair=True),
        "labels": watch(labels=LABELS, decision_threshold=[0.5, 0.4], repair=True),
    }


class Remembers(Model):
    """A module that saves its arguments in its checkpoints."""

    def __init__(self, callback, groups, dro):
        super().__init__()
        self.save_hyperparameters(logger=False)


def _objects():
    objects, used = {}, callbacks()
    for name, callback in callbacks().items():
        objects[f"callback/fresh_{name}"] = callback
    for name, callback in used.items():
        model, target = (Model(binary_loss), FINDINGS.float()) if name == "labels" else (shortcut_model(), Y)
        rows = loader(X, target, G, batch_size=200)
        if callback.dro is not None:
            trainer(callback).fit(model, rows, rows)
        trainer(callback).validate(model, rows, verbose=False)
        if name == "repair":
            trainer(callback).test(model, loader(*shortcut_rows(600, 2, 0.7), batch_size=200), verbose=False)
        del callback.log, callback.log_dict  # Lightning's own, which would bring the module along
        objects[f"callback/used_{name}"] = callback

    x, y, g = data(120, classes=3)
    several, rows = clinic(120)
    trainer(several).validate(Model(binary_loss, 3), rows, verbose=False)
    searched = ls.evaluate(shortcut_model(lean=4)(X).detach(), Y, table=FRAME)
    reports = {
        "plain": ls.evaluate(LOGITS, Y, FRAME.place),
        "three_classes": ls.evaluate(x[:, :3], y, g),
        "clusters": ls.evaluate(LOGITS, Y, FRAME[["place"]], clusters=FRAME.patient),
        "labels": ls.evaluate(SCORES, FINDINGS, FRAME.place, labels=LABELS),
        "overlapping_labels": several.report,
        "repair": used["repair"].report,
        "classes": searched,
    }
    report, head, net = reports["plain"], used["repair"].head, shortcut_model().net
    found = searched.find_groups()
    rules = {each: reports["labels"].triage(missed=0.3, false_alarms=0.3, label=each) for each in LABELS}
    objects |= {f"report/{name}": each for name, each in reports.items()}
    objects |= {
        "certificate/refused": report.certify(accuracy=0.999),
        "certificate/review": report.certify(review=0.3),
        "certificate/accuracy": report.certify(accuracy=0.7),
        "certificate/label": reports["labels"].certify(accuracy=0.6, label="a"),
        "certificate/refit": reports["repair"].refit.certify(accuracy=0.6),
        "triage/plain": report.triage(missed=0.3, false_alarms=0.3),
        "triage/short": report.triage(missed=0.01, review=0.9),
        "triage/label": rules["b"],
        "record/found": found,
        "record/verdict": report.verdict,
        "record/curves": ls.functional.selective_curves(LOGITS, Y, G, 4, coverages=[1.0, 0.5]),
        "record/rates": ls.functional.group_rates(LOGITS, Y, G, 4),
        "record/areas": ls.functional.risk_coverage_areas(LOGITS, Y, G, 4),
        "groups/found": found.groups,
        "groups/bands": ls.Groups({"place": ["land", "water"], "age": [(None, 40), (40, None)]}, intersections=True),
        "groups/flags": ls.Groups(flags=["old"], by_label=["x", "y"], min_rows=30, cluster="patient"),
        "groups/rules": ls.Groups(rules={"old sailors": {"place": "water", "age": (60, None)}}),
        "groups/table": ls.Groups.from_table(FRAME, ["place"], cuts={"age": [40]}),
        "head/fitted": head,
        "derived/fitted": ls.DerivedClassifier("equalized_odds").fit(X[:, 0], Y, G % 2),
        "sampler/seeded": ls.GroupBalancedSampler(G[:50], seed=3),
        "dro/used": used["dro"].dro,
        "dro/adjusted": ls.GroupDRO(4, step_size=0.1, adjustment=1.0, group_counts=[9, 4, 4, 9], rebalance=True),
    }
    objects |= {
        "shipped/threshold": ls.SelectiveModel(net, 0.7),
        "shipped/plain": ls.SelectiveModel(net, objects["certificate/accuracy"]),
        "shipped/triage": ls.SelectiveModel(net, objects["triage/plain"]),
        "shipped/dict": ls.SelectiveModel(nn.Identity(), rules),
        "shipped/head": ls.SelectiveModel(net, objects["certificate/refit"], head=head),
    }
    assert len(found) and objects["certificate/accuracy"].certified and objects["triage/short"].shortages
    for name, (metric, rows) in metrics_with_rows().items():
        metric.update(*rows)
        objects[f"metric/{name}"] = metric
    for name, (monitor, arguments, options) in monitors_with_rows().items():
        monitor.update(*arguments, **options)
        objects[f"monitor/{name}"] = monitor
    return objects


def _checkpoint():
    selective, rows = callbacks()["dro"], loader(X, Y, G, batch_size=200)
    fitted = trainer(selective)
    fitted.fit(Remembers(callbacks()["tables"], places(), ls.GroupDRO(4, step_size=0.2)), rows, rows)
    fitted.save_checkpoint("model.ckpt")
    return {"bytes": Path("model.ckpt").read_bytes(), "dro": selective.dro.weights.tolist()}


if __name__ == "__main__":
    assert ls.__version__ == "0.3.0"
    fixture = {"pickles": {}, "expected": {}, "states": {}, "checkpoint": _checkpoint()}
    for name, item in _objects().items():
        fixture["pickles"][name] = pickle.dumps(item)
        fixture["expected"][name] = plain(observe(name, pickle.loads(fixture["pickles"][name])))
        if name.startswith(("metric/", "monitor/")):
            item.persistent(True)
        if name.startswith(("metric/", "monitor/", "shipped/", "head/", "dro/", "callback/used")):
            fixture["states"][name] = item.state_dict()
    torch.save(fixture, buffer := io.BytesIO(), pickle_protocol=4)
    (FIXTURES / "stored_by_0_3.pt.gz").write_bytes(gzip.compress(buffer.getvalue()))
