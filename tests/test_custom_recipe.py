"""The recipe for one's own table, and what the recipes need for any data on any system."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import layouts
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from toys import assert_close

from lightning_selective import SelectiveCallback
from recipes import custom, waterbirds
from recipes.common import config, data, download, models
from recipes.common.main import main
from recipes.common.recipe import Examples

pytest.importorskip("timm")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*absent from most")

COLUMNS = ["--data", "table.csv", "--label", "topic", "--attribute", "site"]
TEXTS = [*COLUMNS, "--text", "comment"]
IMAGES = [*COLUMNS, "--image", "path", "--model", "test_resnet", "--pretrained", "false", "--image_size", "32"]
QUICK = ["--epochs", "1", "--workers", "0", "--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false"]


@pytest.fixture
def table():
    """Three classes in words, at three sites in numbers, with three rows for each patient."""
    rows = np.arange(90)
    table = pd.DataFrame(
        {
            "comment": [f"cat {row}" for row in rows],
            "path": [f"{row}.png" for row in rows],
            "topic": np.array(["news", "art", "sport"])[rows % 3],
            "site": np.array([10, 2, 7])[rows // 3 % 3],
            "patient": [f"p{row // 3}" for row in rows],
            "part": np.repeat(["train", "val", "test"], 30),
        }
    )
    table.to_csv("table.csv", index=False)
    return table


def read(*arguments):
    return custom.read(Path("table.csv"), config.parse(custom.RECIPE, [*TEXTS, *arguments])[0])


def results():
    return json.loads(Path("out/summary.json").read_text()), pd.read_csv("out/predictions.csv").sort_values("row")


def test_dro_on_texts_reports_each_class_at_each_site_with_its_clusters(table, monkeypatch):
    reports = []
    monkeypatch.setattr(SelectiveCallback, "on_validation_end", lambda self, *_: reports.append(self.report))
    layouts.tiny_bert("bert")
    options = ["--model", "bert", "--method", "dro", "--split", "part", "--cluster", "patient", "--output", "out"]
    main(custom.RECIPE, [*TEXTS, *QUICK, *options])
    summary, predictions = results()
    tested = table.iloc[predictions["row"]]
    assert predictions["row"].tolist() == list(range(60, 90))
    assert predictions["group"].tolist() == (tested["topic"] + "/" + tested["site"].astype(str)).tolist()
    assert predictions["cluster"].factorize()[0].tolist() == tested["patient"].factorize()[0].tolist()
    is_right = predictions.filter(like="logit_").to_numpy().argmax(1) == predictions["target"]
    assert_close(summary["test"]["worst_group_accuracy"], is_right.groupby(predictions["group"]).mean().min())
    assert reports[-1].held_out.clusters.unique(return_counts=True)[1].tolist() == [3] * 10


def test_images_are_found_beside_the_table_and_a_group_may_be_empty(table):
    table = table[(table["topic"] != "art") | (table["site"] != 2)]
    Path("data").mkdir()
    table.to_csv("data/table.csv", index=False)
    for name in table["path"][1:]:
        Image.new("RGB", (8, 8)).save(f"data/{name}")
    arguments = [*IMAGES, *QUICK, "--data", "data/table.csv", "--split", "part", "--method", "dro", "--output", "out"]
    with pytest.raises(SystemExit, match=r"table.csv, line 2: .*0.png"):
        main(custom.RECIPE, arguments)
    main(custom.RECIPE, [*arguments, "--skip_missing_images"])
    tested = table[table["part"] == "test"]
    assert results()[1]["group"].tolist() == (tested["topic"] + "/" + tested["site"].astype(str)).tolist()


@pytest.mark.parametrize(("unit", "options"), [("comment", []), ("patient", ["--cluster", "patient"])])
def test_seeded_splits_keep_units_whole_in_any_order_of_the_rows(table, unit, options):
    table = pd.concat([table, table[:20]], ignore_index=True)
    table.to_csv("table.csv", index=False)
    table["split"] = read(*options).split
    assert (table.groupby(unit)["split"].nunique() == 1).all()
    assert table.drop_duplicates(unit)["split"].value_counts(normalize=True).to_dict() == {0: 0.6, 1: 0.2, 2: 0.2}
    assert (read(*options, "--split_seed", "1").split != table["split"]).any()
    shuffled = table.sample(frac=1, random_state=0)
    shuffled.drop(columns="split").to_csv("table.csv", index=False)
    assert read(*options).split.tolist() == shuffled["split"].tolist()


def test_a_number_is_one_value_however_it_is_written(table):
    table.assign(site=["2", "2.0", "10"] * 30).to_csv("table.csv", index=False)
    examples = read()
    assert examples.names["attributes"] == ("2", "10")
    assert examples.attribute.tolist() == [0, 0, 1] * 30


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("topic", "", "missing value"),
        ("topic", "sprot", "class without training rows"),
        ("site", "NaN", "missing value"),
        ("site", "-100", "missing value"),
        ("part", "holdout", "not one of train"),
        ("patient", "p0", "in another split"),
        ("path", "./0.png", "in another split"),
    ],
)
def test_a_bad_row_is_named_before_training(table, column, value, problem):
    table = table.astype(str)
    table.loc[80, column] = value
    table.to_csv("table.csv", index=False)
    with pytest.raises(SystemExit, match=f"table.csv, line 82, column '{column}'.*{problem}"):
        main(custom.RECIPE, [*IMAGES, "--split", "part", "--cluster", "patient"])
    assert not Path("runs").exists()


def test_a_recipe_may_have_a_third_attribute_value(capsys):
    label, site = np.repeat([[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]], [1, 2, 3, 4, 5, 6], axis=1)
    examples = Examples([], label, site, np.zeros_like(label))
    recipe = replace(waterbirds.RECIPE, attributes=("a", "b", "c"), read=lambda *_: examples)
    main(recipe, ["--data", "data", "--inspect"])
    assert json.loads(capsys.readouterr().out)["train"] == [1, 2, 3, 4, 5, 6]
    assert np.bincount(examples.group).tolist() == [1, 2, 3, 4, 5, 6]


def test_mc_dropout_scores_the_image_that_the_plain_pass_chose():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 2)).eval()
    images = torch.randn(40, 8)
    chosen = 2 * torch.arange(20) + network(images).softmax(1)[:, 1].view(20, 2).argmax(1)
    label = np.arange(40) // 2 % 2
    options = SimpleNamespace(seed=0, balanced=False, batch_size=20, laptop=True)

    def confidences(rows):
        examples = Examples(images.numpy(), label, label, np.full(40, 2), study=np.arange(40) // 2).only(rows)
        loaders = data.Data(examples, examples.inputs, data.stack_features, options)
        seen = []
        callback = SelectiveCallback(confidence="mc_dropout", figure=False, verbose=False)
        callback.on_predictions = lambda stage, index, batch, rows: seen.append(rows["confidence"])
        trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[callback])
        torch.manual_seed(0)
        trainer.test(models.Classifier(network, 0, 0, False), datamodule=loaders, verbose=False)
        return torch.cat(seen)

    assert torch.equal(confidences(np.arange(40)), confidences(chosen.numpy()))


def test_an_archive_unpacks_under_names_that_windows_allows():
    names = {
        "birds/Icon\r": "birds/Icon%0D",
        "birds/what?.txt": "birds/what%3F.txt",
        "etc./aux.csv": "etc%2E/%61ux.csv",
        "001.Albatross/console 1.jpg": "001.Albatross/console 1.jpg",
    }
    with tarfile.open("archive.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    download._unpack(Path("archive.tar"), Path("out"))
    found = {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()}
    assert found == set(names.values())


AS_ON_WINDOWS = """
import os, sys
from lightning_selective.cli import main

def refuse_to_reopen(event, arguments):
    if event == "open" and str(arguments[0]).startswith(os.environ["TMPDIR"]) and os.path.isfile(arguments[0]):
        raise PermissionError("The file is in use by another process")

sys.addaudithook(refuse_to_reopen)
sys.exit(main(["audit", "-", "--logits", "a", "b", "--target", "target", "--group", "site"]))
"""


def test_the_audit_reads_a_pipe_without_reopening_a_temporary_file():
    Path("scratch").mkdir()
    environment = {**os.environ, "TMPDIR": os.path.abspath("scratch"), "PYTHONPATH": os.pathsep.join(sys.path)}
    rows = b"a,b,target,site\n" + b"2,0,0,x\n0,1,1,y\n3,0,0,y\n1,0,1,x\n" * 10
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], input=rows, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert b"75.0" in done.stdout
