"""The server side of TensorBoard's "Selective" tab. It imports neither torch nor Lightning.

The tab polls ``/runs``. When that changes, it asks for each run's ``/newest`` result, for the ``/history`` of the runs
that it shows, and for one whole ``/summary`` of each.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request

from lightning_selective.display.page import MEDIA_TYPES, web_files
from lightning_selective.display.summary import PLUGIN_NAME, SummaryError, by_label, decode

_MAX_STEPS = 1000
# What may stand between a stage's name and the end of a tag: the use of a repair, and the id of a test.
_TAG_ENDING = re.compile(r"(/(?P<use>second_opinion|refit))?(/summary(/\w+)?)?$")
_IN_BRIEF = (
    "epoch",
    "look",
    "parent",
    "problem",
    "requested",
    "label",
    "remedies",
    "weighted",
    "status",
    "status_coverage",
    "lowest",
    "repair",
)


class Result(NamedTuple):
    """One stored summary of a run."""

    step: int
    time: float
    blob: bytes
    brief: dict[str, Any]
    """What the tab's lists need of it: see `_brief`. With several labels, it is of the most urgent."""

    def describe(self, label: str) -> dict[str, Any]:
        return self.brief | _brief(self.blob, label)


@dataclass
class History:
    """The results of one run at one stage, from the oldest."""

    results: list[Result] = field(default_factory=list)
    repairs: str | None = None
    """The run of which this is a repaired variant."""
    resumes: tuple[str, ...] = ()
    """The runs that this one took the place of."""


class SelectivePlugin(TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: TBContext) -> None:
        self._data = context.data_provider

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself once a run has data for it

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/tab.js", tab_name="Selective")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = [*web_files(), "runs", "newest", "history", "summary"]
        return {f"/{route}": Request.application(partial(self._respond, route)) for route in routes}

    def _respond(self, route: str, request: Request) -> Any:
        if route in web_files():
            return Respond(request, web_files()[route], MEDIA_TYPES[PurePath(route).suffix])
        return Respond(request, json.dumps(self._answer(route, request)), "application/json")

    def _answer(self, route: str, request: Request) -> Any:
        scope = {
            "ctx": plugin_util.context(request.environ),
            "experiment_id": plugin_util.experiment_id(request.environ),
            "plugin_name": PLUGIN_NAME,
        }
        listed = self._data.list_tensors(**scope)
        if route == "runs":  # a stamp changes when there is something new
            return [
                {"run": run, "tag": _stage(tag), "stamp": f"{tag}@{series.max_step}@{series.max_wall_time}"}
                for run in sorted(listed)
                for tag, series in sorted(listed[run].items())
            ]

        asked = defaultdict(str, request.args.items())
        tags = [tag for run in listed for tag in listed[run] if _stage(tag) == asked["tag"]]
        data = self._data.read_tensors(**scope, downsample=_MAX_STEPS, run_tag_filter=RunTagFilter(tags=tags))
        runs, label = _histories(data if tags else {}), asked["label"]
        if route == "newest":
            return [
                each.results[-1].describe(label) | {"run": run, "repairs": each.repairs, "resumes": each.resumes}
                for run, each in runs.items()
            ]

        results = runs.get(asked["run"], History()).results
        if route == "history":  # only the table of runs needs `lowest`, which is large
            return [result.describe(label) | {"lowest": None} for result in results]
        for result in results:
            if result.brief["key"] == asked["key"]:
                return result.brief if "error" in result.brief else {"whole": decode(result.blob)}
        return {"error": "TensorBoard has dropped this step. Keep more with --samples_per_plugin selective=1000."}


def _stage(tag: str) -> str:
    """The tag of the model as trained, for that of a repair or of one test."""
    return _TAG_ENDING.sub("/summary", tag, 1)


def _histories(data: dict[str, dict[str, list[Any]]]) -> dict[str, History]:
    """Gather TensorBoard's series by run and tag. Each use of a repair is a run of its own."""
    runs: dict[str, History] = defaultdict(History)
    for run, tags in data.items():
        for tag, series in tags.items():
            use = _TAG_ENDING.findall(tag)[0][1]
            name = f"{run} + {use.replace('_', ' ')}" if use else run
            if use and name in data:
                name += " (repair)"
            for datum in series:
                runs[name].repairs = run if use else None
                runs[name].results.append(_result(datum))
    for history in runs.values():
        # A test is stored twice, and a step that is written again replaces the earlier one.
        newest = {(result.step, result.brief.get("id")): result for result in sorted(history.results)}
        history.results = sorted(newest.values())

    trained = sorted((name for name in runs if not runs[name].repairs), key=lambda name: runs[name].results[0].time)
    owners = {result.brief.get("id"): name for name in trained for result in runs[name].results}
    for name in trained:
        first = runs[name].results[0].brief
        parent = owners.get(first.get("parent") or "", name)
        if parent != name and first["epoch"] is not None:
            _continue(runs, parent, name)
    replaced = {name for history in runs.values() for name in history.resumes}
    return {name: runs[name] for name in runs if name not in replaced}


def _continue(runs: dict[str, History], parent_name: str, name: str) -> None:
    """Start a resumed run's history with its parent's results from before the checkpoint.

    It takes the parent's place only if it is the same training: beside it, by the same method, and no branch. It is a
    branch if the parent has any result from after the checkpoint, however far the new run has come since.
    """
    parent, own = runs[parent_name], runs[name]
    first = own.results[0]
    # Steps alone mislead if a run validates rarely, so the validations' numbers count too.
    earlier = [
        result
        for result in parent.results
        if result.step < first.step and (result.brief.get("look") or 0) < (first.brief["look"] or 0)
    ]
    methods = {"dro" in each.results[-1].brief.get("remedies", ()) for each in (parent, own)}
    if PurePath(parent_name).parent == PurePath(name).parent and len(methods) == 1 and earlier == parent.results:
        own.resumes = (*parent.resumes, parent_name)
    else:
        earlier = [result._replace(brief={"source": parent_name} | result.brief) for result in earlier]
    own.results = earlier + own.results


def _result(datum: Any) -> Result:
    step, time, blob = datum.step, datum.wall_time, datum.numpy.item()
    place = {"step": step, "time": time, "key": f"{step}@{time:.4f}"}
    return Result(step, time, blob, _brief(blob, "") | place)


@lru_cache(maxsize=4096)
def _brief(blob: bytes, label: str) -> dict[str, Any]:
    """What the epoch slider, the chart over epochs and the table of runs need from one summary."""
    try:
        whole = decode(blob)
    except SummaryError as error:
        return {"error": str(error)}
    summary: Any = by_label(whole).get(label, whole)
    worst, names = summary["groups"][summary["worst"]], sorted(group["name"] for group in summary["groups"])
    return {
        **{key: summary[key] for key in _IN_BRIEF},
        **{key: worst[key] for key in ("name", "accuracy", "agnostic")},
        "id": summary["run"],
        "average": summary["accuracy"],
        "sensitivity": summary["rates"].get("sensitivity"),
        # This is the same for runs with the same groups. Of very many groups, only the number is known.
        "grouping": str(names if len(names) == summary["num_groups"] else summary["num_groups"]),
    }
