"""From TensorBoard's runs and tags to the histories that the tab shows. It imports neither torch nor Lightning."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_selective.reporting.summary import Summary, SummaryError, by_label, decode

_TAG = re.compile(r"(?P<stage>.*?)(/(?P<variant>second_opinion|refit))?/summary(/\w+)?")


class Entry(NamedTuple):
    step: int
    time: float
    blob: bytes

    @property
    def key(self) -> str:
        return f"{self.step}@{self.time:.4f}"


def split(tag: str) -> tuple[str, str | None]:
    """The stage's own tag, and the repaired variant if it is one."""
    match = _TAG.fullmatch(tag)
    return (tag, None) if match is None else (f"{match['stage']}/summary", match["variant"])


def by_run(data: Mapping[str, Mapping[str, Sequence[Any]]]) -> dict[str, list[Entry]]:
    """A repaired variant is a run of its own. A resumed run takes in the history of the one that it continues."""
    runs: dict[str, list[Entry]] = {}
    for run, tags in data.items():
        for tag, series in tags.items():
            variant = split(tag)[1]
            name = run if variant is None else f"{run} + {variant.replace('_', ' ')}"
            for datum in {datum.step: datum for datum in series}.values():
                blob = datum.numpy.item() if datum.numpy.size == 1 else None
                runs.setdefault(name, []).append(
                    Entry(datum.step, datum.wall_time, blob if isinstance(blob, bytes) else b"")
                )
    for name, entries in runs.items():
        distinct = {(entry.step, entry.blob): entry for entry in entries}.values()  # a test is stored twice
        runs[name] = sorted(distinct, key=lambda entry: entry[:2])

    owners = {
        _digest(entry.blob, None).get("id"): name
        for name, entries in runs.items()
        if " + " not in name
        for entry in entries
    }
    continued = set()
    for name in sorted(runs, key=lambda name: runs[name][0].time):
        first = _digest(runs[name][0].blob, None)
        parent = owners.get(first["parent"]) if first.get("parent") and first["epoch"] is not None else None
        if parent is not None and parent != name and " + " not in name:
            earlier = [entry for entry in runs[parent] if entry.step < runs[name][0].step]
            if runs[parent][-1].step <= runs[name][-1].step:  # otherwise it is a branch, and the first run lives on
                continued.add(parent)
            runs[name] = earlier + runs[name]
    return {name: entries for name, entries in runs.items() if name not in continued and entries}


def of_label(summary: Summary, label: str | None) -> dict[str, Any]:
    """One label's summary, with only the names of the others."""
    return {**by_label(summary).get(label or "", summary), "labels": list(summary["labels"])}


def describe(entry: Entry, label: str | None) -> dict[str, Any]:
    return {"key": entry.key, "step": entry.step, "time": entry.time, **_digest(entry.blob, label)}


@lru_cache(maxsize=4096)
def _digest(blob: bytes, label: str | None) -> dict[str, Any]:
    """What the epoch slider, the chart over epochs and the table of runs need from one summary."""
    try:
        summary = of_label(decode(blob), label)
    except SummaryError as error:
        return {"error": str(error)}
    worst = summary["groups"][summary["worst"]]
    shared = {
        key: summary[key] for key in ("epoch", "look", "parent", "problem", "requested", "serious", "firm", "label")
    }
    return {
        **shared,
        "id": summary["run"],
        "average": summary["accuracy"],
        **{key: worst[key] for key in ("name", "accuracy", "agnostic")},
    }
