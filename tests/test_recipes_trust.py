"""A run tests the rows that it says, keeps its results, and gives numbers that an audit gives too."""

import json
import shlex
import shutil
from pathlib import Path

import layouts
import numpy as np
import pandas as pd
import pytest
import torch
from monitor.test_distributed import run_processes
from PIL import Image
from test_recipes import QUICK, TINY_IMAGES, read, run
from toys import assert_close

from lightning_selective.cli import main as command
from recipes import custom, waterbirds
from recipes.civilcomments import WILDS_IDENTITIES
from recipes.common.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*absent from most", "ignore:.*cannot beat")


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Drawing takes most of a tiny run's time."""
    monkeypatch.setattr("recipes.common.results.overview", lambda summary: None)
    monkeypatch.setattr("recipes.common.results.to_png", lambda figure: b"png")


@pytest.fixture
def table():
    (path,) = layouts.waterbirds(Path("data")).rglob("metadata.csv")
    return path


def birds(*arguments, output="out", epochs=1):
    run("waterbirds", "--output", output, *arguments, epochs=epochs)


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def files(folder="out"):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("events")]
    return {path: path.read_bytes() for path in paths}


def shuffle(path):
    pd.read_csv(path, dtype=str).sample(frac=1, random_state=0).to_csv(path, index=False)


def comments(**columns):
    Path("data").mkdir(exist_ok=True)
    texts = [" ".join(layouts.WORDS[number // 8**place % 8] for place in range(3)) for number in range(120)]
    identities = {name: np.random.default_rng(seed).integers(2, size=120) for seed, name in enumerate(WILDS_IDENTITIES)}
    rows = pd.DataFrame({"comment_text": texts, "toxicity": [0, 1] * 60, **identities, **columns})
    rows.to_csv("data/all_data.csv", index=False)


@pytest.mark.parametrize("source", ["no split", "no validation", "multinli", "chexpert"])
def test_a_seeded_split_does_not_depend_on_the_order_of_the_rows(source):
    name = source if source in ("multinli", "chexpert") else "civilcomments"
    if source == "multinli":
        Path("data").mkdir()
        pairs = {"sentence1": [f"cat {number}" for number in range(60)], "sentence2": "no", "gold_label": "neutral"}
        pd.DataFrame(pairs).to_csv("data/train.tsv", index=False)
    elif source == "chexpert":
        layouts.chexpert(Path("data"))
    else:
        comments(**({"split": ["train", "test"] * 60} if source == "no validation" else {}))
    before = read(name)
    for path in Path("data").rglob("*.?sv"):
        shuffle(path)
    after = read(name)
    assert before.inputs != after.inputs and set(before.split) == {0, 1, 2}
    assert sorted(zip(before.inputs, before.split, strict=True)) == sorted(zip(after.inputs, after.split, strict=True))


def test_resuming_needs_the_same_rows_in_any_order(table):
    birds()
    kept, first, rows = files(), summary(), pd.read_csv(table)
    ids = pd.read_csv("out/predictions.csv")["id"].tolist()
    for changed in (rows.assign(split=2 - rows["split"]), rows.assign(y=1 - rows["y"]), rows[:-1]):
        changed.to_csv(table, index=False)
        for flags in (["--resume"], ["--retest", "out"]):
            with pytest.raises(SystemExit, match="ran on other rows"):
                birds(*flags)
    rows.to_csv(table, index=False)
    image = table.parent / rows["img_filename"][0]
    original = image.read_bytes()
    layouts.image(image, 99)
    with pytest.raises(SystemExit, match="differ are train"):
        birds("--resume")
    assert files() == kept
    image.write_bytes(original)
    shuffle(table)
    birds("--resume")
    assert summary()["data"] == first["data"] and summary()["test"] == first["test"]
    assert pd.read_csv("out/predictions.csv")["id"].tolist() == ids


def test_a_run_without_a_record_needs_the_users_word(table):
    birds()
    Path("out/record.json").unlink()
    with pytest.raises(SystemExit, match="--assume_same_rows"):
        birds("--resume")
    with pytest.raises(SystemExit, match="--seed 0"):
        birds("--resume", "--assume_same_rows", "--seed", "1")
    birds("--resume", "--assume_same_rows")
    assert Path("out/record.json").exists()
    comments()
    with pytest.raises(SystemExit, match="by their position"):
        run("civilcomments", "--resume", "--assume_same_rows")


def test_results_outlive_a_failed_command_and_a_move(table, monkeypatch):
    still = ["--lr", "0"]  # the first epoch stays the best
    birds(*still, epochs=2)
    kept, first = files(), summary()
    with pytest.raises(SystemExit, match="--epochs 2 or more"):
        birds(*still, "--resume")
    with monkeypatch.context() as patch:
        patch.setattr("recipes.common.results.to_png", lambda figure: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            birds(*still, "--resume", epochs=2)
    assert files() == kept
    shutil.copytree("out", "copy")
    birds(*still, "--resume", output="copy", epochs=3)
    assert files() == kept
    Path("out").rename("moved")
    birds(*still, "--resume", output="moved", epochs=3)
    for folder in ("copy", "moved"):
        assert [summary(folder)[key] for key in ("epoch", "validation", "test")] == [
            first[key] for key in ("epoch", "validation", "test")
        ]


@pytest.mark.parametrize("name", ["config.yaml", "predictions.csv", "summary.json", "record.json", "checkpoints/a"])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_the_users_files_are_not_overwritten(table, name, flags):
    layouts.write(Path("out", name), [["seed: 0"]])
    kept = files()
    with pytest.raises(SystemExit, match="--output|no record.json"):
        birds(*flags)
    assert files() == kept


def test_a_corrupt_test_image_is_found_first_and_the_advice_works(table):
    image = table.parent / "000.Bird/9.jpg"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)).save(image)
    birds()
    image.write_bytes(image.read_bytes()[:-500])
    with pytest.raises(SystemExit, match=r"(?s)line 10: .*9.jpg.*--skip_missing_images"):
        birds(output="fresh")
    assert not Path("fresh").exists()
    image.unlink()
    with pytest.raises(SystemExit, match="add --skip_missing_images"):
        birds("--resume")
    birds("--resume", "--skip_missing_images")
    assert len(pd.read_csv("out/predictions.csv")) == 15


def test_a_finished_run_is_tested_again_without_training(table, monkeypatch):
    rows = pd.read_csv(table)
    pd.concat([rows, *[rows[rows["split"] == 1]] * 2]).to_csv(table, index=False)  # enough to fit a head
    birds("--lr", "0.003")
    first, checkpoints = summary(), files("out/checkpoints")
    monkeypatch.setattr("pytorch_lightning.Trainer.fit", None)
    main(waterbirds.RECIPE, ["--retest", "out", "--mc_dropout"])
    assert summary() == first and summary("out-mc")["settings"]["dropout"] == "at test only"
    plain, dropped = (pd.read_csv(f"{folder}/predictions.csv") for folder in ("out", "out-mc"))
    assert dropped.drop(columns="confidence").equals(plain) and dropped["confidence"].nunique() > 1
    main(waterbirds.RECIPE, ["--retest", "out", "--repair"])
    assert summary()["repair"] and summary()["test"]["accuracy"] == first["test"]["accuracy"]
    assert summary()["settings"] == first["settings"] and files("out/checkpoints") == checkpoints
    for flags, message in [(["--lr", "1"], "--lr 0.003"), (["--mc_dropout", "--output", "out"], "would replace")]:
        with pytest.raises(SystemExit, match=message):
            main(waterbirds.RECIPE, ["--retest", "out", *flags])


@pytest.mark.parametrize("kind", ["weights", "an untested group", "flags", "clusters"])
def test_the_printed_audit_gives_the_runs_numbers(table, kind, capsys):
    if kind == "flags":
        comments()
        run("civilcomments", "--wilds", "--mc_dropout", "--output", "out")
    elif kind == "clusters":
        comments(author=np.arange(120) // 3)
        layouts.tiny_bert("bert")
        columns = "--text comment_text --label toxicity --attribute male --cluster author --model bert --epochs 1"
        main(custom.RECIPE, ["--data", "data/all_data.csv", "--output", "out", *columns.split(), *QUICK])
    else:
        rows = pd.read_csv(table)
        dropped = (rows["split"] == 0) & (rows["y"] == 1) & (rows["img_id"] > 12)
        if kind == "an untested group":
            dropped |= (rows["split"] == 2) & (rows["y"] == 1) & (rows["place"] == 0)
        rows[~dropped].to_csv(table, index=False)
        birds("--mc_dropout", output="out")
    program, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert program == "lightning-selective" and ("--cluster" in arguments) == (kind == "clusters")
    assert command([*arguments, "--json"]) == 0
    audit, own = json.loads(capsys.readouterr().out), summary()["curves"]
    assert_close([audit["accuracy"], audit["coverage"]], [own["accuracy"], own["coverage"]], 1e-5)
    theirs = dict(zip(audit["group_names"], audit["group_coverage"], strict=True))
    ours = {group["name"]: group["coverage"] for group in own["groups"] if group["count"]}
    assert_close([theirs[name] for name in ours], list(ours.values()), 1e-5)


def test_processes_share_the_batch(table):
    two = ["--trainer.devices", "2", "--trainer.strategy", "ddp"]
    with pytest.raises(SystemExit, match="7 rows cannot be shared equally among 2"):
        birds(*two, "--batch_size", "7")
    options = ["--data", "data", "--epochs", "1", "--output", "out", *QUICK, *TINY_IMAGES, *two]
    run_processes("-m", "recipes.waterbirds", *options)
    assert torch.load("out/checkpoints/last.ckpt", weights_only=True)["global_step"] == 16 // 8
