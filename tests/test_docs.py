import re
from pathlib import Path

import pytest
import yaml
from torch import nn
from toys import Model, data, loader, trainer, watch

import lightning_selective
from lightning_selective import functional

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_snippets_run(page):
    model = Model(net=nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 2)))
    names = {"model": model, "MyModule": Model, "val_groups": data()[2], "__name__": "snippet"}
    names |= {"train_loader": loader(*data(seed=1)), "val_loader": loader(*data())}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page, "exec"), names)


def test_the_yaml_snippet_builds_a_callback():
    from jsonargparse import ArgumentParser

    (callback,) = yaml.safe_load(*blocks("callback.md", "yaml"))["trainer"]["callbacks"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=lightning_selective.SelectiveCallback)
    build = getattr(parser, "instantiate", None) or parser.instantiate_classes
    assert build(parser.parse_object({"callback": callback})).callback.dro.step_size == 0.05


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


def test_every_public_name_and_logged_key_is_documented():
    text = PAGES["api.md"].read_text("utf-8") + PAGES["curves.md"].read_text("utf-8")
    for name in (*lightning_selective.__all__, *functional.__all__, *functional.SelectiveCurves._fields):
        assert name in text
    assert all(getattr(lightning_selective, name) for name in lightning_selective.__all__)
    (fitted := trainer(watch(1, dro=True, coverages=[0.8], group_names=["NAME"]))).fit(
        Model(), *[loader(*data(groups=1))] * 2
    )
    for key in set(fitted.callback_metrics) - {"val_loss"}:
        assert f"`{key}`" in text or f"`{key.removeprefix('val_selective/')}`" in text
