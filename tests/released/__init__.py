"""What released versions documented and stored. Add fixtures for a new version; never rewrite one."""

import contextlib
import gzip
import io
import re
from pathlib import Path

import torch

FIXTURES = Path(__file__).parent / "fixtures"


def stored(name, weights_only=True):
    return torch.load(io.BytesIO(gzip.decompress((FIXTURES / name).read_bytes())), weights_only=weights_only)


def audit_flags():
    """The flags that ``audit --help`` lists."""
    from lightning_selective.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(["audit", "--help"])
    options = re.findall(r"^  (-\S.*?)(?:  |$)", text.getvalue(), re.M)
    return set(re.findall(r"--[a-z][a-z-]+", " ".join(options)))
