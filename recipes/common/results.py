"""Writing a tested run's predictions, summary and figure."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from lightning_selective import SelectiveCallback
from lightning_selective.display.figure import overview, to_png
from lightning_selective.display.summarize import summarize_repair, summarize_report
from lightning_selective.display.tables import text_table
from lightning_selective.files import write_file

RESULTS_VERSION = 1


class TestRecorder(SelectiveCallback):
    """The callback, also saving what it counted."""

    __test__ = False

    def __init__(self, folder: Path, run: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.folder, self.run = folder, run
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
        self._write_predictions([batch for rows in ranks for batch in rows])
        summary = summarize_report(self.report)
        prefix = "test_selective/"
        logged = {
            key[len(prefix) :]: value for key, value in trainer.callback_metrics.items() if key.startswith(prefix)
        }
        metrics = {key: None if value.isnan() else round(float(value), 6) for key, value in logged.items()}
        results = {"version": RESULTS_VERSION, **self.run, "test": metrics, "curves": summary}
        if self.head is not None and self.report.second_opinion is not None and self.report.refit is not None:
            results["repair"] = {use.replace("_", " "): each for use, each in summarize_repair(self.report).items()}
            state = {key: value.contiguous() for key, value in self.head.state_dict().items()}
            write_file(self.folder / "head.safetensors", save(state))
        write_file(self.folder / "figure.png", to_png(overview(summary)))
        write_file(self.folder / "summary.json", json.dumps(results, allow_nan=False))
        print(f"\n{text_table(summary, 0.8)}")

    def _group_columns(self, groups: Any) -> dict[str, Any]:
        if groups.ndim == 1:
            return {"group": [self.group_names[group] for group in groups]}
        return dict(zip(self.group_names, groups.T.astype(int), strict=True))

    def _write_predictions(self, batches: list[dict[str, Tensor]]) -> None:
        order = torch.cat([batch["row"] for batch in batches]).argsort()
        joined = {name: torch.cat([batch[name] for batch in batches])[order].numpy() for name in batches[0]}
        columns = {
            "row": joined["row"],
            "target": joined["target"],
            **self._group_columns(joined["group"]),
            **{f"logit_{label}": column for label, column in enumerate(joined["logits"].T)},
            **({"confidence": joined["confidence"]} if "confidence" in joined else {}),
        }
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(columns)
        writer.writerows(map(str, row) for row in zip(*columns.values(), strict=True))
        write_file(self.folder / "predictions.csv", text.getvalue())
