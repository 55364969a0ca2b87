"""Reading finished runs, and gathering those that differ only in their seed."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import yaml

from lightning_selective import Report, evaluate
from lightning_selective.display.summary import Summary, upgraded
from lightning_selective.tables import DataError
from recipes.common.locate import remark
from recipes.common.results import RESULTS_VERSION

REPAIRS = ("", "second opinion", "refit")
# A run's method is in its name already, and seeds are what is averaged.
_NOT_SETTINGS = {"method", "mc_dropout", "seed"}
# ERM and DRO have their own defaults for these, so they name a run only among those of its method.
_METHOD_SETTINGS = {"lr", "weight_decay", "adjustment", "step_size", "balanced", "select"}
# The options in a config.yaml that do not change the model's own result.
_INCIDENTAL = {"output", "cache", "workers", "resume", "repair", "download", "download_url", "inspect"}


@dataclass(eq=False)
class Run:
    """One tested model, or one use of its repair."""

    folder: Path
    results: dict[str, Any]
    """All of its summary.json."""
    settings: dict[str, Any]
    repair: str
    curves: Summary

    @property
    def seed(self) -> int:
        return self.results["seed"]

    @property
    def method(self) -> str:
        name = self.results["method"].upper()
        if self.results["mc_dropout"]:
            name += ", MC dropout"
        if self.repair:
            name += f" + {self.repair}"
        return name

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of each split's rows. An older run has none."""
        return {split: value for split, value in self.results.get("data", {}).items() if split != "path"}

    @cached_property
    def report(self) -> Report | None:
        """The model's own test, evaluated again from predictions.csv. None if that file is gone."""
        path = self.folder / "predictions.csv"
        if not path.exists():
            return None
        try:
            report = _evaluate(path, self.results.get("group_weights"))
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is not a recipe's predictions ({error!r}). Test the run again.") from None
        counts = zip(report.curves.group_count.tolist(), report.curves.group_count_correct.tolist(), strict=True)
        found = dict(zip(report.group_names, counts, strict=True))
        for group in self.curves["groups"]:
            if found.get(group["name"], (0, 0)) != (group["count"], group["count_correct"]):
                raise DataError(f"{path} does not give the counts of the summary beside it. Test the run again.")
        return report


@dataclass(eq=False)
class Experiment:
    """Runs with the same rows and settings, in the order of their seeds."""

    runs: list[Run]
    differences: str = ""
    """The settings that tell it from the other experiments of its recipe."""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def data_set(self) -> str:
        recipe = self.first.results["recipe"]
        return f"{recipe} ({self.differences})" if self.differences else recipe

    @property
    def name(self) -> str:
        return f"{self.data_set}, {self.first.method}"


def _evaluate(path: Path, weights: dict[str, float] | None) -> Report:
    table = pandas.read_csv(path, dtype={"group": str, "cluster": str, "id": str}, keep_default_na=False)
    logits = table.filter(regex=r"^logit_\d+$")
    options: dict[str, Any] = {name: table[name].to_numpy(np.float32) for name in ["confidence"] if name in table}
    if "cluster" in table:
        options["clusters"] = table["cluster"].tolist()
    if "group" in table:
        names = list(weights or sorted(set(table["group"])))
        groups = pandas.Index(names).get_indexer(table["group"])
    else:  # groups that overlap have a column each
        names = [name for name in table if name not in ("row", "id", "target", "cluster", "confidence", *logits)]
        groups = table[names].to_numpy(bool)
    if weights:
        options["group_weights"] = [weights[name] for name in names]
    scores, target = logits.to_numpy(np.float32), table["target"].to_numpy(copy=True)
    return evaluate(scores, target, groups, group_names=names, input_type="logits", **options)


def _settings(path: Path, results: dict[str, Any]) -> dict[str, Any]:
    """Give what a run was made with. An older summary has no record, so the config.yaml beside it is read."""
    if "settings" in results:
        return {**results["settings"], "data": results["data"]["path"]}
    config = path.with_name("config.yaml")
    if not config.exists():  # nothing shows that it is a seed of any other run
        return {"run": str(path)}
    settings = yaml.safe_load(config.read_bytes())
    settings |= {f"trainer.{name}": value for name, value in settings.pop("trainer", {}).items()}
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL}


def _load(path: Path) -> list[Run]:
    """Read a run, and each use of its repair as a run of its own."""
    try:
        results = json.loads(path.read_bytes())
        version = results["version"]
        if version == RESULTS_VERSION:
            settings = {name: value for name, value in _settings(path, results).items() if name not in _NOT_SETTINGS}
            curves = {"": results["curves"], **results.get("repair", {})}
            runs = [Run(path.parent, results, settings, repair, upgraded(each)) for repair, each in curves.items()]
            return sorted(runs, key=_order)
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise DataError(f"{path} is not a recipe's summary ({error!r}).") from None
    raise DataError(f"{path} has version {version}, and this checkout reads version {RESULTS_VERSION}.")


def _order(run: Run) -> tuple[Any, ...]:
    method = ("erm", "dro").index(run.results["method"])
    return run.results["recipe"], run.results["mc_dropout"], method, REPAIRS.index(run.repair), run.seed


def _value(run: Run, name: str) -> str:
    """Give a setting in a form to compare. Data is known by its rows, wherever its folder was."""
    if name == "data" and run.fingerprints:
        return json.dumps(run.fingerprints, sort_keys=True)
    return json.dumps(run.settings.get(name), sort_keys=True, default=str)


def _differences(run: Run, others: list[Run]) -> str:
    """Name the settings in which a run differs from any other run of its recipe."""
    others = [other for other in others if other.results["recipe"] == run.results["recipe"]]
    parts = []
    for name, value in run.settings.items():
        rivals = [other for other in others if name in other.settings]
        if name in _METHOD_SETTINGS:
            rivals = [other for other in rivals if other.results["method"] == run.results["method"]]
        rivals = [other for other in rivals if _value(other, name) != _value(run, name)]
        if name == "data" and any(other.settings[name] == value for other in rivals):  # one path, with other rows
            value = " ".join([str(value), *(each[:4] for each in run.fingerprints.values())])
        if rivals:
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def find_experiments(roots: list[Path]) -> list[Experiment]:
    """Gather the finished runs in or below these folders. A root may also be a summary's own file."""
    paths: set[Path] = set()
    for root in roots:
        found = [root] if root.is_file() else list(root.rglob("summary.json"))
        if not found:
            raise DataError(f"There is no finished run (summary.json) in or below {root}.")
        paths.update(path.resolve() for path in found)

    by_settings: dict[tuple[Any, ...], dict[int, Run]] = {}
    for run in sorted((run for path in sorted(paths) for run in _load(path)), key=_order):
        settings = [(name, _value(run, name)) for name in sorted(run.settings)]
        seeds = by_settings.setdefault((run.results["recipe"], run.method, *settings), {})
        kept = seeds.setdefault(run.seed, run)
        if kept is not run and not run.repair:
            remark(f"{run.folder} has the settings and seed of {kept.folder}, so it is left out.")

    experiments = [Experiment(list(seeds.values())) for seeds in by_settings.values()]
    for experiment in experiments:
        experiment.differences = _differences(experiment.first, [other.first for other in experiments])
    return experiments
