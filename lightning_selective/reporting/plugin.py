"""The server side of TensorBoard's "Selective" tab. It imports neither torch nor Lightning."""

import json
from functools import lru_cache, partial
from typing import Any

from tensorboard import errors, plugin_util
from tensorboard.backend import http_util
from tensorboard.data import provider
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from lightning_selective.reporting.page import MEDIA_TYPES, web_files
from lightning_selective.reporting.summary import PLUGIN_NAME, SummaryError, decode

_MAX_STEPS = 1000


def _blob(datum: Any) -> bytes:
    value = datum.numpy.item() if datum.numpy.size == 1 else None
    return value if isinstance(value, bytes) else b""


@lru_cache(maxsize=512)
def _digest(blob: bytes) -> dict[str, Any]:
    """What the epoch slider and the chart over epochs need from one summary."""
    try:
        summary = decode(blob)
    except SummaryError as error:
        return {"error": str(error)}
    worst = summary["groups"][summary["worst"]]
    return {
        "epoch": summary["epoch"],
        "requested": summary["requested"],
        **{key: dict(worst)[key] for key in ("name", "accuracy", "agnostic")},
    }


class SelectivePlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._data = context.data_provider

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself once a run has data for it

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/tab.js", tab_name="Selective")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {f"/{name}": partial(self._file, name, text) for name, text in web_files().items()}
        routes |= {"/runs": partial(self._json, self._runs), "/history": partial(self._json, self._history)}
        routes["/summary"] = partial(self._json, self._summary)
        return {path: wrappers.Request.application(handler) for path, handler in routes.items()}

    @staticmethod
    def _file(name: str, text: str, request: wrappers.Request) -> Any:
        return http_util.Respond(request, text, MEDIA_TYPES[name.rpartition(".")[2]])

    @staticmethod
    def _json(answer: Any, request: wrappers.Request) -> Any:
        return http_util.Respond(request, json.dumps(answer(request)), "application/json")

    def _scope(self, request: wrappers.Request) -> dict[str, Any]:
        environ = request.environ
        return {
            "ctx": plugin_util.context(environ),
            "experiment_id": plugin_util.experiment_id(environ),
            "plugin_name": PLUGIN_NAME,
        }

    def _runs(self, request: wrappers.Request) -> list[dict[str, Any]]:
        """Each run's tags, with a stamp that changes when there is something new."""
        return [
            {"run": run, "tag": tag, "stamp": f"{series.max_step}@{series.max_wall_time}"}
            for run, tags in sorted(self._data.list_tensors(**self._scope(request)).items())
            for tag, series in sorted(tags.items())
        ]

    def _read(self, request: wrappers.Request) -> list[Any]:
        run, tag = request.args.get("run", ""), request.args.get("tag", "")
        only = provider.RunTagFilter(runs=[run], tags=[tag])
        data = self._data.read_tensors(**self._scope(request), downsample=_MAX_STEPS, run_tag_filter=only)
        if not (found := data.get(run, {}).get(tag)):
            raise errors.NotFoundError("This run has no such summary.")
        return list({datum.step: datum for datum in found}.values())

    def _history(self, request: wrappers.Request) -> list[dict[str, Any]]:
        return [{"step": datum.step, **_digest(_blob(datum))} for datum in self._read(request)]

    def _summary(self, request: wrappers.Request) -> dict[str, Any]:
        found = [datum for datum in self._read(request) if str(datum.step) == request.args.get("step")]
        if not found:
            return {"error": "TensorBoard has dropped this step. Keep more with --samples_per_plugin selective=1000."}
        try:
            return {"summary": decode(_blob(found[0]))}
        except SummaryError as error:
            return {"error": str(error)}
