"""Reads the public surface of whichever release is imported. `test_released.py` compares it with a stored one."""

import argparse
import dataclasses
import inspect

import torch
from toys import Model, data, loader, trainer, watch

import lightning_selective as ls
from lightning_selective.cli import commands


def parameters(function):
    """Each parameter as [name, kind, default]."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def describe(item):
    entry = {"module": item.__module__, "fields": [], "members": {}}
    if not inspect.isclass(item):
        entry["members"]["__call__"] = parameters(item)
    elif hasattr(item, "_fields"):
        entry["fields"] = list(item._fields)
    elif dataclasses.is_dataclass(item):
        entry["fields"] = [field.name for field in dataclasses.fields(item)]
    for owner in getattr(item, "__mro__", ())[::-1]:
        for name, member in vars(owner).items() if owner.__module__.startswith("lightning_selective") else ():
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                entry["members"][name] = parameters(member)
            elif isinstance(member, property) and not name.startswith("_"):
                entry["members"][name] = []
    return entry


def public_names():
    names = {name: getattr(ls, name) for name in ls.__all__ if name != "functional"}
    names |= {f"functional.{name}": getattr(ls.functional, name) for name in ls.functional.__all__}
    return {name: describe(item) for name, item in names.items()}


def audit_flags():
    parser = argparse.ArgumentParser()
    commands._add_audit_options(parser)
    return sorted(flag for action in parser._actions for flag in action.option_strings)


def logged_values():
    rows = loader(*data(400))
    model, fitted = Model(), trainer(watch(dro=True, group_weights=[4, 3, 2, 1]))
    fitted.fit(model, rows, rows)
    logged = dict(fitted.callback_metrics)
    logged |= fitted.test(model, rows, verbose=False)[0]
    return {key: round(float(value), 6) for key, value in logged.items()}


def metrics():
    """Fresh metrics by name, and the rows whose state is stored for each."""
    x, y, g = data(60, classes=3)
    binary = (x[:, 0], (y == 0).long(), g)
    return {
        "exact": (ls.SelectiveCurve(4, coverages=[1.0, 0.8, 0.5]), binary),
        "float64": (ls.ReferenceGap(4, ignore_index=2), (x[:, :3].double(), y, g)),
        "binned": (ls.SelectiveCurve(4, coverages=[1.0, 0.8, 0.5], exact=False), binary),
        "fairness": (ls.GroupFairness(4), (x[:, :3], y, g)),
        "probabilities": (ls.WorstGroupAccuracy(4, input_type="probabilities"), (torch.sigmoid(x[:, 0]), *binary[1:])),
    }
