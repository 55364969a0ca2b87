"""`recipes.compare`, on folders like those that the recipes write."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from lightning_selective import evaluate
from lightning_selective.display.summarize import summarize_report
from recipes import compare
from recipes.common.experiments import find_experiments
from recipes.common.figures import draw

WEIGHTS = {"south": 90, "NA": 9, "$north_": 1}
GROUP, TARGET = np.arange(300) % 3, np.arange(300) % 2


def finished(name, seed=0, method="erm", mc_dropout=False, rows="aaaa", path="/data", older=False, **settings):
    """Write a run whose last group is the worst under ERM, and return its report."""
    rng = np.random.default_rng([seed, method == "dro"])
    skill = np.where((GROUP == 2) & (method == "erm"), -0.5, 2)
    logits = np.stack([np.zeros(300), (2 * TARGET - 1) * (skill + rng.normal(size=300))], 1).astype(np.float32)
    extra = {"confidence": rng.random(300).astype(np.float32)} if mc_dropout else {}
    report = evaluate(logits, TARGET, GROUP, group_names=list(WEIGHTS), group_weights=list(WEIGHTS.values()), **extra)
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    columns = {"target": TARGET, "group": np.array(list(WEIGHTS))[GROUP], "logit_0": logits[:, 0]}
    pd.DataFrame({**columns, "logit_1": logits[:, 1], **extra}).to_csv(folder / "predictions.csv", index_label="row")
    run = {"method": method, "mc_dropout": mc_dropout, "seed": seed}
    settings = {"lr": 0.1, "identity": "male", **run, **settings}
    results = {"version": 1, "recipe": "toy", **run, "curves": summarize_report(report)}
    if older:
        (folder / "config.yaml").write_text(yaml.safe_dump({**settings, "data": path, "output": str(folder)}))
    else:
        data = {"path": path, "train": rows, "val": rows, "test": rows}
        results |= {"settings": settings, "data": data, "group_weights": WEIGHTS}
    (folder / "summary.json").write_text(json.dumps(results))
    return report


def table(capsys):
    compare.main(["runs", "--figure", "3", "--output", "c.svg"])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()[1:]]


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"lr": 0.5}, ["lr=0.1", "lr=0.5"]),
        ({"identity": "female"}, ["identity=male", "identity=female"]),
        ({"path": "/other", "rows": "bbbb"}, ["data=/data", "data=/other"]),
    ],
)
def test_only_seeds_are_averaged(change, names, older, capsys):
    worst = [float(finished(f"a{seed}", seed, older=older).curves.group_accuracy[2, 0]) for seed in (0, 1)]
    finished("b", 2, older=older, **change)
    seeds, other = table(capsys)
    assert [seeds[:3], other[:3]] == [[f"toy ({names[0]})", "ERM", "2"], [f"toy ({names[1]})", "ERM", "1"]]
    assert seeds[4] == f"{np.mean(worst):.1%} ({100 * min(worst):.1f}–{100 * max(worst):.1f})"
    assert seeds[-1] == "$north_"


def test_data_is_known_by_its_rows_and_a_copy_is_no_seed(capsys):
    finished("a", 0)
    finished("moved", 1, path="/moved")
    finished("rewritten", 2, rows="bbbb")
    shutil.copytree("runs/a", "runs/copy")
    same, other = table(capsys)
    assert (same[2], other[2]) == ("2", "1") and "aaaa" in same[0] and "bbbb" in other[0]


def test_the_suffix_names_the_format():
    finished("a")
    for name, start in {"c.pdf": b"%PDF", "c.SVG": b"<?xml", "c.png": b"\x89PNG"}.items():
        compare.main(["runs", "--figure", "3", "--output", name])
        assert Path(name).read_bytes().startswith(start)
    with pytest.raises(SystemExit, match="must end in"):
        compare.main(["runs", "--output", "runs/a/summary.json"])
    with pytest.raises(SystemExit, match="needs a finished run of DRO"):
        compare.main(["runs", "--figure", "5"])


def test_methods_are_paired_with_erm_on_the_same_rows_only(capsys):
    erm, dro, dropout = finished("erm"), finished("dro", method="dro"), finished("mc", mc_dropout=True)
    finished("elsewhere", method="dro", rows="bbbb")
    compare.main(["runs", "--output", "c.svg"])
    printed = capsys.readouterr().out
    assert printed.count(str(dro.compare(erm))) == printed.count(str(dropout.compare(erm))) == 1
    assert "tested different rows" in printed and "2, 3, 4, 5, 6, 7" in printed

    shutil.copy("runs/erm/predictions.csv", "runs/dro/predictions.csv")
    with pytest.raises(SystemExit, match="does not give the counts"):
        compare.main(["runs"])


def test_figures_show_the_mean_and_range_of_seeds():
    curves = [finished(f"a{seed}", seed).curves for seed in range(3)]
    experiments = find_experiments([Path("runs")])
    accuracy, coverage, references, average, worst = draw(dict.fromkeys((2, 3, 4), experiments)).axes
    lines = [accuracy.lines[0], coverage.lines[0], *references.lines[1:3]]
    fields = "group_accuracy", "group_coverage", "agnostic_accuracy", "robin_hood_accuracy"
    order = np.argsort(-curves[0].requested_coverage.numpy())
    for line, field in zip(lines, fields, strict=True):
        seeds = np.array([getattr(each, field)[2].numpy()[order] for each in curves])
        np.testing.assert_allclose(line.get_ydata(), seeds.mean(0), atol=1e-5)

    full = [float(each.group_accuracy[2, 0]) for each in curves]
    band = np.concatenate([path.vertices for path in accuracy.collections[0].get_paths()])
    at_full = band[band[:, 0] == 1, 1]
    np.testing.assert_allclose([at_full.min(), at_full.max()], [min(full), max(full)], atol=1e-5)

    # The share of margins above zero is the accuracy.
    for axes, expected in ((average, [float(each.accuracy[0]) for each in curves]), (worst, full)):
        x, density = axes.lines[0].get_data()
        assert (np.diff(x) * density[1:])[x[1:] > 1e-9].sum() == pytest.approx(np.mean(expected), abs=1e-5)


def test_pairing_keeps_clusters_and_overlapping_groups(capsys):
    members, clusters, reports = np.stack([GROUP < 2, GROUP > 0], 1), np.arange(300) // 10, []
    for method in ("erm", "dro"):
        finished(method, method=method)
        rows = pd.read_csv(f"runs/{method}/predictions.csv").drop(columns="group")
        rows = rows.assign(a=members[:, 0].astype(int), b=members[:, 1].astype(int), cluster=clusters)
        rows.to_csv(f"runs/{method}/predictions.csv", index=False)
        logits = rows[["logit_0", "logit_1"]].to_numpy(np.float32)
        reports.append(evaluate(logits, TARGET, members, group_names=["a", "b"], clusters=clusters))
        path = Path("runs", method, "summary.json")
        changes = {"curves": summarize_report(reports[-1]), "group_weights": None}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    compare.main(["runs", "--figure", "3", "4", "--output", "c.svg"])
    assert str(reports[1].compare(reports[0])) in capsys.readouterr().out
