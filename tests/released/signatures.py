"""The parameters of the public names. With version 0.3 imported, `python -m released.signatures` wrote the fixture."""

import inspect
import json
import re
import sys
from functools import reduce
from pathlib import Path

import lightning_selective as ls
from released import FIXTURES, audit_flags


def parameters(name):
    """Each parameter's name, whether it may be given by position, and whether it may be left out."""
    found = inspect.signature(reduce(getattr, name.split("."), ls)).parameters.values()
    named = [each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return [[each.name, each.kind is not each.KEYWORD_ONLY, each.default is not each.empty] for each in named]


def _documented(reference):
    for name, options in re.findall(r"^::: lightning_selective\.(\S+)\n((?: .*\n)*)", reference, re.M):
        if name.count(".") > 1:
            continue
        item = reduce(getattr, name.split("."), ls)
        if "merge_init_into_class: false" not in options and not hasattr(item, "_fields"):
            yield name
        for member in re.findall(r"\w+", "".join(re.findall(r"\bmembers: \[(.*?)\]", options))):
            if inspect.isfunction(getattr(item, member, None)):
                yield f"{name}.{member}"


if __name__ == "__main__":
    assert ls.__version__ == "0.3.0"
    surface = {
        "names": [*ls.__all__, *(f"functional.{name}" for name in ls.functional.__all__)],
        "parameters": {name: parameters(name) for name in _documented(Path(sys.argv[1]).read_text("utf-8"))},
        "flags": sorted(audit_flags()),
    }
    (FIXTURES / "surface_v3.json").write_text(json.dumps(surface, separators=(",", ":")))
