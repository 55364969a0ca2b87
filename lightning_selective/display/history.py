"""From TensorBoard's runs and tags to the histories that the tab shows. It imports neither torch nor Lightning."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from lightning_selective.display.labels import label_costs
from lightning_selective.display.summary import Summary, SummaryError, by_label, decode

_TAG = re.compile(r"(?P<stage>.*?)(/(?P<variant>second_opinion|refit))?/summary(/\w+)?")


class Entry(NamedTuple):
    step: int
    time: float
    blob: bytes
    source: str | None = None
    """The run that wrote it, if that is another one which is listed too."""

    @property
    def key(self) -> str:
        return f"{self.step}@{self.time:.4f}"


def split(tag: str) -> tuple[str, str | None]:
    """The stage's own tag, and the repaired variant if it is one."""
    match = _TAG.fullmatch(tag)
    return (tag, None) if match is None else (f"{match['stage']}/summary", match["variant"])


class History(NamedTuple):
    entries: list[Entry]
    repairs: str | None = None
    """The run of which this is a repaired variant."""
    resumes: tuple[str, ...] = ()
    """The runs that this one took the place of."""


def by_run(data: Mapping[str, Mapping[str, Sequence[Any]]]) -> dict[str, History]:
    """A repaired variant is a run of its own. A resumed run takes in the history of the one that it continues."""
    runs: dict[str, History] = {}
    for run, tags in data.items():
        for tag, series in tags.items():
            variant = split(tag)[1]
            name = run if variant is None else f"{run} + {variant.replace('_', ' ')}"
            name += " (repair)" * (variant is not None and name in data)
            runs.setdefault(name, History([], None if variant is None else run)).entries.extend(_entries(series))
    for history in runs.values():
        distinct = {(entry.step, entry.blob): entry for entry in history.entries}.values()  # a test is stored twice
        history.entries[:] = sorted(distinct, key=lambda entry: entry[:2])
    runs = {name: history for name, history in runs.items() if history.entries}

    trained = sorted((name for name in runs if runs[name].repairs is None), key=lambda name: runs[name].entries[0].time)
    owners = {_digest(entry.blob, None).get("id"): name for name in trained for entry in runs[name].entries}
    for name in trained:
        first = _digest(runs[name].entries[0].blob, None)
        parent = owners.get(first["parent"]) if first.get("parent") and first["epoch"] is not None else None
        if parent is not None and parent != name:
            runs[name] = _continued(parent, runs[parent], name, runs[name])
    replaced = {name for history in runs.values() for name in history.resumes}
    return {name: history for name, history in runs.items() if name not in replaced}


def _entries(series: Sequence[Any]) -> list[Entry]:
    entries = []
    for datum in {datum.step: datum for datum in series}.values():
        blob = datum.numpy.item() if datum.numpy.size == 1 else None
        entries.append(Entry(datum.step, datum.wall_time, blob if isinstance(blob, bytes) else b""))
    return entries


def _continued(parent_name: str, parent: History, name: str, own: History) -> History:
    """A run takes its parent's place only if it is the same training: beside it, by the same method, and no branch."""
    earlier = [entry for entry in parent.entries if entry.step < own.entries[0].step]
    methods = ["dro" in _digest(each.entries[-1].blob, None).get("remedies", ()) for each in (parent, own)]
    is_beside = PurePath(parent_name).parent == PurePath(name).parent
    if is_beside and methods[0] == methods[1] and parent.entries[-1].step <= own.entries[-1].step:
        return History(earlier + own.entries, resumes=(*parent.resumes, parent_name))
    return History([entry._replace(source=entry.source or parent_name) for entry in earlier] + own.entries)


def of_label(summary: Summary, label: str | None) -> dict[str, Any]:
    """One label's summary, with only the costs of the others."""
    return {**by_label(summary).get(label or "", summary), "labels": label_costs(summary)}


def describe(entry: Entry, label: str | None) -> dict[str, Any]:
    """For the epoch slider and the chart over epochs."""
    digest = {key: value for key, value in _digest(entry.blob, label).items() if key != "lowest"}
    return {"key": entry.key, "step": entry.step, "time": entry.time, "source": entry.source, **digest}


def describe_newest(name: str, history: History, label: str | None) -> dict[str, Any]:
    """For the table of runs."""
    newest, relations = history.entries[-1], {"repairs": history.repairs, "resumes": history.resumes}
    return {**describe(newest, label), **_digest(newest.blob, label), "run": name, **relations}


@lru_cache(maxsize=4096)
def _digest(blob: bytes, label: str | None) -> dict[str, Any]:
    """What the epoch slider, the chart over epochs and the table of runs need from one summary."""
    try:
        whole = decode(blob)
    except SummaryError as error:
        return {"error": str(error)}
    summary = by_label(whole).get(label or "", whole)
    worst = summary["groups"][summary["worst"]]
    shared = {
        key: summary[key]
        for key in ("epoch", "look", "parent", "problem", "requested", "serious", "firm", "label", "lowest", "remedies")
    }
    return {
        **shared,
        "id": summary["run"],
        "losses": summary["repair"]["losses"] if summary["repair"] else [],
        "average": summary["accuracy"],
        **{key: worst[key] for key in ("name", "accuracy", "agnostic")},
    }
