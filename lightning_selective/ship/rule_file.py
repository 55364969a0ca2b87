"""Certificates and triage rules as plain JSON. docs/formats.md describes the file."""

import json
import zlib
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from lightning_selective.certify import certificate, rule, triage
from lightning_selective.files import FilePath, read_file, write_file
from lightning_selective.repair.head import BalancedHead, heads_of, joined

FORMAT, VERSION = "lightning_selective.rule", 1
# The only classes that a file can name. Their names and their fields are part of the format.
_RECORDS: dict[Any, Any] = {
    kind.__name__: kind
    for kind in (
        certificate.Certificate,
        rule.Rule,
        triage.Triage,
        triage.TriageGroup,
        triage.Outcomes,
        triage.Tradeoff,
        triage.Shortage,
    )
}


def save(claim: Any, path: FilePath) -> None:
    module = getattr(claim.rule, "module", None)
    heads = [{"layer": head.layer, "state": head.state_dict()} for head in heads_of(module)] if module else []
    text = json.dumps({"format": FORMAT, "version": VERSION, "claim": claim, "heads": heads}, default=to_plain)
    # Strict JSON has no infinity or NaN.
    document = json.loads(text, parse_constant=lambda name: {"type": "float", "value": name})
    write_file(path, json.dumps(document | {"checksum": _checksum(document)}, indent=1))


def load(kind: type[Any], path: FilePath) -> Any:
    text = read_file(path)
    try:
        document = json.loads(text)
        if (document["format"], document["version"]) != (FORMAT, VERSION):
            raise ValueError("it is of another format or a later version. Upgrade the package")
        if document.pop("checksum") != _checksum(document):
            raise ValueError("it was changed after it was saved, so its promises may not hold. Use the original")
        claim = json.loads(text, object_hook=from_plain)["claim"]
        if not isinstance(claim, kind):
            raise ValueError(f"it holds a {type(claim).__name__}. Use the `load` of that class")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} cannot be read as a rule that `{kind.__name__}.save` wrote: {error}.") from None

    heads = []
    for saved in document["heads"]:
        heads.append(BalancedHead(layer=saved["layer"]))
        heads[-1].load_state_dict({name: torch.tensor(np.array(values)) for name, values in saved["state"].items()})
    if heads:
        vars(claim.rule)["module"] = joined(heads, claim.rule.column is not None)
    return claim


def _checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def to_plain(value: Any) -> Any:
    """JSON's ``default``: an array becomes a list, and a record becomes its fields, with its class under ``type``."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return {"type": type(value).__name__} | {each.name: getattr(value, each.name) for each in fields(value)}


def from_plain(saved: dict[str, Any]) -> Any:
    """JSON's ``object_hook``, which undoes `to_plain`. Lists become tuples."""
    saved = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    if saved.get("type") == "float":
        return float(saved["value"])
    if saved.get("type") in _RECORDS:
        return _RECORDS[saved.pop("type")](**saved)
    return saved
