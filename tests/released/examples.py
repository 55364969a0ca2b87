"""Runs the examples of a page of the docs."""

import re

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toys import Model, loader, shortcut_model, shortcut_rows

import lightning_selective
from released import FIXTURES

RELEASED_PAGES = {path.name: path for path in (FIXTURES / "examples_of_0_3").glob("*.md")}


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text("utf-8"), re.M | re.S)


def readers_own_objects(page):
    """What the page says that the reader already has."""
    rows = {"train": shortcut_rows(200, 0), "val": shortcut_rows(1000, 1, 0.7), "test": shortcut_rows(3000, 2, 0.7)}
    names = {f"{stage}_loader": loader(*columns, batch_size=200) for stage, columns in rows.items()}
    names |= {"model": shortcut_model(), "MyModule": Model, "val_groups": rows["val"][2]}
    if page in ("README.md", "finding.md"):
        names["model"] = shortcut_model(lean=2.5)  # the repair must leave each group better than guessing
    if page == "callback.md":
        names["model"] = Model(net=nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 2)))
    for stage, (x, _, groups) in rows.items():
        table = pd.DataFrame(x[:, 2:5].sigmoid().numpy(), columns=["male", "female", "muslim"])
        names[f"{stage}_table"] = table.assign(place=groups.numpy() % 2)
    x, findings = rows["test"][0], (rows["test"][0][:, 2:4] > 1).float()
    frame = pd.DataFrame({"sex": ["F", "M"] * 1500, "view": "PA", "patient": np.arange(3000) // 3})
    frame["age"] = 20 + frame.patient % 70
    names |= {"xray_table": frame, "frame": frame, "logits": x[:, 0], "target": rows["test"][1], "images": x[:5]}
    names["xray_model"] = Model(lambda m, b: nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    if page == "triage.md":
        for at, label in enumerate(["Effusion", "Pneumothorax"]):
            frame[f"prob_{label}"], frame[f"y_{label}"] = (x[:, 2 + at] + x[:, 5] - 1).sigmoid(), findings[:, at]
        frame.to_csv("predictions.csv")
        names["effusion_model"], names["findings_model"] = (
            nn.Sequential(nn.Linear(6, n), nn.Sigmoid()) for n in (1, 2)
        )
    if page == "answers.md":
        columns = {"task": frame.sex, "correct_Llama3-70b": x[:, 2] + x[:, 3] > -1, "logodds_Llama3-70b": x[:, 2]}
        pd.DataFrame(columns).to_csv("answers.csv.gz")
        try:
            pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        except OSError:
            pytest.skip("distilbert/distilgpt2 cannot be loaded")
    if page == "loops.md":
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        names["bert"] = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
        sentences = [{"input_ids": [1 + row % 7, 8], "label": row % 2, "site": "ab"[row // 8]} for row in range(16)]
        names["train_dataset"] = names["eval_dataset"] = sentences
    return names | {"xray_loader": loader(x, findings, batch_size=500)}


def run_python(path, monkeypatch):
    page = path.name
    monkeypatch.setitem(lightning_selective.SelectiveCallback.__init__.__kwdefaults__, "figure", False)  # for speed
    names = {"__name__": "snippet", **({} if page == "tutorial.md" else readers_own_objects(page))}
    for snippet in blocks(path, "python"):
        exec(compile(snippet, page, "exec"), names)
    for run, steps in {"loop": [0, 1], "bert": [2, 4]}.items() if page == "loops.md" else ():
        events = EventAccumulator(f"runs/{run}").Reload()
        assert [each.step for each in events.Tensors("val_selective/summary")] == steps


def check_yaml(path):
    import yaml
    from jsonargparse import ArgumentParser

    (callback,) = yaml.safe_load(*blocks(path, "yaml"))["trainer"]["callbacks"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=lightning_selective.SelectiveCallback)
    build = getattr(parser, "instantiate", None) or parser.instantiate_classes
    built = build(parser.parse_object({"callback": callback})).callback
    assert built.dro.step_size == 0.05 and built.group_names == ("sex=F", "sex=M", "smoker")
