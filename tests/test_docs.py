import re
from pathlib import Path

import numpy as np
import pytest
import released
import torch
from released.examples import RELEASED_PAGES, blocks, check_yaml, run_python
from torch import nn
from toys import Model, assert_close, data, loader, trainer, watch

import lightning_selective
from lightning_selective import functional

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(PAGES[page], "python")))
def test_snippets_run(page, monkeypatch):
    if page in RELEASED_PAGES and blocks(RELEASED_PAGES[page], "python") == blocks(PAGES[page], "python"):
        pytest.skip("released/test_examples.py runs the same snippets")
    run_python(PAGES[page], monkeypatch)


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


def test_the_readmes_four_steps_on_real_waterbirds(real_data):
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
