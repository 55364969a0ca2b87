import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
import torch
from released.examples import RELEASED_PAGES, blocks, check_yaml, readers_own_objects
from torch import nn
from toys import Model, assert_close, data, loader, trainer, watch

import lightning_selective
from lightning_selective import functional
from lightning_selective.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
REAL_FILES = {"predictions.csv": "nih/predictions.csv", "answers.csv.gz": "llm/answers.csv.gz"}
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)


def examples(page):
    """Each Python block or audit command, with the text block right below it, which is what it prints."""
    found = EXAMPLE.findall(PAGES[page].read_text("utf-8"))
    return [each for each in found if each[0] == "python" or each[1].startswith("lightning-selective audit pred")]


def is_excerpt(shown, printed):
    """Lines may be wrapped in another way, and "..." stands for any text."""
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("...")]
    return re.search(".*".join(pieces), " ".join(printed.split())) is not None


def write_invented_xrays(rows=6000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"patient": np.arange(rows) // 2, "view": random.choice(["PA", "AP"], rows)})
    frame["sex"], frame["age"] = np.where(frame.patient % 2, "F", "M"), 20 + frame.patient % 70
    for label in ("Effusion", "Pneumothorax"):
        frame[f"prob_{label}"] = random.beta(0.3, 0.5, rows)
        frame[f"y_{label}"] = random.binomial(1, frame[f"prob_{label}"])
    frame.to_csv("predictions.csv", index=False)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if examples(page)))
def test_examples_run_and_print_what_is_shown(page, monkeypatch, capsys):
    """Without the real files, a page that reads one runs on invented rows, and its output is not compared."""
    monkeypatch.setitem(lightning_selective.SelectiveCallback.__init__.__kwdefaults__, "figure", False)  # for speed
    text, names = PAGES[page].read_text("utf-8"), {"__name__": "snippet"}
    if "](../README.md)" in text:  # the page continues the README's first example
        exec(examples("README.md")[0][1], names)
    elif page != "README.md":
        names |= readers_own_objects(page)
    write_invented_xrays()
    real_data = os.environ.get("SELECTIVE_TEST_DATA")
    needed = [name for name in REAL_FILES if any(name in code for _, code, _ in examples(page))]
    if real_data:
        for name in needed:
            shutil.copy(Path(real_data, REAL_FILES[name]), name)

    wrong = []
    for language, code, shown in examples(page):
        capsys.readouterr()
        if language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            assert main(shlex.split(code.replace("\\\n", " "))[1:]) in (0, 3)
        printed = re.sub(r"^[┏┃┡│└].*\n", "", capsys.readouterr().out, flags=re.M)  # without Lightning's tables
        if (real_data or not needed) and not is_excerpt(shown, printed):
            wrong.append(f"The page shows:\n{shown}\nThe example prints:\n{printed}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_output_has_its_input(page):
    assert blocks(PAGES[page], "text") == [shown for _, _, shown in examples(page) if shown] or page == "development.md"


def test_the_yaml_snippet_builds_a_callback():
    check_yaml(PAGES["callback.md"])


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", PAGES[page].read_text("utf-8"))
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            ]


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: lightning_selective\.(\S+)", PAGES["api.md"].read_text("utf-8"), re.M)
    in_functional = {f"functional.{name}" for name in functional.__all__}
    assert {*lightning_selective.__all__, *in_functional} - {"functional", *functional.__all__} <= set(listed)
    assert all(getattr(lightning_selective, name) for name in lightning_selective.__all__)


def test_the_documented_keys_are_the_logged_ones():
    (x, y, g), options = data(groups=1), {"coverages": [0.8], "group_names": ["NAME"]}
    (fitted := trainer(watch(1, dro=True, **options))).fit(Model(), *[loader(x, y, g)] * 2)
    model = Model(lambda m, b: nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]), outputs=1)
    callback = watch(1, labels=["LABEL"], **options)
    (labelled,) = trainer(callback).validate(model, loader(x, y[:, None].float(), g), verbose=False)
    documented = set(re.findall(r"`((?:val|train)_\w+/\w+)`", PAGES["keys.md"].read_text("utf-8").split("## In ")[0]))
    criteria = re.findall(r"`(\w+_(?:difference|ratio))`", PAGES["curves.md"].read_text("utf-8"))
    documented |= {f"val_selective/{name}" for name in criteria}
    assert documented == {*fitted.callback_metrics, *labelled} - {"val_loss"}


def test_the_docs_and_the_audit_have_the_same_flags():
    text = "".join(PAGES[page].read_text("utf-8") for page in ("audit.md", "groups.md", "triage.md"))
    assert set(re.findall(r"--[a-z][a-z-]+", text)) == released.audit_flags()


def test_finding_repairing_and_shipping_on_real_waterbirds(real_data):
    """The model is the last layer of the one that made the file's logits."""
    file = np.load(real_data / "waterbirds/features.npz")
    features, logits = (torch.from_numpy(file[name]).float() for name in ("features", "logits"))
    target, is_test = torch.from_numpy(file["y"]).long(), file["is_test"].astype(bool)
    inputs = nn.functional.pad(features, (0, 1), value=1.0).double()
    solution = torch.linalg.solve(inputs.T @ inputs + 1e-3 * torch.eye(inputs.shape[1]), inputs.T @ logits.double())
    net = nn.Linear(features.shape[1], 2)
    net.weight.data, net.bias.data = solution[:-1].T.float().contiguous(), solution[-1].float()
    names = {"model": Model(net=net)}
    names["model"].configure_optimizers = lambda: torch.optim.SGD(net.parameters(), lr=0.0)
    for stage, rows in (("train", np.arange(64)), ("val", ~is_test), ("test", is_test)):
        names[f"{stage}_loader"] = loader(features[rows], target[rows], batch_size=512)
        names[f"{stage}_table"] = {"place": file["attribute"][rows]}
    for snippet in blocks(RELEASED_PAGES["README.md"], "python"):
        exec(snippet, names)
    assert {(each.label, each.conditions["place"]) for each in names["found"]} == {(0, 1), (1, 0)}
    assert names["certificate"].certified and names["certificate"].accuracy > 0.75
    prediction, abstain = names["shipped"](features[is_test])
    assert_close(1 - abstain.float().mean(), names["certificate"].coverage)
    assert (prediction == target[is_test])[~abstain].float().mean() > 0.9
