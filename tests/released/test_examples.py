"""Programs that follow the docs of version 0.3 keep working."""

import json
import shlex
from functools import reduce
from pathlib import Path

import pandas as pd
import pytest
from toys import shortcut_rows

import lightning_selective as ls
from lightning_selective.cli import main
from released import FIXTURES, audit_flags
from released.examples import RELEASED_PAGES, blocks, check_yaml, readers_own_objects, run_python
from released.signatures import parameters

SURFACE = json.loads((FIXTURES / "surface_v3.json").read_text())


@pytest.mark.parametrize("page", sorted(page for page, path in RELEASED_PAGES.items() if blocks(path, "python")))
def test_python(page, monkeypatch):
    run_python(RELEASED_PAGES[page], monkeypatch)


def test_yaml():
    check_yaml(RELEASED_PAGES["callback.md"])


@pytest.mark.parametrize("page", sorted(page for page, path in RELEASED_PAGES.items() if blocks(path, "sh")))
def test_command_lines(page, capsys):
    readers_own_objects("triage.md")  # it writes predictions.csv
    x, target, group = (each.numpy() for each in shortcut_rows(3000, 2))
    columns = {"logit_0": -x[:, 0], "logit_1": x[:, 0], "target": target, "group": group}
    pd.read_csv("predictions.csv", index_col=0).assign(**columns).to_csv("predictions.csv", index=False)
    (line,) = blocks(RELEASED_PAGES[page], "sh")
    arguments = shlex.split(line.replace("\\\n", " "))[1:]
    assert main(arguments) == 0
    assert ("sex=F" if "sex" in arguments else "3") in capsys.readouterr().out
    assert "--html" not in arguments or Path(arguments[-1]).stat().st_size > 10_000


def test_public_names_and_flags():
    assert all(reduce(getattr, name.split("."), ls) for name in SURFACE["names"])
    assert set(SURFACE["flags"]) <= audit_flags()


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_every_call_that_fitted_still_fits(name):
    before, now = SURFACE["parameters"][name], parameters(name)
    by_position = [each for each, is_positional, _ in before if is_positional]
    assert [each for each, is_positional, _ in now if is_positional][: len(by_position)] == by_position
    assert {each for each, _, _ in before} <= {each for each, _, _ in now}
    required = {each for each, _, is_optional in before if not is_optional}
    assert {each for each, _, is_optional in now if not is_optional} <= required
