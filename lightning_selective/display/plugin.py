"""The server side of TensorBoard's "Selective" tab. It imports neither torch nor Lightning."""

import json
from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.data import provider
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from lightning_selective.display import history
from lightning_selective.display.page import MEDIA_TYPES, web_files
from lightning_selective.display.summary import PLUGIN_NAME, SummaryError, decode

_MAX_STEPS = 1000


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
        answers = {"/runs": self._runs, "/history": self._history, "/newest": self._newest, "/summary": self._summary}
        routes |= {path: partial(self._json, answer) for path, answer in answers.items()}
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
        """Each run's stages, with a stamp that changes when there is something new."""
        return [
            {"run": run, "tag": history.split(tag)[0], "stamp": f"{tag}@{series.max_step}@{series.max_wall_time}"}
            for run, tags in sorted(self._data.list_tensors(**self._scope(request)).items())
            for tag, series in sorted(tags.items())
        ]

    def _read(self, request: wrappers.Request) -> dict[str, history.History]:
        """Every run's history at the stage that the request names."""
        stage, scope = request.args.get("tag", ""), self._scope(request)
        tags = {
            tag for tags in self._data.list_tensors(**scope).values() for tag in tags if history.split(tag)[0] == stage
        }
        only = provider.RunTagFilter(tags=sorted(tags))
        return history.by_run(
            self._data.read_tensors(**scope, downsample=_MAX_STEPS, run_tag_filter=only) if tags else {}
        )

    def _entries(self, request: wrappers.Request) -> list[history.Entry]:
        return self._read(request).get(request.args.get("run", ""), history.History([])).entries

    def _history(self, request: wrappers.Request) -> list[dict[str, Any]]:
        entries = self._entries(request)
        return [history.describe(entry, request.args.get("label")) for entry in entries]

    def _newest(self, request: wrappers.Request) -> list[dict[str, Any]]:
        label = request.args.get("label")
        return [history.describe_newest(run, each, label) for run, each in self._read(request).items()]

    def _summary(self, request: wrappers.Request) -> dict[str, Any]:
        entries = self._entries(request)
        found = [entry for entry in entries if entry.key == request.args.get("key")]
        if not found:
            return {"error": "TensorBoard has dropped this step. Keep more with --samples_per_plugin selective=1000."}
        try:
            return {"summary": history.of_label(decode(found[0].blob), request.args.get("label"))}
        except SummaryError as error:
            return {"error": str(error)}
