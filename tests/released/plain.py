"""Results as plain data, which any version can compare."""

import dataclasses
from collections.abc import Mapping

import pytest

INTERNAL_FIELDS = {"rule", "cuts"}


def plain(value):
    """Records, tensors and containers as dicts, lists, numbers and text."""
    if hasattr(value, "to_config"):
        return {"names": list(value.names), "config": plain(value.to_config())}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name not in INTERNAL_FIELDS]
        return {name: plain(getattr(value, name)) for name in names}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return value


def assert_holds(now, before, where):
    """All that was there is still there. A record may have gained fields."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert key in now, f"{where} lost {key}"
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(before, list):
        assert len(now) == len(before), where
        for index, value in enumerate(before):
            assert_holds(now[index], value, f"{where}[{index}]")
    elif isinstance(before, float):
        assert now == pytest.approx(before, abs=1e-4, nan_ok=True), where
    else:
        assert now == before, where
