import contextlib
import hashlib
import http.server
import importlib
import io
import json
import os
import re
import tarfile
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import layouts
import numpy as np
import pandas as pd
import pytest
import torch
from monitor.test_distributed import run_processes
from PIL import Image
from toys import assert_close

from lightning_selective import BalancedHead
from lightning_selective.cli import main as command
from lightning_selective.tables import DataError
from recipes import compare, waterbirds
from recipes.civilcomments import WILDS_IDENTITIES
from recipes.common import config as configuration
from recipes.common.download import download
from recipes.common.main import main

pytest.importorskip("timm")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*absent from most")

RECIPES = {
    n: importlib.import_module(f"recipes.{n}").RECIPE
    for n in ("waterbirds", "celeba", "chexpert", "civilcomments", "multinli")
}
QUICK = [
    "--workers",
    "0",
    "--trainer.accelerator",
    "cpu",
    "--trainer.enable_progress_bar",
    "false",
    "--batch_size",
    "8",
]
TINY_IMAGES = ["--model", "test_resnet", "--pretrained", "false", "--image_size", "32"]


def run(name, *arguments, epochs=1):
    model = TINY_IMAGES if RECIPES[name].kind == "image" else ["--model", "bert"]
    if model != TINY_IMAGES and not Path("bert").exists():
        layouts.tiny_bert("bert")
    main(RECIPES[name], ["--data", "data", "--epochs", str(epochs), *QUICK, *model, *arguments])


def inspect(name, capsys, *arguments, data="data"):
    main(RECIPES[name], ["--data", str(data), "--inspect", *arguments])
    out, remarks = capsys.readouterr()
    return json.loads(out), remarks


def read(name, *arguments):
    return RECIPES[name].read(Path("data"), configuration.parse(RECIPES[name], ["--data", "data", *arguments])[0])


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_end_to_end(name, capsys):
    getattr(layouts, name)(Path("data"))
    for method in ("erm", "dro"):
        run(name, "--method", method, *["--mc_dropout"] * (method == "dro"))
        (folder,) = Path("runs", name).glob(f"{method}*")
        summary, predictions = (
            json.loads((folder / "summary.json").read_text()),
            pd.read_csv(folder / "predictions.csv"),
        )
        assert Image.open(folder / "figure.png").width and list(folder.glob("events.out*"))
        logits = [column for column in predictions if column.startswith("logit_")]
        right = (predictions[logits].to_numpy().argmax(1) == predictions["target"]).groupby(predictions["group"]).mean()
        assert_close(summary["test"]["worst_group_accuracy"], right.min())
        assert ("confidence" in predictions) == (method == "dro")
        state = torch.load(folder / "checkpoints/best.ckpt", weights_only=True)["callbacks"]
        assert any(isinstance(entry.get("dro"), dict) for entry in state.values()) == (method == "dro")
    assert (
        command(
            ["audit", str(folder / "predictions.csv"), "--logits", *logits, "--target", "target", "--group", "group"]
        )
        == 0
    )
    compare.main(["runs"])
    row = next(line for line in capsys.readouterr().out.splitlines() if "DRO, MC dropout" in line)
    assert re.split(r"  +", row)[2:5] == ["1", f"{summary['test']['accuracy']:.1%}", f"{right.min():.1%}"]
    assert Path("comparison.png").exists()


def test_repair_is_stored_and_compared_beside_the_model(capsys):
    import safetensors.torch

    layouts.civilcomments(Path("data"))
    for seed in "01":
        with pytest.warns(UserWarning, match="cannot beat"):  # 40 validation rows prove no gain
            run("civilcomments", "--repair", "--seed", seed, "--select", "last")
    BalancedHead().load_state_dict(safetensors.torch.load_file("runs/civilcomments/erm-seed0/head.safetensors"))
    averages = [json.loads(path.read_text())["test"]["accuracy"] for path in Path("runs").rglob("summary.json")]
    capsys.readouterr()
    compare.main(["runs"])
    rows = capsys.readouterr().out.splitlines()[1:4]
    for row, variant in zip(rows, ("ERM", "ERM + second opinion", "ERM + refit"), strict=True):
        assert re.search(rf"{re.escape(variant)} +2 +{np.mean(averages):.1%} \({100 * min(averages):.1f}–", row)


def test_wilds_groups_are_counted_reported_and_trained_on(real_data, capsys):
    table = pd.read_csv(real_data / "civilcomments/wilds_val_identities.csv").rename(columns={"y": "toxicity"})
    toxic = table["toxicity"] >= 0.5
    expected = [int(((table[name] >= 0.5) & (toxic == label)).sum()) for label in (0, 1) for name in WILDS_IDENTITIES]
    Path("data").mkdir()
    table.assign(comment_text="cat", split="val").to_csv("data/all_data.csv")
    assert inspect("civilcomments", capsys, "--wilds")[0]["val"] == expected

    sample = table[table[WILDS_IDENTITIES].max(axis=1) >= 0.5].head(300)
    sample.assign(comment_text="cat", split=["train", "val", "test"] * 100).to_csv("data/all_data.csv")
    run("civilcomments", "--wilds", "--method", "dro", "--output", "out")
    capsys.readouterr()
    groups = json.loads(Path("out/summary.json").read_text())["curves"]["groups"]
    assert [group["count"] for group in groups] == inspect("civilcomments", capsys, "--wilds")[0]["test"]
    states = torch.load("out/checkpoints/last.ckpt", weights_only=True)["callbacks"].values()
    (weights,) = (state["dro"]["log_weights"] for state in states if "dro" in state)
    assert len(weights) == 17 and weights[:16].std() > 0


def test_half_precision_weights_are_trained_in_float32():
    import transformers

    layouts.civilcomments(Path("data"))
    layouts.tiny_bert("bert")
    transformers.AutoModel.from_pretrained("bert").half().save_pretrained("bert")
    run("civilcomments", "--output", "out")
    state = torch.load("out/checkpoints/best.ckpt", weights_only=True)["state_dict"]
    assert all(value.dtype == torch.float32 and value.isfinite().all() for value in state.values())


def test_inspect_reads_every_layout_without_images(capsys):
    even = {split: [4] * 4 for split in ("train", "val", "test")}
    for index, (name, make) in enumerate(
        [("waterbirds", layouts.waterbirds), ("celeba", layouts.celeba), ("celeba", lambda r: layouts.celeba(r, True))]
    ):
        root = make(Path(str(index)))
        paths = RECIPES[name].read(root, None).locate_images()
        assert len(paths) == 48
        for path in paths:
            path.unlink()
        counts, remarks = inspect(name, capsys, data=root)
        assert counts == even and "differs from the published" in remarks


def test_multinli_formats_agree_and_follow_the_split_file(capsys):
    found = [
        inspect("multinli", capsys, data=layouts.multinli(Path(form), form))[0] for form in ("jsonl", "tsv", "parquet")
    ]
    assert found[0] == found[1] == found[2] and list(map(sum, found[0].values())) == [60, 24, 36]
    assert np.sum(list(found[0].values()), 0).tolist() == [20] * 6
    rows = [
        ["", "gold_label", "sentence2_has_negation", "split"],
        *([n, n % 3, 1 - n % 2, n // 40] for n in range(120)),
    ]
    layouts.write(Path("tsv/data/metadata_random.csv"), rows)
    assert inspect("multinli", capsys, data="tsv")[0] == inspect("multinli", capsys, data="tsv/data")[0] != found[0]
    rows[7][1] = 2
    layouts.write(Path("tsv/data/metadata_random.csv"), rows)
    with pytest.raises(SystemExit, match="line 8, column 'gold_label'"):
        inspect("multinli", capsys, data="tsv")
    layouts.write(Path("pickles/cached_train_bert-base-uncased_128_mnli"), [])
    with pytest.raises(SystemExit, match="pickles.*not read"):
        inspect("multinli", capsys, data="pickles")


def test_civilcomments_identities_and_splits(capsys):
    layouts.civilcomments(Path("data"))
    counts, remarks = inspect("civilcomments", capsys)
    assert counts["train"] == [10] * 4 and "1 of 121 comments have no identity annotation" in remarks
    assert inspect("civilcomments", capsys, "--identity_inclusive")[0]["val"] == [0, 20, 0, 20]
    assert inspect("civilcomments", capsys, "--identity", "muslim")[0]["test"] == [20, 0, 20, 0]
    config = SimpleNamespace(identity="christian", identity_inclusive=False, split_seed=0)
    split = RECIPES["civilcomments"].read(layouts.civilcomments(Path("kaggle"), with_split=False), config).split
    assert pd.Series(split).groupby(np.arange(1, 121) // 5).nunique().max() == 1 and set(split) == {0, 1, 2}


def test_the_real_tables(real_data, capsys):
    assert inspect("waterbirds", capsys, data=real_data / "waterbirds") == (RECIPES["waterbirds"].published, "")
    total = np.sum(list(inspect("multinli", capsys, data=real_data / "multinli/dev_matched.jsonl")[0].values()), 0)
    assert total.tolist() == [2709, 504, 3388, 91, 3036, 87]
    assert (
        sum(
            map(
                sum,
                inspect("civilcomments", capsys, data=real_data / "civilcomments/kaggle_train_first100.csv")[
                    0
                ].values(),
            )
        )
        == 12
    )


@pytest.mark.parametrize("folder", ["CheXpert-v1.0-small", ""])
def test_chexpert_is_built_as_in_the_paper(folder):
    layouts.chexpert(Path("data"), folder)
    examples = read("chexpert")
    patient = np.array([int(name[7:12]) for name in examples.inputs])
    assert (
        examples.label.tolist() == (patient % 2).tolist() and examples.attribute.tolist() == (patient // 2 % 2).tolist()
    )
    assert pd.Series(examples.split).groupby(patient).nunique().max() == 1
    assert [len(set(patient[examples.split == split])) for split in (1, 2)] == [12, 12]
    counts = np.bincount(examples.group[examples.split == 0])
    assert (counts[0], counts[3]) == (9 * counts[1], 9 * counts[2]) and counts.min() > 0
    assert all(path.is_file() for path in examples.locate_images())
    layouts.write(Path("paths.csv"), [["Path", "split"], *([f"x/train/{name}", 2] for name in examples.inputs[:9])])
    assert read("chexpert", "--split_file", "paths.csv").split.tolist() == [2] * 9


def test_chexpert_scores_each_study_by_its_most_positive_image_on_two_processes():
    import timm

    from recipes.common.data import ImageEncoder

    layouts.chexpert(Path("data"))
    Path("two.yaml").write_text("method: dro\noutput: out\ntrainer: {devices: 2, strategy: ddp}\n")
    run_processes(
        "-m",
        "recipes.chexpert",
        "--data",
        "data",
        "--config",
        "two.yaml",
        "--epochs",
        "1",
        *QUICK[:-1],
        "10",
        *TINY_IMAGES,
    )
    examples, network = read("chexpert"), timm.create_model("test_resnet", num_classes=2).eval()
    state = torch.load("out/checkpoints/best.ckpt", weights_only=True)["state_dict"]
    network.load_state_dict({key.removeprefix("network."): value for key, value in state.items()})
    logits = network(ImageEncoder(32, "none")(examples.locate_images())).detach()
    per_image = pd.DataFrame({"study": examples.study, "odds": logits[:, 1] - logits[:, 0]})[examples.split == 2]
    found = pd.read_csv("out/predictions.csv").sort_values("row")
    assert len(per_image) > len(found) == 12
    assert_close(
        (found["logit_1"] - found["logit_0"]).tolist(), per_image.groupby("study")["odds"].max().tolist(), 1e-4
    )


def test_bad_data_is_reported_before_training(capsys):
    with pytest.raises(SystemExit, match="nlp.stanford.edu.*non-commercial.*--download"):
        run("waterbirds")
    (table,) = layouts.waterbirds(Path("data")).rglob("metadata.csv")
    (table.parent / "001.Bird/6.jpg").unlink()
    with pytest.raises(SystemExit, match=r"(?s)1 of 48 images are missing.*metadata.csv, line 7: .*6.jpg"):
        run("waterbirds")
    run("waterbirds", "--skip_missing_images", "--output", "out")
    assert "1 of 48 images are missing" in capsys.readouterr().err
    table.write_text(table.read_text().replace("3.jpg,0,", "3.jpg,bird,", 1))
    with pytest.raises(SystemExit, match="metadata.csv, line 4, column 'y': 'bird'"):
        run("waterbirds")
    assert not Path("runs").exists()


def test_the_papers_settings_are_the_defaults():
    def settings(name, method):
        config = configuration.parse(RECIPES[name], ["--data", ".", "--method", method])[0]
        return (
            config.batch_size,
            config.epochs,
            config.lr,
            config.weight_decay,
            config.adjustment,
            config.trainer.gradient_clip_val,
        )

    assert settings("waterbirds", "dro") == (128, 300, 1e-5, 1, 1, None)
    assert settings("celeba", "erm") == (128, 50, 1e-4, 1e-4, 0, None)
    assert settings("multinli", "dro") == (32, 3, 2e-5, 0, 1, 1)


@pytest.mark.parametrize("method", ["erm", "dro"])
def test_a_resumed_run_equals_an_unbroken_one_and_is_never_overwritten(method):
    layouts.waterbirds(Path("data"))
    options = ["--method", method, "--mc_dropout", "--output"]
    run("waterbirds", *options, "whole", epochs=2)
    run("waterbirds", *options, "parts")
    with pytest.raises(SystemExit, match="already holds a run"):
        run("waterbirds", *options, "parts")
    with pytest.raises(SystemExit, match="was trained with --seed 0"):
        run("waterbirds", *options, "parts", "--resume", "--seed", "1")
    run("waterbirds", *options, "parts", "--resume", epochs=2)
    whole, parts = (
        torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"] for name in ("whole", "parts")
    )
    assert all(value.equal(parts[key]) for key, value in whole.items())


def test_cached_features_are_reused_resumed_and_never_stale(monkeypatch):
    monkeypatch.setattr("recipes.common.features._SHARD", 16)
    layouts.waterbirds(Path("data"))
    outputs = (f"out{number}" for number in range(9))

    def shards_written(*arguments):
        before = {(path, path.stat().st_mtime_ns) for path in Path("runs/features").glob("*")}
        run("waterbirds", "--laptop", "--output", next(outputs), *arguments)
        return len({(path, path.stat().st_mtime_ns) for path in Path("runs/features").glob("*")} - before)

    assert shards_written() == 3
    next(Path("runs/features").glob("*")).write_bytes(b"cut short")
    assert shards_written() == 1
    assert Path("out0/predictions.csv").read_text() == Path("out1/predictions.csv").read_text()
    (image,) = Path("data").rglob("1.jpg")
    status = image.stat()
    layouts.image(image, 77)
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert shards_written() == 1
    assert (
        shards_written("--seed", "1") == shards_written("--image_size", "40") == 3
    )  # other weights; other preprocessing


def test_laptop_mode_on_text():
    layouts.multinli(Path("data"))
    for method in ("erm", "dro"):
        run("multinli", "--laptop", "--method", method)
    assert len(list(Path("runs/features").glob("*"))) == 1 and len(list(Path("runs").rglob("summary.json"))) == 2


@contextlib.contextmanager
def serving(body, length=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield ["--download", "--download_url", f"http://127.0.0.1:{server.server_port}/"]
        finally:
            server.shutdown()


def archive(folder, kind, extra=None):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            for path in folder.rglob("*.*"):
                zipped.write(path)
            if extra:
                zipped.writestr(extra, "x")
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
            tar.add(folder, ".")
            if extra:
                link = tarfile.TarInfo(extra)
                link.type, link.linkname = tarfile.SYMTYPE, "../../source"
                tar.addfile(link)
    return buffer.getvalue()


@pytest.mark.parametrize(("name", "kind"), [("waterbirds", "tar"), ("civilcomments", "tar"), ("multinli", "zip")])
def test_downloads_are_all_or_nothing(name, kind, capsys):
    source = getattr(layouts, name)(Path("source"))
    body, unsafe = archive(source, kind), archive(source, kind, "../../escaped" if kind == "zip" else "link")
    for served in ((body[:-20], len(body)), (body[:-20],), (b"<html>sign in</html>",), (unsafe,)):
        with serving(*served) as flags, pytest.raises(SystemExit, match="Nothing was"):
            inspect(name, capsys, *flags)
        assert not list(Path("data").iterdir())
    with serving(body) as flags:
        counts, remarks = inspect(name, capsys, *flags)
    assert counts == inspect(name, capsys, data=source)[0] and "Downloading" in remarks


def test_a_download_is_checked_and_never_mistaken_for_another(capsys):
    layouts.waterbirds(Path("data"))
    body = archive(layouts.civilcomments(Path("source")), "tar")
    with serving(body) as flags:
        assert inspect("civilcomments", capsys, *flags)[0]["train"] == [10] * 4
        with pytest.raises(DataError, match="MD5 hash"):
            download(flags[-1], Path("checked"), f"md5:{'0' * 32}")
        download(flags[-1], Path("checked"), f"md5:{hashlib.md5(body).hexdigest()}")
    assert list(Path("checked").rglob("*.csv"))


def test_a_remote_folder_is_refused():
    for flag in ("--output", "--cache", "--trainer.default_root_dir"):
        with pytest.raises(SystemExit, match=f"{flag} must be a folder on this machine"):
            main(waterbirds.RECIPE, ["--data", ".", flag, "memory://runs"])
    assert not list(Path().iterdir())
