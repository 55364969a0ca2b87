"""Opens what earlier releases stored: the names in their pickles, and their older shapes of data.

The package imports this file at every start, so each function imports what it needs itself.
"""

import json
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "lightning_selective"

MOVED = {
    # Version 0.1
    "callback.groups:GroupSource": "migrations:Retired",
    "callback.monitor:Settings": "migrations:Retired",
    "reporting.verdicts:GroupVerdict": "judge.verdicts:GroupVerdict",
    "reporting.verdicts:Verdict": "judge.verdicts:Verdict",
    # Version 0.2
    "monitor.report:HeldOut": "migrations:Retired",
    "monitor.report:Report": "report:Report",
    "monitor.task:Task": "task:Task",
    "reporting.summarize:Moment": "display.summarize:RunPosition",
    # Version 0.3
    "decisions.derived:_Drawing": "migrations:Retired",
    "decisions.gate:Gate": "migrations:Retired",
    "groups.classes:ClassGroups": "groups:Groups",
    "groups.conditions:Band": "groups.columns:Band",
    "groups.numbered:NumberedGroups": "groups:Groups",
    "result:HeldOut": "migrations:Retired",
    "result:Repair": "report:Repair",
    "result:Result": "report:Report",
    # Whole files
    "callback.callback": "monitor.callback",
    "callback.repair": "monitor.repair",
    "callback.settings": "monitor.settings",
    "decisions.certify": "certify.certificate",
    "decisions.derived": "repair.derived",
    "decisions.head": "repair.head",
    "decisions.model": "ship.model",
    "decisions.rule": "certify.rule",
    "decisions.triage": "certify.triage",
    "decisions.verdicts": "judge.verdicts",
    "functional.areas": "functional.curves",
    "functional.result": "functional.curves",
    "metrics.encoding": "monitor.encoding",
    "metrics.monitor": "monitor.monitor",
    "predictions": "metrics.predictions",
    "processes": "metrics.processes",
    "release": "certify.release",
    "reporting.plugin": "display.plugin",
    "reporting.summarize": "display.summarize",
    "reporting.summary": "display.summary",
    "reporting.verdicts": "display.tables",
    "search.found": "find.found",
    "training.dro": "repair.dro",
    "training.sampler": "repair.sampler",
}
"""Where a pickle looks for a class, and where that class is today.

A line is ``"module:Class": "module:Class"``, or ``"module": "module"`` for a whole file. It may lead to a name that has
moved again. Only files that are gone are served: in one that stays, keep the old name as an alias.
"""


class Retired:
    """Stands in for a class that is gone. It has the pickled attributes, or a named tuple's ``values``."""

    values: tuple[Any, ...]

    def __new__(cls, *values: Any) -> "Retired":
        retired = super().__new__(cls)
        retired.values = values
        return retired

    def __iter__(self) -> Any:
        return iter(self.values)


class OldPaths:
    """The last of the import hooks. It makes each module of `MOVED` that is gone, and the folders above it."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if any(f"{PACKAGE}.{old}.".replace(":", ".").startswith(f"{name}.") for old in MOVED):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's plain module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_moved, module.__name__.partition(".")[2])


def _moved(module: str, name: str) -> Any:
    place = MOVED.get(f"{module}:{name}", MOVED.get(module))
    if place is None or name.startswith("__"):
        raise AttributeError(f"module '{PACKAGE}.{module}' has no attribute {name!r}")
    new_module, _, new_name = place.partition(":")
    return getattr(import_module(f"{PACKAGE}.{new_module}"), new_name or name)


def serve_old_paths() -> None:
    sys.meta_path.append(OldPaths())


# Pickled callbacks


def pickled_callback(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes of a `SelectiveCallback`. Earlier versions had settings, and some options only there."""
    settings = state.pop("_settings", None)
    if settings is None:
        return state
    if "_name" in state:
        return _callback_from_0_1(state, settings) | state

    task, scheme = settings.task, settings.task.scheme
    options = {
        "_position": state.pop("_moment", None),
        "cross_with_label": scheme.is_crossed and not scheme.is_described,
        "decision_threshold": task.decision_thresholds if task.labels else task.decision_thresholds[0],
        "repair": settings.repair or False,
        **_confidence_options(settings.mc_passes),
        **{name: getattr(settings, name) for name in ("group_fn", "predict_fn")},
        **{name: getattr(task, name) for name in ("group_weights", "labels", "exact", "min_gap")},
    } | state  # Version 0.3 also has them as they were given.
    tables = {stage: [_table(scheme, each) for each in loaders] for stage, loaders in settings.tables.items()}
    threshold = None if set(task.decision_thresholds) == {0.5} else options["decision_threshold"]
    return options | {
        "_scheme": scheme,
        "_tables": tables,
        "_given_tables": tables or None,
        "_given_threshold": threshold,
        "_monitored": {},
        "dataset_groups": None,  # The old tables hold the clusters' ids, which must not be saved again.
    }


def _callback_from_0_1(state: dict[str, Any], settings: Retired) -> dict[str, Any]:
    """The attributes of a new callback with the same options."""
    from lightning_selective.monitor.callback import SelectiveCallback

    groups, predict_fn, mc_passes, _, group_weights, exact, _ = settings
    has_names = groups.names != tuple(f"group {index}" for index in range(groups.num_groups))
    callback = SelectiveCallback(
        groups.num_groups,
        group_names=groups._attributes or (groups.names if has_names else None),
        group_key=groups.key,
        group_fn=groups.fn,
        dataset_groups=groups._columns,
        cross_with_label=groups.cross,
        group_weights=group_weights,
        predict_fn=predict_fn,
        exact=exact,
        **_confidence_options(mc_passes),
        **{name: state.pop(f"_{name}") for name in ("coverages", "name", "figure", "verbose")},
    )
    return vars(callback) | {"dro_start_epoch": state["_start_epoch"]}


def _confidence_options(mc_passes: int | None) -> dict[str, Any]:
    return {"confidence": "mc_dropout" if mc_passes else "softmax_response", "mc_passes": mc_passes or 10}


def _table(scheme: Any, columns: dict[Any, Any]) -> Any:
    """Today's table of ``dataset_groups``, from a table of version 0.3 or a plain dict of version 0.2."""
    import pandas as pd

    from lightning_selective.groups.tables import Table

    if isinstance(columns, Table):
        rows = columns.rows
    else:  # It held an attribute as positions among its values, unless those were all whole numbers.
        rows = len(next(iter(columns.values())))
        for key, values in scheme.attributes.items():
            if key in columns and (pd.to_numeric(list(map(str, values)), "coerce") % 1).any():
                columns[key] = pd.Series(columns[key]).map(dict(enumerate(values)))
    return Table({key: scheme.to_tensor(key, column) for key, column in columns.items()}, rows, cluster=scheme.cluster)


# Reports


def pickled_report(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes. Earlier versions kept the true classes beside the rows, and had doubts."""
    if isinstance(state["held_out"], Retired):
        rows, target = state["held_out"].values
        state["held_out"] = rows._replace(target=target)
    if state.get("doubts") and not state.get("refusal"):
        state["refusal"] = f"How the rows were read is in doubt: {' '.join(state['doubts'])}"
    for cached in ("verdict", "own_verdict"):  # it is made again
        state.pop(cached, None)
    state["curves"] = curves_from_0_3(state["curves"], state["task"].group_weights)
    return state


def pickled_verdict(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes. Up to version 0.3 there was no status, so it is the nearest to what that version said."""
    if "status" in state:
        return state
    groups = state["groups"]
    if state.get("useless") or state.get("sacrificed_class") is not None or any(group.serious for group in groups):
        return state | {"status": "serious"}
    return state | {"status": "caution"}  # those versions did not run the tests that "ok" needs


def has_searched_counts(searched: Sequence[int], curves: Any) -> bool:
    """Whether the curves have the sizes by which version 0.3 knew the rows that a search had used."""
    return list(searched) == [int(curves.outcome_count.sum()), *curves.group_count.tolist()]


# Groups


def groups_state(state: dict[str, Any]) -> dict[str, Any]:
    """Today's state. Version 0.2 had no rules and stored its readers of columns. In 0.3, classes had no keys."""
    if "attributes" in state:
        return {"rules": None, "searched": None} | {name: state[name] for name in state if not name.startswith("_")}
    return {"keys": ()} | state


# Summaries


def upgrade_summary(stored: Any) -> Any:
    """Today's summary, from one of any earlier version. It is changed in place."""
    version = stored["version"]
    if version not in (1, 2, 3, 4):
        raise ValueError(f"There has been no version {version}.")
    if version < 2:
        _add_version_2(stored)
    for summary in (stored, *filter(None, stored["labels"].values())):
        if version < 3:
            _add_version_3(summary)
        if version < 4:
            summary.update(version=4, status=None, status_coverage=None)
    return stored


def _add_version_2(summary: Any) -> None:
    """A group is serious if it was below its reference, by 2 points or more at a coverage of at least 10%."""
    from lightning_selective.display.summary import by_urgency, full_accuracy

    groups, severity = summary["groups"], []
    for group in groups:
        points = zip(summary["requested"], group["accuracy"], group["agnostic"], strict=True)
        gaps = [agnostic - own for coverage, own, agnostic in points if coverage >= 0.1 and None not in (own, agnostic)]
        group.update(serious=group["below_reference"] and max(gaps, default=1) >= 0.02, small=False, rates={})
        severity.append(group["below_reference"] + group["serious"])
    for rank, at in enumerate(by_urgency(summary["worst"], list(map(full_accuracy, groups)), severity)):
        groups[at]["urgency"] = rank
    summary |= dict.fromkeys(("rules", "firm", "problem", "label", "look", "run", "parent"))
    summary.update(rates={}, serious=2 in severity, weighted=False, notes=[], labels={})


def _add_version_3(summary: Any) -> None:
    summary.update(positives=None, repair=None, remedies=[], lowest=[])
    for group in summary["groups"]:
        group["positives"] = None
    judged = [group for group in summary["groups"] if group["count"] and not group["small"]]
    for at in range(len(summary["requested"])):
        answered = [(group["accuracy"][at], group["name"], group["kept"][at]) for group in judged if group["kept"][at]]
        accuracy, name, kept = min(answered, default=(None, None, None))
        unanswered = len(judged) - len(answered)
        summary["lowest"].append({"name": name, "accuracy": accuracy, "kept": kept, "unanswered": unanswered})


# Metrics


def metric_state_changes(metric: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The entries to add to, or replace in, a state that an earlier version stored for this metric."""
    import torch

    from lightning_selective.functional.inputs import NUM_SLOTS
    from lightning_selective.functional.ranking import empty_bins
    from lightning_selective.functional.rows import first_slot

    changes: dict[str, Any] = {name: [] for name in (*metric._tables, *metric._lists) if name not in state}
    if any(len(faults) == 1 for faults in state.get("cell_faults", ())) and metric._task.cluster is not None:
        # Version 0.3 did not read the column of `Groups(cluster=...)` alone, so all those rows lack a cluster.
        changes["cell_faults"] = [torch.tensor([0, sum(map(len, state["cells"])), 0])]
    version = int(state.get("state_version", 1))
    if version >= 3:
        return changes
    changes["state_version"] = torch.tensor(3)
    if not hasattr(metric, "group_weights"):  # only the selective metrics have changed
        return changes
    if version == 2:  # its bins were a tensor, and are now a list of tables with a row for each label
        return changes if metric.exact else changes | {"bins": [state["bins"][None]]}

    # In version 1, the cells were 2 * group + correct, followed by the slots.
    size, mark = metric.num_groups, [torch.ones(1, dtype=torch.bool)]
    if metric.exact:
        shift = first_slot(size) - 2 * size
        cells = [torch.where(old < 2 * size, 2 * old - old % 2, old + shift) for old in state["cells"]]
        changes |= {name: [cell.new_empty(0) for cell in cells] for name in ("members", "clusters")}
        return changes | {"cells": cells, "waiting": [], "not_binary": mark if cells else []}
    old, bins = state["bins"], empty_bins(size, state["bins"].device)
    table = old[:-NUM_SLOTS].view(size, 2, -1)
    bins[:-NUM_SLOTS].view(size + 1, 2, 2, -1)[:-1, 0] = table
    bins[-NUM_SLOTS:] = old[-NUM_SLOTS:]
    return changes | {"bins": [bins[None]], "not_binary": mark if table.any() else []}


def upgrade_metric(metric: Any) -> None:
    """Give a metric that was just unpickled the states that its version lacked."""
    if metric._conditions():
        digest = metric._digest(metric.input_type, metric.ignore_index, metric._conditions())
        metric.options_digest = metric._defaults["options_digest"] = metric.options_digest.new_tensor(digest)
    for name, value in metric_state_changes(metric, vars(metric)).items():
        if isinstance(value, list):
            default, reduction = [], "cat"
        else:
            default, reduction = value, "max"
        metric.add_state(name, default, reduction, metric._persistent["options_digest"])
        setattr(metric, name, value)
        metric._computed = None


# Curves


def curves_from_0_1(curves: Any) -> Any:
    """That version did not record positives. Its rows count as negatives, and the rates of both are NaN."""
    import torch

    def as_outcomes(rows: Any, correct: Any) -> Any:
        negatives = torch.stack([(rows - correct).sum(0), correct.sum(0)])
        return torch.stack([negatives, torch.zeros_like(negatives)])

    unknown = torch.full_like(curves.group_accuracy, torch.nan)
    return curves._replace(
        sensitivity=unknown[0],
        specificity=unknown[0],
        positive_coverage=unknown[0],
        group_sensitivity=unknown,
        group_specificity=unknown,
        group_positive_coverage=unknown,
        outcome_kept=as_outcomes(curves.group_kept, curves.group_kept_correct),
        outcome_count=as_outcomes(curves.group_count, curves.group_count_correct),
        group_design_effect=unknown.new_ones(*unknown.shape, 2),
        group_is_small=torch.zeros(len(unknown), dtype=torch.bool),
    )


def curves_from_0_3(curves: Any, weights: Sequence[float] | None = None) -> Any:
    """Up to that version, curves lacked the groups' shares, and had design effects only for the reference."""
    if len(curves.group_share):
        return curves
    share = curves.group_count / curves.outcome_count.sum()
    if weights is not None:
        share = share.new_tensor(weights) * (share > 0)
        share /= share.sum()
    negatives = curves.outcome_kept[0].sum(0) / curves.outcome_count[0].sum()  # counted, so without any weights
    return curves._replace(
        group_share=share,
        group_accuracy_effect=curves.group_design_effect.amax(2),
        negative_coverage=negatives.masked_fill(curves.positive_coverage.isnan(), float("nan")),
    )


# Remedies


def pickled_group_dro(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes. Version 0.1 held the weights and the counts as floats, and not as their bits."""
    import torch

    if "has_counts" in state:
        return state
    buffers = state["_buffers"]
    for old, new in (("log_weights", "log_weight_bits"), ("group_counts", "group_count_bits")):
        if old in buffers:
            buffers[new] = buffers.pop(old).float().view(torch.int32)
        state["_non_persistent_buffers_set"].add(new)
    return state | {"has_counts": state["_has_counts"]}


def head_signatures(saved: Any) -> Any:
    """A head's ``[N, k]`` signatures of its rows. Version 0.2 kept one number a row."""
    return saved[:, None] if saved.ndim == 1 else saved


# Shipped models


def pickled_claim(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes of a certificate or a triage rule. Up to version 0.3, its rule lacked the thresholds."""
    from dataclasses import replace

    from lightning_selective.certify.rule import Rule

    if "promises" in state:
        return state
    rule = state.get("rule") or Rule(classes=0)  # version 0.1 had none
    if state.get("own_confidence"):
        rule = replace(rule, confidence="own")
    return state | {"rule": replace(rule, threshold=state.get("threshold") or 0.0, cuts=state.get("cuts"))}


def selective_model_state(version: int, values: list[float]) -> dict[str, Any]:
    """Today's attributes, from a state of versions 1 to 3. The first two held one rule, as bare numbers."""
    from lightning_selective.certify.rule import Rule

    if version == 3:
        saved = json.loads(bytes(map(int, values)))
        gates = [(Rule(**gate["rule"]), gate["threshold"], gate["band"], gate["claim"]) for gate in saved["gates"]]
        labels = saved["labels"] and tuple(saved["labels"])
        return saved | _from_gates(gates) | {"_layers": saved["layers"], "labels": labels, "num_heads": saved["heads"]}

    if version == 1:
        values = [*values, 0.5, 0, -1, 0]
    threshold, is_probabilities, decision_threshold, classes, column, use, *layer = values
    rule = Rule(
        int(classes),
        "probabilities" if is_probabilities else "logits",
        decision_threshold,
        "second_opinion" if use == 1 else "softmax_response",
        column=None if column < 0 else int(column),
        head=0 if use else None,
    )
    others = {"_layers": [bytes(map(int, layer)).decode()], "labels": None, "num_heads": 1}
    return _from_gates([(rule, threshold, None, "")]) | others | {"input_type": rule.input_type}


def pickled_selective_model(state: dict[str, Any]) -> dict[str, Any]:
    """Today's attributes. Version 0.3 had gates, and earlier ones had one rule."""
    from lightning_selective.certify.rule import Rule

    if "_rules" in state:
        return state
    if "_gates" in state:
        gates = [gate.values for gate in state.pop("_gates")]
    else:
        gates = [(state.pop("rule", Rule(classes=0)), state.pop("threshold"), None, "")]
        state |= {"_layers": [state.pop("layer", "")], "labels": None}
    state["_shown_type"] = None if state.pop("_doubts_logits", False) else state["input_type"]
    return state | _from_gates(gates)


def _from_gates(gates: list[Any]) -> dict[str, Any]:
    """A gate was a rule, its threshold, triage's two, and its claim. None recorded the weights that it was for."""
    from dataclasses import replace

    return {
        "_rules": [replace(rule, threshold=threshold, cuts=cuts and tuple(cuts)) for rule, threshold, cuts, _ in gates],
        "_claims": [claim for *_, claim in gates],
        "_claimed_for": None,
    }
