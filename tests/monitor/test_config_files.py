"""What a YAML file and LightningCLI's commands must be enough for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split
from toys import (
    Model,
    assert_close,
    assert_monitored,
    data,
    loader,
    quiet,
    shortcut_model,
    shortcut_rows,
    trainer,
    watch,
    weights,
)

from lightning_selective import Groups, SelectiveCallback

TESTS = Path(__file__).parents[1]
VAL, TEST = shortcut_rows(600, 1, 0.7), shortcut_rows(400, 2, 0.5)

SCRIPT = """
import json
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI
from toys import Model, loader, shortcut_rows

class Net(Model):
    def __init__(self):
        super().__init__()

class Data(pl.LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            self.train, self.val = shortcut_rows(600, 0, 0.95)[:2], shortcut_rows(600, 1, 0.7)[:2]
        if stage == "test":
            self.test = shortcut_rows(400, 2, 0.5)[:2]

    def train_dataloader(self):
        return loader(*self.train)

    def val_dataloader(self):
        return loader(*self.val, batch_size=200)

    def test_dataloader(self):
        return loader(*self.test, batch_size=200)

cli = LightningCLI(Net, Data, save_config_callback=None)
with open("logged.json", "w") as file:
    json.dump({key: float(value) for key, value in cli.trainer.callback_metrics.items()}, file)
"""
CONFIG = """
seed_everything: 0
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_selective.SelectiveCallback
      init_args:
        groups: {class_path: lightning_selective.Groups, init_args: {attributes: {place: [land, water]}}}
        dataset_groups: {val: val.csv, test: test.parquet}
        repair: true
        figure: false
"""


def places(rows):
    return pd.DataFrame({"place": [["land", "water"][group % 2] for group in rows[2]]})


def test_fit_and_then_test_in_a_new_process_report_the_repair():
    def run(*arguments):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS.parent), str(TESTS)])}
        command = [sys.executable, "main.py", *arguments, "--config", "config.yaml"]
        subprocess.run(command, check=True, env=environment, timeout=200)

    Path("main.py").write_text(SCRIPT)
    Path("config.yaml").write_text(CONFIG)
    places(VAL).to_csv("val.csv", index=False)
    places(TEST).to_parquet("test.parquet")
    run("fit")
    (checkpoint,) = Path("checkpoints").iterdir()
    run("test", "--ckpt_path", str(checkpoint))

    model, tables = Model(), {"val": places(VAL), "test": places(TEST)}
    model.load_state_dict(torch.load(checkpoint)["state_dict"])
    groups = Groups({"place": ["land", "water"]})
    one_process = trainer(SelectiveCallback(groups=groups, dataset_groups=tables, repair=True, figure=False))
    one_process.validate(model, loader(*VAL[:2], batch_size=200), verbose=False)
    (expected,) = one_process.test(model, loader(*TEST[:2], batch_size=200), verbose=False)
    assert any("second_opinion" in key for key in expected)
    assert json.loads(Path("logged.json").read_text()) == pytest.approx(expected, abs=1e-5, nan_ok=True)


class Splits:
    """It draws its validation rows in the ``setup`` of ``stage``, from the global generator."""

    val = None

    def setup(self, stage):
        if stage == self.stage:
            self.val = random_split(TensorDataset(*VAL), [400, 200])[0]
        if stage == "fit" and isinstance(self, Model):
            self.net.weight.data.zero_()  # as when it loads pretrained weights

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=200)

    def test_dataloader(self):
        return loader(*TEST, batch_size=200)


@pytest.mark.parametrize("stage", ["test", "validate", "fit"])
@pytest.mark.parametrize("base", [Model, pl.LightningDataModule])
def test_a_test_alone_refits_on_the_rows_that_fit_would_validate_on(base, stage):
    model, source = shortcut_model(), type("Source", (Splits, base), {"stage": stage})()
    if base is Model:
        source.net, model = model.net, source
    before, expected, callback = weights(model), watch(repair=True), watch(repair=True)
    torch.manual_seed(5)
    val = DataLoader(random_split(TensorDataset(*VAL), [400, 200])[0], batch_size=200)
    trainer(expected).validate(shortcut_model(), val, verbose=False)

    torch.manual_seed(5)
    with quiet():
        trainer(callback).test(model, datamodule=None if base is Model else source, verbose=False)
    assert_close(callback.head.weight, expected.head.weight, 1e-5)
    assert callback.report.second_opinion.curves.group_count.equal(TEST[2].bincount())
    assert weights(model).equal(before) and (source.val is None) == (stage != "test")


def test_a_broken_validation_loader_costs_only_the_repair():
    source, callback = type("Source", (Splits, pl.LightningDataModule), {"stage": "never"})(), watch(repair=True)
    with pytest.warns(UserWarning, match="`val_dataloader` gave no batch.*NoneType"):
        trainer(callback).test(shortcut_model(), datamodule=source, verbose=False)
    assert callback.report.problem is None and callback.report.second_opinion is None


X, Y, G = data(50)
COLUMNS = {
    "ids": ({"num_groups": 4}, [0, 1, 2, 3]),
    "names": ({"num_groups": 4, "group_names": ["NA", "None", "é", "a,b"]}, ["NA", "None", "é", "a,b"]),
    "numerals as names": ({"num_groups": 4, "group_names": list("3210")}, list("3210")),
    "versions": ({"groups": Groups({"group": ["1.1", "1.10", "2", "3"]})}, ["1.1", "1.10", "2", "3"]),
    "bands": ({"groups": Groups({"group": [(0, 9), (9, 20), (20, 30), (30, 99)]})}, [0.5, 9, 29.5, 30]),
}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_path_is_read(name, suffix):
    (options, values), path = COLUMNS[name], f"val.{suffix}"
    frame = pd.DataFrame({"group": [values[each] for each in G], "note": "text"})
    getattr(frame, f"to_{suffix}")(path)
    callback = SelectiveCallback(dataset_groups={"val": [path, Path(path)]}, figure=False, **options)
    trainer(callback).validate(model := Model(), [loader(X, Y, shuffle=True), loader(X, Y)], verbose=False)
    for curves in callback.curves_by_loader:
        assert_monitored(curves, model(X), Y, G)


def test_a_bad_file_is_named():
    Path("val.csv").write_text("group,age\n0,1\n1\n")
    with pytest.raises(ValueError, match=r'dataset_groups\["val"\], val.csv.* line 3'):
        watch(dataset_groups={"val": "val.csv"})
    with pytest.raises(ValueError, match=r"absent\.csv cannot be read"):
        watch(dataset_groups={"val": "absent.csv"})


def test_an_assignment_takes_effect_or_raises():
    callback, model = watch(group_key="group", dataset_groups={"val": G * 0}), Model()
    with pytest.raises(TypeError, match="item assignment"):
        callback.dataset_groups["val"] = G
    pd.DataFrame({"group": G}).to_csv("val.csv", index=False)
    callback.dataset_groups = {**callback.dataset_groups, "val": "val.csv"}
    trainer(callback).validate(model, loader(X, Y), verbose=False)
    assert callback.curves.group_count.equal(G.bincount())
    model.setup = lambda stage: setattr(callback, "dataset_groups", {"val": G})
    with pytest.raises(RuntimeError, match="before the run starts"):
        trainer(callback).validate(model, loader(X, Y), verbose=False)


@pytest.mark.parametrize("listed", [["1", "2", "unknown"], ["[0, 40]", "[40, 90]", "unknown"]])
def test_a_file_may_hold_listed_texts_that_look_like_numbers(listed):
    column = [listed[0]] * 100 + [listed[1]] * 300
    pd.DataFrame({"stage": column, "embedding": "[0.1, 0.2]"}).to_csv("val.csv", index=False)
    callback = SelectiveCallback(groups=Groups({"stage": listed}), dataset_groups={"val": "val.csv"}, figure=False)
    trainer(callback).validate(Model(), loader(*TEST[:2], batch_size=200), verbose=False)
    assert callback.reports[0].curves.group_count.tolist() == [100, 300, 0]
