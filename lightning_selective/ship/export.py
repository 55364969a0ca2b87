"""A `SelectiveModel` as an ONNX file, or in TorchScript."""

import copy
import json
import os
import posixpath
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_selective.certify.rule import Rule, decide
from lightning_selective.files import FilePath, url_of, write_file
from lightning_selective.functional.confidence import predict
from lightning_selective.ship import running


class _Outputs(nn.Module):
    def __init__(self, source: Any, count: int) -> None:
        super().__init__()
        self.source, self.count = source, count

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.source.with_confidence(*inputs)[: self.count]


def write_onnx(source: Any, path: FilePath, example: tuple[Tensor, ...], names: list[str]) -> None:
    rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    outputs = _Outputs(source, len(names))
    with running.evaluation_mode(outputs):
        program = torch.onnx.export(
            outputs, example, output_names=names, dynamic_shapes=(rows,), dynamo=True, verbose=False
        )
    assert program is not None
    graphs: list[Any] = [program.model.graph, *program.model.functions.values()]
    for graph in graphs:
        for node in graph.all_nodes():  # the exporter notes each node's stack trace, with this machine's paths
            node.metadata_props.clear()
            node.doc_string = None
    program.model.metadata_props.update(claim=source.claim, labels=json.dumps(source.labels))

    # Weights over 2 GB go to a second file. Its name is new, so the old model keeps its own until it is replaced.
    destination = url_of(path) or Path(path).as_posix()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, f"{Path(destination).stem}.{uuid.uuid4().hex[:8]}.onnx")
        program.save(os.fspath(model))
        for weights in set(Path(folder).iterdir()) - {model}:
            write_file(posixpath.join(posixpath.dirname(destination), weights.name), weights.read_bytes())
        write_file(destination, model.read_bytes())


class Scriptable(nn.Module):
    """A model and one rule for `torch.jit.script`, which can take neither ``*args`` nor a `Rule`."""

    def __init__(self, model: nn.Module, rule: Rule) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).eval() if running.in_training_mode(model) else model
        self.input_type, self.decision_threshold = rule.input_type, rule.decision_threshold
        self.threshold, self.cuts = rule.threshold, rule.cuts
        self.column = -1 if rule.column is None else rule.column

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        preds = self.model(inputs)
        preds = preds if self.column < 0 else preds[:, self.column]
        prediction, confidence = predict(preds, self.input_type, self.decision_threshold)
        return decide(prediction, confidence, self.threshold, self.cuts)
