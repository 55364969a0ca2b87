import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
import yaml
from torch import nn
from toys import Model, data, loader, shortcut_model, shortcut_rows, trainer, watch

import lightning_selective
from lightning_selective import functional

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def readers_own_objects(page):
    """What the page says that the reader already has."""
    rows = {"train": shortcut_rows(200, 0), "val": shortcut_rows(1000, 1), "test": shortcut_rows(3000, 2)}
    names = {f"{stage}_loader": loader(*columns, batch_size=200) for stage, columns in rows.items()}
    names |= {"model": shortcut_model(), "MyModule": Model, "val_groups": rows["val"][2]}
    if page == "callback.md":
        names["model"] = Model(net=nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 2)))
    for stage, (x, _, _) in rows.items():
        names[f"{stage}_table"] = pd.DataFrame(x[:, 2:5].sigmoid().numpy(), columns=["male", "female", "muslim"])
    x, findings = rows["test"][0], (rows["test"][0][:, 2:4] > 1).float()
    names["xray_table"] = pd.DataFrame({"sex": ["F", "M"] * 1500, "view": "PA", "patient": np.arange(3000) // 3})
    names["xray_model"] = Model(lambda m, b: nn.functional.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    return names | {"xray_loader": loader(x, findings, batch_size=500)}


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_snippets_run(page):
    names = {"__name__": "snippet", **({} if page == "tutorial.md" else readers_own_objects(page))}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page, "exec"), names)


def test_the_yaml_snippet_builds_a_callback():
    from jsonargparse import ArgumentParser

    (callback,) = yaml.safe_load(*blocks("callback.md", "yaml"))["trainer"]["callbacks"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=lightning_selective.SelectiveCallback)
    build = getattr(parser, "instantiate", None) or parser.instantiate_classes
    built = build(parser.parse_object({"callback": callback})).callback
    assert built.dro.step_size == 0.05 and built.group_names == ("sex=F", "sex=M", "smoker")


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


def test_every_flag_in_the_docs_of_the_audit_exists():
    text = PAGES["audit.md"].read_text("utf-8") + PAGES["groups.md"].read_text("utf-8")
    assert set(re.findall(r"--[a-z][a-z-]+", text)) <= set(released.audit_flags())
