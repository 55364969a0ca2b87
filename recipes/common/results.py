"""Writing a tested run's predictions, summary and figure."""

import csv
import io
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from lightning_selective import SelectiveCallback
from lightning_selective.display.figure import overview, to_png
from lightning_selective.display.summarize import summarize_repair, summarize_report
from lightning_selective.display.tables import text_table
from lightning_selective.files import write_file
from recipes.common.recipe import Examples

RESULTS_VERSION = 1


def write_results(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Replace a run's results. All the new files are written before any old one is touched."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".results") as staging:
        for name, content in files.items():
            write_file(Path(staging, name), content)
        (folder / "head.safetensors").unlink(missing_ok=True)  # it was fitted to the earlier weights
        for name in sorted(files, key=lambda name: name == "summary.json"):  # the summary marks a finished run
            Path(staging, name).replace(folder / name)


def row_columns(examples: Examples, ids: np.ndarray) -> dict[str, np.ndarray]:
    """What predictions.csv says of each row, apart from its group. A study has the lowest id of its images."""
    if examples.study is not None:
        lowest: dict[str, str] = {}
        for study, row_id in zip(examples.study, ids, strict=True):
            lowest[study] = min(row_id, lowest.get(study, row_id))
        ids = np.array([lowest[study] for study in examples.study])
    if examples.cluster is None:
        return {"id": ids}
    # As numbers, so that the file names nobody.
    return {"id": ids, "cluster": np.unique(np.array(examples.cluster, dtype=object), return_inverse=True)[1]}


class TestRecorder(SelectiveCallback):
    """The callback, also making the run's files of what it counted. They are in ``files`` after a usable test."""

    __test__ = False

    def __init__(self, run: dict[str, Any], columns: dict[str, np.ndarray], **options: Any) -> None:
        super().__init__(**options)
        self.run, self.columns = run, columns
        self.files: dict[str, str | bytes] = {}
        self.audit: list[str] = []
        self.rows: list[dict[str, Tensor]] = []

    def on_predictions(self, stage: str, dataloader_idx: int, batch: Any, rows: dict[str, Tensor]) -> None:
        if stage != "test":
            return
        rows = {**rows, "row": batch["row"][: len(rows["target"])], "logits": rows["logits"].float()}
        self.rows.append({name: column.cpu() for name, column in rows.items()})

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        ranks: list[Any] = [self.rows] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(ranks, self.rows)
        if not trainer.is_global_zero or self.report is None or self.curves is None:
            return
        columns = self._predictions([batch for rows in ranks for batch in rows])
        self.files["predictions.csv"] = _as_csv(columns)
        weights = None
        if self.group_weights is not None:
            weights = dict(zip(self.group_names, self.group_weights, strict=True))
        self.audit = self._audit_arguments(columns, weights)
        summary = summarize_report(self.report)
        prefix = "test_selective/"
        logged = {
            key[len(prefix) :]: value for key, value in trainer.callback_metrics.items() if key.startswith(prefix)
        }
        metrics = {key: None if value.isnan() else round(float(value), 6) for key, value in logged.items()}
        results = {"version": RESULTS_VERSION, **self.run, "test": metrics, "curves": summary}
        results |= {"group_weights": weights, "audit": self.audit}
        if self.head is not None and self.report.second_opinion is not None and self.report.refit is not None:
            results["repair"] = {use.replace("_", " "): each for use, each in summarize_repair(self.report).items()}
            state = {key: value.contiguous() for key, value in self.head.state_dict().items()}
            self.files["head.safetensors"] = save(state)
        self.files["figure.png"] = to_png(overview(summary))
        self.files["summary.json"] = json.dumps(results, allow_nan=False)
        print(f"\n{text_table(summary, 0.8)}")

    def _group_columns(self, groups: Any) -> dict[str, Any]:
        if groups.ndim == 2 and self.groups is not None and not self.groups.flags:  # each row is in just one
            groups = groups.argmax(1)
        if groups.ndim == 1:
            return {"group": [self.group_names[group] for group in groups]}
        return dict(zip(self.group_names, groups.T.astype(int), strict=True))

    def _predictions(self, batches: list[dict[str, Tensor]]) -> dict[str, Any]:
        """The columns of predictions.csv. They are sorted by id, so runs on the same test rows match line by line."""
        rows = torch.cat([batch["row"] for batch in batches]).numpy()
        order = np.lexsort((rows, self.columns["id"][rows]))
        joined = {name: torch.cat([batch[name] for batch in batches]).numpy()[order] for name in batches[0]}
        columns = {
            "row": joined["row"],
            "target": joined["target"],
            **self._group_columns(joined["group"]),
            **{f"logit_{label}": column for label, column in enumerate(joined["logits"].T)},
        }
        if "confidence" in joined:
            columns["confidence"] = joined["confidence"]
        return columns | {name: column[joined["row"]] for name, column in self.columns.items()}

    def _audit_arguments(self, columns: dict[str, Any], weights: dict[str, float] | None) -> list[str]:
        """With these, the audit of predictions.csv gives the run's own numbers."""
        logits = [name for name in columns if name.startswith("logit_") and name not in self.group_names]
        arguments = ["predictions.csv", "--logits", *logits, "--target", "target"]
        if "group" in columns:
            arguments += ["--group", "group"]
        else:
            arguments += ["--flag", *self.group_names]
        for name in ("confidence", "cluster"):
            if name in columns:
                arguments += [f"--{name}", name]
        if weights is not None:
            tested = set(columns["group"])
            arguments += ["--group-weights", *(f"{name}={weights[name]}" for name in weights if name in tested)]
        return arguments


def _as_csv(columns: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(map(str, row) for row in zip(*columns.values(), strict=True))
    return text.getvalue()
