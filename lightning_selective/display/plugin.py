"""The server side of TensorBoard's "Selective" tab. It imports neither torch nor Lightning."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.data import provider
from tensorboard.plugins import base_plugin
from werkzeug import Request

from lightning_selective.display.page import MEDIA_TYPES, web_files
from lightning_selective.display.summary import PLUGIN_NAME, SummaryError, by_label, decode, label_costs

_MAX_STEPS = 1000
_TAG = re.compile(r"(?P<stage>.*?)(/(?P<variant>second_opinion|refit))?/summary(/\w+)?")


class Entry(NamedTuple):
    """One stored summary of a run."""

    step: int
    time: float
    blob: bytes
    source: str | None = None
    """The run that wrote it, if that is another one which is listed too."""

    @property
    def key(self) -> str:
        return f"{self.step}@{self.time:.4f}"


class History(NamedTuple):
    """The summaries of one run at one stage, from the oldest."""

    entries: list[Entry]
    repairs: str | None = None
    """The run of which this is a repaired variant."""
    resumes: tuple[str, ...] = ()
    """The runs that this one took the place of."""


class SelectivePlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._data = context.data_provider

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself once a run has data for it

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/tab.js", tab_name="Selective")

    def get_plugin_apps(self) -> dict[str, Any]:
        def serve_file(name: str, text: str, request: Request) -> Any:
            return http_util.Respond(request, text, MEDIA_TYPES[name.rpartition(".")[2]])

        def serve_json(answer: Any, request: Request) -> Any:
            return http_util.Respond(request, json.dumps(answer(request)), "application/json")

        routes = {f"/{name}": partial(serve_file, name, text) for name, text in web_files().items()}
        answers = {"/runs": self._runs, "/history": self._history, "/newest": self._newest, "/summary": self._summary}
        routes |= {path: partial(serve_json, answer) for path, answer in answers.items()}
        return {path: Request.application(handler) for path, handler in routes.items()}

    def _scope(self, request: Request) -> dict[str, Any]:
        environ = request.environ
        return {
            "ctx": plugin_util.context(environ),
            "experiment_id": plugin_util.experiment_id(environ),
            "plugin_name": PLUGIN_NAME,
        }

    def _runs(self, request: Request) -> list[dict[str, Any]]:
        """Each run's stages, with a stamp that changes when there is something new."""
        return [
            {"run": run, "tag": _split(tag)[0], "stamp": f"{tag}@{series.max_step}@{series.max_wall_time}"}
            for run, tags in sorted(self._data.list_tensors(**self._scope(request)).items())
            for tag, series in sorted(tags.items())
        ]

    def _read(self, request: Request) -> dict[str, History]:
        """Every run's history at the stage that the request names."""
        stage, scope = request.args.get("tag", ""), self._scope(request)
        tags = {tag for tags in self._data.list_tensors(**scope).values() for tag in tags if _split(tag)[0] == stage}
        only = provider.RunTagFilter(tags=sorted(tags))
        return _by_run(self._data.read_tensors(**scope, downsample=_MAX_STEPS, run_tag_filter=only) if tags else {})

    def _entries(self, request: Request) -> list[Entry]:
        return self._read(request).get(request.args.get("run", ""), History([])).entries

    def _history(self, request: Request) -> list[dict[str, Any]]:
        """Describe one run's summaries, for the epoch slider and the chart over epochs."""
        unused = {"lowest": None, "sensitivity": None, "grouping": None}
        return [_describe(entry, request.args.get("label")) | unused for entry in self._entries(request)]

    def _newest(self, request: Request) -> list[dict[str, Any]]:
        """Describe each run's newest summary, for the table of runs."""
        return [
            _describe(entries[-1], request.args.get("label")) | {"run": run, "repairs": repairs, "resumes": resumes}
            for run, (entries, repairs, resumes) in self._read(request).items()
        ]

    def _summary(self, request: Request) -> dict[str, Any]:
        """Give one label's summary, with only the costs of the other labels."""
        blobs = {entry.key: entry.blob for entry in self._entries(request)}
        try:
            whole = decode(blobs[request.args["key"]])
        except KeyError:
            return {"error": "TensorBoard has dropped this step. Keep more with --samples_per_plugin selective=1000."}
        except SummaryError as error:
            return {"error": str(error)}
        return {"summary": {**by_label(whole).get(request.args.get("label", ""), whole), "labels": label_costs(whole)}}


def _split(tag: str) -> tuple[str, str | None]:
    """Return the stage's own tag, and which use of a repair this tag is of, if any."""
    match = _TAG.fullmatch(tag)
    return (tag, None) if match is None else (f"{match['stage']}/summary", match["variant"])


def _by_run(data: Mapping[str, Mapping[str, Sequence[Any]]]) -> dict[str, History]:
    """Gather the histories. A repaired variant is a run of its own. A resumed run takes in its parent's."""
    runs: dict[str, History] = {}
    for run, tags in data.items():
        for tag, series in tags.items():
            variant = _split(tag)[1]
            name, repairs = run, None
            if variant is not None:
                name, repairs = f"{run} + {variant.replace('_', ' ')}", run
                if name in data:
                    name += " (repair)"
            runs.setdefault(name, History([], repairs)).entries.extend(_entries(series))
    for history in runs.values():
        distinct = {(entry.step, entry.blob): entry for entry in history.entries}.values()  # a test is stored twice
        history.entries[:] = sorted(distinct, key=lambda entry: entry[:2])
    runs = {name: history for name, history in runs.items() if history.entries}

    trained = sorted((name for name in runs if runs[name].repairs is None), key=lambda name: runs[name].entries[0].time)
    owners = {_digest(entry.blob, None).get("id"): name for name in trained for entry in runs[name].entries}
    for name in trained:
        first = _digest(runs[name].entries[0].blob, None)
        parent = owners.get(first.get("parent") or "", name)
        if parent != name and first["epoch"] is not None:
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
    """A run takes its parent's place only if it is the same training: beside it, by the same method, and no branch.

    It is a branch if the parent has any result from after the checkpoint, however far the new run has come since.
    """
    first = own.entries[0]
    earlier = [entry for entry in parent.entries if _precedes(entry, first)]
    methods = ["dro" in _digest(each.entries[-1].blob, None).get("remedies", ()) for each in (parent, own)]
    is_beside = PurePath(parent_name).parent == PurePath(name).parent
    if is_beside and methods[0] == methods[1] and len(earlier) == len(parent.entries):
        return History(earlier + own.entries, resumes=(*parent.resumes, parent_name))
    return History([entry._replace(source=entry.source or parent_name) for entry in earlier] + own.entries)


def _precedes(entry: Entry, first: Entry) -> bool:
    """Whether a parent's result is from before the checkpoint. Steps alone mislead if a run validates rarely."""
    look, first_look = (_digest(each.blob, None).get("look") for each in (entry, first))
    return entry.step < first.step and (look is None or first_look is None or look < first_look)


def _describe(entry: Entry, label: str | None) -> dict[str, Any]:
    return {
        "key": entry.key,
        "step": entry.step,
        "time": entry.time,
        "source": entry.source,
        **_digest(entry.blob, label),
    }


@lru_cache(maxsize=4096)
def _digest(blob: bytes, label: str | None) -> dict[str, Any]:
    """What the epoch slider, the chart over epochs and the table of runs need from one summary."""
    try:
        whole = decode(blob)
    except SummaryError as error:
        return {"error": str(error)}
    summary: Any = by_label(whole).get(label or "", whole)
    worst = summary["groups"][summary["worst"]]
    shared = ("epoch", "look", "parent", "problem", "requested", "label", "remedies", "weighted")
    return {
        **{key: summary[key] for key in shared},
        **{key: summary[key] for key in ("status", "status_coverage")},
        **{key: worst[key] for key in ("name", "accuracy", "agnostic")},
        "grouping": _grouping(summary),
        "id": summary["run"],
        "losses": summary["repair"]["losses"] if summary["repair"] else [],
        "average": summary["accuracy"],
        "sensitivity": summary["rates"].get("sensitivity"),
        "lowest": _lowest_with_intervals(summary),
    }


def _grouping(summary: Any) -> str:
    """A text that is the same for runs with the same groups. Of very many groups, only the number is known."""
    names = sorted(group["name"] for group in summary["groups"])
    return json.dumps(names if len(names) == summary["num_groups"] else summary["num_groups"])


def _lowest_with_intervals(summary: Any) -> list[dict[str, Any]]:
    """Give the lowest group at each coverage, with its interval if it is one of the groups that are stored."""
    groups = {group["name"]: group for group in summary["groups"]}
    points = []
    for at, lowest in enumerate(summary["lowest"]):
        group = groups.get(lowest["name"])
        points.append(lowest | {"low": group["low"][at], "high": group["high"][at]} if group else lowest)
    return points
